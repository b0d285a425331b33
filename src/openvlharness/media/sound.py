"""Reading a recording's sound with PyAV, in bounded memory, and the transcript of its speech."""

from __future__ import annotations

import io
import re
import wave
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL
from PIL import ImageDraw

from openvlharness.base.errors import MediaError, MissingExtraError
from openvlharness.base.text import Json
from openvlharness.media.geometry import Size

if TYPE_CHECKING:
    from av.audio.frame import AudioFrame

Samples = NDArray[np.float32]

SAMPLE_RATE = 16_000
SOUND_SUFFIXES = tuple(".wav .mp3 .m4a .m4b .flac .ogg .oga .opus .aac .mka .wma".split())
SOUND_SIGNATURES = re.compile(
    rb"RIFF....WAVE|RF64|fLaC|ID3[\2-\4]|\xff[\xe2\xe3\xf0-\xf3\xf9-\xfb]", re.DOTALL
)
# FFmpeg reads more, but its playlist formats can open arbitrary files and URLs.
CONTAINER_FORMATS = "mov,matroska,avi,mpegts,mpeg,asf,flv,ogg,gif,wav,mp3,flac,aac"
MIN_GAP_SECONDS = 0.2  # a shorter one between two packets is only rounding
MAX_GAP_SECONDS = 3600
WAVEFORM_SIZE = 640, 160
SUBTITLE_LINE_CHARACTERS = 42


def encode_wav(samples: Samples) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        writer.writeframes((np.clip(samples, -1, 1) * 32767).astype("<i2").tobytes())
    return file.getvalue()


def import_pyav(name: str) -> Any:
    try:
        import av
    except ImportError:
        raise MissingExtraError(f"{name}: reading video or sound", "spatial") from None
    return av


@contextmanager
def open_with_pyav(source: Path | bytes, name: str) -> Iterator[Any]:
    """Open a video or a sound file. It can name no other file or URL."""
    av = import_pyav(name)
    file = io.BytesIO(source) if isinstance(source, bytes) else f"file:{source}"
    options = {"format_whitelist": CONTAINER_FORMATS, "protocol_whitelist": "file"}
    with av.open(file, "r", container_options=options, metadata_errors="replace") as container:
        yield container


def default_stream(streams: Sequence[Any]) -> Any:
    """Return the one of a file's video or sound streams that a player plays."""
    from av.stream import Disposition

    return next((s for s in streams if s.disposition & Disposition.default), streams[0])


@dataclass(frozen=True)
class SoundTrack:
    """The sound of a video or of a sound file. Of several tracks, it is the one a player plays."""

    source: Path | bytes = field(repr=False)
    name: str
    id: str
    """A hash of the file's content."""
    track_count: int = 1

    def samples(self, problems: list[str]) -> Iterator[Samples]:
        """Yield the sound as 16 kHz mono, in pieces, from the file's start.

        A damaged part becomes silence, so that later times hold, and is named in `problems`.
        """
        import av

        position, errors = 0, list[Exception]()
        try:
            with open_with_pyav(self.source, self.name) as container:
                origin = (container.start_time or 0) / 1e6
                # Joined files may change their format midway, which needs a new resampler.
                for _, frames in groupby(self._frames(container, errors), _sample_format):
                    resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE)
                    for frame in frames:
                        gap = (frame.time or 0) - origin - position / SAMPLE_RATE
                        sound = (piece.to_ndarray()[0] for piece in resampler.resample(frame))
                        for piece in chain(_silence(gap), sound):
                            position += len(piece)
                            yield np.nan_to_num(np.asarray(piece, np.float32))
        except MediaError:
            raise
        except (av.FFmpegError, ValueError, OSError) as error:
            errors.append(error)
        if errors and not position:
            raise MediaError(f"{self.name}: its sound is damaged; copy or download it again")
        if errors:
            problems.append(f"{self.name}: part of its sound is damaged, and was not heard")

    def _frames(self, container: Any, errors: list[Exception]) -> Iterator[AudioFrame]:
        """Decode the track, and add the error of each packet that is skipped to `errors`."""
        import av

        stream = default_stream(container.streams.audio)
        if stream.codec_context is None:
            raise MediaError(f"{self.name}: its sound codec is unknown here; convert it to AAC")
        for packet in container.demux(stream):
            try:
                yield from packet.decode()
            except av.FFmpegError as error:
                errors.append(error.with_traceback(None))


