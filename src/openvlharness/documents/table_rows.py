"""Builds a table from its lines and columns: the header, wrapped cells and empty cells."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from statistics import mean, median

from openvlharness.documents.table_lines import CellKind, Fragment, Line, line_middle
from openvlharness.media.detections import enclosing_box
from openvlharness.media.document import DocumentTable, TableCell

Cells = list[list[Fragment]]
"""The fragments of a line or a row, by column."""

_LIST_MARKER = r"[^\w\s]|\(?(?:\d{1,2}(?:\.\d+)*|[a-zA-Z]|[ivx]+)[.)]|[oe]|\[\d+\]"
# Two columns of text are a form or a glossary, unless both are headed by such words.
_HEADINGS = frozenset(
    """
    name item product description role title department team city country capital location status
    date day time type category code id term definition meaning owner manager email phone room
    task event setting value function feature action option key parameter symbol unit supplier
    """.split()
)


@dataclass
class Column:
    """The horizontal extent of a column, in deskewed pixels."""

    left: float
    right: float
    amounts: int = 0
    """The number of its cells that are amounts."""


def columns_under(fragment: Fragment, columns: Sequence[Column]) -> list[int]:
    """Return the indices of the columns that a fragment overlaps by more than a sliver."""
    margin = min(0.3 * fragment.height, (fragment.right - fragment.left) / 3)
    return [
        index
        for index, column in enumerate(columns)
        if column.left < fragment.right - margin and column.right > fragment.left + margin
    ]


def build_table(lines: list[Line], columns: list[Column], slope: float) -> DocumentTable | None:
    """Build the table that some aligned lines make. None if they are a form, a list or prose."""
    if len(lines) < 2 or len(columns) < 2:
        return None
    columns = _merge_columns(lines, columns)
    placed = [_place(line, columns) for line in lines]
    kinds = [_column_kind(placed, index) for index in range(len(columns))]
    start = _count_header_lines(placed, kinds)
    rows = _merge_wrapped_lines(placed[start:], kinds)
    header = _header(lines[:start], columns) if start else []
    if not (_is_aligned(placed[start:], columns) and _is_table(header, rows, kinds)):
        return None
    cells = [_row_cells(row, columns, slope) for row in rows]
    headings = _row_cells(header, columns, slope) if header else ()
    box = enclosing_box(fragment.region for line in lines for fragment in line)
    return DocumentTable(headings, tuple(cells), box)


def _fragments(cells: Cells) -> Line:
    return [fragment for cell in cells for fragment in cell]


def _text(cell: Line) -> str:
    text = " ".join(fragment.text for fragment in cell)
    return re.sub(r"(?<=[a-z])[-\u00ad] (?=[a-z])", "-", text)


def _span(fragment: Fragment, columns: list[Column]) -> list[int]:
    """Return the columns under a fragment, or else the nearest one."""
    gaps = [max(c.left - fragment.right, fragment.left - c.right) for c in columns]
    return columns_under(fragment, columns) or [gaps.index(min(gaps))]


def _place(line: Line, columns: list[Column]) -> Cells:
    """Put each fragment in its column. Text that spans columns goes in the first, a value last."""
    cells: Cells = [[] for _ in columns]
    for fragment in line:
        cells[_span(fragment, columns)[-1 if fragment.kind == "amount" else 0]].append(fragment)
    return cells


def _merge_columns(lines: list[Line], columns: list[Column]) -> list[Column]:
    """Merge a heading with the values beside it, as when only the values are right-aligned."""
    while (index := _column_to_merge(lines, columns)) is not None:
        left, right = columns[index : index + 2]
        merged = Column(left.left, right.right, left.amounts + right.amounts)
        columns = [*columns[:index], merged, *columns[index + 2 :]]
    return columns


def _column_to_merge(lines: list[Line], columns: list[Column]) -> int | None:
    """Return the first of the two closest columns that share no line, and are parts of one."""
    placed = [_place(line, columns) for line in lines]
    filled = [{n for n, cells in enumerate(placed) if cells[i]} for i in range(len(columns))]
    first = next((n for n, line in enumerate(lines) if any(f.kind == "amount" for f in line)), 1)
    headed = [min(used, default=first) < first for used in filled]
    gaps = {}
    for i, (left, right) in enumerate(pairwise(columns)):
        if filled[i] & filled[i + 1] or (headed[i] and headed[i + 1]):
            continue
        is_only_heading = any(max(used, default=0) < first for used in filled[i : i + 2])
        is_stray = min(map(len, filled[i : i + 2])) == 1 and not left.amounts
        is_alike = bool(left.amounts) == bool(right.amounts) and (any(headed) or is_stray)
        if is_only_heading or is_alike:
            # Values are to the right of their heading more often than to its left.
            gaps[i] = (right.left - left.right) * (1 if headed[i] else 3)
    return min(gaps, key=gaps.__getitem__, default=None)


def _column_kind(placed: list[Cells], index: int) -> CellKind:
    kinds = [cells[index][0].kind for cells in placed if cells[index]]
    first_value = next((n for n, kind in enumerate(kinds) if kind != "text"), 0)
    counts = Counter(kind for kind in kinds[min(first_value, 3) :] if kind != "blank")
    if counts["amount"]:
        counts["amount"] += counts.pop("year", 0)
    return max(counts, key=lambda kind: (counts[kind], kind != "text"), default="text")


def _has_value(cells: Cells, kinds: list[CellKind]) -> bool:
    """Return whether a line has an amount, a date or a year in a column of such."""
    return any(
        cell and kind != "text" and cell[0].kind in (kind, "blank")
        for cell, kind in zip(cells, kinds, strict=True)
    )


def _count_header_lines(placed: list[Cells], kinds: list[CellKind]) -> int:
    count = next((n for n, cells in enumerate(placed) if _has_value(cells, kinds)), None)
    if count is None:  # all text: the header ends where the first column has its second cell
        return next((n for n, cells in enumerate(placed) if n and cells[0]), 1)
    if not count and not placed[0][0] and all(cells[0] for cells in placed[1:]):
        return int(all(placed[0][1:]))  # numbers as headings, over a column of labels
    headings = [
        n
        for n, cells in enumerate(placed[:count])
        if any(cell and kind != "text" for cell, kind in zip(cells[1:], kinds[1:], strict=True))
        or (sum(map(bool, cells)) > 1 and (n == 0 or count <= 3))
    ]
    return headings[-1] + 1 if headings else 0


def _header(lines: list[Line], columns: list[Column]) -> Cells:
    """Stack the header's lines. An upper heading that is centred over columns heads them all."""
    cells: Cells = [[] for _ in columns]
    has_repeats = len({fragment.text for fragment in lines[-1]}) < len(lines[-1])
    for number, line in enumerate(lines):
        spans = [_span(fragment, columns) for fragment in line]
        taken = {0, *(index for span in spans for index in span)}
        is_group = number + 1 < len(lines) and 2 * len(line) <= len(lines[-1])
        for fragment, span in zip(line, spans, strict=True):
            if is_group and (has_repeats or len(columns_under(fragment, columns)) != 1):
                span = _centred_span(fragment, span, taken, columns)
                taken.update(span)
            for index in span:
                cells[index].append(fragment)
    return cells


