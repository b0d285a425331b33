"""Drawing with Pillow: `Draw`, `Graph` and the bird's-eye view of a scene."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageColor, ImageDraw, ImageFont

from .frames import Bools, VisualFeedback, as_image, erode

# Dark enough for white letters, and neighbours differ in hue.
PALETTE = ("#e6194b", "#1f77e4", "#1a9641", "#e07000", "#911eb4", "#008b9b", "#d11fb5", "#8a6d00")
Points = NDArray[Any]
MIN_MOVEMENT_FRACTION = 0.15  # of the object's own diagonal
_TOP_VIEW_SIDE = 640
_MAX_POINTS = 4000


class Draw:
    """Each takes one shape or a list, in pixels, and returns a new PIL image. Colours are RGB
    tuples or CSS names: one for all, or one each."""

    @staticmethod
    def draw_bbox(
        image: Any, bboxes: ArrayLike, colors: Any = None, thickness: int | None = None
    ) -> Image.Image:
        """Boxes are [x1, y1, x2, y2]."""
        canvas, pen, width = _start_drawing(image, thickness)
        for (x1, y1, x2, y2), colour in _shapes_with_colors(bboxes, 4, colors, "red"):
            box = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
            pen.rectangle(box, outline=colour, width=width)
        return canvas

    @staticmethod
    def draw_line(
        image: Any, lines: ArrayLike, colors: Any = None, thickness: int | None = None
    ) -> Image.Image:
        """Lines are [x1, y1, x2, y2]."""
        canvas, pen, width = _start_drawing(image, thickness)
        for line, colour in _shapes_with_colors(lines, 4, colors, "lime"):
            pen.line(line, colour, width)
        return canvas

    @staticmethod
    def draw_point(
        image: Any, points: ArrayLike, colors: Any = None, radius: int | None = None
    ) -> Image.Image:
        """Points are [x, y]."""
        canvas, pen, width = _start_drawing(image, None)
        r = radius or 3 * width
        for (x, y), colour in _shapes_with_colors(points, 2, colors, "blue"):
            pen.ellipse((x - r, y - r, x + r, y + r), colour, "white" if r > 3 else None)
        return canvas


class LabelPlacer:
    """Draws text labels on coloured rectangles, shifting each so that it overlaps no other."""

    def __init__(self, canvas: Image.Image, size: int) -> None:
        self._canvas = canvas
        self._pen = ImageDraw.Draw(canvas)
        self._font = ImageFont.load_default(size)
        self._height = size * 1.35
        self._taken: list[tuple[float, float, float, float]] = []

    def put(self, text: str, x: float, y: float, colour: str) -> None:
        """Draw a label just above (x, y), or at the nearest free height."""
        width, height = self._pen.textlength(text, self._font) + 8, self._height
        left = max(0, min(x - width / 2, self._canvas.width - width))
        for step in (0, -1, 1, -2, 2, -3, 3, 0):
            top = max(0, min(y + (step - 1) * (height + 1), self._canvas.height - height))
            rectangle = left, top, left + width, top + height
            if not any(
                a < rectangle[2] and left < c and b < rectangle[3] and top < d
                for a, b, c, d in self._taken
            ):
                break
        self._taken.append(rectangle)
        self._pen.rectangle(rectangle, colour)
        self._pen.text((left + width / 2, top + height / 2), text, "white", self._font, "mm")


def _start_drawing(
    image: object, thickness: int | None
) -> tuple[Image.Image, ImageDraw.ImageDraw, int]:
    canvas = as_image(image).convert("RGB")  # always a copy
    return canvas, ImageDraw.Draw(canvas), int(thickness or max(2, max(canvas.size) // 300))


def _shapes_with_colors(
    shapes: ArrayLike, numbers: int, colors: Any, default: str
) -> Iterator[tuple[list[float], tuple[int, ...]]]:
    rows = np.asarray(shapes, np.float64)
    if rows.size % numbers or (rows.size and rows.shape[-1] not in (2, numbers)):
        raise ValueError(f"each shape needs {numbers} numbers, but the array is {rows.shape}")
    if not np.isfinite(rows).all():
        raise ValueError("the coordinates hold NaN, which an empty mask gives")
    if colors is None or not len(colors):
        colors = default
    if isinstance(colors, str) or np.issubdtype(type(colors[0]), np.number):
        colors = [colors]
    rgb = [ImageColor.getrgb(c) if isinstance(c, str) else tuple(map(int, c)) for c in colors]
    return zip(rows.reshape(-1, numbers).tolist(), cycle(rgb))


AxisRange = tuple[float, float]
MARGIN_LEFT, MARGIN_TOP, MARGIN_RIGHT, MARGIN_BOTTOM = 84, 40, 24, 56


class ChartCanvas:
    """A blank chart with axes, grid and labels, drawn with Pillow. `size` is the plot area's."""

    def __init__(
        self,
        size: tuple[int, int],
        x: AxisRange,
        y: AxisRange,
        title: str,
        *,
        x_label: str,
        y_label: str,
    ) -> None:
        width, height = self._size = size
        self._x, self._y = x, y
        right, bottom = MARGIN_LEFT + width, MARGIN_TOP + height
        self.image = Image.new("RGB", (right + MARGIN_RIGHT, bottom + MARGIN_BOTTOM), "white")
        self.pen = pen = ImageDraw.Draw(self.image)
        small, large = ImageFont.load_default(13), ImageFont.load_default(16)
        for value in _ticks(*x):
            left = self.to_pixel((value, 0))[0]
            pen.line((left, MARGIN_TOP, left, MARGIN_TOP + height), "#e4e4e4")
            pen.text((left, MARGIN_TOP + height + 6), f"{value:.8g}", "black", small, "ma")
        for value in _ticks(*y):
            top = self.to_pixel((0, value))[1]
            pen.line((MARGIN_LEFT, top, MARGIN_LEFT + width, top), "#e4e4e4")
            pen.text((MARGIN_LEFT - 6, top), f"{value:.7g}", "black", small, "rm")
        pen.rectangle((MARGIN_LEFT, MARGIN_TOP, right, bottom), outline="#666666")
        pen.text((MARGIN_LEFT + width / 2, MARGIN_TOP / 2), title, "black", large, "mm")
        pen.text((MARGIN_LEFT + width / 2, MARGIN_TOP + height + 38), x_label, "black", large, "mm")
        strip = Image.new("RGB", (height, 22), "white")
        ImageDraw.Draw(strip).text((height / 2, 11), y_label, "black", large, "mm")
        self.image.paste(strip.rotate(90, expand=True), (2, MARGIN_TOP))

    def to_pixel(self, point: Sequence[float]) -> tuple[float, float]:
        (left, right), (bottom, top) = self._x, self._y
        across, down = (point[0] - left) / (right - left), (top - point[1]) / (top - bottom)
        return float(MARGIN_LEFT + across * self._size[0]), float(MARGIN_TOP + down * self._size[1])

    def dot(self, point: Sequence[float], radius: float, colour: str | tuple[int, ...]) -> None:
        x, y = self.to_pixel(point)
        self.pen.ellipse((x - radius, y - radius, x + radius, y + radius), colour)


