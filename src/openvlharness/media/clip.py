"""Cutting a few seconds from a recording, as a small MP4 that any browser plays."""

from __future__ import annotations

import io
from contextlib import suppress

import numpy as np

from openvlharness.base.errors import MediaError
from openvlharness.media.geometry import fit_size
from openvlharness.media.sound import SAMPLE_RATE, Samples, SoundTrack
from openvlharness.media.video import Video

LEAD_SECONDS, CLIP_SECONDS = 0.5, 8.0
CLIP_FPS, CLIP_SIDE = 10, 480


def encode_clip(video: Video, moment: float) -> bytes:
    """Encode the pictures and the sound from just before a moment. It blocks."""
    import av

    start = max(0.0, moment - LEAD_SECONDS)
    seconds = max(1 / CLIP_FPS, min(CLIP_SECONDS, (video.duration or 0) - start))
    times = start + np.arange(max(1, round(seconds * CLIP_FPS))) / CLIP_FPS
    samples = _samples(video.sound, start, seconds) if video.sound else np.zeros(0, np.float32)
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        pictures = container.add_stream("libx264", CLIP_FPS, {"preset": "veryfast", "crf": "30"})
        pictures.width, pictures.height = (s + s % 2 for s in fit_size(video.size, CLIP_SIDE))
        sound = container.add_stream("aac", SAMPLE_RATE, layout="mono") if len(samples) else None
        for frame in video.get_frames(map(video.index_at, times)):
            container.mux(pictures.encode(av.VideoFrame.from_image(frame.pixels())))
        container.mux(pictures.encode())
        if sound:
            piece = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
            piece.sample_rate = SAMPLE_RATE
            container.mux([*sound.encode(piece), *sound.encode()])
    return file.getvalue()


def _samples(sound: SoundTrack, start: float, seconds: float) -> Samples:
    first, last = round(start * SAMPLE_RATE), round((start + seconds) * SAMPLE_RATE)
    pieces, position = [np.zeros(0, np.float32)], 0
    with suppress(MediaError):  # its pictures still play
        for piece in sound.samples([]):
            if position + len(piece) > first:
                pieces.append(piece[max(0, first - position) : last - position])
            if (position := position + len(piece)) >= last:
                break
    return np.concatenate(pieces)