def _centred_span(
    fragment: Fragment, span: list[int], taken: set[int], columns: list[Column]
) -> list[int]:
    """Return the widest run of free columns around `span` that a heading is centred over."""
    runs = [
        list(range(first, last + 1))
        for first in range(span[0] + 1)
        for last in range(span[-1], len(columns))
        if taken.isdisjoint(set(range(first, last + 1)) - set(span))
        and abs(columns[first].left + columns[last].right - fragment.left - fragment.right)
        < 3 * fragment.height
    ]
    return max(runs, key=len, default=span)


def _merge_wrapped_lines(placed: list[Cells], kinds: list[CellKind]) -> list[Cells]:
    """Join each line that only continues wrapped cells to the row above or below it."""
    middles = [line_middle(_fragments(cells)) for cells in placed]
    gaps = [float("inf"), *(b - a for a, b in pairwise(middles)), float("inf")]
    if set(kinds) == {"text"}:
        starts = [bool(cells[0]) and 2 * sum(map(bool, cells)) > len(cells) for cells in placed]
    else:
        starts = [_has_value(cells, kinds) for cells in placed]
    row_gap = median([gaps[n] for n in range(1, len(placed)) if starts[n]] or [0])
    label = next(
        (i for i in range(len(kinds)) if kinds[i] != "amount" and _is_filled(placed, starts, i)), 0
    )
    rows: list[Cells] = []
    joins_next = False
    for n, cells in enumerate(placed):
        above, below = gaps[n : n + 2]
        first = _fragments(cells)[0]
        joins_previous, joins_next = joins_next, False
        if starts[n]:
            is_tight = set(kinds) == {"text"} and above < 0.8 * row_gap
            joins_previous |= is_tight or (bool(rows) and _completes(rows[-1], cells, kinds))
        elif n + 1 < len(placed) and _opens_row(cells, placed[n + 1], above, below, row_gap):
            joins_next = True
        else:
            is_tight = above < min(0.85 * row_gap, 1.05 * below, 1.7 * first.height)
            joins_previous |= not cells[label] or is_tight or first.text[0].islower()
        if joins_previous and rows:
            rows[-1] = [upper + cell for upper, cell in zip(rows[-1], cells, strict=True)]
        else:
            rows.append(cells)
    return rows


def _is_filled(placed: list[Cells], starts: list[bool], index: int) -> bool:
    """Return whether a column has a cell on most of the lines that start a row."""
    filled = [bool(cells[index]) for cells, start in zip(placed, starts, strict=True) if start]
    return 2 * sum(filled) > len(filled) and any(len(_text(c[index])) > 2 for c in placed)


