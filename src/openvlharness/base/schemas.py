"""JSON Schema validation, with the string formats that are checked."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, time, timedelta
from fractions import Fraction
from functools import cache, cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from openvlharness.base.errors import InputError
from openvlharness.base.text import Json, one_line

if TYPE_CHECKING:
    import pydantic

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


MAX_LISTED_ERRORS = 5
MAX_DEPTH = 12
MAX_VARIANTS = 256


class SchemaChecker:
    """A JSON Schema as its author meant it.

    Formats are checked, `multipleOf` is decimal, and OpenAPI's `nullable` counts.
    """

    def __init__(self, root: Json) -> None:
        self.root = root

    def problems(self, value: object) -> str:
        """Empty if `value` is valid."""
        from jsonschema.exceptions import best_match

        errors = (best_match([error]) or error for error in self._validator.iter_errors(value))
        return _format_errors((error.absolute_path, error.message) for error in errors)

    def accepts(self, part: Json, value: object) -> bool:
        """Whether `value` is valid under `part`, which may refer to the rest of the schema."""
        return bool(self._validator.evolve(schema=part).is_valid(value))

    def variants(self, part: object, depth: int = 0) -> list[Json]:
        """The alternatives that `part` allows, each with at most one type and no reference."""
        if not isinstance(part, dict) or depth > MAX_DEPTH:
            return [{}]
        rest = {k: v for k, v in part.items() if k not in ("$ref", "allOf", "anyOf", "oneOf")}
        choices = [[each] for each in part.get("allOf", ())]
        choices += [part[key] for key in ("anyOf", "oneOf") if key in part]
        if isinstance(part.get("$ref"), str):
            choices.append([referent(part["$ref"], self.root)])
        found = [rest]
        if isinstance(rest.get("type"), list):
            found = [{**rest, "type": kind} for kind in rest["type"]]
        for choice in choices:
            options = [variant for each in choice for variant in self.variants(each, depth + 1)]
            found = [_merged(option, own) for own in found for option in options][:MAX_VARIANTS]
        return [*found, {"type": "null"}] if part.get("nullable") is True else found

    @cached_property
    def _validator(self) -> Any:
        import referencing

        kind = _as_meant(_schema_validator(self.root).__class__)
        root = {key: value for key, value in self.root.items() if key != "$schema"}
        return kind(root, registry=referencing.Registry(), format_checker=format_checker())


def referent(reference: str, root: Json) -> Any:
    """What a `$ref` within the schema points to, by pointer, anchor or id. None if nothing."""
    import referencing.exceptions
    import referencing.jsonschema

    resource = referencing.Resource.from_contents(root, referencing.jsonschema.DRAFT202012)
    try:
        return referencing.Registry().resolver_with_root(resource).lookup(reference).contents
    except (referencing.exceptions.Unresolvable, ValueError, TypeError, AttributeError):
        return None


def kind_of(variant: Json) -> str | None:
    """The type of one of `SchemaChecker.variants`, stated or implied."""
    implied = {"properties": "object", "items": "array", "prefixItems": "array"}
    return variant.get("type") or next((v for k, v in implied.items() if k in variant), None)


def format_validation_errors(error: pydantic.ValidationError) -> str:
    return _format_errors((problem["loc"], problem["msg"]) for problem in error.errors())


def format_schema_errors(schema: Json, value: object) -> str:
    """Empty if `value` is valid."""
    errors = _schema_validator(schema).iter_errors(value)
    return _format_errors((error.absolute_path, error.message) for error in errors)


def check_schema(schema: Json) -> None:
    import jsonschema

    try:
        _schema_validator(schema).check_schema(schema, format_checker=format_checker())
    except jsonschema.SchemaError as error:
        problem = _format_errors([(error.absolute_path, error.message)])
        raise InputError(f"this is not a valid JSON Schema ({problem})") from None


def _schema_validator(schema: Json) -> Any:
    import jsonschema  # slow to import, and seldom needed
    import referencing

    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return kind(schema, registry=referencing.Registry())  # so that no $ref is ever downloaded


@cache
def _as_meant(kind: Any) -> Any:
    import jsonschema

    def multiple_of(_: Any, step: Any, value: Any, schema: Json) -> Iterator[Any]:
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if is_number and Fraction(str(value)) % Fraction(str(step)):
            yield jsonschema.ValidationError(f"{value!r} is not a multiple of {step}")

    def pattern(_: Any, wanted: str, value: Any, schema: Json) -> Iterator[Any]:
        if isinstance(value, str) and not matches_pattern(wanted, value):
            yield jsonschema.ValidationError(f"{value!r} does not match {wanted!r}")

    def nullable(check: Any) -> Any:
        def checked(validator: Any, wanted: Any, value: Any, schema: Json) -> Any:
            is_allowed = value is None and schema.get("nullable") is True
            return None if is_allowed else check(validator, wanted, value, schema)

        return checked

    keywords = {
        name: nullable(kind.VALIDATORS[name])
        for name in ("type", "enum", "$ref", "allOf", "anyOf", "oneOf")
        if name in kind.VALIDATORS
    }
    keywords |= {"multipleOf": multiple_of, "pattern": pattern}
    return jsonschema.validators.extend(kind, keywords)  # type: ignore[no-untyped-call]


def _merged(first: Json, second: Json) -> Json:
    merged = first | second
    if "properties" in first and "properties" in second:
        a, b = first["properties"], second["properties"]
        merged["properties"] = a | b | {key: {"allOf": [a[key], b[key]]} for key in a.keys() & b}
    if all(isinstance(each.get("required"), list) for each in (first, second)):
        merged["required"] = list(dict.fromkeys([*first["required"], *second["required"]]))
    return merged


def _format_errors(problems: Iterable[tuple[Iterable[object], str]]) -> str:
    lines = []
    for path, message in islice(problems, MAX_LISTED_ERRORS):
        where = ".".join(map(str, path))
        lines.append(one_line(f"{where}: {message}" if where else message, 200))
    return "; ".join(lines)
