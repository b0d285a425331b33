"""CSV and TSV. Every cell is text, so that `007`, `NA` and `None` stay what they are."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from openvlharness.base.delimited import Record, check_width, find_header, records, split
from openvlharness.base.files import TextFile
from openvlharness.base.formulas import unescape_formula
from openvlharness.benchmarks.tables.layout import Entry, Layout


def entries(layout: Layout) -> Iterator[Entry]:
    file, forgiving = layout.text_file(), layout.forgiving
    usual = 0, "," if layout.path.suffix.lower() == ".csv" else "\t"
    skip, delimiter = (forgiving and find_header(file, layout.merit)) or usual
    filled = (
        record
        for record in records(file, delimiter, skip, forgiving=forgiving)
        if any(cell and not cell.isspace() for cell in record.cells)
    )
    if (top := next(filled, None)) is None:
        return
    header = layout.header(top.cells, f"line {top.line}")
    layout.require(header)
    while not header[-1]:
        header.pop()
    table = _Table(file, delimiter, header, forgiving)
    ragged = False
    unnamed = {at for at, name in enumerate(header) if not name} - {0}  # 0 is pandas' index
    for record in filled:
        check_width(file, record, header, delimiter)
        if len(record.cells) < len(header):
            # People leave out empty cells at the end, but then not only in an unfinished last line.
            if not forgiving or not (record.ended or ragged):
                raise layout.fault(
                    f"line {record.line} has {len(record.cells)} of the header's {len(header)} "
                    "cells; the file may be cut off"
                )
            ragged = True
        if forgiving and record.cells[0].lstrip("\ufeff") == top.cells[0]:  # noqa: SIM102
            if record.cells[1:] == top.cells[1:]:  # two files were joined
                continue
        place = f"line {record.line}"
        for at in [at for at in unnamed if "".join(record.cells[at : at + 1]).strip()]:
            layout.notices.append(f"Column {at + 1} is not read: it has no header ({place}).")
            unnamed.remove(at)
        yield Entry(table.values(record.cells), place, partial(table.keep, record), delimiter)


@dataclass(frozen=True)
class _Table:
    file: TextFile
    delimiter: str
    header: list[str]
    forgiving: bool

    def values(self, cells: list[str]) -> dict[str, str | None]:
        if self.forgiving:
            cells = [cell.strip().replace("\r\n", "\n").replace("\r", "\n") for cell in cells]
        if "extra_records" in self.header:  # a run's own export
            cells = [unescape_formula(cell) for cell in cells]
        padded = cells + [""] * len(self.header)
        return {name: cell or None for name, cell in zip(self.header, padded, strict=False) if name}

    def keep(self, record: Record, column: str) -> Callable[[], str | None]:
        return partial(_cell, self, record.offset, record.length, column)


def _cell(table: _Table, offset: int, length: int, column: str) -> str | None:
    text = table.file.part(offset, length)
    return table.values(split(text, table.delimiter, forgiving=table.forgiving))[column]
