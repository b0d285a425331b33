"""Table detection: finds the rows and columns that a page's text regions line up in.

A table grows from its fullest line, down and then up, while the lines fit its columns. Only the
text's position is used, so ruled and unruled tables, text layers and OCR are treated alike.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median

from openvlharness.documents.table_lines import (
    Fragment,
    Line,
    estimate_slope,
    group_lines,
    is_total,
    line_middle,
)
from openvlharness.documents.table_rows import Column, build_table, columns_under
from openvlharness.media.detections import TextRegion
from openvlharness.media.document import DocumentTable

MAX_HEADER_LINES = 4
MAX_TEXT_LINES = 8  # in a row, without a value: a wrapped cell, or headings of sections
_CAPTION = re.compile(r"(?:table|tab\.|exhibit|schedule|figure|fig\.) ?[A-Z]?\d", re.I)
_FORM_LABEL = re.compile(r"[^\W\d][\w .#/-]{1,30}:(?: |$)")
_NOTE = re.compile(
    r"^(?:\(\d\)|\*+|notes? ?:|source ?:)(?: ?\w+ \w|$)|as follows|the following", re.I
)


def find_tables(regions: Sequence[TextRegion]) -> tuple[DocumentTable, ...]:
    """Find the tables among the text regions of a page, from top to bottom."""
    if len(regions) < 4:
        return ()
    slope = estimate_slope(regions)
    lines = group_lines(regions, slope)
    tried: set[Fragment] = set()
    tables = []
    # The fullest lines come first, and among them those with the most values.
    seeds = sorted(
        range(len(lines)), key=lambda i: (-len(_cells(lines[i])), -len(_values(lines[i])))
    )
    for seed in seeds:
        if len(_cells(lines[seed])) < 2 or tried.issuperset(_cells(lines[seed])):
            continue
        region = _TableRegion(lines, seed)
        if (beside := region.without_prose()) and len(_cells(beside[seed])) > 1:
            region = _TableRegion(beside, seed)
        if table := build_table(region.body_lines(), region.columns, slope):
            tables.append(replace(table, title=region.title()))
            for index in range(min(region.taken), max(region.taken) + 1):
                inside = region.within(lines[index])
                lines[index] = [fragment for fragment in lines[index] if fragment not in inside]
        elif len(region.taken) > MAX_TEXT_LINES:
            tried.update(fragment for line in region.body_lines() for fragment in line)
    return tuple(sorted(tables, key=lambda table: table.box[1]))


def table_markdown(table: DocumentTable) -> str:
    """Format a table as Markdown. A chart's table has a line above it that says what it is."""
    rows = [
        [("~" if cell.estimated else "") + " ".join(cell.text.split()) for cell in row]
        for row in (table.header, *table.rows)
    ]
    width = max(map(len, rows))
    rows[:1] = [rows[0] or [""] * width, ["---"] * width]
    lines = ["| " + " | ".join(text.replace("|", r"\|") for text in row) + " |" for row in rows]
    if table.kind != "table":
        is_estimated = any(cell.estimated for row in table.rows for cell in row)
        notes = ["~ marks a value estimated from the axis"] * is_estimated
        notes += ["some data may be missing"] * (not table.complete)
        caption = ": ".join(filter(None, [f"{table.kind.title()} chart", table.unit]))
        lines[:0] = [caption + (f" ({'; '.join(notes)})" if notes else ""), ""]
    return "\n".join(lines)


def _cells(line: Line) -> Line:
    return [fragment for fragment in line if not fragment.prose]


def _values(line: Line) -> Line:
    return [fragment for fragment in line if fragment.kind in ("amount", "date", "blank")]


