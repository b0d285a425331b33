"""The plan, made from text alone before the first step, and its checklist."""

from __future__ import annotations

import re

from openvlharness.agents.code.checklist import Checklist
from openvlharness.agents.code.settings import CodeSettings
from openvlharness.agents.dialogue import Dialogue
from openvlharness.base.errors import RejectedError, UnavailableError
from openvlharness.base.packaged import prompt_text
from openvlharness.models.messages import Message

CHECKLIST_HEADING = re.compile(r"^[#* ]*CHECKLIST[*: ]*(?=$|[\[`])", re.IGNORECASE | re.MULTILINE)


async def make_plan(dialogue: Dialogue, api: str, settings: CodeSettings) -> tuple[str, Checklist]:
    """Either may be empty: the work goes on without. Only reflection has use for a checklist."""
    plan, listed, checklist = "", "", Checklist()
    wanted = prompt_text(__package__, "checklist") if settings.reflects else ""

    async def ask(prompt: str, *more: str) -> str:
        earlier = (Message(turn.role, (turn.text or "(a picture)",)) for turn in dialogue.said[:-1])
        parts = (f"Question: {dialogue.said[-1].text}", *dialogue.format_instruction, *more)
        messages = [*earlier, Message("user", tuple(filter(None, parts)), purpose="question")]
        sampling = settings.roles.planning
        return (await dialogue.ask(prompt, messages, role="planner", sampling=sampling)).text

    try:
        if settings.plans:
            prompt = "\n\n".join(filter(None, (prompt_text(__package__, "planner"), wanted, api)))
            plan, listed, *_ = [*CHECKLIST_HEADING.split(await ask(prompt), maxsplit=1), ""]
        if wanted and not (checklist := Checklist.read(listed)).items:
            broken = listed.strip() and f"This checklist does not parse, so mend it:\n{listed}"
            checklist = Checklist.read(await ask(wanted, plan and f"Plan:\n{plan}", broken))
    except (RejectedError, UnavailableError) as error:
        lacking = "a checklist" if plan or not settings.plans else "a plan"
        dialogue.context.degrade("no_plan", f"Going on without {lacking}: {error}")
    return plan.strip(), checklist
