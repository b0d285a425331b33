"""Workers: HTTP servers that each serve one vision model under its published API."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler
from PIL import Image as PIL

from openvlharness.backends.detection.sam import SamSegmenter
from openvlharness.backends.geometry.colmap import ColmapPoseEstimator
from openvlharness.backends.geometry.multiview import DA3_MODEL
from openvlharness.backends.geometry.stereo import StereoReconstructor, require_stereo
from openvlharness.backends.protocols import (
    DepthEstimator,
    Detector,
    ObjectCounter,
    PoseEstimator,
    PromptedSegmenter,
    Reconstructor,
    Segmenter,
    TextReader,
    Tracker,
)
from openvlharness.backends.remote import wire
from openvlharness.backends.remote.workers import encode_notes, encode_tool_error
from openvlharness.base.digests import model_digest
from openvlharness.base.errors import InputError, MissingExtraError, ToolError
from openvlharness.base.text import Json, did_you_mean, json_hash
from openvlharness.builders import counting, spatial, vision
from openvlharness.config.tools import VisionBackendsSection, WeightsSection
from openvlharness.config.validation import validate_as
from openvlharness.context import Context
from openvlharness.media.decode import image_from_pil
from openvlharness.media.detections import Detections
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.runtime import Runtime
from openvlharness.services.serving import RequestQueue, constant_handler, create_app, json_response
from openvlharness.services.worker_requests import (
    MultipartForm,
    WorkerRoute,
    read_chat_image,
    spatial_routes,
)
from openvlharness.tools.grounding import add_masks

WORKER_CONCURRENCY = 2  # one call runs the model while another decodes or encodes


class WorkerKind(NamedTuple):
    """The backend and defaults behind one name that `ovl serve worker` takes."""

    section: str
    """The backend's key under `services.tools`."""
    port: int
    """The port of the corresponding published worker."""
    settings: Json


WORKER_KINDS: dict[str, WorkerKind] = {
    "detr": WorkerKind("detr", 8084, {}),
    "grounding-dino": WorkerKind("grounding_dino", 8084, {}),
    "sam3": WorkerKind("sam3_segment", 8086, {"postprocessing": "paper"}),
    "counting": WorkerKind("counting", 8089, {}),
    "rapidocr": WorkerKind("ocr", 8085, {}),
    "paddleocr-vl": WorkerKind("ocr", 8085, {"engine": "paddleocr_vl"}),
    "depth-anything-v2": WorkerKind("depth_estimation", 8087, {}),
    "depth-anything-3": WorkerKind("depth_estimation", 8087, {"engine": "depth_anything_3"}),
    "pi3": WorkerKind("reconstruct", 8088, {"engine": "pi3"}),
    "mapanything": WorkerKind("reconstruct", 8088, {"engine": "mapanything"}),
    "pycolmap": WorkerKind("camera_trajectory", 8087, {}),
}
WORKERS_WITHOUT_OPTIONS = ("rapidocr", "pycolmap")  # they run on the CPU, with nothing to choose
# Other accepted names, such as those that a configuration uses.
WORKER_ALIASES = {
    "sam3-segment": "sam3",
    "da3": "depth-anything-3",
    "map-anything": "mapanything",
    "stereo": "pycolmap",
    "ocr": "rapidocr",
    "depth": "depth-anything-v2",
    "depth-estimation": "depth-anything-v2",
    "camera-pose": "pycolmap",
    "camera-trajectory": "pycolmap",
}


@dataclass(frozen=True)
class WorkerBackends:
    """The backends that one worker serves. The worker has a route for each that is set."""

    name: str
    _: KW_ONLY
    detector: Callable[[float | None], Detector] | None = None
    """Builds a detector for a score threshold, or for the default one."""
    segmenter: Segmenter | None = None
    reader: TextReader | None = None
    depth: DepthEstimator | None = None
    poses: PoseEstimator | None = None
    reconstructor: Reconstructor | None = None
    outliner: PromptedSegmenter | None = None
    tracker: Tracker | None = None
    counter: ObjectCounter | None = None
    version: str = ""
    """Changes with the weights and settings, so that callers can detect stale cached results."""

    async def warm_up(self, context: Context) -> None:
        """Load the weights now, so that unavailable ones fail at startup and not in a request."""
        blank = image_from_pil(PIL.new("RGB", (64, 64), "gray"), "blank", PixelCache())
        if self.detector:
            await self.detector(None).detect(blank, "cup", context)
        if self.counter:
            await self.counter.count(blank, [(16, 16, 48, 48)], context)
        if self.reader:
            await self.reader.read(blank, context)
        if self.depth:
            await self.depth.estimate(blank, context)
        elif self.reconstructor and not self.poses:
            await self.reconstructor.reconstruct([blank], context)


