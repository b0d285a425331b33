"""The router's `/execute` protocol, its HTTP client, and the backends that call it."""

from __future__ import annotations

import asyncio
import base64
import random
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import orjson
import pydantic
from pydantic import BaseModel, ConfigDict, Field

from openvlharness.backends.cache import EventRelay
from openvlharness.backends.coder import FailedScript
from openvlharness.backends.remote import wire
from openvlharness.backends.remote.wire import decode_depth, decode_transcript, image_upload
from openvlharness.backends.remote.workers import MAX_WORKER_REPLY_BYTES, ViewUploads
from openvlharness.backends.web.types import (
    IMAGE_PLACEHOLDER,
    Degradation,
    SearchResult,
    SearchType,
    VisitedPage,
    VisitResult,
)
from openvlharness.base.errors import ToolError, UnavailableError
from openvlharness.base.http import (
    FileUpload,
    HttpClient,
    HttpEndpoint,
    HttpResponse,
    TransientError,
)
from openvlharness.base.schemas import format_validation_errors
from openvlharness.base.text import Json, one_line
from openvlharness.context import Context
from openvlharness.media.cameras import CameraPoses, DepthMap
from openvlharness.media.detections import Detections, Transcript
from openvlharness.media.image import Image, PixelCache
from openvlharness.media.sources import is_data_url, load_images
from openvlharness.memory import binding_descriptors
from openvlharness.trajectory.events import ModelCalled, ModelReplied, NoteRecorded, TrajectoryEvent

# MERGED What goes to and from a router's /execute: OpenVLHarness's contract, and what ours add to it.
# MERGED
# MERGED Both of our ends send the `OURS` header. Only after seeing it does a client send an argument that
# MERGED the contract lacks, or a router leave out the pictures that our client draws for itself.


EXTENSIONS_HEADER = "X-OpenVLHarness"
CACHE_HEADER, NO_CACHE = "Cache-Control", "no-store"
GROUNDING_TOOL, DINO_TOOL = "Visual_Grounding_Tool", "GroundingDINO_Tool"
MASKS_FOR_ARGUMENT, CATALOGUE_ARGUMENT, FAILED_SCRIPT_ARGUMENT = (
    "_masks_for",
    "_catalogue",
    "_failed_script",
)
RELAYED_EVENTS = (ModelCalled, ModelReplied, NoteRecorded)

# A published router reports an outage only in the words of its result.
OUTAGE_MARKERS = (
    "SEARCH FAILED",
    "SEARCH UNAVAILABLE",
    "INPUT FAILED",
    "QUERY IMAGE NOT REACHABLE",
)


class ExecuteRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    tool_name: str
    tool_call_id: str
    args: Json = Field(default_factory=dict)


class ExecuteError(BaseModel):
    """Ours add to `detail` the `code` under which the failure is recorded in-process."""

    model_config = ConfigDict(defer_build=True)

    code: str = "tool_execution_error"
    message: str = ""
    detail: Any = None


class ExecuteMeta(BaseModel):
    """`events` are the notes and model calls that the work gave rise to."""

    model_config = ConfigDict(defer_build=True)

    backend: str | None = None
    pages: list[VisitedPage] | None = None
    failed: bool | None = None
    shortfalls: list[Degradation] | None = None
    events: list[TrajectoryEvent] | None = None


class ExecuteResponse(BaseModel):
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
    """With exactly the image's pixels. It may encode, so call it off the event loop."""
    return upload_data_url(image_upload(image))


def upload_data_url(file: FileUpload) -> str:
    return f"data:{file.mime};base64,{base64.b64encode(file.data).decode()}"


async def decode_inline_image(text: str, cache: PixelCache) -> Image:
    """A data URL or bare base64. Whatever else it looks like, it is never a path or an address."""
    return (await load_images(text if is_data_url(text) else f"data:;base64,{text}", cache, [1]))[0]


def encode_search_result(found: SearchResult) -> tuple[str | Json, ExecuteMeta]:
    meta = ExecuteMeta(failed=found.failed, shortfalls=list(found.degradations))
    pictures = [image_data_url(picture) for picture in found.images]
    return (
        {"text": found.text, "kept_image_data_urls": pictures} if pictures else found.text
    ), meta


