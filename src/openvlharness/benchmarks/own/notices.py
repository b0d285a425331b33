"""What the user should hear about their data before it is run or scored."""

from __future__ import annotations

import datetime
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from openvlharness.base.errors import InputError
from openvlharness.base.text import counted, one_line
from openvlharness.benchmarks.own.columns import (
    IMAGE_COLUMNS,
    KNOWN,
    MEDIA_COLUMNS,
    VIDEO_COLUMNS,
    answers,
    filled,
    options,
    shown,
)
from openvlharness.benchmarks.tables.media import missing_files
from openvlharness.benchmarks.tables.reader import TableRow
from openvlharness.media.sources import names_media

ASKS_FOR_DATE = re.compile(
    r"(?i)^\W*when\b|\b(?:what|which|give|read|find)\b(?: [\w'’-]+){0,4} date\b(?<! to date)"
    r"|^\W*(?:\w+ )?date\W*$|\b(?:what|which) day\b"
)
ASKS_FOR_NUMBER = re.compile(r"(?i)\b(?:how m(?:any|uch)|number|total|amount|value|price)\b")
MAX_ROWS_SEARCHED = 200
SERIAL_DAYS = range(10_000, 73_051)  # 1927 to 2099
SERIAL_EPOCH = datetime.date(1899, 12, 30)


def serial_date(rows: Sequence[TableRow]) -> str | None:
    """What is wrong, if a question about a date has a spreadsheet's count of days as its answer."""
    for row in rows:
        question, answer = shown(row.cells.get("question")), shown(row.cells.get("answer"))
        days = re.fullmatch(r"(\d{5})(?:[.,]\d+)?", answer)
        is_serial = days and int(days[1]) in SERIAL_DAYS and not ASKS_FOR_NUMBER.search(question)
        if days and is_serial and ASKS_FOR_DATE.search(question):
            return (
                f"the answer {answer} on {row.place} looks like a date that lost its format "
                f"({SERIAL_EPOCH + datetime.timedelta(int(days[1]))}); format the cell as a date, "
                "or name a scorer with --scorer if it is a number"
            )
    return None


def about_answers(rows: Sequence[TableRow], chosen: dict[str, str]) -> Iterator[str]:
    """`chosen` has the scorer that was chosen for each row, by id."""
    if not (blank := [row for row in rows if not answers(row)]) or len(blank) < len(rows):
        if chosen:
            counts = Counter(chosen.values()).most_common()
            each = ", ".join(f"{name} for {counted(number, 'row')}" for name, number in counts)
            yield f"Scorers chosen from the answers: {each}. Name one with --scorer."
        if blank:
            yield f"Left out of the score, for want of an answer: {_which(blank)}."
    else:
        yield "There is no 'answer' column with answers in it, so nothing is scored."
    if odd := [row for row in rows if chosen.get(row.id, "choice") != "choice" and options(row)]:
        yield f"The answer is none of the options, by letter or by text, in {_which(odd)}."


def about_media(rows: Sequence[TableRow]) -> Iterator[str]:
    """Raises `InputError` if a row's media cell is blank, or if no row's files are there."""
    lost, without_media, example = [], [], ""
    for row in rows:
        columns = [c for kind in (IMAGE_COLUMNS, VIDEO_COLUMNS) if (c := filled(row, kind))]
        if not columns:
            without_media.append(row)
        if missing := [p for c in columns for p in missing_files(row.cells.get(c), row.folder)]:
            lost.append(row)
            example = example or one_line(missing[0])
    if len(lost) == len(rows):
        raise InputError(
            f"none of its files exists, such as {example} on {lost[0].place}; "
            "paths start at the table's own folder"
        )
    if lost:
        yield f"A file is missing in {_which(lost)}, which will fail: {example}"
    unused = _unused_media_columns(rows)
    if len(without_media) < len(rows):
        if blank := [row for row in without_media if not _is_text_only(row)]:
            raise InputError(
                f"no picture or video is given in {_which(blank)}, though other rows have one; "
                "write the file's path there, or [] to ask with text only"
            )
        if without_media:
            yield f"No picture or video is given in {_which(without_media)}: only text is sent."
        for column in unused:
            yield f"The files in '{column}' are not sent. To send several, list them in 'image'."
    elif empty := [column for column in MEDIA_COLUMNS if column in rows[0].cells]:
        raise InputError(
            f"its '{empty[0]}' column is empty; write each file's path there, "
            "or remove the column to ask without pictures"
        )
    elif unused:
        yield f"No pictures are sent. To send those in '{unused[0]}', rename it to 'image'."


def _is_text_only(row: TableRow) -> bool:
    """Whether a row without media says so: with an empty list or, in JSON, with no such key."""
    cells = [row.cells[column] for column in MEDIA_COLUMNS if column in row.cells]
    return not cells or any(cell in ([], "[]") for cell in cells)


def _unused_media_columns(rows: Sequence[TableRow]) -> list[str]:
    """Those that name or hold pictures or videos which no question gets."""
    unused: dict[str, None] = {}
    for row in rows[:MAX_ROWS_SEARCHED]:
        named = [c for c, cell in row.cells.items() if names_media(str(cell), spaces=True)]
        unused |= dict.fromkeys(c for c in [*row.heavy, *named] if c not in KNOWN)
        for kind in (IMAGE_COLUMNS, VIDEO_COLUMNS):
            # Beside an embedded picture, a path or URL only says where it came from.
            if (used := filled(row, kind)) and used not in row.heavy:
                unused |= dict.fromkeys(c for c in kind if c != used and c in named)
    return list(unused)


def _which(rows: Sequence[TableRow]) -> str:
    return f"{counted(len(rows), 'row')} ({'first ' if len(rows) > 1 else ''}{rows[0].place})"
