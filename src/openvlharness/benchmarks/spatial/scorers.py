"""Scorers of the spatial benchmarks: a mean over rows, and each benchmark's official variation."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from string import ascii_uppercase
from typing import Any

from openvlharness.base.numerals import parse_finite_float
from openvlharness.base.text import Json, one_line
from openvlharness.benchmarks.benchmark import (
    AggregateScore,
    Attempt,
    BenchmarkResources,
    Grade,
    GradedRow,
    Scorer,
)
from openvlharness.benchmarks.metrics import (
    macro_average,
    mean_percent,
    mean_relative_accuracy,
    parse_camera_axes,
    spar_answer_kind,
)
from openvlharness.benchmarks.replies import prediction_text
from openvlharness.benchmarks.rows import (
    Row,
    invalid_cell_error,
    parse_list_cell,
    parse_literal,
    require_text,
)
from openvlharness.benchmarks.spatial.answers import (
    AnswerType,
    LetterAnswer,
    NumberAnswer,
    TextAnswer,
    YesNoAnswer,
    clean_reply,
    parse_number,
    unwrap_answer,
)
from openvlharness.benchmarks.spatial.dataset import SpatialEntry, row_choices

RowScores = Sequence[tuple[Row, float]]

OMNI3D_TOLERANCES = (0.5, 0.45, 0.4, 0.35, 0.3, 0.25, 0.2, 0.15, 0.1, 0.05)

STATIONARY_THRESHOLDS = {
    "absolute_speed": 0.3,
    "absolute_displacement": 0.3,
    "trajectory_length": 2.0,
}

SPATIALTREE_UNSCORED_METRICS = (
    "gpteval cogmapeval affmask manipulateeval agenticnaveval gravityeval".split()
)

QUESTIONS_PER_VIDEO = 4
QUADRATIC_SCORES = (0, 1 / 16, 4 / 16, 9 / 16, 1)

VSI_DIFFICULTY_SUFFIX = re.compile(r"(?<=^object_rel_direction)_(?:easy|medium|hard)$")


class RowMeanScorer(Scorer):
    """Base scorer of the spatial benchmarks, whose headline is the mean score over rows.

    Where the official scorer needs a bare answer, the lenient score is reported as well.
    """

    id = "ByRow"

    def __init__(self, entry: SpatialEntry, strict: bool) -> None:
        self.entry, self.metric = entry, entry.metric
        self._strictness = entry.strict if strict else None

    def answer_type(self, row: Row) -> AnswerType:
        """The type of answer that a row expects."""
        options = row_choices(row, self.entry)
        if self.entry.numeric and (self.question_type(row) in self.entry.numeric or not options):
            return NumberAnswer()
        return LetterAnswer(options)

    def exclusion_reason(self, row: Row) -> str | None:
        """Why a row is left out of the score, or None if it counts."""
        return None

    def aggregate(self, scores: RowScores) -> AggregateScore:
        """Combine the scores of the rows that count into the benchmark's headline."""
        return AggregateScore(mean_percent(score for _, score in scores))

    def question_type(self, row: Row) -> str:
        return row.text(self.entry.columns[0]).strip()

    def gold(self, row: Row) -> str:
        """A row's gold answer, with an option index turned into a letter. Empty if none."""
        text = next(filter(None, (row.text(column).strip() for column in self.entry.gold)), "")
        index = parse_finite_float(text) if self.entry.gold_is_index else None
        if index is not None and index in range(len(ascii_uppercase)):
            return ascii_uppercase[int(index)]
        return text

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        if reason := self.exclusion_reason(row):
            return Grade(None, reason)
        answer_type = self.answer_type(row)
        gold = self.gold(row) or require_text(row, self.entry.gold[-1])
        if (truth := answer_type.parse_gold(gold)) is None:
            expected = f"the {answer_type.answer_noun} that its type calls for"
            raise invalid_cell_error(row, self.entry.gold[-1], expected)
        reply = prediction_text(attempt.text)
        lenient = _make_grade(answer_type, answer_type.parse(reply), truth, gold)
        if (bare := self._strict_text(reply, answer_type)) is None:
            return lenient
        grade = _make_grade(answer_type, answer_type.parse_strict(bare), truth, gold)
        if grade.read is None and lenient.read is not None:
            noun = answer_type.answer_noun
            grade = Grade(0, f"This benchmark accepts only a bare {noun}; the answer is {gold}.")
        return replace(grade, details={"lenient": lenient.score})

    def summarise(self, graded: Sequence[GradedRow]) -> AggregateScore:
        scored = [item for item in graded if item.grade.score is not None]
        scores = [(item.row, item.grade.score or 0.0) for item in scored]
        lenient = [(g.row, g.grade.details.get("lenient", g.grade.score) or 0.0) for g in scored]
        total = self.aggregate(scores)
        metrics: Json = {}
        if lenient != scores:
            metrics["read leniently"] = self.aggregate(lenient).score
        if len(scored) < len(graded):
            metrics["rows left out"] = len(graded) - len(scored)
        return AggregateScore(total.score, total.metrics | metrics)

    def _strict_text(self, reply: str, answer_type: AnswerType) -> str | None:
        """The part of a reply that a strict official scorer reads, or None if it is lenient."""
        is_number = isinstance(answer_type, NumberAnswer)
        if self._strictness == "whole_reply":
            return unwrap_answer(reply).replace(".", "").strip()
        if self._strictness == "first_word" or (self._strictness and is_number):
            return unwrap_answer(reply).partition(" ")[0].rstrip(".").strip()
        return None


