"""Google search, Google Lens and page scraping through Serper's paid API."""

from __future__ import annotations

import asyncio
import re
from dataclasses import dataclass, field

from openvlharness.backends.web.providers import (
    SEARCH_RETRIES,
    SEARCH_TIMEOUT_SECONDS,
    ProviderClient,
)
from openvlharness.backends.web.publishers import ImagePublisher, check_reachable
from openvlharness.backends.web.search import encode_thumbnail
from openvlharness.backends.web.types import (
    MAX_HITS,
    PAGE_GONE_REASONS,
    Degradation,
    PageError,
    ProviderError,
    SearchHit,
    SearchHits,
    SearchType,
    WebPage,
    as_objects,
    as_text,
    format_fields,
    make_hit,
    make_page,
    top_unique_hits,
)
from openvlharness.base.http import HttpClient, HttpEndpoint, HttpResponse
from openvlharness.base.text import Json
from openvlharness.context import Context
from openvlharness.media.image import Image

MAX_TOP_STORIES = 3  # more would crowd out the ordinary results
MAX_ATTRIBUTES = 12
# Any field may be missing, but a real search reply has at least one of these.
SEARCH_REPLY_KEYS = {
    *("organic", "images", "news", "places", "shopping"),
    *("searchParameters", "credits"),
}
SLOW_TIMEOUT_SECONDS = 60.0
LENS_RETRY_WAITS = (0.5, 1.0, 2.0)
NO_LENS_MATCHES = Degradation(
    "search", "empty", "Google Lens gave no match, which it also does when it is failing"
)
ACCOUNT_ERROR_KIND = "serper_account"
ACCOUNT_ERROR_PATTERN = re.compile(r"credit|\bkey|apikey|payment|unauthori[sz]ed", re.IGNORECASE)


@dataclass(frozen=True)
class SerperClient:
    """An authenticated client of Serper's API. Scraping and search have different base URLs."""

    http: HttpClient
    base_url: str
    key: str = field(repr=False)

    @property
    def provider(self) -> ProviderClient:
        return ProviderClient("Serper", self.http)

    async def request(self, route: str, body: Json, seconds: float) -> Json:
        url, headers = self.base_url + route, {"X-API-KEY": self.key}
        endpoint = HttpEndpoint(url, timeout=seconds, retries=SEARCH_RETRIES, headers=headers)

        def parse_error(response: HttpResponse) -> ProviderError:
            detail = as_text((response.json_object() or {}).get("message"))
            message = endpoint.redact(detail or response.body.decode(errors="replace"))
            return _serper_error(response.status, message)

        reply = await self.provider.request(endpoint, parse_error, body=body)
        status = reply.get("statusCode")
        detail = as_text(reply.get("message") or reply.get("error"))
        if detail and reply.keys() <= {"message", "error", "statusCode"}:  # an error with HTTP 200
            raise _serper_error(status if isinstance(status, int) else 200, endpoint.redact(detail))
        return reply


def _serper_error(status: int, message: str) -> ProviderError:
    message = as_text(message)
    cause, reason = f"HTTP {status}: {message[:200]}", f"http_{status}"
    if status in (200, 400, 401, 402, 403) and ACCOUNT_ERROR_PATTERN.search(message):
        text = f"Serper refused the account ({cause}); check SERPER_API_KEY and its credits"
        return ProviderError(text, reason, ACCOUNT_ERROR_KIND)
    reason = "query_refused" if "query pattern" in message.lower() else reason
    return ProviderError(f"Serper answered {cause}", reason)


@dataclass(frozen=True)
class SerperSearch:
    """Google text search through Serper."""

    serper: SerperClient

    async def hits(self, query: str, search_type: SearchType, context: Context) -> SearchHits:
        body = {"q": query, "num": MAX_HITS}
        reply = await self.serper.request(f"/{search_type}", body, SEARCH_TIMEOUT_SECONDS)
        entries = parse_search_hits(reply, search_type)
        if not entries and not reply.keys() & SEARCH_REPLY_KEYS:
            raise self.serper.provider.invalid_reply_error()
        return SearchHits(entries)


@dataclass(frozen=True)
class SerperLens:
    """Google Lens through Serper. Lens takes only a URL, so the image is published first."""

    serper: SerperClient
    publisher: ImagePublisher

    async def find_similar(self, image: Image, context: Context) -> SearchHits:
        jpeg = await asyncio.to_thread(lambda: encode_thumbnail(image.pixels()))
        url = await self.publisher.publish(jpeg)
        # An empty reply may be a transient error, an image that Google cannot fetch, or no match.
        for wait in (0, *LENS_RETRY_WAITS):
            await asyncio.sleep(wait)
            reply = await self.serper.request("/lens", {"url": url}, SLOW_TIMEOUT_SECONDS)
            if entries := parse_lens_hits(reply):
                return SearchHits(entries)
        await check_reachable(url, jpeg)
        return SearchHits(shortfalls=(NO_LENS_MATCHES,))


