"""Building an agent or a team from a configuration."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

from openvlharness.agents.agent import Agent
from openvlharness.agents.types import Solver
from openvlharness.api.finding import ImageFinder
from openvlharness.api.reading import FileReader
from openvlharness.api.reasoner import BuildRecipe, Reasoner
from openvlharness.builders.context import BuildContext
from openvlharness.builders.counting import resolve_counter
from openvlharness.builders.models import ConfiguredModels
from openvlharness.builders.tools import (
    build_grounding_tool,
    build_individual_matcher,
    build_individual_tracker,
    build_page_reader,
    build_speech_backend,
    build_tools,
)
from openvlharness.config.schema import Config
from openvlharness.context import Context, QuestionBudget
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.memory import MemorySettings, WorkingMemory
from openvlharness.runtime import Runtime
from openvlharness.tools.base import Tool, Toolbox

if TYPE_CHECKING:  # the code and guided strategies are large, so they are imported when chosen
    from openvlharness.agents.code.strategy import CodeEnvironment
    from openvlharness.agents.guided.routing import EmbeddingRouter


class SolverSetup(NamedTuple):
    """An agent or a team, with what the user should be told about its set-up."""

    solver: Solver
    disabled_tools: dict[str, str]
    """The default tools that cannot run here, each with the reason."""
    warnings: tuple[str, ...] = ()


def build_solver(
    config: Config,
    shared_runtime: Runtime | None = None,
    custom_tools: Sequence[Tool] = (),
    custom_backends: Mapping[str, object] | None = None,
) -> Reasoner:
    """Build the `Reasoner` for a validated configuration. It closes its runtime, unless shared."""
    runtime, backends = shared_runtime or Runtime(), custom_backends or {}
    build = BuildContext(config, runtime, ConfiguredModels(config, runtime), backends)
    built = build_agent_or_team(build, custom_tools)
    custom = [f"the tool {tool.name}" for tool in custom_tools]
    custom += [f"a backend for {key}" for key in sorted(backends)]
    recipe = BuildRecipe(
        config, lambda other: build_solver(other, runtime, custom_tools, backends), tuple(custom)
    )
    return Reasoner(
        runtime=runtime,
        _solver=built.solver,
        new_context=partial(create_context, config, runtime.pixel_cache),
        recipe=recipe,
        _reader=FileReader(partial(build_page_reader, build), partial(build_speech_backend, build)),
        _load_tracker=partial(build_individual_tracker, build),
        _finder=ImageFinder(
            cache(partial(build_grounding_tool, build)),
            cache(partial(resolve_counter, build)),
            cache(partial(build_page_reader, build)),
        ),
        _owns_runtime=shared_runtime is None,
        disabled_tools=built.disabled_tools,
        warnings=built.warnings,
    )


def build_agent_or_team(build: BuildContext, custom_tools: Sequence[Tool] = ()) -> SolverSetup:
    """Build a team if the configuration names a topology, and otherwise a single agent."""
    if build.config.team.topology:
        from openvlharness.builders.team import build_team

        team, disabled_tools = build_team(build, custom_tools)
        return SolverSetup(team, disabled_tools, team.warnings())
    agent, disabled_tools = build_single_agent(build, custom_tools)
    return SolverSetup(agent.variant(prompts=build.config.team.prompts), disabled_tools)


def build_single_agent(
    build: BuildContext, custom_tools: Sequence[Tool] = ()
) -> tuple[Agent, dict[str, str]]:
    """Build one agent. Also return the default tools that cannot run, each with the reason."""
    config = build.config
    tools, disabled_tools = build_tools(build)
    agent = Agent(
        model=build.models.get(),
        toolbox=Toolbox([*tools, *custom_tools], parallel=config.agent.parallel_tool_calls),
        settings=config.agent,
        video=config.video,
        new_context=partial(create_context, config, build.runtime.pixel_cache),
        load_router=partial(_shared_router, build.runtime),
        new_matcher=partial(build_individual_matcher, build),
        load_code_environment=cache(partial(_build_code_environment, build)),
        code_baseline=config.code.baseline is not None,
    )
    if config.agent.strategy == "code" or config.code.prompts.model_fields_set:
        agent.load_code_environment()  # so that a mistake in its settings is reported now
    return agent, disabled_tools


def create_context(config: Config, pixel_cache: PixelCache) -> Context:
    """Create the context of a new question: empty memory, a full budget, and the seed."""
    modules = {module.name: module for module in config.memory.modules}
    memory = MemorySettings(
        values="tool_context" in modules,
        urls="url" in modules,
        listed_pages=modules["url"].webpage_env_update_limit if "url" in modules else None,
        emit_policy=config.memory.emit_policy,
        details=config.memory.details,
    )
    budget = QuestionBudget(config.agent.max_total_tokens, config.agent.max_seconds)
    return Context(
        WorkingMemory(memory, pixel_cache),
        budget=budget,
        seed=config.agent.seed,
        checked_only=config.agent.checked_only,
    )


def _shared_router(runtime: Runtime) -> EmbeddingRouter:
    from openvlharness.agents.guided.language import MULTILINGUAL_MODEL, QuestionTranslator
    from openvlharness.agents.guided.routing import EmbeddingRouter
    from openvlharness.backends.embedding import MiniLmEmbedder

    def create() -> EmbeddingRouter:
        translator = QuestionTranslator(MiniLmEmbedder(runtime.weights, MULTILINGUAL_MODEL))
        return EmbeddingRouter(MiniLmEmbedder(runtime.weights), translator)

    return runtime.shared(EmbeddingRouter, create)


def _build_code_environment(build: BuildContext) -> CodeEnvironment:
    from openvlharness.builders.code import build_code_environment

    return build_code_environment(build)
