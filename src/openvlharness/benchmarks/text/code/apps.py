"""APPS: programming problems from introductory to competition level."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from openvlharness.agents.question import Question
from openvlharness.base.errors import InputError
from openvlharness.base.python_text import UNPARSABLE, python_literal
from openvlharness.base.text import Json
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row, required
from openvlharness.benchmarks.scoring import Scorer
from openvlharness.benchmarks.text.code.guest import whole_number
from openvlharness.benchmarks.text.code.judging import Case, CodeSettings, CodeTask, ProgramScorer
from openvlharness.benchmarks.text.sources import Source
from openvlharness.config.section import Positive

PRELUDE = """\
import collections, fractions, heapq, itertools, math, random, sys, time
import numpy as np
from collections import ChainMap, Counter, OrderedDict, defaultdict, deque
from functools import lru_cache
from heapq import *
from itertools import accumulate, combinations, permutations, product
from math import ceil, cos, exp, fabs, floor, gcd, log, log2, sin, sqrt, tan
from typing import List, Tuple
sys.set_int_max_str_digits(0)
"""


def tests_of(row: Row) -> Json | None:
    """None if they are absent or malformed."""
    tests = row.cell("input_output")
    try:
        tests = json.loads(tests, parse_int=whole_number) if isinstance(tests, str) else tests
    except UNPARSABLE:
        return None
    match tests:
        case {"inputs": [_, *_] as inputs, "outputs": [*outputs]} if len(inputs) == len(outputs):
            return dict(tests)
    return None


class AppsScorer(ProgramScorer):
    id = "AppsScorer"
    metric = "strict accuracy (pass@1)"
    prelude = PRELUDE

    def cases(self, row: Row) -> list[Case]:
        if (tests := tests_of(row)) is None:
            raise InputError(f"row {row.id}: 'input_output' holds no matching inputs and outputs")
        pairs = zip(tests["inputs"], tests["outputs"], strict=True)
        if function := tests.get("fn_name"):
            return [Case(_arguments(given), wanted, function) for given, wanted in pairs]
        return [Case(_lines(given), _lines(wanted)) for given, wanted in pairs]

    def prints(self, output: str, wanted: str) -> bool:
        lines, right = (
            list(map(str.rstrip, text.strip().split("\n"))) for text in (output, wanted)
        )
        return lines == right or _close(output.split(), wanted.split())

    def returns(self, value: object, wanted: object) -> bool:
        """The data set wraps most expected values in a list of one."""
        match wanted:
            case [only] if _matches(value, only):
                return True
            case [first, *_] if _listed(value) == first:
                return True
        return _matches(value, wanted)


def _lines(text: object) -> str:
    return "\n".join(map(str, text)) if isinstance(text, list) else str(text)


def _arguments(given: Any) -> list[Any]:
    if isinstance(given, str):
        try:
            given = json.loads(given)
        except UNPARSABLE:
            given = python_literal(given, given)
    return given if isinstance(given, list) else [given]


def _listed(value: object) -> object:
    """The expected values are JSON, which has no tuples."""
    return [_listed(item) for item in value] if isinstance(value, list | tuple) else value


def _matches(value: object, wanted: object) -> bool:
    value = _listed(value)
    if value == wanted:
        return True
    numbers, right = list(_flat(value)), list(_flat(wanted))
    if all(isinstance(item, int | float) for item in numbers + right) and _close(numbers, right):
        return True
    if isinstance(value, list | frozenset) and isinstance(wanted, list):
        with suppress(TypeError):  # lists of lists make no set
            return _rounded(value) == _rounded(wanted)
    return False


def _flat(value: object) -> Iterator[object]:
    if isinstance(value, list):
        for item in value:
            yield from _flat(item)
    else:
        yield value


def _rounded(items: Any) -> set[object]:
    return {round(item, 3) if isinstance(item, float) else item for item in items}


def _close(got: Sequence[Any], wanted: Sequence[Any]) -> bool:
    try:
        pairs = zip(map(float, got), map(float, wanted), strict=True)
        return bool(got) and all(
            abs(a - b) <= 1e-6 + 1e-5 * abs(b) < float("inf") for a, b in pairs
        )
    except (ValueError, OverflowError):
        return False


class Apps(CodeTask):
    name = "apps"
    about = "APPS: programming problems, judged by their tests (a download of over 1 GB)"
    columns = ("difficulty",)
    heavy = ("input_output", "solutions")
    id_columns = ("problem_id", "id")
    source = Source("codeparrot/apps", ("test.jsonl",), local="test*")

    class Settings(CodeSettings):
        test_timeout_s: Positive = 4
        max_tests: int = 20

    @property
    def scorer(self) -> Scorer:
        return AppsScorer(self.settings.test_timeout_s, self.settings.max_tests)

    async def rows(self, resources: Resources) -> Sequence[Row]:
        rows = await self.table(resources, needs=("question", "input_output"), drop=("solutions",))
        return await asyncio.to_thread(lambda: list(filter(tests_of, self.identified(rows))))

    async def question(self, row: Row, resources: Resources) -> Question:
        tests = await asyncio.to_thread(tests_of, row) or {}
        return self.posed(row, required(row, "question"), tests.get("fn_name"), resources)
