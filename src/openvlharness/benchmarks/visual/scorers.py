"""Scorers of the visual benchmarks: multiple choice, counting, yes/no, SPAR-Bench, open answers."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from openvlharness.agents.output import extract_tagged_answer
from openvlharness.base.errors import ConfigError, InputError
from openvlharness.base.parsing import ignoring_echo
from openvlharness.base.text import Json
from openvlharness.benchmarks.benchmark import (
    AggregateScore,
    Attempt,
    BenchmarkResources,
    Grade,
    GradedRow,
    JudgeClient,
    Scorer,
)
from openvlharness.benchmarks.metrics import (
    bag_of_words_f1,
    count_errors,
    macro_average,
    mean_percent,
    mean_relative_accuracy,
    parse_camera_axes,
    spar_answer_kind,
    spar_level,
    view_change_score,
)
from openvlharness.benchmarks.questions import format_options, row_options
from openvlharness.benchmarks.replies import LenientFormat, extract_final_reply, prediction_text
from openvlharness.benchmarks.rows import Row, invalid_cell_error, parse_list_cell, require_text
from openvlharness.benchmarks.visual.answers import (
    parse_choice,
    parse_count,
    parse_single_yes_no,
    parse_spar_number,
    parse_spatial_choice,
)
from openvlharness.benchmarks.visual.dataset import VisualEntry
from openvlharness.benchmarks.visual.judging import (
    SIMPLEQA_GRADES,
    VERDICT_PARSERS,
    JudgeVerdict,
    judge_prompt,
    option_letter,
    parse_letter_verdict,
    yes_or_no,
)

NO_ANSWER_GRADE = Grade(0, "There was no answer.")

SET_FIELD, FIGURE_FIELD, QUESTION_FIELD = 3, 4, 5  # positions in a HallusionBench index
MAX_JUDGE_ATTEMPTS = 5

ANSWER_LINES = {"first": r"Answer:(.*)", "last": r"(?m)^[ \t]*Answer:(.*)"}


class VisualScorer(Scorer):
    """Base class for the visual benchmarks' scorers, which also define each row's answer format."""

    def answer_format(self, row: Row) -> LenientFormat:
        """The rule-based parser for replies to a row. It must not hold the gold answer."""
        return LenientFormat(lambda reply: extract_final_reply(reply).casefold() or None)


def _grade_exact_match(read: str | None, gold: str, answer_noun: str) -> Grade:
    """Grade a parsed answer, or None for an unparsed one, by equality with the gold answer."""
    if read is None:
        return Grade(0, f"No {answer_noun} could be read from the reply; the answer is {gold}.")
    verdict = "which is right" if read == gold else f"but the answer is {gold}"
    return Grade(float(read == gold), f"The reply was read as {read}, {verdict}.", read)


@dataclass(frozen=True)
class ChoiceScorer(VisualScorer):
    """Multiple-choice accuracy. The judge, if any, is asked only when the rules find no letter."""

    id = "Choice"
    gold: str = "answer"
    """The column of the gold letter."""
    judge = "optional"

    def answer_format(self, row: Row) -> LenientFormat:
        return LenientFormat(partial(parse_choice, options=row_options(row)))

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        gold, options = require_text(row, self.gold), row_options(row)
        if gold not in options:
            raise invalid_cell_error(row, self.gold, "the letter of one of its options")
        if not (reply := prediction_text(attempt.text)):
            return NO_ANSWER_GRADE
        letter = parse_choice(reply, options)
        if letter or resources.judge is None:
            return _grade_exact_match(letter, gold, "option letter")
        read = partial(option_letter, options={**options, "Z": options.get("Z", "none of these")})
        question = _question_with_options(row)
        prompt = judge_prompt("nearest_option", question=question, response=reply)
        letter = await resources.judge.ask(prompt, ignoring_echo(read, reply))
        grade = _grade_exact_match(letter if letter in options else None, gold, "option")
        return replace(grade, explanation=f"{grade.explanation} The judge read it.")


class CountScorer(VisualScorer):
    """Exact-match accuracy of counts, with MAE and RMSE as secondary metrics."""

    id = "Count"

    def answer_format(self, row: Row) -> LenientFormat:
        return LenientFormat(parse_count)

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        if (gold := parse_count(require_text(row, "answer"))) is None:
            raise invalid_cell_error(row, "answer", "a whole number")
        count = parse_count(attempt.text)
        read = None if count is None else str(count)
        grade = _grade_exact_match(read, str(gold), "whole number in digits")
        error = abs((count or 0) - gold)
        details = {"gt": gold, "pred": count, "exact_match": count == gold, "abs_error": error}
        return replace(grade if prediction_text(attempt.text) else NO_ANSWER_GRADE, details=details)

    def summarise(self, graded: Sequence[GradedRow]) -> AggregateScore:
        score = mean_percent(item.grade.score for item in graded)
        pairs = [(d["pred"], d["gt"]) for item in graded if (d := item.grade.details)]
        unparsed = sum(count is None for count, _ in pairs)
        return AggregateScore(score, {"acc": score, **count_errors(pairs), "unparsed": unparsed})


def _question_with_options(row: Row) -> str:
    return "\n".join([row.text("question"), *format_options(row_options(row))])


async def _judge_final_answer(judge: JudgeClient, row: Row, reply: str) -> JudgeVerdict:
    """Ask the judge to extract a reply's final answer and grade it against the gold answer."""
    question, gold = _question_with_options(row), row.text("answer")
    prompt = judge_prompt("final_answer", question=question, gold=gold, response=reply)
    return await judge.ask(prompt, ignoring_echo(parse_letter_verdict, reply))


