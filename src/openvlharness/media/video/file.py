"""A video file as footage: frames found by seeking, and turned as a player shows them."""

from __future__ import annotations

import stat
import struct
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image as PIL

from openvlharness.base.digests import file_digest
from openvlharness.base.errors import MediaError
from openvlharness.base.limits import MAX_VIDEO_BYTES, MAX_VIDEO_PIXELS, MEGABYTE
from openvlharness.base.text import well_formed
from openvlharness.media.color import ColorSpace
from openvlharness.media.display import DISPLAY_VERSION, flatten
from openvlharness.media.geometry import Size
from openvlharness.media.image import content_id
from openvlharness.media.pixels import PixelCache
from openvlharness.media.video.clip import Video
from openvlharness.media.video.container import opened
from openvlharness.media.video.timeline import cut_off, read_timeline

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.video.frame import VideoFrame
    from av.video.stream import VideoStream

LOST_FRAMES = 4  # a clip that was trimmed without encoding may lack a few at its end
MARGINS_SECONDS = (0, 1, 4, 16, 64)  # some formats seek to a place after the one asked for


def open_video(source: Path | bytes, name: str, cache: PixelCache) -> Video:
    """Decodes one frame now, so that a file that cannot be read fails before it costs anything."""
    name = well_formed(name)
    return Video(name, VideoFile(source, name), cache)


class VideoFile:
    """The file is open only during a pass, so videos need no closing and passes share nothing."""

    def __init__(self, source: Path | bytes, name: str) -> None:
        self._name = name
        try:
            self._source = source if isinstance(source, bytes) else source.expanduser().absolute()
            self._version = self._current_version()
            self.id = self._identity()
        except MediaError:
            raise
        except FileNotFoundError:
            raise MediaError(f"{name}: no such file") from None
        except (OSError, ValueError, RuntimeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise MediaError(f"{name[:200]}: cannot be read ({reason})") from None
        with opened(self._source, name) as (container, stream):
            if (first := next(_frames(container, stream), None)) is None:
                raise cut_off(name)
            self._display, start = _Display.of(first, stream), _stamp(first)
            if _has_alpha(first) or not _color_space(first).is_srgb:
                self.id = content_id(self.id, DISPLAY_VERSION)
        with opened(self._source, name) as (container, stream):
            self._timeline = read_timeline(container, stream, start, name)
            self.times = array("d", self._timeline.seconds(stream).tobytes())
            declared = float(stream.average_rate or stream.guessed_rate or 1)
        self.count = len(self.times)
        span = self.times[-1] - self.times[0]
        measured = (self.count - 1) / span if span else declared
        # Stamps rounded to the millisecond would make 30 a second 30.003.
        self.fps = declared if abs((self.count - 1) / declared - span) < 2e-3 else measured

    @property
    def files(self) -> Sequence[Path]:
        return [] if isinstance(self._source, bytes) else [self._source]

    def describe(self, index: int) -> tuple[Size, bool]:
        return self._display.size, True

    def decode(self, indices: Sequence[int]) -> Iterator[PIL.Image]:
        self._check_unchanged()
        remaining, may_seek = list(indices), True
        while remaining:
            with opened(self._source, self._name) as (container, stream):
                for frame in self._reach(container, stream, tuple(remaining), may_seek):
                    remaining.pop(0)
                    yield self._display.show(frame)
            may_seek = False

    def _reach(
        self, container: InputContainer, stream: VideoStream, indices: Sequence[int], may_seek: bool
    ) -> Iterator[VideoFrame]:
        """The frames in turn, until a seek fails. Unless it `may_seek`, the first is walked to."""
        stamps, frames = self._timeline.stamps, _frames(container, stream)
        frame, position = None, 0
        for index in indices:
            if may_seek and self._timeline.key_before(index, stream) > position + 1:
                if (landed := _seek(container, stream, int(stamps[index]))) is None:
                    return
                frame, frames = landed
            # Halfway back to the frame before, in case the stamps are rounded.
            due = (stamps[index] + stamps[max(0, index - 1)] + 1) // 2
            while frame is None or _stamp(frame) < due:
                if (following := next(frames, None)) is None:
                    break
                frame = following
            if frame is None or _stamp(frame) < stamps[max(0, index - LOST_FRAMES)]:
                raise cut_off(self._name)
            position, may_seek = index, True
            yield frame

    def _current_version(self) -> tuple[int, int]:
        if isinstance(self._source, bytes):
            return len(self._source), 0
        status = self._source.stat()
        if not stat.S_ISREG(status.st_mode):
            what = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or device"
            raise MediaError(f"{self._name}: this is {what}; name a video file")
        return status.st_size, status.st_mtime_ns

    def _check_unchanged(self) -> None:
        try:
            unchanged = self._current_version() == self._version
        except OSError:
            unchanged = False
        if not unchanged:
            raise MediaError(f"{self._name}: the file was changed or removed while in use")

    def _identity(self) -> str:
        """The hash of its content."""
        size = self._version[0]
        if not size:
            raise MediaError(f"{self._name}: it is empty")
        if size > MAX_VIDEO_BYTES:
            limit = MAX_VIDEO_BYTES // MEGABYTE // 1024
            raise MediaError(f"{self._name}: over the limit of {limit} GB; cut out a part of it")
        if isinstance(self._source, bytes):
            return content_id(self._source)
        return file_digest(self._source)


@dataclass(frozen=True)
class _Display:
    """From stored pixels to what a player shows: stretched to square pixels, then `turns`."""

    stretched: Size
    turns: tuple[PIL.Transpose, ...]

    @classmethod
    def of(cls, frame: VideoFrame, stream: VideoStream) -> _Display:
        ratio = float(stream.sample_aspect_ratio or 1)
        size = round(frame.width * max(ratio, 1)), round(frame.height / min(ratio, 1))
        if size[0] * size[1] > MAX_VIDEO_PIXELS:  # no real ratio does that
            size = frame.width, frame.height
        matrix = frame.side_data.get("DISPLAYMATRIX")
        # A stored point (x, y) is shown at (a x + c y, b x + d y).
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix)) if matrix else (1, 0, 0, 0, 1)
        sideways = abs(b) > abs(a)
        across, down = (c, b) if sideways else (a, d)
        steps = {
            PIL.Transpose.TRANSPOSE: sideways,
            PIL.Transpose.FLIP_LEFT_RIGHT: across < 0,
            PIL.Transpose.FLIP_TOP_BOTTOM: down < 0,
        }
        return cls(size, tuple(turn for turn, needed in steps.items() if needed))

    @property
    def size(self) -> Size:
        width, height = self.stretched
        return (height, width) if PIL.Transpose.TRANSPOSE in self.turns else (width, height)

    def show(self, frame: VideoFrame) -> PIL.Image:
        pixels = _srgb(frame)
        if pixels.size != self.stretched:
            pixels = pixels.resize(self.stretched, PIL.Resampling.BICUBIC)
        for turn in self.turns:
            pixels = pixels.transpose(turn)
        return pixels


