"""The router's `/execute` protocol, and its HTTP client.

The protocol is upstream OpenVLHarness's, with extensions. This package's client and router both
send `EXTENSIONS_HEADER`. Only after seeing it does a client send an argument that the published
protocol lacks, or a router omit the images that this client draws for itself. Each tool's arguments
and result are in `router_calls`.
"""

from __future__ import annotations

import asyncio
import random
import secrets
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import orjson
import pydantic
from pydantic import BaseModel, ConfigDict, Field

from openvlharness.backends.cache import EventRelay
from openvlharness.backends.remote.wire import data_url, image_upload
from openvlharness.backends.remote.workers import MAX_WORKER_REPLY_BYTES
from openvlharness.backends.web.types import Degradation, VisitedPage
from openvlharness.base.errors import ToolError, UnavailableError
from openvlharness.base.http import (
    HttpClient,
    HttpEndpoint,
    HttpResponse,
    TransientError,
)
from openvlharness.base.schemas import format_validation_errors
from openvlharness.base.text import Json, one_line
from openvlharness.context import Context
from openvlharness.media.image import Image
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.sources import is_data_url, load_images
from openvlharness.trajectory.events import ModelCalled, ModelReplied, NoteRecorded, TrajectoryEvent

EXTENSIONS_HEADER = "X-OpenVLHarness"
CACHE_HEADER, NO_CACHE = "Cache-Control", "no-store"
GROUNDING_TOOL, DINO_TOOL = "Visual_Grounding_Tool", "GroundingDINO_Tool"
RELAYED_EVENTS = (ModelCalled, ModelReplied, NoteRecorded)
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


class ExecuteRequest(BaseModel):
    """The body of a request to run one tool on a router."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    tool_name: str
    tool_call_id: str
    args: Json = Field(default_factory=dict)


class ExecuteError(BaseModel):
    """The error in a router's response to a failed tool call."""

    model_config = ConfigDict(defer_build=True)

    code: str = "tool_execution_error"
    message: str = ""
    detail: Any = None
    """This package's router adds the `code` that the same error has in-process."""


class ExecuteMeta(BaseModel):
    """The metadata beside a tool's result in a router's response."""

    model_config = ConfigDict(defer_build=True)

    backend: str | None = None
    pages: list[VisitedPage] | None = None
    failed: bool | None = None
    shortfalls: list[Degradation] | None = None
    events: list[TrajectoryEvent] | None = None
    """The notes and model calls that were recorded while the tool ran."""


class ExecuteResponse(BaseModel):
    """The envelope in which a router returns a tool's result or error."""

    model_config = ConfigDict(defer_build=True)

    ok: bool
    tool_name: str | None = None
    tool_call_id: str | None = None
    result: Any = None
    error: ExecuteError | None = None
    meta: ExecuteMeta | None = None

    def to_json(self) -> Json:
        meta = {name: value for name, value in self.meta or () if value is not None}
        return {**dict(self), "error": self.error and dict(self.error), "meta": meta}


def image_data_url(image: Image) -> str:
    """Encode an image losslessly as a data URL. May be slow, so call it off the event loop."""
    return data_url(image_upload(image))


async def decode_inline_image(text: str, cache: PixelCache) -> Image:
    """Decode an image from a data URL or bare base64, never treating it as a path or a URL."""
    return (await load_images(text if is_data_url(text) else f"data:;base64,{text}", cache, [1]))[0]


@dataclass(frozen=True)
class _RouterBusy:
    """A router's reply that its queue is full, with the seconds to wait."""

    retry_after: float


