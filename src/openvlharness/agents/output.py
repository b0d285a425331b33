"""Turning the last reply into a validated answer: answer tags, JSON schemas, and field-by-field
filling for models that cannot write JSON.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core.core_schema import DecimalSchema

from openvlharness.agents.conform import AmbiguousDateError, Conformer, Position, is_blank, is_echo
from openvlharness.agents.field_values import FieldReader
from openvlharness.agents.types import FormatError
from openvlharness.base.errors import InputError
from openvlharness.base.parsing import strip_fence, strip_reasoning
from openvlharness.base.schemas import (
    SchemaChecker,
    check_schema,
    format_validation_errors,
    kind_of,
    referent,
)
from openvlharness.base.text import Json, json_spans, one_line, to_json

TAG_FLAGS = re.DOTALL | re.IGNORECASE
ANSWER_TAG = re.compile(r"<answer>((?>(?:(?!</?answer>).)*))(</answer>|\Z)", TAG_FLAGS)


def extract_tagged_answer(reply: str) -> str | None:
    """The first `<answer>`, closed or not. One in an aside counts only if nothing else is said."""
    if said := strip_reasoning(reply):
        answers = [answer for answer, _ in ANSWER_TAG.findall(said)]
    else:
        answers = [answer for answer, closed in ANSWER_TAG.findall(reply) if closed][::-1]
    return next(filter(None, map(str.strip, answers)), None)


def extract_prediction(reply: str) -> str:
    """The tagged answer, or else the whole reply without the model's asides."""
    untagged = re.sub(r"</?answer>", "", strip_reasoning(reply), flags=TAG_FLAGS).strip()
    return extract_tagged_answer(reply) or untagged


def extract_tag(reply: str, tag: str) -> str | None:
    match = re.search(f"<{tag}>(.*?)(?:</{tag}>|<answer>|\\Z)", reply, TAG_FLAGS)
    return match[1].strip() if match else None


SCHEMA_KEYWORDS = frozenset(
    """
    type properties required items enum const $ref anyOf oneOf allOf prefixItems
    additionalProperties patternProperties
    """.split()
)
CITATION = re.compile(r"\[\d+\]")


class _SchemaGenerator(GenerateJsonSchema):
    """Marks the string form of a `Decimal`, which would otherwise look like any text."""

    def decimal_schema(self, schema: DecimalSchema) -> Json:
        generated = super().decimal_schema(schema)
        for variant in generated.get("anyOf", [generated]):
            if variant.get("type") == "string":
                variant["format"] = "decimal"
        return generated


class JsonFormat:
    """`output` is a JSON Schema, or any type that pydantic can validate."""

    def __init__(self, output: Any) -> None:
        self._adapter: pydantic.TypeAdapter[Any] | None = None
        if isinstance(output, Mapping):
            self.schema = _validate_schema(dict(output))
        else:
            try:
                self._adapter = pydantic.TypeAdapter(output)
                self.schema = self._adapter.json_schema(schema_generator=_SchemaGenerator)
            except (pydantic.PydanticUserError, NameError, SyntaxError, TypeError):
                raise InputError(
                    f"output={one_line(repr(output), 80)} is neither a type that pydantic can "
                    "validate nor a JSON Schema"
                ) from None
        self._checker = SchemaChecker(self.schema)
        aliases = _field_aliases(self._adapter.core_schema) if self._adapter else {}
        self._conformer = Conformer(self._checker, aliases, for_pydantic=bool(self._adapter))
        schema = json.dumps(self.schema, ensure_ascii=False, separators=(",", ":"))
        self.instruction = f"The final answer must be JSON, and valid under this schema:\n{schema}"

    def extract(self, text: str) -> Any:
        candidates = _json_candidates(text)
        problems: list[FormatError] = []
        for candidate in candidates:
            if problems and is_blank(candidate):
                continue  # a stray {} is not the answer that the broken one was meant to be
            try:
                return self.validate(candidate)
            except FormatError as error:
                problems.append(error)
        try:
            if not any(is_echo(candidate, self.schema) for candidate in candidates):
                return self.validate(text)
        except AmbiguousDateError:
            raise
        except FormatError:
            pass
        raise problems[0] if problems else FormatError("it is not valid JSON")

    def extract_plain(self, text: str, question: str) -> Any:
        """`extract`, but a scalar may also be stated in a sentence."""
        try:
            return self.extract(text)
        except FormatError:
            variants = self._checker.variants(self.schema)
            if any(kind_of(variant) in ("object", "array") for variant in variants):
                raise
        reader = FieldReader(self._checker, question, Position(convert=True, order=None))
        optional = any(kind_of(variant) == "null" for variant in variants)
        return self.validate(reader.value(text, variants, optional=optional))

    def validate(self, data: Any) -> Any:
        """`data` as the wanted type. Its values are converted only if it does not fit as it is."""
        try:
            try:
                return self._checked(self._conformer.conform(data, convert=False))
            except FormatError:
                return self._checked(self._conformer.conform(data, convert=True))
        except RecursionError:
            raise FormatError("it is nested too deeply") from None

    def _checked(self, data: Any) -> Any:
        if self._adapter is None:
            if problems := self._checker.problems(data):
                raise FormatError(problems)
            return data
        try:
            value = self._adapter.validate_json(to_json(data))
        except pydantic.ValidationError as error:
            raise FormatError(format_validation_errors(error)) from None
        return value

    def as_json(self, value: Any) -> Any:
        if self._adapter is None:
            return value
        return self._adapter.dump_python(value, mode="json", by_alias=True)

    def same(self, a: Any, b: Any) -> bool:
        return bool(a == b)


