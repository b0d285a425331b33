"""Handlers for questions about videos: counts, presence, events and direction of motion."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from openvlharness.agents.guided.image import handle_camera
from openvlharness.agents.guided.query import Query
from openvlharness.agents.guided.recordings import ABOUT_SPEECH, handle_screen_text, handle_speech
from openvlharness.agents.guided.session import GuidedFinding, ToolSession
from openvlharness.agents.guided.video_query import MotionQuery, VideoQuery, parse_video_queries
from openvlharness.agents.guided.video_tracks import VideoContext, name_track, select_tracks
from openvlharness.backends.tracking import associate_detections, detect_motion, track_template
from openvlharness.base.text import pluralize
from openvlharness.media.geometry import as_boxes, box_areas
from openvlharness.media.video import ObjectTrack, Video, VideoTracks, sample_evenly
from openvlharness.models.types import ImagePart
from openvlharness.tools.camera import CameraTrajectoryTool
from openvlharness.trajectory.sources import Source, weakest_basis

MAX_TINY_MODEL_FRAMES = 3  # each frame costs a tiny model seconds
MAX_MODEL_FRAMES = 8

NEIGHBOR_SECONDS = 0.4
EVENT_PRECISION_SECONDS = 0.2
MAX_BISECTION_STEPS = 10
EVENT_VERBS = {"arrives": "appears", "leaves": "leaves", "returns": "comes back"}

MIN_SHIFT = 0.2  # as a fraction of the object's size
DIAGONAL_RATIO = 0.6  # the smaller shift is named too if it is this fraction of the larger
MIN_AREA_GROWTH = 1.8
EXTENSION_SECONDS, EXTENSION_FPS, MAX_EXTENSION_FRAMES = 0.6, 10, 24
MAX_JUMP = 1.0  # between consecutive frames, as a fraction of the object's size
MAX_NAMED_TRACKS = 6


@dataclass(frozen=True)
class VideoHandler:
    """Answers one question about one or more videos, by dispatching on the question's kind."""

    clips: Sequence[VideoContext]
    still_images: Sequence[ImagePart]
    """The images that were given along with the videos."""
    query: Query
    """The question without its times, about a few of the frames: the input for the image routes."""
    question: str
    """The question as it was asked."""

    @classmethod
    async def create(
        cls,
        session: ToolSession,
        question: str,
        videos: Sequence[Video],
        images: Sequence[ImagePart],
    ) -> VideoHandler:
        """Parse the question and choose the frames to show. `images` may include key frames."""
        clips = [
            VideoContext(
                session=session,
                video=videos[index],
                name=f"video {index + 1}" if len(videos) > 1 else "the video",
                query=query,
            )
            for index, query in parse_video_queries(question, videos).items()
        ]
        key_frames = {frame for video in videos for frame in video.frames}
        stills = [part for part in images if part.image not in key_frames]
        profile = session.state.profile
        limit = MAX_TINY_MODEL_FRAMES if profile.brief else MAX_MODEL_FRAMES
        per_video = max(1, min(limit, profile.max_images - len(stills)) // len(clips))
        frames = [part for clip in clips for part in await _choose_frames(clip, per_video)]
        parts = tuple(dict.fromkeys([*stills, *frames]))
        return cls(clips, stills, replace(clips[0].query.image_query, images=parts), question)

    @property
    def sampling_note(self) -> str:
        """The note that tells the user that only sampled frames are looked at."""
        sizes = (
            pluralize(clip.video.total_frames, "frame")
            + (f", {clip.video.duration:.1f} s" if clip.video.duration else "")
            for clip in self.clips
        )
        return f"Using the guided strategy over sampled frames of the video ({'; '.join(sizes)})"

    async def gather(self) -> list[GuidedFinding] | None:
        """Return a finding for each video that has one, or None to use the image routes instead."""
        results = [(clip, await self._dispatch(clip)) for clip in self.clips]
        findings = [finding for _, finding in results if finding]
        if len(self.clips) > 1 or self.still_images:  # no single finding is the whole answer
            complete = len(findings) == len(results) and not self.still_images
            findings = [
                GuidedFinding(
                    f"In {clip.name}: {f.facts}", replaces_image=bool(f.derived) and complete
                )
                for clip, f in results
                if f
            ]
        # The image routes would count the same object once in each frame.
        needs_tracking = self.clips[0].query.kind != "other" and len(self.query.images) > 1
        return findings if findings or needs_tracking else None

    async def confirm(self, finding: GuidedFinding) -> GuidedFinding:
        """Leave a result from one frame `measured` only if the frames beside it agree.

        A detector that is sure of one frame often finds more or fewer a moment later.
        """
        (clip, *_), derived = self.clips, finding.derived
        if not (derived and derived.basis == "measured" and clip.video.fps):
            return finding
        moment = self.query.images[0].image.origin.seconds or 0
        moments = np.clip(moment + np.array([-1, 0, 1]) * NEIGHBOR_SECONDS, 0, clip.end)
        for phrase in clip.query.objects:
            found = await clip.detect(phrase, list(dict.fromkeys(map(clip.index_at, moments))))
            if len({len(each) for each in found or ()}) > 1:
                doubt = f"{derived.explanation}, but the frames beside it give another count"
                return replace(
                    finding, derived=replace(derived, basis="unchecked", explanation=doubt)
                )
        return finding

    async def _dispatch(self, clip: VideoContext) -> GuidedFinding | None:
        query, times = clip.query, clip.query.times
        needed_time = times.window[0] if times.window else max(times.moments, default=0)
        if query.kind == "length" or needed_time > clip.end + 0.5:
            return _handle_length(clip, needed_time)
        if finding := await self._from_words(clip):
            return finding
        if query.kind == "camera" and CameraTrajectoryTool.name in clip.session.state.toolbox:
            return await _handle_video_camera(clip)
        if query.has_truncated_object:
            return None
        if query.kind == "motion":
            return await handle_motion(clip)
        if not query.objects or query.kind not in ("when", "which", "count", "exists"):
            return None
        if query.kind in ("when", "which"):
            return await handle_event(clip)
        if not times.moments or (times.window and query.change):
            handler = handle_video_count if query.kind == "count" else handle_video_exists
            return await handler(clip)
        is_one_image = len(self.query.images) == len(times.moments) == 1
        return None if is_one_image else await handle_count_at_times(clip)

    async def _from_words(self, clip: VideoContext) -> GuidedFinding | None:
        """Answer from speech or from text on screen, unless the question is about objects."""
        is_open = clip.query.kind == "other"
        if not (is_open or ABOUT_SPEECH.search(self.question) or not clip.video.has_pictures):
            return None
        heard = await handle_speech(clip.session, self.question, clip.video)
        if (heard and heard.is_checked) or not (is_open and clip.video.has_pictures):
            return heard
        seen = await handle_screen_text(clip, self.question)
        return seen if seen and seen.is_checked else heard or seen


async def _choose_frames(clip: VideoContext, count: int) -> list[ImagePart]:
    """Return the frames at the moments that the question names, or else `count` spread evenly."""
    if not clip.video.has_pictures:
        return []
    indices = (
        [clip.index_at(moment) for moment in clip.query.times.moments]
        # The first and last frames are often blank, so take the middle of each equal segment.
        or sample_evenly(clip.frames_in_range, 2 * count + 1)[1::2]
        or list(clip.frames_in_range)
    )
    await asyncio.to_thread(clip.video.get_frames(indices)[0].pixels)
    return clip.register_frames(indices)


def _handle_length(clip: VideoContext, needed_time: float) -> GuidedFinding | None:
    """State the video's length, for a question about it or about a time after the end."""
    if clip.video.duration is None:
        return None
    length = clip.format_time(clip.end)
    if clip.query.kind == "length":
        facts = f"The length of {clip.name} is {length}."
        return GuidedFinding.concluding(
            facts, length, "measured", [Source(clip.video.frame(0).file)]
        )
    problem = f"There is no frame at {clip.format_time(needed_time)}: {clip.name} ends at {length}"
    clip.session.state.context.degrade("past_the_end", problem)
    return GuidedFinding.concluding(f"{problem}.", f"the video ends at {length}")


async def _handle_video_camera(clip: VideoContext) -> GuidedFinding | None:
    frames = clip.register_frames(sample_evenly(clip.frames_in_range, MAX_MODEL_FRAMES))
    query = replace(clip.query.image_query, images=tuple(frames))
    return await handle_camera(clip.session, query) if len(frames) > 1 else None


async def handle_count_at_times(clip: VideoContext) -> GuidedFinding | None:
    """Count one kind of object at each moment that the question names, and compare the counts."""
    query, image_query, moments = clip.query, clip.query.image_query, clip.query.times.moments
    phrase, frames = query.objects[0], [clip.index_at(moment) for moment in moments]
    if len(query.objects) > 1:
        return None
    if (searches := await clip.detect(phrase, frames, query.conditions)) is None:
        return None
    counts = [len(found) for found in searches]
    unchecked = any(found.unchecked and len(found) for found in searches)
    name = _qualify(clip, phrase, unchecked)
    facts = " ".join(
        f"The number of {name} at {clip.format_time(moment)} is {count}."
        for moment, count in zip(moments, counts, strict=True)
    )
    numbers = _join_with_and([str(count) for count in counts])
    if unchecked or not image_query.is_unconditional():
        state = clip.session.state
        if state.profile.evidence_with_image or query.kind == "exists":
            return GuidedFinding(f"{facts} The numbers are {numbers}.")
        # A tiny model gives one number for several images, so it cannot check the condition.
        warning = f"All that was found for '{phrase}' is counted; nothing else about it was checked"
        state.context.degrade("unchecked", warning)
    margin = image_query.comparison * (counts[0] - counts[-1])
    if query.kind == "exists":
        answer = _join_with_and(["yes" if count else "no" for count in counts])
    elif query.change == "leaves":
        answer = str(max(0, counts[0] - counts[-1]))
    elif not image_query.comparison:
        answer = numbers
    elif "many" in image_query.words:
        answer = str(abs(margin))
    elif query.offers_choice:
        answer = f"at {clip.format_time(moments[0 if margin > 0 else -1])}" if margin else "neither"
    else:
        answer = "Yes" if margin > 0 else "No"
    sources = [Source.in_image(found.image, one.box) for found in searches for one in found]
    return GuidedFinding.concluding(facts, answer, sources=sources)


async def handle_video_count(clip: VideoContext) -> GuidedFinding | None:
    """Count tracked objects in a time range: all of them, those that leave, or the most at once."""
    query, sentences, counts, any_unchecked = clip.query, [], [], False
    searches: list[VideoTracks] = []
    for phrase in query.objects:
        if (tracks := await clip.track(phrase)) is None:
            return None
        await clip.record(tracks)
        searches.append(tracks)
        any_unchecked |= (unchecked := bool(tracks.unchecked and len(tracks)))
        name = _qualify(clip, phrase, unchecked)
        if query.simultaneous:
            counts.append(max(len(tracks.detections_at(frame)) for frame in tracks.frames))
            subject = f"The largest number of {name} seen at once"
        elif query.change == "leaves":
            counts.append(_count_departures(tracks))
            subject = f"The number of {name} that leave the picture"
        else:
            counts.append(len(tracks))
            subject = f"The number of different {name}"
        sentences.append(f"{subject} in {clip.range_name} is {counts[-1]}.")
    clip.warn_if_sparse()
    conclusive = not any_unchecked and query.image_query.is_unconditional()
    asks_total = not (
        query.image_query.comparison or {"each", "which"} & {*query.image_query.words}
    )
    conclusion = str(sum(counts)) if conclusive and asks_total else ""
    sentences += [f"But {each.unreliable}." for each in searches if each.unreliable]
    basis = weakest_basis(map(clip.basis, searches))
    sources = [source for each in searches for source in clip.sources(each)]
    return GuidedFinding.concluding(" ".join(sentences), conclusion, basis, sources)


async def handle_video_exists(clip: VideoContext) -> GuidedFinding | None:
    """Check whether each object is ever seen, or ever leaves, stopping at the first evidence."""
    query, sentences, present, any_unchecked = clip.query.image_query, [], [], False
    leaving, sources = clip.query.change == "leaves", list[Source]()
    count = _count_departures if leaving else len
    for phrase in query.objects:
        if (tracks := await clip.track(phrase, until=count)) is None:
            return None
        present.append(bool(count(tracks)))
        sources += clip.sources(tracks)
        any_unchecked |= (unchecked := bool(tracks.unchecked and len(tracks)))
        if leaving:
            subject = phrase if present[-1] else f"no {phrase}"
            sentences.append(f"{clip.range_name} shows {subject} leaving.")
        elif present[-1]:
            when = clip.format_time(clip.seconds(tracks.tracks[0].first_frame))
            sentences.append(f"{clip.name} shows {_qualify(clip, phrase, unchecked)} at {when}.")
        else:
            sentences.append(f"{clip.range_name} shows no {_qualify(clip, phrase, False)}.")
    if not all(present):
        clip.warn_if_sparse()
    is_verified = not any_unchecked and query.is_unconditional()
    conclusive = not query.negated and (is_verified or not any(present))
    holds = any(present) if "or" in query.words else all(present)
    if conclusive:
        return GuidedFinding.concluding(
            _join_sentences(sentences), "Yes" if holds else "No", sources=sources
        )
    # A tiny model would take "there is a car" as proof of "there is a parked car".
    is_usable = clip.session.state.profile.evidence_with_image
    return GuidedFinding(_join_sentences(sentences)) if is_usable else None


def _qualify(clip: VideoContext, phrase: str, unchecked: bool) -> str:
    """Add to a phrase the conditions that were checked, or that some of it was not."""
    notes = ("of any kind",) if unchecked else clip.query.conditions
    return f"{phrase} ({', '.join(notes)})" if notes else phrase


def _join_sentences(sentences: Iterable[str]) -> str:
    return " ".join(sentence[0].upper() + sentence[1:] for sentence in sentences)


def _join_with_and(items: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))


