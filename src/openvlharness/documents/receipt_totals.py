"""The amounts at the foot of a receipt or invoice, and the arithmetic that checks its total."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import combinations, product

from openvlharness.documents.printed_values import (
    COLUMN_BREAK,
    PrintedAmount,
    PrintedLine,
    find_amounts,
)
from openvlharness.documents.receipt_terms import amount_role, find_term
from openvlharness.trajectory.sources import Basis, DerivedAnswer

TOTAL_WEIGHTS = {"total": 3, "due": 3, "sum": 2}  # by how clearly the label means the final total
CENT = Decimal("0.011")
MAX_UNPRINTED_ROUNDING = Decimal("0.05")
MAX_ADJUSTMENTS = 7
MAX_COMPARED_TOTALS = 12
MAX_TAX_SHARE = Decimal("0.4")  # of the total; a larger amount only has the tax in it
MAX_LABEL_WORDS = 8
MIN_OCR_SCORE = 0.9
AFTER_AMOUNT = re.compile(rf"(?<=\d[.,]\d\d){COLUMN_BREAK}(?=[^\W\d]{{3}})")


@dataclass(frozen=True)
class LabelledAmount:
    """The last amount on a line, with the role that its label gives it."""

    role: str
    """A key of `amounts` in the vocabulary, or "" as for a line item."""
    amount: PrintedAmount
    line: PrintedLine
    position: int
    """The line's index in the document."""
    in_summary: bool = False
    """Whether it is part of the breakdown by tax rate."""

    @property
    def value(self) -> Decimal:
        return self.amount.value

    def answer(self, explanation: str, *, doubt: str = "") -> DerivedAnswer:
        sources = (self.line.source(self.amount.text),)
        basis: Basis = "unchecked" if doubt else "quoted"
        return DerivedAnswer(self.amount.text, basis, sources, doubt or explanation)


@dataclass(frozen=True)
class ReceiptTotal:
    """The amount that was chosen as the final total, and the answer that says how sure it is."""

    printed: LabelledAmount
    answer: DerivedAnswer

    @classmethod
    def of(cls, printed: LabelledAmount, explanation: str, *, doubt: str = "") -> ReceiptTotal:
        return cls(printed, printed.answer(explanation, doubt=doubt))

    def amounts_below(self, amounts: Sequence[LabelledAmount]) -> Sequence[LabelledAmount]:
        """Return the amounts under the last line that repeats the total, other than a payment."""
        text = self.printed.amount.text
        at = [n for n, a in enumerate(amounts) if a.amount.text == text and a.role != "paid"]
        return amounts[at[-1] + 1 :] if at else ()


def labelled_amounts(lines: Sequence[PrintedLine]) -> list[LabelledAmount]:
    """Find the amount at the end of each line, and classify it by its label."""
    amounts = [find_amounts(line.text) for line in lines]
    uses_cents = sum(amount.has_cents for each in amounts for amount in each) > 1
    found: list[LabelledAmount] = []
    summary_lines = 0
    for position, (line, each) in enumerate(zip(lines, amounts, strict=True)):
        is_heading = find_term("tax_summary", line.text) or (
            find_term("tax_columns", line.text) and not each
        )
        summary_lines = 5 if is_heading else max(0, summary_lines - 1)
        money = [a for a in each if a.is_price or not uses_cents]
        if not money or len(re.findall(r"[^\W\d]{3,}", line.text[money[-1].end :])) > 1:
            continue
        label = line.text[: money[-1].start]
        if len(label.split()) > MAX_LABEL_WORDS and COLUMN_BREAK not in label:
            continue
        # Text in another column, such as the bank's details, may stand before the label.
        columns = [part for part in label.split(COLUMN_BREAK) if re.search(r"[^\W\d]", part)]
        nearest = amount_role(columns[-1]) if columns else ""
        role = amount_role(label) if nearest in ("", "tax") and len(label) < 40 else nearest
        if not re.search(r"[^\W\d]{4}", label) and not role and position and len(money) == 1:
            above = lines[position - 1].text.split(COLUMN_BREAK)[-1]
            role = "" if amounts[position - 1] or len(above.split()) > 4 else amount_role(above)
        if role == "rounding" and abs(money[-1].value) >= 1 and uses_cents:
            role = "total"  # the rounded total, and not the adjustment
        if not (uses_cents or money[-1].currency) and re.search(r"(?i)item|no\b|#|\bid\b", label):
            role = "other"
        is_breakdown = role != "subtotal" and sum(a.has_cents for a in money) > 1
        in_summary = bool(summary_lines) and (is_breakdown or role in ("", "tax"))
        found.append(LabelledAmount(role, money[-1], line, position, in_summary))
    return _with_purchases(found, len(lines))


