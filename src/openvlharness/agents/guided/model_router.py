"""Letting a model that cannot call tools name them in plain text."""

from __future__ import annotations

import re
from collections.abc import Sequence

from openvlharness.agents.dialogue import Dialogue
from openvlharness.agents.guided.routes import Choice, Route
from openvlharness.base.packaged import prompt_text
from openvlharness.models.messages import Message, Part

MOST_CHOICES = 3
LINE = re.compile(r"[^a-z]*+(?:answer>)?(\w++)[*` ]*+(?::([^<]*))?(?:</answer>)?", re.IGNORECASE)


async def ask_for_routes(
    dialogue: Dialogue, routes: Sequence[Route], parts: Sequence[Part]
) -> list[Choice]:
    offer = prompt_text(__package__, "router").format(routes="\n".join(r.usage for r in routes))
    asked = Message("user", (*parts, offer), purpose="question")
    reply = await dialogue.ask("", [*dialogue.said[:-1], asked], role="router")
    return choices_in(reply.text, routes)


def choices_in(reply: str, routes: Sequence[Route]) -> list[Choice]:
    by_name = {route.name: route for route in routes}
    choices = []
    lines = (LINE.fullmatch(line.partition(" - ")[0].strip()) for line in reply.splitlines())
    for name, arguments in (line.groups("") for line in lines if line):
        phrases = tuple(filter(None, (part.strip(" \t.*`\"'") for part in arguments.split(";"))))
        if (route := by_name.get(name.lower())) and (phrases or ":" not in route.usage):
            choices.append(Choice(route, phrases))
    return list(dict.fromkeys(choices))[:MOST_CHOICES]
