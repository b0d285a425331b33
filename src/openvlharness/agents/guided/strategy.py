"""The guided strategy: parse the question, route it to tools, have the model read their evidence,
and check the reply.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace

from openvlharness.agents.guided.documents import handle_document, is_printed
from openvlharness.agents.guided.query import Query, expand_follow_up, parse_options
from openvlharness.agents.guided.routing import ROUTES, EmbeddingRouter, GuidedRoute, ask_for_routes
from openvlharness.agents.guided.session import (
    GuidedFinding,
    ImageScope,
    ToolSession,
    resolve_scope,
)
from openvlharness.agents.guided.verification import correct_figures, enforce_conclusion
from openvlharness.agents.guided.video import VideoHandler
from openvlharness.agents.guided.video_query import simplify_for_tiny_model
from openvlharness.agents.strategy import ConversationState, Strategy
from openvlharness.base.errors import UnavailableError
from openvlharness.base.files import load_prompt
from openvlharness.media.video import Video, sample_evenly
from openvlharness.models.types import (
    ChatMessage,
    ImagePart,
    MessagePart,
    ModelReply,
    TruncatableText,
)
from openvlharness.trajectory.events import AnswerDerived
from openvlharness.trajectory.sources import DerivedAnswer

NO_EVIDENCE_NOTE = "No tool had evidence, so the model answers alone"


class GuidedStrategy(Strategy):
    """Strategy for models that cannot call tools: the harness calls them on the model's behalf."""

    name = "guided"
    routes_question = True

    def __init__(
        self, state: ConversationState, prompt: str | None, router: EmbeddingRouter | None
    ) -> None:
        super().__init__(state, prompt)
        self._router = router
        self._session = ToolSession(state)
        self._videos: list[Video] = []
        self._last_question = ""  # with a follow-up such as "And forks?" expanded

    def default_prompt(self) -> str:
        if self.state.profile.brief:
            return load_prompt("openvlharness.agents", "brief")
        return load_prompt(__package__, "reader")

    async def step(self) -> ModelReply:
        state = self.state
        text = self._last_question = expand_follow_up(self._last_question, state.messages[-1].text)
        self._session.start_question()
        scope = resolve_scope(text, [m.image_parts for m in state.messages if m.image_parts])
        if scope.missing:
            warning = f"There is no {scope.missing}, so all {len(scope.images)} are looked at"
            state.context.degrade("no_such_picture", warning)
        video = await self._video_handler(text, scope)
        query = video.query if video else Query.parse(scope.question, scope.images)
        if not scope.latest and _needs_image(query):
            state.context.degrade("no_picture", "No image was given, so this may be a guess")

        findings: list[GuidedFinding] = []
        try:
            async with asyncio.timeout(state.context.budget.tool_seconds_left):
                await self._gather(findings, query, video)
        except TimeoutError:
            state.context.degrade("limit", "Reached the time cap; answering from what there is")
        if derived := next((finding.derived for finding in findings if finding.derived), None):
            state.context.record(AnswerDerived(derived))
            return ModelReply(ChatMessage("assistant", (derived.text,)))
        if sources := tuple(source for finding in findings for source in finding.sources):
            state.context.record(AnswerDerived(DerivedAnswer("", "unchecked", sources)))
        return await self._read_evidence(text, _visible_images(query, findings), findings, video)

    async def _video_handler(self, text: str, scope: ImageScope) -> VideoHandler | None:
        """Return a handler for the question if the most recently given media include videos."""
        question, previous = self.state.question, self._videos
        for parts in (*(turn.parts for turn in question.earlier), question.parts):
            if any(not isinstance(part, str) for part in parts):
                self._videos = [part for part in parts if isinstance(part, Video)]
        if not self._videos:
            return None
        video = await VideoHandler.create(self._session, text, self._videos, scope.latest)
        if self._videos != previous:
            self.state.context.note("sampled_frames", video.sampling_note)
        return video

    async def _gather(
        self, findings: list[GuidedFinding], query: Query, video: VideoHandler | None
    ) -> None:
        """Run tools for the query, appending to `findings` so that a timeout loses nothing."""
        state = self.state
        routes = [
            route
            for route in ROUTES
            if route.min_images <= len(query.images)
            and all(tool in state.toolbox for tool in route.tools)
        ]
        if video and (from_tracks := await video.gather()) is not None:
            findings += from_tracks
        elif not routes:
            return
        elif (
            self._router
            and state.profile.routing == "embeddings"
            and (
                query.images
                and any(route.name == "read" for route in routes)
                and await is_printed(query.images[0].image)
                and (finding := await handle_document(self._session, query))
            )
        ):
            findings.append(finding)
        elif self._router and state.profile.routing == "embeddings":
            findings += await self._first_finding(self._router, query, routes)
        else:
            message = state.messages[-1]
            parts: Sequence[MessagePart] = message.parts
            if video:
                parts = [*self._frames_to_show(query.images), message.text]
            for choice in await ask_for_routes(state, routes, parts):
                bound = replace(choice.bind(query), images=_visible_images(query, findings))
                findings += filter(None, [await choice.route.handler(self._session, bound)])
        if not findings:
            state.context.note("no_evidence", NO_EVIDENCE_NOTE)

    async def _first_finding(
        self, router: EmbeddingRouter, query: Query, routes: list[GuidedRoute]
    ) -> list[GuidedFinding]:
        """Try the embedding router's routes in order, until one of them has a finding."""
        context = self.state.context
        try:
            async with aclosing(router.rank(query, routes, context)) as choices:
                async for choice in choices:
                    if finding := await choice.route.handler(self._session, choice.bind(query)):
                        return [finding]
        except UnavailableError as error:
            context.degrade("router_unavailable", f"No tool could be chosen: {error}")
        return []

    async def _read_evidence(
        self,
        question: str,
        images: Sequence[ImagePart],
        findings: list[GuidedFinding],
        video: VideoHandler | None,
    ) -> ModelReply:
        """Have the model answer from the findings, and check its reply against them."""
        state, profile, message = self.state, self.state.profile, self.state.messages[-1]
        text_only = bool(findings) and findings[0].conclusive and not profile.evidence_with_image
        text = question
        parts: Sequence[MessagePart] = message.parts
        if text != message.text:  # a follow-up was expanded
            parts = [*message.image_parts, text]
        if video:
            if profile.brief:
                text = simplify_for_tiny_model(video.clips[0].query, with_frames=not text_only)
            parts = [*self._frames_to_show(images), text]
        elif profile.brief or len(message.image_parts) > profile.max_images:
            parts = [part for part in parts if not isinstance(part, ImagePart) or part in images]
        if not findings:
            return await state.ask_once(self.prompt, parts)

        state.context.note("evidence", "\n".join(finding.text for finding in findings))
        evidence: list[MessagePart] = []
        for finding in findings:
            evidence += [TruncatableText(finding.text), *finding.images]
        if text_only:
            reply = await state.ask_once(self.prompt, [*evidence, text], images=False)
            options = parse_options(question)
            return enforce_conclusion(reply, findings[0], options, state, verbatim=bool(video))
        image_parts = [part for part in parts if isinstance(part, ImagePart)]
        if len(image_parts) > 1 and not video:  # their positions within the text may matter
            reply = await state.ask_once(self.prompt, [*parts, *evidence])
        else:
            reply = await state.ask_once(self.prompt, [*image_parts, *evidence, text])
        return correct_figures(reply, "\n".join(f.transcript for f in findings), text, state)

    def _frames_to_show(self, frames: Sequence[ImagePart]) -> list[ImagePart]:
        """Subsample frames to the model's image limit.

        A tiny model gets no captions, because it would repeat one as its answer.
        """
        profile = self.state.profile
        sampled = [frames[i] for i in sample_evenly(range(len(frames)), profile.max_images)]
        return [replace(frame, caption="") for frame in sampled] if profile.brief else sampled


def _visible_images(query: Query, findings: Sequence[GuidedFinding]) -> tuple[ImagePart, ...]:
    """Return the query's images, or only the page that a finding has selected."""
    return next(((finding.page,) for finding in findings if finding.page), query.images)


def _needs_image(query: Query) -> bool:
    """Whether the question's form alone shows that it is about an image."""
    query = replace(query, truncated=frozenset())  # "TV stands" need an image as much as "TVs"
    return any(r.min_images and r.arguments(query) and r.is_certain(query) for r in ROUTES)
