"""The words in a PDF page's text layer, and which of their characters the page visibly shows.

A character is visible if leaving out its text changes the rendered pixels in its box. That one
test covers text in the colour of its ground, under a box, clipped, transparent or switched off.
"""

from __future__ import annotations

import ctypes
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import pypdfium2.raw as pdfium
from numpy.typing import NDArray
from PIL import Image as PIL
from PIL import ImageChops

from openvlharness.media.detections import TextRegion, is_right_to_left
from openvlharness.media.geometry import (
    Box,
    as_boxes,
    box_areas,
    clip_boxes,
    intersection_areas,
    union,
)
from openvlharness.media.pdf import render_page
from openvlharness.media.pdf_objects import PageObjects, text_hidden

LAST_LATIN = "\u024f"  # PDFium has fonts of its own for these
MIN_CONTRAST = 16  # of 255, in brightness
MIN_TEXT_HEIGHT = 6  # pixels, which is about 2 points
MIN_HALVED_HEIGHT = 6  # a taller character must show both its upper and its lower half
MIN_OVERLAP = 0.4  # of the smaller of two words
MAX_OVERLAP_RENDERS = 12
UNKNOWN = "\ufffd"
LINE_END_HYPHENS = "\x02\ufffe"  # how PDFium marks a hyphen at which a word is broken
WORD = re.compile(rf"[^ \t\r\n\xa0\u2000-\u200b\u3000{LINE_END_HYPHENS}]+[{LINE_END_HYPHENS}]?")
PRESENTATION_FORMS = re.compile("[\ufb00-\ufdff\ufe70-\ufefc\u2f00-\u2fdf]+")  # such as ligatures
UNMAPPED = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ue000-\uf8ff\ud800-\udfff\uffff]")
# The tick boxes and bullets of Wingdings and Symbol, which have private-use codes.
SYMBOLS = {
    **dict.fromkeys("\uf06f\uf070\uf071\uf072\uf0a8", "☐"),
    **dict.fromkeys("\uf078\uf0fd", "☒"),
    **dict.fromkeys("\uf0b7\uf0a7\uf0d8\uf076\uf06c\uf06e\uf09f", "•"),
    "\uf0fe": "☑",
    "\uf0fc": "✓",
    "\uf0fb": "✗",
}


def clean_text(text: str) -> str:
    """Expand ligatures, and replace each code that stands for no known character by `UNKNOWN`."""
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    text = re.sub(f"[{LINE_END_HYPHENS}\xad]", "-", text)
    text = re.sub(r"(?<!\S)[\uf000-\uf0ff]", lambda code: SYMBOLS.get(code[0], code[0]), text)
    text = PRESENTATION_FORMS.sub(lambda forms: unicodedata.normalize("NFKC", forms[0]), text)
    return unicodedata.normalize("NFC", UNMAPPED.sub(UNKNOWN, text))


@dataclass
class LayerWords:
    """A page's words, by whether they are shown."""

    background: PIL.Image
    """The page as it looks without the text of its layer."""
    visible: list[TextRegion] = field(default_factory=list)
    invisible: list[TextRegion] = field(default_factory=list)
    """The words in the invisible render mode, which OCR programs lay over a scan."""
    undrawn: dict[str, list[Box]] = field(default_factory=dict)
    """Where words are blank because this machine has no such font, by the font's name."""


def read_words(objects: PageObjects, layer: Any, pixels: PIL.Image) -> LayerWords:
    """Read the words of a page's text layer, given the rendered page."""
    characters = _Characters(objects, layer)
    with text_hidden(objects.texts):
        words = LayerWords(render_page(objects.page, objects.size))
    ink = characters.ink(pixels, words.background)
    # Where words lie on each other, as under a white-out or a watermark, one's ink could pass
    # for the other's. So each is tested by leaving out only its own text.
    overlapping: list[range] = []
    for number, group in enumerate(characters.overlapping_groups()):
        overlapping += group
        indices = [index for span in group for index in span]
        if number >= MAX_OVERLAP_RENDERS:
            ink[indices] = 0
            continue
        with text_hidden(characters.text_objects(indices)):
            ink[indices] = characters.ink(pixels, render_page(objects.page, objects.size))[indices]
    for span in characters.spans:
        _add_word(words, characters, span, ink[span.start : span.stop].tolist())
    hidden = [characters.region(span) for span in overlapping if (ink[span] == 2).mean() < 0.5]
    words.visible = [_mark_if_overtyped(word, hidden) for word in _without_repeats(words.visible)]
    return words


