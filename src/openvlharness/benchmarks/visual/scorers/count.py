"""Counting: the last number in the reply, which must be exact."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row, required, unusable
from openvlharness.benchmarks.scoring import Attempt, Grade, Graded, Scores, percent
from openvlharness.benchmarks.visual.readings import (
    NO_ANSWER,
    Reading,
    VisualScorer,
    compared,
    said,
)

THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
SIGN = r"(?:(?<![\w-])-)?"  # the dash of "3-5" is none
LARGEST = 2**53


def read_count(reply: str) -> int | None:
    text = [said(reply), *re.findall(r"\\boxed\{([^{}]*)\}", said(reply))][-1]
    numbers = re.findall(rf"{SIGN}\d+(?:\.\d+)?", THOUSANDS_COMMA.sub("", text))
    number = float(numbers[-1]) if numbers else -1.0
    return int(number) if 0 <= number < LARGEST and number.is_integer() else None


def count_errors(pairs: Sequence[tuple[int | None, int]]) -> dict[str, float]:
    """Of counts and their truths. One that was not read enters as 0, and is near nothing."""
    if not pairs:
        return {}
    errors = [abs((count or 0) - truth) for count, truth in pairs]

    def within(share: float) -> float:
        near = [count is not None and abs(count - gold) <= share * gold for count, gold in pairs]
        return 100 * sum(near) / len(pairs)

    return {
        "mae": sum(errors) / len(pairs),
        "rmse": math.hypot(*errors) / math.sqrt(len(pairs)),
        "RA@5": within(0.05),
        "RA@10": within(0.10),
    }


class Count(VisualScorer):
    id = "Count"

    def reading(self, row: Row) -> Reading:
        return Reading(read_count)

    async def grade(self, row: Row, attempt: Attempt, resources: Resources) -> Grade:
        if (gold := read_count(required(row, "answer"))) is None:
            raise unusable(row, "answer", "a whole number")
        count = read_count(attempt.text)
        grade = compared(None if count is None else str(count), str(gold), "whole number in digits")
        error = abs((count or 0) - gold)
        details = {"gt": gold, "pred": count, "exact_match": count == gold, "abs_error": error}
        return replace(grade if said(attempt.text) else NO_ANSWER, details=details)

    def summarise(self, graded: Sequence[Graded]) -> Scores:
        score = percent(item.grade.score for item in graded)
        pairs = [(d["pred"], d["gt"]) for item in graded if (d := item.grade.details)]
        unparsed = sum(count is None for count, _ in pairs)
        return Scores(score, {"acc": score, **count_errors(pairs), "unparsed": unparsed})
