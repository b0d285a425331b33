"""Reading and writing user-edited YAML and JSON: configurations, presets and prompts."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Hashable, Mapping
from itertools import count
from pathlib import Path, PurePath
from typing import Annotated, Any

import yaml
from pydantic import BeforeValidator, Field

from openvlharness.base.errors import (
    MAX_NESTING_DEPTH,
    MAX_SETTINGS_VALUES,
    ConfigError,
    config_errors_naming,
)
from openvlharness.base.files import read_text, write_atomically
from openvlharness.base.settings import ConfigSection, PositiveInt
from openvlharness.base.text import Json, describe_json_error, one_line, replace_surrogates
from openvlharness.config.validation import check_format_version, validate_as

PROMPTS_FORMAT_VERSION = 1
PRESET_FOLDER = Path(__file__).with_name("preset_files")
CHECKOUT_PRESET_FOLDER = PurePath("configs/agent")


class _VerbatimFloat(float):
    """A float whose `str` is its source text, so that a version `1.10` does not become `1.1`."""

    source_text = ""

    def __str__(self) -> str:
        return self.source_text


class _StrictYamlLoader(yaml.SafeLoader):
    """A YAML loader without YAML 1.1's surprises.

    `no`, `010` and dates stay strings, and a repeated key is an error.
    """

    def construct_strict_scalar(self, node: yaml.ScalarNode) -> object:
        text = str(node.value)
        if node.tag.endswith("bool") and text.lower() in ("true", "false"):
            return text.lower() == "true"
        if node.tag.endswith("int") and re.fullmatch(r"[-+]?(0|[1-9][\d_]*)", text):
            return self.construct_yaml_int(node)
        if node.tag.endswith("float") and ":" not in text:
            number = _VerbatimFloat(self.construct_yaml_float(node))
            number.source_text = text
            return number
        return text

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                problem = f"'{key.value}' appears twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value if isinstance(key, yaml.ScalarNode) else None)
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > MAX_SETTINGS_VALUES:  # merges of merges grow exponentially
            raise yaml.MarkedYAMLError(None, None, "too many merged keys", node.start_mark)


for _kind in ("bool", "int", "float", "timestamp"):
    _StrictYamlLoader.add_constructor(
        f"tag:yaml.org,2002:{_kind}", _StrictYamlLoader.construct_strict_scalar
    )


def read_document(path: Path) -> Json:
    """Read the mapping in a YAML or JSON file, or raise a `ConfigError` that names the line."""
    text = read_text(path, ConfigError).replace("\N{NO-BREAK SPACE}", " ")
    if text.lstrip().startswith("```"):
        raise ConfigError(f"{path}: take out the ``` lines, which were copied with the text")
    try:
        if path.suffix.lower() == ".json":
            data = json.loads(text, object_pairs_hook=_reject_repeated_keys)
        else:
            data = yaml.load(text, _StrictYamlLoader)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno} {describe_json_error(error)}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = one_line(error.problem or "", 120)
        if r"'\t'" in problem:
            problem = "indent with spaces, not tabs"
        raise ConfigError(f"{path}, line {line}: not valid YAML ({problem})") from None
    except RecursionError:
        raise ConfigError(f"{path}: nested more than {MAX_NESTING_DEPTH} deep") from None
    except (yaml.YAMLError, ValueError, TypeError, AttributeError, KeyError) as error:
        raise ConfigError(f"{path}: cannot be read ({one_line(str(error), 120)})") from None
    return sanitize_mapping(data, str(path))


def sanitize_mapping(data: object, source: str) -> Json:
    """Deep-copy a mapping with string keys, and reject one that is too large or too deep.

    The limits stop YAML aliases that expand exponentially. `source` names the data in errors.
    """
    if not isinstance(data, Mapping):
        found = {type(None): "nothing", list: "a list"}.get(type(data), "one value")
        raise ConfigError(f"{source}: expected keys with values, but found {found}")
    values_seen = count(1)

    def copy(value: object, depth: int) -> Any:
        if depth > MAX_NESTING_DEPTH:
            raise ConfigError(f"{source}: nested more than {MAX_NESTING_DEPTH} deep")
        if next(values_seen) > MAX_SETTINGS_VALUES:
            raise ConfigError(f"{source}: holds more than {MAX_SETTINGS_VALUES:,} values")
        if isinstance(value, Mapping):
            return {replace_surrogates(str(k)): copy(v, depth + 1) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [copy(item, depth + 1) for item in value]
        return replace_surrogates(value) if isinstance(value, str) else value

    return copy(data, 0)  # type: ignore[no-any-return]


def _reject_repeated_keys(pairs: list[tuple[str, Any]]) -> Json:
    mapping: Json = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"'{key}' appears twice")
        mapping[key] = value
    return mapping


def _require_nonblank(prompt: object) -> object:
    if prompt is None or (isinstance(prompt, str) and not prompt.strip()):
        raise ValueError("the prompt is empty")
    return prompt


PromptText = Annotated[str, BeforeValidator(_require_nonblank)]


class PromptsFile(ConfigSection):
    """The format of the file that `--prompts` reads and the optimizers write."""

    format_version: PositiveInt = PROMPTS_FORMAT_VERSION
    prompts: dict[str, PromptText] = Field(min_length=1)
    """The prompt of each role."""
    metadata: Json = Field(default_factory=dict)
    """Where the prompts came from. It is for people; no code reads it."""


def read_prompts(source: str | os.PathLike[str]) -> dict[str, str]:
    """Read prompts by role from a YAML or JSON file, a `ROLE.txt` file or a directory of those."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111  unlike Path's, it never raises
    if os.path.isdir(path):  # noqa: PTH112  likewise
        texts = [file for file in sorted(path.iterdir()) if _is_prompt_file(file)]
        if not texts:
            raise ConfigError(f"{path}: this directory has no prompts; name each file ROLE.txt")
        return {file.stem: _read_prompt_file(file) for file in texts}
    if _is_prompt_file(path):
        return {path.stem: _read_prompt_file(path)}
    data = read_document(path)
    is_all_text = all(isinstance(text, str) for text in data.values())
    if is_all_text or not data.keys() & PromptsFile.model_fields.keys():  # roles at the top level
        data = {"prompts": data}
    with config_errors_naming(path):
        check_format_version(data, PROMPTS_FORMAT_VERSION)
        return validate_as(PromptsFile, data).prompts


