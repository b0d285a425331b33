import base64
import csv
import io
import json
import random
import sys
from pathlib import Path

import openpyxl
import pytest
from PIL import Image

from openvlharness import Capability, Evidence, Grade, InputError, Scorer, evaluate
from openvlharness.benchmarks.tables import read_table
from openvlharness.cli import main
from openvlharness.evaluation.run_folder import find_runs
from openvlharness.evaluation.store import ResultStore
from openvlharness.trajectory.report import restore_images
from tests.support.evaluations import (
    PICTURE,
    doubling_model,
    read_stored_results,
    requested_row_numbers,
    row_number_in,
    solver_flags,
    write_doubling_dataset,
    write_rows,
)
from tests.support.http import Http, serve_http
from tests.support.images import file_bytes, is_near_colour
from tests.support.providers import call_reply, request_images, text_of, zoom_reply


def test_a_run_is_scored_and_broken_down(provider, run_eval, ten_row_dataset):
    ran = run_eval(provider(doubling_model(wrong={1, 3})), ten_row_dataset)
    assert ran.status == 0
    assert "ten (scripted, tools): accuracy 80.00 (95%: 49.0 to 94.3) on 10 rows" in ran.out
    assert "odd    60.00  (5 rows)" in ran.out
    assert "Scorers chosen from the answers: count for 10 rows" in ran.err


def test_the_published_files_are_written_and_hold_no_key(provider, run_eval, tmp_path, monkeypatch):
    data = write_doubling_dataset(tmp_path / "pictured.jsonl", 3, image=PICTURE)
    (config := tmp_path / "c.yaml").write_text("services: {models: {m: {key: sk-very-secret}}}")
    monkeypatch.setenv("FULL_TRAJECTORIES_LIMIT", "2")
    server = provider(doubling_model(wrong={1}), key="sk-very-secret")
    flags = "--save-html", 1, "--incremental-json", "--keep-file-db", "--run-tag", "my tag"
    folder = run_eval(server, data, "--config", config, "--json", *flags).folder

    run = folder.parent
    assert run.parts[:3] == ("outputs", "scripted", "mainagent")
    assert run.name.endswith("_my_tag")
    assert {path.name for path in run.glob("*.*")} - {".lock"} == {
        "run_manifest.json",
        "agent_config.redacted.yaml",
        "judge_config.redacted.yaml",
        "tool_env_snapshot.json",
    }
    assert json.loads((run / "run_manifest.json").read_text())["judge_model_name"] == "no_judge"
    assert not [p for p in run.rglob("*") if p.is_file() and b"very-secret" in p.read_bytes()]
    assert [path.name for path in folder.glob("htmls/*")] == ["r0.html"]
    assert sorted(path.stem for path in folder.glob("full_trajectories/*.json")) == ["r0", "r1"]
    wrong = json.loads((folder / "full_trajectories/r1.json").read_text())
    assert (wrong["prediction"], wrong["ground_truth"]) == ("3", "2")
    assert wrong["eval"]["correct"] is False
    assert "images/r1_0.png" in json.dumps(wrong["messages"])
    assert Image.open(folder / "full_trajectories/images/r1_0.png").size == (48, 36)
    assert len((folder / "scripted_incremental.jsonl").read_text().splitlines()) == 3
    assert json.loads((folder / "input_snapshot.json").read_text())["index"] == "r0"
    per_row = list(csv.DictReader((folder / "scripted_per_row.csv").open()))
    assert [(row["pred"], float(row["score"])) for row in per_row] == [("0", 1), ("3", 0), ("4", 1)]


@pytest.mark.parametrize("kind", ["xlsx", "tsv", "json", "jsonl"])
def test_each_export_scores_again_to_the_same_number(
    provider, run_eval, ovl, ten_row_dataset, kind, monkeypatch
):
    monkeypatch.setenv("PRED_FORMAT", kind.removesuffix("l"))
    folder = run_eval(provider(doubling_model(wrong={1, 3, 4})), ten_row_dataset, "--json").folder
    assert (
        json.loads(ovl("score", "auto", folder / f"scripted.{kind}", "--json").out)["score"] == 70
    )


