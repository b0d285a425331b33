"""JSON Schema validation, and formatting of validation errors as one line."""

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

MAX_LISTED_ERRORS = 5
MAX_DEPTH = 12
MAX_VARIANTS = 256

_TIME = r"\d\d:\d\d:\d\d(?:\.\d+)?(?:[Zz]|[-+]\d\d:\d\d)?"
_HOST = r"(?!-)[\w-]{1,63}(?<!-)(?:\.(?!-)[\w-]{1,63}(?<!-))*\.?"


class SchemaChecker:
    """A validator for a user's JSON Schema.

    Unlike plain `jsonschema`, it checks string formats, computes `multipleOf` in decimal, and
    honours OpenAPI's `nullable`.
    """

    def __init__(self, root: Json) -> None:
        self.root = root

    def problems(self, value: object) -> str:
        """Validate `value` and return the errors as one line, which is empty if it is valid."""
        from jsonschema.exceptions import best_match

        errors = (best_match([error]) or error for error in self._validator.iter_errors(value))
        return _format_errors((error.absolute_path, error.message) for error in errors)

    def accepts(self, subschema: Json, value: object) -> bool:
        """Return whether `value` is valid under a subschema, with `$ref` resolved in the root."""
        return bool(self._validator.evolve(schema=subschema).is_valid(value))

    def variants(self, subschema: object, depth: int = 0) -> list[Json]:
        """Expand `$ref`, `allOf`, `anyOf` and `oneOf` into a flat list of single-type schemas."""
        if not isinstance(subschema, dict) or depth > MAX_DEPTH:
            return [{}]
        combinators = ("$ref", "allOf", "anyOf", "oneOf")
        keywords = {key: value for key, value in subschema.items() if key not in combinators}
        choices = [[each] for each in subschema.get("allOf", ())]
        choices += [subschema[key] for key in ("anyOf", "oneOf") if key in subschema]
        if isinstance(subschema.get("$ref"), str):
            choices.append([resolve_ref(subschema["$ref"], self.root)])
        variants = [keywords]
        if isinstance(keywords.get("type"), list):
            variants = [{**keywords, "type": type_name} for type_name in keywords["type"]]
        for choice in choices:
            options = [variant for each in choice for variant in self.variants(each, depth + 1)]
            variants = [_merge_schemas(option, base) for base in variants for option in options]
            del variants[MAX_VARIANTS:]
        return [*variants, {"type": "null"}] if subschema.get("nullable") is True else variants

    @cached_property
    def _validator(self) -> Any:
        import referencing

        validator = _extend_validator(_schema_validator(self.root).__class__)
        root = {key: value for key, value in self.root.items() if key != "$schema"}
        return validator(root, registry=referencing.Registry(), format_checker=_format_checker())


def resolve_ref(reference: str, root: Json) -> Any:
    """Resolve a local `$ref` (a pointer, anchor or id) in a schema, or return None."""
    import referencing.exceptions
    import referencing.jsonschema

    resource = referencing.Resource.from_contents(root, referencing.jsonschema.DRAFT202012)
    try:
        return referencing.Registry().resolver_with_root(resource).lookup(reference).contents
    except (referencing.exceptions.Unresolvable, ValueError, TypeError, AttributeError):
        return None


def schema_type(variant: Json) -> str | None:
    """Return the JSON type of a single-type schema, inferring object and array from keywords."""
    implied = {"properties": "object", "items": "array", "prefixItems": "array"}
    return variant.get("type") or next((v for k, v in implied.items() if k in variant), None)


def format_validation_errors(error: pydantic.ValidationError) -> str:
    return _format_errors((problem["loc"], problem["msg"]) for problem in error.errors())


def format_schema_errors(schema: Json, value: object) -> str:
    """Validate `value` with plain `jsonschema`, and return the errors as one line, or `""`."""
    errors = _schema_validator(schema).iter_errors(value)
    return _format_errors((error.absolute_path, error.message) for error in errors)


def check_schema(schema: Json) -> None:
    """Raise `InputError` if `schema` is not itself a valid JSON Schema."""
    import jsonschema

    try:
        _schema_validator(schema).check_schema(schema, format_checker=_format_checker())
    except jsonschema.SchemaError as error:
        problem = _format_errors([(error.absolute_path, error.message)])
        raise InputError(f"this is not a valid JSON Schema ({problem})") from None


