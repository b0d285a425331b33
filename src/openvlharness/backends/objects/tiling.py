"""A second look, tile by tile, at images in which a detector would miss small things."""

from __future__ import annotations

import asyncio
import contextlib
import math
from dataclasses import replace
from typing import Literal

from openvlharness.backends.objects.stitching import stitched
from openvlharness.backends.protocols import Detector, UnknownPhraseError
from openvlharness.base.tasks import for_each
from openvlharness.base.text import counted
from openvlharness.context import Context
from openvlharness.media.detections import Detections
from openvlharness.media.geometry import Region
from openvlharness.media.image import Image

# perf/tiling.py measures what these choices do to counting.
VIEW = 800, 1333  # the short and long side within which detectors fit an image
LARGE, HUGE = 1.3, 2.0  # by how much it shrinks to fit
TILES, TILES_IF_HUGE = 4, 9
CROWD = 8  # objects
OVERLAP = 0.25  # of a tile's side
# Without the scene around them, most of DETR's finds below this score are wrong.
LEAST_IN_TILE = (("detr-resnet", 0.95),)


class Tiled:
    """In "auto" mode only large images are tiled, and those with a crowd of the thing sought."""

    def __init__(self, detector: Detector, mode: Literal["auto", "always"] = "auto") -> None:
        self._detector = detector
        self._always = mode == "always"

    async def detect(self, image: Image, phrase: str, context: Context) -> Detections:
        shrink = _shrink(image.size)
        regardless = self._always or shrink > LARGE
        try:
            whole = await self._detector.detect(image, phrase, context)
        except UnknownPhraseError:
            # Perhaps only because it saw no member of a group such as "animals", and a tile will.
            tiles = await self._tiles(image, phrase, context) if regardless else []
            if tiles:
                nothing = replace(tiles[0].select([]), image=image)
                if found := await self._merged(nothing, tiles, context):
                    return found
            raise
        if not regardless and len(whole) < CROWD:
            return whole
        return await self._merged(whole, await self._tiles(image, phrase, context), context)

    async def _tiles(self, image: Image, phrase: str, context: Context) -> list[Detections]:
        """What is confident in each. Most tiles hold nothing, and each would have a best guess."""
        regions, tiles = tile_regions(image.size), dict[Region, Detections]()

        async def search(region: Region) -> None:
            with contextlib.suppress(UnknownPhraseError):
                tiles[region] = await self._detector.detect(image.crop(region), phrase, context)

        await for_each(regions, search, len(regions))  # at once, so that a GPU gets them as a batch
        in_order = (tiles[region] for region in regions if region in tiles)
        return [_sure(tile) for tile in in_order if tile.best_guess is None]

    async def _merged(
        self, whole: Detections, tiles: list[Detections], context: Context
    ) -> Detections:
        size = whole.image.size
        found = await asyncio.to_thread(stitched, whole, tiles, sharper=_shrink(size) > LARGE)
        context.note(
            "tiled",
            f"Also searched {counted(len(tile_regions(size)), 'tile')} for '{whole.query}': "
            f"{len(found)} found, against {len(whole)} in the whole image.",
        )
        return found


def tile_regions(size: tuple[int, int]) -> list[Region]:
    """The grid of equal, overlapping tiles that a detector sees the largest."""

    def side(length: int, count: int) -> int:
        return math.ceil(length / (count - (count - 1) * OVERLAP))

    def spans(length: int, count: int) -> list[tuple[int, int]]:
        step = (length - side(length, count)) / max(1, count - 1)
        starts = sorted({round(step * index) for index in range(count)})
        return [(start, start + side(length, count)) for start in starts]

    most = TILES_IF_HUGE if _shrink(size) > HUGE else TILES
    grids = [(columns, most // columns) for columns in range(1, most + 1)]
    grid = min(grids, key=lambda grid: _shrink((side(size[0], grid[0]), side(size[1], grid[1]))))
    across, down = map(spans, size, grid)
    return [(left, top, right, bottom) for top, bottom in down for left, right in across]


def _sure(tile: Detections) -> Detections:
    least = next((score for family, score in LEAST_IN_TILE if family in tile.model.lower()), 0)
    return tile.select([row for row, score in enumerate(tile.scores) if score >= least])


def _shrink(size: tuple[int, int]) -> float:
    return max(min(size) / VIEW[0], max(size) / VIEW[1])
