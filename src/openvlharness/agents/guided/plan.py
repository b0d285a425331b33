"""The typed plans that code can run on a photo, and the grammar that turns a question into one.

A question has a plan only if the grammar accounts for every word of it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from openvlharness.agents.guided.query import (
    OPPOSITE_SIDE,
    SIDE_WORDS,
    Sentence,
    word_pattern,
    word_set,
)
from openvlharness.agents.guided.selection import ObjectSelection
from openvlharness.base.numerals import NUMBER_WORD_PATTERN, parse_words

MAX_PLAN_CHARACTERS = 200
MAX_TERMS = 4

Selections = tuple[ObjectSelection, ...]


@dataclass(frozen=True)
class CountPlan:
    """Counts the objects of one or more selections together: "How many cups and forks?"."""

    terms: Selections


@dataclass(frozen=True)
class ThresholdPlan:
    """Tests whether a count is in a range: "Is there a dog?", "Are there more than 6 birds?"."""

    terms: Selections
    minimum: float = 1
    maximum: float = math.inf
    each: bool = False
    """Whether every term has to be in the range by itself, as in "a cat and a dog"."""


@dataclass(frozen=True)
class CountComparisonPlan:
    """Compares two counts: "Are there more cups than forks?"."""

    first: ObjectSelection
    second: ObjectSelection
    sign: int
    """1 for "more", -1 for "fewer" and 0 for "as many"."""
    asks: Literal["whether", "which", "by how many", "difference"]


@dataclass(frozen=True)
class ConditionPlan:
    """Tests whether all of some objects meet a condition: "Is everyone wearing a helmet?"."""

    subject: ObjectSelection
    condition: str


@dataclass(frozen=True)
class PositionPlan:
    """Finds on which side of another object, or of the image's center, an object lies."""

    subject: ObjectSelection
    reference: ObjectSelection | None
    side: str
    asks: Literal["whether", "side", "which"]
    """With "side", the answer is `side` or its opposite. With "which", it is one of the objects."""


@dataclass(frozen=True)
class SizePlan:
    """Compares the sizes of two objects, or of all the objects of one selection."""

    terms: Selections
    comparative: str
    asks: Literal["whether", "which"]


@dataclass(frozen=True)
class PresumptionPlan:
    """Looks for the object that an open question presumes: "What is the name of the dog?"."""

    subject: ObjectSelection


PhotoPlan = (
    CountPlan
    | ThresholdPlan
    | CountComparisonPlan
    | ConditionPlan
    | PositionPlan
    | SizePlan
    | PresumptionPlan
)

NUMBER = rf"(?:\d{{1,6}}|{NUMBER_WORD_PATTERN}(?:[ -]{NUMBER_WORD_PATTERN}){{0,2}})"
# Each wording of a threshold, with the range of counts that it accepts.
THRESHOLDS: dict[str, Callable[..., tuple[float, float]]] = {
    rf"(?:at least|no (?:fewer|less) than) ({NUMBER})|({NUMBER}) or more": lambda n: (n, math.inf),
    rf"(?:at most|no more than|up to) ({NUMBER})|({NUMBER}) or (?:fewer|less)": lambda n: (0, n),
    rf"(?:(?:more|greater|higher) than|over|above) ({NUMBER})": lambda n: (n + 1, math.inf),
    rf"(?:(?:fewer|less|lower) than|under|below) ({NUMBER})": lambda n: (0, n - 1),
    rf"between ({NUMBER}) and ({NUMBER})": lambda low, high: (low, high),
    rf"(?:(?:exactly|only|just|equal to) )?({NUMBER})": lambda n: (n, n),
    r"(?:only|just) a single|a single": lambda: (1, 1),
    r"several|multiple": lambda: (2, math.inf),
    r"no": lambda: (0, 0),
}
MORE = r"(?P<sign>more|fewer|less)"
THERE = r"(?:(?:is|are) there|there (?:is|are))"
BOTH_SIDES = (
    r"(?:(?:to|on|at|further) )?(?:the |its )?(?P<side>left|right|above|below)(?: side)? or "
    r"(?:(?:to|on|at|further) )?(?:the |its )?(?:left|right|above|below)(?: side)?"
)
ONE_SIDE = (
    r"(?:(?:to|on|at|further) )?(?:the )?(?P<side>left|right|above|below|higher|lower)(?: side)?"
)
RELATIVE_TO = r"(?:relative to|compared (?:to|with)|in relation to|with respect to)"
SIZE = r"(?P<size>bigger|larger|smaller|taller|biggest|largest|smallest|tallest)"
POSITION_FORMS: dict[str, Literal["whether", "side", "which"]] = {
    rf"{RELATIVE_TO} (?P<b>.+) (?:is|are) (?P<a>.+?) {BOTH_SIDES}": "side",
    rf"(?:is|are) (?P<a>.+?) {BOTH_SIDES}(?:(?: of| than)? (?P<b>.+))?": "side",
    rf"where is (?P<a>.+?)(?: {RELATIVE_TO} (?P<b>.+?))? {BOTH_SIDES}": "side",
    rf"(?:on )?(?:which|what) side(?: of (?P<b>.+))? is (?P<a>.+?)(?: on)?"
    rf"(?: {BOTH_SIDES})?": "side",
    rf"which(?: one)? is (?:more |farther )?{ONE_SIDE} (?P<a>.+) or (?P<b>.+)": "which",
    rf"is (?P<a>the .+?) {ONE_SIDE}(?:(?: of| than)? (?P<b>the .+))?": "whether",
}


