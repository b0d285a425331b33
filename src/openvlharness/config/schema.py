"""The configuration: OpenVLHarness's YAML schema, with every part optional, and our additions."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, Field, field_validator, model_validator

from openvlharness.config.code import CodeSection
from openvlharness.config.evaluation import EvaluationSection, Prices
from openvlharness.config.section import (
    Count,
    Device,
    Number,
    Positive,
    SamplingSection,
    Section,
    ServerUrls,
    Whole,
    WorkerUrl,
)
from openvlharness.config.team import TeamSection
from openvlharness.config.video import VideoSection
from openvlharness.config.vision import (
    CameraTool,
    DepthTool,
    GroundingTool,
    OcrTool,
    VisionBackends,
    ZoomTool,
)
from openvlharness.config.web import ImageSearchTool, TextSearchTool, WebBackends, WebVisitTool

FORMAT_VERSION = 1


class AgentSection(Section):
    model_service: str | None = None
    strategy: Literal["tools", "guided", "code", "direct"] | None = None
    max_iterations: Count = 15
    max_context_length: Count | None = None
    max_total_tokens: Count | None = None
    max_seconds: Positive | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    seed: Whole | None = None
    paired_sampling_seed: bool = False
    prompt_bundle: Literal["v8_instruct", "openai_v1"] | None = None


class MemoryModule(Section):
    name: Literal["image", "tool_context", "url"]
    webpage_env_update_limit: Count | None = 20

    @model_validator(mode="after")
    def _limit_is_for_urls(self) -> Self:
        if self.name != "url" and "webpage_env_update_limit" in self.model_fields_set:
            raise ValueError("only the url module takes webpage_env_update_limit")
        return self


def _in_order(modules: tuple[MemoryModule, ...]) -> tuple[MemoryModule, ...]:
    names = [module.name for module in modules]
    if names != [name for name in ("image", "tool_context", "url") if name in ("image", *names)]:
        raise ValueError("list image, then optionally tool_context, then optionally url, once each")
    return modules


class MemorySection(Section):
    modules: Annotated[tuple[MemoryModule, ...], AfterValidator(_in_order)] = Field(
        default_factory=lambda: (
            MemoryModule(name="image"),
            MemoryModule(name="tool_context"),
            MemoryModule(name="url"),
        )
    )
    emit_policy: Literal["always", "on_change"] = "always"


class CodingTool(Section):
    generator: Literal["python_coding_agent"] = "python_coding_agent"
    executor: Literal["python_executor_local"] = "python_executor_local"
    repair: bool = True


class Tools(Section):
    """A tool that is absent is off."""

    grounding: GroundingTool | None = None
    ocr: OcrTool | None = None
    depth: DepthTool | None = None
    camera_pose: CameraTool | None = None
    zoom: ZoomTool | None = None
    text_search: TextSearchTool | None = None
    image_search: ImageSearchTool | None = None
    web_visit: WebVisitTool | None = None
    coding: CodingTool | None = None

    @classmethod
    def settings_of(cls, tool: str) -> type[Section] | None:
        field = cls.model_fields.get(tool)
        return get_args(field.annotation)[0] if field else None


def _has_paper(registries: tuple[str, ...]) -> tuple[str, ...]:
    if "paper" not in registries:
        raise ValueError("must include paper")
    return registries


class CapabilitiesSection(Section):
    """With no `tools`, they are the installed ones that stay on this machine, and `also`."""

    registries: Annotated[
        tuple[Literal["paper", "extensions"], ...], AfterValidator(_has_paper)
    ] = ("paper", "extensions")
    tools: Tools | None = None
    plugins: tuple[str, ...] = ()
    also: tuple[Literal["text_search", "image_search", "web_visit"], ...] = ()


class RouterClient(Section):
    """`key` is the router's token."""

    base_url: WorkerUrl
    key: str | None = Field(None, repr=False)
    timeout_seconds: Positive = 600
    retry: Whole = 8


Group = Literal["sam3", "dino", "ocr", "depth", "search", "webpage", "coding"]


class RouterServer(Section):
    host: str = "127.0.0.1"
    port: Annotated[Whole, Field(le=65535)] = 8101
    registration: Literal["configured_only"] = "configured_only"
    limits: dict[Group, Count] = Field(default_factory=dict)
    max_waiting: Whole = 64


class CodeGenerator(Section):
    model_service: str | None = None
    context: Literal["fresh"] = "fresh"
    generation: Literal["fixed", "inherit"] = "fixed"


class CodeExecutor(Section):
    transport: Literal["local"] = "local"
    timeout_seconds: Positive = 30
    memory_megabytes: Count = 2048
    unconfined: bool = False


class Backends(VisionBackends, WebBackends):
    python_coding_agent: CodeGenerator = Field(default_factory=CodeGenerator)
    python_executor_local: CodeExecutor = Field(default_factory=CodeExecutor)


class Discovery(Section):
    """The file in which a model's servers announce themselves, and how long to wait for one."""

    file: Annotated[str, Field(pattern=r"^[^\x00]+$")]
    wait_seconds: Annotated[Number, Field(ge=0)] = 0

    @model_validator(mode="before")
    @classmethod
    def _path_alone(cls, given: object) -> object:
        return {"file": given} if isinstance(given, str) else given


class ModelService(SamplingSection):
    """`alias` is a registered model or one that `profile` defines. `name` is any other."""

    alias: str | None = None
    name: str | None = None
    base: ServerUrls | None = None
    discovery: Discovery | None = None
    key: str | None = Field(None, repr=False)
    timeout: Positive = 600
    retry: Whole | None = None
    device: Device = "auto"
    profile: dict[str, Any] = Field(default_factory=dict)
    prices: Prices | None = None

    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    service_tier: Literal["auto", "default", "flex", "priority"] | None = None
    return_token_ids: bool | None = None


class ServicesSection(Section):
    client: RouterClient | None = None
    server: RouterServer = Field(default_factory=RouterServer)
    tools: Backends = Field(default_factory=Backends)
    models: dict[str, ModelService] = Field(default_factory=dict)


class CacheSection(Section):
    """With no `folder`, it is in the platform's cache folder."""

    mode: Literal["on", "off", "replay"] = "on"
    folder: Annotated[str, Field(pattern=r"^[^\x00]*$")] | None = None
    max_megabytes: Count = 2048
    expiry_hours: Positive = 24

    @field_validator("mode", mode="before")
    @classmethod
    def _as_written(cls, mode: object) -> object:
        """YAML reads a bare on or off as a truth value."""
        return ("on" if mode else "off") if isinstance(mode, bool) else mode


class Config(Section):
    format_version: Count = FORMAT_VERSION
    agent_name: Literal["MainAgent"] = "MainAgent"
    agent_config_version: str | None = None
    agent: AgentSection = Field(default_factory=AgentSection)
    code: CodeSection = Field(default_factory=CodeSection)
    video: VideoSection = Field(default_factory=VideoSection)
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
