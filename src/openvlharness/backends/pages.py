"""The page reader, which takes a page's text from its PDF or from OCR, and finds its structure."""

from __future__ import annotations

import asyncio
import re
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import PurePath
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np

from openvlharness.backends.protocols import TextReader
from openvlharness.base.errors import MissingExtraError
from openvlharness.base.text import pluralize
from openvlharness.context import Context
from openvlharness.media.decode import image_from_pil
from openvlharness.media.detections import TextRegion, Transcript
from openvlharness.media.document import DocumentPage, PageText
from openvlharness.media.geometry import Box, Region, as_boxes, box_areas, intersection_areas
from openvlharness.media.image import Image
from openvlharness.memory import WorkingMemory
from openvlharness.trajectory.events import NoteRecorded, QuestionAsked

if TYPE_CHECKING:  # PDFium and the layout code are imported when a page is read
    from openvlharness.media.pdf_text import TextLayer

TEXT_LAYER_NAME = "PDF text layer"
UNREADABLE_NOTE = "text_unreadable"
LANGUAGE_HINT = "for another alphabet, install its Tesseract language and name it with --language"
MIN_READ_LINES_PER_UNREADABLE = 4  # search warns only of a page that is largely unreadable
NON_LATIN_WORD = re.compile(r"[^\W\d\x00-\u024f]{2}")


@dataclass(frozen=True)
class DefaultPageReader:
    """A page reader that uses a PDF's own text where that is sound, and OCR elsewhere.

    Pages are kept for as long as the conversation that read them. OCR has its own disk cache.
    """

    ocr: TextReader
    _pages: WeakKeyDictionary[WorkingMemory, dict[tuple[str, str], DocumentPage]] = field(
        default_factory=WeakKeyDictionary, repr=False, compare=False
    )

    async def read_text(self, image: Image, context: Context) -> PageText:
        if image.pdf:
            from openvlharness.media.pdf_text import skim_text_layer

            if text := await asyncio.to_thread(skim_text_layer, image):
                return text
        page = await self._transcribe(image, context)
        if len(page.regions) < MIN_READ_LINES_PER_UNREADABLE * len(page.unreadable):
            _record_warnings(page, context)
        return PageText(page.text, complete=not page.unreadable)

    async def read_page(self, image: Image, context: Context) -> DocumentPage:
        pages, key = self._pages.setdefault(context.memory, {}), (image.id, image.name)
        if (page := pages.get(key)) is None:
            page = await self._transcribe(image, context)
            if page.regions:  # some OCR models give no boxes
                page = await asyncio.to_thread(_with_structure, page)
            pages[key] = page
        _record_warnings(page, context)
        return page

    async def _transcribe(self, image: Image, context: Context) -> DocumentPage:
        """Read a page's text regions, without finding its structure."""
        layer = None
        if image.pdf:
            from openvlharness.media.pdf_text import read_text_layer

            layer = await asyncio.to_thread(read_text_layer, image)
        if layer is None:
            return _combine(image, [await self.ocr.read(image, context)])
        parts = [Transcript(image, _plain_text(layer.regions), layer.regions, TEXT_LAYER_NAME)]
        warnings = []
        try:
            parts += [await self._read_area(image, layer, a, context) for a in layer.ocr_areas]
        except MissingExtraError as error:
            if not layer.regions:
                raise
            warnings.append(f"its pictures were not read. {error}")
        page = _combine(image, parts)
        unread: list[Box] = [*layer.ocr_areas] if warnings else []
        for font, boxes in layer.undrawn.items():
            warnings.append(f"text in the font {font} is blank and was not read; install the font")
            unread += boxes
        return replace(
            page, unreadable=(*page.unreadable, *unread), warnings=(*page.warnings, *warnings)
        )

    async def _read_area(
        self, image: Image, layer: TextLayer, area: Region, context: Context
    ) -> Transcript:
        """Run OCR on one area of a PDF page, and return the result in the page's pixels."""
        # The crop's id is a hash of its pixels, so a logo on every page is read once.
        crop = await asyncio.to_thread(
            image_from_pil, layer.remainder.crop(area), image.name, image.cache
        )
        read = await self.ocr.read(crop, context)
        regions = [_shift(region, area) for region in read.regions or _spread_lines(read)]
        unreadable = [_shift_box(box, area) for box in read.unreadable]
        # Where we see a script that we cannot read, the scan's own OCR layer may have it.
        known = [region for region in layer.invisible if NON_LATIN_WORD.search(region.text)]
        boxes = as_boxes([region.box for region in known])
        matches = intersection_areas(boxes, as_boxes(unreadable)) > box_areas(boxes)[:, None] / 2
        regions += [replace(known[i], score=0.8) for i in np.flatnonzero(matches.any(axis=1))]
        unreadable = [unreadable[index] for index in np.flatnonzero(~matches.any(axis=0))]
        return Transcript(
            image, _plain_text(regions), tuple(regions), read.model, unreadable=tuple(unreadable)
        )


def _combine(image: Image, parts: list[Transcript]) -> DocumentPage:
    unreadable = tuple(box for part in parts for box in part.unreadable)
    problem = f"{pluralize(len(unreadable), 'line')} of text could not be read; {LANGUAGE_HINT}"
    return DocumentPage(
        image,
        tuple(region for part in parts for region in part.regions),
        text="\n".join(part.text for part in parts if part.text),
        model=", ".join(dict.fromkeys(part.model for part in parts if part.text)) or parts[0].model,
        unreadable=unreadable,
        warnings=(problem,) if unreadable else (),
    )


def _with_structure(page: DocumentPage) -> DocumentPage:
    from openvlharness.documents.layout import build_page
    from openvlharness.documents.rotation import make_upright

    upright = make_upright(page)
    built = build_page(upright.image, upright.regions)
    return replace(built, model=page.model, unreadable=upright.unreadable, warnings=page.warnings)


def _plain_text(regions: tuple[TextRegion, ...] | list[TextRegion]) -> str:
    return "\n".join(region.text for region in regions)


def _spread_lines(transcript: Transcript) -> list[TextRegion]:
    """Spread the lines of an OCR model that gives no boxes evenly over its image."""
    lines = [line.strip() for line in transcript.text.splitlines() if line.strip()]
    width, step = transcript.image.width, transcript.image.height / max(1, len(lines))
    return [TextRegion(t, (0, i * step, width, (i + 1) * step), 1.0) for i, t in enumerate(lines)]


def _shift(region: TextRegion, area: Region) -> TextRegion:
    words = tuple(_shift(word, area) for word in region.words)
    return replace(region, box=_shift_box(region.box, area), words=words)


def _shift_box(box: Box, area: Region) -> Box:
    return box[0] + area[0], box[1] + area[1], box[2] + area[0], box[3] + area[1]


def _record_warnings(page: DocumentPage, context: Context) -> None:
    """Record each of a page's warnings as a degradation, once for each question."""
    for warning in page.warnings:
        text = f"{PurePath(page.image.name).name}: {warning}"
        bodies = (event.body for event in reversed(list(context.trajectory)))
        recent = takewhile(lambda body: not isinstance(body, QuestionAsked), bodies)
        if NoteRecorded(UNREADABLE_NOTE, text, degraded=True) not in recent:
            context.degrade(UNREADABLE_NOTE, text)
