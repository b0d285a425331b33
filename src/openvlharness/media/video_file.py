"""Reading video files with PyAV: opening them, indexing frame timestamps, seeking and decoding."""

from __future__ import annotations

import stat
import struct
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.base.digests import file_digest
from openvlharness.base.errors import (
    MAX_VIDEO_BYTES,
    MAX_VIDEO_FRAMES,
    MAX_VIDEO_PIXELS,
    MEGABYTE,
    MediaError,
)
from openvlharness.base.text import escape_surrogates, one_line
from openvlharness.media.color import ColorSpace
from openvlharness.media.display import DISPLAY_VERSION, flatten
from openvlharness.media.geometry import Size
from openvlharness.media.image import content_id
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.sound import (
    SAMPLE_RATE,
    SOUND_SIGNATURES,
    SOUND_SUFFIXES,
    SoundOnly,
    SoundTrack,
    default_stream,
    import_pyav,
    open_with_pyav,
)
from openvlharness.media.video import Video

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.video.frame import VideoFrame
    from av.video.stream import VideoStream

INDEX_SPOT_CHECKS = 256
MICROSECONDS = 1_000_000
CODEC_DELAY_SECONDS = 0.1  # audio may start this much earlier as an encoding artefact
MAX_MISSING_SECONDS = 1.0
MAX_MISSING_FRAMES = 4  # a clip trimmed without re-encoding may lack a few at its end
SEEK_MARGINS_SECONDS = (0, 1, 4, 16, 64)  # some formats seek past the requested position

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg"),
    *(".mts", ".m2ts", ".wmv", ".flv", ".ogv", ".3gp"),
    *SOUND_SUFFIXES,
)
VIDEO_SIGNATURES = (b"\x1aE\xdf\xa3", b"\0\0\x01\xba", b"0&\xb2u", b"FLV\x01", b"OggS")
QUICKTIME_ATOMS = (b"ftyp", b"moov", b"mdat", b"wide", b"free")
IMAGE_BRANDS = (b"hei", b"hev", b"mif", b"msf", b"avi", b"crx")
HEAD_BYTES = 1024


def is_video(head: bytes) -> bool:
    """Return whether a file's first `HEAD_BYTES` bytes match a known video or sound format."""
    if head[4:8] in QUICKTIME_ATOMS and head[0] < 0x80 and not head[:4].isalpha():
        return head[4:8] != b"ftyp" or head[8:11] not in IMAGE_BRANDS
    is_mpeg_ts = b"GGGG" in (head[0:752:188], head[4:772:192]) and not head.startswith(b"GIF8")
    is_sound = bool(SOUND_SIGNATURES.match(head))
    return is_mpeg_ts or is_sound or head.startswith(VIDEO_SIGNATURES) or head[8:12] == b"AVI "


def open_video(source: Path | bytes, name: str, cache: PixelCache) -> Video:
    """Open a video file and decode one frame, so that an unreadable file fails early."""
    name = escape_surrogates(name)
    try:
        return Video(name, VideoFile(source, name), cache)
    except SoundOnlyError as found:
        return Video(name, _open_sound(source, name, found.seconds, found.track_count), cache)


class SoundOnlyError(MediaError):
    """A file that was opened as a video has only sound."""

    def __init__(self, name: str, seconds: float, track_count: int) -> None:
        super().__init__(f"{name}: it has only sound")
        self.seconds, self.track_count = seconds, track_count


def _open_sound(source: Path | bytes, name: str, seconds: float, track_count: int) -> SoundOnly:
    source = source if isinstance(source, bytes) else source.expanduser().absolute()
    digest = content_id(source) if isinstance(source, bytes) else file_digest(source)
    sound = SoundTrack(source, name, digest, track_count)
    if next(sound.samples([]), None) is None:
        raise MediaError(f"{name}: the recording is empty")
    # A browser's recording does not state its length.
    return SoundOnly(sound, seconds or sum(map(len, sound.samples([]))) / SAMPLE_RATE)


