"""Workers on real sockets. Those with real weights are real processes too."""

import asyncio
import base64
import io
import subprocess
import sys
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import replace

import aiohttp
import numpy as np
import pytest
from PIL import Image as PIL

from openvlharness.backends.protocols import UnknownPhraseError
from openvlharness.backends.remote import wire, workers
from openvlharness.backends.remote.workers import WorkerConnection
from openvlharness.base.errors import UnavailableError
from openvlharness.base.http import HttpClient, HttpEndpoint
from openvlharness.cli.main import run
from openvlharness.context import Context
from openvlharness.media.cameras import CameraPoses, DepthMap
from openvlharness.media.decode import image_from_pil
from openvlharness.media.detections import Detections, RleMask, Transcript
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.services.access import ListenAddress
from openvlharness.services.serving import listen
from openvlharness.services.worker import WorkerBackends, create_worker_app
from openvlharness.trajectory.events import NoteRecorded, ToolReturned, events_of_type
from tests.support.providers import call_reply
from tests.support.workers import extrinsics_matrix

PHOTO = image_from_pil(PIL.linear_gradient("L").resize((40, 30)), "photo", PixelCache())
PNG = wire.image_upload(PHOTO).data


class StubWorkerBackends:
    """A stub of every backend, whose detections score the threshold that it was built with."""

    def __init__(self, threshold=None):
        self.score = threshold or 0.5

    async def detect(self, image, phrase, context):
        if phrase == "yeti":
            raise UnknownPhraseError(phrase, "Simple")
        context.degrade("fallback", "The simple one.")
        return Detections(
            image, phrase, [[1 / 3, 2, 20, 15]], [self.score], (phrase,), model="simple"
        )

    async def segment(self, found, context):
        return replace(found, masks=(RleMask.from_array(np.tri(30, 40, dtype=bool)),))

    async def read(self, image, context):
        return Transcript(image, f"{image.width} wide", model="simple")

    async def estimate(self, image, context):
        return DepthMap(image, np.asarray(image.pixels(), np.float32)[..., 0] + 1, "meters")

    async def locate(self, images, context):
        poses = np.array(
            [
                extrinsics_matrix([0, 0, 0]),
                np.full((3, 4), np.nan),
                extrinsics_matrix([2, 0, 0], yaw=9),
            ]
        )
        return CameraPoses(tuple(images), poses, np.array([np.eye(3)] * 3), "unknown")


@pytest.fixture
async def running_worker():
    """A connection to a worker with every route, and a plain client's way to post to it."""
    backends = dict.fromkeys(("segmenter", "reader", "depth", "poses"), StubWorkerBackends())
    worker, http = WorkerBackends("simple", detector=StubWorkerBackends, **backends), HttpClient()
    async with AsyncExitStack() as stack:
        url = await stack.enter_async_context(listen(create_worker_app(worker), ListenAddress()))
        session = await stack.enter_async_context(aiohttp.ClientSession(url))
        stack.push_async_callback(http.close)

        async def post(route, json=None, **fields):
            form = aiohttp.FormData(default_to_multipart=True)
            for name, value in fields.items():
                form.add_field(name, io.BytesIO(value) if isinstance(value, bytes) else value)
            async with session.post(route, json=json, data=form if fields else None) as reply:
                return reply.status, await reply.json()

        yield WorkerConnection(http, HttpEndpoint(url)), post


async def test_results_round_trip_through_a_worker(running_worker):
    connection, context, local = running_worker[0], Context(), StubWorkerBackends()
    boxes = await workers.GroundingDinoWorkerClient(connection, 0.25).detect(
        PHOTO, "red, round cup", context
    )
    assert (boxes.boxes[0, 0], boxes.scores[0], boxes.labels) == (1 / 3, 0.25, ("red, round cup",))
    masked = await workers.Sam3WorkerClient(connection).detect(PHOTO, "cup", context)
    assert masked.masks == (await local.segment(boxes, context)).masks
    assert events_of_type(context.trajectory, NoteRecorded) == [
        NoteRecorded("fallback", "The simple one.", True)
    ]
    with pytest.raises(UnknownPhraseError, match="does not know 'yeti'") as unknown:
        await workers.GroundingDinoWorkerClient(connection).detect(PHOTO, "yeti", context)
    assert unknown.value.detector == "Simple"

    assert await workers.OcrWorkerClient(connection).read(PHOTO, context) == await local.read(
        PHOTO, None
    )
    depth = await workers.DepthWorkerClient(connection).estimate(PHOTO, context)
    assert (depth.depth == (await local.estimate(PHOTO, context)).depth).all()
    cameras = await workers.PoseWorkerClient(connection).locate([PHOTO] * 3, context)
    assert cameras.views == (await local.locate([PHOTO] * 3, context)).views


