"""The configuration schema: upstream OpenVLHarness's YAML format with every part optional, plus
this project's own sections.

The docstring under each field is its entry in docs/reference/configuration.md.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from openvlharness.agents.code.settings import CodeSection
from openvlharness.agents.settings import AgentSection
from openvlharness.base.settings import (
    ConfigSection,
    FiniteFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SamplingSection,
)
from openvlharness.config.team import TeamSection
from openvlharness.config.tools import (
    CameraToolSection,
    DepthToolSection,
    GroundingToolSection,
    ImageSearchToolSection,
    OcrToolSection,
    SpeechToolSection,
    TextSearchToolSection,
    VisionBackendsSection,
    WebBackendsSection,
    WebVisitToolSection,
    ZoomToolSection,
)
from openvlharness.config.validation import Device, ServerUrls, WorkerUrl
from openvlharness.media.video_settings import VideoSettings

CONFIG_FORMAT_VERSION = 1

NameList = Annotated[
    tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str | int) else v)
]
Price = Annotated[FiniteFloat, Field(ge=0)]
RouterGroup = Literal["sam3", "dino", "ocr", "depth", "search", "webpage", "coding"]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
MemoryModuleName = Literal["image", "tool_context", "url"]
MEMORY_MODULES: tuple[MemoryModuleName, ...] = get_args(MemoryModuleName)


class TokenPrices(ConfigSection):
    """A model's prices per million tokens, in any one currency, for computing a run's cost."""

    input: Price
    """The price of input tokens."""
    output: Price
    """The price of output tokens."""
    cached_input: Price | None = None
    """The price of cached input tokens. Default: the same as `input`."""


class RowSelection(ConfigSection):
    """Filters that choose which rows of a dataset to run, applied in the order of the fields."""

    ids: NameList = ()
    """Exactly these rows. It overrides every other choice of rows."""
    split: str | None = None
    """Only this split, or `all`. Default: the split that the benchmark is evaluated on."""
    category: NameList = ()
    """Only rows of these categories."""
    offset: NonNegativeInt = 0
    """The number of rows to skip."""
    num_examples: PositiveInt | None = None
    """Only the first N of the remaining rows."""
    shuffle: bool = False
    """Whether those N rows are drawn at random."""
    draw: Literal["sample", "shuffle"] = "sample"
    """How they are drawn: as by upstream OpenVLHarness (`sample`) or by SpatialClaw (`shuffle`)."""
    seed: int = 42
    """The random seed of that draw."""
    sample_filter: Literal["all", "image_only", "text_only"] = "all"
    """Of the chosen rows, keep only those with images, or only those without."""


class EvaluationSection(RowSelection):
    """Settings of an evaluation run. Each is also a flag of `ovl eval`, and a keyword of
    `evaluate()`.
    """

    data: NameList = ()
    """Benchmarks, tables of your own or a directory of files, run in order."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """Settings of the benchmark, such as `tolerance`. The flag is `--set`."""
    scorer: str | None = None
    """One scorer for all rows of your own data. Default: chosen by each row's answer."""
    question: str | None = None
    """The question for each file of a directory, or for rows that have none."""
    answer_schema: str | None = Field(None, alias="schema")
    """A JSON Schema file that every answer must be valid under."""
    fields: str | None = None
    """The fields to extract from each file, such as `merchant,date:date,total:money`."""
    judge_config: str | None = None
    """A judge's YAML file or preset. Default: `JUDGE_MODEL` and `JUDGE_API_BASE`."""
    allow_code: bool = False
    """Whether scoring may run a prediction's or a dataset's code, in the sandbox."""

    repeats: Annotated[PositiveInt, Field(le=1000)] = 1
    """How often each row is run. The summary has the mean and the standard deviation."""
    num_proc: Annotated[PositiveInt, Field(le=4096)] = 4
    """The number of rows that run concurrently. On a cluster, it defaults to the workers' threads.
    """
    max_cost: PositiveFloat | None = None
    """The cost at which the run stops. It needs the model's `prices`."""
    max_total_tokens: PositiveInt | None = None
    """The number of tokens at which the run stops. Rows in flight still finish."""
    scheduler: str | None = None
    """The address of a Dask cluster to run the rows on."""
    workers: Annotated[PositiveInt, Field(le=256)] | None = None
    """The number of Dask workers to start on this machine."""

    work_dir: str = "outputs"
    """The directory for runs."""
    run_tag: str = "default"
    """The suffix of a new run's name."""
    save_html: NonNegativeInt | Literal["all"] = 0
    """The number of rows, from the first, that get an HTML report."""
    save_images: Literal["files", "base64", "none"] = "files"
    """How saved trajectories hold their images. With `none`, the run's store has none either."""
    save_raw_trace: bool = False
    """Whether to write each row's last exchange as decoded from vLLM's token ids. It works only
    with `qwen3-vl-8b-instruct`.
    """
    incremental_json: bool = False
    """Whether to append a line to `MODEL_incremental.jsonl` as each row finishes."""


