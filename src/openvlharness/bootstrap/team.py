"""A team from its configuration. Each role is an agent made from a copy of that configuration."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from openvlharness.backends.cache.results import ResultCache
from openvlharness.base.errors import ConfigError
from openvlharness.base.text import nearest
from openvlharness.bootstrap.agent import fresh_context, wire_agent
from openvlharness.bootstrap.parts import Parts
from openvlharness.bootstrap.tools import plugin_names
from openvlharness.capabilities.tool import Tool
from openvlharness.config.lineup import Cast, cast_of
from openvlharness.config.models import InProcess, resolve_model
from openvlharness.config.roles import Debating, Managed
from openvlharness.config.schema import CapabilitiesSection, Config, Tools
from openvlharness.config.team import TeamSection
from openvlharness.teams.centralized import Centralized
from openvlharness.teams.decentralized import Decentralized
from openvlharness.teams.formats import communication
from openvlharness.teams.independent import Independent
from openvlharness.teams.meeting import Topology
from openvlharness.teams.sequential import Sequential
from openvlharness.teams.single import Single
from openvlharness.teams.team import Team
from openvlharness.teams.teammate import Teammate

ALL_TOOLS = "all"


def wire_team(parts: Parts, own_tools: Sequence[Tool] = ()) -> tuple[Team, dict[str, str]]:
    """The team, and for each default tool that is off, the reason."""
    config, settings = parts.config, parts.config.team
    parts = replace(parts, own_backends=_remembering(parts.own_backends))
    cast = cast_of(settings)
    topology = _topology(settings, cast)
    off: dict[str, str] = {}
    by_role: dict[str, Teammate] = {}
    for role in dict.fromkeys(cast.members.values()):
        try:
            by_role[role], tools_off = _teammate(role, cast, topology, parts, own_tools)
        except ConfigError as error:
            raise ConfigError(f"the role {role}: {error}") from None
        off |= tools_off
    team = Team(
        topology,
        tuple(replace(by_role[role], name=name) for name, role in cast.members.items()),
        communication(settings.communication),
        cast.roles.report_fields,
        new_context=partial(fresh_context, config, parts.runtime.pixels),
    )
    return team.variant(prompts=_prompts(settings.prompts, cast), off=settings.off), off


def _topology(settings: TeamSection, cast: Cast) -> Topology:
    match cast.lineup:
        case Managed(max_turns=turns, next_speaker=next_speaker):
            turns = max(2, turns // 2) if len(cast.members) == 2 and cast.is_ranked else turns
            return Centralized(settings.max_turns or turns, settings.next_speaker or next_speaker)
        case Debating(history=history):
            history = settings.debate_history or history
            return Decentralized(settings.rounds, history, settings.vote_on)
    if settings.topology == "independent":
        return Independent(settings.vote_on)
    return Sequential() if settings.topology == "sequential" else Single()


def _teammate(
    name: str, cast: Cast, topology: Topology, parts: Parts, own_tools: Sequence[Tool]
) -> tuple[Teammate, dict[str, str]]:
    config, part = parts.config, cast.parts[name]
    role, models = part.role, config.services.models
    if role.model is not None and role.model not in models:
        raise ConfigError(
            f"'{role.model}' is not in services.models; {nearest(role.model, models)}"
        )
    named = None if role.tools is None or ALL_TOOLS in role.tools else role.tools
    capabilities = config.capabilities
    if named is not None:
        capabilities = _only(named, config, [*cast.roles.task_tools, *(t.name for t in own_tools)])
        own_tools = [tool for tool in own_tools if tool.name in named]
    strategy = role.strategy or config.agent.strategy
    steps = role.max_iterations or config.agent.max_iterations
    if not (role.max_iterations or "max_iterations" in config.agent.model_fields_set):
        steps = cast.lineup.max_iterations or steps
    leads = isinstance(topology, Centralized) and name == next(iter(cast.members.values()))
    if isinstance(topology, Centralized) and leads and topology.next_speaker == "manager":
        steps = max(steps, topology.max_turns + 1)  # the team counts its turns
    elif named == ():
        strategy = role.strategy or "direct"
    settings = config.agent.model_copy(update={"strategy": strategy, "max_iterations": steps})
    own = config.model_copy(update={"agent": settings, "capabilities": capabilities})
    agent, off = wire_agent(replace(parts, config=own), own_tools)
    member = Teammate(
        name,
        name,
        replace(agent, model=parts.models.get(role.model)),
        part.prompt,
        stock=part.stock,
        task=role.task or "{question}",
        task_tools=named,
        answers=role.answers,
        description=part.description,
        greedy=_is_greedy(config, role.model or config.main_model),
    )
    return member if cast.roles.keep_agent_prompt else member.with_prompt(part.prompt), off


def _only(named: Sequence[str], config: Config, others: Sequence[str]) -> CapabilitiesSection:
    """The configured tools that a role names. `others` are the task's and the caller's own."""
    capabilities, tools, plugins = config.capabilities, {}, []
    for name in (name for name in named if name not in others):
        if name in Tools.model_fields:
            tools[name] = {} if capabilities.tools is None else getattr(capabilities.tools, name)
            if tools[name] is None:
                raise ConfigError(f"its tool {name} is not among the configured ones; add it there")
        elif name in plugin_names():
            plugins.append(name)
        else:
            hint = nearest(name, [*Tools.model_fields, *plugin_names(), *others])
            raise ConfigError(f"there is no tool '{name}'; {hint}")
    chosen = {"tools": Tools.model_validate(tools), "plugins": tuple(plugins)}
    return capabilities.model_copy(update=chosen)


def _prompts(given: Mapping[str, str], cast: Cast) -> dict[str, str]:
    """One file may serve several teams of a role set, so its other roles are passed over."""
    prompts = {
        role: text for role, text in given.items() if not re.fullmatch(r"manager_r\d+", role)
    }
    if sized := given.get(f"manager_r{len(cast.members)}"):  # as MAS-PromptBench names them
        prompts["manager"] = sized
    playing = dict.fromkeys(cast.members.values())
    for role in sorted(prompts.keys() - cast.roles.names):
        raise ConfigError(f"the prompts name an unknown role '{role}'; {nearest(role, playing)}")
    if given and not prompts.keys() & playing:
        raise ConfigError(f"none of the prompts is for this team, which has {', '.join(playing)}")
    return {role: text for role, text in prompts.items() if role in playing}


def _is_greedy(config: Config, name: str) -> bool:
    """A server's default temperature is above 0, and that of an in-process model is 0."""
    entry = config.services.models[name]
    in_process = isinstance(resolve_model(config, name), InProcess)
    return entry.temperature == 0 or (entry.temperature is None and in_process)


def _remembering(own_backends: Mapping[str, object]) -> dict[str, object]:
    """The caller's backends are never cached on disk, but members do share their results."""
    if not own_backends:
        return {}
    from openvlharness.bootstrap.cache import WRAPPERS

    return {
        key: WRAPPERS[key](backend, ResultCache(), "own") if key in WRAPPERS else backend
        for key, backend in own_backends.items()
    }
