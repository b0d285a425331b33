"""The chart and document benchmarks, ChartQA, DocVQA and MMLongBench-Doc: tables and scorers."""

from __future__ import annotations

import asyncio
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rapidfuzz.distance import Levenshtein

from openvlharness.api.generation import NOT_FOUND_REPLY
from openvlharness.base.files import write_atomically
from openvlharness.base.numerals import parse_finite_float
from openvlharness.base.text import Json
from openvlharness.benchmarks.benchmark import Attempt, BenchmarkResources, Grade, GradedRow
from openvlharness.benchmarks.replies import extract_final_reply, prediction_text
from openvlharness.benchmarks.rows import Row, parse_list_cell, parse_literal, require_text
from openvlharness.benchmarks.tables import read_table
from openvlharness.benchmarks.visual.judging import judge_prompt
from openvlharness.benchmarks.visual.scorers import NO_ANSWER_GRADE, VisualScorer
from openvlharness.benchmarks.vqa_metrics import MIN_ANLS_SIMILARITY, VQA_METRICS
from openvlharness.hub.datasets import DatasetRepo
from openvlharness.media.image import MIME_SUFFIXES, content_id, sniff_mime_type

UNANSWERABLE = "Not answerable"
FLOAT_TOLERANCE = 0.01
# MMLongBench-Doc compares these exactly: links, code files, pages, times, numbers, dates, emails.
EXACT_ANSWER = re.compile(
    r".*(?:https://|[ap]\.m\.).*|.*(?:\.py|ipynb)|page.*|\d+(?:[-\s]\d+)?|\d{4}(?:[-\s]\d\d){2}"
    r"|[\w.%+-]+@[a-z\d.-]+\.[a-z]{2,}"
)


def source_rows(files: Sequence[Path], *required_columns: str) -> Iterator[Row]:
    """Read the rows of a source dataset's tables."""
    return (row for file in files for row in read_table(file, required_columns=required_columns))


async def build_chartqa(repo: DatasetRepo, images: Path) -> list[Json]:
    """Build the table of ChartQA's test split, and save its images."""
    files = await repo.fetch_matching("data/test-*.parquet")
    rows = (
        {
            "index": number,
            "image_path": _save_image(source, images),
            "question": source.text("query"),
            "answer": parse_list_cell(source.cell("label")),
            "written_by": "machine" if source.cell("human_or_machine") else "human",
        }
        for number, source in enumerate(
            source_rows(files, "image", "query", "label", "human_or_machine")
        )
    )
    return await asyncio.to_thread(list, rows)


async def build_docvqa(repo: DatasetRepo, images: Path) -> list[Json]:
    """Build the table of DocVQA's validation split, and save its images."""
    files = await repo.fetch_matching("DocVQA/validation-*.parquet")
    rows = (
        {
            "index": source.text("questionId"),
            "image_path": _save_image(source, images),
            "question": source.text("question"),
            "answer": parse_list_cell(source.cell("answers")),
        }
        for source in source_rows(files, "questionId", "image", "question", "answers")
    )
    return await asyncio.to_thread(list, rows)


async def build_mmlongbench(repo: DatasetRepo, images: Path) -> list[Json]:
    """Build MMLongBench-Doc's table. Its rows point to the downloaded PDFs."""
    files = await repo.fetch_matching("data/*.parquet")
    columns = ("question", "answer", "answer_format", "doc_type", "evidence_pages")
    sources = await asyncio.to_thread(list, source_rows(files, "doc_id", *columns))
    names = list(dict.fromkeys(source.text("doc_id") for source in sources))
    paths = dict(zip(names, await repo.fetch([f"documents/{n}" for n in names]), strict=True))
    images.mkdir(parents=True, exist_ok=True)  # noqa: ASYNC240
    return [
        {
            "index": number,
            "image_path": os.path.relpath(paths[source.text("doc_id")], images),  # noqa: ASYNC240
            **{column: source.text(column) for column in columns},
        }
        for number, source in enumerate(sources)
    ]


