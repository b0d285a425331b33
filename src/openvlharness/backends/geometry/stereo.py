"""Multi-view stereo without weights: polar rectification, semi-global matching and depth fusion."""

from __future__ import annotations

import asyncio
import importlib.util
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.backends.geometry.colmap import ColmapPoseEstimator, default_intrinsics
from openvlharness.backends.protocols import DepthEstimator, PoseEstimator
from openvlharness.base.errors import MissingExtraError, ToolError, UnavailableError
from openvlharness.context import Context
from openvlharness.media.cameras import CalibratedDepth, CameraPoses
from openvlharness.media.geometry import fit_size
from openvlharness.media.image import Image
from openvlharness.media.scene import (
    FloatMap,
    IntrinsicsList,
    Matrix,
    ReconstructedScene,
    SceneView,
    extrinsics_to_pose,
    resize_intrinsics,
    resize_nearest,
    to_center_origin,
    unproject,
)

# MERGED Two views redrawn so that every point of the scene lies in the same row of both.
# MERGED
# MERGED A row is a plane through both cameras, and a column is an angle from the line that joins them.
# MERGED Unlike the usual flat rectification, this also holds for a camera that moves forward.


GrayImage = NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class StereoView:
    """A placed view in grey, with intrinsics at that size."""

    pixels: GrayImage
    intrinsics: Matrix
    pose: Matrix

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[0]

    def downscaled(self, side: int) -> StereoView:
        import cv2

        if (size := fit_size(self.size, side)) == self.size:
            return self
        pixels = cv2.resize(self.pixels, size, interpolation=cv2.INTER_AREA)
        lens = resize_intrinsics(self.intrinsics, self.size, size)
        return StereoView(np.asarray(pixels, np.uint8), lens, self.pose)


class PolarRectification:
    """It covers all that `shot` sees, and `spare` columns on its left for where `other` sees it.

    A point's column in `other` is less than that in `shot` by its parallax, in steps of `step`.
    """

    def __init__(self, shot: StereoView, other: StereoView, extra_columns: int) -> None:
        baseline = shot.pose[:3, 3] - other.pose[:3, 3]
        self._length = float(np.linalg.norm(baseline))
        along = baseline / self._length
        # Angles about the baseline count from the line of sight, so that their seam is behind it.
        sight = shot.pose[:3, 2] if abs(shot.pose[:3, 2] @ along) < 0.999 else shot.pose[:3, 1]
        side = np.cross(along, sight)
        side /= np.linalg.norm(side)
        self._axes = np.array([along, side, np.cross(side, along)])

        turn = np.eye(4)
        turn[:3, :3] = self._axes @ shot.pose[:3, :3]
        rays = unproject(np.ones(shot.pixels.shape, np.float32), shot.intrinsics, turn)
        self._stretch = np.linalg.norm(rays, axis=2)
        self._off_line = np.arccos((rays[..., 0] / self._stretch).clip(-1, 1))
        about = np.arctan2(rays[..., 1], rays[..., 2])

        self.step = pixel_angle(shot)
        row_step = self.step / float(np.sin(self._off_line).max())
        self._columns = (self._off_line - self._off_line.min()) / self.step + extra_columns
        self._rows = (about - about.min()) / row_step
        steps = np.arange(int(self._columns.max()) + 2) - extra_columns
        self._column_angles = self._off_line.min() + steps * self.step
        self._row_angles = about.min() + np.arange(int(self._rows.max()) + 2) * row_step

    def warp(self, shot: StereoView) -> tuple[GrayImage, NDArray[np.bool_]]:
        """Either view's picture, and where it has one."""
        import cv2

        toward = shot.intrinsics @ shot.pose[:3, :3].T @ self._axes.T
        rows, columns = self._row_angles, self._column_angles.astype(np.float32)
        x, y, z = (
            np.float32(a) * np.cos(columns)
            + np.outer((b * np.sin(rows) + c * np.cos(rows)).astype(np.float32), np.sin(columns))
            for a, b, c in toward
        )
        ahead = (z > 1e-6) & (columns > 0)
        x, y = (np.divide(v, z, out=np.full_like(v, -1), where=ahead) for v in (x, y))
        width, height = shot.size
        seen = (x >= -0.5) & (x <= width - 0.5) & (y >= -0.5) & (y <= height - 0.5)
        x, y = x.clip(0, width - 1), y.clip(0, height - 1)
        return np.asarray(cv2.remap(shot.pixels, x, y, cv2.INTER_LINEAR), np.uint8), seen

    def unwarp(self, values: FloatMap) -> FloatMap:
        """For each of the shot's own pixels, the nearest of `values`."""
        rows, columns = (np.rint(each).astype(np.intp) for each in (self._rows, self._columns))
        return np.asarray(values[rows, columns])

    def depth(self, parallax: FloatMap) -> FloatMap:
        """By the law of sines, from each pixel's parallax in steps. 0 where there is none."""
        angle = parallax * np.float32(self.step)
        far = self._length * np.sin(self._off_line - angle) / self._stretch
        depth = np.divide(far, np.sin(angle), out=np.zeros_like(far), where=angle > 0)
        return np.asarray(depth.clip(min=0), np.float32)


