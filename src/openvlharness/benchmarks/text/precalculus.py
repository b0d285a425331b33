"""The task `math`: the hardest precalculus problems of MATH."""

from __future__ import annotations

from collections.abc import Sequence

from openvlharness.agents.question import Question
from openvlharness.base.errors import InputError
from openvlharness.base.text import one_line
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row, required
from openvlharness.benchmarks.scoring import Attempt, Grade, Scorer
from openvlharness.benchmarks.text.latex import equivalent, last_box
from openvlharness.benchmarks.text.replies import TextFormat
from openvlharness.benchmarks.text.sources import Source
from openvlharness.benchmarks.text.task import Task, hashed_id
from openvlharness.benchmarks.text.tools.calculator import Calculator
from openvlharness.benchmarks.text.tools.toolkit import Stateless


class BoxFormat(TextFormat[str]):
    contract = "math"
    missing = "it has no closed \\boxed{...}"

    def find(self, text: str) -> str | None:
        return last_box(text)

    def same(self, a: str, b: str) -> bool:
        return equivalent(a, b)


class BoxScorer(Scorer):
    id = "BoxScorer"

    async def grade(self, row: Row, attempt: Attempt, resources: Resources) -> Grade:
        if (gold := last_box(required(row, "solution"))) is None:
            raise InputError(f"row {row.id}: its solution has no \\boxed{{...}} to compare with")
        if (answer := BoxFormat().read(attempt.text)) is None:
            return Grade(0.0, f"The reply has no closed \\boxed{{...}}. The answer is {gold}")
        if equivalent(answer, gold):
            return Grade(1.0, f"{one_line(answer)} matches {gold}", answer)
        why = f"Answered {one_line(answer)}, but the answer is {gold} (the form counts too)."
        return Grade(0.0, why, answer)


class Math(Task):
    name = "math"
    about = "MATH: its precalculus problems of level 5"
    source = Source("qwedsacf/competition_math", ("data/train-*.parquet",), local="train*")

    @property
    def scorer(self) -> Scorer:
        return BoxScorer()

    async def rows(self, resources: Resources) -> Sequence[Row]:
        rows = await self.table(resources, needs=("problem", "level", "type", "solution"))
        return self.identified(
            row
            for row in rows
            if (row.text("type"), row.text("level")) == ("Precalculus", "Level 5")
            and self.gold(row)
        )

    def id_of(self, row: Row) -> str:
        return hashed_id("math", row.text("problem"))

    def gold(self, row: Row) -> str:
        return last_box(row.text("solution")) or ""

    async def question(self, row: Row, resources: Resources) -> Question:
        toolkit = Stateless([Calculator()])
        return Question((required(row, "problem"),), row.id, format=BoxFormat(), toolkit=toolkit)