def _mark_if_overtyped(word: TextRegion, hidden: Sequence[TextRegion]) -> TextRegion:
    """Mark a word as garbled, so that OCR reads it, if it was typed over another in the same size.

    PDFium leaves out a character that lies on the same one: "1,200" over "9,800" gives "12".
    """
    boxes, height = as_boxes([each.box for each in hidden]), word.box[3] - word.box[1]
    is_under = intersection_areas(as_boxes([word.box]), boxes)[0] > 0
    is_under &= np.abs(boxes[:, 1::2] - word.box[1::2]).max(axis=1, initial=0) < height / 4
    if not is_under.any():
        return word
    return TextRegion(UNKNOWN * 8, union([*boxes[is_under].tolist(), word.box]), 0.0)


def _without_repeats(words: Sequence[TextRegion]) -> list[TextRegion]:
    """Drop each word that is printed over itself, to look bold or to have a shadow."""
    kept, boxes = [], defaultdict[str, list[Box]](list)
    for word in words:
        reach = min(word.box[2] - word.box[0], word.box[3] - word.box[1]) / 4
        if not any(math.dist(word.box[:2], box[:2]) <= reach for box in boxes[word.text]):
            kept.append(word)
            boxes[word.text].append(word.box)
    return kept


def _add_word(words: LayerWords, characters: _Characters, span: range, ink: list[int]) -> None:
    text_object = characters.text_object(span.start)
    if pdfium.FPDFTextObj_GetTextRenderMode(text_object) == pdfium.FPDF_TEXTRENDERMODE_INVISIBLE:
        words.invisible.append(characters.region(span))
        return
    # In a word that is mostly shown, a trace of a character is enough, and so is no glyph at all.
    is_shown = 2 * ink.count(2) >= len(ink)
    keep = [
        level == 2 or (is_shown and (level == 1 or characters.is_blank[index]))
        for index, level in zip(span, ink, strict=True)
    ]
    for kept, run in groupby(span, lambda index: keep[index - span.start]):
        indices = list(run)
        region = characters.region(range(indices[0], indices[-1] + 1))
        left, top, right, bottom = region.box
        if kept and (right - left if region.angle % 180 == 90 else bottom - top) >= MIN_TEXT_HEIGHT:
            words.visible.append(region)
        elif not kept and (font := characters.missing_font(indices[0])):
            words.undrawn.setdefault(font, []).append(region.box)


