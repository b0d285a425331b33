"""Blocking inference with transformers: loading, sampling, cancellation and the KV cache."""

from __future__ import annotations

import contextlib
import inspect
import operator
import re
import secrets
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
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

LogitsStep = Callable[[Any, Any], Any]  # (tokens so far, next-token logits) -> new logits
LOCAL_LOAD_OPTIONS = {"local_files_only": True, "trust_remote_code": False}
MAX_CACHED_PREFIXES = 16
MAX_PREFIX_CACHE_BYTES = 1024 * MEGABYTE
OUT_OF_MEMORY_PATTERN = re.compile(
    r"out of memory|can't allocate|cannot allocate|invalid buffer size", re.I
)


@dataclass(frozen=True)
class GenerationJob:
    """A request to an in-process model, with the event that cancels it."""

    request: ModelRequest
    stop: threading.Event

    @property
    def batch_key(self) -> Hashable:
        """The properties that all the jobs in one batch must share."""
        has_images = any(message.image_parts for message in self.request.messages)
        penalty = self.request.sampling.repetition_penalty
        return has_images, penalty, bool(offered_tools(self.request)), self.request.max_pixels


class InferenceEngine:
    """A loaded transformers model that generates replies, with batching and a prefix cache.

    Every `LocalModel` with the same folder and device shares one, whatever its profile.
    """

    def __init__(self, checkpoint: ModelCheckpoint, device: str) -> None:
        quiet_transformers()
        try:
            from transformers import AutoConfig

            config = AutoConfig.from_pretrained(checkpoint.folder, **LOCAL_LOAD_OPTIONS)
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
        """Generate a reply for each job, as one batch. All jobs must have the same `batch_key`."""
        prompts = [self._codec.render_prompt(checkpoint, job.request) for job in jobs]
        try:
            return self._generate(checkpoint, jobs, prompts)
        except (MemoryError, RuntimeError) as error:
            if not _is_out_of_memory(error):
                raise
        # Raised outside the `except`, so no traceback keeps the tensors alive during a retry.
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
        rows = [
            self._batch_row(checkpoint, *row) for row in zip(jobs, prompts, lengths, strict=True)
        ]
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
            processed = output.sequences[0, :-1].tolist()
            self._prefix_cache.put(
                CachedPrefix(*prompts[0].cache_key, processed, output.get("cache"))
            )
        generated = output.sequences[:, width:].tolist()
        replies = [
            self._codec.decode_reply(
                job.request, prompt, tokens[: row.max_new_tokens], row.prompt_length, cached
            )
            for job, prompt, tokens, row in zip(jobs, prompts, generated, rows, strict=True)
        ]
        return [
            replace(reply, choice_logits=row.choice_logits, finish="stop")
            if row.choice_logits
            else reply
            for reply, row in zip(replies, rows, strict=True)
        ]

    def _batch_row(
        self, checkpoint: ModelCheckpoint, job: GenerationJob, prompt: RenderedPrompt, length: int
    ) -> BatchRow:
        sampling = job.request.sampling
        max_new_tokens = sampling.max_tokens or checkpoint.profile.max_tokens
        if window := checkpoint.profile.context_window:
            if length >= window:
                raise RejectedError(
                    f"the prompt has {length:,} tokens, and {checkpoint.name} holds {window:,} "
                    "with its reply; send less text or fewer images",
                    "too_long",
                    window,
                )
            max_new_tokens = min(max_new_tokens, window - length)
        steps = sampling_steps(sampling, job.request.seed, self.network.generation_config, length)
        if on_text := job.request.on_text:

            def report(tokens: Any, scores: Any) -> Any:
                text = self._codec.decode_text(prompt, tokens[0, length:].tolist())
                on_text(text.rstrip("\ufffd"))  # half of a character
                return scores

            steps.append(report)
        if not job.request.choices or prompt.prefill:  # a model that thinks first must go on
            return BatchRow(length, max_new_tokens, steps, job.stop)
        logits: dict[str, float] = {}
        ids = {choice: self._codec.first_token_ids(choice) for choice in job.request.choices}
        return BatchRow(length, 1, [partial(_read_logits, ids, logits), *steps], job.stop, logits)

    def _reuse_prefix(
        self, checkpoint: ModelCheckpoint, prompt: RenderedPrompt, inputs: dict[str, Any]
    ) -> int:
        """Attach the previous turn's KV cache to `inputs`, and return its length in tokens."""
        prefix = self._prefix_cache.pop(*prompt.cache_key, inputs["input_ids"][0].tolist())
        if prefix is None:
            return 0
        inputs["cache"], base_model = prefix.cache, self.network.base_model
        if hasattr(base_model, "rope_deltas"):
            base_model.rope_deltas = None  # Qwen keeps its last call's, maybe from another chat
        for name in [name for name in inputs if name.startswith("pixel_")]:
            del inputs[name]
        if len(prompt.chat.images) > len(prefix.images):
            new = self._codec.encode_images(checkpoint, prompt, len(prefix.images))
            parameters = inspect.signature(base_model.get_image_features).parameters
            arguments = {k: new[k].to(self.network.device) for k in new if k in parameters}
            features = base_model.get_image_features(**arguments, return_dict=True)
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