def _sample_format(frame: AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _silence(gap: float) -> Iterator[Samples]:
    """Yield the silence that fills a gap between two packets, a second at a time."""
    count = round(min(gap, MAX_GAP_SECONDS) * SAMPLE_RATE) if gap > MIN_GAP_SECONDS else 0
    for start in range(0, count, SAMPLE_RATE):
        yield np.zeros(min(SAMPLE_RATE, count - start), np.float32)


class SoundOnly:
    """The `FrameSource` of a recording without pictures. Its one frame is the waveform."""

    count, times = 1, (0.0,)

    def __init__(self, sound: SoundTrack, seconds: float) -> None:
        self.sound, self.id, self.fps = sound, sound.id, 1 / seconds

    @property
    def files(self) -> Sequence[Path]:
        return [self.sound.source] if isinstance(self.sound.source, Path) else []

    def frame_info(self, index: int) -> tuple[Size, bool]:
        return WAVEFORM_SIZE, False

    def decode(self, indices: Sequence[int]) -> Iterator[PIL.Image]:
        (width, height), position = WAVEFORM_SIZE, 0
        peaks = np.zeros(width // 4)
        for piece in self.sound.samples([]):
            column = min(len(peaks) - 1, int(position / SAMPLE_RATE * self.fps * len(peaks)))
            end = int((position := position + len(piece)) / SAMPLE_RATE * self.fps * len(peaks))
            span = slice(column, max(column + 1, end))
            peaks[span] = np.maximum(peaks[span], np.abs(piece).max(initial=0))
        draw = ImageDraw.Draw(picture := PIL.new("RGB", WAVEFORM_SIZE, "#20242c"))
        for column, reach in enumerate(0.45 * height * peaks / (peaks.max() or 1)):
            draw.rectangle(
                (4 * column, height / 2 - reach, 4 * column + 2, height / 2 + reach), "#8ab4f8"
            )
        yield from (picture for _ in indices)


def split_evenly(text: str, width: int) -> list[str]:
    """Halve a text until each part fits a width: near the middle, and at a comma if one is near."""
    if len(text) <= width:
        return [text]
    middle = len(text) // 2
    bonus = len(text) // 5 if len(text) > 2 * SUBTITLE_LINE_CHARACTERS else 0
    breaks = [m.end() for m in re.finditer(r"[,;:]?\s|[，、]", text[:-1])]
    cut = min(
        breaks,
        key=lambda i: abs(i - middle) - bonus * (not text[:i].rstrip()[-1:].isalnum()),
        default=middle,
    )
    return [part for half in (text[:cut], text[cut:]) for part in split_evenly(half.strip(), width)]


@dataclass(frozen=True)
class SpokenSegment:
    """A stretch of speech, usually a sentence, with its times in seconds."""

    start: float
    end: float
    text: str


@dataclass(frozen=True)
class SpeechTranscript:
    """What is said in a recording."""

    file: str
    """The recording, as the user named it."""
    segments: tuple[SpokenSegment, ...]
    language: str = ""
    """The code of the language that is spoken most, such as `en`."""
    model: str = ""
    """The name of the model that transcribed it."""

    @property
    def text(self) -> str:
        """Everything that is said, a segment to a line."""
        return "\n".join(segment.text for segment in self.segments)

    def to_dict(self) -> Json:
        """Return the transcript as JSON."""
        segments = [vars(segment) for segment in self.segments]
        return {**vars(self), "text": self.text, "segments": segments}

    def subtitles(self, kind: Literal["srt", "vtt"]) -> str:
        """Return the transcript as the text of a subtitle file."""

        def timestamp(seconds: float) -> str:
            minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
            text = f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
            return text.replace(".", ",") if kind == "srt" else text

        cues = ["WEBVTT\n"] if kind == "vtt" else []
        for number, each in enumerate(self.segments, 1):
            lines = split_evenly(each.text, max(SUBTITLE_LINE_CHARACTERS, len(each.text) - 1))
            text = "\n".join(lines).replace("-->", "→")
            text = text.replace("&", "&amp;").replace("<", "&lt;") if kind == "vtt" else text
            cues.append(f"{number}\n{timestamp(each.start)} --> {timestamp(each.end)}\n{text}\n")
        return "\n".join(cues)
