"""The on-disk result cache, with de-duplication of calls in flight, and the caching wrappers
around backends.
"""

from __future__ import annotations

import asyncio
import hashlib
import os
import time
import zlib
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

import orjson

from openvlharness.backends.protocols import (
    DETECTOR_FALLBACK_NOTE,
    DepthEstimator,
    Detector,
    PoseEstimator,
    PromptedSegmenter,
    Reconstructor,
    Segmenter,
    TextReader,
    Tracker,
    join_prompt_labels,
)
from openvlharness.backends.remote import wire
from openvlharness.backends.web.types import (
    PageSource,
    ProviderError,
    ReverseSearchEngine,
    SearchEngine,
    SearchHit,
    SearchHits,
    SearchType,
    WebPage,
)
from openvlharness.base.errors import UnavailableError
from openvlharness.base.files import write_atomically
from openvlharness.base.text import Json
from openvlharness.context import Context
from openvlharness.media.cameras import CameraPoses, DepthMap
from openvlharness.media.detections import Detections, Transcript
from openvlharness.media.image import Image
from openvlharness.media.scene import IntrinsicsList, ReconstructedScene
from openvlharness.media.video import ObjectPrompt, Video, VideoTracks
from openvlharness.trajectory.events import (
    NoteRecorded,
    Trajectory,
    TrajectoryEvent,
    events_of_type,
    find_degradations,
)

# MERGED The cache's files: one for each entry, and no lock, so any processes may share the folder.
# MERGED
# MERGED An entry is `v1/<2 digits>/<64 digits>`, and holds a CRC-32 and then its data. Its modification time
# MERGED is its last use. A change to this, or to what entries hold, needs a new `FORMAT_VERSION`.


CACHE_FORMAT_VERSION = 1
BLOCK_BYTES = 4096  # the least that a file takes up
EVICTION_HEADROOM = 0.1  # the share of the capacity that may be written between two sweeps
STALE_PARTIAL_SECONDS = 3600


class CacheStore:
    """Least recently used out first. Its methods block, so call them off the event loop."""

    def __init__(self, folder: Path, capacity: int) -> None:
        self.folder = folder / f"v{CACHE_FORMAT_VERSION}"
        self._capacity = capacity

    def read(self, key: str) -> bytes | None:
        """None if the entry is absent, unreadable or damaged."""
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        if stored[:4] != _checksum(data := stored[4:]):
            return None
        with suppress(OSError):  # a read-only cache still answers
            os.utime(self._path(key))
        return data

    def write(self, key: str, data: bytes) -> None:
        blocks, headroom = _block_count(4 + len(data)), self._capacity * EVICTION_HEADROOM
        if blocks * BLOCK_BYTES > headroom:
            return
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(self._path(key), _checksum(data) + data)
        # Every process appends a byte for each block that it writes, so all know when to sweep.
        with (self.folder / "written").open("ab", buffering=0) as tally:
            tally.write(bytes(blocks))
            if os.fstat(tally.fileno()).st_size * BLOCK_BYTES > headroom:
                tally.truncate(0)
                self._evict()

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / key

    def _evict(self) -> None:
        entries = []
        for path in self.folder.glob("[0-9a-f][0-9a-f]/*"):
            with suppress(OSError):  # another process may be sweeping too
                status = path.stat()
                if len(path.name) == 64:
                    entries.append((status.st_mtime_ns, _block_count(status.st_size), path))
                elif (
                    path.suffix == ".partial"
                    and time.time() - status.st_mtime > STALE_PARTIAL_SECONDS
                ):
                    path.unlink()
        room = self._capacity * (1 - EVICTION_HEADROOM)
        for _, blocks, path in sorted(entries, reverse=True):
            if (room := room - blocks * BLOCK_BYTES) < 0:
                with suppress(OSError):
                    path.unlink()


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4)


