"""Reconstructed 3D scenes: per-view cameras and depth, pinhole geometry, and alignment to the
floor plane.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from openvlharness.base.errors import InputError
from openvlharness.media.cameras import LengthUnits
from openvlharness.media.image import Image

Matrix = NDArray[np.float64]
FloatMap = NDArray[np.float32]
IntrinsicsList = Sequence[Matrix | None]  # for each view, its intrinsics if they are known
ScalarT = TypeVar("ScalarT", bound=np.generic)

CONFIDENCE_LEVELS = 255  # of confidence, so that a byte holds it


@dataclass(frozen=True, eq=False)
class SceneView:
    """`pose` is camera-to-world, 4x4, on OpenCV's axes: right, down, forward and the position.

    `intrinsics` are in the image's pixels, whose centres are at whole numbers. The two grids cover
    the whole image at the size that the backend worked at, so that many views stay small.
    """

    image: Image
    pose: Matrix = field(repr=False)
    intrinsics: Matrix = field(repr=False)
    depth_grid: FloatMap = field(repr=False)
    confidence_grid: FloatMap = field(repr=False)

    def __post_init__(self) -> None:
        if self.pose.shape != (4, 4) or not abs(np.linalg.det(self.pose[:3, :3]) - 1) < 0.1:
            raise ValueError("a pose is not a 4x4 matrix that holds a rotation")
        if not np.isfinite(self.pose).all():
            raise ValueError("a pose is not finite")
        depth, confidence = self.depth_grid, self.confidence_grid
        if depth.ndim != 2 or not depth.size or depth.shape != confidence.shape:
            raise ValueError("depth and confidence must be maps of one size")
        known = np.isfinite(depth) & (depth > 0)
        steps = np.rint(
            np.where(known, np.nan_to_num(confidence).clip(0, 1), 0) * CONFIDENCE_LEVELS
        )
        object.__setattr__(self, "intrinsics", as_intrinsics(self.intrinsics))
        object.__setattr__(self, "depth_grid", np.where(known, depth, 0).astype(np.float32))
        object.__setattr__(self, "confidence_grid", steps.astype(np.float32) / CONFIDENCE_LEVELS)

    def depth(self) -> FloatMap:
        """Along the camera's forward axis, at the image's size. 0 is unknown."""
        return resize_nearest(self.depth_grid, self.image.size)

    def confidence(self) -> FloatMap:
        """From 0 to 1, at the image's size. It is 0 wherever the depth is unknown."""
        return resize_nearest(self.confidence_grid, self.image.size)

    def points(self) -> FloatMap:
        """Each pixel's place in the world, as height x width x 3. NaN where it is unknown."""
        return unproject(self.depth(), self.intrinsics, self.pose)

    def grid_points(self) -> FloatMap:
        """As `points`, for the cells of the grids."""
        height, width = self.depth_grid.shape
        lens = resize_intrinsics(self.intrinsics, self.image.size, (width, height))
        return unproject(self.depth_grid, lens, self.pose)


@dataclass(frozen=True, eq=False)
class ReconstructedScene:
    """`views` match `images`, with None for each that could not be placed.

    Where the `units` are unknown, all lengths share one arbitrary scale. `metric_scale` is the
    factor that a model already applied to reach metres. `caveats` are sentences for whoever uses
    the numbers.
    """

    images: tuple[Image, ...]
    views: tuple[SceneView | None, ...]
    units: LengthUnits
    model: str = ""
    device: str | None = None
    metric_scale: float | None = None
    caveats: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if len(self.views) != len(self.images) or not self.registered:
            raise ValueError("a scene needs an entry for each image, and one view that is placed")

    @property
    def registered(self) -> list[int]:
        return [index for index, view in enumerate(self.views) if view is not None]

    @property
    def unregistered(self) -> list[int]:
        return [index for index, view in enumerate(self.views) if view is None]

    @property
    def first_view(self) -> SceneView:
        """The first view that is placed."""
        return next(view for view in self.views if view is not None)

    def transformed(self, motion: Matrix) -> ReconstructedScene:
        """The same scene in another world frame. `motion` is rigid, from the old to the new."""
        views = tuple(view and replace(view, pose=motion @ view.pose) for view in self.views)
        return replace(self, views=views)


