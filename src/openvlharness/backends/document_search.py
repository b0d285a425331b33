"""Search of every page of a question's documents: BM25 over passages, then a reranker."""

from __future__ import annotations

import asyncio
import re
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from openvlharness.backends.embedding import MiniLmEmbedder
from openvlharness.backends.paraphrases import find_paraphrases
from openvlharness.backends.protocols import PageReader
from openvlharness.base.concurrency import run_concurrently
from openvlharness.base.errors import MediaError, UnavailableError
from openvlharness.base.text import one_line, pluralize
from openvlharness.context import Context
from openvlharness.documents.page_numbers import (
    PAGE_REFERENCE,
    named_page_numbers,
    named_page_positions,
    printed_page_numbers,
)
from openvlharness.documents.passages import (
    Passage,
    Terms,
    bm25_scores,
    is_english,
    query_terms,
    search_terms,
    similar_terms,
    split_passages,
    split_words,
    stem,
)
from openvlharness.documents.sentences import QuotableSentence, page_sentences, rank_sentences
from openvlharness.media.document import DocumentPage, PageText
from openvlharness.media.image import Image
from openvlharness.trajectory.events import ProgressUpdated

RERANKED_PASSAGES = 20
MAX_PASSAGES_PER_PAGE = 3  # so that the reranker sees several pages
MAX_QUERY_CHARACTERS = 400
# A name, which stemming may confuse with another word: "Apple" and "applied".
CAPITALIZED_WORD = re.compile(r"(?<=\w )[A-Z][a-z]{3,}\b|^[A-Z][a-z]{3,}$|\b[A-Z]{3,}\b")
MAX_MISSING_WORDS = 12
MAX_PAGE_NUMBER_OFFSET = 40  # front matter that the printed numbers do not count
READ_CONCURRENCY = 4
PROGRESS_INTERVAL_SECONDS = 2.0


class Reranker(Protocol):
    """A backend that scores how well each text answers a query."""

    async def score(
        self, query: str, texts: Sequence[str], context: Context
    ) -> NDArray[np.float32]: ...


@dataclass(frozen=True)
class SearchablePage(PageText):
    """A page's text, split into passages."""

    passages: tuple[Passage, ...] = field(default=(), kw_only=True)

    def has_terms(self, terms: set[str]) -> bool:
        return not terms.difference(*(passage.terms for passage in self.passages))


@dataclass(frozen=True)
class PageHit:
    """A page that matches a query, with the best passage and sentence that it visibly shows."""

    image: Image
    page: DocumentPage
    passage: str
    """An ellipsis marks each end at which the page goes on."""
    sentence: QuotableSentence


@dataclass(frozen=True)
class PageSearchResult:
    """The best pages for a query, and the text of all that were searched."""

    hits: tuple[PageHit, ...]
    texts: Mapping[Image, SearchablePage]
    unmatched_names: tuple[str, ...] = ()
    """The query's capitalized words that no page has."""
    with_every_word: tuple[Image, ...] = ()
    """All the pages that have each of the query's words, in some form."""


