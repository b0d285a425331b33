"""The trajectory, a question's append-only event log, and its event types.

Events hold only JSON data, and refer to images by id. They are a stored format: a field may be
added with a default, but any other change needs a new `TRAJECTORY_VERSION` and a migration.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from openvlharness.base.errors import InputError
from openvlharness.base.text import Json, parse_json, to_json
from openvlharness.media.geometry import Box
from openvlharness.media.image import Image, ImageOrigin
from openvlharness.trajectory.sources import Basis, DerivedAnswer, Source

if TYPE_CHECKING:
    from openvlharness.media.video import Video

TRAJECTORY_VERSION = 1

AnswerStatus = Literal["answered", "limit", "no_answer", "rejected", "unavailable"]


@dataclass(frozen=True, kw_only=True)
class ModelUsage:
    """Token counts and time of one or more model calls. Add two with `+`."""

    calls: int = 0
    """The number of model calls."""
    input_tokens: int = 0
    """Prompt tokens, including `cached_tokens`."""
    output_tokens: int = 0
    """Generated tokens, including `reasoning_tokens`."""
    cached_tokens: int = 0
    """Prompt tokens served from the provider's cache."""
    reasoning_tokens: int = 0
    """Generated tokens spent on reasoning."""
    seconds: float = 0.0
    """The total duration of the calls."""

    @property
    def tokens(self) -> int:
        """The sum of input and output tokens."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: ModelUsage) -> ModelUsage:
        return ModelUsage(**{name: value + vars(other)[name] for name, value in vars(self).items()})


@dataclass(frozen=True)
class ToolCall:
    """A model's request to call a tool."""

    id: str
    name: str
    arguments: Json
    _: KW_ONLY
    raw: str = ""
    """The arguments exactly as the model wrote them."""
    problem: str | None = None
    """The parse error, if the arguments were malformed."""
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
    """The error of a failed tool call: a machine-readable code, a message and extra data."""

    code: str
    message: str
    details: Json = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class DepthGrid:
    """A depth map downsampled to be small enough to store in the trajectory."""

    columns: int
    rows: int
    samples: str
    """Base64 of little-endian uint16 values in row-major order. 0 means unknown."""
    farthest: float
    """The depth that the sample value 65,535 stands for."""
    units: str
    picture: str
    """The id of the colorized depth image."""


@dataclass(frozen=True)
class EvidenceLayer:
    """A tool's result as geometry, which a report draws over an image."""

    kind: Literal["objects", "guess", "rejected", "text", "chart", "estimate", "crop", "depth"]
    image: str
    """The id of the image. Boxes and masks are in its pixels."""
    title: str
    boxes: tuple[Box, ...]
    _: KW_ONLY
    labels: tuple[str, ...] = ()
    scores: tuple[float, ...] = ()
    masks: tuple[tuple[int, ...], ...] = ()
    """The COCO run lengths of each box's mask."""
    depth: DepthGrid | None = None
    replaces: bool = False
    """Whether it takes the place of the earlier `objects` layers with its image and title."""
    unreliable: str = ""
    """Why the number of objects may be wrong, as in `Detections`."""
    unchecked: str = ""
    """The words of the title that the detector could not verify."""


@dataclass(frozen=True)
class QuestionAsked:
    """Event: work on a question started."""

    text: str
    images: tuple[str, ...] = ()
    """The ids of the question's images."""
    question_id: str | None = None
    type: Literal["asked"] = "asked"


@dataclass(frozen=True, kw_only=True)
class ImageAdded:
    """Event: an input image or a tool's output image was added to the working memory."""

    image: str
    """The image's id, which is its key in `Trajectory.images`."""
    handle: str
    """The model's name for the image, such as `input_image_1`. Empty for an unseen ancestor."""
    source: str
    """Where the image came from, such as `user_input` or a tool."""
    name: str
    width: int
    height: int
    origin: ImageOrigin = field(default_factory=ImageOrigin)
    parent: str | None = None
    """The id of the image that this one is derived from. `origin.region` is in its pixels."""
    type: Literal["image_added"] = "image_added"


@dataclass(frozen=True)
class ModelCalled:
    """Event: a request was sent to a model."""

    model: str
    role: str
    """The purpose of the call, such as `solver`, `planner` or `coder`."""
    type: Literal["model_called"] = "model_called"


