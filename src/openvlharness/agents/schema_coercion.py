"""Coercing a model's JSON to its schema, in the cases where the intended value is certain.

Validation alone would take a wrapped or wrongly cased record for an empty one, because unknown keys
are allowed and every field may be optional.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from decimal import Decimal
from difflib import SequenceMatcher
from typing import Any

from openvlharness.agents.types import FormatError
from openvlharness.base.dates import DateOrder, extract_date, extract_time, infer_date_order
from openvlharness.base.numerals import json_number
from openvlharness.base.numeric_answer import to_requested_unit
from openvlharness.base.quantities import parse_quantity
from openvlharness.base.schemas import SchemaChecker, matches_pattern, schema_type
from openvlharness.base.text import Json, one_line, replace_surrogates

ANSWER_KEYS = frozenset({"answer", "finalanswer", "value", "result"})
SCHEMA_KEYS = frozenset(
    "type title description required additionalProperties $schema $defs definitions format".split()
)
BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}
MIN_KEY_SIMILARITY = 0.8  # "totla" is taken for "total", and "subtotal" is not
TIME_FORMATS = ("date", "date-time", "time")


class AmbiguousDateError(FormatError):
    """A reply has a date such as 03/04/2024, and nothing says which number is the month."""


@dataclass(frozen=True)
class ValueContext:
    """The path of a value within a JSON reply, and the options with which it is parsed."""

    convert: bool
    """Whether values of the wrong type are converted."""
    date_order: DateOrder | None
    """Whether the day or the month comes first in dates, if that is known."""
    path: tuple[str, ...] = ()

    def child(self, key: object) -> ValueContext:
        return replace(self, path=(*self.path, str(key)))

    def problem(self, message: str) -> str:
        """Prefix an error message with the value's path."""
        return one_line(f"{'.'.join(self.path)}: {message}" if self.path else message)


