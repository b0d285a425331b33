"""Filling a typed answer field by field, for models that cannot write JSON."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from openvlharness.agents.schema_coercion import (
    TIME_FORMATS,
    ValueContext,
    enum_options,
    is_blank,
    is_decimal_string,
    parse_datetime,
    with_floats,
)
from openvlharness.agents.schema_fields import SchemaField, SchemaRecord, leaf_fields, parse_schema
from openvlharness.agents.types import FormatError
from openvlharness.base.dates import find_dates, infer_date_order
from openvlharness.base.errors import InputError
from openvlharness.base.numerals import json_number, parse_digits
from openvlharness.base.numeric_answer import (
    COUNTING_QUESTION,
    NOT_SHOWN,
    extract_number,
    to_requested_unit,
)
from openvlharness.base.parsing import UNSURE, is_negated
from openvlharness.base.quantities import find_quantities, parse_quantity
from openvlharness.base.schemas import SchemaChecker, schema_type
from openvlharness.base.text import Json, find_json_values, one_line

NUMERIC_TYPES = ("integer", "number")
ABSENT_PATTERN = re.compile(
    r"\W*(?:none|null|nil|nothing|n/?a|unknown|not (?:applicable|available)|)\W*$"
    r"|there (?:is|are) (?:no|none)\b|no [a-z ]{1,40} (?:is|are|was|shown|visible|listed)\b",
    re.IGNORECASE,
)


COUNT_WORDS = frozenset({"count", "n", "num", "number", "of", "quantity"})

AskFunction = Callable[[str, str], Awaitable[str]]
KnownValues = Mapping[tuple[str, ...], Any]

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


@dataclass(frozen=True)
class FieldReader:
    """Parses a model's plain-text reply as the value of one field of a JSON Schema."""

    checker: SchemaChecker
    question: str
    where: ValueContext

    def value(self, reply: str, variants: Sequence[Json], *, optional: bool) -> Any:
        """Parse one scalar. Return None if the field is `optional` and the reply says it is absent.

        Raises `FormatError` if no value of the field's type can be read with confidence.
        """
        reply = reply.strip()
        options = [option for variant in variants for option in enum_options(variant)]
        if exact := [o for o in options if o is not None and str(o) == reply.removesuffix(".")]:
            return exact[0]
        is_count = COUNTING_QUESTION.search(self.question) and any(
            schema_type(v) in NUMERIC_TYPES for v in variants
        )
        may_be_option = any(str(option).lower() == reply.lower() for option in options if option)
        is_answer = is_count or may_be_option or any(schema_type(v) == "boolean" for v in variants)
        if optional and ABSENT_PATTERN.match(reply) and not is_answer:
            return None
        is_absent = optional and says_absent(reply)
        for value in self._candidates(reply, variants, options):
            is_plain_text = value == reply and not options
            if self._fits(value, variants) and not (is_absent and is_plain_text):
                return value
        if is_absent:
            return None
        raise self._unreadable("value", reply)

    def values(self, reply: str, variants: Sequence[Json]) -> list[Any]:
        """Parse a reply as a list of scalars, such as "red, green and blue"."""
        options = [option for variant in variants for option in enum_options(variant)]
        if ABSENT_PATTERN.match(reply.strip()) and not _mentioned_options(options, reply):
            return []
        pieces = re.split(r",\s|[;\n]|\band\b", reply)
        if options and all(isinstance(option, str) for option in options):
            pieces = _mentioned_options(options, reply) or [reply]
        elif all(variant.get("format") == "date" for variant in variants):
            pieces = [reply[d.start : d.end] for d in find_dates(reply) if d.exact] or [reply]
        elif all(schema_type(v) in NUMERIC_TYPES or is_decimal_string(v) for v in variants):
            pieces = _listed_numbers(reply)
        elif says_absent(reply):
            pieces = [""]
        items = (re.sub(r"^\s*(?:[-*•]|\d\d?[.)]) ", "", piece).strip() for piece in pieces)
        found = [self.value(item, variants, optional=False) for item in items if item]
        if not found:
            raise self._unreadable("list", reply)
        return found

    def _candidates(
        self, reply: str, variants: Sequence[Json], options: list[Any]
    ) -> Iterator[Any]:
        """Yield the values that a reply could mean, the most specific first."""
        kinds = {schema_type(variant) for variant in variants if not enum_options(variant)}
        is_text = any(schema_type(v) == "string" and not is_decimal_string(v) for v in variants)
        mentioned = _mentioned_options([o for o in options if isinstance(o, str)], reply)
        if len(mentioned) == 1:
            yield mentioned[0]
        if "boolean" in kinds or any(isinstance(option, bool) for option in options):
            words = _mentioned_options(["yes", "true", "no", "false"], reply)
            is_bare = len(reply.split()) == 1 or kinds == {"boolean"} or not kinds
            if words and is_bare and not UNSURE.search(reply) and " or " not in reply[:10]:
                yield words[0] in ("yes", "true")
        if kinds & set(NUMERIC_TYPES) or any(type(option) in (int, float) for option in options):
            is_sentence = re.search(r"\b(?:is|are|was|were)\b", reply)
            yield from self._number(reply, whole_text=is_text and not is_sentence)
        elif any(map(is_decimal_string, variants)):
            yield from (format(Decimal(n), "f") for n in self._number(reply, whole_text=False))
        for variant in variants:
            is_datetime = variant.get("format") in TIME_FORMATS
            if is_datetime and (iso_text := parse_datetime(reply, variant, self.where)):
                yield iso_text
        if not reply or not kinds & {"string", None}:
            return
        yield reply
        tokens = {token.strip(".,;:!?\"'()<>*`") for token in reply.split()} - {""}
        fitting = [token for token in tokens if self._fits(token, variants)]
        if len(fitting) == 1 and any("format" in v or "pattern" in v for v in variants):
            yield fitting[0]

    def _number(self, reply: str, whole_text: bool) -> Iterator[int | Decimal]:
        """Yield the number that a reply states, if any.

        With `whole_text` the reply must be nothing but a quantity. That is for fields that allow
        text too, where a phrase that merely contains a number is text.
        """
        if whole_text:
            quantity = None if re.match(r"0\d", reply) else parse_quantity(reply)
            number = to_requested_unit(quantity, self.question) if quantity else None
        else:
            asks_amount = re.search(r"(?i)\bhow m", self.question)
            is_nothing = ABSENT_PATTERN.match(reply) and not asks_amount
            number = None if is_nothing else extract_number(reply, self.question)
            if number is None and re.fullmatch(r"(?i)none\W*", reply):
                number = Decimal(0) if COUNTING_QUESTION.search(self.question) else None
        if number is not None:
            yield int(number) if number == number.to_integral_value() else number

    def _unreadable(self, noun: str, reply: str) -> FormatError:
        message = f"no {noun} could be read in {one_line(reply, 80)!r}"
        return FormatError(self.where.problem(message))

    def _fits(self, value: Any, variants: Sequence[Json]) -> bool:
        return any(self.checker.accepts(variant, with_floats(value)) for variant in variants)


