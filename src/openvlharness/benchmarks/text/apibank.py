"""API-Bank: predicting the next API call of a dialogue.

A call is scored by replaying it on the upstream classes, or approximately by comparing arguments.
"""

from __future__ import annotations

import ast
import asyncio
import json
import os
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from openvlharness.agents.types import Question
from openvlharness.backends.embedding import MiniLmEmbedder
from openvlharness.base.errors import ConfigError, InputError, OvlError
from openvlharness.base.text import Json, one_line, parse_python, parse_python_literal
from openvlharness.benchmarks.benchmark import (
    Attempt,
    BenchmarkResources,
    Grade,
    GradedRow,
    Scorer,
    UnjudgedError,
)
from openvlharness.benchmarks.rows import Row, require_text
from openvlharness.benchmarks.text import apibank_guest
from openvlharness.benchmarks.text.apibank_data import (
    API_PACKAGES,
    LEVEL_3_FILE,
    SEARCHER_API,
    ApiBankCheckout,
    ApiSearcher,
    download_apibank,
    found_api_names,
    search_keywords,
)
from openvlharness.benchmarks.text.execution import run_guest_script
from openvlharness.benchmarks.text.task import (
    TextAnswerFormat,
    TextTask,
    TextTaskSettings,
    json_cell,
    resolve_task_folder,
)

CALL_START = re.compile(r"\[\s*([A-Za-z_]\w*\s*\()")
STRING_OR_PAREN = re.compile(r"""'(?>(?:\\.|[^'\\])*)'|"(?>(?:\\.|[^"\\])*)"|[()]""", re.DOTALL)
CALL_END = re.compile(r"\s*\]")
MAX_CALL_CANDIDATES = 200
NO_LITERAL = object()

COMPARED_ARGUMENTS = {"DeleteAgenda": ("time",), "RecordHealthData": ("user_id", "time")}
DATE_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%B %d, %Y", "%b %d, %Y", "%d %B %Y")

REPLAY_TIMEOUT_SECONDS = 20
# The judging method when a replay cannot run, as when a class imports a missing package.
REPLAY_FAILED = "arguments_since_replay_failed"
SearcherFactory = Callable[[int, BenchmarkResources], Awaitable[ApiSearcher]]
CallVerdict = tuple[str, str]
"""The method that judged a call, and the problem with the call, or "" if it is right."""


@dataclass(frozen=True)
class ApiCall:
    """An API-Bank call: the API's name and its keyword arguments."""

    name: str
    arguments: Json

    def __str__(self) -> str:
        return f"[{self.name}({', '.join(f'{k}={v!r}' for k, v in self.arguments.items())})]"


class ApiCallFormat(TextAnswerFormat[ApiCall]):
    """An answer that is the reply's last call of the form `[ApiName(key='value')]`."""

    prompt_name = "apibank"
    missing_message = "it has no call of the form [ApiName(key='value')]"

    def find(self, text: str) -> ApiCall | None:
        found, end = None, 0
        for opening in list(CALL_START.finditer(text))[-MAX_CALL_CANDIDATES:]:
            if opening.start() < end:  # it lies inside another call's argument
                continue
            source = _balanced_call_text(text, opening.start(1))
            if source and (call := _parse_call(source)):
                found, end = call, opening.start(1) + len(source)
        return found

    def vote_key(self, value: ApiCall) -> object:
        return value.name, json.dumps(value.arguments, sort_keys=True)


def _balanced_call_text(text: str, start: int) -> str | None:
    """The text of a call up to its closing parenthesis, if a `]` follows that."""
    depth = 0
    for token in STRING_OR_PAREN.finditer(text, start):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if depth == 0:
            return text[start : token.end()] if CALL_END.match(text, token.end()) else None
    return None


def _parse_call(source: str) -> ApiCall | None:
    match parse_python(source, "eval"):
        case ast.Expression(ast.Call(ast.Name(name), [], keywords)):
            arguments = {each.arg or "": _argument_value(each.value) for each in keywords}
            try:
                return None if "" in arguments else ApiCall(name, json.loads(json.dumps(arguments)))
            except (TypeError, ValueError):  # no literal, or one that no API takes
                return None
    return None


