"""The centralized topology: a manager delegates to workers over a shared transcript."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

from openvlharness.agents.output import JsonFormat, extract_prediction, extract_tagged_answer
from openvlharness.agents.strategy import SOLVER_ROLE
from openvlharness.agents.types import Answer, ConversationTurn, FormatError, artefact_is_answer
from openvlharness.base.concurrency import gather_or_cancel
from openvlharness.base.errors import RejectedError
from openvlharness.base.files import load_prompt
from openvlharness.base.parsing import strip_reasoning, unquoted_matches
from openvlharness.base.text import Json, pluralize
from openvlharness.context import Context
from openvlharness.models.types import (
    ChatMessage,
    ChatModel,
    ModelReply,
    ModelRequest,
    TruncatableText,
    WrapperModel,
)
from openvlharness.teams.formats import FreeformFormat
from openvlharness.teams.member import MemberReport, MemberSession
from openvlharness.teams.team import Edges, TeamRun, TeamTopology, with_sender_heading
from openvlharness.teams.vote import abstention_reason
from openvlharness.tools.base import Evidence, attachment_line
from openvlharness.trajectory.events import HandedOff, ModelUsage, TrajectoryEvent, tool_results

DELEGATE_TOOL_PREFIX = "delegate_to_"
# Not within a sentence or a tag, as in "I will write TERMINATE later".
TERMINATE_PATTERN = r"(?-i:(?>\*\*TERMINATE\*\*|\bTERMINATE\b\.?)(?!(?<!\.)\**,? [a-z]|</))"
LAST_TURN_PROMPT = "This is your last turn, and no worker can act again. Give the final answer now."
CONTINUE_PROMPT = (
    "Delegate a job, or give the final answer again with TERMINATE on a line after it."
)


@dataclass(frozen=True)
class CentralizedTopology(TeamTopology):
    """Orchestrator and workers: the first member manages the others, and gives the answer."""

    name = "centralized"
    required_members = 1

    max_turns: int = 18
    next_speaker: Literal["manager", "model", "everyone"] = "manager"
    """Who acts next: the worker that the `manager` delegates to, the member that an extra `model`
    call picks, or `everyone` once, after which the manager decides."""

    def edges(self, names: Sequence[str]) -> Edges:
        return tuple((names[0], worker) for worker in names[1:])

    async def run(self, team_run: TeamRun) -> Answer:
        sessions = await team_run.shared_sessions()
        manager, *workers = (replace(session, must_answer=False) for session in sessions)
        transcript = SharedTranscript(team_run, manager, self.max_turns)
        if not workers:
            alone = "You have no workers. Answer by yourself."
            return (await sessions[0].take_turn(role_instruction=alone)).answer
        if self.next_speaker == "model":
            return await _run_with_speaker_selection(transcript, workers)
        if self.next_speaker == "manager":
            # Given a video, the manager looks at frames and leaves the code to its workers.
            strategy = manager.member.agent.strategy_for(manager.profile)
            reason = f"the manager's {strategy.name} strategy makes no tool calls"
            try:
                if strategy.calls_tools:
                    return await _run_with_delegation(transcript, workers)
            except ToolsRefusedError:
                reason = "the server refuses the manager's tool calls"
            team_run.context.note("no_delegation", f"Every worker reports once, because {reason}")
        return await _run_all_workers(team_run, replace(manager, must_answer=True), workers)


async def _run_with_delegation(
    transcript: SharedTranscript, workers: list[MemberSession]
) -> Answer:
    """Run a centralized team whose manager assigns work by calling delegation tools.

    The manager keeps one conversation, which is run one reply at a time.
    """
    agent = transcript.manager.member.agent
    model, settings = TerminationDetector(agent.model), agent.settings
    manager = transcript.manager.with_agent(
        model=model, settings=settings.model_copy(update={"strategy": "tools"})
    )
    tasks: list[tuple[MemberSession, str]] = []
    tools = [DelegateTool(worker, tasks) for worker in workers]
    prompt = _manager_prompt("delegating", workers)

    def tell(text: str) -> None:
        conversation.add(ConversationTurn("user", (TruncatableText(text.lstrip()),)))

    async def take_turn(*, last: bool) -> tuple[MemberReport | None, bool]:
        """Return the manager's report, unless its reply called tools, and whether it is done."""
        if last:
            tell(LAST_TURN_PROMPT)
        context, first = manager.context, len(manager.context.trajectory)
        model.last_turn, model.text = last, ""
        tasks.clear()
        answer = await conversation.step()
        if model.refused_tools and settings.strategy is None:
            raise ToolsRefusedError
        report = manager.record_report(answer) if answer else None
        transcript.add_manager_turn(model.text, context.trajectory.since(first, context.member))
        return report, model.finished or bool(answer and answer.status in ("rejected", "limit"))

    async with manager.start() as conversation:
        conversation.add(manager.build_question(role_instruction=prompt, extra_tools=tools))
        while True:
            limit = transcript.limit_reached
            report, finished = await take_turn(last=limit is not None)
            if finished and not limit and transcript.lacks_answer(report):
                report, finished = await take_turn(last=True)
            if finished or limit:
                return await transcript.conclude(report, None if finished else limit)
            if tasks:
                tell(await transcript.delegate(*tasks[0]))
            if report and not transcript.limit_reached:  # a user message must follow its reply
                tell(CONTINUE_PROMPT)


