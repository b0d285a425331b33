"""The code strategy's system prompt and message history, and the captions of its input images."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import cycle

from openvlharness.agents.code.kernel.api_reference import API_SECTIONS
from openvlharness.agents.code.kernel.inputs import KernelInputs
from openvlharness.agents.code.kernel.session import KernelSession
from openvlharness.agents.code.state import ResolvedCodeSettings
from openvlharness.agents.instructions import with_rules
from openvlharness.agents.strategy import SOLVER_ROLE, ConversationState
from openvlharness.base.files import load_prompt
from openvlharness.base.text import pluralize
from openvlharness.context import SamplingOptions
from openvlharness.media.image import Image
from openvlharness.models.types import ChatMessage, ImagePart, MessagePart, ModelReply

# Users and optimizers may replace these sections. The others are always appended, since the loop
# and the kernel depend on them.
EDITABLE_SECTIONS = ("role", "frames_of_reference", "measuring", "evidence")
PROMPT_SECTIONS = (*EDITABLE_SECTIONS, "format", *API_SECTIONS, "reserved", "budget")


def editable_prompt(settings: ResolvedCodeSettings) -> str:
    sections = {name: load_prompt(__package__, name) for name in EDITABLE_SECTIONS}
    return join_sections(sections, settings)


def build_system_prompt(
    editable: str, session: KernelSession, settings: ResolvedCodeSettings
) -> str:
    """Join the editable prompt with the reply format, the kernel's API and the budget.

    The section that changes with the question comes last, so that a server's prefix cache keeps the
    rest.
    """
    sections = dict(session.sections())
    inputs = {"inputs": sections.pop("inputs")} if "inputs" in sections else {}
    reply_format = "format_react" if settings.executor == "react" else "format_code"
    fixed = {
        "format": load_prompt(__package__, reply_format),
        **sections,
        "reserved": f"Never assign to these names: {', '.join(session.reserved_names)}.",
        "budget": "\n".join(_budget_lines(settings)),
        **inputs,
    }
    if editable != editable_prompt(settings):
        editable = with_rules(editable, ["untrusted"], [])
    return "\n\n".join(filter(None, (editable, join_sections(fixed, settings))))


def _budget_lines(settings: ResolvedCodeSettings) -> Iterable[str]:
    yield "# Budget"
    if settings.steps == 1:
        yield (
            "You have one step, and will not see its output. It must do all the work, cope with "
            "whatever the tools return, and end by calling ReturnAnswer."
        )
    else:
        yield f"You have {settings.steps} steps, the one that calls ReturnAnswer included."
    if settings.max_tool_calls:
        calls = pluralize(settings.max_tool_calls, "call")
        yield f"You may make {calls} of the perception tools and vlm. Each pass of a loop counts."
    if not settings.show.enabled:
        yield "You will not see what you show. To learn what is in an image, ask vlm."
    elif settings.show.per_step:
        yield f"You can be shown {pluralize(settings.show.per_step, 'image')} in a step."


def join_sections(sections: Mapping[str, str], settings: ResolvedCodeSettings) -> str:
    texts = (settings.prompt_overrides.get(name, text) for name, text in sections.items())
    return "\n\n".join(filter(None, texts))


def input_captions(inputs: KernelInputs) -> dict[Image, list[str]]:
    """Map each input image to captions that name it in a cell, such as `InputImages[0]:`.

    An image that was given several times has one caption for each.
    """
    captions: dict[Image, list[str]] = defaultdict(list)
    for group in inputs.groups:
        if (video := group.video) is None:
            for position, index in enumerate(group.indices):
                captions[group.image(index)].append(f"{group.name}[{position}]:")
            continue
        for index, frame in zip(video.key_indices, video.frames, strict=True):
            time = "" if frame.origin.seconds is None else f", {frame.origin.seconds:g} s"
            position = bisect_left(group.indices, index)
            captions[frame].append(f"{group.name}[{position}] (frame {index}{time}):")
    for position, image in enumerate(inputs.references.images):
        captions[image].append(f"[reference image #{position + 1}], RefImages[{position}]:")
    return captions


def prepare_message(
    message: ChatMessage, long_edge: int | None, captions: Mapping[Image, list[str]] | None = None
) -> ChatMessage:
    """A copy of a message with its images downscaled to `long_edge` and captioned."""
    next_caption = {image: cycle(texts) for image, texts in (captions or {}).items()}

    def prepare(part: MessagePart) -> MessagePart:
        if not isinstance(part, ImagePart):
            return part
        caption = next(next_caption[part.image]) if part.image in next_caption else part.caption
        return replace(part, image=downscale_image(part.image, long_edge), caption=caption)

    return replace(message, parts=tuple(map(prepare, message.parts)))


def downscale_image(image: Image, long_edge: int | None) -> Image:
    if long_edge is None or max(image.size) <= long_edge:
        return image
    return image.crop((0, 0, *image.size), long_edge / max(image.size))


class MessageHistory:
    """The code strategy's append-only list of messages to and from the model.

    When the context window is full, each request is truncated to fit, and this list stays whole.
    """

    def __init__(
        self, state: ConversationState, prompt: str, settings: ResolvedCodeSettings
    ) -> None:
        self.messages: list[ChatMessage] = []
        self._state = state
        self._prompt = prompt
        self._settings = settings
        self._system = ""
        self._synced_messages = self._synced_media = 0

    async def ask(
        self, sampling: SamplingOptions, *extra: ChatMessage, role: str = SOLVER_ROLE
    ) -> ModelReply:
        messages = [*self.messages, *extra]
        return await self._state.ask(
            self._system, messages, role=role, sampling=sampling, multi_turn=True
        )

    def add_step(self, text: str) -> None:
        self.messages.append(ChatMessage("assistant", (text,)))

    def add_feedback(self, *parts: MessagePart) -> None:
        self.messages.append(ChatMessage("user", parts, purpose="result"))

    def add_plan(self, *parts: str) -> None:
        """Add the plan as an update, which survives truncation until the next question's plan."""
        self.messages.append(ChatMessage("user", parts, purpose="update"))

    def sync(self, session: KernelSession) -> bool:
        """Append the conversation's new messages, and add their images and videos to the kernel.

        Returns whether a new question begins.
        """
        state, is_first = self._state, self._synced_messages == 0
        new, media = state.messages[self._synced_messages :], state.media[self._synced_media :]
        if not new:
            return False
        self._synced_messages, self._synced_media = len(state.messages), len(state.media)
        # Still images that come with a video are reference images.
        references = [part for part in media if isinstance(part, Image) and state.has_video]
        session.add([part for part in media if part not in references], references)
        self._system = build_system_prompt(self._prompt, session, self._settings)

        captions = input_captions(session.inputs)
        follows_answer = not is_first and new[0].role == "assistant"
        if follows_answer:  # as an assistant turn, a bare answer would be imitated
            self.add_feedback(f"Your answer was: {new.pop(0).text}\nThe budgets start afresh.")
        for message in new:
            if message.purpose == "question":
                message = replace(message, parts=(*message.parts, *state.format_instruction))
            self.messages.append(prepare_message(message, self._settings.image_long_edge, captions))
        return is_first or follows_answer or any(m.purpose == "question" for m in new)
