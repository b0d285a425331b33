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

from openvlharness.base.errors import ConfigError, config_errors_naming
from openvlharness.base.settings import ConfigSection, PositiveInt
from openvlharness.base.text import Json, did_you_mean
from openvlharness.config.documents import PromptText, read_document, read_prompts
from openvlharness.config.validation import check_format_version, validate_as

ROLE_SET_FORMAT_VERSION = 1
DEFAULT_ROLE_SET = "general"
TASK_ROLE_SETS = ("gpqa", "hotpotqa", "math", "lcb", "apps", "swe", "bfcl", "apibank", "toolhop")
BUILTIN_ROLE_SETS = (DEFAULT_ROLE_SET, *TASK_ROLE_SETS)
DEFAULT_TEAM_SIZE = 4
MAX_TEAM_SIZE = 100
VOTING_TOPOLOGIES = ("independent", "decentralized")

TopologyName = Literal["single", "independent", "sequential", "centralized", "decentralized"]
NextSpeaker = Literal["manager", "model", "everyone"]
DebateHistory = Literal["kept", "fresh"]
RoleName = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,47}$")]  # part of a tool's name


def _split_names(value: object) -> object:
    if isinstance(value, str):
        return [] if value == "none" else value.replace(",", " ").split()
    return value


Names = Annotated[tuple[str, ...], BeforeValidator(_split_names)]


class RoleSection(ConfigSection):
    """One role of a team. It may also be written as only its prompt, or only its name."""

    prompt: str | None = None
    """The role's instructions. The default is the built-in prompt of the role's name."""
    task: str | None = None
    """A template for the role's request, with `{question}` once. Default: the question alone."""
    description: str | None = None
    """What the manager is told of a worker. Default: the first sentence of its prompt."""
    answers: bool = False
    """Whether a worker is told the format of the team's final answer."""
    model: str | None = None
    """The role's model, as a key of `services.models`. Default: the agent's."""
    strategy: Literal["tools", "guided", "code", "direct"] | None = None
    """The role's strategy. Default: the agent's."""
    tools: Names | None = None
    """The tools that the role may call, or `none` for the `direct` strategy. Default: all."""
    max_iterations: PositiveInt | None = None
    """The role's limit of tool-calling rounds. Default: the agent's, if set, else the lineup's."""

    @field_validator("task")
    @classmethod
    def _check_placeholder(cls, task: str | None) -> str | None:
        if task is not None and task.count("{question}") != 1:
            raise ValueError("write {question} once, where the question goes")
        return task


class LineupSection(ConfigSection):
    """The roles that make up a team of one topology."""

    members: (
        Annotated[Names, Field(min_length=1)]
        | Annotated[dict[str, PositiveInt], Field(min_length=1)]
    )
    """The roles in order, or a mapping from each role to the team size at which it joins."""
    tools: Names | None = None
    """The tools of the roles that name none of their own."""
    max_iterations: PositiveInt | None = None
    """Each member's limit of tool-calling rounds, unless the role or the agent sets one."""


class CentralizedLineup(LineupSection):
    """The lineup of a centralized team, whose first member is the manager."""

    max_turns: PositiveInt = 18
    """The default of `team.max_turns`."""
    next_speaker: NextSpeaker = "manager"
    """The default of `team.next_speaker`."""


class DecentralizedLineup(LineupSection):
    """The lineup of a decentralized team, whose members debate."""

    history: DebateHistory = "kept"
    """The default of `team.debate_history`."""


LINEUP_CLASSES: dict[str, type[LineupSection]] = {
    "centralized": CentralizedLineup,
    "decentralized": DecentralizedLineup,
}


