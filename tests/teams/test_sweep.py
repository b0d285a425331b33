import base64
import csv
import json
from pathlib import Path

import pytest
from PIL import Image

from openvlharness.cli.main import run
from tests.support import text_tasks
from tests.support.http import Http
from tests.support.images import draw_red_blue_halves
from tests.support.providers import request_images, text_of

TOPOLOGIES = ["single", "independent", "sequential", "centralized", "decentralized"]


@pytest.fixture
def run_sweep(ovl, tiny_datasets):
    def command(server, task, *words):
        settings = [
            f"--set={k}={v}" for k, v in text_tasks.offline_settings(task, tiny_datasets).items()
        ]
        model = "--model", "m", "--base-url", server.url
        return ovl("sweep", *model, *settings, "--data", task, *words)

    return command


@pytest.fixture
def no_plot(monkeypatch):
    monkeypatch.setattr("openvlharness.evaluation.sweep.write_plot", lambda *_: None)


def parse_cells(out):
    return json.loads(out)["cells"]


@pytest.mark.usefixtures("no_plot")
@pytest.mark.parametrize("task", text_tasks.TASKS)
def test_every_task_runs_under_every_topology(provider, run_sweep, task):
    server = provider(text_tasks.solving_model(task))
    status, out, err = run_sweep(
        server, task, "--ids", text_tasks.IDS[task], "--allow-code", "--json"
    )
    assert status == 0, err
    assert [(cell["topology"], cell["failed"], cell["score"]) for cell in parse_cells(out)] == [
        (topology, 0, None if task == "swe" else 100) for topology in TOPOLOGIES
    ]
    results = [m["content"] for b in server.requests for m in b["messages"] if m["role"] == "tool"]
    assert bool(results) == (task in text_tasks.CALLS and task != "bfcl")
    for cell in parse_cells(out) if task == "swe" else ():
        prediction = json.loads(Path(cell["folder"], "predictions.jsonl").read_text())
        assert "+    return n * 2" in prediction["model_patch"]
        assert prediction["model_name_or_path"] == "m"


@pytest.mark.usefixtures("no_plot")
def test_a_visual_benchmark_runs_under_every_topology(provider, ovl, tmp_path, monkeypatch):
    draw_red_blue_halves().save(picture := tmp_path / "halves.png")
    encoded = base64.b64encode(picture.read_bytes()).decode()
    (tmp_path / "RealWorldQA.tsv").write_text(
        f"index\timage\tquestion\tA\tB\tanswer\n1\t{encoded}\tWhich is right?\tred\tblue\tB\n"
    )
    monkeypatch.setenv("LMUData", str(tmp_path))
    server = provider("<answer>B</answer>\nTERMINATE")
    model = "--model", "m", "--base-url", server.url, "--tools", "zoom"
    status, out, err = ovl("sweep", *model, "--data", "RealWorldQA", "--json")
    assert status == 0, err
    assert [(cell["topology"], cell["score"]) for cell in parse_cells(out)] == [
        (topology, 100) for topology in TOPOLOGIES
    ]
    assert {len(request_images(body)) for body in server.requests} == {1}


