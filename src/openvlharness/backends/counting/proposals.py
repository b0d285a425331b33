"""The candidate masks of one image, each with its DINOv2 feature. This needs only NumPy."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.backends.embedding import PatchFeatures
from openvlharness.media.detections import mask_box
from openvlharness.media.geometry import Box, as_boxes, iou

Floats = NDArray[np.float32]
Bools = NDArray[np.bool_]
MaskDecoder = Callable[[Floats], tuple[Floats, Floats]]
"""SAM's decoder. It takes points (N, 2) or boxes (N, 4) in cells of the mask grid, and returns
three masks for each, as logits (N, 3, H, W), and their predicted IoUs (N, 3)."""

PROMPT_BATCH_SIZE = 8
PROMPT_SPACING = 3  # cells
FEATURE_SPREAD = 3  # cells by which an object's features spill over its outline: about a patch
MIN_KEPT_QUALITY = 0.5
MIN_EXAMPLE_FIT = 0.1  # the IoU of a box and its mask's box
MIN_MASK_CELLS = 4
MAX_MASK_FRACTION = 0.6  # of the image; a larger mask is the background


@dataclass(frozen=True, eq=False)
class MaskProposal:
    """A candidate object."""

    logits: Floats
    mask: Bools
    area: int
    quality: float
    """SAM's predicted IoU times the mask's stability under a change of threshold."""
    feature: Floats
    """The normalised mean of its patches' features."""


class MaskProposer:
    """Prompts SAM where asked, and collects the masks that may be objects."""

    def __init__(
        self,
        patches: PatchFeatures,
        shape: tuple[int, int],
        decode: MaskDecoder,
        center: Floats | None = None,
    ) -> None:
        """`shape` is the height and width of the mask grid. `center` is subtracted from every
        feature: by default their mean, which tiles must share for their features to be comparable.
        """
        tokens = normalize(patches.tokens)
        self.center = tokens.mean(axis=(0, 1)) if center is None else center
        self._tokens = normalize(tokens - self.center)
        self._decode = decode
        self._prompted = np.zeros(shape, bool)
        self.shape = shape
        self.attention = resize_map(patches.attention / patches.attention.mean(), shape)
        self.proposals: list[MaskProposal] = []
        self._intersections: dict[tuple[MaskProposal, MaskProposal], int] = {}

    def similarity_map(self, feature: Floats) -> Floats:
        return resize_map(self._tokens @ feature, self.shape)

    def overlap(self, first: MaskProposal, second: MaskProposal) -> float:
        """Return the fraction of the smaller mask that the other covers."""
        if (first, second) not in self._intersections:
            self._intersections[first, second] = int(np.count_nonzero(first.mask & second.mask))
        return self._intersections[first, second] / max(1, min(first.area, second.area))

    def surroundings(self, proposal: MaskProposal) -> Floats:
        """Return the feature of a ring around a mask, beyond the reach of its own features."""
        near = dilate(proposal.mask, FEATURE_SPREAD - 1)
        return self._pool(dilate(proposal.mask, 2 * FEATURE_SPREAD) & ~near)

    def union(self, proposals: Iterable[MaskProposal]) -> Bools:
        masks = [np.zeros(self.shape, bool), *(proposal.mask for proposal in proposals)]
        return np.asarray(np.any(masks, axis=0))

    def add_example(self, box: Box) -> MaskProposal:
        """Propose the mask that best fills a box, whatever its quality, or else the box."""
        (logits,), (ious,) = self._decode(np.array([box], np.float32))
        fits = iou(as_boxes([mask_box(each > 0) for each in logits]), as_boxes(box))[:, 0]
        best = int(np.argmax(fits + ious))
        chosen = logits[best]
        if fits[best] < MIN_EXAMPLE_FIT:  # the box is too small for SAM, or holds no object
            left, top = np.floor(box[:2]).astype(int)
            right, bottom = np.ceil(box[2:]).astype(int)
            chosen = np.full(self.shape, -2, np.float32)
            chosen[top:bottom, left:right] = 2
        self.proposals.append(self._describe(chosen, ious[best] * (fits[best] >= MIN_EXAMPLE_FIT)))
        return self.proposals[-1]

    def prompt(self, priority: Floats, limit: int, covered: Callable[[], Bools]) -> bool:
        """Prompt at the cells of positive `priority`, highest first, skipping `covered()` ones.

        Returns whether there was no such cell left, after at most `limit` prompts.
        """
        ys, xs = np.indices(self.shape)
        for _ in range(limit // PROMPT_BATCH_SIZE):
            remaining = np.where(self._prompted | dilate(covered(), FEATURE_SPREAD), 0, priority)
            points: list[tuple[float, float]] = []
            while len(points) < PROMPT_BATCH_SIZE and remaining.max() > 0:
                y, x = divmod(int(remaining.argmax()), self.shape[1])
                points.append((x + 0.5, y + 0.5))
                distance = np.hypot(ys - y, xs - x)
                self._prompted |= distance <= PROMPT_SPACING
                remaining[distance <= 2 * PROMPT_SPACING] = 0  # probably the same object
            if not points:
                return True
            logits, ious = self._decode(np.array(points, np.float32))
            found = map(self._describe, logits.reshape(-1, *self.shape), ious.ravel().tolist())
            self.proposals += filter(_may_be_object, found)
        return False

    def _describe(self, logits: Floats, predicted_iou: float) -> MaskProposal:
        mask = logits > 0
        stability = np.count_nonzero(logits > 1) / max(1, int(np.count_nonzero(logits > -1)))
        quality = float(min(predicted_iou, 1) * stability)
        return MaskProposal(logits, mask, int(mask.sum()), quality, self._pool(mask))

    def _pool(self, mask: Bools) -> Floats:
        coverage = resize_map(mask.astype(np.float32), self._tokens.shape, PIL.Resampling.BOX)
        return normalize(np.tensordot(coverage, self._tokens, 2))


def _may_be_object(proposal: MaskProposal) -> bool:
    fits = MIN_MASK_CELLS <= proposal.area <= MAX_MASK_FRACTION * proposal.mask.size
    return fits and proposal.quality >= MIN_KEPT_QUALITY


def normalize(vectors: Floats) -> Floats:
    lengths = np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-6)
    return np.asarray(vectors / lengths, np.float32)


def resize_map(
    values: Floats, shape: tuple[int, ...], resample: PIL.Resampling = PIL.Resampling.BICUBIC
) -> Floats:
    return np.array(PIL.fromarray(values).resize((shape[1], shape[0]), resample))


def dilate(mask: Bools, cells: int) -> Bools:
    for axis in (0, 1):
        padded = np.pad(mask, [(cells, cells) if each == axis else (0, 0) for each in (0, 1)])
        mask = np.asarray(sliding_window_view(padded, 2 * cells + 1, axis).any(axis=-1))
    return mask
