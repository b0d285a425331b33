"""A judge model compares the reply with the answer. It is used only when named."""

from __future__ import annotations

import re

from openvlharness.base.errors import ConfigError
from openvlharness.base.packaged import prompt_text
from openvlharness.base.text import one_line
from openvlharness.base.verdicts import (
    final_object,
    final_statement,
    opening_word,
    spoken,
    without_echo,
)
from openvlharness.benchmarks.own.columns import answers, question_text
from openvlharness.benchmarks.own.scorers.rules import UNANSWERED
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.scoring import Attempt, Grade, Scorer

MEANINGS = {
    "right": True,
    "correct": True,
    "yes": True,
    "wrong": False,
    "incorrect": False,
    "no": False,
    "not_right": False,
    "not_correct": False,
}
VERDICT_LINE = re.compile(r"(?i)[*_\"]*(?:final )?verdict\b.{0,20}\Z")


class JudgeScorer(Scorer):
    id = "JudgeScorer"
    judge = "required"

    async def grade(self, row: Row, attempt: Attempt, resources: Resources) -> Grade:
        if not (golds := answers(row)):
            return UNANSWERED
        expected = " or ".join(repr(one_line(gold, 200)) for gold in golds)
        if not attempt.text.strip():
            return Grade(0, f"The reply gives no answer; expected {expected}.")
        if resources.judge is None:
            raise ConfigError("the scorer 'judge' needs one; set JUDGE_MODEL and JUDGE_API_BASE")
        prompt = prompt_text(__package__, "judge").format(
            question=question_text(row), reference="\n".join(golds), response=attempt.text
        )
        right, reason = await resources.judge.ask(prompt, without_echo(read_verdict, attempt.text))
        found = "right" if right else "wrong"
        return Grade(float(right), f"Judged {found} against {expected}. {reason}".strip())


def read_verdict(reply: str) -> tuple[bool, str] | None:
    """Whether the judge found the response right, and its reason."""
    right = final_statement(reply, "verdict", _meaning, _bare_meaning)
    if right is None and re.fullmatch(r"(?s)(?:```\w*\s*)?\{.*\}[\s`]*", spoken(reply)):
        right = _meaning(str(final_object(reply, "verdict").get("verdict")))
    return None if right is None else (right, one_line(VERDICT_LINE.sub("", spoken(reply))))


def _meaning(text: str) -> bool | None:
    return MEANINGS.get(opening_word(text, MEANINGS) or "")


def _bare_meaning(text: str) -> bool | None:
    # "Correct: Paris" and "Right, let me see" open a reason, and are no verdict.
    is_reason = re.match(r"\W*\w+\W{0,2}[:,] ", text)
    return None if is_reason else _meaning(text)
