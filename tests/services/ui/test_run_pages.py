"""Exploring runs in the web UI, in a real browser."""

import re
import shlex
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from playwright.sync_api import expect

from openvlharness import build_agent, evaluate
from openvlharness.cli import main
from openvlharness.config.load import load_config
from openvlharness.optimizers.job import run_job
from openvlharness.optimizers.spec import JobSpec, ReflectionModelOptions
from openvlharness.services.ui import run_routes
from tests.support import optimizer_models
from tests.support.browser import assert_first_box_outlines
from tests.support.evaluations import (
    doubling_model,
    solver_flags,
    write_doubling_dataset,
    write_rows,
)
from tests.support.http import Http, serve_http
from tests.support.images import RED, SquareFinder, draw_squares
from tests.support.providers import Provider, call_reply, text_of, zoom_reply
from tests.support.ui import MARKUP, assert_accessible


def number_of(body):
    return int(re.search(r"Row (\d+)", text_of(body))[1])


def reply_with_tools(body):
    """A scripted model that zooms on row 0, gets 1 and 3 wrong, and fails on 5."""
    number, results = number_of(body), sum(m["role"] == "tool" for m in body["messages"])
    find = call_reply(
        "Visual_Grounding_Tool", query="red square", image_id="tool_generated_image_1"
    )
    if number == 0 and results < 2:
        return [zoom_reply(400, 200, 900, 900), find][results]
    if number == 5:
        return Http(400, {"error": {"message": "this request is refused"}})
    return f"<answer>{MARKUP if number in (1, 3) else number}</answer>"


def reply_without_tools(body):
    return f"<answer>{number_of(body) if number_of(body) in (1, 2, 4, 6) else 99}</answer>"


def write_run(reply, folder, runtime, **options):
    draw_squares((400, 300), red=[(220, 120, 300, 200)]).save(folder / "scene.png")
    rows = [
        {"id": f"r{n}", "question": f"Row {n}: which?", "answer": n, "image": "scene.png"}
        | {"kind": "odd" if n % 2 else "even"}
        for n in range(8)
    ]
    data = write_rows(folder / "numbers.jsonl", rows)
    with serve_http(Provider([reply])) as url:
        agent = build_agent(model="scripted", base_url=url, runtime=runtime, **options)
        return evaluate(data, agent, work_dir=folder / "outputs", num_proc=1)


