"""Reading xlsx workbooks, with merged cells and pasted images."""

from __future__ import annotations

import datetime
import math
import posixpath
import re
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice, zip_longest
from typing import Any, BinaryIO
from xml.etree.ElementTree import Element, fromstring, iterparse
from zipfile import ZipFile

from openvlharness.base.delimited import MAX_HEADER_LINES
from openvlharness.base.errors import MAX_FILE_BYTES, InputError, MissingExtraError
from openvlharness.base.files import open_input_file
from openvlharness.base.text import pluralize
from openvlharness.benchmarks.rows import to_json_value
from openvlharness.benchmarks.table_formats import CellSpool, RawRow, TableSpec

Position = tuple[int, int]
"""A cell's row and column, both from 1."""
MAX_OVERLAP = 50_000  # in EMU, about 5 pixels, by which a picture may reach into another row


@dataclass(frozen=True)
class Picture:
    """A picture that floats over the cells. `part` is its file in the workbook, if it has one."""

    row: int
    column: int
    last_row: int | None
    """None if the workbook does not say where it ends, and it starts in the middle of a row."""
    part: str | None
    is_edited: bool


@dataclass
class SheetParts:
    merged: dict[Position, Position] = field(default_factory=dict)
    """The last cell of each merged range, by its first."""
    hidden_rows: set[int] = field(default_factory=set)
    uncalculated: set[Position] = field(default_factory=set)
    in_cell_pictures: set[Position] = field(default_factory=set)
    pictures: list[Picture] = field(default_factory=list)


def read_sheet_parts(archive: ZipFile, sheet: str) -> SheetParts:
    """`sheet` is the path of the worksheet's XML in the archive."""
    from openpyxl.utils import range_boundaries

    parts, row = SheetParts(), 0
    # Libraries that cannot calculate store 0 for each formula, and ask Excel to do it on opening.
    settings = fromstring(archive.read("xl/workbook.xml")).find("{*}calcPr")
    zero_is_unset = settings is not None and settings.get("fullCalcOnLoad") in ("1", "true")
    with archive.open(sheet) as xml:
        for _, element in iterparse(xml):
            if (tag := element.tag.rpartition("}")[2]) == "row":
                row = int(float(element.get("r", row + 1)))
                if element.get("hidden") in ("1", "true"):
                    parts.hidden_rows.add(row)
                _note_cells(element, row, parts, zero_is_unset)
                element.clear()
            elif tag == "mergeCell":
                left, top, right, bottom = range_boundaries(element.attrib["ref"])
                parts.merged[top, left] = bottom, right
    for target in _relationships(archive, sheet, "/drawing").values():
        parts.pictures += _pictures(archive, target)
    return parts


def _note_cells(cells: Element, row: int, parts: SheetParts, zero_is_unset: bool) -> None:
    from openpyxl.utils import coordinate_to_tuple

    column = 0
    for cell in cells:
        column = coordinate_to_tuple(name)[1] if (name := cell.get("r")) else column + 1
        formula, value = cell.findtext("{*}f"), cell.findtext("{*}v")
        if cell.get("vm") or "DISPIMG(" in (formula or ""):  # Excel's way, and WPS's
            parts.in_cell_pictures.add((row, column))
        elif formula is not None:
            is_empty_text = value == "" and cell.get("t") == "str"
            if not (value or is_empty_text) or (value == "0" and zero_is_unset):
                parts.uncalculated.add((row, column))


def _relationships(archive: ZipFile, part: str, kind: str) -> dict[str, str]:
    """By id, the paths of the parts of one kind that `part` refers to."""
    folder, name = posixpath.split(part)
    try:
        listed = fromstring(archive.read(f"{folder}/_rels/{name}.rels"))
    except KeyError:
        return {}
    return {
        each.attrib["Id"]: posixpath.normpath(posixpath.join(folder, target)).lstrip("/")
        for each in listed
        if each.attrib["Type"].endswith(kind) and each.get("TargetMode") != "External"
        if (target := each.attrib["Target"])
    }