async def test_a_published_client_finds_its_fields(running_worker):
    _, post = running_worker
    _, reply = await post("/v1/grounding_dino", image=PNG, query="cup; dog.", text_threshold="0.3")
    assert (reply["labels"], reply["size"]) == (["cup", "dog"], [30, 40])
    assert (reply["boxes"][0], reply["boxes_normalized"][0][2:]) == ([0.33, 2, 20, 15], [500, 500])
    _, reply = await post("/v1/segment", image=PNG, prompt="cup")
    assert (reply["model"], reply["num_masks"], reply["orig_img_w"]) == ("simple", 1, 40)
    assert PIL.open(io.BytesIO(base64.b64decode(reply["rendered_image_b64"]))).size == (40, 30)
    _, reply = await post("/v1/depth", image=PNG, colormap="grayscale")
    assert len(base64.b64decode(reply["depth_meters_b64"])) == 4 * np.prod(reply["depth_shape"])
    drawn = PIL.open(io.BytesIO(base64.b64decode(reply["depth_map_base64"])))
    assert drawn.getpixel((0, 29)) == (255, 255, 255)


def chat_body(url):
    return {"messages": [{"content": [{"type": "image_url", "image_url": {"url": url}}]}]}


@pytest.mark.parametrize(
    ("route", "fields", "message"),
    [
        ("segment", {"image": PNG, "prompt": " "}, "say what to look for"),
        ("segment", {"image": PNG[:60], "prompt": "cup"}, "damaged"),
        ("segment", {"image": b"", "prompt": "cup"}, "not a picture"),
        ("segment", {"json": {}}, "multipart"),
        ("grounding_dino", {"query": "cup"}, "send one image"),
        ("grounding_dino", {"image": PNG, "query": "[1]"}, "phrases"),
        ("grounding_dino", {"image": PNG, "query": "c" * 5000}, "longer"),
        ("grounding_dino", {"image": PNG, "query": "cup", "box_threshold": "nan"}, "0 to 1"),
        ("depth", {"image": PNG, "colormap": "greyscale"}, "did you mean 'grayscale'"),
        ("pose", {"images": PNG}, "from 2 to"),
        ("chat/completions", {"json": {"messages": "hello"}}, "data URL"),
        ("chat/completions", {"json": chat_body(__file__)}, "data URL"),
        ("chat/completions", {"json": chat_body(7)}, "data URL"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_bad_requests(running_worker, route, fields, message):
    status, reply = await running_worker[1](f"/v1/{route}", **fields)
    assert status == 400
    assert message in reply["detail"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sam-3"], "did you mean 'sam3'"),
        (["rapidocr", "--threshold", "0.5"], "rapidocr takes no --threshold"),
        (["pycolmap", "--model", "m"], "pycolmap takes no --model"),
        (["detr", "--threshold", "2"], "threshold"),
        (["detr", "--host", "0.0.0.0"], "token"),
    ],
)
def test_invalid_command_line_arguments(capsys, arguments, message):
    assert run(["serve", "worker", *arguments]) == 2
    assert message in capsys.readouterr().err


@contextmanager
def worker_process(name):
    command = [sys.executable, "-m", "openvlharness", "serve", "worker", name, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as worker:
        try:
            yield worker, next(line.split()[-1] for line in worker.stderr if "listening" in line)
        finally:
            worker.kill()


@pytest.mark.weights
def test_real_workers_give_the_evidence_of_this_process(provider, agent_for, examples):
    from PIL import ImageDraw

    photo = PIL.open(examples / "coffee.png").convert("RGB")
    ImageDraw.Draw(photo).text((20, 10), "ESPRESSO 2.40", "white", font_size=36)

    def evidence(backends):
        calls = [
            call_reply("Visual_Grounding_Tool", query=q) for q in ("red cup", "zebra", "nebula")
        ]
        server = provider(*calls, call_reply("OCR_Tool"), "<answer>ok</answer>")
        grounding = {"backend": "grounding_dino" if backends else "detr"}
        config = {
            "capabilities": {"tools": {"grounding": grounding}},
            "services": {"tools": backends},
            "cache": {"mode": "off"},
        }
        answer = agent_for(server, config, tools=["grounding", "ocr"]).ask(photo, "What?")
        return [
            replace(result, seconds=0) for result in events_of_type(answer.events, ToolReturned)
        ]

    with ExitStack() as stack:
        backends = {
            key: {"server_url": stack.enter_context(worker_process(name))[1]}
            for key, name in (("grounding_dino", "detr"), ("ocr", "rapidocr"))
        }
        cup, _, unknown, text = remote = evidence(backends)
    assert remote == evidence({})
    assert (cup.summary, unknown.error.code) == ("1 found (not checked: red)", "unknown_phrase")
    assert "ESPRESSO" in text.layers[0].labels[0]


async def test_a_worker_killed_in_a_call_is_a_clear_error(examples, tmp_path, monkeypatch):
    pytest.importorskip("pycolmap")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    views = [
        image_from_pil(PIL.open(file), "view", PixelCache()) for file in examples.glob("c*.png")
    ]
    http = HttpClient(initial_backoff=0.01)
    with worker_process("pycolmap") as (worker, url):
        client = workers.PoseWorkerClient(WorkerConnection(http, HttpEndpoint(url, retries=1)))
        task = asyncio.create_task(client.locate(views, Context()))
        while not (task.done() or any(tmp_path.iterdir())):
            await asyncio.sleep(0.005)
        worker.kill()
        with pytest.raises(UnavailableError, match=f"{url}/v1/pose.*nothing is listening"):
            await task
    await http.close()
