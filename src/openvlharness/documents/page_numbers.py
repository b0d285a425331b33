"""The pages that a question names, and the numbers that pages print."""

from __future__ import annotations

import re

from openvlharness.base.numerals import ORDINALS

MARGIN_LINES = 3

_RANGE = r"(\d{1,4})(?: ?(?:-|–|to) ?(\d{1,4}))?"
PAGE_REFERENCE = re.compile(
    r"(?:\b(?:on|in|at|of|from) )?(?:\bthe )?\b(?:"
    rf"(?:pages?|pp?\.|slides?) ?(?P<numbers>{_RANGE}(?:(?:,|,? and|,? or) {_RANGE})*)"
    rf"|(?P<ordinal>{'|'.join(ORDINALS)}|last|final|cover|title|front) (?:page|slide)"
    r"|(?<=on the )(?P<cover>cover))\b",
    re.IGNORECASE,
)
PRINTED_NUMBER = re.compile(
    r"\W*(?:page )?(\d{1,4})(?: ?(?:of|/) ?\d+)?\W*|.*\bpage (\d{1,4})\b.{0,12}"
    r"|(\d{1,3}) \D{3,80}|\D{3}.{0,77} (\d{1,3})",
    re.IGNORECASE,
)


def named_page_numbers(question: str) -> list[int]:
    """Return the numbers in a question's "page 7", "pages 2-4" and "pages 1 and 9"."""
    lists = " ; ".join(match["numbers"] or "" for match in PAGE_REFERENCE.finditer(question))
    ranges = re.findall(_RANGE, lists)
    return [
        number for first, last in ranges for number in range(int(first), int(last or first) + 1)
    ]


def named_page_positions(question: str, page_count: int) -> list[int]:
    """Return the positions, from 1, of a question's "second page", "last page" and "cover"."""
    positions = {word: index for index, word in enumerate(ORDINALS, 1)}
    positions |= {"last": page_count, "final": page_count}
    words = (match["ordinal"] or match["cover"] for match in PAGE_REFERENCE.finditer(question))
    return [positions.get(word.lower(), 1) for word in words if word]


def printed_page_numbers(text: str) -> list[int]:
    """Return the numbers in a page's header and footer that may be its page number."""
    lines = [line for line in map(str.strip, text.splitlines()) if line]
    matches = map(PRINTED_NUMBER.fullmatch, {*lines[-MARGIN_LINES:], *lines[:MARGIN_LINES]})
    ranked = sorted(filter(None, matches), key=lambda match: (match.lastindex, match[0]))
    return [int(match[match.lastindex or 0]) for match in ranked]
