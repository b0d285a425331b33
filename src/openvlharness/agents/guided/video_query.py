"""Rule-based parsing of a question about a video into a `VideoQuery`: its kind, its objects and
the times that it names.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from openvlharness.agents.guided.query import (
    LEXICON,
    OPTION_LINE,
    Phrases,
    Query,
    Sentence,
    contains,
    word_pattern,
    word_set,
)
from openvlharness.agents.guided.selection import split_conditions
from openvlharness.base import numerals
from openvlharness.base.numerals import ONES, ORDINALS, TENS
from openvlharness.media.video import Video

VideoQueryKind = Literal["length", "camera", "motion", "when", "which", "count", "exists", "other"]
PresenceChange = Literal["returns", "leaves", "arrives"]  # "come back" is tried before "come"

MAX_MOMENTS = 32
MAX_QUESTION_LENGTH = 2000
ORDINAL_INDICES = {"first": 0, "second": 1, "third": 2, "fourth": 3, "fifth": 4, "last": -1}
NUMBER_VALUES = {
    **numerals.NUMBER_WORDS,
    **{word: value for value, word in enumerate(ORDINALS, 1)},
    "a": 1,
    "an": 1,
    "half": 0.5,
}
UNIT_SECONDS = {"ms": 0.001, "mil": 0.001, "s": 1, "m": 60, "h": 3600}

VIDEO_NOUN = word_pattern("video")
NUMBERED_VIDEO = re.compile(
    rf"\b(?:the )?(?:{VIDEO_NOUN} (\d{{1,3}})\b(?! ?(?:s\b|sec|min|[:.]\d))"
    rf"|({'|'.join(ORDINALS)}|last) {VIDEO_NOUN}\b)",
    re.IGNORECASE,
)
POSITION_IN_ROW = re.compile(
    rf"\b(?<!to )(?:the|on the|in the) ({word_pattern('position_in_row')})(?:-?most|-hand)?\b"
    "(?! or| to)"
)
OF_THE_VIDEO = rf"(?: (?:of|in|into|through) (?:the|this) {VIDEO_NOUN})"
SPELLED_NUMBER = rf"(?:{'|'.join(TENS)})(?>[ -](?:{'|'.join(ONES[1:10])})\b|)|{'|'.join(ONES)}"
NUMBER_PATTERN = rf"(?:(?<![\w.:])\d{{1,6}}(?:\.\d+)?|\b(?:{SPELLED_NUMBER})\b)(?: and a half)?"
CLOCK_TIME = r"(?<![\w:.])(\d{1,3}(?::[0-5]\d){1,2}(?:\.\d+)?)(?![\d:]| ?[ap]\.?m\b)"
TIME_UNIT = r"(?:milliseconds?|ms|seconds?|secs?|s|minutes?|mins?|hours?|hrs?)\b"
DURATION_PATTERN = (
    rf"(?:{NUMBER_PATTERN}|\bhalf an?(?= )|\ban?(?= (?:minute|hour)))[ -]?{TIME_UNIT}"
)
LIST_SEPARATOR = r"(?:,? (?:and|or|to|than|versus|vs\.?)(?: at)? |, ?| ?[-–] ?)"
OF_WHOLE_VIDEO = rf"(?:{OF_THE_VIDEO}|(?! of))"  # not "the end of the table"
RELATIVE_POSITIONS = {  # as a fraction of the video's length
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


@dataclass(frozen=True)
class TimeReferences:
    """The points in time and the time range that a question names, in seconds.

    "After 5 seconds" names both: a moment for a count, and a window for an event. If the frames
    have no timestamps, frame indices take the place of seconds.
    """

    remaining_text: str
    """The question without its times."""
    moments: tuple[float, ...] = ()
    window: tuple[float, float] | None = None

    @classmethod
    def parse(cls, question: str, video: Video) -> TimeReferences:
        lines = question.lower().replace("’", "'").splitlines()
        text = " ".join(" ".join(line for line in lines if not OPTION_LINE.match(line)).split())
        parser = _TimeParser(text[:MAX_QUESTION_LENGTH], video)
        parser.find_times()
        moments, window = parser.moments_and_window()
        if not moments and not window:
            return cls(question)
        options = filter(OPTION_LINE.match, lines)
        return cls("\n".join([parser.remaining_text(), *options]), moments[:MAX_MOMENTS], window)


@dataclass(frozen=True)
class MotionQuery:
    """The part of a question about a video that asks how an object moves."""

    directions: tuple[str, ...] = ()
    """The directions that the question names, as keys of `motion_directions` in the lexicon."""
    yes_means: Literal["moving", "still"] | None = None
    """None if the question asks for a direction, and not for yes or no."""


@dataclass(frozen=True, kw_only=True)
class VideoQuery:
    """A question about a video, parsed into the fields that the video handlers need."""

    kind: VideoQueryKind
    times: TimeReferences
    image_query: Query
    """The question as it would be asked about a single frame."""
    objects: Phrases
    has_truncated_object: bool
    """Whether one of `objects` may be only part of a name, such as "TV" for "TV stand"."""
    conditions: tuple[str, ...]
    """What each object's crop has to show, such as "red". `image_query` is without them."""
    nth: int | None
    """Which object it means, as an index in order of time: -1 for "the last car"."""
    side: str
    """Which object it means, as a position in a row, such as "left" or "middle"."""
    change: PresenceChange | None
    """The event that the question is about, if any."""
    motion: MotionQuery
    simultaneous: bool
    """Whether it asks how many objects are visible at once."""
    color_choices: tuple[str, ...]
    """The colors that it offers as answers: "the red one or the green one?"."""
    offers_choice: bool
    """Whether it has an "or", as in "at the start or at the end?"."""

    @classmethod
    def parse(cls, question: str, video: Video) -> VideoQuery:
        times = TimeReferences.parse(question, video)
        bare, conditions = split_conditions(times.remaining_text)
        query = cls._parse(question, times, bare, conditions)
        is_tracked = query.kind in ("count", "exists", "when", "which", "motion")
        return query if is_tracked else cls._parse(question, times, times.remaining_text, ())

    @classmethod
    def _parse(
        cls, question: str, times: TimeReferences, bare: str, conditions: tuple[str, ...]
    ) -> VideoQuery:
        words = Sentence.parse(bare).words
        text = " ".join(words)
        changes: tuple[PresenceChange, ...] = get_args(PresenceChange)
        change = next((name for name in changes if contains(word_pattern(name), text)), None)
        image_query = _as_image_query(bare, "passing")
        kind = _classify(text, image_query, change)
        if kind in ("count", "exists") and change in ("arrives", "leaves"):
            image_query = _as_image_query(bare, change)
        colors = tuple(word for word in words if word in word_set("colors"))

        objects, truncated = image_query.objects, image_query.has_truncated_object
        nth, side = None, ""
        if kind in ("motion", "when", "which"):
            name, truncated = _tracked_object(image_query.sentence)
            name = name[1:] if len(name) > 1 and name[0] in colors else name  # one of the choices
            nth = next((ORDINAL_INDICES[word] for word in words if word in ORDINAL_INDICES), None)
            side = match[1] if (match := POSITION_IN_ROW.search(text)) else ""
            is_generic = not name or name[-1] in word_set("generic_nouns")
            objects = () if is_generic else (" ".join(name),)
        return cls(
            kind=kind,
            times=times,
            image_query=image_query,
            objects=objects,
            has_truncated_object=truncated,
            conditions=conditions,
            nth=nth,
            side=side,
            change=change,
            motion=_parse_motion(text, side) if kind == "motion" else MotionQuery(),
            simultaneous=contains(word_pattern("simultaneous"), text),
            color_choices=colors if len(colors) > 1 else (),
            offers_choice=" or " in question.lower(),
        )