async def decode_search_result(result: Any, meta: ExecuteMeta, cache: PixelCache) -> SearchResult:
    text = _result_text(result)
    urls = result.get("kept_image_data_urls") or () if isinstance(result, dict) else ()
    pictures = tuple([await decode_inline_image(url, cache) for url in urls])
    *marked, rest = text.split(IMAGE_PLACEHOLDER, len(pictures))
    text = IMAGE_PLACEHOLDER.join([*marked, rest.replace(IMAGE_PLACEHOLDER, "")])
    text += f"\n{IMAGE_PLACEHOLDER}" * (len(pictures) - len(marked))
    if meta.failed is not None:
        return SearchResult(text, pictures, meta.failed, tuple(meta.shortfalls or ()))
    return SearchResult(text, pictures, any(words in text[:200] for words in OUTAGE_MARKERS))


def encode_visit_result(visit: VisitResult) -> tuple[str, ExecuteMeta]:
    return visit.text, ExecuteMeta(pages=list(visit.pages), shortfalls=list(visit.degradations))


def decode_visit_result(result: Any, meta: ExecuteMeta) -> VisitResult:
    pages, shortfalls = tuple(meta.pages or ()), meta.shortfalls
    if shortfalls is None:
        errors = (one_line(page.error, 200) for page in pages if page.error)
        shortfalls = [Degradation("fetch", "router", f"A page was not read: {e}") for e in errors]
    return VisitResult(_result_text(result), pages, tuple(shortfalls))


def _result_text(result: Any) -> str:
    if isinstance(text := result.get("text") if isinstance(result, dict) else result, str):
        return text
    raise ValueError("it has no text")


TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


@dataclass(frozen=True)
class _RouterBusy:
    seconds: float


class RouterClient:
    """An envelope is final, whatever its status: the tool has run, and may have been paid for."""

    def __init__(self, http: HttpClient, endpoint: HttpEndpoint, *, cache: bool = True) -> None:
        self._http = http
        self._url = endpoint.url
        headers = (
            {EXTENSIONS_HEADER: "1"} if cache else {EXTENSIONS_HEADER: "1", CACHE_HEADER: NO_CACHE}
        )
        self._endpoint = replace(
            endpoint,
            url=f"{self._url}/execute",
            headers=headers,
            max_response_bytes=MAX_WORKER_REPLY_BYTES,
        )
        self._supports_extensions: bool | None = None

    async def supports_extensions(self) -> bool:
        """Whether it takes the arguments that we add to the published ones."""
        if self._supports_extensions is None:
            health = replace(self._endpoint, url=f"{self._url}/health")
            self._supports_extensions = await self._http.get(
                health, {}, lambda reply: EXTENSIONS_HEADER in reply.headers
            )
        return self._supports_extensions

    async def execute(self, tool: str, args: Json, context: Context) -> tuple[Any, ExecuteMeta]:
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

    @contextmanager
    def wrap_decode_errors(self) -> Iterator[None]:
        """Around the reading of a result, which may have any shape."""
        try:
            yield
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise UnavailableError(
                f"the router at {self._url} sent an invalid result: {one_line(str(error))}"
            ) from None

    async def _post(self, body: bytes, context: Context) -> tuple[int, ExecuteResponse]:
        """Our own router's full queue is no fault, so it is waited out within the timeout."""
        deadline = time.monotonic() + self._endpoint.timeout
        while True:
            reply = await self._http.post(
                self._endpoint, [body], self._parse_response, lambda why: context.note("retry", why)
            )
            if not isinstance(reply, _RouterBusy):
                return reply
            if not self._endpoint.retries or time.monotonic() + reply.seconds > deadline:
                raise UnavailableError(
                    f"the router at {self._url} is too busy; "
                    "ask fewer questions at once, or raise its services.server.limits"
                )
            await asyncio.sleep(reply.seconds * random.uniform(1, 1.5))

    def _parse_response(self, reply: HttpResponse) -> tuple[int, ExecuteResponse] | _RouterBusy:
        self._supports_extensions = (
            self._supports_extensions or EXTENSIONS_HEADER in reply.headers or None
        )
        if "ok" in (data := reply.json_object() or {}):
            try:
                return reply.status, ExecuteResponse.model_validate(data)
            except pydantic.ValidationError as error:
                problem = f"its envelope is invalid ({format_validation_errors(error)})"
                raise UnavailableError(f"the router at {self._url} failed: {problem}") from None
        if reply.status == 503 and EXTENSIONS_HEADER in reply.headers:
            return _RouterBusy(reply.retry_after or 1.0)
        said = one_line(self._endpoint.redact(reply.body[:2000].decode(errors="replace")), 200)
        if reply.status in TRANSIENT_STATUSES:
            raise TransientError(f"HTTP {reply.status}: {said}")
        if reply.status == 413:
            raise UnavailableError(
                f"the call is too large for the router at {self._url} ({said}); use smaller images"
            )
        if reply.status == 401:
            raise UnavailableError(
                f"the router at {self._url} wants its token; "
                "set services.client.key or OVL_SERVER_TOKEN"
            )
        raise UnavailableError(
            f"{self._url} sent no envelope (HTTP {reply.status}: {said}); "
            "check that services.client.base_url names a router"
        )


