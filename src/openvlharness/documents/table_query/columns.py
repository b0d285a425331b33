"""What a column of a table holds: scaled amounts, a running total, rates or times of day."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import combinations, pairwise

from openvlharness.base.numerals import SCALE_WORDS
from openvlharness.documents.table_query.data import (
    HEADER,
    SECTION,
    TableData,
    table_words,
    word_list,
)

MIN_DISTINCT_STEPS = 3
"""How many different steps show that a column is a running total, whatever its heading."""
_CURRENCY = r"(?:[$£€¥₹]|\b(?:usd|eur|gbp|chf))"
_SCALE = re.compile(
    rf"(?P<lead>\bin |\(|{_CURRENCY} ?)?(?<!\d )(?P<word>(?:thousand|[mb]illion|trillion"
    rf"|lakh|crore)(?=s?\b)|(?<![\d,.])['’]?000(?=['’]?s?\b)|(?<=in )1,000|\b(?:bn|mn)\b)"
    rf"|(?P<money>{_CURRENCY}) ?['’]?(?P<letters>k|mm?|mn|bn?)\b"
)
_SHORT_SCALES = {"k": "thousand", "m": "million", "b": "billion"}
_NOT_SCALED = re.compile(r"%|\b(?:per|percent\w*|ratio|margin|eps)\b")
_DIVISOR = re.compile(r"(?:\bper\b|/(?!\d))(?:(?! in )[^(),])*")
_NOT_A_TOTAL = re.compile(
    r"/ ?[a-z]|\b(?:per|average|avg|mean|median|unit|number|except"
    r"|return on (?:equity|assets|capital|sales|investment)"
    r"|(?:debt|price|loans?|costs?|assets|sales|income)[ -]to)\b"
)
_CLOCK = re.compile(r"(\d\d?):([0-5]\d) ?(?:([ap])\.?m\.?)?", re.IGNORECASE)


@dataclass(frozen=True)
class PrintedScale:
    """The scale that a heading or a caption gives its numbers, as "Rent (£000)" does."""

    word: str
    currency: str
    is_certain: bool = field(compare=False)
    """False if a caption's scale may be that of the table's other numbers only."""

    @property
    def factor(self) -> int:
        return SCALE_WORDS[self.word]


def find_scale(data: TableData, row: int, column: int) -> PrintedScale | None:
    """Return the scale of a cell that does not print its own."""
    quantity, heading = data.quantities.get((row, column)), data.headings[column]
    label = data.texts[row][data.name_column]
    if not quantity or quantity.scale > 1 or "%" in data.texts[row][column]:
        return None
    for text in (label, heading, data.table.unit):
        if scale := _parse_scale(text, is_certain=True, is_prose=text == label):
            return scale
        if _NOT_SCALED.search(text.casefold()):
            return None
    is_certain = _has_title_scale(data, row, column)
    return _parse_scale(data.table.title, is_certain=is_certain, is_prose=True)


def _has_title_scale(data: TableData, row: int, column: int) -> bool:
    """Return whether a title's scale is surely a cell's. It is not that of staff or of a price."""
    title = data.table.title.casefold()
    if data.is_chart or not data.has_like_columns:
        return data.is_chart and "except" not in title
    names = [data.texts[row][data.name_column].casefold(), data.headings[column].casefold()]
    context = " ".join([*names, data.labels[SECTION][row].casefold()])
    if "except" in title or _NOT_A_TOTAL.search(context):
        return False
    # Places by year measure one thing, which only the title names.
    is_by_year = HEADER in data.periods or data.headings[column].isdigit()
    if is_by_year and data.name_column in data.columns_headed(word_list("place_headings")):
        return True
    last_words = [word for name in names for word in re.findall(r"[a-z]+", name)[-1:]]
    return not word_list("scaled_amounts").isdisjoint(last_words)


def _parse_scale(text: str, *, is_certain: bool, is_prose: bool) -> PrintedScale | None:
    for match in _SCALE.finditer(_DIVISOR.sub("", text.casefold())):
        if is_prose and not (match["lead"] or match["money"]):
            continue  # "Millions lack insurance"
        word = match["word"] or match["letters"]
        word = word if word in SCALE_WORDS else _SHORT_SCALES.get(word[0], "thousand")
        sign = re.search(r"[A-Z]{0,2}[$£€¥₹]", text)
        return PrintedScale(word, sign[0] if sign else "", is_certain)
    return None


def is_headed(data: TableData, column: int, name: str) -> bool:
    """Return whether a column's heading matches one of the `headings` in `words.yaml`."""
    pattern = table_words()["headings"][name].replace("| ", "|")
    return bool(re.search(rf"\b(?:{pattern})\b", data.headings[column].casefold()))


