"""Filling a typed answer field by field, for models that cannot write JSON."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from openvlharness.agents.conform import (
    TIME_FORMATS,
    Position,
    is_blank,
    is_decimal_string,
    item_schema,
    options_of,
    read_moment,
    with_floats,
)
from openvlharness.agents.types import FormatError
from openvlharness.base.dates import find_dates, infer_date_order
from openvlharness.base.errors import InputError
from openvlharness.base.numbers import json_number, parse_digits
from openvlharness.base.parsing import UNSURE, denied
from openvlharness.base.quantities import find_quantities, parse_quantity
from openvlharness.base.schemas import SchemaChecker, schema_type
from openvlharness.base.stated import COUNTING, NOT_SHOWN, stated_number, to_requested_unit
from openvlharness.base.text import Json, find_json_values, one_line

NUMERIC = ("integer", "number")
ABSENT = re.compile(
    r"\W*(?:none|null|nil|nothing|n/?a|unknown|not (?:applicable|available)|)\W*$"
    r"|there (?:is|are) (?:no|none)\b|no [a-z ]{1,40} (?:is|are|was|shown|visible|listed)\b",
    re.IGNORECASE,
)


class FieldReader:
    """Reads replies to one question as values of one field."""

    def __init__(self, checker: SchemaChecker, question: str, at: Position) -> None:
        self._checker = checker
        self._question = question
        self._at = at

    def value(self, reply: str, variants: Sequence[Json], *, optional: bool) -> Any:
        """The reply's value, or None if the field is `optional` and the reply says there is none.

        Raises `FormatError` if no value of the field's type can be read with confidence.
        """
        reply = reply.strip()
        options = [option for variant in variants for option in options_of(variant)]
        if exact := [o for o in options if o is not None and str(o) == reply.removesuffix(".")]:
            return exact[0]
        is_count = COUNTING.search(self._question) and any(
            schema_type(v) in NUMERIC for v in variants
        )
        may_be_option = any(str(option).lower() == reply.lower() for option in options if option)
        is_answer = is_count or may_be_option or any(schema_type(v) == "boolean" for v in variants)
        if optional and ABSENT.match(reply) and not is_answer:
            return None
        declines = optional and says_absent(reply)
        for value in self._readings(reply, variants, options):
            is_plain_text = value == reply and not options
            if self._fits(value, variants) and not (declines and is_plain_text):
                return value
        if declines:
            return None
        raise FormatError(self._at.problem(f"no value could be read in {one_line(reply, 80)!r}"))

    def values(self, reply: str, variants: Sequence[Json]) -> list[Any]:
        """The items of a list."""
        options = [option for variant in variants for option in options_of(variant)]
        if ABSENT.match(reply.strip()) and not _named(options, reply):
            return []
        pieces = re.split(r",\s|[;\n]|\band\b", reply)
        if options and all(isinstance(option, str) for option in options):
            pieces = _named(options, reply) or [reply]
        elif all(variant.get("format") == "date" for variant in variants):
            pieces = [reply[d.start : d.end] for d in find_dates(reply) if d.exact] or [reply]
        elif all(schema_type(v) in NUMERIC or is_decimal_string(v) for v in variants):
            pieces = _listed_numbers(reply)
        elif says_absent(reply):
            pieces = [""]
        items = (re.sub(r"^\s*(?:[-*•]|\d\d?[.)]) ", "", piece).strip() for piece in pieces)
        found = [self.value(item, variants, optional=False) for item in items if item]
        if not found:
            raise FormatError(self._at.problem(f"no list could be read in {one_line(reply, 80)!r}"))
        return found

    def _readings(self, reply: str, variants: Sequence[Json], options: list[Any]) -> Iterator[Any]:
        """Possible values, the most specific first."""
        kinds = {schema_type(variant) for variant in variants if not options_of(variant)}
        is_text = any(schema_type(v) == "string" and not is_decimal_string(v) for v in variants)
        if len(named := _named([o for o in options if isinstance(o, str)], reply)) == 1:
            yield named[0]
        if "boolean" in kinds or any(isinstance(option, bool) for option in options):
            words = _named(["yes", "true", "no", "false"], reply)
            is_bare = len(reply.split()) == 1 or kinds == {"boolean"} or not kinds
            if words and is_bare and not UNSURE.search(reply) and " or " not in reply[:10]:
                yield words[0] in ("yes", "true")
        if kinds & set(NUMERIC) or any(type(option) in (int, float) for option in options):
            is_sentence = re.search(r"\b(?:is|are|was|were)\b", reply)
            yield from self._number(reply, whole_text=is_text and not is_sentence)
        elif any(map(is_decimal_string, variants)):
            yield from (format(Decimal(n), "f") for n in self._number(reply, whole_text=False))
        for variant in variants:
            is_moment = variant.get("format") in TIME_FORMATS
            if is_moment and (moment := read_moment(reply, variant, self._at.order, self._at)):
                yield moment
        if not reply or not kinds & {"string", None}:
            return
        yield reply
        tokens = {token.strip(".,;:!?\"'()<>*`") for token in reply.split()} - {""}
        fitting = [token for token in tokens if self._fits(token, variants)]
        if len(fitting) == 1 and any("format" in v or "pattern" in v for v in variants):
            yield fitting[0]

    def _number(self, reply: str, whole_text: bool) -> Iterator[int | Decimal]:
        """Where text is allowed too, a phrase that only has a number in it is text."""
        if whole_text:
            quantity = None if re.match(r"0\d", reply) else parse_quantity(reply)
            number = to_requested_unit(quantity, self._question) if quantity else None
        else:
            is_nothing = ABSENT.match(reply) and not re.search(r"(?i)\bhow m", self._question)
            number = None if is_nothing else stated_number(reply, self._question)
            if number is None and re.fullmatch(r"(?i)none\W*", reply):
                number = Decimal(0) if COUNTING.search(self._question) else None
        if number is not None:
            yield int(number) if number == number.to_integral_value() else number

    def _fits(self, value: Any, variants: Sequence[Json]) -> bool:
        return any(self._checker.accepts(variant, with_floats(value)) for variant in variants)


def says_absent(reply: str) -> bool:
    """Whether the reply says that there is no such thing, or that it cannot be read."""
    return bool(ABSENT.match(reply.strip()) or UNSURE.search(reply) or NOT_SHOWN.search(reply))


def _listed_numbers(reply: str) -> list[str]:
    reply = reply.strip("[] ")
    if re.fullmatch(r"-?[\d.]+(?:,-?[\d.]+)+", reply) and not parse_digits(reply.lstrip("-")):
        return reply.split(",")
    if re.fullmatch(r"\([^()]*, [^()]*\)", reply):
        reply = reply[1:-1]
    pieces = re.split(r",\s|[;\n]" if "between" in reply else r",\s|[;\n]| and ", reply)
    return [piece[q.start : q.end] for piece in pieces for q in find_quantities(piece)]


def _named(options: Sequence[Any], reply: str) -> list[Any]:
    """The options that the reply names and does not deny, in its order.

    Case counts only for single letters: "a" is no option A.
    """
    places = []
    for index, text in enumerate(map(str, options)):
        pattern = "[ _-]".join(map(re.escape, re.split(r"(?<=\w)[ _-](?=\w)", text)))
        for match in re.finditer(rf"(?<!\w){pattern}(?![\w+])", reply, re.I if text[1:] else 0):
            places.append((match.start(), -match.end(), index))
    named, reached = [], 0
    for start, negative_end, index in sorted(places):
        if start >= reached:  # not the "card" of "gift card"
            reached = -negative_end
            if not denied(reply[max(0, start - 60) : start], reply[reached : reached + 20]):
                named.append(index)
    return [options[index] for index in dict.fromkeys(named)]


COUNT_WORDS = frozenset({"count", "n", "num", "number", "of", "quantity"})
MAX_DEPTH = 4

Ask = Callable[[str], Awaitable[str]]


@dataclass(frozen=True)
class SchemaField:
    """A field to fill: a scalar, or a list of them."""

    path: tuple[str, ...]
    schema: Json
    """The first of `variants`, with the field's own description."""
    variants: list[Json]
    """What the scalar, or each item, may be."""
    is_list: bool
    nullable: bool
    positions: list[list[Json]]
    """For a tuple, the variants of each item."""


