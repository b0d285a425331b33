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

from openvlharness.base.errors import ConfigError, config_errors_naming
from openvlharness.base.files import is_file
from openvlharness.base.text import Json, did_you_mean
from openvlharness.config.documents import preset_path, read_document, sanitize_mapping
from openvlharness.config.dotenv import (
    dotenv_key,
    has_server,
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
    dotenv_values,
    expand_variables,
    is_from_dotenv,
    key_for,
    shell_variables,
)
from openvlharness.models.request_fitting import MARGIN_TOKENS

DEFAULT_MODEL_SERVICE = "orchestrator"
ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None

# The section and key that each variable sets, unless the configuration or a flag does.
VARIABLE_DEFAULTS = {
    "OVL_STRATEGY": ("agent", "strategy"),
    "OVL_CACHE": ("cache", "mode"),
    "OVL_CACHE_DIR": ("cache", "folder"),
}
PAPER_VERSION = "paper_v1"
# The paper presets of 0.1.0 behaved so without these keys, so they are no part of a run's identity.
IMPLIED_PAPER_SETTINGS: Json = {
    "agent.overview_pixels": None,
    "agent.paper_prompts": True,
    "memory.details": False,
    "capabilities.tools.grounding.conditions": False,
    "capabilities.tools.grounding.editing": False,
    "capabilities.tools.ocr.layout": False,
    "capabilities.tools.zoom.min_padding": 50,
}
PAPER_SETTINGS: Json = IMPLIED_PAPER_SETTINGS | {
    "agent.parallel_tool_calls": False,
    "capabilities.tools.grounding.tiling": "never",
    "capabilities.tools.zoom.enlarge": False,
    "capabilities.tools.coding.repair": False,
}


@dataclass(frozen=True, kw_only=True)
class ConfigOverrides:
    """Settings from command-line flags or `build_agent` keywords, which override a configuration.

    A field that is None overrides nothing.
    """

    model: str | None = None
    base_url: str | None = None
    strategy: str | None = None
    tools: Sequence[str] | None = None
    max_total_tokens: int | None = None
    max_seconds: float | None = None
    checked_only: bool | None = None
    language: str | None = None
    unconfined_code: bool = False
    cache: str | None = None
    topology: str | None = None
    team_size: int | None = None
    communication: str | None = None
    prompts: str | os.PathLike[str] | Mapping[str, str] | None = None
    prices: Mapping[str, float] | None = None
    evaluation: Mapping[str, object] = field(default_factory=dict)
    """Keys of the `evaluation` section."""


def load_config(source: ConfigSource = None, options: ConfigOverrides | None = None) -> Config:
    """Load and validate a configuration from a file, a preset's name or a dictionary.

    With no `source`, OVL_CONFIG names it. `options` override the configuration, which overrides
    environment variables and defaults.
    """
    options, is_named = options or ConfigOverrides(), source is not None
    source = os.environ.get("OVL_CONFIG") or {} if source is None else source
    if isinstance(source, str) and not is_named and is_from_dotenv("OVL_CONFIG"):
        data, name = read_dotenv_config(source, dotenv_values()), source
    elif isinstance(source, str | os.PathLike):
        data, name = _read_named(source, options), os.fspath(source)
    else:
        data, name = sanitize_mapping(source, "the configuration"), ""
    with config_errors_naming(name):
        check_format_version(data, CONFIG_FORMAT_VERSION)
        _apply_overrides(data, options)
        _apply_paper_settings(data)
        _drop_unselected_backends(data)
        ensure_section(data, "memory")
        restrict_dotenv_variables(data)
        config = validate_as(Config, expand_variables(data))
        _check_references(config)
    return config


def _read_named(source: str | os.PathLike[str], options: ConfigOverrides) -> Json:
    """Read a configuration file or a preset. A preset's bare name never means a local file."""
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
        elif KEY_VARIABLE in shell_variables():
            # The user did not name this directory's serve.json, so it does not get the shell's key.
            entry.setdefault("key", dotenv_values().get(KEY_VARIABLE, ""))
    return data


def parse_tool_names(text: str) -> list[str]:
    """Split a comma-separated list of tools, in which `none` means no tools."""
    names = text.replace(",", " ").split()
    return [] if names == ["none"] else names


