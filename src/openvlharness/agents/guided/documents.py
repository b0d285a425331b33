"""The handler for questions about text: it finds the pages, and tries each document solver in turn.

The model is asked only if none of them has an answer.
"""

from __future__ import annotations

import asyncio
import math
import re
from collections.abc import Sequence
from dataclasses import replace

from openvlharness.agents.guided.across_files import AcrossFilesQuery, answer_across_files
from openvlharness.agents.guided.close_up import answer_from_close_up
from openvlharness.agents.guided.document_reading import (
    NEEDS_MODEL,
    DocumentReading,
    is_mostly_prose,
)
from openvlharness.agents.guided.document_solvers import DocumentSolvers
from openvlharness.agents.guided.query import Query, parse_options
from openvlharness.agents.guided.session import GuidedFinding, ToolSession
from openvlharness.documents.page_numbers import PAGE_REFERENCE
from openvlharness.documents.passage_answer import (
    answer_with_paraphrases,
    answer_with_passages,
)
from openvlharness.documents.receipts import PrintedDocument
from openvlharness.documents.sentence_query import (
    guess_value,
)
from openvlharness.documents.sentences import (
    is_prose,
)
from openvlharness.documents.text_query import (
    MentionQuery,
    absent_words,
    answer_absent,
    answer_other_name,
    answer_page_count,
    name_places,
)
from openvlharness.media.image import Image
from openvlharness.trajectory.events import has_note
from openvlharness.trajectory.sources import DerivedAnswer, Source

MAX_PAGES_PER_COMBINED_FILE = 10
MIN_GUESS_RELEVANCE, MIN_GUESS_LEAD = -2.0, 2.0  # in the reranker's logits
MIN_PASSAGE_RELEVANCE = -6.0
MAX_TINY_MODEL_CHARACTERS = 3000

# What `resolve_scope` leaves of "on page 7" and "in lease.pdf".
IMAGE_REFERENCE = re.compile(r" (?:on|in|of|from|at)(?: the)? image\b(?! \w)", re.IGNORECASE)
OBJECT_QUESTION = re.compile(r"(?:how many|(?:is|are) there)\b", re.IGNORECASE)
CHOICES = re.compile(r"\b(?:choose|pick|select) (?:from|between|one of)\b", re.IGNORECASE)


class DocumentHandler:
    """The work on one question about the text of some pages."""

    def __init__(self, session: ToolSession, query: Query) -> None:
        self.session, self.query = session, query
        self.state, self.context = session.state, session.state.context
        self.question = IMAGE_REFERENCE.sub("", PAGE_REFERENCE.sub("", query.sentence)).strip()
        self.parts = {part.image: part for m in self.state.messages for part in m.image_parts}
        self.reading = DocumentReading(session, self.question)
        self.solvers = DocumentSolvers(self.reading)
        self.guess: DerivedAnswer | None = None
        """The first answer that a solver gave but could not check."""

    async def run(self) -> GuidedFinding | None:
        answer = await self.checked_answer()
        # A choice among given options is a judgment, which need not be printed.
        is_choice = CHOICES.search(self.state.messages[-1].text)
        if answer and not (is_choice and answer.basis == "not_found"):
            return GuidedFinding(derived=answer)
        if not self.reading.has_text():
            return None
        return await self._unchecked_finding()

    async def checked_answer(self) -> DerivedAnswer | None:
        """Find the pages and try each solver. No model is asked."""
        images = [part.image for part in self.query.images]
        if answer := answer_page_count(self.question, images) or await self._combine_files(images):
            return answer
        files = {image.file for image in images}
        every = [image for image in self.parts if image.file in files]
        named = await self.reading.search.find_named_pages(
            every, self.state.messages[-1].text, self.context
        )
        await self.reading.find(named or images)
        if not self.reading.has_text():
            return None
        async for answer in self.solvers.answers():
            answer = answer and await self.solvers.check_changes(answer)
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
            pages = [
                await self.reading.reader.read_page(each, self.context) for each in (first, *others)
            ]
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
        if not guess and await self.reading.is_document():
            guess = await self._answer_from_closest_text()
        if not guess or (guess.basis == "unchecked" and not self.state.profile.brief):
            return self._evidence_for_model()
        if guess.basis == "unchecked":
            cited = {(source.file, source.page) for source in guess.sources}
            others = (
                place for place in self.reading.places if (place.file, place.page) not in cited
            )
            guess = replace(guess, sources=(*guess.sources, *others))
        return GuidedFinding(derived=guess)

    async def _answer_from_closest_text(self) -> DerivedAnswer | None:
        """Answer with the sentences that the reranker prefers, or say that there are none."""
        ranked = await self.reading.ranked_sentences()
        if not ranked:
            return None
        best, missing = ranked[0], await self.reading.missing_words()
        if absent := answer_absent(
            absent_words(self.question, missing, best.relevance), self.reading.texts
        ):
            if (close := await self.reading.paraphrases()) == []:
                return absent
            if close and (close[0] != best.sentence or best.relevance < MIN_PASSAGE_RELEVANCE):
                name_files = self.reading.has_many_files()
                return answer_with_paraphrases(self.question, close, name_files=name_files)
        mention = MentionQuery.parse(self.question)
        if mention and mention.kind in ("pages", "files"):
            text = name_places(
                mention, self.reading.places[:1] or [best.sentence.source], self.reading.texts
            )
            return DerivedAnswer(text, "unchecked", (), "It has the closest passage")
        if not self.state.profile.brief:
            return None
        if other := answer_other_name(self.question, [each.sentence for each in ranked]):
            return other
        if len(self.reading.texts) == 1 and not is_prose(best.sentence.text):
            (page,) = self.reading.pages.values()
            if not is_mostly_prose(page):
                answer = await answer_from_close_up(self.state, self.question, page)
                if answer is None or answer.text:
                    return answer
        lead = best.relevance - max((each.relevance for each in ranked[1:]), default=-math.inf)
        is_clear = best.relevance >= MIN_GUESS_RELEVANCE and lead >= MIN_GUESS_LEAD
        if is_clear and (value := guess_value(self.question, best.sentence)):
            return await self.solvers.check_changes(value)
        return answer_with_passages(self.question, ranked, name_files=self.reading.has_many_files())

    async def _is_about_objects(self) -> bool:
        """Whether the question counts or looks for something that a page may show, but not name."""
        (image, text), *others = self.reading.texts.items()
        may_have_picture = not others and not (image.pdf and text.complete)
        if not (may_have_picture and OBJECT_QUESTION.match(self.question)):
            return False
        return not self.reading.pages[image].tables and bool(await self.reading.missing_words())

    def _evidence_for_model(self) -> GuidedFinding:
        """Word the pages' text for the model. A tiny model can handle only the best page."""
        profile, (image, best) = self.state.profile, next(iter(self.reading.pages.items()))
        sources = tuple(self.reading.places) or (Source.in_image(image),)
        if not profile.evidence_with_image:
            text = best.text[:MAX_TINY_MODEL_CHARACTERS]
            return GuidedFinding(
                f"{text}\n", transcript=text, page=self.parts[image], sources=sources
            )
        texts = {
            self.session.image_name(self.parts[image], self.query): page.text
            for image, page in self.reading.pages.items()
        }
        return GuidedFinding(
            "\n\n".join(f"Text in {name}:\n{text}" for name, text in texts.items()),
            transcript="\n".join(texts.values()),
            page=self.parts[image] if len(self.reading.texts) > profile.max_images else None,
            sources=sources,
        )
