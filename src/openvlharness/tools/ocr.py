"""The OCR tool, which reads the text in an image."""

from __future__ import annotations

from openvlharness.backends.protocols import PageReader, TextReader
from openvlharness.base.text import pluralize
from openvlharness.context import Context
from openvlharness.media.detections import Transcript
from openvlharness.tools.base import Arguments, Capability, Evidence, ImageHandle
from openvlharness.trajectory.events import EvidenceLayer


class TextRecognitionTool(Capability):
    """Read the text in an image, row by row. Zoom in first when the print is small."""

    name = "OCR_Tool"

    class Args(Arguments):
        image_id: ImageHandle | None = None

    def __init__(self, reader: TextReader) -> None:
        self._reader = reader

    async def run(self, args: Args, context: Context) -> Evidence:
        return _text_evidence(await self._reader.read(context.memory.image(args.image_id), context))


class PageReadingTool(Capability):
    """Read the text of an image or a document's page, in reading order, with tables as Markdown.
    Zoom in first when the print in a photo is small.
    """

    name = TextRecognitionTool.name
    Args = TextRecognitionTool.Args

    def __init__(self, reader: PageReader) -> None:
        self.reader = reader

    async def run(self, args: TextRecognitionTool.Args, context: Context) -> Evidence:
        image = context.memory.image(args.image_id)
        return _text_evidence(await self.reader.read_page(image, context))


def _text_evidence(page: Transcript) -> Evidence:
    layer = EvidenceLayer(
        "text",
        page.image.id,
        "Text",
        tuple(region.box for region in page.regions),
        labels=tuple(region.text for region in page.regions),
        scores=tuple(region.score for region in page.regions),
    )
    rows = sum(map(bool, page.text.splitlines()))
    return Evidence(
        page.text or "No text found.",
        values={"ocr_result": page},
        summary=f"{pluralize(rows, 'row')} of text" if rows else "no text",
        layers=[layer] if page.regions else [],
        data={"text": page.text, "model_id": page.model},
    )
