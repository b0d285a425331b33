"""Checks that the package installs as it says, with uv.

python scripts/check_install.py platforms    # every extra resolves to wheels on each platform
python scripts/check_install.py floors       # the core works at its lowest declared versions
python scripts/check_install.py outside      # from a wheel and a git URL; needs the network
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PLATFORMS = (
    "x86_64-manylinux_2_28",
    "aarch64-manylinux_2_28",
    "aarch64-apple-darwin",
    "x86_64-pc-windows-msvc",
)
PYTHONS = "3.11", "3.14"
SOURCE_ONLY = "antlr4-python3-runtime"  # pure Python
UV = sys.executable, "-m", "uv", "--quiet"
CORE_TESTS = (
    "tests/cli/test_ask.py",
    "tests/agents/test_conversation.py",
    "tests/base",
    "tests/config/test_load.py",
    "tests/config/test_presets.py",
    "tests/models/test_servers.py",
    "tests/services/test_chat_api.py",
)


def run(*command: object, cwd: Path = ROOT) -> str:
    environment = {**os.environ, "MACOSX_DEPLOYMENT_TARGET": "14.0"}
    words = list(map(str, command))
    done = subprocess.run(words, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}This failed: {' '.join(words)}")
    return done.stdout


def check_platforms(_: Path) -> None:
    for platform, python in product(PLATFORMS, PYTHONS):
        target = "--python-platform", platform, "--python-version", python
        wheels = "--only-binary", ":all:", "--no-binary", SOURCE_ONLY
        wanted = "pyproject.toml", "--extra", "all", "-c", "constraints.txt"
        run(*UV, "pip", "compile", *wanted, *target, *wheels)
        print(f"Resolves on {platform}, Python {python}")


def check_floors(folder: Path) -> None:
    run(*UV, "venv", "--python", sys.executable, folder)
    install = *UV, "pip", "install", "--python", (python := folder / "bin" / "python")
    run(*install, "--resolution", "lowest-direct", "--only-binary", ":all:", "-r", "pyproject.toml")
    (pins := folder / "pins.txt").write_text(run(*UV[:-1], "pip", "freeze", "--python", python))
    run(*install, "-c", pins, "-e", ".", "hypothesis", "openai", "psutil", "pytest-asyncio")
    report = run(python, "-m", "pytest", "-q", "--tb=short", "-m", "not weights", *CORE_TESTS)
    print(f"At the lowest versions: {report.splitlines()[-1]}")


def check_outside(folder: Path) -> None:
    run(*UV, "build", "--wheel", "--out-dir", folder)
    shutil.copytree(ROOT / "examples", folder / "examples")
    for source in (next(folder.glob("*.whl")).as_uri(), f"git+file://localhost{ROOT.as_posix()}"):
        run(sys.executable, "-m", "venv", "--clear", folder / "venv")
        pip, ovl = (folder / "venv" / "bin" / name for name in ("pip", "ovl"))
        install = pip, "install", "-q", "-c", ROOT / "constraints.txt"
        run(*install, f"openvlharness[documents] @ {source}")
        assert "torch" not in run(pip, "freeze")
        receipt = "examples/receipts/bakery.png", "--fields", "merchant,date:date,total:money"
        print(run(ovl, "extract", *receipt, "--cache", "off", cwd=folder))
        run(*install, f"openvlharness[local] @ {source}")
        question = "examples/coffee.png", "How many cups are there?", "--cache", "off"
        assert run(ovl, "ask", *question, cwd=folder) == "1\n"


if __name__ == "__main__":
    checks = {"platforms": check_platforms, "floors": check_floors, "outside": check_outside}
    for name in sys.argv[1:] or sys.exit(__doc__):
        with tempfile.TemporaryDirectory() as temporary:
            checks[name](Path(temporary))
