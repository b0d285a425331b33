"""Reading and validating the rows of a user's table or folder, and interpreting its columns."""

from __future__ import annotations

import re
import string
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from openvlharness.base.delimited import normalize_column_name
from openvlharness.base.errors import InputError
from openvlharness.base.text import escape_surrogates
from openvlharness.benchmarks.questions import format_options, missing_files
from openvlharness.benchmarks.rows import (
    Row,
    format_cell,
    parse_list_cell,
    parse_literal,
    row_has_value,
)
from openvlharness.benchmarks.tables import TableRow, read_table
from openvlharness.media.folders import list_media_files

ID_COLUMNS = ("index", "id")
# A row uses its first non-empty image column and its first non-empty video column.
IMAGE_COLUMNS = ("image", "images", "image_path", "image_url")
VIDEO_COLUMNS = ("video", "videos", "video_path", "video_url")
MEDIA_COLUMNS = (*IMAGE_COLUMNS, *VIDEO_COLUMNS)
OPTION_COLUMNS = ("options", "choices")
BREAKDOWN_COLUMNS = ("category", "l2-category", "split")
KNOWN_COLUMNS = (
    *("question", "answer", "hint", "prediction"),
    *(*ID_COLUMNS, *MEDIA_COLUMNS, *OPTION_COLUMNS, *BREAKDOWN_COLUMNS),
)
MAX_BREAKDOWN_GROUPS = 20
MAX_LABEL_CHARS = 40
OPTION_LABEL = re.compile(r"(?:^|(?<=\s))\(?([A-Z])[.):]\s+")

AMBIGUOUS_NUMBER = re.compile(r"\D{0,4}[1-9]\d{0,2}([.,])\d{3}(?: ?\D{1,8})?")
DECIMAL_NUMBER = re.compile(r"\D{0,4}(?:0([.,])\d+|\d[\d., ]*([.,])(?:\d\d?|\d{4,}))(?: ?\D{1,8})?")


def gold_answers(row: Row) -> list[str]:
    """A row's accepted answers. A cell that holds a list of strings gives several alternatives."""
    cell = row.cells.get("answer", row.cells.get("answers"))
    items = parse_list_cell(cell)
    if len(items) > 1 and not all(isinstance(item, str) for item in items):
        items = [cell]
    return [text for item in items if (text := format_cell(item))]


def parse_options(row: Row) -> dict[str, str]:
    """A row's multiple-choice options by letter, from the columns A, B... or from a list column."""
    for name in OPTION_COLUMNS:
        if (cell := row.cells.get(name)) is None:
            continue
        named = parse_literal(cell) if isinstance(cell, str) and cell.startswith("{") else cell
        if isinstance(named, dict):
            texts = {str(key).upper(): format_cell(cell) for key, cell in named.items()}
            return {letter: text for letter, text in texts.items() if text}
        if len(items := [format_cell(item) for item in parse_list_cell(cell)]) > 1:
            listed = dict(zip(string.ascii_uppercase, items, strict=False))
            unlettered = {k: parse_inline_options(text, k).get(k) for k, text in listed.items()}
            return {k: unlettered[k] or "" for k in listed} if all(unlettered.values()) else listed
        if items:
            return parse_inline_options(items[0])
    cells = {
        re.sub("^(option|choice)", "", normalize_column_name(name)): cell
        for name, cell in row.cells.items()
    }
    letters = takewhile(cells.__contains__, string.ascii_lowercase)
    found = {letter.upper(): format_cell(cells[letter]) for letter in letters}
    return {letter: text for letter, text in found.items() if text} if len(found) > 1 else {}


def parse_inline_options(text: str, first: str = "A") -> dict[str, str]:
    """Parse options written inside a text, such as "(A) cat (B) dog", by letter."""
    marks: list[re.Match[str]] = []
    for mark in OPTION_LABEL.finditer(text):
        if ord(mark[1]) == ord(first) + len(marks):
            marks.append(mark)
    ends = [*(mark.start() for mark in marks[1:]), len(text)]
    return {
        mark[1]: text[mark.end() : end].partition("\n")[0].strip(" ,;")
        for mark, end in zip(marks, ends, strict=False)
    }


def question_text(row: Row) -> str:
    """A row's full prompt: its hint, its question, and any options not already in the question."""
    question, listed = format_cell(row.cells.get("question")), parse_options(row)
    lines = [] if parse_inline_options(question) == listed else format_options(listed)
    return "\n".join(filter(None, [format_cell(row.cells.get("hint")), question, *lines]))


def first_filled_column(row: Row, columns: Sequence[str]) -> str | None:
    """The first of `columns` in which a row has a value. Lazy cells are not read."""
    return next((column for column in columns if row_has_value(row, column)), None)


def media_columns(row: Row) -> list[str]:
    """The columns that a row's media come from: at most one for images and one for videos."""
    columns = (first_filled_column(row, kind) for kind in (IMAGE_COLUMNS, VIDEO_COLUMNS))
    return [column for column in columns if column]


