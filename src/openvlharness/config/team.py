"""Team configuration: role sets, the `team` section, and resolving both into a list of members."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import resources
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from openvlharness.base.errors import ConfigError
from openvlharness.base.settings import ConfigSection, PositiveInt
from openvlharness.base.text import Json, did_you_mean
from openvlharness.config.documents import PromptText, read_document, read_prompts
from openvlharness.config.validation import check_format_version, validate_as

ROLE_SET_FORMAT_VERSION = 1
DEFAULT_ROLE_SET = "general"
TASK_ROLE_SETS = ("gpqa", "hotpotqa", "math", "lcb", "apps", "swe", "bfcl", "apibank", "toolhop")
BUILTIN_ROLE_SETS = (DEFAULT_ROLE_SET, *TASK_ROLE_SETS)
DEFAULT_TEAM_SIZE = 4

NextSpeaker = Literal["manager", "model", "everyone"]
DebateHistory = Literal["kept", "fresh"]
RoleName = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,47}$")]  # part of a tool's name


def _split_names(value: object) -> object:
    if isinstance(value, str):
        return [] if value == "none" else value.replace(",", " ").split()
    return value


Names = Annotated[tuple[str, ...], BeforeValidator(_split_names)]


class RoleSection(ConfigSection):
    """With no `prompt`, the shared one of its name. With no `tools`, all that there are.

    `task` words the role's request around `{question}`. A worker that `answers` is told the form
    of the team's answer. `model` is a key of `services.models`.
    """

    prompt: str | None = None
    task: str | None = None
    description: str | None = None
    answers: bool = False
    model: str | None = None
    strategy: Literal["tools", "guided", "code", "direct"] | None = None
    tools: Names | None = None
    max_iterations: PositiveInt | None = None

    @field_validator("task")
    @classmethod
    def _check_placeholder(cls, task: str | None) -> str | None:
        if task is not None and task.count("{question}") != 1:
            raise ValueError("write {question} once, where the question goes")
        return task


class LineupSection(ConfigSection):
    """`members` are roles in order, or roles with the team size by which each has joined.

    `tools` are for the roles that name none of their own.
    """

    members: (
        Annotated[Names, Field(min_length=1)]
        | Annotated[dict[str, PositiveInt], Field(min_length=1)]
    )
    tools: Names | None = None
    max_iterations: PositiveInt | None = None


class CentralizedLineup(LineupSection):
    """The first member is the manager."""

    max_turns: PositiveInt = 18
    next_speaker: NextSpeaker = "manager"


class DecentralizedLineup(LineupSection):
    history: DebateHistory = "kept"


class RoleSet(ConfigSection):
    """`about` opens every prompt, and `advice` closes it. With `keep_agent_prompt`, all of that
    follows the strategy's own prompt. A topology that is left out has all of `roles`, in order.
    """

    format_version: PositiveInt = ROLE_SET_FORMAT_VERSION
    about: str = ""
    advice: str = ""
    keep_agent_prompt: bool = True
    task_tools: Names = ()
    report_fields: Names = ()
    roles: dict[RoleName, RoleSection] = Field(default_factory=dict)
    single: LineupSection | None = None
    independent: LineupSection | None = None
    sequential: LineupSection | None = None
    centralized: CentralizedLineup | None = None
    decentralized: DecentralizedLineup | None = None

    @property
    def names(self) -> set[str]:
        lineups = (lineup for _, lineup in self if isinstance(lineup, LineupSection))
        return {*self.roles, *(name for lineup in lineups for name in lineup.members)}

    @field_validator("roles", mode="before")
    @classmethod
    def _expand_shorthand(cls, roles: Any) -> Any:
        """A role may be its prompt alone, or only a name."""
        if isinstance(roles, list):
            return {str(name): {} for name in roles}
        if not isinstance(roles, dict):
            return roles
        return {
            name: {"prompt": role} if isinstance(role, str) else role or {}
            for name, role in roles.items()
        }


def load_role_set(source: str | os.PathLike[str] | Json | list[str]) -> RoleSet:
    """A built-in set, a file, a whole set as data, or only its roles."""
    if isinstance(source, list):
        return validate_as(RoleSet, {"roles": source})
    if isinstance(source, dict):
        whole = source.keys() & {"roles", "extends", "format_version"}
        return validate_as(RoleSet, _apply_extends(source if whole else {"roles": source}))
    if source in BUILTIN_ROLE_SETS:
        return load_role_set(_read_builtin_role_set(str(source)))
    if not (Path(source).suffix or os.path.exists(source)):  # noqa: PTH110  this never raises
        raise ConfigError(
            f"no role set is called '{source}'; {did_you_mean(str(source), BUILTIN_ROLE_SETS)}"
        )
    data = read_document(Path(source))
    try:
        return load_role_set(data)
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from None


def shared_prompts() -> Mapping[str, str]:
    """What each well-known role does, whatever the task."""
    return _read_builtin_role_set("shared")


@cache
def _read_builtin_role_set(name: str) -> Json:
    """Never to be changed in place: every team is built from the same one."""
    with resources.as_file(resources.files("openvlharness.teams") / "roles") as folder:
        return read_document(folder / f"{name}.yaml")


def _apply_extends(data: Json) -> Json:
    """Laid over the set that it `extends`: roles key by key, and anything else whole."""
    check_format_version(data, ROLE_SET_FORMAT_VERSION)
    data = dict(data)
    if (name := data.pop("extends", None)) is None:
        return data
    if name not in BUILTIN_ROLE_SETS:
        raise ConfigError(
            f"extends: no role set is called '{name}'; {did_you_mean(str(name), BUILTIN_ROLE_SETS)}"
        )
    base = load_role_set(name).model_dump(exclude_unset=True)
    roles = base.get("roles", {})
    for role, changes in validate_as(RoleSet, {"roles": data.get("roles") or {}}).roles.items():
        roles[role] = roles.get(role, {}) | changes.model_dump(exclude_unset=True)
    return base | data | {"roles": roles}


MAX_TEAM_SIZE = 100

TopologyName = Literal["single", "independent", "sequential", "centralized", "decentralized"]


class TeamSection(ConfigSection):
    """With no `topology` there is no team, and `prompts` may still hold the lone `solver`'s.

    Files are read here, so that a checked configuration holds all that a run depends on. A setting
    that is None is left to the role set.
    """

    topology: TopologyName | None = None
    size: Annotated[PositiveInt, Field(le=MAX_TEAM_SIZE)] | None = None
    communication: Literal["freeform", "semi_structured", "structured_soft"] = "freeform"
    roles: str | RoleSet = DEFAULT_ROLE_SET
    prompts: dict[str, PromptText] = Field(default_factory=dict)
    off: Names = ()
    vote_on: Literal["answer", "text"] = "answer"
    rounds: PositiveInt = 2
    debate_history: DebateHistory | None = None
    max_turns: PositiveInt | None = None
    next_speaker: NextSpeaker | None = None

    @field_validator("topology", mode="before")
    @classmethod
    def _parse_none(cls, topology: object) -> object:
        return None if topology == "none" else topology

    @field_validator("roles", mode="before")
    @classmethod
    def _read_roles(cls, roles: object) -> object:
        if roles in BUILTIN_ROLE_SETS or isinstance(roles, RoleSet):
            return roles
        if not isinstance(roles, str | os.PathLike | dict | list):
            raise ValueError("expected the name of a role set, a file, or roles with their prompts")
        return load_role_set(roles)

    @field_validator("prompts", mode="before")
    @classmethod
    def _read_prompts(cls, prompts: object) -> object:
        return read_prompts(prompts) if isinstance(prompts, str | os.PathLike) else prompts or {}

    @model_validator(mode="after")
    def _require_topology(self) -> Self:
        given = self.model_fields_set - {"prompts"}
        if given and "topology" not in given:
            raise ValueError(f"{min(given)} is for a team; choose a topology too (--topology)")
        return self


VOTING_TOPOLOGIES = ("independent", "decentralized")


@dataclass(frozen=True)
class ResolvedRole:
    """A role, filled in from its set. Its prompt is `stock` if nothing in it is the set's own."""

    role: RoleSection
    prompt: str
    description: str
    is_default_prompt: bool


