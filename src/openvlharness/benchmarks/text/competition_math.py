"""The `math` benchmark: MATH's level-5 precalculus problems, with the official answer check."""

from __future__ import annotations

import re
from collections.abc import Iterable

from openvlharness.agents.types import Question
from openvlharness.base.errors import InputError
from openvlharness.base.parsing import last_boxed
from openvlharness.base.text import one_line
from openvlharness.benchmarks.benchmark import Attempt, BenchmarkResources, Grade, Scorer
from openvlharness.benchmarks.rows import Row, require_text
from openvlharness.benchmarks.text.task import TaskDataSource, TextAnswerFormat, TextTask, hashed_id
from openvlharness.benchmarks.text.tools import CalculatorTool, stateless_toolkit

REWRITES = (
    ("\n", ""),
    ("\\!", ""),
    ("\\\\", "\\"),
    ("tfrac", "frac"),
    ("dfrac", "frac"),
    ("\\left", ""),
    ("\\right", ""),
    ("^{\\circ}", ""),
    ("^\\circ", ""),
    ("\\$", ""),
)
INTEGER = r"(0|-?[1-9][0-9]*)"


def is_equivalent(a: str, b: str) -> bool:
    """MATH's official equivalence check: string equality after normalizing the LaTeX.

    It is not symbolic, so 0.25 does not equal 1/4.
    """
    try:
        return _normalize_latex(a) == _normalize_latex(b)
    except (ValueError, IndexError):
        return a == b


def _normalize_latex(answer: str) -> str:
    for old, new in REWRITES:
        answer = answer.replace(old, new)
    answer, *units = answer.split("\\text{ ")
    if len(units) > 1:
        raise ValueError("more than one unit")
    answer = re.sub(r"(^|[ {])\.", r"\g<1>0.", answer.replace("\\%", ""))
    if len(sides := answer.split("=")) == 2 and len(sides[0]) <= 2:
        answer = sides[1]
    answer = _brace_fractions(_brace_roots(answer).replace(" ", ""))
    if ratio := re.fullmatch(f"{INTEGER}/{INTEGER}", "1/2" if answer == "0.5" else answer):
        return f"\\frac{{{ratio[1]}}}{{{ratio[2]}}}"
    return answer


def _brace_roots(answer: str) -> str:
    r"""Add the optional braces to square roots: `\sqrt2` becomes `\sqrt{2}`."""
    first, *roots = answer.split("\\sqrt")
    return "\\sqrt".join([first, *(r if r[0] == "{" else f"{{{r[0]}}}{r[1:]}" for r in roots)])


def _brace_fractions(answer: str) -> str:
    r"""Add the optional braces to fractions: `\frac12` becomes `\frac{1}{2}`."""
    first, *fractions = answer.split("\\frac")
    parts = [first]
    for part in fractions:
        if part[0] == "{":
            parts.append(part)
        elif len(part) < 2:
            return answer
        else:
            below = part[1:] if part[1] == "{" else f"{{{part[1]}}}{part[2:]}"
            parts.append(f"{{{part[0]}}}{below}")
    return "\\frac".join(parts)


class BoxedAnswerFormat(TextAnswerFormat[str]):
    r"""An answer in the reply's last `\boxed{}`."""

    prompt_name = "math"
    missing_message = "it has no closed \\boxed{...}"

    def find(self, text: str) -> str | None:
        return last_boxed(text, strict=True)

    def same(self, a: str, b: str) -> bool:
        return is_equivalent(a, b)


class MathScorer(Scorer):
    """Accuracy of boxed answers against the boxed answer of MATH's reference solution."""

    id = "BoxScorer"

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        if (gold := last_boxed(require_text(row, "solution"), strict=True)) is None:
            raise InputError(f"row {row.id}: its solution has no \\boxed{{...}} to compare with")
        if (answer := BoxedAnswerFormat().read(attempt.text)) is None:
            return Grade(0.0, f"The reply has no closed \\boxed{{...}}. The answer is {gold}")
        if is_equivalent(answer, gold):
            return Grade(1.0, f"{one_line(answer)} matches {gold}", answer)
        why = f"Answered {one_line(answer)}, but the answer is {gold} (the form counts too)."
        return Grade(0.0, why, answer)


class MathBenchmark(TextTask):
    name = "math"
    about = "MATH: its precalculus problems of level 5"
    required_columns = ("problem", "level", "type", "solution")
    scorer = MathScorer()
    source = TaskDataSource(
        "qwedsacf/competition_math", ("data/train-*.parquet",), local_pattern="train*"
    )

    def select_rows(self, rows: Iterable[Row]) -> Iterable[Row]:
        subset = ("Precalculus", "Level 5")
        return (r for r in rows if (r.text("type"), r.text("level")) == subset and self.gold(r))

    def row_id(self, row: Row) -> str:
        return hashed_id("math", row.text("problem"))

    def gold(self, row: Row) -> str:
        return last_boxed(row.text("solution"), strict=True) or ""

    async def question(self, row: Row, resources: BenchmarkResources) -> Question:
        text, toolkit = require_text(row, "problem"), stateless_toolkit(CalculatorTool())
        return Question((text,), row.id, format=BoxedAnswerFormat(), toolkit=toolkit)