def _pictures(archive: ZipFile, drawing: str) -> Iterator[Picture]:
    images = _relationships(archive, drawing, "/image")
    for anchor in fromstring(archive.read(drawing)):
        row, column = _number(anchor, "from", "row") + 1, _number(anchor, "from", "col") + 1
        last_row = None
        if anchor.find("{*}to") is not None:
            reaches_in = _number(anchor, "to", "rowOff") > MAX_OVERLAP
            last_row = max(row, _number(anchor, "to", "row") + reaches_in)
        elif anchor.find("{*}from") is not None:
            last_row = row if _number(anchor, "from", "rowOff") <= MAX_OVERLAP else None
        for picture in anchor.iterfind(".//{*}pic"):
            blip = picture.find(".//{*}blip")
            ids = [] if blip is None else [v for k, v in blip.items() if k.endswith("}embed")]
            part = images.get(ids[0]) if ids else None
            yield Picture(row, column, last_row, part, _is_edited(picture))


def _number(anchor: Element, corner: str, name: str) -> int:
    return int(anchor.findtext(f"{{*}}{corner}/{{*}}{name}") or 0)


def _is_edited(picture: Element) -> bool:
    """Whether it is shown cropped, turned or flipped, and so differs from its file."""
    edits = [*picture.iterfind(".//{*}srcRect"), *picture.iterfind(".//{*}xfrm")]
    return any(value not in ("0", "false") for edit in edits for value in edit.attrib.values())


USE_A_FILE = "save the picture as a file, and write its path in the 'image' column"


def read_workbook_rows(layout: TableSpec) -> Iterator[RawRow]:
    with open_input_file(layout.path) as file:
        try:
            with closing(_open_workbook(file)) as book, zipfile.ZipFile(file) as archive:
                spool = CellSpool()
                for sheet in _table_sheets(book, layout):
                    yield from _SheetReader(sheet, archive, layout, spool).entries()
        except (zipfile.BadZipFile, zlib.error, KeyError, SyntaxError):
            raise layout.error(
                "this is not a whole xlsx workbook, or it has a password; save it again as .xlsx"
            ) from None


def _open_workbook(file: BinaryIO) -> Any:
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


def _table_sheets(book: Any, layout: TableSpec) -> list[_Sheet]:
    """The sheet that is most like the table, and all that continue it. The rest are named."""
    visible: list[_Sheet] = []
    hidden: list[_Sheet] = []
    for cells in book.worksheets:
        cells.reset_dimensions()  # some writers state a wrong size
        label = f"sheet '{cells.title}', " if len(book.worksheets) > 1 else ""
        rows = enumerate(cells.iter_rows(), 1)
        texts = (
            (n, _texts([_displayed_value(cell, layout.lenient) for cell in row])) for n, row in rows
        )
        if tops := list(islice((top for top in texts if top[1]), MAX_HEADER_LINES)):
            sheet = _Sheet(cells, *max(tops, key=lambda top: layout.header_score(top[1])), label)
            (visible if cells.sheet_state == "visible" else hidden).append(sheet)
    if not visible:
        return []
    best = max(visible, key=lambda sheet: layout.header_score(sheet.names))
    read = [sheet for sheet in visible if sheet is best or _continues(sheet, best, layout)]
    if len(read) > 1:
        layout.notices.append(f"Read as one table: the sheets {_titles(read)}.")
    if others := [sheet for sheet in visible if sheet not in read]:
        layout.notices.append(f"Sheets with other columns are not read: {_titles(others)}.")
    if hidden:
        layout.notices.append(f"Hidden sheets are not read: {_titles(hidden)}.")
    return read


