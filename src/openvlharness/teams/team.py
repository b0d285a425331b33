"""A team of agents as one solver, its run on one question, and the protocol that topologies
implement.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from typing import ClassVar, Protocol, Self

from openvlharness.agents.output import JsonFormat
from openvlharness.agents.types import Answer, LayoutMember, Question, SolverLayout, TaskWorkspace
from openvlharness.base.concurrency import gather_or_cancel
from openvlharness.base.errors import ConfigError, RejectedError, UnavailableError
from openvlharness.base.text import did_you_mean, replace_surrogates, to_json
from openvlharness.context import Context
from openvlharness.media.image import Image
from openvlharness.teams.formats import FreeformFormat, MessageFormat
from openvlharness.teams.member import MemberReport, MemberSession, MemberSpec
from openvlharness.trajectory.events import MemberInfo, QuestionAnswered, QuestionAsked, TeamFormed

Edges = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class TeamRun:
    """`members` are those that are switched on. What is `opened` stays so until the answer."""

    members: Sequence[MemberSpec]
    question: Question
    context: Context
    communication: MessageFormat
    instruction: str
    exit_stack: AsyncExitStack

    async def shared_sessions(self) -> list[MemberSession]:
        """The members, with one memory and one workspace."""
        workspace = await self._open_workspace(self.context)
        return [
            await self._open_session(m, self.context.child(m.name), workspace) for m in self.members
        ]

    async def isolated_sessions(self) -> list[MemberSession]:
        """The members, each with a memory and a workspace of its own."""

        async def seat(member: MemberSpec) -> MemberSession:
            context = self.context.child(member.name, own_memory=True)
            return await self._open_session(member, context, await self._open_workspace(context))

        return await gather_or_cancel(map(seat, self.members))

    def record_missing_report(self, report: MemberReport) -> None:
        if not report.delivered:
            cause = report.answer.error
            self.context.degrade("no_report", f"The {report.member} had no answer: {cause}")

    async def _open_workspace(self, context: Context) -> TaskWorkspace | None:
        toolkit = self.question.toolkit
        return await self.exit_stack.enter_async_context(toolkit.open(context)) if toolkit else None

    async def _open_session(
        self, member: MemberSpec, context: Context, workspace: TaskWorkspace | None
    ) -> MemberSession:
        profile, duty = (
            await member.agent.model.profile(context),
            await member.role_prompt_for(context),
        )
        said = self.communication, self.instruction
        return MemberSession(member, self.question, context, profile, duty, workspace, *said)


class TeamTopology(Protocol):
    name: ClassVar[str]
    shares_messages: ClassVar[
        bool
    ]  # whether members read each other, and so need their calls as text
    required_members: ClassVar[int]  # how many members, from the first, cannot be switched off

    def edges(self, names: Sequence[str]) -> Edges: ...

    async def run(self, meeting: TeamRun) -> Answer:
        """The answer to submit. Raises `UnavailableError` if any member's server is."""
        ...


def with_sender_heading(sender: str, text: str) -> str:
    return f"\n## From {sender}\n{text}"


TEAM_GRACE_SECONDS = 5.0  # members give up first, so that those who did answer can still vote
IDENTICAL_MEMBERS_WARNING = (
    "At temperature 0, members with one role and model give the same answer whatever their seeds; "
    "set the model's temperature above 0 for a vote to mean something"
)


