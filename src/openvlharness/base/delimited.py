"""Streaming the records of a CSV or TSV file, as a program, a spreadsheet or a person saved it."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

from openvlharness.base.files import TextFile

DELIMITERS = ",;\t|"
ONE_COLUMN = "\x1f"  # a delimiter that no text holds
HEADER_LINES = 20
HEADER_CHARACTERS = 20_000
MAX_CELL_CHARACTERS = 2**30


@dataclass(frozen=True)
class Record:
    """It starts on `line`, counted from 1, and takes `length` bytes from `offset`."""

    cells: list[str]
    line: int
    offset: int
    length: int
    ended: bool


def bare(name: str) -> str:
    """A column's name without what does not count: case, spaces and the marks between words."""
    return re.sub(r"[\s_\ufeff\u200b-]", "", name).casefold()


def find_header(file: TextFile, merit: Callable[[list[str]], int]) -> tuple[int, str] | None:
    """How many lines stand above the likeliest header, and its delimiter. None has no merit."""
    best, found = (0, 0, 0), None
    with file.open() as text:
        for above, line in enumerate(islice(text, HEADER_LINES)):
            for delimiter in ONE_COLUMN + DELIMITERS:
                names = split(line[:HEADER_CHARACTERS], delimiter, forgiving=True)
                if (worth := merit(names)) and (worth, -above, len(names)) > best:
                    best, found = (worth, -above, len(names)), (above, delimiter)
    return found


def records(
    file: TextFile, delimiter: str, skip: int = 0, *, forgiving: bool = False
) -> Iterator[Record]:
    """Those after the first `skip` lines. A quote that is never closed is an error."""
    with file.open() as text:
        offset = file.start + sum(map(file.size_of, islice(text, skip)))
        line = skip + 1
        for first in text:
            if forgiving and first.strip() == "```":  # the end of a table copied from a chat
                if any(map(str.strip, text)):
                    raise file.error(
                        f"{file.path}: remove the ``` on line {line}, and what follows"
                    )
                return
            taken = [first]
            try:
                cells = _cells(taken, text, delimiter, forgiving)
            except csv.Error:
                raise file.error(
                    f"{file.path}: line {line} opens a quote that is not closed; close or remove it"
                ) from None
            length = sum(map(file.size_of, taken))
            yield Record(cells, line, offset, length, taken[-1].endswith(("\n", "\r")))
            line, offset = line + len(taken), offset + length


def split(record: str, delimiter: str, *, forgiving: bool = False) -> list[str]:
    """The cells of one record's text; none if its quotes do not pair up."""
    with suppress(csv.Error):
        return _cells([record], iter(()), delimiter, forgiving)
    return []


def check_width(file: TextFile, record: Record, header: Sequence[str], delimiter: str) -> None:
    if any(cell.strip() for cell in record.cells[len(header) :]):
        raise file.error(
            f"{file.path}: line {record.line} has more cells than the header; "
            f"put double quotes around a cell that holds {delimiter!r}"
        )


def _cells(taken: list[str], rest: Iterator[str], delimiter: str, forgiving: bool) -> list[str]:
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
        return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=forgiving, strict=True))
    except csv.Error:
        if len(taken) > 1 or first.count('"') % 2:
            raise
    # Text follows a closing quote. Unless it is only padding, the quotes are part of the cell.
    if all(cell.count('"') % 2 == 0 for cell in plain):
        return [_unquoted(cell) for cell in plain]
    return next(csv.reader([first], delimiter=delimiter, skipinitialspace=forgiving))


def _unquoted(cell: str) -> str:
    quoted = re.fullmatch(r'\s*"((?>(?:[^"]++|"")*))"\s*', cell)
    return quoted[1].replace('""', '"') if quoted else cell
