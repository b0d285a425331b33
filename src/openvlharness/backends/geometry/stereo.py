"""Reconstruction without weights: camera poses, and then depth from multi-view stereo."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image as PIL

from openvlharness.backends.geometry.colmap import ColmapPoseEstimator, default_intrinsics
from openvlharness.backends.geometry.stereo_matching import (
    MIN_BASELINE,
    StereoView,
    compute_depth_maps,
)
from openvlharness.backends.protocols import DepthEstimator, PoseEstimator
from openvlharness.base.errors import (
    MissingExtraError,
    ToolError,
    UnavailableError,
    is_opencv_installed,
)
from openvlharness.context import Context
from openvlharness.media.cameras import CalibratedDepth, CameraPoses
from openvlharness.media.geometry import fit_size
from openvlharness.media.image import Image
from openvlharness.media.scene import (
    IntrinsicsList,
    Matrix,
    ReconstructedScene,
    SceneView,
    extrinsics_to_pose,
    resize_intrinsics,
    resize_nearest,
    to_center_origin,
)

STEREO_NAME = "OpenCV stereo"
MAX_LONG_SIDE, MAX_LONG_SIDE_MANY_VIEWS, MANY_VIEWS = 768, 512, 16
SPARSE_DEPTH_FRACTION = 0.2  # a scene in which fewer pixels have a depth gets a caveat

ASSUMED_INTRINSICS_CAVEAT = "The lens is assumed, so sideways distances and angles are rough."
ROUGH_INTRINSICS_CAVEAT = (
    "Two views hardly tell the lens, so angles and shapes may be off; "
    "pass intrinsics, or more views."
)
STEREO_DEPTH_CAVEAT = (
    "Depth is unknown on plain surfaces, and wrong on anything that moved between the views."
)
NO_BASELINE_MESSAGE = "The camera stayed in one place, so the views hold no depth"
SINGLE_VIEW_MESSAGE = "One view holds no depth"


def require_stereo() -> None:
    if not is_opencv_installed():
        raise MissingExtraError("Reconstruction", "spatial")


class StereoReconstructor:
    """A reconstructor that uses classical multi-view stereo, and needs no weights.

    `poses` estimates the cameras, unless intrinsics are given, which only `colmap` can hold fixed.
    `depth` is the fallback for a camera that did not move, provided that it is metric.
    """

    def __init__(
        self,
        colmap: ColmapPoseEstimator,
        poses: PoseEstimator | None,
        depth: DepthEstimator | None = None,
    ) -> None:
        self._colmap = colmap
        self._poses = poses or colmap
        self._depth = depth
        self._lock = asyncio.Lock()  # one call already uses every core

    async def reconstruct(
        self, images: Sequence[Image], context: Context, intrinsics: IntrinsicsList | None = None
    ) -> ReconstructedScene:
        known_intrinsics = list(intrinsics or [None] * len(images))
        if len(images) == 1:
            return await self._from_one_view(images[0], known_intrinsics[0], context)
        if any(matrix is not None for matrix in known_intrinsics):
            cameras = await self._colmap.locate(images, context, known_intrinsics)
        else:
            cameras = await self._poses.locate(images, context)
        if len(cameras.registered) < 2:
            raise ToolError(
                "No two of these views could be matched. They need texture, much overlap and a "
                "change of perspective: try views that are closer together.",
                "not_reconstructed",
            )
        scene = _scene_from_cameras(cameras, known_intrinsics)
        positions = np.array([view.pose[:3, 3] for view in scene.views if view])
        if np.ptp(positions, axis=0).max() <= MIN_BASELINE:
            return await self._reconstruct_without_baseline(scene, context)
        guessed = scene.units == "unknown" and any(matrix is None for matrix in known_intrinsics)
        async with self._lock:
            return await _add_stereo_depth(scene, rough=guessed and len(scene.registered) == 2)

    async def _from_one_view(
        self, image: Image, matrix: Matrix | None, context: Context
    ) -> ReconstructedScene:
        advice = "Give two or more views, taken from different places."
        try:
            found = await self._depth.estimate(image, context) if self._depth else None
        except UnavailableError as error:
            raise UnavailableError(f"{SINGLE_VIEW_MESSAGE}, and {error}. {advice}") from None
        if found is None or found.units != "meters":
            raise ToolError(
                f"{SINGLE_VIEW_MESSAGE}, and there is no depth model that gives metres. {advice}",
                "not_reconstructed",
            )
        if matrix is None and isinstance(found, CalibratedDepth) and found.intrinsics is not None:
            matrix = to_center_origin(found.intrinsics)
        caveats = (ASSUMED_INTRINSICS_CAVEAT,) if matrix is None else ()
        if matrix is None:
            matrix = to_center_origin(default_intrinsics(image.size))
        depth = resize_nearest(found.depth, _working_size(image, 1))
        view = SceneView(image, np.eye(4), matrix, depth, np.ones_like(depth))
        return ReconstructedScene(
            (image,), (view,), "meters", model=found.model, device=found.device, caveats=caveats
        )

    async def _reconstruct_without_baseline(
        self, scene: ReconstructedScene, context: Context
    ) -> ReconstructedScene:
        """Keep the poses of a camera that only rotated, and add monocular depth if possible."""
        views = list(scene.views)
        try:
            for index, view in enumerate(scene.views):
                if view:
                    single = await self._from_one_view(view.image, view.intrinsics, context)
                    views[index] = replace(single.first_view, pose=view.pose)
        except (ToolError, UnavailableError) as error:
            if isinstance(error, UnavailableError):
                text = f"{NO_BASELINE_MESSAGE}, and the depth model cannot be used."
                context.degrade("depth", text)
            caveat = f"{NO_BASELINE_MESSAGE}: every point is unknown. Only its turns can be used."
            return replace(scene, caveats=(caveat,))
        caveat = f"{NO_BASELINE_MESSAGE}: {single.model} estimated it in each view by itself."
        return replace(scene, views=tuple(views), units="meters", caveats=(caveat,))


def _scene_from_cameras(
    cameras: CameraPoses, known_intrinsics: IntrinsicsList
) -> ReconstructedScene:
    empty = np.zeros((1, 1), np.float32)
    views: list[SceneView | None] = [None] * len(cameras.images)
    for index in cameras.registered:
        image, found = cameras.images[index], cameras.intrinsics[index]
        if (matrix := known_intrinsics[index]) is None:
            estimated = found if np.isfinite(found).all() else default_intrinsics(image.size)
            matrix = to_center_origin(estimated)
        pose = extrinsics_to_pose(cameras.extrinsics[index])
        views[index] = SceneView(image, pose, matrix, empty, empty)
    return ReconstructedScene(
        cameras.images, tuple(views), cameras.units, model=cameras.model, device=cameras.device
    )


async def _add_stereo_depth(scene: ReconstructedScene, *, rough: bool) -> ReconstructedScene:
    grayscale = {
        index: await asyncio.to_thread(_to_stereo_view, view, len(scene.registered))
        for index, view in enumerate(scene.views)
        if view
    }
    maps = await compute_depth_maps(grayscale)
    views = tuple(
        view and replace(view, depth_grid=maps[index][0], confidence_grid=maps[index][1])
        for index, view in enumerate(scene.views)
    )
    caveats = [ROUGH_INTRINSICS_CAVEAT, STEREO_DEPTH_CAVEAT] if rough else [STEREO_DEPTH_CAVEAT]
    fraction = np.mean([np.mean(depth > 0) for depth, _ in maps.values()])
    if fraction < SPARSE_DEPTH_FRACTION:
        caveats.append(f"Only {fraction:.0%} of the pixels have a depth.")
    model = f"{scene.model} + {STEREO_NAME}"
    return replace(scene, views=views, model=model, caveats=tuple(caveats))


def _to_stereo_view(view: SceneView, count: int) -> StereoView:
    size = _working_size(view.image, count)
    pixels = view.image.pixels().convert("L").resize(size, PIL.Resampling.LANCZOS)
    matrix = resize_intrinsics(view.intrinsics, view.image.size, size)
    return StereoView(np.asarray(pixels), matrix, view.pose)


def _working_size(image: Image, count: int) -> tuple[int, int]:
    return fit_size(image.size, MAX_LONG_SIDE_MANY_VIEWS if count > MANY_VIEWS else MAX_LONG_SIDE)
