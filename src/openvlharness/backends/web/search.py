"""Text search and reverse image search on top of a provider: thumbnails, summaries and errors."""

from __future__ import annotations

import asyncio
import base64
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from PIL import Image as PIL

from openvlharness.backends.cache import CacheCodec, CacheMissError, ResultCache
from openvlharness.backends.web.types import (
    IMAGE_SEARCH_HEADER,
    Degradation,
    ProviderError,
    ReverseSearchEngine,
    SearchEngine,
    SearchEntry,
    SearchHit,
    SearchHits,
    SearchResult,
    SearchType,
    as_text,
    entry_images,
    format_entries,
    format_entry,
    join_paragraphs,
    text_search_header,
)
from openvlharness.base.download import DownloadError, allowed_hosts_from_env, download
from openvlharness.base.errors import MEGABYTE, MediaError, OvlError
from openvlharness.base.files import load_prompt
from openvlharness.base.text import Json, find_json_values
from openvlharness.context import Context, SamplingOptions
from openvlharness.media.decode import decode_image, open_image_file
from openvlharness.media.display import upright_rgb
from openvlharness.media.geometry import fit_size
from openvlharness.media.image import Image, save_to_bytes
from openvlharness.models.types import ChatMessage, ChatModel, ImagePart, MessagePart, ModelRequest

MAX_THUMBNAIL_SIDE = 1024
THUMBNAIL_QUALITY = 85
MAX_THUMBNAIL_BYTES = 2 * MEGABYTE
THUMBNAIL_TIMEOUT_SECONDS = 4.0
# A small file can decompress to gigabytes, and ten are opened at once.
MAX_THUMBNAIL_SOURCE_PIXELS = 40_000_000
JPEG_CODEC = CacheCodec[bytes](lambda data: base64.b64encode(data).decode(), base64.b64decode)

MAX_KEPT_RESULTS = 3
MAX_SUMMARY_TOKENS = 4096
NOTHING_RELEVANT = "NO RELEVANT RESULTS"
NO_IMAGES_NOTE = "None of the results' pictures could be loaded, so only their text was compared."
# URLs and handles are removed from summaries, since made-up ones would be taken for real.
REFERENCE_PATTERN = re.compile(
    r"\s*(https?://\S+(?<![.,;)])|\[?(webpage_url|tool_generated_image)_\d+\]?)"
)

TEXT_SEARCH_ADVICE = "Try fewer or other words, or another search_type."
IMAGE_SEARCH_ADVICE = (
    "Zoom in on the one thing that matters and search with that, or search by text."
)
DO_NOT_RETRY_ADVICE = (
    "Do not call this tool again: go on with other evidence, and say what is unverified."
)
# A failed search's headline and advice, by its degradation's "kind:reason" or else its kind.
FAILURE_MESSAGES = {
    "serper_account": ("SEARCH UNAVAILABLE", DO_NOT_RETRY_ADVICE),
    "image_host:unreachable": ("QUERY IMAGE NOT REACHABLE", DO_NOT_RETRY_ADVICE),
    "image_host": ("INPUT FAILED", "Describe the picture in a text search instead."),
    "search:not_cached": ("SEARCH FAILED", "Go on with other evidence."),
    "search:query_refused": ("SEARCH FAILED", "Search again in plain words, with no operators."),
}
DEFAULT_FAILURE_MESSAGE = "SEARCH FAILED", "Try once more, and then go on with other evidence."


@dataclass(frozen=True)
class WebSearch:
    """The text search backend: queries a search engine and summarises its hits."""

    engine: SearchEngine
    summariser: SearchSummarizer

    async def search(self, query: str, search_type: SearchType, context: Context) -> SearchResult:
        header = text_search_header(search_type)
        try:
            hits = await self.engine.hits(query, search_type, context)
        except ProviderError as error:
            return _failed_search(header, error)
        by_image = search_type == "images"
        search = SearchRequest(header, (f"Query: {query}",), TEXT_SEARCH_ADVICE, by_image)
        return await self.summariser.summarize(search, hits, context)


@dataclass(frozen=True)
class ReverseImageSearch:
    """The web image search backend: finds visual matches and summarises them."""

    engine: ReverseSearchEngine
    summariser: SearchSummarizer

    async def match(self, image: Image, context: Context) -> SearchResult:
        try:
            hits = await self.engine.find_similar(image, context)
        except ProviderError as error:
            return _failed_search(IMAGE_SEARCH_HEADER, error)
        if not hits.entries:
            text = join_paragraphs(IMAGE_SEARCH_HEADER, f"NO VISUAL MATCHES. {IMAGE_SEARCH_ADVICE}")
            return SearchResult(text, degradations=hits.shortfalls)
        query = (ImagePart(image, caption="The query is this picture:"),)
        search = SearchRequest(IMAGE_SEARCH_HEADER, query, IMAGE_SEARCH_ADVICE, by_image=True)
        return await self.summariser.summarize(search, hits, context)


