"""Loading `./.env`, which is untrusted, and limiting what it can set.

The current directory may be someone else's, such as a downloaded dataset. So `.env` sets only the
variables on an allow-list, cannot disable a safeguard, and cannot direct a key from the shell or a
configuration to a server of its choice.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from openvlharness.base.errors import ConfigError
from openvlharness.base.files import is_file
from openvlharness.base.text import Json, one_line, url_host
from openvlharness.config.documents import preset_path, read_document
from openvlharness.config.validation import KEY_VARIABLE, TOKEN_VARIABLE
from openvlharness.config.variables import (
    DOTENV_MARKER,
    VARIABLE,
    DotenvFile,
    dotenv_values,
    expand_variables,
    is_from_dotenv,
    mark_loaded,
    read_dotenv,
)

# Anything that is not listed stays out of the environment: proxies, certificates, loader paths,
# directories, the Hub's address, image hosts, and whatever disables a safeguard.
KEY_NAMES = r"""\w+_API_KEY | HF_TOKEN | OVL_SERVER_TOKEN"""
# Code that reads one of these must take its key from `key_for`, or through a configuration.
ADDRESS_NAMES = r"""
    OVL_(BASE|SEARXNG)_URL | JUDGE_API_BASE | TASK_ENDPOINTS | SPATIAL_AGENT_GPU_SERVER
  | (MODEL|AUXILIARY_MODEL|REFLECTION_MODEL|PROMPT_GEN|VLLM|SPATIAL_AGENT_LLM)_BASE_URL
  | (TOOL|SAM3|OCR|DEPTH_ESTIMATION)_SERVER_URL
"""
MODEL_NAMES = r"""(OVL|JUDGE|PROMPT_GEN|SPATIAL_AGENT_LLM)_MODEL | (REFLECTION_|OCR_)?MODEL_ID"""
SETTING_NAMES = r"""
    OVL_(CONFIG|STRATEGY|TOOLS|CACHE) | (PRED|EVAL)_FORMAT | SCORE_MODE | MMDR_JUDGE_PROMPT
  | FULL_TRAJECTORIES_LIMIT | HARNESS_SEARCH_SAMPLE_INDEX | REFLECTION_CONTEXT_LIMIT | LOG_LEVEL
  | HF_HUB_OFFLINE | CUDA_VISIBLE_DEVICES | (OMP|MKL|OPENBLAS)_NUM_THREADS
  | TASK_MODEL_(TEMPERATURE|TOP_P|MAX_TOKENS) | REQUEST_SEED | (\w+_)?N_(AGENTS|ROUNDS)
  | (TOOLHOP|LCB|APPS|SWE)_\w*(MAX_TURNS|CHAR_BUDGET|TIMEOUT_S) | BFCL_CATEGORY | TAVO_CREDIT
  | APIBANK_(LEVEL|TOOLSEARCHER_SCORER) | MAPRO_\w+_MAX_TOKENS
  | SPATIAL_AGENT_(?!WORK_DIR|SERVE_JSON|PROMPT_SECTION_ABLATIONS|\w+_MODEL_ID)\w+