def says_absent(reply: str) -> bool:
    """Return whether a reply says that the thing asked for is missing or unreadable."""
    return bool(
        ABSENT_PATTERN.match(reply.strip()) or UNSURE.search(reply) or NOT_SHOWN.search(reply)
    )


def _listed_numbers(reply: str) -> list[str]:
    """Split a reply into the numbers that it lists, as in "1,2,3" or "4 kg and 5 kg"."""
    reply = reply.strip("[] ")
    if re.fullmatch(r"-?[\d.]+(?:,-?[\d.]+)+", reply) and not parse_digits(reply.lstrip("-")):
        return reply.split(",")
    if re.fullmatch(r"\([^()]*, [^()]*\)", reply):
        reply = reply[1:-1]
    pieces = re.split(r",\s|[;\n]" if "between" in reply else r",\s|[;\n]| and ", reply)
    return [piece[q.start : q.end] for piece in pieces for q in find_quantities(piece)]


def _mentioned_options(options: Sequence[Any], reply: str) -> list[Any]:
    """Return the enum options that a reply mentions and does not deny, in the reply's order.

    Case counts only for single letters: "a" is not option A.
    """
    matches = []
    for index, text in enumerate(map(str, options)):
        pattern = "[ _-]".join(map(re.escape, re.split(r"(?<=\w)[ _-](?=\w)", text)))
        for match in re.finditer(rf"(?<!\w){pattern}(?![\w+])", reply, re.I if text[1:] else 0):
            matches.append((match.start(), -match.end(), index))
    mentioned, reached = [], 0
    for start, negative_end, index in sorted(matches):
        if start >= reached:  # not the "card" of "gift card"
            reached = -negative_end
            if not is_negated(reply[max(0, start - 60) : start], reply[reached : reached + 20]):
                mentioned.append(index)
    return [options[index] for index in dict.fromkeys(mentioned)]


