"""When each frame of a video file appears, found without decoding any."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from openvlharness.base.errors import MediaError
from openvlharness.base.limits import MAX_VIDEO_FRAMES

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.video.stream import VideoStream

SPOT_CHECKS = 256
MICROSECONDS = 1_000_000
CODEC_DELAY_SECONDS = 0.1  # sound may begin this much earlier without anyone having meant it
MISSING_SECONDS = 1.0


@dataclass(frozen=True)
class Timeline:
    """All are in the stream's time base. Without `keys`, the file's own index is to be asked."""

    stamps: NDArray[np.int64]
    keys: NDArray[np.int64] | None = None
    shown_at: NDArray[np.int64] | None = None
    """When the frames are shown, if that is not at their `stamps`."""

    def key_before(self, index: int, stream: VideoStream) -> int:
        """About the frame from which decoding has to start to reach frame `index`."""
        if self.keys is None:
            entries = stream.index_entries
            return int(entries.search_timestamp(entries[index].timestamp))
        earlier = self.keys[: np.searchsorted(self.keys, self.stamps[index], "right")]
        return int(np.searchsorted(self.stamps, earlier[-1])) if len(earlier) else 0

    def seconds(self, stream: VideoStream) -> NDArray[np.float64]:
        """As a player's clock shows them, which starts with the earliest stream."""
        unit = float(stream.time_base or 0)
        start = getattr(stream.container, "start_time", None)
        stamps = self.stamps if self.shown_at is None else self.shown_at
        late = 0.0 if start is None else float(stamps[0]) * unit - start / MICROSECONDS
        since_first: NDArray[np.float64] = (stamps - stamps[0]) * unit
        return since_first + (late if late > CODEC_DELAY_SECONDS else 0)


def read_timeline(
    container: InputContainer, stream: VideoStream, first: int, name: str
) -> Timeline:
    """`first` is the stamp of the first frame that decodes. `container` must be newly opened."""
    if "mp4" in container.format.name and (count := len(stream.index_entries)):
        _check_count(count, name)
        last = stream.index_entries[count - 1]
        if last.pos + last.size > container.size:
            raise cut_off(name)
        if step := _steady_step(stream):
            return Timeline(first + step * np.arange(count, dtype=np.int64))
    return _scanned(container, stream, first, name)


def cut_off(name: str) -> MediaError:
    return MediaError(f"{name}: the video is damaged or cut off; copy or download it again")


def _steady_step(stream: VideoStream) -> int | None:
    """The time between frames, if the index shows one rate and no frames that an edit hides."""
    entries, count = stream.index_entries, len(stream.index_entries)
    if count < 2 or count != stream.frames:  # a file in fragments is not indexed whole
        return None
    start, step = entries[0].timestamp, entries[1].timestamp - entries[0].timestamp
    for at in np.linspace(0, count - 1, SPOT_CHECKS).astype(int).tolist():
        if entries[at].is_discard or entries[at].timestamp != start + at * step:
            return None
    return int(step)


def _scanned(container: InputContainer, stream: VideoStream, first: int, name: str) -> Timeline:
    """Reads the whole file, though it decodes nothing."""
    stamps, keys, slots, end = [first], [], [], 0.0
    for packet in container.demux():
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is None or not packet.size:
            continue
        end = max(end, (stamp + (packet.duration or 0)) * float(packet.time_base))
        if packet.stream is stream and container.format.name == "avi":
            slots.append(packet.dts)
        if packet.stream is stream and stamp >= first and not packet.is_discard:
            stamps.append(stamp)
            keys += [stamp] if packet.is_keyframe else []
            _check_count(len(stamps), name)
    promised = (container.duration or 0) / MICROSECONDS
    if "matroska" in container.format.name and end + MISSING_SECONDS < 0.95 * promised:
        raise cut_off(name)
    unique = np.unique(stamps)
    shown_at = None
    if len(slots) >= len(unique):
        # AVI stores one slot a frame and no presentation times. FFmpeg guesses each from a later
        # slot, so its stamps are a frame late, and the last can repeat an earlier one.
        if len(stamps) - 1 > len(unique):  # `first` is in it twice
            unique = np.append(unique, unique[-1] + 1)
        shown_at = np.array(slots[-len(unique) :], np.int64)
    return Timeline(unique, np.unique(np.array(keys, dtype=np.int64)), shown_at)


def _check_count(frames: int, name: str) -> None:
    if frames > MAX_VIDEO_FRAMES:
        raise MediaError(
            f"{name}: the video has more than {MAX_VIDEO_FRAMES:,} frames; cut out a part of it"
        )
