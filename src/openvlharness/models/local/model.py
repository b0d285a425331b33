"""The in-process model: which checkpoint it is, and when that is fetched and loaded."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import ValidationError

from openvlharness.base.digests import model_digest
from openvlharness.base.errors import ConfigError, RejectedError, UnavailableError
from openvlharness.base.text import nearest
from openvlharness.context import Context, Sampling
from openvlharness.models import hardware
from openvlharness.models.batches import Batches
from openvlharness.models.hardware import best_device
from openvlharness.models.hub import fetch, require_local
from openvlharness.models.local.chat import offered_tools
from openvlharness.models.local.checkpoint import Checkpoint
from openvlharness.models.local.engine import Engine, Job
from openvlharness.models.messages import Reply, Request
from openvlharness.models.profile import Profile
from openvlharness.models.weights import Loaded, Weights
from openvlharness.trajectory.record import has_note

GPU_MODEL = "Qwen/Qwen3-VL-2B-Instruct"
CPU_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
FALLBACK = "model_fallback"


class LocalModel:
    """A hub model or a folder. With no `name`, the best default for this machine that can be had.

    `overrides` are fields of `Profile`. Nothing is fetched or loaded until it is needed.
    """

    def __init__(
        self,
        weights: Weights,
        name: str | None = None,
        *,
        sampling: Sampling = Sampling(),  # noqa: B008 (frozen)
        overrides: Mapping[str, Any] | None = None,
        device: str = "auto",
    ) -> None:
        self._weights = weights
        self._named = name
        self._sampling = sampling
        self._overrides = _checked(overrides or {})
        self._device = device
        self._checkpoint: Checkpoint | None = None
        self._fallback = ""
        self._found = ""  # the device
        self._digest: str | None = None  # another agent may hold a folder's earlier weights
        self._resolving = asyncio.Lock()
        self._batches = Batches()

    @property
    def name(self) -> str:
        return self._checkpoint.name if self._checkpoint else self._named or "default"

    async def profile(self, context: Context) -> Profile:
        return (await self._resolve(context)).profile

    async def count_tokens(self, text: str, context: Context) -> int | None:
        return await asyncio.to_thread((await self._resolve(context)).count_tokens, text)

    async def complete(self, request: Request, context: Context) -> Reply:
        checkpoint = await self._resolve(context)
        _check_request(request, checkpoint)
        loaded, device = await self._load(checkpoint, context)
        request = replace(request, sampling=self._sampling | context.sampling | request.sampling)
        job = Job(request, threading.Event())

        async def run(jobs: list[Job]) -> list[Reply]:
            return await loaded.run(lambda engine: engine.complete(checkpoint, jobs))

        try:
            return await self._batches.run(run, job, job.kind, hardware.batch_size(device))
        finally:
            job.stop.set()

    async def warm_up(self, context: Context) -> None:
        await self._load(await self._resolve(context), context)

    async def _load(self, checkpoint: Checkpoint, context: Context) -> tuple[Loaded[Engine], str]:
        if not self._found:
            self._digest = await asyncio.to_thread(model_digest, self._named)
            self._found = await asyncio.to_thread(best_device, self._device)
        device = self._found
        key = ("language model", checkpoint.folder, self._digest, device)
        read = partial(Engine, checkpoint, device)
        return await self._weights.load(key, checkpoint.name, read, context), device

    async def _resolve(self, context: Context) -> Checkpoint:
        if self._checkpoint is None:
            async with self._resolving:
                self._checkpoint = self._checkpoint or await self._choose(context)
        if self._fallback and not has_note(context.trajectory, FALLBACK):
            context.degrade(FALLBACK, self._fallback)
        return self._checkpoint

    async def _choose(self, context: Context) -> Checkpoint:
        require_local("A model in this process")
        name, fallback = self._named, ""
        if name is None or self._device != "auto":  # a wrong device must not cost a download
            device = await asyncio.to_thread(best_device, self._device)
        if name is None:
            name = CPU_MODEL if device == "cpu" else GPU_MODEL
        try:
            folder = await fetch(name, context)
        except UnavailableError as error:
            if self._named is not None or name == CPU_MODEL:
                raise
            name, fallback = CPU_MODEL, f"Using the smaller {CPU_MODEL}: {error}"
            folder = await fetch(name, context)
        checkpoint = await asyncio.to_thread(Checkpoint.read, name, folder, self._overrides)
        self._fallback = fallback
        return checkpoint


def _checked(overrides: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return Profile(**overrides).model_dump(exclude_unset=True) if overrides else {}
    except ValidationError as error:
        first = error.errors()[0]
        field = str(first["loc"][0])
        if field not in Profile.model_fields:
            fix = nearest(field, Profile.model_fields)
            raise ConfigError(f"a model's profile has no '{field}'; {fix}") from None
        raise ConfigError(f"'{field}' in the model's profile: {first['msg']}") from None


def _check_request(request: Request, checkpoint: Checkpoint) -> None:
    """Turn down what the model cannot take, before its weights are loaded for nothing."""
    if not checkpoint.sees_images and any(message.pictures for message in request.messages):
        raise RejectedError(
            f"{checkpoint.name} reads only text; name a vision model, or ask without images"
        )
    if offered_tools(request) and not checkpoint.template.calls_tools:
        raise RejectedError(
            f"{checkpoint.name} cannot call tools, as its chat template has no place for them; "
            "use the guided strategy",
            "tools_refused",
        )
