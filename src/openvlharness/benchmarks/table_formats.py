"""Streaming readers for CSV, TSV, JSON and Parquet tables, with random access to large cells."""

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
from openvlharness.base.errors import MEGABYTE, InputError, MissingExtraError, UnavailableError
from openvlharness.base.files import TextFile, open_input_file
from openvlharness.base.text import one_line, pluralize
from openvlharness.benchmarks.rows import to_json_value

JSON_CHUNK_CHARS = 1 << 18
# A syntax error this close to the end of a chunk may only be a token that was cut in two.
MAX_JSON_TOKEN_CHARS = 12
JSON_SEPARATOR = re.compile(r"[\s,\ufeff]*")
JSON_WRAPPER_KEYS = frozenset(
    "data rows items records questions examples samples predictions".split()
)

PARQUET_BATCH_ROWS = 16


@dataclass(frozen=True)
class RawRow:
    """A table row as a format's reader yields it, before large cells are made lazy."""

    values: dict[str, Any]
    location: str
    cell_loader: Callable[[str], Callable[[], Any]]
    """Given a column, returns a function that reads that cell again later."""
    delimiter: str = ""


@dataclass(frozen=True, kw_only=True)
class TableSpec:
    """A table file and the options for reading it."""

    path: Path
    required_columns: Sequence[str] = ()
    """Columns that must exist."""
    drop: Collection[str] = ()
    """Columns to leave out."""
    rows_key: str | None = None
    """The key of the list of rows, if the file is one JSON object."""
    lenient: bool = False
    """For hand-made files: detect the header and delimiter, and ignore case and spacing."""
    known_columns: Sequence[str] = ()
    """Optional columns whose names, like the required ones, match loosely if `lenient`."""
    media: Collection[str] = ()
    """The columns that receive a workbook's pasted images. If empty, they are ignored."""
    notices: list[str] = field(default_factory=list)
    """Output: the reader appends a message for each part of the file that it skips."""

    def text_file(self) -> TextFile:
        """Open the table as text, adding a notice if its detected encoding is not Unicode."""
        file = TextFile.from_path(self.path)
        if not file.encoding.startswith("utf"):
            self.notices.append(
                f"The file is not UTF-8, and is read as {file.encoding}. If letters look wrong, "
                f"{SAVE_AS_UTF8}."
            )
        return file

    @cached_property
    def _spellings(self) -> dict[str, str]:
        names = reversed([*self.required_columns, *self.known_columns])
        return {normalize_column_name(name): name for name in names}

    def canonical_name(self, original: str) -> str:
        """Map a column name as written in the file to the caller's spelling of it."""
        if not self.lenient or original in self.known_columns:
            return original
        return self._spellings.get(normalize_column_name(original), original.strip())

    def header_score(self, cells: Sequence[str]) -> int:
        """Score how much a row looks like the header. A required name outweighs all others."""
        names = {self._spellings.get(normalize_column_name(cell[:100])) for cell in cells} - {None}
        return len(names) + len(self._spellings) * len(names & set(self.required_columns))

    def parse_header(self, cells: Iterable[str], location: str) -> list[str]:
        """Turn header cells into unique column names. Duplicating a known column is an error."""
        names: list[str] = []
        for name in map(self.canonical_name, cells):
            if name and name in names:
                if not self.lenient or name in self._spellings.values():
                    raise self.error(f"{location} names the column '{name}' twice; rename one")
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

    def error(self, message: str) -> InputError:
        return InputError(f"{self.path}: {message}")


def read_delimited_rows(spec: TableSpec) -> Iterator[RawRow]:
    """Stream the rows of a CSV or TSV file, skipping blank lines and repeated headers."""
    file, lenient = spec.text_file(), spec.lenient
    default = 0, "," if spec.path.suffix.lower() == ".csv" else "\t"
    skip, delimiter = (lenient and find_header(file, spec.header_score)) or default
    records = read_records(file, delimiter, skip, lenient=lenient)
    filled = (r for r in records if any(cell and not cell.isspace() for cell in r.cells))
    if (header_record := next(filled, None)) is None:
        return
    header = spec.parse_header(header_record.cells, f"line {header_record.line}")
    spec.check_columns(header)
    while not header[-1]:
        header.pop()
    table = _DelimitedTable(file, delimiter, header, lenient)
    ragged = False
    unnamed = {at for at, name in enumerate(header) if not name} - {0}  # 0 is pandas' index
    for record in filled:
        check_width(file, record, header, delimiter)
        if len(record.cells) < len(header):
            # People omit trailing empty cells. A short, unterminated last line alone is truncation.
            if not lenient or not (record.has_line_ending or ragged):
                raise spec.error(
                    f"line {record.line} has {len(record.cells)} of the header's {len(header)} "
                    "cells; the file may be cut off"
                )
            ragged = True
        cells = [record.cells[0].lstrip("\ufeff"), *record.cells[1:]]
        if lenient and cells == header_record.cells:  # two files were concatenated
            continue
        location = f"line {record.line}"
        for at in [at for at in unnamed if "".join(record.cells[at : at + 1]).strip()]:
            spec.notices.append(f"Column {at + 1} is not read: it has no header ({location}).")
            unnamed.remove(at)
        cell_loader = partial(table.cell_loader, record)
        yield RawRow(table.values(record.cells), location, cell_loader, delimiter)


