"""A worker: local backends under the published contracts of their kinds."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from PIL import Image as PIL

from openvlharness.backends.protocols import (
    DepthEstimator,
    Detector,
    Outliner,
    PoseEstimator,
    Reconstructor,
    Segmenter,
    TextReader,
    Tracker,
)
from openvlharness.backends.workers import wire
from openvlharness.backends.workers.connection import failure_reply, notes_reply
from openvlharness.base.errors import ToolError
from openvlharness.base.text import Json
from openvlharness.capabilities.grounding import with_masks
from openvlharness.context import Context
from openvlharness.media.decode import adopt
from openvlharness.media.detections import Detections
from openvlharness.media.pixels import PixelCache
from openvlharness.services.serving import Queue, application, constant_reply, json_reply
from openvlharness.services.worker import requests
from openvlharness.services.worker.spatial import spatial_routes

Route = Callable[[web.Request, Context], Awaitable[Json]]
AT_ONCE = 2  # the model takes turns by itself; the other call meanwhile decodes or encodes


@dataclass(frozen=True)
class Worker:
    """It has the routes of the backends that it is given. `detector` makes one for a threshold.

    `version` changes with its weights and settings, so that callers can tell a stale result.
    """

    name: str
    detector: Callable[[float | None], Detector] | None = None
    segmenter: Segmenter | None = None
    reader: TextReader | None = None
    depth: DepthEstimator | None = None
    poses: PoseEstimator | None = None
    reconstructor: Reconstructor | None = None
    outliner: Outliner | None = None
    tracker: Tracker | None = None
    version: str = ""

    async def warm_up(self, context: Context) -> None:
        """Load the weights now, so that ones which cannot be had stop the start, not a question."""
        blank = adopt(PIL.new("RGB", (64, 64), "gray"), "blank", PixelCache())
        if self.detector:
            await self.detector(None).detect(blank, "cup", context)
        if self.reader:
            await self.reader.read(blank, context)
        if self.depth:
            await self.depth.estimate(blank, context)
        elif self.reconstructor and not self.poses:
            await self.reconstructor.reconstruct([blank], context)


def worker_app(worker: Worker) -> web.Application:
    # SAM 3's and vLLM's callers read `error`, and the others `detail`.
    app = application(
        error_body=lambda why: {"model": worker.name, "detail": str(why), "error": str(why)}
    )
    routes: dict[str, Route] = {}
    if worker.detector:
        routes[wire.BOXES] = partial(_boxes, worker.detector)
        routes[wire.SEGMENT] = partial(_segment, worker.detector(None), worker.segmenter)
    if worker.reader:
        routes[wire.CHAT] = partial(_chat, worker.reader)
    if worker.depth:
        routes[wire.DEPTH] = partial(_depth, worker.depth)
    if worker.poses:
        routes[wire.POSE] = partial(_pose, worker.poses)
    routes |= spatial_routes(worker.reconstructor, worker.outliner, worker.tracker)
    queue = Queue(AT_ONCE, name=f"the {worker.name} worker")
    for path, route in routes.items():
        app.router.add_post(path, route_handler(route, queue))
    health = {"status": "ok", "model": worker.name, "routes": list(routes)}
    card = {"id": worker.name, "object": "model", "root": worker.version}
    models = {"object": "list", "data": [card]}
    app.router.add_get("/health", constant_reply(health))
    app.router.add_get("/v1/models", constant_reply(models))
    return app


def route_handler(route: Route, queue: Queue) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        context = Context()  # with a pixel cache of its own, so that nothing outlives the call
        async with queue.slot():
            try:
                reply = await route(request, context)
            except ToolError as error:
                return json_reply({**failure_reply(error), "error": str(error)}, 400)
            return json_reply({**reply, **notes_reply(context)})

    return handle


async def _boxes(
    detector: Callable[[float | None], Detector], request: web.Request, context: Context
) -> Json:
    form = await requests.Form.read(request, context)
    phrases, chosen = form.phrases("query"), detector(form.share("box_threshold"))
    image = await form.image("image")
    found = [await chosen.detect(image, phrase, context) for phrase in phrases]
    return wire.boxes_reply(_joined(found))


def _joined(found: Sequence[Detections]) -> Detections:
    if len(found) == 1:
        return found[0]
    boxes: Any = [box for each in found for box in each.boxes]
    scores: Any = [score for each in found for score in each.scores]
    return Detections(
        found[0].image,
        ". ".join(each.query for each in found),
        boxes,
        scores,
        tuple(label for each in found for label in each.labels),
        found[0].model,
        unchecked=", ".join(each.unchecked for each in found if each.unchecked),
    )


async def _segment(
    detector: Detector, segmenter: Segmenter | None, request: web.Request, context: Context
) -> Json:
    form = await requests.Form.read(request, context)
    prompt = form.phrase("prompt")
    found = (await detector.detect(await form.image("image"), prompt, context)).left_to_right()
    if segmenter is not None:
        found = await with_masks(found, segmenter, context)
    return await asyncio.to_thread(wire.segment_reply, found)


async def _chat(reader: TextReader, request: web.Request, context: Context) -> Json:
    page = await reader.read(await requests.chat_image(request, context), context)
    message = {"role": "assistant", "content": page.text}
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": page.model,
        "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
        "transcript": wire.text_reply(page),
    }


async def _depth(estimator: DepthEstimator, request: web.Request, context: Context) -> Json:
    form = await requests.Form.read(request, context)
    colormap = form.colormap("colormap")
    depth = await estimator.estimate(await form.image("image"), context)
    return await asyncio.to_thread(wire.depth_reply, replace(depth, colormap=colormap))


async def _pose(estimator: PoseEstimator, request: web.Request, context: Context) -> Json:
    form = await requests.Form.read(request, context)
    return wire.pose_reply(await estimator.locate(await form.views("images"), context))
