"""The loop that every strategy shares: take messages, step until there is a reply, judge it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any, Self

from openvlharness.agents.conform import AmbiguousDateError, is_blank, with_floats
from openvlharness.agents.field_values import FieldByFieldOutput, fill_free_object, is_free_object
from openvlharness.agents.output import JsonFormat, extract_prediction, extract_tagged_answer
from openvlharness.agents.strategy import (
    ConversationState,
    OutOfRoundsError,
    Strategy,
    add_message,
    replace_question,
)
from openvlharness.agents.types import (
    Answer,
    AnswerFormat,
    ConversationTurn,
    FormatError,
    Question,
    TaskWorkspace,
    artefact_is_answer,
)
from openvlharness.base.errors import InputError, RejectedError, UnavailableError
from openvlharness.base.files import load_prompt
from openvlharness.base.text import to_json
from openvlharness.media.video import Video
from openvlharness.media.video_settings import VideoSettings
from openvlharness.models.types import ChatMessage, ModelReply
from openvlharness.trajectory.events import AnswerStatus, QuestionAnswered

TIMEOUT_MESSAGE = "the model gave no answer within the time cap"
FORMAT_ERROR_MESSAGE = "the answer's form is wrong"
NO_ARTIFACT_MESSAGE = "the question's tools finished with nothing to hand in"

StrategyFactory = Callable[[ConversationState, RejectedError | None], Strategy]
"""Picks a strategy once the profile is known, and again if the server refuses tools."""


class Conversation:
    """Questions and follow-ups over one memory. Close it to release what they opened.

    A team turns `repairs` off for a member whose reply need not hold the answer, and sets
    `answer_part` to leave a member's report out of what the format reads.
    """

    def __init__(
        self, dialogue: ConversationState, create_strategy: StrategyFactory, video: VideoSettings
    ) -> None:
        self.repairs = True
        self.answer_part: Callable[[str], str] = str
        self._state = dialogue
        self._create_strategy = create_strategy
        self._video = video
        self._agent_toolbox = dialogue.toolbox
        self._strategy: Strategy | None = None
        self._exit_stack = AsyncExitStack()
        self._workspace: TaskWorkspace | None = None
        self._first_event: int | None = None  # None between an answer and the next message
        self._started = 0.0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._exit_stack.aclose()

    def add(self, *messages: Question | ConversationTurn) -> None:
        dialogue = self._state
        if self._first_event is None:
            self._first_event, self._started = len(dialogue.context.trajectory), time.monotonic()
        for message in messages:
            add_message(message, dialogue, self._video)

    async def run(self) -> Answer:
        while (answer := await self.step()) is None:
            pass
        return answer

    async def step(self) -> Answer | None:
        """One round of the strategy. The answer, if that round ended the question."""
        if self._first_event is None:
            raise InputError("there is nothing to answer; add a question first")
        try:
            await self._prepare()
            async with asyncio.timeout(self._state.context.budget.seconds_to_deadline):
                return await self._run_round()
        except (TimeoutError, OutOfRoundsError) as error:
            cause = TIMEOUT_MESSAGE if isinstance(error, TimeoutError) else str(error)
            return await self._submit_artifact() or await self._finish("limit", error=cause)
        except RejectedError as error:
            return await self._finish("rejected", error=str(error))
        except UnavailableError as error:
            return await self._finish("unavailable", error=str(error))

    async def _prepare(self) -> None:
        dialogue = self._state
        if self._workspace is None and (toolkit := dialogue.question.toolkit):
            self._workspace = await self._exit_stack.enter_async_context(
                toolkit.open(dialogue.context)
            )
            dialogue.toolbox = dialogue.toolbox.with_tools(self._workspace.tools)
        if self._strategy is None:
            dialogue.profile = await dialogue.model.profile(dialogue.context)
            dialogue.context = replace(dialogue.context, box_format=dialogue.profile.box_format)
            self._strategy = self._create_strategy(dialogue, None)
            self._exit_stack.push_async_callback(self._strategy.close)
            self._warn_unused_tools(self._strategy.name)
        if self._strategy.name != "tools" and dialogue.question.as_text:
            replace_question(dialogue.question.as_text, dialogue, self._video)
            self._workspace, dialogue.toolbox = None, self._agent_toolbox

    def _warn_unused_tools(self, strategy: str) -> None:
        """Under `direct` that is the point, and a question that is reworded needs none."""
        tools, dialogue = self._workspace.tools if self._workspace else (), self._state
        if tools and strategy == "guided" and not dialogue.question.as_text:
            cause = "The task's own tools go unused, since the guided strategy cannot call them"
            dialogue.context.degrade("tools_unused", cause)

    async def _run_round(self) -> Answer | None:
        answer_format, profile = self._state.question.format, self._state.profile
        writes_json = profile.writes_json or profile.calls_tools  # a call is JSON
        if isinstance(answer_format, JsonFormat) and not writes_json:
            return await self._answer_field_by_field(answer_format)
        if (reply := await self._step_strategy()) is not None:
            return await self.finalize(reply)
        if getattr(self._workspace, "finished", False):
            return await self._submit_artifact() or await self._finish(
                "no_answer", error=NO_ARTIFACT_MESSAGE
            )
        return None

    async def _step_strategy(self) -> ModelReply | None:
        assert self._strategy is not None
        try:
            return await self._strategy.step()
        except RejectedError as error:
            if error.reason != "tools_refused" or self._strategy.name != "tools":
                raise
            self._strategy = self._create_strategy(self._state, error)
            return None

    async def finalize(self, reply: ModelReply) -> Answer:
        text = self._extract_prediction(reply)
        if reply.finish == "refused":
            return await self._finish("rejected", error=f"the model refused: {text or 'no reason'}")
        if answer := await self._submit_artifact(text):
            return answer
        cut = "the reply was cut off at max_tokens"
        if not text:
            cause = f"{cut}; raise it" if reply.finish == "length" else "the model gave no answer"
            return await self._finish("no_answer", error=cause)
        if reply.finish == "length":
            self._state.context.degrade("cut_off", cut.capitalize())
        if (answer_format := self._state.question.format) is None:
            return await self._finish("answered", text)
        text = self.answer_part(text)
        try:
            try:
                value = self._extract(answer_format, text)
            except FormatError as error:
                if not self.repairs:
                    raise
                text = self.answer_part(await self._repair(reply, error))
                value = self._extract(answer_format, text)
        except FormatError as error:
            return await self._finish("no_answer", text, error=f"{FORMAT_ERROR_MESSAGE}: {error}")
        return await self._finish("answered", text, value)

    def _extract(self, answer_format: AnswerFormat, text: str) -> Any:
        """A model that calls tools but writes no JSON may give a single value as a sentence."""
        if isinstance(answer_format, JsonFormat) and not self._state.profile.writes_json:
            return answer_format.extract_plain(text, self._state.question.text)
        return answer_format.extract(text)

    async def _submit_artifact(self, text: str = "") -> Answer | None:
        """The toolkit's artefact as the answer, where it is meant as one and there is one."""
        question = self._state.question
        if not (self._workspace and artefact_is_answer(question)):
            return None
        if not (artefact := await self._workspace.artefact()):
            return None
        try:
            value = question.format.extract(artefact) if question.format else None
        except FormatError as error:
            return await self._finish(
                "no_answer", artefact, error=f"{FORMAT_ERROR_MESSAGE}: {error}"
            )
        return await self._finish("answered", text or artefact, value)

    async def _repair(self, reply: ModelReply, error: FormatError) -> str:
        """The reply had the facts, so the images and the tool traffic need not be sent again."""
        dialogue = self._state
        dialogue.context.note("repair", f"Asked for the answer again: {error}")
        if isinstance(error, AmbiguousDateError):
            dialogue.context.degrade("ambiguous_date", f"The model was left to choose: {error}")
        messages = [
            ChatMessage("user", (dialogue.messages[-1].text or "(a picture)",), purpose="question"),
            ChatMessage("assistant", (reply.text,)),
            ChatMessage(
                "user", (f"That answer cannot be used: {error}.", *dialogue.format_instruction)
            ),
        ]
        prompt = load_prompt(__package__, "direct")
        return self._extract_prediction(await dialogue.ask(prompt, messages, role="repair"))

    async def _answer_field_by_field(self, answer_format: JsonFormat) -> Answer:
        dialogue, schema = self._state, answer_format.schema
        form = None if is_free_object(schema) else FieldByFieldOutput(schema)
        question, said = dialogue.question, dialogue.messages[-1]
        videos = [part for part in question.parts if isinstance(part, Video)]

        async def ask(text: str) -> str:
            dialogue.question = Question((*videos, text))
            dialogue.messages[-1] = replace(said, parts=(*said.image_parts, text))
            while (reply := await self._step_strategy()) is None:
                pass
            return self._extract_prediction(reply)

        try:
            if form:
                data = await form.fill(question.text, ask)
            else:
                data = await fill_free_object(question.text, dialogue.system, ask)
        finally:
            dialogue.question, dialogue.messages[-1] = question, said
        if not form and not data:
            return await self._finish("no_answer", error="the model gave no answer")
        unread = form.unread if form else []
        try:
            if unread and is_blank(data):
                raise FormatError(unread[0])
            value = answer_format.validate(data)
        except FormatError as error:
            cause = "; ".join(unread) if unread else error
            text = to_json(with_floats(data)).decode()
            return await self._finish("no_answer", text, error=f"{FORMAT_ERROR_MESSAGE}: {cause}")
        for problem in unread:
            dialogue.context.degrade("field_unread", f"A field was left empty: {problem}")
        return await self._finish("answered", value=value)

    def _extract_prediction(self, reply: ModelReply) -> str:
        if reply.message.calls:  # what goes with a call, such as "Let me look", is no answer
            return extract_tagged_answer(reply.text) or ""
        text: str = getattr(self._state.question.format, "prediction", extract_prediction)(
            reply.text
        )
        is_fragment = self._state.profile.brief and ". " not in text
        return text.removesuffix(".") if is_fragment else text  # "2." is meant as "2"

    async def _finish(
        self, status: AnswerStatus, text: str = "", value: Any = None, error: str | None = None
    ) -> Answer:
        dialogue, context, stored = self._state, self._state.context, None
        if status == "answered" and isinstance(dialogue.question.format, JsonFormat):
            stored = dialogue.question.format.as_json(value)
            text = to_json(stored).decode()
        artefact = await self._workspace.artefact() if self._workspace else None
        seconds = time.monotonic() - self._started
        strategy = self._strategy.name if self._strategy else ""
        termination = self._strategy.termination if self._strategy else None
        context.record(
            QuestionAnswered(status, text, seconds, strategy, stored, error, termination)
        )
        events = tuple(context.trajectory.since(self._first_event or 0, context.member))
        dialogue.messages.append(ChatMessage("assistant", (text or "I have no answer.",)))
        self._first_event = None
        exchange, dialogue.last_exchange = dialogue.last_exchange, None
        return Answer(
            status=status,
            text=text,
            value=value,
            error=error,
            artefact=artefact,
            member=context.member,
            seconds=seconds,
            trajectory=context.trajectory,
            events=events,
            exchange=exchange,
            termination_reason=termination,
        )
