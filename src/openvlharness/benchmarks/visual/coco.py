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
"""Left, top, width and height in pixels. In this form, IoUs round exactly as pycocotools' do."""

SAME_BOX_IOU = 0.5
DEFAULT_CONFIDENCE = 0.5

RECALL_POINTS = np.linspace(0, 1, 101)
# For each metric: an index into AREA_RANGES, and a slice of IOU_THRESHOLDS.
AP_METRICS = {
    "AP": (0, slice(None)),
    "AP50": (0, slice(0, 1)),
    "AP75": (0, slice(5, 6)),
    "APs": (1, slice(None)),
    "APm": (2, slice(None)),
    "APl": (3, slice(None)),
}


class PredictedBox(NamedTuple):
    category: int
    box: XywhBox
    score: float = 1.0


class GroundTruthBox(NamedTuple):
    """A true box in COCO's terms. A crowd box covers a group, and matches to it are ignored."""

    category: int
    box: XywhBox
    area: float
    crowd: bool = False


class ClassMatches(TypedDict):
    """The JSON result of matching predictions to ground truth, for one class in one image."""

    category: int
    found: int
    """The number of predicted boxes."""
    truths: list[int]
    """The number of true boxes in each area range."""
    scores: list[float]
    """The confidences of the top predictions, highest first."""
    outcomes: list[str]
    """For each top prediction, an outcome character per area range and IoU threshold."""
    overlaps: list[float]
    """The IoU of each pair that matched at the threshold 0.5."""


def match_boxes(
    found: Sequence[PredictedBox], truths: Sequence[GroundTruthBox]
) -> list[ClassMatches]:
    """Match one image's predicted boxes to its true boxes, class by class."""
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
    """Pairwise IoU as in COCO: against a crowd region, the fraction of the box inside it."""
    a, b = as_boxes(boxes)[:, None], as_boxes(others)[None]
    ends = np.minimum(a[..., :2] + a[..., 2:], b[..., :2] + b[..., 2:])
    intersection = np.maximum(ends - np.maximum(a[..., :2], b[..., :2]), 0).prod(axis=-1)
    box_area = a[..., 2:].prod(axis=-1)
    union = np.where(crowds, box_area, box_area + b[..., 2:].prod(axis=-1) - intersection)
    return np.asarray(intersection / np.maximum(union, 1e-12))


def same_boxes(a: Sequence[PredictedBox], b: Sequence[PredictedBox]) -> bool:
    """Whether two lists of boxes match one to one at an IoU of 0.5, for voting between answers."""
    truths = [GroundTruthBox(box[0], box[1], 0) for box in b]
    pairs = match_boxes([PredictedBox(*box) for box in a], truths)
    return len(a) == len(b) and all(len(m["overlaps"]) == len(m["scores"]) for m in pairs)


def _match_class(
    category: int, found: list[PredictedBox], truths: list[GroundTruthBox]
) -> ClassMatches:
    """COCO's greedy matching of one class's boxes, at every area range and IoU threshold."""
    top_boxes = sorted(found, key=lambda box: -box.score)[:MAX_DETECTIONS_PER_IMAGE]
    ious = coco_iou([f.box for f in top_boxes], [t.box for t in truths], [t.crowd for t in truths])
    candidates = [
        {int(t): float(row[t]) for t in np.flatnonzero(row >= IOU_THRESHOLDS[0])} for row in ious
    ]
    result = ClassMatches(
        category=category,
        found=len(found),
        truths=[],
        scores=[box.score for box in top_boxes],
        outcomes=[""] * len(top_boxes),
        overlaps=[],
    )
    for min_area, max_area in AREA_RANGES:
        counts = [not truth.crowd and min_area <= truth.area <= max_area for truth in truths]
        result["truths"].append(sum(counts))
        for threshold in IOU_THRESHOLDS:
            taken = set()
            for at, box in enumerate(top_boxes):
                # As in pycocotools: prefer a box that is not ignored, then by IoU, then the last.
                free = [(counts[t], iou, t) for t, iou in candidates[at].items() if t not in taken]
                if best := max((each for each in free if each[1] >= threshold), default=None):
                    outcome = TRUE_POSITIVE if best[0] else IGNORED
                    if not truths[best[2]].crowd:
                        taken.add(best[2])
                    if outcome == TRUE_POSITIVE and not result["outcomes"][at]:
                        result["overlaps"].append(best[1])
                else:
                    is_in_range = min_area <= box.box[2] * box.box[3] <= max_area
                    outcome = FALSE_POSITIVE if is_in_range else IGNORED
                result["outcomes"][at] += outcome
    return result


