"""A team member: its specification, its session on one question, its view of a shared workspace,
and drafting role prompts with a model.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from openvlharness.agents.agent import Agent
from openvlharness.agents.conversation import Conversation
from openvlharness.agents.output import JsonFormat, extract_tag, extract_tagged_answer
from openvlharness.agents.strategy import SOLVER_ROLE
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


@dataclass(frozen=True)
class MemberSpec:
    """Its role's prompt is the agent's prompt followed by `duty`.

    A `stock` duty is left out for tiny models, which answer worse for every sentence that they are
    told. `task_tools` picks from the question's own tools, and None is all of them. `task` words
    its request around `{question}`. `greedy` says that its model is set to temperature 0.
    """

    name: str
    role: str
    agent: Agent
    role_prompt: str = ""
    is_builtin_prompt: bool = False
    task_template: str = "{question}"
    task_tools: tuple[str, ...] | None = None
    answers: bool = False
    description: str = ""
    greedy: bool = False

    def with_prompt(self, prompt: str) -> MemberSpec:
        return replace(
            self, agent=self.agent.variant(prompts={SOLVER_ROLE: prompt}), role_prompt=""
        )

    async def role_prompt_for(self, context: Context) -> str:
        return (
            ""
            if self.is_builtin_prompt and (await self.agent.model.profile(context)).brief
            else self.role_prompt
        )

    async def prompt(self, context: Context) -> str:
        """Raises `ConfigError` if its model cannot follow its strategy."""
        duty = await self.role_prompt_for(context)
        await self.agent.model.profile(context)  # here, so that a download shows its progress
        own = (await self.agent.layout(replace(context, trajectory=Trajectory()))).prompts[
            SOLVER_ROLE
        ]
        return "\n\n".join(filter(None, (own, duty)))


@dataclass(frozen=True)
class SharedWorkspace:
    """Both a toolkit and its workspace: opening and closing it do nothing.

    It has those of the workspace's tools that are `named` (None: all), and the `extra` ones.
    """

    workspace: TaskWorkspace | None
    tool_names: Collection[str] | None = None
    extra_tools: Sequence[Tool] = ()
    is_answer: bool = False

    @asynccontextmanager
    async def open(self, context: Context) -> AsyncIterator[TaskWorkspace]:
        yield self

    @property
    def tools(self) -> Sequence[Tool]:
        there = self.workspace.tools if self.workspace else ()
        return [
            *(t for t in there if self.tool_names is None or t.name in self.tool_names),
            *self.extra_tools,
        ]

    @property
    def finished(self) -> bool:
        return getattr(self.workspace, "finished", False)

    async def artefact(self) -> str | None:
        return await self.workspace.artefact() if self.workspace else None


SEEDS_PER_TURN = 1000  # a conversation counts up from its seed, once for each request


@dataclass(frozen=True)
class MemberReport:
    """`text` is all that the member said, and `event` the id of the record of that.

    It has `delivered` if it answered, or said anything where no answer was due.
    """

    member: str
    text: str
    answer: Answer
    event_id: int
    delivered: bool


@dataclass
class MemberSession:
    """`instruction` asks for the team's form of report.

    A manager and its workers are not `bound` to answer in each reply. To repair such a reply would
    be to ask for a guess, made without what the others have found.
    """

    member: MemberSpec
    question: Question
    context: Context
    profile: ModelProfile
    role_prompt: str
    workspace: TaskWorkspace | None
    communication: MessageFormat
    instruction: str
    turns: int = 0
    must_answer: bool = True

    @property
    def name(self) -> str:
        return self.member.name

    @property
    def strategy(self) -> str:
        video = any(isinstance(part, Video) for part in self.question.parts)
        return self.member.agent.strategy_for(self.profile, video=video)

    async def take_turn(
        self, messages: Sequence[str] = (), *, role_instruction: str = "", answers: bool = True
    ) -> MemberReport:
        """One turn, in a conversation of its own."""
        async with self.start() as conversation:
            conversation.add(
                self.build_question(messages, role_instruction=role_instruction, answers=answers)
            )
            return self.record_report(await conversation.run())

    def start(self) -> Conversation:
        seed = (self.context.seed or 0) + SEEDS_PER_TURN * self.turns
        conversation = self.member.agent.start(replace(self.context, seed=seed))
        conversation.repairs = self.must_answer
        conversation.answer_part = self.communication.answer_part
        return conversation

    def build_question(
        self,
        messages: Sequence[str] = (),
        *,
        role_instruction: str = "",
        answers: bool = True,
        extra_tools: Sequence[Tool] = (),
    ) -> Question:
        """The question as this member gets it. `notes` are what others have said."""
        question, workspace = self.question, self.workspace
        if self.strategy != "tools" and question.as_text:
            question, workspace = question.as_text, None
        before, _, after = (
            part.strip() for part in self.member.task_template.partition("{question}")
        )
        said = tuple(map(TruncatableText, messages))
        parts: tuple[QuestionPart, ...] = (before, *question.parts, after, *said)
        earlier = question.earlier
        if self.strategy == "guided":  # it picks tools by the last turn, so that is left as it is
            parts, told = question.parts, tuple(filter(None, (before, after, *said)))
            earlier += (ConversationTurn("user", told),) if told else ()
        is_answer = answers and artefact_is_answer(question)
        lent = SharedWorkspace(workspace, self.member.task_tools, extra_tools, is_answer)
        return replace(
            question,
            parts=tuple(part for part in parts if part != ""),
            earlier=earlier,
            system=self._system_prompt(question, role_instruction, answers),
            format=question.format if answers else None,
            toolkit=lent if workspace or extra_tools else None,
        )

    def record_report(self, answer: Answer) -> MemberReport:
        """Record the end of a turn. An unreachable server ends the whole team's work."""
        if answer.status == "unavailable":
            raise UnavailableError(answer.error or "the model could not be reached")
        text = _full_reply_text(answer)
        if not (extract_tagged_answer(text) or self.question.format):
            answer = replace(answer, text=self.communication.without_report(answer.text))
        problems = self.communication.parse(text).problems
        reported = MemberReported(
            self.member.role, text, answer.status, answer.text, self.turns, problems, answer.error
        )
        self.turns += 1
        delivered = answer.status == "answered" or bool(text and not self.must_answer)
        return MemberReport(self.name, text, answer, self.context.record(reported).id, delivered)

    def hand_off(self, report: MemberReport, to: Sequence[str], attached: str = "") -> str:
        """Record `report` as passed on, and return what its readers get."""
        text = report.text or f"(No report: {report.answer.error}.)"
        status = "completed" if report.delivered else "blocked"
        text = self.communication.render(f"{text}\n\n{attached}".strip(), status)
        text = replace_surrogates(text)
        problems = self.communication.parse(text).problems
        self.context.record(HandedOff(tuple(to), text, "report", report.event_id, problems))
        return text

    def _system_prompt(self, question: Question, situation: str, answers: bool) -> str:
        """What follows the editable prompt, so that no edit can remove it."""
        told = [situation, load_prompt(__package__, "contract" if answers else "findings")]
        if answers and (question.format is None or isinstance(question.format, JsonFormat)):
            told[-1] += " " + load_prompt(__package__, "tag")
        if self.profile.brief or self.strategy == "code":  # code has its own way to answer
            told = [] if self.profile.brief else [situation]
        return "\n\n".join(
            filter(None, (self.role_prompt, question.system, *told, self.instruction))
        )


