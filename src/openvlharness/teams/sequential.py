"""Stages in one pass. Each reads every earlier one, and the last one answers."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import ClassVar

from openvlharness.agents.answer import Answer
from openvlharness.base.packaged import prompt_text
from openvlharness.teams.meeting import Edges, Meeting, headed


class Sequential:
    name: ClassVar[str] = "sequential"
    talks: ClassVar[bool] = True
    needed: ClassVar[int] = 0

    def edges(self, names: Sequence[str]) -> Edges:
        return tuple(pairwise(names))

    async def run(self, meeting: Meeting) -> Answer:
        stages = await meeting.sharing()
        names = [stage.name for stage in stages]
        notes: list[str] = []
        for index, stage in enumerate(stages[:-1]):
            if cap := meeting.context.budget.exhausted:
                skipped = ", ".join(names[index:-1])
                meeting.context.degrade("limit", f"Reached {cap}; skipped {skipped}")
                break
            report = await stage.say(notes, situation=_place(index, names), answers=False)
            meeting.note_silence(report)
            notes.append(headed(stage.name, stage.hand_off(report, names[index + 1 :])))
        return (await stages[-1].say(notes, situation=_place(len(names) - 1, names))).answer


def _place(index: int, names: Sequence[str]) -> str:
    return prompt_text(__package__, "stage").format(
        name=names[index], number=index + 1, count=len(names), order=", ".join(names)
    )
