"""What a backend has to do. One that cannot run at all raises `UnavailableError`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from openvlharness.base.errors import ToolError
from openvlharness.context import Context
from openvlharness.media.cameras import Cameras
from openvlharness.media.depth import DepthMap
from openvlharness.media.detections import Detections
from openvlharness.media.image import Image
from openvlharness.media.scene import Lenses, Scene
from openvlharness.media.tracks import Seed, Tracks
from openvlharness.media.transcript import Transcript
from openvlharness.media.video.clip import Video


class UnknownPhraseError(ToolError):
    """The detector cannot look for this at all, which says nothing about whether it is there."""

    def __init__(self, phrase: str, detector: str) -> None:
        super().__init__(
            f"{detector} does not know '{phrase}', so it could not look for it. "
            "That says nothing about whether it is in the image: look for it yourself.",
            "unknown_phrase",
        )
        self.phrase = phrase
        self.detector = detector


class Detector(Protocol):
    async def detect(self, image: Image, phrase: str, context: Context) -> Detections:
        """Every confident instance of `phrase`, each once. May raise `UnknownPhraseError`."""
        ...


class Segmenter(Protocol):
    async def segment(self, found: Detections, context: Context) -> Detections:
        """The same detections, with a mask for each box."""
        ...


class Outliner(Protocol):
    async def outline(self, image: Image, seeds: Sequence[Seed], context: Context) -> Detections:
        """A row for each seed, in order, whose mask may be empty. A seed's `frame` is not read."""
        ...


class Tracker(Protocol):
    async def track(
        self,
        video: Video,
        frames: Sequence[int],
        targets: Sequence[str | Seed],
        context: Context,
        *,
        masks: bool = False,
    ) -> Tracks:
        """Follows each instance of a phrase, and each seed's object, through the rising `frames`.

        `Tracks.frames` says which of them were looked at. May raise `UnknownPhraseError`.
        """
        ...


class TextReader(Protocol):
    async def read(self, image: Image, context: Context) -> Transcript: ...


class DepthEstimator(Protocol):
    async def estimate(self, image: Image, context: Context) -> DepthMap: ...


class PoseEstimator(Protocol):
    async def locate(self, images: Sequence[Image], context: Context) -> Cameras:
        """Where each of two or more views was taken. Those it cannot place are left unplaced."""
        ...


class Reconstructor(Protocol):
    async def reconstruct(
        self, images: Sequence[Image], context: Context, intrinsics: Lenses | None = None
    ) -> Scene:
        """Depth and cameras of one view or more. `ToolError` says why these views give no depth."""
        ...


class Embedder(Protocol):
    async def embed(self, texts: Sequence[str], context: Context) -> NDArray[np.float32]:
        """A row of unit length for each text."""
        ...