def _make_grade(answer_type: AnswerType, predicted: Any, truth: Any, gold: str) -> Grade:
    if predicted is None:
        noun = answer_type.answer_noun
        return Grade(0, f"No {noun} could be read from the reply; the answer is {gold}.")
    score = answer_type.score(predicted, truth)
    text = one_line(f"{predicted:g}" if isinstance(predicted, float) else str(predicted), 200)
    earned = {0.0: "is wrong", 1.0: "is right"}.get(score, f"earns {score:.0%}")
    why = f"The reply was read as {text}, which {earned}; the answer is {gold}."
    return Grade(score, why, text)


class TypeMeanScorer(RowMeanScorer):
    """Macro-averages scores over question types, so that each type has the same weight."""

    id = "ByType"

    def aggregate(self, scores: RowScores) -> AggregateScore:
        score, types = macro_average((self.question_type(row), score) for row, score in scores)
        return AggregateScore(score, {"types": types})


class CvBenchScorer(RowMeanScorer):
    """CV-Bench's accuracy. A question whose options are yes and no is answered in words."""

    id = "CvBench"

    def answer_type(self, row: Row) -> AnswerType:
        options = parse_list_cell(row.cell("options"))
        words = {str(option).strip().rstrip(".").lower() for option in options}
        return YesNoAnswer() if words and words <= {"yes", "no"} else super().answer_type(row)


class MindCubeScorer(RowMeanScorer):
    """MindCube's accuracy, which leaves out its translation questions."""

    id = "MindCube"

    def answer_type(self, row: Row) -> AnswerType:
        instruction = "Answer with the letter of the right option and its text, as in: A. Above"
        return LetterAnswer(row_choices(row, self.entry), instruction)

    def exclusion_reason(self, row: Row) -> str | None:
        if self.question_type(row) == "translation":
            return "MindCube leaves its translation rows out of the score."
        return None


class Omni3dFloatAnswer(NumberAnswer):
    """Omni3D-Bench's mean relative accuracy, in which an error equal to a tolerance fails it."""

    instruction = TextAnswer.instruction  # so as not to reveal the answer's type

    def score(self, predicted: float, truth: float) -> float:
        error = abs(predicted - truth) / abs(truth or 1)
        return sum(error < tolerance for tolerance in OMNI3D_TOLERANCES) / len(OMNI3D_TOLERANCES)


class Omni3dIntAnswer(Omni3dFloatAnswer):
    """An Omni3D-Bench count, which must be exact after rounding."""

    def score(self, predicted: float, truth: float) -> float:
        return float(round(predicted) == truth)


class Omni3dScorer(RowMeanScorer):
    """Omni3D-Bench's mean score over its float, integer and text questions."""

    id = "Omni3d"

    def answer_type(self, row: Row) -> AnswerType:
        numbers = {"float": Omni3dFloatAnswer(last=True), "int": Omni3dIntAnswer(last=True)}
        return numbers.get(require_text(row, "answer_type"), TextAnswer())


class OsiBenchScorer(RowMeanScorer):
    """OSI-Bench's mean score. Where the true motion is 0, any small enough answer is right."""

    id = "OsiBench"

    def answer_type(self, row: Row) -> AnswerType:
        if not isinstance(answer_type := super().answer_type(row), NumberAnswer):
            return answer_type
        if threshold := STATIONARY_THRESHOLDS.get(self.question_type(row)):
            return NumberAnswer(
                score_if_gold_zero=lambda predicted: (
                    1.0 if predicted < threshold else mean_relative_accuracy(predicted, threshold)
                )
            )
        return NumberAnswer(score_if_gold_zero=lambda predicted: float(predicted == 0))


class ViewChangeAnswer(AnswerType):
    """A camera move along five axes, scored by their mean relative accuracy."""

    answer_noun = "camera move"
    instruction = "Answer with name:value pairs between commas, as the question describes them."

    def parse(self, reply: str) -> list[float] | None:
        return parse_camera_axes(clean_reply(reply).replace(" ", "").removesuffix("."))

    def score(self, predicted: list[float], truth: list[float]) -> float:
        return fmean(map(mean_relative_accuracy, predicted, truth))


