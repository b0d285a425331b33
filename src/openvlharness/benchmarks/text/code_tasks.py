"""The programming benchmarks APPS and LiveCodeBench, scored by running programs on test cases."""

from __future__ import annotations

import asyncio
import base64
import io
import json
import math
import pickle
import reprlib
import zlib
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any, ClassVar, NoReturn

from openvlharness.agents.types import Question
from openvlharness.base.errors import InputError
from openvlharness.base.settings import PositiveFloat, PositiveInt
from openvlharness.base.text import PARSE_ERRORS, Json, one_line, parse_python_literal, pluralize
from openvlharness.benchmarks.benchmark import Attempt, BenchmarkResources, Grade, GradedRow, Scorer
from openvlharness.benchmarks.metrics import mean_percent
from openvlharness.benchmarks.rows import Row, require_text
from openvlharness.benchmarks.text.code_guest import parse_big_int
from openvlharness.benchmarks.text.execution import (
    ProgramFormat,
    ProgramResult,
    ProgramTest,
    PythonExec,
    check_sandbox,
    run_program,
)
from openvlharness.benchmarks.text.task import TaskDataSource, TextTask, TextTaskSettings, json_cell
from openvlharness.benchmarks.text.tools import stateless_toolkit

APPS_PRELUDE = """\
import collections, fractions, heapq, itertools, math, random, sys, time
import numpy as np
from collections import ChainMap, Counter, OrderedDict, defaultdict, deque
from functools import lru_cache
from heapq import *
from itertools import accumulate, combinations, permutations, product
from math import ceil, cos, exp, fabs, floor, gcd, log, log2, sin, sqrt, tan
from functools import partial
from typing import List, Tuple
sys.set_int_max_str_digits(0)
"""

MAX_TESTS_BYTES = 1 << 30
LCB_MODULES = """
    string re datetime collections heapq bisect copy math random statistics itertools functools
    operator io sys json
    """.split()
LCB_PRELUDE = "\n".join(
    [
        *(f"from {module} import *" for module in (*LCB_MODULES, "builtins", "typing")),
        *(f"import {module}" for module in LCB_MODULES),
        "sys.setrecursionlimit(50000)",
        "sys.set_int_max_str_digits(50000)",
    ]
)


@dataclass
class ProgramScorer(Scorer):
    """Base scorer for programming problems: a program scores 1 if it passes all its tests."""

    timeout_seconds: float
    max_tests: int
    """How many of a row's tests are run. 0 or less means all."""

    runs_code = True
    prelude: ClassVar[str]
    """Code that runs before each program, with the imports that the official harness provides."""

    @abstractmethod
    def parse_tests(self, row: Row) -> list[ProgramTest]:
        """Decode a row's test cases. Any exception is reported as a damaged row."""

    @abstractmethod
    def output_matches(self, output: str, expected: str) -> bool:
        """Whether a program's standard output counts as the expected output."""

    @abstractmethod
    def result_matches(self, value: object, expected: object) -> bool:
        """Whether a function's return value counts as the expected value."""

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        cases = await asyncio.to_thread(self._tests_to_run, row)
        if (code := ProgramFormat().read(attempt.text)) is None:
            why = "The reply has no fenced Python block that parses."
            return Grade(0.0, why, details={"outcome": "no_code", "pass_rate": 0.0})
        passed, outcome, why = 0, "passed", ""
        for number, case in enumerate(cases, 1):
            run = await run_program(code, case, self.timeout_seconds, resources, self.prelude)
            if not run.failure and await asyncio.to_thread(self._passes, run, case):
                passed += 1
            elif not why:
                outcome, why = run.failure or "wrong_answer", _describe_failure(number, case, run)
            if run.failure in ("timeout", "memory", "output_limit"):
                why += f" No test after number {number} was run." * (number < len(cases))
                break
        details = {"outcome": outcome, "pass_rate": passed / len(cases), "tests": len(cases)}
        summary = f"Passed {passed} of {pluralize(len(cases), 'test')}. {why}".strip()
        return Grade(float(passed == len(cases)), summary, code, details)

    def secondary_metrics(self, graded: Sequence[GradedRow]) -> Json:
        scores = defaultdict(list)
        for item in graded:
            scores[item.row.text("difficulty")].append(item.grade.score)
        return {
            "pass_rate": mean_percent(item.grade.details.get("pass_rate", 0.0) for item in graded),
            "by_difficulty": {level: mean_percent(each) for level, each in scores.items() if level},
        }

    def _tests_to_run(self, row: Row) -> list[ProgramTest]:
        try:
            cases = self.parse_tests(row)
        except InputError:
            raise
        except Exception as error:  # base64, zlib, pickle and JSON each have their own
            cause = one_line(f"{type(error).__name__}: {error}", 120)
            raise InputError(f"row {row.id}: its tests cannot be read ({cause})") from None
        if not cases:
            raise InputError(f"row {row.id} has no tests")
        return cases[: self.max_tests] if self.max_tests > 0 else cases

    def _passes(self, run: ProgramResult, case: ProgramTest) -> bool:
        if case.function:
            return self.result_matches(run.value, case.expected)
        return self.output_matches(run.stdout, case.expected)


