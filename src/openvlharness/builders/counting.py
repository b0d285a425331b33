"""Building the counter of similar objects, and the detector that falls back on it."""

from __future__ import annotations

from contextlib import suppress

from openvlharness.backends.counting.counter import DINOV2_MODEL, SimilarityCounter
from openvlharness.backends.counting.detector import CountingDetector
from openvlharness.backends.crop_check import CropChecker
from openvlharness.backends.detection.sam import SamSegmenter
from openvlharness.backends.operations import COUNTING
from openvlharness.backends.protocols import Detector, ObjectCounter
from openvlharness.backends.remote.workers import CountWorkerClient
from openvlharness.base.errors import MissingExtraError
from openvlharness.builders.backends import (
    cache_identity,
    router_connection,
    with_cache_identity,
    worker_connection,
)
from openvlharness.builders.context import BuildContext
from openvlharness.config.tools import GroundingToolSection, VisionBackendsSection
from openvlharness.hub.models import require_local_extra
from openvlharness.runtime import Runtime

WORKER_TIMEOUT_SECONDS = 300


def uses_counter(settings: GroundingToolSection, build: BuildContext) -> bool:
    """Whether the grounding tool has the counter. A detector that the user chose works alone."""
    if COUNTING.key in build.custom_backends:
        return build.custom_backends[COUNTING.key] is not None
    dino = build.backends.grounding_dino
    is_chosen = "grounding" in build.custom_backends or dino.server_url or dino.model
    is_default = settings.backend == "auto" and not is_chosen
    return is_default or bool(build.backends.counting.model_fields_set)


def optional_counter(settings: GroundingToolSection, build: BuildContext) -> ObjectCounter | None:
    with suppress(MissingExtraError):
        return resolve_counter(build) if uses_counter(settings, build) else None
    return None


def resolve_counter(build: BuildContext) -> ObjectCounter:
    """Choose the counter: the caller's, the router's, or the cached built-in."""
    if custom := build.custom_backends.get(COUNTING.key):
        return custom  # type: ignore[no-any-return]
    if client := build.config.services.client:
        return CountWorkerClient(router_connection(client, build))
    sections = [build.backends.counting, build.backends.sam]
    counter = build_counter(build.backends, build.runtime)
    return with_cache_identity(COUNTING, counter, cache_identity(sections), build, sections)


def build_counter(backends: VisionBackendsSection, runtime: Runtime) -> ObjectCounter:
    settings = backends.counting
    if settings.server_url:
        return CountWorkerClient(worker_connection(settings, WORKER_TIMEOUT_SECONDS, runtime))
    require_local_extra("counting")
    sam = SamSegmenter(runtime.weights, **backends.sam.model_dump(exclude_none=True))
    model = settings.model or DINOV2_MODEL
    return runtime.shared(  # so that the tools and `find` reuse each other's image features
        (SimilarityCounter, settings, backends.sam),
        lambda: SimilarityCounter(runtime.weights, sam, model, device=settings.device),
    )


def with_counting(
    detector: Detector, counter: ObjectCounter | None, build: BuildContext
) -> Detector:
    if counter is None:
        return detector
    return CountingDetector(detector, counter, CropChecker(build.models.get()))
