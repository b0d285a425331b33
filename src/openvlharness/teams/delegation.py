"""A manager that hands out work by calling tools, one reply at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from openvlharness.agents.prediction import without_asides
from openvlharness.agents.question import Turn
from openvlharness.base.errors import RejectedError
from openvlharness.base.text import Json
from openvlharness.base.verdicts import own_matches
from openvlharness.capabilities.tool import Evidence
from openvlharness.context import Context
from openvlharness.models.messages import Excerpt, Reply, Request
from openvlharness.models.model import Model
from openvlharness.models.profile import Profile
from openvlharness.teams.speaker import Report, Speaker
from openvlharness.trajectory.events import Event

DELEGATE = "delegate_to_"
# Not within a sentence or a tag, as in "I will write TERMINATE later".
TERMINATE = r"(?-i:(?>\*\*TERMINATE\*\*|\bTERMINATE\b\.?)(?!(?<!\.)\**,? [a-z]|</))"
LAST_TURN = "This is your last turn, and no worker can act again. Give the final answer now."
GO_ON = "Delegate a job, or give the final answer again with TERMINATE on a line after it."


class ToolsRefusedError(Exception):
    """The manager's server takes no tools."""


@dataclass
class Listening:
    """A model whose replies lose the word TERMINATE, and with it any calls that came along."""

    model: Model
    last_turn: bool = False
    finished: bool = False
    refused_tools: bool = False
    text: str = ""

    @property
    def name(self) -> str:
        return self.model.name

    async def profile(self, context: Context) -> Profile:
        return await self.model.profile(context)

    async def count_tokens(self, text: str, context: Context) -> int | None:
        return await self.model.count_tokens(text, context)

    async def complete(self, request: Request, context: Context) -> Reply:
        try:
            asked = replace(request, tool_choice="none") if self.last_turn else request
            reply = await self.model.complete(asked, context)
        except RejectedError as error:
            self.refused_tools = error.why == "tools_refused"
            raise
        if request.role != "solver":
            return reply
        self.finished |= bool(own_matches(TERMINATE, without_asides(reply.text)))
        if self.finished or self.last_turn:
            text = reply.text
            for word in reversed(own_matches(TERMINATE, text)):
                text = text[: word.start()] + text[word.end() :]
            message = replace(reply.message, parts=(text.strip(),), calls=(), native=None)
            reply = replace(reply, message=message)
        self.text = without_asides(reply.text)
        return reply


@dataclass(frozen=True)
class Job:
    worker: str
    instructions: str


@dataclass(frozen=True)
class Delegate:
    """The tool only takes the job down. The worker acts once the manager's turn is over."""

    worker: str
    description: str
    jobs: list[Job] = field(repr=False)

    @property
    def name(self) -> str:
        return DELEGATE + self.worker

    @property
    def schema(self) -> Json:
        instructions = {"type": "string", "description": "What to do, and what to report."}
        properties = {"instructions": instructions}
        return {"type": "object", "properties": properties, "required": ["instructions"]}

    async def run(self, args: Any, context: Context) -> Evidence:
        if self.jobs:
            return Evidence(f"Not started: {self.jobs[0].worker} acts first. Ask again afterwards.")
        self.jobs.append(Job(self.worker, args["instructions"]))
        return Evidence(f"The report of {self.worker} follows.", summary="delegated")


@dataclass(frozen=True)
class ManagerTurn:
    """A reply with no calls is a `report`. `events` include those of its calls."""

    text: str
    events: Sequence[Event]
    report: Report | None
    job: Job | None
    finished: bool


class Manager:
    def __init__(self, speaker: Speaker, workers: Sequence[Speaker], situation: str) -> None:
        self._model = Listening(speaker.member.agent.model)
        agent = replace(speaker.member.agent, model=self._model, strategy="tools")
        self._may_fall_back = speaker.member.agent.strategy is None
        self._speaker = replace(speaker, member=replace(speaker.member, agent=agent))
        self._jobs: list[Job] = []
        tools = [Delegate(w.name, w.member.description, self._jobs) for w in workers]
        self._conversation = self._speaker.start()
        self._conversation.add(self._speaker.request(situation=situation, extra_tools=tools))
        self._is_waiting = False  # it spoke last, and must be spoken to

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._conversation.close()

    def hear(self, text: str) -> None:
        self._conversation.add(Turn("user", (Excerpt(text.lstrip()),)))

    async def turn(self, *, last: bool) -> ManagerTurn:
        context, model = self._speaker.context, self._model
        if last or self._is_waiting:
            self.hear(LAST_TURN if last else GO_ON)
        model.last_turn, model.text, first = last, "", len(context.trajectory)
        self._jobs.clear()
        answer = await self._conversation.step()
        if model.refused_tools and self._may_fall_back:
            raise ToolsRefusedError
        self._is_waiting = answer is not None
        report = self._speaker.report(answer) if answer else None
        gave_up = answer is not None and answer.status in ("rejected", "limit")
        events = context.trajectory.since(first, context.member)
        job = self._jobs[0] if self._jobs else None
        return ManagerTurn(model.text, events, report, job, model.finished or gave_up)
