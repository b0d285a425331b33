"""Lazy loading of pretrained networks, ImageNet preprocessing, and a per-image feature cache."""

from __future__ import annotations

import asyncio
import ctypes
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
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

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass
class PretrainedModel(Generic[T]):
    """A neural network that is downloaded and loaded on first use, and shared between backends.

    `name` is a model hub id or a directory. `loader` builds the network from a directory and a
    device.
    """

    weights: WeightsManager
    name: str
    device: str
    loader: Callable[[Path, str], T]
    uses_transformers: bool = True
    extra: str | None = "local"
    """The package extra that has the network's libraries. None for another project's package."""
    local_files_only: bool = False

    def __post_init__(self) -> None:
        self._folder_and_device: tuple[Path, str] | None = None
        self._digest: str | None = None  # so that a directory whose weights changed is reloaded
        self._lock = asyncio.Lock()
        self._batcher = DynamicBatcher()

    async def run(self, function: Callable[[T], R], context: Context) -> R:
        """Call a function on the loaded network in a thread, one call at a time."""
        loaded, _ = await self._ensure_loaded(context)
        return await loaded.run(function)

    async def run_batched(
        self,
        function: Callable[[T, list[ItemT]], Sequence[R]],
        item: ItemT,
        context: Context,
        batch_key: Hashable = None,
    ) -> R:
        """Run one item through the network with dynamic batching.

        On a GPU, `function` gets all waiting items that have the same `batch_key`.
        """
        loaded, device = await self._ensure_loaded(context)

        async def run(items: list[ItemT]) -> Sequence[R]:
            return await loaded.run(lambda network: function(network, items))

        batch_size = models_weights.default_batch_size(device)
        return await self._batcher.run(run, item, (function, batch_key), batch_size)

    async def _ensure_loaded(self, context: Context) -> tuple[LoadedModel[T], str]:
        async with self._lock:
            if self._folder_and_device is None:
                if self.extra:
                    models.require_extra(self.name, self.extra)
                source = self.name
                if self.local_files_only:
                    source = await asyncio.to_thread(_local_model_path, self.name)
                folder = await models.fetch_model(source, context)
                self._digest = await asyncio.to_thread(model_digest, self.name)
                device = await asyncio.to_thread(models_weights.best_device, self.device)
                self._folder_and_device = folder, device
        folder, device = self._folder_and_device
        key = self.loader, self._digest, folder, device
        load = partial(self._load, folder, device)
        exclusive = self.uses_transformers or not self.extra  # another project may use it too
        return await self.weights.load(key, self.name, load, context, exclusive=exclusive), device

    def _load(self, folder: Path, device: str) -> T:
        if self.uses_transformers:
            models.quiet_transformers()
        try:
            return self.loader(folder, device)
        except OvlError:
            raise
        except Exception as error:  # the libraries have no common type for a bad file
            raise UnavailableError(
                f"cannot load {self.name}: {one_line(str(error) or repr(error), 200)}; "
                f"check the files in {folder}, or name another model"
            ) from error


def _local_model_path(name: str) -> str:
    """Return a model's directory, which is `name` itself or its entry in the hub's cache."""
    from huggingface_hub import try_to_load_from_cache

    if Path(name).expanduser().is_dir():
        return name
    with suppress(ValueError):
        if isinstance(file := try_to_load_from_cache(name, "model.safetensors"), str):
            return str(Path(file).parent)
    raise UnavailableError(f"{name} is not on this machine; fetch it without local_files_only")


def load_pretrained_strict(model_class: Any, folder: Path, **options: Any) -> Any:
    """Load a transformers model, and fail if weights are missing, which would be left random."""
    model, report = model_class.from_pretrained(folder, output_loading_info=True, **options)
    if missing := report["missing_keys"]:
        raise ValueError(f"it lacks {len(missing)} weights that {type(model).__name__} needs")
    return model.eval()


def release_freed_memory() -> None:
    """Return freed heap memory to the OS. glibc would keep hundreds of megabytes for each model."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def to_imagenet_tensor(pixels: PIL.Image, size: Size) -> torch.Tensor:
    """Resize an image and apply ImageNet normalisation, giving a batch of one."""
    import torch

    array = np.asarray(pixels.resize(size, PIL.Resampling.BILINEAR), np.float32)
    array /= 255
    array -= IMAGENET_MEAN
    array /= IMAGENET_STD
    # The channels stay last in memory, which is the faster layout for convolutions.
    return torch.from_numpy(array)[None].permute(0, 3, 1, 2)


class LruCache(Generic[T]):
    """An LRU cache of values computed from images, keyed by image id. It is not thread-safe."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[str, T] = {}

    def get(self, image: Image, compute: Callable[[Image], T]) -> T:
        result = self._entries.pop(image.id) if image.id in self._entries else compute(image)
        self._entries[image.id] = result
        if len(self._entries) > self._capacity:
            del self._entries[next(iter(self._entries))]
        return result

    def get_all(
        self, images: Sequence[Image], compute: Callable[[Sequence[Image]], Sequence[T]]
    ) -> list[T]:
        """Return the value for each image, computing all the missing ones in one call."""
        results = {each.id: self._entries[each.id] for each in images if each.id in self._entries}
        if missing := list(dict.fromkeys(image for image in images if image.id not in results)):
            results.update(zip((image.id for image in missing), compute(missing), strict=True))
        return [self.get(image, lambda image: results[image.id]) for image in images]
