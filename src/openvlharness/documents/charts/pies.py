"""Reading a pie or doughnut chart: its slices' angles, checked against its labels."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import groupby, pairwise

import cv2
import numpy as np
from numpy.typing import NDArray

from openvlharness.documents.boxes import X, Y, center, contains, extent, grow
from openvlharness.documents.charts.chart import Chart, ChartSeries
from openvlharness.documents.charts.labels import (
    BULLETS,
    find_legend,
    group_lines,
    join_lines,
    match_legend,
)
from openvlharness.documents.charts.picture import (
    ChartPicture,
    Color,
    closed,
    color_distance,
    color_names,
    median_color,
    opened,
    pair_cheapest,
)
from openvlharness.documents.charts.scales import (
    NUMBER,
    SPLIT_DIGITS,
    PrintedNumber,
    Scale,
    parse_number,
)
from openvlharness.media.detections import TextRegion
from openvlharness.media.document import TableCell
from openvlharness.media.geometry import Box

STEPS = 1440  # the angles at which a pie is sampled
SHARE_TOLERANCE = 0.008  # of the whole pie
MAX_HIDDEN_SHARE = 0.012  # a thinner slice may not be seen
MAX_LABEL_LENGTH = 52  # a longer line is body text
MAX_LABEL_TURN = 0.14  # of a full turn: how far a label may be pushed from its slice


@dataclass(frozen=True)
class _Slice:
    color: Color
    start: float
    """In turns, clockwise from the top."""
    share: float

    def distance(self, turn: float) -> float:
        """How far a direction is from the slice, in turns. Its middle is slightly preferred."""
        offset = abs((turn - self.start - self.share / 2 + 0.5) % 1 - 0.5)
        return max(0, offset - self.share / 2) + offset / 20


@dataclass(frozen=True)
class _SliceLabel:
    name: TextRegion | None
    number: PrintedNumber | None
    turn: float
    distance: float
    """From the centre to the label's nearest point, in radii."""


@dataclass(frozen=True)
class _Disc:
    x: float
    y: float
    radius: float
    tolerance: float
    """How far a measured share may be off, as a fraction of the whole pie."""

    @property
    def box(self) -> Box:
        return grow((self.x, self.y, self.x, self.y), self.radius)

    def distance(self, box: Box) -> float:
        """The distance from the centre to a box's nearest point, in radii."""
        dx, dy = max(box[0] - self.x, self.x - box[2], 0), max(box[1] - self.y, self.y - box[3], 0)
        return math.hypot(dx, dy) / self.radius

    def point(self, part: _Slice) -> Box:
        """A small box in the middle of a slice."""
        angle, reach = 2 * math.pi * (part.start + part.share / 2), 0.85 * self.radius
        x, y = self.x + reach * math.sin(angle), self.y - reach * math.cos(angle)
        return grow((x, y, x, y), 0.05 * self.radius)


