"""The model that condenses search results and pages, in a chat of its own."""

from __future__ import annotations

from dataclasses import dataclass

from openvlharness.backends.web.protocols import Shortfall
from openvlharness.base.errors import OvlError
from openvlharness.base.json_text import json_values
from openvlharness.base.packaged import prompt_text
from openvlharness.base.text import Json
from openvlharness.context import Context, Sampling
from openvlharness.models.messages import Message, Part, Request
from openvlharness.models.model import Model


class UnusableReplyError(OvlError):
    """The model failed, or did not write what was asked for."""

    def __init__(self, reason: str, cause: str) -> None:
        super().__init__(cause)
        self.reason = reason

    def shortfall(self, kind: str, consequence: str) -> Shortfall:
        return Shortfall(kind, self.reason, f"{consequence}: {self}")


@dataclass(frozen=True)
class Auxiliary:
    """`role` names both the prompt and the usage. `keys` tell the wanted object from others."""

    model: Model
    role: str
    max_tokens: int
    keys: tuple[str, ...]

    async def ask(self, parts: list[Part], context: Context) -> Json | None:
        """The object that the model writes, or None if it is one that cannot write JSON."""
        messages = (
            Message("system", (prompt_text(__package__, self.role),)),
            Message("user", tuple(parts), purpose="question"),
        )
        sampling = Sampling(self.max_tokens, temperature=0)
        try:
            if not (await self.model.profile(context)).writes_json:
                return None
            reply = await self.model.complete(
                Request(messages, role=self.role, sampling=sampling), context
            )
        except OvlError as error:
            raise UnusableReplyError(type(error).__name__, str(error)) from None
        if not reply.text.strip():
            raise UnusableReplyError("empty_output", f"{self.model.name} wrote nothing")
        objects = [value for value in json_values(reply.text) if isinstance(value, dict)]
        if not objects:
            raise UnusableReplyError("unparseable_json", f"{self.model.name} wrote no JSON")
        return next((found for found in objects if found.keys() & self.keys), objects[0])
