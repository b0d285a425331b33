"""Shared benchmark helpers: measure a command's time and memory, and start a scripted model."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

SCRIPTED_MODEL = Path(__file__).with_name("peers") / "scripted_model.py"
ANSWER = "7"  # what that model always ends with


@dataclass(frozen=True)
class Cost:
    cpu: float
    wall: float
    megabytes: float
    output: str

    def __str__(self) -> str:
        return f"{self.cpu:.1f} CPU s, {self.wall:.1f} s, {self.megabytes:,.0f} MB at most"


def measure_command(command: Sequence[str], environment: Mapping[str, str] | None = None) -> Cost:
    started, variables = time.monotonic(), {**os.environ, **(environment or {})}
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=quiet) as run:
        output = run.stdout.read().decode().strip()
        _, status, usage = os.wait4(run.pid, 0)
    if status:
        raise SystemExit(f"this failed: {' '.join(command)}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(usage.ru_utime + usage.ru_stime, time.monotonic() - started, peak / 1e6, output)


@contextmanager
def scripted_server(zooms: int, latency: float = 0, faults: float = 0) -> Iterator[str]:
    options = f"--port=0 --turns={zooms} --latency={latency} --faults={faults}".split()
    command = [sys.executable, str(SCRIPTED_MODEL), *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()
