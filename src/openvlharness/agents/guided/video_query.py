"""Rule-based parsing of a question about a video: its kind, its objects and the times that it
names.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from openvlharness.agents.guided.query import QUESTION_WORDS, Query
from openvlharness.agents.guided.routing import COUNT_PATTERN, PRESENCE_PATTERN, VIEWER_WORDS
from openvlharness.base import numbers
from openvlharness.base.numbers import ORDINALS, TENS, UNITS
from openvlharness.media.video import Video

NUMBER_VALUES = {
    **numbers.VALUES,
    **{word: value for value, word in enumerate(ORDINALS, 1)},
    "a": 1,
    "an": 1,
    "half": 0.5,
}
UNIT_SECONDS = {"ms": 0.001, "mil": 0.001, "s": 1, "m": 60, "h": 3600}

VIDEO_NOUN = r"(?:video|clip|footage|recording|film|movie)"
OF_THE_VIDEO = rf"(?: (?:of|in|into|through) (?:the|this) {VIDEO_NOUN})"
SPELLED_NUMBER = rf"(?:{'|'.join(TENS)})(?>[ -](?:{'|'.join(UNITS[1:10])})\b|)|{'|'.join(UNITS)}"
NUMBER_PATTERN = rf"(?:(?<![\w.:])\d{{1,6}}(?:\.\d+)?|\b(?:{SPELLED_NUMBER})\b)(?: and a half)?"
CLOCK_TIME = r"(?<![\w:.])(\d{1,3}(?::[0-5]\d){1,2}(?:\.\d+)?)(?![\d:]| ?[ap]\.?m\b)"
TIME_UNIT = r"(?:milliseconds?|ms|seconds?|secs?|s|minutes?|mins?|hours?|hrs?)\b"
DURATION_PATTERN = (
    rf"(?:{NUMBER_PATTERN}|\bhalf an?(?= )|\ban?(?= (?:minute|hour)))[ -]?{TIME_UNIT}"
)
LIST_SEPARATOR = r"(?:,? (?:and|or|to|than|versus|vs\.?)(?: at)? |, ?| ?[-–] ?)"
OF_WHOLE_VIDEO = rf"(?:{OF_THE_VIDEO}|(?! of))"  # not "the end of the table"
RELATIVE_POSITIONS = {
    rf"(?:the (?:very )?|(?<=at )|(?<=from ))(?:start|beginning|outset){OF_WHOLE_VIDEO}": 0,
    r"the (?:very )?(?:first|opening) frame|initially|at first|to (?:start|begin) with": 0,
    rf"when (?:it|the {VIDEO_NOUN}) (?:starts|begins)": 0,
    rf"(?:half[ -]?way|midway)(?: through| in)?(?: the {VIDEO_NOUN})?": 0.5,
    rf"the (?:middle|midpoint){OF_THE_VIDEO}": 0.5,
    rf"(?:the (?:very )?|(?<=at )|(?<=to ))(?:end|finish){OF_WHOLE_VIDEO}": 1,
    rf"the (?:very )?(?:last|final) frame|when (?:it|the {VIDEO_NOUN}) (?:ends|finishes)": 1,
}
TIME_PREPOSITION = (
    r"\b(?:at|after|by(?= ⟦\d)|in|on|during|over|around|about|near|for|exactly|roughly|the) "
)
TIME_PLACEHOLDER = r"⟦(\d+)⟧"
OPTION_LINE = re.compile(r"^\s*\(?[a-z][.):] ")


@dataclass(frozen=True)
class TimeReferences:
    """`moments` are in seconds, as is `window`. `rest` is the question without them.

    "After 5 seconds" names both: a moment for a count, and a window for what happens.
    """

    remaining_text: str
    moments: tuple[float, ...] = ()
    window: tuple[float, float] | None = None

    @classmethod
    def parse(cls, question: str, video: Video) -> TimeReferences:
        """For frames without times, the frame indices stand in for seconds."""
        lines = question.lower().replace("’", "'").splitlines()
        asking = " ".join(" ".join(line for line in lines if not OPTION_LINE.match(line)).split())
        marks = _TimeParser(asking[:2000], video)
        marks.find_times()
        moments, window = marks.moments_and_window()
        if not moments and not window:
            return cls(question)
        options = [line for line in lines if OPTION_LINE.match(line)]
        return cls("\n".join([marks.remaining_text(), *options]), moments, window)


class _TimeParser:
    """Each time in the text gives way to a numbered mark, so that later patterns see one form."""

    def __init__(self, text: str, video: Video) -> None:
        self._text, self._video = text, video
        self._end = video.duration or float(video.total_frames)
        self._values: list[float] = []

    def find_times(self) -> None:
        if self._video.duration is not None:
            self._find_clock_times()
        self._replace_times(
            r"\bframe (?:number |no\.? |#)?(\d{1,9})\b", lambda m: self._frame_seconds(int(m[1]))
        )
        for pattern, share in RELATIVE_POSITIONS.items():
            self._text = re.sub(
                rf"\b(?:{pattern})\b", self._add_placeholder(share * self._end), self._text
            )
        self._replace_times(
            rf"{TIME_PLACEHOLDER} (?:before|from) {TIME_PLACEHOLDER}",
            lambda m: self._placeholder_seconds(m[2]) - self._placeholder_seconds(m[1]),
        )
        self._replace_times(
            rf"{TIME_PLACEHOLDER} after {TIME_PLACEHOLDER}",
            lambda m: self._placeholder_seconds(m[2]) + self._placeholder_seconds(m[1]),
        )

    def _find_clock_times(self) -> None:
        self._replace_times(
            rf"{CLOCK_TIME}(?: ?{TIME_UNIT})?",
            lambda m: sum(float(p) * 60**at for at, p in enumerate(m[1].split(":")[::-1])),
        )
        self._replace_times(
            r"\b(?:(\d+)h ?)?(\d+)m ?(\d+(?:\.\d+)?)s\b",
            lambda m: float(m[1] or 0) * 3600 + float(m[2]) * 60 + float(m[3]),
        )
        self._text = re.sub(
            r"\b(first|last|final|opening) (second|minute)\b", r"\1 1 \2", self._text
        )
        self._replace_times(
            rf"\bthe (\d{{1,6}})(?:st|nd|rd|th) (second|minute)\b"
            rf"|\bthe ({'|'.join(ORDINALS[1:])}) (second|minute)\b",
            lambda m: _parse_number(m[1] or m[3]) * _unit_seconds(m[2] or m[4]),
        )
        # In "3, 9 and 20 seconds" the last unit serves all three.
        self._text = re.sub(
            rf"((?:{NUMBER_PATTERN}{LIST_SEPARATOR}){{1,30}})(?={NUMBER_PATTERN}[ -]?({TIME_UNIT}))",
            lambda m: re.sub(NUMBER_PATTERN, rf"\g<0> {m[2]}", m[1]),
            self._text,
        )
        larger = rf"{NUMBER_PATTERN}[ -]?(?:minutes?|mins?|hours?|hrs?),? (?:and )?"
        self._replace_times(
            rf"(?<!his )(?<!her )(?<!their )(?:{larger}){{0,2}}{DURATION_PATTERN}", _total_seconds
        )
        self._replace_times(
            rf"\b(?:t ?= ?|time(?:stamp)? ?=? ?|(seconds?|minute) )({NUMBER_PATTERN})",
            lambda m: _parse_number(m[2]) * _unit_seconds(m[1] or "s"),
        )
        self._text = re.sub(
            rf"\b(?:t ?= ?|time(?:stamp)? ?=? ?)(?={TIME_PLACEHOLDER})", "", self._text
        )

    def moments_and_window(self) -> tuple[tuple[float, ...], tuple[float, float] | None]:
        end, at = self._end, self._placeholder_seconds
        windows: dict[str, Callable[[re.Match[str]], tuple[float, float]]] = {
            rf"between {TIME_PLACEHOLDER} and {TIME_PLACEHOLDER}": lambda m: (at(m[1]), at(m[2])),
            rf"(?:from )?{TIME_PLACEHOLDER} ?(?:to|until|till|through|[-–]) ?{TIME_PLACEHOLDER}": lambda m: (
                at(m[1]),
                at(m[2]),
            ),
            rf"(?:the )?(?:first|opening) {TIME_PLACEHOLDER}": lambda m: (0, at(m[1])),
            rf"(?:the )?(?:last|final) {TIME_PLACEHOLDER}": lambda m: (max(0, end - at(m[1])), end),
            rf"(?:the )?first half{OF_WHOLE_VIDEO}": lambda _: (0, end / 2),
            rf"(?:the )?(?:second|last) half{OF_WHOLE_VIDEO}": lambda _: (end / 2, end),
            rf"(?:before|until|up to|within) (?:the )?{TIME_PLACEHOLDER}": lambda m: (0, at(m[1])),
            rf"(?:since|from) (?:the )?{TIME_PLACEHOLDER}(?: on(?:wards?)?\b)?": lambda m: (
                at(m[1]),
                end,
            ),
        }
        for pattern, read in windows.items():
            if match := re.search(pattern, self._text):
                self._text = self._text.replace(match[0], "⟦⟧")
                start, stop = sorted(read(match))
                return (), (start, stop)
        moments = tuple(dict.fromkeys(map(at, re.findall(TIME_PLACEHOLDER, self._text))))
        is_open = len(moments) == 1 and re.search(rf"after (?:the )?{TIME_PLACEHOLDER}", self._text)
        return moments, (moments[0], end) if is_open else None

    def remaining_text(self) -> str:
        after = rf"(?:[ -](?:mark|point)\b)?(?:{OF_THE_VIDEO}| in\b(?! \w))?"
        one = rf"(?:{TIME_PREPOSITION})*⟦\d*⟧{after}"
        text = re.sub(rf"{one}(?:{LIST_SEPARATOR}{one})*", "⟦⟧", self._text)
        # "Pause at 0:09." says nothing more.
        sentences = re.split(r"(?<=[.?!]) ", text)
        kept = [s for s in sentences if "⟦⟧" not in s or "?" in s or len(s.split()) > 3]
        text = " ".join(" ".join(kept or sentences).replace("⟦⟧", " ").split())
        return re.sub(r"[ ,]+(?=[?.!])", "", text).lstrip(",: ")

    def _frame_seconds(self, index: int) -> float:
        if self._video.duration is None:
            return index
        if index >= self._video.total_frames:
            return (index + 1) / (self._video.fps or 1)
        return self._video.seconds(index)

    def _replace_times(self, pattern: str, value: Callable[[re.Match[str]], float]) -> None:
        self._text = re.sub(pattern, lambda match: self._add_placeholder(value(match)), self._text)

    def _add_placeholder(self, seconds: float) -> str:
        self._values.append(max(0.0, seconds))
        return f"⟦{len(self._values) - 1}⟧"

    def _placeholder_seconds(self, number: str) -> float:
        return self._values[int(number)] if int(number) < len(self._values) else 0.0


def _total_seconds(match: re.Match[str]) -> float:
    amounts = re.findall(
        rf"({NUMBER_PATTERN}|half(?= an? )|\ban?\b)(?: an?)?[ -]?({TIME_UNIT})", match[0]
    )
    return sum(_parse_number(number) * _unit_seconds(unit) for number, unit in amounts)


def _parse_number(text: str) -> float:
    words = re.split("[ -]", text.replace(" and a half", " half"))
    return sum(NUMBER_VALUES[word] if word in NUMBER_VALUES else float(word) for word in words)


def _unit_seconds(text: str) -> float:
    return next(seconds for start, seconds in UNIT_SECONDS.items() if text.startswith(start))


VideoQueryKind = Literal["length", "camera", "motion", "when", "which", "count", "exists", "other"]
PresenceChange = Literal["arrives", "leaves", "returns"]

MOTION_VERBS = (
    r"mov(?:e|es|ed|ing|ement)|motion|go|goes|going|went|driv(?:e|es|ing)|drove|travel\w*|headed"
    r"|heading|walk(?:s|ed|ing)?|run(?:s|ning)?|ran|fl(?:y|ies|ying|ew)|roll(?:s|ed|ing)?"
    r"|swim(?:s|ming)?|rid(?:e|es|ing)|slid(?:e|es|ing)?|drift\w*"
    r"|stationary|(?:stay|stand)\w* still"
)
CHANGE_VERBS: dict[PresenceChange, str] = {
    "returns": r"return\w*|reappear\w*|(?:come|comes|came|put|placed|brought) back",
    "leaves": r"leav(?:e|es|ing)|disappear\w*|vanish\w*|exit\w*|depart\w*|remov\w+|gone"
    r"|(?:taken|take|takes|took|lifted|picked)(?: away| out| off| up)?"
    r"|(?:go|goes|went) (?:away|out)|last (?:seen|visible)",
    "arrives": r"appear\w*|enter\w*|arriv\w+|show(?:s|ed)? up|(?:come|comes|came)(?: in(?:to)?)?"
    r"|added|first (?:seen|visible)",
}
PASSING_VERBS = (
    r"(?:pass(?:es|ed|ing)?|cross(?:es|ed)?)(?: by| through)?"
    r"|(?:go|goes|went|driv\w+|drove|walk\w*) (?:by|past|through)"
)
OVER_TIME_PATTERN = (
    r"at (?:any|some) (?:point|time|moment)|ever|any ?time|in (?:total|all)|different|unique"
    r"|separate|whole|entire|respectively|remain\w*|still|then|now"
    r"|(?<=are )left(?! of| or)|(?<=is )left(?! of| or)"
)
SIMULTANEOUS_PATTERN = (
    r"at (?:once|a time|one time|the same time|most)|simultaneous\w*|max(?:imum)?|together"
)
DIRECTION_PATTERN = r"left|right|up|down|upwards?|downwards?|towards?|away|closer|top|bottom"
ORDINAL_INDICES = {"first": 0, "second": 1, "third": 2, "fourth": 3, "fifth": 4, "last": -1}
SIDE_PATTERN = r"left|right|middle|cent(?:er|re|ral)"
COLOR_WORDS = "red orange yellow green blue purple pink white black grey gray".split()
GENERIC_NOUNS = frozenset("object objects thing things something anything".split())


@dataclass(frozen=True)
class VideoQuery:
    """`wording` is the question as it would be put about one picture, and `things` its subjects.

    `nth`, `side` and `colour` say which of several is meant.
    """

    kind: VideoQueryKind
    text: str
    image_query: Query
    objects: tuple[str, ...]
    change: PresenceChange | None = None
    nth: int | None = None
    side: str = ""
    color: str = ""

    @classmethod
    def parse(cls, question: str) -> VideoQuery:
        whole = Query.parse(question)
        text = " ".join(whole.words)
        plain = re.sub(r"\b(?:throughout|during|over the course of)\b", "in", question.lower())
        plain = re.sub(
            rf"\b{VIDEO_NOUN}s?\b",
            "image",
            _remove_pattern(f"{OVER_TIME_PATTERN}|{SIMULTANEOUS_PATTERN}", plain),
        )
        wording = Query.parse(re.sub(rf"\b(?:{PASSING_VERBS})\b", "appear", plain))
        change = next(
            (name for name, verbs in CHANGE_VERBS.items() if _contains(verbs, text)), None
        )
        kind = _classify(text, wording, change)
        if kind in ("count", "exists") and change in ("arrives", "leaves"):
            wording = Query.parse(re.sub(rf"\b(?:{CHANGE_VERBS[change]})\b", "appear", plain))
        if kind not in ("motion", "when", "which"):
            return cls(kind, text, wording, wording.subjects, change)

        nth = next((ORDINAL_INDICES[word] for word in whole.words if word in ORDINAL_INDICES), None)
        side = re.search(
            rf"\b(?<!to )(?:the|on the|in the) ({SIDE_PATTERN})(?:-?most|-hand)?\b(?! or| to)", text
        )
        verbs = "|".join([*CHANGE_VERBS.values(), PASSING_VERBS, MOTION_VERBS])
        bare = re.sub(rf"\b(?:{verbs})\b", "is", wording.sentence)
        bare = _remove_pattern(
            rf"{'|'.join(ORDINAL_INDICES)}|(?:{SIDE_PATTERN})(?:-?most|-hand)?|way|time|point|moment|seconds?|get|gets|{DIRECTION_PATTERN}",
            bare,
        )
        words = next(iter(Query.parse(bare).subjects), "").split()
        colour = words.pop(0) if len(words) > 1 and words[0] in COLOR_WORDS else ""
        if kind == "which" and len(set(COLOR_WORDS) & set(whole.words)) > 1:
            colour = ""  # they are the choices
        things = () if not words or words[-1] in GENERIC_NOUNS else (" ".join(words),)
        return cls(kind, text, wording, things, change, nth, side[1] if side else "", colour)

    @property
    def simultaneous(self) -> bool:
        return _contains(SIMULTANEOUS_PATTERN, self.text)


def _classify(text: str, wording: Query, change: PresenceChange | None) -> VideoQueryKind:
    if _contains(
        rf"how long is (?:the|this) {VIDEO_NOUN}|(?:length|duration) of (?:the|this) {VIDEO_NOUN}",
        text,
    ):
        return "length"
    if _contains(
        rf"(?:the|this) (?:{'|'.join(VIEWER_WORDS)}) (?:{MOTION_VERBS}|turn\w*|pan\w*|rotat\w+)",
        text,
    ) and (not _contains(r"(?:towards?|from|to) the camera", text)):
        return "camera"
    asks_when = r"^when|[,.] when|(?:what|which) (?:time|point|moment|second)|(?:me|know) when"
    if _contains(rf"{asks_when}|after how many seconds|how (?:soon|long until|long before)", text):
        return (
            "when" if change or _contains(f"{PASSING_VERBS}|{PRESENCE_PATTERN}", text) else "other"
        )
    if COUNT_PATTERN.search(wording.template):
        return "other" if _contains("how many (?:times|seconds|frames)", text) else "count"
    if _contains(r"(?:which|what) (?:way|direction)|direction of", text):
        return "other" if _contains(r"fac\w+|point\w*|look\w*", text) else "motion"
    if _contains("which|what", text) and _contains("first|last", text) and change:
        return "which"
    is_open = bool(QUESTION_WORDS & set(wording.words))
    if _contains(MOTION_VERBS, text) and not _contains(PASSING_VERBS, text):
        plainly = _contains(r"mov\w+|motion|stationary|still", text) and not is_open
        if plainly or _contains(
            rf"^where|^how (?:do|does|did|is|are)|(?:{MOTION_VERBS}) .*\b(?:{DIRECTION_PATTERN})",
            text,
        ):
            return "other" if _contains("^(?:what|who|why)", text) else "motion"
    is_sought = change in ("arrives", "leaves") or _contains(PRESENCE_PATTERN, wording.template)
    return "exists" if is_sought and not is_open else "other"


def _contains(pattern: str, text: str) -> bool:
    return re.search(rf"(?<!\w)(?:{pattern})\b", text) is not None


def _remove_pattern(pattern: str, text: str) -> str:
    return re.sub(rf" ?\b(?:{pattern})\b", "", text)
