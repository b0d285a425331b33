"""Results of detection, segmentation and OCR: boxes, run-length encoded masks and transcripts."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.media.geometry import Box, Boxes, as_boxes, clip_boxes, nms, union
from openvlharness.media.image import Image


@dataclass(frozen=True)
class RleMask:
    """A binary mask in COCO's run-length encoding (RLE)."""

    width: int
    height: int
    runs: tuple[int, ...]
    """Lengths of alternating background and foreground runs, in column-major order."""

    @classmethod
    def from_array(cls, array: NDArray[np.bool_]) -> RleMask:
        flat = np.asarray(array, dtype=bool).ravel(order="F")
        edges = np.flatnonzero(np.diff(flat, prepend=False))
        runs = np.diff(edges, prepend=0, append=flat.size)
        return cls(array.shape[1], array.shape[0], tuple(runs.tolist()))

    @classmethod
    def from_counts(cls, counts: str, width: int, height: int) -> RleMask:
        """Decode a mask from COCO's compressed RLE string."""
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
        """Decode the mask to a boolean array of shape (height, width)."""
        flat = np.repeat(np.arange(len(self.runs)) % 2 == 1, self.runs)
        return flat.reshape((self.height, self.width), order="F")

    @property
    def area(self) -> int:
        return sum(self.runs[1::2])

    @property
    def bounds(self) -> Box:
        """The mask's bounding box, which is all zeros if the mask is empty."""
        return mask_box(self.array())

    def intersection_area(self, other: RleMask) -> int:
        """Count the pixels set in both of two same-sized masks, without decoding either."""
        ends, other_ends = np.cumsum(self.runs), np.cumsum(other.runs)
        edges = np.union1d(ends, other_ends)
        # A run with an odd index is foreground.
        on = np.searchsorted(ends, edges, "right") & np.searchsorted(other_ends, edges, "right") & 1
        return int(np.diff(edges) @ on[:-1])

    @property
    def counts(self) -> str:
        """COCO's compressed RLE string: delta-coded run lengths, five bits to a character."""
        characters = []
        for index, run in enumerate(self.runs):
            value = run - self.runs[index - 2] if index > 2 else run
            more = True
            while more:
                bits, value = value & 0x1F, value >> 5
                more = value != (-1 if bits & 0x10 else 0)
                characters.append(chr(48 + (bits | 0x20 if more else bits)))
        return "".join(characters)


def mask_box(mask: NDArray[np.bool_]) -> Box:
    """Return the bounding box of a boolean array, which is all zeros if nothing is set."""
    columns, rows = np.flatnonzero(mask.any(axis=0)), np.flatnonzero(mask.any(axis=1))
    if not columns.size:
        return 0, 0, 0, 0
    return float(columns[0]), float(rows[0]), float(columns[-1] + 1), float(rows[-1] + 1)


class DetectedObject(NamedTuple):
    """A single item of a `Detections`: its box, confidence, label and optional mask."""

    box: Box
    score: float
    label: str
    mask: RleMask | None


@dataclass(frozen=True, eq=False)
class Detections:
    """The objects that a detector or segmenter found in one image.

    It is indexed like an array. An integer gives one object, with `box`, `score`, `label` and
    `mask`, and so does iteration. A slice, a list of indices or a boolean mask gives a
    `Detections`:

        confident = detections[detections.scores > 0.8].nms(0.5)
    """

    image: Image
    """The image that was searched."""
    query: str
    """The phrase that was searched for."""
    boxes: Boxes
    """An (N, 4) array of left, top, right, bottom in pixels, clipped to the image."""
    scores: NDArray[np.float64]
    """The confidence of each box."""
    labels: tuple[str, ...]
    """The label of each box."""
    model: str = ""
    """The name of the model that made the detections."""
    masks: tuple[RleMask, ...] | None = field(default=None, repr=False)
    """The segmentation mask of each box, or None if the model gives no masks."""
    unchecked: str = ""
    """The words of the query that the model could not verify, such as "red" in "red cup"."""
    best_guess: Detections | None = field(default=None, repr=False)
    """The highest-scoring candidate, if none reached the confidence threshold."""
    unreliable: str = ""
    """Why the number of objects may be wrong, such as "the scene is cluttered"; else empty."""
    coarse_scene: bool = False
    """Whether the detector saw no small object of any kind, so that tiles would add nothing."""
    edited: bool = False
    """Whether a model or a user has dropped or added boxes."""

    def __post_init__(self) -> None:
        boxes, scores = as_boxes(self.boxes), np.asarray(self.scores, dtype=np.float64).ravel()
        masks = len(boxes if self.masks is None else self.masks)
        if not len(boxes) == len(scores) == len(self.labels) == masks:
            raise ValueError("boxes, scores, labels and masks must have the same length")
        if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
            raise ValueError("boxes and scores must be finite")
        sorted_corners = as_boxes(np.sort(boxes.reshape(-1, 2, 2), axis=1))
        object.__setattr__(self, "boxes", clip_boxes(sorted_corners, self.image.size))
        object.__setattr__(self, "scores", scores)
        object.__setattr__(self, "labels", tuple(self.labels))

    def __len__(self) -> int:
        return len(self.boxes)

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> DetectedObject: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | NDArray[Any]) -> Detections: ...
    def __getitem__(self, index: Any) -> DetectedObject | Detections:
        """Index like a NumPy array: by integer, slice, list of indices or boolean mask."""
        rows = np.arange(len(self))[index]
        if rows.ndim == 0:
            mask = None if self.masks is None else self.masks[rows]
            box = tuple(self.boxes[rows].tolist())
            return DetectedObject(box, float(self.scores[rows]), self.labels[rows], mask)
        return replace(
            self,
            boxes=self.boxes[rows],
            scores=self.scores[rows],
            labels=tuple(self.labels[row] for row in rows),
            masks=None if self.masks is None else tuple(self.masks[row] for row in rows),
        )

    def __iter__(self) -> Iterator[DetectedObject]:
        return (self[row] for row in range(len(self)))

    def sort_left_to_right(self) -> Detections:
        """Return the detections sorted by the left edges of their boxes."""
        return self[np.argsort(self.boxes[:, 0], kind="stable")]

    def nms(self, iou_threshold: float) -> Detections:
        """Apply class-agnostic non-maximum suppression. The result is sorted by descending score.

        Args:
            iou_threshold: A box is dropped if its IoU with a higher-scoring kept box exceeds this.
        """
        return self[nms(self.boxes, self.scores, iou_threshold)]

    def to_original_image(self) -> Detections:
        """Map detections made on a crop or resize back to the original image's coordinates."""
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
    """Resize a crop's mask to `region`, and place it in an empty mask of `image`'s size."""
    left, top, right, bottom = region
    size = max(1, right - left), max(1, bottom - top)
    canvas = PIL.new("1", image.size)
    canvas.paste(PIL.fromarray(mask.array()).resize(size, PIL.Resampling.NEAREST), (left, top))
    return RleMask.from_array(np.asarray(canvas))


