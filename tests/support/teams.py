"""Helpers for team tests: prompts that name their role, and replies scripted per role."""

import re
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from openvlharness.agents.types import AnswerFormat
from openvlharness.tools.base import Evidence
from tests.support.providers import text_of


def with_role_markers(team):
    """Return the team with each role's prompt replaced by a marker that names the role."""
    roles = team.runtime.run(team.layout()).prompts
    return team.variant(prompts={role: f"ROLE={role};" for role in roles})


def role_of(body):
    """Return the role that sent a request, from the marker in its prompt."""
    return (re.search(r"ROLE=(\w+);", text_of(body)) or [None, None])[1]


def tools_of(body):
    return [tool["function"]["name"] for tool in body.get("tools", ())]


def replies_by_role(**scripts):
    """Script a reply sequence per role, whose last entry repeats. Other roles answer their name."""
    turns = dict.fromkeys(scripts, 0)

    def reply(body):
        if (role := role_of(body)) not in scripts:
            return f"said-by-{role}. <answer>{role}</answer>"
        turns[role] += 1
        return scripts[role][min(turns[role], len(scripts[role])) - 1]

    return reply


def solve_with_team(team, question, context=None):
    return team.runtime.run(team.solve(question, context))


class LetterFormat(AnswerFormat):
    instruction = "End with a line Answer: <letter>."

    def extract(self, text):
        return (re.findall(r"Answer: ([A-Da-d])\b", text) or [None])[-1]

    def same(self, a, b):
        return a.upper() == b.upper()


class PatchFormat(AnswerFormat):
    instruction = "Edit the files."

    def extract(self, text):
        return text if text.startswith("+") else None

    def same(self, a, b):
        return a.split() == b.split()


@dataclass
class Pen:
    """A tool that appends a line to a `Page`."""

    name: str
    lines: list
    description = "Write a line."
    schema = {"type": "object", "properties": {"line": {"type": "string"}}}  # noqa: RUF012

    async def run(self, args, context):
        self.lines.append(f"+{args.get('line')}")
        return Evidence(f"{len(self.lines)} lines written")


@dataclass
class Page:
    """One open workspace of a `Notebook`: its tools, and the lines that they wrote."""

    tools: list
    lines: list
    finished = False

    async def artefact(self):
        return "\n".join(self.lines) or None


@dataclass
class Notebook:
    """A toolkit whose tools all write on one page, which is its artefact."""

    names: tuple = ("write",)
    is_answer: bool = False
    opened: list = field(default_factory=list)
    closed: int = 0

    @asynccontextmanager
    async def open(self, context):
        self.opened.append(lines := [])
        try:
            yield Page([Pen(name, lines) for name in self.names], lines)
        finally:
            self.closed += 1