def assign_detector_scores(
    predicted: Sequence[PredictedBox], calls: Sequence[Json]
) -> tuple[list[PredictedBox], int]:
    """Replace each answered box with the detector's matching box and confidence, if any.

    Returns the boxes, and how many of them had a match.
    """
    boxes, scores = [], []
    for call in calls:
        with suppress(LookupError, TypeError, ValueError):  # the record may be another program's
            for corners, score in zip(call["boxes_xyxy_pixels"], call["scores"], strict=False):
                left, top, right, bottom, confidence = map(float, (*corners, score))
                boxes.append([left, top, right - left, bottom - top])
                scores.append(confidence)
    found, hits = [], 0
    for box, ious in zip(predicted, coco_iou([each.box for each in predicted], boxes), strict=True):
        if boxes and ious[best := int(ious.argmax())] >= SAME_BOX_IOU:
            found.append(PredictedBox(box.category, boxes[best], scores[best]))
            hits += 1
        else:
            found.append(box._replace(score=DEFAULT_CONFIDENCE))
    return found, hits


def average_precisions(matches: Sequence[ClassMatches]) -> dict[str, float | None]:
    """COCO's six AP metrics from 0 to 100, each None if it has no true boxes.

    `matches` must be ordered by image id, which breaks confidence ties.
    """
    classes = defaultdict(list)
    for each in matches:
        classes[each["category"]].append(each)
    curves = [_ap_by_area(images) for images in classes.values()]
    result: dict[str, float | None] = {}
    for name, (size, thresholds) in AP_METRICS.items():
        values = [curve[size][thresholds].mean() for curve in curves if size in curve]
        result[name] = 100 * fmean(values) if values else None
    return result


def mean_over_domains(domains: Sequence[Mapping[str, float | None]]) -> dict[str, float | None]:
    """Average each AP metric over the domains that have a value for it."""
    known = {name: [v for each in domains if (v := each[name]) is not None] for name in AP_METRICS}
    return {name: fmean(values) if values else None for name, values in known.items()}


def image_f1(matches: Sequence[ClassMatches]) -> float:
    """One image's detection F1, averaged over IoU thresholds. Rightly finding nothing is 1."""
    outcomes = "".join(row[: len(IOU_THRESHOLDS)] for each in matches for row in each["outcomes"])
    truths = len(IOU_THRESHOLDS) * sum(each["truths"][0] for each in matches)
    total = outcomes.count(TRUE_POSITIVE) + outcomes.count(FALSE_POSITIVE) + truths
    return 2 * outcomes.count(TRUE_POSITIVE) / total if total else 1.0


def _ap_by_area(images: Sequence[ClassMatches]) -> dict[int, NDArray[np.float64]]:
    """One class's AP at each IoU threshold, for each area range that has true boxes."""
    scores = np.array([score for image in images for score in image["scores"]])
    text = "".join(row for image in images for row in image["outcomes"])
    shape = (-1, len(AREA_RANGES), len(IOU_THRESHOLDS))
    outcomes = np.frombuffer(text.encode(), np.uint8).reshape(shape)
    outcomes = outcomes[np.argsort(-scores, kind="stable")]
    return {
        size: np.array([_interpolated_ap(column, int(truths)) for column in outcomes[:, size].T])
        for size, truths in enumerate(np.sum([image["truths"] for image in images], axis=0))
        if truths
    }


def _interpolated_ap(outcomes: NDArray[np.uint8], truths: int) -> float:
    """101-point interpolated average precision of outcomes sorted by confidence."""
    hits = np.cumsum(outcomes == ord(TRUE_POSITIVE))
    misses = np.cumsum(outcomes == ord(FALSE_POSITIVE))
    best_ahead = np.maximum.accumulate((hits / np.maximum(hits + misses, 1))[::-1])[::-1]
    return float(np.append(best_ahead, 0)[np.searchsorted(hits / truths, RECALL_POINTS)].mean())
