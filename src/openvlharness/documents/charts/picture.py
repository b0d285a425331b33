"""A picture prepared for reading charts: its background, its flat colours and its text."""

from __future__ import annotations

import colorsys
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import cv2
import numpy as np
from numpy.typing import NDArray

from openvlharness.documents.boxes import X, Y, contains, extent, grow, window
from openvlharness.media.detections import TextRegion
from openvlharness.media.geometry import Box

Color = tuple[int, int, int]
Mask = NDArray[np.uint8]
A = TypeVar("A")
B = TypeVar("B")

COLOR_TOLERANCE = 14  # of 255 in any channel: allows for JPEG noise and faint stripes
PANEL_CONTRAST = 40  # a large area this close to the page's colour is background too
MIN_INK_CONTRAST = 24
MAX_COLORS = 40
HUES = (
    (14, "red"), (42, "orange"), (62, "yellow"), (165, "green"), (187, "teal"), (250, "blue"),
    (300, "purple"), (345, "pink"), (360, "red"),
)  # fmt: skip


def text_height(region: TextRegion) -> float:
    """The height of a line's letters. The box of slanted text says more about its length."""
    sides = extent(region.box, X), extent(region.box, Y)
    if abs(math.sin(math.radians(2 * region.angle))) > 0.4:
        return math.hypot(*sides) / (1 + 0.45 * len(region.text))
    return min(sides)


def pair_cheapest(candidates: Iterable[tuple[float, A, B]]) -> dict[A, B]:
    """Greedy one-to-one matching of (cost, first, second) candidates."""
    pairs: dict[A, B] = {}
    for _, first, second in sorted(candidates, key=lambda candidate: candidate[0]):
        if first not in pairs and second not in pairs.values():
            pairs[first] = second
    return pairs


def color_distance(a: Color, b: Color) -> int:
    return max(abs(first - second) for first, second in zip(a, b, strict=True))


def median_color(pixels: NDArray[np.uint8]) -> Color:
    red, green, blue = np.median(pixels.reshape(-1, 3), axis=0)
    return int(red), int(green), int(blue)


def color_name(color: Color) -> str:
    """The everyday name of a colour, such as "red" or "dark blue"."""
    hue, lightness, _ = colorsys.rgb_to_hls(*(channel / 255 for channel in color))
    if max(color) - min(color) < 24:
        grays = (0.2, "black"), (0.4, "dark gray"), (0.95, "gray"), (1, "white")
        return next(name for limit, name in grays if lightness <= limit)
    name = next(name for limit, name in HUES if hue * 360 <= limit)
    if name in ("orange", "yellow") and max(color) < 170:
        return "brown" if hue * 360 < 52 else "green"
    return f"dark {name}" if lightness < 0.27 else f"light {name}" if lightness > 0.66 else name


def color_names(colors: Iterable[Color]) -> dict[Color, str]:
    """Name the colours of one chart, where two shades of one are told apart as dark and light."""
    names = {color: color_name(color) for color in colors}
    for name in set(names.values()):
        shades = sorted((color for color in names if names[color] == name), key=sum)
        if len(shades) == 2 and " " not in name and sum(shades[1]) - sum(shades[0]) > 60:
            for shade, word in zip(shades, ("dark", "light"), strict=True):
                if f"{word} {name}" not in names.values():
                    names[shade] = f"{word} {name}"
    return names


def components(mask: Mask) -> list[tuple[Box, float]]:
    """The box of each connected part of a mask, and the fraction of that box that it fills."""
    left, top, width, height = cv2.boundingRect(mask)
    if not width:
        return []
    stats = cv2.connectedComponentsWithStats(mask[top : top + height, left : left + width])[2]
    return [
        ((left + x, top + y, left + x + w, top + y + h), area / (w * h))
        for x, y, w, h, area in stats[1:].tolist()
    ]


def opened(mask: Mask, size: int) -> Mask:
    """A mask without its parts that are thinner than `size`, rounded up to an odd number."""
    return np.asarray(cv2.morphologyEx(mask, cv2.MORPH_OPEN, np.ones((size | 1,) * 2, np.uint8)))


def dilated(mask: Mask | NDArray[np.bool_], size: int) -> Mask:
    """A mask that is thickened by a square of this size."""
    return np.asarray(cv2.dilate(mask.astype(np.uint8), np.ones((size, size), np.uint8)))


def split_where(values: NDArray[Any], is_break: NDArray[np.bool_]) -> list[NDArray[Any]]:
    """Split an array into runs. `is_break` has an entry for each pair of neighbours."""
    return np.split(values, np.flatnonzero(is_break) + 1)


def closed(mask: Mask, size: int) -> Mask:
    """A mask without its gaps that are thinner than `size`, rounded up to an odd number."""
    return np.asarray(cv2.morphologyEx(mask, cv2.MORPH_CLOSE, np.ones((size | 1,) * 2, np.uint8)))


@dataclass(frozen=True)
class Shape:
    """An area of one colour."""

    box: Box
    color: Color


