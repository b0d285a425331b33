"""Repairing a model's JSON towards its schema, where what was meant is certain.

Validation alone would take a wrapped or wrongly cased record for an empty one, because unknown
keys are allowed and every field may be optional.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from decimal import Decimal
from difflib import SequenceMatcher
from typing import Any

from openvlharness.agents.types import FormatError
from openvlharness.base.dates import (
    DateOrder,
    PrintedDate,
    extract_time,
    infer_date_order,
    stated_date,
)
from openvlharness.base.numbers import json_number
from openvlharness.base.quantities import parse_quantity
from openvlharness.base.schemas import SchemaChecker, matches_pattern, schema_type
from openvlharness.base.stated import to_requested_unit
from openvlharness.base.text import Json, one_line, replace_surrogates

ANSWER_KEYS = frozenset({"answer", "finalanswer", "value", "result"})
SCHEMA_KEYS = frozenset(
    "type title description required additionalProperties $schema $defs definitions format".split()
)
BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}
MIN_KEY_SIMILARITY = 0.8  # "totla" is taken for "total", and "subtotal" is not
TIME_FORMATS = ("date", "date-time", "time")


class AmbiguousDateError(FormatError):
    """A date such as 03/04/2024, with nothing to say which number is the month."""


@dataclass(frozen=True)
class Position:
    """Where in the reply a value stands, and how values are read there."""

    convert: bool
    order: DateOrder | None
    path: tuple[str, ...] = ()

    def child(self, key: object) -> Position:
        return replace(self, path=(*self.path, str(key)))

    def problem(self, message: str) -> str:
        return one_line(f"{'.'.join(self.path)}: {message}" if self.path else message)


class Conformer:
    """Brings parsed JSON, whose fractions may be `Decimal`s, into a schema's shape.

    Args:
        checker: The schema.
        aliases: For pydantic fields with aliases, by name, the keys that they accept.
        for_pydantic: Whether pydantic validates the result. It takes a number for a timestamp.
    """

    def __init__(
        self, checker: SchemaChecker, aliases: Mapping[str, set[str]], *, for_pydantic: bool
    ) -> None:
        self._checker = checker
        self._aliases = aliases
        self._for_pydantic = for_pydantic

    def conform(self, data: Any, *, convert: bool) -> Any:
        """`data` without wrappers, and with keys respelled. Raises `FormatError` on a loss.

        With `convert`, printed amounts and dates, digits for a string and wrongly cased options
        also become what the schema asks for.
        """
        order = infer_date_order(_strings(data)) if convert else None
        return self._value(data, self._checker.root, Position(convert, order))

    def _value(self, value: Any, schema: object, at: Position) -> Any:
        if is_echo(value, schema):
            raise FormatError(at.problem("this is the schema itself; give the values"))
        variants = self._checker.variants(schema)
        if len(variants) == 1:
            return self._as_variant(value, variants[0], at)
        results, errors, unchanged = [], [], with_floats(value)
        for variant in variants:
            try:
                result = self._as_variant(value, variant, at)
            except FormatError as error:
                errors.append(error)
                continue
            fits = self._checker.accepts(variant, result)
            is_lossless = isinstance(value, Decimal) and isinstance(result, str) and not at.convert
            is_near = schema_type(variant) == "object" and isinstance(result, dict)
            results.append((fits, is_lossless, result == unchanged and fits, is_near, result))
        *rank, best = max(results, key=lambda each: each[:4], default=(False, unchanged))
        if errors and not any(rank):
            raise errors[0]
        return best

    def _as_variant(self, value: Any, schema: Json, at: Position) -> Any:
        kind = schema_type(schema)
        if kind == "object" and isinstance(value, list) and len(value) == 1:
            value = value[0] if isinstance(value[0], dict) else value
        if isinstance(value, dict) and kind in ("object", None):
            return self._object(value, schema, at)
        if isinstance(value, dict) and kind != "null" and (inner := _wrapped(value, kind)):
            return self._as_variant(inner[0], schema, at)
        if isinstance(value, list) and kind in ("array", None):
            return [
                self._value(item, item_schema(schema, index), at.child(index))
                for index, item in enumerate(value)
            ]
        if kind and "type" not in schema and value is not None:  # `properties` alone allows text
            raise FormatError(at.problem(f"it must be an {kind}"))
        if isinstance(value, dict | list) or value is None:
            return with_floats(value)
        return self._scalar(value, schema, at)

    def _object(self, value: Json, schema: Json, at: Position) -> Json:
        properties = schema.get("properties") or {}
        is_envelope = isinstance(value.get("properties"), dict) and "properties" not in properties
        if properties and is_envelope and value.get("type") == "object":
            outer = {k: v for k, v in value.items() if k in properties and k not in SCHEMA_KEYS}
            value = value["properties"] | outer
        value = self._respelled(value, schema)
        unknown = {key: item for key, item in value.items() if not self._is_known(key, schema)}
        if properties and unknown and (inner := self._misplaced(value, unknown, schema, at)):
            return self._object(inner, schema, at)
        return {
            replace_surrogates(key): self._value(item, self._schema_of(key, schema), at.child(key))
            for key, item in value.items()
            if not (at.convert and item is None and self._null_means_absent(key, schema))
        }

    def _null_means_absent(self, key: str, schema: Json) -> bool:
        """Whether the field may be left out, but may not be null."""
        part = self._schema_of(key, schema)
        is_refused = isinstance(part, dict) and not self._checker.accepts(part, None)
        return is_refused and key not in schema.get("required", ())

    def _misplaced(self, value: Json, unknown: Json, schema: Json, at: Position) -> Json | None:
        """The record, if it is within a wrapper. Raises `FormatError` if values would be lost."""
        properties = schema["properties"]
        empty = [name for name in properties if is_blank(value.get(name))]
        has_values = not all(is_blank(item) for key, item in value.items() if key not in unknown)
        wanted = {folded(name) for name in empty if not has_values or name not in value}
        holders = [item for item in unknown.values() if wanted & set(_filled_keys(item))]
        if len(holders) == 1 and not has_values:
            inner = (
                holders[0][0]
                if isinstance(holders[0], list) and len(holders[0]) == 1
                else holders[0]
            )
            if isinstance(inner, dict):
                return inner
        nested = {
            folded(key)
            for name in empty
            for variant in self._checker.variants(properties[name])
            for key in variant.get("properties") or ()
        }
        strays = [key for key, item in unknown.items() if not is_blank(item)]
        is_open = schema.get("additionalProperties", False) is not False
        is_lost = not has_values and not is_open and any(name not in value for name in properties)
        is_renamed = not is_open and any(
            name not in value and _stands_for(key, name) for name in empty for key in strays
        )
        is_flattened = (nested | wanted) & set(map(folded, strays))
        if holders or (strays and is_lost) or is_renamed or is_flattened:
            raise FormatError(
                at.problem(f"the keys must be {', '.join(properties)}, not {', '.join(strays)}")
            )
        return None

    def _respelled(self, value: Json, schema: Json) -> Json:
        names: dict[str, set[str]] = {}
        for name in (properties := schema.get("properties") or {}):
            names.setdefault(folded(name), set()).add(name)
        for name, keys in self._aliases.items():
            names.setdefault(folded(name), keys & properties.keys())
        respelled = dict(value)
        for key in value:
            meant = names.get(folded(key), set())
            is_misspelt = len(meant) == 1 and not self._is_known(key, schema)
            if is_misspelt and respelled.get(min(meant)) is None:
                respelled[min(meant)] = respelled.pop(key)
        return respelled

    def _is_known(self, key: str, schema: Json) -> bool:
        properties = schema.get("properties") or {}
        branches = [
            schema.get("then"),
            schema.get("else"),
            *schema.get("dependentSchemas", {}).values(),
        ]
        return (
            key in properties
            or key in schema.get("required", ())
            or any(
                key in branch.get("properties", ())
                for branch in branches
                if isinstance(branch, dict)
            )
            or any(matches_pattern(each, key) for each in schema.get("patternProperties", ()))
            or any(
                key in keys and (keys | {name}) & properties.keys()
                for name, keys in self._aliases.items()
            )
        )

    def _schema_of(self, key: str, schema: Json) -> object:
        properties, patterns = schema.get("properties") or {}, schema.get("patternProperties", {})
        spellings = [key, *(k for keys in self._aliases.values() if key in keys for k in keys)]
        found = [properties[name] for name in spellings if name in properties]
        found += [part for pattern, part in patterns.items() if matches_pattern(pattern, key)]
        return found[0] if found else schema.get("additionalProperties")

    def _scalar(self, value: str | float | Decimal, schema: Json, at: Position) -> Any:
        kind, text = schema_type(schema), str(value).strip()
        is_numeric = kind in ("integer", "number")
        if (is_numeric or not isinstance(value, str)) and _is_not_finite(value):
            raise FormatError(at.problem(f"{text} is not a finite number"))
        if is_numeric and isinstance(value, bool):
            raise FormatError(at.problem(f"{text.lower()} is not a number"))
        if schema.get("format") in TIME_FORMATS and kind in ("string", None):
            is_printed = at.convert and not self._checker.accepts(schema, with_floats(value))
            if is_printed and (moment := read_moment(text, schema, at.order, at)):
                return moment
            if self._for_pydantic and re.fullmatch(r"-?[\d.]{1,8}", text):  # it would be seconds
                raise FormatError(at.problem(f"{text} is not a {schema['format']}"))
        if isinstance(value, Decimal):
            is_lossy = Decimal(repr(float(value))) != value
            keeps_digits = is_decimal_string(schema) and (is_lossy or self._for_pydantic)
            if keeps_digits or (kind == "string" and at.convert):
                return format(value, "f") if abs(value.adjusted()) < 400 else text
            is_whole = value == value.to_integral_value()
            value = int(value) if is_whole and (kind == "integer" or is_lossy) else float(value)
        value = replace_surrogates(value) if isinstance(value, str) else value
        if not at.convert or self._checker.accepts(schema, value):
            return value
        return self._converted(value, schema, at)

    def _converted(self, value: str | float, schema: Json, at: Position) -> Any:
        kind, text = schema_type(schema), str(value).strip()
        if options := options_of(schema):
            same = [o for o in options if o is not None and _is_same_option(str(o), text)]
            return same[0] if len(same) == 1 else value
        if kind == "boolean":
            return BOOLEANS.get(text.lower(), value)
        if kind == "string" and not isinstance(value, str | bool):
            return text
        is_decimal = is_decimal_string(schema)
        if (kind in ("integer", "number") or is_decimal) and (quantity := parse_quantity(text)):
            field = " ".join([*at.path[-1:], str(schema.get("description", ""))]).strip()
            if (
                number := to_requested_unit(quantity, f"the {field.replace('_', ' ')}?")
            ) is not None:
                return format(number, "f") if is_decimal else json_number(number)
        return value


def read_moment(text: str, schema: Json, order: DateOrder | None, at: Position) -> str | None:
    """The printed date or time in `text` in the schema's ISO format, or None."""
    clock, printed = extract_time(text), stated_date(text)
    if schema["format"] == "time":
        return clock.isoformat() if clock else None
    if not printed or not printed.readings:
        return None
    if not (
        day := printed.resolve(infer_date_order([str(schema.get("description", ""))]) or order)
    ):
        raise AmbiguousDateError(at.problem(_ambiguity(text, printed)))
    if schema["format"] == "date" or (":" not in text[printed.end :] and not clock):
        return day.isoformat()
    zone = re.search(
        r"(?<=\d) ?(?:(Z|UTC|GMT)|(?:UTC|GMT)?([-+]\d\d):?(\d\d))$", text[printed.end :]
    )
    if not clock or (not zone and re.search(r"\b[A-Z]{2,3}T\b", text)):  # a zone such as EST
        return None
    offset = "" if not zone else "Z" if zone[1] else f"{zone[2]}:{zone[3]}"
    return datetime.combine(day, clock).isoformat() + offset


