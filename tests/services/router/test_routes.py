"""The router as OpenVLHarness's own agent and its operators see it."""

import asyncio
import base64
import io
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from openvlharness.base.errors import UnavailableError
from openvlharness.config.schema import ToolsSection
from openvlharness.services.router_tools import FORBIDDEN_ARGUMENTS
from tests.support.http import Http, serve_http
from tests.support.images import draw_red_blue_halves
from tests.support.providers import text_of
from tests.support.routers import base64_image, execute_tool, send_request, serve_router
from tests.support.stub_backends import PHOTOS, StubBackends

PHOTO, OTHER = map(base64_image, PHOTOS)


@pytest.fixture
def model(provider):
    return provider("```python\nprint(2)\n```")


@pytest.fixture
def router(runtime, model):
    def start(scene=None, server=None, **tools):
        scene, tools = (
            scene or StubBackends(),
            {key: {} for key in ToolsSection.model_fields} | tools,
        )
        main = {"name": "m", "base": model.url, "key": "sk-secret", "max_tokens": 99}
        services = {"models": {"main": main}, "server": server or {}}
        config = {
            "capabilities": {"tools": tools},
            "services": services | {"client": {"base_url": model.url, "key": "sk-secret"}},
        }
        backends = {key: scene for key in [*tools, "masks"] if key not in ("zoom", "coding")}
        return serve_router(runtime, config, backends)

    return start


@pytest.fixture
def url(router):
    with router(grounding={"backend": "sam3_segment"}) as address:
        yield address


def png_size(text):
    return Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"]).size


def test_the_status_and_schema_routes(url):
    assert send_request(url, "/health").json == {"status": "ok", "tools": 9}
    tools, schemas = send_request(url, "/tools").json, send_request(url, "/llm-schema").json
    assert tools["OCR_Tool"] == {"tool_name": "OCR_Tool", "backend": "ocr"}
    assert tools["Python_Coding_Agent_Tool"]["backend"] == "python_coding_agent"
    assert [schema["function"]["name"] for schema in schemas] == sorted(tools)
    assert "{box_format}" not in str(schemas)
    env = send_request(url, "/env").json
    assert env["config"]["models"]["main"]["key"] == "<REDACTED>"
    assert env["config"]["models"]["main"]["max_tokens"] == 99
    assert "sk-secret" not in str(env)
    status = send_request(url, "/backend-status").json
    assert status.pop("degradations") == {"counts": {}, "last": {}}
    limits = {"sam3": 1, "dino": 2, "ocr": 10, "depth": 1, "search": 4, "webpage": 8, "coding": 10}
    assert status == {group: {"limit": n, "in_flight": 0} for group, n in limits.items()}


def test_the_published_results_of_the_vision_tools(url):
    reply = execute_tool(url, "Visual_Grounding_Tool", query="red", image_base64=PHOTO).json
    found = reply.pop("result")
    assert reply == {
        "ok": True,
        "tool_name": "Visual_Grounding_Tool",
        "tool_call_id": "c1",
        "error": None,
        "meta": {"backend": "sam3_segment"},
    }
    assert found["pred_boxes"] == [[100, 300, 150, 400], [600, 100, 700, 200]]
    assert png_size(found["rendered_image_b64"]) == (found["orig_img_w"], found["orig_img_h"])

    text = execute_tool(url, "OCR_Tool", image_base64=f"data:image/png;base64,{PHOTO}").json[
        "result"
    ]
    assert (text["text"], text["model_id"]) == ("ÉTÉ 7", "r")

    crop = execute_tool(url, "Zoom_In_Tool", image_base64=PHOTO, coords=[400, 400, 600, 600])
    assert png_size(crop.json["result"]["cropped_image_base64"]) == (300, 150)

    depth = execute_tool(url, "Depth_Estimation_Tool", image_base64=OTHER).json["result"]
    assert len(base64.b64decode(depth["depth_meters_b64"])) == 4 * 100 * 200
    assert (depth["depth_shape"], png_size(depth["depth_map_base64"])) == ([100, 200], (200, 100))

    views = {"image_base64s": [PHOTO, OTHER], "_image_ids": ["first", "second"]}
    path = execute_tool(url, "Camera_Trajectory_Tool", **views).json["result"]
    assert (path["reference_image_id"], path["image_ids"]) == ("first", ["first", "second"])
    assert path["cameras"][1]["camera_center_delta"] == [1.5, 0, 0]
    assert "right (+1.50)" in path["text_summary"]
    assert png_size(path["bird_eye_view_image_base64"]) == (576, 576)
    assert {"tool_name", "coordinate_system", "extrinsics", "image_sizes"} < set(path)


