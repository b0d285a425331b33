"""Protocols and result types of the web backends, and the formatting of search results for the
model. A provider's outage is a result, not an exception.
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

# MERGED What the three web tools ask of a backend: a finished result, ready for the model to read.
# MERGED
# MERGED A provider's outage is a result too, with `failed` set and advice as its text. Backends do not call
# MERGED `context.degrade` for what a result lists: the tool does, wherever the result was made.


SearchType = Literal["search", "images", "news", "scholar", "maps", "places", "shopping", "patents"]
IMAGE_PLACEHOLDER = "__MULTIMODAL_IMG_REF_PLACEHOLDER__"
PAGE_SEPARATOR = "\n\n=======\n\n"
MAX_URLS = 5


@dataclass(frozen=True)
class Degradation:
    """How a result fell short. A router counts `kind` and `kind:reason`; people read `text`."""

    kind: str
    reason: str
    text: str


@dataclass(frozen=True)
class SearchResult:
    """A search's result. `text` holds one `PICTURE_MARK` for each of `pictures`, in order."""

    text: str
    images: tuple[Image, ...] = ()
    failed: bool = False
    degradations: tuple[Degradation, ...] = ()


@dataclass(frozen=True)
class VisitedPage:
    """One entry of the published `meta.pages`. None means that the part is not available."""

    url: str
    text: str | None = None
    evidence: str | None = None
    summary: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class VisitResult:
    """`text` has a block for each of `pages`, joined by `PAGE_SEPARATOR`."""

    text: str
    pages: tuple[VisitedPage, ...] = ()
    degradations: tuple[Degradation, ...] = ()

    @property
    def failed(self) -> bool:
        """Whether any page could not be read."""
        return any(page.error is not None for page in self.pages)


class TextSearcher(Protocol):
    async def search(
        self, query: str, search_type: SearchType, context: Context
    ) -> SearchResult: ...


class ImageSearcher(Protocol):
    async def match(self, image: Image, context: Context) -> SearchResult: ...


class PageVisitor(Protocol):
    async def visit(self, urls: Sequence[str], goal: str, context: Context) -> VisitResult:
        """What each page says about `goal`. `urls` are addresses, not handles."""
        ...


MAX_HITS = 10
MAX_URL_LENGTH = 2000


@dataclass(frozen=True)
class SearchHit:
    """One result. `pictures` are addresses of the same picture, the best first."""

    title: str
    url: str = ""
    details: tuple[str, ...] = ()
    pictures: tuple[str, ...] = ()


@dataclass(frozen=True)
class SearchHits:
    """`notice` is for the model, and says how these differ from what it asked for."""

    entries: tuple[SearchHit, ...] = ()
    notice: str = ""
    shortfalls: tuple[Degradation, ...] = ()


class ProviderError(UnavailableError):
    """A provider gave no result. `kind` and `reason` are those of a `Shortfall`."""

    def __init__(self, message: str, reason: str, kind: str = "search") -> None:
        super().__init__(message)
        self.degradation = Degradation(kind, reason, message)


class SearchEngine(Protocol):
    async def hits(self, query: str, search_type: SearchType, context: Context) -> SearchHits:
        """May raise `ProviderError`."""
        ...


class ReverseSearchEngine(Protocol):
    async def find_similar(self, image: Image, context: Context) -> SearchHits:
        """May raise `ProviderError`."""
        ...


def as_objects(value: object) -> list[Json]:
    """The objects in a field that should be a list of them, or one of them."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, dict)]


def as_text(value: object, limit: int = 600) -> str:
    """A field that should be text or a number, on one line. Anything else is empty."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return ""
    return one_line(replace_surrogates(str(value)).replace(IMAGE_PLACEHOLDER, ""), limit)


def as_url(value: object) -> str:
    """A field that should be a web address, spelt so that prose around it cannot cut it short."""
    if not isinstance(value, str) or len(value) > MAX_URL_LENGTH or IMAGE_PLACEHOLDER in value:
        return ""
    if not is_web_url(url := replace_surrogates(value).strip()):
        return ""
    scheme, _, rest = url.partition("://")
    awkward = r"""[\s\x00-\x1f<>"'`\[\]]|[.,;:!]$"""
    if re.search(r"[()]", re.sub(r"\([^()]*\)", "", rest)):
        awkward += "|[()]"
    escaped = re.sub(awkward, lambda match: quote(match[0]).replace(".", "%2E"), rest.rstrip("?"))
    return f"{scheme.lower()}://{escaped}"


