"""The marks of a form that are not text: underlined blanks, cell borders and input boxes."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.documents.boxes import window
from openvlharness.media.geometry import Box

Mask = NDArray[np.bool_]

MIN_EDGE_CONTRAST = 24
MIN_INK_CONTRAST = 60
MIN_RULE_LENGTH = 2.5  # in line heights; the strokes of letters are shorter
MIN_BORDER_LENGTH = 0.95


def find_runs(mask: Mask) -> NDArray[np.intp]:
    """Return the row, start and end of each horizontal run of true values, as an N x 3 array."""
    mask = np.atleast_2d(mask)
    padded = np.zeros((len(mask), mask.shape[1] + 2), bool)  # `np.pad` is far slower
    padded[:, 1:-1] = mask
    rows, columns = np.divmod(np.flatnonzero(padded[:, 1:] != padded[:, :-1]), padded.shape[1] - 1)
    return np.column_stack([rows[::2], columns[::2], columns[1::2]])


def _straight_edges(gray: NDArray[np.int16], min_length: float) -> Mask:
    """Mark the long horizontal edges. Edges, unlike dark pixels, also work on a dark theme."""
    step = np.zeros_like(gray)
    step[1:-1] = gray[2:] - gray[:-2]
    edges = np.zeros(gray.shape, bool)
    for side in (step > MIN_EDGE_CONTRAST, step < -MIN_EDGE_CONTRAST):
        runs = find_runs(side)
        for row, start, end in runs[runs[:, 2] - runs[:, 1] >= min_length]:
            edges[row, start:end] = True
    return edges


class FormMarks:
    """The ruled lines and ink of a page. Without pixels, it is a blank page."""

    def __init__(self, pixels: PIL.Image | None, line_height: float) -> None:
        self._line_height = line_height
        self._gray = np.asarray(pixels.convert("L") if pixels else [[255]], np.int16)
        self._rules = _straight_edges(self._gray, MIN_RULE_LENGTH * line_height)
        self._rule_runs = find_runs(self._rules)
        self._borders = _straight_edges(self._gray.T.copy(), MIN_BORDER_LENGTH * line_height).T

    def ruled_share(self, box: Box) -> float:
        """Return the fraction of a box's width that horizontal lines cross."""
        rules = self._rules[window(box)]
        return float(rules.any(axis=0).mean()) if rules.size else 0.0

    def has_border(self, box: Box) -> bool:
        """Whether a vertical line runs through the whole height of a box."""
        borders = self._borders[window(box)]
        return bool(borders.size and borders.any(axis=1).mean() > 0.9)

    def has_ink(self, box: Box) -> bool:
        """Whether anything but ruled lines and specks is drawn in a box, such as handwriting."""
        gray = self._gray[window(box)]
        if not gray.size:
            return False
        ink = np.abs(gray - np.median(gray)) > MIN_INK_CONTRAST
        ink = ink[ink.mean(axis=1) < 0.3] & ~self._borders[window(box)].any(axis=0)
        return bool(ink.any(axis=1).sum() > 0.3 * self._line_height)

    def contrast(self, box: Box) -> float:
        """Return how far the ink in a box is from its background, in grey levels."""
        gray = self._gray[window(box)]
        return float(np.percentile(np.abs(gray - np.median(gray)), 98)) if gray.size else 0.0

    def input_box(self, near: Box) -> Box | None:
        """Find a closed rectangle for a value whose top left corner is within `near`."""
        left, top, right, bottom = (max(0, round(side)) for side in near)
        size = self._line_height
        rows, starts, _ = self._rule_runs.T
        in_reach = (top <= rows) & (rows < bottom + 8 * size) & (left <= starts) & (starts <= right)
        runs = self._rule_runs[in_reach] - (top, 0, 0)
        for row, start, end in runs[runs[:, 0] <= bottom - top][:4].tolist():
            same_width = np.abs(runs[:, 1:] - (start, end)).max(axis=1) <= 4
            for last in runs[same_width & (runs[:, 0] > row + 0.7 * size), 0][:1].tolist():
                inset = 0.3 * (last - row)  # corners may be rounded
                sides = [
                    (x - size / 2, top + row + inset, x + size / 2, top + last - inset)
                    for x in (start, end)
                ]
                if all(np.ptp(self._gray[window(side)], axis=1).min() > 8 for side in sides):
                    return start, top + row, end, top + last
        return None
