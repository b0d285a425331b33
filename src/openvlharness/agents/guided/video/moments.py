"""The times that an English question names, and what is left of it without them."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from openvlharness.base import numbers
from openvlharness.base.numbers import ORDINALS, TENS, UNITS
from openvlharness.media.video.clip import Video

VALUES = {
    **numbers.VALUES,
    **{word: value for value, word in enumerate(ORDINALS, 1)},
    "a": 1,
    "an": 1,
    "half": 0.5,
}
SECONDS_IN = {"ms": 0.001, "mil": 0.001, "s": 1, "m": 60, "h": 3600}

CLIP = r"(?:video|clip|footage|recording|film|movie)"
OF_THE_CLIP = rf"(?: (?:of|in|into|through) (?:the|this) {CLIP})"
SPELLED = rf"(?:{'|'.join(TENS)})(?>[ -](?:{'|'.join(UNITS[1:10])})\b|)|{'|'.join(UNITS)}"
NUMBER = rf"(?:(?<![\w.:])\d{{1,6}}(?:\.\d+)?|\b(?:{SPELLED})\b)(?: and a half)?"
CLOCK = r"(?<![\w:.])(\d{1,3}(?::[0-5]\d){1,2}(?:\.\d+)?)(?![\d:]| ?[ap]\.?m\b)"
UNIT = r"(?:milliseconds?|ms|seconds?|secs?|s|minutes?|mins?|hours?|hrs?)\b"
AMOUNT = rf"(?:{NUMBER}|\bhalf an?(?= )|\ban?(?= (?:minute|hour)))[ -]?{UNIT}"
JOINER = r"(?:,? (?:and|or|to|than|versus|vs\.?)(?: at)? |, ?| ?[-–] ?)"
WHOLE = rf"(?:{OF_THE_CLIP}|(?! of))"  # not "the end of the table"
PLACES = {
    rf"(?:the (?:very )?|(?<=at )|(?<=from ))(?:start|beginning|outset){WHOLE}": 0,
    r"the (?:very )?(?:first|opening) frame|initially|at first|to (?:start|begin) with": 0,
    rf"when (?:it|the {CLIP}) (?:starts|begins)": 0,
    rf"(?:half[ -]?way|midway)(?: through| in)?(?: the {CLIP})?": 0.5,
    rf"the (?:middle|midpoint){OF_THE_CLIP}": 0.5,
    rf"(?:the (?:very )?|(?<=at )|(?<=to ))(?:end|finish){WHOLE}": 1,
    rf"the (?:very )?(?:last|final) frame|when (?:it|the {CLIP}) (?:ends|finishes)": 1,
}
LEAD = r"\b(?:at|after|by(?= ⟦\d)|in|on|during|over|around|about|near|for|exactly|roughly|the) "
MARK = r"⟦(\d+)⟧"
OPTION = re.compile(r"^\s*\(?[a-z][.):] ")


@dataclass(frozen=True)
class Timing:
    """`moments` are in seconds, as is `window`. `rest` is the question without them.

    "After 5 seconds" names both: a moment for a count, and a window for what happens.
    """

    rest: str
    moments: tuple[float, ...] = ()
    window: tuple[float, float] | None = None

    @classmethod
    def of(cls, question: str, video: Video) -> Timing:
        """For frames without times, the frame indices stand in for seconds."""
        lines = question.lower().replace("’", "'").splitlines()
        asking = " ".join(" ".join(line for line in lines if not OPTION.match(line)).split())
        marks = _Marks(asking[:2000], video)
        marks.find_times()
        moments, window = marks.read()
        if not moments and not window:
            return cls(question)
        options = [line for line in lines if OPTION.match(line)]
        return cls("\n".join([marks.rest(), *options]), moments, window)


class _Marks:
    """Each time in the text gives way to a numbered mark, so that later patterns see one form."""

    def __init__(self, text: str, video: Video) -> None:
        self._text, self._video = text, video
        self._end = video.duration or float(video.total_frames)
        self._values: list[float] = []

    def find_times(self) -> None:
        if self._video.duration is not None:
            self._find_clock_times()
        self._mark(r"\bframe (?:number |no\.? |#)?(\d{1,9})\b", lambda m: self._frame(int(m[1])))
        for pattern, share in PLACES.items():
            self._text = re.sub(rf"\b(?:{pattern})\b", self._new(share * self._end), self._text)
        self._mark(rf"{MARK} (?:before|from) {MARK}", lambda m: self._at(m[2]) - self._at(m[1]))
        self._mark(rf"{MARK} after {MARK}", lambda m: self._at(m[2]) + self._at(m[1]))

    def _find_clock_times(self) -> None:
        self._mark(
            rf"{CLOCK}(?: ?{UNIT})?",
            lambda m: sum(float(p) * 60**at for at, p in enumerate(m[1].split(":")[::-1])),
        )
        self._mark(
            r"\b(?:(\d+)h ?)?(\d+)m ?(\d+(?:\.\d+)?)s\b",
            lambda m: float(m[1] or 0) * 3600 + float(m[2]) * 60 + float(m[3]),
        )
        self._text = re.sub(
            r"\b(first|last|final|opening) (second|minute)\b", r"\1 1 \2", self._text
        )
        self._mark(
            rf"\bthe (\d{{1,6}})(?:st|nd|rd|th) (second|minute)\b"
            rf"|\bthe ({'|'.join(ORDINALS[1:])}) (second|minute)\b",
            lambda m: _number(m[1] or m[3]) * _unit(m[2] or m[4]),
        )
        # In "3, 9 and 20 seconds" the last unit serves all three.
        self._text = re.sub(
            rf"((?:{NUMBER}{JOINER}){{1,30}})(?={NUMBER}[ -]?({UNIT}))",
            lambda m: re.sub(NUMBER, rf"\g<0> {m[2]}", m[1]),
            self._text,
        )
        larger = rf"{NUMBER}[ -]?(?:minutes?|mins?|hours?|hrs?),? (?:and )?"
        self._mark(rf"(?<!his )(?<!her )(?<!their )(?:{larger}){{0,2}}{AMOUNT}", _sum_of_amounts)
        self._mark(
            rf"\b(?:t ?= ?|time(?:stamp)? ?=? ?|(seconds?|minute) )({NUMBER})",
            lambda m: _number(m[2]) * _unit(m[1] or "s"),
        )
        self._text = re.sub(rf"\b(?:t ?= ?|time(?:stamp)? ?=? ?)(?={MARK})", "", self._text)

    def read(self) -> tuple[tuple[float, ...], tuple[float, float] | None]:
        end, at = self._end, self._at
        windows: dict[str, Callable[[re.Match[str]], tuple[float, float]]] = {
            rf"between {MARK} and {MARK}": lambda m: (at(m[1]), at(m[2])),
            rf"(?:from )?{MARK} ?(?:to|until|till|through|[-–]) ?{MARK}": lambda m: (
                at(m[1]),
                at(m[2]),
            ),
            rf"(?:the )?(?:first|opening) {MARK}": lambda m: (0, at(m[1])),
            rf"(?:the )?(?:last|final) {MARK}": lambda m: (max(0, end - at(m[1])), end),
            rf"(?:the )?first half{WHOLE}": lambda _: (0, end / 2),
            rf"(?:the )?(?:second|last) half{WHOLE}": lambda _: (end / 2, end),
            rf"(?:before|until|up to|within) (?:the )?{MARK}": lambda m: (0, at(m[1])),
            rf"(?:since|from) (?:the )?{MARK}(?: on(?:wards?)?\b)?": lambda m: (at(m[1]), end),
        }
        for pattern, read in windows.items():
            if match := re.search(pattern, self._text):
                self._text = self._text.replace(match[0], "⟦⟧")
                start, stop = sorted(read(match))
                return (), (start, stop)
        moments = tuple(dict.fromkeys(map(at, re.findall(MARK, self._text))))
        is_open = len(moments) == 1 and re.search(rf"after (?:the )?{MARK}", self._text)
        return moments, (moments[0], end) if is_open else None

    def rest(self) -> str:
        after = rf"(?:[ -](?:mark|point)\b)?(?:{OF_THE_CLIP}| in\b(?! \w))?"
        one = rf"(?:{LEAD})*⟦\d*⟧{after}"
        text = re.sub(rf"{one}(?:{JOINER}{one})*", "⟦⟧", self._text)
        # "Pause at 0:09." says nothing more.
        sentences = re.split(r"(?<=[.?!]) ", text)
        kept = [s for s in sentences if "⟦⟧" not in s or "?" in s or len(s.split()) > 3]
        text = " ".join(" ".join(kept or sentences).replace("⟦⟧", " ").split())
        return re.sub(r"[ ,]+(?=[?.!])", "", text).lstrip(",: ")

    def _frame(self, index: int) -> float:
        if self._video.duration is None:
            return index
        if index >= self._video.total_frames:
            return (index + 1) / (self._video.fps or 1)
        return self._video.seconds(index)

    def _mark(self, pattern: str, value: Callable[[re.Match[str]], float]) -> None:
        self._text = re.sub(pattern, lambda match: self._new(value(match)), self._text)

    def _new(self, seconds: float) -> str:
        self._values.append(max(0.0, seconds))
        return f"⟦{len(self._values) - 1}⟧"

    def _at(self, number: str) -> float:
        return self._values[int(number)] if int(number) < len(self._values) else 0.0


def _sum_of_amounts(match: re.Match[str]) -> float:
    amounts = re.findall(rf"({NUMBER}|half(?= an? )|\ban?\b)(?: an?)?[ -]?({UNIT})", match[0])
    return sum(_number(number) * _unit(unit) for number, unit in amounts)


def _number(text: str) -> float:
    words = re.split("[ -]", text.replace(" and a half", " half"))
    return sum(VALUES[word] if word in VALUES else float(word) for word in words)


def _unit(text: str) -> float:
    return next(seconds for start, seconds in SECONDS_IN.items() if text.startswith(start))
