"""A conversation of several questions, for `Reasoner.chat`, `ovl chat` and the web UI."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from openvlharness.agents.agent import Agent
from openvlharness.agents.conversation import Conversation
from openvlharness.agents.types import Answer, ConversationTurn, Question, QuestionPart

if TYPE_CHECKING:
    from openvlharness.api.reasoner import Reasoner


class Chat:
    """A conversation in which each question may refer to the earlier ones and to their files.

    `Reasoner.chat` creates it. A question that is stopped, or whose server fails, is forgotten
    with its files. Close it, or use it in a `with` block, to release its code kernel.
    """

    def __init__(self, agent: Reasoner, media: Sequence[Any] = ()) -> None:
        self._agent, self._media = agent, tuple(media)
        self._conversation: Conversation | None = None
        self.context = agent.new_context()
        """The memory and the trajectory that all its questions share."""
        self.history: tuple[ConversationTurn, ...] = ()
        """The questions and answers so far."""

    def ask(self, *media_then_question: Any) -> Answer:
        """Answer the next question, which may bring more files. Takes what `Reasoner.ask` does."""

        async def load_and_solve() -> Answer:
            return await self.solve(await self._agent._load((*self._media, *media_then_question)))

        answer = self._agent.runtime.run(load_and_solve())
        self._media = () if self.history else self._media
        return answer

    async def solve(self, question: Question, agent: Reasoner | None = None) -> Answer:
        """Answer a `Question` whose media are already loaded, on the runtime's event loop.

        Args:
            question: The question.
            agent: Another agent, which takes the conversation over.
        """
        if agent not in (None, self._agent):
            await self._end_conversation()
            self._agent = agent or self._agent
        self.context.budget.restart()
        reply = None
        try:
            answer = await self._continue(question)
            reply = remembered_reply(answer)
            return answer
        finally:
            if reply:
                self.history += exchange(question.parts, reply)
            else:
                self.context = replace(self.context, memory=self.context.memory.empty_copy())
                await asyncio.shield(self._end_conversation())

    async def _continue(self, question: Question) -> Answer:
        """Continue an agent's conversation. A new one, or a team, gets the history instead."""
        if self._conversation is None:
            question, solver = replace(question, earlier=self.history), self._agent._solver
            if not isinstance(solver, Agent):
                return await solver.solve(question, self.context)
            self._conversation = solver.start(self.context)
        self._conversation.add(question)
        return await self._conversation.run()

    async def _end_conversation(self) -> None:
        conversation, self._conversation = self._conversation, None
        if conversation:
            await conversation.close()

    async def aclose(self) -> None:
        """Release the conversation's resources without blocking the event loop."""
        await self._agent.runtime.arun(self._end_conversation())

    def close(self) -> None:
        """Release the conversation's resources. The agent stays open."""
        self._agent.runtime.run(self._end_conversation())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def remembered_reply(answer: Answer) -> str | None:
    """Return what a chat's history keeps of an answer, or None if the question failed."""
    if answer.status in ("unavailable", "rejected"):
        return None
    return answer.text or answer.error or "I have no answer."


def exchange(question: Sequence[QuestionPart], reply: str) -> tuple[ConversationTurn, ...]:
    return ConversationTurn("user", tuple(question)), ConversationTurn("assistant", (reply,))
