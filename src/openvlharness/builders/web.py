"""Building the web tools and the image publisher from the configuration and the environment.

Backends are imported only when built, since these tools are off by default and aiohttp is slow to
import.
"""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

from openvlharness.backends import operations
from openvlharness.backends.web.types import ImageSearcher, PageVisitor, TextSearcher
from openvlharness.base.errors import ConfigError
from openvlharness.base.files import read_text
from openvlharness.base.text import did_you_mean
from openvlharness.builders.context import BuildContext, ToolRecipe
from openvlharness.config import tools as config
from openvlharness.config.tools import PublisherSection
from openvlharness.config.validation import normalize_server_url, validate_key
from openvlharness.hub.models import require_extra
from openvlharness.models.types import ChatModel
from openvlharness.tools.image_search import ReverseImageSearchTool
from openvlharness.tools.text_search import WebSearchTool
from openvlharness.tools.web_visit import WebpageVisitTool

if TYPE_CHECKING:
    from openvlharness.backends.web.publishers import ImagePublisher
    from openvlharness.backends.web.search import SearchSummarizer
    from openvlharness.backends.web.serper import SerperClient
    from openvlharness.backends.web.types import PageSource, SearchEngine

PUBLIC_URL_VARIABLE = "IMAGE_UPLOAD_PUBLIC_BASE_URL"
SerperSection = config.SerperSearchSection | config.SerperScrapeSection
WebToolSection = (
    config.TextSearchToolSection | config.ImageSearchToolSection | config.WebVisitToolSection
)


def web_backend_name(settings: WebToolSection, build: BuildContext) -> str:
    """The name of a web tool's backend, with `auto` resolved from the configured keys and URLs."""
    backends = build.backends
    if settings.backend != "auto":
        return settings.backend
    if isinstance(settings, config.ImageSearchToolSection):
        return "folder_search" if _image_folder(build) else "serper_image_search"
    if isinstance(settings, config.WebVisitToolSection):
        paid = serper_key(backends.serper_webpage_visit)
        return "serper_webpage_visit" if paid else "direct_fetch"
    if serper_key(backends.serper_text_search):
        return "serper_text_search"
    return "searxng" if _searxng_url(build) else "wikipedia"


def serper_key(settings: config.SerperAccountSection) -> str:
    """The Serper API key from the settings, the environment or a key file; empty if none."""
    key = (settings.key or os.environ.get("SERPER_API_KEY", "")).strip()
    source = "Serper's key setting" if settings.key else "SERPER_API_KEY"
    if not key and (file := os.environ.get("SERPER_API_KEY_FILE")):
        source = "SERPER_API_KEY_FILE"
        try:
            key = read_text(Path(file), ConfigError).strip()
        except ConfigError as error:
            raise ConfigError(f"{source}: {error}") from None
    return validate_key(key, source)


def _build_text_searcher(
    settings: config.TextSearchToolSection, build: BuildContext
) -> TextSearcher:
    from openvlharness.backends.web import providers, search, serper
    from openvlharness.base.download import build_user_agent

    name, backends, http = web_backend_name(settings, build), build.backends, build.runtime.http
    engine: SearchEngine
    if name == "serper_text_search":
        url = backends.serper_text_search.base_url
        engine = serper.SerperSearch(_build_serper_client(backends.serper_text_search, build))
    elif name == "wikipedia":
        url = backends.wikipedia.base_url
        engine = providers.WikipediaSearch(http, url, build_user_agent(backends.wikipedia.contact))
    elif url := _searxng_url(build):
        engine = providers.SearxngSearch(http, url)
    else:
        raise ConfigError("set OVL_SEARXNG_URL or services.tools.searxng.base_url to your SearXNG")
    engine = operations.SEARCH_HITS.cached(engine, build.cache, (name, url))
    return search.WebSearch(engine, _build_summariser(getattr(backends, name), build))


