"""Cutting runs of text, and comparing their positions."""

from __future__ import annotations

from openvlharness.media.detections import TextRegion
from openvlharness.media.geometry import Box


def slice_region(region: TextRegion, start: int, end: int | None = None) -> TextRegion:
    """Return part of a region, without the spaces around it."""
    part = region.text[start:end]
    start += len(part) - len(part.lstrip())
    return region.slice(start, start + len(part.strip()))


def height(box: Box) -> float:
    return max(1.0, box[3] - box[1])


def row_offset(a: Box, b: Box) -> float:
    """Return the vertical distance between two boxes' centres, in heights of the taller one."""
    return abs(a[1] + a[3] - b[1] - b[3]) / 2 / max(height(a), height(b))


def column_overlap(a: Box, b: Box) -> float:
    """Return the width that two boxes share, which is negative if they are apart."""
    return min(a[2], b[2]) - max(a[0], b[0])


def contains_center(outer: Box, inner: Box) -> bool:
    x, y = (inner[0] + inner[2]) / 2, (inner[1] + inner[3]) / 2
    return outer[0] <= x <= outer[2] and outer[1] <= y <= outer[3]