def _with_purchases(amounts: list[LabelledAmount], end: int) -> list[LabelledAmount]:
    """Clear the role of "Colgate Total", "Gift card" and "Oil change" above the first total."""
    subtotal = next((a.position for a in reversed(amounts) if a.role == "subtotal"), 0)
    for at, each in enumerate(amounts):
        if each.role == "sum" and each.position < subtotal and not amount_role(each.line.text[:6]):
            amounts[at] = replace(each, role="")
    first = min([a.position for a in amounts if a.role in TOTAL_WEIGHTS] + [subtotal or end])
    return [
        replace(a, role="") if a.role in ("paid", "change") and a.position < first < end else a
        for a in amounts
    ]


def find_total(amounts: Sequence[LabelledAmount]) -> ReceiptTotal | None:
    """Choose the final total by its label and by the arithmetic around it."""
    amounts = [each for each in amounts if not each.in_summary]
    totals = [each for each in amounts if each.role in TOTAL_WEIGHTS]
    totals = [each for each in totals if not _is_remainder(each, totals, amounts)] or totals
    payments = _net_payments(amounts)
    if not (totals := [each for each in totals if each.value] or totals):
        guesses = [each for each in amounts if each.value in payments]
        guesses += [each for each in reversed(amounts) if each.role == "subtotal"]
        reason = "No amount is labelled as the total"
        return ReceiptTotal.of(guesses[0], "", doubt=reason) if guesses else None

    def proofs(total: LabelledAmount) -> list[str]:
        same = [each for each in totals if each.value == total.value]
        found = ["the payment"] * (total.value in payments)
        return found + ["the amounts above it"] * any(_adds_up(each, amounts) for each in same)

    def rank(total: LabelledAmount) -> tuple[int, int]:
        is_rounded = any(_is_rounded_to(total, other, amounts) for other in totals)
        score = TOTAL_WEIGHTS[total.role] + 2 * len(proofs(total)) + 2 * (total.value in payments)
        return score - 6 * is_rounded, total.position

    best = max(totals, key=rank)
    reasons = proofs(best)
    if "the payment" not in reasons:
        # The total's own label may be unreadable, while the payment still points to it.
        for each in amounts:
            is_near = 0 < abs(each.value - best.value) <= MAX_UNPRINTED_ROUNDING
            if is_near and each.role in ("", "subtotal", "rounding") and each.value in payments:
                return ReceiptTotal.of(
                    each, "It is the rounded total, and agrees with the payment."
                )
    explanation = f"It agrees with {' and '.join(reasons)}." if reasons else "It is labelled so."
    doubt = _total_doubt(best, totals, amounts, bool(reasons))
    return ReceiptTotal.of(best, explanation, doubt=doubt)


def _total_doubt(
    total: LabelledAmount,
    totals: Sequence[LabelledAmount],
    amounts: Sequence[LabelledAmount],
    is_confirmed: bool,
) -> str:
    subtotals = [each for each in amounts if each.role == "subtotal"]
    same = [each for each in totals if each.value == total.value]
    if len(subtotals) == 1 and subtotals[0].position < total.position:
        slack = MAX_UNPRINTED_ROUNDING
        is_same = abs(subtotals[0].value - total.value) <= slack
        if not is_same and not any(_adds_up(each, amounts, slack) for each in same):
            return f"The subtotal {subtotals[0].amount.text} and what follows do not add up to it"
    payments = _net_payments(amounts)
    has_change = any(each.role == "change" for each in amounts)
    if payments and total.value not in payments:
        is_near = abs(payments[0] - total.value) <= MAX_UNPRINTED_ROUNDING
        if is_near or (has_change and not is_confirmed):
            return f"The payment comes to {payments[0]}"
    if is_confirmed:
        return ""
    rivals = [each for each in totals if each.value != total.value]
    if rivals := [each for each in rivals if not _is_rounded_to(each, total, amounts)]:
        return f"{rivals[-1].amount.text} is also labelled as a total"
    items = [each.value for each in amounts if not each.role and each.position < total.position]
    if total.amount.has_cents and items and not subtotals and len(same) == 1:
        return f"The amounts above it add up to {sum(items)}"
    is_faint = len(same) == 1 and total.line.score < MIN_OCR_SCORE
    return "It is hard to read, and nothing confirms it" if is_faint else ""