def is_echo(value: object, schema: object) -> bool:
    """Whether `value` repeats `schema` instead of filling it."""
    if not isinstance(value, dict) or not isinstance(schema, dict) or not value:
        return False
    if with_floats(value) == schema:
        return True
    own = schema.get("properties") or {}
    says_its_type = "type" in schema and value.get("type") == schema["type"] and "type" not in own
    return says_its_type and value.keys() <= SCHEMA_KEYS - own.keys()


def is_blank(value: object) -> bool:
    """Whether `value` holds nothing: null, or containers of nothing."""
    if isinstance(value, dict | list):
        return all(map(is_blank, value.values() if isinstance(value, dict) else value))
    return value is None


def is_decimal_string(schema: Json) -> bool:
    """Whether this is a number that is written as a string, to keep all its digits."""
    return schema.get("type") == "string" and schema.get("format") == "decimal"


def with_floats(value: Any) -> Any:
    """`value` with its `Decimal`s as floats."""
    if isinstance(value, dict):
        return {key: with_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_floats(item) for item in value]
    return float(value) if isinstance(value, Decimal) else value


def options_of(schema: Json) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(schema.get("enum") or ())


def item_schema(schema: Json, index: int) -> object:
    """The schema of an array's item at `index`."""
    items = schema.get("items")
    fixed = schema.get("prefixItems") or (items if isinstance(items, list) else [])
    return fixed[index] if index < len(fixed) else items