def _failed_search(header: str, error: ProviderError) -> SearchResult:
    """A failed `SearchResult` that tells the model the cause and what to do next."""
    kind, reason = error.degradation.kind, error.degradation.reason
    for_kind = FAILURE_MESSAGES.get(kind, DEFAULT_FAILURE_MESSAGE)
    headline, advice = FAILURE_MESSAGES.get(f"{kind}:{reason}", for_kind)
    # A provider's URL is not a page to visit, so it must not become a handle.
    cause = str(error).replace("https://", "").replace("http://", "")
    text = f"{headline}: {cause}\nThis says nothing about what was searched for. {advice}"
    text = join_paragraphs(header, text)
    return SearchResult(text, failed=True, degradations=(error.degradation,))


class UnusableReplyError(OvlError):
    """An auxiliary model's call failed, or its reply was not the requested JSON."""

    def __init__(self, reason: str, cause: str) -> None:
        super().__init__(cause)
        self.reason = reason

    def to_degradation(self, kind: str, consequence: str) -> Degradation:
        return Degradation(kind, self.reason, f"{consequence}: {self}")


@dataclass(frozen=True)
class AuxiliaryModel:
    """A chat model that a web backend asks for a JSON object, such as a summary of results."""

    model: ChatModel | None
    role: str
    """The name of the system prompt's file, and of the role in usage records."""
    max_tokens: int
    keys: tuple[str, ...]
    """Keys that identify the requested object if a reply contains several."""

    async def ask(self, parts: list[MessagePart], context: Context) -> Json | None:
        """Return the JSON object in the model's reply, or None if no model can write JSON.

        Raises `UnusableReplyError` if the call fails or the reply has no JSON object.
        """
        if self.model is None:
            return None
        messages = (
            ChatMessage("system", (load_prompt(__package__, self.role),)),
            ChatMessage("user", tuple(parts), purpose="question"),
        )
        sampling = SamplingOptions(self.max_tokens, temperature=0)
        request = ModelRequest(messages, role=self.role, sampling=sampling)
        try:
            if not (await self.model.profile(context)).writes_json:
                return None
            reply = await self.model.complete(request, context)
        except OvlError as error:
            raise UnusableReplyError(type(error).__name__, str(error)) from None
        if not reply.text.strip():
            raise UnusableReplyError("empty_output", f"{self.model.name} wrote nothing")
        objects = [value for value in find_json_values(reply.text) if isinstance(value, dict)]
        if not objects:
            raise UnusableReplyError("unparseable_json", f"{self.model.name} wrote no JSON")
        return next((found for found in objects if found.keys() & self.keys), objects[0])


def encode_thumbnail(pixels: PIL.Image) -> bytes:
    size = fit_size(pixels.size, MAX_THUMBNAIL_SIDE)
    return save_to_bytes(pixels, "JPEG", size, quality=THUMBNAIL_QUALITY)


def make_thumbnail(data: bytes, name: str, max_pixels: int | None = None) -> bytes:
    """Convert an image file's bytes to a small, upright JPEG."""
    with open_image_file(data, name) as file:
        file.draft(None, (MAX_THUMBNAIL_SIDE, MAX_THUMBNAIL_SIDE))
        if max_pixels and file.width * file.height > max_pixels:
            raise MediaError(f"{name}: too large for a preview")
        return encode_thumbnail(upright_rgb(file))


class ThumbnailLoader:
    """Downloads search hits' thumbnails. They are cached, so a replay shows the same ones."""

    def __init__(self, cache: ResultCache, allowed_hosts: Collection[str] | None = None) -> None:
        self._cache = cache
        self._hosts = sorted(allowed_hosts_from_env() if allowed_hosts is None else allowed_hosts)

    async def load(self, hit: SearchHit, context: Context) -> Image | None:
        """The first of a hit's image URLs that loads. Many sites block all but the thumbnail."""
        if not hit.pictures:
            return None
        key, make = ("preview", self._hosts, hit.pictures), partial(self._download, hit.pictures)
        try:
            jpeg = await self._cache.get(key, make, context, JPEG_CODEC, expires=True)
        except (MediaError, CacheMissError):
            return None
        name = hit.title or "search result"
        return await asyncio.to_thread(decode_image, jpeg, name, context.memory.images.cache)

    async def _download(self, urls: Sequence[str], context: Context) -> bytes:
        for url in urls:
            with suppress(DownloadError, MediaError):
                data = await download(
                    url,
                    allowed_hosts=self._hosts,
                    max_bytes=MAX_THUMBNAIL_BYTES,
                    timeout_seconds=THUMBNAIL_TIMEOUT_SECONDS,
                )
                return await asyncio.to_thread(
                    make_thumbnail, data, url, MAX_THUMBNAIL_SOURCE_PIXELS
                )
        raise MediaError("no picture could be loaded")