async def _run_with_speaker_selection(
    transcript: SharedTranscript, workers: list[MemberSession]
) -> Answer:
    """Run a group chat in which an extra model call picks who speaks after the manager."""
    manager, role_instruction = transcript.manager, _manager_prompt("chairing", workers)
    last = -1  # the position of the round-robin fallback
    while True:
        limit = transcript.limit_reached
        reminder = [LAST_TURN_PROMPT] if limit else []
        report, finished = await transcript.take_turn(manager, role_instruction, reminder)
        if finished and not limit and transcript.lacks_answer(report):
            report, _ = await transcript.take_turn(manager, role_instruction, [LAST_TURN_PROMPT])
        if finished or limit or report.answer.status == "rejected":
            return await transcript.conclude(report, None if finished else limit)
        if transcript.limit_reached:
            continue
        chosen = await _select_speaker(transcript, manager, workers)
        if chosen is None:
            chosen = workers[last := (last + 1) % len(workers)]
            manager.context.note("next_speaker", f"No one was named, so {chosen.name} is next")
        if chosen is not manager:
            transcript.hand_off(manager, report, chosen)
            report, finished = await transcript.take_turn(chosen, _worker_prompt(chosen))
            transcript.hand_off(chosen, report, manager)
            if finished:
                return await transcript.conclude(report, None)


async def _select_speaker(
    transcript: SharedTranscript, manager: MemberSession, workers: list[MemberSession]
) -> MemberSession | None:
    """Ask the manager's model who should speak next. Return None if it names no member."""
    everyone = {session.name.casefold(): session for session in (manager, *workers)}
    names = "\n".join(f"{s.name}: {s.member.description}" for s in everyone.values())
    prompt = load_prompt(__package__, "next_speaker").format(names=names)
    chat = (manager.question.text, *map(TruncatableText, transcript.entries))
    messages = (ChatMessage("system", (prompt,)), ChatMessage("user", chat, purpose="question"))
    request = ModelRequest(messages, role="next_speaker", seed=manager.context.seed)
    reply = await manager.member.agent.model.complete(request, manager.context)
    words = re.findall(r"[\w-]+", reply.text.casefold())
    named = [everyone[word] for word in words if word in everyone]
    # A worker wins over the manager, as in "The manager wants the coder".
    return min(named, key=lambda session: session is manager, default=None)


async def _run_all_workers(
    team_run: TeamRun, manager: MemberSession, workers: list[MemberSession]
) -> Answer:
    """Run every worker once, concurrently, and let the manager answer from their reports."""
    reports = await gather_or_cancel(map(_run_worker, workers))
    messages = []
    for worker, report in zip(workers, reports, strict=True):
        team_run.record_missing_report(report)
        messages.append(with_sender_heading(worker.name, worker.hand_off(report, [manager.name])))
    instruction = load_prompt(__package__, "reading")
    return (await manager.take_turn(messages, role_instruction=instruction)).answer


