"""Measures DETR's box AP with and without tiling, using both our scorer and pycocotools.

    python perf/coco_ap.py FOLDER KEPT    # FOLDER holds instances.json and images/

Every photo is queried for all 80 classes. Only what the grounding tool would report is scored, so
boxes under its confidence threshold do not count. Detections are cached in the file KEPT and reused
on the next run. The two scorers must give the same AP.
"""

from __future__ import annotations

import argparse
import asyncio
import io
import json
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from openvlharness import Runtime
from openvlharness.backends.detection.detr import DetrDetector
from openvlharness.backends.detection.tiling import TiledDetector
from openvlharness.benchmarks.benchmark import Attempt, BenchmarkResources, GradedRow
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.visual.coco import AP_METRICS
from openvlharness.benchmarks.visual.detection import ANNOTATIONS_COLUMN, DetectionScorer
from openvlharness.context import Context
from openvlharness.media.decode import decode_image
from openvlharness.media.geometry import NORMALIZED_SCALE
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.models.weights import WeightsManager

Found = dict[str, list[dict]]  # COCO results, by way of tiling


async def detections(folder: Path, coco: dict, kept: Path) -> dict[int, Found]:
    lines = kept.read_text().splitlines() if kept.exists() else []  # noqa: ASYNC240
    photos = dict(map(json.loads, lines))
    detr = DetrDetector(WeightsManager())
    ways = {"off": detr, "auto": TiledDetector(detr), "always": TiledDetector(detr, "always")}
    for photo in sorted(coco["images"], key=lambda photo: photo["id"]):
        if photo["id"] in photos:
            continue
        path = folder / "images" / photo["file_name"]
        image = decode_image(path.read_bytes(), path.name, PixelCache())
        photos[photo["id"]] = results = {way: [] for way in ways}
        for way, detector in ways.items():
            for category in coco["categories"]:
                found = await detector.detect(image, category["name"], Context())
                results[way] += [
                    {
                        "image_id": photo["id"],
                        "category_id": category["id"],
                        "bbox": [left, top, right - left, bottom - top],
                        "score": float(score),
                    }
                    for (left, top, right, bottom), score in zip(
                        found.boxes.tolist(), found.scores, strict=True
                    )
                ]
        with kept.open("a") as file:
            print(json.dumps([photo["id"], results]), file=file)
    return photos


async def by_our_scorer(coco: dict, results: list[dict]) -> list[float]:
    """As a model that repeats the tool's boxes is scored on ODinW, in the `original` mode."""
    names = {category["id"]: category["name"] for category in coco["categories"]}
    scorer, graded = DetectionScorer(labelled=True, mode="original"), []
    with Runtime() as runtime:
        for photo in coco["images"]:
            size = np.array([photo["width"], photo["height"]] * 2)
            found = [each for each in results if each["image_id"] == photo["id"]]
            corners = [[x, y, x + w, y + h] for x, y, w, h in (each["bbox"] for each in found)]
            reply = [
                {
                    "bbox_2d": (box / size * NORMALIZED_SCALE).tolist(),
                    "label": names[each["category_id"]],
                }
                for box, each in zip(corners, found, strict=True)
            ]
            call = {"boxes_xyxy_pixels": corners, "scores": [each["score"] for each in found]}
            cells = {
                "image_width": photo["width"],
                "image_height": photo["height"],
                "dataset_classes": coco["categories"],
                ANNOTATIONS_COLUMN: [
                    n for n in coco["annotations"] if n["image_id"] == photo["id"]
                ],
            }
            row = Row(f"coco_val_{photo['id']}", cells)
            attempt = Attempt(json.dumps(reply), detections=[call])
            grade = await scorer.grade(row, attempt, BenchmarkResources(runtime))
            graded.append(GradedRow(row, attempt, grade))
    return list(scorer.summarise(graded).metrics["ODinW13_average"].values())


def by_pycocotools(labels: Path, ids: list[int], results: list[dict]) -> list[float]:
    with redirect_stdout(io.StringIO()):
        truth = COCO(labels)
        evaluation = COCOeval(truth, truth.loadRes([dict(each) for each in results]), "bbox")
        evaluation.params.imgIds = ids
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return (100 * evaluation.stats[: len(AP_METRICS)]).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("kept", type=Path)
    parser.add_argument("--photos", type=int, help="take only the first N, by id")
    options = parser.parse_args()
    if not (options.folder / "instances.json").is_file():
        parser.error(f"{options.folder} has no instances.json")
    coco = json.loads((options.folder / "instances.json").read_text())
    coco["images"] = sorted(coco["images"], key=lambda photo: photo["id"])[: options.photos]
    kept = asyncio.run(detections(options.folder, coco, options.kept))
    photos = {photo["id"]: kept[photo["id"]] for photo in coco["images"]}
    print(f"{'tiling':8}{'scorer':12}{'boxes':>6}", *(f"{name:>7}" for name in AP_METRICS))
    for way in ("off", "auto", "always"):
        results = [each for found in photos.values() for each in found[way]]
        ours = asyncio.run(by_our_scorer(coco, results))
        theirs = by_pycocotools(options.folder / "instances.json", list(photos), results)
        for scorer, figures in (("ours", ours), ("pycocotools", theirs)):
            print(f"{way:8}{scorer:12}{len(results):>6}", *(f"{each:7.3f}" for each in figures))
        if not np.allclose(ours, theirs, rtol=0, atol=1e-6):
            raise SystemExit("the two scorers differ")


if __name__ == "__main__":
    main()
