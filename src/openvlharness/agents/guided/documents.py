"""The handler for questions about text: it finds the pages, and tries each document solver in turn.

The model is asked only if none of them has an answer.
"""

from __future__ import annotations

import asyncio
import math
import re
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import PurePath

from openvlharness.agents.guided.across_files import AcrossFilesQuery, answer_across_files
from openvlharness.agents.guided.close_up import answer_from_close_up
from openvlharness.agents.guided.printed import is_printed
from openvlharness.agents.guided.query import Query, parse_options
from openvlharness.agents.guided.session import GuidedFinding, ToolSession
from openvlharness.backends.document_search import DocumentSearch, SearchablePage, file_titles
from openvlharness.base.errors import ToolError
from openvlharness.context import Context
from openvlharness.documents.field_query import answer_from_fields, field_labels
from openvlharness.documents.field_question import FieldQuestion
from openvlharness.documents.item_query import ItemQuery, ReceiptItems
from openvlharness.documents.page_numbers import PAGE_REFERENCE
from openvlharness.documents.passage_answer import (
    ScoredSentence,
    answer_with_paraphrases,
    answer_with_passages,
    check_other_pages,
)
from openvlharness.documents.passages import query_terms
from openvlharness.documents.payment_status import answer_whether_paid
from openvlharness.documents.printed_values import doubt
from openvlharness.documents.receipts import PrintedDocument, answer_from_receipt
from openvlharness.documents.sentence_changes import check_changes
from openvlharness.documents.sentence_query import (
    answer_from_quotes,
    answer_from_sentences,
    guess_value,
)
from openvlharness.documents.sentences import (
    QuotableSentence,
    is_prose,
    page_sentences,
    plain_sentences,
    rank_sentences,
)
from openvlharness.documents.table_query import answer_from_tables, continuation_pages
from openvlharness.documents.text_query import (
    UNLABELLED,
    MentionQuery,
    absent_words,
    answer_absent,
    answer_mention,
    answer_other_name,
    answer_page_count,
    name_places,
)
from openvlharness.media.detections import Transcript
from openvlharness.media.document import DocumentPage, PageText
from openvlharness.media.image import Image
from openvlharness.tools.base import Evidence
from openvlharness.tools.document_search import DocumentSearchTool, search_evidence
from openvlharness.tools.ocr import TextRecognitionTool
from openvlharness.trajectory.events import has_note
from openvlharness.trajectory.sources import Basis, DerivedAnswer, Source

MAX_READ_PAGES = 3
MAX_MENTION_PAGES = 12
MAX_TABLE_PAGES = 40
MAX_PAGES_PER_COMBINED_FILE = 10
MAX_PARAPHRASE_PAGES = 100
RERANKED_SENTENCES = 30
MIN_GUESS_RELEVANCE, MIN_GUESS_LEAD = -2.0, 2.0  # in the reranker's logits
MIN_PASSAGE_RELEVANCE = -6.0
MIN_MISSING_LETTERS = 3
MIN_DOCUMENT_CHARACTERS = 150
MAX_TINY_MODEL_CHARACTERS = 3000

# What `resolve_scope` leaves of "on page 7" and "in lease.pdf".
IMAGE_REFERENCE = re.compile(r" (?:on|in|of|from|at)(?: the)? image\b(?! \w)", re.IGNORECASE)
OBJECT_QUESTION = re.compile(r"(?:how many|(?:is|are) there)\b", re.IGNORECASE)
READ_ALL = re.compile(
    r"(?:please )?(?:(?:read|transcribe|ocr)(?: out| all)?(?: (?:this|the|that|it)(?: \w+)?)?"
    r"(?: (?:in|on) (?:this|the) \w+)?|what does (?:it|this(?: \w+)?|the (?:page|text)) say)\W*",
    re.IGNORECASE,
)
CHOICES = re.compile(r"\b(?:choose|pick|select) (?:from|between|one of)\b", re.IGNORECASE)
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


