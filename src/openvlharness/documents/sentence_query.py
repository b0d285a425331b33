"""Answering from running text: "The security deposit is 2,450 euros" for "How much is the
security deposit?", and "Pets are not allowed" for "Are pets allowed?".
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import get_args

from openvlharness.documents.passages import (
    DOCUMENT_REFERENCE,
    Terms,
    query_terms,
    search_terms,
    split_words,
)
from openvlharness.documents.sentence_changes import CHANGE, check_changes
from openvlharness.documents.sentence_values import (
    FILLER_TERMS,
    StatedKind,
    StatedValue,
    find_values,
)
from openvlharness.documents.sentences import QuotableSentence, is_prose, page_sentences
from openvlharness.documents.text_query import find_other_name
from openvlharness.media.document import DocumentPage
from openvlharness.trajectory.sources import DerivedAnswer

MAX_SENTENCE_WORDS = 70
MAX_SOURCES = 3

NUMERIC: tuple[StatedKind, ...] = ("money", "percent", "measure", "duration", "number")
ANY_KIND: tuple[StatedKind, ...] = get_args(StatedKind)
# A value of these kinds shows what it is, so its sentence need not say so.
IMPLIED_TERMS = {
    "email": frozenset(search_terms("email e-mail address")),
    "url": frozenset(search_terms("website web url address link")),
    "phone": frozenset(search_terms("phone number")),
}
PERCENT_TERMS = frozenset(search_terms("rate percent percentage"))
_VERB = "is|are|was|were|do|does|did|has|have|had|can|may|must|shall|should|will"
# Each opening of a question, and the kinds of value that answer it.
QUESTION_FORMS: tuple[tuple[str, tuple[StatedKind, ...]], ...] = (
    (r"(?:in )?(?:what|which) year", ("year",)),
    (r"(?:at )?what time", ("time",)),
    (r"(?:by |until )?when|(?:on |by )?(?:what|which) (?:date|day)", ("date", "time", "year")),
    (r"(?:for )?how (?:long|soon|quickly|old)", ("duration",)),
    (r"what (?:percent(?:age)?|share|proportion)", ("percent",)),
    (rf"how many (?P<noun>[\w -]+?(?= (?:{_VERB}|of|in|per)\b)|[\w-]+)", NUMERIC[2:]),
    (r"how much", NUMERIC),
    (r"who", ("name",)),
    (r"what(?:['’]s| is| are| was| were| will)", ANY_KIND),
    (r"(?:in |under )?(?:which|what) (?P<label>\w+)", ("number",)),
    (rf"(?!(?:{_VERB}|how|why|wh\w+)\b)(?=(?:[\w'’-]+ ?){{1,5}}\W*$)", ANY_KIND),  # a bare name
)
POLITE_OPENING = re.compile(r"^(?:(?:please|can you|could you|tell me|give me),? )+", re.IGNORECASE)
YES_OR_NO = re.compile(r"(?:is|are|was|were|am|do|does|did|has|have|can|may|will)\b", re.IGNORECASE)
MAY_I = re.compile(r"^(?:can|may) (?:i|we|you)(?: (?:have|keep|bring))?", re.IGNORECASE)
# A question with one of these compares, computes or asks for several values.
COMPLEX_QUESTION = re.compile(
    r"\b(?:not|no|never|without|except|and|or|than|between|difference|sum|average|each|every|all"
    r"|most|least|unless|before|after|more|less|fewer|over|under|above|below|left|total)\b|n['’]t",
    re.IGNORECASE,
)
NEGATION = re.compile(r"\b(?:not|no|never|nor|cannot|without)\b|n['’]t", re.IGNORECASE)
CONDITION = re.compile(r"\b(?:if|unless|provided|when|where|while|only|until)\b", re.IGNORECASE)
# In a sentence with one of these, a value may be an exception, a wish or a change.
HEDGE = re.compile(
    r"\b(?:except|whereas|but|however|instead|would|could|might|plus|proposed?|requested|asked"
    r"|increased?|decreased?|reduced?|rose|fell|grew|compared|extra|additional|\w+(?=\?)"
    r"|(?:late|default|penalty|overdue)(?=[ -](?:payment |rate of )?interest))\b",
    re.IGNORECASE,
)
NOT_CURRENT = re.compile(
    r"(?i)\b(?:previous(?:ly)?|former(?:ly)?|originally|last year|used to|example|e\.g|suppose)\b"
    r"|\bold(?= \w+ was)"
)
# "During probation the notice is a week", and "the notice is a week during probation".
_SCOPE = r"(?:during|for|in|on|at|after|before|from|under|with|as of)\b[^,.;]{1,40}"
LEADING_SCOPE, SCOPE = re.compile(rf"(?i)^{_SCOPE}"), re.compile(rf"^ {_SCOPE}")
# What may stand between a name and its value.
LINK = re.compile(
    r"\W*(?:(?:is|are|was|were|be|shall|will|of|has|have|been|set|fixed|at|amounts?|comes?|to|for"
    r"|equals?|totals?|costs?|currently|now|on|in|by|the|sum|an?|lasts?|runs?|period|term"
    r"|charged)\b\W*)*",
    re.IGNORECASE,
)
NAME_LINK = re.compile(r":|\b(?:is|are|was|were|be|by)\b")
# After one of these, a name is only part of the subject: "the interest on the deposit is ...".
PART_OF_SUBJECT = re.compile(
    r"\b(?:of|on|for|to|from|in|with|against|or|than)(?: (?:the|an?|your|this|its))?(?: \w+)? $",
    re.IGNORECASE,
)
# Before one of these, a value is only part of the answer: "500 euros for students".
VALUE_GOES_ON = re.compile(
    r"^(?:['’] ?\w+|\W{0,2}(?:\d|(?:or|to|for|per|of|times|less|more"
    r"|higher|lower|above|below)\b ?\w*))"
)
DEFINED_NAME = re.compile(r" \((?:the |hereinafter (?:the )?)?\W?([\w ]+)\W?\)")
CLAUSE_BREAK = re.compile(r"[;:]\s|, |\b(?:and|but|which|that|who|after|before|since|if|unless)\b")


@dataclass(frozen=True)
class ValueQuery:
    """A question that asks for one value: its kinds, and the terms that name it."""

    text: str
    kinds: tuple[StatedKind, ...]
    terms: frozenset[str]
    noun: Terms = ()
    """What is counted: "bytes" in "how many bytes"."""
    label: Terms = ()
    """What is numbered: "RFC" in "which RFC"."""

    @classmethod
    def parse(cls, question: str) -> ValueQuery | None:
        question = POLITE_OPENING.sub("", " ".join(question.split()))
        for form, kinds in QUESTION_FORMS:
            if match := re.match(rf"(?:{form})\b", question, re.IGNORECASE):
                parts = match.groupdict()
                noun, label = (search_terms(parts.get(name, "")) for name in ("noun", "label"))
                terms = frozenset(query_terms(question[match.end() :])) - FILLER_TERMS
                return cls(question, kinds, terms, noun, label) if terms or noun else None
        return None

    def values_in(self, sentence: str) -> Iterator[StatedValue]:
        """Yield a sentence's values of the asked kind, except those that the question gives."""
        asked = set(split_words(self.text))
        for value in find_values(sentence):
            start, end = value.start, value.end
            if self.label:
                word = re.search(r"(\w+) ?$", sentence[:start])
                if word and value.kind != "name" and search_terms(word[1]) == self.label:
                    yield StatedValue("code", word.start(), end)
            elif value.kind == "date" and self.kinds == ("year",):
                yield value
            elif value.kind in self.kinds and not asked >= set(split_words(sentence[start:end])):
                following = sentence[end:].split()[: len(self.noun) + 2]
                if set(self.noun) <= set(search_terms(" ".join([sentence[start:end], *following]))):
                    yield value

    def is_covered_by(self, sentence: str) -> bool:
        """Whether the question is one sentence, with no condition that `sentence` lacks."""
        asked = {word.lower() for word in COMPLEX_QUESTION.findall(self.text)}
        return asked <= set(split_words(sentence)) and not re.search(r"[?.] [A-Z]", self.text)


