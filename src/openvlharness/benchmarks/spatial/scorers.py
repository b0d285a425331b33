"""Scorers of the spatial benchmarks: a row-mean base class, and a subclass for each benchmark
with its own official rule.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from string import ascii_uppercase
from typing import Any

from openvlharness.base.text import Json, one_line
from openvlharness.benchmarks.benchmark import (
    AggregateScore,
    Attempt,
    BenchmarkResources,
    Grade,
    GradedRow,
    Scorer,
    mean_percent,
)
from openvlharness.benchmarks.metrics import (
    macro_average,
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
    parse_finite_float,
    parse_number,
    unwrap_answer,
)
from openvlharness.benchmarks.spatial.dataset import (
    OptionsByLetter,
    SpatialEntry,
    options_from_columns,
    options_from_text,
)

RowScores = Sequence[tuple[Row, float]]


class RowMeanScorer(Scorer):
    id = "ByRow"

    def __init__(self, entry: SpatialEntry, strict: bool) -> None:
        self.entry, self.metric = entry, entry.metric
        self._strictness = entry.strict if strict else None

    def answer_type(self, row: Row) -> AnswerType:
        options = self.options(row)
        if self.entry.numeric and (self.question_type(row) in self.entry.numeric or not options):
            return NumberAnswer()
        return LetterAnswer(options)

    def exclusion_reason(self, row: Row) -> str | None:
        """Why the row has no part in the score, if it has none."""
        return None

    def aggregate(self, marked: RowScores) -> AggregateScore:
        return AggregateScore(mean_percent(score for _, score in marked))

    def options(self, row: Row) -> OptionsByLetter:
        return options_from_columns(row, self.entry) or options_from_text(
            row.text(self.entry.question)
        )

    def question_type(self, row: Row) -> str:
        return row.text(self.entry.columns[0]).strip()

    def gold(self, row: Row) -> str:
        """Empty if the row has none."""
        text = next(filter(None, (row.text(column).strip() for column in self.entry.gold)), "")
        if self.entry.from_zero and (position := parse_finite_float(text)) in range(
            len(ascii_uppercase)
        ):
            return ascii_uppercase[int(position or 0)]
        return text

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        if why := self.exclusion_reason(row):
            return Grade(None, why)
        form, gold = self.answer_type(row), self.gold(row) or require_text(row, self.entry.gold[-1])
        if (truth := form.parse_gold(gold)) is None:
            raise invalid_cell_error(
                row, self.entry.gold[-1], f"the {form.answer_noun} that its type calls for"
            )
        reply = prediction_text(attempt.text)
        lenient = _make_grade(form, form.parse(reply), truth, gold)
        if (bare := self._strict_text(reply, form)) is None:
            return lenient
        grade = _make_grade(form, form.parse_strict(bare), truth, gold)
        if grade.read is None and lenient.read is not None:
            why = f"This benchmark accepts only a bare {form.answer_noun}; the answer is {gold}."
            grade = Grade(0, why)
        return replace(grade, details={"lenient": lenient.score})

    def summarise(self, graded: Sequence[GradedRow]) -> AggregateScore:
        scored = [item for item in graded if item.grade.score is not None]
        marked = [(item.row, item.grade.score or 0.0) for item in scored]
        lenient = [(g.row, g.grade.details.get("lenient", g.grade.score) or 0.0) for g in scored]
        total = self.aggregate(marked)
        metrics: Json = {}
        if lenient != marked:
            metrics["read leniently"] = self.aggregate(lenient).score
        if len(scored) < len(graded):
            metrics["rows left out"] = len(graded) - len(scored)
        return AggregateScore(total.score, total.metrics | metrics)

    def _strict_text(self, reply: str, form: AnswerType) -> str | None:
        """All that a strict benchmark's own scorer looks at."""
        is_number = isinstance(form, NumberAnswer)
        if self._strictness == "whole_reply":
            return unwrap_answer(reply).replace(".", "").strip()
        if self._strictness == "first_word" or (self._strictness and is_number):
            return unwrap_answer(reply).partition(" ")[0].rstrip(".").strip()
        return None