def parse_plan(sentence: str) -> PhotoPlan | None:
    """Return the plan that answers a question about a photo, if there is one."""
    if len(sentence) > MAX_PLAN_CHARACTERS:
        return None
    text = plain_wording(sentence)
    parsers = (_count_comparison, _count, _position, _size, _threshold, _condition, _presumption)
    return next(filter(None, (parse(text) for parse in parsers)), None)


def plain_wording(sentence: str) -> str:
    """Reduce a question to the lower-case words that matter, with one wording for each opening."""
    text = re.sub(r"[?!.,:;]+(?= |$)", "", sentence.lower().replace("’", "'"))
    text = re.sub(r"\b(what|where|who)'s\b", r"\1 is", " ".join(text.split()))
    text = re.sub(rf"^(?:{word_pattern('preamble')} )+", "", text)
    text = re.sub(rf"^{word_pattern('image_shows')} ", "is there ", text)
    text = re.sub(rf"(?:^| ){word_pattern('padding')}(?= |$)", "", text).strip()
    text = re.sub(rf"^{word_pattern('number_of')} ", "how many ", text)
    text = re.sub(r"^(?:if|whether) there (is|are)\b", r"\1 there", text)
    text = re.sub(r"^(?:is|does) every(?:one|body)\b", "are all people", text)
    return re.sub(r"^(?:is|does) (?:any|some)(?:one|body)\b", "is there a person", text)


def _selections(text: str, conjunction: str = "and|or|plus") -> Selections:
    """Parse one description, or a list of them. Returns nothing if any is not understood."""
    if whole := ObjectSelection.parse(text):
        return (whole,)
    parts = [ObjectSelection.parse(part) for part in re.split(rf" (?:{conjunction}) ", text)]
    terms = tuple(filter(None, parts))
    # In "red cars and buses" or "cats and dogs on the sofa", it is unclear what each filter covers.
    has_place = any(term.place or term.side or term.pick for term in terms)
    is_described = {any(not re.match("an? ", c) for c in term.conditions) for term in terms}
    is_clear = not has_place and len(is_described) == 1
    return terms if is_clear and len(terms) == len(parts) <= MAX_TERMS else ()


def _count(text: str) -> CountPlan | None:
    match = re.fullmatch(r"how many (.+)", text)
    return CountPlan(terms) if match and (terms := _selections(match[1])) else None


def _count_comparison(text: str) -> CountComparisonPlan | None:
    forms: dict[str, Literal["whether", "which", "by how many", "difference"]] = {
        rf"how many {MORE} (?P<a>.+) than (?P<b>.+)": "by how many",
        r"(?:what is )?the difference (?:between|in) the numbers? of (?P<a>.+)"
        r" and (?:the number of )?(?P<b>.+)": "difference",
        rf"{THERE} {MORE} (?P<a>.+) than (?:there are )?(?P<b>.+)": "whether",
        r"do (?P<a>.+) (?P<sign>outnumber) (?P<b>.+)": "whether",
        rf"{THERE} (?:the same|an equal) number of (?P<a>.+) (?:and|as) (?P<b>.+)": "whether",
        rf"(?:{THERE}|which are there|what are there) {MORE}(?: of)?"
        r" (?P<a>.+) or (?:more |fewer )?(?P<b>.+)": "which",
    }
    for form, asks in forms.items():
        if match := re.fullmatch(form, text):
            if not (first := ObjectSelection.parse(match["a"])):
                continue
            word = match.groupdict().get("sign")
            sign = 0 if not word else -1 if word in word_set("fewer") else 1
            if second := ObjectSelection.parse(re.sub(r"\bones\b", first.name, match["b"])):
                return CountComparisonPlan(first, second, sign, asks)
    return None


