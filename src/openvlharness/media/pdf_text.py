"""Reading a PDF page's own text and form fields, and finding the areas that are left for OCR."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.media.detections import TextRegion, is_right_to_left
from openvlharness.media.document import PageText
from openvlharness.media.geometry import Box, Region, as_boxes, box_areas, clip_boxes
from openvlharness.media.image import Image
from openvlharness.media.pdf import render_page
from openvlharness.media.pdf_forms import read_annotations, shown_values
from openvlharness.media.pdf_objects import PageObjects, merge_boxes
from openvlharness.media.pdf_words import LINE_END_HYPHENS, UNKNOWN, clean_text, read_words

MAX_GARBLED_FRACTION = 0.1
MIN_GARBLED_CHARACTERS = 3  # fewer in a line are symbols, which OCR would not know either
MAX_STAMP_CHARACTERS = 300  # a page that is mostly a picture, with less text, is a stamped scan
MIN_SCAN_AREA = 0.4  # as a fraction of the page
MIN_SEARCHED_PICTURE_AREA = 0.02  # a smaller picture is taken for a logo
MAX_WORD_GAP = 0.65  # within a region, in line heights
MAX_WORD_OVERLAP = 0.4
MAX_HEIGHT_RATIO = 2.5
AREA_MARGIN = 6  # pixels
AREA_GAP = 64  # pixels; areas that are closer are read together
MAX_OCR_AREAS = 6  # more are read in one pass
MIN_EDGE_CONTRAST = 40
MIN_STROKE_EDGES = 8  # along a row of pixels; text has at least this many
MIN_TEXT_ROWS = 5


@dataclass(frozen=True)
class TextLayer:
    """The text that a PDF page holds and visibly shows, and what remains to be read by OCR."""

    regions: tuple[TextRegion, ...]
    remainder: PIL.Image
    """The rendered page without the text of `regions`."""
    ocr_areas: tuple[Region, ...]
    """The parts of `remainder` that may show text."""
    invisible: tuple[TextRegion, ...]
    """The text that another OCR program laid over a scan."""
    undrawn: Mapping[str, Sequence[Box]]
    """Where text is blank because this machine has no such font, by the font's name."""


def skim_text_layer(image: Image) -> PageText | None:
    """Return a PDF page's text without rendering it, or None if the page needs OCR."""
    assert image.pdf
    with image.pdf.load() as page, closing(page.get_textpage()) as layer:
        objects = PageObjects(page, image.size)
        annotations, raw = read_annotations(objects), layer.get_text_range(errors="replace")
    raw = re.sub(f"[{LINE_END_HYPHENS}\r]", "", raw)
    text = "\n".join([clean_text(raw), *(value.text for value in annotations.values)]).strip()
    pictured = box_areas(as_boxes(objects.picture_areas())).sum() / (image.width * image.height)
    is_scan = len(text) < MAX_STAMP_CHARACTERS and pictured >= MIN_SCAN_AREA
    if not text or is_scan or _is_garbled(text) or annotations.pictures:
        return None
    has_garbled_line = any(map(_is_garbled, text.splitlines()))
    return PageText(text, pictured < MIN_SEARCHED_PICTURE_AREA and not has_garbled_line)


def read_text_layer(image: Image) -> TextLayer | None:
    """Read the text that a PDF page visibly shows. Returns None if it has none that is sound."""
    assert image.pdf
    with image.pdf.load() as page, closing(page.get_textpage()) as layer:
        objects = PageObjects(page, image.size)
        annotations = read_annotations(objects)
        if not (objects.texts or annotations.values):
            return None
        # Not `image.pixels()`, which takes the image's lock and PDFium's in the other order.
        if (pixels := image.cache.get(image.id)) is None:
            image.cache.put(image.id, pixels := render_page(page, image.size))
        words = read_words(objects, layer, pixels)
    if _is_garbled("".join(word.text for word in words.visible if word.score)):
        return None
    regions, areas = [], [*objects.picture_areas(), *annotations.pictures]
    for region in join_words(words.visible):
        if _is_garbled(region.text):
            words.background.paste(pixels.crop(box := _pixel_region(region.box, 0, image)), box)
            areas.append(region.box)
        elif region.text.strip(UNKNOWN + " "):
            regions.append(region)
    for value in shown_values(annotations, pixels):
        box = _pixel_region(value.box, 1, image)
        words.background.paste(words.background.getpixel(box[:2]) or 0, box)
        regions.append(value)
    merged = merge_boxes(as_boxes(areas), AREA_GAP)
    if len(merged) > MAX_OCR_AREAS:
        merged = merge_boxes(merged, math.inf)
    crops = (_pixel_region(box, AREA_MARGIN, image) for box in merged.tolist())
    ocr_areas = tuple(crop for crop in crops if _may_show_text(words.background.crop(crop)))
    invisible = tuple(join_words(words.invisible))
    return TextLayer(tuple(regions), words.background, ocr_areas, invisible, words.undrawn)


