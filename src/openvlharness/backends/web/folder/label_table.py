"""Reading the table that labels a folder's pictures, as a spreadsheet or a person saved it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from openvlharness.backends.web.hits import words
from openvlharness.base import delimited
from openvlharness.base.errors import ConfigError
from openvlharness.base.files import TextFile

TABLE_NAMES = ("labels.csv", "labels.tsv")
# In order of preference. Case, spaces and underscores do not count.
FILE_COLUMNS = (
    *("file", "file_path", "path", "image_path", "file_name", "image_file", "image_name"),
    *("image", "img", "photo", "picture", "image_id"),
)
LABEL_COLUMNS = ("label", "name", "title")
SERIAL_COLUMN = re.compile(r"(.*[\s_-])?(id|index|no\.?|#)", re.IGNORECASE)


@dataclass(frozen=True)
class Label:
    name: str
    details: tuple[str, ...] = ()


@dataclass(frozen=True)
class Row:
    line: int
    file: str
    label: Label


def table_in(folder: Path) -> Path | None:
    with suppress(OSError):
        found = [p for p in folder.iterdir() if p.name.lower() in TABLE_NAMES and p.is_file()]
        return min(found, key=lambda path: (path.suffix.lower(), path.name), default=None)
    return None


def read_rows(table: Path) -> list[Row]:
    """A table whose cells cannot be told apart is a `ConfigError` that names the line."""
    header, records = _cells(TextFile.at(table, ConfigError))
    file = _columns(header, FILE_COLUMNS)[0]
    others = [index for index, name in enumerate(header) if name.strip() and index != file]
    label = _label_column(header, others, [cells for _, cells in records])
    rows = []
    for line, cells in records:
        filled = (index for index in others if index != label and words(cells[index]))
        details = tuple(f"{words(header[index])}: {words(cells[index])}" for index in filled)
        if details or words(cells[label]):
            rows.append(Row(line, cells[file], Label(words(cells[label]), details)))
    return rows


def _cells(file: TextFile) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header, and each row's line and cells. A title or notes may stand above the header."""
    if (place := delimited.find_header(file, _is_header)) is None:
        raise ConfigError(
            f"{file.path}: its first row must name the columns, such as file,label; "
            f"the pictures' column may be called {', '.join(FILE_COLUMNS)}"
        )
    skip, delimiter = place
    top, *rows = delimited.records(file, delimiter, skip, forgiving=True)
    for row in rows:
        delimited.check_width(file, row, top.cells, delimiter)
    return top.cells, [(row.line, row.cells + [""] * len(top.cells)) for row in rows]


def _is_header(names: list[str]) -> bool:
    return sum(bool(name.strip()) for name in names) > 1 and bool(_columns(names, FILE_COLUMNS))


def _columns(header: Sequence[str], names: Sequence[str]) -> list[int]:
    keys = [delimited.bare(name) for name in header]
    return [keys.index(key) for name in names if (key := delimited.bare(name)) in keys]


def _label_column(header: Sequence[str], others: Sequence[int], rows: Sequence[list[str]]) -> int:
    """The one that is called so, or else the first that holds words and no serial numbers."""
    worded = [
        index
        for index in others
        if not SERIAL_COLUMN.fullmatch(header[index].strip())
        and index not in _columns(header, FILE_COLUMNS)
        and any(letter.isalpha() for cells in rows for letter in cells[index])
    ]
    return (_columns(header, LABEL_COLUMNS) or worded or others)[0]
