"""LiveCodeBench: contest problems from LeetCode, AtCoder and Codeforces."""

from __future__ import annotations

import base64
import io
import json
import pickle
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any, NoReturn

from openvlharness.agents.question import Question
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row, required
from openvlharness.benchmarks.scoring import Scorer
from openvlharness.benchmarks.text.code.guest import whole_number
from openvlharness.benchmarks.text.code.judging import Case, CodeSettings, CodeTask, ProgramScorer
from openvlharness.benchmarks.text.sources import Source
from openvlharness.benchmarks.text.task import structured
from openvlharness.config.section import Positive

MAX_TESTS_BYTES = 1 << 30
MODULES = """
    string re datetime collections heapq bisect copy math random statistics itertools functools
    operator io sys json
    """.split()
PRELUDE = "\n".join(
    [
        *(f"from {module} import *" for module in (*MODULES, "builtins", "typing")),
        *(f"import {module}" for module in MODULES),
        "sys.setrecursionlimit(50000)",
        "sys.set_int_max_str_digits(50000)",
    ]
)


class _TextUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"the pickle names {module}.{name}, but may hold only text")


def tests_in(cell: Any) -> Any:
    """A list of tests, its JSON, or that JSON pickled, compressed and in base64."""
    if not isinstance(cell, str):
        return cell or []
    if not cell.strip() or cell.lstrip().startswith("["):
        return json.loads(cell.strip() or "[]")
    pickled = zlib.decompressobj().decompress(base64.b64decode(cell), MAX_TESTS_BYTES)
    return json.loads(_TextUnpickler(io.BytesIO(pickled)).load())


def function_of(row: Row) -> str | None:
    metadata = structured(row, "metadata", dict) if row.cell("metadata") else {}
    return metadata.get("func_name") or None


@dataclass
class LcbScorer(ProgramScorer):
    id = "LcbScorer"
    public: bool = True

    metric = "pass@1"
    prelude = PRELUDE

    def cases(self, row: Row) -> list[Case]:
        tests = tests_in(row.cell("public_test_cases")) if self.public else []
        tests = [*tests, *tests_in(row.cell("private_test_cases"))]
        if not (function := function_of(row)):
            return [Case(str(test["input"]), str(test["output"])) for test in tests]
        read = json.JSONDecoder(parse_int=whole_number).decode
        return [
            Case(
                [read(line) for line in test["input"].split("\n") if line.strip()],
                read(test["output"]),
                function,
            )
            for test in tests
        ]

    def prints(self, output: str, wanted: str) -> bool:
        lines, right = output.strip().split("\n"), wanted.strip().split("\n")
        return len(lines) == len(right) and all(map(_same_line, lines, right))

    def returns(self, value: object, wanted: object) -> bool:
        return value == wanted


def _same_line(line: str, right: str) -> bool:
    if line.strip() == right.strip():
        return True
    try:
        return list(map(Decimal, line.split())) == list(map(Decimal, right.split()))
    except InvalidOperation:
        return False


class LiveCodeBench(CodeTask):
    name = "lcb"
    about = "LiveCodeBench: contest problems, judged by their tests (a download of several GB)"
    columns = ("difficulty", "platform")
    heavy = ("public_test_cases", "private_test_cases")
    id_columns = ("question_id",)
    source = Source(
        "livecodebench/code_generation_lite",
        ("test.jsonl", *(f"test{release}.jsonl" for release in range(2, 7))),
        local="test*",
    )

    class Settings(CodeSettings):
        test_timeout_s: Positive = 6
        max_tests: int = 0
        public_tests: bool = True

    @property
    def scorer(self) -> Scorer:
        settings = self.settings
        return LcbScorer(settings.test_timeout_s, settings.max_tests, settings.public_tests)

    async def rows(self, resources: Resources) -> Sequence[Row]:
        needs = ("question_id", "question_content", "private_test_cases")
        return self.identified(await self.table(resources, needs=needs))

    async def question(self, row: Row, resources: Resources) -> Question:
        return self.posed(row, required(row, "question_content"), function_of(row), resources)
