"""Visualisations: numbered detection overlays, object tracks and the bird's-eye plot of camera
poses.
"""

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


def draw_detections(found: Detections) -> Image:
    """The image with each object outlined and numbered in list order, drawn when first needed."""
    key = content_id(found.boxes.tobytes(), str([mask.runs for mask in found.masks or ()]))
    return found.image.derive_overlay(key, partial(_render_detections, found))


def _render_detections(found: Detections, canvas: PIL.Image) -> PIL.Image:
    """Nothing is filled: a tint would change the colour that a question may be about."""
    if not len(found):
        return canvas
    # Marks grow with the picture, but not so far that they hide a crowd of small things.
    typical_side = math.sqrt(float(np.median(box_areas(found.boxes))))
    unit = min(math.sqrt(canvas.width * canvas.height) / 36, typical_side / 3)
    font, line = ImageFont.load_default(max(12, round(unit))), max(1, round(unit / 7))
    colours = [PALETTE[index % len(PALETTE)] for index in range(len(found))]
    for mask, colour in zip(found.masks or (), colours, strict=False):
        canvas.paste(colour, mask=PIL.fromarray(_mask_outline(mask.array(), line)))
    pen = ImageDraw.Draw(canvas)
    for box, colour in zip(found.boxes.tolist(), colours, strict=True):
        pen.rectangle(box, outline=colour, width=line)
    plates: list[Box] = []
    for number, (box, colour) in enumerate(zip(found.boxes.tolist(), colours, strict=True), 1):
        height = pen.textbbox((0, 0), "0", font)[3] * 1.25
        width = pen.textlength(str(number), font) + height / 2
        places = _label_positions(box, (width, height), canvas.size)
        hidden = 10 * intersection_areas(places, as_boxes(plates)).sum(axis=1)
        hidden += intersection_areas(places, found.boxes).sum(axis=1)
        left, top, right, bottom = places[int(hidden.round().argmin())].tolist()
        plates.append((left, top, right, bottom))
        pen.rectangle(plates[-1], fill=colour)
        pen.text(((left + right) / 2, (top + bottom) / 2), str(number), "black", font, anchor="mm")
    return canvas


def _mask_outline(mask: NDArray[np.bool_], width: int) -> NDArray[np.bool_]:
    padded, step = np.pad(mask, width), 2 * width
    inner = padded[step:, width:-width] & padded[:-step, width:-width]
    inner &= padded[width:-width, step:] & padded[width:-width, :-step]
    return mask & ~inner


def _label_positions(box: Box, plate: tuple[float, float], canvas: tuple[int, int]) -> Boxes:
    """Where a number may stand: at the corners of its box, and within the picture."""
    (left, top, right, bottom), (width, height) = box, plate
    places = []
    for y in (top - height, bottom, top, bottom - height):
        for x in (left, right - width):
            x, y = max(0, min(x, canvas[0] - width)), max(0, min(y, canvas[1] - height))
            places.append((x, y, x + width, y + height))
    return as_boxes(places)


PLOT_SIDE = 576
SUPERSAMPLING = 2  # Pillow does not smooth lines, so the plot is drawn larger and then reduced
AXES_LEFT, AXES_TOP, AXES_WIDTH = 70, 44, 476  # the square within the axes
AXES_MARGIN = 64  # between the outermost camera and the axes, for its arrow and label
ARROW_LENGTH = 44
MIN_PLOT_SPAN = 0.2
TEXT_COLOR, GRID_COLOR, PATH_COLOR, CAMERA_COLOR, REFERENCE_COLOR = (
    "#222222",
    "#e4e4e4",
    "#8a8a8a",
    "#1565c0",
    "#d32f2f",
)

Point = NDArray[np.float64]


