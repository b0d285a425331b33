"""Fetching web pages and PDFs, extracting their text, and selecting passages relevant to a goal."""

from __future__ import annotations

import asyncio
import codecs
import logging
import math
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any
from urllib.parse import urljoin

from openvlharness.backends.web.search import AuxiliaryModel, UnusableReplyError
from openvlharness.backends.web.types import (
    MAX_NOTICE_LENGTH,
    MAX_PAGE_CHARACTERS,
    PAGE_GONE_REASONS,
    PAGE_SEPARATOR,
    Degradation,
    PageError,
    PageSource,
    ProviderError,
    VisitedPage,
    VisitResult,
    WebPage,
    as_text,
    make_page,
)
from openvlharness.base.download import USER_AGENT, DownloadError, DownloadResult, fetch
from openvlharness.base.encoding import BYTE_ORDER_MARKS, WESTERN, best_matches
from openvlharness.base.errors import MEGABYTE, MediaError, OvlError
from openvlharness.base.text import Json, is_web_url, one_line, replace_surrogates, url_host
from openvlharness.context import Context
from openvlharness.media.pdf import PdfFile, PdfPage
from openvlharness.models.types import ChatModel, TruncatableText

PASSAGE_LENGTH = 600
STEM_LENGTH = 5  # "opened" and "opening" differ, but "construct" finds "construction"
GAP_MARKER = "[…]"
# Scripts that are written without spaces are matched by the character.
TERM_PATTERN = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u9fff]+")

MAX_EXTRACTION_TOKENS = 16384
MAX_READ_CHARACTERS = 120_000
MAX_EVIDENCE_CHARACTERS = 12_000
MAX_FALLBACK_CHARACTERS = 6_000
NOTHING_RELEVANT = "Nothing on this page bears on the goal."
TRUNCATED_NOTE = "Only the first part of this very long page was read."

MAX_HTML_BYTES = 3 * MEGABYTE
MAX_DOCUMENT_BYTES = 32 * MEGABYTE
MAX_META_REDIRECTS = 3
DECLARED_CHARSET = re.compile(
    rb"""<(?:meta|\?xml)[^>]+(?:charset|encoding)\s*=\s*["']?([\w-]+)""", re.I
)
# Pages that declare these encodings often use their supersets, so browsers decode them as those.
ENCODING_SUPERSETS = {
    "ascii": WESTERN,
    "iso8859-1": WESTERN,
    "gb2312": "gb18030",
    "gbk": "gb18030",
    "shift_jis": "cp932",
    "euc_kr": "cp949",
}
# Of the non-ASCII characters. In text of another encoding, most fail to decode as UTF-8.
MAX_UTF8_ERROR_FRACTION = 0.2
# Main-text extraction cannot be interrupted, and its cost is superlinear in the elements.
MAX_HTML_ELEMENTS = 15_000
BOILERPLATE_TAGS = (
    *("head", "script", "style", "noscript", "template"),
    *("svg", "nav", "footer", "select"),
)
BLOCK_TAGS = ("p", "div", "br", "li", "tr", "dt", "dd", "pre", "h1", "h2", "h3", "h4", "h5", "h6")
TAG_SEPARATORS = {**dict.fromkeys(BLOCK_TAGS, "\n"), "td": " | ", "th": " | "}
META_REFRESH = re.compile(r"""\s*[\d.]+\s*[;,]\s*(?:url\s*=\s*)?["']?([^"']+)""", re.IGNORECASE)


