"""The recipes of the search and web tools.

Backends are imported when they are made: these tools are off unless named, and aiohttp is slow to
import.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

from openvlharness.backends.web.protocols import ImageSearcher, PageVisitor, TextSearcher
from openvlharness.base.errors import ConfigError, MissingExtraError
from openvlharness.base.files import read_text
from openvlharness.bootstrap.parts import Parts, ToolRecipe
from openvlharness.bootstrap.publisher import publisher, url_in
from openvlharness.capabilities.image_search import SearchImage
from openvlharness.capabilities.text_search import SearchText
from openvlharness.capabilities.web_visit import VisitPages
from openvlharness.config import web as config
from openvlharness.config.keys import checked_key
from openvlharness.models.hub import require_local
from openvlharness.models.model import Model

if TYPE_CHECKING:
    from openvlharness.backends.web.hits import SearchEngine
    from openvlharness.backends.web.pages import PageSource
    from openvlharness.backends.web.serper import Serper
    from openvlharness.backends.web.summariser import Summariser

WebTool = config.TextSearchTool | config.ImageSearchTool | config.WebVisitTool


def chosen_backend(settings: WebTool, parts: Parts) -> str:
    """The backend's name, with `auto` settled by what has been set up."""
    backends = parts.backends
    if settings.backend != "auto":
        return settings.backend
    if isinstance(settings, config.ImageSearchTool):
        return "folder_search" if _picture_folder(parts) else "serper_image_search"
    if isinstance(settings, config.WebVisitTool):
        paid = serper_key(backends.serper_webpage_visit)
        return "serper_webpage_visit" if paid else "direct_fetch"
    if serper_key(backends.serper_text_search):
        return "serper_text_search"
    return "searxng" if _searxng_url(parts) else "wikipedia"


def serper_key(settings: config.SerperAccount) -> str:
    """Empty if there is none."""
    key = (settings.key or os.environ.get("SERPER_API_KEY", "")).strip()
    source = "Serper's key setting" if settings.key else "SERPER_API_KEY"
    if not key and (file := os.environ.get("SERPER_API_KEY_FILE")):
        source = "SERPER_API_KEY_FILE"
        try:
            key = read_text(Path(file), ConfigError).strip()
        except ConfigError as error:
            raise ConfigError(f"{source}: {error}") from None
    return checked_key(key, source)


def _text_searcher(settings: config.TextSearchTool, parts: Parts) -> TextSearcher:
    from openvlharness.backends.web import kept, search, searxng, serper, wikipedia
    from openvlharness.base.download import user_agent

    name, backends, http = chosen_backend(settings, parts), parts.backends, parts.runtime.http
    engine: SearchEngine
    if name == "serper_text_search":
        url = backends.serper_text_search.base_url
        engine = serper.SerperSearch(_serper(backends.serper_text_search, url, parts))
    elif name == "wikipedia":
        url = backends.wikipedia.base_url
        engine = wikipedia.Wikipedia(http, url, user_agent(backends.wikipedia.contact))
    elif url := _searxng_url(parts):
        engine = searxng.Searxng(http, url)
    else:
        raise ConfigError("set OVL_SEARXNG_URL or services.tools.searxng.base_url to your SearXNG")
    engine = kept.KeptSearches(engine, parts.cache, name, url)
    return search.WebSearch(engine, _summariser(getattr(backends, name), parts))


def _image_searcher(settings: config.ImageSearchTool, parts: Parts) -> ImageSearcher:
    from openvlharness.backends.web import kept, search, serper

    if chosen_backend(settings, parts) == "folder_search":
        return _folder_search(parts)
    lens = parts.backends.serper_image_search
    if settings.backend == "auto" and not serper_key(lens) and parts.config.cache.mode != "replay":
        raise ConfigError(
            "image_search has nowhere to search: set OVL_IMAGE_FOLDER to a folder of labelled "
            "pictures, or set SERPER_API_KEY and IMAGE_UPLOAD_PROVIDER to search the web"
        )
    engine = serper.SerperLens(_serper(lens, lens.base_url, parts), publisher(lens.publisher))
    remembered = kept.KeptLookalikes(engine, parts.cache, "serper_image_search", lens.base_url)
    return search.ReverseImageSearch(remembered, _summariser(lens, parts))


