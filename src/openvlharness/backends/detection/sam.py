"""The Segment Anything Model (SAM), which makes masks from boxes and points."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.backends.pretrained import (
    LruCache,
    PretrainedModel,
    load_pretrained_strict,
    release_freed_memory,
    to_imagenet_tensor,
)
from openvlharness.backends.protocols import check_object_prompt, detections_from_masks
from openvlharness.context import Context
from openvlharness.media.detections import Detections, RleMask
from openvlharness.media.geometry import Boxes, grid_size, scale_size
from openvlharness.media.image import Image
from openvlharness.media.video import ObjectPrompt
from openvlharness.models.weights import WeightsManager, best_dtype

if TYPE_CHECKING:
    import torch

BOX_BATCH_SIZE = 8
MAX_CACHED_IMAGES = 8  # 4 MB each
MASK_MARGIN_CELLS = 2  # how far a mask may extend beyond its box, in cells of the logit grid


class SamSegmenter:
    """A segmenter that runs SAM on detected boxes, or on point and box prompts."""

    def __init__(
        self, weights: WeightsManager, model: str = "facebook/sam-vit-base", *, device: str = "auto"
    ) -> None:
        self._model = model
        self.network = PretrainedModel(weights, model, device, SamNetwork)

    async def segment(self, found: Detections, context: Context) -> Detections:
        masks: list[RleMask] = []
        # One call for each batch, so that a cancelled question stops after the current batch.
        for start in range(0, len(found), BOX_BATCH_SIZE):
            boxes = found.boxes[start : start + BOX_BATCH_SIZE]
            work = partial(SamNetwork.masks, image=found.image, boxes=boxes)
            masks += await self.network.run(work, context)
        return replace(found, masks=tuple(masks))

    async def outline(
        self, image: Image, seeds: Sequence[ObjectPrompt], context: Context
    ) -> Detections:
        for prompt in seeds:
            check_object_prompt(prompt, image.size)
        work = (partial(SamNetwork.outline, image=image, prompt=prompt) for prompt in seeds)
        found = [await self.network.run(each, context) for each in work]
        return detections_from_masks(image, seeds, found, self._model)


class SamNetwork:
    """A loaded SAM model, with a cache of recent image embeddings."""

    def __init__(self, folder: Path, device: str) -> None:
        import torch
        from transformers import SamModel

        self._device, self._dtype = device, best_dtype(device)
        self._model = load_pretrained_strict(SamModel, folder, dtype=torch.float32).to(device)
        # Only the encoder is costly, and half precision would move the boxes by whole pixels.
        self._model.vision_encoder.to(self._dtype)
        self._side: int = self._model.config.vision_config.image_size
        self._embeddings: LruCache[torch.Tensor] = LruCache(MAX_CACHED_IMAGES)

    def masks(self, image: Image, boxes: Boxes) -> list[RleMask]:
        import torch

        prompts = torch.tensor(boxes * self._side / max(image.size), dtype=torch.float32)
        with torch.inference_mode():
            output = self._model(
                image_embeddings=self._embeddings.get(image, self._encode),
                input_boxes=prompts[None].to(self._device),
                multimask_output=False,
            )
        logits = output.pred_masks[0, :, 0].cpu().numpy()
        return [
            _upscale_mask(grid, box, image.size) for grid, box in zip(logits, boxes, strict=True)
        ]

    def outline(self, image: Image, prompt: ObjectPrompt) -> tuple[RleMask, float]:
        import torch

        scale, prompts = self._side / max(image.size), {}
        if prompt.points:
            prompts["input_points"] = torch.tensor([[prompt.points]], dtype=torch.float32) * scale
            prompts["input_labels"] = torch.tensor([[prompt.point_labels]])
        if prompt.box:
            prompts["input_boxes"] = torch.tensor([[prompt.box]], dtype=torch.float32) * scale
        with torch.inference_mode():
            output = self._model(
                image_embeddings=self._embeddings.get(image, self._encode),
                # One click may mean a part or the whole, so the model offers three and rates them.
                multimask_output=prompt.box is None and len(prompt.points) == 1,
                **{name: values.to(self._device) for name, values in prompts.items()},
            )
        score, best = output.iou_scores[0, 0].max(dim=0)
        logits = output.pred_masks[0, 0, best].cpu().numpy()
        region = prompt.box if prompt.box and not prompt.points else (0, 0, *image.size)
        return _upscale_mask(logits, region, image.size), float(score)

    def encode_reduced(self, pixels: PIL.Image, patch_count: int) -> torch.Tensor:
        """Encode an image resized to about `patch_count` patches, in place of the usual 4,096.

        The position embeddings are interpolated, and nothing is padded.
        """
        import torch

        encoder, side = self._model.vision_encoder, self._model.config.vision_config.patch_size
        columns, rows = grid_size(pixels.size, patch_count)
        batch = to_imagenet_tensor(pixels, (columns * side, rows * side))
        with torch.inference_mode():
            positions = torch.nn.functional.interpolate(
                encoder.pos_embed.permute(0, 3, 1, 2).float(), (rows, columns), mode="bicubic"
            )
            patches = encoder.patch_embed.projection(batch.to(self._device, self._dtype))
            states = (patches + positions.to(patches)).permute(0, 2, 3, 1)
            for layer in encoder.layers:
                states = layer(states)
            embedding = encoder.neck(states).float()
        release_freed_memory()
        return embedding

    def decode_reduced(
        self, embedding: torch.Tensor, prompts: NDArray[np.float32]
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Decode three masks for each point (N, 2) or box (N, 4), in fractions of the sides.

        `embedding` is from `encode_reduced`. Returns the masks' logits (N, 3, H, W), on a grid four
        times as fine as the patches, and their predicted IoUs (N, 3).
        """
        import torch

        model, (rows, columns) = self._model, embedding.shape[2:]
        pixels = torch.from_numpy(prompts)[None].to(self._device) * self._side - 0.5
        xs, ys = ((torch.arange(cells) + 0.5) / cells for cells in (columns, rows))
        centers = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=-1).to(self._device)
        with torch.inference_mode():
            if prompts.shape[1] == 2:
                labels = torch.ones_like(pixels[..., :1])
                sparse, dense = model.prompt_encoder(pixels[:, :, None], labels, None, None)
            else:
                sparse, dense = model.prompt_encoder(None, None, pixels, None)
            positions = model.shared_image_embedding(centers).permute(2, 0, 1)[None]
            logits, ious = model.mask_decoder(
                embedding, positions, sparse, dense[..., :1, :1], True
            )
        return logits[0].cpu().numpy(), ious[0].cpu().numpy()

    def _encode(self, image: Image) -> torch.Tensor:
        import torch

        width, height = scale_size(image.size, self._side / max(image.size))
        pixels = to_imagenet_tensor(image.pixels(), (width, height))
        square = torch.nn.functional.pad(pixels, (0, self._side - width, 0, self._side - height))
        embedding = self._model.get_image_embeddings(square.to(self._device, self._dtype))
        release_freed_memory()
        return embedding.float()


def _upscale_mask(
    logits: NDArray[np.float32], box: Sequence[float], size: tuple[int, int]
) -> RleMask:
    """Upscale mask logits only around the box, which is fast and drops stray pixels elsewhere."""
    cell = max(size) / len(logits)
    left, top = (max(0, math.floor(edge - MASK_MARGIN_CELLS * cell)) for edge in box[:2])
    right, bottom = (
        min(size[axis], math.ceil(box[2 + axis] + MASK_MARGIN_CELLS * cell)) for axis in (0, 1)
    )
    x1, y1, x2, y2 = (min(edge / cell, len(logits)) for edge in (left, top, right, bottom))
    window_size = right - left, bottom - top
    window = PIL.fromarray(logits).resize(window_size, PIL.Resampling.BILINEAR, (x1, y1, x2, y2))
    canvas = np.zeros(size[::-1], dtype=bool, order="F")
    canvas[top:bottom, left:right] = np.asarray(window) > 0
    return RleMask.from_array(canvas)
