"""SPAR-Bench: letters, distances and camera moves, averaged by task."""

from __future__ import annotations

from statistics import fmean

from openvlharness.benchmarks.rows import Row, required
from openvlharness.benchmarks.spatial.forms import Form, Number
from openvlharness.benchmarks.spatial.replies import plain
from openvlharness.benchmarks.spatial.scorers.by_type import ByType
from openvlharness.benchmarks.visual.measures import camera_axes, mra
from openvlharness.benchmarks.visual.scorers.spar import kind_of


class ViewChange(Form):
    wanted = "camera move"
    request = "Answer with name:value pairs between commas, as the question describes them."

    def read(self, reply: str) -> list[float] | None:
        return camera_axes(plain(reply).replace(" ", "").removesuffix("."))

    def score(self, read: list[float], truth: list[float]) -> float:
        return fmean(map(mra, read, truth))


class SparBench(ByType):
    id = "SparBench"

    def form(self, row: Row) -> Form:
        match kind_of(task := required(row, "task")):
            case "number":  # a question about several views names them by number
                return Number(last=task.endswith("_mv"), at_zero=lambda read: mra(read, 0))
            case "view":
                return ViewChange()
        return super().form(row)
