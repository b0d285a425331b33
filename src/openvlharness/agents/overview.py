"""What a model with tools is first shown: images at a reduced size, and a long document's outline.

Tools work on the full images, so nothing is lost, and every later request is cheaper.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import PurePath

from openvlharness.agents.strategy import ConversationState
from openvlharness.base.text import one_line, pluralize
from openvlharness.context import Context
from openvlharness.media.document import PageText
from openvlharness.media.image import Image
from openvlharness.media.video import sample_evenly
from openvlharness.models.types import ChatMessage, ImagePart, MessagePart, TruncatableText
from openvlharness.tools.base import Evidence, InternalTool, Toolbox
from openvlharness.tools.document_search import DocumentSearchTool, search_evidence_with_text
from openvlharness.trajectory.events import ToolCall

FULL_SIZE_IMAGES = 8  # with more, they share the pixels of this many
MIN_OVERVIEW_PIXELS = 448 * 448
# Shrinking by a whole factor takes a third of the time, so it is preferred if it is this close.
MIN_WHOLE_FACTOR_RATIO = 0.83
MAX_SHOWN_PAGES = 8
BEST_PAGES, BEST_PAGES_SHOWN = 4, 2
MAX_OUTLINE_LINES = 80
MAX_HEADING_CHARACTERS = 60
MAX_HEADINGS_PER_PAGE = 3
# "Appendix C" or "Table 2: Sales" on a line of its own, but not "Table 2 shows that".
NUMBERED_HEADING = re.compile(
    r"(?i:appendix|annex|article|chapter|exhibit|fig(?:ure|\.)|item|lesson|part|schedule|section"
    r"|table|unit) (?:\d[\d.-]*[A-Z]?|[IVX]+|[A-Z])(?:[.:]? *$|[.:]? +[-–—A-Z])"
)


def reduce_images(message: ChatMessage, max_pixels: int) -> ChatMessage:
    """Return a message whose images are each at most `max_pixels`, and less if there are many."""
    share = max_pixels * FULL_SIZE_IMAGES // max(FULL_SIZE_IMAGES, len(message.image_parts))
    limit = max(share, min(max_pixels, MIN_OVERVIEW_PIXELS))

    def reduce(part: MessagePart) -> MessagePart:
        if not isinstance(part, ImagePart) or math.prod(size := part.image.size) <= limit:
            return part
        scale = math.sqrt(limit / math.prod(size))
        if (whole := 1 / math.ceil(1 / scale)) >= MIN_WHOLE_FACTOR_RATIO * scale:
            scale = whole
        return replace(part, image=part.image.crop((0, 0, *size), scale))

    parts = tuple(map(reduce, message.parts))
    return message if parts == message.parts else replace(message, parts=parts)


async def outline_long_documents(message: ChatMessage, state: ConversationState) -> ChatMessage:
    """Replace a message's many pages by their outline, and the passages and pages that match."""
    pages = [part for part in message.image_parts if part.image.origin.page]
    tool = state.toolbox.get(DocumentSearchTool.name)
    if len(pages) <= MAX_SHOWN_PAGES or not isinstance(tool, DocumentSearchTool):
        return message
    query, images = state.question.text, [part.image for part in pages]
    texts: dict[Image, PageText] = {}
    best: list[Image] = []

    async def search(context: Context) -> Evidence:
        result = await tool.backend.search(images, query, context, BEST_PAGES)
        texts.update(result.texts)
        best.extend(hit.image for hit in result.hits)
        return search_evidence_with_text(result, context)

    call = ToolCall("overview_search", tool.name, {"query": query})
    (result,) = await Toolbox([InternalTool(tool.name, search)]).run([call], state.context)
    if result.error:
        return message
    named = await tool.backend.find_named_pages(images, query, state.context)
    chosen = [*dict.fromkeys([*named, *best])][:BEST_PAGES_SHOWN] or images[:1]
    shown = [part for part in pages if part.image in chosen]
    summary: list[MessagePart] = [
        f"Of {pluralize(len(pages), 'page')}, you are shown only the {len(shown)} below. "
        "Your tools can search, read and view all of them. A passage is only a part of its page: "
        "to count or list things, or to use a table or a chart, view each page that has them.",
        *shown,
        TruncatableText(_outline(pages, texts)),
        TruncatableText(f"A first search, with the question's words:\n{result.message.text}\n"),
    ]
    first, left_out = message.parts.index(pages[0]), set(pages)
    rest = [part for part in message.parts[first:] if part not in left_out]
    return replace(message, parts=(*message.parts[:first], *summary, *rest))


def _outline(pages: Sequence[ImagePart], texts: Mapping[Image, PageText]) -> str:
    """List each file with its image ids, and its pages with their headings."""
    lines = ["Outline (* marks a page with a picture, or with text that could not be read):"]
    listed = {pages[i] for i in sample_evenly(range(len(pages)), MAX_OUTLINE_LINES)}
    for file, group in groupby(pages, lambda part: part.image.file):
        parts = list(group)
        handles = f"{parts[0].handle} to {parts[-1].handle}"
        skipped = "" if listed.issuperset(parts) else "; only some are listed"
        lines.append(f"{PurePath(file).name}: {pluralize(len(parts), 'page')}, {handles}{skipped}")
        headings = _headings([texts[part.image].text for part in parts])
        lines += [
            f"{part.image.origin.page}{'' if texts[part.image].complete else '*'}: {heading}"
            for part, heading in zip(parts, headings, strict=True)
            if part in listed
        ]
    return "\n".join(lines)


def _headings(texts: Sequence[str]) -> list[str]:
    """Return each page's numbered headings, or else its start, without running headers."""
    pages = [[" ".join(line.split()) for line in text.splitlines()] for text in texts]

    def letters(line: str) -> str:
        return "".join(filter(str.isalpha, line))

    counts = Counter(key for lines in pages for key in set(map(letters, lines)))
    limit = max(2, len(pages) // 3)
    repeats = Counter(line for lines in pages for line in set(lines))

    def describe(lines: list[str]) -> str:
        numbered = [
            one_line(line, MAX_HEADING_CHARACTERS)
            for line in dict.fromkeys(lines)
            if NUMBERED_HEADING.match(line) and repeats[line] <= limit
        ]
        start = [line for line in lines if letters(line) and counts[letters(line)] <= limit][:3]
        more = ["…"] if len(numbered) > MAX_HEADINGS_PER_PAGE else []
        headings = " | ".join(numbered[:MAX_HEADINGS_PER_PAGE] + more)
        return headings or one_line(" ".join(start or lines), MAX_HEADING_CHARACTERS) or "(no text)"

    return list(map(describe, pages))
