"""A form's text as parts that are each a label or a value, and which part is next to which."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import pairwise
from statistics import median

from PIL import ImageFont

from openvlharness.documents.boxes import X, gap, height, row_offset
from openvlharness.documents.labels import MAX_LABEL_WORDS, label_word_share
from openvlharness.media.detections import TextRegion

MAX_ROW_OFFSET = 0.6  # in line heights
MIN_LARGER_PRINT = 1.25
MAX_LISTED_LABEL_WORDS = 4

SEPARATOR = re.compile(
    r"(?<!\d)[:：](?!//)|[:：](?=\s|$)|_{2,}|(?<=\s)_|_(?=\s|$)|\.{4,}"
    r"|\?(?=\W*(?:[xX] ?)?(?:Yes|YES|No|NO))"
)


def split_region(region: TextRegion) -> list[TextRegion]:
    """Split a line at each label's end and start: "Area: 5 Region: 17" has four parts."""
    text, cuts = region.text, [0]
    for separator in SEPARATOR.finditer(text):
        if len(cuts) > 1 and separator[0] in ":：":
            cuts.append(cuts[-1] + _last_label_start(text[cuts[-1] : separator.start()]))
        cuts.append(separator.end())
    parts = [region.stripped_slice(start, end) for start, end in pairwise([*cuts, len(text)])]
    parts = [replace(part, text=re.sub(r"^_+|[_.]{4,}$|_+$", "", part.text)) for part in parts]
    return [part for part in parts if re.search(r"[^\W_]|[$€£#✓✔]", part.text)]


def _last_label_start(text: str) -> int:
    """Return where the next label starts in text that lies between two colons."""
    starts = [word.start() for word in re.finditer(r"\S+", text)] or [0]
    start = starts.pop()
    while starts and label_word_share(text[starts[-1] : start]) == 1:
        start = starts.pop()
    return start


@cache
def _reference_font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(32)


@lru_cache(maxsize=1024)
def print_size(part: TextRegion) -> float:
    """Estimate the relative size of a part's print from its width.

    The height of an OCR box varies too much with the letters and the margin.
    """
    width = part.box[2] - part.box[0] - 0.3 * height(part.box)
    return width / max(1.0, _reference_font().getlength(" ".join(part.text.split())))


def is_smaller(part: TextRegion, other: TextRegion) -> bool:
    """Whether a part is in clearly smaller print than another."""
    is_narrower = MIN_LARGER_PRINT * print_size(part) < print_size(other)
    return is_narrower and height(part.box) < 1.05 * height(other.box)


def is_wording(part: TextRegion, max_words: int = MAX_LABEL_WORDS) -> bool:
    """Whether a part could be a label: a few words with no figure, after any list number."""
    text = re.sub(r"^\d{1,2}[a-z]?[.)]", "", part.text)
    has_words = re.search(r"[^\W\d_]{2}", text) and not re.search(r"\d\d|@", text)
    return bool(has_words) and len(text.split()) <= max_words


class FormText:
    """The parts of a page's upright text, with their neighbours."""

    def __init__(self, regions: Sequence[TextRegion]) -> None:
        upright = [
            r for r in regions if height(r.box) < 2 * (r.box[2] - r.box[0]) or not r.text[2:]
        ]
        self.parts = [part for region in upright for part in split_region(region)]
        self.line_height = median([height(part.box) for part in self.parts] or [10])
        self.next_to = cache(self._next_to)
        self.next_line = cache(self._next_line)

    def captions(self) -> dict[TextRegion, TextRegion | None]:
        """Find the labels in small print over their values, as on a passport or a tax form.

        One alone could be an accident, so each needs another of its size in its row or column.
        """
        found = {}
        for part in filter(is_wording, self.parts):
            below = self.next_line(part, 1, 0.6)
            aligned = below and -1 < (below.box[0] - part.box[0]) / self.line_height < 3
            if below and aligned and is_smaller(part, below) and not below.text.endswith(":"):
                found[part] = below
        values = set(found.values())
        filled = {p: v for p, v in found.items() if any(self._are_peers(p, o) for o in found)}
        empty = [
            part
            for part in filter(is_wording, self.parts)
            if part not in values and any(self._are_peers(part, other) for other in filled)
            if self.next_line(part, 1, 0.25) is None and not part.text.endswith(":")
        ]
        return dict.fromkeys(empty) | filled

    def _are_peers(self, a: TextRegion, b: TextRegion) -> bool:
        in_row = row_offset(a.box, b.box) < 0.4
        in_column = abs(a.box[0] - b.box[0]) < 0.4 * height(a.box)
        is_near = abs(a.box[1] - b.box[1]) < 4 * self.line_height
        same_size = abs(print_size(a) - print_size(b)) < 0.2 * print_size(b)
        return a != b and same_size and (in_row or (in_column and is_near))

    def is_listed(self, part: TextRegion) -> bool:
        """Whether a part starts one of several aligned rows that each hold a name and a value."""
        if not (value := self._listed_value(part)):
            return False
        heading = self.next_line(value, -1, 0.5)
        if any(text and label_word_share(text.text) == 1 for text in (value, heading)):
            return False  # these are two columns, such as "Bill to" and "Ship to"
        rows = (self.next_line(part, direction, 2.0) for direction in (-1, 1))
        return any(
            self._are_aligned(part, other) and self._are_aligned(value, other_value)
            for other in rows
            if other and (other_value := self._listed_value(other))
            if not is_smaller(part, other) and not is_smaller(other, part)
        )

    def _listed_value(self, part: TextRegion) -> TextRegion | None:
        if not is_wording(part, MAX_LISTED_LABEL_WORDS) or not part.text[0].isupper():
            return None
        value = self.next_to(part, 1)
        if not value or self.next_to(part, -1) or self.next_to(value, 1):
            return None
        return None if value.text.endswith(":") else value

    def _are_aligned(self, a: TextRegion, b: TextRegion) -> bool:
        return min(abs(a.box[side] - b.box[side]) for side in (0, 2)) < self.line_height / 2

    def _next_to(self, part: TextRegion, direction: int) -> TextRegion | None:
        """Return the nearest part on the same row, to the right (1) or to the left (-1)."""
        box, slack = part.box, self.line_height

        def distance(other: TextRegion) -> float:
            return other.box[0] - box[2] if direction > 0 else box[0] - other.box[2]

        row = [
            other
            for other in self.parts
            if row_offset(box, other.box) < MAX_ROW_OFFSET
            and distance(other) > -slack
            and direction * (other.box[0] - box[0]) > 0
            and direction * (other.box[2] - box[2]) > 0
        ]
        if (nearest := min(row, key=distance, default=None)) is None:
            return None
        stacked = [other for other in row if distance(other) < distance(nearest) + slack]
        return min(stacked, key=lambda other: row_offset(box, other.box))

    def _next_line(self, part: TextRegion, direction: int, max_gap: float) -> TextRegion | None:
        """Return the nearest part below (1) or above (-1) that shares some of a part's width."""
        box = part.box

        def distance(other: TextRegion) -> float:
            return other.box[1] - box[3] if direction > 0 else box[1] - other.box[3]

        column = [
            other
            for other in self.parts
            if direction * (other.box[1] - box[1]) > 0
            and distance(other) < max_gap * self.line_height
            and row_offset(box, other.box) >= 0.45
            and gap(box, other.box, X) < self.line_height / 2
        ]
        return min(column, key=lambda other: distance(other) + other.box[0] / 20, default=None)
