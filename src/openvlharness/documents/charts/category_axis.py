"""The horizontal axis of a line chart: its labels, and the positions of the data points."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from openvlharness.documents.boxes import X, center, extent, gap
from openvlharness.documents.charts.labels import (
    is_rotated,
    join_wrapped,
    slanted_anchors,
    split_words,
    text_row_below,
)
from openvlharness.documents.charts.line_shapes import TracedLine
from openvlharness.documents.charts.picture import split_where
from openvlharness.documents.charts.scales import find_numbers
from openvlharness.media.detections import TextRegion
from openvlharness.media.document import TableCell
from openvlharness.media.geometry import Box, union

WHOLE_NUMBER = re.compile(r"(?P<short>['’‘`])?(?P<digits>\d{1,4})\**")
YEAR_LABEL = re.compile(r"(1[6-9]|20|['’‘`])\d\d\b")
MIN_POINT_SPACING = 3  # pixels
MAX_ROWS_SEARCHED = 6


def find_tick_labels(
    regions: Sequence[TextRegion], stroke: Box, others: Sequence[Box], em: float, *, has_axis: bool
) -> list[TextRegion]:
    """Find the first row of text under a stroke that may label its axis, from left to right."""
    left, top, right, bottom = stroke
    for _ in range(MAX_ROWS_SEARCHED):
        row = text_row_below(regions, (left - em, top, right + em, bottom), em)
        if not row:
            break
        labels = _split_row(row, right - left, em)
        box = union(label.box for label in labels)
        values = [number.value for number in find_numbers(labels)]
        # Values that are printed along a flat line are a row too.
        is_ticks = len(values) < 0.8 * len(labels) or (has_axis and _is_increasing(values))
        is_ticks |= 2 * sum(bool(YEAR_LABEL.match(label.text)) for label in labels) > len(labels)
        is_ticks &= not any(
            gap(other, box, X) < 0 and other[1] - em < box[3] and box[1] + em / 2 < other[3]
            for other in others
        )
        if len(labels) > 1 and is_ticks and -gap(box, stroke, X) > 0.6 * (right - left):
            level = [r for r in regions if abs(r.box[1] - box[1]) < 0.5 * em and r not in row]
            return _extend_row(labels, _split_row(level, right - left, em), em)
        bottom = min(region.box[1] for region in row) + 1.2 * em
    return []


def _is_increasing(values: Sequence[float]) -> bool:
    return len(values) > 1 and bool((np.diff(values) > 0).mean() > 0.8)


def _split_row(row: Sequence[TextRegion], width: float, em: float) -> list[TextRegion]:
    """Join the lines of wrapped labels, and split the labels that OCR has run together."""
    labels: list[TextRegion] = []
    for region in row:
        words = split_words(region)
        is_run = all(WHOLE_NUMBER.fullmatch(word.text) for word in words)
        is_long = len(words) > 3 and extent(region.box, X) > 0.3 * width
        is_run |= is_long and len(region.text) < 5 * len(words)
        labels += words if is_run and not is_rotated(region, em) else [region]
    if not any(is_rotated(label, em) for label in labels):
        labels = join_wrapped(labels, em)
    return sorted(labels, key=lambda label: label.box[2])


def _extend_row(labels: list[TextRegion], level: list[TextRegion], em: float) -> list[TextRegion]:
    """Add the labels that continue a row beyond the stroke, since other lines may be longer."""
    pitch = float(np.median(np.diff([center(label.box, X) for label in labels])))
    for label in sorted(level, key=lambda label: gap(label.box, labels[0].box, X)):
        offset = min(abs(center(label.box, X) - center(labels[end].box, X)) for end in (0, -1))
        if offset < 1.3 * pitch and extent(label.box, X) < pitch + em:
            labels = sorted([*labels, label], key=lambda label: label.box[2])
    return labels


class CategoryAxis:
    """A row of tick labels under some lines."""

    def __init__(
        self, labels: Sequence[TextRegion], lines: Sequence[TracedLine], em: float
    ) -> None:
        self.labels, self.lines, self.em = labels, lines, em
        self.start, self.end = min(line.start for line in lines), max(line.end for line in lines)
        self.markers = self._merge([x for line in lines for x in line.markers])
        self.ticks = self._find_ticks()
        self.pitch = float(np.median(np.diff(self.ticks)))
        self.numbering = self._fit_numbering()
        """The slope and intercept that give a position's number, if the axis counts years, say."""

    def _merge(self, positions: Sequence[float]) -> list[float]:
        xs = np.sort(positions)
        groups = split_where(xs, np.diff(xs) > 0.3 * self.em)
        return [float(np.median(group)) for group in groups if len(group)]

    def _find_ticks(self) -> list[float]:
        """Find each label's position."""
        ticks = np.array([center(label.box, X) for label in self.labels])
        known = np.array([self.start, *self.markers, self.end])
        if np.mean([is_rotated(label, self.em) for label in self.labels]) > 0.5:
            options = slanted_anchors(self.labels, self.em)
            ticks = min(options, key=lambda xs: np.std(np.diff(xs)) + abs(xs[0] - self.start))
        # Labels are only roughly centred, so move them onto the data points that they are near.
        nearest = known[np.abs(ticks[:, None] - known).argmin(axis=1)]
        is_near = np.abs(nearest - ticks) < min(0.8 * self.em, 0.4 * np.median(np.diff(ticks)))
        if is_near.any():
            ticks = np.where(is_near, nearest, ticks + np.median((nearest - ticks)[is_near]))
        return list(map(float, ticks))

    def _fit_numbering(self) -> tuple[float, float] | None:
        points = []
        for tick, label in zip(self.ticks, self.labels, strict=True):
            if match := WHOLE_NUMBER.fullmatch(label.text):
                number = int(match["digits"])
                century = (1900 if number > 40 else 2000) if match["short"] else 0
                points.append((tick, number + century))
        if len(points) < max(2, 0.7 * len(self.labels)):
            return None
        xs, numbers = np.array(points).T
        slope = float(np.median(np.diff(numbers) / np.diff(xs).clip(1)))
        if slope <= 0:
            return None
        offsets = numbers - slope * xs
        fits = np.abs(offsets - np.median(offsets)) < slope * 0.7 * self.em
        if fits.sum() < max(2, 0.8 * len(xs)):
            return None
        slope, intercept = np.polyfit(xs[fits], numbers[fits], 1)
        return float(slope), float(intercept)

    def find_points(self, slack: float) -> tuple[list[float], bool]:
        """Find the data points' positions, and whether the lines have no others."""
        reach = min(0.8 * self.em, 0.45 * self.pitch)
        ticks = [
            x for x in self._fill_gaps(self.ticks) if self.start - reach < x < self.end + reach
        ]
        options = [ticks]
        if self.numbering and 1 / self.numbering[0] >= MIN_POINT_SPACING:
            slope, intercept = self.numbering
            first, last = (round(slope * x + intercept) for x in (self.start, self.end))
            options.append([(number - intercept) / slope for number in range(first, last + 1)])
        fallback = options[-1]
        if len(self.markers) > 1:
            markers = self._merge([self.start, *self.markers, self.end])
            is_marked = [min(abs(x - marker) for marker in markers) < reach for x in ticks]
            # Where nearly every tick has a marker, the rest are hidden.
            hidden = [x for x, marked in zip(ticks, is_marked, strict=True) if not marked]
            if len(hidden) < 0.3 * len(ticks):
                markers = self._fill_gaps(sorted(markers + hidden))
            if all(cell.text for cell in self.categories(markers)):
                options.insert(0, markers)
            else:
                options.append(markers)
        for points in options:
            # A line through every year is nearly straight between the labelled ones too.
            limit = 0.3 * slack if points is ticks and len(fallback) > len(ticks) else slack
            if all(line.is_explained_by(points, slack, limit) for line in self.lines):
                return points, True
        # A smoothed line is not straight between its points, but its markers show where they are.
        is_regular = len(self.markers) == len(ticks) > 2 and options[0] is not ticks
        return (options[0], True) if is_regular else (fallback, False)

    def _fill_gaps(self, positions: Sequence[float]) -> list[float]:
        """Add the positions that are missing from a series that is otherwise evenly spaced."""
        steps = np.diff(positions) / max(1, np.median(np.diff(positions)))
        if np.abs(steps - steps.round()).max() > 0.2 or (steps.round() == 1).mean() < 0.7:
            return list(positions)
        filled = [positions[0]]
        for (a, b), count in zip(pairwise(positions), steps.round(), strict=True):
            filled += np.linspace(a, b, int(count) + 1)[1:].tolist()
        return filled

    def categories(self, positions: Sequence[float]) -> list[TableCell]:
        """Make the cell of each data point's category, which is empty if that has no label."""
        cells = [self._category(x, 0.45 * float(np.diff(positions).min())) for x in positions]
        texts = [cell.text for cell in cells]
        # Two points in one year are not told apart, unlike the months of two years.
        return [
            TableCell("", cell.box) if self.numbering and texts.count(cell.text) > 1 else cell
            for cell in cells
        ]

    def _category(self, x: float, reach: float) -> TableCell:
        index = int(np.abs(np.array(self.ticks) - x).argmin())
        label, reach = self.labels[index], min(0.8 * self.em, reach)
        box = x - self.em / 2, label.box[1], x + self.em / 2, label.box[1] + self.em
        if self.numbering:
            slope, intercept = self.numbering
            number, reach = slope * x + intercept, min(reach, 0.45 / slope)
            text = str(round(number))
            is_printed = abs(self.ticks[index] - x) < reach
            if is_printed and label.text.startswith(text):
                return TableCell(label.text, label.box)
            is_whole = abs(number - round(number)) < 0.35 and 1 / slope >= MIN_POINT_SPACING
            if is_whole:
                return TableCell(text, label.box if is_printed else box)
        if abs(self.ticks[index] - x) < reach:
            return TableCell(label.text, label.box)
        return TableCell("", box)
