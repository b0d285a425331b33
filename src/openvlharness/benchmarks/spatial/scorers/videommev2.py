"""Video-MME-v2: a video's four answers earn one score, which rewards getting them all."""

from __future__ import annotations

import re

from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.scoring import Scores, percent
from openvlharness.benchmarks.spatial.scorers.by_row import ByRow, Marked
from openvlharness.benchmarks.tables.cells import literal
from openvlharness.benchmarks.visual.measures import mean_of_means

GROUP = 4
SQUARES = (0, 1 / 16, 4 / 16, 9 / 16, 1)


def group_score(right: list[bool], kind: str, structure: object) -> float:
    """In a chain, answers count up to the first wrong one. Bracketed ones stand side by side."""
    if kind != "logic":
        return SQUARES[sum(right)]
    chain = [*right, False].index(False)
    if structure == [1, [2, 3], 4]:
        return (0, 1 / 12, 4 / 12, 7 / 12, 1)[2 if chain == 1 and right[2] else chain]
    if structure == [[1, 2], 3, 4]:
        return (0, 1 / 10, 2 / 10, 5 / 10, 1)[1 if chain == 0 and right[1] else chain]
    return SQUARES[chain]


class VideoMmeV2(ByRow):
    id = "VideoMmeV2"

    def headline(self, marked: Marked) -> Scores:
        videos: dict[str, list[tuple[Row, float]]] = {}
        for row, score in sorted(marked, key=lambda pair: _place(pair[0])):
            videos.setdefault(row.text("video_id"), []).append((row, score))
        groups = [_scored(rows) for rows in videos.values() if len(rows) == GROUP]
        metrics = {
            column: mean_of_means((r.text(column), s) for r, s in groups if r.text(column))[1]
            for column in self.entry.columns
        }
        partial = (
            {"incomplete groups": len(videos) - len(groups)} if len(videos) > len(groups) else {}
        )
        return Scores(percent(score for _, score in groups), metrics | partial)


def _scored(rows: Marked) -> tuple[Row, float]:
    """The last row, whose labels are the group's, and the group's score."""
    last, right = rows[-1][0], [score == 1 for _, score in rows]
    return last, group_score(right, last.text("group_type"), literal(last.text("group_structure")))


def _place(row: Row) -> int:
    """The 3 of "448-3", so that a shuffled file scores the same."""
    found = re.search(r"-([0-9]{1,9})$", row.text("question_id"))
    return int(found[1]) if found else 0
