"""Joins the parts of a table that continues over pages."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from openvlharness.documents.table_lines import cell_kind, group_lines, is_total
from openvlharness.media.document import DocumentPage, DocumentTable
from openvlharness.media.image import Image

MAX_MARGIN_LINES = 4  # of a running header or footer, between a table and the page's edge
MAX_MARGIN = 0.3  # of the page's height


@dataclass(frozen=True)
class JoinedTable:
    """A table with the rows of all its parts. It is not `complete` if a part may be unread."""

    table: DocumentTable
    images: tuple[Image, ...]
    """The page of each row."""


def join_tables(pages: Sequence[DocumentPage], page_count: int) -> list[JoinedTable]:
    """Return the tables of some pages of one file, with those that run over pages joined."""
    by_number = {_number(page): page for page in pages}
    joined: list[JoinedTable] = []
    running: int | None = None  # the index of the table that may continue on the next page
    for number, page in sorted(by_number.items()):
        previous, running = running, None
        for table in page.tables:
            images, index = (page.image,) * len(table.rows), len(joined)
            at_top = _may_be_continuation(table, page)
            if at_top and previous is not None and _continues(joined[previous].table, table):
                index, first = previous, joined[previous]
                rows = first.table.rows + table.rows
                joined[index] = JoinedTable(replace(first.table, rows=rows), first.images + images)
                previous = None
            else:
                unread = at_top and number > 1 and number - 1 not in by_number
                joined.append(_incomplete(JoinedTable(table, images), unread))
            if _may_continue(table, page) and number < page_count:
                running = index
        if previous is not None:
            joined[previous] = _incomplete(joined[previous], _has_row_of(joined[previous], page))
        if running is not None and number + 1 not in by_number:
            joined[running], running = _incomplete(joined[running], True), None
    return joined


def continuation_pages(pages: Sequence[DocumentPage], page_count: int) -> list[int]:
    """Return the numbers of other pages that a table on `pages` may continue on, or come from."""
    wanted = {
        _number(page) + step
        for page in pages
        for table in page.tables
        for step, is_open in ((-1, _may_be_continuation), (1, _may_continue))
        if is_open(table, page)
    }
    return sorted(n for n in wanted - set(map(_number, pages)) if 1 <= n <= page_count)


def _number(page: DocumentPage) -> int:
    return page.image.original.origin.page or 1


def _incomplete(joined: JoinedTable, condition: bool) -> JoinedTable:
    return replace(joined, table=replace(joined.table, complete=False)) if condition else joined


def _may_continue(table: DocumentTable, page: DocumentPage) -> bool:
    """Return whether a table ends the page, and not with its total."""
    last = " ".join(cell.text for cell in table.rows[-1] if cell_kind(cell.text) == "text").strip()
    below = [region for region in page.regions if region.box[1] > table.box[3]]
    return (
        table.kind == "table"
        and not (is_total(last) and not re.search(r"(?i)sub|page", last))
        and table.box[3] > (1 - MAX_MARGIN) * page.image.height
        and len(group_lines(below, 0)) <= MAX_MARGIN_LINES
    )


def _may_be_continuation(table: DocumentTable, page: DocumentPage) -> bool:
    """Return whether a table is the first thing on its page."""
    above = [region for region in page.regions if region.box[3] < table.box[1]]
    return (
        table.kind == "table"
        and table.box[1] < MAX_MARGIN * page.image.height
        and len(group_lines(above, 0)) <= MAX_MARGIN_LINES
    )


def _continues(first: DocumentTable, second: DocumentTable) -> bool:
    """Return whether `second` has the columns of `first`, and no caption of its own."""
    captions = [re.findall(r"(?i)\btable ?(\w?\d+)", table.title) for table in (first, second)]
    if len(first.rows[0]) != len(second.rows[0]) or captions[1] not in ([], captions[0]):
        return False
    headings = [[cell.text.casefold() for cell in table.header] for table in (first, second)]
    return not second.header or headings[0] == headings[1]


def _has_row_of(joined: JoinedTable, page: DocumentPage) -> bool:
    """Return whether a page starts with what may be more rows, though they were not joined."""
    width = len(joined.table.rows[0])
    others = [table.box[1] for table in page.tables if _has_other_header(table, joined.table)]
    limit = min([MAX_MARGIN * page.image.height, *others])
    lines = group_lines([region for region in page.regions if region.box[3] < limit], 0)
    return any(
        len(line) >= max(2, width - 2) and any(f.kind == "amount" for f in line[1:])
        for line in lines
        if line[0].middle > 0.05 * page.image.height  # not the running header
    )


def _has_other_header(table: DocumentTable, other: DocumentTable) -> bool:
    headings = [cell.text for cell in table.header if cell.text]
    return 2 * len(set(headings) - {cell.text for cell in other.header}) > len(headings)