class FieldByFieldOutput:
    """Fills a JSON Schema by asking a model one plain question per field."""

    def __init__(self, schema: Json) -> None:
        self.unread: list[str] = []
        """After `fill`, an error message for each field whose reply could not be parsed."""
        self._checker = SchemaChecker(schema)
        self._root = parse_schema(self._checker, schema)

    async def fill(self, question: str, ask: AskFunction, known: KnownValues | None = None) -> Any:
        """Ask for each field, and return the unvalidated values, with fractions as `Decimal`.

        Fields whose paths are in `known` are not asked for. Raises `InputError` if another is too
        nested for one question, as a list of objects is.
        """
        known = known or {}
        fields = [field for field in leaf_fields(self._root) if not field.is_constant]
        unknown = [field for field in fields if field.path not in known]
        if nested := next((field for field in unknown if not field.variants), None):
            raise InputError(
                f"this model cannot write JSON, and '{'.'.join(nested.path) or 'the answer'}' is "
                "too nested to ask for field by field; flatten it, or choose a larger --model"
            )
        replies: dict[tuple[str, ...], tuple[str, str]] = {}
        for field in unknown:
            own_question = field_question(field, question)
            prompt = question if len(fields) == 1 else own_question
            options = [o for v in field.variants for o in enum_options(v) if o is not None]
            choice = f" Choose from: {', '.join(map(str, options))}." if options else ""
            asked = prompt if prompt == own_question else f"{prompt} {own_question}"
            replies[field.path] = asked, await ask(prompt + choice, ".".join(field.path))
        texts = (reply for _, reply in replies.values())
        date_order = infer_date_order([question]) or infer_date_order(texts)

        def read(part: SchemaField | SchemaRecord, required: bool) -> Any:
            if isinstance(part, SchemaRecord):
                return _read_record(part, required, read)
            if part.is_constant:
                return enum_options(part.schema)[0]
            if part.path in known:
                return known[part.path]
            prompt, reply = replies[part.path]
            reader = FieldReader(self._checker, prompt, ValueContext(True, date_order, part.path))
            try:
                return _field_value(part, reader, reply, optional=part.nullable or not required)
            except FormatError as error:
                self.unread.append(str(error))
                return None

        return read(self._root, True)


def _read_record(
    record: SchemaRecord, required: bool, read: Callable[[SchemaField | SchemaRecord, bool], Any]
) -> Json | None:
    """Read an object's fields. Return None if the object is optional and all of them are blank."""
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


def _field_value(field: SchemaField, reader: FieldReader, reply: str, *, optional: bool) -> Any:
    if not field.is_list:
        return reader.value(reply, field.variants, optional=optional)
    if len(pieces := re.split(r",\s|[;\n]", reply.strip("[]() "))) == len(field.positions):
        pairs = zip(pieces, field.positions, strict=True)
        return [reader.value(piece, variants, optional=False) for piece, variants in pairs]
    try:
        return reader.values(reply, field.variants)
    except FormatError:
        if optional and says_absent(reply):
            return None
        raise


