"""Configuration sections of the vision and web tools, and of their backends.

The docstring under each field is its entry in docs/reference/configuration.md.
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

from openvlharness.base.plugins import find_plugins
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
    """The backends that installed packages offer as entry points."""
    return sorted(find_plugins(BACKEND_ENTRY_POINT_GROUP).names)


class ToolSection(ConfigSection):
    """Base class for the settings of a tool whose backend can be a plug-in.

    A subclass declares `backend` as a `Literal` of the built-in names. A plug-in's name is accepted
    too.
    """

    options: dict[str, Any] = Field(default_factory=dict, repr=False)
    """Keyword arguments for a plug-in backend, from the `openvlharness.backends` entry points."""

    always_reads: ClassVar[tuple[str, ...]] = ()
    """The entries of `services.tools` that are read whichever backend is chosen."""

    @property
    def plugin(self) -> str | None:
        """The backend's name if it is a plug-in, and None if it is built in."""
        name = vars(self)["backend"]
        return None if name in self._builtin_backends() else name

    @classmethod
    def _builtin_backends(cls) -> tuple[str, ...]:
        return get_args(cls.model_fields["backend"].annotation)

    @field_validator("backend", mode="wrap", check_fields=False)
    @classmethod
    def _validate_backend(
        cls, name: object, validate_builtin: ValidatorFunctionWrapHandler
    ) -> object:
        try:
            return validate_builtin(name)
        except ValidationError:
            names = plugin_backend_names()
        if name in names:
            return name
        name = one_line(str(name), 60)
        hint = did_you_mean(name, [*cls._builtin_backends(), *names])
        raise ValueError(f"'{name}' is not valid here; {hint}")

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.options and not self.plugin:
            raise ValueError("options are for a plug-in backend; built-in ones use services.tools")
        return self


class GroundingToolSection(ToolSection):
    """The tool that detects the objects that a phrase names."""

    always_reads = ("sam",)
    backend: Literal["auto", "detr", "grounding_dino", "sam3_segment"] = "auto"
    """The detector, or a plug-in. `auto` is Grounding DINO on a GPU. On a CPU it is DETR for its 80
    classes and Grounding DINO for other phrases, unless `grounding_dino` has a `model` or
    `server_url`. `auto` also counts look-alike objects, as the others do if `counting` is set.
    """
    tiling: Literal["auto", "always", "never"] = "auto"
    """Whether overlapping tiles are searched too. `auto` tiles an image that the detector would
    shrink by over 1.3 times, or in which it finds 8 or more objects.
    """
    masks: Literal["on_demand", "always", "never"] = "on_demand"
    """When segmentation masks are computed. `on_demand` waits until code reads them."""
    conditions: bool = True
    """Whether a call may give conditions, such as "red", which are judged on each object's crop."""
    editing: bool = True
    """Whether the model also gets the tool that drops and adds boxes."""


class OcrToolSection(ToolSection):
    """The tool that reads the text in an image."""

    backend: Literal["ocr"] = "ocr"
    """The entry of `services.tools` that does the work, or a plug-in."""
    layout: bool = True
    """Whether an image is read as a document: from a PDF's own text where that is sound, in
    reading order, with tables as Markdown. If false, the tool gives the OCR engine's rows.
    """


class DepthToolSection(ToolSection):
    """The tool that estimates a depth map."""

    always_reads = ("depth_estimation",)
    backend: Literal["depth_estimation"] = "depth_estimation"
    """The entry of `services.tools` that does the work, or a plug-in."""


class CameraToolSection(ToolSection):
    """The tool that estimates the camera poses of several views."""

    always_reads = ("camera_trajectory",)
    backend: Literal["camera_trajectory"] = "camera_trajectory"
    """The entry of `services.tools` that does the work, or a plug-in."""


class SpeechToolSection(ToolSection):
    """The tool that transcribes the speech in a video or a sound file."""

    backend: Literal["speech"] = "speech"
    """The entry of `services.tools` that does the work, or a plug-in."""


