"""Finding a value in running text: "The security deposit is 2,450 euros" for "How much is the
security deposit?".
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from openvlharness.base.dates import find_dates
from openvlharness.base.quantities import find_quantities
from openvlharness.documents.passages import (
    DOCUMENT_REFERENCE,
    Terms,
    query_terms,
    search_terms,
    split_words,
)
from openvlharness.documents.sentences import QuotableSentence, page_sentences
from openvlharness.media.document import DocumentPage
from openvlharness.trajectory.sources import DerivedAnswer

ValueKind = Literal["amount", "count", "date", "year", "duration", "percent", "numbered", "any"]

MIN_GUESS_COVERAGE = 0.6
MAX_SENTENCE_WORDS = 60

QUESTION_FORMS: tuple[tuple[ValueKind, str], ...] = (
    ("year", r"(?:in )?(?:what|which) year"),
    ("date", r"when|(?:on |by )?(?:what|which) (?:date|day)"),
    ("duration", r"(?:for )?how long"),
    ("percent", r"what (?:percent(?:age)?|share|proportion)"),
    (
        "count",
        r"how many (?P<noun>[\w -]+?)(?= (?:is|are|was|were|do|does|did"
        r"|has|have|had|can|may|must|should|will|of|in|per)\b)",
    ),
    ("count", r"how many (?P<noun>[\w-]+)"),
    ("amount", r"how much"),
    ("any", r"what(?:'s| is| are| was| were)"),
    ("numbered", r"(?:in |under )?(?:which|what) (?P<noun>\w+)"),
)
# A question with one of these compares, computes or asks for several values.
COMPLEX_QUESTION = re.compile(
    r"\b(?:not|no|never|without|except|and|or|than|between|difference|sum|average|each|every|all"
    r"|most|least|if|unless|before|after|more|less|fewer|over|under|above|below|left)\b|n't",
    re.IGNORECASE,
)
# In a sentence with one of these, a value may hold only in some cases, or not at all.
QUALIFIED_SENTENCE = re.compile(
    r"\b(?:not|no|never|nor|if|unless|except|provided|when|where|whereas|while|but|however|instead"
    r"|would|could|might|example|e\.g|previous(?:ly)?|former(?:ly)?|originally|suppose|plus|than"
    r"|increased?|decreased?|reduced?|rose|fell|grew|compared)\b|n['’]t|\?",
    re.IGNORECASE,
)
# What may stand between a name and its value.
LINK = re.compile(
    r"\W*(?:(?:is|are|was|were|be|shall|will|of|has|have|been|set|fixed|at|amounts?|comes?|to"
    r"|equals?|totals?|costs?|currently|on|in|the|amount|sum|a|an|for|lasts?)\b\W*)*",
    re.IGNORECASE,
)
# After one of these, a name is only part of the subject: "the interest on the deposit is ...".
PART_OF_SUBJECT = re.compile(
    r"\b(?:of|on|for|to|from|in|with|against|and|or|than)(?: (?:the|an?|your|this|its))? $", re.I
)
FILLER_TERMS = frozenset(search_terms("cost set currently"))
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*\.?"
PARTIAL_DATE = re.compile(
    rf"\b(?:\d\d?(?:st|nd|rd|th)? (?:of )?{_MONTH}|{_MONTH},? \d{{4}}"
    rf"|{_MONTH} \d\d?(?:st|nd|rd|th)?)\b"
)
YEAR = re.compile(r"(?<![\d.,$€£/-])\b(?:1[5-9]|20)\d\d\b(?![.,/-]?\d)")
ADDRESS = re.compile(r"[\w.+-]+@[\w-]+(?:\.[\w-]+)+|https?://\S*[\w/]|\+?\(?\d[\d ()-]{7,}\d")
PERIOD = re.compile(
    r"(?:business |working |calendar )?(?:second|minute|hour|day|week|month|year)s?\b"
)
RATE = re.compile(r"(?: (?:per|a|an|each) |/)(?:hour|day|night|week|month|year|annum|person)\b")
BOUND = re.compile(
    r"(?:about|approximately|around|nearly|almost|up to|at (?:least|most)|within|over|under) $",
    re.I,
)
ENDS_VALUE = re.compile(r"\s*(?:$|[.,;)](?!\d)|(?:and|which|payable|due|as|by)\b)")


@dataclass(frozen=True)
class ValueQuery:
    """A question that asks for one value: its kind, and the terms that name it."""

    kind: ValueKind
    terms: Terms
    noun: Terms
    """What is counted or numbered: "bytes" in "how many bytes", or "RFC" in "which RFC"."""
    words: frozenset[str]

    @classmethod
    def parse(cls, question: str) -> ValueQuery | None:
        question = " ".join(question.split())
        for kind, form in QUESTION_FORMS:
            if match := re.match(rf"(?:{form})\b", question, re.IGNORECASE):
                rest, noun = question[match.end() :], match.groupdict().get("noun", "")
                terms = tuple(term for term in query_terms(rest) if term not in FILLER_TERMS)
                words = frozenset(split_words(DOCUMENT_REFERENCE.sub("", question)))
                return cls(kind, terms, search_terms(noun), words) if terms else None
        return None

    def coverage(self, terms: Terms) -> float:
        """Return the share of the query's terms that are among `terms`."""
        wanted = {*self.terms, *self.noun}
        return len(wanted.intersection(terms)) / len(wanted)


