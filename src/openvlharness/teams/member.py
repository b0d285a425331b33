"""A team member: its definition, its session on one question, and drafting its role prompt."""

from __future__ import annotations

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from openvlharness.agents.agent import Agent
from openvlharness.agents.conversation import Conversation
from openvlharness.agents.output import JsonFormat, extract_tag, extract_tagged_answer
from openvlharness.agents.strategy import REPAIR_ROLE, SOLVER_ROLE, Strategy
from openvlharness.agents.types import (
    Answer,
    ConversationTurn,
    Question,
    QuestionPart,
    TaskWorkspace,
    artefact_is_answer,
)
from openvlharness.base.concurrency import gather_or_cancel
from openvlharness.base.errors import RejectedError, UnavailableError
from openvlharness.base.files import load_prompt
from openvlharness.base.parsing import strip_reasoning
from openvlharness.base.text import replace_surrogates
from openvlharness.context import Context
from openvlharness.media.video import Video
from openvlharness.models.types import (
    ChatMessage,
    ChatModel,
    ModelProfile,
    ModelRequest,
    ToolSpec,
    TruncatableText,
)
from openvlharness.teams.formats import MessageFormat
from openvlharness.tools.base import Tool
from openvlharness.trajectory.events import (
    HandedOff,
    MemberReported,
    ModelReplied,
    Trajectory,
    events_of_type,
)

SEEDS_PER_TURN = 1000  # a conversation counts up from its seed, once for each request
MAX_DRAFT_ATTEMPTS = 2


@dataclass(frozen=True, kw_only=True)
class MemberSpec:
    """The definition of one team member: its agent, its role and the role's prompt."""

    name: str
    role: str
    agent: Agent
    role_prompt: str = ""
    """Text that is appended to the agent's system prompt."""
    is_builtin_prompt: bool = False
    """Whether `role_prompt` is a default. Tiny models are not sent a default, since every extra
    sentence makes their answers worse."""
    task_template: str = "{question}"
    """The member's user message, with a placeholder for the question."""
    task_tools: tuple[str, ...] | None = None
    """The names of the question's own tools that the member may use; None for all."""
    answers: bool = False
    """Whether the member, as a worker, is asked for an answer and not only for findings."""
    description: str = ""
    """What the member does, for a manager that chooses among workers."""
    greedy: bool = False
    """Whether the member's model decodes at temperature 0."""

    def with_prompt(self, prompt: str) -> MemberSpec:
        agent = self.agent.variant(prompts={SOLVER_ROLE: prompt})
        return replace(self, agent=agent, role_prompt="")

    async def role_prompt_for(self, context: Context) -> str:
        if self.is_builtin_prompt and (await self.agent.model.profile(context)).brief:
            return ""
        return self.role_prompt

    async def prompt_and_tools(self, context: Context) -> tuple[str, Sequence[ToolSpec]]:
        """Return the member's editable prompt (the agent's and the role's), and its tools.

        Raises `ConfigError` if the member's model cannot follow its strategy.
        """
        role_prompt = await self.role_prompt_for(context)
        await self.agent.model.profile(context)  # here, so that a download shows its progress
        layout = await self.agent.layout(replace(context, trajectory=Trajectory()))
        prompt = "\n\n".join(filter(None, (layout.prompts[SOLVER_ROLE], role_prompt)))
        return prompt, layout.tools[SOLVER_ROLE]


@dataclass(frozen=True)
class SharedWorkspace:
    """A member's view of a task workspace that the team has already opened.

    It serves as both toolkit and workspace, so opening and closing it do nothing.
    """

    workspace: TaskWorkspace | None
    tool_names: Collection[str] | None = None
    """The workspace's tools that the member may use; None for all."""
    extra_tools: Sequence[Tool] = ()
    is_answer: bool = False

    @asynccontextmanager
    async def open(self, context: Context) -> AsyncIterator[TaskWorkspace]:
        yield self

    @property
    def tools(self) -> Sequence[Tool]:
        available = self.workspace.tools if self.workspace else ()
        allowed = [t for t in available if self.tool_names is None or t.name in self.tool_names]
        return [*allowed, *self.extra_tools]

    @property
    def finished(self) -> bool:
        return self.workspace is not None and self.workspace.finished

    async def artefact(self) -> str | None:
        return await self.workspace.artefact() if self.workspace else None


