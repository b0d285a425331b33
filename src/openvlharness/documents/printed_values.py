"""The printed lines of a document, and the amounts and dates on them.

OCR drops spaces and confuses a few characters, which the parsers in `base` do not expect.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

from openvlharness.base.dates import find_dates
from openvlharness.base.quantities import find_quantities
from openvlharness.base.units import MONEY, Unit, currency_before, unit_at
from openvlharness.media.detections import TextRegion
from openvlharness.media.document import DocumentPage
from openvlharness.media.geometry import as_boxes
from openvlharness.media.image import Image
from openvlharness.trajectory.sources import DerivedAnswer, Source

SLOPES = sorted(np.linspace(-0.08, 0.08, 41).tolist(), key=abs)  # a tie goes to the smallest
MAX_SKEW_REGIONS = 200
MAX_WORD_GAP = 1.5  # in line heights; a wider gap starts a new column
COLUMN_BREAK = "\t"

_OCR_FIXES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        # A date that has run into the time after it, or into the word before it.
        (r"(?<![\d.])(\d\d?([-/.])\w{1,3}\2(?:20\d\d|\d\d))(?=\d\d?:\d\d)", r"\1 "),
        (r"(\d{4}([-/.])\d\d\2\d\d)(?=\d\d:\d\d)", r"\1 "),
        (r"(?<=[A-Za-z])(\d\d([-/.])\d\d\2(?:20)?\d\d)(?![-/.]?\d)", r" \1"),
        # O for 0 in an amount, 0 for D in a legal form, and a space beside a decimal point.
        (r"(?<=[A-Z$€£ ])[Oo](?=[.,]\d\d(?!\d))(?<![a-zN][Oo])", "0"),
        (r"(?<=\d[.,])[Oo](?=[\dOo]\b)", "0"),
        (r"(?<=\d[.,]\d)[Oo]\b", "0"),
        (r"S[O0]N(?=[ .]*BHD)", "SDN"),
        (r"(?<=\d)(?:\. | \.)(?=\d\d(?: ?[A-Z*]{1,2})?$)", "."),
    )
]
# Spaces group thousands only before a decimal comma: "2 100.00" is a quantity and a price.
_WITH_CENTS = re.compile(
    r"(?<![\d/])(?<!\d[.,:])"
    r"(?:[1-9]\d{0,2}(?: \d{3})+,|[1-9]\d{0,2}(?:[,.'’]\d{2,3})*[,.'’]\d{3}[.,]|\d+[.,]"
    r"|(?<![A-Za-z])\.)\d\d(?![.,/]?\d| ?%| ?(?:[mb]illion|[kK][gG]|[AaPp][Mm])\b)"
)


@dataclass(frozen=True)
class PrintedLine:
    """One row of text across a page. A tab stands for each wide gap in it."""

    text: str
    regions: tuple[TextRegion, ...]
    image: Image
    height: float

    @property
    def score(self) -> float:
        """The lowest OCR confidence on the line."""
        return min(region.score for region in self.regions)

    def source(self, value: str = "") -> Source:
        """The line as a source, or only its columns up to `value` if it has more than two."""
        regions = self.regions
        at = next((n for n, each in enumerate(regions) if value and value in each.text), None)
        if at is not None and self.text.count(COLUMN_BREAK) > 1:
            regions = regions[max(0, at - (regions[at].text == value)) : at + 1]
        return region_source(self.image, regions)


@dataclass(frozen=True)
class PrintedAmount:
    """A number that may be an amount of money, with its character span."""

    value: Decimal
    text: str
    start: int
    currency: Unit | None = None
    has_cents: bool = False

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def is_price(self) -> bool:
        """Whether it is printed as money is, with cents or a currency."""
        return self.has_cents or self.currency is not None


def region_source(image: Image, regions: Sequence[TextRegion]) -> Source:
    """The source that quotes some regions of a page."""
    joined = TextRegion.from_words(regions)
    return Source.in_image(image, joined.box, joined.text)


def doubt(answer: DerivedAnswer, reason: str) -> DerivedAnswer:
    """Return an answer as `unchecked`, with the reason as its explanation."""
    return replace(answer, basis="unchecked", explanation=reason)


def fold(text: str) -> str:
    """Lower-case text and remove its accents, keeping every character at its index."""
    return "".join(unicodedata.normalize("NFD", c)[0].lower()[0] if c < "ӿ" else c for c in text)


def squeeze(text: str) -> str:
    """Reduce text to its folded letters and digits, for comparing what OCR has read."""
    return re.sub(r"[\W_]", "", fold(unicodedata.normalize("NFKC", text)))


def printed_lines(page: DocumentPage) -> list[PrintedLine]:
    """Group a page's regions into lines, from top to bottom, allowing for skew and rotation."""
    if not page.regions:
        return []
    left, top, right, bottom = _upright(as_boxes([region.box for region in page.regions])).T
    x, y, heights = (left + right) / 2, (top + bottom) / 2, bottom - top
    slope = _slope(*(each[-MAX_SKEW_REGIONS:] for each in (x, y, heights)))
    y = y - slope * x
    heights = np.maximum(heights - abs(slope) * (right - left), heights / 2)
    rows: list[list[int]] = []
    for at in np.argsort(y, kind="stable").tolist():
        row = rows[-1] if rows else []
        shared = np.minimum(right[row], right[at]) - np.maximum(left[row], left[at])
        is_level = row and y[at] - y[row].mean() < 0.6 * min(heights[at], heights[row].max())
        if is_level and (shared < heights[at]).all():
            row.append(at)
        else:
            rows.append([at])
    lines = []
    for row in rows:
        row.sort(key=lambda at: left[at])
        text, height = "", float(heights[row].max())
        for before, at in zip([row[0], *row], row, strict=False):
            text += COLUMN_BREAK if left[at] - right[before] > MAX_WORD_GAP * height else " "
            text += _fix_ocr(page.regions[at].text)
        regions = tuple(page.regions[at] for at in row)
        lines.append(PrintedLine(text.strip(), regions, page.image, height))
    return lines


