"""Writing a script for an objective, in a chat of its own that sees no image."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Protocol

from openvlharness.base.errors import ToolError
from openvlharness.base.packaged import prompt_text
from openvlharness.context import Context, Sampling
from openvlharness.models.messages import Message, Request
from openvlharness.models.model import Model

FENCED = re.compile(
    r"```[ \t]*+(\w*+)[ \t]*+\n(.*?)(?:^[ \t]*+```|```\s*+\Z|\Z)", re.DOTALL | re.MULTILINE
)


@dataclass(frozen=True)
class FailedScript:
    code: str
    observation: str


class Coder(Protocol):
    async def write(
        self, objective: str, catalogue: str, context: Context, failed: FailedScript | None = None
    ) -> str:
        """Python for `objective` over what `catalogue` describes, mending `failed` if given."""
        ...


class ModelCoder:
    def __init__(self, model: Model, sampling: Sampling | None = None) -> None:
        self._model = model
        self._sampling = sampling or Sampling()
        self._system = Message("system", (prompt_text(__package__, "coder"),))

    async def write(
        self, objective: str, catalogue: str, context: Context, failed: FailedScript | None = None
    ) -> str:
        task = f"{catalogue}\n\nObjective: {objective}"
        messages = [self._system, Message("user", (task,), purpose="question")]
        if failed is not None:
            messages += [
                Message("assistant", (f"```python\n{failed.code}\n```",)),
                Message("user", (failed.observation, "Write the whole script again, corrected.")),
            ]
        request = Request(tuple(messages), role="coder", sampling=self._sampling)
        if code := script_in((await self._model.complete(request, context)).text):
            return code
        raise ToolError("no code was written for this objective; state it more concretely")


def script_in(reply: str) -> str:
    """The first Python block, closed or not. A reply without fences is taken as code."""
    blocks = FENCED.findall(reply)
    python = [code for language, code in blocks if language.lower().startswith("py")]
    return str((python or [code for _, code in blocks] or [reply])[0]).strip("\n")
