"""Reconstructed 3D scenes: per-view cameras and depth, pinhole geometry and floor alignment."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from openvlharness.base.errors import InputError
from openvlharness.media.cameras import LengthUnits
from openvlharness.media.geometry import Size
from openvlharness.media.image import Image

Matrix = NDArray[np.float64]
FloatMap = NDArray[np.float32]
IntrinsicsList = Sequence[Matrix | None]  # for each view, its intrinsics if they are known
ScalarT = TypeVar("ScalarT", bound=np.generic)

CONFIDENCE_LEVELS = 255  # confidence is quantized to fit in a byte
MIN_POINT_CONFIDENCE = 0.3
MIN_PLANE_POINTS, MIN_PLANE_INLIERS = 100, 50
PLANE_TOLERANCE_METERS = 0.05
PLANE_TOLERANCE_FRACTION = 0.02  # of the distance from the camera, if the scale is unknown
RANSAC_ITERATIONS = 1000
FLOOR_PERCENTILE = 5
MAX_SAMPLED_POINTS = 5000  # enough to fit a plane, or to represent a view
MIN_FLOOR_COSINE = -0.2  # the minimum cosine between a floor's normal and the camera's up


@dataclass(frozen=True, eq=False)
class SceneView:
    """One image of a reconstructed scene, with its camera, depth and confidence.

    The two grids cover the whole image at the backend's working resolution, to save memory.
    """

    image: Image
    pose: Matrix = field(repr=False)
    """The 4x4 camera-to-world matrix, on OpenCV's axes: right, down, forward."""
    intrinsics: Matrix = field(repr=False)
    """The 3x3 pinhole matrix in the image's pixels, with pixel centres at integers."""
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
        clipped = np.where(known, np.nan_to_num(confidence).clip(0, 1), 0)
        levels = np.rint(clipped * CONFIDENCE_LEVELS)
        object.__setattr__(self, "intrinsics", as_intrinsics(self.intrinsics))
        object.__setattr__(self, "depth_grid", np.where(known, depth, 0).astype(np.float32))
        object.__setattr__(self, "confidence_grid", levels.astype(np.float32) / CONFIDENCE_LEVELS)

    def depth(self) -> FloatMap:
        """Return the z-depth map at the image's size. 0 means unknown."""
        return resize_nearest(self.depth_grid, self.image.size)

    def confidence(self) -> FloatMap:
        """Return the confidence map, from 0 to 1, at the image's size. 0 where depth is unknown."""
        return resize_nearest(self.confidence_grid, self.image.size)

    def points(self) -> FloatMap:
        """Return each pixel's world coordinates as an (H, W, 3) array, with NaN where unknown."""
        return unproject(self.depth(), self.intrinsics, self.pose)

    def grid_points(self) -> FloatMap:
        """Return the world coordinates of each depth-grid cell, with NaN where unknown."""
        height, width = self.depth_grid.shape
        intrinsics = resize_intrinsics(self.intrinsics, self.image.size, (width, height))
        return unproject(self.depth_grid, intrinsics, self.pose)


@dataclass(frozen=True, eq=False)
class ReconstructedScene:
    """A 3D reconstruction from several images, as cameras and depth maps in one world frame."""

    images: tuple[Image, ...]
    views: tuple[SceneView | None, ...]
    """One view for each image, or None for an image that could not be registered."""
    units: LengthUnits
    """The unit of length. If it is `unknown`, all lengths share one arbitrary scale."""
    _: KW_ONLY
    model: str = ""
    device: str | None = None
    metric_scale: float | None = None
    """The factor that the model already applied to convert to metres."""
    caveats: tuple[str, ...] = ()
    """Sentences about the reliability of the result, for whoever uses the numbers."""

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
        """The first registered view."""
        return next(view for view in self.views if view is not None)

    def transformed(self, transform: Matrix) -> ReconstructedScene:
        """Return the scene in a new world frame, given the rigid 4x4 transform from old to new."""
        views = tuple(view and replace(view, pose=transform @ view.pose) for view in self.views)
        return replace(self, views=views)


