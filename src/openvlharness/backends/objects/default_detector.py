"""The detector for those who name none: the best one that this machine can have."""

from __future__ import annotations

import asyncio

from openvlharness.backends.objects.detr import Detr
from openvlharness.backends.objects.grounding_dino import BASE, TINY, GroundingDino
from openvlharness.backends.protocols import Detector
from openvlharness.base.errors import UnavailableError
from openvlharness.base.text import one_line
from openvlharness.context import Context
from openvlharness.media.detections import Detections
from openvlharness.media.image import Image
from openvlharness.models import hub
from openvlharness.models.hardware import best_device
from openvlharness.models.weights import Weights
from openvlharness.trajectory.record import has_note

FALLBACK = "detector_fallback"


class DefaultDetector:
    """`base` on a GPU. On a CPU, `detr` for the phrases that it knows and `tiny` for others.

    Once Grounding DINO has proved unavailable, `detr` takes every phrase.
    """

    def __init__(self, weights: Weights, *, device: str = "auto") -> None:
        self.detr = Detr(weights, device=device)
        self.base: Detector = GroundingDino(weights, BASE, device=device)
        self.tiny: Detector = GroundingDino(weights, TINY, device=device)
        self._device = device
        self._on_cpu: bool | None = None
        self._unavailable: str | None = None
        self._has_dino = False
        self._turn = asyncio.Lock()

    async def detect(self, image: Image, phrase: str, context: Context) -> Detections:
        if self._on_cpu is None:
            hub.require_local("Finding objects")
            self._on_cpu = await asyncio.to_thread(best_device, self._device) == "cpu"
        if self._on_cpu and self.detr.knows(phrase):
            return await self.detr.detect(image, phrase, context)

        dino = self.tiny if self._on_cpu else self.base
        async with self._turn:  # or calls made together would each try the download
            if self._unavailable is None and not self._has_dino:
                try:
                    found, self._has_dino = await dino.detect(image, phrase, context), True
                    return found
                except UnavailableError as error:
                    self._unavailable = one_line(str(error))
        if self._has_dino:
            return await dino.detect(image, phrase, context)
        if not has_note(context.trajectory, FALLBACK):
            text = f"Using DETR, which knows only 80 kinds of object: {self._unavailable}"
            context.degrade(FALLBACK, text)
        return await self.detr.detect(image, phrase, context)
