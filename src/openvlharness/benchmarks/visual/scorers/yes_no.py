"""HallusionBench: yes or no, scored by row, by figure and by question."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from openvlharness.base.verdicts import without_echo
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row, required, unusable
from openvlharness.benchmarks.scoring import Attempt, Grade, Graded, Scores
from openvlharness.benchmarks.visual.judging import prompt, sole_yes_or_no, yes_or_no
from openvlharness.benchmarks.visual.readings import (
    NO_ANSWER,
    Reading,
    VisualScorer,
    compared,
    said,
)

SET, FIGURE, QUESTION = 3, 4, 5  # fields of the index
JUDGE_TRIES = 5


class YesNo(VisualScorer):
    id = "YesNo"
    metric = "mean of aAcc, fAcc, qAcc"
    judge = "optional"

    def reading(self, row: Row) -> Reading:
        return Reading(lambda reply: sole_yes_or_no(said(reply)))

    async def grade(self, row: Row, attempt: Attempt, resources: Resources) -> Grade:
        if (gold := sole_yes_or_no(required(row, "answer"))) is None:
            raise unusable(row, "answer", "Yes or No")
        if row.id.count("_") < QUESTION:
            raise unusable(row, "index", "like 0_VD_ocr_1_2_3, ending in set, figure and question")
        if not (reply := said(attempt.text)):
            return NO_ANSWER
        word = sole_yes_or_no(reply)
        if word or resources.judge is None:
            return compared(word, gold, "single yes or no")
        asked = prompt("yes_or_no", question=row.text("question"), response=reply)
        word = await resources.judge.ask(asked, without_echo(yes_or_no, reply), tries=JUDGE_TRIES)
        grade = compared(None if word == "Unknown" else word, gold, "yes or no")
        return replace(grade, explanation=f"{grade.explanation} The judge read it.")

    def summarise(self, graded: Sequence[Graded]) -> Scores:
        if not graded:
            return Scores(None)
        metrics = {
            "aAcc": 100 * fmean(item.grade.score or 0 for item in graded),
            "fAcc": _wholly_right(graded, FIGURE),
            "qAcc": _wholly_right(graded, QUESTION),
        }
        return Scores(fmean(metrics.values()), metrics)


def _wholly_right(graded: Sequence[Graded], field: int) -> float:
    groups: dict[tuple[str, ...], bool] = {}
    for item in graded:
        fields = item.row.id.split("_")
        ids = (fields[SET], fields[field]) if len(fields) > QUESTION else (item.row.id,)
        group = (item.row.text("l2-category"), *ids)
        groups[group] = groups.get(group, True) and item.grade.score == 1
    return 100 * fmean(groups.values())
