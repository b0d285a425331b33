"""Excel workbooks: the sheet that holds the table, with cells as they are shown."""

from __future__ import annotations

import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any, BinaryIO

from openvlharness.base.delimited import HEADER_LINES
from openvlharness.base.errors import MissingExtraError
from openvlharness.base.files import opened
from openvlharness.benchmarks.tables.cells import plain
from openvlharness.benchmarks.tables.layout import Entry, Layout
from openvlharness.benchmarks.tables.stored import Spool


def entries(layout: Layout) -> Iterator[Entry]:
    with opened(layout.path) as file:
        try:
            with closing(_workbook(file)) as book:
                yield from _entries(book, layout)
        except (zipfile.BadZipFile, zlib.error, KeyError, SyntaxError):
            raise layout.fault(
                "this is not a whole xlsx workbook, or it has a password; save it again as .xlsx"
            ) from None


def _workbook(file: BinaryIO) -> Any:
    try:
        import openpyxl
    except ImportError:
        raise MissingExtraError("reading xlsx", "eval") from None
    warnings.filterwarnings("ignore", module=r"openpyxl\b")  # about styles, which do not matter
    return openpyxl.load_workbook(file, read_only=True, data_only=True)


def _entries(book: Any, layout: Layout) -> Iterator[Entry]:
    tops = [
        (sheet, number, ["" if cell is None else str(cell) for cell in cells])
        for sheet in book.worksheets
        if sheet.sheet_state == "visible"
        for number, cells in islice(_rows(sheet, layout), HEADER_LINES)
    ]
    if not tops:
        return
    sheet, top, names = max(tops, key=lambda top: layout.merit(top[2]))
    header, spool = layout.header(names, f"row {top}"), Spool()
    layout.require(header)

    def keep(values: dict[str, Any], column: str) -> Callable[[], Any]:
        return spool.keep(values[column])

    for number, cells in _rows(sheet, layout):
        if number > top and cells != names:
            padded = cells + [None] * len(header)
            values = {name: cell for name, cell in zip(header, padded, strict=False) if name}
            yield Entry(values, f"row {number}", partial(keep, values))


def _rows(sheet: Any, layout: Layout) -> Iterator[tuple[int, list[Any]]]:
    sheet.reset_dimensions()  # some writers state a wrong size
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = [_shown(cell, layout.forgiving) for cell in row]
        if any(cell is not None for cell in cells):
            yield number, cells


def _shown(cell: Any, trim: bool) -> Any:
    value = cell.value
    if isinstance(value, str):
        text = re.sub(r"_x(00[01][0-9A-F])_", lambda code: chr(int(code[1], 16)), value)
        return plain(text.strip() if trim else text) or None
    if isinstance(value, bool) or not isinstance(value, int | float):
        return plain(value)
    shape = cell.number_format or ""
    if shape.endswith("%"):
        return f"{value * 100:.12g}%"
    if not float(value).is_integer():
        return plain(float(f"{value:.15g}"))  # all the digits that Excel has
    return f"{int(value):0{len(shape)}}" if re.fullmatch("00+", shape) else plain(int(value))
