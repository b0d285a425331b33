"""The LLM judge that some scorers use: its configuration, and a client for it."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import TypeVar

from pydantic import Field

from openvlharness.base.errors import ConfigError, RejectedError, UnavailableError
from openvlharness.base.files import is_file
from openvlharness.base.settings import ConfigSection, NonNegativeInt, PositiveFloat, PositiveInt
from openvlharness.base.text import Json, one_line
from openvlharness.benchmarks.benchmark import UnjudgedError
from openvlharness.builders.models import ConfiguredModels
from openvlharness.config.documents import PRESET_FOLDER, read_document, sanitize_mapping
from openvlharness.config.dotenv import restrict_judge_key
from openvlharness.config.load import ConfigSource
from openvlharness.config.models import find_provider
from openvlharness.config.schema import Config, ModelSection, ServicesSection, TokenPrices
from openvlharness.config.validation import ServerUrl, validate_as
from openvlharness.config.variables import all_variables, expand_variables
from openvlharness.context import Context, SamplingOptions
from openvlharness.models.request_fitting import ManagedModel
from openvlharness.models.types import ChatMessage, ModelRequest
from openvlharness.runtime import Runtime

# These may be unset, which means that there is no judge or that the judge needs no key.
OPTIONAL_JUDGE_VARIABLES = ("${JUDGE_MODEL}", "${JUDGE_API_BASE}", "${JUDGE_API_KEY}")
OPENAI_URL = "https://api.openai.com/"
DEFAULT_JUDGE_TOKENS = 2048
JUDGE_ROLE = "judge"
CHECK_PROMPT = "Reply with OK."
MAX_JUDGE_OUTAGES = 8  # consecutive; then fail fast, or each row would wait out its retries
T = TypeVar("T")


class JudgeConfig(ConfigSection):
    """The judge model's settings, from a `--judge-config` file or the `JUDGE_*` variables."""

    judge_config_version: str = "custom"
    """A label for this configuration, used in the name of the run's folder."""
    model_name: str | None = None
    """The judge model. With no name there is no judge."""
    api_base: ServerUrl | None = None
    """The judge server's base URL. A name with a provider, such as `openai/gpt-5.5`, needs none."""
    key: str | None = Field(None, repr=False)
    """The judge server's API key. The evaluated model's key is never used in its place."""
    nproc: PositiveInt = 4
    """The maximum number of concurrent requests to the judge."""
    retry: NonNegativeInt = 3
    """How many times a failed request is retried."""
    timeout: PositiveFloat = 300
    """The timeout of one request, in seconds."""
    judge_max_tokens: PositiveInt = DEFAULT_JUDGE_TOKENS
    """The maximum length of the judge's reply, in tokens. The default grows if the judge spends
    it all on thinking."""
    judge_prompt: str | None = None
    """Sets the benchmark setting `judge_prompt`, for the benchmarks that have it."""
    score_mode: str | None = None
    """Sets the benchmark setting `score_mode`, for the benchmarks that have it."""
    prices: TokenPrices | None = None
    """The judge's prices per million tokens, in the same form as a model's `prices`."""

    @property
    def benchmark_settings(self) -> Json:
        """The values in this configuration that are passed on to benchmarks as their settings."""
        return self.model_dump(include={"judge_prompt", "score_mode"}, exclude_none=True)

    def model_service(self) -> ModelSection | None:
        """The judge as an entry of `services.models`, or None if no judge is configured."""
        if (name := self.model_name) is None:
            return None
        if self.api_base is None and not find_provider(name):
            raise ConfigError(f"the judge {name} has no address; set JUDGE_API_BASE or api_base")
        key = None if (self.key or "empty").lower() == "empty" else self.key
        if f"{self.api_base}/".lower().startswith(OPENAI_URL):
            key = key or os.environ.get("OPENAI_API_KEY")
        return ModelSection(
            name=name,
            base=self.api_base,
            key=key or ("" if self.api_base else None),  # never the main model's
            timeout=self.timeout,
            retry=self.retry,
            max_tokens=self.judge_max_tokens,
        )