def _ticks(low: float, high: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10((high - low) / 10))
    step = next(step * power for step in (1, 2, 5, 10, 20) if (high - low) / (step * power) <= 10)
    return [count * step for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


class Graph:
    @staticmethod
    def plot(
        values: ArrayLike,
        validity: ArrayLike | None = None,
        x_label: str = "Frame",
        y_label: str = "Value",
        title: str | None = None,
    ) -> VisualFeedback:
        """A line over list positions, with gaps at NaNs and where `validity` is false. Its
        description gives min, max, mean, first, last and the trend."""
        series = np.asarray(values, np.float64)
        if series.ndim != 1 or (validity is not None and np.shape(validity) != series.shape):
            raise ValueError("values must be a flat list of numbers, and validity just as long")
        valid = np.isfinite(series) & (True if validity is None else np.asarray(validity, bool))
        if not valid.any():
            raise ValueError("there is no valid value to plot")
        x, y = np.flatnonzero(valid), series[valid]
        ranges = _padded_range(0, len(series) - 1), _padded_range(y.min(), y.max())
        chart = ChartCanvas((640, 340), *ranges, title or y_label, x_label=x_label, y_label=y_label)
        for run in np.split(np.column_stack([x, y]), np.flatnonzero(np.diff(x) > 1) + 1):
            chart.pen.line([chart.to_pixel(point) for point in run.tolist()], "#1f77e4", 2)
            for point in run.tolist() if len(x) <= 100 or len(run) == 1 else ():
                chart.dot(point, 3, "#1f77e4")
        rise = np.polyfit(x, y, 1)[0] * np.ptp(x) if np.ptp(y) > 0 else 0
        clear = abs(rise) > 0.25 * np.ptp(y)
        trend = ("increasing" if rise > 0 else "decreasing") if clear else "none overall"
        description = (
            f"{title or y_label}: {len(y)} of {len(series)} values are valid; min {y.min():.4g} at "
            f"position {x[y.argmin()]}, max {y.max():.4g} at position {x[y.argmax()]}, mean "
            f"{y.mean():.4g}, first {y[0]:.4g}, last {y[-1]:.4g}; trend: {trend}"
        )
        return VisualFeedback(chart.image, "Graph.plot", description)


def _padded_range(low: float, high: float) -> AxisRange:
    margin = max((high - low) * 0.05, abs(high) * 1e-6) if high > low else max(abs(high) * 0.1, 1)
    return low - margin, high + margin


@dataclass(frozen=True)
class _TopViewObject:
    """An object projected onto the floor plane of the bird's-eye view."""

    name: str
    track: Points
    """The object's centre in each frame where it is visible."""
    corners: Points
    moves: bool


def interior_points(points: Points, confident: Bools, mask: Bools) -> Points:
    """An object's confident 3D points, without outliers or the mask's rim (often background)."""
    core = erode(mask, 3)
    found = points[(core if core.sum() >= 0.1 * mask.sum() else mask) & confident]
    found = found[np.isfinite(found).all(axis=1)]
    if not len(found):
        return np.empty((0, 3))
    found = found[:: 1 + len(found) // _MAX_POINTS]
    away = np.linalg.norm(found - np.median(found, axis=0), axis=1)
    return np.asarray(found[away <= 3 * np.median(away)], np.float64)


def render_top_view(
    cameras: Mapping[int, Points],
    reference: int,
    objects: Sequence[tuple[str, Sequence[Points]]],
    others: Literal["path", "wedges"] | None,
    unit: str,
) -> VisualFeedback:
    """Draw a bird's-eye view of cameras and objects, with the `reference` camera facing up.

    `others` says how the other cameras are drawn: as a path, as view wedges, or not at all.
    """
    origin, ahead = cameras[reference][:3, 3], _heading(cameras[reference])
    axes = np.column_stack([np.cross(ahead, (0, 1, 0)), ahead])
    projected, lines = [], []
    for name, clouds in objects:
        if seen := [cloud - origin for cloud in clouds if len(cloud)]:
            projected.append(_project_object(name, seen, axes))
            lines.append(_describe_object(projected[-1]))
        else:
            lines.append(f"{name}: not drawn, as it has no confident 3D point in these frames")
    shown = cameras if others else {reference: cameras[reference]}
    places = {f: (pose[:3, 3] - origin) @ axes for f, pose in shown.items()}
    extents = [obj.track if obj.moves else obj.corners for obj in projected]
    chart = _top_view_chart(np.vstack([*places.values(), *extents]), reference, unit)
    tags = LabelPlacer(chart.image, 15)
    for number, obj in enumerate(projected):
        _draw_object(chart, obj, PALETTE[number % len(PALETTE)])
    if others == "path":
        _draw_dashed_path(chart, list(places.values()))
    marked = list(places) if others == "wedges" else [min(places), max(places)]
    marked = [*(f for f in dict.fromkeys(marked) if f != reference), reference]
    for f in marked:
        colour = "black" if f == reference else "grey"
        _draw_camera(chart, places[f], _heading(cameras[f]) @ axes, colour)
    for f in reversed(marked):
        x, y = chart.to_pixel(places[f])
        tags.put(f"cam {f}", x, y + 28, "black" if f == reference else "#666666")
    for number, obj in enumerate(projected):
        colour = PALETTE[number % len(PALETTE)]
        if obj.moves:
            x, y = chart.to_pixel(obj.track[0])
            tags.put(f"{obj.name} (start)", x, y - 8, colour)
        else:
            top = chart.to_pixel((obj.corners[:, 0].mean(), obj.corners[:, 1].max()))
            tags.put(obj.name, top[0], top[1] - 6, colour)
    heading = f"Top view from the camera of frame {reference}, as (right, ahead) in {unit}"
    return VisualFeedback(chart.image, "render_bev", "; ".join([heading, *lines]), reference)


def _heading(pose: Points) -> Points:
    """A camera's direction on the floor plane. Looking straight down, it is the image's up."""
    forward = pose[:3, 2] * (1, 0, 1)
    if np.linalg.norm(forward) < 0.05:
        forward = pose[:3, 1] * (1, 0, 1) * np.sign(pose[1, 2])
    return np.asarray(forward / np.linalg.norm(forward))


def _project_object(name: str, clouds: Sequence[Points], axes: Points) -> _TopViewObject:
    track = np.array([np.median(cloud @ axes, axis=0) for cloud in clouds])
    upright = np.column_stack([axes, (0, 1, 0)])
    diagonal = np.median([np.linalg.norm(np.ptp(cloud @ upright, axis=0)) for cloud in clouds])
    shift = np.linalg.norm(track[:, None] - track, axis=-1).max()
    footprint = np.vstack(clouds) @ axes
    corners = _smallest_rectangle(footprint[:: 1 + len(footprint) // _MAX_POINTS])
    return _TopViewObject(name, track, corners, bool(shift > MIN_MOVEMENT_FRACTION * diagonal))


def _smallest_rectangle(points: Points) -> Points:
    """The corners of the minimum-area bounding rectangle of 2D points, to within half a degree."""
    angles = np.radians(np.arange(0, 90, 0.5))
    cos, sin = np.cos(angles), np.sin(angles)
    rotations = np.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1)
    rotated = points @ rotations
    best = np.ptp(rotated, axis=1).prod(axis=1).argmin()
    (left, near), (right, far) = rotated[best].min(axis=0), rotated[best].max(axis=0)
    corners = np.array([(left, near), (right, near), (right, far), (left, far)])
    return np.asarray(corners @ rotations[best].T)


def _describe_object(obj: _TopViewObject) -> str:
    def format_point(place: Points) -> str:
        return f"({place[0]:z.2f}, {place[1]:z.2f})"

    if obj.moves:
        start, end = format_point(obj.track[0]), format_point(obj.track[-1])
        return f"{obj.name}: moves from {start} to {end}"
    return f"{obj.name}: at {format_point(np.median(obj.track, axis=0))}"


def _top_view_chart(points: Points, reference: int, unit: str) -> ChartCanvas:
    centre = (points.min(axis=0) + points.max(axis=0)) / 2
    half = 0.62 * np.ptp(points, axis=0).max() or 1.0
    x, y = ((middle - half, middle + half) for middle in centre.tolist())
    title = f"Top view: the camera of frame {reference} faces up"
    size = _TOP_VIEW_SIDE, _TOP_VIEW_SIDE
    return ChartCanvas(
        size, x, y, title, x_label=f"to its right ({unit})", y_label=f"ahead of it ({unit})"
    )


def _draw_object(chart: ChartCanvas, obj: _TopViewObject, colour: str) -> None:
    if not obj.moves:
        outline = [chart.to_pixel(corner) for corner in obj.corners.tolist()]
        ImageDraw.Draw(chart.image, "RGBA").polygon(outline, f"{colour}40")
        chart.pen.line([*outline, outline[0]], colour, 3, "curve")
        chart.dot(np.median(obj.track, axis=0).tolist(), 4, colour)
        return
    track = obj.track.tolist()
    shades = [(255 - blue, 30, blue) for blue in np.linspace(0, 255, len(track)).astype(int)]
    for (start, end), shade in zip(pairwise(track), shades, strict=False):
        chart.pen.line((chart.to_pixel(start), chart.to_pixel(end)), shade, 3)
    for point, shade in zip(track, shades, strict=True):
        chart.dot(point, 5, shade)


def _draw_camera(chart: ChartCanvas, place: Points, facing: Points, colour: str) -> None:
    x, y = chart.to_pixel(place.tolist())
    angle = float(np.degrees(np.arctan2(-facing[1], facing[0])))
    fill = (0, 0, 0, 90 if colour == "black" else 35)
    pen = ImageDraw.Draw(chart.image, "RGBA")
    pen.pieslice((x - 38, y - 38, x + 38, y + 38), angle - 25, angle + 25, fill, colour)
    chart.dot(place.tolist(), 4, colour)


def _draw_dashed_path(chart: ChartCanvas, path: Sequence[Points]) -> None:
    pixels = np.array([chart.to_pixel(point.tolist()) for point in path])
    along = np.concatenate([[0], np.linalg.norm(np.diff(pixels, axis=0), axis=1).cumsum()])
    for start in np.arange(0, along[-1], 12):
        x, y = (np.interp((start, start + 7), along, axis) for axis in pixels.T)
        chart.pen.line((x[0], y[0], x[1], y[1]), "#555555", 2)
