"""The append-only event log of a question. The events are a stored format: a field may be added
with a default, and anything else needs a new version and a migration.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

from openvlharness.base.errors import InputError
from openvlharness.base.text import Json, parse_json, to_json
from openvlharness.media.geometry import Box
from openvlharness.media.image import Image, ImageOrigin

# MERGED The kinds of event. They hold only JSON: geometry as data, and images by id.
# MERGED
# MERGED This is a stored format. A field may be added with a default; anything else needs a new `VERSION`
# MERGED and a migration.


TRAJECTORY_VERSION = 1

AnswerStatus = Literal["answered", "limit", "no_answer", "rejected", "unavailable"]


@dataclass(frozen=True)
class ModelUsage:
    """Cached tokens are part of the input, and reasoning tokens part of the output."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    seconds: float = 0.0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: ModelUsage) -> ModelUsage:
        return ModelUsage(**{name: mine + vars(other)[name] for name, mine in vars(self).items()})


@dataclass(frozen=True)
class ToolCall:
    """A tool call. `raw` is the arguments as written; `problem` says why they did not parse."""

    id: str
    name: str
    arguments: Json
    raw: str = ""
    problem: str | None = None
    # The underscore keeps this field out of stored trajectories.
    _invalid_json: bool = field(default=False, repr=False, compare=False)

    def with_invalid_json(self, problem: str) -> ToolCall:
        """Return a copy marked as malformed JSON, with `problem` as the message for the model."""
        return replace(self, problem=problem, _invalid_json=True)

    @property
    def problem_code(self) -> str:
        """The error code of a call that has a `problem`: malformed JSON, or the wrong type."""
        return f"invalid_tool_arguments_{'json' if self._invalid_json else 'type'}"


@dataclass(frozen=True)
class ToolFailure:
    code: str
    message: str
    details: Json = field(default_factory=dict)


@dataclass(frozen=True)
class DepthGrid:
    """A depth map made small enough to record. `picture` is the id of its coloured map.

    `samples` is base64 of little-endian 16-bit numbers, row by row. 0 is unknown, and 65,535 is
    the depth `farthest`.
    """

    columns: int
    rows: int
    samples: str
    farthest: float
    units: str
    picture: str


@dataclass(frozen=True)
class EvidenceLayer:
    """Evidence to draw on `image`, in its pixels. `masks` are COCO run lengths at its size."""

    kind: Literal["objects", "guess", "text", "crop", "depth"]
    image: str
    title: str
    boxes: tuple[Box, ...]
    labels: tuple[str, ...] = ()
    scores: tuple[float, ...] = ()
    masks: tuple[tuple[int, ...], ...] = ()
    depth: DepthGrid | None = None


@dataclass(frozen=True)
class QuestionAsked:
    text: str
    images: tuple[str, ...] = ()
    question_id: str | None = None
    type: Literal["asked"] = "asked"


@dataclass(frozen=True)
class ImageAdded:
    """An image got a handle. A crop's `origin.region` is in the pixels of its `parent`."""

    image: str
    handle: str
    source: str
    name: str
    width: int
    height: int
    origin: ImageOrigin = field(default_factory=ImageOrigin)
    parent: str | None = None
    type: Literal["image_added"] = "image_added"


@dataclass(frozen=True)
class ModelCalled:
    model: str
    role: str
    type: Literal["model_called"] = "model_called"


@dataclass(frozen=True)
class ModelReplied:
    """The child of a `ModelCalled`. `reported` is the provider's usage object as it came."""

    model: str
    role: str
    usage: ModelUsage
    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    finish: str = "stop"
    error: str | None = None
    reported: Json = field(default_factory=dict)
    type: Literal["model_replied"] = "model_replied"


@dataclass(frozen=True)
class ToolCalled:
    call: ToolCall
    type: Literal["tool_called"] = "tool_called"


@dataclass(frozen=True)
class ToolReturned:
    """The child of a `ToolCalled`.

    `text` is what the model reads and `summary` what a person does. `images` maps the new handles
    to image ids, `values` names the new bindings, and `data` is the tool's result as JSON.
    """

    text: str
    seconds: float
    summary: str = ""
    error: ToolFailure | None = None
    images: dict[str, str] = field(default_factory=dict)
    values: tuple[str, ...] = ()
    layers: tuple[EvidenceLayer, ...] = ()
    data: Json = field(default_factory=dict)
    type: Literal["tool_returned"] = "tool_returned"


@dataclass(frozen=True)
class CodeExecuted:
    """One run of model-written code, under the call that it belongs to."""

    code: str
    output: str
    seconds: float
    error: str | None = None
    type: Literal["code_ran"] = "code_ran"


@dataclass(frozen=True)
class NoteRecorded:
    """Something that the harness did or noticed. If `degraded`, the answer may be the worse."""

    kind: str
    text: str
    degraded: bool = False
    type: Literal["noted"] = "noted"


@dataclass(frozen=True)
class ProgressUpdated:
    """Slow preparation: a download (with bytes done and in all) or the loading of weights."""

    task: str
    done: int = 0
    total: int = 0
    finished: bool = False
    type: Literal["progress"] = "progress"


@dataclass(frozen=True)
class QuestionAnswered:
    status: AnswerStatus
    text: str
    seconds: float
    strategy: str = ""
    value: Any = None
    error: str | None = None
    termination: str | None = None
    type: Literal["answered"] = "answered"


@dataclass(frozen=True)
class MemberInfo:
    name: str
    role: str
    model: str


