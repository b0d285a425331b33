"""Blocking inference on a loaded model: loading, sampling, cancellation and the prefix (KV)
cache.
"""

from __future__ import annotations

import contextlib
import inspect
import operator
import re
import secrets
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

from openvlharness.base.errors import (
    MEGABYTE,
    ConfigError,
    OvlError,
    RejectedError,
    UnavailableError,
)
from openvlharness.base.text import Json, one_line
from openvlharness.context import SamplingOptions
from openvlharness.hub.models import quiet_transformers
from openvlharness.models.local.checkpoint import ModelCheckpoint
from openvlharness.models.local.codec import RenderedPrompt, TokenCodec, offered_tools
from openvlharness.models.types import ModelReply, ModelRequest
from openvlharness.models.weights import best_dtype

LogitsStep = Callable[[Any, Any], Any]  # the tokens so far and the next one's scores, to new scores


@dataclass(frozen=True)
class BatchRow:
    """One request in a batch. `length` counts its prompt's tokens, and `room` caps its reply's."""

    prompt_length: int
    max_new_tokens: int
    steps: Sequence[LogitsStep]
    stop: threading.Event


def batch_logits_processor(rows: Sequence[BatchRow], width: int) -> LogitsStep:
    """Each row's own steps, over its own tokens. The prompts are padded to `width`."""

    def step(tokens: Any, scores: Any) -> Any:
        for at, row in enumerate(rows):
            for each in row.steps:
                own = slice(at, at + 1)
                scores[own] = each(tokens[own, width - row.prompt_length :], scores[own])
        return scores

    return step


def batch_stopping_criteria(rows: Sequence[BatchRow], width: int) -> Callable[..., Any]:
    def ended(tokens: Any, *_: object, **__: object) -> Any:
        written = tokens.shape[1] - width
        return tokens.new_tensor(
            [written >= row.max_new_tokens or row.stop.is_set() for row in rows]
        ).bool()

    return ended


def sampling_steps(
    sampling: SamplingOptions, seed: int | None, defaults: Any, prompt: int
) -> list[LogitsStep]:
    """What turns a greedy search into `sampling`. `defaults` is the model's generation config."""
    import torch
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    steps: list[LogitsStep] = []
    if sampling.presence_penalty:
        steps.append(partial(_apply_presence_penalty, sampling.presence_penalty, prompt))
    if (temperature := sampling.temperature or 0) > 0:
        top_k = defaults.top_k if sampling.top_k is None else sampling.top_k
        top_p = defaults.top_p if sampling.top_p is None else sampling.top_p
        steps.append(lambda _, scores: (scores - scores.max()) / max(temperature, 1e-6))
        if top_k and top_k > 0:
            steps.append(TopKLogitsWarper(top_k))
        if top_p is not None and top_p < 1:
            steps.append(TopPLogitsWarper(top_p))
        if sampling.min_p:
            steps.append(MinPLogitsWarper(sampling.min_p))
        # The library draws from torch's one global generator, which other threads would disturb.
        generator = torch.Generator().manual_seed(
            secrets.randbits(63) if seed is None else seed % 2**63
        )
        steps.append(partial(_sample_token, generator))
    return steps


def _apply_presence_penalty(penalty: float, prompt: int, tokens: Any, scores: Any) -> Any:
    written = tokens[:, prompt:]
    return scores.scatter(1, written, scores.gather(1, written) - penalty)


def _sample_token(generator: Any, _: Any, scores: Any) -> Any:
    """Scores whose highest is a token drawn by its probability."""
    token = scores.softmax(-1).cpu().multinomial(1, generator=generator)
    return scores.scatter(1, token.to(scores.device), float("inf"))


