"""The state of a conversation, the `Strategy` base class, and the direct (no tools) strategy."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import ClassVar

from openvlharness.agents.instructions import instructions, partial_answer, with_rules
from openvlharness.agents.types import (
    Answer,
    ConversationTurn,
    ModelExchange,
    Question,
    QuestionPart,
    TaskWorkspace,
    part_images,
)
from openvlharness.base.errors import RejectedError
from openvlharness.base.files import load_prompt
from openvlharness.base.text import Json, replace_surrogates
from openvlharness.context import Context, SamplingOptions
from openvlharness.media.image import Image
from openvlharness.media.video import Video
from openvlharness.media.video_settings import VideoSettings
from openvlharness.memory.images import USER_INPUT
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
REPAIR_ROLE = "repair"


@dataclass
class ConversationState:
    """The model, tools and messages of one conversation, shared by the loop and its strategy."""

    model: ChatModel
    agent_toolbox: Toolbox
    """The agent's tools, without any that come with the question."""
    context: Context
    _: KW_ONLY
    video: VideoSettings = field(default_factory=VideoSettings)
    paper_prompts: bool = False
    """Whether the default prompts are the fixed ones of the paper presets."""
    profile: ModelProfile = field(default_factory=ModelProfile)
    question: Question = field(default_factory=lambda: Question(()))
    """The latest question."""
    messages: list[ChatMessage] = field(default_factory=list)
    """The conversation as the user sees it: questions and answers, without tool calls."""
    media: list[Image | Video] = field(default_factory=list)
    """The images and videos of all turns."""
    system: str = ""
    """The latest system text that a question gave."""
    workspace: TaskWorkspace | None = None
    """The question's toolkit, once it is open."""
    toolbox: Toolbox = field(init=False)
    """The agent's tools and the workspace's."""
    request_count: int = 0
    last_exchange: ModelExchange | None = None

    def __post_init__(self) -> None:
        self.toolbox = self.agent_toolbox

    @property
    def has_video(self) -> bool:
        return any(isinstance(part, Video) and part.has_pictures for part in self.media)

    @property
    def format_instruction(self) -> tuple[str, ...]:
        """The message part that asks for the question's answer format, if it has one."""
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
        multi_turn: bool = False,
        json_schema: Json | None = None,
        stream: bool = False,
    ) -> ModelReply:
        """Make one model call, with `prompt` and the question's system text as the system message.

        `sampling` overrides the model's settings, and the context's sampling overrides both.
        With `stream`, the answer in the reply goes to the context's `on_answer` as it is written.
        """
        if system := "\n\n".join(filter(None, (prompt, self.system))):
            messages = [ChatMessage("system", (system,)), *messages]
        request = ModelRequest(
            messages=tuple(messages),
            tools=tuple(tools),
            tool_choice=tool_choice,
            role=role,
            multi_turn=multi_turn,
            json_schema=json_schema,
            on_text=self._answer_reporter() if stream else None,
            sampling=(sampling or SamplingOptions()) | self.context.sampling,
            seed=None if self.context.seed is None else self.context.seed + self.request_count,
        )
        self.request_count += 1
        reply = await self.model.complete(request, self.context)
        if role in (SOLVER_ROLE, REPAIR_ROLE):
            self.last_exchange = ModelExchange(reply, self.profile)
        return reply

    def _answer_reporter(self) -> Callable[[str], None] | None:
        context = self.context
        is_final = not (self.question.format or context.checked_only or context.member)
        if not (is_final and (report := context.on_answer)):
            return None
        return lambda reply: report(partial_answer(reply, tagged=not self.profile.brief))

    @property
    def response_schema(self) -> Json | None:
        """The schema that a server may enforce on a whole reply. APIs take only an object's."""
        schema: Json = getattr(self.question.format, "schema", {})
        is_bare = self.profile.writes_json and not (self.context.member or self.paper_prompts)
        return schema if is_bare and schema.get("type") == "object" else None

    async def ask_once(
        self,
        prompt: str,
        parts: Sequence[MessagePart],
        *,
        images: bool = True,
        sampling: SamplingOptions | None = None,
        json_schema: Json | None = None,
        stream: bool = False,
    ) -> ModelReply:
        """Make one model call without tools, sending `parts` in place of the latest user message.

        If `images` is false, the earlier turns are sent as text only.
        """
        earlier = self.messages[:-1]
        if not images:
            earlier = [ChatMessage(turn.role, (turn.text,)) for turn in earlier]
        parts = (*parts, *self.format_instruction)
        if self.profile.brief:  # a tiny model follows an instruction only if it is the last line
            prompt, parts = "", (*parts, prompt)
        question = ChatMessage("user", parts, purpose="question")
        messages = [*earlier, question]
        return await self.ask(
            prompt, messages, sampling=sampling, json_schema=json_schema, stream=stream
        )

    def add_message(self, message: Question | ConversationTurn) -> None:
        """Append a question or a chat turn to the conversation, and put its images in memory."""
        if isinstance(message, ConversationTurn):
            parts = self._register_parts(self._with_video_settings(message.parts))
            self.messages.append(ChatMessage(message.role, parts))
            return
        question = self._configure_videos(message)
        images = tuple(image.id for image in question.images)
        self.context.record(QuestionAsked(replace_surrogates(question.text), images, question.id))
        for notice in question.skipped:
            self.context.degrade("files_skipped", notice)
        for turn in question.earlier:
            self.add_message(turn)
        self._set_question(question)

    def add_answer(self, answer: Answer) -> Answer:
        """Append an answer to the conversation, and return it with the last model exchange."""
        self.messages.append(ChatMessage("assistant", (answer.text or "I have no answer.",)))
        exchange, self.last_exchange = self.last_exchange, None
        return replace(answer, member=self.context.member, exchange=exchange)

    async def load_profile(self) -> None:
        """Fetch the model's profile, and make the tools use the model's box format."""
        self.profile = await self.model.profile(self.context)
        self.context = replace(self.context, box_format=self.profile.box_format)

    async def open_toolkit(self, exit_stack: AsyncExitStack) -> None:
        """Add the question's own tools to the toolbox, unless they are open already."""
        if self.workspace is None and (toolkit := self.question.toolkit):
            self.workspace = await exit_stack.enter_async_context(toolkit.open(self.context))
            self.toolbox = self.toolbox.with_tools(self.workspace.tools)

    async def artefact(self) -> str | None:
        return await self.workspace.artefact() if self.workspace else None

    def use_text_question(self) -> None:
        """Switch to the question's wording that needs no native tool calls, if it has one."""
        if text_question := self.question.as_text:
            self.messages.pop()
            self._set_question(self._configure_videos(text_question))
            self.workspace, self.toolbox = None, self.agent_toolbox

    def _set_question(self, question: Question) -> None:
        self.question = question
        self.system = replace_surrogates(question.system) or self.system
        parts = self._register_parts(question.parts)
        self.messages.append(ChatMessage("user", parts, purpose="question"))

    def _configure_videos(self, question: Question) -> Question:
        earlier = tuple(
            ConversationTurn(turn.role, self._with_video_settings(turn.parts))
            for turn in question.earlier
        )
        return replace(question, parts=self._with_video_settings(question.parts), earlier=earlier)

    def _with_video_settings(self, parts: Sequence[QuestionPart]) -> tuple[QuestionPart, ...]:
        return tuple(p.with_settings(self.video) if isinstance(p, Video) else p for p in parts)

    def _register_parts(self, question_parts: Sequence[QuestionPart]) -> tuple[MessagePart, ...]:
        """Store a message's images in memory, and convert its parts to the model's types.

        Several images are captioned with their handles, so that the model can refer to them.
        """
        memory = self.context.memory.images
        handles = iter(memory.add_inputs([i for part in question_parts for i in part_images(part)]))
        parts: list[MessagePart] = []
        for part in question_parts:
            if isinstance(part, str):
                parts.append(type(part)(replace_surrogates(part)))  # keeps a `TruncatableText`
            else:
                self.media.append(part)
            if isinstance(part, Video):
                self.context.memory.add_recording(part)
                self.context.trajectory.recordings[part.name] = part
            for image, handle in zip(part_images(part), handles, strict=False):
                self.context.record_image(image, handle, USER_INPUT)
                caption = _image_caption(image, handle) if len(memory.inputs) > 1 else ""
                parts.append(ImagePart(image, handle, caption))
        return tuple(parts)


