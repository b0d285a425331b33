"""Videos with lazily decoded, timestamped frames, and object tracks through them."""

from __future__ import annotations

import bisect
import math
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image as PIL

from openvlharness.base.digests import file_digest
from openvlharness.base.errors import MAX_FILE_BYTES, InputError, MediaError
from openvlharness.base.files import read_bytes
from openvlharness.media.decode import LOSSY_FORMATS, open_image_file
from openvlharness.media.detections import Detections, RleMask
from openvlharness.media.display import upright_rgb, upright_size
from openvlharness.media.geometry import Box, Boxes, Size, as_boxes, scale_size
from openvlharness.media.image import Image, ImageOrigin, content_id
from openvlharness.media.pixel_cache import BYTES_PER_PIXEL, PixelCache
from openvlharness.media.sound import SoundOnly, SoundTrack
from openvlharness.media.video_settings import VideoSettings

READ_AHEAD_FRAMES = 32
READ_AHEAD_CAPACITY_DIVISOR = 4  # of the pixel cache, so that frames do not evict each other unread


class FrameSource(Protocol):
    """The source of a video's frames: a video file or a sequence of images."""

    @property
    def count(self) -> int: ...

    @property
    def times(self) -> Sequence[float] | None:
        """Each frame's timestamp in seconds, or None if the frames have no times."""

    @property
    def fps(self) -> float | None: ...

    @property
    def id(self) -> str: ...

    @property
    def sound(self) -> SoundTrack | None: ...

    @property
    def files(self) -> Sequence[Path]:
        """The files that the frames are read from."""

    def frame_info(self, index: int) -> tuple[Size, bool]:
        """Return a frame's displayed size, and whether its compression is lossy."""

    def decode(self, indices: Sequence[int]) -> Iterator[PIL.Image]:
        """Decode the frames at the given ascending indices in one pass."""


