"""A debate: peers answer alone, read each other's last round, answer again, and vote."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import ClassVar, Literal

from openvlharness.agents.answer import Answer
from openvlharness.agents.conversation import Conversation
from openvlharness.agents.question import artefact_is_answer
from openvlharness.base.packaged import prompt_text
from openvlharness.base.tasks import together
from openvlharness.base.text import counted
from openvlharness.models.messages import Excerpt
from openvlharness.teams.meeting import Edges, Meeting, headed
from openvlharness.teams.speaker import Report, Speaker
from openvlharness.teams.vote import VoteOn, vote


@dataclass(frozen=True)
class Decentralized:
    """`rounds` counts the first, in which each is alone. With a `fresh` history, every turn is a
    new conversation that is told its own last answer.
    """

    name: ClassVar[str] = "decentralized"
    talks: ClassVar[bool] = True
    needed: ClassVar[int] = 0

    rounds: int = 2
    history: Literal["kept", "fresh"] = "kept"
    vote_on: VoteOn = "answer"

    def edges(self, names: Sequence[str]) -> Edges:
        return tuple(permutations(names, 2))

    async def run(self, meeting: Meeting) -> Answer:
        peers = [await self._peer(speaker, meeting) for speaker in await meeting.apart()]
        reports = await together(peer.open() for peer in peers)
        for done in range(1, self.rounds if len(peers) > 1 else 1):
            if cap := meeting.context.budget.exhausted:
                after = counted(done, "round")
                meeting.context.degrade("limit", f"Reached {cap}; voted after {after}")
                break
            said = {}
            for peer, report in zip(peers, reports, strict=True):
                others = [other.speaker.name for other in peers if other is not peer]
                said[report.member] = peer.speaker.hand_off(report, others, _work(report, meeting))
            reports = await together(peer.revise(said) for peer in peers)
        return vote(reports, meeting, self.vote_on)

    async def _peer(self, speaker: Speaker, meeting: Meeting) -> _Peer:
        # The other strategies remember only bare answers, so they are told what they said.
        if self.history == "fresh" or speaker.strategy in ("guided", "direct"):
            return _Peer(speaker, None)
        return _Peer(speaker, await meeting.opened.enter_async_context(speaker.start()))


@dataclass(frozen=True)
class _Peer:
    speaker: Speaker
    conversation: Conversation | None

    async def open(self) -> Report:
        if self.conversation is None:
            return await self.speaker.say()
        self.conversation.add(self.speaker.request())
        return self.speaker.report(await self.conversation.run())

    async def revise(self, said: Mapping[str, str]) -> Report:
        speaker = self.speaker
        notes = [headed(name, text) for name, text in said.items() if name != speaker.name]
        order = "" if speaker.profile.brief else "\n" + prompt_text(__package__, "revise")
        if self.conversation is None:
            own = f"\n## Your own last answer\n{said[speaker.name]}"
            return await speaker.say([own, *notes, order])
        request = speaker.request()  # its history has the images already
        heard = "the same as before. The others answered it as follows."
        parts = (heard, *map(Excerpt, notes), order, f"\n{request.text}")
        self.conversation.add(replace(request, parts=parts, earlier=()))
        return speaker.report(await self.conversation.run())


def _work(report: Report, meeting: Meeting) -> str:
    """Peers cannot see each other's workspaces, so a patch goes with the report."""
    artefact = report.answer.artefact or ""
    is_answer = artefact_is_answer(meeting.question)
    return f"What it submits:\n{artefact}" if is_answer and artefact not in report.text else ""
