"""The words and signs that make a number a bound or a denial: "fewer than 42", "42+", "not 42"."""

from __future__ import annotations

import re
from typing import Literal

from openvlharness.base.english import denied

Relation = Literal["=", "<", "<=", ">", ">=", "!=", "range", "unclear"]

WINDOW = 40
_NOUN = r"(?: [a-z]+)?"
# "3 cups and more plates" and "went up to 35" are no bounds.
_OR = r"(?:or|and(?! \w+ [a-z]))"
_REACHES = "add adds added sum sums ing comes came went gone rose grew climbed jumped moved".split()
_UP_TO = "".join(f"(?<!{verb} )" for verb in _REACHES) + "up to"
_BEFORE: dict[Relation, str] = {
    ">=": r"at least|(?:no|not|n't) (?:less|fewer) than|a minimum of|upwards of|or equal to"
    r"|≥|>=|\\geq?",
    "<=": r"at most|(?:no|not|n't) more than|a maximum of|(?:less|fewer) than or equal to|≤|<="
    rf"|\\leq?|{_UP_TO}",
    ">": r"(?:more|greater|higher|larger|bigger|longer|taller|older|heavier)(?: \w+)? than|above"
    r"|(?<!left )over|exceed(?:s|ed|ing)?|in excess of|beyond|north of|(?<![-=\w>])>",
    "<": r"(?:less|fewer|lower|smaller|shorter|younger|lighter)(?: \w+)? than|under|below|almost"
    r"|nearly|not quite|(?:short|shy) of|<",
    "!=": r"≠|!=|(?:not|n't) (?:exactly|equal(?: to)?|have|has|contain|show|cost|come to)"
    r"|other than|anything but|can(?:not|'t) be",
}
_AFTER: dict[Relation, str] = {
    ">=": r"\+(?! ?[$€£]?\d)|[ -]plus\b(?! (?:[$€£\d]|tax|vat|tip|the|an?\b|one|two|three))"
    rf"|{_NOUN},? {_OR} (?:more|above|over|up|higher|greater)\b(?!(?: \w+)? \d)"
    rf"|{_NOUN},? (?:at (?:the )?(?:very )?least|(?:at a )?minimum|if not more)\b(?! \w)",
    "<=": rf"{_NOUN},? {_OR} (?:less|fewer|below|under|lower)\b(?!(?: \w+)? \d)"
    rf"|{_NOUN},? (?:at (?:the )?(?:very )?most|max(?:imum)?|tops)\b(?! \w)",
    ">": r"-(?:odd|something)\b",
}
_LEADING = re.compile(
    rf"(?:\b(?=[a-z])|(?=[<>≤≥≠!\\]|n't))(?:({')|('.join(_BEFORE.values())})) ?(?:about |\*+)?$",
    re.IGNORECASE,
)
_TRAILING = {relation: re.compile(words, re.IGNORECASE) for relation, words in _AFTER.items()}


def relation_at(text: str, start: int, end: int) -> tuple[Relation, int, int]:
    """How `text` qualifies the number between two indexes, and the span with the words that do."""
    floor = max(0, start - WINDOW)
    if match := _LEADING.search(text, floor, start):  # "no more than" wins over "more than"
        return list(_BEFORE)[(match.lastindex or 1) - 1], match.start(), end
    for relation, pattern in _TRAILING.items():
        if match := pattern.match(text, end):
            return relation, start, match.end()
    return "!=" if denied(text[floor:start], text[end : end + WINDOW]) else "=", start, end
