"""Helpers for optimizer methods: building reflection prompts from templates and rollouts, and
parsing the replies.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from openvlharness.base.files import load_prompt
from openvlharness.base.parsing import code_blocks
from openvlharness.base.text import one_line, truncate_middle
from openvlharness.media.video import sample_evenly
from openvlharness.models.types import ImagePart, MessagePart, TruncatableText
from openvlharness.optimizers.records import RolloutMessage, RolloutRecord
from openvlharness.optimizers.search import Search

MAX_IMAGES_PER_ROW = 3
BULLET = re.compile(r"^[ \t]*(?:[-*•]|\d+[.)])\s+(\S.*)", re.MULTILINE)


def make_excerpt(label: str, text: str, limit: int) -> TruncatableText:
    """A labelled text for a prompt, cut to `limit` characters, or less if the context is full."""
    return TruncatableText(f"{label}:\n{truncate_middle(text.strip(), limit) or '(nothing)'}")


def fill_template(template: str, **fields: object) -> tuple[MessagePart, ...]:
    """Render `methods/prompts/<template>.txt`, replacing each `$field` by text or message parts."""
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
    """The last non-empty text between two markers in a reply. Earlier matches may be drafts."""
    begin, end = re.escape(begin), re.escape(end)
    blocks = re.findall(f"{begin}((?:(?!{begin}).)*?){end}", reply, re.DOTALL | re.IGNORECASE)
    return next(filter(None, map(str.strip, reversed(blocks))), "")


def last_code_block(reply: str) -> str:
    """The content of the last closed code block that is not empty, or an empty string."""
    contents = (block.code.strip() for block in reversed(code_blocks(reply, "strict")))
    return next(filter(None, contents), "")


def outermost_code_block(reply: str) -> str:
    """The text from a reply's first code fence to its last, or the whole reply if it has none.

    Inner fences are kept, because a proposed prompt may contain code blocks of its own.
    """
    found = re.search(r"(?<!`)(`{3,}+)(?:[\w+-]*+[ \t]*+\n)?(.*)\1", reply, re.DOTALL)
    lone_fence = r"\A\s*`{3,}(?:[\w+-]*[ \t]*\n)?|(?<!`)`{3,}+\s*+\Z"
    return (found[2] if found else re.sub(lone_fence, "", reply)).strip()


def proposed_prompt(reply: str) -> str:
    """The prompt that a reply proposes: its last fenced block, without anything quoted before it.

    A fence with a language, or a shorter one, opens a block inside the prompt.
    """
    if tagged := text_between(reply, "<prompt>", "</prompt>"):
        return tagged
    blocks, opened = list[str](), list[re.Match[str]]()
    for fence in re.finditer(r"^[ \t]*+(`{3,}+)([\w+-]*+)[ \t]*+\r?$", reply, re.MULTILINE):
        if not opened or fence[2] or len(fence[1]) < len(opened[-1][1]):
            opened.append(fence)
        elif len(opened) == 1:
            blocks.append(reply[opened.pop().end() : fence.start()].strip())
        else:
            opened.pop()
    return blocks[-1] if len(blocks) > 1 and not opened else outermost_code_block(reply)


def unwrap_prompt(reply: str) -> str:
    """Strip the `<prompt>` tags or the code fence that a model put around a proposed prompt."""
    text = text_between(reply, "<prompt>", "</prompt>") or reply.strip()
    return proposed_prompt(text) if text.startswith("```") and text.endswith("```") else text


def parse_bullets(text: str) -> list[str]:
    """The items of a bulleted or numbered list, or the non-empty lines if there is no list."""
    items = BULLET.findall(text) or text.splitlines()
    return [item.strip() for item in items if item.strip()]


def format_bullets(items: Sequence[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def task_parts(
    search: Search, row: str, limit: int = 3000, *, include_images: bool = True
) -> list[MessagePart]:
    """A row's question as message parts: its text, and up to three evenly sampled images."""
    question = search.question(row)
    images = question.images if include_images else []
    sampled = sample_evenly(range(len(images)), MAX_IMAGES_PER_ROW)
    return [make_excerpt("Task", question.text, limit), *(ImagePart(images[i]) for i in sampled)]


def answer_instruction(search: Search) -> str:
    """The instruction on the answer's format, which is appended to every prompt at run time."""
    answer_format = search.question(search.scope.train[0]).format
    instruction = answer_format.instruction if answer_format else ""
    return instruction or "A short final answer, in the form that the task asks for."


def format_transcript(messages: Iterable[RolloutMessage], max_message_chars: int = 3000) -> str:
    return "\n\n".join(
        f"[{message.member}] {truncate_middle(message.content, max_message_chars)}"
        for message in messages
    )


def role_output(record: RolloutRecord, role: str, last: int = 0) -> str:
    """A role's messages in a rollout, joined into one text. `last` keeps only that many."""
    return "\n\n".join(record.messages_from(role)[-last:])


def messages_received(record: RolloutRecord, role: str) -> list[RolloutMessage]:
    """The messages that other team members sent to a role before its last message."""
    positions = [index for index, message in enumerate(record.messages) if message.source == role]
    members = {record.messages[index].member for index in positions}
    earlier = record.messages[: positions[-1]] if positions else ()
    return [message for message in earlier if not members.isdisjoint(message.to)]


def tool_call_parts(
    record: RolloutRecord, role: str | None = None, limit: int = 2000
) -> list[MessagePart]:
    """An excerpt of a rollout's tool calls and their results, optionally of one role only."""
    lines = [
        f"[{call.member}] {call.name}({truncate_middle(call.arguments, 300)}) "
        f"gave: {truncate_middle(call.result, 500)}"
        for call in record.tool_events
        if role in (None, call.source)
    ]
    return [make_excerpt("Tool calls", "\n".join(lines), limit)] if lines else []


def outcome_excerpt(record: RolloutRecord, limit: int = 1000) -> TruncatableText:
    """An excerpt of a rollout's score, its gold answer and the scorer's explanation."""
    metadata = record.metadata
    lines = [
        f"Score {record.score:.3g} of 1 ({record.status.replace('_', ' ')}).",
        metadata.expected and f"Expected: {truncate_middle(metadata.expected, limit // 2)}",
        metadata.feedback and f"The scorer says: {metadata.feedback}",
        record.error and f"Problem: {record.error}",
    ]
    return make_excerpt("Outcome", "\n".join(filter(None, lines)), limit)


def number_cases(cases: Sequence[Sequence[MessagePart]], title: str = "Case") -> list[MessagePart]:
    """Join several cases' message parts, with a numbered heading before each case."""
    return [part for n, case in enumerate(cases, 1) for part in (f"## {title} {n}", *case)]


def describe_team(search: Search, role: str | None = None) -> str:
    """Describe the solver's topology for the reflection model, and name the role being edited."""
    layout, roles = search.scope.layout, search.scope.roles
    size, names = len(layout.members), ", ".join(roles)
    shape = {
        "single": "The system is one agent that works alone.",
        "independent": f"The system is {size} agents that answer apart and then vote ({names}).",
        "sequential": f"The system is a pipeline of stages, of which the last answers: {names}.",
        "centralized": f"The system is a manager, who answers, and its workers: {names}.",
        "decentralized": f"The system is {size} agents that debate and then vote ({names}).",
    }[layout.topology]
    if role and len(roles) > 1:
        shape += f" The role in question is '{role}'."
    if role and (tools := layout.tools.get(role)):
        listed = (f"- {tool.name}: {one_line(tool.description, 200)}" for tool in tools)
        return "\n".join([f"{shape} It can call these tools, and no others:", *listed])
    return shape
