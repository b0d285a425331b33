import json
from pathlib import Path

import pytest
from scipy import stats

from openvlharness.evaluation.significance import (
    paired_difference_interval,
    sign_test,
    wilson_interval,
)
from tests.support.browser import chromium, offline_page
from tests.support.evaluations import doubling_model, write_doubling_dataset


@pytest.fixture
def two_runs(provider, run_eval, ten_row_dataset):
    run_eval(
        provider(doubling_model(wrong=range(7))),
        ten_row_dataset,
        "--run-dir",
        "a",
        "--strategy",
        "direct",
    )
    run_eval(provider(doubling_model(wrong={0, 9})), ten_row_dataset, "--run-dir", "b")
    return "a", "b"


def test_the_paired_difference_and_the_rows_that_moved(ovl, two_runs):
    (comparison,) = json.loads(ovl("compare", *two_runs, "--json").out)["comparisons"]
    direct, tools = comparison["sides"]
    assert (direct["name"], direct["score"], tools["name"], tools["score"]) == (
        "direct",
        30,
        "tools",
        80,
    )
    change = tools["difference"]
    assert (change["won"], change["lost"]) == ([f"r{n}" for n in range(1, 7)], ["r9"])
    assert (change["points"], change["p"]) == (50, 0.125)
    assert "tools against direct: +50.0 points" in ovl("compare", *two_runs).out


def test_a_baseline_is_one_command_and_resumes_as_one(provider, run_eval, ten_row_dataset):
    server = provider(lambda body: doubling_model(wrong=() if "tools" in body else range(8))(body))
    for flags in ((), ("--resume",)):
        ran = run_eval(server, ten_row_dataset, "--baseline", *flags)
        assert "tools against direct: +80.0 points" in ran.out
        assert "exact p = 0.0078: better" in ran.out
        assert len(server.requests) == 20


def test_only_shared_rows_are_compared(
    provider, run_eval, ovl, two_runs, ten_row_dataset, tmp_path
):
    run_eval(provider(doubling_model()), ten_row_dataset, "--run-dir", "c", "--num-examples", 4)
    assert "compared on 4 rows (6 more are not scored" in ovl("compare", "a", "c/ten").out
    other = write_doubling_dataset(tmp_path / "other.jsonl", 10, hint="none")
    run_eval(provider(doubling_model()), other, "--run-dir", "d")
    assert "the runs share no rows" in ovl("compare", "a", "d").err
    assert "nowhere is not a run" in ovl("compare", "a", "nowhere").err
    assert "name two runs" in ovl("compare", "a").err


def test_the_page_plots_each_score_where_it_belongs(ovl, two_runs):
    ovl("compare", *two_runs, "--html", "page.html")
    with chromium() as browser, offline_page(browser, Path("page.html").absolute()) as page:
        assert page.locator(".headline").inner_text() == "+50.0 points"
        track, dot = (page.locator(part).nth(1).bounding_box() for part in (".track", ".dot"))
        share = (dot["x"] + dot["width"] / 2 - track["x"]) / track["width"]
    assert share == pytest.approx(0.8, abs=0.005)


@pytest.mark.parametrize(("right", "rows"), [(0, 5), (3, 10), (66, 80), (7, 7)])
def test_statistics_agree_with_scipy(right, rows):
    test = stats.binomtest(right, rows)
    wilson = tuple(test.proportion_ci(method="wilson"))
    assert wilson_interval([1] * right + [0] * (rows - right)) == pytest.approx(wilson, abs=1e-6)
    assert sign_test(right, rows - right) == pytest.approx(test.pvalue)


def test_identical_runs_have_a_nonzero_interval():
    low, high = paired_difference_interval([0.0] * 20)
    assert -0.2 < low == -high < 0
