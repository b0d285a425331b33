"""Answer types of the spatial benchmarks: how a letter, number or yes/no is requested, parsed
and scored.
"""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any, ClassVar

from openvlharness.agents.output import ANSWER_TAG
from openvlharness.base.numbers import NUMBER_WORD_PATTERN, parse_words
from openvlharness.base.parsing import denied, last_boxed, strip_reasoning
from openvlharness.benchmarks.metrics import mean_relative_accuracy
from openvlharness.benchmarks.replies import SIGNED_NUMBER, THOUSANDS_COMMA
from openvlharness.benchmarks.spatial.dataset import OptionsByLetter

BARE_LETTER = re.compile(r"\(?([A-Za-z])[.:)]{0,2}")
STATED_LETTER = re.compile(r"(?i:\banswer(?:\s+is)?)[\s:(]+([A-Z])(?![\w'’])(?<!I(?= [a-z]))")
LEADING_LETTER = re.compile(r"\A([A-Z])[.:)]")
BRACKETED_LETTER = re.compile(r"\(([A-Z])\)")
CAPITAL_LETTER = re.compile(r"(?<![\w'’°-])([A-Z])(?![\w'’-])")
DIGITS = re.compile(rf"(?<![\d.])(?<!\^)(?<!\^{{)(?<!m){SIGNED_NUMBER}")  # not the 2 of m2 or m^2


def unwrap_answer(reply: str) -> str:
    """The content of the last answer tag or box, or else the reply without its thinking."""
    text = strip_reasoning(reply) or reply
    for _ in range(2):  # a box may be inside a tag, or the reverse
        if tags := [tag for tag in ANSWER_TAG.finditer(text) if tag[1].strip()]:
            text = last_boxed(text[tags[-1].end() :]) or tags[-1][1]
        else:
            text = last_boxed(text) or text
    return re.sub(r"\\(?:text|math)[a-z]{0,6}\{([^{}]*)\}", r"\1", text).strip()


def clean_reply(reply: str) -> str:
    return re.sub(r"[*`]", "", unwrap_answer(reply)).replace("−", "-").strip()


def parse_letter(reply: str, options: OptionsByLetter) -> str | None:
    """One that is offered. With no `options`, which may be drawn in the picture, any is."""
    text, offered = clean_reply(reply), set(options or ascii_uppercase)
    if (alone := BARE_LETTER.fullmatch(text)) and alone[1].upper() in offered:
        return alone[1].upper()
    for pattern in (STATED_LETTER, LEADING_LETTER, BRACKETED_LETTER):
        if letters := [letter for letter in pattern.findall(text) if letter in offered]:
            return str(letters[-1])
    for letter, option in options.items():
        if text and _normalize_option(option) == _normalize_option(text):
            return letter
    return _closing_letter(text, offered)


def _closing_letter(text: str, offered: set[str]) -> str | None:
    """As in "Based on the video, C": the only letter named, and the reply's last word."""
    named = {letter for letter in CAPITAL_LETTER.findall(text) if letter in offered}
    before, _, last = text.rstrip(".!").replace("\n", " ").rpartition(" ")
    return last if named == {last} and not denied(f"{before} ") else None


def _normalize_option(text: str) -> str:
    return text.strip().removesuffix(".").casefold()


def parse_number(reply: str, *, last: bool = False) -> float | None:
    """Words count only where there are no digits, so "the closer one is 2.5 m away" is 2.5."""
    text = THOUSANDS_COMMA.sub("", clean_reply(reply))
    if found := DIGITS.findall(text):
        return parse_finite_float(found[-1 if last else 0])
    words = re.findall(
        rf"{NUMBER_WORD_PATTERN}(?:[ -]{NUMBER_WORD_PATTERN}){{0,12}}",
        text,
        re.IGNORECASE | re.ASCII,
    )
    return parse_words(words[-1 if last else 0]) if words else None


def parse_finite_float(text: str) -> float | None:
    try:
        return number if math.isfinite(number := float(text)) else None
    except ValueError:
        return None


def parse_yes_no(reply: str, *, last: bool = False) -> str | None:
    words = re.findall(r"\b(?:yes|no)\b", clean_reply(reply).lower())
    return str(words[-1 if last else 0]) if words else None


class AnswerType(ABC):
    """It holds no gold answer, so a question may carry its `read`."""

    answer_noun: ClassVar[str]
    instruction: ClassVar[str]

    @abstractmethod
    def parse(self, reply: str) -> Any:
        """None if the reply holds no answer of this form."""

    def parse_strict(self, text: str) -> Any:
        """None unless `text` is an answer and nothing else."""
        return self.parse(text)

    def parse_gold(self, gold: str) -> Any:
        return self.parse(gold)

    def score(self, read: Any, truth: Any) -> float:
        return float(read == truth)


@dataclass(frozen=True)
class LetterAnswer(AnswerType):
    options: OptionsByLetter

    answer_noun = "option letter"
    instruction = "Answer with the letter of the right option."

    def parse(self, reply: str) -> str | None:
        return parse_letter(reply, self.options)

    def parse_strict(self, text: str) -> str | None:
        return self.parse(text) if len(text) == 1 and text.isalpha() else None

    def parse_gold(self, gold: str) -> str | None:
        return self.parse(gold) or parse_letter(gold, {})


@dataclass(frozen=True)
class NumberAnswer(AnswerType):
    """Scored by mean relative accuracy, but by `at_zero` where the truth is 0."""

    last: bool = False
    score_if_gold_zero: Callable[[float], float] = lambda _: 0.0

    answer_noun = "number"
    instruction = "Answer with one number, without units."

    def parse(self, reply: str) -> float | None:
        return parse_number(reply, last=self.last)

    def parse_strict(self, text: str) -> float | None:
        return parse_finite_float(text)

    def score(self, read: float, truth: float) -> float:
        return mean_relative_accuracy(read, truth) if truth else self.score_if_gold_zero(read)


@dataclass(frozen=True)
class YesNoAnswer(AnswerType):
    last: bool = False

    answer_noun = "yes or no"
    instruction = "Answer Yes or No."

    def parse(self, reply: str) -> str | None:
        return parse_yes_no(reply, last=self.last)


class TextAnswer(AnswerType):
    answer_noun = "answer"
    instruction = (
        "Answer with one value and nothing else: a number without units, a word or a phrase."
    )

    def parse(self, reply: str) -> str | None:
        return clean_reply(reply).lower().strip("\"'").strip() or None
