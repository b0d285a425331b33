"""Reconstruction with no weights: cameras from a pose estimator, and depth by matching pixels."""

from __future__ import annotations

import asyncio
import importlib.util
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image as PIL

from openvlharness.backends.geometry.colmap import Colmap, usual_lens
from openvlharness.backends.geometry.stereo.fusion import SAME_PLACE, depth_maps
from openvlharness.backends.geometry.stereo.rectified import Shot
from openvlharness.backends.protocols import DepthEstimator, PoseEstimator
from openvlharness.base.errors import MissingExtraError, ToolError, UnavailableError
from openvlharness.context import Context
from openvlharness.media.cameras import CalibratedDepth, Cameras
from openvlharness.media.geometry import within
from openvlharness.media.image import Image
from openvlharness.media.scene import (
    Lenses,
    Matrix,
    Scene,
    SceneView,
    centred,
    nearest,
    pose_of,
    resized_lens,
)

NAME = "OpenCV stereo"
LONG_SIDE, LONG_SIDE_IF_MANY, MANY = 768, 512, 16
SPARSE = 0.2  # the share of pixels with a depth, below which a scene says that it has few

ASSUMED_LENS = "The lens is assumed, so sideways distances and angles are rough."
ROUGH_LENS = (
    "Two views hardly tell the lens, so angles and shapes may be off; "
    "pass intrinsics, or more views."
)
MATCHED = "Depth is unknown on plain surfaces, and wrong on anything that moved between the views."
FROM_ONE_PLACE = "The camera stayed in one place, so the views hold no depth"
ONE_VIEW = "One view holds no depth"


def require_stereo() -> None:
    if importlib.util.find_spec("cv2") is None:
        raise MissingExtraError("Reconstruction", "spatial")


class Stereo:
    """`poses` places the views, unless lenses are given, which only `colmap` can hold fixed.

    `depth` stands in where the camera did not move, if it gives metres.
    """

    def __init__(
        self, colmap: Colmap, poses: PoseEstimator | None, depth: DepthEstimator | None = None
    ) -> None:
        self._colmap = colmap
        self._poses = poses or colmap
        self._depth = depth
        self._turn = asyncio.Lock()  # one call already fills the cores

    async def reconstruct(
        self, images: Sequence[Image], context: Context, intrinsics: Lenses | None = None
    ) -> Scene:
        lenses = list(intrinsics or [None] * len(images))
        if len(images) == 1:
            return await self._alone(images[0], lenses[0], context)
        if any(lens is not None for lens in lenses):
            cameras = await self._colmap.locate(images, context, lenses)
        else:
            cameras = await self._poses.locate(images, context)
        if len(cameras.placed) < 2:
            raise ToolError(
                "No two of these views could be matched. They need texture, much overlap and a "
                "change of perspective: try views that are closer together.",
                "not_reconstructed",
            )
        scene = _without_depth(cameras, lenses)
        places = np.array([view.pose[:3, 3] for view in scene.views if view])
        if np.ptp(places, axis=0).max() <= SAME_PLACE:
            return await self._from_one_place(scene, context)
        guessed = any(lens is None for lens in lenses) and scene.units == "unknown"
        async with self._turn:
            return await _with_depth(scene, rough=guessed and len(scene.placed) == 2)

    async def _alone(self, image: Image, lens: Matrix | None, context: Context) -> Scene:
        advice = "Give two or more views, taken from different places."
        try:
            found = await self._depth.estimate(image, context) if self._depth else None
        except UnavailableError as error:
            raise UnavailableError(f"{ONE_VIEW}, and {error}. {advice}") from None
        if found is None or found.units != "meters":
            raise ToolError(
                f"{ONE_VIEW}, and there is no depth model that gives metres. {advice}",
                "not_reconstructed",
            )
        if lens is None and isinstance(found, CalibratedDepth) and found.intrinsics is not None:
            lens = centred(found.intrinsics)
        caveats = (ASSUMED_LENS,) if lens is None else ()
        lens = centred(usual_lens(image.size)) if lens is None else lens
        depth = nearest(found.depth, _working_size(image, 1))
        view = SceneView(image, np.eye(4), lens, depth, np.ones_like(depth))
        return Scene((image,), (view,), "meters", found.model, found.device, caveats=caveats)

    async def _from_one_place(self, scene: Scene, context: Context) -> Scene:
        """The turns are still worth having, with or without depth."""
        views = list(scene.views)
        try:
            for index, view in enumerate(scene.views):
                if view:
                    alone = await self._alone(view.image, view.intrinsics, context)
                    views[index] = replace(alone.first, pose=view.pose)
        except (ToolError, UnavailableError) as error:
            if isinstance(error, UnavailableError):
                context.degrade("depth", f"{FROM_ONE_PLACE}, and the depth model cannot be used.")
            caveat = f"{FROM_ONE_PLACE}: every point is unknown. Only its turns can be used."
            return replace(scene, caveats=(caveat,))
        caveat = f"{FROM_ONE_PLACE}: {alone.model} estimated it in each view by itself."
        return replace(scene, views=tuple(views), units="meters", caveats=(caveat,))


def _without_depth(cameras: Cameras, lenses: Lenses) -> Scene:
    nothing = np.zeros((1, 1), np.float32)
    views: list[SceneView | None] = [None] * len(cameras.images)
    for index in cameras.placed:
        image, found = cameras.images[index], cameras.intrinsics[index]
        if (lens := lenses[index]) is None:
            lens = centred(found if np.isfinite(found).all() else usual_lens(image.size))
        views[index] = SceneView(image, pose_of(cameras.extrinsics[index]), lens, nothing, nothing)
    return Scene(cameras.images, tuple(views), cameras.units, cameras.model, cameras.device)


async def _with_depth(scene: Scene, *, rough: bool) -> Scene:
    shots = {
        index: await asyncio.to_thread(_shot, view, len(scene.placed))
        for index, view in enumerate(scene.views)
        if view
    }
    maps = await depth_maps(shots)
    views = tuple(
        view and replace(view, depth_grid=maps[index][0], confidence_grid=maps[index][1])
        for index, view in enumerate(scene.views)
    )
    caveats = [ROUGH_LENS, MATCHED] if rough else [MATCHED]
    if (share := np.mean([np.mean(depth > 0) for depth, _ in maps.values()])) < SPARSE:
        caveats.append(f"Only {share:.0%} of the pixels have a depth.")
    return replace(scene, views=views, model=f"{scene.model} + {NAME}", caveats=tuple(caveats))


def _shot(view: SceneView, count: int) -> Shot:
    size = _working_size(view.image, count)
    pixels = view.image.pixels().convert("L").resize(size, PIL.Resampling.LANCZOS)
    return Shot(np.asarray(pixels), resized_lens(view.intrinsics, view.image.size, size), view.pose)


def _working_size(image: Image, count: int) -> tuple[int, int]:
    return within(image.size, LONG_SIDE_IF_MANY if count > MANY else LONG_SIDE)
