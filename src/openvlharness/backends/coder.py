"""The coding tool's backend: a separate, text-only chat in which a model writes a script."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from openvlharness.base.errors import ToolError
from openvlharness.base.files import load_prompt
from openvlharness.base.parsing import code_blocks
from openvlharness.context import Context, SamplingOptions
from openvlharness.models.types import ChatMessage, ChatModel, ModelRequest


@dataclass(frozen=True)
class FailedScript:
    """A script that failed, with the output that the model needs to fix it."""

    code: str
    observation: str


class CodeWriter(Protocol):
    """A backend that writes Python scripts for the coding tool."""

    async def write(
        self, objective: str, catalogue: str, context: Context, failed: FailedScript | None = None
    ) -> str:
        """Write a Python script for `objective`, using the variables listed in `catalogue`.

        If `failed` is given, the new script is a corrected version of it.
        """
        ...


class ModelCodeWriter:
    """A code writer that asks a chat model for the script."""

    def __init__(self, model: ChatModel, sampling: SamplingOptions | None = None) -> None:
        self._model = model
        self._sampling = sampling or SamplingOptions()
        self._system = ChatMessage("system", (load_prompt(__package__, "coder"),))

    async def write(
        self, objective: str, catalogue: str, context: Context, failed: FailedScript | None = None
    ) -> str:
        task = f"{catalogue}\n\nObjective: {objective}"
        messages = [self._system, ChatMessage("user", (task,), purpose="question")]
        if failed is not None:
            retry = failed.observation, "Write the whole script again, corrected."
            messages.append(ChatMessage("assistant", (f"```python\n{failed.code}\n```",)))
            messages.append(ChatMessage("user", retry))
        request = ModelRequest(tuple(messages), role="coder", sampling=self._sampling)
        if code := extract_script((await self._model.complete(request, context)).text):
            return code
        raise ToolError("no code was written for this objective; state it more concretely")


def extract_script(reply: str) -> str:
    """Return a reply's first Python code block, or the whole reply if it has no fences."""
    blocks = code_blocks(reply)
    python = [block for block in blocks if block.language.startswith("py")]
    return ((python or blocks)[0].code if blocks else reply).strip("\n")
