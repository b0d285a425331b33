"""Version 0.1.0 recorded no files. `0.1.0-files` has its run on a photo, a PDF and a video."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.support.evaluations import doubling_model, requested_row_numbers, run_command
from tests.support.images import pdf_bytes

pytest.importorskip("av")

from tests.support.numbered_videos import write_numbered_video

CHANGES = {
    1: lambda: Image.new("RGB", (32, 24), "olive").save("photo.png"),
    2: lambda: Path("pages.pdf").write_bytes(pdf_bytes([Image.new("RGB", (32, 24), "red")])),
    3: lambda: write_numbered_video(Path("clip.mp4"), 4),
}


@pytest.fixture
def resume_run(capsys, provider, tmp_path, monkeypatch):
    """Gives the rows that the solver and the judge were asked about."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("0.1.0-files"), tmp_path / "copy"))

    def run():
        solver, judge = provider(doubling_model()), provider("verdict: correct")
        monkeypatch.setenv("JUDGE_MODEL", "wise")
        monkeypatch.setenv("JUDGE_API_BASE", f"{judge.url}/v1")
        words = "eval --data files.csv --scorer judge --model scripted --strategy direct --json"
        ran = run_command(capsys, *words.split(), "--base-url", solver.url, "--run-dir", "run")
        assert (ran.status, ran.summary["score"]) == (0, 100), ran.err
        return requested_row_numbers(solver), requested_row_numbers(judge)

    return run


def test_neither_its_answers_nor_its_verdicts_are_paid_for_again(resume_run):
    for name in ("photo.png", "pages.pdf", "clip.mp4"):
        os.utime(name)
    assert resume_run() == resume_run() == ([], [])


@pytest.mark.parametrize("row", CHANGES)
def test_a_file_that_changed_since_is_asked_again(resume_run, row):
    CHANGES[row]()
    assert resume_run() == ([row], [])  # the answer is the same, and so is its verdict
    assert resume_run() == ([], [])


def test_a_verdict_that_may_have_been_the_answers_own_is_asked_for_again(resume_run, monkeypatch):
    rows = Path("run/files/store/rows.jsonl")
    rows.write_text(rows.read_text().replace('"prediction":"4"', '"prediction":"Verdict: right"'))
    with monkeypatch.context() as release:  # stores the verdict as 0.1.0 did
        release.setattr("openvlharness.evaluation.grading.VERDICT_WORDS", re.compile("(?!)"))
        assert resume_run() == ([], [2])
    assert resume_run() == ([], [2])
    assert resume_run() == ([], [])


def test_a_verdict_by_rule_is_made_again_at_no_cost(capsys, provider, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("0.1.0"), tmp_path / "copy"))
    grades = Path("run/doubles/store/grades.jsonl")
    grades.write_text(grades.read_text().replace('"score":1.0', '"score":0.0'))  # a faulty rule's
    ran = run_command(capsys, *"eval --mode eval --run-dir run --data doubles.jsonl --json".split())
    assert (ran.status, ran.summary["score"]) == (0, 75)
    assert json.loads(grades.read_text().splitlines()[-1])["grade"]["score"] == 1


def test_answers_given_without_the_photo_column_are_scored_and_asked_again_on_resume(
    capsys, provider, tmp_path, monkeypatch
):
    """Version 0.1.0 did not send the files of a column named `photo`."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("0.1.0-files"), tmp_path / "copy"))
    words = "eval --data photos.csv --run-dir photos-run --json".split()
    scored = run_command(capsys, *words, "--mode", "eval")
    assert (scored.status, scored.summary["score"], scored.summary["done"]) == (0, 100, 2)
    solver = provider(doubling_model(wrong=[2]))
    flags = "--model", "scripted", "--strategy", "direct", "--base-url", solver.url
    for _ in range(2):
        assert run_command(capsys, *words, *flags).summary["score"] == 50
        assert requested_row_numbers(solver) == [1, 2]