def load_judge_config(source: ConfigSource = None) -> JudgeConfig:
    """Load the judge's configuration from a file, a preset's name or a mapping.

    With no source, the configuration comes from the `JUDGE_*` environment variables.
    """
    if isinstance(source, Mapping):
        data, name = sanitize_mapping(source, "the judge"), "the judge"
    else:
        name = os.fspath(source or "the judge")
        data = read_document(_judge_config_path(name if source else None))
    try:
        variables = all_variables()
        configured = {
            key: value
            for key, value in data.items()
            if value not in OPTIONAL_JUDGE_VARIABLES or variables.get(value[2:-1], "").strip()
        }
        restrict_judge_key(configured)
        config = validate_as(JudgeConfig, expand_variables(configured))
        config.model_service()
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None
    return config


def _judge_config_path(name: str | None) -> Path:
    """Resolve a judge preset's name, or a file's path, to the YAML file to read.

    A bare preset name always means the preset, whatever the current directory holds.
    `configs/NAME.yaml` means the preset too if there is no such file, so that published commands
    work in any directory.
    """
    path = PurePath(name or "judge")
    if name is not None and name != path.stem and is_file(name):
        return Path(name)
    presets = {file.stem: file for file in (PRESET_FOLDER / "judges").glob("*.yaml")}
    stem = path.stem if str(path.parent) in (".", "configs") else ""
    return presets.get(stem) or presets.get(f"judge_{stem}") or Path(path)


class JudgeModel:
    """The client for the judge model, shared by all rows of an evaluation.

    It limits concurrency, and acts as a circuit breaker: after `MAX_JUDGE_OUTAGES` consecutive
    outages, requests fail without being sent.
    """

    def __init__(self, config: JudgeConfig, runtime: Runtime) -> None:
        service = config.model_service()
        assert service is not None
        services = ServicesSection(models={JUDGE_ROLE: service})
        self._model = ConfiguredModels(Config(services=services), runtime, "JUDGE_API_KEY").get()
        if isinstance(self._model, ManagedModel):
            self._model.fixed_output = config.judge_max_tokens != DEFAULT_JUDGE_TOKENS
        self._is_checked = False
        self._semaphore = asyncio.Semaphore(config.nproc)
        self._outages: list[str] = []
        self.name = self._model.name
        self.concurrency = config.nproc
        self.prices = {self.name: config.prices} if config.prices else {}

    async def check(self) -> None:
        """Send one tiny request, so that a wrong name or key is found before any inference."""
        if self._is_checked:
            return
        messages = (ChatMessage("user", (CHECK_PROMPT,), purpose="question"),)
        try:
            request = ModelRequest(messages, role=JUDGE_ROLE, sampling=SamplingOptions(16))
            await self._model.complete(request, Context())
        except UnavailableError as error:
            raise UnavailableError(
                f"the judge cannot be used: {error}; or pass --mode infer, and score the run later"
            ) from None
        except RejectedError:
            pass  # it is there, and a real request may suit it better
        self._is_checked = True

    async def reply(self, request: ModelRequest, context: Context) -> str:
        """The text of the judge's reply. Raises `UnjudgedError` on an outage or a rejection."""
        async with self._semaphore:
            if len(self._outages) >= MAX_JUDGE_OUTAGES:
                raise UnjudgedError(self._outages[-1])
            try:
                reply = await self._model.complete(request, context)
            except UnavailableError as error:
                self._outages.append(f"the judge is unavailable: {error}")
                raise UnjudgedError(self._outages[-1]) from None
            except RejectedError as error:
                raise UnjudgedError(f"the judge refused: {error}") from None
        self._outages.clear()
        return reply.text


@dataclass(frozen=True)
class JudgeSession:
    """The judge as a scorer sees it while grading one row. `context` records the token usage."""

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
        """Send `prompt` to the judge until `read` parses a verdict from the reply.

        Raises `UnjudgedError` if `read` returns None for all `tries` replies.
        """
        messages = (ChatMessage("user", (prompt,), purpose="question"),)
        sampling = SamplingOptions(temperature=temperature)
        request = ModelRequest(messages, role=JUDGE_ROLE, sampling=sampling)
        reply = ""
        for _ in range(tries):
            reply = await self.model.reply(request, self.context)
            if (verdict := read(reply)) is not None:
                return verdict
        last = f"'{one_line(reply, 80)}'" if reply.strip() else "nothing"
        raise UnjudgedError(f"the judge gave no verdict in {tries} tries; it last said {last}")


def build_judge(config: JudgeConfig, runtime: Runtime) -> JudgeModel | None:
    return JudgeModel(config, runtime) if config.model_name else None
