"""ToolHop's official matcher, with and without its look at the last tool result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from openvlharness.base.python_text import python_literal
from openvlharness.base.text import one_line
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row, required
from openvlharness.benchmarks.scoring import Attempt, Grade, Graded, Scorer, Scores, percent
from openvlharness.benchmarks.text.replies import TextFormat, spoken

NO_LITERAL = object()


class TagFormat(TextFormat[str]):
    contract = "toolhop"
    missing = "it has no <answer></answer> with the answer inside"

    def find(self, text: str) -> str | None:
        return (last_tag(text) or None) if "<answer>" in text else None

    def key(self, value: str) -> str:
        return _plain(value)

    def prediction(self, reply: str) -> str:
        """With its tags, since the last one counts and a reply without one is asked for again."""
        return reply.rpartition("</think>")[2].strip()


def last_tag(text: str) -> str:
    """All of the text if it has no tag."""
    return text.rpartition("<answer>")[2].partition("</answer>")[0].strip()


def _plain(text: str) -> str:
    return text.strip().removesuffix(".0").replace(",", "").lower()


def _holds(text: str, gold: str) -> bool:
    return gold.removesuffix(".0").lower() in _plain(text)


def matches(answer: str, gold: str) -> bool:
    if (value := python_literal(gold, NO_LITERAL)) is not NO_LITERAL:
        return bool(python_literal(answer, NO_LITERAL) == value)
    return _holds(answer, gold)


@dataclass
class HopScorer(Scorer):
    id = "HopScorer"
    credit_tool_result: bool

    async def grade(self, row: Row, attempt: Attempt, resources: Resources) -> Grade:
        gold, answer = required(row, "answer"), last_tag(spoken(attempt.text))
        right = bool(answer) and matches(answer, gold)
        found = right or (bool(answer) and _holds(attempt.artefact or "", gold))
        said = f"Answered '{one_line(answer)}'" if answer else "Gave no answer"
        why = f"{said}, which is right." if right else f"{said}, but the answer is '{gold}'."
        if found and not right:
            why += " The last tool result holds it, which the official scorer accepts."
        details = {"answer_only": right, "with_tool_result": found}
        return Grade(
            float(found if self.credit_tool_result else right), why, answer or None, details
        )

    def summarise(self, graded: Sequence[Graded]) -> Scores:
        metrics = {
            name: percent(float(item.grade.details.get(name, False)) for item in graded)
            for name in ("answer_only", "with_tool_result")
        }
        return Scores(super().summarise(graded).score, metrics)