class _TableRegion:
    """The lines around a seed line that fit its columns."""

    def __init__(self, lines: list[Line], seed: int) -> None:
        self.lines = lines
        self.taken = {seed: _cells(lines[seed])}
        self.columns: list[Column] = []
        self.height = median(fragment.height for fragment in self.taken[seed])
        self._widen_columns(self.taken[seed])
        self._grow(seed, 1)
        self._grow(seed, -1)

    def body_lines(self) -> list[Line]:
        return [self.taken[index] for index in sorted(self.taken)]

    def without_prose(self) -> list[Line] | None:
        """Return the page's lines less an outer column that is running text, if there is one."""
        rows = [line for line in self.body_lines() if _values(line)]
        for column, side in ((self.columns[0], -1), (self.columns[-1], 1)):
            texts = [f.text for line in rows for f in line if columns_under(f, [column])]
            running = [text for text in texts if text[0].islower() and text.count(" ") > 1]
            if len(self.columns) > 2 and len(running) > max(1, 0.25 * len(texts)):
                edge = column.left if side > 0 else column.right
                return [
                    [f for f in line if side * (f.left + f.right - 2 * edge) < 0]
                    for line in self.lines
                ]
        return None

    def title(self) -> str:
        """Return the table's caption, or else the one or two lines just above it."""
        first, last = min(self.taken), max(self.taken)
        above = self._text_lines(first, range(first - 1, -1, -1))[:4]
        below = self._text_lines(last, range(last + 1, len(self.lines)))[:1]
        for count, text in enumerate(above, 1):
            if _CAPTION.match(text):
                return " ".join(reversed(above[:count]))
        if below and _CAPTION.match(below[0]):
            return below[0]
        return " ".join(reversed(above[:2]))

    def _text_lines(self, start: int, indices: range) -> list[str]:
        texts, y = [], line_middle(self.lines[start])
        for index in indices:
            if not (line := self.within(self.lines[index])):
                continue
            if abs(line_middle(line) - y) > 4.5 * self.height:
                break
            texts.append(" ".join(fragment.text for fragment in line))
            y = line_middle(line)
        return texts

    def within(self, line: Line) -> Line:
        left, right = self.columns[0].left, self.columns[-1].right
        return [fragment for fragment in line if fragment.left < right and fragment.right > left]

    def _grow(self, seed: int, step: int) -> None:
        """Take lines in one direction. A line without values is kept only if a row follows it."""
        pending: dict[int, Line] = {}
        index, previous = seed, self.taken[seed]
        while 0 <= (index := index + step) < len(self.lines) and len(pending) <= MAX_TEXT_LINES:
            if not (within := self.within(self.lines[index])):
                continue
            line = self._with_outer_cells(within, self.lines[index])
            any_text = len(line) > max(2, len(self.columns) / 2) or (step < 0 and not _values(line))
            line = [piece for fragment in line for piece in self._split(fragment, any_text)]
            distance = abs(line_middle(line) - line_middle(previous)) / self.height
            if _CAPTION.match(line[0].text) or distance > self._max_distance(line):
                break
            is_note = len(line) < 3 and _NOTE.search(" ".join(f.text for f in line))
            if is_note and not _values(line[1:]):
                break
            follows_header = len(previous) > 2 and not _values(previous)
            if step < 0 and follows_header and _FORM_LABEL.match(line[0].text):
                break  # an invoice's "Bill to:", just above its items
            has_amount = any(f.kind in ("amount", "blank") for f in line)
            follows_total = step > 0 and is_total(previous[0].text) and not has_amount
            if follows_total and (len(line) > 1 or line[0].text.count(" ") > 4):
                break  # the next table's header or introduction
            if step < 0 and not pending and self._is_heading(previous):
                self._take_header(index + 1, previous)
                return
            if self._is_row(line) or (step < 0 and self._is_heading(line)):
                if step > 0 and self._is_heading(line) and self._value_columns():
                    if distance > 1.6 or pending:
                        break  # the next table's header
                    pending[index] = line
                else:
                    self.taken |= pending | {index: line}
                    self._widen_columns(line)
                    pending = {}
            elif (len(line) == 1 and not self._covers_values(line[0])) or (
                self._fits(line) and not any(map(self._covers_values, line))
            ):
                pending[index] = line
            else:
                break
            previous = line
        if step > 0:
            self._take_wrapped(pending)

    def _with_outer_cells(self, within: Line, line: Line) -> Line:
        """Add the cells of a line that lie beside the known columns and level with the rest."""
        if len(within) < 2:
            return within
        middle, reach = line_middle(within), 0.3 * self.height
        return [f for f in line if f in within or (not f.prose and abs(f.middle - middle) < reach)]

    def _max_distance(self, line: Line) -> float:
        """How many text heights may lie between a line's centre and that of the line before."""
        middles = sorted(map(line_middle, self.taken.values()))
        pitch = median([b - a for a, b in pairwise(middles)] or [2 * self.height]) / self.height
        is_full = 2 * len(line) > len(self.columns) and self._fits(line)
        return max(5, 2.2 * pitch) if is_full else max(3.2, 1.7 * pitch)

    def _take_wrapped(self, pending: dict[int, Line]) -> None:
        """Take the further lines of the last row's wrapped cells."""
        previous = self.taken[max(self.taken)]
        for index, line in pending.items():
            is_close = line_middle(line) - line_middle(previous) < 1.5 * self.height
            in_label = line[0].left < self.columns[0].right and not line[0].text[0].islower()
            if not is_close or not self._fits(line) or (in_label and len(line) == 1):
                return
            if any(columns_under(fragment, self._value_columns()) for fragment in line):
                return
            self.taken[index] = previous = line

    def _take_header(self, first: int, previous: Line) -> None:
        """Take the upper lines of a header, whose headings may span several columns."""
        for index in range(first - 1, max(-1, first - MAX_HEADER_LINES - 1), -1):
            if not (line := self.within(self.lines[index])):
                continue
            spans = [len(columns_under(fragment, self.columns)) for fragment in line]
            offset = line[0].left + line[-1].right - self.columns[0].left - self.columns[-1].right
            is_centred = abs(offset) < 4 * self.height
            is_title = len(line) == 1 and (line[0].left < self.columns[0].right or is_centred)
            limit = 2.2 if max(spans) > 1 or (self._fits(line) and len(line) > 1) else 1.6
            if (
                is_title
                or line_middle(previous) - line_middle(line) > limit * self.height
                or any(f.prose or f.kind == "amount" or ":" in f.text for f in line)
                or (spans[0] > 1 and line[0].left < self.columns[0].right)
            ):
                return
            self.taken[index] = previous = line

    def _value_columns(self) -> list[Column]:
        """Return the columns that have held amounts so far."""
        return [column for column in self.columns if column.amounts]

    def _covers_values(self, fragment: Fragment) -> bool:
        """Return whether a sentence runs across the columns, which ends a table."""
        under = columns_under(fragment, self.columns)
        if len(under) < 2:
            return False
        is_last = under[-1] == len(self.columns) - 1
        if fragment.prose:
            return is_last or self.columns[under[-1]].amounts > 0
        return is_last and len(fragment.text) > 40

    def _fits(self, line: Line) -> bool:
        return all(len(columns_under(fragment, self.columns)) <= 1 for fragment in line)

    def _is_heading(self, line: Line) -> bool:
        """Return whether a line has words or years over most of the columns of amounts."""
        columns = self._value_columns()
        over = {index for f in line if f.kind != "amount" for index in columns_under(f, columns)}
        # A centred heading may lie wholly to the left of its right-aligned amounts.
        gaps = [f for f in line if f.kind != "amount" and not columns_under(f, self.columns)]
        over_values = any(f.kind in ("amount", "blank") and columns_under(f, columns) for f in line)
        has_label = line[0].left < self.columns[0].right
        is_one_year = has_label and sum(f.kind == "year" for f in line) == 1
        return (
            len(line) > 1
            and not over_values
            and not (is_one_year and line[-1].kind == "year")
            and not any(f.prose or f.text.endswith(":") for f in line)
            and 2 * (len(over) + len(gaps)) > len(columns) > 0
        )

    def _is_row(self, line: Line) -> bool:
        """Return whether a line is a row: it fits, or all but the label of a total does."""
        aligned = [f for f in line if len(columns_under(f, self.columns)) == 1]
        if any(f.kind == "amount" and columns_under(f, self._value_columns()) for f in aligned):
            spanning = [f for f in line if len(columns_under(f, self.columns)) > 1]
            return len(spanning) <= 1 and not any(f.prose for f in spanning)
        is_full = len(aligned) >= 2 and 2 * len(aligned) >= len(line)
        return is_full and self._fits(line) and bool(_values(line) or not self._value_columns())

    def _split(self, fragment: Fragment, any_text: bool) -> Line:
        """Split a fragment that holds the cells of several columns, at the spaces between them.

        A value is always split off. With `any_text`, so is a capitalized word that starts a column.
        """
        under = columns_under(fragment, self.columns)
        if len(under) < 2 or fragment.prose:
            return [fragment]
        first, second = self.columns[under[0]], self.columns[under[1]]
        splits = []
        for space in re.finditer(r"(?<=\S) +(?=\S)", fragment.text):
            left = fragment.slice(0, space.start())
            right = fragment.slice(space.end(), len(fragment.text))
            error = max(0, first.right - right.left) + max(0, left.right - second.left)
            error += abs(right.left - second.left) / 10
            has_value = left.kind != "text" or (
                right.kind != "text" or all(word[0].isdigit() for word in right.text.split())
            )
            is_exact = left.right <= second.left and right.left >= first.right
            starts_cell = any_text and is_exact and not right.text[0].islower()
            if (has_value or starts_cell) and error < 2 * self.height:
                splits.append((error, left, right))
        if not splits:
            return [fragment]
        _, left, right = min(splits, key=lambda split: split[0])
        rest = self._split(replace(right, left=max(right.left, first.right)), any_text)
        return [replace(left, right=min(left.right, second.left)), *rest]

    def _widen_columns(self, line: Line) -> None:
        for fragment in line:
            under = columns_under(fragment, self.columns)
            if not under:
                self.columns.append(column := Column(fragment.left, fragment.right))
                self.columns.sort(key=lambda column: column.left)
            elif len(under) == 1:
                column = self.columns[under[0]]
                column.left = min(column.left, fragment.left)
                column.right = max(column.right, fragment.right)
            else:
                continue
            column.amounts += fragment.kind == "amount"
