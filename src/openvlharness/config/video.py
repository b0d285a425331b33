"""How videos are sampled."""

from __future__ import annotations

from typing import TYPE_CHECKING

from openvlharness.config.section import Count, Positive, Section, Whole

if TYPE_CHECKING:
    from openvlharness.media.video.clip import VideoSettings


class VideoSection(Section):
    key_frames: Whole = 32
    max_fps: Positive | None = None
    short_edge: Count | None = None

    def settings(self) -> VideoSettings:
        from openvlharness.media.video.clip import VideoSettings

        return VideoSettings(self.key_frames, self.max_fps, self.short_edge)
