"""A question about a form's field, and how well a printed label matches it."""

from __future__ import annotations

import re
from collections.abc import Sequence, Set
from dataclasses import dataclass
from itertools import pairwise

from openvlharness.documents.labels import (
    ValueKind,
    are_related,
    bare_label,
    content_terms,
    content_words,
    form_words,
    label_terms,
    same_term,
    similarity,
    split_words,
    term,
    word_list,
)

MIN_QUOTE_SIMILARITY = 0.75
MIN_EXACT_QUOTE_SIMILARITY = 0.88
MIN_LOOSE_SCORE = 0.45
# The cosine that a loose match needs if it shares no word with the question, or only some.
MIN_COSINE, MIN_PARTIAL_COSINE = 0.42, 0.55
MIN_SYNONYM_COSINE = 0.75  # if it has the noun of the question, but another word before that

QUOTED = re.compile(r"[\"“«`]([^\"”»`]+)[\"”»`]|(?<!\w)['‘](.+?)'(?!\w)")
YES_OR_NO = re.compile(r"(?:is|are|was|were|has|have|does|do|did|will|should)\b")
POLITE_OPENING = re.compile(
    r"^(?:(?:please|kindly|hi|hey|(?:can|could|would|do) you|i(?:'d| would)? (?:need|want|like)"
    r"(?: to)?|tell me|let me know|know|see|look (?:up|at)|find out|check (?=if|whether)"
    r"|(?:name|state|list|report|copy|note|return|get|type|write)(?: out| down)?(?= the | wh))"
    r"\b[ ,]*)+"
)
# The words that a question's opening implies, and the kind of value that it expects.
OPENINGS: dict[str, tuple[str, ValueKind]] = {
    r"when|what (?:day|date|time)": ("date time hour", "date"),
    r"who|whom|whose": ("name by person", "name"),
    r"how many": ("number quantity total count", "number"),
    r"how much": ("amount total cost value money", "number"),
    r"how long": ("duration length period", "number"),
    r"where": ("address location place city", "name_or_address"),
    r"why": ("reason purpose", "any"),
}
# The kind of value that a question's last word expects.
HEAD_KINDS: dict[str, ValueKind] = {
    term("date"): "date",
    term("number"): "identifier",
    term("email"): "email",
    **{term(word): "number" for word in ("phone", "fax", "mobile", "cost", "amount", "total")},
}
# Words that a label or a question may leave out: "Phone" is "the phone number".
IMPLIED_BY = {
    "number": "phone fax mobile page flight seat gate room policy serial model passport apartment",
    "name": "company project product brand customer supplier sponsor division department device",
    "amount": "total subtotal tax balance cost discount",
    "phone": "mobile",
    "count": "page",
}


@dataclass(frozen=True)
class LabelMatch:
    """How well a label matches a question."""

    score: float
    """From 0 to 1. It is 0 if the label is not worth considering."""
    exact: bool = False
    """Whether the label has every word of the question that matters, and no other."""
    excluded: bool = False
    """Whether it plainly names another field, as "Work phone" does for "the home phone"."""


def normalize_question(question: str) -> str:
    """Lower-case a question, and drop its polite words and its references to the document."""
    text = " ".join(question.casefold().replace("’", "'").split())
    text = re.sub(r"\b(what|who|when|where)'?s\b", r"\1 is", text)
    place = rf"\b(?:on|in|of|from|according to|based on) (?:this|that|the) {_documents()}\b(?! \w)"
    text = re.sub(rf"{place}|\b(?:please|thanks)\W*$", "", text).strip(" ?.!,")
    return re.sub(r"^(?:if|whether)\b", "is", POLITE_OPENING.sub("", text))


def _documents() -> str:
    return "(?:{})".format("|".join(form_words()["documents"].split()))


