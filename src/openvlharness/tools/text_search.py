"""The web search tool, and the conversion of search results to evidence, which image search
shares.
"""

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
from openvlharness.memory import URL_PATTERN, image_placeholder
from openvlharness.tools.base import Arguments, Capability, Evidence


def record_degradations(shortfalls: Sequence[Degradation], context: Context) -> None:
    for shortfall in shortfalls:
        context.degrade(shortfall.kind, shortfall.text)


def search_evidence(findings: SearchResult, data: Json, context: Context) -> Evidence:
    """`data` is the part of the canonical result that differs between the tools."""
    lines = [line for line in findings.text.splitlines() if line and not line.startswith("[")]
    headline = one_line(lines[0], 200) if lines else "no results"
    record_degradations(findings.degradations, context)
    if findings.failed and not findings.degradations:  # no failure may go unseen
        context.degrade("search", headline)

    text = findings.text
    for number, picture in enumerate(findings.images, 1):
        name = (
            image_placeholder(picture) if context.memory.settings.urls else f"attachment {number}"
        )
        text = text.replace(IMAGE_PLACEHOLDER, name, 1)
    titles = [title for title, _ in ENTRY_PATTERN.findall(findings.text)]
    summary = f"{pluralize(len(titles), 'result')}: {titles[0]}" if titles else headline
    plain = findings.text.replace(IMAGE_PLACEHOLDER, "(attached)")
    return Evidence(
        text.replace(IMAGE_PLACEHOLDER, ""),
        images=findings.images,
        summary=one_line(summary, 100),
        data={"text": plain, **data, "images": [picture.id for picture in findings.images]},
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
        findings = await self._searcher.search(args.query, args.search_type, context)
        urls = dict.fromkeys(url for url, _ in URL_PATTERN.findall(findings.text))
        return search_evidence(findings, {"urls": list(urls)}, context)