def folded(key: str) -> str:
    """A key without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", key.casefold()) or key


def _stands_for(key: str, name: str) -> bool:
    """Whether `key` is `name` extended, misspelt or abbreviated: total_amount, totl, qty."""
    short, long = sorted((folded(key), folded(name)), key=len)
    abbreviates = 2 < len(short) < 6 and re.match(".*".join(map(re.escape, short)), long[:40])
    return (
        _words(name) <= _words(key)
        or bool(abbreviates and not re.search("[aeiou]", short[1:]))
        or SequenceMatcher(None, short, long).ratio() >= MIN_KEY_SIMILARITY
    )


def _words(key: str) -> set[str]:
    return set(re.split(r"[\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key).casefold()))


def _is_same_option(option: str, text: str) -> bool:
    """Case and the spelling of spaces do not count. Signs do: "A-" is not "A"."""
    a, b = (re.sub(r"(?<=\w)[ _-](?=[^\W\d])", "", each.casefold()) for each in (option, text))
    return a == b


def _is_not_finite(value: object) -> bool:
    if isinstance(value, str):
        return bool(
            re.fullmatch(r"[-+]?(?:nan|inf|infinity|[\d.]+e\+?\d{3,})", value.strip().lower())
        )
    return isinstance(value, float | Decimal) and not math.isfinite(value)


def _wrapped(value: Json, kind: str | None) -> list[Any]:
    """The list or scalar that an object only wraps, as a list of one, or else an empty list."""
    rest = {key: item for key, item in value.items() if key not in SCHEMA_KEYS}
    if len(rest) != 1:
        return []
    ((key, item),) = rest.items()
    is_list = kind == "array" and isinstance(item, list) and folded(key) not in ("error", "errors")
    return [item] if is_list or (folded(key) in ANSWER_KEYS and item is not None) else []


def _filled_keys(value: object) -> Iterator[str]:
    """The folded keys, at any depth, that hold something."""
    if isinstance(value, dict):
        yield from (folded(key) for key, item in value.items() if not is_blank(item))
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _filled_keys(item)


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _ambiguity(text: str, printed: PrintedDate) -> str:
    first, second = printed.readings
    return f"{text[printed.start : printed.end]} may be {first} or {second}"
