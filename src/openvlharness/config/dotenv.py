"""Loading `./.env` for a command: which variables it may set, and the line that reports them."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from openvlharness.base.errors import ConfigError
from openvlharness.base.text import host_of, one_line
from openvlharness.config.variables import DOTENV_MARKER, DotenvFile, mark_loaded, read_dotenv

# Anything that is not listed stays out of the environment: proxies, certificates, loader paths,
# folders, the hub's address, image hosts, and whatever lifts a guard.
KEYS = r"""\w+_API_KEY | HF_TOKEN | OVL_SERVER_TOKEN"""
# Whatever reads one of these takes its key from `key_for`, or through a configuration.
ADDRESSES = r"""
    OVL_(BASE|SEARXNG)_URL | JUDGE_API_BASE | TASK_ENDPOINTS | SPATIAL_AGENT_GPU_SERVER
  | (MODEL|AUXILIARY_MODEL|REFLECTION_MODEL|PROMPT_GEN|VLLM|SPATIAL_AGENT_LLM)_BASE_URL
  | (TOOL|SAM3|OCR|DEPTH_ESTIMATION)_SERVER_URL
"""
MODELS = r"""(OVL|JUDGE|PROMPT_GEN|SPATIAL_AGENT_LLM)_MODEL | (REFLECTION_|OCR_)?MODEL_ID"""
SETTINGS = r"""
    OVL_(CONFIG|STRATEGY|TOOLS|CACHE) | (PRED|EVAL)_FORMAT | SCORE_MODE | MMDR_JUDGE_PROMPT
  | FULL_TRAJECTORIES_LIMIT | HARNESS_SEARCH_SAMPLE_INDEX | REFLECTION_CONTEXT_LIMIT | LOG_LEVEL
  | HF_HUB_OFFLINE | CUDA_VISIBLE_DEVICES | (OMP|MKL|OPENBLAS)_NUM_THREADS
  | TASK_MODEL_(TEMPERATURE|TOP_P|MAX_TOKENS) | REQUEST_SEED | (\w+_)?N_(AGENTS|ROUNDS)
  | (TOOLHOP|LCB|APPS|SWE)_\w*(MAX_TURNS|CHAR_BUDGET|TIMEOUT_S) | BFCL_CATEGORY | TAVO_CREDIT
  | APIBANK_(LEVEL|TOOLSEARCHER_SCORER) | MAPRO_\w+_MAX_TOKENS
  | SPATIAL_AGENT_(?!WORK_DIR|SERVE_JSON|PROMPT_SECTION_ABLATIONS|\w+_MODEL_ID)\w+
"""
ALLOWED = re.compile("|".join((KEYS, ADDRESSES, MODELS, SETTINGS)), re.VERBOSE | re.ASCII)
NOT_ALLOWED = "these count only from the shell, or as ${NAME} in a configuration that you name"
MAX_NAMES_SHOWN = 12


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
        added, ignored = _select(file, own_tokens)
        os.environ.update(added)
        mark_loaded(path, added)
        report(_summary(added, ignored, file.values))
    try:
        yield
    finally:
        for name in (*added, DOTENV_MARKER):
            os.environ.pop(name, None)


def _check_owner(path: Path) -> None:
    """Root is exempt: in a container, the user's own mounted files belong to another id."""
    if hasattr(os, "getuid") and os.getuid() and path.stat().st_uid not in (os.getuid(), 0):
        raise ConfigError(f"{path}: it belongs to another account")


def _select(file: DotenvFile, own_tokens: Collection[str]) -> tuple[dict[str, str], dict[str, str]]:
    """The variables to set, and the reason for each that is ignored."""
    added, ignored = {}, dict(file.rejected)
    for name, value in file.values.items():
        if name in os.environ:
            if value != os.environ[name] and not re.fullmatch(KEYS, name, re.VERBOSE):
                ignored[name] = "already set"
        elif not ALLOWED.fullmatch(name):
            ignored[name] = NOT_ALLOWED
        elif name in own_tokens:
            ignored[name] = "a server takes its token only from the shell or a flag"
        elif reason := _objection(name, value, file.values):
            ignored[name] = reason
        else:
            added[name] = value
    return added, ignored


def _objection(name: str, value: str, values: Mapping[str, str]) -> str | None:
    """Why this value of an allowed variable is not taken, if it is not."""
    if name not in ("OVL_CONFIG", "OVL_TOOLS") or not value:
        return None
    from openvlharness.config.dotenv_config import check_local_tools, read_dotenv_config
    from openvlharness.config.options import tool_names

    try:
        if name == "OVL_TOOLS":
            check_local_tools(tool_names(value))
        else:
            read_dotenv_config(value, values)
    except ConfigError as error:
        flag = "--tools" if name == "OVL_TOOLS" else "--config"
        return f"{one_line(str(error), 200)}; to use it, give {flag}"
    return None


def _summary(
    added: Mapping[str, str], ignored: Mapping[str, str], values: Mapping[str, str]
) -> str:
    """Addresses and models come first and are never cut, since they say where the input goes."""
    hosts = {
        name: ", ".join(host_of(url) or url for url in value.split(","))
        for name, value in added.items()
        if re.fullmatch(ADDRESSES, name, re.VERBOSE)
    }
    models = {
        name: value for name, value in added.items() if re.fullmatch(MODELS, name, re.VERBOSE)
    }
    shown = hosts | models
    if config := added.get("OVL_CONFIG"):
        from openvlharness.config.dotenv_config import model_locations, read_dotenv_config

        shown["OVL_CONFIG"] = ", ".join(
            [config, *model_locations(read_dotenv_config(config, values))]
        )
    names = [f"{name} ({one_line(value, 1000)})" for name, value in shown.items()]
    names += [_listed(rest)] if (rest := [name for name in added if name not in shown]) else []
    parts = [f"read .env: set {', '.join(names) or 'nothing'}"]
    if hosts or "OVL_CONFIG" in added:
        parts.append(
            "a server that it names gets your questions and pictures, but no key from the shell"
        )
    by_reason = defaultdict(list)
    for name, reason in ignored.items():
        by_reason[reason].append(name)
    parts += [f"ignored {_listed(names)} ({reason})" for reason, names in by_reason.items()]
    return "; ".join(parts)


def _listed(names: Collection[str]) -> str:
    shown = [one_line(name, 50) for name in names][:MAX_NAMES_SHOWN]
    more = len(names) - len(shown)
    return ", ".join(shown) + (f" and {more} more" if more else "")
