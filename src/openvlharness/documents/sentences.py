"""A page's sentences and table rows, each with the boxes of its printed lines."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Literal

from openvlharness.documents.passages import Terms, bm25_scores, search_terms
from openvlharness.media.document import DocumentPage, TextBlock
from openvlharness.media.geometry import union
from openvlharness.media.image import Image
from openvlharness.trajectory.sources import Source

ABBREVIATIONS = "Mr|Mrs|Ms|Dr|St|No|Nos|Inc|Ltd|Co|Corp|Fig|Sec|Art|Rs|vs|approx|[A-Z]"
SENTENCE_BREAK = re.compile(
    rf"\b(?:{ABBREVIATIONS})\.\s+|^\d[\d.]*\s+|(?P<end>[.!?][\"”')]?\s+(?![a-z])|[。！？]|\s(?=[•▪●]))"
)
PROSE = re.compile(r"[.!;。][\"”')]?$|\w (?:is|are|was|were|shall|will|must|may) \S")
SHORT_LINE_END = re.compile(r"^.{0,45}\n(?![a-z])", re.MULTILINE)


@dataclass(frozen=True)
class QuotableSentence:
    """A sentence, a heading or a table's row, and where it is printed or spoken."""

    text: str
    source: Source
    kind: Literal["sentence", "heading", "row"] = "sentence"
    heading: str = ""
    """The heading that it stands under, or the header of its table."""


def page_sentences(page: DocumentPage) -> list[QuotableSentence]:
    """List the sentences of a page's blocks in reading order, and then its tables' rows."""
    if not page.regions:
        return plain_sentences(page.text, Source.in_image(page.image))
    sentences, heading = list[QuotableSentence](), ""
    for block in page.blocks:
        sentences += (replace(s, heading=heading) for s in _block_sentences(block, page.image))
        heading = " ".join(block.text.split()) if block.kind == "heading" else heading
    for table in page.tables:
        header = " | ".join(cell.text for cell in table.header)
        for row in (table.header, *table.rows):
            if cells := [cell for cell in row if cell.text and not cell.estimated]:
                text = " | ".join(" ".join(cell.text.split()) for cell in cells)
                source = Source.in_image(page.image, union([c.box for c in cells]), text)
                sentences.append(QuotableSentence(text, source, "row", header))
    return sentences


def plain_sentences(text: str, place: Source) -> list[QuotableSentence]:
    """Split text that has no boxes into sentences, all at one page or time."""
    parts = [" ".join(part.split()) for part in SHORT_LINE_END.sub("\\g<0>\0", text).split("\0")]
    sentences = (part[start:end].strip() for part in parts for start, end in sentence_spans(part))
    return [QuotableSentence(each, replace(place, quote=each)) for each in sentences]


def is_prose(text: str) -> bool:
    """Whether a text is a sentence, as opposed to a title, or a label with its value."""
    return PROSE.search(text) is not None and len(text.split()) > 2


def rank_sentences(
    sentences: Sequence[QuotableSentence], query: Terms, passage: Terms = ()
) -> list[QuotableSentence]:
    """Sort sentences by how well they match a query's terms, preferring those within a passage."""
    terms, in_passage = [search_terms(sentence.text) for sentence in sentences], set(passage)
    scores = [
        (score + 0.001) * (1 + 3 * len(in_passage.intersection(own)) / (len(set(own)) + 1))
        for score, own in zip(bm25_scores(query, terms), terms, strict=True)
    ]
    return [sentences[index] for index in sorted(range(len(terms)), key=lambda i: -scores[i])]


def _block_sentences(block: TextBlock, image: Image) -> Iterator[QuotableSentence]:
    pieces = [f"{line.text} " for line in block.lines]
    for index, (line, following) in enumerate(pairwise(block.lines)):
        if re.search(r"[a-z]-$", line.text) and following.text[:1].islower():
            pieces[index] = line.text[:-1]
    text, offsets = "".join(pieces), list(pairwise(accumulate(map(len, pieces), initial=0)))
    for start, end in sentence_spans(text):
        boxes = [
            line.box
            for line, (first, last) in zip(block.lines, offsets, strict=True)
            if first < end and last > start + 1
        ]
        quote = text[start:end].strip()
        source = Source.in_image(image, union(boxes or [block.box]), quote)
        yield QuotableSentence(quote, source, "heading" if block.kind == "heading" else "sentence")


def sentence_spans(text: str) -> list[tuple[int, int]]:
    """Return the start and end of each sentence of a text."""
    ends = [match.end() for match in SENTENCE_BREAK.finditer(text) if match["end"]]
    spans = pairwise([0, *ends, len(text)])
    return [(start, end) for start, end in spans if text[start:end].strip()]
