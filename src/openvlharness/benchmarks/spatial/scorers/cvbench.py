"""CVBench: letters, but a word where the options are Yes and No."""

from __future__ import annotations

from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.spatial.forms import Form, YesNo
from openvlharness.benchmarks.spatial.scorers.by_row import ByRow
from openvlharness.benchmarks.tables.cells import list_cell


class CvBench(ByRow):
    id = "CvBench"

    def form(self, row: Row) -> Form:
        words = {str(item).strip().rstrip(".").lower() for item in list_cell(row.cell("options"))}
        return YesNo() if words and words <= {"yes", "no"} else super().form(row)