def _build_image_searcher(
    settings: config.ImageSearchToolSection, build: BuildContext
) -> ImageSearcher:
    from openvlharness.backends.web import search, serper

    if web_backend_name(settings, build) == "folder_search":
        return _build_folder_search(build)
    lens = build.backends.serper_image_search
    if settings.backend == "auto" and not serper_key(lens) and build.config.cache.mode != "replay":
        raise ConfigError(
            "image_search has nowhere to search: set OVL_IMAGE_FOLDER to a folder of labelled "
            "images, or set SERPER_API_KEY and IMAGE_UPLOAD_PROVIDER to search the web"
        )
    client = _build_serper_client(lens, build)
    engine = serper.SerperLens(client, build_publisher(lens.publisher))
    identity = "serper_image_search", lens.base_url
    cached = operations.SIMILAR_IMAGES.cached(engine, build.cache, identity)
    return search.ReverseImageSearch(cached, _build_summariser(lens, build))


def _build_folder_search(build: BuildContext) -> ImageSearcher:
    from openvlharness.backends import embedding
    from openvlharness.backends.web import folder as web_folder

    settings = build.backends.folder_search
    if not (configured := _image_folder(build)):
        raise ConfigError("set OVL_IMAGE_FOLDER or services.tools.folder_search.folder")
    if not os.path.isdir(path := os.path.expanduser(configured)):  # noqa: PTH111, PTH112  never raise
        raise ConfigError(f"{configured}: no such folder; name a folder of images to search")
    require_extra("Searching a folder", "local")
    folder, table = Path(path).resolve(), Path(settings.labels) if settings.labels else None
    web_folder.FolderLabels(folder, (), table)  # a broken table is reported before any question
    embedder = embedding.Dinov2Embedder(build.runtime.weights, settings.model, settings.device)
    store = platformdirs.user_cache_path("openvlharness") / "folders"
    return web_folder.FolderSearch(web_folder.FolderIndex(folder, embedder, store), table)


def _build_page_visitor(settings: config.WebVisitToolSection, build: BuildContext) -> PageVisitor:
    from openvlharness.backends.web import serper, visit
    from openvlharness.base.download import allowed_hosts_from_env, build_user_agent

    name = web_backend_name(settings, build)
    source: PageSource
    identity: object
    if name == "serper_webpage_visit":
        scrape = build.backends.serper_webpage_visit
        official = scrape.base_url == config.SerperScrapeSection().base_url
        source = serper.SerperScraper(_build_serper_client(scrape, build), verified=official)
        identity = scrape.base_url
    else:
        require_extra("web_visit with no Serper key", "search")
        direct = build.backends.direct_fetch
        hosts = allowed_hosts_from_env() if direct.allowed_hosts is None else direct.allowed_hosts
        source = visit.DirectFetcher(hosts, build_user_agent(direct.contact))
        identity = sorted(hosts)  # a cached private page needs the same allowed hosts
    source = operations.WEB_PAGE.cached(source, build.cache, (name, identity))
    return visit.WebPageVisitor(source, _summary_model(getattr(build.backends, name), build))


def _build_serper_client(settings: SerperSection, build: BuildContext) -> SerperClient:
    from openvlharness.backends.web.serper import SerperClient

    if not (key := serper_key(settings)) and build.config.cache.mode != "replay":
        raise ConfigError("Serper needs a key: set SERPER_API_KEY, or choose a keyless backend")
    return SerperClient(build.runtime.http, settings.base_url, key)


def _build_summariser(settings: config.DownloaderSection, build: BuildContext) -> SearchSummarizer:
    from openvlharness.backends.web.search import SearchSummarizer, ThumbnailLoader

    thumbnails = ThumbnailLoader(build.cache, settings.allowed_hosts)
    return SearchSummarizer(_summary_model(settings, build), thumbnails)


def _summary_model(settings: config.SummarizerSection, build: BuildContext) -> ChatModel | None:
    """The model that summarises web results, or None if summaries are off.

    Upstream OpenVLHarness's configurations may omit `model_service` to mean the model named
    `auxiliary`.
    """
    default = "auxiliary" if "auxiliary" in build.config.services.models else None
    return build.models.get(settings.model_service or default) if settings.summarize else None


def _searxng_url(build: BuildContext) -> str:
    return build.backends.searxng.base_url or url_from_environment("OVL_SEARXNG_URL")


