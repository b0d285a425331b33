"""Boxes, the ways models write them, and the transform from a crop back to its source."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

Box = tuple[float, float, float, float]
"""Pixels: left, top, right, bottom, from the top-left corner."""

Boxes = NDArray[np.float64]
"""N boxes, one to a row."""

Size = tuple[int, int]
"""Pixels: width, height."""
Region = tuple[int, int, int, int]
"""A box of whole pixels."""

NORMALIZED_SCALE = 1000


class BoxFormat(StrEnum):
    """How a model writes a box. It comes from the profile, never from the size of the numbers."""

    XYXY = "xyxy"
    YXYX = "yxyx"

    @property
    def key(self) -> str:
        """The JSON key that models of this convention were trained on."""
        return "bbox_2d" if self is BoxFormat.XYXY else "box_2d"

    @property
    def description(self) -> str:
        order = "x1, y1, x2, y2" if self is BoxFormat.XYXY else "y1, x1, y2, x2"
        return (
            f"[{order}], each from 0 to {NORMALIZED_SCALE} across the image, origin at the top left"
        )

    def to_pixels(self, written: Sequence[float], size: tuple[int, int]) -> Box:
        """The box with its corners in order. It may lie outside the image."""
        x1, y1, x2, y2 = self._reordered(written)
        left, right = sorted(x * size[0] / NORMALIZED_SCALE for x in (x1, x2))
        top, bottom = sorted(y * size[1] / NORMALIZED_SCALE for y in (y1, y2))
        return left, top, right, bottom

    def from_pixels(self, box: Sequence[float], size: tuple[int, int]) -> list[int]:
        on_grid = (
            round(value / side * NORMALIZED_SCALE)
            for value, side in zip(box, size * 2, strict=True)
        )
        return [
            int(value)
            for value in self._reordered([min(max(v, 0), NORMALIZED_SCALE) for v in on_grid])
        ]

    def _reordered(self, box: Sequence[float]) -> Box:
        a, b, c, d = box
        return (a, b, c, d) if self is BoxFormat.XYXY else (b, a, d, c)


@dataclass(frozen=True)
class BoxTransform:
    """Takes a derived image's pixels to those of the image it came from: scale, then shift."""

    scale_x: float = 1.0
    scale_y: float = 1.0
    left: float = 0.0
    top: float = 0.0

    def __call__(self, boxes: Boxes) -> Boxes:
        scale = np.array([self.scale_x, self.scale_y] * 2)
        return as_boxes(boxes * scale + np.array([self.left, self.top] * 2))

    def then(self, outer: BoxTransform) -> BoxTransform:
        return BoxTransform(
            self.scale_x * outer.scale_x,
            self.scale_y * outer.scale_y,
            self.left * outer.scale_x + outer.left,
            self.top * outer.scale_y + outer.top,
        )


def as_boxes(boxes: object) -> Boxes:
    return np.asarray(boxes, dtype=np.float64).reshape(-1, 4)


def clip_boxes(boxes: Boxes, size: tuple[int, int]) -> Boxes:
    return np.clip(boxes, 0, size * 2)


def box_areas(boxes: Boxes) -> NDArray[np.float64]:
    sides = np.maximum(boxes[..., 2:] - boxes[..., :2], 0)
    return sides[..., 0] * sides[..., 1]


def intersection_areas(a: Boxes, b: Boxes) -> NDArray[np.float64]:
    """The area that each box of `a` shares with each box of `b`."""
    corners = np.maximum(a[:, None, :2], b[None, :, :2]), np.minimum(a[:, None, 2:], b[None, :, 2:])
    return box_areas(np.concatenate(corners, axis=-1))


def iou(a: Boxes, b: Boxes) -> NDArray[np.float64]:
    shared = intersection_areas(a, b)
    return shared / np.maximum(box_areas(a)[:, None] + box_areas(b)[None, :] - shared, 1e-9)


def scale_size(size: Size, factor: float) -> Size:
    """A sliver keeps at least a pixel."""
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))


def fit_size(size: Size, max_side: float) -> Size:
    """Shrunk, if need be, until neither side is longer than `side`."""
    return scale_size(size, min(1, max_side / max(size)))
