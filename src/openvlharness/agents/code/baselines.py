"""The two no-tool baselines that the code strategy is measured against."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from openvlharness.agents.code.boxed import boxed_or_whole
from openvlharness.agents.code.pictures import as_sent
from openvlharness.agents.code.settings import CodeSettings
from openvlharness.agents.dialogue import Dialogue
from openvlharness.agents.direct import Direct
from openvlharness.base.packaged import prompt_text
from openvlharness.models.messages import Reply

BaselineName = Literal["cot", "direct"]


class Baseline(Direct):
    """`cot` reasons and boxes its answer. `direct` has no system prompt, only a closing line."""

    def __init__(
        self, dialogue: Dialogue, prompt: str | None, kind: BaselineName, settings: CodeSettings
    ) -> None:
        self._kind = kind
        self._settings = settings
        super().__init__(dialogue, prompt)

    def default_prompt(self) -> str:
        return prompt_text(__package__, f"baseline_{self._kind}")

    async def step(self) -> Reply:
        parts = as_sent(self.dialogue.said[-1], self._settings.image_long_edge).parts
        prompt, parts = (self.prompt, parts) if self._kind == "cot" else ("", (*parts, self.prompt))
        reply = await self.dialogue.ask_once(prompt, parts, sampling=self._settings.roles.general)
        return replace(reply, message=replace(reply.message, parts=(boxed_or_whole(reply.text),)))
