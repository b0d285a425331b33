"""Protocols and result types of the web backends, and the formatting of results for the model.

A backend returns a finished result, ready for the model to read. A provider's outage is a result
too, with `failed` set and advice as its text. Backends list degradations in the result, and the
tool records them, so that they are also recorded when the backend runs on a router.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol
from urllib.parse import quote

from openvlharness.base.errors import UnavailableError
from openvlharness.base.text import (
    Json,
    is_web_url,
    one_line,
    replace_surrogates,
    strip_control_characters,
)
from openvlharness.context import Context
from openvlharness.media.image import Image

SearchType = Literal["search", "images", "news", "scholar", "maps", "places", "shopping", "patents"]
IMAGE_PLACEHOLDER = "__MULTIMODAL_IMG_REF_PLACEHOLDER__"
PAGE_SEPARATOR = "\n\n=======\n\n"
MAX_URLS = 5
MAX_HITS = 10
MAX_URL_LENGTH = 2000
MAX_PAGE_CHARACTERS = 1_000_000
PAGE_GONE_REASONS = ("http_404", "http_410", "not_a_page")  # a bad URL, not an outage
# A bot wall is short and identifies itself at the start. Other text with these words is an article.
MAX_BOT_WALL_LENGTH = 4000
MAX_NOTICE_LENGTH = 300
BOT_WALL_PATTERN = re.compile(
    r"access denied|cf-challenge|checking your browser|just a moment\.\.\."
    r"|verify(ing)? (that )?you are (a )?human|are you a robot|unusual traffic"
    r"|enable javascript and cookies|attention required!|pardon our interruption"
    r"|\b(complete|solve|enter) (the|this) (re|h)?captcha|^\W*(re|h)?captcha\W*$",
    re.IGNORECASE | re.MULTILINE,
)
# The text of a page that is rendered only by JavaScript.
PLACEHOLDER_PATTERN = re.compile(
    r"\b(enable|turn on|activate|requires?|needs?|without) javascript"
    r"|javascript (is|must be|needs to be) (required|disabled|enabled|not (available|enabled))"
    r"|^\W*(loading|please wait)\W*$|^\W*(redirecting|you (are being|will be) redirected)\b",
    re.IGNORECASE,
)
IMAGE_SEARCH_HEADER = "[Image Search — Visual Matches]"
MAX_SOURCE_LENGTH = 80
# Captures the title and the URL, if any, of an entry that `format_entry` wrote. The tools parse the
# text because a router sends only that, in a format shared with the published router.
ENTRY_PATTERN = re.compile(r"^\d+\. (.*)(?:\n +Source: .*?(https?://\S+)$)?", re.MULTILINE)


@dataclass(frozen=True)
class Degradation:
    """A way in which a web result is worse than requested, such as a missing summary.

    A router's statistics count `kind` and `kind:reason`, and `text` is shown to the user.
    """

    kind: str
    reason: str
    text: str


@dataclass(frozen=True)
class SearchResult:
    """A text or image search's results, formatted for the model."""

    text: str
    """Contains one `IMAGE_PLACEHOLDER` for each of `images`, in order."""
    images: tuple[Image, ...] = ()
    failed: bool = False
    degradations: tuple[Degradation, ...] = ()


@dataclass(frozen=True)
class VisitedPage:
    """One visited page's text and evidence, as listed in the router's `meta.pages`.

    A field that is not available is None.
    """

    url: str
    text: str | None = None
    evidence: str | None = None
    summary: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class VisitResult:
    """The result of visiting web pages, formatted for the model."""

    text: str
    """One block for each of `pages`, joined by `PAGE_SEPARATOR`."""
    pages: tuple[VisitedPage, ...] = ()
    degradations: tuple[Degradation, ...] = ()

    @property
    def failed(self) -> bool:
        """Whether at least one of the pages could not be read."""
        return any(page.error is not None for page in self.pages)


class TextSearcher(Protocol):
    """The backend protocol of the text search tool."""

    async def search(
        self, query: str, search_type: SearchType, context: Context
    ) -> SearchResult: ...


class ImageSearcher(Protocol):
    """The backend protocol of the reverse image search tool."""

    async def match(self, image: Image, context: Context) -> SearchResult: ...


class PageVisitor(Protocol):
    """The backend protocol of the web page visit tool."""

    async def visit(self, urls: Sequence[str], goal: str, context: Context) -> VisitResult:
        """Read pages and extract their evidence on `goal`. `urls` are URLs, not handles."""
        ...


@dataclass(frozen=True)
class SearchHit:
    """One item of a search provider's results."""

    title: str
    url: str = ""
    details: tuple[str, ...] = ()
    pictures: tuple[str, ...] = ()
    """Alternative URLs of the hit's image, the best first."""


@dataclass(frozen=True)
class SearchHits:
    """A search provider's results for one query, before they are summarised.

    Its field names, and those of `SearchHit`, are JSON keys in the result cache.
    """

    entries: tuple[SearchHit, ...] = ()
    notice: str = ""
    """Tells the model how these results differ from its request."""
    shortfalls: tuple[Degradation, ...] = ()
    """The degradations of these results. Results that have any are not cached."""


class ProviderError(UnavailableError):
    """A search or page provider failed. `kind` and `reason` are those of a `Degradation`."""

    def __init__(self, message: str, reason: str, kind: str = "search") -> None:
        super().__init__(message)
        self.degradation = Degradation(kind, reason, message)


class SearchEngine(Protocol):
    """A text search provider, such as Serper, SearXNG or Wikipedia."""

    async def hits(self, query: str, search_type: SearchType, context: Context) -> SearchHits:
        """Search for `query`. Raises `ProviderError` if the provider fails."""
        ...


