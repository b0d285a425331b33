"""One model with its tools, as a solver."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from openvlharness.agents.code.strategy import BaselineStrategy, CodeEnvironment, CodeStrategy
from openvlharness.agents.conversation import Conversation
from openvlharness.agents.guided.routing import EmbeddingRouter
from openvlharness.agents.guided.strategy import GuidedStrategy
from openvlharness.agents.strategy import SOLVER_ROLE, ConversationState, DirectStrategy, Strategy
from openvlharness.agents.tool_calling import ToolCallingStrategy, ToolLoopSettings
from openvlharness.agents.types import Answer, LayoutMember, Question, SolverLayout
from openvlharness.base.errors import ConfigError, RejectedError
from openvlharness.base.text import did_you_mean
from openvlharness.context import Context
from openvlharness.media.video_settings import VideoSettings
from openvlharness.models.types import ChatModel, ModelProfile
from openvlharness.tools.base import Toolbox

StrategyName = Literal["tools", "guided", "code", "direct"]


@dataclass(frozen=True)
class Agent:
    """With no `strategy`, a video gets `code` where that can work.

    Otherwise the model gets `tools` if it can call them, and `guided` if not.
    """

    model: ChatModel
    toolbox: Toolbox = field(default_factory=Toolbox)
    strategy: StrategyName | None = None
    prompt: str | None = None
    loop_settings: ToolLoopSettings = field(default_factory=ToolLoopSettings)
    router: EmbeddingRouter | None = None
    new_context: Callable[[], Context] = Context
    video: VideoSettings = field(default_factory=VideoSettings)
    code_environment: CodeEnvironment | None = None
    # Kept so that only the first question pays for finding out.
    _tool_rejections: list[RejectedError] = field(default_factory=list, repr=False)

    def start(self, context: Context | None = None) -> Conversation:
        return Conversation(self._new_state(context), self._create_strategy, self.video)

    async def solve(self, question: Question, context: Context | None = None) -> Answer:
        async with self.start(context) as conversation:
            conversation.add(question)
            return await conversation.run()

    async def layout(self, context: Context | None = None) -> SolverLayout:
        dialogue = self._new_state(context)
        dialogue.profile = await self.model.profile(dialogue.context)
        return SolverLayout(
            (LayoutMember(SOLVER_ROLE, SOLVER_ROLE),),
            {SOLVER_ROLE: self._create_strategy(dialogue, None).prompt},
        )

    def variant(
        self, *, prompts: Mapping[str, str] | None = None, off: Collection[str] = ()
    ) -> Self:
        if off:
            raise ConfigError("a lone agent has no member that can be switched off")
        if unknown := set(prompts or ()) - {SOLVER_ROLE}:
            role = min(unknown)
            raise ConfigError(
                f"a lone agent has no role '{role}'; {did_you_mean(role, [SOLVER_ROLE])}"
            )
        return replace(self, prompt=(prompts or {}).get(SOLVER_ROLE, self.prompt))

    def strategy_for(self, profile: ModelProfile, *, video: bool = False) -> StrategyName:
        """What a conversation will use, unless its server turns out to refuse tools."""
        if self.strategy:
            return self.strategy
        if (
            video
            and profile.writes_code
            and self.code_environment
            and not self.code_environment.unavailable_reason()
        ):
            return "code"
        return "tools" if profile.calls_tools else "guided"

    def _new_state(self, context: Context | None) -> ConversationState:
        return ConversationState(self.model, self.toolbox, context or self.new_context())

    def _create_strategy(
        self, dialogue: ConversationState, refusal: RejectedError | None
    ) -> Strategy:
        if refusal is not None:
            if self.strategy is not None or not dialogue.toolbox:
                raise RejectedError(f"{refusal}; enable them there, or use --strategy guided")
            self._tool_rejections[:] = [refusal]
        profile, workshop = dialogue.profile, self.code_environment
        match self._resolve_strategy_name(dialogue):
            case "code" if workshop and profile.writes_code:
                return CodeStrategy(dialogue, self.prompt, workshop.settings, workshop.new_session)
            case "code":
                raise ConfigError(f"{self.model.name} cannot write code; use --strategy guided")
            case "direct" if workshop and workshop.settings.baseline:
                return BaselineStrategy(dialogue, self.prompt, workshop.settings)
            case "direct":
                return DirectStrategy(dialogue, self.prompt)
            case "tools" if not profile.calls_tools:
                raise ConfigError(f"{self.model.name} cannot call tools; use --strategy guided")
            case "tools":
                return ToolCallingStrategy(dialogue, self.prompt, self.loop_settings)
            case _:
                return GuidedStrategy(dialogue, self.prompt, self.router)

    def _resolve_strategy_name(self, dialogue: ConversationState) -> StrategyName:
        """If it is not the one that the model could have had, the record says why."""
        profile, context = dialogue.profile, dialogue.context
        name = self.strategy_for(profile, video=dialogue.has_video)
        if self.strategy or name == "code":
            return name
        if dialogue.has_video and profile.writes_code and self.code_environment:
            obstacle = self.code_environment.unavailable_reason()
            context.degrade("strategy_fallback", f"Working without code: {obstacle}")
        if self._tool_rejections:
            reason = f"Using the guided strategy, because {self._tool_rejections[0]}"
            context.degrade("strategy_fallback", reason)
            return "guided"
        return name