def running_rows(data: TableData, column: int) -> list[int]:
    """Return the rows of a running total, such as a balance, from the earliest to the latest.

    It is empty unless the other cells of each row explain the step from the row before.
    """
    rows = [r for r in range(len(data.texts)) if (r, column) in data.quantities]
    rows = [r for r in rows if r not in data.totals]
    for order in (rows, rows[::-1]):
        steps = {
            row: abs((data.value(row, column) or 0) - (data.value(before, column) or 0))
            for before, row in pairwise(order)
        }
        if not all(step in _movements(data, row, column) for row, step in steps.items()):
            continue
        moves = [step for step in steps.values() if step]
        if len(set(moves)) >= MIN_DISTINCT_STEPS:
            return order
        # Fewer steps may be a coincidence, so the heading and the dates must agree with them.
        days = _days_between(data, order)
        is_plain = any(days) and all(len(_movements(data, r, column)) == 1 for r in order)
        is_enough = len(moves) >= (1 if is_plain else 2)
        if is_enough and is_headed(data, column, "running") and min(days, default=0) >= 0:
            return order
    return []


def _days_between(data: TableData, rows: list[int]) -> list[int]:
    """Return roughly how many days each dated row comes after the one before it."""
    periods = next((dates for axis, dates in data.periods.items() if axis >= 0), {})
    dates = [periods[row] for row in rows if row in periods]
    year = 12 * 31
    days = [year * (y or 0) + 31 * ((month or 0) % 20) + (day or 0) for y, month, day in dates]
    steps = [later - earlier for earlier, later in pairwise(days)]
    if all(y for y, _, _ in dates):
        return steps
    return [(step + year // 2) % year - year // 2 for step in steps]  # January follows December


def _movements(data: TableData, row: int, column: int) -> set[Decimal]:
    """Return the amounts by which a row may move a balance: one other cell, or two netted."""
    others = [abs(v) for c in data.value_columns if c != column and (v := data.value(row, c))]
    netted = (abs(a + sign * b) for a, b in combinations(others, 2) for sign in (1, -1))
    return {*others, *netted} or {Decimal(0)}


def is_statement(data: TableData) -> bool:
    """Return whether a table has a column of transactions, such as "Paid out" or "Amount"."""
    names = ("outgoing", "incoming", "amount")
    return any(is_headed(data, column, name) for column in data.value_columns for name in names)


def is_owed_per_invoice(data: TableData, column: int) -> bool:
    """Return whether each row is another invoice, and its balance a part of its own amount."""
    invoices = [c for c in range(data.width) if is_headed(data, c, "invoice")]
    amounts = [c for c in data.value_columns if c != column and is_headed(data, c, "amount")]
    if not (invoices and amounts):
        return False
    numbers = {data.texts[row][invoices[0]] for row in data.body} - {""}
    return len(numbers) == len(data.body) and all(
        0 <= (data.value(row, column) or 0) <= (data.value(row, amounts[0]) or 0)
        for row in data.body
    )


def is_additive(data: TableData, column: int) -> bool:
    """Return whether a column's sum means something. That of balances or of rates does not."""
    if data.is_chart:
        return not re.search(r"(?i)cumulative|running total", data.caption + data.headings[column])
    if any(data.value(row, column) for row in data.totals) and data.adds_up(column):
        return True
    if running_rows(data, column):
        return False
    # The balances of several accounts or invoices add up, but those of several days do not.
    is_timed = is_statement(data) or any(axis >= 0 for axis in data.periods)
    if is_timed and is_headed(data, column, "running"):
        return is_owed_per_invoice(data, column)
    if "%" in data.headings[column] + "".join(data.texts[row][column] for row in data.body):
        return 97 <= sum(data.value(row, column) or 0 for row in data.body) <= 102
    return not is_headed(data, column, "rate") and column != data.item_columns.get("price")


def clock_columns(data: TableData) -> dict[int, list[int]]:
    """Return the columns of times of day, each with its times in minutes since midnight."""
    found = {}
    for column in data.label_columns:
        times = [m for row in data.body if (m := _CLOCK.fullmatch(data.texts[row][column]))]
        if 2 * len(times) > len(data.body) and not data.is_chart:
            hours = [int(m[1]) % 12 + 12 * (m[3] in "pP") if m[3] else int(m[1]) for m in times]
            found[column] = [60 * hour + int(m[2]) for hour, m in zip(hours, times, strict=True)]
    return found