@dataclass(frozen=True)
class _Candidate:
    """A value in a sentence that has all of the question's terms."""

    text: str
    sentence: QuotableSentence
    is_named: bool
    """Whether the sentence says that this is the value of those terms."""
    is_certain: bool
    """Whether it says so without a condition or a doubt."""
    is_past: bool = False
    """Whether it is an earlier value, or only an example."""


def answer_from_sentences(question: str, pages: Sequence[DocumentPage]) -> DerivedAnswer | None:
    """Answer from the sentences of some pages, best page first. See `answer_from_quotes`."""
    return answer_from_quotes(question, [each for page in pages for each in page_sentences(page)])


def answer_from_quotes(
    question: str, sentences: Sequence[QuotableSentence]
) -> DerivedAnswer | None:
    """Answer from printed or spoken sentences, or return None if they disagree or none fits.

    The answer is `quoted` only if a sentence ties it to every term of the question.
    """
    sentences = [each for each in sentences if each.kind != "row" and is_prose(each.text)]
    sentences = [each for each in sentences if len(each.text.split()) <= MAX_SENTENCE_WORDS]
    if query := ValueQuery.parse(question):
        candidates = [each for sentence in sentences for each in _candidates(query, sentence)]
    else:
        candidates = [each for sentence in sentences for each in _verdicts(question, sentence)]
    candidates = [each for each in candidates if not each.is_past] or candidates
    candidates = [each for each in candidates if each.is_named] or candidates
    values = {each.text.casefold() for each in candidates}
    # A sentence that changes a value is left to `check_changes`.
    candidates = [c for c in candidates if not CHANGE.search(c.sentence.text)] or candidates
    if len({each.text.casefold() for each in candidates}) != 1:
        return None
    best = max(candidates, key=lambda each: each.is_certain)
    sources = tuple(dict.fromkeys(each.sentence.source for each in (best, *candidates)))
    answer = DerivedAnswer(best.text, "quoted", sources[:MAX_SOURCES], "One sentence states it")
    if not best.is_certain:
        doubt = "Its sentence has a condition, or does not tie it to the whole question"
        answer = replace(answer, basis="unchecked", explanation=doubt)
    answer = check_changes(question, answer, sentences)
    is_unsettled = best.is_past or len(values) > 1
    return None if is_unsettled and answer.text == best.text else answer


