"""Questions, answers, answer formats and the `Solver` protocol."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import KW_ONLY, dataclass, field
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
from openvlharness.models.types import ModelProfile, ModelReply, ToolSpec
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
from openvlharness.trajectory.sources import Basis, DerivedAnswer, Source

QuestionPart = str | Image | Video


@dataclass(frozen=True)
class ConversationTurn:
    """An earlier message of a chat, from the user or the assistant."""

    role: Literal["user", "assistant"]
    parts: tuple[QuestionPart, ...]


@dataclass(frozen=True)
class Question:
    """The input of a solver: text, images and videos. It has no field for a gold answer.

    Raises:
        InputError: The text of all turns together is over the length limit.
    """

    parts: tuple[QuestionPart, ...]
    """The text, images and videos, in the order in which the model gets them."""
    id: str | None = None
    """An identifier for the trajectory, such as the id of a dataset row."""
    system: str = ""
    """Text that is appended to the system prompt."""
    earlier: tuple[ConversationTurn, ...] = ()
    """The chat history that precedes the question."""
    format: AnswerFormat | None = None
    """The required answer format, such as a JSON Schema. None accepts any text."""
    toolkit: TaskToolkit | None = None
    """Tools that come with this question, in addition to the agent's."""
    as_text: Question | None = None
    """The same question, reworded for a solver that cannot make native tool calls."""
    skipped: tuple[str, ...] = ()
    """Notices of the files that were left out of a folder."""

    def __post_init__(self) -> None:
        parts = (self.system, *self.parts, *(part for turn in self.earlier for part in turn.parts))
        if (length := sum(len(p) for p in parts if isinstance(p, str))) > MAX_TEXT_CHARACTERS:
            raise InputError(
                f"the question has {length:,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}"
            )

    @property
    def text(self) -> str:
        """The text parts of the question, joined by newlines."""
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def images(self) -> list[Image]:
        """The images of the question, including the key frames of its videos."""
        return [image for part in self.parts for image in part_images(part)]


def part_images(part: QuestionPart) -> tuple[Image, ...]:
    """Return the images in one part of a question: a video's key frames, or the image itself."""
    if isinstance(part, Video):
        return part.frames
    return (part,) if isinstance(part, Image) else ()


def artefact_is_answer(question: Question) -> bool:
    """Return whether a question is answered by its tools' output, such as a patch."""
    return question.toolkit is not None and question.toolkit.is_answer


@dataclass(frozen=True)
class ModelExchange:
    """The last model reply of a conversation, kept to rebuild the provider's message history."""

    reply: ModelReply
    """The reply, which also holds its request."""
    profile: ModelProfile
    """The model profile with which the request was serialized."""


@dataclass(frozen=True)
class Answer:
    """The result of one question: a status, the answer, and the evidence behind it.

    A failure of the model or its server is a `status`, not an exception.
    """

    status: AnswerStatus
    """How the question ended: `answered`; `limit` (a round, token or time limit); `no_answer`;
    `rejected` (this request was too long or was refused); or `unavailable` (a server, key or
    download failed)."""
    text: str = ""
    """The bare answer, without reasoning or tags."""
    value: Any = None
    """The validated, typed answer, if `output` was given."""
    error: str | None = None
    """Why there is no answer, unless `status` is `answered`."""
    basis: Basis = "unchecked"
    """What the answer rests on: `measured`, `quoted`, `not_found` or `unchecked`."""
    sources: tuple[Source, ...] = field(default=(), repr=False)
    """The places in the input that support the answer, best first."""
    explanation: str = field(default="", repr=False)
    """How the answer follows from the evidence, if code has checked it."""
    fields: Mapping[str, DerivedAnswer] = field(default_factory=dict, repr=False)
    """The `basis` and `sources` of each field of a typed answer, by its path, such as `total` or
    `items.0.price`."""
    artefact: str | None = field(default=None, repr=False)
    """What a benchmark task's own tools produced, such as a patch."""
    member: tuple[str, ...] = field(default=(), repr=False)
    """The path of the team member that gave the answer; empty for a single agent."""
    seconds: float = field(default=0.0, repr=False)
    """The wall-clock time that the question took."""
    trajectory: Trajectory = field(default_factory=Trajectory, repr=False)
    """The log of every event. `to_json()` stores it, and `Trajectory.from_json()` reads it."""
    events: tuple[TrajectoryEvent, ...] = field(default=(), repr=False)
    """The events of `trajectory` that belong to this answer."""
    exchange: ModelExchange | None = field(default=None, repr=False)
    """The last model request and its reply."""
    termination_reason: str | None = field(default=None, repr=False)
    """Why the `code` strategy stopped, such as `completed`. None under other strategies."""

    def __str__(self) -> str:
        return self.text if self.status == "answered" else f"[{self.status}] {self.error}"

    def save_report(self, path: str | os.PathLike[str]) -> None:
        """Write the question, the answer and every step as one self-contained HTML page.

        Args:
            path: The file to write. An existing file is replaced.
        """
        from openvlharness.trajectory.report import render_report

        write_atomically(Path(path), render_report(self.trajectory).encode())

    @property
    def usage(self) -> dict[str, ModelUsage]:
        """Model calls, tokens and seconds by role: `solver`, `router`, `coder`, `repair`, etc."""
        return usage_by_role(self.events)

    @property
    def degradations(self) -> list[NoteRecorded]:
        """Fallbacks, outages and limits that affected the answer, each with `kind` and `text`."""
        return find_degradations(self.events)

    @property
    def detections(self) -> list[Detections]:
        """The `boxes`, `scores`, `labels` and `masks` of each object search.

        They are in the pixels of the upright input image, even if the search ran on a crop. An
        object that failed one of the question's conditions is left out. `unreliable` and
        `unchecked` say what is in doubt about a search.
        """
        found: dict[tuple[object, ...], Detections] = {}
        rejected: set[object] = set()
        for result in events_of_type(self.events, ToolReturned):
            for layer in (layer for layer in result.layers if layer.kind == "rejected"):
                rejected.update((layer.image, layer.title, box) for box in layer.boxes)
            for layer in (layer for layer in result.layers if layer.kind == "objects"):
                image = self.trajectory.images[layer.image]
                key = (layer.image, layer.title, layer.boxes)  # masks may come in a later step
                if layer.replaces:
                    found = {k: each for k, each in found.items() if k[:2] != key[:2]}
                    rejected.difference_update((*key[:2], box) for box in layer.boxes)
                found[key] = Detections(
                    image,
                    layer.title,
                    as_boxes(layer.boxes),
                    np.array(layer.scores or [1.0] * len(layer.boxes)),
                    layer.labels or (layer.title,) * len(layer.boxes),
                    model=found[key].model if key in found else result.data.get("model_id", ""),
                    masks=tuple(RleMask(*image.size, runs) for runs in layer.masks) or None,
                    unreliable=layer.unreliable,
                    unchecked=layer.unchecked,
                )
        passed = (
            each[np.array([(each.image.id, each.query, o.box) not in rejected for o in each], bool)]
            for each in found.values()
        )
        return [detections.to_original_image() for detections in passed]


