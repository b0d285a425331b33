"""The baseline: the model alone."""

from __future__ import annotations

from openvlharness.agents.dialogue import Strategy
from openvlharness.base.packaged import prompt_text
from openvlharness.models.messages import Reply


class Direct(Strategy):
    name = "direct"

    def default_prompt(self) -> str:
        return prompt_text(__package__, "brief" if self.dialogue.profile.brief else "direct")

    async def step(self) -> Reply:
        return await self.dialogue.ask_once(self.prompt, self.dialogue.said[-1].parts)
