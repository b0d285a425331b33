"""A job is not resumed, and shares no evaluation, once its input files have changed."""

import json
import os
import time
from pathlib import Path

import pytest
import yaml
from PIL import Image

from openvlharness.benchmarks.benchmark import Grade
from openvlharness.benchmarks.custom.scorers import RuleScorer
from openvlharness.optimizers.folder import JobFolder, read_evaluation
from openvlharness.optimizers.sealed import SealedJob, write_sealed
from tests.support import optimizer_models
from tests.support.evaluations import run_command, write_rows
from tests.support.file_changes import overwrite_keeping_stat
from tests.support.images import file_bytes

GREY = file_bytes(Image.new("RGB", (32, 24), "grey"), "BMP")


@pytest.fixture
def optimize(capsys, provider, tmp_path, monkeypatch):
    """Returns the command's result and the number of model calls."""
    monkeypatch.chdir(tmp_path)
    lines = optimizer_models.write_rows(Path("items.jsonl"), 2, 2, 2).read_text().splitlines()
    rows = [json.loads(line) | {"image": f"{n}.bmp"} for n, line in enumerate(lines)]
    write_rows(Path("items.jsonl"), rows)
    for n in range(len(rows)):
        Image.new("RGB", (32, 24), (n, 0, 0)).save(f"{n}.bmp")

    def run(out="job", *flags):
        server = provider(optimizer_models.ScriptedModels().over_http)
        Path("solver.yaml").write_text(
            yaml.safe_dump(optimizer_models.solver_config("single", server.url))
        )
        words = "optimize run --method identity --dataset items.jsonl --config solver.yaml"
        return run_command(capsys, *words.split(), "--out", out, *flags), len(server.requests)

    return run


def test_a_job_whose_image_was_replaced_is_refused(optimize):
    assert optimize()[0].status == 0
    os.utime("4.bmp", (time.time() + 60,) * 2)
    ran, calls = optimize()
    assert (ran.status, calls) == (0, 0)
    overwrite_keeping_stat(Path("4.bmp"), GREY)
    ran, calls = optimize()
    assert (ran.status, ran.out, calls) == (2, "", 0)
    assert "the files of 1 row changed, such as row r4" in ran.err


def test_jobs_share_evaluations_only_of_the_same_images(optimize):
    shared = "--evaluation-cache", "shared"
    _, paid = optimize("first", *shared)
    assert optimize("second", *shared)[1] < paid
    Path("5.bmp").write_bytes(GREY)
    assert optimize("third", *shared)[1] == paid


def test_a_job_without_input_digests_compares_mtimes(optimize):
    optimize()
    folder = JobFolder(Path("job"))  # as version 0.1.0 left it
    folder.file("inputs").unlink()
    manifest = folder.read(SealedJob).model_dump(exclude={"inputs_id"})
    write_sealed(folder.file("job"), "job", manifest)
    os.utime("1.bmp", (time.time() + 60,) * 2)
    assert "1.bmp is newer than the job" in optimize()[0].err
    os.utime("1.bmp", (1, 1))
    ran, calls = optimize()
    assert (ran.status, calls, Path("job/inputs.json").exists()) == (0, 0, True)


def test_a_resumed_job_is_rescored_with_the_current_scorer(optimize, monkeypatch):
    async def half_right(*_):
        return Grade(0.5, "By an earlier rule.")

    def scores(job):
        files = Path(job).rglob("evaluations/*.json")
        return sorted(r["score"] for file in files for r in read_evaluation(file)["records"])

    with monkeypatch.context() as earlier:
        earlier.setattr(RuleScorer, "grade", half_right)
        assert optimize()[0].status == 0
    assert set(scores("job")) == {0.5}
    for phase in ("selection", "test", "result"):  # as if it had been killed before it wrote them
        JobFolder(Path("job")).file(phase).unlink()
    ran, calls = optimize()
    assert (ran.status, calls) == (0, 0), ran.err
    assert optimize("new")[0].status == 0
    assert scores("job") == scores("new")
