"""A search's model calls other than rollouts: to the reflection model, which writes new prompts,
and to the task model when a method uses it to probe or rate prompts.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import count

from pydantic import TypeAdapter

from openvlharness.agents.settings import AgentSection
from openvlharness.base.concurrency import run_concurrently
from openvlharness.base.errors import (
    ConfigError,
    OvlError,
    RejectedError,
    UnavailableError,
    config_errors_naming,
)
from openvlharness.base.parsing import strip_reasoning
from openvlharness.base.redact import redact_locations
from openvlharness.base.text import Json, json_hash
from openvlharness.builders.models import ConfiguredModels, list_served_models
from openvlharness.config.models import ServedModelSpec, find_provider, resolve_model
from openvlharness.config.schema import Config, ModelSection, ServicesSection, TokenPrices
from openvlharness.config.validation import validate_as
from openvlharness.context import Context, SamplingOptions
from openvlharness.evaluation.identity import model_prices
from openvlharness.evaluation.store import UsageByModel, usage_by_model
from openvlharness.models.types import ChatMessage, ChatModel, ImagePart, MessagePart, ModelRequest
from openvlharness.optimizers.budget import UsageKind, UsageTracker
from openvlharness.optimizers.rollouts import (
    MAX_ATTEMPTS,
    SEARCH_SAMPLING,
    ReplayCache,
    RequestSeeds,
    normalize_usage,
)
from openvlharness.optimizers.spec import ReflectionModelOptions
from openvlharness.runtime import Runtime
from openvlharness.trajectory.events import NoteRecorded, events_of_type, has_note

REFLECTION_SERVICE = "reflection"
REFLECTION_RETRIES = 4
DEFAULT_CONTEXT_WINDOW = 65536
MAX_TINY_MODEL_TOKENS = 512  # a tiny model that writes more is stuck in a loop
MAX_REFLECTION_TOKENS = 48000
MIN_OUTPUT_TOKENS = 16  # the Responses API refuses a lower cap
RECORDED_NOTE_KINDS = ("fitted", "no_pictures", "images_refused", "cut_off")
# Version 0.1.0 stored this note in place of the `images_refused` field.
V1_IMAGES_NOTE = "The model refuses images, so it is sent the text alone"
_USAGE_ADAPTER = TypeAdapter(UsageByModel)


class ReflectionError(OvlError):
    """The reflection model cannot be used at all, so further rollouts would be wasted."""


@dataclass(frozen=True)
class ReflectionRequest:
    """One request from an optimizer method to the reflection model or the task model."""

    purpose: str
    """The name of the method's step, for the log and for the request's seed."""
    parts: Sequence[MessagePart]
    temperature: float = 1.0
    _: KW_ONLY
    max_tokens: int | None = None
    """A cap on the reply's length. Setting one also turns thinking off."""
    system: str = ""
    allow_truncated: bool = False
    """Whether to keep a reply that hit the cap. Otherwise it is replaced by an empty one."""

    @property
    def content(self) -> list[str]:
        """The request as strings, with each image replaced by its id, for hashing and logging."""
        parts = (f"[image {p.image.id}]" if isinstance(p, ImagePart) else p for p in self.parts)
        return [str(part) for part in (self.system, *parts) if part]


@dataclass(frozen=True)
class ReflectionModel:
    """A chat model that an optimizer method can call, with its sampling options."""

    model: ChatModel
    kind: UsageKind
    sampling: SamplingOptions
    prices: dict[str, TokenPrices] = field(default_factory=dict)


