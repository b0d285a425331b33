"""The operations that backends perform, and the generic cache and router wrappers.

An `Operation` record describes one kind of work, such as detection or OCR: the backend method that
does it, how its results are cached, how it is sent to a router, and how `ovl doctor` tests it.
`CachedBackend`, `RemoteBackend`, the router and the doctor all read that record, so none of them
has code of its own for any one operation.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, TypeVar, cast

from openvlharness.backends import probes
from openvlharness.backends.cache import CacheCodec, CacheMissError, ModelIdentifier, ResultCache
from openvlharness.backends.protocols import UNNAMED_OBJECT, join_prompt_labels
from openvlharness.backends.remote import router_calls as calls
from openvlharness.backends.remote import wire
from openvlharness.backends.remote.router import RouterClient
from openvlharness.backends.web.types import ProviderError, SearchHit, SearchHits, WebPage
from openvlharness.base.text import Json
from openvlharness.context import Context
from openvlharness.media.detections import Detections
from openvlharness.media.geometry import Box
from openvlharness.media.image import Image
from openvlharness.media.scene import IntrinsicsList
from openvlharness.media.sound import SoundTrack, SpeechTranscript, SpokenSegment
from openvlharness.media.video import ObjectPrompt, Video

BackendT = TypeVar("BackendT")


@dataclass(frozen=True)
class CacheEntry:
    """How the result of one backend call is cached."""

    arguments: Sequence[object]
    """The call's arguments as JSON values. They end the cache key."""
    codec: CacheCodec[Any]


@dataclass(frozen=True, kw_only=True)
class Operation:
    """One kind of backend work, and how it is cached, routed and health-checked."""

    key: str
    """The name used in configuration and in `build_agent(backends=...)`."""
    method: str = ""
    """The backend's async method. Empty for a tool that has no backend."""
    cache_entry: Callable[..., CacheEntry] | None = None
    """Takes the method's arguments, without the context. None if results are not cached."""
    cache_prefix: str = ""
    """Starts every cache key, so it must never change. The default is `key`."""
    provider_error_kind: str | None = None
    """Set for calls to web providers: results expire, and a replay miss is a `ProviderError`."""
    request: Callable[..., Awaitable[Any]] | None = None
    """The client side of a router call. Takes a `RouterTool`, then the method's arguments.

    If None, the operation runs beside the agent even when there is a router.
    """
    serve: Callable[[calls.RouterCall], Awaitable[calls.RouterResult]] | None = None
    """The server side of a router call."""
    router_group: str | None = None
    """The key in `services.server.limits` that limits concurrent calls on a router."""
    probe: Callable[[Any, Context], Awaitable[str]] | None = None
    """Makes a small real call to a backend for `ovl doctor`, and returns what worked."""

    def cached(
        self,
        backend: BackendT,
        cache: ResultCache,
        identity: Sequence[object],
        identify_model: ModelIdentifier | None = None,
    ) -> BackendT:
        """Wrap a backend in a `CachedBackend`, unless this operation is never cached."""
        if self.cache_entry is None:
            return backend
        return cast(BackendT, CachedBackend(self, backend, cache, identity, identify_model))


@dataclass(eq=False)
class CachedBackend:
    """A backend wrapper that serves one operation's results from the result cache.

    `identity` is everything besides the arguments that results depend on, such as the model and
    its settings. A web provider's identity starts with its name. A backend that calls workers
    has `identify_model`, and its results expire.
    """

    operation: Operation
    backend: Any
    cache: ResultCache
    identity: Sequence[object]
    identify_model: ModelIdentifier | None = None

    def __post_init__(self) -> None:
        setattr(self, self.operation.method, self._call)

    async def _call(self, *args: Any, **kwargs: Any) -> Any:
        operation, method = self.operation, getattr(self.backend, self.operation.method)
        assert operation.cache_entry is not None
        # The methods take the context at different positions, and the cache substitutes its own.
        context = next(arg for arg in (*args, *kwargs.values()) if isinstance(arg, Context))
        entry = operation.cache_entry(
            *(arg for arg in args if arg is not context),
            **{name: arg for name, arg in kwargs.items() if arg is not context},
        )

        def compute(substitute: Context) -> Any:
            return method(
                *(substitute if arg is context else arg for arg in args),
                **{name: substitute if arg is context else arg for name, arg in kwargs.items()},
            )

        try:
            return await self.cache.get(
                (operation.cache_prefix or operation.key, *self.identity, *entry.arguments),
                compute,
                context,
                entry.codec,
                expires=bool(self.identify_model or operation.provider_error_kind),
                identify_model=self.identify_model,
            )
        except CacheMissError as error:
            if operation.provider_error_kind is None:
                raise
            # `auto` picks a provider by the API keys that are set, which may have changed.
            name = self.identity[0]
            hint = f"it was looked up for {name}, so name the backend if another recorded it"
            kind = operation.provider_error_kind
            raise ProviderError(f"{error} ({hint})", "not_cached", kind) from None