def _threshold(text: str) -> ThresholdPlan | None:
    relation = r"(?:\w+ than|at|over|under|above|below|equal|exactly|between) .+"
    if match := re.fullmatch(rf"is the (?:number|count) of (.+?) ({relation})", text):
        text = f"are there {match[2]} {match[1]}"
    # "Is a banana yellow?" is about bananas in general.
    is_about_image = re.search(rf"\b{word_pattern('presence')}\b|\b(?:left|right) of\b", text)
    opening = rf"{THERE}|(?:can|do) (?:you|we) (?:see|find|spot)|(?:is|are)(?= any )|(?=any )"
    opening += "|(?:is|are|can)(?! the )" if is_about_image else ""
    if not (match := re.fullmatch(rf"(?:{opening}) ?(.+)", text)):
        return None
    for wording, to_range in THRESHOLDS.items():
        if limit := re.fullmatch(rf"(?:{wording}) (.+)", match[1]):
            *numbers, rest = filter(None, limit.groups())
            values = (int(n) if n.isdigit() else parse_words(n) for n in numbers)
            # "Two cats and dogs" is unclear.
            selection = ObjectSelection.parse(rest)
            return ThresholdPlan((selection,), *to_range(*values)) if selection else None
    if terms := _selections(match[1], "or"):
        return ThresholdPlan(terms)
    terms = _selections(match[1].removeprefix("both "), "and")
    return ThresholdPlan(terms, each=True) if terms else None


def _condition(text: str) -> ConditionPlan | None:
    match = re.fullmatch(
        r"(?:is|are|do|does) (?:every |each |both |(?=all |the |this |that ))(.+)", text
    )
    if not match or not (whole := ObjectSelection.parse(match[1])):
        return None
    named = ObjectSelection.parse(whole.text)
    if not named or whole.conditions == named.conditions or whole.place or whole.side:
        return None
    return ConditionPlan(replace(whole, conditions=whole.conditions[:-1]), whole.conditions[-1])


def _position(text: str) -> PositionPlan | None:
    for form, asks in POSITION_FORMS.items():
        if not (match := re.fullmatch(form, text)):
            continue
        side = SIDE_WORDS[match["side"] or "left"]
        subject, reference = (ObjectSelection.parse(match[name] or "") for name in "ab")
        is_understood = subject and subject.is_specific and (reference or not match["b"])
        # "Is the dog running to the left?" asks for a direction.
        if subject and is_understood and not match["a"].endswith("ing"):
            if asks == "side" and match["side"] and OPPOSITE_SIDE[side] not in text.split():
                return None
            return PositionPlan(subject, reference, side, asks)
    return None


def _size(text: str) -> SizePlan | None:
    forms: dict[str, Literal["whether", "which"]] = {
        rf"is (?P<a>.+) {SIZE} than (?P<b>.+)": "whether",
        rf"(?:which|what)(?: one)? (?:is|looks) (?:the )?{SIZE} (?P<a>.+) or (?P<b>.+)": "which",
        rf"which (?:of the (?:two )?)?(?P<a>.+) (?:is|looks) (?:the )?{SIZE}"
        rf"(?: {BOTH_SIDES}(?: one)?)?(?P<b>)": "which",
    }
    for form, asks in forms.items():
        if match := re.fullmatch(form, text):
            parts = [ObjectSelection.parse(part) for part in filter(None, match.group("a", "b"))]
            if all(parts):
                return SizePlan(tuple(filter(None, parts)), match["size"], asks)
    return None


def _presumption(text: str) -> PresumptionPlan | None:
    """Find "the dog" in a question about what is there now, and not about what might be."""
    sentence = Sentence.parse(re.sub(r"'s\b", " has", text))
    if not word_set("modals", "suppositions").isdisjoint(sentence.words):
        return None
    for phrase in sentence.phrases:
        is_definite = phrase.start and sentence.words[phrase.start - 1] in ("the", "this", "that")
        if (
            is_definite
            and not phrase.truncated
            and phrase.preceding_word in ("is", "are", "does", "do", "of")
        ):
            subject = ObjectSelection.parse(f"the {phrase.text}")
            if subject and subject.is_coco_class:
                return PresumptionPlan(subject)
    return None
