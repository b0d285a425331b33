"""The progress lines of `ovl eval`."""

import re

from openvlharness.cli import reporting
from openvlharness.evaluation.summary import Summary
from tests.support.evaluations import (
    doubling_model,
    run_command,
    solver_flags,
    write_doubling_dataset,
)


def test_each_score_is_of_the_rows_that_its_line_counts(provider, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(reporting, "LOG_INTERVAL_SECONDS", -1)
    data = write_doubling_dataset(tmp_path / "d.jsonl", 4)
    flags = *solver_flags(provider(doubling_model(wrong={1, 2}))), "--num-proc", 1
    ran = run_command(capsys, "eval", "--data", data, "--work-dir", tmp_path, *flags)
    lines = re.findall(r"(\d)/4 · score ([\d.]+)(?: on (\d))?", ran.err)
    assert [(covered or done, score) for done, score, covered in lines] == [
        ("1", "100.0"),
        ("2", "50.0"),
        ("3", "33.3"),
        ("4", "50.0"),
    ]


def test_a_score_that_waits_for_a_judge_names_its_rows(capsys, monkeypatch):
    monkeypatch.setattr(reporting, "LOG_INTERVAL_SECONDS", -1)
    summary = Summary("sums", rows=9, done=5, metric="accuracy", row_mean=50)
    reporting.EvalProgressBar().on_graded(summary, 2)
    assert "5/9 · score 50.0 on 2 ·" in capsys.readouterr().err
