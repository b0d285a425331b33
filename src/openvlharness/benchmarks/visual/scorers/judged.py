"""Open answers, which a judge compares with the gold."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from openvlharness.base.errors import ConfigError, InputError
from openvlharness.base.text import Json
from openvlharness.base.verdicts import without_echo
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.scoring import Attempt, Grade, Graded, Scores, percent
from openvlharness.benchmarks.tables.cells import list_cell
from openvlharness.benchmarks.visual.entry import Entry
from openvlharness.benchmarks.visual.judging import PROTOCOLS, SIMPLE_GRADES, prompt
from openvlharness.benchmarks.visual.readings import NO_ANSWER, Reading, VisualScorer, said

ANSWER_LINES = {"first": r"Answer:(.*)", "last": r"(?m)^[ \t]*Answer:(.*)"}


def gold_variants(row: Row, entry: Entry) -> list[str]:
    main = list_cell(row.cell(entry.gold)) if entry.gold_is_list else [row.text(entry.gold)]
    variants = [*(main or [row.text("answer")]), *list_cell(row.cell("alternative_gt_answers"))]
    return list(dict.fromkeys(filter(None, (str(each).strip() for each in variants))))


@dataclass(frozen=True)
class Judged(VisualScorer):
    id = "Judged"
    entry: Entry
    protocol: str
    judge = "required"

    def reading(self, row: Row) -> Reading:
        return Reading(lambda reply: " ".join(_tokens(self._response(reply))) or None)

    async def grade(self, row: Row, attempt: Attempt, resources: Resources) -> Grade:
        if not (variants := gold_variants(row, self.entry)):
            raise InputError(f"row {row.id} has no {self.entry.gold}")
        if not (response := self._response(attempt.text)):
            return NO_ANSWER
        if resources.judge is None:
            raise ConfigError("these rows need a judge; set JUDGE_MODEL and JUDGE_API_BASE")
        question, checklist = row.text("question"), list_cell(row.cell("checklist"))
        if self.entry.question_after:
            question = question.rpartition(self.entry.question_after)[2]
        asked = prompt(
            self.protocol,
            question=question or row.text("prompt"),
            gold=(gold := " | ".join(variants)),
            response=(shown := response[: self.entry.longest_response]),
            checklist="\n".join(f"{n}. {item}" for n, item in enumerate(checklist, 1)),
        )
        verdict = await resources.judge.ask(asked, without_echo(PROTOCOLS[self.protocol], shown))
        details: Json = {"verdict": verdict.grade}
        if self.protocol == "mmbrowsecomp" and checklist:
            details["checklist_score"] = sum(verdict.checks[: len(checklist)]) / len(checklist)
        explanation = f"{verdict.explanation} The answer is: {gold}"
        return Grade(
            float(verdict.grade == "correct"), explanation, verdict.extracted or None, details
        )

    def summarise(self, graded: Sequence[Graded]) -> Scores:
        metrics: Json = {"judge_prompt": self.protocol}
        for name in self.entry.side_metrics:
            metrics[name] = percent(self._overlap(name, item) for item in graded)
        if self.protocol == "simplevqa" and graded:
            metrics |= _shares(graded)
        if self.protocol == "mmbrowsecomp":
            metrics["checklist"] = percent(
                g.grade.details.get("checklist_score", 0) for g in graded
            )
        return Scores(percent(item.grade.score for item in graded), metrics)

    def _response(self, reply: str) -> str:
        reply, which = said(reply), self.entry.answer_line
        lines = re.findall(ANSWER_LINES[which], reply) if which else []
        line: str = lines[0 if which == "first" else -1] if lines else ""
        return line.strip(" \t\r*") or reply

    def _overlap(self, name: str, item: Graded) -> float:
        words = _tokens(self._response(item.attempt.text))
        golds = [gold for gold in map(_tokens, gold_variants(item.row, self.entry)) if gold]
        if name == "exact_match":
            return float(words in golds)
        shared = ((Counter(words) & Counter(gold)).total() for gold in golds)
        scores = (2 * n / (len(words) + len(gold)) for n, gold in zip(shared, golds, strict=True))
        return max(scores, default=0)


def _tokens(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def _shares(graded: Sequence[Graded]) -> dict[str, float]:
    """A row with no answer or no verdict is incorrect."""
    counts = Counter(item.grade.details.get("verdict", "incorrect") for item in graded)
    shares = {grade: 100 * counts[grade] / len(graded) for grade in SIMPLE_GRADES}
    correct, attempted = shares["correct"], shares["correct"] + shares["incorrect"]
    given = 100 * correct / attempted if attempted else 0.0
    harmonic = 2 * given * correct / (given + correct) if correct else 0.0
    return {**shares, "correct_given_attempted": given, "f_score": harmonic}
