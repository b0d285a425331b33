"""The COLMAP child process: structure from motion that also handles a rotating or static camera."""

from __future__ import annotations

import os
import shutil
import sys
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pycolmap
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.backends.geometry.colmap import (
    DEFAULT_FOCAL_LENGTH,
    INTRINSICS_FILE,
    POSES_FILE,
    default_intrinsics,
)
from openvlharness.media.scene import Matrix, pinhole_matrix

MIN_MATCHES, MAX_FITTED_MATCHES = 30, 200
FOCAL_LENGTHS = np.geomspace(0.35, 3.0, 120)  # in long sides, from ultra-wide to telephoto
INLIER_FRACTION = 0.9  # of the matches, which a rotation must explain
MAX_REPROJECTION_ERROR = 2.0
INFINITE_FOCAL_LENGTH = 1000.0  # a focal length at which a rotation only shifts the image
MIN_SHIFT_FRACTION = 0.02  # of the long side: a smaller shift counts as no motion

GrayPixels = NDArray[np.float32]

THUMBNAIL_SIDE, CELL_SIDE = 384, 12
NOISE_LEVEL = 2.5  # grey levels, once a change of exposure is taken out
MIN_UNCHANGED_FRACTION = 0.6
MIN_GRADIENT = 1.0  # grey levels a pixel, at which a cell shows a shift in any direction
MIN_CORNER_CELLS = 3

MAX_EXHAUSTIVE_IMAGES = 12  # more images are matched with their neighbours only
SEQUENTIAL_OVERLAP = 4
# Minimum triangulation angles of the initial pair, in degrees. COLMAP halves each up to twice.
WIDE_INIT_ANGLE, NARROW_INIT_ANGLE = 16.0, 2.0


@dataclass(frozen=True)
class EstimatedPose:
    """One view's world-to-camera matrix and intrinsics."""

    extrinsics: Matrix
    intrinsics: Matrix


@dataclass(frozen=True)
class PureRotation:
    """Two views between which the camera only rotated."""

    first: int
    second: int
    rotation: Matrix
    """Maps rays of the `first` view to rays of the `second`."""
    first_intrinsics: Matrix
    second_intrinsics: Matrix


def main(folder: Path, count: int) -> None:
    """Estimate the poses of the images in `folder`, and save them. Unregistered views get NaN."""
    pycolmap.logging.minloglevel = int(pycolmap.logging.ERROR)
    pycolmap.set_random_seed(0)
    extrinsics, intrinsics = np.full((count, 3, 4), np.nan), np.full((count, 3, 3), np.nan)
    if count > 1:
        for index, pose in _estimate_poses(folder, count).items():
            extrinsics[index], intrinsics[index] = pose.extrinsics, pose.intrinsics
    np.savez(folder / POSES_FILE, extrinsics=extrinsics, intrinsics=intrinsics)


def _estimate_poses(folder: Path, count: int) -> dict[int, EstimatedPose]:
    """Run structure from motion, and retry with a default focal length if views are left out."""
    _extract_features(folder)
    known = _fix_known_intrinsics(folder)
    _match_features(folder, count)
    rotations = _remove_rotation_pairs(folder, known)
    poses = propagate_rotations(_run_mapper(folder, WIDE_INIT_ANGLE, known), rotations)
    if len(poses) == count:
        return poses
    _assume_default_intrinsics(folder, known)
    retried = propagate_rotations(_run_mapper(folder, NARROW_INIT_ANGLE, known), rotations)
    return max(poses, retried, key=len)


def _fix_known_intrinsics(folder: Path) -> set[int]:
    """Store the intrinsics that the parent process supplied, and return their cameras' ids."""
    known = set()
    with pycolmap.Database.open(folder / "features.db") as database:
        for image in database.read_all_images():
            if (file := folder / f"{_image_index(image)}-{INTRINSICS_FILE}").exists():
                matrix, camera = np.load(file), database.read_camera(image.camera_id)
                camera.model = pycolmap.CameraModelId.PINHOLE
                camera.params = [matrix[0, 0], matrix[1, 1], matrix[0, 2], matrix[1, 2]]
                camera.has_prior_focal_length = True
                database.update_camera(camera)
                known.add(image.camera_id)
    return known


