"""Resolving an entry of `services.models` into a served or in-process model, with its profile and
API key.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field, fields
from urllib.parse import urlsplit

from openvlharness.base.errors import ConfigError
from openvlharness.base.text import Json, did_you_mean
from openvlharness.config.schema import Config, DiscoverySection, ModelSection
from openvlharness.config.validation import (
    KEY_VARIABLE,
    normalize_server_urls,
    split_model_url,
    validate_as,
    validate_key,
)
from openvlharness.context import SamplingOptions
from openvlharness.models.types import ModelProfile, ModelProvider, load_registry

SAMPLING_OPTIONS = tuple(option.name for option in fields(SamplingOptions))


@dataclass(frozen=True, kw_only=True)
class ServedModelSpec:
    """Everything needed to call a model over HTTP."""

    bases: tuple[str, ...]
    """The API base URL of each server. Empty if the servers come from `discovery`."""
    discovery: DiscoverySection | None
    key: str = field(repr=False)
    key_source: str
    """The variable or setting that the key came from, for error messages."""
    profile: ModelProfile
    sampling: SamplingOptions

    @property
    def base(self) -> str:
        """The servers' URLs or the discovery file, for display."""
        return self.discovery.file if self.discovery else ", ".join(self.bases)


@dataclass(frozen=True)
class LocalModelSpec:
    """Everything needed to load a model in this process."""

    name: str | None
    """A Hugging Face model or a directory. None means the default model for this hardware."""
    overrides: Json
    """The `ModelProfile` fields that the configuration sets."""
    sampling: SamplingOptions


def find_provider(name: str | None) -> ModelProvider | None:
    """The hosted provider that the prefix of a name such as `openai/gpt-5` selects, if any."""
    prefix, slash, _ = (name or "").partition("/")
    return load_registry().providers.get(prefix) if slash else None


def resolve_model(config: Config, service: str | None = None) -> ServedModelSpec | LocalModelSpec:
    """Resolve the entry `service` of `services.models`, by default the agent's own model.

    Only the agent's own model falls back to MODEL_API_KEY.
    """
    service = service or config.main_model
    entry, is_main = config.services.models[service], service == config.main_model
    path = f"services.models.{service}"
    if entry.alias and entry.name:
        raise ConfigError(f"{path}: give alias or name, not both")
    if entry.base and entry.discovery:
        raise ConfigError(f"{path}: give base or discovery, not both")
    sampling = SamplingOptions(**entry.model_dump(include=set(SAMPLING_OPTIONS)))
    inline = _inline_profile(entry, path)
    if entry.alias and entry.alias not in load_registry().aliases and not entry.profile:
        raise ConfigError(
            f"{path}.alias: '{entry.alias}' is not registered (for any other model, write name: "
            f"in place of alias:); {did_you_mean(entry.alias, load_registry().aliases)}"
        )
    name, registry = entry.alias or entry.name, load_registry()
    server = entry.discovery.file if entry.discovery else entry.base
    provider = None if server or entry.alias else find_provider(name)
    if provider:
        base, name = _provider_base(provider), (name or "").partition("/")[2]
        known = registry.aliases.get(name, {}) if provider.family == "gpt" else {}
        cap = {"max_tokens": provider.max_tokens} if provider.max_tokens else {}
        defaults = {**registry.families[provider.family], **known, **cap}
        key, key_source = _provider_key(entry, provider)
    elif server:
        base, defaults = server, registry.fields_of(name or "")
        key, key_source = entry.key or "", f"{path}.key"
        if entry.key is None and is_main:
            key, key_source = os.environ.get(KEY_VARIABLE, ""), KEY_VARIABLE
    else:
        return LocalModelSpec(_hub_name(entry, path), inline, sampling)
    if not name:
        raise ConfigError(f"the server at {base} needs a model name; give --model")

    adapters = {} if entry.discovery else dict(map(split_model_url, base.split(",")))
    adapter, *other_adapters = set(filter(None, adapters.values())) or [None]
    if other_adapters:
        raise ConfigError(f"{path}.base: these addresses name different protocols; choose one")
    merged = {"model_id": name, **defaults, **({"adapter": adapter} if adapter else {}), **inline}
    profile = validate_as(ModelProfile, merged, f"{path}.profile")
    _check_options(sampling, profile, path)
    key = "" if key.strip().lower() in ("empty", "none") else validate_key(key, key_source)
    return ServedModelSpec(
        bases=tuple(adapters),
        discovery=entry.discovery,
        key=key,
        key_source=key_source,
        profile=profile,
        sampling=sampling,
    )


