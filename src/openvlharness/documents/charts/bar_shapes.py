"""Finding bars: rectangles of one thickness that stand on one baseline."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from openvlharness.documents.boxes import X, Y, center, contains, extent, gap, window
from openvlharness.documents.charts.picture import ChartPicture, Shape, components, median_color
from openvlharness.documents.charts.scales import Scale
from openvlharness.media.geometry import Box, union

MIN_FILL = 0.8  # of a rectangle's box; unread text and rounded corners take the rest
MAX_RECTANGLES = 600

Stack = list[Shape]
"""Bars that stand end to end. A plain bar is a stack of one."""


@dataclass(frozen=True)
class BarGroup:
    """The bars of one chart."""

    stacks: list[Stack]
    """From left to right, or from top to bottom."""
    baseline: float
    axis: int
    """The axis along which the bars grow."""

    @property
    def bars(self) -> list[Shape]:
        return [bar for stack in self.stacks for bar in stack]

    @property
    def box(self) -> Box:
        return union(bar.box for bar in self.bars)

    def ends(self, bar: Shape) -> tuple[float, float]:
        """Where a bar starts and ends."""
        low, high = bar.box[self.axis], bar.box[self.axis + 2]
        return (low, high) if center(bar.box, self.axis) > self.baseline else (high, low)

    def by_category(self) -> list[list[Shape]]:
        """Collect the bars of each category: a stack, or neighbours of different colours."""
        across = 1 - self.axis
        gaps = [gap(a[0].box, b[0].box, across) for a, b in pairwise(self.stacks)]
        limit = 1.3 * max(min(gaps), 0) + 3
        is_grouped = max(gaps) > limit
        groups = [list(self.stacks[0])]
        for stack, space in zip(self.stacks[1:], gaps, strict=True):
            if is_grouped and space <= limit:
                groups[-1] += stack
            else:
                groups.append(list(stack))
        colors = [[bar.color for bar in group] for group in groups]
        is_distinct = all(len(set(group)) == len(group) for group in colors)
        if is_distinct and len({bar.color for bar in self.bars}) < len(self.bars):
            return groups
        return self.stacks


def find_rectangles(picture: ChartPicture) -> list[Shape]:
    """Find the solid rectangles, joining the pieces that grid lines and labels cut them into."""
    rectangles: list[Shape] = []
    for color, mask in picture.fills.items():
        boxes = [box for box, fill in components(mask) if fill > MIN_FILL]
        boxes = [box for box in boxes if max(extent(box, X), extent(box, Y)) > 0.3 * picture.em]
        if len(rectangles) + len(boxes) > MAX_RECTANGLES:
            continue
        for axis in (Y, X, Y):
            joined: list[Box] = []
            for box in sorted(boxes, key=lambda box: box[axis]):
                before = next((b for b in joined if _is_cut(picture, b, box, axis)), None)
                if before:
                    joined.remove(before)
                joined.append(union([before or box, box]))
            boxes = joined
        rectangles += [Shape(box, color) for box in boxes]
    return rectangles


def _is_level(a: Box, b: Box, across: int, slack: float) -> bool:
    return abs(a[across] - b[across]) <= slack and abs(a[across + 2] - b[across + 2]) <= slack


def with_span(box: Box, axis: int, start: float, end: float) -> Box:
    """Return a box with other edges along one axis."""
    return (start, box[1], end, box[3]) if axis == X else (box[0], start, box[2], end)


def _between(a: Box, b: Box, axis: int) -> Box:
    return with_span(a, axis, a[axis + 2], b[axis])


def _is_labelled_gap(picture: ChartPicture, between: Box, axis: int) -> bool:
    """Whether the space between two pieces of a bar is filled by a label that is printed on it."""
    return extent(between, axis) < 1.3 * picture.em and any(
        contains(region.box, between) and (picture.ink[window(between)] > 0).mean() > 0.55
        for region in picture.regions
    )


def _is_cut(picture: ChartPicture, a: Box, b: Box, axis: int) -> bool:
    if not _is_level(a, b, 1 - axis, picture.slack) or (space := gap(a, b, axis)) <= 0:
        return False
    between = _between(a, b, axis)
    if space > 2 * picture.slack:
        return _is_labelled_gap(picture, between, axis)
    # The narrow gap between two equal bars is blended with the background, unlike a grid line.
    ahead = max(extent(a, axis), extent(b, axis)) > picture.em
    return ahead and not picture.is_background(median_color(picture.pixels[window(between)]))


def find_bar_groups(
    picture: ChartPicture, rectangles: Sequence[Shape], axis: int, axes: Sequence[Scale]
) -> Iterator[BarGroup]:
    """Find the groups of bars that grow along `axis`, largest first."""
    across = 1 - axis
    stacks = _build_stacks(picture, rectangles, axis)
    while len(stacks) > 1:
        thickness = np.array([extent(stack[0].box, across) for stack in stacks])
        owner = np.array([index for index, stack in enumerate(stacks) for _ in stack]).repeat(2)
        # On a tie the closer bars win, and then the first edge, where bars usually start.
        edges = np.array([bar.box[axis::2] for stack in stacks for bar in stack]).ravel()
        order = np.argsort(edges if axis == X else -edges, kind="stable")
        edges, owner = edges[order], owner[order]
        widths = thickness[owner]
        agree = (np.abs(edges[:, None] - edges) <= 1.5 * picture.slack) & (
            np.abs(widths[:, None] - widths) <= np.maximum(picture.slack, 0.08 * widths[:, None])
        )
        places = np.array([stack[0].box[across] for stack in stacks])[owner]
        best = int(np.argmax([len(set(owner[row])) - 1e-6 * np.ptp(places[row]) for row in agree]))
        members = set(owner[agree[best]].tolist())
        if len(members) < 2:
            return
        found = sorted((stacks[i] for i in members), key=lambda stack: stack[0].box[across])
        stacks = [stack for index, stack in enumerate(stacks) if index not in members]
        baseline = float(np.median(edges[agree[best]]))
        for part in _split_charts(picture, found, axes, axis):
            if len(part) > 1:
                yield BarGroup(part, baseline, axis)


def _build_stacks(picture: ChartPicture, rectangles: Sequence[Shape], axis: int) -> list[Stack]:
    def follows(a: Box, b: Box) -> bool:
        return _is_level(a, b, 1 - axis, picture.slack) and (
            gap(a, b, axis) <= 2.5 * picture.slack
            or _is_labelled_gap(picture, _between(a, b, axis), axis)
        )

    stacks: list[Stack] = []
    for bar in sorted(rectangles, key=lambda bar: bar.box[axis]):
        if stack := next((stack for stack in stacks if follows(stack[-1].box, bar.box)), None):
            stack.append(bar)
        else:
            stacks.append([bar])
    return [stack if axis == X else stack[::-1] for stack in stacks]


def _split_charts(
    picture: ChartPicture, stacks: list[Stack], axes: Sequence[Scale], axis: int
) -> list[list[Stack]]:
    """Separate the charts on one baseline, where an axis or a title stands between them."""
    across = 1 - axis
    parts = [[stacks[0]]]
    for a, b in pairwise(stacks):
        between = _between(a[0].box, b[0].box, across)
        is_wide = extent(between, across) > 6 * picture.em and axis == X
        has_title = is_wide and sum(gap(r.box, between, Y) < 0 for r in picture.regions) > 3
        has_axis = any(
            a[0].box[across + 2] < center(scale.box, across) < b[0].box[across]
            and gap(scale.box, b[0].box, axis) < 0
            for scale in axes
        )
        if has_title or has_axis:
            parts.append([])
        parts[-1].append(b)
    return parts