def pixel_angle(shot: StereoView) -> float:
    """The angle of one pixel, in radians."""
    return 1 / float(max(shot.intrinsics[0, 0], shot.intrinsics[1, 1]))


BLOCK_SIZE, CORRELATION_WINDOW = 5, 9  # pixels: what is matched, and what is then compared
MAX_PARALLAX = math.radians(50)  # beyond this parallax, two views of a surface no longer look alike
COARSE_SIDE = 192
MAX_DISPARITIES = 512
MAX_LEFT_RIGHT_ERROR = 1.5  # pixels by which a match may miss its way back
MIN_CONTRAST = 1.0  # grey levels; a plain surface matches anywhere
MIN_CORRELATION = 0.2
MIN_DISPARITY, FULL_CONFIDENCE_DISPARITY = (
    1.5,
    12.0,
)  # of parallax; a match is good to about a quarter of one
MIN_MATCHED_FRACTION = 0.03


@dataclass(frozen=True, eq=False)
class StereoEstimate:
    """`parallax` is in pixels. All three maps are 0 where the depth is unknown."""

    depth: FloatMap
    parallax: FloatMap
    correlation: FloatMap

    @property
    def confidence(self) -> FloatMap:
        return np.asarray(
            self.correlation * np.minimum(1, self.parallax / FULL_CONFIDENCE_DISPARITY), np.float32
        )

    def masked(self, kept: NDArray[np.bool_]) -> StereoEstimate:
        return StereoEstimate(self.depth * kept, self.parallax * kept, self.correlation * kept)


@dataclass(frozen=True)
class ParallaxRange:
    """A quick look at a pair: its range of parallax in radians, and how much depth it promises."""

    min_parallax: float
    max_parallax: float
    quality: float


def estimate_parallax_range(a: StereoView, b: StereoView) -> ParallaxRange | None:
    a, b = a.downscaled(COARSE_SIDE), b.downscaled(COARSE_SIDE)
    found, _ = _match_both_ways(a, b, 0, MAX_PARALLAX)
    angles = found.parallax[found.correlation > 0.6] * pixel_angle(a)
    if (share := len(angles) / found.depth.size) < MIN_MATCHED_FRACTION:
        return None
    least, usual, most = np.percentile(angles, [0.2, 50, 99.8]).tolist()
    margin = 0.15 * (most - least) + 3 * pixel_angle(a)
    promise = share * min(1, usual / math.radians(6))
    return ParallaxRange(max(0, least - margin), min(MAX_PARALLAX, most + margin), promise)


def match_pair(
    a: StereoView, b: StereoView, seen: ParallaxRange
) -> tuple[StereoEstimate, StereoEstimate]:
    first, second = _match_both_ways(a, b, seen.min_parallax, seen.max_parallax)
    return first.masked(first.parallax >= MIN_DISPARITY), second.masked(
        second.parallax >= MIN_DISPARITY
    )


def _match_both_ways(
    a: StereoView, b: StereoView, least: float, most: float
) -> tuple[StereoEstimate, StereoEstimate]:
    first, second = _match_one_way(a, b, least, most), _match_one_way(b, a, least, most)
    return first.masked(_left_right_consistent(a, first, b, second)), second.masked(
        _left_right_consistent(b, second, a, first)
    )