class VideoFile:
    """A `FrameSource` that reads a video file with PyAV.

    The file is open only while frames are being decoded, so a video needs no closing, and
    concurrent reads share no state.
    """

    def __init__(self, source: Path | bytes, name: str) -> None:
        self._name = name
        try:
            self._source = source if isinstance(source, bytes) else source.expanduser().absolute()
            self._version = self._current_version()
            self.id = self._content_id()
        except MediaError:
            raise
        except FileNotFoundError:
            raise MediaError(f"{name}: no such file") from None
        except (OSError, ValueError, RuntimeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise MediaError(f"{name[:200]}: cannot be read ({reason})") from None
        with open_container(self._source, name) as (container, stream):
            if (first := next(_decode_frames(container, stream), None)) is None:
                raise truncated_video_error(name)
            tracks = len(container.streams.audio)
            self.sound = SoundTrack(self._source, name, self.id, tracks) if tracks else None
            self._display, start = _DisplayTransform.from_frame(first, stream), _timestamp(first)
            if _has_alpha(first) or not _color_space(first).is_srgb:
                self.id = content_id(self.id, DISPLAY_VERSION)
        with open_container(self._source, name) as (container, stream):
            self._timeline = read_timeline(container, stream, start, name)
            self.times = array("d", self._timeline.seconds(stream).tobytes())
            declared = float(stream.average_rate or stream.guessed_rate or 1)
        self.count = len(self.times)
        span = self.times[-1] - self.times[0]
        measured = (self.count - 1) / span if span else declared
        # Timestamps rounded to the millisecond would turn 30 fps into 30.003.
        self.fps = declared if abs((self.count - 1) / declared - span) < 2e-3 else measured

    @property
    def files(self) -> Sequence[Path]:
        return [] if isinstance(self._source, bytes) else [self._source]

    def frame_info(self, index: int) -> tuple[Size, bool]:
        return self._display.size, True

    def decode(self, indices: Sequence[int]) -> Iterator[PIL.Image]:
        self._check_unchanged()
        remaining, may_seek = list(indices), True
        while remaining:
            with open_container(self._source, self._name) as (container, stream):
                for frame in self._seek_frames(container, stream, tuple(remaining), may_seek):
                    remaining.pop(0)
                    yield self._display.apply(frame)
            may_seek = False

    def _seek_frames(
        self, container: InputContainer, stream: VideoStream, indices: Sequence[int], may_seek: bool
    ) -> Iterator[VideoFrame]:
        """Yield the frames at `indices`, seeking where that saves decoding, until a seek fails.

        If `may_seek` is false, the first frame is reached by decoding from the start.
        """
        timestamps, frames = self._timeline.timestamps, _decode_frames(container, stream)
        frame, position = None, 0
        for index in indices:
            if may_seek and self._timeline.keyframe_before(index, stream) > position + 1:
                if (seek_result := _seek(container, stream, int(timestamps[index]))) is None:
                    return
                frame, frames = seek_result
            # Halfway back to the frame before, in case timestamps are rounded.
            threshold = (timestamps[index] + timestamps[max(0, index - 1)] + 1) // 2
            while frame is None or _timestamp(frame) < threshold:
                if (following := next(frames, None)) is None:
                    break
                frame = following
            if frame is None or _timestamp(frame) < timestamps[max(0, index - MAX_MISSING_FRAMES)]:
                raise truncated_video_error(self._name)
            position, may_seek = index, True
            yield frame

    def _current_version(self) -> tuple[int, int]:
        if isinstance(self._source, bytes):
            return len(self._source), 0
        status = self._source.stat()
        if not stat.S_ISREG(status.st_mode):
            file_type = "a directory" if stat.S_ISDIR(status.st_mode) else "a pipe or device"
            raise MediaError(f"{self._name}: this is {file_type}; name a video file")
        return status.st_size, status.st_mtime_ns

    def _check_unchanged(self) -> None:
        try:
            unchanged = self._current_version() == self._version
        except OSError:
            unchanged = False
        if not unchanged:
            raise MediaError(f"{self._name}: the file was changed or removed while in use")

    def _content_id(self) -> str:
        """Check the file's size, and return the hash of its content."""
        size = self._version[0]
        if not size:
            raise MediaError(f"{self._name}: it is empty")
        if size > MAX_VIDEO_BYTES:
            limit = MAX_VIDEO_BYTES // MEGABYTE // 1024
            raise MediaError(f"{self._name}: over the limit of {limit} GB; cut out a part of it")
        if isinstance(self._source, bytes):
            return content_id(self._source)
        return file_digest(self._source)


@contextmanager
def open_container(source: Path | bytes, name: str) -> Iterator[tuple[InputContainer, VideoStream]]:
    """Open a video with PyAV and yield its container and main stream. Raises `MediaError`."""
    av = import_pyav(name)
    try:
        with open_with_pyav(source, name) as container:
            yield container, _select_video_stream(container, name)
    except MediaError:
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise MediaError(f"{name}: cannot be read ({error.strerror})") from None
    except (av.FFmpegError, ValueError, OSError):  # the last two come from BytesIO seeks
        raise _unreadable_video_error(source, name) from None


def _select_video_stream(container: InputContainer, name: str) -> VideoStream:
    from av.stream import Disposition

    streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    if not container.streams:
        raise truncated_video_error(name)
    if not streams and (tracks := len(container.streams.audio)):
        raise SoundOnlyError(name, (container.duration or 0) / MICROSECONDS, tracks)
    if not streams:
        raise MediaError(f"{name}: it has neither pictures nor sound")
    stream: VideoStream = default_stream(streams)
    if stream.codec_context is None:
        raise MediaError(f"{name}: its video codec is unknown here; convert it to H.264")
    if stream.width * stream.height > MAX_VIDEO_PIXELS:
        raise MediaError(
            f"{name}: frames of {stream.width}x{stream.height} are over the limit of "
            f"{MAX_VIDEO_PIXELS // 10**6} megapixels; scale the video down"
        )
    stream.codec_context.options = {"max_pixels": str(MAX_VIDEO_PIXELS)}  # sizes can change later
    return stream


def _unreadable_video_error(source: Path | bytes, name: str) -> MediaError:
    if isinstance(source, Path):
        with source.open("rb") as file:
            source = file.read(HEAD_BYTES)
    if is_video(source[:HEAD_BYTES]):
        return truncated_video_error(name)
    if source.startswith(b"version https://git-lfs"):
        return MediaError(f"{name}: this is a Git LFS pointer, not a video; run git lfs pull")
    if source[:HEAD_BYTES].lstrip().startswith(b"<"):
        return MediaError(f"{name}: this is a web page, not a video; download the video itself")
    return MediaError(
        f"{one_line(name, 200)}: this is not a video, or its format is unsupported (MP4, MOV, MKV, "
        "WebM, AVI, MPEG, WMV, FLV and Ogg are read, and WAV, MP3 and FLAC for sound)"
    )


@dataclass(frozen=True)
class FrameTimeline:
    """The timestamps of a video's frames and keyframes, in the stream's time base."""

    timestamps: NDArray[np.int64]
    keyframes: NDArray[np.int64] | None = None
    """The keyframes' timestamps. None means that the container's own index is used."""
    shown_at: NDArray[np.int64] | None = None
    """The presentation times, if they differ from `timestamps`, as in AVI."""

    def keyframe_before(self, index: int, stream: VideoStream) -> int:
        """Return the approximate index of the keyframe from which frame `index` can be decoded."""
        if self.keyframes is None:
            entries = stream.index_entries
            return int(entries.search_timestamp(entries[index].timestamp))
        earlier = self.keyframes[: np.searchsorted(self.keyframes, self.timestamps[index], "right")]
        return int(np.searchsorted(self.timestamps, earlier[-1])) if len(earlier) else 0

    def seconds(self, stream: VideoStream) -> NDArray[np.float64]:
        """Return each frame's time as a player shows it, from the earliest stream's start."""
        unit = float(stream.time_base or 0)
        start = getattr(stream.container, "start_time", None)
        timestamps = self.timestamps if self.shown_at is None else self.shown_at
        offset = 0.0 if start is None else float(timestamps[0]) * unit - start / MICROSECONDS
        since_first: NDArray[np.float64] = (timestamps - timestamps[0]) * unit
        return since_first + (offset if offset > CODEC_DELAY_SECONDS else 0)


def read_timeline(
    container: InputContainer, stream: VideoStream, first: int, name: str
) -> FrameTimeline:
    """Index a video's frame timestamps, from the MP4 index if possible, or else by scanning.

    `first` is the timestamp of the first decodable frame. `container` must be newly opened.
    """
    if "mp4" in container.format.name and (count := len(stream.index_entries)):
        _check_frame_count(count, name)
        last = stream.index_entries[count - 1]
        if last.pos + last.size > container.size:
            raise truncated_video_error(name)
        if step := _constant_frame_interval(stream):
            return FrameTimeline(first + step * np.arange(count, dtype=np.int64))
    return _scan_timeline(container, stream, first, name)


def truncated_video_error(name: str) -> MediaError:
    return MediaError(f"{name}: the video is damaged or cut off; copy or download it again")


def _constant_frame_interval(stream: VideoStream) -> int | None:
    """Return the frame interval if an MP4 has a constant rate and no edited-out frames, or None."""
    entries, count = stream.index_entries, len(stream.index_entries)
    if count < 2 or count != stream.frames:  # a fragmented MP4 is not fully indexed
        return None
    start, step = entries[0].timestamp, entries[1].timestamp - entries[0].timestamp
    for at in np.linspace(0, count - 1, INDEX_SPOT_CHECKS).astype(int).tolist():
        if entries[at].is_discard or entries[at].timestamp != start + at * step:
            return None
    return int(step)


def _scan_timeline(
    container: InputContainer, stream: VideoStream, first: int, name: str
) -> FrameTimeline:
    """Index a video's frame timestamps by demuxing the whole file, without decoding it."""
    timestamps, keyframes, slots, end = [first], [], [], 0.0
    for packet in container.demux():
        timestamp = packet.dts if packet.pts is None else packet.pts
        if timestamp is None or not packet.size:
            continue
        end = max(end, (timestamp + (packet.duration or 0)) * float(packet.time_base))
        if packet.stream is stream and container.format.name == "avi":
            slots.append(packet.dts)
        if packet.stream is stream and timestamp >= first and not packet.is_discard:
            timestamps.append(timestamp)
            keyframes += [timestamp] if packet.is_keyframe else []
            _check_frame_count(len(timestamps), name)
    declared_duration = (container.duration or 0) / MICROSECONDS
    if "matroska" in container.format.name and end + MAX_MISSING_SECONDS < 0.95 * declared_duration:
        raise truncated_video_error(name)
    unique = np.unique(timestamps)
    shown_at = None
    if len(slots) >= len(unique):
        # AVI stores one slot a frame and no presentation times. FFmpeg guesses each from a later
        # slot, so its timestamps are a frame late, and the last can repeat an earlier one.
        if len(timestamps) - 1 > len(unique):  # `first` is listed twice
            unique = np.append(unique, unique[-1] + 1)
        shown_at = np.array(slots[-len(unique) :], np.int64)
    return FrameTimeline(unique, np.unique(np.array(keyframes, dtype=np.int64)), shown_at)


def _check_frame_count(frames: int, name: str) -> None:
    if frames > MAX_VIDEO_FRAMES:
        raise MediaError(
            f"{name}: the video has more than {MAX_VIDEO_FRAMES:,} frames; cut out a part of it"
        )


@dataclass(frozen=True)
class _DisplayTransform:
    """The pixel-aspect correction, rotation and flips that a player applies to a video's frames."""

    square_pixel_size: Size
    transposes: tuple[PIL.Transpose, ...]

    @classmethod
    def from_frame(cls, frame: VideoFrame, stream: VideoStream) -> _DisplayTransform:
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
        return cls(size, tuple(transpose for transpose, needed in steps.items() if needed))

    @property
    def size(self) -> Size:
        width, height = self.square_pixel_size
        return (height, width) if PIL.Transpose.TRANSPOSE in self.transposes else (width, height)

    def apply(self, frame: VideoFrame) -> PIL.Image:
        pixels = _srgb(frame)
        if pixels.size != self.square_pixel_size:
            pixels = pixels.resize(self.square_pixel_size, PIL.Resampling.BICUBIC)
        for transpose in self.transposes:
            pixels = pixels.transpose(transpose)
        return pixels


def _srgb(frame: VideoFrame) -> PIL.Image:
    """Convert a video frame to sRGB. FFmpeg applies its matrix and range, but not gamut or HDR."""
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
    container: InputContainer, stream: VideoStream, timestamp: int
) -> tuple[VideoFrame, Iterator[VideoFrame]] | None:
    """Seek to a keyframe at or before `timestamp`. Returns it and the later frames, or None."""
    import av

    for margin in SEEK_MARGINS_SECONDS:
        try:
            container.seek(timestamp - int(margin / (stream.time_base or 1)), stream=stream)
        except av.FFmpegError:
            return None
        frames = _decode_frames(container, stream)
        # Frames before a keyframe lack their reference frames.
        frame = next((f for f in frames if f.key_frame or _timestamp(f) > timestamp), None)
        if frame is not None and _timestamp(frame) <= timestamp:
            return frame, frames
    return None


def _decode_frames(container: InputContainer, stream: VideoStream) -> Iterator[VideoFrame]:
    """Yield a stream's frames, skipping packets that fail to decode, as players do."""
    import av

    # AVI timestamps H.264 packets in decoding order, so reassign the timestamps in output order.
    is_avi, previous = container.format.name == "avi", None
    restamp = is_avi and stream.codec_context.name in ("h264", "hevc")
    pending_pts: deque[int | None] = deque()
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            continue
        if restamp and packet.size:
            pending_pts.append(packet.pts)
        for frame in frames:
            if pending_pts:
                frame.pts = pending_pts.popleft()
            if is_avi and previous is not None and _timestamp(frame) <= previous:
                frame.pts = previous + 1  # as in the timeline, where the last timestamp repeats
            previous = _timestamp(frame)
            yield frame


def _timestamp(frame: VideoFrame) -> int:
    return (frame.dts or 0) if frame.pts is None else frame.pts
