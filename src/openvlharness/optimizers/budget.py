"""A job's hard rollout budget, its token usage and cost, and its live progress."""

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


class ProtocolViolationError(OvlError):
    """A method broke a rule of the protocol."""


class BudgetSpentError(OvlError):
    """There is no rollout left to reserve."""


class RolloutBudget:
    """Wrong answers are charged like right ones. Failures of the infrastructure are not."""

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
        """How many slots were granted, which may be fewer."""
        with self._lock:
            if not self.remaining:
                raise BudgetSpentError(f"all {self.maximum:,} rollouts are spent")
            granted = min(wanted, self.remaining)
            self._reserved += granted
            return granted

    def commit(self, tries: Sequence[RolloutStatus]) -> None:
        """Close one slot with the outcome of each try at it. With no tries, it is released."""
        if set(tries[:-1]) - {"infrastructure_failure"}:
            raise ProtocolViolationError("a rollout that was scored cannot be tried again")
        with self._lock:
            if not self._reserved:
                raise ProtocolViolationError("a rollout was committed without a reservation")
            self._reserved -= 1
            self._outcomes.update(tries)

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


UsageKind = Literal["task", "judge", "reflection"]
USAGE_KINDS: tuple[UsageKind, ...] = ("task", "judge", "reflection")


@dataclass
class UsageTracker:
    """A "judge" is the scorer's, or the task model where a method has it probe and rate."""

    prices: Mapping[str, TokenPrices] = field(default_factory=dict)
    _spent: dict[UsageKind, UsageByModel] = field(
        default_factory=lambda: {kind: {} for kind in USAGE_KINDS}
    )

    def add(self, kind: UsageKind, spent: UsageByModel) -> None:
        add_usage(self._spent[kind], spent)

    def add_record(self, record: RolloutRecord) -> None:
        self.add("task", record.usage)
        self.add("judge", record.judge_usage)

    def as_json(self) -> Json:
        return {kind: self._totals(spent) for kind, spent in self._spent.items()}

    def _totals(self, spent: UsageByModel) -> Json:
        """The cost is None unless some model that was called has prices."""
        spent = {model: dict(roles) for model, roles in list(spent.items())}  # it may be growing
        line = {key: value for key, value in asdict(total_usage(spent)).items() if key != "seconds"}
        cost = total_cost(spent, self.prices)  # rounded, since the order of its sum varies
        return line | {"cost": None if cost is None else round(cost, 9)}


def sum_usage(lines: Iterable[Json]) -> Json:
    """The sum of lines of `Bill.as_json`."""
    total = UsageTracker().as_json()["task"]
    for line in lines:
        total |= {key: (total.get(key) or 0) + n for key, n in line.items() if n is not None}
    return dict(total)


def merge_usage(bills: Iterable[Json]) -> Json:
    bills = list(bills)
    return {kind: sum_usage(bill[kind] for bill in bills) for kind in USAGE_KINDS}


JobPhase = Literal["optimize", "validate", "test"]
JOB_PHASES: tuple[JobPhase, ...] = ("optimize", "validate", "test")
STATUS_INTERVAL_SECONDS = 1.0


@dataclass
class JobStatus:
    """`done` and `total` count rollouts of the `phase`. `best` is the leading bundle's score.

    `bill` is that of the work under way, which no sealed file holds yet. `watch` is called on
    every change, from any thread.
    """

    path: Path
    on_change: Callable[[JobStatus], object] = lambda _: None
    phase: JobPhase = "optimize"
    doing: str = ""
    done: int = 0
    total: int = 0
    best_score: float | None = None
    error: str | None = None
    usage: UsageTracker = field(default_factory=UsageTracker)
    _next_write: float = 0.0

    def begin(self, phase: JobPhase, doing: str, total: int, bill: UsageTracker) -> None:
        self.phase, self.doing, self.done, self.total, self.usage = phase, doing, 0, total, bill
        self.best_score = None
        self.publish(force=True)

    def advance(self) -> None:
        self.done += 1
        self.publish()

    def publish(self, *, force: bool = False) -> None:
        self.on_change(self)
        if force or time.monotonic() >= self._next_write:
            self._next_write = time.monotonic() + STATUS_INTERVAL_SECONDS
            shown = {key: vars(self)[key] for key in ("phase", "doing", "done", "total", "error")}
            with suppress(OSError):  # the job's own files will say so
                write_atomically(self.path, to_json(shown | {"usage": self.usage.as_json()}))
