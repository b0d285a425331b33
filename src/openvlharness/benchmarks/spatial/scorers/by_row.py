"""Letters and numbers, averaged over rows. The other scorers each change one part of this."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from string import ascii_uppercase
from typing import Any

from openvlharness.base.text import Json, one_line
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row, required, unusable
from openvlharness.benchmarks.scoring import Attempt, Grade, Graded, Scorer, Scores, percent
from openvlharness.benchmarks.spatial.entry import Entry
from openvlharness.benchmarks.spatial.forms import Form, Letter, Number
from openvlharness.benchmarks.spatial.options import Options, listed_options, options_in
from openvlharness.benchmarks.spatial.replies import finite, unwrapped
from openvlharness.benchmarks.visual.readings import said

Marked = Sequence[tuple[Row, float]]


class ByRow(Scorer):
    id = "ByRow"

    def __init__(self, entry: Entry, strict: bool) -> None:
        self.entry, self.metric = entry, entry.metric
        self._strictness = entry.strict if strict else None

    def form(self, row: Row) -> Form:
        options = self.options(row)
        if self.entry.numeric and (self.type_of(row) in self.entry.numeric or not options):
            return Number()
        return Letter(options)

    def left_out(self, row: Row) -> str | None:
        """Why the row has no part in the score, if it has none."""
        return None

    def headline(self, marked: Marked) -> Scores:
        return Scores(percent(score for _, score in marked))

    def options(self, row: Row) -> Options:
        return listed_options(row, self.entry) or options_in(row.text(self.entry.question))

    def type_of(self, row: Row) -> str:
        return row.text(self.entry.columns[0]).strip()

    def gold(self, row: Row) -> str:
        """Empty if the row has none."""
        text = next(filter(None, (row.text(column).strip() for column in self.entry.gold)), "")
        if self.entry.from_zero and (position := finite(text)) in range(len(ascii_uppercase)):
            return ascii_uppercase[int(position or 0)]
        return text

    async def grade(self, row: Row, attempt: Attempt, resources: Resources) -> Grade:
        if why := self.left_out(row):
            return Grade(None, why)
        form, gold = self.form(row), self.gold(row) or required(row, self.entry.gold[-1])
        if (truth := form.truth(gold)) is None:
            raise unusable(row, self.entry.gold[-1], f"the {form.wanted} that its type calls for")
        reply = said(attempt.text)
        lenient = _graded(form, form.read(reply), truth, gold)
        if (bare := self._bare(reply, form)) is None:
            return lenient
        grade = _graded(form, form.read_bare(bare), truth, gold)
        if grade.read is None and lenient.read is not None:
            why = f"This benchmark accepts only a bare {form.wanted}; the answer is {gold}."
            grade = Grade(0, why)
        return replace(grade, details={"lenient": lenient.score})

    def summarise(self, graded: Sequence[Graded]) -> Scores:
        scored = [item for item in graded if item.grade.score is not None]
        marked = [(item.row, item.grade.score or 0.0) for item in scored]
        lenient = [(g.row, g.grade.details.get("lenient", g.grade.score) or 0.0) for g in scored]
        total = self.headline(marked)
        metrics: Json = {}
        if lenient != marked:
            metrics["read leniently"] = self.headline(lenient).score
        if len(scored) < len(graded):
            metrics["rows left out"] = len(graded) - len(scored)
        return Scores(total.score, total.metrics | metrics)

    def _bare(self, reply: str, form: Form) -> str | None:
        """All that a strict benchmark's own scorer looks at."""
        is_number = isinstance(form, Number)
        if self._strictness == "whole_reply":
            return unwrapped(reply).replace(".", "").strip()
        if self._strictness == "first_word" or (self._strictness and is_number):
            return unwrapped(reply).partition(" ")[0].rstrip(".").strip()
        return None


def _graded(form: Form, read: Any, truth: Any, gold: str) -> Grade:
    if read is None:
        return Grade(0, f"No {form.wanted} could be read from the reply; the answer is {gold}.")
    score, shown = form.score(read, truth), f"{read:g}" if isinstance(read, float) else str(read)
    earned = "is right" if score == 1 else f"earns {score:.0%}" if score else "is wrong"
    shown = one_line(shown, 200)
    return Grade(
        score, f"The reply was read as {shown}, which {earned}; the answer is {gold}.", shown
    )
