"""SpatialTree-Bench: the rows that rules can score. The others need a judge or a simulator."""

from __future__ import annotations

from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.spatial.forms import Form, Letter, Number, Text, YesNo
from openvlharness.benchmarks.spatial.replies import finite, read_number
from openvlharness.benchmarks.spatial.scorers.by_row import ByRow

UNSCORED = "gpteval cogmapeval affmask manipulateeval agenticnaveval gravityeval".split()


class NumberOrText(Text):
    def score(self, read: str, truth: str) -> float:
        number, true_number = read_number(read), finite(truth)
        if number is None or true_number is None:
            return float(read == truth)
        return Number().score(number, true_number)


class AsAsked(Text):
    request = ""  # such a question describes its own format


class SpatialTree(ByRow):
    id = "SpatialTree"

    def left_out(self, row: Row) -> str | None:
        if (metric := row.text("metricfunc")) in UNSCORED:
            return f"Its metric, {metric}, is not computed here, so it is left out of the score."
        return None

    def form(self, row: Row) -> Form:
        if self.left_out(row):
            return AsAsked()
        if self.type_of(row) == "multiple-choice":
            return Letter(self.options(row))
        if row.text("metricfunc") == "meanrelativeacc":
            return Number()
        return YesNo(last=True) if self.type_of(row) == "judge" else NumberOrText()