@dataclass(frozen=True)
class RoutedBackend:
    """`tool` is the name that the router knows the work by."""

    router: RouterClient
    tool: str


async def _image_argument(image: Image) -> Json:
    return {"image_base64": await asyncio.to_thread(image_data_url, image)}


class RoutedDetector(RoutedBackend):
    async def detect(self, image: Image, phrase: str, context: Context) -> Detections:
        args = {"query": phrase, **await _image_argument(image)}
        result, _ = await self.router.execute(self.tool, args, context)
        with self.router.wrap_decode_errors():
            return await asyncio.to_thread(wire.decode_detections, result, image, phrase)


class RoutedSegmenter(RoutedBackend):
    async def segment(self, found: Detections, context: Context) -> Detections:
        if not len(found):
            return replace(found, masks=())
        if not await self.router.supports_extensions():
            raise UnavailableError("this router makes no masks for boxes")
        boxes = {"query": found.query, MASKS_FOR_ARGUMENT: wire.encode_detections(found)}
        result, _ = await self.router.execute(
            self.tool, boxes | await _image_argument(found.image), context
        )
        with self.router.wrap_decode_errors():
            return await asyncio.to_thread(wire.decode_detections, result, found.image, found.query)


class RoutedTextReader(RoutedBackend):
    async def read(self, image: Image, context: Context) -> Transcript:
        result, _ = await self.router.execute(self.tool, await _image_argument(image), context)
        with self.router.wrap_decode_errors():
            return decode_transcript(result, image)


class RoutedDepthEstimator(RoutedBackend):
    async def estimate(self, image: Image, context: Context) -> DepthMap:
        result, _ = await self.router.execute(self.tool, await _image_argument(image), context)
        with self.router.wrap_decode_errors():
            return await asyncio.to_thread(decode_depth, result, image)


class RoutedPoseEstimator(RoutedBackend):
    async def locate(self, images: Sequence[Image], context: Context) -> CameraPoses:
        views = await asyncio.to_thread(ViewUploads.from_images, images)
        args = {
            "image_base64s": [
                await asyncio.to_thread(upload_data_url, file) for file in views.files
            ],
            "_image_ids": [context.memory.images.handle_of(image) or image.id for image in images],
        }
        result, _ = await self.router.execute(self.tool, args, context)
        with self.router.wrap_decode_errors():
            return views.decode_cameras(result)


class RoutedTextSearcher(RoutedBackend):
    async def search(self, query: str, search_type: SearchType, context: Context) -> SearchResult:
        args = {"query": query, "search_type": search_type}
        result, meta = await self.router.execute(self.tool, args, context)
        with self.router.wrap_decode_errors():
            return await decode_search_result(result, meta, context.memory.images.cache)


class RoutedImageSearcher(RoutedBackend):
    async def match(self, image: Image, context: Context) -> SearchResult:
        result, meta = await self.router.execute(self.tool, await _image_argument(image), context)
        with self.router.wrap_decode_errors():
            return await decode_search_result(result, meta, context.memory.images.cache)


class RoutedPageVisitor(RoutedBackend):
    async def visit(self, urls: Sequence[str], goal: str, context: Context) -> VisitResult:
        args = {"urls": list(urls), "goal": goal}
        result, meta = await self.router.execute(self.tool, args, context)
        with self.router.wrap_decode_errors():
            return decode_visit_result(result, meta)


class RoutedCodeWriter(RoutedBackend):
    async def write(
        self, objective: str, catalogue: str, context: Context, failed: FailedScript | None = None
    ) -> str:
        args: Json = {
            "objective": objective,
            "binding_descriptors": binding_descriptors(context.memory),
        }
        if await self.router.supports_extensions():
            args |= {
                CATALOGUE_ARGUMENT: catalogue,
                FAILED_SCRIPT_ARGUMENT: failed and asdict(failed),
            }
        elif failed:
            args["objective"] += f"\n\nThis script failed:\n{failed.code}\n{failed.observation}"
        result, _ = await self.router.execute(self.tool, args, context)
        with self.router.wrap_decode_errors():
            if isinstance(code := result.get("generated_code"), str) and code.strip():
                return code
            problem = one_line(str(result["error"]))
        raise ToolError(problem)
