"""A video under one question: sampling its frames, tracking objects through them, and selecting,
naming and recording the tracks.
"""

from __future__ import annotations

import asyncio
import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import orjson

from openvlharness.agents.guided.image import ToolSession
from openvlharness.agents.guided.video_query import TimeReferences, VideoQuery
from openvlharness.backends.tracking import (
    associate_detections,
    find_duplicate_frames,
    subsample_frames,
)
from openvlharness.base.numbers import ORDINALS
from openvlharness.base.text import pluralize
from openvlharness.context import Context
from openvlharness.media.detections import Detections
from openvlharness.media.draw import draw_tracks
from openvlharness.media.geometry import Boxes, as_boxes, iou
from openvlharness.media.video import ObjectTrack, Video, VideoTracks
from openvlharness.media.video_settings import DEFAULT_KEY_FRAMES
from openvlharness.models.types import ImagePart
from openvlharness.tools.base import Evidence, InternalTool, Toolbox
from openvlharness.tools.grounding import VisualGroundingTool
from openvlharness.trajectory.events import ToolCall

FRAME_SOURCE = "video_frame"
MOMENT_MARGIN_SECONDS = 1.5  # seconds each way, to see what is going on at it
MAX_FRAME_GAP_SECONDS = 2.0


@dataclass
class VideoContext:
    """`name` is what the evidence calls the video. In untimed frames, a "second" is an index."""

    session: ToolSession
    video: Video
    name: str
    times: TimeReferences
    query: VideoQuery
    _detections: dict[str, dict[int, Detections]] = field(default_factory=dict)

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
        if self.video.duration is None:
            return f"frame {self.index_at(seconds)}"
        return f"{round(seconds, 1):g} second{'' if round(seconds, 1) == 1 else 's'}"

    @property
    def frames_in_range(self) -> Sequence[int]:
        """The sampled frames of the stretch that the question is about."""
        moments, indices = self.times.moments, self.video.indices
        if (window := self.times.window) is None and moments:
            window = min(moments) - MOMENT_MARGIN_SECONDS, max(moments) + MOMENT_MARGIN_SECONDS
        if window is None:
            return indices
        first, last = (self.index_at(max(0, seconds)) for seconds in window)
        inside = indices[bisect.bisect_left(indices, first) : bisect.bisect_right(indices, last)]
        return inside or [first]

    @property
    def range_name(self) -> str:
        if (window := self.times.window) is None:
            return self.name
        return f"{self.name} from {self.format_time(window[0])} to {self.format_time(min(window[1], self.end))}"

    @property
    def searched_frames(self) -> list[int]:
        most = max(2, self.video.settings.key_frames or DEFAULT_KEY_FRAMES)
        return subsample_frames(self.video, self.frames_in_range, max_frames=most)

    def register_frames(self, indices: Sequence[int]) -> list[ImagePart]:
        """Frames with handles, so that tools can be called on them."""
        context, pictures = self.session.state.context, []
        for index, image in zip(indices, self.video.get_frames(indices), strict=True):
            if (handle := context.memory.images.handle_of(image)) is None:
                handle = context.memory.images.add(image, FRAME_SOURCE)
                context.record_image(image, handle, FRAME_SOURCE)
            place = f"{self.name} at {self.format_time(self.seconds(index))}"
            pictures.append(ImagePart(image, handle, f"{place[0].upper()}{place[1:]}:"))
            self.session.frame_names[handle] = place
        return pictures

    async def detect(self, phrase: str, indices: Sequence[int]) -> list[Detections] | None:
        """None if the detector is off, fails or does not know the phrase."""
        if VisualGroundingTool.name not in self.session.state.toolbox:
            return None
        searches = []
        for picture in self.register_frames(indices):
            if not (found := await self.session.detect([phrase], picture)):
                return None
            searches += found
        return searches

    async def track(
        self,
        phrase: str,
        extra_frames: Sequence[int] = (),
        until: Callable[[VideoTracks], object] | None = None,
    ) -> VideoTracks | None:
        """Through the stretch asked about and `also`, or `until` the tracks so far are enough.

        A still scene is searched only once.
        """
        looks = self._detections.setdefault(phrase, {})

        def so_far() -> VideoTracks:
            return associate_detections(
                self.video, sorted(looks), [looks[f] for f in sorted(looks)]
            )

        frames = sorted({*self.searched_frames, *extra_frames} - set(looks))
        images = self.video.get_frames(frames)
        for at, like in enumerate(await asyncio.to_thread(find_duplicate_frames, images)):
            if like != at:
                looks[frames[at]] = replace(looks[frames[like]], image=images[at])
            elif found := await self.detect(phrase, [frames[at]]):
                looks[frames[at]] = found[0]
                if until and until(so_far()):
                    break
            else:
                return None
        return so_far()

    def warn_if_sparse(self) -> None:
        frames = self.searched_frames
        if self.video.duration is None or len(frames) < 2:
            return
        gap = (self.seconds(frames[-1]) - self.seconds(frames[0])) / (len(frames) - 1)
        if gap > MAX_FRAME_GAP_SECONDS:
            self.session.state.context.degrade(
                "frames_sparse",
                f"The frames searched are {gap:.0f} s apart, so things between them are missed; "
                "name a stretch of the video in the question, or raise video.key_frames",
            )


SAME_POSITION_IOU = 0.6  # IoU
MIN_COLOR_FRACTION = 0.2  # of a box
HUE_RANGES = {
    "red": (335, 15),
    "orange": (15, 42),
    "yellow": (42, 70),
    "green": (70, 170),
    "blue": (170, 255),
    "purple": (255, 300),
    "pink": (300, 350),
}
GRAY_RANGES = {"black": (0, 0.2), "grey": (0.3, 0.75), "gray": (0.3, 0.75), "white": (0.8, 1)}


