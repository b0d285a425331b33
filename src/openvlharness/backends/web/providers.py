"""The HTTP client shared by search providers, and the two keyless ones: SearXNG and Wikipedia."""

from __future__ import annotations

import asyncio
import html
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from urllib.parse import quote

from openvlharness.backends.web.types import (
    MAX_HITS,
    Degradation,
    ProviderError,
    SearchHit,
    SearchHits,
    SearchType,
    as_objects,
    as_text,
    format_fields,
    make_hit,
    top_unique_hits,
)
from openvlharness.base.download import USER_AGENT
from openvlharness.base.errors import UnavailableError
from openvlharness.base.http import HttpClient, HttpEndpoint, HttpResponse, TransientError
from openvlharness.base.text import Json
from openvlharness.context import Context

SEARCH_RETRIES = 2
SEARCH_TIMEOUT_SECONDS = 30.0

ErrorParser = Callable[[HttpResponse], ProviderError | None]
"""Turns a failed HTTP response into a provider-specific error, or None for the default one."""

SEARXNG_CATEGORIES = {
    "search": "general",
    "images": "images",
    "news": "news",
    "scholar": "science",
    "maps": "map",
    "places": "map",
}
# At the start of a word these choose an engine, a language or a timeout, and "!!" redirects.
SEARXNG_OPERATORS = re.compile(r"(?<!\S)[!:<]+")

WIKIPEDIA_CONCURRENCY = 3  # Wikimedia's limit for one client
MAX_QUERY_LENGTH = 300
MAX_INTRO_LENGTH = 700
THUMBNAIL_WIDTH = 500  # one of the widths that Wikimedia pre-renders
WIKIPEDIA_BUSY_CODES = ("cirrussearch-too-busy-error", "ratelimited", "maxlag")


@dataclass(frozen=True)
class ProviderClient:
    """A JSON-over-HTTP client that retries, and reports failures as `ProviderError`."""

    name: str
    http: HttpClient

    async def request(
        self,
        endpoint: HttpEndpoint,
        parse_error: ErrorParser,
        *,
        query: Mapping[str, str | int] | None = None,
        body: Json | None = None,
        is_busy: Callable[[Json], bool] = lambda _: False,
    ) -> Json:
        """GET `query` or POST `body`, and return the JSON reply. One that `is_busy` is retried."""
        reason = "unreachable"

        def read(response: HttpResponse) -> Json:
            nonlocal reason
            reason = "invalid_reply" if response.status == 200 else f"http_{response.status}"
            if response.status == 200:
                if (reply := response.json_object()) is None:
                    raise ProviderError(f"{self.name} did not answer in JSON", reason)
                if is_busy(reply):
                    reason = "busy"
                    raise TransientError("it is too busy", throttled=True)
                return reply
            if response.is_transient:
                raise TransientError(f"HTTP {response.status}", throttled=response.status == 429)
            default_error = ProviderError(f"{self.name} answered HTTP {response.status}", reason)
            raise parse_error(response) or default_error

        try:
            if body is None:
                return await self.http.get(endpoint, query or {}, read)
            return await self.http.post(endpoint, [json.dumps(body).encode()], read)
        except ProviderError:
            raise
        except UnavailableError as error:
            raise ProviderError(f"{self.name} is unavailable: {error}", reason) from None

    def invalid_reply_error(self) -> ProviderError:
        """The error for a reply with no list of results, which is not the same as an empty list."""
        cause = f"{self.name}'s reply is not a search result; if this lasts, check its base_url"
        return ProviderError(cause, "invalid_reply")


def _keyless_endpoint(url: str, user_agent: str) -> HttpEndpoint:
    seconds, headers = SEARCH_TIMEOUT_SECONDS, {"User-Agent": user_agent}
    return HttpEndpoint(url, timeout=seconds, retries=SEARCH_RETRIES, headers=headers)


class SearxngSearch:
    """Text search through a SearXNG instance's JSON API."""

    def __init__(self, http: HttpClient, base_url: str) -> None:
        self._provider = ProviderClient("SearXNG", http)
        self._endpoint = _keyless_endpoint(f"{base_url.removesuffix('/search')}/search", USER_AGENT)

    async def hits(self, query: str, search_type: SearchType, context: Context) -> SearchHits:
        query = SEARXNG_OPERATORS.sub("", query).strip() or query
        category = SEARXNG_CATEGORIES.get(search_type, "general")
        parameters = {"q": query, "format": "json", "categories": category}
        reply = await self._provider.request(self._endpoint, _searxng_error, query=parameters)
        answers = map(_answer_hit, _as_list(reply.get("answers")))
        infobox = map(_infobox_hit, as_objects(reply.get("infoboxes"))[:1])
        results = as_objects(reply.get("results"))
        entries = top_unique_hits([*answers, *infobox, *map(_result_hit, results)])
        if not entries and "results" not in reply:
            raise self._provider.invalid_reply_error()
        degradations: tuple[Degradation, ...] = ()
        unresponsive = _as_list(reply.get("unresponsive_engines"))
        if unresponsive and not results:
            engines = ", ".join(": ".join(map(as_text, _as_list(row))) for row in unresponsive[:5])
            outage = ProviderError(f"SearXNG's engines did not answer ({engines})", "unresponsive")
            if not entries:
                raise outage
            degradations = (outage.degradation,)  # an infobox is still useful
        general = f"There is no {search_type} search here, so these are general results."
        notice = "" if search_type in SEARXNG_CATEGORIES else general
        return SearchHits(entries, notice, degradations)