class ZoomToolSection(ConfigSection):
    """The tool that crops a region of an image."""

    backend: Literal["zoom_in_image_by_bbox"] = "zoom_in_image_by_bbox"
    """Upstream OpenVLHarness's name for the only backend."""
    enlarge: bool = True
    """Whether a crop under about 400 pixels is enlarged to 448."""
    min_padding: NonNegativeInt = 0
    """The smallest margin that a call may ask for, on the scale of 0 to 1000."""


class WorkerSection(ConfigSection):
    """Settings of a backend that can run on a worker server in place of this process."""

    server_url: WorkerUrl | None = None
    """The URL of a worker that runs the backend, and then chooses its weights and options."""
    token: str | None = Field(None, repr=False)
    """The worker's bearer token. Default: `OVL_SERVER_TOKEN`."""
    timeout_seconds: PositiveFloat | None = None
    """The timeout of a call to the worker. The default depends on the backend."""
    retry: NonNegativeInt = 3
    """The number of retries of a failed call to the worker."""


class WeightsSection(ConfigSection):
    """Settings of a backend that loads model weights."""

    model: str | None = None
    """A Hugging Face model or a directory, in place of the default weights."""
    device: Device = "auto"
    """Where the model runs: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`."""


class LocalDetectorSection(WeightsSection):
    """The DETR object detector, which runs only in this process. Its default threshold is 0.9."""

    threshold: Annotated[FiniteFloat, Field(ge=0, le=1)] | None = None
    """The minimum confidence score of a detection."""


class DetectorSection(LocalDetectorSection, WorkerSection):
    """The Grounding DINO open-vocabulary detector.

    Its default threshold is 0.4, and a configured one is also sent to a worker. The worker's
    default timeout is 120 s.
    """


class Sam3Section(DetectorSection):
    """The SAM 3 open-vocabulary segmenter.

    Its default threshold is 0.5. The worker's default timeout is 300 s.
    """

    postprocessing: Literal["standard", "paper"] = "standard"
    """`standard` scores include the probability that the object is present at all. `paper` omits
    that, as upstream OpenVLHarness does, and drops a mask that overlaps a better one by over 30% of
    the smaller.
    """


class OcrBackendSection(WeightsSection, WorkerSection):
    """The OCR engine.

    With a `server_url`, `model` is the served name (default: `OCR_MODEL_ID`, else
    `PaddlePaddle/PaddleOCR-VL-1.5`). The worker's default timeout is 600 s.
    """

    engine: Literal["rapidocr", "paddleocr_vl"] = "rapidocr"
    """RapidOCR, which takes no `model`, or the PaddleOCR-VL vision-language model."""
    language: str | None = None
    """With `rapidocr`, the Tesseract language of scans in another alphabet, such as `rus` or
    `rus+ukr`. By default, whichever installed one fits the page."""

    @field_validator("language")
    @classmethod
    def _check_language(cls, language: str | None) -> str | None:
        if language is not None and not re.fullmatch(r"\w{3,20}(\+\w{3,20})*", language, re.ASCII):
            raise ValueError("expected a Tesseract language, such as rus, ara or rus+ukr")
        return language

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if self.model and self.engine == "rapidocr" and not self.server_url:
            raise ValueError("rapidocr takes no model; for this one, set engine: paddleocr_vl")
        return self


class DepthBackendSection(WeightsSection, WorkerSection):
    """The monocular depth estimator.

    The worker's default timeout is 120 s.
    """

    engine: Literal["depth_anything_v2", "depth_anything_3"] = "depth_anything_v2"
    """The family of models that `model` belongs to."""


class CameraBackendSection(WeightsSection, WorkerSection):
    """The camera pose estimator.

    The worker's default timeout is 300 s.
    """

    engine: Literal["pycolmap", "depth_anything_3"] = "pycolmap"
    """Structure from motion with pycolmap, which takes no `model`, or Depth Anything 3."""

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if self.model and self.engine == "pycolmap":
            raise ValueError("pycolmap takes no model; for this one, set engine: depth_anything_3")
        return self


