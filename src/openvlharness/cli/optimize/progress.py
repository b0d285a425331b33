"""A job's progress, on stderr."""

from __future__ import annotations

import time

from rich.progress_bar import ProgressBar as Bar
from rich.table import Table
from rich.text import Text

from openvlharness.cli.progress import LOG_SECONDS, ProgressBar
from openvlharness.optimizers.bill import summed
from openvlharness.optimizers.status import Status


class JobProgress(ProgressBar):
    """A bar for the budget, and then one for each evaluation. `status` is None before that."""

    status: Status | None = None
    _doing = ""

    def watch(self, status: Status) -> None:
        self.status = status
        is_due = time.monotonic() - self._logged > LOG_SECONDS
        if not self._console.is_terminal and (is_due or status.doing != self._doing):
            self._logged, self._doing = time.monotonic(), status.doing
            self._say(f"{status.doing}: {_figures(status)}")

    def _drawn(self) -> Table:
        lines = super()._drawn()
        if status := self.status:
            grid = Table.grid(padding=(0, 1))
            bar = Bar(status.total, status.done, 24)
            grid.add_row(Text(status.doing), bar, Text(_figures(status)))
            lines.add_row(grid)
        return lines


def _figures(status: Status) -> str:
    unit = "rollouts of the budget" if status.phase == "optimize" else "rows"
    figures = [f"{status.done:,}/{status.total:,} {unit}"]
    if status.best is not None:
        figures.append(f"best {100 * status.best:.1f}")
    if (cost := summed(status.bill.as_json().values())["cost"]) is not None:
        figures.append(f"cost {cost:.4g}")
    return " · ".join(figures)
