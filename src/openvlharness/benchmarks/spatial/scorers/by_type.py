"""Each type of question weighs the same, however many rows it has."""

from __future__ import annotations

from openvlharness.benchmarks.scoring import Scores
from openvlharness.benchmarks.spatial.scorers.by_row import ByRow, Marked
from openvlharness.benchmarks.visual.measures import mean_of_means


class ByType(ByRow):
    id = "ByType"

    def headline(self, marked: Marked) -> Scores:
        score, types = mean_of_means((self.type_of(row), score) for row, score in marked)
        return Scores(score, {"types": types})
