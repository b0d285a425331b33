"""The web search tool, and the conversion of any search's results to evidence."""

from __future__ import annotations

from collections.abc import Sequence

from pydantic import Field

from openvlharness.backends.web.types import (
    ENTRY_PATTERN,
    IMAGE_PLACEHOLDER,
    Degradation,
    SearchResult,
    SearchType,
    TextSearcher,
)
from openvlharness.base.text import Json, one_line, pluralize
from openvlharness.context import Context
from openvlharness.memory.urls import URL_PATTERN, image_placeholder
from openvlharness.tools.base import Arguments, Capability, Evidence


def record_degradations(degradations: Sequence[Degradation], context: Context) -> None:
    for degradation in degradations:
        context.degrade(degradation.kind, degradation.text)


def search_evidence(result: SearchResult, data: Json, context: Context) -> Evidence:
    """Convert a web search's result to evidence. `data` adds the tool's own JSON fields."""
    lines = [line for line in result.text.splitlines() if line and not line.startswith("[")]
    headline = one_line(lines[0], 200) if lines else "no results"
    record_degradations(result.degradations, context)
    if result.failed and not result.degradations:  # no failure may go unseen
        context.degrade("search", headline)

    text = result.text
    for number, image in enumerate(result.images, 1):
        name = image_placeholder(image) if context.memory.settings.urls else f"attachment {number}"
        text = text.replace(IMAGE_PLACEHOLDER, name, 1)
    titles = [title for title, _ in ENTRY_PATTERN.findall(result.text)]
    summary = f"{pluralize(len(titles), 'result')}: {titles[0]}" if titles else headline
    plain = result.text.replace(IMAGE_PLACEHOLDER, "(attached)")
    return Evidence(
        text.replace(IMAGE_PLACEHOLDER, ""),
        images=result.images,
        summary=one_line(summary, 100),
        data={"text": plain, **data, "images": [image.id for image in result.images]},
        links=True,
    )


class WebSearchTool(Capability):
    """Search the web for facts that are not in the image, or for pictures of a named thing."""

    name = "Text_Search_Tool"

    class Args(Arguments):
        query: str = Field(min_length=1)
        """A few specific keywords."""
        search_type: SearchType = "search"

    def __init__(self, searcher: TextSearcher) -> None:
        self._searcher = searcher

    async def run(self, args: Args, context: Context) -> Evidence:
        result = await self._searcher.search(args.query, args.search_type, context)
        urls = dict.fromkeys(url for url, _ in URL_PATTERN.findall(result.text))
        return search_evidence(result, {"urls": list(urls)}, context)
