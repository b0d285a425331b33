"""A run in which no row got an answer has no score."""

import json
from pathlib import Path

import pytest

from openvlharness import build_agent, evaluate
from openvlharness.compat.spatialclaw import write_predictions
from openvlharness.evaluation.summary import Summary
from tests.support.evaluations import (
    doubling_model,
    requested_row_numbers,
    row_number_in,
    solver_flags,
    write_rows,
)
from tests.support.http import Http

REFUSED = Http(422, {"error": {"message": "this request is not allowed"}})


def refusing_tools(rows=range(10)):
    return lambda body: (
        REFUSED if body.get("tools") and row_number_in(body) in rows else doubling_model()(body)
    )


def test_a_run_with_no_answer_fails_and_has_no_score_anywhere(provider, run_eval, ten_row_dataset):
    ran = run_eval(provider(REFUSED), ten_row_dataset, "--run-dir", "run", "--repeats", 2)
    assert ran.status == 1
    assert "no row got an answer" in ran.err
    assert "this request is not allowed" in ran.err
    assert "accuracy" not in ran.out
    summary = json.loads(Path("run/ten/summary.json").read_text())
    figures = ("score", "row_mean", "interval", "spread", "repeats", "breakdowns", "metrics")
    assert not any(summary[name] not in (None, [], {}) for name in figures)
    assert not list(Path("run/ten").glob("*.csv"))
    write_predictions(Path("run"), "ten")
    lines = Path("run/predictions.jsonl").read_text().splitlines()
    assert {json.loads(line)["result"] for line in lines} == {None}


def test_an_unanswered_run_fails_rescoring_and_is_rerun_on_resume(
    provider, run_eval, ovl, ten_row_dataset
):
    run_eval(provider(REFUSED), ten_row_dataset, "--run-dir", "run")
    assert ovl("eval", "--mode", "eval", "--run-dir", "run").status == 1
    ran = run_eval(
        server := provider(doubling_model()), ten_row_dataset, "--run-dir", "run", "--json"
    )
    assert (ran.status, ran.summary["score"], ran.summary["error"]) == (0, 100, None)
    assert requested_row_numbers(server) == list(range(10))


def test_a_batch_job_of_unreadable_files_fails(provider, run_eval):
    Path("inbox").mkdir()
    Path("inbox/cut.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    ran = run_eval(provider("red"), "inbox", "--question", "Colour?")
    assert (ran.status, "predicted" in ran.out, "cut.png" in ran.err) == (1, False, True)


def test_one_answer_is_enough_for_a_score(provider, run_eval, ten_row_dataset):
    ran = run_eval(provider(refusing_tools(range(9))), ten_row_dataset, "--json")
    assert (ran.status, ran.summary["score"], ran.summary["answered"]) == (0, 10, 1)


def test_evaluate_returns_the_error_and_no_score(provider, runtime, ten_row_dataset):
    agent = build_agent(model="m", base_url=provider(REFUSED).url, tools=["zoom"], runtime=runtime)
    summary = evaluate(ten_row_dataset, agent)
    assert (summary.score, summary.answered) == (None, 0)
    assert "this request is not allowed" in summary.error

    file = summary.folder / "summary.json"  # as version 0.1.0 wrote it
    stored = {
        k: v for k, v in json.loads(file.read_text()).items() if k not in ("answered", "error")
    }
    file.write_text(json.dumps(stored | {"score": 0.0, "interval": [0.0, 27.8]}))
    assert Summary.read(summary.folder) == summary


def test_a_side_with_no_answer_gets_no_verdict(provider, run_eval, ovl, ten_row_dataset):
    ran = run_eval(
        server := provider(refusing_tools()), ten_row_dataset, "--baseline", "--run-dir", "tools"
    )
    assert (ran.status, "points" in ran.out) == (1, False)
    assert all(body.get("tools") for body in server.requests)  # the baseline is not paid for
    run_eval(server, ten_row_dataset, "--strategy", "direct", "--run-dir", "direct")
    ran = ovl("compare", "direct", "tools")
    assert (ran.status, ran.out, "no row got an answer" in ran.err) == (1, "", True)


@pytest.mark.parametrize(("failures", "warns"), [(7, True), (5, False)])
def test_a_side_that_mostly_failed_is_named_first(
    provider, run_eval, ovl, ten_row_dataset, failures, warns
):
    server = provider(refusing_tools(range(failures)))
    ran = run_eval(server, ten_row_dataset, "--baseline", "--run-dir", "run")
    compared = ovl("compare", "run_direct", "run", "--html", "page.html")
    for text in (ran.out, compared.out):
        assert text.startswith("Warning: tools failed on 7 of 10 rows") == warns
    assert ("failed on 7 of 10" in Path("page.html").read_text()) == warns


def test_a_sweep_runs_its_other_cells_and_fails(provider, ovl, ten_row_dataset):
    flags = *solver_flags(provider(refusing_tools())), "--topology", "none", "--baseline", "--json"
    ran = ovl("sweep", "--data", ten_row_dataset, *flags)
    assert [cell["score"] for cell in json.loads(ran.out)["cells"]] == [100, None]
    assert (ran.status, "no row got an answer" in ran.err) == (1, True)


def test_a_file_of_empty_predictions_has_no_score(ovl):
    file = write_rows(Path("empty.jsonl"), [{"answer": n, "prediction": ""} for n in (1, 2)])
    ran = ovl("score", "auto", file, "--json")
    scored = json.loads(ran.out)
    assert (ran.status, scored["score"], scored["rows"][0]["score"]) == (1, None, None)
    assert "no row got an answer" in ran.err
