"""The lines of a page as table detection needs them: deskewed, and with each cell's kind."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median
from typing import Literal

import numpy as np

from openvlharness.base.dates import ENGLISH_MONTH
from openvlharness.media.detections import TextRegion
from openvlharness.media.geometry import as_boxes

CellKind = Literal["amount", "year", "date", "blank", "text"]

MAX_SLOPE = 0.06  # about 3.5 degrees
MIN_PROSE_WORDS = 5

_CURRENCY = r"(?:[A-Z]{0,2}[$€£¥₹₽₩]|RM|Rs\.?|USD|EUR|GBP|CHF)"
_KINDS: dict[CellKind, re.Pattern[str]] = {
    "year": re.compile(r"(?:19|20)\d\d\*{0,3}"),
    "date": re.compile(
        r"\d{1,4}([-/.])\d\d?\1\d{1,4}|\d\d?/\d\d?"
        rf"|(?:\d\d?\w{{0,2}}[ .-]*{ENGLISH_MONTH}|{ENGLISH_MONTH}\.? ?\d\d?)"
        r"[ ,.-]*(?:\d\d){0,2}",
        re.I,
    ),
    "amount": re.compile(
        rf"[-−–+(<>~ ]*{_CURRENCY}?[-−–( ]*(?!000)[.,]?\d[\d.,'’\s]*(?<![.,])\)?"
        r" ?(?:[%‰$€£¥₹₽]|[^\W\d]{1,3}\.?|[mb]illion)?[-)*†‡]*(?: ?(?:± ?[\d.]+|\(.{1,8}\)))?"
    ),
    "blank": re.compile(rf"{_CURRENCY}? ?[-–—−.]{{1,3}} ?%?|n/?\.?a\.?|nil", re.I),
}
_FOOTNOTE_MARK = re.compile(r"\(\w\)|[a-z*†‡]")
_TOTAL = re.compile(
    r"^\W*(?:(?:grand|net|page|sub)[ -]?)?(?:totals?|sum|summe|gesamt\w*|totale?|итого)\b"
    r"|totals?\W*$",
    re.I,
)
_LEADER = re.compile(r"(?: ?[.·_…]){4,} ?|^[|¦]+|[|¦]+$")


def is_total(label: str) -> bool:
    """Return whether a row's label says that it sums other rows."""
    return bool(_TOTAL.search(label))


def cell_kind(text: str) -> CellKind:
    """Classify a cell's text. A `blank` is a dash or "n/a"."""
    return next((kind for kind, pattern in _KINDS.items() if pattern.fullmatch(text)), "text")


@dataclass(frozen=True, eq=False)
class Fragment:
    """A text region with its deskewed position."""

    region: TextRegion
    left: float
    right: float
    middle: float
    """The y coordinate of its centre."""
    height: float
    prose: bool = False
    """Whether it is a line of a paragraph."""

    @property
    def text(self) -> str:
        return self.region.text.strip()

    @cached_property
    def kind(self) -> CellKind:
        return cell_kind(self.text)

    def slice(self, start: int, end: int) -> Fragment:
        part = self.region.slice(start, end)
        left, right = (x + self.left - self.region.box[0] for x in part.box[::2])
        return replace(self, region=part, left=left, right=right)


Line = list[Fragment]


def line_middle(line: Line) -> float:
    return median(fragment.middle for fragment in line)


def estimate_slope(regions: Sequence[TextRegion]) -> float:
    """Estimate a scan's skew as the slope that puts the most regions on a line with others."""
    boxes = as_boxes([region.box for region in regions])
    x, y = (boxes[:, 0] + boxes[:, 2]) / 2, (boxes[:, 1] + boxes[:, 3]) / 2
    tolerance = np.median(boxes[:, 3] - boxes[:, 1]) * np.array([[0.05], [0.1], [0.2], [0.3]])

    def pairs_in_line(slope: float) -> int:
        level = np.sort(y - slope * x)
        ends = np.searchsorted(level, level + tolerance, "right")
        return int((ends - np.arange(len(x)) - 1).sum())

    best = max(sorted(np.linspace(-MAX_SLOPE, MAX_SLOPE, 121), key=abs), key=pairs_in_line)
    return float(best) if pairs_in_line(best) > 1.2 * pairs_in_line(0) + 4 else 0.0


