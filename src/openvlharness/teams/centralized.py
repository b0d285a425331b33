"""The centralized topology: a manager delegates to workers over a shared transcript, and gives
the answer.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from openvlharness.agents.output import JsonFormat, extract_prediction, extract_tagged_answer
from openvlharness.agents.types import Answer, ConversationTurn, FormatError, artefact_is_answer
from openvlharness.base.concurrency import gather_or_cancel
from openvlharness.base.errors import RejectedError
from openvlharness.base.files import load_prompt
from openvlharness.base.parsing import own_matches, strip_reasoning
from openvlharness.base.text import Json, pluralize
from openvlharness.context import Context
from openvlharness.models.types import (
    ChatMessage,
    ChatModel,
    ModelProfile,
    ModelReply,
    ModelRequest,
    TruncatableText,
)
from openvlharness.teams.member import MemberReport, MemberSession
from openvlharness.teams.team import Edges, TeamRun, with_sender_heading
from openvlharness.teams.vote import abstention_reason
from openvlharness.tools.base import Evidence
from openvlharness.trajectory.events import HandedOff, ToolCalled, ToolReturned, TrajectoryEvent

DELEGATE_TOOL_PREFIX = "delegate_to_"
# Not within a sentence or a tag, as in "I will write TERMINATE later".
TERMINATE_PATTERN = r"(?-i:(?>\*\*TERMINATE\*\*|\bTERMINATE\b\.?)(?!(?<!\.)\**,? [a-z]|</))"
LAST_TURN_PROMPT = "This is your last turn, and no worker can act again. Give the final answer now."
CONTINUE_PROMPT = (
    "Delegate a job, or give the final answer again with TERMINATE on a line after it."
)


class ToolsRefusedError(Exception):
    """The manager's server takes no tools."""


@dataclass
class TerminationDetector:
    """A model whose replies lose the word TERMINATE, and with it any calls that came along."""

    model: ChatModel
    last_turn: bool = False
    finished: bool = False
    refused_tools: bool = False
    text: str = ""

    @property
    def name(self) -> str:
        return self.model.name

    async def profile(self, context: Context) -> ModelProfile:
        return await self.model.profile(context)

    async def count_tokens(self, text: str, context: Context) -> int | None:
        return await self.model.count_tokens(text, context)

    async def complete(self, request: ModelRequest, context: Context) -> ModelReply:
        try:
            asked = replace(request, tool_choice="none") if self.last_turn else request
            reply = await self.model.complete(asked, context)
        except RejectedError as error:
            self.refused_tools = error.reason == "tools_refused"
            raise
        if request.role != "solver":
            return reply
        self.finished |= bool(own_matches(TERMINATE_PATTERN, strip_reasoning(reply.text)))
        if self.finished or self.last_turn:
            text = reply.text
            for word in reversed(own_matches(TERMINATE_PATTERN, text)):
                text = text[: word.start()] + text[word.end() :]
            message = replace(reply.message, parts=(text.strip(),), calls=(), native=None)
            reply = replace(reply, message=message)
        self.text = strip_reasoning(reply.text)
        return reply


@dataclass(frozen=True)
class DelegatedTask:
    worker: str
    instructions: str


@dataclass(frozen=True)
class DelegateTool:
    """The tool only takes the job down. The worker acts once the manager's turn is over."""

    worker: str
    description: str
    tasks: list[DelegatedTask] = field(repr=False)

    @property
    def name(self) -> str:
        return DELEGATE_TOOL_PREFIX + self.worker

    @property
    def schema(self) -> Json:
        instructions = {"type": "string", "description": "What to do, and what to report."}
        properties = {"instructions": instructions}
        return {"type": "object", "properties": properties, "required": ["instructions"]}

    async def run(self, args: Any, context: Context) -> Evidence:
        if self.tasks:
            return Evidence(
                f"Not started: {self.tasks[0].worker} acts first. Ask again afterwards."
            )
        self.tasks.append(DelegatedTask(self.worker, args["instructions"]))
        return Evidence(f"The report of {self.worker} follows.", summary="delegated")


@dataclass(frozen=True)
class ManagerTurn:
    """A reply with no calls is a `report`. `events` include those of its calls."""

    text: str
    events: Sequence[TrajectoryEvent]
    report: MemberReport | None
    task: DelegatedTask | None
    finished: bool


