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

TILE_EDGE_FRACTION = 0.01  # of a tile's side: a box that ends this near its edge was cut by it
DUPLICATE_IOU = 0.4  # IoU of two passes' boxes for one object
CROSS_LABEL_DUPLICATE_IOU = 0.7  # a car in one pass may be a truck in the next
CONTAINMENT_FRACTION = 0.7  # of a box's area
MIN_PART_FRACTION = (
    0.1  # a box inside another, with less of its area than this, is something in front of it
)
SMALL_OBJECT_FRACTION = 0.01  # of the image's area


@dataclass(frozen=True, eq=False)
class _TileDetection:
    """Row `row` of one pass. `box` and `view`, what that pass saw, are in the image's pixels."""

    found: Detections
    row: int
    box: Boxes
    view: Boxes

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
        near = TILE_EDGE_FRACTION * np.tile(self.view[0, 2:] - self.view[0, :2], 2)
        return bool(((np.abs(self.box - self.view) <= near) & (self.view != frame)).any())

    def has_similar_label(self, other: _TileDetection) -> bool:
        """Open-vocabulary detectors label one thing "red cup" here and "cup" there."""
        mine, theirs = set(self.label.split()), set(other.label.split())
        return mine <= theirs or theirs <= mine

    def duplicates(self, other: _TileDetection) -> bool:
        if self.found is other.found:  # the detector itself told them apart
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
        """Whether two tiles show the same thing in the strip that they share."""
        mine, theirs = _clip_to_view(self.box, other.view), _clip_to_view(other.box, self.view)
        apart = self.found is not other.found
        return (
            apart
            and self.has_similar_label(other)
            and iou(mine, theirs).item() > CROSS_LABEL_DUPLICATE_IOU
        )


def merge_tiles(whole: Detections, tiles: Sequence[Detections], *, sharper: bool) -> Detections:
    """`tiles` are of crops of `whole.image`, in which the detector saw more detail if `sharper`."""
    frame = as_boxes((0, 0, *whole.image.size))
    overall = [_TileDetection(whole, row, whole.boxes[[row]], frame) for row in range(len(whole))]
    close = sorted((s for tile in tiles for s in _tile_detections(tile)), key=lambda s: -s.score)
    # Only the whole image shows a large object entire. Small ones blur together in it.
    blurred = [
        s for s in overall if sharper and s.area < SMALL_OBJECT_FRACTION * box_areas(frame)[0]
    ]
    kept = [sighting for sighting in overall if sighting not in blurred]
    for sighting in [s for s in close if not s.is_truncated(frame)] + blurred:
        if not any(sighting.duplicates(other) for other in kept):
            kept.append(sighting)

    cut = [s for s in close if s.is_truncated(frame)]
    loose = [
        s
        for s in cut
        if not any(s.is_inside(k) or s.duplicates(k) for k in kept if s.has_similar_label(k))
    ]
    # A piece that no neighbouring tile continues is more often a mistake than an object.
    objects = [[sighting] for sighting in kept] + [g for g in _group_fragments(loose) if len(g) > 1]
    objects.sort(key=lambda pieces: -pieces[0].score)

    masked = objects and all(s.found.masks is not None for pieces in objects for s in pieces)
    return replace(
        whole,
        boxes=as_boxes([_enclosing_box(pieces) for pieces in objects]),
        scores=np.array([pieces[0].score for pieces in objects]),
        labels=tuple(pieces[0].label for pieces in objects),
        masks=tuple(_union_mask(pieces, whole.image.size) for pieces in objects)
        if masked
        else None,
        best_guess=whole.best_guess if all(p[0].found is whole for p in objects) else None,
    )


def _tile_detections(tile: Detections) -> list[_TileDetection]:
    place = tile.image.to_parent
    boxes, view = place(tile.boxes), place(as_boxes((0, 0, *tile.image.size)))
    return [_TileDetection(tile, row, boxes[[row]], view) for row in range(len(tile))]


def _group_fragments(pieces: list[_TileDetection]) -> list[list[_TileDetection]]:
    """Chains of pieces that continue each other, each with its best piece first."""
    groups: list[list[_TileDetection]] = []
    for piece in pieces:
        met = [group for group in groups if any(piece.continues(other) for other in group)]
        groups = [group for group in groups if group not in met]
        groups.append([*(other for group in met for other in group), piece])
    return [sorted(group, key=lambda piece: -piece.score) for group in groups]


def _clip_to_view(box: Boxes, view: Boxes) -> Boxes:
    return np.clip(box, np.tile(view[0, :2], 2), np.tile(view[0, 2:], 2))


def _enclosing_box(pieces: list[_TileDetection]) -> Boxes:
    boxes = as_boxes([piece.box for piece in pieces])
    return as_boxes([*boxes[:, :2].min(axis=0), *boxes[:, 2:].max(axis=0)])