def as_intrinsics(value: object) -> Matrix:
    """Validate camera intrinsics given as a 3x3 matrix or a dict of fx, fy, cx and cy."""
    try:
        if isinstance(value, dict):
            value = [[value["fx"], 0, value["cx"]], [0, value["fy"], value["cy"]], [0, 0, 1]]
        intrinsics = np.array(value, np.float64)
        if intrinsics.shape == (3, 3) and np.isfinite(intrinsics).all():
            (fx, _, cx), (_, fy, cy), last_row = intrinsics
            if min(fx, fy) > 0 and np.allclose(last_row, (0, 0, 1), atol=1e-4):
                return pinhole_matrix(fx, fy, cx, cy)
    except (KeyError, TypeError, ValueError):
        pass
    raise InputError(
        "intrinsics must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] or a dict of fx, fy, cx and cy, "
        "in pixels, with positive focal lengths"
    )


def pinhole_matrix(fx: float, fy: float, cx: float, cy: float) -> Matrix:
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], np.float64)


def to_center_origin(intrinsics: Matrix) -> Matrix:
    """Convert intrinsics from COLMAP's corner-origin pixels to pixel centres at integers."""
    return pinhole_matrix(1, 1, -0.5, -0.5) @ intrinsics


def to_corner_origin(intrinsics: Matrix) -> Matrix:
    """Convert intrinsics from pixel centres at integers to COLMAP's corner-origin pixels."""
    return pinhole_matrix(1, 1, 0.5, 0.5) @ intrinsics


def resize_intrinsics(intrinsics: Matrix, size: Size, new_size: Size) -> Matrix:
    """Adjust centre-origin intrinsics for an image resized from `size` to `new_size`."""
    x, y = new_size[0] / size[0], new_size[1] / size[1]
    return pinhole_matrix(x, y, (x - 1) / 2, (y - 1) / 2) @ intrinsics


def extrinsics_to_pose(extrinsics: NDArray[np.floating]) -> Matrix:
    """Invert a 3x4 or 4x4 world-to-camera matrix to a 4x4 camera-to-world pose."""
    return np.linalg.inv(np.vstack([np.asarray(extrinsics, np.float64)[:3], (0, 0, 0, 1)]))


def resize_nearest(grid: NDArray[ScalarT], size: tuple[int, int]) -> NDArray[ScalarT]:
    """Resize a map by nearest neighbour. Interpolating depth would create floating edge points."""
    columns, rows = (
        ((np.arange(new) + 0.5) * old / new).astype(np.intp)
        for new, old in zip(size, grid.shape[1::-1], strict=True)
    )
    return np.asarray(grid.take(rows, axis=0).take(columns, axis=1))


def unproject(depth: FloatMap, intrinsics: Matrix, pose: Matrix) -> FloatMap:
    """Back-project a depth map to (H, W, 3) world points, with NaN where the depth is unknown."""
    height, width = depth.shape
    ray_matrix = (pose[:3, :3] @ np.linalg.inv(intrinsics)).astype(np.float32)
    across = np.arange(width, dtype=np.float32)[None, :, None] * ray_matrix[:, 0]
    down = np.arange(height, dtype=np.float32)[:, None, None] * ray_matrix[:, 1] + ray_matrix[:, 2]
    points: FloatMap = (across + down) * np.where(depth > 0, depth, np.float32("nan"))[..., None]
    points += pose[:3, 3].astype(np.float32)
    return points


