"""The real `./ovl` and set-up script, with a stand-in for Python's venv and pip."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PYTHON = f"""#!/bin/sh
case "$1 $2 $3" in
    "-m venv .venv")
        echo venv >>"$LOG"
        mkdir -p .venv/bin && touch .venv/pyvenv.cfg && cp "$0" .venv/bin/python ;;
    "-m pip --version" | "-m compileall -q") ;;
    "-m pip show") exit 1 ;;
    "-m uv pip") [ "$TROUBLE" != no_torch_index ] ;;
    "-m pip install")
        for target; do :; done
        [ "$target" != uv ] || exit 0
        echo pip >>"$LOG" && echo "$target" >>"$LOG.targets"
        case $TROUBLE$target in no_wheel*spatial*) exit 1 ;; esac
        [ "$TROUBLE" != offline ] || {{ echo "No route to the index"; exit 1; }}
        echo "  Downloading torch.whl (200.0 MB)"
        echo "Installing collected packages"
        printf '#!/bin/sh\\necho "ran $*"' >.venv/bin/ovl && chmod +x .venv/bin/ovl
        [ "$TROUBLE" != killed ] || kill -9 0 ;;
    *) exec "{sys.executable}" "$@" ;;
esac
"""


@pytest.fixture
def clone(tmp_path):
    root = tmp_path / "my clone"
    shutil.copytree(ROOT / "scripts", root / "scripts")
    for name in ("ovl", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, root)
    return root


@pytest.fixture
def ovl(clone, tmp_path):
    python, log = tmp_path / "python", tmp_path / "log"
    python.write_text(PYTHON)
    python.chmod(0o755)

    def run(trouble="", words=("ask", "a b")):
        log.write_text("")
        finished = subprocess.run(
            [clone / "ovl", *words],
            env={**os.environ, "PYTHON": str(python), "LOG": str(log), "TROUBLE": trouble},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            start_new_session=True,  # so that the stand-in kills only this run
        )
        return finished, log.read_text().split()

    return run


def test_it_sets_up_once_says_so_and_again_when_the_pins_change(ovl, clone):
    finished, steps = ovl()
    assert (finished.stdout, steps) == ("ran ask a b\n", ["venv", "pip"])
    assert "Downloading torch.whl (200.0 MB)" in finished.stderr
    finished, steps = ovl()
    assert (finished.stdout, finished.stderr, steps) == ("ran ask a b\n", "", [])
    (clone / "constraints.txt").write_text("numpy==3")
    assert ovl()[1] == ["pip"]


def test_a_set_up_that_was_killed_is_started_again(ovl):
    assert ovl("killed")[0].stdout == ""
    finished, steps = ovl()
    assert (finished.stdout, steps) == ("ran ask a b\n", ["venv", "pip"])


def test_a_failure_shows_its_cause_and_is_taken_up_again(ovl):
    finished, _ = ovl("offline")
    assert (finished.returncode, finished.stdout) == (1, "")
    assert "No route to the index" in finished.stderr
    finished, steps = ovl()
    assert (finished.stdout, steps) == ("ran ask a b\n", ["pip"])


def test_each_command_installs_only_what_it_adds(ovl, tmp_path):
    (tmp_path / "scan.png").touch()
    for words in ("--help", "read scan.png", "extract scan.png", "ask a", "list", "ui", "doctor"):
        assert ovl(words=words.split())[0].returncode == 0
    targets = [".", ".[documents]", ".[local,spatial]", ".[eval,optimize,search,mcp]"]
    assert (tmp_path / "log.targets").read_text().split() == targets


@pytest.mark.parametrize(
    ("trouble", "words"),
    [("no_wheel", "Left out video and geometry"), ("no_torch_index", "pip's build is used")],
)
def test_it_still_installs_without_an_optional_wheel_or_the_torch_index(ovl, trouble, words):
    finished, _ = ovl(trouble)
    assert (finished.stdout, words in finished.stderr) == ("ran ask a b\n", True)
    assert "Downloading about 640 MB" in finished.stderr


def test_a_venv_that_the_user_made_is_never_deleted(ovl, clone):
    ovl("killed")
    (clone / ".venv" / ".ours").unlink()
    (clone / ".venv" / "mine").touch()
    assert (ovl()[1], (clone / ".venv" / "mine").exists()) == (["pip"], True)