class RemoteBackend:
    """A backend that performs one operation by calling the tool `tool_name` on a router."""

    def __init__(self, operation: Operation, router: RouterClient, tool_name: str) -> None:
        assert operation.request is not None
        tool = calls.RouterTool(router, tool_name)
        setattr(self, operation.method, partial(operation.request, tool))


def image_operation(
    key: str,
    method: str,
    encode: Callable[[Any], Any],
    decode: Callable[[Any, Image], Any],
    **fields: Any,
) -> Operation:
    """Describe a cached, routed operation whose backend method takes one image.

    `encode` converts a result to JSON, and `decode` converts that JSON and the image back.
    `fields` set or override any other fields of the `Operation`.
    """

    def cache_entry(image: Image) -> CacheEntry:
        return CacheEntry((image.id,), CacheCodec(encode, lambda data: decode(data, image)))

    operation = Operation(
        key=key,
        method=method,
        cache_entry=cache_entry,
        request=partial(calls.request_for_image, decode),
        serve=partial(calls.serve_for_image, method, encode),
    )
    return replace(operation, **fields)


def _detections_codec(image: Image, phrase: str) -> CacheCodec[Detections]:
    decode = partial(wire.decode_detections, image=image, phrase=phrase)
    return CacheCodec(wire.encode_detections, decode)


def _grounding_entry(image: Image, phrase: str) -> CacheEntry:
    return CacheEntry((image.id, phrase), _detections_codec(image, phrase))


def _masks_entry(found: Detections) -> CacheEntry:
    arguments = found.image.id, found.query, wire.encode_detections(found)
    return CacheEntry(arguments, _detections_codec(found.image, found.query))


def _outlines_entry(image: Image, seeds: Sequence[ObjectPrompt]) -> CacheEntry:
    codec = _detections_codec(image, join_prompt_labels(seeds))
    return CacheEntry((image.id, wire.encode_targets(seeds)), codec)


def _speech_entry(sound: SoundTrack) -> CacheEntry:
    def load(stored: Json) -> SpeechTranscript:
        segments = tuple(SpokenSegment(**each) for each in stored["segments"])
        return SpeechTranscript(sound.name, segments, stored["language"], stored["model"])

    return CacheEntry((sound.id,), CacheCodec(SpeechTranscript.to_dict, load))


def _counting_entry(image: Image, examples: Sequence[Box]) -> CacheEntry:
    return CacheEntry((image.id, list(examples)), _detections_codec(image, UNNAMED_OBJECT))


def _tracking_entry(
    video: Video, frames: Sequence[int], targets: Sequence[str | ObjectPrompt], masks: bool = False
) -> CacheEntry:
    codec = CacheCodec(wire.encode_tracks, partial(wire.decode_tracks, video=video))
    arguments = video.id, list(map(int, frames)), wire.encode_targets(targets), masks
    return CacheEntry(arguments, codec)


def _all_views_registered(result: Any) -> bool:
    """Registration is partly random, so a result that left out a view is not worth caching."""
    return not result.unregistered


def _poses_entry(images: Sequence[Image]) -> CacheEntry:
    decode = partial(wire.decode_poses, images=images)
    codec = CacheCodec(wire.encode_poses, decode, _all_views_registered)
    return CacheEntry([image.id for image in images], codec)


def _scene_entry(images: Sequence[Image], intrinsics: IntrinsicsList | None = None) -> CacheEntry:
    decode = partial(wire.decode_scene, images=images)
    codec = CacheCodec(wire.encode_scene, decode, _all_views_registered)
    matrices = [None if matrix is None else matrix.tolist() for matrix in intrinsics or ()]
    return CacheEntry(([image.id for image in images], matrices if any(matrices) else None), codec)


def _decode_hits(stored: Json) -> SearchHits:
    entries = (
        SearchHit(entry["title"], entry["url"], tuple(entry["details"]), tuple(entry["pictures"]))
        for entry in stored["entries"]
    )
    return SearchHits(tuple(entries), stored["notice"])