def test_a_sweep_writes_a_table_and_plot_and_reuses_finished_runs(provider, run_sweep):
    server = provider(lambda body: "Answer: A" if "flux" in text_of(body) else "\\boxed{0}")
    grid = "--topology", "single", "sequential", "--communication", "freeform", "structured_soft"
    assert run_sweep(server, "gpqa", *grid, "--split", "all")[0] == 0
    assert len(server.requests) == 1 + 2 * 4

    more = "--team-size", "4", "2", "--data", "math", "--baseline", "--set=shuffle_seed=0"
    status, out, _ = run_sweep(server, "gpqa", *grid, "--split", "all", *more)
    assert (status, len(server.requests)) == (0, 2 * (1 + 1 + 2 * (2 + 4)))
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert lines[:3] == [
        "TASK TOPOLOGY SIZE FORMAT SCORE 95% TOKENS/ROW CALLS/ROW PARSED FAILED",
        "gpqa direct 1 - 100.0 21 to 100 110 1.0 - 0 of 1",
        "gpqa single 1 - 100.0 21 to 100 110 1.0 - 0 of 1",
    ]
    assert lines[-1] == "math sequential 4 structured_soft 0.0 0 to 79 440 4.0 0% 0 of 1"
    folder = Path("outputs/sweep_default")
    rows = list(csv.DictReader((folder / "sweep.csv").read_text().splitlines()))
    assert [float(row["tokens"]) for row in rows] == [110, 110, 220, 440, 220, 440] * 2
    with Image.open(folder / "sweep.png") as plot:
        assert (0xE6, 0x9F, 0x00) in {rgb for _, rgb in plot.convert("RGB").getcolors(1 << 20)}
    assert run(["compare", f"{folder}/gpqa/single", f"{folder}/gpqa/sequential-2-freeform"]) == 0


@pytest.mark.usefixtures("no_plot")
def test_a_stopped_sweep_shows_partial_results_and_resumes(provider, run_sweep):
    server = provider("Answer: A", Http(401, {}), "Answer: A")
    grid = "--topology", "single", "sequential", "--split", "all", "--json"
    status, out, err = run_sweep(server, "gpqa", *grid)
    assert (status, len(parse_cells(out))) == (1, 1)
    assert "stopped at gpqa, sequential-4-freeform (2 of 2)" in err
    status, out, _ = run_sweep(server, "gpqa", *grid)
    assert (status, [cell["calls"] for cell in parse_cells(out)], len(server.requests)) == (
        0,
        [1, 4],
        6,
    )


@pytest.mark.parametrize(
    ("words", "why"),
    [
        (["--data", "lcb"], "--allow-code"),
        (["--set", "shufle_seed=1"], "did you mean 'shuffle_seed'"),
        (["--prompts", "solver.txt"], "gpqa, centralized-4-freeform: none of the prompts"),
        (["--mode", "infer"], "leave out --mode"),
    ],
)
def test_an_invalid_sweep_fails_before_any_run(provider, run_sweep, words, why):
    Path("solver.txt").write_text("Solve it.")
    status, _, err = run_sweep(server := provider(""), "gpqa", "--split", "all", *words)
    assert (status, why in err, server.requests) == (2, True, []), err


@pytest.mark.usefixtures("no_plot")
def test_a_custom_dataset_is_swept_if_it_has_answers(provider, ovl):
    model = "--model", "m", "--base-url", provider("<answer>2</answer>").url, "--tools", "none"
    words = "sweep", *model, "--data", "mine.csv", "--topology", "none", "independent", "--json"
    Path("mine.csv").write_text("question\nOne and one?\n")
    status, _, err = ovl(*words)
    assert (status, "no answers to score against" in err) == (2, True)
    Path("mine.csv").write_text("question,answer\nOne and one?,2\n")
    assert [(cell["size"], cell["score"]) for cell in parse_cells(ovl(*words)[1])] == [
        (1, 100),
        (4, 100),
    ]


def test_a_copy_without_the_evaluation_ids_says_so(provider, run_sweep):
    status, _, err = run_sweep(provider(""), "math")
    assert (status, "no row of the split test here; try --split all" in err) == (2, True)


def test_a_cell_without_any_answer_says_so(provider, run_sweep):
    server = provider("Answer: A", Http(400, {"error": {"message": "bad request"}}))
    grid = "--topology", "single", "sequential", "--split", "all"
    status, out, err = run_sweep(server, "gpqa", *grid)
    assert (status, "no score for 1 of 2 cells" in err) == (1, True)
    assert ["no answer" in line for line in out.splitlines()] == [False, False, True]
    rows = csv.DictReader(Path("outputs/sweep_default/sweep.csv").read_text().splitlines())
    assert ["bad request" in row["error"] for row in rows] == [False, True]