@dataclass(frozen=True)
class SchemaCoercer:
    """Coerces a model's parsed JSON, whose fractions may be `Decimal`s, to a JSON Schema."""

    checker: SchemaChecker
    aliases: Mapping[str, set[str]]
    """The keys that each aliased pydantic field accepts, by the field's name."""
    for_pydantic: bool
    """Whether pydantic validates the result. It takes a number for a timestamp."""

    def conform(self, data: Any, *, convert: bool) -> Any:
        """Fit parsed JSON to the schema: remove wrapper objects, and correct misspelt keys.

        With `convert`, printed amounts and dates, digits for a string and wrongly cased options are
        also converted. Raises `FormatError` if a value would be lost.
        """
        date_order = infer_date_order(_strings(data)) if convert else None
        return self._coerce(data, self.checker.root, ValueContext(convert, date_order))

    def _coerce(self, value: Any, schema: object, where: ValueContext) -> Any:
        """Coerce a value to each variant of its schema, and keep the result that fits best."""
        if is_schema_echo(value, schema):
            raise FormatError(where.problem("this is the schema itself; give the values"))
        variants = self.checker.variants(schema)
        if len(variants) == 1:
            return self._coerce_to_variant(value, variants[0], where)
        results, errors, unchanged = [], [], with_floats(value)
        for variant in variants:
            try:
                result = self._coerce_to_variant(value, variant, where)
            except FormatError as error:
                errors.append(error)
                continue
            fits = self.checker.accepts(variant, result)
            keeps_digits = isinstance(value, Decimal) and isinstance(result, str)
            is_lossless = keeps_digits and not where.convert
            is_object = schema_type(variant) == "object" and isinstance(result, dict)
            results.append((fits, is_lossless, result == unchanged and fits, is_object, result))
        *rank, best = max(results, key=lambda each: each[:4], default=(False, unchanged))
        if errors and not any(rank):
            raise errors[0]
        return best

    def _coerce_to_variant(self, value: Any, schema: Json, where: ValueContext) -> Any:
        kind = schema_type(schema)
        if kind == "object" and isinstance(value, list) and len(value) == 1:
            value = value[0] if isinstance(value[0], dict) else value
        if isinstance(value, dict) and kind in ("object", None):
            return self._coerce_object(value, schema, where)
        if isinstance(value, dict) and kind != "null" and (inner := _unwrap_value(value, kind)):
            return self._coerce_to_variant(inner[0], schema, where)
        if isinstance(value, list) and kind in ("array", None):
            return [
                self._coerce(item, item_schema(schema, index), where.child(index))
                for index, item in enumerate(value)
            ]
        if kind and "type" not in schema and value is not None:  # `properties` alone allows text
            raise FormatError(where.problem(f"it must be an {kind}"))
        if isinstance(value, dict | list) or value is None:
            return with_floats(value)
        return self._coerce_scalar(value, schema, where)

    def _coerce_object(self, value: Json, schema: Json, where: ValueContext) -> Json:
        properties = schema.get("properties") or {}
        is_envelope = isinstance(value.get("properties"), dict) and "properties" not in properties
        if properties and is_envelope and value.get("type") == "object":
            outer = {k: v for k, v in value.items() if k in properties and k not in SCHEMA_KEYS}
            value = value["properties"] | outer
        value = self._correct_keys(value, schema)
        unknown = {key: item for key, item in value.items() if not self._is_known(key, schema)}
        if properties and unknown and (inner := self._unwrap_record(value, unknown, schema, where)):
            return self._coerce_object(inner, schema, where)
        return {
            replace_surrogates(key): self._coerce(
                item, self._schema_of(key, schema), where.child(key)
            )
            for key, item in value.items()
            if not (where.convert and item is None and self._null_means_absent(key, schema))
        }

    def _null_means_absent(self, key: str, schema: Json) -> bool:
        """Return whether a field is optional but not nullable, so that a null can be dropped."""
        part = self._schema_of(key, schema)
        is_refused = isinstance(part, dict) and not self.checker.accepts(part, None)
        return is_refused and key not in schema.get("required", ())

    def _unwrap_record(
        self, value: Json, unknown: Json, schema: Json, where: ValueContext
    ) -> Json | None:
        """Return the record inside a wrapper such as `{"data": {...}}`, or None if there is none.

        Raises `FormatError` if values stand under unknown keys, where they would be lost.
        """
        properties = schema["properties"]
        empty = [name for name in properties if is_blank(value.get(name))]
        has_values = not all(is_blank(item) for key, item in value.items() if key not in unknown)
        missing = {normalize_key(name) for name in empty if not has_values or name not in value}
        wrappers = [item for item in unknown.values() if missing & set(_filled_keys(item))]
        if len(wrappers) == 1 and not has_values:
            inner = wrappers[0]
            if isinstance(inner, list) and len(inner) == 1:
                inner = inner[0]
            if isinstance(inner, dict):
                return inner
        nested = {
            normalize_key(key)
            for name in empty
            for variant in self.checker.variants(properties[name])
            for key in variant.get("properties") or ()
        }
        unknown_keys = [key for key, item in unknown.items() if not is_blank(item)]
        is_open = schema.get("additionalProperties", False) is not False
        is_lost = not has_values and not is_open and any(name not in value for name in properties)
        is_renamed = not is_open and any(
            name not in value and _is_key_variant(key, name)
            for name in empty
            for key in unknown_keys
        )
        is_flattened = (nested | missing) & set(map(normalize_key, unknown_keys))
        if wrappers or (unknown_keys and is_lost) or is_renamed or is_flattened:
            expected, given = ", ".join(properties), ", ".join(unknown_keys)
            raise FormatError(where.problem(f"the keys must be {expected}, not {given}"))
        return None

    def _correct_keys(self, value: Json, schema: Json) -> Json:
        """Rename the keys that differ from a schema property only in case or punctuation."""
        names: dict[str, set[str]] = {}
        for name in (properties := schema.get("properties") or {}):
            names.setdefault(normalize_key(name), set()).add(name)
        for name, keys in self.aliases.items():
            names.setdefault(normalize_key(name), keys & properties.keys())
        corrected = dict(value)
        for key in value:
            matches = names.get(normalize_key(key), set())
            is_misspelt = len(matches) == 1 and not self._is_known(key, schema)
            if is_misspelt and corrected.get(min(matches)) is None:
                corrected[min(matches)] = corrected.pop(key)
        return corrected

    def _is_known(self, key: str, schema: Json) -> bool:
        properties = schema.get("properties") or {}
        branches = [schema, schema.get("then"), schema.get("else")]
        branches += schema.get("dependentSchemas", {}).values()
        return (
            any(key in (b.get("properties") or ()) for b in branches if isinstance(b, dict))
            or key in schema.get("required", ())
            or any(matches_pattern(each, key) for each in schema.get("patternProperties", ()))
            or any(
                key in keys and (keys | {name}) & properties.keys()
                for name, keys in self.aliases.items()
            )
        )

    def _schema_of(self, key: str, schema: Json) -> object:
        properties, patterns = schema.get("properties") or {}, schema.get("patternProperties", {})
        spellings = [key, *(k for keys in self.aliases.values() if key in keys for k in keys)]
        found = [properties[name] for name in spellings if name in properties]
        found += [part for pattern, part in patterns.items() if matches_pattern(pattern, key)]
        return found[0] if found else schema.get("additionalProperties")

    def _coerce_scalar(
        self, value: str | float | Decimal, schema: Json, where: ValueContext
    ) -> Any:
        kind, text = schema_type(schema), str(value).strip()
        is_numeric = kind in ("integer", "number")
        if (is_numeric or not isinstance(value, str)) and _is_not_finite(value):
            raise FormatError(where.problem(f"{text} is not a finite number"))
        if is_numeric and isinstance(value, bool):
            raise FormatError(where.problem(f"{text.lower()} is not a number"))
        if schema.get("format") in TIME_FORMATS and kind in ("string", None):
            is_printed = where.convert and not self.checker.accepts(schema, with_floats(value))
            if is_printed and (iso_text := parse_datetime(text, schema, where)):
                return iso_text
            if self.for_pydantic and re.fullmatch(r"-?[\d.]{1,8}", text):  # taken as a timestamp
                raise FormatError(where.problem(f"{text} is not a {schema['format']}"))
        if isinstance(value, Decimal):
            is_lossy = Decimal(repr(float(value))) != value
            keeps_digits = is_decimal_string(schema) and (is_lossy or self.for_pydantic)
            if keeps_digits or (kind == "string" and where.convert):
                return format(value, "f") if abs(value.adjusted()) < 400 else text
            is_whole = value == value.to_integral_value()
            value = int(value) if is_whole and (kind == "integer" or is_lossy) else float(value)
        value = replace_surrogates(value) if isinstance(value, str) else value
        if not where.convert or self.checker.accepts(schema, value):
            return value
        return self._convert_scalar(value, schema, where)

    def _convert_scalar(self, value: str | float, schema: Json, where: ValueContext) -> Any:
        """Convert a scalar of the wrong type, such as "$1,200" for a number, if that is certain."""
        kind, text = schema_type(schema), str(value).strip()
        if options := enum_options(schema):
            same = [o for o in options if o is not None and _is_same_option(str(o), text)]
            return same[0] if len(same) == 1 else value
        if kind == "boolean":
            return BOOLEANS.get(text.lower(), value)
        if kind == "string" and not isinstance(value, str | bool):
            return text
        is_decimal = is_decimal_string(schema)
        if (kind in ("integer", "number") or is_decimal) and (quantity := parse_quantity(text)):
            field = " ".join([*where.path[-1:], str(schema.get("description", ""))]).strip()
            number = to_requested_unit(quantity, f"the {field.replace('_', ' ')}?")
            if number is not None:
                return format(number, "f") if is_decimal else json_number(number)
        return value


