"""The configuration schema: OpenVLHarness's YAML format with every part optional, plus this
project's sections.
"""

from __future__ import annotations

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
    TextSearchToolSection,
    VisionBackendsSection,
    WebBackendsSection,
    WebVisitToolSection,
    ZoomToolSection,
)
from openvlharness.config.validation import Device, ServerUrls, WorkerUrl
from openvlharness.media.video_settings import VideoSettings

NameList = Annotated[
    tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str | int) else v)
]
Price = Annotated[FiniteFloat, Field(ge=0)]


class TokenPrices(ConfigSection):
    """For a million tokens, in any one currency. Cached input costs as much as other input."""

    input: Price
    output: Price
    cached_input: Price | None = None


class RowSelection(ConfigSection):
    """Which rows to run. `draw` is how `shuffle` picks them: each system has its own way."""

    ids: NameList = ()
    split: str | None = None
    category: NameList = ()
    offset: NonNegativeInt = 0
    num_examples: PositiveInt | None = None
    shuffle: bool = False
    draw: Literal["sample", "shuffle"] = "sample"
    seed: int = 42
    sample_filter: Literal["all", "image_only", "text_only"] = "all"


class EvaluationSection(RowSelection):
    data: NameList = ()
    settings: dict[str, Any] = Field(default_factory=dict)
    scorer: str | None = None
    question: str | None = None
    answer_schema: str | None = Field(None, alias="schema")
    judge_config: str | None = None
    allow_code: bool = False

    repeats: Annotated[PositiveInt, Field(le=1000)] = 1
    num_proc: Annotated[PositiveInt, Field(le=4096)] = 4
    max_cost: PositiveFloat | None = None
    max_total_tokens: PositiveInt | None = None
    scheduler: str | None = None
    workers: Annotated[PositiveInt, Field(le=256)] | None = None

    work_dir: str = "outputs"
    run_tag: str = "default"
    save_html: NonNegativeInt | Literal["all"] = 0
    save_images: Literal["files", "base64", "none"] = "files"
    save_raw_trace: bool = False
    incremental_json: bool = False


CONFIG_FORMAT_VERSION = 1


class MemoryModuleSection(ConfigSection):
    name: Literal["image", "tool_context", "url"]
    webpage_env_update_limit: PositiveInt | None = 20

    @model_validator(mode="after")
    def _check_url_limit(self) -> Self:
        if self.name != "url" and "webpage_env_update_limit" in self.model_fields_set:
            raise ValueError("only the url module takes webpage_env_update_limit")
        return self


def _check_module_order(
    modules: tuple[MemoryModuleSection, ...],
) -> tuple[MemoryModuleSection, ...]:
    names = [module.name for module in modules]
    if names != [name for name in ("image", "tool_context", "url") if name in ("image", *names)]:
        raise ValueError("list image, then optionally tool_context, then optionally url, once each")
    return modules


class MemorySection(ConfigSection):
    modules: Annotated[tuple[MemoryModuleSection, ...], AfterValidator(_check_module_order)] = (
        Field(
            default_factory=lambda: (
                MemoryModuleSection(name="image"),
                MemoryModuleSection(name="tool_context"),
                MemoryModuleSection(name="url"),
            )
        )
    )
    emit_policy: Literal["always", "on_change"] = "always"


class CodingToolSection(ConfigSection):
    generator: Literal["python_coding_agent"] = "python_coding_agent"
    executor: Literal["python_executor_local"] = "python_executor_local"
    repair: bool = True


class ToolsSection(ConfigSection):
    """A tool that is absent is off."""

    grounding: GroundingToolSection | None = None
    ocr: OcrToolSection | None = None
    depth: DepthToolSection | None = None
    camera_pose: CameraToolSection | None = None
    zoom: ZoomToolSection | None = None
    text_search: TextSearchToolSection | None = None
    image_search: ImageSearchToolSection | None = None
    web_visit: WebVisitToolSection | None = None
    coding: CodingToolSection | None = None

    @classmethod
    def section_class(cls, tool: str) -> type[ConfigSection] | None:
        field = cls.model_fields.get(tool)
        return get_args(field.annotation)[0] if field else None