def as_intrinsics(given: object) -> Matrix:
    """A pinhole camera's matrix, from one or from a mapping with fx, fy, cx and cy."""
    try:
        if isinstance(given, dict):
            given = [[given["fx"], 0, given["cx"]], [0, given["fy"], given["cy"]], [0, 0, 1]]
        lens = np.array(given, np.float64)
        whole = lens.shape == (3, 3) and np.isfinite(lens).all()
        if whole and min(lens[0, 0], lens[1, 1]) > 0 and np.allclose(lens[2], (0, 0, 1), atol=1e-4):
            return pinhole_matrix(lens[0, 0], lens[1, 1], lens[0, 2], lens[1, 2])
    except (KeyError, TypeError, ValueError):
        pass
    raise InputError(
        "intrinsics must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] or a dict of fx, fy, cx and cy, "
        "in pixels, with positive focal lengths"
    )


def pinhole_matrix(fx: float, fy: float, cx: float, cy: float) -> Matrix:
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], np.float64)


def to_center_origin(lens: Matrix) -> Matrix:
    """From intrinsics that count pixels from the image's corner, as COLMAP's do."""
    return pinhole_matrix(1, 1, -0.5, -0.5) @ lens


def to_corner_origin(lens: Matrix) -> Matrix:
    """The reverse of `centred`."""
    return pinhole_matrix(1, 1, 0.5, 0.5) @ lens


def resize_intrinsics(lens: Matrix, size: tuple[int, int], new_size: tuple[int, int]) -> Matrix:
    """The intrinsics once the image is stretched from `size` to `new_size`."""
    x, y = new_size[0] / size[0], new_size[1] / size[1]
    return pinhole_matrix(x, y, (x - 1) / 2, (y - 1) / 2) @ lens


def extrinsics_to_pose(extrinsics: NDArray[np.floating]) -> Matrix:
    """Camera-to-world, from world-to-camera with three rows or four."""
    return np.linalg.inv(np.vstack([np.asarray(extrinsics, np.float64)[:3], (0, 0, 0, 1)]))


def resize_nearest(grid: NDArray[ScalarT], size: tuple[int, int]) -> NDArray[ScalarT]:
    """A map at another width and height. Blending would put points in the air beside each edge."""
    columns, rows = (
        ((np.arange(new) + 0.5) * old / new).astype(np.intp)
        for new, old in zip(size, grid.shape[1::-1], strict=True)
    )
    return np.asarray(grid.take(rows, axis=0).take(columns, axis=1))


def unproject(depth: FloatMap, lens: Matrix, pose: Matrix) -> FloatMap:
    height, width = depth.shape
    toward = (pose[:3, :3] @ np.linalg.inv(lens)).astype(np.float32)
    across = np.arange(width, dtype=np.float32)[None, :, None] * toward[:, 0]
    down = np.arange(height, dtype=np.float32)[:, None, None] * toward[:, 1] + toward[:, 2]
    points: FloatMap = (across + down) * np.where(depth > 0, depth, np.float32("nan"))[..., None]
    points += pose[:3, 3].astype(np.float32)
    return points


MIN_POINT_CONFIDENCE = 0.3
MIN_PLANE_POINTS, MIN_PLANE_INLIERS = 100, 50
PLANE_TOLERANCE_METERS = 0.05  # metres
PLANE_TOLERANCE_FRACTION = 0.02  # of the distance from the camera, where there are no metres
FLOOR_PERCENTILE = 5
MAX_SAMPLED_POINTS = 5000  # points that are enough to choose a plane, or to stand for a view
MIN_FLOOR_COSINE = -0.2  # the least cosine between a floor's normal and the camera's up


