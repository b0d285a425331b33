"""Visualizations: numbered detections, object tracks, and a bird's-eye plot of camera poses."""

from __future__ import annotations

import math
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL
from PIL import ImageDraw, ImageFont

from openvlharness.media.cameras import CameraPoses
from openvlharness.media.decode import image_from_pil
from openvlharness.media.detections import Detections
from openvlharness.media.geometry import Box, Boxes, as_boxes, box_areas, intersection_areas
from openvlharness.media.image import Image, content_id
from openvlharness.media.video import VideoTracks

# All are light enough for black digits, and neighbours in the list differ in hue.
PALETTE = (
    *("#00e5ff", "#ffd600", "#ff6ec7", "#76ff03", "#ff9100"),
    *("#b388ff", "#1de9b6", "#ff8a80", "#82b1ff", "#eeff41"),
)

PLOT_SIDE = 576
SUPERSAMPLING = 2  # Pillow does not antialias lines, so the plot is drawn larger and then reduced
AXES_LEFT, AXES_TOP, AXES_WIDTH = 70, 44, 476  # the square within the axes
AXES_MARGIN = 64  # between the outermost camera and the axes, for its arrow and label
ARROW_LENGTH = 44
MIN_PLOT_SPAN = 0.2
TEXT_COLOR, GRID_COLOR, PATH_COLOR = "#222222", "#e4e4e4", "#8a8a8a"
CAMERA_COLOR, REFERENCE_COLOR = "#1565c0", "#d32f2f"

Point = NDArray[np.float64]


def draw_detections(detections: Detections) -> Image:
    """Return the image with each detection outlined and numbered from 1. It is drawn lazily."""
    runs = [mask.runs for mask in detections.masks or ()]
    # A detector's last digits vary with its number of threads, and do not show in the drawing.
    key = content_id(detections.boxes.round().tobytes(), str(runs))
    return detections.image.derive_overlay(key, partial(_render_detections, detections))


def _render_detections(detections: Detections, canvas: PIL.Image) -> PIL.Image:
    """Draw boxes and mask outlines. Nothing is filled, since a tint would change object colours."""
    if not len(detections):
        return canvas
    # Annotations scale with the image, but not so much that they hide small objects.
    typical_side = math.sqrt(float(np.median(box_areas(detections.boxes))))
    unit = min(math.sqrt(canvas.width * canvas.height) / 36, typical_side / 3)
    font, line = ImageFont.load_default(max(12, round(unit))), max(1, round(unit / 7))
    colors = [PALETTE[index % len(PALETTE)] for index in range(len(detections))]
    for mask, color in zip(detections.masks or (), colors, strict=False):
        left, top, right, bottom = map(int, mask.bounds)  # a large photo may have hundreds
        outline = _mask_outline(mask.array()[top:bottom, left:right], line)
        canvas.paste(color, (left, top, right, bottom), PIL.fromarray(outline))
    draw = ImageDraw.Draw(canvas)
    for box, color in zip(detections.boxes.tolist(), colors, strict=True):
        draw.rectangle(box, outline=color, width=line)
    label_boxes: list[Box] = []
    for number, (box, color) in enumerate(zip(detections.boxes.tolist(), colors, strict=True), 1):
        height = draw.textbbox((0, 0), "0", font)[3] * 1.25
        width = draw.textlength(str(number), font) + height / 2
        positions = _label_positions(box, (width, height), canvas.size)
        occlusion = 10 * intersection_areas(positions, as_boxes(label_boxes)).sum(axis=1)
        occlusion += intersection_areas(positions, detections.boxes).sum(axis=1)
        left, top, right, bottom = positions[int(occlusion.round().argmin())].tolist()
        label_boxes.append((left, top, right, bottom))
        draw.rectangle(label_boxes[-1], fill=color)
        draw.text(((left + right) / 2, (top + bottom) / 2), str(number), "black", font, anchor="mm")
    return canvas


def _mask_outline(mask: NDArray[np.bool_], width: int) -> NDArray[np.bool_]:
    padded, step = np.pad(mask, width), 2 * width
    inner = padded[step:, width:-width] & padded[:-step, width:-width]
    inner &= padded[width:-width, step:] & padded[width:-width, :-step]
    return mask & ~inner


