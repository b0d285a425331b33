"""From a file or dictionary, options and the environment to a checked configuration."""

from __future__ import annotations

import os
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from openvlharness.base.errors import ConfigError
from openvlharness.base.files import is_file
from openvlharness.base.text import Json, nearest
from openvlharness.config.documents import plain_copy, read_document
from openvlharness.config.dotenv_config import (
    VARIABLE,
    read_dotenv_config,
    restrict_dotenv_variables,
)
from openvlharness.config.keys import KEY_VARIABLE, SERVE_JSON_VARIABLE
from openvlharness.config.models import Served, resolve_model
from openvlharness.config.options import Options, apply_options, section
from openvlharness.config.presets import preset_path
from openvlharness.config.schema import FORMAT_VERSION, Backends, Config, Tools
from openvlharness.config.validation import check_version, validated
from openvlharness.config.variables import (
    all_variables,
    dotenv_values,
    is_from_dotenv,
    shell_variables,
)
from openvlharness.models.managed import MARGIN_TOKENS

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None
HOLD_PROMPTS = (".team.prompts", ".team.roles")  # in which ${x} is only text


def load_config(source: ConfigSource = None, options: Options | None = None) -> Config:
    options, is_named = options or Options(), source is not None
    source = os.environ.get("OVL_CONFIG") or {} if source is None else source
    if isinstance(source, str) and not is_named and is_from_dotenv("OVL_CONFIG"):
        data, prefix = read_dotenv_config(source, dotenv_values()), f"{source}: "
    elif isinstance(source, str | os.PathLike):
        data, prefix = _read_named(source, options), f"{os.fspath(source)}: "
    else:
        data, prefix = plain_copy(source, "the configuration"), ""
    try:
        check_version(data, FORMAT_VERSION)
        apply_options(data, options)
        _drop_unselected_backends(data)
        section(data, "memory")
        restrict_dotenv_variables(data)
        config = validated(Config, expanded(data))
        _check_references(config)
    except ConfigError as error:
        raise ConfigError(f"{prefix}{error}") from None
    return config


def _read_named(source: str | os.PathLike[str], options: Options) -> Json:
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


def expanded(data: Json) -> Json:
    """With `${NAME}` replaced in every string. One error lists all the names that are unset."""
    unset: dict[str, str] = {}
    variables = all_variables()

    def expand(value: Any, path: str) -> Any:
        if isinstance(value, dict) and path in HOLD_PROMPTS:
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
    backends, tools = section(data, "services", "tools"), data["capabilities"].get("tools")
    wanted = set(Backends.model_fields)
    if isinstance(tools, dict):
        wanted -= {name for tool in Tools.model_fields for name in backends_of(tool, {})}
        wanted |= {name for tool in tools for name in backends_of(tool, tools[tool])}
        wanted.add("python_executor_local")  # the code strategy reads it too
    for name in list(backends):
        # A name that is nearly one of those in use is a slip, which validation will point out.
        is_slip = name not in Backends.model_fields and get_close_matches(name, wanted, cutoff=0.85)
        if backends[name] is None or not (name in wanted or is_slip):
            del backends[name]


def backends_of(tool: str, settings: object) -> list[str]:
    """The entries that `tool` may read. With no backend named, that is any of its own."""
    if tool == "coding":
        return ["python_coding_agent", "python_executor_local"]
    if (kind := Tools.settings_of(tool)) is None:
        return []
    chosen = settings.get("backend") if isinstance(settings, dict) else None
    choices = get_args(kind.model_fields["backend"].annotation)
    names = list(choices) if chosen in (None, "auto") else [str(chosen)]
    # These are read whichever backend is chosen.
    usual = {
        "grounding": ["sam"],
        "depth": ["depth_estimation"],
        "camera_pose": ["camera_trajectory"],
    }
    return names + usual.get(tool, [])


def _check_references(config: Config) -> None:
    models, agent = config.services.models, config.agent
    if agent.model_service is None and len(models) > 1:
        raise ConfigError(f"agent.model_service: this key is required; {nearest('', models)}")
    users = {f"services.tools.{name}": backend for name, backend in config.services.tools}
    for path, user in {"agent": agent, **users}.items():
        if (name := getattr(user, "model_service", None)) and name not in models:
            raise ConfigError(
                f"{path}.model_service: '{name}' is not in services.models; {nearest(name, models)}"
            )
    for name in models:
        model = resolve_model(config, name)
        if name == config.main_model and agent.max_context_length and isinstance(model, Served):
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
