"""Handlers for questions about videos: counts, presence, events and direction of motion."""

from __future__ import annotations

import asyncio
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from openvlharness.agents.guided import image
from openvlharness.agents.guided.image import (
    COMPARISON_SIGNS,
    CONCLUSION_TEMPLATE,
    GuidedFinding,
    ToolSession,
)
from openvlharness.agents.guided.video_query import (
    COLOR_WORDS,
    VIDEO_NOUN,
    TimeReferences,
    VideoQuery,
)
from openvlharness.agents.guided.video_tracks import (
    VideoContext,
    dominant_color,
    merge_returning_tracks,
    name_track,
    record_tracks,
    select_tracks,
    track_boxes,
)
from openvlharness.backends.tracking import associate_detections, detect_motion, track_template
from openvlharness.base.numbers import ORDINALS
from openvlharness.base.text import pluralize
from openvlharness.media.geometry import as_boxes, box_areas
from openvlharness.media.video import ObjectTrack, Video, VideoTracks, sample_evenly
from openvlharness.models.types import ImagePart
from openvlharness.tools.camera import CameraTrajectoryTool


async def handle_count_at_times(watch: VideoContext) -> GuidedFinding | None:
    """One thing at several moments. A single moment is a picture like any other."""
    asking, moments = watch.query, watch.times.moments
    thing, frames = asking.objects[0], [watch.index_at(moment) for moment in moments]
    if len(asking.objects) > 1 or (searches := await watch.detect(thing, frames)) is None:
        return None
    counts = [len(found) for found in searches]
    unchecked = any(found.unchecked and len(found) for found in searches)
    name = f"{thing} (of any kind)" if unchecked else thing
    sentences = [
        f"The number of {name} at {watch.format_time(moment)} is {count}."
        for moment, count in zip(moments, counts, strict=True)
    ]
    numbers = join_with_and([str(count) for count in counts])
    if unchecked or not asking.image_query.asks_only_about([thing]):
        dialogue = watch.session.state
        if dialogue.profile.evidence_with_image or asking.kind == "exists":
            return GuidedFinding(f"{' '.join(sentences)} The numbers are {numbers}.")
        # A tiny model gives one number for several pictures, so it cannot do the rest.
        doubt = f"All that was found for '{thing}' is counted; nothing else about it was checked"
        dialogue.context.degrade("unchecked", doubt)
    words = asking.image_query.words
    sign = next((COMPARISON_SIGNS[word] for word in words if word in COMPARISON_SIGNS), 0)
    lead = sign * (counts[0] - counts[-1])
    if asking.kind == "exists":
        answer = join_with_and(["yes" if count else "no" for count in counts])
    elif asking.change == "leaves":
        answer = str(max(0, counts[0] - counts[-1]))
    elif not sign:
        answer = numbers
    elif "many" in words:
        answer = str(abs(lead))
    elif " or " in watch.session.state.messages[-1].text.lower():
        answer = f"at {watch.format_time(moments[0 if lead > 0 else -1])}" if lead else "neither"
    else:
        answer = "yes" if lead > 0 else "no"
    return GuidedFinding(
        " ".join([*sentences, CONCLUSION_TEMPLATE.format(answer)]), conclusive=True
    )


async def handle_video_count(watch: VideoContext) -> GuidedFinding | None:
    asking, sentences, counts, unchecked = watch.query, [], [], False
    for thing in asking.objects:
        if (tracks := await watch.track(thing)) is None:
            return None
        tracks = merge_returning_tracks(tracks)
        await record_tracks(watch, tracks)
        doubt = bool(tracks.unchecked and len(tracks))
        name, unchecked = f"{thing} (of any kind)" if doubt else thing, unchecked or doubt
        if asking.simultaneous:
            counts.append(max(len(tracks.detections_at(frame)) for frame in tracks.frames))
            what = f"The largest number of {name} seen at once"
        elif asking.change == "leaves":
            counts.append(_count_departures(tracks))
            what = f"The number of {name} that leave the picture"
        else:
            counts.append(len(tracks))
            what = f"The number of different {name}"
        sentences.append(f"{what} in {watch.range_name} is {counts[-1]}.")
    watch.warn_if_sparse()
    words = set(asking.image_query.words)
    settles = not unchecked and asking.image_query.asks_only_about(asking.objects)
    if settles and not words & {*COMPARISON_SIGNS, "each", "which"}:
        sentences.append(CONCLUSION_TEMPLATE.format(sum(counts)))
    return GuidedFinding(" ".join(sentences), settles)


