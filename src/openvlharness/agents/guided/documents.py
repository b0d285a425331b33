"""The handler for questions about text: it finds the pages, and tries each document solver in turn.

The model is asked only if none of them has an answer.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from openvlharness.agents.guided.close_up import answer_from_close_up, answer_from_form
from openvlharness.agents.guided.query import Query, parse_options
from openvlharness.agents.guided.session import GuidedFinding, ToolSession
from openvlharness.backends.document_search import DocumentSearch, PageHit, SearchablePage
from openvlharness.base.errors import ToolError
from openvlharness.context import Context
from openvlharness.documents.page_numbers import PAGE_REFERENCE
from openvlharness.documents.passages import query_terms
from openvlharness.documents.print_detection import looks_printed
from openvlharness.documents.receipts import answer_from_receipt
from openvlharness.documents.sentence_query import answer_from_sentences
from openvlharness.documents.sentences import page_sentences, rank_sentences
from openvlharness.documents.table_query import answer_from_tables, continuation_pages
from openvlharness.documents.text_query import (
    MentionQuery,
    answer_absent,
    answer_mention,
    answer_page_count,
)
from openvlharness.media.detections import Transcript
from openvlharness.media.document import DocumentPage, PageText
from openvlharness.media.image import Image
from openvlharness.models.types import ImagePart
from openvlharness.tools.base import Evidence, InternalTool, Toolbox
from openvlharness.tools.document_search import DocumentSearchTool, search_evidence
from openvlharness.tools.ocr import TextRecognitionTool
from openvlharness.trajectory.events import ToolCall
from openvlharness.trajectory.sources import DerivedAnswer, Source

MAX_READ_PAGES = 3
MAX_MENTION_PAGES = 12
MAX_TABLE_PAGES = 40
MIN_DOCUMENT_CHARACTERS = 150
MAX_TINY_MODEL_CHARACTERS = 3000

# What `resolve_scope` leaves of "on page 7" and "in lease.pdf".
IMAGE_REFERENCE = re.compile(r" (?:on|in|of|from|at)(?: the)? image\b(?! \w)", re.IGNORECASE)
NEEDS_MODEL = re.compile(
    r"\b(?:summar\w+|describe|transcribe|translate|gist|overview|about\W*$|^read\b"
    r"|(?:kind|type|sort) of (?:document|file|page|image)|photo(?:graph)?s?|pictures?|logos?"
    r"|illustrations?|drawings?|icons?|colou?rs?|look like)",
    re.IGNORECASE,
)


async def is_printed(image: Image) -> bool:
    """Whether an image is a document's page, or looks like a scan, a screenshot or a chart."""
    if image.origin.page or image.origin.seconds is not None:
        return image.origin.page is not None
    return await asyncio.to_thread(lambda: looks_printed(image.pixels()))


async def handle_document(session: ToolSession, query: Query) -> GuidedFinding | None:
    """Answer from the text of the query's pages. Returns None if they have no text to speak of."""
    try:
        return await DocumentHandler(session, query).run()
    except ToolError:  # the failed call is in the trajectory
        return None


@dataclass(frozen=True)
class _ToolPageReader:
    """A page reader that calls the OCR tool, so that each reading is a step of the trajectory."""

    session: ToolSession

    async def read_page(self, image: Image, context: Context) -> DocumentPage:
        arguments = {"image_id": context.memory.images.handle_of(image)}
        (result,) = await self.session.call(TextRecognitionTool.name, [arguments])
        if (read := result.value(Transcript)) is None:
            raise ToolError(result.message.text)
        return read if isinstance(read, DocumentPage) else DocumentPage(image, text=read.text)

    async def read_text(self, image: Image, context: Context) -> PageText:
        page = await self.read_page(image, context)
        return PageText(page.text, complete=not page.unreadable)