@dataclass(frozen=True)
class _Candidate:
    """The only value of the asked kind in a sentence."""

    text: str
    sentence: QuotableSentence
    coverage: float
    is_tied: bool
    """Whether the sentence has all the question's terms, and says that this is their value."""


def answer_from_sentences(
    question: str, pages: Sequence[DocumentPage], *, complete: bool = True
) -> DerivedAnswer | None:
    """Find the value that a question asks for in the sentences of some pages, best page first.

    It is `quoted` only if a sentence ties it to all of the question's terms, and none gives another
    value. `complete` says that no other page has those terms together.
    """
    if not (query := ValueQuery.parse(question)):
        return None
    sentences = [s for page in pages for s in page_sentences(page) if s.kind != "row"]
    candidates = [each for sentence in sentences if (each := _candidate(query, sentence))]
    if not candidates:
        return None
    candidates.sort(key=lambda each: (not each.is_tied, -each.coverage))
    best = candidates[0]
    rivals = [
        each
        for each in candidates
        if (each.is_tied, each.coverage) == (best.is_tied, best.coverage)
    ]
    if len({each.text.casefold() for each in rivals}) > 1:
        return None
    sources = tuple(each.sentence.source for each in rivals)
    is_understood = not _is_complex(question, best)
    if best.is_tied and complete and is_understood:
        return DerivedAnswer(best.text, "quoted", sources, f'It says: "{best.sentence.text}"')
    if not is_understood and query.kind != "count":
        return None
    explanation = f'The sentence that fits best says: "{best.sentence.text}"'
    return DerivedAnswer(best.text, "unchecked", sources, explanation)


def _is_complex(question: str, candidate: _Candidate) -> bool:
    """Whether the question has a condition or a second sentence that the candidate's lacks."""
    printed = set(split_words(candidate.sentence.text))
    conditions = {word.lower() for word in COMPLEX_QUESTION.findall(question)}
    return not conditions <= printed or "?" in question.strip()[:-1]


