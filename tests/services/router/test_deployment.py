"""Routers as real processes, with workers behind them."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import yaml
from PIL import Image

from openvlharness.bootstrap import build_agent
from openvlharness.media.detections import RleMask
from tests.conftest import ROOT
from tests.support.http import HANG_UP, Http, closed_port, serve_http
from tests.support.images import draw_text
from tests.support.providers import call_reply, text_of, zoom_reply
from tests.support.routers import (
    base64_image,
    execute_tool,
    send_request,
    serve_router,
    server_process,
    tool_results_of,
)
from tests.support.stub_backends import PHOTOS, SEARCH_CALLS, VISION_CALLS
from tests.support.web import SERPER_KEY, Serper
from tests.support.workers import depth_worker, extrinsics_matrix, form_of, ocr_worker, pose_worker

ANSWER = "<answer>2</answer>"


def sam3_worker(request):
    form = form_of(request, "/v1/segment", ["prompt", "image"])
    red = np.asarray(form["image"][0])[..., 1] == 0
    masks = [red & ((np.arange(red.shape[1]) > 500) == right) for right in (False, True)]
    reply = {
        "model": "sam3-image",
        "prompt": form["prompt"][0],
        "pred_boxes": [[100, 300, 150, 400], [600, 100, 700, 200]],
        "pred_scores": [0.9, 0.8],
        "pred_masks": [RleMask.from_array(mask).counts for mask in masks],
        "orig_img_h": red.shape[0],
        "orig_img_w": red.shape[1],
        "num_masks": 2,
        "rendered_image_b64": "",
    }
    return Http(body=reply)


@pytest.mark.parametrize(
    "file", ["configs/agent/qwen3_8b_paper.yaml", "tests/config/published.yaml"]
)
def test_openvlharness_quick_start(file, provider, monkeypatch, tmp_path):
    """With no search account, so that nothing can leave this machine."""
    depth, poses = (
        depth_worker(np.ones((9, 9))),
        pose_worker([extrinsics_matrix([x, 0, 0]) for x in (0, 2)]),
    )
    workers = {
        "/v1/segment": sam3_worker,
        "/v1/chat/completions": ocr_worker("STOP"),
        "/v1/depth": depth,
        "/v1/pose": poses,
    }
    compute = call_reply("Python_Coding_Agent_Tool", objective="the areas")
    script = "```python\nprint('areas', segment_red_squares['pred_masks'].sum())\n```"
    steps = [
        *VISION_CALLS,
        zoom_reply(image_id="input_image_1"),
        SEARCH_CALLS[0],
        compute,
        script,
        ANSWER,
    ]
    model = provider(*steps, model="Qwen/Qwen3-VL-8B-Instruct", key="sk-model")
    paths = [str(tmp_path / f"{number}.png") for number in range(2)]
    for photo, path in zip(PHOTOS, paths, strict=True):
        photo.save(path)
    monkeypatch.chdir(ROOT)
    monkeypatch.delenv("SERPER_API_KEY_FILE", raising=False)

    with serve_http(lambda sent: workers[sent.path](sent)) as worker, closed_port() as unused:
        for name in ("SAM3_SERVER", "OCR_SERVER", "DEPTH_ESTIMATION_SERVER", "WORKER"):
            monkeypatch.setenv(f"{name}_URL", worker)
        for name in ("MODEL", "AUXILIARY_MODEL"):
            monkeypatch.setenv(f"{name}_BASE_URL", f"{model.url}/v1")
            monkeypatch.setenv(f"{name}_API_KEY", "sk-model")
        monkeypatch.setenv("TOOL_SERVER_URL", unused)
        module = "openvlharness.services.server"
        with server_process("--config", file, "--port", 0, module=module) as router:
            monkeypatch.setenv("TOOL_SERVER_URL", router.url)
            assert send_request(router.url, "/health").json == {"status": "ok", "tools": 9}
            with build_agent(file) as agent:
                pictures = [{"type": "image", "value": path} for path in paths]
                result = agent.generate([*pictures, {"type": "text", "value": "How many?"}])

    assert result["prediction"] == "2"
    turns = result["extra_records"]["trajectory"]["chat_history"]
    outcomes = [reply["ok"] for turn in turns for reply in turn["tool_responses"]]
    assert outcomes == [True] * 5 + [False, True]
    said = text_of(model.requests[-1])
    for words in ("Found 2", "STOP", "right (+2.00)", "set SERPER_API_KEY", "areas 15000"):
        assert words in said
    assert router.log[0].startswith("text_search is off: Serper needs a key")


def test_a_search_is_paid_for_once_and_its_summary_is_billed_to_each_question(
    runtime, provider, agent_for
):
    hit = {"title": "Tarn Bridge", "link": "https://example.org/tarn", "snippet": "Built in 1794."}
    serper = Serper([{"organic": [hit]}])
    auxiliary = provider('{"kept_indices": [1], "summary": "It dates from 1794."}')
    with serve_http(serper) as url:
        services = {
            "tools": {"serper_text_search": {"base_url": url, "key": SERPER_KEY}},
            "models": {"main": {"name": "m", "base": auxiliary.url}},
        }
        config = {"capabilities": {"tools": {"text_search": {}}}, "services": services}
        with serve_router(runtime, config) as router:
            assert (
                send_request(router, "/tools").json["Text_Search_Tool"]["backend"]
                == "serper_text_search"
            )
            for _ in range(2):
                model = provider(call_reply("Text_Search_Tool", query="tarn bridge"), ANSWER)
                client = {"services": {"client": {"base_url": router}}}
                answer = agent_for(model, client, tools=["text_search"]).ask("When?")
                assert "It dates from 1794." in tool_results_of(answer)[0].text
                assert answer.usage["summariser"].tokens == 110
    assert (len(serper.requests), len(auxiliary.requests)) == (1, 2)


def test_retries_when_a_worker_drops_a_call(runtime):
    replies = [lambda _: HANG_UP, ocr_worker("STOP")]
    with serve_http(
        lambda sent: Http(404) if sent.method == "GET" else replies.pop(0)(sent)
    ) as worker:
        tools = {"ocr": {"server_url": worker}}
        config = {"capabilities": {"tools": {"ocr": {}}}, "services": {"tools": tools}}
        with serve_router(runtime, config) as url:
            reply = execute_tool(url, "OCR_Tool", image_base64=base64_image(PHOTOS[1]))
    assert reply.json["result"]["text"] == "STOP"


@pytest.mark.weights
@pytest.mark.skipif(os.name != "posix", reason="pauses a process by a signal")
def test_real_workers_give_the_in_process_evidence_and_a_killed_one_costs_one_call(
    provider, agent_for, examples, tmp_path
):
    pytest.importorskip("torch")
    photos = [
        Image.open(examples / "coffee.png"),
        draw_text("Gate 42", "Boarding 09:15"),
    ]
    steps = [
        call_reply("Visual_Grounding_Tool", query="white cup", image_id="input_image_1"),
        call_reply("Visual_Grounding_Tool", query="dog", image_id="input_image_1"),
        call_reply("Visual_Grounding_Tool", query="nebula", image_id="input_image_1"),
        call_reply("OCR_Tool", image_id="input_image_2"),
        zoom_reply(0, 0, 600, 280, image_id="input_image_2"),
        call_reply("OCR_Tool", image_id="tool_generated_image_2"),
    ]

    def ask(grounding=None, **services):
        tools = {"grounding": grounding or {}}
        config = {"capabilities": {"tools": tools}, "services": services, "cache": "off"}
        agent = agent_for(provider(*steps, ANSWER), config, tools=["grounding", "ocr", "zoom"])
        return agent.ask(photos, "What is there?")

    with ExitStack() as stack:
        detr, ocr = (
            stack.enter_context(server_process("serve", "worker", name, "--port", 0))
            for name in ("detr", "rapidocr")
        )
        workers = {
            "grounding_dino": {"server_url": detr.url},
            "ocr": {"server_url": ocr.url, "retry": 1},
        }
        (file := tmp_path / "router.yaml").write_text(yaml.dump({"services": {"tools": workers}}))
        options = "--config", file, "--tools", "grounding,ocr", "--port", 0, "--cache", "off"
        router = stack.enter_context(server_process("serve", "router", *options))

        routed, local = ask(client={"base_url": router.url}), ask({"backend": "detr"})
        assert tool_results_of(routed) == tool_results_of(local)
        assert routed.degradations == []
        cup, dog, nebula, page, _, row = tool_results_of(routed)
        assert (cup.summary, dog.summary) == ("1 found (not checked: white)", "none found")
        assert nebula.error.code == "unknown_phrase"
        assert page.text == "The text of input_image_2:\n\nGate 42\nBoarding 09:15"
        assert row.text.endswith(":\n\nGate 42")

        sign = base64_image(photos[1])
        ocr.send_signal(signal.SIGSTOP)  # so that the call is certain to be in progress
        with ThreadPoolExecutor() as pool:
            pending = pool.submit(execute_tool, router.url, "OCR_Tool", image_base64=sign)
            while not (
                pending.done()
                or send_request(router.url, "/backend-status").json["ocr"]["in_flight"]
            ):
                time.sleep(0.05)
            time.sleep(0.5)
            ocr.kill()
        failed = pending.result()
        assert (failed.status, failed.json["ok"]) == (500, False)
        assert f"{ocr.url}/v1/chat/completions failed after 2 attempts" in str(failed.json["error"])
        assert "connection broke" in str(failed.json["meta"]["events"])

        stack.enter_context(
            server_process("serve", "worker", "ocr", "--port", ocr.url.rpartition(":")[2])
        )
        assert (
            execute_tool(router.url, "OCR_Tool", image_base64=sign).json["result"]["text"]
            == "Gate 42\nBoarding 09:15"
        )