class SpatialChoiceScorer(VisualScorer):
    """Multiple-choice accuracy for spatial questions. A judge, if any, replaces the rules."""

    id = "SpatialChoice"
    judge = "optional"

    def answer_format(self, row: Row) -> LenientFormat:
        words = re.findall(r"\bA[.:)] *(\w+)", _question_with_options(row))
        return LenientFormat(partial(parse_spatial_choice, option_a=words[-1] if words else ""))

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        read = self.answer_format(row).extract
        if (gold := read(require_text(row, "answer"))) is None:
            raise invalid_cell_error(row, "answer", "a letter from A to F")
        if not (reply := prediction_text(attempt.text)):
            return NO_ANSWER_GRADE
        if resources.judge is None:
            return _grade_exact_match(read(reply), gold, "option letter")
        verdict = await _judge_final_answer(resources.judge, row, reply)
        explanation = f"{verdict.explanation} The answer is {gold}."
        return Grade(float(verdict.grade == "correct"), explanation, verdict.extracted or None)


def _camera_move_text(reply: str) -> str:
    return extract_tagged_answer(prediction_text(reply)) or prediction_text(reply)


class VisualSparScorer(SpatialChoiceScorer):
    """SPAR-Bench's mean over tasks, with mean relative accuracy for numbers and camera moves."""

    id = "Spar"
    metric = "mean of task scores"

    def answer_format(self, row: Row) -> LenientFormat:
        match spar_answer_kind(row.text("task")):
            case "number":
                return LenientFormat(parse_spar_number)
            case "view":
                return LenientFormat(lambda reply: parse_camera_axes(_camera_move_text(reply)))
        return super().answer_format(row)

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        kind = spar_answer_kind(require_text(row, "task"))
        gold, reply = require_text(row, "answer"), attempt.text
        if kind == "choice":
            return await super().grade(row, attempt, resources)
        if not prediction_text(reply):
            return NO_ANSWER_GRADE
        if kind == "view":
            score = view_change_score(_camera_move_text(reply), gold)
            return Grade(score, f"The five axes earn {score:.0%} on average; the answer is {gold}.")
        if (truth := parse_spar_number(gold)) is None:
            raise invalid_cell_error(row, "answer", "a number")
        if resources.judge is not None:
            verdict = await _judge_final_answer(resources.judge, row, reply)
            if verdict.grade == "invalid":
                return Grade(0, verdict.explanation)
            reply = verdict.extracted or ""
        if (number := parse_spar_number(reply)) is None:
            return Grade(0, f"No number could be read from the reply; the answer is {gold}.")
        score = mean_relative_accuracy(number, truth)
        why = f"{number:g} against a true {truth:g} is within {score:.0%} of the tolerances."
        return Grade(score, why, f"{number:g}")

    def summarise(self, graded: Sequence[GradedRow]) -> AggregateScore:
        score, tasks = macro_average((g.row.text("task"), g.grade.score or 0) for g in graded)
        levels = {
            level: fmean(means)
            for level in ("Low", "Middle", "High")
            if (means := [mean for task, mean in tasks.items() if spar_level(task) == level])
        }
        return AggregateScore(score, {**levels, "tasks": tasks})


