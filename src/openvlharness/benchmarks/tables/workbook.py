"""Excel workbooks: the sheets that hold the table, with cells as they are shown."""

from __future__ import annotations

import datetime
import math
import re
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import count, islice, zip_longest
from typing import Any, BinaryIO

from openvlharness.base.delimited import HEADER_LINES
from openvlharness.base.errors import InputError, MissingExtraError
from openvlharness.base.files import opened
from openvlharness.base.limits import MAX_FILE_BYTES
from openvlharness.base.text import counted
from openvlharness.benchmarks.tables.cells import plain
from openvlharness.benchmarks.tables.layout import Entry, Layout
from openvlharness.benchmarks.tables.sheet_parts import Picture, SheetParts, read_sheet_parts
from openvlharness.benchmarks.tables.stored import Spool

USE_A_FILE = "save the picture as a file, and write its path in the 'image' column"


def entries(layout: Layout) -> Iterator[Entry]:
    with opened(layout.path) as file:
        try:
            with closing(_workbook(file)) as book, zipfile.ZipFile(file) as archive:
                spool = Spool()
                for sheet in _table_sheets(book, layout):
                    yield from _SheetReader(sheet, archive, layout, spool).entries()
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


@dataclass(frozen=True)
class _Sheet:
    """A worksheet whose header, `names`, is in row `top`. Messages call it `label`, if needed."""

    cells: Any
    top: int
    names: list[str]
    label: str


def _table_sheets(book: Any, layout: Layout) -> list[_Sheet]:
    """The sheet that is most like the table, and all that continue it. The rest are named."""
    visible: list[_Sheet] = []
    hidden: list[_Sheet] = []
    for cells in book.worksheets:
        cells.reset_dimensions()  # some writers state a wrong size
        label = f"sheet '{cells.title}', " if len(book.worksheets) > 1 else ""
        rows = enumerate(cells.iter_rows(), 1)
        texts = ((n, _texts([_shown(cell, layout.forgiving) for cell in row])) for n, row in rows)
        if tops := list(islice((top for top in texts if top[1]), HEADER_LINES)):
            sheet = _Sheet(cells, *max(tops, key=lambda top: layout.merit(top[1])), label)
            (visible if cells.sheet_state == "visible" else hidden).append(sheet)
    if not visible:
        return []
    best = max(visible, key=lambda sheet: layout.merit(sheet.names))
    read = [sheet for sheet in visible if sheet is best or _continues(sheet, best, layout)]
    if len(read) > 1:
        layout.notices.append(f"Read as one table: the sheets {_titles(read)}.")
    if others := [sheet for sheet in visible if sheet not in read]:
        layout.notices.append(f"Sheets with other columns are not read: {_titles(others)}.")
    if hidden:
        layout.notices.append(f"Hidden sheets are not read: {_titles(hidden)}.")
    return read


def _continues(sheet: _Sheet, table: _Sheet, layout: Layout) -> bool:
    """One shared name is not enough, since a sheet of notes may list the columns."""
    names, wanted = ({layout.name(name) for name in each.names if name} for each in (sheet, table))
    return names == wanted or (names >= set(layout.needs) and len(names & wanted) > 1)


def _titles(sheets: list[_Sheet]) -> str:
    return ", ".join(f"'{sheet.cells.title}'" for sheet in sheets)


def _texts(cells: list[Any]) -> list[str]:
    texts = ["" if cell is None else str(cell) for cell in cells]
    while texts and not texts[-1]:
        texts.pop()
    return texts


