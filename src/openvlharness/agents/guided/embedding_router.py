"""Choosing a route by the example questions that lie nearest, for models too small to choose."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Sequence

import numpy as np
from numpy.typing import NDArray

from openvlharness.agents.guided.routes import READ_IF_DOCUMENT, Choice, Route
from openvlharness.agents.guided.wording import Wording
from openvlharness.backends.protocols import Embedder
from openvlharness.base.packaged import packaged_yaml
from openvlharness.context import Context

NEIGHBOURS = 2
OUTLINE_WEIGHT = 0.7
READING_MARGIN = 0.1


class EmbeddingRouter:
    """A question is compared in two ways. Its outline ("how many object are there") shows what
    kind it is, whatever it names; its own words show its topic, which is what marks reading."""

    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder
        self._examples: dict[str, NDArray[np.float32]] = {}
        self._lock = asyncio.Lock()

    async def rank(
        self, wording: Wording, routes: Sequence[Route], context: Context
    ) -> AsyncGenerator[Choice, None]:
        """The routes to try in turn: the best, if it beats using no tool, and then reading."""
        choices = [
            Choice(r, phrases) for r in routes if (phrases := r.phrases(wording)) is not None
        ]
        if not choices:
            return
        # A question that is plain from its form needs no embeddings, nor their weights.
        if plain := next((c for c in choices if c.route.is_plain(wording, c.phrases)), None):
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
            and not wording.is_polar
            and scores[reading] > unaided - READING_MARGIN
        ):
            yield Choice(READ_IF_DOCUMENT, ())

    async def _scores(self, wording: Wording, context: Context) -> dict[str, float]:
        examples = await self._embedded_examples(context)
        (question,) = await self._embed([wording], context)
        return {
            name: float(np.sort(vectors @ question)[-NEIGHBOURS:].mean())
            for name, vectors in examples.items()
        }

    async def _embedded_examples(self, context: Context) -> dict[str, NDArray[np.float32]]:
        async with self._lock:
            if not self._examples:
                self._examples = {
                    name: await self._embed([Wording.of(line) for line in lines], context)
                    for name, lines in packaged_yaml(__package__, "examples.yaml").items()
                }
        return self._examples

    async def _embed(self, wordings: list[Wording], context: Context) -> NDArray[np.float32]:
        """Weighted so that the product of two rows is the weighted mean of the two cosines."""
        texts = [text for wording in wordings for text in (wording.outline, wording.sentence)]
        vectors = (await self._embedder.embed(texts, context)).reshape(len(wordings), 2, -1)
        weights = np.sqrt([[OUTLINE_WEIGHT], [1 - OUTLINE_WEIGHT]], dtype=np.float32)
        return (vectors * weights).reshape(len(wordings), -1)
