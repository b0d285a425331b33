"""An optimizer job's accounting: the rollout budget, token usage and cost, and live progress."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from openvlharness.base.errors import OvlError
from openvlharness.base.files import write_atomically
from openvlharness.base.text import Json, to_json
from openvlharness.config.schema import TokenPrices
from openvlharness.evaluation.store import UsageByModel, add_usage, total_usage
from openvlharness.evaluation.summary import total_cost
from openvlharness.optimizers.records import RolloutRecord, RolloutStatus

UsageKind = Literal["task", "judge", "reflection"]
USAGE_KINDS: tuple[UsageKind, ...] = ("task", "judge", "reflection")
JobPhase = Literal["optimize", "validate", "test"]
JOB_PHASES: tuple[JobPhase, ...] = ("optimize", "validate", "test")
STATUS_INTERVAL_SECONDS = 1.0


class ProtocolViolationError(OvlError):
    """An optimizer method broke a rule of the protocol, such as asking for a test row."""


class BudgetSpentError(OvlError):
    """A rollout was requested after the whole budget had been spent."""


class RolloutBudget:
    """A thread-safe hard limit on a search's rollouts, which are reserved and then committed.

    Right and wrong answers are charged alike. Infrastructure failures are not charged.
    """

    def __init__(self, maximum: int) -> None:
        self.maximum = maximum
        self._reserved = 0
        self._outcomes: Counter[RolloutStatus] = Counter()
        self._lock = threading.RLock()

    @property
    def charged(self) -> int:
        with self._lock:
            return self._outcomes["success"] + self._outcomes["semantic_failure"]

    @property
    def remaining(self) -> int:
        with self._lock:
            return self.maximum - self.charged - self._reserved

    def reserve(self, wanted: int) -> int:
        """Reserve up to `wanted` rollouts, and return how many were granted."""
        with self._lock:
            if not self.remaining:
                raise BudgetSpentError(f"all {self.maximum:,} rollouts are spent")
            granted = min(wanted, self.remaining)
            self._reserved += granted
            return granted

    def commit(self, attempts: Sequence[RolloutStatus]) -> None:
        """Settle one reserved rollout with the status of each attempt. No attempts releases it."""
        if set(attempts[:-1]) - {"infrastructure_failure"}:
            raise ProtocolViolationError("a rollout that was scored cannot be tried again")
        with self._lock:
            if not self._reserved:
                raise ProtocolViolationError("a rollout was committed without a reservation")
            self._reserved -= 1
            self._outcomes.update(attempts)

    def snapshot(self) -> dict[str, int]:
        with self._lock:
            failures = self._outcomes["infrastructure_failure"]
            return {
                "maximum": self.maximum,
                "charged": self.charged,
                "remaining": self.remaining,
                "reserved": self._reserved,
                "attempted": self.charged + failures,
                "successful": self._outcomes["success"],
                "semantic_failures": self._outcomes["semantic_failure"],
                "infrastructure_failures": failures,
                "retries": failures,
            }


@dataclass
class UsageTracker:
    """Sums token usage and cost by purpose: "task", "judge" and "reflection".

    "judge" covers the scorer's judge, and the task model when a method uses it to probe or rate.
    """

    prices: Mapping[str, TokenPrices] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._spent: dict[UsageKind, UsageByModel] = {kind: {} for kind in USAGE_KINDS}

    def add(self, kind: UsageKind, spent: UsageByModel) -> None:
        add_usage(self._spent[kind], spent)

    def as_json(self) -> Json:
        return {kind: self._totals(spent) for kind, spent in self._spent.items()}

    def _totals(self, spent: UsageByModel) -> Json:
        """The call and token counts, and the cost, which is None if no model has prices."""
        spent = {model: dict(roles) for model, roles in list(spent.items())}  # copy: still in use
        counts = {key: n for key, n in asdict(total_usage(spent)).items() if key != "seconds"}
        cost = total_cost(spent, self.prices)  # rounded below: summation order varies
        return counts | {"cost": None if cost is None else round(cost, 9)}


def sum_usage(totals: Iterable[Json]) -> Json:
    """Add up totals of calls, tokens and cost, each in the form of a `UsageTracker`'s entries."""
    total = UsageTracker().as_json()["task"]
    for counts in totals:
        total |= {key: (total.get(key) or 0) + n for key, n in counts.items() if n is not None}
    return dict(total)


def merge_usage(reports: Iterable[Json]) -> Json:
    """Add up several results of `UsageTracker.as_json`, purpose by purpose."""
    reports = list(reports)
    return {kind: sum_usage(usage[kind] for usage in reports) for kind in USAGE_KINDS}


@dataclass(kw_only=True)
class JobStatus:
    """A running job's progress, passed to a callback and saved periodically as `status.json`."""

    path: Path
    on_change: Callable[[JobStatus], object] = lambda _: None
    """Called on every change, from any thread."""
    phase: JobPhase = "optimize"
    doing: str = ""
    """The current activity, in words for the user."""
    done: int = 0
    """The number of finished rollouts of that activity, out of `total`."""
    total: int = 0
    best_score: float | None = None
    """The incumbent's mean score, during the search."""
    error: str | None = None
    usage: UsageTracker = field(default_factory=UsageTracker)
    """The usage of the current activity, which no sealed file holds yet."""
    _next_write: float = 0.0

    def begin(self, phase: JobPhase, doing: str, total: int, usage: UsageTracker) -> None:
        self.phase, self.doing, self.done, self.total, self.usage = phase, doing, 0, total, usage
        self.best_score = None
        self.publish(force=True)

    def count(self, record: RolloutRecord) -> None:
        """Add an attempt's usage, and advance the progress if it was scored."""
        self.usage.add("task", record.usage)
        self.usage.add("judge", record.judge_usage)
        if record.usable:
            self.done += 1
            self.publish()

    def publish(self, *, force: bool = False) -> None:
        self.on_change(self)
        if force or time.monotonic() >= self._next_write:
            self._next_write = time.monotonic() + STATUS_INTERVAL_SECONDS
            progress = {k: getattr(self, k) for k in ("phase", "doing", "done", "total", "error")}
            with suppress(OSError):  # writing the job's real files will report a full disk
                write_atomically(self.path, to_json(progress | {"usage": self.usage.as_json()}))
