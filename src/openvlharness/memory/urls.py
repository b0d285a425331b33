"""The web addresses seen during a question, which short handles replace in prompts."""

from __future__ import annotations

import re
from dataclasses import dataclass

from openvlharness.base.errors import ToolError
from openvlharness.base.text import one_line, url_host
from openvlharness.media.image import Image
from openvlharness.memory.images import ImageMemory

# Parentheses count as part of a URL only in pairs, as in Wikipedia's titles.
URL_PATTERN = re.compile(
    r"""(https?://(?:[^\s<>"'`()\[\]]|\([^\s<>()]*\))+(?<![.,;:!?]))( <img>)?"""
)
IMAGE_URL_PATTERN = re.compile(r"\.(jpe?g|png|webp|gif|bmp|svg|tiff?|ico)($|[?#])", re.IGNORECASE)
IMAGE_PLACEHOLDER_PATTERN = re.compile(r"<image ([0-9a-f]+)>")
HANDLE_PATTERN = re.compile(r"(webpage_url|tool_generated_image|input_image)_\d+")


def image_placeholder(image: Image) -> str:
    """Return a marker for an image in a tool's text, which is later replaced by its handle."""
    return f"<image {image.id}>"


@dataclass(frozen=True)
class UrlEntry:
    handle: str
    url: str
    source: str


class UrlMemory:
    """The web pages seen during a question. Short handles replace their URLs in prompts."""

    def __init__(self, images: ImageMemory, max_listed: int | None) -> None:
        self._images = images
        self._max_listed = max_listed
        self._pages: dict[str, UrlEntry] = {}

    def __len__(self) -> int:
        return len(self._pages)

    def replace_with_handles(self, text: str, source: str) -> str:
        """Replace each URL and image placeholder in a tool's text with a short handle."""

        def handle(match: re.Match[str]) -> str:
            url = match[1]
            if match[2] or IMAGE_URL_PATTERN.search(url):
                return f"[{self._images.add_url(url)}]"
            entry = UrlEntry(f"webpage_url_{len(self._pages) + 1}", url, source)
            return f"[{self._pages.setdefault(url, entry).handle}]"

        known = {entry.image.id: f"[{entry.handle}]" for entry in self._images if entry.image}
        return IMAGE_PLACEHOLDER_PATTERN.sub(
            lambda match: known.get(match[1], match[0]), URL_PATTERN.sub(handle, text)
        )

    def resolve(self, reference: str) -> str:
        """Return the URL for a handle. Text that does not look like a handle is returned as is."""
        name = reference.strip(" []<>\"'`").casefold()
        if not HANDLE_PATTERN.fullmatch(name):
            return reference
        # The URL of a page about an image may end in .jpg, and then has an image handle.
        urls = {entry.handle: entry.url for entry in self._images}
        urls |= {page.handle: page.url for page in self._pages.values()}
        if url := urls.get(name):
            return url
        raise ToolError(
            f"there is no web page '{one_line(name, 80)}'. "
            "Give a handle from a search result, or a whole address.",
            "invalid_tool_arguments",
        )

    def describe(self) -> list[str]:
        """List the most recent pages for a prompt. The handles of older pages still resolve."""
        pages = list(self._pages.values())[-(self._max_listed or 0) :]
        return [f"- {page.handle}: {page.source} ({url_host(page.url)})" for page in pages]
