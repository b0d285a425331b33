"""A question about a form's field, and how well a printed label matches it."""

from __future__ import annotations

import re
from collections.abc import Sequence, Set
from dataclasses import dataclass

from openvlharness.documents.labels import (
    ValueKind,
    bare_label,
    form_words,
    letters,
    same_term,
    similarity,
    split_words,
    term,
)

MIN_QUOTE_SIMILARITY = 0.75
MIN_EXACT_QUOTE_SIMILARITY = 0.88

QUOTED = re.compile(r"[\"“]([^\"”]+)[\"”]|(?<!\w)['‘](.+?)['’](?!\w)")
ASKS_FOR_VALUE = re.compile(
    r"(?:(?:on|in|to|for|at|by|from) )?(?:what|which|who|whom|whose|when|where|why|how)\b"
)
YES_OR_NO = re.compile(r"(?:is|are|was|were|has|have|does|do|did|will|should)\b")
# The words that a question's opening implies, and the kind of value that it expects.
OPENINGS: dict[str, tuple[str, ValueKind]] = {
    r"when|what (?:day|date|time)": ("date time hour", "date"),
    r"who|whom|whose": ("name by person", "name"),
    r"how many": ("number quantity total count", "number"),
    r"how much": ("amount total cost value", "number"),
    r"where": ("address location place city", "any"),
    r"why": ("reason purpose", "any"),
}
# Words that a label or a question may leave out: "Phone" is "the phone number".
IMPLIED_BY = {
    "number": "phone fax mobile page",
    "name": "company project product brand customer supplier account sponsor division department",
    "amount": "total subtotal tax balance cost discount",
}


@dataclass(frozen=True)
class LabelMatch:
    """How well a label matches a question."""

    score: float
    """From 0 to 1."""
    exact: bool = False
    """Whether the label has every word of the question that matters, and no other."""
    conflicts: bool = False
    """Whether each has a word that the other lacks, as "late fee" and "pet fee" do."""


def content_terms(text: str) -> list[str]:
    """Return the terms of a text's words, without those that name nothing."""
    fillers = form_words()["fillers"].split()
    return [term(word) for word in split_words(text) if word not in fillers]


def normalize_question(question: str) -> str:
    """Lower-case a question, expand "what's", and drop its references to the document."""
    text = " ".join(question.casefold().replace("’", "'").split())
    text = re.sub(r"^(?:please |can you |could you )+", "", text)
    text = re.sub(r"\b(what|who|when|where)'?s\b", r"\1 is", text)
    place = rf"(?:\b(?:on|in|of|from|according to) (?:this|that|the) {_documents()}\b(?! \w))"
    return re.sub(place, "", text).strip(" ?.!,")


def _documents() -> str:
    return "(?:{})".format("|".join(form_words()["documents"].split()))


@dataclass(frozen=True)
class FieldQuestion:
    """The parts of a question that say which field it asks for."""

    text: str
    terms: tuple[str, ...]
    quote: str
    """The label, if the question quotes it and sets no other condition."""
    usual_labels: tuple[str, ...]
    """The labels that answer a stock question, such as "From" for "Who sent this?"."""
    implied: frozenset[str]
    kind: ValueKind

    @classmethod
    def parse(cls, question: str) -> FieldQuestion:
        text = normalize_question(question)
        it = rf"(?:it|this|that|(?:this|that|the) {_documents()})"
        usual = next(
            (
                labels
                for pattern, labels in form_words()["intents"].items()
                if re.fullmatch(pattern.replace("{it}", it), text)
            ),
            (),
        )
        implied, kind = next(
            (
                found
                for words, found in OPENINGS.items()
                if re.search(rf"\b(?:{words})\b", text[:16])
            ),
            ("", "any"),
        )
        quoted = QUOTED.search(text)
        others = set(content_terms(QUOTED.sub("", text))) - {term("value"), term("label")}
        quote = (quoted[1] or quoted[2]) if quoted and not others else ""
        named = re.sub(
            rf"\b(?:this|that) {_documents()}\b|\bvalue (?:of|for|in)\b|next to", "", text
        )
        terms = content_terms(quote or named)
        if len(terms) > 1:
            terms = [word for word in terms if word != "to"]
        return cls(text, tuple(terms), quote, tuple(usual), frozenset(content_terms(implied)), kind)

    @property
    def asks_for_value(self) -> bool:
        """Whether it is a question that a field's value can answer, or a bare label."""
        return not YES_OR_NO.match(self.text) and bool(
            self.terms or self.usual_labels or self.quote
        )

    def match(self, label: str, context: Set[str] = frozenset()) -> LabelMatch:
        """Match a label. `context` has the terms of its headings, which it need not repeat."""
        bare = bare_label(label)
        if self.quote:
            score = max(
                similarity(self.quote, label), 0.99 * similarity(bare_label(self.quote), bare)
            )
            if score >= MIN_QUOTE_SIMILARITY:
                same_words = len(split_words(bare_label(self.quote))) >= len(split_words(bare))
                exact = score >= 0.97 or (score >= MIN_EXACT_QUOTE_SIMILARITY and same_words)
                return LabelMatch(score, exact)
        printed = content_terms(bare)
        for rank, usual in enumerate(self.usual_labels):
            if content_terms(usual) == printed:
                return LabelMatch(1 - 0.02 * rank, exact=True)
        match = self._match_terms(printed, context, bare)
        return LabelMatch(0.7 * match.score, False, match.conflicts) if self.quote else match

    def _match_terms(self, printed: Sequence[str], context: Set[str], label: str) -> LabelMatch:
        if len(printed) > 1:
            printed = [word for word in printed if word != "to"]
        missing = [a for a in self.terms if not any(same_term(a, b) for b in printed)]
        extra = [b for b in printed if not any(same_term(a, b) for a in self.terms)]
        if letters(label) == "".join(self.terms):  # OCR dropped the spaces
            return LabelMatch(0.95, exact=True)
        shared = len(self.terms) - len(missing)
        if not shared:
            return LabelMatch(0.0, conflicts=True)
        optional = set(self.implied)
        for word, heads in IMPLIED_BY.items():
            if {*self.terms} & {*printed} & {*content_terms(heads)}:
                optional.add(term(word))
        unmatched = len(missing) + len(extra)
        missing = [word for word in missing if word not in optional and word not in context]
        extra = [word for word in extra if word not in optional]
        score = shared / (shared + len(missing) + 0.6 * len(extra)) - 0.03 * unmatched
        return LabelMatch(score, not missing and not extra, bool(missing and extra))
