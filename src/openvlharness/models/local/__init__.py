"""Language models that run in this process through transformers, and load on first use."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from openvlharness.base.digests import model_digest
from openvlharness.base.errors import MissingExtraError, RejectedError, UnavailableError
from openvlharness.context import Context, SamplingOptions
from openvlharness.hub.models import fetch_model
from openvlharness.models import weights as models_weights
from openvlharness.models.local.checkpoint import ModelCheckpoint, profile_from_rules
from openvlharness.models.local.codec import offered_tools
from openvlharness.models.local.engine import GenerationJob, InferenceEngine
from openvlharness.models.types import ModelProfile, ModelReply, ModelRequest, PlaceholderModel
from openvlharness.models.weights import DynamicBatcher, LoadedModel, WeightsManager, best_device
from openvlharness.trajectory.events import has_note

DEFAULT_GPU_MODEL = "Qwen/Qwen3-VL-2B-Instruct"
DEFAULT_CPU_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
FALLBACK_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MODEL_FALLBACK_NOTE = "model_fallback"
IN_PROCESS_FEATURE = "With no --base-url the model runs in this process, which"


class LocalModel:
    """A chat model that runs in this process, from a Hub id or a folder, loaded on first use.

    Its profile needs only the configuration files, so the weights are downloaded when it is first
    asked. With no `name`, it is the best available default for this machine. `overrides` are fields
    of `ModelProfile`.
    """

    def __init__(
        self,
        weights: WeightsManager,
        name: str | None = None,
        *,
        sampling: SamplingOptions = SamplingOptions(),  # noqa: B008 (frozen)
        overrides: Mapping[str, Any] | None = None,
        device: str = "auto",
    ) -> None:
        self._weights = weights
        self._requested_name = name
        self._sampling = sampling
        self._overrides = overrides or {}
        self._device = device
        self._checkpoint: ModelCheckpoint | None = None
        self._has_weights = False
        self._fallback = ""
        self._resolved_device = ""
        self._digest: str | None = None  # tells a folder's weights from older ones still loaded
        self._resolving = asyncio.Lock()
        self._batcher = DynamicBatcher()

    @property
    def name(self) -> str:
        return self._checkpoint.name if self._checkpoint else self._requested_name or "default"

    async def profile(self, context: Context) -> ModelProfile:
        return (await self._resolve(context)).profile

    async def count_tokens(self, text: str, context: Context) -> int | None:
        return await asyncio.to_thread((await self._resolve(context)).count_tokens, text)

    async def download(self, context: Context) -> ModelCheckpoint:
        """Download the weights, without loading them."""
        return await self._resolve(context, weights=True)

    async def complete(self, request: ModelRequest, context: Context) -> ModelReply:
        checkpoint = await self.download(context)
        _check_request(request, checkpoint)
        loaded, device = await self._load(checkpoint, context)
        request = replace(request, sampling=self._sampling | context.sampling | request.sampling)
        if on_text := request.on_text:  # generation runs on another thread
            notify: Callable[..., Any] = asyncio.get_running_loop().call_soon_threadsafe
            request = replace(request, on_text=partial(notify, on_text))
        job = GenerationJob(request, threading.Event())

        async def run(jobs: list[GenerationJob]) -> list[ModelReply]:
            return await loaded.run(lambda engine: engine.complete(checkpoint, jobs))

        batch_size = models_weights.default_batch_size(device)
        try:
            return await self._batcher.run(run, job, job.batch_key, batch_size)
        finally:
            job.stop.set()

    async def _load(
        self, checkpoint: ModelCheckpoint, context: Context
    ) -> tuple[LoadedModel[InferenceEngine], str]:
        if not self._resolved_device:
            self._digest = await asyncio.to_thread(model_digest, self._requested_name)
            self._resolved_device = await asyncio.to_thread(best_device, self._device)
        device = self._resolved_device
        key = ("language model", checkpoint.folder, self._digest, device)
        loader = partial(InferenceEngine, checkpoint, device)
        return await self._weights.load(key, checkpoint.name, loader, context), device

    async def _resolve(self, context: Context, *, weights: bool = False) -> ModelCheckpoint:
        """Return the checkpoint, downloading it on first use, and report any fallback model."""
        if self._checkpoint is None or (weights and not self._has_weights):
            async with self._resolving:
                if self._checkpoint is None or (weights and not self._has_weights):
                    self._checkpoint = await self._select_checkpoint(context, weights)
                    self._has_weights = weights
        if self._fallback and not has_note(context.trajectory, MODEL_FALLBACK_NOTE):
            context.degrade(MODEL_FALLBACK_NOTE, self._fallback)
        return self._checkpoint

    async def _select_checkpoint(self, context: Context, weights: bool) -> ModelCheckpoint:
        """Download the first of the candidates that can be downloaded."""
        name, *smaller = await self._candidates()
        try:
            folder, fallback = await fetch_model(name, context, weights=weights), self._fallback
        except UnavailableError as error:
            for name in smaller:
                with suppress(UnavailableError):
                    folder = await fetch_model(name, context, weights=weights)
                    fallback = f"Using the smaller {name}: {error}"
                    break
            else:
                raise
        checkpoint = await asyncio.to_thread(ModelCheckpoint.read, name, folder, self._overrides)
        self._fallback = fallback
        return checkpoint

    async def _candidates(self) -> list[str]:
        """Return the requested model, or else the defaults, from the largest one still in play."""
        if self._requested_name is None or self._device != "auto":
            # Checked first, since a wrong device must not cost a download.
            device = await asyncio.to_thread(best_device, self._device)
        if self._requested_name is not None:
            return [self._requested_name]
        defaults = [DEFAULT_GPU_MODEL, DEFAULT_CPU_MODEL, FALLBACK_MODEL]
        if self._checkpoint:
            return defaults[defaults.index(self._checkpoint.name) :]
        return defaults[1:] if device == "cpu" else defaults


def missing_default_model() -> PlaceholderModel:
    """The default model in an install that has the documents extra but no PyTorch.

    It has the profile of `DEFAULT_CPU_MODEL`, and fails only when it is asked, so that what code
    settles still gets an answer.
    """
    profile = ModelProfile(**profile_from_rules("idefics3", parameters=500_000_000))
    return PlaceholderModel("none", profile, lambda: MissingExtraError(IN_PROCESS_FEATURE, "local"))


def _check_request(request: ModelRequest, checkpoint: ModelCheckpoint) -> None:
    """Reject a request with images or tools that the model cannot use, before loading weights."""
    if not checkpoint.supports_images and any(message.image_parts for message in request.messages):
        raise RejectedError(
            f"{checkpoint.name} reads only text; name a vision model, or ask without images"
        )
    if offered_tools(request) and not checkpoint.template.calls_tools:
        raise RejectedError(
            f"{checkpoint.name} cannot call tools, as its chat template does not support them; "
            "use the guided strategy",
            "tools_refused",
        )