def _full_reply_text(answer: Answer) -> str:
    """The last reply, with its reasoning and report, and the answer if that is not in it."""
    text = strip_reasoning(answer.exchange.reply.text) if answer.exchange else ""
    if answer.status in ("limit", "rejected"):
        return ""
    replies = events_of_type(answer.events, ModelReplied)
    if len(replies) > 1 and replies[-1].role == "repair":  # which holds the answer alone
        text = f"{strip_reasoning(replies[-2].text)}\n\n{text}"
    if answer.text in text or (answer.value is not None and text):
        return text
    return f"{text}\n\n<answer>{answer.text}</answer>" if text else answer.text


MAX_DRAFT_ATTEMPTS = 2


async def draft_prompts(
    model: ChatModel, task: str, topology: str, general_prompts: Mapping[str, str], context: Context
) -> dict[str, str]:
    """A prompt for each role of `general`, which says what the role does on any task."""

    async def draft(role: str) -> str:
        brief = (
            f"The task:\n{task}\n\nThe team is {topology}: {', '.join(general_prompts)}\n\n"
            f"The role: {role}\n\nIts general prompt:\n{general_prompts[role] or 'Solve the task.'}"
        )
        messages = (
            ChatMessage("system", (load_prompt(__package__, "draft"),)),
            ChatMessage("user", (brief,), purpose="question"),
        )
        for attempt in range(MAX_DRAFT_ATTEMPTS):
            reply = await model.complete(
                ModelRequest(messages, role="drafter", seed=attempt), context
            )
            prompt = extract_tag(strip_reasoning(reply.text), "prompt")
            if prompt and reply.finish == "stop":
                return prompt
        cause = "raise its max_tokens" if reply.finish == "length" else "use a more capable model"
        raise RejectedError(f"{model.name} wrote no whole prompt for the {role}; {cause}")

    return dict(
        zip(general_prompts, await gather_or_cancel(map(draft, general_prompts)), strict=True)
    )
