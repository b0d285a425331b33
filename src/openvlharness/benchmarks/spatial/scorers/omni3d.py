"""Omni3D-Bench: one value, which the row's `answer_type` says how to score."""

from __future__ import annotations

from openvlharness.benchmarks.rows import Row, required
from openvlharness.benchmarks.spatial.forms import Form, Number, Text
from openvlharness.benchmarks.spatial.scorers.by_row import ByRow

TOLERANCES = (0.5, 0.45, 0.4, 0.35, 0.3, 0.25, 0.2, 0.15, 0.1, 0.05)


class Measure(Number):
    """Unlike the other benchmarks' MRA, an error on a tolerance is outside it."""

    request = Text.request  # the type of the answer is not given away

    def score(self, read: float, truth: float) -> float:
        error = abs(read - truth) / abs(truth or 1)
        return sum(error < tolerance for tolerance in TOLERANCES) / len(TOLERANCES)


class Whole(Measure):
    def score(self, read: float, truth: float) -> float:
        return float(round(read) == truth)


class Omni3d(ByRow):
    id = "Omni3d"

    def form(self, row: Row) -> Form:
        numbers = {"float": Measure(last=True), "int": Whole(last=True)}
        return numbers.get(required(row, "answer_type"), Text())