def _srgb(frame: VideoFrame) -> PIL.Image:
    """The frame in sRGB. FFmpeg applies its matrix and range, but not its gamut or HDR curve."""
    space = _color_space(frame)
    if space.is_srgb:
        pixels: PIL.Image = frame.to_image()
    else:
        pixels = PIL.fromarray(space.to_srgb(frame.to_ndarray(format="rgb48le")))
    if _has_alpha(frame):
        pixels.putalpha(PIL.fromarray(np.array(frame.to_ndarray(format="rgba")[..., 3])))
    return flatten(pixels)


def _color_space(frame: VideoFrame) -> ColorSpace:
    return ColorSpace(frame.color_primaries, frame.color_trc)


def _has_alpha(frame: VideoFrame) -> bool:
    return any(component.is_alpha for component in frame.format.components)


def _seek(
    container: InputContainer, stream: VideoStream, stamp: int
) -> tuple[VideoFrame, Iterator[VideoFrame]] | None:
    """A frame at or before `stamp`, and those that follow it."""
    import av

    for margin in MARGINS_SECONDS:
        try:
            container.seek(stamp - int(margin / (stream.time_base or 1)), stream=stream)
        except av.FFmpegError:
            return None
        frames = _frames(container, stream)
        # What comes before a key frame lacks the pictures that it builds on.
        landed = next((f for f in frames if f.key_frame or _stamp(f) > stamp), None)
        if landed is not None and _stamp(landed) <= stamp:
            return landed, frames
    return None


def _frames(container: InputContainer, stream: VideoStream) -> Iterator[VideoFrame]:
    """Like a player, this passes over a packet that does not decode."""
    import av

    # AVI stamps H.264 in the order of decoding, so the stamps are dealt out again as frames leave.
    is_avi, previous = container.format.name == "avi", None
    restamp = is_avi and stream.codec_context.name in ("h264", "hevc")
    waiting: deque[int | None] = deque()
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            continue
        if restamp and packet.size:
            waiting.append(packet.pts)
        for frame in frames:
            if waiting:
                frame.pts = waiting.popleft()
            if is_avi and previous is not None and _stamp(frame) <= previous:
                frame.pts = previous + 1  # as in the timeline, where the last stamp is a repeat
            previous = _stamp(frame)
            yield frame


def _stamp(frame: VideoFrame) -> int:
    return (frame.dts or 0) if frame.pts is None else frame.pts
