"""Validating a worker's requests, and the reconstruction, segmentation and tracking routes that
it shares with the router. Images arrive as bytes, never as paths or URLs.
"""

from __future__ import annotations

import asyncio
import base64
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast

import orjson
from aiohttp import web
from PIL import Image as PIL

from openvlharness.backends.protocols import (
    MAX_EXAMPLES,
    ObjectCounter,
    PromptedSegmenter,
    Reconstructor,
    Tracker,
    count_examples,
)
from openvlharness.backends.remote import wire
from openvlharness.base.errors import MAX_IMAGES, InputError
from openvlharness.base.text import Json, did_you_mean
from openvlharness.context import Context
from openvlharness.media.cameras import COLORMAPS, MAX_VIEWS, Colormap
from openvlharness.media.decode import decode_image
from openvlharness.media.image import Image, content_id
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.scene import Matrix, as_intrinsics
from openvlharness.media.sources import is_data_url
from openvlharness.media.video import ObjectPrompt, Video
from openvlharness.services.serving import read_form, read_json

T = TypeVar("T")
WorkerRoute = Callable[[web.Request, Context], Awaitable[Json]]

MAX_TEXT_BYTES = 4096
MAX_PHRASES = 32
MAX_RECONSTRUCT_VIEWS, MAX_FRAMES, MAX_TARGETS = 512, MAX_IMAGES, 256
MAX_FRAME_SIDE = 8192


@dataclass(frozen=True)
class MultipartForm:
    """A request's multipart form, with accessors that validate each field."""

    fields: dict[str, list[bytes]]
    cache: PixelCache

    @classmethod
    async def read(cls, request: web.Request, context: Context) -> MultipartForm:
        return cls(await read_form(request), context.memory.images.cache)

    def phrase(self, name: str) -> str:
        if not (text := self._text(name)):
            raise InputError(f"{name}: say what to look for")
        return text

    def phrases(self, name: str) -> list[str]:
        """Parse a field as a JSON list of phrases, or as text with separators."""
        parsed: object = None
        with suppress(orjson.JSONDecodeError):
            parsed = orjson.loads(self.phrase(name))
        items = parsed if isinstance(parsed, list) else re.split(r"[.,;|]", self.phrase(name))
        phrases = [item.strip() for item in items if isinstance(item, str) and item.strip()]
        if not 0 < len(phrases) <= MAX_PHRASES:
            raise InputError(f"{name}: give from 1 to {MAX_PHRASES} phrases")
        return list(dict.fromkeys(phrases))

    def fraction(self, name: str) -> float | None:
        if not (text := self._text(name)):
            return None
        with suppress(ValueError):
            if 0 <= (number := float(text)) <= 1:
                return number
        raise InputError(f"{name}: expected a number from 0 to 1")

    def colormap(self, name: str) -> Colormap:
        if (text := self._text(name) or "inferno") not in COLORMAPS:
            hint = did_you_mean(text, COLORMAPS)
            raise InputError(f"{name}: there is no such colour map; {hint}")
        return cast(Colormap, text)

    def json(self, name: str) -> object:
        """Parse a field as JSON, or return None if it is absent."""
        try:
            return orjson.loads(self.fields.get(name, [b"null"])[0])
        except orjson.JSONDecodeError:
            raise InputError(f"{name}: this is not JSON") from None

    def json_list(
        self, name: str, min_count: int, max_count: int, read: Callable[[Any], T]
    ) -> list[T]:
        items = self.json(name)
        if not (isinstance(items, list) and min_count <= len(items) <= max_count):
            count = min_count if min_count == max_count else f"{min_count} to {max_count}"
            raise InputError(f"{name}: send a JSON list of {count}")
        try:
            return [read(item) for item in items]
        except (ValueError, TypeError) as error:
            raise InputError(f"{name}: {error}") from None

    async def image(self, name: str) -> Image:
        if len(files := self.fields.get(name, [])) != 1:
            raise InputError(f"{name}: send one image")
        return await asyncio.to_thread(decode_image, files[0], name, self.cache)

    async def images(
        self, name: str, min_count: int = 2, max_count: int = MAX_VIEWS
    ) -> list[Image]:
        if not min_count <= len(files := self.fields.get(name, [])) <= max_count:
            raise InputError(f"{name}: send from {min_count} to {max_count} images")
        return [
            await asyncio.to_thread(decode_image, data, f"{name} {number}", self.cache)
            for number, data in enumerate(files, 1)
        ]

    def _text(self, name: str) -> str:
        if len(data := self.fields.get(name, [b""])[0]) > MAX_TEXT_BYTES:
            raise InputError(f"{name}: this is longer than {MAX_TEXT_BYTES:,} bytes")
        return data.decode(errors="replace").strip()


