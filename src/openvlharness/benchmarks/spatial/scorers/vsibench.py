"""VSI-Bench: the mean of eight tasks, of which one comes in three levels."""

from __future__ import annotations

import re

from openvlharness.benchmarks.scoring import Scores
from openvlharness.benchmarks.spatial.scorers.by_row import Marked
from openvlharness.benchmarks.spatial.scorers.by_type import ByType
from openvlharness.benchmarks.visual.measures import mean_of_means

LEVEL = re.compile(r"(?<=^object_rel_direction)_(?:easy|medium|hard)$")


class VsiBench(ByType):
    id = "VsiBench"

    def headline(self, marked: Marked) -> Scores:
        types = super().headline(marked).metrics["types"]
        score, tasks = mean_of_means((LEVEL.sub("", name), types[name] / 100) for name in types)
        return Scores(score, {"types": tasks})