def _completes(row: Cells, cells: Cells, kinds: list[CellKind]) -> bool:
    """Return whether a line has the amounts of the row above, which so far has only a date."""
    amounts = [index for index, kind in enumerate(kinds) if kind == "amount"]
    has_none = not any(row[index] for index in amounts)
    return kinds[0] == "date" and bool(row[0]) and not cells[0] and has_none


def _opens_row(cells: Cells, following: Cells, above: float, below: float, row_gap: float) -> bool:
    """Return whether a line without values is the first line of a cell in the row below."""
    index = next(index for index, cell in enumerate(cells) if cell)
    fragment = cells[index][0]
    if fragment.text.endswith(":") or below > 2 * fragment.height or above < 0.85 * below:
        return False
    if not any(following[: index + 2 if index else 1]) or not following[index]:
        return True
    if following[index][0].text[0].islower() and not fragment.text[0].islower():
        return True
    return below < 0.85 * above and (index > 0 or (above < float("inf") and below < 0.85 * row_gap))


def _is_aligned(body: list[Cells], columns: list[Column]) -> bool:
    """Return whether most cells keep to one column, and share an edge or a centre with others."""
    aligned = 0
    for index in range(len(columns)):
        cells = [
            cells[index][0]
            for cells in body
            if len(cells[index]) == 1 and len(columns_under(cells[index][0], columns)) == 1
        ]
        edges = [(f.left, f.right, (f.left + f.right) / 2) for f in cells]
        middles = [median(edge) for edge in zip(*edges, strict=True)]
        for fragment, edge in zip(cells, edges, strict=True):
            offset = min(abs(x - middle) for x, middle in zip(edge, middles, strict=True))
            aligned += offset < (0.8 if index else 2.5) * fragment.height
    fragments = [fragment for cells in body for fragment in _fragments(cells)]
    return aligned >= 0.75 * len(fragments) and 2 * sum(f.prose for f in fragments) < len(fragments)


def _is_table(header: Cells, rows: list[Cells], kinds: list[CellKind]) -> bool:
    """Return whether aligned rows are a table, and not a form, a list or a figure's labels."""
    width = len(kinds)
    full = [row for row in rows if sum(map(bool, row)) >= 2]
    is_headed = len({_text(cell) for cell in header if cell}) >= max(2, width - 1)
    has_values = "amount" in kinds[1:] or (is_headed and set(kinds) != {"text"})
    min_rows = 3 - (is_headed and has_values) - (is_headed and width > 2)
    filled = sum(bool(cell) for row in full for cell in row)
    if len(full) < min_rows or filled < (0.5 if is_headed else 0.7) * len(full) * width:
        return False
    texts = [[_text(row[i]) for row in [header, *full] if row and row[i]] for i in range(width)]
    if not all(texts) or any(_share(column, r".*:|:.*|\D+: .+") >= 0.5 for column in texts):
        return False
    if any(map(_is_running_text, texts)) or _share(list(chain(*texts)), r".*,") > 0.4:
        return False
    if width == 2 and _share(texts[0], _LIST_MARKER) >= 0.5:
        return False
    headings = [_text(cell) for cell in header]
    if headings and len(full) < 4 and _share(headings, r"[a-z].*|.*[,;]|.{60,}") > 0.25:
        return False  # widely spaced words
    lines = [_text(_fragments(row)) for row in full]
    if not is_headed and _share(lines, r".*[^\W\d].*") <= 0.5:
        return "date" in kinds or "year" in kinds  # else the numbers on a chart's axes
    if has_values:
        return True
    if width == 2:
        return is_headed and all(_text(c).casefold().split()[-1] in _HEADINGS for c in header)
    words = [mean(len(text.split()) for text in column) for column in texts]
    return is_headed and min(words) < 4 and filled >= 0.7 * len(full) * width


def _is_running_text(column: list[str]) -> bool:
    """Return whether a column's cells are pieces of sentences: only some start with a capital."""
    continued = _share(column, r"[a-z]\S* \S+ .+")
    return len(column) > 2 and continued >= 0.25 and _share(column, r"[a-z].*") < 0.8


def _share(texts: list[str], pattern: str) -> float:
    return mean(bool(re.fullmatch(pattern, text)) for text in texts)


def _row_cells(row: Cells, columns: list[Column], slope: float) -> tuple[TableCell, ...]:
    top = min(fragment.middle - fragment.height / 2 for fragment in _fragments(row))
    bottom = max(fragment.middle + fragment.height / 2 for fragment in _fragments(row))
    cells = []
    for cell, column in zip(row, columns, strict=True):
        dx, dy = -slope * (top + bottom) / 2, slope * (column.left + column.right) / 2
        empty = (column.left + dx, top + dy, column.right + dx, bottom + dy)
        box = enclosing_box(fragment.region for fragment in cell) if cell else empty
        cells.append(TableCell(_text(cell), box))
    return tuple(cells)
