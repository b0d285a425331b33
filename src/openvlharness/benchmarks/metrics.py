"""Metrics shared by the benchmarks: mean relative accuracy, counting errors, camera motion and
macro averages.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Literal

import numpy as np

# As public scorers compute them: 0.45 and 0.20 fall just short, which published figures reflect.
MRA_TOLERANCES: tuple[float, ...] = tuple((1 - np.linspace(0.5, 0.95, 10)).tolist())
CAMERA_AXES = (
    ("move_right", "move_left"),
    ("move_up", "move_down"),
    ("move_forward", "move_backward"),
    ("rotate_right", "rotate_left"),
    ("rotate_up", "rotate_down"),
)


def mean_relative_accuracy(predicted: float, truth: float) -> float:
    """Mean relative accuracy: the share of the tolerances that the error stays within."""
    error = abs(predicted - truth) / abs(truth) if truth else abs(predicted)
    return sum(error <= tolerance for tolerance in MRA_TOLERANCES) / len(MRA_TOLERANCES)


def parse_camera_axes(text: str) -> list[float] | None:
    """The five signed axes in comma-separated `name:value` items, or None if none is named."""
    named = {}
    for item in text.split(","):
        name, _, value = item.partition(":")
        with suppress(ValueError):
            if math.isfinite(number := float(value)):
                named[name.strip()] = number
    if not any(name in named for axis in CAMERA_AXES for name in axis):
        return None
    return [named.get(plus, 0) - named.get(minus, 0) for plus, minus in CAMERA_AXES]


def view_change_score(predicted: str, truth: str) -> float:
    """The mean MRA of the axes. Saying nothing earns nothing, even where the camera stood still."""
    if (axes := parse_camera_axes(predicted)) is None:
        return 0.0
    return fmean(
        map(mean_relative_accuracy, axes, parse_camera_axes(truth) or [0] * len(CAMERA_AXES))
    )


def macro_average(scores: Iterable[tuple[str, float]]) -> tuple[float | None, dict[str, float]]:
    """From scores of 0 to 1 and their kinds: the mean over kinds, and each kind's, 0 to 100."""
    kinds = defaultdict(list)
    for kind, score in scores:
        kinds[kind].append(score)
    means = {kind: 100 * fmean(values) for kind, values in kinds.items()}
    return (fmean(means.values()) if means else None), means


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


SPAR_MIDDLE_TASKS = ("position_matching", "camera_motion_infer", "view_change_infer")


def spar_answer_kind(task: str) -> Literal["number", "view", "choice"]:
    if task.startswith(("depth_prediction", "distance_prediction")):
        return "number"
    return "view" if task == "view_change_infer" else "choice"


def spar_level(task: str) -> str:
    return (
        "Low"
        if spar_answer_kind(task) == "number"
        else "Middle"
        if task in SPAR_MIDDLE_TASKS
        else "High"
    )
