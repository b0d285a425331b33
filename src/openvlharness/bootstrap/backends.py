"""Wrapping a backend in the result cache, or replacing it with a client of the router."""

from __future__ import annotations

import os
import platform
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from openvlharness.backends import cache as backends_cache
from openvlharness.backends.remote import router as remote_router
from openvlharness.backends.remote.router import RouterClient
from openvlharness.backends.remote.workers import (
    PROBE_SECONDS,
    OcrWorker,
    WorkerConnection,
    WorkerIdentity,
)
from openvlharness.base.digests import model_digest
from openvlharness.base.http import HttpEndpoint
from openvlharness.base.settings import ConfigSection
from openvlharness.base.version import __version__
from openvlharness.bootstrap.context import BuildContext
from openvlharness.bootstrap.vision import worker_connection
from openvlharness.config.load import backend_names_for
from openvlharness.config.schema import RouterClientSection
from openvlharness.config.tools import WorkerSection
from openvlharness.config.validation import server_token

CACHE_WRAPPERS: dict[str, type[backends_cache.CachedBackend[Any]]] = {
    "grounding": backends_cache.CachedDetector,
    "masks": backends_cache.CachedSegmenter,
    "ocr": backends_cache.CachedTextReader,
    "depth": backends_cache.CachedDepthEstimator,
    "camera_pose": backends_cache.CachedPoseEstimator,
    "outlines": backends_cache.CachedPromptedSegmenter,
    "tracking": backends_cache.CachedTracker,
    "reconstruct": backends_cache.CachedReconstructor,
}
NON_CACHE_KEY_SETTINGS = {"key", "token", "timeout_seconds", "retry", "tiling", "masks"}
NON_CACHE_KEY_SETTINGS |= {"options", "max_frames", "local_files_only"}


def with_cache(key: str, backend: Any, settings: ConfigSection | None, parts: BuildContext) -> Any:
    """`key` is a tool's, or "masks"."""
    if key not in CACHE_WRAPPERS:
        return backend
    chosen = settings.model_dump(exclude=NON_CACHE_KEY_SETTINGS) if settings else {}
    names = ["sam"] if key == "masks" else [n for n in backend_names_for(key, chosen) if n != "sam"]
    entries = [entry for name, entry in parts.backends if name in names]
    served = backend.model if isinstance(backend, OcrWorker) else None  # perhaps from a variable
    return with_cache_identity(
        key, backend, (chosen, cache_identity(entries), served), parts, entries
    )


def cache_identity(sections: Sequence[ConfigSection | None]) -> object:
    """What results depend on, apart from the models that workers serve."""
    entries = [
        section.model_dump(exclude=NON_CACHE_KEY_SETTINGS) for section in sections if section
    ]
    remote = any(entry.get("server_url") for entry in entries)
    weights = [model_digest(entry.get("model")) for entry in entries]
    return entries, weights, remote or _has_accelerator()


def with_cache_identity(
    key: str,
    backend: Any,
    identity: object,
    parts: BuildContext,
    sections: Sequence[ConfigSection | None] = (),
) -> Any:
    """The workers among `sections` are asked which model they serve before a result is reused."""
    if key not in CACHE_WRAPPERS:
        return backend
    workers = [each for each in sections if isinstance(each, WorkerSection) and each.server_url]
    connections = [worker_connection(worker, PROBE_SECONDS, parts.runtime) for worker in workers]
    producer = WorkerIdentity(connections) if workers else None
    return CACHE_WRAPPERS[key](backend, parts.cache, ascii((__version__, identity)), producer)


def _has_accelerator() -> bool:
    """The default models depend on it. Asking torch would cost every hit seconds of importing."""
    if platform.system() == "Darwin":
        return platform.machine() == "arm64"
    drivers = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "C:/Windows/System32/nvcuda.dll")
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(Path(driver).exists() for driver in drivers)


ROUTED_BACKENDS: dict[str, type[remote_router.RoutedBackend]] = {
    "grounding": remote_router.RoutedDetector,
    "masks": remote_router.RoutedSegmenter,
    "ocr": remote_router.RoutedTextReader,
    "depth": remote_router.RoutedDepthEstimator,
    "camera_pose": remote_router.RoutedPoseEstimator,
    "text_search": remote_router.RoutedTextSearcher,
    "image_search": remote_router.RoutedImageSearcher,
    "web_visit": remote_router.RoutedPageVisitor,
    "coding": remote_router.RoutedCodeWriter,
}


def router_endpoint(client: RouterClientSection) -> HttpEndpoint:
    token = server_token(client.key, "services.client.key")
    return HttpEndpoint(client.base_url, token, client.timeout_seconds, client.retry)


def router_connection(client: RouterClientSection, parts: BuildContext) -> WorkerConnection:
    """For the routes that our router shares with our workers."""
    headers = (
        {remote_router.CACHE_HEADER: remote_router.NO_CACHE}
        if parts.config.cache.mode == "off"
        else {}
    )
    return WorkerConnection(parts.runtime.http, replace(router_endpoint(client), headers=headers))


def build_routed_backend(
    key: str, tool: str, client: RouterClientSection, parts: BuildContext
) -> remote_router.RoutedBackend | None:
    """None for zoom, which costs less than sending the image would."""
    if key not in ROUTED_BACKENDS:
        return None
    grounding = parts.config.capabilities.tools and parts.config.capabilities.tools.grounding
    if tool == remote_router.GROUNDING_TOOL and grounding and grounding.backend == "grounding_dino":
        tool = remote_router.DINO_TOOL
    endpoint, cache = router_endpoint(client), parts.config.cache.mode != "off"
    router = parts.runtime.shared(
        (RouterClient, endpoint, cache),
        lambda: RouterClient(parts.runtime.http, endpoint, cache=cache),
    )
    return ROUTED_BACKENDS[key](router, tool)