@dataclass(frozen=True, kw_only=True)
class MemberReport:
    """The outcome of one turn by a team member."""

    member: str
    text: str
    """The member's whole reply, of which `answer` is a part."""
    answer: Answer
    event_id: int
    """The id of the `MemberReported` event."""
    delivered: bool
    """Whether the member answered, or replied at all where no answer was required."""


@dataclass(kw_only=True)
class MemberSession:
    """One team member at work on one question: builds its requests and records its reports."""

    member: MemberSpec
    question: Question
    context: Context
    profile: ModelProfile
    role_prompt: str
    workspace: TaskWorkspace | None
    communication: MessageFormat
    instruction: str
    """The system text that asks for the team's message format."""
    turns: int = 0
    must_answer: bool = True
    """Whether a reply without a valid answer is retried. False for a manager and its workers,
    where a retry would ask for a guess, made without the other members' findings."""

    @property
    def name(self) -> str:
        return self.member.name

    @property
    def strategy(self) -> type[Strategy]:
        video = any(isinstance(part, Video) and part.has_pictures for part in self.question.parts)
        return self.member.agent.strategy_for(self.profile, video=video)

    def with_agent(self, **changes: Any) -> MemberSession:
        """Return a copy of the session in which the given fields of the agent are replaced."""
        agent = replace(self.member.agent, **changes)
        return replace(self, member=replace(self.member, agent=agent))

    async def take_turn(
        self, messages: Sequence[str] = (), *, role_instruction: str = "", answers: bool = True
    ) -> MemberReport:
        """Run one turn of the member in a new conversation, and record its report."""
        question = self.build_question(messages, role_instruction=role_instruction, answers=answers)
        async with self.start() as conversation:
            return await self.answer_in(conversation, question)

    async def answer_in(self, conversation: Conversation, question: Question) -> MemberReport:
        """Run one turn of the member in an open conversation, and record its report."""
        conversation.add(question)
        return self.record_report(await conversation.run())

    def start(self) -> Conversation:
        seed = (self.context.seed or 0) + SEEDS_PER_TURN * self.turns
        context, answer_part = replace(self.context, seed=seed), self.communication.answer_part
        return self.member.agent.start(context, repair=self.must_answer, answer_part=answer_part)

    def build_question(
        self,
        messages: Sequence[str] = (),
        *,
        role_instruction: str = "",
        answers: bool = True,
        extra_tools: Sequence[Tool] = (),
    ) -> Question:
        """Build the team's question as this member gets it.

        Args:
            messages: What other members have said.
            role_instruction: System text about the member's place in the team.
            answers: Whether the member is asked for an answer, or only for findings.
            extra_tools: Tools to add for this member, such as a manager's delegation tools.
        """
        question, workspace = self.question, self.workspace
        if not self.strategy.calls_tools and question.as_text:
            question, workspace = question.as_text, None
        before, _, after = map(str.strip, self.member.task_template.partition("{question}"))
        others = tuple(map(TruncatableText, messages))
        parts: tuple[QuestionPart, ...] = (before, *question.parts, after, *others)
        earlier = question.earlier
        if self.strategy.routes_question:  # routing reads the last turn, so it is left unchanged
            parts, preamble = question.parts, tuple(filter(None, (before, after, *others)))
            earlier += (ConversationTurn("user", preamble),) if preamble else ()
        is_answer = answers and artefact_is_answer(question)
        toolkit = SharedWorkspace(workspace, self.member.task_tools, extra_tools, is_answer)
        return replace(
            question,
            parts=tuple(part for part in parts if part != ""),
            earlier=earlier,
            system=self._system_prompt(question, role_instruction, answers),
            format=question.format if answers else None,
            toolkit=toolkit if workspace or extra_tools else None,
        )

    def record_report(self, answer: Answer) -> MemberReport:
        """Record a member's finished turn as a report. An unreachable server stops the team."""
        if answer.status == "unavailable":
            raise UnavailableError(answer.error or "the model could not be reached")
        text = _full_reply_text(answer)
        if not (extract_tagged_answer(text) or self.question.format):
            answer = replace(answer, text=self.communication.without_report(answer.text))
        problems = self.communication.parse(text).problems
        reported = MemberReported(
            self.member.role,
            text,
            status=answer.status,
            answer=answer.text,
            turn=self.turns,
            problems=problems,
            error=answer.error,
        )
        self.turns += 1
        has_result = answer.status == "answered" or answer.basis == "not_found"
        return MemberReport(
            member=self.name,
            text=text,
            answer=answer,
            event_id=self.context.record(reported).id,
            delivered=has_result or bool(text and not self.must_answer),
        )

    def hand_off(self, report: MemberReport, to: Sequence[str], attached: str = "") -> str:
        """Record that a report is passed to other members, and return the text they read."""
        text = report.text or f"(No report: {report.answer.error}.)"
        status = "completed" if report.delivered else "blocked"
        text = self.communication.render(f"{text}\n\n{attached}".strip(), status)
        text = replace_surrogates(text)
        problems = self.communication.parse(text).problems
        self.context.record(
            HandedOff(tuple(to), text, kind="report", report=report.event_id, problems=problems)
        )
        return text

    def _system_prompt(self, question: Question, role_instruction: str, answers: bool) -> str:
        """Build the system text that follows the editable prompt, out of an optimizer's reach."""
        sections = [self.role_prompt, question.system]
        if not self.profile.brief:
            sections.append(role_instruction)
            if not self.strategy.submits_answer:
                sections.append(load_prompt(__package__, "contract" if answers else "findings"))
                if answers and (question.format is None or isinstance(question.format, JsonFormat)):
                    sections[-1] += " " + load_prompt(__package__, "tag")
        return "\n\n".join(filter(None, (*sections, self.instruction)))