def _validate_schema(schema: Json) -> Json:
    if not SCHEMA_KEYWORDS & schema.keys():
        if isinstance(inner := schema.get("schema") or schema.get("json_schema"), dict):
            return _validate_schema(inner)  # OpenAI's wrapper
        raise InputError(
            "this schema would accept anything; write it like "
            '{"type": "object", "properties": {"count": {"type": "integer"}}}'
        )
    try:
        json.dumps(schema, allow_nan=False)
        check_schema(schema)
        _check_references(schema, schema)
        SchemaChecker(schema).problems(None)  # finds references that only lead to each other
    except (TypeError, RecursionError, ValueError) as error:
        cause = error if isinstance(error, InputError) else "this is not a valid JSON Schema"
        raise InputError(str(cause)) from None
    return schema


def _check_references(part: object, root: Json) -> None:
    if isinstance(part, dict) and isinstance(ref := part.get("$ref"), str):  # noqa: SIM102
        if referent(ref, root) is None:
            raise InputError(f"the schema's $ref '{ref}' is not within it; copy that part in")
    for child in (
        part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
    ):
        _check_references(child, root)


def _json_candidates(text: str) -> list[Any]:
    """The whole text as JSON, or else the JSON values within it, from the last."""
    bare = strip_fence(text).strip("`")
    try:
        return [json.loads(bare, parse_float=Decimal)]
    except (ValueError, ArithmeticError, RecursionError):
        try:
            spans = list(json_spans(text, parse_float=Decimal))[::-1]
        except ArithmeticError:
            return []
        # A {} in the remarks after a fenced answer does not replace it.
        fenced = any(text[end:].lstrip().startswith("```") for _, end, _ in spans)
        values = [v for start, _, v in spans if v or not fenced or start < text.rfind("```")]
        return sorted(values, key=lambda value: bool(CITATION.fullmatch(str(value))))


def _field_aliases(core_schema: object) -> dict[str, set[str]]:
    """For each field of a pydantic type that has aliases, by name, the keys that it accepts."""
    aliases: dict[str, set[str]] = {}
    pending = [core_schema]
    while pending:
        part = pending.pop()
        if isinstance(part, list | tuple):
            pending += part
        elif isinstance(part, dict):
            pending += [child for key, child in part.items() if key not in ("metadata", "default")]
            for name, field in part.items():
                if isinstance(field, dict) and (alias := field.get("validation_alias")):
                    paths = [[alias]] if isinstance(alias, str) else alias
                    paths = paths if isinstance(paths[0], list) else [paths]
                    aliases.setdefault(name, set()).update(path[0] for path in paths)
    return aliases