class HallusionScorer(VisualScorer):
    """HallusionBench's mean of three yes/no accuracies: per answer, per figure and per question."""

    id = "YesNo"
    metric = "mean of aAcc, fAcc, qAcc"
    judge = "optional"

    def answer_format(self, row: Row) -> LenientFormat:
        return LenientFormat(lambda reply: parse_single_yes_no(prediction_text(reply)))

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        if (gold := parse_single_yes_no(require_text(row, "answer"))) is None:
            raise invalid_cell_error(row, "answer", "Yes or No")
        if row.id.count("_") < QUESTION_FIELD:
            expected = "like 0_VD_ocr_1_2_3, ending in set, figure and question"
            raise invalid_cell_error(row, "index", expected)
        if not (reply := prediction_text(attempt.text)):
            return NO_ANSWER_GRADE
        word = parse_single_yes_no(reply)
        if word or resources.judge is None:
            return _grade_exact_match(word, gold, "single yes or no")
        prompt = judge_prompt("yes_or_no", question=row.text("question"), response=reply)
        read = ignoring_echo(yes_or_no, reply)
        word = await resources.judge.ask(prompt, read, tries=MAX_JUDGE_ATTEMPTS)
        grade = _grade_exact_match(None if word == "Unknown" else word, gold, "yes or no")
        return replace(grade, explanation=f"{grade.explanation} The judge read it.")

    def summarise(self, graded: Sequence[GradedRow]) -> AggregateScore:
        if not graded:
            return AggregateScore(None)
        metrics = {
            "aAcc": 100 * fmean(item.grade.score or 0 for item in graded),
            "fAcc": _group_accuracy(graded, FIGURE_FIELD),
            "qAcc": _group_accuracy(graded, QUESTION_FIELD),
        }
        return AggregateScore(fmean(metrics.values()), metrics)


def _group_accuracy(graded: Sequence[GradedRow], field: int) -> float:
    """The percentage of HallusionBench figures or questions whose rows are all correct."""
    groups: dict[tuple[str, ...], bool] = {}
    for item in graded:
        fields = item.row.id.split("_")
        ids = (fields[SET_FIELD], fields[field]) if len(fields) > QUESTION_FIELD else (item.row.id,)
        group = (item.row.text("l2-category"), *ids)
        groups[group] = groups.get(group, True) and item.grade.score == 1
    return 100 * fmean(groups.values())


def gold_variants(row: Row, entry: VisualEntry) -> list[str]:
    """All accepted wordings of a row's gold answer, without duplicates."""
    main = parse_list_cell(row.cell(entry.gold)) if entry.gold_is_list else [row.text(entry.gold)]
    variants = (main or [row.text("answer")]) + parse_list_cell(row.cell("alternative_gt_answers"))
    return list(dict.fromkeys(filter(None, (str(each).strip() for each in variants))))


