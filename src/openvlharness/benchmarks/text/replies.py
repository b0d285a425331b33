"""Reading an answer out of a reply: what all the tasks' formats have in common."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from typing import ClassVar, Generic, TypeVar

from openvlharness.agents.prediction import prediction, tagged_answer
from openvlharness.agents.question import FormatError
from openvlharness.base.packaged import prompt_text

T = TypeVar("T")
FENCE = re.compile(r"```[ \t]*+([\w+#.-]*+)[ \t]*+\r?\n?(.*?)```", re.DOTALL)


class TextFormat(ABC, Generic[T]):
    """`contract` names the prompt that asks for the form, and `missing` says that it is absent."""

    contract: ClassVar[str]
    missing: ClassVar[str]

    @abstractmethod
    def find(self, text: str) -> T | None: ...

    def key(self, value: T) -> object:
        """What a vote compares."""
        return value

    @property
    def instruction(self) -> str:
        return prompt_text(__package__, self.contract)

    def read(self, reply: str) -> T | None:
        return self.find(spoken(reply))

    def extract(self, text: str) -> T:
        if (value := self.read(text)) is None:
            raise FormatError(self.missing)
        return value

    def same(self, a: T, b: T) -> bool:
        return self.key(a) == self.key(b)

    def prediction(self, reply: str) -> str:
        """The whole reply, unless its answer tag holds what the task asks for."""
        tagged = tagged_answer(reply)
        if tagged is not None and self.read(tagged) is not None:
            return tagged
        return prediction(re.sub("(?i)</?answer>", "\n", reply))


def spoken(reply: str) -> str:
    """A reply without its thinking, and without the word by which a manager ends the work."""
    return re.sub(r"\bTERMINATE\b", "", reply.rpartition("</think>")[2])


def fences(text: str) -> list[tuple[str, str]]:
    """The label and the content of each fenced block, the last one first."""
    return [(label.lower(), content) for label, content in reversed(FENCE.findall(text))]
