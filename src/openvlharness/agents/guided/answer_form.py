"""Fitting an answer that code derived to the form that a question asks for, such as an option."""

from __future__ import annotations

import re
from dataclasses import replace

from openvlharness.agents.guided.query import parse_options, word_set
from openvlharness.agents.types import AnswerFormat, FormatError
from openvlharness.base.numerals import NUMBER_WORDS
from openvlharness.trajectory.sources import DerivedAnswer


def fit_answer(
    answer: DerivedAnswer, question: str, answer_format: AnswerFormat | None
) -> DerivedAnswer | None:
    """Return the answer in the question's form, or None if only a model can put it so.

    For a multiple-choice question, that is the letter of the one option that agrees with it.
    """
    if options := parse_options(question):
        stated = _content_words(answer.text)
        choices = {letter: _content_words(text) for letter, text in options.items()}
        letters = [letter for letter, words in choices.items() if words == stated]
        if not letters and not any(word[0].isdigit() for word in stated):
            letters = [letter for letter, words in choices.items() if _agree(words, stated)]
        if not stated or len(letters) != 1:
            return None
        answer = replace(answer, text=letters[0])
    elif answer.basis == "not_found":
        return answer
    elif re.search(r"\b(?:one|single) word\b(?! or)", question, re.IGNORECASE):
        answer = replace(answer, text=re.sub(r"^the (\S+)(?: one)?$", r"\1", answer.text))
    try:
        fits = not answer_format or answer_format.extract(answer.text) is not None
    except FormatError:
        return None
    return answer if fits else None


def _agree(option: list[str], stated: list[str]) -> bool:
    """Whether one has all the words of the other, and only both or neither are negated."""
    shorter, longer = sorted((set(option), set(stated)), key=len)
    negations = word_set("negations")
    return (
        bool(shorter)
        and shorter <= longer
        and bool(negations & shorter) == bool(negations & longer)
    )


def _content_words(text: str) -> list[str]:
    """Split text into lower-case words, with numbers as digits and without filler words."""
    text = re.sub(r"(?<=\d),(?=\d{3})", "", text.lower().replace("n't", " not"))
    words = re.findall(r"-?\d+(?:\.\d+)?|[^\W\d]+", text)
    values = {**NUMBER_WORDS, "none": 0}
    kept = (word for word in words if word not in word_set("fillers") or len(words) == 1)
    return [str(values.get(word, word)) for word in kept]
