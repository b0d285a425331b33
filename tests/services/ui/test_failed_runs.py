"""Runs that failed, in a real browser."""

from playwright.sync_api import expect

from openvlharness import build_agent, evaluate
from tests.support.evaluations import doubling_model, row_number_in, write_doubling_dataset
from tests.support.http import Http
from tests.support.ui import assert_accessible

REFUSED = Http(400, {"error": {"message": "this request is refused"}})


def test_the_page_gives_no_score_or_verdict_for_failures(provider, runtime, ui, visit, tmp_path):
    data = write_doubling_dataset(tmp_path / "sums.jsonl", 6)
    for name, failures in {"good": 0, "poor": 5, "broken": 6}.items():
        server = provider(
            lambda b, n=failures: REFUSED if row_number_in(b) < n else doubling_model()(b)
        )
        agent = build_agent(model=name, base_url=server.url, strategy="direct", runtime=runtime)
        evaluate(data, agent, run_dir=tmp_path / "outputs" / name)
    shown = ui()

    page = visit(shown, "/runs")
    expect(page.locator("tr", has_text="broken")).to_contain_text("No answers")
    expect(page.locator("tr", has_text="broken").locator("td.score")).to_have_text("–")
    assert_accessible(page)
    page = visit(shown, "/run?at=broken/sums")
    expect(page.locator(".warnings")).to_contain_text("no row got an answer")
    page = visit(shown, "/compare?at=good/sums&at=poor/sums")
    expect(page.locator(".comparison h1 + *")).to_contain_text("poor failed on 5 of 6 rows")
    status, reply = shown.call("/api/comparison?at=good/sums&at=broken/sums")
    assert (status, "no row got an answer" in str(reply)) == (400, True)
