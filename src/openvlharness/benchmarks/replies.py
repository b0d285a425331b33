"""Reply parsing shared by the benchmarks: extracting the final answer, and number patterns."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from openvlharness.agents.output import extract_prediction
from openvlharness.agents.types import AnswerFormat
from openvlharness.api.generation import NO_RESPONSE_MESSAGE, OUT_OF_ROUNDS_MESSAGE
from openvlharness.base.parsing import answer_passages, last_boxed, strip_fence
from openvlharness.benchmarks.rows import format_cell, parse_literal

MAX_REPLY_CHARS = 20_000  # only the start and the end of a longer reply are parsed

FAILURE_MESSAGES = (NO_RESPONSE_MESSAGE, OUT_OF_ROUNDS_MESSAGE, "Failed to obtain answer via API.")

THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
MINUS_SIGN = r"(?:(?<![\w-])-)?"  # not the dash in "3-5"

SIGNED_NUMBER = rf"{MINUS_SIGN}(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d+)?"


def extract_final_reply(reply: str) -> str:
    r"""Extract a reply's final answer as plain text, without reasoning or LaTeX markup.

    An `<answer>` tag, a `\boxed{}` or a JSON answer field narrows it to that part.
    """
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
    """Yield the passages of a reply that may state its answer, the most likely first."""
    return answer_passages(extract_final_reply(reply))


@dataclass(frozen=True)
class LenientFormat(AnswerFormat):
    """An answer format that accepts any reply, so the model is never asked to reformat one.

    It lets a team vote on parsed answers. An unparsed answer (None) agrees with no other.
    """

    read: Callable[[str], Any]
    instruction: str = ""
    equal: Callable[[Any, Any], bool] = operator.eq

    def extract(self, text: str) -> Any:
        return self.read(text)

    def same(self, a: Any, b: Any) -> bool:
        return a is not None and b is not None and self.equal(a, b)


def prediction_text(prediction: str) -> str:
    """Strip a prediction. A failure message that a harness wrote in its place becomes empty."""
    return "" if any(failure in prediction for failure in FAILURE_MESSAGES) else prediction.strip()
