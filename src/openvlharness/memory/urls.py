"""Web addresses by handle, so that a model neither reads nor retypes long URLs."""

from __future__ import annotations

import re
from dataclasses import dataclass

from openvlharness.base.errors import ToolError
from openvlharness.base.text import host_of, one_line
from openvlharness.media.image import Image
from openvlharness.memory.images import ImageMemory

# Parentheses count as part of an address only in pairs, as in Wikipedia's titles.
URL = re.compile(r"""(https?://(?:[^\s<>"'`()\[\]]|\([^\s<>()]*\))+(?<![.,;:!?]))( <img>)?""")
PICTURE = re.compile(r"\.(jpe?g|png|webp|gif|bmp|svg|tiff?|ico)($|[?#])", re.IGNORECASE)
MENTION = re.compile(r"<image ([0-9a-f]+)>")
HANDLE = re.compile(r"(webpage_url|tool_generated_image|input_image)_\d+")


def mention(image: Image) -> str:
    """What stands for an attached image in a tool's text, until `shorten` knows its handle."""
    return f"<image {image.id}>"


@dataclass(frozen=True)
class PageEntry:
    handle: str
    url: str
    source: str


class UrlMemory:
    def __init__(self, images: ImageMemory, listed: int | None) -> None:
        self._images = images
        self._listed = listed
        self._pages: dict[str, PageEntry] = {}

    def __len__(self) -> int:
        return len(self._pages)

    def shorten(self, text: str, source: str) -> str:
        """`text` with each address replaced by a handle. Pictures are fetched on first use."""

        def handle(match: re.Match[str]) -> str:
            url = match[1]
            if match[2] or PICTURE.search(url):
                return f"[{self._images.add_link(url)}]"
            entry = PageEntry(f"webpage_url_{len(self._pages) + 1}", url, source)
            return f"[{self._pages.setdefault(url, entry).handle}]"

        known = {entry.image.id: f"[{entry.handle}]" for entry in self._images if entry.image}
        return MENTION.sub(lambda match: known.get(match[1], match[0]), URL.sub(handle, text))

    def resolve(self, reference: str) -> str:
        """The address behind a handle. What is not meant as one is returned as it is."""
        name = reference.strip(" []<>\"'`").casefold()
        if not HANDLE.fullmatch(name):
            return reference
        # A page about a picture may end in .jpg, and then has a picture's handle.
        addresses = {entry.handle: entry.url for entry in self._images}
        addresses |= {page.handle: page.url for page in self._pages.values()}
        if url := addresses.get(name):
            return url
        raise ToolError(
            f"there is no web page '{one_line(name, 80)}'. "
            "Give a handle from a search result, or a whole address.",
            "invalid_tool_arguments",
        )

    def listing(self) -> list[str]:
        """The latest pages. Older ones still resolve."""
        pages = list(self._pages.values())[-(self._listed or 0) :]
        return [f"- {page.handle}: {page.source} ({host_of(page.url)})" for page in pages]
