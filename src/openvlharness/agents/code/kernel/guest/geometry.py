"""3D geometry for cells: `Geometry`, `Reconstruct` and the `Reconstruction` that it returns."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import drawing
from .frames import (
    HostClient,
    HostResultHandle,
    PerFrameResult,
    VisualFeedback,
    as_image,
    as_list,
    format_indices,
    image_key,
    to_host_image,
)

Floats = NDArray[np.float64]


class Geometry:
    @staticmethod
    def euclidean_distance(p1: ArrayLike, p2: ArrayLike) -> float:
        a, b = _as_vector_pair(p1, p2)
        return float(np.linalg.norm(a - b))

    @staticmethod
    def angle_between_vectors(v1: ArrayLike, v2: ArrayLike) -> float:
        """In degrees, from 0 to 180."""
        a, b = map(_normalize, _as_vector_pair(v1, v2))
        # Unlike an arc cosine, this keeps its precision near 0 and 180 degrees.
        return float(np.degrees(2 * np.arctan2(np.linalg.norm(a - b), np.linalg.norm(a + b))))

    @staticmethod
    def project_point_to_camera(
        point_3d: ArrayLike, extrinsic_c2w: ArrayLike, fx: float, fy: float, cx: float, cy: float
    ) -> tuple[float, float] | None:
        """The pixel (u, v) of a world point, or None if it is behind the camera."""
        to_camera = np.linalg.inv(_as_4x4(extrinsic_c2w))
        x, y, z = Geometry.transform_points(np.ravel(point_3d), to_camera).tolist()
        return None if z <= 0 else (float(fx * x / z + cx), float(fy * y / z + cy))

    @staticmethod
    def rotation_matrix_from_vectors(v_from: ArrayLike, v_to: ArrayLike) -> Floats:
        """The smallest 3x3 rotation that turns one direction into the other."""
        a, b = map(_normalize, _as_vector_pair(v_from, v_to))
        if len(a) != 3:
            raise ValueError(f"a direction needs 3 numbers, not {len(a)}")
        halfway = a + b
        if np.linalg.norm(halfway) < 1e-8:  # opposite: any axis at a right angle will do
            halfway = np.cross(a, np.eye(3)[np.argmin(np.abs(a))])
        return _reflection_matrix(_normalize(halfway)) @ _reflection_matrix(a)

    @staticmethod
    def transform_points(points: ArrayLike, matrix: ArrayLike) -> Floats:
        """Apply a 4x4 matrix to points of shape (..., 3)."""
        array, transform = np.asarray(points, np.float64), _as_4x4(matrix)
        if array.shape[-1:] != (3,):
            raise ValueError(f"points must have shape (..., 3), not {array.shape}")
        return np.asarray(array @ transform[:3, :3].T + transform[:3, 3])

    @staticmethod
    def normalized_to_pixel(coords: ArrayLike, width: int, height: int) -> list[float]:
        """From x, y, x, y... on the 0-1000 scale to pixels."""
        values = np.asarray(coords, np.float64).ravel()
        if len(values) % 2:
            raise ValueError(f"coordinates come in pairs of x and y, but there are {len(values)}")
        return list((values.reshape(-1, 2) * (width, height) / 1000).ravel().tolist())

    @staticmethod
    def fit_ground_plane_ransac(
        points: ArrayLike,
        confidence: ArrayLike,
        conf_threshold: float = 0.3,
        n_iterations: int = 1000,
        inlier_threshold: float = 0.05,
    ) -> tuple[Any, Any]:
        """The largest plane: (unit normal with Y >= 0, inlier mask over the confident points),
        or (None, None) with under 100 points or 50 inliers."""
        cloud = np.asarray(points, np.float64).reshape(-1, 3)
        cloud = cloud[np.ravel(confidence) > conf_threshold]
        known = cloud[np.isfinite(cloud).all(axis=1)]
        if len(known) < 100:
            return None, None
        random = np.random.default_rng(42)
        sample = known[random.permutation(len(known))[:5000]]
        inliers, max_votes = None, 0
        for a, b, c in known[random.integers(len(known), size=(n_iterations, 3))]:
            if (length := np.linalg.norm(normal := np.cross(b - a, c - a))) < 1e-12:
                continue
            votes = np.count_nonzero(np.abs((sample - a) @ normal) < inlier_threshold * length)
            if votes > max_votes:
                inliers = np.abs((cloud - a) @ normal) < inlier_threshold * length
                max_votes = int(votes)
        if inliers is None or inliers.sum() < 50:
            return None, None
        plane = cloud[inliers] - cloud[inliers].mean(axis=0)
        normal = np.linalg.svd(plane, full_matrices=False)[2][-1]
        return (normal if normal[1] >= 0 else -normal), inliers


def _as_vector_pair(first: ArrayLike, second: ArrayLike) -> tuple[Floats, Floats]:
    a, b = (np.asarray(vector, np.float64).squeeze() for vector in (first, second))
    if a.ndim != 1 or a.shape != b.shape:
        raise ValueError(f"expected two vectors of one length, not shapes {a.shape} and {b.shape}")
    return a, b


def _normalize(vector: Floats) -> Floats:
    if (length := np.linalg.norm(vector)) == 0:
        raise ValueError("a zero vector has no direction")
    return vector / length


def _reflection_matrix(normal: Floats) -> Floats:
    return np.asarray(np.eye(3) - 2 * np.outer(normal, normal))


def _as_4x4(matrix: ArrayLike) -> Floats:
    if (array := np.asarray(matrix, np.float64)).shape != (4, 4):
        raise ValueError(f"expected a 4x4 matrix, not shape {array.shape}")
    return array


class Maps(PerFrameResult):
    """A per-frame value of a reconstruction, such as depth.

    `maps[f]` is one frame's value. Each of `stacks` becomes an attribute that stacks all frames.
    """

    def __init__(
        self, frames: Sequence[int], get_value: Callable[[int], Any], **stacks: Callable[[int], Any]
    ) -> None:
        super().__init__(frames)
        self._get_value = get_value
        self._stacks = stacks

    def __getitem__(self, frame: int) -> Any:
        return self._get_value(self._position(frame)).copy()

    def __getattr__(self, name: str) -> NDArray[Any]:
        if name not in vars(self).get("_stacks", ()):
            raise AttributeError(f"no attribute '{name}' here; index by frame first, as in x[f]")
        setattr(self, name, self._stack(self._stacks[name]))
        return getattr(self, name)  # type: ignore[no-any-return]


class Reconstruction(PerFrameResult):
    """Indexed by absolute frame index `f`. World: +Y is up, the floor is near Y = 0, and the first
    camera faces -Z with +X to its right. For v = point - camera position, v·right > 0 is to the
    right, and v·forward > 0 is in front. Maps have the size of their image."""

    def __init__(
        self,
        handle: HostResultHandle,
        frames: Sequence[int],
        keys: Sequence[object],
        scene: Mapping[str, Any],
    ) -> None:
        super().__init__(frames)
        self._keys = list(keys)
        self._scene = scene
        depth, points, confidence = (
            partial(handle.fetch, "map", kind) for kind in ("depth", "points", "confidence")
        )
        pose = scene["poses"].__getitem__
        self._depth = Maps(frames, depth, depth=depth)
        self._points = Maps(frames, points, points=points, confidence=confidence)
        self._confidence = Maps(frames, confidence, confidence=confidence)
        self._extrinsics = Maps(frames, pose, camera_poses=pose)

    @property
    def units(self) -> str:
        """Either "meters", or "unknown" if only angles and ratios of lengths mean anything."""
        return str(self._scene["units"])

    @property
    def metric_scale(self) -> float | None:
        """Already applied: never multiply by it."""
        return self._scene["metric_scale"]  # type: ignore[no-any-return]

    @property
    def depth(self) -> Maps:
        """depth[f]: (H, W) along the camera's forward axis, 0 where unknown. All: .depth.depth"""
        return self._depth

    @property
    def points(self) -> Maps:
        """points[f]: (H, W, 3) in the world, NaN where unknown. All: .points.points, and
        .points.confidence (N, H, W)"""
        return self._points

    @property
    def confidence(self) -> Maps:
        """confidence[f]: (H, W), from 0 to 1."""
        return self._confidence

    @property
    def extrinsics(self) -> Maps:
        """extrinsics[f]: 4x4 camera-to-world, whose columns are right, down, forward and the
        position. All: .extrinsics.camera_poses"""
        return self._extrinsics

    @property
    def camera_poses(self) -> NDArray[np.float64]:
        return np.array(self._scene["poses"])

    @property
    def intrinsics(self) -> Maps:
        """intrinsics[f]: a dict of fx, fy, cx and cy, in pixels."""
        return Maps(self._frames, self._scene["intrinsics"].__getitem__)

    def render_bev(
        self,
        masks: Any = None,
        labels: Sequence[str] | None = None,
        conf_threshold: float = 0.1,
        ref_frame: int = 0,
        ego_trajectory: bool = True,
    ) -> VisualFeedback:
        """A top view of the cameras and of the objects in `masks` (a PerFrameMask, or a list of
        them), with the camera of `ref_frame` facing up. What moves is a red-to-blue track."""
        reference = self._position(ref_frame) if ref_frame in self or ref_frame != 0 else 0
        sightings = [
            (name, [self._points_in(f, mask, conf_threshold) for f, mask in seen])
            for name, seen in self._objects(masks, labels)
        ]
        cameras = dict(zip(self._frames, self._scene["poses"], strict=True))
        return drawing.render_top_view(
            {f: cameras[f] for f in sorted(cameras)},
            self._frames[reference],
            sightings,
            others=("path" if self._scene["video"] else "wedges") if ego_trajectory else None,
            unit="m" if self.units == "meters" else "units",
        )

    def frame_of(self, key: object) -> int | None:
        """The index of the reconstructed frame that has this `image_key`, or None."""
        return self._frames[self._keys.index(key)] if key in self._keys else None

    def _points_in(
        self, frame: int, mask: NDArray[np.bool_], min_confidence: float
    ) -> NDArray[np.float32]:
        points = self._points[frame]
        if mask.shape != points.shape[:2]:
            raise ValueError(f"a mask is {mask.shape}, but frame {frame} is {points.shape[:2]}")
        return drawing.interior_points(points, self._confidence[frame] > min_confidence, mask)

    def _objects(self, masks: Any, labels: Sequence[str] | None) -> list[tuple[str, Any]]:
        """Turn `render_bev`'s masks into each object's name and its (frame, mask) pairs."""
        objects: list[tuple[str, Any]] = []
        for group in [] if masks is None else masks if isinstance(masks, list | tuple) else [masks]:
            if isinstance(group, np.ndarray):
                objects += self._objects_from_array(group, len(objects))
            elif hasattr(group, "sightings"):
                objects += group.sightings(self)
            else:
                raise TypeError(f"masks must be a PerFrameMask, not {type(group).__name__}")
        if labels is None:
            return objects
        if len(labels := [labels] if isinstance(labels, str) else labels) != len(objects):
            names = [name for name, _ in objects]
            raise ValueError(f"there are {len(labels)} labels for the objects {names}")
        return [(str(label), seen) for label, (_, seen) in zip(labels, objects, strict=True)]

    def _objects_from_array(self, masks: NDArray[Any], before: int) -> list[tuple[str, Any]]:
        if masks.ndim != 4 or len(masks) != self.num_frames:
            raise ValueError(
                f"an array of masks must be ({self.num_frames}, K, H, W), with a row for each "
                f"frame, not {masks.shape}; or pass the PerFrameMask itself"
            )
        order = np.argsort(self._frames)
        return [
            (f"object_{before + k}", [(self._frames[t], masks[t, k].astype(bool)) for t in order])
            for k in range(masks.shape[1])
        ]

    def __repr__(self) -> str:
        return f"Reconstruction(frame_indices={format_indices(self._frames)}, units={self.units!r})"


