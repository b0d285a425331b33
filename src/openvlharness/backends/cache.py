"""The result cache: an on-disk LRU store, with deduplication of concurrent identical calls.

Each entry is one file, `v1/<2 hex digits>/<64 hex digits>`, that holds a CRC-32 and then the data.
Its modification time is its last use. There are no locks, so any processes may share the directory.
A change to this layout, or to what entries hold, needs a new `CACHE_FORMAT_VERSION`.
"""

from __future__ import annotations

import asyncio
import hashlib
import os
import time
import zlib
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import orjson

from openvlharness.backends.protocols import DETECTOR_FALLBACK_NOTE
from openvlharness.base.errors import UnavailableError
from openvlharness.base.files import write_atomically
from openvlharness.context import Context
from openvlharness.trajectory.events import (
    NoteRecorded,
    Trajectory,
    TrajectoryEvent,
    events_of_type,
    find_degradations,
)

T = TypeVar("T")
ModelIdentifier = Callable[[Context], Awaitable[str | None]]
"""Returns which model a remote backend serves now, or None if its server is down."""

CACHE_FORMAT_VERSION = 1
BLOCK_BYTES = 4096  # the disk space that even the smallest file takes
EVICTION_HEADROOM = 0.1  # the fraction of the capacity that may be written between evictions
STALE_PARTIAL_SECONDS = 3600


class CacheStore:
    """A size-limited store of bytes on disk that evicts the least recently used entries.

    Its methods block, so call them off the event loop.
    """

    def __init__(self, folder: Path, capacity: int) -> None:
        self.folder = folder / f"v{CACHE_FORMAT_VERSION}"
        self._capacity = capacity

    def read(self, key: str) -> bytes | None:
        """Return the data of an entry, or None if it is absent, unreadable or corrupt."""
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        if stored[:4] != _checksum(data := stored[4:]):
            return None
        with suppress(OSError):  # a read-only cache still serves results
            os.utime(self._path(key))
        return data

    def write(self, key: str, data: bytes) -> None:
        """Store an entry atomically, unless it is larger than the eviction headroom."""
        blocks, headroom = _block_count(4 + len(data)), self._capacity * EVICTION_HEADROOM
        if blocks * BLOCK_BYTES > headroom:
            return
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(self._path(key), _checksum(data) + data)
        # Every process appends a byte for each block that it writes, so all know when to evict.
        with (self.folder / "written").open("ab", buffering=0) as counter:
            counter.write(bytes(blocks))
            if os.fstat(counter.fileno()).st_size * BLOCK_BYTES > headroom:
                counter.truncate(0)
                self._evict()

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / key

    def _evict(self) -> None:
        """Delete the least recently used entries, and files left by interrupted writes."""
        entries, stale_before = [], time.time() - STALE_PARTIAL_SECONDS
        for path in self.folder.glob("[0-9a-f][0-9a-f]/*"):
            with suppress(OSError):  # another process may be evicting too
                status = path.stat()
                if len(path.name) == 64:
                    entries.append((status.st_mtime_ns, _block_count(status.st_size), path))
                elif path.suffix == ".partial" and status.st_mtime < stale_before:
                    path.unlink()
        remaining = self._capacity * (1 - EVICTION_HEADROOM)
        for _, blocks, path in sorted(entries, reverse=True):
            if (remaining := remaining - blocks * BLOCK_BYTES) < 0:
                with suppress(OSError):
                    path.unlink()


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4)


