"""Reading pages with no key: fetched from this machine, and stripped to their main text."""

from __future__ import annotations

import asyncio
import importlib.util
import re
from collections.abc import Collection
from contextlib import closing
from urllib.parse import urljoin

from openvlharness.backends.web.charsets import decoded
from openvlharness.backends.web.markup import read_markup
from openvlharness.backends.web.pages import (
    MAX_CHARACTERS,
    NOTICE_LENGTH,
    Page,
    PageError,
    readable_page,
)
from openvlharness.base.download import USER_AGENT, Download, DownloadError, fetch
from openvlharness.base.encoding import BYTE_ORDER_MARKS
from openvlharness.base.errors import MediaError
from openvlharness.base.limits import MEGABYTE
from openvlharness.context import Context
from openvlharness.media.pages import opened_pdf

MARKUP_BYTES = 3 * MEGABYTE
DOCUMENT_BYTES = 32 * MEGABYTE
MOST_FORWARDS = 3


def installed() -> bool:
    return importlib.util.find_spec("trafilatura") is not None


class DirectFetch:
    def __init__(
        self, allowed_hosts: Collection[str] | None = None, user_agent: str = USER_AGENT
    ) -> None:
        self._allowed_hosts = allowed_hosts
        self._user_agent = user_agent
        self._turn = asyncio.Lock()

    async def page(self, url: str, context: Context) -> Page:
        for _ in range(MOST_FORWARDS + 1):
            got = await self._fetch(url)
            async with self._turn:  # trafilatura has one parser for all threads
                found = await asyncio.to_thread(_read, got)
            if isinstance(found, Page):
                return found
            url = found
        raise PageError("the page only redirects, again and again", "empty")

    async def _fetch(self, url: str) -> Download:
        try:
            return await fetch(
                url,
                allowed_hosts=self._allowed_hosts,
                limit=DOCUMENT_BYTES,
                text_limit=MARKUP_BYTES,
                user_agent=self._user_agent,
            )
        except DownloadError as error:
            reason = f"http_{error.status}" if error.status else "unreachable"
            raise PageError(error.cause, reason) from None


def _read(got: Download) -> Page | str:
    """The page, or the address that it only forwards to."""
    head = got.body[:1024].lstrip()
    if head.startswith(b"%PDF-") or (got.content_type.endswith("/pdf") and b"%PDF-" in head):
        try:
            return readable_page(_pdf_text(got.body))
        except MediaError as error:
            raise PageError(str(error), "unreadable") from None
    binary = b"\0" in head and not got.body.startswith(tuple(BYTE_ORDER_MARKS))
    if binary or got.content_type.startswith(("image/", "audio/", "video/")):
        raise PageError(f"this is {got.content_type}, not a page or a PDF", "unreadable")
    text = decoded(got.body, got.charset)
    if "html" not in got.content_type and not re.match(r"\s*<(!doctype html|html)", text, re.I):
        return readable_page(text, cut=got.cut)
    markup = read_markup(text)
    if markup.forwards_to and len(markup.text) < NOTICE_LENGTH:
        target = urljoin(got.url, markup.forwards_to)
        if target != got.url:  # or else the page only keeps itself fresh
            return target
    return readable_page(markup.text, markup.title, markup.description, got.cut)


def _pdf_text(data: bytes) -> str:
    texts, room = [], MAX_CHARACTERS
    with opened_pdf(data, "the document") as document:
        for index in range(len(document)):
            with closing(document[index]) as page, closing(page.get_textpage()) as layer:
                if text := layer.get_text_bounded().strip():
                    texts.append(f"[Page {index + 1}]\n{text}")
            if (room := room - len(text)) < 0:
                break
    return "\n\n".join(texts)
