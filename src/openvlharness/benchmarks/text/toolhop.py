"""ToolHop: multi-hop questions answered by chaining functions that come with each row."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

from openvlharness.agents.types import Question, TaskWorkspace
from openvlharness.base.errors import ConfigError, InputError, MissingExtraError, ToolError
from openvlharness.base.parsing import after_reasoning
from openvlharness.base.settings import PositiveFloat, PositiveInt
from openvlharness.base.text import Json, one_line, parse_python_literal
from openvlharness.benchmarks.benchmark import Attempt, BenchmarkResources, Grade, GradedRow, Scorer
from openvlharness.benchmarks.metrics import mean_percent
from openvlharness.benchmarks.rows import Row, require_text
from openvlharness.benchmarks.text import toolhop_guest
from openvlharness.benchmarks.text.execution import check_sandbox, run_guest_script
from openvlharness.benchmarks.text.task import (
    TaskDataSource,
    TextAnswerFormat,
    TextTask,
    TextTaskSettings,
    json_cell,
    strip_control_text,
)
from openvlharness.benchmarks.text.tools import (
    DatasetFunction,
    ToolWorkspace,
    sanitize_function_names,
)
from openvlharness.context import Context

EXTRA_MODULES = ("babel", "dateutil", "dicttoxml", "holidays", "pytz", "roman", "sympy")

NO_LITERAL = object()

ALLOW_EXEC_VARIABLE = "TOOLHOP_ALLOW_DATASET_EXEC"


class ToolHopSettings(TextTaskSettings):
    max_turns: PositiveInt = 9
    tool_result_chars: PositiveInt = 6000
    tool_timeout_s: PositiveFloat = 10
    credit_tool_result: bool = True


@dataclass(frozen=True)
class ToolHopToolkit:
    """A ToolHop row's functions, offered as tools and run in the sandbox."""

    schemas: Sequence[Json]
    sources: Sequence[str]
    settings: ToolHopSettings
    resources: BenchmarkResources
    is_answer = False

    def open(self, context: Context) -> AbstractAsyncContextManager[TaskWorkspace]:
        """Open one solver's tools. The artefact is the last result, which the scorer checks too."""
        results: list[str] = []

        async def call(position: int, arguments: Json, context: Context) -> str:
            slot = len(results)  # reserved now, since parallel calls finish in any order
            results.append("")
            results[slot] = await self._run(position, arguments, context)
            return results[slot]

        async def last_result() -> str | None:
            return results[-1] if results else None

        names = sanitize_function_names([schema["name"] for schema in self.schemas])
        tools = [DatasetFunction(n, self.schemas[i], partial(call, i)) for i, n in enumerate(names)]
        return nullcontext(ToolWorkspace(tools, last_result))

    async def _run(self, position: int, arguments: Json, context: Context) -> str:
        """Run the function at `position` in the sandbox, and return its truncated JSON result."""
        name = self.schemas[position]["name"]
        defines = re.compile(rf"^def\s+{re.escape(name)}\s*\(", re.MULTILINE).search
        candidates = [*self.sources[position : position + 1], *self.sources]
        if (source := next(filter(defines, candidates), None)) is None:
            raise ToolError(f"the data set has no source for {name}")
        chars, seconds = self.settings.tool_result_chars, self.settings.tool_timeout_s
        request = {
            "source": source,
            "name": name,
            "arguments": json.dumps(arguments),
            "chars": chars,
        }
        outcome = await run_guest_script(toolhop_guest, request, seconds, self.resources)
        match outcome.report:
            case (True, bytes(result), _):
                text = result.decode(errors="replace")
                return text[:chars] + " [cut]" * (len(text) > chars)
            case (False, str(error), module):
                if (package := str(module).partition(".")[0]) in EXTRA_MODULES:
                    missing = MissingExtraError(f"{name}, which imports {package},", "toolhop")
                    context.degrade("tool_unavailable", str(missing))
                raise ToolError(error)
        raise ToolError(f"{name} was stopped: {outcome.cause or 'its result cannot be read'}")


