"""Evidence that is already text: what is printed in the image, on the web, or by a script."""

from __future__ import annotations

import re
from collections import Counter

from openvlharness.agents.guided.bench import Bench, Finding
from openvlharness.agents.guided.wording import STOP_WORDS, Wording
from openvlharness.base.text import Json
from openvlharness.capabilities.coding import Compute
from openvlharness.capabilities.image_search import SearchImage
from openvlharness.capabilities.ocr import ReadText
from openvlharness.capabilities.text_search import SearchText
from openvlharness.capabilities.web_visit import VisitPages
from openvlharness.media.transcript import Transcript
from openvlharness.models.messages import Picture

TINY_READER_CHARACTERS = 4000


async def read(bench: Bench, _: tuple[str, ...], *, least: int = 1) -> Finding | None:
    """The transcript, if it has `least` characters. Even a tiny model picks from it better when
    it also sees the page's layout, so it never settles a question."""
    pictures = bench.targets()
    results = await bench.call(ReadText.name, [{"image_id": p.handle} for p in pictures])
    pages = {
        picture: page.text
        for picture, result in zip(pictures, results, strict=True)
        if (page := result.value(Transcript)) and _is_text(page)
    }
    if sum(map(len, pages.values())) < least:
        return None
    if bench.dialogue.profile.evidence_with_image:
        text = "\n\n".join(f"Text in {bench.place(p)}:\n{t}" for p, t in pages.items())
        return Finding(text, transcript="\n".join(pages.values()))
    bench.pictures = [_most_relevant(pages, bench.wording)]
    return Finding(pages[bench.pictures[0]] + "\n", transcript=pages[bench.pictures[0]])


async def compute(bench: Bench, phrases: tuple[str, ...]) -> Finding | None:
    return await _output(bench, Compute.name, {"objective": "; ".join(phrases)})


async def search(bench: Bench, phrases: tuple[str, ...]) -> Finding | None:
    return await _output(bench, SearchText.name, {"query": " ".join(phrases)})


async def identify(bench: Bench, _: tuple[str, ...]) -> Finding | None:
    return await _output(bench, SearchImage.name, {"image_id": bench.pictures[0].handle})


async def visit(bench: Bench, urls: tuple[str, ...]) -> Finding | None:
    goal = bench.dialogue.said[-1].text
    return await _output(bench, VisitPages.name, {"urls": list(urls), "goal": goal})


async def _output(bench: Bench, tool: str, arguments: Json) -> Finding | None:
    (result,) = await bench.call(tool, [arguments])
    if result.error:
        return None
    if bench.dialogue.profile.evidence_with_image:
        return Finding(result.message.text, pictures=tuple(result.message.pictures))
    return Finding(result.message.text[:TINY_READER_CHARACTERS], settles=True)


def _is_text(page: Transcript) -> bool:
    """A reader sees a doubtful letter or two in many a plain photo."""
    return len(page.text) > 2 or any(region.score >= 0.95 for region in page.regions)


def _most_relevant(pages: dict[Picture, str], wording: Wording) -> Picture:
    """A tiny model can take in one page: the one with most of the question's rarer words."""
    terms = {word for word in wording.words if word.isalnum()} - (STOP_WORDS - {"total", "number"})
    shared = {page: terms & set(re.findall(r"\w+", text.lower())) for page, text in pages.items()}
    spread = Counter(term for found in shared.values() for term in found)
    return max(pages, key=lambda page: sum(1 / spread[term] for term in shared[page]))