def find_pie_charts(picture: ChartPicture) -> Iterator[Chart]:
    """Find the pie and doughnut charts in a picture."""
    if len(picture.fills) < 2:
        return
    solid = np.bitwise_or.reduce(list(picture.fills.values()))
    solid = opened(closed(solid, round(picture.em)), round(picture.em / 2))
    for contour in cv2.findContours(solid, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        (x, y), radius = cv2.minEnclosingCircle(contour)
        roundness = cv2.contourArea(contour) / (math.pi * radius**2)
        if radius > 2 * picture.em and roundness > 0.8:
            # A slice that is pulled out moves the centre, and so changes every angle.
            disc = _Disc(x, y, radius, SHARE_TOLERANCE * (1 if roundness > 0.94 else 5))
            slices = _find_slices(picture, disc)
            if len(slices) > 1 and (chart := _read_pie(picture, slices, disc)):
                yield chart


def _find_slices(picture: ChartPicture, disc: _Disc) -> list[_Slice]:
    x, y, radius = disc.x, disc.y, disc.radius
    angles = (np.arange(STEPS) + 0.5) / STEPS * 2 * math.pi
    radii = np.linspace(0.74, 0.9, 7)[:, None] * radius
    height, width = picture.pixels.shape[:2]
    rows = np.rint(y - radii * np.cos(angles)).astype(int).clip(0, height - 1)
    columns = np.rint(x + radii * np.sin(angles)).astype(int).clip(0, width - 1)
    ring = picture.pixels[rows, columns].astype(int)
    colors = [*picture.fills, *_thin_slice_colors(picture, ring, radius)]
    votes = np.array([(np.abs(ring - color).max(axis=2) < 12).sum(axis=0) for color in colors])
    seen = np.flatnonzero(votes.max(axis=0) >= 4)
    if len(seen) < 0.75 * STEPS:
        return []
    # The borders between slices are shared out between their neighbours.
    nearest = np.rint(np.interp(np.arange(STEPS), seen, np.arange(len(seen)))).astype(int)
    slices: list[_Slice] = []
    start = 0.0
    for index, run in groupby(votes.argmax(axis=0)[seen][nearest].tolist()):
        share = len(list(run)) / STEPS
        if slices and (share < 0.003 or slices[-1].color == colors[index]):
            slices[-1] = _Slice(slices[-1].color, slices[-1].start, slices[-1].share + share)
        else:
            slices.append(_Slice(colors[index], start, share))
        start += share
    if len(slices) > 1 and (slices[0].color == slices[-1].color or slices[0].share < 0.003):
        first, last = slices.pop(0), slices.pop()
        joined = _Slice(last.color, last.start, last.share + first.share)
        slices.insert(0 if first.share > last.share else len(slices), joined)
    return slices


def _thin_slice_colors(picture: ChartPicture, ring: NDArray[np.int_], radius: float) -> list[Color]:
    """Find the colours of slices that are too thin to have a flat area, but wider than a border."""
    middle = np.median(ring, axis=0)
    is_radial = (np.abs(ring - middle).max(axis=2) < 12).sum(axis=0) >= 5
    width = max(2, round(1.8 * STEPS / (2 * math.pi * 0.82 * radius)))
    colors: list[Color] = []
    for angle in np.flatnonzero(is_radial):
        color = median_color(middle[angle])
        known = (*picture.palette, *picture.backgrounds, *colors)
        is_new = all(color_distance(color, other) > 24 for other in known)
        if is_new and np.abs(middle[angle : angle + width] - color).max() < 12:
            colors.append(color)
    return colors


def _split_label(label: TextRegion) -> tuple[TextRegion | None, PrintedNumber | None]:
    """Split a label such as "Italy 10.6%" into its name and its value."""
    text = label.text.strip(BULLETS)
    percent = re.search(r"(?<![\d.,])(?:(?<= )1 (?=\d\D))?\d+(?:[.,] ?\d+)? ?%", text)
    last = re.search(r"(?<!\S)[$€£]?(\d{1,3}( \d{3})+|\d[\d.,]*)$", text)
    found = percent or last
    if found is None or (match := NUMBER.fullmatch(SPLIT_DIGITS.sub("", found[0]))) is None:
        return TextRegion(text, label.box, label.score) if text else None, None
    rest = f"{text[: found.start()]} {text[found.end() :]}"
    name, number = rest.replace("( )", "").strip(BULLETS + ",:;"), parse_number(match, label.box)
    return TextRegion(name, label.box, label.score) if name else None, number


def _find_labels(regions: Sequence[TextRegion], disc: _Disc, em: float) -> list[_SliceLabel]:
    reach = 1.3 + 2.5 * em / disc.radius
    near = [r for r in regions if disc.distance(r.box) < reach and len(r.text) <= MAX_LABEL_LENGTH]
    labels = []
    for block in group_lines(near, em):
        # Labels crowd around thin slices. If there are several values, each one ends a label.
        ends = [index + 1 for index, line in enumerate(block) if _split_label(line)[1]]
        for start, end in pairwise([0, *ends[:-1], len(block)]):
            label = join_lines(block[start:end])
            x, y, distance = center(label.box, X), center(label.box, Y), disc.distance(label.box)
            if distance > 0.95:  # its end that faces the pie
                x = min(max(disc.x, label.box[0]), label.box[2])
            turn = math.atan2(x - disc.x, disc.y - y) / (2 * math.pi) % 1
            labels.append(_SliceLabel(*_split_label(label), turn, distance))
    return labels


def _match_values(
    slices: Sequence[_Slice], labels: Sequence[_SliceLabel], total: float, tolerance: float
) -> dict[_Slice, _SliceLabel]:
    """Pair slices with the nearest labels whose values agree with their angles."""
    return _pair_nearest(
        (part, label)
        for part in slices
        for label in labels
        if label.number
        and part.distance(label.turn) < MAX_LABEL_TURN
        and label.number.repaired(part.share * total, tolerance * total)
    )


def _pair_nearest(pairs: Iterable[tuple[_Slice, _SliceLabel]]) -> dict[_Slice, _SliceLabel]:
    return pair_cheapest(
        (part.distance(label.turn) + max(0, label.distance - 1) / 20, part, label)
        for part, label in pairs
    )


def _find_total(slices: Sequence[_Slice], labels: Sequence[_SliceLabel], tolerance: float) -> float:
    """Find the value of the whole pie that most printed values agree with."""
    totals = [100.0, sum(label.number.value for label in labels if label.number)]
    totals += [
        label.number.value / part.share
        for label in labels
        for part in slices
        if label.number and part.share > 0.1 and part.distance(label.turn) < 0.03
    ]
    return max(filter(None, totals), key=lambda t: len(_match_values(slices, labels, t, tolerance)))


def _read_pie(picture: ChartPicture, slices: list[_Slice], disc: _Disc) -> Chart | None:
    legend = [entry for entry in find_legend(picture) if disc.distance(entry.box) > 1]
    legend = [entry for entry in legend if extent(entry.box, Y) > 0.25 * picture.em]
    entries, has_more = match_legend(legend, [part.color for part in slices], disc.box, picture.em)
    if len(entries) < len(slices) / 2:
        entries, has_more = {}, False
    in_legend = [entry.label.box for entry in entries.values()]
    text = [r for r in picture.regions if not any(contains(r.box, box) for box in in_legend)]
    labels = _find_labels(text, disc, picture.em)
    total = _find_total(slices, labels, disc.tolerance)
    valued = _match_values(slices, labels, total, disc.tolerance)
    if len(valued) < max(2, len(slices) / 2):
        total, valued = 100, {}
    names = {part: label.name for part, label in valued.items() if label.name}
    names |= {part: entries[part.color].label for part in slices if part.color in entries}
    unused = [label for label in labels if label not in valued.values()]
    named = _pair_nearest(
        (part, label)
        for part in slices
        for label in unused
        if part not in names
        and label.name
        and not (label.number and part in valued)
        and part.distance(label.turn) < MAX_LABEL_TURN / 2
    )
    names |= {part: label.name for part, label in named.items() if label.name}
    numbers = {part: label.number for part, label in valued.items() if label.number}
    example = next(iter(numbers.values()), PrintedNumber(Decimal(0), disc.box, suffix="%"))
    scale, colors = Scale(total / STEPS, 0, (example,)), color_names(s.color for s in slices)

    rows: list[tuple[float, TextRegion | None, TableCell]] = []
    for index, part in enumerate(slices):
        color, value = colors[part.color], part.share * total
        if part in numbers and (number := numbers[part].repaired(value, disc.tolerance * total)):
            cell = number.cell(color)
        else:
            cell = scale.estimate(value, 0.6 * disc.tolerance * STEPS, disc.point(part), color)
        rows.append((index, names.get(part), cell))
    complete = not has_more
    for label in unused:
        if label.number and label not in named.values() and valued:
            if label.name and label.number.value < MAX_HIDDEN_SHARE * total:
                after = sum((part.start + part.share / 2) % 1 < label.turn for part in slices)
                rows.append((after - 0.5, label.name, label.number.cell()))
            elif label.distance > 0.3 and label.number.suffix == example.suffix:
                complete = False
    rows.sort(key=lambda row: row[0])
    if sum(name is not None for _, name, _ in rows) < max(2, len(rows) / 2):
        return None
    categories = [TableCell(n.text, n.box) if n else TableCell("", c.box) for _, n, c in rows]
    return Chart("pie", disc.box, categories, [ChartSeries(None, [r[2] for r in rows])], complete)
