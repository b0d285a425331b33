"""Picture embeddings from DINOv2, under which views of one thing lie close together."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.backends.imagenet import normalised
from openvlharness.backends.pretrained import Pretrained, read_whole
from openvlharness.base.digests import model_digest
from openvlharness.context import Context
from openvlharness.models.weights import Weights

SIDE = 224


class PictureEmbedder(Protocol):
    @property
    def name(self) -> str:
        """Tells its embeddings from those of any other weights."""

    async def embed(self, pictures: Sequence[PIL.Image], context: Context) -> NDArray[np.float32]:
        """A row of unit length for each picture, which has been through `squared`."""
        ...


def squared(pixels: PIL.Image) -> PIL.Image:
    """Squeezed whole. The model's own processor crops the centre, and loses what is at the edge."""
    return pixels.resize((SIDE, SIDE), PIL.Resampling.BICUBIC, reducing_gap=3.0)


class Dinov2:
    def __init__(self, weights: Weights, model: str, device: str = "auto") -> None:
        self.name = model_digest(model) or model
        self._network = Pretrained(weights, model, device, _Network)

    async def embed(self, pictures: Sequence[PIL.Image], context: Context) -> NDArray[np.float32]:
        return await self._network.run(lambda network: network.embed(pictures), context)


class _Network:
    def __init__(self, folder: Path, device: str) -> None:
        import torch
        from transformers import AutoModel

        self._model = read_whole(AutoModel, folder, dtype=torch.float32).to(device)

    def embed(self, pictures: Sequence[PIL.Image]) -> NDArray[np.float32]:
        import torch

        batch = torch.cat([normalised(picture, picture.size) for picture in pictures])
        with torch.inference_mode():
            tokens = self._model(pixel_values=batch.to(self._model.device)).last_hidden_state
            return np.asarray(torch.nn.functional.normalize(tokens[:, 0]).cpu(), np.float32)