def format_fields(**fields: object) -> tuple[str, ...]:
    """A line `Name: value` for each field that has a value."""
    return tuple(
        f"{name.replace('_', ' ').capitalize()}: {text}"
        for name, value in fields.items()
        if (text := as_text(value))
    )


def make_hit(
    title: object, url: object, details: tuple[object, ...], *pictures: object
) -> SearchHit:
    """An entry from fields of which any may be missing or of the wrong type."""
    return SearchHit(
        as_text(title, 200),
        as_url(url),
        tuple(filter(None, (as_text(detail, 1200) for detail in details))),
        tuple(dict.fromkeys(filter(None, map(as_url, pictures)))),
    )


def top_unique_hits(entries: list[SearchHit]) -> tuple[SearchHit, ...]:
    """Without the empty and the repeated, and no more than a model is shown."""
    said = (entry for entry in entries if entry.title or entry.url or entry.details)
    return tuple(dict.fromkeys(said))[:MAX_HITS]


MAX_PAGE_CHARACTERS = 1_000_000
PAGE_GONE_REASONS = ("http_404", "http_410", "not_a_page")  # facts about the address, and no outage
# A wall is short and says what it is at once. Any other text with these words is an article.
MAX_BOT_WALL_LENGTH = 4000
MAX_NOTICE_LENGTH = 300
BOT_WALL_PATTERN = re.compile(
    r"access denied|cf-challenge|checking your browser|just a moment\.\.\."
    r"|verify(ing)? (that )?you are (a )?human|are you a robot|unusual traffic"
    r"|enable javascript and cookies|attention required!|pardon our interruption"
    r"|\b(complete|solve|enter) (the|this) (re|h)?captcha|^\W*(re|h)?captcha\W*$",
    re.IGNORECASE | re.MULTILINE,
)
# What a page says until its scripts have run.
PLACEHOLDER_PATTERN = re.compile(
    r"\b(enable|turn on|activate|requires?|needs?|without) javascript"
    r"|javascript (is|must be|needs to be) (required|disabled|enabled|not (available|enabled))"
    r"|^\W*(loading|please wait)\W*$|^\W*(redirecting|you (are being|will be) redirected)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class WebPage:
    """If `cut`, the page went on after `text`."""

    text: str = field(repr=False)
    title: str = ""
    description: str = ""
    cut: bool = False


class PageError(ProviderError):
    """This page cannot be read, though others may be."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message, reason, "fetch")


class PageSource(Protocol):
    async def page(self, url: str, context: Context) -> WebPage:
        """May raise `ProviderError`."""
        ...


def make_page(
    text: str, title: object = "", description: object = "", cut: bool = False
) -> WebPage:
    """The page, unless what came back is blank, a placeholder or a check for robots."""
    kept = strip_control_characters(replace_surrogates(text[:MAX_PAGE_CHARACTERS])).strip()
    if len(kept) < MAX_BOT_WALL_LENGTH and BOT_WALL_PATTERN.search(
        f"{as_text(title)}\n{kept[:MAX_NOTICE_LENGTH]}"
    ):
        raise PageError("the site shows a check for robots in place of the page", "bot_wall")
    if not kept or (len(kept) < MAX_NOTICE_LENGTH and PLACEHOLDER_PATTERN.search(kept)):
        raise PageError("the page has no text; it may need JavaScript, or be a scan", "empty")
    return WebPage(
        kept, as_text(title, 200), as_text(description), cut or len(text) > MAX_PAGE_CHARACTERS
    )


IMAGE_SEARCH_HEADER = "[Image Search — Visual Matches]"
MAX_SOURCE_LENGTH = 80
# The title and any address of an entry that `entry_text` wrote.
ENTRY_PATTERN = re.compile(r"^\d+\. (.*)(?:\n +Source: .*?(https?://\S+)$)?", re.MULTILINE)


@dataclass(frozen=True)
class SearchEntry:
    """A hit, with its picture if that has been loaded."""

    hit: SearchHit
    image: Image | None = None


def text_search_header(search_type: str) -> str:
    return f"[Search Results — Type: {search_type}]"


def format_entry(number: int, entry: SearchEntry, *, links: bool = True) -> str:
    """Without `links`, for a reader that can open none."""
    hit, lines = entry.hit, []
    if hit.url:
        place = re.split(r"[?#]", hit.url.partition("://")[2], maxsplit=1)[0].rstrip("/")
        # An archive's path holds a second address, which would get a handle of its own.
        place = one_line(place.replace("://", ":/"), MAX_SOURCE_LENGTH)
        lines.append(f"Source: {place} {hit.url}" if links else f"Source: {place}")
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
