"""A team from its configuration. Each role is an agent made from a copy of that configuration."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from openvlharness.backends.cache import ResultCache
from openvlharness.base.errors import ConfigError
from openvlharness.base.text import did_you_mean
from openvlharness.bootstrap.context import BuildContext
from openvlharness.bootstrap.solver import build_single_agent, create_context
from openvlharness.bootstrap.tools import operations_by_key, plugin_tool_names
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
    parts: BuildContext, custom_tools: Sequence[Tool] = ()
) -> tuple[Team, dict[str, str]]:
    """The team, and for each default tool that is off, the reason."""
    config, settings = parts.config, parts.config.team
    parts = replace(parts, custom_backends=_with_memory_cache(parts.custom_backends))
    cast = resolve_team(settings)
    topology = _build_topology(settings, cast)
    off: dict[str, str] = {}
    by_role: dict[str, MemberSpec] = {}
    for role in dict.fromkeys(cast.members.values()):
        try:
            by_role[role], tools_off = _build_member(role, cast, topology, parts, custom_tools)
        except ConfigError as error:
            raise ConfigError(f"the role {role}: {error}") from None
        off |= tools_off
    team = Team(
        topology,
        tuple(replace(by_role[role], name=name) for name, role in cast.members.items()),
        get_message_format(settings.communication),
        cast.role_set.report_fields,
        new_context=partial(create_context, config, parts.runtime.pixel_cache),
    )
    return team.variant(prompts=_select_prompts(settings.prompts, cast), off=settings.off), off


def _build_topology(settings: TeamSection, cast: ResolvedTeam) -> TeamTopology:
    match cast.lineup:
        case CentralizedLineup(max_turns=turns, next_speaker=next_speaker):
            turns = max(2, turns // 2) if len(cast.members) == 2 and cast.has_size_ranks else turns
            return CentralizedTopology(
                settings.max_turns or turns, settings.next_speaker or next_speaker
            )
        case DecentralizedLineup(history=history):
            history = settings.debate_history or history
            return DecentralizedTopology(settings.rounds, history, settings.vote_on)
    if settings.topology == "independent":
        return IndependentTopology(settings.vote_on)
    return SequentialTopology() if settings.topology == "sequential" else SingleTopology()


def _build_member(
    name: str,
    cast: ResolvedTeam,
    topology: TeamTopology,
    parts: BuildContext,
    custom_tools: Sequence[Tool],
) -> tuple[MemberSpec, dict[str, str]]:
    config, part = parts.config, cast.resolved_roles[name]
    role, models = part.role, config.services.models
    if role.model is not None and role.model not in models:
        raise ConfigError(
            f"'{role.model}' is not in services.models; {did_you_mean(role.model, models)}"
        )
    named = None if role.tools is None or ALL_TOOLS in role.tools else role.tools
    capabilities = config.capabilities
    if named is not None:
        capabilities = _restrict_tools(
            named, config, [*cast.role_set.task_tools, *(t.name for t in custom_tools)]
        )
        custom_tools = [tool for tool in custom_tools if tool.name in named]
    strategy = role.strategy or config.agent.strategy
    steps = role.max_iterations or config.agent.max_iterations
    if not (role.max_iterations or "max_iterations" in config.agent.model_fields_set):
        steps = cast.lineup.max_iterations or steps
    leads = isinstance(topology, CentralizedTopology) and name == next(iter(cast.members.values()))
    if isinstance(topology, CentralizedTopology) and leads and topology.next_speaker == "manager":
        steps = max(steps, topology.max_turns + 1)  # the team counts its turns
    elif named == ():
        strategy = role.strategy or "direct"
    settings = config.agent.model_copy(update={"strategy": strategy, "max_iterations": steps})
    own = config.model_copy(update={"agent": settings, "capabilities": capabilities})
    agent, off = build_single_agent(replace(parts, config=own), custom_tools)
    member = MemberSpec(
        name,
        name,
        replace(agent, model=parts.models.get(role.model)),
        part.prompt,
        is_builtin_prompt=part.is_default_prompt,
        task_template=role.task or "{question}",
        task_tools=named,
        answers=role.answers,
        description=part.description,
        greedy=_is_greedy(config, role.model or config.main_model),
    )
    return member if cast.role_set.keep_agent_prompt else member.with_prompt(part.prompt), off


def _restrict_tools(
    named: Sequence[str], config: Config, others: Sequence[str]
) -> CapabilitiesSection:
    """The configured tools that a role names. `others` are the task's and the caller's own."""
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


def _select_prompts(given: Mapping[str, str], cast: ResolvedTeam) -> dict[str, str]:
    """One file may serve several teams of a role set, so its other roles are passed over."""
    prompts = {
        role: text for role, text in given.items() if not re.fullmatch(r"manager_r\d+", role)
    }
    if sized := given.get(f"manager_r{len(cast.members)}"):  # as MAS-PromptBench names them
        prompts["manager"] = sized
    playing = dict.fromkeys(cast.members.values())
    for role in sorted(prompts.keys() - cast.role_set.names):
        raise ConfigError(
            f"the prompts name an unknown role '{role}'; {did_you_mean(role, playing)}"
        )
    if given and not prompts.keys() & playing:
        raise ConfigError(f"none of the prompts is for this team, which has {', '.join(playing)}")
    return {role: text for role, text in prompts.items() if role in playing}


def _is_greedy(config: Config, name: str) -> bool:
    """A server's default temperature is above 0, and that of an in-process model is 0."""
    entry = config.services.models[name]
    in_process = isinstance(resolve_model(config, name), LocalModelSpec)
    return entry.temperature == 0 or (entry.temperature is None and in_process)


def _with_memory_cache(custom_backends: Mapping[str, object]) -> dict[str, object]:
    """The caller's backends are never cached on disk, but members do share their results."""
    operations = operations_by_key()
    return {
        key: operations[key].cached(backend, ResultCache(), ["custom"])
        if key in operations
        else backend
        for key, backend in custom_backends.items()
    }
