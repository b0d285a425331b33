"""Checks JSON against the official `openai` package's request types, unknown keys included."""

import types
import typing
from collections.abc import Iterable
from functools import cache

import typing_extensions as te


@cache
def request_type(route):
    if route == "responses":
        from openai.types.responses.response_create_params import (
            ResponseCreateParamsNonStreaming as params,
        )
    else:
        from openai.types.chat.completion_create_params import (
            CompletionCreateParamsNonStreaming as params,
        )
    return params


@cache
def _hints(kind):
    return te.get_type_hints(kind, include_extras=True)


def find_type_mismatch(value, kind, path="body"):
    """None if `value` is of `kind`, else what is wrong."""
    origin, arguments = te.get_origin(kind), te.get_args(kind)
    if isinstance(kind, te.TypeAliasType):
        return find_type_mismatch(value, kind.__value__, path)
    if origin in (te.Required, te.NotRequired, te.Annotated):
        return find_type_mismatch(value, arguments[0], path)
    if origin in (typing.Union, types.UnionType):
        problems = [find_type_mismatch(value, option, path) for option in arguments]
        return max(problems, key=len) if all(problems) else None
    if origin in (typing.Literal, te.Literal):
        return None if value in arguments else f"{path}: {value!r:.40} is not allowed"
    if kind in (object, typing.Any):
        return None
    if te.is_typeddict(kind) and isinstance(value, dict):
        hints = _hints(kind)
        required = {key for key, hint in hints.items() if te.get_origin(hint) is te.Required}
        if odd := (value.keys() - hints.keys()) | (required - value.keys()):
            return f"{path}: unknown or missing {sorted(odd)}"
        return _first(
            find_type_mismatch(item, hints[key], f"{path}.{key}") for key, item in value.items()
        )
    if origin is dict and isinstance(value, dict):
        return _first(
            find_type_mismatch(item, arguments[1], f"{path}.{key}") for key, item in value.items()
        )
    if origin not in (None, dict) and isinstance(value, list):
        assert origin is Iterable or "Sequence" in origin.__name__ or origin is list, origin
        return _first(
            find_type_mismatch(item, arguments[0], f"{path}.{i}") for i, item in enumerate(value)
        )
    plain = {str: str, bool: bool, int: int, float: (int, float), type(None): type(None)}
    return None if isinstance(value, plain.get(kind, ())) else f"{path}: wrong type"


def _first(problems):
    return next(filter(None, problems), None)