def _searxng_error(response: HttpResponse) -> ProviderError | None:
    fix = "add json to search.formats in its settings.yml"
    forbidden = ProviderError(f"SearXNG answered HTTP 403; {fix}", "http_403")
    return forbidden if response.status == 403 else None


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def _answer_hit(item: object) -> SearchHit:
    """A SearXNG instant answer as a hit. Older SearXNG versions send plain text."""
    answer = item if isinstance(item, dict) else {"answer": item}
    return make_hit("", answer.get("url"), format_fields(answer=answer.get("answer")))


def _infobox_hit(item: Json) -> SearchHit:
    attributes = [
        f"{as_text(row.get('label'))}: {value}"
        for row in as_objects(item.get("attributes"))[:12]
        if (value := as_text(row.get("value")))
    ]
    details = (item.get("content"), *attributes)
    return make_hit(item.get("infobox"), item.get("id"), details, item.get("img_src"))


def _result_hit(item: Json) -> SearchHit:
    latitude, longitude = as_text(item.get("latitude")), as_text(item.get("longitude"))
    fields = format_fields(
        date=as_text(item.get("publishedDate")).partition("T")[0],
        size=item.get("resolution"),
        coordinates=latitude and longitude and f"{latitude}, {longitude}",
    )
    image_urls = (as_text(item.get(key), 4000) for key in ("img_src", "thumbnail_src", "thumbnail"))
    absolute = (f"https:{url}" if url.startswith("//") else url for url in image_urls)
    return make_hit(item.get("title"), item.get("url"), (*fields, item.get("content")), *absolute)


class WikipediaSearch:
    """Text search through the MediaWiki API, with each article's introduction."""

    def __init__(self, http: HttpClient, base_url: str, user_agent: str = USER_AGENT) -> None:
        self._provider = ProviderClient("Wikipedia", http)
        self._site = base_url.removesuffix("/w/api.php")
        self._endpoint = _keyless_endpoint(f"{self._site}/w/api.php", user_agent)
        self._slots = asyncio.Semaphore(WIKIPEDIA_CONCURRENCY)

    async def hits(self, query: str, search_type: SearchType, context: Context) -> SearchHits:
        notices = []
        if search_type not in ("search", "images"):
            notices.append(f"There is no {search_type} search here; these are Wikipedia articles.")
        found = await self._search(query)
        # Wikipedia matches all words, which fails for most whole questions, so retry with OR.
        if not found and len(terms := re.findall(r"\w{2,}", query)[:12]) > 2:
            found = await self._search(" OR ".join(term.lower() for term in terms))
            notices += ["No article has all the words; these have some."] if found else []
        pages: dict[str, Json] = {}
        degradations: tuple[Degradation, ...] = ()
        try:
            pages = await self._introductions(found, with_images=search_type == "images")
        except ProviderError as error:  # the snippets are still useful
            degradations = (error.degradation,)
        entries = [self._hit(item, pages.get(as_text(item["title"]), {})) for item in found]
        return SearchHits(top_unique_hits(entries), " ".join(notices), degradations)

    async def _search(self, query: str) -> list[Json]:
        query = query[:MAX_QUERY_LENGTH]
        reply = await self._query(list="search", srsearch=query, srlimit=MAX_HITS)
        return [item for item in as_objects(reply.get("search")) if as_text(item.get("title"))]

    async def _introductions(self, found: list[Json], with_images: bool) -> dict[str, Json]:
        if not found:
            return {}
        parameters: dict[str, str | int] = {"prop": "extracts", "exintro": 1, "explaintext": 1}
        if with_images:
            parameters |= {"prop": "extracts|pageimages", "pithumbsize": THUMBNAIL_WIDTH}
        titles = "|".join(as_text(item["title"]) for item in found[:MAX_HITS])
        reply = await self._query(**parameters, redirects=1, titles=titles)
        return {as_text(page.get("title")): page for page in as_objects(reply.get("pages"))}

    async def _query(self, **parameters: str | int) -> Json:
        query = {"action": "query", "format": "json", "formatversion": 2, **parameters}
        async with self._slots:
            reply = await self._provider.request(
                self._endpoint, lambda _: None, query=query, is_busy=_is_wikipedia_busy
            )
        for error in as_objects(reply.get("error")):  # these come as HTTP 200
            cause = as_text(error.get("info") or error.get("code"), 200)
            raise ProviderError(f"Wikipedia could not search: {cause}", "api_error")
        if not (results := as_objects(reply.get("query"))):
            raise self._provider.invalid_reply_error()
        return results[0]

    def _hit(self, item: Json, page: Json) -> SearchHit:
        title, intro = as_text(item["title"]), as_text(page.get("extract"), MAX_INTRO_LENGTH)
        snippet = as_text(html.unescape(re.sub(r"<[^>]*>", "", as_text(item.get("snippet"), 4000))))
        details = intro, "" if snippet in intro else f"…{snippet}…"
        url = f"{self._site}/wiki/{quote(title.replace(' ', '_'), safe='/:(),')}"
        image_urls = (thumbnail.get("source") for thumbnail in as_objects(page.get("thumbnail")))
        return make_hit(title, url, details, *image_urls)


def _is_wikipedia_busy(reply: Json) -> bool:
    errors = as_objects(reply.get("error"))
    return any(error.get("code") in WIKIPEDIA_BUSY_CODES for error in errors)