def plot_cameras(cameras: CameraPoses) -> Image:
    """Each placed view is numbered by its position among the images, from 1."""
    views = cameras.views
    ground = np.array([view.offset[::2] for view in views])
    middle = (ground.min(axis=0) + ground.max(axis=0)) / 2
    scale = (AXES_WIDTH - 2 * AXES_MARGIN) / max(np.ptp(ground, axis=0).max(), MIN_PLOT_SPAN)
    points = (ground - middle) * (scale, -scale) + (
        AXES_LEFT + AXES_WIDTH / 2,
        AXES_TOP + AXES_WIDTH / 2,
    )
    headings = np.array([view.forward[::2] for view in views]) * (1, -1)

    sheet = _PlotCanvas()
    _draw_axes(sheet, middle, scale, "m" if cameras.units == "meters" else "unknown scale")
    for start, end in pairwise(points):
        length = float(np.linalg.norm(end - start))
        for dash in np.arange(0, length, 12):
            a, b = (start + (end - start) * min(at / length, 1) for at in (dash, dash + 7))
            sheet.line(a, b, PATH_COLOR, 1.5)
    taken = [
        _label_box(spot)
        for step in (0, 0.4, 0.75)
        for spot in points + headings * ARROW_LENGTH * step
    ]
    for order, (view, point, heading) in enumerate(zip(views, points, headings, strict=True)):
        colour = CAMERA_COLOR if order else REFERENCE_COLOR
        _draw_arrow(sheet, point, heading, colour)
        sheet.polygon(point + _radial_points((6,) * 24 if order else (13, 5.5) * 5), colour)
        places = point + _radial_points((23,) * 8)[[4, 3, 5, 2, 6, 1, 7, 0]]  # below first
        if (np.linalg.norm(points - point, axis=1) < 12).sum() > 1:  # only its arrow tells it apart
            places = point + np.outer(ARROW_LENGTH + np.array([12, 30, 48]), heading)
        covered = intersection_areas(
            as_boxes([_label_box(place) for place in places]), as_boxes(taken)
        )
        taken.append(_label_box(place := places[covered.sum(axis=1).argmin()]))
        sheet.text(place, str(view.index + 1), 17, colour)
    picture = sheet.canvas.reduce(SUPERSAMPLING)
    return image_from_pil(picture, "bird's-eye view", cameras.images[0].cache)


class _PlotCanvas:
    def __init__(self) -> None:
        self.canvas = PIL.new(
            "RGB", (PLOT_SIDE * SUPERSAMPLING, PLOT_SIDE * SUPERSAMPLING), "white"
        )
        self._pen = ImageDraw.Draw(self.canvas)

    def line(self, start: object, end: object, colour: str, width: float) -> None:
        self._pen.line(_supersample([start, end]), colour, round(width * SUPERSAMPLING))

    def polygon(self, corners: object, colour: str) -> None:
        self._pen.polygon(_supersample(corners), colour)

    def text(
        self, at: object, text: str, size: int, colour: str = TEXT_COLOR, anchor: str = "mm"
    ) -> None:
        x, y = _supersample(at)
        self._pen.text((x, y), text, colour, ImageFont.load_default(size * SUPERSAMPLING), anchor)

    def rotate(self, degrees: int) -> None:
        self.canvas.paste(self.canvas.rotate(degrees))