def _block_count(size: int) -> int:
    return -(-size // BLOCK_BYTES)


class EventRelay:
    """A listener that records another trajectory's events under `context`, until it is closed."""

    def __init__(self, context: Context) -> None:
        self._contexts: dict[int | None, Context] = {None: context}

    def __call__(self, event: TrajectoryEvent) -> None:
        if (context := self._contexts.get(event.parent)) is None:
            return
        body = event.body
        once = isinstance(body, NoteRecorded) and body.kind == DETECTOR_FALLBACK_NOTE
        if not (once and body in events_of_type(context.trajectory, NoteRecorded)):
            self._contexts[event.id] = context.begin_event(body)

    def close(self) -> None:
        self._contexts = {}


T = TypeVar("T")
Producer = Callable[[Context], Awaitable[str | None]]
"""Says which model is behind a remote backend now, or None if that is down."""


class CacheMissError(UnavailableError):
    def __init__(self) -> None:
        super().__init__("this call is not in the cache, which is set to replay; use --cache on")


@dataclass(frozen=True)
class CacheCodec(Generic[T]):
    """A result to JSON and back. What is not `worth_keeping` is returned but not stored."""

    dump: Callable[[T], Any] = lambda result: result
    load: Callable[[Any], T] = lambda stored: stored
    should_store: Callable[[T], bool] = lambda _: True


@dataclass
class _InFlightCall:
    task: asyncio.Task[Any]
    events: Trajectory
    callers: int = 0


class ResultCache:
    """With no `store` it is off, but for a team's members within one question.

    In "replay" mode it runs nothing, and nothing expires.
    """

    def __init__(
        self,
        store: CacheStore | None = None,
        mode: Literal["on", "replay"] = "on",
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
        producer: Producer | None = None,
    ) -> T:
        """What `make` gives, or gave before. `key` is all that the result depends on, as JSON.

        Nothing is kept of a call that raises, or that degrades the context that it is handed. With
        no `codec` the result must be JSON. Results from the web are the kind that `expires`. With a
        `producer`, a result that another model made is not used.
        """
        store, shared = self._store, context.memory.shared_results
        if store is None and shared is None:
            return await compute(context)
        name = _hash_key(key)
        if store is None:
            name += f"/{id(shared)}"  # with the cache off, two questions share nothing
        if (flight := self._in_flight.get(name)) is None:
            # The call belongs to no one caller, so it has a record of its own that all follow.
            apart = replace(context, trajectory=Trajectory(), parent=None)
            work = (
                _compute_once_per_team(name, compute, apart)
                if store is None
                else self._load_or_compute(
                    store, name, compute, apart, codec or CacheCodec(), expires, producer
                )
            )
            flight = self._in_flight[name] = _InFlightCall(
                asyncio.create_task(work), apart.trajectory
            )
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
        store: CacheStore,
        name: str,
        make: Callable[[Context], Awaitable[T]],
        context: Context,
        codec: CacheCodec[T],
        expires: bool,
        producer: Producer | None,
    ) -> T:
        oldest = time.time() - self._expiry_seconds if expires and not self._replay else 0.0
        maker = await producer(context) if producer and not self._replay else ""
        if entry := await asyncio.to_thread(_read_entry, store, name, codec, oldest, maker):
            for note in entry[1]:
                context.record(note)
            return entry[0]
        if self._replay:
            raise CacheMissError
        result = await make(context)
        notes = events_of_type(context.trajectory, NoteRecorded)
        if codec.should_store(result) and not find_degradations(context.trajectory):
            try:
                await asyncio.to_thread(_write_entry, store, name, codec, result, notes, maker)
            except orjson.JSONEncodeError:  # text from the web need not be valid Unicode
                pass
            except OSError as error:
                if not self._warned:
                    self._warned = True
                    cause = f"{store.folder} cannot be written ({error.strerror})"
                    context.note("cache", f"Results are not cached: {cause}; set OVL_CACHE_DIR")
        return result


async def _compute_once_per_team(
    name: str, make: Callable[[Context], Awaitable[T]], context: Context
) -> T:
    shared = context.memory.shared_results
    assert shared is not None
    if name in shared:
        return shared[name]  # type: ignore[return-value]
    result = await make(context)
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
    store: CacheStore, name: str, codec: CacheCodec[T], oldest: float, maker: str | None
) -> tuple[T, list[NoteRecorded]] | None:
    if (data := store.read(name)) is None:
        return None
    try:
        entry = orjson.loads(data)
        if entry["made"] < oldest:
            return None
        # While a worker is down, what it last made stands, if it was known who made that.
        if maker != "" and not (entry.get("maker") and maker in (None, entry["maker"])):
            return None
        return codec.load(entry["result"]), [NoteRecorded(*note) for note in entry["notes"]]
    except Exception:  # whatever is wrong with an entry, making the result again mends it
        return None


