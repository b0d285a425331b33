import threading
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from openvlharness.backends.probes import SAMPLE_WORD
from openvlharness.backends.web.publishers import UploadFolder
from openvlharness.builders.tools import TOOL_RECIPES
from openvlharness.config.load import load_config
from openvlharness.hub.client import OfflineError
from openvlharness.hub.models import fetch_model
from openvlharness.sandbox.guest.confine import confinement_problem
from openvlharness.services.doctor import probes
from openvlharness.services.image_host import create_image_host_app
from tests.support.http import Http, closed_port, serve_http
from tests.support.images import RED, is_near_colour
from tests.support.providers import Provider, ScriptedReply, call_reply, request_images
from tests.support.routers import serve_app, serve_router
from tests.support.web import SERPER_KEY, Serper, article_html, text_response
from tests.support.workers import depth_worker, extrinsics_matrix, ocr_worker, pose_worker

KEY = "sk-secret-0123"
HIT = {"organic": [{"title": "A tower", "link": "https://tower.invalid/"}]}


def capable_model(body):
    if body.get("tools"):
        return call_reply("read_gauge", number=7)
    red = [
        picture
        for picture in request_images(body)
        if is_near_colour(picture.getpixel((99, 99)), RED)
    ]
    return "Red." if red else "Ready."


@pytest.fixture
def start_server():
    with ExitStack() as stack:
        yield lambda respond: stack.enter_context(serve_http(respond) if respond else closed_port())


@pytest.fixture
def provider_config(start_server):
    """A configuration whose model is a `Provider` that lists `cards` under /models."""

    def make(tools=(), backends=None, *, step=capable_model, cards=None, agent=None, **provider):
        model, listed = Provider([step], **provider), Http(200, {"data": cards or []})
        url = start_server(lambda sent: listed if sent.path == "/v1/models" else model(sent))
        services = {"models": {"main": {"name": "eyes", "base": url, "key": KEY}}}
        return {
            "agent": agent or {},
            "capabilities": {"tools": tools if isinstance(tools, dict) else dict.fromkeys(tools)},
            "services": {**services, "tools": backends or {}},
        }

    return make


def verdicts_by_subject(found):
    return {subject: verdict for subject, (verdict, _) in found.items()}


def test_every_backend_has_a_probe():
    assert [key for key, recipe in TOOL_RECIPES.items() if not recipe.operation.probe] == ["zoom"]


def test_a_working_model_need_not_be_listed(run_doctor, provider_config):
    status, found = run_doctor(provider_config(key=KEY, cards=[{"id": "another"}]))
    assert (status, verdicts_by_subject(found)) == (
        0,
        {"device": "ok", "main": "ok", "main image": "ok", "main tools": "ok"},
    )


CALL_AS_TEXT = '<tool_call>{"name": "read_gauge", "arguments": {"number": 7}}</tool_call>'
FORCED = {"strategy": "tools"}


@pytest.mark.parametrize(
    ("server", "subject", "verdict", "fix"),
    [
        ({"key": "other"}, "main", "FAILED", "set services.models.main.key"),
        ({"model": "Eyes-8B", "cards": [{"id": "Eyes-8B"}]}, "main", "FAILED", "mean 'Eyes-8B'"),
        ({"step": ScriptedReply("", finish="length")}, "main", "FAILED", "raise max_tokens"),
        ({"step": "I see no picture."}, "main image", "FAILED", "serve a vision model"),
        ({"step": "Red."}, "main tools", "FAILED", "--strategy guided"),
        ({"takes_tools": False}, "main tools", "warning", "--tool-call-parser"),
        ({"takes_tools": False, "agent": FORCED}, "main tools", "FAILED", "--tool-call-parser"),
        ({"step": f"Red {CALL_AS_TEXT}"}, "main tools", "warning", "leaves calls in the text"),
        (
            {
                "cards": [{"id": "eyes", "max_model_len": 8192}],
                "agent": {"max_context_length": 9000},
            },
            "main",
            "warning",
            "lower agent.max_context_length",
        ),
    ],
)
def test_model_errors_name_their_fixes(run_doctor, provider_config, server, subject, verdict, fix):
    status, found = run_doctor(provider_config(**server))
    assert (status, found[subject][0]) == (int(verdict == "FAILED"), verdict)
    assert fix in found[subject][1]


def test_a_missing_key_is_a_failure(run_doctor):
    status, found = run_doctor({}, "--model", "openai/any")
    assert status == 1
    assert "set OPENAI_API_KEY" in found["configuration"][1]


def test_one_failure_hides_no_other(run_doctor, provider_config, start_server):
    workers = {
        "ocr": {"server_url": start_server(ocr_worker("something else"))},
        "depth_estimation": {"server_url": start_server(depth_worker(np.ones((4, 4))))},
        "camera_trajectory": {"server_url": start_server(None)},
    }
    tools = {"ocr": {}, "depth": {}, "camera_pose": {}}
    config = provider_config(tools | {"text_search": {"backend": "serper_text_search"}}, workers)
    config["services"]["models"]["auxiliary"] = {"name": "m", "base": start_server(None)}
    config["agent"]["model_service"], config["capabilities"]["plugins"] = "main", ["absent"]
    status, found = run_doctor(config)
    assert status == 1
    assert found["depth"][0] == "ok"
    assert workers["depth_estimation"]["server_url"] in found["depth"][1]
    for subject, words in {
        "auxiliary": "nothing is listening",
        "ocr": "read 'something else'",
        "camera_pose": "nothing is listening",
        "text_search": "set SERPER_API_KEY",
        "plug-ins": "no tool 'absent'",
    }.items():
        assert found[subject][0] == "FAILED"
        assert words in found[subject][1]


