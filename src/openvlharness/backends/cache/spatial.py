"""The cache around reconstructions, outlines and tracks."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from openvlharness.backends.cache.results import Codec
from openvlharness.backends.cache.vision import Cached, detections_codec
from openvlharness.backends.objects.sam_seeds import named
from openvlharness.backends.protocols import Outliner, Reconstructor, Tracker
from openvlharness.backends.workers import spatial_wire as wire
from openvlharness.context import Context
from openvlharness.media.detections import Detections
from openvlharness.media.image import Image
from openvlharness.media.scene import Lenses, Scene
from openvlharness.media.tracks import Seed, Tracks
from openvlharness.media.video.clip import Video


class CachedReconstructor(Cached[Reconstructor]):
    key_prefix = "CachedReconstructor"

    async def reconstruct(
        self, images: Sequence[Image], context: Context, intrinsics: Lenses | None = None
    ) -> Scene:
        """Placing views is partly random, so a result that left one out is not kept."""
        read = partial(wire.read_scene, images=images)
        codec = Codec(wire.scene_reply, read, lambda scene: not scene.unplaced)
        lenses = [None if lens is None else lens.tolist() for lens in intrinsics or ()]
        arguments = ([image.id for image in images], lenses if any(lenses) else None)
        make = partial(self.backend.reconstruct, images, intrinsics=intrinsics)
        return await self._get(arguments, make, codec, context)


class CachedOutliner(Cached[Outliner]):
    key_prefix = "CachedOutliner"

    async def outline(self, image: Image, seeds: Sequence[Seed], context: Context) -> Detections:
        make = partial(self.backend.outline, image, seeds)
        arguments = (image.id, wire.targets_json(seeds))
        return await self._get(arguments, make, detections_codec(image, named(seeds)), context)


class CachedTracker(Cached[Tracker]):
    key_prefix = "CachedTracker"

    async def track(
        self,
        video: Video,
        frames: Sequence[int],
        targets: Sequence[str | Seed],
        context: Context,
        *,
        masks: bool = False,
    ) -> Tracks:
        codec = Codec(wire.tracks_reply, partial(wire.read_tracks, video=video))
        arguments = (video.id, list(map(int, frames)), wire.targets_json(targets), masks)
        make = partial(self.backend.track, video, frames, targets, masks=masks)
        return await self._get(arguments, make, codec, context)
