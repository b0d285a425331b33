"""Building a team. Each role is an agent that is built from a copy of the configuration."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from openvlharness.backends.cache import ResultCache
from openvlharness.base.errors import ConfigError
from openvlharness.base.text import did_you_mean
from openvlharness.builders.context import BuildContext
from openvlharness.builders.solver import build_single_agent, create_context
from openvlharness.builders.tools import operations_by_key, plugin_tool_names
from openvlharness.config.models import LocalModelSpec, resolve_model
from openvlharness.config.schema import CapabilitiesSection, Config, ToolsSection
from openvlharness.config.team import (
    CentralizedLineup,
    DecentralizedLineup,
    ResolvedTeam,
    TeamSection,
    resolve_team,
)
from openvlharness.teams.centralized import CentralizedTopology
from openvlharness.teams.formats import get_message_format
from openvlharness.teams.member import MemberSpec
from openvlharness.teams.team import Team, TeamTopology
from openvlharness.teams.topologies import (
    DecentralizedTopology,
    IndependentTopology,
    SequentialTopology,
    SingleTopology,
)
from openvlharness.tools.base import Tool

ALL_TOOLS = "all"


def build_team(
    build: BuildContext, custom_tools: Sequence[Tool] = ()
) -> tuple[Team, dict[str, str]]:
    """Build a team. Also return the default tools that cannot run, each with the reason."""
    config, settings = build.config, build.config.team
    build = replace(build, custom_backends=_with_memory_cache(build.custom_backends))
    resolved = resolve_team(settings)
    topology = _build_topology(settings, resolved)
    disabled_tools: dict[str, str] = {}
    by_role: dict[str, MemberSpec] = {}
    for role in dict.fromkeys(resolved.members.values()):
        try:
            by_role[role], skipped = _build_member(role, resolved, topology, build, custom_tools)
        except ConfigError as error:
            raise ConfigError(f"the role {role}: {error}") from None
        disabled_tools |= skipped
    team = Team(
        topology=topology,
        members=tuple(replace(by_role[role], name=name) for name, role in resolved.members.items()),
        communication=get_message_format(settings.communication),
        report_fields=resolved.role_set.report_fields,
        new_context=partial(create_context, config, build.runtime.pixel_cache),
    )
    prompts = _select_prompts(settings.prompts, resolved)
    return team.variant(prompts=prompts, off=settings.off), disabled_tools


def _build_topology(settings: TeamSection, resolved: ResolvedTeam) -> TeamTopology:
    match resolved.lineup:
        case CentralizedLineup(max_turns=turns, next_speaker=next_speaker):
            if len(resolved.members) == 2 and resolved.has_size_ranks:
                turns = max(2, turns // 2)
            next_speaker = settings.next_speaker or next_speaker
            return CentralizedTopology(settings.max_turns or turns, next_speaker)
        case DecentralizedLineup(history=history):
            history = settings.debate_history or history
            return DecentralizedTopology(settings.rounds, history, settings.vote_on)
    if settings.topology == "independent":
        return IndependentTopology(settings.vote_on)
    return SequentialTopology() if settings.topology == "sequential" else SingleTopology()


def _build_member(
    name: str,
    resolved: ResolvedTeam,
    topology: TeamTopology,
    build: BuildContext,
    custom_tools: Sequence[Tool],
) -> tuple[MemberSpec, dict[str, str]]:
    config, resolved_role = build.config, resolved.resolved_roles[name]
    role, models = resolved_role.role, config.services.models
    if role.model is not None and role.model not in models:
        hint = did_you_mean(role.model, models)
        raise ConfigError(f"'{role.model}' is not in services.models; {hint}")
    tool_names = None if role.tools is None or ALL_TOOLS in role.tools else role.tools
    capabilities = config.capabilities
    if tool_names is not None:
        others = [*resolved.role_set.task_tools, *(tool.name for tool in custom_tools)]
        capabilities = _restrict_tools(tool_names, config, others)
        custom_tools = [tool for tool in custom_tools if tool.name in tool_names]
    strategy = role.strategy or config.agent.strategy
    steps = role.max_iterations or config.agent.max_iterations
    if not (role.max_iterations or "max_iterations" in config.agent.model_fields_set):
        steps = resolved.lineup.max_iterations or steps
    is_first = name == next(iter(resolved.members.values()))
    centralized = topology if isinstance(topology, CentralizedTopology) else None
    if is_first and centralized and centralized.next_speaker == "manager":
        steps = max(steps, centralized.max_turns + 1)  # the team counts its turns
    elif tool_names == ():
        strategy = role.strategy or "direct"
    settings = config.agent.model_copy(update={"strategy": strategy, "max_iterations": steps})
    role_config = config.model_copy(update={"agent": settings, "capabilities": capabilities})
    agent, disabled_tools = build_single_agent(replace(build, config=role_config), custom_tools)
    member = MemberSpec(
        name=name,
        role=name,
        agent=replace(agent, model=build.models.get(role.model)),
        role_prompt=resolved_role.prompt,
        is_builtin_prompt=resolved_role.is_default_prompt,
        task_template=role.task or "{question}",
        task_tools=tool_names,
        answers=role.answers,
        description=resolved_role.description,
        greedy=_is_greedy(config, role.model or config.main_model),
    )
    if not resolved.role_set.keep_agent_prompt:
        member = member.with_prompt(resolved_role.prompt)
    return member, disabled_tools


def _restrict_tools(
    named: Sequence[str], config: Config, others: Sequence[str]
) -> CapabilitiesSection:
    """Narrow the configured tools to those that a role names.

    `others` are the names of task tools and custom tools, which need no configuration.
    """
    capabilities, tools, plugins = config.capabilities, {}, []
    for name in (name for name in named if name not in others):
        if name in ToolsSection.model_fields:
            tools[name] = {} if capabilities.tools is None else getattr(capabilities.tools, name)
            if tools[name] is None:
                raise ConfigError(f"its tool {name} is not among the configured ones; add it there")
        elif name in plugin_tool_names():
            plugins.append(name)
        else:
            hint = did_you_mean(name, [*ToolsSection.model_fields, *plugin_tool_names(), *others])
            raise ConfigError(f"there is no tool '{name}'; {hint}")
    chosen = {"tools": ToolsSection.model_validate(tools), "plugins": tuple(plugins)}
    return capabilities.model_copy(update=chosen)


def _select_prompts(given: Mapping[str, str], resolved: ResolvedTeam) -> dict[str, str]:
    """Keep the prompts of this team's roles. A prompt file may cover a whole role set."""
    prompts = {key: text for key, text in given.items() if not re.fullmatch(r"manager_r\d+", key)}
    if sized := given.get(f"manager_r{len(resolved.members)}"):  # as MAS-PromptBench names them
        prompts["manager"] = sized
    team_roles = dict.fromkeys(resolved.members.values())
    for role in sorted(prompts.keys() - resolved.role_set.names):
        hint = did_you_mean(role, team_roles)
        raise ConfigError(f"the prompts name an unknown role '{role}'; {hint}")
    if given and not prompts.keys() & team_roles:
        roles = ", ".join(team_roles)
        raise ConfigError(f"none of the prompts is for this team, which has {roles}")
    return {role: text for role, text in prompts.items() if role in team_roles}


def _is_greedy(config: Config, name: str) -> bool:
    """Return whether a model decodes at temperature 0, the default only of in-process models."""
    entry = config.services.models[name]
    in_process = isinstance(resolve_model(config, name), LocalModelSpec)
    return entry.temperature == 0 or (entry.temperature is None and in_process)


def _with_memory_cache(custom_backends: Mapping[str, object]) -> dict[str, object]:
    """Wrap custom backends in an in-memory cache, so that team members share their results."""
    cached = {
        key: operation.cached(custom_backends[key], ResultCache(), ["custom"])
        for key, operation in operations_by_key().items()
        if key in custom_backends
    }
    return {**custom_backends, **cached}
