"""Recorded cache keys. If one changed, users' cached results would stop replaying."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image as PIL

from openvlharness.backends.cache import CacheStore
from openvlharness.backends.geometry import multiview
from openvlharness.backends.tesseract import Tesseract
from openvlharness.base.errors import MissingExtraError, UnavailableError
from openvlharness.builders import backends
from openvlharness.builders.spatial import build_spatial_backends
from openvlharness.builders.tools import enabled_tools, resolve_backend
from openvlharness.context import Context
from openvlharness.media.detections import Detections
from openvlharness.media.video import ObjectPrompt, Video
from tests.support.build_context import make_build_context
from tests.support.images import as_image

KEYS_FILE = Path(__file__).with_name("cache_keys.json")
RED, BLUE = (as_image(PIL.new("RGB", (64, 48), colour)) for colour in ("red", "blue"))
CUP = Detections(RED, "cup", np.array([[1.0, 2, 30, 40]]), np.array([0.5]), ("cup",), model="model")
PROMPT = ObjectPrompt("lid", 1, (10, 20, 30, 40))
VIDEO = Video.from_frames("clip", [RED, BLUE])
CALLS = {
    "grounding": lambda backend, context: backend.detect(RED, "cup", context),
    "masks": lambda backend, context: backend.segment(CUP, context),
    "ocr": lambda backend, context: backend.read(RED, context),
    "depth": lambda backend, context: backend.estimate(RED, context),
    "camera_pose": lambda backend, context: backend.locate([RED, BLUE], context),
    "text_search": lambda backend, context: backend.search("cups", "news", context),
    "image_search": lambda backend, context: backend.match(RED, context),
    "web_visit": lambda backend, context: backend.visit(["https://example.com/"], "why", context),
    "outliner": lambda backend, context: backend.outline(RED, [PROMPT], context),
    "tracker": lambda backend, c: backend.track(VIDEO, [0, 1], ["cup", PROMPT], c, masks=True),
    "reconstructor": lambda backend, c: backend.reconstruct([RED, BLUE], c, [np.eye(3), None]),
}
WORKER = {"server_url": "http://127.0.0.1:1"}  # never contacted in replay mode
SAM3 = {"grounding": {"backend": "sam3_segment"}}
PUBLISHER = {"publisher": {"provider": "local", "public_base_url": "https://example.com"}}
# Each case has the call, `capabilities.tools` and `services.tools`.
CASES = {
    "detector": ("grounding", {"grounding": {}}, {}),
    "detector worker": ("grounding", SAM3, {"sam3_segment": WORKER}),
    "segmenter": ("masks", {"grounding": {}}, {}),
    "ocr": ("ocr", {"ocr": {}}, {}),
    "ocr worker": ("ocr", {"ocr": {}}, {"ocr": WORKER}),
    "depth": ("depth", {"depth": {}}, {}),
    "poses": ("camera_pose", {"camera_pose": {}}, {}),
    "sam outlines": ("outliner", {"grounding": {}}, {}),
    "sam 3 outlines": ("outliner", SAM3, {}),
    "outline worker": ("outliner", SAM3, {"sam3_segment": WORKER}),
    "sam 3 tracks": ("tracker", SAM3, {}),
    "track worker": ("tracker", SAM3, {"sam3_segment": WORKER}),
    "stereo": ("reconstructor", {"depth": {}, "camera_pose": {}}, {}),
    "multi-view network": ("reconstructor", {"depth": {}}, {"reconstruct": {"engine": "pi3"}}),
    "reconstruct worker": ("reconstructor", {"depth": {}}, {"reconstruct": WORKER}),
    "search": ("text_search", {"text_search": {"backend": "wikipedia"}}, {}),
    "reverse search": (
        "image_search",
        {"image_search": {"backend": "serper_image_search"}},
        {"serper_image_search": PUBLISHER},
    ),
    "page": ("web_visit", {"web_visit": {"backend": "serper_webpage_visit"}}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_cache_key_is_unchanged(case, runtime, monkeypatch):
    keys = []
    monkeypatch.setattr(CacheStore, "read", lambda _, key: keys.append(key))
    monkeypatch.setattr(backends, "__version__", "0")
    monkeypatch.setattr(backends, "has_gpu_driver", lambda: False)
    monkeypatch.setattr(Tesseract, "languages", property(lambda _: ()))
    monkeypatch.setattr(type(multiview.PI3_ENGINE), "require", lambda _: None)
    call, tools, services = CASES[case]
    config = {"cache": "replay", "capabilities": {"tools": tools}, "services": {"tools": services}}
    build = make_build_context(config, runtime)
    try:
        if call in ("outliner", "tracker", "reconstructor"):
            backend = getattr(build_spatial_backends(build), call)
        else:
            backend = resolve_backend(call, getattr(enabled_tools(build), call, None), build)
    except MissingExtraError as error:
        pytest.skip(str(error))
    try:
        assert runtime.run(CALLS[call](backend, Context())).failed  # web backends do not raise
    except UnavailableError as error:
        assert "not in the cache" in str(error)  # noqa: PT017
    assert keys == [json.loads(KEYS_FILE.read_text())[case]]
