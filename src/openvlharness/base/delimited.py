"""Reading CSV and TSV files, and escaping cells that a spreadsheet would run as formulas."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

from openvlharness.base.files import TextFile

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # a delimiter that no text holds
MAX_HEADER_LINES = 20
MAX_HEADER_CHARACTERS = 20_000
MAX_CELL_CHARACTERS = 2**30


@dataclass(frozen=True)
class CsvRecord:
    """It starts on `line`, counted from 1, and takes `length` bytes from `offset`."""

    cells: list[str]
    line: int
    offset: int
    length: int
    has_line_ending: bool


def normalize_column_name(name: str) -> str:
    """A column's name without what does not count: case, spaces and the marks between words."""
    return re.sub(r"[\s_\ufeff\u200b-]", "", name).casefold()


def find_header(file: TextFile, score: Callable[[list[str]], int]) -> tuple[int, str] | None:
    """How many lines stand above the likeliest header, and its delimiter. None has no merit."""
    best, found = (0, 0, 0), None
    with file.open() as text:
        for above, line in enumerate(islice(text, MAX_HEADER_LINES)):
            for delimiter in NO_DELIMITER + DELIMITERS:
                names = split_record(line[:MAX_HEADER_CHARACTERS], delimiter, lenient=True)
                if (worth := score(names)) and (worth, -above, len(names)) > best:
                    best, found = (worth, -above, len(names)), (above, delimiter)
    return found


def read_records(
    file: TextFile, delimiter: str, skip: int = 0, *, lenient: bool = False
) -> Iterator[CsvRecord]:
    """Those after the first `skip` lines. A quote that is never closed is an error."""
    with file.open() as text:
        offset = file.start + sum(map(file.byte_length, islice(text, skip)))
        line = skip + 1
        for first in text:
            if lenient and first.strip() == "```":  # the end of a table copied from a chat
                if any(map(str.strip, text)):
                    raise file.error(
                        f"{file.path}: remove the ``` on line {line}, and what follows"
                    )
                return
            taken = [first]
            try:
                cells = _parse_record(taken, text, delimiter, lenient)
            except csv.Error:
                raise file.error(
                    f"{file.path}: line {line} opens a quote that is not closed; close or remove it"
                ) from None
            length = sum(map(file.byte_length, taken))
            yield CsvRecord(cells, line, offset, length, taken[-1].endswith(("\n", "\r")))
            line, offset = line + len(taken), offset + length


def split_record(record: str, delimiter: str, *, lenient: bool = False) -> list[str]:
    """The cells of one record's text; none if its quotes do not pair up."""
    with suppress(csv.Error):
        return _parse_record([record], iter(()), delimiter, lenient)
    return []


def check_width(file: TextFile, record: CsvRecord, header: Sequence[str], delimiter: str) -> None:
    if any(cell.strip() for cell in record.cells[len(header) :]):
        raise file.error(
            f"{file.path}: line {record.line} has more cells than the header; "
            f"put double quotes around a cell that holds {delimiter!r}"
        )


def _parse_record(
    taken: list[str], rest: Iterator[str], delimiter: str, lenient: bool
) -> list[str]:
    """The record that opens with the line in `taken`, where any further lines are put."""
    first = taken[0]
    plain = first.rstrip("\r\n").split(delimiter)
    if '"' not in first:  # many times faster than `csv` on megabytes of base64
        return plain

    def more() -> Iterator[str]:
        for line in rest:
            taken.append(line)
            yield line

    csv.field_size_limit(MAX_CELL_CHARACTERS)
    lines = chain([first], more())
    try:
        return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=lenient, strict=True))
    except csv.Error:
        if len(taken) > 1 or first.count('"') % 2:
            raise
    # Text follows a closing quote. Unless it is only padding, the quotes are part of the cell.
    if all(cell.count('"') % 2 == 0 for cell in plain):
        return [_unquote(cell) for cell in plain]
    return next(csv.reader([first], delimiter=delimiter, skipinitialspace=lenient))


def _unquote(cell: str) -> str:
    quoted = re.fullmatch(r'\s*"((?>(?:[^"]++|"")*))"\s*', cell)
    return quoted[1].replace('""', '"') if quoted else cell


# Text that already begins with apostrophes gets one more, so that the escape can be undone.
FORMULA = re.compile(r"'*(?:\s*[=+\-@]|[\t\r])")
NEGATIVE_NUMBER = re.compile(r"-[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")


def escape_formula(cell: str) -> str:
    """The cell with an apostrophe in front, if it would start a formula."""
    return f"'{cell}" if FORMULA.match(cell) and not NEGATIVE_NUMBER.fullmatch(cell) else cell


def unescape_formula(cell: str) -> str:
    """The inverse of `escape_formula`."""
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell
