"""Building an agent, its code environment and the complete solver from a configuration."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from openvlharness.agents.agent import Agent
from openvlharness.agents.code.kernel import KernelSession
from openvlharness.agents.code.kernel.calls import AskVlm, PerceptionBackends
from openvlharness.agents.code.prompt import PROMPT_SECTIONS
from openvlharness.agents.code.settings import CodePromptsSection
from openvlharness.agents.code.state import (
    ResolvedCodeSettings,
    RoleSampling,
)
from openvlharness.agents.code.strategy import CodeEnvironment
from openvlharness.agents.guided.routing import EmbeddingRouter
from openvlharness.agents.tool_calling import ToolLoopSettings
from openvlharness.agents.types import Solver
from openvlharness.api.reasoner import BuildRecipe, Reasoner
from openvlharness.backends.embedding import MiniLmEmbedder
from openvlharness.base.errors import ConfigError
from openvlharness.base.files import read_text
from openvlharness.base.text import did_you_mean
from openvlharness.bootstrap.context import BuildContext
from openvlharness.bootstrap.models import ConfiguredModels
from openvlharness.bootstrap.tools import build_tools
from openvlharness.config.models import ServedModelSpec, resolve_model
from openvlharness.config.schema import Config
from openvlharness.context import Context, QuestionBudget
from openvlharness.media.image import PixelCache
from openvlharness.memory import MemorySettings, WorkingMemory
from openvlharness.runtime import Runtime
from openvlharness.sandbox.guest.confine import confinement_problem
from openvlharness.tools.base import Tool, Toolbox


def build_code_environment(parts: BuildContext) -> CodeEnvironment:
    """Unless the strategy was named, its backends are made only when a video needs them."""
    config, unconfined = parts.config, parts.backends.python_executor_local.unconfined
    perception = cache(lambda: _build_perception(parts))

    def new_session(ask: AskVlm, toolbox: Toolbox) -> KernelSession:
        sandbox = parts.runtime.sandbox(unconfined=unconfined)
        return KernelSession(sandbox, perception(), config.code, ask=ask, toolbox=toolbox)

    def obstacle() -> str | None:
        if not unconfined and (problem := confinement_problem()):
            return f"code cannot be confined here ({problem}); --unconfined-code allows it"
        return None

    if config.agent.strategy == "code":
        if problem := obstacle():
            raise ConfigError(problem)
        perception()
    return CodeEnvironment(resolve_code_settings(config), new_session, obstacle)


def resolve_code_settings(config: Config) -> ResolvedCodeSettings:
    model = resolve_model(config)
    set_by_model = set(model.sampling.to_dict())
    if isinstance(model, ServedModelSpec):
        # A profile's `max_tokens` counts too, since a hosted model refuses more than its cap.
        set_by_model |= model.profile.model_fields_set & {"max_tokens"}
    return ResolvedCodeSettings.model_construct(
        **dict(config.code),
        sampling=RoleSampling.resolve(config.code.roles, set_by_model),
        prompt_overrides=_prompt_overrides(config.code.prompts),
    )


def _prompt_overrides(prompts: CodePromptsSection) -> dict[str, str]:
    for key, names in prompts:
        for name in (name for name in names if name not in PROMPT_SECTIONS):
            hint = did_you_mean(name, PROMPT_SECTIONS)
            raise ConfigError(f"code.prompts.{key}: there is no section '{name}'; {hint}")
    texts = {
        name: read_text(Path(file).expanduser(), ConfigError).strip()
        for name, file in prompts.override.items()
    }
    return texts | dict.fromkeys(prompts.exclude, "")


def _build_perception(parts: BuildContext) -> PerceptionBackends:
    from openvlharness.bootstrap.spatial import (
        build_spatial_backends,  # its worker clients import aiohttp
    )

    spatial, wanted = build_spatial_backends(parts), parts.config.code.tools
    perception = PerceptionBackends(
        reconstructor=spatial.reconstructor if "Reconstruct" in wanted else None,
        max_reconstruct_frames=parts.backends.reconstruct.max_frames,
        max_tracked_frames=parts.backends.tracking.max_frames,
    )
    if "SAM3" not in wanted:
        return perception
    return replace(
        perception,
        detector=spatial.detector,
        segmenter=spatial.segmenter,
        prompted_segmenter=spatial.outliner,
        tracker=spatial.tracker,
        tracks_every_frame=spatial.tracks_every_frame,
    )


def build_single_agent(
    parts: BuildContext, custom_tools: Sequence[Tool] = ()
) -> tuple[Agent, dict[str, str]]:
    """The agent, and for each default tool that is off, the reason."""
    config, runtime, settings = parts.config, parts.runtime, parts.config.agent
    tools, off = build_tools(parts)
    agent = Agent(
        parts.models.get(),
        Toolbox([*tools, *custom_tools], parallel=settings.parallel_tool_calls),
        settings.strategy,
        loop_settings=ToolLoopSettings(
            settings.max_iterations, settings.tool_choice, settings.prompt_bundle
        ),
        router=runtime.shared(
            EmbeddingRouter, lambda: EmbeddingRouter(MiniLmEmbedder(runtime.weights))
        ),
        new_context=partial(create_context, config, runtime.pixel_cache),
        video=config.video,
        code_environment=build_code_environment(parts),
    )
    return agent, off


def create_context(config: Config, pixels: PixelCache) -> Context:
    modules = {module.name: module for module in config.memory.modules}
    memory = MemorySettings(
        values="tool_context" in modules,
        urls="url" in modules,
        listed_pages=modules["url"].webpage_env_update_limit if "url" in modules else None,
        emit_policy=config.memory.emit_policy,
    )
    budget = QuestionBudget(config.agent.max_total_tokens, config.agent.max_seconds)
    return Context(WorkingMemory(memory, pixels), budget=budget, seed=config.agent.seed)


def build_solver(
    config: Config,
    shared_runtime: Runtime | None = None,
    custom_tools: Sequence[Tool] = (),
    custom_backends: Mapping[str, object] | None = None,
) -> Reasoner:
    runtime = shared_runtime or Runtime()
    parts = BuildContext(config, runtime, ConfiguredModels(config, runtime), custom_backends or {})
    solver, off, warnings = build_agent_or_team(parts, custom_tools)
    new_context = partial(create_context, config, runtime.pixel_cache)
    recipe = BuildRecipe(
        config,
        partial(
            build_solver,
            shared_runtime=runtime,
            custom_tools=custom_tools,
            custom_backends=custom_backends,
        ),
        (
            *(f"the tool {tool.name}" for tool in custom_tools),
            *(f"a backend for {key}" for key in sorted(custom_backends or ())),
        ),
    )
    return Reasoner(runtime, solver, new_context, recipe, shared_runtime is None, off, warnings)


def build_agent_or_team(
    parts: BuildContext, custom_tools: Sequence[Tool] = ()
) -> tuple[Solver, dict[str, str], tuple[str, ...]]:
    """The solver, why each default tool that is off is so, and what is doubtful in the set-up."""
    if parts.config.team.topology:
        from openvlharness.bootstrap.team import build_team

        team, off = build_team(parts, custom_tools)
        return team, off, team.warnings()
    agent, off = build_single_agent(parts, custom_tools)
    return agent.variant(prompts=parts.config.team.prompts), off, ()