def _folder_search(parts: Parts) -> ImageSearcher:
    from openvlharness.backends.web.folder import dinov2, index, labels, search

    settings = parts.backends.folder_search
    if not (named := _picture_folder(parts)):
        raise ConfigError("set OVL_IMAGE_FOLDER or services.tools.folder_search.folder")
    if not os.path.isdir(path := os.path.expanduser(named)):  # noqa: PTH111, PTH112  never raise
        raise ConfigError(f"{named}: no such folder; name a folder of pictures to search")
    require_local("Searching a folder")
    folder, table = Path(path).resolve(), Path(settings.labels) if settings.labels else None
    labels.Labels(folder, (), table)  # a broken table is reported before any question
    embedder = dinov2.Dinov2(parts.runtime.weights, settings.model, settings.device)
    store = platformdirs.user_cache_path("openvlharness") / "folders"
    return search.FolderSearch(index.FolderIndex(folder, embedder, store), table)


def _visitor(settings: config.WebVisitTool, parts: Parts) -> PageVisitor:
    from openvlharness.backends.web import direct_fetch, kept, serper, visit
    from openvlharness.base.download import user_agent

    name = chosen_backend(settings, parts)
    source: PageSource
    identity: object
    if name == "serper_webpage_visit":
        scrape = parts.backends.serper_webpage_visit
        official = scrape.base_url == config.SerperScrape().base_url
        source = serper.SerperScraper(_serper(scrape, scrape.base_url, parts), known=official)
        identity = scrape.base_url
    elif direct_fetch.installed():
        from openvlharness.base.download import allowed_by_environment

        direct = parts.backends.direct_fetch
        hosts = allowed_by_environment() if direct.allowed_hosts is None else direct.allowed_hosts
        source = direct_fetch.DirectFetch(hosts, user_agent(direct.contact))
        identity = sorted(hosts)  # a private page must not reach one who may not fetch it
    else:
        raise MissingExtraError("web_visit with no Serper key", "search")
    source = kept.KeptPages(source, parts.cache, name, identity)
    return visit.Visitor(source, _auxiliary(getattr(parts.backends, name), parts))


def _serper(settings: config.SerperAccount, base_url: str, parts: Parts) -> Serper:
    from openvlharness.backends.web.serper import Serper

    if not (key := serper_key(settings)) and parts.config.cache.mode != "replay":
        raise ConfigError("Serper needs a key: set SERPER_API_KEY, or choose a keyless backend")
    return Serper(parts.runtime.http, base_url, key)


def _summariser(settings: config.Downloading, parts: Parts) -> Summariser:
    from openvlharness.backends.web.pictures import Previews
    from openvlharness.backends.web.summariser import Summariser

    return Summariser(_auxiliary(settings, parts), Previews(parts.cache, settings.allowed_hosts))


def _auxiliary(settings: config.Summarised, parts: Parts) -> Model | None:
    """OpenVLHarness's files may leave `model_service` out, and mean the model named auxiliary."""
    usual = "auxiliary" if "auxiliary" in parts.config.services.models else None
    return parts.models.get(settings.model_service or usual) if settings.summarize else None


def _searxng_url(parts: Parts) -> str:
    return parts.backends.searxng.base_url or url_in("OVL_SEARXNG_URL")


def _picture_folder(parts: Parts) -> str:
    return parts.backends.folder_search.folder or os.environ.get("OVL_IMAGE_FOLDER", "")


RECIPES = {
    "text_search": ToolRecipe(
        SearchText, _text_searcher, lambda _, searcher, __: SearchText(searcher), local=False
    ),
    "image_search": ToolRecipe(
        SearchImage, _image_searcher, lambda _, searcher, __: SearchImage(searcher), local=False
    ),
    "web_visit": ToolRecipe(
        VisitPages, _visitor, lambda _, visitor, __: VisitPages(visitor), local=False
    ),
}
