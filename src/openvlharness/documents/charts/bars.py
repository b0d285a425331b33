"""Reading a bar chart: its values, checked against the bars' lengths, and its labels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from openvlharness.documents.boxes import X, Y, center, contains, extent, gap, grow, outside, window
from openvlharness.documents.charts.bar_shapes import (
    BarGroup,
    find_bar_groups,
    find_rectangles,
    with_span,
)
from openvlharness.documents.charts.chart import Chart, ChartSeries
from openvlharness.documents.charts.labels import (
    find_legend,
    join_wrapped,
    label_cells,
    labels_below,
    labels_beside,
    match_legend,
    text_row_below,
)
from openvlharness.documents.charts.picture import ChartPicture, Color, Shape, color_names
from openvlharness.documents.charts.scales import (
    PrintedNumber,
    Scale,
    calibrate,
    find_axes,
    find_numbers,
    is_beside,
)
from openvlharness.media.detections import TextRegion
from openvlharness.media.document import TableCell
from openvlharness.media.geometry import Box, union

MIN_AGREEMENT = 0.6  # without an axis, the fraction of bars whose printed value fits their length

Slot = tuple[Box, list[Shape]]
"""The place of one category, and its bars."""


def find_bar_charts(picture: ChartPicture) -> Iterator[Chart]:
    """Find the bar charts in a picture. One chart may be read in more than one way."""
    rectangles = find_rectangles(picture)
    if len(rectangles) < 2:
        return
    numbers = find_numbers(picture.regions)
    free = outside(numbers, [bar.box for bar in rectangles])
    for axis in (Y, X):
        axes = find_axes(picture, free, axis)
        for group in find_bar_groups(picture, rectangles, axis, axes):
            is_large = extent(group.box, axis) > 2 * picture.em
            if is_large and (chart := _BarReader(picture, group, numbers, axes).read(rectangles)):
                yield chart


class _BarReader:
    """Reads one group of bars."""

    def __init__(
        self,
        picture: ChartPicture,
        group: BarGroup,
        numbers: Sequence[PrintedNumber],
        axes: Sequence[Scale],
    ) -> None:
        self.picture, self.group = picture, group
        self.axis, self.across = group.axis, 1 - group.axis
        reach = max(8 * picture.em, 0.4 * extent(group.box, self.across))
        beside = [scale for scale in axes if is_beside(scale, group.box, self.axis, reach)]
        # The usual place of an axis is on the left, or below.
        beside.sort(
            key=lambda scale: (
                (scale.box[self.across] > group.box[self.across]) == (self.axis == Y),
                gap(scale.box, group.box, self.across),
            )
        )
        self.value_axis = calibrate(picture, beside[0], group.box, self.axis) if beside else None
        sides = {
            scale.box[X] > group.box[X]
            for scale in beside
            if gap(scale.box, group.box, X) < 4 * picture.em
        }
        if self.axis == Y and len(sides) > 1 and len({bar.color for bar in group.bars}) > 1:
            self.value_axis = None  # which series has which axis is unknown
        self.numbers = outside(numbers, [scale.box for scale in beside[:1]])
        self.color_names = color_names(bar.color for bar in group.bars)
        self.nearby = {bar: self._numbers_near(bar) for bar in group.bars}
        self.is_diverging = any(
            len({center(bar.box, self.axis) > group.baseline for bar in stack}) > 1
            for stack in group.stacks
        )

    def read(self, rectangles: Sequence[Shape]) -> Chart | None:
        if (scale := self._choose_scale()) is None:
            return None
        printed = self._match_values(scale)
        slots = self._with_empty_slots(self.group.by_category())
        values = {bar: self._value_cell(bar, scale, printed.get(bar)) for bar in self.group.bars}
        used = [number.box for number in printed.values()]
        used += [self.value_axis.box] if self.value_axis else []
        text = outside(self.picture.regions, used)
        labels = self._category_labels(text, [box for box, _ in slots])
        kept = [i for i, slot in enumerate(slots) if self._is_category(slot, labels[i], scale)]
        slots, labels = [slots[i] for i in kept], [labels[i] for i in kept]

        colors = list(dict.fromkeys(bar.color for _, bars in slots for bar in bars))
        inside = [grow(bar.box, 1) for bar in values]
        legend = outside(find_legend(self.picture), inside)
        entries, has_more = match_legend(legend, colors, self.group.box, self.picture.em)
        names = {color: entry.label for color, entry in entries.items()}
        if all(len(bars) <= 1 for _, bars in slots):
            if len(names) == len(slots) and not all(labels):
                labels = [names.get(bars[0].color) if bars else None for _, bars in slots]
            cells = [
                values[bars[0]] if bars else self._empty_slot(box, scale) for box, bars in slots
            ]
            series = [ChartSeries(names.get(colors[0]) if len(colors) == 1 else None, cells)]
            complete = all(cells)
        else:
            series = []
            for color in colors:
                bars = [next((b for b in bars if b.color == color), None) for _, bars in slots]
                name = names.get(color) or self._series_heading(text, color)
                series.append(ChartSeries(name, [values[bar] if bar else None for bar in bars]))
            complete = sum(cell is not None for s in series for cell in s.cells) == len(values)
        if sum(map(bool, labels)) < min(3, len(slots) / 2):
            return None
        extra = self._unplotted_series(text, slots)
        complete &= not has_more and not self._has_other_bars(rectangles)
        categories = label_cells(labels, [box for box, _ in slots])
        return Chart(
            "bar", self.group.box, categories, series + extra, complete, self.value_axis, self.axis
        )

    def _is_category(self, slot: Slot, label: TextRegion | None, scale: Scale) -> bool:
        """Whether a slot has a bar, or at least a label.

        Beyond the outer bars it needs a value too, since a note may stand there.
        """
        box, bars = slot
        if bars or not label:
            return bool(bars)
        return gap(box, self.group.box, self.across) < 0 or bool(self._empty_slot(box, scale))

    def _numbers_near(self, bar: Shape) -> list[PrintedNumber]:
        """The numbers that are printed on a bar or at its end, nearest first."""
        em = self.picture.em
        reach = extent(bar.box, self.across) / 2 + 0.15 * em
        outwards = np.sign(center(bar.box, self.axis) - self.group.baseline)
        near = [
            number
            for number in self.numbers
            if abs(center(number.box, self.across) - center(bar.box, self.across)) < reach
            and gap(number.box, bar.box, self.axis) < 1.5 * em
            and (center(number.box, self.axis) - self.group.baseline) * outwards > -0.3 * em
        ]
        return sorted(
            near, key=lambda n: abs(center(n.box, self.axis) - center(bar.box, self.axis))
        )

    def _measure(self, bar: Shape, scale: Scale) -> float:
        start, end = self.group.ends(bar)
        if abs(start - self.group.baseline) <= 1.5 * self.picture.slack:
            value = scale(end)
        else:
            value = scale.slope * (end - start + np.sign(end - start))
        # Opposing shares are drawn on both sides of the baseline, and printed without signs.
        return abs(value) if self.is_diverging and scale is not self.value_axis else value

    def _match_values(self, scale: Scale) -> dict[Shape, PrintedNumber]:
        """Pair bars with the printed numbers that agree with their lengths."""
        pixels = max(1.5 * self.picture.slack, 0.015 * extent(self.group.box, self.axis))
        matched: dict[Shape, PrintedNumber] = {}
        taken: set[Box] = set()
        for is_on_bar in (True, False):
            for bar, numbers in self.nearby.items():
                length = self._measure(bar, scale)
                for number in numbers:
                    is_free = bar not in matched and number.box not in taken
                    is_placed = is_free and contains(bar.box, number.box) == is_on_bar
                    if is_placed and (read := number.repaired(length, abs(scale.slope) * pixels)):
                        matched[bar] = read
                        taken.add(number.box)
        return matched

    def _choose_scale(self) -> Scale | None:
        """Choose the scale that most printed values agree with: the axis, or one fitted to them."""
        sign = 1 if self.axis == X else -1
        points = [
            (abs(end - start), start, numbers[0])
            for bar, numbers in self.nearby.items()
            if numbers and numbers[0].value
            for start, end in [self.group.ends(bar)]
        ]
        points.sort(key=lambda point: -point[0])
        baseline = self.group.baseline
        scales = [self.value_axis] if self.value_axis else []
        for length, _, number in points[:6]:
            slope = sign * abs(number.value) / length
            scales.append(Scale(slope, -slope * baseline, (number,)))
        if len(points) > 3:  # bars that do not start at zero
            for (long, _, high), (short, _, low) in zip(points[:3], points[::-1], strict=False):
                if long - short > self.picture.em and high.value > low.value:
                    slope = sign * (high.value - low.value) / (long - short)
                    intercept = high.value - slope * (baseline + sign * long)
                    scales.append(Scale(slope, intercept, (high,)))

        def agreeing(scale: Scale) -> list[PrintedNumber]:
            # A repaired number is no evidence, since a scale ten times too small repairs them all.
            return [n for n in self._match_values(scale).values() if n in self.numbers]

        best = max(scales, key=lambda scale: len(agreeing(scale)), default=None)
        if best is None or best is self.value_axis:
            return best
        numbers = agreeing(best)
        is_varied = len({number.value for number in numbers}) > 1
        lengths = [extent(bar.box, self.axis) for bar in self.group.bars]
        is_varied &= max(lengths) - min(lengths) > 2 * self.picture.slack
        if is_varied and len(numbers) >= MIN_AGREEMENT * len(self.group.bars):
            return best
        return self.value_axis

    def _value_cell(self, bar: Shape, scale: Scale, number: PrintedNumber | None) -> TableCell:
        color = self.color_names[bar.color]
        if number:
            return number.cell(color)
        return scale.estimate(self._measure(bar, scale), self.picture.slack, bar.box, color)

    def _with_empty_slots(self, categories: list[list[Shape]]) -> list[Slot]:
        """List each category's place and bars, adding the places of bars too short to be seen."""
        boxes = [union(bar.box for bar in bars) for bars in categories]
        centers = [center(box, self.across) for box in boxes]
        pitch = float(np.quantile(np.diff(centers), 0.3, method="lower"))
        half = extent(boxes[0], self.across) / 2

        def empty(at: float) -> Slot:
            low, high, base = at - half, at + half, self.group.baseline
            return ((low, base, high, base) if self.axis == Y else (base, low, base, high)), []

        slots = list(zip(boxes, categories, strict=True))
        if pitch < 1:
            return slots
        for a, b in pairwise(centers):
            count = round((b - a) / pitch)
            if abs((b - a) / pitch - count) < 0.15:
                slots += [empty(a + (b - a) * step / count) for step in range(1, count)]
        for at, step in (centers[0], -pitch), (centers[-1], pitch):
            while self._is_labelled(slot := empty(at := at + step)):
                slots.append(slot)
        return sorted(slots, key=lambda slot: center(slot[0], self.across))

    def _is_labelled(self, slot: Slot) -> bool:
        """Whether a place beyond the outer bars has a label like a category's."""
        box, em, plot = slot[0], self.picture.em, self.group.box
        return any(
            abs(center(region.box, self.across) - center(box, self.across)) < 0.3 * em
            and gap(region.box, plot, self.axis) < 1.5 * em
            and (region.box[2] < plot[0] + 1 if self.axis == X else region.box[1] > plot[3] - 1)
            and not (self.value_axis and contains(grow(self.value_axis.box, em), region.box))
            for region in self.picture.regions
        )

    def _empty_slot(self, box: Box, scale: Scale) -> TableCell | None:
        """The value that is printed where a bar is too short to be seen."""
        em = self.picture.em
        tolerance = abs(scale.slope) * 2.5 * self.picture.slack
        for number in self.numbers:
            is_near = gap(number.box, box, self.across) < 0 and gap(number.box, box, self.axis) < em
            if is_near and number.agrees(scale(self.group.baseline), tolerance):
                return number.cell()
        # A bar that was missed, such as a hatched one, leaves ink in its place.
        column = with_span(box, self.axis, *self.group.box[self.axis :: 2])
        ink = self.picture.ink[window(column)] > 0
        if self.value_axis and ink.size and ink.mean() < 0.06:
            return scale.estimate(scale(self.group.baseline), 2 * self.picture.slack, box, "")
        return None

    def _category_labels(self, text: list[TextRegion], boxes: list[Box]) -> list[TextRegion | None]:
        em, plot = self.picture.em, self.group.box
        positions = [center(box, self.across) for box in boxes]
        if self.axis == X:
            edges = plot[0], self.group.baseline
            options = [labels_beside(text, positions, edge, em) for edge in edges]
        else:
            left, _, right, _ = union(boxes)
            areas = [(left - em, plot[1], right + em, y) for y in (plot[3], self.group.baseline)]
            options = [labels_below(text_row_below(text, a, em), positions, em) for a in areas]
        return max(options, key=lambda labels: sum(map(bool, labels)))

    def _series_heading(self, text: list[TextRegion], color: Color) -> TextRegion | None:
        """Find a series' name where there is no legend: above its first bar, or beside its last."""
        bars = [bar for bar in self.group.bars if bar.color == color]
        end = 0 if self.axis == X else -1
        stack, bar = self.group.stacks[end], bars[end]
        if bar not in stack or len(stack) < 2:
            return None
        em, plot = self.picture.em, self.group.box
        beyond = [r for r in text if (r.box[3] < plot[1] + 0.3 * em, r.box[0] > plot[2])[self.axis]]
        blocks = join_wrapped(beyond, em)
        blocks = [block for block in blocks if gap(block.box, bar.box, self.across) < 2 * em]
        blocks.sort(key=lambda block: gap(block.box, bar.box, self.across))
        for block in blocks:
            overlaps = [-gap(block.box, other.box, self.axis) for other in stack]
            is_short = extent(block.box, self.axis) < 0.6 * extent(plot, self.axis)
            if is_short and max(overlaps) > 0 and stack[int(np.argmax(overlaps))] == bar:
                return block
        return None

    def _unplotted_series(self, text: list[TextRegion], slots: list[Slot]) -> list[ChartSeries]:
        """Read a column of numbers under a heading, to the right of horizontal bars."""
        em, plot = self.picture.em, self.group.box
        numbers = [n for n in find_numbers(text) if 0 < n.box[0] - plot[2] < 6 * em]
        rows = [[n for n in numbers if gap(n.box, box, Y) < -0.4 * em] for box, _ in slots]
        if self.axis == Y or not all(len(row) == 1 for row in rows):
            return []
        column = union(row[0].box for row in rows)
        above = [r for r in text if r.box[3] < column[1] + 0.3 * em and r.box[0] > plot[2] - em]
        for heading in join_wrapped(above, em):
            if gap(heading.box, column, X) < 0 and gap(heading.box, column, Y) < 2 * em:
                return [ChartSeries(heading, [row[0].cell() for row in rows])]
        return []

    def _has_other_bars(self, rectangles: Sequence[Shape]) -> bool:
        """Whether bars that are not on the baseline stand level with the others, as in a panel."""
        bars, slack = self.group.bars, self.picture.slack
        thickness = extent(bars[0].box, self.across)
        return any(
            other not in bars
            and abs(extent(other.box, self.across) - thickness) <= slack
            and extent(other.box, self.axis) > 1.5 * self.picture.em
            and gap(other.box, self.group.box, self.across) < 0
            and gap(other.box, self.group.box, self.axis)
            < (0 if self.value_axis else 8 * thickness)
            for other in rectangles
        )
