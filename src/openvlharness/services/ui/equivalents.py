"""A question that was asked on the page, as a command and as Python."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Sequence

from openvlharness.base.redact import redact_settings
from openvlharness.base.text import Json
from openvlharness.config.load import ConfigSource
from openvlharness.config.options import Options

SETTINGS = (
    *("model", "base_url", "strategy", "tools", "topology", "team_size", "communication"),
    *("prompts", "unconfined_code"),
)


def as_command(source: ConfigSource, options: Options, files: Sequence[str], text: str) -> str:
    flags = []
    for name, value in (_settings(source, options) | {"cache": options.cache}).items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, list):
            flags += [flag, ",".join(value) or "none"]
        elif value is not None:
            flags += [flag] if value is True else [flag, str(value)]
    words = [*files, text]
    looks_like_a_flag = any(word.startswith("-") for word in words)
    rest = [*flags, "--", *words] if looks_like_a_flag else [*words, *flags]
    return shlex.join(["ovl", "ask", *rest])


def as_python(source: ConfigSource, options: Options, files: Sequence[str], text: str) -> str:
    settings = (f"{name}={_literal(value)}" for name, value in _settings(source, options).items())
    return (
        "from openvlharness import build_agent\n\n"
        f"agent = build_agent({', '.join(settings)})\n"
        f"answer = agent.ask({', '.join(map(_literal, [*files, text]))})\n"
        "print(answer)\n"
    )


def _settings(source: ConfigSource, options: Options) -> Json:
    given: Json = {"config": os.fspath(source) if isinstance(source, str | os.PathLike) else None}
    given |= {name: getattr(options, name) for name in SETTINGS}
    return {
        name: redact_settings(value) for name, value in given.items() if value not in (None, False)
    }


def _literal(value: object) -> str:
    return repr(value) if isinstance(value, bool) else json.dumps(value, ensure_ascii=False)
