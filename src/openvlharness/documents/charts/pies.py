"""Reading a pie or donut chart: its slices' angles, checked against its labels."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import groupby

import cv2
import numpy as np
from numpy.typing import NDArray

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
    X,
    Y,
    center,
    closed,
    color_distance,
    color_names,
    contains,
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


def find_pie_charts(picture: ChartPicture) -> Iterator[Chart]:
    """Find the pie and donut charts in a picture."""
    if len(picture.fills) < 2:
        return
    solid = np.bitwise_or.reduce(list(picture.fills.values()))
    solid = opened(closed(solid, round(picture.em)), round(picture.em / 2))
    for contour in cv2.findContours(solid, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        (x, y), radius = cv2.minEnclosingCircle(contour)
        if radius > 2 * picture.em and cv2.contourArea(contour) > 0.8 * math.pi * radius**2:
            slices = _find_slices(picture, x, y, radius)
            if len(slices) > 1 and (chart := _read_pie(picture, slices, x, y, radius)):
                yield chart


def _find_slices(picture: ChartPicture, x: float, y: float, radius: float) -> list[_Slice]:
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
        is_new = all(
            color_distance(color, c) > 24 for c in (*picture.palette, *picture.backgrounds, *colors)
        )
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
    name = f"{text[: found.start()]} {text[found.end() :]}".replace("( )", "").strip(
        BULLETS + ",:;"
    )
    return TextRegion(name, label.box, label.score) if name else None, parse_number(
        match, label.box
    )


def _find_labels(
    regions: Sequence[TextRegion], x: float, y: float, radius: float, em: float
) -> list[_SliceLabel]:
    def distance(box: Box) -> float:
        return math.hypot(max(box[0] - x, x - box[2], 0), max(box[1] - y, y - box[3], 0)) / radius

    labels = []
    near = [
        r
        for r in regions
        if distance(r.box) < 1.3 + 2.5 * em / radius and len(r.text) <= MAX_LABEL_LENGTH
    ]
    for block in group_lines(near, em):
        # Lines that each hold a value are separate labels, which crowd around thin slices.
        is_list = sum(_split_label(line)[1] is not None for line in block) > 1
        for label in (
            block if is_list and any(_split_label(b)[0] for b in block) else [join_lines(block)]
        ):
            box = label.box
            at = center(box, X), center(box, Y)
            if distance(box) > 0.95:  # its end that faces the pie
                at = min(max(x, box[0]), box[2]), at[1]
            turn = math.atan2(at[0] - x, y - at[1]) / (2 * math.pi) % 1
            labels.append(_SliceLabel(*_split_label(label), turn, distance(box)))
    return labels


def _match_values(
    slices: Sequence[_Slice], labels: Sequence[_SliceLabel], total: float
) -> dict[_Slice, _SliceLabel]:
    """Pair slices with the nearest labels whose values agree with their angles."""
    pairs = [
        (part, label)
        for part in slices
        for label in labels
        if label.number
        and part.distance(label.turn) < MAX_LABEL_TURN
        and label.number.repaired(part.share * total, SHARE_TOLERANCE * total)
    ]
    return _pair_nearest(pairs)


def _pair_nearest(pairs: list[tuple[_Slice, _SliceLabel]]) -> dict[_Slice, _SliceLabel]:
    return pair_cheapest(
        (part.distance(label.turn) + max(0, label.distance - 1) / 20, part, label)
        for part, label in pairs
    )


def _read_pie(
    picture: ChartPicture, slices: list[_Slice], x: float, y: float, radius: float
) -> Chart | None:
    plot = x - radius, y - radius, x + radius, y + radius
    legend = [
        entry
        for entry in find_legend(picture)
        if math.hypot(center(entry.swatch, X) - x, center(entry.swatch, Y) - y) > radius
        and entry.swatch[3] - entry.swatch[1] > 0.25 * picture.em
    ]
    entries, has_more = match_legend(legend, [part.color for part in slices], plot, picture.em)
    if len(entries) < len(slices) / 2:
        entries, has_more = {}, False
    text = [
        r
        for r in picture.regions
        if not any(contains(r.box, e.label.box) for e in entries.values())
    ]
    labels = _find_labels(text, x, y, radius, picture.em)
    numbers = [label.number for label in labels if label.number]
    totals = [100.0, sum(number.value for number in numbers)]
    totals += [
        label.number.value / part.share
        for label in labels
        for part in slices
        if label.number and part.share > 0.1 and part.distance(label.turn) < 0.03
    ]
    total = max(filter(None, totals), key=lambda t: len(_match_values(slices, labels, t)))
    valued = _match_values(slices, labels, total)
    if len(valued) < max(2, len(slices) / 2):
        total, valued = 100, {}
    unused = [label for label in labels if label not in valued.values()]
    unnamed = [s for s in slices if s.color not in entries and not (s in valued and valued[s].name)]
    named = _pair_nearest(
        [
            (part, label)
            for part in unnamed
            for label in unused
            if label.name
            and not (valued and label.number and part in valued)
            and part.distance(label.turn) < MAX_LABEL_TURN / 2
        ]
    )
    example = next((label.number for label in valued.values() if label.number), None)
    scale = Scale(total / STEPS, 0, (example or PrintedNumber(Decimal(0), plot, suffix="%"),))

    rows: list[tuple[float, TextRegion | None, TableCell]] = []
    for part in slices:
        color, value = color_names(s.color for s in slices)[part.color], part.share * total
        label = valued.get(part)
        name = entries[part.color].label if part.color in entries else None
        name = name or (label and label.name) or (named[part].name if part in named else None)
        number = label and label.number and label.number.repaired(value, SHARE_TOLERANCE * total)
        estimate = scale.estimate(value, 0.5 * SHARE_TOLERANCE * STEPS, plot, color)
        rows.append((len(rows), name, number.cell(color) if number else estimate))
    complete = not has_more
    for label in unused:
        if label.number and label not in named.values() and valued:
            if label.name and label.number.value < MAX_HIDDEN_SHARE * total:
                after = sum((part.start + part.share / 2) % 1 < label.turn for part in slices)
                rows.append((after - 0.5, label.name, label.number.cell()))
            elif label.distance > 0.3 and example and label.number.suffix == example.suffix:
                complete = False
    rows.sort(key=lambda row: row[0])
    if sum(name is not None for _, name, _ in rows) < max(2, len(rows) / 2):
        return None
    categories = [TableCell(n.text, n.box) if n else TableCell("", c.box) for _, n, c in rows]
    return Chart("pie", plot, categories, [ChartSeries(None, [row[2] for row in rows])], complete)