def _candidate(query: ValueQuery, sentence: QuotableSentence) -> _Candidate | None:
    text = sentence.text
    coverage = query.coverage(search_terms(text))
    if coverage < MIN_GUESS_COVERAGE or len(text.split()) > MAX_SENTENCE_WORDS:
        return None
    spans = [
        (start, end)
        for start, end in _value_spans(query, text)
        if not query.words.issuperset(split_words(text[start:end]))  # the question's own "2021"
    ]
    named = [span for span in spans if _follows_name(query, text[: span[0]])]
    if query.kind in ("any", "amount", "duration") and named:
        spans = named
    elif query.kind == "any":  # any number at all would fit
        return None
    if len(spans) != 1:
        return None
    start, end = spans[0]
    if bound := BOUND.search(text, 0, start):
        start = bound.start()
    if rate := RATE.match(text, end):
        end = rate.end()
    if query.kind in ("any", "amount", "duration"):
        is_tied = bool(named) and ENDS_VALUE.match(text, end) is not None
    else:
        is_tied = _is_one_clause(query, text[:start], text[end:])
    qualifiers = {word.lower() for word in QUALIFIED_SENTENCE.findall(text)}
    is_tied = is_tied and coverage == 1 and qualifiers <= query.words - {"when", "where"}
    return _Candidate(text[start:end], sentence, coverage, is_tied)


def _follows_name(query: ValueQuery, before: str) -> bool:
    """Whether the text before a value ends with the query's terms and a link such as "is"."""
    before = BOUND.sub("", before)
    words = [
        word
        for word in re.finditer(r"\S+", before)
        if set(search_terms(word[0])) & set(query.terms)
    ]
    if not words or not LINK.fullmatch(before, words[-1].end()):
        return False
    for word in reversed(words):
        name = search_terms(before[word.start() : words[-1].end()])
        if set(name) == set(query.terms):
            return not PART_OF_SUBJECT.search(before, 0, word.start())
    return False


def _is_one_clause(query: ValueQuery, before: str, after: str) -> bool:
    """Whether a value's clause has all the query's terms, and no other term among them."""
    boundary = r"[;:()]|, |\b(?:and|which|that|who|after|before|since|until)\b"
    head, tail = (
        search_terms(re.split(boundary, before)[-1]),
        search_terms(re.split(boundary, after)[0]),
    )
    wanted, clause = {*query.terms, *query.noun}, (*head, "", *tail)
    places = [index for index, term in enumerate(clause) if term in wanted or not term]
    between = clause[places[0] : places[-1] + 1]
    return set(query.terms) <= set(between) and set(between) <= wanted | {""}


def _value_spans(query: ValueQuery, text: str) -> Iterator[tuple[int, int]]:
    """Yield the span of each value in a sentence that is of the kind that the query asks for."""
    if query.kind == "numbered":
        matches = re.finditer(r"\b([^\W\d]+) ?\d+(?:[.-]\d+)*\b", text)
        yield from (match.span() for match in matches if search_terms(match[1]) == query.noun)
        return
    dates = [(date.start, date.end) for date in find_dates(text)]
    dates += [m.span() for m in PARTIAL_DATE.finditer(text) if not _overlaps(m.span(), dates)]
    years = [match.span() for match in YEAR.finditer(text)]
    if query.kind in ("year", "date"):
        yield from years if query.kind == "year" else dates or years
        return
    taken = dates + [m.span() for m in ADDRESS.finditer(text) if not _overlaps(m.span(), dates)]
    if query.kind == "any":
        yield from taken
    for quantity in find_quantities(text):
        start, end = quantity.start, quantity.end
        if _overlaps((start, end), taken):
            continue
        period = PERIOD.search(text, start, end + 20)
        is_duration = period is not None and period.start() <= end + 1
        if period and is_duration:
            end = max(end, period.end())
        match query.kind:
            case "count":
                nearby = search_terms(" ".join(text[start:].split()[: len(query.noun) + 2]))
                fits = set(query.noun) <= set(nearby) and (start, end) not in years
                fits = fits and not quantity.is_money and "%" not in text[start:end]
            case "percent":
                fits = quantity.unit is not None and quantity.unit.dimension == "share"
            case "duration":
                fits = is_duration or (
                    quantity.unit is not None and quantity.unit.dimension == "length"
                )
            case "amount":
                fits = quantity.unit is not None and not is_duration
                fits = fits or re.search(r"\d[.,]\d\d", text[start:end]) is not None
            case _:
                fits = True
        if fits:
            yield start, end


def _overlaps(span: tuple[int, int], others: Sequence[tuple[int, int]]) -> bool:
    return any(span[0] < end and start < span[1] for start, end in others)