def _argument_value(node: ast.expr) -> Any:
    if isinstance(node, ast.Name):  # an unquoted word
        return node.id
    return parse_nested_literal(parse_python_literal(node, NO_LITERAL))


def parse_nested_literal(value: Any) -> Any:
    """Parse a list or dict that is written inside a string, as the dataset and models do."""
    if not (isinstance(value, str) and value.strip().startswith(("[", "{", "("))):
        return value
    inner = parse_python_literal(value)
    # "(5+6)" and "(5)" are formulas.
    return inner if isinstance(inner, list | dict | tuple) else value


def cast_arguments(arguments: Json, declared: Json) -> Json:
    """Cast a call's arguments to their declared types. Raises `ValueError` if one does not fit."""
    cast = {}
    for name, value in arguments.items():
        if name not in declared:
            raise ValueError(f"there is no parameter '{name}'")
        kind = declared[name].get("type")
        try:
            if kind in ("int", "float"):
                value = int(value) if kind == "int" else float(value)
        except (TypeError, ValueError, OverflowError):
            raise ValueError(f"'{name}' must be of the type {kind}") from None
        cast[name] = str(value).lower() == "true" if kind == "bool" else parse_nested_literal(value)
    return cast


def argument_mismatch(api: str, level: int, given: Json, recorded: Json) -> str:
    """Describe the first argument that differs from the recorded call, or return "" if none."""
    for name in COMPARED_ARGUMENTS.get(api) or dict.fromkeys([*recorded, *given]):
        value, right = given.get(name), recorded.get(name)
        if value == right:
            continue
        if value and right and _approximately_equal(api, level, name, str(value), str(right)):
            continue
        if value is None:
            return f"'{name}' is missing, and should be {right!r}"
        wanted = "left out" if right is None else repr(right)
        return f"'{name}' is {one_line(repr(value), 150)}, but should be {wanted}"
    return ""


def _approximately_equal(api: str, level: int, name: str, value: str, recorded: str) -> bool:
    """Whether two argument values match under the lenient checks of the upstream API classes."""
    if level < 3 and (name == "meeting_topic" or (name == "content" and api.endswith("Reminder"))):
        words, recorded_words = set(value.lower().split()), set(recorded.lower().split())
        return 2 * len(words & recorded_words) > len(words | recorded_words)
    if api == "Calculator":
        return value.replace(" ", "") == recorded.replace(" ", "")
    if api == "DeleteScene":
        return value.lower() == recorded.lower()
    is_date = api.endswith("Registration") and name.endswith("date")
    return is_date and _parse_date(value) == _parse_date(recorded)


def _parse_date(text: str) -> object:
    for form in DATE_FORMATS:
        with suppress(ValueError):
            return datetime.strptime(text.strip(), form)
    return text


def recorded_call(row: Row) -> ApiCall:
    return ApiCall(require_text(row, "api_name"), json_cell(row, "param_dict", dict))


