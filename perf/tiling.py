"""Measures DETR's counting error with and without tiling, on a COCO-format folder.

    python perf/tiling.py FOLDER    # holds instances.json and images/

Every scene is queried for all 80 classes, except those with a crowd label in it. The count error is
summed over these queries, so objects reported for an absent class add to it. "exact" is how many of
the classes present were counted exactly. A box is correct if it matches a label at IoU 0.5.
"passes" is the mean number of detector passes for a class that is present. The tiling rule was
tuned on seed 0; there are few photos, so other seeds share some with it, including most or all of
the crowded ones.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image as PIL

from openvlharness.backends.detection.detr import DetrDetector, coco_class_names
from openvlharness.backends.detection.tiling import TiledDetector
from openvlharness.backends.protocols import Detector
from openvlharness.context import Context
from openvlharness.media.decode import image_from_pil
from openvlharness.media.detections import Detections
from openvlharness.media.geometry import Boxes, as_boxes, iou
from openvlharness.media.image import Image
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.models.weights import WeightsManager

CROWDED = 7  # labels of one class
PHONE_SIDE = 4032
CELL = 640, 480
MOSAIC = 4, 4


@dataclass(frozen=True)
class Scene:
    pixels: PIL.Image
    labels: list[tuple[str, Boxes]]
    crowds: frozenset[str]

    def resized(self, size: tuple[int, int]) -> Scene:
        scale = np.tile(np.divide(size, self.pixels.size), 2)
        labels = [(name, box * scale) for name, box in self.labels]
        return Scene(self.pixels.resize(size, PIL.Resampling.BICUBIC), labels, self.crowds)

    def truth(self, name: str) -> Boxes:
        return as_boxes([box for label, box in self.labels if label == name])


def read_photos(folder: Path) -> list[Scene]:
    coco = json.loads((folder / "instances.json").read_text())
    names = {category["id"]: category["name"] for category in coco["categories"]}
    photos = []
    for photo in sorted(coco["images"], key=lambda photo: photo["id"]):
        notes = [note for note in coco["annotations"] if note["image_id"] == photo["id"]]
        labels = []
        for note in notes:
            x, y, width, height = note["bbox"]
            labels.append((names[note["category_id"]], as_boxes([x, y, x + width, y + height])))
        crowds = frozenset(names[note["category_id"]] for note in notes if note["iscrowd"])
        pixels = PIL.open(folder / "images" / photo["file_name"]).convert("RGB")
        photos.append(Scene(pixels, labels, crowds))
    return photos


def mosaic(photos: list[Scene], chance: random.Random) -> Scene:
    """Rows of photos at their own size. Each row is shifted, so that tiles do not follow seams."""
    canvas = PIL.new("RGB", (CELL[0] * MOSAIC[0], CELL[1] * MOSAIC[1]), "gray")
    labels = []
    supply = iter(chance.sample([photo for photo in photos if not photo.crowds], 40))
    for top in range(0, canvas.height, CELL[1]):
        left = chance.randrange(CELL[0] // 3)
        for photo in supply:
            photo = photo.resized((photo.pixels.width * CELL[1] // photo.pixels.height, CELL[1]))
            if left + photo.pixels.width > canvas.width:
                break
            canvas.paste(photo.pixels, (left, top))
            labels += [(name, box + [left, top] * 2) for name, box in photo.labels]
            left += photo.pixels.width
    return Scene(canvas, labels, frozenset())


def scenes(folder: Path, count: int, seed: int) -> Iterator[tuple[str, Scene]]:
    photos, chance = read_photos(folder), random.Random(seed)
    chance.shuffle(photos)

    def crowded(photo: Scene) -> bool:
        counts = Counter(name for name, _ in photo.labels if name not in photo.crowds)
        return max(counts.values(), default=0) >= CROWDED

    for _ in range(count // 3):
        yield "mosaic", mosaic(photos, chance)
    for photo in [photo for photo in photos if crowded(photo)][:count]:
        yield "crowded", photo
    for photo in photos[::-1][: count // 2]:
        scale = PHONE_SIDE / max(photo.pixels.size)
        width, height = (round(side * scale) for side in photo.pixels.size)
        yield "phone", photo.resized((width, height))
    for photo in [photo for photo in photos if not crowded(photo)][:count]:
        yield "plain", photo


@dataclass
class CountingDetector:
    """A detector that notes which images it was shown."""

    detector: Detector
    shown: set[str] = field(default_factory=set)

    async def detect(self, image: Image, phrase: str, context: Context) -> Detections:
        self.shown.add(image.id)
        return await self.detector.detect(image, phrase, context)


@dataclass
class Tally:
    error: int = 0
    present: int = 0
    exact: int = 0
    passes: int = 0
    found: int = 0
    labelled: int = 0
    right: int = 0

    def add(self, found: Boxes, truth: Boxes, passes: int) -> None:
        self.error += abs(len(found) - len(truth))
        self.found += len(found)
        self.labelled += len(truth)
        if len(truth):
            self.present += 1
            self.exact += len(found) == len(truth)
            self.passes += passes
            overlaps = iou(found, truth)
            for row in overlaps:
                if row.max() >= 0.5:
                    self.right += 1
                    overlaps[:, row.argmax()] = 0

    def __str__(self) -> str:
        return (
            f"{self.error:>12}{f'{self.exact}/{self.present}':>8}"
            f"{self.right / max(1, self.found):>11.2f}{self.right / max(1, self.labelled):>8.2f}"
            f"{self.passes / max(1, self.present):>8.1f}"
        )


async def measure(folder: Path, count: int, seed: int) -> None:
    detr = CountingDetector(DetrDetector(WeightsManager()))
    ways: dict[str, Detector] = {
        "off": detr,
        "auto": TiledDetector(detr),
        "always": TiledDetector(detr, "always"),
    }
    print(f"{'scenes':12}{'tiling':8} count error   exact  precision  recall  passes")
    for kind, group in groupby(scenes(folder, count, seed), key=lambda pair: pair[0]):
        tallies, number = {way: Tally() for way in ways}, 0
        for _, scene in group:
            image, number = image_from_pil(scene.pixels, kind, PixelCache()), number + 1
            for way, detector in ways.items():
                for name in sorted(set(coco_class_names()) - scene.crowds):
                    detr.shown.clear()
                    found = await detector.detect(image, name, Context())
                    tallies[way].add(found.boxes, scene.truth(name), len(detr.shown))
        for way, tally in tallies.items():
            print(f"{f'{number} {kind}':12}{way:8}{tally}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--photos", type=int, default=12, help="plain ones; others in proportion")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if not (options.folder / "instances.json").is_file():
        parser.error(f"{options.folder} has no instances.json")
    asyncio.run(measure(options.folder, options.photos, options.seed))


if __name__ == "__main__":
    main()
