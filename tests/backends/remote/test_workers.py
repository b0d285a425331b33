"""The worker clients, against mocks of the published workers."""

import io
import json
from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from openvlharness.backends.remote import workers
from openvlharness.backends.remote.workers import WorkerConnection
from openvlharness.base.errors import UnavailableError
from openvlharness.base.http import HttpClient, HttpEndpoint
from openvlharness.media.decode import decode_image
from openvlharness.media.detections import RleMask
from openvlharness.trajectory.events import NoteRecorded, events_of_type
from tests.support.http import HANG_UP, Http, closed_port, serve_http
from tests.support.workers import depth_worker, extrinsics_matrix, form_of, ocr_worker, pose_worker


@pytest.fixture
async def http():
    client = HttpClient(initial_backoff=0.001)
    yield client
    await client.close()


@pytest.fixture
def worker(http):
    with ExitStack() as stack:
        yield lambda respond, **options: WorkerConnection(
            http, HttpEndpoint(stack.enter_context(serve_http(respond)), retries=2, **options)
        )


@given(arrays(bool, st.tuples(st.just(2), st.integers(1, 60), st.integers(1, 60))))
def test_masks_survive_their_compressed_form_and_overlap_without_unpacking(pair):
    a, b = map(RleMask.from_array, pair)
    assert RleMask.from_counts(a.counts, a.width, a.height) == a
    assert a.intersection_area(b) == (pair[0] & pair[1]).sum()


@pytest.mark.parametrize("counts", ["", "5", "é", "o" * 40, "4@4", "6h"])
def test_a_damaged_mask_is_refused(counts):
    with pytest.raises(ValueError, match="mask"):
        RleMask.from_counts(counts, 2, 3)


async def test_sam3(worker, coffee, context):
    shape = np.zeros((coffee.height, coffee.width), bool)
    shape[20:90, 10:300] = True

    def respond(request):
        form = form_of(request, "/v1/segment", ["prompt", "image"])
        assert form["prompt"] == ["tasse à café"]
        assert form["image"][0].tobytes() == coffee.pixels().tobytes()
        reply = {
            "model": "sam3-image",
            "pred_boxes": [[-2.5, 20, 300, 90]],
            "pred_scores": [0.8],
            "pred_masks": [RleMask.from_array(shape).counts],
            "orig_img_h": coffee.height,
            "orig_img_w": coffee.width,
        }
        return Http(body=reply)

    found = await workers.Sam3WorkerClient(worker(respond)).detect(coffee, "tasse à café", context)
    assert (found.boxes.tolist(), found.labels) == ([[0, 20, 300, 90]], ("tasse à café",))
    assert (found.masks[0].array() == shape).all()


async def test_grounding_dino_gets_the_phrase_whole(worker, coffee, context):
    def respond(request):
        form = form_of(request, "/v1/grounding_dino", ["query", "image"], ["box_threshold"])
        assert (json.loads(form["query"][0]), form["box_threshold"]) == (["big, red cup"], ["0.2"])
        size = [coffee.height, coffee.width]
        return Http(body={"boxes": [[1, 2, 3, 4]], "scores": [0.5], "labels": [""], "size": size})

    found = await workers.GroundingDinoWorkerClient(worker(respond), 0.2).detect(
        coffee, "big, red cup", context
    )
    assert (found.labels, found.masks) == (("big, red cup",), None)


async def test_ocr_is_sent_a_png_and_truncation_is_reported(worker, coffee, context):
    coffee.pixels().save(file := io.BytesIO(), "JPEG")
    photo = decode_image(file.getvalue(), "photo", coffee.cache)
    page = await workers.OcrWorkerClient(worker(ocr_worker(" TOTAL 4\n", "length"))).read(
        photo, context
    )
    assert (page.text, page.model) == ("TOTAL 4", "PaddlePaddle/PaddleOCR-VL-1.5")
    assert [(n.kind, n.degraded) for n in events_of_type(context.trajectory, NoteRecorded)] == [
        ("ocr_cut_off", True)
    ]
    assert (await workers.OcrWorkerClient(worker(ocr_worker(None))).read(photo, context)).text == ""
    with pytest.raises(UnavailableError, match="HTTP 404: The model does not exist"):
        await workers.OcrWorkerClient(worker(ocr_worker("")), "other").read(photo, context)