class ApiBankScorer(Scorer):
    """API-Bank accuracy: by replay if there is a `checkout`, and else by comparing arguments.

    Without `searchers`, a ToolSearcher call must use the recorded keywords.
    """

    id = "CallScorer"

    def __init__(self, checkout: ApiBankCheckout | None, searchers: SearcherFactory | None) -> None:
        self._checkout = checkout
        self._searchers = searchers
        self.runs_code = checkout is not None
        self.metric = "accuracy" if checkout else "approximate accuracy (arguments, no replay)"

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        gold = recorded_call(row)
        if (call := ApiCallFormat().read(attempt.text)) is None:
            return Grade(0.0, f"The reply has no call that parses. The next one is {gold}")
        if call.name != gold.name:
            method, problem = "name", f"it should call {gold.name}"
        else:
            method, problem = await self._judge_call(row, call, gold, resources)
        why = f"Wrong: {problem}. The recorded call is {gold}" if problem else "The call is right."
        return Grade(float(not problem), why, str(call), {"judged_by": method})

    def secondary_metrics(self, graded: Sequence[GradedRow]) -> Json:
        methods = Counter(item.grade.details.get("judged_by", "no_call") for item in graded)
        metrics: Json = {"judged_by": dict(methods)}
        if methods[REPLAY_FAILED]:
            metrics["approximated_rows"] = methods[REPLAY_FAILED]
        return metrics

    async def _judge_call(
        self, row: Row, call: ApiCall, gold: ApiCall, resources: BenchmarkResources
    ) -> CallVerdict:
        """Judge the arguments of a call to the right API, by replay if possible."""
        if (level := {"1": 1, "2": 2, "3": 3}.get(row.text("level"))) is None:
            raise InputError(f"row {row.id}: 'level' must be 1, 2 or 3")
        declared = row.cell("input_parameters") or {name: {} for name in gold.arguments}
        try:
            given = cast_arguments(call.arguments, declared)
        except ValueError as error:
            return "arguments", str(error)
        if gold.name == SEARCHER_API:
            return await self._judge_search(row, level, given, resources)
        recorded = gold.arguments
        with suppress(ValueError):
            recorded = cast_arguments(recorded, declared)
        mismatch = argument_mismatch(gold.name, level, given, recorded)
        if self._checkout is None:
            return "arguments", mismatch
        match await _replay(self._checkout, row, level, ApiCall(gold.name, given), resources):
            case ("right", _):
                return "replay", ""
            case ("wrong", str(outcome)):
                return "replay", f"{mismatch or 'its result differs'} (it gave {one_line(outcome)})"
        return REPLAY_FAILED, mismatch

    async def _judge_search(
        self, row: Row, level: int, given: Json, resources: BenchmarkResources
    ) -> CallVerdict:
        """Judge a ToolSearcher call by whether its keywords find the recorded APIs."""
        keywords, wanted = search_keywords(given), found_api_names(json_cell(row, "result", dict))
        if keywords == search_keywords(row.cell("param_dict")):
            return "keywords", ""
        if self._searchers is None or not keywords:
            return "keywords", "the keywords are not the recorded ones"
        try:
            found = await (await self._searchers(level, resources)).search(keywords)
        except OvlError as error:
            hint = "--set toolsearcher_scorer=keyword needs no model"
            raise UnjudgedError(f"no search could run ({hint}): {error}") from None
        problem = f"the search finds {', '.join(found)}, not {', '.join(wanted)}"
        return "search", "" if found == wanted else problem


async def _replay(
    checkout: ApiBankCheckout, row: Row, level: int, call: ApiCall, resources: BenchmarkResources
) -> object:
    """Replay a dialogue's calls and then `call` in the sandbox, and return (verdict, output)."""
    files, packages = await asyncio.to_thread(lambda: (checkout.files, checkout.classes))
    classes = packages["apis"] | packages[API_PACKAGES[level]]
    calls = []
    for line in json_cell(row, "history", list):
        if (name := line.get("api_name")) != SEARCHER_API and name in classes:
            with suppress(ValueError):
                declared = classes[name].description["input_parameters"]
                calls.append((name, cast_arguments(line.get("param_dict") or {}, declared)))
    request = {
        "files": files,
        "modules": {name: each.module for name, each in classes.items()},
        "calls": json.dumps([*calls, (call.name, call.arguments)]),
        "gold": json.dumps(json_cell(row, "result", dict)),
    }
    outcome = await run_guest_script(apibank_guest, request, REPLAY_TIMEOUT_SECONDS, resources)
    return ("wrong", f"no result: {outcome.cause}") if outcome.failure else outcome.report


