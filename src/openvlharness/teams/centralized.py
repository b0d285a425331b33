"""A manager and its workers, over one transcript. The manager answers."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from openvlharness.agents.answer import Answer
from openvlharness.base.packaged import prompt_text
from openvlharness.base.tasks import together
from openvlharness.models.messages import Excerpt, Message, Request
from openvlharness.teams.delegation import LAST_TURN, Manager, ToolsRefusedError
from openvlharness.teams.meeting import Edges, Meeting, headed
from openvlharness.teams.minutes import Minutes, working
from openvlharness.teams.speaker import Speaker


@dataclass(frozen=True)
class Centralized:
    """The next speaker is whom the `manager` delegates to, or whom a further `model` call picks.
    With `everyone`, each worker reports once and the manager then decides.
    """

    name: ClassVar[str] = "centralized"
    talks: ClassVar[bool] = True
    needed: ClassVar[int] = 1

    max_turns: int = 18
    next_speaker: Literal["manager", "model", "everyone"] = "manager"

    def edges(self, names: Sequence[str]) -> Edges:
        return tuple((names[0], worker) for worker in names[1:])

    async def run(self, meeting: Meeting) -> Answer:
        seated = await meeting.sharing()
        manager, *workers = (replace(speaker, bound=False) for speaker in seated)
        minutes = Minutes(meeting, manager, self.max_turns)
        if not workers:
            alone = "You have no workers. Answer by yourself."
            return (await seated[0].say(situation=alone)).answer
        if self.next_speaker == "model":
            return await _by_choice(minutes, manager, workers)
        if self.next_speaker == "manager":
            # Of a video it gets frames, and leaves the code to its workers.
            strategy = manager.member.agent.strategy_for(manager.profile)
            why = f"the manager's {strategy} strategy makes no tool calls"
            try:
                if strategy == "tools":
                    return await _by_delegation(minutes, manager, workers)
            except ToolsRefusedError:
                why = "the server refuses the manager's tool calls"
            meeting.context.note("no_delegation", f"Every worker reports once, because {why}")
        return await _by_everyone(meeting, replace(manager, bound=True), workers)


async def _by_delegation(minutes: Minutes, speaker: Speaker, workers: list[Speaker]) -> Answer:
    by_name = {worker.name: worker for worker in workers}
    async with Manager(speaker, workers, _leading("delegating", workers)) as manager:
        while True:
            cap = minutes.cap
            turn = await manager.turn(last=cap is not None)
            minutes.add_manager(turn.text, turn.events)
            if turn.finished and not cap and minutes.lacks_answer(turn.report):
                turn = await manager.turn(last=True)
                minutes.add_manager(turn.text, turn.events)
            if turn.finished or cap:
                return await minutes.conclude(turn.report, None if turn.finished else cap)
            if turn.job:
                manager.hear(await minutes.assign(by_name[turn.job.worker], turn.job.instructions))


async def _by_choice(minutes: Minutes, manager: Speaker, workers: list[Speaker]) -> Answer:
    situation, last = _leading("chairing", workers), -1
    while True:
        cap = minutes.cap
        report, finished = await minutes.hear(manager, situation, [LAST_TURN] if cap else [])
        if finished and not cap and minutes.lacks_answer(report):
            report, _ = await minutes.hear(manager, situation, [LAST_TURN])
        if finished or cap or report.answer.status == "rejected":
            return await minutes.conclude(report, None if finished else cap)
        if minutes.cap:
            continue
        chosen = await _choose(minutes, manager, workers)
        if chosen is None:
            chosen = workers[last := (last + 1) % len(workers)]
            manager.context.note("next_speaker", f"No one was named, so {chosen.name} is next")
        if chosen is not manager:
            minutes.pass_on(manager, report, chosen)
            report, finished = await minutes.hear(chosen, working(chosen))
            minutes.pass_on(chosen, report, manager)
            if finished:
                return await minutes.conclude(report, None)


async def _choose(minutes: Minutes, manager: Speaker, workers: list[Speaker]) -> Speaker | None:
    everyone = {speaker.name.casefold(): speaker for speaker in (manager, *workers)}
    names = "\n".join(f"{s.name}: {s.member.description}" for s in everyone.values())
    messages = (
        Message("system", (prompt_text(__package__, "next_speaker").format(names=names),)),
        Message("user", (manager.question.text, *map(Excerpt, minutes.notes)), purpose="question"),
    )
    request = Request(messages, role="next_speaker", seed=manager.context.seed)
    reply = await manager.member.agent.model.complete(request, manager.context)
    words = re.findall(r"[\w-]+", reply.text.casefold())
    named = [everyone[word] for word in words if word in everyone]
    return min(named, key=lambda speaker: speaker is manager, default=None)  # "The manager wants…"


async def _by_everyone(meeting: Meeting, manager: Speaker, workers: list[Speaker]) -> Answer:
    reports = await together(
        worker.say(situation=working(worker), answers=worker.member.answers) for worker in workers
    )
    notes = []
    for worker, report in zip(workers, reports, strict=True):
        meeting.note_silence(report)
        notes.append(headed(worker.name, worker.hand_off(report, [manager.name])))
    return (await manager.say(notes, situation=prompt_text(__package__, "reading"))).answer


def _leading(how: str, workers: Sequence[Speaker]) -> str:
    leading = prompt_text(__package__, how).format(workers=", ".join(w.name for w in workers))
    return f"{leading} {prompt_text(__package__, 'terminate')}"