class RoleSet(ConfigSection):
    """The roles of a team and their lineup for each topology, inline or as a file.

    A topology with no lineup has all of `roles`, in order. The extra key `extends` names a built-in
    set to start from: its roles are merged key by key, and other keys are replaced.
    """

    format_version: PositiveInt = ROLE_SET_FORMAT_VERSION
    """The version of the role set's format."""
    about: str = ""
    """Text that opens every role's prompt."""
    advice: str = ""
    """Text that closes every role's prompt."""
    keep_agent_prompt: bool = True
    """Whether a role's prompt follows the strategy's own prompt. If false, it replaces it."""
    task_tools: Names = ()
    """The benchmark's own tools that roles may name."""
    report_fields: Names = ()
    """Fields to suggest for the members' structured reports."""
    roles: dict[RoleName, RoleSection] = Field(default_factory=dict)
    """The roles, by name."""
    single: LineupSection | None = None
    """The lineup of the `single` topology."""
    independent: LineupSection | None = None
    """The lineup of the `independent` topology."""
    sequential: LineupSection | None = None
    """The lineup of the `sequential` topology."""
    centralized: CentralizedLineup | None = None
    """The lineup of the `centralized` topology."""
    decentralized: DecentralizedLineup | None = None
    """The lineup of the `decentralized` topology."""

    @property
    def names(self) -> set[str]:
        """The name of every role that the set defines or a lineup mentions."""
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
    """Load a role set from a built-in name, a file, a dictionary or a list of role names."""
    if isinstance(source, list):
        return validate_as(RoleSet, {"roles": source})
    if isinstance(source, dict):
        is_full_set = source.keys() & {"roles", "extends", "format_version"}
        return validate_as(RoleSet, _apply_extends(source if is_full_set else {"roles": source}))
    if source in BUILTIN_ROLE_SETS:
        return load_role_set(_read_builtin_role_set(str(source)))
    if not (Path(source).suffix or os.path.exists(source)):  # noqa: PTH110  this never raises
        hint = did_you_mean(str(source), BUILTIN_ROLE_SETS)
        raise ConfigError(f"no role set is called '{source}'; {hint}")
    data = read_document(Path(source))
    with config_errors_naming(source):
        return load_role_set(data)


def shared_prompts() -> Mapping[str, str]:
    """The built-in prompt of each well-known role, such as `critic`, independent of the task."""
    return _read_builtin_role_set("shared")


@cache
def _read_builtin_role_set(name: str) -> Json:
    """Read a packaged role set. The result is cached, so callers must not modify it."""
    with resources.as_file(resources.files("openvlharness.teams") / "roles") as folder:
        return read_document(folder / f"{name}.yaml")


def _apply_extends(data: Json) -> Json:
    """Merge a role set over the built-in set that it `extends`. Roles merge key by key."""
    check_format_version(data, ROLE_SET_FORMAT_VERSION)
    data = dict(data)
    if (name := data.pop("extends", None)) is None:
        return data
    if name not in BUILTIN_ROLE_SETS:
        hint = did_you_mean(str(name), BUILTIN_ROLE_SETS)
        raise ConfigError(f"extends: no role set is called '{name}'; {hint}")
    base = load_role_set(name).model_dump(exclude_unset=True)
    roles = base.get("roles", {})
    for role, changes in validate_as(RoleSet, {"roles": data.get("roles") or {}}).roles.items():
        roles[role] = roles.get(role, {}) | changes.model_dump(exclude_unset=True)
    return base | data | {"roles": roles}


class TeamSection(ConfigSection):
    """Settings for answering as a team of agents.

    The files that `roles` and `prompts` name are read during validation, so that a loaded
    configuration holds everything that a run depends on.
    """

    topology: TopologyName | None = None
    """How the members work together. If it is unset or `none`, there is no team."""
    size: Annotated[PositiveInt, Field(le=MAX_TEAM_SIZE)] | None = None
    """The number of members. Default: 4, or the number of your own roles."""
    communication: Literal["freeform", "semi_structured", "structured_soft"] = "freeform"
    """How members report: in plain text, in tagged sections or as JSON."""
    roles: str | RoleSet = DEFAULT_ROLE_SET
    """A built-in role set, a file, a role set, or only its `roles`, which are then the members in
    order. A text benchmark brings its own set.
    """
    prompts: dict[str, PromptText] = Field(default_factory=dict)
    """Prompts by role, or a file or directory of them, which replace the role set's. With no team,
    the one role is `solver`.
    """
    off: Names = ()
    """Members that stay silent, such as `critic` or `solver_2`; never the manager."""
    vote_on: Literal["answer", "text"] = "answer"
    """What a vote compares: the extracted `answer`, or the whole reply's `text`."""
    rounds: PositiveInt = 2
    """The number of rounds of a debate, counting the first."""
    debate_history: DebateHistory | None = None
    """Whether a peer's conversation is `kept` between rounds, or each round starts `fresh` and is
    told the peer's last answer. Default: the role set's, usually `kept`.
    """
    max_turns: PositiveInt | None = None
    """The limit of turns for a manager and its workers together. In `freeform`, each of a worker's
    replies counts. Default: the role set's, halved at size 2.
    """
    next_speaker: NextSpeaker | None = None
    """Who picks the next worker: the `manager`, a further call of the `model`, or nobody, as
    `everyone` reports once. Default: the role set's, usually `manager`.
    """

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


