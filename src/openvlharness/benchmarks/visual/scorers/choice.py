"""Multiple choice by VLMEvalKit's rules, with a judge for the replies that they cannot read."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import partial

from openvlharness.agents.prediction import tagged_answer
from openvlharness.base.verdicts import without_echo
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row, required, unusable
from openvlharness.benchmarks.scoring import Attempt, Grade
from openvlharness.benchmarks.visual.judging import option_letter, prompt
from openvlharness.benchmarks.visual.readings import (
    NO_ANSWER,
    Reading,
    VisualScorer,
    compared,
    option_lines,
    options_of,
    said,
)

PUNCTUATION = re.compile(r"[.()\[\],:;!*#{}]")
TAIL = 4  # tokens
STATED = r"\b(?i:answer(?: is)?)[\s:*`(\[]{1,9}"
# Such as "B.", "(B)" and "**B**", or a letter that ends its line.
LABEL = r"\b([A-Z])(?:[.:)\]*`]|[ \t]*$)"


def read_choice(reply: str, options: dict[str, str]) -> str | None:
    reply = said(reply)
    for text in filter(None, (tagged_answer(reply), reply)):
        letter = (
            _near_the_end(text, options)
            or _near_the_end(text.replace("`", " "), options)
            or _before_explanation(text, options)
            or _by_its_text(text, options)
        )
        if letter:
            return letter
    return None


def _near_the_end(text: str, options: dict[str, str]) -> str | None:
    tokens = PUNCTUATION.sub(" ", text).split()
    named = [letter for letter in options if letter in tokens]
    return named[0] if len(named) == 1 and tokens.index(named[0]) >= len(tokens) - TAIL else None


def _before_explanation(text: str, options: dict[str, str]) -> str | None:
    """A reply that opens with its choice, unless it goes on to put another letter forward."""
    opening = re.match(rf"(?:[^\n.]{{0,20}}{STATED}|[\s#*`(\[]*){LABEL}", text, re.MULTILINE)
    others = {*re.findall(LABEL, text, re.MULTILINE), *re.findall(rf"{STATED}([A-Z])\b", text)}
    return opening[1] if opening and others & options.keys() == {opening[1]} else None


def _by_its_text(text: str, options: dict[str, str]) -> str | None:
    if len(text) > 2 * sum(map(len, options.values())):
        return None
    named = [letter for letter, option in options.items() if option.lower() in text.lower()]
    return named[0] if len(named) == 1 else None


@dataclass(frozen=True)
class Choice(VisualScorer):
    id = "Choice"
    gold: str = "answer"
    judge = "optional"

    def reading(self, row: Row) -> Reading:
        return Reading(partial(read_choice, options=options_of(row)))

    async def grade(self, row: Row, attempt: Attempt, resources: Resources) -> Grade:
        gold, options = required(row, self.gold), options_of(row)
        if gold not in options:
            raise unusable(row, self.gold, "the letter of one of its options")
        if not (reply := said(attempt.text)):
            return NO_ANSWER
        letter = read_choice(reply, options)
        if letter or resources.judge is None:
            return compared(letter, gold, "option letter")
        question = "\n".join([row.text("question"), *option_lines(options)])
        read = partial(option_letter, options={**options, "Z": options.get("Z", "none of these")})
        letter = await resources.judge.ask(
            prompt("nearest_option", question=question, response=reply), without_echo(read, reply)
        )
        grade = compared(letter if letter in options else None, gold, "option")
        return replace(grade, explanation=f"{grade.explanation} The judge read it.")
