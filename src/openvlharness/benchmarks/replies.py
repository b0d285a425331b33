"""Reply parsing shared by the benchmarks: locating the final answer, tokenizing it and detecting
negation.
"""

from __future__ import annotations

import operator
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from openvlharness.agents.output import extract_prediction
from openvlharness.agents.types import AnswerFormat
from openvlharness.api.generation import NO_RESPONSE_MESSAGE, OUT_OF_ROUNDS_MESSAGE
from openvlharness.base.parsing import answer_passages, last_boxed, strip_fence
from openvlharness.benchmarks.benchmark import (
    Grade,
    Scorer,
)
from openvlharness.benchmarks.rows import (
    Row,
    format_cell,
    parse_literal,
)

MAX_REPLY_CHARS = 20_000  # of a longer reply, the start and the end are read


def extract_final_reply(reply: str) -> str:
    """The reply without its thinking, or the part that a tag, a box or JSON marks as the answer."""
    if len(reply) > MAX_REPLY_CHARS:
        reply = f"{reply[: MAX_REPLY_CHARS // 2]}\n{reply[-MAX_REPLY_CHARS // 2 :]}"
    text = extract_prediction(reply)
    text = last_boxed(text) or text
    text = re.sub(r"\\(?:text|math)\w*\{([^{}]*)\}", r"\1", text)
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text).replace("{,}", ",")
    text = re.sub(r"\\[()\[\]]|\\(?=[%$])", "", strip_fence(text)).strip()
    if text.startswith("{") and isinstance(fields := parse_literal(text), dict):
        stated = [value for key, value in fields.items() if str(key).lower().endswith("answer")]
        if values := stated or (list(fields.values()) if len(fields) == 1 else []):
            text = format_cell(values[-1])
    return text.translate(str.maketrans("’‘“”−–（）", "''\"\"--()"))


def final_reply_passages(reply: str) -> Iterator[str]:
    """The passages of the final reply that may hold its answer, the likeliest first."""
    return answer_passages(extract_final_reply(reply))


FAILURE_MESSAGES = (NO_RESPONSE_MESSAGE, OUT_OF_ROUNDS_MESSAGE, "Failed to obtain answer via API.")
NO_ANSWER_GRADE = Grade(0, "There was no answer.")


@dataclass(frozen=True)
class LenientFormat(AnswerFormat):
    """An answer format that never asks for a repair. What cannot be read agrees with nothing."""

    read: Callable[[str], Any]
    instruction: str = ""
    equal: Callable[[Any, Any], bool] = operator.eq

    def extract(self, text: str) -> Any:
        return self.read(text)

    def same(self, a: Any, b: Any) -> bool:
        return a is not None and b is not None and self.equal(a, b)


class ReplyParsingScorer(Scorer):
    @abstractmethod
    def answer_format(self, row: Row) -> LenientFormat:
        """How a reply to this row is read without a judge. It holds no gold answer."""


def prediction_text(prediction: str) -> str:
    """Empty for the sentences by which other programs' prediction files record a failure."""
    return "" if any(failure in prediction for failure in FAILURE_MESSAGES) else prediction.strip()


def grade_exact_match(read: str | None, gold: str, what: str) -> Grade:
    if read is None:
        return Grade(0, f"No {what} could be read from the reply; the answer is {gold}.")
    verdict = "which is right" if read == gold else f"but the answer is {gold}"
    return Grade(float(read == gold), f"The reply was read as {read}, {verdict}.", read)


THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
MINUS_SIGN = r"(?:(?<![\w-])-)?"  # the dash of "3-5" is none


SIGNED_NUMBER = rf"{MINUS_SIGN}(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d+)?"
