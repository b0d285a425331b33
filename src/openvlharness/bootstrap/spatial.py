"""The backends beneath the code agent's `tools.SAM3` and `tools.Reconstruct`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from openvlharness.backends.geometry import depth_anything_3, map_anything, pi3
from openvlharness.backends.geometry.colmap import Colmap, require_colmap
from openvlharness.backends.geometry.learned import Network
from openvlharness.backends.geometry.stereo import Stereo, require_stereo
from openvlharness.backends.limited import LimitedReconstructor, LimitedTracker
from openvlharness.backends.objects.sam3_video import Sam3Video
from openvlharness.backends.protocols import Detector, Outliner, Reconstructor, Segmenter, Tracker
from openvlharness.backends.tracking.by_detection import DetectionTracker
from openvlharness.backends.workers import spatial_clients as clients
from openvlharness.base.errors import ConfigError, MissingExtraError
from openvlharness.bootstrap import vision
from openvlharness.bootstrap.cache import cached_as, identity_of
from openvlharness.bootstrap.outside import if_it_does, is_outside
from openvlharness.bootstrap.parts import Parts
from openvlharness.bootstrap.routed import router_connection
from openvlharness.bootstrap.tools import backend_of, chosen_tools
from openvlharness.config.schema import Tools
from openvlharness.config.section import Section
from openvlharness.config.vision import GroundingTool, ReconstructBackend, Sam3Backend
from openvlharness.runtime import Runtime

ENGINES = {
    "depth_anything_3": depth_anything_3.ENGINE,
    "pi3": pi3.ENGINE,
    "mapanything": map_anything.ENGINE,
}
SECONDS = 600  # for a call to a worker


@dataclass(frozen=True)
class Spatial:
    """Each is None if its tool is off. `off` says why, for a default one that cannot run here.

    A tracker that is not `for_every_frame` takes seconds for each, so give it a thinned few.
    """

    detector: Detector | None = None
    segmenter: Segmenter | None = None
    outliner: Outliner | None = None
    tracker: Tracker | None = None
    reconstructor: Reconstructor | None = None
    for_every_frame: bool = False
    max_track_frames: int = 1000
    max_views: int = 64
    off: dict[str, str] = field(default_factory=dict)


def wire_spatial(parts: Parts, *, optional: bool = False) -> Spatial:
    """What was named and cannot run here raises `ConfigError`, unless all of it is `optional`."""
    tools, backends, off = chosen_tools(parts), parts.backends, {}
    named, spatial, reconstructor = parts.config.capabilities.tools is not None, Spatial(), None
    try:
        spatial = _objects(tools.grounding, parts) if tools.grounding else spatial
    except ConfigError as error:
        if named and not optional:
            raise
        off["grounding"] = str(error)
    try:
        if backend := reconstructor_of(parts):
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


def reconstructor_of(parts: Parts) -> Reconstructor | None:
    """The caller's own, or else the router's, or else ours behind the cache. None if it is off."""
    tools, settings = chosen_tools(parts), parts.backends.reconstruct
    if not (tools.depth or tools.camera_pose):
        return None
    if own := parts.own_backends.get("reconstruct"):
        return own  # type: ignore[no-any-return]
    if client := parts.config.services.client:
        otherwise = None
        with suppress(MissingExtraError):
            otherwise = _stereo(tools, parts) if settings.engine == "stereo" else None
        return clients.ReconstructWorker(router_connection(client, parts), otherwise)
    if settings.server_url or settings.engine != "stereo":
        backend = reconstructor(settings, parts.runtime)
        return _cached("reconstruct", backend, [settings], parts)  # type: ignore[no-any-return]
    for tool in (tools.camera_pose, tools.depth):
        if outside := if_it_does("reconstruct", tool, parts):
            return outside  # type: ignore[no-any-return]
    stereo = _stereo(tools, parts)
    ours = not any(is_outside(tool) for tool in (tools.camera_pose, tools.depth))
    if not ours or parts.own_backends.keys() & {"camera_pose", "depth"}:
        return stereo
    depth, poses = parts.backends.depth_estimation, parts.backends.camera_trajectory
    beneath = [tools.depth and depth, tools.camera_pose and poses]
    return _cached("reconstruct", stereo, beneath, parts)  # type: ignore[no-any-return]


def reconstructor(settings: ReconstructBackend, runtime: Runtime) -> Reconstructor:
    """The one that `settings` name, with no cache and no other tool beneath it."""
    if settings.server_url:
        return clients.ReconstructWorker(vision.connection(settings, SECONDS, runtime))
    if settings.engine == "stereo":
        require_colmap()
        require_stereo()
        return Stereo(runtime.shared(Colmap, Colmap), None)
    (engine := ENGINES[settings.engine]).require()
    where = settings.model_dump(include={"device", "local_files_only"})
    return Network(runtime.weights, engine, settings.model, **where)


def sam3_video(settings: Sam3Backend, runtime: Runtime) -> Sam3Video:
    chosen = settings.model_dump(include={"model", "device"}, exclude_none=True)
    return Sam3Video(runtime.weights, **chosen)


def _stereo(tools: Tools, parts: Parts) -> Stereo:
    """With one of its two tools on, the other need not be."""
    require_stereo()
    poses = backend_of("camera_pose", tools.camera_pose, parts) if tools.camera_pose else None
    if poses is None:
        require_colmap()
    depth = None
    with suppress(MissingExtraError):  # it only stands in, and its own tool says what it lacks
        depth = backend_of("depth", tools.depth, parts) if tools.depth else None
    return Stereo(parts.runtime.shared(Colmap, Colmap), poses, depth)


def _objects(settings: GroundingTool, parts: Parts) -> Spatial:
    """Without tiling, which would cost several looks at each frame of a video."""
    detector, own = backend_of("grounding", settings, parts), parts.own_backends
    segmenter = sam = None
    if settings.masks != "never":
        with suppress(MissingExtraError):
            segmenter = backend_of("masks", None, parts)
        with suppress(MissingExtraError):
            sam = _cached("outlines", vision.sam(parts), [parts.backends.sam], parts)
    # Its detections and masks are cached, which leaves next to nothing to do again.
    tracker: Tracker = DetectionTracker(detector, segmenter)
    outliner, client, sam3 = sam, parts.config.services.client, parts.backends.sam3_segment
    by_sam3 = settings.backend == "sam3_segment" and "grounding" not in own
    if client:
        router = router_connection(client, parts)
        outliner = clients.OutlineWorker(router, sam) if settings.masks != "never" else None
        tracker = clients.TrackWorker(router, tracker) if by_sam3 else tracker
    elif by_sam3:
        outliner, tracker = _by_sam3(sam3, sam, tracker, parts)
    followers = [own.get("tracking"), None if client else if_it_does("tracking", settings, parts)]
    outliners = [own.get("outlines"), None if client else if_it_does("outlines", settings, parts)]
    return Spatial(
        detector,
        segmenter,
        next(filter(None, outliners), outliner),
        next(filter(None, followers), tracker),
        for_every_frame=by_sam3 or any(followers),
    )


def _by_sam3(
    settings: Sam3Backend, sam: Outliner | None, by_detection: Tracker, parts: Parts
) -> tuple[Outliner, Tracker]:
    outliner: Outliner
    tracker: Tracker
    if settings.server_url:
        worker = vision.connection(settings, SECONDS, parts.runtime)
        outliner = clients.OutlineWorker(worker, sam)
        tracker = clients.TrackWorker(worker, by_detection)
    else:
        outliner = tracker = sam3_video(settings, parts.runtime)
    return (
        _cached("outlines", outliner, [settings], parts),
        _cached("tracking", tracker, [settings], parts),
    )


def _cached(key: str, backend: object, entries: Sequence[Section | None], parts: Parts) -> Any:
    return cached_as(key, backend, (type(backend).__name__, identity_of(entries)), parts, entries)