@dataclass(frozen=True)
class TeamFormed:
    """The members that take part. Their events have its member path, and then their name."""

    topology: str
    communication: str
    members: tuple[MemberInfo, ...]
    off: tuple[str, ...] = ()
    type: Literal["team_formed"] = "team_formed"


@dataclass(frozen=True)
class MemberReported:
    """All that a member said at the end of a turn, and `problems` with its form as a report."""

    role: str
    text: str
    status: AnswerStatus = "answered"
    answer: str = ""
    turn: int = 0
    problems: tuple[str, ...] = ()
    error: str | None = None
    type: Literal["reported"] = "reported"


@dataclass(frozen=True)
class HandedOff:
    """What a member passed to others, as they read it. `report` is the event that it renders."""

    to: tuple[str, ...]
    text: str
    kind: Literal["report", "instructions"] = "report"
    report: int | None = None
    problems: tuple[str, ...] = ()
    type: Literal["handed_off"] = "handed_off"


@dataclass(frozen=True)
class MemberBallot:
    """Members with one `bucket` gave the same answer. One with none abstained, for a `reason`."""

    member: str
    answer: str
    bucket: int | None
    reason: str | None = None


@dataclass(frozen=True)
class VoteTallied:
    ballots: tuple[MemberBallot, ...]
    winner: str | None
    tie: bool = False
    type: Literal["voted"] = "voted"


EventBody = (
    QuestionAsked
    | ImageAdded
    | ModelCalled
    | ModelReplied
    | ToolCalled
    | ToolReturned
    | CodeExecuted
    | NoteRecorded
    | ProgressUpdated
    | QuestionAnswered
    | TeamFormed
    | MemberReported
    | HandedOff
    | VoteTallied
)


@dataclass(frozen=True)
class TrajectoryEvent:
    """`member` is the path of the team member, and `time` is in seconds since the epoch."""

    id: int
    parent: int | None
    member: tuple[str, ...]
    time: float
    body: EventBody


BodyT = TypeVar("BodyT", bound=EventBody)
EventListener = Callable[[TrajectoryEvent], object]


class Trajectory:
    """Events in order, and the images that they name by id. Safe to add to from any thread."""

    def __init__(self, events: Iterable[TrajectoryEvent] = ()) -> None:
        self._events = list(events)
        self._listeners: list[EventListener] = []
        self._lock = threading.RLock()
        self.images: dict[str, Image] = {}

    def __iter__(self) -> Iterator[TrajectoryEvent]:
        return iter(self.since(0))

    def __len__(self) -> int:
        return len(self._events)

    def add(
        self, body: EventBody, parent: int | None = None, member: tuple[str, ...] = ()
    ) -> TrajectoryEvent:
        with self._lock:
            event = TrajectoryEvent(len(self._events), parent, member, time.time(), body)
            self._events.append(event)
            for listener in self._listeners:
                try:
                    listener(event)
                except Exception:  # a broken display must not cost the answer
                    logging.getLogger(__name__).exception("an event listener failed")
        return event

    def follow(self, listener: EventListener) -> None:
        """Call `listener` with each event so far and each later one, on the thread that adds it."""
        with self._lock:
            for event in self._events:
                listener(event)
            self._listeners.append(listener)

    def since(self, first: int, member: tuple[str, ...] = ()) -> list[TrajectoryEvent]:
        """The events from id `first` on, of `member` and the members under it."""
        return [e for e in self._events[first:] if e.member[: len(member)] == member]

    def to_json(self) -> bytes:
        return to_json({"version": TRAJECTORY_VERSION, "events": list(self)})

    @classmethod
    def from_json(cls, data: bytes | str) -> Trajectory:
        """The events that `to_json` wrote. The pixels of their images are not part of it."""
        from pydantic import TypeAdapter

        try:
            stored = parse_json(data)
            version = stored["version"]
            if version <= TRAJECTORY_VERSION:
                return cls(TypeAdapter(list[TrajectoryEvent]).validate_python(stored["events"]))
        except (ValueError, LookupError, TypeError):
            raise InputError("this is not a trajectory, or it is damaged") from None
        raise InputError(f"this trajectory has format version {version}; upgrade openvlharness")


def events_of_type(events: Iterable[TrajectoryEvent], kind: type[BodyT]) -> list[BodyT]:
    return [event.body for event in events if isinstance(event.body, kind)]


def usage_by_role(events: Iterable[TrajectoryEvent]) -> dict[str, ModelUsage]:
    usage: dict[str, ModelUsage] = {}
    for reply in events_of_type(events, ModelReplied):
        usage[reply.role] = usage.get(reply.role, ModelUsage()) + reply.usage
    return usage


def find_degradations(events: Iterable[TrajectoryEvent]) -> list[NoteRecorded]:
    return [note for note in events_of_type(events, NoteRecorded) if note.degraded]


def has_note(events: Iterable[TrajectoryEvent], kind: str) -> bool:
    return any(note.kind == kind for note in events_of_type(events, NoteRecorded))


def tool_results(events: Iterable[TrajectoryEvent]) -> Iterator[tuple[ToolCall, ToolReturned]]:
    """Each call that has returned, in the order of returning."""
    calls: dict[int | None, ToolCall] = {}
    for event in events:
        if isinstance(event.body, ToolCalled):
            calls[event.id] = event.body.call
        elif isinstance(event.body, ToolReturned) and event.parent in calls:
            yield calls[event.parent], event.body