def test_search_keys_and_the_publisher(
    run_doctor, provider_config, start_server, runtime, tmp_path
):
    serper, folder = Serper([{**HIT, "text": "A page."}]), tmp_path / "uploads"
    url = start_server(serper)

    def examine(key, public):
        account = {"base_url": url, "key": key, "summarize": False}
        publisher = {"provider": "local", "folder": str(folder), "public_base_url": public}
        backends = {"serper_text_search": account, "serper_webpage_visit": account}
        backends["serper_image_search"] = {**account, "publisher": publisher}
        return run_doctor(provider_config(["text_search", "image_search", "web_visit"], backends))

    with serve_app(runtime, create_image_host_app(UploadFolder(folder))) as host:
        status, found = examine(SERPER_KEY, host)
    assert (status, found["publisher"][0]) == (0, "ok")
    assert [route for route, _ in serper.requests] == ["search", "lens", ""]
    status, found = examine(KEY, start_server(None))
    assert status == 1
    assert "cannot be fetched" in found["publisher"][1]
    assert "check SERPER_API_KEY" in found["text_search"][1]
    assert "check SERPER_API_KEY" in found["web_visit"][1]


def test_direct_fetching(run_doctor, provider_config, start_server, monkeypatch):
    site = start_server(
        lambda _: text_response(article_html("This page is for use in examples. " * 9))
    )
    monkeypatch.setattr("openvlharness.backends.probes.SAMPLE_URL", f"{site}/")
    direct = {"allowed_hosts": ["127.0.0.1"], "summarize": False}
    status, found = run_doctor(provider_config(["web_visit"], {"direct_fetch": direct}))
    assert (status, found["web_visit"]) == (0, ("ok", f"read {site}/, through direct_fetch"))


def test_probes_bypass_the_routers_cache_and_a_dead_router(
    run_doctor, provider_config, start_server, runtime, tmp_path
):
    calls, worker = [], ocr_worker(SAMPLE_WORD)
    url = start_server(lambda received: calls.append(received) or worker(received))
    config = provider_config(["ocr"], {"ocr": {"server_url": url}})
    config["cache"] = {"mode": "on", "folder": str(tmp_path / "cache")}
    with serve_router(runtime, config) as router:
        config["services"]["client"] = {"base_url": router}
        for _ in range(2):
            status, found = run_doctor(config)
            assert (status, found["ocr"][1]) == (0, "read a word correctly, through the router")
    assert len(calls) == 2
    config["services"]["client"] = {"base_url": start_server(None)}
    status, found = run_doctor(config)
    assert (status, found["router"][0], found["ocr"][0]) == (1, "FAILED", "ok")


@pytest.mark.skipif(bool(confinement_problem()), reason="code cannot be confined here")
def test_the_sandbox(run_doctor, provider_config):
    assert run_doctor(provider_config(["coding"]))[1]["sandbox"] == ("ok", "ran a script, confined")
    assert (
        run_doctor(provider_config(["coding"]), "--unconfined-code")[1]["sandbox"][0] == "warning"
    )


def test_nothing_is_downloaded(hub, provider_config):
    config = provider_config(["depth"], {"depth_estimation": {"model": "acme/tiny"}})
    status, found = hub.ovl("doctor", config)
    assert found["depth"] == ("warning", "acme/tiny is not downloaded yet; run ovl fetch")
    assert (status, hub.requests) == (0, [])
    status, found = hub.ovl("doctor", config, HF_HUB_OFFLINE="1")  # then they will never come
    assert (status, found["depth"][0]) == (1, "FAILED")


def test_servers_that_never_answer_fail(run_doctor, provider_config, start_server, monkeypatch):
    monkeypatch.setattr(probes, "PROBE_TIMEOUT_SECONDS", 0.2)
    over = threading.Event()
    silent = start_server(lambda sent: Http(404 if sent.method == "GET" or over.wait(30) else 500))
    config = provider_config(["ocr"], {"ocr": {"server_url": silent}})
    config["services"]["models"]["main"]["base"] = silent
    status, found = run_doctor(config)
    over.set()
    del found["device"]  # importing PyTorch may outlast this timeout too
    assert (status, verdicts_by_subject(found)) == (
        1,
        {"main": "FAILED", "ocr": "FAILED"},
    )
    assert all("no result within 0.2 s" in text for _, text in found.values())


@pytest.mark.parametrize(
    ("matrix", "verdict"), [(None, "FAILED"), (extrinsics_matrix([0, 0, 0]), "ok")]
)
def test_a_pose_worker_must_place_the_views(
    run_doctor, provider_config, start_server, matrix, verdict
):
    worker = {"camera_trajectory": {"server_url": start_server(pose_worker([matrix] * 2))}}
    assert run_doctor(provider_config(["camera_pose"], worker))[1]["camera_pose"][0] == verdict


def test_pycolmap_registers_the_sample_views(run_doctor, provider_config):
    pytest.importorskip("pycolmap")
    assert run_doctor(provider_config(["camera_pose"]))[1]["camera_pose"] == (
        "ok",
        "placed two views",
    )


def test_a_fallback_is_explained_by_its_missing_download(runtime, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))

    async def probe(context):
        with pytest.raises(OfflineError):
            await fetch_model("acme/large", context)
        context.degrade("model_fallback", "Using the smaller model")
        return "replies"

    checker = probes.CheckRunner.from_config(load_config({}), runtime, lambda _: None)
    assert checker.check("main", probe).text == "replies. Using the smaller model"
    result = replace(checker, downloads_disabled=True).check("main", probe)
    assert result.text == "replies. acme/large is not downloaded yet; run ovl fetch"