@dataclass(frozen=True)
class ResolvedTeam:
    """`members` gives each member's role by its name, in order. `parts` are by role."""

    role_set: RoleSet
    lineup: LineupSection
    members: dict[str, str]
    resolved_roles: dict[str, ResolvedRole]

    @property
    def has_size_ranks(self) -> bool:
        """Whether its lineup was written for several sizes."""
        return isinstance(self.lineup.members, dict)


def resolve_team(team: TeamSection) -> ResolvedTeam:
    assert team.topology is not None
    roles = load_role_set(team.roles) if isinstance(team.roles, str) else team.roles
    lineup = getattr(roles, team.topology) or _default_lineup(roles, team.topology)
    shared = shared_prompts()
    parts = {name: _resolve_role(name, roles, lineup, shared) for name in lineup.members}
    chosen = _roles_for_size(lineup, team.topology, team.size)
    members, seen = {}, Counter[str]()
    for role in chosen:
        seen[role] += 1
        alone = chosen.count(role) == 1 or (
            seen[role] == 1 and team.topology not in VOTING_TOPOLOGIES
        )
        name = role if alone else f"{role}_{seen[role]}"
        if name in members or (name != role and name in parts):
            raise ConfigError(f"team.roles: a copy of {role} would be called {name}; rename that")
        members[name] = role
    return ResolvedTeam(roles, lineup, members, parts)


