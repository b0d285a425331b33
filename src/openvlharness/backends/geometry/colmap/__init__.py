"""Camera poses by structure from motion with COLMAP, which needs no weights and gives no scale."""

from __future__ import annotations

import asyncio
import importlib.util
import platform
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image as PIL

from openvlharness.base.errors import ConfigError, MissingExtraError, UnavailableError
from openvlharness.base.text import one_line
from openvlharness.context import Context
from openvlharness.media.cameras import CameraPoses, rescale_intrinsics
from openvlharness.media.geometry import fit_size
from openvlharness.media.image import Image, content_id
from openvlharness.media.scene import IntrinsicsList, Matrix, pinhole_matrix, to_corner_origin

COLMAP_NAME = "pycolmap"
MAX_LONG_SIDE = 1024
MIN_SHORT_SIDE = 32  # a thinner image has no features
POSES_FILE, INTRINSICS_FILE = "poses.npz", "lens.npy"
DEFAULT_FOCAL_LENGTH = 1.0  # as a multiple of the long side, which matches a 35 mm lens


def require_colmap() -> None:
    if importlib.util.find_spec("pycolmap") is None:
        if platform.machine() == "aarch64":
            raise ConfigError("camera_pose needs pycolmap, which has no wheel for Linux on Arm")
        raise MissingExtraError("camera_pose", "spatial")


def default_intrinsics(size: tuple[int, int]) -> Matrix:
    """Return the intrinsics assumed for an unknown camera, with the origin at the image corner."""
    focal = DEFAULT_FOCAL_LENGTH * max(size)
    return pinhole_matrix(focal, focal, size[0] / 2, size[1] / 2)


class ColmapPoseEstimator:
    """A pose estimator that runs COLMAP in a child process.

    The library writes to the terminal and aborts on a failed check, so it cannot run in-process.
    """

    def __init__(self) -> None:
        self._lock = asyncio.Lock()  # one call already uses every core

    async def locate(
        self,
        images: Sequence[Image],
        context: Context,
        known_intrinsics: IntrinsicsList | None = None,
    ) -> CameraPoses:
        """Estimate the camera pose of each view, holding any given intrinsics fixed."""
        require_colmap()
        known = dict(zip(images, known_intrinsics, strict=True)) if known_intrinsics else {}
        distinct = list(dict.fromkeys(images))
        async with self._lock:
            with tempfile.TemporaryDirectory(prefix="ovl-", ignore_cleanup_errors=True) as name:
                folder = Path(name)
                await _run_job(folder, {image: known.get(image) for image in distinct})
                with np.load(folder / POSES_FILE) as poses:
                    rows = [distinct.index(image) for image in images]
                    extrinsics, intrinsics = poses["extrinsics"][rows], poses["intrinsics"][rows]
        if len(distinct) == 1:  # all views are the same image, so the camera did not move
            extrinsics[:] = np.eye(3, 4)
        for row, image in enumerate(images):
            intrinsics[row] = rescale_intrinsics(intrinsics[row], _working_size(image), image.size)
        return CameraPoses(
            tuple(images), extrinsics, intrinsics, "unknown", model=COLMAP_NAME, device="cpu"
        )


def _working_size(image: Image) -> tuple[int, int]:
    width, height = fit_size(image.size, MAX_LONG_SIDE)
    return max(MIN_SHORT_SIDE, width), max(MIN_SHORT_SIDE, height)


def _write_image(image: Image, matrix: Matrix | None, index: int, folder: Path) -> None:
    """Write a view to its camera's directory. Equal size and intrinsics mean the same camera."""
    pixels = image.pixels().convert("L").resize(_working_size(image), PIL.Resampling.LANCZOS)
    (folder / "images").mkdir(exist_ok=True)  # not `parents`: cancelling removes `folder`
    intrinsics_id = "" if matrix is None else content_id(matrix.tobytes())
    camera = f"{image.width}x{image.height}{intrinsics_id}"
    (camera_folder := folder / "images" / camera).mkdir(exist_ok=True)
    if matrix is not None:
        resized = rescale_intrinsics(to_corner_origin(matrix), image.size, pixels.size)
        np.save(folder / f"{index}-{INTRINSICS_FILE}", resized)
    pixels.save(camera_folder / f"{index:04}.png", compress_level=1)


async def _run_job(folder: Path, images: Mapping[Image, Matrix | None]) -> None:
    """Run the COLMAP child process on the images.

    It starts before any image is written, so that it can delete them if this process is killed.
    """
    with (log := folder / "log.txt").open("wb") as output:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", f"{__name__}.job", str(folder), str(len(images))),
            stdin=asyncio.subprocess.PIPE,
            stdout=output,
            stderr=output,
        )
    assert process.stdin
    try:
        for index, (image, matrix) in enumerate(images.items()):
            await asyncio.to_thread(_write_image, image, matrix, index, folder)
        process.stdin.write(b"\n")
        status = await process.wait()
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
        process.stdin.close()
    if status:
        last = log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise UnavailableError(f"{COLMAP_NAME} ended with status {status}: {one_line(last, 200)}")
