"""The `tools` strategy: a ReAct-style loop in which the model makes native tool calls."""

from __future__ import annotations

import asyncio
from dataclasses import replace

from openvlharness.agents.instructions import instructions, tool_method
from openvlharness.agents.output import extract_prediction, extract_tagged_answer
from openvlharness.agents.overview import outline_long_documents, reduce_images
from openvlharness.agents.settings import AgentSection
from openvlharness.agents.strategy import (
    ConversationState,
    DirectStrategy,
    OutOfRoundsError,
    Strategy,
)
from openvlharness.base.errors import RejectedError
from openvlharness.base.files import load_prompt
from openvlharness.base.text import Json, pluralize
from openvlharness.models.reply_parsing import parse_reply_text
from openvlharness.models.types import ChatMessage, ModelReply, ToolSpec, TruncatableText
from openvlharness.tools.zoom import ZoomInTool

MAX_EMPTY_REPLIES = 2
ANSWER_TAG_HINT = "inside <answer></answer>"
LAST_ROUND_PROMPT = f"This is your last turn. Give your best final answer now, {ANSWER_TAG_HINT}."
CONTINUE_PROMPT = f"You neither called a tool nor answered. Call one, or answer {ANSWER_TAG_HINT}."
UNAVAILABLE_NOTE = "{name} cannot run here, and is withdrawn. That says nothing about the answer."