@dataclass(frozen=True)
class SearchRequest:
    """A search as the summariser sees it: the query, and `advice` for when nothing is found."""

    header: str
    query: tuple[MessagePart, ...]
    advice: str
    by_image: bool


class SearchSummarizer:
    """Has a model pick and summarise the relevant search hits.

    With no model, or one that cannot write JSON, all hits are listed as they are.
    """

    def __init__(self, model: ChatModel | None, thumbnails: ThumbnailLoader) -> None:
        self._auxiliary = AuxiliaryModel(model, "summariser", MAX_SUMMARY_TOKENS, ("kept_indices",))
        self._thumbnails = thumbnails

    async def summarize(
        self, search: SearchRequest, hits: SearchHits, context: Context
    ) -> SearchResult:
        """Format search hits for the model, filtered and summarised if that is possible."""
        entries, degradations = [SearchEntry(hit) for hit in hits.entries], list(hits.shortfalls)
        head = join_paragraphs(search.header, hits.notice)
        if not entries:
            nothing = f"{NOTHING_RELEVANT}: the search found nothing. {search.advice}"
            return SearchResult(join_paragraphs(head, nothing), degradations=hits.shortfalls)
        if search.by_image and any(hit.pictures for hit in hits.entries):
            if illustrated := await self._entries_with_images(hits, context):
                entries = illustrated
            else:
                head = join_paragraphs(head, NO_IMAGES_NOTE)
                degradations.append(Degradation("result_pictures", "unreachable", NO_IMAGES_NOTE))
        try:
            parts = _summary_prompt(search, entries)
            if (reply := await self._auxiliary.ask(parts, context)) is not None:
                kept = _kept_entries(reply, entries)
                sections = _summary_sections(reply, kept, search)
                text = join_paragraphs(head, *format_entries(kept), *sections)
                return SearchResult(text, entry_images(kept), degradations=tuple(degradations))
        except UnusableReplyError as error:
            consequence = "Search results were not summarised"
            degradations.append(error.to_degradation("summarize", consequence))
        text_only = [SearchEntry(entry.hit) for entry in entries[MAX_KEPT_RESULTS:]]
        listed = entries[:MAX_KEPT_RESULTS] + text_only
        text = join_paragraphs(head, *format_entries(listed))
        return SearchResult(text, entry_images(listed), degradations=tuple(degradations))

    async def _entries_with_images(self, hits: SearchHits, context: Context) -> list[SearchEntry]:
        loads = (self._thumbnails.load(hit, context) for hit in hits.entries)
        images = await asyncio.gather(*loads)
        return [SearchEntry(*pair) for pair in zip(hits.entries, images, strict=True) if pair[1]]


def _summary_prompt(search: SearchRequest, entries: Sequence[SearchEntry]) -> list[MessagePart]:
    parts = list(search.query)
    for number, entry in enumerate(entries, 1):
        parts.append(format_entry(number, entry, links=False))
        if entry.image:
            parts.append(ImagePart(entry.image, caption=f"The picture of result {number}:"))
    return parts


def _kept_entries(reply: Json, entries: Sequence[SearchEntry]) -> list[SearchEntry]:
    """The search results that the summariser's reply selects by number."""
    by_number = {str(number): entry for number, entry in enumerate(entries, 1)}
    if isinstance(indices := reply.get("kept_indices"), list):
        valid = [number for number in dict.fromkeys(map(as_text, indices)) if number in by_number]
        if valid or not indices:
            return [by_number[number] for number in valid[:MAX_KEPT_RESULTS]]
    raise UnusableReplyError("kept_indices_invalid", "the model named no result that exists")


def _summary_sections(reply: Json, kept: Sequence[SearchEntry], search: SearchRequest) -> list[str]:
    """Format the summary and suggestions in the summariser's reply as paragraphs."""
    parts = []
    if not kept:
        reason = _strip_references(reply.get("no_results_justification"))
        parts.append(f"{NOTHING_RELEVANT}: {reason or 'none bears on the query.'} {search.advice}")
    if summary := _strip_references(reply.get("summary")):
        parts.append(f"[Summary]\n{summary}")
    for title, key in (
        ("Queries", "suggested_queries"),
        ("Next Actions", "suggested_next_actions"),
    ):
        value = reply.get(key)
        values = value[:MAX_KEPT_RESULTS] if isinstance(value, list) else [value]
        if lines := [f"- {item}" for item in map(_strip_references, values) if item]:
            parts.append("\n".join([f"[Suggested {title}]", *lines]))
    return parts


def _strip_references(value: object) -> str:
    return REFERENCE_PATTERN.sub("", as_text(value, 2500)).strip()
