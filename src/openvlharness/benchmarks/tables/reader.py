"""One reader for every format of table."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from openvlharness.base.files import opened
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.tables import delimited, json_rows, parquet, workbook
from openvlharness.benchmarks.tables.cells import holds_bytes
from openvlharness.benchmarks.tables.layout import Layout
from openvlharness.benchmarks.tables.stored import Stored, digest

LIGHT_CHARACTERS = 512  # room for a path or a URL, and none for a picture
FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), delimited.entries),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), json_rows.entries),
    **dict.fromkeys((".xlsx", ".xlsm"), workbook.entries),
    **dict.fromkeys((".parquet", ".pq"), parquet.entries),
}


@dataclass(frozen=True)
class TableRow(Row):
    """`place` is where it stands, for messages. `delimiter` is its file's, if that has one."""

    place: str = field(default="", compare=False)
    delimiter: str = field(default="", compare=False, repr=False)


def read_table(
    path: Path,
    heavy: Collection[str] = (),
    *,
    needs: Sequence[str] = (),
    drop: Collection[str] = (),
    within: str | None = None,
    forgiving: bool = False,
    known: Sequence[str] = (),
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
    layout = Layout(
        path, needs, drop, within, forgiving, known, media, [] if notices is None else notices
    )
    if not (entries := FORMATS.get(path.suffix.lower())):
        with opened(path):
            raise layout.fault("save the table as .csv, .tsv, .json, .jsonl, .xlsx or .parquet")
    folder, columns, position = path.expanduser().absolute().parent, dict[str, str](), 0
    for entry in entries(layout):
        cells, stored = {}, {}
        for name, value in entry.values.items():
            column = columns.setdefault(name, name)  # one string for all rows
            if column in drop:
                continue
            if holds_bytes(value) or (column in heavy and _size(value) > LIGHT_CHARACTERS):
                stored[column] = Stored(entry.keep(column), digest(value), path)
            else:
                cells[column] = value
        if forgiving and not stored and all(value in (None, "") for value in cells.values()):
            continue
        yield TableRow(str(position), cells, stored, folder, entry.place, entry.delimiter)
        position += 1
    if columns:  # in JSON, a column may be absent from any one row
        layout.require([*columns, *drop])


def _size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 8