@dataclass
class DocumentHandler:
    """The work on one question about the text of some pages."""

    session: ToolSession
    query: Query
    hits: Sequence[PageHit] = ()
    read: dict[Image, DocumentPage] = field(default_factory=dict)
    """The pages that were read in full, best first."""
    texts: Mapping[Image, SearchablePage] = field(default_factory=dict)
    """The plain text of every page that the question is about."""

    def __post_init__(self) -> None:
        self.state = self.session.state
        self.context = self.state.context
        self.reader = _ToolPageReader(self.session)
        tool = self.state.toolbox.get(DocumentSearchTool.name)
        is_searchable = isinstance(tool, DocumentSearchTool)
        self.search = tool.backend if is_searchable else DocumentSearch(self.reader)
        self.question = IMAGE_REFERENCE.sub("", PAGE_REFERENCE.sub("", self.query.sentence))
        self.parts = {part.image: part for m in self.state.messages for part in m.image_parts}

    @property
    def pages(self) -> list[DocumentPage]:
        return list(self.read.values())

    async def run(self) -> GuidedFinding | None:
        images = [part.image for part in self.query.images]
        if answer := answer_page_count(self.question, images):
            return GuidedFinding("", derived=answer)
        images = await self._named_pages(images) or images
        if answer := await self._answer_mention(images):
            return GuidedFinding("", derived=answer)
        await self._find_pages(images)
        if not any(map(_has_real_text, self.pages)):
            return None
        guesses = []
        async for answer in self._answers():
            if answer and answer.basis != "unchecked":
                return GuidedFinding("", derived=answer)
            guesses += filter(None, [answer])
        is_open = NEEDS_MODEL.search(self.question) or parse_options(self.state.messages[-1].text)
        if is_open or not self.state.profile.brief:
            return self._evidence_for_model()
        if not (answer := next(iter(guesses), None) or await self._answer_unchecked()):
            return self._evidence_for_model()
        sources = dict.fromkeys([*answer.sources, *self._places()])
        return GuidedFinding("", derived=replace(answer, sources=tuple(sources)))

    async def _named_pages(self, images: Sequence[Image]) -> list[Image]:
        files = {image.file for image in images}
        every = [image for image in self.parts if image.file in files]
        return await self.search.find_named_pages(every, self.state.messages[-1].text, self.context)

    async def _answer_mention(self, images: Sequence[Image]) -> DerivedAnswer | None:
        if not (mention := MentionQuery.parse(self.question)):
            return None
        texts = await self.search.read_texts(images, self.context)
        found = [image for image, text in texts.items() if mention.count_in(text.text)]
        shown = found[: MAX_READ_PAGES if mention.kind == "whether" else MAX_MENTION_PAGES]
        pages = [await self.reader.read_page(image, self.context) for image in shown]
        complete = shown == found and all(text.complete for text in texts.values())
        return answer_mention(mention, pages, texts, complete=complete)

    async def _find_pages(self, images: Sequence[Image]) -> None:
        """Read the best pages. If nothing matches, or there are few, the first ones are added."""

        async def search(context: Context) -> Evidence:
            result = await self.search.search(images, self.question, context, MAX_READ_PAGES)
            self.hits, self.texts = result.hits, result.texts
            return search_evidence(result, context)

        if len(images) > 1:
            call = ToolCall("guided_search", DocumentSearchTool.name, {"query": self.question})
            (result,) = await Toolbox([InternalTool(call.name, search)]).run([call], self.context)
            if result.error:
                raise ToolError(result.message.text)
        self.read = {hit.image: hit.page for hit in self.hits}
        if len(images) <= MAX_READ_PAGES or not self.hits:
            for image in images[:MAX_READ_PAGES]:
                if image not in self.read:
                    self.read[image] = await self.reader.read_page(image, self.context)
        self.texts = self.texts or await self.search.read_texts(images, self.context)

    async def _answers(self) -> AsyncIterator[DerivedAnswer | None]:
        """Yield each solver's answer, in the order in which they are trusted."""
        question, pages = self.question, self.pages
        is_readable = all(text.complete for text in self.texts.values())
        is_all = len(pages) == len(self.texts)
        embedder = self.search.embedder
        embed = partial(embedder.embed, context=self.context) if embedder else None
        if is_all and (answer := answer_from_receipt(question, pages)):
            yield answer  # even in doubt: other solvers would take "Total Qty" for the total
            return
        yield await answer_from_form(question, pages, embed, complete=is_all and is_readable)
        yield await self._answer_from_tables()
        yield await asyncio.to_thread(answer_from_sentences, question, pages)
        if is_readable:
            yield await asyncio.to_thread(answer_absent, question, self.texts)

    async def _answer_from_tables(self) -> DerivedAnswer | None:
        """Ask the tables of the best file, after reading the pages that they continue on."""
        file = self.pages[0].image.file
        pages = [page for page in self.pages if page.image.file == file]
        by_number = {image.origin.page: image for image in self.parts if image.file == file}
        first = pages[0].image.original
        page_count = first.pdf.file.page_count if first.pdf else len(by_number)
        while len(pages) < MAX_TABLE_PAGES and (
            more := [n for n in continuation_pages(pages, page_count) if n in by_number]
        ):
            pages += [await self.search.reader.read_page(by_number[n], self.context) for n in more]
        return await asyncio.to_thread(answer_from_tables, self.question, pages, page_count)

    async def _is_document(self) -> bool:
        """Whether the best page is a document, as opposed to a photo or a chart."""
        page = self.pages[0]
        if len(self.texts) == 1 and any(table.kind != "table" for table in page.tables):
            return False
        return len(page.text) >= MIN_DOCUMENT_CHARACTERS or await is_printed(page.image.original)

    async def _answer_unchecked(self) -> DerivedAnswer | None:
        if not await self._is_document():
            return None
        if len(self.texts) == 1:
            return await answer_from_close_up(self.state, self.question, self.pages[0])
        if not self.hits:
            return None
        lines = (f'"{h.sentence.text}" (page {h.sentence.source.page})' for h in self.hits[:1])
        return DerivedAnswer("\n".join(lines), "unchecked", (), "This is the closest passage")

    def _places(self) -> tuple[Source, ...]:
        """Return the best sentence of each page that matched."""
        if self.hits:
            return tuple(hit.sentence.source for hit in self.hits)
        ranked = rank_sentences(page_sentences(self.pages[0]), query_terms(self.question))
        return tuple(sentence.source for sentence in ranked[:1])

    def _evidence_for_model(self) -> GuidedFinding:
        """Word the pages' text for the model. A tiny model can handle only the best page."""
        sources, best = self._places(), self.pages[0]
        part: ImagePart = self.parts[next(iter(self.read))]
        if not self.state.profile.evidence_with_image:
            text = best.text[:MAX_TINY_MODEL_CHARACTERS]
            return GuidedFinding(text + "\n", transcript=text, page=part, sources=sources)
        names = (self.session.image_name(self.parts[image], self.query) for image in self.read)
        texts = [f"Text in {name}:\n{p.text}" for name, p in zip(names, self.pages, strict=True)]
        transcript = "\n".join(page.text for page in self.pages)
        page = part if len(self.texts) > self.state.profile.max_images else None
        return GuidedFinding("\n\n".join(texts), transcript=transcript, page=page, sources=sources)


def _has_real_text(page: DocumentPage) -> bool:
    """Whether OCR found more than the one or two doubtful letters that it sees in many photos."""
    return len(page.text) > 2 or any(region.score >= 0.95 for region in page.regions)