class ReverseSearchEngine(Protocol):
    """A reverse image search provider, such as Google Lens."""

    async def find_similar(self, image: Image, context: Context) -> SearchHits:
        """Find pages with similar images. Raises `ProviderError` if the provider fails."""
        ...


def as_objects(value: object) -> list[Json]:
    """Coerce an untrusted JSON value to a list of objects, dropping anything else."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, dict)]


def as_text(value: object, limit: int = 600) -> str:
    """Coerce an untrusted JSON string or number to one line of text; anything else is empty."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return ""
    return one_line(replace_surrogates(str(value)).replace(IMAGE_PLACEHOLDER, ""), limit)


def as_url(value: object) -> str:
    """Coerce an untrusted JSON value to an http(s) URL, or else to an empty string.

    Characters that could be taken for the URL's end in surrounding prose are percent-encoded.
    """
    if not isinstance(value, str) or len(value) > MAX_URL_LENGTH or IMAGE_PLACEHOLDER in value:
        return ""
    if not is_web_url(url := replace_surrogates(value).strip()):
        return ""
    scheme, _, rest = url.partition("://")
    unsafe = r"""[\s\x00-\x1f<>"'`\[\]]|[.,;:!]$"""
    if re.search(r"[()]", re.sub(r"\([^()]*\)", "", rest)):
        unsafe += "|[()]"
    escaped = re.sub(unsafe, lambda match: quote(match[0]).replace(".", "%2E"), rest.rstrip("?"))
    return f"{scheme.lower()}://{escaped}"


def format_fields(**fields: object) -> tuple[str, ...]:
    """Format each keyword argument that has a value as a line `Name: value`."""
    return tuple(
        f"{name.replace('_', ' ').capitalize()}: {text}"
        for name, value in fields.items()
        if (text := as_text(value))
    )


def make_hit(
    title: object, url: object, details: tuple[object, ...], *image_urls: object
) -> SearchHit:
    """Build a `SearchHit` from untrusted JSON values, which may be missing or of any type."""
    return SearchHit(
        as_text(title, 200),
        as_url(url),
        tuple(filter(None, (as_text(detail, 1200) for detail in details))),
        tuple(dict.fromkeys(filter(None, map(as_url, image_urls)))),
    )


def top_unique_hits(entries: list[SearchHit]) -> tuple[SearchHit, ...]:
    """The first `MAX_HITS` search hits, after dropping empty ones and duplicates."""
    non_empty = (entry for entry in entries if entry.title or entry.url or entry.details)
    return tuple(dict.fromkeys(non_empty))[:MAX_HITS]


@dataclass(frozen=True)
class WebPage:
    """The extracted text, title and description of a fetched web page."""

    text: str = field(repr=False)
    title: str = ""
    description: str = ""
    cut: bool = False
    """Whether `text` was truncated."""


class PageError(ProviderError):
    """One web page cannot be read, although the provider still works for others."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message, reason, "fetch")


class PageSource(Protocol):
    """A provider that fetches the text of web pages."""

    async def page(self, url: str, context: Context) -> WebPage:
        """Fetch one page. Raises `ProviderError` if it cannot be read."""
        ...


def make_page(
    text: str, title: object = "", description: object = "", cut: bool = False
) -> WebPage:
    """Build a `WebPage`, raising `PageError` for blank text, a JavaScript stub or a bot wall."""
    cleaned = strip_control_characters(replace_surrogates(text[:MAX_PAGE_CHARACTERS])).strip()
    start = f"{as_text(title)}\n{cleaned[:MAX_NOTICE_LENGTH]}"
    if len(cleaned) < MAX_BOT_WALL_LENGTH and BOT_WALL_PATTERN.search(start):
        raise PageError("the site shows a check for robots in place of the page", "bot_wall")
    if not cleaned or (len(cleaned) < MAX_NOTICE_LENGTH and PLACEHOLDER_PATTERN.search(cleaned)):
        raise PageError("the page has no text; it may need JavaScript, or be a scan", "empty")
    cut = cut or len(text) > MAX_PAGE_CHARACTERS
    return WebPage(cleaned, as_text(title, 200), as_text(description), cut)


@dataclass(frozen=True)
class SearchEntry:
    """A search hit with its thumbnail, if that has been loaded."""

    hit: SearchHit
    image: Image | None = None


def text_search_header(search_type: str) -> str:
    return f"[Search Results — Type: {search_type}]"


def format_entry(number: int, entry: SearchEntry, *, links: bool = True) -> str:
    """Format one numbered search result. `links=False` omits URLs, for the summariser."""
    hit, lines = entry.hit, []
    if hit.url:
        source = re.split(r"[?#]", hit.url.partition("://")[2], maxsplit=1)[0].rstrip("/")
        # A web archive's path contains a second URL, which would get its own handle.
        source = one_line(source.replace("://", ":/"), MAX_SOURCE_LENGTH)
        lines.append(f"Source: {source} {hit.url}" if links else f"Source: {source}")
    lines += hit.details
    if links and entry.image:
        lines.append(f"Image: {IMAGE_PLACEHOLDER}")
    elif links and hit.pictures:
        lines.append(f"Image: {hit.pictures[0]} <img>")
    return "\n   ".join([f"{number}. {hit.title or '(no title)'}", *lines])


def format_entries(entries: Sequence[SearchEntry]) -> list[str]:
    return [format_entry(number, entry) for number, entry in enumerate(entries, 1)]


def entry_images(entries: Sequence[SearchEntry]) -> tuple[Image, ...]:
    return tuple(entry.image for entry in entries if entry.image)


def join_paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
