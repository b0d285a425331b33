"""The reverse image search tool."""

from __future__ import annotations

from openvlharness.backends.web.types import ENTRY_PATTERN, ImageSearcher
from openvlharness.context import Context
from openvlharness.tools.base import Arguments, Capability, Evidence, ImageHandle
from openvlharness.tools.text_search import search_evidence


class ReverseImageSearchTool(Capability):
    """Identify a place, product, artwork, species or part by finding pictures that look like it.
    Zoom in on the one thing first, and search with the crop."""

    name = "Image_Search_Tool"

    class Args(Arguments):
        image_id: ImageHandle

    def __init__(self, searcher: ImageSearcher) -> None:
        self._searcher = searcher

    async def run(self, args: Args, context: Context) -> Evidence:
        findings = await self._searcher.match(context.memory.image(args.image_id), context)
        entries = ENTRY_PATTERN.findall(findings.text)
        matches = [{"title": title, "url": url or None} for title, url in entries]
        return search_evidence(findings, {"matches": matches}, context)