def parse_datetime(text: str, schema: Json, where: ValueContext) -> str | None:
    """Parse a printed date or time into the ISO format that the schema asks for, or return None."""
    time_of_day, printed = extract_time(text), extract_date(text)
    if schema["format"] == "time":
        return time_of_day.isoformat() if time_of_day else None
    if not printed or not printed.readings:
        return None
    described_order = infer_date_order([str(schema.get("description", ""))])
    if not (day := printed.resolve(described_order or where.date_order)):
        first, second = printed.readings
        written = text[printed.start : printed.end]
        raise AmbiguousDateError(where.problem(f"{written} may be {first} or {second}"))
    rest = text[printed.end :]
    if schema["format"] == "date" or (":" not in rest and not time_of_day):
        return day.isoformat()
    zone = re.search(r"(?<=\d) ?(?:(Z|UTC|GMT)|(?:UTC|GMT)?([-+]\d\d):?(\d\d))$", rest)
    if not time_of_day or (not zone and re.search(r"\b[A-Z]{2,3}T\b", text)):  # a zone such as EST
        return None
    offset = "" if not zone else "Z" if zone[1] else f"{zone[2]}:{zone[3]}"
    return datetime.combine(day, time_of_day).isoformat() + offset


def is_schema_echo(value: object, schema: object) -> bool:
    """Return whether the model repeated the JSON Schema instead of filling it in."""
    if not isinstance(value, dict) or not isinstance(schema, dict) or not value:
        return False
    if with_floats(value) == schema:
        return True
    properties = schema.get("properties") or {}
    if "type" not in schema or "type" in properties or value.get("type") != schema["type"]:
        return False
    return value.keys() <= SCHEMA_KEYS - properties.keys()


