"""Tiled (sliced) inference for small objects, and the merging of detections across tiles."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from openvlharness.backends.protocols import Detector, UnknownPhraseError
from openvlharness.base.concurrency import run_concurrently
from openvlharness.base.text import pluralize
from openvlharness.context import Context
from openvlharness.media.detections import Detections, RleMask
from openvlharness.media.geometry import Boxes, Region, as_boxes, box_areas, intersection_areas, iou
from openvlharness.media.image import Image

# perf/tiling.py measures how these values affect counting.
DETECTOR_INPUT_SIZE = 800, 1333  # the short and long side to which detectors resize an image
LARGE_DOWNSCALE, HUGE_DOWNSCALE = 1.3, 2.0  # factors by which that resizing shrinks an image
TILE_COUNT, HUGE_TILE_COUNT = 4, 9
MIN_CROWD_SIZE = 8  # objects
TILE_OVERLAP = 0.25  # of a tile's side
# Without the surrounding scene, most DETR detections below this score are false.
MIN_DETR_TILE_SCORE = 0.95

TILES_DIFFER = "a closer look gave another number"

TILE_EDGE_FRACTION = 0.01  # of a tile's side: a box this near the edge was truncated by it
DUPLICATE_IOU = 0.4  # between two passes' boxes for one object
CROSS_LABEL_DUPLICATE_IOU = 0.7  # a car in one pass may be a truck in the next
CONTAINMENT_FRACTION = 0.7  # of a box's area
MIN_PART_FRACTION = 0.1  # a smaller box inside another is a separate object in front of it
SMALL_OBJECT_FRACTION = 0.01  # of the image's area


class TiledDetector:
    """A detector wrapper that also searches overlapping tiles, to find small objects.

    In "auto" mode it tiles only large images that show small objects of any kind, and
    images with many instances of the phrase.
    """

    def __init__(self, detector: Detector, mode: Literal["auto", "always"] = "auto") -> None:
        self._detector = detector
        self._always = mode == "always"

    async def detect(self, image: Image, phrase: str, context: Context) -> Detections:
        downscale = _downscale_factor(image.size)
        if image.origin.kind == "frame" and not self._always:  # a video has too many of them
            return await self._detector.detect(image, phrase, context)
        must_tile = self._always or downscale > LARGE_DOWNSCALE
        try:
            whole = await self._detector.detect(image, phrase, context)
        except UnknownPhraseError:
            # For a group such as "animals", this can mean that none was seen. A tile may show one.
            tiles = await self._detect_in_tiles(image, phrase, context) if must_tile else []
            if tiles:
                empty = replace(tiles[0][:0], image=image)
                if found := await self._merge(empty, tiles, context):
                    return found
            raise
        may_miss = must_tile and (self._always or not whole.coarse_scene)
        if not may_miss and len(whole) < MIN_CROWD_SIZE:
            return whole
        tiles = await self._detect_in_tiles(image, phrase, context)
        return await self._merge(whole, tiles, context)

    async def _detect_in_tiles(
        self, image: Image, phrase: str, context: Context
    ) -> list[Detections]:
        """Return each tile's confident detections, dropping the best guesses of empty tiles."""
        regions, tiles = tile_regions(image.size), dict[Region, Detections]()

        async def search(region: Region) -> None:
            with contextlib.suppress(UnknownPhraseError):
                tiles[region] = await self._detector.detect(image.crop(region), phrase, context)

        await run_concurrently(regions, search, len(regions))  # so that a GPU batches them
        in_order = (tiles[region] for region in regions if region in tiles)
        return [_filter_tile_scores(tile) for tile in in_order if tile.best_guess is None]

    async def _merge(
        self, whole: Detections, tiles: list[Detections], context: Context
    ) -> Detections:
        size = whole.image.size
        tiles_are_sharper = _downscale_factor(size) > LARGE_DOWNSCALE
        found = await asyncio.to_thread(
            merge_tiles, whole, tiles, tiles_are_sharper=tiles_are_sharper
        )
        context.note(
            "tiled",
            f"Also searched {pluralize(len(tile_regions(size)), 'tile')} for '{whole.query}': "
            f"{len(found)} found, against {len(whole)} in the whole image.",
        )
        return found


