"""The guided strategy's routes from a question to tools, and the two ways to choose among them:
by embedding similarity, or by asking the model.

To add a tool, add a row to `ROUTES`, and example questions under its name to `examples.yaml`.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from openvlharness.agents.guided import image
from openvlharness.agents.guided.language import QuestionTranslator
from openvlharness.agents.guided.printed import handle_document
from openvlharness.agents.guided.query import Phrases, Query
from openvlharness.agents.guided.session import GuidedFinding, ToolSession
from openvlharness.agents.strategy import ConversationState
from openvlharness.backends.protocols import TextEmbedder
from openvlharness.base.files import load_packaged_yaml, load_prompt
from openvlharness.context import Context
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

NUM_NEIGHBORS = 2
TEMPLATE_WEIGHT = 0.7
MAX_ROUTE_CHOICES = 3
ROUTE_LINE = re.compile(
    r"[^a-z]*+(?:answer>)?(\w++)[*` ]*+(?::([^<]*))?(?:</answer>)?", re.IGNORECASE
)


@dataclass(frozen=True, kw_only=True)
class GuidedRoute:
    """One kind of question that tools can help with, and the handler that calls those tools."""

    name: str
    parameters: str = ""
    """The arguments that a model has to give when it chooses this route, as shown to it."""
    description: str = ""
    """The route's purpose, as shown to a model that chooses."""
    tools: tuple[str, ...]
    handler: Callable[[ToolSession, Query], Awaitable[GuidedFinding | None]]
    arguments: Callable[[Query], Phrases] = lambda _: ()
    """Takes the arguments from the query, for embedding routing. Empty rules the route out."""
    is_certain: bool = False
    """Whether having arguments is enough to select this route, without embeddings."""
    min_images: int = 1

    @property
    def usage(self) -> str:
        """The route's line in the router prompt."""
        return f"{self.name}{self.parameters and ': '}{self.parameters} - {self.description}"


@dataclass(frozen=True)
class RouteChoice:
    """A chosen route with its arguments."""

    route: GuidedRoute
    phrases: Phrases

    def bind(self, query: Query) -> Query:
        """Return the query for the route's handler, whose objects are the chosen arguments."""
        return replace(query, objects=self.phrases)


ROUTES = (
    GuidedRoute(
        name="count",
        parameters="THING",
        description="how many there are",
        tools=(VisualGroundingTool.name,),
        handler=image.handle_count,
    ),
    GuidedRoute(
        name="exists",
        parameters="THING",
        description="whether there is one",
        tools=(VisualGroundingTool.name,),
        handler=image.handle_count,
    ),
    GuidedRoute(
        name="locate",
        parameters="THING; OTHER THING",
        description="how they lie",
        tools=(VisualGroundingTool.name,),
        handler=image.handle_locate,
    ),
    GuidedRoute(
        name="inspect",
        parameters="THING",
        description="a close-up of it",
        tools=(VisualGroundingTool.name, ZoomInTool.name),
        handler=image.handle_inspect,
    ),
    GuidedRoute(
        name="distance",
        parameters="THING; OTHER THING",
        description="how far each is from the camera",
        tools=(VisualGroundingTool.name, DepthEstimationTool.name),
        handler=image.handle_distance,
        arguments=lambda query: query.distance_objects,
    ),
    GuidedRoute(
        name="camera",
        description="how it moved between the images",
        tools=(CameraTrajectoryTool.name,),
        handler=image.handle_camera,
        arguments=lambda query: (query.sentence,),
        min_images=2,
    ),
    GuidedRoute(
        name="read",
        description="all the text in the image",
        tools=(TextRecognitionTool.name,),
        handler=handle_document,
        arguments=lambda query: (query.sentence,),
    ),
    GuidedRoute(
        name="identify",
        description="a search for similar pictures",
        tools=(ReverseImageSearchTool.name,),
        handler=image.handle_identify,
        arguments=lambda query: (query.sentence,),
    ),
    GuidedRoute(
        name="search",
        parameters="KEYWORDS",
        description="a web search",
        tools=(WebSearchTool.name,),
        handler=image.handle_search,
        arguments=lambda query: (query.sentence,),
        min_images=0,
    ),
    GuidedRoute(
        name="visit",
        parameters="URL",
        description="what that page says",
        tools=(WebpageVisitTool.name,),
        handler=image.handle_visit,
        arguments=lambda query: query.urls,
        is_certain=True,
        min_images=0,
    ),
    GuidedRoute(
        name="compute",
        parameters="GOAL",
        description="code over the lines before it",
        tools=(PythonCodingTool.name,),
        handler=image.handle_compute,
    ),
)