def _label_positions(box: Box, label_size: tuple[float, float], canvas: tuple[int, int]) -> Boxes:
    """List candidate boxes for a detection's number: at its corners, and inside the image."""
    (left, top, right, bottom), (width, height) = box, label_size
    positions = []
    for y in (top - height, bottom, top, bottom - height):
        for x in (left, right - width):
            x, y = max(0, min(x, canvas[0] - width)), max(0, min(y, canvas[1] - height))
            positions.append((x, y, x + width, y + height))
    return as_boxes(positions)


def plot_cameras(cameras: CameraPoses) -> Image:
    """Plot camera positions and headings from above, numbered by image position from 1."""
    views = cameras.views
    ground = np.array([view.offset[::2] for view in views])
    middle = (ground.min(axis=0) + ground.max(axis=0)) / 2
    scale = (AXES_WIDTH - 2 * AXES_MARGIN) / max(np.ptp(ground, axis=0).max(), MIN_PLOT_SPAN)
    axes_center = AXES_LEFT + AXES_WIDTH / 2, AXES_TOP + AXES_WIDTH / 2
    points = (ground - middle) * (scale, -scale) + axes_center
    headings = np.array([view.forward[::2] for view in views]) * (1, -1)

    plot = _PlotCanvas()
    _draw_axes(plot, middle, scale, "m" if cameras.units == "meters" else "unknown scale")
    for start, end in pairwise(points):
        length = float(np.linalg.norm(end - start))
        for dash in np.arange(0, length, 12):
            a, b = (start + (end - start) * min(at / length, 1) for at in (dash, dash + 7))
            plot.line(a, b, PATH_COLOR, 1.5)
    arrows = [points + headings * ARROW_LENGTH * step for step in (0, 0.4, 0.75)]
    occupied = [_label_box(spot) for spot in np.concatenate(arrows)]
    for order, (view, point, heading) in enumerate(zip(views, points, headings, strict=True)):
        color = CAMERA_COLOR if order else REFERENCE_COLOR
        _draw_arrow(plot, point, heading, color)
        plot.polygon(point + _radial_points((6,) * 24 if order else (13, 5.5) * 5), color)
        positions = point + _radial_points((23,) * 8)[[4, 3, 5, 2, 6, 1, 7, 0]]  # below first
        if (np.linalg.norm(points - point, axis=1) < 12).sum() > 1:  # overlapping: label the arrow
            positions = point + np.outer(ARROW_LENGTH + np.array([12, 30, 48]), heading)
        candidates = as_boxes([_label_box(position) for position in positions])
        covered = intersection_areas(candidates, as_boxes(occupied))
        occupied.append(_label_box(position := positions[covered.sum(axis=1).argmin()]))
        plot.text(position, str(view.index + 1), 17, color)
    pixels = plot.canvas.reduce(SUPERSAMPLING)
    return image_from_pil(pixels, "bird's-eye view", cameras.images[0].cache)


class _PlotCanvas:
    """A supersampled Pillow canvas for the camera plot, so that its lines are antialiased."""

    def __init__(self) -> None:
        side = PLOT_SIDE * SUPERSAMPLING
        self.canvas = PIL.new("RGB", (side, side), "white")
        self._draw = ImageDraw.Draw(self.canvas)

    def line(self, start: object, end: object, color: str, width: float) -> None:
        self._draw.line(_supersample([start, end]), color, round(width * SUPERSAMPLING))

    def polygon(self, corners: object, color: str) -> None:
        self._draw.polygon(_supersample(corners), color)

    def text(
        self, at: object, text: str, size: int, color: str = TEXT_COLOR, anchor: str = "mm"
    ) -> None:
        x, y = _supersample(at)
        self._draw.text((x, y), text, color, ImageFont.load_default(size * SUPERSAMPLING), anchor)

    def rotate(self, degrees: int) -> None:
        self.canvas.paste(self.canvas.rotate(degrees))


