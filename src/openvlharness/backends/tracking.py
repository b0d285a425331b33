"""Object tracking without a video model: ByteTrack, template matching and frame differencing.

Detections are linked into tracks as in ByteTrack (Zhang et al., 2022): high-score boxes are matched
first, and low-score boxes may continue a track but never start one. Frames here are often a second
apart, so a box that overlaps no track may still be matched by distance and size.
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

# Association.
MIN_IOU = 0.2
MIN_LOW_SCORE_IOU = 0.3
MIN_LOW_SCORE = 0.02  # low, since such a box counts only where a track predicts one
MAX_MATCH_DISTANCE = 1.5  # in box diagonals, and halved once the velocity is known
MAX_AREA_RATIO = 3.0  # between two observations of one object
EDGE_PIXELS = 2
MAX_MISSED_FRAMES = 4  # a track ends after this many examined frames without a match
MAX_MISSED_SECONDS = 3.0
VELOCITY_SMOOTHING = 0.7  # the weight of the latest step in the velocity

# Frame differencing.
THUMBNAIL_SIDE = 160
MIN_PIXEL_CHANGE = 32  # out of 255, in any channel of any thumbnail pixel
MAX_CHANGED_FRACTION = 0.3  # a larger change comes from the camera or the lighting
MIN_CHANGED_PIXELS = 6

# Template matching.
PATCH_SIDE = 48
MAX_FRAME_SIDE = 640
PATCH_MARGIN = 0.15  # added to each side of the box, since a plain object has only its outline
POINT_BOX_MARGIN = 0.06  # around a point prompt, as a fraction of the frame's short side
MIN_CORRELATION = 0.6
DISTANCE_COST = 0.05  # subtracted from the correlation for each patch size moved
MAX_DISTANCE_COST = 0.25
TEMPLATE_UPDATE_RATE = 0.3


@dataclass(frozen=True)
class DetectionTracker:
    """A tracker that runs a detector on each changed frame, and links the boxes into tracks.

    Objects marked by a point or box are tracked by template matching. Detection is slow, so choose
    the frames with `subsample_frames`.
    """

    detector: Detector
    segmenter: Segmenter | None = None

    async def track(
        self,
        video: Video,
        frames: Sequence[int],
        targets: Sequence[str | ObjectPrompt],
        context: Context,
        *,
        masks: bool = False,
    ) -> VideoTracks:
        prompt_frames = [target.frame for target in targets if isinstance(target, ObjectPrompt)]
        frames = sorted({*frames, *prompt_frames})
        detections: dict[str, list[Detections]] = {t: [] for t in targets if isinstance(t, str)}
        images = video.get_frames(frames) if detections else []
        for position, original in enumerate(await asyncio.to_thread(find_duplicate_frames, images)):
            for phrase, found in detections.items():  # a detector may reuse a frame's features
                if original == position:
                    found.append(await self.detector.detect(images[position], phrase, context))
                else:
                    found.append(replace(found[original], image=images[position]))
        object_tracks: list[ObjectTrack] = []
        for target in dict.fromkeys(targets):
            if isinstance(target, str):
                object_tracks += associate_detections(video, frames, detections[target]).tracks
            else:
                track = await asyncio.to_thread(_track_from_prompt, video, frames, target)
                object_tracks.append(track)
        all_detections = [one for found in detections.values() for one in found]
        unchecked = dict.fromkeys(found.unchecked for found in all_detections if found.unchecked)
        tracks = VideoTracks(
            video,
            tuple(frames),
            tuple(replace(track, id=number) for number, track in enumerate(object_tracks, 1)),
            model=all_detections[0].model if all_detections else "patch correlation",
            unchecked=", ".join(unchecked),
        )
        return await self._with_masks(tracks, context) if masks else tracks

    async def _with_masks(self, tracks: VideoTracks, context: Context) -> VideoTracks:
        if self.segmenter is None:
            return tracks
        observed = {track.id: dict(track.observations) for track in tracks.tracks}
        for frame in tracks.frames:
            if not len(found := tracks.detections_at(frame)) or found.masks is not None:
                continue
            try:
                found = await self.segmenter.segment(found, context)
            except UnavailableError as error:
                context.degrade("masks_unavailable", f"Boxes only, no masks: {error}")
                break
            in_frame = (observations for observations in observed.values() if frame in observations)
            for observations, mask in zip(in_frame, found.masks or (), strict=True):
                observations[frame] = replace(observations[frame], mask=mask)
        masked = tuple(replace(track, observations=observed[track.id]) for track in tracks.tracks)
        return replace(tracks, tracks=masked)


def subsample_frames(
    video: Video, frames: Sequence[int], per_second: float = 2, max_frames: int = 48
) -> list[int]:
    """Sample frames evenly for a slow tracker, keeping the first and the last."""
    if video.fps and len(frames) > 2:
        span = video.seconds(frames[-1]) - video.seconds(frames[0])
        max_frames = min(max_frames, max(2, round(span * per_second) + 1))
    return sample_evenly(frames, max_frames)


def associate_detections(
    video: Video, frames: Sequence[int], detections: Sequence[Detections]
) -> VideoTracks:
    """Link one phrase's per-frame detections into tracks, numbered by arrival, left to right."""
    if not detections:
        return VideoTracks(video, (), ())
    associator = TrackAssociator(
        detections[0].image.size, MAX_MISSED_SECONDS * (video.fps or np.inf)
    )
    for frame, found in zip(frames, detections, strict=True):
        guesses = to_observations(found.best_guess) if found.best_guess and not len(found) else []
        low_score = [guess for guess in guesses if guess.score >= MIN_LOW_SCORE]
        associator.update(frame, to_observations(found.sort_left_to_right()), low_score)
    first = detections[0]
    numbered = enumerate(associator.tracks, 1)
    tracks = tuple(ObjectTrack(n, first.query, track.observations) for n, track in numbered)
    return VideoTracks(video, tuple(frames), tracks, model=first.model, unchecked=first.unchecked)