def test_dino_has_its_own_name_and_result(router):
    with router(grounding={"backend": "grounding_dino"}) as url:
        assert "GroundingDINO_Tool" in send_request(url, "/tools").json
        found = execute_tool(url, "GroundingDINO_Tool", query="red", image_base64=PHOTO).json[
            "result"
        ]
    assert found["boxes_normalized"] == [[100, 600, 150, 800], [600, 200, 700, 400]]


def test_web_results_with_their_counters_and_log_tokens(url, caplog):
    found = execute_tool(url, "Text_Search_Tool", query="flags").json["result"]
    assert list(found) == ["text", "kept_image_data_urls"]
    for _ in range(2):
        reply = execute_tool(url, "Image_Search_Tool", image_base64=OTHER).json
        assert (reply["ok"], reply["result"]) == (True, "SEARCH UNAVAILABLE for (200, 100)")
    visit = execute_tool(url, "Webpage_Visit_Tool", urls=["https://example.org"], goal="year").json
    assert list(visit["meta"]["pages"][0]) == ["url", "text", "evidence", "summary", "error"]

    degradations = send_request(url, "/backend-status").json["degradations"]
    assert degradations["counts"] == {
        "summarize": 1,
        "summarize:empty_output": 1,
        "serper_account": 2,
        "serper_account:http_402": 2,
    }
    assert degradations["last"]["summarize"]["tool"] == "Text_Search_Tool"
    assert caplog.text.count("SUMMARIZE_DEGRADED") == 1
    assert caplog.text.count("SERPER ACCOUNT-LEVEL FAILURE") == 1


def test_code_is_written_from_binding_descriptors(url, model):
    field = {"dtype": "list[2]", "description": "boxes", "shape_hint": "N x 4", "preview": "[[1]]"}
    bindings = {"segment_cat": {"source_tool": "T", "fields": {"pred_boxes": field}}}
    reply = execute_tool(
        url, "Python_Coding_Agent_Tool", objective="n", binding_descriptors=bindings
    )
    assert reply.json["result"] == {"generated_code": "print(2)"}
    assert "'pred_boxes': [[1]],  # list[2]; N x 4; boxes" in text_of(model.requests[0])
    model.script[:] = ["```python\n```"]
    assert list(execute_tool(url, "Python_Coding_Agent_Tool", objective="n").json["result"]) == [
        "error"
    ]


