"""What holds for every reconstructor and tracker: how much a call may ask, and what it is told."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from openvlharness.backends.protocols import Reconstructor, Tracker
from openvlharness.base.errors import InputError
from openvlharness.context import Context
from openvlharness.media.image import Image
from openvlharness.media.scene import Lenses, Scene, as_intrinsics
from openvlharness.media.tracks import Seed, Tracks
from openvlharness.media.video.clip import Video

NO_SCALE = "The scale is unknown: lengths are not metres, and only their ratios mean anything."


@dataclass(frozen=True)
class LimitedReconstructor:
    backend: Reconstructor
    most: int

    async def reconstruct(
        self, images: Sequence[Image], context: Context, intrinsics: Lenses | None = None
    ) -> Scene:
        if not 1 <= len(images) <= self.most:
            raise InputError(f"a reconstruction takes 1 to {self.most} views, not {len(images)}")
        if intrinsics is not None:
            if len(intrinsics) != len(images):
                raise InputError(f"give intrinsics, or None, for each of the {len(images)} views")
            intrinsics = [None if lens is None else as_intrinsics(lens) for lens in intrinsics]
        scene = await self.backend.reconstruct(images, context, intrinsics)
        caveats = [NO_SCALE] if scene.units == "unknown" else []
        if scene.unplaced:
            positions = ", ".join(map(str, scene.unplaced))
            caveats.append(f"Views that could not be placed, by position from 0: {positions}.")
        # A router has said the same already.
        return replace(scene, caveats=tuple(dict.fromkeys((*caveats, *scene.caveats))))


@dataclass(frozen=True)
class LimitedTracker:
    backend: Tracker
    most: int

    async def track(
        self,
        video: Video,
        frames: Sequence[int],
        targets: Sequence[str | Seed],
        context: Context,
        *,
        masks: bool = False,
    ) -> Tracks:
        if len(frames) > self.most:
            raise InputError(
                f"tracking takes at most {self.most} frames, not {len(frames)}; "
                "use a shorter window"
            )
        if not targets:
            raise InputError("say what to track")
        return await self.backend.track(video, frames, targets, context, masks=masks)