def parse_video_queries(question: str, videos: Sequence[Video]) -> dict[int, VideoQuery]:
    """Parse a question for each video that it is about, keyed by the video's index.

    It is about all of the videos unless it names some, as in "the second clip".
    """
    named = set()
    for number, ordinal in NUMBERED_VIDEO.findall(question.lower()):
        if ordinal:
            named.add(len(videos) - 1 if ordinal == "last" else ORDINALS.index(ordinal))
        else:
            named.add(int(number) - 1)
    question = NUMBERED_VIDEO.sub("the video", question)
    indices = [index for index in range(len(videos)) if index in named] or range(len(videos))
    return {index: VideoQuery.parse(question, videos[index]) for index in indices}


def simplify_for_tiny_model(query: VideoQuery, *, with_frames: bool) -> str:
    """Reword a question about a video so that a tiny model can answer it.

    Such a model does arithmetic on the times in a question, and rambles if the images that it
    sees are called a video.
    """
    text = query.times.remaining_text
    return re.sub(rf"(?i)\b(the|this) {VIDEO_NOUN}\b", r"\1 image", text) if with_frames else text


def _as_image_query(question: str, verbs: str) -> Query:
    """Reword a question for a single frame, with the lexicon's `verbs` replaced by "appear"."""
    text = re.sub(r"\b(?:throughout|during|over the course of)\b", "in", question.lower())
    text = _remove_pattern(word_pattern("over_time", "simultaneous"), text)
    text = re.sub(rf"\b{VIDEO_NOUN}s?\b", "image", text)
    return Query.parse(re.sub(rf"\b{word_pattern(verbs)}\b", "appear", text))


