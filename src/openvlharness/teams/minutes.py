"""The transcript that a manager and its workers share, its count of turns, and its answer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from openvlharness.agents.answer import Answer
from openvlharness.agents.prediction import prediction, tagged_answer
from openvlharness.agents.question import FormatError, artefact_is_answer
from openvlharness.agents.typed import JsonFormat
from openvlharness.base.packaged import prompt_text
from openvlharness.base.text import counted
from openvlharness.teams.delegation import DELEGATE, Listening
from openvlharness.teams.meeting import Meeting, headed
from openvlharness.teams.speaker import Report, Speaker
from openvlharness.teams.vote import why_no_answer
from openvlharness.trajectory.events import Event, HandedOff, ToolCalled, ToolReturned


@dataclass
class Minutes:
    meeting: Meeting
    manager: Speaker
    max_turns: int
    turns: int = 0
    notes: list[str] = field(default_factory=list)
    _said: list[tuple[str, str]] = field(default_factory=list)

    @property
    def cap(self) -> str | None:
        """The limit that makes the next turn the last."""
        if self.turns + 1 >= self.max_turns:
            return f"the limit of {counted(self.max_turns, 'turn')}"
        return self.meeting.context.budget.exhausted

    def add_manager(self, text: str, events: Sequence[Event]) -> None:
        self.turns += 1
        self._said.append((self.manager.name, text))
        if whole := "\n".join(filter(None, (text, *_tool_traffic(events)))):
            self.notes.append(headed(self.manager.name, whole))

    async def assign(self, worker: Speaker, instructions: str) -> str:
        """Have `worker` act on the whole transcript. Returns what the manager is to read."""
        self.manager.context.record(HandedOff((worker.name,), instructions, "instructions"))
        self.notes.append(headed(f"{self.manager.name} to {worker.name}", instructions))
        answers = worker.member.answers
        report = await worker.say(self.notes, situation=working(worker), answers=answers)
        self.meeting.note_silence(report)
        self._said.append((worker.name, report.text))
        text, replies = worker.hand_off(report, [self.manager.name]), 1
        if self.meeting.communication.name == "freeform":  # its steps enter too, and count
            text = "\n".join((*_tool_traffic(report.answer.events), text))
            replies = max(1, getattr(report.answer.usage.get("solver"), "calls", 0))
        self.turns += replies
        self.notes.append(headed(worker.name, text))
        return self.notes[-1]

    async def hear(
        self, speaker: Speaker, situation: str, also: Sequence[str] = ()
    ) -> tuple[Report, bool]:
        """One message from `speaker`, and whether it said TERMINATE."""
        member = speaker.member
        model = Listening(member.agent.model)
        heard = replace(speaker, member=replace(member, agent=replace(member.agent, model=model)))
        answers = speaker is self.manager or member.answers
        report = await heard.say([*self.notes, *also], situation=situation, answers=answers)
        speaker.turns += 1
        self.turns += 1
        self._said.append((speaker.name, report.text))
        self.notes.append(headed(speaker.name, report.text))
        return report, model.finished

    def pass_on(self, sender: Speaker, report: Report, to: Speaker) -> None:
        """Put the latest message into the team's form of report."""
        self.notes[-1] = headed(sender.name, sender.hand_off(report, [to.name]))

    def lacks_answer(self, last: Report | None) -> bool:
        """Whether the manager must be asked for it. A typed answer is always its own to give."""
        form = self.meeting.question.format
        base = last.answer if last else Answer("no_answer")
        is_made = artefact_is_answer(self.meeting.question)
        if form is None or is_made or base.status != "no_answer":
            return False
        return isinstance(form, JsonFormat) or not any(self._read(t, base) for _, t in self._said)

    async def conclude(self, last: Report | None, cap: str | None) -> Answer:
        """The last message's answer, or else the latest that there is. `cap` ended the work."""
        context, form = self.meeting.context, self.meeting.question.format
        if cap:
            context.degrade("limit", f"The manager had not finished at {cap}")
        is_meant = last and (form or not cap or tagged_answer(last.text))
        if last and is_meant and not why_no_answer(last.answer, form):
            return last.answer
        if last and last.answer.status == "rejected" and len(self._said) == 1:
            return last.answer
        workspace = self.manager.workspace
        base = last.answer if last else Answer("no_answer", member=self.manager.context.member)
        base = replace(base, artefact=await workspace.artefact() if workspace else None)
        said = list(self._said)
        if base.artefact and artefact_is_answer(self.meeting.question):
            said.append((self.manager.name, base.artefact))
        for name, text in reversed(said):
            if answer := self._read(text, replace(base, member=(*context.member, name))):
                if name != self.manager.name:
                    context.degrade("worker_answer", f"The manager gave no answer; used {name}'s")
                return answer
        if cap:
            error = f"the manager had not finished at {cap}, and no message holds an answer"
            return replace(base, status="limit", text="", value=None, error=error)
        return base if last else replace(base, error="the manager finished with no answer")

    def _read(self, text: str, base: Answer) -> Answer | None:
        answered = replace(base, status="answered", error=None)
        if (form := self.meeting.question.format) is None:
            return replace(answered, text=tagged) if (tagged := tagged_answer(text)) else None
        text = self.meeting.communication.answer_part(getattr(form, "prediction", prediction)(text))
        if not text:
            return None
        try:
            value = form.extract(text)
        except FormatError:
            return None
        return None if value is None else replace(answered, text=text, value=value)


def working(worker: Speaker) -> str:
    return prompt_text(__package__, "worker").format(name=worker.name)


def _tool_traffic(events: Sequence[Event]) -> list[str]:
    calls = {e.id: e.body.call for e in events if isinstance(e.body, ToolCalled)}
    return [
        f"Called {call.name} {call.raw}, which gave: {event.body.text}"
        for event in events
        if isinstance(event.body, ToolReturned) and event.parent in calls
        if not (call := calls[event.parent]).name.startswith(DELEGATE)
    ]
