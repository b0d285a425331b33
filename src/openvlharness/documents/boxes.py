"""Comparing the boxes of a page's text and shapes. `axis` is `X` or `Y`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

from openvlharness.media.geometry import Box

X, Y = 0, 1


class Located(Protocol):
    """Anything that has a box, such as a text region or a table."""

    @property
    def box(self) -> Box: ...


LocatedT = TypeVar("LocatedT", bound=Located)


def center(box: Box, axis: int) -> float:
    return (box[axis] + box[axis + 2]) / 2


def extent(box: Box, axis: int) -> float:
    return box[axis + 2] - box[axis]


def height(box: Box) -> float:
    """Return a box's height, but at least 1, so that distances can be divided by it."""
    return max(1.0, extent(box, Y))


def gap(a: Box, b: Box, axis: int) -> float:
    """Return the distance between two boxes along an axis, which is negative if they overlap."""
    return max(a[axis], b[axis]) - min(a[axis + 2], b[axis + 2])


def row_offset(a: Box, b: Box) -> float:
    """Return the vertical distance between two boxes' centres, in heights of the taller one."""
    return abs(a[1] + a[3] - b[1] - b[3]) / 2 / max(height(a), height(b))


def contains(outer: Box, inner: Box) -> bool:
    """Whether the centre of `inner` lies in `outer`."""
    return outer[0] <= center(inner, X) <= outer[2] and outer[1] <= center(inner, Y) <= outer[3]


def outside(items: Iterable[LocatedT], boxes: Sequence[Box]) -> list[LocatedT]:
    """Return the items whose centres lie in none of the boxes."""
    return [item for item in items if not any(contains(box, item.box) for box in boxes)]


def grow(box: Box, margin: float) -> Box:
    return box[0] - margin, box[1] - margin, box[2] + margin, box[3] + margin


def window(box: Box) -> tuple[slice, slice]:
    """Return the index of a box's pixels in an array."""
    left, top, right, bottom = (max(0, round(side)) for side in box)
    return slice(top, bottom), slice(left, right)
