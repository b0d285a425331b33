"""Reading a table of any format and size as rows, with large cells loaded lazily."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from openvlharness.base.errors import InputError
from openvlharness.base.files import open_input_file
from openvlharness.benchmarks import table_formats, workbook
from openvlharness.benchmarks.rows import Row, contains_bytes
from openvlharness.benchmarks.table_formats import CellSpool, TableSpec

MAX_INLINE_CELL_CHARS = 512  # enough for a path or a URL, but not for an image
EMBEDDED_TEXT = re.compile(r"data:|[A-Za-z0-9+/=_-]{1025}")  # base64, longer than any path
READERS_BY_SUFFIX = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), table_formats.read_delimited_rows),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), table_formats.read_json_rows),
    **dict.fromkeys((".xlsx", ".xlsm"), workbook.read_workbook_rows),
    **dict.fromkeys((".parquet", ".pq"), table_formats.read_parquet_rows),
}


@dataclass(frozen=True, slots=True)
class LazyCell:
    """A large table cell that is re-read from its file on each use and checked against its hash."""

    read: Callable[[], Any]
    digest: str
    path: Path
    is_embedded: bool = False
    """Whether it is known to hold a file's content, so that it names no file or URL."""

    def __call__(self) -> Any:
        try:
            value = self.read()
        except InputError:
            raise
        except (ValueError, LookupError, TypeError):  # the file now holds other data there
            value = None
        if cell_digest(value) != self.digest:
            raise InputError(f"{self.path}: the file changed while it was in use; start again")
        return value


def cell_digest(value: Any) -> str:
    """A short SHA-256 hash of a cell's value."""
    if isinstance(value, str):
        value = value.encode(errors="replace")
    elif not isinstance(value, bytes):
        value = orjson.dumps(value, default=cell_digest)
    return hashlib.sha256(value).hexdigest()[:24]


def row_digest(row: Row) -> str:
    """A hash of all of a row's cells. It does not cover the content of files that they name."""
    lazy_digests = {column: getattr(cell, "digest", "") for column, cell in row.lazy_cells.items()}
    names = row.original_names if isinstance(row, TableRow) else {}
    cells = [{names.get(c, c): each[c] for c in each} for each in (row.cells, lazy_digests)]
    return cell_digest(orjson.dumps(cells, option=orjson.OPT_SORT_KEYS, default=cell_digest))


@dataclass(frozen=True, kw_only=True)
class TableRow(Row):
    """A row read from a table file, which remembers where it came from."""

    location: str = field(default="", compare=False)
    """The row's position for error messages, such as "line 7"."""
    delimiter: str = field(default="", compare=False, repr=False)
    """The file's delimiter, if it is CSV or TSV."""
    original_names: dict[str, str] = field(default_factory=dict, compare=False, repr=False)
    """The former name of each renamed column, which `row_digest` goes on using."""

    def rename_column(self, column: str, name: str) -> None:
        """Rename a column in place. The row's stored results still match it."""
        for cells in (self.cells, self.lazy_cells):
            if column in cells:
                cells[name], self.original_names[name] = cells.pop(column), column


def read_table(
    path: Path, lazy_columns: Collection[str] = (), **options: Any
) -> Iterator[TableRow]:
    """Stream the rows of a CSV, TSV, JSON, Excel or Parquet file, with positions as their ids.

    Empty cells are None. The file is never held in memory whole.

    Args:
        path: The file. Its suffix decides the format.
        lazy_columns: Columns whose large cells go to `Row.lazy_cells`, as any cell with bytes does.
            Short cells, such as paths, stay in `Row.cells`.
        options: Fields of `TableSpec`.
    """
    spec = TableSpec(path=path, **options)
    if not (read_rows := READERS_BY_SUFFIX.get(path.suffix.lower())):
        with open_input_file(path):
            raise spec.error("save the table as .csv, .tsv, .json, .jsonl, .xlsx or .parquet")
    folder, columns, position = path.expanduser().absolute().parent, dict[str, str](), 0
    spool = CellSpool()
    for raw in read_rows(spec):
        cells, lazy_cells = {}, dict[str, Callable[[], Any]]()
        for name, value in raw.values.items():
            column = columns.setdefault(name, name)  # interned, to save memory
            if column in spec.drop:
                continue
            is_large = column in lazy_columns and _cell_size(value) > MAX_INLINE_CELL_CHARS
            if is_large or contains_bytes(value):
                read = partial(raw.reread, column) if raw.reread else spool.store(value)
                lazy_cells[column] = LazyCell(read, cell_digest(value), path, _is_embedded(value))
            else:
                cells[column] = value
        if spec.lenient and not lazy_cells and all(value in (None, "") for value in cells.values()):
            continue
        yield TableRow(
            str(position), cells, lazy_cells, folder, location=raw.location, delimiter=raw.delimiter
        )
        position += 1
    if columns:  # in JSON, a column may be absent from any one row
        spec.check_columns([*columns, *spec.drop])


def _is_embedded(value: Any) -> bool:
    value = value.get("bytes") if isinstance(value, dict) else value
    return bool(EMBEDDED_TEXT.match(value) if isinstance(value, str) else isinstance(value, bytes))


def _cell_size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_cell_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 8
