"""The counter of look-alike objects, which runs DINOv2 and SAM on an image or on its tiles."""

from __future__ import annotations

import asyncio
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image as PIL

from openvlharness.backends.counting import grouping
from openvlharness.backends.counting.grouping import ObjectGroup, ObjectPrototype
from openvlharness.backends.counting.proposals import Floats, MaskProposal, MaskProposer, dilate
from openvlharness.backends.detection.sam import SamNetwork, SamSegmenter
from openvlharness.backends.embedding import Dinov2Network, PatchFeatures
from openvlharness.backends.pretrained import LruCache, PretrainedModel
from openvlharness.backends.protocols import UNNAMED_OBJECT
from openvlharness.context import Context
from openvlharness.media.detections import Detections, RleMask, mask_box
from openvlharness.media.geometry import (
    Box,
    Boxes,
    Region,
    Size,
    as_boxes,
    box_areas,
    clip_boxes,
    grid_size,
    nms,
)
from openvlharness.media.image import Image
from openvlharness.models.weights import WeightsManager

if TYPE_CHECKING:
    import torch

DINOV2_MODEL = "facebook/dinov2-small"
SCENE_PATCHES, DINOV2_PATCHES, SAM_PATCHES = 256, 1024, 784  # 224, 448 and 448 pixels square
CELLS_PER_PATCH = 4  # along each side, in SAM's mask grid
MAX_CACHED_VIEWS = 24  # 2.4 MB each: two images with their tiles

MIN_OBJECT_FRACTION = 1 / 30  # of the image's side; a smaller object is about one patch
TILED_OBJECT_FRACTION = 1 / 16  # of a tile's side
MIN_CROWD_SIZE = 30  # objects
MAX_TILES_PER_SIDE = 3
TILE_OVERLAP = 2.5  # times an object's longer side
TILE_NMS_IOU = 0.4
MAX_RELIABLE_COUNT = 35  # more were not measured


class _FoundObject(NamedTuple):
    """A mask proposal, with the region of the image that its grid covers."""

    proposal: MaskProposal
    region: Region

    @property
    def box(self) -> Box:
        cells = as_boxes(mask_box(self.proposal.mask)) / (self.proposal.mask.shape[::-1] * 2)
        left, top, right, bottom = self.region
        return tuple((cells[0] * ((right - left, bottom - top) * 2) + (left, top) * 2).tolist())