@dataclass(frozen=True)
class FieldQuestion:
    """The parts of a question that say which field it asks for."""

    text: str
    words: tuple[str, ...]
    """The words that name the field."""
    quote: str
    """The label, if the question quotes it."""
    conditions: tuple[str, ...]
    """The terms outside the quote."""
    usual_labels: tuple[str, ...]
    """The labels that answer a stock question, such as "From" for "Who sent this?"."""
    implied: frozenset[str]
    kind: ValueKind

    @classmethod
    def parse(cls, question: str) -> FieldQuestion:
        text = normalize_question(question)
        it = rf"(?:it|this|that|(?:this|that|the) {_documents()})"
        intents = form_words()["intents"].items()
        usual = [labels for key, labels in intents if re.fullmatch(key.replace("{it}", it), text)]
        quoted = QUOTED.search(text)
        quote = (quoted[1] or quoted[2]) if quoted else ""
        carriers = rf"\b(?:this|that) {_documents()}\b|{form_words()['carriers']}"
        named = re.sub(carriers, " ", QUOTED.sub(" ", text))
        words = _without_to(content_words(quote or named))
        conditions = set(content_terms(named) if quote else ()) - word_list("around_quotes")
        head = term(words[-1]) if words and not words[-1].endswith("ed") else ""
        implied, kind = next(
            (found for key, found in OPENINGS.items() if re.search(rf"\b(?:{key})\b", text[:16])),
            ("", HEAD_KINDS.get(head, "any")),
        )
        return cls(
            text,
            tuple(words),
            quote,
            tuple(conditions),
            tuple(usual[0] if usual else ()),
            frozenset(content_terms(implied)),
            kind,
        )

    @property
    def terms(self) -> list[str]:
        return [term(word) for word in self.words]

    @property
    def is_yes_or_no(self) -> bool:
        return bool(YES_OR_NO.match(self.text))

    def match(self, label: str, context: Set[str] = frozenset(), cosine: float = 0) -> LabelMatch:
        """Match a label.

        Args:
            label: The label as it is printed.
            context: The terms of its headings, which it need not repeat.
            cosine: The similarity of its embedding to the question's, if that is known.
        """
        bare = bare_label(label)
        if self.quote:
            name = bare_label(self.quote)
            score = max(similarity(self.quote, label), 0.99 * similarity(name, bare))
            if score >= MIN_QUOTE_SIMILARITY:
                same_words = len(split_words(name)) >= len(split_words(bare))
                exact = score >= 0.97 or (score >= MIN_EXACT_QUOTE_SIMILARITY and same_words)
                if exact or not self._match_words(bare, context, 0).excluded:
                    return LabelMatch(score, exact and context >= set(self.conditions))
            match = self._match_words(bare, context, 0)
            score = 0.7 * match.score if match.score > 0.6 else 0
            return LabelMatch(score, excluded=match.excluded)
        for rank, usual in enumerate(self.usual_labels):
            if content_terms(usual) == content_terms(bare):
                return LabelMatch(1 - 0.02 * rank, exact=True)
        match = self._match_words(bare, context, cosine)
        if not match.exact and "(" in label:  # the question may repeat the remark
            whole = self._match_words(label, context, 0)
            return whole if whole.exact else match
        return match

    def _match_words(self, label: str, context: Set[str], cosine: float) -> LabelMatch:
        words = _without_to(content_words(label))
        asked, printed = self.terms, [term(word) for word in words]
        if not asked or not printed:
            return LabelMatch(0.0)
        missing = [a for a in asked if not any(same_term(a, b) for b in printed)]
        extra = [b for b in printed if not any(same_term(a, b) for a in asked)]
        if missing and "".join(words) == "".join(self.words):  # "user name", or OCR lost a space
            return LabelMatch(0.97, exact=True)
        shared = [a for a in asked if a not in missing]
        implied = (w for w, heads in IMPLIED_BY.items() if {*shared} & {*content_terms(heads)})
        optional = self.implied.union(map(term, implied))
        if all(not word_list("qualifiers").isdisjoint(each) for each in (missing, extra)):
            return LabelMatch(0.0, excluded=True)
        penalty = 0.03 * (len(missing) + len(extra))
        missing = [a for a in missing if a not in optional and not (shared and a in context)]
        extra = [b for b in extra if b not in optional]
        if shared and not missing and not extra:
            return LabelMatch(1 - penalty, exact=True)

        related = [a for a in missing if any(are_related(a, b) for b in printed)]
        extra = [b for b in extra if not any(are_related(a, b) for a in related)]
        missing = [a for a in missing if a not in related]
        is_synonym = cosine >= MIN_SYNONYM_COSINE
        is_other_kind = not is_synonym and _has_other_modifier(asked, printed, missing, extra)
        if is_other_kind or _names_another_field(missing, extra, printed):
            return LabelMatch(0.0, excluded=True)
        matched = len(shared) + 0.7 * len(related)
        score = matched / (len(shared) + len(related) + len(missing) + 0.6 * len(extra) or 1)
        if not matched:
            is_plausible = cosine >= MIN_COSINE
        elif missing and extra:
            is_plausible = score > 0.5 or cosine >= MIN_PARTIAL_COSINE
        else:
            is_plausible = score >= MIN_LOOSE_SCORE or cosine >= MIN_COSINE
        return LabelMatch(max(0.01, (score + cosine) / 2 - penalty / 2) if is_plausible else 0.0)


def _without_to(words: Sequence[str]) -> list[str]:
    """Drop "to", unless it is the whole label."""
    return [word for word in words if word != "to" or len(words) == 1]


def _has_other_modifier(
    asked: list[str], printed: list[str], missing: list[str], extra: list[str]
) -> bool:
    """Whether a label has a question's noun after another word: "Late fee" for "the pet fee"."""
    return any(
        noun == printed[-1] and modifier in missing and other in extra
        for modifier, noun in pairwise(asked)
        for other in printed[-2:-1]
    )


def _names_another_field(missing: list[str], extra: list[str], printed: list[str]) -> bool:
    """Whether a label lacks a word of the question that tells fields apart.

    Embeddings cannot decide this: "fax" is closer to "phone" than most of its paraphrases are.
    """
    if any(word in word_list("operators") or word.isdigit() for word in missing):
        return True
    known = label_terms().intersection(missing)
    if label_terms().intersection(extra):
        return bool(known)
    if extra:
        return bool(known - word_list("general"))
    is_general = word_list("general").issuperset(printed)
    return is_general and bool(known - word_list("people") - word_list("general"))
