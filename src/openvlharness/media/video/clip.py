"""A clip as a question holds it: any frame on demand, each with its true time."""

from __future__ import annotations

import bisect
import math
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Protocol

from PIL import Image as PIL

from openvlharness.base.errors import InputError
from openvlharness.media.geometry import Size, scaled
from openvlharness.media.image import Image, Origin, content_id
from openvlharness.media.pixels import BYTES_PER_PIXEL, PixelCache

READ_AHEAD_FRAMES = 32
READ_AHEAD_SHARE = 4  # of the pixel cache, so that frames do not evict each other unread


@dataclass(frozen=True)
class VideoSettings:
    """`key_frames` are shown to a model, out of those sampled at no more than `max_fps`."""

    key_frames: int = 32
    max_fps: float | None = None
    short_edge: int | None = None

    def fit(self, size: Size) -> Size:
        return scaled(size, min(1.0, (self.short_edge or min(size)) / min(size)))


class Footage(Protocol):
    """Where frames come from: a video file, or a list of pictures."""

    @property
    def count(self) -> int: ...

    @property
    def times(self) -> Sequence[float] | None:
        """When each frame appears, in seconds. None if nobody said."""

    @property
    def fps(self) -> float | None: ...

    @property
    def id(self) -> str: ...

    @property
    def files(self) -> Sequence[Path]:
        """The files that it is read from."""

    def describe(self, index: int) -> tuple[Size, bool]:
        """A frame's upright size, and whether it was compressed with loss."""

    def decode(self, indices: Sequence[int]) -> Iterator[PIL.Image]:
        """The frames at these rising indices, in one pass."""


@dataclass(frozen=True, eq=False)
class Video:
    """Frames go by their absolute index, 0 to `total_frames` - 1, however they are sampled."""

    name: str
    footage: Footage = field(repr=False)
    cache: PixelCache = field(repr=False)
    settings: VideoSettings = field(default=VideoSettings())
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    @classmethod
    def from_frames(
        cls,
        name: str,
        pictures: Sequence[Image | str | os.PathLike[str]],
        seconds: Sequence[float] | None = None,
        *,
        fps: float | None = None,
        cache: PixelCache | None = None,
    ) -> Video:
        """Ready-made frames, timed by `seconds`, by `fps` or not at all. No file is read yet."""
        from openvlharness.media.video.stills import Stills

        stills = Stills(name, pictures, seconds, fps)
        if cache is None:
            cache = pictures[0].cache if isinstance(pictures[0], Image) else PixelCache()
        return cls(name, stills, cache)

    def sampled(self, settings: VideoSettings) -> Video:
        return self if settings == self.settings else replace(self, settings=settings)

    @cached_property
    def id(self) -> str:
        """The same for the same footage at the same frame size."""
        return content_id(self.footage.id, f"short edge {self.settings.short_edge}")

    @property
    def total_frames(self) -> int:
        return self.footage.count

    @property
    def fps(self) -> float | None:
        """The native rate, which is a mean if it varies. None for frames without times."""
        return self.footage.fps

    @property
    def duration(self) -> float | None:
        """Seconds until the last frame ends."""
        times = self.footage.times
        return None if times is None else times[-1] + (1 / self.fps if self.fps else 0)

    @property
    def size(self) -> Size:
        """Of the frames as they are given out: upright, and scaled by the settings."""
        return self.settings.fit(self.footage.describe(0)[0])

    def seconds(self, index: int) -> float:
        return self._times()[self._checked(index)]

    def index_at(self, seconds: float) -> int:
        """The frame on screen at that time, or the first or last outside the clip."""
        # Containers round times, often to the millisecond.
        return max(0, bisect.bisect_right(self._times(), seconds + 1e-3) - 1)

    @cached_property
    def indices(self) -> Sequence[int]:
        """The sampled frames: all, or those that `max_fps` leaves."""
        rate, times = self.settings.max_fps, self.footage.times
        if not rate or times is None or not self.fps or rate >= self.fps:
            return range(self.total_frames)
        ticks = math.ceil((times[-1] - times[0] + 0.5 / self.fps) * rate)
        nearest = (times[0] + tick / rate + 0.5 / self.fps for tick in range(ticks))
        return tuple(dict.fromkeys(max(0, bisect.bisect_right(times, t) - 1) for t in nearest))

    @property
    def key_indices(self) -> list[int]:
        return spread(self.indices, self.settings.key_frames)

    @cached_property
    def frames(self) -> tuple[Image, ...]:
        """The key frames, which are what a model is shown."""
        return tuple(self.pick(self.key_indices))

    def frame(self, index: int) -> Image:
        """Nothing is decoded until its pixels are used."""
        return self.pick([index])[0]

    def pick(self, indices: Iterable[int]) -> list[Image]:
        """Frames that will all be used: decoding one decodes the next few in the same pass."""
        wanted = [self._checked(index) for index in indices]
        batch = sorted(set(wanted))
        return [self._image(index, batch) for index in wanted]

    def _image(self, index: int, batch: Sequence[int]) -> Image:
        size, lossy = self.footage.describe(index)
        seconds = None if self.footage.times is None else round(self.seconds(index), 3)
        return Image(
            self._frame_id(index),
            *self.settings.fit(size),
            f"{self.name}, frame {index}" if seconds is None else f"{self.name} at {seconds:g} s",
            partial(self._render, index, batch),
            self.cache,
            Origin("frame", seconds=seconds),
            lossy=lossy,
        )

    def _render(self, index: int, batch: Sequence[int]) -> PIL.Image:
        with self._lock:
            if (held := self.cache.get(self._frame_id(index))) is not None:
                return held  # another thread's pass brought it
            room = self.cache.capacity // READ_AHEAD_SHARE // BYTES_PER_PIXEL
            start = bisect.bisect_right(batch, index)
            each = math.prod(self.settings.fit(self.footage.describe(index)[0]))
            ahead = batch[start : start + min(READ_AHEAD_FRAMES - 1, room // each)]
            wanted = [index, *(i for i in ahead if self.cache.get(self._frame_id(i)) is None)]
            decoded = []
            for at, pixels in zip(wanted, self.footage.decode(wanted), strict=True):
                if (size := self.settings.fit(pixels.size)) != pixels.size:
                    pixels = pixels.resize(size, PIL.Resampling.BICUBIC, reducing_gap=3.0)
                self.cache.put(self._frame_id(at), pixels)
                decoded.append(pixels)
            return decoded[0]

    def _frame_id(self, index: int) -> str:
        return content_id(self.id, f"frame {index}")

    def _times(self) -> Sequence[float]:
        if (times := self.footage.times) is None:
            raise InputError(f"{self.name}: its frames came without times; go by frame index")
        return times

    def _checked(self, index: int) -> int:
        if not 0 <= index < self.total_frames:
            raise InputError(
                f"{self.name} has no frame {index}; its frames are 0 to {self.total_frames - 1}"
            )
        return int(index)


def spread(indices: Sequence[int], most: int) -> list[int]:
    """At most `most` of them, evenly from the first to the last. A single one is the middle."""
    if len(indices) <= most:
        return list(indices)
    if most == 1:
        return [indices[len(indices) // 2]]
    return [indices[round(step * (len(indices) - 1) / (most - 1))] for step in range(most)]
