"""SpatialClaw's settings: their names and defaults, their precedence, and their translation into
a native configuration.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from openvlharness.agents.code.settings import CodePromptsSection, CodeRolesSection
from openvlharness.base.errors import ConfigError, config_errors_naming
from openvlharness.base.files import is_file
from openvlharness.base.settings import (
    ConfigSection,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SamplingSection,
)
from openvlharness.base.text import Json, did_you_mean, one_line
from openvlharness.config.documents import list_presets, read_document
from openvlharness.config.schema import CONFIG_FORMAT_VERSION
from openvlharness.config.validation import (
    KEY_VARIABLE,
    SERVE_JSON_VARIABLE,
    Device,
    WorkerUrl,
    is_discovery_file,
    validate_as,
)
from openvlharness.config.variables import all_variables, dotenv_values, shell_variables
from openvlharness.models.types import load_registry

DISCOVERY_KEYWORD = "vllm"  # as llm_base_url, it means the servers in serve.json
KEY_FALLBACKS = ("NVIDIA_API_KEY", "OPENAI_API_KEY")
NO_KEY = "bearer"  # the placeholder that SpatialClaw sends
TRUE_WORDS, FALSE_WORDS = ("true", "1", "yes"), ("false", "0", "no")
VARIABLE_PREFIX = "SPATIAL_AGENT_"
PRESET_PREFIX = "spatialclaw_"
KEY_VARIABLES = (KEY_VARIABLE, *KEY_FALLBACKS)
EXPANDED_KEYS = ("llm_model", "llm_base_url", "llm_api_key")
ENV_REFERENCE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
CHECKOUT_SERVE_JSON = Path("spatial_agent/logs/serve.json")
DISCOVERY_WAIT_SECONDS = 4 * 3600
MAX_VLLM_IMAGES = 999  # the default cap of 64 is below the key frames of three videos
STANDARD_OPTIONS = ("temperature", "top_p", "presence_penalty")

WarningCallback = Callable[[str], object]


def _split_commas(value: object) -> object:
    if isinstance(value, str | int):
        return [item.strip() for item in str(value).split(",") if item.strip()]
    return value


def _parse_bool(value: object) -> object:
    """Parse a boolean word strictly. SpatialClaw reads any unknown word, even a typo, as false."""
    if isinstance(value, str) and value.strip().lower() not in TRUE_WORDS + FALSE_WORDS:
        raise ValueError(f"expected one of {', '.join(TRUE_WORDS + FALSE_WORDS)}")
    return value.strip().lower() in TRUE_WORDS if isinstance(value, str) else value


def _parse_json(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


def _negative_to_none(value: int | None) -> int | None:
    return None if value is None or value < 0 else value


CommaList = Annotated[tuple[str, ...], BeforeValidator(_split_commas)]
BoolSetting = Annotated[bool, BeforeValidator(_parse_bool)]
OptionalLimit = Annotated[int | None, Field(ge=-1), AfterValidator(_negative_to_none)]


class SpatialClawSettings(ConfigSection):
    """SpatialClaw's settings, with its names and defaults. A limit of -1 becomes None."""

    benchmark: str = "erqa"
    question_type: CommaList = ()
    limit: PositiveInt | None = None
    sample_ids: CommaList = ()

    llm_model: str = ""
    llm_base_url: str = ""
    llm_api_key: str = Field("", repr=False)
    roles: CodeRolesSection = Field(default_factory=CodeRolesSection)
    vlm_query_timeout_sec: PositiveFloat = 600

    max_steps: PositiveInt = 30
    max_failures: PositiveInt = 30
    max_tool_calls: OptionalLimit = None
    timeout_sec: PositiveFloat = 600
    executor_type: Literal["code", "react", "single_pass"] = "code"
    enable_planning: BoolSetting = True
    condense_errors: BoolSetting = True
    max_variable_size_mb: PositiveFloat = 500

    enable_reflection: BoolSetting = False
    reflect_every_n_steps: PositiveInt = 5
    max_total_answer_attempts: OptionalLimit = 5
    min_budget_for_answer_reject: OptionalLimit = 3
    max_answer_blocks: OptionalLimit = None

    tools_to_use: Annotated[
        tuple[Literal["Reconstruct", "SAM3"], ...], BeforeValidator(_split_commas)
    ] = ("Reconstruct", "SAM3")
    reconstruct_backend: Literal["da3", "pi3", "mapanything"] = "da3"
    reconstruct_max_frames: PositiveInt = 64
    sam3_max_video_frames: PositiveInt = 1000
    gpu_tool_max_retries: NonNegativeInt = 3
    gpu_server: Annotated[
        WorkerUrl | None, BeforeValidator(lambda url: None if url == "auto" else url)
    ] = None

    video_max_fps: PositiveFloat | None = None
    video_frame_resize_short_edge: PositiveInt | None = None
    image_max_long_edge: PositiveInt = 768
    num_key_frames: NonNegativeInt = 32

    enable_sighted_feedback: BoolSetting = True
    max_show_images_per_step: OptionalLimit = None
    max_show_images_per_session: OptionalLimit = 250
    show_image_labels: BoolSetting = True

    concurrency: PositiveInt = 8
    work_dir: str = "work_dir"
    enable_logging: BoolSetting = True
    generate_report: BoolSetting = True
    serve_json: str | None = None  # a fixed path in SpatialClaw

    prompt_section_ablations: Annotated[CodePromptsSection, BeforeValidator(_parse_json)] = Field(
        default_factory=CodePromptsSection
    )

    # In SpatialClaw, only environment variables set these.
    da3_model_id: str | None = None
    da3_device: Device = "auto"
    da3_local_files_only: BoolSetting = False
    mapanything_model_id: str | None = None
    mapanything_device: Device = "auto"
    mapanything_local_files_only: BoolSetting = False