def _union_mask(pieces: list[_TileDetection], size: tuple[int, int]) -> RleMask:
    canvas = np.zeros(size[::-1], dtype=bool, order="F")
    for piece in pieces:
        assert piece.found.masks is not None
        left, top, right, bottom = piece.view[0].astype(int)
        canvas[top:bottom, left:right] |= piece.found.masks[piece.row].array()
    return RleMask.from_array(canvas)


# perf/tiling.py measures what these choices do to counting.
DETECTOR_INPUT_SIZE = 800, 1333  # the short and long side within which detectors fit an image
LARGE_DOWNSCALE, HUGE_DOWNSCALE = 1.3, 2.0  # by how much it shrinks to fit
TILE_COUNT, HUGE_TILE_COUNT = 4, 9
MIN_CROWD_SIZE = 8  # objects
TILE_OVERLAP = 0.25  # of a tile's side
# Without the scene around them, most of DETR's finds below this score are wrong.
MIN_TILE_SCORES = (("detr-resnet", 0.95),)


class TiledDetector:
    """In "auto" mode only large images are tiled, and those with a crowd of the thing sought."""

    def __init__(self, detector: Detector, mode: Literal["auto", "always"] = "auto") -> None:
        self._detector = detector
        self._always = mode == "always"

    async def detect(self, image: Image, phrase: str, context: Context) -> Detections:
        shrink = _downscale_factor(image.size)
        regardless = self._always or shrink > LARGE_DOWNSCALE
        try:
            whole = await self._detector.detect(image, phrase, context)
        except UnknownPhraseError:
            # Perhaps only because it saw no member of a group such as "animals", and a tile will.
            tiles = await self._detect_in_tiles(image, phrase, context) if regardless else []
            if tiles:
                nothing = replace(tiles[0][:0], image=image)
                if found := await self._merge(nothing, tiles, context):
                    return found
            raise
        if not regardless and len(whole) < MIN_CROWD_SIZE:
            return whole
        return await self._merge(
            whole, await self._detect_in_tiles(image, phrase, context), context
        )

    async def _detect_in_tiles(
        self, image: Image, phrase: str, context: Context
    ) -> list[Detections]:
        """What is confident in each. Most tiles hold nothing, and each would have a best guess."""
        regions, tiles = tile_regions(image.size), dict[Region, Detections]()

        async def search(region: Region) -> None:
            with contextlib.suppress(UnknownPhraseError):
                tiles[region] = await self._detector.detect(image.crop(region), phrase, context)

        await run_concurrently(
            regions, search, len(regions)
        )  # at once, so that a GPU gets them as a batch
        in_order = (tiles[region] for region in regions if region in tiles)
        return [_filter_tile_scores(tile) for tile in in_order if tile.best_guess is None]

    async def _merge(
        self, whole: Detections, tiles: list[Detections], context: Context
    ) -> Detections:
        size = whole.image.size
        found = await asyncio.to_thread(
            merge_tiles, whole, tiles, sharper=_downscale_factor(size) > LARGE_DOWNSCALE
        )
        context.note(
            "tiled",
            f"Also searched {pluralize(len(tile_regions(size)), 'tile')} for '{whole.query}': "
            f"{len(found)} found, against {len(whole)} in the whole image.",
        )
        return found


def tile_regions(size: tuple[int, int]) -> list[Region]:
    """The grid of equal, overlapping tiles that a detector sees the largest."""

    def side(length: int, count: int) -> int:
        return math.ceil(length / (count - (count - 1) * TILE_OVERLAP))

    def spans(length: int, count: int) -> list[tuple[int, int]]:
        step = (length - side(length, count)) / max(1, count - 1)
        starts = sorted({round(step * index) for index in range(count)})
        return [(start, start + side(length, count)) for start in starts]

    most = HUGE_TILE_COUNT if _downscale_factor(size) > HUGE_DOWNSCALE else TILE_COUNT
    grids = [(columns, most // columns) for columns in range(1, most + 1)]
    grid = min(
        grids, key=lambda grid: _downscale_factor((side(size[0], grid[0]), side(size[1], grid[1])))
    )
    across, down = map(spans, size, grid)
    return [(left, top, right, bottom) for top, bottom in down for left, right in across]


def _filter_tile_scores(tile: Detections) -> Detections:
    least = next((score for family, score in MIN_TILE_SCORES if family in tile.model.lower()), 0)
    return tile[tile.scores >= least]


def _downscale_factor(size: tuple[int, int]) -> float:
    return max(min(size) / DETECTOR_INPUT_SIZE[0], max(size) / DETECTOR_INPUT_SIZE[1])
