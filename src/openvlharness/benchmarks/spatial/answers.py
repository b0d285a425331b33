"""The spatial benchmarks' answer types, and their rules for parsing letters, numbers and words."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any, ClassVar

from openvlharness.agents.output import ANSWER_TAG
from openvlharness.base.numerals import NUMBER_WORD_PATTERN, parse_finite_float, parse_words
from openvlharness.base.parsing import is_negated, last_boxed, strip_reasoning
from openvlharness.benchmarks.metrics import mean_relative_accuracy
from openvlharness.benchmarks.replies import SIGNED_NUMBER, THOUSANDS_COMMA
from openvlharness.benchmarks.spatial.dataset import OptionsByLetter

BARE_LETTER = re.compile(r"\(?([A-Za-z])[.:)]{0,2}")
STATED_LETTER = re.compile(r"(?i:\banswer(?:\s+is)?)[\s:(]+([A-Z])(?![\w'’])(?<!I(?= [a-z]))")
LEADING_LETTER = re.compile(r"\A([A-Z])[.:)]")
BRACKETED_LETTER = re.compile(r"\(([A-Z])\)")
CAPITAL_LETTER = re.compile(r"(?<![\w'’°-])([A-Z])(?![\w'’-])")
NUMBER_IN_WORDS = re.compile(
    rf"{NUMBER_WORD_PATTERN}(?:[ -]{NUMBER_WORD_PATTERN}){{0,12}}", re.IGNORECASE | re.ASCII
)
DIGITS = re.compile(rf"(?<![\d.])(?<!\^)(?<!\^{{)(?<!m){SIGNED_NUMBER}")  # not the 2 of m2 or m^2


def unwrap_answer(reply: str) -> str:
    """The content of a reply's last `<answer>` tag or box, or else the reply without reasoning."""
    text = strip_reasoning(reply) or reply
    for _ in range(2):  # a box may be inside a tag, or the reverse
        if tags := [tag for tag in ANSWER_TAG.finditer(text) if tag[1].strip()]:
            text = last_boxed(text[tags[-1].end() :]) or tags[-1][1]
        else:
            text = last_boxed(text) or text
    return re.sub(r"\\(?:text|math)[a-z]{0,6}\{([^{}]*)\}", r"\1", text).strip()


def clean_reply(reply: str) -> str:
    """A reply's unwrapped answer, without Markdown emphasis and with an ASCII minus sign."""
    return re.sub(r"[*`]", "", unwrap_answer(reply)).replace("−", "-").strip()


def parse_letter(reply: str, options: OptionsByLetter) -> str | None:
    """Parse the chosen option's letter from a reply, or return None.

    If `options` is empty, as when they are drawn in the image, any letter is valid.
    """
    text, valid_letters = clean_reply(reply), set(options or ascii_uppercase)
    if (bare := BARE_LETTER.fullmatch(text)) and bare[1].upper() in valid_letters:
        return bare[1].upper()
    for pattern in (STATED_LETTER, LEADING_LETTER, BRACKETED_LETTER):
        if letters := [letter for letter in pattern.findall(text) if letter in valid_letters]:
            return str(letters[-1])
    for letter, option in options.items():
        if text and _normalize_option(option) == _normalize_option(text):
            return letter
    return _closing_letter(text, valid_letters)


def _closing_letter(text: str, valid_letters: set[str]) -> str | None:
    """The letter that ends a reply, as in "Based on the video, C", if it is the only one named."""
    named = {letter for letter in CAPITAL_LETTER.findall(text) if letter in valid_letters}
    before, _, last = text.rstrip(".!").replace("\n", " ").rpartition(" ")
    return last if named == {last} and not is_negated(f"{before} ") else None


def _normalize_option(text: str) -> str:
    return text.strip().removesuffix(".").casefold()


def parse_number(reply: str, *, last: bool = False) -> float | None:
    """Parse the first or last number in a reply, or return None.

    Number words count only if there are no digits, so "the closer one is 2.5 m away" gives 2.5.
    """
    text = THOUSANDS_COMMA.sub("", clean_reply(reply))
    if found := DIGITS.findall(text):
        return parse_finite_float(found[-1 if last else 0])
    words = NUMBER_IN_WORDS.findall(text)
    return parse_words(words[-1 if last else 0]) if words else None


def parse_yes_no(reply: str, *, last: bool = False) -> str | None:
    words = re.findall(r"\b(?:yes|no)\b", clean_reply(reply).lower())
    return str(words[-1 if last else 0]) if words else None


class AnswerType(ABC):
    """Base class for a type of answer: how it is requested, parsed and scored.

    It holds no gold answer, so a question may carry its parser.
    """

    answer_noun: ClassVar[str]
    """The type's name in explanations, such as "option letter"."""
    instruction: str
    """The sentence that is appended to the question."""

    @abstractmethod
    def parse(self, reply: str) -> Any:
        """Leniently parse a reply, or return None if it holds no answer of this type."""

    def parse_strict(self, text: str) -> Any:
        """Parse a text that must be a bare answer and nothing else, or return None."""
        return self.parse(text)

    def parse_gold(self, gold: str) -> Any:
        return self.parse(gold)

    def score(self, predicted: Any, truth: Any) -> float:
        """Score a parsed answer against the parsed gold answer, from 0 to 1."""
        return float(predicted == truth)


@dataclass(frozen=True)
class LetterAnswer(AnswerType):
    """A multiple-choice answer, given as an option's letter."""

    options: OptionsByLetter

    instruction: str = "Answer with the letter of the right option."
    answer_noun = "option letter"

    def parse(self, reply: str) -> str | None:
        return parse_letter(reply, self.options)

    def parse_strict(self, text: str) -> str | None:
        return self.parse(text) if len(text) == 1 and text.isalpha() else None

    def parse_gold(self, gold: str) -> str | None:
        return self.parse(gold) or parse_letter(gold, {})


@dataclass(frozen=True)
class NumberAnswer(AnswerType):
    """A numeric answer, scored by mean relative accuracy."""

    last: bool = False
    """Whether to take the reply's last number instead of its first."""
    score_if_gold_zero: Callable[[float], float] = lambda _: 0.0
    """Scores a prediction when the gold answer is 0, where relative error is undefined."""

    answer_noun = "number"
    instruction = "Answer with one number, without units."

    def parse(self, reply: str) -> float | None:
        return parse_number(reply, last=self.last)

    def parse_strict(self, text: str) -> float | None:
        return parse_finite_float(text)

    def score(self, predicted: float, truth: float) -> float:
        if not truth:
            return self.score_if_gold_zero(predicted)
        return mean_relative_accuracy(predicted, truth)


@dataclass(frozen=True)
class YesNoAnswer(AnswerType):
    last: bool = False

    answer_noun = "yes or no"
    instruction = "Answer Yes or No."

    def parse(self, reply: str) -> str | None:
        return parse_yes_no(reply, last=self.last)


@dataclass(frozen=True)
class TextAnswer(AnswerType):
    """A short free-text answer, scored by case-insensitive exact match."""

    answer_noun = "answer"
    instruction: str = (
        "Answer with one value and nothing else: a number without units, a word or a phrase."
    )

    def parse(self, reply: str) -> str | None:
        return clean_reply(reply).lower().strip("\"'").strip() or None
