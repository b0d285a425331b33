"""The handler for questions about the direction in which objects move in a video."""

from __future__ import annotations

import asyncio
import math
from dataclasses import replace

import numpy as np

from openvlharness.agents.guided.session import GuidedFinding
from openvlharness.agents.guided.video_query import MotionQuery
from openvlharness.agents.guided.video_tracks import (
    VideoContext,
    join_sentences,
    join_with_and,
    name_track,
    select_tracks,
)
from openvlharness.backends.tracking import associate_detections, detect_motion, track_template
from openvlharness.media.geometry import as_boxes, box_areas
from openvlharness.media.video import ObjectTrack, VideoTracks, sample_evenly

MIN_SHIFT = 0.2  # as a fraction of the object's size
DIAGONAL_RATIO = 0.6  # the smaller shift is named too if it is this fraction of the larger
MIN_AREA_GROWTH = 1.8
EXTENSION_SECONDS, EXTENSION_FPS, MAX_EXTENSION_FRAMES = 0.6, 10, 24
MAX_JUMP = 1.0  # between consecutive frames, as a fraction of the object's size
MAX_NAMED_TRACKS = 6


async def handle_motion(clip: VideoContext) -> GuidedFinding | None:
    """Track the query's object, or else anything that moves, and state its direction of motion."""
    query, times = clip.query, clip.query.times
    if clip.video.total_frames == 1:
        return GuidedFinding.concluding("There is one frame.", "one frame shows no movement")
    tracks = await clip.track(query.objects[0], presumed=True) if query.objects else None
    if query.conditions and tracks is not None and not tracks:
        return None
    if not tracks and not (tracks := await _track_any_motion(clip)):
        return None
    extended = [await asyncio.to_thread(_extend_track, track, tracks) for track in tracks.tracks]
    tracks = replace(tracks, tracks=tuple(extended))
    await clip.record(tracks)
    clip.warn_if_sparse()
    matching = select_tracks(tracks, query.side)
    if len(times.moments) == 1 and not times.window:
        frame = clip.index_at(times.moments[0])
        matching = [t for t in matching if t.first_frame <= frame <= t.last_frame] or matching
    if query.nth is not None:
        matching = matching[query.nth :][:1]
    if not (matching := [track for track in matching if len(track.observations) > 1]):
        return None
    moves = {
        name_track(track, tracks): directions
        for track in matching
        if (directions := _motion_directions(track, tracks.video.size))
    }
    sentences = [f"{name} moves {_format_directions(moves[name])}." for name in moves]
    if not moves:
        names = [name_track(track, tracks) for track in matching]
        sentences = [f"{join_with_and(names)} stayed in place."]
    facts = join_sentences(sentences[:MAX_NAMED_TRACKS])
    if tracks.unchecked and len(tracks) > 1:
        return GuidedFinding(f"{facts} The detector could not check: {tracks.unchecked}.")
    answer = _motion_answer(query.motion, list(moves.values()))
    return GuidedFinding.concluding(facts, answer, sources=clip.sources(tracks))


def _motion_answer(query: MotionQuery, moves: list[list[str]]) -> str:
    """Answer a motion question from the directions of each object that moves.

    The answer is yes or no, or the directions found, preferring those that the question offers.
    """
    if query.yes_means:
        holds = any(set(query.directions) <= set(directions) for directions in moves)
        return "Yes" if holds == (query.yes_means == "moving") else "No"
    if not moves:
        return "it does not move"
    preferred = ([d for d in found if d in query.directions] or found for found in moves)
    answers = [" and ".join(directions) for directions in preferred]
    return answers[0] if len(set(answers)) == 1 else ", then ".join(answers[:MAX_NAMED_TRACKS])


def _motion_directions(track: ObjectTrack, size: tuple[int, int]) -> list[str]:
    """Return the directions in which a tracked object moves, or an empty list if it stays.

    The shift is measured from its first position to the one farthest from there.
    """
    boxes = track.boxes
    centers, extent = (boxes[:, :2] + boxes[:, 2:]) / 2, float(np.sqrt(np.median(box_areas(boxes))))
    shifts = centers - centers[0]
    dx, dy = shifts[np.linalg.norm(shifts, axis=1).argmax()].tolist()
    threshold = max(MIN_SHIFT * extent, DIAGONAL_RATIO * max(abs(dx), abs(dy)))
    steps = ((abs(dx), "right" if dx > 0 else "left"), (abs(dy), "down" if dy > 0 else "up"))
    directions = [name for length, name in sorted(steps, reverse=True) if length >= threshold]
    # A box that is cut off by the frame's edge says nothing about the object's size.
    is_inside = (boxes[:, :2] > 2) & (boxes[:, 2:] < np.subtract(size, 2))
    uncut = boxes[is_inside.all(axis=1)]
    if len(uncut) > 1:
        growth = (uncut[-1, 2:] - uncut[-1, :2] + 1) / (uncut[0, 2:] - uncut[0, :2] + 1)
        directions += ["toward the camera"] if growth.min() ** 2 > MIN_AREA_GROWTH else []
        directions += ["away from the camera"] if growth.max() ** -2 > MIN_AREA_GROWTH else []
    return directions


def _format_directions(directions: list[str]) -> str:
    return " and ".join(f"to the {d}" if d in ("left", "right") else d for d in directions)


def _extend_track(track: ObjectTrack, tracks: VideoTracks) -> ObjectTrack:
    """Extend a track that shows no motion into the frames around it, by template matching.

    An object that came or went must have moved, but may have done so between the searched frames.
    """
    video, searched, observations = tracks.video, tracks.frames, dict(track.observations)
    if not video.fps or _motion_directions(track, video.size):
        return track
    reach = max(1, round(EXTENSION_SECONDS * video.fps))
    before = max((f for f in searched if f < track.first_frame), default=track.first_frame)
    after = min((f for f in searched if f > track.last_frame), default=track.last_frame)
    if len(track.observations) == 1:
        before, after = min(before, track.first_frame - reach), max(after, track.last_frame + reach)
    earlier = range(track.first_frame, max(0, before) - 1, -1)
    for side in (earlier, range(track.last_frame, min(after + 1, video.total_frames))):
        count = min(MAX_EXTENSION_FRAMES, math.ceil(len(side) / video.fps * EXTENSION_FPS))
        frames = sample_evenly(side, count + 1)[1:]
        images = zip(frames, video.get_frames(frames), strict=True)
        box = track.observations[side[0]].box
        found = track_template(video.frame(side[0]), box, images) if frames else {}
        size = float(np.sqrt(box_areas(as_boxes(box))[0]))
        for frame in frames:  # after a miss or a jump, the template is on something else
            if frame not in found or math.dist(found[frame].box[:2], box[:2]) > MAX_JUMP * size:
                break
            observations[frame], box = found[frame], found[frame].box
    return replace(track, observations=dict(sorted(observations.items())))


async def _track_any_motion(clip: VideoContext) -> VideoTracks | None:
    """Track whatever moves in the video, for an object that the detector does not know or find.

    The question presumes that the object moves.
    """
    label, frames = next(iter(clip.query.objects), "object"), await clip.searched_frames()
    searches = await asyncio.to_thread(detect_motion, clip.video.get_frames(frames), label)
    if searches is None or not (tracks := associate_detections(clip.video, frames, searches)):
        return None
    if clip.query.objects:
        warning = f"No detector found '{label}', so whatever moves in the picture was followed"
        clip.session.state.context.degrade("low_confidence", warning)
    return tracks