def join_words(words: Sequence[TextRegion]) -> list[TextRegion]:
    """Join the words that follow each other closely on a line, in whichever direction it runs."""
    extents = [_extent(word) for word in words]
    runs: list[list[int]] = []
    # The start, top, end, bottom and angle of each run's last word.
    last = np.zeros((len(words), 5))
    for index in sorted(range(len(words)), key=lambda i: extents[i][0]):
        word = np.array([*extents[index], words[index].angle])
        if (number := _preceding_run(last[: len(runs)], word)) is None:
            number = len(runs)
            runs.append([])
        runs[number].append(index)
        last[number] = word
    return [_line_region([words[index] for index in run]) for run in sorted(runs, key=min)]


def _preceding_run(last: NDArray[np.float64], word: NDArray[np.float64]) -> int | None:
    """Return the run that a word follows on its line, given each run's last word."""
    heights = np.maximum(1, last[:, 3] - last[:, 1]), max(1, word[3] - word[1])
    low, high, gap = np.minimum(*heights), np.maximum(*heights), word[0] - last[:, 2]
    shared = np.minimum(last[:, 3], word[3]) - np.maximum(last[:, 1], word[1])
    follows = (last[:, 4] == word[4]) & (shared > low / 2) & (high < MAX_HEIGHT_RATIO * low)
    follows &= (gap > -MAX_WORD_OVERLAP * high) & (gap < MAX_WORD_GAP * (low + high) / 2)
    return int((shared * follows).argmax()) if follows.any() else None


def _extent(word: TextRegion) -> Box:
    """Return a word's box in the frame in which it is upright."""
    cos, sin = math.cos(math.radians(word.angle)), math.sin(math.radians(word.angle))
    corners = [(x, y) for x in word.box[::2] for y in word.box[1::2]]
    along = [x * cos + y * sin for x, y in corners]
    down = [y * cos - x * sin for x, y in corners]
    return min(along), min(down), max(along), max(down)


def _line_region(words: list[TextRegion]) -> TextRegion:
    """Join words that are given from left to right, in the order in which they are read."""
    if is_right_to_left("".join(word.text for word in words)):
        runs = groupby(reversed(words), lambda word: bool(re.search("[A-Za-z]", word.text)))
        words = [word for is_latin, run in runs for word in list(run)[:: -1 if is_latin else 1]]
    return TextRegion.from_words(words)


def _is_garbled(text: str) -> bool:
    unknown = text.count(UNKNOWN)
    return unknown >= MIN_GARBLED_CHARACTERS and unknown > MAX_GARBLED_FRACTION * len(text)


def _pixel_region(box: Sequence[float], margin: int, image: Image) -> Region:
    grown = as_boxes(box) + np.array([-1, -1, 1, 1]) * margin
    left, top, right, bottom = clip_boxes(grown, image.size)[0].tolist()
    return int(left), int(top), math.ceil(right), math.ceil(bottom)


def _may_show_text(pixels: PIL.Image) -> bool:
    """Whether a picture has rows or columns with many sharp edges, unlike a tint or a frame."""
    gray = np.asarray(pixels.convert("L"), np.int16)
    for lines in (gray, gray.T):
        is_edge = np.abs(lines[:, 2:] - lines[:, :-2]) >= MIN_EDGE_CONTRAST
        edges = (is_edge[:, 1:] & ~is_edge[:, :-1]).sum(axis=1)
        if (edges >= MIN_STROKE_EDGES).sum() >= MIN_TEXT_ROWS:
            return True
    return False