@contextlib.contextmanager
def cancellable(network: Any, *stops: threading.Event) -> Iterator[None]:
    """Leave `network` at the next layer once all `stops` are set: a token can take a minute."""
    import torch

    def check(*_: object) -> None:
        if all(stop.is_set() for stop in stops):
            raise OvlError("the reply was given up")

    stacks = [module for module in network.modules() if isinstance(module, torch.nn.ModuleList)]
    with contextlib.ExitStack() as hooks:
        for layer in [network, *(layer for stack in stacks for layer in stack)]:
            hooks.enter_context(layer.register_forward_pre_hook(check))
        yield


LOCAL_LOAD_OPTIONS = {"local_files_only": True, "trust_remote_code": False}


def load_config(checkpoint: ModelCheckpoint) -> Any:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(checkpoint.folder, **LOCAL_LOAD_OPTIONS)


def load_processor(checkpoint: ModelCheckpoint, config: Any) -> Any:
    """The processor of a model that sees images, or else the tokenizer."""
    from transformers import PROCESSOR_MAPPING, AutoTokenizer

    if not checkpoint.supports_images:
        return AutoTokenizer.from_pretrained(checkpoint.folder, **LOCAL_LOAD_OPTIONS)
    stock = PROCESSOR_MAPPING[type(config)]
    # Video processors need torchvision, and video reaches a model as frames anyway.
    parts = [part for part in stock.get_attributes() if part != "video_processor"]
    for_images: Any = type(stock.__name__, (stock,), {"get_attributes": staticmethod(parts.copy)})
    return for_images.from_pretrained(checkpoint.folder, **LOCAL_LOAD_OPTIONS)


def load_network(checkpoint: ModelCheckpoint, config: Any, device: str) -> Any:
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    # Converting to float32 would triple the peak memory. Weights that keep their stored type stay
    # mapped from the file, and those that a question never uses are never read.
    as_stored = (dtype := best_dtype(device)) == torch.float32
    kind = AutoModelForImageTextToText if checkpoint.supports_images else AutoModelForCausalLM
    network, report = kind.from_pretrained(
        checkpoint.folder,
        config=config,
        dtype="auto" if as_stored else dtype,
        output_loading_info=True,
        **LOCAL_LOAD_OPTIONS,
    )
    if missing := sorted(report["missing_keys"]):  # the library fills them with random numbers
        raise ConfigError(
            f"{checkpoint.name} lacks weights that its architecture needs, such as {missing[0]}; "
            "name a whole model that generates text"
        )
    if as_stored:
        upcast_matmuls(network)
    return network.to(device)


def upcast_matmuls(network: Any) -> None:
    """Make half-precision layers fast on a CPU that has no such arithmetic."""
    import torch

    def widened(multiply: Any, weight: Any, bias: Any, inputs: Any) -> Any:
        # One token is bound by reading the weights, and torch has a fast kernel for that case.
        if inputs.numel() == inputs.shape[-1]:
            return multiply(inputs, weight, bias)
        bias = None if bias is None else bias.float()
        return multiply(inputs.float(), weight.float(), bias).to(inputs.dtype)

    for layer in network.modules():
        if type(layer) is torch.nn.Linear:
            layer.forward = partial(widened, torch.nn.functional.linear, layer.weight, layer.bias)
        elif type(layer) in (torch.nn.Conv2d, torch.nn.Conv3d):
            layer.forward = partial(widened, layer._conv_forward, layer.weight, layer.bias)


MAX_CACHED_PREFIXES = 16
MAX_PREFIX_CACHE_BYTES = 1024 * MEGABYTE


@dataclass(frozen=True, eq=False)
class CachedPrefix:
    """`cache` holds `tokens`: those of `messages` with their `images`, and then of the reply."""

    messages: list[Json]
    images: list[Hashable]
    tokens: list[int]
    cache: Any

    @property
    def nbytes(self) -> int:
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in self.cache.layers)