def _write_entry(
    store: CacheStore,
    name: str,
    codec: CacheCodec[T],
    result: T,
    notes: list[NoteRecorded],
    maker: str | None,
) -> None:
    said = [(note.kind, note.text) for note in notes if note.kind != "retry"]  # a hit has none
    entry = {"made": time.time(), "result": codec.dump(result), "notes": said, "maker": maker}
    store.write(name, orjson.dumps(entry, option=orjson.OPT_SERIALIZE_NUMPY))


BackendT = TypeVar("BackendT")


@dataclass(frozen=True)
class CachedBackend(Generic[BackendT]):
    """`identity` tells `backend` from every other one: its model, its settings, our version.

    A backend that calls workers has a `producer`, and its results expire.
    """

    backend: BackendT
    cache: ResultCache
    identity: str
    producer: Producer | None = None
    key_prefix: ClassVar[str]
    """Part of every stored key, so it stays the same if the class is renamed."""

    async def _get(
        self,
        arguments: Sequence[object],
        make: Callable[[Context], Awaitable[T]],
        codec: CacheCodec[T],
        context: Context,
    ) -> T:
        key = (self.key_prefix, self.identity, *arguments)
        remote = self.producer
        return await self.cache.get(
            key, make, context, codec, expires=bool(remote), producer=remote
        )


class CachedDetector(CachedBackend[Detector]):
    key_prefix = "CachedDetector"

    async def detect(self, image: Image, phrase: str, context: Context) -> Detections:
        make = partial(self.backend.detect, image, phrase)
        return await self._get((image.id, phrase), make, detections_codec(image, phrase), context)


class CachedSegmenter(CachedBackend[Segmenter]):
    key_prefix = "CachedSegmenter"

    async def segment(self, found: Detections, context: Context) -> Detections:
        arguments = (found.image.id, found.query, wire.encode_detections(found))
        make = partial(self.backend.segment, found)
        return await self._get(arguments, make, detections_codec(found.image, found.query), context)


class CachedTextReader(CachedBackend[TextReader]):
    key_prefix = "CachedReader"

    async def read(self, image: Image, context: Context) -> Transcript:
        codec = CacheCodec(wire.encode_transcript, partial(wire.decode_transcript, image=image))
        return await self._get((image.id,), partial(self.backend.read, image), codec, context)


class CachedDepthEstimator(CachedBackend[DepthEstimator]):
    key_prefix = "CachedDepth"

    async def estimate(self, image: Image, context: Context) -> DepthMap:
        codec = CacheCodec(_encode_calibrated_depth, partial(wire.decode_depth, image=image))
        return await self._get((image.id,), partial(self.backend.estimate, image), codec, context)


class CachedPoseEstimator(CachedBackend[PoseEstimator]):
    key_prefix = "CachedPoses"

    async def locate(self, images: Sequence[Image], context: Context) -> CameraPoses:
        """Placing views is partly random, so a result that left one out is not kept."""
        read = partial(wire.decode_poses, images=images)
        codec = CacheCodec(wire.encode_poses, read, lambda cameras: not cameras.unregistered)
        make = partial(self.backend.locate, images)
        return await self._get([image.id for image in images], make, codec, context)


def _encode_calibrated_depth(depth: DepthMap) -> Json:
    return wire.encode_depth(depth) | wire.encode_calibration(depth)


def detections_codec(image: Image, phrase: str) -> CacheCodec[Detections]:
    return CacheCodec(
        wire.encode_detections, partial(wire.decode_detections, image=image, phrase=phrase)
    )


