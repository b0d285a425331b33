"""Measures camera pose error against the ground truth of the fountain dataset.

    python perf/camera.py FOLDER [--both-ways]

FOLDER contains the images and cameras.json. The view sequences are every adjacent pair, every
triple with steps of at most two views, and some longer ones. Without --both-ways, every second
sequence is reversed. Exits with 1 if a sequence misses its accuracy target.
"""

import argparse
import asyncio
import json
import sys
import time
from itertools import product
from pathlib import Path

import numpy as np

from openvlharness.backends.geometry.colmap import ColmapPoseEstimator
from openvlharness.context import Context
from openvlharness.media.decode import decode_image
from openvlharness.media.pixel_cache import PixelCache

YAW_TARGET = 1.5


def view_sequences(count, both_ways):
    pairs = [(i, i + 1) for i in range(count - 1)]
    steps = product(range(count), (1, 2), (1, 2))
    triples = [(i, i + a, i + a + b) for i, a, b in steps if i + a + b < count]
    longer = [(0, 1, 3, 4), (5, 7, 8, 10), tuple(range(0, count, 2)), tuple(range(count))]
    for number, run in enumerate(pairs + triples + longer):
        yield from (run, run[::-1]) if both_ways else (run[::-1] if number % 2 else run,)


async def measure(folder, both_ways):
    frames = json.loads((folder / "cameras.json").read_text())["frames"]
    cache, colmap = PixelCache(), ColmapPoseEstimator()
    images = [decode_image((folder / f["image"]).read_bytes(), f["image"], cache) for f in frames]
    to_world = np.array([frame["camera_to_world"] for frame in frames])[:, :3, :3]
    errors, passed = {"pairs": [], "three or more": []}, {"pairs": 0, "three or more": 0}
    for run in view_sequences(len(frames), both_ways):
        started = time.monotonic()
        cameras = await colmap.locate([images[index] for index in run], Context())
        forward = to_world[list(run), :, 2] @ to_world[run[0]]
        true = np.degrees(np.arctan2(forward[:, 0], forward[:, 2]))
        found = (
            np.full(len(run), np.inf) if cameras.unregistered else [v.yaw for v in cameras.views]
        )
        error, kind = np.abs(found - true).max(), "pairs" if len(run) == 2 else "three or more"
        good = error < np.inf and found[1] * true[1] > 0 if len(run) == 2 else error <= YAW_TARGET
        errors[kind].append(error)
        passed[kind] += good
        seconds = time.monotonic() - started
        print(f"{run}: {error:.2f}° in {seconds:.1f} s{'' if good else '  MISSED'}", flush=True)
    for kind, values in errors.items():
        print(
            f"{kind}: {passed[kind]} of {len(values)} meet the target; "
            f"yaw error median {np.median(values):.2f}°, worst {max(values):.2f}°"
        )
    return all(passed[kind] == len(values) for kind, values in errors.items())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--both-ways", action="store_true")
    args = parser.parse_args()
    sys.exit(0 if asyncio.run(measure(args.folder, args.both_ways)) else 1)