def _image_folder(build: BuildContext) -> str:
    return build.backends.folder_search.folder or os.environ.get("OVL_IMAGE_FOLDER", "")


def build_publisher(settings: PublisherSection) -> ImagePublisher:
    """Build the configured image publisher. It makes no connection until its first upload."""
    builders = {"local": _local_publisher, "s3": _s3_publisher, "gcs": _gcs_publisher}
    provider = settings.provider or os.environ.get("IMAGE_UPLOAD_PROVIDER", "").strip().lower()
    if provider and provider not in builders:
        raise ConfigError(
            f"IMAGE_UPLOAD_PROVIDER is '{provider}'; {did_you_mean(provider, builders)}"
        )
    if provider or settings.bucket or os.environ.get("GCS_BUCKET_NAME"):
        return builders[provider or "gcs"](settings)
    if settings.public_base_url or os.environ.get(PUBLIC_URL_VARIABLE):
        return _local_publisher(settings)
    raise ConfigError(
        "image search has to publish the image for Google to fetch: set IMAGE_UPLOAD_PROVIDER to "
        f"local (with {PUBLIC_URL_VARIABLE}), s3 (AWS_S3_BUCKET_NAME) or gcs (GCS_BUCKET_NAME)"
    )


def _local_publisher(settings: PublisherSection) -> ImagePublisher:
    from openvlharness.backends.web.publishers import LocalPublisher, UploadFolder

    if not (url := settings.public_base_url or url_from_environment(PUBLIC_URL_VARIABLE)):
        raise ConfigError(
            f"set {PUBLIC_URL_VARIABLE} to the public address of ovl serve image-host"
        )
    return LocalPublisher(UploadFolder(settings.folder), url)


def _s3_publisher(settings: PublisherSection) -> ImagePublisher:
    from openvlharness.backends.web.publishers import BucketPublisher, S3Bucket

    name = _require_setting(settings.bucket, "AWS_S3_BUCKET_NAME", "the name of a bucket")
    require_extra("Publishing images to S3", "s3")
    region = settings.region or os.environ.get("AWS_S3_REGION") or "us-east-1"
    return BucketPublisher(f"s3://{name}", partial(S3Bucket, name, region, settings.endpoint_url))


def _gcs_publisher(settings: PublisherSection) -> ImagePublisher:
    from openvlharness.backends.web.publishers import BucketPublisher, GcsBucket

    name = _require_setting(settings.bucket, "GCS_BUCKET_NAME", "the name of a bucket")
    description = "the key file of a service account"
    key = _require_setting(settings.credentials_file, "GOOGLE_APPLICATION_CREDENTIALS", description)
    # The variable may hold the key itself: it must not be printed, and is too long for Path.
    if not os.path.isfile(key := os.path.expanduser(key)):  # noqa: PTH111, PTH113
        raise ConfigError(f"GOOGLE_APPLICATION_CREDENTIALS names no file; set it to {description}")
    require_extra("Publishing images to GCS", "gcs")
    project = settings.project or os.environ.get("GCS_PROJECT_ID")
    connect = partial(GcsBucket, name, key, project, settings.endpoint_url)
    return BucketPublisher(f"gs://{name}", connect)


def _require_setting(setting: str | None, variable: str, description: str) -> str:
    if value := setting or os.environ.get(variable):
        return value
    raise ConfigError(f"image search cannot publish images: set {variable} to {description}")


def url_from_environment(variable: str) -> str:
    """The validated URL in an environment variable, or an empty string if it is unset."""
    try:
        return normalize_server_url(url) if (url := os.environ.get(variable)) else ""
    except ValueError as error:
        raise ConfigError(f"{variable}: {error}") from None


WEB_RECIPES = (
    ToolRecipe(WebSearchTool, operations.TEXT_SEARCH, _build_text_searcher, local=False),
    ToolRecipe(ReverseImageSearchTool, operations.IMAGE_SEARCH, _build_image_searcher, local=False),
    ToolRecipe(WebpageVisitTool, operations.WEB_VISIT, _build_page_visitor, local=False),
)
