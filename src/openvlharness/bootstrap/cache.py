"""The result cache around the backends that we make. Web backends cache their providers' calls."""

from __future__ import annotations

import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from openvlharness.backends.cache import spatial, vision
from openvlharness.backends.workers.clients import OcrWorker
from openvlharness.backends.workers.identity import PROBE_SECONDS, WorkerIdentity
from openvlharness.base.digests import model_digest
from openvlharness.base.version import __version__
from openvlharness.bootstrap.parts import Parts
from openvlharness.bootstrap.vision import connection
from openvlharness.config.load import backends_of
from openvlharness.config.section import Section
from openvlharness.config.vision import Worker

WRAPPERS: dict[str, type[vision.Cached[Any]]] = {
    "grounding": vision.CachedDetector,
    "masks": vision.CachedSegmenter,
    "ocr": vision.CachedReader,
    "depth": vision.CachedDepth,
    "camera_pose": vision.CachedPoses,
    "outlines": spatial.CachedOutliner,
    "tracking": spatial.CachedTracker,
    "reconstruct": spatial.CachedReconstructor,
}
WITHOUT_EFFECT = {"key", "token", "timeout_seconds", "retry", "tiling", "masks"}
WITHOUT_EFFECT |= {"options", "max_frames", "local_files_only"}


def cached(key: str, backend: Any, settings: Section | None, parts: Parts) -> Any:
    """`key` is a tool's, or "masks"."""
    if key not in WRAPPERS:
        return backend
    chosen = settings.model_dump(exclude=WITHOUT_EFFECT) if settings else {}
    names = ["sam"] if key == "masks" else [n for n in backends_of(key, chosen) if n != "sam"]
    entries = [entry for name, entry in parts.backends if name in names]
    served = backend.model if isinstance(backend, OcrWorker) else None  # perhaps from a variable
    return cached_as(key, backend, (chosen, identity_of(entries), served), parts, entries)


def identity_of(sections: Sequence[Section | None]) -> object:
    """What results depend on, apart from the models that workers serve."""
    entries = [section.model_dump(exclude=WITHOUT_EFFECT) for section in sections if section]
    remote = any(entry.get("server_url") for entry in entries)
    weights = [model_digest(entry.get("model")) for entry in entries]
    return entries, weights, remote or _has_accelerator()


def cached_as(
    key: str, backend: Any, identity: object, parts: Parts, sections: Sequence[Section | None] = ()
) -> Any:
    """The workers among `sections` are asked which model they serve before a result is reused."""
    if key not in WRAPPERS:
        return backend
    workers = [each for each in sections if isinstance(each, Worker) and each.server_url]
    connections = [connection(worker, PROBE_SECONDS, parts.runtime) for worker in workers]
    producer = WorkerIdentity(connections) if workers else None
    return WRAPPERS[key](backend, parts.cache, ascii((__version__, identity)), producer)


def _has_accelerator() -> bool:
    """The default models depend on it. Asking torch would cost every hit seconds of importing."""
    if platform.system() == "Darwin":
        return platform.machine() == "arm64"
    drivers = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "C:/Windows/System32/nvcuda.dll")
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(Path(driver).exists() for driver in drivers)