@dataclass(frozen=True)
class BatchRow:
    """The generation settings of one request within a batch."""

    prompt_length: int
    max_new_tokens: int
    steps: Sequence[LogitsStep]
    stop: threading.Event
    choice_logits: dict[str, float] = field(default_factory=dict)
    """Filled in during generation, if the request has choices."""


def batch_logits_processor(rows: Sequence[BatchRow], width: int) -> LogitsStep:
    """Build a logits processor that applies each row's own steps. Prompts are padded to `width`."""

    def step(tokens: Any, scores: Any) -> Any:
        for index, row in enumerate(rows):
            for row_step in row.steps:
                row_tokens = tokens[index : index + 1, width - row.prompt_length :]
                scores[index : index + 1] = row_step(row_tokens, scores[index : index + 1])
        return scores

    return step


def batch_stopping_criteria(rows: Sequence[BatchRow], width: int) -> Callable[..., Any]:
    """Build a stopping criterion that ends each row at its token limit or when it is cancelled."""

    def ended(tokens: Any, *_: object, **__: object) -> Any:
        generated = tokens.shape[1] - width
        finished = [generated >= row.max_new_tokens or row.stop.is_set() for row in rows]
        return tokens.new_tensor(finished).bool()

    return ended


def sampling_steps(
    sampling: SamplingOptions, seed: int | None, defaults: Any, prompt_length: int
) -> list[LogitsStep]:
    """Build the logits processors that make greedy decoding sample with the given options.

    `defaults` is the model's generation config.
    """
    import torch
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    steps: list[LogitsStep] = []
    if sampling.presence_penalty:
        steps.append(partial(_apply_presence_penalty, sampling.presence_penalty, prompt_length))
    # A model that is published with sampling, as Qwen3-VL is, repeats itself if decoded greedily.
    usual = (defaults.temperature or 1.0) if defaults.do_sample else 0
    if (temperature := usual if sampling.temperature is None else sampling.temperature) > 0:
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
        if seed is None:  # by default, the same question gets the same answer
            seed = 0 if sampling.temperature is None else secrets.randbits(63)
        generator = torch.Generator().manual_seed(seed % 2**63)
        steps.append(partial(_sample_token, generator))
    return steps


def _read_logits(ids: dict[str, list[int]], logits: dict[str, float], _: Any, scores: Any) -> Any:
    """Store in `logits` each choice's logit as the first token, summed over its spellings."""
    for choice, tokens in ids.items():
        logits.setdefault(choice, float(scores[0, tokens].logsumexp(0)))
    return scores


def _apply_presence_penalty(penalty: float, prompt_length: int, tokens: Any, scores: Any) -> Any:
    generated = tokens[:, prompt_length:]
    return scores.scatter(1, generated, scores.gather(1, generated) - penalty)


def _sample_token(generator: Any, _: Any, scores: Any) -> Any:
    """Sample the next token and set its logit to infinity, so that greedy decoding picks it."""
    token = scores.softmax(-1).cpu().multinomial(1, generator=generator)
    return scores.scatter(1, token.to(scores.device), float("inf"))


@contextlib.contextmanager
def cancellable(network: Any, *stops: threading.Event) -> Iterator[None]:
    """Abort a network's forward pass at the next layer once all of `stops` are set.

    Checking between tokens is not enough, since one token can take a minute.
    """
    import torch

    def check(*_: object) -> None:
        if all(stop.is_set() for stop in stops):
            raise OvlError("generation was cancelled")

    stacks = [module for module in network.modules() if isinstance(module, torch.nn.ModuleList)]
    with contextlib.ExitStack() as hooks:
        for layer in [network, *(layer for stack in stacks for layer in stack)]:
            hooks.enter_context(layer.register_forward_pre_hook(check))
        yield


