"""Reconstruction, outlines and tracks, from one of our workers or from our router.

A published server lacks these routes. Where there is another way to do the work, that is the
client's `otherwise`, and the answer records that it was taken.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import orjson

from openvlharness.backends import exact
from openvlharness.backends.objects.sam_seeds import check_seed, named
from openvlharness.backends.protocols import Outliner, Reconstructor, Tracker
from openvlharness.backends.workers import spatial_wire as wire
from openvlharness.backends.workers.clients import Field, image_field
from openvlharness.backends.workers.connection import Connection, NoSuchRouteError
from openvlharness.backends.workers.views import Views, frame_files
from openvlharness.context import Context
from openvlharness.media.detections import Detections
from openvlharness.media.image import Image
from openvlharness.media.scene import Lenses, Scene, resized_lens
from openvlharness.media.tracks import Seed, Tracks
from openvlharness.media.video.clip import Video, spread

B = TypeVar("B")
MOST_FRAMES_OTHERWISE = 64  # each is then a call of its own


@dataclass(frozen=True)
class ReconstructWorker:
    connection: Connection
    otherwise: Reconstructor | None = None

    async def reconstruct(
        self, images: Sequence[Image], context: Context, intrinsics: Lenses | None = None
    ) -> Scene:
        views = await asyncio.to_thread(Views.of, images)
        form: list[Field] = [("images", file) for file in views.files]
        if intrinsics:
            lenses = [
                None if lens is None else resized_lens(lens, image.size, size).tolist()
                for lens, image, size in zip(intrinsics, images, views.sizes, strict=True)
            ]
            form.append(_json("intrinsics", lenses))
        read = partial(wire.read_scene, images=images)
        try:
            return await self.connection.call(wire.RECONSTRUCT, form, read, context)
        except NoSuchRouteError as error:
            other = _instead(self.otherwise, error, "Depth was matched on this machine", context)
        return await other.reconstruct(images, context, intrinsics)


@dataclass(frozen=True)
class OutlineWorker:
    connection: Connection
    otherwise: Outliner | None = None

    async def outline(self, image: Image, seeds: Sequence[Seed], context: Context) -> Detections:
        for seed in seeds:
            check_seed(seed, image.size)
        form = [_json("seeds", wire.targets_json(seeds)), await image_field(image)]
        read = partial(exact.read_detections, image=image, phrase=named(seeds))
        try:
            return await self.connection.call(wire.OUTLINE, form, read, context)
        except NoSuchRouteError as error:
            other = _instead(self.otherwise, error, "SAM made the masks on this machine", context)
        return await other.outline(image, seeds, context)


@dataclass(frozen=True)
class TrackWorker:
    """It sends the frames that are to be looked at, and never the file."""

    connection: Connection
    otherwise: Tracker | None = None

    async def track(
        self,
        video: Video,
        frames: Sequence[int],
        targets: Sequence[str | Seed],
        context: Context,
        *,
        masks: bool = False,
    ) -> Tracks:
        seeds = [target for target in targets if isinstance(target, Seed)]
        for seed in seeds:
            check_seed(seed, video.frame(seed.frame).size)
        if not (sent := sorted({*frames, *(seed.frame for seed in seeds)})):
            return Tracks(video, (), ())
        images = video.pick(sent)
        placed = [
            t if isinstance(t, str) else replace(t, frame=sent.index(t.frame)) for t in targets
        ]
        form = [
            _json("targets", wire.targets_json(placed)),
            _json("sizes", [image.size[::-1] for image in images]),
            _json("masks", masks),
            *(("frames", file) for file in await asyncio.to_thread(frame_files, images)),
        ]
        read = partial(wire.read_tracks, video=video, sent=sent)
        try:
            return await self.connection.call(wire.TRACK, form, read, context)
        except NoSuchRouteError as error:
            other = _instead(self.otherwise, error, "Tracks were made from detections", context)
        few = spread(frames, MOST_FRAMES_OTHERWISE)
        return await other.track(video, few, targets, context, masks=masks)


def _instead(other: B | None, error: NoSuchRouteError, what: str, context: Context) -> B:
    if other is None:
        raise error
    context.degrade("route_missing", f"{what}, since there is no {error.url}")
    return other


def _json(name: str, value: object) -> Field:
    return name, orjson.dumps(value).decode()
