"""A write that fails names its file and the next step."""

import errno
import os
import subprocess
import sys

import pytest

from openvlharness.base.files import describe_os_error, write_atomically

pytest.importorskip("resource")
LIMITED = (
    "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({0}, {0}));"
    "from openvlharness.cli.main import main; main()"
)


def run_limited(folder, limit, *words):
    command = [sys.executable, "-B", "-c", LIMITED.format(limit), *map(str, words)]
    ran = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert ran.returncode == 1
    return ran.stderr.splitlines()[-1]


def solver_flags(server):
    return "--model", "m", "--base-url", server.url, "--strategy", "direct", "--quiet"


def test_a_report_past_the_file_size_limit(provider, tmp_path):
    (report := tmp_path / "old.html").write_text("kept")
    said = run_limited(
        tmp_path, 999, "ask", "Why?", *solver_flags(provider("So.")), "--report", report
    )
    assert f"cannot write {report}: it would pass the file size limit; raise" in said
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("old.html", "kept")]


@pytest.mark.parametrize("limit", [200, 8000])
@pytest.mark.parametrize(
    "command", ["optimize run --method gepa --dataset q.csv --out", "eval --data q.csv --run-dir"]
)
def test_a_job_or_run_past_the_file_size_limit(provider, tmp_path, command, limit):
    rows = "".join(f"What is {n} + 0?,{n}\n" for n in range(60))
    (tmp_path / "q.csv").write_text(f"question,answer\n{rows}")
    out = tmp_path / "out"
    said = run_limited(tmp_path, limit, *command.split(), out, *solver_flags(provider("7")))
    assert f"cannot write {out}/" in said
    assert "ulimit -f" in said


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")  # noqa: PTH110
def test_a_full_disk(tmp_path):
    (link := tmp_path / "table.csv").symlink_to("/dev/full")
    with pytest.raises(OSError, match="table") as failure:
        write_atomically(link, b"x")
    assert f"cannot write {link}: the disk is full; make" in describe_os_error(failure.value)
    assert "temporary file" in describe_os_error(OSError(errno.ENOSPC, "No space left"))
