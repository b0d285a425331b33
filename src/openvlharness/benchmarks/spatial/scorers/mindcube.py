"""MindCube: letters, without the rows of one setting."""

from __future__ import annotations

from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.spatial.forms import Form, Letter
from openvlharness.benchmarks.spatial.scorers.by_row import ByRow


class LetterAndText(Letter):
    request = "Answer with the letter of the right option and its text, as in: A. Above"


class MindCube(ByRow):
    id = "MindCube"

    def form(self, row: Row) -> Form:
        return LetterAndText(self.options(row))

    def left_out(self, row: Row) -> str | None:
        if self.type_of(row) == "translation":
            return "MindCube leaves its translation rows out of the score."
        return None