def test_an_odd_pixel_format_arrives_and_a_damaged_row_stays_in_the_count(
    provider, run_eval, tmp_path
):
    red = file_bytes(Image.new("CMYK", (64, 64), (0, 255, 255, 0)), "JPEG")
    cells = PICTURE, base64.b64encode(red).decode(), PICTURE[:90]
    rows = [
        {"question": f"What is twice {n}?", "answer": 2 * n, "image": cell}
        for n, cell in enumerate(cells)
    ]
    server = provider(doubling_model())
    ran = run_eval(server, write_rows(tmp_path / "three.jsonl", rows), "--json")
    assert ran.summary["score"] == pytest.approx(200 / 3)
    assert ran.summary["failures"]["bad_row"]["rows"] == 1
    (second,) = (request_images(body)[0] for body in server.requests if row_number_in(body) == 1)
    assert is_near_colour(second.convert("RGB").getpixel((5, 5)), (255, 0, 0))


def test_words_that_look_like_missing_values_are_kept(provider, run_eval, tmp_path):
    data = tmp_path / "words.tsv"
    data.write_text(
        "index\tquestion\tA\tB\tC\tD\tE\tanswer\n007\tWhich?\tNone\tNA\tN/A\tnull\t\tA\n"
    )
    server = provider("<answer>A</answer>")
    assert run_eval(server, data, "--json").summary["score"] == 100
    shown = text_of(server.requests[0])
    assert "A. None\nB. NA\nC. N/A\nD. null" in shown
    assert "E." not in shown
    assert list(read_stored_results(Path("outputs"))) == ["007"]


def test_xlsx_limits_do_not_affect_the_jsonl_export(provider, run_eval, ovl, tmp_path):
    replies = "=1+1", "a\x1bb", "x" * 40_000 + " Answer: B", "https://example.org/" + "y" * 2500
    rows = [{"question": f"twice {n}", "A": "up", "B": "down", "answer": "B"} for n in range(4)]
    server, data = provider(lambda body: replies[row_number_in(body)]), tmp_path / "odd.jsonl"
    ran = run_eval(server, write_rows(data, rows), "--json")
    assert ran.summary["score"] == 25
    assert (
        tuple(result.prediction for result in read_stored_results(Path("outputs")).values())
        == replies
    )

    header, *lines = openpyxl.load_workbook(ran.folder / "scripted.xlsx").active.iter_rows()
    column = [cell.value for cell in header].index("prediction")
    formula, _, long, link = cells = [line[column] for line in lines]
    assert {cell.data_type for cell in cells} == {"s"}
    assert (formula.value, link.value) == (replies[0], replies[3])
    assert "[cut: 40,010 characters" in long.value
    assert "'=1+1" in (ran.folder / "scripted_per_row.csv").read_text()
    assert ovl("eval", "--mode", "eval", "--data", data, "--json").summary["score"] == 25
    assert "score scripted.jsonl" in ovl("score", "auto", ran.folder / "scripted.xlsx").err


@pytest.mark.parametrize(
    ("flags", "rows"),
    [
        ("--num-examples 3", [0, 1, 2]),
        ("--num-examples 3 --shuffle --seed 7", sorted(random.Random(7).sample(range(10), 3))),
        ("--ids r7,r2 r4", [2, 4, 7]),
        ("--category odd --offset 3", [7, 9]),
    ],
)
def test_choosing_rows(provider, run_eval, ten_row_dataset, flags, rows):
    run_eval(server := provider(doubling_model()), ten_row_dataset, *flags.split())
    assert requested_row_numbers(server) == rows


def test_repeats_give_a_mean_and_a_spread(provider, run_eval, ten_row_dataset):
    server = provider(*[doubling_model()] * 10, doubling_model(wrong=range(4)))
    summary = run_eval(server, ten_row_dataset, "--repeats", 2, "--num-proc", 1, "--json").summary
    assert (summary["repeats"], summary["score"]) == ([100, 60], 80)
    assert summary["spread"] == pytest.approx(28.284, abs=0.001)


