"""Runs that wait, stop, change or are damaged, as the web UI shows them in a real browser."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from openvlharness import evaluate
from openvlharness.cli import main
from tests.support.evaluations import (
    doubling_model,
    row_number_in,
    solver_flags,
    write_doubling_dataset,
)
from tests.support.http import Http
from tests.support.images import draw_red_blue_halves
from tests.support.ui import assert_accessible


@pytest.fixture
def run(provider, agent_for, tmp_path):
    """Evaluates a scripted model on six rows, as the run `name`."""

    def start(name, reply=None, data=None, **options):
        data = data or write_doubling_dataset(tmp_path / "sums.jsonl", 6)
        agent = agent_for(provider(reply or doubling_model()), entry={"retry": 0})
        return evaluate(data, agent, run_dir=tmp_path / "outputs" / name, num_proc=1, **options)

    return start


def tile(page, name):
    return page.locator(".stats > div", has=page.get_by_text(name, exact=True)).locator("strong")


def test_a_dataset_that_has_not_begun_is_waiting(provider, ui, visit, held_reply, tmp_path):
    files = [write_doubling_dataset(tmp_path / f"{name}.jsonl", 2) for name in ("first", "second")]
    flags = "--work-dir", tmp_path / "outputs", *solver_flags(provider(held_reply("2"))), "-q"
    page = visit(ui(), "/runs")
    with ThreadPoolExecutor() as pool:
        status = pool.submit(main.run, [*map(str, ("eval", "--data", *files, *flags))])
        try:
            expect(page.get_by_role("row", name="Waiting")).to_contain_text("0 of 2")
            expect(page.get_by_role("row", name="Running")).to_have_count(1)
        finally:
            held_reply.release()
        assert status.result() == 0
    expect(page.locator(".runs .badge")).to_have_count(0)
    expect(page.locator(".runs a")).to_have_text(["scripted · tools"] * 2)


def test_a_stopped_runs_figures_agree_with_its_rows_and_follow_a_resume(run, ui, visit, tmp_path):
    down = Http(503, {"error": {"message": "overloaded"}})
    run("whole")
    run("cut", lambda body: down if row_number_in(body) >= 3 else doubling_model({0})(body))
    page = visit(server := ui(), "/run?at=cut/sums")
    expect(page.locator("h1")).to_contain_text("Stopped")
    expect(page.get_by_text("To resume it")).to_contain_text(str(tmp_path / "outputs" / "cut"))
    expect(page.get_by_role("button", name="Failed 3")).to_be_visible()
    expect(tile(page, "Failed")).to_have_text("3")
    expect(tile(page, "Rows")).to_have_text("6")
    comparison = visit(server, "/compare?at=whole/sums&at=cut/sums")
    expect(comparison.locator(".comparison")).to_contain_text("cut is unfinished")

    run("cut")
    expect(tile(page, "Failed")).to_have_text("0")
    expect(page.locator(".stats strong").first).to_have_text("83.3")


def test_a_damaged_run_says_why_in_the_list_and_on_its_page(run, ui, visit, tmp_path):
    run("good")
    rows = run("bad").folder / "store" / "rows.jsonl"
    rows.write_bytes((whole := rows.read_bytes())[: len(whole) // 2])
    page = visit(ui(), "/runs", may_fail=True)
    expect(page.locator(".damaged")).to_contain_text("rows.jsonl has only")
    expect(page.locator(".runs tbody tr")).to_have_count(1)
    page.evaluate("location.hash = '#/run?at=bad/sums'")
    expect(page.locator(".empty")).to_contain_text("rows.jsonl has only")
    assert_accessible(page)
    rows.write_bytes(whole)
    page.reload()
    expect(page.get_by_role("button", name="Right 6")).to_be_visible()


@pytest.mark.parametrize(
    ("address", "cause", "link", "heading"),
    [
        ("/constructor", "There is no such page", "See all runs", "Runs"),
        ("/chat?id=gone", "no such chat", "Ask a new question", "Ask, and see the evidence"),
        ("/table?id=gone", "no such extraction", "See all tables", "Turn documents into a table"),
    ],
)
def test_a_page_that_is_gone_leads_back_to_its_section(ui, visit, address, cause, link, heading):
    page = visit(ui(), address, may_fail=True)
    expect(page.locator(".empty")).to_contain_text(cause)
    section = page.locator(".navbar [aria-current]").inner_text()
    page.get_by_role("link", name=link).click()
    expect(page.locator("h1")).to_have_text(heading)
    expect(page.locator(".navbar [aria-current]")).to_have_text(section)


def test_files_of_one_name_are_apart_and_a_deleted_run_loses_its_tick(run, ui, visit, tmp_path):
    for name in ("north", "south"):
        (tmp_path / name).mkdir()
        run(name, data=write_doubling_dataset(tmp_path / name / "shelf.jsonl", 2))
    page = visit(ui(), "/runs")
    headings = page.locator(".groups h2")
    expect(headings).to_have_count(2)
    assert {text.split("/")[-2] for text in headings.all_inner_texts()} == {"north", "south"}
    expect(score := page.locator("td.score strong").first).to_have_text("100.0")
    assert score.bounding_box()["height"] < 2 * 16  # one line
    for box in page.get_by_role("checkbox").all():
        box.check()
    expect(page.locator(".selection-bar")).to_contain_text("2 runs")
    shutil.rmtree(tmp_path / "outputs" / "north")
    expect(page.locator(".selection-bar")).to_contain_text("Tick one more")


def test_a_run_tells_of_its_repeats_and_that_it_kept_no_pictures(run, ui, visit, tmp_path):
    draw_red_blue_halves().save(tmp_path / "a.png")
    data = write_doubling_dataset(tmp_path / "sums.jsonl", 2, image="a.png")
    run("twice", data=data, repeats=2, save_images="none")
    page = visit(ui(), "/run?at=twice/sums", may_fail=True)
    expect(page.locator(".stats")).to_contain_text("2 rows × 2 repeats")
    expect(page.locator(".stats")).to_contain_text("by repeat: 100.0, 100.0")
    page.locator(".item").first.click()
    expect(page.get_by_text("This run kept no pictures.")).to_be_visible()


def test_a_killed_runs_figures_are_those_of_its_rows(run, ui, visit, tmp_path):
    summary, at_kill = tmp_path / "outputs" / "killed" / "sums" / "summary.json", []

    def reply(body):
        at_kill.append(summary.read_bytes())
        return doubling_model({0})(body)

    run("killed", reply)
    summary.write_bytes(at_kill[0])  # a kill leaves the summary as it was last written
    page = visit(ui(), "/run?at=killed/sums")
    expect(page.locator("h1")).to_contain_text("Stopped")
    expect(page.get_by_role("button", name="Right 5")).to_be_visible()
    expect(tile(page, "Rows")).to_have_text("6")
    expect(page.locator(".stats strong").first).to_have_text("83.3")


def test_going_back_from_a_comparison_keeps_the_ticks_and_the_scroll_position(run, ui, visit):
    for number in range(6):
        run(f"run{number}")
    page = visit(ui(), "/runs")
    page.set_viewport_size({"width": 1000, "height": 400})
    expect(boxes := page.get_by_role("checkbox")).to_have_count(6)
    for box in boxes.all()[-2:]:
        box.check()
    # A scroll event is sent with the next frame.
    position = page.evaluate("new Promise(done => requestAnimationFrame(() => done(scrollY)))")
    assert position > 0
    page.locator(".selection-bar").get_by_text("Compare", exact=True).click()
    expect(page.locator(".comparison")).to_be_visible()
    page.go_back()
    expect(page.get_by_role("checkbox", checked=True)).to_have_count(2)
    page.wait_for_function("position => scrollY === position", arg=position)


def test_a_job_that_ran_one_phase_says_how_to_run_the_rest(provider, ui, visit, tmp_path):
    data = str(write_doubling_dataset(tmp_path / "d.jsonl", 12))
    job = "optimize", "run", "--method", "gepa", "--dataset", data, "--budget", "8", "-q"
    flags = "--out", str(tmp_path / "outputs" / "job"), *solver_flags(provider(doubling_model()))
    assert main.run([*job, *flags, "--phase", "optimize"]) == 0
    page = visit(ui(), "/runs")
    page.locator(".jobs a").click()
    expect(page.locator("main")).to_contain_text("without --phase")