def json_children(value: object) -> Iterable[Any]:
    """Return the values of a JSON object or the items of an array. A scalar has none."""
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()


def is_blank(value: object) -> bool:
    """Return whether a JSON value is null, or holds only nulls and empty containers."""
    if isinstance(value, dict | list):
        return all(map(is_blank, json_children(value)))
    return value is None


def is_decimal_string(schema: Json) -> bool:
    """Return whether a schema is for a number written as a string, which keeps all its digits."""
    return schema.get("type") == "string" and schema.get("format") == "decimal"


def with_floats(value: Any) -> Any:
    """Return a copy of a JSON value in which every `Decimal` is a float."""
    if isinstance(value, dict):
        return {key: with_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_floats(item) for item in value]
    return float(value) if isinstance(value, Decimal) else value


def enum_options(schema: Json) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(schema.get("enum") or ())


def item_schema(schema: Json, index: int) -> object:
    """Return the schema of the item at `index` in an array or a tuple."""
    items = schema.get("items")
    fixed = schema.get("prefixItems") or (items if isinstance(items, list) else [])
    return fixed[index] if index < len(fixed) else items


def normalize_key(key: str) -> str:
    """Lower-case a JSON key, and remove its spaces and punctuation."""
    return re.sub(r"[\W_]", "", key.casefold()) or key


def _is_key_variant(key: str, name: str) -> bool:
    """Return whether a key extends, misspells or abbreviates a name: total_amount, totl, qty."""
    short, long = sorted((normalize_key(key), normalize_key(name)), key=len)
    abbreviates = 2 < len(short) < 6 and re.match(".*".join(map(re.escape, short)), long[:40])
    return (
        _words(name) <= _words(key)
        or bool(abbreviates and not re.search("[aeiou]", short[1:]))
        or SequenceMatcher(None, short, long).ratio() >= MIN_KEY_SIMILARITY
    )


def _words(key: str) -> set[str]:
    return set(re.split(r"[\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key).casefold()))


def _is_same_option(option: str, text: str) -> bool:
    """Compare an enum option with a text, ignoring case and word separators. "A-" is not "A"."""
    a, b = (re.sub(r"(?<=\w)[ _-](?=[^\W\d])", "", each.casefold()) for each in (option, text))
    return a == b


def _is_not_finite(value: object) -> bool:
    if isinstance(value, str):
        pattern = r"[-+]?(?:nan|inf|infinity|[\d.]+e\+?\d{3,})"
        return bool(re.fullmatch(pattern, value.strip().lower()))
    return isinstance(value, float | Decimal) and not math.isfinite(value)


def _unwrap_value(value: Json, kind: str | None) -> list[Any]:
    """Return `[value]` if an object only wraps one, as in `{"answer": 3}`, and otherwise `[]`."""
    rest = {key: item for key, item in value.items() if key not in SCHEMA_KEYS}
    if len(rest) != 1:
        return []
    ((key, item),) = rest.items()
    key = normalize_key(key)
    is_list = kind == "array" and isinstance(item, list) and key not in ("error", "errors")
    return [item] if is_list or (key in ANSWER_KEYS and item is not None) else []


def _filled_keys(value: object) -> Iterator[str]:
    """Yield the normalized keys, at any depth of a JSON value, whose values are not blank."""
    if isinstance(value, dict):
        yield from (normalize_key(key) for key, item in value.items() if not is_blank(item))
    for item in json_children(value):
        yield from _filled_keys(item)


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for item in json_children(value):
        yield from _strings(item)
