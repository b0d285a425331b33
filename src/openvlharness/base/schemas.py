"""Checking values against JSON Schemas, with problems worded so that a model can act on them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import cache, cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

from openvlharness.base.errors import InputError
from openvlharness.base.schema_formats import format_checker, matches_pattern
from openvlharness.base.text import Json, one_line

if TYPE_CHECKING:
    import pydantic

PROBLEMS_LISTED = 5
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
        return _listed((error.absolute_path, error.message) for error in errors)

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

        kind = _as_meant(_validator(self.root).__class__)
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


def validation_problems(error: pydantic.ValidationError) -> str:
    return _listed((problem["loc"], problem["msg"]) for problem in error.errors())


def schema_problems(schema: Json, value: object) -> str:
    """Empty if `value` is valid."""
    errors = _validator(schema).iter_errors(value)
    return _listed((error.absolute_path, error.message) for error in errors)


def check_schema(schema: Json) -> None:
    import jsonschema

    try:
        _validator(schema).check_schema(schema, format_checker=format_checker())
    except jsonschema.SchemaError as error:
        problem = _listed([(error.absolute_path, error.message)])
        raise InputError(f"this is not a valid JSON Schema ({problem})") from None


def _validator(schema: Json) -> Any:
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


def _listed(problems: Iterable[tuple[Iterable[object], str]]) -> str:
    lines = []
    for path, message in islice(problems, PROBLEMS_LISTED):
        where = ".".join(map(str, path))
        lines.append(one_line(f"{where}: {message}" if where else message, 200))
    return "; ".join(lines)
