"""What reflection is shown of a rollout."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from openvlharness.base.text import clipped
from openvlharness.media.video.clip import spread
from openvlharness.models.messages import Excerpt, Part, Picture
from openvlharness.optimizers.records import Record, Said
from openvlharness.optimizers.search import Search
from openvlharness.optimizers.wording import excerpt

PICTURES_OF_A_ROW = 3


def task(search: Search, row: str, limit: int = 3000, *, pictures: bool = True) -> list[Part]:
    """The row as the solver got it. Of many images or frames, some are shown from all through."""
    question = search.question(row)
    images = question.images if pictures else []
    shown = [Picture(images[index]) for index in spread(range(len(images)), PICTURES_OF_A_ROW)]
    return [excerpt("Task", question.text, limit), *shown]


def contract(search: Search) -> str:
    """The form of answer that is added to every prompt at run time."""
    form = search.question(search.scope.train[0]).format
    return (
        form and form.instruction
    ) or "A short final answer, in the form that the task asks for."


def transcript(messages: Iterable[Said], each: int = 3000) -> str:
    return "\n\n".join(f"[{said.member}] {clipped(said.content, each)}" for said in messages)


def output_of(record: Record, role: str, last: int = 0) -> str:
    """The role's `last` messages, or all."""
    return "\n\n".join(record.said_by(role)[-last:])


def heard_by(record: Record, role: str) -> list[Said]:
    """What others had said to the role by the time that it last spoke."""
    own = [index for index, said in enumerate(record.messages) if said.source == role]
    members = {record.messages[index].member for index in own}
    earlier = record.messages[: own[-1]] if own else ()
    return [said for said in earlier if not members.isdisjoint(said.to)]


def tool_calls(record: Record, role: str | None = None, limit: int = 2000) -> list[Part]:
    lines = [
        f"[{call.member}] {call.name}({clipped(call.arguments, 300)}) "
        f"gave: {clipped(call.result, 500)}"
        for call in record.tool_events
        if role in (None, call.source)
    ]
    return [excerpt("Tool calls", "\n".join(lines), limit)] if lines else []


def outcome(record: Record, limit: int = 1000) -> Excerpt:
    """The score, the expected answer, and the scorer's explanation."""
    about = record.metadata
    lines = [
        f"Score {record.score:.3g} of 1 ({record.status.replace('_', ' ')}).",
        about.expected and f"Expected: {clipped(about.expected, limit // 2)}",
        about.feedback and f"The scorer says: {about.feedback}",
        record.error and f"Problem: {record.error}",
    ]
    return excerpt("Outcome", "\n".join(filter(None, lines)), limit)


def numbered(cases: Sequence[Sequence[Part]], title: str = "Case") -> list[Part]:
    return [part for n, case in enumerate(cases, 1) for part in (f"## {title} {n}", *case)]


def team(search: Search, role: str | None = None) -> str:
    """The solver in a sentence or two, and the role's place in it."""
    layout, roles = search.scope.layout, search.scope.roles
    size, names = len(layout.members), ", ".join(roles)
    shape = {
        "single": "The system is one agent that works alone.",
        "independent": f"The system is {size} agents that answer apart and then vote ({names}).",
        "sequential": f"The system is a pipeline of stages, of which the last answers: {names}.",
        "centralized": f"The system is a manager, who answers, and its workers: {names}.",
        "decentralized": f"The system is {size} agents that debate and then vote ({names}).",
    }[layout.topology]
    return f"{shape} The role in question is '{role}'." if role and len(roles) > 1 else shape