async def handle_video_exists(watch: VideoContext) -> GuidedFinding | None:
    asking, sentences, present, unchecked = watch.query, [], [], False
    leaving = asking.change == "leaves"
    for thing in asking.objects:
        if (
            tracks := await watch.track(thing, until=_count_departures if leaving else len)
        ) is None:
            return None
        present.append(bool(_count_departures(tracks) if leaving else len(tracks)))
        unchecked |= bool(tracks.unchecked and len(tracks))
        if leaving:
            sentences.append(
                f"{watch.range_name} shows {'' if present[-1] else 'no '}{thing} leaving."
            )
        elif present[-1]:
            when = watch.format_time(watch.seconds(tracks.tracks[0].first_frame))
            kind = " (of any kind)" if tracks.unchecked else ""
            sentences.append(f"{watch.name} shows {thing}{kind} at {when}.")
        else:
            sentences.append(f"{watch.range_name} shows no {thing}.")
    if not all(present):
        watch.warn_if_sparse()
    wording = asking.image_query
    settles = not wording.is_negative and (
        not any(present) or (not unchecked and wording.asks_only_about(asking.objects))
    )
    if not settles and not watch.session.state.profile.evidence_with_image:
        return None  # a tiny model would take "there is a car" for "there is a red car"
    if settles:
        holds = any(present) if "or" in wording.words else all(present)
        sentences[0] = f"{'Yes' if holds else 'No'}, {sentences[0]}"
    return GuidedFinding(" ".join(s[0].upper() + s[1:] for s in sentences), settles)


def join_with_and(items: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))


def _count_departures(tracks: VideoTracks) -> int:
    """Of the things that are out of sight at some time after they were seen."""
    return sum(
        any(
            frame > track.first_frame and frame not in track.observations for frame in tracks.frames
        )
        for track in tracks.tracks
    )


EVENT_PRECISION_SECONDS = 1.0
MAX_BISECTION_STEPS = 6
EVENT_VERBS = {"arrives": "appears", "leaves": "leaves", "returns": "comes back"}


@dataclass(frozen=True)
class _TrackEvent:
    """It happened after the frame `before`, and no later than the frame `after`."""

    before: int
    after: int
    track: ObjectTrack


