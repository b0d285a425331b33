"""Streaming readers for CSV, TSV, JSON, Parquet and Excel tables."""

from __future__ import annotations

import json
import marshal
import re
import tempfile
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, TextIO

import platformdirs

from openvlharness.base.delimited import (
    CsvRecord,
    check_width,
    find_header,
    normalize_column_name,
    read_records,
    split_record,
    unescape_formula,
)
from openvlharness.base.encoding import SAVE_AS_UTF8
from openvlharness.base.errors import (
    MEGABYTE,
    InputError,
    MissingExtraError,
    UnavailableError,
)
from openvlharness.base.files import TextFile, open_input_file
from openvlharness.base.text import one_line, pluralize
from openvlharness.benchmarks.rows import to_json_value


@dataclass(frozen=True)
class RawRow:
    """A row as its file has it. `keep(column)` gives a way to read that cell again later."""

    values: dict[str, Any]
    location: str
    cell_loader: Callable[[str], Callable[[], Any]]
    delimiter: str = ""


@dataclass(frozen=True)
class TableSpec:
    path: Path
    required_columns: Sequence[str] = ()
    drop: Collection[str] = ()
    rows_key: str | None = None
    lenient: bool = False
    known_columns: Sequence[str] = ()
    media: Collection[str] = ()
    """The columns that take a workbook's pasted pictures. With none, those are not wanted."""
    notices: list[str] = field(default_factory=list)

    def text_file(self) -> TextFile:
        """The table as a text file. A detected code page is named in `notices`."""
        file = TextFile.from_path(self.path)
        if not file.encoding.startswith("utf"):
            self.notices.append(
                f"The file is not UTF-8, and is read as {file.encoding}. If letters look wrong, "
                f"{SAVE_AS_UTF8}."
            )
        return file

    """The reader adds a sentence for whatever it passes over."""

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {
            normalize_column_name(name): name
            for name in reversed([*self.required_columns, *self.known_columns])
        }

    def canonical_name(self, written: str) -> str:
        """A column as the caller spells it."""
        if not self.lenient or written in self.known_columns:
            return written
        return self._spellings.get(normalize_column_name(written), written.strip())

    def header_score(self, cells: Sequence[str]) -> int:
        """How much a row looks like the header. One needed name outweighs all the others."""
        names = {self._spellings.get(normalize_column_name(cell[:100])) for cell in cells} - {None}
        return len(names) + len(self._spellings) * len(names & set(self.required_columns))

    def parse_header(self, cells: Iterable[str], place: str) -> list[str]:
        """The columns' names. Of two alike, neither may be one that the caller reads."""
        names: list[str] = []
        for name in map(self.canonical_name, cells):
            if name and name in names:
                if not self.lenient or name in self._spellings.values():
                    raise self.error(f"{place} names the column '{name}' twice; rename one")
                name = f"{name} ({len(names) + 1})"
            names.append(name)
        return names

    def check_columns(self, columns: Collection[str]) -> None:
        if missing := [f"'{name}'" for name in self.required_columns if name not in columns]:
            found = one_line(", ".join(filter(None, columns)), 150) or "none"
            raise self.error(
                f"it lacks {pluralize(len(missing), 'column')}, {' and '.join(missing)}; "
                f"its columns are: {found}"
            )

    def error(self, what: str) -> InputError:
        return InputError(f"{self.path}: {what}")


