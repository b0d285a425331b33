"""Questions about videos: choosing the frames to show, and the handler for each kind."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from openvlharness.agents.guided.image import handle_camera
from openvlharness.agents.guided.query import Query
from openvlharness.agents.guided.recordings import ABOUT_SPEECH, handle_screen_text, handle_speech
from openvlharness.agents.guided.session import GuidedFinding, ToolSession
from openvlharness.agents.guided.video_motion import handle_motion
from openvlharness.agents.guided.video_objects import (
    handle_count_at_times,
    handle_event,
    handle_video_count,
    handle_video_exists,
)
from openvlharness.agents.guided.video_query import parse_video_queries
from openvlharness.agents.guided.video_tracks import VideoContext
from openvlharness.base.text import pluralize
from openvlharness.media.video import Video, sample_evenly
from openvlharness.models.types import ImagePart
from openvlharness.tools.camera import CameraTrajectoryTool
from openvlharness.trajectory.sources import Source

MAX_TINY_MODEL_FRAMES = 3  # each frame costs a tiny model seconds
MAX_MODEL_FRAMES = 8
NEIGHBOR_SECONDS = 0.4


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
