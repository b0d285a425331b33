"""Finding a list's rows in a document's tables or a receipt's lines, and checking their sums."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

from openvlharness.documents.extraction import NUMERIC_KINDS, WantedField
from openvlharness.documents.labels import content_terms
from openvlharness.documents.printed_values import (
    PrintedAmount,
    PrintedLine,
    doubt,
    find_amounts,
    squeeze,
)
from openvlharness.documents.receipt_terms import amount_role, find_term, item_part, standard_field
from openvlharness.documents.receipt_totals import CENT, TOTAL_WEIGHTS, LabelledAmount
from openvlharness.documents.receipts import PrintedDocument
from openvlharness.media.document import DocumentPage, TableCell
from openvlharness.trajectory.sources import DerivedAnswer, Source

SUM_ROLES = ("subtotal", *TOTAL_WEIGHTS)
WORD = re.compile(r"[^\W\d_]{3}|[\u3040-\ud7af]")
LEADING_QUANTITY = re.compile(r"([1-9]\d?|\d{3}(?= ?[xX×] )) ?[xX×*]?\s+(?=[^\W\d_]|\d{8})")
TRAILING_MARKS = re.compile(r"(?:\s+(?:[xX×*@]|à|\d{8,14}))+\s*$|^\d{8,14}\s*")

ListRow = dict[str, DerivedAnswer]
"""The cells of one row, by the name of their field. An empty cell is left out."""


@dataclass(frozen=True)
class ExtractedList:
    """The rows of a list, and what the list as a whole rests on."""

    rows: list[ListRow]
    summary: DerivedAnswer


def find_list(
    name: str, columns: Sequence[WantedField], document: PrintedDocument
) -> ExtractedList | None:
    """Find the rows of a list whose records have these fields, or return None.

    The line items of a receipt or an invoice are checked only if they add up to one of its totals.
    """
    parts = _item_parts(columns)
    rows, amounts = _table_rows(columns, parts, document)
    standard = standard_field(name)
    is_items = (standard and standard.key == "items") or {"amount", "quantity"} & {*parts.values()}
    if not (is_items and document.is_receipt):
        sources = tuple(s for row in rows[:1] for cell in row.values() for s in cell.sources)
        summary = DerivedAnswer("", "quoted", sources, "They are the rows of a table.")
        return ExtractedList(rows, summary) if rows else None
    names = [name for name, part in parts.items() if part == "description"]
    if not all(name in row and WORD.search(row[name].text) for row in rows for name in names):
        rows = []  # a till's lines only look like a table
    items = receipt_items(document)
    if "amount" not in parts.values():  # then a till's "price" is what the line cost
        parts |= {name: "amount" for name in parts if item_part(name) == "price"}
    from_lines = [_select_parts(item, columns, parts) for item, _ in items]
    readings = [(rows, amounts), (from_lines, [amount for _, amount in items])]
    checked = [check_sum(each, amounts, document) for each, amounts in readings if any(each)]
    return min(checked, key=lambda each: each.summary.basis == "unchecked", default=None)


def _item_parts(columns: Sequence[WantedField]) -> dict[str, str]:
    """Map each field's name to the part of a line item that it means, or to ""."""
    parts = {column.name: item_part(column.name) for column in columns}
    price = "unit_price" if {"amount", "quantity"} & {*parts.values()} else "amount"
    return {name: price if part == "price" else part for name, part in parts.items()}


def _table_rows(
    columns: Sequence[WantedField], parts: dict[str, str], document: PrintedDocument
) -> tuple[list[ListRow], list[Decimal]]:
    """Read the tables whose headings fit the most fields. Also return each row's last amount."""
    tables: list[tuple[dict[str, int], DocumentPage, Sequence[Sequence[TableCell]]]] = []
    for page in document.pages:
        for table in page.tables:
            places = _match_headings(columns, parts, [cell.text for cell in table.header])
            if not table.header and tables and table is page.tables[0]:  # it may run on
                places = tables[-1][0] if len(tables[-1][2][0]) == len(table.rows[0]) else {}
            if table.kind == "table" and table.rows:
                tables.append((places, page, table.rows))
    best = max((len(places) for places, _, _ in tables), default=0)
    rows, amounts = list[ListRow](), list[Decimal]()
    tables = [table for table in tables if len(table[0]) == best and 2 * best > len(columns)]
    for places, page, cells in tables:
        for row in cells:
            filled = [cell.text for cell in row if cell.text]
            if len(filled) > 1 and amount_role(filled[0]) in SUM_ROLES and len(filled[0]) < 20:
                break
            if len(filled) > 1 or (filled and len(row) == 1):
                rows.append({n: _cell(page, row[at]) for n, at in places.items() if row[at].text})
                amounts += [amount.value for amount in find_amounts(filled[-1])[-1:]]
    return rows, amounts


def _match_headings(
    columns: Sequence[WantedField], parts: dict[str, str], headings: Sequence[str]
) -> dict[str, int]:
    """Map each field's name to the only column that has its words, or else its meaning."""
    terms = [set(content_terms(heading)) for heading in headings]
    meanings = [item_part(heading) for heading in headings]
    price = "unit_price" if "amount" in meanings else "amount"
    meanings = [price if meaning == "price" else meaning for meaning in meanings]
    places: dict[str, int] = {}
    for column in columns:
        wanted, part = set(content_terms(column.name)), parts[column.name]
        for fits in (
            [squeeze(heading) == squeeze(column.name) for heading in headings],
            [each == wanted for each in terms],
            [bool(part) and each == part for each in meanings],
            [bool(wanted) and wanted <= each for each in terms],
        ):
            if sum(fits) == 1 and fits.index(True) not in places.values():
                places[column.name] = fits.index(True)
                break
    return places


