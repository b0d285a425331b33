"""Running untrusted code in a fresh sandbox process: guest scripts and model-written programs."""

from __future__ import annotations

import asyncio
import inspect
import os
import re
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from pydantic import Field

from openvlharness.base.errors import ConfigError
from openvlharness.base.parsing import code_blocks
from openvlharness.base.text import (
    PARSE_ERRORS,
    one_line,
    parse_python,
    replace_surrogates,
    truncate_middle,
)
from openvlharness.benchmarks.benchmark import BenchmarkResources
from openvlharness.benchmarks.text import code_guest
from openvlharness.benchmarks.text.task import TextAnswerFormat
from openvlharness.benchmarks.text.tools import VerbatimArguments
from openvlharness.context import Context
from openvlharness.sandbox.guest.confine import confinement_problem
from openvlharness.sandbox.kernel import CellError
from openvlharness.sandbox.process import SandboxLimits
from openvlharness.tools.base import Capability, Evidence

MAX_MEMORY_BYTES = 4 << 30
# The wall-clock limit as a multiple of the time limit, for a script that waits long for a core.
WALL_CLOCK_FACTOR = 30
# Appended to a script's source, which runs as one cell and so needs no import. The host callbacks
# are removed from the builtins, so that the untrusted code cannot call them by name.
_GUEST_ENTRY_POINT = """
import builtins as _builtins, os as _os
vars(_builtins).pop("begin")(_os.getpid())
main(request, vars(_builtins).pop("report"))
"""


@dataclass(frozen=True)
class GuestResult:
    """The outcome of a script in the sandbox: the value that it reported, or why it failed."""

    report: Any = None
    failure: Literal["timeout", "memory", "crash"] | None = None
    cause: str = ""


def check_sandbox(resources: BenchmarkResources) -> None:
    """Raise `ConfigError` if code cannot be confined here and the user has not waived that."""
    if not resources.unconfined_code and (problem := confinement_problem()):
        raise ConfigError(
            f"Code cannot be confined here ({problem}): "
            "pass --unconfined-code to run it with all of your account's permissions"
        )