def align_to_floor(
    scene: ReconstructedScene, floor: NDArray[np.bool_] | None = None
) -> ReconstructedScene:
    """Move a scene into a world frame in which +Y is up and the floor is at Y = 0.

    `floor` is a mask of the floor in the first view. Without one, that camera's up direction is
    used. The first camera ends up above the origin, with +X to its right.
    """
    first = scene.first_view
    position, up = first.pose[:3, 3], -first.pose[:3, 1]
    ground = np.empty((0, 3)) if floor is None else _confident_points(first, floor)
    if len(ground):
        distance = float(np.median(np.linalg.norm(ground - position, axis=1)))
        is_metric = scene.units == "meters"
        tolerance = PLANE_TOLERANCE_METERS if is_metric else PLANE_TOLERANCE_FRACTION * distance
        if (plane := fit_plane_ransac(ground, tolerance)) is not None:
            # A camera is above its floor, which fixes the sign even if it looks straight down.
            normal = plane[0] * np.sign(plane[0] @ (position - ground[plane[1]].mean(axis=0)))
            up = normal if normal @ up > MIN_FLOOR_COSINE else up
    level = float(position @ up)
    if len(ground) > MIN_PLANE_INLIERS:
        level = float(np.median(ground @ up))
    elif len(cloud := _sample_points(scene)) >= MIN_PLANE_POINTS:
        level = float(np.percentile(cloud @ up, FLOOR_PERCENTILE))
    transform = np.eye(4)
    transform[:3, :3] = _world_axes(first.pose, up)
    transform[:3, 3] = -transform[:3, :3] @ position
    transform[1, 3] = -level
    return scene.transformed(transform)


def fit_plane_ransac(
    points: Matrix, tolerance: float = PLANE_TOLERANCE_METERS
) -> tuple[Matrix, NDArray[np.bool_]] | None:
    """Fit a plane with RANSAC. Returns its unit normal and inlier mask, or None if too few fit."""
    if len(points) < MIN_PLANE_POINTS:
        return None
    rng = np.random.default_rng(42)
    sample = points[rng.permutation(len(points))[:MAX_SAMPLED_POINTS]].astype(np.float64)
    a, b, c = sample[rng.integers(len(sample), size=(3, RANSAC_ITERATIONS))]
    normals = np.cross(b - a, c - a)
    lengths = np.linalg.norm(normals, axis=1)
    if not (valid := np.flatnonzero(lengths > 1e-12)).size:
        return None
    normals[valid] /= lengths[valid, None]
    best = max(valid, key=lambda i: np.sum(np.abs((sample - a[i]) @ normals[i]) < tolerance))
    inliers = np.abs((points - a[best]) @ normals[best]) < tolerance
    if inliers.sum() < MIN_PLANE_INLIERS:
        return None
    centered = points[inliers] - points[inliers].mean(axis=0, dtype=np.float64)
    return np.linalg.svd(centered, full_matrices=False)[2][2], inliers


def _world_axes(pose: Matrix, up: Matrix) -> Matrix:
    """Build the X, Y and Z axes of a level world frame from a camera pose and an up vector.

    A camera that looks straight down is taken to face the top of its image.
    """
    up = up / np.linalg.norm(up)
    forward = pose[:3, 2]
    if abs(forward @ up) > 0.999:
        forward = np.sign(forward @ up) * pose[:3, 1]
    back = (forward @ up) * up - forward
    back /= np.linalg.norm(back)
    return np.array([np.cross(up, back), up, back])


def _confident_points(view: SceneView, mask: NDArray[np.bool_] | None = None) -> Matrix:
    chosen = view.confidence_grid > MIN_POINT_CONFIDENCE
    if mask is not None:
        chosen &= resize_nearest(np.asarray(mask, bool), (chosen.shape[1], chosen.shape[0]))
    return view.grid_points()[chosen].astype(np.float64)


def _sample_points(scene: ReconstructedScene) -> Matrix:
    clouds = (_confident_points(view) for view in scene.views if view is not None)
    samples = [cloud[:: len(cloud) // MAX_SAMPLED_POINTS + 1].copy() for cloud in clouds]
    return np.concatenate(samples)