def _save_image(source: Row, folder: Path) -> str:
    """Save a row's embedded image under its content hash, since rows share images."""
    data = source.cell("image")["bytes"]
    name = content_id(data) + MIME_SUFFIXES[sniff_mime_type(data)]
    if not (folder / name).is_file():
        write_atomically(folder / name, data, private=False)
    return name


@dataclass(frozen=True)
class ShortAnswerScorer(VisualScorer):
    """Grades a reply against a list of accepted answers, by one of `VQA_METRICS`."""

    id = "ShortAnswer"
    name: str

    @property
    def metric(self) -> str:  # type: ignore[override]
        return VQA_METRICS[self.name].title

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        answers = [str(answer) for answer in parse_list_cell(require_text(row, "answer"))]
        return VQA_METRICS[self.name].grade(attempt.text, answers)


class LongDocumentScorer(VisualScorer):
    """MMLongBench-Doc's accuracy and F1. A judge, if there is one, first shortens each reply."""

    id = "LongDocument"
    judge = "optional"

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        gold = require_text(row, "answer")
        if not (read := extract_final_reply(prediction_text(attempt.text))):
            return NO_ANSWER_GRADE
        if read == NOT_FOUND_REPLY:
            read = UNANSWERABLE
        elif resources.judge:
            prompt = judge_prompt("short_answer", question=row.text("question"), response=read)
            read = await resources.judge.ask(prompt, lambda text: extract_final_reply(text) or None)
        score = long_document_score(read, gold, row.text("answer_format"))
        return Grade(score, f"Read {read!r} against {gold!r}: {score:.2f}.", read)

    def secondary_metrics(self, graded: Sequence[GradedRow]) -> Json:
        """The F1 over answerable questions, where declining costs recall and not precision."""
        answerable = [item for item in graded if item.row.text("answer") != UNANSWERABLE]
        right = sum(item.grade.score or 0 for item in answerable)
        attempted = sum(item.grade.read != UNANSWERABLE for item in graded)
        return {"f1": 200 * right / (len(answerable) + attempted) if right else 0.0}


def long_document_score(reply: str, gold: str, answer_format: str) -> float:
    """Score a short answer by MMLongBench-Doc's rule for its format: Int, Float, List or text."""
    if answer_format == "List":
        replies, golds = (sorted(map(_clean, _as_list(text))) for text in (reply, gold))
        if not golds or len(replies) != len(golds):
            return 0.0
        if parse_finite_float(golds[0]) is not None or EXACT_ANSWER.fullmatch(golds[0]):
            return float(replies == golds)
        return min(map(_similarity, replies, golds))
    if answer_format == "Int":
        number = parse_finite_float(reply)
        return float(number is not None and int(number) == parse_finite_float(gold))
    reply, gold = _clean(reply), _clean(gold)
    if answer_format == "Float":
        number, truth = parse_finite_float(reply), parse_finite_float(gold)
        if number is None or truth is None:
            return 0.0
        return float(any(_is_close(number, each) for each in (truth / 100, truth, truth * 100)))
    return float(reply == gold) if EXACT_ANSWER.fullmatch(gold) else _similarity(reply, gold)


def _as_list(text: str) -> list[object]:
    return items if isinstance(items := parse_literal(text), list) else [text]


def _clean(answer: object) -> str:
    """Lowercase an answer, and drop its parentheses, quotes, dollar sign and percent sign."""
    text = re.sub(r"\s*\([^)]*\)", "", str(answer).lower()).strip()
    return re.sub(r"^['\"]|['\"]$", "", text).strip().lstrip("$").rstrip("%").strip()


def _is_close(number: float, truth: float) -> bool:
    """Whether two numbers are within 1%, or agree to the decimals that both have (2 or more)."""
    decimals = max(2, min(len(str(each).partition(".")[2]) or 3 for each in (number, truth)))
    is_same_rounded = round(number, decimals) == round(truth, decimals)
    return is_same_rounded or math.isclose(number, truth, rel_tol=FLOAT_TOLERANCE)


def _similarity(reply: str, gold: str) -> float:
    similarity: float = Levenshtein.normalized_similarity(reply, gold)
    return similarity if similarity > MIN_ANLS_SIMILARITY else 0.0
