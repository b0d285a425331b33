"""The single, independent (voting), sequential (pipeline) and decentralized (debate) topologies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, permutations
from typing import Literal

from openvlharness.agents.conversation import Conversation
from openvlharness.agents.types import Answer, artefact_is_answer
from openvlharness.base.concurrency import gather_or_cancel
from openvlharness.base.files import load_prompt
from openvlharness.base.text import pluralize
from openvlharness.models.types import TruncatableText
from openvlharness.teams.member import MemberReport, MemberSession
from openvlharness.teams.team import Edges, TeamRun, TeamTopology, with_sender_heading
from openvlharness.teams.vote import VoteOn, majority_vote


class SingleTopology(TeamTopology):
    """The baseline topology: one member answers alone."""

    name = "single"
    shares_messages = False
    required_members = 1

    async def run(self, team_run: TeamRun) -> Answer:
        [solver] = await team_run.shared_sessions()
        return (await solver.take_turn()).answer


@dataclass(frozen=True)
class IndependentTopology(TeamTopology):
    """Self-consistency: the members answer independently, and a majority vote decides."""

    name = "independent"
    shares_messages = False
    votes = True

    vote_on: VoteOn = "answer"

    async def run(self, team_run: TeamRun) -> Answer:
        replicas = await team_run.isolated_sessions()
        reports = await gather_or_cancel(replica.take_turn() for replica in replicas)
        return majority_vote(reports, team_run, self.vote_on)


class SequentialTopology(TeamTopology):
    """A pipeline: each member reads the reports of all earlier ones, and the last one answers."""

    name = "sequential"

    def edges(self, names: Sequence[str]) -> Edges:
        return tuple(pairwise(names))

    async def run(self, team_run: TeamRun) -> Answer:
        stages = await team_run.shared_sessions()
        names = [stage.name for stage in stages]
        messages: list[str] = []
        for index, stage in enumerate(stages[:-1]):
            if limit := team_run.context.budget.limit_reached:
                skipped = ", ".join(names[index:-1])
                team_run.context.degrade("limit", f"Reached {limit}; skipped {skipped}")
                break
            prompt = _stage_prompt(index, names)
            report = await stage.take_turn(messages, role_instruction=prompt, answers=False)
            team_run.record_missing_report(report)
            text = stage.hand_off(report, names[index + 1 :])
            messages.append(with_sender_heading(stage.name, text))
        last_stage = _stage_prompt(len(names) - 1, names)
        return (await stages[-1].take_turn(messages, role_instruction=last_stage)).answer


def _stage_prompt(index: int, names: Sequence[str]) -> str:
    return load_prompt(__package__, "stage").format(
        name=names[index], number=index + 1, count=len(names), order=", ".join(names)
    )


@dataclass(frozen=True)
class DecentralizedTopology(TeamTopology):
    """Multi-agent debate: peers answer, revise after reading each other's answers, then vote."""

    name = "decentralized"
    votes = True

    rounds: int = 2
    """The number of rounds, including the first, in which each peer works alone."""
    history: Literal["kept", "fresh"] = "kept"
    """With `fresh`, every turn is a new conversation that is given the peer's last answer."""
    vote_on: VoteOn = "answer"

    def edges(self, names: Sequence[str]) -> Edges:
        return tuple(permutations(names, 2))

    async def run(self, team_run: TeamRun) -> Answer:
        peers = await team_run.isolated_sessions()
        kept = {  # the other peers start a new conversation in every round
            peer.name: await team_run.exit_stack.enter_async_context(peer.start())
            for peer in peers
            if self.history == "kept" and peer.strategy.keeps_history
        }
        reports = await gather_or_cancel(_first_round(p, kept.get(p.name)) for p in peers)
        for done in range(1, self.rounds if len(peers) > 1 else 1):
            if limit := team_run.context.budget.limit_reached:
                after = pluralize(done, "round")
                team_run.context.degrade("limit", f"Reached {limit}; voted after {after}")
                break
            by_member = {}
            for peer, report in zip(peers, reports, strict=True):
                others = [other.name for other in peers if other is not peer]
                attached = _artefact_attachment(report, team_run)
                by_member[report.member] = peer.hand_off(report, others, attached)
            reports = await gather_or_cancel(_revise(p, kept.get(p.name), by_member) for p in peers)
        return majority_vote(reports, team_run, self.vote_on)


async def _first_round(peer: MemberSession, conversation: Conversation | None) -> MemberReport:
    if conversation is None:
        return await peer.take_turn()
    return await peer.answer_in(conversation, peer.build_question())


async def _revise(
    peer: MemberSession, conversation: Conversation | None, by_member: Mapping[str, str]
) -> MemberReport:
    """Have a peer answer again, after reading every member's last report."""
    messages = [with_sender_heading(n, text) for n, text in by_member.items() if n != peer.name]
    instruction = "" if peer.profile.brief else "\n" + load_prompt(__package__, "revise")
    if conversation is None:
        previous = f"\n## Your own last answer\n{by_member[peer.name]}"
        return await peer.take_turn([previous, *messages, instruction])
    request = peer.build_question()  # its history has the images already
    preamble = "the same as before. The others answered it as follows."
    parts = (preamble, *map(TruncatableText, messages), instruction, f"\n{request.text}")
    return await peer.answer_in(conversation, replace(request, parts=parts, earlier=()))


def _artefact_attachment(report: MemberReport, team_run: TeamRun) -> str:
    """Return a peer's artefact as text for its report, since peers have separate workspaces."""
    artefact = report.answer.artefact or ""
    is_answer = artefact_is_answer(team_run.question)
    return f"What it submits:\n{artefact}" if is_answer and artefact not in report.text else ""
