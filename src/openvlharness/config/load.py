"""Loading a validated configuration from a file, preset or dictionary, with overrides from flags
and the environment.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from openvlharness.base.errors import ConfigError
from openvlharness.base.files import is_file
from openvlharness.base.text import Json, did_you_mean
from openvlharness.config.documents import (
    preset_path,
    read_document,
    sanitize_mapping,
)
from openvlharness.config.dotenv import (
    VARIABLE,
    dotenv_key,
    read_dotenv_config,
    restrict_dotenv_variables,
)
from openvlharness.config.models import ServedModelSpec, find_provider, resolve_model
from openvlharness.config.schema import CONFIG_FORMAT_VERSION, BackendsSection, Config, ToolsSection
from openvlharness.config.tools import ToolSection
from openvlharness.config.validation import (
    KEY_VARIABLE,
    SERVE_JSON_VARIABLE,
    check_format_version,
    is_discovery_file,
    normalize_server_urls,
    validate_as,
)
from openvlharness.config.variables import (
    all_variables,
    dotenv_values,
    is_from_dotenv,
    key_for,
    shell_variables,
)
from openvlharness.models.managed import MARGIN_TOKENS


def preset_description(file: Path) -> str:
    """The comment on a preset's first line."""
    return file.read_text("utf-8").partition("\n")[0].removeprefix("# ")


DEFAULT_MODEL_SERVICE = "orchestrator"


@dataclass(frozen=True)
class ConfigOverrides:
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


def parse_tool_names(text: str) -> list[str]:
    names = text.replace(",", " ").split()
    return [] if names == ["none"] else names


def apply_overrides(data: Json, options: ConfigOverrides) -> None:
    """Precedence: option, file, environment, default."""
    agent = ensure_section(data, "agent")
    for key in ("strategy", "max_total_tokens", "max_seconds"):
        if (value := getattr(options, key)) is not None:
            agent[key] = value
    if strategy := os.environ.get("OVL_STRATEGY"):
        agent.setdefault("strategy", strategy)
    _apply_model(data, options)
    _apply_tools(ensure_section(data, "capabilities"), options.tools)
    _apply_cache(data, options.cache)
    _apply_team(data, options)
    _apply_evaluation(data, options.evaluation)
    if options.unconfined_code:
        ensure_section(data, "services", "tools", "python_executor_local")["unconfined"] = True


def ensure_section(data: Json, *path: str) -> Json:
    """The mapping at `path`, made if it is absent or left blank."""
    current: Any = data
    for depth, key in enumerate(path, 1):
        if current.get(key) is None:
            current[key] = {}
        if not isinstance(current := current[key], dict):
            raise ConfigError(f"{'.'.join(path[:depth])}: expected keys with values")
    return current  # type: ignore[no-any-return]


def _apply_model(data: Json, options: ConfigOverrides) -> None:
    models, named = ensure_section(data, "services", "models"), data["agent"].get("model_service")
    if named is None and not models:
        models[DEFAULT_MODEL_SERVICE] = {}
    if named is None and len(models) == 1:
        named = next(iter(models))
    if not isinstance(named, str) or named not in models:
        return  # validation says what is wrong
    entry = ensure_section(data, "services", "models", named)
    was_hosted = find_provider(str(entry.get("name"))) and not _has_server(entry)
    if options.model:
        if find_provider(options.model) and not options.base_url:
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
    is_hosted = find_provider(str(entry.get("name"))) and not is_pair
    base_url = options.base_url
    if not (base_url or _has_server(entry) or is_hosted):
        base_url = os.environ.get("OVL_BASE_URL")
    if base_url:
        is_elsewhere = _set_base_url(entry, base_url)
        if was_hosted or is_elsewhere:
            entry.pop("key", None)  # the file's key is for the file's server
        if not options.base_url and is_from_dotenv("OVL_BASE_URL"):
            entry["key"] = dotenv_key(entry.get("key"), key_for("OVL_BASE_URL", KEY_VARIABLE))


def _has_server(entry: Json) -> bool:
    return bool(entry.get("base") or entry.get("discovery"))