class ReconstructSection(WeightsSection, WorkerSection):
    """The 3D reconstruction behind the code strategy's `tools.Reconstruct`.

    The worker's default timeout is 600 s.
    """

    engine: Literal["stereo", "depth_anything_3", "pi3", "mapanything"] = "stereo"
    """`stereo` needs no weights: it matches pixels on the CPU, between the cameras that
    `camera_trajectory` places. The others are neural networks.
    """
    local_files_only: bool = False
    """Whether the weights must already be downloaded."""
    max_frames: PositiveInt = 64
    """The maximum number of views in one reconstruction."""

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if self.model and self.engine == "stereo" and not self.server_url:
            raise ValueError("stereo takes no model; set engine: depth_anything_3, or another")
        return self


class CountingSection(WeightsSection, WorkerSection):
    """The counter of look-alike objects. `model` is a DINOv2 model, and it also runs `sam`.

    The worker's default timeout is 300 s.
    """


class SpeechBackendSection(WeightsSection):
    """The speech recognizer: Whisper in this process (`openai/whisper-base`), or an endpoint."""

    base_url: ServerUrl | None = None
    """The base URL of an OpenAI-compatible transcription API, such as `https://api.openai.com/v1`.
    `model` is then its served name, by default `whisper-1`."""
    key: str | None = Field(None, repr=False)
    """That API's key."""
    language: str | None = None
    """The spoken language's code, such as `de`. By default it is detected."""


class TrackingSection(ConfigSection):
    """The object tracker behind the code strategy's video methods."""

    max_frames: PositiveInt = 1000
    """The maximum number of frames that one call follows objects through."""


class VisionBackendsSection(ConfigSection):
    """The entries of `services.tools` for vision backends."""

    detr: LocalDetectorSection = Field(default_factory=LocalDetectorSection)
    grounding_dino: DetectorSection = Field(default_factory=DetectorSection)
    sam: WeightsSection = Field(default_factory=WeightsSection)
    """The SAM model that makes masks from the boxes of `detr` and `grounding_dino`."""
    counting: CountingSection = Field(default_factory=CountingSection)
    sam3_segment: Sam3Section = Field(default_factory=Sam3Section)
    ocr: OcrBackendSection = Field(default_factory=OcrBackendSection)
    depth_estimation: DepthBackendSection = Field(default_factory=DepthBackendSection)
    camera_trajectory: CameraBackendSection = Field(default_factory=CameraBackendSection)
    reconstruct: ReconstructSection = Field(default_factory=ReconstructSection)
    speech: SpeechBackendSection = Field(default_factory=SpeechBackendSection)
    tracking: TrackingSection = Field(default_factory=TrackingSection)
    zoom_in_image_by_bbox: ConfigSection = Field(default_factory=ConfigSection)
    """Upstream OpenVLHarness's entry for the zoom tool. It has no keys."""


def _validate_host(name: str) -> str:
    if not re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d{1,5})?", name):
        raise ValueError("expected a host such as wiki.example.org or 10.0.0.5:8080")
    return name


class TextSearchToolSection(ToolSection):
    """The tool that searches the web with a text query."""

    backend: Literal["auto", "serper_text_search", "searxng", "wikipedia"] = "auto"
    """The provider, or a plug-in. `auto` is Serper if it has a key, else SearXNG if it has a URL,
    else Wikipedia.
    """


class ImageSearchToolSection(ToolSection):
    """The tool for reverse image search."""

    backend: Literal["auto", "serper_image_search", "folder_search"] = "auto"
    """The provider, or a plug-in. `auto` is `folder_search` if it has a directory, else Serper."""


class WebVisitToolSection(ToolSection):
    """The tool that reads web pages."""

    backend: Literal["auto", "serper_webpage_visit", "direct_fetch"] = "auto"
    """The page reader, or a plug-in. `auto` is Serper if it has a key, else `direct_fetch`."""


class SummarizerSection(ConfigSection):
    """Settings of a web backend whose results a model summarises."""

    model_service: str | None = None
    """The entry of `services.models` that summarises. Default: `auxiliary`, else the agent's."""
    summarize: bool = True
    """Whether a model summarises the results. If false, they are passed on as they are."""


