"""Multiple choice by the spatial sets' rules, or wholly by a judge if there is one."""

from __future__ import annotations

import re
from functools import partial

from openvlharness.base.verdicts import without_echo
from openvlharness.benchmarks.resources import Judge, Resources
from openvlharness.benchmarks.rows import Row, required, unusable
from openvlharness.benchmarks.scoring import Attempt, Grade
from openvlharness.benchmarks.visual.judging import Verdict, lettered, prompt
from openvlharness.benchmarks.visual.readings import (
    NO_ANSWER,
    Reading,
    VisualScorer,
    compared,
    option_lines,
    options_of,
    said,
)

LAST_LINES = 6
END = r"(?![A-Za-z0-9])"
CAPITAL = re.compile(rf"(?<![A-Za-z0-9])[A-F]{END}")
TAGGED = (rf"<answer>\s*([A-F]){END}", r"(?<![A-Za-z0-9'’])([A-F])\s*</(?:answer|think)>")
WHOLE_LINE = r"[\s*_`#>(\[{]*([A-F])[\s*_`)\]}.:]*$|([A-F])[.:)\]-] "
STATED = rf"(?:\banswer(?:\s+is)?\b|答案[是为]?)[\s:：=*_`(\[{{\"']*([A-F]){END}"
# A capital "A" can be the article only where a sentence starts.
MAYBE_ARTICLE = re.compile(r"(?:(^|[.!?:>)])([\s*_\"'-]{0,9})A|\ba)(?= +(\w+))", re.MULTILINE)
# The article comes before no vowel, no verb in -s, and none of these.
AFTER_A_LETTER = re.compile(
    r"[aeio]\w*|\w*[^\Wsua]s|has|was|because|since|would|could|should|might|must|will|can|may|best"
    r"|based|due|given|for|with|but|which|that|the|not|here|to|from|then|so|correctly|[b-f]"
)


def read_letter(reply: str, option_a: str = "") -> str | None:
    """`option_a` is that option's first word, before which "A" is its label and no article."""
    text = _without_articles(said(reply), option_a.lower())
    for pattern in TAGGED:
        if match := re.search(pattern, text, re.IGNORECASE):
            return match[1].upper()
    lines = [line.strip() for line in text.rpartition("</think>")[2].splitlines() if line.strip()]
    for line in reversed(lines[-LAST_LINES:]):
        if re.match(r"option\s+[A-F]\s*:", line, re.IGNORECASE):
            continue
        if match := re.match(WHOLE_LINE, line, re.IGNORECASE):
            return (match[1] or match[2]).upper()
        if letter := _only_capital(line):
            return letter
    if match := re.search(STATED, text, re.IGNORECASE):
        return match[1].upper()
    return _only_capital(text)


def _without_articles(text: str, option_a: str) -> str:
    def spelled_out(match: re.Match[str]) -> str:
        following = match[3].lower()
        is_letter = following == option_a or AFTER_A_LETTER.fullmatch(following)
        return match[0] if is_letter else f"{match[0][:-1]}one"

    return MAYBE_ARTICLE.sub(spelled_out, text)


def _only_capital(text: str) -> str | None:
    letters = set(CAPITAL.findall(text))
    return letters.pop() if len(letters) == 1 else None


def _with_options(row: Row) -> str:
    return "\n".join([row.text("question"), *option_lines(options_of(row))])


async def final_answer_judged(judge: Judge, row: Row, reply: str) -> Verdict:
    fields = {"question": _with_options(row), "gold": row.text("answer"), "response": reply}
    return await judge.ask(prompt("final_answer", **fields), without_echo(lettered, reply))


class SpatialChoice(VisualScorer):
    id = "SpatialChoice"
    judge = "optional"

    def reading(self, row: Row) -> Reading:
        words = re.findall(r"\bA[.:)] *(\w+)", _with_options(row))
        return Reading(partial(read_letter, option_a=words[-1] if words else ""))

    async def grade(self, row: Row, attempt: Attempt, resources: Resources) -> Grade:
        read = self.reading(row).extract
        if (gold := read(required(row, "answer"))) is None:
            raise unusable(row, "answer", "a letter from A to F")
        if not (reply := said(attempt.text)):
            return NO_ANSWER
        if resources.judge is None:
            return compared(read(reply), gold, "option letter")
        verdict = await final_answer_judged(resources.judge, row, reply)
        explanation = f"{verdict.explanation} The answer is {gold}."
        return Grade(float(verdict.grade == "correct"), explanation, verdict.extracted or None)
