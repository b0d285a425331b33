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
from itertools import zip_longest
from pathlib import Path
from typing import IO, Any, TextIO

import platformdirs

from openvlharness.base.delimited import (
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
from openvlharness.base.text import describe_json_error, one_line, pluralize
from openvlharness.benchmarks.rows import to_json_value

JSON_CHUNK_CHARS = 1 << 18
# A syntax error this close to the end of a chunk may only be a token that was cut in two.
MAX_JSON_TOKEN_CHARS = 12
JSON_SEPARATOR = re.compile(r"[\s,\ufeff]*")
WRAPPER_KEYS = "data rows items records questions examples samples predictions".split()

PARQUET_BATCH_ROWS = 16


@dataclass(frozen=True)
class RawRow:
    """A table row as a format's reader yields it, before large cells are made lazy."""

    values: dict[str, Any]
    location: str
    reread: Callable[[str], Any] | None = None
    """Reads the cell of a column again later. None if the format has no random access."""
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

    def to_values(cells: list[str]) -> dict[str, str | None]:
        if lenient:
            cells = [cell.strip().replace("\r\n", "\n").replace("\r", "\n") for cell in cells]
        if "extra_records" in header:  # a run's own export
            cells = [unescape_formula(cell) for cell in cells]
        return {name: cell or None for name, cell in zip_longest(header, cells) if name}

    def reread(offset: int, length: int, column: str) -> str | None:
        cells = split_record(file.read_range(offset, length), delimiter, lenient=lenient)
        return to_values(cells)[column]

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
        reread_row = partial(reread, record.offset, record.length)
        yield RawRow(to_values(record.cells), location, reread_row, delimiter)


def read_json_rows(spec: TableSpec) -> Iterator[RawRow]:
    """Stream the rows of JSON Lines, a JSON array, or an array inside a JSON object."""
    file = spec.text_file()
    with file.open() as text:
        if (reader := _JsonReader(file, text, spec)).enter_wrapper():
            yield from reader.read_list()
            if not spec.rows_key:
                reader.leave_wrapper()
            return
    with file.open() as text:
        reader = _JsonReader(file, text, spec)
        while opening := reader.peek():
            yield from reader.read_list() if opening == "[" else [reader.read_row()]


def _object_values(spec: TableSpec, item: dict[str, Any], location: str) -> dict[str, Any]:
    names = spec.parse_header(item, location)
    return dict(zip(names, map(to_json_value, item.values()), strict=True))


def _reread_json(spec: TableSpec, file: TextFile, offset: int, length: int, column: str) -> Any:
    return _object_values(spec, dict(json.loads(file.read_range(offset, length))), "a row")[column]


class _JsonReader:
    """Incremental JSON reader that decodes one value at a time and tracks its position."""

    def __init__(self, file: TextFile, text: TextIO, spec: TableSpec) -> None:
        self._file, self._text, self._spec = file, text, spec
        hook = self._reject_duplicate_keys if spec.lenient else None
        self._buffer, self._at, self._decoder = "", 0, json.JSONDecoder(object_pairs_hook=hook)
        self._line, self._offset = 1, file.start
        self._rows = self._last_row_line = 0

    def enter_wrapper(self) -> bool:
        """Advance to the rows of a file like `{"data": [...]}`, and return whether it is one."""
        spec = self._spec
        is_guessed = spec.lenient and spec.path.suffix.lower() == ".json"
        if not (spec.rows_key or is_guessed) or self.peek() != "{":
            return False
        self._advance(1)
        for key, opening in self._keys():
            if spec.canonical_name(key) in spec.required_columns:
                break
            if opening == "[" and key in ([spec.rows_key] if spec.rows_key else WRAPPER_KEYS):
                return True
        return False

    def leave_wrapper(self) -> None:
        """Read past the end of `{"data": [...]}`, raising if a second list or object follows."""
        error = self._spec.error
        for key, opening in self._keys():
            if opening == "[" and key in WRAPPER_KEYS:
                raise error(f"line {self._line} opens a second list, '{key}'; join the two")
        self._advance(1)
        if self.peek():
            raise error(f"more follows the list of rows, on line {self._line}; keep one list")

    def read_list(self) -> Iterator[RawRow]:
        self._advance(1)
        while opening := self.peek():
            if opening == "]":
                self._advance(1)
                return
            yield self.read_row()
        raise self._spec.error(f"the list is not closed at line {self._line}; it may be cut off")

    def read_row(self) -> RawRow:
        self._rows += 1
        spec, shares_line = self._spec, self._line == self._last_row_line
        where = f"row {self._rows}" if shares_line else f"line {self._line}"
        self._last_row_line, offset = self._line, self._offset
        if not isinstance(item := self._value(), dict):
            raise spec.error(
                f'{where} is not an object; write each row as {{"column": value, ...}}'
            )
        reread = partial(_reread_json, spec, self._file, offset, self._offset - offset)
        return RawRow(_object_values(spec, item, where), where, reread)

    def peek(self) -> str:
        """Skip whitespace and commas, and return the next character, or "" at the end."""
        while True:
            gap = JSON_SEPARATOR.match(self._buffer, self._at)
            self._advance(len(gap[0]) if gap else 0)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _keys(self) -> Iterator[tuple[str, str]]:
        """Yield an object's remaining keys, each with the first character of its value."""
        while self.peek() == '"':
            key = self._value()
            if self.peek() != ":":
                return
            self._advance(1)
            yield key, self.peek()
            self._value()

    def _value(self) -> Any:
        """Decode the next JSON value, reading more of the file until it is complete."""
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                at_end = error.pos > len(self._buffer) - MAX_JSON_TOKEN_CHARS
                if (at_end or error.msg.startswith("Unterminated")) and self._read_more():
                    continue
                line = self._line + self._buffer.count("\n", self._at, error.pos)
                raise self._spec.error(f"line {line} {describe_json_error(error)}") from None
            except RecursionError:
                raise self._spec.error(f"line {self._line} is nested too deeply") from None
            if end < len(self._buffer) or not self._read_more():
                self._advance(end - self._at)
                return value

    def _advance(self, characters: int) -> None:
        passed = self._buffer[self._at : self._at + characters]
        self._at += characters
        self._line += passed.count("\n")
        self._offset += self._file.byte_length(passed)

    def _reject_duplicate_keys(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if mapping.setdefault(key, value) is not value and mapping[key] != value:
                raise self._spec.error(f"the row from line {self._line} has '{key}' twice")
        return mapping

    def _read_more(self) -> bool:
        # Doubling keeps the parsing of one huge row linear.
        if more := self._text.read(max(JSON_CHUNK_CHARS, len(self._buffer) - self._at)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)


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
    """Stream the rows of a Parquet file, one small batch at a time.

    A row group can be read only from its start, so when one of its cells is read again, the group's
    whole column is copied to a temporary file.
    """
    spool, lock, number = CellSpool(), threading.Lock(), 0
    spooled: dict[tuple[int, str], list[Callable[[], Any]]] = {}

    def read_group(file: Any, group: int, names: list[str]) -> Iterator[dict[str, Any]]:
        wanted = [original[name] for name in names]
        for batch in file.iter_batches(PARQUET_BATCH_ROWS, [group], wanted, use_threads=False):
            for row in batch.to_pylist():
                yield {name: to_json_value(row[original[name]]) for name in names}

    def reread(group: int, position: int, name: str) -> Any:
        if (group, name) not in spooled:
            with lock, _open_parquet(spec) as file:
                if (group, name) not in spooled:
                    rows = read_group(file, group, [name])
                    spooled[group, name] = [spool.store(row[name]) for row in rows]
        return spooled[group, name][position]()

    with _open_parquet(spec) as file:
        columns = file.schema_arrow.names
        original = dict(zip(spec.parse_header(columns, "the file"), columns, strict=True))
        spec.check_columns(original)
        kept = [name for name in original if name not in spec.drop]
        for group in range(file.num_row_groups):
            for position, values in enumerate(read_group(file, group, kept)):
                number += 1
                yield RawRow(values, f"row {number}", partial(reread, group, position))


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
