"""The single, independent (self-consistency), sequential (pipeline) and decentralized (debate)
topologies.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, permutations
from typing import ClassVar, Literal

from openvlharness.agents.conversation import Conversation
from openvlharness.agents.types import Answer, artefact_is_answer
from openvlharness.base.concurrency import gather_or_cancel
from openvlharness.base.files import load_prompt
from openvlharness.base.text import pluralize
from openvlharness.models.types import TruncatableText
from openvlharness.teams.member import MemberReport, MemberSession
from openvlharness.teams.team import Edges, TeamRun, with_sender_heading
from openvlharness.teams.vote import VoteOn, majority_vote


class SingleTopology:
    name: ClassVar[str] = "single"
    shares_messages: ClassVar[bool] = False
    required_members: ClassVar[int] = 1

    def edges(self, names: Sequence[str]) -> Edges:
        return ()

    async def run(self, meeting: TeamRun) -> Answer:
        [solver] = await meeting.shared_sessions()
        return (await solver.take_turn()).answer


@dataclass(frozen=True)
class IndependentTopology:
    name: ClassVar[str] = "independent"
    shares_messages: ClassVar[bool] = False
    required_members: ClassVar[int] = 0

    vote_on: VoteOn = "answer"

    def edges(self, names: Sequence[str]) -> Edges:
        return ()

    async def run(self, meeting: TeamRun) -> Answer:
        reports = await gather_or_cancel(
            replica.take_turn() for replica in await meeting.isolated_sessions()
        )
        return majority_vote(reports, meeting, self.vote_on)


class SequentialTopology:
    name: ClassVar[str] = "sequential"
    shares_messages: ClassVar[bool] = True
    required_members: ClassVar[int] = 0

    def edges(self, names: Sequence[str]) -> Edges:
        return tuple(pairwise(names))

    async def run(self, meeting: TeamRun) -> Answer:
        stages = await meeting.shared_sessions()
        names = [stage.name for stage in stages]
        notes: list[str] = []
        for index, stage in enumerate(stages[:-1]):
            if cap := meeting.context.budget.limit_reached:
                skipped = ", ".join(names[index:-1])
                meeting.context.degrade("limit", f"Reached {cap}; skipped {skipped}")
                break
            report = await stage.take_turn(
                notes, role_instruction=_stage_prompt(index, names), answers=False
            )
            meeting.record_missing_report(report)
            notes.append(
                with_sender_heading(stage.name, stage.hand_off(report, names[index + 1 :]))
            )
        return (
            await stages[-1].take_turn(notes, role_instruction=_stage_prompt(len(names) - 1, names))
        ).answer


def _stage_prompt(index: int, names: Sequence[str]) -> str:
    return load_prompt(__package__, "stage").format(
        name=names[index], number=index + 1, count=len(names), order=", ".join(names)
    )


@dataclass(frozen=True)
class DecentralizedTopology:
    """`rounds` counts the first, in which each is alone. With a `fresh` history, every turn is a
    new conversation that is told its own last answer.
    """

    name: ClassVar[str] = "decentralized"
    shares_messages: ClassVar[bool] = True
    required_members: ClassVar[int] = 0

    rounds: int = 2
    history: Literal["kept", "fresh"] = "kept"
    vote_on: VoteOn = "answer"

    def edges(self, names: Sequence[str]) -> Edges:
        return tuple(permutations(names, 2))

    async def run(self, meeting: TeamRun) -> Answer:
        peers = [
            await self._start_peer(speaker, meeting)
            for speaker in await meeting.isolated_sessions()
        ]
        reports = await gather_or_cancel(peer.first_round() for peer in peers)
        for done in range(1, self.rounds if len(peers) > 1 else 1):
            if cap := meeting.context.budget.limit_reached:
                after = pluralize(done, "round")
                meeting.context.degrade("limit", f"Reached {cap}; voted after {after}")
                break
            said = {}
            for peer, report in zip(peers, reports, strict=True):
                others = [other.session.name for other in peers if other is not peer]
                said[report.member] = peer.session.hand_off(
                    report, others, _artifact_attachment(report, meeting)
                )
            reports = await gather_or_cancel(peer.revise(said) for peer in peers)
        return majority_vote(reports, meeting, self.vote_on)

    async def _start_peer(self, speaker: MemberSession, meeting: TeamRun) -> _DebatePeer:
        # The other strategies remember only bare answers, so they are told what they said.
        if self.history == "fresh" or speaker.strategy in ("guided", "direct"):
            return _DebatePeer(speaker, None)
        return _DebatePeer(speaker, await meeting.exit_stack.enter_async_context(speaker.start()))


@dataclass(frozen=True)
class _DebatePeer:
    session: MemberSession
    conversation: Conversation | None

    async def first_round(self) -> MemberReport:
        if self.conversation is None:
            return await self.session.take_turn()
        self.conversation.add(self.session.build_question())
        return self.session.record_report(await self.conversation.run())

    async def revise(self, said: Mapping[str, str]) -> MemberReport:
        speaker = self.session
        notes = [
            with_sender_heading(name, text) for name, text in said.items() if name != speaker.name
        ]
        order = "" if speaker.profile.brief else "\n" + load_prompt(__package__, "revise")
        if self.conversation is None:
            own = f"\n## Your own last answer\n{said[speaker.name]}"
            return await speaker.take_turn([own, *notes, order])
        request = speaker.build_question()  # its history has the images already
        heard = "the same as before. The others answered it as follows."
        parts = (heard, *map(TruncatableText, notes), order, f"\n{request.text}")
        self.conversation.add(replace(request, parts=parts, earlier=()))
        return speaker.record_report(await self.conversation.run())


def _artifact_attachment(report: MemberReport, meeting: TeamRun) -> str:
    """Peers cannot see each other's workspaces, so a patch goes with the report."""
    artefact = report.answer.artefact or ""
    is_answer = artefact_is_answer(meeting.question)
    return f"What it submits:\n{artefact}" if is_answer and artefact not in report.text else ""
