"""The Berkeley Function Calling Leaderboard (BFCL v3, single turn).

Calls are checked against lists of allowed values, and never executed.
"""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, get_args

from openvlharness.agents.types import Question
from openvlharness.base.errors import InputError
from openvlharness.base.parsing import code_blocks
from openvlharness.base.text import PARSE_ERRORS, Json, one_line, pluralize
from openvlharness.benchmarks.benchmark import Attempt, BenchmarkResources, Grade, Scorer
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.tables import read_table
from openvlharness.benchmarks.text.task import (
    TaskDataSource,
    TextAnswerFormat,
    TextTask,
    TextTaskSettings,
    json_cell,
)
from openvlharness.benchmarks.text.tools import (
    BenchmarkToolkit,
    DatasetFunction,
    sanitize_function_names,
)
from openvlharness.context import Context
from openvlharness.trajectory.events import ToolCalled, ToolReturned

CALL_KEY_VARIANTS = (
    ("name", "arguments"),
    ("function", "arguments"),
    ("function_name", "arguments"),
    ("fn_name", "args"),
)

OMITTED = ""  # as an allowed value, it marks the parameter as optional
PYTHON_TYPES: dict[str, type] = {
    "string": str,
    "any": str,
    "integer": int,
    "float": float,
    "number": float,
    "boolean": bool,
    "array": list,
    "tuple": list,
    "dict": dict,
    "object": dict,
}

BfclCategory = Literal["simple", "multiple", "parallel", "parallel_multiple"]
ANSWER_FOLDER = "possible_answer"


class FunctionCallsFormat(TextAnswerFormat[list[Json]]):
    """An answer that is a fenced JSON list of calls, each `{function: {parameter: value}}`."""

    prompt_name = "bfcl_text"
    missing_message = 'it has no fenced json list such as [{"function_name": {"parameter": 1}}]'

    def find(self, text: str) -> list[Json] | None:
        for _, content in reversed(code_blocks(text, "inline")):
            calls = _parse_json(content)
            if calls and isinstance(calls, list) and all(isinstance(c, dict) for c in calls):
                return [_normalize_call(call) for call in calls]
        return None

    def vote_key(self, value: list[Json]) -> object:
        return sorted(json.dumps(call, sort_keys=True) for call in value)


class NativeCallsFormat(FunctionCallsFormat):
    """BFCL's answer format for a model that is asked to use native tool calling."""

    prompt_name = "bfcl_native"


def format_calls(calls: Sequence[Json]) -> str:
    """Write calls as a fenced JSON list, escaping text that `FunctionCallsFormat` would strip."""
    text = json.dumps(calls, ensure_ascii=False)
    for special in ("`", "TERMINATE", "</think>"):
        text = text.replace(special, f"\\u{ord(special[0]):04x}{special[1:]}")
    return f"```json\n{text}\n```"


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except PARSE_ERRORS:
        return None


def _normalize_call(call: Json) -> Json:
    """Convert shapes such as `{"name": ..., "arguments": ...}` to `{function: arguments}`."""
    for name_key, arguments_key in CALL_KEY_VARIANTS:
        if isinstance(name := call.get(name_key), str) and arguments_key in call:
            arguments = call[arguments_key]
            return {name: _parse_json(arguments) if isinstance(arguments, str) else arguments}
    return call


class BfclWorkspace:
    """A row's functions as native tools. The first turn of calls, known or not, is the answer."""

    def __init__(self, schemas: Sequence[Json], context: Context) -> None:
        names = [schema["name"] for schema in schemas]
        self._original_names = dict(zip(sanitize_function_names(names), names, strict=True))
        self.tools = list(map(DatasetFunction, self._original_names, schemas))
        self._context = context
        self._first_event = len(context.trajectory)

    @property
    def finished(self) -> bool:
        return bool(self._calls())

    async def artefact(self) -> str | None:
        return format_calls(calls) if (calls := self._calls()) else None

    def _calls(self) -> list[Json]:
        events = self._context.trajectory.since(self._first_event, self._context.member)
        turn = takewhile(lambda body: not isinstance(body, ToolReturned), (e.body for e in events))
        calls = [body.call for body in turn if isinstance(body, ToolCalled)]
        names = self._original_names
        return [{names.get(c.name, c.name): c.raw if c.problem else c.arguments} for c in calls]


