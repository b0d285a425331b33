"""The agent loop that all strategies share: add messages, then step until there is an answer."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Self

from openvlharness.agents.output import AnswerBuilder, QuestionStart, finalize
from openvlharness.agents.strategy import ConversationState, OutOfRoundsError, Strategy
from openvlharness.agents.types import Answer, ConversationTurn, Question
from openvlharness.base.errors import InputError, RejectedError, UnavailableError


class Conversation:
    """A question and its follow-ups over one memory. Close it to release kernels and toolkits.

    Args:
        state: The model, tools, context and messages.
        create_strategy: Called once the model's profile is known, and again with the error if
            the server rejects tool calls.
        repair: Whether a reply in the wrong format gets one retry.
        answer_part: Selects the part of a reply that the answer format parses.
    """

    def __init__(
        self,
        state: ConversationState,
        create_strategy: Callable[[ConversationState, RejectedError | None], Strategy],
        *,
        repair: bool,
        answer_part: Callable[[str], str],
    ) -> None:
        self._state = state
        self._create_strategy = create_strategy
        self._output = AnswerBuilder(state, repair, answer_part)
        self._strategy: Strategy | None = None
        self._start: QuestionStart | None = None  # None between an answer and the next message
        self._exit_stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._exit_stack.aclose()

    def add(self, *messages: Question | ConversationTurn) -> None:
        self._start = self._start or QuestionStart.now(self._state.context)
        for message in messages:
            self._state.add_message(message)

    async def run(self) -> Answer:
        """Run the agent loop until the latest question has an answer."""
        while (answer := await self.step()) is None:
            pass
        return answer

    async def step(self) -> Answer | None:
        """Run one round of the strategy. Return the answer if the round ended the question."""
        if self._start is None:
            raise InputError("there is nothing to answer; add a question first")
        try:
            strategy = await self._prepare()
            async with asyncio.timeout(self._state.context.budget.seconds_to_deadline):
                answer = await self._run_round(strategy)
        except (TimeoutError, OutOfRoundsError) as error:
            answer = await self._output.at_limit(error)
        except RejectedError as error:
            answer = Answer("rejected", error=str(error))
        except UnavailableError as error:
            answer = Answer("unavailable", error=str(error))
        return await self._finish(answer, self._start) if answer else None

    async def _run_round(self, strategy: Strategy) -> Answer | None:
        if answer := await self._output.from_field_questions(strategy):
            return answer
        try:
            reply = await strategy.step()
        except RejectedError as error:
            if error.reason != "tools_refused" or not strategy.calls_tools:
                raise
            self._strategy, reply = self._create_strategy(self._state, error), None
        if reply is None:
            return await self._output.from_finished_workspace()
        return await self._output.verify(await self._output.from_reply(reply), strategy)

    async def _prepare(self) -> Strategy:
        state = self._state
        await state.open_toolkit(self._exit_stack)
        if self._strategy is None:
            await state.load_profile()
            self._strategy = self._create_strategy(state, None)
            self._exit_stack.push_async_callback(self._strategy.close)
            self._strategy.warn_of_unused_tools()
        if not self._strategy.calls_tools:
            state.use_text_question()
        return self._strategy

    async def _finish(self, answer: Answer, start: QuestionStart) -> Answer:
        state, strategy = self._state, self._strategy
        name, termination = (strategy.name, strategy.termination) if strategy else ("", None)
        answer = replace(answer, artefact=await state.artefact(), termination_reason=termination)
        self._start = None
        return state.add_answer(finalize(answer, state.question, start, name, termination))
