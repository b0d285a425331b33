"""A chat's last question as an equivalent shell command and Python program."""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence

from openvlharness.config.flags import solver_flags, solver_keywords
from openvlharness.config.load import ConfigOverrides, ConfigSource
from openvlharness.services.chats.stored_chat import ChatTurn


def to_shell_command(
    source: ConfigSource, options: ConfigOverrides, turns: Sequence[ChatTurn]
) -> str:
    """Return the command that repeats a question. For a follow-up, it repeats the whole chat."""
    flags = solver_flags(source, options)
    if len(turns := _remembered(turns)) == 1:
        words = [*_paths(turns[0]), turns[0].text]
        rest = [*flags, "--", *words] if turns[0].text.startswith("-") else [*words, *flags]
        return shlex.join(["ovl", "ask", *rest])
    lines = []
    for turn in turns:
        lines += [*(f"/add {path}" for path in _paths(turn)), " ".join(turn.text.splitlines())]
    return f"printf '%s\\n' {shlex.join(lines)} | {shlex.join(['ovl', 'chat', *flags])}"


def to_python_code(
    source: ConfigSource, options: ConfigOverrides, turns: Sequence[ChatTurn]
) -> str:
    """Return the program that repeats a question, after any that it follows."""
    given = solver_keywords(source, options)
    settings = ", ".join(f"{name}={_python_literal(value)}" for name, value in given.items())
    *earlier, last = (
        ", ".join(map(_python_literal, [*_paths(turn), turn.text])) for turn in _remembered(turns)
    )
    lines = ["from openvlharness import build_agent\n", f"agent = build_agent({settings})"]
    lines += ["chat = agent.chat()", *(f"chat.ask({each})" for each in earlier)] if earlier else []
    lines.append(f"answer = {'chat' if earlier else 'agent'}.ask({last})")
    return "\n".join([*lines, "print(answer)\n"])


def _remembered(turns: Sequence[ChatTurn]) -> list[ChatTurn]:
    """Leave out the earlier questions that the solver forgot, as they were stopped or failed."""
    return [*(turn for turn in turns[:-1] if turn.reply is not None), turns[-1]]


def _paths(turn: ChatTurn) -> list[str]:
    return [str(file.path) for file in turn.files]


def _python_literal(value: object) -> str:
    return repr(value) if isinstance(value, bool) else json.dumps(value, ensure_ascii=False)
