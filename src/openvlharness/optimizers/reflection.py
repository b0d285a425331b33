"""Model calls that are not rollouts: the reflection model, and the task model as a prober and
rater.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pydantic import TypeAdapter

from openvlharness.agents.settings import AgentSection
from openvlharness.base.concurrency import run_concurrently
from openvlharness.base.errors import ConfigError, OvlError, RejectedError, UnavailableError
from openvlharness.base.parsing import strip_reasoning
from openvlharness.base.redact import redact_locations
from openvlharness.base.text import Json, json_hash
from openvlharness.bootstrap.models import ConfiguredModels, list_served_models
from openvlharness.config.models import ServedModelSpec, find_provider, resolve_model
from openvlharness.config.schema import (
    Config,
    ModelSection,
    ServicesSection,
    TokenPrices,
)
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
from openvlharness.trajectory.events import NoteRecorded, events_of_type

MAX_REFLECTION_TOKENS = 48000
MIN_OUTPUT_TOKENS = 16  # the Responses API refuses a lower cap
RECORDED_NOTE_KINDS = ("fitted", "no_pictures", "cut_off")
NO_IMAGES_NOTE = "The model refuses images, so it is sent the text alone"
_USAGE_ADAPTER = TypeAdapter(UsageByModel)


class ReflectionError(OvlError):
    """The model cannot be used at all, so further rollouts would be wasted."""


@dataclass(frozen=True)
class ReflectionRequest:
    """`purpose` names the step of the method. A reply that is cut off counts only if `partial`."""

    purpose: str
    parts: Sequence[MessagePart]
    temperature: float = 1.0
    max_tokens: int | None = None
    system: str = ""
    allow_truncated: bool = False

    @property
    def content(self) -> list[str]:
        """Each picture as its id."""
        parts = (f"[image {p.image.id}]" if isinstance(p, ImagePart) else p for p in self.parts)
        return [str(part) for part in (self.system, *parts) if part]


@dataclass(frozen=True)
class ReflectionModel:
    """`title` is what messages call it. The `sampling`'s `max_tokens` is the most it can write."""

    model: ChatModel
    kind: UsageKind
    title: str
    sampling: SamplingOptions


class ReflectionClient:
    """An adviser during one search. Replies are kept, so that a resumed search asks nothing twice.

    A request that cannot be served, such as one that is too long, gets an empty reply.
    """

    def __init__(
        self,
        model: ReflectionModel,
        cache: ReplayCache,
        seeds: RequestSeeds,
        usage: UsageTracker,
        concurrency: int,
    ) -> None:
        self._model = model
        self._cache = cache
        self._seeds = seeds
        self._usage = usage
        self._concurrency = concurrency
        self._has_replied = False
        self._accepts_images = True
        self.calls = 0
        self.empty_replies = 0
        self.notes: dict[str, None] = {}

    async def complete_all(self, asks: Sequence[ReflectionRequest]) -> list[str]:
        hashes = [json_hash(ask.content) for ask in asks]
        seeds = [
            self._seeds.next(self._model.kind, digest, ask.purpose)
            for digest, ask in zip(hashes, asks, strict=True)
        ]
        lines: dict[int, Json] = {}

        async def obtain(index: int) -> None:
            key = json_hash([hashes[index], seeds[index]])[:32]
            if not (known := self._cache.get(key)):
                line = await self._complete_and_record(asks[index], seeds[index])
                self._cache.add(self.calls + index, key, line)
                known = self._cache.get(key)
            lines[index] = known[-1]
            self._usage.add(self._model.kind, _USAGE_ADAPTER.validate_python(known[-1]["usage"]))

        await run_concurrently(range(len(asks)), obtain, self._concurrency)
        # What is learnt counts from the next batch on, so that timing changes no request.
        for _, line in sorted(lines.items()):
            self.notes |= dict.fromkeys(line["notes"])
            self._has_replied |= line["error"] is None
            self.empty_replies += not line["reply"]
        self._accepts_images, self.calls = NO_IMAGES_NOTE not in self.notes, self.calls + len(asks)
        return [lines[index]["reply"] for index in range(len(asks))]

    async def _complete_and_record(self, ask: ReflectionRequest, seed: int) -> Json:
        context, reply, error = Context(), "", None
        try:
            reply = await self._complete(ask, seed, context)
        except UnavailableError as cause:
            said = str(cause).replace("services.models.reflection.key", "REFLECTION_MODEL_API_KEY")
            raise ReflectionError(f"{self._model.title} is unavailable: {said}") from None
        except RejectedError as cause:
            if cause.reason != "refused" and not (cause.reason == "too_long" and self._has_replied):
                raise ReflectionError(f"{self._model.title} cannot be used: {cause}") from None
            error = redact_locations(str(cause))
        notes = [
            note.text
            for note in events_of_type(context.trajectory, NoteRecorded)
            if note.kind in RECORDED_NOTE_KINDS
        ]
        return {
            "purpose": ask.purpose,
            "request": ask.content if self._model.kind == "reflection" else None,
            "request_seed": seed,
            "reply": reply,
            "error": error,
            "notes": notes,
            "usage": normalize_usage(usage_by_model(context.trajectory)),
        }

    async def _complete(self, ask: ReflectionRequest, seed: int, context: Context) -> str:
        if ask.max_tokens and (await self._model.model.profile(context)).adapter == "responses":
            ask = replace(ask, max_tokens=max(ask.max_tokens, MIN_OUTPUT_TOKENS))
        blind = replace(ask, parts=[part for part in ask.parts if isinstance(part, str)])
        tries = [ask if self._accepts_images else blind] * (MAX_ATTEMPTS - 1) + [blind]
        while True:
            try:
                reply = await self._model.model.complete(
                    self._build_request(tries[0], seed), context
                )
            except RejectedError as error:
                del tries[0]
                if error.reason in ("too_long", "refused") or not tries:
                    raise
                continue
            if self._accepts_images and len(tries[0].parts) < len(ask.parts):
                context.note("no_pictures", NO_IMAGES_NOTE)
            if reply.finish == "length" and not ask.allow_truncated:
                context.note("cut_off", "A reply was cut off at max_tokens, and is not used")
                return ""
            return "" if reply.finish == "refused" else strip_reasoning(reply.text)

    def _build_request(self, ask: ReflectionRequest, seed: int) -> ModelRequest:
        sampling = self._model.sampling
        if ask.max_tokens:  # thinking would use up a small cap
            most = min(ask.max_tokens, sampling.max_tokens or ask.max_tokens)
            sampling |= SamplingOptions(most, enable_thinking=False)
        system = [ChatMessage("system", (ask.system,))] if ask.system else []
        messages = (*system, ChatMessage("user", tuple(ask.parts), purpose="question"))
        sampling |= SamplingOptions(temperature=ask.temperature)
        return ModelRequest(messages, role=ask.purpose, sampling=sampling, seed=seed)


