"""What must be the same for rows to belong to one run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from openvlharness.base.json_text import json_hash
from openvlharness.base.redact import REDACTED, redact_settings
from openvlharness.base.text import Json, one_line
from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.benchmarks.rows import Row
from openvlharness.config.schema import Config
from openvlharness.evaluation.results import Result
from openvlharness.evaluation.solvers import FALLBACK, Resolved, essence

SHOWN = 3  # differences


def identity_of(
    benchmark: Benchmark, rows: Sequence[Row], config: Config, resolved: Resolved
) -> Json:
    """The judge is no part of it: each verdict says whose it is."""
    settings = benchmark.settings.model_dump(mode="json", exclude_defaults=True)
    return {
        **resolved.identity,
        "configuration": essence(config),
        "settings": redact_settings(settings),
        "asking": benchmark.identity,
        "rows": {"count": len(rows), "ids": json_hash([row.id for row in rows])[:16]},
        "repeats": config.evaluation.repeats,
    }


def differences(then: Json, now: Json) -> str:
    """In words. Empty if there are none."""
    found = list(_differing(then, now, ""))
    more = f", and {len(found) - SHOWN} more" if len(found) > SHOWN else ""
    return ", ".join(found[:SHOWN]) + more


def changed_models(then: Mapping[str, str], now: Mapping[str, str]) -> str:
    """In words, for two results of `model_versions`. A model that either lacks is passed over."""
    names = [name for name, version in now.items() if then.get(name, version) != version]
    return f"{' and '.join(names)} changed" if names else ""


def _differing(then: Any, now: Any, path: str) -> Iterator[str]:
    # What is redacted now may have been stored as it was.
    if (
        then == now
        or now == REDACTED
        or (isinstance(then, str | list) and redact_settings(then) == now)
    ):
        return
    if path == "rows":
        yield f"other rows were chosen ({then['count']:,} then, {now['count']:,} now)"
    elif path == "prompts":
        yield "the prompts differ"
    elif isinstance(then or {}, dict) and isinstance(now or {}, dict) and (then or now):
        for key in {**(then or {}), **(now or {})}:
            inner = f"{path}.{key}".removeprefix(".").removeprefix("configuration.")
            yield from _differing((then or {}).get(key), (now or {}).get(key), inner)
    else:
        yield f"{path} was {_shown(then)} and is {_shown(now)}"


def _shown(value: object) -> str:
    return "not set" if value is None else "on" if value == {} else one_line(repr(value), 50)


@dataclass
class Fallbacks:
    """Those of backends and strategies show only when a row needs them, so each row is checked."""

    notes: dict[str, str] = field(default_factory=dict)
    _used: set[str] = field(default_factory=set)

    def clash(self, result: Result) -> str | None:
        """Why the row cannot stand beside those before it. If it can, it is taken in."""
        notes = {k: text for k, text in result.degradations.items() if k.endswith(FALLBACK)}
        notes, used = notes | self.notes, self._used | {*result.models, result.strategy}
        for kind, text in notes.items():
            cause = text.partition(": ")[2]  # it names what could not be had
            given_up = {"tools"} if kind == "strategy_fallback" else set()
            given_up |= {model for model in used if "/" in model and model in cause}
            if mixed := used & given_up:
                return f"some rows ran with {min(mixed)} and others without ({text})"
        self.notes, self._used = notes, used
        return None