@dataclass(frozen=True, eq=False)
class Video:
    """A video or a sound file. Its frames are decoded on demand, and returned as `Image` objects.

    Frame indices are absolute, from 0 to `total_frames - 1`, regardless of sampling.
    """

    name: str
    frame_source: FrameSource = field(repr=False)
    cache: PixelCache = field(repr=False)
    settings: VideoSettings = field(default_factory=VideoSettings)
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    @classmethod
    def from_frames(
        cls,
        name: str,
        images: Sequence[Image | str | os.PathLike[str]],
        seconds: Sequence[float] | None = None,
        *,
        fps: float | None = None,
        cache: PixelCache | None = None,
    ) -> Video:
        """Make a video from images, optionally timed by `seconds` or `fps`. Files load lazily."""
        frame_source = ImageSequence(name, images, seconds, fps)
        if cache is None:
            cache = images[0].cache if isinstance(images[0], Image) else PixelCache()
        return cls(name, frame_source, cache)

    def with_settings(self, settings: VideoSettings) -> Video:
        return self if settings == self.settings else replace(self, settings=settings)

    @cached_property
    def id(self) -> str:
        """A hash of the video's content and frame size."""
        return content_id(self.frame_source.id, f"short edge {self.settings.short_edge}")

    @property
    def sound(self) -> SoundTrack | None:
        return self.frame_source.sound

    @property
    def has_pictures(self) -> bool:
        """False for a sound file, which has no key frames."""
        return not isinstance(self.frame_source, SoundOnly)

    @property
    def total_frames(self) -> int:
        return self.frame_source.count

    @property
    def fps(self) -> float | None:
        """The native frame rate, averaged if it varies. None if the frames have no times."""
        return self.frame_source.fps

    @property
    def duration(self) -> float | None:
        """The length in seconds, to the end of the last frame. None if the frames have no times."""
        times = self.frame_source.times
        return None if times is None else times[-1] + (1 / self.fps if self.fps else 0)

    @property
    def size(self) -> Size:
        """The size of the returned frames, after rotation and scaling."""
        return self._scaled_size(self.frame_source.frame_info(0)[0])

    def seconds(self, index: int) -> float:
        return self._times()[self._check_index(index)]

    def index_at(self, seconds: float) -> int:
        """Return the index of the frame shown at a time, clamped to the first and last frame."""
        # Containers round times, often to the millisecond.
        return max(0, bisect.bisect_right(self._times(), seconds + 1e-3) - 1)

    @cached_property
    def indices(self) -> Sequence[int]:
        """The indices of the sampled frames: all frames, or a subset limited by `max_fps`."""
        rate, times = self.settings.max_fps, self.frame_source.times
        if not rate or times is None or not self.fps or rate >= self.fps:
            return range(self.total_frames)
        ticks = math.ceil((times[-1] - times[0] + 0.5 / self.fps) * rate)
        nearest = (times[0] + tick / rate + 0.5 / self.fps for tick in range(ticks))
        return tuple(dict.fromkeys(max(0, bisect.bisect_right(times, t) - 1) for t in nearest))

    @property
    def key_indices(self) -> list[int]:
        return sample_evenly(self.indices, self.settings.key_frames * self.has_pictures)

    @cached_property
    def frames(self) -> tuple[Image, ...]:
        """The evenly spaced key frames that the model is shown."""
        return tuple(self.get_frames(self.key_indices))

    def frame(self, index: int) -> Image:
        """Return one frame as an `Image`, which is decoded when its pixels are first used."""
        return self.get_frames([index])[0]

    def get_frames(self, indices: Iterable[int]) -> list[Image]:
        """Return several lazy frames. Decoding one also reads ahead the next few of them."""
        requested = [self._check_index(index) for index in indices]
        batch = sorted(set(requested))
        return [self._frame_image(index, batch) for index in requested]

    def _frame_image(self, index: int, batch: Sequence[int]) -> Image:
        size, lossy = self.frame_source.frame_info(index)
        seconds = None if self.frame_source.times is None else round(self.seconds(index), 3)
        return Image(
            self._frame_id(index),
            *self._scaled_size(size),
            f"{self.name}, frame {index}" if seconds is None else f"{self.name} at {seconds:g} s",
            render=partial(self._render, index, batch),
            cache=self.cache,
            origin=ImageOrigin("frame", seconds=seconds),
            container=self.name,
            lossy=lossy,
        )

    def _render(self, index: int, batch: Sequence[int]) -> PIL.Image:
        with self._lock:
            if (cached := self.cache.get(self._frame_id(index))) is not None:
                return cached  # another thread has just decoded it
            pixel_budget = self.cache.capacity // READ_AHEAD_CAPACITY_DIVISOR // BYTES_PER_PIXEL
            start = bisect.bisect_right(batch, index)
            frame_pixels = math.prod(self._scaled_size(self.frame_source.frame_info(index)[0]))
            ahead = batch[start : start + min(READ_AHEAD_FRAMES - 1, pixel_budget // frame_pixels)]
            requested = [index, *(i for i in ahead if self.cache.get(self._frame_id(i)) is None)]
            decoded = []
            for at, pixels in zip(requested, self.frame_source.decode(requested), strict=True):
                if (size := self._scaled_size(pixels.size)) != pixels.size:
                    pixels = pixels.resize(size, PIL.Resampling.BICUBIC, reducing_gap=3.0)
                self.cache.put(self._frame_id(at), pixels)
                decoded.append(pixels)
            return decoded[0]

    def _frame_id(self, index: int) -> str:
        return content_id(self.id, f"frame {index}")

    def _times(self) -> Sequence[float]:
        if (times := self.frame_source.times) is None:
            raise InputError(f"{self.name}: its frames came without times; go by frame index")
        return times

    def _scaled_size(self, size: Size) -> Size:
        return scale_size(size, min(1.0, (self.settings.short_edge or min(size)) / min(size)))

    def _check_index(self, index: int) -> int:
        if not 0 <= index < self.total_frames:
            raise InputError(
                f"{self.name} has no frame {index}; its frames are 0 to {self.total_frames - 1}"
            )
        return int(index)


def sample_evenly(indices: Sequence[int], max_count: int) -> list[int]:
    """Pick up to `max_count` evenly spaced items, first to last. A single pick is the middle."""
    if len(indices) <= max_count:
        return list(indices)
    if max_count == 1:
        return [indices[len(indices) // 2]]
    last = len(indices) - 1
    return [indices[round(step * last / (max_count - 1))] for step in range(max_count)]


class ImageSequence:
    """A `FrameSource` made of still images or image files."""

    sound = None

    def __init__(
        self,
        name: str,
        images: Sequence[Image | str | os.PathLike[str]],
        seconds: Sequence[float] | None,
        fps: float | None,
    ) -> None:
        self.count = len(images)
        if not self.count:
            raise InputError(f"{name}: a video needs at least one frame")
        if fps is not None and not 0 < fps < math.inf:
            raise InputError(f"{name}: frames per second must be above 0, not {fps}")
        if seconds is None and fps:
            seconds = [index / fps for index in range(self.count)]
        if seconds is not None:
            if len(seconds) != self.count or not all(a <= b for a, b in pairwise(seconds)):
                raise InputError(f"{name}: give one time for each frame, in rising order")
            if not fps and seconds[-1] > seconds[0]:
                fps = (self.count - 1) / (seconds[-1] - seconds[0])
        self.times, self.fps = seconds, fps
        self._images = [p if isinstance(p, Image) else Path(p) for p in images]
        self._frame_infos: dict[int, tuple[Size, bool]] = {}

    @cached_property
    def id(self) -> str:
        ids = (p.id if isinstance(p, Image) else _digest(p) for p in self._images)
        return content_id(*ids, repr(self.times))

    @property
    def files(self) -> Sequence[Path]:
        return [image for image in self._images if isinstance(image, Path)]

    def frame_info(self, index: int) -> tuple[Size, bool]:
        if isinstance(image := self._images[index], Image):
            return image.size, image.lossy
        if index not in self._frame_infos:
            with _open_frame(image) as file:
                self._frame_infos[index] = upright_size(file), file.format in LOSSY_FORMATS
        return self._frame_infos[index]

    def decode(self, indices: Sequence[int]) -> Iterator[PIL.Image]:
        for index in indices:
            if isinstance(image := self._images[index], Image):
                yield image.pixels()
                continue
            with _open_frame(image) as file:
                pixels = upright_rgb(file)
            yield pixels


def _open_frame(path: Path) -> AbstractContextManager[PIL.Image]:
    return open_image_file(read_bytes(path, MAX_FILE_BYTES, MediaError), str(path))


def _digest(path: Path) -> str:
    try:
        return file_digest(path)
    except OSError as error:
        raise MediaError(f"{path}: {error.strerror}") from None


@dataclass(frozen=True)
class ObjectPrompt:
    """A prompt that tells a tracker which object to follow: a box or points in one frame."""

    label: str
    frame: int
    box: Box | None = None
    _: KW_ONLY
    points: tuple[tuple[float, float], ...] = ()
    point_labels: tuple[int, ...] = ()
    """For each point, 1 if it is on the object and 0 if it is on the background."""


@dataclass(frozen=True)
class TrackObservation:
    """A tracked object's box, confidence and optional mask in one frame, in frame pixels."""

    box: Box
    score: float = 1.0
    mask: RleMask | None = field(default=None, repr=False)


def to_observations(detections: Detections) -> list[TrackObservation]:
    return [TrackObservation(each.box, each.score, each.mask) for each in detections]


@dataclass(frozen=True)
class ObjectTrack:
    """One object followed through a video."""

    id: int
    label: str
    """The search phrase, or the label of the `ObjectPrompt`."""
    observations: Mapping[int, TrackObservation]
    """The object's position in each frame where it was seen, by frame index."""

    @property
    def boxes(self) -> Boxes:
        """The object's boxes in frame order."""
        return as_boxes([self.observations[frame].box for frame in sorted(self.observations)])

    @property
    def first_frame(self) -> int:
        return min(self.observations)

    @property
    def last_frame(self) -> int:
        return max(self.observations)

    @property
    def typical_frame(self) -> int:
        """The frame in which its box has the usual shape, and so shows all of it."""
        sides = self.boxes[:, 2:] - self.boxes[:, :2]
        deviations = np.abs(sides - np.median(sides, axis=0)).sum(axis=1)
        return sorted(self.observations)[int(deviations.argmin())]


@dataclass(frozen=True, eq=False)
class VideoTracks:
    """The result of tracking objects through a video."""

    video: Video
    frames: tuple[int, ...]
    """The indices of all the frames that the tracker examined."""
    tracks: tuple[ObjectTrack, ...]
    _: KW_ONLY
    model: str = ""
    unchecked: str = ""
    """The words of the search phrases that the model could not verify."""
    unreliable: str = ""
    """Why the number of tracks may not be that of the individuals; else empty."""

    def __len__(self) -> int:
        return len(self.tracks)

    def detections_at(self, frame: int) -> Detections:
        """Return the tracked objects in one frame as `Detections`, labelled with track ids."""
        visible = [(t, t.observations[frame]) for t in self.tracks if frame in t.observations]
        masks = tuple(seen.mask for _, seen in visible if seen.mask is not None)
        return Detections(
            self.video.frame(frame),
            ", ".join(dict.fromkeys(track.label for track in self.tracks)),
            as_boxes([observation.box for _, observation in visible]),
            np.array([observation.score for _, observation in visible]),
            tuple(f"{track.label} {track.id}" for track, _ in visible),
            model=self.model,
            masks=masks if masks and len(masks) == len(visible) else None,
            unchecked=self.unchecked,
        )