def create_worker_app(worker: WorkerBackends) -> web.Application:
    # SAM 3's and vLLM's callers read `error`, and the others `detail`.
    app = create_app(
        error_body=lambda error: {"model": worker.name, "detail": str(error), "error": str(error)}
    )
    routes: dict[str, WorkerRoute] = {}
    if worker.detector:
        routes[wire.GROUNDING_DINO_ROUTE] = partial(_handle_boxes, worker.detector)
        detector = worker.detector(None)
        routes[wire.SEGMENT_ROUTE] = partial(_handle_segment, detector, worker.segmenter)
    if worker.reader:
        routes[wire.CHAT_ROUTE] = partial(_handle_ocr_chat, worker.reader)
    if worker.depth:
        routes[wire.DEPTH_ROUTE] = partial(_handle_depth, worker.depth)
    if worker.poses:
        routes[wire.POSE_ROUTE] = partial(_handle_pose, worker.poses)
    routes |= spatial_routes(worker.reconstructor, worker.outliner, worker.tracker, worker.counter)
    queue = RequestQueue(WORKER_CONCURRENCY, name=f"the {worker.name} worker")
    for path, route in routes.items():
        app.router.add_post(path, route_handler(route, queue))
    health = {"status": "ok", "model": worker.name, "routes": list(routes)}
    card = {"id": worker.name, "object": "model", "root": worker.version}
    models = {"object": "list", "data": [card]}
    app.router.add_get("/health", constant_handler(health))
    app.router.add_get("/v1/models", constant_handler(models))
    return app


def route_handler(route: WorkerRoute, queue: RequestQueue) -> Handler:
    """Wrap a worker route with queueing, tool error replies and the call's notes."""

    async def handle(request: web.Request) -> web.Response:
        context = Context()  # with a pixel cache of its own, so that nothing outlives the call
        async with queue.slot():
            try:
                reply = await route(request, context)
            except ToolError as error:
                return json_response({**encode_tool_error(error), "error": str(error)}, 400)
            return json_response({**reply, **encode_notes(context)})

    return handle


async def _handle_boxes(
    detector: Callable[[float | None], Detector], request: web.Request, context: Context
) -> Json:
    form = await MultipartForm.read(request, context)
    phrases, chosen = form.phrases("query"), detector(form.fraction("box_threshold"))
    image = await form.image("image")
    found = [await chosen.detect(image, phrase, context) for phrase in phrases]
    return wire.encode_boxes_reply(_concatenate(found))


def _concatenate(found: Sequence[Detections]) -> Detections:
    if len(found) == 1:
        return found[0]
    boxes: Any = [box for each in found for box in each.boxes]
    scores: Any = [score for each in found for score in each.scores]
    return Detections(
        found[0].image,
        ". ".join(each.query for each in found),
        boxes,
        scores,
        tuple(label for each in found for label in each.labels),
        model=found[0].model,
        unchecked=", ".join(each.unchecked for each in found if each.unchecked),
    )


async def _handle_segment(
    detector: Detector, segmenter: Segmenter | None, request: web.Request, context: Context
) -> Json:
    form = await MultipartForm.read(request, context)
    prompt = form.phrase("prompt")
    found = (await detector.detect(await form.image("image"), prompt, context)).sort_left_to_right()
    if segmenter is not None:
        found = await add_masks(found, segmenter, context)
    return await asyncio.to_thread(wire.encode_segment_reply, found)


async def _handle_ocr_chat(reader: TextReader, request: web.Request, context: Context) -> Json:
    transcript = await reader.read(await read_chat_image(request, context), context)
    message = {"role": "assistant", "content": transcript.text}
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": transcript.model,
        "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
        "transcript": wire.encode_transcript(transcript),
    }


async def _handle_depth(estimator: DepthEstimator, request: web.Request, context: Context) -> Json:
    form = await MultipartForm.read(request, context)
    colormap = form.colormap("colormap")
    depth = await estimator.estimate(await form.image("image"), context)
    return await asyncio.to_thread(wire.encode_depth_reply, replace(depth, colormap=colormap))


