"""The guided strategy: the harness reads the question and runs the tools, code answers if they
settle it, and the model answers if they do not.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from openvlharness.agents.guided.answer_form import fit_answer
from openvlharness.agents.guided.follow_up import resolve_follow_up
from openvlharness.agents.guided.language import correct_wording, is_english
from openvlharness.agents.guided.plan import PhotoPlan, PresumptionPlan, parse_plan
from openvlharness.agents.guided.plan_runner import run_plan
from openvlharness.agents.guided.printed import handle_document, is_printed
from openvlharness.agents.guided.query import Query, Sentence
from openvlharness.agents.guided.recordings import resolve_spoken_moment
from openvlharness.agents.guided.routing import ROUTES, EmbeddingRouter, ask_for_routes
from openvlharness.agents.guided.session import (
    GuidedFinding,
    ImageScope,
    ToolSession,
    resolve_scope,
)
from openvlharness.agents.guided.verification import correct_figures
from openvlharness.agents.guided.video import VideoHandler
from openvlharness.agents.guided.video_query import simplify_for_tiny_model
from openvlharness.agents.strategy import ConversationState, DirectStrategy, Strategy
from openvlharness.backends.identity import IndividualMatcher
from openvlharness.base.errors import RejectedError, UnavailableError
from openvlharness.base.files import load_prompt
from openvlharness.media.detections import Transcript
from openvlharness.media.document import DocumentPage
from openvlharness.media.video import Video, sample_evenly
from openvlharness.models.types import (
    ChatMessage,
    ImagePart,
    MessagePart,
    ModelReply,
    TruncatableText,
)
from openvlharness.tools.grounding import VisualGroundingTool
from openvlharness.tools.ocr import TextRecognitionTool
from openvlharness.trajectory.events import AnswerDerived, QuestionAsked, events_of_type
from openvlharness.trajectory.sources import DerivedAnswer, Source

NO_EVIDENCE_NOTE = "No tool had evidence, so the model answers alone"
MIN_DOCUMENT_WORDS = 5  # coins and playing cards bear a few


class GuidedStrategy(Strategy):
    """Strategy for models that cannot call tools: the harness calls them on the model's behalf."""

    name = "guided"
    routes_question = True

    def __init__(
        self,
        state: ConversationState,
        prompt: str | None,
        router: EmbeddingRouter,
        new_matcher: Callable[[], IndividualMatcher],
    ) -> None:
        super().__init__(state, prompt)
        self._router = router
        self._session = ToolSession(state, new_matcher)
        self._videos: list[Video] = []

    def default_prompt(self) -> str:
        if self.state.profile.brief:
            return load_prompt("openvlharness.agents", "brief")
        return load_prompt(__package__, "reader")

    @property
    def _is_tiny(self) -> bool:
        """Whether the model cannot even name a tool, so that the harness has to read for it."""
        return self.state.profile.routing == "embeddings"

    async def step(self) -> ModelReply:
        state, asked = self.state, self.state.messages[-1].text
        self._session.start_question()
        scope = self._scope(asked)
        previous, self._videos = self._videos, self._latest_videos()
        printed = await self._is_printed(scope)
        is_foreign = self._is_tiny and not await asyncio.to_thread(is_english, asked)
        if is_foreign and printed and (answer := await self._answer_in_own_words(scope)):
            return self._reply_with(answer)
        text = await self._translate(asked) if is_foreign else await self._complete(asked, printed)
        if len(self._videos) == 1:
            timed = await resolve_spoken_moment(self._session, text, self._videos[0])
            if isinstance(timed, DerivedAnswer):
                return self._reply_with(timed)
            text = timed
        if text != asked:
            state.context.note("read_as", f'Read as "{Sentence.parse(text).text}"')
            scope = self._scope(text)
        if scope.missing:
            warning = f"There is no {scope.missing}, so all {len(scope.images)} are looked at"
            state.context.degrade("no_such_picture", warning)
        video = None
        if self._videos:
            video = await VideoHandler.create(self._session, text, self._videos, scope.latest)
            if self._videos != previous and video.query.images:
                state.context.note("sampled_frames", video.sampling_note)
        query = video.query if video else Query.parse(scope.question, scope.images)

        findings: list[GuidedFinding] = []
        try:
            async with asyncio.timeout(state.context.budget.tool_seconds_left):
                await self._gather(findings, query, video, printed)
        except TimeoutError:
            state.context.degrade("limit", "Reached the time cap; answering from what there is")
        if answer := next(filter(None, map(self._final_answer, findings)), None):
            if is_foreign:  # the translation is only the nearest of some known questions
                answer = replace(answer, text=answer.text or answer.explanation, basis="unchecked")
            return self._reply_with(answer)
        sources = tuple(source for finding in findings for source in finding.sources)
        if sources := sources + tuple(Source.in_image(p.image) for p in query.images if video):
            state.context.record(AnswerDerived(DerivedAnswer("", "unchecked", sources)))
        return await self._ask_model(text, _visible_images(query, findings), findings, video)

    def _scope(self, text: str) -> ImageScope:
        return resolve_scope(text, [m.image_parts for m in self.state.messages if m.image_parts])

    async def _is_printed(self, scope: ImageScope) -> bool:
        """Whether the question is about a page, chart or screenshot that a tool can read."""
        can_read = TextRecognitionTool.name in self.state.toolbox and bool(scope.images)
        return can_read and await is_printed(scope.images[0].image)

    async def _complete(self, asked: str, printed: bool) -> str:
        """Correct a question's spelling, and make it whole if it is a follow-up."""
        *messages, message = self.state.messages
        earlier = [each.text for each in messages if each.role == "user"]
        if not earlier and not self.state.context.member:  # a stopped question is not a message
            events = events_of_type(self.state.context.trajectory, QuestionAsked)
            earlier = [event.text for event in events[:-1]]
        has_sound = any(video.sound for video in self._videos)  # names may be spoken ones
        *earlier, text = await asyncio.to_thread(
            lambda: [
                correct_wording(each, objects=not (printed or has_sound))
                for each in (*earlier, asked)
            ]
        )
        return resolve_follow_up(earlier, text, has_media=bool(message.image_parts))

    async def _answer_in_own_words(self, scope: ImageScope) -> DerivedAnswer | None:
        """Look a question up in a document that may be in the same language."""
        finding = await handle_document(self._session, Query.parse(scope.question, scope.images))
        answer = finding and self._final_answer(finding)
        return answer if answer and answer.basis != "not_found" and answer.sources else None

    async def _translate(self, asked: str) -> str:
        """Return a question in English, or reject it, since a tiny model would reply nonsense."""
        sentence, cause = Sentence.parse(asked).text, "it is not one of the simple ones"
        try:
            translator = self._router.translator
            if translator and (english := await translator.translate(sentence, self.state.context)):
                return asked.replace(sentence, english, 1)
        except UnavailableError as error:
            cause = str(error)
        raise RejectedError(
            f"{self.state.model.name} answers only in English, and the question could not be "
            f"translated ({cause}); ask in English, or name a larger model with --model"
        )

    def _final_answer(self, finding: GuidedFinding) -> DerivedAnswer | None:
        """Return the finding's answer in the form asked for, unless the model would do better."""
        state, answer = self.state, finding.derived
        if not answer or (answer.basis == "unchecked" and state.profile.evidence_with_image):
            return None
        return fit_answer(answer, state.messages[-1].text, state.question.format)

    def _reply_with(self, answer: DerivedAnswer) -> ModelReply:
        self.state.context.record(AnswerDerived(answer))
        return ModelReply(ChatMessage("assistant", (answer.text,)))

    def _latest_videos(self) -> list[Video]:
        """Return the videos and sound files among the media that were given most recently."""
        question, videos = self.state.question, self._videos
        for parts in (*(turn.parts for turn in question.earlier), question.parts):
            if any(not isinstance(part, str) for part in parts):
                videos = [part for part in parts if isinstance(part, Video)]
        return videos

    async def _gather(
        self, findings: list[GuidedFinding], query: Query, video: VideoHandler | None, printed: bool
    ) -> None:
        """Run tools for the query, appending to `findings` so that a timeout loses nothing."""
        if video and (from_tracks := await video.gather()) is not None:
            findings += from_tracks
            return
        asked = query
        if video:
            asked = Query.parse(simplify_for_tiny_model(video.clips[0].query, with_frames=True))
        plan = None if asked.has_context else parse_plan(asked.sentence)
        if plan and not query.images and not isinstance(plan, PresumptionPlan):
            self.state.context.degrade("no_picture", "No image was given, so this may be a guess")

        finding = None
        if printed and (plan is None or await self._has_text(query)):
            finding = await handle_document(self._session, query)
        if not finding and plan and query.images and not (video and len(query.images) > 1):
            finding = await self._run_plan(plan, query)
            finding = await video.confirm(finding) if video and finding else finding
        if finding and (self._is_tiny or self._final_answer(finding)):
            findings.append(finding)
        if not any(each.facts or each.derived for each in findings):
            await self._route(findings, query, video)

    async def _has_text(self, query: Query) -> bool:
        """Whether what looks printed is a page or a chart, and not objects on a plain ground."""
        part = query.images[0]
        if part.image.origin.page:
            return True
        (result,) = await self._session.call(TextRecognitionTool.name, [{"image_id": part.handle}])
        page = result.value(Transcript)
        if isinstance(page, DocumentPage) and page.tables:
            return True
        words = re.findall(r"[^\W\d_]{3,}|\d{4}", page.text if page else "")
        return len(set(words)) >= MIN_DOCUMENT_WORDS

    async def _run_plan(self, plan: PhotoPlan, query: Query) -> GuidedFinding | None:
        # A capable model sees for itself that something is missing.
        is_needed = self._is_tiny or not isinstance(plan, PresumptionPlan)
        if not is_needed or VisualGroundingTool.name not in self.state.toolbox:
            return None
        if not (answer := await run_plan(self._session, plan, self._session.target_images(query))):
            return None
        finding = GuidedFinding(derived=answer)
        is_answer = (answer.text or answer.basis == "not_found") and self._final_answer(finding)
        return finding if is_answer else GuidedFinding(sources=answer.sources)

    async def _route(
        self, findings: list[GuidedFinding], query: Query, video: VideoHandler | None
    ) -> None:
        """Run the routes that the model names, or for a tiny model, the one that is nearest."""
        state, message = self.state, self.state.messages[-1]
        routes = [
            route
            for route in ROUTES
            if route.min_images <= len(query.images)
            and all(tool in state.toolbox for tool in route.tools)
        ]
        if not routes:
            return
        if self._is_tiny:
            try:
                choices = [await self._router.choose(query, routes, state.context)]
            except UnavailableError as error:
                state.context.degrade("router_unavailable", f"No tool could be chosen: {error}")
                return
        else:
            parts: Sequence[MessagePart] = message.parts
            if video:
                parts = [*self._frames_to_show(query.images), message.text]
            choices = [*await ask_for_routes(state, routes, parts)]
        for choice in filter(None, choices):
            bound = replace(choice.bind(query), images=_visible_images(query, findings))
            findings += filter(None, [await choice.route.handler(self._session, bound)])

    async def _ask_model(
        self,
        question: str,
        images: Sequence[ImagePart],
        findings: list[GuidedFinding],
        video: VideoHandler | None,
    ) -> ModelReply:
        """Have the model answer from the findings. With none, the request is that of `direct`."""
        state, profile, message = self.state, self.state.profile, self.state.messages[-1]
        findings = [finding for finding in findings if finding.text]
        text_only = any(f.replaces_image for f in findings) and not profile.evidence_with_image
        text = question if self._is_tiny else message.text
        parts: Sequence[MessagePart] = message.parts
        if text != message.text:
            parts = [*message.image_parts, text]
        if video:
            if profile.brief:
                text = simplify_for_tiny_model(video.clips[0].query, with_frames=not text_only)
            parts = [*self._frames_to_show(images), text]
        elif profile.brief or len(message.image_parts) > profile.max_images:
            parts = [part for part in parts if not isinstance(part, ImagePart) or part in images]
        if not findings:
            if state.toolbox:
                state.context.note("no_evidence", NO_EVIDENCE_NOTE)
            own_prompt = None if self.prompt == self.default_prompt() else self.prompt
            return await DirectStrategy(state, own_prompt).answer(parts)

        state.context.note("evidence", "\n".join(finding.text for finding in findings))
        evidence: list[MessagePart] = []
        for finding in findings:
            evidence += [TruncatableText(finding.text), *finding.images]
        if text_only:
            return await state.ask_once(self.system_prompt(), [*evidence, text], images=False)
        image_parts = [part for part in parts if isinstance(part, ImagePart)]
        if len(image_parts) > 1 and not video:  # their positions within the text may matter
            reply = await state.ask_once(self.system_prompt(), [*parts, *evidence])
        else:
            reply = await state.ask_once(self.system_prompt(), [*image_parts, *evidence, text])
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