def resolve_settings(
    flags: Json,
    model: str | None,
    dataset: str,
    datasets: Mapping[str, Json],
    warn: WarningCallback,
) -> SpatialClawSettings:
    """Merge SpatialClaw's settings: flags over the model's file, over the dataset's file, over
    environment variables.

    `model` and `dataset` are files or preset names. `datasets` holds the dataset presets.
    """
    files = [_file_layer(dataset, datasets, "dataset", warn)]
    files += [_file_layer(model, model_presets(), "model", warn)] if model else []
    flag_layers = [(f"--{k}", {k: value}) for k, value in flags.items() if value is not None]

    def layers(
        variables: Mapping[str, str], warn: WarningCallback = lambda _: None
    ) -> list[tuple[str, Json]]:
        expanded = [(name, _expand_variables(values, variables)) for name, values in files]
        return [*_environment_layers(variables, warn), *expanded, *flag_layers]

    def setting(name: str, variables: Mapping[str, str]) -> object:
        return next((v[name] for _, v in reversed(layers(variables)) if name in v), None)

    # Any variable of `.env` may fill a file's ${NAME}, but only the allowed ones count as settings.
    variables = {
        n: v for n, v in all_variables().items() if n in os.environ or VARIABLE_PREFIX not in n
    }
    merged: Json = {"serve_json": named} if (named := os.environ.get(SERVE_JSON_VARIABLE)) else {}
    for source, values in layers(variables, warn):
        with config_errors_naming(source):
            validate_as(SpatialClawSettings, values)
        merged |= values
    address, dotenv = merged.get("llm_base_url"), dotenv_values()
    is_unnamed_list = address == DISCOVERY_KEYWORD and not merged.get("serve_json")
    if is_unnamed_list or address != setting("llm_base_url", shell_variables()):
        # The current directory chose the server, so it gets only a key from that directory.
        key = setting("llm_api_key", dotenv)
        keys = [key if key != setting("llm_api_key", {}) else None, *map(dotenv.get, KEY_VARIABLES)]
        user_key = merged.get("llm_api_key") or os.environ.get(KEY_VARIABLE)
        merged["llm_api_key"] = next(filter(None, keys), NO_KEY)
        if is_unnamed_list and user_key and user_key != merged["llm_api_key"]:
            warn("serve.json's servers get your key only if --serve_json or SERVE_JSON names it")
    return validate_as(SpatialClawSettings, merged)


def model_presets() -> dict[str, Json]:
    """The equivalent of SpatialClaw's model files, derived from the `spatialclaw_*` presets."""
    names = {name.removeprefix(PRESET_PREFIX): file for name, file in list_presets().items()}
    return {
        name: {"llm_model": name, "llm_base_url": DISCOVERY_KEYWORD, "roles": data["code"]["roles"]}
        for name, file in names.items()
        if file.name.startswith(PRESET_PREFIX) and (data := read_document(file))
    }


def _environment_layers(
    variables: Mapping[str, str], warn: WarningCallback
) -> Iterator[tuple[str, Json]]:
    """Yield the name and setting of each SPATIAL_AGENT_* variable, and warn of unknown ones."""
    fields = SpatialClawSettings.model_fields
    known = {f"{VARIABLE_PREFIX}{name.upper()}": name for name in fields if name != "roles"}
    for variable, value in sorted(variables.items()):
        if variable in known and value.strip():
            yield variable, {known[variable]: value.strip()}
        elif variable.startswith(VARIABLE_PREFIX) and variable not in known:
            hint = did_you_mean(variable.removeprefix(VARIABLE_PREFIX).lower(), fields)
            warn(f"{variable} names no setting, and is ignored; {hint}")


