"""What the calls of one question share. It is passed to solvers, models, tools and backends."""

from __future__ import annotations

import hashlib
import time
from dataclasses import dataclass, field, replace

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
    """Decoding options. None leaves an option to the layer below, and at last to the server."""

    max_tokens: int | None = None
    temperature: float | None = None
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
    """Optional caps on one question. Work stops early enough to leave room for a final answer."""

    RESERVE_FRACTION = 0.2
    GRACE_SECONDS = 60.0  # a late answer is better than none, up to a point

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
        """The time left until even the final answer is no longer waited for."""
        if self.max_seconds is None:
            return None
        return self._started + self.max_seconds + self.GRACE_SECONDS - time.monotonic()

    @property
    def tool_seconds_left(self) -> float | None:
        """The time left for gathering evidence."""
        if self.max_seconds is None:
            return None
        reserve = max(self.max_seconds * self.RESERVE_FRACTION, self._largest_call.seconds)
        return max(0.0, self._started + self.max_seconds - reserve - time.monotonic())

    @property
    def limit_reached(self) -> str | None:
        """The cap that leaves no room for both another step and the final answer."""
        if self.max_tokens is not None:
            # Each request repeats the history, so the next two cost at least what the largest did.
            needed = 2 * self._largest_call.tokens + self.max_tokens * self.RESERVE_FRACTION / 2
            if self.tokens + needed > self.max_tokens:
                return f"the cap of {self.max_tokens:,} tokens"
        if self.tool_seconds_left == 0:
            return f"the cap of {self.max_seconds:g} seconds"
        return None


@dataclass(frozen=True)
class Context:
    """`member` is the path within a team, and `parent` the event that new ones go under."""

    memory: WorkingMemory = field(default_factory=WorkingMemory)
    trajectory: Trajectory = field(default_factory=Trajectory)
    budget: QuestionBudget = field(default_factory=QuestionBudget)
    seed: int | None = None
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    box_format: BoxFormat = BoxFormat.XYXY
    member: tuple[str, ...] = ()
    parent: int | None = None

    def child(self, name: str, *, own_memory: bool = False) -> Context:
        """A member's context: its own path and seed, the same budget and trajectory."""
        digest = hashlib.sha256(f"{self.seed}/{name}".encode()).digest()
        return replace(
            self,
            memory=self.memory.empty_copy() if own_memory else self.memory,
            seed=int.from_bytes(digest[:8]) % (2 * 10**9),
            member=(*self.member, name),
        )

    def record(self, body: EventBody) -> TrajectoryEvent:
        return self.trajectory.add(body, self.parent, self.member)

    def begin_event(self, body: EventBody) -> Context:
        """Record `body`, and return the context of what happens under it."""
        return replace(self, parent=self.record(body).id)

    def note(self, kind: str, text: str) -> None:
        self.record(NoteRecorded(kind, text))

    def degrade(self, kind: str, text: str) -> None:
        """Record that something fell short of what was asked for. It shows on the answer."""
        self.record(NoteRecorded(kind, text, degraded=True))

    def record_image(self, image: Image, handle: str, source: str) -> None:
        """Put an image in the record, after any ancestors that are needed to place it."""
        if image.parent is not None and image.parent.id not in self.trajectory.images:
            self.record_image(image.parent, "", source)
        self.trajectory.images[image.id] = image
        parent = image.parent.id if image.parent else None
        self.record(
            ImageAdded(image.id, handle, source, image.name, *image.size, image.origin, parent)
        )
