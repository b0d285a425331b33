"""The recipes of the tools that look at pixels."""

from __future__ import annotations

import os
from typing import Any

from openvlharness.backends.geometry import depth_anything_3
from openvlharness.backends.geometry.colmap import Colmap, require_colmap
from openvlharness.backends.geometry.depth_anything import DepthAnything
from openvlharness.backends.geometry.depth_anything_3 import DepthAnything3
from openvlharness.backends.objects.default_detector import DefaultDetector
from openvlharness.backends.objects.detr import Detr
from openvlharness.backends.objects.grounding_dino import BASE, TINY, GroundingDino
from openvlharness.backends.objects.sam import Sam
from openvlharness.backends.objects.sam3 import Sam3
from openvlharness.backends.objects.tiling import Tiled
from openvlharness.backends.protocols import (
    DepthEstimator,
    Detector,
    PoseEstimator,
    Segmenter,
    TextReader,
)
from openvlharness.backends.text import paddle_ocr, rapid_ocr
from openvlharness.backends.workers import clients
from openvlharness.backends.workers.connection import Connection
from openvlharness.base.errors import MissingExtraError
from openvlharness.base.http import Endpoint
from openvlharness.bootstrap.parts import Parts, ToolRecipe
from openvlharness.capabilities.camera import TraceCamera
from openvlharness.capabilities.depth import EstimateDepth
from openvlharness.capabilities.grounding import FindObjects
from openvlharness.capabilities.ocr import ReadText
from openvlharness.capabilities.tool import Tool
from openvlharness.capabilities.zoom import Zoom
from openvlharness.config.keys import server_token
from openvlharness.config.vision import (
    CameraBackend,
    DepthBackend,
    GroundingTool,
    OcrBackend,
    VisionBackends,
    Weighted,
    Worker,
)
from openvlharness.models.hub import require_local
from openvlharness.runtime import Runtime


def segmenter(parts: Parts) -> Segmenter:
    if own := parts.own_backends.get("masks"):
        return own  # type: ignore[no-any-return]
    return sam(parts)


def sam(parts: Parts) -> Sam:
    require_local("masks")
    return Sam(parts.runtime.weights, **_local(parts.backends.sam))


def detector(name: str, backends: VisionBackends, runtime: Runtime) -> Detector:
    """`name` is the grounding tool's `backend`."""
    dino, sam3 = backends.grounding_dino, backends.sam3_segment
    if name == "auto" and (dino.server_url or dino.model):  # what the user named never falls back
        name = "grounding_dino"
    if name == "sam3_segment" and sam3.server_url:
        return clients.Sam3Worker(connection(sam3, 300, runtime))
    if name == "grounding_dino" and dino.server_url:
        return clients.BoxesWorker(connection(dino, 120, runtime), dino.threshold)
    require_local("grounding")
    if name == "sam3_segment":
        return Sam3(runtime.weights, **_local(sam3))
    if name == "grounding_dino":
        return GroundingDino(runtime.weights, **_local(dino))
    detr = Detr(runtime.weights, **_local(backends.detr))
    if name == "detr":
        return detr
    auto = DefaultDetector(runtime.weights, device=dino.device)
    auto.detr = detr
    auto.base, auto.tiny = (GroundingDino(runtime.weights, m, **_local(dino)) for m in (BASE, TINY))
    return auto


def reader(settings: OcrBackend, runtime: Runtime) -> TextReader:
    if settings.server_url:
        model = settings.model or os.environ.get("OCR_MODEL_ID") or paddle_ocr.MODEL
        return clients.OcrWorker(connection(settings, 600, runtime), model)
    if settings.engine == "paddleocr_vl":
        require_local("ocr")
        return paddle_ocr.PaddleOcr(runtime.weights, **_local(settings))
    if not rapid_ocr.installed():
        raise MissingExtraError("ocr", "local")
    return rapid_ocr.RapidOcr(runtime.weights)


def depth_estimator(settings: DepthBackend, runtime: Runtime) -> DepthEstimator:
    if settings.server_url:
        return clients.DepthWorker(connection(settings, 120, runtime))
    if settings.engine == "depth_anything_3":
        depth_anything_3.ENGINE.require()
        return DepthAnything3(runtime.weights, **_local(settings))
    require_local("depth")
    return DepthAnything(runtime.weights, **_local(settings))


def pose_estimator(settings: CameraBackend, runtime: Runtime) -> PoseEstimator:
    if settings.server_url:
        return clients.PoseWorker(connection(settings, 300, runtime))
    if settings.engine == "depth_anything_3":
        depth_anything_3.ENGINE.require()
        return DepthAnything3(runtime.weights, **_local(settings))
    require_colmap()
    return runtime.shared(Colmap, Colmap)


def _local(settings: Weighted) -> dict[str, Any]:
    """The settings that an in-process backend takes."""
    return settings.model_dump(exclude={*Worker.model_fields, "engine"}, exclude_none=True)


def connection(worker: Worker, usual_seconds: float, runtime: Runtime) -> Connection:
    token = server_token(worker.token, "a worker's token")
    seconds = worker.timeout_seconds or usual_seconds
    endpoint = Endpoint(str(worker.server_url), token, seconds, worker.retry)
    return Connection(runtime.http, endpoint)


def _grounding(settings: GroundingTool, detector: Detector, parts: Parts) -> Tool:
    if settings.tiling != "never":
        detector = Tiled(detector, settings.tiling)
    wanted = settings.masks == "always" and settings.backend != "sam3_segment"  # it has its own
    return FindObjects(detector, segmenter(parts) if wanted else None)


RECIPES = {
    "grounding": ToolRecipe(
        FindObjects,
        lambda settings, parts: detector(settings.backend, parts.backends, parts.runtime),
        _grounding,
    ),
    "ocr": ToolRecipe(
        ReadText,
        lambda _, parts: reader(parts.backends.ocr, parts.runtime),
        lambda _, backend, __: ReadText(backend),
    ),
    "depth": ToolRecipe(
        EstimateDepth,
        lambda _, parts: depth_estimator(parts.backends.depth_estimation, parts.runtime),
        lambda _, backend, __: EstimateDepth(backend),
    ),
    "camera_pose": ToolRecipe(
        TraceCamera,
        lambda _, parts: pose_estimator(parts.backends.camera_trajectory, parts.runtime),
        lambda _, backend, __: TraceCamera(backend),
    ),
    "zoom": ToolRecipe(Zoom, lambda *_: None, lambda settings, *_: Zoom(enlarge=settings.enlarge)),
}