class ManagerSession:
    def __init__(
        self, speaker: MemberSession, workers: Sequence[MemberSession], role_instruction: str
    ) -> None:
        self._model = TerminationDetector(speaker.member.agent.model)
        agent = replace(speaker.member.agent, model=self._model, strategy="tools")
        self._may_fall_back = speaker.member.agent.strategy is None
        self._session = replace(speaker, member=replace(speaker.member, agent=agent))
        self._tasks: list[DelegatedTask] = []
        tools = [DelegateTool(w.name, w.member.description, self._tasks) for w in workers]
        self._conversation = self._session.start()
        self._conversation.add(
            self._session.build_question(role_instruction=role_instruction, extra_tools=tools)
        )
        self._is_waiting = False  # it spoke last, and must be spoken to

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._conversation.close()

    def add_message(self, text: str) -> None:
        self._conversation.add(ConversationTurn("user", (TruncatableText(text.lstrip()),)))

    async def take_turn(self, *, last: bool) -> ManagerTurn:
        context, model = self._session.context, self._model
        if last or self._is_waiting:
            self.add_message(LAST_TURN_PROMPT if last else CONTINUE_PROMPT)
        model.last_turn, model.text, first = last, "", len(context.trajectory)
        self._tasks.clear()
        answer = await self._conversation.step()
        if model.refused_tools and self._may_fall_back:
            raise ToolsRefusedError
        self._is_waiting = answer is not None
        report = self._session.record_report(answer) if answer else None
        gave_up = answer is not None and answer.status in ("rejected", "limit")
        events = context.trajectory.since(first, context.member)
        job = self._tasks[0] if self._tasks else None
        return ManagerTurn(model.text, events, report, job, model.finished or gave_up)


