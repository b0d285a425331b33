"""Configuration sections of the vision and web tools and of their backends, including plug-in
backends.
"""

from __future__ import annotations

import re
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from openvlharness.agents.code.settings import (
    DEFAULT_MAX_RECONSTRUCT_FRAMES,
    DEFAULT_MAX_TRACKED_FRAMES,
)
from openvlharness.base.settings import (
    ConfigSection,
    FiniteFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)
from openvlharness.base.text import did_you_mean, one_line
from openvlharness.config.validation import Device, ServerUrl, WorkerUrl

BACKEND_ENTRY_POINT_GROUP = "openvlharness.backends"


def plugin_backend_names() -> list[str]:
    from importlib.metadata import entry_points

    return sorted(entry_points(group=BACKEND_ENTRY_POINT_GROUP).names)


class ToolSection(ConfigSection):
    """Each kind lists our own names as its `backend`. `options` are an outside one's arguments."""

    options: dict[str, Any] = Field(default_factory=dict, repr=False)

    always_reads: ClassVar[tuple[str, ...]] = ()
    """The entries of `services.tools` that are read whichever backend is chosen."""

    @property
    def plugin(self) -> str | None:
        """The backend's name, if it is not one of ours."""
        name = vars(self)["backend"]
        return None if name in self._builtin_backends() else name

    @classmethod
    def _builtin_backends(cls) -> tuple[str, ...]:
        return get_args(cls.model_fields["backend"].annotation)

    @field_validator("backend", mode="wrap", check_fields=False)
    @classmethod
    def _validate_backend(cls, name: object, ours: ValidatorFunctionWrapHandler) -> object:
        try:
            return ours(name)
        except ValidationError:
            names = plugin_backend_names()
        if name in names:
            return name
        given = one_line(str(name), 60)
        raise ValueError(
            f"'{given}' is not valid here; {did_you_mean(given, [*cls._builtin_backends(), *names])}"
        )

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.options and not self.plugin:
            raise ValueError("options are for an outside backend; ours are under services.tools")
        return self


class GroundingToolSection(ToolSection):
    always_reads = ("sam",)
    backend: Literal["auto", "detr", "grounding_dino", "sam3_segment"] = "auto"
    tiling: Literal["auto", "always", "never"] = "auto"
    masks: Literal["on_demand", "always", "never"] = "on_demand"


class OcrToolSection(ToolSection):
    backend: Literal["ocr"] = "ocr"


class DepthToolSection(ToolSection):
    always_reads = ("depth_estimation",)
    backend: Literal["depth_estimation"] = "depth_estimation"


class CameraToolSection(ToolSection):
    always_reads = ("camera_trajectory",)
    backend: Literal["camera_trajectory"] = "camera_trajectory"


class ZoomToolSection(ConfigSection):
    backend: Literal["zoom_in_image_by_bbox"] = "zoom_in_image_by_bbox"
    enlarge: bool = True


class WorkerSection(ConfigSection):
    """It runs in this process unless it has a `server_url`. `token` is for that server."""

    server_url: WorkerUrl | None = None
    token: str | None = Field(None, repr=False)
    timeout_seconds: PositiveFloat | None = None
    retry: NonNegativeInt = 3


class WeightsSection(ConfigSection):
    model: str | None = None
    device: Device = "auto"


class LocalDetectorSection(WeightsSection):
    threshold: Annotated[FiniteFloat, Field(ge=0, le=1)] | None = None


class DetectorSection(LocalDetectorSection, WorkerSection):
    pass


class Sam3Section(DetectorSection):
    postprocessing: Literal["standard", "paper"] = "standard"


class OcrBackendSection(WeightsSection, WorkerSection):
    """With a `server_url`, `model` is the name that it is served under."""

    engine: Literal["rapidocr", "paddleocr_vl"] = "rapidocr"

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if self.model and self.engine == "rapidocr" and not self.server_url:
            raise ValueError("rapidocr takes no model; for this one, set engine: paddleocr_vl")
        return self


class DepthBackendSection(WeightsSection, WorkerSection):
    engine: Literal["depth_anything_v2", "depth_anything_3"] = "depth_anything_v2"


class CameraBackendSection(WeightsSection, WorkerSection):
    engine: Literal["pycolmap", "depth_anything_3"] = "pycolmap"

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if self.model and self.engine == "pycolmap":
            raise ValueError("pycolmap takes no model; for this one, set engine: depth_anything_3")
        return self


