"""The result cache inside an agent, with stub backends that count their calls."""

import os
import time
from dataclasses import replace
from pathlib import Path

import pytest

from openvlharness import build_agent
from openvlharness.base.errors import ConfigError, UnavailableError
from openvlharness.bootstrap import tools, vision
from openvlharness.config.load import ConfigOverrides, load_config
from openvlharness.services.worker import build_worker, create_worker_app
from openvlharness.trajectory.events import NoteRecorded, events_of_type
from tests.support.files import overwrite_unnoticed
from tests.support.http import Http, serving
from tests.support.images import SquareFinder, squares
from tests.support.providers import call
from tests.support.routers import evidence, listening, routing, send
from tests.support.scene import FIND, PHOTOS, SEEING, Scene
from tests.support.workers import ocr_worker

TOOLS = ["grounding", "ocr", "depth", "camera_pose"]
ALWAYS = {"capabilities": {"tools": {"grounding": {"masks": "always"}}}}


@pytest.fixture
def scene(monkeypatch):
    scene = Scene()
    for key in TOOLS:
        recipe = replace(tools.TOOL_RECIPES[key], build_backend=lambda *_: scene)
        monkeypatch.setitem(tools.TOOL_RECIPES, key, recipe)
    monkeypatch.setattr(vision, "SamSegmenter", lambda *_, **__: scene)
    monkeypatch.setattr(vision, "require_local_extra", lambda _: None)
    return scene


@pytest.fixture
def ask(provider, agent_for):
    def ask(*steps, config=None, photos=PHOTOS, **options):
        agent = agent_for(provider(*steps, "<answer>2</answer>"), config, tools=TOOLS, **options)
        return agent.ask(photos, "How many?")

    return ask


def detr(**settings):
    return {"services": {"tools": {"detr": settings}}}


def test_a_rerun_calls_no_backend_and_gives_the_same_evidence(scene, ask):
    first = ask(*SEEING, config=ALWAYS)
    assert [result.error for result in evidence(first)] == [None] * 4
    assert scene.calls == ["detect", "segment", "read", "estimate", "locate"]
    assert evidence(ask(*SEEING, config={**ALWAYS, "cache": "replay"})) == evidence(first)
    assert len(scene.calls) == 5


def test_content_arguments_settings_and_weights_each_change_the_key(scene, ask, tmp_path):
    (weights := tmp_path / "model.safetensors").write_text("1")
    runs = [
        lambda: ask(FIND),
        lambda: ask(FIND, photos=[squares(red=[(0, 0, 9, 9)])]),
        lambda: ask(call("Visual_Grounding_Tool", query="blue", image_id="input_image_1")),
        lambda: ask(FIND, config=detr(threshold=0.5)),
        lambda: ask(FIND, config=detr(model=str(tmp_path))),
    ]
    for run in runs * 2:
        run()
    assert len(scene.calls) == len(runs)
    weights.touch()
    runs[-1]()
    assert len(scene.calls) == len(runs)
    overwrite_unnoticed(weights, b"2")
    runs[-1]()
    assert len(scene.calls) == len(runs) + 1


def test_a_fallback_is_never_replayed_as_the_real_detector(ask, monkeypatch):
    class Dino(SquareFinder):
        offline = True

        async def detect(self, image, phrase, context):
            if Dino.offline:
                raise UnavailableError("no weights")
            return replace(await super().detect(image, phrase, context), model="dino")

    class Detr(SquareFinder):
        def covers_phrase(self, phrase):
            return False

    pytest.importorskip("torch")
    monkeypatch.setattr(vision, "GroundingDino", lambda *_, **__: Dino())
    monkeypatch.setattr(vision, "DetrDetector", lambda *_, **__: Detr())
    for _ in range(2):
        assert [note.kind for note in ask(FIND, FIND).degradations] == ["detector_fallback"]
    Dino.offline = False
    answer = ask(FIND)
    assert (answer.detections[0].model, answer.degradations) == ("dino", [])


def test_nothing_is_cached_when_off_or_for_a_custom_backend(scene, ask):
    ask(FIND, config={"cache": {"mode": False}})
    ask(FIND, backends={"grounding": scene})
    assert scene.calls == ["detect"] * 2
    assert not Path(os.environ["OVL_CACHE_DIR"]).exists()


def test_a_miss_in_replay_shows_on_the_answer(scene, ask):
    (note,) = ask(FIND, config={"cache": "replay"}).degradations
    assert "not in the cache" in note.text
    assert scene.calls == []


