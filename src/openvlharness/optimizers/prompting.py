"""Building reflection requests from templates and rollouts, and parsing the replies."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from openvlharness.base.files import load_prompt
from openvlharness.base.parsing import code_blocks
from openvlharness.base.text import truncate_middle
from openvlharness.media.video import sample_evenly
from openvlharness.models.types import ImagePart, MessagePart, TruncatableText
from openvlharness.optimizers.records import RolloutMessage, RolloutRecord
from openvlharness.optimizers.search import Search

BULLET = re.compile(r"^[ \t]*(?:[-*•]|\d+[.)])\s+(\S.*)", re.MULTILINE)


def make_excerpt(label: str, text: str, limit: int) -> TruncatableText:
    """Evidence, which is shortened further if the model's window asks for it."""
    return TruncatableText(f"{label}:\n{truncate_middle(text.strip(), limit) or '(nothing)'}")


def fill_template(template: str, **fields: object) -> tuple[MessagePart, ...]:
    """`methods/prompts/<template>.txt` with each `$field` replaced by a text or a list of parts."""
    pieces = re.split(r"\$(\w+)", load_prompt(f"{__package__}.methods", template))
    parts: list[MessagePart] = []
    text = ""
    for index, piece in enumerate(pieces):
        value = fields[piece] if index % 2 else piece
        if isinstance(value, list | tuple | TruncatableText):
            parts += [text.strip(), *([value] if isinstance(value, TruncatableText) else value)]
            text = ""
        else:
            text += str(value)
    return tuple(part for part in (*parts, text.strip()) if part != "")


def text_between(reply: str, begin: str, end: str) -> str:
    """The last block between the markers that is not empty. A draft may come before it."""
    begin, end = re.escape(begin), re.escape(end)
    blocks = re.findall(f"{begin}((?:(?!{begin}).)*?){end}", reply, re.DOTALL | re.IGNORECASE)
    return next(filter(None, map(str.strip, reversed(blocks))), "")


def last_code_block(reply: str) -> str:
    """The content of the last closed code block that is not empty, or an empty string."""
    contents = (block.code.strip() for block in reversed(code_blocks(reply, "strict")))
    return next(filter(None, contents), "")


def outermost_code_block(reply: str) -> str:
    """From the first fence to the last, since a prompt may hold fences itself. Or else all."""
    found = re.search(r"(?<!`)(`{3,}+)(?:[\w+-]*+[ \t]*+\n)?(.*)\1", reply, re.DOTALL)
    lone_fence = r"\A\s*`{3,}(?:[\w+-]*[ \t]*\n)?|(?<!`)`{3,}+\s*+\Z"
    return (found[2] if found else re.sub(lone_fence, "", reply)).strip()


def unwrap_prompt(reply: str) -> str:
    """A reply that was to be a prompt alone, without what models wrap around one all the same."""
    text = text_between(reply, "<prompt>", "</prompt>") or reply.strip()
    return outermost_code_block(text) if text.startswith("```") and text.endswith("```") else text


def parse_bullets(text: str) -> list[str]:
    """The items of a list, or else the lines."""
    items = BULLET.findall(text) or text.splitlines()
    return [item.strip() for item in items if item.strip()]


def format_bullets(items: Sequence[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


MAX_IMAGES_PER_ROW = 3


def task_parts(
    search: Search, row: str, limit: int = 3000, *, include_images: bool = True
) -> list[MessagePart]:
    """The row as the solver got it. Of many images or frames, some are shown from all through."""
    question = search.question(row)
    images = question.images if include_images else []
    shown = [
        ImagePart(images[index]) for index in sample_evenly(range(len(images)), MAX_IMAGES_PER_ROW)
    ]
    return [make_excerpt("Task", question.text, limit), *shown]


def answer_instruction(search: Search) -> str:
    """The form of answer that is added to every prompt at run time."""
    form = search.question(search.scope.train[0]).format
    return (
        form and form.instruction
    ) or "A short final answer, in the form that the task asks for."


def format_transcript(messages: Iterable[RolloutMessage], max_message_chars: int = 3000) -> str:
    return "\n\n".join(
        f"[{said.member}] {truncate_middle(said.content, max_message_chars)}" for said in messages
    )


def role_output(record: RolloutRecord, role: str, last: int = 0) -> str:
    """The role's `last` messages, or all."""
    return "\n\n".join(record.messages_from(role)[-last:])


def messages_received(record: RolloutRecord, role: str) -> list[RolloutMessage]:
    """What others had said to the role by the time that it last spoke."""
    own = [index for index, said in enumerate(record.messages) if said.source == role]
    members = {record.messages[index].member for index in own}
    earlier = record.messages[: own[-1]] if own else ()
    return [said for said in earlier if not members.isdisjoint(said.to)]


def tool_call_parts(
    record: RolloutRecord, role: str | None = None, limit: int = 2000
) -> list[MessagePart]:
    lines = [
        f"[{call.member}] {call.name}({truncate_middle(call.arguments, 300)}) "
        f"gave: {truncate_middle(call.result, 500)}"
        for call in record.tool_events
        if role in (None, call.source)
    ]
    return [make_excerpt("Tool calls", "\n".join(lines), limit)] if lines else []


def outcome_excerpt(record: RolloutRecord, limit: int = 1000) -> TruncatableText:
    """The score, the expected answer, and the scorer's explanation."""
    about = record.metadata
    lines = [
        f"Score {record.score:.3g} of 1 ({record.status.replace('_', ' ')}).",
        about.expected and f"Expected: {truncate_middle(about.expected, limit // 2)}",
        about.feedback and f"The scorer says: {about.feedback}",
        record.error and f"Problem: {record.error}",
    ]
    return make_excerpt("Outcome", "\n".join(filter(None, lines)), limit)


def number_cases(cases: Sequence[Sequence[MessagePart]], title: str = "Case") -> list[MessagePart]:
    return [part for n, case in enumerate(cases, 1) for part in (f"## {title} {n}", *case)]


def describe_team(search: Search, role: str | None = None) -> str:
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
