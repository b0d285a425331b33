"""Parsing numbers: digits with any common separators, and English number words."""

from __future__ import annotations

import math
import re
from decimal import Decimal

ONES = """
    zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
    sixteen seventeen eighteen nineteen
    """.split()
TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()
ORDINALS = """
    first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth
    fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth twentieth
    """.split()
NUMBER_WORDS = {**{w: n for n, w in enumerate(ONES)}, **{w: 10 * n for n, w in enumerate(TENS, 2)}}
FACTORS = {"dozen": 12, "hundred": 100, "thousand": 1000, "million": 10**6}
# Published benchmarks score with this pattern, so new words go into SCALE_WORDS.
NUMBER_WORD_PATTERN = rf"\b(?:{'|'.join([*NUMBER_WORDS, *FACTORS])})\b"
SCALE_WORDS = {**FACTORS, "lakh": 10**5, "crore": 10**7, "billion": 10**9, "trillion": 10**12}

GROUP_SPACES = " \u00a0\u202f\u2009'’"
_NOTATIONS = [
    re.compile(pattern)
    for pattern in (
        r"(\d*)(?:\.(\d+))?",
        r"([1-9]\d{0,2}(?:,\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3})(?:\.(\d+))?",  # English and Indian
        r"(\d+),(\d+)",
        r"([1-9]\d{0,2}(?:\.\d{3})+)(?:,(\d+))?",
        rf"(\d{{1,3}}(?:[{GROUP_SPACES}]\d{{3}})+)(?:[.,](\d+))?",
    )
]


def parse_digits(text: str) -> Decimal | None:
    """Parse digits with thousands and decimal separators. Returns None for text like "1.2.3".

    A single separator before three digits is read as in English: "1,234" is an integer, and "1.234"
    is not.
    """
    for notation in _NOTATIONS:
        if text and (match := notation.fullmatch(text)):
            whole = re.sub(r"\D", "", match[1]) or "0"
            return Decimal(f"{whole}.{match[2]}" if match[2] else whole)
    return None


def parse_finite_float(text: str) -> float | None:
    """Parse text as Python's `float` does. None if it is no number, or is infinite or NaN."""
    try:
        return number if math.isfinite(number := float(text)) else None
    except ValueError:
        return None


def parse_words(text: str) -> int:
    """Parse English number words, such as "two thousand and six", to an integer."""
    total = group = 0
    for word in re.findall(r"[a-z]+", text.lower()):
        if word in NUMBER_WORDS:
            group += NUMBER_WORDS[word]
        elif factor := SCALE_WORDS.get(word):
            group = (group or 1) * factor
            if factor >= 1000:
                total, group = total + group, 0
    return total + group


def format_decimal(value: Decimal) -> str:
    """Format a decimal without an exponent, thousands separators or trailing zeros."""
    digits = format(value, "f") if value else "0"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def json_number(value: Decimal) -> int | float:
    """Convert a decimal to an exact `int` if it is whole, or else to the nearest `float`."""
    return int(value) if value == value.to_integral_value() else float(value)
