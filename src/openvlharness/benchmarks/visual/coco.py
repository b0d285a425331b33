"""COCO box evaluation: IoU matching, confidence assignment and average precision."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from openvlharness.base.text import Json
from openvlharness.media.geometry import as_boxes

IOU_THRESHOLDS: list[float] = np.linspace(0.5, 0.95, 10).tolist()
AREA_RANGES = ((0, 1e10), (0, 32**2), (32**2, 96**2), (96**2, 1e10))  # all, small, medium, large
MAX_DETECTIONS_PER_IMAGE = 100
TRUE_POSITIVE, FALSE_POSITIVE, IGNORED = "1", "0", "-"

XywhBox = Sequence[float]
"""Pixels: left, top, width, height. In this form, ties at a threshold round as COCO's do."""


class PredictedBox(NamedTuple):
    category: int
    box: XywhBox
    score: float = 1.0


class GroundTruthBox(NamedTuple):
    category: int
    box: XywhBox
    area: float
    crowd: bool = False


class ClassMatches(TypedDict):
    """One class in one image, as JSON.

    `truths` counts those of each size. `outcomes` has, for each of the most confident boxes, a
    character for each size and threshold. `overlaps` are the IoUs of the pairs made at 0.5.
    """

    category: int
    found: int
    truths: list[int]
    scores: list[float]
    outcomes: list[str]
    overlaps: list[float]


def match_boxes(
    found: Sequence[PredictedBox], truths: Sequence[GroundTruthBox]
) -> list[ClassMatches]:
    return [
        _match_class(
            category,
            [box for box in found if box.category == category],
            [truth for truth in truths if truth.category == category],
        )
        for category in sorted({each.category for boxes in (found, truths) for each in boxes})
    ]


def coco_iou(
    boxes: Sequence[XywhBox], others: Sequence[XywhBox], crowds: Sequence[bool] | bool = False
) -> NDArray[np.float64]:
    """IoU, except that a crowd is overlapped by the share of a box that lies in it."""
    a, b = as_boxes(boxes)[:, None], as_boxes(others)[None]
    ends = np.minimum(a[..., :2] + a[..., 2:], b[..., :2] + b[..., 2:])
    shared = np.maximum(ends - np.maximum(a[..., :2], b[..., :2]), 0).prod(axis=-1)
    own = a[..., 2:].prod(axis=-1)
    union = np.where(crowds, own, own + b[..., 2:].prod(axis=-1) - shared)
    return np.asarray(shared / np.maximum(union, 1e-12))


def same_boxes(a: Sequence[PredictedBox], b: Sequence[PredictedBox]) -> bool:
    """Whether two answers name the same objects, one for one."""
    pairs = match_boxes(
        [PredictedBox(*box) for box in a], [GroundTruthBox(box[0], box[1], 0) for box in b]
    )
    return len(a) == len(b) and all(len(m["overlaps"]) == len(m["scores"]) for m in pairs)


def _match_class(
    category: int, found: list[PredictedBox], truths: list[GroundTruthBox]
) -> ClassMatches:
    kept = sorted(found, key=lambda box: -box.score)[:MAX_DETECTIONS_PER_IMAGE]
    ious = coco_iou([f.box for f in kept], [t.box for t in truths], [t.crowd for t in truths])
    near = [
        {int(t): float(row[t]) for t in np.flatnonzero(row >= IOU_THRESHOLDS[0])} for row in ious
    ]
    result = ClassMatches(
        category=category,
        found=len(found),
        truths=[],
        scores=[box.score for box in kept],
        outcomes=[""] * len(kept),
        overlaps=[],
    )
    for least, most in AREA_RANGES:
        counts = [not truth.crowd and least <= truth.area <= most for truth in truths]
        result["truths"].append(sum(counts))
        for threshold in IOU_THRESHOLDS:
            taken = set()
            for at, box in enumerate(kept):
                # One that counts comes first, then the closest, then the last.
                free = [(counts[t], iou, t) for t, iou in near[at].items() if t not in taken]
                if best := max((each for each in free if each[1] >= threshold), default=None):
                    outcome = TRUE_POSITIVE if best[0] else IGNORED
                    if not truths[best[2]].crowd:
                        taken.add(best[2])
                    if outcome == TRUE_POSITIVE and not result["outcomes"][at]:
                        result["overlaps"].append(best[1])
                else:
                    outcome = (
                        FALSE_POSITIVE if least <= box.box[2] * box.box[3] <= most else IGNORED
                    )
                result["outcomes"][at] += outcome
    return result


