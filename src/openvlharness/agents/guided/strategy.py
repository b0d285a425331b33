"""Route the question, gather the evidence, and have the model read it."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace

from openvlharness.agents.dialogue import Dialogue, Strategy
from openvlharness.agents.guided.bench import Bench, Finding
from openvlharness.agents.guided.conclusion import faithful
from openvlharness.agents.guided.embedding_router import EmbeddingRouter
from openvlharness.agents.guided.figures import with_printed_figures
from openvlharness.agents.guided.model_router import ask_for_routes
from openvlharness.agents.guided.routes import ROUTES, Route
from openvlharness.agents.guided.video.screening import Screening
from openvlharness.agents.guided.wording import Wording
from openvlharness.base.errors import UnavailableError
from openvlharness.base.packaged import prompt_text
from openvlharness.media.video.clip import Video, spread
from openvlharness.models.messages import Excerpt, Part, Picture, Reply
from openvlharness.models.model import warming_up

NO_EVIDENCE = "No tool had evidence, so the model answers alone"


class Guided(Strategy):
    name = "guided"

    def __init__(
        self, dialogue: Dialogue, prompt: str | None, router: EmbeddingRouter | None
    ) -> None:
        super().__init__(dialogue, prompt)
        self._router = router
        self._bench = Bench(dialogue)
        self._videos: list[Video] = []
        self._last = ""  # the last question, in full

    def default_prompt(self) -> str:
        if self.dialogue.profile.brief:
            return prompt_text("openvlharness.agents", "brief")
        return prompt_text(__package__, "reader")

    async def step(self) -> Reply:
        with warming_up(self.dialogue.model, self.dialogue.context):
            return await self._answer()

    async def _answer(self) -> Reply:
        dialogue, asked = self.dialogue, self.dialogue.said[-1]
        text = self._last = Wording.of(self._last).continued_by(asked.text)
        self._bench.turn_to(text)
        screening = await self._screening(text)
        findings: list[Finding] = []
        try:
            async with asyncio.timeout(dialogue.context.budget.working_seconds):
                if screening and (from_tracks := await screening.gather()) is not None:
                    findings += from_tracks
                    if not findings:
                        dialogue.context.note("no_evidence", NO_EVIDENCE)
                else:
                    await self._gather(findings, frames=screening is not None)
        except TimeoutError:
            dialogue.context.degrade("limit", "Reached the time cap; answering from what there is")

        parts: list[Part] = [*asked.parts] if text == asked.text else [*asked.pictures, text]
        is_blind = findings and findings[0].settles and not dialogue.profile.evidence_with_image
        if screening:
            if dialogue.profile.brief:
                text = screening.for_a_tiny_model(with_frames=not is_blind)
            parts = [*self._frames(), text]
        elif dialogue.profile.brief or len(asked.pictures) > dialogue.profile.max_images:
            parts = [p for p in parts if not isinstance(p, Picture) or p in self._bench.pictures]
        if not findings:
            return await dialogue.ask_once(self.prompt, parts)
        dialogue.context.note("evidence", "\n".join(finding.text for finding in findings))
        evidence: list[Part] = []
        for finding in findings:
            evidence += [Excerpt(finding.text), *finding.pictures]
        if is_blind:
            reply = await dialogue.ask_once(self.prompt, [*evidence, text], images=False)
            return faithful(reply, findings[0], dialogue, whole=screening is not None)
        pictures = [part for part in parts if isinstance(part, Picture)]
        if len(pictures) > 1 and not screening:  # their order within the text may matter
            reply = await dialogue.ask_once(self.prompt, [*parts, *evidence])
        else:
            reply = await dialogue.ask_once(self.prompt, [*pictures, *evidence, text])
        transcript = "\n".join(finding.transcript for finding in findings)
        return with_printed_figures(reply, transcript, text, dialogue)

    async def _screening(self, text: str) -> Screening | None:
        """If the latest media that were given include videos."""
        question, earlier = self.dialogue.question, self._videos
        for parts in (*(turn.parts for turn in question.earlier), question.parts):
            if any(not isinstance(part, str) for part in parts):
                self._videos = [part for part in parts if isinstance(part, Video)]
        if not self._videos:
            return None
        screening = Screening(self._bench, self._videos, text)
        if self._videos != earlier:
            self.dialogue.context.note("sampled_frames", screening.announcement)
        await screening.choose_frames()
        return screening

    def _frames(self) -> list[Picture]:
        """A tiny model reads a caption out as its answer."""
        pictures, profile = self._bench.pictures, self.dialogue.profile
        shown = [pictures[at] for at in spread(range(len(pictures)), profile.max_images)]
        return [replace(picture, caption="") for picture in shown] if profile.brief else shown

    async def _gather(self, findings: list[Finding], *, frames: bool) -> None:
        dialogue, bench = self.dialogue, self._bench
        routes = [
            route
            for route in ROUTES
            if route.least_images <= len(bench.pictures)
            and all(tool in dialogue.toolbox for tool in route.tools)
        ]
        if not bench.given and _wants_a_picture(bench.wording):
            dialogue.context.degrade("no_picture", "No picture was given, so this may be a guess")
        if not routes:
            return
        if self._router and dialogue.profile.routing == "embeddings":
            findings += await self._first_finding(self._router, routes)
        else:
            asked = dialogue.said[-1]
            parts: Sequence[Part] = [*self._frames(), asked.text] if frames else asked.parts
            for choice in await ask_for_routes(dialogue, routes, parts):
                findings += filter(None, [await choice.route.gather(bench, choice.phrases)])
        if not findings:
            dialogue.context.note("no_evidence", NO_EVIDENCE)

    async def _first_finding(self, router: EmbeddingRouter, routes: list[Route]) -> list[Finding]:
        """A model's choices add up, whereas these are alternatives."""
        context = self.dialogue.context
        try:
            async with aclosing(router.rank(self._bench.wording, routes, context)) as choices:
                async for choice in choices:
                    if finding := await choice.route.gather(self._bench, choice.phrases):
                        return [finding]
        except UnavailableError as error:
            context.degrade("router_unavailable", f"No tool could be chosen: {error}")
        return []


def _wants_a_picture(wording: Wording) -> bool:
    seeing = ((route, route.phrases(wording)) for route in ROUTES if route.least_images)
    return any(phrases and route.is_plain(wording, phrases) for route, phrases in seeing)
