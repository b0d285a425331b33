"""Depth Anything V2: depth from one image, in metres or relative as its checkpoint has it."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.backends.imagenet import normalised
from openvlharness.backends.pretrained import Pretrained, read_whole, release_freed_memory
from openvlharness.base.errors import UnavailableError
from openvlharness.context import Context
from openvlharness.media.depth import DepthMap, resampled
from openvlharness.media.image import Image
from openvlharness.models import hub
from openvlharness.models.hardware import best_device
from openvlharness.models.weights import Weights

SMALL = "depth-anything/Depth-Anything-V2-Metric-Indoor-Small-hf"
BASE = "depth-anything/Depth-Anything-V2-Metric-Indoor-Base-hf"
SHORT_SIDE, LONG_SIDE = 518, 1554
NEAREST = 0.01  # of relative depth, where the farthest is 1 and 0 would mean unknown


class DepthAnything:
    """With no `model`, it is the base one on a GPU and the small one on a CPU."""

    def __init__(self, weights: Weights, model: str | None = None, *, device: str = "auto") -> None:
        self._weights = weights
        self._model = model
        self._device = device
        self._network: Pretrained[_Network] | None = None

    async def estimate(self, image: Image, context: Context) -> DepthMap:
        if self._model is None:
            hub.require_local("depth")
            on_cpu = await asyncio.to_thread(best_device, self._device) == "cpu"
            self._model = SMALL if on_cpu else BASE
        if self._network is None:
            self._network = Pretrained(self._weights, self._model, self._device, _Network)
        try:
            depth = await self._network.each(_Network.look, image, context, image.size)
        except UnavailableError as error:
            raise UnavailableError(f"there is no depth model to use: {error}") from error
        return replace(depth, model=self._model)


class _Network:
    def __init__(self, folder: Path, device: str) -> None:
        import torch
        from transformers import DepthAnythingForDepthEstimation

        # Half precision would put a room's depths into steps of some centimetres.
        model = read_whole(DepthAnythingForDepthEstimation, folder, dtype=torch.float32)
        self._model, self._device = model.to(device), device

    def look(self, images: Sequence[Image]) -> list[DepthMap]:
        """They are of one size."""
        import torch

        size, patch = images[0].size, self._model.config.patch_size
        scale = min(SHORT_SIDE / min(size), LONG_SIDE / max(size))
        width, height = (max(1, round(side * scale / patch)) * patch for side in size)
        fitted = (
            image.pixels().resize((width, height), PIL.Resampling.BICUBIC) for image in images
        )
        pixels = torch.cat([normalised(each, each.size) for each in fitted]).to(self._device)
        with torch.inference_mode():
            maps = self._model(pixel_values=pixels).predicted_depth.cpu().numpy()
        release_freed_memory()
        metric = self._model.config.depth_estimation_type == "metric"
        depths = (resampled(values if metric else _farness(values), size) for values in maps)
        return [
            DepthMap(image, depth, "meters" if metric else "relative", device=self._device)
            for image, depth in zip(images, depths, strict=True)
        ]


def _farness(nearness: NDArray[np.float32]) -> NDArray[np.float32]:
    """Relative checkpoints give inverse depth with an unknown shift, so only its order is kept."""
    share = (nearness - nearness.min()) / (np.ptp(nearness) or 1)
    return np.asarray(1 - (1 - NEAREST) * share, np.float32)