@dataclass(frozen=True)
class ModelReplied:
    """Event: a model replied, or the call failed. Its parent is the `ModelCalled` event."""

    model: str
    role: str
    usage: ModelUsage
    _: KW_ONLY
    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    finish: str = "stop"
    """The reason why generation stopped."""
    error: str | None = None
    reported: Json = field(default_factory=dict)
    """The provider's usage object, unmodified."""
    type: Literal["model_replied"] = "model_replied"


@dataclass(frozen=True)
class ToolCalled:
    """Event: a tool call started."""

    call: ToolCall
    type: Literal["tool_called"] = "tool_called"


@dataclass(frozen=True)
class ToolReturned:
    """Event: a tool call ended. Its parent is the `ToolCalled` event."""

    text: str
    """The result as the model reads it."""
    seconds: float
    _: KW_ONLY
    summary: str = ""
    """A one-line result for people."""
    error: ToolFailure | None = None
    images: dict[str, str] = field(default_factory=dict)
    """The id of each new image, by its handle."""
    values: tuple[str, ...] = ()
    """The names of the new variables in the working memory."""
    layers: tuple[EvidenceLayer, ...] = ()
    data: Json = field(default_factory=dict)
    """The result as JSON."""
    type: Literal["tool_returned"] = "tool_returned"


@dataclass(frozen=True)
class CodeExecuted:
    """Event: model-written code ran in the sandbox. Its parent is the tool call that ran it."""

    code: str
    output: str
    seconds: float
    _: KW_ONLY
    error: str | None = None
    type: Literal["code_ran"] = "code_ran"


@dataclass(frozen=True)
class NoteRecorded:
    """Event: the harness did or noticed something, such as a retry or a fallback."""

    kind: str
    """A machine-readable category, such as `retry`."""
    text: str
    degraded: bool = False
    """Whether this may have made the answer worse."""
    type: Literal["noted"] = "noted"


@dataclass(frozen=True)
class ProgressUpdated:
    """Event: a download, the loading of weights or the reading of pages made progress."""

    task: str
    done: int = 0
    total: int = 0
    _: KW_ONLY
    finished: bool = False
    unit: Literal["bytes", "pages"] = "bytes"
    """What `done` and `total` count."""
    type: Literal["progress"] = "progress"


@dataclass(frozen=True)
class AnswerDerived:
    """Event: code worked out an answer from the evidence."""

    answer: DerivedAnswer
    field: str = ""
    """For a field of a typed answer, its dotted path, such as `items.0.price`."""
    type: Literal["derived"] = "derived"


@dataclass(frozen=True)
class QuestionAnswered:
    """Event: work on a question ended, with or without an answer."""

    status: AnswerStatus
    text: str
    seconds: float
    _: KW_ONLY
    strategy: str = ""
    value: Any = None
    """The answer as JSON, if structured output was requested."""
    error: str | None = None
    termination: str | None = None
    """Why the strategy stopped, as in `Answer.termination_reason`."""
    basis: Basis = "unchecked"
    sources: tuple[Source, ...] = ()
    explanation: str = ""
    fields: dict[str, DerivedAnswer] = field(default_factory=dict)
    type: Literal["answered"] = "answered"


@dataclass(frozen=True)
class MemberInfo:
    """The name, role and model of a team member."""

    name: str
    role: str
    model: str


@dataclass(frozen=True)
class TeamFormed:
    """Event: a team started. Each member's events have this event's `member` path plus a name."""

    topology: str
    communication: str
    members: tuple[MemberInfo, ...]
    _: KW_ONLY
    off: tuple[str, ...] = ()
    """The names of the members that are switched off."""
    type: Literal["team_formed"] = "team_formed"


@dataclass(frozen=True)
class MemberReported:
    """Event: a team member finished a turn."""

    role: str
    text: str
    """The member's whole reply."""
    _: KW_ONLY
    status: AnswerStatus = "answered"
    answer: str = ""
    turn: int = 0
    problems: tuple[str, ...] = ()
    """The ways in which the reply broke the team's report format."""
    error: str | None = None
    type: Literal["reported"] = "reported"


@dataclass(frozen=True)
class HandedOff:
    """Event: a team member sent a report or instructions to other members."""

    to: tuple[str, ...]
    text: str
    """The message as the recipients read it."""
    _: KW_ONLY
    kind: Literal["report", "instructions"] = "report"
    report: int | None = None
    """The id of the `MemberReported` event that the message was made from."""
    problems: tuple[str, ...] = ()
    type: Literal["handed_off"] = "handed_off"