class DownloaderSection(SummarizerSection):
    """Settings of a web backend that downloads URLs chosen by a model or a search result."""

    allowed_hosts: tuple[Annotated[str, AfterValidator(_validate_host)], ...] | None = None
    """Hosts, as `name` or `name:port`, that may be reached although their addresses are private.
    Default: `OVL_ALLOWED_HOSTS`.
    """


class SerperAccountSection(SummarizerSection):
    """Settings shared by the backends that call Serper."""

    key: str | None = Field(None, repr=False)
    """The Serper key. Default: `SERPER_API_KEY`, or the file that `SERPER_API_KEY_FILE` names."""


class SerperSearchSection(SerperAccountSection, DownloaderSection):
    """Google search through Serper."""

    base_url: ServerUrl = "https://google.serper.dev"
    """The URL of Serper's search API."""


class PublisherSection(ConfigSection):
    """Where a query image is published, since Google Lens takes only a URL."""

    provider: Literal["local", "s3", "gcs"] | None = None
    """`ovl serve image-host` (`local`), or a bucket. Default: `IMAGE_UPLOAD_PROVIDER`."""
    public_base_url: ServerUrl | None = None
    """For `local`: the image host's public URL. Default: `IMAGE_UPLOAD_PUBLIC_BASE_URL`."""
    folder: str | None = None
    """For `local`: the directory that the image host serves. Default: `IMAGE_UPLOAD_LOCAL_DIR`."""
    bucket: str | None = None
    """The bucket. Default: `AWS_S3_BUCKET_NAME` or `GCS_BUCKET_NAME`."""
    endpoint_url: ServerUrl | None = None
    """The URL of a store that is compatible with the provider."""
    region: str | None = None
    """For `s3`: the region. Default: `AWS_S3_REGION`, else `us-east-1`."""
    project: str | None = None
    """For `gcs`: the project. Default: `GCS_PROJECT_ID`."""
    credentials_file: str | None = None
    """For `gcs`: a service account's key file. Default: `GOOGLE_APPLICATION_CREDENTIALS`."""


class SerperLensSection(SerperSearchSection):
    """Reverse image search with Google Lens, through Serper."""

    publisher: PublisherSection = Field(default_factory=PublisherSection)


class SerperScrapeSection(SerperAccountSection):
    """Reading web pages through Serper's scraper."""

    base_url: ServerUrl = "https://scrape.serper.dev"
    """The URL of Serper's scraping API."""


class SearxngSection(DownloaderSection):
    """Text search through a SearXNG instance."""

    base_url: ServerUrl | None = None
    """The instance's URL. Default: `OVL_SEARXNG_URL`."""


class DirectFetchSection(DownloaderSection):
    """Reading web pages by downloading them in this process."""

    contact: Annotated[str, Field(pattern=r"^[ -~]{1,200}$")] | None = None
    """A contact address for the User-Agent header. Wikimedia throttles clients that give none."""


class WikipediaSection(DirectFetchSection):
    """Text search of Wikipedia."""

    base_url: ServerUrl = "https://en.wikipedia.org"
    """The URL of the Wikipedia edition to search."""


class FolderSearchSection(ConfigSection):
    """Reverse image search of a local directory, by embedding similarity."""

    folder: str | None = None
    """The directory of images. Default: `OVL_IMAGE_FOLDER`."""
    labels: str | None = None
    """A table of the images' labels. Default: `labels.csv` or `labels.tsv` in the directory."""
    model: str = "facebook/dinov2-small"
    """The Hugging Face model or directory that computes the embeddings."""
    device: Device = "auto"
    """Where the model runs: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`."""


class WebBackendsSection(ConfigSection):
    """The entries of `services.tools` for web backends."""

    serper_text_search: SerperSearchSection = Field(default_factory=SerperSearchSection)
    searxng: SearxngSection = Field(default_factory=SearxngSection)
    wikipedia: WikipediaSection = Field(default_factory=WikipediaSection)
    serper_image_search: SerperLensSection = Field(default_factory=SerperLensSection)
    folder_search: FolderSearchSection = Field(default_factory=FolderSearchSection)
    serper_webpage_visit: SerperScrapeSection = Field(default_factory=SerperScrapeSection)
    direct_fetch: DirectFetchSection = Field(default_factory=DirectFetchSection)