def _net_payments(amounts: Sequence[LabelledAmount]) -> list[Decimal]:
    """What the customer may have paid in the end: each payment, or all of them, less the change."""
    paid = [abs(each.value) for each in amounts if each.role == "paid" and each.value]
    change = next((abs(each.value) for each in amounts if each.role == "change"), Decimal(0))
    return [value - change for value in [*paid, *[sum(paid, Decimal(0))] * (len(paid) > 1)]]


def _adds_up(
    total: LabelledAmount, amounts: Sequence[LabelledAmount], tolerance: Decimal = CENT
) -> bool:
    """Whether a total follows from the line items, or from an earlier total, and what is between.

    A tax may be included already and a sign may be unprinted, so every such reading is tried.
    """
    above = [each for each in amounts if each.position < total.position]
    items = [each for each in above if not each.role]
    starts = [each for each in above if each.role in ("subtotal", *TOTAL_WEIGHTS)]
    bases = [(each.value, each.position) for each in starts]
    if first_items := [each for each in items if not starts or each.position < starts[0].position]:
        bases.append((sum((each.value for each in first_items), Decimal(0)), -1))
    for base, position in bases:
        between = [e for e in above if e.position > position and (e.role or position >= 0)]
        options = [_signed(each) for each in between if each.value][-MAX_ADJUSTMENTS:]
        for changes in product(*options):
            is_repeat = position >= 0 and not any(changes)
            if not is_repeat and abs(base + sum(changes) - total.value) <= tolerance:
                return True
    return False


def _signed(adjustment: LabelledAmount) -> tuple[Decimal, ...]:
    """What an amount may add to a total."""
    size = abs(adjustment.value)
    if adjustment.role in ("rounding", ""):
        return Decimal(0), size, -size
    return Decimal(0), -size if adjustment.role in ("discount", "paid") else adjustment.value


def _is_rounded_to(
    total: LabelledAmount, other: LabelledAmount, amounts: Sequence[LabelledAmount]
) -> bool:
    """Whether `other` is `total` after the rounding or the tip that is printed below `total`."""
    return other.position > total.position and any(
        each.role in ("rounding", "tip") and 0 < abs(each.value) == abs(other.value - total.value)
        for each in amounts
        if each.position > total.position
    )


def _is_remainder(
    due: LabelledAmount, totals: Sequence[LabelledAmount], amounts: Sequence[LabelledAmount]
) -> bool:
    """Whether an amount due is only what is left of an earlier total after a payment."""
    return due.role == "due" and any(
        total.value - abs(each.value) == due.value != total.value
        for total in totals
        for each in amounts
        if each.role in ("paid", "") and total.position < each.position < due.position
    )


def has_several_receipts(lines: Sequence[PrintedLine]) -> bool:
    """Whether a text has two totals that each have a payment of their own, or else a subtotal."""
    # Receipts that lie side by side share their lines.
    cells = [replace(line, text=cell) for line in lines for cell in AFTER_AMOUNT.split(line.text)]
    amounts = [each for each in labelled_amounts(cells) if not each.in_summary]
    changes = [Decimal(0), *(abs(each.value) for each in amounts if each.role == "change")]
    paid = {abs(a.value) - change for a in amounts if a.role == "paid" for change in changes}

    def has_subtotal(total: LabelledAmount, after: int) -> bool:
        own = [each for each in amounts if after < each.position < total.position]
        at = next((at for at, each in enumerate(own) if each.role == "subtotal"), None)
        return at is not None and _adds_up(total, own[at:])

    totals = [each for each in amounts if each.role in TOTAL_WEIGHTS and each.value]
    return any(
        {first.value, second.value} <= paid
        or (has_subtotal(first, -1) and has_subtotal(second, first.position))
        for first, second in combinations(totals[-MAX_COMPARED_TOTALS:], 2)
        if abs(first.value - second.value) > MAX_UNPRINTED_ROUNDING
        and not _is_rounded_to(first, second, amounts)
        and not _is_remainder(second, totals, amounts)
    )