def _inline_profile(entry: ModelSection, path: str) -> Json:
    """The profile fields that an entry sets, on top of those of the `family` that it names."""
    inline, families = dict(entry.profile), load_registry().families
    family = str(inline.pop("family", "generic"))
    if family not in families:
        hint = did_you_mean(family, families)
        raise ConfigError(f"{path}.profile.family: no family '{family}'; {hint}")
    inline = {**families[family], **inline}
    if entry.max_tokens:
        inline["max_tokens"] = entry.max_tokens
    return validate_as(ModelProfile, inline, f"{path}.profile").model_dump(exclude_unset=True)


def _provider_base(provider: ModelProvider) -> str:
    """A provider's address, or the one that the shell gives in its variable."""
    if not (address := os.environ.get(provider.base_variable or "", "").strip()):
        return provider.base
    if provider.family == "ollama":  # it takes "host", ":port" and "0.0.0.0" too
        has_scheme = "://" in address
        parts = urlsplit(address if has_scheme else f"http://{address}")
        host = re.sub(r"^(0\.0\.0\.0|\[::\])?(?=:\d|$)", "127.0.0.1", parts.netloc)
        has_port = has_scheme or re.search(r":\d+$", host)
        port = "" if has_port else f":{urlsplit(provider.base).port}"
        address = parts._replace(netloc=host + port).geturl()
    try:
        return str(normalize_server_urls(address))
    except ValueError as error:
        raise ConfigError(f"{provider.base_variable} is wrong: {error}") from None


def _provider_key(entry: ModelSection, provider: ModelProvider) -> tuple[str, str]:
    """The API key for a hosted provider, and the name of its source."""
    if entry.key is not None or provider.key_variable is None:
        return entry.key or "", "the model's key"
    if not os.environ.get(provider.key_variable, "").strip():
        raise ConfigError(f"{entry.name} needs a key; set {provider.key_variable}")
    return os.environ[provider.key_variable], provider.key_variable


def _hub_name(entry: ModelSection, path: str) -> str | None:
    """The Hugging Face name of an in-process model, with a registered alias resolved."""
    if entry.alias:
        raise ConfigError(f"{path}.base: this key is required with an alias")
    if entry.name is None or entry.name not in load_registry().aliases:
        return entry.name
    known = load_registry().aliases[entry.name]
    if "/" not in known["model_id"]:
        fix = "its address with --base-url"
        if known.get("adapter") == "responses":
            fix = f"--model openai/{entry.name}, or {fix}"
        raise ConfigError(f"{entry.name} is a hosted model; give {fix}")
    return str(known["model_id"])


def _check_options(sampling: SamplingOptions, profile: ModelProfile, path: str) -> None:
    """Reject the sampling options that the model's profile does not allow."""
    allowed = [o for o in SAMPLING_OPTIONS if o in ("max_tokens", *profile.allowed_options)]
    model = profile.model_id
    for option in sampling.to_dict():
        if option not in allowed:
            raise ConfigError(f"{path}.{option}: {model} takes only {', '.join(allowed)}")
    if sampling.reasoning_effort in profile.rejected_efforts:
        raise ConfigError(f"{path}.reasoning_effort: {model} rejects '{sampling.reasoning_effort}'")
    if sampling.return_token_ids and not profile.raw_trace:
        raise ConfigError(f"{path}.return_token_ids: this is only for qwen3-vl-8b-instruct")