class Reconstruct:
    def __init__(self, host: HostClient) -> None:
        self._host = host

    def Reconstruct(
        self, frames: Any, frame_indices: Sequence[int] | None = None, intrinsics: Any = None
    ) -> Reconstruction:
        """Cameras and 3D points from 1 to Metadata.reconstruct_max_frames overlapping views. Views
        that cannot be placed are left out of `.frame_indices`. If you know the `intrinsics`, give
        a dict of fx, fy, cx and cy, or a list with one for each frame."""
        frames, max_views = as_list(frames), self._host.fetch("max_views")
        if not 1 <= len(frames) <= max_views:
            raise ValueError(f"Reconstruct takes 1 to {max_views} frames, not {len(frames)}")
        images = [as_image(frame) for frame in frames]
        if frame_indices is None:
            frame_indices = [getattr(image, "frame_index", at) for at, image in enumerate(images)]
        indices = [operator.index(index) for index in frame_indices]
        if not len(set(indices)) == len(indices) == len(images):
            raise ValueError(
                f"each of the {len(images)} frames needs an index of its own, but they are "
                f"{format_indices(indices)}; pass frame_indices"
            )
        if isinstance(intrinsics, Mapping) or np.shape(intrinsics) == (3, 3):
            intrinsics = [intrinsics] * len(images)
        references = [to_host_image(image) for image in images]
        scene = self._host.call("reconstruct", references, indices, intrinsics)
        for caveat in scene["caveats"]:
            print(f"[Reconstruct] {caveat}")
        return Reconstruction(
            HostResultHandle(self._host, scene["number"]),
            [indices[at] for at in scene["placed"]],
            [image_key(images[at]) for at in scene["placed"]],
            scene,
        )

    __call__ = Reconstruct