def _apply_overrides(data: Json, options: ConfigOverrides) -> None:
    """Write the overrides into raw configuration data, and fill its gaps from OVL_* variables."""
    if isinstance(data.get("cache"), str | bool):  # "cache: off"
        data["cache"] = {"mode": data["cache"]}
    given = {
        "agent.strategy": options.strategy,
        "agent.max_total_tokens": options.max_total_tokens,
        "agent.max_seconds": options.max_seconds,
        "agent.checked_only": options.checked_only,
        "cache.mode": options.cache,
        "team.topology": options.topology,
        "team.size": options.team_size,
        "team.communication": options.communication,
        "team.prompts": options.prompts,
        "services.tools.ocr.language": options.language or None,
        "services.tools.python_executor_local.unconfined": options.unconfined_code or None,
    }
    set_dotted_keys(data, {key: value for key, value in given.items() if value is not None})
    for variable, (section, key) in VARIABLE_DEFAULTS.items():
        if value := os.environ.get(variable, "").strip():
            ensure_section(data, section).setdefault(key, value)
    for key, setting in options.evaluation.items():
        if isinstance(setting, dict):
            ensure_section(data, "evaluation", key).update(setting)
        else:
            ensure_section(data, "evaluation")[key] = setting
    _apply_model(data, options)
    _apply_tools(ensure_section(data, "capabilities"), options.tools)
    has_only_size = options.team_size not in (None, 1) and options.topology is None
    if has_only_size and data["team"].get("topology") == "single":
        raise ConfigError("a single agent has no team size; choose a --topology")
    for section in ("cache", "team", "evaluation"):  # a bare key means the defaults
        if data.get(section) is None:
            data.pop(section, None)


def _apply_paper_settings(data: Json) -> None:
    """Give upstream OpenVLHarness's own files its behaviour, in the keys that they do not have."""
    if data.get("agent_config_version") != PAPER_VERSION:
        return
    for path, value in PAPER_SETTINGS.items():
        *sections, key = path.split(".")
        is_off = sections[0] == "capabilities" and sections[-1] not in (
            data["capabilities"].get("tools") or ()
        )
        if not is_off:
            ensure_section(data, *sections).setdefault(key, value)


def ensure_section(data: Json, *path: str) -> Json:
    """Return the nested dictionary at `path`, creating any level that is absent or null."""
    current: Any = data
    for depth, key in enumerate(path, 1):
        if current.get(key) is None:
            current[key] = {}
        if not isinstance(current := current[key], dict):
            raise ConfigError(f"{'.'.join(path[:depth])}: expected keys with values")
    return current  # type: ignore[no-any-return]


def _apply_model(data: Json, options: ConfigOverrides) -> None:
    """Set the name and server of the agent's model, without sending a key to the wrong server."""
    service = ensure_section(data, "agent").get("model_service")
    models = ensure_section(data, "services", "models")
    if service is None and not models:
        models[DEFAULT_MODEL_SERVICE] = {}
    if service is None and len(models) == 1:
        service = next(iter(models))
    if not isinstance(service, str) or service not in models:
        return  # validation says what is wrong
    entry = ensure_section(data, "services", "models", service)
    was_hosted = find_provider(str(entry.get("name"))) and not has_server(entry)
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
        if entry["name"] and not has_server(entry) and is_from_dotenv("OVL_MODEL"):
            entry.pop("key", None)  # .env does not choose the provider that gets the file's key
    # If both come from the environment, OVL_BASE_URL serves OVL_MODEL even if it looks hosted.
    is_pair = entry.get("name") == os.environ.get("OVL_MODEL") and (
        is_from_dotenv("OVL_MODEL") or not is_from_dotenv("OVL_BASE_URL")
    )
    is_hosted = find_provider(str(entry.get("name"))) and not is_pair
    base_url = options.base_url
    if not (base_url or has_server(entry) or is_hosted):
        base_url = os.environ.get("OVL_BASE_URL")
    if base_url:
        is_elsewhere = _set_base_url(entry, base_url)
        if was_hosted or is_elsewhere:
            entry.pop("key", None)  # the file's key is for the file's server
        if not options.base_url and is_from_dotenv("OVL_BASE_URL"):
            entry["key"] = dotenv_key(entry.get("key"), key_for("OVL_BASE_URL", KEY_VARIABLE))


