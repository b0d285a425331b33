"""The cache around each kind of backend that looks at pixels."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Generic, TypeVar

from openvlharness.backends import exact
from openvlharness.backends.cache.results import Codec, Producer, ResultCache
from openvlharness.backends.protocols import (
    DepthEstimator,
    Detector,
    PoseEstimator,
    Segmenter,
    TextReader,
)
from openvlharness.backends.workers import wire
from openvlharness.base.text import Json
from openvlharness.context import Context
from openvlharness.media.cameras import Cameras
from openvlharness.media.depth import DepthMap
from openvlharness.media.detections import Detections
from openvlharness.media.image import Image
from openvlharness.media.transcript import Transcript

B = TypeVar("B")
T = TypeVar("T")


@dataclass(frozen=True)
class Cached(Generic[B]):
    """`identity` tells `backend` from every other one: its model, its settings, our version.

    A backend that calls workers has a `producer`, and its results expire.
    """

    backend: B
    cache: ResultCache
    identity: str
    producer: Producer | None = None
    key_prefix: ClassVar[str]
    """Part of every stored key, so it stays the same if the class is renamed."""

    async def _get(
        self,
        arguments: Sequence[object],
        make: Callable[[Context], Awaitable[T]],
        codec: Codec[T],
        context: Context,
    ) -> T:
        key = (self.key_prefix, self.identity, *arguments)
        remote = self.producer
        return await self.cache.get(
            key, make, context, codec, expires=bool(remote), producer=remote
        )


class CachedDetector(Cached[Detector]):
    key_prefix = "CachedDetector"

    async def detect(self, image: Image, phrase: str, context: Context) -> Detections:
        make = partial(self.backend.detect, image, phrase)
        return await self._get((image.id, phrase), make, detections_codec(image, phrase), context)


class CachedSegmenter(Cached[Segmenter]):
    key_prefix = "CachedSegmenter"

    async def segment(self, found: Detections, context: Context) -> Detections:
        arguments = (found.image.id, found.query, exact.detections_json(found))
        make = partial(self.backend.segment, found)
        return await self._get(arguments, make, detections_codec(found.image, found.query), context)


class CachedReader(Cached[TextReader]):
    key_prefix = "CachedReader"

    async def read(self, image: Image, context: Context) -> Transcript:
        codec = Codec(wire.text_reply, partial(wire.read_text, image=image))
        return await self._get((image.id,), partial(self.backend.read, image), codec, context)


class CachedDepth(Cached[DepthEstimator]):
    key_prefix = "CachedDepth"

    async def estimate(self, image: Image, context: Context) -> DepthMap:
        codec = Codec(_depth_json, partial(wire.read_depth, image=image))
        return await self._get((image.id,), partial(self.backend.estimate, image), codec, context)


class CachedPoses(Cached[PoseEstimator]):
    key_prefix = "CachedPoses"

    async def locate(self, images: Sequence[Image], context: Context) -> Cameras:
        """Placing views is partly random, so a result that left one out is not kept."""
        read = partial(wire.read_pose, images=images)
        codec = Codec(wire.pose_reply, read, lambda cameras: not cameras.unplaced)
        make = partial(self.backend.locate, images)
        return await self._get([image.id for image in images], make, codec, context)


def _depth_json(depth: DepthMap) -> Json:
    return exact.depth_json(depth) | wire.calibration(depth)


def detections_codec(image: Image, phrase: str) -> Codec[Detections]:
    return Codec(exact.detections_json, partial(exact.read_detections, image=image, phrase=phrase))
