"""The backends of the code agent's `tools.SAM3` and `tools.Reconstruct`, and of video questions."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from openvlharness.backends.detection.sam3 import Sam3VideoTracker
from openvlharness.backends.geometry import multiview
from openvlharness.backends.geometry.colmap import ColmapPoseEstimator, require_colmap
from openvlharness.backends.geometry.multiview import MultiViewReconstructor
from openvlharness.backends.geometry.stereo import StereoReconstructor, require_stereo
from openvlharness.backends.operations import OUTLINES, RECONSTRUCT, TRACKING, Operation
from openvlharness.backends.protocols import (
    LimitedReconstructor,
    LimitedTracker,
    PromptedSegmenter,
    Reconstructor,
    SpatialBackends,
    Tracker,
)
from openvlharness.backends.remote import workers as clients
from openvlharness.backends.tracking import DetectionTracker
from openvlharness.base.errors import ConfigError, MissingExtraError
from openvlharness.base.settings import ConfigSection
from openvlharness.builders import vision
from openvlharness.builders.backends import (
    cache_identity,
    find_plugin_backend,
    router_connection,
    uses_plugin_backend,
    with_cache_identity,
    worker_connection,
)
from openvlharness.builders.context import BuildContext
from openvlharness.builders.counting import optional_counter, with_counting
from openvlharness.builders.tools import enabled_tools, resolve_backend
from openvlharness.config.schema import ToolsSection
from openvlharness.config.tools import GroundingToolSection, ReconstructSection, Sam3Section
from openvlharness.runtime import Runtime

BackendT = TypeVar("BackendT")

RECONSTRUCTION_ENGINES = {
    "depth_anything_3": multiview.DA3_ENGINE,
    "pi3": multiview.PI3_ENGINE,
    "mapanything": multiview.MAP_ANYTHING_ENGINE,
}
WORKER_TIMEOUT_SECONDS = 600


def build_spatial_backends(build: BuildContext, *, optional: bool = False) -> SpatialBackends:
    """Build the detection, tracking and reconstruction backends of the enabled tools.

    Unless `optional` is set, a backend that the user named and that cannot run raises
    `ConfigError`.
    """
    tools, backends = enabled_tools(build), build.backends
    tools_are_named = build.config.capabilities.tools is not None
    spatial, reconstructor = SpatialBackends(), None
    try:
        spatial = _build_object_backends(tools.grounding, build) if tools.grounding else spatial
    except ConfigError:
        if tools_are_named and not optional:
            raise
    try:
        if backend := resolve_reconstructor(build):
            reconstructor = LimitedReconstructor(backend, backends.reconstruct.max_frames)
    except ConfigError:
        if (tools_are_named or backends.reconstruct.engine != "stereo") and not optional:
            raise
    return replace(
        spatial,
        tracker=spatial.tracker and LimitedTracker(spatial.tracker, backends.tracking.max_frames),
        reconstructor=reconstructor,
        max_track_frames=backends.tracking.max_frames,
        max_views=backends.reconstruct.max_frames,
    )


def resolve_reconstructor(build: BuildContext) -> Reconstructor | None:
    """Choose the 3D reconstructor: the caller's, a router's, a plug-in's or a cached built-in.

    Returns None if the depth and camera pose tools are both off.
    """
    tools, settings = enabled_tools(build), build.backends.reconstruct
    if not (tools.depth or tools.camera_pose):
        return None
    if custom := build.custom_backends.get("reconstruct"):
        return custom  # type: ignore[no-any-return]
    if client := build.config.services.client:
        fallback = None
        with suppress(MissingExtraError):
            fallback = _build_stereo(tools, build) if settings.engine == "stereo" else None
        return clients.ReconstructWorkerClient(router_connection(client, build), fallback)
    if settings.server_url or settings.engine != "stereo":
        backend = build_reconstructor(settings, build.runtime)
        cache_name = "ReconstructWorker" if settings.server_url else "Network"
        return _with_cache(RECONSTRUCT, backend, cache_name, [settings], build)
    for tool in (tools.camera_pose, tools.depth):
        if plugin := find_plugin_backend(RECONSTRUCT, tool, build):
            return plugin  # type: ignore[no-any-return]
    stereo = _build_stereo(tools, build)
    uses_plugin = uses_plugin_backend(tools.camera_pose) or uses_plugin_backend(tools.depth)
    if uses_plugin or build.custom_backends.keys() & {"camera_pose", "depth"}:
        return stereo  # what another party's results depend on is unknown, so nothing is cached
    depth, poses = build.backends.depth_estimation, build.backends.camera_trajectory
    sections = [tools.depth and depth, tools.camera_pose and poses]
    return _with_cache(RECONSTRUCT, stereo, "Stereo", sections, build)


def build_reconstructor(settings: ReconstructSection, runtime: Runtime) -> Reconstructor:
    """Build the reconstructor that `settings` name, with no cache and no use of other tools."""
    if settings.server_url:
        worker = worker_connection(settings, WORKER_TIMEOUT_SECONDS, runtime)
        return clients.ReconstructWorkerClient(worker)
    if settings.engine == "stereo":
        require_colmap()
        require_stereo()
        return StereoReconstructor(runtime.shared(ColmapPoseEstimator, ColmapPoseEstimator), None)
    (engine := RECONSTRUCTION_ENGINES[settings.engine]).require()
    options = settings.model_dump(include={"device", "local_files_only"})
    return MultiViewReconstructor(runtime.weights, engine, settings.model, **options)


def build_sam3_video(settings: Sam3Section, runtime: Runtime) -> Sam3VideoTracker:
    chosen = settings.model_dump(include={"model", "device"}, exclude_none=True)
    return Sam3VideoTracker(runtime.weights, **chosen)


def _build_stereo(tools: ToolsSection, build: BuildContext) -> StereoReconstructor:
    """Build the stereo reconstructor on whichever of the pose and depth tools are enabled."""
    require_stereo()
    poses = resolve_backend("camera_pose", tools.camera_pose, build) if tools.camera_pose else None
    if poses is None:
        require_colmap()
    depth = None
    with suppress(MissingExtraError):  # only a fallback; the depth tool reports the error
        depth = resolve_backend("depth", tools.depth, build) if tools.depth else None
    colmap = build.runtime.shared(ColmapPoseEstimator, ColmapPoseEstimator)
    return StereoReconstructor(colmap, poses, depth)


def _build_object_backends(settings: GroundingToolSection, build: BuildContext) -> SpatialBackends:
    """Build the detector, segmenters and tracker.

    The detector is not tiled, since that would cost several passes over each video frame.
    """
    detector, custom = resolve_backend("grounding", settings, build), build.custom_backends
    segmenter = sam = None
    if settings.masks != "never":
        with suppress(MissingExtraError):
            segmenter = resolve_backend("masks", None, build)
        with suppress(MissingExtraError):
            sam = _with_cache(OUTLINES, vision.build_sam(build), "Sam", [build.backends.sam], build)
    # Not cached itself: its detections and masks are, and the rest is cheap.
    tracker: Tracker = DetectionTracker(detector, segmenter)
    outliner: PromptedSegmenter | None = sam
    client, sam3 = build.config.services.client, build.backends.sam3_segment
    uses_sam3 = settings.backend == "sam3_segment" and "grounding" not in custom
    if client:
        router = router_connection(client, build)
        outliner = clients.OutlineWorkerClient(router, sam) if settings.masks != "never" else None
        tracker = clients.TrackWorkerClient(router, tracker) if uses_sam3 else tracker
    elif uses_sam3:
        outliner, tracker = _build_sam3_backends(sam3, sam, tracker, build)
    custom_tracker, custom_outliner = custom.get(TRACKING.key), custom.get(OUTLINES.key)
    if not client:
        custom_tracker = custom_tracker or find_plugin_backend(TRACKING, settings, build)
        custom_outliner = custom_outliner or find_plugin_backend(OUTLINES, settings, build)
    counter = optional_counter(settings, build)
    return SpatialBackends(
        detector=with_counting(detector, counter, build),
        counter=counter,
        segmenter=segmenter,
        outliner=custom_outliner or outliner,
        tracker=custom_tracker or tracker,
        tracks_every_frame=uses_sam3 or bool(custom_tracker),
    )


def _build_sam3_backends(
    settings: Sam3Section,
    sam: PromptedSegmenter | None,
    fallback_tracker: Tracker,
    build: BuildContext,
) -> tuple[PromptedSegmenter, Tracker]:
    def cached(operation: Operation, backend: BackendT, cache_name: str) -> BackendT:
        return _with_cache(operation, backend, cache_name, [settings], build)

    if not settings.server_url:
        sam3 = build_sam3_video(settings, build.runtime)
        return cached(OUTLINES, sam3, "Sam3Video"), cached(TRACKING, sam3, "Sam3Video")
    worker = worker_connection(settings, WORKER_TIMEOUT_SECONDS, build.runtime)
    return (
        cached(OUTLINES, clients.OutlineWorkerClient(worker, sam), "OutlineWorker"),
        cached(TRACKING, clients.TrackWorkerClient(worker, fallback_tracker), "TrackWorker"),
    )


def _with_cache(
    operation: Operation,
    backend: BackendT,
    cache_name: str,
    sections: Sequence[ConfigSection | None],
    build: BuildContext,
) -> BackendT:
    """Wrap a backend in the result cache. `cache_name` is in every key, so it must not change."""
    identity = cache_name, cache_identity(sections)
    return with_cache_identity(operation, backend, identity, build, sections)