@dataclass
class SharedTranscript:
    team_run: TeamRun
    manager: MemberSession
    max_turns: int
    turns: int = 0
    entries: list[str] = field(default_factory=list)
    _replies: list[tuple[str, str]] = field(default_factory=list)

    @property
    def limit_reached(self) -> str | None:
        """The limit that makes the next turn the last."""
        if self.turns + 1 >= self.max_turns:
            return f"the limit of {pluralize(self.max_turns, 'turn')}"
        return self.team_run.context.budget.limit_reached

    def add_manager_turn(self, text: str, events: Sequence[TrajectoryEvent]) -> None:
        self.turns += 1
        self._replies.append((self.manager.name, text))
        if whole := "\n".join(filter(None, (text, *_tool_call_lines(events)))):
            self.entries.append(with_sender_heading(self.manager.name, whole))

    async def delegate(self, worker: MemberSession, instructions: str) -> str:
        """Have `worker` act on the whole transcript. Returns what the manager is to read."""
        self.manager.context.record(HandedOff((worker.name,), instructions, "instructions"))
        self.entries.append(
            with_sender_heading(f"{self.manager.name} to {worker.name}", instructions)
        )
        answers = worker.member.answers
        report = await worker.take_turn(
            self.entries, role_instruction=worker_prompt(worker), answers=answers
        )
        self.team_run.record_missing_report(report)
        self._replies.append((worker.name, report.text))
        text, replies = worker.hand_off(report, [self.manager.name]), 1
        if self.team_run.communication.name == "freeform":  # its steps enter too, and count
            text = "\n".join((*_tool_call_lines(report.answer.events), text))
            replies = max(1, getattr(report.answer.usage.get("solver"), "calls", 0))
        self.turns += replies
        self.entries.append(with_sender_heading(worker.name, text))
        return self.entries[-1]

    async def take_turn(
        self, speaker: MemberSession, role_instruction: str, extra_messages: Sequence[str] = ()
    ) -> tuple[MemberReport, bool]:
        """One message from `speaker`, and whether it said TERMINATE."""
        member = speaker.member
        model = TerminationDetector(member.agent.model)
        heard = replace(speaker, member=replace(member, agent=replace(member.agent, model=model)))
        answers = speaker is self.manager or member.answers
        report = await heard.take_turn(
            [*self.entries, *extra_messages], role_instruction=role_instruction, answers=answers
        )
        speaker.turns += 1
        self.turns += 1
        self._replies.append((speaker.name, report.text))
        self.entries.append(with_sender_heading(speaker.name, report.text))
        return report, model.finished

    def hand_off(self, sender: MemberSession, report: MemberReport, to: MemberSession) -> None:
        """Put the latest message into the team's form of report."""
        self.entries[-1] = with_sender_heading(sender.name, sender.hand_off(report, [to.name]))

    def lacks_answer(self, last: MemberReport | None) -> bool:
        """Whether the manager must be asked for it. A typed answer is always its own to give."""
        form = self.team_run.question.format
        base = last.answer if last else Answer("no_answer")
        is_made = artefact_is_answer(self.team_run.question)
        if form is None or is_made or base.status != "no_answer":
            return False
        return isinstance(form, JsonFormat) or not any(
            self._extract_answer(t, base) for _, t in self._replies
        )

    async def conclude(self, last: MemberReport | None, limit: str | None) -> Answer:
        """The last message's answer, or else the latest that there is. `cap` ended the work."""
        context, form = self.team_run.context, self.team_run.question.format
        if limit:
            context.degrade("limit", f"The manager had not finished at {limit}")
        is_meant = last and (form or not limit or extract_tagged_answer(last.text))
        if last and is_meant and not abstention_reason(last.answer, form):
            return last.answer
        if last and last.answer.status == "rejected" and len(self._replies) == 1:
            return last.answer
        workspace = self.manager.workspace
        base = last.answer if last else Answer("no_answer", member=self.manager.context.member)
        base = replace(base, artefact=await workspace.artefact() if workspace else None)
        said = list(self._replies)
        if base.artefact and artefact_is_answer(self.team_run.question):
            said.append((self.manager.name, base.artefact))
        for name, text in reversed(said):
            if answer := self._extract_answer(text, replace(base, member=(*context.member, name))):
                if name != self.manager.name:
                    context.degrade("worker_answer", f"The manager gave no answer; used {name}'s")
                return answer
        if limit:
            error = f"the manager had not finished at {limit}, and no message holds an answer"
            return replace(base, status="limit", text="", value=None, error=error)
        return base if last else replace(base, error="the manager finished with no answer")

    def _extract_answer(self, text: str, base: Answer) -> Answer | None:
        answered = replace(base, status="answered", error=None)
        if (form := self.team_run.question.format) is None:
            return (
                replace(answered, text=tagged) if (tagged := extract_tagged_answer(text)) else None
            )
        text = self.team_run.communication.answer_part(
            getattr(form, "prediction", extract_prediction)(text)
        )
        if not text:
            return None
        try:
            value = form.extract(text)
        except FormatError:
            return None
        return None if value is None else replace(answered, text=text, value=value)


def worker_prompt(worker: MemberSession) -> str:
    return load_prompt(__package__, "worker").format(name=worker.name)


def _tool_call_lines(events: Sequence[TrajectoryEvent]) -> list[str]:
    calls = {e.id: e.body.call for e in events if isinstance(e.body, ToolCalled)}
    return [
        f"Called {call.name} {call.raw}, which gave: {event.body.text}"
        for event in events
        if isinstance(event.body, ToolReturned) and event.parent in calls
        if not (call := calls[event.parent]).name.startswith(DELEGATE_TOOL_PREFIX)
    ]


@dataclass(frozen=True)
class CentralizedTopology:
    """The next speaker is whom the `manager` delegates to, or whom a further `model` call picks.
    With `everyone`, each worker reports once and the manager then decides.
    """

    name: ClassVar[str] = "centralized"
    shares_messages: ClassVar[bool] = True
    required_members: ClassVar[int] = 1

    max_turns: int = 18
    next_speaker: Literal["manager", "model", "everyone"] = "manager"

    def edges(self, names: Sequence[str]) -> Edges:
        return tuple((names[0], worker) for worker in names[1:])

    async def run(self, meeting: TeamRun) -> Answer:
        seated = await meeting.shared_sessions()
        manager, *workers = (replace(speaker, must_answer=False) for speaker in seated)
        minutes = SharedTranscript(meeting, manager, self.max_turns)
        if not workers:
            alone = "You have no workers. Answer by yourself."
            return (await seated[0].take_turn(role_instruction=alone)).answer
        if self.next_speaker == "model":
            return await _run_with_speaker_selection(minutes, manager, workers)
        if self.next_speaker == "manager":
            # Of a video it gets frames, and leaves the code to its workers.
            strategy = manager.member.agent.strategy_for(manager.profile)
            why = f"the manager's {strategy} strategy makes no tool calls"
            try:
                if strategy == "tools":
                    return await _run_with_delegation(minutes, manager, workers)
            except ToolsRefusedError:
                why = "the server refuses the manager's tool calls"
            meeting.context.note("no_delegation", f"Every worker reports once, because {why}")
        return await _run_all_workers(meeting, replace(manager, must_answer=True), workers)


