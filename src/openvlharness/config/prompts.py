"""Prompts by role, as `--prompts` reads them and optimizers write them. This is a stored format."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BeforeValidator, Field

from openvlharness.base.errors import ConfigError
from openvlharness.base.files import read_text, write_atomically
from openvlharness.base.text import Json
from openvlharness.config.documents import read_document
from openvlharness.config.section import Count, Section
from openvlharness.config.validation import check_version, validated

FORMAT_VERSION = 1


def _not_blank(prompt: object) -> object:
    if prompt is None or (isinstance(prompt, str) and not prompt.strip()):
        raise ValueError("the prompt is empty")
    return prompt


Prompt = Annotated[str, BeforeValidator(_not_blank)]


class PromptsFile(Section):
    """`metadata` says where the prompts came from. Nothing reads it."""

    format_version: Count = FORMAT_VERSION
    prompts: dict[str, Prompt] = Field(min_length=1)
    metadata: Json = Field(default_factory=dict)


def read_prompts(source: str | os.PathLike[str]) -> dict[str, str]:
    """From a prompts file in YAML or JSON, a folder of `<role>.txt`, or one such file."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111  this one never raises
    if os.path.isdir(path):  # noqa: PTH112  nor does this
        texts = [file for file in sorted(path.iterdir()) if _is_text(file)]
        if not texts:
            raise ConfigError(f"{path}: this folder has no prompts; name each file ROLE.txt")
        return {file.stem: _text_prompt(file) for file in texts}
    if _is_text(path):
        return {path.stem: _text_prompt(path)}
    data = read_document(path)
    if _has_bare_roles(data):
        data = {"prompts": data}
    try:
        check_version(data, FORMAT_VERSION)
        return validated(PromptsFile, data).prompts
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _has_bare_roles(data: Json) -> bool:
    """Whether the roles stand at the top level, as people write them."""
    all_text = all(isinstance(text, str) for text in data.values())
    return all_text or not data.keys() & PromptsFile.model_fields.keys()


def write_prompts(
    path: Path, prompts: Mapping[str, str], metadata: Mapping[str, Any] | None = None
) -> None:
    """As JSON if the name ends in .json, and otherwise as YAML."""
    data = {"format_version": FORMAT_VERSION, "prompts": dict(prompts)}
    data |= {"metadata": dict(metadata)} if metadata else {}
    validated(PromptsFile, data)
    write_atomically(path, written_document(data, path))


class _Dumper(yaml.SafeDumper):
    """Writes paragraphs as blocks, which people can edit."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = "|" if "\n" in text or len(text) > 80 else None
        # Reading turns these into plain spaces and line ends, unless they are escaped.
        style = '"' if any(mark in text for mark in "\xa0\x85\u2028\u2029") else style
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def write_double_quoted(self, text: str, split: bool = True) -> None:
        self.allow_unicode = False
        super().write_double_quoted(text, split)
        self.allow_unicode = True


_Dumper.add_representer(str, _Dumper.represent_text)


def written_document(data: Json, path: Path) -> bytes:
    """What `read_document` reads back unchanged from a file of that name."""
    text = json.dumps(data, indent=2) + "\n"
    if path.suffix.lower() != ".json":
        text = yaml.dump(json.loads(text), Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    return text.encode()


def _is_text(path: Path) -> bool:
    return path.suffix.lower() == ".txt" and not path.name.startswith(".")


def _text_prompt(path: Path) -> str:
    if not (text := read_text(path, ConfigError).strip()):
        raise ConfigError(f"{path}: the file is empty")
    return text
