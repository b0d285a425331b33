"""The single-agent solver: one model with its tools, and the choice of its strategy."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

from openvlharness.agents.conversation import Conversation
from openvlharness.agents.settings import AgentSection, StrategyName
from openvlharness.agents.strategy import SOLVER_ROLE, ConversationState, DirectStrategy, Strategy
from openvlharness.agents.tool_calling import ToolCallingStrategy
from openvlharness.agents.types import Answer, LayoutMember, Question, SolverLayout
from openvlharness.base.errors import ConfigError, RejectedError
from openvlharness.base.text import did_you_mean
from openvlharness.context import Context
from openvlharness.media.video_settings import VideoSettings
from openvlharness.models.types import ChatModel, ModelProfile
from openvlharness.tools.base import Toolbox

if TYPE_CHECKING:  # the code and guided strategies are large, so they are imported when chosen
    from openvlharness.agents.code.strategy import CodeEnvironment
    from openvlharness.agents.guided.routing import EmbeddingRouter
    from openvlharness.backends.identity import IndividualMatcher


@dataclass(frozen=True, kw_only=True)
class Agent:
    """A solver that answers with one model and a set of tools."""

    model: ChatModel
    toolbox: Toolbox
    settings: AgentSection
    video: VideoSettings
    new_context: Callable[[], Context]
    load_router: Callable[[], EmbeddingRouter]
    """Returns the guided strategy's question router, building it on first use."""
    new_matcher: Callable[[], IndividualMatcher]
    """Creates what the guided strategy uses to tell tracked individuals apart."""
    load_code_environment: Callable[[], CodeEnvironment]
    """Returns the code strategy's settings and kernel factory, building them on first use."""
    code_baseline: bool = False
    """Whether the `code.baseline` setting replaces the direct strategy."""
    prompt: str | None = None
    """A system prompt that replaces the strategy's default."""
    # Remembered so that only the first question pays for a request that the server rejects.
    _tool_rejections: list[RejectedError] = field(default_factory=list, repr=False)

    def start(
        self,
        context: Context | None = None,
        *,
        repair: bool = True,
        answer_part: Callable[[str], str] = str,
    ) -> Conversation:
        """Start a multi-turn conversation. `Conversation` describes the options."""
        state = self._new_state(context)
        return Conversation(state, self._create_strategy, repair=repair, answer_part=answer_part)

    async def solve(self, question: Question, context: Context | None = None) -> Answer:
        async with self.start(context) as conversation:
            conversation.add(question)
            return await conversation.run()

    async def layout(self, context: Context | None = None) -> SolverLayout:
        state = self._new_state(context)
        state.profile = await self.model.profile(state.context)
        strategy = self._create_strategy(state, None)
        specs = self.toolbox.specs(state.profile.box_format) if strategy.calls_tools else {}
        members, prompts = (LayoutMember(SOLVER_ROLE, SOLVER_ROLE),), {SOLVER_ROLE: strategy.prompt}
        return SolverLayout(members, prompts, tools={SOLVER_ROLE: [*specs.values()]})

    def variant(
        self, *, prompts: Mapping[str, str] | None = None, off: Collection[str] = ()
    ) -> Self:
        if off:
            raise ConfigError("a single agent has no member that can be switched off")
        if unknown := set(prompts or ()) - {SOLVER_ROLE}:
            role = min(unknown)
            hint = did_you_mean(role, [SOLVER_ROLE])
            raise ConfigError(f"a single agent has no role '{role}'; {hint}")
        return replace(self, prompt=(prompts or {}).get(SOLVER_ROLE, self.prompt))

    def strategy_for(self, profile: ModelProfile, *, video: bool = False) -> type[Strategy]:
        """Return the strategy class that the agent will use, unless its server rejects tools."""
        match self._preferred_strategy(profile, video):
            case "code":
                from openvlharness.agents.code.strategy import CodeStrategy

                return CodeStrategy
            case "guided":
                from openvlharness.agents.guided.strategy import GuidedStrategy

                return GuidedStrategy
            case "tools":
                return ToolCallingStrategy
            case "direct":
                return DirectStrategy

    def _new_state(self, context: Context | None) -> ConversationState:
        context = context or self.new_context()
        return ConversationState(
            self.model,
            self.toolbox,
            context,
            video=self.video,
            paper_prompts=self.settings.paper_prompts,
        )

    def _preferred_strategy(self, profile: ModelProfile, video: bool) -> StrategyName:
        if self.settings.strategy:
            return self.settings.strategy
        if video and profile.writes_code and not self.load_code_environment().unavailable_reason():
            return "code"
        return "tools" if profile.calls_tools else "guided"

    def _choose_strategy(self, state: ConversationState) -> StrategyName:
        """Pick the strategy of a conversation, and record a degradation if it is a fallback."""
        name = self._preferred_strategy(state.profile, state.has_video)
        if self.settings.strategy or name == "code":
            return name
        if state.has_video and state.profile.writes_code:
            reason = self.load_code_environment().unavailable_reason()
            state.context.degrade("strategy_fallback", f"Working without code: {reason}")
        if state.profile.writes_json and not state.profile.calls_tools and state.toolbox:
            state.context.note("no_tool_calls", f"{self.model.name} cannot call tools here")
        if self._tool_rejections:
            reason = f"Using the guided strategy, because {self._tool_rejections[0]}"
            state.context.degrade("strategy_fallback", reason)
            return "guided"
        return name

    def _create_strategy(
        self, state: ConversationState, rejection: RejectedError | None
    ) -> Strategy:
        if rejection is not None:
            if self.settings.strategy is not None or not state.toolbox:
                raise RejectedError(f"{rejection}; enable them there, or use --strategy guided")
            self._tool_rejections[:] = [rejection]
        match self._choose_strategy(state):
            case "tools" if not state.profile.calls_tools:
                raise ConfigError(f"{self.model.name} cannot call tools; use --strategy guided")
            case "tools":
                return ToolCallingStrategy(state, self.prompt, self.settings)
            case "code" if not state.profile.writes_code:
                raise ConfigError(f"{self.model.name} cannot write code; use --strategy guided")
            case "code":
                from openvlharness.agents.code.strategy import CodeStrategy

                code = self.load_code_environment()
                return CodeStrategy(state, self.prompt, code.settings, code.new_session)
            case "direct" if self.code_baseline:
                from openvlharness.agents.code.strategy import BaselineStrategy

                return BaselineStrategy(state, self.prompt, self.load_code_environment().settings)
            case "direct":
                return DirectStrategy(state, self.prompt)
            case "guided":
                from openvlharness.agents.guided.strategy import GuidedStrategy

                return GuidedStrategy(state, self.prompt, self.load_router(), self.new_matcher)