def _full_reply_text(answer: Answer) -> str:
    """Return a member's last reply in full, with the answer appended if the reply lacks it."""
    text = strip_reasoning(answer.exchange.reply.text) if answer.exchange else ""
    if answer.status in ("limit", "rejected"):
        return ""
    if answer.basis == "not_found":
        return text or answer.explanation
    replies = events_of_type(answer.events, ModelReplied)
    if len(replies) > 1 and replies[-1].role == REPAIR_ROLE:  # that reply has only the answer
        text = f"{strip_reasoning(replies[-2].text)}\n\n{text}"
    if answer.text in text or (answer.value is not None and text):
        return text
    return f"{text}\n\n<answer>{answer.text}</answer>" if text else answer.text


async def draft_prompts(
    model: ChatModel, task: str, topology: str, general_prompts: Mapping[str, str], context: Context
) -> dict[str, str]:
    """Have a model rewrite each role's general prompt for one particular task."""

    async def draft(role: str) -> str:
        request = (
            f"The task:\n{task}\n\nThe team is {topology}: {', '.join(general_prompts)}\n\n"
            f"The role: {role}\n\nIts general prompt:\n{general_prompts[role] or 'Solve the task.'}"
        )
        messages = (
            ChatMessage("system", (load_prompt(__package__, "draft"),)),
            ChatMessage("user", (request,), purpose="question"),
        )
        for attempt in range(MAX_DRAFT_ATTEMPTS):
            model_request = ModelRequest(messages, role="drafter", seed=attempt)
            reply = await model.complete(model_request, context)
            prompt = extract_tag(strip_reasoning(reply.text), "prompt")
            if prompt and reply.finish == "stop":
                return prompt
        cause = "raise its max_tokens" if reply.finish == "length" else "use a more capable model"
        raise RejectedError(f"{model.name} wrote no whole prompt for the {role}; {cause}")

    drafts = await gather_or_cancel(map(draft, general_prompts))
    return dict(zip(general_prompts, drafts, strict=True))