def _track_from_prompt(video: Video, frames: Sequence[int], prompt: ObjectPrompt) -> ObjectTrack:
    """Track a prompted object forwards and backwards from its frame, by template matching."""
    start = video.frame(prompt.frame)
    box = _prompt_box(prompt, start.size)
    observed = {prompt.frame: TrackObservation(box)}
    images = dict(zip(frames, video.get_frames(frames), strict=True))
    earlier = [frame for frame in reversed(frames) if frame < prompt.frame]
    later = [frame for frame in frames if frame > prompt.frame]
    for side in (earlier, later):
        observed.update(track_template(start, box, ((frame, images[frame]) for frame in side)))
    return ObjectTrack(0, prompt.label, dict(sorted(observed.items())))


def _prompt_box(prompt: ObjectPrompt, size: tuple[int, int]) -> Box:
    """Return a prompt's box. Points give no extent, so their box is a fixed margin around them."""
    if prompt.box is not None:
        corners = np.sort(np.reshape(prompt.box, (2, 2)), axis=0)
    else:
        labels = prompt.point_labels or (1,) * len(prompt.points)
        if not (on := [point for point, label in zip(prompt.points, labels, strict=True) if label]):
            raise ToolError(f"'{prompt.label}' needs a box, or a point on it")
        margin = POINT_BOX_MARGIN * min(size)
        corners = np.array([np.min(on, axis=0) - margin, np.max(on, axis=0) + margin])
    left, top, right, bottom = clip_boxes(as_boxes(corners), size)[0].tolist()
    if not (left < right and top < bottom):
        raise ToolError(f"'{prompt.label}' lies outside the {size[0]}x{size[1]} frame")
    return left, top, right, bottom


@dataclass
class ActiveTrack:
    """A track under construction, with a constant-velocity motion model."""

    observations: dict[int, TrackObservation] = field(default_factory=dict)
    velocity: NDArray[np.float64] = field(default_factory=lambda: np.zeros(2))
    """The velocity of the box's centre, in pixels a frame."""
    missed: int = 0

    def latest(self) -> tuple[int, NDArray[np.float64]]:
        frame = next(reversed(self.observations))
        return frame, np.array(self.observations[frame].box)

    def predict(self, frame: int) -> NDArray[np.float64]:
        last_frame, box = self.latest()
        return box + np.tile(self.velocity * (frame - last_frame), 2)

    def add(self, frame: int, observation: TrackObservation) -> None:
        if self.observations:
            last_frame, box = self.latest()
            before, after = _box_centers(as_boxes([box, observation.box]))
            step = (after - before) / (frame - last_frame)
            weight = VELOCITY_SMOOTHING if len(self.observations) > 1 else 1.0
            self.velocity = weight * step + (1 - weight) * self.velocity
        self.observations[frame], self.missed = observation, 0


