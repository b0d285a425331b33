"""HTTP clients for the vision workers, which each serve one model.

The reconstruct, outline, count and track clients also work against this package's router. Published
servers lack those routes, so such a client may have a `fallback` backend, whose use is
recorded as a degradation.
"""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary

import orjson

from openvlharness.backends import ocr
from openvlharness.backends.protocols import (
    UNNAMED_OBJECT,
    PromptedSegmenter,
    Reconstructor,
    Tracker,
    UnknownPhraseError,
    check_object_prompt,
    join_prompt_labels,
)
from openvlharness.backends.remote import wire
from openvlharness.base.errors import MEGABYTE, ToolError, UnavailableError
from openvlharness.base.http import (
    FileUpload,
    HttpClient,
    HttpEndpoint,
    HttpResponse,
    TransientError,
)
from openvlharness.base.text import Json, one_line, replace_surrogates
from openvlharness.context import Context
from openvlharness.media.cameras import CameraPoses, DepthMap
from openvlharness.media.detections import Detections, Transcript
from openvlharness.media.geometry import Box, fit_size
from openvlharness.media.image import Image, save_to_bytes
from openvlharness.media.scene import IntrinsicsList, ReconstructedScene, resize_intrinsics
from openvlharness.media.video import ObjectPrompt, Video, VideoTracks, sample_evenly
from openvlharness.memory import WorkingMemory
from openvlharness.trajectory.events import NoteRecorded, events_of_type

T = TypeVar("T")
FormField = tuple[str, str | FileUpload]

MAX_WORKER_REPLY_BYTES = 512 * MEGABYTE  # the depth of a 12-megapixel photo alone is 65 MB
STATUS_HINTS = {
    401: "; set the backend's token, or OVL_SERVER_TOKEN",
    404: "; check that server_url is a worker of this kind",
    413: "; use smaller images",
}

MAX_UPLOAD_BYTES = 48 * MEGABYTE  # as base64, this is still well within our servers' request limit
UPLOAD_LONG_SIDES = 2016, 1024  # the largest inputs of Depth Anything 3 and pycolmap
MAX_FRAME_SIDE, MIN_FRAME_SIDE = 1008, 128  # the first is SAM 3's input size

MAX_FALLBACK_FRAMES = 64  # the fallback tracker makes one call for each frame

PROBE_SECONDS = 10


class NoSuchRouteError(UnavailableError):
    """Raised when a server answers HTTP 404 for a worker route."""

    def __init__(self, message: str, url: str) -> None:
        super().__init__(message)
        self.url = url

    def fall_back(self, fallback: T | None, description: str, context: Context) -> T:
        """Record that `fallback` replaces the route and return it, or raise this error if None."""
        if fallback is None:
            raise self
        context.degrade("route_missing", f"{description}, since there is no {self.url}")
        return fallback


def encode_tool_error(error: ToolError) -> Json:
    """Encode a tool error for a worker's reply, so that the client raises the same error."""
    reply = {"detail": str(error), "tool_error": error.code}
    if isinstance(error, UnknownPhraseError):
        reply |= {"phrase": error.phrase, "detector": error.detector}
    return reply


def encode_notes(context: Context) -> Json:
    return {"notes": [vars(note) for note in events_of_type(context.trajectory, NoteRecorded)]}


@dataclass(frozen=True)
class WorkerConnection:
    """An HTTP connection to one worker's base URL."""

    http: HttpClient
    endpoint: HttpEndpoint

    async def call(
        self,
        route: str,
        body: bytes | Sequence[FormField],
        read: Callable[[Json], T],
        context: Context,
    ) -> T:
        """Post JSON bytes or a form to a route, with retries, and decode the reply.

        `read` runs in a thread, and raises `ValueError` for a malformed reply.
        """
        endpoint = replace(
            self.endpoint, url=self.endpoint.url + route, max_response_bytes=MAX_WORKER_REPLY_BYTES
        )
        accept, retried = partial(_check_response, endpoint), partial(context.note, "retry")
        if isinstance(body, bytes):
            response = await self.http.post(endpoint, [body], accept, retried)
        else:
            response = await self.http.post_form(endpoint, body, accept, retried)
        try:
            if (reply := await asyncio.to_thread(response.json_object)) is None:
                raise ValueError("it is not a JSON object")
            result = await asyncio.to_thread(read, reply)
        except ValueError as error:
            cause = one_line(endpoint.redact(str(error)), 200)
            raise UnavailableError(f"the reply of {endpoint.url} cannot be used: {cause}") from None
        _record_worker_notes(reply.get("notes"), context)
        return result


