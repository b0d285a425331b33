"""Members in a topology, as a solver."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from typing import Self

from openvlharness.agents.answer import Answer
from openvlharness.agents.question import Question
from openvlharness.agents.solver import Layout, Member
from openvlharness.agents.typed import JsonFormat
from openvlharness.base.errors import ConfigError, RejectedError, UnavailableError
from openvlharness.base.json_text import to_json
from openvlharness.base.text import nearest, well_formed
from openvlharness.context import Context
from openvlharness.media.image import Image
from openvlharness.teams.formats import Communication, Freeform
from openvlharness.teams.meeting import Meeting, Topology
from openvlharness.teams.teammate import Teammate
from openvlharness.trajectory.events import Answered, Asked, Seat, TeamFormed

LATE_SECONDS = 5.0  # members give up first, so that those who did answer can still vote
COPIES = (
    "At temperature 0, members with one role and model give the same answer whatever their seeds; "
    "set the model's temperature above 0 for a vote to mean something"
)


@dataclass(frozen=True)
class Team:
    topology: Topology
    members: tuple[Teammate, ...]
    communication: Communication = field(default_factory=Freeform)
    report_fields: tuple[str, ...] = ()
    off: frozenset[str] = frozenset()
    new_context: Callable[[], Context] = Context

    @property
    def active(self) -> list[Teammate]:
        return [member for member in self.members if member.name not in self.off]

    def warnings(self, temperature: float | None = None) -> tuple[str, ...]:
        """About the set-up, so the same for every question. `temperature` overrides the models'."""
        if self.topology.name not in ("independent", "decentralized") or temperature:
            return ()
        roles = [member.role for member in self.active if member.greedy or temperature == 0]
        return (COPIES,) if len(roles) > len(set(roles)) else ()

    async def solve(self, question: Question, context: Context | None = None) -> Answer:
        context = context or self.new_context()
        first, started = len(context.trajectory), time.monotonic()
        self._announce(question, context)
        try:
            answer = await self._meet(question, context)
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
            Answered(answer.status, answer.text, seconds, self.topology.name, stored, answer.error)
        )
        events = tuple(context.trajectory.since(first, context.member))
        return replace(answer, seconds=seconds, trajectory=context.trajectory, events=events)

    async def layout(self, context: Context | None = None) -> Layout:
        context, names = context or self.new_context(), [member.name for member in self.active]
        by_role = {member.role: member for member in self.active}
        return Layout(
            tuple(Member(member.name, member.role) for member in self.active),
            {role: await member.prompt(context) for role, member in by_role.items()},
            self.topology.edges(names),
            self.topology.name,
            tuple(names[self.topology.needed :]),
        )

    def variant(
        self, *, prompts: Mapping[str, str] | None = None, off: Collection[str] = ()
    ) -> Self:
        """`off` names members. Those that are off already stay so."""
        prompts, names = prompts or {}, [member.name for member in self.members]
        roles = dict.fromkeys(member.role for member in self.members)
        for role in sorted(prompts.keys() - roles):
            raise ConfigError(f"this team has no role '{role}'; {nearest(role, roles)}")
        for name in sorted(set(off) - set(names)):
            raise ConfigError(f"this team has no member '{name}'; {nearest(name, names)}")
        for name in set(off) & set(names[: self.topology.needed]):
            raise ConfigError(f"a {self.topology.name} team cannot do without its {name}")
        members = tuple(
            member.with_prompt(prompts[member.role]) if member.role in prompts else member
            for member in self.members
        )
        return replace(self, members=members, off=self.off | frozenset(off))

    def _announce(self, question: Question, context: Context) -> None:
        images = tuple(part.id for part in question.parts if isinstance(part, Image))
        context.record(Asked(well_formed(question.text), images, question.id))
        seats = tuple(Seat(m.name, m.role, m.agent.model.name) for m in self.active)
        off = tuple(member.name for member in self.members if member.name in self.off)
        context.record(TeamFormed(self.topology.name, self.communication.name, seats, off))
        for warning in self.warnings(context.sampling.temperature):
            context.note("copies", warning)

    async def _meet(self, question: Question, context: Context) -> Answer:
        if not self.active:
            return Answer("no_answer", error="every member is switched off")
        await self.layout(context)  # a member that cannot work is refused before anything is spent
        if self.topology.talks and question.as_text:
            question = question.as_text
        if context.memory.results is None and len(self.active) > 1:
            context.memory.results = {}
        left = context.budget.seconds_to_give_up
        instruction = self.communication.instruction(self.report_fields)
        async with (
            AsyncExitStack() as opened,
            asyncio.timeout(None if left is None else left + LATE_SECONDS),
        ):
            said = self.communication, instruction
            return await self.topology.run(Meeting(self.active, question, context, *said, opened))