class ReconstructSection(WeightsSection, WorkerSection):
    """`stereo` matches pixels on the CPU, between cameras that `camera_trajectory` places."""

    engine: Literal["stereo", "depth_anything_3", "pi3", "mapanything"] = "stereo"
    local_files_only: bool = False
    max_frames: PositiveInt = DEFAULT_MAX_RECONSTRUCT_FRAMES

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if self.model and self.engine == "stereo" and not self.server_url:
            raise ValueError("stereo takes no model; set engine: depth_anything_3, or another")
        return self


class TrackingSection(ConfigSection):
    max_frames: PositiveInt = DEFAULT_MAX_TRACKED_FRAMES


class VisionBackendsSection(ConfigSection):
    detr: LocalDetectorSection = Field(default_factory=LocalDetectorSection)
    grounding_dino: DetectorSection = Field(default_factory=DetectorSection)
    sam: WeightsSection = Field(default_factory=WeightsSection)
    sam3_segment: Sam3Section = Field(default_factory=Sam3Section)
    ocr: OcrBackendSection = Field(default_factory=OcrBackendSection)
    depth_estimation: DepthBackendSection = Field(default_factory=DepthBackendSection)
    camera_trajectory: CameraBackendSection = Field(default_factory=CameraBackendSection)
    reconstruct: ReconstructSection = Field(default_factory=ReconstructSection)
    tracking: TrackingSection = Field(default_factory=TrackingSection)
    zoom_in_image_by_bbox: ConfigSection = Field(default_factory=ConfigSection)


def _validate_host(name: str) -> str:
    if not re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d{1,5})?", name):
        raise ValueError("expected a host such as wiki.example.org or 10.0.0.5:8080")
    return name


class TextSearchToolSection(ToolSection):
    """`auto` is Serper if it has a key, else SearXNG if it has an address, else Wikipedia."""

    backend: Literal["auto", "serper_text_search", "searxng", "wikipedia"] = "auto"


class ImageSearchToolSection(ToolSection):
    """`auto` is the folder if one is named, else Serper."""

    backend: Literal["auto", "serper_image_search", "folder_search"] = "auto"


class WebVisitToolSection(ToolSection):
    """`auto` is Serper if it has a key, else direct fetching."""

    backend: Literal["auto", "serper_webpage_visit", "direct_fetch"] = "auto"


class SummarizerSection(ConfigSection):
    model_service: str | None = None
    summarize: bool = True


class DownloaderSection(SummarizerSection):
    """`allowed_hosts` may be reached although their addresses are private."""

    allowed_hosts: tuple[Annotated[str, AfterValidator(_validate_host)], ...] | None = None


class SerperAccountSection(SummarizerSection):
    key: str | None = Field(None, repr=False)


class SerperSearchSection(SerperAccountSection, DownloaderSection):
    base_url: ServerUrl = "https://google.serper.dev"


class PublisherSection(ConfigSection):
    """What is left out is taken from the environment."""

    provider: Literal["local", "s3", "gcs"] | None = None
    public_base_url: ServerUrl | None = None
    folder: str | None = None
    bucket: str | None = None
    endpoint_url: ServerUrl | None = None
    region: str | None = None
    project: str | None = None
    credentials_file: str | None = None


class SerperLensSection(SerperSearchSection):
    publisher: PublisherSection = Field(default_factory=PublisherSection)


class SerperScrapeSection(SerperAccountSection):
    base_url: ServerUrl = "https://scrape.serper.dev"


class SearxngSection(DownloaderSection):
    base_url: ServerUrl | None = None


class DirectFetchSection(DownloaderSection):
    """`contact` goes into the User-Agent. Wikimedia allows more requests to those who give one."""

    contact: Annotated[str, Field(pattern=r"^[ -~]{1,200}$")] | None = None


class WikipediaSection(DirectFetchSection):
    base_url: ServerUrl = "https://en.wikipedia.org"


class FolderSearchSection(ConfigSection):
    folder: str | None = None
    labels: str | None = None
    model: str = "facebook/dinov2-small"
    device: Device = "auto"


class WebBackendsSection(ConfigSection):
    serper_text_search: SerperSearchSection = Field(default_factory=SerperSearchSection)
    searxng: SearxngSection = Field(default_factory=SearxngSection)
    wikipedia: WikipediaSection = Field(default_factory=WikipediaSection)
    serper_image_search: SerperLensSection = Field(default_factory=SerperLensSection)
    folder_search: FolderSearchSection = Field(default_factory=FolderSearchSection)
    serper_webpage_visit: SerperScrapeSection = Field(default_factory=SerperScrapeSection)
    direct_fetch: DirectFetchSection = Field(default_factory=DirectFetchSection)