@pytest.mark.parametrize(
    ("tool", "args", "cause"),
    [
        ("OCR_Tool", {}, "image_base64 is required"),
        ("OCR_Tool", {"image_base64": "aGVsbG8="}, "not a picture"),
        ("OCR_Tool", {"image_base64": PHOTO[:200]}, "cut off"),
        ("OCR_Tool", {"image_base64": PHOTO, "language": "fr"}, "language"),
        ("Zoom_In_Tool", {"image_base64": PHOTO, "coords": [1, 2]}, "coords"),
        ("Camera_Trajectory_Tool", {"image_base64s": [PHOTO]}, "a list of 2"),
        ("Camera_Trajectory_Tool", {"image_base64s": [PHOTO] * 2, "_image_ids": 3}, "_image_ids"),
        ("Visual_Grounding_Tool", {"image_base64": PHOTO, "query": "a", "_masks_for": 1}, "_masks"),
        ("Python_Coding_Agent_Tool", {"objective": "n", "binding_descriptors": [1]}, "binding"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_arguments_are_400(url, tool, args, cause):
    reply = execute_tool(url, tool, **args)
    assert (reply.status, reply.json["error"]["code"]) == (400, "tool_execution_error")
    assert cause in reply.json["error"]["message"]


def test_bad_requests(url):
    unknown = execute_tool(url, "OCR")
    assert (unknown.status, unknown.json["error"]["code"]) == (404, "tool_not_found")
    call = {"tool_name": "OCR_Tool", "tool_call_id": "c"}
    for body in ({**call, "extra": 1}, {**call, "args": []}, {"tool_name": "OCR_Tool"}):
        assert send_request(url, "/execute", body).status == 422
    assert send_request(url, "/execute", b'{"tool_name').status == 400
    assert send_request(url, "/execute", b"{}", {"Content-Length": str(10**9)}).status == 413


def test_a_caller_can_name_no_file_address_or_setting(url, tmp_path):
    draw_red_blue_halves().save(path := tmp_path / "private.png")
    fetched = []
    with serve_http(lambda request: fetched.append(request) or Http()) as private:
        for name in (str(path), path.as_uri(), private):
            assert execute_tool(url, "OCR_Tool", image_base64=name).status == 400
            assert execute_tool(url, "OCR_Tool", image_id=name).status == 400
            assert execute_tool(url, "OCR_Tool", image_id=name, image_base64=PHOTO).status == 200
    assert fetched == []
    assert len(FORBIDDEN_ARGUMENTS) == 12
    for name in FORBIDDEN_ARGUMENTS:
        error = execute_tool(url, "OCR_Tool", image_base64=PHOTO, **{name: "x"}).json["error"]
        assert error["message"] == f"a caller may not set {name}"


@pytest.mark.parametrize(("kind", "is_cause_shown"), [(UnavailableError, True), (KeyError, False)])
def test_a_backends_failure_is_500(router, kind, is_cause_shown):
    class Broken(StubBackends):
        async def read(self, image, context):
            raise kind("the cause")

    with router(Broken()) as url:
        reply = execute_tool(url, "OCR_Tool", image_base64=PHOTO)
    assert (reply.status, reply.json["error"]["detail"]) == (500, {"exception_type": kind.__name__})
    assert ("the cause" in reply.json["error"]["message"]) == is_cause_shown


def test_200_callers_get_a_result_or_503_and_other_groups_go_on(router):
    refused, leave = threading.Semaphore(0), threading.Event()

    class Slow(StubBackends):
        async def read(self, image, context):
            await asyncio.to_thread(leave.wait, 60)
            return await super().read(image, context)

    def read(url):
        reply = execute_tool(url, "OCR_Tool", image_base64=OTHER)
        refused.release()
        return reply.status, reply.headers["Retry-After"]

    limits = {"limits": {"ocr": 2}, "max_waiting": 28}
    with router(Slow(), limits) as url, ThreadPoolExecutor(200) as pool:
        replies = pool.map(read, [url] * 200)
        try:
            assert all(refused.acquire(timeout=60) for _ in range(170))
            assert send_request(url, "/backend-status").json["ocr"] == {"limit": 2, "in_flight": 2}
            assert execute_tool(url, "Depth_Estimation_Tool", image_base64=OTHER).status == 200
        finally:
            leave.set()
        assert Counter(replies) == {(200, None): 30, (503, "1"): 170}
        assert send_request(url, "/backend-status").json["ocr"]["in_flight"] == 0


@pytest.mark.parametrize("wanted", [True, False])
def test_env_says_whether_searches_are_summarised(runtime, wanted):
    config = {
        "capabilities": {"tools": {"text_search": {"backend": "wikipedia"}}},
        "services": {"tools": {"wikipedia": {"summarize": wanted}}},
    }
    with serve_router(runtime, config, {"text_search": StubBackends()}) as url:
        assert send_request(url, "/env").json["search"]["summarize"] is wanted


def test_a_depth_workers_camera_is_passed_on_and_cached(runtime):
    reply = {
        "depth_meters_b64": base64.b64encode(bytes(16)).decode(),
        "depth_shape": [2, 2],
        "intrinsics": [[[2, 0, 1], [0, 2, 1], [0, 0, 1]]],
        "extrinsics": [[[1, 0, 0, 5], [0, 1, 0, 0], [0, 0, 1, 0]]],
    }
    calls, photo = [], base64_image(draw_red_blue_halves((60, 40)))

    def respond(sent):
        if sent.method == "GET":
            return Http(200, {"data": [{"id": "depth"}]})
        calls.append(sent)
        return Http(200, reply)

    with serve_http(respond) as worker:
        services = {"tools": {"depth_estimation": {"server_url": worker}}}
        config = {"capabilities": {"tools": {"depth": {}}}, "services": services}
        with serve_router(runtime, config) as url:
            for _ in range(2):
                result = execute_tool(url, "Depth_Estimation_Tool", image_base64=photo).json[
                    "result"
                ]
                assert result["intrinsics"] == [[[60, 0, 30], [0, 40, 20], [0, 0, 1]]]
                assert result["extrinsics"] == reply["extrinsics"]
    assert len(calls) == 1