class MemoryModuleSection(ConfigSection):
    """One part of the working memory."""

    name: MemoryModuleName
    """What the module gives handles to: images, stored tool results or web pages."""
    webpage_env_update_limit: PositiveInt | None = 20
    """For `url`: the maximum number of pages that an Environment Update lists. `null` lists all."""

    @model_validator(mode="after")
    def _check_url_limit(self) -> Self:
        if self.name != "url" and "webpage_env_update_limit" in self.model_fields_set:
            raise ValueError("only the url module takes webpage_env_update_limit")
        return self


class MemorySection(ConfigSection):
    """The working memory, which holds a question's images, tool results and web pages."""

    modules: tuple[MemoryModuleSection, ...] = Field(
        default_factory=lambda: tuple(MemoryModuleSection(name=name) for name in MEMORY_MODULES)
    )
    """The `image` module, then optionally `tool_context`, then optionally `url`."""
    emit_policy: Literal["always", "on_change"] = "always"
    """When the model gets an Environment Update that lists the memory: after the question and each
    successful turn, or only when the memory has changed.
    """
    details: bool = True
    """Whether updates and tool results give sizes, files, pages, scores and each crop's origin."""

    @field_validator("modules")
    @classmethod
    def _check_order(cls, modules: Sequence[MemoryModuleSection]) -> Sequence[MemoryModuleSection]:
        names = [module.name for module in modules]
        if names != [name for name in MEMORY_MODULES if name in ("image", *names)]:
            raise ValueError(
                "list image, then optionally tool_context, then optionally url, once each"
            )
        return modules


class CodingToolSection(ConfigSection):
    """The tool that has a model write a Python script, and runs it in the sandbox."""

    generator: Literal["python_coding_agent"] = "python_coding_agent"
    """The entry of `services.tools` that writes the script."""
    executor: Literal["python_executor_local"] = "python_executor_local"
    """The entry of `services.tools` that runs the script."""
    repair: bool = True
    """Whether a script that fails is repaired and run once more."""


class ToolsSection(ConfigSection):
    """The enabled tools and their settings. A tool that is absent is off; a bare key enables it."""

    grounding: GroundingToolSection | None = None
    ocr: OcrToolSection | None = None
    depth: DepthToolSection | None = None
    camera_pose: CameraToolSection | None = None
    zoom: ZoomToolSection | None = None
    speech: SpeechToolSection | None = None
    text_search: TextSearchToolSection | None = None
    image_search: ImageSearchToolSection | None = None
    web_visit: WebVisitToolSection | None = None
    coding: CodingToolSection | None = None

    @classmethod
    def section_class(cls, tool: str) -> type[ConfigSection] | None:
        """The class of a built-in tool's section, or None for any other name."""
        field = cls.model_fields.get(tool)
        return get_args(field.annotation)[0] if field else None


def _require_paper_registry(registries: tuple[str, ...]) -> tuple[str, ...]:
    if "paper" not in registries:
        raise ValueError("must include paper")
    return registries


class CapabilitiesSection(ConfigSection):
    """The tools that the agent is offered."""

    registries: Annotated[
        tuple[Literal["paper", "extensions"], ...], AfterValidator(_require_paper_registry)
    ] = ("paper", "extensions")
    """Upstream OpenVLHarness's tool registries. It must hold `paper`, and `extensions` for
    `grounding_dino`.
    """
    tools: ToolsSection | None = None
    """The enabled tools. Default: the installed tools that stay on this machine, and `also`."""
    plugins: tuple[str, ...] = ()
    """Further tools, from the `openvlharness.tools` entry points of installed packages."""
    also: tuple[Literal["text_search", "image_search", "web_visit"], ...] = ()
    """Web tools to add to the default tools, if `tools` is not set."""


class RouterClientSection(ConfigSection):
    """The connection to a router, which runs the tools' backends in place of this process."""

    base_url: WorkerUrl
    """The router's URL."""
    key: str | None = Field(None, repr=False)
    """The router's bearer token. Default: `OVL_SERVER_TOKEN`."""
    timeout_seconds: PositiveFloat = 600
    """The timeout of one call, and the longest wait for room in a full queue."""
    retry: NonNegativeInt = 8
    """The number of retries after a broken connection, a timeout, or status 408, 429, 500 or 502 to
    504. A reply with a result envelope is never retried.
    """


class RouterServerSection(ConfigSection):
    """Settings of `ovl serve router`."""

    host: str = "127.0.0.1"
    """The address to listen on. `--host` overrides it."""
    port: Annotated[NonNegativeInt, Field(le=65535)] = 8101
    """The port to listen on; 0 picks a free one. `--port` overrides it."""
    registration: Literal["configured_only"] = "configured_only"
    """Upstream OpenVLHarness's key. Only the configured tools are served."""
    limits: dict[RouterGroup, PositiveInt] = Field(default_factory=dict)
    """The maximum concurrent calls of each backend group. Defaults: `sam3` 1, `dino` 2, `ocr` 10,
    `depth` 1, `search` 4, `webpage` 8, `coding` 10. `dino` has every detector but SAM 3, and
    `depth` has the camera tool too.
    """
    max_waiting: NonNegativeInt = 64
    """The maximum number of queued calls in each group. Further calls get status 503."""


class CodeGeneratorSection(ConfigSection):
    """The model call that writes the coding tool's scripts."""

    model_service: str | None = None
    """The entry of `services.models` that writes them. Default: the agent's model."""
    context: Literal["fresh"] = "fresh"
    """Upstream OpenVLHarness's key. Each script is written in a new conversation."""
    generation: Literal["fixed", "inherit"] = "fixed"
    """`fixed` samples up to 4,096 tokens at temperature 0, and `inherit` as the model's entry says.
    """


class CodeExecutorSection(ConfigSection):
    """The sandbox that runs the coding tool's scripts."""

    transport: Literal["local"] = "local"
    """Upstream OpenVLHarness's key. Scripts always run on the agent's machine."""
    timeout_seconds: PositiveFloat = 30
    """The time limit of a script."""
    memory_megabytes: PositiveInt = 2048
    """The memory limit of a script."""
    unconfined: bool = False
    """Whether all model-written code runs with no sandbox, as with `--unconfined-code`."""


class BackendsSection(VisionBackendsSection, WebBackendsSection):
    """The settings of each backend. The entries of backends that no tool selects are ignored."""

    python_coding_agent: CodeGeneratorSection = Field(default_factory=CodeGeneratorSection)
    python_executor_local: CodeExecutorSection = Field(default_factory=CodeExecutorSection)


class DiscoverySection(ConfigSection):
    """Service discovery through a file that lists a model's running servers."""

    file: Annotated[str, Field(pattern=r"^[^\x00]+$")]
    """The `serve.json` file. It is read again every 15 s."""
    wait_seconds: Annotated[FiniteFloat, Field(ge=0)] = 0
    """How long a request waits while no server is up."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: object) -> object:
        return {"file": value} if isinstance(value, str) else value


class ModelSection(SamplingSection):
    """One model: where it runs and how it samples.

    A sampling parameter that is unset is left to the server, except `max_tokens`, which comes from
    the profile. Setting one that the model does not take is an error.
    """

    alias: str | None = None
    """In place of `name`: a registered model (`ovl list models`), or one that `profile` defines. It
    needs `base` or `discovery`.
    """
    name: str | None = None
    """A served name, `PROVIDER/NAME`, a Hugging Face model or a directory. Default: the local model
    for this hardware.
    """
    base: ServerUrls | None = None
    """The server's URL: bare, ending in `/v1`, or the full endpoint. Several, as a list or with
    commas, are load-balanced. With none, the model is hosted or runs in this process.
    """
    discovery: DiscoverySection | None = None
    """In place of `base`: a `serve.json` that lists the servers, as its path or as a section."""
    key: str | None = Field(None, repr=False)
    """The API key. Default: a hosted provider's variable, or `MODEL_API_KEY` for the agent's own
    model. An empty string, `empty` and `none` send no key.
    """
    timeout: PositiveFloat = 600
    """The timeout of one request, in seconds."""
    retry: NonNegativeInt | None = None
    """The number of retries of a failed request. Default: 8 for the agent's model, 2 for others."""
    device: Device = "auto"
    """Where an in-process model runs: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`."""
    profile: dict[str, Any] = Field(default_factory=dict)
    """Fields of the model profile to override. Its `family` key starts from the profile of `qwen`,
    `gpt`, `kimi`, `claude`, `gemini`, `openrouter` or `ollama`.
    """
    prices: TokenPrices | None = None
    """The model's prices, for a run's cost."""

    reasoning_effort: ReasoningEffort | None = None
    """How much a reasoning model thinks before it replies."""
    service_tier: Literal["auto", "default", "flex", "priority"] | None = None
    """OpenAI's processing tier."""
    return_token_ids: bool | None = None
    """Whether vLLM returns token ids, for raw traces. Only for `qwen3-vl-8b-instruct`."""


class ServicesSection(ConfigSection):
    """Where models and tool backends run.

    A backend runs in this process, unless `client` names a router or the backend has a
    `server_url`.
    """

    client: RouterClientSection | None = None
    server: RouterServerSection = Field(default_factory=RouterServerSection)
    tools: BackendsSection = Field(default_factory=BackendsSection)
    models: dict[str, ModelSection] = Field(default_factory=dict)
    """The models, under names of your choice that `model_service` keys refer to."""


class CacheSection(ConfigSection):
    """The on-disk cache of tool results. Model replies are never cached."""

    mode: Literal["on", "off", "replay"] = "on"
    """`off` neither reads nor writes. `replay` runs no backend and lets nothing expire, so an
    uncached call fails. `cache: MODE` is short for this key.
    """
    folder: Annotated[str, Field(pattern=r"^[^\x00]*$")] | None = None
    """The cache's directory. Default: `OVL_CACHE_DIR`, else `openvlharness/results` in the
    platform's cache directory (`~/.cache` on Linux).
    """
    max_megabytes: PositiveInt = 2048
    """The size limit, beyond which the least recently used entries are evicted. An entry over a
    tenth of it is not cached.
    """
    expiry_hours: PositiveFloat = 24
    """How long web results and the results of workers stay valid."""

    @field_validator("mode", mode="before")
    @classmethod
    def _bool_to_mode(cls, mode: object) -> object:
        """Accept true and false, which other YAML parsers make of a bare `on` and `off`."""
        return ("on" if mode else "off") if isinstance(mode, bool) else mode


class Config(ConfigSection):
    """A complete configuration of a solver, its services and its evaluation."""

    format_version: PositiveInt = CONFIG_FORMAT_VERSION
    """The version of the configuration format."""
    agent_name: Literal["MainAgent"] = "MainAgent"
    """Upstream OpenVLHarness's name for its one agent."""
    agent_config_version: str | None = None
    """A label of your own, which appears in the names of runs. With `paper_v1`, the settings
    that upstream OpenVLHarness does not have default to its behaviour."""
    agent: AgentSection = Field(default_factory=AgentSection)
    code: CodeSection = Field(default_factory=CodeSection)
    video: VideoSettings = Field(default_factory=VideoSettings)
    team: TeamSection = Field(default_factory=TeamSection)
    memory: MemorySection = Field(default_factory=MemorySection)
    capabilities: CapabilitiesSection = Field(default_factory=CapabilitiesSection)
    services: ServicesSection = Field(default_factory=ServicesSection)
    cache: CacheSection = Field(default_factory=CacheSection)
    evaluation: EvaluationSection = Field(default_factory=EvaluationSection)

    @property
    def main_model(self) -> str:
        """The key of the agent's own model in `services.models`."""
        return self.agent.model_service or next(iter(self.services.models))

    def without_router(self) -> Config:
        """A copy without `services.client`, for the process of the router itself."""
        services = self.services.model_copy(update={"client": None})
        return self.model_copy(update={"services": services})

    def without_cache(self) -> Config:
        return self.model_copy(update={"cache": CacheSection(mode="off")})