class ApiBank(TextTask):
    """API-Bank's three levels, with a row for each API call in its recorded dialogues."""

    name = "apibank"
    about = "API-Bank: the next API call of a dialogue"
    columns = ("level",)

    class Settings(TextTaskSettings):
        root: str | None = Field(default_factory=lambda: os.environ.get("APIBANK_ROOT") or None)
        level: str = Field("all", pattern="^(all|[123])$")
        toolsearcher_scorer: Literal["official", "keyword"] = "official"
        embedding_model: str = "sentence-transformers/paraphrase-MiniLM-L3-v2"
        git_url: str = "https://github.com/AlibabaResearch/DAMO-ConvAI.git"

    @property
    def scorer(self) -> Scorer:
        official = self.settings.toolsearcher_scorer == "official"
        return ApiBankScorer(self._replay_checkout(), self._searcher if official else None)

    def check(self, resources: BenchmarkResources) -> None:
        self._replay_checkout()

    async def rows(self, resources: BenchmarkResources) -> Sequence[Row]:
        if not (checkout := self._data_checkout(resources)).folder.exists():
            await download_apibank(self.settings.git_url, checkout.folder)
        levels = [level for level in API_PACKAGES if self.settings.level in ("all", str(level))]
        rows = await asyncio.to_thread(lambda: [r for each in levels for r in checkout.rows(each)])
        if not rows:
            raise InputError(f"{checkout.folder} has no rows in lv1-lv2-samples/ or {LEVEL_3_FILE}")
        if not self.settings.root and (checkout.folder / "apis").is_dir():
            advice = f"set APIBANK_ROOT={checkout.folder} and add --allow-code"
            self.notices = (f"apibank: the score is approximate; to replay the calls, {advice}",)
        return rows

    def gold(self, row: Row) -> str:
        return str(recorded_call(row))

    async def question(self, row: Row, resources: BenchmarkResources) -> Question:
        apis = [json.dumps(api, ensure_ascii=False) for api in json_cell(row, "apis", list)]
        dialogue = [_format_dialogue_line(line) for line in json_cell(row, "history", list)]
        lines = ["The APIs:", *apis, "", "The dialogue:", *dialogue, ""]
        text = "\n".join([*lines, "Which API call comes next?"])
        return Question((text,), row.id, format=ApiCallFormat())

    def _replay_checkout(self) -> ApiBankCheckout | None:
        """The checkout at the `root` setting (the repository or its `api-bank`), if one is set."""
        if not self.settings.root:
            return None
        root = Path(self.settings.root).expanduser()
        for folder in (root, root / "api-bank"):
            if (folder / "apis").is_dir() and (folder / "init_database").is_dir():
                return ApiBankCheckout(folder)
        raise ConfigError(
            f"{root} has no apis/ and init_database/: set APIBANK_ROOT to the folder api-bank "
            "of AlibabaResearch/DAMO-ConvAI, or unset it for an approximate score"
        )

    def _data_checkout(self, resources: BenchmarkResources) -> ApiBankCheckout:
        if self.settings.folder:
            return ApiBankCheckout(resolve_task_folder(self.settings.folder, self.name))
        return self._replay_checkout() or ApiBankCheckout(resources.folder / self.name)

    async def _searcher(self, level: int, resources: BenchmarkResources) -> ApiSearcher:
        """The ToolSearcher emulation for a level, built once and shared by all rows."""
        checkout, model = self._data_checkout(resources), self.settings.embedding_model

        def read() -> ApiSearcher:
            embedder = MiniLmEmbedder(resources.runtime.weights, model)
            return ApiSearcher(level, checkout.rows(level), checkout.descriptions(level), embedder)

        key = (ApiSearcher, checkout.folder, level, model)
        reading = resources.runtime.shared(
            key, lambda: asyncio.create_task(asyncio.to_thread(read))
        )
        return await asyncio.shield(reading)


def _format_dialogue_line(line: Json) -> str:
    if line.get("role") != "API":
        return f"{line.get('role')}: {line.get('text')}"
    call = ApiCall(str(line.get("api_name")), line.get("param_dict") or {})
    result = line.get("result") or {}
    error = result.get("exception")
    outcome = {"exception": error} if error else result.get("output")
    return f"API call: {call}\nAPI result: {json.dumps(outcome, ensure_ascii=False)}"
