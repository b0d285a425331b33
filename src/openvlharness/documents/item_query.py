"""Answering from a receipt's line items: what was bought, how many, and at what cost."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from statistics import fmean
from typing import Literal

from openvlharness.documents.labels import content_terms, letters, same_term
from openvlharness.documents.line_items import ListRow, check_sum, receipt_items
from openvlharness.documents.printed_values import doubt, find_amounts
from openvlharness.documents.receipt_terms import find_term
from openvlharness.documents.receipt_totals import find_total
from openvlharness.documents.receipts import PrintedDocument
from openvlharness.trajectory.sources import Basis, DerivedAnswer, Source

ItemQueryKind = Literal["cost", "unit_price", "quantity", "presence", "list", "max", "min"]

MIN_SIMILARITY = 0.5  # a cosine, or the share of the words
MAX_SIMILARITY_GAP = 0.05  # items this close to the best one are added to it
MAX_LISTED_ITEMS = 8

_NAME = r"(?!(?:it|still|left|due|owed|owing|outstanding|remaining)\b)(?P<name>[\w '-]+?)"
_BUY = r"(?P<bought>did (?:i|we|they) (?:buy|order|purchase|get|have))"
_BOUGHT = r"(?P<bought>(?:was|were) (?:bought|ordered|purchased))"
_ONE = r"(?:an?|one|each|a single)"
_EXTREME = r"(?:what|which)(?: item)? (?:is|was) the {}(?: item| thing| purchase)?"
_ENDING = re.compile(r"(?: (?:on|in) (?:the|this) (?:receipt|invoice|bill)| in total| in all)?\W*$")
FORMS: dict[str, ItemQueryKind] = {
    _EXTREME.format("most expensive"): "max",
    _EXTREME.format("(?:cheapest|least expensive)"): "min",
    rf"what(?: items)? {_BUY}|list (?:all )?the items|what are the items": "list",
    rf"what(?: items)? {_BOUGHT}": "list",
    rf"how much (?:is|was) {_ONE} {_NAME}": "unit_price",
    rf"(?:how much|what) (?:did|does) {_ONE} {_NAME} cost": "unit_price",
    rf"(?:how much (?:is|are|was|were)|what (?:is|was) the (?:total )?cost of) {_NAME}": "cost",
    rf"(?:how much|what) did (?:i|we) (?:spend on|pay for) {_NAME}(?: altogether)?": "cost",
    rf"(?:how much|what) (?:did|do|does) {_NAME} cost(?: altogether)?": "cost",
    rf"how many {_NAME} {_BOUGHT}": "quantity",
    rf"how many {_NAME}(?: {_BUY}| (?:are|were) there)?": "quantity",
    rf"(?:{_BUY}|(?:is|are|was|were) there) {_NAME}": "presence",
}


@dataclass(frozen=True)
class ItemQuery:
    """A question about the line items of a receipt."""

    kind: ItemQueryKind
    name: str
    """The item that is asked about. Empty if the question is about all of them."""
    is_purchase: bool
    """Whether the name must be an item. In "Is there a logo?", it need not be."""

    @classmethod
    def parse(cls, question: str) -> ItemQuery | None:
        text = _ENDING.sub("", question.lower().strip(), count=1)
        if not (match := next(filter(None, (re.fullmatch(form, text) for form in FORMS)), None)):
            return None
        kind, parts = FORMS[match.re.pattern], match.groupdict()
        name = re.sub(r"^(?:(?:all|the|an?|any) )+", "", parts.get("name") or "")
        if "name" in parts and not content_terms(name):
            return None
        return cls(kind, name, kind not in ("quantity", "presence") or bool(parts.get("bought")))


@dataclass(frozen=True, eq=False)
class LineItem:
    """One priced line of a receipt."""

    parts: ListRow
    value: Decimal

    @property
    def name(self) -> str:
        return self.parts["description"].text

    @cached_property
    def terms(self) -> set[str]:
        return set(content_terms(self.name))

    @property
    def amount(self) -> DerivedAnswer:
        return self.parts["amount"]

    @property
    def quantity(self) -> Decimal:
        printed = find_amounts(self.parts["quantity"].text) if "quantity" in self.parts else []
        return printed[0].value if printed and printed[0].value else Decimal(1)

    def __str__(self) -> str:
        return f"{self.name} ({self.amount.text})"


class ReceiptItems:
    """The line items of a receipt or an invoice. It has none if the document is neither.

    An answer is checked only if one priced line has exactly the name that is asked for, and all
    the lines add up to a printed total.
    """

    def __init__(self, document: PrintedDocument) -> None:
        self._document = document
        rows = receipt_items(document) if document.is_receipt else []
        self._lines = [LineItem(*row) for row in rows]
        self._voids = _find_voids(self._lines)
        voided = {*self._voids, *self._voids.values()}
        self._items = [line for line in self._lines if line not in voided]
        priced = (item for item in self._items if item.value > 0)
        self._bought = [item for item in priced if not find_term("carried_over", item.name)]
        self.names = list(dict.fromkeys(item.name for item in self._bought))

    def answer(self, query: ItemQuery) -> DerivedAnswer | None:
        """Answer a question whose item, if it has one, is named on a line. Otherwise decline."""
        if not query.name:
            return self._answer_about_all(query.kind) if self._bought else None
        wanted = set(content_terms(query.name))
        if not (named := [i for i in self._items if wanted <= i.terms]):
            return self.answer_voided(query)
        answer = self._answer_about(query.kind, named)
        if answer.basis != "unchecked" and wanted != named[0].terms:
            return doubt(answer, f"It is from the line {named[0]}")
        return answer

    def answer_voided(self, query: ItemQuery) -> DerivedAnswer | None:
        """Answer a question about an item that a later line cancels. Otherwise decline."""
        wanted = set(content_terms(query.name))
        for item, void in self._voids.items() if wanted else ():
            if not wanted <= item.terms:
                continue
            why, sources = f"{item} is cancelled by {void}", _sources([item, void])
            if others := [each for each in self._items if each.name == item.name]:
                rest = self._answer_about(query.kind, others)
                return DerivedAnswer(rest.text, "unchecked", rest.sources + sources, why)
            texts = {"presence": "No", "unit_price": _unit_price(item).text}
            return DerivedAnswer(texts.get(query.kind, "0"), "unchecked", sources, why)
        return None

    def is_unlisted(self, query: ItemQuery) -> bool:
        """Whether a question is about a purchase that is printed nowhere, not even misread."""
        printed, joined = set(content_terms(self._document.text)), letters(self._document.text)
        is_printed = all(
            (len(term) > 4 and term in joined) or any(same_term(term, each) for each in printed)
            for term in content_terms(query.name)
        )
        return query.is_purchase and bool(self.names) and not is_printed

    def answer_unlisted(self, query: ItemQuery, similarities: Mapping[str, float]) -> DerivedAnswer:
        """Answer from the items that are most like one that no line names, or list the items.

        Either is unchecked, since a till may abbreviate any name.

        Args:
            query: The question.
            similarities: The cosine of its name's embedding with that of each of `names`.
        """
        wanted, reason = content_terms(query.name), f"No line says '{query.name}'"
        scores = {
            name: max(similarities.get(name, 0), fmean(t in content_terms(name) for t in wanted))
            for name in self.names
        }
        least = max(MIN_SIMILARITY, max(scores.values()) - MAX_SIMILARITY_GAP)
        if closest := [item for item in self._bought if scores[item.name] >= least]:
            lines = " and ".join(map(str, closest))
            answer = self._answer_about(query.kind, closest)
            if query.kind == "presence":  # beer is as like wine as fruit is like bananas
                answer = replace(answer, text=f"Not by that name; the closest is {closest[0].name}")
            return doubt(answer, f"{reason}; this is from {lines}")
        more = " and more" if len(self.names) > MAX_LISTED_ITEMS else ""
        reason = f"{reason}. The items are {', '.join(self.names[:MAX_LISTED_ITEMS])}{more}"
        if total := find_total(self._document.amounts):
            reason = f"{reason}, and the total is {total.answer.text}"
        text = {"presence": "No", "quantity": "0"}.get(query.kind, "Not found in the text")
        return DerivedAnswer(text, "unchecked", (), reason)

    def _answer_about(self, kind: ItemQueryKind, items: Sequence[LineItem]) -> DerivedAnswer:
        first, lines, sources = items[0], " and ".join(map(str, items)), _sources(items)
        if kind in ("presence", "quantity") and not any(item in self._bought for item in items):
            text = "No" if kind == "presence" else "0"
            return DerivedAnswer(text, "unchecked", sources, f"Nothing is charged for {lines}")
        if kind == "presence":
            return self._checked("Yes", "quoted", items, f"It lists {lines}.")
        if kind == "unit_price":
            return doubt(_unit_price(first), f"It is the price of one, from {first}")
        if kind == "quantity":
            count = str(sum(item.quantity for item in items if item.value > 0))
            if len(items) == 1 and {"quantity", "unit_price"} <= {*first.parts} and count.isdigit():
                return self._checked(count, "quoted", items, f"It is the quantity of {first}.")
            # A number before a name may also be its place on a menu, or a weight.
            return DerivedAnswer(count, "unchecked", sources, f"It is the quantity of {lines}")
        if len(items) > 1:
            total = sum((item.value for item in items), Decimal(0))
            return DerivedAnswer(str(total), "unchecked", sources, f"It is the sum of {lines}")
        following = self._items[self._items.index(first) + 1 :][:1]
        if first.value > 0 and following and following[0].value < 0:
            why = f"The next line, {following[0]}, may reduce it"
            return DerivedAnswer(first.amount.text, "unchecked", _sources([first, *following]), why)
        return self._checked(first.amount.text, "quoted", items, "It is on the item's line.")

    def _answer_about_all(self, kind: ItemQueryKind) -> DerivedAnswer:
        if kind == "list":
            names = ", ".join(self.names)
            return self._checked(names, "quoted", self._bought, "They are the priced lines.")
        choose = max if kind == "max" else min
        best = choose(self._bought, key=lambda item: item.value)
        answer = self._checked(best.name, "measured", [best], f"It cost {best.amount.text}.")
        by_unit = choose(self._bought, key=lambda item: item.value / item.quantity)
        if tied := [i for i in self._bought if i.value == best.value and i.name != best.name]:
            return doubt(answer, f"{tied[0]} cost the same")
        if by_unit.name != best.name:
            return doubt(answer, f"That is by the line's amount; for one unit it is {by_unit.name}")
        return answer

    def _checked(
        self, text: str, basis: Basis, items: Sequence[LineItem], explanation: str
    ) -> DerivedAnswer:
        answer = DerivedAnswer(text, basis, _sources(items), explanation)
        summary = check_sum([], [line.value for line in self._lines], self._document).summary
        if self._document.has_several_receipts or self._document.is_refund:
            return doubt(answer, "There seem to be several receipts, or a refund")
        if summary.basis == "unchecked":
            return doubt(answer, f"Some lines may be misread. {summary.explanation}")
        for item in items:
            if item.parts["description"].sources != item.amount.sources:
                return doubt(answer, f"{item.amount.text} is on the line next to {item.name}")
        return answer


def _find_voids(lines: Sequence[LineItem]) -> dict[LineItem, LineItem]:
    """Map each cancelled line to the later one that takes its whole amount off again."""
    voids: dict[LineItem, LineItem] = {}
    for at, void in enumerate(lines):
        same = [each for each in lines[:at] if each.value == -void.value > 0 and each not in voids]
        named = [each for each in same if each.terms <= void.terms]
        if cancelled := named or (same if find_term("void", void.name) else []):
            voids[cancelled[-1]] = void
    return voids


def _unit_price(item: LineItem) -> DerivedAnswer:
    if item.quantity == 1:
        return item.amount
    computed = replace(item.amount, text=f"{item.value / item.quantity:.2f}")
    return item.parts.get("unit_price", computed)


def _sources(items: Sequence[LineItem]) -> tuple[Source, ...]:
    return tuple(source for item in items for source in item.amount.sources)