@dataclass(frozen=True)
class Team:
    topology: TeamTopology
    members: tuple[MemberSpec, ...]
    communication: MessageFormat = field(default_factory=FreeformFormat)
    report_fields: tuple[str, ...] = ()
    off: frozenset[str] = frozenset()
    new_context: Callable[[], Context] = Context

    @property
    def active(self) -> list[MemberSpec]:
        return [member for member in self.members if member.name not in self.off]

    def warnings(self, temperature: float | None = None) -> tuple[str, ...]:
        """About the set-up, so the same for every question. `temperature` overrides the models'."""
        if self.topology.name not in ("independent", "decentralized") or temperature:
            return ()
        roles = [member.role for member in self.active if member.greedy or temperature == 0]
        return (IDENTICAL_MEMBERS_WARNING,) if len(roles) > len(set(roles)) else ()

    async def solve(self, question: Question, context: Context | None = None) -> Answer:
        context = context or self.new_context()
        first, started = len(context.trajectory), time.monotonic()
        self._record_start(question, context)
        try:
            answer = await self._run_topology(question, context)
        except TimeoutError:
            answer = Answer("limit", error="the team gave no answer within the time cap")
        except RejectedError as error:
            answer = Answer("rejected", error=str(error))
        except UnavailableError as error:
            answer = Answer("unavailable", error=str(error))
        stored, seconds = None, time.monotonic() - started
        if answer.status == "answered" and isinstance(question.format, JsonFormat):
            stored = question.format.as_json(answer.value)
            answer = replace(answer, text=to_json(stored).decode())
        context.record(
            QuestionAnswered(
                answer.status, answer.text, seconds, self.topology.name, stored, answer.error
            )
        )
        events = tuple(context.trajectory.since(first, context.member))
        return replace(answer, seconds=seconds, trajectory=context.trajectory, events=events)

    async def layout(self, context: Context | None = None) -> SolverLayout:
        context, names = context or self.new_context(), [member.name for member in self.active]
        by_role = {member.role: member for member in self.active}
        return SolverLayout(
            tuple(LayoutMember(member.name, member.role) for member in self.active),
            {role: await member.prompt(context) for role, member in by_role.items()},
            edges=self.topology.edges(names),
            topology=self.topology.name,
            optional=tuple(names[self.topology.required_members :]),
        )

    def variant(
        self, *, prompts: Mapping[str, str] | None = None, off: Collection[str] = ()
    ) -> Self:
        """`off` names members. Those that are off already stay so."""
        prompts, names = prompts or {}, [member.name for member in self.members]
        roles = dict.fromkeys(member.role for member in self.members)
        for role in sorted(prompts.keys() - roles):
            raise ConfigError(f"this team has no role '{role}'; {did_you_mean(role, roles)}")
        for name in sorted(set(off) - set(names)):
            raise ConfigError(f"this team has no member '{name}'; {did_you_mean(name, names)}")
        for name in set(off) & set(names[: self.topology.required_members]):
            raise ConfigError(f"a {self.topology.name} team cannot do without its {name}")
        members = tuple(
            member.with_prompt(prompts[member.role]) if member.role in prompts else member
            for member in self.members
        )
        return replace(self, members=members, off=self.off | frozenset(off))

    def _record_start(self, question: Question, context: Context) -> None:
        images = tuple(part.id for part in question.parts if isinstance(part, Image))
        context.record(QuestionAsked(replace_surrogates(question.text), images, question.id))
        seats = tuple(MemberInfo(m.name, m.role, m.agent.model.name) for m in self.active)
        off = tuple(member.name for member in self.members if member.name in self.off)
        context.record(TeamFormed(self.topology.name, self.communication.name, seats, off))
        for warning in self.warnings(context.sampling.temperature):
            context.note("copies", warning)

    async def _run_topology(self, question: Question, context: Context) -> Answer:
        if not self.active:
            return Answer("no_answer", error="every member is switched off")
        await self.layout(context)  # a member that cannot work is refused before anything is spent
        if self.topology.shares_messages and question.as_text:
            question = question.as_text
        if context.memory.shared_results is None and len(self.active) > 1:
            context.memory.shared_results = {}
        left = context.budget.seconds_to_deadline
        instruction = self.communication.instruction(self.report_fields)
        async with (
            AsyncExitStack() as opened,
            asyncio.timeout(None if left is None else left + TEAM_GRACE_SECONDS),
        ):
            said = self.communication, instruction
            return await self.topology.run(TeamRun(self.active, question, context, *said, opened))
