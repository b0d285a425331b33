"""The solvers that answer from a document's text without a model, in the order of trust."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncIterator, Collection, Sequence
from functools import partial
from pathlib import PurePath

from openvlharness.agents.guided.document_reading import (
    MAX_READ_PAGES,
    DocumentReading,
    is_mostly_prose,
)
from openvlharness.documents.field_query import answer_from_fields, field_labels
from openvlharness.documents.item_query import ItemQuery, ReceiptItems
from openvlharness.documents.passage_answer import (
    answer_with_paraphrases,
    check_other_pages,
)
from openvlharness.documents.payment_status import answer_whether_paid
from openvlharness.documents.printed_values import doubt
from openvlharness.documents.receipts import PrintedDocument, answer_from_receipt
from openvlharness.documents.sentence_changes import check_changes
from openvlharness.documents.sentence_query import (
    answer_from_quotes,
    answer_from_sentences,
)
from openvlharness.documents.table_query import answer_from_tables, continuation_pages
from openvlharness.documents.text_query import (
    MentionQuery,
    answer_mention,
)
from openvlharness.media.document import DocumentPage
from openvlharness.media.image import Image
from openvlharness.trajectory.sources import Basis, DerivedAnswer, Source

MAX_MENTION_PAGES = 12
MAX_TABLE_PAGES = 40

READ_ALL = re.compile(
    r"(?:please )?(?:(?:read|transcribe|ocr)(?: out| all)?(?: (?:this|the|that|it)(?: \w+)?)?"
    r"(?: (?:in|on) (?:this|the) \w+)?|what does (?:it|this(?: \w+)?|the (?:page|text)) say)\W*",
    re.IGNORECASE,
)


class DocumentSolvers:
    """Applies the receipt, form, table and sentence solvers to the pages of a `DocumentReading`."""

    def __init__(self, reading: DocumentReading) -> None:
        self.reading, self.question, self.context = reading, reading.question, reading.context

    async def answers(self) -> AsyncIterator[DerivedAnswer | None]:
        """Yield each solver's answer, in the order in which they are trusted."""
        reading = self.reading
        if READ_ALL.fullmatch(self.question) and len(reading.pages) == len(reading.texts):
            yield self._whole_text()
        if mention := MentionQuery.parse(self.question):
            yield await self._answer_mention(mention)
        file = next(iter(reading.pages)).file
        pages = {image: page for image, page in reading.pages.items() if image.file == file}
        seen, is_all = list(pages.values()), len(pages) == len(reading.texts)
        if answer := await asyncio.to_thread(answer_from_receipt, self.question, seen):
            yield await self._check_other_pages(answer, pages)
            return  # even in doubt: the other solvers would take "Total Qty" for the total
        if is_all:  # a receipt for the payment may be on any other page
            yield await asyncio.to_thread(answer_whether_paid, self.question, seen)
        asked = None if any(map(is_mostly_prose, seen)) else ItemQuery.parse(self.question)
        items = None
        if asked:
            items = await asyncio.to_thread(lambda: ReceiptItems(PrintedDocument(seen)))
        if asked and items and (voided := items.answer_voided(asked)):
            yield voided
            return  # the other solvers would quote the cancelled line
        complete = is_all and reading.is_readable()
        field = await self._answer_from_form(seen, complete)
        if field and field.basis != "unchecked":
            yield (field := await self._check_other_pages(field, pages))
        yield await self._answer_from_tables(pages)
        if asked and items:
            yield await self._answer_from_items(asked, items, pages)
        yield await self._answer_from_sentences()
        if not any(map(is_mostly_prose, seen)):
            yield field  # in prose, a loose label is no better than a passage

    def _whole_text(self) -> DerivedAnswer:
        pages = [self.reading.pages[image] for image in self.reading.texts]
        sources = tuple(Source.in_image(page.image) for page in pages)
        basis: Basis = "unchecked" if any(page.unreadable for page in pages) else "quoted"
        return DerivedAnswer(
            "\n\n".join(p.text for p in pages), basis, sources, "It is all the text"
        )

    async def _answer_mention(self, mention: MentionQuery) -> DerivedAnswer | None:
        found = await asyncio.to_thread(
            lambda: [
                image for image, text in self.reading.texts.items() if mention.count_in(text.text)
            ]
        )
        if not (found or await self.reading.is_document()):
            return None
        shown = found[: MAX_READ_PAGES if mention.kind == "whether" else MAX_MENTION_PAGES]
        pages, missing = await self.reading.read(shown), await self.reading.missing_words()
        complete = shown == found and self.reading.is_readable()
        answer = answer_mention(mention, pages, self.reading.texts, missing, complete=complete)
        if answer and not (found or mention.exact) and (close := await self.reading.paraphrases()):
            return answer_with_paraphrases(
                self.question, close, name_files=self.reading.has_many_files()
            )
        return answer

    async def _answer_from_form(
        self, pages: Sequence[DocumentPage], complete: bool
    ) -> DerivedAnswer | None:
        """Answer from the pages' fields. Labels are embedded only if none matches word for word."""
        solve = partial(answer_from_fields, self.question, pages, complete=complete)
        answer, labels = await asyncio.to_thread(solve), field_labels(pages)
        if (answer and answer.basis != "unchecked") or not (
            self.reading.search.embedder and labels
        ):
            return answer
        return await asyncio.to_thread(
            solve, await self.reading.similarities(self.question, labels)
        )

    async def _answer_from_items(
        self, query: ItemQuery, items: ReceiptItems, seen: Collection[Image]
    ) -> DerivedAnswer | None:
        """Answer from the lines of a receipt, which may not name the item that is asked for."""
        is_all = len(seen) == len(self.reading.texts)
        if answer := items.answer(query):
            if is_all or query.name:
                return await self._check_other_pages(answer, seen)
            name = PurePath(next(iter(seen)).file).name
            return doubt(answer, f"It is from {name} alone, and there are other pages")
        if not (is_all and items.is_unlisted(query)):
            return None
        return items.answer_unlisted(
            query, await self.reading.similarities(query.name, items.names)
        )

    async def _answer_from_tables(self, pages: dict[Image, DocumentPage]) -> DerivedAnswer | None:
        """Ask the tables of some pages of one file, after reading those that they continue on."""
        first, pages = next(iter(pages)), dict(pages)
        by_number = {
            image.origin.page: image for image in self.reading.texts if image.file == first.file
        }
        page_count = first.pdf.file.page_count if first.pdf else len(by_number)
        while len(pages) < MAX_TABLE_PAGES:
            numbers = continuation_pages(list(pages.values()), page_count)
            if not (more := [by_number[number] for number in numbers if number in by_number]):
                break
            for image in more:
                pages[image] = await self.reading.search.reader.read_page(image, self.context)
        answer = await asyncio.to_thread(
            answer_from_tables, self.question, list(pages.values()), page_count
        )
        return answer and await self._check_other_pages(answer, pages)

    async def _answer_from_sentences(self) -> DerivedAnswer | None:
        """Ask the sentences of every page: in plain text first, and then as the page shows them."""

        def skim() -> dict[Image, str]:
            answers = {
                i: answer_from_quotes(self.question, s) for i, s in self.reading.skimmed.items()
            }
            return {i: a.text for i, a in answers.items() if a and a.basis == "quoted"}

        stated = await asyncio.to_thread(skim)
        await self.reading.read(list(stated)[:1])
        answer = await asyncio.to_thread(
            answer_from_sentences, self.question, [*self.reading.pages.values()]
        )
        is_agreed = answer and await asyncio.to_thread(
            lambda: answer_from_quotes(self.question, self.reading.sentences(self.reading.skimmed))
        )
        return answer if is_agreed else None

    async def check_changes(self, answer: DerivedAnswer) -> DerivedAnswer:
        """Look on every page for a sentence that changes a printed value."""
        if answer.basis not in ("quoted", "unchecked"):
            return answer
        changed = await asyncio.to_thread(
            lambda: check_changes(
                self.question, answer, self.reading.sentences(self.reading.skimmed)
            )
        )
        if changed == answer:
            return answer
        await self.reading.read_places(changed.sources)
        return check_changes(self.question, answer, self.reading.sentences({}))

    async def _check_other_pages(
        self, answer: DerivedAnswer, seen: Collection[Image]
    ) -> DerivedAnswer:
        if answer.basis == "unchecked":
            return answer
        others = (
            (Source.in_image(i), text.text)
            for i, text in self.reading.texts.items()
            if i not in seen
        )
        return await asyncio.to_thread(check_other_pages, self.question, answer, others)