class ToolCallingStrategy(Strategy):
    """The strategy in which the model calls tools, round after round, until it answers."""

    name = "tools"
    calls_tools = True
    keeps_history = True

    def __init__(
        self, state: ConversationState, prompt: str | None, settings: AgentSection
    ) -> None:
        self._settings = settings
        super().__init__(state, prompt)
        self._history: list[ChatMessage] = []
        self._synced_messages = 0  # how many of `state.messages` are in the history
        self._last_environment_update: str | None = None
        self._rounds = self._empty_replies = 0
        self._tool_results: list[str] = []
        self._draft: ModelReply | None = None  # an answer that came together with a call
        self._failed_tools: set[str] = set()  # they cannot run here
        self._toolbox = state.toolbox  # the tools on offer
        self._question = state.messages[-1:]  # as the model was sent it

    def default_prompt(self) -> str:
        state, texts = self.state, instructions()
        if not state.paper_prompts:
            return (
                tool_method(state.agent_toolbox)
                if state.agent_toolbox
                else texts["method"]["direct"]
            )
        calls = texts["rules"]["together" if state.toolbox.parallel else "singly"]
        ending = (
            texts["reply"]["v8_instruct"] if self._thinks else load_prompt(__package__, "openai_v1")
        )
        return "\n\n".join((load_prompt(__package__, "paper_tools"), calls, ending))

    @property
    def _thinks(self) -> bool:
        return (self._settings.prompt_bundle or self.state.profile.prompt_bundle) == "v8_instruct"

    @property
    def _system(self) -> str:
        state, rules = self.state, list[str]()
        if state.toolbox:
            rules += ["updates", "failures"] if state.agent_toolbox else []
            rules += ["calls"] if state.toolbox.parallel else ["calls", "singly"]
            rules += ["together"] if state.toolbox.parallel and not state.context.member else []
        replies = ["v8_instruct", "tag"] if self._thinks else ["tag"]
        if state.paper_prompts or self.prompt != self.default_prompt():
            return self.system_prompt(rules, replies)
        # The default speaks only of the tools that the inputs give a use for.
        usable = state.agent_toolbox.without(state.toolbox.inapplicable(state.context.memory))
        method = tool_method(usable) if usable else self.prompt
        return self.system_prompt(rules, replies).replace(self.prompt, method, 1)

    async def step(self) -> ModelReply | None:
        await self._sync_messages()
        try:
            reply = await self._run_round()
        except RejectedError as error:
            if error.reason != "too_long":
                raise
            reply = await self._ask_without_tools()
            self.state.context.degrade("context_overflow", f"Answered without tools: {error}")
        if reply is not None:
            is_untagged = extract_tagged_answer(reply.text) is None
            if self._expects_answer_tag and is_untagged and extract_prediction(reply.text):
                self.state.context.degrade("untagged_answer", "The answer came without its tag")
            # The conversation will append the answer, which the history already has.
            self._synced_messages += 1
            self._reset()
        return reply

    async def _run_round(self) -> ModelReply | None:
        context, limit = self.state.context, self._settings.max_iterations
        if self._rounds == limit:
            return await self._force_answer(f"the limit of {pluralize(limit, 'round')}")
        if self._rounds and (budget_limit := context.budget.limit_reached):
            return await self._force_answer(budget_limit)
        self._rounds += 1
        if self._rounds == limit:
            self._history.append(self._reminder(LAST_ROUND_PROMPT))
        try:
            async with asyncio.timeout(context.budget.tool_seconds_left):
                reply = await self._ask(self._settings.tool_choice)
        except TimeoutError:
            return await self._force_answer(context.budget.limit_reached or "the time cap")

        if reply.message.calls:
            self._draft = reply if extract_tagged_answer(reply.text) else self._draft
            await self._run_calls(reply)
            return None
        if extract_prediction(reply.text) or reply.finish == "refused":
            self._history.append(reply.message)
            return reply
        self._empty_replies += 1
        if self._empty_replies > MAX_EMPTY_REPLIES:
            return self._draft or reply
        self._history += [reply.message] if reply.text else []
        self._history.append(self._reminder(CONTINUE_PROMPT))
        return None

    async def _ask(self, tool_choice: str | Json) -> ModelReply:
        return await self.state.ask(
            self._system,
            self._history,
            tools=self._tools,
            tool_choice=tool_choice,
            multi_turn=not self.state.paper_prompts,
            stream=True,
        )

    async def _run_calls(self, reply: ModelReply) -> None:
        context = self.state.context
        if reply.calls_in_text:
            context.note("call_in_text", "The model wrote its call as text; it was taken as a call")
        results = await self.state.toolbox.run(reply.message.calls, context)
        self._history.append(reply.message)
        for call, result in zip(reply.message.calls, results, strict=True):
            message = self._reduce(result.message)
            if result.error and result.error.details.get("permanent") and self._withdraw(call.name):
                message = replace(message, parts=(UNAVAILABLE_NOTE.format(name=call.name),))
            self._history.append(message)
        self._tool_results += [
            f"{call.name} {call.raw}\n{result.message.text}"
            for call, result in zip(reply.message.calls, results, strict=True)
            if result.error is None
        ]
        if any(result.error is None for result in results):
            self._add_environment_update()

    def _withdraw(self, name: str) -> bool:
        """Stop offering a tool that cannot run. The last one stays: APIs need one beside calls."""
        if self.state.paper_prompts or not (rest := self._toolbox.without({name})):
            return False
        self._failed_tools.add(name)
        self._toolbox = rest
        return True

    def _reduce(self, message: ChatMessage) -> ChatMessage:
        pixels = self._settings.overview_pixels
        can_zoom = ZoomInTool.name in self.state.toolbox
        return reduce_images(message, pixels) if pixels and can_zoom else message

    async def _force_answer(self, limit: str) -> ModelReply:
        """Ask for the best answer so far, after a round, token or time limit was reached.

        Some servers ignore `tool_choice="none"`, so the fallback is a request with no tools.
        """
        self.state.context.degrade("limit", f"Reached {limit}; asked for the best answer so far")
        self._history.append(self._reminder(LAST_ROUND_PROMPT))
        reply = await self._ask("none")
        if _has_answer(reply):
            without_calls = ChatMessage("assistant", reply.message.parts)
            self._history.append(without_calls if reply.message.calls else reply.message)
            return reply
        reply = self._draft or await self._ask_without_tools()
        if not _has_answer(reply):
            self._reset()
            raise OutOfRoundsError(f"reached {limit} without an answer")
        return reply

    @property
    def _tools(self) -> list[ToolSpec]:
        return list(self._toolbox.specs(self.state.context.box_format).values())

    async def _ask_without_tools(self) -> ModelReply:
        """Send only the question and the tool results as text, which is the smallest request."""
        parts = [part for message in self._question for part in message.parts]
        if self._tool_results:
            parts.append(TruncatableText("\n\n".join(["Tool results:", *self._tool_results])))
        own_prompt = None if self.prompt == self.default_prompt() else self.prompt
        reply = await DirectStrategy(self.state, own_prompt).answer(parts, stream=False)
        if calls := parse_reply_text(reply.text, self._tools).calls:  # a call written as text
            reply = replace(reply, message=replace(reply.message, calls=calls))
        answer = extract_prediction(reply.text) or "No answer."
        self._history.append(ChatMessage("assistant", (answer,)))
        return reply

    @property
    def _expects_answer_tag(self) -> bool:
        """Whether the model was asked for an `<answer>` tag. Some team members are not."""
        state = self.state
        texts = (state.system, *state.format_instruction)
        return not state.context.member or any("<answer>" in text for text in texts)

    def _reminder(self, text: str) -> ChatMessage:
        other_form = text.replace(ANSWER_TAG_HINT, "in the form that you were asked for")
        return ChatMessage("user", (text if self._expects_answer_tag else other_form,))

    def _reset(self) -> None:
        self._rounds, self._empty_replies, self._tool_results, self._draft = 0, 0, [], None

    async def _sync_messages(self) -> None:
        """Copy the conversation's new messages into the history that the model is sent."""
        if new := self.state.messages[self._synced_messages :]:
            self._synced_messages += len(new)
            state = self.state
            if not state.paper_prompts:
                unusable = state.toolbox.inapplicable(state.context.memory) | self._failed_tools
                self._toolbox = state.toolbox.without(unusable)
            for message in new:
                sent = self._format_question(message)
                if self._settings.overview_pixels:
                    sent = await outline_long_documents(sent, state)
                self._history.append(self._reduce(sent))
                if message.purpose == "question":
                    is_whole = len(sent.image_parts) == len(message.image_parts)
                    self._question = [self._reduce(message if is_whole else sent)]
            if any(message.purpose == "question" for message in new):
                self._reset()
            self._add_environment_update()

    def _format_question(self, message: ChatMessage) -> ChatMessage:
        if message.purpose != "question":
            return message
        parts = list(message.parts)
        first = next((i for i, part in enumerate(parts) if isinstance(part, str)), None)
        if first is not None:
            parts[first] = f"Question: {parts[first]}"
        return replace(message, parts=(*parts, *self.state.format_instruction))

    def _add_environment_update(self) -> None:
        """Tell the model which images, values and pages are in memory, if an update is due."""
        memory = self.state.context.memory
        if not self.state.toolbox or (self.state.question.toolkit and memory.is_empty):
            return  # a task's own tools do not use the memory
        if update := memory.environment_update(
            self._last_environment_update, self.state.context.box_format
        ):
            self._last_environment_update = update
            self._history.append(ChatMessage("user", (update,), purpose="update"))


def _has_answer(reply: ModelReply) -> bool:
    """Return whether a reply answers. Beside a tool call, only a tagged answer counts."""
    extract = extract_tagged_answer if reply.message.calls else extract_prediction
    return bool(extract(reply.text))
