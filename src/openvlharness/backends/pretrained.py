"""Lazy downloading and loading of pretrained networks, with ImageNet preprocessing and a per-
image feature cache.
"""

from __future__ import annotations

import asyncio
import ctypes
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from PIL import Image as PIL

from openvlharness.base.digests import model_digest
from openvlharness.base.errors import OvlError, UnavailableError
from openvlharness.base.text import one_line
from openvlharness.context import Context
from openvlharness.hub import models
from openvlharness.media.geometry import Size
from openvlharness.media.image import Image
from openvlharness.models import weights as models_weights
from openvlharness.models.weights import DynamicBatcher, LoadedModel, WeightsManager

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
R = TypeVar("R")
ItemT = TypeVar("ItemT")


class PretrainedModel(Generic[T]):
    """`name` is a hub name or a folder. `read` makes the network from its folder and a device."""

    def __init__(
        self,
        weights: WeightsManager,
        name: str,
        device: str,
        loader: Callable[[Path, str], T],
        *,
        uses_transformers: bool = True,
    ) -> None:
        self._weights = weights
        self._name = name
        self._device = device
        self._loader = loader
        self._folder_and_device: tuple[Path, str] | None = None
        self._digest: str | None = None  # another agent may hold a folder's earlier weights
        self._uses_transformers = uses_transformers
        self._lock = asyncio.Lock()
        self._batcher = DynamicBatcher()

    async def run(self, work: Callable[[T], R], context: Context) -> R:
        """What `work` makes of the network, in a thread. Calls take turns."""
        loaded, _ = await self._ensure_loaded(context)
        return await loaded.run(work)

    async def run_batched(
        self,
        work: Callable[[T, list[ItemT]], Sequence[R]],
        item: ItemT,
        context: Context,
        batch_key: Hashable = None,
    ) -> R:
        """What `work` makes of `item`. On a GPU it gets all that wait and are of that `kind`."""
        loaded, device = await self._ensure_loaded(context)

        async def run(items: list[ItemT]) -> Sequence[R]:
            return await loaded.run(lambda network: work(network, items))

        return await self._batcher.run(
            run, item, (work, batch_key), models_weights.default_batch_size(device)
        )

    async def _ensure_loaded(self, context: Context) -> tuple[LoadedModel[T], str]:
        async with self._lock:
            if self._folder_and_device is None:
                models.require_local_extra(self._name)
                folder = await models.fetch_model(self._name, context)
                self._digest = await asyncio.to_thread(model_digest, self._name)
                self._folder_and_device = (
                    folder,
                    await asyncio.to_thread(models_weights.best_device, self._device),
                )
        key, read = (
            (self._loader, self._digest, *self._folder_and_device),
            partial(self._load, *self._folder_and_device),
        )
        alone = self._uses_transformers
        return await self._weights.load(
            key, self._name, read, context, exclusive=alone
        ), self._folder_and_device[1]

    def _load(self, folder: Path, device: str) -> T:
        if self._uses_transformers:
            models.quiet_transformers()
        try:
            return self._loader(folder, device)
        except OvlError:
            raise
        except Exception as error:  # the libraries have no common type for a bad file
            raise UnavailableError(
                f"cannot load {self._name}: {one_line(str(error) or repr(error), 200)}; "
                f"check the files in {folder}, or name another model"
            ) from error


def load_pretrained_strict(kind: Any, folder: Path, **options: Any) -> Any:
    """A transformers model. The library would fill missing weights with random numbers."""
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    if missing := report["missing_keys"]:
        raise ValueError(f"it lacks {len(missing)} weights that {type(model).__name__} needs")
    return model.eval()


def release_freed_memory() -> None:
    """glibc keeps a pass's freed buffers for its thread: hundreds of megabytes for each model."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def to_imagenet_tensor(pixels: PIL.Image, size: Size) -> torch.Tensor:
    """A batch of one, resized to `size`."""
    import torch

    array = np.asarray(pixels.resize(size, PIL.Resampling.BILINEAR), np.float32)
    array /= 255
    array -= IMAGENET_MEAN
    array /= IMAGENET_STD
    # The channels stay last in memory, which is the faster layout for convolutions.
    return torch.from_numpy(array)[None].permute(0, 3, 1, 2)


class LruCache(Generic[T]):
    """Least recently used out first. It holds no image, and its callers must take turns."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[str, T] = {}

    def get(self, image: Image, make: Callable[[Image], T]) -> T:
        result = self._entries.pop(image.id) if image.id in self._entries else make(image)
        self._entries[image.id] = result
        if len(self._entries) > self._capacity:
            del self._entries[next(iter(self._entries))]
        return result

    def get_all(
        self, images: Sequence[Image], make: Callable[[Sequence[Image]], Sequence[T]]
    ) -> list[T]:
        """`make` is called once, with those that are new."""
        results = {
            image.id: self._entries[image.id] for image in images if image.id in self._entries
        }
        if new := list(dict.fromkeys(image for image in images if image.id not in results)):
            results.update(zip((image.id for image in new), make(new), strict=True))
        return [self.get(image, lambda image: results[image.id]) for image in images]