async def run_guest_script(
    script: ModuleType, request: object, seconds: float, resources: BenchmarkResources
) -> GuestResult:
    """Run a module's `main(request, report)` in a fresh sandbox, with a time limit.

    The first call of `report(value)` ends the process. That value is as untrusted as the code. At
    most one script runs per CPU core.
    """
    outcome: asyncio.Future[GuestResult] = asyncio.get_running_loop().create_future()
    tasks: list[asyncio.Task[None]] = []

    def end(result: GuestResult) -> None:
        if not outcome.done():
            outcome.set_result(result)

    async def watch(pid: int) -> None:
        await _wait_for_time_limit(seconds, pid)
        end(GuestResult(failure="timeout", cause=f"it ran longer than {seconds:g} s"))

    async def begin(pid: int) -> None:
        if not tasks:
            tasks.append(asyncio.create_task(watch(int(pid))))

    async def report(value: object) -> None:
        end(GuestResult(value))

    runtime = resources.runtime
    limits = SandboxLimits(seconds=seconds * WALL_CLOCK_FACTOR, memory_bytes=MAX_MEMORY_BYTES)
    sandbox = runtime.sandbox(unconfined=resources.unconfined_code)
    async with (
        runtime.shared(run_guest_script, lambda: asyncio.Semaphore(_cpu_count())),
        sandbox.open(limits, {"begin": begin, "report": report}) as kernel,
    ):
        source = inspect.getsource(script) + _GUEST_ENTRY_POINT
        cell = asyncio.create_task(kernel.run(source, {"request": request}))
        try:
            await asyncio.wait([cell, outcome], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
            if outcome.done():
                return outcome.result()
            return _result_without_report(cell.result().error)
        finally:
            for task in (cell, *tasks):
                task.cancel()
            await asyncio.gather(cell, *tasks, return_exceptions=True)


def _result_without_report(error: CellError | None) -> GuestResult:
    if error is None:
        return GuestResult(failure="crash", cause="it ended without a result")
    kind = "crash" if error.kind == "exception" else error.kind
    return GuestResult(failure=kind, cause=error.message)


async def _wait_for_time_limit(seconds: float, pid: int) -> None:
    """Sleep until a process has used its time limit, not counting time spent waiting for a core."""
    started, before = time.monotonic(), _thread_schedstats(pid)
    remaining = seconds
    while remaining > 0:
        await asyncio.sleep(max(remaining, 0.02))
        running = waiting = 0.0
        for thread, (ran, waited) in _thread_schedstats(pid).items():
            ran_before, waited_before = before.get(thread, (0.0, 0.0))
            running, waiting = running + ran - ran_before, waiting + waited - waited_before
        # Threads' waits may overlap, so charge at least the CPU time that they really used.
        remaining = seconds - max(running, time.monotonic() - started - waiting)


def _thread_schedstats(pid: int) -> dict[str, tuple[float, float]]:
    """Each thread's seconds on a CPU and in the run queue, from Linux's `/proc`. Else empty."""
    try:
        threads = list(Path(f"/proc/{pid}/task").iterdir())
        fields = {thread.name: (thread / "schedstat").read_text().split() for thread in threads}
    except OSError:
        return {}
    return {name: (int(ran) / 1e9, int(waited) / 1e9) for name, (ran, waited, _) in fields.items()}


def _cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class ProgramFormat(TextAnswerFormat[str]):
    """An answer that is a Python program: the reply's last code block that parses."""

    prompt_name = "code"
    missing_message = "it has no fenced python block that parses"

    def find(self, text: str) -> str | None:
        blocks = code_blocks(text, "inline")[::-1]
        for labels in (("python", "py", "python3"), ("",)):
            for content in (content for label, content in blocks if label in labels):
                # A block inside a list item is indented as a whole.
                for code in (content.strip(), textwrap.dedent(content).strip()):
                    if code and code[0] not in "{[" and parse_python(code):
                        return code
        return None

    def vote_key(self, value: str) -> object:
        return value.split()


@dataclass(frozen=True)
class ProgramTest:
    """One test case of a programming problem."""

    input: Any
    """The arguments if `function` is set, and else the standard input."""
    expected: Any = None
    function: str | None = None


@dataclass(frozen=True, kw_only=True)
class ProgramResult:
    """The outcome of running a model-written program in the sandbox."""

    status: int | None = None
    """The exit status, or None if the program was killed."""
    stdout: str = ""
    stderr: str = ""
    value: Any = None
    """The return value, if a function was called."""
    failure: str | None = None
    """The kind of failure, such as "timeout" or "error", or None on success."""
    cause: str = ""


async def run_program(
    code: str, test: ProgramTest, seconds: float, resources: BenchmarkResources, prelude: str = ""
) -> ProgramResult:
    """Run a Python program on a test's input in a fresh sandbox, which never sees `expected`.

    `prelude` is code that runs first, such as the imports that a benchmark provides.
    """
    stdin, arguments = ("", test.input) if test.function else (test.input, ())
    request = {
        "code": replace_surrogates(code),
        "prelude": prelude,
        "stdin": replace_surrogates(stdin).encode(),
        "function": test.function,
        "arguments": await asyncio.to_thread(code_guest.encode_value, list(arguments)),
    }
    outcome = await run_guest_script(code_guest, request, seconds, resources)
    if outcome.failure:
        return ProgramResult(failure=outcome.failure, cause=outcome.cause)
    try:
        return await asyncio.to_thread(_parse_program_report, outcome.report, test.function)
    except (*PARSE_ERRORS, AttributeError):
        return ProgramResult(failure="error", cause="its result cannot be read")


def _parse_program_report(report: Any, function: str | None) -> ProgramResult:
    """Turn the sandbox's raw report into a result, classifying any failure by its stderr."""
    status, stdout, stderr, result = report
    stdout, stderr = stdout.decode(errors="replace"), stderr.decode(errors="replace")
    if status == 0 and (result is not None or not function):
        value = code_guest.decode_value(result) if function else None
        return ProgramResult(status=0, stdout=stdout, stderr=stderr, value=value)
    last_line = one_line(stderr.strip().rpartition("\n")[2])
    failure, cause = "error", last_line or f"it exited with status {status}"
    if last_line.startswith("MemoryError"):
        failure, cause = "memory", "it ran out of memory"
    elif last_line.endswith("File too large"):
        failure, cause = "output_limit", "it wrote too much"
    elif last_line.endswith("Operation not permitted"):
        failure, cause = "forbidden", "it tried to start a process or to leave the sandbox"
    elif frames := re.findall(rf'"{code_guest.FILENAME}", (line \d{{1,9}})', stderr):
        cause += f" ({frames[-1]})"
    return ProgramResult(
        status=int(status), stdout=stdout, stderr=stderr, failure=failure, cause=cause
    )


@dataclass
class PythonExec(Capability):
    """Run a Python program in a fresh interpreter, with no network. Gives its exit code, standard
    output and standard error. Nothing is kept between calls."""

    name = "python_exec"

    class Args(VerbatimArguments):
        code: str
        stdin: str = ""
        """The program's standard input."""
        timeout_s: float | None = Field(None, gt=0)
        """Seconds, to stop it sooner than the usual limit does."""

    resources: BenchmarkResources
    seconds: float
    output_chars: int

    async def run(self, args: Args, context: Context) -> Evidence:
        seconds = min(args.timeout_s or self.seconds, self.seconds)
        run = await run_program(args.code, ProgramTest(args.stdin), seconds, self.resources)
        if run.status is None:
            return Evidence(f"Stopped ({run.failure}): {run.cause}")
        lines = [f"exit code: {run.status}"]
        for stream, text in (("stdout", run.stdout), ("stderr", run.stderr)):
            excerpt = truncate_middle(text.rstrip("\n"), self.output_chars, even=True)
            lines += [f"{stream}:", excerpt or "(empty)"]
        return Evidence("\n".join(lines))
