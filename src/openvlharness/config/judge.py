"""The judge's configuration, in OpenVLHarness's format."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path, PurePath

from pydantic import Field

from openvlharness.base.errors import ConfigError
from openvlharness.base.files import is_file
from openvlharness.base.text import Json
from openvlharness.config.documents import plain_copy, read_document
from openvlharness.config.dotenv_config import restrict_judge_key
from openvlharness.config.evaluation import Prices
from openvlharness.config.load import ConfigSource, expanded
from openvlharness.config.models import provider_of
from openvlharness.config.presets import FOLDER
from openvlharness.config.schema import ModelService
from openvlharness.config.section import Count, Positive, Section, ServerUrl, Whole
from openvlharness.config.validation import validated
from openvlharness.config.variables import all_variables

# Unset, these mean that there is no judge, or that it needs no key.
OPTIONAL_VARIABLES = ("${JUDGE_MODEL}", "${JUDGE_API_BASE}", "${JUDGE_API_KEY}")
OPENAI_URL = "https://api.openai.com/"
SNAPSHOTS = {"gpt-4o": "gpt-4o-2024-05-13"}  # what published scores were judged by


class JudgeConfig(Section):
    judge_config_version: str = "custom"
    model_name: str | None = None
    api_base: ServerUrl | None = None
    key: str | None = Field(None, repr=False)
    nproc: Count = 4
    retry: Whole = 3
    timeout: Positive = 300
    judge_max_tokens: Count = 2048
    judge_prompt: str | None = None
    score_mode: str | None = None
    prices: Prices | None = None

    @property
    def settings(self) -> Json:
        """The keys that are really settings of benchmarks."""
        return self.model_dump(include={"judge_prompt", "score_mode"}, exclude_none=True)

    def service(self) -> ModelService | None:
        if (name := self.model_name) is None:
            return None
        if self.api_base is None and not provider_of(name):
            raise ConfigError(f"the judge {name} has no address; set JUDGE_API_BASE or api_base")
        key = None if (self.key or "empty").lower() == "empty" else self.key
        if f"{self.api_base}/".lower().startswith(OPENAI_URL):
            key = key or os.environ.get("OPENAI_API_KEY")
        return ModelService(
            name=SNAPSHOTS.get(name, name),
            base=self.api_base,
            key=key or ("" if self.api_base else None),  # never the main model's
            timeout=self.timeout,
            retry=self.retry,
            max_tokens=self.judge_max_tokens,
        )


def load_judge_config(source: ConfigSource = None) -> JudgeConfig:
    """A file, a preset or a dictionary. With none of them, the environment decides."""
    if isinstance(source, Mapping):
        data, name = plain_copy(source, "the judge"), "the judge"
    else:
        name = os.fspath(source or "the judge")
        data = read_document(_file_named(name if source else None))
    try:
        variables = all_variables()
        given = {
            key: value
            for key, value in data.items()
            if value not in OPTIONAL_VARIABLES or variables.get(value[2:-1], "").strip()
        }
        restrict_judge_key(given)
        config = validated(JudgeConfig, expanded(given))
        config.service()
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None
    return config


def _file_named(name: str | None) -> Path:
    """A checkout's path names a preset too, so that published commands work in any folder.

    A preset's bare name means the preset, whatever the current folder holds.
    """
    path = PurePath(name or "judge")
    if name is not None and name != path.stem and is_file(name):
        return Path(name)
    presets = {file.stem: file for file in (FOLDER / "judges").glob("*.yaml")}
    stem = path.stem if str(path.parent) in (".", "configs") else ""
    return presets.get(stem) or presets.get(f"judge_{stem}") or Path(path)
