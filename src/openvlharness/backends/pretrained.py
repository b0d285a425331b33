"""A checkpoint that is fetched, placed and loaded when it is first needed."""

from __future__ import annotations

import asyncio
import ctypes
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from openvlharness.base.digests import model_digest
from openvlharness.base.errors import OvlError, UnavailableError
from openvlharness.base.text import one_line
from openvlharness.context import Context
from openvlharness.models import hardware, hub
from openvlharness.models.batches import Batches
from openvlharness.models.weights import Loaded, Weights

T = TypeVar("T")
R = TypeVar("R")
Item = TypeVar("Item")


class Pretrained(Generic[T]):
    """`name` is a hub name or a folder. `read` makes the network from its folder and a device."""

    def __init__(
        self,
        weights: Weights,
        name: str,
        device: str,
        read: Callable[[Path, str], T],
        *,
        by_transformers: bool = True,
    ) -> None:
        self._weights = weights
        self._name = name
        self._device = device
        self._read = read
        self._place: tuple[Path, str] | None = None
        self._digest: str | None = None  # another agent may hold a folder's earlier weights
        self._by_transformers = by_transformers
        self._turn = asyncio.Lock()
        self._batches = Batches()

    async def run(self, work: Callable[[T], R], context: Context) -> R:
        """What `work` makes of the network, in a thread. Calls take turns."""
        loaded, _ = await self._loaded(context)
        return await loaded.run(work)

    async def each(
        self,
        work: Callable[[T, list[Item]], Sequence[R]],
        item: Item,
        context: Context,
        kind: Hashable = None,
    ) -> R:
        """What `work` makes of `item`. On a GPU it gets all that wait and are of that `kind`."""
        loaded, device = await self._loaded(context)

        async def run(items: list[Item]) -> Sequence[R]:
            return await loaded.run(lambda network: work(network, items))

        return await self._batches.run(run, item, (work, kind), hardware.batch_size(device))

    async def _loaded(self, context: Context) -> tuple[Loaded[T], str]:
        async with self._turn:
            if self._place is None:
                hub.require_local(self._name)
                folder = await hub.fetch(self._name, context)
                self._digest = await asyncio.to_thread(model_digest, self._name)
                self._place = folder, await asyncio.to_thread(hardware.best_device, self._device)
        key, read = (self._read, self._digest, *self._place), partial(self._load, *self._place)
        alone = self._by_transformers
        return await self._weights.load(key, self._name, read, context, alone=alone), self._place[1]

    def _load(self, folder: Path, device: str) -> T:
        if self._by_transformers:
            hub.quiet_transformers()
        try:
            return self._read(folder, device)
        except OvlError:
            raise
        except Exception as error:  # the libraries have no common type for a bad file
            raise UnavailableError(
                f"cannot load {self._name}: {one_line(str(error) or repr(error), 200)}; "
                f"check the files in {folder}, or name another model"
            ) from error


def read_whole(kind: Any, folder: Path, **options: Any) -> Any:
    """A transformers model. The library would fill missing weights with random numbers."""
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    if missing := report["missing_keys"]:
        raise ValueError(f"it lacks {len(missing)} weights that {type(model).__name__} needs")
    return model.eval()


def release_freed_memory() -> None:
    """glibc keeps a pass's freed buffers for its thread: hundreds of megabytes for each model."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
