"""Bounding-box geometry: coordinate formats, transforms between images, IoU and NMS."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

Box = tuple[float, float, float, float]
"""A bounding box in pixels: left, top, right, bottom, measured from the top-left corner."""

Boxes = NDArray[np.float64]
"""An (N, 4) array with one `Box` in each row."""

Size = tuple[int, int]
"""An image size in pixels: width, height."""

Region = tuple[int, int, int, int]
"""A `Box` with integer coordinates."""

NORMALIZED_SCALE = 1000


class BoxFormat(StrEnum):
    """The coordinate order in which a model writes boxes, normalized to the range 0 to 1000.

    The format comes from the model's profile. It is never guessed from the numbers.
    """

    XYXY = "xyxy"
    YXYX = "yxyx"

    @property
    def key(self) -> str:
        """The JSON key for boxes that models using this format were trained on."""
        return "bbox_2d" if self is BoxFormat.XYXY else "box_2d"

    @property
    def description(self) -> str:
        """The format in words, for prompts."""
        order = "x1, y1, x2, y2" if self is BoxFormat.XYXY else "y1, x1, y2, x2"
        return (
            f"[{order}], each from 0 to {NORMALIZED_SCALE} across the image, origin at the top left"
        )

    def to_pixels(self, box: Sequence[float], size: tuple[int, int]) -> Box:
        """Convert a model's box to pixels, with sorted corners. It is not clipped to the image."""
        x1, y1, x2, y2 = self._swap_if_yxyx(box)
        left, right = sorted(x * size[0] / NORMALIZED_SCALE for x in (x1, x2))
        top, bottom = sorted(y * size[1] / NORMALIZED_SCALE for y in (y1, y2))
        return left, top, right, bottom

    def from_pixels(self, box: Sequence[float], size: tuple[int, int]) -> list[int]:
        """Convert a pixel box to this format, clipped to the image."""
        fractions = [value / side for value, side in zip(box, size * 2, strict=True)]
        rounded = (round(value * NORMALIZED_SCALE) for value in self._swap_if_yxyx(fractions))
        return [min(max(value, 0), NORMALIZED_SCALE) for value in rounded]

    def _swap_if_yxyx(self, box: Sequence[float]) -> Box:
        a, b, c, d = box
        return (a, b, c, d) if self is BoxFormat.XYXY else (b, a, d, c)


@dataclass(frozen=True)
class BoxTransform:
    """An affine map of boxes from a crop, resize or rotation to its source image.

    A rotated box becomes the upright box around it.
    """

    scale_x: float = 1.0
    scale_y: float = 1.0
    left: float = 0.0
    top: float = 0.0
    shear_x: float = 0.0
    """How much x grows with y."""
    shear_y: float = 0.0

    @classmethod
    def from_matrix(cls, matrix: NDArray[np.float64]) -> BoxTransform:
        (scale_x, shear_x, left), (shear_y, scale_y, top) = matrix[:2].tolist()
        return cls(scale_x, scale_y, left, top, shear_x, shear_y)

    @property
    def matrix(self) -> NDArray[np.float64]:
        """The 3 x 3 matrix that maps the column vector (x, y, 1)."""
        x, y = [self.scale_x, self.shear_x, self.left], [self.shear_y, self.scale_y, self.top]
        return np.array([x, y, [0, 0, 1]], np.float64)

    def __call__(self, boxes: Boxes) -> Boxes:
        corners = as_boxes(boxes)[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
        points = corners @ self.matrix[:2, :2].T + [self.left, self.top]
        return np.concatenate([points.min(axis=1), points.max(axis=1)], axis=1)

    def inverse(self) -> BoxTransform:
        return BoxTransform.from_matrix(np.linalg.inv(self.matrix).astype(np.float64))

    def then(self, outer: BoxTransform) -> BoxTransform:
        """Compose two transforms: this one is applied first, then `outer`."""
        return BoxTransform.from_matrix(outer.matrix @ self.matrix)


def rotate_size(size: Size, degrees: float) -> tuple[Size, BoxTransform]:
    """Return the size of an image rotated counterclockwise, and the transform back from it."""
    cos, sin = np.round([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], 12)
    back = np.array([[cos, -sin], [sin, cos]])
    width, height = np.ceil(np.abs(back) @ size).astype(int).tolist()
    shift = (size - back @ (width, height)) / 2
    return (width, height), BoxTransform.from_matrix(np.column_stack([back, shift]))


def as_boxes(boxes: object) -> Boxes:
    return np.asarray(boxes, dtype=np.float64).reshape(-1, 4)


def union(boxes: Iterable[Sequence[float]]) -> Box:
    """Return the smallest box that encloses one or more boxes."""
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def clip_boxes(boxes: Boxes, size: tuple[int, int]) -> Boxes:
    return np.clip(boxes, 0, size * 2)


def box_areas(boxes: Boxes) -> NDArray[np.float64]:
    sides = np.maximum(boxes[..., 2:] - boxes[..., :2], 0)
    return sides[..., 0] * sides[..., 1]


def intersection_areas(a: Boxes, b: Boxes) -> NDArray[np.float64]:
    """Pairwise intersection areas of two sets of boxes, as a (len(a), len(b)) matrix."""
    corners = np.maximum(a[:, None, :2], b[None, :, :2]), np.minimum(a[:, None, 2:], b[None, :, 2:])
    return box_areas(np.concatenate(corners, axis=-1))


def iou(a: Boxes, b: Boxes) -> NDArray[np.float64]:
    """Pairwise intersection over union of two sets of boxes, as a (len(a), len(b)) matrix."""
    intersection = intersection_areas(a, b)
    union_area = box_areas(a)[:, None] + box_areas(b)[None, :] - intersection
    return intersection / np.maximum(union_area, 1e-9)


def nms(boxes: Boxes, scores: NDArray[np.float64], iou_threshold: float) -> list[int]:
    """Greedy non-maximum suppression. Returns the indices of the kept boxes, best score first."""
    overlaps = iou(boxes, boxes)
    keep: list[int] = []
    for index in np.argsort(-scores, kind="stable").tolist():
        if not (overlaps[index, keep] > iou_threshold).any():
            keep.append(index)
    return keep


def scale_size(size: Size, factor: float) -> Size:
    """Multiply an image size by `factor`, keeping each side at least one pixel long."""
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))


def fit_size(size: Size, max_side: float) -> Size:
    """Scale an image size down, if necessary, so that neither side exceeds `max_side`."""
    return scale_size(size, min(1, max_side / max(size)))


def grid_size(size: Size, cell_count: int) -> Size:
    """Return the columns and rows of a grid of about `cell_count` square cells over an image."""
    rows = min(max(1, round((cell_count * size[1] / size[0]) ** 0.5)), cell_count)
    return round(cell_count / rows), rows