def _draw_axes(sheet: _PlotCanvas, middle: Point, scale: float, units: str) -> None:
    right, bottom, half = AXES_LEFT + AXES_WIDTH, AXES_TOP + AXES_WIDTH, AXES_WIDTH / 2 / scale
    power = 10 ** math.floor(math.log10(half / 4))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= half / 4)
    for axis, centre in enumerate(middle):
        for tick in range(
            math.ceil((centre - half) / step), math.floor((centre + half) / step) + 1
        ):
            along, label = AXES_WIDTH / 2 + (tick * step - centre) * scale, f"{tick * step:g}"
            if axis == 0:
                sheet.line(
                    (AXES_LEFT + along, AXES_TOP), (AXES_LEFT + along, bottom), GRID_COLOR, 1
                )
                sheet.text((AXES_LEFT + along, bottom + 13), label, 13)
            else:
                sheet.line((AXES_LEFT, bottom - along), (right, bottom - along), GRID_COLOR, 1)
                sheet.text((AXES_LEFT - 6, bottom - along), label, 13, anchor="rm")
    for side in pairwise(
        [
            (AXES_LEFT, AXES_TOP),
            (right, AXES_TOP),
            (right, bottom),
            (AXES_LEFT, bottom),
            (AXES_LEFT, AXES_TOP),
        ]
    ):
        sheet.line(*side, TEXT_COLOR, 1)
    sheet.text(
        (PLOT_SIDE / 2, AXES_TOP / 2), "Cameras from above. Star: reference. Arrows: headings.", 16
    )
    sheet.text((AXES_LEFT + AXES_WIDTH / 2, bottom + 37), f"X: right is positive ({units})", 15)
    sheet.rotate(-90)
    sheet.text((PLOT_SIDE - AXES_TOP - AXES_WIDTH / 2, 17), f"Z: forward is positive ({units})", 15)
    sheet.rotate(90)


def _draw_arrow(sheet: _PlotCanvas, start: Point, heading: Point, colour: str) -> None:
    """It shortens as the camera tilts, to nothing for one that looks straight up or down."""
    tip, across = start + heading * ARROW_LENGTH, heading[::-1] * (5, -5)
    base = tip - heading * 12
    sheet.line(start, base, colour, 2.5)
    sheet.polygon([tip, base + across, base - across], colour)


def _radial_points(radii: tuple[float, ...]) -> Point:
    """Points at these distances from the origin, clockwise from the top."""
    angles = np.linspace(0, 2 * np.pi, len(radii), endpoint=False)
    return np.transpose([np.sin(angles) * radii, -np.cos(angles) * radii])


def _label_box(centre: Point) -> Box:
    x, y = centre
    return x - 10, y - 10, x + 10, y + 10


def _supersample(points: object) -> list[float]:
    return [float(value) * SUPERSAMPLING for value in np.asarray(points).ravel()]


def draw_tracks(tracks: VideoTracks) -> Image:
    """On the first of the frames that show the most objects.

    It is a map and no overlay, since a report redraws those from boxes, and has no paths.
    """
    frame = max(
        tracks.frames, key=lambda at: sum(at in track.observations for track in tracks.tracks)
    )
    image, key = tracks.video.frame(frame), content_id(repr(tracks.tracks))
    return image.derive_map(key, lambda: _render_tracks(tracks, frame, image.pixels().copy()))


def _render_tracks(tracks: VideoTracks, frame: int, canvas: PIL.Image) -> PIL.Image:
    unit = max(12, round((canvas.width * canvas.height) ** 0.5 / 32))
    pen, font, line = ImageDraw.Draw(canvas), ImageFont.load_default(unit), max(2, unit // 6)
    for track in tracks.tracks:
        colour = PALETTE[(track.id - 1) % len(PALETTE)]
        if frame in track.observations:
            pen.rectangle(track.observations[frame].box, outline=colour, width=max(1, line // 2))
        boxes = as_boxes([track.observations[at].box for at in sorted(track.observations)])
        path = (boxes[:, :2] + boxes[:, 2:]) / 2
        pen.line(path.ravel().tolist(), colour, line, joint="curve")
        away = path[np.linalg.norm(path - path[-1], axis=1) > unit]
        if len(away):
            back = (away[-1] - path[-1]) * unit / np.linalg.norm(away[-1] - path[-1])
            aside = back[::-1] * (0.5, -0.5)
            head = [path[-1] - back / 3, path[-1] + back + aside, path[-1] + back - aside]
            pen.polygon(np.ravel(head).tolist(), colour)
        x, y = np.clip(path[0], unit, np.subtract(canvas.size, unit)).tolist()
        pen.circle((x, y), 0.8 * unit, colour)
        pen.text((x, y), str(track.id), "black", font, anchor="mm")
    return canvas
