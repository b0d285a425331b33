"""Finding the dates, amounts, durations, names and codes that a sentence states."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from openvlharness.base.dates import find_dates
from openvlharness.base.quantities import find_quantities
from openvlharness.documents.passages import search_terms

StatedKind = Literal[
    "date", "time", "year", "money", "percent", "duration", "measure", "number",
    "email", "url", "phone", "code", "name",
]  # fmt: skip

# Words of a question that name no value.
FILLER_TERMS = frozenset(search_terms("cost set currently amount need get take last exactly"))
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_CLOCK = r"\d\d?(?:[:.]\d\d)? ?[ap]\.?m\b|\d\d?:\d\d\b"
_CAPITALIZED = r"(?:(?:Mrs?|Ms|Dr|Prof|[A-Z])\. )*[A-ZÀ-Þ][\w'’-]+"
PATTERNS: tuple[tuple[StatedKind, re.Pattern[str]], ...] = (
    ("email", re.compile(r"[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+")),
    ("url", re.compile(r"(?:https?://|www\.)\S*[\w/]")),
    ("date", re.compile(rf"\b(?:{_DAY} (?:of )?{_MONTH}|{_MONTH},? \d{{4}}|{_MONTH} {_DAY})\b")),
    ("date", re.compile(r"\bthe \w+(?:st|nd|rd|th)(?: \w+)?(?: day)? of (?:each|every|the) month")),
    ("time", re.compile(rf"\b(?:{_CLOCK})(?: ?(?:to|until|and|-|–) ?(?:{_CLOCK}))?")),
    ("phone", re.compile(r"(?<![\w$€£.,])(?:\+?\(?\d{1,5}\)?[ -]){2,5}\d{3,5}\b(?![.,]\d)")),
    ("code", re.compile(r"\b(?=[\w/-]{0,30}\d)[A-Za-z]+[\d/-][\w/-]*\w|\b\d+[A-Z]+\d\w*")),
    ("year", re.compile(r"(?<![\d.,$€£/-])\b(?:1[5-9]|20)\d\d\b(?![.,/-]?\d)")),
)
NAME = re.compile(rf"{_CAPITALIZED}(?: (?:(?:of|&|van|von|de|der) )?{_CAPITALIZED})*")
PERIOD = re.compile(
    r"\)?[ -]?(?:(?:business|working|calendar|consecutive|full) )?"
    r"(?:second|minute|hour|day|night|week|month|year)s?\b"
)
RATE = re.compile(
    r"(?: (?:per|a|an|each) |/)(?:calendar )?(?:hour|day|night|week|month|year|annum|person)\b"
)
BOUND = re.compile(
    r"\b(?:about|approximately|around|nearly|almost|up to|at (?:least|most)|within|over|under"
    r"|(?:no )?(?:more|less|fewer) than) $",
    re.IGNORECASE,
)
# A number that only names a part of the document.
NUMBERING = re.compile(
    r"(?:^[\d.]+\)? [A-Z]|\b(?i:section|clause|article|page|table|figure|step|note) [\d.]+.{0,2})$"
)


@dataclass(frozen=True)
class StatedValue:
    """A value in a sentence. Its span includes a bound ("up to") and a rate ("per month")."""

    kind: StatedKind
    start: int
    end: int


def find_values(sentence: str) -> list[StatedValue]:
    """Return the values of a sentence in order. No two overlap."""
    values: list[StatedValue] = []
    for value in _readings(sentence):
        if not any(value.start < other.end and other.start < value.end for other in values):
            values.append(value)
    return sorted(values, key=lambda value: value.start)


def _readings(sentence: str) -> Iterator[StatedValue]:
    """Yield every reading of a sentence's words as a value, the most specific first."""
    quantities = list(_quantities(sentence))
    yield from (StatedValue("date", date.start, date.end) for date in find_dates(sentence))
    yield from (value for value in quantities if value.kind in ("money", "percent", "duration"))
    for kind, pattern in PATTERNS:
        if kind == "year":  # "2000 watts" is no year
            yield from (value for value in quantities if value.kind == "measure")
        yield from (StatedValue(kind, *match.span()) for match in pattern.finditer(sentence))
    yield from quantities
    yield from (StatedValue("name", *match.span()) for match in NAME.finditer(sentence))


def _quantities(sentence: str) -> Iterator[StatedValue]:
    for quantity in find_quantities(sentence):
        start, end = quantity.start, quantity.end
        kind: StatedKind = "number"
        is_share = quantity.unit and quantity.unit.dimension.startswith("share")
        period = PERIOD.search(sentence, start, end + 24)
        if period and period.start() <= end and not is_share:  # "4% per month" is no duration
            kind, end = "duration", max(end, period.end())
        if kind == "number" and not quantity.unit and NUMBERING.search(sentence, 0, end + 2):
            continue
        if quantity.unit and kind == "number":
            kind = "money" if quantity.is_money else "percent" if is_share else "measure"
        if "(" in sentence[start - 1 : start] and ")" in sentence[start : end + 1]:
            # "thirty (30) days", or an accountant's negative
            spelled = re.search(r"[a-z-]+ \($", sentence[:start]) if kind == "duration" else None
            start = spelled.start() if spelled else start - 1
            end += sentence.startswith(")", end)
        if bound := BOUND.search(sentence, 0, start):
            start = bound.start()
        if rate := RATE.match(sentence, end):
            end = rate.end()
        yield StatedValue(kind, start, end)
