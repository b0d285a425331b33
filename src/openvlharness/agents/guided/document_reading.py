"""The pages that a question about text is about: finding, reading and searching them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain

from openvlharness.agents.guided.printed import is_printed
from openvlharness.agents.guided.session import ToolSession
from openvlharness.backends.document_search import DocumentSearch, SearchablePage, file_titles
from openvlharness.base.errors import ToolError
from openvlharness.context import Context
from openvlharness.documents.field_question import FieldQuestion
from openvlharness.documents.passage_answer import (
    ScoredSentence,
)
from openvlharness.documents.passages import query_terms, with_regional_words
from openvlharness.documents.sentences import (
    QuotableSentence,
    is_prose,
    page_sentences,
    plain_sentences,
    rank_sentences,
)
from openvlharness.documents.text_query import (
    UNLABELLED,
    MentionQuery,
)
from openvlharness.media.detections import Transcript
from openvlharness.media.document import DocumentPage, PageText
from openvlharness.media.image import Image
from openvlharness.tools.base import Evidence
from openvlharness.tools.document_search import DocumentSearchTool, search_evidence
from openvlharness.tools.ocr import TextRecognitionTool
from openvlharness.trajectory.sources import Source

MAX_READ_PAGES = 3
MAX_PARAPHRASE_PAGES = 100
RERANKED_SENTENCES = 30
MIN_MISSING_LETTERS = 3
MIN_DOCUMENT_CHARACTERS = 150

NEEDS_MODEL = re.compile(
    r"\b(?:summar\w+|describe|transcribe|translate|gist|overview|about\W*$|^read\b"
    r"|(?:kind|type|sort) of (?:document|file|page|image)|photo(?:graph)?s?|pictures?|logos?"
    r"|illustrations?|drawings?|icons?|colou?rs?|look like)",
    re.IGNORECASE,
)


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


class DocumentReading:
    """What has been read for one question. It grows as the solvers need more pages."""

    def __init__(self, session: ToolSession, question: str) -> None:
        self.session, self.question, self.context = session, question, session.state.context
        self.reader = _ToolPageReader(session)
        tool = session.state.toolbox.get(DocumentSearchTool.name)
        self.search = (
            tool.backend if isinstance(tool, DocumentSearchTool) else DocumentSearch(self.reader)
        )
        self.texts: Mapping[Image, SearchablePage] = {}
        """The plain text of every page that the question is about."""
        self.pages: dict[Image, DocumentPage] = {}
        """The pages that were read in full, best first."""
        self.places: list[Source] = []
        """The best sentence of each of those pages."""

    async def find(self, images: Sequence[Image]) -> None:
        """Read the best pages. If nothing matches, or there are few, the first ones are added."""

        async def search(context: Context) -> Evidence:
            result = await self.search.search(images, self.question, context, MAX_READ_PAGES)
            self.texts = result.texts
            self.pages = {hit.image: hit.page for hit in result.hits}
            self.places = [hit.sentence.source for hit in result.hits]
            return search_evidence(result, context)

        topics = set(query_terms(NEEDS_MODEL.sub("", self.question))) - UNLABELLED
        is_about_the_whole = NEEDS_MODEL.search(self.question) and not topics
        if len(images) > 1 and not is_about_the_whole:
            result = await self.session.run_internal(DocumentSearchTool.name, self.question, search)
            if result.error:
                raise ToolError(result.message.text)
        if len(images) <= MAX_READ_PAGES or not self.pages:
            await self.read(images[:MAX_READ_PAGES])
        self.texts = self.texts or await self.search.read_texts(images, self.context)

    async def read(self, images: Sequence[Image]) -> list[DocumentPage]:
        for image in images:
            if image not in self.pages:
                self.pages[image] = await self.reader.read_page(image, self.context)
        return [self.pages[image] for image in images]

    @cached_property
    def skimmed(self) -> dict[Image, list[QuotableSentence]]:
        """The sentences in the plain text of each page that has half of the question's terms."""
        terms = set(query_terms(self.question))
        return {
            image: plain_sentences(text.text, Source.in_image(image))
            for image, text in self.texts.items()
            if any(2 * len(terms.intersection(p.terms)) >= len(terms) for p in text.passages)
        }

    def sentences(self, plain: Mapping[Image, list[QuotableSentence]]) -> list[QuotableSentence]:
        """List the sentences of the pages that were read, and the `plain` ones of the others."""
        read = {image: page_sentences(page) for image, page in self.pages.items()}
        return [each for image in self.texts for each in read.get(image, plain.get(image, []))]

    async def read_places(self, places: Sequence[Source]) -> None:
        """Read the pages of some places in plain text, which a page may hide."""
        cited = {(place.file, place.page) for place in places}
        found = [i for i in self.texts if ((s := Source.in_image(i)).file, s.page) in cited]
        await self.read([image for image in found if image not in self.pages][:MAX_READ_PAGES])

    async def paraphrases(self) -> list[QuotableSentence] | None:
        """Return the sentences that may answer in other words, or None if that is unknown."""
        find = partial(self.search.find_paraphrases, self.question, context=self.context)
        unread = [image for image in self.texts if image not in self.pages][:MAX_PARAPHRASE_PAGES]
        sentences = [each for page in self.pages.values() for each in page_sentences(page)]
        for image in unread:
            sentences += plain_sentences(self.texts[image].text, Source.in_image(image))
        close = await find(sentences)
        if close and not all(each.source.box for each in close):
            await self.read_places([each.source for each in close])
            return await find(self.sentences({}))
        return close

    async def similarities(self, text: str, others: Sequence[str]) -> dict[str, float]:
        """Return the cosine of a text's embedding with that of each of some others."""
        if not self.search.embedder:
            return {}
        vectors = await self.search.embedder.embed([text, *others], self.context)
        return dict(zip(others, (vectors[1:] @ vectors[0]).tolist(), strict=True))

    async def ranked_sentences(self) -> list[ScoredSentence]:
        """Rank the sentences of the pages that were read: by their terms, then by the reranker."""
        stand_ins = await self.search.find_stand_ins(self.question, self.texts, self.context)
        terms = (*query_terms(self.question), *chain.from_iterable(stand_ins.values()))
        titles, candidates, texts = file_titles(self.texts), list[ScoredSentence](), list[str]()
        for image, page in list(self.pages.items())[: MAX_READ_PAGES + 1]:
            sentences = page_sentences(page)
            for each in rank_sentences(sentences, terms)[: RERANKED_SENTENCES // len(self.pages)]:
                following = sentences[sentences.index(each) + 1 :]
                candidates.append(ScoredSentence(each, 0.0, following))
                texts.append(f"{titles[image.file]}{each.heading}\n{each.text}")
        question = with_regional_words(self.question, stand_ins)
        if not (scores := await self.search.score(question, texts, self.context)):
            return candidates[:1]
        scored = (replace(c, relevance=score) for c, score in zip(candidates, scores, strict=True))
        return sorted(scored, key=lambda each: -each.relevance)

    async def missing_words(self) -> list[str]:
        """Return the question's words that no page has in any form, nor any word like them."""
        stand_ins = await self.search.find_stand_ins(self.question, self.texts, self.context)
        # "Filled" in "What is filled in for Tel?" is no part of what is asked for. OCR loses a
        # very short word too easily for its absence to mean anything.
        mention = MentionQuery.parse(self.question)
        named = FieldQuestion.parse(mention.phrase if mention else self.question).words
        missing = (word for word, terms in stand_ins.items() if not terms)
        return [word for word in missing if word in named and len(word) >= MIN_MISSING_LETTERS]

    def has_many_files(self) -> bool:
        return len({image.file for image in self.texts}) > 1

    def is_readable(self) -> bool:
        return all(text.complete for text in self.texts.values())

    async def is_document(self) -> bool:
        """Whether the best page is a document, as opposed to a photo or a chart."""
        image, page = next(iter(self.pages.items()))
        if len(self.texts) == 1 and any(table.kind != "table" for table in page.tables):
            return False
        return len(page.text) >= MIN_DOCUMENT_CHARACTERS or await is_printed(image)

    def has_text(self) -> bool:
        """Whether OCR found more than the one or two doubtful letters that it sees in photos."""
        return any(
            len(page.text) > 2 or any(region.score >= 0.95 for region in page.regions)
            for page in self.pages.values()
        )


def is_mostly_prose(page: DocumentPage) -> bool:
    """Whether most of a page's words are in sentences, and not in labels, values or cells."""
    texts = [sentence.text for sentence in page_sentences(page)]
    return 2 * sum(map(len, filter(is_prose, texts))) > sum(map(len, texts))