@dataclass
class ReflectionClient:
    """Sends one search's requests to a model, with deterministic seeds and a replay cache.

    A resumed search pays for no request twice. A single request that cannot be served, such as one
    that is too long, gets an empty reply and does not stop the search.
    """

    model: ReflectionModel
    cache: ReplayCache
    seeds: RequestSeeds
    usage: UsageTracker
    concurrency: int

    def __post_init__(self) -> None:
        self._has_replied = self._images_refused = False
        self.calls = self.empty_replies = 0
        self.notes: dict[str, None] = {}

    async def complete_all(self, requests: Sequence[ReflectionRequest]) -> list[str]:
        """Send the requests concurrently, and return the replies in the same order."""
        hashes = [json_hash(request.content) for request in requests]
        seeds = [
            self.seeds.next(self.model.kind, digest, request.purpose)
            for digest, request in zip(hashes, requests, strict=True)
        ]
        lines: dict[int, Json] = {}

        async def complete(index: int) -> None:
            key = json_hash([hashes[index], seeds[index]])[:32]
            if not (cached := self.cache.get(key)):
                line = await self._complete_and_record(requests[index], seeds[index])
                self.cache.add(self.calls + index, key, line)
                cached = self.cache.get(key)
            lines[index] = cached[-1]
            self.usage.add(self.model.kind, _USAGE_ADAPTER.validate_python(cached[-1]["usage"]))

        await run_concurrently(range(len(requests)), complete, self.concurrency)
        # Update the state only between batches, so that timing cannot change a request.
        for _, line in sorted(lines.items()):
            self.notes |= dict.fromkeys(line["notes"])
            self._has_replied |= line["error"] is None
            self.empty_replies += not line["reply"]
            self._images_refused |= "images_refused" in line or V1_IMAGES_NOTE in line["notes"]
        self.calls += len(requests)
        return [lines[index]["reply"] for index in range(len(requests))]

    def warnings(self) -> list[str]:
        """What the job's report should say of the requests so far."""
        lost = f"no usable reply to {self.empty_replies:,} of {self.calls:,} requests"
        notes = [f"Reflection: {note}" for note in list(self.notes)[:3]]
        return [f"Reflection gave {lost}", *notes] if self.empty_replies else notes

    async def _complete_and_record(self, request: ReflectionRequest, seed: int) -> Json:
        """Send one request, and return the line to store in the replay cache."""
        context, reply, error = Context(), "", None
        title = "the reflection model" if self.model.kind == "reflection" else "the task model"
        try:
            reply = await self._complete(request, seed, context)
        except UnavailableError as cause:
            raise ReflectionError(f"{title} is unavailable: {cause}") from None
        except RejectedError as cause:
            if cause.reason != "refused" and not (cause.reason == "too_long" and self._has_replied):
                raise ReflectionError(f"{title} cannot be used: {cause}") from None
            error = redact_locations(str(cause))
        notes = events_of_type(context.trajectory, NoteRecorded)
        line = {
            "purpose": request.purpose,
            "request": request.content if self.model.kind == "reflection" else None,
            "request_seed": seed,
            "reply": reply,
            "error": error,
            "notes": [note.text for note in notes if note.kind in RECORDED_NOTE_KINDS],
            "usage": normalize_usage(usage_by_model(context.trajectory)),
        }
        refused = has_note(context.trajectory, "images_refused")
        return line | {"images_refused": True} if refused else line

    async def _complete(self, request: ReflectionRequest, seed: int, context: Context) -> str:
        """Send one request, retrying if it is rejected. The last attempt leaves out the images."""
        if request.max_tokens and (await self.model.model.profile(context)).adapter == "responses":
            request = replace(request, max_tokens=max(request.max_tokens, MIN_OUTPUT_TOKENS))
        text_only = replace(request, parts=[p for p in request.parts if isinstance(p, str)])
        for attempt in count(1):
            is_last = attempt == MAX_ATTEMPTS
            sent = text_only if is_last or self._images_refused else request
            try:
                reply = await self.model.model.complete(self._build_request(sent, seed), context)
                break
            except RejectedError as error:
                if is_last or error.reason in ("too_long", "refused"):
                    raise
        if not self._images_refused and len(sent.parts) < len(request.parts):
            context.note("images_refused", "The model refuses images, so it is sent the text alone")
        if reply.finish == "length" and not request.allow_truncated:
            context.note("cut_off", "A reply was cut off at max_tokens, and is not used")
            return ""
        return "" if reply.finish == "refused" else strip_reasoning(reply.text)

    def _build_request(self, request: ReflectionRequest, seed: int) -> ModelRequest:
        sampling = self.model.sampling
        if request.max_tokens:  # thinking would use up a small cap
            max_tokens = min(request.max_tokens, sampling.max_tokens or request.max_tokens)
            sampling |= SamplingOptions(max_tokens, enable_thinking=False)
        system = [ChatMessage("system", (request.system,))] if request.system else []
        messages = (*system, ChatMessage("user", tuple(request.parts), purpose="question"))
        sampling |= SamplingOptions(temperature=request.temperature)
        return ModelRequest(messages, role=request.purpose, sampling=sampling, seed=seed)