def _file_layer(
    name: str, presets: Mapping[str, Json], kind: str, warn: WarningCallback
) -> tuple[str, Json]:
    """The name and settings of a SpatialClaw JSON file, or of the preset that replaces it.

    A missing file's name selects the preset, so that SpatialClaw's commands work in any directory.
    """
    path, preset = Path(name), Path(name).name.removesuffix(".json")
    if name in presets or not is_file(name):  # a preset's name never means a local file
        if preset not in presets:
            hint = did_you_mean(preset, presets)
            raise ConfigError(f"{name} is no {kind} file or preset; {hint}")
        if preset != name:
            warn(f"there is no file {name}, so the {kind} preset {preset} is used")
        return preset, presets[preset]
    values = _drop_unknown_keys(read_document(path), SpatialClawSettings, f"{name}: ", warn)
    if isinstance(roles := values.get("roles"), dict):
        roles = _drop_unknown_keys(roles, CodeRolesSection, f"{name}: roles.", warn)
        values["roles"] = {
            role: _drop_unknown_keys(given, SamplingSection, f"{name}: roles.{role}.", warn)
            for role, given in roles.items()
        }
    if ablations := values.get(key := "prompt_section_ablations"):
        values[key] = _drop_unknown_keys(ablations, CodePromptsSection, f"{name}: {key}.", warn)
    return name, values


def _expand_variables(values: Json, variables: Mapping[str, str]) -> Json:
    """Expand `${VAR}` and `${VAR:-default}` in the model's name, URL and key."""
    values = dict(values)
    for key in EXPANDED_KEYS:
        if isinstance(text := values.pop(key, None), str):
            text = ENV_REFERENCE.sub(lambda match: variables.get(match[1], match[2] or ""), text)
        if text not in (None, ""):
            values[key] = text
    return values


def _drop_unknown_keys(
    values: Json, kind: type[BaseModel], where: str, warn: WarningCallback
) -> Json:
    """Drop nulls, comment keys (`_name`) and, with a warning, keys that `kind` does not have."""
    if not isinstance(values, dict):
        return values  # validation says what is wrong
    for key in values:
        if key not in kind.model_fields and not key.startswith("_"):
            hint = did_you_mean(key, kind.model_fields)
            warn(f"{where}{one_line(key, 60)} is an unknown key, and is ignored; {hint}")
    return {k: value for k, value in values.items() if k in kind.model_fields and value is not None}


def to_native_config(
    settings: SpatialClawSettings, baseline: str | None, warn: WarningCallback
) -> Json:
    """Translate SpatialClaw's settings into a native configuration.

    The result holds no API key, which the caller puts in MODEL_API_KEY, and no choice of rows,
    which goes into flags.
    """
    if settings.max_answer_blocks is not None:
        warn("max_answer_blocks has no effect, as in SpatialClaw; see max_total_answer_attempts")
    code = _code_section(settings)
    services = {"models": {"orchestrator": _model_section(settings, warn)}}
    capabilities: Json
    if baseline:
        code = {"baseline": baseline} | {key: code[key] for key in ("image_long_edge", "roles")}
        capabilities = {"tools": {}}
    else:
        capabilities, backends = _perception_sections(settings, warn)
        services |= backends
    return {
        "format_version": CONFIG_FORMAT_VERSION,
        "agent": {"strategy": "direct" if baseline else "code"},
        "code": code,
        "video": {
            "key_frames": settings.num_key_frames,
            "max_fps": settings.video_max_fps,
            "short_edge": settings.video_frame_resize_short_edge,
        },
        **({"capabilities": capabilities} if capabilities else {}),
        "services": services,
        "evaluation": {
            "draw": "shuffle",
            "save_html": "all" if settings.generate_report else 0,
            "save_images": "files" if settings.enable_logging else "none",
        },
    }


