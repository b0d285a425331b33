"""The table of question kinds, and choosing among them by embedding similarity or by asking the
model. A new tool joins by a row here and examples in `examples.yaml`.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from openvlharness.agents.guided import image
from openvlharness.agents.guided.image import GuidedFinding, ToolSession
from openvlharness.agents.guided.query import QUESTION_WORDS, Query
from openvlharness.agents.strategy import ConversationState
from openvlharness.backends.protocols import TextEmbedder
from openvlharness.base.files import load_packaged_yaml, load_prompt
from openvlharness.context import Context
from openvlharness.memory import URL_PATTERN
from openvlharness.models.types import ChatMessage, MessagePart
from openvlharness.tools.camera import CameraTrajectoryTool
from openvlharness.tools.coding import PythonCodingTool
from openvlharness.tools.depth import DepthEstimationTool
from openvlharness.tools.grounding import VisualGroundingTool
from openvlharness.tools.image_search import ReverseImageSearchTool
from openvlharness.tools.ocr import TextRecognitionTool
from openvlharness.tools.text_search import WebSearchTool
from openvlharness.tools.web_visit import WebpageVisitTool
from openvlharness.tools.zoom import ZoomInTool

# MERGED The kinds of question that a tool can help with. A new capability joins `guided` by a row here,
# MERGED and by example questions under the same name in `examples.yaml`.


Phrases = tuple[str, ...]

COUNT_PATTERN = re.compile(
    r"\b(many|count\w*|(number|amount|total) of|quantity|tally|more|fewer)\b"
)
PRESENCE_PATTERN = (
    r"there|any|see|seen|spot|visible|present|pictured|(appear|contain|feature|includ|show)\w*"
)
VIEWER_WORDS = frozenset({"camera", "lens", "viewer", "photographer"})


@dataclass(frozen=True)
class GuidedRoute:
    """`usage` offers it to a model that chooses. For one that cannot, `phrases` takes its arguments
    from the question, or gives None if the question's form rules it out. `is_plain` says that the
    form alone rules it in."""

    usage: str
    tools: tuple[str, ...]
    handler: Callable[[ToolSession, Phrases], Awaitable[GuidedFinding | None]]
    extract_phrases: Callable[[Query], Phrases | None] = lambda _: None
    min_images: int = 1
    is_certain: Callable[[Query, Phrases], bool] = lambda *_: False

    @property
    def name(self) -> str:
        return re.split("[: ]", self.usage)[0]


@dataclass(frozen=True)
class RouteChoice:
    route: GuidedRoute
    phrases: Phrases


def _count_phrases(wording: Query) -> Phrases | None:
    return wording.subjects or None if COUNT_PATTERN.search(wording.template) else None


def _exists_phrases(wording: Query) -> Phrases | None:
    is_open = QUESTION_WORDS & set(wording.words) or COUNT_PATTERN.search(wording.template)
    return None if is_open else wording.subjects or None


def _locate_phrases(wording: Query) -> Phrases | None:
    names_a_side = {*image.SIDE_WORDS, "side", "relative", "relation"} & set(wording.words)
    asks_for_a_thing = wording.words[:2] in (("what", "is"), ("who", "is"))
    fits = names_a_side and not (asks_for_a_thing and len(wording.phrases) < 2)
    return image.subject_then_reference(wording) or None if fits else None


def _distance_phrases(wording: Query) -> Phrases | None:
    """Only distances from the camera: "how far is the cup from the lamp" is another matter."""
    things = [phrase for phrase in wording.phrases if phrase.text not in VIEWER_WORDS]
    between = any(phrase.preceding_word in ("from", "to", "between") for phrase in things)
    fits = (
        (image.NEARER_WORDS | image.FARTHER_WORDS) & set(wording.words)
        and not between
        and len(things) < 3
    )
    return tuple(phrase.text for phrase in things) or None if fits else None


def _matches_cue(cue: str) -> Callable[[Query, Phrases], bool]:
    """For questions that hold `cue` and nothing but their phrases besides."""
    pattern = re.compile(rf"\b({cue})\b")

    def is_plain(wording: Query, phrases: Phrases) -> bool:
        return bool(pattern.search(wording.template)) and wording.asks_only_about(phrases)

    return is_plain


def _whole_sentence(wording: Query) -> Phrases:
    return (wording.sentence,)


def _url_phrases(wording: Query) -> Phrases | None:
    return tuple(url for url, _ in URL_PATTERN.findall(wording.question)) or None


GROUNDING_TOOLS, OCR_TOOLS = (VisualGroundingTool.name,), (TextRecognitionTool.name,)
ROUTES = (
    GuidedRoute(
        "count: THING - how many there are",
        GROUNDING_TOOLS,
        image.handle_count,
        _count_phrases,
        is_certain=_matches_cue(r"how many"),
    ),
    GuidedRoute(
        "exists: THING - whether there is one",
        GROUNDING_TOOLS,
        image.handle_exists,
        _exists_phrases,
        is_certain=_matches_cue(PRESENCE_PATTERN),
    ),
    GuidedRoute(
        "locate: THING; OTHER THING - how they lie",
        GROUNDING_TOOLS,
        image.handle_locate,
        _locate_phrases,
    ),
    GuidedRoute(
        "inspect: THING - a close-up of it",
        (*GROUNDING_TOOLS, ZoomInTool.name),
        image.handle_inspect,
    ),
    GuidedRoute(
        "distance: THING; OTHER THING - how far each is from the camera",
        (*GROUNDING_TOOLS, DepthEstimationTool.name),
        image.handle_distance,
        _distance_phrases,
    ),
    GuidedRoute(
        "camera - how it moved between the images",
        (CameraTrajectoryTool.name,),
        image.handle_camera,
        _whole_sentence,
        2,
    ),
    GuidedRoute("read - all the text in the image", OCR_TOOLS, image.handle_read, _whole_sentence),
    GuidedRoute(
        "identify - a search for similar pictures",
        (ReverseImageSearchTool.name,),
        image.handle_identify,
        _whole_sentence,
    ),
    GuidedRoute(
        "search: KEYWORDS - a web search",
        (WebSearchTool.name,),
        image.handle_search,
        _whole_sentence,
        0,
    ),
    GuidedRoute(
        "visit: URL - what that page says",
        (WebpageVisitTool.name,),
        image.handle_visit,
        _url_phrases,
        0,
        lambda *_: True,
    ),
    GuidedRoute(
        "compute: GOAL - code over the lines before it",
        (PythonCodingTool.name,),
        image.handle_compute,
    ),
)
# Almost any question about a page of print is about its text, however it is worded.
READ_IF_DOCUMENT = GuidedRoute("read", OCR_TOOLS, partial(image.handle_read, min_characters=150))


NUM_NEIGHBORS = 2
TEMPLATE_WEIGHT = 0.7
READING_MARGIN = 0.1


class EmbeddingRouter:
    """A question is compared in two ways. Its outline ("how many object are there") shows what
    kind it is, whatever it names; its own words show its topic, which is what marks reading."""

    def __init__(self, embedder: TextEmbedder) -> None:
        self._embedder = embedder
        self._examples: dict[str, NDArray[np.float32]] = {}
        self._lock = asyncio.Lock()

    async def rank(
        self, wording: Query, routes: Sequence[GuidedRoute], context: Context
    ) -> AsyncGenerator[RouteChoice, None]:
        """The routes to try in turn: the best, if it beats using no tool, and then reading."""
        choices = [
            RouteChoice(r, phrases)
            for r in routes
            if (phrases := r.extract_phrases(wording)) is not None
        ]
        if not choices:
            return
        # A question that is plain from its form needs no embeddings, nor their weights.
        if plain := next((c for c in choices if c.route.is_certain(wording, c.phrases)), None):
            yield plain
        scores = await self._scores(wording, context)
        offered = {route.name for route in routes}
        # A question for a tool that is off is best left to the model.
        unaided = max(score for name, score in scores.items() if name not in offered)
        best = max(choices, key=lambda choice: scores.get(choice.route.name, -1))
        if plain is None and scores.get(best.route.name, -1) > unaided:
            yield best
        reading = READ_IF_DOCUMENT.name
        if (
            reading in offered
            and not wording.is_yes_no
            and scores[reading] > unaided - READING_MARGIN
        ):
            yield RouteChoice(READ_IF_DOCUMENT, ())

    async def _scores(self, wording: Query, context: Context) -> dict[str, float]:
        examples = await self._embedded_examples(context)
        (question,) = await self._embed([wording], context)
        return {
            name: float(np.sort(vectors @ question)[-NUM_NEIGHBORS:].mean())
            for name, vectors in examples.items()
        }

    async def _embedded_examples(self, context: Context) -> dict[str, NDArray[np.float32]]:
        async with self._lock:
            if not self._examples:
                self._examples = {
                    name: await self._embed([Query.parse(line) for line in lines], context)
                    for name, lines in load_packaged_yaml(__package__, "examples.yaml").items()
                }
        return self._examples

    async def _embed(self, wordings: list[Query], context: Context) -> NDArray[np.float32]:
        """Weighted so that the product of two rows is the weighted mean of the two cosines."""
        texts = [text for wording in wordings for text in (wording.template, wording.sentence)]
        vectors = (await self._embedder.embed(texts, context)).reshape(len(wordings), 2, -1)
        weights = np.sqrt([[TEMPLATE_WEIGHT], [1 - TEMPLATE_WEIGHT]], dtype=np.float32)
        return (vectors * weights).reshape(len(wordings), -1)


MAX_ROUTE_CHOICES = 3
ROUTE_LINE = re.compile(
    r"[^a-z]*+(?:answer>)?(\w++)[*` ]*+(?::([^<]*))?(?:</answer>)?", re.IGNORECASE
)


async def ask_for_routes(
    dialogue: ConversationState, routes: Sequence[GuidedRoute], parts: Sequence[MessagePart]
) -> list[RouteChoice]:
    offer = load_prompt(__package__, "router").format(routes="\n".join(r.usage for r in routes))
    asked = ChatMessage("user", (*parts, offer), purpose="question")
    reply = await dialogue.ask("", [*dialogue.messages[:-1], asked], role="router")
    return parse_route_choices(reply.text, routes)


def parse_route_choices(reply: str, routes: Sequence[GuidedRoute]) -> list[RouteChoice]:
    by_name = {route.name: route for route in routes}
    choices = []
    lines = (ROUTE_LINE.fullmatch(line.partition(" - ")[0].strip()) for line in reply.splitlines())
    for name, arguments in (line.groups("") for line in lines if line):
        phrases = tuple(filter(None, (part.strip(" \t.*`\"'") for part in arguments.split(";"))))
        if (route := by_name.get(name.lower())) and (phrases or ":" not in route.usage):
            choices.append(RouteChoice(route, phrases))
    return list(dict.fromkeys(choices))[:MAX_ROUTE_CHOICES]