def _match_one_way(
    shot: StereoView, other: StereoView, least: float, most: float
) -> StereoEstimate:
    import cv2

    start = int(least / pixel_angle(shot))
    count = min(MAX_DISPARITIES, 16 * math.ceil((most / pixel_angle(shot) - start + 1) / 16))
    frame = PolarRectification(shot, other, extra_columns=start + count)
    (here, _), (there, covered) = frame.warp(shot), frame.warp(other)
    matcher = cv2.StereoSGBM.create(
        minDisparity=start,
        numDisparities=count,
        blockSize=BLOCK_SIZE,
        P1=8 * BLOCK_SIZE**2,
        P2=32 * BLOCK_SIZE**2,
        disp12MaxDiff=-1,
        preFilterCap=31,
        uniquenessRatio=5,
        speckleWindowSize=60,
        speckleRange=2,
        mode=cv2.STEREO_SGBM_MODE_SGBM_3WAY,
    )
    parallax = np.asarray(matcher.compute(here, there) / 16, np.float32)
    # A match at either end of the search is only the best of the wrong ones.
    inside = (parallax > start) & (parallax < start + count - 1)
    grid = np.indices(here.shape, dtype=np.float32)
    rows, columns = grid[0], grid[1] - np.where(inside, parallax, np.float32(start))
    likeness = _window_correlation(
        here, np.asarray(cv2.remap(there, columns, rows, cv2.INTER_LINEAR))
    )
    inside &= cv2.remap(covered.view(np.uint8), columns, rows, cv2.INTER_NEAREST) > 0
    kept = inside & (likeness > MIN_CORRELATION)
    parallax, likeness = frame.unwarp(parallax * kept), frame.unwarp(likeness * kept)
    return StereoEstimate(frame.depth(parallax), parallax, likeness)


def _window_correlation(here: GrayImage, there: GrayImage) -> FloatMap:
    """The correlation of the windows about each pixel, or 0 where either is plain."""
    import cv2

    def mean(values: FloatMap) -> FloatMap:
        return np.asarray(cv2.blur(values, (CORRELATION_WINDOW, CORRELATION_WINDOW)), np.float32)

    a, b = (picture.astype(np.float32) - 128 for picture in (here, there))
    mean_a, mean_b = mean(a), mean(b)
    spread_a, spread_b = mean(a * a) - mean_a**2, mean(b * b) - mean_b**2
    textured = np.minimum(spread_a, spread_b) > MIN_CONTRAST**2
    shared = mean(a * b) - mean_a * mean_b
    scale = np.sqrt(np.abs(spread_a * spread_b))
    return np.asarray(np.divide(shared, scale, out=np.zeros_like(a), where=textured).clip(0, 1))


def _left_right_consistent(
    shot: StereoView, mine: StereoEstimate, other: StereoView, theirs: StereoEstimate
) -> NDArray[np.bool_]:
    """Where the other view found the same parallax for the same point."""
    points = unproject(mine.depth, shot.intrinsics, np.linalg.inv(other.pose) @ shot.pose)
    x, y, z = np.moveaxis(np.nan_to_num(points) @ other.intrinsics.T.astype(np.float32), 2, 0)
    ahead = z > 0
    columns, rows = (
        np.rint(np.divide(v, z, out=np.zeros_like(v), where=ahead).clip(0, side - 1)).astype(int)
        for v, side in zip((x, y), other.size, strict=True)
    )
    back = theirs.parallax[rows, columns] * (pixel_angle(other) / pixel_angle(shot))
    return np.asarray(ahead & (back > 0) & (np.abs(back - mine.parallax) <= MAX_LEFT_RIGHT_ERROR))


ViewPair = tuple[int, int]

PAIRS_PER_VIEW = 2
NEIGHBOR_RANKS = (
    0,
    1,
    2,
    3,
    7,
    15,
    31,
)  # by distance: a video's next frames are too near to tell depth
MAX_VIEW_ANGLE = math.radians(60)
MIN_BASELINE = 1e-6
DEPTH_TOLERANCE_PIXELS, DEPTH_TOLERANCE_FRACTION = 1.0, 0.02


