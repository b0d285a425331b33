"""SPAR-Bench: letters, distances and camera moves, averaged by task."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from openvlharness.agents.prediction import tagged_answer
from openvlharness.base.numbers import VALUES
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row, required, unusable
from openvlharness.benchmarks.scoring import Attempt, Grade, Graded, Scores
from openvlharness.benchmarks.visual.measures import camera_axes, mean_of_means, mra, view_change
from openvlharness.benchmarks.visual.readings import NO_ANSWER, Reading, said
from openvlharness.benchmarks.visual.scorers.count import SIGN, THOUSANDS_COMMA
from openvlharness.benchmarks.visual.scorers.spatial_choice import (
    SpatialChoice,
    final_answer_judged,
)

NUMBER = rf"{SIGN}(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d+)?"
WORDS = re.compile(rf"\b({'|'.join(w for w in VALUES if VALUES[w] <= 20)})\b", re.I | re.ASCII)
NUMBER_LIST = re.compile(rf"\[\s*({NUMBER})(?:\s*,\s*{NUMBER})+\s*\]")
MIDDLE = ("position_matching", "camera_motion_infer", "view_change_infer")


def kind_of(task: str) -> Literal["number", "view", "choice"]:
    if task.startswith(("depth_prediction", "distance_prediction")):
        return "number"
    return "view" if task == "view_change_infer" else "choice"


def level_of(task: str) -> str:
    return "Low" if kind_of(task) == "number" else "Middle" if task in MIDDLE else "High"


def read_number(reply: str) -> float | None:
    text = WORDS.sub(lambda word: str(VALUES[word[0].lower()]), said(reply))
    text = THOUSANDS_COMMA.sub("", NUMBER_LIST.sub(r" \1 ", text))
    tagged = re.findall(rf"(?i)<answer>\s*({NUMBER})", text)
    numbers = tagged[:1] or re.findall(NUMBER, text)  # the last is after any </think>
    return number if numbers and math.isfinite(number := float(numbers[-1])) else None


def _moves(reply: str) -> str:
    return tagged_answer(said(reply)) or said(reply)


class Spar(SpatialChoice):
    metric = "mean of task scores"

    def reading(self, row: Row) -> Reading:
        match kind_of(row.text("task")):
            case "number":
                return Reading(read_number)
            case "view":
                return Reading(lambda reply: camera_axes(_moves(reply)))
        return super().reading(row)

    async def grade(self, row: Row, attempt: Attempt, resources: Resources) -> Grade:
        kind, gold, reply = kind_of(required(row, "task")), required(row, "answer"), attempt.text
        if kind == "choice":
            return await super().grade(row, attempt, resources)
        if not said(reply):
            return NO_ANSWER
        if kind == "view":
            score = view_change(_moves(reply), gold)
            return Grade(score, f"The five axes earn {score:.0%} on average; the answer is {gold}.")
        if (truth := read_number(gold)) is None:
            raise unusable(row, "answer", "a number")
        if resources.judge is not None:
            verdict = await final_answer_judged(resources.judge, row, reply)
            if verdict.grade == "invalid":
                return Grade(0, verdict.explanation)
            reply = verdict.extracted or ""
        if (number := read_number(reply)) is None:
            return Grade(0, f"No number could be read from the reply; the answer is {gold}.")
        score = mra(number, truth)
        explanation = (
            f"{number:g} against a true {truth:g} is within {score:.0%} of the tolerances."
        )
        return Grade(score, explanation, f"{number:g}")

    def summarise(self, graded: Sequence[Graded]) -> Scores:
        score, tasks = mean_of_means((g.row.text("task"), g.grade.score or 0) for g in graded)
        levels = {
            level: fmean(means)
            for level in ("Low", "Middle", "High")
            if (means := [mean for task, mean in tasks.items() if level_of(task) == level])
        }
        return Scores(score, {**levels, "tasks": tasks})
