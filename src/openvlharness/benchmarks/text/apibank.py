"""API-Bank: predicting a dialogue's next API call, scored by replay on the upstream classes or
by comparing arguments.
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
    AggregateScore,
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


@dataclass(frozen=True)
class ApiCall:
    name: str
    arguments: Json

    def __str__(self) -> str:
        return f"[{self.name}({', '.join(f'{k}={v!r}' for k, v in self.arguments.items())})]"


class ApiCallFormat(TextAnswerFormat[ApiCall]):
    prompt_name = "apibank"
    missing_message = "it has no call of the form [ApiName(key='value')]"

    def find(self, text: str) -> ApiCall | None:
        found, end = None, 0
        for opening in list(CALL_START.finditer(text))[-MAX_CALL_CANDIDATES:]:
            if opening.start() < end:  # it lies inside another call's argument
                continue
            if (written := _balanced_call_text(text, opening.start(1))) and (
                call := _parse_call(written)
            ):
                found, end = call, opening.start(1) + len(written)
        return found

    def vote_key(self, value: ApiCall) -> object:
        return value.name, json.dumps(value.arguments, sort_keys=True)


def _balanced_call_text(text: str, start: int) -> str | None:
    depth = 0
    for token in STRING_OR_PAREN.finditer(text, start):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if depth == 0:
            return text[start : token.end()] if CALL_END.match(text, token.end()) else None
    return None


def _parse_call(written: str) -> ApiCall | None:
    match parse_python(written, "eval"):
        case ast.Expression(ast.Call(ast.Name(name), [], keywords)):
            arguments = {
                each.arg or "": each.value.id
                if isinstance(each.value, ast.Name)
                else parse_nested_literal(parse_python_literal(each.value, NO_LITERAL))
                for each in keywords
            }
            try:
                return None if "" in arguments else ApiCall(name, json.loads(json.dumps(arguments)))
            except (TypeError, ValueError):  # no literal, or one that no API takes
                return None
    return None


def parse_nested_literal(value: Any) -> Any:
    """The recordings, and so the models, write lists as strings."""
    if not (isinstance(value, str) and value.strip().startswith(("[", "{", "("))):
        return value
    inner = parse_python_literal(value)
    # "(5+6)" and "(5)" are formulas.
    return inner if isinstance(inner, list | dict | tuple) else value


def cast_arguments(arguments: Json, declared: Json) -> Json:
    """Cast to the declared types. Raises `ValueError` to say which argument does not fit."""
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


COMPARED_ARGUMENTS = {"DeleteAgenda": ("time",), "RecordHealthData": ("user_id", "time")}
DATE_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%B %d, %Y", "%b %d, %Y", "%d %B %Y")


def argument_mismatch(api: str, level: int, given: Json, recorded: Json) -> str:
    """Empty if there is none that counts."""
    for name in COMPARED_ARGUMENTS.get(api) or dict.fromkeys([*recorded, *given]):
        value, right = given.get(name), recorded.get(name)
        if value == right or (
            value and right and _approximately_equal(api, level, name, str(value), str(right))
        ):
            continue
        if value is None:
            return f"'{name}' is missing, and should be {right!r}"
        wanted = "left out" if right is None else repr(right)
        return f"'{name}' is {one_line(repr(value), 150)}, but should be {wanted}"
    return ""


def _approximately_equal(api: str, level: int, name: str, value: str, right: str) -> bool:
    if level < 3 and (name == "meeting_topic" or (name == "content" and api.endswith("Reminder"))):
        said, wanted = set(value.lower().split()), set(right.lower().split())
        return 2 * len(said & wanted) > len(said | wanted)
    if api == "Calculator":
        return value.replace(" ", "") == right.replace(" ", "")
    if api == "DeleteScene":
        return value.lower() == right.lower()
    return (
        api.endswith("Registration")
        and name.endswith("date")
        and _parse_date(value) == _parse_date(right)
    )


def _parse_date(text: str) -> object:
    for form in DATE_FORMATS:
        with suppress(ValueError):
            return datetime.strptime(text.strip(), form)
    return text


REPLAY_TIMEOUT_SECONDS = 20
REPLAY_FAILED = (
    "arguments_since_replay_failed"  # as when a class imports a package that is not here
)
SearcherFactory = Callable[[int, BenchmarkResources], Awaitable[ApiSearcher]]
CallVerdict = tuple[str, str]
"""How the call was judged, and what is wrong with it, if anything."""


def recorded_call(row: Row) -> ApiCall:
    return ApiCall(require_text(row, "api_name"), json_cell(row, "param_dict", dict))


class ApiBankScorer(Scorer):
    """With no `searchers`, a search must have the recorded keywords."""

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

    def summarise(self, graded: Sequence[GradedRow]) -> AggregateScore:
        methods = Counter(item.grade.details.get("judged_by", "no_call") for item in graded)
        metrics: Json = {"judged_by": dict(methods)}
        if methods[REPLAY_FAILED]:
            metrics["approximated_rows"] = methods[REPLAY_FAILED]
        return AggregateScore(super().summarise(graded).score, metrics)

    async def _judge_call(
        self, row: Row, call: ApiCall, gold: ApiCall, resources: BenchmarkResources
    ) -> CallVerdict:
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
        differs = argument_mismatch(gold.name, level, given, recorded)
        if self._checkout is None:
            return "arguments", differs
        match await _replay(self._checkout, row, level, ApiCall(gold.name, given), resources):
            case ("right", _):
                return "replay", ""
            case ("wrong", str(outcome)):
                return "replay", f"{differs or 'its result differs'} (it gave {one_line(outcome)})"
        return REPLAY_FAILED, differs

    async def _judge_search(
        self, row: Row, level: int, given: Json, resources: BenchmarkResources
    ) -> CallVerdict:
        keywords, wanted = search_keywords(given), found_api_names(json_cell(row, "result", dict))
        if keywords == search_keywords(row.cell("param_dict")):
            return "keywords", ""
        if self._searchers is None or not keywords:
            return "keywords", "the keywords are not the recorded ones"
        try:
            found = await (await self._searchers(level, resources)).search(keywords)
        except OvlError as error:
            way_out = "--set toolsearcher_scorer=keyword needs no model"
            raise UnjudgedError(f"no search could run ({way_out}): {error}") from None
        problem = f"the search finds {', '.join(found)}, not {', '.join(wanted)}"
        return "search", "" if found == wanted else problem


async def _replay(
    checkout: ApiBankCheckout, row: Row, level: int, call: ApiCall, resources: BenchmarkResources
) -> object:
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
    ending = await run_guest_script(apibank_guest, request, REPLAY_TIMEOUT_SECONDS, resources)
    return ("wrong", f"no result: {ending.cause}") if ending.failure else ending.report


class ApiBank(TextTask):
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
        said = [_format_dialogue_line(line) for line in json_cell(row, "history", list)]
        lines = ["The APIs:", *apis, "", "The dialogue:", *said, "", "Which API call comes next?"]
        return Question(("\n".join(lines),), row.id, format=ApiCallFormat())

    def _replay_checkout(self) -> ApiBankCheckout | None:
        """The repository or its folder `api-bank` may be named."""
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
    outcome = (
        {"exception": result["exception"]} if result.get("exception") else result.get("output")
    )
    return f"API call: {call}\nAPI result: {json.dumps(outcome, ensure_ascii=False)}"
