"""Typed answers from a model that cannot write JSON: one plain question for each field."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

from openvlharness.agents.conform import Position, is_blank, item_schema, options_of
from openvlharness.agents.field_values import FieldReader, says_absent
from openvlharness.agents.question import FormatError
from openvlharness.base.dates import date_order
from openvlharness.base.errors import InputError
from openvlharness.base.schemas import SchemaChecker, kind_of
from openvlharness.base.text import Json

COUNT_WORDS = frozenset({"count", "n", "num", "number", "of", "quantity"})
MAX_DEPTH = 4

Ask = Callable[[str], Awaitable[str]]


@dataclass(frozen=True)
class Blank:
    """A field to fill: a scalar, or a list of them."""

    path: tuple[str, ...]
    schema: Json
    """The first of `variants`, with the field's own description."""
    variants: list[Json]
    """What the scalar, or each item, may be."""
    many: bool
    nullable: bool
    positions: list[list[Json]]
    """For a tuple, the variants of each item."""


@dataclass(frozen=True)
class Record:
    """An object to fill."""

    fields: dict[str, Blank | Record]
    required: frozenset[str]
    nullable: bool


class Form:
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
            own = _question_for(blank, question)
            asked = question if len(blanks) == 1 else own
            options = [o for v in blank.variants for o in options_of(v) if o is not None]
            choice = f" Choose from: {', '.join(map(str, options))}." if options else ""
            replies[blank.path] = (
                asked if asked == own else f"{asked} {own}",
                await ask(asked + choice),
            )
        order = date_order([question]) or date_order(reply for _, reply in replies.values())

        def read(part: Blank | Record, required: bool) -> Any:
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

    def _part(self, schema: object, path: tuple[str, ...]) -> Blank | Record:
        variants = self._checker.variants(schema)
        nullable = any(kind_of(v) == "null" or None in options_of(v) for v in variants)
        variants = [v for v in variants if kind_of(v) != "null"] or [{"const": None}]
        first = _as_one_record(variants) or variants[0]
        if first.get("properties") and len(path) < MAX_DEPTH:
            fields = {k: self._part(field, (*path, k)) for k, field in first["properties"].items()}
            return Record(fields, frozenset(first.get("required", ())), nullable)
        positions = []
        if many := kind_of(first) == "array":
            fixed = first.get("prefixItems") or first.get("items")
            if isinstance(fixed, list):
                positions = [self._checker.variants(each) for each in fixed]
            variants = [v for each in positions for v in each] or self._checker.variants(
                item_schema(first, 0)
            )
        variants = [v for v in variants if kind_of(v) not in ("object", "array", "null")]
        if not variants:
            raise InputError(
                f"this model cannot write JSON, and '{'.'.join(path) or 'the answer'}' is too "
                "nested to ask for field by field; flatten it, or choose a larger --model"
            )
        described = {key: first[key] for key in ("description",) if key in first}
        variants = [described | variant for variant in variants]
        return Blank(path, variants[0], variants, many, nullable, positions)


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


def _blanks(part: Blank | Record) -> Iterator[Blank]:
    if isinstance(part, Blank):
        yield part
    else:
        for field in part.fields.values():
            yield from _blanks(field)


def _is_constant(blank: Blank) -> bool:
    is_only_value = len(blank.variants) == 1 and len(options_of(blank.schema)) == 1
    return is_only_value and bool(blank.path) and not blank.many and not blank.nullable


def _assembled(
    record: Record, required: bool, read: Callable[[Blank | Record, bool], Any]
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


def _field_value(blank: Blank, reader: FieldReader, reply: str, *, optional: bool) -> Any:
    if not blank.many:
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


def _question_for(blank: Blank, question: str) -> str:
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
    if blank.schema.get("type") == "integer" and is_count and not blank.many:
        return f"How many {' '.join(w for w in words if w not in COUNT_WORDS)} are there?"
    return f"What are the {name}?" if blank.many else f"What is the {name}?"