def _draw_axes(plot: _PlotCanvas, middle: Point, scale: float, units: str) -> None:
    left, top, right, bottom = AXES_LEFT, AXES_TOP, AXES_LEFT + AXES_WIDTH, AXES_TOP + AXES_WIDTH
    half = AXES_WIDTH / 2 / scale
    power = 10 ** math.floor(math.log10(half / 4))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= half / 4)
    for axis, center in enumerate(middle):
        first, last = math.ceil((center - half) / step), math.floor((center + half) / step)
        for tick in range(first, last + 1):
            along, label = AXES_WIDTH / 2 + (tick * step - center) * scale, f"{tick * step:g}"
            if axis == 0:
                plot.line((left + along, top), (left + along, bottom), GRID_COLOR, 1)
                plot.text((left + along, bottom + 13), label, 13)
            else:
                plot.line((left, bottom - along), (right, bottom - along), GRID_COLOR, 1)
                plot.text((left - 6, bottom - along), label, 13, anchor="rm")
    corners = (left, top), (right, top), (right, bottom), (left, bottom)
    for side in pairwise([*corners, corners[0]]):
        plot.line(*side, TEXT_COLOR, 1)
    title = "Cameras from above. Star: reference. Arrows: headings."
    plot.text((PLOT_SIDE / 2, AXES_TOP / 2), title, 16)
    plot.text((AXES_LEFT + AXES_WIDTH / 2, bottom + 37), f"X: right is positive ({units})", 15)
    plot.rotate(-90)
    plot.text((PLOT_SIDE - AXES_TOP - AXES_WIDTH / 2, 17), f"Z: forward is positive ({units})", 15)
    plot.rotate(90)


def _draw_arrow(plot: _PlotCanvas, start: Point, heading: Point, color: str) -> None:
    """Draw a camera's heading arrow, which gets shorter as the camera tilts up or down."""
    tip, across = start + heading * ARROW_LENGTH, heading[::-1] * (5, -5)
    base = tip - heading * 12
    plot.line(start, base, color, 2.5)
    plot.polygon([tip, base + across, base - across], color)


def _radial_points(radii: tuple[float, ...]) -> Point:
    """Return evenly spaced points at the given radii from the origin, clockwise from the top."""
    angles = np.linspace(0, 2 * np.pi, len(radii), endpoint=False)
    return np.transpose([np.sin(angles) * radii, -np.cos(angles) * radii])


def _label_box(center: Point) -> Box:
    x, y = center
    return x - 10, y - 10, x + 10, y + 10


def _supersample(points: object) -> list[float]:
    return [float(value) * SUPERSAMPLING for value in np.asarray(points).ravel()]


def draw_tracks(tracks: VideoTracks) -> Image:
    """Draw each object's path on the first video frame that shows the most objects.

    The result is a map rather than an overlay, because reports redraw overlays from boxes alone.
    """
    frame = max(tracks.frames, key=lambda at: sum(at in t.observations for t in tracks.tracks))
    image, key = tracks.video.frame(frame), content_id(repr(tracks.tracks))
    return image.derive_map(key, lambda: _render_tracks(tracks, frame, image.pixels().copy()))


def _render_tracks(tracks: VideoTracks, frame: int, canvas: PIL.Image) -> PIL.Image:
    unit = max(12, round((canvas.width * canvas.height) ** 0.5 / 32))
    draw, font, line = ImageDraw.Draw(canvas), ImageFont.load_default(unit), max(2, unit // 6)
    for track in tracks.tracks:
        color = PALETTE[(track.id - 1) % len(PALETTE)]
        if frame in track.observations:
            draw.rectangle(track.observations[frame].box, outline=color, width=max(1, line // 2))
        boxes = track.boxes
        path = (boxes[:, :2] + boxes[:, 2:]) / 2
        draw.line(path.ravel().tolist(), color, line, joint="curve")
        away = path[np.linalg.norm(path - path[-1], axis=1) > unit]
        if len(away):
            back = (away[-1] - path[-1]) * unit / np.linalg.norm(away[-1] - path[-1])
            aside = back[::-1] * (0.5, -0.5)
            head = [path[-1] - back / 3, path[-1] + back + aside, path[-1] + back - aside]
            draw.polygon(np.ravel(head).tolist(), color)
        x, y = np.clip(path[0], unit, np.subtract(canvas.size, unit)).tolist()
        draw.circle((x, y), 0.8 * unit, color)
        draw.text((x, y), str(track.id), "black", font, anchor="mm")
    return canvas
