"""Reading CSV and TSV files, and escaping cells that a spreadsheet would run as formulas."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from itertools import chain, islice

from openvlharness.base.files import TextFile

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # occurs in no text, so the file is read as one column
MAX_HEADER_LINES = 20
MAX_HEADER_CHARACTERS = 20_000
MAX_CELL_CHARACTERS = 2**30
# Text that already begins with apostrophes gets one more, so that the escape can be undone.
FORMULA = re.compile(r"'*(?:\s*[=+\-@]|[\t\r])")
NEGATIVE_NUMBER = re.compile(r"-[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")


@dataclass(frozen=True)
class CsvRecord:
    """One row of a CSV file, with its position so that it can be read again later."""

    cells: list[str]
    _: KW_ONLY
    line: int
    """The line on which the row starts, from 1."""
    offset: int
    """The row's start in bytes. `length` is in bytes too."""
    length: int
    has_line_ending: bool


def normalize_column_name(name: str) -> str:
    """Normalize a column name for matching: drop case, whitespace, underscores and hyphens."""
    return re.sub(r"[\s_\ufeff\u200b-]", "", name).casefold()


def find_header(file: TextFile, score: Callable[[list[str]], int]) -> tuple[int, str] | None:
    """Find the header row and delimiter of a CSV file, as the split that `score` rates highest.

    Returns the number of lines above the header and the delimiter, or None if every score is 0.
    """
    best, found = (0, 0, 0), None
    with file.open() as text:
        for skipped, line in enumerate(islice(text, MAX_HEADER_LINES)):
            for delimiter in NO_DELIMITER + DELIMITERS:
                names = split_record(line[:MAX_HEADER_CHARACTERS], delimiter, lenient=True)
                if (value := score(names)) and (value, -skipped, len(names)) > best:
                    best, found = (value, -skipped, len(names)), (skipped, delimiter)
    return found


def read_records(
    file: TextFile, delimiter: str, skip: int = 0, *, lenient: bool = False
) -> Iterator[CsvRecord]:
    """Stream the rows of a CSV file after its first `skip` lines. An unclosed quote is an error.

    `lenient` allows spaces after a delimiter, and a closing code fence.
    """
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
            record_lines = [first]
            try:
                cells = _parse_record(record_lines, text, delimiter, lenient)
            except csv.Error:
                raise file.error(
                    f"{file.path}: line {line} opens a quote that is not closed; close or remove it"
                ) from None
            length = sum(map(file.byte_length, record_lines))
            yield CsvRecord(
                cells,
                line=line,
                offset=offset,
                length=length,
                has_line_ending=record_lines[-1].endswith(("\n", "\r")),
            )
            line, offset = line + len(record_lines), offset + length


def split_record(record: str, delimiter: str, *, lenient: bool = False) -> list[str]:
    """Split the text of one CSV row into cells. Returns `[]` if its quotes are unbalanced."""
    with suppress(csv.Error):
        return _parse_record([record], iter(()), delimiter, lenient)
    return []


def check_width(file: TextFile, record: CsvRecord, header: Sequence[str], delimiter: str) -> None:
    """Raise an error if a row has non-empty cells beyond the header's last column."""
    if any(cell.strip() for cell in record.cells[len(header) :]):
        raise file.error(
            f"{file.path}: line {record.line} has more cells than the header; "
            f"put double quotes around a cell that holds {delimiter!r}"
        )


def _parse_record(
    record_lines: list[str], rest: Iterator[str], delimiter: str, lenient: bool
) -> list[str]:
    """Parse the CSV row that starts with the one line in `record_lines`.

    If a quoted cell spans several lines, they are read from `rest` and appended to `record_lines`.
    """
    first = record_lines[0]
    split_cells = first.rstrip("\r\n").split(delimiter)
    if '"' not in first:  # many times faster than `csv` on megabytes of base64
        return split_cells

    def continuation_lines() -> Iterator[str]:
        for line in rest:
            record_lines.append(line)
            yield line

    csv.field_size_limit(MAX_CELL_CHARACTERS)
    lines = chain([first], continuation_lines())
    try:
        return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=lenient, strict=True))
    except csv.Error:
        if len(record_lines) > 1 or first.count('"') % 2:
            raise
    # Text follows a closing quote. Unless it is only padding, the quotes are part of the cell.
    if all(cell.count('"') % 2 == 0 for cell in split_cells):
        return [_unquote(cell) for cell in split_cells]
    return next(csv.reader([first], delimiter=delimiter, skipinitialspace=lenient))


def _unquote(cell: str) -> str:
    quoted = re.fullmatch(r'\s*"((?>(?:[^"]++|"")*))"\s*', cell)
    return quoted[1].replace('""', '"') if quoted else cell


def escape_formula(cell: str) -> str:
    """Prevent CSV formula injection by prefixing an apostrophe to a cell that starts a formula."""
    return f"'{cell}" if FORMULA.match(cell) and not NEGATIVE_NUMBER.fullmatch(cell) else cell


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `escape_formula` added to a cell."""
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell
