"""Replicas answer at the same time, unseen by each other, and vote."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from openvlharness.agents.answer import Answer
from openvlharness.base.tasks import together
from openvlharness.teams.meeting import Edges, Meeting
from openvlharness.teams.vote import VoteOn, vote


@dataclass(frozen=True)
class Independent:
    name: ClassVar[str] = "independent"
    talks: ClassVar[bool] = False
    needed: ClassVar[int] = 0

    vote_on: VoteOn = "answer"

    def edges(self, names: Sequence[str]) -> Edges:
        return ()

    async def run(self, meeting: Meeting) -> Answer:
        reports = await together(replica.say() for replica in await meeting.apart())
        return vote(reports, meeting, self.vote_on)