def _code_section(settings: SpatialClawSettings) -> Json:
    return {
        "executor": settings.executor_type,
        "max_steps": settings.max_steps,
        "max_failures": settings.max_failures,
        "max_tool_calls": settings.max_tool_calls,
        "planning": settings.enable_planning,
        "condense_errors": settings.condense_errors,
        "cell_seconds": settings.timeout_sec,
        "vlm_seconds": settings.vlm_query_timeout_sec,
        "max_variable_megabytes": settings.max_variable_size_mb,
        "image_long_edge": settings.image_max_long_edge,
        "tools": list(settings.tools_to_use),
        "reflection": {
            "enabled": settings.enable_reflection,
            "every_steps": settings.reflect_every_n_steps,
            "max_answer_attempts": settings.max_total_answer_attempts,
            "min_steps_to_reject": settings.min_budget_for_answer_reject,
        },
        "show": {
            "enabled": settings.enable_sighted_feedback,
            "per_step": settings.max_show_images_per_step,
            "per_question": settings.max_show_images_per_session,
            "labels": settings.show_image_labels,
        },
        "roles": settings.roles.model_dump(exclude_none=True),
        "prompts": settings.prompt_section_ablations.model_dump(mode="json", exclude_defaults=True),
    }


def _model_section(settings: SpatialClawSettings, warn: WarningCallback) -> Json:
    """The entry for `services.models`. With no base URL, the name is read as by `--model`."""
    entry: Json = {"name": settings.llm_model} if settings.llm_model else {}
    if not (base := settings.llm_base_url):
        return entry
    if base == DISCOVERY_KEYWORD:
        in_checkout = CHECKOUT_SERVE_JSON.parents[1].is_dir()
        base = settings.serve_json or (str(CHECKOUT_SERVE_JSON) if in_checkout else "serve.json")
    if settings.llm_base_url == DISCOVERY_KEYWORD or is_discovery_file(base):
        entry["discovery"] = {"file": base, "wait_seconds": DISCOVERY_WAIT_SECONDS}
        entry["profile"] = {"max_images": MAX_VLLM_IMAGES}
        if not is_file(base):
            warn(f"there is no {base} yet; the run waits up to 4 hours for a server to be listed")
    else:
        entry["base"] = base
        if not load_registry().alias_of(settings.llm_model):  # hosted APIs refuse vLLM's options
            entry["profile"] = {"allowed_options": list(STANDARD_OPTIONS)}
    return entry | {"key": _key_setting(settings, warn)}


def _key_setting(settings: SpatialClawSettings, warn: WarningCallback) -> str:
    """The model's `key` setting: a `${NAME}` reference or a placeholder, never the key itself."""
    if settings.llm_api_key == NO_KEY:
        return NO_KEY
    if settings.llm_api_key or os.environ.get(KEY_VARIABLE):
        return f"${{{KEY_VARIABLE}}}"
    for variable in filter(os.environ.get, KEY_FALLBACKS):
        warn(f"no llm_api_key is set, so the model's server is sent {variable}")
        return f"${{{variable}}}"
    return NO_KEY


def _perception_sections(settings: SpatialClawSettings, warn: WarningCallback) -> tuple[Json, Json]:
    """The `capabilities` section, and the backends' part of `services`.

    SpatialClaw's backends are used if they were named or are installed, and otherwise the default
    ones.
    """
    name = settings.reconstruct_backend
    reconstruct: Json = {"max_frames": settings.reconstruct_max_frames}
    tools = {"reconstruct": reconstruct, "tracking": {"max_frames": settings.sam3_max_video_frames}}
    with_sam3 = {"tools": {"grounding": {"backend": "sam3_segment"}, "depth": {}}}
    if settings.gpu_server:
        if "reconstruct_backend" in settings.model_fields_set:
            warn("reconstruct_backend has no effect: the router at gpu_server has its own engine")
        client = {"base_url": settings.gpu_server, "retry": settings.gpu_tool_max_retries}
        return with_sam3, {"client": client, "tools": tools}

    engine_settings = {"reconstruct_backend", f"{name}_model_id", f"{name}_device"}
    has_network = bool(engine_settings & settings.model_fields_set or find_spec("depth_anything_3"))
    if has_network and "Reconstruct" in settings.tools_to_use:
        reconstruct["engine"] = "depth_anything_3" if name == "da3" else name
        suffixes = {"model": "model_id", "device": "device", "local_files_only": "local_files_only"}
        given = settings.model_dump(exclude_unset=True)
        for key, suffix in suffixes.items():
            if f"{name}_{suffix}" in given:
                reconstruct[key] = given[f"{name}_{suffix}"]
    has_sam3 = has_network and all(map(find_spec, ("torchvision", "transformers")))
    present = {"Reconstruct": has_network, "SAM3": has_sam3}
    if missing := [f"tools.{tool}" for tool in settings.tools_to_use if not present[tool]]:
        warn(
            f"the default backends stand in for the paper's in {' and '.join(missing)}; "
            "for those, set gpu_server to a router that has them"
        )
    return with_sam3 if has_sam3 else {}, {"tools": tools}