def load_processor(checkpoint: ModelCheckpoint, config: Any) -> Any:
    """Load a vision model's processor, or a text model's tokenizer."""
    from transformers import PROCESSOR_MAPPING, AutoTokenizer

    if not checkpoint.supports_images:
        return AutoTokenizer.from_pretrained(checkpoint.folder, **LOCAL_LOAD_OPTIONS)
    processor_class = PROCESSOR_MAPPING[type(config)]
    # Video processors need torchvision, and video reaches a model as frames anyway.
    parts = [part for part in processor_class.get_attributes() if part != "video_processor"]
    for_images: Any = type(
        processor_class.__name__, (processor_class,), {"get_attributes": staticmethod(parts.copy)}
    )
    return for_images.from_pretrained(checkpoint.folder, **LOCAL_LOAD_OPTIONS)


def load_network(checkpoint: ModelCheckpoint, config: Any, device: str) -> Any:
    """Load a checkpoint's weights onto a device, in the best dtype for that device."""
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    # Converting to float32 would triple the peak memory. Weights that keep their stored type stay
    # mapped from the file, and those that a question never uses are never read.
    keep_stored_dtype = (dtype := best_dtype(device)) == torch.float32
    auto_class = AutoModelForImageTextToText if checkpoint.supports_images else AutoModelForCausalLM
    network, report = auto_class.from_pretrained(
        checkpoint.folder,
        config=config,
        dtype="auto" if keep_stored_dtype else dtype,
        output_loading_info=True,
        **LOCAL_LOAD_OPTIONS,
    )
    if missing := sorted(report["missing_keys"]):  # the library fills them with random numbers
        raise ConfigError(
            f"{checkpoint.name} lacks weights that its architecture needs, such as {missing[0]}; "
            "name a complete model that generates text"
        )
    if keep_stored_dtype:
        upcast_matmuls(network)
    return network.to(device)


def upcast_matmuls(network: Any) -> None:
    """Make half-precision layers multiply in float32, for CPUs with no native half precision."""
    import torch

    def in_float32(multiply: Any, weight: Any, bias: Any, inputs: Any) -> Any:
        # A single token is memory-bound, and torch has a fast kernel for that case.
        if inputs.numel() == inputs.shape[-1]:
            return multiply(inputs, weight, bias)
        bias = None if bias is None else bias.float()
        return multiply(inputs.float(), weight.float(), bias).to(inputs.dtype)

    for layer in network.modules():
        if type(layer) is torch.nn.Linear:
            linear = torch.nn.functional.linear
            layer.forward = partial(in_float32, linear, layer.weight, layer.bias)
        elif type(layer) in (torch.nn.Conv2d, torch.nn.Conv3d):
            layer.forward = partial(in_float32, layer._conv_forward, layer.weight, layer.bias)


@dataclass(frozen=True, eq=False)
class CachedPrefix:
    """The KV cache of one finished turn, with the messages and images that produced it."""

    messages: list[Json]
    images: list[Hashable]
    tokens: list[int]
    """The tokens that `cache` covers: the prompt's, and then the reply's."""
    cache: Any

    @property
    def nbytes(self) -> int:
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in self.cache.layers)


class PrefixCache:
    """Keeps recent KV caches, so that a conversation's next turn processes only its new tokens.

    A cache is never shared between conversations: cached values round slightly differently, which
    would make an answer depend on what else was asked.
    """

    def __init__(self, network: Any, supports_images: bool) -> None:
        self._entries: list[CachedPrefix] = []
        self._image_token = getattr(network.config, "image_token_id", None)
        takes_features = "mm_encoder_outputs" in inspect.signature(network.forward).parameters
        self._can_resume = not supports_images or (takes_features and self._image_token is not None)

    def pop(
        self, messages: Sequence[Json], images: Sequence[Hashable], tokens: list[int]
    ) -> CachedPrefix | None:
        """Take the cache of this conversation's previous turn, cropped to the shared prefix."""
        for prefix in reversed(self._entries):
            is_earlier_turn = prefix.messages == messages[: len(prefix.messages)] != messages
            if is_earlier_turn and prefix.images == images[: len(prefix.images)]:
                self._entries.remove(prefix)
                shared = sum(takewhile(bool, map(operator.eq, prefix.tokens, tokens[:-1])))
                if not shared or self._image_token in prefix.tokens[shared:]:
                    return None  # the template rewrote an earlier turn that precedes an image
                prefix.cache.crop(shared - len(prefix.tokens))
                return prefix
        return None

    def put(self, prefix: CachedPrefix) -> None:
        from transformers import DynamicLayer

        # A sliding window or a recurrent state cannot be cropped.
        layers = getattr(prefix.cache, "layers", [None])
        if self._can_resume and all(type(layer) is DynamicLayer for layer in layers):
            self._entries = [*self._entries, prefix][-MAX_CACHED_PREFIXES:]
            while sum(entry.nbytes for entry in self._entries) > MAX_PREFIX_CACHE_BYTES:
                del self._entries[0]

    def clear(self) -> None:
        self._entries.clear()