@dataclass(frozen=True)
class TextRegion:
    """A run of words on one line, with its pixel box and confidence."""

    text: str
    box: Box
    score: float
    words: tuple[TextRegion, ...] = field(default=(), repr=False, compare=False)
    """Its parts in the order of `text`, each with its own box. Empty if those are unknown."""
    angle: float = field(default=0.0, repr=False, compare=False)
    """The direction of the line, in degrees clockwise from upright."""

    @classmethod
    def from_words(cls, words: Sequence[TextRegion], separator: str = " ") -> TextRegion:
        """Join words, or regions on one line, into a region."""
        text, box = separator.join(word.text for word in words), enclosing_box(words)
        return cls(text, box, min(word.score for word in words), tuple(words), words[0].angle)

    def slice(self, start: int, end: int | None = None) -> TextRegion:
        """Return the region of `text[start:end]`. Within a word, its box is interpolated."""
        start, end, _ = slice(start, end).indices(len(self.text))
        parts, offset = list[TextRegion](), 0
        for word in self.words:
            offset = self.text.find(word.text, offset)
            if offset < 0:  # the text was replaced
                parts = []
                break
            if start < offset + len(word.text) and offset < end:
                parts.append(word.slice(max(0, start - offset), end - offset))
            offset += len(word.text)
        box = enclosing_box(parts) if parts else self._interpolate(start, end)
        return TextRegion(self.text[start:end], box, self.score, tuple(parts), self.angle)

    def stripped_slice(self, start: int, end: int | None = None) -> TextRegion:
        """Return the region of `text[start:end]`, without the spaces around it."""
        part = self.text[start:end]
        start += len(part) - len(part.lstrip())
        return self.slice(start, start + len(part.strip()))

    def _interpolate(self, start: int, end: int) -> Box:
        first, last = (index / max(1, len(self.text)) for index in (start, end))
        turns = round(self.angle / 90) % 4
        if (turns >= 2) != is_right_to_left(self.text):
            first, last = 1 - last, 1 - first
        left, top, right, bottom = self.box
        if turns % 2:
            return left, top + first * (bottom - top), right, top + last * (bottom - top)
        return left + first * (right - left), top, left + last * (right - left), bottom


def enclosing_box(regions: Iterable[TextRegion]) -> Box:
    return union(region.box for region in regions)


def is_right_to_left(text: str) -> bool:
    """Whether most of a text's letters are in a right-to-left script, such as Arabic."""
    if text.isascii():
        return False
    directions = [unicodedata.bidirectional(character) for character in text]
    return directions.count("R") + directions.count("AL") > directions.count("L")


@dataclass(frozen=True)
class Transcript:
    """The text that OCR read from one image."""

    image: Image
    """The image that was read."""
    text: str
    """All the text in reading order, with one line for each printed row."""
    regions: tuple[TextRegion, ...] = ()
    """Each piece of text with its box and confidence. Empty if the OCR model gives no boxes."""
    model: str = ""
    """The name of the OCR model."""
    unreadable: tuple[Box, ...] = field(default=(), kw_only=True)
    """The places where text was seen, but could not be read."""
