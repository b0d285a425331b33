"""The routes for reconstruction, outlines and tracks, which workers and the router share."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from aiohttp import web
from PIL import Image as PIL

from openvlharness.backends import exact
from openvlharness.backends.protocols import Outliner, Reconstructor, Tracker
from openvlharness.backends.workers import spatial_wire as wire
from openvlharness.base.errors import InputError
from openvlharness.base.limits import MAX_IMAGES
from openvlharness.base.text import Json
from openvlharness.context import Context
from openvlharness.media.image import Image, content_id
from openvlharness.media.scene import Matrix, as_intrinsics
from openvlharness.media.video.clip import Video
from openvlharness.services.worker.requests import Form

T = TypeVar("T")

MAX_VIEWS, MAX_FRAMES, MAX_TARGETS = 512, MAX_IMAGES, 256
MAX_FRAME_SIDE = 8192


def spatial_routes(
    reconstructor: Reconstructor | None, outliner: Outliner | None, tracker: Tracker | None
) -> dict[str, Callable[[web.Request, Context], Awaitable[Json]]]:
    """Those of the backends that are given."""
    routes = {
        wire.RECONSTRUCT: reconstructor and partial(_reconstruct, reconstructor),
        wire.OUTLINE: outliner and partial(_outline, outliner),
        wire.TRACK: tracker and partial(_track, tracker),
    }
    return {path: route for path, route in routes.items() if route}


async def _reconstruct(backend: Reconstructor, request: web.Request, context: Context) -> Json:
    form = await Form.read(request, context)
    images = await form.views("images", 1, MAX_VIEWS)
    lenses = None
    if "intrinsics" in form.fields:
        lenses = _each(form, "intrinsics", len(images), len(images), _lens)
    scene = await backend.reconstruct(images, context, lenses)
    return await asyncio.to_thread(wire.scene_reply, scene)


async def _outline(backend: Outliner, request: web.Request, context: Context) -> Json:
    form = await Form.read(request, context)
    seeds = _each(form, "seeds", 0, MAX_TARGETS, wire.read_seed)
    found = await backend.outline(await form.image("image"), seeds, context)
    return await asyncio.to_thread(exact.detections_json, found)


async def _track(backend: Tracker, request: web.Request, context: Context) -> Json:
    """Frames may come shrunk. Seeds and tracks are in the pixels of their `sizes`."""
    form = await Form.read(request, context)
    targets = _each(
        form, "targets", 1, MAX_TARGETS, lambda t: t if isinstance(t, str) else wire.read_seed(t)
    )
    frames = await form.views("frames", 1, MAX_FRAMES)
    if "sizes" in form.fields:
        frames = list(map(_at_size, frames, _each(form, "sizes", len(frames), len(frames), _size)))
    video, masks = Video.from_frames("the frames", frames), form.json("masks") is True
    tracks = await backend.track(video, range(len(frames)), targets, context, masks=masks)
    return await asyncio.to_thread(wire.tracks_reply, tracks)


def _each(form: Form, name: str, least: int, most: int, read: Callable[[Any], T]) -> list[T]:
    if not (isinstance(items := form.json(name), list) and least <= len(items) <= most):
        count = least if least == most else f"{least} to {most}"
        raise InputError(f"{name}: send a JSON list of {count}")
    try:
        return [read(item) for item in items]
    except (ValueError, TypeError) as error:
        raise InputError(f"{name}: {error}") from None


def _lens(given: object) -> Matrix | None:
    return None if given is None else as_intrinsics(given)


def _size(given: Any) -> tuple[int, int]:
    height, width = map(int, given)
    if not 0 < min(height, width) <= max(height, width) <= MAX_FRAME_SIDE:
        raise ValueError(f"a side is not from 1 to {MAX_FRAME_SIDE}")
    return width, height


def _at_size(image: Image, size: tuple[int, int]) -> Image:
    if image.size == size:
        return image

    def render() -> PIL.Image:
        return image.pixels().resize(size, PIL.Resampling.BICUBIC)

    return Image(content_id(image.id, f"at {size}"), *size, image.name, render, image.cache)