@pytest.fixture(scope="module")
def work_dir(runtime, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    finder = {"grounding": SquareFinder()}
    write_run(reply_with_tools, folder, runtime, tools="grounding,zoom", backends=finder)
    write_run(reply_without_tools, folder, runtime, strategy="direct")
    return folder / "outputs"


def expect_rows(page, *numbers):
    expect(page.locator(".item-title")).to_have_text(
        [f"Row {number}: which?" for number in numbers]
    )


def test_a_run_is_filtered_and_its_rows_are_stepped_through(ui, visit, work_dir):
    page = visit(ui(work_dir=work_dir), "/runs")
    row = page.get_by_role("row", name="scripted · tools")
    expect(row.locator("td:not(.checkbox-cell)").first).to_have_text("62.530.6 to 86.3")
    expect(row.locator(".has-failures")).to_have_text("1")
    assert_accessible(page)
    row.get_by_role("link").click()

    expect_rows(page, *range(8))
    assert page.locator(".item img").first.evaluate(
        "img => img.decode().then(() => img.naturalWidth)"
    )
    assert_accessible(page)
    page.get_by_role("button", name="Failed 1").click()
    expect_rows(page, 5)
    expect(page.locator(".answers")).to_contain_text("this request is refused")
    page.get_by_role("button", name="Right 5").click()
    page.get_by_label("Category").select_option("kind=odd")
    expect_rows(page, 7)
    page.get_by_label("Tool").select_option(label="Zoom in")
    page.get_by_role("button", name="Show all rows").click()
    page.keyboard.press("/")
    page.keyboard.type("ROW 6")
    expect_rows(page, 6)
    page.get_by_role("searchbox").clear()
    page.get_by_role("button", name="Wrong 2").click()
    page.reload()
    expect_rows(page, 1, 3)
    expect(page.locator(".answers bdi").first).to_have_text(MARKUP)

    page.keyboard.press("j")
    page.keyboard.press("Enter")
    expect(page.locator(".status")).to_have_text("Wrong")
    expect(page.locator(".grade dd").first).to_have_text("1")
    expect(page.locator(".grade")).to_contain_text("expected")
    page.keyboard.press("j")
    expect(page.locator("h1")).to_have_text("Row 3: which?")
    expect(page.get_by_role("button", name="Next row")).to_be_disabled()
    page.keyboard.press("Escape")
    expect(page.locator(".item:focus .item-title")).to_have_text("Row 3: which?")

    page.get_by_role("button", name="All 8").click()
    page.get_by_label("Tool").select_option(label="Find objects")
    expect_rows(page, 0)
    page.locator(".item").click()
    expect(page.locator(".status")).to_have_text("Right")
    page.mouse.move(0, 0)
    assert_first_box_outlines(RED, page)
    assert_first_box_outlines(RED, page, ".step:nth-child(4) .annotated-image")
    assert_accessible(page)


def test_two_runs_are_compared_down_to_a_row(ui, visit, work_dir):
    page = visit(ui(work_dir=work_dir), "/runs")
    page.get_by_role("row", name="scripted · tools").get_by_role("link").click()
    page.get_by_role("link", name="Row 1").click()
    expect(page.locator(".status")).to_have_text("Wrong")
    page.get_by_role("link", name="Runs").first.click()
    for name in ("tools", "direct"):
        page.get_by_role("checkbox", name=name).first.check()
    page.get_by_role("button", name="Compare").click()

    expect(page.locator(".headline")).to_have_text("+12.5 points")
    expect(page.get_by_role("heading", name="by tools")).to_have_text(
        ["Won by tools: 2 rows", "Lost by tools: 1 row"]
    )
    expect_rows(page, 0, 7, 1)
    assert page.evaluate("scrollY") == 0  # and not at the row that was open before
    assert_accessible(page)
    page.get_by_role("link", name="Row 7").click()
    expect(page.locator(".side .headline")).to_have_text(["99", "7"])
    page.keyboard.press("j")
    expect(page.locator(".side .status")).to_have_text(["Right", "Wrong"])
    page.keyboard.press("Escape")
    page.get_by_role("link", name="Swap").click()
    expect(page.locator(".headline")).to_have_text("−12.5 points")


def test_a_live_run_updates_and_is_paginated(ui, visit, runtime, tmp_path, monkeypatch):
    monkeypatch.setattr(run_routes, "PAGE_SIZE", 5)
    monkeypatch.setattr(run_routes, "PREVIEW_ROWS", 2)
    gate = threading.Event()

    def slow(body):
        return (number_of(body) < 3 or gate.wait(60)) and reply_without_tools(body)

    page = visit(ui(), "/runs")
    expect(page.get_by_text("No runs here yet")).to_be_visible()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(write_run, slow, tmp_path, runtime, strategy="direct")
        try:
            page.get_by_role("row", name="Running").get_by_role("link").click()
            expect_rows(page, 0, 1, 2)
        finally:
            gate.set()
        assert running.result().state == "finished"
    expect(page.locator(".stats dd").first).to_have_text("50.095% interval 21.5 to 78.5")
    expect(page.locator("h1")).to_have_text("numbers")
    page.get_by_role("button", name="Next page").click()
    expect_rows(page, 5, 6, 7)
    expect(page.locator(".pagination")).to_have_text("6 to 8 of 8")


def test_an_optimizer_job_shows_its_curve_and_its_prompts(provider, ui, visit, runtime, tmp_path):
    config = load_config(
        optimizer_models.solver_config(
            "single", provider(optimizer_models.ScriptedModels().over_http).url
        )
    )
    rows, out = optimizer_models.write_rows(tmp_path / "items.jsonl"), tmp_path / "outputs" / "job"
    run_job(
        JobSpec(
            method="gepa",
            dataset=rows,
            out=out,
            config=config,
            budget=40,
            reflection=ReflectionModelOptions(optimizer_models.REFLECTION_MODEL),
        ),
        runtime,
    )
    server = ui()
    page = visit(server, "/runs")
    page.get_by_role("link", name="gepa on items").click()

    expect(page.locator(".prompt ins").first).to_contain_text(optimizer_models.WINNING_INSTRUCTION)
    expect(page.locator(".curve circle").first).to_be_visible()
    assert_accessible(page)
    with page.expect_download() as download:
        page.get_by_role("link", name="Save prompts").click()
    assert download.value.path().read_bytes() == (out / "prompts.yaml").read_bytes()
    (out / "prompts.yaml").unlink()
    (out / "prompts.yaml").symlink_to(rows)
    assert server.call("/api/job/prompts?at=job")[0] == 404


def test_a_row_that_failed_to_load_opens_whatever_its_id(provider, agent_for, ui, visit, tmp_path):
    row = {"id": f"a/b&c=+%2F #{MARKUP}", "question": "Which?", "answer": 1, "image": "gone.png"}
    data = write_rows(tmp_path / "q.jsonl", [row, {"id": "b", "question": "Two?", "answer": 2}])
    evaluate(data, agent_for(provider("<answer>2</answer>")), work_dir=tmp_path / "outputs")
    page = visit(ui(), "/runs")
    page.locator(".run-name a").click()
    page.get_by_role("link", name="Which?").click()

    expect(page.locator(".breadcrumbs bdi")).to_have_text(row["id"])
    expect(page.locator("h1")).to_have_text("Which?")
    expect(page.locator(".error-message")).to_contain_text("gone.png: no such file")


def cut_in_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *((name, cut_in_half) for name in ("../run_manifest.json", "summary.json")),
        *((name, Path.unlink) for name in ("../run_manifest.json", "summary.json")),
        *(
            (f"store/{name}", damage)
            for name in ("about.json", "ids.json", "rows.jsonl", "grades.jsonl", "events.jsonl")
            for damage in (cut_in_half, Path.unlink)
        ),
    ],
)
def test_a_damaged_run_is_listed_with_its_cause_until_it_is_mended(
    ui, work_dir, tmp_path, name, damage
):
    copy = shutil.copytree(work_dir, tmp_path / "copy")
    server = ui(work_dir=copy)
    names = [run["at"] for run in server.call("/api/runs")[1]["runs"]]
    assert server.call(f"/api/run?at={names[0]}")[0] == 200
    whole = (path := copy / names[0] / name).read_bytes()
    damage(path)
    good, bad = sorted(server.call("/api/runs")[1]["runs"], key=lambda run: "damage" in run)
    assert (good["at"], good["done"], bad["at"]) == (names[1], 8, names[0])
    assert path.name in bad["damage"]
    assert path.name in server.call(f"/api/run?at={names[0]}")[1]["detail"]
    path.write_bytes(whole)
    assert len(server.call(f"/api/run?at={names[0]}")[1]["rows"]) == 8


