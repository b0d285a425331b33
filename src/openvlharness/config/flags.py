"""Configuration overrides, written back as the keywords and the flags that give them."""

from __future__ import annotations

import os

from openvlharness.base.redact import redact_settings
from openvlharness.base.text import Json
from openvlharness.config.load import ConfigOverrides, ConfigSource

SOLVER_OPTIONS = (
    *("model", "base_url", "strategy", "tools", "topology", "team_size", "communication"),
    *("prompts", "unconfined_code", "checked_only", "language"),
)


def solver_keywords(source: ConfigSource, options: ConfigOverrides) -> Json:
    """Return the arguments of `build_agent` that build the same solver, without secrets."""
    values: Json = {"config": os.fspath(source) if isinstance(source, str | os.PathLike) else None}
    values |= {name: getattr(options, name) for name in SOLVER_OPTIONS}
    return {name: redact_settings(v) for name, v in values.items() if v not in (None, False)}


def solver_flags(source: ConfigSource, options: ConfigOverrides) -> list[str]:
    """Return the command-line flags that build the same solver, without secrets."""
    flags = []
    for name, value in (solver_keywords(source, options) | {"cache": options.cache}).items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, list):
            flags += [flag, ",".join(value) or "none"]
        elif value is not None:
            flags += [flag] if value is True else [flag, str(value)]
    return flags