SAME_BOX_IOU = 0.5  # IoU
DEFAULT_CONFIDENCE = 0.5


def assign_detector_scores(
    answered: Sequence[PredictedBox], calls: Sequence[Json]
) -> tuple[list[PredictedBox], int]:
    """Each box as the detector gave it, if it did, and for how many that is so."""
    boxes, scores = [], []
    for call in calls:
        with suppress(LookupError, TypeError, ValueError):  # the record may be another program's
            for corners, score in zip(call["boxes_xyxy_pixels"], call["scores"], strict=False):
                left, top, right, bottom, confidence = map(float, (*corners, score))
                boxes.append([left, top, right - left, bottom - top])
                scores.append(confidence)
    found, hits = [], 0
    for box, ious in zip(answered, coco_iou([each.box for each in answered], boxes), strict=True):
        if boxes and ious[best := int(ious.argmax())] >= SAME_BOX_IOU:
            found.append(PredictedBox(box.category, boxes[best], scores[best]))
            hits += 1
        else:
            found.append(box._replace(score=DEFAULT_CONFIDENCE))
    return found, hits


RECALL_POINTS = np.linspace(0, 1, 101)
# Each figure's size, and its thresholds.
AP_METRICS = {
    "AP": (0, slice(None)),
    "AP50": (0, slice(0, 1)),
    "AP75": (0, slice(5, 6)),
    "APs": (1, slice(None)),
    "APm": (2, slice(None)),
    "APl": (3, slice(None)),
}


def average_precisions(matches: Sequence[ClassMatches]) -> dict[str, float | None]:
    """From 0 to 100, or None where no box is true. `matches` are ordered by image id."""
    classes = defaultdict(list)
    for each in matches:
        classes[each["category"]].append(each)
    curves = [_ap_by_area(images) for images in classes.values()]
    result: dict[str, float | None] = {}
    for name, (size, thresholds) in AP_METRICS.items():
        values = [curve[size][thresholds].mean() for curve in curves if size in curve]
        result[name] = 100 * fmean(values) if values else None
    return result


def mean_over_domains(many: Sequence[Mapping[str, float | None]]) -> dict[str, float | None]:
    known = {name: [v for each in many if (v := each[name]) is not None] for name in AP_METRICS}
    return {name: fmean(values) if values else None for name, values in known.items()}


def image_f1(matches: Sequence[ClassMatches]) -> float:
    """One image's F1, averaged over the thresholds. Rightly finding nothing is worth 1."""
    outcomes = "".join(row[: len(IOU_THRESHOLDS)] for each in matches for row in each["outcomes"])
    truths = len(IOU_THRESHOLDS) * sum(each["truths"][0] for each in matches)
    total = outcomes.count(TRUE_POSITIVE) + outcomes.count(FALSE_POSITIVE) + truths
    return 2 * outcomes.count(TRUE_POSITIVE) / total if total else 1.0


def _ap_by_area(images: Sequence[ClassMatches]) -> dict[int, NDArray[np.float64]]:
    """One class's AP at each threshold, for the sizes of which it has true boxes."""
    scores = np.array([score for image in images for score in image["scores"]])
    text = "".join(row for image in images for row in image["outcomes"])
    outcomes = np.frombuffer(text.encode(), np.uint8).reshape(
        -1, len(AREA_RANGES), len(IOU_THRESHOLDS)
    )
    outcomes = outcomes[np.argsort(-scores, kind="stable")]
    return {
        size: np.array([_interpolated_ap(column, int(truths)) for column in outcomes[:, size].T])
        for size, truths in enumerate(np.sum([image["truths"] for image in images], axis=0))
        if truths
    }


def _interpolated_ap(outcomes: NDArray[np.uint8], truths: int) -> float:
    hits, misses = (
        np.cumsum(outcomes == ord(TRUE_POSITIVE)),
        np.cumsum(outcomes == ord(FALSE_POSITIVE)),
    )
    best_ahead = np.maximum.accumulate((hits / np.maximum(hits + misses, 1))[::-1])[::-1]
    return float(np.append(best_ahead, 0)[np.searchsorted(hits / truths, RECALL_POINTS)].mean())