@dataclass(eq=False)
class DocumentSearch:
    """Finds the pages that answer a query. A page's text is kept for as long as its image is."""

    reader: PageReader
    reranker: Reranker | None = None
    embedder: MiniLmEmbedder | None = None
    """For related words, and for matching a question to a form's labels."""
    _texts: weakref.WeakKeyDictionary[Image, SearchablePage] = field(
        default_factory=weakref.WeakKeyDictionary, repr=False
    )

    async def search(
        self, images: Sequence[Image], query: str, context: Context, max_pages: int
    ) -> PageSearchResult:
        """Search every page. Only those that are returned are rendered, unless they need OCR."""
        texts = await self.read_texts(images, context)
        named = await self.find_named_pages(images, query, context)
        query = PAGE_REFERENCE.sub("", query)
        stand_ins = await self.find_stand_ins(query, texts, context)
        terms = (*query_terms(query), *(term for each in stand_ins.values() for term in each))
        candidates = await asyncio.to_thread(_keyword_candidates, texts, terms, named)
        if len({image for image, _ in candidates}) > 1:
            titles = file_titles(images)
            passages = [titles[image.file] + passage.text for image, passage in candidates]
            if scores := await self.score(query, passages, context):
                candidates = [candidates[i] for i in np.argsort(np.negative(scores), kind="stable")]
        best: dict[Image, Passage] = {}
        for image, passage in sorted(candidates, key=lambda each: each[0] not in named):
            best.setdefault(image, passage)
        hits: list[PageHit] = []
        for image in list(best)[: 2 * max_pages]:
            if len(hits) < max_pages:
                page = await self.reader.read_page(image, context)
                hits += filter(None, [_visible_hit(image, page, best[image], terms)])
        printed = (text.text.casefold() for text in texts.values())
        unmatched = {name.casefold(): name for name in CAPITALIZED_WORD.findall(query)}
        for text in printed if unmatched else ():
            unmatched = {key: name for key, name in unmatched.items() if key not in text}
        wanted = set(query_terms(query))
        complete = (i for i, text in texts.items() if wanted and text.has_terms(wanted))
        return PageSearchResult(tuple(hits), texts, tuple(unmatched.values()), tuple(complete))

    async def score(self, query: str, texts: Sequence[str], context: Context) -> list[float]:
        """Return the reranker's logit for each text, or nothing if it cannot judge them."""
        is_known_language = is_english(query) or is_english(" ".join(texts))
        if not (self.reranker and texts and is_known_language):
            return []
        try:
            query = one_line(query, MAX_QUERY_CHARACTERS)
            return list(map(float, await self.reranker.score(query, texts, context)))
        except UnavailableError as error:
            context.degrade("reranker_unavailable", f"Text is ranked by keywords alone: {error}")
            return []

    async def find_stand_ins(
        self, query: str, texts: Mapping[Image, SearchablePage], context: Context
    ) -> dict[str, Terms]:
        """Map each word of a query that no page has to the similar terms that the pages do have."""
        vocabulary = {term for text in texts.values() for p in text.passages for term in p.terms}
        vocabulary.update(search_terms(" ".join(file_titles(texts).values())))
        return await self.match_words(query, vocabulary, context)

    async def match_words(
        self, query: str, vocabulary: set[str], context: Context
    ) -> dict[str, Terms]:
        """Map each word of a query that a vocabulary lacks to the similar terms that it has."""
        missing = set(query_terms(query)) - vocabulary
        words = [word for word in split_words(query) if stem(word) in missing][:MAX_MISSING_WORDS]
        related: dict[str, list[str]] = {}
        if words and self.embedder:
            try:
                related = await self.embedder.related_words(words, context)
            except UnavailableError as error:
                context.degrade("reranker_unavailable", f"Synonyms were not searched: {error}")
        return await asyncio.to_thread(
            lambda: {word: similar_terms(word, vocabulary, related.get(word, ())) for word in words}
        )

    async def find_paraphrases(
        self, question: str, sentences: Sequence[QuotableSentence], context: Context
    ) -> list[QuotableSentence] | None:
        """Return the sentences that may answer in other words, or None without an embedder."""
        if not self.embedder:
            return None
        try:
            return await find_paraphrases(question, sentences, self.embedder, context)
        except UnavailableError:
            return None

    async def read_texts(
        self, images: Sequence[Image], context: Context
    ) -> dict[Image, SearchablePage]:
        """Read the text of each page, and report progress if that is slow."""
        images = list(dict.fromkeys(images))
        texts = {image: text for image in images if (text := self._texts.get(image))}
        task = f"Reading {pluralize(len(images), 'page')}"
        started = reported = time.monotonic()

        async def read(image: Image) -> None:
            nonlocal reported
            try:
                text = await self.reader.read_text(image, context)
            except MediaError as error:
                context.degrade("page_unread", f"A page was not searched: {error}")
                texts[image] = SearchablePage("", complete=False)
                return
            passages = tuple(await asyncio.to_thread(split_passages, text.text))
            texts[image] = self._texts[image] = SearchablePage(**vars(text), passages=passages)
            if time.monotonic() - reported > PROGRESS_INTERVAL_SECONDS:
                reported = time.monotonic()
                context.record(ProgressUpdated(task, len(texts), len(images), unit="pages"))

        try:
            await run_concurrently([i for i in images if i not in texts], read, READ_CONCURRENCY)
        finally:
            if reported > started:
                context.record(ProgressUpdated(task, finished=True))
        return {image: texts[image] for image in images}

    async def find_named_pages(
        self, images: Sequence[Image], query: str, context: Context
    ) -> list[Image]:
        """Return the pages that a query names. "Page 7" is the seventh, and any that prints 7."""
        named, numbers = [], named_page_numbers(query)
        for file in dict.fromkeys(image.file for image in images):
            pages = {i.origin.page: i for i in images if i.file == file and i.origin.page}
            wanted = [*numbers, *named_page_positions(query, max(pages, default=0))]
            if numbers and (offset := await self._number_offset(pages, numbers[0], context)):
                wanted += [number + offset for number in numbers]
            named += [pages[number] for number in dict.fromkeys(wanted) if number in pages]
        return named

    async def _number_offset(self, pages: Mapping[int, Image], near: int, context: Context) -> int:
        """Return how far a page's position is ahead of its printed number, from a few pages."""

        async def printed(position: int) -> list[int]:
            texts = await self.read_texts([pages[position]] if position in pages else [], context)
            return [n for text in texts.values() for n in printed_page_numbers(text.text)]

        # Front matter prints no numbers, so a later page is tried too.
        for position in (near, near + 4) if near in pages else list(pages)[-2:]:
            for number in await printed(position):
                offset = position - number
                is_possible = offset <= MAX_PAGE_NUMBER_OFFSET and near + offset in pages
                if not offset or (is_possible and number + 1 in await printed(position + 1)):
                    return offset
        return 0


