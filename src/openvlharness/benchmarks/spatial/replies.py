"""Reading a letter, a number or a yes out of a reply. The same rules serve every benchmark."""

from __future__ import annotations

import math
import re
from string import ascii_uppercase

from openvlharness.agents.prediction import TAGGED, without_asides
from openvlharness.base.english import denied
from openvlharness.base.numbers import WORD, parse_words
from openvlharness.benchmarks.own.scorers.replies import BOXED
from openvlharness.benchmarks.spatial.options import Options
from openvlharness.benchmarks.visual.scorers.count import THOUSANDS_COMMA
from openvlharness.benchmarks.visual.scorers.spar import NUMBER

ALONE = re.compile(r"\(?([A-Za-z])[.:)]{0,2}")
STATED = re.compile(r"(?i:\banswer(?:\s+is)?)[\s:(]+([A-Z])(?![\w'’])(?<!I(?= [a-z]))")
LEADING = re.compile(r"\A([A-Z])[.:)]")
BRACKETED = re.compile(r"\(([A-Z])\)")
CAPITAL = re.compile(r"(?<![\w'’°-])([A-Z])(?![\w'’-])")
DIGITS = re.compile(rf"(?<![\d.])(?<!\^)(?<!\^{{)(?<!m){NUMBER}")  # not the 2 of m2 or m^2


def unwrapped(reply: str) -> str:
    """The content of the last answer tag or box, or else the reply without its thinking."""
    text = without_asides(re.sub(r"<(/?)think>", r"<\1thinking>", reply)) or reply
    for _ in range(2):  # a box may be inside a tag, or the reverse
        wrapped = [m for each in (TAGGED, BOXED) for m in each.finditer(text) if m[1].strip()]
        text = max(wrapped, key=lambda match: match.end())[1] if wrapped else text
    return re.sub(r"\\(?:text|math)[a-z]{0,6}\{([^{}]*)\}", r"\1", text).strip()


def plain(reply: str) -> str:
    return re.sub(r"[*`]", "", unwrapped(reply)).replace("−", "-").strip()


def read_letter(reply: str, options: Options) -> str | None:
    """One that is offered. With no `options`, which may be drawn in the picture, any is."""
    text, offered = plain(reply), set(options or ascii_uppercase)
    if (alone := ALONE.fullmatch(text)) and alone[1].upper() in offered:
        return alone[1].upper()
    for pattern in (STATED, LEADING, BRACKETED):
        if letters := [letter for letter in pattern.findall(text) if letter in offered]:
            return str(letters[-1])
    for letter, option in options.items():
        if text and _folded(option) == _folded(text):
            return letter
    return _closing_letter(text, offered)


def _closing_letter(text: str, offered: set[str]) -> str | None:
    """As in "Based on the video, C": the only letter named, and the reply's last word."""
    named = {letter for letter in CAPITAL.findall(text) if letter in offered}
    before, _, last = text.rstrip(".!").replace("\n", " ").rpartition(" ")
    return last if named == {last} and not denied(f"{before} ") else None


def _folded(text: str) -> str:
    return text.strip().removesuffix(".").casefold()


def read_number(reply: str, *, last: bool = False) -> float | None:
    """Words count only where there are no digits, so "the closer one is 2.5 m away" is 2.5."""
    text = THOUSANDS_COMMA.sub("", plain(reply))
    if found := DIGITS.findall(text):
        return finite(found[-1 if last else 0])
    words = re.findall(rf"{WORD}(?:[ -]{WORD}){{0,12}}", text, re.IGNORECASE | re.ASCII)
    return parse_words(words[-1 if last else 0]) if words else None


def finite(text: str) -> float | None:
    try:
        return number if math.isfinite(number := float(text)) else None
    except ValueError:
        return None


def read_yes_no(reply: str, *, last: bool = False) -> str | None:
    words = re.findall(r"\b(?:yes|no)\b", plain(reply).lower())
    return str(words[-1 if last else 0]) if words else None
