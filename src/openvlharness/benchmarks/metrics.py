"""Metrics shared by the benchmarks: averages, mean relative accuracy, counting errors and F1."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Literal

import numpy as np

from openvlharness.base.numerals import parse_finite_float

# Computed as the official scorers do. Rounding leaves 0.45 and 0.20 just short, and published
# scores depend on that.
MRA_TOLERANCES: tuple[float, ...] = tuple((1 - np.linspace(0.5, 0.95, 10)).tolist())
CAMERA_AXES = (
    ("move_right", "move_left"),
    ("move_up", "move_down"),
    ("move_forward", "move_backward"),
    ("rotate_right", "rotate_left"),
    ("rotate_up", "rotate_down"),
)

SPAR_MIDDLE_TASKS = ("position_matching", "camera_motion_infer", "view_change_infer")


def mean_percent(scores: Iterable[float | None]) -> float | None:
    """The mean of 0-to-1 scores as a percentage, skipping None. None if there are no scores."""
    known = [score for score in scores if score is not None]
    return 100 * sum(known) / len(known) if known else None


def bag_of_words_f1(predicted: Sequence[str], gold: Sequence[str]) -> float:
    """The F1 overlap of two lists of tokens, ignoring their order, as in SQuAD."""
    shared = (Counter(predicted) & Counter(gold)).total()
    return 2 * shared / (len(predicted) + len(gold)) if shared else 0.0


def mean_relative_accuracy(predicted: float, truth: float) -> float:
    """Mean relative accuracy (MRA): the fraction of ten error tolerances that are met."""
    error = abs(predicted - truth) / abs(truth) if truth else abs(predicted)
    return sum(error <= tolerance for tolerance in MRA_TOLERANCES) / len(MRA_TOLERANCES)


def parse_camera_axes(text: str) -> list[float] | None:
    """Parse a camera move such as "move_left:2,rotate_up:5" into five signed values, or None."""
    named = {}
    for item in text.split(","):
        name, _, value = item.partition(":")
        if (number := parse_finite_float(value)) is not None:
            named[name.strip()] = number
    if not any(name in named for axis in CAMERA_AXES for name in axis):
        return None
    return [named.get(plus, 0) - named.get(minus, 0) for plus, minus in CAMERA_AXES]


def view_change_score(predicted: str, truth: str) -> float:
    """Score a SPAR-Bench camera move as the mean relative accuracy of its five axes.

    A reply that names no axis scores 0, even if the camera did not move.
    """
    if (axes := parse_camera_axes(predicted)) is None:
        return 0.0
    true_axes = parse_camera_axes(truth) or [0] * len(CAMERA_AXES)
    return fmean(map(mean_relative_accuracy, axes, true_axes))


def macro_average(scores: Iterable[tuple[str, float]]) -> tuple[float | None, dict[str, float]]:
    """Macro-average (category, score) pairs, so that each category has the same weight.

    Returns the overall mean and each category's mean, as percentages.
    """
    by_category = defaultdict(list)
    for category, score in scores:
        by_category[category].append(score)
    means = {category: 100 * fmean(values) for category, values in by_category.items()}
    return (fmean(means.values()) if means else None), means


def count_errors(pairs: Sequence[tuple[int | None, int]]) -> dict[str, float]:
    """Counting metrics over (predicted, true) pairs: MAE, RMSE, and accuracy within 5% and 10%.

    An unparsed prediction (None) counts as 0 in the errors, and is never within a tolerance.
    """
    if not pairs:
        return {}
    errors = [abs((count or 0) - truth) for count, truth in pairs]

    def within(tolerance: float) -> float:
        near = sum(n is not None and abs(n - gold) <= tolerance * gold for n, gold in pairs)
        return 100 * near / len(pairs)

    return {
        "mae": sum(errors) / len(pairs),
        "rmse": math.hypot(*errors) / math.sqrt(len(pairs)),
        "RA@5": within(0.05),
        "RA@10": within(0.10),
    }


def spar_answer_kind(task: str) -> Literal["number", "view", "choice"]:
    """The type of answer that a SPAR-Bench task expects, which decides its metric."""
    if task.startswith(("depth_prediction", "distance_prediction")):
        return "number"
    return "view" if task == "view_change_infer" else "choice"


def spar_level(task: str) -> str:
    """The difficulty level under which SPAR-Bench reports a task: Low, Middle or High."""
    if spar_answer_kind(task) == "number":
        return "Low"
    return "Middle" if task in SPAR_MIDDLE_TASKS else "High"
