"""The rows of the user's own table, checked before anything is spent on them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from openvlharness.base.errors import InputError
from openvlharness.benchmarks.own.columns import (
    ID_COLUMNS,
    IMAGE_COLUMNS,
    KNOWN,
    MEDIA_COLUMNS,
    shown,
)
from openvlharness.benchmarks.tables.media import missing_files
from openvlharness.benchmarks.tables.reader import TableRow, read_table

AMBIGUOUS = re.compile(r"\D{0,4}[1-9]\d{0,2}([.,])\d{3}(?: ?\D{1,8})?")
DECIMAL = re.compile(r"\D{0,4}(?:0([.,])\d+|\d[\d., ]*([.,])(?:\d\d?|\d{4,}))(?: ?\D{1,8})?")


def table_rows(
    path: Path, needs: Sequence[str], decimal: str | None, notices: list[str]
) -> list[TableRow]:
    """A sentence is added to `notices` for each part of the file that is passed over."""
    media = () if "prediction" in needs else IMAGE_COLUMNS  # scoring needs no pictures
    table = read_table(
        path, MEDIA_COLUMNS, needs=needs, forgiving=True, known=KNOWN, media=media, notices=notices
    )
    rows = list(table)
    if not rows:
        raise InputError(f"{path}: it has no rows")
    rows = _with_ids(rows, path)
    _settle_numbers(rows, path, decimal)
    _follow_references(rows, path)
    return rows


def _with_ids(rows: list[TableRow], path: Path) -> list[TableRow]:
    """From `index` or `id`, or else counted from 1."""
    column = next((c for c in ID_COLUMNS if any(shown(row.cells.get(c)) for row in rows)), None)
    ids = [shown(row.cells.get(column)) if column else str(n) for n, row in enumerate(rows, 1)]
    if all(re.fullmatch(r"\d+[.,]0", each) for each in ids):  # a spreadsheet's doing
        ids = [each[:-2] for each in ids]
    places: dict[str, str] = {}
    for each, row in zip(ids, rows, strict=True):
        if not each:
            raise InputError(f"{path}: {row.place} has no {column}; give it one, or remove the row")
        if each in places:
            raise InputError(
                f"{path}: {places[each]} and {row.place} have the same {column}, '{each[:60]}'; "
                "make them differ, or remove the column"
            )
        places[each] = row.place
    return [replace(row, id=each) for each, row in zip(ids, rows, strict=True)]


def _settle_numbers(rows: list[TableRow], path: Path, decimal: str | None) -> None:
    """Rewrite answers such as 1,234 and 1.234 if, by the other answers, the comma is decimal."""
    texts = [(row, cell) for row in rows if isinstance(cell := row.cells.get("answer"), str)]
    doubtful = [(row, cell) for row, cell in texts if AMBIGUOUS.fullmatch(cell)]
    if not doubtful:
        return
    if decimal is None:
        marks = {found[1] or found[2] for _, cell in texts if (found := DECIMAL.fullmatch(cell))}
        row, cell = doubtful[0]
        if len(marks) > 1 or (not marks and row.delimiter == ";"):
            raise InputError(
                f"{path}: the answer {cell} on {row.place} can be read in two ways; "
                "say which mark is the decimal one, with --set decimal=comma or --set decimal=point"
            )
        decimal = "comma" if marks == {","} else "point"
    if decimal == "comma":
        for row, cell in doubtful:
            row.cells["answer"] = re.sub(r"(?<=\d)\.", "", cell).replace(",", ".")


def _follow_references(rows: list[TableRow], path: Path) -> None:
    """VLMEvalKit's ways: `image` may be another row's id, and paths start at `images/<name>`."""
    embedded = {row.id: row.heavy["image"] for row in rows if "image" in row.heavy}
    folder = path.expanduser().absolute().parent / "images" / path.stem
    has_folder = folder.is_dir()
    for at, row in enumerate(rows):
        if shared := embedded.get(shown(row.cells.get("image"))):
            rows[at] = replace(row, heavy={**row.heavy, "image": shared})
        elif (
            has_folder
            and row.cells.get("image_path")
            and not missing_files(row.cells["image_path"], folder)
        ):
            rows[at] = replace(row, folder=folder)