@dataclass(frozen=True)
class _EncodedView:
    """Both networks' features of an image, or of a tile of it."""

    region: Region
    patches: PatchFeatures
    embedding: torch.Tensor

    def proposer(self, sam: SamNetwork, center: Floats | None = None) -> MaskProposer:
        rows, columns = (CELLS_PER_PATCH * side for side in self.embedding.shape[2:])

        def decode(prompts: Floats) -> tuple[Floats, Floats]:
            sides = np.array((columns, rows) * (prompts.shape[1] // 2), np.float32)
            return sam.decode_reduced(self.embedding, prompts / sides)

        return MaskProposer(self.patches, (rows, columns), decode, center)

    def add_examples(self, proposer: MaskProposer, boxes: Boxes) -> list[MaskProposal]:
        """Propose the object in each box, given in the image's pixels, that this view contains."""
        left, top, right, bottom = self.region
        fractions = (boxes - (left, top) * 2) / ((right - left, bottom - top) * 2)
        inside = fractions[((fractions >= 0) & (fractions <= 1)).all(axis=1)]
        cells = inside * (proposer.shape[::-1] * 2)
        return [proposer.add_example(tuple(box)) for box in cells.tolist()]


class SimilarityCounter:
    """A counter that prompts SAM where DINOv2's features look like the examples'.

    Both run at reduced size, so it suits separate objects on a surface. An image with small or very
    many objects is searched in tiles.
    """

    def __init__(
        self,
        weights: WeightsManager,
        sam: SamSegmenter,
        model: str = DINOV2_MODEL,
        *,
        device: str = "auto",
    ) -> None:
        self._dinov2 = PretrainedModel(weights, model, device, Dinov2Network)
        self._sam = sam.network
        self._name = f"{model} with {self._sam.name}"
        # Each cache is used only in its network's calls, which run one at a time.
        self._clutter: LruCache[bool] = LruCache(MAX_CACHED_VIEWS)
        self._patches: LruCache[PatchFeatures] = LruCache(MAX_CACHED_VIEWS)
        self._embeddings: LruCache[torch.Tensor] = LruCache(MAX_CACHED_VIEWS)

    async def count(self, image: Image, examples: Sequence[Box], context: Context) -> Detections:
        is_cluttered = await self._dinov2.run(partial(self._is_cluttered, image), context)
        objects, doubt = list[_FoundObject](), ""
        if examples or not is_cluttered:
            boxes = clip_boxes(as_boxes(examples), image.size)
            objects, doubt = await self._find_objects(image, boxes, context)
        if is_cluttered:
            doubt = "the scene is cluttered"
        elif len(objects) > MAX_RELIABLE_COUNT:
            doubt = doubt or "with so many objects, a few may be missed or merged"
        return replace(await asyncio.to_thread(self._describe, image, objects), unreliable=doubt)

    async def _find_objects(
        self, image: Image, examples: Boxes, context: Context
    ) -> tuple[list[_FoundObject], str]:
        """Search the whole image, and its tiles if the objects are too small or too many for it."""
        if not (len(examples) and _are_small(examples, image.size)):
            view = await self._encode(image, (0, 0, *image.size), context)
            group = await self._sam.run(partial(_search_whole, view, examples), context)
            if group is None:
                return [], ""
            objects = [_FoundObject(member, view.region) for member in group.members]
            boxes = as_boxes([each.box for each in objects])
            is_crowded = not group.complete and len(objects) >= MIN_CROWD_SIZE
            if not (is_crowded or (len(objects) > 1 and _are_small(boxes, image.size))):
                return objects, group.doubt
            if not len(examples):
                examples = boxes[[np.argsort(box_areas(boxes))[len(boxes) // 2]]]
        return await self._search_tiles(image, examples, context)

    async def _search_tiles(
        self, image: Image, examples: Boxes, context: Context
    ) -> tuple[list[_FoundObject], str]:
        """Search every tile with the prototype from the one nearest the first example."""
        tiles = _tile_regions(image.size, examples)
        tiles.sort(
            key=lambda tile: np.abs(np.subtract(tile, examples[0]).reshape(2, 2).sum(0)).max()
        )
        context.note("tiled", f"Counting in {len(tiles)} tiles, as the objects are small or many.")
        search, objects, doubt = _TileSearch(examples), list[_FoundObject](), ""
        for region in tiles:
            view = await self._encode(image, region, context)
            group = await self._sam.run(partial(search.run, view), context)
            doubt = doubt or group.doubt
            whole = (m for m in group.members if not _is_cut(m, region, image.size))
            objects += (_FoundObject(member, region) for member in whole)
        boxes = as_boxes([each.box for each in objects])
        qualities = np.array([each.proposal.quality for each in objects])
        return [objects[index] for index in nms(boxes, qualities, TILE_NMS_IOU)], doubt

    async def _encode(self, image: Image, region: Region, context: Context) -> _EncodedView:
        view = image if region == (0, 0, *image.size) else image.crop(region)
        patches = await self._dinov2.run(partial(self._patch_features, view), context)
        embedding = await self._sam.run(partial(self._sam_embedding, view), context)
        return _EncodedView(region, patches, embedding)

    def _is_cluttered(self, image: Image, network: Dinov2Network) -> bool:
        def judge(image: Image) -> bool:
            return grouping.is_cluttered(network.patch_features(image.pixels(), SCENE_PATCHES))

        return self._clutter.get(image, judge)

    def _patch_features(self, view: Image, network: Dinov2Network) -> PatchFeatures:
        return self._patches.get(view, lambda v: network.patch_features(v.pixels(), DINOV2_PATCHES))

    def _sam_embedding(self, view: Image, network: SamNetwork) -> torch.Tensor:
        return self._embeddings.get(view, lambda v: network.encode_reduced(v.pixels(), SAM_PATCHES))

    def _describe(self, image: Image, objects: Sequence[_FoundObject]) -> Detections:
        outlines = [_upscale(each, image.size) for each in objects]
        return Detections(
            image,
            UNNAMED_OBJECT,
            as_boxes([box for box, _ in outlines]),
            np.array([each.proposal.quality for each in objects]),
            (UNNAMED_OBJECT,) * len(objects),
            model=self._name,
            masks=tuple(mask for _, mask in outlines),
        )


def _search_whole(view: _EncodedView, boxes: Boxes, sam: SamNetwork) -> ObjectGroup | None:
    proposer = view.proposer(sam)
    if not (examples := view.add_examples(proposer, boxes)):
        if (salient := grouping.find_salient_example(proposer)) is None:
            return None
        examples = [salient]
    level = grouping.similarity_level(proposer, examples)
    return grouping.find_similar(proposer, ObjectPrototype.of(examples), level, examples)


class _TileSearch:
    """Searches tiles of one size in turn. The first must contain an example."""

    def __init__(self, examples: Boxes) -> None:
        self._examples = examples
        self._center: Floats | None = None
        self._target: tuple[ObjectPrototype, float] | None = None

    def run(self, view: _EncodedView, sam: SamNetwork) -> ObjectGroup:
        proposer = view.proposer(sam, self._center)
        examples = view.add_examples(proposer, self._examples)
        if self._target is None:
            level = grouping.similarity_level(proposer, examples)
            self._center, self._target = proposer.center, (ObjectPrototype.of(examples), level)
        group = grouping.find_similar(proposer, *self._target, examples)
        if len(group.members) > len(examples) > 0:  # many objects describe the kind better
            self._target = ObjectPrototype.of(group.members), self._target[1]
        return group


def _relative_side(boxes: Boxes, size: Size) -> float:
    return math.sqrt(np.median(box_areas(boxes)) / math.prod(size))


def _are_small(boxes: Boxes, size: Size) -> bool:
    return _relative_side(boxes, size) < MIN_OBJECT_FRACTION


def _tile_regions(size: Size, examples: Boxes) -> list[Region]:
    """Cover an image with equal tiles, which overlap so that each object is whole in one."""
    wanted = TILED_OBJECT_FRACTION / max(_relative_side(examples, size), 1e-6)
    count = min(max(2, round(wanted)), MAX_TILES_PER_SIDE) ** 2
    overlap = TILE_OVERLAP * (examples[:, 2:] - examples[:, :2]).max()

    def spans(length: int, parts: int) -> list[tuple[int, int]]:
        side = min(length, math.ceil((length + (parts - 1) * overlap) / parts))
        starts = np.unique(np.linspace(0, length - side, parts).round().astype(int))
        return [(start, start + side) for start in starts.tolist()]

    across, down = map(spans, size, grid_size(size, count))
    return [(x1, y1, x2, y2) for (y1, y2), (x1, x2) in itertools.product(down, across)]


def _is_cut(proposal: MaskProposal, region: Region, size: Size) -> bool:
    """Whether a mask reaches an edge of its tile that is not an edge of the image."""
    mask = dilate(proposal.mask, 1)
    reaches = mask[:, 0].any(), mask[0].any(), mask[:, -1].any(), mask[-1].any()
    return bool(np.any(reaches & np.not_equal(region, (0, 0, *size))))


def _upscale(found: _FoundObject, size: Size) -> tuple[Box, RleMask]:
    """Upscale a proposal to the image's pixels, and return its box and its mask."""
    proposal, (left, top, right, bottom) = found
    cell = np.array((right - left, bottom - top) * 2) / (proposal.mask.shape[::-1] * 2)
    cells = np.array(mask_box(dilate(proposal.mask, 1)))
    x1, y1 = np.floor(cells[:2] * cell[:2]).astype(int).tolist()
    x2, y2 = (
        np.minimum(np.ceil(cells[2:] * cell[2:]), (right - left, bottom - top)).astype(int).tolist()
    )
    source = np.minimum((x1, y1, x2, y2) / cell, proposal.mask.shape[::-1] * 2).tolist()
    logits = PIL.fromarray(proposal.logits).resize(
        (x2 - x1, y2 - y1), PIL.Resampling.BILINEAR, source
    )
    window, x, y = np.asarray(logits) > 0, left + x1, top + y1
    canvas = np.zeros(size[::-1], bool, order="F")
    canvas[y : y + window.shape[0], x : x + window.shape[1]] = window
    x1, y1, x2, y2 = np.add(mask_box(window), (x, y) * 2).tolist() if window.any() else found.box
    return (x1, y1, x2, y2), RleMask.from_array(canvas)