class WebPageVisitor:
    """The page visit backend: fetches pages, and has a model extract evidence for a goal.

    With no model, or one that cannot write JSON, passages are selected by keyword.
    """

    def __init__(self, source: PageSource, model: ChatModel | None) -> None:
        self._source = source
        self._auxiliary = AuxiliaryModel(model, "extractor", MAX_EXTRACTION_TOKENS, ("evidence",))

    async def visit(self, urls: Sequence[str], goal: str, context: Context) -> VisitResult:
        distinct = dict.fromkeys(map(_normalize_url, urls))
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._visit(url, goal, context)) for url in distinct]
        visits = [task.result() for task in tasks]
        return VisitResult(
            PAGE_SEPARATOR.join(visit.text for visit in visits),
            tuple(page for visit in visits for page in visit.pages),
            tuple(dict.fromkeys(item for visit in visits for item in visit.degradations)),
        )

    async def _visit(self, url: str, goal: str, context: Context) -> VisitResult:
        try:
            return await self._read(url, goal, context)
        except ProviderError as error:
            return _failed_visit(url, goal, error)
        except Exception as error:  # a parser's crash on one page must not lose the others
            name = type(error).__name__
            cause = str(error) if isinstance(error, OvlError) else f"{name}: {error}"
            return _failed_visit(url, goal, PageError(as_text(cause, 300), name))

    async def _read(self, url: str, goal: str, context: Context) -> VisitResult:
        if not is_web_url(url):
            raise PageError("only http and https addresses can be read", "not_a_page")
        page = await self._source.page(url, context)
        text = await asyncio.to_thread(select_passages, page.text, goal, MAX_READ_CHARACTERS)
        degradations: tuple[Degradation, ...] = ()
        evidence, summary = None, page.description
        prompt = f"Goal: {goal}", f"Page: {page.title}", TruncatableText(text)
        try:
            reply = await self._auxiliary.ask([*prompt, f"Again, the goal: {goal}"], context)
            if reply is not None:
                evidence, summary = _parse_evidence(reply), as_text(reply.get("summary"), 2500)
        except UnusableReplyError as error:
            consequence = "A page was searched by keyword, not read"
            degradations = (error.to_degradation("extract", consequence),)
        if evidence is None:
            evidence = await asyncio.to_thread(select_passages, text, goal, MAX_FALLBACK_CHARACTERS)
        lines = [
            f"URL: {url}",
            page.title and f"Title: {page.title}",
            f"Goal: {goal}",
            TRUNCATED_NOTE if page.cut else "",
            f"Evidence:\n{evidence or NOTHING_RELEVANT}",
            summary and f"Summary:\n{summary}",
        ]
        visited = VisitedPage(url, text, evidence, summary or None)
        return VisitResult("\n".join(filter(None, lines)), (visited,), degradations)


def _parse_evidence(reply: Json) -> str:
    """The evidence in the extractor's reply. Empty means that the page has nothing relevant."""
    match reply:
        case {"evidence": str(text)}:
            pass
        case {"evidence": None}:
            text = ""
        case {"evidence": list(quotes)} if all(isinstance(quote, str) for quote in quotes):
            text = "\n".join(quotes)
        case _:
            raise UnusableReplyError("invalid_schema", "the model's reply has no evidence")
    return replace_surrogates(text).strip()[:MAX_EVIDENCE_CHARACTERS]


def _normalize_url(url: str) -> str:
    url = one_line(replace_surrogates(url), 4000).strip("<>\"'` ")
    has_scheme = re.match(r"[a-z][a-z+-]*:(?!\d)", url, re.IGNORECASE)  # and not a port
    return url if has_scheme else f"https://{url.removeprefix('//')}"


def _failed_visit(url: str, goal: str, error: ProviderError) -> VisitResult:
    kind, reason = error.degradation.kind, error.degradation.reason
    advice = "Try another source." if kind == "fetch" else "Do not call this tool again."
    text = f"URL: {url}\nGoal: {goal}\nFETCH FAILED: {error}\nThis says nothing about the goal."
    degradation = Degradation(kind, reason, f"A page at {url_host(url)} was not read: {error}")
    degradations = () if reason in PAGE_GONE_REASONS else (degradation,)
    return VisitResult(f"{text} {advice}", (VisitedPage(url, error=str(error)),), degradations)


