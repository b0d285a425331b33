"""Tracking by detection with ByteTrack-style association, template matching and frame
differencing.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.backends.protocols import Detector, Segmenter
from openvlharness.base.errors import ToolError, UnavailableError
from openvlharness.context import Context
from openvlharness.media.detections import Detections
from openvlharness.media.geometry import (
    Box,
    Boxes,
    as_boxes,
    box_areas,
    clip_boxes,
    fit_size,
    iou,
    scale_size,
)
from openvlharness.media.image import Image
from openvlharness.media.video import (
    ObjectPrompt,
    ObjectTrack,
    TrackObservation,
    Video,
    VideoTracks,
    sample_evenly,
    to_observations,
)

# MERGED Which of a frame's boxes continue which tracks, after ByteTrack (Zhang et al., 2022).
# MERGED
# MERGED Confident boxes are matched first. Doubtful ones may then carry a track on, but never start one.
# MERGED Frames here are often a second apart, so a box that overlaps nothing may still be matched by being
# MERGED near and of the same size.


MIN_IOU = 0.2
MIN_LOW_SCORE_IOU = 0.3
MAX_MATCH_DISTANCE = 1.5  # in the object's own diagonals, and half that once its course is known
MAX_AREA_RATIO = 3.0  # in area, between two looks
EDGE_PIXELS = 2  # pixels
MAX_MISSED_FRAMES = 4  # looks without a match, after which a track has ended
VELOCITY_SMOOTHING = 0.7  # the weight of the latest step in the velocity


@dataclass
class ActiveTrack:
    """A track while it is being followed. `velocity` is of its centre, in pixels a frame."""

    observations: dict[int, TrackObservation] = field(default_factory=dict)
    velocity: NDArray[np.float64] = field(default_factory=lambda: np.zeros(2))
    missed: int = 0

    def latest(self) -> tuple[int, NDArray[np.float64]]:
        frame = next(reversed(self.observations))
        return frame, np.array(self.observations[frame].box)

    def predict(self, frame: int) -> NDArray[np.float64]:
        then, box = self.latest()
        return box + np.tile(self.velocity * (frame - then), 2)

    def add(self, frame: int, sighting: TrackObservation) -> None:
        if self.observations:
            then, box = self.latest()
            step = (_box_centers(as_boxes(sighting.box)) - _box_centers(as_boxes(box)))[0] / (
                frame - then
            )
            weight = VELOCITY_SMOOTHING if len(self.observations) > 1 else 1.0
            self.velocity = weight * step + (1 - weight) * self.velocity
        self.observations[frame], self.missed = sighting, 0


class TrackAssociator:
    def __init__(self, size: tuple[int, int]) -> None:
        self.tracks: list[ActiveTrack] = []
        self._size = size

    def update(
        self, frame: int, high_score: list[TrackObservation], low_score: list[TrackObservation]
    ) -> None:
        """Frames must come in rising order."""
        free = [trail for trail in self.tracks if self._is_matchable(trail, frame)]
        for trail in self.tracks:
            trail.missed += 1
        new = self._match(frame, free, high_score, MIN_IOU)
        new = self._match(frame, free, new, None)
        self._match(frame, free, low_score, MIN_LOW_SCORE_IOU)
        self.tracks += [ActiveTrack({frame: sighting}) for sighting in new]

    def _is_matchable(self, trail: ActiveTrack, frame: int) -> bool:
        """Not if it was lost on its way out of the picture."""
        centre = _box_centers(as_boxes(trail.predict(frame)))[0]
        is_inside = bool((centre >= 0).all() and (centre <= self._size).all())
        return not trail.missed or (trail.missed <= MAX_MISSED_FRAMES and is_inside)

    def _match(
        self,
        frame: int,
        free: list[ActiveTrack],
        sightings: list[TrackObservation],
        overlap: float | None,
    ) -> list[TrackObservation]:
        """Best pairs first, by overlap or else by nearness. Returns the sightings left over."""
        trails, boxes = list(free), as_boxes([sighting.box for sighting in sightings])
        expected = as_boxes([trail.predict(frame) for trail in trails])
        if overlap is None:
            fit = _proximity(
                expected, boxes, [MAX_MATCH_DISTANCE / min(len(t.observations), 2) for t in trails]
            )
            fit[[trail.missed > 2 for trail in trails]] = 0  # by now it could be anywhere
        else:
            # Things also stop, so the place where each was counts too, if a little less.
            still = self._overlap(as_boxes([trail.latest()[1] for trail in trails]), boxes)
            fit = np.maximum(
                iou(clip_boxes(expected, self._size), boxes), still / 2 * (still >= overlap)
            )
            fit[np.maximum(fit, still) < overlap] = 0
        left = dict(enumerate(sightings))
        while fit.size and fit.max() > 0:
            row, column = divmod(int(fit.argmax()), len(sightings))
            trails[row].add(frame, left.pop(column))
            free[:] = [trail for trail in free if trail is not trails[row]]
            fit[row], fit[:, column] = 0, 0
        return list(left.values())

    def _overlap(self, before: Boxes, now: Boxes) -> NDArray[np.float64]:
        """IoU, or for a sliver that is coming in at the edge, half the share that is covered."""
        plain = iou(before, now)
        shared = plain * (box_areas(before)[:, None] + box_areas(now)) / (1 + plain)
        at_edge = (np.minimum(before[:, :2], self._size - before[:, 2:]) <= EDGE_PIXELS).any(axis=1)
        covered = shared * (at_edge / np.maximum(box_areas(before), 1))[:, None]
        return np.asarray(np.maximum(plain, covered / 2))


def _proximity(expected: Boxes, boxes: Boxes, reach: list[float]) -> NDArray[np.float64]:
    """From 1 for the same centre to 0 at its `reach`, and 0 for a box of quite another size."""
    apart = np.linalg.norm(_box_centers(expected)[:, None] - _box_centers(boxes)[None], axis=-1)
    diagonals = np.maximum(np.linalg.norm(expected[:, 2:] - expected[:, :2], axis=-1), 1)
    growth = np.maximum(box_areas(boxes), 1)[None] / np.maximum(box_areas(expected), 1)[:, None]
    alike = np.maximum(growth, 1 / growth) <= MAX_AREA_RATIO
    return np.asarray(np.maximum(0, 1 - apart / (diagonals * reach)[:, None]) * alike)


def _box_centers(boxes: Boxes) -> NDArray[np.float64]:
    return (boxes[:, :2] + boxes[:, 2:]) / 2


THUMBNAIL_SIDE = 160
MIN_PIXEL_CHANGE = 32  # of 255, in any colour of any thumbnail pixel
MAX_CHANGED_FRACTION = 0.3  # of the picture: more than that is the camera or the light
MIN_CHANGED_PIXELS = 6


def find_duplicate_frames(frames: Sequence[Image]) -> list[int]:
    """For each frame, the position of one to search in its place: its own, if anything changed."""
    positions: list[int] = []
    kept = None
    for at, frame in enumerate(frames):
        small = _thumbnail(frame)
        if (
            kept is None
            or kept.shape != small.shape
            or np.abs(small - kept).max() > MIN_PIXEL_CHANGE
        ):
            kept = small
            positions.append(at)
        else:
            positions.append(positions[-1])
    return positions


def detect_motion(frames: Sequence[Image], label: str) -> list[Detections] | None:
    """One box a frame around what differs from the usual view. None unless the camera is still."""
    if len(frames) < 3 or len({frame.size for frame in frames}) > 1:
        return None
    small = np.stack([_thumbnail(frame) for frame in frames])
    changed = np.abs(small - np.median(small, axis=0)).max(axis=-1) > 1.5 * MIN_PIXEL_CHANGE
    if np.median(changed.mean(axis=(1, 2))) > MAX_CHANGED_FRACTION:
        return None
    scale, searches = frames[0].width / small.shape[2], []
    for frame, pixels in zip(frames, changed, strict=True):
        points, boxes = np.argwhere(pixels)[:, ::-1], []
        if MIN_CHANGED_PIXELS <= len(points) <= MAX_CHANGED_FRACTION * pixels.size:
            low, high = np.percentile(points, (2, 98), axis=0)
            # Changes strewn over the picture are not one thing.
            if len(points) > np.prod(high + 1 - low) / 4:
                boxes.append(np.concatenate([low, high + 1]) * scale)
        scores, labels = np.ones(len(boxes)), (label,) * len(boxes)
        searches.append(Detections(frame, label, as_boxes(boxes), scores, labels, "frame changes"))
    return searches


def _thumbnail(frame: Image) -> NDArray[np.int16]:
    size = fit_size(frame.size, THUMBNAIL_SIDE)
    return np.asarray(frame.pixels().resize(size, PIL.Resampling.BOX), dtype=np.int16)


PATCH_SIDE = 48
MAX_FRAME_SIDE = 640
PATCH_MARGIN = 0.15  # of the box, on each side: a plain object shows only in its outline
MIN_CORRELATION = 0.6
DISTANCE_COST = 0.05  # likeness given up for each of its own sizes that it would have moved
MAX_DISTANCE_COST = 0.25
TEMPLATE_UPDATE_RATE = 0.3


def track_template(
    start: Image, box: Box, frames: Iterable[tuple[int, Image]]
) -> dict[int, TrackObservation]:
    """Where the thing is in each frame, in turn from `start`. Frames that hide it are left out."""
    sides = np.maximum(np.subtract(box[2:], box[:2]), 1)
    scale = min(1.0, PATCH_SIDE / float(np.sqrt(sides.prod())), MAX_FRAME_SIDE / max(start.size))
    size = scale_size(start.size, scale)
    around = as_boxes(box) + np.concatenate([-sides, sides]) * PATCH_MARGIN
    left, top, right, bottom = np.rint(clip_boxes(around * scale, size)[0]).astype(int).tolist()
    patch = _resized_pixels(start, size)[top:bottom, left:right]
    if min(patch.shape[:2]) < 2:
        return {}
    seen, x, y = {}, left, top
    for index, frame in frames:
        pixels = _resized_pixels(frame, size)
        likeness = _normalized_cross_correlation(pixels, patch)
        rows, columns = np.indices(likeness.shape)
        moved = np.hypot(columns - x, rows - y) / max(patch.shape[:2])
        best = (likeness - np.minimum(DISTANCE_COST * moved, MAX_DISTANCE_COST)).argmax()
        if (score := float(likeness.flat[best])) < MIN_CORRELATION:
            continue
        y, x = divmod(int(best), likeness.shape[1])
        now = pixels[y : y + patch.shape[0], x : x + patch.shape[1]]
        patch = (1 - TEMPLATE_UPDATE_RATE) * patch + TEMPLATE_UPDATE_RATE * now
        shifted = as_boxes(box) + np.array([x - left, y - top] * 2) / scale
        seen[index] = TrackObservation(
            tuple(clip_boxes(shifted, start.size)[0].tolist()), min(1.0, score)
        )
    return seen


def _resized_pixels(frame: Image, size: tuple[int, int]) -> NDArray[np.float64]:
    return np.asarray(frame.pixels().resize(size, PIL.Resampling.BILINEAR), dtype=np.float64)


def _normalized_cross_correlation(
    pixels: NDArray[np.float64], patch: NDArray[np.float64]
) -> NDArray[np.float64]:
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


MIN_LOW_SCORE = 0.02  # low, since such a box counts only where a track expects one
POINT_BOX_MARGIN = 0.06  # of the frame's short side


class DetectionTracker:
    """Detects in every frame that differs from the last, so give it `thinned` ones."""

    def __init__(self, detector: Detector, segmenter: Segmenter | None = None) -> None:
        self._detector = detector
        self._segmenter = segmenter

    async def track(
        self,
        video: Video,
        frames: Sequence[int],
        targets: Sequence[str | ObjectPrompt],
        context: Context,
        *,
        masks: bool = False,
    ) -> VideoTracks:
        seeded = [target.frame for target in targets if isinstance(target, ObjectPrompt)]
        frames = sorted({*frames, *seeded})
        searches: dict[str, list[Detections]] = {t: [] for t in targets if isinstance(t, str)}
        images = video.get_frames(frames) if searches else []
        for at, like in enumerate(await asyncio.to_thread(find_duplicate_frames, images)):
            for phrase, found in searches.items():  # a detector may reuse its look at the frame
                if like == at:
                    found.append(await self._detector.detect(images[at], phrase, context))
                else:
                    found.append(replace(found[like], image=images[at]))
        followed: list[ObjectTrack] = []
        for target in dict.fromkeys(targets):
            if isinstance(target, str):
                followed += associate_detections(video, frames, searches[target]).tracks
            else:
                followed.append(await asyncio.to_thread(_track_from_prompt, video, frames, target))
        every = [one for found in searches.values() for one in found]
        tracks = VideoTracks(
            video,
            tuple(frames),
            tuple(replace(track, id=number) for number, track in enumerate(followed, 1)),
            every[0].model if every else "patch correlation",
            ", ".join(dict.fromkeys(found.unchecked for found in every if found.unchecked)),
        )
        return await self._with_masks(tracks, context) if masks else tracks

    async def _with_masks(self, tracks: VideoTracks, context: Context) -> VideoTracks:
        if self._segmenter is None:
            return tracks
        seen = {track.id: dict(track.observations) for track in tracks.tracks}
        for frame in tracks.frames:
            if not len(found := tracks.detections_at(frame)) or found.masks is not None:
                continue
            try:
                found = await self._segmenter.segment(found, context)
            except UnavailableError as error:
                context.degrade("masks_unavailable", f"Boxes only, no masks: {error}")
                break
            here = (sightings for sightings in seen.values() if frame in sightings)
            for sightings, mask in zip(here, found.masks or (), strict=True):
                sightings[frame] = replace(sightings[frame], mask=mask)
        return replace(
            tracks, tracks=tuple(replace(t, observations=seen[t.id]) for t in tracks.tracks)
        )


def subsample_frames(
    video: Video, frames: Sequence[int], per_second: float = 2, max_frames: int = 48
) -> list[int]:
    """As many of the rising `frames` as are worth a detector's time, with the first and last."""
    if video.fps and len(frames) > 2:
        span = video.seconds(frames[-1]) - video.seconds(frames[0])
        max_frames = min(max_frames, max(2, round(span * per_second) + 1))
    return sample_evenly(frames, max_frames)


