"""Questions, answers, answer formats and the Solver protocol. A question never holds the gold
answer.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, Self

import numpy as np

from openvlharness.base.errors import MAX_TEXT_CHARACTERS, InputError
from openvlharness.base.files import write_atomically
from openvlharness.context import Context
from openvlharness.media.detections import Detections, RleMask
from openvlharness.media.geometry import as_boxes
from openvlharness.media.image import Image
from openvlharness.media.video import Video
from openvlharness.models.types import ModelProfile, ModelReply
from openvlharness.tools.base import Tool
from openvlharness.trajectory.events import (
    AnswerStatus,
    ModelUsage,
    NoteRecorded,
    ToolReturned,
    Trajectory,
    TrajectoryEvent,
    events_of_type,
    find_degradations,
    usage_by_role,
)


@dataclass(frozen=True)
class ModelExchange:
    """The solver's last request and reply, and the profile that put them on the wire."""

    reply: ModelReply
    profile: ModelProfile


@dataclass(frozen=True)
class Answer:
    """`text` is the bare answer, and `value` its typed form if one was asked for.

    Unless `status` is "answered", `error` says why not. `events` are those of `trajectory` that
    belong to this answer, and `member` is who gave it. `termination_reason` says why the code
    strategy stopped.
    """

    status: AnswerStatus
    text: str = ""
    value: Any = None
    error: str | None = None
    artefact: str | None = field(default=None, repr=False)
    member: tuple[str, ...] = field(default=(), repr=False)
    seconds: float = field(default=0.0, repr=False)
    trajectory: Trajectory = field(default_factory=Trajectory, repr=False)
    events: tuple[TrajectoryEvent, ...] = field(default=(), repr=False)
    exchange: ModelExchange | None = field(default=None, repr=False)
    termination_reason: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return self.text if self.status == "answered" else f"[{self.status}] {self.error}"

    def save_report(self, path: str | os.PathLike[str]) -> None:
        """Write the question, the answer and every step as one self-contained HTML page."""
        from openvlharness.trajectory.report import render_report

        write_atomically(Path(path), render_report(self.trajectory).encode())

    @property
    def usage(self) -> dict[str, ModelUsage]:
        """Calls, tokens and seconds by the role that the model played."""
        return usage_by_role(self.events)

    @property
    def degradations(self) -> list[NoteRecorded]:
        return find_degradations(self.events)

    @property
    def detections(self) -> list[Detections]:
        """What each search found, in the pixels of the user's photo even if it looked in a crop."""
        found: dict[object, Detections] = {}
        for result in events_of_type(self.events, ToolReturned):
            for layer in (layer for layer in result.layers if layer.kind == "objects"):
                image = self.trajectory.images[layer.image]
                key = (layer.image, layer.title, layer.boxes)  # masks may come in a later step
                found[key] = Detections(
                    image,
                    layer.title,
                    as_boxes(layer.boxes),
                    np.array(layer.scores or [1.0] * len(layer.boxes)),
                    layer.labels or (layer.title,) * len(layer.boxes),
                    found[key].model if key in found else result.data.get("model_id", ""),
                    tuple(RleMask(*image.size, runs) for runs in layer.masks) or None,
                )
        return [detections.to_original_image() for detections in found.values()]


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


class TaskWorkspace(Protocol):
    """An open toolkit. It may also have `finished`, which ends the question once it is true."""

    @property
    def tools(self) -> Sequence[Tool]: ...

    async def artefact(self) -> str | None:
        """What the tools have produced so far, such as a patch."""
        ...


class TaskToolkit(Protocol):
    """A question's own tools. Each conversation opens it once.

    If it has a true `is_answer`, its artefact is the answer, whatever the model says.
    """

    def open(self, context: Context) -> AbstractAsyncContextManager[TaskWorkspace]: ...


@dataclass(frozen=True)
class ConversationTurn:
    role: Literal["user", "assistant"]
    parts: tuple[QuestionPart, ...]


@dataclass(frozen=True)
class Question:
    """`as_text` is the same question for a solver that cannot make native tool calls."""

    parts: tuple[QuestionPart, ...]
    id: str | None = None
    system: str = ""
    earlier: tuple[ConversationTurn, ...] = ()
    format: AnswerFormat | None = None
    toolkit: TaskToolkit | None = None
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
        return [image for part in self.parts for image in part_images(part)]


def part_images(part: QuestionPart) -> tuple[Image, ...]:
    if isinstance(part, Video):
        return part.frames
    return (part,) if isinstance(part, Image) else ()


def artefact_is_answer(question: Question) -> bool:
    return bool(getattr(question.toolkit, "is_answer", False))


@dataclass(frozen=True)
class LayoutMember:
    name: str
    role: str


@dataclass(frozen=True)
class SolverLayout:
    """`prompts` has each role's editable prompt. An edge is a hand-off between two members.

    `optional` names the members that can be switched off.
    """

    members: tuple[LayoutMember, ...]
    prompts: Mapping[str, str]
    edges: tuple[tuple[str, str], ...] = ()
    topology: str = "single"
    optional: tuple[str, ...] = ()


class Solver(Protocol):
    async def solve(self, question: Question, context: Context | None = None) -> Answer:
        """A failure is a status on the answer. Only the caller's own mistakes are raised."""
        ...

    async def layout(self, context: Context | None = None) -> SolverLayout:
        """Asynchronous because the default prompts depend on the model's profile."""
        ...

    def variant(
        self, *, prompts: Mapping[str, str] | None = None, off: Collection[str] = ()
    ) -> Self:
        """A cheap copy with other prompts by role, or with some members switched off."""
        ...
