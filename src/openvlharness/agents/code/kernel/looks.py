"""The host's side of `vlm`."""

from __future__ import annotations

from collections.abc import Sequence

from openvlharness.agents.code.kernel.calls import Calls
from openvlharness.agents.code.kernel.settings import Ask, Role
from openvlharness.base.errors import RejectedError, ToolError
from openvlharness.base.packaged import prompt_text
from openvlharness.base.text import well_formed
from openvlharness.capabilities.tool import Evidence
from openvlharness.context import Context
from openvlharness.models.messages import Message, Picture

ROLES: dict[str, Role] = {"locate": "vlm_grounding", "ask_with_thinking": "vlm"}
MOST_IMAGES = 64


class Looks:
    def __init__(self, calls: Calls, ask: Ask | None) -> None:
        self._calls = calls
        self._ask = ask

    async def vlm(self, kind: str, sent: Sequence[object], question: str) -> str:
        if (ask := self._ask) is None:
            raise ToolError("vlm is not available here")
        role, question = ROLES[kind], well_formed(question)
        images = await self._calls.pictures(sent[:MOST_IMAGES])
        pictures = [
            Picture(image, caption=f"Image {number}:" if len(images) > 1 else "")
            for number, image in enumerate(images, 1)
        ]
        messages = (
            Message("system", (prompt_text(__package__, kind),)),
            Message("user", (*pictures, question), purpose="question"),
        )

        async def work(context: Context) -> tuple[str, Evidence]:
            try:
                reply = (await ask(role, messages, context)).strip()
            except RejectedError as error:
                raise ToolError(str(error)) from error
            if not reply:
                raise ToolError("the model's reply was empty")
            return reply, Evidence(reply)

        args = {"images": [self._calls.named(image) for image in images], "question": question}
        made = self._calls.made
        try:
            return await self._calls.perform(f"vlm.{kind}", args, work)
        except ToolError as error:
            if self._calls.made == made:  # over the limit, which should end a loop
                raise
            return f"[VLM Error] {error}"