async def handle_event(watch: VideoContext) -> GuidedFinding | None:
    asking = watch.query
    thing, verb = asking.objects[0], EVENT_VERBS[asking.change or "arrives"]
    also: list[int] = []

    def has_happened(so_far: VideoTracks) -> bool:
        """Only the very first can be known before all are seen."""
        if asking.side or asking.color or asking.nth:
            return False
        so_far = merge_returning_tracks(so_far)
        return _select_event(list(so_far.tracks), so_far, asking) is not None

    for _ in range(MAX_BISECTION_STEPS + 1):  # each halves the time in doubt
        if (found := await watch.track(thing, also, has_happened)) is None:
            return None
        tracks = merge_returning_tracks(found)
        fitting = await asyncio.to_thread(select_tracks, tracks, asking)
        if (event := _select_event(fitting, tracks, asking)) is None:
            break
        start, stop = watch.seconds(event.before), watch.seconds(event.after)
        if asking.kind == "which" or stop - start <= EVENT_PRECISION_SECONDS:
            break
        also.append((event.before + event.after) // 2)
    await record_tracks(watch, tracks)
    watch.warn_if_sparse()
    if len(tracks) and not fitting:
        return None  # none has that colour, as far as pixels tell
    if event is None:
        fact = f"No {thing} {verb} in {watch.range_name}."
        answer = "none" if asking.kind == "which" else "never"
    else:
        name = name_track(event.track, tracks)
        if len(offered := [word for word in asking.text.split() if word in COLOR_WORDS]) > 1:
            colour = await asyncio.to_thread(dominant_color, event.track, tracks, offered)
            name = f"the {colour} {thing}"
        answer = f"at about {watch.format_time(round(start + stop) / 2)}"
        if event.before == event.after:
            answer = "from the start"
        fact = f"{name[0].upper()}{name[1:]} {verb} {answer}."
        answer = name if asking.kind == "which" else answer
    if tracks.unchecked and len(tracks):
        return GuidedFinding(f"{fact} The detector could not check: {tracks.unchecked}.")
    return GuidedFinding(f"{fact} {CONCLUSION_TEMPLATE.format(answer)}", conclusive=True)


def _select_event(
    fitting: list[ObjectTrack], tracks: VideoTracks, asking: VideoQuery
) -> _TrackEvent | None:
    events = []
    for track in fitting:
        if asking.change in (None, "arrives"):
            before = tracks.frames[max(0, tracks.frames.index(track.first_frame) - 1)]
            events.append(_TrackEvent(before, track.first_frame, track))
            continue
        for before, after in pairwise(
            frame for frame in tracks.frames if frame >= track.first_frame
        ):
            was, now = before in track.observations, after in track.observations
            if was != now and now == (asking.change == "returns"):
                events.append(_TrackEvent(before, after, track))
    events.sort(key=lambda event: event.after)
    nth = asking.nth or 0
    return events[nth] if -len(events) <= nth < len(events) else None


MIN_SHIFT = 0.2  # of the object's size
DIAGONAL_RATIO = 0.6  # the lesser direction is named too if it is this much of the greater
MIN_AREA_GROWTH = 1.8  # in area
EXTENSION_SECONDS, EXTENSION_FPS, MAX_EXTENSION_FRAMES = 0.6, 10, 24
MAX_JUMP = 1.0  # from one glimpse to the next, in the object's size
MAX_NAMED_TRACKS = 6
TOWARD_CAMERA, AWAY_FROM_CAMERA = "toward the camera", "away from the camera"
DIRECTION_PATTERNS = {
    "left": r"left(?:wards?)?",
    "right": r"right(?:wards?)?",
    "up": r"up(?:wards?)?|top",
    "down": r"down(?:wards?)?|bottom",
    TOWARD_CAMERA: r"towards? (?:the camera|us|me)|closer",
    AWAY_FROM_CAMERA: r"away",
}


async def handle_motion(watch: VideoContext) -> GuidedFinding | None:
    asking = watch.query
    if watch.video.total_frames == 1:
        return GuidedFinding(
            f"There is one frame. {CONCLUSION_TEMPLATE.format('one frame shows no movement')}", True
        )
    tracks = await watch.track(asking.objects[0]) if asking.objects else None
    if not tracks and not (tracks := await _track_any_motion(watch)):
        return None
    filled = [await asyncio.to_thread(_extend_track, track, tracks) for track in tracks.tracks]
    tracks = replace(tracks, tracks=tuple(filled))
    await record_tracks(watch, tracks)
    watch.warn_if_sparse()
    fitting = await asyncio.to_thread(select_tracks, tracks, asking)
    if len(watch.times.moments) == 1 and not watch.times.window:
        now = watch.index_at(watch.times.moments[0])
        fitting = [
            track for track in fitting if track.first_frame <= now <= track.last_frame
        ] or fitting
    if asking.nth is not None:
        fitting = fitting[asking.nth :][:1]
    if not (fitting := [track for track in fitting if len(track.observations) > 1]):
        return None
    moves = {
        name_track(t, tracks): ways
        for t in fitting
        if (ways := _motion_directions(t, tracks.video.size))
    }
    sentences = [
        f"{name} moves {_format_directions(ways)}."
        for name, ways in list(moves.items())[:MAX_NAMED_TRACKS]
    ]
    if not moves:
        sentences = [
            f"{join_with_and([name_track(track, tracks) for track in fitting])} stayed in place."
        ]
    facts = " ".join(sentence[0].upper() + sentence[1:] for sentence in sentences)
    if tracks.unchecked and len(tracks) > 1:
        return GuidedFinding(f"{facts} The detector could not check: {tracks.unchecked}.")
    return GuidedFinding(
        f"{facts} {CONCLUSION_TEMPLATE.format(_motion_answer(watch, list(moves.values())))}", True
    )


def _motion_answer(watch: VideoContext, moves: list[list[str]]) -> str:
    """In the question's terms: yes or no, one of the ways that it offers, or the ways found."""
    asking = watch.query
    text = asking.text.replace(f"the {asking.side}", "", 1) if asking.side else asking.text
    text = re.sub(r"\bfrom (?:the )?(?:left|right|top|bottom)\b", "", text)
    offered = [
        way for way, words in DIRECTION_PATTERNS.items() if re.search(rf"\b(?:{words})\b", text)
    ]
    if not re.search(r"\b(?:which|what|where|how|direction|or)\b", text):
        holds = any(set(offered) <= set(ways) for ways in moves)
        return "yes" if holds != bool(re.search(r"\b(?:still|stationary)\b", text)) else "no"
    if not moves:
        return "it does not move"
    answers = [" and ".join([w for w in ways if w in offered] or ways) for ways in moves]
    return answers[0] if len(set(answers)) == 1 else ", then ".join(answers[:MAX_NAMED_TRACKS])


def _motion_directions(track: ObjectTrack, size: tuple[int, int]) -> list[str]:
    """From where it was first seen to the farthest that it got. Empty if it stayed."""
    boxes = track_boxes(track)
    centres, extent = (boxes[:, :2] + boxes[:, 2:]) / 2, float(np.sqrt(np.median(box_areas(boxes))))
    shifts = centres - centres[0]
    dx, dy = shifts[np.linalg.norm(shifts, axis=1).argmax()].tolist()
    least = max(MIN_SHIFT * extent, DIAGONAL_RATIO * max(abs(dx), abs(dy)))
    steps = ((abs(dx), "right" if dx > 0 else "left"), (abs(dy), "down" if dy > 0 else "up"))
    ways = [way for length, way in sorted(steps, reverse=True) if length >= least]
    # A box that the picture's edge cuts says nothing about the thing's size.
    whole = boxes[
        (boxes[:, :2] > 2).all(axis=1) & (boxes[:, 2:] < np.subtract(size, 2)).all(axis=1)
    ]
    if len(whole) > 1:
        growth = (whole[-1, 2:] - whole[-1, :2] + 1) / (whole[0, 2:] - whole[0, :2] + 1)
        ways += [TOWARD_CAMERA] if growth.min() ** 2 > MIN_AREA_GROWTH else []
        ways += [AWAY_FROM_CAMERA] if growth.max() ** -2 > MIN_AREA_GROWTH else []
    return ways


def _format_directions(ways: list[str]) -> str:
    return " and ".join(f"to the {way}" if way in ("left", "right") else way for way in ways)


def _extend_track(track: ObjectTrack, tracks: VideoTracks) -> ObjectTrack:
    """A thing that was not seen to move, yet came or went, is followed from there by its looks."""
    video, looks, seen = tracks.video, tracks.frames, dict(track.observations)
    if not video.fps or _motion_directions(track, video.size):
        return track
    reach = max(1, round(EXTENSION_SECONDS * video.fps))
    before = max((f for f in looks if f < track.first_frame), default=track.first_frame)
    after = min((f for f in looks if f > track.last_frame), default=track.last_frame)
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
        for frame in frames:  # once it is lost, or leaps, the patch is on something else
            if frame not in found or math.dist(found[frame].box[:2], box[:2]) > MAX_JUMP * size:
                break
            seen[frame], box = found[frame], found[frame].box
    return replace(track, observations=dict(sorted(seen.items())))


async def _track_any_motion(watch: VideoContext) -> VideoTracks | None:
    """For a thing that the detector does not know or find. The question presumes that it moves."""
    label, frames = next(iter(watch.query.objects), "object"), watch.searched_frames
    searches = await asyncio.to_thread(detect_motion, watch.video.get_frames(frames), label)
    if searches is None or not (tracks := associate_detections(watch.video, frames, searches)):
        return None
    if watch.query.objects:
        doubt = f"No detector found '{label}', so whatever moves in the picture was followed"
        watch.session.state.context.degrade("low_confidence", doubt)
    return tracks


MAX_TINY_MODEL_FRAMES = 3  # each takes it seconds
MAX_MODEL_FRAMES = 8
MAX_MOMENTS = 32
NUMBERED_VIDEO = re.compile(
    rf"\b(?:the )?(?:{VIDEO_NOUN} (\d{{1,3}})\b(?! ?(?:s\b|sec|min|[:.]\d))"
    rf"|({'|'.join(ORDINALS)}|last) {VIDEO_NOUN}\b)",
    re.IGNORECASE,
)


class VideoHandler:
    """Leaves a few frames and a question without times on the bench, for the routes of pictures."""

    def __init__(self, bench: ToolSession, videos: Sequence[Video], question: str) -> None:
        self._session = bench
        key_frames = {frame for video in videos for frame in video.frames}
        self._still_images = [
            picture for picture in bench.latest_images if picture.image not in key_frames
        ]
        named = {_video_index(match, len(videos)) for match in NUMBERED_VIDEO.finditer(question)}
        question = NUMBERED_VIDEO.sub("the video", question)
        self._videos = []
        for at, video in enumerate(videos):
            if at in named or not named & set(range(len(videos))):
                name = f"video {at + 1}" if len(videos) > 1 else "the video"
                timing = TimeReferences.parse(question, video)
                timing = replace(timing, moments=timing.moments[:MAX_MOMENTS])
                self._videos.append(
                    VideoContext(
                        bench, video, name, timing, VideoQuery.parse(timing.remaining_text)
                    )
                )
        bench.query = self._videos[0].query.image_query

    @property
    def sampling_note(self) -> str:
        clips = (
            f"{pluralize(watch.video.total_frames, 'frame')}"
            + (f", {watch.video.duration:.1f} s" if watch.video.duration else "")
            for watch in self._videos
        )
        return f"Using the guided strategy over sampled frames of the video ({'; '.join(clips)})"

    def simplified_question(self, *, with_frames: bool) -> str:
        """It does sums with a question's times, and babbles if pictures are called a video."""
        question = self._videos[0].times.remaining_text
        if not with_frames:
            return question
        return re.sub(rf"(?i)\b(the|this) {VIDEO_NOUN}\b", r"\1 image", question)

    async def choose_frames(self) -> None:
        """Those at the moments named, or else a few from all over."""
        profile, watches = self._session.state.profile, self._videos
        most = MAX_TINY_MODEL_FRAMES if profile.brief else MAX_MODEL_FRAMES
        each = max(1, min(most, profile.max_images - len(self._still_images)) // len(watches))
        pictures: list[ImagePart] = []
        for watch in watches:
            frames = [watch.index_at(moment) for moment in watch.times.moments]
            # The first and last frames are often blank, so each is the middle of its share.
            frames = (
                frames
                or sample_evenly(watch.frames_in_range, 2 * each + 1)[1::2]
                or list(watch.frames_in_range)
            )
            await asyncio.to_thread(watch.video.get_frames(frames)[0].pixels)
            pictures += watch.register_frames(frames)
        self._session.images = list(dict.fromkeys([*self._still_images, *pictures]))

    async def gather(self) -> list[GuidedFinding] | None:
        """None leaves the question to the routes of pictures."""
        found = [await self._dispatch(watch) for watch in self._videos]
        findings = [finding for finding in found if finding]
        if len(self._videos) > 1 or self._still_images:  # no one of them has the whole answer
            findings = [
                GuidedFinding(
                    f"In {watch.name}: {finding.facts}",
                    finding.conclusive and len(findings) == len(found) and not self._still_images,
                )
                for watch, finding in zip(self._videos, found, strict=True)
                if finding
            ]
        # Counted as pictures, several frames would add one thing up several times.
        is_ours = self._videos[0].query.kind != "other" and len(self._session.images) > 1
        return findings if findings or is_ours else None

    async def _dispatch(self, watch: VideoContext) -> GuidedFinding | None:
        asking, timing = watch.query, watch.times
        earliest = timing.window[0] if timing.window else max(timing.moments, default=0)
        if asking.kind == "length" or earliest > watch.end + 0.5:
            return _handle_length(watch, earliest)
        if asking.kind == "motion":
            return await handle_motion(watch)
        if asking.kind == "camera" and CameraTrajectoryTool.name in self._session.state.toolbox:
            return await _handle_video_camera(watch)
        if not asking.objects:
            return None
        if asking.kind in ("when", "which"):
            return await handle_event(watch)
        if asking.kind not in ("count", "exists"):
            return None
        is_about_a_stretch = not timing.moments or (timing.window and asking.change)
        if is_about_a_stretch:
            return await (handle_video_count if asking.kind == "count" else handle_video_exists)(
                watch
            )
        is_one_picture = len(self._session.images) == len(timing.moments) == 1
        return None if is_one_picture else await handle_count_at_times(watch)


def _handle_length(watch: VideoContext, asked: float) -> GuidedFinding | None:
    if watch.video.duration is None:
        return None
    length = watch.format_time(watch.end)
    if watch.query.kind == "length":
        return GuidedFinding(
            f"The length of {watch.name} is {length}. {CONCLUSION_TEMPLATE.format(length)}", True
        )
    problem = f"There is no frame at {watch.format_time(asked)}: {watch.name} ends at {length}"
    watch.session.state.context.degrade("past_the_end", problem)
    return GuidedFinding(
        f"{problem}. {CONCLUSION_TEMPLATE.format(f'the video ends at {length}')}", True
    )


async def _handle_video_camera(watch: VideoContext) -> GuidedFinding | None:
    bench, shown = watch.session, watch.session.images
    bench.images = watch.register_frames(sample_evenly(watch.frames_in_range, MAX_MODEL_FRAMES))
    try:
        return await image.handle_camera(bench, ()) if len(bench.images) > 1 else None
    finally:
        bench.images = shown


def _video_index(match: re.Match[str], videos: int) -> int:
    if match[1]:
        return int(match[1]) - 1
    return videos - 1 if match[2].lower() == "last" else ORDINALS.index(match[2].lower())
