"""The routes of the chat endpoint."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

from aiohttp import web

from openvlharness.agents.answer import Answer
from openvlharness.agents.solver import Solver
from openvlharness.base.errors import ConfigError
from openvlharness.base.json_text import to_json
from openvlharness.base.text import Json
from openvlharness.context import Context
from openvlharness.services.api.cors import add_cors
from openvlharness.services.api.reply import MODEL, Completion, Unanswered, error_body
from openvlharness.services.api.request import ChatRequest
from openvlharness.services.serving import (
    Queue,
    Refusal,
    application,
    as_refusal,
    constant_reply,
    json_reply,
    log,
    read_json,
)

KEEP_ALIVE_SECONDS = 3.0
SEEDS = 2 * 10**9  # what every model server takes
STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx would hold the keep-alives back
}


def chat_application(
    solver: Solver,
    new_context: Callable[[], Context],
    concurrency: int,
    keep_alive: float = KEEP_ALIVE_SECONDS,
) -> web.Application:
    """Any model name is accepted, so that a client need change only its base URL."""
    chat = _Chat(solver, new_context, Queue(concurrency), keep_alive)
    card = {"id": MODEL, "object": "model", "created": int(time.time()), "owned_by": MODEL}
    app = application(error_body=error_body)
    add_cors(app)
    app.router.add_post("/v1/chat/completions", chat.complete)
    app.router.add_get("/health", constant_reply({"status": "ok"}))
    app.router.add_get("/v1/models", constant_reply({"object": "list", "data": [card]}))
    app.router.add_get("/v1/models/{name:.+}", constant_reply(card))
    return app


class _Chat:
    def __init__(
        self, solver: Solver, new_context: Callable[[], Context], queue: Queue, keep_alive: float
    ) -> None:
        self._solver = solver
        self._new_context = new_context
        self._queue = queue
        self._keep_alive = keep_alive

    async def complete(self, http: web.Request) -> web.StreamResponse:
        request = ChatRequest.read(await read_json(http))
        if not request.stream:
            return json_reply(Completion(request).whole(await self._answer(request)))
        work = asyncio.create_task(self._answer(request))
        try:
            # The headers wait a little, so that an early failure gets a status of its own.
            if (await asyncio.wait([work], timeout=self._keep_alive))[0]:
                work.result()
            return await self._stream(http, Completion(request), work)
        finally:
            work.cancel()

    async def _answer(self, request: ChatRequest) -> Answer:
        async with self._queue.slot():
            context = self._new_context()
            question = await request.question(context.memory.images.cache)
            seed = context.seed if request.seed is None else request.seed % SEEDS
            context = replace(context, seed=seed, sampling=request.sampling)
            try:
                answer = await self._solver.solve(question, context)
            except ConfigError as error:  # ours, and not the caller's
                raise Refusal(500, str(error)) from None
        if request.tools and request.tool_choice != "none":
            context.degrade("client_tools", "The request's own tools were not offered to the model")
            answer = replace(answer, events=tuple(context.trajectory))
        if answer.status != "answered":
            log.warning("no answer: %s", answer.error)
            raise Unanswered(answer)
        return answer

    async def _stream(
        self, http: web.Request, completion: Completion, work: asyncio.Task[Answer]
    ) -> web.StreamResponse:
        stream = web.StreamResponse(headers=STREAM_HEADERS)
        try:
            await stream.prepare(http)
            await stream.write(_event(completion.opening()))
            while not (await asyncio.wait([work], timeout=self._keep_alive))[0]:
                await stream.write(b": working\n\n")
            try:
                ending = list(completion.chunks(work.result()))
            except Exception as error:  # too late for a status, so it travels as an event
                ending = [error_body(as_refusal(error))]
            await stream.write(b"".join(map(_event, ending)) + b"data: [DONE]\n\n")
        except ConnectionError:
            log.debug("a caller left its stream")
        return stream


def _event(data: Json) -> bytes:
    return b"data: " + to_json(data) + b"\n\n"