class SparBenchScorer(TypeMeanScorer):
    """SPAR-Bench's mean over tasks, each answered by a letter, a number or a camera move."""

    id = "SparBench"

    def answer_type(self, row: Row) -> AnswerType:
        match spar_answer_kind(task := require_text(row, "task")):
            case "number":  # a question about several views names them by number
                return NumberAnswer(
                    last=task.endswith("_mv"),
                    score_if_gold_zero=lambda predicted: mean_relative_accuracy(predicted, 0),
                )
            case "view":
                return ViewChangeAnswer()
        return super().answer_type(row)


class NumberOrTextAnswer(TextAnswer):
    """An open answer: scored by mean relative accuracy if numeric, and else by exact match."""

    def score(self, predicted: str, truth: str) -> float:
        number, true_number = parse_number(predicted), parse_finite_float(truth)
        if number is None or true_number is None:
            return float(predicted == truth)
        return NumberAnswer().score(number, true_number)


class SpatialTreeScorer(RowMeanScorer):
    """SpatialTree-Bench's mean score, without the rows whose metric is not implemented here."""

    id = "SpatialTree"

    def exclusion_reason(self, row: Row) -> str | None:
        if (metric := row.text("metricfunc")) in SPATIALTREE_UNSCORED_METRICS:
            return f"Its metric, {metric}, is not computed here, so it is left out of the score."
        return None

    def answer_type(self, row: Row) -> AnswerType:
        if self.exclusion_reason(row):
            return TextAnswer(instruction="")  # the question describes its own format
        if self.question_type(row) == "multiple-choice":
            return LetterAnswer(row_choices(row, self.entry))
        if row.text("metricfunc") == "meanrelativeacc":
            return NumberAnswer()
        is_yes_no = self.question_type(row) == "judge"
        return YesNoAnswer(last=True) if is_yes_no else NumberOrTextAnswer()


def video_group_score(right: list[bool], kind: str, structure: object) -> float:
    """Video-MME-v2's non-linear score for a video's four questions, given which are right.

    In a "logic" group, answers count up to the first wrong one, and questions bracketed together in
    `structure` are independent of each other. Other groups score the square of the fraction that is
    right.
    """
    if kind != "logic":
        return QUADRATIC_SCORES[sum(right)]
    chain = [*right, False].index(False)
    if structure == [1, [2, 3], 4]:
        return (0, 1 / 12, 4 / 12, 7 / 12, 1)[2 if chain == 1 and right[2] else chain]
    if structure == [[1, 2], 3, 4]:
        return (0, 1 / 10, 2 / 10, 5 / 10, 1)[1 if chain == 0 and right[1] else chain]
    return QUADRATIC_SCORES[chain]


class VideoMmeV2Scorer(RowMeanScorer):
    """Video-MME-v2's mean score over groups of four questions. Incomplete groups are left out."""

    id = "VideoMmeV2"

    def aggregate(self, scores: RowScores) -> AggregateScore:
        videos: dict[str, list[tuple[Row, float]]] = {}
        for row, score in sorted(scores, key=lambda pair: _question_number(pair[0])):
            videos.setdefault(row.text("video_id"), []).append((row, score))
        groups = [_score_group(g) for g in videos.values() if len(g) == QUESTIONS_PER_VIDEO]
        metrics: Json = {
            column: macro_average((r.text(column), s) for r, s in groups if r.text(column))[1]
            for column in self.entry.columns
        }
        if incomplete := len(videos) - len(groups):
            metrics["incomplete groups"] = incomplete
        return AggregateScore(mean_percent(score for _, score in groups), metrics)


def _score_group(rows: RowScores) -> tuple[Row, float]:
    """Score one video's questions. Also returns the last row, which has the group's labels."""
    last, right = rows[-1][0], [score == 1 for _, score in rows]
    structure = parse_literal(last.text("group_structure"))
    return last, video_group_score(right, last.text("group_type"), structure)


def _question_number(row: Row) -> int:
    """A question's number within its video, such as 3 for "448-3", for sorting shuffled rows."""
    found = re.search(r"-([0-9]{1,9})$", row.text("question_id"))
    return int(found[1]) if found else 0


class VsiBenchScorer(TypeMeanScorer):
    """VSI-Bench's mean over tasks, where the three direction difficulties count as one task."""

    id = "VsiBench"

    def aggregate(self, scores: RowScores) -> AggregateScore:
        types = super().aggregate(scores).metrics["types"]
        score, tasks = macro_average(
            (VSI_DIFFICULTY_SUFFIX.sub("", name), types[name] / 100) for name in types
        )
        return AggregateScore(score, {"types": tasks})


SPATIAL_SCORERS: dict[str, type[RowMeanScorer]] = {
    "by_row": RowMeanScorer,
    "by_type": TypeMeanScorer,
    "cvbench": CvBenchScorer,
    "mindcube": MindCubeScorer,
    "omni3d": Omni3dScorer,
    "osibench": OsiBenchScorer,
    "sparbench": SparBenchScorer,
    "spatialtree": SpatialTreeScorer,
    "videommev2": VideoMmeV2Scorer,
    "vsibench": VsiBenchScorer,
}