def _make_grade(form: AnswerType, read: Any, truth: Any, gold: str) -> Grade:
    if read is None:
        return Grade(
            0, f"No {form.answer_noun} could be read from the reply; the answer is {gold}."
        )
    score, shown = form.score(read, truth), f"{read:g}" if isinstance(read, float) else str(read)
    earned = "is right" if score == 1 else f"earns {score:.0%}" if score else "is wrong"
    shown = one_line(shown, 200)
    return Grade(
        score, f"The reply was read as {shown}, which {earned}; the answer is {gold}.", shown
    )


class TypeMeanScorer(RowMeanScorer):
    id = "ByType"

    def aggregate(self, marked: RowScores) -> AggregateScore:
        score, types = macro_average((self.question_type(row), score) for row, score in marked)
        return AggregateScore(score, {"types": types})


class CvBenchScorer(RowMeanScorer):
    id = "CvBench"

    def answer_type(self, row: Row) -> AnswerType:
        words = {
            str(item).strip().rstrip(".").lower() for item in parse_list_cell(row.cell("options"))
        }
        return YesNoAnswer() if words and words <= {"yes", "no"} else super().answer_type(row)


class LetterAndTextAnswer(LetterAnswer):
    instruction = "Answer with the letter of the right option and its text, as in: A. Above"


class MindCubeScorer(RowMeanScorer):
    id = "MindCube"

    def answer_type(self, row: Row) -> AnswerType:
        return LetterAndTextAnswer(self.options(row))

    def exclusion_reason(self, row: Row) -> str | None:
        if self.question_type(row) == "translation":
            return "MindCube leaves its translation rows out of the score."
        return None


OMNI3D_TOLERANCES = (0.5, 0.45, 0.4, 0.35, 0.3, 0.25, 0.2, 0.15, 0.1, 0.05)


class Omni3dFloatAnswer(NumberAnswer):
    """Unlike the other benchmarks' MRA, an error on a tolerance is outside it."""

    instruction = TextAnswer.instruction  # the type of the answer is not given away

    def score(self, read: float, truth: float) -> float:
        error = abs(read - truth) / abs(truth or 1)
        return sum(error < tolerance for tolerance in OMNI3D_TOLERANCES) / len(OMNI3D_TOLERANCES)


class Omni3dIntAnswer(Omni3dFloatAnswer):
    def score(self, read: float, truth: float) -> float:
        return float(round(read) == truth)


class Omni3dScorer(RowMeanScorer):
    id = "Omni3d"

    def answer_type(self, row: Row) -> AnswerType:
        numbers = {"float": Omni3dFloatAnswer(last=True), "int": Omni3dIntAnswer(last=True)}
        return numbers.get(require_text(row, "answer_type"), TextAnswer())


STATIONARY_THRESHOLDS = {
    "absolute_speed": 0.3,
    "absolute_displacement": 0.3,
    "trajectory_length": 2.0,
}


class OsiBenchScorer(RowMeanScorer):
    id = "OsiBench"

    def answer_type(self, row: Row) -> AnswerType:
        if not isinstance(form := super().answer_type(row), NumberAnswer):
            return form
        if floor := STATIONARY_THRESHOLDS.get(self.question_type(row)):
            return NumberAnswer(
                score_if_gold_zero=lambda read: (
                    1.0 if read < floor else mean_relative_accuracy(read, floor)
                )
            )
        return NumberAnswer(score_if_gold_zero=lambda read: float(read == 0))


class ViewChangeAnswer(AnswerType):
    answer_noun = "camera move"
    instruction = "Answer with name:value pairs between commas, as the question describes them."

    def parse(self, reply: str) -> list[float] | None:
        return parse_camera_axes(clean_reply(reply).replace(" ", "").removesuffix("."))

    def score(self, read: list[float], truth: list[float]) -> float:
        return fmean(map(mean_relative_accuracy, read, truth))


