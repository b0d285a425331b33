"""The wheel, away from the checkout, with nothing beside it but what it requires."""

import json
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

from tests.support.evaluations import doubling_model, solver_flags, write_doubling_dataset
from tests.support.providers import request_images, zoom_reply

ROOT = Path(__file__).parent.parent
OVL = "from openvlharness.cli.main import main; main()"
# As on Windows, once the libraries that have their own ways for each system are loaded.
ELSEWHERE = """
import aiohttp, asyncio, ctypes, numpy, os, PIL.Image, platform, platformdirs, pydantic, signal
import shutil, socket, subprocess, sysconfig, tempfile, urllib.request, zoneinfo
sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pwd", "grp"]))
del os.fork, os.killpg, os.pidfd_open, os.sched_getaffinity, signal.SIGKILL, socket.send_fds
sys.platform, platform.system = "elsewhere", lambda: "Elsewhere"
"""


@pytest.fixture(scope="module")
def site_packages(tmp_path_factory):
    site = tmp_path_factory.mktemp("wheel") / "site-packages"
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(site.parent), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(site)
    wanted, linked = list(metadata.distributions(path=[str(site)])), set()
    for distribution in wanted:
        for needed in map(Requirement, distribution.requires or ()):
            is_needed = not needed.marker or needed.marker.evaluate({"extra": ""})
            if is_needed and needed.name not in linked:
                linked.add(needed.name)
                wanted.append(installed := metadata.distribution(needed.name))
                for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
                    if not (site / top).exists():
                        (site / top).symlink_to(installed.locate_file(top))
    return site


@pytest.fixture
def run_python(site_packages, tmp_path):
    def run(code, *words):
        start = f"import sys; sys.path.append({str(site_packages)!r})\n{code}"
        command = [sys.executable, "-I", "-S", "-c", start, *map(str, words)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_it_holds_every_file_of_the_package(site_packages):
    def files(folder):
        found = (path for path in (folder / "openvlharness").rglob("*") if path.is_file())
        return {path.relative_to(folder) for path in found if "__pycache__" not in path.parts}

    assert files(site_packages) == files(ROOT / "src")
    assert Path("openvlharness/py.typed") in files(site_packages)
    assert not (site_packages / "torch").exists()


def test_with_no_extras_it_asks_and_evaluates(run_python, provider, examples, tmp_path):
    served = "--model", "m", "--base-url", (server := provider(zoom_reply(), "One.")).url
    ran = run_python(
        OVL, "ask", examples / "coffee.png", "How many?", *served, "--report", "r.html"
    )
    assert (ran.returncode, ran.stdout, len(request_images(server.requests[1]))) == (0, "One.\n", 2)
    assert (tmp_path / "r.html").exists()
    flags = *solver_flags(provider(doubling_model())), "--topology", "sequential", "--json"
    ran = run_python(OVL, "eval", "--data", write_doubling_dataset(tmp_path / "d.jsonl", 2), *flags)
    assert json.loads(ran.stdout)["summaries"][0]["score"] == 100, ran.stderr


def test_with_no_extras_every_command_starts(run_python):
    ran = run_python(
        "from openvlharness.cli.main import COMMANDS, command_parser, run\n"
        "[command_parser(name).format_help() for name in COMMANDS]; sys.exit(run(['list']))"
    )
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize(
    ("words", "extra"),
    [
        ("ask Why?", "local"),
        ("ask clip.mp4 Why? SERVED", "spatial"),
        ("eval --data t.parquet SERVED", "eval"),
        ("eval --data d.jsonl --workers 2 SERVED", "cluster"),
        ("optimize run --method gepa --dataset d.jsonl --out job SERVED", "optimize"),
        ("serve mcp", "mcp"),
    ],
)
def test_a_missing_extra_names_the_command_that_installs_it(
    run_python, provider, tmp_path, words, extra
):
    write_doubling_dataset(tmp_path / "d.jsonl", 30)
    (tmp_path / "t.parquet").write_bytes(b"PAR1")
    (tmp_path / "clip.mp4").write_bytes(b"\0\0\0\x18ftypisom" + bytes(100))
    ran = run_python(OVL, *words.replace("SERVED", " ".join(solver_flags(provider("")))).split())
    assert ran.returncode == 2
    assert ran.stderr.endswith(f'{sys.executable} -m pip install "openvlharness[{extra}]"\n')


def test_without_linux_it_imports_answers_and_declines_code(run_python, provider):
    imports = (
        "from pathlib import Path; from importlib import import_module; import openvlharness as o\n"
        "for file in Path(o.__file__).parent.rglob('*.py'):\n"
        "    parts = file.relative_to(Path(o.__file__).parent.parent).with_suffix('').parts\n"
        "    if not {'guest', '__main__', '__init__'} & set(parts):\n"
        "        try: import_module('.'.join(parts))\n"
        "        except o.InputError: pass\n"
        "        except ModuleNotFoundError as error: assert error.name not in sys.modules, file\n"
    )
    served = "--model", "m", "--base-url", provider("Because.").url
    ran = run_python(ELSEWHERE + imports + OVL, "ask", "Why?", *served)
    assert (ran.returncode, ran.stdout) == (0, "Because.\n"), ran.stderr
    ran = run_python(ELSEWHERE + OVL, "ask", "Why?", *served, "--tools", "coding")
    assert (ran.returncode, ran.stderr.count("\n")) == (2, 1), ran.stderr
    assert "--unconfined-code" in ran.stderr