def _classify(text: str, image_query: Query, change: PresenceChange | None) -> VideoQueryKind:
    """Decide the kind of a question from its words in `text`. The first rule that matches wins."""
    motion, passing, presence = map(word_pattern, ("motion", "passing", "presence"))
    if contains(rf"(?:how long is|length of|duration of) (?:the|this) {VIDEO_NOUN}", text):
        return "length"
    viewer = "|".join(sorted(word_set("viewers")))
    camera_moves = rf"(?:the|this) (?:{viewer}) (?:{motion}|turn\w*|pan\w*|rotat\w+)"
    if contains(camera_moves, text) and not contains("(?:towards?|from|to) the camera", text):
        return "camera"
    if contains(word_pattern("asks_when"), text):
        return "when" if change or contains(f"{passing}|{presence}", text) else "other"
    if image_query.kind == "count":
        return "other" if contains("how many (?:times|seconds|frames)", text) else "count"
    if contains("(?:which|what) (?:way|direction)|direction of", text):
        return "other" if contains(r"fac\w+|point\w*|look\w*", text) else "motion"
    if contains("which|what", text) and contains("first|last", text) and change:
        return "which"
    is_yes_no = image_query.kind == "exists"
    if contains(motion, text) and not contains(passing, text):
        asks_whether = is_yes_no and contains(r"mov\w+|motion|stationary|still", text)
        asks_where = rf"^where|^how (?:do|does|did|is|are)|{motion} .*\b{word_pattern('direction')}"
        if asks_whether or contains(asks_where, text):
            return "other" if contains("^(?:what|who|why)", text) else "motion"
    asks_presence = change in ("arrives", "leaves") or image_query.explicit
    return "exists" if is_yes_no and asks_presence else "other"


def _tracked_object(sentence: str) -> tuple[list[str], bool]:
    """Return the words that name a motion or event's object, and whether one may be missing."""
    verbs = word_pattern(*get_args(PresenceChange), "passing", "motion")
    ignored = (
        *ORDINAL_INDICES,
        f"{word_pattern('position_in_row')}(?:-?most|-hand)?",
        "way|time|point|moment|seconds?|get|gets",
        word_pattern("direction"),
    )
    without_verbs = re.sub(rf"\b{verbs}\b", "is", sentence)
    bare = Sentence.parse(_remove_pattern("|".join(ignored), without_verbs))
    name = next(iter(bare.subjects), "")
    return name.split(), name in bare.truncated


def _parse_motion(text: str, side: str) -> MotionQuery:
    # Neither "the left car" nor "from the left" names the direction of the motion.
    text = text.replace(f"the {side}", "", 1) if side else text
    text = re.sub(r"\bfrom (?:the )?(?:left|right|top|bottom)\b", "", text)
    patterns = LEXICON["motion_directions"]
    directions = tuple(name for name, pattern in patterns.items() if contains(pattern, text))
    if contains("which|what|where|how|direction|or", text):
        return MotionQuery(directions)
    return MotionQuery(directions, "still" if contains("still|stationary", text) else "moving")


