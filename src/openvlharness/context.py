"""The per-question context that is passed to solvers, models, tools and backends."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace

from openvlharness.media.geometry import BoxFormat
from openvlharness.media.image import Image
from openvlharness.memory import WorkingMemory
from openvlharness.trajectory.events import (
    EventBody,
    ImageAdded,
    ModelUsage,
    NoteRecorded,
    Trajectory,
    TrajectoryEvent,
)


@dataclass(frozen=True)
class SamplingOptions:
    """Sampling parameters of a model request. `a | b` overrides `a` with those set in `b`.

    A parameter that is None falls back to the model's settings, and then to the server's default.
    """

    max_tokens: int | None = None
    temperature: float | None = None
    _: KW_ONLY
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    service_tier: str | None = None
    return_token_ids: bool | None = None

    def to_dict(self) -> dict[str, float | str]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def __or__(self, overrides: SamplingOptions) -> SamplingOptions:
        return SamplingOptions(**{**self.to_dict(), **overrides.to_dict()})  # type: ignore[arg-type]


class QuestionBudget:
    """Optional token and time limits for one question, with a reserve for the final answer."""

    RESERVE_FRACTION = 0.2
    GRACE_SECONDS = 60.0  # the final answer may arrive this long after the time limit

    def __init__(self, max_tokens: int | None = None, max_seconds: float | None = None) -> None:
        self.max_tokens = max_tokens
        self.max_seconds = max_seconds
        self.restart()

    def restart(self) -> None:
        self.tokens = 0
        self._largest_call = ModelUsage()
        self._started = time.monotonic()

    def spend(self, usage: ModelUsage) -> None:
        self.tokens += usage.tokens
        self._largest_call = max(self._largest_call, usage, key=lambda call: call.tokens)

    @property
    def tokens_left(self) -> int | None:
        return None if self.max_tokens is None else max(0, self.max_tokens - self.tokens)

    @property
    def seconds_to_deadline(self) -> float | None:
        """The seconds until the hard deadline, at which even the final answer is abandoned."""
        if self.max_seconds is None:
            return None
        return self._started + self.max_seconds + self.GRACE_SECONDS - time.monotonic()

    @property
    def tool_seconds_left(self) -> float | None:
        """The seconds left for tool calls, after reserving time for the final answer."""
        if self.max_seconds is None:
            return None
        reserve = max(self.max_seconds * self.RESERVE_FRACTION, self._largest_call.seconds)
        return max(0.0, self._started + self.max_seconds - reserve - time.monotonic())

    @property
    def limit_reached(self) -> str | None:
        """A description of the limit that rules out another step, or None if there is room."""
        if self.max_tokens is not None:
            # Each request repeats the history, so the next two each cost at least the largest.
            needed = 2 * self._largest_call.tokens + self.max_tokens * self.RESERVE_FRACTION / 2
            if self.tokens + needed > self.max_tokens:
                return f"the cap of {self.max_tokens:,} tokens"
        if self.tool_seconds_left == 0:
            return f"the cap of {self.max_seconds:g} seconds"
        return None


@dataclass(frozen=True)
class Context:
    """The state of the question being answered, which tools and backends receive with each call."""

    memory: WorkingMemory = field(default_factory=WorkingMemory)
    """The question's images and tool results. `memory.image(handle)` returns an `Image`."""
    trajectory: Trajectory = field(default_factory=Trajectory)
    """The question's event log."""
    budget: QuestionBudget = field(default_factory=QuestionBudget)
    """The question's token and time limits."""
    seed: int | None = None
    """The random seed for model calls, if one was set."""
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    """Sampling parameters that override the model's own for this question."""
    box_format: BoxFormat = BoxFormat.XYXY
    """The coordinate order in which the model reads and writes boxes."""
    checked_only: bool = False
    """Whether an answer that no tool has checked counts as no answer."""
    on_answer: Callable[[str], None] | None = None
    """Called with the answer so far while a model writes it. The final answer may still differ."""
    member: tuple[str, ...] = ()
    """The path of names of the team member at work. Empty outside a team."""
    parent: int | None = None
    """The id of the event under which new events are recorded."""

    def child(self, name: str, *, own_memory: bool = False) -> Context:
        """Derive a team member's context, with its own seed but the same budget and trajectory."""
        digest = hashlib.sha256(f"{self.seed}/{name}".encode()).digest()
        return replace(
            self,
            memory=self.memory.empty_copy() if own_memory else self.memory,
            seed=int.from_bytes(digest[:8]) % (2 * 10**9),
            member=(*self.member, name),
        )

    def record(self, body: EventBody) -> TrajectoryEvent:
        """Append an event to the trajectory, under this context's member and parent."""
        return self.trajectory.add(body, self.parent, self.member)

    def begin_event(self, body: EventBody) -> Context:
        """Record an event, and return a context whose events are nested under it."""
        return replace(self, parent=self.record(body).id)

    def note(self, kind: str, text: str) -> None:
        """Record an informational note, such as a retry, in the trajectory."""
        self.record(NoteRecorded(kind, text))

    def degrade(self, kind: str, text: str) -> None:
        """Record a problem that may make the answer worse. It appears in `Answer.degradations`."""
        self.record(NoteRecorded(kind, text, degraded=True))

    def record_image(self, image: Image, handle: str, source: str) -> None:
        """Add an image to the trajectory, after any ancestors that are not in it yet."""
        if image.parent is not None and image.parent.id not in self.trajectory.images:
            self.record_image(image.parent, "", source)
        self.trajectory.images[image.id] = image
        parent = image.parent.id if image.parent else None
        self.record(
            ImageAdded(
                image=image.id,
                handle=handle,
                source=source,
                name=image.name,
                width=image.width,
                height=image.height,
                origin=image.origin,
                parent=parent,
            )
        )
