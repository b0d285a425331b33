"""Dates as documents print them, with every day that a date could mean."""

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
_ENGLISH = """
    january february march april may june july august september october november december
    """.split()
_MONTHS = {name: n for n, month in enumerate(_ENGLISH, 1) for name in (month, month[:3])}
_MONTHS["sept"] = 9
ENGLISH_MONTH = rf"(?:{'|'.join(sorted(_MONTHS, key=len, reverse=True))})"

_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|er|º)?"
_NAME = r"(?P<name>[^\W\d_]{3,12})"
_YEAR = r"['’]?(?P<year>\d{4}|\d\d(?!:))"
_FORMS = [
    re.compile(rf"(?<![\dA-Za-z])(?<!\d[-/.,]){form}(?![.,/]?\d)", re.IGNORECASE)
    for form in (
        r"(?P<year>\d{4})(?P<mark>[-/.]) ?(?P<month>\d\d?)(?P=mark) ?(?P<day>\d\d?)",
        r"(?P<year>\d{4}) ?[年년] ?(?P<month>\d\d?) ?[月월] ?(?P<day>\d\d?) ?[日일]?",
        r"(?P<first>\d\d?) ?(?P<mark>[-/.]) ?(?P<second>\d\d?) ?(?P=mark) ?(?P<year>\d{4}|\d\d)",
        rf"{_DAY}(?:[-/]|\.? ?(?:(?:day )?of |de )?){_NAME}(?:[-/]|\.?,? ?(?:de )?){_YEAR}",
        rf"{_NAME}(?:[-/]|\.? ?(?:the )?){_DAY}(?:[-/]|, ?| ){_YEAR}",
        rf"(?P<year>\d{{4}})[-/ ]{_NAME}[-/ ]{_DAY}",
    )
]
_COMPACT = re.compile(r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)")
_TIME = re.compile(
    r"(?<![\d:.+-])(\d\d?)(?::(\d\d)(?::(\d\d))?|(?= ?[ap]\.?m\b))(?: ?([ap])\.?m\b\.?)?(?![\d:])",
    re.IGNORECASE,
)
_NOT_THAT_DAY = re.compile(
    r"(?:\b(?:before|after|(?:earlier|later) than|prior to|not(?: on)?)|n't(?: on)?"
    r"|[<>≤≥]) ?(?:the )?$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class PrintedDate:
    """A date in a text. A reading is None if there is no such day, as for 31/02/24."""

    day_first: date | None
    month_first: date | None
    start: int
    end: int
    exact: bool = True
    """False after "before", "not" and the like."""

    @property
    def readings(self) -> list[date]:
        """The days that it can mean: none, one, or two for 03/04/2024."""
        return list(dict.fromkeys(filter(None, (self.day_first, self.month_first))))

    def resolve(self, order: DateOrder | None = None) -> date | None:
        """The one day that it means, or None. `order` decides between two readings."""
        if len(self.readings) == 1:
            return self.readings[0]
        return {"day_first": self.day_first, "month_first": self.month_first}.get(order or "")


def find_dates(text: str) -> list[PrintedDate]:
    """Every date with a day, a month and a year, in the order of the text."""
    matches = sorted((m for form in _FORMS for m in form.finditer(text)), key=re.Match.start)
    found: list[PrintedDate] = []
    for match in matches:
        if (not found or match.start() >= found[-1].end) and (printed := _printed(match)):
            found.append(printed)
    return found


def parse_date(text: str) -> PrintedDate | None:
    """The date that is all of `text`."""
    text = text.strip().removesuffix(".")
    if compact := _COMPACT.fullmatch(text):
        return _printed(compact)
    return next((d for d in find_dates(text) if (d.start, d.end) == (0, len(text))), None)


def stated_date(text: str) -> PrintedDate | None:
    """The date that a reply gives. None if it gives several, or only a bound."""
    exact = [printed for printed in find_dates(text) if printed.exact]
    if len({tuple(printed.readings) for printed in exact}) != 1:
        return None if exact else parse_date(text)
    is_range = re.search(r"\d(?:\w\w)? ?(?:[–-]|to|or|and) ?$", text[: exact[0].start][-12:])
    return None if is_range else exact[0]


def stated_time(text: str) -> time | None:
    """The one time of day in `text`, such as "2:05 pm"."""
    if len(found := set(_TIME.findall(text))) != 1:
        return None
    hour, minute, second, half = found.pop()
    if half and not 1 <= int(hour) <= 12:
        return None
    hours = int(hour) % 12 + 12 * (half.lower() == "p") if half else int(hour)
    with suppress(ValueError):
        return time(hours, int(minute or 0), int(second or 0))
    return None


def date_order(texts: Iterable[str]) -> DateOrder | None:
    """The order that `texts` agree on, by a pattern such as DD/MM or a date such as 27/03/2018."""
    orders: set[DateOrder] = set()
    for text in texts:
        dates = [printed for printed in find_dates(text) if printed.readings]
        if re.search(r"(?i)\bdd?[-/.]mm?[-/.]y|day[ -]first", text) or any(
            not printed.month_first for printed in dates
        ):
            orders.add("day_first")
        if re.search(r"(?i)\bmm?[-/.]dd?[-/.]y|month[ -]first", text) or any(
            not printed.day_first for printed in dates
        ):
            orders.add("month_first")
    return orders.pop() if len(orders) == 1 else None


def _printed(match: re.Match[str]) -> PrintedDate | None:
    parts, year = match.groupdict(), int(match["year"])
    if len(match["year"]) == 2:
        year = FIRST_SHORT_YEAR + (year - FIRST_SHORT_YEAR) % 100
    exact = not _NOT_THAT_DAY.search(match.string[max(0, match.start() - 24) : match.start()])
    if "first" in parts:
        first, second = int(match["first"]), int(match["second"])
        days = _day(year, second, first), _day(year, first, second)
        return PrintedDate(*days, *match.span(), exact)
    if "name" in parts:
        name = match["name"].lower()
        # Without a full year, "3 sets 12" would be a date in some language.
        month = _MONTHS.get(name) or (len(match["year"]) == 4 and _other_months().get(name))
        if not month:
            return None
    else:
        month = int(match["month"])
    day = _day(year, month, int(match["day"]))
    return PrintedDate(day, day, *match.span(), exact)


def _day(year: int, month: int, day: int) -> date | None:
    with suppress(ValueError):
        return date(year, month, day)
    return None


@cache
def _other_months() -> dict[str, int]:
    from babel.dates import get_month_names

    widths: tuple[Literal["wide", "abbreviated"], ...] = ("wide", "abbreviated")
    return {
        name.lower().rstrip("."): number
        for language in MONTH_LANGUAGES
        for width in widths
        for number, name in get_month_names(width, locale=language).items()
    }
