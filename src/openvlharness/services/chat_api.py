"""Any solver as an OpenAI-compatible Chat Completions endpoint: routes, streaming and response
bodies.
"""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from aiohttp import web

from openvlharness.agents.types import Answer, Solver
from openvlharness.base.errors import ConfigError
from openvlharness.base.text import Json, to_json
from openvlharness.context import Context
from openvlharness.services.access import HttpError, add_cors
from openvlharness.services.chat_request import ChatCompletionRequest
from openvlharness.services.serving import (
    RequestQueue,
    constant_handler,
    create_app,
    json_response,
    log,
    read_json,
    to_http_error,
)
from openvlharness.teams.record import team_record
from openvlharness.trajectory.events import ModelUsage, tool_results

MODEL_NAME = "openvlharness"
EXTRA_FIELD = "openvlharness"
# Clients repeat a request after a 5xx. A model that gave no answer would only be paid again.
HTTP_STATUS = {"rejected": 400, "limit": 422, "no_answer": 422, "unavailable": 502}
ERROR_CODES = {401: "invalid_api_key", 413: "request_too_large", 503: "server_busy"}


class UnansweredError(HttpError):
    def __init__(self, answer: Answer) -> None:
        super().__init__(HTTP_STATUS[answer.status], answer.error or answer.status)
        self.answer = answer


def error_body(refusal: HttpError) -> Json:
    error: Json = {
        "message": str(refusal),
        "type": "server_error" if refusal.status >= 500 else "invalid_request_error",
        "param": None,
        "code": ERROR_CODES.get(refusal.status),
    }
    if isinstance(refusal, UnansweredError):
        error |= {"code": refusal.answer.status, EXTRA_FIELD: _evidence_json(refusal.answer)}
    return {"error": error}


class CompletionBuilder:
    """The reply to one request."""

    def __init__(self, request: ChatCompletionRequest) -> None:
        self._request = request
        self._include_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._common_fields = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": MODEL_NAME,
        }

    def response(self, answer: Answer) -> Json:
        message = {"role": "assistant", "content": self._text(answer), "refusal": None}
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(answer)}
        return {
            **self._common_fields,
            "object": "chat.completion",
            "choices": [{**choice, "logprobs": None}],
            "usage": _usage_json(answer),
            EXTRA_FIELD: _evidence_json(answer),
        }

    def first_chunk(self) -> Json:
        return self._delta({"role": "assistant", "content": ""})

    def final_chunks(self, answer: Answer) -> Iterator[Json]:
        """Those after the `opening`. The text is one piece: until it ends, it may yet be a call."""
        yield self._delta({"content": self._text(answer)})
        yield {**self._delta({}, _finish_reason(answer)), EXTRA_FIELD: _evidence_json(answer)}
        if self._include_usage:
            yield {**self._chunk([]), "usage": _usage_json(answer)}

    def _delta(self, delta: Json, finish: str | None = None) -> Json:
        return self._chunk([{"index": 0, "delta": delta, "finish_reason": finish}])

    def _chunk(self, choices: Sequence[Json]) -> Json:
        usage = {"usage": None} if self._include_usage else {}
        return {
            **self._common_fields,
            "object": "chat.completion.chunk",
            "choices": choices,
            **usage,
        }

    def _text(self, answer: Answer) -> str:
        ends = [answer.text.find(stop) for stop in self._request.stop if stop]
        return answer.text[: min((end for end in ends if end >= 0), default=None)]


def _finish_reason(answer: Answer) -> str:
    return "length" if any(note.kind == "cut_off" for note in answer.degradations) else "stop"


