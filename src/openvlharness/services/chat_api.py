"""An OpenAI-compatible Chat Completions server in front of any solver."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from aiohttp import web

from openvlharness.agents.types import Answer, Solver
from openvlharness.api.generation import basis_record, not_found_reply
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
# Clients retry after a 5xx, which for a model that gave no answer would only cost more.
HTTP_STATUS = {"rejected": 400, "limit": 422, "no_answer": 422, "unavailable": 502}
ERROR_CODES = {401: "invalid_api_key", 413: "request_too_large", 503: "server_busy"}
KEEP_ALIVE_SECONDS = 3.0
SEED_MODULUS = 2 * 10**9  # every model server accepts a seed below this
STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx would buffer the keep-alives
}


def create_chat_app(
    solver: Solver,
    new_context: Callable[[], Context],
    concurrency: int,
    keep_alive: float = KEEP_ALIVE_SECONDS,
) -> web.Application:
    """Create the application that serves `solver` through the Chat Completions API.

    Any model name is accepted, so that a client needs to change only its base URL.
    """
    chat = _CompletionHandler(solver, new_context, RequestQueue(concurrency), keep_alive)
    created = int(time.time())
    model_info = {"id": MODEL_NAME, "object": "model", "created": created, "owned_by": MODEL_NAME}
    app = create_app(error_body=error_body)
    add_cors(app)
    app.router.add_post("/v1/chat/completions", chat.complete)
    app.router.add_get("/health", constant_handler({"status": "ok"}))
    app.router.add_get("/v1/models", constant_handler({"object": "list", "data": [model_info]}))
    app.router.add_get("/v1/models/{name:.+}", constant_handler(model_info))
    return app


@dataclass
class _AnswerDraft:
    """The answer so far, passed from the model's stream to the client's."""

    text: str = ""
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def update(self, text: str) -> None:
        if text and text != self.text:
            self.text = text
            self.changed.set()

    async def wait(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self.changed.wait(), seconds)
        self.changed.clear()


@dataclass(frozen=True)
class _CompletionHandler:
    """The request handler of `/v1/chat/completions`."""

    solver: Solver
    new_context: Callable[[], Context]
    queue: RequestQueue
    keep_alive: float

    async def complete(self, http: web.Request) -> web.StreamResponse:
        request = ChatCompletionRequest.parse(await read_json(http))
        if not request.stream:
            return json_response(CompletionBuilder(request).response(await self._answer(request)))
        draft = _AnswerDraft()
        # A stop sequence may arrive in pieces, so such an answer is sent whole.
        task = asyncio.create_task(self._answer(request, None if request.stop else draft.update))
        task.add_done_callback(lambda _: draft.changed.set())
        try:
            # Delay the headers briefly, so that an early failure gets an HTTP error status.
            await draft.wait(self.keep_alive)
            if task.done():
                task.result()
            return await self._stream(http, CompletionBuilder(request), task, draft)
        finally:
            task.cancel()

    async def _answer(
        self, request: ChatCompletionRequest, on_answer: Callable[[str], None] | None = None
    ) -> Answer:
        async with self.queue.slot():
            context = self.new_context()
            question = await request.to_question(context.memory.images.cache)
            seed = context.seed if request.seed is None else request.seed % SEED_MODULUS
            context = replace(context, seed=seed, sampling=request.sampling, on_answer=on_answer)
            try:
                answer = await self.solver.solve(question, context)
            except ConfigError as error:  # the server's configuration is wrong, not the request
                raise HttpError(500, str(error)) from None
        if request.tools and request.tool_choice != "none":
            context.degrade("client_tools", "The request's own tools were not offered to the model")
            answer = replace(answer, events=tuple(context.trajectory))
        if answer.basis == "not_found":
            return replace(answer, text=answer.text or not_found_reply(answer))
        if answer.status != "answered":
            log.warning("no answer: %s", answer.error)
            raise UnansweredError(answer)
        return answer

    async def _stream(
        self,
        http: web.Request,
        completion: CompletionBuilder,
        task: asyncio.Task[Answer],
        draft: _AnswerDraft,
    ) -> web.StreamResponse:
        stream = web.StreamResponse(headers=STREAM_HEADERS)
        try:
            await stream.prepare(http)
            await stream.write(_sse_event(completion.first_chunk()))
            while not task.done():
                chunk = completion.text_chunk(draft.text)
                await stream.write(_sse_event(chunk) if chunk else b": working\n\n")
                await draft.wait(self.keep_alive)
            try:
                chunks = list(completion.final_chunks(task.result()))
            except Exception as error:  # too late for a status, so it is sent as an event
                chunks = [error_body(to_http_error(error))]
            await stream.write(b"".join(map(_sse_event, chunks)) + b"data: [DONE]\n\n")
        except ConnectionError:
            log.debug("a client disconnected from its stream")
        return stream


class UnansweredError(HttpError):
    """The HTTP error for a question that the solver finished without answering."""

    def __init__(self, answer: Answer) -> None:
        super().__init__(HTTP_STATUS[answer.status], answer.error or answer.status)
        self.answer = answer


def error_body(http_error: HttpError) -> Json:
    """An error as a JSON body in OpenAI's format."""
    error: Json = {
        "message": str(http_error),
        "type": "server_error" if http_error.status >= 500 else "invalid_request_error",
        "param": None,
        "code": ERROR_CODES.get(http_error.status),
    }
    if isinstance(http_error, UnansweredError):
        error |= {"code": http_error.answer.status, EXTRA_FIELD: _evidence_json(http_error.answer)}
    return {"error": error}