def _require_paper_registry(registries: tuple[str, ...]) -> tuple[str, ...]:
    if "paper" not in registries:
        raise ValueError("must include paper")
    return registries


class CapabilitiesSection(ConfigSection):
    """With no `tools`, they are the installed ones that stay on this machine, and `also`."""

    registries: Annotated[
        tuple[Literal["paper", "extensions"], ...], AfterValidator(_require_paper_registry)
    ] = ("paper", "extensions")
    tools: ToolsSection | None = None
    plugins: tuple[str, ...] = ()
    also: tuple[Literal["text_search", "image_search", "web_visit"], ...] = ()


class RouterClientSection(ConfigSection):
    """`key` is the router's token."""

    base_url: WorkerUrl
    key: str | None = Field(None, repr=False)
    timeout_seconds: PositiveFloat = 600
    retry: NonNegativeInt = 8


RouterGroup = Literal["sam3", "dino", "ocr", "depth", "search", "webpage", "coding"]


class RouterServerSection(ConfigSection):
    host: str = "127.0.0.1"
    port: Annotated[NonNegativeInt, Field(le=65535)] = 8101
    registration: Literal["configured_only"] = "configured_only"
    limits: dict[RouterGroup, PositiveInt] = Field(default_factory=dict)
    max_waiting: NonNegativeInt = 64


class CodeGeneratorSection(ConfigSection):
    model_service: str | None = None
    context: Literal["fresh"] = "fresh"
    generation: Literal["fixed", "inherit"] = "fixed"


class CodeExecutorSection(ConfigSection):
    transport: Literal["local"] = "local"
    timeout_seconds: PositiveFloat = 30
    memory_megabytes: PositiveInt = 2048
    unconfined: bool = False


class BackendsSection(VisionBackendsSection, WebBackendsSection):
    python_coding_agent: CodeGeneratorSection = Field(default_factory=CodeGeneratorSection)
    python_executor_local: CodeExecutorSection = Field(default_factory=CodeExecutorSection)


class DiscoverySection(ConfigSection):
    """The file in which a model's servers announce themselves, and how long to wait for one."""

    file: Annotated[str, Field(pattern=r"^[^\x00]+$")]
    wait_seconds: Annotated[FiniteFloat, Field(ge=0)] = 0

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, given: object) -> object:
        return {"file": given} if isinstance(given, str) else given


class ModelSection(SamplingSection):
    """`alias` is a registered model or one that `profile` defines. `name` is any other."""

    alias: str | None = None
    name: str | None = None
    base: ServerUrls | None = None
    discovery: DiscoverySection | None = None
    key: str | None = Field(None, repr=False)
    timeout: PositiveFloat = 600
    retry: NonNegativeInt | None = None
    device: Device = "auto"
    profile: dict[str, Any] = Field(default_factory=dict)
    prices: TokenPrices | None = None

    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    service_tier: Literal["auto", "default", "flex", "priority"] | None = None
    return_token_ids: bool | None = None


class ServicesSection(ConfigSection):
    client: RouterClientSection | None = None
    server: RouterServerSection = Field(default_factory=RouterServerSection)
    tools: BackendsSection = Field(default_factory=BackendsSection)
    models: dict[str, ModelSection] = Field(default_factory=dict)


class CacheSection(ConfigSection):
    """With no `folder`, it is in the platform's cache folder."""

    mode: Literal["on", "off", "replay"] = "on"
    folder: Annotated[str, Field(pattern=r"^[^\x00]*$")] | None = None
    max_megabytes: PositiveInt = 2048
    expiry_hours: PositiveFloat = 24

    @field_validator("mode", mode="before")
    @classmethod
    def _bool_to_mode(cls, mode: object) -> object:
        """YAML reads a bare on or off as a truth value."""
        return ("on" if mode else "off") if isinstance(mode, bool) else mode


class Config(ConfigSection):
    format_version: PositiveInt = CONFIG_FORMAT_VERSION
    agent_name: Literal["MainAgent"] = "MainAgent"
    agent_config_version: str | None = None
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
        """As the router's own process sees it. The client is the agent's way to get there."""
        services = self.services.model_copy(update={"client": None})
        return self.model_copy(update={"services": services})

    def without_cache(self) -> Config:
        return self.model_copy(update={"cache": CacheSection(mode="off")})