async def _run_with_delegation(
    minutes: SharedTranscript, speaker: MemberSession, workers: list[MemberSession]
) -> Answer:
    by_name = {worker.name: worker for worker in workers}
    async with ManagerSession(speaker, workers, _manager_prompt("delegating", workers)) as manager:
        while True:
            cap = minutes.limit_reached
            turn = await manager.take_turn(last=cap is not None)
            minutes.add_manager_turn(turn.text, turn.events)
            if turn.finished and not cap and minutes.lacks_answer(turn.report):
                turn = await manager.take_turn(last=True)
                minutes.add_manager_turn(turn.text, turn.events)
            if turn.finished or cap:
                return await minutes.conclude(turn.report, None if turn.finished else cap)
            if turn.task:
                manager.add_message(
                    await minutes.delegate(by_name[turn.task.worker], turn.task.instructions)
                )


async def _run_with_speaker_selection(
    minutes: SharedTranscript, manager: MemberSession, workers: list[MemberSession]
) -> Answer:
    situation, last = _manager_prompt("chairing", workers), -1
    while True:
        cap = minutes.limit_reached
        report, finished = await minutes.take_turn(
            manager, situation, [LAST_TURN_PROMPT] if cap else []
        )
        if finished and not cap and minutes.lacks_answer(report):
            report, _ = await minutes.take_turn(manager, situation, [LAST_TURN_PROMPT])
        if finished or cap or report.answer.status == "rejected":
            return await minutes.conclude(report, None if finished else cap)
        if minutes.limit_reached:
            continue
        chosen = await _select_speaker(minutes, manager, workers)
        if chosen is None:
            chosen = workers[last := (last + 1) % len(workers)]
            manager.context.note("next_speaker", f"No one was named, so {chosen.name} is next")
        if chosen is not manager:
            minutes.hand_off(manager, report, chosen)
            report, finished = await minutes.take_turn(chosen, worker_prompt(chosen))
            minutes.hand_off(chosen, report, manager)
            if finished:
                return await minutes.conclude(report, None)


async def _select_speaker(
    minutes: SharedTranscript, manager: MemberSession, workers: list[MemberSession]
) -> MemberSession | None:
    everyone = {speaker.name.casefold(): speaker for speaker in (manager, *workers)}
    names = "\n".join(f"{s.name}: {s.member.description}" for s in everyone.values())
    messages = (
        ChatMessage("system", (load_prompt(__package__, "next_speaker").format(names=names),)),
        ChatMessage(
            "user",
            (manager.question.text, *map(TruncatableText, minutes.entries)),
            purpose="question",
        ),
    )
    request = ModelRequest(messages, role="next_speaker", seed=manager.context.seed)
    reply = await manager.member.agent.model.complete(request, manager.context)
    words = re.findall(r"[\w-]+", reply.text.casefold())
    named = [everyone[word] for word in words if word in everyone]
    return min(named, key=lambda speaker: speaker is manager, default=None)  # "The manager wants…"


async def _run_all_workers(
    meeting: TeamRun, manager: MemberSession, workers: list[MemberSession]
) -> Answer:
    reports = await gather_or_cancel(
        worker.take_turn(role_instruction=worker_prompt(worker), answers=worker.member.answers)
        for worker in workers
    )
    notes = []
    for worker, report in zip(workers, reports, strict=True):
        meeting.record_missing_report(report)
        notes.append(with_sender_heading(worker.name, worker.hand_off(report, [manager.name])))
    return (
        await manager.take_turn(notes, role_instruction=load_prompt(__package__, "reading"))
    ).answer


def _manager_prompt(how: str, workers: Sequence[MemberSession]) -> str:
    leading = load_prompt(__package__, how).format(workers=", ".join(w.name for w in workers))
    return f"{leading} {load_prompt(__package__, 'terminate')}"