def file_titles(images: Iterable[Image]) -> dict[str, str]:
    """Return words to put before each file's text, as only its name may say "Acme contract"."""
    files = {image.file for image in images}
    words = {file: " ".join(split_words(PurePath(file).stem)) for file in files}
    return {file: f"{title}: " if len(files) > 1 else "" for file, title in words.items()}


def _keyword_candidates(
    texts: Mapping[Image, SearchablePage], query: Terms, named: Sequence[Image]
) -> list[tuple[Image, Passage]]:
    """Return the passages with the best BM25 scores, after those of the named pages.

    A short document gives all of its passages, since the query may have none of the right words.
    """
    names = {file: search_terms(title) for file, title in file_titles(texts).items()}
    passages = [(image, passage) for image, text in texts.items() for passage in text.passages]
    terms = [passage.terms + names[image.file] for image, passage in passages]
    scores, is_short = bm25_scores(query, terms), len(passages) <= RERANKED_PASSAGES
    taken, candidates = Counter[Image](), list[tuple[Image, Passage]]()
    for index in sorted(range(len(terms)), key=lambda i: (passages[i][0] not in named, -scores[i])):
        image = passages[index][0]
        if len(candidates) == RERANKED_PASSAGES or not (
            scores[index] or is_short or image in named
        ):
            break
        taken[image] += 1
        if taken[image] <= MAX_PASSAGES_PER_PAGE or is_short:
            candidates.append(passages[index])
    return candidates


def _visible_hit(image: Image, page: DocumentPage, found: Passage, terms: Terms) -> PageHit | None:
    """Find a passage in what its page shows. Returns None if only hidden text had matched."""
    wanted = set(found.terms)
    passages = split_passages(page.text)
    if matched := wanted.intersection(terms):
        passages = [passage for passage in passages if not matched.isdisjoint(passage.terms)]
    if not passages or not (sentences := rank_sentences(page_sentences(page), terms, found.terms)):
        return None
    passage = max(passages, key=lambda passage: len(wanted.intersection(passage.terms)))
    before, _, after = page.text.partition(passage.text)
    text = "… " * bool(before.strip()) + passage.text + " …" * bool(after.strip())
    return PageHit(image, page, text, sentences[0])