def test_damage_hides_no_other_run_and_a_nearby_job_gives_its_command(
    provider, ui, visit, work_dir, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(work_dir, "outputs")
    flags = solver_flags(provider(doubling_model()))
    data = str(write_doubling_dataset(tmp_path / "d.jsonl", 12))
    job = "optimize", "run", "--method", "gepa", "--dataset", data, "--budget", "8", "-q"
    assert main.run([*job, "--out", "jobs/first", *flags]) == 0
    (Path(shutil.copytree("jobs/first", "outputs/copy")) / "selection.json").unlink()

    page = visit(ui(work_dir=tmp_path / "outputs"), "/runs")
    expect(page.locator(".damaged")).to_contain_text("selection is missing")
    expect(page.locator(".runs tbody tr")).to_have_count(2)
    assert_accessible(page)
    page.locator(".jobs a").click()
    words = shlex.split(page.locator(".command pre").inner_text())
    assert words[4:6] == ["--prompts", str(tmp_path / "jobs" / "first" / "prompts.yaml")]
    assert set(flags) <= set(words)


def test_runs_are_named_by_what_differs_and_repeats_show_the_flip(
    provider, ui, visit, runtime, tmp_path
):
    data = write_rows(
        tmp_path / "q.jsonl", [{"id": n, "question": f"Row {n}?", "answer": 1} for n in range(60)]
    )
    asked = Counter()

    def reply(body):
        asked[text_of(body)] += 1
        return f"<answer>{1 if 'Be wise' in text_of(body) else asked[text_of(body)]}</answer>"

    url = provider(reply).url
    for prompts in (None, {"solver": "Be wise."}):
        agent = build_agent(
            model="m", base_url=url, strategy="direct", prompts=prompts, runtime=runtime
        )
        evaluate(data, agent, work_dir=tmp_path / "outputs", repeats=3, num_proc=1)
    page = visit(ui(), "/runs")
    expect(page.locator(".runs a").last).to_have_text("m · direct · default prompts")
    for box in page.get_by_role("checkbox").all():
        box.check()
    page.get_by_role("button", name="Compare").click()
    page.get_by_text("Won by prompts").click()
    expect(page.locator(".answers").first).to_contain_text("2 (right in 1 of 3)")
    for _ in range(2):
        page.get_by_role("button", name="Next page").click()
        page.wait_for_load_state("networkidle")
    expect(page.locator(".pagination")).to_contain_text("51 to 60 of 60")
    page.locator(".changed-rows a").first.click()
    expect(page.locator(".side .status")).to_have_text(["Wrong", "Right"])
    page.evaluate("location.hash = '#/runs'")
    expect(page.locator(".selection-bar")).to_contain_text("2 runs")
