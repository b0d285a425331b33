"""The final part of a reply, without its thinking and markup."""

from __future__ import annotations

import re
from collections.abc import Iterator

from openvlharness.agents.prediction import prediction
from openvlharness.base.english import answer_passages
from openvlharness.benchmarks.own.columns import shown
from openvlharness.benchmarks.tables.cells import literal

LONGEST = 20_000  # of a longer reply, the start and the end are read
BOXED = re.compile(r"\\boxed\s*\{((?>(?:[^{}]|\{[^{}]*+\})*))\}")


def final_reply(reply: str) -> str:
    """The reply without its thinking, or the part that a tag, a box or JSON marks as the answer."""
    if len(reply) > LONGEST:
        reply = f"{reply[: LONGEST // 2]}\n{reply[-LONGEST // 2 :]}"
    text = prediction(re.sub(r"<(/?)think>", r"<\1thinking>", reply))
    text = (BOXED.findall(text) or [text])[-1]
    text = re.sub(r"\\(?:text|math)\w*\{([^{}]*)\}", r"\1", text)
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text).replace("{,}", ",")
    text = re.sub(r"^```\w*\n|\n```$|\\[()\[\]]|\\(?=[%$])", "", text).strip()
    if text.startswith("{") and isinstance(fields := literal(text), dict):
        stated = [value for key, value in fields.items() if str(key).lower().endswith("answer")]
        if values := stated or (list(fields.values()) if len(fields) == 1 else []):
            text = shown(values[-1])
    return text.translate(str.maketrans("’‘“”−–（）", "''\"\"--()"))


def passages(reply: str) -> Iterator[str]:
    """The passages of the final reply that may hold its answer, the likeliest first."""
    return answer_passages(final_reply(reply))