def _block_count(size: int) -> int:
    return -(-size // BLOCK_BYTES)


class EventRelay:
    """An event listener that copies another trajectory's events into `context` until closed."""

    def __init__(self, context: Context) -> None:
        self._contexts: dict[int | None, Context] = {None: context}

    def __call__(self, event: TrajectoryEvent) -> None:
        if (context := self._contexts.get(event.parent)) is None:
            return
        body = event.body
        once_per_answer = isinstance(body, NoteRecorded) and body.kind == DETECTOR_FALLBACK_NOTE
        if not (once_per_answer and body in events_of_type(context.trajectory, NoteRecorded)):
            self._contexts[event.id] = context.begin_event(body)

    def close(self) -> None:
        self._contexts = {}


class CacheMissError(UnavailableError):
    """Raised in replay mode for a call whose result was never cached."""

    def __init__(self) -> None:
        super().__init__("this call is not in the cache, which is set to replay; use --cache on")


@dataclass(frozen=True)
class CacheCodec(Generic[T]):
    """The functions that convert one type of result to JSON for the cache, and back."""

    dump: Callable[[T], Any] = lambda result: result
    load: Callable[[Any], T] = lambda stored: stored
    should_store: Callable[[T], bool] = lambda _: True
    """A result for which this is false is returned, but not stored."""


@dataclass
class _InFlightCall:
    """A running computation that concurrent identical calls share."""

    task: asyncio.Task[Any]
    events: Trajectory
    callers: int = 0


class ResultCache:
    """A cache of backend results, in which concurrent identical calls run only once.

    Without a `store`, results are shared only among a team's members within one question. In
    "replay" mode nothing is computed and nothing expires.
    """

    def __init__(
        self,
        store: CacheStore | None = None,
        mode: Literal["on", "off", "replay"] = "on",
        expiry_seconds: float = 24 * 3600,
    ) -> None:
        self._store = store
        self._replay = mode == "replay"
        self._expiry_seconds = expiry_seconds
        self._in_flight: dict[str, _InFlightCall] = {}
        self._warned = False

    async def get(
        self,
        key: Sequence[object],
        compute: Callable[[Context], Awaitable[T]],
        context: Context,
        codec: CacheCodec[T] | None = None,
        *,
        expires: bool = False,
        identify_model: ModelIdentifier | None = None,
    ) -> T:
        """Return the cached result for `key`, or compute and cache it.

        `key` holds, as JSON values, everything that the result depends on. A call that raises or
        records a degradation is not cached. Without a `codec` the result must be JSON. Set
        `expires` for results that go stale, such as web pages. With `identify_model`, a result that
        came from a different model is not reused.
        """
        if self._store is not None:
            name, codec = _hash_key(key), codec or CacheCodec()
            work = partial(self._load_or_compute, name, compute, codec, expires, identify_model)
        elif (shared := context.memory.shared_results) is not None:
            name = f"{_hash_key(key)}/{id(shared)}"  # two questions share nothing
            work = partial(_compute_once_per_team, shared, name, compute)
        else:
            return await compute(context)
        return await self._deduplicate(name, work, context)

    async def _deduplicate(
        self, name: str, work: Callable[[Context], Coroutine[Any, Any, T]], context: Context
    ) -> T:
        """Start `work`, or join the call of this name that is running already."""
        if (flight := self._in_flight.get(name)) is None:
            # The call is shared, so it records to its own trajectory, which every caller follows.
            detached = replace(context, trajectory=Trajectory(), parent=None)
            flight = _InFlightCall(asyncio.create_task(work(detached)), detached.trajectory)
            self._in_flight[name] = flight
        flight.events.follow(relay := EventRelay(context))
        flight.callers += 1
        try:
            result: T = await asyncio.shield(flight.task)
            return result
        finally:
            relay.close()
            flight.callers -= 1
            if (flight.task.done() or not flight.callers) and self._in_flight.get(name) is flight:
                del self._in_flight[name]
                flight.task.cancel()

    async def _load_or_compute(
        self,
        name: str,
        compute: Callable[[Context], Awaitable[T]],
        codec: CacheCodec[T],
        expires: bool,
        identify_model: ModelIdentifier | None,
        context: Context,
    ) -> T:
        store = self._store
        assert store is not None
        oldest = time.time() - self._expiry_seconds if expires and not self._replay else 0.0
        model = await identify_model(context) if identify_model and not self._replay else ""
        if entry := await asyncio.to_thread(_read_entry, store, name, codec, oldest, model):
            result, notes = entry
            for note in notes:
                context.record(note)
            return result
        if self._replay:
            raise CacheMissError
        result = await compute(context)
        notes = events_of_type(context.trajectory, NoteRecorded)
        if codec.should_store(result) and not find_degradations(context.trajectory):
            try:
                await asyncio.to_thread(
                    lambda: store.write(name, _encode_entry(codec.dump(result), notes, model))
                )
            except orjson.JSONEncodeError:  # text from the web need not be valid Unicode
                pass
            except OSError as error:
                if not self._warned:
                    self._warned = True
                    cause = f"{store.folder} cannot be written ({error.strerror})"
                    context.note("cache", f"Results are not cached: {cause}; set OVL_CACHE_DIR")
        return result


async def _compute_once_per_team(
    shared: dict[str, object],
    name: str,
    compute: Callable[[Context], Awaitable[T]],
    context: Context,
) -> T:
    """Share a result among a team's members through their memory, when the disk cache is off."""
    if name in shared:
        return shared[name]  # type: ignore[return-value]
    result = await compute(context)
    if not find_degradations(context.trajectory):
        shared[name] = result
    return result


def _hash_key(key: Sequence[object]) -> str:
    try:
        data = orjson.dumps(key, option=orjson.OPT_SORT_KEYS | orjson.OPT_SERIALIZE_NUMPY)
    except orjson.JSONEncodeError:  # a lone surrogate in a query
        data = ascii(key).encode()
    return hashlib.sha256(data).hexdigest()


def _read_entry(
    store: CacheStore, name: str, codec: CacheCodec[T], oldest: float, model: str | None
) -> tuple[T, list[NoteRecorded]] | None:
    """Load a cached result and its notes, unless it is missing, expired or from another model.

    `model` is empty when the model is not to be checked.
    """
    if (data := store.read(name)) is None:
        return None
    try:
        entry = orjson.loads(data)
        if entry["made"] < oldest:
            return None
        # While a worker is down (None), its last result is used, if the model was known.
        if model != "" and not (entry.get("maker") and model in (None, entry["maker"])):
            return None
        return codec.load(entry["result"]), [NoteRecorded(*note) for note in entry["notes"]]
    except Exception:  # whatever is wrong with an entry, recomputing replaces it
        return None


def _encode_entry(result: object, notes: list[NoteRecorded], model: str | None) -> bytes:
    # A cache hit involves no retries, so those notes are not replayed.
    replayed = [(note.kind, note.text) for note in notes if note.kind != "retry"]
    entry = {"made": time.time(), "result": result, "notes": replayed, "maker": model}
    return orjson.dumps(entry, option=orjson.OPT_SERIALIZE_NUMPY)
