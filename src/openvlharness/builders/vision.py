"""The recipes of the vision tools and the coding tool, and the builders of their backends."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial
from typing import Any

from openvlharness.backends import ocr, operations
from openvlharness.backends.coder import CodeWriter, ModelCodeWriter
from openvlharness.backends.crop_check import CropChecker
from openvlharness.backends.detection import DefaultDetector
from openvlharness.backends.detection.detr import DetrDetector
from openvlharness.backends.detection.grounding_dino import BASE_MODEL, TINY_MODEL, GroundingDino
from openvlharness.backends.detection.sam import SamSegmenter
from openvlharness.backends.detection.sam3 import Sam3Detector
from openvlharness.backends.detection.tiling import TiledDetector
from openvlharness.backends.geometry import multiview
from openvlharness.backends.geometry.colmap import ColmapPoseEstimator, require_colmap
from openvlharness.backends.geometry.depth_anything import DepthAnything
from openvlharness.backends.geometry.multiview import DepthAnything3
from openvlharness.backends.pages import DefaultPageReader
from openvlharness.backends.protocols import (
    DepthEstimator,
    Detector,
    PoseEstimator,
    Segmenter,
    TextReader,
    Transcriber,
)
from openvlharness.backends.remote import workers
from openvlharness.backends.speech.transcription import (
    ACCURATE_WHISPER_MODEL,
    WHISPER_MODEL,
    CascadeRecognizer,
    ClipTranscriber,
    EndpointRecognizer,
    WhisperRecognizer,
)
from openvlharness.backends.tesseract import Tesseract
from openvlharness.base.errors import MEGABYTE, ConfigError, MissingExtraError
from openvlharness.base.http import HttpEndpoint
from openvlharness.builders.backends import worker_connection
from openvlharness.builders.context import BuildContext, ToolRecipe
from openvlharness.builders.counting import optional_counter, with_counting
from openvlharness.config.schema import CodingToolSection
from openvlharness.config.tools import (
    CameraBackendSection,
    DepthBackendSection,
    GroundingToolSection,
    OcrBackendSection,
    OcrToolSection,
    SpeechBackendSection,
    VisionBackendsSection,
    WeightsSection,
    WorkerSection,
)
from openvlharness.context import SamplingOptions
from openvlharness.hub.models import require_local_extra
from openvlharness.runtime import Runtime
from openvlharness.tools.base import Tool
from openvlharness.tools.camera import CameraTrajectoryTool
from openvlharness.tools.coding import PythonCodingTool
from openvlharness.tools.depth import DepthEstimationTool
from openvlharness.tools.grounding import VisualGroundingTool
from openvlharness.tools.ocr import PageReadingTool, TextRecognitionTool
from openvlharness.tools.speech import SpeechTool
from openvlharness.tools.zoom import ZoomInTool

FIXED_CODER_SAMPLING = SamplingOptions(max_tokens=4096, temperature=0)


def build_segmenter(build: BuildContext) -> Segmenter:
    if custom := build.custom_backends.get("masks"):
        return custom  # type: ignore[no-any-return]
    return build_sam(build)


def build_sam(build: BuildContext) -> SamSegmenter:
    require_local_extra("masks")
    return SamSegmenter(build.runtime.weights, **_local_options(build.backends.sam))


def build_detector(name: str, backends: VisionBackendsSection, runtime: Runtime) -> Detector:
    """Build the detector that `name`, the grounding tool's `backend` setting, selects."""
    dino, sam3 = backends.grounding_dino, backends.sam3_segment
    if name == "auto" and (dino.server_url or dino.model):  # a named model never falls back
        name = "grounding_dino"
    if name == "sam3_segment" and sam3.server_url:
        return workers.Sam3WorkerClient(worker_connection(sam3, 300, runtime))
    if name == "grounding_dino" and dino.server_url:
        worker = worker_connection(dino, 120, runtime)
        return workers.GroundingDinoWorkerClient(worker, dino.threshold)
    require_local_extra("grounding")
    if name == "sam3_segment":
        return Sam3Detector(runtime.weights, **_local_options(sam3))
    if name == "grounding_dino":
        return GroundingDino(runtime.weights, **_local_options(dino))
    detr = DetrDetector(runtime.weights, **_local_options(backends.detr))
    if name == "detr":
        return detr
    base, tiny = (
        GroundingDino(runtime.weights, model, **_local_options(dino))
        for model in (BASE_MODEL, TINY_MODEL)
    )
    return DefaultDetector(detr, base, tiny, dino.device)


def build_ocr(settings: OcrBackendSection, runtime: Runtime) -> TextReader:
    if settings.server_url:
        model = settings.model or os.environ.get("OCR_MODEL_ID") or ocr.PADDLE_MODEL
        return workers.OcrWorkerClient(worker_connection(settings, 600, runtime), model)
    if settings.engine == "paddleocr_vl":
        require_local_extra("ocr")
        return ocr.PaddleOcr(runtime.weights, **_local_options(settings))
    tesseract = runtime.shared(Tesseract, Tesseract)
    if settings.language:
        tesseract.require(settings.language)
    return ocr.RapidOcr(runtime.weights, tesseract, settings.language)


def build_depth_estimator(settings: DepthBackendSection, runtime: Runtime) -> DepthEstimator:
    if settings.server_url:
        return workers.DepthWorkerClient(worker_connection(settings, 120, runtime))
    if settings.engine == "depth_anything_3":
        multiview.DA3_ENGINE.require()
        return DepthAnything3(runtime.weights, **_local_options(settings))
    require_local_extra("depth")
    return DepthAnything(runtime.weights, **_local_options(settings))