_HITS_CODEC = CacheCodec[SearchHits](asdict, _decode_hits, lambda hits: not hits.shortfalls)
_PAGE_CODEC = CacheCodec[WebPage](asdict, lambda stored: WebPage(**stored))

# The operations of the built-in tools.
GROUNDING = Operation(
    key="grounding",
    method="detect",
    cache_entry=_grounding_entry,
    cache_prefix="CachedDetector",
    request=calls.request_detections,
    serve=calls.serve_grounding,
    router_group="dino",
    probe=probes.probe_detector,
)
OCR = image_operation(
    "ocr",
    "read",
    wire.encode_transcript,
    wire.decode_transcript,
    cache_prefix="CachedReader",
    router_group="ocr",
    probe=probes.probe_ocr,
)
DEPTH = image_operation(
    "depth",
    "estimate",
    lambda depth: wire.encode_depth(depth) | wire.encode_calibration(depth),
    wire.decode_depth,
    cache_prefix="CachedDepth",
    serve=calls.serve_depth,
    router_group="depth",
    probe=probes.probe_depth,
)
CAMERA_POSE = Operation(
    key="camera_pose",
    method="locate",
    cache_entry=_poses_entry,
    cache_prefix="CachedPoses",
    request=calls.request_poses,
    serve=calls.serve_poses,
    router_group="depth",
    probe=probes.probe_poses,
)
SPEECH = Operation(
    key="speech", method="transcribe", cache_entry=_speech_entry, probe=probes.probe_transcriber
)
# An agent zooms by itself, since that costs less than sending the image.
ZOOM = Operation(key="zoom", serve=calls.serve_zoom)
TEXT_SEARCH = Operation(
    key="text_search",
    method="search",
    request=calls.request_text_search,
    serve=calls.serve_text_search,
    router_group="search",
    probe=probes.probe_text_search,
)
IMAGE_SEARCH = Operation(
    key="image_search",
    method="match",
    request=calls.request_image_search,
    serve=calls.serve_image_search,
    router_group="search",
    probe=probes.probe_image_search,
)
WEB_VISIT = Operation(
    key="web_visit",
    method="visit",
    request=calls.request_visit,
    serve=calls.serve_visit,
    router_group="webpage",
    probe=probes.probe_web_visit,
)
CODING = Operation(
    key="coding",
    method="write",
    request=calls.request_script,
    serve=calls.serve_script,
    router_group="coding",
    probe=probes.probe_code_writer,
)

# Operations with no tool of their own. A router serves masks through its grounding tool, and the
# others on the workers' routes (see `remote.workers`).
MASKS = Operation(
    key="masks",
    method="segment",
    cache_entry=_masks_entry,
    cache_prefix="CachedSegmenter",
    request=calls.request_masks,
    probe=probes.probe_segmenter,
)
OUTLINES = Operation(
    key="outlines", method="outline", cache_entry=_outlines_entry, cache_prefix="CachedOutliner"
)
COUNTING = Operation(
    key="counting", method="count", cache_entry=_counting_entry, probe=probes.probe_counter
)
TRACKING = Operation(
    key="tracking",
    method="track",
    cache_entry=_tracking_entry,
    cache_prefix="CachedTracker",
    probe=probes.probe_tracker,
)
RECONSTRUCT = Operation(
    key="reconstruct",
    method="reconstruct",
    cache_entry=_scene_entry,
    cache_prefix="CachedReconstructor",
    probe=probes.probe_reconstructor,
)
SUPPORTING_OPERATIONS = MASKS, OUTLINES, COUNTING, TRACKING, RECONSTRUCT

# The web tools cache each provider call, not the summarised result.
SEARCH_HITS = Operation(
    key="search_hits",
    method="hits",
    cache_entry=lambda query, search_type: CacheEntry((search_type, query), _HITS_CODEC),
    cache_prefix="KeptSearches",
    provider_error_kind="search",
)
SIMILAR_IMAGES = Operation(
    key="similar_images",
    method="find_similar",
    cache_entry=lambda image: CacheEntry((image.id,), _HITS_CODEC),
    cache_prefix="KeptLookalikes",
    provider_error_kind="search",
)
WEB_PAGE = Operation(
    key="web_page",
    method="page",
    cache_entry=lambda url: CacheEntry((url,), _PAGE_CODEC),
    cache_prefix="KeptPages",
    provider_error_kind="fetch",
)
