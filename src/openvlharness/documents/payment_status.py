"""Deciding whether an invoice is paid, by its balance due or a mark such as "PAID"."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from openvlharness.documents.printed_values import COLUMN_BREAK, fold
from openvlharness.documents.receipt_terms import find_term
from openvlharness.documents.receipt_totals import find_total
from openvlharness.documents.receipts import PrintedDocument
from openvlharness.media.document import DocumentPage
from openvlharness.trajectory.sources import Basis, DerivedAnswer, Source

NO_STATUS_PRINTED = "No balance due or PAID mark is printed"
PAID_FIELD = re.compile(
    r"(?:is |was )?(?:invoice |bill )?(?:is |fully )?(?:paid|settled)(?: in full)?"
)
PAID_QUESTION = re.compile(
    r"(?:is|was|has) (?:it|this|(?:this|the) (?:invoice|bill))(?: already)?(?: been)?(?: fully)?"
    r" (?:paid|settled)(?: yet| in full| already)?\W*",
    re.IGNORECASE,
)
PAYMENT_NOTE = re.compile(
    r"^\W*paid (?:by|with|via)\b(?!.*\d[.,]\d\d)|\b(?:was|been) (?:paid|settled) in full\b"
    r"|\b(?:invoice|bill) (?:was|has been) (?:paid|settled)\b",
    re.IGNORECASE,
)
PAYMENT_STAMP = re.compile(
    r"\W*(?:(?P<bare>(?-i:PAID))\W*|paid\W+(?:on )?(?:[a-z]{3,9} )?\d+[ ./,-].*"
    r"|payment received\W*(?:with thanks|thank you|on \w+ \d|on \d).*)",
    re.IGNORECASE,
)
CONDITION = re.compile(r"\b(?:until|if|once|unless|when|not)\b", re.IGNORECASE)
OTHER_PAYMENT = re.compile(
    r"(?i)^\W*(?:your |the )?(?:deposit|(?:previous|prior|earlier|last) (?:invoice|bill))\b"
)
PAYMENT_MARK = re.compile(
    r"[ *]*(?P<status>(?:payment )?status\W*)?"
    r"(?:(?P<open>unpaid|not paid|overdue|part(?:ial)?ly paid)"
    r"|paid(?: in full)?(?:\W*(?:with thanks|thank you)| on \d.*)?)[ *.!]*"
)


def answer_whether_paid(question: str, pages: Sequence[DocumentPage]) -> DerivedAnswer | None:
    """Answer "Has this invoice been paid?", or decline."""
    if not (PAID_QUESTION.fullmatch(question) and (document := PrintedDocument(pages)).is_receipt):
        return None
    return is_paid(document) or DerivedAnswer(
        "Not found in the text", "unchecked", (), NO_STATUS_PRINTED
    )


def is_paid(document: PrintedDocument) -> DerivedAnswer | None:
    """Answer "Yes" or "No", or return None if nothing that is printed says which."""
    amounts = document.amounts
    payments = [each for each in amounts if each.role == "paid" and each.value]
    signs = list(_marks(document))
    for due in [each for each in amounts if each.role == "due"][-1:]:
        # A till prints what is due, and then how it was paid.
        if all(each.position < due.position for each in payments):
            signs.append((due.value <= 0, due.line.source()))
    if signs:
        sources = tuple(source for _, source in signs)
        printed = " and ".join(f'"{source.quote}"' for source in sources)
        is_sure = len({paid for paid, _ in signs}) == 1 and not document.has_several_receipts
        # A balance that was due when it was printed is outdated by a note of the payment.
        if not signs[0][0] and (notes := list(_notes(document))):
            why = f'It says "{notes[0].quote}", but also {printed}'
            return DerivedAnswer("Yes", "unchecked", (notes[0], *sources), why)
        basis: Basis = "measured" if is_sure else "unchecked"
        return DerivedAnswer("Yes" if signs[0][0] else "No", basis, sources, f"It says {printed}")
    total = find_total(amounts)
    if payments and total and sum(abs(each.value) for each in payments) >= total.printed.value:
        reason = "A payment covers the total, but no balance or PAID mark is printed"
        return DerivedAnswer("Yes", "unchecked", (payments[0].line.source(),), reason)
    return None


def _notes(document: PrintedDocument) -> Iterator[Source]:
    """Yield the lines that seem to record the payment, other than labels of an amount."""
    # The year in "Paid 9 Jan 2025" may have been taken for an amount.
    payments = [each for each in document.amounts if each.role == "paid"]
    priced = {each.position for each in payments if each.amount.is_price}
    for at, line in enumerate(document.lines):
        is_stamp = not priced & {at, at + 1} and _has_stamp(line.text.split(COLUMN_BREAK))
        is_other = CONDITION.search(line.text) or OTHER_PAYMENT.search(line.text)
        if (is_stamp or PAYMENT_NOTE.search(line.text)) and not is_other:
            yield line.source()


def _has_stamp(cells: list[str]) -> bool:
    """Whether a stamp has landed on a line. In "Freight | PAID" and "PAID | 0" it is a field."""
    stamp = next(filter(None, map(PAYMENT_STAMP.fullmatch, cells)), None)
    if not stamp or len(cells) > 2:
        return False
    return not stamp["bare"] or any(len(cell.split()) > 1 for cell in cells)


def _marks(document: PrintedDocument) -> Iterator[tuple[bool, Source]]:
    """Yield whether each mark says paid, and its place. "Paid" over or before an amount is none."""
    priced = {each.position for each in document.amounts if each.role == "paid"}
    for at, line in enumerate(document.lines):
        cells = line.text.split(COLUMN_BREAK)
        if len(cells) > 2 or priced & {at, at + 1} or OTHER_PAYMENT.search(line.text):
            continue
        for cell in cells:
            mark = PAYMENT_MARK.fullmatch(fold(cell))
            # In "Deposit | PAID" it is a value, and a bare "Paid" may label an empty field.
            is_alone = all(each is cell or find_term("documents", each) for each in cells)
            is_stamp = cell.isupper() or fold(cell).strip(" :") != "paid"
            has_status = cells[0] is not cell and "status" in cells[0].lower()
            if mark and (mark["status"] or has_status or (is_alone and is_stamp)):
                yield not mark["open"], line.source()
