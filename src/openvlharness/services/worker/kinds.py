"""The workers that can be started by name."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from openvlharness.backends.geometry.colmap import Colmap
from openvlharness.backends.geometry.depth_anything_3 import NESTED
from openvlharness.backends.geometry.stereo import Stereo, require_stereo
from openvlharness.backends.objects.sam import Sam
from openvlharness.backends.protocols import DepthEstimator, Detector, Reconstructor
from openvlharness.base.digests import model_digest
from openvlharness.base.errors import InputError, MissingExtraError
from openvlharness.base.json_text import json_hash
from openvlharness.base.text import Json, nearest
from openvlharness.bootstrap import spatial, vision
from openvlharness.config.validation import validated
from openvlharness.config.vision import VisionBackends
from openvlharness.runtime import Runtime
from openvlharness.services.worker.app import Worker

# For each: its key under services.tools, its published port, and the settings that make it so.
KINDS: dict[str, tuple[str, int, Json]] = {
    "detr": ("detr", 8084, {}),
    "grounding-dino": ("grounding_dino", 8084, {}),
    "sam3": ("sam3_segment", 8086, {"postprocessing": "paper"}),
    "rapidocr": ("ocr", 8085, {}),
    "paddleocr-vl": ("ocr", 8085, {"engine": "paddleocr_vl"}),
    "depth-anything-v2": ("depth_estimation", 8087, {}),
    "depth-anything-3": ("depth_estimation", 8087, {"engine": "depth_anything_3"}),
    "pi3": ("reconstruct", 8088, {"engine": "pi3"}),
    "mapanything": ("reconstruct", 8088, {"engine": "mapanything"}),
    "pycolmap": ("camera_trajectory", 8087, {}),
}
FIXED = ("rapidocr", "pycolmap")  # they run on the CPU, with nothing to choose
# The names that a configuration has for them.
ALIASES = {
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


def worker_name(given: str) -> str:
    name = given.lower().replace("_", "-")
    if (name := ALIASES.get(name, name)) not in KINDS:
        raise InputError(f"there is no worker '{given}'; {nearest(name, KINDS)}")
    return name


def usual_port(name: str) -> int:
    return KINDS[name][1]


def wire_worker(name: str, options: Mapping[str, object], runtime: Runtime) -> Worker:
    """`options` are settings of its backend, as a configuration would have them."""
    weights = model_digest(str(options.get("model") or ""))
    settings = {key: value for key, value in options.items() if key != "local_files_only"}
    return replace(_worker(name, options, runtime), version=json_hash([settings, weights])[:16])


def _worker(name: str, options: Mapping[str, object], runtime: Runtime) -> Worker:
    key, _, settings = KINDS[name]
    takes = () if name in FIXED else vars(getattr(VisionBackends(), key))
    for option in options.keys() - takes:
        raise InputError(f"{name} takes no --{option.replace('_', '-')}")
    settings = {**settings, **options}
    backends = validated(VisionBackends, {key: settings})
    if key == "ocr":
        return Worker(name, reader=vision.reader(backends.ocr, runtime))
    if key == "reconstruct":
        return Worker(name, reconstructor=spatial.reconstructor(backends.reconstruct, runtime))
    if key == "camera_trajectory":
        poses = vision.pose_estimator(backends.camera_trajectory, runtime)
        return Worker(name, poses=poses, reconstructor=_stereo(None, runtime))
    if key == "depth_estimation":
        return _depth_worker(name, settings, runtime)

    @lru_cache(maxsize=8)
    def detector(threshold: float | None) -> Detector:
        asked = settings if threshold is None else {**settings, "threshold": threshold}
        return vision.detector(key, validated(VisionBackends, {key: asked}), runtime)

    sam = Sam(runtime.weights, device=getattr(backends, key).device)
    if key != "sam3_segment":
        return Worker(name, detector, sam, outliner=sam)
    video = spatial.sam3_video(backends.sam3_segment, runtime)
    return Worker(name, detector, sam, outliner=video, tracker=video)


def _depth_worker(name: str, settings: Json, runtime: Runtime) -> Worker:
    """The published set-up expects poses at this address too."""
    keys = ["depth_estimation"]
    if learned := "engine" in settings:  # one network does all three, and is loaded once
        settings = {"model": NESTED, **settings}
        keys += ["camera_trajectory", "reconstruct"]
    backends = validated(VisionBackends, dict.fromkeys(keys, settings))
    depth, poses = vision.depth_estimator(backends.depth_estimation, runtime), None
    with suppress(MissingExtraError):
        poses = vision.pose_estimator(backends.camera_trajectory, runtime)
    if learned:
        scenes: Reconstructor | None = spatial.reconstructor(backends.reconstruct, runtime)
    else:
        scenes = _stereo(depth, runtime) if poses else None
    return Worker(name, depth=depth, poses=poses, reconstructor=scenes)


def _stereo(depth: DepthEstimator | None, runtime: Runtime) -> Stereo | None:
    with suppress(MissingExtraError):
        require_stereo()
        return Stereo(runtime.shared(Colmap, Colmap), None, depth)
    return None
