"""Building requests from templates, and reading the replies."""

from __future__ import annotations

import re
from collections.abc import Sequence

from openvlharness.base.packaged import prompt_text
from openvlharness.base.text import clipped
from openvlharness.models.messages import Excerpt, Part

FENCE = re.compile(r"^[ \t]*+(`{3,}+)([\w+-]*+)[ \t]*+$", re.MULTILINE)
BULLET = re.compile(r"^[ \t]*(?:[-*•]|\d+[.)])\s+(\S.*)", re.MULTILINE)


def excerpt(label: str, text: str, limit: int) -> Excerpt:
    """Evidence, which is shortened further if the model's window asks for it."""
    return Excerpt(f"{label}:\n{clipped(text.strip(), limit) or '(nothing)'}")


def filled(template: str, **fields: object) -> tuple[Part, ...]:
    """`methods/prompts/<template>.txt` with each `$field` replaced by a text or a list of parts."""
    pieces = re.split(r"\$(\w+)", prompt_text(f"{__package__}.methods", template))
    parts: list[Part] = []
    text = ""
    for index, piece in enumerate(pieces):
        value = fields[piece] if index % 2 else piece
        if isinstance(value, list | tuple | Excerpt):
            parts += [text.strip(), *([value] if isinstance(value, Excerpt) else value)]
            text = ""
        else:
            text += str(value)
    return tuple(part for part in (*parts, text.strip()) if part != "")


def between(reply: str, begin: str, end: str) -> str:
    """The last block between the markers that is not empty. A draft may come before it."""
    begin, end = re.escape(begin), re.escape(end)
    blocks = re.findall(f"{begin}((?:(?!{begin}).)*?){end}", reply, re.DOTALL | re.IGNORECASE)
    return next(filter(None, map(str.strip, reversed(blocks))), "")


def last_fenced(reply: str) -> str:
    last, opening = "", None
    for fence in FENCE.finditer(reply):
        if opening is None:
            opening = fence
        elif fence[1] == opening[1] and not fence[2]:
            last, opening = reply[opening.end() : fence.start()].strip() or last, None
    return last


def outermost_fenced(reply: str) -> str:
    """From the first fence to the last, since a prompt may hold fences itself. Or else all."""
    found = re.search(r"(?<!`)(`{3,}+)(?:[\w+-]*+[ \t]*+\n)?(.*)\1", reply, re.DOTALL)
    lone_fence = r"\A\s*`{3,}(?:[\w+-]*[ \t]*\n)?|(?<!`)`{3,}+\s*+\Z"
    return (found[2] if found else re.sub(lone_fence, "", reply)).strip()


def bare(reply: str) -> str:
    """A reply that was to be a prompt alone, without what models wrap around one all the same."""
    text = between(reply, "<prompt>", "</prompt>") or reply.strip()
    return outermost_fenced(text) if text.startswith("```") and text.endswith("```") else text


def bullets(text: str) -> list[str]:
    """The items of a list, or else the lines."""
    items = BULLET.findall(text) or text.splitlines()
    return [item.strip() for item in items if item.strip()]


def listed(items: Sequence[str]) -> str:
    return "\n".join(f"- {item}" for item in items)