async def read_chat_image(request: web.Request, context: Context) -> Image:
    """Extract the one image of a chat completion request. Its text is ignored: the task is OCR."""
    body = await read_json(request)
    if body.get("stream"):
        raise InputError("this worker does not stream")
    try:
        parts = body["messages"][-1]["content"]
        [url] = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
        if not is_data_url(url):
            raise ValueError
        data = base64.b64decode(url.partition(",")[2])
    except (LookupError, TypeError, ValueError, AttributeError):
        raise InputError("the last message needs one image_url, as a base64 data URL") from None
    return await asyncio.to_thread(decode_image, data, "image_url", context.memory.images.cache)


def spatial_routes(
    reconstructor: Reconstructor | None,
    outliner: PromptedSegmenter | None,
    tracker: Tracker | None,
    counter: ObjectCounter | None,
) -> dict[str, WorkerRoute]:
    """Return the reconstruct, outline, track and count routes of whichever backends are given."""
    routes = {
        wire.RECONSTRUCT_ROUTE: reconstructor and partial(_handle_reconstruct, reconstructor),
        wire.OUTLINE_ROUTE: outliner and partial(_handle_outline, outliner),
        wire.COUNT_ROUTE: counter and partial(_handle_count, counter),
        wire.TRACK_ROUTE: tracker and partial(_handle_track, tracker),
    }
    return {path: route for path, route in routes.items() if route}


async def _handle_reconstruct(
    backend: Reconstructor, request: web.Request, context: Context
) -> Json:
    form = await MultipartForm.read(request, context)
    images = await form.images("images", 1, MAX_RECONSTRUCT_VIEWS)
    intrinsics = None
    if "intrinsics" in form.fields:
        intrinsics = form.json_list("intrinsics", len(images), len(images), _parse_intrinsics)
    scene = await backend.reconstruct(images, context, intrinsics)
    return await asyncio.to_thread(wire.encode_scene, scene)


async def _handle_outline(
    backend: PromptedSegmenter, request: web.Request, context: Context
) -> Json:
    form = await MultipartForm.read(request, context)
    prompts = form.json_list("seeds", 0, MAX_TARGETS, wire.decode_object_prompt)
    found = await backend.outline(await form.image("image"), prompts, context)
    return await asyncio.to_thread(wire.encode_detections, found)


async def _handle_count(backend: ObjectCounter, request: web.Request, context: Context) -> Json:
    form = await MultipartForm.read(request, context)
    examples = form.json_list("examples", 0, MAX_EXAMPLES, wire.to_box)
    found = await count_examples(backend, await form.image("image"), examples, "", context)
    return await asyncio.to_thread(wire.encode_detections, found)


async def _handle_track(backend: Tracker, request: web.Request, context: Context) -> Json:
    """Track through uploaded frames, which may be shrunk. Coordinates refer to their `sizes`."""
    form = await MultipartForm.read(request, context)
    targets = form.json_list("targets", 1, MAX_TARGETS, _parse_target)
    frames = await form.images("frames", 1, MAX_FRAMES)
    if "sizes" in form.fields:
        sizes = form.json_list("sizes", len(frames), len(frames), _parse_size)
        frames = list(map(_resize_lazily, frames, sizes))
    video, masks = Video.from_frames("the frames", frames), form.json("masks") is True
    tracks = await backend.track(video, range(len(frames)), targets, context, masks=masks)
    return await asyncio.to_thread(wire.encode_tracks, tracks)


def _parse_target(value: Any) -> str | ObjectPrompt:
    return value if isinstance(value, str) else wire.decode_object_prompt(value)


def _parse_intrinsics(value: object) -> Matrix | None:
    return None if value is None else as_intrinsics(value)


def _parse_size(value: Any) -> tuple[int, int]:
    height, width = map(int, value)
    if not 0 < min(height, width) <= max(height, width) <= MAX_FRAME_SIDE:
        raise ValueError(f"a side is not from 1 to {MAX_FRAME_SIDE}")
    return width, height


def _resize_lazily(image: Image, size: tuple[int, int]) -> Image:
    if image.size == size:
        return image

    def render() -> PIL.Image:
        return image.pixels().resize(size, PIL.Resampling.BICUBIC)

    id = content_id(image.id, f"at {size}")
    return Image(id, *size, image.name, render=render, cache=image.cache)