def _continues(sheet: _Sheet, table: _Sheet, layout: TableSpec) -> bool:
    """One shared name is not enough, since a sheet of notes may list the columns."""
    names, wanted = (
        {layout.canonical_name(name) for name in each.names if name} for each in (sheet, table)
    )
    return names == wanted or (names >= set(layout.required_columns) and len(names & wanted) > 1)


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
        self, sheet: _Sheet, archive: zipfile.ZipFile, layout: TableSpec, spool: CellSpool
    ) -> None:
        self._sheet, self._archive, self._layout, self._spool = sheet, archive, layout, spool
        self._header = layout.parse_header(sheet.names, self._place(sheet.top))
        layout.check_columns(self._header)
        self._parts: SheetParts = read_sheet_parts(archive, sheet.cells._worksheet_path)
        self._media = [n for n, name in enumerate(self._header, 1) if name in layout.media]
        self._pictures: dict[int, list[Picture]] = defaultdict(list)
        for picture in sorted(self._parts.pictures, key=lambda picture: picture.column):
            if layout.media:
                self._pictures[picture.row].append(picture)
        self._merged: dict[int, tuple[int, Any]] = {}  # by column: the range's last row, and value
        self._notices: dict[str, list[int]] = defaultdict(list)

    def entries(self) -> Iterator[RawRow]:
        rows = iter(self._sheet.cells.iter_rows())
        last = max(self._pictures, default=0)
        for number in count(1):
            if (row := next(rows, None)) is None and number > last:
                break
            if number > self._sheet.top:
                if values := self._values(number, row or ()):
                    yield RawRow(values, self._place(number), partial(self._keep, values))
            elif pictures := self._pictures.get(number):
                ends = [each.last_row or 0 for each in pictures if each.column in self._media]
                if max(ends, default=0) > self._sheet.top:
                    raise self._misplaced(number)
                self._notices["Pictures above the table are not sent"].append(number)
        for notice, numbers in self._notices.items():
            first = f"{'first ' if len(numbers) > 1 else ''}{self._place(numbers[0])}"
            self._layout.notices.append(f"{notice}: {pluralize(len(numbers), 'row')} ({first}).")

    def _values(self, number: int, row: Sequence[Any]) -> dict[str, Any] | None:
        """None for an empty row, a repeated header or a heading."""
        cells = [_displayed_value(cell, self._layout.lenient) for cell in row]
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
                    raise self._layout.error(
                        f"{where} holds a picture, which cannot be read there; choose "
                        f"'Place over Cells' for it, or {USE_A_FILE}"
                    )
                cells[column - 1] = None
                self._notices["Pictures in cells are not read"].append(number)
            elif name and (number, column) in self._parts.uncalculated:
                raise self._layout.error(
                    f"{where} is a formula that was never calculated; "
                    "open the workbook in a spreadsheet program, and save it again"
                )
            elif (
                cell.data_type == "e"
                and name in self._layout.known_columns
                and name != "prediction"
            ):
                raise self._layout.error(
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
                raise self._layout.error(
                    f"the picture on {self._place(number)} is linked, cropped or turned; "
                    f"{USE_A_FILE}"
                )
            if self._archive.getinfo(picture.part).file_size > MAX_FILE_BYTES:
                raise self._layout.error(f"the picture on {self._place(number)} is too large")
            others = cells[picture.column - 1] or []
            cells[picture.column - 1] = [*others, self._archive.read(picture.part)]

    def _misplaced(self, number: int) -> InputError:
        return self._layout.error(
            f"the picture on {self._place(number)} does not lie within one cell of a column "
            f"named 'image'; move it there, or {USE_A_FILE}"
        )

    def _keep(self, values: dict[str, Any], column: str) -> Callable[[], Any]:
        return self._spool.store(values[column])

    def _place(self, number: int) -> str:
        return f"{self._sheet.label}row {number}"


def _displayed_value(cell: Any, trim: bool) -> Any:
    value = cell.value
    if isinstance(value, str):
        text = re.sub(r"_x(00[01][0-9A-F])_", lambda code: chr(int(code[1], 16)), value)
        return to_json_value(text.strip() if trim else text) or None
    if isinstance(value, datetime.time) and "s" not in (cell.number_format or "s").lower():
        return value.isoformat("minutes")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return to_json_value(value)
    shape = cell.number_format or ""
    if shape.endswith("%"):
        return f"{value * 100:.12g}%"
    if not float(value).is_integer():
        return to_json_value(float(f"{value:.15g}"))  # all the digits that Excel has
    return (
        f"{int(value):0{len(shape)}}" if re.fullmatch("00+", shape) else to_json_value(int(value))
    )
