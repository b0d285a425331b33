"""The loop that every strategy shares: take messages, step until there is a reply, judge it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any, Self

from openvlharness.agents.answer import Answer
from openvlharness.agents.conform import AmbiguousDateError, is_blank, with_floats
from openvlharness.agents.dialogue import Dialogue, OutOfRoundsError, Strategy
from openvlharness.agents.form import Form
from openvlharness.agents.free_object import fill_free_object, is_free_object
from openvlharness.agents.intake import reword, take_in
from openvlharness.agents.prediction import prediction, tagged_answer
from openvlharness.agents.question import (
    AnswerFormat,
    FormatError,
    Question,
    Turn,
    Workspace,
    artefact_is_answer,
)
from openvlharness.agents.typed import JsonFormat
from openvlharness.base.errors import InputError, RejectedError, UnavailableError
from openvlharness.base.json_text import to_json
from openvlharness.base.packaged import prompt_text
from openvlharness.media.video.clip import Video, VideoSettings
from openvlharness.models.messages import Message, Reply
from openvlharness.trajectory.events import Answered, Status

TOO_LATE = "the model gave no answer within the time cap"
WRONG_FORM = "the answer's form is wrong"
NOTHING_MADE = "the question's tools finished with nothing to hand in"

Chooser = Callable[[Dialogue, RejectedError | None], Strategy]
"""Picks a strategy once the profile is known, and again if the server refuses tools."""


class Conversation:
    """Questions and follow-ups over one memory. Close it to release what they opened.

    A team turns `repairs` off for a member whose reply need not hold the answer, and sets
    `answer_part` to leave a member's report out of what the format reads.
    """

    def __init__(self, dialogue: Dialogue, choose: Chooser, video: VideoSettings) -> None:
        self.repairs = True
        self.answer_part: Callable[[str], str] = str
        self._dialogue = dialogue
        self._choose = choose
        self._video = video
        self._own_tools = dialogue.toolbox
        self._strategy: Strategy | None = None
        self._opened = AsyncExitStack()
        self._workspace: Workspace | None = None
        self._first_event: int | None = None  # None between an answer and the next message
        self._started = 0.0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._opened.aclose()

    def add(self, *messages: Question | Turn) -> None:
        dialogue = self._dialogue
        if self._first_event is None:
            self._first_event, self._started = len(dialogue.context.trajectory), time.monotonic()
        for message in messages:
            take_in(message, dialogue, self._video)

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
            async with asyncio.timeout(self._dialogue.context.budget.seconds_to_give_up):
                return await self._round()
        except (TimeoutError, OutOfRoundsError) as error:
            cause = TOO_LATE if isinstance(error, TimeoutError) else str(error)
            return await self._hand_in() or await self._end("limit", error=cause)
        except RejectedError as error:
            return await self._end("rejected", error=str(error))
        except UnavailableError as error:
            return await self._end("unavailable", error=str(error))

    async def _prepare(self) -> None:
        dialogue = self._dialogue
        if self._workspace is None and (toolkit := dialogue.question.toolkit):
            self._workspace = await self._opened.enter_async_context(toolkit.open(dialogue.context))
            dialogue.toolbox = dialogue.toolbox.extended(self._workspace.tools)
        if self._strategy is None:
            dialogue.profile = await dialogue.model.profile(dialogue.context)
            dialogue.context = replace(dialogue.context, box_format=dialogue.profile.box_format)
            self._strategy = self._choose(dialogue, None)
            self._opened.push_async_callback(self._strategy.close)
            self._note_idle_tools(self._strategy.name)
        if self._strategy.name != "tools" and dialogue.question.as_text:
            reword(dialogue.question.as_text, dialogue, self._video)
            self._workspace, dialogue.toolbox = None, self._own_tools

    def _note_idle_tools(self, strategy: str) -> None:
        """Under `direct` that is the point, and a question that is reworded needs none."""
        tools, dialogue = self._workspace.tools if self._workspace else (), self._dialogue
        if tools and strategy == "guided" and not dialogue.question.as_text:
            cause = "The task's own tools go unused, since the guided strategy cannot call them"
            dialogue.context.degrade("tools_unused", cause)

    async def _round(self) -> Answer | None:
        answer_format, profile = self._dialogue.question.format, self._dialogue.profile
        writes_json = profile.writes_json or profile.calls_tools  # a call is JSON
        if isinstance(answer_format, JsonFormat) and not writes_json:
            return await self._answer_by_form(answer_format)
        if (reply := await self._advance()) is not None:
            return await self._judge(reply)
        if getattr(self._workspace, "finished", False):
            return await self._hand_in() or await self._end("no_answer", error=NOTHING_MADE)
        return None

    async def _advance(self) -> Reply | None:
        assert self._strategy is not None
        try:
            return await self._strategy.step()
        except RejectedError as error:
            if error.why != "tools_refused" or self._strategy.name != "tools":
                raise
            self._strategy = self._choose(self._dialogue, error)
            return None

    async def _judge(self, reply: Reply) -> Answer:
        text = self._prediction(reply)
        if reply.finish == "refused":
            return await self._end("rejected", error=f"the model refused: {text or 'no reason'}")
        if answer := await self._hand_in(text):
            return answer
        cut = "the reply was cut off at max_tokens"
        if not text:
            cause = f"{cut}; raise it" if reply.finish == "length" else "the model gave no answer"
            return await self._end("no_answer", error=cause)
        if reply.finish == "length":
            self._dialogue.context.degrade("cut_off", cut.capitalize())
        if (answer_format := self._dialogue.question.format) is None:
            return await self._end("answered", text)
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
            return await self._end("no_answer", text, error=f"{WRONG_FORM}: {error}")
        return await self._end("answered", text, value)

    def _extract(self, answer_format: AnswerFormat, text: str) -> Any:
        """A model that calls tools but writes no JSON may give a single value as a sentence."""
        if isinstance(answer_format, JsonFormat) and not self._dialogue.profile.writes_json:
            return answer_format.extract_plain(text, self._dialogue.question.text)
        return answer_format.extract(text)

    async def _hand_in(self, text: str = "") -> Answer | None:
        """The toolkit's artefact as the answer, where it is meant as one and there is one."""
        question = self._dialogue.question
        if not (self._workspace and artefact_is_answer(question)):
            return None
        if not (artefact := await self._workspace.artefact()):
            return None
        try:
            value = question.format.extract(artefact) if question.format else None
        except FormatError as error:
            return await self._end("no_answer", artefact, error=f"{WRONG_FORM}: {error}")
        return await self._end("answered", text or artefact, value)

    async def _repair(self, reply: Reply, error: FormatError) -> str:
        """The reply had the facts, so the images and the tool traffic need not be sent again."""
        dialogue = self._dialogue
        dialogue.context.note("repair", f"Asked for the answer again: {error}")
        if isinstance(error, AmbiguousDateError):
            dialogue.context.degrade("ambiguous_date", f"The model was left to choose: {error}")
        messages = [
            Message("user", (dialogue.said[-1].text or "(a picture)",), purpose="question"),
            Message("assistant", (reply.text,)),
            Message(
                "user", (f"That answer cannot be used: {error}.", *dialogue.format_instruction)
            ),
        ]
        prompt = prompt_text(__package__, "direct")
        return self._prediction(await dialogue.ask(prompt, messages, role="repair"))

    async def _answer_by_form(self, answer_format: JsonFormat) -> Answer:
        dialogue, schema = self._dialogue, answer_format.schema
        form = None if is_free_object(schema) else Form(schema)
        question, said = dialogue.question, dialogue.said[-1]
        videos = [part for part in question.parts if isinstance(part, Video)]

        async def ask(text: str) -> str:
            dialogue.question = Question((*videos, text))
            dialogue.said[-1] = replace(said, parts=(*said.pictures, text))
            while (reply := await self._advance()) is None:
                pass
            return self._prediction(reply)

        try:
            if form:
                data = await form.fill(question.text, ask)
            else:
                data = await fill_free_object(question.text, dialogue.system, ask)
        finally:
            dialogue.question, dialogue.said[-1] = question, said
        if not form and not data:
            return await self._end("no_answer", error="the model gave no answer")
        unread = form.unread if form else []
        try:
            if unread and is_blank(data):
                raise FormatError(unread[0])
            value = answer_format.validated(data)
        except FormatError as error:
            cause = "; ".join(unread) if unread else error
            text = to_json(with_floats(data)).decode()
            return await self._end("no_answer", text, error=f"{WRONG_FORM}: {cause}")
        for problem in unread:
            dialogue.context.degrade("field_unread", f"A field was left empty: {problem}")
        return await self._end("answered", value=value)

    def _prediction(self, reply: Reply) -> str:
        if reply.message.calls:  # what goes with a call, such as "Let me look", is no answer
            return tagged_answer(reply.text) or ""
        text: str = getattr(self._dialogue.question.format, "prediction", prediction)(reply.text)
        is_fragment = self._dialogue.profile.brief and ". " not in text
        return text.removesuffix(".") if is_fragment else text  # "2." is meant as "2"

    async def _end(
        self, status: Status, text: str = "", value: Any = None, error: str | None = None
    ) -> Answer:
        dialogue, context, stored = self._dialogue, self._dialogue.context, None
        if status == "answered" and isinstance(dialogue.question.format, JsonFormat):
            stored = dialogue.question.format.as_json(value)
            text = to_json(stored).decode()
        artefact = await self._workspace.artefact() if self._workspace else None
        seconds = time.monotonic() - self._started
        strategy = self._strategy.name if self._strategy else ""
        termination = self._strategy.termination if self._strategy else None
        context.record(Answered(status, text, seconds, strategy, stored, error, termination))
        events = tuple(context.trajectory.since(self._first_event or 0, context.member))
        dialogue.said.append(Message("assistant", (text or "I have no answer.",)))
        self._first_event = None
        exchange, dialogue.last = dialogue.last, None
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