@dataclass(frozen=True)
class Record:
    """An object to fill."""

    fields: dict[str, SchemaField | Record]
    required: frozenset[str]
    nullable: bool


class FieldByFieldOutput:
    """A schema as plain questions. After `fill`, `unread` says which replies could not be read."""

    def __init__(self, schema: Json) -> None:
        """Raises `InputError` for a schema that plain questions cannot fill."""
        self.unread: list[str] = []
        self._checker = SchemaChecker(schema)
        self._root = self._part(schema, ())

    async def fill(self, question: str, ask: Ask) -> Any:
        """The values that could be read. Fractions are `Decimal`s, and nothing is validated."""
        blanks = [blank for blank in _blanks(self._root) if not _is_constant(blank)]
        replies: dict[tuple[str, ...], tuple[str, str]] = {}
        for blank in blanks:
            own = _field_question(blank, question)
            asked = question if len(blanks) == 1 else own
            options = [o for v in blank.variants for o in options_of(v) if o is not None]
            choice = f" Choose from: {', '.join(map(str, options))}." if options else ""
            replies[blank.path] = (
                asked if asked == own else f"{asked} {own}",
                await ask(asked + choice),
            )
        order = infer_date_order([question]) or infer_date_order(
            reply for _, reply in replies.values()
        )

        def read(part: SchemaField | Record, required: bool) -> Any:
            if isinstance(part, Record):
                return _assembled(part, required, read)
            if _is_constant(part):
                return options_of(part.schema)[0]
            asked, reply = replies[part.path]
            reader = FieldReader(self._checker, asked, Position(True, order, part.path))
            try:
                return _field_value(part, reader, reply, optional=part.nullable or not required)
            except FormatError as error:
                self.unread.append(str(error))
                return None

        return read(self._root, True)

    def _part(self, schema: object, path: tuple[str, ...]) -> SchemaField | Record:
        variants = self._checker.variants(schema)
        nullable = any(schema_type(v) == "null" or None in options_of(v) for v in variants)
        variants = [v for v in variants if schema_type(v) != "null"] or [{"const": None}]
        first = _as_one_record(variants) or variants[0]
        if first.get("properties") and len(path) < MAX_DEPTH:
            fields = {k: self._part(field, (*path, k)) for k, field in first["properties"].items()}
            return Record(fields, frozenset(first.get("required", ())), nullable)
        positions = []
        if many := schema_type(first) == "array":
            fixed = first.get("prefixItems") or first.get("items")
            if isinstance(fixed, list):
                positions = [self._checker.variants(each) for each in fixed]
            variants = [v for each in positions for v in each] or self._checker.variants(
                item_schema(first, 0)
            )
        variants = [v for v in variants if schema_type(v) not in ("object", "array", "null")]
        if not variants:
            raise InputError(
                f"this model cannot write JSON, and '{'.'.join(path) or 'the answer'}' is too "
                "nested to ask for field by field; flatten it, or choose a larger --model"
            )
        described = {key: first[key] for key in ("description",) if key in first}
        variants = [described | variant for variant in variants]
        return SchemaField(path, variants[0], variants, many, nullable, positions)