class DocumentHandler:
    """The work on one question about the text of some pages."""

    def __init__(self, session: ToolSession, query: Query) -> None:
        self.session, self.query = session, query
        self.state, self.context = session.state, session.state.context
        self.reader = _ToolPageReader(session)
        tool = self.state.toolbox.get(DocumentSearchTool.name)
        self.search = (
            tool.backend if isinstance(tool, DocumentSearchTool) else DocumentSearch(self.reader)
        )
        self.question = IMAGE_REFERENCE.sub("", PAGE_REFERENCE.sub("", query.sentence)).strip()
        self.parts = {part.image: part for m in self.state.messages for part in m.image_parts}
        self.texts: Mapping[Image, SearchablePage] = {}
        """The plain text of every page that the question is about."""
        self.pages: dict[Image, DocumentPage] = {}
        """The pages that were read in full, best first."""
        self.places: list[Source] = []
        """The best sentence of each of those pages."""
        self.guess: DerivedAnswer | None = None
        """The first answer that a solver gave but could not check."""

    async def run(self) -> GuidedFinding | None:
        answer = await self.checked_answer()
        # A choice among given options is a judgment, which need not be printed.
        is_choice = CHOICES.search(self.state.messages[-1].text)
        if answer and not (is_choice and answer.basis == "not_found"):
            return GuidedFinding(derived=answer)
        if not any(map(_has_real_text, self.pages.values())):
            return None
        return await self._unchecked_finding()

    async def checked_answer(self) -> DerivedAnswer | None:
        """Find the pages and try each solver. No model is asked."""
        images = [part.image for part in self.query.images]
        if answer := answer_page_count(self.question, images) or await self._combine_files(images):
            return answer
        files = {image.file for image in images}
        every = [image for image in self.parts if image.file in files]
        named = await self.search.find_named_pages(
            every, self.state.messages[-1].text, self.context
        )
        await self._find_pages(named or images)
        if not any(map(_has_real_text, self.pages.values())):
            return None
        async for answer in self._solve():
            answer = answer and await self._check_changes(answer)
            if answer and answer.basis != "unchecked":
                return answer
            self.guess = self.guess or answer
        return None

    async def _combine_files(self, images: Sequence[Image]) -> DerivedAnswer | None:
        """Add up or compare one field of every file, if that is all that the question asks."""
        files: dict[str, list[Image]] = {}
        for image in images:
            files.setdefault(image.file, []).append(image)
        query = AcrossFilesQuery.parse(self.query.sentence, len(files))
        is_short = all(len(pages) <= MAX_PAGES_PER_COMBINED_FILE for pages in files.values())
        if not (query and is_short) or self.query.has_context:
            return None
        documents = {}
        for file, (first, *others) in files.items():
            pages = [await self.reader.read_page(each, self.context) for each in (first, *others)]
            page_count = first.pdf.file.page_count if first.pdf else 0
            documents[file] = await asyncio.to_thread(PrintedDocument, pages, page_count)
        reason = ""
        if self.state.question.skipped or has_note(self.context.trajectory, "files_skipped"):
            reason = "some files were skipped"
        elif not set(images).issuperset(self.parts):
            reason = "the other files and pages of the conversation were left out"
        reason = "" if query.is_named else reason
        return await asyncio.to_thread(answer_across_files, query, documents, reason)

    async def _unchecked_finding(self) -> GuidedFinding | None:
        guess = self.guess
        if not guess and self.state.profile.brief and await self._is_about_objects():
            return None
        asked = self.state.messages[-1].text
        if NEEDS_MODEL.search(self.question) or parse_options(asked) or CHOICES.search(asked):
            return self._evidence_for_model()
        if not guess and await self._is_document():
            guess = await self._answer_from_closest_text()
        if not guess or (guess.basis == "unchecked" and not self.state.profile.brief):
            return self._evidence_for_model()
        if guess.basis == "unchecked":
            cited = {(source.file, source.page) for source in guess.sources}
            others = (place for place in self.places if (place.file, place.page) not in cited)
            guess = replace(guess, sources=(*guess.sources, *others))
        return GuidedFinding(derived=guess)

    async def _find_pages(self, images: Sequence[Image]) -> None:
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
            await self._read(images[:MAX_READ_PAGES])
        self.texts = self.texts or await self.search.read_texts(images, self.context)

    async def _read(self, images: Sequence[Image]) -> list[DocumentPage]:
        for image in images:
            if image not in self.pages:
                self.pages[image] = await self.reader.read_page(image, self.context)
        return [self.pages[image] for image in images]

    async def _solve(self) -> AsyncIterator[DerivedAnswer | None]:
        """Yield each solver's answer, in the order in which they are trusted."""
        if READ_ALL.fullmatch(self.question) and len(self.pages) == len(self.texts):
            yield self._whole_text()
        if mention := MentionQuery.parse(self.question):
            yield await self._answer_mention(mention)
        file = next(iter(self.pages)).file
        pages = {image: page for image, page in self.pages.items() if image.file == file}
        seen = list(pages.values())
        if answer := await asyncio.to_thread(answer_from_receipt, self.question, seen):
            yield await self._check_other_pages(answer, pages)
            return  # even in doubt: the other solvers would take "Total Qty" for the total
        if len(pages) == len(self.texts):  # a receipt for the payment may be on any other page
            yield await asyncio.to_thread(answer_whether_paid, self.question, seen)
        asked = None if any(map(_is_mostly_prose, seen)) else ItemQuery.parse(self.question)
        items = asked and await asyncio.to_thread(lambda: ReceiptItems(PrintedDocument(seen)))
        if asked and items and (voided := items.answer_voided(asked)):
            yield voided
            return  # the other solvers would quote the cancelled line
        complete = len(pages) == len(self.texts) and self._is_readable()
        field = await self._answer_from_form(seen, complete)
        if field and field.basis != "unchecked":
            yield (field := await self._check_other_pages(field, pages))
        yield await self._answer_from_tables(pages)
        if asked and items:
            yield await self._answer_from_items(asked, items, pages)
        yield await self._answer_from_sentences()
        if not any(map(_is_mostly_prose, seen)):
            yield field  # in prose, a loose label is no better than a passage

    def _whole_text(self) -> DerivedAnswer:
        pages = [self.pages[image] for image in self.texts]
        sources = tuple(Source.in_image(page.image) for page in pages)
        basis: Basis = "unchecked" if any(page.unreadable for page in pages) else "quoted"
        return DerivedAnswer(
            "\n\n".join(p.text for p in pages), basis, sources, "It is all the text"
        )

    async def _answer_mention(self, mention: MentionQuery) -> DerivedAnswer | None:
        found = await asyncio.to_thread(
            lambda: [image for image, text in self.texts.items() if mention.count_in(text.text)]
        )
        if not (found or await self._is_document()):
            return None
        shown = found[: MAX_READ_PAGES if mention.kind == "whether" else MAX_MENTION_PAGES]
        pages, missing = await self._read(shown), await self._missing_words()
        complete = shown == found and self._is_readable()
        answer = answer_mention(mention, pages, self.texts, missing, complete=complete)
        if answer and not (found or mention.exact) and (close := await self._paraphrases()):
            return answer_with_paraphrases(self.question, close, name_files=self._has_many_files())
        return answer

    async def _answer_from_form(
        self, pages: Sequence[DocumentPage], complete: bool
    ) -> DerivedAnswer | None:
        """Answer from the pages' fields. Labels are embedded only if none matches word for word."""
        solve = partial(answer_from_fields, self.question, pages, complete=complete)
        answer, labels = await asyncio.to_thread(solve), field_labels(pages)
        if (answer and answer.basis != "unchecked") or not (self.search.embedder and labels):
            return answer
        return await asyncio.to_thread(solve, await self._similarities(self.question, labels))

    async def _similarities(self, text: str, others: Sequence[str]) -> dict[str, float]:
        """Return the cosine of a text's embedding with that of each of some others."""
        if not self.search.embedder:
            return {}
        vectors = await self.search.embedder.embed([text, *others], self.context)
        return dict(zip(others, (vectors[1:] @ vectors[0]).tolist(), strict=True))

    async def _answer_from_items(
        self, query: ItemQuery, items: ReceiptItems, seen: Collection[Image]
    ) -> DerivedAnswer | None:
        """Answer from the lines of a receipt, which may not name the item that is asked for."""
        is_all = len(seen) == len(self.texts)
        if answer := items.answer(query):
            if is_all or query.name:
                return await self._check_other_pages(answer, seen)
            name = PurePath(next(iter(seen)).file).name
            return doubt(answer, f"It is from {name} alone, and there are other pages")
        if not (is_all and items.is_unlisted(query)):
            return None
        return items.answer_unlisted(query, await self._similarities(query.name, items.names))

    async def _answer_from_tables(self, pages: dict[Image, DocumentPage]) -> DerivedAnswer | None:
        """Ask the tables of some pages of one file, after reading those that they continue on."""
        first, pages = next(iter(pages)), dict(pages)
        by_number = {image.origin.page: image for image in self.texts if image.file == first.file}
        page_count = first.pdf.file.page_count if first.pdf else len(by_number)
        while len(pages) < MAX_TABLE_PAGES:
            numbers = continuation_pages(list(pages.values()), page_count)
            if not (more := [by_number[number] for number in numbers if number in by_number]):
                break
            for image in more:
                pages[image] = await self.search.reader.read_page(image, self.context)
        answer = await asyncio.to_thread(
            answer_from_tables, self.question, list(pages.values()), page_count
        )
        return answer and await self._check_other_pages(answer, pages)

    async def _answer_from_sentences(self) -> DerivedAnswer | None:
        """Ask the sentences of every page: in plain text first, and then as the page shows them."""

        def skim() -> dict[Image, str]:
            answers = {i: answer_from_quotes(self.question, s) for i, s in self._skimmed.items()}
            return {i: a.text for i, a in answers.items() if a and a.basis == "quoted"}

        stated = await asyncio.to_thread(skim)
        await self._read(list(stated)[:1])
        answer = await asyncio.to_thread(
            answer_from_sentences, self.question, [*self.pages.values()]
        )
        is_agreed = answer and await asyncio.to_thread(
            lambda: answer_from_quotes(self.question, self._sentences(self._skimmed))
        )
        return answer if is_agreed else None

    @cached_property
    def _skimmed(self) -> dict[Image, list[QuotableSentence]]:
        """The sentences in the plain text of each page that has half of the question's terms."""
        terms = set(query_terms(self.question))
        return {
            image: plain_sentences(text.text, Source.in_image(image))
            for image, text in self.texts.items()
            if any(2 * len(terms.intersection(p.terms)) >= len(terms) for p in text.passages)
        }

    def _sentences(self, plain: Mapping[Image, list[QuotableSentence]]) -> list[QuotableSentence]:
        """List the sentences of the pages that were read, and the `plain` ones of the others."""
        read = {image: page_sentences(page) for image, page in self.pages.items()}
        return [each for image in self.texts for each in read.get(image, plain.get(image, []))]

    async def _read_places(self, places: Sequence[Source]) -> None:
        """Read the pages of some places in plain text, which a page may hide."""
        cited = {(place.file, place.page) for place in places}
        found = [i for i in self.texts if ((s := Source.in_image(i)).file, s.page) in cited]
        await self._read([image for image in found if image not in self.pages][:MAX_READ_PAGES])

    async def _check_changes(self, answer: DerivedAnswer) -> DerivedAnswer:
        """Look on every page for a sentence that changes a printed value."""
        if answer.basis not in ("quoted", "unchecked"):
            return answer
        changed = await asyncio.to_thread(
            lambda: check_changes(self.question, answer, self._sentences(self._skimmed))
        )
        if changed == answer:
            return answer
        await self._read_places(changed.sources)
        return check_changes(self.question, answer, self._sentences({}))

    async def _paraphrases(self) -> list[QuotableSentence] | None:
        """Return the sentences that may answer in other words, or None if that is unknown."""
        find = partial(self.search.find_paraphrases, self.question, context=self.context)
        unread = [image for image in self.texts if image not in self.pages][:MAX_PARAPHRASE_PAGES]
        sentences = [each for page in self.pages.values() for each in page_sentences(page)]
        for image in unread:
            sentences += plain_sentences(self.texts[image].text, Source.in_image(image))
        close = await find(sentences)
        if close and not all(each.source.box for each in close):
            await self._read_places([each.source for each in close])
            return await find(self._sentences({}))
        return close

    async def _check_other_pages(
        self, answer: DerivedAnswer, seen: Collection[Image]
    ) -> DerivedAnswer:
        if answer.basis == "unchecked":
            return answer
        others = (
            (Source.in_image(i), text.text) for i, text in self.texts.items() if i not in seen
        )
        return await asyncio.to_thread(check_other_pages, self.question, answer, others)

    async def _answer_from_closest_text(self) -> DerivedAnswer | None:
        """Answer with the sentences that the reranker prefers, or say that there are none."""
        ranked = await self._rank_sentences()
        if not ranked:
            return None
        best, missing = ranked[0], await self._missing_words()
        if absent := answer_absent(
            absent_words(self.question, missing, best.relevance), self.texts
        ):
            if (close := await self._paraphrases()) == []:
                return absent
            if close and (close[0] != best.sentence or best.relevance < MIN_PASSAGE_RELEVANCE):
                name_files = self._has_many_files()
                return answer_with_paraphrases(self.question, close, name_files=name_files)
        mention = MentionQuery.parse(self.question)
        if mention and mention.kind in ("pages", "files"):
            text = name_places(mention, self.places[:1] or [best.sentence.source], self.texts)
            return DerivedAnswer(text, "unchecked", (), "It has the closest passage")
        if not self.state.profile.brief:
            return None
        if other := answer_other_name(self.question, [each.sentence for each in ranked]):
            return other
        if len(self.texts) == 1 and not is_prose(best.sentence.text):
            (page,) = self.pages.values()
            if not _is_mostly_prose(page):
                answer = await answer_from_close_up(self.state, self.question, page)
                if answer is None or answer.text:
                    return answer
        lead = best.relevance - max((each.relevance for each in ranked[1:]), default=-math.inf)
        is_clear = best.relevance >= MIN_GUESS_RELEVANCE and lead >= MIN_GUESS_LEAD
        if is_clear and (value := guess_value(self.question, best.sentence)):
            return await self._check_changes(value)
        return answer_with_passages(self.question, ranked, name_files=self._has_many_files())

    async def _rank_sentences(self) -> list[ScoredSentence]:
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
        if not (scores := await self.search.score(self.question, texts, self.context)):
            return candidates[:1]
        scored = (replace(c, relevance=score) for c, score in zip(candidates, scores, strict=True))
        return sorted(scored, key=lambda each: -each.relevance)

    async def _missing_words(self) -> list[str]:
        """Return the question's words that no page has in any form, nor any word like them."""
        stand_ins = await self.search.find_stand_ins(self.question, self.texts, self.context)
        # "Filled" in "What is filled in for Tel?" is no part of what is asked for. OCR loses a
        # very short word too easily for its absence to mean anything.
        mention = MentionQuery.parse(self.question)
        named = FieldQuestion.parse(mention.phrase if mention else self.question).words
        missing = (word for word, terms in stand_ins.items() if not terms)
        return [word for word in missing if word in named and len(word) >= MIN_MISSING_LETTERS]

    def _has_many_files(self) -> bool:
        return len({image.file for image in self.texts}) > 1

    def _is_readable(self) -> bool:
        return all(text.complete for text in self.texts.values())

    async def _is_about_objects(self) -> bool:
        """Whether the question counts or looks for something that a page may show, but not name."""
        (image, text), *others = self.texts.items()
        may_have_picture = not others and not (image.pdf and text.complete)
        if not (may_have_picture and OBJECT_QUESTION.match(self.question)):
            return False
        return not self.pages[image].tables and bool(await self._missing_words())

    async def _is_document(self) -> bool:
        """Whether the best page is a document, as opposed to a photo or a chart."""
        image, page = next(iter(self.pages.items()))
        if len(self.texts) == 1 and any(table.kind != "table" for table in page.tables):
            return False
        return len(page.text) >= MIN_DOCUMENT_CHARACTERS or await is_printed(image)

    def _evidence_for_model(self) -> GuidedFinding:
        """Word the pages' text for the model. A tiny model can handle only the best page."""
        profile, (image, best) = self.state.profile, next(iter(self.pages.items()))
        sources = tuple(self.places) or (Source.in_image(image),)
        if not profile.evidence_with_image:
            text = best.text[:MAX_TINY_MODEL_CHARACTERS]
            return GuidedFinding(
                f"{text}\n", transcript=text, page=self.parts[image], sources=sources
            )
        texts = {
            self.session.image_name(self.parts[image], self.query): page.text
            for image, page in self.pages.items()
        }
        return GuidedFinding(
            "\n\n".join(f"Text in {name}:\n{text}" for name, text in texts.items()),
            transcript="\n".join(texts.values()),
            page=self.parts[image] if len(self.texts) > profile.max_images else None,
            sources=sources,
        )


def _has_real_text(page: DocumentPage) -> bool:
    """Whether OCR found more than the one or two doubtful letters that it sees in many photos."""
    return len(page.text) > 2 or any(region.score >= 0.95 for region in page.regions)


def _is_mostly_prose(page: DocumentPage) -> bool:
    """Whether most of a page's words are in sentences, and not in labels, values or cells."""
    texts = [sentence.text for sentence in page_sentences(page)]
    return 2 * sum(map(len, filter(is_prose, texts))) > sum(map(len, texts))