class EmbeddingRouter:
    """Routes a question by its nearest neighbors among the example questions of each route.

    Two embeddings are compared. The template ("how many object are there") shows the kind of
    question, whatever it names. The sentence itself shows the topic, which marks a question about
    text.
    """

    def __init__(
        self, embedder: TextEmbedder, translator: QuestionTranslator | None = None
    ) -> None:
        self.translator = translator
        self._embedder = embedder
        self._examples: dict[str, NDArray[np.float32]] = {}
        self._lock = asyncio.Lock()

    async def choose(
        self, query: Query, routes: Sequence[GuidedRoute], context: Context
    ) -> RouteChoice | None:
        """Return the route whose examples are nearest, or None if that is no route on offer."""
        choices = {
            r.name: RouteChoice(r, phrases) for r in routes if (phrases := r.arguments(query))
        }
        certain = next((choice for choice in choices.values() if choice.route.is_certain), None)
        if certain or not choices:
            return certain
        scores = await self._scores(query, context)
        best = choices.get(max(scores, key=scores.__getitem__))
        # Evidence about TVs would mislead a tiny model that was asked about TV stands.
        return None if not best or best.bind(query).has_truncated_object else best

    async def _scores(self, query: Query, context: Context) -> dict[str, float]:
        """Score each route by the mean similarity of its nearest example questions."""
        examples = await self._embedded_examples(context)
        (question,) = await self._embed([query], context)
        return {
            name: float(np.sort(vectors @ question)[-NUM_NEIGHBORS:].mean())
            for name, vectors in examples.items()
        }

    async def _embedded_examples(self, context: Context) -> dict[str, NDArray[np.float32]]:
        async with self._lock:
            if not self._examples:
                examples = load_packaged_yaml(__package__, "examples.yaml")
                self._examples = {
                    name: await self._embed(list(map(Query.parse, questions)), context)
                    for name, questions in examples.items()
                }
        return self._examples

    async def _embed(self, queries: list[Query], context: Context) -> NDArray[np.float32]:
        """Embed each query's template and sentence as one row.

        The dot product of two rows is the weighted mean of the two cosine similarities.
        """
        texts = [text for query in queries for text in (query.template, query.sentence)]
        vectors = (await self._embedder.embed(texts, context)).reshape(len(queries), 2, -1)
        weights = np.sqrt([[TEMPLATE_WEIGHT], [1 - TEMPLATE_WEIGHT]], dtype=np.float32)
        return (vectors * weights).reshape(len(queries), -1)


async def ask_for_routes(
    state: ConversationState, routes: Sequence[GuidedRoute], parts: Sequence[MessagePart]
) -> list[RouteChoice]:
    """Ask the model which routes would help to answer the question in `parts`."""
    prompt = load_prompt(__package__, "router").format(routes="\n".join(r.usage for r in routes))
    message = ChatMessage("user", (*parts, prompt), purpose="question")
    reply = await state.ask("", [*state.messages[:-1], message], role="router")
    return parse_route_choices(reply.text, routes)


def parse_route_choices(reply: str, routes: Sequence[GuidedRoute]) -> list[RouteChoice]:
    """Parse a model's lines such as "count: red mugs" into route choices, skipping other lines."""
    by_name = {route.name: route for route in routes}
    choices = []
    lines = (ROUTE_LINE.fullmatch(line.partition(" - ")[0].strip()) for line in reply.splitlines())
    for name, arguments in (line.groups("") for line in lines if line):
        phrases = tuple(filter(None, (part.strip(" \t.*`\"'") for part in arguments.split(";"))))
        if (route := by_name.get(name.lower())) and (phrases or not route.parameters):
            choices.append(RouteChoice(route, phrases))
    return list(dict.fromkeys(choices))[:MAX_ROUTE_CHOICES]
