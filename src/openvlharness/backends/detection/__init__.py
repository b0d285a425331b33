"""Object detection and segmentation backends, and the default choice among the detectors."""

from __future__ import annotations

import asyncio

from openvlharness.backends.detection.detr import DetrDetector
from openvlharness.backends.protocols import DETECTOR_FALLBACK_NOTE, Detector
from openvlharness.base.errors import UnavailableError
from openvlharness.base.text import one_line
from openvlharness.context import Context
from openvlharness.media.detections import Detections
from openvlharness.media.image import Image
from openvlharness.models.weights import best_device
from openvlharness.trajectory.events import has_note


class DefaultDetector:
    """The detector used when none is configured, which picks a model by hardware and phrase.

    A GPU runs Grounding DINO base. A CPU runs DETR for the phrases that it covers, and Grounding
    DINO tiny for the rest. If Grounding DINO is unavailable, DETR gets every phrase.
    """

    def __init__(self, detr: DetrDetector, base: Detector, tiny: Detector, device: str) -> None:
        self.detr, self.base, self.tiny = detr, base, tiny
        self._device = device
        self._on_cpu: bool | None = None
        self._unavailable: str | None = None
        self._has_dino = False
        self._lock = asyncio.Lock()

    @property
    def cache_key(self) -> object:
        return self.detr.cache_key

    async def detect(self, image: Image, phrase: str, context: Context) -> Detections:
        if self._on_cpu is None:
            self._on_cpu = await asyncio.to_thread(best_device, self._device) == "cpu"
        if self._on_cpu and self.detr.covers_phrase(phrase):
            return await self.detr.detect(image, phrase, context)

        dino = self.tiny if self._on_cpu else self.base
        async with self._lock:  # otherwise concurrent calls would each try the download
            if self._unavailable is None and not self._has_dino:
                try:
                    found, self._has_dino = await dino.detect(image, phrase, context), True
                    return found
                except UnavailableError as error:
                    self._unavailable = one_line(str(error))
        if self._has_dino:
            return await dino.detect(image, phrase, context)
        if not has_note(context.trajectory, DETECTOR_FALLBACK_NOTE):
            text = f"Using DETR, which knows only 80 kinds of object: {self._unavailable}"
            context.degrade(DETECTOR_FALLBACK_NOTE, text)
        return await self.detr.detect(image, phrase, context)
