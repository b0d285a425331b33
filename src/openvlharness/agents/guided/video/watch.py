"""One video under one question: its frames as pictures, and the tracks of a thing through them."""

from __future__ import annotations

import asyncio
import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from openvlharness.agents.guided.bench import Bench
from openvlharness.agents.guided.video.asking import Asking
from openvlharness.agents.guided.video.moments import Timing
from openvlharness.backends.tracking.by_detection import associated, thinned
from openvlharness.backends.tracking.changes import lookalikes
from openvlharness.capabilities.grounding import FindObjects
from openvlharness.media.detections import Detections
from openvlharness.media.tracks import Tracks
from openvlharness.media.video.clip import Video, VideoSettings
from openvlharness.models.messages import Picture

FRAME = "video_frame"
AROUND_A_MOMENT = 1.5  # seconds each way, to see what is going on at it
SPARSE_SECONDS = 2.0


@dataclass
class Watch:
    """`name` is what the evidence calls the video. In untimed frames, a "second" is an index."""

    bench: Bench
    video: Video
    name: str
    timing: Timing
    asking: Asking
    _looks: dict[str, dict[int, Detections]] = field(default_factory=dict)

    @property
    def end(self) -> float:
        return self.video.duration or float(self.video.total_frames)

    def index_at(self, seconds: float) -> int:
        if self.video.duration is None:
            return min(int(seconds), self.video.total_frames - 1)
        return self.video.index_at(seconds)

    def seconds(self, index: int) -> float:
        return index if self.video.duration is None else self.video.seconds(index)

    def said(self, seconds: float) -> str:
        if self.video.duration is None:
            return f"frame {self.index_at(seconds)}"
        return f"{round(seconds, 1):g} second{'' if round(seconds, 1) == 1 else 's'}"

    @property
    def span(self) -> Sequence[int]:
        """The sampled frames of the stretch that the question is about."""
        moments, indices = self.timing.moments, self.video.indices
        if (window := self.timing.window) is None and moments:
            window = min(moments) - AROUND_A_MOMENT, max(moments) + AROUND_A_MOMENT
        if window is None:
            return indices
        first, last = (self.index_at(max(0, seconds)) for seconds in window)
        inside = indices[bisect.bisect_left(indices, first) : bisect.bisect_right(indices, last)]
        return inside or [first]

    @property
    def place(self) -> str:
        if (window := self.timing.window) is None:
            return self.name
        return f"{self.name} from {self.said(window[0])} to {self.said(min(window[1], self.end))}"

    @property
    def looked_at(self) -> list[int]:
        most = max(2, self.video.settings.key_frames or VideoSettings.key_frames)
        return thinned(self.video, self.span, most=most)

    def pictures(self, indices: Sequence[int]) -> list[Picture]:
        """Frames with handles, so that tools can be called on them."""
        context, pictures = self.bench.dialogue.context, []
        for index, image in zip(indices, self.video.pick(indices), strict=True):
            if (handle := context.memory.images.handle_of(image)) is None:
                handle = context.memory.images.add(image, FRAME)
                context.record_image(image, handle, FRAME)
            place = f"{self.name} at {self.said(self.seconds(index))}"
            pictures.append(Picture(image, handle, f"{place[0].upper()}{place[1:]}:"))
            self.bench.places[handle] = place
        return pictures

    async def find(self, phrase: str, indices: Sequence[int]) -> list[Detections] | None:
        """None if the detector is off, fails or does not know the phrase."""
        if FindObjects.name not in self.bench.dialogue.toolbox:
            return None
        searches = []
        for picture in self.pictures(indices):
            if not (found := await self.bench.find([phrase], picture)):
                return None
            searches += found
        return searches

    async def track(
        self, phrase: str, also: Sequence[int] = (), until: Callable[[Tracks], object] | None = None
    ) -> Tracks | None:
        """Through the stretch asked about and `also`, or `until` the tracks so far are enough.

        A still scene is searched only once.
        """
        looks = self._looks.setdefault(phrase, {})

        def so_far() -> Tracks:
            return associated(self.video, sorted(looks), [looks[f] for f in sorted(looks)])

        frames = sorted({*self.looked_at, *also} - set(looks))
        images = self.video.pick(frames)
        for at, like in enumerate(await asyncio.to_thread(lookalikes, images)):
            if like != at:
                looks[frames[at]] = replace(looks[frames[like]], image=images[at])
            elif found := await self.find(phrase, [frames[at]]):
                looks[frames[at]] = found[0]
                if until and until(so_far()):
                    break
            else:
                return None
        return so_far()

    def warn_if_sparse(self) -> None:
        frames = self.looked_at
        if self.video.duration is None or len(frames) < 2:
            return
        gap = (self.seconds(frames[-1]) - self.seconds(frames[0])) / (len(frames) - 1)
        if gap > SPARSE_SECONDS:
            self.bench.dialogue.context.degrade(
                "frames_sparse",
                f"The frames searched are {gap:.0f} s apart, so things between them are missed; "
                "name a stretch of the video in the question, or raise video.key_frames",
            )