def write_prompts(
    path: Path, prompts: Mapping[str, str], metadata: Mapping[str, Any] | None = None
) -> None:
    """Write a prompts file: JSON if the name ends in `.json`, and otherwise YAML."""
    data = {"format_version": PROMPTS_FORMAT_VERSION, "prompts": dict(prompts)}
    data |= {"metadata": dict(metadata)} if metadata else {}
    validate_as(PromptsFile, data)
    write_atomically(path, dump_document(data, path))


class _BlockYamlDumper(yaml.SafeDumper):
    """A YAML dumper that writes long strings as literal blocks, which are easy to edit."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = "|" if "\n" in text or len(text) > 80 else None
        # Reading turns these into plain spaces and line ends, unless they are escaped.
        style = '"' if any(mark in text for mark in "\xa0\x85\u2028\u2029") else style
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def write_double_quoted(self, text: str, split: bool = True) -> None:
        self.allow_unicode = False
        super().write_double_quoted(text, split)
        self.allow_unicode = True


_BlockYamlDumper.add_representer(str, _BlockYamlDumper.represent_text)


def dump_document(data: Json, path: Path) -> bytes:
    """Serialize `data` as JSON or YAML, by `path`'s suffix, so that `read_document` round-trips."""
    text = json.dumps(data, indent=2) + "\n"
    if path.suffix.lower() != ".json":
        plain = json.loads(text)
        text = yaml.dump(plain, Dumper=_BlockYamlDumper, sort_keys=False, allow_unicode=True)
    return text.encode()


def _is_prompt_file(path: Path) -> bool:
    return path.suffix.lower() == ".txt" and not path.name.startswith(".")


def _read_prompt_file(path: Path) -> str:
    if not (text := read_text(path, ConfigError).strip()):
        raise ConfigError(f"{path}: the file is empty")
    return text


def list_presets() -> dict[str, Path]:
    """The file of each packaged preset, by name."""
    return {file.stem: file for file in sorted(PRESET_FOLDER.glob("*.yaml"))}


def preset_path(name: str) -> Path | None:
    """The file of the preset called `name`, or None. The `_paper` suffix may be omitted.

    `configs/agent/NAME.yaml` names a preset too, so that upstream OpenVLHarness's commands work in
    any directory.
    """
    path, known = PurePath(name), list_presets()
    if path.parent == CHECKOUT_PRESET_FOLDER and path.suffix == ".yaml":
        return known.get(path.stem)
    return known.get(name) or known.get(f"{name}_paper")