class ChartPicture:
    """The pixels and the text of a picture that may hold charts."""

    def __init__(self, pixels: NDArray[np.uint8], regions: Sequence[TextRegion]) -> None:
        self.pixels = pixels
        self.regions = regions
        self.em = float(np.median([text_height(region) for region in regions]))
        """The usual height of a line of text, which is the unit of most distances."""
        self.slack = max(2.0, self.em / 9)
        """How many pixels apart two edges that were drawn at one place may seem to be."""

    @cached_property
    def palette(self) -> list[Color]:
        """The colours of flat areas, commonest first."""
        gradient = cv2.morphologyEx(self.pixels, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
        is_flat = cv2.inRange(gradient, (0, 0, 0), (8, 8, 8))
        samples = self.pixels[::2, ::2][is_flat[::2, ::2] > 0]
        levels = samples.astype(np.int32) >> 3
        keys = levels[:, 0] << 10 | levels[:, 1] << 5 | levels[:, 2]
        counts = np.bincount(keys, minlength=1)
        palette: list[Color] = []
        for key in np.argsort(-counts)[: 4 * MAX_COLORS]:
            if counts[key] < self.em / 3 or len(palette) == MAX_COLORS:
                break
            color = median_color(samples[keys == key][:: 1 + counts[key] // 500])
            if all(color_distance(color, other) > COLOR_TOLERANCE for other in palette):
                palette.append(color)
        return palette

    def mask(self, color: Color, tolerance: int = COLOR_TOLERANCE) -> Mask:
        low, high = (tuple(level + sign * tolerance for level in color) for sign in (-1, 1))
        return np.asarray(cv2.inRange(self.pixels, low, high))

    @cached_property
    def backgrounds(self) -> list[Color]:
        """The colour of the page's edge, and those of large panels such as a plot area."""
        edge = [self.pixels[0], self.pixels[-1], self.pixels[:, 0], self.pixels[:, -1]]
        page = median_color(np.concatenate(edge))
        return [page, *(color for color in self.palette[:4] if self._is_panel(color, page))]

    def _is_panel(self, color: Color, page: Color) -> bool:
        mask = closed(self.mask(color), round(2 * self.slack))
        for box, fill in components(opened(mask, 3)):
            if extent(box, X) > 8 * self.em and extent(box, Y) > 6 * self.em:
                inside = mask[window(grow(box, -self.slack))] > 0
                sides = [inside[0], inside[-1], inside[:, 0], inside[:, -1]]
                is_framed = sum(side.mean() > 0.8 for side in sides) >= 3
                has_content = fill < 0.9 or sum(contains(box, r.box) for r in self.regions) > 3
                if color_distance(color, page) < PANEL_CONTRAST or (is_framed and has_content):
                    return True
        return False

    def is_background(self, color: Color) -> bool:
        return any(color_distance(color, other) <= COLOR_TOLERANCE for other in self.backgrounds)

    @cached_property
    def ink(self) -> Mask:
        """The pixels that stand out from the background."""
        return self.contrasting(MIN_INK_CONTRAST)

    def contrasting(self, contrast: int) -> Mask:
        masks = [self.mask(color, contrast) for color in self.backgrounds]
        return np.asarray(~np.bitwise_or.reduce(masks))

    def solid_share(self, box: Box) -> float:
        """The fraction of a box that areas of colour fill."""
        return float((opened(self.ink[window(box)], round(self.em)) > 0).mean())

    @cached_property
    def fills(self) -> dict[Color, Mask]:
        """The solid areas of each colour, with the text that is printed on them painted over."""
        fills = {}
        for color in self.palette:
            if self.is_background(color):
                continue
            mask = self.mask(color)
            for region in self.regions:
                patch = mask[window(grow(region.box, 1))]
                if not patch.any():
                    continue
                sides = patch[0], patch[-1], patch[:, 0], patch[:, -1]
                middle = np.array_split(patch, 3, axis=1)[1] > 0
                is_around = np.count_nonzero(np.concatenate(sides)) > 0.3 * 2 * sum(patch.shape)
                if is_around and middle.sum() > 0.14 * middle.size:
                    patch[:] = np.minimum.outer(patch.max(axis=1), patch.max(axis=0))
                elif max(side.mean() for side in sides) < 25:  # only the letters have this colour
                    patch[:] = opened(patch, round(self.em / 3))
            fills[color] = opened(mask, 3)
        return fills

    def ink_color(self, box: Box) -> Color | None:
        """The colour of the strongest ink in a box, which leaves out anti-aliased edges."""
        pixels = self.pixels[window(box)][self.ink[window(box)] > 0]
        if not len(pixels):
            return None
        contrast = np.abs(pixels - np.array(self.backgrounds[0])).sum(axis=1)
        return median_color(pixels[contrast >= np.quantile(contrast, 0.75)])

    def hue_error(self, box: Box, color: Color) -> float:
        """The angle between the colour of some text and another, which thin letters only dilute."""
        if (ink := self.ink_color(box)) is None:
            return math.pi
        background = np.array(median_color(self.pixels[window(grow(box, 2))]))
        a, b = ink - background, color - background
        return math.acos(min(1, a @ b / max(1, np.linalg.norm(a) * np.linalg.norm(b))))
