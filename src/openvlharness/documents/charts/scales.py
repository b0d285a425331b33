"""A chart's printed numbers, and the scales that turn positions into values."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import combinations

import numpy as np

from openvlharness.documents.boxes import X, Y, center, extent, gap, window
from openvlharness.documents.charts.picture import ChartPicture
from openvlharness.media.detections import TextRegion
from openvlharness.media.document import TableCell
from openvlharness.media.geometry import Box, as_boxes, union

MULTIPLIERS = {
    "k": 1e3, "thousand": 1e3, "m": 1e6, "million": 1e6, "b": 1e9, "bn": 1e9, "billion": 1e9,
    "trillion": 1e12,
}  # fmt: skip
NUMBER = re.compile(
    r"(?P<sign>[-−–+]?)(?P<prefix>[$€£¥₹]?)(?P<inner_sign>[-−–]?)"
    r"(?P<digits>[1-9]\d{0,2}(?:(?:, ?| )\d{3})+(?:\.\d+)?(?!\d)|\d+(?:[.,] ?\d+)?|\.\d+)"
    rf"(?P<suffix> ?[%€]| ?(?:{'|'.join(MULTIPLIERS)})\b)?"
    r"(?: ?[^\W\d][^\d\s]*){0,2}\**(?: ?\(\d{4}\))?",  # a unit, and the year of the data
    re.IGNORECASE,
)
SPLIT_DIGITS = re.compile(r"(?<=1) (?=[.,]?\d(?!\d\d))|(?<=\d) (?=1(?!\d\d)|[.,]\d)")
MIN_TICKS = 3
MAX_AXIS_NUMBERS = 40  # a longer column of numbers belongs to a table


@dataclass(frozen=True)
class PrintedNumber:
    """A number that is printed on a chart."""

    digits: Decimal
    box: Box
    prefix: str = ""
    suffix: str = ""

    @property
    def multiplier(self) -> float:
        return MULTIPLIERS.get(self.suffix.strip().lower(), 1)

    @property
    def value(self) -> float:
        return float(self.digits) * self.multiplier

    @property
    def decimals(self) -> int:
        return -int(self.digits.as_tuple().exponent)

    def agrees(self, value: float, tolerance: float) -> bool:
        """Whether this may be a measured value, rounded for printing."""
        rounding = min(0.5 * 10.0**-self.decimals * self.multiplier, 3 * tolerance)
        return abs(self.value - value) <= tolerance + rounding

    def repaired(self, value: float, tolerance: float) -> PrintedNumber | None:
        """Return the number, with a lost minus sign or decimal point put back, if it agrees."""
        signed = -self.digits if value < 0 < self.digits else self.digits
        readings = [self.digits, signed]
        if not self.decimals and abs(value) > 4 * tolerance:
            readings += [signed.scaleb(-places) for places in (1, 2)]
        numbers = (replace(self, digits=digits) for digits in readings)
        return next((number for number in numbers if number.agrees(value, tolerance)), None)

    def cell(self, color: str = "") -> TableCell:
        text = f"{'-' * (self.digits < 0)}{self.prefix}{abs(self.digits):f}{self.suffix}"
        return TableCell(text, self.box, color=color)


def parse_number(match: re.Match[str], box: Box) -> PrintedNumber:
    digits = re.sub(r"(?<!^0),(?=\d{3}(?!\d))", "", match["digits"].replace(" ", ""))
    sign = "-" if match["inner_sign"] or match["sign"] not in ("", "+") else ""
    suffix = (match["suffix"] or "").replace(" %", "%")
    return PrintedNumber(Decimal(sign + digits.replace(",", ".")), box, match["prefix"], suffix)


def find_numbers(regions: Iterable[TextRegion]) -> list[PrintedNumber]:
    """Read the lines that hold only numbers. OCR joins neighbouring labels into one line."""
    numbers = []
    for region in regions:
        is_range = re.fullmatch(r"\d+ ?[-–] ?\d+", region.text)
        if not is_range and not NUMBER.sub("", region.text).strip(" -–—_|.·'()"):
            for match in NUMBER.finditer(region.text):
                numbers.append(parse_number(match, region.slice(*match.span()).box))
            # It also takes the room around a narrow "1" for a space.
            joined = SPLIT_DIGITS.sub("", region.text)
            if joined != region.text and (whole := NUMBER.fullmatch(joined)):
                numbers.append(parse_number(whole, region.box))
    return numbers


@dataclass(frozen=True)
class Scale:
    """A linear map from a pixel position to a value."""

    slope: float
    intercept: float
    labels: tuple[PrintedNumber, ...]
    """The tick labels, or the printed values, that it was fitted to."""

    def __call__(self, position: float) -> float:
        return self.slope * position + self.intercept

    def position(self, value: float) -> float:
        return (value - self.intercept) / self.slope

    @property
    def box(self) -> Box:
        return union(label.box for label in self.labels)

    def estimate(self, value: float, pixels: float, box: Box, color: str) -> TableCell:
        """Make the cell of a value that was measured to within some pixels."""
        tolerance = abs(self.slope) * pixels
        # The shortest number within half a pixel, since further digits would be noise.
        first = -math.ceil(math.log10(abs(self.slope) * 10))
        places = next(
            n for n in range(first, first + 4) if abs(round(value, n) - value) <= tolerance / 3
        )
        label = self.labels[-1]
        digits = Decimal(f"{round(value, places):.{max(0, places)}f}")
        number = PrintedNumber(digits, box, label.prefix, "%" * (label.suffix == "%"))
        return replace(number.cell(color), estimated=True, tolerance=tolerance)


def fit_scale(positions: Sequence[float], labels: Sequence[PrintedNumber]) -> Scale:
    slope, intercept = np.polyfit(positions, [label.value for label in labels], 1)
    return Scale(float(slope), float(intercept), tuple(labels))


def find_axes(picture: ChartPicture, numbers: Sequence[PrintedNumber], axis: int) -> list[Scale]:
    """Find the runs of aligned numbers whose values grow in step with their positions."""
    axes = []
    boxes, is_free = as_boxes([number.box for number in numbers]), np.ones(len(numbers), bool)
    tried = set()
    for index, seed in enumerate(boxes):
        offsets = boxes - seed
        if axis == X:
            offset = np.abs(offsets[:, 1::2].mean(axis=1))
        else:  # aligned on the left or on the right
            offset = np.abs(offsets[:, ::2]).min(axis=1)
        aligned = tuple(np.flatnonzero(is_free & (offset < 0.45 * picture.em)).tolist())
        is_new = is_free[index] and aligned not in tried
        if is_new and MIN_TICKS <= len(aligned) <= MAX_AXIS_NUMBERS:
            tried.add(aligned)
            if ticks := _find_ticks([numbers[i] for i in aligned], axis, picture.em):
                axes.append(fit_scale([center(tick.box, axis) for tick in ticks], ticks))
                is_free &= [number not in ticks for number in numbers]
    return axes


def _find_ticks(numbers: list[PrintedNumber], axis: int, em: float) -> list[PrintedNumber]:
    numbers = sorted(numbers, key=lambda n: center(n.box, axis) * (1 if axis == X else -1))
    positions = np.array([center(number.box, axis) for number in numbers])
    values = np.array([number.value for number in numbers])
    best: list[int] = []
    for first, second in combinations(range(len(numbers)), 2):
        step, pitch = values[second] - values[first], positions[second] - positions[first]
        if second - first > 3 or step <= 0 or abs(pitch) < 0.6 * em:
            continue
        steps = (values - values[first]) / step
        error = np.abs(positions[first] + steps * pitch - positions)
        allowed = np.minimum((0.35 if axis == X else 0.15) * em * (1 + np.abs(steps) / 2), em)
        fits = np.flatnonzero((error <= allowed) & (np.abs(steps - steps.round()) < 0.01))
        if len(fits) > len(best) and len(fits) > 0.6 * (np.ptp(steps[fits]) + 1):
            best = fits.tolist()
    return [numbers[index] for index in best] if len(set(values[best])) >= MIN_TICKS else []


def calibrate(picture: ChartPicture, scale: Scale, plot: Box, axis: int) -> Scale:
    """Fit an axis to its grid lines or tick marks, since labels are seldom centred on them.

    Also applies a multiplier that is printed at the end of the axis, such as "1e6".
    """
    across = 1 - axis
    box = scale.box
    edge = box[2] if axis == Y else box[1] - 0.5 * picture.em
    positions = [center(label.box, axis) for label in scale.labels]
    for start, end in (plot[across], plot[across + 2]), (edge, edge + 0.5 * picture.em):
        lines = _find_lines(picture, positions, start, end, axis)
        if len(lines) >= max(MIN_TICKS, len(positions) / 2):
            fitted = fit_scale(list(lines.values()), [scale.labels[index] for index in lines])
            errors = [fitted.position(scale.labels[i].value) - at for i, at in lines.items()]
            if max(map(abs, errors)) < 0.6 * picture.slack:
                scale = replace(fitted, labels=scale.labels)
                break
    for region in picture.regions:
        is_near = max(gap(region.box, box, side) for side in (X, Y)) < 4 * picture.em
        if is_near and (match := re.fullmatch(r"[1l]e([-−]?\d+)", region.text)):
            factor = 10.0 ** int(match[1].replace("−", "-"))
            return Scale(scale.slope * factor, scale.intercept * factor, scale.labels)
    return scale


def _find_lines(
    picture: ChartPicture, positions: list[float], start: float, end: float, axis: int
) -> dict[int, float]:
    """Find the thin line near each position that crosses the band from `start` to `end`."""
    pixels = picture.pixels if axis == Y else picture.pixels.swapaxes(0, 1)
    band = pixels[window((start, 0, end, len(pixels)))].sum(axis=2, dtype=np.int16)
    if not band.size:
        return {}
    reach = round(picture.slack)
    before, after = (band - np.roll(band, shift, axis=0) for shift in (reach, -reach))
    is_line = (np.sign(before) == np.sign(after)) & (np.minimum(abs(before), abs(after)) > 15)
    cover = np.pad(is_line.mean(axis=1), (0, len(pixels)))
    limit = round(min(0.7 * picture.em, 0.45 * np.abs(np.diff(positions)).min()))
    found = {}
    for index, position in enumerate(positions):
        rows = np.arange(round(position) - limit, round(position) + limit + 1)
        if cover[rows].max() > 0.2:
            lines = rows[cover[rows] > 0.7 * cover[rows].max()]
            nearest = lines[np.abs(lines - position).argmin()]
            found[index] = lines[np.abs(lines - nearest) <= reach].mean() + 0.5
    return found


def is_beside(scale: Scale, plot: Box, axis: int, reach: float) -> bool:
    """Whether an axis runs along a plot, within `reach` of it and not through it."""
    across = 1 - axis
    overlap = -gap(scale.box, plot, axis)
    return (
        overlap > 0.4 * min(extent(plot, axis), extent(scale.box, axis))
        and -0.5 * extent(scale.box, across) < gap(scale.box, plot, across) < reach
    )
