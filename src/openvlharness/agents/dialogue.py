"""What a strategy works with, and what it has to do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from openvlharness.agents.answer import Exchange
from openvlharness.agents.question import Question
from openvlharness.base.text import Json
from openvlharness.capabilities.toolbox import Toolbox
from openvlharness.context import Context, Sampling
from openvlharness.media.image import Image
from openvlharness.media.video.clip import Video
from openvlharness.models.messages import Message, Part, Reply, Request, ToolSpec
from openvlharness.models.model import Model
from openvlharness.models.profile import Profile

SOLVER = "solver"


@dataclass
class Dialogue:
    """`said` is the conversation as a user sees it: questions and answers, and no tool traffic.

    `media` holds the images and videos of all its turns.
    """

    model: Model
    toolbox: Toolbox
    context: Context
    profile: Profile = field(default_factory=Profile)
    question: Question = field(default_factory=lambda: Question(()))
    said: list[Message] = field(default_factory=list)
    media: list[Image | Video] = field(default_factory=list)
    system: str = ""
    requests: int = 0
    last: Exchange | None = None

    @property
    def has_video(self) -> bool:
        return any(isinstance(part, Video) for part in self.media)

    @property
    def format_instruction(self) -> tuple[str, ...]:
        answer_format = self.question.format
        return (answer_format.instruction,) if answer_format and answer_format.instruction else ()

    async def ask(
        self,
        prompt: str,
        messages: Sequence[Message],
        *,
        tools: Sequence[ToolSpec] = (),
        tool_choice: str | Json = "auto",
        role: str = SOLVER,
        sampling: Sampling | None = None,
    ) -> Reply:
        """One model call, with `prompt` and the question's own system text as its system turn.

        `sampling` goes over the model's own, and under the context's.
        """
        if system := "\n\n".join(filter(None, (prompt, self.system))):
            messages = [Message("system", (system,)), *messages]
        seed = None if self.context.seed is None else self.context.seed + self.requests
        self.requests += 1
        sampling = (sampling or Sampling()) | self.context.sampling
        request = Request(tuple(messages), tuple(tools), tool_choice, role, sampling, seed)
        reply = await self.model.complete(request, self.context)
        if role in (SOLVER, "repair"):
            self.last = Exchange(reply, self.profile)
        return reply

    async def ask_once(
        self,
        prompt: str,
        parts: Sequence[Part],
        *,
        images: bool = True,
        sampling: Sampling | None = None,
    ) -> Reply:
        """Ask with `parts` in place of the latest turn, without tools."""
        earlier = self.said[:-1]
        if not images:
            earlier = [Message(turn.role, (turn.text,)) for turn in earlier]
        parts = (*parts, *self.format_instruction)
        if self.profile.brief:  # a tiny model heeds an instruction only as the closing line
            prompt, parts = "", (*parts, prompt)
        asked = Message("user", parts, purpose="question")
        return await self.ask(prompt, [*earlier, asked], sampling=sampling)


class Strategy(ABC):
    """One way to get from a question to a final reply. Each conversation has its own instance."""

    name: ClassVar[str]
    termination: str | None = None  # why the latest question's work ended, if it keeps track

    def __init__(self, dialogue: Dialogue, prompt: str | None) -> None:
        self.dialogue = dialogue
        self.prompt = self.default_prompt() if prompt is None else prompt

    @abstractmethod
    def default_prompt(self) -> str: ...

    @abstractmethod
    async def step(self) -> Reply | None:
        """Advance by one round. The final reply, once there is one."""

    async def close(self) -> None:  # noqa: B027
        """Release what it kept from question to question."""


class OutOfRoundsError(Exception):
    """A limit ended the work, and even the request for a best answer gave none."""