def test_the_mode_comes_from_the_flag_the_file_or_the_environment(monkeypatch):
    assert load_config({}).cache.mode == "on"
    monkeypatch.setenv("OVL_CACHE", "replay")
    assert load_config({}).cache.mode == "replay"
    assert load_config({"cache": False}).cache.mode == "off"
    assert load_config({"cache": False}, ConfigOverrides(cache="on")).cache.mode == "on"
    router = {"services": {"client": {"base_url": "http://127.0.0.1:1"}}}
    with pytest.raises(ConfigError, match="start the router with --cache replay"):
        build_agent(router, model="m", base_url="http://127.0.0.1:1")
    monkeypatch.setenv("OVL_CACHE", "of")
    with pytest.raises(ConfigError, match=r"cache.mode: .*did you mean 'off'"):
        load_config({})


def test_the_served_name_is_in_the_key_and_the_token_is_not(provider, agent_for, monkeypatch):
    def worker(request):
        if request.method == "GET":
            return Http(body={"data": [{"id": "A"}, {"id": "B"}]})
        asked.append(name := os.environ["OCR_MODEL_ID"])
        return ocr_worker(name, model=name)(request)

    asked = []
    with serving(worker) as url:
        for name, token in ("A", "one"), ("B", "one"), ("B", "two"):
            monkeypatch.setenv("OCR_MODEL_ID", name)
            config = {"services": {"tools": {"ocr": {"server_url": url, "token": token}}}}
            agent_for(provider(SEEING[1], "2"), config, tools=["ocr"]).ask(PHOTOS, "How many?")
    assert asked == ["A", "B"]


@pytest.fixture
def read_at(provider, agent_for):
    """Return a function that reads a photo through the OCR worker at a URL."""

    def read(url, cache="on"):
        config = {"cache": cache, "services": {"tools": {"ocr": {"server_url": url}}}}
        answer = agent_for(provider(SEEING[1], "2"), config, tools=["ocr"]).ask(PHOTOS, "How many?")
        return evidence(answer)[0].text

    return read


@pytest.mark.parametrize(
    ("route", "says"),
    [
        (
            "/v1/models",
            lambda model: {"data": [{"id": "ocr", "root": model, "created": time.time()}]},
        ),
        ("/health", lambda model: {"status": "ok", "model_id": model, "uptime": time.time()}),
    ],
)
def test_the_cache_misses_when_a_worker_changes_its_model(read_at, route, says):
    def worker(request):
        if request.method == "GET":
            return Http(body=says(model)) if request.path == route else Http(404)
        asked.append(model)
        return ocr_worker(f"read by {model}")(request)

    asked = []
    with serving(worker) as url:
        for model in ("small", "small", "large", "large"):
            assert f"read by {model}" in read_at(url)
    assert asked == ["small", "large"]
    assert "read by large" in read_at(url)  # it is down, so no other model has taken its place


def test_a_worker_that_names_no_model_is_cached_only_for_replay(read_at):
    def worker(request):
        return Http(404) if request.method == "GET" else ocr_worker(text)(request)

    with serving(worker) as url:
        for text in ("first text", "second text"):
            assert text in read_at(url)
        text = "third text"
        assert "second text" in read_at(url, "replay")


def test_our_worker_names_its_weights_and_settings(runtime, tmp_path):
    def listed(**options):
        with listening(runtime, create_worker_app(build_worker("detr", options, runtime))) as url:
            return send(url, "/v1/models").json

    (weights := tmp_path / "model.safetensors").write_bytes(b"first")
    before = listed(model=str(tmp_path))
    assert listed(model=str(tmp_path)) == before != listed(model=str(tmp_path), threshold=0.1)
    overwrite_unnoticed(weights, b"later")
    assert listed(model=str(tmp_path)) != before


def test_a_caller_whose_cache_is_off_gets_nothing_from_the_routers(scene, ask, runtime):
    with routing(runtime, ALWAYS) as url:
        for mode, calls in ("off", 2), ("on", 4), ("on", 4), ("off", 6):
            ask(FIND, config={"cache": mode, "services": {"client": {"base_url": url}}})
            assert len(scene.calls) == calls
    with routing(runtime, {**ALWAYS, "cache": "replay"}) as url:
        answer = ask(FIND, config={"cache": "off", "services": {"client": {"base_url": url}}})
    assert len(scene.calls) == 6
    assert any("cannot be off" in note.text for note in events_of_type(answer.events, NoteRecorded))