def _set_base_url(entry: Json, base_url: str) -> bool:
    """Point `entry` at `base_url`. True if that may lead to a host that it did not name."""
    base, discovery = entry.pop("base", None), entry.pop("discovery", None)
    if is_discovery_file(base_url):
        known = discovery if isinstance(discovery, dict) else {"file": discovery}
        entry["discovery"] = known | {"file": base_url}
        return bool(base or discovery) and known.get("file") != base_url
    try:
        entry["base"] = normalize_server_urls(base_url)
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
        ensure_section(data, "cache")["mode"] = mode
    for key, variable in (("mode", "OVL_CACHE"), ("folder", "OVL_CACHE_DIR")):
        if value := os.environ.get(variable, "").strip():
            ensure_section(data, "cache").setdefault(key, value)
    if data.get("cache") is None:
        data.pop("cache", None)


def _apply_team(data: Json, options: ConfigOverrides) -> None:
    given = {
        "topology": options.topology,
        "size": options.team_size,
        "communication": options.communication,
        "prompts": options.prompts,
    }
    for key, value in given.items():
        if value is not None:
            ensure_section(data, "team")[key] = value
    if data.get("team") is None:
        data.pop("team", None)
    only_a_size = options.team_size not in (None, 1) and options.topology is None
    if only_a_size and ensure_section(data, "team").get("topology") == "single":
        raise ConfigError("a single agent has no team size; choose a --topology")


def _apply_evaluation(data: Json, given: Mapping[str, object]) -> None:
    for key, value in given.items():
        if isinstance(value, dict):
            ensure_section(data, "evaluation", key).update(value)
        else:
            ensure_section(data, "evaluation")[key] = value
    if data.get("evaluation") is None:
        data.pop("evaluation", None)


def _apply_tools(capabilities: Json, names: Sequence[str] | None) -> None:
    if names is None and capabilities.get("tools") is None and os.environ.get("OVL_TOOLS"):
        names = parse_tool_names(os.environ["OVL_TOOLS"])
    configured = capabilities.get("tools")
    if names is not None:
        known = configured if isinstance(configured, dict) else {}
        configured = {name: known.get(name) for name in names if name in ToolsSection.model_fields}
        capabilities["plugins"] = [name for name in names if name not in ToolsSection.model_fields]
    if isinstance(configured, dict):  # a bare "zoom:" switches it on
        capabilities["tools"] = {
            name: {} if settings in (None, True) else settings
            for name, settings in configured.items()
            if settings is not False
        }


ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None
UNEXPANDED_PATHS = (".team.prompts", ".team.roles")  # in which ${x} is only text


def load_config(source: ConfigSource = None, options: ConfigOverrides | None = None) -> Config:
    options, is_named = options or ConfigOverrides(), source is not None
    source = os.environ.get("OVL_CONFIG") or {} if source is None else source
    if isinstance(source, str) and not is_named and is_from_dotenv("OVL_CONFIG"):
        data, prefix = read_dotenv_config(source, dotenv_values()), f"{source}: "
    elif isinstance(source, str | os.PathLike):
        data, prefix = _read_named(source, options), f"{os.fspath(source)}: "
    else:
        data, prefix = sanitize_mapping(source, "the configuration"), ""
    try:
        check_format_version(data, CONFIG_FORMAT_VERSION)
        apply_overrides(data, options)
        _drop_unselected_backends(data)
        ensure_section(data, "memory")
        restrict_dotenv_variables(data)
        config = validate_as(Config, expand_variables(data))
        _check_references(config)
    except ConfigError as error:
        raise ConfigError(f"{prefix}{error}") from None
    return config


def _read_named(source: str | os.PathLike[str], options: ConfigOverrides) -> Json:
    """A preset's bare name means the preset, whatever the current folder holds."""
    name = os.fspath(source)
    preset = preset_path(name)
    if preset is None or (is_file(name) and (Path(name).name != name or isinstance(source, Path))):
        return read_document(Path(name))
    data = read_document(preset)
    for entry in (data.get("services") or {}).get("models", {}).values():
        if "discovery" not in entry or options.base_url:
            continue
        if os.environ.get(SERVE_JSON_VARIABLE):
            entry["discovery"]["file"] = os.environ[SERVE_JSON_VARIABLE]
        elif KEY_VARIABLE in shell_variables():  # the user never named this folder's serve.json
            entry.setdefault("key", dotenv_values().get(KEY_VARIABLE, ""))
    return data