class TrackAssociator:
    """ByteTrack-style association, which extends tracks with each frame's detections."""

    def __init__(self, size: tuple[int, int], max_gap: float = np.inf) -> None:
        """A track that was missed is not resumed more than `max_gap` frames after its last."""
        self.tracks: list[ActiveTrack] = []
        self._max_gap = max_gap
        self._size = size

    def update(
        self, frame: int, high_score: list[TrackObservation], low_score: list[TrackObservation]
    ) -> None:
        """Add one frame's detections to the tracks. Frames must come in ascending order."""
        unmatched = [track for track in self.tracks if self._is_matchable(track, frame)]
        for track in self.tracks:
            track.missed += 1
        new = self._match(frame, unmatched, high_score, MIN_IOU)
        new = self._match(frame, unmatched, new, None)
        self._match(frame, unmatched, low_score, MIN_LOW_SCORE_IOU)
        self.tracks += [ActiveTrack({frame: observation}) for observation in new]

    def _is_matchable(self, track: ActiveTrack, frame: int) -> bool:
        """Whether a track is open: neither missed for too long nor lost leaving the frame."""
        centre = _box_centers(as_boxes(track.predict(frame)))[0]
        is_inside = bool((centre >= 0).all() and (centre <= self._size).all())
        is_recent = track.missed <= MAX_MISSED_FRAMES and frame - track.latest()[0] <= self._max_gap
        return not track.missed or (is_recent and is_inside)

    def _match(
        self,
        frame: int,
        unmatched: list[ActiveTrack],
        observations: list[TrackObservation],
        min_iou: float | None,
    ) -> list[TrackObservation]:
        """Greedily match detections to tracks by IoU, or by distance if `min_iou` is None.

        Matched tracks are removed from `unmatched`. Returns the detections that were not matched.
        """
        tracks, boxes = list(unmatched), as_boxes([observation.box for observation in observations])
        expected = as_boxes([track.predict(frame) for track in tracks])
        if min_iou is None:
            max_distances = [MAX_MATCH_DISTANCE / min(len(t.observations), 2) for t in tracks]
            affinity = _proximity(expected, boxes, max_distances)
            affinity[[track.missed > 2 for track in tracks]] = 0  # by now it could be anywhere
        else:
            # Objects also stop, so overlap with the last position counts too, at half weight.
            static_overlap = self._overlap(as_boxes([track.latest()[1] for track in tracks]), boxes)
            affinity = np.maximum(
                iou(clip_boxes(expected, self._size), boxes),
                static_overlap / 2 * (static_overlap >= min_iou),
            )
            affinity[np.maximum(affinity, static_overlap) < min_iou] = 0
        remaining = dict(enumerate(observations))
        while affinity.size and affinity.max() > 0:
            row, column = divmod(int(affinity.argmax()), len(observations))
            tracks[row].add(frame, remaining.pop(column))
            unmatched[:] = [track for track in unmatched if track is not tracks[row]]
            affinity[row], affinity[:, column] = 0, 0
        return list(remaining.values())

    def _overlap(self, before: Boxes, now: Boxes) -> NDArray[np.float64]:
        """Pairwise IoU, or for a box entering at the frame's edge, half the fraction covered."""
        overlap = iou(before, now)
        shared = overlap * (box_areas(before)[:, None] + box_areas(now)) / (1 + overlap)
        at_edge = (np.minimum(before[:, :2], self._size - before[:, 2:]) <= EDGE_PIXELS).any(axis=1)
        covered = shared * (at_edge / np.maximum(box_areas(before), 1))[:, None]
        return np.asarray(np.maximum(overlap, covered / 2))


def _proximity(expected: Boxes, boxes: Boxes, max_distances: list[float]) -> NDArray[np.float64]:
    """Score pairs of boxes from 1 (same centre) to 0 (too far apart, or too different in size)."""
    distances = np.linalg.norm(_box_centers(expected)[:, None] - _box_centers(boxes)[None], axis=-1)
    diagonals = np.maximum(np.linalg.norm(expected[:, 2:] - expected[:, :2], axis=-1), 1)
    growth = np.maximum(box_areas(boxes), 1)[None] / np.maximum(box_areas(expected), 1)[:, None]
    similar_size = np.maximum(growth, 1 / growth) <= MAX_AREA_RATIO
    closeness = np.maximum(0, 1 - distances / (diagonals * max_distances)[:, None])
    return np.asarray(closeness * similar_size)


