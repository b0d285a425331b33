"""Which way something moves across the picture, from its track."""

from __future__ import annotations

import asyncio
import math
import re
from dataclasses import replace

import numpy as np

from openvlharness.agents.guided.bench import CONCLUSION, Finding
from openvlharness.agents.guided.video.counts import listed
from openvlharness.agents.guided.video.objects import boxes_of, called, meant
from openvlharness.agents.guided.video.record import record_tracks
from openvlharness.agents.guided.video.watch import Watch
from openvlharness.backends.tracking.by_detection import associated
from openvlharness.backends.tracking.changes import moving_parts
from openvlharness.backends.tracking.patch import follow
from openvlharness.media.geometry import areas, as_boxes
from openvlharness.media.tracks import Track, Tracks
from openvlharness.media.video.clip import spread

LEAST_SHIFT = 0.2  # of the object's size
DIAGONAL = 0.6  # the lesser direction is named too if it is this much of the greater
LEAST_GROWTH = 1.8  # in area
GLIMPSE_SECONDS, GLIMPSES_A_SECOND, MOST_GLIMPSES = 0.6, 10, 24
LONGEST_LEAP = 1.0  # from one glimpse to the next, in the object's size
MOST_NAMED = 6
NEARER, FARTHER = "toward the camera", "away from the camera"
ASKED = {
    "left": r"left(?:wards?)?",
    "right": r"right(?:wards?)?",
    "up": r"up(?:wards?)?|top",
    "down": r"down(?:wards?)?|bottom",
    NEARER: r"towards? (?:the camera|us|me)|closer",
    FARTHER: r"away",
}


async def direction(watch: Watch) -> Finding | None:
    asking = watch.asking
    if watch.video.total_frames == 1:
        return Finding(
            f"There is one frame. {CONCLUSION.format('one frame shows no movement')}", True
        )
    tracks = await watch.track(asking.things[0]) if asking.things else None
    if not tracks and not (tracks := await _whatever_moves(watch)):
        return None
    filled = [await asyncio.to_thread(_glimpsed, track, tracks) for track in tracks.tracks]
    tracks = replace(tracks, tracks=tuple(filled))
    await record_tracks(watch, tracks)
    watch.warn_if_sparse()
    fitting = await asyncio.to_thread(meant, tracks, asking)
    if len(watch.timing.moments) == 1 and not watch.timing.window:
        now = watch.index_at(watch.timing.moments[0])
        fitting = [track for track in fitting if track.first <= now <= track.last] or fitting
    if asking.nth is not None:
        fitting = fitting[asking.nth :][:1]
    if not (fitting := [track for track in fitting if len(track.seen) > 1]):
        return None
    moves = {called(t, tracks): ways for t in fitting if (ways := _ways(t, tracks.video.size))}
    sentences = [f"{name} moves {_said(ways)}." for name, ways in list(moves.items())[:MOST_NAMED]]
    if not moves:
        sentences = [f"{listed([called(track, tracks) for track in fitting])} stayed in place."]
    facts = " ".join(sentence[0].upper() + sentence[1:] for sentence in sentences)
    if tracks.unchecked and len(tracks) > 1:
        return Finding(f"{facts} The detector could not check: {tracks.unchecked}.")
    return Finding(f"{facts} {CONCLUSION.format(_answer(watch, list(moves.values())))}", True)


def _answer(watch: Watch, moves: list[list[str]]) -> str:
    """In the question's terms: yes or no, one of the ways that it offers, or the ways found."""
    asking = watch.asking
    text = asking.text.replace(f"the {asking.side}", "", 1) if asking.side else asking.text
    text = re.sub(r"\bfrom (?:the )?(?:left|right|top|bottom)\b", "", text)
    offered = [way for way, words in ASKED.items() if re.search(rf"\b(?:{words})\b", text)]
    if not re.search(r"\b(?:which|what|where|how|direction|or)\b", text):
        holds = any(set(offered) <= set(ways) for ways in moves)
        return "yes" if holds != bool(re.search(r"\b(?:still|stationary)\b", text)) else "no"
    if not moves:
        return "it does not move"
    answers = [" and ".join([w for w in ways if w in offered] or ways) for ways in moves]
    return answers[0] if len(set(answers)) == 1 else ", then ".join(answers[:MOST_NAMED])


