"""Text that goes into messages: made safe, and worded."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from typing import Any

Json = dict[str, Any]


def one_line(text: str, limit: int = 300) -> str:
    """`text` on one line of at most `limit` characters, with no control characters."""
    line = " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text[: limit * 8]).split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def printable(text: str) -> str:
    """`text` without the control characters by which it could command a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def well_formed(text: str) -> str:
    """`text` without lone surrogates, which no encoder accepts."""
    return text if text.isascii() else text.encode("utf-8", "replace").decode()


def is_web_url(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def host_of(url: str) -> str:
    return re.split(r"[/?#]", url.partition("://")[2], maxsplit=1)[0].rpartition("@")[2]


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def nearest(name: str, valid: Iterable[str]) -> str:
    """The end of an error about a wrong name: the nearest valid one, or else all of them."""
    by_folded = {choice.casefold(): choice for choice in valid}
    if close := difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.55):
        return f"did you mean '{by_folded[close[0]]}'?"
    return f"choose from {', '.join(by_folded.values())}" if by_folded else "none is expected"


def clipped(text: str, limit: int, *, even: bool = False) -> str:
    """The start and the end stay, since answers come last. Unless `even`, more of the start."""
    if len(text) <= limit:
        return text
    head, tail = (limit // 2, limit // 2) if even else (limit * 6 // 10, limit * 4 // 10)
    end = len(text) - tail
    return f"{text[:head]}\n[{end - head:,} characters left out]\n{text[end:]}"
