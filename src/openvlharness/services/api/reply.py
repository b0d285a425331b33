"""An answer in the shapes of Chat Completions: whole, in chunks, or as an error."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterator, Sequence

from openvlharness.agents.answer import Answer
from openvlharness.base.text import Json
from openvlharness.services.api.request import ChatRequest
from openvlharness.services.serving import Refusal
from openvlharness.teams.record import team_record
from openvlharness.trajectory.events import Usage
from openvlharness.trajectory.record import tool_results

MODEL = "openvlharness"
EXTRA_FIELD = "openvlharness"
# Clients repeat a request after a 5xx. A model that gave no answer would only be paid again.
HTTP_STATUS = {"rejected": 400, "limit": 422, "no_answer": 422, "unavailable": 502}
ERROR_CODES = {401: "invalid_api_key", 413: "request_too_large", 503: "server_busy"}


class Unanswered(Refusal):
    def __init__(self, answer: Answer) -> None:
        super().__init__(HTTP_STATUS[answer.status], answer.error or answer.status)
        self.answer = answer


def error_body(refusal: Refusal) -> Json:
    error: Json = {
        "message": str(refusal),
        "type": "server_error" if refusal.status >= 500 else "invalid_request_error",
        "param": None,
        "code": ERROR_CODES.get(refusal.status),
    }
    if isinstance(refusal, Unanswered):
        error |= {"code": refusal.answer.status, EXTRA_FIELD: _evidence(refusal.answer)}
    return {"error": error}


class Completion:
    """The reply to one request."""

    def __init__(self, request: ChatRequest) -> None:
        self._request = request
        self._counts = bool(request.stream_options and request.stream_options.include_usage)
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": MODEL,
        }

    def whole(self, answer: Answer) -> Json:
        message = {"role": "assistant", "content": self._text(answer), "refusal": None}
        choice = {"index": 0, "message": message, "finish_reason": _finish(answer)}
        return {
            **self._head,
            "object": "chat.completion",
            "choices": [{**choice, "logprobs": None}],
            "usage": _usage(answer),
            EXTRA_FIELD: _evidence(answer),
        }

    def opening(self) -> Json:
        return self._delta({"role": "assistant", "content": ""})

    def chunks(self, answer: Answer) -> Iterator[Json]:
        """Those after the `opening`. The text is one piece: until it ends, it may yet be a call."""
        yield self._delta({"content": self._text(answer)})
        yield {**self._delta({}, _finish(answer)), EXTRA_FIELD: _evidence(answer)}
        if self._counts:
            yield {**self._chunk([]), "usage": _usage(answer)}

    def _delta(self, delta: Json, finish: str | None = None) -> Json:
        return self._chunk([{"index": 0, "delta": delta, "finish_reason": finish}])

    def _chunk(self, choices: Sequence[Json]) -> Json:
        usage = {"usage": None} if self._counts else {}
        return {**self._head, "object": "chat.completion.chunk", "choices": choices, **usage}

    def _text(self, answer: Answer) -> str:
        ends = [answer.text.find(stop) for stop in self._request.stop if stop]
        return answer.text[: min((end for end in ends if end >= 0), default=None)]


def _finish(answer: Answer) -> str:
    return "length" if any(note.kind == "cut_off" for note in answer.degradations) else "stop"


def _usage(answer: Answer) -> Json:
    """Of every model call that the answer took."""
    total = sum(answer.usage.values(), Usage())
    return {
        "prompt_tokens": total.input_tokens,
        "completion_tokens": total.output_tokens,
        "total_tokens": total.tokens,
        "prompt_tokens_details": {"cached_tokens": total.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": total.reasoning_tokens},
    }


def _evidence(answer: Answer) -> Json:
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