def _image_caption(image: Image, handle: str) -> str:
    if image.origin.seconds is not None:
        return f"{handle} (at {image.origin.seconds:g} s):"
    return f"{handle} (page {image.origin.page}):" if image.origin.page else f"{handle}:"


class Strategy(ABC):
    """A way to get from a question to a final model reply. Each conversation has one instance."""

    name: ClassVar[str]
    calls_tools: ClassVar[bool] = False
    """Whether the model makes native tool calls."""
    routes_question: ClassVar[bool] = False
    """Whether the harness picks among the built-in tools by the wording of the last message."""
    keeps_history: ClassVar[bool] = False
    """Whether later turns see the model's full earlier replies, and not only its bare answers."""
    submits_answer: ClassVar[bool] = False
    """Whether the model answers through the strategy's own protocol, and not in a reply."""

    termination: str | None = None
    """Why the work on the latest question ended, if the strategy records that."""

    def __init__(self, state: ConversationState, prompt: str | None) -> None:
        self.state = state
        self.prompt = self.default_prompt() if prompt is None else prompt

    @abstractmethod
    def default_prompt(self) -> str: ...

    def system_prompt(self, rules: Sequence[str] = (), replies: Sequence[str] = ("tag",)) -> str:
        """Return the editable prompt with the rules and the reply's form, which no edit can lose.

        A team tells its members how to reply, and a tiny model copes with only one sentence.
        """
        state = self.state
        if state.profile.brief or (state.paper_prompts and self.prompt == self.default_prompt()):
            return self.prompt
        return with_rules(
            self.prompt, ["untrusted", *rules], [] if state.context.member else [*replies]
        )

    @abstractmethod
    async def step(self) -> ModelReply | None:
        """Run one round of the strategy. Return the final reply, or None to go on."""

    async def close(self) -> None:  # noqa: B027
        """Release resources that the strategy keeps between questions, such as a kernel."""

    def warn_of_unused_tools(self) -> None:
        """Record a degradation if the question needs its own tools, and routing ignores them."""
        workspace, question = self.state.workspace, self.state.question
        if self.routes_question and workspace and workspace.tools and not question.as_text:
            cause = f"since the {self.name} strategy cannot call them"
            self.state.context.degrade("tools_unused", f"The task's own tools go unused, {cause}")


class OutOfRoundsError(Exception):
    """A strategy reached a limit, and its last request for a best answer gave none."""


class DirectStrategy(Strategy):
    """The baseline strategy: one model call, with no tools."""

    name = "direct"

    def default_prompt(self) -> str:
        if self.state.profile.brief or self.state.paper_prompts:
            return load_prompt(__package__, "brief" if self.state.profile.brief else "paper_direct")
        return str(instructions()["method"]["direct"])

    async def step(self) -> ModelReply:
        recordings = self.state.context.memory.recordings
        if unheard := next((each for each in recordings if not each.has_pictures), None):
            raise RejectedError(
                f"{unheard.name} is sound, which only a tool can hear; use another strategy"
            )
        return await self.answer(self.state.messages[-1].parts)

    async def answer(self, parts: Sequence[MessagePart], *, stream: bool = True) -> ModelReply:
        """Ask the model once, with `parts` as the question."""
        schema = self.state.response_schema
        prompt = self.system_prompt(replies=["json" if schema else "tag"])
        return await self.state.ask_once(prompt, parts, json_schema=schema, stream=stream)