def _check_response(endpoint: HttpEndpoint, response: HttpResponse) -> HttpResponse:
    """Return a successful response, or raise the error that a worker's failure stands for."""
    if response.status == 200:
        return response
    if (reply := response.json_object()) is None:
        reply = {"detail": response.body[:1000].decode(errors="replace")}
    reason = reply.get("detail") or reply.get("error") or reply.get("message") or "no reason given"
    reason = reason.get("message", reason) if isinstance(reason, dict) else reason
    reason = one_line(endpoint.redact(str(reason)), 500)
    if reply.get("tool_error") == "unknown_phrase":
        raise UnknownPhraseError(str(reply.get("phrase")), str(reply.get("detector")))
    if code := reply.get("tool_error"):
        raise ToolError(reason, str(code))
    if response.is_transient:
        raise TransientError(f"HTTP {response.status}: {reason}")
    # Even a 400 is an outage: the request was valid, and SAM 3's worker uses 400 for every error.
    hint = STATUS_HINTS.get(response.status, "")
    message = f"{endpoint.url} answered HTTP {response.status}: {reason}{hint}"
    if response.status == 404:
        raise NoSuchRouteError(message, endpoint.url)
    raise UnavailableError(message)


def _record_worker_notes(notes: object, context: Context) -> None:
    """Record the notes in a worker's reply, except those that this question already has."""
    for item in notes if isinstance(notes, list) else ():
        if isinstance(item, dict):
            kind, text = (one_line(str(item.get(key, "")), 1000) for key in ("kind", "text"))
            note = NoteRecorded(kind, text, bool(item.get("degraded")))
            if note not in events_of_type(context.trajectory, NoteRecorded):
                context.record(note)


@dataclass(frozen=True)
class ViewUploads:
    """The views of a scene as files to upload, with the size at which each is sent."""

    images: Sequence[Image]
    files: list[FileUpload]
    sizes: list[tuple[int, int]]

    @classmethod
    def from_images(cls, images: Sequence[Image]) -> ViewUploads:
        """Encode views, shrinking them only to fit the upload limit. Call it off the event loop."""
        files = [wire.image_upload(image) for image in images]
        sizes = [image.size for image in images]
        for side in UPLOAD_LONG_SIDES:
            if sum(len(file.data) for file in files) > MAX_UPLOAD_BYTES:
                sizes = [fit_size(image.size, side) for image in images]
                files = list(map(_jpeg_upload, images, sizes))
        return cls(images, files, sizes)

    def decode_cameras(self, reply: Json) -> CameraPoses:
        """Decode a pose reply, scaling the intrinsics back to the original images."""
        with wire.wrap_decode_errors():
            sizes = reply.get("image_sizes") or [size[::-1] for size in self.sizes]
        return wire.decode_poses({**reply, "image_sizes": sizes}, self.images)


def frame_uploads(frames: Sequence[Image]) -> list[FileUpload]:
    """Encode video frames as JPEGs, shrunk to fit the upload limit. Call it off the event loop."""
    side = MAX_FRAME_SIDE
    while True:
        files = [_jpeg_upload(frame, fit_size(frame.size, side)) for frame in frames]
        excess = sum(len(file.data) for file in files) / MAX_UPLOAD_BYTES
        if excess <= 1 or side <= MIN_FRAME_SIDE:
            return files
        side = max(MIN_FRAME_SIDE, int(0.9 * min(side, max(frames[0].size)) / excess**0.5))


def _jpeg_upload(image: Image, size: tuple[int, int]) -> FileUpload:
    data = save_to_bytes(image.pixels(), "JPEG", size, quality=92)
    return FileUpload("image.jpeg", "image/jpeg", data)


@dataclass(frozen=True)
class Sam3WorkerClient:
    """A detector that calls a SAM 3 worker."""

    connection: WorkerConnection

    async def detect(self, image: Image, phrase: str, context: Context) -> Detections:
        form = [("prompt", phrase), await image_form_field(image)]
        read = partial(wire.decode_segment_reply, image=image, phrase=phrase)
        return await self.connection.call(wire.SEGMENT_ROUTE, form, read, context)


