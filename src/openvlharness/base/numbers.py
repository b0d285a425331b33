"""English number words, and the first number in a reply, read as a person would."""

from __future__ import annotations

import re

UNITS = """
    zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
    sixteen seventeen eighteen nineteen
    """.split()
TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()
ORDINALS = """
    first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth
    fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth twentieth
    """.split()
VALUES = {**{w: n for n, w in enumerate(UNITS)}, **{w: 10 * n for n, w in enumerate(TENS, 2)}}
FACTORS = {"dozen": 12, "hundred": 100, "thousand": 1000, "million": 10**6}
WORD = rf"\b(?:{'|'.join([*VALUES, *FACTORS])})\b"
NUMBER = re.compile(
    r"(?P<digits>(?:(?<!\w)-)?(?:(?<![\w.])\.)?\d(?:[\d,.]{0,17}\d)?)"
    rf"|(?P<words>{WORD}(?:(?:[ -]|(?<=hundred) and ){WORD}){{0,12}})"
    r"|^(?:no|none)\W*$|\bthere are (?:no|none)\b",
    re.IGNORECASE,
)


def number_in(reply: str) -> float | None:
    """An int where the number is whole."""
    if not (match := NUMBER.search(reply)):
        return None
    if match["digits"]:
        return _from_digits(match["digits"])
    total = group = 0
    for word in re.findall(WORD, (match["words"] or "").lower()):
        group = group + VALUES[word] if word in VALUES else (group or 1) * FACTORS[word]
        if FACTORS.get(word, 0) >= 1000:
            total, group = total + group, 0
    return total + group


def _from_digits(digits: str) -> float | None:
    if re.search(r",\d{1,2}$|^-?0,|\..*,", digits):  # a decimal comma
        digits = digits.replace(".", "").replace(",", ".")
    try:
        number = float(digits.replace(",", ""))
    except ValueError:  # a date or a version
        return None
    return int(number) if number.is_integer() else number
