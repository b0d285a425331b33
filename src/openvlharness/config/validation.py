"""Validation errors as one line that names the key path and the nearest valid key."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from openvlharness.base.errors import ConfigError
from openvlharness.base.text import Json, nearest, one_line

M = TypeVar("M", bound=BaseModel)
PROBLEMS_LISTED = 3


def validated(kind: type[M], data: object, path: str = "") -> M:
    """`data`, which stands at `path` in the configuration, as a `kind`."""
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        problems: dict[str, str] = {}
        # A misspelt key also shows up as a missing one, so it goes first.
        for problem in sorted(error.errors(), key=lambda p: p["type"] != "extra_forbidden"):
            keys = [str(key) for key in problem["loc"] if "[" not in str(key)]  # union labels
            # In "{key:secret}", which lacks a space, the value has become part of the key.
            where = re.sub(r"[:=].*", ":…", ".".join(filter(None, (path, *keys))))
            problems.setdefault(one_line(where, 150), _explained(kind, problem))
        listed = [f"{where}: {what}" for where, what in problems.items()][:PROBLEMS_LISTED]
        if len(problems) > len(listed):
            listed.append(f"and {len(problems) - len(listed)} more")
        raise ConfigError(" | ".join(listed)) from None


def _explained(kind: type[BaseModel], problem: Any) -> str:
    """Values are quoted only where they cannot be secrets."""
    match problem["type"]:
        case "extra_forbidden":
            *parents, key = problem["loc"]
            return f"unknown key; {nearest(str(key), _keys_at(kind, parents))}"
        case "literal_error" | "enum":
            choices = re.findall(r"'([^']*)'", problem["ctx"]["expected"])
            given = one_line(str(problem["input"]), 60)
            return f"'{given}' is not valid here; {nearest(given, choices)}"
        case "missing":
            return "this key is required"
        case "model_type" | "dict_type":
            return "expected keys with values"
        case "tuple_type" | "list_type":
            return "expected a list"
        case _:
            return re.sub(r"^(Value error, |Input )", "", str(problem["msg"]))


def _keys_at(kind: type[BaseModel], path: list[str | int]) -> list[str]:
    for key in path:
        if field := kind.model_fields.get(str(key)):  # else an index, or a name of the user's
            kind = next(_models_in(field.annotation), kind)
    return list(kind.model_fields)


def _models_in(annotation: object) -> Iterator[type[BaseModel]]:
    if get_origin(annotation):
        for argument in get_args(annotation):
            yield from _models_in(argument)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation


def check_version(data: Json, known: int) -> None:
    if isinstance(version := data.get("format_version"), int) and version > known:
        raise ConfigError(f"format_version {version} needs a newer openvlharness")