def _remove_pattern(pattern: str, text: str) -> str:
    return re.sub(rf" ?\b(?:{pattern})\b", "", text)


class _TimeParser:
    """Finds the times in a question, in any common notation.

    Each time is replaced by a numbered placeholder, so that later patterns need to match only one
    form.
    """

    def __init__(self, text: str, video: Video) -> None:
        self._text, self._video = text, video
        self._end = video.duration or float(video.total_frames)
        self._values: list[float] = []

    def find_times(self) -> None:
        """Replace every time in the text by a placeholder."""
        if self._video.duration is not None:
            self._find_clock_times()
        self._replace_times(
            r"\bframe (?:number |no\.? |#)?(\d{1,9})\b", lambda m: self._frame_seconds(int(m[1]))
        )
        for pattern, fraction in RELATIVE_POSITIONS.items():
            self._substitute(rf"\b(?:{pattern})\b", self._add_placeholder(fraction * self._end))
        self._replace_times(
            rf"{TIME_PLACEHOLDER} (?:before|from) {TIME_PLACEHOLDER}",
            lambda m: self._placeholder_seconds(m[2]) - self._placeholder_seconds(m[1]),
        )
        self._replace_times(
            rf"{TIME_PLACEHOLDER} after {TIME_PLACEHOLDER}",
            lambda m: self._placeholder_seconds(m[2]) + self._placeholder_seconds(m[1]),
        )

    def _find_clock_times(self) -> None:
        """Replace times written in units, such as "1:05", "3.5 s" and "half a minute"."""
        self._replace_times(
            rf"{CLOCK_TIME}(?: ?{TIME_UNIT})?",
            lambda m: sum(float(p) * 60**i for i, p in enumerate(m[1].split(":")[::-1])),
        )
        self._replace_times(
            r"\b(?:(\d+)h ?)?(\d+)m ?(\d+(?:\.\d+)?)s\b",
            lambda m: float(m[1] or 0) * 3600 + float(m[2]) * 60 + float(m[3]),
        )
        self._substitute(r"\b(first|last|final|opening) (second|minute)\b", r"\1 1 \2")
        self._replace_times(
            rf"\bthe (\d{{1,6}})(?:st|nd|rd|th) (second|minute)\b"
            rf"|\bthe ({'|'.join(ORDINALS[1:])}) (second|minute)\b",
            lambda m: _parse_number(m[1] or m[3]) * _unit_seconds(m[2] or m[4]),
        )
        # In "3, 9 and 20 seconds" the last unit applies to all three.
        self._substitute(
            rf"((?:{NUMBER_PATTERN}{LIST_SEPARATOR}){{1,30}})"
            rf"(?={NUMBER_PATTERN}[ -]?({TIME_UNIT}))",
            lambda m: re.sub(NUMBER_PATTERN, rf"\g<0> {m[2]}", m[1]),
        )
        larger_unit = rf"{NUMBER_PATTERN}[ -]?(?:minutes?|mins?|hours?|hrs?),? (?:and )?"
        self._replace_times(
            rf"(?<!his )(?<!her )(?<!their )(?:{larger_unit}){{0,2}}{DURATION_PATTERN}",
            _total_seconds,
        )
        self._replace_times(
            rf"\b(?:t ?= ?|time(?:stamp)? ?=? ?|(seconds?|minute) )({NUMBER_PATTERN})",
            lambda m: _parse_number(m[2]) * _unit_seconds(m[1] or "s"),
        )
        self._substitute(rf"\b(?:t ?= ?|time(?:stamp)? ?=? ?)(?={TIME_PLACEHOLDER})", "")

    def moments_and_window(self) -> tuple[tuple[float, ...], tuple[float, float] | None]:
        """Interpret the placeholders as one time range, or else as separate moments."""
        end, time = self._end, TIME_PLACEHOLDER
        # Each pattern's function takes the times that it matched, and returns the window.
        windows: dict[str, Callable[..., tuple[float, float]]] = {
            rf"between {time} and {time}": lambda a, b: (a, b),
            rf"(?:from )?{time} ?(?:to|until|till|through|[-–]) ?{time}": lambda a, b: (a, b),
            rf"(?:the )?(?:first|opening) {time}": lambda length: (0, length),
            rf"(?:the )?(?:last|final) {time}": lambda length: (max(0, end - length), end),
            rf"(?:the )?first half{OF_WHOLE_VIDEO}": lambda: (0, end / 2),
            rf"(?:the )?(?:second|last) half{OF_WHOLE_VIDEO}": lambda: (end / 2, end),
            rf"(?:before|until|up to|within) (?:the )?{time}": lambda stop: (0, stop),
            rf"(?:since|from) (?:the )?{time}(?: on(?:wards?)?\b)?": lambda start: (start, end),
        }
        for pattern, window in windows.items():
            if match := re.search(pattern, self._text):
                self._text = self._text.replace(match[0], "⟦⟧")
                start, stop = sorted(window(*map(self._placeholder_seconds, match.groups())))
                return (), (start, stop)
        moments = tuple(dict.fromkeys(map(self._placeholder_seconds, re.findall(time, self._text))))
        is_open = len(moments) == 1 and re.search(rf"after (?:the )?{time}", self._text)
        return moments, (moments[0], end) if is_open else None

    def remaining_text(self) -> str:
        """Return the text without its times and the prepositions that introduce them."""
        after = rf"(?:[ -](?:mark|point)\b)?(?:{OF_THE_VIDEO}| in\b(?! \w))?"
        mention = rf"(?:{TIME_PREPOSITION})*⟦\d*⟧{after}"
        text = re.sub(rf"{mention}(?:{LIST_SEPARATOR}{mention})*", "⟦⟧", self._text)
        # Drop a sentence that held only a time, such as "Pause at 0:09."
        sentences = re.split(r"(?<=[.?!]) ", text)
        remaining = [s for s in sentences if "⟦⟧" not in s or "?" in s or len(s.split()) > 3]
        text = " ".join(" ".join(remaining or sentences).replace("⟦⟧", " ").split())
        return re.sub(r"[ ,]+(?=[?.!])", "", text).lstrip(",: ")

    def _frame_seconds(self, index: int) -> float:
        """Return a frame's time. A frame beyond the last gets a time after the video's end."""
        if self._video.duration is None:
            return index
        if index >= self._video.total_frames:
            return (index + 1) / (self._video.fps or 1)
        return self._video.seconds(index)

    def _replace_times(self, pattern: str, value: Callable[[re.Match[str]], float]) -> None:
        self._substitute(pattern, lambda match: self._add_placeholder(value(match)))

    def _substitute(self, pattern: str, replacement: str | Callable[[re.Match[str]], str]) -> None:
        self._text = re.sub(pattern, replacement, self._text)

    def _add_placeholder(self, seconds: float) -> str:
        self._values.append(max(0.0, seconds))
        return f"⟦{len(self._values) - 1}⟧"

    def _placeholder_seconds(self, number: str) -> float:
        return self._values[int(number)] if int(number) < len(self._values) else 0.0


def _total_seconds(match: re.Match[str]) -> float:
    """Add up a matched duration such as "1 minute and 10 seconds"."""
    amount = rf"({NUMBER_PATTERN}|half(?= an? )|\ban?\b)(?: an?)?[ -]?({TIME_UNIT})"
    amounts = re.findall(amount, match[0])
    return sum(_parse_number(number) * _unit_seconds(unit) for number, unit in amounts)


def _parse_number(text: str) -> float:
    words = re.split("[ -]", text.replace(" and a half", " half"))
    return sum(NUMBER_VALUES[word] if word in NUMBER_VALUES else float(word) for word in words)


def _unit_seconds(text: str) -> float:
    return next(seconds for start, seconds in UNIT_SECONDS.items() if text.startswith(start))
