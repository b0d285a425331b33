"""The append-only record of a question, which can be followed while it grows."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from openvlharness.base.errors import InputError
from openvlharness.base.json_text import parse_json, to_json
from openvlharness.media.image import Image
from openvlharness.trajectory.events import (
    VERSION,
    Body,
    Call,
    Event,
    ModelReplied,
    Noted,
    ToolCalled,
    ToolReturned,
    Usage,
)

B = TypeVar("B", bound=Body)
Listener = Callable[[Event], object]


class Trajectory:
    """Events in order, and the images that they name by id. Safe to add to from any thread."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self._events = list(events)
        self._listeners: list[Listener] = []
        self._lock = threading.RLock()
        self.images: dict[str, Image] = {}

    def __iter__(self) -> Iterator[Event]:
        return iter(self.since(0))

    def __len__(self) -> int:
        return len(self._events)

    def add(self, body: Body, parent: int | None = None, member: tuple[str, ...] = ()) -> Event:
        with self._lock:
            event = Event(len(self._events), parent, member, time.time(), body)
            self._events.append(event)
            for listener in self._listeners:
                try:
                    listener(event)
                except Exception:  # a broken display must not cost the answer
                    logging.getLogger(__name__).exception("an event listener failed")
        return event

    def follow(self, listener: Listener) -> None:
        """Call `listener` with each event so far and each later one, on the thread that adds it."""
        with self._lock:
            for event in self._events:
                listener(event)
            self._listeners.append(listener)

    def since(self, first: int, member: tuple[str, ...] = ()) -> list[Event]:
        """The events from id `first` on, of `member` and the members under it."""
        return [e for e in self._events[first:] if e.member[: len(member)] == member]

    def to_json(self) -> bytes:
        return to_json({"version": VERSION, "events": list(self)})

    @classmethod
    def from_json(cls, data: bytes | str) -> Trajectory:
        """The events that `to_json` wrote. The pixels of their images are not part of it."""
        from pydantic import TypeAdapter

        try:
            stored = parse_json(data)
            version = stored["version"]
            if version <= VERSION:
                return cls(TypeAdapter(list[Event]).validate_python(stored["events"]))
        except (ValueError, LookupError, TypeError):
            raise InputError("this is not a trajectory, or it is damaged") from None
        raise InputError(f"this trajectory has format version {version}; upgrade openvlharness")


def bodies(events: Iterable[Event], kind: type[B]) -> list[B]:
    return [event.body for event in events if isinstance(event.body, kind)]


def usage_by_role(events: Iterable[Event]) -> dict[str, Usage]:
    usage: dict[str, Usage] = {}
    for reply in bodies(events, ModelReplied):
        usage[reply.role] = usage.get(reply.role, Usage()) + reply.usage
    return usage


def degradations(events: Iterable[Event]) -> list[Noted]:
    return [note for note in bodies(events, Noted) if note.degraded]


def has_note(events: Iterable[Event], kind: str) -> bool:
    return any(note.kind == kind for note in bodies(events, Noted))


def tool_results(events: Iterable[Event]) -> Iterator[tuple[Call, ToolReturned]]:
    """Each call that has returned, in the order of returning."""
    calls: dict[int | None, Call] = {}
    for event in events:
        if isinstance(event.body, ToolCalled):
            calls[event.id] = event.body.call
        elif isinstance(event.body, ToolReturned) and event.parent in calls:
            yield calls[event.parent], event.body