class PrefixCache:
    """Only a conversation's own later turn gets its cache.

    Reading from a cache rounds a little differently, so sharing one between questions would make
    an answer depend on what else was asked.
    """

    def __init__(self, network: Any, supports_images: bool) -> None:
        self._entries: list[CachedPrefix] = []
        self._image_token = getattr(network.config, "image_token_id", None)
        takes_features = "mm_encoder_outputs" in inspect.signature(network.forward).parameters
        self._can_resume = not supports_images or (takes_features and self._image_token is not None)

    def pop(
        self, messages: Sequence[Json], images: Sequence[Hashable], tokens: list[int]
    ) -> CachedPrefix | None:
        """The earlier turn of this conversation, its cache cut back to what `tokens` begin with."""
        for prefix in reversed(self._entries):
            if prefix.messages == messages[: len(prefix.messages)] != messages and (
                prefix.images == images[: len(prefix.images)]
            ):
                self._entries.remove(prefix)
                shared = sum(takewhile(bool, map(operator.eq, prefix.tokens, tokens[:-1])))
                if not shared or self._image_token in prefix.tokens[shared:]:
                    return None  # the template writes old turns anew, and an image came after
                prefix.cache.crop(shared - len(prefix.tokens))
                return prefix
        return None

    def put(self, prefix: CachedPrefix) -> None:
        from transformers import DynamicLayer

        # A sliding window or a recurrent state cannot be cut back.
        layers = getattr(prefix.cache, "layers", [None])
        if self._can_resume and all(type(layer) is DynamicLayer for layer in layers):
            self._entries = [*self._entries, prefix][-MAX_CACHED_PREFIXES:]
            while sum(each.nbytes for each in self._entries) > MAX_PREFIX_CACHE_BYTES:
                del self._entries[0]

    def clear(self) -> None:
        self._entries.clear()


OUT_OF_MEMORY_PATTERN = re.compile(
    r"out of memory|can't allocate|cannot allocate|invalid buffer size", re.I
)


@dataclass(frozen=True)
class GenerationJob:
    """Setting `stop` gives it up."""

    request: ModelRequest
    stop: threading.Event

    @property
    def batch_key(self) -> Hashable:
        """What the jobs of a batch must share."""
        has_pictures = any(message.image_parts for message in self.request.messages)
        penalty = self.request.sampling.repetition_penalty
        return has_pictures, penalty, bool(offered_tools(self.request))


