"""Reading Excel (xlsx) tables, including merged cells and pasted images."""

from __future__ import annotations

import datetime
import math
import re
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import count, islice, zip_longest
from operator import attrgetter
from typing import Any, BinaryIO
from xml.etree.ElementTree import Element, fromstring, iterparse
from zipfile import BadZipFile, ZipFile

from openvlharness.base.delimited import MAX_HEADER_LINES
from openvlharness.base.errors import MAX_FILE_BYTES, InputError, MissingExtraError
from openvlharness.base.files import open_input_file
from openvlharness.base.text import pluralize
from openvlharness.benchmarks.rows import to_json_value
from openvlharness.benchmarks.table_formats import RawRow, TableSpec

Position = tuple[int, int]
"""A cell's row and column, both from 1."""
MAX_OVERLAP_EMU = 50_000  # about 5 pixels, by which an image may reach into the next row

SAVE_AS_FILE_HINT = "save the image as a file, and write its path in the 'image' column"


@dataclass(frozen=True, kw_only=True)
class FloatingImage:
    """An image pasted over a worksheet's cells, with the cell where it starts."""

    row: int
    column: int
    last_row: int | None
    """The row where it ends. None if that is not stored and the image starts in mid-row."""
    part: str | None
    """The image file's path inside the workbook archive. None if the image is linked."""
    is_edited: bool


@dataclass(kw_only=True)
class SheetMetadata:
    """The parts of a worksheet that openpyxl's read-only mode does not expose."""

    merged: dict[Position, Position] = field(default_factory=dict)
    """The last cell of each merged range, by its first."""
    hidden_rows: set[int] = field(default_factory=set)
    uncalculated: set[Position] = field(default_factory=set)
    """Formula cells that have no stored result."""
    in_cell_images: set[Position] = field(default_factory=set)
    images: list[FloatingImage] = field(default_factory=list)


def _read_sheet_metadata(archive: ZipFile, sheet: str) -> SheetMetadata:
    """Read merged ranges, hidden rows, formulas and images from the worksheet XML at `sheet`."""
    from openpyxl.utils import range_boundaries

    metadata, row = SheetMetadata(), 0
    # Libraries that cannot calculate store 0 for each formula, and ask Excel to do it on opening.
    settings = fromstring(archive.read("xl/workbook.xml")).find("{*}calcPr")
    zero_is_unset = settings is not None and settings.get("fullCalcOnLoad") in ("1", "true")
    with archive.open(sheet) as xml:
        for _, element in iterparse(xml):
            if (tag := element.tag.rpartition("}")[2]) == "row":
                row = int(float(element.get("r", row + 1)))
                if element.get("hidden") in ("1", "true"):
                    metadata.hidden_rows.add(row)
                _record_special_cells(element, row, metadata, zero_is_unset)
                element.clear()
            elif tag == "mergeCell":
                left, top, right, bottom = range_boundaries(element.attrib["ref"])
                metadata.merged[top, left] = bottom, right
    for target in _relationships(archive, sheet, "drawing").values():
        metadata.images += _floating_images(archive, target)
    return metadata


def _record_special_cells(
    cells: Element, row: int, metadata: SheetMetadata, zero_is_unset: bool
) -> None:
    """Record which cells of a worksheet row hold an in-cell image or an uncalculated formula."""
    from openpyxl.utils import coordinate_to_tuple

    column = 0
    for cell in cells:
        column = coordinate_to_tuple(name)[1] if (name := cell.get("r")) else column + 1
        formula, value = cell.findtext("{*}f"), cell.findtext("{*}v")
        if cell.get("vm") or "DISPIMG(" in (formula or ""):  # Excel's way, and WPS's
            metadata.in_cell_images.add((row, column))
        elif formula is not None:
            is_empty_text = value == "" and cell.get("t") == "str"
            if not (value or is_empty_text) or (value == "0" and zero_is_unset):
                metadata.uncalculated.add((row, column))