def check_calls(calls: Sequence[Json], expected: Sequence[Json], schemas: Sequence[Json]) -> str:
    """BFCL's AST check of calls, in any order. Returns the first mismatch, or "" if none."""
    if len(calls) != len(expected):
        names = ", ".join(name for call in expected for name in call)
        made = pluralize(len(calls), "call")
        return f"made {made}, but the request needs {len(expected)}: {names}"
    unused = list(calls)
    for wanted in expected:
        ((name, allowed),) = wanted.items()
        schema = next((each for each in schemas if each.get("name") == name), {})
        problems = []
        for index, call in enumerate(unused):
            if name in call:
                problems.append(_check_call(call[name], allowed, schema.get("parameters", {})))
                if not problems[-1]:
                    del unused[index]
                    break
        else:
            if problems:
                return f"{name}: {problems[0]}"
            others = ", ".join(one_line(other, 80) for call in unused for other in call)
            return f"{name} should have been called, not {others or 'nothing'}"
    return ""


def _check_call(arguments: object, allowed: Json, parameters: Json) -> str:
    """Check one call's arguments against the allowed values. Returns the problem, or ""."""
    if not isinstance(arguments, dict):
        return "its arguments are not a JSON object"
    declared = parameters.get("properties", {})
    for name in parameters.get("required", ()):
        if name not in arguments:
            return f"the required parameter '{name}' is missing"
    for name, value in arguments.items():
        if name not in declared or name not in allowed:
            return f"the parameter '{one_line(name, 80)}' should not be given"
        if problem := _check_value(value, allowed[name], declared[name]):
            return f"'{name}' is {_format_value(value)}, but {problem}"
    for name, values in allowed.items():
        if name not in arguments and OMITTED not in values:
            return f"'{name}' was left out, but {_describe_allowed(values)}"
    return ""


def _check_value(value: Any, allowed: list[Any], schema: Json) -> str:
    """Check one argument's type and value by BFCL's rules. Returns the problem, or ""."""
    kind = PYTHON_TYPES.get(schema.get("type", "any"), str)
    item_type = schema.get("items", {}).get("type") if kind is list else None
    item_kind = PYTHON_TYPES.get(item_type or "")
    if kind is float and type(value) is int and value.bit_length() < 1000:
        value = float(value)
    if not _has_type(value, kind, allowed):
        return f"its type must be {schema.get('type')}"
    if type(value) is list and item_kind:
        fits = (
            type(option) is not list or all(_has_type(item, item_kind, option) for item in value)
            for option in allowed
        )
        if not any(fits):
            return f"the type of its items must be {item_type}"
    if _allowed_type(allowed) not in (None, kind):  # such as a variable's name in place of a list
        right = value in allowed
    elif kind is dict:
        right = any(_dict_matches(value, option) for option in allowed)
    elif kind is list:
        same = _dict_matches if item_kind is dict else _value_matches
        # Officially an empty list passes for one that may be left out.
        options = [option for option in allowed if isinstance(option, list) or option == OMITTED]
        right = any(len(value) == len(each) and all(map(same, value, each)) for each in options)
    else:
        right = any(_value_matches(value, option) for option in allowed)
    return "" if right else _describe_allowed(allowed)


def _allowed_type(allowed: list[Any]) -> type | None:
    return next((type(option) for option in allowed if option != OMITTED), None)


def _has_type(value: object, kind: type, allowed: list[Any]) -> bool:
    return type(value) in (kind, _allowed_type(allowed))


def _dict_matches(value: object, allowed: object) -> bool:
    if not isinstance(value, dict) or not isinstance(allowed, dict):
        return False
    for key, options in allowed.items():
        options = options if isinstance(options, list) else [options]
        if key not in value and OMITTED not in options:
            return False
        if key in value and not any(_value_matches(value[key], each) for each in options):
            return False
    return value.keys() <= allowed.keys()


def _value_matches(value: object, option: object) -> bool:
    return _normalize_value(value) == _normalize_value(option)


def _normalize_value(value: object) -> object:
    """Normalize a string as BFCL does, ignoring case, spaces and some punctuation."""
    if not isinstance(value, str):
        return value
    return re.sub(r"[ ,./\-_*^]", "", value).lower().replace("'", '"')


def _describe_allowed(allowed: list[Any]) -> str:
    options = [_format_value(option) for option in allowed if option != OMITTED]
    return f"it must be {' or '.join(options[:4] + ['left out'] * (OMITTED in allowed))}"


def _format_value(value: object) -> str:
    return one_line(json.dumps(value, ensure_ascii=False), 150)


