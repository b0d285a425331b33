"""The scorers for custom datasets (rules, metrics and an LLM judge), and their names."""

from __future__ import annotations

import re

from openvlharness.base.errors import ConfigError, InputError
from openvlharness.base.files import load_prompt
from openvlharness.base.parsing import (
    ignoring_echo,
    last_json_object,
    opening_word,
    parse_verdict,
    strip_fence,
    verdict_text,
)
from openvlharness.base.plugins import find_plugins, starting_plugin
from openvlharness.base.text import did_you_mean, one_line
from openvlharness.benchmarks.benchmark import Attempt, BenchmarkResources, Grade, Scorer
from openvlharness.benchmarks.custom.fields import FieldScorer
from openvlharness.benchmarks.custom.number_rules import CountRule, NumberRule
from openvlharness.benchmarks.custom.rows import gold_answers, question_text
from openvlharness.benchmarks.custom.rules import (
    ChoiceRule,
    MatchRule,
    RuleContext,
    TextRule,
    YesNoRule,
)
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.vqa_metrics import VQA_METRICS

# In order of preference: the first rule that can parse a row's gold answers is used.
RULES: dict[str, type[MatchRule]] = {
    rule.name: rule for rule in (ChoiceRule, CountRule, NumberRule, YesNoRule, TextRule)
}
NO_GOLD_GRADE = Grade(None, "The row has no answer to compare with.")

VERDICT_WORDS = {
    **dict.fromkeys(("right", "correct", "yes"), True),
    **dict.fromkeys(("wrong", "incorrect", "no", "not_right", "not_correct"), False),
}
VERDICT_LINE = re.compile(r"(?i)[*_\"]*(?:final )?verdict\b.{0,20}\Z")

SCORER_ENTRY_POINT_GROUP = "openvlharness.scorers"
BUILTIN_SCORERS = ("auto", *RULES, *VQA_METRICS, "fields", "judge")


class RuleScorer(Scorer):
    """Grades custom datasets without a judge, by the matching rule that fits each answer."""

    id = "RuleScorer"

    def __init__(self, only_rule: type[MatchRule] | None = None, tolerance: float = 0) -> None:
        self._rule_classes = [only_rule] if only_rule else list(RULES.values())
        self._tolerance = tolerance

    def rule_for(self, row: Row) -> MatchRule | None:
        """Choose the matching rule for a row, or return None if the row has no gold answer.

        Raises `InputError` if the user named a rule that cannot parse the answer.
        """
        if not (golds := gold_answers(row)):
            return None
        context = RuleContext.from_row(row, self._tolerance)
        for rule in (rule_class(context) for rule_class in self._rule_classes):
            if all(rule.parse_gold(gold) is not None for gold in golds):
                return rule
        raise InputError(
            f"the scorer '{rule.name}' finds no {rule.answer_noun} in the answer "
            f"{one_line(' | '.join(golds), 60)!r}; fix the answer, or leave out --scorer"
        )

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        if not (rule := self.rule_for(row)):
            return NO_GOLD_GRADE
        golds = [rule.parse_gold(answer) or answer for answer in gold_answers(row)]
        expected = " or ".join(repr(one_line(gold, 200)) for gold in golds)
        details = {"scorer": rule.name}
        if (read := rule.extract(attempt.text)) is None:
            why = f"The reply gives no {rule.answer_noun}; expected {expected}."
            return Grade(0, why, details=details)
        read = one_line(read, 200)
        right = any(rule.is_correct(attempt.text, gold) for gold in golds)
        verdict = "which matches" if right else "but expected"
        return Grade(float(right), f"Read {read!r}, {verdict} {expected}.", read, details)


class MetricScorer(Scorer):
    """Grades custom datasets by one of the standard metrics in `VQA_METRICS`."""

    id = "MetricScorer"

    def __init__(self, name: str) -> None:
        self._metric = VQA_METRICS[name]
        self.metric = self._metric.title

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        golds = gold_answers(row)
        return self._metric.grade(attempt.text, golds) if golds else NO_GOLD_GRADE


class JudgeScorer(Scorer):
    """Grades custom datasets by asking an LLM judge whether each reply matches the gold answer."""

    id = "JudgeScorer"
    judge = "required"

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        if not (golds := gold_answers(row)):
            return NO_GOLD_GRADE
        expected = " or ".join(repr(one_line(gold, 200)) for gold in golds)
        if not attempt.text.strip():
            return Grade(0, f"The reply gives no answer; expected {expected}.")
        if resources.judge is None:
            raise ConfigError(
                "the scorer 'judge' needs a judge model; set JUDGE_MODEL and JUDGE_API_BASE"
            )
        prompt = load_prompt(__package__, "judge").format(
            question=question_text(row), reference="\n".join(golds), response=attempt.text
        )
        right, reason = await resources.judge.ask(prompt, ignoring_echo(read_verdict, attempt.text))
        found = "right" if right else "wrong"
        return Grade(float(right), f"Judged {found} against {expected}. {reason}".strip())


def read_verdict(reply: str) -> tuple[bool, str] | None:
    """Parse a judge's reply into (is correct, reason), or return None if it has no verdict."""
    right = parse_verdict(reply, "verdict", _parse_verdict_word, _parse_unlabelled_verdict)
    if right is None and re.fullmatch(r"(?s)\{.*\}[\s`]*", strip_fence(verdict_text(reply))):
        right = _parse_verdict_word(str(last_json_object(reply, "verdict").get("verdict")))
    return None if right is None else (right, one_line(VERDICT_LINE.sub("", verdict_text(reply))))


def _parse_verdict_word(text: str) -> bool | None:
    return VERDICT_WORDS.get(opening_word(text, VERDICT_WORDS) or "")


def _parse_unlabelled_verdict(text: str) -> bool | None:
    # "Correct: Paris" and "Right, let me see" begin an explanation, and are not verdicts.
    is_reason = re.match(r"\W*\w+\W{0,2}[:,] ", text)
    return None if is_reason else _parse_verdict_word(text)


def create_scorer(name: str, tolerance: float = 0) -> Scorer:
    """Create a built-in or plug-in scorer from its `--scorer` name."""
    if name == "judge":
        return JudgeScorer()
    if name == "fields":
        return FieldScorer()
    if name in VQA_METRICS:
        return MetricScorer(name)
    if name in BUILTIN_SCORERS:
        return RuleScorer(RULES.get(name), tolerance)
    plugins = find_plugins(SCORER_ENTRY_POINT_GROUP)
    if name not in plugins.names:
        hint = did_you_mean(name, [*BUILTIN_SCORERS, *plugins.names])
        raise ConfigError(f"there is no scorer '{name}'; {hint}")
    with starting_plugin(plugins[name]):
        if isinstance(scorer := plugins[name].load()(), Scorer):
            return scorer
    raise ConfigError(f"the plug-in {plugins[name].value} did not return a Scorer")