@pytest.mark.parametrize(
    ("model", "depth", "scale"),
    [("DA3NESTED-GIANT-LARGE-1.1", "meters", "meters"), ("DA3-BASE", "relative", "unknown")],
)
async def test_units_follow_the_checkpoint(worker, coffee, context, model, depth, scale):
    flat = worker(depth_worker(np.full((4, 4), 2.0), model))
    assert (await workers.DepthWorkerClient(flat).estimate(coffee, context)).units == depth
    moving = worker(
        pose_worker([extrinsics_matrix([0, 0, 0]), extrinsics_matrix([3, 0, 0])], model)
    )
    cameras = await workers.PoseWorkerClient(moving).locate([coffee, coffee], context)
    assert (cameras.units, cameras.views[1].offset[0]) == (scale, 3 if scale == "meters" else 1)
    assert cameras.intrinsics[0, :2, 2] == pytest.approx([coffee.width / 2, coffee.height / 2])


async def test_retries_when_a_worker_dies_in_a_call(worker, coffee, context):
    script = [lambda _: HANG_UP, lambda _: Http(503), depth_worker(np.full((4, 4), 2.0))]
    client = workers.DepthWorkerClient(worker(lambda request: script.pop(0)(request)))
    assert (await client.estimate(coffee, context)).depth == pytest.approx(2)
    assert [note.kind for note in events_of_type(context.trajectory, NoteRecorded)] == [
        "retry",
        "retry",
    ]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (HANG_UP, "failed after 3 attempts: the connection broke"),
        (Http(400, {"error": "out of memory, secret-token"}), r"400: out of memory, <REDACTED>"),
        (Http(401), "OVL_SERVER_TOKEN"),
        (Http(body=b"<html>"), "not a JSON object"),
        (Http(body={}), "lacks 'depth_meters_b64'"),
        (Http(body={"depth_meters_b64": "AAAA", "depth_shape": [9, 9]}), "shape 9x9"),
        (Http(body={"depth_meters_b64": 7, "depth_shape": [1, 1]}), "wrong form"),
    ],
)
async def test_failures_name_their_cause(worker, coffee, context, reply, message):
    with pytest.raises(UnavailableError, match=message):
        await workers.DepthWorkerClient(worker(lambda _: reply, key="secret-token")).estimate(
            coffee, context
        )


@pytest.mark.parametrize("poses", [[np.zeros((3, 4))] * 2, [np.eye(3)] * 2])
async def test_matrices_that_are_no_poses_are_refused(worker, coffee, context, poses):
    with pytest.raises(UnavailableError, match="extrinsics"):
        await workers.PoseWorkerClient(worker(pose_worker(poses))).locate([coffee] * 2, context)


async def test_no_worker(http, coffee, context):
    with closed_port() as url, pytest.raises(UnavailableError, match="nothing is listening"):
        await workers.DepthWorkerClient(WorkerConnection(http, HttpEndpoint(url))).estimate(
            coffee, context
        )


async def test_get_sends_its_query_and_keeps_its_headers_secret(http):
    def respond(request):
        return Http(body=f"{request.method} {request.path} {request.headers['X-API-KEY']}".encode())

    with serve_http(respond) as url:
        endpoint = HttpEndpoint(url, headers={"X-API-KEY": "secret-key"})
        echo = await http.get(endpoint, {"q": "a&b", "n": 2}, lambda reply: reply.body.decode())
    assert endpoint.redact(echo) == "GET /?q=a%26b&n=2 <REDACTED>"
    assert "secret" not in repr(endpoint)