def guess_value(question: str, sentence: QuotableSentence) -> DerivedAnswer | None:
    """Return a sentence's only value of the asked kind, for a question in other words."""
    if not (query := ValueQuery.parse(question)) or sentence.kind == "row":
        return None
    if find_other_name(question, sentence.text):
        return None
    values = [value for value in query.values_in(sentence.text) if value.kind != "name"]
    if query.kinds == NUMERIC:
        values = [value for value in values if value.kind == "money"]
    if len(values) != 1 or query.kinds == ANY_KIND or not query.is_covered_by(sentence.text):
        return None
    text = sentence.text[values[0].start : values[0].end]
    if NEGATION.search(sentence.text.replace(text, "")):
        return None
    return DerivedAnswer(text, "unchecked", (sentence.source,), "It is in the closest sentence")


def _candidates(query: ValueQuery, sentence: QuotableSentence) -> Iterator[_Candidate]:
    text = sentence.text
    lacking = query.terms - {"period", *search_terms(text)}
    if lacking and lacking <= PERCENT_TERMS and lacking < query.terms:
        # "Interest of 4%" is an interest rate, but "an interest of 25% in the firm" is a share.
        named = _candidates(replace(query, terms=query.terms - lacking), sentence)
        yield from (
            each for each in named if _is_percent(each.text) and f"{each.text} in " not in text
        )
        return
    implied_kinds = {kind for kind, terms in IMPLIED_TERMS.items() if lacking <= terms}
    if not (implied_kinds and query.is_covered_by(text)):
        return
    values, asked = list(query.values_in(text)), set(split_words(query.text)[1:])
    for value in values:
        before, after = text[: value.start], text[value.end :]
        stated = text[value.start : value.end]
        clause = CLAUSE_BREAK.split(before)[-1], CLAUSE_BREAK.split(after)[0]
        if NEGATION.search(" ".join(clause)):
            continue
        if lacking:
            if value.kind in implied_kinds and lacking - {"address", "number"}:
                yield _Candidate(stated, sentence, is_named=False, is_certain=False)
            continue
        link = _link_to_name(query.terms - set(search_terms(stated)), before)
        if value.kind == "name":
            defined = DEFINED_NAME.match(after)
            is_named = bool(defined and set(search_terms(defined[1])) == query.terms)
            is_named |= bool(link and NAME_LINK.search(link))
        elif query.kinds in (NUMERIC, ANY_KIND, ("duration",)):
            is_named = link is not None or _precedes_name(query, value, after)
        else:
            is_named = _is_one_clause(query, text, stated, *clause)
        is_alone = [other.kind for other in values].count(value.kind) == 1
        is_apposition = link is not None and link.strip() == "of" and is_alone  # "a fee of $50"
        doubts = HEDGE.findall(text) + ([] if is_apposition else CONDITION.findall(text))
        if not is_apposition:
            doubts += LEADING_SCOPE.findall(before)
        if link is not None and not query.noun:
            doubts += VALUE_GOES_ON.findall(after) + ([] if is_apposition else SCOPE.findall(after))
        is_certain = is_named and asked.issuperset(split_words(" ".join(doubts)))
        is_past = not asked.issuperset(split_words(" ".join(NOT_CURRENT.findall(text))))
        is_typed = value.kind not in ("name", "number") and query.kinds != ANY_KIND
        if query.kinds == ("year",):  # of a whole date
            stated = "".join(re.findall(r"\d{4}", stated))
        if stated and (is_named or is_typed):
            yield _Candidate(stated, sentence, is_named, is_certain, is_past)