def _manager_prompt(name: str, workers: Sequence[MemberSession]) -> str:
    prompt = load_prompt(__package__, name).format(workers=", ".join(w.name for w in workers))
    return f"{prompt} {load_prompt(__package__, 'terminate')}"


class ToolsRefusedError(Exception):
    """The manager's server rejects requests with tools, so the manager cannot delegate."""


@dataclass
class TerminationDetector(WrapperModel):
    """A model wrapper that detects the stop word TERMINATE, and removes it from the reply.

    Any tool calls in such a reply are dropped too.
    """

    model: ChatModel
    _: KW_ONLY
    last_turn: bool = False
    """Whether tool calls are forbidden, because the answer is due."""
    finished: bool = False
    """Whether any reply has contained TERMINATE."""
    refused_tools: bool = False
    text: str = ""
    """The latest reply, without its reasoning."""

    async def complete(self, request: ModelRequest, context: Context) -> ModelReply:
        try:
            sent = replace(request, tool_choice="none") if self.last_turn else request
            reply = await self.model.complete(sent, context)
        except RejectedError as error:
            self.refused_tools = error.reason == "tools_refused"
            raise
        if request.role != SOLVER_ROLE:
            return reply
        self.finished |= bool(unquoted_matches(TERMINATE_PATTERN, strip_reasoning(reply.text)))
        if self.finished or self.last_turn:
            text = reply.text
            for word in reversed(unquoted_matches(TERMINATE_PATTERN, text)):
                text = text[: word.start()] + text[word.end() :]
            message = replace(reply.message, parts=(text.strip(),), calls=(), native=None)
            reply = replace(reply, message=message)
        self.text = strip_reasoning(reply.text)
        return reply


@dataclass(frozen=True)
class DelegateTool:
    """The tool by which a manager queues a task for a worker, who acts after the manager's turn."""

    worker: MemberSession
    tasks: list[tuple[MemberSession, str]]
    """The queue that all the manager's tools share, of a worker and its instructions."""

    @property
    def name(self) -> str:
        return DELEGATE_TOOL_PREFIX + self.worker.name

    @property
    def description(self) -> str:
        return self.worker.member.description

    @property
    def schema(self) -> Json:
        instructions = {"type": "string", "description": "What to do, and what to report."}
        properties = {"instructions": instructions}
        return {"type": "object", "properties": properties, "required": ["instructions"]}

    async def run(self, args: Any, context: Context) -> Evidence:
        if self.tasks:
            first, _ = self.tasks[0]
            return Evidence(f"Not started: {first.name} acts first. Ask again afterwards.")
        self.tasks.append((self.worker, args["instructions"]))
        return Evidence(f"The report of {self.worker.name} follows.", summary="delegated")