def _upright(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    """Turn boxes that are in reading order by quarter turns, until their text runs across."""
    sizes = boxes[:, 2:] - boxes[:, :2]
    if sizes[:, 1].sum() > sizes[:, 0].sum():
        boxes = boxes[:, [1, 2, 3, 0]] * [1, -1, 1, -1]
    steps = np.sign(np.diff(boxes[:, 1] + boxes[:, 3]))
    return -boxes[:, [2, 3, 0, 1]] if steps.sum() < -0.3 * len(steps) else boxes


def _slope(x: NDArray[np.float64], y: NDArray[np.float64], heights: NDArray[np.float64]) -> float:
    """Estimate a page's skew as the slope at which most pairs of regions are level."""
    across, down = x[:, None] - x, y[:, None] - y
    tolerance = 0.4 * np.minimum(heights[:, None], heights) + 1e-6

    def alignment(slope: float) -> float:
        return float(np.maximum(0, 1 - np.abs(down - slope * across) / tolerance).sum())

    return float(max(SLOPES, key=alignment))


def _fix_ocr(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    for pattern, replacement in _OCR_FIXES:
        text = pattern.sub(replacement, text)
    return text


def find_amounts(text: str) -> list[PrintedAmount]:
    """Find the numbers in a line that could be money, in order. Dates and percentages are not."""
    masked = text
    for date in find_dates(text):
        masked = masked[: date.start] + "_" * (date.end - date.start) + masked[date.end :]
    amounts = [_amount_with_cents(text, match) for match in _WITH_CENTS.finditer(masked)]
    for amount in amounts:
        masked = masked[: amount.start] + "_" * len(amount.text) + masked[amount.end :]
    for found in find_quantities(masked):
        printed = text[found.start : found.end]
        if found.relation != "=" or not re.search(r"\d", printed):
            continue
        is_in_name = re.search(r"(?i)sdn\W*$", text[: found.start])
        if is_in_name or printed.count("(") > printed.count(")"):
            continue  # in "Sdn Bhd (12345-X)", BHD is no currency
        if found.is_money or found.unit is None:
            # Money has no third decimal, so the point in "25.000" separates thousands.
            is_grouped = found.scale == 1 and re.fullmatch(r"\D*[1-9]\d{0,2}\.\d{3}\D*", printed)
            value = (found.value * 1000).to_integral() if is_grouped else found.value
            value = value if found.alternative is None else found.alternative.to_integral()
            amounts.append(PrintedAmount(value, printed, found.start, found.unit))
    return sorted(amounts, key=lambda amount: amount.start)


def _amount_with_cents(text: str, match: re.Match[str]) -> PrintedAmount:
    """Read the currency and the sign around a number with two decimals."""
    (start, end), currency = match.span(), None
    value = Decimal(re.sub(r"\D", "", match[0])).scaleb(-2)
    minus = r"(?<![\w%-])[-−–]$"
    if is_negative := bool(re.search(r"(?<![\d-])[-−–]$", text[:start])):
        start -= 1
    if before := currency_before(text, len(text[:start].rstrip(" "))):
        currency, start = before
        if re.search(minus, text[:start]):
            is_negative, start = True, start - 1
    after = unit_at(text, end + (text[end : end + 1] == " "))
    is_money = after and after[0].dimension == MONEY and after[0].size == 1
    if after and is_money and (not currency or after[0].codes < currency.codes):  # "$12.00 CAD"
        currency, end = after
    if text[start - 1 : start] == "(" and text[end : end + 1] == ")":
        is_negative, start, end = True, start - 1, end + 1
    elif trailing := re.match(r"-(?![\w-])| CR\b", text[end:]):
        is_negative, end = True, end + trailing.end()
    return PrintedAmount(-value if is_negative else value, text[start:end], start, currency, True)