class _SheetReader:
    """Gives a sheet's rows, with merged cells filled in and pasted pictures in their cells."""

    def __init__(
        self, sheet: _Sheet, archive: zipfile.ZipFile, layout: Layout, spool: Spool
    ) -> None:
        self._sheet, self._archive, self._layout, self._spool = sheet, archive, layout, spool
        self._header = layout.header(sheet.names, self._place(sheet.top))
        layout.require(self._header)
        self._parts: SheetParts = read_sheet_parts(archive, sheet.cells._worksheet_path)
        self._media = [n for n, name in enumerate(self._header, 1) if name in layout.media]
        self._pictures: dict[int, list[Picture]] = defaultdict(list)
        for picture in sorted(self._parts.pictures, key=lambda picture: picture.column):
            if layout.media:
                self._pictures[picture.row].append(picture)
        self._merged: dict[int, tuple[int, Any]] = {}  # by column: the range's last row, and value
        self._notices: dict[str, list[int]] = defaultdict(list)

    def entries(self) -> Iterator[Entry]:
        rows = iter(self._sheet.cells.iter_rows())
        last = max(self._pictures, default=0)
        for number in count(1):
            if (row := next(rows, None)) is None and number > last:
                break
            if number > self._sheet.top:
                if values := self._values(number, row or ()):
                    yield Entry(values, self._place(number), partial(self._keep, values))
            elif pictures := self._pictures.get(number):
                ends = [each.last_row or 0 for each in pictures if each.column in self._media]
                if max(ends, default=0) > self._sheet.top:
                    raise self._misplaced(number)
                self._notices["Pictures above the table are not sent"].append(number)
        for notice, numbers in self._notices.items():
            first = f"{'first ' if len(numbers) > 1 else ''}{self._place(numbers[0])}"
            self._layout.notices.append(f"{notice}: {counted(len(numbers), 'row')} ({first}).")

    def _values(self, number: int, row: Sequence[Any]) -> dict[str, Any] | None:
        """None for an empty row, a repeated header or a heading."""
        cells = [_shown(cell, self._layout.forgiving) for cell in row]
        if _texts(cells) == self._sheet.names:
            return None
        cells += [None] * (len(self._header) - len(cells))
        self._check(number, row, cells)
        filled = [column for column, cell in enumerate(cells, 1) if cell is not None]
        if len(filled) == 1 and self._is_heading(number, filled[0]):
            self._notices["Headings merged across the table are not read"].append(number)
            return None
        self._paste(number, cells)
        if all(cell is None for cell in cells):
            return None
        self._fill_merged(number, cells)
        if number in self._parts.hidden_rows:
            self._notices["Hidden rows are read too"].append(number)
        named = list(zip_longest(self._header, cells))
        if any(cell is not None and not name for name, cell in named):
            self._notices["Cells under no header are not read"].append(number)
        return {name: cell for name, cell in named if name}

    def _check(self, number: int, row: Sequence[Any], cells: list[Any]) -> None:
        """Refuse a cell whose value is not in the file."""
        for column, (name, cell) in enumerate(zip(self._header, row, strict=False), 1):
            where = f"the '{name}' cell of {self._place(number)}"
            if (number, column) in self._parts.in_cell_pictures:
                if self._layout.media and (column in self._media or not self._media):
                    raise self._layout.fault(
                        f"{where} holds a picture, which cannot be read there; choose "
                        f"'Place over Cells' for it, or {USE_A_FILE}"
                    )
                cells[column - 1] = None
                self._notices["Pictures in cells are not read"].append(number)
            elif name and (number, column) in self._parts.uncalculated:
                raise self._layout.fault(
                    f"{where} is a formula that was never calculated; "
                    "open the workbook in a spreadsheet program, and save it again"
                )
            elif cell.data_type == "e" and name in self._layout.known and name != "prediction":
                raise self._layout.fault(
                    f"{where} shows the error {cell.value}; correct it, or type ' before it"
                )

    def _is_heading(self, number: int, column: int) -> bool:
        width = self._parts.merged.get((number, column), (0, 0))[1] - column + 1
        return width >= max(2, sum(map(bool, self._header)))

    def _fill_merged(self, number: int, cells: list[Any]) -> None:
        for column in range(1, len(self._header) + 1):
            if end := self._parts.merged.get((number, column)):
                self._merged[column] = end[0], cells[column - 1]
            elif column in self._merged and number <= self._merged[column][0]:
                cells[column - 1] = self._merged[column][1]

    def _paste(self, number: int, cells: list[Any]) -> None:
        """Put the pictures that lie over a row into its media cell, unless it names a file."""
        if not (pictures := self._pictures.get(number)):
            return
        if any(cells[column - 1] is not None for column in self._media):
            self._notices["A pasted picture is not sent where the row names a file"].append(number)
            return
        for picture in pictures:
            last_row = self._parts.merged.get((number, picture.column), (number, 0))[0]
            if picture.column not in self._media or (picture.last_row or math.inf) > last_row:
                raise self._misplaced(number)
            if picture.is_edited or not picture.part:
                raise self._layout.fault(
                    f"the picture on {self._place(number)} is linked, cropped or turned; "
                    f"{USE_A_FILE}"
                )
            if self._archive.getinfo(picture.part).file_size > MAX_FILE_BYTES:
                raise self._layout.fault(f"the picture on {self._place(number)} is too large")
            others = cells[picture.column - 1] or []
            cells[picture.column - 1] = [*others, self._archive.read(picture.part)]

    def _misplaced(self, number: int) -> InputError:
        return self._layout.fault(
            f"the picture on {self._place(number)} does not lie within one cell of a column "
            f"named 'image'; move it there, or {USE_A_FILE}"
        )

    def _keep(self, values: dict[str, Any], column: str) -> Callable[[], Any]:
        return self._spool.keep(values[column])

    def _place(self, number: int) -> str:
        return f"{self._sheet.label}row {number}"


def _shown(cell: Any, trim: bool) -> Any:
    value = cell.value
    if isinstance(value, str):
        text = re.sub(r"_x(00[01][0-9A-F])_", lambda code: chr(int(code[1], 16)), value)
        return plain(text.strip() if trim else text) or None
    if isinstance(value, datetime.time) and "s" not in (cell.number_format or "s").lower():
        return value.isoformat("minutes")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return plain(value)
    shape = cell.number_format or ""
    if shape.endswith("%"):
        return f"{value * 100:.12g}%"
    if not float(value).is_integer():
        return plain(float(f"{value:.15g}"))  # all the digits that Excel has
    return f"{int(value):0{len(shape)}}" if re.fullmatch("00+", shape) else plain(int(value))
