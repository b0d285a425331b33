"""The page reader, which takes a page's text from its PDF or from OCR, and finds its structure."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, replace

from openvlharness.backends.protocols import TextReader
from openvlharness.context import Context
from openvlharness.documents.layout import build_page
from openvlharness.media.document import DocumentPage, PageText
from openvlharness.media.image import Image
from openvlharness.media.pdf_text import read_text_layer, skim_text_layer

TEXT_LAYER_NAME = "PDF text layer"


@dataclass(frozen=True)
class DefaultPageReader:
    """A page reader that uses a PDF's own text where that is sound, and OCR elsewhere."""

    ocr: TextReader

    async def read_text(self, image: Image, context: Context) -> PageText:
        if image.pdf and (text := await asyncio.to_thread(skim_text_layer, image)):
            return text
        return PageText((await self.ocr.read(image, context)).text)

    async def read_page(self, image: Image, context: Context) -> DocumentPage:
        if image.pdf and (layer := await asyncio.to_thread(read_text_layer, image)):
            page = await asyncio.to_thread(build_page, image, layer.regions)
            return replace(page, model=TEXT_LAYER_NAME)
        transcript = await self.ocr.read(image, context)
        if not transcript.regions:  # some OCR models give no boxes
            return DocumentPage(image, (), text=transcript.text, model=transcript.model)
        page = await asyncio.to_thread(build_page, image, transcript.regions)
        return replace(page, model=transcript.model)