async def _handle_pose(estimator: PoseEstimator, request: web.Request, context: Context) -> Json:
    form = await MultipartForm.read(request, context)
    return wire.encode_poses(await estimator.locate(await form.images("images"), context))


def resolve_worker_name(given: str) -> str:
    name = given.lower().replace("_", "-")
    if (name := WORKER_ALIASES.get(name, name)) not in WORKER_KINDS:
        raise InputError(f"there is no worker '{given}'; {did_you_mean(name, WORKER_KINDS)}")
    return name


def build_worker(name: str, options: Mapping[str, object], runtime: Runtime) -> WorkerBackends:
    """Build the named worker's backends. `options` are that backend's configuration settings."""
    weights = model_digest(str(options.get("model") or ""))
    settings = {key: value for key, value in options.items() if key != "local_files_only"}
    version = json_hash([settings, weights])[:16]
    return replace(_build_backends(name, options, runtime), version=version)


def _build_backends(name: str, options: Mapping[str, object], runtime: Runtime) -> WorkerBackends:
    key, _, settings = WORKER_KINDS[name]
    defaults = getattr(VisionBackendsSection(), key)
    accepted = () if name in WORKERS_WITHOUT_OPTIONS else vars(defaults)
    if unknown := [option for option in options if option not in accepted]:
        raise InputError(f"{name} takes no --{unknown[0].replace('_', '-')}")
    settings = {**settings, **options}
    backends = validate_as(VisionBackendsSection, {key: settings})
    if key == "counting":
        backends = backends.model_copy(
            update={"sam": WeightsSection(device=backends.counting.device)}
        )
        return WorkerBackends(name, counter=counting.build_counter(backends, runtime))
    if key == "ocr":
        return WorkerBackends(name, reader=vision.build_ocr(backends.ocr, runtime))
    if key == "reconstruct":
        reconstructor = spatial.build_reconstructor(backends.reconstruct, runtime)
        return WorkerBackends(name, reconstructor=reconstructor)
    if key == "camera_trajectory":
        poses = vision.build_pose_estimator(backends.camera_trajectory, runtime)
        return WorkerBackends(name, poses=poses, reconstructor=_build_stereo(None, runtime))
    if key == "depth_estimation":
        return _build_depth_worker(name, settings, runtime)

    @lru_cache(maxsize=8)
    def detector(threshold: float | None) -> Detector:
        merged = settings if threshold is None else {**settings, "threshold": threshold}
        section = validate_as(VisionBackendsSection, {key: merged})
        return vision.build_detector(key, section, runtime)

    sam = SamSegmenter(runtime.weights, device=getattr(backends, key).device)
    if key != "sam3_segment":
        return WorkerBackends(name, detector=detector, segmenter=sam, outliner=sam)
    video = spatial.build_sam3_video(backends.sam3_segment, runtime)
    return WorkerBackends(name, detector=detector, segmenter=sam, outliner=video, tracker=video)


def _build_depth_worker(name: str, settings: Json, runtime: Runtime) -> WorkerBackends:
    """Build a depth worker, which also serves poses, as published deployments expect."""
    keys = ["depth_estimation"]
    if is_da3 := "engine" in settings:  # one network does all three, and is loaded once
        settings = {"model": DA3_MODEL, **settings}
        keys += ["camera_trajectory", "reconstruct"]
    backends = validate_as(VisionBackendsSection, dict.fromkeys(keys, settings))
    depth, poses = vision.build_depth_estimator(backends.depth_estimation, runtime), None
    with suppress(MissingExtraError):
        poses = vision.build_pose_estimator(backends.camera_trajectory, runtime)
    reconstructor: Reconstructor | None
    if is_da3:
        reconstructor = spatial.build_reconstructor(backends.reconstruct, runtime)
    else:
        reconstructor = _build_stereo(depth, runtime) if poses else None
    return WorkerBackends(name, depth=depth, poses=poses, reconstructor=reconstructor)


def _build_stereo(depth: DepthEstimator | None, runtime: Runtime) -> StereoReconstructor | None:
    with suppress(MissingExtraError):
        require_stereo()
        poses = runtime.shared(ColmapPoseEstimator, ColmapPoseEstimator)
        return StereoReconstructor(poses, None, depth)
    return None