async def compute_depth_maps(
    shots: Mapping[int, StereoView],
) -> dict[int, tuple[FloatMap, FloatMap]]:
    """Depth and confidence for each. A thread takes a pair at a time, so a cancel is prompt."""
    surveys: dict[ViewPair, ParallaxRange | None] = {}
    chosen: dict[ViewPair, ParallaxRange] = {}
    for index in shots:
        pairs = [
            (min(index, other), max(index, other)) for other in _candidate_partners(index, shots)
        ]
        for a, b in pairs:
            if (a, b) not in surveys:
                surveys[a, b] = await asyncio.to_thread(estimate_parallax_range, shots[a], shots[b])
        usable = [(pair, seen) for pair in pairs if (seen := surveys[pair])]
        chosen.update(sorted(usable, key=lambda each: -each[1].quality)[:PAIRS_PER_VIEW])
    fused = {index: _FusedDepth(shot) for index, shot in shots.items()}

    def match(a: int, b: int) -> None:
        for index, estimate in zip(
            (a, b), match_pair(shots[a], shots[b], chosen[a, b]), strict=True
        ):
            fused[index].add(estimate)

    for a, b in sorted(chosen, key=lambda pair: -chosen[pair].quality):
        await asyncio.to_thread(match, a, b)
    return {index: (each.depth, each.confidence) for index, each in fused.items()}


def _candidate_partners(index: int, shots: Mapping[int, StereoView]) -> list[int]:
    pose = shots[index].pose
    distances = {
        other: distance
        for other, shot in shots.items()
        if (distance := float(np.linalg.norm(shot.pose[:3, 3] - pose[:3, 3]))) > MIN_BASELINE
        and shot.pose[:3, 2] @ pose[:3, 2] > math.cos(MAX_VIEW_ANGLE)
    }
    nearest = sorted(distances, key=distances.__getitem__)
    return [
        nearest[rank]
        for rank in sorted({min(r, len(nearest) - 1) for r in NEIGHBOR_RANKS if nearest})
    ]


class _FusedDepth:
    """Estimates that agree are averaged and trusted more. Those that clash weaken each other."""

    def __init__(self, shot: StereoView) -> None:
        self.depth, self.confidence, self._weight = np.zeros((3, *shot.pixels.shape), np.float32)

    def add(self, new: StereoEstimate) -> None:
        weight, trust = new.parallax**2, new.confidence  # the error falls as the parallax grows
        both = (self.depth > 0) & (new.depth > 0)
        weaker = np.sqrt(np.minimum(weight, self._weight)).clip(min=1)
        slack = np.maximum(DEPTH_TOLERANCE_FRACTION, DEPTH_TOLERANCE_PIXELS / weaker) * new.depth
        agree = both & (np.abs(self.depth - new.depth) <= slack)
        better = (new.depth > 0) & (trust >= self.confidence)
        total = weight + self._weight
        mean = (self.depth * self._weight + new.depth * weight) / total.clip(min=1e-6)
        either = 1 - (1 - trust) * (1 - self.confidence)
        self.depth = np.where(agree, mean, np.where(better, new.depth, self.depth))
        self._weight = np.where(agree, total, np.where(better, weight, self._weight))
        self.confidence = np.where(agree, either, np.abs(trust - self.confidence))


STEREO_NAME = "OpenCV stereo"
MAX_LONG_SIDE, MAX_LONG_SIDE_MANY_VIEWS, MANY_VIEWS = 768, 512, 16
SPARSE_DEPTH_FRACTION = (
    0.2  # the share of pixels with a depth, below which a scene says that it has few
)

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
    if importlib.util.find_spec("cv2") is None:
        raise MissingExtraError("Reconstruction", "spatial")