def _default_lineup(roles: RoleSet, topology: str) -> LineupSection:
    if not roles.roles:
        raise ConfigError(f"team.roles: there is no role for a {topology} team; add some")
    kinds: dict[str, type[LineupSection]] = {
        "centralized": CentralizedLineup,
        "decentralized": DecentralizedLineup,
    }
    return kinds.get(topology, LineupSection)(members=tuple(roles.roles))


def _roles_for_size(lineup: LineupSection, topology: str, size: int | None) -> list[str]:
    """Past the roles that there are, they repeat, but for the one that joined first."""
    listed, ranks = list(lineup.members), lineup.members
    if isinstance(ranks, dict):
        joining, usual = (
            sorted(range(len(listed)), key=lambda i: ranks[listed[i]]),
            DEFAULT_TEAM_SIZE,
        )
    else:  # a pipeline needs its end most, and any other team its head
        joining = list(range(len(listed)))[:: -1 if topology == "sequential" else 1]
        usual = (
            DEFAULT_TEAM_SIZE if len(listed) == 1 and topology in VOTING_TOPOLOGIES else len(listed)
        )
    size = 1 if topology == "single" else size or usual
    if topology in VOTING_TOPOLOGIES:
        return [listed[index] for index in islice(cycle(joining), size)]
    if topology == "centralized":
        joining = [0, *(index for index in joining if index)]
        if len(listed) == 1 and size > 1:
            raise ConfigError("team.roles: the manager has no workers; list them after it")
    repeated = islice(cycle(joining[1:] or joining), max(0, size - len(listed)))
    return [listed[index] for index in sorted([*joining[:size], *repeated])]


def _resolve_role(
    name: str, roles: RoleSet, lineup: LineupSection, shared: Mapping[str, str]
) -> ResolvedRole:
    role = roles.roles.get(name, RoleSection())
    duty = shared.get(name.removesuffix("_worker")) if role.prompt is None else role.prompt
    if duty is None and name in roles.roles:
        raise ConfigError(f"team.roles: the role '{name}' is not a built-in one; give it a prompt")
    if duty is None:
        hint = did_you_mean(name, roles.roles or shared)
        raise ConfigError(f"team.roles: no role is called '{name}'; {hint}")
    unset: dict[str, Any] = {"tools": lineup.tools} if role.tools is None else {}
    prompt = "\n\n".join(text.strip() for text in (roles.about, duty, roles.advice) if text.strip())
    description = role.description or duty.strip().split(". ")[0].rstrip(".") or name
    stock = not (role.prompt or roles.about or roles.advice)
    return ResolvedRole(role.model_copy(update=unset), prompt, description, stock)
