"""Results of detection, segmentation and OCR: boxes, run-length encoded masks and transcripts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.media.geometry import Box, Boxes, as_boxes, clip_boxes, iou
from openvlharness.media.image import Image


@dataclass(frozen=True)
class RleMask:
    """COCO's encoding: alternating runs of off and on, down each column in turn."""

    width: int
    height: int
    runs: tuple[int, ...]

    @classmethod
    def from_array(cls, array: NDArray[np.bool_]) -> RleMask:
        flat = np.asarray(array, dtype=bool).ravel(order="F")
        edges = np.flatnonzero(np.diff(flat, prepend=False))
        runs = np.diff(edges, prepend=0, append=flat.size)
        return cls(array.shape[1], array.shape[0], tuple(runs.tolist()))

    @classmethod
    def from_counts(cls, counts: str, width: int, height: int) -> RleMask:
        """The reverse of `counts`."""
        runs: list[int] = []
        value = shift = 0
        for character in counts:
            if not 0 <= (bits := ord(character) - 48) < 64 or shift > 60:
                raise ValueError("a mask is not in COCO's compressed form")
            value, shift = value | (bits & 0x1F) << shift, shift + 5
            if not bits & 0x20:
                value -= 1 << shift if bits & 0x10 else 0
                runs.append(value + runs[-2] if len(runs) > 2 else value)
                value = shift = 0
        if shift or min(runs, default=0) < 0 or sum(runs) != width * height:
            raise ValueError(f"a mask does not fit a {width}x{height} image")
        return cls(width, height, tuple(runs))

    def array(self) -> NDArray[np.bool_]:
        flat = np.repeat(np.arange(len(self.runs)) % 2 == 1, self.runs)
        return flat.reshape((self.height, self.width), order="F")

    @property
    def area(self) -> int:
        return sum(self.runs[1::2])

    def intersection_area(self, other: RleMask) -> int:
        """The pixels in both masks, which have one size. Neither is unpacked."""
        mine, theirs = np.cumsum(self.runs), np.cumsum(other.runs)
        edges = np.union1d(mine, theirs)
        on = np.searchsorted(mine, edges, "right") & np.searchsorted(theirs, edges, "right") & 1
        return int(np.diff(edges) @ on[:-1])

    @property
    def counts(self) -> str:
        """COCO's compressed string: each run less the one two before, five bits to a character."""
        characters = []
        for index, run in enumerate(self.runs):
            value = run - self.runs[index - 2] if index > 2 else run
            more = True
            while more:
                bits, value = value & 0x1F, value >> 5
                more = value != (-1 if bits & 0x10 else 0)
                characters.append(chr(48 + (bits | 0x20 if more else bits)))
        return "".join(characters)


@dataclass(frozen=True, eq=False)
class Detections:
    """What `model` found for `query`. Boxes are left, top, right, bottom in `image`'s pixels.

    `unchecked` is the part of the query that the model could not tell apart, such as "red" for a
    detector that only knows "cup". `best_guess` is the likeliest candidate when none was confident.
    """

    image: Image
    query: str
    boxes: Boxes
    scores: NDArray[np.float64]
    labels: tuple[str, ...]
    model: str = ""
    masks: tuple[RleMask, ...] | None = field(default=None, repr=False)
    unchecked: str = ""
    best_guess: Detections | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        boxes, scores = as_boxes(self.boxes), np.asarray(self.scores, dtype=np.float64).ravel()
        masks = len(boxes if self.masks is None else self.masks)
        if not len(boxes) == len(scores) == len(self.labels) == masks:
            raise ValueError("boxes, scores, labels and masks must be equally many")
        if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
            raise ValueError("boxes and scores must be finite")
        in_order = as_boxes(np.sort(boxes.reshape(-1, 2, 2), axis=1))
        object.__setattr__(self, "boxes", clip_boxes(in_order, self.image.size))
        object.__setattr__(self, "scores", scores)
        object.__setattr__(self, "labels", tuple(self.labels))

    def __len__(self) -> int:
        return len(self.boxes)

    def select(self, rows: Sequence[int] | NDArray[np.intp]) -> Detections:
        rows = np.asarray(rows, dtype=np.intp)
        return replace(
            self,
            boxes=self.boxes[rows],
            scores=self.scores[rows],
            labels=tuple(self.labels[row] for row in rows),
            masks=None if self.masks is None else tuple(self.masks[row] for row in rows),
        )

    def sort_left_to_right(self) -> Detections:
        return self.select(np.argsort(self.boxes[:, 0], kind="stable"))

    def nms(self, iou_threshold: float) -> Detections:
        """By falling score, less each box whose IoU with a better one is above `overlap`."""
        overlaps = iou(self.boxes, self.boxes)
        kept: list[int] = []
        for row in np.argsort(-self.scores, kind="stable"):
            if not (overlaps[row, kept] > iou_threshold).any():
                kept.append(int(row))
        return self.select(kept)

    def to_original_image(self) -> Detections:
        """The same objects in the pixels of the photo that `image` was cut from."""
        if self.image.parent is None:
            return self
        original, transform = self.image.original, self.image.to_original
        region = np.rint(transform(as_boxes((0, 0, *self.image.size)))[0]).astype(int).tolist()
        return replace(
            self,
            image=original,
            boxes=transform(self.boxes),
            masks=self.masks and tuple(_paste_mask(mask, region, original) for mask in self.masks),
            best_guess=None if self.best_guess is None else self.best_guess.to_original_image(),
        )


def _paste_mask(mask: RleMask, region: Sequence[int], image: Image) -> RleMask:
    left, top, right, bottom = region
    size = max(1, right - left), max(1, bottom - top)
    canvas = PIL.new("1", image.size)
    canvas.paste(PIL.fromarray(mask.array()).resize(size, PIL.Resampling.NEAREST), (left, top))
    return RleMask.from_array(np.asarray(canvas))


@dataclass(frozen=True)
class TextRegion:
    text: str
    box: Box
    score: float


@dataclass(frozen=True)
class Transcript:
    """`text` is in reading order, a row to a line. Some readers give no `regions`."""

    image: Image
    text: str
    regions: tuple[TextRegion, ...] = ()
    model: str = ""
