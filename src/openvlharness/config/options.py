"""The few settings that flags and keyword arguments give, laid over a configuration's data."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from openvlharness.base.errors import ConfigError
from openvlharness.base.text import Json
from openvlharness.config.dotenv_config import dotenv_key
from openvlharness.config.keys import KEY_VARIABLE
from openvlharness.config.models import provider_of
from openvlharness.config.schema import Tools
from openvlharness.config.urls import is_discovery_file, server_urls
from openvlharness.config.variables import is_from_dotenv, key_for

MAIN = "orchestrator"


@dataclass(frozen=True)
class Options:
    model: str | None = None
    base_url: str | None = None
    strategy: str | None = None
    tools: Sequence[str] | None = None
    max_total_tokens: int | None = None
    max_seconds: float | None = None
    unconfined_code: bool = False
    cache: str | None = None
    topology: str | None = None
    team_size: int | None = None
    communication: str | None = None
    prompts: str | os.PathLike[str] | Mapping[str, str] | None = None
    prices: Mapping[str, float] | None = None
    evaluation: Mapping[str, object] = field(default_factory=dict)


def tool_names(text: str) -> list[str]:
    names = text.replace(",", " ").split()
    return [] if names == ["none"] else names


def apply_options(data: Json, options: Options) -> None:
    """Precedence: option, file, environment, default."""
    agent = section(data, "agent")
    for key in ("strategy", "max_total_tokens", "max_seconds"):
        if (value := getattr(options, key)) is not None:
            agent[key] = value
    if strategy := os.environ.get("OVL_STRATEGY"):
        agent.setdefault("strategy", strategy)
    _apply_model(data, options)
    _apply_tools(section(data, "capabilities"), options.tools)
    _apply_cache(data, options.cache)
    _apply_team(data, options)
    _apply_evaluation(data, options.evaluation)
    if options.unconfined_code:
        section(data, "services", "tools", "python_executor_local")["unconfined"] = True


def section(data: Json, *path: str) -> Json:
    """The mapping at `path`, made if it is absent or left blank."""
    current: Any = data
    for depth, key in enumerate(path, 1):
        if current.get(key) is None:
            current[key] = {}
        if not isinstance(current := current[key], dict):
            raise ConfigError(f"{'.'.join(path[:depth])}: expected keys with values")
    return current  # type: ignore[no-any-return]


def _apply_model(data: Json, options: Options) -> None:
    models, named = section(data, "services", "models"), data["agent"].get("model_service")
    if named is None and not models:
        models[MAIN] = {}
    if named is None and len(models) == 1:
        named = next(iter(models))
    if not isinstance(named, str) or named not in models:
        return  # validation says what is wrong
    entry = section(data, "services", "models", named)
    was_hosted = provider_of(str(entry.get("name"))) and not _has_server(entry)
    if options.model:
        if provider_of(options.model) and not options.base_url:
            entry.clear()
        for key in ("alias", "profile") if "alias" in entry or "name" in entry else ():
            entry.pop(key, None)
        entry["name"] = options.model
    if options.prices:
        entry["prices"] = dict(options.prices)
    if not (entry.get("alias") or entry.get("name")):
        entry["name"] = os.environ.get("OVL_MODEL") or None
        if entry["name"] and not _has_server(entry) and is_from_dotenv("OVL_MODEL"):
            entry.pop("key", None)  # .env does not choose the provider that gets the file's key
    # Of the environment's two variables, the URL says where the name is served.
    is_pair = entry.get("name") == os.environ.get("OVL_MODEL") and (
        is_from_dotenv("OVL_MODEL") or not is_from_dotenv("OVL_BASE_URL")
    )
    is_hosted = provider_of(str(entry.get("name"))) and not is_pair
    base_url = options.base_url
    if not (base_url or _has_server(entry) or is_hosted):
        base_url = os.environ.get("OVL_BASE_URL")
    if base_url:
        is_elsewhere = _move(entry, base_url)
        if was_hosted or is_elsewhere:
            entry.pop("key", None)  # the file's key is for the file's server
        if not options.base_url and is_from_dotenv("OVL_BASE_URL"):
            entry["key"] = dotenv_key(entry.get("key"), key_for("OVL_BASE_URL", KEY_VARIABLE))


def _has_server(entry: Json) -> bool:
    return bool(entry.get("base") or entry.get("discovery"))


def _move(entry: Json, base_url: str) -> bool:
    """Point `entry` at `base_url`. True if that may lead to a host that it did not name."""
    base, discovery = entry.pop("base", None), entry.pop("discovery", None)
    if is_discovery_file(base_url):
        known = discovery if isinstance(discovery, dict) else {"file": discovery}
        entry["discovery"] = known | {"file": base_url}
        return bool(base or discovery) and known.get("file") != base_url
    try:
        entry["base"] = server_urls(base_url)
    except ValueError as error:
        raise ConfigError(f"the base URL is wrong: {error}") from None
    return bool(base or discovery) and not _hosts(entry["base"]) <= _hosts(base or [])


def _hosts(urls: object) -> set[str]:
    listed = urls if isinstance(urls, list) else str(urls).split(",")
    return {re.split(r"[:/]", str(url).partition("://")[2])[0].lower() for url in listed}


def _apply_cache(data: Json, mode: str | None) -> None:
    if isinstance(data.get("cache"), str | bool):  # "cache: off"
        data["cache"] = {"mode": data["cache"]}
    if mode is not None:
        section(data, "cache")["mode"] = mode
    for key, variable in (("mode", "OVL_CACHE"), ("folder", "OVL_CACHE_DIR")):
        if value := os.environ.get(variable, "").strip():
            section(data, "cache").setdefault(key, value)
    if data.get("cache") is None:
        data.pop("cache", None)


def _apply_team(data: Json, options: Options) -> None:
    given = {
        "topology": options.topology,
        "size": options.team_size,
        "communication": options.communication,
        "prompts": options.prompts,
    }
    for key, value in given.items():
        if value is not None:
            section(data, "team")[key] = value
    if data.get("team") is None:
        data.pop("team", None)
    only_a_size = options.team_size not in (None, 1) and options.topology is None
    if only_a_size and section(data, "team").get("topology") == "single":
        raise ConfigError("a single agent has no team size; choose a --topology")


def _apply_evaluation(data: Json, given: Mapping[str, object]) -> None:
    for key, value in given.items():
        if isinstance(value, dict):
            section(data, "evaluation", key).update(value)
        else:
            section(data, "evaluation")[key] = value
    if data.get("evaluation") is None:
        data.pop("evaluation", None)


def _apply_tools(capabilities: Json, names: Sequence[str] | None) -> None:
    if names is None and capabilities.get("tools") is None and os.environ.get("OVL_TOOLS"):
        names = tool_names(os.environ["OVL_TOOLS"])
    configured = capabilities.get("tools")
    if names is not None:
        known = configured if isinstance(configured, dict) else {}
        configured = {name: known.get(name) for name in names if name in Tools.model_fields}
        capabilities["plugins"] = [name for name in names if name not in Tools.model_fields]
    if isinstance(configured, dict):  # a bare "zoom:" switches it on
        capabilities["tools"] = {
            name: {} if settings in (None, True) else settings
            for name, settings in configured.items()
            if settings is not False
        }