@dataclass
class SerperScraper:
    """Fetches page text through Serper's scraper.

    A wrong `base_url` also answers 404, so a 404 means a missing page only once the scraper is
    `verified`.
    """

    serper: SerperClient
    verified: bool = False

    async def page(self, url: str, context: Context) -> WebPage:
        try:
            reply = await self.serper.request("", {"url": url}, SLOW_TIMEOUT_SECONDS)
        except ProviderError as error:
            if error.degradation.kind == ACCOUNT_ERROR_KIND:
                raise
            if error.degradation.reason in PAGE_GONE_REASONS and not self.verified:
                hint = "it has read no page yet, so check serper_webpage_visit's base_url"
                raise PageError(f"{error}; {hint}", "no_scraper") from None
            raise PageError(str(error), error.degradation.reason) from None
        text = reply.get("text") or reply.get("markdown")
        self.verified |= bool(text)
        metadata = next(iter(as_objects(reply.get("metadata"))), {})
        return make_page(
            text if isinstance(text, str) else "",
            metadata.get("title") or metadata.get("og:title"),
            metadata.get("description") or metadata.get("og:description"),
        )


def parse_search_hits(reply: Json, search_type: SearchType) -> tuple[SearchHit, ...]:
    if search_type in ("maps", "places"):
        entries = [_place_hit(item) for item in as_objects(reply.get("places"))]
    elif search_type in ("images", "news", "shopping"):
        entries = [_result_hit(item) for item in as_objects(reply.get(search_type))]
    else:
        entries = [
            *map(_knowledge_graph_hit, as_objects(reply.get("knowledgeGraph"))),
            *map(_result_hit, as_objects(reply.get("answerBox"))),
            *map(_result_hit, as_objects(reply.get("topStories"))[:MAX_TOP_STORIES]),
            *map(_result_hit, as_objects(reply.get("organic"))),
        ]
    return top_unique_hits(entries)


def parse_lens_hits(reply: Json) -> tuple[SearchHit, ...]:
    by_link: dict[object, SearchHit] = {}
    for entry in map(_result_hit, as_objects(reply.get("organic"))):
        by_link.setdefault(entry.url or entry, entry)
    return top_unique_hits(list(by_link.values()))


def _result_hit(item: Json) -> SearchHit:
    width, height = as_text(item.get("imageWidth")), as_text(item.get("imageHeight"))
    fields = format_fields(
        answer=item.get("answer"),
        site=item.get("source"),
        date=item.get("date"),
        year=item.get("year"),
        published=item.get("publicationInfo") or item.get("publicationDate"),
        cited_by=item.get("citedBy"),
        inventor=item.get("inventor"),
        assignee=item.get("assignee"),
        number=item.get("publicationNumber"),
        price=item.get("price"),
        rating=_format_rating(item),
        size=width and height and f"{width}×{height}",
    )
    image_urls = item.get("imageUrl"), item.get("thumbnailUrl")
    details = *fields, item.get("snippet")
    return make_hit(item.get("title"), item.get("link"), details, *image_urls)


def _knowledge_graph_hit(item: Json) -> SearchHit:
    attributes = [
        f"{as_text(name)}: {as_text(value)}"
        for table in as_objects(item.get("attributes"))
        for name, value in table.items()
        if as_text(value)
    ]
    fields = format_fields(type=item.get("type"))
    details = *fields, item.get("description"), *attributes[:MAX_ATTRIBUTES]
    link = item.get("descriptionLink") or item.get("website")
    return make_hit(item.get("title"), link, details, item.get("imageUrl"))


def _place_hit(item: Json) -> SearchHit:
    latitude, longitude, cid = (as_text(item.get(key)) for key in ("latitude", "longitude", "cid"))
    maps_url = cid and f"https://www.google.com/maps?cid={cid}"
    details = format_fields(
        type=item.get("type") or item.get("category"),
        address=item.get("address"),
        coordinates=latitude and longitude and f"{latitude}, {longitude}",
        rating=_format_rating(item),
        price_level=item.get("priceLevel"),
        phone=item.get("phoneNumber"),
    )
    link = item.get("website") or maps_url
    return make_hit(item.get("title"), link, details, item.get("thumbnailUrl"))


def _format_rating(item: Json) -> str:
    rating, count = as_text(item.get("rating")), as_text(item.get("ratingCount"))
    return f"{rating} ({count} ratings)" if rating and count else rating