"""
ALLOWED_VARIABLES = re.compile(
    "|".join((KEY_NAMES, ADDRESS_NAMES, MODEL_NAMES, SETTING_NAMES)), re.VERBOSE | re.ASCII
)
NOT_ALLOWED = "these count only from the shell, or as ${NAME} in a configuration that you name"
MAX_NAMES_SHOWN = 12

LOCAL_TOOLS = ("grounding", "ocr", "depth", "camera_pose", "zoom", "speech", "coding")
# The keys that a configuration named by OVL_CONFIG in `.env` may set. None of them names another
# file or disables a safeguard.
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


@contextmanager
def dotenv_loaded(
    report: Callable[[str], object], *, own_tokens: Collection[str] = ()
) -> Iterator[None]:
    """Add the allowed variables of `./.env` to the environment, and `report` that in one line.

    A variable that is already set keeps its value. A file that cannot be used never stops the
    command, since it may be another program's. `own_tokens` are the variables that would let
    callers into a server that this command starts.
    """
    path = Path(".env")
    if DOTENV_MARKER in os.environ or not os.path.isfile(path) or not path.stat().st_size:  # noqa: PTH113
        yield
        return
    added: dict[str, str] = {}
    try:
        _check_owner(path)
        file = read_dotenv(path)
    except ConfigError as error:
        report(f"ignored {error}")
    else:
        added, ignored = _select_variables(file, own_tokens)
        os.environ.update(added)
        mark_loaded(path, added)
        report(_format_summary(added, ignored, file.values))
    try:
        yield
    finally:
        for name in (*added, DOTENV_MARKER):
            os.environ.pop(name, None)


def _check_owner(path: Path) -> None:
    """Reject a file that belongs to another account.

    Root is exempt, because in a container the user's own mounted files have another owner.
    """
    if hasattr(os, "getuid") and os.getuid() and path.stat().st_uid not in (os.getuid(), 0):
        raise ConfigError(f"{path}: it belongs to another account")


def _select_variables(
    file: DotenvFile, own_tokens: Collection[str]
) -> tuple[dict[str, str], dict[str, str]]:
    """The variables to set, and the reason for each that is ignored."""
    added, ignored = {}, dict(file.rejected)
    for name, value in file.values.items():
        if name in os.environ:
            if value != os.environ[name] and not re.fullmatch(KEY_NAMES, name, re.VERBOSE):
                ignored[name] = "already set"
        elif not ALLOWED_VARIABLES.fullmatch(name):
            ignored[name] = NOT_ALLOWED
        elif name in own_tokens:
            ignored[name] = "a server takes its token only from the shell or a flag"
        elif reason := _rejection_reason(name, value, file.values):
            ignored[name] = reason
        else:
            added[name] = value
    return added, ignored


def _rejection_reason(name: str, value: str, values: Mapping[str, str]) -> str | None:
    """Why the value of an allowed variable is unsafe, or None if it can be used."""
    if name not in ("OVL_CONFIG", "OVL_TOOLS") or not value:
        return None

    from openvlharness.config.load import parse_tool_names

    try:
        if name == "OVL_TOOLS":
            _check_local_tools(parse_tool_names(value))
        else:
            read_dotenv_config(value, values)
    except ConfigError as error:
        flag = "--tools" if name == "OVL_TOOLS" else "--config"
        return f"{one_line(str(error), 200)}; to use it, give {flag}"
    return None


def _format_summary(
    added: Mapping[str, str], ignored: Mapping[str, str], values: Mapping[str, str]
) -> str:
    """One line that tells the user what `.env` set and what was ignored.

    Addresses and models come first and are never omitted, since they say where the input goes.
    """
    hosts = {
        name: ", ".join(url_host(url) or url for url in value.split(","))
        for name, value in added.items()
        if re.fullmatch(ADDRESS_NAMES, name, re.VERBOSE)
    }
    models = {n: value for n, value in added.items() if re.fullmatch(MODEL_NAMES, n, re.VERBOSE)}
    described = hosts | models
    if config := added.get("OVL_CONFIG"):
        locations = _model_locations(read_dotenv_config(config, values))
        described["OVL_CONFIG"] = ", ".join([config, *locations])
    names = [f"{name} ({one_line(value, 1000)})" for name, value in described.items()]
    if rest := [name for name in added if name not in described]:
        names.append(_format_names(rest))
    parts = [f"read .env: set {', '.join(names) or 'nothing'}"]
    if hosts or "OVL_CONFIG" in added:
        parts.append(
            "a server that it names gets your questions and images, but no key from the shell"
        )
    by_reason = defaultdict(list)
    for name, reason in ignored.items():
        by_reason[reason].append(name)
    parts += [f"ignored {_format_names(names)} ({reason})" for reason, names in by_reason.items()]
    return "; ".join(parts)


def _format_names(names: Collection[str]) -> str:
    listed = [one_line(name, 50) for name in names][:MAX_NAMES_SHOWN]
    more = len(names) - len(listed)
    return ", ".join(listed) + (f" and {more} more" if more else "")


def read_dotenv_config(name: str, values: Mapping[str, str]) -> Json:
    """Read the configuration that OVL_CONFIG in `.env` names, allowing only safe keys.

    Its `${NAME}` references are expanded from `values`, the file's variables, and never from the
    shell.
    """
    if not (path := preset_path(name)) and not is_file(name):
        raise ConfigError(f"{name}: no such file")
    data = read_document(path or Path(name))
    for setting, value in _leaves(data):
        if value is not None and not ALLOWED_SETTINGS.fullmatch(setting):
            raise ConfigError(f"{name} sets {setting}")
        if unknown := set(VARIABLE.findall(str(value))) - set(values):
            raise ConfigError(f"{name} uses {min(unknown)}, which is not in .env")
    _check_local_tools(_section(data, "capabilities", "tools"))
    result = expand_variables(data, values)
    if any("${" in str(value) for _, value in _leaves(result)):
        raise ConfigError(f"{name} builds the name of a variable")
    for entry in _section(result, "services", "models").values():
        if has_server(entry) and entry.get("key") is None:
            entry["key"] = values.get(KEY_VARIABLE, "")
    return result


def _model_locations(data: Json) -> list[str]:
    """Where a configuration sends the input: each model's hosts, discovery file or name."""
    found = []
    for entry in _section(data, "services", "models").values():
        if isinstance(entry, dict):
            places = entry.get("base") or entry.get("discovery") or entry.get("name")
            places = places or entry.get("alias") or []
            urls = (url for _, value in _leaves(places) for url in str(value).split(","))
            found += [url_host(url) or url for url in urls]
    return list(dict.fromkeys(found))


