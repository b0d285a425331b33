"""A team of agents as one solver, its run on one question, and the topology protocol."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from typing import ClassVar, Protocol, Self

from openvlharness.agents.output import QuestionStart, finalize
from openvlharness.agents.types import Answer, LayoutMember, Question, SolverLayout, TaskWorkspace
from openvlharness.base.concurrency import gather_or_cancel
from openvlharness.base.errors import ConfigError, RejectedError, UnavailableError
from openvlharness.base.text import did_you_mean, replace_surrogates
from openvlharness.context import Context
from openvlharness.media.image import Image
from openvlharness.teams.formats import FreeformFormat, MessageFormat
from openvlharness.teams.member import MemberReport, MemberSession, MemberSpec
from openvlharness.trajectory.events import MemberInfo, QuestionAsked, TeamFormed

TEAM_GRACE_SECONDS = 5.0  # members time out first, so that those who answered can still vote
IDENTICAL_MEMBERS_WARNING = (
    "At temperature 0, members with one role and model give the same answer whatever their seeds; "
    "set the model's temperature above 0 for a vote to mean something"
)

Edges = tuple[tuple[str, str], ...]


@dataclass(frozen=True, kw_only=True)
class Team:
    """A multi-agent solver: several agents with roles, run by a topology."""

    topology: TeamTopology
    members: tuple[MemberSpec, ...]
    communication: MessageFormat = field(default_factory=FreeformFormat)
    report_fields: tuple[str, ...] = ()
    """Task-specific fields that members are invited to add to their reports."""
    off: frozenset[str] = frozenset()
    """The names of the disabled members."""
    new_context: Callable[[], Context] = Context

    @property
    def active(self) -> list[MemberSpec]:
        return [member for member in self.members if member.name not in self.off]

    def warnings(self, temperature: float | None = None) -> tuple[str, ...]:
        """Return warnings about the team's set-up. `temperature` overrides the models' own."""
        if not self.topology.votes or temperature:
            return ()
        roles = [member.role for member in self.active if member.greedy or temperature == 0]
        return (IDENTICAL_MEMBERS_WARNING,) if len(roles) > len(set(roles)) else ()

    async def solve(self, question: Question, context: Context | None = None) -> Answer:
        context = context or self.new_context()
        start = QuestionStart.now(context)
        self._record_start(question, context)
        try:
            answer = await self._run_topology(question, context)
        except TimeoutError:
            answer = Answer("limit", error="the team gave no answer within the time cap")
        except RejectedError as error:
            answer = Answer("rejected", error=str(error))
        except UnavailableError as error:
            answer = Answer("unavailable", error=str(error))
        return finalize(answer, question, start, self.topology.name)

    async def layout(self, context: Context | None = None) -> SolverLayout:
        context, names = context or self.new_context(), [member.name for member in self.active]
        by_role = {member.role: member for member in self.active}
        roles = {role: await member.prompt_and_tools(context) for role, member in by_role.items()}
        return SolverLayout(
            tuple(LayoutMember(member.name, member.role) for member in self.active),
            {role: prompt for role, (prompt, _) in roles.items()},
            tools={role: tools for role, (_, tools) in roles.items()},
            edges=self.topology.edges(names),
            topology=self.topology.name,
            optional=tuple(names[self.topology.required_members :]),
        )

    def variant(
        self, *, prompts: Mapping[str, str] | None = None, off: Collection[str] = ()
    ) -> Self:
        """Return a copy with other role prompts, or with further members disabled."""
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
        members = tuple(MemberInfo(m.name, m.role, m.agent.model.name) for m in self.active)
        off = tuple(member.name for member in self.members if member.name in self.off)
        context.record(TeamFormed(self.topology.name, self.communication.name, members, off=off))
        for warning in self.warnings(context.sampling.temperature):
            context.note("copies", warning)

    async def _run_topology(self, question: Question, context: Context) -> Answer:
        if not self.active:
            return Answer("no_answer", error="every member is switched off")
        await self.layout(context)  # a member that cannot work fails before anything is spent
        if self.topology.shares_messages and question.as_text:
            question = question.as_text
        if context.memory.shared_results is None and len(self.active) > 1:
            context.memory.shared_results = {}
        seconds_left = context.budget.seconds_to_deadline
        async with (
            AsyncExitStack() as exit_stack,
            asyncio.timeout(None if seconds_left is None else seconds_left + TEAM_GRACE_SECONDS),
        ):
            team_run = TeamRun(
                members=self.active,
                question=question,
                context=context,
                communication=self.communication,
                instruction=self.communication.instruction(self.report_fields),
                exit_stack=exit_stack,
            )
            return await self.topology.run(team_run)


@dataclass(frozen=True, kw_only=True)
class TeamRun:
    """One question as a team works on it. A topology gets the members' sessions from here."""

    members: Sequence[MemberSpec]
    """The enabled members."""
    question: Question
    context: Context
    communication: MessageFormat
    instruction: str
    """The system text that asks members for the team's message format."""
    exit_stack: AsyncExitStack
    """Workspaces and conversations that stay open until the team has answered."""

    async def shared_sessions(self) -> list[MemberSession]:
        """Open a session for each member, all sharing one memory and one workspace."""
        workspace = await self._open_workspace(self.context)
        return [
            await self._open_session(m, self.context.child(m.name), workspace) for m in self.members
        ]

    async def isolated_sessions(self) -> list[MemberSession]:
        """Open a session for each member, each with its own memory and workspace."""

        async def open_isolated(member: MemberSpec) -> MemberSession:
            context = self.context.child(member.name, own_memory=True)
            return await self._open_session(member, context, await self._open_workspace(context))

        return await gather_or_cancel(map(open_isolated, self.members))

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
        return MemberSession(
            member=member,
            question=self.question,
            context=context,
            profile=await member.agent.model.profile(context),
            role_prompt=await member.role_prompt_for(context),
            workspace=workspace,
            communication=self.communication,
            instruction=self.instruction,
        )


class TeamTopology(Protocol):
    """How the members of a team take turns, and how the team's answer is chosen."""

    name: ClassVar[str]
    shares_messages: ClassVar[bool] = True
    """Whether members read each other's messages, and so must write function calls as text."""
    votes: ClassVar[bool] = False
    """Whether the answer is chosen by majority vote."""
    required_members: ClassVar[int] = 0
    """How many members, counted from the first, cannot be disabled."""

    def edges(self, names: Sequence[str]) -> Edges:
        """Return the pairs of members between which messages pass."""
        return ()

    async def run(self, team_run: TeamRun) -> Answer:
        """Run the team on a question. Raises `UnavailableError` if any member's server is down."""
        ...


def with_sender_heading(sender: str, text: str) -> str:
    return f"\n## From {sender}\n{text}"