class RouterClient:
    """An HTTP client that runs tools on a router.

    A response that holds an envelope is never retried, whatever its status, because the tool has
    run and may have been paid for.
    """

    def __init__(self, http: HttpClient, endpoint: HttpEndpoint, *, cache: bool = True) -> None:
        self._http = http
        self._url = endpoint.url
        self._endpoint = replace(
            endpoint,
            url=f"{self._url}/execute",
            headers={EXTENSIONS_HEADER: "1"} | ({} if cache else {CACHE_HEADER: NO_CACHE}),
            max_response_bytes=MAX_WORKER_REPLY_BYTES,
        )
        self._supports_extensions: bool | None = None

    async def supports_extensions(self) -> bool:
        """Whether the router accepts the arguments that this package adds to the protocol."""
        if self._supports_extensions is None:
            health = replace(self._endpoint, url=f"{self._url}/health")
            self._supports_extensions = await self._http.get(
                health, {}, lambda reply: EXTENSIONS_HEADER in reply.headers
            )
        return self._supports_extensions

    async def execute(self, tool: str, args: Json, context: Context) -> tuple[Any, ExecuteMeta]:
        """Run a tool on the router, and record the router's events and token usage in `context`."""
        call = {"tool_name": tool, "tool_call_id": f"call_{secrets.token_hex(8)}", "args": args}
        status, envelope = await self._post(orjson.dumps(call), context)
        meta, relay = envelope.meta or ExecuteMeta(), EventRelay(context)
        for event in meta.events or ():
            if isinstance(event.body, RELAYED_EVENTS):
                relay(event)
            if isinstance(event.body, ModelReplied):
                context.budget.spend(event.body.usage)
        if envelope.ok:
            return envelope.result, meta
        problem = envelope.error or ExecuteError()
        message = one_line(self._endpoint.redact(problem.message), 1000) or "it gave no reason"
        if problem.code == "tool_not_found":
            raise UnavailableError(
                f"the router at {self._url} does not serve {tool}; "
                "start it with the agent's configuration"
            )
        if status != 400:
            raise UnavailableError(f"the router at {self._url} could not do it: {message}")
        detail = problem.detail if isinstance(problem.detail, dict) else {}
        raise ToolError(message, str(detail.get("code") or problem.code))

    def invalid_result_error(self, cause: str) -> UnavailableError:
        cause = one_line(self._endpoint.redact(cause))
        return UnavailableError(f"the router at {self._url} sent an invalid result: {cause}")

    async def _post(self, body: bytes, context: Context) -> tuple[int, ExecuteResponse]:
        """Post a call, retrying until the timeout while the router's queue is full."""
        deadline = time.monotonic() + self._endpoint.timeout
        on_retry = partial(context.note, "retry")
        while True:
            reply = await self._http.post(self._endpoint, [body], self._parse_response, on_retry)
            if not isinstance(reply, _RouterBusy):
                return reply
            if not self._endpoint.retries or time.monotonic() + reply.retry_after > deadline:
                raise UnavailableError(
                    f"the router at {self._url} is too busy; "
                    "ask fewer questions at once, or raise its services.server.limits"
                )
            await asyncio.sleep(reply.retry_after * random.uniform(1, 1.5))

    def _parse_response(self, reply: HttpResponse) -> tuple[int, ExecuteResponse] | _RouterBusy:
        if EXTENSIONS_HEADER in reply.headers:
            self._supports_extensions = True
        if "ok" in (data := reply.json_object() or {}):
            try:
                return reply.status, ExecuteResponse.model_validate(data)
            except pydantic.ValidationError as error:
                problem = f"its envelope is invalid ({format_validation_errors(error)})"
                raise UnavailableError(f"the router at {self._url} failed: {problem}") from None
        if reply.status == 503 and EXTENSIONS_HEADER in reply.headers:
            return _RouterBusy(reply.retry_after or 1.0)
        body = one_line(self._endpoint.redact(reply.body[:2000].decode(errors="replace")), 200)
        if reply.status in TRANSIENT_STATUSES:
            raise TransientError(f"HTTP {reply.status}: {body}")
        if reply.status == 413:
            raise UnavailableError(
                f"the call is too large for the router at {self._url} ({body}); use smaller images"
            )
        if reply.status == 401:
            raise UnavailableError(
                f"the router at {self._url} wants its token; "
                "set services.client.key or OVL_SERVER_TOKEN"
            )
        raise UnavailableError(
            f"{self._url} sent no envelope (HTTP {reply.status}: {body}); "
            "check that services.client.base_url names a router"
        )
