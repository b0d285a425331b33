"""Scoring by rule: the one that is named, or else the one that fits each row's answer."""

from __future__ import annotations

from openvlharness.base.errors import InputError
from openvlharness.base.text import one_line
from openvlharness.benchmarks.own.columns import answers
from openvlharness.benchmarks.own.scorers.choice import Choice
from openvlharness.benchmarks.own.scorers.count import Count
from openvlharness.benchmarks.own.scorers.number import Number
from openvlharness.benchmarks.own.scorers.rule import Asked, Rule
from openvlharness.benchmarks.own.scorers.text import Text
from openvlharness.benchmarks.own.scorers.yes_no import YesNo
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.scoring import Attempt, Grade, Scorer

# The first that fits an answer is chosen.
RULES: dict[str, type[Rule]] = {rule.name: rule for rule in (Choice, Count, Number, YesNo, Text)}
UNANSWERED = Grade(None, "The row has no answer to compare with.")


class RuleScorer(Scorer):
    id = "RuleScorer"

    def __init__(self, named: type[Rule] | None = None, tolerance: float = 0) -> None:
        self._kinds = [named] if named else list(RULES.values())
        self._tolerance = tolerance

    def rule(self, row: Row) -> Rule | None:
        """None if the row has no answer. Raises `InputError` if the named rule cannot take it."""
        if not (golds := answers(row)):
            return None
        asked = Asked.of(row, self._tolerance)
        for rule in (kind(asked) for kind in self._kinds):
            if all(rule.gold(gold) is not None for gold in golds):
                return rule
        raise InputError(
            f"the scorer '{rule.name}' finds no {rule.wanted} in the answer "
            f"{one_line(' | '.join(golds), 60)!r}; mend it, or leave out --scorer"
        )

    async def grade(self, row: Row, attempt: Attempt, resources: Resources) -> Grade:
        if not (rule := self.rule(row)):
            return UNANSWERED
        golds = [rule.gold(answer) or answer for answer in answers(row)]
        expected = " or ".join(repr(one_line(gold, 200)) for gold in golds)
        details = {"scorer": rule.name}
        if (read := rule.extract(attempt.text)) is None:
            return Grade(
                0, f"The reply gives no {rule.wanted}; expected {expected}.", None, details
            )
        read = one_line(read, 200)
        right = any(rule.right(attempt.text, gold) for gold in golds)
        verdict = "which matches" if right else "but expected"
        return Grade(float(right), f"Read {read!r}, {verdict} {expected}.", read, details)