@dataclass(frozen=True)
class ResolvedRole:
    """A role with the defaults of its role set and lineup filled in."""

    role: RoleSection
    prompt: str
    """The full prompt: the set's `about`, the role's instructions, and the set's `advice`."""
    description: str
    """What a manager is told of the role."""
    is_default_prompt: bool
    """Whether the prompt is only the built-in one for the role's name."""


@dataclass(frozen=True)
class ResolvedTeam:
    """The members of a team, worked out from its role set, topology and size."""

    role_set: RoleSet
    lineup: LineupSection
    members: dict[str, str]
    """Maps each member's name to its role's name, in order."""
    resolved_roles: dict[str, ResolvedRole]
    """The roles of the lineup, by name."""

    @property
    def has_size_ranks(self) -> bool:
        """Whether the lineup gives the team size at which each role joins."""
        return isinstance(self.lineup.members, dict)


def resolve_team(team: TeamSection) -> ResolvedTeam:
    """Choose a team's members for its topology and size. Copies of a role get `_N` suffixes."""
    assert team.topology is not None
    roles = load_role_set(team.roles) if isinstance(team.roles, str) else team.roles
    if (lineup := getattr(roles, team.topology)) is None:
        if not roles.roles:
            raise ConfigError(f"team.roles: there is no role for a {team.topology} team; add some")
        lineup = LINEUP_CLASSES.get(team.topology, LineupSection)(members=tuple(roles.roles))
    resolved = {name: _resolve_role(name, roles, lineup) for name in lineup.members}
    member_roles = _roles_for_size(lineup, team.topology, team.size)
    members, copies = {}, Counter[str]()
    for role in member_roles:
        copies[role] += 1
        keeps_name = member_roles.count(role) == 1 or (
            copies[role] == 1 and team.topology not in VOTING_TOPOLOGIES
        )
        name = role if keeps_name else f"{role}_{copies[role]}"
        if name in members or (name != role and name in resolved):
            raise ConfigError(f"team.roles: a copy of {role} would be called {name}; rename that")
        members[name] = role
    return ResolvedTeam(roles, lineup, members, resolved)


def _roles_for_size(lineup: LineupSection, topology: str, size: int | None) -> list[str]:
    """The role of each member of a team of `size`.

    A team that is larger than its lineup repeats roles. Unless it votes, the role that joined first
    (the manager, or a pipeline's last stage) is not repeated.
    """
    roles, ranks = list(lineup.members), lineup.members
    if isinstance(ranks, dict):
        join_order = sorted(range(len(roles)), key=lambda i: ranks[roles[i]])
        default_size = DEFAULT_TEAM_SIZE
    else:  # a small pipeline keeps its last stages, and any other team its first roles
        join_order = list(range(len(roles)))[:: -1 if topology == "sequential" else 1]
        is_replicated = len(roles) == 1 and topology in VOTING_TOPOLOGIES
        default_size = DEFAULT_TEAM_SIZE if is_replicated else len(roles)
    size = 1 if topology == "single" else size or default_size
    if topology in VOTING_TOPOLOGIES:
        return [roles[index] for index in islice(cycle(join_order), size)]
    if topology == "centralized":
        join_order = [0, *(index for index in join_order if index)]
        if len(roles) == 1 and size > 1:
            raise ConfigError("team.roles: the manager has no workers; list them after it")
    repeated = islice(cycle(join_order[1:] or join_order), max(0, size - len(roles)))
    return [roles[index] for index in sorted([*join_order[:size], *repeated])]


def _resolve_role(name: str, roles: RoleSet, lineup: LineupSection) -> ResolvedRole:
    role, shared = roles.roles.get(name, RoleSection()), shared_prompts()
    instructions = shared.get(name.removesuffix("_worker")) if role.prompt is None else role.prompt
    if instructions is None and name in roles.roles:
        raise ConfigError(f"team.roles: the role '{name}' is not a built-in one; give it a prompt")
    if instructions is None:
        hint = did_you_mean(name, roles.roles or shared)
        raise ConfigError(f"team.roles: no role is called '{name}'; {hint}")
    defaults: dict[str, Any] = {"tools": lineup.tools} if role.tools is None else {}
    paragraphs = map(str.strip, (roles.about, instructions, roles.advice))
    prompt = "\n\n".join(filter(None, paragraphs))
    description = role.description or instructions.strip().split(". ")[0].rstrip(".") or name
    is_default = not (role.prompt or roles.about or roles.advice)
    return ResolvedRole(role.model_copy(update=defaults), prompt, description, is_default)