class InferenceEngine:
    """Shared by every `LocalModel` of one folder and device, whatever their profiles."""

    def __init__(self, checkpoint: ModelCheckpoint, device: str) -> None:
        quiet_transformers()
        try:
            config = load_config(checkpoint)
            processor = load_processor(checkpoint, config)
            self.network = load_network(checkpoint, config, device)
        except OvlError:
            raise
        except Exception as error:
            raise _load_error(error, checkpoint.name, device) from error
        self._codec = TokenCodec(processor, checkpoint.supports_images, self.network)
        self._prefix_cache = PrefixCache(self.network, checkpoint.supports_images)

    def complete(
        self, checkpoint: ModelCheckpoint, jobs: Sequence[GenerationJob]
    ) -> list[ModelReply]:
        """The jobs are of one `kind`."""
        prompts = [self._codec.render_prompt(checkpoint, job.request) for job in jobs]
        try:
            return self._generate(checkpoint, jobs, prompts)
        except (MemoryError, RuntimeError) as error:
            if not _is_out_of_memory(error):
                raise
        # Raised out here, so that no traceback keeps the tensors alive during a smaller retry.
        self._prefix_cache.clear()
        raise RejectedError(
            f"{checkpoint.name} ran out of memory on {self.network.device}; "
            "send fewer or smaller images and less text, or name a smaller model",
            "too_long",
        )

    def _generate(
        self,
        checkpoint: ModelCheckpoint,
        jobs: Sequence[GenerationJob],
        prompts: Sequence[RenderedPrompt],
    ) -> list[ModelReply]:
        import torch

        inputs = dict(self._codec.encode_inputs(checkpoint, prompts).to(self.network.device))
        lengths, width = inputs["attention_mask"].sum(1).tolist(), inputs["input_ids"].shape[1]
        rows = [self._batch_row(checkpoint, *each) for each in zip(jobs, lengths, strict=True)]
        options: dict[str, Any] = {}
        if penalty := jobs[0].request.sampling.repetition_penalty:
            options["repetition_penalty"] = float(penalty)
        if self._codec.tool_call_token_ids and not offered_tools(jobs[0].request):
            options["suppress_tokens"] = self._codec.tool_call_token_ids
        with torch.inference_mode(), cancellable(self.network, *(row.stop for row in rows)):
            cached = self._reuse_prefix(checkpoint, prompts[0], inputs) if len(jobs) == 1 else 0
            output = self.network.generate(
                **inputs,
                max_new_tokens=max(row.max_new_tokens for row in rows),
                do_sample=False,
                num_beams=1,
                use_cache=True,
                eos_token_id=sorted(self._codec.eos_token_ids) or None,
                logits_processor=[batch_logits_processor(rows, width)],
                stopping_criteria=[batch_stopping_criteria(rows, width)],
                return_dict_in_generate=True,
                **options,
            )
        if len(jobs) == 1:
            read = output.sequences[0, :-1].tolist()
            self._prefix_cache.put(CachedPrefix(*prompts[0].cache_key, read, output.get("cache")))
        written = output.sequences[:, width:].tolist()
        return [
            self._codec.decode_reply(
                job.request, prompt, tokens[: row.max_new_tokens], row.prompt_length, cached
            )
            for job, prompt, tokens, row in zip(jobs, prompts, written, rows, strict=True)
        ]

    def _batch_row(self, checkpoint: ModelCheckpoint, job: GenerationJob, length: int) -> BatchRow:
        sampling = job.request.sampling
        room = sampling.max_tokens or checkpoint.profile.max_tokens
        if window := checkpoint.profile.context_window:
            if length >= window:
                raise RejectedError(
                    f"the prompt has {length:,} tokens, and {checkpoint.name} holds {window:,} "
                    "with its reply; send less text or fewer images",
                    "too_long",
                    window,
                )
            room = min(room, window - length)
        steps = sampling_steps(sampling, job.request.seed, self.network.generation_config, length)
        return BatchRow(length, room, steps, job.stop)

    def _reuse_prefix(
        self, checkpoint: ModelCheckpoint, prompt: RenderedPrompt, inputs: dict[str, Any]
    ) -> int:
        """Make `inputs` go on from the conversation's last turn. Returns the tokens that saves."""
        prefix = self._prefix_cache.pop(*prompt.cache_key, inputs["input_ids"][0].tolist())
        if prefix is None:
            return 0
        inputs["cache"], body = prefix.cache, self.network.base_model
        if hasattr(body, "rope_deltas"):
            body.rope_deltas = None  # Qwen keeps those of its last call, which may be another's
        for name in [name for name in inputs if name.startswith("pixel_")]:
            del inputs[name]
        if len(prompt.chat.images) > len(prefix.images):
            new = self._codec.encode_images(checkpoint, prompt, len(prefix.images))
            wanted = inspect.signature(body.get_image_features).parameters
            given = {name: new[name].to(self.network.device) for name in new if name in wanted}
            features = body.get_image_features(**given, return_dict=True)
            inputs["mm_encoder_outputs"] = {"image": features}
        return int(prefix.cache.get_seq_length())


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(OUT_OF_MEMORY_PATTERN.search(str(error)))


def _load_error(error: Exception, name: str, device: str) -> OvlError:
    if _is_out_of_memory(error):
        return UnavailableError(
            f"{name} does not fit in the memory of {device}; name a smaller model or another device"
        )
    if "trust_remote_code" in str(error):
        cause = "it needs code from its own repository, which is never run"
    else:
        cause = one_line(str(error), 200) or type(error).__name__
    return ConfigError(
        f"{name} cannot be loaded ({cause}); name another model, or serve it and give its base URL"
    )
