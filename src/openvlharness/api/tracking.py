"""Following individuals through a video, for `Reasoner.track` and `ovl track`."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise

import numpy as np

from openvlharness.agents.guided.selection import split_description
from openvlharness.backends.crop_check import CropChecker, is_sure
from openvlharness.backends.frame_selection import choose_frames
from openvlharness.backends.identity import IndividualMatcher
from openvlharness.backends.protocols import Detector
from openvlharness.backends.tracking import associate_detections, subsample_frames
from openvlharness.base.errors import InputError
from openvlharness.context import Context
from openvlharness.media.detections import Detections
from openvlharness.media.geometry import Box, as_boxes
from openvlharness.media.image import Image
from openvlharness.media.video import ObjectTrack, Video, VideoTracks
from openvlharness.media.video_settings import DEFAULT_KEY_FRAMES
from openvlharness.trajectory.events import ProgressUpdated

PRECISION_SECONDS = 0.6
MAX_REFINEMENTS = 6
MAX_LINE_FRAMES = 1000
MAX_GAP_SECONDS = 2.0
LINE_MARGIN = 0.1  # of the object's size; one that stands on the line does not keep crossing it


@dataclass(frozen=True)
class LineCrossing:
    """A moment at which an object's centre crossed the line."""

    time: float
    direction: str
    """`left`, `right`, `up` or `down`, as seen in the picture."""


@dataclass(frozen=True)
class TrackedIndividual:
    """One person or object, however often it comes and goes."""

    id: int
    """Its number, from 1, in order of arrival."""
    label: str
    visits: tuple[tuple[float, float], ...]
    """The first and the last second of each stretch in which it is seen."""
    thumbnail: Image = field(repr=False)
    """A crop of it. `thumbnail.pixels()` gives a Pillow image."""
    crossings: tuple[LineCrossing, ...] = ()
    """Each time that it crossed the line, with its `time` and `direction`."""
    check: str = ""
    """Why the row needs a look; else empty."""
    boxes: dict[float, Box] = field(default_factory=dict, repr=False)
    """Its box at each second at which it was found."""

    @property
    def entry(self) -> float:
        """The second at which it is first seen."""
        return self.visits[0][0]

    @property
    def exit(self) -> float:
        """The second at which it is last seen."""
        return self.visits[-1][1]


@dataclass(frozen=True)
class IndividualTracker:
    """Finds an object in the frames where something happens, and links those into individuals."""

    detector: Detector
    matcher: IndividualMatcher
    checker: CropChecker

    async def track(
        self, video: Video, phrase: str, line: Box | None, context: Context
    ) -> list[TrackedIndividual]:
        if not (video.has_pictures and video.fps):
            raise InputError(f"{video.name} has no timed pictures to follow anything in")
        name, conditions = split_description(phrase)
        budget = max(2, video.settings.key_frames or DEFAULT_KEY_FRAMES)
        if line:  # which side an object is on must be known all the time
            budget = len(subsample_frames(video, video.indices, max_frames=MAX_LINE_FRAMES))
        choice = await asyncio.to_thread(choose_frames, video, video.indices, budget)
        tracks = await self.matcher.regroup(
            await self._follow(video, name, choice.frames, context), context
        )
        doubts = [tracks.unreliable, tracks.unchecked and f"not checked: {tracks.unchecked}"]
        if choice.longest_gap > MAX_GAP_SECONDS:
            gap = f"{choice.longest_gap:.0f} s"
            context.degrade("frames_sparse", f"Up to {gap} passed unseen; raise video.key_frames")
        rows: list[TrackedIndividual] = []
        for track in tracks.tracks:
            frame = track.typical_frame
            image, box = video.frame(frame), track.observations[frame].box
            notes = [*doubts, "it was found in one frame only" * (len(track.observations) == 1)]
            if conditions:
                found = Detections(image, name, as_boxes(box), np.ones(1), (name,))
                (verdict,) = await self.checker.judge_all(found, conditions, context)
                if not verdict.passed and is_sure(verdict.probability):
                    continue
                notes.append("" if is_sure(verdict.probability) else f"{verdict.condition}?")
            left, top, right, bottom = (*map(int, box[:2]), *(int(np.ceil(v)) for v in box[2:]))
            rows.append(
                TrackedIndividual(
                    len(rows) + 1,
                    phrase,
                    _visits(track, tracks),
                    image.crop((left, top, right, bottom)),
                    tuple(_crossings(track, tracks, line)) if line else (),
                    "; ".join(filter(None, notes)),
                    {video.seconds(f): each.box for f, each in sorted(track.observations.items())},
                )
            )
        return rows

    async def _follow(
        self, video: Video, name: str, frames: Sequence[int], context: Context
    ) -> VideoTracks:
        """Search the frames, and then halve each gap in which an object comes or goes."""
        found: dict[int, Detections] = {}
        progress = ProgressUpdated(f"Searching {video.name}")
        context.record(progress)
        for _ in range(MAX_REFINEMENTS + 1):
            for frame, image in zip(frames, video.get_frames(frames), strict=True):
                found[frame] = await self.detector.detect(image, name, context)
            searched = sorted(found)
            tracks = associate_detections(video, searched, [found[frame] for frame in searched])
            frames = [
                (before + after) // 2
                for before, after in pairwise(searched)
                if after - before > 1
                and video.seconds(after) - video.seconds(before) > PRECISION_SECONDS
                and any(
                    (before in t.observations) != (after in t.observations) for t in tracks.tracks
                )
            ]
        context.record(replace(progress, finished=True))
        return tracks


def _visits(track: ObjectTrack, tracks: VideoTracks) -> tuple[tuple[float, float], ...]:
    """Return the stretches in which an object is seen. A brief miss does not end one."""
    visits: list[tuple[float, float]] = []
    for is_seen, run in groupby(tracks.frames, track.observations.__contains__):
        times = [round(tracks.video.seconds(frame), 2) for frame in run]
        if is_seen:
            is_brief = visits and times[0] - visits[-1][1] <= MAX_GAP_SECONDS
            visits.append((visits.pop()[0] if is_brief else times[0], times[-1]))
    return tuple(visits)


def _crossings(track: ObjectTrack, tracks: VideoTracks, line: Box) -> list[LineCrossing]:
    start, along = np.array(line[:2]), np.subtract(line[2:], line[:2])
    normal = np.array([-along[1], along[0]]) / np.hypot(*along)
    names = ("left", "right") if abs(normal[0]) > abs(normal[1]) else ("up", "down")
    names = names if normal[np.abs(normal).argmax()] > 0 else names[::-1]
    times = np.array([tracks.video.seconds(frame) for frame in sorted(track.observations)])
    boxes, crossings = track.boxes, []
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2 - start
    offsets = centres @ normal
    is_clear = np.abs(offsets) > LINE_MARGIN * (boxes[:, 2:] - boxes[:, :2]).min(axis=1)
    for first, last in _visits(track, tracks):
        during = (times >= first - 0.01) & (times <= last + 0.01)
        for a, b in pairwise(np.flatnonzero(is_clear & during)):
            if offsets[a] * offsets[b] < 0:
                share = offsets[a] / (offsets[a] - offsets[b])
                where = (centres[a] + share * (centres[b] - centres[a])) @ along / (along @ along)
                time = round(float(times[a] + share * (times[b] - times[a])), 2)
                if 0 <= where <= 1:
                    crossings.append(LineCrossing(time, names[int(offsets[b] > 0)]))
    return crossings