class _Characters:
    """The characters of a text layer, with their boxes in pixels."""

    def __init__(self, objects: PageObjects, layer: Any) -> None:
        self._objects, self._layer = objects, layer.raw
        count = max(0, layer.count_chars())
        codes = (pdfium.FPDFText_GetUnicode(self._layer, index) for index in range(count))
        self._text = "".join(chr(code) if code <= 0x10FFFF else UNKNOWN for code in codes)
        self.spans = [range(*match.span()) for match in WORD.finditer(self._text)]
        """The indices of each word's characters."""
        tight, loose = np.zeros((count, 4)), np.zeros((count, 4))
        left, right, bottom, top = (ctypes.c_double() for _ in range(4))
        rect = pdfium.FS_RECTF()
        for index in (index for span in self.spans for index in span):
            pdfium.FPDFText_GetCharBox(self._layer, index, left, right, bottom, top)
            pdfium.FPDFText_GetLooseCharBox(self._layer, index, rect)
            tight[index] = left.value, bottom.value, right.value, top.value
            loose[index] = rect.left, rect.bottom, rect.right, rect.top
        self._tight = objects.to_pixels(tight)
        self._loose = clip_boxes(objects.to_pixels(loose), objects.size).round(1)
        self.is_blank: list[bool] = (box_areas(self._tight) < 1).tolist()

    def text_object(self, index: int) -> Any:
        return pdfium.FPDFText_GetTextObject(self._layer, index)

    def text_objects(self, indices: Sequence[int]) -> list[Any]:
        found = filter(None, map(self.text_object, indices))
        return list({_address(text): text for text in found}.values())

    def region(self, span: range) -> TextRegion:
        boxes, text = self._loose[span.start : span.stop], self._text[span.start : span.stop]
        pdfium.FPDFText_GetMatrix(self._layer, span.start, matrix := pdfium.FS_MATRIX())
        angle = self._objects.angle(matrix.a, matrix.b)
        if is_right_to_left(text):
            direction = np.array([np.cos(np.radians(angle)), np.sin(np.radians(angle))] * 2)
            text = _logical_order(text, (boxes @ direction).tolist())
        return TextRegion(clean_text(text), union(boxes.tolist()), 1.0, angle=angle)

    def ink(self, pixels: PIL.Image, without: PIL.Image) -> NDArray[np.int64]:
        """Rate each character by how two renderings differ in its box: 0 not, 1 partly, 2 fully."""
        changed = np.asarray(ImageChops.difference(pixels, without).convert("L")) >= MIN_CONTRAST
        levels = np.zeros(len(self._text), np.int64)
        # The box of a thin character misses the slant that PDFium gives to a substitute font.
        edges, is_thin = self._tight.copy(), self._tight[:, 2] - self._tight[:, 0] < MIN_TEXT_HEIGHT
        edges[is_thin, 2] = np.maximum(edges[is_thin, 2], self._loose[is_thin, 2] - 1)
        boxes = clip_boxes(edges, pixels.size).round().astype(int).tolist()
        for index in (index for span in self.spans for index in span):
            left, top, right, bottom = boxes[index]
            patch = changed[top : max(bottom, top + 1), left : max(right, left + 1)]
            if any(rows := patch.sum(axis=1).tolist()):
                half = len(rows) // 2
                is_whole = len(rows) < MIN_HALVED_HEIGHT or (any(rows[:half]) and any(rows[half:]))
                levels[index] = 1 + is_whole
        return levels

    def overlapping_groups(self) -> Iterator[list[range]]:
        """Split the words that overlap others into groups, within which none overlap."""
        boxes = as_boxes([union(self._tight[span].tolist()) for span in self.spans])
        owners = [_address(self.text_object(span.start)) for span in self.spans]
        texts = [self._text[span.start : span.stop] for span in self.spans]
        rivals: dict[int, set[int]] = {}
        overlapping: dict[int, list[range]] = {}
        areas = box_areas(boxes)
        for index, span in enumerate(self.spans):
            shared = intersection_areas(boxes[index : index + 1], boxes)[0]
            over = np.flatnonzero(shared > MIN_OVERLAP * np.minimum(areas, areas[index]))
            others = {owners[other] for other in over if texts[other] != texts[index]}
            if others := others - {owners[index]}:
                rivals.setdefault(owners[index], set()).update(others)
                overlapping.setdefault(owners[index], []).append(span)
        while overlapping:
            group: set[int] = set()
            for owner in overlapping:
                if not rivals[owner] & group:
                    group.add(owner)
            yield [span for owner in group for span in overlapping.pop(owner)]

    def missing_font(self, index: int) -> str | None:
        """Return the name of a character's font, if it is not embedded and may lack the glyph."""
        font = pdfium.FPDFTextObj_GetFont(self.text_object(index))
        if self._text[index] <= LAST_LATIN or pdfium.FPDFFont_GetIsEmbedded(font) != 0:
            return None
        pdfium.FPDFFont_GetBaseFontName(font, name := ctypes.create_string_buffer(256), len(name))
        return name.value.decode(errors="replace") or "unnamed"


def _logical_order(text: str, positions: Sequence[float]) -> str:
    """Order a right-to-left word by position, since PDFs store such words either way round."""
    from_right = "".join(text[i] for i in sorted(range(len(text)), key=lambda i: -positions[i]))
    return re.sub(r"[A-Za-z\d]+(?:[.,:/-][A-Za-z\d]+)*", lambda run: run[0][::-1], from_right)


def _address(handle: Any) -> int:
    return ctypes.addressof(handle.contents) if handle else 0