class FormatError(ValueError):
    """A reply does not fit the answer format. The message is sent to the model for one retry."""


class AnswerFormat(Protocol):
    """A required form of answer: how to ask for it, parse it, and compare two answers."""

    @property
    def instruction(self) -> str:
        """Text that is appended to the question, outside any prompt that can be edited."""
        ...

    def prediction(self, reply: str) -> str | None:
        """Return the part of a reply that is the answer, or None to use its `<answer>` tag."""
        return None

    def extract(self, text: str) -> Any:
        """Parse the answer text into a value. May raise `FormatError`."""
        ...

    def same(self, a: Any, b: Any) -> bool:
        """Return whether two parsed values count as the same answer in a vote."""
        ...


class TaskToolkit(Protocol):
    """Tools that come with a question, such as a repository's file tools."""

    @property
    def is_answer(self) -> bool:
        """Whether the workspace's artefact is the answer, whatever the model replies."""
        ...

    def open(self, context: Context) -> AbstractAsyncContextManager[TaskWorkspace]:
        """Create the tools and their state. Each conversation calls this once."""
        ...


class TaskWorkspace(Protocol):
    """An opened task toolkit: its tools, and the state that they change."""

    @property
    def tools(self) -> Sequence[Tool]: ...

    @property
    def finished(self) -> bool:
        """Whether the tools have completed the task, which ends the question."""
        ...

    async def artefact(self) -> str | None:
        """Return the output of the tools so far, such as a patch."""
        ...


class Solver(Protocol):
    """Anything that answers questions: a single agent or a team."""

    async def solve(self, question: Question, context: Context | None = None) -> Answer:
        """Answer a question. A failure is a status; only the caller's mistakes are raised."""
        ...

    async def layout(self, context: Context | None = None) -> SolverLayout:
        """Describe the members and prompts. Async, as default prompts depend on the model."""
        ...

    def variant(
        self, *, prompts: Mapping[str, str] | None = None, off: Collection[str] = ()
    ) -> Self:
        """Return a cheap copy of the solver with other role prompts, or some members disabled."""
        ...


@dataclass(frozen=True)
class LayoutMember:
    """The name and role of one member of a solver."""

    name: str
    role: str


@dataclass(frozen=True)
class SolverLayout:
    """The structure of a solver as prompt optimizers see it: members, prompts and hand-offs."""

    members: tuple[LayoutMember, ...]
    prompts: Mapping[str, str]
    """The editable prompt of each role."""
    _: KW_ONLY
    edges: tuple[tuple[str, str], ...] = ()
    """The pairs of members between which messages pass."""
    topology: str = "single"
    tools: Mapping[str, Sequence[ToolSpec]] = field(default_factory=dict)
    """The tools that each role can call."""
    optional: tuple[str, ...] = ()
    """The names of the members that can be disabled."""
