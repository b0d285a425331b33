"""A table as queries see it: its numbers, and the labels and dates that select them."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from decimal import Decimal
from functools import cache, cached_property
from itertools import pairwise, product
from typing import Any

from openvlharness.base.dates import ENGLISH_MONTH, DateOrder, infer_date_order, parse_date
from openvlharness.base.files import load_packaged_yaml
from openvlharness.base.numerals import SCALE_WORDS
from openvlharness.base.quantities import Quantity, parse_quantity
from openvlharness.documents.boxes import X, Y, center
from openvlharness.documents.receipt_terms import item_part
from openvlharness.documents.table_lines import cell_kind, is_total
from openvlharness.documents.table_query.continuations import JoinedTable
from openvlharness.trajectory.sources import Source

Axis = int
"""What a label selects by: the index of a column of labels, `HEADER` or `SECTION`."""
HEADER: Axis = -1
"""Column headings, which select columns. Every other axis selects rows."""
SECTION: Axis = -2
"""Rows that hold only a heading, which select the rows under them."""

Period = tuple[int | None, int | None, int | None]
"""A year, a month and a day, each None if it is not given. Quarters are the months 21 to 24."""

_YEAR = r"(?:(?P<year>(?:19|20)\d\d)|['’](?P<short>\d\d))"
_DAY = r"(?P<day>[0-3]?\d)(?:st|nd|rd|th)?"
_MONTH = rf"(?P<month>{ENGLISH_MONTH})\.?"
_PERIODS = [
    re.compile(pattern, re.I)
    for pattern in (
        rf"(?:FY ?)?{_YEAR}(?: ?[/–-] ?(?:\d\d){{1,2}})?",
        rf"{_MONTH}(?:[ ,-]*{_YEAR})?",
        rf"{_MONTH} ?{_DAY}",
        rf"{_DAY}[ .-]*(?:of )?{_MONTH}",
        rf"Q ?(?P<quarter>[1-4])(?: ?{_YEAR})?",
        rf"{_YEAR} ?Q ?(?P<quarter>[1-4])",
    )
]
_SUMMARY = re.compile(r"(?i)(?:opening|closing) balance|(?:brought|carried) forward|^average$")
_FOOTER = re.compile(r"(?i)tax|vat|gst|discount|shipping|delivery|tip|due|paid|cash|change|round")


@cache
def table_words() -> dict[str, Any]:
    """Return the contents of `words.yaml`."""
    return dict(load_packaged_yaml(__package__, "words.yaml"))


@cache
def word_list(name: str) -> frozenset[str]:
    return frozenset(table_words()[name].split())


def parse_period(text: str, order: DateOrder | None = None) -> Period | None:
    """Parse a date, or a part of one such as "2019", "March" or "5 Mar"."""
    text = text.strip(" *")
    if len(text) > 24:
        return None
    if printed := parse_date(text):
        day = printed.resolve(order)
        return (day.year, day.month, day.day) if day else None
    if not (match := next(filter(None, (form.fullmatch(text) for form in _PERIODS)), None)):
        return None
    parts = {name: part for name, part in match.groupdict().items() if part}
    year = int(parts["year"]) if "year" in parts else None
    if "short" in parts:
        year = 1950 + (int(parts["short"]) - 50) % 100
    month = 20 + int(parts["quarter"]) if "quarter" in parts else None
    if "month" in parts and (first := parse_date(f"1 {parts['month']} 2000")):
        month = first.readings[0].month
    return year, month, int(parts["day"]) if "day" in parts else None


class TableData:
    """The numbers and labels of a printed table or a chart."""

    def __init__(self, joined: JoinedTable) -> None:
        self.table, self.images = joined.table, joined.images
        self.is_chart = self.table.kind != "table"
        self.texts = [[" ".join(cell.text.split()) for cell in row] for row in self.table.rows]
        self.width = len(self.texts[0])
        self.headings = [cell.text for cell in self.table.header] or [""] * self.width
        self.caption = f"{self.table.title} {self.table.unit}"
        self.date_order = infer_date_order(text for row in self.texts for text in row[:3])
        self.value_columns = [c for c in range(1, self.width) if self._holds_numbers(c)]
        self.label_columns = [c for c in range(self.width) if c not in self.value_columns]

    def _holds_numbers(self, column: int) -> bool:
        kinds = [cell_kind(row[column]) for row in self.texts if row[column]]
        amounts = kinds.count("amount")
        numbers = amounts + kinds.count("year") * bool(amounts) + kinds.count("blank")
        return self.is_chart or 2 * numbers > len(kinds)

    @cached_property
    def labels(self) -> dict[Axis, list[str]]:
        """The labels along each axis, by row or, for `HEADER`, by column."""
        sections, section = [], ""
        for index, row in enumerate(self.texts):
            section = row[0] if self._is_section(index) else section
            sections.append(section)
            section = "" if index in self.totals else section
        by_column = {column: [row[column] for row in self.texts] for column in self.label_columns}
        for index in filter(self._is_section, range(len(self.texts))):
            by_column[0][index] = ""
        return {HEADER: self.headings, **by_column, SECTION: sections}

    def _is_section(self, row: int) -> bool:
        is_alone = not any(self.texts[row][1:]) and not self.is_chart
        # Under a heading such as "Item", it is a row whose other cells are empty.
        return is_alone and (not self.headings[0] or self.texts[row][0].endswith(":"))

    @cached_property
    def name_column(self) -> Axis:
        """The column that names the rows: the first one of words."""
        kinds = {c: [cell_kind(row[c]) for row in self.texts] for c in self.label_columns}
        return max(kinds, key=lambda column: 2 * kinds[column].count("text") > len(self.texts))

    @cached_property
    def periods(self) -> dict[Axis, dict[int, Period]]:
        """The axes whose labels are dates, each with the date of its rows or columns."""
        found = {}
        for axis, labels in self.labels.items():
            indices = self.value_columns if axis == HEADER else self.body
            named = [i for i in indices if labels[i] and not is_total(labels[i])]
            parsed = {i: p for i in named if (p := parse_period(labels[i], self.date_order))}
            years = {i: re.findall(r"\b(?:19|20)\d\d\b", labels[i]) for i in named}
            if not parsed and axis == HEADER and len({*map(tuple, years.values())}) == len(named):
                # "52 weeks ended August 29, 2021"
                parsed = {i: (int(y[0]), None, None) for i, y in years.items() if len(y) == 1}
            if len(parsed) > 1 and len(parsed) >= (0.7 if self.is_chart else 1) * len(named):
                found[axis] = parsed
        return found

    def in_time_order(self, axis: Axis) -> list[int]:
        """Return the rows or columns of a time axis from the earliest to the latest."""
        periods = self.periods[axis]
        days = [31 * (month or 0) + (day or 0) for _, month, day in periods.values()]
        # Without years January may follow December, so a step back is one of under half a year.
        is_back = [(b - a) % (12 * 31) > 6 * 31 for a, b in pairwise(days) if a != b]
        order = list(periods)[:: -1 if len(is_back) > 1 and all(is_back) else 1]
        if any(year is None for year, _, _ in periods.values()):
            return order
        return sorted(order, key=lambda index: [part or 0 for part in periods[index]])

    @cached_property
    def totals(self) -> list[int]:
        """The rows that sum other rows."""
        rows = enumerate(self.texts)
        return [n for n, row in rows if any(is_total(row[c]) for c in self.label_columns)]

    @cached_property
    def body(self) -> list[int]:
        """The rows of data: not headings, totals, balances, or the tax under a subtotal."""
        if self.is_chart:
            return list(range(len(self.texts)))
        first_total = min(self.totals, default=len(self.texts))
        return [
            index
            for index, row in enumerate(self.texts)
            if index not in self.totals
            and not self._is_section(index)
            and not any(_SUMMARY.search(text) for text in row)
            and not (index > first_total and any(_FOOTER.search(text) for text in row))
        ]

    def adds_up(self, column: int) -> bool:
        """Return whether each printed total is the sum of the rows since the last, or of all."""
        start = 0
        for row in self.totals:
            above = {r: self.value(r, column) or 0 for r in self.body if r < row}
            sums = [sum(above.values()), sum(v for r, v in above.items() if r >= start)]
            total = self.value(row, column)
            is_checked = total is not None and any(r >= start for r in above)
            if is_checked and total and all(abs(s - total) > abs(total) / 200 for s in sums):
                return False
            start = row
        return True

    @cached_property
    def series(self) -> list[int]:
        """The columns of numbers, less one that totals the others."""
        parts = [column for column in self.value_columns if not is_total(self.headings[column])]
        return parts if len(parts) > 1 and not self.is_chart else self.value_columns

    @property
    def has_like_columns(self) -> bool:
        """Whether all columns of numbers measure one thing, as a chart's series or years do."""
        return self.is_chart or len(self.series) == 1 or HEADER in self.periods

    @cached_property
    def quantities(self) -> dict[tuple[int, int], Quantity]:
        """The number in each cell that has one, by row and column."""
        cells = product(range(len(self.texts)), self.value_columns)
        texts = {(row, column): self.texts[row][column].strip("*†‡~ ") for row, column in cells}
        if any(re.search(r"\d,\d\d?(?![\d,])", text) for text in texts.values()):  # decimal commas
            texts = {at: re.sub(r"\.(?=\d{3})", "", text) for at, text in texts.items()}
            texts = {at: text.replace(",", ".") for at, text in texts.items()}
        parsed = {at: parse_quantity(text) for at, text in texts.items() if text}
        return {at: number for at, number in parsed.items() if number and number.exact is not None}

    @cached_property
    def cell_scale(self) -> int:
        """The scale word that every cell has, such as "million". Values leave it out."""
        scales = {quantity.scale for quantity in self.quantities.values()}
        return scales.pop() if len(scales) == 1 else 1

    @cached_property
    def scale(self) -> int:
        """What a value of 1 stands for, according to the cells or the caption."""
        words = re.findall(r"thousand|[mb]illion|trillion", self.caption.casefold())
        return self.cell_scale if self.cell_scale > 1 or not words else SCALE_WORDS[words[-1]]

    def value(self, row: int, column: int) -> Decimal | None:
        quantity = self.quantities.get((row, column))
        return quantity.value / self.cell_scale if quantity else None

    def source(self, row: int, column: int) -> Source:
        """Return a cell as a source. An estimate is not printed, so it has no quote."""
        cell = self.table.rows[row][column]
        quote = None if cell.estimated else cell.text or None
        return Source.in_image(self.images[row], cell.box, quote)

    def is_percent(self, rows: Sequence[int], columns: Sequence[int]) -> bool:
        """Return whether some cells are percentages. Often only the first row has the sign."""
        rows = self.body if self.is_chart else [*self.body[:1], *rows]
        texts = [row[c] for row in (self.headings, *(self.texts[r] for r in rows)) for c in columns]
        text = "".join([self.caption, *texts]).replace(" ", "").casefold()
        is_marked = "%" in text or "percent" in text
        if is_marked or not self.is_chart:
            return is_marked
        across = [sum(self.value(0, c) or 0 for c in self.series)]
        down = [sum(self.value(r, c) or 0 for r in self.body) for c in columns]
        is_whole = any(97 <= total <= 102 for total in across + down)
        return is_whole or bool(re.search(r"(?<!per)share|proportion", text))

    def columns_headed(self, words: Collection[str]) -> list[int]:
        """Return the columns whose heading has only such words."""
        headings = [set(re.findall(r"[^\W\d]+", heading.casefold())) for heading in self.headings]
        return [c for c, heading in enumerate(headings) if heading and heading <= set(words)]

    @cached_property
    def item_columns(self) -> dict[str, int]:
        """The column of each part of a line item, such as its `quantity` and its `amount`.

        It is empty unless the table lists quantities, and each heading has a meaning of its own.
        """
        counts = self.columns_headed(word_list("quantity_headings"))
        parts = [
            "quantity" if column in counts else item_part(self.headings[column])
            for column in self.value_columns
        ]
        if sorted(parts) == ["price", "price", "quantity"]:  # such as "Price" and "Cost"
            parts = [
                "amount" if self._is_product(c) and part == "price" else part
                for c, part in zip(self.value_columns, parts, strict=True)
            ]
        if (
            self.is_chart
            or "quantity" not in parts
            or not all(parts)
            or len(set(parts)) < len(parts)
        ):
            return {}
        return dict(zip(parts, self.value_columns, strict=True))

    def _is_product(self, column: int) -> bool:
        """Whether each of a column's values is the product of the others in its row."""
        others = [each for each in self.value_columns if each != column]
        return all(
            self.value(row, column) == math.prod(self.value(row, each) or 0 for each in others)
            for row in self.body
        )

    @cached_property
    def colors(self) -> dict[Axis, list[str]]:
        """The colour of each series of a chart or, if it has one series, of each row."""
        rows = self.table.rows
        by_row = [row[1].color or row[0].color for row in rows]
        if len(self.value_columns) == 1 and len(set(by_row)) > 1:
            return {0: by_row}
        columns = zip(*filter(None, [self.table.header]), *rows, strict=True)
        by_column = [next((cell.color for cell in cells if cell.color), "") for cells in columns]
        return {HEADER: ["", *by_column[1:]]}

    @property
    def is_stacked(self) -> bool:
        """Whether each row's bars stand end to end, so that they are the parts of one total."""
        across = Y if self.is_horizontal else X
        pairs = (pair for row in self.table.rows for pair in pairwise(c for c in row[1:] if c.text))
        return self.table.kind == "bar" and all(
            a.box[across] <= center(b.box, across) <= a.box[across + 2] for a, b in pairs
        )

    @property
    def is_horizontal(self) -> bool:
        """Whether the rows are drawn one under another."""
        first, last = self.table.rows[0][0].box, self.table.rows[-1][0].box
        return not self.is_chart or abs(last[1] - first[1]) > abs(last[0] - first[0])