def read_delimited_rows(layout: TableSpec) -> Iterator[RawRow]:
    file, forgiving = layout.text_file(), layout.lenient
    usual = 0, "," if layout.path.suffix.lower() == ".csv" else "\t"
    skip, delimiter = (forgiving and find_header(file, layout.header_score)) or usual
    filled = (
        record
        for record in read_records(file, delimiter, skip, lenient=forgiving)
        if any(cell and not cell.isspace() for cell in record.cells)
    )
    if (top := next(filled, None)) is None:
        return
    header = layout.parse_header(top.cells, f"line {top.line}")
    layout.check_columns(header)
    while not header[-1]:
        header.pop()
    table = _DelimitedTable(file, delimiter, header, forgiving)
    ragged = False
    unnamed = {at for at, name in enumerate(header) if not name} - {0}  # 0 is pandas' index
    for record in filled:
        check_width(file, record, header, delimiter)
        if len(record.cells) < len(header):
            # People leave out empty cells at the end, but then not only in an unfinished last line.
            if not forgiving or not (record.has_line_ending or ragged):
                raise layout.error(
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
        yield RawRow(
            table.values(record.cells), place, partial(table.cell_loader, record), delimiter
        )


@dataclass(frozen=True)
class _DelimitedTable:
    file: TextFile
    delimiter: str
    header: list[str]
    lenient: bool

    def values(self, cells: list[str]) -> dict[str, str | None]:
        if self.lenient:
            cells = [cell.strip().replace("\r\n", "\n").replace("\r", "\n") for cell in cells]
        if "extra_records" in self.header:  # a run's own export
            cells = [unescape_formula(cell) for cell in cells]
        padded = cells + [""] * len(self.header)
        return {name: cell or None for name, cell in zip(self.header, padded, strict=False) if name}

    def cell_loader(self, record: CsvRecord, column: str) -> Callable[[], str | None]:
        return partial(_read_delimited_cell, self, record.offset, record.length, column)


def _read_delimited_cell(
    table: _DelimitedTable, offset: int, length: int, column: str
) -> str | None:
    text = table.file.read_range(offset, length)
    return table.values(split_record(text, table.delimiter, lenient=table.lenient))[column]


JSON_CHUNK_CHARS = 1 << 18
MAX_JSON_TOKEN_CHARS = (
    12  # a fault this near the end of what was read may only be a word cut in two
)
JSON_SEPARATOR = re.compile(r"[\s,\ufeff]*")
JSON_WRAPPER_KEYS = frozenset(
    "data rows items records questions examples samples predictions".split()
)


def read_json_rows(layout: TableSpec) -> Iterator[RawRow]:
    file = layout.text_file()
    with file.open() as text:
        scanner = _JsonScanner(file, text, layout)
        if wrapped := _enter_wrapper(scanner, layout):
            yield from _read_json_list(scanner, layout)
            if not layout.rows_key:
                _leave_wrapper(scanner, layout)
    if wrapped:
        return
    with file.open() as text:
        scanner = _JsonScanner(file, text, layout)
        while opening := scanner.peek():
            yield from (
                _read_json_list(scanner, layout)
                if opening == "["
                else [_read_json_row(scanner, layout)]
            )


def _enter_wrapper(scanner: _JsonScanner, layout: TableSpec) -> bool:
    """Go to the list of rows in `{"data": [...]}`, if the file is like that."""
    keys = {layout.rows_key} if layout.rows_key else JSON_WRAPPER_KEYS if layout.lenient else ()
    if not keys or scanner.peek() != "{":
        return False
    scanner.advance(1)
    while scanner.peek() == '"':
        key = scanner.value()
        if layout.canonical_name(key) in layout.required_columns or scanner.peek() != ":":
            break
        scanner.advance(1)
        if scanner.peek() == "[" and key in keys and (layout.rows_key or _is_json(layout)):
            return True
        scanner.value()
    return False


def _leave_wrapper(scanner: _JsonScanner, layout: TableSpec) -> None:
    """Refuse further rows after the list that was read: in a second list, or a second object."""
    while scanner.peek() == '"':
        key = scanner.value()
        scanner.peek()
        scanner.advance(1)
        if scanner.peek() == "[" and key in JSON_WRAPPER_KEYS:
            raise layout.error(f"line {scanner.line} opens a second list, '{key}'; join the two")
        scanner.value()
    scanner.advance(1)
    if scanner.peek():
        raise layout.error(f"more follows the list of rows, on line {scanner.line}; keep one list")


def _is_json(layout: TableSpec) -> bool:
    return layout.path.suffix.lower() == ".json"


def _read_json_list(scanner: _JsonScanner, layout: TableSpec) -> Iterator[RawRow]:
    scanner.advance(1)
    while (opening := scanner.peek()) != "]":
        if not opening:
            raise layout.error(f"the list is not closed at line {scanner.line}; it may be cut off")
        yield _read_json_row(scanner, layout)
    scanner.advance(1)


def _read_json_row(scanner: _JsonScanner, layout: TableSpec) -> RawRow:
    scanner.rows += 1
    shared = scanner.line == scanner.last_row_line
    place = f"row {scanner.rows}" if shared else f"line {scanner.line}"
    scanner.last_row_line, offset = scanner.line, scanner.offset
    if not isinstance(item := scanner.value(), dict):
        raise layout.error(f'{place} is not an object; write each row as {{"column": value, ...}}')
    written = dict(zip(layout.parse_header(item, place), item, strict=True))
    file, length = scanner.file, scanner.offset - offset

    def keep(column: str) -> Callable[[], Any]:
        return partial(_read_json_cell, file, offset, length, written[column])

    return RawRow({name: to_json_value(item[key]) for name, key in written.items()}, place, keep)


def _read_json_cell(file: TextFile, offset: int, length: int, key: str) -> Any:
    return to_json_value(json.loads(file.read_range(offset, length))[key])


class _JsonScanner:
    """Takes one value at a time, and knows the line and the byte that it has come to."""

    def __init__(self, file: TextFile, text: TextIO, layout: TableSpec) -> None:
        self.file, self._text, self._layout = file, text, layout
        self._buffer, self._at, self._decoder = "", 0, json.JSONDecoder()
        if layout.lenient:
            self._decoder = json.JSONDecoder(object_pairs_hook=self._without_repeats)
        self.line, self.offset = 1, file.start
        self.rows = self.last_row_line = 0

    def peek(self) -> str:
        """The next character that is no space or comma; none at the end."""
        while True:
            gap = JSON_SEPARATOR.match(self._buffer, self._at)
            self.advance(len(gap[0]) if gap else 0)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                at_end = error.pos > len(self._buffer) - MAX_JSON_TOKEN_CHARS
                if (at_end or error.msg.startswith("Unterminated")) and self._read_more():
                    continue
                line = self.line + self._buffer.count("\n", self._at, error.pos)
                raise self._layout.error(f"line {line} {self._describe_error(error)}") from None
            except RecursionError:
                raise self._layout.error(f"line {self.line} is nested too deeply") from None
            if end < len(self._buffer) or not self._read_more():
                self.advance(end - self._at)
                return value

    def advance(self, characters: int) -> None:
        passed = self._buffer[self._at : self._at + characters]
        self._at += characters
        self.line += passed.count("\n")
        self.offset += self.file.byte_length(passed)

    def _without_repeats(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if mapping.setdefault(key, value) is not value and mapping[key] != value:
                raise self._layout.error(f"the row from line {self.line} has '{key}' twice")
        return mapping

    def _read_more(self) -> bool:
        # Doubling keeps the parsing of one huge row linear.
        if more := self._text.read(max(JSON_CHUNK_CHARS, len(self._buffer) - self._at)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _describe_error(self, error: json.JSONDecodeError) -> str:
        if error.msg.startswith("Unterminated") or not self._buffer[error.pos :].strip():
            return "ends in the middle of a row; the file may be cut off"
        before, after = self._buffer[: error.pos].rstrip(), self._buffer[error.pos :]
        if after.startswith("```"):
            return "has ```, which was copied with the text; take those lines out"
        if after.startswith(("//", "/*", "#")):
            return "has a comment, which JSON does not allow"
        if "trailing comma" in error.msg or (before.endswith(",") and after.startswith(("}", "]"))):
            return "has a comma after the last item, which JSON does not allow"
        if "escape" in error.msg:
            return "has a lone backslash; in JSON, write \\\\ or /"
        if error.msg.startswith("Invalid control"):
            return "has a quote that is not closed, or a tab or line break inside quotes"
        return f"is not valid JSON ({error.msg[0].lower()}{error.msg[1:]})"


class CellSpool:
    """A nameless file for the cells of formats that cannot be read from the middle."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None

    def store(self, value: Any) -> Callable[[], Any]:
        data = marshal.dumps(value)
        # Not the temporary folder, which is often memory.
        folder = platformdirs.user_cache_path("openvlharness")
        with self._lock:
            try:
                if self._file is None:
                    folder.mkdir(parents=True, exist_ok=True)
                    self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
                    weakref.finalize(self, self._file.close)
                offset = self._file.seek(0, 2)
                self._file.write(data)
                self._file.flush()
            except OSError as error:
                raise UnavailableError(
                    f"{folder}: cannot hold the table's large cells ({error.strerror}); "
                    "make room, or set XDG_CACHE_HOME"
                ) from None
        return partial(self._read, offset, len(data))

    def _read(self, offset: int, length: int) -> Any:
        assert self._file is not None
        with self._lock:
            self._file.seek(offset)
            data = self._file.read(length)
        return marshal.loads(data)


PARQUET_BATCH_ROWS = 16


def read_parquet_rows(layout: TableSpec) -> Iterator[RawRow]:
    groups, number = _RowGroupCache(layout), 0
    with _open_parquet(layout) as file:
        columns = file.schema_arrow.names
        written = dict(zip(layout.parse_header(columns, "the file"), columns, strict=True))
        layout.check_columns(written)
        wanted = {name: column for name, column in written.items() if name not in layout.drop}

        def keep(group: int, position: int, name: str) -> Callable[[], Any]:
            return partial(_RowGroupCache.cell, groups, group, wanted[name], position)

        for group in range(file.num_row_groups):
            for position, row in enumerate(_read_row_group(file, group, list(wanted.values()))):
                number += 1
                values = {name: to_json_value(row[column]) for name, column in wanted.items()}
                yield RawRow(values, f"row {number}", partial(keep, group, position))


class _RowGroupCache:
    """A row group can be read only from its start, so its column is spooled at the first use."""

    def __init__(self, layout: TableSpec) -> None:
        self._layout, self._spool, self._lock = layout, CellSpool(), threading.Lock()
        self._spooled: dict[tuple[int, str], list[Callable[[], Any]]] = {}

    def cell(self, group: int, column: str, position: int) -> Any:
        if (group, column) not in self._spooled:
            with self._lock, _open_parquet(self._layout) as file:
                if (group, column) not in self._spooled:
                    cells = (
                        to_json_value(row[column]) for row in _read_row_group(file, group, [column])
                    )
                    self._spooled[group, column] = list(map(self._spool.store, cells))
        return self._spooled[group, column][position]()


def _read_row_group(file: Any, group: int, columns: list[str]) -> Iterator[dict[str, Any]]:
    for batch in file.iter_batches(PARQUET_BATCH_ROWS, [group], columns, use_threads=False):
        yield from batch.to_pylist()


@contextmanager
def _open_parquet(layout: TableSpec) -> Iterator[Any]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise MissingExtraError("reading Parquet", "eval") from None
    with open_input_file(layout.path) as file:
        try:
            # Without a buffer, a row group's whole column is read at once.
            yield pyarrow.parquet.ParquetFile(file, buffer_size=MEGABYTE, pre_buffer=False)
        except pyarrow.ArrowException as error:
            cause = one_line(str(error), 120)
            raise layout.error(f"this is not a whole Parquet file ({cause})") from None
