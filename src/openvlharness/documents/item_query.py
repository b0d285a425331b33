"""Answering what an item cost from the lines of a receipt or an invoice."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from decimal import Decimal
from statistics import fmean

from openvlharness.documents.labels import content_terms, letters, same_term
from openvlharness.documents.line_items import check_sum, receipt_items
from openvlharness.documents.printed_values import doubt
from openvlharness.documents.receipt_totals import find_total
from openvlharness.documents.receipts import PrintedDocument
from openvlharness.trajectory.sources import DerivedAnswer

MIN_SIMILARITY = 0.5  # a cosine, or the share of the words
MAX_SIMILARITY_GAP = 0.05  # items this close to the best one are added to it
MAX_LISTED_ITEMS = 8
ITEM_COST = re.compile(
    r"(?:how much (?:is|are|was|were)|what (?:is|was) the (?:total )?cost of"
    r"|(?:how much|what) did (?:i|we) (?:spend on|pay for)|(?:how much|what) (?:did|do)(?=.* cost))"
    r"(?: all)?(?: the)? (?!(?:an?|one|each|it|still|left|due|owed|owing|outstanding|remaining)\b)"
    r"(?P<item>[\w '-]+?)(?: cost)?"
    r"(?: in total| in all| altogether)?[?.]?"
)


def asked_item(question: str) -> str:
    """Return the item whose cost is all that a question asks for, or ""."""
    match = ITEM_COST.fullmatch(question.lower())
    return match["item"] if match and content_terms(match["item"]) else ""


def item_names(document: PrintedDocument) -> list[str]:
    """Return the distinct descriptions of a receipt's line items."""
    items = receipt_items(document) if document.is_receipt else ()
    return list(dict.fromkeys(item["description"].text for item, _ in items))


def find_item_cost(name: str, document: PrintedDocument) -> DerivedAnswer | None:
    """Find what a receipt charges for an item: the amounts of the lines that name it, added up.

    It is `quoted` only if one priced line has exactly that name, and all of them add up to a total.
    """
    wanted = set(content_terms(name))
    named = [each for each in item_names(document) if wanted <= set(content_terms(each))]
    if not (wanted and named):
        return None
    cost = _cost_of(named, document)
    is_partial = len(cost.sources) == 1 and wanted != set(content_terms(named[0]))
    return doubt(cost, f"It is the amount for {named[0]}") if is_partial else cost


def _cost_of(names: Collection[str], document: PrintedDocument) -> DerivedAnswer:
    """Add up the lines that have one of some descriptions."""
    items = receipt_items(document)
    named = [(item, value) for item, value in items if item["description"].text in names]
    if len(named) > 1:
        lines = " and ".join(f"{i['description'].text} ({i['amount'].text})" for i, _ in named)
        sources = tuple(item["amount"].sources[0] for item, _ in named)
        total = sum((value for _, value in named), Decimal(0))
        return DerivedAnswer(str(total), "unchecked", sources, f"It is the sum of {lines}")
    ((item, _),) = named
    if item["description"].sources != item["amount"].sources:
        return doubt(item["amount"], f"It is on the line next to {item['description'].text}")
    return check_sum([item], [value for _, value in items], document).rows[0]["amount"]


def is_printed_in(name: str, document: PrintedDocument) -> bool:
    """Whether a document has every word of a name, if only misread or joined to other words."""
    printed, joined = set(content_terms(document.text)), letters(document.text)
    return all(
        (len(term) > 4 and term in joined) or any(same_term(term, each) for each in printed)
        for term in content_terms(name)
    )


def answer_unlisted_item(
    name: str, document: PrintedDocument, similarities: Mapping[str, float]
) -> DerivedAnswer:
    """Give the cost of the items that are most like one that no line names, or list the items.

    Either is unchecked, since a till may abbreviate any name.

    Args:
        name: The item that was asked for.
        document: A receipt that has line items.
        similarities: The cosine of the name's embedding with that of each of `item_names`.
    """
    names, wanted, reason = item_names(document), content_terms(name), f"No line says '{name}'"
    scores = {
        each: max(similarities.get(each, 0), fmean(t in content_terms(each) for t in wanted))
        for each in names
    }
    least = max(MIN_SIMILARITY, max(scores.values()) - MAX_SIMILARITY_GAP)
    if closest := [each for each in names if scores[each] >= least]:
        cost = _cost_of(closest, document)
        how = cost.explanation if len(cost.sources) > 1 else f"This is the amount for {closest[0]}"
        return doubt(cost, f"{reason}. {how}")
    listed = ", ".join(names[:MAX_LISTED_ITEMS]) + " and more" * (len(names) > MAX_LISTED_ITEMS)
    reason = f"{reason}. The items are {listed}"
    if total := find_total(document.amounts):
        reason = f"{reason}, and the total is {total.answer.text}"
    return DerivedAnswer("Not found in the text", "unchecked", (), reason)
