"""Calls that are made once: remembered on disk, and shared while they are in flight."""

from __future__ import annotations

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, TypeVar

import orjson

from openvlharness.backends.cache.store import Store
from openvlharness.backends.relay import Relay
from openvlharness.base.errors import UnavailableError
from openvlharness.context import Context
from openvlharness.trajectory.events import Noted
from openvlharness.trajectory.record import Trajectory, bodies, degradations

T = TypeVar("T")
Producer = Callable[[Context], Awaitable[str | None]]
"""Says which model is behind a remote backend now, or None if that is down."""


class NotCachedError(UnavailableError):
    def __init__(self) -> None:
        super().__init__("this call is not in the cache, which is set to replay; use --cache on")


@dataclass(frozen=True)
class Codec(Generic[T]):
    """A result to JSON and back. What is not `worth_keeping` is returned but not stored."""

    dump: Callable[[T], Any] = lambda result: result
    load: Callable[[Any], T] = lambda stored: stored
    worth_keeping: Callable[[T], bool] = lambda _: True


@dataclass
class _Flight:
    task: asyncio.Task[Any]
    events: Trajectory
    callers: int = 0


class ResultCache:
    """With no `store` it is off, but for a team's members within one question.

    In "replay" mode it runs nothing, and nothing expires.
    """

    def __init__(
        self,
        store: Store | None = None,
        mode: Literal["on", "replay"] = "on",
        expiry_seconds: float = 24 * 3600,
    ) -> None:
        self._store = store
        self._replay = mode == "replay"
        self._expiry_seconds = expiry_seconds
        self._flights: dict[str, _Flight] = {}
        self._warned = False

    async def get(
        self,
        key: Sequence[object],
        make: Callable[[Context], Awaitable[T]],
        context: Context,
        codec: Codec[T] | None = None,
        *,
        expires: bool = False,
        producer: Producer | None = None,
    ) -> T:
        """What `make` gives, or gave before. `key` is all that the result depends on, as JSON.

        Nothing is kept of a call that raises, or that degrades the context that it is handed. With
        no `codec` the result must be JSON. Results from the web are the kind that `expires`. With a
        `producer`, a result that another model made is not used.
        """
        store, shared = self._store, context.memory.results
        if store is None and shared is None:
            return await make(context)
        name = _digest(key)
        if store is None:
            name += f"/{id(shared)}"  # with the cache off, two questions share nothing
        if (flight := self._flights.get(name)) is None:
            # The call belongs to no one caller, so it has a record of its own that all follow.
            apart = replace(context, trajectory=Trajectory(), parent=None)
            work = (
                _once_in_a_team(name, make, apart)
                if store is None
                else self._recall_or_make(
                    store, name, make, apart, codec or Codec(), expires, producer
                )
            )
            flight = self._flights[name] = _Flight(asyncio.create_task(work), apart.trajectory)
        flight.events.follow(relay := Relay(context))
        flight.callers += 1
        try:
            result: T = await asyncio.shield(flight.task)
            return result
        finally:
            relay.close()
            flight.callers -= 1
            if (flight.task.done() or not flight.callers) and self._flights.get(name) is flight:
                del self._flights[name]
                flight.task.cancel()

    async def _recall_or_make(
        self,
        store: Store,
        name: str,
        make: Callable[[Context], Awaitable[T]],
        context: Context,
        codec: Codec[T],
        expires: bool,
        producer: Producer | None,
    ) -> T:
        oldest = time.time() - self._expiry_seconds if expires and not self._replay else 0.0
        maker = await producer(context) if producer and not self._replay else ""
        if entry := await asyncio.to_thread(_recalled, store, name, codec, oldest, maker):
            for note in entry[1]:
                context.record(note)
            return entry[0]
        if self._replay:
            raise NotCachedError
        result = await make(context)
        notes = bodies(context.trajectory, Noted)
        if codec.worth_keeping(result) and not degradations(context.trajectory):
            try:
                await asyncio.to_thread(_keep, store, name, codec, result, notes, maker)
            except orjson.JSONEncodeError:  # text from the web need not be valid Unicode
                pass
            except OSError as error:
                if not self._warned:
                    self._warned = True
                    cause = f"{store.folder} cannot be written ({error.strerror})"
                    context.note("cache", f"Results are not cached: {cause}; set OVL_CACHE_DIR")
        return result


async def _once_in_a_team(
    name: str, make: Callable[[Context], Awaitable[T]], context: Context
) -> T:
    shared = context.memory.results
    assert shared is not None
    if name in shared:
        return shared[name]  # type: ignore[return-value]
    result = await make(context)
    if not degradations(context.trajectory):
        shared[name] = result
    return result


def _digest(key: Sequence[object]) -> str:
    try:
        data = orjson.dumps(key, option=orjson.OPT_SORT_KEYS | orjson.OPT_SERIALIZE_NUMPY)
    except orjson.JSONEncodeError:  # a lone surrogate in a query
        data = ascii(key).encode()
    return hashlib.sha256(data).hexdigest()


def _recalled(
    store: Store, name: str, codec: Codec[T], oldest: float, maker: str | None
) -> tuple[T, list[Noted]] | None:
    if (data := store.read(name)) is None:
        return None
    try:
        entry = orjson.loads(data)
        if entry["made"] < oldest:
            return None
        # While a worker is down, what it last made stands, if it was known who made that.
        if maker != "" and not (entry.get("maker") and maker in (None, entry["maker"])):
            return None
        return codec.load(entry["result"]), [Noted(*note) for note in entry["notes"]]
    except Exception:  # whatever is wrong with an entry, making the result again mends it
        return None


def _keep(
    store: Store, name: str, codec: Codec[T], result: T, notes: list[Noted], maker: str | None
) -> None:
    said = [(note.kind, note.text) for note in notes if note.kind != "retry"]  # a hit has none
    entry = {"made": time.time(), "result": codec.dump(result), "notes": said, "maker": maker}
    store.write(name, orjson.dumps(entry, option=orjson.OPT_SERIALIZE_NUMPY))