def group_lines(regions: Sequence[TextRegion], slope: float) -> list[Line]:
    """Group text regions into lines, from top to bottom, each from left to right."""
    fragments = [fragment for region in regions for fragment in _fragments(region, slope)]
    small = 0.75 * median([fragment.height for fragment in fragments] or [0])
    fragments = [f for f in fragments if f.height > small or not _FOOTNOTE_MARK.fullmatch(f.text)]
    lines: list[Line] = []
    for fragment in _mark_prose(sorted(fragments, key=lambda fragment: fragment.middle)):
        height = min(fragment.height, lines[-1][-1].height) if lines else 0
        if lines and fragment.middle - line_middle(lines[-1]) < 0.55 * height:
            lines[-1].append(fragment)
        else:
            lines.append([fragment])
    return [_attach_signs(sorted(line, key=lambda fragment: fragment.left)) for line in lines]


def _fragments(region: TextRegion, slope: float) -> list[Fragment]:
    """Deskew a region, and split it at dot leaders and between amounts that touch."""
    left, top, right, bottom = region.box
    text, shift = region.text, slope * (top + bottom) / 2
    height = max(bottom - top - abs(slope) * (right - left), (bottom - top) / 3)
    if not text or height <= 0 or (len(text) > 3 and height > right - left):  # vertical text
        return []
    middle = (top + bottom) / 2 - slope * (left + right) / 2
    whole = Fragment(region, left + shift, right + shift, middle, height)
    gaps = [*_LEADER.finditer(text), *re.finditer(r"(?<=[\d)]) (?=[$€£] ?(?:[\d(]|$))", text)]
    edges = [0, *sorted(edge for gap in gaps for edge in gap.span()), len(text)]
    pieces = [whole.slice(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True)]
    return [piece for piece in pieces if piece.text]


def _attach_signs(line: Line) -> Line:
    """Join a currency sign, a per cent sign or a bracket that is set apart to its number."""
    joined: Line = []
    for fragment in line:
        last = joined[-1] if joined else None
        if last and (
            (re.fullmatch(r"[$€£¥₹]", last.text) and fragment.kind in ("amount", "year", "blank"))
            or (last.kind == "amount" and fragment.text in ("%", ")", ")%", "CR", "DR"))
        ):
            region = TextRegion.from_words([last.region, fragment.region], separator="")
            joined[-1] = replace(last, region=region, right=fragment.right)
        else:
            joined.append(fragment)
    return joined


def _mark_prose(fragments: list[Fragment]) -> list[Fragment]:
    """Mark the lines of paragraphs: long lines, one under another, whose sentences run on."""
    paragraphs: list[list[int]] = []
    unfinished: list[list[int]] = []
    for index, fragment in enumerate(fragments):
        unfinished = [
            lines
            for lines in unfinished
            if fragment.middle - fragments[lines[-1]].middle < 2.2 * fragment.height
        ]
        for lines in unfinished:
            if abs(fragments[lines[-1]].left - fragment.left) < 2 * fragment.height:
                unfinished.remove(lines)
                lines.append(index)
                break
        else:
            paragraphs.append(lines := [index])
        if len(fragment.text.split()) >= MIN_PROSE_WORDS or len(fragment.text) > 40:
            unfinished.append(lines)
    prose = {
        index
        for lines in paragraphs
        if len(lines) >= 3 and 3 * sum(fragments[i].text[0].islower() for i in lines) >= len(lines)
        for index in lines
    }
    return [replace(fragment, prose=index in prose) for index, fragment in enumerate(fragments)]