def field_question(field: SchemaField, question: str) -> str:
    """Word a plain question for a schema field, from its description or else its name."""
    if description := str(field.schema.get("description", "")).strip(" ."):
        subject = re.sub(r"^the ", "", description[:1].lower() + description[1:])
        if subject.endswith("?") or re.match(r"(how|what|which|who|where|is|are|does) ", subject):
            return description.rstrip("?") + "?"
        if field.schema.get("type") != "boolean":
            return f"What is the {subject}?"
    key = field.path[-1] if field.path else ""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[_-]", " ", key).lower().split() or ["answer"]
    name, rest = " ".join(words), " ".join(words[1:])
    if name == "answer" or COUNT_WORDS.issuperset(words):
        return question
    if field.schema.get("type") == "boolean":
        noun = rest if words[0] in ("has", "contains") else name
        return f"Is it {rest}?" if words[0] == "is" else f"Is there any {noun}?"
    is_count = name.endswith(("s", "people", "count")) or words[0] in COUNT_WORDS
    if field.schema.get("type") == "integer" and is_count and not field.is_list:
        return f"How many {' '.join(w for w in words if w not in COUNT_WORDS)} are there?"
    return f"What are the {name}?" if field.is_list else f"What is the {name}?"


def is_free_object(schema: Json) -> bool:
    """Return whether a schema accepts any JSON object, as OpenAI's `json_object` mode does."""
    keywords = schema.keys() - {"type", "title", "description", "$schema", "additionalProperties"}
    is_open = schema.get("additionalProperties", {}) in (True, {})
    return schema.get("type") == "object" and is_open and not keywords


async def fill_free_object(question: str, system: str, ask: AskFunction) -> Json:
    """Fill a JSON object that has no schema, by one plain question per key.

    The keys are those that the prompt names, or else "answer". With no reply the object is empty.
    """
    keys = _named_keys(question) or _named_keys(system) or ["answer"]
    plain = _JSON_REQUEST.sub("", _TEMPLATE.sub("JSON", question)).strip(" ,:\n")
    if len(plain.split()) < 2:
        plain = question if keys == ["answer"] else f"What is the {keys[0]}?"
    properties = {key: {"type": "string"} for key in keys}
    output = FieldByFieldOutput({"type": "object", "properties": properties, "required": keys})
    replies: dict[str, str] = await output.fill(plain, ask)
    if len(keys) == 1 and replies:
        objects = [value for value in find_json_values(replies[keys[0]]) if isinstance(value, dict)]
        if objects and objects[-1]:
            return objects[-1]
    if keys == ["answer"] or not replies:
        return {key: _parse_scalar(reply) for key, reply in replies.items()}
    return {
        k: None if says_absent(replies.get(k, "")) else _parse_key_value(k, replies[k])
        for k in keys
    }


def _named_keys(prompt: str) -> list[str]:
    """Find the JSON keys that a prompt asks for, in a template or as in "the keys a and b"."""
    if "json" not in prompt.lower() and "{" not in prompt:
        return []
    keys = re.findall(r"""["'](\w[\w ]{0,40})["'] ?:""", " ".join(_TEMPLATE.findall(prompt)))
    if not keys and (listed := _LISTED_KEYS.search(prompt)):
        keys = [key for key in re.findall(r"\w+", listed[1]) if key != "and"]
    return list(dict.fromkeys(keys))[:MAX_KEYS]


def _parse_key_value(key: str, reply: str) -> Any:
    """Parse a reply as a scalar, without words that repeat the key, as in "The total is 4.50"."""
    name = re.escape(key.replace("_", " "))
    return _parse_scalar(re.sub(rf"(?i)^(?:the )?{name}(?: is| are|:) +(?=\S)", "", reply))


def _parse_scalar(reply: str) -> Any:
    """Parse a reply that is only a number. A code such as 007, or a quantity, stays text."""
    quantity = parse_quantity(reply) if re.fullmatch(r"-?(?!0\d)\d+(?:\.\d+)?", reply) else None
    return json_number(quantity.value) if quantity else reply