def find_amount(key: str, amounts: Sequence[LabelledAmount]) -> DerivedAnswer | None:
    """Find one of a receipt's standard amounts, such as `total`, `subtotal` or `tax`."""
    total = find_total(amounts)
    found = [each for each in amounts if each.role == key and not each.in_summary]
    if key == "total":
        return total.answer if total else None
    if key == "spent":
        return _amount_spent(total, amounts) if total else None
    if key == "due" and total and (not found or found[-1].amount.text == total.answer.text):
        return _less_payments(total, amounts)
    if key == "tax":
        limit = MAX_TAX_SHARE * abs(total.printed.value) if total else None
        found = [each for each in found if limit is None or 0 <= each.value <= limit]
        found = [each for each in found if not _is_item(each, amounts)]
        found = found or list(_summary_taxes(amounts))
    if not found:
        return None
    values = list(dict.fromkeys(each.value for each in found))
    if len(values) > 1 and key in ("tax", "discount") and max(values) * 2 != sum(values):
        parts = list({each.value: each for each in found}.values())
        sources = tuple(each.line.source() for each in parts)
        text = " + ".join(each.amount.text for each in parts)
        return DerivedAnswer(str(sum(values)), "unchecked", sources, f"It is the sum of {text}")
    if len(values) > 1 and key not in ("tax", "discount", "due"):
        return found[-1].answer("", doubt=f"{found[0].amount.text} is also labelled so")
    chosen = found[-1] if key == "due" else max(found, key=lambda each: abs(each.value))
    twice = [each for each in found if each.value == chosen.value and each.line != chosen.line]
    twice = [each for each in twice if each.role != "sum"]  # the breakdown's own total
    if key == "tax" and any(abs(each.position - chosen.position) == 1 for each in twice):
        return chosen.answer("", doubt="It is printed twice, perhaps for two taxes")
    is_unsure = key in ("subtotal", "tax") and total and total.answer.basis != "quoted"
    return chosen.answer("It is labelled so.", doubt="The total is in doubt" if is_unsure else "")


def _less_payments(total: ReceiptTotal, amounts: Sequence[LabelledAmount]) -> DerivedAnswer:
    """Return what is due where no balance is printed: the total, less the payments under it."""
    paid = [a for a in total.amounts_below(amounts) if a.role == "paid" and a.value]
    if not (paid := [each for each in paid if find_term("recorded_payment", each.line.text)]):
        return total.answer
    value = total.printed.value
    left = value - min(sum(abs(each.value) for each in paid), value)
    sources = (*total.answer.sources, *(each.line.source() for each in paid))
    why = f"No balance is printed; it is the total, {total.answer.text}, less what was paid"
    return DerivedAnswer(str(left), "unchecked", sources, why)


def _amount_spent(total: ReceiptTotal, amounts: Sequence[LabelledAmount]) -> DerivedAnswer:
    """Return what was paid: the total, with any tip under it, unless a balance is left."""
    value, text, below = total.printed.value, total.answer.text, total.amounts_below(amounts)
    if tip := next((each for each in below if each.role == "tip" and each.value), None):
        if whole := next((each for each in below if each.value == value + tip.value), None):
            return whole.answer("It agrees with the total and the tip.")
        why = f"It is the total, {text}, with the tip, {tip.amount.text}"
        sources = (*total.answer.sources, tip.line.source())
        return DerivedAnswer(str(value + tip.value), "unchecked", sources, why)
    paid = [each for each in below if each.role == "paid" and 0 < abs(each.value) < value]
    if paid and any(each.role == "due" and each.value for each in below):
        return paid[0].answer("", doubt=f"Only a part of the total, {text}, has been paid")
    return total.answer


def _is_item(tax: LabelledAmount, amounts: Sequence[LabelledAmount]) -> bool:
    """Whether a line that names a tax is a line item: it has a price and is above the subtotal."""
    is_above = any(each.role == "subtotal" and each.position > tax.position for each in amounts)
    return is_above and sum(each.has_cents for each in find_amounts(tax.line.text)) > 1


def _summary_taxes(amounts: Sequence[LabelledAmount]) -> Iterator[LabelledAmount]:
    """Yield the tax of each row of the breakdown by rate, which is its smallest amount."""
    for each in amounts:
        row = [amount for amount in find_amounts(each.line.text) if amount.has_cents]
        if each.in_summary and len(row) > 1 and (tax := min(row[-3:], key=lambda a: a.value)).value:
            yield replace(each, amount=tax)