def _relationships(archive: ZipFile, part: str, kind: str) -> dict[str, str]:
    """Map relationship ids to archive paths, for one kind of file that an xlsx part refers to."""
    from openpyxl.packaging.relationship import get_dependents, get_rels_path
    from openpyxl.xml.constants import REL_NS

    if (path := get_rels_path(part)) not in archive.namelist():
        return {}
    listed = get_dependents(archive, path).find(f"{REL_NS}/{kind}")
    return {each.id: each.target for each in listed if each.TargetMode != "External"}


def _floating_images(archive: ZipFile, drawing: str) -> Iterator[FloatingImage]:
    """Yield the images in a worksheet's drawing XML, with the rows that they cover."""
    files = _relationships(archive, drawing, "image")
    for anchor in fromstring(archive.read(drawing)):
        row = _anchor_coordinate(anchor, "from", "row") + 1
        column = _anchor_coordinate(anchor, "from", "col") + 1
        last_row = None
        if anchor.find("{*}to") is not None:
            reaches_in = _anchor_coordinate(anchor, "to", "rowOff") > MAX_OVERLAP_EMU
            last_row = max(row, _anchor_coordinate(anchor, "to", "row") + reaches_in)
        elif anchor.find("{*}from") is not None:
            starts_at_top = _anchor_coordinate(anchor, "from", "rowOff") <= MAX_OVERLAP_EMU
            last_row = row if starts_at_top else None
        for image in anchor.iterfind(".//{*}pic"):
            blip = image.find(".//{*}blip")
            ids = [] if blip is None else [v for k, v in blip.items() if k.endswith("}embed")]
            part = files.get(ids[0]) if ids else None
            yield FloatingImage(
                row=row, column=column, last_row=last_row, part=part, is_edited=_is_edited(image)
            )


def _anchor_coordinate(anchor: Element, corner: str, name: str) -> int:
    return int(anchor.findtext(f"{{*}}{corner}/{{*}}{name}") or 0)


def _is_edited(image: Element) -> bool:
    """Whether a pasted image is shown cropped, rotated or flipped, unlike its file."""
    edits = [*image.iterfind(".//{*}srcRect"), *image.iterfind(".//{*}xfrm")]
    return any(value not in ("0", "false") for edit in edits for value in edit.attrib.values())


def read_workbook_rows(spec: TableSpec) -> Iterator[RawRow]:
    """Stream the rows of an Excel workbook, from the sheet or sheets that hold the table."""
    with open_input_file(spec.path) as file:
        try:
            with closing(_open_workbook(file)) as book, ZipFile(file) as archive:
                for sheet in _table_sheets(book, spec):
                    yield from _SheetReader(sheet, archive, spec).rows()
        except (BadZipFile, zlib.error, KeyError, SyntaxError):
            raise spec.error(
                "this is not a complete xlsx workbook, or it has a password; save it again as .xlsx"
            ) from None


def _open_workbook(file: BinaryIO) -> Any:
    try:
        import openpyxl
    except ImportError:
        raise MissingExtraError("reading xlsx", "eval") from None
    warnings.filterwarnings("ignore", module=r"openpyxl\b")  # about styles, which do not matter
    return openpyxl.load_workbook(file, read_only=True, data_only=True)


@dataclass(frozen=True)
class _TableSheet:
    """A worksheet with its detected header row."""

    cells: Any
    top: int
    """The number of the header row."""
    names: list[str]
    label: str
    """The prefix that names this sheet in messages. Empty if the workbook has only one."""


def _table_sheets(book: Any, spec: TableSpec) -> list[_TableSheet]:
    """Choose the sheet whose header best fits the table, and any sheets that continue it.

    Skipped sheets are named in the notices.
    """
    visible: list[_TableSheet] = []
    hidden: list[_TableSheet] = []
    for cells in book.worksheets:
        cells.reset_dimensions()  # some writers state a wrong size
        label = f"sheet '{cells.title}', " if len(book.worksheets) > 1 else ""
        rows = ([_displayed_value(cell, spec.lenient) for cell in row] for row in cells.iter_rows())
        texts = enumerate(map(_cell_texts, rows), 1)
        if tops := list(islice((top for top in texts if top[1]), MAX_HEADER_LINES)):
            sheet = _TableSheet(cells, *max(tops, key=lambda top: spec.header_score(top[1])), label)
            (visible if cells.sheet_state == "visible" else hidden).append(sheet)
    if not visible:
        return []
    best = max(visible, key=lambda sheet: spec.header_score(sheet.names))
    read = [sheet for sheet in visible if sheet is best or _continues_table(sheet, best, spec)]
    if len(read) > 1:
        spec.notices.append(f"Read as one table: the sheets {_titles(read)}.")
    if others := [sheet for sheet in visible if sheet not in read]:
        spec.notices.append(f"Sheets with other columns are not read: {_titles(others)}.")
    if hidden:
        spec.notices.append(f"Hidden sheets are not read: {_titles(hidden)}.")
    return read


