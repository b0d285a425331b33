"""GPQA Diamond: graduate-level science questions with four options."""

from __future__ import annotations

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass

from openvlharness.agents.question import Question
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row, required
from openvlharness.benchmarks.scoring import Attempt, Grade, Scorer
from openvlharness.benchmarks.text.replies import TextFormat
from openvlharness.benchmarks.text.sources import Source
from openvlharness.benchmarks.text.task import Task, TaskSettings, hashed_id
from openvlharness.benchmarks.text.tools.calculator import Calculator
from openvlharness.benchmarks.text.tools.toolkit import Stateless
from openvlharness.config.section import Whole

LETTERS = "ABCD"
ANSWERS = ("Correct Answer", "Incorrect Answer 1", "Incorrect Answer 2", "Incorrect Answer 3")
# A small "a" before a word is the article, as in "the answer is a photon".
_LETTER = r"\(?(?!(?<!:)(?<!: )a [a-z])([A-Da-d])(?![A-Za-z0-9])"
RULES = (
    re.compile(rf"\b(?i:answer)\b[:\s]*{_LETTER}"),
    re.compile(
        rf"(?:\b(?i:answer\s+is)\b[:\s$]*|\\boxed\{{\s*(?:\\(?:text|math)\w*\{{\s*)?){_LETTER}"
    ),
    re.compile(rf"\b(?i:option|choice)\b(?i:\s+is\b)?[:\s]*{_LETTER}"),
    re.compile(r"^[ \t]*\(?([A-D])\)?(?:\.|[ \t\r]*$)", re.MULTILINE),
)


class LetterFormat(TextFormat[str]):
    contract = "gpqa"
    missing = "it names no option by its letter"

    def find(self, text: str) -> str | None:
        plain = re.sub(r"[*_`]", "", text)
        matches = (rule.findall(plain) for rule in RULES)
        return next((letters[-1].upper() for letters in matches if letters), None)


def options(row: Row, seed: int) -> tuple[list[str], str]:
    """The options in the order in which they are shown, and the letter of the right one."""
    order = list(range(len(ANSWERS)))
    random.Random(f"{seed}|{hashed_id('gpqa', required(row, 'Question'))}").shuffle(order)
    return [required(row, ANSWERS[index]) for index in order], LETTERS[order.index(0)]


@dataclass
class LetterScorer(Scorer):
    id = "LetterScorer"
    seed: int

    async def grade(self, row: Row, attempt: Attempt, resources: Resources) -> Grade:
        shown, gold = options(row, self.seed)
        right = f"{gold}) {shown[LETTERS.index(gold)]}"
        if (letter := LetterFormat().read(attempt.text)) is None:
            return Grade(0.0, f"The reply names no option. The right one is {right}")
        if letter == gold:
            return Grade(1.0, f"Chose {right}, which is right.", letter)
        chosen = f"{letter}) {shown[LETTERS.index(letter)]}"
        return Grade(0.0, f"Chose {chosen}, but the right option is {right}", letter)


class Gpqa(Task):
    name = "gpqa"
    about = "GPQA Diamond: graduate-level science questions with four options (gated)"
    source = Source("Idavidrein/gpqa", ("gpqa_diamond.csv",), local="gpqa_diamond.*")

    class Settings(TaskSettings):
        shuffle_seed: Whole = 0

    @property
    def scorer(self) -> Scorer:
        return LetterScorer(self.settings.shuffle_seed)

    async def rows(self, resources: Resources) -> Sequence[Row]:
        columns = ("Question", *ANSWERS)
        rows = await self.table(resources, needs=columns)
        # The other columns explain the answers, which a run's files should not spread.
        kept = [{column: row.text(column).strip() for column in columns} for row in rows]
        return self.identified(Row("", cells) for cells in kept if all(cells.values()))

    def id_of(self, row: Row) -> str:
        return hashed_id("gpqa", row.text("Question"))

    def gold(self, row: Row) -> str:
        return options(row, self.settings.shuffle_seed)[1]

    async def question(self, row: Row, resources: Resources) -> Question:
        shown, _ = options(row, self.settings.shuffle_seed)
        lines = [f"{letter}) {option}" for letter, option in zip(LETTERS, shown, strict=True)]
        text = "\n".join([required(row, "Question"), "", *lines])
        return Question((text,), row.id, format=LetterFormat(), toolkit=Stateless([Calculator()]))