def _describe_failure(number: int, case: ProgramTest, run: ProgramResult) -> str:
    if case.function:
        test = f"Test {number}, {case.function}({_short_repr(list(case.input))[1:-1]})"
        actual = f"returned {_short_repr(run.value)}"
    else:
        test = f"Test {number}, with the input {_short_repr(case.input)}"
        actual = f"printed {_short_repr(run.stdout)}"
    if run.failure:
        return f"{test}, failed ({run.failure}): {run.cause}."
    return f"{test}, {actual} where {_short_repr(case.expected)} is right."


def _short_repr(value: object) -> str:
    short = reprlib.Repr()
    short.maxstring, short.maxlist = 200, 20
    try:
        return short.repr(value)[:400]
    except ValueError:  # too many digits to print
        return "[a very long number]"


class CodeTaskSettings(TextTaskSettings):
    """The limits of the `python_exec` tool in the programming benchmarks."""

    tool_timeout_s: PositiveFloat = 10
    tool_output_chars: PositiveInt = 4000


class CodeTask(TextTask):
    """Base class for the programming benchmarks, whose questions offer the `python_exec` tool."""

    def check(self, resources: BenchmarkResources) -> None:
        check_sandbox(resources)

    def gold(self, row: Row) -> str:
        return "a program that passes the tests"

    def build_question(
        self, row: Row, statement: str, function: str | None, resources: BenchmarkResources
    ) -> Question:
        parts = [statement]
        if starter := row.text("starter_code").rstrip():
            parts.append(f"Start from this code:\n```python\n{starter}\n```")
        parts.append(
            f"The tests call `{function}` and check what it returns."
            if function
            else "Read from standard input, and write to standard output."
        )
        tool = PythonExec(resources, self.settings.tool_timeout_s, self.settings.tool_output_chars)
        text = "\n\n".join(parts)
        return Question((text,), row.id, format=ProgramFormat(), toolkit=stateless_toolkit(tool))


def apps_tests(row: Row) -> Json | None:
    """An APPS row's inputs and outputs, or None if they are absent or malformed."""
    tests = row.cell("input_output")
    try:
        tests = json.loads(tests, parse_int=parse_big_int) if isinstance(tests, str) else tests
    except PARSE_ERRORS:
        return None
    match tests:
        case {"inputs": [_, *_] as inputs, "outputs": [*outputs]} if len(inputs) == len(outputs):
            return dict(tests)
    return None


class AppsScorer(ProgramScorer):
    """APPS strict accuracy, with the official leniency about whitespace, floats and order."""

    id = "AppsScorer"
    metric = "strict accuracy (pass@1)"
    prelude = APPS_PRELUDE

    def parse_tests(self, row: Row) -> list[ProgramTest]:
        if (tests := apps_tests(row)) is None:
            raise InputError(f"row {row.id}: 'input_output' holds no matching inputs and outputs")
        pairs = zip(tests["inputs"], tests["outputs"], strict=True)
        if function := tests.get("fn_name"):
            return [ProgramTest(_parse_arguments(given), out, function) for given, out in pairs]
        return [ProgramTest(_join_lines(given), _join_lines(expected)) for given, expected in pairs]

    def output_matches(self, output: str, expected: str) -> bool:
        return _lines(output) == _lines(expected) or _all_close(output.split(), expected.split())

    def result_matches(self, value: object, expected: object) -> bool:
        """Compare a return value, allowing that APPS wraps most expected values in a list."""
        match expected:
            case [only] if _values_match(value, only):
                return True
            case [first, *_] if _tuples_to_lists(value) == first:
                return True
        return _values_match(value, expected)


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.strip().split("\n")]


def _join_lines(text: object) -> str:
    return "\n".join(map(str, text)) if isinstance(text, list) else str(text)


def _parse_arguments(given: Any) -> list[Any]:
    if isinstance(given, str):
        try:
            given = json.loads(given)
        except PARSE_ERRORS:
            given = parse_python_literal(given, given)
    return given if isinstance(given, list) else [given]


def _tuples_to_lists(value: object) -> object:
    """Recursively turn tuples into lists, since the expected values come from JSON."""
    return [_tuples_to_lists(item) for item in value] if isinstance(value, list | tuple) else value


def _values_match(value: object, expected: object) -> bool:
    """Whether two values are equal exactly, as nearly equal numbers, or as sets."""
    value = _tuples_to_lists(value)
    if value == expected:
        return True
    numbers, expected_items = list(_flatten(value)), list(_flatten(expected))
    are_numbers = all(isinstance(item, int | float) for item in numbers + expected_items)
    if are_numbers and _all_close(numbers, expected_items):
        return True
    if isinstance(value, list | frozenset) and isinstance(expected, list):
        with suppress(TypeError):  # lists of lists make no set
            return _rounded_set(value) == _rounded_set(expected)
    return False


def _flatten(value: object) -> Iterator[object]:
    if isinstance(value, list):
        for item in value:
            yield from _flatten(item)
    else:
        yield value