class CachedReconstructor(CachedBackend[Reconstructor]):
    key_prefix = "CachedReconstructor"

    async def reconstruct(
        self, images: Sequence[Image], context: Context, intrinsics: IntrinsicsList | None = None
    ) -> ReconstructedScene:
        """Placing views is partly random, so a result that left one out is not kept."""
        read = partial(wire.decode_scene, images=images)
        codec = CacheCodec(wire.encode_scene, read, lambda scene: not scene.unregistered)
        lenses = [None if lens is None else lens.tolist() for lens in intrinsics or ()]
        arguments = ([image.id for image in images], lenses if any(lenses) else None)
        make = partial(self.backend.reconstruct, images, intrinsics=intrinsics)
        return await self._get(arguments, make, codec, context)


class CachedPromptedSegmenter(CachedBackend[PromptedSegmenter]):
    key_prefix = "CachedOutliner"

    async def outline(
        self, image: Image, seeds: Sequence[ObjectPrompt], context: Context
    ) -> Detections:
        make = partial(self.backend.outline, image, seeds)
        arguments = (image.id, wire.encode_targets(seeds))
        return await self._get(
            arguments, make, detections_codec(image, join_prompt_labels(seeds)), context
        )


class CachedTracker(CachedBackend[Tracker]):
    key_prefix = "CachedTracker"

    async def track(
        self,
        video: Video,
        frames: Sequence[int],
        targets: Sequence[str | ObjectPrompt],
        context: Context,
        *,
        masks: bool = False,
    ) -> VideoTracks:
        codec = CacheCodec(wire.encode_tracks, partial(wire.decode_tracks, video=video))
        arguments = (video.id, list(map(int, frames)), wire.encode_targets(targets), masks)
        make = partial(self.backend.track, video, frames, targets, masks=masks)
        return await self._get(arguments, make, codec, context)


ProviderT = TypeVar("ProviderT")


def _decode_hits(stored: Json) -> SearchHits:
    entries = (
        SearchHit(entry["title"], entry["url"], tuple(entry["details"]), tuple(entry["pictures"]))
        for entry in stored["entries"]
    )
    return SearchHits(tuple(entries), stored["notice"])


HITS_CODEC = CacheCodec[SearchHits](asdict, _decode_hits, lambda hits: not hits.shortfalls)
PAGE_CODEC = CacheCodec[WebPage](asdict, lambda stored: WebPage(**stored))


@dataclass(frozen=True)
class CachedProvider(Generic[ProviderT]):
    """The backend's `name` and its `identity` tell this provider's results from any other's."""

    provider: ProviderT
    cache: ResultCache
    name: str
    identity: object
    key_prefix: ClassVar[str]
    """Part of every stored key, so it stays the same if the class is renamed."""
    kind: ClassVar[str] = "search"

    async def _get(
        self,
        arguments: Sequence[object],
        make: Callable[[Context], Awaitable[T]],
        codec: CacheCodec[T],
        context: Context,
    ) -> T:
        key = self.key_prefix, self.name, self.identity, *arguments
        try:
            return await self.cache.get(key, make, context, codec, expires=True)
        except CacheMissError as error:
            # `auto` goes by the keys that are set, so it may have meant another when recording.
            hint = f"it was looked up for {self.name}, so name the backend if another recorded it"
            raise ProviderError(f"{error} ({hint})", "not_cached", self.kind) from None


class CachedSearchEngine(CachedProvider[SearchEngine]):
    key_prefix = "KeptSearches"

    async def hits(self, query: str, search_type: SearchType, context: Context) -> SearchHits:
        make = partial(self.provider.hits, query, search_type)
        return await self._get((search_type, query), make, HITS_CODEC, context)


class CachedReverseSearchEngine(CachedProvider[ReverseSearchEngine]):
    key_prefix = "KeptLookalikes"

    async def find_similar(self, image: Image, context: Context) -> SearchHits:
        return await self._get(
            (image.id,), partial(self.provider.find_similar, image), HITS_CODEC, context
        )


class CachedPageSource(CachedProvider[PageSource]):
    key_prefix = "KeptPages"
    kind = "fetch"

    async def page(self, url: str, context: Context) -> WebPage:
        return await self._get((url,), partial(self.provider.page, url), PAGE_CODEC, context)