@dataclass
class SharedTranscript:
    """The group chat of a centralized team: all messages so far, and the count of turns."""

    team_run: TeamRun
    manager: MemberSession
    max_turns: int
    _: KW_ONLY
    turns: int = 0
    entries: list[str] = field(default_factory=list)
    """The messages as members read them, each under its sender's name."""
    _replies: list[tuple[str, str]] = field(default_factory=list)
    """Each reply's sender and text, in which to look for an answer if the manager gives none."""

    @property
    def limit_reached(self) -> str | None:
        """A description of the turn or budget limit that makes the next turn the last, if any."""
        if self.turns + 1 >= self.max_turns:
            return f"the limit of {pluralize(self.max_turns, 'turn')}"
        return self.team_run.context.budget.limit_reached

    def add_manager_turn(self, text: str, events: Sequence[TrajectoryEvent]) -> None:
        self.turns += 1
        self._replies.append((self.manager.name, text))
        if whole := "\n".join(filter(None, (text, *_tool_call_lines(events)))):
            self.entries.append(with_sender_heading(self.manager.name, whole))

    async def delegate(self, worker: MemberSession, instructions: str) -> str:
        """Run a worker on the whole transcript, and return its report for the manager."""
        self.manager.context.record(HandedOff((worker.name,), instructions, kind="instructions"))
        heading = f"{self.manager.name} to {worker.name}"
        self.entries.append(with_sender_heading(heading, instructions))
        report = await _run_worker(worker, self.entries)
        self.team_run.record_missing_report(report)
        self._replies.append((worker.name, report.text))
        text, replies = worker.hand_off(report, [self.manager.name]), 1
        if isinstance(self.team_run.communication, FreeformFormat):
            # The worker's tool calls enter the transcript, and each model call counts as a turn.
            text = "\n".join((*_tool_call_lines(report.answer.events), text))
            replies = max(1, report.answer.usage.get(SOLVER_ROLE, ModelUsage()).calls)
        self.turns += replies
        self.entries.append(with_sender_heading(worker.name, text))
        return self.entries[-1]

    async def take_turn(
        self, session: MemberSession, role_instruction: str, extra_messages: Sequence[str] = ()
    ) -> tuple[MemberReport, bool]:
        """Let one member post to the group chat. Return its report and whether it terminated."""
        model = TerminationDetector(session.member.agent.model)
        answers = session is self.manager or session.member.answers
        report = await session.with_agent(model=model).take_turn(
            [*self.entries, *extra_messages], role_instruction=role_instruction, answers=answers
        )
        session.turns += 1
        self.turns += 1
        self._replies.append((session.name, report.text))
        self.entries.append(with_sender_heading(session.name, report.text))
        return report, model.finished

    def hand_off(self, sender: MemberSession, report: MemberReport, to: MemberSession) -> None:
        """Record the latest message as a hand-off, and rewrite it in the team's message format."""
        self.entries[-1] = with_sender_heading(sender.name, sender.hand_off(report, [to.name]))

    def lacks_answer(self, last: MemberReport | None) -> bool:
        """Return whether the manager terminated without an answer, and must be asked for one.

        A worker's answer may stand in for the manager's, unless the answer is typed JSON.
        """
        answer_format = self.team_run.question.format
        base = last.answer if last else Answer("no_answer")
        has_artefact = artefact_is_answer(self.team_run.question)
        if answer_format is None or has_artefact or base.status != "no_answer":
            return False
        answers = (self._extract_answer(text, base) for _, text in self._replies)
        return isinstance(answer_format, JsonFormat) or not any(answers)

    async def conclude(self, last: MemberReport | None, limit: str | None) -> Answer:
        """Return the team's answer: that of the last message, or else the latest in the chat.

        `limit` describes the limit that ended the work, if one did.
        """
        context, answer_format = self.team_run.context, self.team_run.question.format
        if limit:
            context.degrade("limit", f"The manager had not finished at {limit}")
        is_final = last and (answer_format or not limit or extract_tagged_answer(last.text))
        if last and is_final and not abstention_reason(last.answer, answer_format):
            return last.answer
        if last and last.answer.status == "rejected" and len(self._replies) == 1:
            return last.answer
        workspace = self.manager.workspace
        base = last.answer if last else Answer("no_answer", member=self.manager.context.member)
        base = replace(base, artefact=await workspace.artefact() if workspace else None)
        candidates = list(self._replies)
        if base.artefact and artefact_is_answer(self.team_run.question):
            candidates.append((self.manager.name, base.artefact))
        for name, text in reversed(candidates):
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
        if (answer_format := self.team_run.question.format) is None:
            tagged = extract_tagged_answer(text)
            return replace(answered, text=tagged) if tagged else None
        text = self.team_run.communication.answer_part(extract_prediction(text, answer_format))
        if not text:
            return None
        try:
            value = answer_format.extract(text)
        except FormatError:
            return None
        return None if value is None else replace(answered, text=text, value=value)


def _worker_prompt(worker: MemberSession) -> str:
    return load_prompt(__package__, "worker").format(name=worker.name)


async def _run_worker(worker: MemberSession, messages: Sequence[str] = ()) -> MemberReport:
    prompt, answers = _worker_prompt(worker), worker.member.answers
    return await worker.take_turn(messages, role_instruction=prompt, answers=answers)


def _tool_call_lines(events: Sequence[TrajectoryEvent]) -> list[str]:
    """Describe each tool call and its result for the transcript, except for delegations."""
    return [
        f"Called {call.name} {call.raw}, which gave: "
        + result.text.removesuffix(attachment_line(result.images))  # only text is passed on
        for call, result in tool_results(events)
        if not call.name.startswith(DELEGATE_TOOL_PREFIX)
    ]