def tile_regions(size: tuple[int, int]) -> list[Region]:
    """Choose the grid of equal, overlapping tiles that the detector downscales least."""

    def side(length: int, count: int) -> int:
        return math.ceil(length / (count - (count - 1) * TILE_OVERLAP))

    def spans(length: int, count: int) -> list[tuple[int, int]]:
        step = (length - side(length, count)) / max(1, count - 1)
        starts = sorted({round(step * index) for index in range(count)})
        return [(start, start + side(length, count)) for start in starts]

    tile_count = HUGE_TILE_COUNT if _downscale_factor(size) > HUGE_DOWNSCALE else TILE_COUNT
    grids = [(columns, tile_count // columns) for columns in range(1, tile_count + 1)]
    grid = min(
        grids, key=lambda grid: _downscale_factor((side(size[0], grid[0]), side(size[1], grid[1])))
    )
    across, down = map(spans, size, grid)
    return [(left, top, right, bottom) for top, bottom in down for left, right in across]


def _filter_tile_scores(tile: Detections) -> Detections:
    min_score = MIN_DETR_TILE_SCORE if "detr-resnet" in tile.model.lower() else 0
    return tile[tile.scores >= min_score]


def _downscale_factor(size: tuple[int, int]) -> float:
    return max(min(size) / DETECTOR_INPUT_SIZE[0], max(size) / DETECTOR_INPUT_SIZE[1])


@dataclass(frozen=True, eq=False)
class _TileDetection:
    """One detection from one detector pass, over a tile or over the whole image."""

    found: Detections
    row: int
    box: Boxes
    """The box, in the pixels of the whole image."""
    view: Boxes
    """The region of the whole image that the pass saw."""

    @property
    def score(self) -> float:
        return float(self.found.scores[self.row])

    @property
    def label(self) -> str:
        return self.found.labels[self.row]

    @property
    def area(self) -> float:
        return float(box_areas(self.box)[0])

    def is_truncated(self, frame: Boxes) -> bool:
        margin = TILE_EDGE_FRACTION * np.tile(self.view[0, 2:] - self.view[0, :2], 2)
        return bool(((np.abs(self.box - self.view) <= margin) & (self.view != frame)).any())

    def has_similar_label(self, other: _TileDetection) -> bool:
        """Whether one label's words include the other's, as with "red cup" and "cup"."""
        first, second = set(self.label.split()), set(other.label.split())
        return first <= second or second <= first

    def duplicates(self, other: _TileDetection) -> bool:
        if self.found is other.found:  # the detector reported them as two objects
            return False
        overlap = iou(self.box, other.box).item()
        if not self.has_similar_label(other):
            return overlap > CROSS_LABEL_DUPLICATE_IOU
        smaller, larger = sorted((self.area, other.area))
        inside = intersection_areas(self.box, other.box).item() > CONTAINMENT_FRACTION * smaller
        return overlap > DUPLICATE_IOU or (inside and smaller > MIN_PART_FRACTION * larger)

    def is_inside(self, other: _TileDetection) -> bool:
        return intersection_areas(self.box, other.box).item() > CONTAINMENT_FRACTION * self.area

    def continues(self, other: _TileDetection) -> bool:
        """Whether two fragments from different tiles coincide in the strip where those overlap."""
        if self.found is other.found or not self.has_similar_label(other):
            return False
        first, second = _clip_to_view(self.box, other.view), _clip_to_view(other.box, self.view)
        return bool(iou(first, second).item() > CROSS_LABEL_DUPLICATE_IOU)


def merge_tiles(
    whole: Detections, tiles: Sequence[Detections], *, tiles_are_sharper: bool
) -> Detections:
    """Merge the detections of tiles with those of the whole image, keeping each object once.

    `tiles_are_sharper` says that the detector saw the tiles at a higher resolution than `whole`.
    """
    frame = as_boxes((0, 0, *whole.image.size))
    from_whole = [_TileDetection(whole, i, whole.boxes[[i]], frame) for i in range(len(whole))]
    from_tiles = [detection for tile in tiles for detection in _tile_detections(tile)]
    from_tiles.sort(key=lambda detection: -detection.score)
    # Prefer the whole image for large objects, and tiles for small ones, which it blurs together.
    small_area = SMALL_OBJECT_FRACTION * box_areas(frame)[0]
    blurred = [
        detection for detection in from_whole if tiles_are_sharper and detection.area < small_area
    ]
    kept = [detection for detection in from_whole if detection not in blurred]
    for detection in [d for d in from_tiles if not d.is_truncated(frame)] + blurred:
        if not any(detection.duplicates(other) for other in kept):
            kept.append(detection)

    truncated = [d for d in from_tiles if d.is_truncated(frame)]
    unmatched = [
        d
        for d in truncated
        if not any(d.is_inside(k) or d.duplicates(k) for k in kept if d.has_similar_label(k))
    ]
    # A fragment that no neighbouring tile continues is usually a false positive.
    joined = [fragments for fragments in _group_fragments(unmatched) if len(fragments) > 1]
    objects = [[detection] for detection in kept] + joined
    objects.sort(key=lambda fragments: -fragments[0].score)

    masks = None
    if objects and all(d.found.masks is not None for fragments in objects for d in fragments):
        masks = tuple(_union_mask(fragments, whole.image.size) for fragments in objects)
    return replace(
        whole,
        boxes=as_boxes([_enclosing_box(fragments) for fragments in objects]),
        scores=np.array([fragments[0].score for fragments in objects]),
        labels=tuple(fragments[0].label for fragments in objects),
        masks=masks,
        best_guess=whole.best_guess if all(p[0].found is whole for p in objects) else None,
        unreliable=whole.unreliable or ("" if len(objects) == len(whole) else TILES_DIFFER),
    )


def _tile_detections(tile: Detections) -> list[_TileDetection]:
    to_parent = tile.image.to_parent
    boxes, view = to_parent(tile.boxes), to_parent(as_boxes((0, 0, *tile.image.size)))
    return [_TileDetection(tile, row, boxes[[row]], view) for row in range(len(tile))]


def _group_fragments(fragments: list[_TileDetection]) -> list[list[_TileDetection]]:
    """Group box fragments that continue each other across tiles, best score first."""
    groups: list[list[_TileDetection]] = []
    for fragment in fragments:
        touching = [group for group in groups if any(fragment.continues(other) for other in group)]
        groups = [group for group in groups if group not in touching]
        groups.append([*(other for group in touching for other in group), fragment])
    return [sorted(group, key=lambda fragment: -fragment.score) for group in groups]


def _clip_to_view(box: Boxes, view: Boxes) -> Boxes:
    return np.clip(box, np.tile(view[0, :2], 2), np.tile(view[0, 2:], 2))


def _enclosing_box(fragments: list[_TileDetection]) -> Boxes:
    boxes = as_boxes([fragment.box for fragment in fragments])
    return as_boxes([*boxes[:, :2].min(axis=0), *boxes[:, 2:].max(axis=0)])


def _union_mask(fragments: list[_TileDetection], size: tuple[int, int]) -> RleMask:
    canvas = np.zeros(size[::-1], dtype=bool, order="F")
    for fragment in fragments:
        assert fragment.found.masks is not None
        left, top, right, bottom = fragment.view[0].astype(int)
        canvas[top:bottom, left:right] |= fragment.found.masks[fragment.row].array()
    return RleMask.from_array(canvas)