class CompletionBuilder:
    """Builds the JSON response, or the streamed chunks, for one Chat Completions request."""

    def __init__(self, request: ChatCompletionRequest) -> None:
        self._request = request
        self._sent = ""
        self._include_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._header = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": MODEL_NAME,
        }

    def response(self, answer: Answer) -> Json:
        message = {"role": "assistant", "content": self._text(answer), "refusal": None}
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(answer)}
        return {
            **self._header,
            "object": "chat.completion",
            "choices": [{**choice, "logprobs": None}],
            "usage": _usage_json(answer),
            EXTRA_FIELD: _evidence_json(answer),
        }

    def first_chunk(self) -> Json:
        return self._delta({"role": "assistant", "content": ""})

    def text_chunk(self, draft: str) -> Json | None:
        """The chunk with what an unfinished answer adds to the text that was sent, if anything."""
        if draft == self._sent or not draft.startswith(self._sent):
            return None
        added, self._sent = draft.removeprefix(self._sent), draft
        return self._delta({"content": added})

    def final_chunks(self, answer: Answer) -> Iterator[Json]:
        """The chunks that end a stream. If the model changed its answer, the new one follows."""
        text = self._text(answer)
        rest = text.removeprefix(self._sent) if text.startswith(self._sent) else f"\n\n{text}"
        yield self._delta({"content": rest})
        yield {**self._delta({}, _finish_reason(answer)), EXTRA_FIELD: _evidence_json(answer)}
        if self._include_usage:
            yield {**self._chunk([]), "usage": _usage_json(answer)}

    def _delta(self, delta: Json, finish: str | None = None) -> Json:
        return self._chunk([{"index": 0, "delta": delta, "finish_reason": finish}])

    def _chunk(self, choices: Sequence[Json]) -> Json:
        usage = {"usage": None} if self._include_usage else {}
        return {**self._header, "object": "chat.completion.chunk", "choices": choices, **usage}

    def _text(self, answer: Answer) -> str:
        ends = [answer.text.find(stop) for stop in self._request.stop if stop]
        return answer.text[: min((end for end in ends if end >= 0), default=None)]


def _finish_reason(answer: Answer) -> str:
    return "length" if any(note.kind == "cut_off" for note in answer.degradations) else "stop"


def _usage_json(answer: Answer) -> Json:
    """The token usage of all the model calls behind an answer, in OpenAI's format."""
    total = sum(answer.usage.values(), ModelUsage())
    return {
        "prompt_tokens": total.input_tokens,
        "completion_tokens": total.output_tokens,
        "total_tokens": total.tokens,
        "prompt_tokens_details": {"cached_tokens": total.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": total.reasoning_tokens},
    }


def _evidence_json(answer: Answer) -> Json:
    """An answer's basis, sources, tool calls, degradations and team record, as an extra field."""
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
    return {**basis_record(answer), "steps": steps, "degradations": degradations, **team}


def _sse_event(data: Json) -> bytes:
    return b"data: " + to_json(data) + b"\n\n"
