"""Following whatever was pointed at, by its looks alone: normalised correlation of a patch."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.media.geometry import Box, as_boxes, clip, scaled
from openvlharness.media.image import Image
from openvlharness.media.tracks import Sighting

PATCH_SIDE = 48
LONGEST_FRAME_SIDE = 640
CONTEXT = 0.15  # of the box, on each side: a plain object shows only in its outline
LEAST_LIKENESS = 0.6
DISTANCE_COST = 0.05  # likeness given up for each of its own sizes that it would have moved
MOST_DISTANCE_COST = 0.25
RENEWAL = 0.3


def follow(start: Image, box: Box, frames: Iterable[tuple[int, Image]]) -> dict[int, Sighting]:
    """Where the thing is in each frame, in turn from `start`. Frames that hide it are left out."""
    sides = np.maximum(np.subtract(box[2:], box[:2]), 1)
    scale = min(
        1.0, PATCH_SIDE / float(np.sqrt(sides.prod())), LONGEST_FRAME_SIDE / max(start.size)
    )
    size = scaled(start.size, scale)
    around = as_boxes(box) + np.concatenate([-sides, sides]) * CONTEXT
    left, top, right, bottom = np.rint(clip(around * scale, size)[0]).astype(int).tolist()
    patch = _scaled(start, size)[top:bottom, left:right]
    if min(patch.shape[:2]) < 2:
        return {}
    seen, x, y = {}, left, top
    for index, frame in frames:
        pixels = _scaled(frame, size)
        likeness = _correlation(pixels, patch)
        rows, columns = np.indices(likeness.shape)
        moved = np.hypot(columns - x, rows - y) / max(patch.shape[:2])
        best = (likeness - np.minimum(DISTANCE_COST * moved, MOST_DISTANCE_COST)).argmax()
        if (score := float(likeness.flat[best])) < LEAST_LIKENESS:
            continue
        y, x = divmod(int(best), likeness.shape[1])
        now = pixels[y : y + patch.shape[0], x : x + patch.shape[1]]
        patch = (1 - RENEWAL) * patch + RENEWAL * now
        shifted = as_boxes(box) + np.array([x - left, y - top] * 2) / scale
        seen[index] = Sighting(tuple(clip(shifted, start.size)[0].tolist()), min(1.0, score))
    return seen


def _scaled(frame: Image, size: tuple[int, int]) -> NDArray[np.float64]:
    return np.asarray(frame.pixels().resize(size, PIL.Resampling.BILINEAR), dtype=np.float64)


def _correlation(pixels: NDArray[np.float64], patch: NDArray[np.float64]) -> NDArray[np.float64]:
    """From -1 to 1, for each place of the patch's top left corner."""
    (height, width), shape = patch.shape[:2], pixels.shape[:2]
    centred = patch - patch.mean()
    spectrum = np.fft.rfft2(pixels, axes=(0, 1)) * np.fft.rfft2(centred, shape, (0, 1)).conj()
    products = np.fft.irfft2(spectrum.sum(axis=2), shape)

    def window_sums(values: NDArray[np.float64]) -> NDArray[np.float64]:
        sums = np.pad(values.sum(axis=2).cumsum(axis=0).cumsum(axis=1), ((1, 0), (1, 0)))
        strips = sums[height:] - sums[:-height]
        return np.asarray(strips[:, width:] - strips[:, :-width])

    spread = window_sums(pixels**2) - window_sums(pixels) ** 2 / patch.size
    norms = np.sqrt(np.maximum(spread, patch.size) * max(float((centred**2).sum()), patch.size))
    return np.asarray(products[: norms.shape[0], : norms.shape[1]] / norms)
