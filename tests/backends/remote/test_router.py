"""The router client, against our router and a mock of the published one."""

import asyncio
import base64
import json
from contextlib import ExitStack

import numpy as np
import pytest

from openvlharness.backends.operations import CAMERA_POSE, RemoteBackend
from openvlharness.backends.remote import workers
from openvlharness.backends.remote.router import RouterClient
from openvlharness.backends.web.types import IMAGE_PLACEHOLDER
from openvlharness.base.http import HttpEndpoint
from openvlharness.config.schema import ToolsSection
from openvlharness.context import Context
from openvlharness.hub import models
from openvlharness.media.cameras import CameraPoses
from openvlharness.media.detections import RleMask
from openvlharness.services.access import ListenAddress
from tests.support.http import HANG_UP, Http, closed_port, serve_http
from tests.support.images import as_image, draw_red_blue_halves, draw_squares
from tests.support.providers import ScriptedReply, call_reply, text_of, zoom_reply
from tests.support.routers import base64_image, serve_router, tool_results_of
from tests.support.stub_backends import (
    GROUNDING_CALL,
    PHOTOS,
    SEARCH_CALLS,
    VISION_CALLS,
    StubBackends,
)

ALL = [key for key in ToolsSection.model_fields if key != "speech"]  # it has its own endpoint
READ, COMPUTE = VISION_CALLS[1], call_reply("Python_Coding_Agent_Tool", objective="the areas")
AREAS = "```python\nprint(segment_red_squares['pred_masks'].sum(axis=(1, 2)))\n```"


def backends(scene):
    return {key: scene for key in [*ALL, "masks"] if key not in ("zoom", "coding")}


@pytest.fixture
def ask(provider, agent_for):
    def ask(url, *steps, photos=PHOTOS, **client):
        config = {"services": {"client": {"base_url": url, **client}}}
        agent = agent_for(provider(*steps, "<answer>2</answer>"), config, tools=ALL)
        answer = agent.ask(photos, "How many?")
        assert answer.text == "2"
        return answer

    return ask


@pytest.fixture
def start_our_router(runtime):
    def start(model_url="http://127.0.0.1:1", scene=None, address=None, **server):
        config = {
            "capabilities": {"tools": {key: {} for key in ALL}},
            "services": {"models": {"main": {"name": "m", "base": model_url}}, "server": server},
        }
        return stack.enter_context(
            serve_router(runtime, config, backends(scene or StubBackends()), address)
        )

    with ExitStack() as stack:
        yield start


@pytest.fixture
def mock_published_router():
    """A mock router that replies from a script of results and `Http`. The last repeats."""

    def start(*script):
        calls = []

        def respond(received):
            if received.path == "/health":
                return Http(200, {"status": "ok", "tools": 9})
            calls.append(sent := json.loads(received.body))
            step = script[min(len(calls), len(script)) - 1]
            named = {key: sent[key] for key in ("tool_name", "tool_call_id")}
            envelope = {"ok": True, **named, "result": step, "error": None, "meta": {}}
            return step if isinstance(step, Http) else Http(200, envelope)

        return stack.enter_context(serve_http(respond)), calls

    with ExitStack() as stack:
        yield start


def test_all_nine_tools_give_what_they_give_in_process(ask, start_our_router, provider, agent_for):
    in_crop = call_reply("Visual_Grounding_Tool", query="red", image_id="tool_generated_image_1")
    unknown = call_reply("Visual_Grounding_Tool", query="cats", image_id="input_image_1")
    steps = [
        zoom_reply(image_id="input_image_1"),
        in_crop,
        unknown,
        *VISION_CALLS,
        *SEARCH_CALLS,
        COMPUTE,
    ]
    scripts = ["```python\n1 / 0\n```", AREAS]
    local_model, coder = provider(*steps, *scripts, "<answer>2</answer>"), provider(*scripts)
    local = agent_for(local_model, tools=ALL, backends=backends(StubBackends())).ask(
        PHOTOS, "How many?"
    )
    routed = ask(start_our_router(coder.url), *steps)

    assert [r for r in tool_results_of(routed) if not r.error] == [
        r for r in tool_results_of(local) if not r.error
    ]
    assert [r.error.code for r in tool_results_of(local) if r.error] == ["unknown_phrase"]
    assert [r.error.code for r in tool_results_of(routed) if r.error] == ["unknown_phrase"]
    assert tool_results_of(routed)[-1].data["printed_output"].split() == ["[", "5000", "10000]"]
    assert routed.degradations == local.degradations != []
    assert [r["messages"] for r in coder.requests] == [
        r["messages"] for r in local_model.requests[-3:-1]
    ]
    assert (routed.usage["coder"].calls, routed.usage["coder"].tokens) == (2, 220)