REFLECTION_SERVICE = "reflection"
DEFAULT_CONTEXT_WINDOW = 65536
REFLECTION_RETRIES = 4
MAX_TINY_MODEL_TOKENS = 512  # a tiny model that has not finished by then is going round in circles


async def build_task_model(config: Config, runtime: Runtime, context: Context) -> ReflectionModel:
    """Its sampling is that of the search's rollouts. Thinking is off unless it is configured."""
    entry = config.services.models[config.main_model]
    sampling = SEARCH_SAMPLING | SamplingOptions(enable_thinking=entry.enable_thinking)
    return await _build_model(config, runtime, context, sampling, "the task model")


async def build_reflection_model(
    config: Config, choice: ReflectionModelOptions, runtime: Runtime, context: Context
) -> tuple[ReflectionModel, dict[str, TokenPrices]]:
    """With its prices, if it has any."""
    entry, main = _reflection_entry(config, choice), config.services.models[config.main_model]
    is_main = (entry.name, entry.alias, entry.base) == (main.name, main.alias, main.base)
    window = choice.context_window or (config.agent.max_context_length if is_main else None)
    own = _single_model_config(
        entry.model_copy(update={"retry": entry.retry or REFLECTION_RETRIES}), window
    )
    sampling = SamplingOptions(MAX_REFLECTION_TOKENS, top_p=1.0, enable_thinking=True)
    try:
        adviser = await _build_model(own, runtime, context, sampling, "the reflection model")
    except ConfigError as error:
        raise ConfigError(f"the reflection model: {error}") from None
    if (await adviser.model.profile(context)).brief:
        most = min(MAX_TINY_MODEL_TOKENS, adviser.sampling.max_tokens or MAX_TINY_MODEL_TOKENS)
        adviser = replace(adviser, sampling=adviser.sampling | SamplingOptions(most))
    return replace(adviser, kind="reflection"), model_prices(own)


async def _build_model(
    config: Config, runtime: Runtime, context: Context, sampling: SamplingOptions, title: str
) -> ReflectionModel:
    """The `sampling`'s cap on tokens is an upper bound. Output gets a quarter of the window."""
    models, name = ConfiguredModels(config, runtime), config.main_model
    entry, profile = config.services.models[name], await models.get().profile(context)
    model = resolve_model(config)
    if not (window := profile.context_window) and isinstance(model, ServedModelSpec):
        listed = await list_served_models(model, models.pool(name), runtime.http)
        window = listed.get(profile.model_id)
        models = ConfiguredModels(_single_model_config(entry, window), runtime)
    own = profile.max_tokens if "max_tokens" in profile.model_fields_set else entry.max_tokens
    most = min(
        filter(None, (sampling.max_tokens, own, (window or DEFAULT_CONTEXT_WINDOW) // 4 or 1))
    )
    return ReflectionModel(models.get(), "judge", title, sampling | SamplingOptions(most))


def _single_model_config(entry: ModelSection, window: int | None) -> Config:
    services = ServicesSection(models={REFLECTION_SERVICE: entry})
    return Config(agent=AgentSection(max_context_length=window), services=services)


def _reflection_entry(config: Config, choice: ReflectionModelOptions) -> ModelSection:
    """The task model's key goes to no other server."""
    models, main = config.services.models, config.services.models[config.main_model]
    if choice.model in models and not choice.base_url:
        entry = models[choice.model]
        return entry if entry is main else _with_reflection_key(entry, choice)
    if not (choice.model or choice.base_url):
        return (
            _with_reflection_key(models[REFLECTION_SERVICE], choice)
            if models.get(REFLECTION_SERVICE, main) is not main
            else main
        )
    if not (choice.model or main.name or main.alias):
        raise ConfigError("the reflection model's server needs a name; give --reflection-model")
    given = {"name": choice.model} if choice.model else {"name": main.name, "alias": main.alias}
    try:
        entry = validate_as(ModelSection, given | {"base": choice.base_url})
    except ConfigError as error:
        raise ConfigError(f"the reflection model: {error}") from None
    if find_provider(entry.name) and not entry.base:
        return entry
    if entry.base in (None, main.base) and (main.base or main.discovery):
        server = {field: getattr(main, field) for field in ("base", "discovery", "timeout")}
        return entry.model_copy(update=server | {"key": choice.key or main.key})
    return _with_reflection_key(entry, choice)


def _with_reflection_key(entry: ModelSection, choice: ReflectionModelOptions) -> ModelSection:
    if entry.key is not None or not (entry.base or entry.discovery):
        return entry
    return entry.model_copy(update={"key": choice.key or ""})