def _check_local_tools(names: Iterable[str]) -> None:
    """Allow only `LOCAL_TOOLS` among the tools that `.env` enables, by OVL_TOOLS or OVL_CONFIG.

    Web tools would send the input elsewhere, and plug-ins run code. Tools that the user names in
    the shell, a flag or `--config` are not checked.
    """
    for name in names:
        if name not in LOCAL_TOOLS:
            raise ConfigError(f"{name} is not a local tool")


def restrict_dotenv_variables(data: Json) -> None:
    """Edit an unexpanded configuration so that `.env` disables no safeguard and gets no key."""
    if not (values := dotenv_values()):
        return
    for setting, value in _leaves(data):
        if GUARDED_SETTINGS.fullmatch(setting) and (names := _dotenv_names(value)):
            raise ConfigError(f"{setting}: {names[0]} may not come from .env; set it in the shell")
    models = _section(data, "services", "models")
    main_model = _section(data, "agent").get("model_service") or next(iter(models), None)
    for name, entry in models.items():
        if not isinstance(entry, dict):
            continue
        if has_server(entry):
            _restrict_key(entry, "key", values.get(KEY_VARIABLE, "") if name == main_model else "")
        elif _dotenv_names(entry.get("name")) and _dotenv_value(entry.get("key")) is None:
            entry.pop("key", None)  # the name chooses a provider, which has its own variable
    token = values.get(TOKEN_VARIABLE, "")
    _restrict_key(_section(data, "services", "client"), "key", token)
    for entry in _section(data, "services", "tools").values():
        if isinstance(entry, dict) and "server_url" in entry:
            _restrict_key(entry, "token", token)


def restrict_judge_key(data: Json) -> None:
    """Edit an unexpanded judge configuration so that a server from `.env` gets no other key."""
    _restrict_key(data, "key", "")
    chooses_provider = not data.get("api_base") and _dotenv_names(data.get("model_name"))
    if chooses_provider and _dotenv_value(data.get("key")) is None:
        data.pop("key", None)


def dotenv_key(configured: object, default: str) -> str:
    """The API key for a server that `.env` names.

    The `configured` key is used only if it refers to a variable of `.env`. If there is none,
    `default` is.
    """
    return default if configured is None else _dotenv_value(configured) or ""


def _restrict_key(entry: Json, key: str, default: str) -> None:
    """If `.env` fills the entry's address, its key comes from `.env` too, or is empty."""
    if any(_dotenv_names(entry.get(address)) for address in ADDRESS_KEYS):
        entry[key] = dotenv_key(entry.get(key), default)


def has_server(entry: object) -> bool:
    """Whether a raw entry of `services.models` names its own servers."""
    return isinstance(entry, dict) and bool(entry.get("base") or entry.get("discovery"))


def _dotenv_value(configured: object) -> str | None:
    """The value of a setting that is exactly `${NAME}` for a variable of `.env`, or else None."""
    match = VARIABLE.fullmatch(str(configured).strip())
    return dotenv_values().get(match[1]) if match else None


def _dotenv_names(value: object) -> list[str]:
    """The variables from `.env` that a configured value refers to."""
    return [name for name in VARIABLE.findall(str(value)) if is_from_dotenv(name)]


def _leaves(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    """Yield the dotted path and value of every scalar in nested dictionaries and lists."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


def _section(data: Any, *path: str) -> Json:
    """The nested dictionary at `path`, or an empty one if there is none."""
    for key in path:
        data = data.get(key) if isinstance(data, dict) else None
    return data if isinstance(data, dict) else {}
