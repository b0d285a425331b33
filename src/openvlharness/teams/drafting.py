"""First prompts for a new task's roles, written by a model."""

from __future__ import annotations

from collections.abc import Mapping

from openvlharness.agents.prediction import tag_content, without_asides
from openvlharness.base.errors import RejectedError
from openvlharness.base.packaged import prompt_text
from openvlharness.base.tasks import together
from openvlharness.context import Context
from openvlharness.models.messages import Message, Request
from openvlharness.models.model import Model

ATTEMPTS = 2


async def draft_prompts(
    model: Model, task: str, topology: str, general: Mapping[str, str], context: Context
) -> dict[str, str]:
    """A prompt for each role of `general`, which says what the role does on any task."""

    async def draft(role: str) -> str:
        brief = (
            f"The task:\n{task}\n\nThe team is {topology}: {', '.join(general)}\n\n"
            f"The role: {role}\n\nIts general prompt:\n{general[role] or 'Solve the task.'}"
        )
        messages = (
            Message("system", (prompt_text(__package__, "draft"),)),
            Message("user", (brief,), purpose="question"),
        )
        for attempt in range(ATTEMPTS):
            reply = await model.complete(Request(messages, role="drafter", seed=attempt), context)
            prompt = tag_content(without_asides(reply.text), "prompt")
            if prompt and reply.finish == "stop":
                return prompt
        cause = "raise its max_tokens" if reply.finish == "length" else "use a more capable model"
        raise RejectedError(f"{model.name} wrote no whole prompt for the {role}; {cause}")

    return dict(zip(general, await together(map(draft, general)), strict=True))
