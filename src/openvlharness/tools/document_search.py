"""The document search tool, which finds the pages that answer a query."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import PurePath

from pydantic import Field

from openvlharness.backends.document_search import DocumentSearch, PageSearchResult
from openvlharness.base.errors import ToolError
from openvlharness.base.text import Json, pluralize
from openvlharness.context import Context
from openvlharness.media.image import Image
from openvlharness.memory import WorkingMemory
from openvlharness.tools.base import Arguments, Capability, Evidence
from openvlharness.trajectory.events import EvidenceLayer

MAX_LISTED_PAGES = 5
MAX_NUMBERED_PAGES = 60
FULL_TEXT_NAME = "document_text"


class DocumentSearchTool(Capability):
    """Search the text of every input page and image, also those that you were not shown. It gives
    the best passages, each with its file, page and image id, and lists every page that has all of
    the words.
    """

    name = "Document_Search_Tool"

    class Args(Arguments):
        query: str = Field(min_length=1, max_length=1000)
        """A question, or the words to look for."""

    def __init__(self, backend: DocumentSearch) -> None:
        self.backend = backend

    def applies_to(self, memory: WorkingMemory) -> bool:
        return len(memory.images.inputs) > 1

    async def run(self, args: Args, context: Context) -> Evidence:
        if not (images := context.memory.images.input_images):
            raise ToolError("there are no input pages or images to search")
        result = await self.backend.search(images, args.query, context, MAX_LISTED_PAGES)
        return search_evidence_with_text(result, context)


def search_evidence(result: PageSearchResult, context: Context) -> Evidence:
    """Word a search's result for a model, and mark each page's best sentence for the report."""
    searched = pluralize(len(result.texts), "page")
    paragraphs = [f"Searched {searched}." if result.hits else f"No match in {searched}."]
    if unread := sum(not text.complete for text in result.texts.values()):
        paragraphs[0] += f" Pictures or unreadable text on {unread} of them may say more."
    if result.unmatched_names:
        paragraphs[0] += f" No page has the word {' or '.join(map(repr, result.unmatched_names))}."
    if len(result.with_every_word) > 1:
        paragraphs[0] += f" {_list_pages(result.with_every_word)}"
    passages, layers = [], []
    for hit in result.hits:
        image, box = hit.image, hit.sentence.source.box
        passages.append(record := _page_record(image, hit.passage, context))
        paragraphs.append(f"{PurePath(image.name).name} ({record['image_id']}):\n{hit.passage}")
        if box:
            layers.append(
                EvidenceLayer(
                    "text", image.original.id, "Match", (box,), labels=(hit.sentence.text,)
                )
            )
    best = f"best: {PurePath(result.hits[0].image.name).name}" if result.hits else "no match"
    return Evidence(
        "\n\n".join(paragraphs),
        values={"search_result": {"passages": passages}},
        summary=f"{searched}; {best}",
        layers=layers,
        data={"pages_searched": len(result.texts), "passages": passages},
    )


def search_evidence_with_text(result: PageSearchResult, context: Context) -> Evidence:
    """Return `search_evidence` with every page's text as a value for code, unless it is stored."""
    evidence = search_evidence(result, context)
    full_text = {"pages": [_page_record(i, text.text, context) for i, text in result.texts.items()]}
    stored = (each.value for each in context.memory.values if each.name.startswith(FULL_TEXT_NAME))
    if full_text in stored:
        return evidence
    return replace(evidence, values={**evidence.values, FULL_TEXT_NAME: full_text})


def _page_record(image: Image, text: str, context: Context) -> Json:
    handle, file = context.memory.images.handle_of(image), PurePath(image.file).name
    return {"image_id": handle, "file": file, "page": image.origin.page, "text": text}


def _list_pages(pages: Sequence[Image]) -> str:
    """Say which pages have all of a query's words, for a count or a list that must be complete."""
    files = []
    for file, group in groupby(pages[:MAX_NUMBERED_PAGES], lambda image: image.file):
        numbers = ", ".join(str(image.origin.page) for image in group if image.origin.page)
        files.append(f"{PurePath(file).name} {numbers}".strip())
    more = ", and more" if len(pages) > MAX_NUMBERED_PAGES else ""
    return f"All of the words are on {pluralize(len(pages), 'page')}: {'; '.join(files)}{more}."