def _is_percent(text: str) -> bool:
    return any(value.kind == "percent" for value in find_values(text))


def _link_to_name(terms: frozenset[str], before: str) -> str | None:
    """Return the link, such as " is ", if the text before a value ends with the terms and that."""
    words = [w for w in re.finditer(r"[\w'’-]+", before) if terms.intersection(search_terms(w[0]))]
    if not words or not LINK.fullmatch(before, end := words[-1].end()):
        return None
    for word in reversed(words):
        if set(search_terms(before[word.start() : end])) - FILLER_TERMS == terms:
            is_part = PART_OF_SUBJECT.search(before, 0, word.start())
            return None if is_part and before[end:].strip() != "of" else before[end:]
    return None


def _precedes_name(query: ValueQuery, value: StatedValue, after: str) -> bool:
    """Whether the terms follow a value, as in "a $50 late fee" or "30 days' written notice"."""
    after = after.removeprefix(" of") if value.kind == "duration" else after
    words = takewhile(search_terms, split_words(re.split(r"[,.;]| (?:before|after)", after)[0]))
    terms = query.terms - {"period"}
    return bool(terms) and terms <= set(search_terms(" ".join(list(words)[: len(terms) + 1])))


def _is_one_clause(query: ValueQuery, sentence: str, stated: str, head: str, tail: str) -> bool:
    """Whether a value's clause has all of the query's terms, and no other term among them."""
    wanted, clause = {*query.terms, *query.noun}, (*search_terms(head), "", *search_terms(tail))
    places = [index for index, term in enumerate(clause) if term in wanted or not term]
    between = set(clause[places[0] : places[-1] + 1]) - FILLER_TERMS - {""}
    found = between.union(search_terms(stated))
    if f"and{head}" in sentence and re.match(r" (?:will |shall )?\w+ (?:on|at|in) $", head):
        found.update(search_terms(sentence)[:1])  # "the lease starts on ... and ends on ..."
    return query.terms <= found and between <= wanted


def _verdicts(question: str, sentence: QuotableSentence) -> Iterator[_Candidate]:
    """Yield "Yes" or "No" if a sentence says what a question asks, and nothing else."""
    question = DOCUMENT_REFERENCE.sub("it", MAY_I.sub("is allowed", question.strip()))
    is_simple = YES_OR_NO.match(question) and not COMPLEX_QUESTION.search(question)
    if not is_simple or sentence.kind != "sentence":
        return
    asked = search_terms(question)
    text, refusals = re.subn(r"(?i)\b(?:prohibited|forbidden)\b", "allowed", sentence.text)
    stated = search_terms(NEGATION.sub("", text))
    negations = refusals + len(NEGATION.findall(text))
    if len(set(asked)) < 2 or not set(asked) <= set(stated):
        return
    # The order tells "the tenant pays the landlord" from the reverse.
    is_same = asked == stated or (len(stated) == 2 and "allow" in asked)
    is_plain = is_same and negations < 2 and text.endswith(".") and not re.search(r"\bmay\b", text)
    # A sentence that says more is a rival with no verdict, so that the user gets the passages.
    if is_plain:
        yield _Candidate("No" if negations else "Yes", sentence, True, True)
    else:
        yield from (_Candidate(verdict, sentence, True, False) for verdict in ("Yes", "No"))
