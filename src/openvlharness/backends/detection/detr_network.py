"""DETR's forward pass (Carion et al., 2020), over the tensors of its published checkpoints.

The tests check it against the implementation in transformers. That library takes longer to import
than a pass takes to run, so doing without it lets detection run while it is being imported.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from itertools import count, takewhile

import torch
from torch import Tensor
from torch.nn import functional

BACKBONE_PREFIX = "model.backbone.conv_encoder.model"


class DetrNetwork:
    """A minimal DETR inference network, built directly on a checkpoint's tensors.

    Every dtype is explicit, since transformers changes torch's default while it loads a model.
    """

    def __init__(
        self, stored: Mapping[str, Tensor], heads: int, device: str, dtype: torch.dtype
    ) -> None:
        self._heads, self._device, self._dtype = heads, device, dtype
        self._tensors = {
            # Half precision would place the edges of a box on a grid of 256 steps.
            name: tensor.to(device, dtype if name.startswith("model.") else torch.float32)
            for name, tensor in _fold_batch_norms(stored).items()
        }

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return class probabilities and a box (centre and size) for each object query."""
        features = self._resnet(pixels.to(self._device, self._dtype))
        features = self._conv("model.input_projection", features)
        memory = features.flatten(2).mT
        positions = _position_embeddings(*features.shape[1:]).to(features)
        for layer in self._layers("model.encoder.layers", "fc1"):
            keys = memory + positions
            memory = self._attention(f"{layer}.self_attn", memory, keys, keys, memory)
            memory = self._feed_forward(layer, memory)

        queries = self._tensors["model.query_position_embeddings.weight"]
        states, keys = queries.new_zeros(len(memory), *queries.shape), memory + positions
        for layer in self._layers("model.decoder.layers", "fc1"):
            targets = states + queries
            states = self._attention(f"{layer}.self_attn", states, targets, targets, states)
            targets = states + queries
            states = self._attention(f"{layer}.encoder_attn", states, targets, keys, memory)
            states = self._feed_forward(layer, states)
        boxes = states = self._layer_norm("model.decoder.layernorm", states).float()

        for layer in ("bbox_predictor.layers.0", "bbox_predictor.layers.1"):
            boxes = self._linear(layer, boxes).relu_()
        boxes = self._linear("bbox_predictor.layers.2", boxes).sigmoid()
        return self._linear("class_labels_classifier", states).softmax(-1).cpu(), boxes.cpu()

    def _resnet(self, x: Tensor) -> Tensor:
        x = functional.max_pool2d(self._conv(f"{BACKBONE_PREFIX}.conv1", x, 2).relu_(), 3, 2, 1)
        for stage in range(1, 5):
            blocks = self._layers(f"{BACKBONE_PREFIX}.layer{stage}", "conv1")
            for number, block in enumerate(blocks):
                stride = 2 if stage > 1 and number == 0 else 1
                y = self._conv(f"{block}.conv1", x).relu_()
                y = self._conv(f"{block}.conv2", y, stride).relu_()
                x = x if number else self._conv(f"{block}.downsample.0", x, stride)
                x = self._conv(f"{block}.conv3", y).add_(x).relu_()
        return x

    def _attention(self, name: str, x: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        def project(part: str, tensor: Tensor) -> Tensor:
            projected = self._linear(f"{name}.{part}_proj", tensor)
            return projected.unflatten(2, (self._heads, -1)).transpose(1, 2)

        q, k, v = project("q", query), project("k", key), project("v", value)
        attended = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        residual = self._linear(f"{name}.out_proj", attended)
        return self._layer_norm(f"{name}_layer_norm", x + residual)

    def _feed_forward(self, layer: str, x: Tensor) -> Tensor:
        residual = self._linear(f"{layer}.fc2", self._linear(f"{layer}.fc1", x).relu_())
        return self._layer_norm(f"{layer}.final_layer_norm", x + residual)

    def _conv(self, name: str, x: Tensor, stride: int = 1) -> Tensor:
        weight, bias = self._weight_and_bias(name)
        return functional.conv2d(x, weight, bias, stride, weight.shape[-1] // 2)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, *self._weight_and_bias(name))

    def _layer_norm(self, name: str, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], *self._weight_and_bias(name))

    def _weight_and_bias(self, name: str) -> tuple[Tensor, Tensor]:
        return self._tensors[f"{name}.weight"], self._tensors[f"{name}.bias"]

    def _layers(self, stack: str, part: str) -> Iterator[str]:
        names = (f"{stack}.{number}" for number in count())
        return takewhile(lambda name: f"{name}.{part}.weight" in self._tensors, names)


def _fold_batch_norms(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Fold each batch norm into its convolution, which saves a quarter of a forward pass."""
    tensors = {key: value for key, value in stored.items() if not key.startswith(BACKBONE_PREFIX)}
    for name, variance in stored.items():
        if (norm := name.removesuffix(".running_var")) != name:
            conv = norm.replace(".bn", ".conv").replace("downsample.1", "downsample.0")
            scale = stored[f"{norm}.weight"] * (variance + 1e-5).rsqrt()
            weight = stored[f"{conv}.weight"] * scale[:, None, None, None]
            tensors[f"{conv}.weight"] = weight.contiguous(memory_format=torch.channels_last)
            shift = stored[f"{norm}.running_mean"] * scale
            tensors[f"{conv}.bias"] = stored[f"{norm}.bias"] - shift
    return tensors


def _position_embeddings(channels: int, height: int, width: int) -> Tensor:
    """Compute the sinusoidal position embedding of each feature cell: its row, then its column."""
    periods = 10_000 ** (torch.arange(channels // 4, dtype=torch.float32) * 4 / channels)

    def sinusoids(cells: int) -> Tensor:
        turns = torch.arange(1, cells + 1, dtype=torch.float32) / cells
        angles = 2 * math.pi * turns[:, None] / periods
        return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)

    down, across = sinusoids(height).repeat_interleave(width, 0), sinusoids(width).repeat(height, 1)
    return torch.cat([down, across], 1)
