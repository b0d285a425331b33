"""A member at work on one question: what it is told, and what it says."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from openvlharness.agents.answer import Answer
from openvlharness.agents.conversation import Conversation
from openvlharness.agents.prediction import tagged_answer, without_asides
from openvlharness.agents.question import (
    Question,
    QuestionPart,
    Turn,
    Workspace,
    artefact_is_answer,
)
from openvlharness.agents.typed import JsonFormat
from openvlharness.base.errors import UnavailableError
from openvlharness.base.packaged import prompt_text
from openvlharness.base.text import well_formed
from openvlharness.capabilities.tool import Tool
from openvlharness.context import Context
from openvlharness.media.video.clip import Video
from openvlharness.models.messages import Excerpt
from openvlharness.models.profile import Profile
from openvlharness.teams.formats import Communication
from openvlharness.teams.lent import Lent
from openvlharness.teams.teammate import Teammate
from openvlharness.trajectory.events import HandedOff, ModelReplied, Reported
from openvlharness.trajectory.record import bodies

SEEDS_PER_TURN = 1000  # a conversation counts up from its seed, once for each request


@dataclass(frozen=True)
class Report:
    """`text` is all that the member said, and `event` the id of the record of that.

    It has `delivered` if it answered, or said anything where no answer was due.
    """

    member: str
    text: str
    answer: Answer
    event: int
    delivered: bool


@dataclass
class Speaker:
    """`instruction` asks for the team's form of report.

    A manager and its workers are not `bound` to answer in each reply. To repair such a reply would
    be to ask for a guess, made without what the others have found.
    """

    member: Teammate
    question: Question
    context: Context
    profile: Profile
    duty: str
    workspace: Workspace | None
    communication: Communication
    instruction: str
    turns: int = 0
    bound: bool = True

    @property
    def name(self) -> str:
        return self.member.name

    @property
    def strategy(self) -> str:
        video = any(isinstance(part, Video) for part in self.question.parts)
        return self.member.agent.strategy_for(self.profile, video=video)

    async def say(
        self, notes: Sequence[str] = (), *, situation: str = "", answers: bool = True
    ) -> Report:
        """One turn, in a conversation of its own."""
        async with self.start() as conversation:
            conversation.add(self.request(notes, situation=situation, answers=answers))
            return self.report(await conversation.run())

    def start(self) -> Conversation:
        seed = (self.context.seed or 0) + SEEDS_PER_TURN * self.turns
        conversation = self.member.agent.start(replace(self.context, seed=seed))
        conversation.repairs = self.bound
        conversation.answer_part = self.communication.answer_part
        return conversation

    def request(
        self,
        notes: Sequence[str] = (),
        *,
        situation: str = "",
        answers: bool = True,
        extra_tools: Sequence[Tool] = (),
    ) -> Question:
        """The question as this member gets it. `notes` are what others have said."""
        question, workspace = self.question, self.workspace
        if self.strategy != "tools" and question.as_text:
            question, workspace = question.as_text, None
        before, _, after = (part.strip() for part in self.member.task.partition("{question}"))
        said = tuple(map(Excerpt, notes))
        parts: tuple[QuestionPart, ...] = (before, *question.parts, after, *said)
        earlier = question.earlier
        if self.strategy == "guided":  # it picks tools by the last turn, so that is left as it is
            parts, told = question.parts, tuple(filter(None, (before, after, *said)))
            earlier += (Turn("user", told),) if told else ()
        is_answer = answers and artefact_is_answer(question)
        lent = Lent(workspace, self.member.task_tools, extra_tools, is_answer)
        return replace(
            question,
            parts=tuple(part for part in parts if part != ""),
            earlier=earlier,
            system=self._system(question, situation, answers),
            format=question.format if answers else None,
            toolkit=lent if workspace or extra_tools else None,
        )

    def report(self, answer: Answer) -> Report:
        """Record the end of a turn. An unreachable server ends the whole team's work."""
        if answer.status == "unavailable":
            raise UnavailableError(answer.error or "the model could not be reached")
        text = _all_that_was_said(answer)
        if not (tagged_answer(text) or self.question.format):
            answer = replace(answer, text=self.communication.without_report(answer.text))
        problems = self.communication.parse(text).problems
        reported = Reported(
            self.member.role, text, answer.status, answer.text, self.turns, problems, answer.error
        )
        self.turns += 1
        delivered = answer.status == "answered" or bool(text and not self.bound)
        return Report(self.name, text, answer, self.context.record(reported).id, delivered)

    def hand_off(self, report: Report, to: Sequence[str], attached: str = "") -> str:
        """Record `report` as passed on, and return what its readers get."""
        text = report.text or f"(No report: {report.answer.error}.)"
        status = "completed" if report.delivered else "blocked"
        text = self.communication.render(f"{text}\n\n{attached}".strip(), status)
        text = well_formed(text)
        problems = self.communication.parse(text).problems
        self.context.record(HandedOff(tuple(to), text, "report", report.event, problems))
        return text

    def _system(self, question: Question, situation: str, answers: bool) -> str:
        """What follows the editable prompt, so that no edit can remove it."""
        told = [situation, prompt_text(__package__, "contract" if answers else "findings")]
        if answers and (question.format is None or isinstance(question.format, JsonFormat)):
            told[-1] += " " + prompt_text(__package__, "tag")
        if self.profile.brief or self.strategy == "code":  # code has its own way to answer
            told = [] if self.profile.brief else [situation]
        return "\n\n".join(filter(None, (self.duty, question.system, *told, self.instruction)))


def _all_that_was_said(answer: Answer) -> str:
    """The last reply, with its reasoning and report, and the answer if that is not in it."""
    text = without_asides(answer.exchange.reply.text) if answer.exchange else ""
    if answer.status in ("limit", "rejected"):
        return ""
    replies = bodies(answer.events, ModelReplied)
    if len(replies) > 1 and replies[-1].role == "repair":  # which holds the answer alone
        text = f"{without_asides(replies[-2].text)}\n\n{text}"
    if answer.text in text or (answer.value is not None and text):
        return text
    return f"{text}\n\n<answer>{answer.text}</answer>" if text else answer.text
