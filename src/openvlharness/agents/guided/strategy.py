"""The guided strategy: route the question, gather evidence, have the model read it, and check
its conclusion.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace

from openvlharness.agents.guided.figures import with_printed_figures
from openvlharness.agents.guided.image import OPPOSITE_SIDE, GuidedFinding, ToolSession
from openvlharness.agents.guided.query import Query
from openvlharness.agents.guided.routing import ROUTES, EmbeddingRouter, GuidedRoute, ask_for_routes
from openvlharness.agents.guided.video import VideoHandler
from openvlharness.agents.guided.video_query import NUMBER_VALUES, OPTION_LINE
from openvlharness.agents.output import extract_prediction
from openvlharness.agents.strategy import ConversationState, Strategy
from openvlharness.base.errors import UnavailableError
from openvlharness.base.files import load_prompt
from openvlharness.media.video import Video, sample_evenly
from openvlharness.models.types import (
    ImagePart,
    MessagePart,
    ModelReply,
    TruncatableText,
    warm_up_in_background,
)

FILLER_WORDS = frozenset("the a an at about and then it".split())
NEGATIONS = frozenset({"no", "not", "never", "none"})


def enforce_conclusion(
    reply: ModelReply, finding: GuidedFinding, dialogue: ConversationState, *, verbatim: bool
) -> ModelReply:
    """The conclusion itself, or the option that says it, if the reply lost it.

    Unless it has to be said `whole`, only a reply that contradicts it has lost it.
    """
    wanted, said = finding.conclusion, extract_prediction(reply.text)
    if not verbatim:
        wanted = wanted or finding.yes_or_no
        if not _contradicts(said, wanted):
            return reply
    lines = dialogue.messages[-1].text.lower().splitlines()
    if options := [match for line in lines if (match := OPTION_LINE.match(line))]:
        wanted = _matching_option(wanted, options)
        is_kept = _first_word(said) == wanted
    elif verbatim:  # a format has its own terms, and its own repair
        is_kept = bool(dialogue.question.format) or _states(said, wanted)
    else:  # a contradiction stands only where the bare conclusion would not fit the format
        is_kept = bool(dialogue.format_instruction)
    if is_kept or not wanted:
        return reply
    dialogue.context.note("conclusion", "The reply lost the conclusion, so that is the answer")
    return replace(reply, message=replace(reply.message, parts=(wanted,)), finish="stop")


def _contradicts(text: str, conclusion: str) -> bool:
    """By another number, or by the opposite word."""
    said = set(_content_words(text))
    if conclusion.isdecimal():
        return any(word[0].isdigit() for word in said - {conclusion})
    opposites = {**OPPOSITE_SIDE, "yes": "no", "no": "yes"}
    return any(
        opposites.get(word) in said and word not in said for word in _content_words(conclusion)
    )


def _matching_option(conclusion: str, options: list[re.Match[str]]) -> str:
    """Of the one option that agrees, if there is just one."""
    texts = {_first_word(option[0]): option.string[option.end() :] for option in options}
    fitting = [
        k for k, text in texts.items() if _states(text, conclusion) or _states(conclusion, text)
    ]
    return fitting[0] if conclusion and len(fitting) == 1 else ""


def _first_word(text: str) -> str:
    return next(iter(re.findall(r"\w+", text.upper())), "")


def _states(text: str, conclusion: str) -> bool:
    """All of its words, in their order, and not denied."""
    said, wanted = _content_words(text), _content_words(conclusion)
    rest = iter(said)
    return all(word in rest for word in wanted) and NEGATIONS & set(said) <= set(wanted)


def _content_words(text: str) -> list[str]:
    words = re.findall(r"\d+(?:\.\d+)?|[^\W\d]+", text.lower().replace("n't", " not"))
    return [str(NUMBER_VALUES.get(word, word)) for word in words if word not in FILLER_WORDS]


NO_EVIDENCE_NOTE = "No tool had evidence, so the model answers alone"


class GuidedStrategy(Strategy):
    name = "guided"
    routes_question = True

    def __init__(
        self, dialogue: ConversationState, prompt: str | None, router: EmbeddingRouter | None
    ) -> None:
        super().__init__(dialogue, prompt)
        self._router = router
        self._session = ToolSession(dialogue)
        self._videos: list[Video] = []
        self._last_question = ""  # the last question, in full

    def default_prompt(self) -> str:
        if self.state.profile.brief:
            return load_prompt("openvlharness.agents", "brief")
        return load_prompt(__package__, "reader")

    async def step(self) -> ModelReply:
        with warm_up_in_background(self.state.model, self.state.context):
            return await self._answer()

    async def _answer(self) -> ModelReply:
        dialogue, asked = self.state, self.state.messages[-1]
        text = self._last_question = Query.parse(self._last_question).expand_follow_up(asked.text)
        self._session.set_question(text)
        screening = await self._video_handler(text)
        findings: list[GuidedFinding] = []
        try:
            async with asyncio.timeout(dialogue.context.budget.tool_seconds_left):
                if screening and (from_tracks := await screening.gather()) is not None:
                    findings += from_tracks
                    if not findings:
                        dialogue.context.note("no_evidence", NO_EVIDENCE_NOTE)
                else:
                    await self._gather(findings, frames=screening is not None)
        except TimeoutError:
            dialogue.context.degrade("limit", "Reached the time cap; answering from what there is")

        parts: list[MessagePart] = (
            [*asked.parts] if text == asked.text else [*asked.image_parts, text]
        )
        is_blind = findings and findings[0].conclusive and not dialogue.profile.evidence_with_image
        if screening:
            if dialogue.profile.brief:
                text = screening.simplified_question(with_frames=not is_blind)
            parts = [*self._frames_to_show(), text]
        elif dialogue.profile.brief or len(asked.image_parts) > dialogue.profile.max_images:
            parts = [p for p in parts if not isinstance(p, ImagePart) or p in self._session.images]
        if not findings:
            return await dialogue.ask_once(self.prompt, parts)
        dialogue.context.note("evidence", "\n".join(finding.text for finding in findings))
        evidence: list[MessagePart] = []
        for finding in findings:
            evidence += [TruncatableText(finding.text), *finding.images]
        if is_blind:
            reply = await dialogue.ask_once(self.prompt, [*evidence, text], images=False)
            return enforce_conclusion(reply, findings[0], dialogue, verbatim=screening is not None)
        pictures = [part for part in parts if isinstance(part, ImagePart)]
        if len(pictures) > 1 and not screening:  # their order within the text may matter
            reply = await dialogue.ask_once(self.prompt, [*parts, *evidence])
        else:
            reply = await dialogue.ask_once(self.prompt, [*pictures, *evidence, text])
        transcript = "\n".join(finding.transcript for finding in findings)
        return with_printed_figures(reply, transcript, text, dialogue)

    async def _video_handler(self, text: str) -> VideoHandler | None:
        """If the latest media that were given include videos."""
        question, earlier = self.state.question, self._videos
        for parts in (*(turn.parts for turn in question.earlier), question.parts):
            if any(not isinstance(part, str) for part in parts):
                self._videos = [part for part in parts if isinstance(part, Video)]
        if not self._videos:
            return None
        screening = VideoHandler(self._session, self._videos, text)
        if self._videos != earlier:
            self.state.context.note("sampled_frames", screening.sampling_note)
        await screening.choose_frames()
        return screening

    def _frames_to_show(self) -> list[ImagePart]:
        """A tiny model reads a caption out as its answer."""
        pictures, profile = self._session.images, self.state.profile
        shown = [pictures[at] for at in sample_evenly(range(len(pictures)), profile.max_images)]
        return [replace(picture, caption="") for picture in shown] if profile.brief else shown

    async def _gather(self, findings: list[GuidedFinding], *, frames: bool) -> None:
        dialogue, bench = self.state, self._session
        routes = [
            route
            for route in ROUTES
            if route.min_images <= len(bench.images)
            and all(tool in dialogue.toolbox for tool in route.tools)
        ]
        if not bench.latest_images and _needs_image(bench.query):
            dialogue.context.degrade("no_picture", "No picture was given, so this may be a guess")
        if not routes:
            return
        if self._router and dialogue.profile.routing == "embeddings":
            findings += await self._first_finding(self._router, routes)
        else:
            asked = dialogue.messages[-1]
            parts: Sequence[MessagePart] = (
                [*self._frames_to_show(), asked.text] if frames else asked.parts
            )
            for choice in await ask_for_routes(dialogue, routes, parts):
                findings += filter(None, [await choice.route.handler(bench, choice.phrases)])
        if not findings:
            dialogue.context.note("no_evidence", NO_EVIDENCE_NOTE)

    async def _first_finding(
        self, router: EmbeddingRouter, routes: list[GuidedRoute]
    ) -> list[GuidedFinding]:
        """A model's choices add up, whereas these are alternatives."""
        context = self.state.context
        try:
            async with aclosing(router.rank(self._session.query, routes, context)) as choices:
                async for choice in choices:
                    if finding := await choice.route.handler(self._session, choice.phrases):
                        return [finding]
        except UnavailableError as error:
            context.degrade("router_unavailable", f"No tool could be chosen: {error}")
        return []


def _needs_image(wording: Query) -> bool:
    seeing = ((route, route.extract_phrases(wording)) for route in ROUTES if route.min_images)
    return any(phrases and route.is_certain(wording, phrases) for route, phrases in seeing)
