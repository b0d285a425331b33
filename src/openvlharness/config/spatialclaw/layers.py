"""Where a setting comes from: a flag, the model's file, the data set's, a variable, or none."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from pydantic import BaseModel

from openvlharness.base.errors import ConfigError
from openvlharness.base.files import is_file
from openvlharness.base.text import Json, nearest, one_line
from openvlharness.config.code import PromptsSection, RolesSection
from openvlharness.config.documents import read_document
from openvlharness.config.keys import KEY_VARIABLE, SERVE_JSON_VARIABLE
from openvlharness.config.presets import presets
from openvlharness.config.section import SamplingSection
from openvlharness.config.spatialclaw.fields import DISCOVER, KEY_FALLBACKS, NO_KEY, Fields
from openvlharness.config.validation import validated
from openvlharness.config.variables import all_variables, dotenv_values, shell_variables

PREFIX = "SPATIAL_AGENT_"
PRESET_PREFIX = "spatialclaw_"
KEY_VARIABLES = (KEY_VARIABLE, *KEY_FALLBACKS)
EXPANDED = ("llm_model", "llm_base_url", "llm_api_key")
VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
Warn = Callable[[str], object]


def resolved(
    flags: Json, model: str | None, dataset: str, datasets: Mapping[str, Json], warn: Warn
) -> Fields:
    """`model` and `dataset` are files or presets. `datasets` are the data sets' presets."""
    files = [_file(dataset, datasets, "data set", warn)]
    files += [_file(model, model_presets(), "model", warn)] if model else []
    given = [(f"--{name}", {name: value}) for name, value in flags.items() if value is not None]

    def layers(variables: Mapping[str, str], warn: Warn = lambda _: None) -> list[tuple[str, Json]]:
        expanded = [(name, _expanded(values, variables)) for name, values in files]
        return [*_variables(variables, warn), *expanded, *given]

    def setting(name: str, variables: Mapping[str, str]) -> object:
        return next((v[name] for _, v in reversed(layers(variables)) if name in v), None)

    # `.env` may fill a file's ${NAME}, but of the settings only those that it was allowed to set.
    variables = {n: v for n, v in all_variables().items() if n in os.environ or PREFIX not in n}
    merged: Json = {"serve_json": named} if (named := os.environ.get(SERVE_JSON_VARIABLE)) else {}
    for source, values in layers(variables, warn):
        try:
            validated(Fields, values)
        except ConfigError as error:
            raise ConfigError(f"{source}: {error}") from None
        merged |= values
    address, own = merged.get("llm_base_url"), dotenv_values()
    is_unnamed_list = address == DISCOVER and not merged.get("serve_json")
    if is_unnamed_list or address != setting("llm_base_url", shell_variables()):
        # The current folder chose the server, so only a key that the folder holds goes there.
        key = setting("llm_api_key", own)
        keys = [key if key != setting("llm_api_key", {}) else None, *map(own.get, KEY_VARIABLES)]
        wanted = merged.get("llm_api_key") or os.environ.get(KEY_VARIABLE)
        merged["llm_api_key"] = next(filter(None, keys), NO_KEY)
        if is_unnamed_list and wanted and wanted != merged["llm_api_key"]:
            warn("serve.json's servers get your key only if --serve_json or SERVE_JSON names it")
    return validated(Fields, merged)


def model_presets() -> dict[str, Json]:
    """SpatialClaw's model files, as our own presets of those models have them."""
    names = {name.removeprefix(PRESET_PREFIX): file for name, file in presets().items()}
    return {
        name: {"llm_model": name, "llm_base_url": DISCOVER, "roles": data["code"]["roles"]}
        for name, file in names.items()
        if file.name.startswith(PRESET_PREFIX) and (data := read_document(file))
    }


def _variables(variables: Mapping[str, str], warn: Warn) -> Iterator[tuple[str, Json]]:
    known = {f"{PREFIX}{name.upper()}": name for name in Fields.model_fields if name != "roles"}
    for variable, value in sorted(variables.items()):
        if variable in known and value.strip():
            yield variable, {known[variable]: value.strip()}
        elif variable.startswith(PREFIX) and variable not in known:
            hint = nearest(variable.removeprefix(PREFIX).lower(), Fields.model_fields)
            warn(f"{variable} names no setting, and is ignored; {hint}")


def _file(name: str, shipped: Mapping[str, Json], kind: str, warn: Warn) -> tuple[str, Json]:
    """A checkout's path names a preset too, so that SpatialClaw's commands work in any folder."""
    path, preset = Path(name), Path(name).name.removesuffix(".json")
    if name in shipped or not is_file(name):  # a bare name never means a file that lies here
        if preset not in shipped:
            raise ConfigError(f"{name} is no {kind} file or preset; {nearest(preset, shipped)}")
        if preset != name:
            warn(f"there is no file {name}, so the {kind} preset {preset} is used")
        return preset, shipped[preset]
    values = _known(read_document(path), Fields, f"{name}: ", warn)
    if isinstance(roles := values.get("roles"), dict):
        values["roles"] = {
            role: _known(given, SamplingSection, f"{name}: roles.{role}.", warn)
            for role, given in _known(roles, RolesSection, f"{name}: roles.", warn).items()
        }
    if ablations := values.get(key := "prompt_section_ablations"):
        values[key] = _known(ablations, PromptsSection, f"{name}: {key}.", warn)
    return name, values


def _expanded(values: Json, variables: Mapping[str, str]) -> Json:
    values = dict(values)
    for key in EXPANDED:
        if isinstance(text := values.pop(key, None), str):
            text = VARIABLE.sub(lambda match: variables.get(match[1], match[2] or ""), text)
        if text not in (None, ""):
            values[key] = text
    return values


def _known(values: Json, kind: type[BaseModel], where: str, warn: Warn) -> Json:
    """Without nulls and unknown keys. A key that starts with _ is a comment."""
    if not isinstance(values, dict):
        return values  # validation says what is wrong
    for key in values:
        if key not in kind.model_fields and not key.startswith("_"):
            hint = nearest(key, kind.model_fields)
            warn(f"{where}{one_line(key, 60)} is an unknown key, and is ignored; {hint}")
    return {k: value for k, value in values.items() if k in kind.model_fields and value is not None}