@dataclass(frozen=True)
class _DelimitedTable:
    """The dialect and header of a CSV or TSV file, for decoding and re-reading its records."""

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
        return partial(self._read_cell, record.offset, record.length, column)

    def _read_cell(self, offset: int, length: int, column: str) -> str | None:
        text = self.file.read_range(offset, length)
        return self.values(split_record(text, self.delimiter, lenient=self.lenient))[column]


def read_json_rows(spec: TableSpec) -> Iterator[RawRow]:
    """Stream the rows of JSON Lines, a JSON array, or an array inside a JSON object."""
    file = spec.text_file()
    with file.open() as text:
        scanner = _JsonScanner(file, text, spec)
        if _enter_wrapper(scanner, spec):
            yield from _read_json_list(scanner, spec)
            if not spec.rows_key:
                _leave_wrapper(scanner, spec)
            return
    with file.open() as text:
        scanner = _JsonScanner(file, text, spec)
        while opening := scanner.peek():
            if opening == "[":
                yield from _read_json_list(scanner, spec)
            else:
                yield _read_json_row(scanner, spec)


def _enter_wrapper(scanner: _JsonScanner, spec: TableSpec) -> bool:
    """Advance to the rows of a file shaped like `{"data": [...]}`, and return whether it is one."""
    wrapper_keys = JSON_WRAPPER_KEYS if spec.lenient else ()
    keys = {spec.rows_key} if spec.rows_key else wrapper_keys
    if not keys or scanner.peek() != "{":
        return False
    is_json = spec.path.suffix.lower() == ".json"
    scanner.advance(1)
    while scanner.peek() == '"':
        key = scanner.value()
        if spec.canonical_name(key) in spec.required_columns or scanner.peek() != ":":
            break
        scanner.advance(1)
        if scanner.peek() == "[" and key in keys and (spec.rows_key or is_json):
            return True
        scanner.value()
    return False


def _leave_wrapper(scanner: _JsonScanner, spec: TableSpec) -> None:
    """Read past the end of `{"data": [...]}`, raising if a second list or object follows."""
    while scanner.peek() == '"':
        key = scanner.value()
        scanner.peek()
        scanner.advance(1)
        if scanner.peek() == "[" and key in JSON_WRAPPER_KEYS:
            raise spec.error(f"line {scanner.line} opens a second list, '{key}'; join the two")
        scanner.value()
    scanner.advance(1)
    if scanner.peek():
        raise spec.error(f"more follows the list of rows, on line {scanner.line}; keep one list")


def _read_json_list(scanner: _JsonScanner, spec: TableSpec) -> Iterator[RawRow]:
    scanner.advance(1)
    while (opening := scanner.peek()) != "]":
        if not opening:
            raise spec.error(f"the list is not closed at line {scanner.line}; it may be cut off")
        yield _read_json_row(scanner, spec)
    scanner.advance(1)


def _read_json_row(scanner: _JsonScanner, spec: TableSpec) -> RawRow:
    scanner.rows += 1
    shares_line = scanner.line == scanner.last_row_line
    location = f"row {scanner.rows}" if shares_line else f"line {scanner.line}"
    scanner.last_row_line, offset = scanner.line, scanner.offset
    if not isinstance(item := scanner.value(), dict):
        raise spec.error(f'{location} is not an object; write each row as {{"column": value, ...}}')
    original = dict(zip(spec.parse_header(item, location), item, strict=True))
    file, length = scanner.file, scanner.offset - offset

    def cell_loader(column: str) -> Callable[[], Any]:
        return partial(_read_json_cell, file, offset, length, original[column])

    values = {name: to_json_value(item[key]) for name, key in original.items()}
    return RawRow(values, location, cell_loader)


def _read_json_cell(file: TextFile, offset: int, length: int, key: str) -> Any:
    return to_json_value(json.loads(file.read_range(offset, length))[key])


