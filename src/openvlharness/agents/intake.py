"""How a question or a turn enters a dialogue: videos are sampled, and images get handles."""

from __future__ import annotations

from dataclasses import replace

from openvlharness.agents.dialogue import Dialogue
from openvlharness.agents.question import Question, QuestionPart, Turn, images_in
from openvlharness.base.text import well_formed
from openvlharness.media.image import Image
from openvlharness.media.video.clip import Video, VideoSettings
from openvlharness.memory.images import USER_INPUT
from openvlharness.models.messages import Message, Part, Picture
from openvlharness.trajectory.events import Asked


def take_in(message: Question | Turn, dialogue: Dialogue, video: VideoSettings) -> None:
    if isinstance(message, Turn):
        dialogue.said.append(Message(message.role, _parts(_sampled(message, video), dialogue)))
        return
    question = _question(message, video)
    images = tuple(image.id for image in question.images)
    dialogue.context.record(Asked(well_formed(question.text), images, question.id))
    for turn in question.earlier:
        take_in(turn, dialogue, video)
    _pose(question, dialogue)


def reword(question: Question, dialogue: Dialogue, video: VideoSettings) -> None:
    """Put another wording in the place of the question that was just taken in."""
    dialogue.said.pop()
    _pose(_question(question, video), dialogue)


def _pose(question: Question, dialogue: Dialogue) -> None:
    dialogue.question = question
    dialogue.system = well_formed(question.system) or dialogue.system
    dialogue.said.append(Message("user", _parts(question.parts, dialogue), purpose="question"))


def _question(question: Question, video: VideoSettings) -> Question:
    earlier = tuple(Turn(turn.role, _sampled(turn, video)) for turn in question.earlier)
    return replace(question, parts=_sampled(question, video), earlier=earlier)


def _sampled(message: Question | Turn, video: VideoSettings) -> tuple[QuestionPart, ...]:
    return tuple(part.sampled(video) if isinstance(part, Video) else part for part in message.parts)


def _parts(given: tuple[QuestionPart, ...], dialogue: Dialogue) -> tuple[Part, ...]:
    """Several images are captioned with their handles, so that the model can name them."""
    context = dialogue.context
    images = [image for part in given for image in images_in(part)]
    handles = iter(context.memory.images.add_inputs(images))
    several = len(context.memory.images.inputs) > 1
    parts: list[Part] = []
    for part in given:
        if isinstance(part, str):
            parts.append(type(part)(well_formed(part)))  # an excerpt stays one
        else:
            dialogue.media.append(part)
        for image, handle in zip(images_in(part), handles, strict=False):
            context.record_image(image, handle, USER_INPUT)
            parts.append(Picture(image, handle, _caption(image, handle) if several else ""))
    return tuple(parts)


def _caption(image: Image, handle: str) -> str:
    if image.origin.seconds is not None:
        return f"{handle} (at {image.origin.seconds:g} s):"
    return f"{handle} (page {image.origin.page}):" if image.origin.page else f"{handle}:"