def test_a_folder_is_a_batch_job_with_typed_answers(provider, run_eval, tmp_path):
    (scans := tmp_path / "scans").mkdir()
    for name in "ab":
        Image.new("RGB", (40, 30), "white").save(scans / f"{name}.png")
    schema = {"type": "object", "properties": {"total": {"type": "number"}}, "required": ["total"]}
    Path("total.json").write_text(json.dumps(schema))
    flags = "--question", "What is the total?", "--schema", "total.json", "--baseline"
    ran = run_eval(server := provider('{"total": 4.5}'), scans, *flags)
    assert (ran.status, len(server.requests)) == (0, 2)
    assert "predicted 2 rows" in ran.out
    assert [result.value for result in read_stored_results(Path("outputs")).values()] == [
        {"total": 4.5}
    ] * 2
    [sheet] = Path("outputs").rglob("*.xlsx")
    assert [row.text("prediction.total") for row in read_table(sheet)] == ["4.5"] * 2


def test_a_batch_job_keeps_a_long_integer_exact(provider, run_eval, tmp_path):
    (scans := tmp_path / "scans").mkdir()
    Image.new("RGB", (40, 30), "white").save(scans / "a.png")
    Path("sim.json").write_text(json.dumps({"properties": {"sim": {"type": "integer"}}}))
    sim, flags = 10**22 + 1, ("--question", "Which?", "--schema", "sim.json", "--baseline")
    run_eval(provider(json.dumps({"sim": sim})), scans, *flags)
    assert [result.value for result in read_stored_results(Path("outputs")).values()] == [
        {"sim": sim}
    ]
    [sheet] = Path("outputs").rglob("*.xlsx")
    assert [row.text("prediction.sim") for row in read_table(sheet)] == [str(sim)]


def test_a_cap_stops_the_run_and_a_higher_one_lets_it_finish(provider, run_eval, ten_row_dataset):
    server, flags = provider(doubling_model()), ("--num-proc", 1, "--prices", "1000,2000", "--json")
    first = run_eval(server, ten_row_dataset, *flags, "--max-total-tokens", 1)
    assert (first.status, len(server.requests)) == (1, 1)
    assert "stopped after 1 of 10 rows" in first.err
    assert "with --resume" in first.err
    usage = first.summary["usage"]["scripted"]["solver"]
    each = usage["input_tokens"] / 1000 + usage["output_tokens"] / 500
    assert first.summary["cost"] == pytest.approx(each)
    assert (
        "--max-cost"
        in run_eval(server, ten_row_dataset, *flags, "--resume", "--max-cost", 3.5 * each).err
    )
    assert len(server.requests) == 4
    assert run_eval(server, ten_row_dataset, *flags, "--resume").summary["score"] == 100
    assert requested_row_numbers(server) == list(range(10))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data CountQ", "did you mean CountQA"),
        ("--data MMSearch", "MMSearch needs a judge"),
        ("--data lcb", "--allow-code"),
        ("--data ten.jsonl", "two datasets are called ten"),
        ("--max-cost 1", "needs the model's prices"),
        ("--ids r77", "no row with the id r77"),
        ("--set tolerence=1", "did you mean 'tolerance'"),
        ("--ignore-failed", "add --resume or --run-dir"),
        ("--resume", "no such run of ten"),
        ("--run-dir .", "is not a run"),
        ("--save-raw-trace", "only for qwen3-vl-8b-instruct"),
        ("--baseline --strategy direct", "direct is the baseline"),
        ("--save-html some", "save_html"),
    ],
)
def test_a_usage_error_is_refused_before_anything_is_spent(
    provider, run_eval, ten_row_dataset, flags, cause
):
    ran = run_eval(server := provider(doubling_model()), ten_row_dataset, *flags.split())
    assert (ran.status, server.requests, find_runs(Path())) == (2, [], [])
    assert cause in ran.err.splitlines()[-1]


