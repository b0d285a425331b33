"""A judge model compares the reply with the answer. It is used only when named."""

from __future__ import annotations

import re

from openvlharness.base.errors import ConfigError
from openvlharness.base.packaged import prompt_text
from openvlharness.base.text import one_line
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
}
VERDICT = re.compile(
    rf"(?:^|verdict\W+)\W*({'|'.join(MEANINGS)})\W*$", re.IGNORECASE | re.MULTILINE
)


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
        right, reason = await resources.judge.ask(prompt, _verdict)
        found = "right" if right else "wrong"
        return Grade(float(right), f"Judged {found} against {expected}. {reason}".strip())


def _verdict(reply: str) -> tuple[bool, str] | None:
    if not (verdicts := list(VERDICT.finditer(reply))):
        return None
    return MEANINGS[verdicts[-1][1].lower()], one_line(reply[: verdicts[-1].start()])
