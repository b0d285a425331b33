"""Handlers for questions about the objects in a video: how many, whether, and when."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

from openvlharness.agents.guided.session import GuidedFinding
from openvlharness.agents.guided.video_query import VideoQuery
from openvlharness.agents.guided.video_tracks import (
    VideoContext,
    join_sentences,
    join_with_and,
    name_track,
    select_tracks,
)
from openvlharness.media.video import ObjectTrack, VideoTracks
from openvlharness.trajectory.sources import Source, weakest_basis

EVENT_PRECISION_SECONDS = 0.2
MAX_BISECTION_STEPS = 10
EVENT_VERBS = {"arrives": "appears", "leaves": "leaves", "returns": "comes back"}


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
    numbers = join_with_and([str(count) for count in counts])
    if unchecked or not image_query.is_unconditional():
        state = clip.session.state
        if state.profile.evidence_with_image or query.kind == "exists":
            return GuidedFinding(f"{facts} The numbers are {numbers}.")
        # A tiny model gives one number for several images, so it cannot check the condition.
        warning = f"All that was found for '{phrase}' is counted; nothing else about it was checked"
        state.context.degrade("unchecked", warning)
    margin = image_query.comparison * (counts[0] - counts[-1])
    if query.kind == "exists":
        answer = join_with_and(["yes" if count else "no" for count in counts])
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
            join_sentences(sentences), "Yes" if holds else "No", sources=sources
        )
    # A tiny model would take "there is a car" as proof of "there is a parked car".
    is_usable = clip.session.state.profile.evidence_with_image
    return GuidedFinding(join_sentences(sentences)) if is_usable else None


def _qualify(clip: VideoContext, phrase: str, unchecked: bool) -> str:
    """Add to a phrase the conditions that were checked, or that some of it was not."""
    notes = ("of any kind",) if unchecked else clip.query.conditions
    return f"{phrase} ({', '.join(notes)})" if notes else phrase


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
        fact = join_sentences([f"{name} {verb} {answer}."])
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
