"""Reading several pages at once, and keeping of each what bears on a goal."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Sequence

from openvlharness.backends.web.auxiliary import Auxiliary, UnusableReplyError
from openvlharness.backends.web.hits import ProviderError, words
from openvlharness.backends.web.pages import GONE, Page, PageError, PageSource
from openvlharness.backends.web.passages import best_passages
from openvlharness.backends.web.protocols import PAGE_SEPARATOR, Shortfall, Visit, VisitedPage
from openvlharness.base.errors import OvlError
from openvlharness.base.text import Json, host_of, is_web_url, one_line, well_formed
from openvlharness.context import Context
from openvlharness.models.messages import Excerpt
from openvlharness.models.model import Model

MAX_TOKENS = 16384
READ_CHARACTERS = 120_000
EVIDENCE_CHARACTERS = 12_000
FALLBACK_CHARACTERS = 6_000
NOTHING_RELEVANT = "Nothing on this page bears on the goal."
CUT = "Only the first part of this very long page was read."


class Visitor:
    """With no model, or one that cannot write JSON, passages are chosen by the goal's words."""

    def __init__(self, source: PageSource, model: Model | None) -> None:
        self._source = source
        self._auxiliary = (
            Auxiliary(model, "extractor", MAX_TOKENS, ("evidence",)) if model else None
        )

    async def visit(self, urls: Sequence[str], goal: str, context: Context) -> Visit:
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(self._visit(url, goal, context))
                for url in dict.fromkeys(map(_whole_address, urls))
            ]
        visits = [task.result() for task in tasks]
        return Visit(
            PAGE_SEPARATOR.join(visit.text for visit in visits),
            tuple(page for visit in visits for page in visit.pages),
            tuple(dict.fromkeys(short for visit in visits for short in visit.shortfalls)),
        )

    async def _visit(self, url: str, goal: str, context: Context) -> Visit:
        try:
            return await self._read(url, goal, context)
        except ProviderError as error:
            return _failure(url, goal, error)
        except Exception as error:  # whatever one page does to a parser, the others are kept
            name = type(error).__name__
            cause = str(error) if isinstance(error, OvlError) else f"{name}: {error}"
            return _failure(url, goal, PageError(words(cause, 300), name))

    async def _read(self, url: str, goal: str, context: Context) -> Visit:
        if not is_web_url(url):
            raise PageError("only http and https addresses can be read", "not_a_page")
        page = await self._source.page(url, context)
        text = await asyncio.to_thread(best_passages, page.text, goal, READ_CHARACTERS)
        shortfalls: tuple[Shortfall, ...] = ()
        try:
            extracted = await self._extract(page, text, goal, context)
        except UnusableReplyError as error:
            extracted = None
            shortfalls = (error.shortfall("extract", "A page was searched by keyword, not read"),)
        evidence, summary = extracted or (
            await asyncio.to_thread(best_passages, text, goal, FALLBACK_CHARACTERS),
            page.description,
        )
        lines = [
            f"URL: {url}",
            page.title and f"Title: {page.title}",
            f"Goal: {goal}",
            CUT if page.cut else "",
            f"Evidence:\n{evidence or NOTHING_RELEVANT}",
            summary and f"Summary:\n{summary}",
        ]
        visited = VisitedPage(url, text, evidence, summary or None)
        return Visit("\n".join(filter(None, lines)), (visited,), shortfalls)

    async def _extract(
        self, page: Page, text: str, goal: str, context: Context
    ) -> tuple[str, str] | None:
        if self._auxiliary is None:
            return None
        parts = [f"Goal: {goal}", f"Page: {page.title}", Excerpt(text), f"Again, the goal: {goal}"]
        reply = await self._auxiliary.ask([*parts], context)
        return None if reply is None else (_evidence(reply), words(reply.get("summary"), 2500))


def _evidence(reply: Json) -> str:
    """An empty one is a finding: the page has nothing on the goal."""
    match reply:
        case {"evidence": str(text)}:
            pass
        case {"evidence": None}:
            text = ""
        case {"evidence": list(quotes)} if all(isinstance(quote, str) for quote in quotes):
            text = "\n".join(quotes)
        case _:
            raise UnusableReplyError("invalid_schema", "the model's reply has no evidence")
    return well_formed(text).strip()[:EVIDENCE_CHARACTERS]


def _whole_address(url: str) -> str:
    url = one_line(well_formed(url), 4000).strip("<>\"'` ")
    has_scheme = re.match(r"[a-z][a-z+-]*:(?!\d)", url, re.IGNORECASE)  # and not a port
    return url if has_scheme else f"https://{url.removeprefix('//')}"


def _failure(url: str, goal: str, error: ProviderError) -> Visit:
    kind, reason = error.shortfall.kind, error.shortfall.reason
    advice = "Try another source." if kind == "fetch" else "Do not call this tool again."
    text = f"URL: {url}\nGoal: {goal}\nFETCH FAILED: {error}\nThis says nothing about the goal."
    shortfall = Shortfall(kind, reason, f"A page at {host_of(url)} was not read: {error}")
    page = VisitedPage(url, error=str(error))
    return Visit(f"{text} {advice}", (page,), () if reason in GONE else (shortfall,))
