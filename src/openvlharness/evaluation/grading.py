"""Grading answers with a benchmark's scorer, and the configuration and client of the judge
model.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import TypeVar

from pydantic import Field

from openvlharness.base.concurrency import run_concurrently
from openvlharness.base.errors import ConfigError, InputError, RejectedError, UnavailableError
from openvlharness.base.files import is_file
from openvlharness.base.parsing import VERDICT_WORDS
from openvlharness.base.settings import ConfigSection, NonNegativeInt, PositiveFloat, PositiveInt
from openvlharness.base.text import Json, json_hash, one_line
from openvlharness.base.version import __version__
from openvlharness.benchmarks.benchmark import (
    Attempt,
    Benchmark,
    BenchmarkResources,
    Grade,
    UnjudgedError,
)
from openvlharness.benchmarks.rows import Row
from openvlharness.bootstrap.models import ConfiguredModels
from openvlharness.config.documents import PRESET_FOLDER, read_document, sanitize_mapping
from openvlharness.config.dotenv import restrict_judge_key
from openvlharness.config.load import ConfigSource, expand_variables
from openvlharness.config.models import find_provider
from openvlharness.config.schema import Config, ModelSection, ServicesSection, TokenPrices
from openvlharness.config.validation import ServerUrl, validate_as
from openvlharness.config.variables import all_variables
from openvlharness.context import Context, SamplingOptions
from openvlharness.evaluation.store import RowKey, RowVerdict, usage_by_model
from openvlharness.models.types import ChatMessage, ModelRequest
from openvlharness.runtime import Runtime

# Unset, these mean that there is no judge, or that it needs no key.
OPTIONAL_JUDGE_VARIABLES = ("${JUDGE_MODEL}", "${JUDGE_API_BASE}", "${JUDGE_API_KEY}")
OPENAI_URL = "https://api.openai.com/"
JUDGE_SNAPSHOTS = {"gpt-4o": "gpt-4o-2024-05-13"}  # what published scores were judged by


class JudgeConfig(ConfigSection):
    judge_config_version: str = "custom"
    model_name: str | None = None
    api_base: ServerUrl | None = None
    key: str | None = Field(None, repr=False)
    nproc: PositiveInt = 4
    retry: NonNegativeInt = 3
    timeout: PositiveFloat = 300
    judge_max_tokens: PositiveInt = 2048
    judge_prompt: str | None = None
    score_mode: str | None = None
    prices: TokenPrices | None = None

    @property
    def benchmark_settings(self) -> Json:
        """The keys that are really settings of benchmarks."""
        return self.model_dump(include={"judge_prompt", "score_mode"}, exclude_none=True)

    def model_service(self) -> ModelSection | None:
        if (name := self.model_name) is None:
            return None
        if self.api_base is None and not find_provider(name):
            raise ConfigError(f"the judge {name} has no address; set JUDGE_API_BASE or api_base")
        key = None if (self.key or "empty").lower() == "empty" else self.key
        if f"{self.api_base}/".lower().startswith(OPENAI_URL):
            key = key or os.environ.get("OPENAI_API_KEY")
        return ModelSection(
            name=JUDGE_SNAPSHOTS.get(name, name),
            base=self.api_base,
            key=key or ("" if self.api_base else None),  # never the main model's
            timeout=self.timeout,
            retry=self.retry,
            max_tokens=self.judge_max_tokens,
        )


def load_judge_config(source: ConfigSource = None) -> JudgeConfig:
    """A file, a preset or a dictionary. With none of them, the environment decides."""
    if isinstance(source, Mapping):
        data, name = sanitize_mapping(source, "the judge"), "the judge"
    else:
        name = os.fspath(source or "the judge")
        data = read_document(_judge_config_path(name if source else None))
    try:
        variables = all_variables()
        given = {
            key: value
            for key, value in data.items()
            if value not in OPTIONAL_JUDGE_VARIABLES or variables.get(value[2:-1], "").strip()
        }
        restrict_judge_key(given)
        config = validate_as(JudgeConfig, expand_variables(given))
        config.model_service()
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None
    return config


def _judge_config_path(name: str | None) -> Path:
    """A checkout's path names a preset too, so that published commands work in any folder.

    A preset's bare name means the preset, whatever the current folder holds.
    """
    path = PurePath(name or "judge")
    if name is not None and name != path.stem and is_file(name):
        return Path(name)
    presets = {file.stem: file for file in (PRESET_FOLDER / "judges").glob("*.yaml")}
    stem = path.stem if str(path.parent) in (".", "configs") else ""
    return presets.get(stem) or presets.get(f"judge_{stem}") or Path(path)


T = TypeVar("T")
JUDGE_ROLE = "judge"
MAX_JUDGE_OUTAGES = 8  # in a row: every further row would wait through all its retries


class JudgeModel:
    """Shared by all rows. Each asks through its own `Hearing`."""

    def __init__(self, config: JudgeConfig, runtime: Runtime) -> None:
        service = config.model_service()
        assert service is not None
        services = ServicesSection(models={JUDGE_ROLE: service})
        self._model = ConfiguredModels(Config(services=services), runtime).get()
        self._semaphore = asyncio.Semaphore(config.nproc)
        self._outages: list[str] = []
        self.name = self._model.name
        self.concurrency = config.nproc
        self.prices = {self.name: config.prices} if config.prices else {}

    async def reply(self, request: ModelRequest, context: Context) -> str:
        async with self._semaphore:
            if len(self._outages) >= MAX_JUDGE_OUTAGES:
                raise UnjudgedError(self._outages[-1])
            try:
                reply = await self._model.complete(request, context)
            except UnavailableError as error:
                cause = str(error).replace("services.models.judge.key", "JUDGE_API_KEY")
                self._outages.append(f"the judge is unavailable: {cause}")
                raise UnjudgedError(self._outages[-1]) from None
            except RejectedError as error:
                raise UnjudgedError(f"the judge refused: {error}") from None
        self._outages.clear()
        return reply.text


@dataclass(frozen=True)
class JudgeSession:
    """The judge for one row. What it spends is recorded in `context`."""

    model: JudgeModel
    context: Context = field(default_factory=Context)

    async def ask(
        self,
        prompt: str,
        read: Callable[[str], T | None],
        *,
        tries: int = 3,
        temperature: float = 0,
    ) -> T:
        messages = (ChatMessage("user", (prompt,), purpose="question"),)
        request = ModelRequest(
            messages, role=JUDGE_ROLE, sampling=SamplingOptions(temperature=temperature)
        )
        reply = ""
        for _ in range(tries):
            reply = await self.model.reply(request, self.context)
            if (verdict := read(reply)) is not None:
                return verdict
        said = f"'{one_line(reply, 80)}'" if reply.strip() else "nothing"
        raise UnjudgedError(f"the judge gave no verdict in {tries} tries; it last said {said}")


def build_judge(config: JudgeConfig, runtime: Runtime) -> JudgeModel | None:
    return JudgeModel(config, runtime) if config.model_name else None


def build_resources(config: Config, runtime: Runtime) -> BenchmarkResources:
    unconfined = config.services.tools.python_executor_local.unconfined
    allowed = config.evaluation.allow_code or unconfined
    return BenchmarkResources(runtime, allow_code=allowed, unconfined_code=unconfined)


class RowGrader:
    """Making one raises `ConfigError` if the benchmark cannot be scored with what there is."""

    def __init__(
        self, benchmark: Benchmark, resources: BenchmarkResources, judge: JudgeModel | None = None
    ) -> None:
        if (scorer := benchmark.scorer) is None:
            raise ConfigError(f"{benchmark.name} has no answers to score against")
        if scorer.judge == "required" and judge is None:
            raise ConfigError(
                f"{benchmark.name} needs a judge; set JUDGE_MODEL and JUDGE_API_BASE, "
                "or give --judge-config"
            )
        if scorer.runs_code and not resources.allow_code:
            raise ConfigError(
                f"scoring {benchmark.name} runs model-written code in the sandbox; "
                "add --allow-code to agree"
            )
        self.scorer = scorer
        self.judge = None if scorer.judge == "never" else judge
        self.concurrency = self.judge.concurrency if self.judge else os.cpu_count() or 1
        self._resources = resources
        authority = self.judge.name if self.judge else __version__
        kind = f"{scorer.id} {scorer.metric} {scorer.identity}"
        self._identity = json_hash([kind, authority, benchmark.settings.model_dump(mode="json")])

    def fingerprint(self, digest: str, attempt: Attempt) -> str:
        """`digest` is the row's."""
        said = [attempt.text, attempt.artefact, attempt.detections]
        if self.judge and VERDICT_WORDS.search(attempt.text):
            # 0.1.0 could take these words for the judge's own, so its verdict is not reused.
            said.append("own verdict")
        return json_hash([self._identity, digest, said])[:24]

    def can_reuse(self, verdict: RowVerdict) -> bool:
        """Whether it cost a judge's call or a run of code. A rule is always applied again, since
        it may have been corrected."""
        return not verdict.unjudged and (bool(verdict.usage) or self.scorer.runs_code)

    async def grade(
        self, row: Row, attempt: Attempt, key: RowKey, fingerprint: str = ""
    ) -> RowVerdict:
        """A failure of the judge, or a row that cannot be scored, gives an unjudged verdict."""
        hearing = JudgeSession(self.judge) if self.judge else None
        resources = replace(self._resources, judge=hearing)
        try:
            grade, unjudged = await self.scorer.grade(row, attempt, resources), False
        except ConfigError:
            raise
        except (UnjudgedError, UnavailableError, InputError) as error:
            grade, unjudged = Grade(0.0, str(error)), True
        spent = usage_by_model(hearing.context.trajectory) if hearing else {}
        return RowVerdict(key.id, key.repeat, fingerprint, grade, unjudged, spent)

    async def grade_all(self, answered: Sequence[tuple[Row, Attempt]]) -> list[RowVerdict]:
        """In the same order."""
        verdicts: dict[int, RowVerdict] = {}

        async def grade(position: int) -> None:
            row, attempt = answered[position]
            verdicts[position] = await self.grade(row, attempt, RowKey(row.id))

        await run_concurrently(range(len(answered)), grade, self.concurrency)
        return [verdicts[position] for position in range(len(answered))]
