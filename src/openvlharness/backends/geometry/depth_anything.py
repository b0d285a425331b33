"""Depth Anything V2: monocular depth, metric or relative according to the checkpoint."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.backends.pretrained import (
    PretrainedModel,
    load_pretrained_strict,
    release_freed_memory,
    to_imagenet_tensor,
)
from openvlharness.base.errors import UnavailableError
from openvlharness.context import Context
from openvlharness.media.cameras import DepthMap, DepthUnits, resize_depth
from openvlharness.media.image import Image
from openvlharness.models.weights import WeightsManager, best_device

SMALL_MODEL = "depth-anything/Depth-Anything-V2-Metric-Indoor-Small-hf"
BASE_MODEL = "depth-anything/Depth-Anything-V2-Metric-Indoor-Base-hf"
SHORT_SIDE, LONG_SIDE = 518, 1554
MIN_RELATIVE_DEPTH = 0.01  # of relative depth, where the farthest is 1 and 0 would mean unknown


@dataclass
class DepthAnything:
    """A monocular depth estimator. The default model is base on a GPU, and small on a CPU."""

    weights: WeightsManager
    model: str | None = None
    device: str = "auto"

    def __post_init__(self) -> None:
        self._network: PretrainedModel[_DepthAnythingNetwork] | None = None

    async def estimate(self, image: Image, context: Context) -> DepthMap:
        if self.model is None:
            on_cpu = await asyncio.to_thread(best_device, self.device) == "cpu"
            self.model = SMALL_MODEL if on_cpu else BASE_MODEL
        if self._network is None:
            self._network = PretrainedModel(
                self.weights, self.model, self.device, _DepthAnythingNetwork
            )
        predict = _DepthAnythingNetwork.predict
        try:
            depth = await self._network.run_batched(predict, image, context, image.size)
        except UnavailableError as error:
            raise UnavailableError(f"there is no depth model to use: {error}") from error
        return replace(depth, model=self.model)


class _DepthAnythingNetwork:
    def __init__(self, folder: Path, device: str) -> None:
        import torch
        from transformers import DepthAnythingForDepthEstimation

        # Half precision would put a room's depths into steps of some centimetres.
        model = load_pretrained_strict(DepthAnythingForDepthEstimation, folder, dtype=torch.float32)
        self._model, self._device = model.to(device), device

    def predict(self, images: Sequence[Image]) -> list[DepthMap]:
        """Estimate depth for a batch of images of one size."""
        import torch

        size, patch = images[0].size, self._model.config.patch_size
        scale = min(SHORT_SIDE / min(size), LONG_SIDE / max(size))
        width, height = (max(1, round(side * scale / patch)) * patch for side in size)
        resized = (each.pixels().resize((width, height), PIL.Resampling.BICUBIC) for each in images)
        pixels = torch.cat([to_imagenet_tensor(image, image.size) for image in resized])
        with torch.inference_mode():
            maps = self._model(pixel_values=pixels.to(self._device)).predicted_depth.cpu().numpy()
        release_freed_memory()
        metric = self._model.config.depth_estimation_type == "metric"
        if not metric:
            maps = map(_to_relative_depth, maps)
        units: DepthUnits = "meters" if metric else "relative"
        return [
            DepthMap(image, resize_depth(depth, size), units, device=self._device)
            for image, depth in zip(images, maps, strict=True)
        ]


def _to_relative_depth(inverse_depth: NDArray[np.float32]) -> NDArray[np.float32]:
    """Convert inverse depth with an unknown shift to relative depth, keeping only its order."""
    normalized = (inverse_depth - inverse_depth.min()) / (np.ptp(inverse_depth) or 1)
    return np.asarray(1 - (1 - MIN_RELATIVE_DEPTH) * normalized, np.float32)