def test_the_published_command_keeps_its_preset(ten_row_dataset, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["openvlharness-eval", "--data", str(ten_row_dataset)])
    with pytest.raises(SystemExit, match="2"):
        main.published_eval()
    assert "qwen3_8b_paper: set these environment variables" in capsys.readouterr().err


def test_a_paper_preset_shows_the_published_score(provider, ovl, tmp_path, monkeypatch):
    (data := tmp_path / "data").mkdir()
    monkeypatch.setenv("LMUData", str(data))
    header = "index\timage\tquestion\tanswer\n"
    (data / "FSC147_val.tsv").write_text(f"{header}0\t{PICTURE}\tHow many?\t3\n")
    server = provider("<answer>3</answer>")
    with serve_http(lambda _: Http(200, {"version": "1", "api_key": "theirs"})) as router:
        names = "TOOL_SERVER SAM3_SERVER OCR_SERVER DEPTH_ESTIMATION_SERVER AUXILIARY_MODEL_BASE"
        Path(".env").write_text(
            "".join(f"{name}_URL={router}\n" for name in names.split())
            + f"MODEL_BASE_URL={server.url}\nMODEL_API_KEY=x\nAUXILIARY_MODEL_API_KEY=x\n"
        )
        ran = ovl("eval", "--data", "FSC147_val", "--config", "qwen3_8b_paper", "--baseline")
    assert "Published: 37.71 on all rows, with the paper's own prompts" in ran.out
    assert "Published: 15.32" in ran.out
    snapshot = json.loads(next(Path().rglob("tool_env_snapshot.json")).read_text())
    assert snapshot["server"] == {"version": "1", "api_key": "<REDACTED>"}


def test_from_python_with_objects(provider, agent_for, ten_row_dataset):
    class Abacus(Capability):
        """Work it out."""

        name = "abacus"

        async def run(self, args, context):
            return Evidence("Beads.")

    class Small(Scorer):
        async def grade(self, row, attempt, resources):
            return Grade(float(int(attempt.text) < 4))

    server = provider(
        lambda b: doubling_model()(b) if "Beads." in text_of(b) else call_reply("abacus")
    )
    agent = agent_for(server, tools=[Abacus()]).variant(prompts={"solver": "Mind the beads."})
    summary = evaluate(
        ten_row_dataset, agent, scorer=Small(), num_examples=4, work_dir=Path("mine")
    )
    assert (summary.score, summary.tools) == (50, {"abacus": 4})
    assert "Mind the beads." in text_of(server.requests[0])
    with pytest.raises(InputError, match="did you mean 'num_examples'"):
        evaluate(ten_row_dataset, agent, num_exampels=4)
    with pytest.raises(InputError, match="cannot hold the tool abacus"):
        evaluate(ten_row_dataset, agent, workers=2)


def test_a_stored_row_opens_with_its_images(provider, run_eval, tmp_path, runtime):
    data = write_doubling_dataset(tmp_path / "one.jsonl", 1, image=PICTURE)
    store = ResultStore(
        run_eval(provider(zoom_reply(), doubling_model()), data, "--json").folder
    ).refresh()
    ((result, _),) = store.results()
    restore_images(trajectory := store.trajectory(result), store.image_folder, runtime.pixel_cache)
    photo, crop = trajectory.images.values()
    assert (photo.id, crop.parent) == (result.pictures[0], photo)
    assert is_near_colour(crop.pixels().getpixel((1, 1)), (0, 0, 128))


def test_a_summary_is_printed_to_a_pipe_that_lacks_its_characters(provider, tmp_path, monkeypatch):
    rows = [{"question": "Which?", "answer": "cat", "category": name} for name in "猫犬"]
    data = write_rows(tmp_path / "pets.jsonl", rows)
    monkeypatch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    words = ["--data", str(data), "--work-dir", str(tmp_path), *solver_flags(provider("cat"))]
    assert main.run(["eval", *words]) == 0
    assert b"\\u732b" in pipe.buffer.getvalue()
