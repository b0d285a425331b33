"""Grounding DINO, an open-vocabulary detector for English phrases."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from PIL import Image as PIL

from openvlharness.backends.pretrained import (
    PretrainedModel,
    load_pretrained_strict,
    release_freed_memory,
)
from openvlharness.backends.protocols import UnknownPhraseError
from openvlharness.base.text import replace_surrogates
from openvlharness.context import Context
from openvlharness.media.detections import Detections
from openvlharness.media.geometry import box_areas, scale_size
from openvlharness.media.image import Image
from openvlharness.models.weights import WeightsManager

BASE_MODEL = "IDEA-Research/grounding-dino-base"
TINY_MODEL = "IDEA-Research/grounding-dino-tiny"
BOX_THRESHOLD = 0.4
TEXT_THRESHOLD = 0.3  # for a word of the phrase to be part of a box's label
NMS_IOU_THRESHOLD = 0.7
LONG_SIDE = 1333
MAX_ASPECT_RATIO = 8  # a thinner image has fewer features than the model has queries


class GroundingDino:
    """An open-vocabulary detector that reports boxes scoring at least `threshold`.

    Full stops separate the objects in a phrase.
    """

    def __init__(
        self,
        weights: WeightsManager,
        model: str = BASE_MODEL,
        *,
        threshold: float | None = None,
        device: str = "auto",
    ) -> None:
        self._model = model
        self._threshold = BOX_THRESHOLD if threshold is None else threshold
        self._network = PretrainedModel(weights, model, device, _GroundingDinoNetwork)

    async def detect(self, image: Image, phrase: str, context: Context) -> Detections:
        if not re.search("[a-z]", phrase.lower()):  # it reads English only
            raise UnknownPhraseError(phrase, self._model)
        candidates = await self._network.run_batched(
            _GroundingDinoNetwork.predict, (image, phrase), context, image.size
        )
        candidates = replace(candidates, model=self._model)[box_areas(candidates.boxes) > 0]
        found = candidates[candidates.scores >= self._threshold]
        if len(found) or not len(candidates):
            return found.nms(NMS_IOU_THRESHOLD)
        return replace(found, best_guess=candidates[[int(candidates.scores.argmax())]])


class _GroundingDinoNetwork:
    """A loaded Grounding DINO model and its processor."""

    def __init__(self, folder: Path, device: str) -> None:
        import torch
        from transformers import AutoProcessor, GroundingDinoForObjectDetection

        self._processor = AutoProcessor.from_pretrained(folder)
        # Its sampling positions and boxes need more digits than half precision has.
        model = load_pretrained_strict(GroundingDinoForObjectDetection, folder, dtype=torch.float32)
        self._model = model.to(device)

    def predict(self, requests: Sequence[tuple[Image, str]]) -> list[Detections]:
        """Return all candidate boxes for a batch of same-sized images and their phrases."""
        import torch

        padded = [_pad_thin_image(image.pixels()) for image, _ in requests]
        captions = [_to_caption(phrase) for _, phrase in requests]
        inputs = self._processor(
            images=[pixels for pixels, _ in padded],
            text=captions,
            padding=True,
            truncation=True,
            max_length=self._model.config.max_text_len,
            return_tensors="pt",
        ).to(self._model.device)
        with torch.inference_mode():
            output = self._model(**inputs)
        results = self._processor.post_process_grounded_object_detection(
            output,
            inputs["input_ids"],
            threshold=0,
            text_threshold=TEXT_THRESHOLD,
            target_sizes=[extent[::-1] for _, extent in padded],
        )
        release_freed_memory()
        found = []
        for (image, phrase), caption, result in zip(requests, captions, results, strict=True):
            boxes, scores = result["boxes"].cpu().numpy(), result["scores"].cpu().numpy()
            labels = tuple(_clean_label(text) or caption[:-1] for text in result["text_labels"])
            found.append(Detections(image, phrase, boxes, scores, labels[: len(boxes)]))
        return found


def _to_caption(phrase: str) -> str:
    """Format a phrase as in training: lower case, with a full stop after each object."""
    parts = re.split(r"[;?!\n]|\.(?!\d)", replace_surrogates(phrase).lower())
    return " ".join(f"{' '.join(part.split())}." for part in parts if part.strip())


def _clean_label(decoded: str) -> str:
    return " ".join(re.sub(r"\[[A-Z]+\]|##|\.", " ", decoded).split())


def _pad_thin_image(pixels: PIL.Image) -> tuple[PIL.Image, tuple[int, int]]:
    """Pad a very thin image for the model. Also return its padded size in original pixels."""
    min_side = max(pixels.size) // MAX_ASPECT_RATIO
    if min(pixels.size) >= min_side:
        return pixels, pixels.size
    extent = max(pixels.width, min_side), max(pixels.height, min_side)
    # Shrunk first, since the padding of a long, thin image would take gigabytes.
    scale = min(1, LONG_SIDE / max(extent))
    canvas = PIL.new("RGB", scale_size(extent, scale), "gray")
    canvas.paste(pixels.resize(scale_size(pixels.size, scale)))
    return canvas, extent