def select_passages(text: str, goal: str, limit: int) -> str:
    """Cut `text` to `limit` characters, keeping the passages that best match `goal`, in order.

    A passage scores the inverse document frequency (IDF) of the terms that it shares with the goal.
    With no match, the text's start is kept.
    """
    if len(text) <= limit:
        return text
    passages, goal_terms = _split_passages(text), _terms(goal)
    shared = [_terms(passage) & goal_terms for passage in passages]
    frequency = Counter(term for terms in shared for term in terms)
    scores = [sum(math.log(len(passages) / frequency[t]) for t in terms) for terms in shared]
    scores[0] = math.inf  # the first passage says what the page is about
    chosen, remaining = set(), limit
    for index in sorted(range(len(passages)), key=lambda index: -scores[index]):
        if (remaining := remaining - len(passages[index]) - len(GAP_MARKER) - 2) < 0:
            break
        chosen.add(index)
    return "\n".join(
        passages[index]
        + ("" if index + 1 in chosen or index + 1 == len(passages) else f"\n{GAP_MARKER}")
        for index in sorted(chosen)
    )


def _split_passages(text: str) -> list[str]:
    """Split text into passages, joining short lines so that rows and headings keep context."""
    passages = [""]
    for line in text.splitlines():
        for piece in textwrap.wrap(line, PASSAGE_LENGTH) if line[PASSAGE_LENGTH:] else [line]:
            if len(passages[-1]) + len(piece) > PASSAGE_LENGTH:
                passages.append(piece)
            else:
                passages[-1] = f"{passages[-1]}\n{piece}".strip("\n")
    return passages


def _terms(text: str) -> set[str]:
    return {term[:STEM_LENGTH] for term in TERM_PATTERN.findall(text.casefold())}


class DirectFetcher:
    """Fetches web pages and PDFs with the guarded downloader, following `<meta>` redirects."""

    def __init__(
        self, allowed_hosts: Collection[str] | None = None, user_agent: str = USER_AGENT
    ) -> None:
        self._allowed_hosts = allowed_hosts
        self._user_agent = user_agent
        self._lock = asyncio.Lock()

    async def page(self, url: str, context: Context) -> WebPage:
        for _ in range(MAX_META_REDIRECTS + 1):
            download = await self._fetch(url)
            async with self._lock:  # trafilatura has one parser for all threads
                found = await asyncio.to_thread(_parse_download, download)
            if isinstance(found, WebPage):
                return found
            url = found
        raise PageError("the page only redirects, again and again", "empty")

    async def _fetch(self, url: str) -> DownloadResult:
        try:
            return await fetch(
                url,
                allowed_hosts=self._allowed_hosts,
                max_bytes=MAX_DOCUMENT_BYTES,
                max_text_bytes=MAX_HTML_BYTES,
                user_agent=self._user_agent,
            )
        except DownloadError as error:
            reason = f"http_{error.status}" if error.status else "unreachable"
            raise PageError(error.cause, reason) from None


def _parse_download(download: DownloadResult) -> WebPage | str:
    """Parse a download as PDF, HTML or text. A page that only redirects gives its target URL."""
    head = download.body[:1024].lstrip()
    if head.startswith(b"%PDF-") or (download.content_type.endswith("/pdf") and b"%PDF-" in head):
        try:
            return make_page(_pdf_text(download.body))
        except MediaError as error:
            raise PageError(str(error), "unreadable") from None
    binary = b"\0" in head and not download.body.startswith(tuple(BYTE_ORDER_MARKS))
    if binary or download.content_type.startswith(("image/", "audio/", "video/")):
        raise PageError(f"this is {download.content_type}, not a page or a PDF", "unreadable")
    text = decode_page(download.body, download.charset)
    looks_like_html = re.match(r"\s*<(!doctype html|html)", text, re.I)
    if "html" not in download.content_type and not looks_like_html:
        return make_page(text, cut=download.truncated)
    markup = parse_html(text)
    if markup.redirect_url and len(markup.text) < MAX_NOTICE_LENGTH:
        target = urljoin(download.url, markup.redirect_url)
        if target != download.url:  # otherwise the page only reloads itself
            return target
    return make_page(markup.text, markup.title, markup.description, download.truncated)


