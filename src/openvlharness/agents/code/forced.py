"""The best answer to be had when a limit ends the work."""

from __future__ import annotations

import re
from collections.abc import Sequence

from openvlharness.agents.code.attempt import Attempt
from openvlharness.agents.code.boxed import boxed_or_whole
from openvlharness.agents.code.pictures import as_sent
from openvlharness.agents.dialogue import Dialogue
from openvlharness.base.errors import RejectedError, UnavailableError
from openvlharness.base.packaged import prompt_text
from openvlharness.models.messages import Excerpt, Message, Part

LATEST_PICTURES = 4
LATEST_MESSAGES = 10
OPTION = re.compile(r"(?:^|\s)\(?([A-Z])[.):]\s", re.MULTILINE)
CHOICE = re.compile(r"""(?i:answer(?: is| would be|:))[\s*("']*([A-Z])\b(?! [a-z])""")
ANOTHER_STEP = re.compile(r"\*\*(Code|Tool Call):?\*\*", re.IGNORECASE)


async def forced_answer(dialogue: Dialogue, attempt: Attempt, history: Sequence[Message]) -> str:
    """A rejected submission, or a reading of the evidence, or an option that the model named."""
    if attempt.rejected is not None:
        return attempt.rejected
    named = _option_named(dialogue.question.text, history[-LATEST_MESSAGES:])
    try:
        return await _from_evidence(dialogue, attempt) or named
    except (RejectedError, UnavailableError):
        if not named:
            raise
        return named


async def _from_evidence(dialogue: Dialogue, attempt: Attempt) -> str:
    settings = attempt.settings
    parts: list[Part] = [*as_sent(dialogue.said[-1], settings.image_long_edge).parts]
    if attempt.findings:
        parts.append(Excerpt("\n\n".join(["What the code found:", *attempt.findings])))
    parts += attempt.pictures[-LATEST_PICTURES:]
    prompt = prompt_text(__package__, "forced")
    reply = await dialogue.ask_once(prompt, parts, sampling=settings.roles.general)
    answer = boxed_or_whole(reply.text)
    return "" if ANOTHER_STEP.search(answer) or reply.finish == "refused" else answer


def _option_named(question: str, messages: Sequence[Message]) -> str:
    """A letter that the question offers, in the model's prose: its code may name every option."""
    offered = OPTION.findall(question)
    said = "\n".join(ANOTHER_STEP.split(m.text)[0] for m in messages if m.role == "assistant")
    return next((letter for letter in reversed(CHOICE.findall(said)) if letter in offered), "")