def _count_departures(tracks: VideoTracks) -> int:
    """Count the tracked objects that are out of sight at some time after they were first seen."""
    return sum(
        any(f > track.first_frame and f not in track.observations for f in tracks.frames)
        for track in tracks.tracks
    )


@dataclass(frozen=True)
class _TrackEvent:
    """An object's arrival, departure or return, which happened between two searched frames."""

    before: int
    """The last frame before the event."""
    after: int
    """The first frame after it. Equal to `before` for an object that is there from the start."""
    track: ObjectTrack


async def handle_event(clip: VideoContext) -> GuidedFinding | None:
    """Find when an object appears, leaves or returns, or which one does so first or last.

    The two frames around the event are narrowed by bisection, and the time is the later one's, at
    which it is known to have happened.
    """
    query = clip.query
    phrase, verb = query.objects[0], EVENT_VERBS[query.change or "arrives"]
    extra_frames: list[int] = []

    def can_stop_tracking(so_far: VideoTracks) -> bool:
        """Whether the tracks so far hold the event, so that later frames need no search.

        Always false if the question picks an object by side or by a later place in the order,
        since that choice needs every track.
        """
        if query.side or query.nth or query.change == "returns":
            return False
        return _select_event(list(so_far.tracks), so_far, query) is not None

    for _ in range(MAX_BISECTION_STEPS + 1):  # each step halves the interval around the event
        found = await clip.track(phrase, extra_frames, can_stop_tracking, presumed=True)
        if found is None:
            return None
        tracks = found
        matching = select_tracks(tracks, query.side)
        if (event := _select_event(matching, tracks, query)) is None:
            break
        gap = clip.seconds(event.after) - clip.seconds(event.before)
        is_precise = gap <= EVENT_PRECISION_SECONDS or event.after == event.before + 1
        if is_precise or query.kind == "which":
            break
        extra_frames.append((event.before + event.after) // 2)
    await clip.record(tracks)
    clip.warn_if_sparse()
    if query.conditions and not matching:
        return GuidedFinding.concluding(
            f"No {_qualify(clip, phrase, False)} was found in {clip.range_name}.",
            "none was found",
            sources=clip.sources(tracks),
        )
    if event is None:
        fact = f"No {phrase} {verb} in {clip.range_name}."
        answer = "none" if query.kind == "which" else "never"
    else:
        name = name_track(event.track, tracks)
        if colors := query.color_choices:
            odds = {c: (await clip.judge(event.track, (c,))).probability for c in colors}
            name = f"the {max(odds, key=odds.__getitem__)} {phrase}"
        answer = f"at about {clip.format_time(clip.seconds(event.after))}"
        if event.before == event.after:
            answer = "from the start"
        fact = _join_sentences([f"{name} {verb} {answer}."])
        answer = name if query.kind == "which" else answer
    if tracks.unchecked and len(tracks):
        return GuidedFinding(f"{fact} The detector could not check: {tracks.unchecked}.")
    sources = clip.sources(tracks)
    if event:
        frame = event.after if event.after in event.track.observations else event.before
        sources.insert(
            0, Source.in_image(clip.video.frame(frame), event.track.observations[frame].box)
        )
    is_arrival = event and query.change in (None, "arrives")  # a miss looks like a departure
    return GuidedFinding.concluding(
        fact, answer, clip.basis(tracks) if is_arrival else "unchecked", sources
    )


def _select_event(
    matching: list[ObjectTrack], tracks: VideoTracks, query: VideoQuery
) -> _TrackEvent | None:
    """Return the event that the query asks about, among those of the matching tracks."""
    events = []
    for track in matching:
        if query.change in (None, "arrives"):
            before = tracks.frames[max(0, tracks.frames.index(track.first_frame) - 1)]
            events.append(_TrackEvent(before, track.first_frame, track))
            continue
        for before, after in pairwise(f for f in tracks.frames if f >= track.first_frame):
            was, now = before in track.observations, after in track.observations
            if was != now and now == (query.change == "returns"):
                events.append(_TrackEvent(before, after, track))
    events.sort(key=lambda event: event.after)
    nth = query.nth or 0
    return events[nth] if -len(events) <= nth < len(events) else None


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
        sentences = [f"{_join_with_and(names)} stayed in place."]
    facts = _join_sentences(sentences[:MAX_NAMED_TRACKS])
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