def build_pose_estimator(settings: CameraBackendSection, runtime: Runtime) -> PoseEstimator:
    if settings.server_url:
        return workers.PoseWorkerClient(worker_connection(settings, 300, runtime))
    if settings.engine == "depth_anything_3":
        multiview.DA3_ENGINE.require()
        return DepthAnything3(runtime.weights, **_local_options(settings))
    require_colmap()
    return runtime.shared(ColmapPoseEstimator, ColmapPoseEstimator)


def build_transcriber(settings: SpeechBackendSection, runtime: Runtime) -> Transcriber:
    model, language = settings.model, settings.language
    if url := settings.base_url:
        endpoint = HttpEndpoint(url.removesuffix("/v1") + "/v1", settings.key or "", retries=3)
        return ClipTranscriber(
            EndpointRecognizer(runtime.http, endpoint, model or "whisper-1", language)
        )
    require_local_extra("speech")
    whisper = partial(WhisperRecognizer, runtime.weights, device=settings.device, language=language)
    if model:
        return ClipTranscriber(whisper(model))
    return ClipTranscriber(
        CascadeRecognizer(whisper(WHISPER_MODEL), whisper(ACCURATE_WHISPER_MODEL))
    )


def _local_options(settings: WeightsSection) -> dict[str, Any]:
    """Convert a backend's settings to the keyword arguments of its in-process class."""
    return settings.model_dump(
        exclude={*WorkerSection.model_fields, "engine", "language"}, exclude_none=True
    )


def _build_grounding_tool(
    settings: GroundingToolSection, detector: Detector, build: BuildContext
) -> Tool:
    if settings.tiling != "never":
        detector = TiledDetector(detector, settings.tiling)
    # SAM 3 returns masks by itself.
    needs_masks = settings.masks == "always" and settings.backend != "sam3_segment"
    checker = CropChecker(build.models.get()) if settings.conditions else None
    segmenter = build_segmenter(build) if needs_masks else None
    counter = optional_counter(settings, build)
    return VisualGroundingTool(with_counting(detector, counter, build), segmenter, checker, counter)


def _build_ocr_tool(settings: OcrToolSection, reader: TextReader, build: BuildContext) -> Tool:
    # A PDF's own text needs no OCR engine, but the tool would fail on every picture.
    is_built_in = isinstance(getattr(reader, "backend", reader), ocr.RapidOcr)
    if is_built_in and not ocr.is_rapid_ocr_installed():
        raise MissingExtraError("ocr", "documents")
    if settings.layout:
        return PageReadingTool(DefaultPageReader(reader))
    return TextRecognitionTool(reader)


def _build_coder(_: CodingToolSection, build: BuildContext) -> CodeWriter:
    generator = build.backends.python_coding_agent
    sampling = FIXED_CODER_SAMPLING if generator.generation == "fixed" else None
    return ModelCodeWriter(build.models.get(generator.model_service), sampling)


def _build_coding_tool(settings: CodingToolSection, coder: CodeWriter, build: BuildContext) -> Tool:
    # Imported here so that an agent without this tool never loads the sandbox.
    from openvlharness.sandbox.guest.confine import confinement_problem
    from openvlharness.sandbox.process import SandboxLimits

    executor, tools = build.backends.python_executor_local, build.config.capabilities.tools
    if not executor.unconfined and (problem := confinement_problem()):
        raise ConfigError(
            f"coding cannot be confined here ({problem}); --unconfined-code allows it"
        )
    segmenter = None
    if tools is None or (tools.grounding and tools.grounding.masks != "never"):
        with suppress(MissingExtraError):
            segmenter = build_segmenter(build)
    sandbox = build.runtime.sandbox(unconfined=executor.unconfined)
    memory_bytes = executor.memory_megabytes * MEGABYTE
    limits = SandboxLimits(seconds=executor.timeout_seconds, memory_bytes=memory_bytes)
    return PythonCodingTool(coder, sandbox, limits, segmenter, repair=settings.repair)


VISION_RECIPES = (
    ToolRecipe(
        VisualGroundingTool,
        operations.GROUNDING,
        lambda settings, build: build_detector(settings.backend, build.backends, build.runtime),
        _build_grounding_tool,
    ),
    ToolRecipe(
        TextRecognitionTool,
        operations.OCR,
        lambda _, build: build_ocr(build.backends.ocr, build.runtime),
        _build_ocr_tool,
    ),
    ToolRecipe(
        DepthEstimationTool,
        operations.DEPTH,
        lambda _, build: build_depth_estimator(build.backends.depth_estimation, build.runtime),
    ),
    ToolRecipe(
        CameraTrajectoryTool,
        operations.CAMERA_POSE,
        lambda _, build: build_pose_estimator(build.backends.camera_trajectory, build.runtime),
    ),
    ToolRecipe(
        SpeechTool,
        operations.SPEECH,
        lambda _, build: build_transcriber(build.backends.speech, build.runtime),
    ),
    ToolRecipe(
        ZoomInTool,
        operations.ZOOM,
        lambda *_: None,
        lambda settings, *_: ZoomInTool(enlarge=settings.enlarge, min_padding=settings.min_padding),
    ),
)
CODING_RECIPE = ToolRecipe(PythonCodingTool, operations.CODING, _build_coder, _build_coding_tool)