def _continues_table(sheet: _TableSheet, table: _TableSheet, spec: TableSpec) -> bool:
    """Whether a sheet holds more rows of the same table, judging by its header.

    One shared column name is not enough, since a sheet of notes may list the columns.
    """
    names = {spec.canonical_name(name) for name in sheet.names if name}
    wanted = {spec.canonical_name(name) for name in table.names if name}
    return names == wanted or (names >= set(spec.required_columns) and len(names & wanted) > 1)


def _titles(sheets: list[_TableSheet]) -> str:
    return ", ".join(f"'{sheet.cells.title}'" for sheet in sheets)


def _cell_texts(cells: list[Any]) -> list[str]:
    """A row's cells as strings, without the trailing empty ones."""
    texts = ["" if cell is None else str(cell) for cell in cells]
    while texts and not texts[-1]:
        texts.pop()
    return texts


class _SheetReader:
    """Reads one worksheet's rows, filling in merged cells and attaching pasted images."""

    def __init__(self, sheet: _TableSheet, archive: ZipFile, spec: TableSpec) -> None:
        self._sheet, self._archive, self._spec = sheet, archive, spec
        self._header = spec.parse_header(sheet.names, self._location(sheet.top))
        spec.check_columns(self._header)
        self._metadata: SheetMetadata = _read_sheet_metadata(archive, sheet.cells._worksheet_path)
        self._media_columns = [n for n, name in enumerate(self._header, 1) if name in spec.media]
        self._images_by_row: dict[int, list[FloatingImage]] = defaultdict(list)
        for image in sorted(self._metadata.images if spec.media else (), key=attrgetter("column")):
            self._images_by_row[image.row].append(image)
        self._merged: dict[int, tuple[int, Any]] = {}  # by column: the range's last row, and value
        self._notices: dict[str, list[int]] = defaultdict(list)

    def rows(self) -> Iterator[RawRow]:
        rows = iter(self._sheet.cells.iter_rows())
        last = max(self._images_by_row, default=0)
        for number in count(1):
            if (row := next(rows, None)) is None and number > last:
                break
            if number > self._sheet.top:
                if values := self._values(number, row or ()):
                    yield RawRow(values, self._location(number))
            elif images := self._images_by_row.get(number):
                ends = [each.last_row or 0 for each in images if each.column in self._media_columns]
                if max(ends, default=0) > self._sheet.top:
                    raise self._misplaced_image_error(number)
                self._notices["Images above the table are not sent"].append(number)
        for notice, numbers in self._notices.items():
            first = f"{'first ' if len(numbers) > 1 else ''}{self._location(numbers[0])}"
            self._spec.notices.append(f"{notice}: {pluralize(len(numbers), 'row')} ({first}).")

    def _values(self, number: int, row: Sequence[Any]) -> dict[str, Any] | None:
        """A row's values by column, or None for an empty row, a repeated header or a heading."""
        cells = [_displayed_value(cell, self._spec.lenient) for cell in row]
        if _cell_texts(cells) == self._sheet.names:
            return None
        cells += [None] * (len(self._header) - len(cells))
        self._check_cells(number, row, cells)
        filled = [column for column, cell in enumerate(cells, 1) if cell is not None]
        if len(filled) == 1 and self._is_heading(number, filled[0]):
            self._notices["Headings merged across the table are not read"].append(number)
            return None
        self._insert_images(number, cells)
        if all(cell is None for cell in cells):
            return None
        self._fill_merged(number, cells)
        if number in self._metadata.hidden_rows:
            self._notices["Hidden rows are read too"].append(number)
        named = list(zip_longest(self._header, cells))
        if any(cell is not None and not name for name, cell in named):
            self._notices["Cells under no header are not read"].append(number)
        return {name: cell for name, cell in named if name}

    def _check_cells(self, number: int, row: Sequence[Any], cells: list[Any]) -> None:
        """Raise for a cell with no usable value: an in-cell image, unset formula or error."""
        for column, (name, cell) in enumerate(zip(self._header, row, strict=False), 1):
            where = f"the '{name}' cell of {self._location(number)}"
            if (number, column) in self._metadata.in_cell_images:
                is_media_cell = column in self._media_columns or not self._media_columns
                if self._spec.media and is_media_cell:
                    raise self._spec.error(
                        f"{where} holds an image, which cannot be read there; choose "
                        f"'Place over Cells' for it, or {SAVE_AS_FILE_HINT}"
                    )
                cells[column - 1] = None
                self._notices["Images in cells are not read"].append(number)
            elif name and (number, column) in self._metadata.uncalculated:
                raise self._spec.error(
                    f"{where} is a formula that was never calculated; "
                    "open the workbook in a spreadsheet program, and save it again"
                )
            elif (
                cell.data_type == "e" and name in self._spec.known_columns and name != "prediction"
            ):
                raise self._spec.error(
                    f"{where} shows the error {cell.value}; correct it, or type ' before it"
                )

    def _is_heading(self, number: int, column: int) -> bool:
        """Whether a cell is merged across the whole table, as a section heading is."""
        width = self._metadata.merged.get((number, column), (0, 0))[1] - column + 1
        return width >= max(2, sum(map(bool, self._header)))

    def _fill_merged(self, number: int, cells: list[Any]) -> None:
        for column in range(1, len(self._header) + 1):
            if end := self._metadata.merged.get((number, column)):
                self._merged[column] = end[0], cells[column - 1]
            elif column in self._merged and number <= self._merged[column][0]:
                cells[column - 1] = self._merged[column][1]

    def _insert_images(self, number: int, cells: list[Any]) -> None:
        """Put the images pasted over a row into its media cell, unless that names a file."""
        if not (images := self._images_by_row.get(number)):
            return
        if any(cells[column - 1] is not None for column in self._media_columns):
            self._notices["A pasted image is not sent where the row names a file"].append(number)
            return
        for image in images:
            last_row = self._metadata.merged.get((number, image.column), (number, 0))[0]
            if image.column not in self._media_columns or (image.last_row or math.inf) > last_row:
                raise self._misplaced_image_error(number)
            if image.is_edited or not image.part:
                raise self._spec.error(
                    f"the image on {self._location(number)} is linked, cropped or turned; "
                    f"{SAVE_AS_FILE_HINT}"
                )
            if self._archive.getinfo(image.part).file_size > MAX_FILE_BYTES:
                raise self._spec.error(f"the image on {self._location(number)} is too large")
            others = cells[image.column - 1] or []
            cells[image.column - 1] = [*others, self._archive.read(image.part)]

    def _misplaced_image_error(self, number: int) -> InputError:
        return self._spec.error(
            f"the image on {self._location(number)} does not lie within one cell of a column "
            f"named 'image'; move it there, or {SAVE_AS_FILE_HINT}"
        )

    def _location(self, number: int) -> str:
        return f"{self._sheet.label}row {number}"


def _displayed_value(cell: Any, trim: bool) -> Any:
    """A cell's value as Excel displays it, keeping percent signs, leading zeros and short times."""
    value = cell.value
    if isinstance(value, str):
        text = re.sub(r"_x(00[01][0-9A-F])_", lambda code: chr(int(code[1], 16)), value)
        return to_json_value(text.strip() if trim else text) or None
    if isinstance(value, datetime.time) and "s" not in (cell.number_format or "s").lower():
        return value.isoformat("minutes")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return to_json_value(value)
    number_format = cell.number_format or ""
    if number_format.endswith("%"):
        return f"{value * 100:.12g}%"
    if not float(value).is_integer():
        return to_json_value(float(f"{value:.15g}"))  # all the digits that Excel has
    if re.fullmatch("00+", number_format):
        return f"{int(value):0{len(number_format)}}"
    return to_json_value(int(value))
