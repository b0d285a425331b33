"""What each release stored opens whole in this one."""

import json
import shutil
from pathlib import Path

import pytest

from openvlharness import Trajectory, __version__, build_agent
from openvlharness.optimizers.report import job_report
from openvlharness.teams.record import team_record
from openvlharness.trajectory.events import ToolCalled, events_of_type
from tests.support import optimizer_models
from tests.support.evaluations import read_stored_results, run_command
from tests.support.providers import text_of
from tests.support.ui import Ui

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/trajectory.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name, autouse=True)
def _in_a_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))


def test_this_release_is_among_them():
    assert __version__ in [folder.name for folder in RELEASES]


def test_a_run_is_read_scored_again_and_compared(capsys):
    predictions = {id: row.prediction for id, row in read_stored_results(Path()).items()}
    assert predictions == {"r0": "0", "r1": "2", "r2": "5", "r3": "6"}
    shutil.copytree("run", "again")
    rescore = "--mode eval --run-dir again --data doubles.jsonl --json"
    ran = run_command(capsys, "eval", *rescore.split())
    assert (ran.status, ran.summary["score"], ran.summary["done"]) == (0, 75, 4), ran.err
    ran = run_command(capsys, "compare", "run", "again")
    assert (ran.status, ran.out.count("75.0") >= 2) == (0, True), ran.err


def test_a_runs_rows_open_on_the_page_with_their_evidence(runtime, provider):
    server = Ui(runtime, provider().url, Path.cwd()).start()
    try:
        status, row = server.call("/api/row?at=run/doubles&id=r2")
        report = server.call("/api/row/report?at=run/doubles&id=r2")[1].decode()
    finally:
        server.stop()
    assert status == 200, row
    assert all(word in json.dumps(row) for word in ("red square", "Zoom_In_Tool"))
    assert report.count("data:image/") >= 2  # the picture and its crop


def test_a_trajectory_keeps_every_event():
    written = json.loads(Path("trajectory.json").read_bytes())
    events = list(Trajectory.from_json(Path("trajectory.json").read_bytes()))
    assert len(events) == len(written["events"])
    assert len(events_of_type(events, ToolCalled)) == 8
    assert [ballot["answer"] for ballot in team_record(events)["per_agent"]] == ["6"] * 4


def test_a_job_is_shown_summed_up_and_not_paid_for_again(capsys, provider):
    assert job_report(Path("job"))["test"]["delta_pp"] == 75
    assert (
        "gepa" in run_command(capsys, "optimize", "aggregate", "job", "--include-nonconformant").out
    )
    server = provider(optimizer_models.ScriptedModels().over_http)
    job = "--method gepa --dataset items.jsonl --budget 16 --config solver.yaml --out job"
    models = "--reflection-model", optimizer_models.REFLECTION_MODEL, "--base-url", server.url
    ran = run_command(capsys, "optimize", "run", *job.split(), *models)
    assert (ran.status, server.requests) == (0, []), ran.err
    assert json.loads(ran.out)["delta_pp"] == 75
    assert Path("job/report.html").is_file()


def test_its_configuration_and_prompts_answer(provider, runtime):
    server = provider(optimizer_models.ScriptedModels().over_http)
    settings = {"base_url": server.url, "prompts": "job/prompts.yaml", "runtime": runtime}
    assert build_agent("solver.yaml", **settings).ask("Name item 1.").text == "word1x"
    assert optimizer_models.WINNING_INSTRUCTION in text_of(server.requests[0])