def associate_detections(
    video: Video, frames: Sequence[int], searches: Sequence[Detections]
) -> VideoTracks:
    """One phrase's detections in rising frames, as tracks numbered by arrival, left to right."""
    if not searches:
        return VideoTracks(video, (), ())
    association = TrackAssociator(searches[0].image.size)
    for frame, found in zip(frames, searches, strict=True):
        guesses = (
            [] if len(found) or found.best_guess is None else to_observations(found.best_guess)
        )
        doubtful = [guess for guess in guesses if guess.score >= MIN_LOW_SCORE]
        association.update(frame, to_observations(found.sort_left_to_right()), doubtful)
    first = searches[0]
    tracks = (
        ObjectTrack(n, first.query, trail.observations)
        for n, trail in enumerate(association.tracks, 1)
    )
    return VideoTracks(video, tuple(frames), tuple(tracks), first.model, first.unchecked)


def _track_from_prompt(video: Video, frames: Sequence[int], seed: ObjectPrompt) -> ObjectTrack:
    start = video.frame(seed.frame)
    box, seen = _prompt_box(seed, start.size), {}
    images = dict(zip(frames, video.get_frames(frames), strict=True))
    earlier, later = [f for f in frames if f < seed.frame], [f for f in frames if f > seed.frame]
    for side in (earlier[::-1], later):
        seen.update(track_template(start, box, ((frame, images[frame]) for frame in side)))
    return ObjectTrack(
        0, seed.label, dict(sorted({**seen, seed.frame: TrackObservation(box)}.items()))
    )


def _prompt_box(seed: ObjectPrompt, size: tuple[int, int]) -> Box:
    """Points say nothing of the object's extent, so they stand for their surroundings."""
    if seed.box is not None:
        corners = np.sort(np.reshape(seed.box, (2, 2)), axis=0)
    else:
        labels = seed.point_labels or (1,) * len(seed.points)
        if not (on := [point for point, label in zip(seed.points, labels, strict=True) if label]):
            raise ToolError(f"'{seed.label}' needs a box, or a point on it")
        margin = POINT_BOX_MARGIN * min(size)
        corners = np.array([np.min(on, axis=0) - margin, np.max(on, axis=0) + margin])
    left, top, right, bottom = clip_boxes(as_boxes(corners), size)[0].tolist()
    if not (left < right and top < bottom):
        raise ToolError(f"'{seed.label}' lies outside the {size[0]}x{size[1]} frame")
    return left, top, right, bottom