def track_boxes(track: ObjectTrack) -> Boxes:
    return as_boxes([track.observations[frame].box for frame in sorted(track.observations)])


def merge_returning_tracks(tracks: VideoTracks) -> VideoTracks:
    """What comes to rest where a departed thing rested is taken to be that thing, put back."""
    joined: list[ObjectTrack] = []
    for track in tracks.tracks:
        for at, earlier in enumerate(joined):
            overlaps = iou(_stationary_boxes(earlier), _stationary_boxes(track))
            if earlier.last_frame < track.first_frame and (overlaps > SAME_POSITION_IOU).any():
                joined[at] = replace(
                    earlier, observations={**earlier.observations, **track.observations}
                )
                break
        else:
            joined.append(replace(track, id=len(joined) + 1))
    return replace(tracks, tracks=tuple(joined))


def select_tracks(tracks: VideoTracks, asking: VideoQuery) -> list[ObjectTrack]:
    """Those that fit the question's colour and side, in order of arrival. May decode frames."""
    fitting = list(tracks.tracks)
    if asking.color:
        shares = [_color_fraction(asking.color, track, tracks) for track in fitting]
        least = max([MIN_COLOR_FRACTION, *(share / 2 for share in shares)])
        fitting = [track for track, share in zip(fitting, shares, strict=True) if share >= least]
    if asking.side and fitting:
        row = sorted(fitting, key=_median_x)
        fitting = [row[{"left": 0, "right": -1}.get(asking.side, len(row) // 2)]]
    return fitting


def dominant_color(track: ObjectTrack, tracks: VideoTracks, colours: list[str]) -> str:
    """Decodes a frame."""
    return max(colours, key=lambda colour: _color_fraction(colour, track, tracks))


def name_track(track: ObjectTrack, tracks: VideoTracks) -> str:
    """By its place among those that came with it, or else by when it came."""
    noun = "one" if track.label.endswith("s") else track.label
    row = sorted((t for t in tracks.tracks if t.first_frame == track.first_frame), key=_median_x)
    if len(tracks) == 1:
        return f"the {track.label}"
    if len(row) == 1:
        return f"the {_ordinal(tracks.tracks.index(track))} {noun}"
    at = row.index(track)
    sides = {len(row) // 2: "middle"} if len(row) == 3 else {}
    side = (sides | {0: "left", len(row) - 1: "right"}).get(at)
    return f"the {side} {noun}" if side else f"the {_ordinal(at)} {noun} from the left"


def _ordinal(position: int) -> str:
    return ORDINALS[position] if position < len(ORDINALS) else f"no. {position + 1}"


def _median_x(track: ObjectTrack) -> float:
    return float(np.median(track_boxes(track)[:, ::2].mean(axis=1)))


def _stationary_boxes(track: ObjectTrack) -> Boxes:
    boxes = track_boxes(track)
    return boxes[1:][iou(boxes[:-1], boxes[1:]).diagonal() > SAME_POSITION_IOU]


def _color_fraction(colour: str, track: ObjectTrack, tracks: VideoTracks) -> float:
    """How much of its box has that colour, where it is seen best."""
    frame = max(track.observations, key=lambda frame: track.observations[frame].score)
    left, top, right, bottom = np.rint(track.observations[frame].box).astype(int).tolist()
    crop = tracks.video.frame(frame).pixels().crop((left, top, right + 1, bottom + 1))
    hue, saturation, value = np.asarray(crop.resize((32, 32)).convert("HSV")).T / 255
    if colour in GRAY_RANGES:
        darkest, lightest = GRAY_RANGES[colour]
        plain = (saturation < 0.12) | (value < 0.2)
        return float((plain & (darkest <= value) & (value <= lightest)).mean())
    start, stop = HUE_RANGES[colour]
    in_range = (hue * 360 - start) % 360 < (stop - start) % 360
    return float((in_range & (saturation > 0.25) & (value > 0.2)).mean())


LINK_TRACKS_TOOL = "Link_Tracks"


async def record_tracks(watch: VideoContext, tracks: VideoTracks) -> None:
    if not len(tracks):
        return
    arguments = {"query": tracks.tracks[0].label}
    context = watch.session.state.context
    call_id = f"guided_tracks_{len(context.trajectory)}"
    call = ToolCall(call_id, LINK_TRACKS_TOOL, arguments, orjson.dumps(arguments).decode())
    await Toolbox([InternalTool(LINK_TRACKS_TOOL, partial(_tracks_evidence, watch, tracks))]).run(
        [call], context
    )


async def _tracks_evidence(watch: VideoContext, tracks: VideoTracks, _: Context) -> Evidence:
    lines = [
        f"{track.id}: seen from {watch.format_time(watch.seconds(track.first_frame))} "
        f"to {watch.format_time(watch.seconds(track.last_frame))}"
        for track in tracks.tracks
    ]
    rows = [
        {"id": track.id, "frame": frame, "box": [round(side, 1) for side in seen.box]}
        for track in tracks.tracks
        for frame, seen in track.observations.items()
    ]
    return Evidence(
        "\n".join(lines),
        images=[draw_tracks(tracks)],
        summary=f"{pluralize(len(tracks), 'track')} in {pluralize(len(tracks.frames), 'frame')}",
        data={"model_id": tracks.model, "frames": list(tracks.frames), "sightings": rows},
    )
