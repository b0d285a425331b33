"""Reading a line chart: each line's value at each data point, and its name."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from openvlharness.documents.boxes import X, Y, center, contains, extent, gap, grow, outside, window
from openvlharness.documents.charts.category_axis import CategoryAxis, find_tick_labels
from openvlharness.documents.charts.chart import Chart, ChartSeries
from openvlharness.documents.charts.labels import (
    find_legend,
    is_rotated,
    join_wrapped,
    match_legend,
)
from openvlharness.documents.charts.line_shapes import (
    TracedLine,
    find_stroke_boxes,
    find_strokes,
    trace_lines,
)
from openvlharness.documents.charts.picture import ChartPicture, Mask, color_names, pair_cheapest
from openvlharness.documents.charts.scales import (
    PrintedNumber,
    Scale,
    calibrate,
    find_axes,
    find_numbers,
    fit_scale,
)
from openvlharness.media.detections import TextRegion
from openvlharness.media.document import TableCell
from openvlharness.media.geometry import Box, union

MIN_PRINTED_VALUES = 3  # without an axis, this many must fit one scale
MAX_SOLID_SHARE = 0.15  # more of a plot is filled in an area chart, whose series may be stacked
MAX_NAME_LENGTH = 30  # a longer text near a line is a subtitle or a note
GRAY = 128, 128, 128
MAX_HUE_ERROR = 0.12  # radians between the colours of a line and of its name


@dataclass(frozen=True, eq=False)
class _Point:
    line: TracedLine
    row: int
    x: float
    y: float
    error: float
    """How many pixels `y` may be off, beyond the usual."""


def find_line_charts(picture: ChartPicture, taken: Sequence[Box]) -> Iterator[Chart]:
    """Find the line charts in a picture, outside the plots of other charts."""
    em = picture.em
    numbers = outside(find_numbers(picture.regions), taken)
    if len(numbers) < 3:
        return
    strokes = find_strokes(picture)
    for box in taken:
        strokes[window(grow(box, em))] = 0
    plots: dict[tuple[TextRegion, ...], Box] = {}
    boxes = find_stroke_boxes(strokes, em)
    axes = find_axes(picture, numbers, Y) if boxes else []
    ticks = [tick.box for axis in axes for tick in axis.labels]
    text = [r for r in picture.regions if not any(contains(r.box, tick) for tick in ticks)]
    for box in boxes:
        level = [axis for axis in axes if _is_level(axis, box, em)]
        bottom = max([box[3], *(center(a.labels[0].box, Y) + 0.4 * em for a in level[:1])])
        stroke = (*box[:3], bottom)
        if labels := tuple(find_tick_labels(text, stroke, boxes, em, has_axis=bool(level))):
            shared = next((row for row in plots if set(row) & set(labels)), labels)
            box = union([box, plots.pop(shared, box)])
            plots[max(shared, labels, key=len)] = box
    for labels, box in plots.items():
        if chart := _read_chart(picture, strokes, box, labels, numbers, axes):
            yield chart


def _is_level(axis: Scale, box: Box, em: float) -> bool:
    """Whether a value axis stands beside a box, which may reach a step beyond its labels."""
    step = extent(axis.box, Y) / (len(axis.labels) - 1)
    is_within = axis.box[1] - 1.2 * step - em < box[1] and box[3] < axis.box[3] + 1.2 * step
    return is_within and gap(axis.box, box, X) < max(8 * em, 0.6 * extent(box, X))


def _read_chart(
    picture: ChartPicture,
    strokes: Mask,
    box: Box,
    labels: Sequence[TextRegion],
    numbers: Sequence[PrintedNumber],
    axes: Sequence[Scale],
) -> Chart | None:
    em, row = picture.em, union(label.box for label in labels)
    plot = min(box[0], row[0]) - 2, box[1] - 2, max(box[2], row[2]) + 2, min(box[3] + 2, row[1])
    beside = [axis for axis in axes if _is_level(axis, plot, em)]
    left = [axis for axis in beside if center(axis.box, X) < box[0] + 2 * em]
    right = [a for a in beside if center(a.box, X) > box[2] and a.box[0] < plot[2] + 2.5 * em]
    value_axis = min(left or right, key=lambda axis: gap(axis.box, plot, X), default=None)
    if value_axis:
        plot = plot[0], min(plot[1], value_axis.box[1]), plot[2], row[1] + 0.1 * em
        value_axis = calibrate(picture, value_axis, plot, Y)
    if min(extent(plot, X), extent(plot, Y)) < em or picture.solid_share(plot) > MAX_SOLID_SHARE:
        return None
    legend = find_legend(picture)
    strokes = strokes.copy()
    for entry in legend:
        if any(map(str.isalpha, entry.label.text)):
            strokes[window(grow(entry.box, 1))] = 0
    lines, complete = trace_lines(picture, strokes, plot)
    lines = [line for line in lines if not _is_rule(line, lines, em)]
    if not lines or (left and right and len(lines) > 1):  # which line has which axis is unknown
        return None
    axis = CategoryAxis(labels, lines, em)
    positions, has_all_points = axis.find_points(picture.slack)
    if len(positions) < 2:
        return None
    reach = float(np.diff(positions).min())
    margin = min(0.5 * reach, 0.8 * em)
    points = [
        _Point(line, index, x, *line.height_at(x, reach))
        for line in lines
        for index, x in enumerate(positions)
        if line.start - margin <= x <= line.end + margin
    ]
    ticks = [label.box for label in labels]
    ticks += [label.box for label in value_axis.labels] if value_axis else []
    numbers = outside(numbers, ticks)
    nearby = [(point, n) for point in points for n in numbers if _distance(point, n.box) < 1.8 * em]
    scale = value_axis or _fit_printed_values(nearby, picture.slack)
    if scale is None:
        return None
    printed = _match_values(nearby, scale, picture.slack)

    entries, has_more = match_legend(legend, [line.color for line in lines], plot, em)
    names = {line: entries[line.color].label for line in lines if line.color in entries}
    if len(names) < len(lines):
        text = [r for r in picture.regions if r not in labels and r.box[1] < row[1]]
        direct, has_other = _find_direct_labels(picture, text, lines, plot)
        if len(direct) >= len(names):
            names, has_more = direct, has_other
    series, colors = [], color_names(line.color for line in lines)

    def value_cell(point: _Point) -> TableCell:
        if point in printed:
            return printed[point].cell(colors[point.line.color])
        around, error = grow((point.x, point.y) * 2, em / 3), picture.slack + point.error
        return scale.estimate(scale(point.y), error, around, colors[point.line.color])

    for line in sorted(lines, key=lambda line: _reading_order(line, names.get(line))):
        cells = {point.row: value_cell(point) for point in points if point.line is line}
        series.append(ChartSeries(names.get(line), [cells.get(i) for i in range(len(positions))]))
    categories = axis.categories(positions)
    if sum(bool(cell.text) for cell in categories) < 2:
        return None
    complete &= has_all_points and not has_more
    drawn = union(line.box for line in lines)
    return Chart("line", drawn, categories, series, complete, value_axis)


def _is_rule(line: TracedLine, lines: Sequence[TracedLine], em: float) -> bool:
    """Whether a line is a border or a reference: level, and unlike any other line in its span."""
    is_level = (np.abs(line.ys[10:] - line.ys[:-10]) < 0.6).mean() > 0.8
    if is_level and np.ptp(line.color) < 16 and line.thickness < 2.1:  # pieces of grid lines
        return True
    return float(np.ptp(np.quantile(line.ys, (0.05, 0.95)))) < 1 and not any(
        abs(line.start - other.start) < em / 2 and abs(line.end - other.end) < em / 2
        for other in lines
        if np.ptp(other.ys) > em
    )


def _reading_order(line: TracedLine, name: TextRegion | None) -> tuple[float, float]:
    return (name.box[1] // extent(name.box, Y), name.box[0]) if name else (line.ys[-1], 0)


def _distance(point: _Point, box: Box) -> float:
    """How far a label is from a point. One that is centred on it counts as nearer."""
    dx, dy = max(box[0] - point.x, point.x - box[2], 0), max(box[1] - point.y, point.y - box[3], 0)
    return float(np.hypot(dx, dy) + 0.3 * abs(center(box, X) - point.x))


def _match_values(
    nearby: Sequence[tuple[_Point, PrintedNumber]], scale: Scale, slack: float
) -> dict[_Point, PrintedNumber]:
    """Pair points with the nearest printed numbers that agree with their heights."""
    readings = {
        (point, number): read
        for point, number in nearby
        if (read := number.repaired(scale(point.y), abs(scale.slope) * (1.5 * slack + point.error)))
    }

    def cost(point: _Point, number: PrintedNumber) -> float:
        error = abs(scale.position(readings[point, number].value) - point.y)
        return _distance(point, number.box) + 2 * error

    pairs = pair_cheapest((cost(*pair), *pair) for pair in readings)
    return {point: readings[point, number] for point, number in pairs.items()}


def _fit_printed_values(
    nearby: Sequence[tuple[_Point, PrintedNumber]], slack: float
) -> Scale | None:
    """Fit a scale to the values that are printed along the lines of a chart without an axis."""
    nearest = pair_cheapest((_distance(point, n.box), point, n) for point, n in nearby)
    ordered = sorted(nearest.items(), key=lambda pair: pair[1].value)
    best: dict[_Point, PrintedNumber] = {}
    for (low, a), (high, b) in combinations(ordered[:4] + ordered[4:][-4:], 2):
        if a.value < b.value and low.y - high.y > 3 * slack:
            matched = _match_values(nearby, fit_scale([low.y, high.y], [a, b]), slack)
            exact = {point: n for point, n in matched.items() if (point, n) in nearby}
            best = max(best, exact, key=len)
    if len(best) < max(MIN_PRINTED_VALUES, 0.6 * len(nearest)):
        return None
    return fit_scale([point.y for point in best], list(best.values()))


def _find_direct_labels(
    picture: ChartPicture, text: Sequence[TextRegion], lines: Sequence[TracedLine], plot: Box
) -> tuple[dict[TracedLine, TextRegion], bool]:
    """Find the names that have the lines' colours, or else stand next to the lines.

    Also tells whether more names stand at the ends, which belong to lines that were not traced.
    """
    em = picture.em
    by_color: dict[TracedLine | None, list[TextRegion]] = {}
    for region in text:
        is_name = sum(map(str.isalnum, region.text)) > 1 and not find_numbers([region])
        is_near = gap(region.box, plot, X) < 4 * em and gap(region.box, plot, Y) < 2 * em
        if is_name and is_near and not is_rotated(region, em):
            errors = {line: picture.hue_error(region.box, line.color) for line in lines}
            line = min(errors, key=errors.__getitem__)
            limit = min(MAX_HUE_ERROR, picture.hue_error(region.box, GRAY) - 0.01)
            by_color.setdefault(line if errors[line] < limit else None, []).append(region)
    costs, at_ends = [], set()
    for owner, regions in by_color.items():
        blocks = join_wrapped(regions, em)
        # Black names that crowd at the lines' ends look like one wrapped name.
        is_crowded = len(by_color) == 1 and len(blocks) < len(lines) <= len(regions)
        for label in regions if is_crowded else blocks:
            left, top, right, bottom = label.box
            is_level = gap(label.box, plot, Y) < -0.3 * em
            if is_level and 0 < left + em - max(line.end for line in lines) < 4 * em:
                at_ends.add(label)
            is_inside = plot[0] < (left + right) / 2 < plot[2] and len(label.text) < MAX_NAME_LENGTH
            for line in lines:
                dx = np.maximum(left - line.xs, line.xs - right).clip(0)
                distances = np.hypot(dx, np.maximum(top - line.ys, line.ys - bottom).clip(0)) / em
                nearest, to_end = float(distances.min()), float(distances[-1])
                if owner is line and nearest < 8:
                    costs.append((min(to_end, nearest + 1), line, label))
                elif owner is None and to_end < 2:
                    costs.append((9 + to_end, line, label))
                elif owner is None and nearest < 2 and is_inside and len(lines) > 1:
                    costs.append((11 + nearest, line, label))
    names = pair_cheapest(costs)
    return names, bool(at_ends & set(names.values()) and at_ends - set(names.values()))
