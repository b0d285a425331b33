"""The `video` section of the configuration.

It is apart from `media.video` so that the configuration's schema does not import the video code.
"""

from __future__ import annotations

from openvlharness.base.settings import ConfigSection, NonNegativeInt, PositiveFloat, PositiveInt

DEFAULT_KEY_FRAMES = 32


class VideoSettings(ConfigSection):
    """How the frames of a video are sampled and scaled."""

    key_frames: NonNegativeInt = DEFAULT_KEY_FRAMES
    """The number of frames of each video that the model is shown, evenly spaced from the first
    sampled frame to the last. 0 shows none."""
    max_fps: PositiveFloat | None = None
    """The maximum rate of the sampled frames, from which the key frames are chosen. `null` samples
    every frame."""
    short_edge: PositiveInt | None = None
    """The length in pixels to which a frame's short side is scaled down, for tools too. `null`
    keeps the original size."""