def _ways(track: Track, size: tuple[int, int]) -> list[str]:
    """From where it was first seen to the farthest that it got. Empty if it stayed."""
    boxes = boxes_of(track)
    centres, extent = (boxes[:, :2] + boxes[:, 2:]) / 2, float(np.sqrt(np.median(areas(boxes))))
    shifts = centres - centres[0]
    dx, dy = shifts[np.linalg.norm(shifts, axis=1).argmax()].tolist()
    least = max(LEAST_SHIFT * extent, DIAGONAL * max(abs(dx), abs(dy)))
    steps = ((abs(dx), "right" if dx > 0 else "left"), (abs(dy), "down" if dy > 0 else "up"))
    ways = [way for length, way in sorted(steps, reverse=True) if length >= least]
    # A box that the picture's edge cuts says nothing about the thing's size.
    whole = boxes[
        (boxes[:, :2] > 2).all(axis=1) & (boxes[:, 2:] < np.subtract(size, 2)).all(axis=1)
    ]
    if len(whole) > 1:
        growth = (whole[-1, 2:] - whole[-1, :2] + 1) / (whole[0, 2:] - whole[0, :2] + 1)
        ways += [NEARER] if growth.min() ** 2 > LEAST_GROWTH else []
        ways += [FARTHER] if growth.max() ** -2 > LEAST_GROWTH else []
    return ways


def _said(ways: list[str]) -> str:
    return " and ".join(f"to the {way}" if way in ("left", "right") else way for way in ways)


def _glimpsed(track: Track, tracks: Tracks) -> Track:
    """A thing that was not seen to move, yet came or went, is followed from there by its looks."""
    video, looks, seen = tracks.video, tracks.frames, dict(track.seen)
    if not video.fps or _ways(track, video.size):
        return track
    reach = max(1, round(GLIMPSE_SECONDS * video.fps))
    before = max((f for f in looks if f < track.first), default=track.first)
    after = min((f for f in looks if f > track.last), default=track.last)
    if len(track.seen) == 1:
        before, after = min(before, track.first - reach), max(after, track.last + reach)
    earlier = range(track.first, max(0, before) - 1, -1)
    for side in (earlier, range(track.last, min(after + 1, video.total_frames))):
        count = min(MOST_GLIMPSES, math.ceil(len(side) / video.fps * GLIMPSES_A_SECOND))
        frames = spread(side, count + 1)[1:]
        images = zip(frames, video.pick(frames), strict=True)
        box = track.seen[side[0]].box
        found = follow(video.frame(side[0]), box, images) if frames else {}
        size = float(np.sqrt(areas(as_boxes(box))[0]))
        for frame in frames:  # once it is lost, or leaps, the patch is on something else
            if frame not in found or math.dist(found[frame].box[:2], box[:2]) > LONGEST_LEAP * size:
                break
            seen[frame], box = found[frame], found[frame].box
    return replace(track, seen=dict(sorted(seen.items())))


async def _whatever_moves(watch: Watch) -> Tracks | None:
    """For a thing that the detector does not know or find. The question presumes that it moves."""
    label, frames = next(iter(watch.asking.things), "object"), watch.looked_at
    searches = await asyncio.to_thread(moving_parts, watch.video.pick(frames), label)
    if searches is None or not (tracks := associated(watch.video, frames, searches)):
        return None
    if watch.asking.things:
        doubt = f"No detector found '{label}', so whatever moves in the picture was followed"
        watch.bench.dialogue.context.degrade("low_confidence", doubt)
    return tracks
