"""The result cache inside an agent, with stub backends that count their calls."""

import os
import time
from dataclasses import replace
from pathlib import Path

import pytest

from openvlharness import build_agent
from openvlharness.base.errors import ConfigError, UnavailableError
from openvlharness.builders import tools, vision
from openvlharness.config.load import ConfigOverrides, load_config
from openvlharness.services.worker import build_worker, create_worker_app
from openvlharness.trajectory.events import NoteRecorded, events_of_type
from tests.support.file_changes import overwrite_keeping_stat
from tests.support.http import Http, serve_http
from tests.support.images import SquareFinder, draw_squares
from tests.support.providers import call_reply
from tests.support.routers import send_request, serve_app, serve_router, tool_results_of
from tests.support.stub_backends import GROUNDING_CALL, PHOTOS, VISION_CALLS, StubBackends
from tests.support.workers import ocr_worker

TOOLS = ["grounding", "ocr", "depth", "camera_pose"]
ALWAYS = {"capabilities": {"tools": {"grounding": {"masks": "always"}}}}


@pytest.fixture
def stub_backends(monkeypatch):
    scene = StubBackends()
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


def detr_config(**settings):
    return {"services": {"tools": {"detr": settings}}}


def test_a_rerun_calls_no_backend_and_gives_the_same_evidence(stub_backends, ask):
    first = ask(*VISION_CALLS, config=ALWAYS)
    assert [result.error for result in tool_results_of(first)] == [None] * 4
    assert stub_backends.calls == ["detect", "segment", "read", "estimate", "locate"]
    assert tool_results_of(
        ask(*VISION_CALLS, config={**ALWAYS, "cache": "replay"})
    ) == tool_results_of(first)
    assert len(stub_backends.calls) == 5


def test_content_arguments_settings_and_weights_each_change_the_key(stub_backends, ask, tmp_path):
    (weights := tmp_path / "model.safetensors").write_text("1")
    runs = [
        lambda: ask(GROUNDING_CALL),
        lambda: ask(GROUNDING_CALL, photos=[draw_squares(red=[(0, 0, 9, 9)])]),
        lambda: ask(call_reply("Visual_Grounding_Tool", query="blue", image_id="input_image_1")),
        lambda: ask(GROUNDING_CALL, config=detr_config(threshold=0.5)),
        lambda: ask(GROUNDING_CALL, config=detr_config(model=str(tmp_path))),
    ]
    for run in runs * 2:
        run()
    assert len(stub_backends.calls) == len(runs)
    weights.touch()
    runs[-1]()
    assert len(stub_backends.calls) == len(runs)
    overwrite_keeping_stat(weights, b"2")
    runs[-1]()
    assert len(stub_backends.calls) == len(runs) + 1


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
        assert [note.kind for note in ask(GROUNDING_CALL, GROUNDING_CALL).degradations] == [
            "detector_fallback"
        ]
    Dino.offline = False
    answer = ask(GROUNDING_CALL)
    assert (answer.detections[0].model, answer.degradations) == ("dino", [])


def test_nothing_is_cached_when_off_or_for_a_custom_backend(stub_backends, ask):
    ask(GROUNDING_CALL, config={"cache": {"mode": False}})
    ask(GROUNDING_CALL, backends={"grounding": stub_backends})
    assert stub_backends.calls == ["detect"] * 2
    assert not Path(os.environ["OVL_CACHE_DIR"]).exists()


def test_a_miss_in_replay_shows_on_the_answer(stub_backends, ask):
    (note,) = ask(GROUNDING_CALL, config={"cache": "replay"}).degradations
    assert "not in the cache" in note.text
    assert stub_backends.calls == []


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
    with serve_http(worker) as url:
        for name, token in ("A", "one"), ("B", "one"), ("B", "two"):
            monkeypatch.setenv("OCR_MODEL_ID", name)
            config = {"services": {"tools": {"ocr": {"server_url": url, "token": token}}}}
            agent_for(provider(VISION_CALLS[1], "2"), config, tools=["ocr"]).ask(
                PHOTOS, "How many?"
            )
    assert asked == ["A", "B"]


@pytest.fixture
def read_with_worker(provider, agent_for):
    """Return a function that reads a photo through the OCR worker at a URL."""

    def read(url, cache="on"):
        config = {"cache": cache, "services": {"tools": {"ocr": {"server_url": url}}}}
        answer = agent_for(provider(VISION_CALLS[1], "2"), config, tools=["ocr"]).ask(
            PHOTOS, "How many?"
        )
        return tool_results_of(answer)[0].text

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
def test_the_cache_misses_when_a_worker_changes_its_model(read_with_worker, route, says):
    def worker(request):
        if request.method == "GET":
            return Http(body=says(model)) if request.path == route else Http(404)
        asked.append(model)
        return ocr_worker(f"read by {model}")(request)

    asked = []
    with serve_http(worker) as url:
        for model in ("small", "small", "large", "large"):
            assert f"read by {model}" in read_with_worker(url)
    assert asked == ["small", "large"]
    assert "read by large" in read_with_worker(
        url
    )  # it is down, so no other model has taken its place


def test_a_worker_that_names_no_model_is_cached_only_for_replay(read_with_worker):
    def worker(request):
        return Http(404) if request.method == "GET" else ocr_worker(text)(request)

    with serve_http(worker) as url:
        for text in ("first text", "second text"):
            assert text in read_with_worker(url)
        text = "third text"
        assert "second text" in read_with_worker(url, "replay")


def test_our_worker_names_its_weights_and_settings(runtime, tmp_path):
    def listed(**options):
        with serve_app(runtime, create_worker_app(build_worker("detr", options, runtime))) as url:
            return send_request(url, "/v1/models").json

    (weights := tmp_path / "model.safetensors").write_bytes(b"first")
    before = listed(model=str(tmp_path))
    assert listed(model=str(tmp_path)) == before != listed(model=str(tmp_path), threshold=0.1)
    overwrite_keeping_stat(weights, b"later")
    assert listed(model=str(tmp_path)) != before


def test_a_caller_whose_cache_is_off_gets_nothing_from_the_routers(stub_backends, ask, runtime):
    with serve_router(runtime, ALWAYS) as url:
        for mode, calls in ("off", 2), ("on", 4), ("on", 4), ("off", 6):
            ask(GROUNDING_CALL, config={"cache": mode, "services": {"client": {"base_url": url}}})
            assert len(stub_backends.calls) == calls
    with serve_router(runtime, {**ALWAYS, "cache": "replay"}) as url:
        answer = ask(
            GROUNDING_CALL, config={"cache": "off", "services": {"client": {"base_url": url}}}
        )
    assert len(stub_backends.calls) == 6
    assert any("cannot be off" in note.text for note in events_of_type(answer.events, NoteRecorded))