@dataclass(frozen=True)
class MemberBallot:
    """One team member's answer in a majority vote."""

    member: str
    answer: str
    bucket: int | None
    """The group of equivalent answers that this one is in. None if the member abstained."""
    reason: str | None = None
    """Why the member abstained."""


@dataclass(frozen=True)
class VoteTallied:
    """Event: a team's answers were put to a majority vote."""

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
    | AnswerDerived
    | QuestionAnswered
    | TeamFormed
    | MemberReported
    | HandedOff
    | VoteTallied
)


@dataclass(frozen=True)
class TrajectoryEvent:
    """One entry of a trajectory: an event body with its id, parent and timestamp."""

    id: int
    """The position in the trajectory, from 0."""
    parent: int | None
    """The id of the enclosing event, such as the tool call that made a model call."""
    member: tuple[str, ...]
    """The path of names of the team member that it belongs to. Empty outside a team."""
    time: float
    """Seconds since the Unix epoch."""
    body: EventBody
    """What happened. `body.type` names the kind of event."""


BodyT = TypeVar("BodyT", bound=EventBody)
EventListener = Callable[[TrajectoryEvent], object]


class Trajectory:
    """The append-only log of everything that happened while a question was answered.

    Iterate over it for the events in order: model calls, tool calls, code, notes and the answer. It
    is thread-safe.

    Args:
        events: The events to start with.
    """

    def __init__(self, events: Iterable[TrajectoryEvent] = ()) -> None:
        self._events = list(events)
        self._listeners: list[EventListener] = []
        self._lock = threading.RLock()
        self.images: dict[str, Image] = {}
        """The images that the events refer to, by id."""
        self.recordings: dict[str, Video] = {}
        """The videos and sound files that the events refer to, by name."""

    def __iter__(self) -> Iterator[TrajectoryEvent]:
        return iter(self.since(0))

    def __len__(self) -> int:
        return len(self._events)

    def add(
        self, body: EventBody, parent: int | None = None, member: tuple[str, ...] = ()
    ) -> TrajectoryEvent:
        """Append an event, notify the listeners, and return the event."""
        with self._lock:
            event = TrajectoryEvent(len(self._events), parent, member, time.time(), body)
            self._events.append(event)
            for listener in self._listeners:
                try:
                    listener(event)
                except Exception:  # a failing listener must not fail the question
                    logging.getLogger(__name__).exception("an event listener failed")
        return event

    def follow(self, listener: EventListener) -> None:
        """Subscribe to the events, for example to show progress live.

        Args:
            listener: Called now with each existing event, and later with each new one, on the
                thread that adds it.
        """
        with self._lock:
            for event in self._events:
                listener(event)
            self._listeners.append(listener)

    def since(self, first: int, member: tuple[str, ...] = ()) -> list[TrajectoryEvent]:
        """Return the events from id `first` on that belong to `member` or its sub-members."""
        return [e for e in self._events[first:] if e.member[: len(member)] == member]

    def to_json(self) -> bytes:
        """Serialize the events to versioned JSON. Image pixels are not included."""
        return to_json({"version": TRAJECTORY_VERSION, "events": list(self)})

    @classmethod
    def from_json(cls, data: bytes | str) -> Trajectory:
        """Load a trajectory, without its image pixels, from JSON.

        Args:
            data: The output of `to_json`, from this release or an earlier one.
        """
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
    """Return the notes that say that the answer may be worse than it should be."""
    return [note for note in events_of_type(events, NoteRecorded) if note.degraded]


def has_note(events: Iterable[TrajectoryEvent], kind: str) -> bool:
    return any(note.kind == kind for note in events_of_type(events, NoteRecorded))


def tool_results(events: Iterable[TrajectoryEvent]) -> Iterator[tuple[ToolCall, ToolReturned]]:
    """Yield each finished tool call with its result, in order of completion."""
    calls: dict[int | None, ToolCall] = {}
    for event in events:
        if isinstance(event.body, ToolCalled):
            calls[event.id] = event.body.call
        elif isinstance(event.body, ToolReturned) and event.parent in calls:
            yield calls[event.parent], event.body