def _as_one_record(variants: list[Json]) -> Json | None:
    """A union of records as one with all their fields. Validation then finds which it is."""
    if len(variants) < 2 or not all(variant.get("properties") for variant in variants):
        return None
    fields: dict[str, list[Json]] = {}
    for variant in variants:
        for name, field in variant["properties"].items():
            fields.setdefault(name, []).append(field)
    required = [name for name in fields if all(name in v.get("required", ()) for v in variants)]
    return {
        "properties": {name: {"anyOf": each} for name, each in fields.items()},
        "required": required,
    }


def _blanks(part: SchemaField | Record) -> Iterator[SchemaField]:
    if isinstance(part, SchemaField):
        yield part
    else:
        for field in part.fields.values():
            yield from _blanks(field)


def _is_constant(blank: SchemaField) -> bool:
    is_only_value = len(blank.variants) == 1 and len(options_of(blank.schema)) == 1
    return is_only_value and bool(blank.path) and not blank.is_list and not blank.nullable


def _assembled(
    record: Record, required: bool, read: Callable[[SchemaField | Record, bool], Any]
) -> Json | None:
    """None for a record that may be absent, and of which nothing was found."""
    may_be_absent = record.nullable or not required
    values = {
        name: read(field, name in record.required and not may_be_absent)
        for name, field in record.fields.items()
    }
    if may_be_absent and is_blank(values):
        return None
    return {
        name: value
        for name, value in values.items()
        if value is not None or (name in record.required and record.fields[name].nullable)
    }


def _field_value(blank: SchemaField, reader: FieldReader, reply: str, *, optional: bool) -> Any:
    if not blank.is_list:
        return reader.value(reply, blank.variants, optional=optional)
    if len(pieces := re.split(r",\s|[;\n]", reply.strip("[]() "))) == len(blank.positions):
        pairs = zip(pieces, blank.positions, strict=True)
        return [reader.value(piece, variants, optional=False) for piece, variants in pairs]
    try:
        return reader.values(reply, blank.variants)
    except FormatError:
        if optional and says_absent(reply):
            return None
        raise


