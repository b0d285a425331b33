"""DETR: a detector for COCO's 80 classes that is quick on a CPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import orjson
from numpy.typing import NDArray

from openvlharness.backends.imagenet import normalised
from openvlharness.backends.objects.vocabulary import class_names, meaning_of
from openvlharness.backends.pretrained import Pretrained, release_freed_memory
from openvlharness.backends.protocols import UnknownPhraseError
from openvlharness.backends.recent import Recent
from openvlharness.context import Context
from openvlharness.media.detections import Detections
from openvlharness.media.geometry import Boxes, as_boxes, iou, scaled
from openvlharness.media.image import Image
from openvlharness.models.hardware import best_dtype
from openvlharness.models.weights import Weights

CONFIDENT = 0.9
LIKELY = 0.7  # enough for one object, when none is confident
SAME_OBJECT = 0.7  # IoU
REMEMBERED_IMAGES = 128  # 35 KB each

SHORT_SIDE, LONG_SIDE = 800, 1333
# A sliver is stretched to this. In bfloat16 on CPUs with AMX, a strided convolution returns garbage
# where its output is one cell wide, and the backbone halves the picture five times.
LEAST_SIDE = 64


class Detr:
    """Reports what scores `threshold` or more. Without one: 0.9 or more, else the best at 0.7."""

    def __init__(
        self,
        weights: Weights,
        model: str = "facebook/detr-resnet-50",
        *,
        threshold: float | None = None,
        device: str = "auto",
    ) -> None:
        self._model = model
        self._confident = CONFIDENT if threshold is None else threshold
        self._likely = LIKELY if threshold is None else threshold
        self._network = Pretrained(weights, model, device, _Network, by_transformers=False)

    def knows(self, phrase: str) -> bool:
        """Whether the classes cover `phrase` exactly, with nothing left unchecked."""
        meaning = meaning_of(phrase)
        return meaning is not None and not meaning.unchecked

    async def detect(self, image: Image, phrase: str, context: Context) -> Detections:
        if (meaning := meaning_of(phrase)) is None:
            raise UnknownPhraseError(phrase, self._model)
        queries = await self._network.each(_Network.look, image, context, image.size)

        names = [name for classes in meaning.things for name in classes]
        scores = queries.scores(names)
        labels = tuple(names[column] for column in scores.argmax(axis=1))
        unchecked = ", ".join(meaning.unchecked)
        every = Detections(
            image, phrase, queries.boxes, scores.max(axis=1), labels, self._model, None, unchecked
        )
        # Each thing is counted apart, so that a person is no duplicate of the chair under them.
        rows = {row for classes in meaning.things for row in self._instances(queries, classes)}
        if not rows and not meaning.exhaustive:
            raise UnknownPhraseError(phrase, self._model)
        found = every.select(sorted(rows, key=lambda row: -every.scores[row]))
        if every.scores.max() >= self._confident:
            return found
        return replace(found, best_guess=every.select([int(every.scores.argmax())]))

    def _instances(self, queries: _Queries, classes: tuple[str, ...]) -> list[int]:
        scores = queries.scores(list(classes)).max(axis=1)
        overlaps = iou(queries.boxes, queries.boxes)
        kept: list[int] = []
        for row in np.argsort(-scores, kind="stable").tolist():
            if scores[row] < (self._confident if kept else self._likely):
                break
            if not (overlaps[row, kept] > SAME_OBJECT).any():
                kept.append(row)
        return kept


@dataclass(frozen=True)
class _Queries:
    """All that DETR sees in an image: a box for each query, and its probability of each class."""

    boxes: Boxes
    probabilities: NDArray[np.float32]

    def scores(self, classes: list[str]) -> NDArray[np.float64]:
        columns = [class_names().index(name) for name in classes]
        return self.probabilities[:, columns].astype(np.float64)


class _Network:
    def __init__(self, folder: Path, device: str) -> None:
        import torch
        from safetensors.torch import load_file

        from openvlharness.backends.objects.detr_network import RESNET, DetrNetwork

        config = orjson.loads((folder / "config.json").read_bytes())
        if config.get("model_type") != "detr":
            raise ValueError(f"it is a '{config.get('model_type')}' model, not DETR")
        if config.get("dilation") or config.get("position_embedding_type", "sine") != "sine":
            raise ValueError("its backbone is dilated, or its positions are learnt")
        # The checkpoint also names classes that COCO never labelled, such as "window".
        columns = {name: int(column) for column, name in config.get("id2label", {}).items()}
        if lacking := [name for name in class_names() if name not in columns]:
            raise ValueError(f"it was not trained on COCO's classes, such as '{lacking[0]}'")
        self._columns = [columns[name] for name in class_names()]
        if (file := folder / "model.safetensors").exists():
            stored = load_file(file)
        else:
            stored = torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True)
        if f"{RESNET}.layer4.2.conv3.weight" not in stored:
            raise ValueError("its backbone is not laid out as facebook/detr-resnet-50's is")
        heads = config.get("encoder_attention_heads", 8)
        self._model = DetrNetwork(stored, heads, device, best_dtype(device))
        self._seen: Recent[_Queries] = Recent(REMEMBERED_IMAGES)

    def look(self, images: Sequence[Image]) -> list[_Queries]:
        """They are of one size: padding would change what it sees."""
        return self._seen.get_all(images, self._forward)

    def _forward(self, images: Sequence[Image]) -> list[_Queries]:
        import torch

        size = images[0].size
        width, height = scaled(size, min(SHORT_SIDE / min(size), LONG_SIDE / max(size)))
        seen_at = max(width, LEAST_SIDE), max(height, LEAST_SIDE)
        pixels = torch.cat([normalised(image.pixels(), seen_at) for image in images])
        classes, boxes = self._model(pixels.contiguous(memory_format=torch.channels_last))
        release_freed_memory()
        centres, sides = np.split(boxes.numpy(), 2, axis=2)
        corners = np.concatenate([centres - sides / 2, centres + sides / 2], axis=2)
        return [
            _Queries(as_boxes(own) * (size * 2), probabilities[:, self._columns])
            for own, probabilities in zip(corners, classes.numpy(), strict=True)
        ]