def _box_centers(boxes: Boxes) -> NDArray[np.float64]:
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def find_duplicate_frames(frames: Sequence[Image]) -> list[int]:
    """For each frame, return the position of an earlier frame that looks the same, or its own."""
    positions: list[int] = []
    reference = None
    for position, frame in enumerate(frames):
        small = thumbnail(frame)
        if (
            reference is None
            or reference.shape != small.shape
            or np.abs(small - reference).max() > MIN_PIXEL_CHANGE
        ):
            reference = small
            positions.append(position)
        else:
            positions.append(positions[-1])
    return positions


def detect_motion(frames: Sequence[Image], label: str) -> list[Detections] | None:
    """Find a moving object by background subtraction against the median frame.

    Returns at most one box a frame, or None if the camera is not static.
    """
    if len(frames) < 3 or len({frame.size for frame in frames}) > 1:
        return None
    small = np.stack([thumbnail(frame) for frame in frames])
    changed = np.abs(small - np.median(small, axis=0)).max(axis=-1) > 1.5 * MIN_PIXEL_CHANGE
    if np.median(changed.mean(axis=(1, 2))) > MAX_CHANGED_FRACTION:
        return None
    scale, detections = frames[0].width / small.shape[2], []
    for frame, pixels in zip(frames, changed, strict=True):
        points, boxes = np.argwhere(pixels)[:, ::-1], []
        if MIN_CHANGED_PIXELS <= len(points) <= MAX_CHANGED_FRACTION * pixels.size:
            low, high = np.percentile(points, (2, 98), axis=0)
            # Scattered changes are not one object.
            if len(points) > np.prod(high + 1 - low) / 4:
                boxes.append(np.concatenate([low, high + 1]) * scale)
        scores, labels = np.ones(len(boxes)), (label,) * len(boxes)
        found = Detections(frame, label, as_boxes(boxes), scores, labels, model="frame changes")
        detections.append(found)
    return detections


def thumbnail(frame: Image) -> NDArray[np.int16]:
    size = fit_size(frame.size, THUMBNAIL_SIDE)
    return np.asarray(frame.pixels().resize(size, PIL.Resampling.BOX), dtype=np.int16)


def track_template(
    start: Image, box: Box, frames: Iterable[tuple[int, Image]]
) -> dict[int, TrackObservation]:
    """Track a box from `start` by template matching, omitting frames in which it is not found."""
    sides = np.maximum(np.subtract(box[2:], box[:2]), 1)
    scale = min(1.0, PATCH_SIDE / float(np.sqrt(sides.prod())), MAX_FRAME_SIDE / max(start.size))
    size = scale_size(start.size, scale)
    around = as_boxes(box) + np.concatenate([-sides, sides]) * PATCH_MARGIN
    left, top, right, bottom = np.rint(clip_boxes(around * scale, size)[0]).astype(int).tolist()
    patch = _resized_pixels(start, size)[top:bottom, left:right]
    if min(patch.shape[:2]) < 2:
        return {}
    observed, x, y = {}, left, top
    for index, frame in frames:
        pixels = _resized_pixels(frame, size)
        correlation = _normalized_cross_correlation(pixels, patch)
        rows, columns = np.indices(correlation.shape)
        moved = np.hypot(columns - x, rows - y) / max(patch.shape[:2])
        best = (correlation - np.minimum(DISTANCE_COST * moved, MAX_DISTANCE_COST)).argmax()
        if (score := float(correlation.flat[best])) < MIN_CORRELATION:
            continue
        y, x = divmod(int(best), correlation.shape[1])
        now = pixels[y : y + patch.shape[0], x : x + patch.shape[1]]
        patch = (1 - TEMPLATE_UPDATE_RATE) * patch + TEMPLATE_UPDATE_RATE * now
        shifted = as_boxes(box) + np.array([x - left, y - top] * 2) / scale
        clipped = tuple(clip_boxes(shifted, start.size)[0].tolist())
        observed[index] = TrackObservation(clipped, min(1.0, score))
    return observed


def _resized_pixels(frame: Image, size: tuple[int, int]) -> NDArray[np.float64]:
    return np.asarray(frame.pixels().resize(size, PIL.Resampling.BILINEAR), dtype=np.float64)


def _normalized_cross_correlation(
    pixels: NDArray[np.float64], patch: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Compute the normalised cross-correlation of a patch at each position in an image, by FFT."""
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
