"""Voice activity detection: cutting a stream of sound into short clips that may hold speech.

Whisper invents words for silence and tones, so it is never given those.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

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
PAUSE_FRAMES = 9
DB_PER_SECOND = 25  # how much quieter a pause must be for each second from its expected time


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


def find_pauses(clip: SpeechClip, start: float, end: float, weights: Sequence[int]) -> list[float]:
    """Return the times in a clip that divide a stretch of speech into parts of some lengths.

    Each is the pause closest to where the part would end at an even pace.
    """
    first, last = (round(time * SAMPLE_RATE / FRAME) for time in (start, end))
    spectra = _spectra(clip.samples[first * FRAME : last * FRAME])
    shares = np.cumsum(weights)[:-1] / sum(weights)
    if len(spectra) < PAUSE_FRAMES * len(weights) or not len(active := _active_frames(spectra)):
        return [float(start + share * (end - start)) for share in shares]
    power = np.convolve(spectra.sum(axis=1), np.ones(PAUSE_FRAMES) / PAUSE_FRAMES, "same")
    levels = 10 * np.log10(np.maximum(power, 1e-5 * power.max()))
    times, pauses = np.arange(len(power)) * FRAME / SAMPLE_RATE, list[float]()
    expected = times[active[(shares * len(active)).astype(int)]]
    # A part keeps at least the middle of its expected time, so that none is empty.
    middles = (np.array([0, *expected]) + np.array([*expected, times[-1]])) / 2
    for time, (low, high) in zip(expected, pairwise(middles), strict=True):
        costs = np.where((times > low) & (times <= high), levels, np.inf)
        pauses.append(start + float(times[(costs + DB_PER_SECOND * abs(times - time)).argmin()]))
    return pauses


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
