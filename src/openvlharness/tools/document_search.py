"""The document search tool, which finds the pages that answer a query."""

from __future__ import annotations

from pathlib import PurePath

from pydantic import Field

from openvlharness.backends.document_search import DocumentSearch, PageSearchResult
from openvlharness.base.errors import ToolError
from openvlharness.base.text import pluralize
from openvlharness.context import Context
from openvlharness.memory import WorkingMemory
from openvlharness.tools.base import Arguments, Capability, Evidence
from openvlharness.trajectory.events import EvidenceLayer

MAX_LISTED_PAGES = 5


class DocumentSearchTool(Capability):
    """Search the text of every input page and image, also those that you were not shown. It gives
    the best passages, each with its file, page and image id.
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
        return search_evidence(result, context)


def search_evidence(result: PageSearchResult, context: Context) -> Evidence:
    """Word a search's result for a model, and mark each page's best sentence for the report."""
    searched = pluralize(len(result.texts), "page")
    paragraphs = [f"Searched {searched}." if result.hits else f"No match in {searched}."]
    if unread := sum(not text.complete for text in result.texts.values()):
        paragraphs[0] += f" Pictures or unreadable text on {unread} of them may say more."
    if result.unmatched_names:
        paragraphs[0] += f" No page has the word {' or '.join(map(repr, result.unmatched_names))}."
    passages, layers = [], []
    for hit in result.hits:
        image, box = hit.image, hit.sentence.source.box
        handle = context.memory.images.handle_of(image)
        place = {"image_id": handle, "file": PurePath(image.file).name, "page": image.origin.page}
        passages.append(place | {"text": hit.passage})
        paragraphs.append(f"{PurePath(image.name).name} ({handle}):\n{hit.passage}")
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
