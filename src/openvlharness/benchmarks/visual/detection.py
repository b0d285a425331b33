"""Scoring object detection: parsing the boxes in a reply, reading ground truth and reporting AP."""

from __future__ import annotations

import asyncio
import csv
import io
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

import orjson

from openvlharness.base.errors import InputError
from openvlharness.base.parsing import after_reasoning, code_blocks
from openvlharness.base.text import Json, pluralize
from openvlharness.benchmarks.benchmark import (
    AggregateScore,
    Attempt,
    BenchmarkResources,
    Grade,
    GradedRow,
)
from openvlharness.benchmarks.metrics import count_errors
from openvlharness.benchmarks.replies import LenientFormat, prediction_text
from openvlharness.benchmarks.rows import (
    QUOTED_STRING,
    Row,
    invalid_cell_error,
    parse_list_cell,
    parse_literal,
    require_text,
)
from openvlharness.benchmarks.visual import coco
from openvlharness.benchmarks.visual.coco import ClassMatches, GroundTruthBox, PredictedBox, XywhBox
from openvlharness.benchmarks.visual.dataset import ScoreMode
from openvlharness.benchmarks.visual.scorers import VisualScorer
from openvlharness.media.geometry import NORMALIZED_SCALE

Corners = tuple[float, ...]
LabelledBox = tuple[Corners, tuple[str, ...]]
"""A box with its candidate labels: its own, then the JSON key that it is listed under."""

BOX_KEYS = ("bbox_2d", "bbox", "bounding_box")
LABEL_KEYS = ("label", "category", "category_name", "name", "class")
NUMBER = r"-?\d+(?:\.\d+)?"
FOUR_NUMBERS = re.compile(r"\[\s*" + r"[,\s]+".join([f"({NUMBER})"] * 4) + r"\s*\]")
CLOSERS = {"[": "]", "{": "}"}
MAX_JSON_DEPTH = 30

# The column that holds a row's ground truth as COCO annotations, where they are available.
ANNOTATIONS_COLUMN = "coco_annotations"
MAX_NORMALIZED_COORDINATE, MAX_GRID_COORDINATE = 1.5, 1024

PER_ROW_COLUMNS = ("index", "category", "num_pred", "num_gt", "tp", "fp", "fn", "mean_match_iou")


def parse_unlabelled_boxes(reply: str) -> list[Corners]:
    """Parse one class's boxes from a reply: as JSON, bracketed groups or any four numbers."""
    listed: list[Any] = []
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(_first_code_block(reply)), list):
            items = [_first_value(v, BOX_KEYS) if isinstance(v, dict) else v for v in value]
            listed = [value] if len(value) == 4 and parse_corners(value) else items
    numbers = re.findall(NUMBER, reply)
    quadruples = [numbers[start : start + 4] for start in range(0, len(numbers), 4)]
    for candidates in (listed, FOUR_NUMBERS.findall(reply), quadruples):
        if boxes := list(filter(None, map(parse_corners, candidates))):
            return boxes
    return []


def parse_labelled_boxes(reply: str) -> list[LabelledBox]:
    """Parse boxes and their labels from JSON, or from the JSON fragments in a reply's prose."""
    if (value := parse_literal(_first_code_block(reply))) is not None:
        return list(_find_boxes(value))
    values = map(parse_literal, _bracketed_spans(after_reasoning(reply)))
    found = [box for value in values for box in _find_boxes(value)]
    # Prose tends to mention a box before its final list has it.
    return list(dict.fromkeys([box for box in found if box[1]] or found))


def parse_corners(value: Any) -> Corners | None:
    """The first four items of a list as finite floats (x1, y1, x2, y2), or None."""
    with suppress(TypeError, ValueError, OverflowError):
        if isinstance(value, list | tuple) and len(value) >= 4:
            box = tuple(map(float, value[:4]))
            return box if all(map(math.isfinite, box)) else None
    return None


