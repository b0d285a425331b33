"""The OCR tool, which reads the text in an image."""

from __future__ import annotations

from dataclasses import replace
from pathlib import PurePath
from typing import Annotated

from pydantic import Field

from openvlharness.backends.protocols import PageReader, TextReader
from openvlharness.base.text import pluralize
from openvlharness.context import Context
from openvlharness.media.detections import Transcript
from openvlharness.media.document import DocumentPage
from openvlharness.media.geometry import Box
from openvlharness.media.image import Image
from openvlharness.tools.base import Arguments, Capability, Evidence, ImageHandle
from openvlharness.trajectory.events import EvidenceLayer

MIN_SURE_SCORE = 0.9
MAX_LISTED = 8  # of uncertain readings, and of unreadable places
UNREADABLE_LABEL = "(unreadable)"


class TextRecognitionTool(Capability):
    """Read the text in an image, row by row. Zoom in first when the print is small."""

    name = "OCR_Tool"

    class Args(Arguments):
        image_id: ImageHandle | None = None

    def __init__(self, reader: TextReader) -> None:
        self._reader = reader

    async def run(self, args: Args, context: Context) -> Evidence:
        transcript = await self._reader.read(context.memory.image(args.image_id), context)
        if transcript.unreadable:
            lines = pluralize(len(transcript.unreadable), "line")
            context.degrade("text_unreadable", f"{lines} of text could not be read.")
        return _text_evidence(transcript, context)


class PageReadingTool(Capability):
    """Read the text of an image or a document's page, in reading order, with tables as Markdown.
    Zoom in first when the print in a photo is small.
    """

    name = TextRecognitionTool.name

    class Args(Arguments):
        image_id: ImageHandle | None = None
        positions: Annotated[
            bool, Field(description="List each piece of text with its box, to locate words.")
        ] = False

    def __init__(self, reader: PageReader) -> None:
        self.reader = reader

    async def run(self, args: Args, context: Context) -> Evidence:
        image = context.memory.image(args.image_id)
        page = await self.reader.read_page(image, context)
        shown = page.on_input_image()
        evidence = _text_evidence(shown, context)
        sections = [_page_title(image, context), evidence.text, *_form_summary(page), _doubts(page)]
        if args.positions and page.regions:
            boxes = (f"{_box_text(r.box, image, context)} {r.text}" for r in shown.regions)
            title = f"Positions, as {context.box_format.description}:"
            sections.append("\n".join([title, *boxes]))
        return replace(
            evidence,
            text="\n\n".join(filter(None, sections)),
            values={"ocr_result": page},
            layers=[*evidence.layers, *_table_layers(shown)],
        )


def _text_evidence(page: Transcript, context: Context) -> Evidence:
    unreadable = len(page.unreadable)
    layer = EvidenceLayer(
        "text",
        page.image.id,
        "Text",
        (*(region.box for region in page.regions), *page.unreadable),
        labels=(*(region.text for region in page.regions), *[UNREADABLE_LABEL] * unreadable),
        scores=(*(region.score for region in page.regions), *[0.0] * unreadable),
    )
    text, rows = page.text or "No text found.", sum(map(bool, page.text.splitlines()))
    summary = f"{pluralize(rows, 'row')} of text" if rows else "no text"
    if unreadable:
        places = ", ".join(_box_text(b, page.image, context) for b in page.unreadable[:MAX_LISTED])
        notice = (
            f"Text in {pluralize(unreadable, 'place')} could not be read and is missing here: "
            f"{places}. If it matters, read it from the image yourself."
        )
        text, summary = f"{page.text}\n\n{notice}".strip(), f"{summary}, {unreadable} unreadable"
    return Evidence(
        text,
        values={"ocr_result": page},
        summary=summary,
        layers=[layer] if layer.boxes else [],
        data={"text": page.text, "model_id": page.model},
    )


def _box_text(box: Box, image: Image, context: Context) -> str:
    return str(context.box_format.from_pixels(box, image.size))


def _page_title(image: Image, context: Context) -> str:
    if (number := image.origin.page) is None:
        handle = context.memory.images.handle_of(image)
        return f"The text of {handle}:" if len(list(context.memory.images)) > 1 else ""
    total = f" of {image.pdf.file.page_count}" if image.pdf else ""
    return f"{PurePath(image.file).name}, page {number}{total}:"


def _form_summary(page: DocumentPage) -> list[str]:
    """Describe what a form's text alone does not say: its ticks, and its empty fields."""
    states = {True: "[x]", False: "[ ]", None: "[?]"}
    boxes = "; ".join(f"{states[box.checked]} {box.label.text}" for box in page.checkboxes)
    empty = "; ".join(field.label.text for field in page.fields if field.value is None)
    titled = ("Tick boxes", boxes), ("Fields that look empty", empty)
    return [f"{title}: {items}" for title, items in titled if items]


def _doubts(page: DocumentPage) -> str:
    doubtful = sorted((r for r in page.regions if r.score < MIN_SURE_SCORE), key=lambda r: r.score)
    listed = "; ".join(f'"{region.text}" ({region.score:.2f})' for region in doubtful[:MAX_LISTED])
    return f"Least certain readings, with their confidence: {listed}" if listed else ""


def _table_layers(page: DocumentPage) -> list[EvidenceLayer]:
    """Return a layer for each table and chart, with the cells that were read."""
    layers = []
    for table in page.tables:
        cells = [cell for row in (table.header, *table.rows) for cell in row]
        title = "Table" if table.kind == "table" else f"{table.kind.capitalize()} chart"
        boxes, labels = tuple(cell.box for cell in cells), tuple(cell.text for cell in cells)
        layers.append(EvidenceLayer("text", page.image.id, title, boxes, labels=labels))
    return layers
