import asyncio
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from openvlharness.sandbox.guest.confine import confinement_problem
from openvlharness.sandbox.kernel import Sandbox
from openvlharness.sandbox.process import SandboxLimits


@pytest.fixture(autouse=True)
def _needs_confinement():
    if problem := confinement_problem():
        pytest.skip(problem)


@pytest.fixture
async def sandbox():
    box = Sandbox()
    yield box
    await box.close()


@pytest.fixture
async def unconfined_sandbox():
    box = Sandbox(unconfined=True)
    yield box
    await box.close()


@pytest.fixture
async def kernel(sandbox):
    async with sandbox.open(SandboxLimits(seconds=60)) as opened:
        yield opened


@pytest.fixture
def cell_output():
    """Run a cell that has to succeed, and return what it printed."""

    async def run(kernel, code, **variables):
        result = await kernel.run(textwrap.dedent(code), variables)
        assert result.error is None, result
        return result.output.strip()

    return run


@pytest.fixture
def process_info(cell_output):
    """A kernel's process id, its parent's, and its folder."""

    async def ask(kernel):
        code = "import os; print(os.getpid(), os.getppid(), os.getcwd())"
        pid, parent, folder = (await cell_output(kernel, code)).split(maxsplit=2)
        return int(pid), int(parent), Path(folder)

    return ask


@pytest.fixture
def process_state():
    """A process's state letter, or None if it has ended."""

    def read(pid):
        try:
            letter = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        except OSError:
            return None
        return None if letter in "ZX" else letter

    return read


@pytest.fixture
def wait_until():
    """Poll a condition until it is true, for at most 60 seconds."""

    async def wait(condition):
        async with asyncio.timeout(60):
            while not condition():
                await asyncio.sleep(0.01)

    return wait


@pytest.fixture
def run_python():
    """Run Python in a process of its own, and return what it printed."""

    def run(code, *arguments):
        command = [sys.executable, "-X", "dev", "-c", textwrap.dedent(code), *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    return run
