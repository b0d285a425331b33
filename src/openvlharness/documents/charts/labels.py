"""A chart's words: its category labels, legend, title and axis titles."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from openvlharness.documents.boxes import X, Y, center, contains, extent, gap, grow, outside, window
from openvlharness.documents.charts.picture import (
    ChartPicture,
    Color,
    color_distance,
    components,
    median_color,
    pair_cheapest,
)
from openvlharness.media.detections import TextRegion
from openvlharness.media.document import TableCell
from openvlharness.media.geometry import Box, as_boxes, union

BULLETS = " ·•●■▪◆□○-–—_|"
LEGEND_COLOR_TOLERANCE = 45
MAX_TITLE_LINES = 6
WORD = re.compile(r"(?:19|20)\d\d(?=(?:19|20)\d\d)|\S*?[a-z]{2}(?=[A-Z][a-z])|\S+")
YEAR = re.compile(r"(1[6-9]|20)\d\d")


def join_lines(lines: Sequence[TextRegion]) -> TextRegion:
    text = re.sub(r"(?<=\w-) ", "", " ".join(line.text.strip() for line in lines))
    return TextRegion(
        text.strip(" ·•"), union(line.box for line in lines), min(line.score for line in lines)
    )


def split_words(region: TextRegion) -> list[TextRegion]:
    """Split a line into its words, also where OCR has joined years or capitalised words."""
    return [region.slice(*match.span()) for match in re.finditer(WORD, region.text)]


def is_rotated(region: TextRegion, em: float) -> bool:
    height = extent(region.box, Y)
    is_tall = height > 1.25 * em and height > 0.45 * extent(region.box, X)
    return len(region.text) > 2 and (is_tall or abs(math.sin(math.radians(region.angle))) > 0.25)


def group_lines(regions: Iterable[TextRegion], em: float) -> list[list[TextRegion]]:
    """Group the lines of each wrapped label."""
    blocks: list[list[TextRegion]] = []
    for region in sorted(regions, key=lambda region: center(region.box, Y)):
        block = next((block for block in blocks if _continues(block[-1], region, em)), None)
        if block is None:
            blocks.append([region])
        else:
            block.append(region)
    return blocks


def join_wrapped(regions: Iterable[TextRegion], em: float) -> list[TextRegion]:
    """Join the lines of each wrapped label."""
    return [join_lines(lines) for lines in group_lines(regions, em)]


def slanted_anchors(labels: Sequence[TextRegion], em: float) -> list[NDArray[np.float64]]:
    """Where the ticks of slanted labels may be: at their ends, their starts or their centres."""
    lefts, _, rights, _ = as_boxes([label.box for label in labels]).T
    return [rights - 0.4 * em, lefts + 0.4 * em, (lefts + rights) / 2]


def _continues(line: TextRegion, below: TextRegion, em: float) -> bool:
    a, b = line.box, below.box
    offset = min(abs(a[0] - b[0]), abs(a[2] - b[2]), abs(center(a, X) - center(b, X)))
    return gap(a, b, Y) < 0.3 * em and offset < 0.6 * em and center(b, Y) - center(a, Y) > 0.4 * em


def text_row_below(regions: Iterable[TextRegion], plot: Box, em: float) -> list[TextRegion]:
    """Find the first row of text under a plot, with the lines that its labels wrap onto."""
    below = [r for r in regions if r.box[1] > plot[3] - 0.5 * em and gap(r.box, plot, X) < 0]
    tops = [region.box[1] for region in below]
    # A lone piece of text above the row is a misread tick mark, or a stray value.
    starts = [top for top in tops if sum(0 <= other - top < 0.7 * em for other in tops) > 1]
    starts += [r.box[1] for r in below if extent(r.box, X) > 0.5 * extent(plot, X)]
    if not starts:
        return []
    row = [region for region in below if 0 <= region.box[1] - min(starts) < 0.8 * em]
    if any(is_rotated(region, em) for region in row):
        return row
    blocks = group_lines([r for r in below if r.box[1] >= min(starts)], 0.8 * em)
    return [line for block in blocks if block[0] in row for line in block]


def labels_below(
    row: Sequence[TextRegion], positions: Sequence[float], em: float
) -> list[TextRegion | None]:
    """Give each horizontal position its label from a row of text."""
    centers = np.array(positions)
    pitch = float(np.diff(centers).min()) if len(centers) > 1 else 10 * em
    groups: list[list[TextRegion]] = [[] for _ in positions]
    if sum(is_rotated(region, em) for region in row) > len(row) / 2:
        offsets = min(
            (np.abs(anchor[:, None] - centers) for anchor in slanted_anchors(row, em)),
            key=lambda offsets: offsets.min(axis=1).sum(),
        )
        for region, offset in zip(row, offsets, strict=True):
            if offset.min() < 0.6 * pitch:
                groups[offset.argmin()].append(region)
    else:
        for region in row:
            covered = np.count_nonzero((centers > region.box[0]) & (centers < region.box[2]))
            for part in split_words(region) if covered > 1 else [region]:
                offset = np.abs(centers - center(part.box, X))
                if offset.min() < 0.6 * pitch:
                    groups[offset.argmin()].append(part)
    return [join_lines(group) if group else None for group in groups]


def labels_beside(
    regions: Iterable[TextRegion], positions: Sequence[float], edge: float, em: float
) -> list[TextRegion | None]:
    """Give each vertical position its label from the text left of `edge`."""
    centers = np.array(positions)
    reach = min(0.55 * float(np.median(np.diff(centers))), 2.5 * em)
    groups: list[list[TextRegion]] = [[] for _ in positions]
    for region in regions:
        offset = np.abs(centers - center(region.box, Y))
        is_left = region.box[2] < edge + 0.6 * em and center(region.box, X) < edge - 0.2 * em
        if is_left and offset.min() < reach and not is_rotated(region, em):
            groups[offset.argmin()].append(region)
    labels: list[TextRegion | None] = []
    for group, position in zip(groups, positions, strict=True):
        level = [region for region in group if abs(center(region.box, Y) - position) < em]
        if not level:
            labels.append(None)
            continue
        nearest = max(level, key=lambda region: region.box[2])
        lines = [region for region in group if gap(region.box, nearest.box, X) < 0.5 * em]
        lines.sort(key=lambda r: (round((r.box[1] - nearest.box[1]) / (0.8 * em)), r.box[0]))
        labels.append(join_lines(lines))
    return labels


def label_cells(labels: Sequence[TextRegion | None], boxes: Sequence[Box]) -> list[TableCell]:
    """Make the cells of evenly spaced categories, filling in the years that are not printed."""
    cells = [
        TableCell(label.text, label.box) if label else TableCell("", box)
        for label, box in zip(labels, boxes, strict=True)
    ]
    years = [(i, int(cell.text)) for i, cell in enumerate(cells) if YEAR.fullmatch(cell.text)]
    steps = {(b - a) / (j - i) for (i, a), (j, b) in pairwise(years)}
    if len(years) >= 3 and len(steps) == 1 and (step := steps.pop()).is_integer():
        for index, cell in enumerate(cells):
            if not cell.text:
                year = years[0][1] + int(step) * (index - years[0][0])
                cells[index] = TableCell(str(year), cell.box)
    return cells


@dataclass(frozen=True)
class LegendEntry:
    """A sample of a colour, and the name that is printed after it."""

    color: Color
    box: Box
    """The box of the sample."""
    label: TextRegion


def find_legend(picture: ChartPicture) -> list[LegendEntry]:
    """Find everything that looks like a legend entry: a small patch or stroke before some text."""
    marks = [
        (box, fill)
        for box, fill in components(picture.ink)
        if 0.25 * picture.em <= extent(box, X) < 5 * picture.em and extent(box, Y) < 2 * picture.em
    ]
    _, tops, ends, bottoms = as_boxes([box for box, _ in marks]).T
    entries = []
    for region in picture.regions:
        left, _, right, _ = region.box
        height = extent(region.box, Y)
        is_level = np.abs((tops + bottoms) / 2 - center(region.box, Y)) < 0.3 * height
        near = np.flatnonzero(is_level & (ends > left - 1.5 * height) & (ends < right))
        swatches = sorted(marks[i][0] for i in near if _is_swatch(picture, *marks[i], region))
        # Of the dashes of a dashed line, only the last one has text after it.
        for swatch, following in pairwise([*swatches, (right, 0, right, 0)]):
            span = swatch[0], region.box[1], following[0], region.box[3]
            words = [w for w in split_words(region) if contains(span, w.box)]
            words = [word for word in words if word.text.strip(BULLETS)]
            if words and (color := picture.ink_color(swatch)):
                label = join_lines(words)
                label = TextRegion(label.text.strip(BULLETS), label.box, label.score)
                entries.append(LegendEntry(color, swatch, label))
    return entries


def _is_swatch(picture: ChartPicture, box: Box, fill: float, region: TextRegion) -> bool:
    width, height = extent(box, X), extent(box, Y)
    if fill > 0.72 and min(width, height) > 0.3 * extent(region.box, Y) and width > 0.8 * height:
        inside = picture.pixels[window(grow(box, -max(1, 0.2 * min(width, height))))]
        if inside.size and np.quantile(np.abs(inside - median_color(inside)), 0.9) < 14:
            return True  # a letter has holes
    if width < 1.5 * height or box[0] > region.box[0] + 0.3 * height:
        return False
    if not any(contains(other.box, box) for other in picture.regions):
        return True
    # OCR may include a sample of a line in its label's box. Unlike a word, its ends are thin.
    ink, line_height = picture.ink[window(box)], extent(region.box, Y)
    ends = ink[:, [1, -2]] if width > 3 else np.ones((1, 2))
    is_thin = np.count_nonzero(ends, axis=0).max() < 0.35 * line_height
    return width > line_height and is_thin and bool(ink.all(axis=1).any())


def match_legend(
    legend: Sequence[LegendEntry], colors: Sequence[Color], plot: Box, em: float
) -> tuple[dict[Color, LegendEntry], bool]:
    """Find the legend entry of each colour, and whether that legend has further entries."""

    def distance(entry: LegendEntry) -> float:
        return max(0, *(gap(entry.box, plot, axis) for axis in (X, Y))) / em

    near = [entry for entry in legend if distance(entry) < 16]
    matched = pair_cheapest(
        (difference + distance(entry), color, entry)
        for color in colors
        for entry in near
        if (difference := color_distance(color, entry.color)) <= LEGEND_COLOR_TOLERANCE
        and np.ptp(np.subtract(color, entry.color)) <= 1.3 * LEGEND_COLOR_TOLERANCE  # the hue
    )
    has_more = any(
        _is_neighbour(entry, other, em)
        for entry in near
        if all(color_distance(entry.color, e.color) > 20 for e in matched.values())
        for other in matched.values()
    )
    return matched, has_more


def _is_neighbour(a: LegendEntry, b: LegendEntry, em: float) -> bool:
    first, second = (union([entry.box, entry.label.box]) for entry in (a, b))
    in_row = gap(first, second, Y) < 0 and gap(first, second, X) < 4 * em
    return in_row or (abs(first[0] - second[0]) < 0.5 * em and gap(first, second, Y) < 1.5 * em)


def find_title(
    regions: Iterable[TextRegion], chart: Box, em: float, reach: float
) -> TextRegion | None:
    """Find the title and subtitle: the lines above a chart, from the largest text down."""
    above = [r for r in regions if center(r.box, Y) < chart[1] and gap(r.box, chart, X) < 0]
    lines: list[TextRegion] = []
    top = chart[1]
    for region in sorted(above, key=lambda region: -region.box[3]):
        bottom = region.box[3]
        if top - bottom > (1.5 if lines else reach) * em or chart[1] - bottom > 16 * em:
            break
        if sum(map(str.isalpha, region.text)) > 2 and not is_rotated(region, 2 * em):
            lines.insert(0, region)
            top = min(top, region.box[1])
    if not lines:
        return None
    tallest = max(extent(line.box, Y) for line in lines)
    if tallest < 1.15 * em and len(lines) > MAX_TITLE_LINES:
        return lines[-1]  # body text, which may end in a caption
    first = next(i for i, line in enumerate(lines) if extent(line.box, Y) > 0.8 * tallest)
    return join_lines(lines[first:])


def find_axis_title(
    regions: Iterable[TextRegion], labels: Box, axis: int, em: float
) -> TextRegion | None:
    """Find the text that is centred on an axis, beyond its labels. OCR may have split it."""
    across, length = 1 - axis, extent(labels, axis)
    if axis == Y:
        beyond = [r for r in regions if is_rotated(r, em) and r.box[0] < labels[0]]
    else:
        beyond = [r for r in regions if r.box[3] > labels[3]]
    parts = outside(beyond, [grow(labels, 1)])
    parts = [
        r for r in parts if gap(r.box, labels, across) < 2 * em and gap(r.box, labels, axis) < 0
    ]
    parts.sort(
        key=lambda r: (gap(r.box, labels, across) // em, -r.box[1] if axis == Y else r.box[0])
    )
    for part in parts:
        level = [p for p in parts if gap(p.box, part.box, across) < -0.3 * em]
        title = join_lines([p for p in level if gap(p.box, part.box, axis) < em] or [part])
        is_centred = abs(center(title.box, axis) - center(labels, axis)) < 0.2 * length
        if is_centred and not re.match(r"(sources?|notes?):", title.text, re.IGNORECASE):
            return title
    return None
