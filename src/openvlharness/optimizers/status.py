"""How far a job has come, for the terminal and for whoever reads its folder meanwhile."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from openvlharness.base.files import write_atomically
from openvlharness.base.json_text import to_json
from openvlharness.optimizers.bill import Bill

Phase = Literal["optimize", "validate", "test"]
PHASES: tuple[Phase, ...] = ("optimize", "validate", "test")
SECONDS_BETWEEN_WRITES = 1.0


@dataclass
class Status:
    """`done` and `total` count rollouts of the `phase`. `best` is the leading bundle's score.

    `bill` is that of the work under way, which no sealed file holds yet. `watch` is called on
    every change, from any thread.
    """

    path: Path
    watch: Callable[[Status], object] = lambda _: None
    phase: Phase = "optimize"
    doing: str = ""
    done: int = 0
    total: int = 0
    best: float | None = None
    error: str | None = None
    bill: Bill = field(default_factory=Bill)
    _next_write: float = 0.0

    def begin(self, phase: Phase, doing: str, total: int, bill: Bill) -> None:
        self.phase, self.doing, self.done, self.total, self.bill = phase, doing, 0, total, bill
        self.best = None
        self.publish(now=True)

    def advance(self) -> None:
        self.done += 1
        self.publish()

    def publish(self, *, now: bool = False) -> None:
        self.watch(self)
        if now or time.monotonic() >= self._next_write:
            self._next_write = time.monotonic() + SECONDS_BETWEEN_WRITES
            shown = {key: vars(self)[key] for key in ("phase", "doing", "done", "total", "error")}
            with suppress(OSError):  # the job's own files will say so
                write_atomically(self.path, to_json(shown | {"usage": self.bill.as_json()}))
