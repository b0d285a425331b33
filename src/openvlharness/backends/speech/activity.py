"""Voice activity detection: cutting a stream of sound into short clips that may hold speech.

Whisper invents words for silence and tones, so it is never given those.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from openvlharness.media.sound import SAMPLE_RATE, Samples

FRAME = SAMPLE_RATE // 50  # 20 ms
MAX_CLIP_FRAMES = 1450  # within Whisper's window of 30 s
MIN_CLIP_FRAMES = 1000
VOICE_BINS = slice(4, 80)  # 200 Hz to 4 kHz
MIN_LEVEL_DB = -70
MIN_RISE_DB = 7  # over the quietest moment nearby; syllables rise and fall, and a hum does not
FLOOR_FRAMES = 51
MAX_TONAL_SHARE = 0.9  # of the power, in the strongest few frequencies over a whole clip
TONAL_BINS = 6
MIN_SPEECH_FRAMES = 8
MARGIN_FRAMES = 15


@dataclass(frozen=True)
class SpeechClip:
    """At most 30 seconds of sound."""

    start: float
    samples: Samples

    @property
    def seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE


def find_speech(pieces: Iterable[Samples]) -> Iterator[SpeechClip]:
    """Yield the clips that may hold speech. Each ends in a pause, and has no silence around it."""
    pending, size, offset = list[Samples](), 0, 0
    for piece in pieces:
        pending.append(piece)
        size += len(piece)
        while size >= MAX_CLIP_FRAMES * FRAME:
            sound = np.concatenate(pending)
            spectra = _spectra(sound[: MAX_CLIP_FRAMES * FRAME])
            pauses = np.convolve(spectra[MIN_CLIP_FRAMES:].sum(1), np.ones(MARGIN_FRAMES), "valid")
            cut = (MIN_CLIP_FRAMES + int(pauses.argmin()) + MARGIN_FRAMES // 2) * FRAME
            active = _active_frames(spectra)
            if len(active) and active[0] > FLOOR_FRAMES:  # start the clip where the sound starts
                cut = (int(active[0]) - MARGIN_FRAMES) * FRAME
            else:
                yield from _trim(sound[:cut], offset)
            pending, size, offset = [sound[cut:]], size - cut, offset + cut
    if size >= MIN_SPEECH_FRAMES * FRAME:
        yield from _trim(np.concatenate(pending), offset)


def _spectra(sound: Samples) -> NDArray[np.float64]:
    frames = sound[: len(sound) // FRAME * FRAME].reshape(-1, FRAME)
    return np.abs(np.fft.rfft(frames * np.hanning(FRAME))[:, VOICE_BINS] / FRAME) ** 2


def _active_frames(spectra: NDArray[np.float64]) -> NDArray[np.intp]:
    levels = 10 * np.log10(np.convolve(spectra.sum(axis=1), np.ones(3) / 3, "same") + 1e-12)
    padded = np.pad(levels, FLOOR_FRAMES // 2, "edge")
    floor = sliding_window_view(padded, FLOOR_FRAMES).min(axis=1)
    return np.flatnonzero((levels > MIN_LEVEL_DB) & (levels > floor + MIN_RISE_DB))


def _trim(sound: Samples, offset: int) -> Iterator[SpeechClip]:
    active = _active_frames(spectra := _spectra(sound))
    if len(active) < MIN_SPEECH_FRAMES:
        return
    # Each frame counts alike, so that a loud beep does not hide quiet speech.
    power = (spectra[active] / (spectra[active].sum(axis=1, keepdims=True) + 1e-12)).sum(axis=0)
    if np.sort(power)[-TONAL_BINS:].sum() > MAX_TONAL_SHARE * power.sum():
        return
    first, last = max(0, active[0] - MARGIN_FRAMES), active[-1] + MARGIN_FRAMES
    yield SpeechClip(
        float(offset + first * FRAME) / SAMPLE_RATE, sound[first * FRAME : last * FRAME]
    )
