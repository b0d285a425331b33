"""Environment variables, and whether each came from the shell or from `.env`.

A `.env` file belongs to the current directory, which may be someone else's. So a server that it
names gets only the keys that it holds. `config/dotenv.py` decides what it may set.
"""

from __future__ import annotations

import io
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from openvlharness.base.errors import ConfigError
from openvlharness.base.files import read_text
from openvlharness.base.text import Json, url_host

# Holds the file's path and the names that it set, so that worker processes know them too.
DOTENV_MARKER = "OVL_DOTENV_LOADED"
VARIABLE = re.compile(r"\$\{(\w+)\}")
UNEXPANDED_PATHS = (".team.prompts", ".team.roles")  # prompts, in which ${x} is plain text
PUBLIC_VARIABLES = ("HOME", "USER")  # the only shell variables that .env may expand
MAX_VALUE_CHARS = 32_000  # Windows allows no more, and values that repeat others grow exponentially
CURLY_QUOTES = ("\N{LEFT DOUBLE QUOTATION MARK}", "\N{LEFT SINGLE QUOTATION MARK}")


@dataclass(frozen=True)
class DotenvFile:
    """A parsed `.env` file."""

    values: dict[str, str] = field(default_factory=dict, repr=False)
    rejected: dict[str, str] = field(default_factory=dict)
    """Why each unusable assignment was left out, by its name or line number."""


def read_dotenv(path: Path) -> DotenvFile:
    """Parse a `.env` file. `${NAME}` expands to its earlier values, never to a shell secret."""
    from dotenv.parser import parse_stream
    from dotenv.variables import Variable, parse_variables

    file = DotenvFile()
    public = {name: os.environ[name] for name in PUBLIC_VARIABLES if name in os.environ}
    for binding in parse_stream(io.StringIO(read_text(path, ConfigError))):
        name, raw_value, text = binding.key, binding.value, binding.original.string
        if binding.error or (name and raw_value is None):
            # The line may hold a key, so only its number is reported.
            line = binding.original.line + text[: len(text) - len(text.lstrip())].count("\n")
            file.rejected[f"line {line}"] = "expected NAME=value"
        if name is None or raw_value is None:
            continue
        known, parts = public | file.values, list(parse_variables(raw_value))
        missing = [p for p in parts if isinstance(p, Variable) and p.name not in known]
        value = "".join(part.resolve(known) for part in parts)
        if any(part.name in os.environ or part.name in file.rejected for part in missing):
            file.rejected[name] = "it may not use the shell's variables"
        elif "${" in value or "\0" in value or len(value) > MAX_VALUE_CHARS:
            file.rejected[name] = "not a plain value"  # a configuration would expand it again
        elif value.startswith(CURLY_QUOTES):
            file.rejected[name] = "use plain quotes"
        else:
            file.values[name] = value
    return file


def mark_loaded(path: Path, names: Iterable[str]) -> None:
    """Record that the environment has these names from the `.env` file at `path`."""
    os.environ[DOTENV_MARKER] = json.dumps({"path": str(path.absolute()), "names": list(names)})


def dotenv_values() -> dict[str, str]:
    """All the values of the loaded `.env` file, including those kept out of the environment."""
    if DOTENV_MARKER not in os.environ:
        return {}
    path = Path(json.loads(os.environ[DOTENV_MARKER])["path"])
    return read_dotenv(path).values if path.is_file() else {}


def shell_variables() -> dict[str, str]:
    """The environment without the variables that `.env` added."""
    added = json.loads(os.environ.get(DOTENV_MARKER, "{}")).get("names", ())
    return {name: value for name, value in os.environ.items() if name not in added}


def all_variables() -> dict[str, str]:
    """The variables for expanding `${NAME}` in a configuration. The shell overrides `.env`."""
    return dotenv_values() | dict(os.environ)


def expand_variables(data: Json, variables: Mapping[str, str] | None = None) -> Json:
    """Replace `${NAME}` in every string. One error lists all the variables that are unset."""
    values = all_variables() if variables is None else variables
    unset = defaultdict[str, list[str]](list)

    def expand(value: Any, path: str) -> Any:
        if isinstance(value, dict) and path not in UNEXPANDED_PATHS:
            return {key: expand(item, f"{path}.{key}") for key, item in value.items()}
        if isinstance(value, list):
            return [expand(item, f"{path}.{index}") for index, item in enumerate(value)]
        if not isinstance(value, str):
            return value
        for name in VARIABLE.findall(value):
            if name not in values:
                unset[name].append(path[1:])
        return VARIABLE.sub(lambda match: values.get(match[1], ""), value)

    result: Json = expand(data, "")
    if unset:
        names = "; ".join(f"{name} (for {', '.join(paths)})" for name, paths in unset.items())
        raise ConfigError(f"set these environment variables: {names}")
    return result


def is_from_dotenv(name: str) -> bool:
    return name not in shell_variables() and (name in os.environ or name in dotenv_values())


def dotenv_chose(address: str) -> bool:
    """Whether `.env` may have supplied a server address, judged by the hosts that it names."""
    values = [value for name, value in dotenv_values().items() if is_from_dotenv(name)]
    hosts = {url_host(url) or url.strip() for value in values for url in value.split(",")}
    is_listed = any((url_host(url) or url) in hosts for url in address.split(",") if url)
    return is_listed or is_from_dotenv("OVL_CONFIG")


def key_for(address_variable: str, key_variable: str) -> str:
    """The API key to send to the server that `address_variable` names, or an empty string.

    If the address came from `.env`, the key is taken only from `.env`.
    """
    variables = dotenv_values() if is_from_dotenv(address_variable) else os.environ
    return variables.get(key_variable, "")