def _set_base_url(entry: Json, base_url: str) -> bool:
    """Point a model's entry at `base_url`. Returns whether that may be a host new to the entry."""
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


def _apply_tools(capabilities: Json, names: Sequence[str] | None) -> None:
    """Enable the named tools and plug-ins, keeping the settings that the configuration has."""
    if names is None and capabilities.get("tools") is None and os.environ.get("OVL_TOOLS"):
        names = parse_tool_names(os.environ["OVL_TOOLS"])
    configured = capabilities.get("tools")
    if names is not None:
        known = configured if isinstance(configured, dict) else {}
        configured = {name: known.get(name) for name in names if name in ToolsSection.model_fields}
        capabilities["plugins"] = [name for name in names if name not in ToolsSection.model_fields]
    if isinstance(configured, dict):  # a bare "zoom:" enables the tool
        capabilities["tools"] = {
            name: {} if settings in (None, True) else settings
            for name, settings in configured.items()
            if settings is not False
        }


def _drop_unselected_backends(data: Json) -> None:
    """Delete the `services.tools` entries that no enabled tool reads.

    The variables in them then need not be set. An entry that is no tool's `backend`, such as
    `reconstruct`, is always kept.
    """
    backends, tools = ensure_section(data, "services", "tools"), data["capabilities"].get("tools")
    wanted = set(BackendsSection.model_fields)
    if isinstance(tools, dict):
        for tool in ToolsSection.model_fields:
            wanted -= set(backend_names_for(tool, {}))
        wanted |= {name for tool in tools for name in backend_names_for(tool, tools[tool])}
        wanted.add("python_executor_local")  # the code strategy reads it too
    for name in list(backends):
        # A near miss of a name in use is a typo, which is kept for validation to report.
        is_unknown = name not in BackendsSection.model_fields
        is_typo = is_unknown and get_close_matches(name, wanted, cutoff=0.85)
        if backends[name] is None or not (name in wanted or is_typo):
            del backends[name]


def backend_names_for(tool: str, settings: object) -> list[str]:
    """The `services.tools` entries that a tool with these raw settings may read."""
    if tool == "coding":
        return ["python_coding_agent", "python_executor_local"]
    if (kind := ToolsSection.section_class(tool)) is None:
        return []
    chosen = settings.get("backend") if isinstance(settings, dict) else None
    choices = get_args(kind.model_fields["backend"].annotation)
    names = list(choices) if chosen in (None, "auto") else [str(chosen)]
    return [*names, *kind.always_reads] if issubclass(kind, ToolSection) else names


def _check_references(config: Config) -> None:
    """Run the checks that span sections, such as that each `model_service` names a model."""
    models, agent = config.services.models, config.agent
    if agent.model_service is None and len(models) > 1:
        raise ConfigError(f"agent.model_service: this key is required; {did_you_mean('', models)}")
    users = {f"services.tools.{name}": backend for name, backend in config.services.tools}
    for path, user in {"agent": agent, **users}.items():
        if (name := getattr(user, "model_service", None)) and name not in models:
            hint = did_you_mean(name, models)
            raise ConfigError(f"{path}.model_service: '{name}' is not in services.models; {hint}")
    main = {name: resolve_model(config, name) for name in models}[config.main_model]
    if agent.max_context_length and isinstance(main, ServedModelSpec):
        minimum = main.profile.max_tokens + MARGIN_TOKENS
        if agent.max_context_length <= minimum:
            raise ConfigError(
                f"agent.max_context_length: must be above {minimum}, "
                f"which is max_tokens + {MARGIN_TOKENS}"
            )
    grounding = config.capabilities.tools and config.capabilities.tools.grounding
    extensions = "extensions" in config.capabilities.registries
    if grounding and grounding.backend == "grounding_dino" and not extensions:
        raise ConfigError("capabilities.registries: add extensions, which grounding_dino needs")


def set_dotted_keys(data: Json, settings: Mapping[str, object]) -> None:
    """Set keys such as `team.size` in raw configuration data."""
    for dotted, value in settings.items():
        *path, key = dotted.split(".")
        ensure_section(data, *path)[key] = value


def preset_description(file: Path) -> str:
    """A preset's description, which is the comment on its first line."""
    return file.read_text("utf-8").partition("\n")[0].removeprefix("# ")
