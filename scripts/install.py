"""Installs into .venv what a command needs. It uses only the standard library.

    python scripts/install.py run COMMAND [ARGUMENT...]    # as `ovl` and `ovl.cmd` do
    python scripts/install.py dev                          # everything, with the test tools

A record of the installed extras is written last, so an interrupted install is done again.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
RECORD, LOG = VENV / ".installed.json", VENV / "setup.log"
CREATED_HERE, INSTALLING = VENV / ".ours", VENV / ".installing"

# What each extra is for, and about how many megabytes it downloads.
EXTRAS = {
    "core": ("the core libraries", 60),
    "documents": ("OCR", 170),
    "local": ("PyTorch and transformers", 260),
    "spatial": ("video and geometry", 150),
    "eval": ("tables and plots", 60),
    "optimize": ("prompt optimizers", 10),
    "search": ("web page reading", 15),
    "mcp": ("the MCP server", 10),
    "dev": ("the test tools", 300),
}
REQUIRED = {"core", "documents", "local", "dev"}  # without any other, only its feature is off
FOR_ASKING = ["core", "documents", "local", "spatial"]
FOR_ANY_COMMAND = [extra for extra in EXTRAS if extra != "dev"]
CUDA_NOTICE = "With CUDA, PyTorch is about 2.5 GB more."
STILL_FILE = re.compile(r"(?i)\.(pdf|png|jpe?g|webp|heic|avif|tiff?|bmp)$")


def extras_for(arguments: Sequence[str]) -> list[str]:
    """Return the extras that an `ovl` command line may need."""
    command, options = next(iter(arguments), "--help"), {a.split("=")[0] for a in arguments}
    if command == "list" or options & {"-h", "--help", "--version"} or not arguments:
        return ["core"]
    if options & {"--config", "--tools"} or "OVL_CONFIG" in os.environ:
        return FOR_ANY_COMMAND
    if command == "extract" and "--model" not in options:
        return ["core", "documents"]
    if command == "read":  # anything else may be, or hold, a recording
        inputs = [a for a in arguments[1:] if os.path.exists(a) or "://" in a]  # noqa: PTH110
        return ["core", "documents"] if all(map(STILL_FILE.search, inputs)) else FOR_ASKING
    return FOR_ASKING if command in ("ask", "chat", "find", "track") else FOR_ANY_COMMAND


def fingerprint() -> str:
    pins = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    return hashlib.sha256(pins + os.fsencode(ROOT)).hexdigest()


def installed_extras() -> list[str]:
    """Return the extras that are installed at today's pins, or were found to have no wheels."""
    if not (RECORD.exists() and shutil.which("ovl", path=BIN) and shutil.which("python", path=BIN)):
        return []
    record = json.loads(RECORD.read_text())
    return list(record["extras"]) if record["fingerprint"] == fingerprint() else []


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def run_module(*arguments: str) -> str | None:
    """Run a module in .venv, logging its output. Return that output if it failed."""
    command, lines = [str(BIN / "python"), "-m", *arguments], []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with (
        LOG.open("a", encoding="utf-8") as log,
        subprocess.Popen(command, cwd=ROOT, text=True, errors="replace", **pipes) as process,
    ):
        for line in process.stdout:
            log.write(line)
            lines.append(line)
            if re.search(r"Downloading .* \([\d.]+ ?[MG]i?B\)", line):
                say(f"  {line.strip()}")
    if not process.returncode:
        return None
    return "".join(lines[-8:]) or f"{arguments[0]} exited with {process.returncode}\n"


def has_pip() -> bool:
    exists = (VENV / "pyvenv.cfg").exists() and shutil.which("python", path=BIN)
    return bool(exists) and (
        run_module("pip", "--version") is None or run_module("ensurepip") is None
    )


def prepare_venv() -> list[str]:
    """Create or repair .venv, and return the options that pip then needs.

    pip may mistake a half-written package for an installed one, so an interrupted install is
    redone. A .venv that this script did not create is never deleted.
    """
    if INSTALLING.exists():
        say("The last setup was interrupted; starting it again.")
    elif has_pip():
        return []
    RECORD.unlink(missing_ok=True)
    if CREATED_HERE.exists():
        shutil.rmtree(VENV)
    if (VENV / "pyvenv.cfg").exists():
        if not has_pip():
            sys.exit("ovl: .venv has no working pip; delete it, and it will be made again")
        return ["--force-reinstall"]
    say("Creating .venv")
    VENV.mkdir(exist_ok=True)
    CREATED_HERE.touch()
    INSTALLING.touch()
    python = os.environ.get("PYTHON") or sys.executable
    if subprocess.call([python, "-m", "venv", ".venv"], cwd=ROOT, stdout=sys.stderr):
        sys.exit("ovl: cannot create .venv; on Debian, install python3-venv")
    return []


def install_torch() -> None:
    """Have uv choose PyTorch's build for this machine: without a GPU, one with no CUDA."""
    if sys.platform == "darwin" or run_module("pip", "show", "-q", "torch") is None:
        return
    python = "--python", str(BIN / "python")
    choose = "uv", "pip", "install", *python, "-c", "constraints.txt", "--torch-backend", "auto"
    if run_module("pip", "install", "-c", "constraints.txt", "uv") or run_module(*choose, "torch"):
        say(f"PyTorch's own index cannot be reached, so pip's build is used. {CUDA_NOTICE}")


def install(extras: Sequence[str], options: Sequence[str]) -> None:
    """Install the package with its extras. An optional one without wheels is left out."""

    def pip_install(names: Sequence[str]) -> str | None:
        listed = ",".join(name for name in names if name != "core")
        target = f".[{listed}]" if listed else "."
        common = "--disable-pip-version-check", "--prefer-binary", "-c", "constraints.txt"
        return run_module("pip", "install", *options, *common, "-e", target)

    if "local" in extras:
        install_torch()
    required = [extra for extra in extras if extra in REQUIRED]
    if not (failure := pip_install(extras)):
        return
    if failure := (failure if required == list(extras) else pip_install(required)):
        if not options and "Installing collected" not in LOG.read_text("utf-8"):
            INSTALLING.unlink()
        sys.exit(f"{failure}ovl: the setup failed (see {LOG}); run it again once that is fixed")
    for extra in extras:
        if extra not in required and pip_install([extra]):
            say(f"Left out {EXTRAS[extra][0]}, which does not install here (see {LOG}).")


def main(level: str = "run", *arguments: str) -> None:
    wanted = list(EXTRAS) if level == "dev" else extras_for(arguments)
    if set(wanted) <= set(installed_extras()):
        return
    with (ROOT / ".venv.lock").open("w") as lock:  # released however this process ends
        if os.name != "nt":
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX)
        if set(wanted) <= set(installed_extras()):
            return
        options = prepare_venv()
        present = installed_extras()
        missing = [extra for extra in wanted if extra not in present]
        names, sizes = zip(*(EXTRAS[extra] for extra in missing), strict=True)
        say(f"Downloading about {sum(sizes)} MB into .venv, once: {', '.join(names)}.")
        if "local" in missing and shutil.which("nvidia-smi"):
            say(CUDA_NOTICE)
        INSTALLING.touch()
        LOG.write_text("")
        install(missing, options)
        # pip compiles what it installs, but not an editable package. This saves a second a start.
        run_module("compileall", "-q", "src")
        RECORD.write_text(json.dumps({"fingerprint": fingerprint(), "extras": present + missing}))
        INSTALLING.unlink()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