def _field_question(blank: SchemaField, question: str) -> str:
    if description := str(blank.schema.get("description", "")).strip(" ."):
        subject = re.sub(r"^the ", "", description[:1].lower() + description[1:])
        if subject.endswith("?") or re.match(r"(how|what|which|who|where|is|are|does) ", subject):
            return description.rstrip("?") + "?"
        if blank.schema.get("type") != "boolean":
            return f"What is the {subject}?"
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[_-]", " ", (blank.path or ("",))[-1]).lower().split() or [
        "answer"
    ]
    name, rest = " ".join(words), " ".join(words[1:])
    if name == "answer" or COUNT_WORDS.issuperset(words):
        return question
    if blank.schema.get("type") == "boolean":
        thing = rest if words[0] in ("has", "contains") else name
        return f"Is it {rest}?" if words[0] == "is" else f"Is there any {thing}?"
    is_count = name.endswith(("s", "people", "count")) or words[0] in COUNT_WORDS
    if blank.schema.get("type") == "integer" and is_count and not blank.is_list:
        return f"How many {' '.join(w for w in words if w not in COUNT_WORDS)} are there?"
    return f"What are the {name}?" if blank.is_list else f"What is the {name}?"


MAX_KEYS = 20
_KEY = r"""["'`]?[^\W\d]\w*["'`]?"""
_LISTED_KEYS = re.compile(
    rf"\b(?:keys?|fields?|properties)\b:? (?:named |called )?"
    rf"({_KEY}(?:(?:,? and |, ){_KEY}){{0,{MAX_KEYS}}})(?=[.;:?!)\n]|$)",
    re.IGNORECASE,
)
_TEMPLATE = re.compile(r"\{[^{}]*\}")
# "Reply in JSON" makes a tiny model write something that only looks like it.
_JSON_REQUEST = re.compile(
    r"[,;]? ?(?:\b(?:and|please) )?(?:\b(?:answer|reply|respond|return|output|give|use)(?: \w+)? )?"
    r"(?:\b(?:in|as|with|using) )?(?:\b(?:an?|valid|only) )*\bJSON\b"
    r"[^.?!\n]{0,200}(?:\.|(?=[?!\n])|$)",
    re.IGNORECASE,
)


def is_free_object(schema: Json) -> bool:
    """Whether `schema` allows every object, and says nothing of its keys."""
    said = schema.keys() - {"type", "title", "description", "$schema", "additionalProperties"}
    return (
        schema.get("type") == "object"
        and not said
        and schema.get("additionalProperties", {}) in (True, {})
    )


async def fill_free_object(question: str, system: str, ask: Ask) -> Json:
    """The keys that the prompt names, or else the key "answer". Empty if there is no reply."""
    keys = _named_keys(question) or _named_keys(system) or ["answer"]
    plain = _JSON_REQUEST.sub("", _TEMPLATE.sub("JSON", question)).strip(" ,:\n")
    if len(plain.split()) < 2:
        plain = question if keys == ["answer"] else f"What is the {keys[0]}?"
    properties = {key: {"type": "string"} for key in keys}
    form = FieldByFieldOutput({"type": "object", "properties": properties, "required": keys})
    replies: dict[str, str] = await form.fill(plain, ask)
    if len(keys) == 1 and replies:
        written = [value for value in find_json_values(replies[keys[0]]) if isinstance(value, dict)]
        if written and written[-1]:
            return written[-1]
    if keys == ["answer"] or not replies:
        return {key: _scalar(reply) for key, reply in replies.items()}
    return {
        k: None if says_absent(replies.get(k, "")) else _named_value(k, replies[k]) for k in keys
    }


def _named_keys(prompt: str) -> list[str]:
    """From a template such as {"shop": ..., "total": ...}, or from "the keys shop and total"."""
    if "json" not in prompt.lower() and "{" not in prompt:
        return []
    keys = re.findall(r"""["'](\w[\w ]{0,40})["'] ?:""", " ".join(_TEMPLATE.findall(prompt)))
    if not keys and (listed := _LISTED_KEYS.search(prompt)):
        keys = [key for key in re.findall(r"\w+", listed[1]) if key != "and"]
    return list(dict.fromkeys(keys))[:MAX_KEYS]


def _named_value(key: str, reply: str) -> Any:
    """Without the words that repeat the key, as in "The total is 4.50"."""
    name = re.escape(key.replace("_", " "))
    return _scalar(re.sub(rf"(?i)^(?:the )?{name}(?: is| are|:) +(?=\S)", "", reply))


def _scalar(reply: str) -> Any:
    """A number if the reply is nothing else. A code such as 007, or a unit, keeps it text."""
    quantity = parse_quantity(reply) if re.fullmatch(r"-?(?!0\d)\d+(?:\.\d+)?", reply) else None
    return json_number(quantity.value) if quantity else reply