def expand_variables(data: Json) -> Json:
    """With `${NAME}` replaced in every string. One error lists all the names that are unset."""
    unset: dict[str, str] = {}
    variables = all_variables()

    def expand(value: Any, path: str) -> Any:
        if isinstance(value, dict) and path in UNEXPANDED_PATHS:
            return value
        if isinstance(value, dict):
            return {key: expand(item, f"{path}.{key}") for key, item in value.items()}
        if isinstance(value, list):
            return [expand(item, f"{path}.{index}") for index, item in enumerate(value)]
        if not isinstance(value, str):
            return value
        for name in VARIABLE.findall(value):
            if name not in variables:
                unset[name] = f"{unset[name]}, {path[1:]}" if name in unset else path[1:]
        return VARIABLE.sub(lambda match: variables.get(match[1], ""), value)

    result: Json = expand(data, "")
    if unset:
        names = "; ".join(f"{name} (for {paths})" for name, paths in unset.items())
        raise ConfigError(f"set these environment variables: {names}")
    return result


def _drop_unselected_backends(data: Json) -> None:
    """Their entries are ignored, so the variables in them need not be set.

    An entry that no tool can name as its `backend` (a publisher, say) is always kept.
    """
    backends, tools = ensure_section(data, "services", "tools"), data["capabilities"].get("tools")
    wanted = set(BackendsSection.model_fields)
    if isinstance(tools, dict):
        wanted -= {
            name for tool in ToolsSection.model_fields for name in backend_names_for(tool, {})
        }
        wanted |= {name for tool in tools for name in backend_names_for(tool, tools[tool])}
        wanted.add("python_executor_local")  # the code strategy reads it too
    for name in list(backends):
        # A name that is nearly one of those in use is a slip, which validation will point out.
        is_slip = name not in BackendsSection.model_fields and get_close_matches(
            name, wanted, cutoff=0.85
        )
        if backends[name] is None or not (name in wanted or is_slip):
            del backends[name]


def backend_names_for(tool: str, settings: object) -> list[str]:
    """The entries that `tool` may read. With no backend named, that is any of its own."""
    if tool == "coding":
        return ["python_coding_agent", "python_executor_local"]
    if (kind := ToolsSection.section_class(tool)) is None:
        return []
    chosen = settings.get("backend") if isinstance(settings, dict) else None
    choices = get_args(kind.model_fields["backend"].annotation)
    names = list(choices) if chosen in (None, "auto") else [str(chosen)]
    return [*names, *kind.always_reads] if issubclass(kind, ToolSection) else names


def _check_references(config: Config) -> None:
    models, agent = config.services.models, config.agent
    if agent.model_service is None and len(models) > 1:
        raise ConfigError(f"agent.model_service: this key is required; {did_you_mean('', models)}")
    users = {f"services.tools.{name}": backend for name, backend in config.services.tools}
    for path, user in {"agent": agent, **users}.items():
        if (name := getattr(user, "model_service", None)) and name not in models:
            raise ConfigError(
                f"{path}.model_service: '{name}' is not in services.models; {did_you_mean(name, models)}"
            )
    for name in models:
        model = resolve_model(config, name)
        if (
            name == config.main_model
            and agent.max_context_length
            and isinstance(model, ServedModelSpec)
        ):
            least = model.profile.max_tokens + MARGIN_TOKENS
            if agent.max_context_length <= least:
                raise ConfigError(
                    f"agent.max_context_length: must be above {least}, "
                    f"which is max_tokens + {MARGIN_TOKENS}"
                )
    grounding = config.capabilities.tools and config.capabilities.tools.grounding
    extensions = "extensions" in config.capabilities.registries
    if grounding and grounding.backend == "grounding_dino" and not extensions:
        raise ConfigError("capabilities.registries: add extensions, which grounding_dino needs")


def set_dotted_keys(data: Json, settings: Mapping[str, object]) -> None:
    """Lay `settings`, by dotted key, over a configuration's data."""
    for dotted, value in settings.items():
        *path, key = dotted.split(".")
        ensure_section(data, *path)[key] = value
