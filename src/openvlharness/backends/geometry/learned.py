"""Reconstruction by a network that sees all the views at once. Each has a package of its own."""

from __future__ import annotations

import asyncio
import importlib.util
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from openvlharness.base.digests import model_digest
from openvlharness.base.errors import ConfigError, OvlError, ToolError, UnavailableError
from openvlharness.base.text import one_line
from openvlharness.context import Context
from openvlharness.media.image import Image
from openvlharness.media.scene import Lenses, Scene
from openvlharness.models import hub
from openvlharness.models.hardware import best_device
from openvlharness.models.weights import Weights

R = TypeVar("R")


@dataclass(frozen=True)
class Engine:
    """`kind` is the network's class, as module:name. `infer` takes it and its device."""

    title: str
    worker: str
    kind: str
    model: str
    infer: Callable[[Any, str, Sequence[Image], Lenses], Scene]

    def require(self) -> None:
        if importlib.util.find_spec(self.kind.partition(".")[0]) is None:
            raise ConfigError(
                f"{self.title} is not installed; install it and openvlharness in an environment "
                f"of their own, run `ovl serve worker {self.worker}` there, "
                "and give that server_url"
            )


class Network:
    """Not through `Pretrained`, since those environments have no transformers."""

    def __init__(
        self,
        weights: Weights,
        engine: Engine,
        model: str | None = None,
        *,
        device: str = "auto",
        local_files_only: bool = False,
    ) -> None:
        self._weights = weights
        self._engine = engine
        self._name = model or engine.model
        self._device = device
        self._local_files_only = local_files_only
        self._folder: Path | None = None
        self._digest: str | None = None  # another agent may hold a folder's earlier weights

    async def reconstruct(
        self, images: Sequence[Image], context: Context, intrinsics: Lenses | None = None
    ) -> Scene:
        def work(network: Any, device: str) -> Scene:
            try:
                lenses = intrinsics or [None] * len(images)
                scene = self._engine.infer(network, device, images, lenses)
            except ValueError as error:
                raise UnavailableError(f"{self._name} gave no usable scene: {error}") from error
            return replace(scene, model=self._name, device=device)

        return await self.run(work, context)

    async def run(self, work: Callable[[Any, str], R], context: Context) -> R:
        """What `work` makes of the network and its device, in a thread."""
        self._engine.require()
        if self._folder is None:
            self._digest = await asyncio.to_thread(model_digest, self._name)
        folder = self._folder = self._folder or await self._fetched(context)
        key = (self._engine.kind, folder, self._digest, self._device)
        loaded = await self._weights.load(key, self._name, lambda: self._load(folder), context)
        try:
            return await loaded.run(lambda held: work(*held))
        except RuntimeError as error:
            if "out of memory" not in str(error).lower():
                raise
        # Outside the handler, whose traceback would keep the tensors alive.
        raise ToolError(f"{self._name} ran out of memory: use fewer views.", "out_of_memory")

    async def _fetched(self, context: Context) -> Path:
        name = (
            await asyncio.to_thread(_on_disk, self._name) if self._local_files_only else self._name
        )
        return await hub.fetch(name, context)

    def _load(self, folder: Path) -> tuple[Any, str]:
        os.environ.setdefault("DA3_LOG_LEVEL", "ERROR")
        module, _, name = self._engine.kind.partition(":")
        try:
            device, kind = best_device(self._device), getattr(importlib.import_module(module), name)
            return kind.from_pretrained(str(folder)).to(device).eval(), device
        except OvlError:
            raise
        except Exception as error:  # the libraries have no common type for a bad file
            cause = one_line(repr(error), 200)
            raise UnavailableError(f"cannot load {self._name}: {cause}") from error


def _on_disk(name: str) -> str:
    """The folder that `name` is, or has in the hub's cache."""
    from huggingface_hub import try_to_load_from_cache

    if Path(name).expanduser().is_dir():
        return name
    with suppress(ValueError):
        if isinstance(file := try_to_load_from_cache(name, "model.safetensors"), str):
            return str(Path(file).parent)
    raise UnavailableError(f"{name} is not on this machine; fetch it without local_files_only")


def as_share(confidence: NDArray[np.floating]) -> NDArray[np.floating]:
    """Confidence that starts at 1 and has no top, as a share from a half to 1."""
    return 1 - 1 / (1 + confidence)


def as_array(tensor: Any) -> NDArray[np.float32]:
    """The one item of a batch."""
    return np.asarray(tensor[0].float().cpu().numpy())
