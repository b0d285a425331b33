"""Choosing which frames of a video to search: where the picture changes, and not evenly."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from openvlharness.backends.tracking import (
    MIN_PIXEL_CHANGE,
    find_duplicate_frames,
    subsample_frames,
    thumbnail,
)
from openvlharness.media.video import Video, sample_evenly

MAX_SCANNED_FRAMES = 400
MIN_CHANGE = 0.002  # the share of a thumbnail's pixels that differ when something has moved
STRONG_CHANGE = 0.02
MAX_BUDGET_FACTOR = 3


@dataclass(frozen=True)
class FrameChoice:
    """The frames to search, and how much could happen unseen between them."""

    frames: list[int]
    longest_gap: float = 0.0
    """The most seconds of movement, or of unscanned video, between two of the frames."""


def choose_frames(video: Video, indices: Sequence[int], budget: int) -> FrameChoice:
    """Choose about `budget` frames by cheap frame differences. It blocks.

    A busy video gets up to three times as many. Each still stretch is seen at least once.
    """
    scanned = subsample_frames(video, indices, max_frames=max(budget, MAX_SCANNED_FRAMES))
    if not video.fps or len(scanned) <= budget:
        frames = sample_evenly(scanned, budget)
        gaps = np.diff([video.seconds(frame) for frame in frames] if video.fps else [])
        return FrameChoice(frames, float(gaps.max(initial=0)) if len(frames) < len(indices) else 0)
    thumbnails = map(thumbnail, video.get_frames(scanned))
    changes = np.array(
        [
            (np.abs(a - b).max(axis=-1) > MIN_PIXEL_CHANGE).mean() if a.shape == b.shape else 1
            for a, b in pairwise(thumbnails)
        ]
    )
    steps = np.diff([video.seconds(index) for index in scanned])
    is_moving = changes >= MIN_CHANGE
    budget = int(np.clip(steps[changes >= STRONG_CHANGE].sum(), budget, MAX_BUDGET_FACTOR * budget))

    settled = (np.flatnonzero(is_moving[:-1] & ~is_moving[1:]) + 1).tolist()
    chosen = {0, len(scanned) - 1, *sample_evenly(settled, budget // 2)}
    weights = np.append(0, np.cumsum(np.minimum(changes, STRONG_CHANGE) + MIN_CHANGE / 20))
    while len(chosen) < min(budget, len(scanned)):  # halve the gap with the most change in it
        spans = ((a, b) for a, b in pairwise(sorted(chosen)) if b - a > 1)
        first, last = max(spans, key=lambda gap: weights[gap[1]] - weights[gap[0]])
        middle = np.searchsorted(weights, (weights[first] + weights[last]) / 2)
        chosen.add(int(np.clip(middle, first + 1, last - 1)))
    unseen = np.append(0, np.cumsum(steps * (changes >= STRONG_CHANGE)))[sorted(chosen)]
    return FrameChoice(
        [scanned[i] for i in sorted(chosen)], max(np.diff(unseen).max(), steps.max())
    )


def choose_still_frames(video: Video, indices: Sequence[int], max_frames: int) -> list[int]:
    """Choose one frame of each stretch in which the picture stays the same, as a slide does."""
    scanned = subsample_frames(video, indices, per_second=1, max_frames=MAX_SCANNED_FRAMES)
    starts = sorted(set(find_duplicate_frames(video.get_frames(scanned))))
    stretches = sorted(pairwise([*starts, len(scanned)]), key=lambda span: span[0] - span[1])
    still = [first for first, last in stretches if last - first > 1][:max_frames]
    moving = [first for first, last in sorted(stretches) if last - first == 1]
    return [scanned[i] for i in sorted(still + sample_evenly(moving, max_frames - len(still)))]
