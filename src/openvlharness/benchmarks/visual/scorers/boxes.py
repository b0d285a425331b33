"""Detection: COCO box AP over all rows, or its mean over ODinW's domains."""

from __future__ import annotations

import asyncio
import csv
import io
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

import orjson

from openvlharness.base.errors import InputError
from openvlharness.base.text import Json, counted
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.scoring import Attempt, Grade, Graded, Scores
from openvlharness.benchmarks.visual.detection import precision
from openvlharness.benchmarks.visual.detection.confidence import as_detected
from openvlharness.benchmarks.visual.detection.matching import Found, Matches, matched, same_boxes
from openvlharness.benchmarks.visual.detection.picture import ANNOTATIONS, Picture
from openvlharness.benchmarks.visual.entry import ScoreMode
from openvlharness.benchmarks.visual.readings import Reading, VisualScorer
from openvlharness.benchmarks.visual.scorers.count import count_errors

TABLE = ("index", "category", "num_pred", "num_gt", "tp", "fp", "fn", "mean_match_iou")


@dataclass(frozen=True)
class Boxes(VisualScorer):
    """With no `mode`, both are scored, and "original" leads if any detections were recorded."""

    id = "Boxes"
    labelled: bool = False
    mode: ScoreMode | None = None
    metric: str = "AP"

    def reading(self, row: Row) -> Reading:
        picture = Picture.of(row, self.labelled)
        return Reading(lambda reply: [list(box) for box in picture.read(reply)], equal=same_boxes)

    async def grade(self, row: Row, attempt: Attempt, resources: Resources) -> Grade:
        return await asyncio.to_thread(self._grade, row, attempt)

    def _grade(self, row: Row, attempt: Attempt) -> Grade:
        picture = Picture.of(row, self.labelled)
        truths, answered = picture.truths(row), picture.read(attempt.text)
        detected, hits = as_detected(answered, attempt.detections or ())
        ways: dict[str, list[Found]] = {"constant": answered, "original": detected}
        matches = {mode: matched(found, truths) for mode, found in ways.items()}
        leading = matches[self.mode or "original"]
        right = sum(len(each["overlaps"]) for each in leading)
        details = {
            "num_pred": len(answered),
            "num_gt": len(truths),
            "sidecar_hits": hits if attempt.detections else None,
            "truths_from": "answer" if row.cell(ANNOTATIONS) is None else "COCO file",
            "place": [picture.domain, picture.id],
            "matches": matches,
        }
        explanation = (
            f"{counted(len(answered), 'box', 'boxes')} read from the reply, against {len(truths)} "
            f"true: {right} matched at IoU 0.5, and {len(truths) - right} missed."
        )
        return Grade(None, explanation, details=details, proxy=precision.f_score(leading))

    def summarise(self, graded: Sequence[Graded]) -> Scores:
        rows = list(self._details(graded))
        if not rows:
            return Scores(None)
        first, *others = self._modes(rows)
        score, metrics = self._figures(rows, first)
        return Scores(score, metrics | {f"AP_{m}": self._figures(rows, m)[0] for m in others})

    def files(self, graded: Sequence[Graded], model: str) -> Mapping[str, bytes]:
        rows, files = list(self._details(graded)), {}
        for rank, mode in enumerate(self._modes(rows) if rows else ()):
            suffix, metrics = f"_{mode}" if rank else "", self._figures(rows, mode)[1]
            files[f"{model}_metrics{suffix}.json"] = orjson.dumps(
                metrics, option=orjson.OPT_INDENT_2
            )
            files[f"{model}_per_row{suffix}.csv"] = _table(rows, mode)
        return files

    def _details(self, graded: Sequence[Graded]) -> Iterator[Json]:
        """A row that was never graded still has objects, and all of them were missed."""
        for item in graded:
            with suppress(InputError):
                details = item.grade.details or self._grade(item.row, Attempt("")).details
                yield {"index": item.row.id, **details}

    def _modes(self, rows: Sequence[Json]) -> list[str]:
        recorded = any(row["sidecar_hits"] is not None for row in rows)
        return [self.mode] if self.mode else ["original", "constant"] if recorded else ["constant"]

    def _figures(self, rows: Sequence[Json], mode: str) -> tuple[float | None, Json]:
        domains: dict[str, list[Matches]] = defaultdict(list)
        for row in sorted(rows, key=lambda row: row["place"]):
            domains[row["place"][0]] += row["matches"][mode]
        each = {domain: precision.figures(matches) for domain, matches in domains.items()}
        mean = precision.averaged(list(each.values()))
        metrics: Json = {"score_mode": mode}
        if self.labelled:
            sources = ", ".join(sorted({row["truths_from"] for row in rows}))
            metrics |= {"ODinW13_average": mean, "per_domain": each, "truths_from": sources}
        else:
            metrics |= {"detection": mean, "counting": _counting(rows)}
        if mode == "original":
            hits = [row["sidecar_hits"] for row in rows if row["sidecar_hits"] is not None]
            boxes = sum(row["num_pred"] for row in rows)
            metrics["sidecar"] = {"rows": len(hits), "hits": sum(hits), "misses": boxes - sum(hits)}
        return mean["AP"], metrics


def _counting(rows: Sequence[Json]) -> Json:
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


def _table(rows: Sequence[Json], mode: str) -> bytes:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(TABLE)
    for row in rows:
        for each in row["matches"][mode]:
            found, true, right = each["found"], each["truths"][0], len(each["overlaps"])
            overlap = round(fmean(each["overlaps"]), 4) if right else ""
            counts = (found, true, right, found - right, true - right)
            writer.writerow([row["index"], each["category"], *counts, overlap])
    return text.getvalue().encode()
