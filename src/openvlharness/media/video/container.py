"""Opening a video file with PyAV. Whatever goes wrong becomes one line that names the file."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from openvlharness.base.errors import MediaError, MissingExtraError
from openvlharness.base.limits import MAX_VIDEO_PIXELS
from openvlharness.base.text import one_line
from openvlharness.media.video.timeline import cut_off

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.video.stream import VideoStream

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg"),
    *(".mts", ".m2ts", ".wmv", ".flv", ".ogv", ".3gp"),
)
# FFmpeg reads more, but its playlist formats open whatever files and addresses they name.
FORMATS = "mov,matroska,avi,mpegts,mpeg,asf,flv,ogg,gif"
SIGNATURES = (b"\x1aE\xdf\xa3", b"\0\0\x01\xba", b"0&\xb2u", b"FLV\x01", b"OggS")
QUICKTIME_ATOMS = (b"ftyp", b"moov", b"mdat", b"wide", b"free")
PICTURE_BRANDS = (b"hei", b"hev", b"mif", b"msf", b"avi", b"crx")
HEAD_BYTES = 1024


def is_video(head: bytes) -> bool:
    """Whether a file's first `HEAD_BYTES` are those of a video container."""
    if head[4:8] in QUICKTIME_ATOMS and head[0] < 0x80 and not head[:4].isalpha():
        return head[4:8] != b"ftyp" or head[8:11] not in PICTURE_BRANDS
    is_broadcast = b"GGGG" in (head[0:752:188], head[4:772:192]) and not head.startswith(b"GIF8")
    return is_broadcast or head.startswith(SIGNATURES) or head[8:12] == b"AVI "


@contextmanager
def opened(source: Path | bytes, name: str) -> Iterator[tuple[InputContainer, VideoStream]]:
    try:
        import av
    except ImportError:
        raise MissingExtraError(f"{name}: reading video", "spatial") from None
    file = io.BytesIO(source) if isinstance(source, bytes) else f"file:{source}"
    options = {"format_whitelist": FORMATS, "protocol_whitelist": "file"}
    try:
        with av.open(file, "r", container_options=options, metadata_errors="replace") as container:
            yield container, _picture_stream(container, name)
    except MediaError:
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise MediaError(f"{name}: cannot be read ({error.strerror})") from None
    except (av.FFmpegError, ValueError, OSError):  # the last two from seeking within bytes
        raise _unreadable(source, name) from None


def _picture_stream(container: InputContainer, name: str) -> VideoStream:
    from av.stream import Disposition

    moving = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    if not moving and not container.streams:
        raise cut_off(name)
    if not moving:
        kind = "only sound" if container.streams.audio else "no pictures"
        raise MediaError(f"{name}: it has no video stream ({kind}); give a file that has one")
    stream = next((s for s in moving if s.disposition & Disposition.default), moving[0])
    if stream.codec_context is None:
        raise MediaError(f"{name}: its video codec is unknown here; convert it to H.264")
    if stream.width * stream.height > MAX_VIDEO_PIXELS:
        raise MediaError(
            f"{name}: frames of {stream.width}x{stream.height} are over the limit of "
            f"{MAX_VIDEO_PIXELS // 10**6} megapixels; scale the video down"
        )
    stream.codec_context.options = {"max_pixels": str(MAX_VIDEO_PIXELS)}  # sizes can change later
    return stream


def _unreadable(source: Path | bytes, name: str) -> MediaError:
    if isinstance(source, Path):
        with source.open("rb") as file:
            source = file.read(HEAD_BYTES)
    if is_video(source[:HEAD_BYTES]):
        return cut_off(name)
    if source.startswith(b"version https://git-lfs"):
        return MediaError(f"{name}: this is a Git LFS pointer, not a video; run git lfs pull")
    if source[:HEAD_BYTES].lstrip().startswith(b"<"):
        return MediaError(f"{name}: this is a web page, not a video; download the video itself")
    return MediaError(
        f"{one_line(name, 200)}: this is not a video, or its format is unsupported (MP4, MOV, MKV, "
        "WebM, AVI, MPEG, WMV, FLV and Ogg are read)"
    )
