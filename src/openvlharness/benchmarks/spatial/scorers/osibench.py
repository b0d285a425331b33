"""OSI-Bench: where the truth is that nothing moved, a small reading is right."""

from __future__ import annotations

from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.spatial.forms import Form, Number
from openvlharness.benchmarks.spatial.scorers.by_row import ByRow
from openvlharness.benchmarks.visual.measures import mra

STILL_BELOW = {"absolute_speed": 0.3, "absolute_displacement": 0.3, "trajectory_length": 2.0}


class OsiBench(ByRow):
    id = "OsiBench"

    def form(self, row: Row) -> Form:
        if not isinstance(form := super().form(row), Number):
            return form
        if floor := STILL_BELOW.get(self.type_of(row)):
            return Number(at_zero=lambda read: 1.0 if read < floor else mra(read, floor))
        return Number(at_zero=lambda read: float(read == 0))
