"""What a solver is asked. It never holds the gold answer, so no prompt or vote can leak that."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from openvlharness.base.errors import InputError
from openvlharness.base.limits import MAX_TEXT_CHARACTERS
from openvlharness.capabilities.tool import Tool
from openvlharness.context import Context
from openvlharness.media.image import Image
from openvlharness.media.video.clip import Video

QuestionPart = str | Image | Video


class FormatError(ValueError):
    """Says what is wrong with a reply. The model is told, and gets one chance to mend it."""


class AnswerFormat(Protocol):
    """It may also have `prediction(reply)`, to say which part of a reply is the answer."""

    @property
    def instruction(self) -> str:
        """Added to the question, outside any prompt that can be edited."""
        ...

    def extract(self, text: str) -> Any:
        """The answer's value. May raise `FormatError`."""
        ...

    def same(self, a: Any, b: Any) -> bool:
        """Whether two extracted values are one answer, for a vote."""
        ...


class Workspace(Protocol):
    """An open toolkit. It may also have `finished`, which ends the question once it is true."""

    @property
    def tools(self) -> Sequence[Tool]: ...

    async def artefact(self) -> str | None:
        """What the tools have produced so far, such as a patch."""
        ...


class Toolkit(Protocol):
    """A question's own tools. Each conversation opens it once.

    If it has a true `is_answer`, its artefact is the answer, whatever the model says.
    """

    def open(self, context: Context) -> AbstractAsyncContextManager[Workspace]: ...


@dataclass(frozen=True)
class Turn:
    role: Literal["user", "assistant"]
    parts: tuple[QuestionPart, ...]


@dataclass(frozen=True)
class Question:
    """`as_text` is the same question for a solver that cannot make native tool calls."""

    parts: tuple[QuestionPart, ...]
    id: str | None = None
    system: str = ""
    earlier: tuple[Turn, ...] = ()
    format: AnswerFormat | None = None
    toolkit: Toolkit | None = None
    as_text: Question | None = None

    def __post_init__(self) -> None:
        parts = (self.system, *self.parts, *(part for turn in self.earlier for part in turn.parts))
        if (length := sum(len(p) for p in parts if isinstance(p, str))) > MAX_TEXT_CHARACTERS:
            raise InputError(
                f"the question has {length:,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}"
            )

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def images(self) -> list[Image]:
        return [image for part in self.parts for image in images_in(part)]


def images_in(part: QuestionPart) -> tuple[Image, ...]:
    if isinstance(part, Video):
        return part.frames
    return (part,) if isinstance(part, Image) else ()


def artefact_is_answer(question: Question) -> bool:
    return bool(getattr(question.toolkit, "is_answer", False))
