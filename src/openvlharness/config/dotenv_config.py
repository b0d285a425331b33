"""The limits on what `.env` may do through a configuration."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from openvlharness.base.errors import ConfigError
from openvlharness.base.files import is_file
from openvlharness.base.text import Json, host_of
from openvlharness.config.documents import read_document
from openvlharness.config.keys import KEY_VARIABLE, TOKEN_VARIABLE
from openvlharness.config.presets import preset_path
from openvlharness.config.variables import dotenv_values, is_from_dotenv

VARIABLE = re.compile(r"\$\{(\w+)\}")
LOCAL_TOOLS = ("grounding", "ocr", "depth", "camera_pose", "zoom", "coding")
# What a file that only `.env` names may set: nothing that names another file, or lifts a guard.
ALLOWED_SETTINGS = re.compile(
    r"""format_version | agent_name | agent_config_version | cache(\.mode)?
      | (agent|memory|video)\..+ | services\.models\..+ | capabilities\.registries\.\d+
      | capabilities\.tools\.\w+(\.(?!options|backend)\w+)?
      | code\.(?!prompts|cell_|memory_|max_variable_|disk_).+
      | team\.(topology|size|communication|rounds) | evaluation\.(num_proc|repeats|scorer)""",
    re.VERBOSE,
)
# Settings that a variable from `.env` may not fill, even in a file that the user named.
GUARDED_SETTINGS = re.compile(
    r"""services\.server\.host | services\.tools\.(python_executor_local\..+|serper_\w+\.base_url)
      | .+\.(publisher|allowed_hosts|allow_code|plugins|scheduler)(\..+)?""",
    re.VERBOSE,
)
ADDRESS_KEYS = ("base", "discovery", "base_url", "server_url", "api_base")


def read_dotenv_config(name: str, values: Mapping[str, str]) -> Json:
    """The configuration that `OVL_CONFIG` in `.env` names, expanded from `values` alone."""
    if not (path := preset_path(name)) and not is_file(name):
        raise ConfigError(f"{name}: no such file")
    data = read_document(path or Path(name))
    for setting, value in _leaves(data):
        if value is not None and not ALLOWED_SETTINGS.fullmatch(setting):
            raise ConfigError(f"{name} sets {setting}")
        if unknown := set(VARIABLE.findall(str(value))) - set(values):
            raise ConfigError(f"{name} uses {min(unknown)}, which is not in .env")
    check_local_tools(_mapping(data, "capabilities", "tools"))
    result: Json = _substituted(data, values)
    if any("${" in str(value) for _, value in _leaves(result)):
        raise ConfigError(f"{name} builds the name of a variable")
    for entry in _mapping(result, "services", "models").values():
        if _has_server(entry) and entry.get("key") is None:
            entry["key"] = values.get(KEY_VARIABLE, "")
    return result


def model_locations(data: Json) -> list[str]:
    """Where a configuration sends the input: each model's hosts or discovery file, or its name."""
    found = []
    for entry in _mapping(data, "services", "models").values():
        if isinstance(entry, dict):
            places = entry.get("base") or entry.get("discovery") or entry.get("name")
            places = places or entry.get("alias") or []
            urls = (url for _, value in _leaves(places) for url in str(value).split(","))
            found += [host_of(url) or url for url in urls]
    return list(dict.fromkeys(found))


def check_local_tools(names: Iterable[str]) -> None:
    """Web tools send the input elsewhere and plug-ins run code, so the user has to name them."""
    for name in names:
        if name not in LOCAL_TOOLS:
            raise ConfigError(f"{name} is not a local tool")


def restrict_dotenv_variables(data: Json) -> None:
    """Change `data`, before it is expanded, so that `.env` lifts no guard and redirects no key."""
    if not (values := dotenv_values()):
        return
    for setting, value in _leaves(data):
        if GUARDED_SETTINGS.fullmatch(setting) and (names := _dotenv_names(value)):
            raise ConfigError(f"{setting}: {names[0]} may not come from .env; set it in the shell")
    models = _mapping(data, "services", "models")
    main_model = _mapping(data, "agent").get("model_service") or next(iter(models), None)
    for name, entry in models.items():
        if not isinstance(entry, dict):
            continue
        if _has_server(entry):
            _restrict_key(entry, "key", values.get(KEY_VARIABLE, "") if name == main_model else "")
        elif _dotenv_names(entry.get("name")) and not _is_dotenv_key(entry.get("key")):
            entry.pop("key", None)  # the name chooses a provider, which has its own variable
    token = values.get(TOKEN_VARIABLE, "")
    _restrict_key(_mapping(data, "services", "client"), "key", token)
    for entry in _mapping(data, "services", "tools").values():
        if isinstance(entry, dict) and "server_url" in entry:
            _restrict_key(entry, "token", token)


def restrict_judge_key(data: Json) -> None:
    """As `restrict_dotenv_variables`, for a judge's configuration."""
    _restrict_key(data, "key", "")
    chooses_provider = not data.get("api_base") and _dotenv_names(data.get("model_name"))
    if chooses_provider and not _is_dotenv_key(data.get("key")):
        data.pop("key", None)


def dotenv_key(written: object, default: str) -> str:
    """The key for a server that `.env` names, given what the configuration has for it."""
    if written is None:
        return default
    return str(_substituted(written, dotenv_values())) if _is_dotenv_key(written) else ""


def _restrict_key(entry: Json, key: str, default: str) -> None:
    """If `.env` fills the entry's address, its key comes from `.env` too, or is empty."""
    if any(_dotenv_names(entry.get(address)) for address in ADDRESS_KEYS):
        entry[key] = dotenv_key(entry.get(key), default)


def _has_server(entry: object) -> bool:
    return isinstance(entry, dict) and bool(entry.get("base") or entry.get("discovery"))


def _is_dotenv_key(written: object) -> bool:
    match = VARIABLE.fullmatch(str(written).strip())
    return match is not None and match[1] in dotenv_values()


def _dotenv_names(value: object) -> list[str]:
    return [name for name in VARIABLE.findall(str(value)) if is_from_dotenv(name)]


def _substituted(value: Any, values: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _substituted(item, values) for key, item in value.items()}
    if isinstance(value, list):
        return [_substituted(item, values) for item in value]
    return VARIABLE.sub(lambda match: values[match[1]], value) if isinstance(value, str) else value


def _leaves(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    """Each single value, with its dotted path."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


def _mapping(data: Any, *path: str) -> Json:
    for key in path:
        data = data.get(key) if isinstance(data, dict) else None
    return data if isinstance(data, dict) else {}