class _JsonScanner:
    """Incremental JSON reader that decodes one value at a time and tracks its position."""

    def __init__(self, file: TextFile, text: TextIO, spec: TableSpec) -> None:
        self.file, self._text, self._spec = file, text, spec
        self._buffer, self._at, self._decoder = "", 0, json.JSONDecoder()
        if spec.lenient:
            self._decoder = json.JSONDecoder(object_pairs_hook=self._reject_duplicate_keys)
        self.line, self.offset = 1, file.start
        self.rows = self.last_row_line = 0

    def peek(self) -> str:
        """Skip whitespace and commas, and return the next character, or "" at the end."""
        while True:
            gap = JSON_SEPARATOR.match(self._buffer, self._at)
            self.advance(len(gap[0]) if gap else 0)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def value(self) -> Any:
        """Decode the next JSON value, reading more of the file until it is complete."""
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                at_end = error.pos > len(self._buffer) - MAX_JSON_TOKEN_CHARS
                if (at_end or error.msg.startswith("Unterminated")) and self._read_more():
                    continue
                line = self.line + self._buffer.count("\n", self._at, error.pos)
                raise self._spec.error(f"line {line} {self._describe_error(error)}") from None
            except RecursionError:
                raise self._spec.error(f"line {self.line} is nested too deeply") from None
            if end < len(self._buffer) or not self._read_more():
                self.advance(end - self._at)
                return value

    def advance(self, characters: int) -> None:
        passed = self._buffer[self._at : self._at + characters]
        self._at += characters
        self.line += passed.count("\n")
        self.offset += self.file.byte_length(passed)

    def _reject_duplicate_keys(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if mapping.setdefault(key, value) is not value and mapping[key] != value:
                raise self._spec.error(f"the row from line {self.line} has '{key}' twice")
        return mapping

    def _read_more(self) -> bool:
        # Doubling keeps the parsing of one huge row linear.
        if more := self._text.read(max(JSON_CHUNK_CHARS, len(self._buffer) - self._at)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _describe_error(self, error: json.JSONDecodeError) -> str:
        """Explain a JSON syntax error in terms of the usual editing mistakes."""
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
    """A temporary file that holds large cells of formats without random access (Excel, Parquet)."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None

    def store(self, value: Any) -> Callable[[], Any]:
        """Write a value to the temporary file, and return a function that reads it back."""
        data = marshal.dumps(value)
        # Not the system's temporary directory, which is often in RAM.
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
                    "free some disk space, or set XDG_CACHE_HOME"
                ) from None
        return partial(self._read, offset, len(data))

    def _read(self, offset: int, length: int) -> Any:
        assert self._file is not None
        with self._lock:
            self._file.seek(offset)
            data = self._file.read(length)
        return marshal.loads(data)


def read_parquet_rows(spec: TableSpec) -> Iterator[RawRow]:
    """Stream the rows of a Parquet file, one small batch at a time."""
    groups, number = _RowGroupCache(spec), 0
    with _open_parquet(spec) as file:
        columns = file.schema_arrow.names
        original = dict(zip(spec.parse_header(columns, "the file"), columns, strict=True))
        spec.check_columns(original)
        wanted = {name: column for name, column in original.items() if name not in spec.drop}

        def cell_loader(group: int, position: int, name: str) -> Callable[[], Any]:
            return partial(_RowGroupCache.cell, groups, group, wanted[name], position)

        for group in range(file.num_row_groups):
            for position, row in enumerate(_read_row_group(file, group, list(wanted.values()))):
                number += 1
                values = {name: to_json_value(row[column]) for name, column in wanted.items()}
                yield RawRow(values, f"row {number}", partial(cell_loader, group, position))


class _RowGroupCache:
    """Random access to Parquet cells.

    A row group can be read only from its start, so a group's column is copied to a temporary file
    on first use.
    """

    def __init__(self, spec: TableSpec) -> None:
        self._spec, self._spool, self._lock = spec, CellSpool(), threading.Lock()
        self._spooled: dict[tuple[int, str], list[Callable[[], Any]]] = {}

    def cell(self, group: int, column: str, position: int) -> Any:
        if (group, column) not in self._spooled:
            with self._lock, _open_parquet(self._spec) as file:
                if (group, column) not in self._spooled:
                    rows = _read_row_group(file, group, [column])
                    cells = (to_json_value(row[column]) for row in rows)
                    self._spooled[group, column] = list(map(self._spool.store, cells))
        return self._spooled[group, column][position]()


def _read_row_group(file: Any, group: int, columns: list[str]) -> Iterator[dict[str, Any]]:
    for batch in file.iter_batches(PARQUET_BATCH_ROWS, [group], columns, use_threads=False):
        yield from batch.to_pylist()


@contextmanager
def _open_parquet(spec: TableSpec) -> Iterator[Any]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise MissingExtraError("reading Parquet", "eval") from None
    with open_input_file(spec.path) as file:
        try:
            # Without a buffer, a row group's whole column is read at once.
            yield pyarrow.parquet.ParquetFile(file, buffer_size=MEGABYTE, pre_buffer=False)
        except pyarrow.ArrowException as error:
            cause = one_line(str(error), 120)
            raise spec.error(f"this is not a complete Parquet file ({cause})") from None
