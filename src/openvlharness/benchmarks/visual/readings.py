"""What all visual scorers share: replies that count as none, gold cells, options, and votes."""

from __future__ import annotations

import operator
import string
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from openvlharness.api.generation import NO_RESPONSE, OUT_OF_ROUNDS
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.scoring import Grade, Scorer
from openvlharness.benchmarks.tables.cells import list_cell

FAILURES = (NO_RESPONSE, OUT_OF_ROUNDS, "Failed to obtain answer via API.")
NO_ANSWER = Grade(0, "There was no answer.")


@dataclass(frozen=True)
class Reading:
    """An answer format that never asks for a repair. What cannot be read agrees with nothing."""

    read: Callable[[str], Any]
    instruction: str = ""
    equal: Callable[[Any, Any], bool] = operator.eq

    def extract(self, text: str) -> Any:
        return self.read(text)

    def same(self, a: Any, b: Any) -> bool:
        return a is not None and b is not None and self.equal(a, b)


class VisualScorer(Scorer):
    @abstractmethod
    def reading(self, row: Row) -> Reading:
        """How a reply to this row is read without a judge. It holds no gold answer."""


def said(prediction: str) -> str:
    """Empty for the sentences by which other programs' prediction files record a failure."""
    return "" if any(failure in prediction for failure in FAILURES) else prediction.strip()


def options_of(row: Row) -> dict[str, str]:
    """By letter, from a list cell or from the columns A to Z."""
    letters = string.ascii_uppercase
    if listed := list_cell(row.cell("choices")) or list_cell(row.cell("options")):
        return dict(zip(letters, map(str, listed), strict=False))
    return {letter: text for letter in letters if (text := row.text(letter))}


def option_lines(options: dict[str, str], mark: str = ".") -> list[str]:
    return [f"{letter}{mark} {text}" for letter, text in options.items()]


def compared(read: str | None, gold: str, what: str) -> Grade:
    if read is None:
        return Grade(0, f"No {what} could be read from the reply; the answer is {gold}.")
    verdict = "which is right" if read == gold else f"but the answer is {gold}"
    return Grade(float(read == gold), f"The reply was read as {read}, {verdict}.", read)