@dataclass(frozen=True)
class GroundingDinoWorkerClient:
    """A detector that calls a Grounding DINO worker, by default at the worker's threshold."""

    connection: WorkerConnection
    threshold: float | None = None

    async def detect(self, image: Image, phrase: str, context: Context) -> Detections:
        # Sent as a JSON list, since the worker splits plain text at commas.
        query = _json_form_field("query", [replace_surrogates(phrase)])
        form = [query, await image_form_field(image)]
        if self.threshold is not None:
            form.append(("box_threshold", str(self.threshold)))
        read = partial(wire.decode_boxes_reply, image=image, phrase=phrase)
        return await self.connection.call(wire.GROUNDING_DINO_ROUTE, form, read, context)


@dataclass(frozen=True)
class OcrWorkerClient:
    """An OCR backend that calls PaddleOCR-VL, served as `model` at a chat endpoint."""

    connection: WorkerConnection
    model: str = ocr.PADDLE_MODEL

    async def read(self, image: Image, context: Context) -> Transcript:
        def read(reply: Json) -> tuple[Transcript, bool]:
            with wire.wrap_decode_errors():
                choice = reply["choices"][0]
                text = (choice["message"]["content"] or "").strip()
                transcript = reply.get("transcript") or {"text": text, "model_id": self.model}
                truncated = choice.get("finish_reason") == "length"
                return wire.decode_transcript(transcript, image), truncated

        request = await asyncio.to_thread(self._request, image)
        transcript, truncated = await self.connection.call(wire.CHAT_ROUTE, request, read, context)
        if truncated:
            ocr.record_ocr_truncation(context)
        return transcript

    def _request(self, image: Image) -> bytes:
        url = wire.data_url(wire.image_upload(image, png=True))
        image_part = {"type": "image_url", "image_url": {"url": url}}
        content = [image_part, {"type": "text", "text": ocr.PADDLE_PROMPT}]
        request = {
            "model": self.model,
            "messages": [{"role": "user", "content": content}],
            "temperature": 0,
            "max_tokens": ocr.PADDLE_MAX_TOKENS,
            "repetition_penalty": ocr.PADDLE_REPETITION_PENALTY,
        }
        return orjson.dumps(request)


@dataclass(frozen=True)
class DepthWorkerClient:
    """A depth estimator that calls a depth worker."""

    connection: WorkerConnection

    async def estimate(self, image: Image, context: Context) -> DepthMap:
        form = [("colormap", "inferno"), await image_form_field(image)]
        read = partial(wire.decode_depth, image=image)
        return await self.connection.call(wire.DEPTH_ROUTE, form, read, context)


@dataclass(frozen=True)
class PoseWorkerClient:
    """A camera pose estimator that calls a pose worker."""

    connection: WorkerConnection

    async def locate(self, images: Sequence[Image], context: Context) -> CameraPoses:
        views = await asyncio.to_thread(ViewUploads.from_images, images)
        form = [("images", file) for file in views.files]
        return await self.connection.call(wire.POSE_ROUTE, form, views.decode_cameras, context)


async def image_form_field(image: Image) -> FormField:
    return "image", await asyncio.to_thread(wire.image_upload, image)


@dataclass(frozen=True)
class ReconstructWorkerClient:
    """A 3D reconstructor that calls a worker or a router."""

    connection: WorkerConnection
    fallback: Reconstructor | None = None

    async def reconstruct(
        self, images: Sequence[Image], context: Context, intrinsics: IntrinsicsList | None = None
    ) -> ReconstructedScene:
        views = await asyncio.to_thread(ViewUploads.from_images, images)
        form: list[FormField] = [("images", file) for file in views.files]
        if intrinsics:
            matrices = [
                None if matrix is None else resize_intrinsics(matrix, image.size, size).tolist()
                for matrix, image, size in zip(intrinsics, images, views.sizes, strict=True)
            ]
            form.append(_json_form_field("intrinsics", matrices))
        read = partial(wire.decode_scene, images=images)
        try:
            return await self.connection.call(wire.RECONSTRUCT_ROUTE, form, read, context)
        except NoSuchRouteError as error:
            fallback = error.fall_back(self.fallback, "Depth was matched on this machine", context)
        return await fallback.reconstruct(images, context, intrinsics)


@dataclass(frozen=True)
class OutlineWorkerClient:
    """A segmenter for point and box prompts that calls a worker or a router."""

    connection: WorkerConnection
    fallback: PromptedSegmenter | None = None

    async def outline(
        self, image: Image, seeds: Sequence[ObjectPrompt], context: Context
    ) -> Detections:
        for prompt in seeds:
            check_object_prompt(prompt, image.size)
        form = [
            _json_form_field("seeds", wire.encode_targets(seeds)),
            await image_form_field(image),
        ]
        read = partial(wire.decode_detections, image=image, phrase=join_prompt_labels(seeds))
        try:
            return await self.connection.call(wire.OUTLINE_ROUTE, form, read, context)
        except NoSuchRouteError as error:
            fallback = error.fall_back(self.fallback, "SAM made the masks on this machine", context)
        return await fallback.outline(image, seeds, context)