def _assume_default_intrinsics(folder: Path, known: set[int]) -> None:
    """Reset unknown focal lengths, since a short or straight move cannot determine them."""
    with pycolmap.Database.open(folder / "features.db") as database:
        for camera in database.read_all_cameras():
            if camera.camera_id in known:
                continue
            camera.focal_length = DEFAULT_FOCAL_LENGTH * max(camera.width, camera.height)
            camera.has_prior_focal_length = True
            database.update_camera(camera)


def _extract_features(folder: Path) -> None:
    pycolmap.extract_features(
        folder / "features.db",
        folder / "images",
        camera_mode=pycolmap.CameraMode.PER_FOLDER,
        reader_options={"camera_model": "SIMPLE_PINHOLE"},
        device=pycolmap.Device.cpu,
    )


def _match_features(folder: Path, count: int) -> None:
    database = folder / "features.db"
    options = {
        "verification_options": {"ransac": {"random_seed": 0}},
        "device": pycolmap.Device.cpu,
    }
    if count <= MAX_EXHAUSTIVE_IMAGES:
        pycolmap.match_exhaustive(database, **options)
    else:
        pairing = {"overlap": SEQUENTIAL_OVERLAP}
        pycolmap.match_sequential(database, pairing_options=pairing, **options)


def _run_mapper(folder: Path, angle: float, known: set[int]) -> dict[int, EstimatedPose]:
    """Run incremental mapping, and return the poses of the largest connected group of views."""
    options = pycolmap.IncrementalPipelineOptions(
        random_seed=0,
        min_model_size=2,
        extract_colors=False,
        ba_refine_focal_length=angle == WIDE_INIT_ANGLE,
    )
    options.constant_cameras = known
    options.mapper.init_min_tri_angle = angle
    options.mapper.filter_min_tri_angle = options.triangulation.min_angle = min(1.5, angle / 4)
    options.mapper.init_max_forward_motion = 1.0  # walking straight ahead is common
    options.triangulation.ignore_two_view_tracks = False  # or two views never register
    models = pycolmap.incremental_mapping(
        folder / "features.db", folder / "images", folder / f"model-{angle:g}", options
    )
    groups = [
        {
            _image_index(image): EstimatedPose(
                image.cam_from_world().matrix(), image.camera.calibration_matrix()
            )
            for image in model.images.values()
            if image.has_pose
        }
        for model in models.values()
    ]
    groups = [group for group in groups if len(group) > 1]
    return max(groups, key=lambda group: (len(group), -min(group)), default={})


def _remove_rotation_pairs(folder: Path, known: set[int]) -> list[PureRotation]:
    """Remove pairs without parallax from the database, and return those that are pure rotations.

    The mapper would otherwise invent a baseline from noise.
    """
    rotations = []
    with pycolmap.Database.open(folder / "features.db") as database:
        images = sorted(database.read_all_images(), key=_image_index)
        files = [folder / "images" / image.name for image in images]
        original = find_static_duplicates(files, [image.camera_id for image in images])
        for (row, a), (column, b) in combinations(enumerate(images), 2):
            cameras = [database.read_camera(image.camera_id) for image in (a, b)]
            size = cameras[0].width, cameras[0].height
            intrinsics = [camera.calibration_matrix() for camera in cameras]
            one_camera, calibrated = a.camera_id == b.camera_id, {a.camera_id, b.camera_id} <= known
            matched = database.exists_two_view_geometry(a.image_id, b.image_id)
            rotation: Any = None
            if original[column] == row:
                rotation = np.eye(3)
                intrinsics = intrinsics if calibrated else [default_intrinsics(size)] * 2
            elif (original[row], original[column]) != (row, column):
                pass  # a repeated view goes wherever its original is placed
            elif not matched or not (calibrated or one_camera):
                continue
            elif calibrated:
                rotation = fit_calibrated_rotation(*_matched_keypoints(database, a, b), *intrinsics)
                if rotation is None:
                    continue
            elif is_pure_shift(*_matched_keypoints(database, a, b), size):
                pass  # a rotation or a translation: neither is claimed
            elif fit := fit_rotation(*_matched_keypoints(database, a, b), size):
                rotation, intrinsics = fit[0], [fit[1]] * 2
            else:
                continue
            if matched:
                database.delete_two_view_geometry(a.image_id, b.image_id)
            if rotation is not None:
                pair = PureRotation(_image_index(a), _image_index(b), rotation, *intrinsics)
                rotations.append(pair)
    return rotations