def align_to_floor(
    scene: ReconstructedScene, floor: NDArray[np.bool_] | None = None
) -> ReconstructedScene:
    """`floor` is a mask of it in `scene.first`. With none, that camera's own up is up.

    The first camera ends above the origin, with +X to its right.
    """
    first = scene.first_view
    position, up = first.pose[:3, 3], -first.pose[:3, 1]
    ground = np.empty((0, 3)) if floor is None else _confident_points(first, floor)
    if len(ground):
        reach = float(np.median(np.linalg.norm(ground - position, axis=1)))
        plane = fit_plane_ransac(
            ground,
            PLANE_TOLERANCE_METERS if scene.units == "meters" else PLANE_TOLERANCE_FRACTION * reach,
        )
        if plane is not None:
            # A camera is above its floor, which settles the sign even if it looks straight down.
            normal = plane[0] * np.sign(plane[0] @ (position - ground[plane[1]].mean(axis=0)))
            up = normal if normal @ up > MIN_FLOOR_COSINE else up
    level = float(position @ up)
    if len(ground) > MIN_PLANE_INLIERS:
        level = float(np.median(ground @ up))
    elif len(every := _sample_points(scene)) >= MIN_PLANE_POINTS:
        level = float(np.percentile(every @ up, FLOOR_PERCENTILE))
    motion = np.eye(4)
    motion[:3, :3] = _world_axes(first.pose, up)
    motion[:3, 3] = -motion[:3, :3] @ position
    motion[1, 3] = -level
    return scene.transformed(motion)


def fit_plane_ransac(
    points: Matrix, tolerance: float = PLANE_TOLERANCE_METERS, iterations: int = 1000
) -> tuple[Matrix, NDArray[np.bool_]] | None:
    """The unit normal of the plane that most points lie on, and which do. None if too few do."""
    if len(points) < MIN_PLANE_POINTS:
        return None
    random = np.random.default_rng(42)
    some = points[random.permutation(len(points))[:MAX_SAMPLED_POINTS]].astype(np.float64)
    a, b, c = some[random.integers(len(some), size=(3, iterations))]
    normals = np.cross(b - a, c - a)
    lengths = np.linalg.norm(normals, axis=1)
    if not (spanning := np.flatnonzero(lengths > 1e-12)).size:
        return None
    normals[spanning] /= lengths[spanning, None]
    best = max(spanning, key=lambda i: np.sum(np.abs((some - a[i]) @ normals[i]) < tolerance))
    on_it = np.abs((points - a[best]) @ normals[best]) < tolerance
    if on_it.sum() < MIN_PLANE_INLIERS:
        return None
    spread = points[on_it] - points[on_it].mean(axis=0, dtype=np.float64)
    return np.linalg.svd(spread, full_matrices=False)[2][2], on_it


def _world_axes(pose: Matrix, up: Matrix) -> Matrix:
    """The new X, Y and Z. A camera that looks straight down faces the top of its picture."""
    up = up / np.linalg.norm(up)
    ahead = pose[:3, 2]
    if abs(ahead @ up) > 0.999:
        ahead = np.sign(ahead @ up) * pose[:3, 1]
    back = (ahead @ up) * up - ahead
    back /= np.linalg.norm(back)
    return np.array([np.cross(up, back), up, back])


def _confident_points(view: SceneView, mask: NDArray[np.bool_] | None = None) -> Matrix:
    chosen = view.confidence_grid > MIN_POINT_CONFIDENCE
    if mask is not None:
        chosen &= resize_nearest(np.asarray(mask, bool), (chosen.shape[1], chosen.shape[0]))
    return view.grid_points()[chosen].astype(np.float64)


def _sample_points(scene: ReconstructedScene) -> Matrix:
    clouds = (_confident_points(view) for view in scene.views if view is not None)
    return np.concatenate(
        [cloud[:: len(cloud) // MAX_SAMPLED_POINTS + 1].copy() for cloud in clouds]
    )
