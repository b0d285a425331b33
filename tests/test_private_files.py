"""Copies of the user's input cannot be read by other accounts."""

import os
import shutil
import stat
from pathlib import Path

import pytest

from openvlharness.base.files import write_atomically
from tests.support import optimizer_models
from tests.support.evaluations import (
    PICTURE,
    doubling_model,
    run_command,
    solver_flags,
    write_doubling_dataset,
)
from tests.support.second_account import OTHER_UID, needs_root, readable_by_other_account

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs file modes")
RELEASE = Path(__file__).parent / "releases" / "0.1.0"
JOB = "optimize run --method gepa --dataset items.jsonl --budget 16 --config solver.yaml"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """The current folder, which everyone can enter, under the usual umask."""
    before = os.umask(0o022)
    tmp_path.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    os.umask(before)


def file_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def run_job(capsys, provider, out):
    server = provider(optimizer_models.ScriptedModels().over_http)
    models = "--reflection-model", optimizer_models.REFLECTION_MODEL, "--base-url", server.url
    ran = run_command(capsys, *JOB.split(), *models, "--out", out)
    assert ran.status == 0, ran.err


@needs_root
@pytest.mark.parametrize(
    "words", ["eval", "eval --run-dir new/run", "eval --run-dir mine", "sweep --topology none"]
)
def test_another_account_cannot_read_a_run(home, capsys, provider, words):
    Path("mine").mkdir()
    data = write_doubling_dataset(home / "rows.jsonl", 2, image=PICTURE)
    ran = run_command(
        capsys, *words.split(), "--data", data, *solver_flags(provider(doubling_model()))
    )
    assert ran.status == 0, ran.err
    assert list(home.rglob("store/pictures/*"))
    assert (readable_by_other_account(home), file_mode("mine")) == ({"rows.jsonl"}, 0o755)


def test_each_file_of_a_run_is_private_by_itself(home, capsys, provider):
    """So that one which is moved or copied out of the run stays private."""
    data = write_doubling_dataset(home / "rows.jsonl", 2, image=PICTURE)
    flags = solver_flags(provider(doubling_model()))
    assert run_command(capsys, "eval", "--data", data, "--run-dir", "run", *flags).status == 0
    assert {file_mode(path) for path in Path("run").rglob("*")} == {0o600, 0o700}


@needs_root
@pytest.mark.parametrize("out", ["job", "."])
def test_another_account_cannot_read_a_job(home, capsys, provider, out):
    inputs = {"items.jsonl", "solver.yaml"}
    for name in inputs:
        shutil.copyfile(RELEASE / name, name)
    run_job(capsys, provider, out)
    assert Path(out, "report.html").is_file()
    assert (readable_by_other_account(home), file_mode(".")) == (inputs, 0o755)


@needs_root
def test_released_run_and_job_become_private_on_resume(home, capsys, provider):
    shutil.copytree(RELEASE, home, dirs_exist_ok=True, copy_function=shutil.copyfile)
    assert "run/doubles/store/rows.jsonl" in readable_by_other_account(home)
    rescore = "eval --mode eval --run-dir run --data doubles.jsonl"
    assert run_command(capsys, *rescore.split()).status == 0
    run_job(capsys, provider, "job")
    assert [readable_by_other_account(home / name) for name in ("run", "job")] == [set(), set()]


def test_a_new_report_is_private(capsys, provider):
    flags = solver_flags(provider("<answer>Hi</answer>"))
    assert run_command(capsys, "ask", "Hello?", *flags, "--report", "a.html").status == 0
    assert file_mode("a.html") == 0o600


@pytest.mark.parametrize("private", [True, False])
@pytest.mark.parametrize("before", [0o600, 0o640, 0o664])
def test_an_overwritten_file_keeps_its_mode(before, private):
    (path := Path("report.html")).write_bytes(b"old")
    path.chmod(before)
    os.utime(path, (0, 0))
    write_atomically(path, b"new", private=private)
    assert (path.read_bytes(), file_mode(path), path.stat().st_mtime > 0) == (b"new", before, True)


@needs_root
def test_an_overwritten_file_keeps_its_owner_and_group():
    (path := Path("report.html")).touch()
    os.chown(path, OTHER_UID, OTHER_UID)
    write_atomically(path, b"new")
    assert (path.stat().st_uid, path.stat().st_gid) == (OTHER_UID, OTHER_UID)


def test_a_public_download_follows_the_umask():
    write_atomically(Path("data/table.tsv"), b"rows", private=False)
    assert (file_mode("data"), file_mode("data/table.tsv")) == (0o755, 0o644)