class AnswerTagFormat(TextAnswerFormat[str]):
    """An answer in the reply's last `<answer>` tag."""

    prompt_name = "toolhop"
    missing_message = "it has no <answer></answer> with the answer inside"

    def find(self, text: str) -> str | None:
        return (last_answer_tag(text) or None) if "<answer>" in text else None

    def vote_key(self, value: str) -> str:
        return _normalize(value)

    def prediction(self, reply: str) -> str:
        """The reply with its tags kept, since the last tag counts and a missing one is retried."""
        return after_reasoning(reply).strip()


def last_answer_tag(text: str) -> str:
    """The content of the last `<answer>` tag, or the whole text if it has none."""
    return text.rpartition("<answer>")[2].partition("</answer>")[0].strip()


def _normalize(text: str) -> str:
    return text.strip().removesuffix(".0").replace(",", "").lower()


def _contains_gold(text: str, gold: str) -> bool:
    return gold.removesuffix(".0").lower() in _normalize(text)


def answer_matches(answer: str, gold: str) -> bool:
    """ToolHop's official check: equality if the gold is a Python literal, else substring match."""
    if (value := parse_python_literal(gold, NO_LITERAL)) is not NO_LITERAL:
        return bool(parse_python_literal(answer, NO_LITERAL) == value)
    return _contains_gold(answer, gold)


@dataclass
class ToolHopScorer(Scorer):
    """ToolHop accuracy. Like the official scorer, it can credit a right last tool result."""

    id = "HopScorer"
    credit_tool_result: bool

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        gold = require_text(row, "answer")
        answer = last_answer_tag(strip_control_text(attempt.text))
        right = bool(answer) and answer_matches(answer, gold)
        found = right or (bool(answer) and _contains_gold(attempt.artefact or "", gold))
        summary = f"Answered '{one_line(answer)}'" if answer else "Gave no answer"
        why = f"{summary}, which is right." if right else f"{summary}, but the answer is '{gold}'."
        if found and not right:
            why += " The last tool result holds it, which the official scorer accepts."
        details = {"answer_only": right, "with_tool_result": found}
        score = float(found if self.credit_tool_result else right)
        return Grade(score, why, answer or None, details)

    def secondary_metrics(self, graded: Sequence[GradedRow]) -> Json:
        return {
            name: mean_percent(float(item.grade.details.get(name, False)) for item in graded)
            for name in ("answer_only", "with_tool_result")
        }


class ToolHop(TextTask):
    """The ToolHop benchmark. Its tools are code from the dataset, which the user must allow."""

    name = "toolhop"
    about = "ToolHop: multi-hop questions, answered by chaining each row's own functions"
    columns = ("answer_type",)
    lazy_columns = ("functions", "tools")
    required_columns = ("id", "question", "answer", "tools", "functions")
    unused_columns = ("sub_task",)
    source = TaskDataSource(
        "bytedance-research/ToolHop", ("data/ToolHop.json",), local_pattern="ToolHop.*"
    )

    Settings = ToolHopSettings

    @property
    def defaults(self) -> Json:
        return super().defaults | {"agent": {"max_iterations": self.settings.max_turns}}

    @property
    def scorer(self) -> Scorer:
        return ToolHopScorer(self.settings.credit_tool_result)

    def check(self, resources: BenchmarkResources) -> None:
        if not (resources.allow_code or os.environ.get(ALLOW_EXEC_VARIABLE, "").strip() == "1"):
            raise ConfigError(
                "toolhop's tools are Python code from the dataset: "
                f"pass --allow-code, or set {ALLOW_EXEC_VARIABLE}=1, to run it in the sandbox"
            )
        check_sandbox(resources)

    async def question(self, row: Row, resources: BenchmarkResources) -> Question:
        self.check(resources)
        # The keys are the sub-questions, which would give the plan away.
        schemas = list(json_cell(row, "tools", dict).values())
        if not all(isinstance(s, dict) and isinstance(s.get("name"), str) for s in schemas):
            raise InputError(f"row {row.id}: each value of 'tools' must be a schema with a name")
        sources = [str(source) for source in json_cell(row, "functions", list)]
        toolkit = ToolHopToolkit(schemas, sources, self.settings, resources)
        text = require_text(row, "question")
        return Question((text,), row.id, format=AnswerTagFormat(), toolkit=toolkit)
