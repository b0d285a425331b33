"""Tracing the lines of a line chart, one colour at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import cv2
import numpy as np
from numpy.typing import NDArray

from openvlharness.documents.boxes import grow, window
from openvlharness.documents.charts.picture import (
    ChartPicture,
    Color,
    Mask,
    components,
    dilated,
    median_color,
    opened,
    split_where,
)
from openvlharness.media.geometry import Box

Floats = NDArray[np.float64]

MIN_STROKE_CONTRAST = 40
MAX_RULE_CHROMA = 35  # grid lines and axes are gray
MAX_LINES = 12
SLOPE_COST = 0.04  # of moving a pixel up or down, against a reward of 1 for a column on the line
MIN_MARKER_WEIGHT = 1.18  # how much more ink a marker has than the line that it is on


@dataclass(frozen=True, eq=False)
class TracedLine:
    """The centre of a line in each column of pixels where it can be seen."""

    color: Color
    xs: Floats
    ys: Floats
    markers: list[float]
    """The horizontal positions of its markers."""
    thickness: float

    @property
    def start(self) -> float:
        has_marker = self.markers and self.markers[0] - self.xs[0] < 3 * self.thickness + 2
        return self.markers[0] if has_marker else float(self.xs[0] + self.thickness / 3)

    @property
    def end(self) -> float:
        has_marker = self.markers and self.xs[-1] - self.markers[-1] < 3 * self.thickness + 2
        return self.markers[-1] if has_marker else float(self.xs[-1] - self.thickness / 3)

    @property
    def box(self) -> Box:
        return self.start, float(self.ys.min()), self.end, float(self.ys.max())

    def height_at(self, x: float, reach: float) -> tuple[float, float]:
        """Return the line's height at a data point, and how many pixels that may be off.

        A corner is drawn blunt, and may be hidden, so the straight parts beside it are extended.
        """
        x = min(max(x, self.start), self.end)
        sides = []
        for sign in (-1, 1):
            offsets = (self.xs - x) * sign
            near = (offsets > min(2 * self.thickness, 0.25 * reach)) & (offsets < 0.8 * reach)
            if near.sum() >= 4:
                fit = np.polyfit(self.xs[near] - x, self.ys[near], 1)
                errors = np.abs(np.polyval(fit, self.xs[near] - x) - self.ys[near])
                if np.quantile(errors, 0.8) < 0.6 + 0.2 * abs(fit[0]):
                    sides.append((float(fit[1]), abs(float(fit[0]))))
        if sides:
            heights, slopes = np.array(sides).T
            height = np.average(heights, weights=1 / (0.2 + slopes) ** 2)
            return float(height), float(slopes.min())
        around = np.interp([x - 2, x, x + 2], self.xs, self.ys)
        return float(around[1]), float(np.ptp(around) / 2 + np.abs(self.xs - x).min() / 2)

    def is_explained_by(self, positions: Sequence[float], slack: float, limit: float) -> bool:
        """Whether the line only joins its points at `positions`, with none between or beyond."""
        xs = np.array([x for x in positions if self.start - 3 * slack < x < self.end + 3 * slack])
        if len(xs) < 2 or xs[0] > self.start + 3 * slack or xs[-1] < self.end - 3 * slack:
            return False
        reach = float(np.diff(xs).min())
        ys = np.array([self.height_at(x, reach)[0] for x in xs])
        slopes = np.abs(np.diff(ys) / np.diff(xs))
        slope = slopes[(np.searchsorted(xs, self.xs) - 1).clip(0, len(slopes) - 1)]
        errors = np.abs(np.interp(self.xs, xs, ys) - self.ys) / np.hypot(1, slope)
        return bool(np.quantile(errors, 0.92) < limit)


def find_strokes(picture: ChartPicture) -> Mask:
    """Find the ink that may belong to lines: all but text, rules and solid areas."""
    em = round(picture.em)
    strokes = picture.contrasting(MIN_STROKE_CONTRAST)
    red, green, blue = cv2.split(picture.pixels)
    chroma = cv2.max(cv2.max(red, green), blue) - cv2.min(cv2.min(red, green), blue)
    gray = strokes & cv2.inRange(chroma, np.array(0), np.array(MAX_RULE_CHROMA))
    for region in picture.regions:
        gray[window(region.box)] = 0
    for order in (1, -1):
        dash, run = (np.ones((1, size | 1)[::order], np.uint8) for size in (em // 2, 7 * em))
        joined = cv2.morphologyEx(gray, cv2.MORPH_CLOSE, dash)
        strokes &= ~(gray & cv2.morphologyEx(joined, cv2.MORPH_OPEN, run))
    strokes &= ~dilated(opened(strokes, round(1.2 * em)), 5)
    for region in picture.regions:
        # What crosses the edge of a text box is a line that passes through it.
        patch = strokes[window(grow(region.box, 2))]
        if patch.size:
            parts = cv2.connectedComponents(patch)[1]
            edge = np.concatenate([parts[0], parts[-1], parts[:, 0], parts[:, -1]])
            patch[~np.isin(parts, edge)] = 0
    return strokes


def find_stroke_boxes(strokes: Mask, em: float) -> list[Box]:
    """Find the boxes of the strokes that are wide enough to be lines, dashed or not."""
    margin = round(em / 3)
    joined = dilated(strokes, 2 * margin + 1)
    return [grow(box, -margin) for box, _ in components(joined) if box[2] - box[0] > 6 * em]


def trace_lines(picture: ChartPicture, strokes: Mask, plot: Box) -> tuple[list[TracedLine], bool]:
    """Trace the lines in a plot, and tell whether they account for all its strokes."""
    is_stroke = strokes[window(plot)] > 0
    pixels = picture.pixels[window(plot)]
    background = np.array(median_color(pixels[::3, ::3]), np.float32)
    ink = pixels - background
    contrast = np.abs(ink).max(axis=2) * is_stroke
    # The anti-aliased edge of a dark line has the colour of a light one.
    strongest = cv2.dilate(contrast, np.ones((3, 3), np.uint8))
    is_thick = np.count_nonzero(opened(strokes[window(plot)], 3)) > 0.6 * is_stroke.sum()
    opacity = 0.8 if is_thick else 0.55
    is_core = is_stroke & (contrast >= opacity * strongest)
    ridge = ink[is_stroke & (contrast >= 0.97 * strongest)]
    colors = list(_find_colors(ridge, opacity, picture.em))
    if not colors:
        return [], False
    errors = np.array([_color_error(ink[is_core], color, opacity) for color in colors])
    owner = np.full(is_core.shape, -1)
    owner[is_core] = np.where(errors.min(axis=0) < 1, errors.argmin(axis=0), -1)
    left, top = (side.start for side in window(plot)[::-1])
    in_text = np.zeros(strokes.shape, bool)
    for region in picture.regions:
        in_text[window(region.box)] = True
    in_text = in_text[window(plot)]
    all_holes, reach = _find_holes(is_stroke, picture.em) & ~in_text, round(picture.em) | 1
    lines, unexplained = [], is_core & ~in_text
    for index, color in enumerate(colors):
        mask = owner == index
        if mask.any(axis=0).sum() < max(2.5 * picture.em, 0.1 * mask.shape[1]):
            continue
        holes = all_holes & (dilated(mask, reach) > 0)
        mask |= holes | (is_stroke & (dilated(holes, 5) > 0))
        xs, lows, highs = _trace(mask, is_core, picture.em)
        if len(xs) < 2.5 * picture.em or np.ptp(xs) < max(4 * picture.em, 0.12 * mask.shape[1]):
            continue
        ys = (lows + highs) / 2
        slopes = np.gradient(ys, xs)
        thickness = float(np.median((highs - lows) / np.hypot(1, slopes)))
        covered = np.zeros(mask.shape, np.uint8)
        points = np.stack([xs, ys], axis=1).astype(np.int32)
        cv2.polylines(covered, [points], False, (1,), round(2 * thickness + picture.em / 2))
        is_shared = (mask & (covered == 0)).any(axis=0)[xs].mean() > 0.5  # with another line
        is_jagged = (np.abs(np.diff(ys, 2)) > 1.5).mean() > 0.25 and len(xs) < 0.85 * np.ptp(xs)
        if is_jagged or in_text[points[:, 1], xs].mean() > 0.5:  # labels that touch a line
            unexplained &= ~(mask & in_text)
            continue
        if is_shared or thickness > 0.7 * picture.em:
            continue
        unexplained &= ~((covered > 0) & (mask | (owner < 0)))
        is_dashed = (np.diff(xs) > 1).sum() > 10 and len(xs) < 0.85 * np.ptp(xs)
        weight = dilated(mask, 3) * np.abs(ink).max(axis=2)
        weight[holes] = np.abs(color).max()
        weight *= mask | (dilated((owner >= 0) & ~mask, 3) == 0)  # not where other lines cross
        markers = _find_markers(weight, xs, ys, thickness, 1.6 if is_dashed else 1)
        red, green, blue = (background + color).clip(0, 255).astype(int).tolist()
        markers = [left + x + 0.5 for x in markers]
        lines.append(TracedLine((red, green, blue), left + xs + 0.5, top + ys, markers, thickness))
    return lines, bool(unexplained.any(axis=0).mean() < 0.3)


def _find_colors(
    ink: NDArray[np.float32], min_opacity: float, em: float
) -> Iterator[NDArray[np.float32]]:
    """Cluster the colours of strokes, as differences from the background, commonest first."""
    for _ in range(MAX_LINES):
        if len(ink) < 2 * em:
            return
        keys = ((ink + 256).astype(np.int32) >> 4) @ (1024, 32, 1)
        seed = np.median(ink[keys == np.bincount(keys).argmax()], axis=0)
        is_member = _color_error(ink, seed, min_opacity) < 1
        members = ink[is_member]
        strength = np.abs(members).sum(axis=1)
        yield np.median(members[strength >= np.quantile(strength, 0.7)], axis=0)
        ink = ink[~is_member]


def _color_error(
    ink: NDArray[np.float32], color: NDArray[np.float32], min_opacity: float
) -> NDArray[np.float32]:
    """How far pixels are from a colour, which a thin line shows diluted. Under 1 is a match."""
    opacity = (ink @ color / (color @ color)).clip(min_opacity, min(1.35, 1 / min_opacity))
    error = np.abs(ink - opacity[:, None] * color).max(axis=1) + 8 * np.abs(opacity - 1)
    return np.asarray(error / (14 + 0.06 * np.abs(color).max()))


def _find_holes(mask: NDArray[np.bool_], em: float) -> NDArray[np.bool_]:
    """Find the insides of hollow markers."""
    _, parts, stats, _ = cv2.connectedComponentsWithStats((~mask).astype(np.uint8), connectivity=4)
    return np.asarray((stats[:, 2:4].max(axis=1) < em)[parts] & ~mask)


def _trace(
    mask: NDArray[np.bool_], others: NDArray[np.bool_], em: float
) -> tuple[NDArray[np.intp], Floats, Floats]:
    """Find the smooth path through most of a mask, by dynamic programming.

    Returns the columns where the path is on the mask, and the mask's top and bottom there.
    """
    scores = np.ascontiguousarray((mask + 0.12 * (others & ~mask)).T)
    ramp = SLOPE_COST * np.arange(len(mask))
    for before, column in pairwise(scores):
        down = np.maximum.accumulate(before + ramp) - ramp
        column += np.maximum(down, np.maximum.accumulate((before - ramp)[::-1])[::-1] + ramp)
    path = [int(scores[-1].argmax())]
    for column in scores[-2::-1]:
        path.append(int((column - np.abs(ramp - ramp[path[-1]])).argmax()))
    ys, columns = np.array(path[::-1]), np.arange(len(path))
    xs = np.flatnonzero(mask[ys, columns])
    if not len(xs):
        return xs, xs.astype(float), xs.astype(float)
    # Keep the longest piece, and those that continue it beyond a label or another line.
    blank = np.cumsum(~others[ys, columns])[xs]
    is_jump = np.abs(np.diff(ys[xs])) > 3 * em + 2 * np.diff(xs)
    is_jump &= np.diff(xs) > 3
    pieces = split_where(xs, (np.diff(blank) > 0.3 * em) | is_jump)
    if max(map(len, pieces)) > 3 * em:  # not a dashed line, so a short piece is something else
        pieces = [piece for piece in pieces if len(piece) > 0.2 * em]
    xs = np.concatenate(pieces)
    blank = np.cumsum(~others[ys, columns])[xs]
    xs = max(split_where(xs, np.diff(blank) > 7 * em), key=len)
    rows = np.arange(len(mask))[:, None]
    outside = ~mask[:, xs]
    lows = np.where(outside & (rows < ys[xs]), rows, -1).max(axis=0) + 1
    highs = np.where(outside & (rows > ys[xs]), rows, len(mask)).min(axis=0)
    return xs, lows.astype(float), highs.astype(float)


def _find_markers(
    weight: NDArray[np.float32], xs: NDArray[np.intp], ys: Floats, thickness: float, caution: float
) -> list[float]:
    """Find where a line has more ink than usual. A blur measures that alike at every slope."""
    blurred = cv2.GaussianBlur(weight, (0, 0), 0.8 * thickness + 0.4)
    profile = np.zeros(weight.shape[1])
    profile[xs] = cv2.dilate(blurred, np.ones((3, 1), np.uint8))[ys.astype(int), xs]
    excess = (profile - caution * MIN_MARKER_WEIGHT * np.quantile(profile[xs], 0.4)).clip(0)
    heavy = np.flatnonzero(excess)
    peaks = split_where(heavy, np.diff(heavy) > 2) if len(heavy) else []
    typical = np.median([excess[peak].max() for peak in peaks] or [0])
    peaks = [peak for peak in peaks if excess[peak].max() > 0.3 * typical]
    return [float(np.average(peak, weights=excess[peak])) for peak in peaks]
