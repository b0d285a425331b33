"""Object tracking for the guided strategy: sampling a video's frames, linking detections into
tracks, and selecting, naming and recording those tracks.
"""

from __future__ import annotations

import asyncio
import bisect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from openvlharness.agents.guided.selection import name_by_position, ordinal
from openvlharness.agents.guided.session import ToolSession
from openvlharness.agents.guided.video_query import VideoQuery
from openvlharness.backends.crop_check import ConditionVerdict, CropChecker, is_sure
from openvlharness.backends.frame_selection import FrameChoice, choose_frames
from openvlharness.backends.tracking import associate_detections, find_duplicate_frames
from openvlharness.base.text import pluralize
from openvlharness.media.detections import Detections
from openvlharness.media.draw import draw_tracks
from openvlharness.media.geometry import as_boxes
from openvlharness.media.video import ObjectTrack, Video, VideoTracks
from openvlharness.media.video_settings import DEFAULT_KEY_FRAMES
from openvlharness.models.types import ImagePart
from openvlharness.tools.base import Evidence
from openvlharness.tools.grounding import VisualGroundingTool, detections_layer
from openvlharness.trajectory.sources import Basis, Source

FRAME_SOURCE = "video_frame"
LINK_TRACKS_TOOL = "Link_Tracks"
CHECK_TOOL = "Check_Conditions"
MOMENT_MARGIN_SECONDS = 1.5  # searched before and after a moment, to see motion at it
MAX_FRAME_GAP_SECONDS = 2.0
SURE_SCORE = 0.98


