"""One model with its tools, as a solver."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from openvlharness.agents.answer import Answer
from openvlharness.agents.code.baselines import Baseline
from openvlharness.agents.code.strategy import CodeLoop
from openvlharness.agents.code.workshop import Workshop
from openvlharness.agents.conversation import Conversation
from openvlharness.agents.dialogue import SOLVER, Dialogue, Strategy
from openvlharness.agents.direct import Direct
from openvlharness.agents.guided.embedding_router import EmbeddingRouter
from openvlharness.agents.guided.strategy import Guided
from openvlharness.agents.question import Question
from openvlharness.agents.solver import Layout, Member
from openvlharness.agents.tools import LoopSettings, ToolLoop
from openvlharness.base.errors import ConfigError, RejectedError
from openvlharness.base.text import nearest
from openvlharness.capabilities.toolbox import Toolbox
from openvlharness.context import Context
from openvlharness.media.video.clip import VideoSettings
from openvlharness.models.model import Model
from openvlharness.models.profile import Profile

StrategyName = Literal["tools", "guided", "code", "direct"]


@dataclass(frozen=True)
class Agent:
    """With no `strategy`, a video gets `code` where that can work.

    Otherwise the model gets `tools` if it can call them, and `guided` if not.
    """

    model: Model
    toolbox: Toolbox = field(default_factory=Toolbox)
    strategy: StrategyName | None = None
    prompt: str | None = None
    loop: LoopSettings = field(default_factory=LoopSettings)
    router: EmbeddingRouter | None = None
    new_context: Callable[[], Context] = Context
    video: VideoSettings = field(default_factory=VideoSettings)
    workshop: Workshop | None = None
    # Kept so that only the first question pays for finding out.
    _refusals: list[RejectedError] = field(default_factory=list, repr=False)

    def start(self, context: Context | None = None) -> Conversation:
        return Conversation(self._dialogue(context), self._choose, self.video)

    async def solve(self, question: Question, context: Context | None = None) -> Answer:
        async with self.start(context) as conversation:
            conversation.add(question)
            return await conversation.run()

    async def layout(self, context: Context | None = None) -> Layout:
        dialogue = self._dialogue(context)
        dialogue.profile = await self.model.profile(dialogue.context)
        return Layout((Member(SOLVER, SOLVER),), {SOLVER: self._choose(dialogue, None).prompt})

    def variant(
        self, *, prompts: Mapping[str, str] | None = None, off: Collection[str] = ()
    ) -> Self:
        if off:
            raise ConfigError("a lone agent has no member that can be switched off")
        if unknown := set(prompts or ()) - {SOLVER}:
            role = min(unknown)
            raise ConfigError(f"a lone agent has no role '{role}'; {nearest(role, [SOLVER])}")
        return replace(self, prompt=(prompts or {}).get(SOLVER, self.prompt))

    def strategy_for(self, profile: Profile, *, video: bool = False) -> StrategyName:
        """What a conversation will use, unless its server turns out to refuse tools."""
        if self.strategy:
            return self.strategy
        if video and profile.writes_code and self.workshop and not self.workshop.obstacle():
            return "code"
        return "tools" if profile.calls_tools else "guided"

    def _dialogue(self, context: Context | None) -> Dialogue:
        return Dialogue(self.model, self.toolbox, context or self.new_context())

    def _choose(self, dialogue: Dialogue, refusal: RejectedError | None) -> Strategy:
        if refusal is not None:
            if self.strategy is not None or not dialogue.toolbox:
                raise RejectedError(f"{refusal}; enable them there, or use --strategy guided")
            self._refusals[:] = [refusal]
        profile, workshop = dialogue.profile, self.workshop
        match self._announced_strategy(dialogue):
            case "code" if workshop and profile.writes_code:
                return CodeLoop(dialogue, self.prompt, workshop.settings, workshop.new_session)
            case "code":
                raise ConfigError(f"{self.model.name} cannot write code; use --strategy guided")
            case "direct" if workshop and workshop.baseline:
                return Baseline(dialogue, self.prompt, workshop.baseline, workshop.settings)
            case "direct":
                return Direct(dialogue, self.prompt)
            case "tools" if not profile.calls_tools:
                raise ConfigError(f"{self.model.name} cannot call tools; use --strategy guided")
            case "tools":
                return ToolLoop(dialogue, self.prompt, self.loop)
            case _:
                return Guided(dialogue, self.prompt, self.router)

    def _announced_strategy(self, dialogue: Dialogue) -> StrategyName:
        """If it is not the one that the model could have had, the record says why."""
        profile, context = dialogue.profile, dialogue.context
        name = self.strategy_for(profile, video=dialogue.has_video)
        if self.strategy or name == "code":
            return name
        if dialogue.has_video and profile.writes_code and self.workshop:
            obstacle = self.workshop.obstacle()
            context.degrade("strategy_fallback", f"Working without code: {obstacle}")
        if self._refusals:
            reason = f"Using the guided strategy, because {self._refusals[0]}"
            context.degrade("strategy_fallback", reason)
            return "guided"
        return name