def _rounded_set(items: Any) -> set[object]:
    return {round(item, 3) if isinstance(item, float) else item for item in items}


def _all_close(actual: Sequence[Any], expected: Sequence[Any]) -> bool:
    """Whether two sequences hold the same numbers within a small tolerance, like `np.allclose`."""
    try:
        pairs = zip(map(float, actual), map(float, expected), strict=True)
        return bool(actual) and all(abs(a - b) <= 1e-6 + 1e-5 * abs(b) < math.inf for a, b in pairs)
    except (ValueError, OverflowError):
        return False


class AppsBenchmark(CodeTask):
    name = "apps"
    about = "APPS: programming problems, judged by their tests (a download of over 1 GB)"
    columns = ("difficulty",)
    lazy_columns = ("input_output", "solutions")
    id_columns = ("problem_id", "id")
    required_columns = ("question", "input_output")
    unused_columns = ("solutions",)
    source = TaskDataSource("codeparrot/apps", ("test.jsonl",), local_pattern="test*")

    class Settings(CodeTaskSettings):
        test_timeout_s: PositiveFloat = 4
        max_tests: int = 20

    @property
    def scorer(self) -> Scorer:
        return AppsScorer(self.settings.test_timeout_s, self.settings.max_tests)

    async def rows(self, resources: BenchmarkResources) -> Sequence[Row]:
        rows = await super().rows(resources)
        return await asyncio.to_thread(lambda: list(filter(apps_tests, rows)))

    async def question(self, row: Row, resources: BenchmarkResources) -> Question:
        tests = await asyncio.to_thread(apps_tests, row) or {}
        statement = require_text(row, "question")
        return self.build_question(row, statement, tests.get("fn_name"), resources)


class _TextUnpickler(pickle.Unpickler):
    """An unpickler that refuses to import anything, so that a dataset's pickle cannot run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"the pickle names {module}.{name}, but may hold only text")


def decode_lcb_tests(cell: Any) -> Any:
    """Decode LiveCodeBench tests from a list, from JSON, or from base64 of a compressed pickle."""
    if not isinstance(cell, str):
        return cell or []
    if not cell.strip() or cell.lstrip().startswith("["):
        return json.loads(cell.strip() or "[]")
    pickled = zlib.decompressobj().decompress(base64.b64decode(cell), MAX_TESTS_BYTES)
    return json.loads(_TextUnpickler(io.BytesIO(pickled)).load())


def lcb_function_name(row: Row) -> str | None:
    metadata = json_cell(row, "metadata", dict) if row.cell("metadata") else {}
    return metadata.get("func_name") or None


@dataclass
class LiveCodeBenchScorer(ProgramScorer):
    """LiveCodeBench pass@1, comparing output line by line and numbers as exact decimals."""

    id = "LcbScorer"
    include_public: bool = True

    metric = "pass@1"
    prelude = LCB_PRELUDE

    def parse_tests(self, row: Row) -> list[ProgramTest]:
        tests = decode_lcb_tests(row.cell("public_test_cases")) if self.include_public else []
        tests = [*tests, *decode_lcb_tests(row.cell("private_test_cases"))]
        if not (function := lcb_function_name(row)):
            return [ProgramTest(str(test["input"]), str(test["output"])) for test in tests]
        read = json.JSONDecoder(parse_int=parse_big_int).decode
        return [
            ProgramTest(
                [read(line) for line in test["input"].split("\n") if line.strip()],
                read(test["output"]),
                function,
            )
            for test in tests
        ]

    def output_matches(self, output: str, expected: str) -> bool:
        lines, expected_lines = _lines(output), _lines(expected)
        return len(lines) == len(expected_lines) and all(map(_same_line, lines, expected_lines))

    def result_matches(self, value: object, expected: object) -> bool:
        return value == expected


def _same_line(line: str, expected: str) -> bool:
    if line.strip() == expected.strip():
        return True
    try:
        return list(map(Decimal, line.split())) == list(map(Decimal, expected.split()))
    except InvalidOperation:
        return False


class LiveCodeBench(CodeTask):
    name = "lcb"
    about = "LiveCodeBench: contest problems, judged by their tests (a download of several GB)"
    columns = ("difficulty", "platform")
    lazy_columns = ("public_test_cases", "private_test_cases")
    id_columns = ("question_id",)
    required_columns = ("question_id", "question_content", "private_test_cases")
    source = TaskDataSource(
        "livecodebench/code_generation_lite",
        ("test.jsonl", *(f"test{release}.jsonl" for release in range(2, 7))),
        local_pattern="test*",
    )

    class Settings(CodeTaskSettings):
        test_timeout_s: PositiveFloat = 6
        max_tests: int = 0
        public_tests: bool = True

    @property
    def scorer(self) -> Scorer:
        settings = self.settings
        return LiveCodeBenchScorer(
            settings.test_timeout_s, settings.max_tests, settings.public_tests
        )

    async def question(self, row: Row, resources: BenchmarkResources) -> Question:
        statement = require_text(row, "question_content")
        return self.build_question(row, statement, lcb_function_name(row), resources)