def _cell(page: DocumentPage, cell: TableCell) -> DerivedAnswer:
    source = Source.in_image(page.image, cell.box, cell.text)
    return DerivedAnswer(" ".join(cell.text.split()), "quoted", (source,), "It is in that column.")


def receipt_items(document: PrintedDocument) -> list[tuple[ListRow, Decimal]]:
    """Return the parts of each priced line above a receipt's first total, with its amount.

    A till prints long names either above or below their figures. The way that names more is taken.
    """
    return max((list(_priced_items(document, offset)) for offset in (-1, 1)), key=len)


def _priced_items(document: PrintedDocument, offset: int) -> Iterator[tuple[ListRow, Decimal]]:
    end = next((each.position for each in document.amounts if each.role in SUM_ROLES), 0)
    priced = {each.position for each in document.amounts}
    for each in document.amounts:
        if each.position >= end or each.role not in ("", "discount", "shipping", "other"):
            continue
        if (each.role and not each.value) or re.match(r"(?i)\W*total", each.line.text):
            continue
        at = each.position + offset
        if item := _parse_item(each, document.lines[at] if at >= 0 and at not in priced else None):
            is_discount = each.role == "discount" and each.value > 0
            yield item, -each.value if is_discount else each.value


def _parse_item(priced: LabelledAmount, adjacent: PrintedLine | None) -> ListRow:
    """Split a line into its description, quantity, unit price and amount.

    A line of figures alone takes its description from the `adjacent` line.
    """
    line, text = priced.line, priced.line.text[: priced.amount.start]
    figures = _quantity_and_price(find_amounts(text), priced.value)
    printed = {"amount": priced.amount.text} | {part: each.text for part, each in figures.items()}
    for figure in sorted(figures.values(), key=lambda figure: -figure.start):
        text = f"{text[: figure.start]} {text[figure.end :]}"
    text = re.sub(r"^[xX×*@]\s", "", text.strip())
    if "quantity" not in printed and (leading := LEADING_QUANTITY.match(text)):
        printed["quantity"], text = leading[1], text[leading.end() :]
    item = {part: _quote(line, value) for part, value in printed.items()}
    # A short word after the quantity, such as "pcs", is its unit. Before it, "Tea" is a name.
    is_short = figures and len(text.split()) == 1 and len(text) < 5
    if not WORD.search(text) or (is_short and (item_part(text) or not line.text.startswith(text))):
        if not adjacent or not WORD.search(adjacent.text) or find_term("not_a_name", adjacent.text):
            return {}
        if sum(bool(item_part(word)) for word in adjacent.text.split()) > 1:  # the column headings
            return {}
        line, text = adjacent, adjacent.text
    return item | {"description": _quote(line, " ".join(TRAILING_MARKS.sub("", text).split()))}


def _quantity_and_price(
    numbers: Sequence[PrintedAmount], amount: Decimal
) -> dict[str, PrintedAmount]:
    """Find the two numbers of a line whose product is its amount, or a price that equals it."""
    for price in (each for each in reversed(numbers) if each.is_price):
        for quantity in numbers:
            if quantity is not price and abs(quantity.value * price.value - amount) <= CENT:
                return {"quantity": quantity, "unit_price": price}
        if price.value == amount:
            return {"unit_price": price}
    return {}


def _quote(line: PrintedLine, text: str) -> DerivedAnswer:
    return DerivedAnswer(text, "quoted", (line.source(),), "It is on the item's line.")


def _select_parts(item: ListRow, columns: Sequence[WantedField], parts: dict[str, str]) -> ListRow:
    """Pick the wanted parts of a line item. A line without a quantity is for one unit."""
    amount = item["amount"]
    if "unit_price" not in item:
        count = find_amounts(item["quantity"].text)[0].value if "quantity" in item else 1
        each = find_amounts(amount.text)[0].value / (count or 1)
        computed = replace(amount, text=f"{each:.2f}", basis="measured")
        why = "It is the amount divided by the quantity."
        item = item | {"unit_price": amount if count == 1 else replace(computed, explanation=why)}
    row = {name: item[part] for name, part in parts.items() if part in item}
    for column in columns:
        is_required = column.kind in NUMERIC_KINDS and not column.nullable
        if is_required and parts[column.name] == "quantity":
            one = DerivedAnswer("1", "measured", amount.sources, "The line has no quantity.")
            row.setdefault(column.name, one)
    return row


def check_sum(
    rows: list[ListRow], amounts: Sequence[Decimal], document: PrintedDocument
) -> ExtractedList:
    """Return the rows as a list, which is in doubt unless `amounts` add up to a printed total."""
    total = sum(amounts, Decimal(0))
    sums = [each for each in document.amounts if each.role in SUM_ROLES and not each.in_summary]
    same = next((each for each in sums if abs(each.value - total) <= CENT), None)
    after = range(same.position, sums[-1].position) if same else ()
    if same and not any(e.position in after and e.value and not e.role for e in document.amounts):
        explanation = f"They add up to {same.amount.text}."
        return ExtractedList(rows, DerivedAnswer("", "quoted", (same.line.source(),), explanation))
    reason = f"They add up to {total}" + (f", not {sums[0].amount.text}" if sums else "")
    reason = "More priced lines follow their total" if same else reason
    rows = [{name: doubt(cell, reason) for name, cell in row.items()} for row in rows]
    sources = tuple(each.line.source() for each in sums[:1])
    return ExtractedList(rows, DerivedAnswer("", "unchecked", sources, reason))
