"""Measures the accuracy of CPU 3D reconstruction on real photos with ground-truth geometry.

    python perf/reconstruction.py FOLDER [--pairs]

FOLDER contains fountain/ (views and cameras.json) and motorcycle/ (left.jpg, right.jpg,
depth_mm.png).
"""

from __future__ import annotations

import argparse
import asyncio
import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image as PIL

from openvlharness.backends.geometry.colmap import ColmapPoseEstimator
from openvlharness.backends.geometry.stereo import StereoReconstructor
from openvlharness.context import Context
from openvlharness.media.decode import decode_image
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.scene import IntrinsicsList, Matrix, ReconstructedScene, pinhole_matrix

# Middlebury's calibration of the pair, at a quarter of its size.
MOTORCYCLE = [pinhole_matrix(994.978, 994.978, 311.193 + shift, 254.877) for shift in (0, 31.086)]


async def reconstruct(
    files: Sequence[Path], lenses: IntrinsicsList | None
) -> tuple[ReconstructedScene, float]:
    """With the CPU seconds that it took, pycolmap's process included."""
    images = [decode_image(file.read_bytes(), file.name, PixelCache()) for file in files]
    before = sum(os.times()[:4])
    scene = await StereoReconstructor(ColmapPoseEstimator(), None).reconstruct(
        images, Context(), lenses
    )
    return scene, sum(os.times()[:4]) - before


def rotation_angle(first: Matrix, last: Matrix) -> float:
    cosine = (np.trace(first[:3, :3].T @ last[:3, :3]) - 1) / 2
    return float(np.degrees(np.arccos(np.clip(cosine, -1, 1))))


async def measure_motorcycle(folder: Path) -> None:
    truth = np.asarray(PIL.open(folder / "depth_mm.png"), np.float64)
    for name, lenses in (("true", MOTORCYCLE), ("unknown", None)):
        scene, seconds = await reconstruct([folder / "left.jpg", folder / "right.jpg"], lenses)
        depth = scene.first_view.depth()
        both = (truth > 0) & (depth > 0)
        ratios = depth[both] / truth[both]
        errors = np.abs(ratios / np.median(ratios) - 1)
        print(
            f"motorcycle, {name} intrinsics: median error {np.median(errors):.2%} on "
            f"{both.sum() / (truth > 0).sum():.1%} of known pixels; {np.mean(errors > 0.05):.1%} "
            f"of those are off by over 5%; {seconds:.1f} CPU s"
        )


async def measure_fountain(folder: Path, *, pairs: bool) -> None:
    cameras = json.loads((folder / "cameras.json").read_text())
    frames, lens = cameras["frames"], np.array(cameras["K"])
    runs = [([4, 5], True), ([4, 5], False), ([3, 4, 5], False), ([0, 2, 4, 6], False)]
    runs.append((list(range(len(frames))), False))
    if pairs:
        runs = [([i, i + 1], known) for known in (True, False) for i in range(len(frames) - 1)]
    for views, known in runs:
        files = [folder / frames[view]["image"] for view in views]
        scene, seconds = await reconstruct(files, [lens] * len(views) if known else None)
        placed = [view for view in scene.views if view]
        ends = (
            np.array(frames[views[scene.registered[end]]]["camera_to_world"]) for end in (0, -1)
        )
        true, found = rotation_angle(*ends), rotation_angle(placed[0].pose, placed[-1].pose)
        print(
            f"fountain {views}, {'true' if known else 'unknown'} intrinsics: {len(placed)} placed; "
            f"a turn of {true:.1f}° is off by {abs(found - true):.2f}°; "
            f"{np.mean([np.mean(view.depth_grid > 0) for view in placed]):.0%} of pixels have a "
            f"depth; {seconds:.1f} CPU s"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pairs", action="store_true", help="every two neighbours of fountain")
    args = parser.parse_args()
    if not args.pairs:
        asyncio.run(measure_motorcycle(args.folder / "motorcycle"))
    asyncio.run(measure_fountain(args.folder / "fountain", pairs=args.pairs))