class StereoReconstructor:
    """`poses` places the views, unless lenses are given, which only `colmap` can hold fixed.

    `depth` stands in where the camera did not move, if it gives metres.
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
        self._lock = asyncio.Lock()  # one call already fills the cores

    async def reconstruct(
        self, images: Sequence[Image], context: Context, intrinsics: IntrinsicsList | None = None
    ) -> ReconstructedScene:
        lenses = list(intrinsics or [None] * len(images))
        if len(images) == 1:
            return await self._reconstruct_single_view(images[0], lenses[0], context)
        if any(lens is not None for lens in lenses):
            cameras = await self._colmap.locate(images, context, lenses)
        else:
            cameras = await self._poses.locate(images, context)
        if len(cameras.registered) < 2:
            raise ToolError(
                "No two of these views could be matched. They need texture, much overlap and a "
                "change of perspective: try views that are closer together.",
                "not_reconstructed",
            )
        scene = _scene_from_cameras(cameras, lenses)
        places = np.array([view.pose[:3, 3] for view in scene.views if view])
        if np.ptp(places, axis=0).max() <= MIN_BASELINE:
            return await self._reconstruct_without_baseline(scene, context)
        guessed = any(lens is None for lens in lenses) and scene.units == "unknown"
        async with self._lock:
            return await _add_stereo_depth(scene, rough=guessed and len(scene.registered) == 2)

    async def _reconstruct_single_view(
        self, image: Image, lens: Matrix | None, context: Context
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
        if lens is None and isinstance(found, CalibratedDepth) and found.intrinsics is not None:
            lens = to_center_origin(found.intrinsics)
        caveats = (ASSUMED_INTRINSICS_CAVEAT,) if lens is None else ()
        lens = to_center_origin(default_intrinsics(image.size)) if lens is None else lens
        depth = resize_nearest(found.depth, _working_size(image, 1))
        view = SceneView(image, np.eye(4), lens, depth, np.ones_like(depth))
        return ReconstructedScene(
            (image,), (view,), "meters", found.model, found.device, caveats=caveats
        )

    async def _reconstruct_without_baseline(
        self, scene: ReconstructedScene, context: Context
    ) -> ReconstructedScene:
        """The turns are still worth having, with or without depth."""
        views = list(scene.views)
        try:
            for index, view in enumerate(scene.views):
                if view:
                    alone = await self._reconstruct_single_view(
                        view.image, view.intrinsics, context
                    )
                    views[index] = replace(alone.first_view, pose=view.pose)
        except (ToolError, UnavailableError) as error:
            if isinstance(error, UnavailableError):
                context.degrade(
                    "depth", f"{NO_BASELINE_MESSAGE}, and the depth model cannot be used."
                )
            caveat = f"{NO_BASELINE_MESSAGE}: every point is unknown. Only its turns can be used."
            return replace(scene, caveats=(caveat,))
        caveat = f"{NO_BASELINE_MESSAGE}: {alone.model} estimated it in each view by itself."
        return replace(scene, views=tuple(views), units="meters", caveats=(caveat,))


def _scene_from_cameras(cameras: CameraPoses, lenses: IntrinsicsList) -> ReconstructedScene:
    nothing = np.zeros((1, 1), np.float32)
    views: list[SceneView | None] = [None] * len(cameras.images)
    for index in cameras.registered:
        image, found = cameras.images[index], cameras.intrinsics[index]
        if (lens := lenses[index]) is None:
            lens = to_center_origin(
                found if np.isfinite(found).all() else default_intrinsics(image.size)
            )
        views[index] = SceneView(
            image, extrinsics_to_pose(cameras.extrinsics[index]), lens, nothing, nothing
        )
    return ReconstructedScene(
        cameras.images, tuple(views), cameras.units, cameras.model, cameras.device
    )


async def _add_stereo_depth(scene: ReconstructedScene, *, rough: bool) -> ReconstructedScene:
    shots = {
        index: await asyncio.to_thread(_to_stereo_view, view, len(scene.registered))
        for index, view in enumerate(scene.views)
        if view
    }
    maps = await compute_depth_maps(shots)
    views = tuple(
        view and replace(view, depth_grid=maps[index][0], confidence_grid=maps[index][1])
        for index, view in enumerate(scene.views)
    )
    caveats = [ROUGH_INTRINSICS_CAVEAT, STEREO_DEPTH_CAVEAT] if rough else [STEREO_DEPTH_CAVEAT]
    if (
        share := np.mean([np.mean(depth > 0) for depth, _ in maps.values()])
    ) < SPARSE_DEPTH_FRACTION:
        caveats.append(f"Only {share:.0%} of the pixels have a depth.")
    return replace(
        scene, views=views, model=f"{scene.model} + {STEREO_NAME}", caveats=tuple(caveats)
    )


def _to_stereo_view(view: SceneView, count: int) -> StereoView:
    size = _working_size(view.image, count)
    pixels = view.image.pixels().convert("L").resize(size, PIL.Resampling.LANCZOS)
    return StereoView(
        np.asarray(pixels), resize_intrinsics(view.intrinsics, view.image.size, size), view.pose
    )


def _working_size(image: Image, count: int) -> tuple[int, int]:
    return fit_size(image.size, MAX_LONG_SIDE_MANY_VIEWS if count > MANY_VIEWS else MAX_LONG_SIDE)