async def build_task_model(config: Config, runtime: Runtime, context: Context) -> ReflectionModel:
    """The solver's own model, with the sampling options of the search's rollouts.

    Thinking is off unless the model's entry turns it on.
    """
    entry = config.services.models[config.main_model]
    sampling = SEARCH_SAMPLING | SamplingOptions(enable_thinking=entry.enable_thinking)
    key_source = f"services.models.{config.main_model}.key"
    model, sampling = await _build_model(config, runtime, context, sampling, key_source)
    return ReflectionModel(model, "judge", sampling)


async def build_reflection_model(
    config: Config, options: ReflectionModelOptions, runtime: Runtime, context: Context
) -> ReflectionModel:
    """The model that writes new prompts, with thinking on. It defaults to the task model."""
    entry, main = _reflection_entry(config, options), config.services.models[config.main_model]
    is_main = (entry.name, entry.alias, entry.base) == (main.name, main.alias, main.base)
    window = options.context_window or (config.agent.max_context_length if is_main else None)
    entry = entry.model_copy(update={"retry": entry.retry or REFLECTION_RETRIES})
    config = _single_model_config(entry, window)
    sampling = SamplingOptions(MAX_REFLECTION_TOKENS, top_p=1.0, enable_thinking=True)
    key_source = "REFLECTION_MODEL_API_KEY" if entry.base or entry.discovery else None
    with config_errors_naming("the reflection model"):
        model, sampling = await _build_model(config, runtime, context, sampling, key_source)
    if (await model.profile(context)).brief:
        max_tokens = min(MAX_TINY_MODEL_TOKENS, sampling.max_tokens or MAX_TINY_MODEL_TOKENS)
        sampling |= SamplingOptions(max_tokens)
    return ReflectionModel(model, "reflection", sampling, model_prices(config))


async def _build_model(
    config: Config,
    runtime: Runtime,
    context: Context,
    sampling: SamplingOptions,
    key_source: str | None,
) -> tuple[ChatModel, SamplingOptions]:
    """Build a configuration's main model, and lower `sampling`'s token cap to what it can write.

    The cap is at most the model's own, and at most a quarter of its context window.
    """
    models, name = ConfiguredModels(config, runtime, key_source), config.main_model
    entry, profile = config.services.models[name], await models.get().profile(context)
    model = resolve_model(config)
    if not (window := profile.context_window) and isinstance(model, ServedModelSpec):
        served = await list_served_models(model, models.pool(name), runtime.http)
        window = served.get(profile.model_id)
        models = ConfiguredModels(_single_model_config(entry, window), runtime, key_source)
    model_cap = profile.max_tokens if "max_tokens" in profile.model_fields_set else entry.max_tokens
    window_cap = (window or DEFAULT_CONTEXT_WINDOW) // 4 or 1
    max_tokens = min(filter(None, (sampling.max_tokens, model_cap, window_cap)))
    return models.get(), sampling | SamplingOptions(max_tokens)


def _single_model_config(entry: ModelSection, window: int | None) -> Config:
    services = ServicesSection(models={REFLECTION_SERVICE: entry})
    return Config(agent=AgentSection(max_context_length=window), services=services)


def _reflection_entry(config: Config, options: ReflectionModelOptions) -> ModelSection:
    """Resolve the reflection options to a model entry, filling gaps from the task model's.

    The task model's key is never sent to a different server.
    """
    models, main = config.services.models, config.services.models[config.main_model]
    if not options.base_url and (not options.model or options.model in models):
        entry = models.get(options.model or REFLECTION_SERVICE, main)
        return entry if entry is main else _with_reflection_key(entry, options)
    if not (options.model or main.name or main.alias):
        raise ConfigError("the reflection model's server needs a name; give --reflection-model")
    given = {"name": options.model} if options.model else {"name": main.name, "alias": main.alias}
    with config_errors_naming("the reflection model"):
        entry = validate_as(ModelSection, given | {"base": options.base_url})
    if find_provider(entry.name) and not entry.base:
        return entry
    if entry.base in (None, main.base) and (main.base or main.discovery):
        server = {field: getattr(main, field) for field in ("base", "discovery", "timeout")}
        return entry.model_copy(update=server | {"key": options.key or main.key})
    return _with_reflection_key(entry, options)


def _with_reflection_key(entry: ModelSection, options: ReflectionModelOptions) -> ModelSection:
    if entry.key is not None or not (entry.base or entry.discovery):
        return entry
    return entry.model_copy(update={"key": options.key or ""})
