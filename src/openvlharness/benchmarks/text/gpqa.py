"""GPQA Diamond: graduate-level science questions with four options."""

from __future__ import annotations

import random
import re
from collections.abc import Iterable
from dataclasses import dataclass

from openvlharness.agents.types import Question
from openvlharness.base.settings import NonNegativeInt
from openvlharness.benchmarks.benchmark import Attempt, BenchmarkResources, Grade, Scorer
from openvlharness.benchmarks.rows import Row, require_text
from openvlharness.benchmarks.text.task import (
    TaskDataSource,
    TextAnswerFormat,
    TextTask,
    TextTaskSettings,
    hashed_id,
)
from openvlharness.benchmarks.text.tools import CalculatorTool, stateless_toolkit

LETTERS = "ABCD"
ANSWER_COLUMNS = ("Correct Answer", *(f"Incorrect Answer {number}" for number in (1, 2, 3)))
# A lower-case "a" before a word is the article, as in "the answer is a photon".
_LETTER = r"\(?(?!(?<!:)(?<!: )a [a-z])([A-Da-d])(?![A-Za-z0-9])"
LETTER_PATTERNS = (
    re.compile(rf"\b(?i:answer)\b[:\s]*{_LETTER}"),
    re.compile(
        rf"(?:\b(?i:answer\s+is)\b[:\s$]*|\\boxed\{{\s*(?:\\(?:text|math)\w*\{{\s*)?){_LETTER}"
    ),
    re.compile(rf"\b(?i:option|choice)\b(?i:\s+is\b)?[:\s]*{_LETTER}"),
    re.compile(r"^[ \t]*\(?([A-D])\)?(?:\.|[ \t\r]*$)", re.MULTILINE),
)


class LetterFormat(TextAnswerFormat[str]):
    """An answer that is a letter from A to D, found by the first of several patterns to match."""

    prompt_name = "gpqa"
    missing_message = "it names no option by its letter"

    def find(self, text: str) -> str | None:
        plain = re.sub(r"[*_`]", "", text)
        matches = (rule.findall(plain) for rule in LETTER_PATTERNS)
        return next((letters[-1].upper() for letters in matches if letters), None)


def shuffled_options(row: Row, seed: int) -> tuple[list[str], str]:
    """A GPQA row's options in their seeded random order, and the letter of the correct one."""
    order = list(range(len(ANSWER_COLUMNS)))
    random.Random(f"{seed}|{hashed_id('gpqa', require_text(row, 'Question'))}").shuffle(order)
    return [require_text(row, ANSWER_COLUMNS[index]) for index in order], LETTERS[order.index(0)]


@dataclass
class GpqaScorer(Scorer):
    """Multiple-choice accuracy on GPQA, with the options shuffled by `seed` as in the question."""

    id = "LetterScorer"
    seed: int

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        options, gold = shuffled_options(row, self.seed)
        right = f"{gold}) {options[LETTERS.index(gold)]}"
        if (letter := LetterFormat().read(attempt.text)) is None:
            return Grade(0.0, f"The reply names no option. The right one is {right}")
        if letter == gold:
            return Grade(1.0, f"Chose {right}, which is right.", letter)
        chosen = f"{letter}) {options[LETTERS.index(letter)]}"
        return Grade(0.0, f"Chose {chosen}, but the right option is {right}", letter)


class GpqaBenchmark(TextTask):
    name = "gpqa"
    about = "GPQA Diamond: graduate-level science questions with four options (gated)"
    required_columns = ("Question", *ANSWER_COLUMNS)
    source = TaskDataSource(
        "Idavidrein/gpqa", ("gpqa_diamond.csv",), local_pattern="gpqa_diamond.*"
    )

    class Settings(TextTaskSettings):
        shuffle_seed: NonNegativeInt = 0

    @property
    def scorer(self) -> Scorer:
        return GpqaScorer(self.settings.shuffle_seed)

    def select_rows(self, rows: Iterable[Row]) -> Iterable[Row]:
        # The other columns explain the answers, which a run's files should not spread.
        trimmed = ({name: row.text(name).strip() for name in self.required_columns} for row in rows)
        return (Row("", cells) for cells in trimmed if all(cells.values()))

    def row_id(self, row: Row) -> str:
        return hashed_id("gpqa", row.text("Question"))

    def gold(self, row: Row) -> str:
        return shuffled_options(row, self.settings.shuffle_seed)[1]

    async def question(self, row: Row, resources: BenchmarkResources) -> Question:
        options, _ = shuffled_options(row, self.settings.shuffle_seed)
        lines = [f"{letter}) {option}" for letter, option in zip(LETTERS, options, strict=True)]
        text = "\n".join([require_text(row, "Question"), "", *lines])
        toolkit = stateless_toolkit(CalculatorTool())
        return Question((text,), row.id, format=LetterFormat(), toolkit=toolkit)
