"""What differs between frames, which takes no model to see. Both functions decode them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.media.detections import Detections
from openvlharness.media.geometry import as_boxes, within
from openvlharness.media.image import Image

THUMBNAIL_SIDE = 160
NOTICEABLE = 32  # of 255, in any colour of any thumbnail pixel
MOST_CHANGED = 0.3  # of the picture: more than that is the camera or the light
LEAST_CHANGED_PIXELS = 6


def lookalikes(frames: Sequence[Image]) -> list[int]:
    """For each frame, the position of one to search in its place: its own, if anything changed."""
    positions: list[int] = []
    kept = None
    for at, frame in enumerate(frames):
        small = _thumbnail(frame)
        if kept is None or kept.shape != small.shape or np.abs(small - kept).max() > NOTICEABLE:
            kept = small
            positions.append(at)
        else:
            positions.append(positions[-1])
    return positions


def moving_parts(frames: Sequence[Image], label: str) -> list[Detections] | None:
    """One box a frame around what differs from the usual view. None unless the camera is still."""
    if len(frames) < 3 or len({frame.size for frame in frames}) > 1:
        return None
    small = np.stack([_thumbnail(frame) for frame in frames])
    changed = np.abs(small - np.median(small, axis=0)).max(axis=-1) > 1.5 * NOTICEABLE
    if np.median(changed.mean(axis=(1, 2))) > MOST_CHANGED:
        return None
    scale, searches = frames[0].width / small.shape[2], []
    for frame, pixels in zip(frames, changed, strict=True):
        points, boxes = np.argwhere(pixels)[:, ::-1], []
        if LEAST_CHANGED_PIXELS <= len(points) <= MOST_CHANGED * pixels.size:
            low, high = np.percentile(points, (2, 98), axis=0)
            # Changes strewn over the picture are not one thing.
            if len(points) > np.prod(high + 1 - low) / 4:
                boxes.append(np.concatenate([low, high + 1]) * scale)
        scores, labels = np.ones(len(boxes)), (label,) * len(boxes)
        searches.append(Detections(frame, label, as_boxes(boxes), scores, labels, "frame changes"))
    return searches


def _thumbnail(frame: Image) -> NDArray[np.int16]:
    size = within(frame.size, THUMBNAIL_SIDE)
    return np.asarray(frame.pixels().resize(size, PIL.Resampling.BOX), dtype=np.int16)
