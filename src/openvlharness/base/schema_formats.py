"""The string formats of JSON Schema that are checked. Any other format allows every string."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import datetime, time, timedelta
from functools import cache, partial
from typing import Any

_CLOCK = r"\d\d:\d\d:\d\d(?:\.\d+)?(?:[Zz]|[-+]\d\d:\d\d)?"
_HOST = r"(?!-)[\w-]{1,63}(?<!-)(?:\.(?!-)[\w-]{1,63}(?<!-))*\.?"


def _is_duration(text: str) -> bool:
    import pydantic

    return (
        text.startswith("P") and pydantic.TypeAdapter(timedelta).validate_python(text) is not None
    )


def _is_clock(pattern: str, parse: Callable[[str], object], text: str) -> bool:
    """The zone may be left out, since documents seldom print one."""
    leap_second = re.sub(r"(?<=\d\d:59):60", ":59", text.upper())
    return bool(re.fullmatch(pattern, text)) and parse(leap_second) is not None


_CHECKS: dict[str, Callable[[str], object]] = {
    "date-time": partial(_is_clock, rf"\d{{4}}-\d\d-\d\d[Tt]{_CLOCK}", datetime.fromisoformat),
    "time": partial(_is_clock, _CLOCK, time.fromisoformat),
    "duration": _is_duration,
    "email": re.compile(rf'(?:[^\s@",:;<>()]+|"[^"]*")@(?:{_HOST}|\[[\w.:]+\])').fullmatch,
    "decimal": re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?").fullmatch,
    "hostname": re.compile(_HOST).fullmatch,
    "uri": re.compile(r'[A-Za-z][A-Za-z\d+.-]*:[^\s<>"]*').fullmatch,
    "regex": lambda text: _compiled(text),
}
_CHECKS |= {"idn-email": _CHECKS["email"], "iri": _CHECKS["uri"]}


@cache
def format_checker() -> Any:
    """The same checks on every machine. The library's default depends on what is installed."""
    import jsonschema

    checker = jsonschema.FormatChecker(formats=("date", "ipv4", "ipv6", "uuid"))
    for name, check in _CHECKS.items():
        checker.checks(name, raises=ValueError)(partial(_check_string, check))
    return checker


def matches_pattern(pattern: str, text: str) -> bool:
    """Whether a schema's `pattern` occurs in `text`."""
    return bool(_compiled(pattern)(text))


def _check_string(check: Callable[[str], object], value: object) -> bool:
    return not isinstance(value, str) or bool(check(value))


def _compiled(pattern: str) -> Callable[[str], object]:
    """Raises `ValueError`. Schemas may use `\\p{L}` and `(?<name>)`, which `re` lacks."""
    from pydantic_core import SchemaError, SchemaValidator, core_schema

    try:
        return re.compile(pattern).search
    except re.error:
        try:
            return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python
        except SchemaError as error:
            raise ValueError(str(error)) from None