class SparBenchScorer(TypeMeanScorer):
    id = "SparBench"

    def answer_type(self, row: Row) -> AnswerType:
        match spar_answer_kind(task := require_text(row, "task")):
            case "number":  # a question about several views names them by number
                return NumberAnswer(
                    last=task.endswith("_mv"),
                    score_if_gold_zero=lambda read: mean_relative_accuracy(read, 0),
                )
            case "view":
                return ViewChangeAnswer()
        return super().answer_type(row)


SPATIALTREE_UNSCORED_METRICS = (
    "gpteval cogmapeval affmask manipulateeval agenticnaveval gravityeval".split()
)


class NumberOrTextAnswer(TextAnswer):
    def score(self, read: str, truth: str) -> float:
        number, true_number = parse_number(read), parse_finite_float(truth)
        if number is None or true_number is None:
            return float(read == truth)
        return NumberAnswer().score(number, true_number)


class FreeFormAnswer(TextAnswer):
    instruction = ""  # such a question describes its own format


class SpatialTreeScorer(RowMeanScorer):
    id = "SpatialTree"

    def exclusion_reason(self, row: Row) -> str | None:
        if (metric := row.text("metricfunc")) in SPATIALTREE_UNSCORED_METRICS:
            return f"Its metric, {metric}, is not computed here, so it is left out of the score."
        return None

    def answer_type(self, row: Row) -> AnswerType:
        if self.exclusion_reason(row):
            return FreeFormAnswer()
        if self.question_type(row) == "multiple-choice":
            return LetterAnswer(self.options(row))
        if row.text("metricfunc") == "meanrelativeacc":
            return NumberAnswer()
        return (
            YesNoAnswer(last=True) if self.question_type(row) == "judge" else NumberOrTextAnswer()
        )


QUESTIONS_PER_VIDEO = 4
QUADRATIC_SCORES = (0, 1 / 16, 4 / 16, 9 / 16, 1)


def video_group_score(right: list[bool], kind: str, structure: object) -> float:
    """In a chain, answers count up to the first wrong one. Bracketed ones stand side by side."""
    if kind != "logic":
        return QUADRATIC_SCORES[sum(right)]
    chain = [*right, False].index(False)
    if structure == [1, [2, 3], 4]:
        return (0, 1 / 12, 4 / 12, 7 / 12, 1)[2 if chain == 1 and right[2] else chain]
    if structure == [[1, 2], 3, 4]:
        return (0, 1 / 10, 2 / 10, 5 / 10, 1)[1 if chain == 0 and right[1] else chain]
    return QUADRATIC_SCORES[chain]


class VideoMmeV2Scorer(RowMeanScorer):
    id = "VideoMmeV2"

    def aggregate(self, marked: RowScores) -> AggregateScore:
        videos: dict[str, list[tuple[Row, float]]] = {}
        for row, score in sorted(marked, key=lambda pair: _question_number(pair[0])):
            videos.setdefault(row.text("video_id"), []).append((row, score))
        groups = [
            _score_group(rows) for rows in videos.values() if len(rows) == QUESTIONS_PER_VIDEO
        ]
        metrics = {
            column: macro_average((r.text(column), s) for r, s in groups if r.text(column))[1]
            for column in self.entry.columns
        }
        partial = (
            {"incomplete groups": len(videos) - len(groups)} if len(videos) > len(groups) else {}
        )
        return AggregateScore(mean_percent(score for _, score in groups), metrics | partial)


def _score_group(rows: RowScores) -> tuple[Row, float]:
    """The last row, whose labels are the group's, and the group's score."""
    last, right = rows[-1][0], [score == 1 for _, score in rows]
    return last, video_group_score(
        right, last.text("group_type"), parse_literal(last.text("group_structure"))
    )


def _question_number(row: Row) -> int:
    """The 3 of "448-3", so that a shuffled file scores the same."""
    found = re.search(r"-([0-9]{1,9})$", row.text("question_id"))
    return int(found[1]) if found else 0


VSI_DIFFICULTY_SUFFIX = re.compile(r"(?<=^object_rel_direction)_(?:easy|medium|hard)$")


class VsiBenchScorer(TypeMeanScorer):
    id = "VsiBench"

    def aggregate(self, marked: RowScores) -> AggregateScore:
        types = super().aggregate(marked).metrics["types"]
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