def decode_page(body: bytes, header_charset: str | None) -> str:
    """Decode a web page by its BOM, else as UTF-8, else by its declared or detected encoding."""
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if body.startswith(mark):
            return body[len(mark) :].decode(encoding, "replace")
    text = body.decode("utf-8", "replace")
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    if text.count("\ufffd") < MAX_UTF8_ERROR_FRACTION * beyond_ascii:
        return text
    in_page = DECLARED_CHARSET.search(body[:4096])
    names = filter(None, (header_charset, in_page and in_page[1].decode()))
    if declared := list(filter(None, map(_legacy_encoding, names))):
        # Many servers declare Latin-1 by default, so any other declaration is preferred.
        return body.decode(min(declared, key=lambda name: name == WESTERN), "replace")
    sample = b"".join(line for line in body.splitlines(keepends=True) if not line.isascii())
    matches = best_matches(sample) if sample else []
    return body.decode(matches[0].encoding if matches else WESTERN, "replace")


def _legacy_encoding(name: str) -> str | None:
    """The codec for a declared charset; None if it is unknown, UTF or not ASCII-compatible."""
    try:
        encoding = codecs.lookup(name).name
        readable = b"<p>a+b".decode(encoding, "replace") == "<p>a+b"
    except (LookupError, ValueError):
        return None
    usable = readable and not encoding.startswith("utf")
    return ENCODING_SUPERSETS.get(encoding, encoding) if usable else None


@dataclass(frozen=True)
class ParsedHtml:
    """The main text, title and description of an HTML page."""

    text: str = ""
    title: str = ""
    description: str = ""
    redirect_url: str = ""
    """The target of a `<meta>` refresh, which may be relative."""


def parse_html(markup: str) -> ParsedHtml:
    """Extract an HTML page's main text with trafilatura. Not thread-safe: its parser is shared."""
    warnings.filterwarnings("ignore", "SOCKS support")  # for its own downloader, which is not used
    import trafilatura

    logging.getLogger("trafilatura").setLevel(logging.CRITICAL)  # it logs each page that it drops
    # lxml refuses text that names an encoding, and trafilatura refuses a fragment.
    markup = re.sub(r"^\s*<\?xml[^>]*>", "", markup)
    if not re.search("<html", markup, re.IGNORECASE):
        markup = f"<html><body>{markup}</body></html>"
    if (tree := trafilatura.load_html(markup)) is None:
        return ParsedHtml()
    title, meta = tree.findtext(".//title") or "", {}
    for tag in tree.iter("meta"):
        name = tag.get("name") or tag.get("property") or tag.get("http-equiv") or ""
        meta[name.lower()] = tag.get("content", "")
    if next(islice(tree.iter(), MAX_HTML_ELEMENTS, None), None) is None:
        text = trafilatura.extract(tree, favor_recall=True) or trafilatura.html2txt(markup)
    else:
        text = _extract_all_text(tree)
    refresh = META_REFRESH.match(meta.get("refresh", ""))
    description = meta.get("description") or meta.get("og:description", "")
    return ParsedHtml(text, title, description, refresh[1].strip() if refresh else "")


def _extract_all_text(tree: Any) -> str:
    """Extract all of an HTML tree's text in linear time, with a line for each block element."""
    for element in list(tree.iter(*BOILERPLATE_TAGS)):
        element.clear(keep_tail=True)
    pieces: list[str] = []
    stack = [tree]
    while stack:
        if isinstance(node := stack.pop(), str):
            pieces.append(node)
            continue
        stack.append(_unwrap_lines(node.tail))
        if isinstance(node.tag, str):  # not a comment
            edge = TAG_SEPARATORS.get(node.tag, "")
            closing_edge = edge if edge == "\n" else ""
            stack += [closing_edge, *reversed(node), edge + _unwrap_lines(node.text)]
    lines = (" ".join(line.split()).removeprefix("| ") for line in "".join(pieces).split("\n"))
    return "\n".join(filter(None, lines))


def _unwrap_lines(text: str | None) -> str:
    return text.replace("\n", " ") if text else ""


def _pdf_text(data: bytes) -> str:
    texts, remaining = [], MAX_PAGE_CHARACTERS
    document = PdfFile(data, "the document")
    for number in range(1, document.page_count + 1):
        with PdfPage(document, number).load() as page, closing(page.get_textpage()) as layer:
            if text := layer.get_text_bounded().strip():
                texts.append(f"[Page {number}]\n{text}")
        if (remaining := remaining - len(text)) < 0:
            break
    return "\n\n".join(texts)
