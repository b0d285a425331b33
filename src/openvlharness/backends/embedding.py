"""Text embeddings and reranking with MiniLM, and image embeddings from DINOv2."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.backends.bert import BertEncoder
from openvlharness.backends.pretrained import (
    PretrainedModel,
    load_pretrained_strict,
    to_imagenet_tensor,
)
from openvlharness.base.digests import model_digest
from openvlharness.context import Context
from openvlharness.media.geometry import grid_size
from openvlharness.models.weights import WeightsManager

MAX_EMBEDDING_TOKENS = 256  # the length that MiniLM was trained on
MAX_RERANKER_TOKENS = 256
MIN_RELATED_COSINE = 0.4
DINOV2_INPUT_SIDE = 224


class MiniLmEmbedder:
    """A sentence embedder that mean-pools MiniLM on the CPU, in milliseconds a question."""

    def __init__(
        self, weights: WeightsManager, model: str = "sentence-transformers/all-MiniLM-L6-v2"
    ) -> None:
        self._network = _bert_model(weights, model)

    async def embed(
        self, texts: Sequence[str], context: Context, max_tokens: int = MAX_EMBEDDING_TOKENS
    ) -> NDArray[np.float32]:
        return await self._network.run(lambda network: network.embed(texts, max_tokens), context)

    async def related_words(self, words: Sequence[str], context: Context) -> dict[str, list[str]]:
        """Return the words that are close to each word in meaning, such as "animal" for "pet"."""
        return await self._network.run(
            lambda network: {w: network.related_words(w, MIN_RELATED_COSINE) for w in words},
            context,
        )


class MiniLmReranker:
    """A cross-encoder that scores how well a passage answers a question, on the CPU."""

    def __init__(self, weights: WeightsManager) -> None:
        self._network = _bert_model(weights, "cross-encoder/ms-marco-MiniLM-L6-v2")

    async def score(
        self, query: str, texts: Sequence[str], context: Context
    ) -> NDArray[np.float32]:
        """Return a logit for each text, from about -11 (unrelated) to 11 (it answers the query)."""
        return await self._network.run(
            lambda network: network.score(query, texts, MAX_RERANKER_TOKENS), context
        )


def _bert_model(weights: WeightsManager, name: str) -> PretrainedModel[BertEncoder]:
    return PretrainedModel(
        weights, name, "cpu", BertEncoder, uses_transformers=False, extra="documents"
    )


class ImageEmbedder(Protocol):
    """A backend that embeds images for similarity search."""

    @property
    def name(self) -> str:
        """An id of the weights, so that embeddings from different models are never mixed."""

    async def embed(self, images: Sequence[PIL.Image], context: Context) -> NDArray[np.float32]:
        """Return one L2-normalised embedding for each output of `resize_for_embedding`."""
        ...


def resize_for_embedding(pixels: PIL.Image) -> PIL.Image:
    """Resize a whole image to DINOv2's square input. Its own centre crop would lose the edges."""
    size = DINOV2_INPUT_SIDE, DINOV2_INPUT_SIDE
    return pixels.resize(size, PIL.Resampling.BICUBIC, reducing_gap=3.0)


class Dinov2Embedder:
    """An image embedder that uses DINOv2's class token."""

    def __init__(self, weights: WeightsManager, model: str, device: str = "auto") -> None:
        self.name = model_digest(model) or model
        self._network = PretrainedModel(weights, model, device, Dinov2Network)

    async def embed(self, images: Sequence[PIL.Image], context: Context) -> NDArray[np.float32]:
        return await self._network.run(lambda network: network.embed(images), context)


@dataclass(frozen=True)
class PatchFeatures:
    """DINOv2's output for one image, on its grid of patches."""

    tokens: NDArray[np.float32]
    """A feature vector for each patch, of shape (rows, columns, channels)."""
    attention: NDArray[np.float32]
    """The class token's attention to each patch in the last layer, of shape (rows, columns)."""


class Dinov2Network:
    """A loaded DINOv2 model."""

    def __init__(self, folder: Path, device: str) -> None:
        import torch
        from transformers import AutoModel

        self._model = load_pretrained_strict(AutoModel, folder, dtype=torch.float32).to(device)

    def embed(self, images: Sequence[PIL.Image]) -> NDArray[np.float32]:
        import torch

        batch = torch.cat([to_imagenet_tensor(image, image.size) for image in images])
        with torch.inference_mode():
            tokens = self._model(pixel_values=batch.to(self._model.device)).last_hidden_state
            return np.asarray(torch.nn.functional.normalize(tokens[:, 0]).cpu(), np.float32)

    def patch_features(self, pixels: PIL.Image, patch_count: int) -> PatchFeatures:
        """Encode an image, resized to about `patch_count` patches."""
        import torch

        config, last_layer = self._model.config, self._model.encoder.layer[-1]
        columns, rows = grid_size(pixels.size, patch_count)
        batch = to_imagenet_tensor(pixels, (columns * config.patch_size, rows * config.patch_size))
        with torch.inference_mode():
            output = self._model(batch.to(self._model.device), output_hidden_states=True)
            # The fused attention kernel returns no weights, so the one row is computed again.
            inputs, attention = last_layer.norm1(output.hidden_states[-2][0]), last_layer.attention
            heads = config.num_attention_heads, -1
            query = attention.q_proj(inputs[0]).unflatten(0, heads)
            keys = attention.k_proj(inputs).unflatten(1, heads)
            weights = ((keys * query).sum(2) * attention.scaling).softmax(0).mean(1)
        patches = slice(-rows * columns, None)  # after the class token and any registers
        return PatchFeatures(
            output.last_hidden_state[0, patches].reshape(rows, columns, -1).cpu().numpy(),
            weights[patches].reshape(rows, columns).cpu().numpy(),
        )