def _usage_json(answer: Answer) -> Json:
    """Of every model call that the answer took."""
    total = sum(answer.usage.values(), ModelUsage())
    return {
        "prompt_tokens": total.input_tokens,
        "completion_tokens": total.output_tokens,
        "total_tokens": total.tokens,
        "prompt_tokens_details": {"cached_tokens": total.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": total.reasoning_tokens},
    }


def _evidence_json(answer: Answer) -> Json:
    steps = [
        {
            "tool": call.name,
            "arguments": call.arguments,
            "ok": result.error is None,
            "summary": result.error.message if result.error else result.summary,
        }
        for call, result in tool_results(answer.events)
    ]
    degradations = [{"kind": note.kind, "text": note.text} for note in answer.degradations]
    team = {"team": record} if (record := team_record(answer.events)) else {}
    return {"steps": steps, "degradations": degradations, **team}


KEEP_ALIVE_SECONDS = 3.0
SEED_MODULUS = 2 * 10**9  # what every model server takes
STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx would hold the keep-alives back
}


def create_chat_app(
    solver: Solver,
    new_context: Callable[[], Context],
    concurrency: int,
    keep_alive: float = KEEP_ALIVE_SECONDS,
) -> web.Application:
    """Any model name is accepted, so that a client need change only its base URL."""
    chat = _CompletionHandler(solver, new_context, RequestQueue(concurrency), keep_alive)
    card = {
        "id": MODEL_NAME,
        "object": "model",
        "created": int(time.time()),
        "owned_by": MODEL_NAME,
    }
    app = create_app(error_body=error_body)
    add_cors(app)
    app.router.add_post("/v1/chat/completions", chat.complete)
    app.router.add_get("/health", constant_handler({"status": "ok"}))
    app.router.add_get("/v1/models", constant_handler({"object": "list", "data": [card]}))
    app.router.add_get("/v1/models/{name:.+}", constant_handler(card))
    return app


class _CompletionHandler:
    def __init__(
        self,
        solver: Solver,
        new_context: Callable[[], Context],
        queue: RequestQueue,
        keep_alive: float,
    ) -> None:
        self._solver = solver
        self._new_context = new_context
        self._queue = queue
        self._keep_alive = keep_alive

    async def complete(self, http: web.Request) -> web.StreamResponse:
        request = ChatCompletionRequest.parse(await read_json(http))
        if not request.stream:
            return json_response(CompletionBuilder(request).response(await self._answer(request)))
        work = asyncio.create_task(self._answer(request))
        try:
            # The headers wait a little, so that an early failure gets a status of its own.
            if (await asyncio.wait([work], timeout=self._keep_alive))[0]:
                work.result()
            return await self._stream(http, CompletionBuilder(request), work)
        finally:
            work.cancel()

    async def _answer(self, request: ChatCompletionRequest) -> Answer:
        async with self._queue.slot():
            context = self._new_context()
            question = await request.to_question(context.memory.images.cache)
            seed = context.seed if request.seed is None else request.seed % SEED_MODULUS
            context = replace(context, seed=seed, sampling=request.sampling)
            try:
                answer = await self._solver.solve(question, context)
            except ConfigError as error:  # ours, and not the caller's
                raise HttpError(500, str(error)) from None
        if request.tools and request.tool_choice != "none":
            context.degrade("client_tools", "The request's own tools were not offered to the model")
            answer = replace(answer, events=tuple(context.trajectory))
        if answer.status != "answered":
            log.warning("no answer: %s", answer.error)
            raise UnansweredError(answer)
        return answer

    async def _stream(
        self, http: web.Request, completion: CompletionBuilder, work: asyncio.Task[Answer]
    ) -> web.StreamResponse:
        stream = web.StreamResponse(headers=STREAM_HEADERS)
        try:
            await stream.prepare(http)
            await stream.write(_sse_event(completion.first_chunk()))
            while not (await asyncio.wait([work], timeout=self._keep_alive))[0]:
                await stream.write(b": working\n\n")
            try:
                ending = list(completion.final_chunks(work.result()))
            except Exception as error:  # too late for a status, so it travels as an event
                ending = [error_body(to_http_error(error))]
            await stream.write(b"".join(map(_sse_event, ending)) + b"data: [DONE]\n\n")
        except ConnectionError:
            log.debug("a caller left its stream")
        return stream


def _sse_event(data: Json) -> bytes:
    return b"data: " + to_json(data) + b"\n\n"