def _schema_validator(schema: Json) -> Any:
    import jsonschema  # slow to import, and seldom needed
    import referencing

    validator_class = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    # With an empty registry, no $ref is ever downloaded.
    return validator_class(schema, registry=referencing.Registry())


@cache
def _extend_validator(validator_class: Any) -> Any:
    """Extend a `jsonschema` validator with decimal `multipleOf`, wider patterns and `nullable`."""
    import jsonschema

    def multiple_of(_: Any, step: Any, value: Any, schema: Json) -> Iterator[Any]:
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if is_number and Fraction(str(value)) % Fraction(str(step)):
            yield jsonschema.ValidationError(f"{value!r} is not a multiple of {step}")

    def pattern(_: Any, expected: str, value: Any, schema: Json) -> Iterator[Any]:
        if isinstance(value, str) and not matches_pattern(expected, value):
            yield jsonschema.ValidationError(f"{value!r} does not match {expected!r}")

    def nullable(check: Any) -> Any:
        def checked(validator: Any, expected: Any, value: Any, schema: Json) -> Any:
            is_allowed = value is None and schema.get("nullable") is True
            return None if is_allowed else check(validator, expected, value, schema)

        return checked

    keywords = {
        name: nullable(validator_class.VALIDATORS[name])
        for name in ("type", "enum", "$ref", "allOf", "anyOf", "oneOf")
        if name in validator_class.VALIDATORS
    }
    keywords |= {"multipleOf": multiple_of, "pattern": pattern}
    return jsonschema.validators.extend(validator_class, keywords)  # type: ignore[no-untyped-call]


def _merge_schemas(first: Json, second: Json) -> Json:
    """Merge two schemas that must both hold, combining their `properties` and `required`."""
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


def _is_time(pattern: str, parse: Callable[[str], object], text: str) -> bool:
    """Check a `time` or `date-time` string. The zone is optional: documents seldom print one."""
    leap_second = re.sub(r"(?<=\d\d:59):60", ":59", text.upper())
    return bool(re.fullmatch(pattern, text)) and parse(leap_second) is not None


@cache
def _format_checker() -> Any:
    """Build a checker for string formats that does not depend on optional packages.

    The default checker of `jsonschema` skips formats whose libraries are not installed.
    """
    import jsonschema
    import pydantic

    durations = pydantic.TypeAdapter(timedelta)
    checks: dict[str, Callable[[str], object]] = {
        "date-time": partial(_is_time, rf"\d{{4}}-\d\d-\d\d[Tt]{_TIME}", datetime.fromisoformat),
        "time": partial(_is_time, _TIME, time.fromisoformat),
        "duration": lambda text: text[:1] == "P" and durations.validate_python(text) is not None,
        "email": re.compile(rf'(?:[^\s@",:;<>()]+|"[^"]*")@(?:{_HOST}|\[[\w.:]+\])').fullmatch,
        "decimal": re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?").fullmatch,
        "hostname": re.compile(_HOST).fullmatch,
        "uri": re.compile(r'[A-Za-z][A-Za-z\d+.-]*:[^\s<>"]*').fullmatch,
        "regex": _compile_pattern,
    }
    checks |= {"idn-email": checks["email"], "iri": checks["uri"]}

    def passes(name: str, value: object) -> bool:
        return not isinstance(value, str) or bool(checks[name](value))  # formats are for strings

    checker = jsonschema.FormatChecker(formats=("date", "ipv4", "ipv6", "uuid"))
    for name in checks:
        checker.checks(name, raises=ValueError)(partial(passes, name))
    return checker


def matches_pattern(pattern: str, text: str) -> bool:
    """Whether a schema's `pattern` occurs in `text`."""
    return bool(_compile_pattern(pattern)(text))


def _compile_pattern(pattern: str) -> Callable[[str], object]:
    """Compile a schema's regular expression to a search function, or raise `ValueError`.

    Falls back to pydantic's engine for syntax that `re` lacks, such as `\\p{L}` and `(?<name>)`.
    """
    from pydantic_core import SchemaError, SchemaValidator, core_schema

    try:
        return re.compile(pattern).search
    except re.error:
        try:
            return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python
        except SchemaError as error:
            raise ValueError(str(error)) from None