@dataclass(kw_only=True)
class VideoContext:
    """One video together with the question about it: the input of every video handler.

    If the frames have no timestamps, frame indices take the place of seconds.
    """

    session: ToolSession
    video: Video
    name: str
    """How the evidence refers to the video: "the video" or "video 2"."""
    query: VideoQuery
    _detections: dict[str, dict[int, Detections]] = field(default_factory=dict)
    _choice: FrameChoice | None = None
    _verdicts: dict[object, ConditionVerdict] = field(default_factory=dict)

    @property
    def end(self) -> float:
        return self.video.duration or float(self.video.total_frames)

    def index_at(self, seconds: float) -> int:
        if self.video.duration is None:
            return min(int(seconds), self.video.total_frames - 1)
        return self.video.index_at(seconds)

    def seconds(self, index: int) -> float:
        return index if self.video.duration is None else self.video.seconds(index)

    def format_time(self, seconds: float) -> str:
        """Word a time for the evidence, as "3.5 seconds" or, without timestamps, "frame 3"."""
        if self.video.duration is None:
            return f"frame {self.index_at(seconds)}"
        return f"{round(seconds, 1):g} second{'' if round(seconds, 1) == 1 else 's'}"

    @property
    def frames_in_range(self) -> Sequence[int]:
        """The indices of the sampled frames in the time range that the question is about."""
        moments, indices = self.query.times.moments, self.video.indices
        if (window := self.query.times.window) is None and moments:
            window = min(moments) - MOMENT_MARGIN_SECONDS, max(moments) + MOMENT_MARGIN_SECONDS
        if window is None:
            return indices
        first, last = (self.index_at(max(0, seconds)) for seconds in window)
        inside = indices[bisect.bisect_left(indices, first) : bisect.bisect_right(indices, last)]
        return inside or [first]

    @property
    def range_name(self) -> str:
        """The evidence's name for the time range: "the video from 3 seconds to 9 seconds"."""
        if (window := self.query.times.window) is None:
            return self.name
        start, stop = self.format_time(window[0]), self.format_time(min(window[1], self.end))
        return f"{self.name} from {start} to {stop}"

    async def searched_frames(self) -> list[int]:
        """Return the frames to run the detector on: those in which something happens."""
        if self._choice is None:
            budget = max(2, self.video.settings.key_frames or DEFAULT_KEY_FRAMES)
            self._choice = await asyncio.to_thread(
                choose_frames, self.video, self.frames_in_range, budget
            )
        return self._choice.frames

    def sources(self, tracks: VideoTracks) -> list[Source]:
        """Return where each track starts, and then every frame that was searched."""
        starts = (
            (track.first_frame, track.observations[track.first_frame].box)
            for track in tracks.tracks
        )
        boxes = [Source.in_image(self.video.frame(frame), box) for frame, box in starts]
        return [*boxes, *map(Source.in_image, self.video.get_frames(tracks.frames))]

    def basis(self, tracks: VideoTracks) -> Basis:
        """Return `measured` if nothing suggests that the tracks are not the individuals."""
        is_clear = all(
            sum(each.score >= SURE_SCORE for each in track.observations.values()) > 1
            for track in tracks.tracks
        )
        is_judged = all(is_sure(verdict.probability) for verdict in self._verdicts.values())
        has_doubt = tracks.unreliable or tracks.unchecked or self._is_sparse
        return (
            "measured" if len(tracks) and is_clear and is_judged and not has_doubt else "unchecked"
        )

    @property
    def _is_sparse(self) -> bool:
        return bool(self._choice and self._choice.longest_gap > MAX_FRAME_GAP_SECONDS)

    def register_frames(self, indices: Sequence[int]) -> list[ImagePart]:
        """Add frames to the image memory, so that they have handles that tools accept."""
        context, parts = self.session.state.context, []
        for index, image in zip(indices, self.video.get_frames(indices), strict=True):
            if (handle := context.memory.images.handle_of(image)) is None:
                handle = context.memory.images.add(image, FRAME_SOURCE)
                context.record_image(image, handle, FRAME_SOURCE)
            place = f"{self.name} at {self.format_time(self.seconds(index))}"
            parts.append(ImagePart(image, handle, f"{place[0].upper()}{place[1:]}:"))
            self.session.frame_names[handle] = place
        return parts

    async def detect(
        self, phrase: str, indices: Sequence[int], conditions: Sequence[str] = ()
    ) -> list[Detections] | None:
        """Detect a phrase in each of the given frames.

        Returns None if the detector is off, fails or does not know the phrase.
        """
        if VisualGroundingTool.name not in self.session.state.toolbox:
            return None
        searches = []
        for part in self.register_frames(indices):
            if not (found := await self.session.detect([phrase], part, conditions)):
                return None
            searches += found
        return searches

    async def track(
        self,
        phrase: str,
        extra_frames: Sequence[int] = (),
        until: Callable[[VideoTracks], object] | None = None,
        *,
        presumed: bool = False,
    ) -> VideoTracks | None:
        """Track a phrase by detection, through the searched frames and `extra_frames`.

        Stops early once `until` accepts the tracks so far. The detector runs only once on frames
        that look the same. Only the objects that meet the query's conditions are returned, and
        None if detection fails. If the question has `presumed` such an object and none passes,
        the likeliest is taken, unless it surely fails.
        """
        conditions = self.query.conditions
        detections = self._detections.setdefault(phrase, {})

        def current_tracks() -> VideoTracks:
            searched = sorted(detections)
            return associate_detections(self.video, searched, [detections[f] for f in searched])

        frames = sorted({*await self.searched_frames(), *extra_frames} - set(detections))
        images = self.video.get_frames(frames)
        for index, original in enumerate(await asyncio.to_thread(find_duplicate_frames, images)):
            frame = frames[index]
            if original != index:
                detections[frame] = replace(detections[frames[original]], image=images[index])
            elif found := await self.detect(phrase, [frame]):
                detections[frame] = found[0]
                if until and not conditions and until(current_tracks()):
                    break
            else:
                return None
        tracks = await self.session.load_matcher().regroup(
            current_tracks(), self.session.state.context
        )
        if not conditions:
            return tracks
        odds = [(await self.judge(track, conditions)).probability for track in tracks.tracks]
        passed = [track for track, p in zip(tracks.tracks, odds, strict=True) if p > 0.5]
        if presumed and odds and not passed and not is_sure(max(odds)):
            passed = [tracks.tracks[int(np.argmax(odds))]]
        return replace(tracks, tracks=tuple(passed))

    async def judge(self, track: ObjectTrack, conditions: tuple[str, ...]) -> ConditionVerdict:
        """Judge conditions on a tracked object's most typical crop, and record the verdict."""
        frame = track.typical_frame
        box, state = track.observations[frame].box, self.session.state
        if (key := (frame, box, conditions)) not in self._verdicts:
            (part,) = self.register_frames([frame])
            found = Detections(
                part.image, ", ".join(conditions), as_boxes(box), np.ones(1), (track.label,)
            )
            (verdict,) = await CropChecker(state.model).judge_all(found, conditions, state.context)
            labelled = replace(found, labels=(verdict.label,))
            layer = detections_layer(labelled, "objects" if verdict.passed else "rejected")
            await self.session.record(
                CHECK_TOOL, found.query, Evidence(verdict.label, layers=[layer])
            )
            self._verdicts[key] = verdict
        return self._verdicts[key]

    async def record(self, tracks: VideoTracks) -> None:
        """Record tracks in the trajectory as a tool call, so that reports show them."""
        if not len(tracks):
            return
        lines = [
            f"{track.id}: seen from {self.format_time(self.seconds(track.first_frame))} "
            f"to {self.format_time(self.seconds(track.last_frame))}"
            for track in tracks.tracks
        ]
        rows = [
            {"id": track.id, "frame": frame, "box": [round(side, 1) for side in observation.box]}
            for track in tracks.tracks
            for frame, observation in track.observations.items()
        ]
        summary = f"{pluralize(len(tracks), 'track')} in {pluralize(len(tracks.frames), 'frame')}"
        data = {"model_id": tracks.model, "frames": list(tracks.frames), "sightings": rows}
        images = [draw_tracks(tracks)]
        evidence = Evidence("\n".join(lines), images=images, summary=summary, data=data)
        await self.session.record(LINK_TRACKS_TOOL, tracks.tracks[0].label, evidence)

    def warn_if_sparse(self) -> None:
        """Warn if the searched frames are so far apart that objects may be missed between them."""
        if self._choice and self._is_sparse:
            gap = math.ceil(self._choice.longest_gap)
            self.session.state.context.degrade(
                "frames_sparse",
                f"The frames searched are up to {gap} s apart, so things between them are "
                "missed; name a stretch of the video in the question, or raise video.key_frames",
            )


def select_tracks(tracks: VideoTracks, side: str) -> list[ObjectTrack]:
    """Return the track on a side, if one is named, or else all of them, in order of arrival."""
    if not (side and len(tracks)):
        return list(tracks.tracks)
    row = sorted(tracks.tracks, key=_median_x)
    return [row[{"left": 0, "right": -1}.get(side, len(row) // 2)]]


def name_track(track: ObjectTrack, tracks: VideoTracks) -> str:
    """Name a tracked object for the evidence, such as "the left bottle" or "the second car".

    Objects that appear together are named by position, and others by order of appearance.
    """
    noun = "one" if track.label.endswith("s") else track.label
    row = sorted((t for t in tracks.tracks if t.first_frame == track.first_frame), key=_median_x)
    if len(tracks) == 1:
        return f"the {track.label}"
    if len(row) == 1:
        return f"the {ordinal(tracks.tracks.index(track))} {noun}"
    return name_by_position(row.index(track), len(row), noun)


def join_sentences(sentences: Iterable[str]) -> str:
    return " ".join(sentence[0].upper() + sentence[1:] for sentence in sentences)


def join_with_and(items: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))


def _median_x(track: ObjectTrack) -> float:
    return float(np.median(track.boxes[:, ::2].mean(axis=1)))
