"""The conversation state that strategies work on, the Strategy base class, and the direct (no
tools) strategy.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from openvlharness.agents.types import (
    ConversationTurn,
    ModelExchange,
    Question,
    QuestionPart,
    part_images,
)
from openvlharness.base.files import load_prompt
from openvlharness.base.text import Json, replace_surrogates
from openvlharness.context import Context, SamplingOptions
from openvlharness.media.image import Image
from openvlharness.media.video import Video
from openvlharness.media.video_settings import VideoSettings
from openvlharness.memory import USER_INPUT
from openvlharness.models.types import (
    ChatMessage,
    ChatModel,
    ImagePart,
    MessagePart,
    ModelProfile,
    ModelReply,
    ModelRequest,
    ToolSpec,
)
from openvlharness.tools.base import Toolbox
from openvlharness.trajectory.events import QuestionAsked

SOLVER_ROLE = "solver"


@dataclass
class ConversationState:
    """`said` is the conversation as a user sees it: questions and answers, and no tool traffic.

    `media` holds the images and videos of all its turns.
    """

    model: ChatModel
    toolbox: Toolbox
    context: Context
    profile: ModelProfile = field(default_factory=ModelProfile)
    question: Question = field(default_factory=lambda: Question(()))
    messages: list[ChatMessage] = field(default_factory=list)
    media: list[Image | Video] = field(default_factory=list)
    system: str = ""
    request_count: int = 0
    last_exchange: ModelExchange | None = None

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
        messages: Sequence[ChatMessage],
        *,
        tools: Sequence[ToolSpec] = (),
        tool_choice: str | Json = "auto",
        role: str = SOLVER_ROLE,
        sampling: SamplingOptions | None = None,
    ) -> ModelReply:
        """One model call, with `prompt` and the question's own system text as its system turn.

        `sampling` goes over the model's own, and under the context's.
        """
        if system := "\n\n".join(filter(None, (prompt, self.system))):
            messages = [ChatMessage("system", (system,)), *messages]
        seed = None if self.context.seed is None else self.context.seed + self.request_count
        self.request_count += 1
        sampling = (sampling or SamplingOptions()) | self.context.sampling
        request = ModelRequest(tuple(messages), tuple(tools), tool_choice, role, sampling, seed)
        reply = await self.model.complete(request, self.context)
        if role in (SOLVER_ROLE, "repair"):
            self.last_exchange = ModelExchange(reply, self.profile)
        return reply

    async def ask_once(
        self,
        prompt: str,
        parts: Sequence[MessagePart],
        *,
        images: bool = True,
        sampling: SamplingOptions | None = None,
    ) -> ModelReply:
        """Ask with `parts` in place of the latest turn, without tools."""
        earlier = self.messages[:-1]
        if not images:
            earlier = [ChatMessage(turn.role, (turn.text,)) for turn in earlier]
        parts = (*parts, *self.format_instruction)
        if self.profile.brief:  # a tiny model heeds an instruction only as the closing line
            prompt, parts = "", (*parts, prompt)
        asked = ChatMessage("user", parts, purpose="question")
        return await self.ask(prompt, [*earlier, asked], sampling=sampling)


class Strategy(ABC):
    """One way to get from a question to a final reply. Each conversation has its own instance."""

    name: ClassVar[str]
    termination: str | None = None  # why the latest question's work ended, if it keeps track

    def __init__(self, dialogue: ConversationState, prompt: str | None) -> None:
        self.state = dialogue
        self.prompt = self.default_prompt() if prompt is None else prompt

    @abstractmethod
    def default_prompt(self) -> str: ...

    @abstractmethod
    async def step(self) -> ModelReply | None:
        """Advance by one round. The final reply, once there is one."""

    async def close(self) -> None:  # noqa: B027
        """Release what it kept from question to question."""


class OutOfRoundsError(Exception):
    """A limit ended the work, and even the request for a best answer gave none."""


def add_message(
    message: Question | ConversationTurn, dialogue: ConversationState, video: VideoSettings
) -> None:
    if isinstance(message, ConversationTurn):
        dialogue.messages.append(
            ChatMessage(message.role, _register_parts(_sample_videos(message, video), dialogue))
        )
        return
    question = _apply_video_settings(message, video)
    images = tuple(image.id for image in question.images)
    dialogue.context.record(QuestionAsked(replace_surrogates(question.text), images, question.id))
    for turn in question.earlier:
        add_message(turn, dialogue, video)
    _set_question(question, dialogue)


def replace_question(question: Question, dialogue: ConversationState, video: VideoSettings) -> None:
    """Put another wording in the place of the question that was just taken in."""
    dialogue.messages.pop()
    _set_question(_apply_video_settings(question, video), dialogue)


def _set_question(question: Question, dialogue: ConversationState) -> None:
    dialogue.question = question
    dialogue.system = replace_surrogates(question.system) or dialogue.system
    dialogue.messages.append(
        ChatMessage("user", _register_parts(question.parts, dialogue), purpose="question")
    )


def _apply_video_settings(question: Question, video: VideoSettings) -> Question:
    earlier = tuple(
        ConversationTurn(turn.role, _sample_videos(turn, video)) for turn in question.earlier
    )
    return replace(question, parts=_sample_videos(question, video), earlier=earlier)


def _sample_videos(
    message: Question | ConversationTurn, video: VideoSettings
) -> tuple[QuestionPart, ...]:
    return tuple(
        part.with_settings(video) if isinstance(part, Video) else part for part in message.parts
    )


def _register_parts(
    given: tuple[QuestionPart, ...], dialogue: ConversationState
) -> tuple[MessagePart, ...]:
    """Several images are captioned with their handles, so that the model can name them."""
    context = dialogue.context
    images = [image for part in given for image in part_images(part)]
    handles = iter(context.memory.images.add_inputs(images))
    several = len(context.memory.images.inputs) > 1
    parts: list[MessagePart] = []
    for part in given:
        if isinstance(part, str):
            parts.append(type(part)(replace_surrogates(part)))  # an excerpt stays one
        else:
            dialogue.media.append(part)
        for image, handle in zip(part_images(part), handles, strict=False):
            context.record_image(image, handle, USER_INPUT)
            parts.append(ImagePart(image, handle, _image_caption(image, handle) if several else ""))
    return tuple(parts)


def _image_caption(image: Image, handle: str) -> str:
    if image.origin.seconds is not None:
        return f"{handle} (at {image.origin.seconds:g} s):"
    return f"{handle} (page {image.origin.page}):" if image.origin.page else f"{handle}:"


class DirectStrategy(Strategy):
    name = "direct"

    def default_prompt(self) -> str:
        return load_prompt(__package__, "brief" if self.state.profile.brief else "direct")

    async def step(self) -> ModelReply:
        return await self.state.ask_once(self.prompt, self.state.messages[-1].parts)
