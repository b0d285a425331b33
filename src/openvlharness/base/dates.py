"""Finding and parsing dates and times in text, keeping both readings of an ambiguous date.

General date parsers are not used, because they silently guess the order of 03/04/2024.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, time
from functools import cache
from typing import Literal

DateOrder = Literal["day_first", "month_first"]

MONTH_LANGUAGES = ("de", "fr", "es", "it", "pt", "nl", "sv", "da", "pl", "tr", "ru", "id", "ms")
FIRST_SHORT_YEAR = 1969  # POSIX: 69 is 1969, and 68 is 2068
_ENGLISH_MONTHS = """
    january february march april may june july august september october november december
    """.split()
_MONTHS = {name: n for n, month in enumerate(_ENGLISH_MONTHS, 1) for name in (month, month[:3])}
_MONTHS["sept"] = 9
ENGLISH_MONTH = rf"(?:{'|'.join(sorted(_MONTHS, key=len, reverse=True))})"

_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|er|º)?"
_MONTH_NAME = r"(?P<name>[^\W\d_]{3,12})"
_YEAR = r"['’]?(?P<year>\d{4}|\d\d(?!:))"
_DATE_PATTERNS = [
    re.compile(rf"(?<![\dA-Za-z])(?<!\d[-/.,]){form}(?![.,/]?\d)", re.IGNORECASE)
    for form in (
        r"(?P<year>\d{4})(?P<mark>[-/.]) ?(?P<month>\d\d?)(?P=mark) ?(?P<day>\d\d?)",
        r"(?P<year>\d{4}) ?[年년] ?(?P<month>\d\d?) ?[月월] ?(?P<day>\d\d?) ?[日일]?",
        r"(?P<first>\d\d?) ?(?P<mark>[-/.]) ?(?P<second>\d\d?) ?(?P=mark) ?(?P<year>\d{4}|\d\d)",
        rf"{_DAY}(?:[-/]|\.? ?(?:(?:day )?of |de )?){_MONTH_NAME}(?:[-/]|\.?,? ?(?:de )?){_YEAR}",
        rf"{_MONTH_NAME}(?:[-/]|\.? ?(?:the )?){_DAY}(?:[-/]|, ?| ){_YEAR}",
        rf"(?P<year>\d{{4}})[-/ ]{_MONTH_NAME}[-/ ]{_DAY}",
    )
]
_COMPACT = re.compile(r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)")
_DAY_FIRST_HINT = re.compile(r"(?i)\bdd?[-/.]mm?[-/.]y|day[ -]first")
_MONTH_FIRST_HINT = re.compile(r"(?i)\bmm?[-/.]dd?[-/.]y|month[ -]first")
_TIME = re.compile(
    r"(?<![\d:.+-])(\d\d?)(?::(\d\d)(?::(\d\d))?|(?= ?[ap]\.?m\b))(?: ?([ap])\.?m\b\.?)?(?![\d:])",
    re.IGNORECASE,
)
_BOUND_OR_NEGATION = re.compile(
    r"(?:\b(?:before|after|(?:earlier|later) than|prior to|not(?: on)?)|n't(?: on)?"
    r"|[<>≤≥]) ?(?:the )?$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class PrintedDate:
    """A date found in text, read both day-first and month-first, with its character span.

    A reading is None if that day does not exist, as for 31/02/24.
    """

    day_first: date | None
    month_first: date | None
    start: int
    end: int
    exact: bool = True
    """False if the date is a bound or is negated, as after "before" or "not"."""

    @property
    def readings(self) -> list[date]:
        """The distinct valid interpretations: none, one, or two as for 03/04/2024."""
        return list(dict.fromkeys(filter(None, (self.day_first, self.month_first))))

    def resolve(self, order: DateOrder | None = None) -> date | None:
        """Return the date, using `order` if it is ambiguous. None if that does not decide it."""
        if len(self.readings) == 1:
            return self.readings[0]
        return {"day_first": self.day_first, "month_first": self.month_first}.get(order or "")


def find_dates(text: str) -> list[PrintedDate]:
    """Find every date in `text` that has a day, a month and a year, in order of appearance."""
    matches = (match for pattern in _DATE_PATTERNS for match in pattern.finditer(text))
    found: list[PrintedDate] = []
    for match in sorted(matches, key=re.Match.start):
        if (not found or match.start() >= found[-1].end) and (printed := _date_from_match(match)):
            found.append(printed)
    return found


def parse_date(text: str) -> PrintedDate | None:
    """Parse text that consists of exactly one date, or return None."""
    text = text.strip().removesuffix(".")
    if compact := _COMPACT.fullmatch(text):
        return _date_from_match(compact)
    return next((d for d in find_dates(text) if (d.start, d.end) == (0, len(text))), None)


def extract_date(text: str) -> PrintedDate | None:
    """Extract the date that a reply gives as its answer. None for several, a range or a bound."""
    exact = [printed for printed in find_dates(text) if printed.exact]
    if len({tuple(printed.readings) for printed in exact}) != 1:
        return None if exact else parse_date(text)
    is_range = re.search(r"\d(?:\w\w)? ?(?:[–-]|to|or|and) ?$", text[: exact[0].start][-12:])
    return None if is_range else exact[0]


def extract_time(text: str) -> time | None:
    """Extract a time of day such as "2:05 pm" from text. None unless there is exactly one."""
    if len(found := set(_TIME.findall(text))) != 1:
        return None
    hour, minute, second, meridiem = found.pop()
    if meridiem and not 1 <= int(hour) <= 12:
        return None
    hours = int(hour) % 12 + 12 * (meridiem.lower() == "p") if meridiem else int(hour)
    with suppress(ValueError):
        return time(hours, int(minute or 0), int(second or 0))
    return None


def infer_date_order(texts: Iterable[str]) -> DateOrder | None:
    """Infer whether texts write dates day-first or month-first. None if unknown or conflicting.

    The evidence is a format hint such as DD/MM/YYYY, or an unambiguous date such as 27/03/2018.
    """
    orders: set[DateOrder] = set()
    for text in texts:
        dates = [printed for printed in find_dates(text) if printed.readings]
        if _DAY_FIRST_HINT.search(text) or any(not printed.month_first for printed in dates):
            orders.add("day_first")
        if _MONTH_FIRST_HINT.search(text) or any(not printed.day_first for printed in dates):
            orders.add("month_first")
    return orders.pop() if len(orders) == 1 else None


def _date_from_match(match: re.Match[str]) -> PrintedDate | None:
    parts, year = match.groupdict(), int(match["year"])
    if len(match["year"]) == 2:
        year = FIRST_SHORT_YEAR + (year - FIRST_SHORT_YEAR) % 100
    exact = not _BOUND_OR_NEGATION.search(match.string[max(0, match.start() - 24) : match.start()])
    if "first" in parts:
        first, second = int(match["first"]), int(match["second"])
        days = _valid_date(year, second, first), _valid_date(year, first, second)
        return PrintedDate(*days, *match.span(), exact)
    if "name" in parts:
        name = match["name"].lower()
        # Without a full year, "3 sets 12" would be a date in some language.
        month = _MONTHS.get(name) or (len(match["year"]) == 4 and _foreign_month_names().get(name))
        if not month:
            return None
    else:
        month = int(match["month"])
    day = _valid_date(year, month, int(match["day"]))
    return PrintedDate(day, day, *match.span(), exact)


def _valid_date(year: int, month: int, day: int) -> date | None:
    with suppress(ValueError):
        return date(year, month, day)
    return None


@cache
def _foreign_month_names() -> dict[str, int]:
    """Map the month names and abbreviations of `MONTH_LANGUAGES` to month numbers."""
    from babel.dates import get_month_names

    widths: tuple[Literal["wide", "abbreviated"], ...] = ("wide", "abbreviated")
    return {
        name.lower().rstrip("."): number
        for language in MONTH_LANGUAGES
        for width in widths
        for number, name in get_month_names(width, locale=language).items()
    }