def _matched_keypoints(database: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """Return the pixel coordinates of the inlier matches in each of two images."""
    matches = database.read_two_view_geometry(a.image_id, b.image_id).inlier_matches
    return (
        database.read_keypoints(a.image_id)[matches[:, 0], :2],
        database.read_keypoints(b.image_id)[matches[:, 1], :2],
    )


def _image_index(image: Any) -> int:
    return int(Path(image.name).stem)


def fit_rotation(
    before: Matrix, after: Matrix, size: tuple[int, int]
) -> tuple[Matrix, Matrix] | None:
    """Fit a rotation and intrinsics to matched pixels, or None if rotation alone does not fit."""
    if len(before) < MIN_MATCHES:
        return None
    error, focal, rotation = _best_rotation(before, after, size, FOCAL_LENGTHS)
    if not error <= MAX_REPROJECTION_ERROR:
        return None
    return rotation, pinhole_matrix(focal, focal, size[0] / 2, size[1] / 2)


def fit_calibrated_rotation(
    before: Matrix, after: Matrix, first: Matrix, second: Matrix
) -> Matrix | None:
    """Fit a rotation to matched pixels of views with known intrinsics, or None if none fits."""
    if len(before) < MIN_MATCHES:
        return None
    # Map both to one virtual camera, with a square image whose side is its focal length.
    side = round(second[0, 0])
    before, after = (
        (pixels - matrix[:2, 2]) / matrix.diagonal()[:2] * side + side / 2
        for pixels, matrix in ((before, first), (after, second))
    )
    error, _, rotation = _best_rotation(before, after, (side, side), [1.0])
    return rotation if error <= MAX_REPROJECTION_ERROR else None


def is_pure_shift(before: Matrix, after: Matrix, size: tuple[int, int]) -> bool:
    """Whether matched pixels moved with no change of perspective.

    That is ambiguous: a slide along a flat wall and a rotation with a long lens both produce it.
    """
    if len(before) < MIN_MATCHES:
        return False
    error, focal, rotation = _best_rotation(before, after, size, [INFINITE_FOCAL_LENGTH])
    shift = np.hypot(*rotation[:2, 2]) * focal
    if not error <= MAX_REPROJECTION_ERROR or shift < MIN_SHIFT_FRACTION * max(size):
        return False
    return error <= 1.25 * _best_rotation(before, after, size, FOCAL_LENGTHS)[0]


def _best_rotation(
    before: Matrix, after: Matrix, size: tuple[int, int], focal_lengths: Iterable[float]
) -> tuple[float, float, Matrix]:
    """Fit a rotation at each focal length. Return the best error, focal length and matrix."""
    step, fits = max(1, len(before) // MAX_FITTED_MATCHES), []
    for focal in (length * max(size) for length in focal_lengths):
        a, b = _rays(before[::step], focal, size), _rays(after[::step], focal, size)
        inliers = np.ones(len(a), bool)
        for _ in range(3):  # the Kabsch algorithm, refitted without the worst matches
            u, _, vt = np.linalg.svd(b[inliers].T @ a[inliers])
            rotation = u @ np.diag([1, 1, np.linalg.det(u @ vt)]) @ vt
            rotated = a @ rotation.T
            errors = np.linalg.norm(rotated[:, :2] / rotated[:, 2:] - b[:, :2] / b[:, 2:], axis=1)
            inliers = errors <= np.quantile(errors, INLIER_FRACTION)
        fits.append((float(errors[inliers].max() * focal), focal, rotation))
    return min(fits, key=lambda fit: fit[0])


def propagate_rotations(
    poses: dict[int, EstimatedPose], rotations: Sequence[PureRotation]
) -> dict[int, EstimatedPose]:
    """Extend known poses to every view that pure rotations link to them.

    If no pose is known, the first view of the first pair becomes the origin.
    """
    poses = dict(poses)
    if rotations and not poses:
        poses[rotations[0].first] = EstimatedPose(np.eye(3, 4), rotations[0].first_intrinsics)
    while pair := next((p for p in rotations if (p.first in poses) != (p.second in poses)), None):
        if pair.first in poses:
            extrinsics = pair.rotation @ poses[pair.first].extrinsics
            poses[pair.second] = EstimatedPose(extrinsics, pair.second_intrinsics)
        else:
            extrinsics = pair.rotation.T @ poses[pair.second].extrinsics
            poses[pair.first] = EstimatedPose(extrinsics, pair.first_intrinsics)
    return poses


def _rays(pixels: Matrix, focal: float, size: tuple[int, int]) -> Matrix:
    rays = np.column_stack([pixels - np.divide(size, 2), np.full(len(pixels), focal)])
    return np.asarray(rays / np.linalg.norm(rays, axis=1, keepdims=True))


def find_static_duplicates(files: Sequence[Path], cameras: Sequence[int]) -> list[int]:
    """Map each image to the first one that the same camera took from the same pose."""
    static, found = _static_pairs(files), list(range(len(files)))
    for a, b in combinations(range(len(files)), 2):
        if (found[a], found[b]) == (a, b) and cameras[a] == cameras[b] and static[a, b]:
            found[b] = a
    return found


def _static_pairs(files: Sequence[Path]) -> NDArray[np.bool_]:
    """Return a matrix of which image pairs show no camera motion, directly or through a third."""
    thumbnails, static = list(map(_load_thumbnail, files)), np.eye(len(files), dtype=bool)
    for (a, before), (b, after) in combinations(enumerate(thumbnails), 2):
        if before.shape == after.shape:
            static[a, b] = static[b, a] = _is_camera_static(before, after)
    return static @ static


def _load_thumbnail(file: Path) -> GrayPixels:
    """Load a small greyscale copy of an image, whose sides are whole numbers of cells."""
    image = PIL.open(file)
    scale = min(1, THUMBNAIL_SIDE / max(image.size))
    width, height = (max(1, round(side * scale / CELL_SIDE)) * CELL_SIDE for side in image.size)
    return np.asarray(image.convert("L").resize((width, height), PIL.Resampling.BOX), np.float32)


def _is_camera_static(before: GrayPixels, after: GrayPixels) -> bool:
    """Whether most of two images is unchanged, including corners that would have shown a shift.

    Plain walls and straight edges alone prove nothing, since they look the same after a move.
    """
    change = after - before
    spread = np.sqrt(np.maximum(0, _cell_means(change**2) - _cell_means(change) ** 2))
    down, across = np.asarray(np.gradient(before))
    a, b, c = _cell_means(across**2), _cell_means(across * down), _cell_means(down**2)
    weakest = np.sqrt(np.maximum(0, (a + c) / 2 - np.hypot((a - c) / 2, b)))
    strongest = np.sqrt(a + c)
    anchors = (weakest > MIN_GRADIENT) & (spread < weakest / 2)
    unchanged = spread < np.maximum(NOISE_LEVEL, strongest / 4)
    return bool(unchanged.mean() > MIN_UNCHANGED_FRACTION and anchors.sum() >= MIN_CORNER_CELLS)


def _cell_means(values: GrayPixels) -> GrayPixels:
    height, width = values.shape
    cells = values.reshape(height // CELL_SIDE, CELL_SIDE, width // CELL_SIDE, CELL_SIDE)
    return np.asarray(cells.mean(axis=(1, 3)))


def _run_as_child(folder: Path, count: int) -> None:
    """Wait for the parent to signal that the images are written, then run.

    If stdin closes, the parent was killed, so the child deletes the images and exits.
    """
    exit_lock = threading.Lock()

    def exit_with_parent() -> None:
        os.read(0, 1)
        with exit_lock:
            for _ in range(2):  # the work may write a file meanwhile
                shutil.rmtree(folder, ignore_errors=True)
            os._exit(1)

    if not os.read(0, 1):
        exit_with_parent()
    threading.Thread(target=exit_with_parent, daemon=True).start()
    try:
        main(folder, count)
    finally:
        # The job fails once its files are gone, and that exit must not interrupt the deletion.
        exit_lock.acquire()


if __name__ == "__main__":
    _run_as_child(Path(sys.argv[1]), int(sys.argv[2]))
