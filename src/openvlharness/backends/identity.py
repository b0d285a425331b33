"""Telling tracked individuals apart by appearance: colours, and DINOv2 for people and animals.

Position alone joins two people who stand in one place in turn, and parts one who comes back.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.backends.detection.detr import classes_for_phrase
from openvlharness.backends.embedding import ImageEmbedder
from openvlharness.base.errors import UnavailableError
from openvlharness.context import Context
from openvlharness.media.geometry import Boxes, iou
from openvlharness.media.video import ObjectTrack, VideoTracks, sample_evenly

LIVING_CLASSES = frozenset(
    "person bird cat dog horse sheep cow elephant bear zebra giraffe".split()
)
CROP_SIZE = 112, 224
MAX_EMBEDDED_CROPS = 128
MIN_CROPS_PER_TRACK = 2
# Cosines between two tracks' most alike crops. Between each pair of limits, code cannot tell.
SAME_SHAPE, OTHER_SHAPE = 0.91, 0.89
SAME_COLORS, OTHER_COLORS = 0.9, 0.8
SAME_POSITION_IOU = 0.6
ALIKE_DOUBT = "some look too alike to tell whether they are the same"


@dataclass(frozen=True)
class _Sighting:
    """A track, with what it looks like in some of its frames."""

    track: ObjectTrack
    frames: list[int]
    colors: NDArray[np.float64]
    shapes: NDArray[np.float32] | None

    def during(self, first: int, last: int) -> _Sighting:
        rows = [row for row, frame in enumerate(self.frames) if first <= frame < last]
        seen = {f: each for f, each in self.track.observations.items() if first <= f < last}
        shapes = None if self.shapes is None else self.shapes[rows]
        frames = [self.frames[row] for row in rows]
        return _Sighting(replace(self.track, observations=seen), frames, self.colors[rows], shapes)

    def is_same(self, other: _Sighting) -> bool | None:
        """Whether two sightings look like one individual, or None if that is unclear."""
        if (colors := (self.colors @ other.colors.T).max()) < OTHER_COLORS:
            return False
        if self.shapes is None or other.shapes is None:
            return None
        if (shapes := (self.shapes @ other.shapes.T).max()) < OTHER_SHAPE:
            return False
        return True if colors >= SAME_COLORS and shapes >= SAME_SHAPE else None


class IndividualMatcher:
    """Regroups tracks so that each is one individual. It remembers the crops that it has seen."""

    def __init__(self, embedder: ImageEmbedder | None = None) -> None:
        self._embedder = embedder
        self._colors: dict[object, NDArray[np.float64]] = {}
        self._shapes: dict[object, NDArray[np.float32]] = {}

    async def regroup(self, tracks: VideoTracks, context: Context) -> VideoTracks:
        """Split tracks that pass from one individual to another, and join those of one.

        Things such as cars and bottles often have twins, so looks alone never join them: only
        resting in the same place does. The result's `unreliable` says if some were unclear.
        """
        if not tracks.tracks:
            return tracks
        classes = classes_for_phrase(tracks.tracks[0].label)
        is_living = bool(classes and LIVING_CLASSES.issuperset(sum(classes.class_groups, ())))
        sightings = [await self._describe(t, tracks, is_living, context) for t in tracks.tracks]
        parts = [part for sighting in sightings for part in _split_at_changes(sighting)]
        groups: list[list[_Sighting]] = []
        is_unclear = False
        for sighting in sorted(parts, key=lambda each: each.track.first_frame):
            free = [g for g in groups if g[-1].track.last_frame < sighting.track.first_frame]
            verdicts = [{each.is_same(sighting) for each in group} for group in free]
            alike = [g for g, verdict in zip(free, verdicts, strict=True) if verdict != {False}]
            same = [g for g, verdict in zip(free, verdicts, strict=True) if True in verdict]
            if not is_living:
                same = [g for g in alike if any(_rest_alike(s.track, sighting.track) for s in g)]
            is_unclear |= len(same) > 1 or bool(alike and not (same and is_living))
            if same:
                same[-1].append(sighting)
            else:
                groups.append([sighting])
        merged = []
        for number, group in enumerate(groups, 1):
            seen = {f: o for each in group for f, o in each.track.observations.items()}
            merged.append(replace(group[0].track, id=number, observations=seen))
        # As many at once as in all: then none can have been counted twice.
        most = max(sum(frame in t.observations for t in merged) for frame in tracks.frames)
        is_unclear &= is_living or most < len(merged)
        return replace(tracks, tracks=tuple(merged), unreliable=ALIKE_DOUBT * is_unclear)

    async def _describe(
        self, track: ObjectTrack, tracks: VideoTracks, is_living: bool, context: Context
    ) -> _Sighting:
        count = max(MIN_CROPS_PER_TRACK, MAX_EMBEDDED_CROPS // len(tracks))
        frames = sample_evenly(sorted(track.observations), count)
        keys = {(tracks.video.id, frame, track.observations[frame].box): frame for frame in frames}
        embedder = self._embedder if is_living else None
        new = [key for key in keys if key not in (self._shapes if embedder else self._colors)]
        images = tracks.video.get_frames([keys[key] for key in new])
        crops = await asyncio.to_thread(
            lambda: [
                i.pixels().resize(CROP_SIZE, box=key[2]) for i, key in zip(images, new, strict=True)
            ]
        )
        self._colors.update(zip(new, map(_color_histogram, crops), strict=True))
        if embedder and new:
            try:
                self._shapes.update(zip(new, await embedder.embed(crops, context), strict=True))
            except UnavailableError as error:
                context.degrade("embedder_unavailable", f"Only colours tell them apart: {error}")
                self._embedder = embedder = None
        shapes = np.array([self._shapes[key] for key in keys]) if embedder else None
        return _Sighting(track, frames, np.array([self._colors[key] for key in keys]), shapes)


def _split_at_changes(sighting: _Sighting) -> list[_Sighting]:
    """Split a track where one steady look gives way to another, with nothing gradual between."""
    if sighting.shapes is None:
        return [sighting]
    frames, cuts = [*sighting.frames, sighting.track.last_frame + 1], [sighting.track.first_frame]

    def rows(start: int, stop: int) -> _Sighting:
        return sighting.during(frames[start], frames[stop])

    for at in range(2, len(frames) - 2):
        is_steady = all(rows(i, i + 1).is_same(rows(i + 1, i + 2)) for i in (at - 2, at))
        if is_steady and rows(0, at).is_same(rows(at, len(frames) - 1)) is False:
            cuts.append(frames[at])
    return [sighting.during(first, last) for first, last in pairwise([*cuts, frames[-1]])]


def _color_histogram(crop: PIL.Image) -> NDArray[np.float64]:
    """Describe the top, middle and bottom of a crop by their colours, as a unit vector."""
    levels = np.asarray(crop.resize((16, 48)))[:, 4:12] // 64  # the sides are mostly background
    bands: Sequence[NDArray[np.int64]] = np.split(levels @ np.array([16, 4, 1]), 3)
    counts = np.concatenate([np.bincount(band.ravel(), minlength=64) for band in bands])
    return np.asarray(np.sqrt(counts / counts.sum()))


def _rest_alike(first: ObjectTrack, second: ObjectTrack) -> bool:
    return bool((iou(_resting_boxes(first), _resting_boxes(second)) > SAME_POSITION_IOU).any())


def _resting_boxes(track: ObjectTrack) -> Boxes:
    """Return the boxes of a track that have barely moved since the previous observation."""
    boxes = track.boxes
    return boxes[1:][iou(boxes[:-1], boxes[1:]).diagonal() > SAME_POSITION_IOU]
