"""The backends beneath the code agent's `tools.SAM3` and `tools.Reconstruct`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from openvlharness.backends.detection.sam3 import Sam3Video
from openvlharness.backends.geometry import multiview
from openvlharness.backends.geometry.colmap import ColmapPoseEstimator, require_colmap
from openvlharness.backends.geometry.multiview import Network
from openvlharness.backends.geometry.stereo import Stereo, require_stereo
from openvlharness.backends.protocols import (
    Detector,
    LimitedReconstructor,
    LimitedTracker,
    PromptedSegmenter,
    Reconstructor,
    Segmenter,
    Tracker,
)
from openvlharness.backends.remote import workers as clients
from openvlharness.backends.tracking import DetectionTracker
from openvlharness.base.errors import ConfigError, MissingExtraError
from openvlharness.base.settings import ConfigSection
from openvlharness.bootstrap import vision
from openvlharness.bootstrap.backends import cache_identity, router_connection, with_cache_identity
from openvlharness.bootstrap.context import BuildContext, find_plugin_backend, uses_plugin_backend
from openvlharness.bootstrap.tools import enabled_tools, resolve_backend
from openvlharness.config.schema import ToolsSection
from openvlharness.config.tools import GroundingToolSection, ReconstructSection, Sam3Section
from openvlharness.runtime import Runtime

RECONSTRUCTION_ENGINES = {
    "depth_anything_3": multiview.DA3_ENGINE,
    "pi3": multiview.PI3_ENGINE,
    "mapanything": multiview.MAP_ANYTHING_ENGINE,
}
WORKER_TIMEOUT_SECONDS = 600  # for a call to a worker


@dataclass(frozen=True)
class SpatialBackends:
    """Each is None if its tool is off. `off` says why, for a default one that cannot run here.

    A tracker that is not `for_every_frame` takes seconds for each, so give it a thinned few.
    """

    detector: Detector | None = None
    segmenter: Segmenter | None = None
    outliner: PromptedSegmenter | None = None
    tracker: Tracker | None = None
    reconstructor: Reconstructor | None = None
    tracks_every_frame: bool = False
    max_track_frames: int = 1000
    max_views: int = 64
    off: dict[str, str] = field(default_factory=dict)


def build_spatial_backends(parts: BuildContext, *, optional: bool = False) -> SpatialBackends:
    """What was named and cannot run here raises `ConfigError`, unless all of it is `optional`."""
    tools, backends, off = enabled_tools(parts), parts.backends, {}
    named, spatial, reconstructor = (
        parts.config.capabilities.tools is not None,
        SpatialBackends(),
        None,
    )
    try:
        spatial = _build_object_backends(tools.grounding, parts) if tools.grounding else spatial
    except ConfigError as error:
        if named and not optional:
            raise
        off["grounding"] = str(error)
    try:
        if backend := resolve_reconstructor(parts):
            reconstructor = LimitedReconstructor(backend, backends.reconstruct.max_frames)
    except ConfigError as error:
        if (named or backends.reconstruct.engine != "stereo") and not optional:
            raise
        off["reconstruct"] = str(error)
    return replace(
        spatial,
        tracker=spatial.tracker and LimitedTracker(spatial.tracker, backends.tracking.max_frames),
        reconstructor=reconstructor,
        max_track_frames=backends.tracking.max_frames,
        max_views=backends.reconstruct.max_frames,
        off=off,
    )


def resolve_reconstructor(parts: BuildContext) -> Reconstructor | None:
    """The caller's own, or else the router's, or else ours behind the cache. None if it is off."""
    tools, settings = enabled_tools(parts), parts.backends.reconstruct
    if not (tools.depth or tools.camera_pose):
        return None
    if own := parts.custom_backends.get("reconstruct"):
        return own  # type: ignore[no-any-return]
    if client := parts.config.services.client:
        otherwise = None
        with suppress(MissingExtraError):
            otherwise = _build_stereo(tools, parts) if settings.engine == "stereo" else None
        return clients.ReconstructWorker(router_connection(client, parts), otherwise)
    if settings.server_url or settings.engine != "stereo":
        backend = build_reconstructor(settings, parts.runtime)
        return _with_cache("reconstruct", backend, [settings], parts)  # type: ignore[no-any-return]
    for tool in (tools.camera_pose, tools.depth):
        if outside := find_plugin_backend("reconstruct", tool, parts):
            return outside  # type: ignore[no-any-return]
    stereo = _build_stereo(tools, parts)
    ours = not any(uses_plugin_backend(tool) for tool in (tools.camera_pose, tools.depth))
    if not ours or parts.custom_backends.keys() & {"camera_pose", "depth"}:
        return stereo
    depth, poses = parts.backends.depth_estimation, parts.backends.camera_trajectory
    beneath = [tools.depth and depth, tools.camera_pose and poses]
    return _with_cache("reconstruct", stereo, beneath, parts)  # type: ignore[no-any-return]


def build_reconstructor(settings: ReconstructSection, runtime: Runtime) -> Reconstructor:
    """The one that `settings` name, with no cache and no other tool beneath it."""
    if settings.server_url:
        return clients.ReconstructWorker(
            vision.worker_connection(settings, WORKER_TIMEOUT_SECONDS, runtime)
        )
    if settings.engine == "stereo":
        require_colmap()
        require_stereo()
        return Stereo(runtime.shared(ColmapPoseEstimator, ColmapPoseEstimator), None)
    (engine := RECONSTRUCTION_ENGINES[settings.engine]).require()
    where = settings.model_dump(include={"device", "local_files_only"})
    return Network(runtime.weights, engine, settings.model, **where)


def build_sam3_video(settings: Sam3Section, runtime: Runtime) -> Sam3Video:
    chosen = settings.model_dump(include={"model", "device"}, exclude_none=True)
    return Sam3Video(runtime.weights, **chosen)


def _build_stereo(tools: ToolsSection, parts: BuildContext) -> Stereo:
    """With one of its two tools on, the other need not be."""
    require_stereo()
    poses = resolve_backend("camera_pose", tools.camera_pose, parts) if tools.camera_pose else None
    if poses is None:
        require_colmap()
    depth = None
    with suppress(MissingExtraError):  # it only stands in, and its own tool says what it lacks
        depth = resolve_backend("depth", tools.depth, parts) if tools.depth else None
    return Stereo(parts.runtime.shared(ColmapPoseEstimator, ColmapPoseEstimator), poses, depth)


def _build_object_backends(settings: GroundingToolSection, parts: BuildContext) -> SpatialBackends:
    """Without tiling, which would cost several looks at each frame of a video."""
    detector, own = resolve_backend("grounding", settings, parts), parts.custom_backends
    segmenter = sam = None
    if settings.masks != "never":
        with suppress(MissingExtraError):
            segmenter = resolve_backend("masks", None, parts)
        with suppress(MissingExtraError):
            sam = _with_cache("outlines", vision.build_sam(parts), [parts.backends.sam], parts)
    # Its detections and masks are cached, which leaves next to nothing to do again.
    tracker: Tracker = DetectionTracker(detector, segmenter)
    outliner, client, sam3 = sam, parts.config.services.client, parts.backends.sam3_segment
    by_sam3 = settings.backend == "sam3_segment" and "grounding" not in own
    if client:
        router = router_connection(client, parts)
        outliner = clients.OutlineWorker(router, sam) if settings.masks != "never" else None
        tracker = clients.TrackWorker(router, tracker) if by_sam3 else tracker
    elif by_sam3:
        outliner, tracker = _build_sam3_backends(sam3, sam, tracker, parts)
    followers = [
        own.get("tracking"),
        None if client else find_plugin_backend("tracking", settings, parts),
    ]
    outliners = [
        own.get("outlines"),
        None if client else find_plugin_backend("outlines", settings, parts),
    ]
    return SpatialBackends(
        detector,
        segmenter,
        next(filter(None, outliners), outliner),
        next(filter(None, followers), tracker),
        tracks_every_frame=by_sam3 or any(followers),
    )


def _build_sam3_backends(
    settings: Sam3Section, sam: PromptedSegmenter | None, by_detection: Tracker, parts: BuildContext
) -> tuple[PromptedSegmenter, Tracker]:
    outliner: PromptedSegmenter
    tracker: Tracker
    if settings.server_url:
        worker = vision.worker_connection(settings, WORKER_TIMEOUT_SECONDS, parts.runtime)
        outliner = clients.OutlineWorker(worker, sam)
        tracker = clients.TrackWorker(worker, by_detection)
    else:
        outliner = tracker = build_sam3_video(settings, parts.runtime)
    return (
        _with_cache("outlines", outliner, [settings], parts),
        _with_cache("tracking", tracker, [settings], parts),
    )


def _with_cache(
    key: str, backend: object, entries: Sequence[ConfigSection | None], parts: BuildContext
) -> Any:
    return with_cache_identity(
        key, backend, (type(backend).__name__, cache_identity(entries)), parts, entries
    )