def test_a_large_image_is_sent_once_and_tiled_by_the_router(ask, start_our_router):
    scene = StubBackends()
    answer = ask(
        start_our_router(scene=scene),
        GROUNDING_CALL,
        photos=[draw_squares((2400, 1600), red=[(9, 9, 50, 50)])],
    )
    assert [e.body.kind for e in answer.events if e.body.type == "noted"] == ["tiled"]
    assert len(scene.calls) == 5


def test_the_agent_needs_no_extra_or_key_of_the_routers(ask, start_our_router, monkeypatch):
    url = start_our_router()
    monkeypatch.setattr(models.importlib.util, "find_spec", lambda name: None)
    assert [
        result.error for result in tool_results_of(ask(url, GROUNDING_CALL, *SEARCH_CALLS))
    ] == [None] * 4


def test_the_router_requires_its_token(ask, start_our_router, monkeypatch):
    url = start_our_router(address=ListenAddress(token="sesame-1"))
    assert "services.client.key" in ask(url, READ).degradations[0].text
    assert ask(url, READ, key="sesame-1").degradations == []
    monkeypatch.setenv("OVL_SERVER_TOKEN", "sesame-1")
    assert ask(url, READ).degradations == []


def test_a_full_queue_is_waited_out_unless_retries_are_off(ask, start_our_router):
    class Slow(StubBackends):
        async def read(self, image, context):
            await asyncio.sleep(0.5)
            return await super().read(image, context)

    url, both = (
        start_our_router(scene=Slow(), limits={"ocr": 1}, max_waiting=0),
        ScriptedReply(calls=READ.calls * 2),
    )
    assert [each.data["text"] for each in tool_results_of(ask(url, both, retry=1))] == ["ÉTÉ 7"] * 2
    (note,) = ask(url, both, retry=0).degradations
    assert "too busy" in note.text


def test_plain_published_results_are_read_and_only_published_arguments_sent(
    ask, mock_published_router
):
    mask = RleMask.from_array(np.asarray(PHOTOS[0])[..., 1] == 0)
    depth = base64.b64encode(np.full((98, 196), 2.5, "<f4").tobytes()).decode()
    poses = [np.c_[np.eye(3), [x, 0, 0]].tolist() for x in (0, -2)]
    picture = f"data:image/png;base64,{base64_image(draw_red_blue_halves((60, 40)))}"
    pages = [{"url": "u", "text": None, "evidence": None, "summary": None, "error": "HTTP 403"}]
    visit = {"ok": True, "result": "FETCH FAILED", "error": None, "meta": {"pages": pages}}
    url, calls = mock_published_router(
        {"model": "sam3-image", "prompt": "red squares", "pred_boxes": [[100, 100, 700, 400]],
         "pred_scores": [0.8], "pred_masks": [mask.counts], "orig_img_h": 500, "orig_img_w": 1000,
         "num_masks": 1, "rendered_image_b64": ""},
        {"text": "STOP", "model_id": "PaddlePaddle/PaddleOCR-VL-1.5"},
        {"depth_meters_b64": depth, "depth_shape": [98, 196], "size": [98, 196], "model_id": "d"},
        {"extrinsics": poses, "intrinsics": [np.eye(3).tolist()] * 2, "num_images": 2},
        {
            "text": f"1. https://example.org/a {IMAGE_PLACEHOLDER}",
            "kept_image_data_urls": [picture],
        },
        "SEARCH FAILED: the provider timed out.",
        Http(200, visit),
        {"generated_code": "1 / 0"},
        {"generated_code": AREAS[10:-4]},
    )  # fmt: skip
    answer = ask(url, *VISION_CALLS, *SEARCH_CALLS, COMPUTE)
    found, text, far, path, search, _, _, code = results = tool_results_of(answer)
    assert [result.error for result in results] == [None] * 8
    assert (found.data["masks"], text.data["text"]) == ([mask.counts], "STOP")
    assert (far.summary, far.data["size"]) == ("from 2.5 to 2.5 m", [100, 200])
    assert "right (+2.00)" in path.text
    assert len(search.images) == 1
    assert [note.kind for note in answer.degradations] == ["search", "fetch"]
    assert code.data["printed_output"].strip() == "[15000]"

    assert {key for sent in calls for key in sent["args"]} == {
        *("query", "image_base64", "image_base64s", "_image_ids", "search_type", "urls", "goal"),
        *("objective", "binding_descriptors"),
    }
    assert calls[3]["args"]["_image_ids"] == ["input_image_2", "input_image_1"]
    assert calls[6]["args"]["urls"] == ["https://example.org/a"]
    binding = calls[-1]["args"]["binding_descriptors"]["segment_red_squares"]
    assert binding["source_args"] == {"query": "red squares"}
    assert list(binding["fields"]["pred_boxes"]) == [
        "dtype",
        "description",
        "shape_hint",
        "preview",
    ]
    assert "ZeroDivisionError" in text_of({"messages": calls[-1]})


