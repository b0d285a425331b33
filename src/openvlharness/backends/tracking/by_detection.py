"""A tracker made of any detector and, for masks, any segmenter."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from openvlharness.backends.protocols import Detector, Segmenter
from openvlharness.backends.tracking.association import Association
from openvlharness.backends.tracking.changes import lookalikes
from openvlharness.backends.tracking.patch import follow
from openvlharness.base.errors import ToolError, UnavailableError
from openvlharness.context import Context
from openvlharness.media.detections import Detections
from openvlharness.media.geometry import Box, as_boxes, clip
from openvlharness.media.tracks import Seed, Sighting, Track, Tracks, sightings_in
from openvlharness.media.video.clip import Video, spread

LEAST_DOUBTFUL = 0.02  # low, since such a box counts only where a track expects one
AROUND_A_POINT = 0.06  # of the frame's short side


class DetectionTracker:
    """Detects in every frame that differs from the last, so give it `thinned` ones."""

    def __init__(self, detector: Detector, segmenter: Segmenter | None = None) -> None:
        self._detector = detector
        self._segmenter = segmenter

    async def track(
        self,
        video: Video,
        frames: Sequence[int],
        targets: Sequence[str | Seed],
        context: Context,
        *,
        masks: bool = False,
    ) -> Tracks:
        seeded = [target.frame for target in targets if isinstance(target, Seed)]
        frames = sorted({*frames, *seeded})
        searches: dict[str, list[Detections]] = {t: [] for t in targets if isinstance(t, str)}
        images = video.pick(frames) if searches else []
        for at, like in enumerate(await asyncio.to_thread(lookalikes, images)):
            for phrase, found in searches.items():  # a detector may reuse its look at the frame
                if like == at:
                    found.append(await self._detector.detect(images[at], phrase, context))
                else:
                    found.append(replace(found[like], image=images[at]))
        followed: list[Track] = []
        for target in dict.fromkeys(targets):
            if isinstance(target, str):
                followed += associated(video, frames, searches[target]).tracks
            else:
                followed.append(await asyncio.to_thread(_from_seed, video, frames, target))
        every = [one for found in searches.values() for one in found]
        tracks = Tracks(
            video,
            tuple(frames),
            tuple(replace(track, id=number) for number, track in enumerate(followed, 1)),
            every[0].model if every else "patch correlation",
            ", ".join(dict.fromkeys(found.unchecked for found in every if found.unchecked)),
        )
        return await self._with_masks(tracks, context) if masks else tracks

    async def _with_masks(self, tracks: Tracks, context: Context) -> Tracks:
        if self._segmenter is None:
            return tracks
        seen = {track.id: dict(track.seen) for track in tracks.tracks}
        for frame in tracks.frames:
            if not len(found := tracks.at(frame)) or found.masks is not None:
                continue
            try:
                found = await self._segmenter.segment(found, context)
            except UnavailableError as error:
                context.degrade("masks_unavailable", f"Boxes only, no masks: {error}")
                break
            here = (sightings for sightings in seen.values() if frame in sightings)
            for sightings, mask in zip(here, found.masks or (), strict=True):
                sightings[frame] = replace(sightings[frame], mask=mask)
        return replace(tracks, tracks=tuple(replace(t, seen=seen[t.id]) for t in tracks.tracks))


def thinned(
    video: Video, frames: Sequence[int], per_second: float = 2, most: int = 48
) -> list[int]:
    """As many of the rising `frames` as are worth a detector's time, with the first and last."""
    if video.fps and len(frames) > 2:
        span = video.seconds(frames[-1]) - video.seconds(frames[0])
        most = min(most, max(2, round(span * per_second) + 1))
    return spread(frames, most)


def associated(video: Video, frames: Sequence[int], searches: Sequence[Detections]) -> Tracks:
    """One phrase's detections in rising frames, as tracks numbered by arrival, left to right."""
    if not searches:
        return Tracks(video, (), ())
    association = Association(searches[0].image.size)
    for frame, found in zip(frames, searches, strict=True):
        guesses = [] if len(found) or found.best_guess is None else sightings_in(found.best_guess)
        doubtful = [guess for guess in guesses if guess.score >= LEAST_DOUBTFUL]
        association.update(frame, sightings_in(found.left_to_right()), doubtful)
    first = searches[0]
    tracks = (Track(n, first.query, trail.seen) for n, trail in enumerate(association.trails, 1))
    return Tracks(video, tuple(frames), tuple(tracks), first.model, first.unchecked)


def _from_seed(video: Video, frames: Sequence[int], seed: Seed) -> Track:
    start = video.frame(seed.frame)
    box, seen = _seed_box(seed, start.size), {}
    images = dict(zip(frames, video.pick(frames), strict=True))
    earlier, later = [f for f in frames if f < seed.frame], [f for f in frames if f > seed.frame]
    for side in (earlier[::-1], later):
        seen.update(follow(start, box, ((frame, images[frame]) for frame in side)))
    return Track(0, seed.label, dict(sorted({**seen, seed.frame: Sighting(box)}.items())))


def _seed_box(seed: Seed, size: tuple[int, int]) -> Box:
    """Points say nothing of the object's extent, so they stand for their surroundings."""
    if seed.box is not None:
        corners = np.sort(np.reshape(seed.box, (2, 2)), axis=0)
    else:
        labels = seed.point_labels or (1,) * len(seed.points)
        if not (on := [point for point, label in zip(seed.points, labels, strict=True) if label]):
            raise ToolError(f"'{seed.label}' needs a box, or a point on it")
        margin = AROUND_A_POINT * min(size)
        corners = np.array([np.min(on, axis=0) - margin, np.max(on, axis=0) + margin])
    left, top, right, bottom = clip(as_boxes(corners), size)[0].tolist()
    if not (left < right and top < bottom):
        raise ToolError(f"'{seed.label}' lies outside the {size[0]}x{size[1]} frame")
    return left, top, right, bottom
