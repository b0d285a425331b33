"""Role sets: who can be in a team, and who is at each topology and size."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from openvlharness.base.errors import ConfigError
from openvlharness.base.text import Json, nearest
from openvlharness.config.documents import read_document
from openvlharness.config.section import Count, Section
from openvlharness.config.validation import check_version, validated

FORMAT_VERSION = 1
GENERAL = "general"
TASKS = ("gpqa", "hotpotqa", "math", "lcb", "apps", "swe", "bfcl", "apibank", "toolhop")
BUILT_IN = (GENERAL, *TASKS)
USUAL_SIZE = 4

NextSpeaker = Literal["manager", "model", "everyone"]
DebateHistory = Literal["kept", "fresh"]
RoleName = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,47}$")]  # part of a tool's name


def _as_list(value: object) -> object:
    if isinstance(value, str):
        return [] if value == "none" else value.replace(",", " ").split()
    return value


Names = Annotated[tuple[str, ...], BeforeValidator(_as_list)]


class Role(Section):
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
    max_iterations: Count | None = None

    @field_validator("task")
    @classmethod
    def _has_the_question(cls, task: str | None) -> str | None:
        if task is not None and task.count("{question}") != 1:
            raise ValueError("write {question} once, where the question goes")
        return task


class Lineup(Section):
    """`members` are roles in order, or roles with the team size by which each has joined.

    `tools` are for the roles that name none of their own.
    """

    members: (
        Annotated[Names, Field(min_length=1)] | Annotated[dict[str, Count], Field(min_length=1)]
    )
    tools: Names | None = None
    max_iterations: Count | None = None


class Managed(Lineup):
    """The first member is the manager."""

    max_turns: Count = 18
    next_speaker: NextSpeaker = "manager"


class Debating(Lineup):
    history: DebateHistory = "kept"


class RoleSet(Section):
    """`about` opens every prompt, and `advice` closes it. With `keep_agent_prompt`, all of that
    follows the strategy's own prompt. A topology that is left out has all of `roles`, in order.
    """

    format_version: Count = FORMAT_VERSION
    about: str = ""
    advice: str = ""
    keep_agent_prompt: bool = True
    task_tools: Names = ()
    report_fields: Names = ()
    roles: dict[RoleName, Role] = Field(default_factory=dict)
    single: Lineup | None = None
    independent: Lineup | None = None
    sequential: Lineup | None = None
    centralized: Managed | None = None
    decentralized: Debating | None = None

    @property
    def names(self) -> set[str]:
        lineups = (lineup for _, lineup in self if isinstance(lineup, Lineup))
        return {*self.roles, *(name for lineup in lineups for name in lineup.members)}

    @field_validator("roles", mode="before")
    @classmethod
    def _as_written(cls, roles: Any) -> Any:
        """A role may be its prompt alone, or only a name."""
        if isinstance(roles, list):
            return {str(name): {} for name in roles}
        if not isinstance(roles, dict):
            return roles
        return {
            name: {"prompt": role} if isinstance(role, str) else role or {}
            for name, role in roles.items()
        }


def role_set(source: str | os.PathLike[str] | Json | list[str]) -> RoleSet:
    """A built-in set, a file, a whole set as data, or only its roles."""
    if isinstance(source, list):
        return validated(RoleSet, {"roles": source})
    if isinstance(source, dict):
        whole = source.keys() & {"roles", "extends", "format_version"}
        return validated(RoleSet, _extended(source if whole else {"roles": source}))
    if source in BUILT_IN:
        return role_set(_built_in(str(source)))
    if not (Path(source).suffix or os.path.exists(source)):  # noqa: PTH110  this never raises
        raise ConfigError(f"no role set is called '{source}'; {nearest(str(source), BUILT_IN)}")
    data = read_document(Path(source))
    try:
        return role_set(data)
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from None


def shared_prompts() -> Mapping[str, str]:
    """What each well-known role does, whatever the task."""
    return _built_in("shared")


@cache
def _built_in(name: str) -> Json:
    """Never to be changed in place: every team is built from the same one."""
    with resources.as_file(resources.files("openvlharness.teams") / "roles") as folder:
        return read_document(folder / f"{name}.yaml")


def _extended(data: Json) -> Json:
    """Laid over the set that it `extends`: roles key by key, and anything else whole."""
    check_version(data, FORMAT_VERSION)
    data = dict(data)
    if (name := data.pop("extends", None)) is None:
        return data
    if name not in BUILT_IN:
        raise ConfigError(
            f"extends: no role set is called '{name}'; {nearest(str(name), BUILT_IN)}"
        )
    base = role_set(name).model_dump(exclude_unset=True)
    roles = base.get("roles", {})
    for role, changes in validated(RoleSet, {"roles": data.get("roles") or {}}).roles.items():
        roles[role] = roles.get(role, {}) | changes.model_dump(exclude_unset=True)
    return base | data | {"roles": roles}
