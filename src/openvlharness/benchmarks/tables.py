"""Reading a table of any format and size as rows, with large cells loaded lazily."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import orjson

from openvlharness.base.errors import InputError, MediaError
from openvlharness.base.files import open_input_file
from openvlharness.base.text import is_web_url
from openvlharness.benchmarks import table_formats, workbook
from openvlharness.benchmarks.questions import media_sources
from openvlharness.benchmarks.rows import Row, contains_bytes
from openvlharness.benchmarks.table_formats import TableSpec
from openvlharness.media.sources import MediaSource


@dataclass(frozen=True, slots=True)
class LazyCell:
    """A heavy cell of the table at `path`."""

    read: Callable[[], Any]
    digest: str
    path: Path

    def __call__(self) -> Any:
        try:
            value = self.read()
        except InputError:
            raise
        except (ValueError, LookupError, TypeError):  # something else lies there now
            value = None
        if cell_digest(value) != self.digest:
            raise InputError(f"{self.path}: the file changed while it was in use; start again")
        return value


def cell_digest(value: Any) -> str:
    if isinstance(value, str):
        value = value.encode(errors="replace")
    elif not isinstance(value, bytes):
        value = orjson.dumps(value, default=cell_digest)
    return hashlib.sha256(value).hexdigest()[:24]


def row_digest(row: Row) -> str:
    """Changes when any cell does. Nothing is read, so it does not cover the files they name."""
    heavy = {column: getattr(cell, "digest", "") for column, cell in row.lazy_cells.items()}
    return cell_digest(
        orjson.dumps([row.cells, heavy], option=orjson.OPT_SORT_KEYS, default=cell_digest)
    )


def cell_files(row: Row, column: str) -> list[Path]:
    """The local files that a media cell names, whether or not they exist. It blocks."""
    return [
        source if isinstance(source, Path) else Path(url2pathname(urlsplit(source).path))
        for source in _cell_sources(row, column)
        if isinstance(source, Path) or (isinstance(source, str) and source.startswith("file://"))
    ]


def cell_has_urls(row: Row, column: str) -> bool:
    """Whether a media cell names anything on the web. It blocks."""
    return any(isinstance(each, str) and is_web_url(each) for each in _cell_sources(row, column))


def _cell_sources(row: Row, column: str) -> list[MediaSource]:
    try:
        return media_sources(row.cell(column), row.folder)
    except MediaError:  # it is reported when the row is asked
        return []


MAX_INLINE_CELL_CHARS = 512  # room for a path or a URL, and none for a picture
READERS_BY_SUFFIX = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), table_formats.read_delimited_rows),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), table_formats.read_json_rows),
    **dict.fromkeys((".xlsx", ".xlsm"), workbook.read_workbook_rows),
    **dict.fromkeys((".parquet", ".pq"), table_formats.read_parquet_rows),
}


@dataclass(frozen=True)
class TableRow(Row):
    """`place` is where it stands, for messages. `delimiter` is its file's, if that has one."""

    location: str = field(default="", compare=False)
    delimiter: str = field(default="", compare=False, repr=False)


def read_table(
    path: Path,
    lazy_columns: Collection[str] = (),
    *,
    required_columns: Sequence[str] = (),
    drop: Collection[str] = (),
    rows_key: str | None = None,
    lenient: bool = False,
    known_columns: Sequence[str] = (),
    media: Collection[str] = (),
    notices: list[str] | None = None,
) -> Iterator[TableRow]:
    """The rows in order, each with its position as its id. The file is never held whole.

    Large cells of the `heavy` columns, and any that hold bytes, go to `Row.heavy`; short ones,
    such as paths, stay in `cells`. Empty cells are None. Columns in `needs` must exist, and those
    in `drop` are left out. `within` is the key of the rows in a JSON object.

    `forgiving` is for files that people saved: the header and the delimiter are found by the
    `known` and needed names, which match in any case and spacing. A workbook's pasted pictures go
    to its `media` columns. A sentence is added to `notices` for whatever is passed over.
    """
    layout = TableSpec(
        path,
        required_columns,
        drop,
        rows_key,
        lenient,
        known_columns,
        media,
        [] if notices is None else notices,
    )
    if not (entries := READERS_BY_SUFFIX.get(path.suffix.lower())):
        with open_input_file(path):
            raise layout.error("save the table as .csv, .tsv, .json, .jsonl, .xlsx or .parquet")
    folder, columns, position = path.expanduser().absolute().parent, dict[str, str](), 0
    for entry in entries(layout):
        cells, stored = {}, {}
        for name, value in entry.values.items():
            column = columns.setdefault(name, name)  # one string for all rows
            if column in drop:
                continue
            if contains_bytes(value) or (
                column in lazy_columns and _cell_size(value) > MAX_INLINE_CELL_CHARS
            ):
                stored[column] = LazyCell(entry.cell_loader(column), cell_digest(value), path)
            else:
                cells[column] = value
        if lenient and not stored and all(value in (None, "") for value in cells.values()):
            continue
        yield TableRow(str(position), cells, stored, folder, entry.location, entry.delimiter)
        position += 1
    if columns:  # in JSON, a column may be absent from any one row
        layout.check_columns([*columns, *drop])


def _cell_size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_cell_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 8
