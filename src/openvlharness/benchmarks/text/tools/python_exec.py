"""Trying a program out."""

from __future__ import annotations

from pydantic import Field

from openvlharness.base.text import clipped
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.text.code.programs import run_program
from openvlharness.benchmarks.text.tools.toolkit import Verbatim
from openvlharness.capabilities.tool import Capability, Evidence
from openvlharness.context import Context


class PythonExec(Capability):
    """Run a Python program in a fresh interpreter, with no network. Gives its exit code, standard
    output and standard error. Nothing is kept between calls."""

    name = "python_exec"

    class Args(Verbatim):
        code: str
        stdin: str = ""
        """The program's standard input."""
        timeout_s: float | None = Field(None, gt=0)
        """Seconds, to stop it sooner than the usual limit does."""

    def __init__(self, resources: Resources, seconds: float, output_chars: int) -> None:
        self._resources = resources
        self._seconds = seconds
        self._output_chars = output_chars

    async def run(self, args: Args, context: Context) -> Evidence:
        seconds = min(args.timeout_s or self._seconds, self._seconds)
        run = await run_program(args.code, seconds, self._resources, stdin=args.stdin)
        if run.status is None:
            return Evidence(f"Stopped ({run.failure}): {run.cause}")
        lines = [f"exit code: {run.status}"]
        for stream, text in (("stdout", run.stdout), ("stderr", run.stderr)):
            shown = clipped(text.rstrip("\n"), self._output_chars, even=True)
            lines += [f"{stream}:", shown or "(empty)"]
        return Evidence("\n".join(lines))
