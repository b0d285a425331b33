"""Rewriting messages for chat templates: strictly alternating roles, and no control tokens."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from openvlharness.models.types import ChatMessage, ImagePart, MessagePart

ZERO_WIDTH_SPACE = "\u200b"
# The first character of anything that some model family's tokenizer reads as a control token.
CONTROL_TOKEN_START = re.compile(
    r"""<(?= [|｜] | [\w/-]{1,40}\|> | <SYS>> | </SYS>> | /?s> | (?:bos|eos|pad|unk)>
           | (?:start|end)_of_\w{1,20}> | /?(?:tool_call|tool_response|img|image|video|audio)>
           | (?:image_soft_token|fake_token_around_image|global-img|IMG_CONTEXT|__media__)>
           | row_\d_col_\d> )
      | \[(?= (?:/?(?:INST|SYSTEM_PROMPT|TOOL_RESULTS|AVAILABLE_TOOLS|THINK)
                 |TOOL_CALLS|TOOL_CONTENT|ARGS|CALL_ID|IMG(?:_BREAK|_END)?|gMASK)\] )""",
    re.VERBOSE,
)
RESULTS_ACKNOWLEDGEMENT = "I have the results."


def escape_control_tokens(message: ChatMessage) -> ChatMessage:
    """Put a zero-width space in each control token of a message, so that it is read as text."""

    def escape(part: MessagePart) -> MessagePart:
        if isinstance(part, ImagePart):
            return replace(part, caption=_escape(part.caption))
        return _escape(part)

    return replace(message, parts=tuple(map(escape, message.parts)))


def _escape(text: str) -> str:
    return CONTROL_TOKEN_START.sub(rf"\g<0>{ZERO_WIDTH_SPACE}", text)


def unescape_control_tokens(text: str) -> str:
    """Undo `escape_control_tokens` in what a model copied from its prompt."""
    return text.replace(f"<{ZERO_WIDTH_SPACE}", "<").replace(f"[{ZERO_WIDTH_SPACE}", "[")


def alternate_roles(messages: Sequence[ChatMessage], *, system: bool = True) -> list[ChatMessage]:
    """Rewrite messages for a template in which the user and the assistant must take turns.

    Neighbours with one role are merged. A user's turn cannot follow a tool's result, so a short
    assistant turn goes between them, and a result's images move into that user turn. Without
    `system`, the system message becomes the start of the first user turn.
    """
    turns: list[ChatMessage] = []
    images: list[MessagePart] = []

    def add(message: ChatMessage) -> None:
        if message.role == "user" and turns and turns[-1].role == "tool":
            turns.append(ChatMessage("assistant", (RESULTS_ACKNOWLEDGEMENT,)))
        if turns and turns[-1].role == message.role != "tool":
            earlier = turns.pop().parts
            message = replace(message, parts=(*earlier, *_blank_line(earlier), *message.parts))
        turns.append(message)

    for message in messages:
        if images and message.role != "tool":
            add(ChatMessage("user", tuple(images)))
            images.clear()
        if message.role == "tool":
            images += message.image_parts
            message = replace(message, parts=(message.text,))
        elif message.role == "system" and not (system and all(t.role == "system" for t in turns)):
            message = replace(message, role="user")
        elif message.role == "assistant" and all(turn.role == "system" for turn in turns):
            add(ChatMessage("user", ("Hello.",)))  # a chat may open with the assistant's greeting
        add(message)
    if images:
        add(ChatMessage("user", tuple(images)))
    return turns


def _blank_line(after: Sequence[MessagePart]) -> tuple[str, ...]:
    """Return what separates merged turns, since templates join text parts with nothing."""
    return ("\n",) if after and isinstance(after[-1], str) else ()
