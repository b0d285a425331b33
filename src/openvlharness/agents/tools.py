"""The model picks the tools, by native tool calls."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, replace

from openvlharness.agents.dialogue import Dialogue, OutOfRoundsError, Strategy
from openvlharness.agents.prediction import prediction, tagged_answer
from openvlharness.base.errors import RejectedError
from openvlharness.base.packaged import prompt_text
from openvlharness.base.text import Json, counted
from openvlharness.models.messages import Excerpt, Message, Reply
from openvlharness.models.replies import read_text

EMPTY_REPLIES_BORNE = 2
IN_TAG = "inside <answer></answer>"
LAST_ROUND = f"This is your last turn. Give your best final answer now, {IN_TAG}."
GO_ON = f"You neither called a tool nor answered. Call one, or answer {IN_TAG}."


@dataclass(frozen=True)
class LoopSettings:
    max_rounds: int = 15
    tool_choice: str | Json = "auto"
    prompt_bundle: str | None = None


class ToolLoop(Strategy):
    name = "tools"

    def __init__(self, dialogue: Dialogue, prompt: str | None, settings: LoopSettings) -> None:
        self._settings = settings
        super().__init__(dialogue, prompt)
        self._history: list[Message] = []
        self._taken = 0  # how much of what was said is in the history
        self._update: str | None = None
        self._rounds = self._empty_replies = 0
        self._findings: list[str] = []
        self._draft: Reply | None = None  # an answer that came together with a call

    def default_prompt(self) -> str:
        bundle = self._settings.prompt_bundle or self.dialogue.profile.prompt_bundle
        pace = "calls_together" if self.dialogue.toolbox.parallel else "calls_singly"
        return "\n\n".join(prompt_text(__package__, name) for name in ("tools", pace, bundle))

    async def step(self) -> Reply | None:
        self._take_in_what_was_said()
        try:
            reply = await self._round()
        except RejectedError as error:
            if error.why != "too_long":
                raise
            reply = await self._ask_without_tools()
            self.dialogue.context.degrade("context_overflow", f"Answered without tools: {error}")
        if reply is not None:
            if self._wants_tag and prediction(reply.text) and tagged_answer(reply.text) is None:
                self.dialogue.context.degrade("untagged_answer", "The answer came without its tag")
            self._taken += 1  # the conversation adds the answer, which the history already has
            self._begin()
        return reply

    async def _round(self) -> Reply | None:
        context, limit = self.dialogue.context, self._settings.max_rounds
        if self._rounds == limit:
            return await self._force_answer(f"the limit of {counted(limit, 'round')}")
        if self._rounds and (cap := context.budget.exhausted):
            return await self._force_answer(cap)
        self._rounds += 1
        if self._rounds == limit:
            self._history.append(self._reminder(LAST_ROUND))
        try:
            async with asyncio.timeout(context.budget.working_seconds):
                reply = await self._ask(self._settings.tool_choice)
        except TimeoutError:
            return await self._force_answer(context.budget.exhausted or "the time cap")

        if reply.message.calls:
            self._draft = reply if tagged_answer(reply.text) else self._draft
            await self._run_calls(reply)
            return None
        if prediction(reply.text) or reply.finish == "refused":
            self._history.append(reply.message)
            return reply
        self._empty_replies += 1
        if self._empty_replies > EMPTY_REPLIES_BORNE:
            return self._draft or reply
        self._history += [reply.message] if reply.text else []
        self._history.append(self._reminder(GO_ON))
        return None

    async def _run_calls(self, reply: Reply) -> None:
        context = self.dialogue.context
        if reply.calls_in_text:
            context.note("call_in_text", "The model wrote its call as text; it was taken as a call")
        results = await self.dialogue.toolbox.run(reply.message.calls, context)
        self._history += [reply.message, *(result.message for result in results)]
        self._findings += [
            f"{call.name} {call.raw}\n{result.message.text}"
            for call, result in zip(reply.message.calls, results, strict=True)
            if result.error is None
        ]
        if any(result.error is None for result in results):
            self._send_update()

    async def _force_answer(self, limit: str) -> Reply:
        """A limit must not cost the answer, even with a server that ignores `tool_choice`."""
        self.dialogue.context.degrade("limit", f"Reached {limit}; asked for the best answer so far")
        self._history.append(self._reminder(LAST_ROUND))
        reply = await self._ask("none")
        if tagged_answer(reply.text) or (prediction(reply.text) and not reply.message.calls):
            said = Message("assistant", reply.message.parts)
            self._history.append(said if reply.message.calls else reply.message)
            return reply
        reply = self._draft or await self._ask_without_tools()
        if not prediction(reply.text) or (reply.message.calls and not tagged_answer(reply.text)):
            self._begin()
            raise OutOfRoundsError(f"reached {limit} without an answer")
        return reply

    async def _ask(self, tool_choice: str | Json) -> Reply:
        specs = self.dialogue.toolbox.specs(self.dialogue.context.box_format)
        return await self.dialogue.ask(
            self.prompt, self._history, tools=list(specs.values()), tool_choice=tool_choice
        )

    async def _ask_without_tools(self) -> Reply:
        """The question and the findings as plain text: the smallest request, and no way to call."""
        findings = [Excerpt("\n\n".join(["Tool results:", *self._findings]))] * bool(self._findings)
        parts = (*self.dialogue.said[-1].parts, *findings)
        prompt = prompt_text(__package__, "direct") if self._wants_tag else self.prompt
        reply = await self.dialogue.ask_once(prompt, parts)
        specs = list(self.dialogue.toolbox.specs(self.dialogue.context.box_format).values())
        if calls := read_text(reply.text, specs).calls:  # even now, it may write one out
            reply = replace(reply, message=replace(reply.message, calls=calls))
        self._history.append(Message("assistant", (prediction(reply.text) or "No answer.",)))
        return reply

    @property
    def _wants_tag(self) -> bool:
        """A role's prompt or a task's format may ask for another form of answer."""
        dialogue = self.dialogue
        asked = (self.prompt, dialogue.system, *dialogue.format_instruction)
        return any("<answer>" in text for text in asked)

    def _reminder(self, text: str) -> Message:
        other_form = text.replace(IN_TAG, "in the form that you were asked for")
        return Message("user", (text if self._wants_tag else other_form,))

    def _begin(self) -> None:
        self._rounds, self._empty_replies, self._findings, self._draft = 0, 0, [], None

    def _take_in_what_was_said(self) -> None:
        if new := self.dialogue.said[self._taken :]:
            self._taken += len(new)
            self._history += map(self._framed, new)
            if any(message.purpose == "question" for message in new):
                self._begin()
            self._send_update()

    def _framed(self, message: Message) -> Message:
        if message.purpose != "question":
            return message
        parts = list(message.parts)
        if (
            first := next((i for i, p in enumerate(parts) if isinstance(p, str)), None)
        ) is not None:
            parts[first] = f"Question: {parts[first]}"
        return replace(message, parts=(*parts, *self.dialogue.format_instruction))

    def _send_update(self) -> None:
        if self.dialogue.question.toolkit and self.dialogue.context.memory.is_empty:
            return  # a task's own tools have no use for the list
        if self.dialogue.toolbox and (update := self.dialogue.context.memory.update(self._update)):
            self._update = update
            self._history.append(Message("user", (update,), purpose="update"))
