"""The models that a method may ask, each with the room that it has."""

from __future__ import annotations

from dataclasses import replace

from openvlharness.base.errors import ConfigError
from openvlharness.bootstrap.listed import listed_models
from openvlharness.bootstrap.models import Models
from openvlharness.config.evaluation import Prices
from openvlharness.config.models import Served, provider_of, resolve_model
from openvlharness.config.schema import AgentSection, Config, ModelService, ServicesSection
from openvlharness.config.validation import validated
from openvlharness.context import Context, Sampling
from openvlharness.evaluation.solvers import prices_of
from openvlharness.optimizers.advice import REFLECTION_TOKENS, Adviser
from openvlharness.optimizers.order import Reflection
from openvlharness.optimizers.rollouts import SEARCHING
from openvlharness.runtime import Runtime

NAME = "reflection"
ASSUMED_WINDOW = 65536
RETRIES = 4
BRIEF_TOKENS = 512  # a tiny model that has not finished by then is going round in circles


async def task_adviser(config: Config, runtime: Runtime, context: Context) -> Adviser:
    """Its sampling is that of the search's rollouts. Thinking is off unless it is configured."""
    entry = config.services.models[config.main_model]
    sampling = SEARCHING | Sampling(enable_thinking=entry.enable_thinking)
    return await _adviser(config, runtime, context, sampling, "the task model")


async def reflection_adviser(
    config: Config, choice: Reflection, runtime: Runtime, context: Context
) -> tuple[Adviser, dict[str, Prices]]:
    """With its prices, if it has any."""
    entry, main = _entry(config, choice), config.services.models[config.main_model]
    is_main = (entry.name, entry.alias, entry.base) == (main.name, main.alias, main.base)
    window = choice.window or (config.agent.max_context_length if is_main else None)
    own = _alone(entry.model_copy(update={"retry": entry.retry or RETRIES}), window)
    sampling = Sampling(REFLECTION_TOKENS, top_p=1.0, enable_thinking=True)
    try:
        adviser = await _adviser(own, runtime, context, sampling, "the reflection model")
    except ConfigError as error:
        raise ConfigError(f"the reflection model: {error}") from None
    if (await adviser.model.profile(context)).brief:
        most = min(BRIEF_TOKENS, adviser.sampling.max_tokens or BRIEF_TOKENS)
        adviser = replace(adviser, sampling=adviser.sampling | Sampling(most))
    return replace(adviser, kind="reflection"), prices_of(own)


async def _adviser(
    config: Config, runtime: Runtime, context: Context, sampling: Sampling, title: str
) -> Adviser:
    """The `sampling`'s cap on tokens is an upper bound. Output gets a quarter of the window."""
    models, name = Models(config, runtime), config.main_model
    entry, profile = config.services.models[name], await models.get().profile(context)
    model = resolve_model(config)
    if not (window := profile.context_window) and isinstance(model, Served):
        listed = await listed_models(model, models.pool(name), runtime.http)
        window = listed.get(profile.model_id)
        models = Models(_alone(entry, window), runtime)
    own = profile.max_tokens if "max_tokens" in profile.model_fields_set else entry.max_tokens
    most = min(filter(None, (sampling.max_tokens, own, (window or ASSUMED_WINDOW) // 4 or 1)))
    return Adviser(models.get(), "judge", title, sampling | Sampling(most))


def _alone(entry: ModelService, window: int | None) -> Config:
    services = ServicesSection(models={NAME: entry})
    return Config(agent=AgentSection(max_context_length=window), services=services)


def _entry(config: Config, choice: Reflection) -> ModelService:
    """The task model's key goes to no other server."""
    models, main = config.services.models, config.services.models[config.main_model]
    if choice.model in models and not choice.base_url:
        entry = models[choice.model]
        return entry if entry is main else _with_own_key(entry, choice)
    if not (choice.model or choice.base_url):
        return _with_own_key(models[NAME], choice) if models.get(NAME, main) is not main else main
    if not (choice.model or main.name or main.alias):
        raise ConfigError("the reflection model's server needs a name; give --reflection-model")
    given = {"name": choice.model} if choice.model else {"name": main.name, "alias": main.alias}
    try:
        entry = validated(ModelService, given | {"base": choice.base_url})
    except ConfigError as error:
        raise ConfigError(f"the reflection model: {error}") from None
    if provider_of(entry.name) and not entry.base:
        return entry
    if entry.base in (None, main.base) and (main.base or main.discovery):
        server = {field: getattr(main, field) for field in ("base", "discovery", "timeout")}
        return entry.model_copy(update=server | {"key": choice.key or main.key})
    return _with_own_key(entry, choice)


def _with_own_key(entry: ModelService, choice: Reflection) -> ModelService:
    if entry.key is not None or not (entry.base or entry.discovery):
        return entry
    return entry.model_copy(update={"key": choice.key or ""})
