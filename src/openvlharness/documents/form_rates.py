"""Answering "What is the VAT rate?" from the percentage in an amount's label: "VAT (20%)"."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from openvlharness.documents.field_question import FieldQuestion
from openvlharness.documents.labels import content_terms, term, word_list
from openvlharness.documents.printed_values import PrintedLine, find_amounts, printed_lines
from openvlharness.documents.receipt_terms import amount_role, standard_field
from openvlharness.media.document import DocumentPage
from openvlharness.trajectory.sources import DerivedAnswer

_NAME, _RATE = r"(?P<name>[^\W\d]+\.?(?: [^\W\d]+)?)", r"(?P<rate>\d+(?:[.,]\d+)? ?%)"
_THEN_AMOUNT = r"(?=[\W_]*(?:[A-Z]{2,3} ?)?\d|\W*$)"  # and not the rest of a sentence
RATE_IN_LABEL = (
    re.compile(rf"(?:^|\t){_NAME}[\s(@:]*{_RATE}{_THEN_AMOUNT}"),
    re.compile(rf"(?:^|\t){_RATE} {_NAME}{_THEN_AMOUNT}"),
)
RATED_AMOUNTS = ("tax", "discount", "tip", "charge")  # the "shipping rate" is an amount itself


def answer_rate(
    asked: FieldQuestion, pages: Sequence[DocumentPage], *, complete: bool
) -> DerivedAnswer | None:
    """Answer a question for a rate or a percentage, or return None.

    If `pages` are `complete` and print a tax as an amount alone, its rate is `not_found`.
    """
    words = tuple(word for word in asked.words if term(word) not in word_list("rates"))
    if not words or words == asked.words:
        return None
    rest, standard = replace(asked, words=words), standard_field(" ".join(words))
    role = standard.key if standard and standard.key in RATED_AMOUNTS else None
    lines = [line for page in pages for line in printed_lines(page)]
    rates = {
        found["rate"].replace(" ", ""): (found["name"], line.source())
        for line in lines
        for pattern in RATE_IN_LABEL
        for found in pattern.finditer(line.text)
        if rest.match(found["name"]).exact or amount_role(found["name"]) == role
    }
    text, sources = ", ".join(rates), tuple(source for _, source in rates.values())
    if len(rates) > 1:
        return DerivedAnswer(text, "unchecked", sources, "Several rates are printed")
    for name, _ in rates.values():
        if not (rest.match(name).exact or standard_field(name.lower())):  # as "Withholding tax"
            return DerivedAnswer(text, "unchecked", sources, f'It is the rate of "{name}"')
        return DerivedAnswer(text, "quoted", sources, "It is the rate in the amount's label")
    if not complete or any(page.unreadable or "%" in page.text for page in pages):
        return None
    named = [line for line in lines if amount_role(line.text) == role]
    if not (priced := [line for line in named if find_amounts(line.text)]):
        return None
    if any(map(_may_state_rate, named)):
        return None
    source = priced[0].source()
    explanation = f'No rate is printed, only the amount: "{source.quote}"'
    return DerivedAnswer("", "not_found", (source,), explanation)


def _may_state_rate(line: PrintedLine) -> bool:
    """Whether a line speaks of a rate, or has a second number, whose "%" OCR may have lost."""
    terms = content_terms(line.text.replace("per cent", "percent"))
    return len(find_amounts(line.text)) > 1 or not word_list("rates").isdisjoint(terms)