@dataclass(frozen=True)
class CountWorkerClient:
    """A counter of look-alike objects that calls a worker or a router."""

    connection: WorkerConnection

    async def count(self, image: Image, examples: Sequence[Box], context: Context) -> Detections:
        form = [_json_form_field("examples", list(examples)), await image_form_field(image)]
        read = partial(wire.decode_detections, image=image, phrase=UNNAMED_OBJECT)
        return await self.connection.call(wire.COUNT_ROUTE, form, read, context)


@dataclass(frozen=True)
class TrackWorkerClient:
    """A tracker that uploads the chosen frames, never the video file, to a worker or a router."""

    connection: WorkerConnection
    fallback: Tracker | None = None

    async def track(
        self,
        video: Video,
        frames: Sequence[int],
        targets: Sequence[str | ObjectPrompt],
        context: Context,
        *,
        masks: bool = False,
    ) -> VideoTracks:
        seeds = [target for target in targets if isinstance(target, ObjectPrompt)]
        for prompt in seeds:
            check_object_prompt(prompt, video.frame(prompt.frame).size)
        if not (sent := sorted({*frames, *(prompt.frame for prompt in seeds)})):
            return VideoTracks(video, (), ())
        images = video.get_frames(sent)
        reindexed = [
            t if isinstance(t, str) else replace(t, frame=sent.index(t.frame)) for t in targets
        ]
        form = [
            _json_form_field("targets", wire.encode_targets(reindexed)),
            _json_form_field("sizes", [image.size[::-1] for image in images]),
            _json_form_field("masks", masks),
            *(("frames", file) for file in await asyncio.to_thread(frame_uploads, images)),
        ]
        read = partial(wire.decode_tracks, video=video, sent=sent)
        try:
            return await self.connection.call(wire.TRACK_ROUTE, form, read, context)
        except NoSuchRouteError as error:
            fallback = error.fall_back(self.fallback, "Tracks were made from detections", context)
        sampled = sample_evenly(frames, MAX_FALLBACK_FRAMES)
        return await fallback.track(video, sampled, targets, context, masks=masks)


def _json_form_field(name: str, value: object) -> FormField:
    return name, orjson.dumps(value).decode()


async def served_models(connection: WorkerConnection) -> dict[str, str] | None:
    """Ask a server which models it serves, as a mapping from each name to its weights.

    The result is empty if the server does not say, and None if it is down. vLLM and our own servers
    list models at `/v1/models`. Other workers may name theirs at `/health`.
    """
    try:
        data = (await _get(connection, "/v1/models")).get("data")
        cards = [c for c in data if isinstance(c, dict)] if isinstance(data, list) else []
        if cards:
            return {str(card.get("id")): str(card.get("root") or "") for card in cards}
        health = await _get(connection, "/health")
    except UnavailableError:
        return None
    keys = ("model", "model_id", "model_name", "model_path", "checkpoint")
    return {name: "" for key in keys if isinstance(name := health.get(key), str)}


def describe_models(models: dict[str, str]) -> str:
    return ", ".join(f"{name} {root}".strip() for name, root in sorted(models.items()))


class WorkerIdentity:
    """Identifies the models that some workers serve, so that the cache can reject stale results.

    The workers are asked once for each question.
    """

    def __init__(self, connections: Sequence[WorkerConnection]) -> None:
        self._connections = connections
        self._known: WeakKeyDictionary[WorkingMemory, str | None] = WeakKeyDictionary()

    async def __call__(self, context: Context) -> str | None:
        """Return None if a worker is down. One that names no model gets a random, one-off id."""
        if context.memory not in self._known:
            served = [await served_models(connection) for connection in self._connections]
            names = [describe_models(models or {}) or secrets.token_hex(8) for models in served]
            self._known.setdefault(context.memory, None if None in served else "; ".join(names))
        return self._known[context.memory]


async def _get(connection: WorkerConnection, route: str) -> Json:
    url = connection.endpoint.url + route
    endpoint = replace(connection.endpoint, url=url, timeout=PROBE_SECONDS, retries=0)
    return await connection.http.get(
        endpoint, {}, lambda reply: (reply.status == 200 and reply.json_object()) or {}
    )