def _first_code_block(reply: str) -> str:
    blocks = code_blocks(reply, "inline")
    return (blocks[0].code if blocks else reply).strip()


def _first_value(item: dict[Any, Any], keys: tuple[str, ...]) -> Any:
    return next((item[key] for key in keys if item.get(key) not in (None, "")), None)


def _find_boxes(value: Any, labels: tuple[str, ...] = (), depth: int = 0) -> Iterator[LabelledBox]:
    """Recursively yield the boxes in a JSON value, each with the labels found around it."""
    if depth > MAX_JSON_DEPTH:
        return
    if box := parse_corners(value):
        yield box, labels
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _find_boxes(item, labels, depth + 1)
    elif isinstance(value, dict) and (boxes := _first_value(value, BOX_KEYS)) is not None:
        label = _first_value(value, LABEL_KEYS)
        yield from _find_boxes(boxes, labels if label is None else (str(label), *labels), depth + 1)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _find_boxes(item, (str(key),), depth + 1)


def _bracketed_spans(text: str) -> Iterator[str]:
    """Yield each outermost list or object in a text, repairing one that is truncated."""
    inside, outside = re.compile(rf"{QUOTED_STRING}|[][{{}}]"), re.compile(r"[{\[]")
    closers, start, position, last_complete = "", 0, 0, (0, "")
    while token := (inside if closers else outside).search(text, position):
        position = token.end()
        if token[0] in CLOSERS:
            start = start if closers else token.start()
            closers = (CLOSERS[token[0]] + closers)[:MAX_JSON_DEPTH]
        elif token[0] in CLOSERS.values():
            closers = closers[1:]
            last_complete = position, closers
            if not closers:
                yield text[start:position]
    if closers and last_complete[0] > start:
        yield text[start : last_complete[0]] + last_complete[1]


@dataclass(frozen=True, kw_only=True)
class DetectionSample:
    """One image of a detection benchmark: its size and classes, for parsing boxes into pixels."""

    labelled: bool
    """Whether boxes have class labels. If not, there is one class and no domain."""
    domain: str
    id: int
    size: tuple[float, float]
    classes: dict[str, int]
    """Class ids by lower-case name."""

    @classmethod
    def from_row(cls, row: Row, labelled: bool) -> Self:
        with _parsing_cell(row, "image_width or image_height", "a number"):
            size = float(row.text("image_width")), float(row.text("image_height"))
        if not labelled:
            with _parsing_cell(row, "index", "like val_<image id>_<category id>"):
                _, image, category = row.id.rsplit("_", 2)
                category = row.text("category_id") or category
                classes = {"": int(float(category))}
                return cls(labelled=False, domain="", id=int(image), size=size, classes=classes)
        with _parsing_cell(row, "dataset_classes", "a list of {id, name}"):
            require_text(row, "dataset_classes")
            listed = parse_list_cell(row.cell("dataset_classes"))
            classes = {each["name"].strip().lower(): int(each["id"]) for each in listed}
        with _parsing_cell(row, "index", "like <domain>_<split>_<image id>"):
            domain, _, image = row.id.rsplit("_", 2)
            domain = row.text("domain") or domain
            return cls(labelled=True, domain=domain, id=int(image), size=size, classes=classes)

    def parse_boxes(self, reply: str) -> list[PredictedBox]:
        """Parse a reply's boxes into pixels, keeping their order, which breaks confidence ties."""
        scale: float | None = NORMALIZED_SCALE
        if self.labelled:
            listed = parse_labelled_boxes(prediction_text(reply))
        else:
            listed = [(box, ()) for box in parse_unlabelled_boxes(prediction_text(reply))]
            largest = max((abs(value) for box, _ in listed for value in box), default=0)
            if largest <= MAX_NORMALIZED_COORDINATE:
                scale = 1
            elif largest > MAX_GRID_COORDINATE:
                scale = None
        pairs = ((self._class_id(labels), self._to_pixels(box, scale)) for box, labels in listed)
        return [PredictedBox(id_, box) for id_, box in pairs if id_ is not None and box]

    def ground_truth(self, row: Row) -> list[GroundTruthBox]:
        """A row's true boxes: its COCO annotations, or else the rounded boxes in its answer."""
        if row.cell(ANNOTATIONS_COLUMN) is not None:
            with _parsing_cell(row, ANNOTATIONS_COLUMN, "a list of COCO annotations"):
                return [
                    GroundTruthBox(a["category_id"], a["bbox"], a["area"], bool(a["iscrowd"]))
                    for a in parse_list_cell(row.cell(ANNOTATIONS_COLUMN))
                ]
        require_text(row, "answer")
        truths, listed = [], parse_list_cell(row.cell("answer"))
        with _parsing_cell(row, "answer", "a list of boxes"):
            if not self.labelled:
                areas = dict(enumerate(parse_list_cell(row.cell("areas"))))
                listed = [
                    {"category_id": self.classes[""], "bbox_norm1k": box, "area": areas.get(at)}
                    for at, box in enumerate(listed)
                ]
            for annotation in listed:
                corners = tuple(map(float, annotation["bbox_norm1k"]))
                if box := self._to_pixels(corners, NORMALIZED_SCALE):
                    area = float(annotation.get("area") or box[2] * box[3])
                    truths.append(GroundTruthBox(int(annotation["category_id"]), box, area))
        return truths

    def _class_id(self, labels: tuple[str, ...]) -> int | None:
        if not labels and len(self.classes) == 1:
            return next(iter(self.classes.values()))
        names = (label.strip().lower() for label in labels)
        return next((self.classes[name] for name in names if name in self.classes), None)

    def _to_pixels(self, corners: Corners, scale: float | None) -> XywhBox | None:
        """Convert corners on a 0-to-`scale` grid (None: pixels) to a clipped box, None if empty."""
        x1, y1, x2, y2 = (
            min(max(value * side / scale if scale else value, 0), side)
            for value, side in zip(corners, self.size * 2, strict=True)
        )
        width, height = abs(x2 - x1), abs(y2 - y1)
        return [min(x1, x2), min(y1, y2), width, height] if width and height else None