class BfclScorer(Scorer):
    """BFCL's AST accuracy: a row scores 1 if every call and argument is among those allowed."""

    id = "AstScorer"

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        expected, schemas = _expected_calls(row), _function_schemas(row)
        if (calls := FunctionCallsFormat().read(attempt.artefact or attempt.text)) is None:
            return Grade(0.0, "No function was called, and the reply has no fenced JSON list.")
        read = json.dumps(calls, ensure_ascii=False)
        if problem := check_calls(calls, expected, schemas):
            return Grade(0.0, f"Wrong: {problem}.", read)
        return Grade(1.0, "The calls and their arguments are right.", read)


def _function_schemas(row: Row) -> list[Json]:
    schemas: list[Json] = json_cell(row, "function", list)
    if not all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in schemas):
        raise InputError(f"row {row.id}: each entry of 'function' must be a schema with a name")
    return schemas


def _expected_calls(row: Row) -> list[Json]:
    expected: list[Json] = json_cell(row, "ground_truth", list)
    for call in expected:
        match list(call.values()) if isinstance(call, dict) else None:
            case [dict(allowed)] if all(isinstance(values, list) for values in allowed.values()):
                continue
        form = "{name: {parameter: [values]}}"
        raise InputError(f"row {row.id}: each entry of 'ground_truth' must be {form}")
    return expected


class BfclBenchmark(TextTask):
    """BFCL's four single-turn categories, asked with native tools or else in plain text."""

    name = "bfcl"
    about = "Berkeley Function Calling Leaderboard v3: choosing functions and their arguments"
    columns = ("category",)
    scorer = BfclScorer()

    class Settings(TextTaskSettings):
        category: BfclCategory | Literal["all"] = "all"

    async def rows(self, resources: BenchmarkResources) -> Sequence[Row]:
        chosen = self.settings.category
        categories = get_args(BfclCategory) if chosen == "all" else [chosen]
        names = [f"BFCL_v3_{category}.json" for category in categories]
        source = TaskDataSource(
            "gorilla-llm/Berkeley-Function-Calling-Leaderboard",
            [*names, *(f"{ANSWER_FOLDER}/{name}" for name in names)],
        )
        paths = await source.files(self.name, self.settings.folder, resources)
        questions = [path for path in paths if path.parent.name != ANSWER_FOLDER]
        return self.assign_ids(await asyncio.to_thread(_join_answers, questions))

    def normalize_row(self, row: Row, position: int) -> Row:
        row = super().normalize_row(row, position)
        return replace(row, cells={"category": row.id.rpartition("_")[0], **row.cells})

    def labels(self, row: Row) -> Mapping[str, str]:
        return {"category": row.id.rpartition("_")[0]}

    def gold(self, row: Row) -> str:
        return json.dumps(row.cell("ground_truth"), ensure_ascii=False)

    async def question(self, row: Row, resources: BenchmarkResources) -> Question:
        match json_cell(row, "question", list):
            case [[*turn], *_] if all(isinstance(message, dict) for message in turn):
                system, request = (
                    "\n\n".join(str(m.get("content", "")) for m in turn if m.get("role") == role)
                    for role in ("system", "user")
                )
            case _:
                raise InputError(f"row {row.id}: 'question' must be a list of lists of messages")
        schemas = _function_schemas(row)
        listed = "\n".join(json.dumps(schema, ensure_ascii=False) for schema in schemas)
        text = f"{request}\n\nThe functions:\n{listed}"
        as_text = Question((text,), row.id, system, format=FunctionCallsFormat())
        toolkit = BenchmarkToolkit(lambda c: nullcontext(BfclWorkspace(schemas, c)), is_answer=True)
        return replace(
            as_text, parts=(request,), format=NativeCallsFormat(), toolkit=toolkit, as_text=as_text
        )


def _join_answers(paths: Sequence[Path]) -> list[Row]:
    """Read BFCL's question files, adding each row's ground truth from the matching answer file."""
    rows: list[Row] = []
    for path in paths:
        answer_file = path.parent / ANSWER_FOLDER / path.name
        answers = read_table(answer_file, required_columns=("id", "ground_truth"))
        truth = {answer.text("id"): answer.cell("ground_truth") for answer in answers}
        for row in read_table(path, required_columns=("id", "question", "function")):
            rows.append(replace(row, cells=row.cells | {"ground_truth": truth.get(row.text("id"))}))
    return rows