@dataclass(frozen=True)
class OpenAnswerScorer(VisualScorer):
    """Accuracy of free-text answers, graded by an LLM judge with the benchmark's own prompt."""

    id = "Judged"
    entry: VisualEntry
    protocol: str
    judge = "required"

    def answer_format(self, row: Row) -> LenientFormat:
        return LenientFormat(lambda reply: " ".join(_tokenize(self._response(reply))) or None)

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        if not (variants := gold_variants(row, self.entry)):
            raise InputError(f"row {row.id} has no {self.entry.gold}")
        if not (response := self._response(attempt.text)):
            return NO_ANSWER_GRADE
        if resources.judge is None:
            raise ConfigError("these rows need a judge; set JUDGE_MODEL and JUDGE_API_BASE")
        question, checklist = row.text("question"), parse_list_cell(row.cell("checklist"))
        if self.entry.question_after:
            question = question.rpartition(self.entry.question_after)[2]
        gold, response = " | ".join(variants), response[: self.entry.max_response_chars]
        prompt = judge_prompt(
            self.protocol,
            question=question or row.text("prompt"),
            gold=gold,
            response=response,
            checklist="\n".join(f"{n}. {item}" for n, item in enumerate(checklist, 1)),
        )
        read = ignoring_echo(VERDICT_PARSERS[self.protocol], response)
        verdict = await resources.judge.ask(prompt, read)
        details: Json = {"verdict": verdict.grade}
        if self.protocol == "mmbrowsecomp" and checklist:
            details["checklist_score"] = sum(verdict.checks[: len(checklist)]) / len(checklist)
        why = f"{verdict.explanation} The answer is: {gold}"
        return Grade(float(verdict.grade == "correct"), why, verdict.extracted or None, details)

    def secondary_metrics(self, graded: Sequence[GradedRow]) -> Json:
        metrics: Json = {"judge_prompt": self.protocol}
        for name in self.entry.side_metrics:
            metrics[name] = mean_percent(self._lexical_score(name, item) for item in graded)
        if self.protocol == "simplevqa" and graded:
            metrics |= _simpleqa_metrics(graded)
        if self.protocol == "mmbrowsecomp":
            scores = (item.grade.details.get("checklist_score", 0) for item in graded)
            metrics["checklist"] = mean_percent(scores)
        return metrics

    def _response(self, reply: str) -> str:
        """The part of a reply to judge: its "Answer:" line if the benchmark uses one."""
        reply, which = prediction_text(reply), self.entry.answer_line
        lines = re.findall(ANSWER_LINES[which], reply) if which else []
        line: str = lines[0 if which == "first" else -1] if lines else ""
        return line.strip(" \t\r*") or reply

    def _lexical_score(self, name: str, item: GradedRow) -> float:
        """Exact match or token F1 against the closest gold answer, with no judge."""
        words = _tokenize(self._response(item.attempt.text))
        golds = [gold for gold in map(_tokenize, gold_variants(item.row, self.entry)) if gold]
        if name == "exact_match":
            return float(words in golds)
        return max((bag_of_words_f1(words, gold) for gold in golds), default=0)


def _tokenize(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def _simpleqa_metrics(graded: Sequence[GradedRow]) -> dict[str, float]:
    """SimpleQA's grade percentages and F-score. A row without a verdict counts as incorrect."""
    counts = Counter(item.grade.details.get("verdict", "incorrect") for item in graded)
    percents = {grade: 100 * counts[grade] / len(graded) for grade in SIMPLEQA_GRADES}
    correct, attempted = percents["correct"], percents["correct"] + percents["incorrect"]
    given = 100 * correct / attempted if attempted else 0.0
    harmonic = 2 * given * correct / (given + correct) if correct else 0.0
    return {**percents, "correct_given_attempted": given, "f_score": harmonic}
