"""The web page tool, which reads pages and returns the passages that are relevant to a goal."""

from __future__ import annotations

from dataclasses import asdict

from pydantic import Field, field_validator

from openvlharness.backends.web.types import MAX_URLS, PageVisitor
from openvlharness.base.text import pluralize
from openvlharness.context import Context
from openvlharness.tools.base import Arguments, Capability, Evidence
from openvlharness.tools.text_search import record_degradations


class WebpageVisitTool(Capability):
    """Read web pages or PDFs, and get the passages that bear on a goal. Use it when a search
    result's few lines do not settle the matter."""

    name = "Webpage_Visit_Tool"

    class Args(Arguments):
        urls: list[str] = Field(min_length=1, max_length=MAX_URLS)
        """Handles from search results, such as webpage_url_1, or web addresses."""
        goal: str = Field(min_length=1)
        """The fact to look for."""

        @field_validator("urls", mode="before")
        @classmethod
        def _one_is_a_list(cls, urls: object) -> object:
            return [urls] if isinstance(urls, str) else urls

    def __init__(self, visitor: PageVisitor) -> None:
        self._visitor = visitor

    async def run(self, args: Args, context: Context) -> Evidence:
        urls = [context.memory.urls.resolve(url) for url in args.urls]
        visit = await self._visitor.visit(urls, args.goal, context)
        record_degradations(visit.degradations, context)
        read = sum(page.error is None for page in visit.pages)
        return Evidence(
            visit.text,
            summary=f"read {read} of {pluralize(len(visit.pages), 'page')}" if visit.pages else "",
            data={"pages": [asdict(page) for page in visit.pages]},
        )