def failure_response(status, code="tool_execution_error"):
    error = {"code": code, "message": "the cause", "detail": {"exception_type": "ValueError"}}
    return Http(status, {"ok": False, "result": None, "error": error, "meta": {}})


@pytest.mark.parametrize(
    ("reply", "attempts", "said", "outage"),
    [
        (failure_response(400), 1, "the cause", False),
        (failure_response(500), 1, "the cause", True),
        (failure_response(503), 1, "the cause", True),
        (failure_response(404, "tool_not_found"), 1, "does not serve OCR_Tool", True),
        (Http(503, {"detail": "full"}, {"Retry-After": 0}), 3, "after 3 attempts", True),
        (HANG_UP, 3, "after 3 attempts", True),
        (Http(413, {"detail": "too large"}), 1, "use smaller images", True),
        (Http(200, b"<html>"), 1, "names a router", True),
        (Http(200, {"ok": "perhaps"}), 1, "envelope is invalid", True),
        ({"words": 1}, 1, "invalid result: it lacks 'text'", True),
        (None, 1, "invalid result", True),
    ],
)
def test_an_error_envelope_is_not_retried_but_transport_errors_are(
    ask, mock_published_router, reply, attempts, said, outage
):
    url, calls = mock_published_router(reply)
    answer = ask(url, READ, retry=2)
    assert said in tool_results_of(answer)[0].error.message
    assert (len(calls), bool(answer.degradations)) == (attempts, outage)


def test_a_router_that_is_not_running_shows_on_the_answer(ask):
    with closed_port() as url:
        assert "nothing is listening" in ask(url, READ).degradations[0].text


def test_views_too_large_for_one_call_are_shrunk(start_our_router, runtime, monkeypatch):
    class Lens(StubBackends):
        async def locate(self, images, context):
            self.calls += [image.size for image in images]
            lenses = [[[w, 0, w / 2], [0, w, h / 2], [0, 0, 1]] for w, h in self.calls]
            return CameraPoses(
                tuple(images), np.array([np.eye(3, 4)] * 2), np.array(lenses), "meters"
            )

    monkeypatch.setattr(workers, "MAX_UPLOAD_BYTES", 1)
    router = RouterClient(runtime.http, HttpEndpoint(start_our_router(scene=(lens := Lens()))))
    photos = [
        as_image(draw_red_blue_halves((2048, 1000))),
        as_image(draw_red_blue_halves((300, 200))),
    ]
    cameras = runtime.run(
        RemoteBackend(CAMERA_POSE, router, "Camera_Trajectory_Tool").locate(photos, Context())
    )
    assert lens.calls == [(1024, 500), (300, 200)]
    assert cameras.intrinsics[:, :2].tolist() == [
        [[2048, 0, 1024], [0, 2048, 500]],
        [[300, 0, 150], [0, 300, 100]],
    ]