def find_breakdown_columns(rows: Sequence[Row]) -> list[str]:
    """Choose the columns to break scores down by: standard names, and any with few labels."""
    values: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        for name, cell in row.cells.items():
            if len(values[name]) <= MAX_BREAKDOWN_GROUPS and (text := format_cell(cell)):
                values[name].add(text)
    others = [
        name
        for name, seen in values.items()
        if name not in KNOWN_COLUMNS
        and not re.fullmatch("(option|choice)?[a-z]", normalize_column_name(name))
        and 1 < len(seen) <= min(MAX_BREAKDOWN_GROUPS, len(rows) / 2)
        and all(
            len(text) <= MAX_LABEL_CHARS and not re.match(r"[\[{]|-?\d*\.\d", text) for text in seen
        )
    ]
    return [*(name for name in BREAKDOWN_COLUMNS if values.get(name)), *others]


def read_folder_rows(folder: Path, notices: list[str]) -> list[TableRow]:
    """Make a row for each image, document and video under a folder, recursively.

    A row's id is its relative path, so adding files changes no other ids.
    """
    folder = folder.expanduser().absolute()
    return [
        TableRow(name, {"index": name, "image": name}, folder=folder, location=name)
        for name in map(escape_surrogates, list_media_files(folder, notices))
    ]


def read_table_rows(
    path: Path, required_columns: Sequence[str], decimal: str | None, notices: list[str]
) -> list[TableRow]:
    """Read a user's table leniently, assign row ids, and normalize numbers and image references.

    Skipped parts of the file are described in `notices`.
    """
    media = () if "prediction" in required_columns else IMAGE_COLUMNS  # scoring needs no images
    table = read_table(
        path,
        MEDIA_COLUMNS,
        required_columns=required_columns,
        lenient=True,
        known_columns=KNOWN_COLUMNS,
        media=media,
        notices=notices,
    )
    rows = list(table)
    if not rows:
        raise InputError(f"{path}: it has no rows")
    rows = _assign_ids(rows, path)
    _normalize_decimal_marks(rows, path, decimal)
    _resolve_image_references(rows, path)
    return rows


def _assign_ids(rows: list[TableRow], path: Path) -> list[TableRow]:
    """Give rows unique ids from the `index` or `id` column, or else number them from 1."""
    for column in ID_COLUMNS:
        ids = [format_cell(row.cells.get(column)) for row in rows]
        if any(ids):
            break
    else:
        return [replace(row, id=str(number)) for number, row in enumerate(rows, 1)]
    if all(re.fullmatch(r"\d+[.,]0", row_id) for row_id in ids):
        ids = [row_id[:-2] for row_id in ids]  # a spreadsheet turned them into floats
    locations: dict[str, str] = {}
    for row_id, row in zip(ids, rows, strict=True):
        if not row_id:
            raise InputError(
                f"{path}: {row.location} has no {column}; give it one, or remove the row"
            )
        if row_id in locations:
            raise InputError(
                f"{path}: {locations[row_id]} and {row.location} have the same {column}, "
                f"'{row_id[:60]}'; make them differ, or remove the column"
            )
        locations[row_id] = row.location
    return [replace(row, id=row_id) for row_id, row in zip(ids, rows, strict=True)]


def _normalize_decimal_marks(rows: list[TableRow], path: Path, decimal: str | None) -> None:
    """Rewrite ambiguous answers such as 1,234 if the table uses a decimal comma.

    Without a `decimal` setting, the unambiguous answers decide.
    """
    texts = [(row, cell) for row in rows if isinstance(cell := row.cells.get("answer"), str)]
    ambiguous = [(row, cell) for row, cell in texts if AMBIGUOUS_NUMBER.fullmatch(cell)]
    if not ambiguous:
        return
    if decimal is None:
        decimals = (DECIMAL_NUMBER.fullmatch(cell) for _, cell in texts)
        marks = {found[1] or found[2] for found in decimals if found}
        row, cell = ambiguous[0]
        if len(marks) > 1 or (not marks and row.delimiter == ";"):
            raise InputError(
                f"{path}: the answer {cell} on {row.location} can be read in two ways; "
                "say which mark is the decimal one, with --set decimal=comma or --set decimal=point"
            )
        decimal = "comma" if marks == {","} else "point"
    if decimal == "comma":
        for row, cell in ambiguous:
            row.cells["answer"] = re.sub(r"(?<=\d)\.", "", cell).replace(",", ".")


def _resolve_image_references(rows: list[TableRow], path: Path) -> None:
    """Resolve VLMEvalKit-style images: another row's id, or a path under `images/<name>`."""
    embedded = {row.id: row.lazy_cells["image"] for row in rows if "image" in row.lazy_cells}
    folder = path.expanduser().absolute().parent / "images" / path.stem
    has_folder = folder.is_dir()
    for at, row in enumerate(rows):
        names = row.cells.get("image_path")
        if shared := embedded.get(format_cell(row.cells.get("image"))):
            rows[at] = replace(row, lazy_cells={**row.lazy_cells, "image": shared})
        elif has_folder and names and not missing_files(names, folder):
            rows[at] = replace(row, folder=folder)
