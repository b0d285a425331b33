"""Who works on a row: this process, or a cluster's, which sends back the same `Outcome`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

from openvlharness.api.reasoner import Reasoner
from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row
from openvlharness.evaluation.asking import Asking, ask_row
from openvlharness.evaluation.results import Result
from openvlharness.evaluation.views.row_files import RowViews
from openvlharness.trajectory.pictures import stored_pictures
from openvlharness.trajectory.record import Listener, Trajectory

SEED_STEP = 1_000_003  # between repeats


@dataclass(frozen=True)
class Outcome:
    """`pictures` go in the store by file name, and `files` in the data set's folder by path."""

    result: Result
    events: bytes
    pictures: dict[str, bytes] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Order:
    """A row to work on, and whether its page and its full trajectory are wanted."""

    row: Row
    repeat: int = 0
    html: bool = False
    trajectory: bool = False


class Worker(Protocol):
    async def work(self, order: Order) -> Callable[[], Outcome]:
        """The function finishes the outcome. It may encode pictures, so call it off the loop."""
        ...


@dataclass(frozen=True)
class LocalWorker:
    solver: Reasoner
    benchmark: Benchmark
    resources: Resources
    views: RowViews
    listener: Listener = lambda _: None

    async def work(self, order: Order) -> Callable[[], Outcome]:
        context = self.solver.new_context()
        if context.seed is not None:
            context = replace(context, seed=context.seed + SEED_STEP * order.repeat)
        context.trajectory.follow(self.listener)
        asking = await ask_row(
            self.solver, self.benchmark, order.row, self.resources, context, order.repeat
        )
        return lambda: self._outcome(order, asking, context.trajectory)

    def _outcome(self, order: Order, asking: Asking, trajectory: Trajectory) -> Outcome:
        pictures = stored_pictures(trajectory) if self.views.images != "none" else {}
        files = self.views.files(asking, trajectory, html=order.html, full=order.trajectory)
        return Outcome(asking.result, trajectory.to_json(), pictures, files)
