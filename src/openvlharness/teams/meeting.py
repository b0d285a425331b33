"""A team at work on one question, and what a topology has to do with it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import ClassVar, Protocol

from openvlharness.agents.answer import Answer
from openvlharness.agents.question import Question, Workspace
from openvlharness.base.tasks import together
from openvlharness.context import Context
from openvlharness.teams.formats import Communication
from openvlharness.teams.speaker import Report, Speaker
from openvlharness.teams.teammate import Teammate

Edges = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Meeting:
    """`members` are those that are switched on. What is `opened` stays so until the answer."""

    members: Sequence[Teammate]
    question: Question
    context: Context
    communication: Communication
    instruction: str
    opened: AsyncExitStack

    async def sharing(self) -> list[Speaker]:
        """The members, with one memory and one workspace."""
        workspace = await self._workspace(self.context)
        return [await self._speaker(m, self.context.child(m.name), workspace) for m in self.members]

    async def apart(self) -> list[Speaker]:
        """The members, each with a memory and a workspace of its own."""

        async def seat(member: Teammate) -> Speaker:
            context = self.context.child(member.name, own_memory=True)
            return await self._speaker(member, context, await self._workspace(context))

        return await together(map(seat, self.members))

    def note_silence(self, report: Report) -> None:
        if not report.delivered:
            cause = report.answer.error
            self.context.degrade("no_report", f"The {report.member} had no answer: {cause}")

    async def _workspace(self, context: Context) -> Workspace | None:
        toolkit = self.question.toolkit
        return await self.opened.enter_async_context(toolkit.open(context)) if toolkit else None

    async def _speaker(
        self, member: Teammate, context: Context, workspace: Workspace | None
    ) -> Speaker:
        profile, duty = await member.agent.model.profile(context), await member.duty_for(context)
        said = self.communication, self.instruction
        return Speaker(member, self.question, context, profile, duty, workspace, *said)


class Topology(Protocol):
    name: ClassVar[str]
    talks: ClassVar[bool]  # whether members read each other, and so need their calls as text
    needed: ClassVar[int]  # how many members, from the first, cannot be switched off

    def edges(self, names: Sequence[str]) -> Edges: ...

    async def run(self, meeting: Meeting) -> Answer:
        """The answer to submit. Raises `UnavailableError` if any member's server is."""
        ...


def headed(sender: str, text: str) -> str:
    return f"\n## From {sender}\n{text}"