@contextmanager
def _parsing_cell(row: Row, column: str, expected: str) -> Iterator[None]:
    """Turn any parsing error inside the block into an `InputError` that names the cell."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
        raise invalid_cell_error(row, column, expected) from None


@dataclass(frozen=True)
class DetectionScorer(VisualScorer):
    """COCO average precision (AP) of the boxes in replies."""

    id = "Boxes"
    labelled: bool = False
    mode: ScoreMode | None = None
    """The confidence of boxes. None reports both, led by "original" if detections were recorded."""
    metric: str = "AP"

    def answer_format(self, row: Row) -> LenientFormat:
        sample = DetectionSample.from_row(row, self.labelled)
        return LenientFormat(
            lambda reply: [list(box) for box in sample.parse_boxes(reply)], equal=coco.same_boxes
        )

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        return await asyncio.to_thread(self._grade, row, attempt)

    def _grade(self, row: Row, attempt: Attempt) -> Grade:
        sample = DetectionSample.from_row(row, self.labelled)
        truths, predicted = sample.ground_truth(row), sample.parse_boxes(attempt.text)
        detected, hits = coco.assign_detector_scores(predicted, attempt.detections or ())
        by_mode = {"constant": predicted, "original": detected}
        matches = {mode: coco.match_boxes(found, truths) for mode, found in by_mode.items()}
        headline = matches[self.mode or "original"]
        right = sum(len(each["overlaps"]) for each in headline)
        details = {
            "num_pred": len(predicted),
            "num_gt": len(truths),
            "sidecar_hits": hits if attempt.detections else None,
            "truths_from": "answer" if row.cell(ANNOTATIONS_COLUMN) is None else "COCO file",
            "place": [sample.domain, sample.id],
            "matches": matches,
        }
        explanation = (
            f"{pluralize(len(predicted), 'box', 'boxes')} read from the reply, against "
            f"{len(truths)} true: {right} matched at IoU 0.5, and {len(truths) - right} missed."
        )
        return Grade(None, explanation, details=details, proxy=coco.image_f1(headline))

    def summarise(self, graded: Sequence[GradedRow]) -> AggregateScore:
        if not (rows := list(self._details(graded))):
            return AggregateScore(None)
        first, *others = self._modes(rows)
        score, metrics = self._metrics(rows, first)
        metrics |= {f"AP_{mode}": self._metrics(rows, mode)[0] for mode in others}
        return AggregateScore(score, metrics)

    def files(self, graded: Sequence[GradedRow], model: str) -> Mapping[str, bytes]:
        rows, files = list(self._details(graded)), {}
        for rank, mode in enumerate(self._modes(rows) if rows else ()):
            suffix, metrics = f"_{mode}" if rank else "", self._metrics(rows, mode)[1]
            report = orjson.dumps(metrics, option=orjson.OPT_INDENT_2)
            files[f"{model}_metrics{suffix}.json"] = report
            files[f"{model}_per_row{suffix}.csv"] = _per_row_csv(rows, mode)
        return files

    def _details(self, graded: Sequence[GradedRow]) -> Iterator[Json]:
        """Yield each row's match details. An ungraded row counts as missing all of its objects."""
        for item in graded:
            with suppress(InputError):
                details = item.grade.details or self._grade(item.row, Attempt("")).details
                yield {"index": item.row.id, **details}

    def _modes(self, rows: Sequence[Json]) -> list[str]:
        """The confidence modes to report, starting with that of the headline score."""
        if self.mode:
            return [self.mode]
        recorded = any(row["sidecar_hits"] is not None for row in rows)
        return ["original", "constant"] if recorded else ["constant"]

    def _metrics(self, rows: Sequence[Json], mode: str) -> tuple[float | None, Json]:
        """The headline AP and all other detection metrics, for one confidence mode."""
        domains: dict[str, list[ClassMatches]] = defaultdict(list)
        for row in sorted(rows, key=lambda row: row["place"]):
            domains[row["place"][0]] += row["matches"][mode]
        per_domain = {name: coco.average_precisions(matches) for name, matches in domains.items()}
        mean = coco.mean_over_domains(list(per_domain.values()))
        metrics: Json = {"score_mode": mode}
        if self.labelled:
            sources = ", ".join(sorted({row["truths_from"] for row in rows}))
            metrics |= {"ODinW13_average": mean, "per_domain": per_domain, "truths_from": sources}
        else:
            metrics |= {"detection": mean, "counting": _counting_metrics(rows)}
        if mode == "original":
            hits = [row["sidecar_hits"] for row in rows if row["sidecar_hits"] is not None]
            boxes = sum(row["num_pred"] for row in rows)
            metrics["sidecar"] = {"rows": len(hits), "hits": sum(hits), "misses": boxes - sum(hits)}
        return mean["AP"], metrics


def _counting_metrics(rows: Sequence[Json]) -> Json:
    pairs = [(row["num_pred"], row["num_gt"]) for row in rows]
    errors = count_errors(pairs)
    relative = [abs(count - truth) / truth for count, truth in pairs if truth]
    return {
        "MAE": errors["mae"],
        "RMSE": errors["rmse"],
        "NAE": fmean(relative) if relative else None,
        "exact": 100 * fmean(count == truth for count, truth in pairs),
        "within_5": errors["RA@5"],
        "within_10": errors["RA@10"],
    }


def _per_row_csv(rows: Sequence[Json], mode: str) -> bytes:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(PER_ROW_COLUMNS)
    for row in rows:
        for each in row["matches"][mode]:
            found, true, right = each["found"], each["truths"][0], len(each["overlaps"])
            overlap = round(fmean(each["overlaps"]), 4) if right else ""
            counts = (found, true, right, found - right, true - right)
            writer.writerow([row["index"], each["category"], *counts, overlap])
    return text.getvalue().encode()
