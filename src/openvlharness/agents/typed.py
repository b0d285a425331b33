"""Typed answers: JSON that fits a pydantic type or a JSON Schema."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

import orjson
import pydantic

from openvlharness.agents.question import FormatError
from openvlharness.base.errors import InputError
from openvlharness.base.json_text import json_values
from openvlharness.base.schemas import check_schema, schema_problems, validation_problems
from openvlharness.base.text import Json, one_line

KEYWORDS = frozenset("type properties required items enum const $ref anyOf oneOf allOf".split())
CITATION = re.compile(r"\[\d+\]")


class JsonFormat:
    """`output` is a JSON Schema, or any type that pydantic can validate."""

    def __init__(self, output: Any) -> None:
        self._adapter: pydantic.TypeAdapter[Any] | None = None
        if isinstance(output, Mapping):
            self.schema = _checked_schema(dict(output))
        else:
            try:
                self._adapter = pydantic.TypeAdapter(output)
                self.schema = self._adapter.json_schema()
            except (pydantic.PydanticUserError, NameError, SyntaxError, TypeError):
                raise InputError(
                    f"output={one_line(repr(output), 80)} is neither a type that pydantic can "
                    "validate nor a JSON Schema"
                ) from None
        schema = json.dumps(self.schema, ensure_ascii=False, separators=(",", ":"))
        self.instruction = f"The final answer must be JSON, and valid under this schema:\n{schema}"

    def extract(self, text: str) -> Any:
        problems = []
        for candidate in _candidates(text):
            try:
                return self.validated(candidate)
            except FormatError as error:
                problems.append(error)
        raise problems[0] if len(problems) > 1 else FormatError("it is not valid JSON")

    def validated(self, data: Any) -> Any:
        if self._adapter is None:
            if problems := schema_problems(self.schema, data):
                raise FormatError(problems)
            return data
        try:
            value = self._adapter.validate_json(orjson.dumps(data))
            orjson.dumps(self.as_json(value))
            return value
        except orjson.JSONEncodeError:
            raise FormatError("it holds a number that is too large") from None
        except pydantic.ValidationError as error:
            raise FormatError(validation_problems(error)) from None

    def as_json(self, value: Any) -> Any:
        if self._adapter is None:
            return value
        return self._adapter.dump_python(value, mode="json", by_alias=True)

    def same(self, a: Any, b: Any) -> bool:
        return bool(a == b)


def referent(reference: str, root: Json) -> Any:
    """What a `$ref` within the schema points to, or None."""
    target: Any = root if reference.partition("/")[0] == "#" else None
    for key in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        key = key.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _checked_schema(schema: Json) -> Json:
    if not KEYWORDS & schema.keys():
        if isinstance(inner := schema.get("schema") or schema.get("json_schema"), dict):
            return _checked_schema(inner)  # OpenAI's wrapper
        raise InputError(
            "this schema would accept anything; write it like "
            '{"type": "object", "properties": {"count": {"type": "integer"}}}'
        )
    try:
        json.dumps(schema, allow_nan=False)
        check_schema(schema)
        _check_references(schema, schema)
        schema_problems(schema, None)  # finds references that only lead to each other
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


def _candidates(text: str) -> Iterator[Any]:
    """The whole text as JSON, else the JSON within it from the last, and at last as a string."""
    try:
        yield orjson.loads(text.removeprefix("```json").strip("` \n"))
    except orjson.JSONDecodeError:
        values = reversed(list(json_values(text)))
        for value in sorted(values, key=lambda value: bool(CITATION.fullmatch(str(value)))):
            try:
                yield orjson.loads(orjson.dumps(value))  # NaN and huge integers are not JSON here
            except orjson.JSONEncodeError:
                continue
    yield text
