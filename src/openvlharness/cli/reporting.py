"""Terminal output of evaluations and optimizer jobs: progress bars, summaries and comparisons."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar as Bar
from rich.table import Table
from rich.text import Text

from openvlharness.base.errors import MEGABYTE
from openvlharness.base.text import one_line, pluralize
from openvlharness.cli.listing import format_table
from openvlharness.cli.steps import format_disabled_tools
from openvlharness.evaluation.compare import ComparedRun, RunComparison
from openvlharness.evaluation.runner import EvalCallbacks
from openvlharness.evaluation.store import total_usage
from openvlharness.evaluation.summary import (
    SIGNIFICANCE_LEVEL,
    Interval,
    RowCount,
    Summary,
    score_is_row_mean,
)
from openvlharness.optimizers.budget import JobStatus, sum_usage
from openvlharness.trajectory.events import NoteRecorded, ProgressUpdated, TrajectoryEvent

BAR_WIDTH = 24  # characters, where there is room
LOG_INTERVAL_SECONDS = 30  # between lines, where there is no terminal to redraw


class EvalProgressBar(EvalCallbacks):
    """Each notice is given once. `last` is the summary of the newest data set."""

    def __init__(self, *, quiet: bool = False) -> None:
        self.last_summary: Summary | None = None
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        self._quiet = quiet
        self._printed: set[str] = set()
        self._tasks: dict[str, str] = {}
        self._live = Live(
            console=self._console,
            get_renderable=self._render,
            transient=True,
            redirect_stdout=False,
        )
        self._start, self._done_before, self._logged = 0.0, 0, 0.0
        self._next_retry = 0.0

    def __enter__(self) -> Self:
        if self._console.is_terminal and not self._quiet:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def on_notice(self, text: str) -> None:
        self._print_once(f"· {text}", "dim")

    def on_solver_warnings(self, off: Mapping[str, str], warnings: Iterable[str]) -> None:
        if off:
            self.on_notice(format_disabled_tools(off))
        for warning in warnings:
            self._print_once(f"! {warning}", "yellow")

    def on_event(self, event: TrajectoryEvent) -> None:
        super().on_event(event)
        note, is_due = event.body, time.monotonic() > self._next_retry
        if (
            is_due and isinstance(note, NoteRecorded) and note.kind == "retry"
        ):  # or it would seem stuck
            self._next_retry = time.monotonic() + LOG_INTERVAL_SECONDS
            self.on_notice(note.text)

    def on_download(self, progress: ProgressUpdated) -> None:
        if progress.finished:
            self._tasks.pop(progress.task, None)
            return
        if progress.total:
            self._print_once(f"↓ {progress.task} ({progress.total / MEGABYTE:,.0f} MB, only once)")
        share = f": {progress.done / progress.total:.0%}" if progress.total else ""
        self._tasks[progress.task] = progress.task + share

    def on_start(self, summary: Summary) -> None:
        self.last_summary, self._done_before = summary, summary.done
        self._start = self._logged = time.monotonic()
        if 0 < summary.done < summary.rows:
            self.on_notice(f"{summary.benchmark}: going on after {summary.done:,} finished rows")

    def on_progress(self, summary: Summary) -> None:
        for count in summary.degradations.values():
            self._print_once(f"! {count.example}", "yellow")
        if not self._console.is_terminal and time.monotonic() - self._logged > LOG_INTERVAL_SECONDS:
            self._logged = time.monotonic()
            self._print_once(f"{summary.benchmark}: {self._progress_text(summary)}")

    def _render(self) -> Table:
        grid = Table.grid(padding=(0, 1))
        if (summary := self.last_summary) and summary.state == "running":
            name = Text(one_line(f"{summary.benchmark} {summary.solver}", 40))
            figures = Text(self._progress_text(summary), no_wrap=True)
            room = self._console.width - name.cell_len - figures.cell_len - 2
            bar = Bar(summary.rows, summary.done, min(room, BAR_WIDTH))
            grid.add_row(*((name, bar, figures) if room >= BAR_WIDTH // 4 else (figures,)))
        lines = Table.grid()
        lines.add_row(grid)
        for task in list(self._tasks.values())[-2:]:
            lines.add_row(Text(one_line(task, 120), "dim"))
        return lines

    def _progress_text(self, summary: Summary) -> str:
        figures = [f"{summary.done:,}/{summary.rows:,}"]
        if summary.row_mean is not None:
            figures.append(f"score {summary.row_mean:.1f}")
        if failed := sum(count.rows for count in list(summary.failures.values())):
            figures.append(f"{failed:,} failed")
        if summary.cost is not None:
            figures.append(f"cost {summary.cost:.4g}")
        if done := summary.done - self._done_before:
            left = (time.monotonic() - self._start) / done * (summary.rows - summary.done)
            figures.append(f"{timedelta(seconds=round(left))} left")
        return " · ".join(figures)

    def _print_once(self, text: str, style: str = "") -> None:
        if text not in self._printed and (text.startswith("!") or not self._quiet):
            self._printed.add(text)
            self._console.print(Text(one_line(text, 600), style))


class JobProgressBar(EvalProgressBar):
    """A bar for the budget, and then one for each evaluation. `status` is None before that."""

    status: JobStatus | None = None
    _activity = ""

    def on_status(self, status: JobStatus) -> None:
        self.status = status
        is_due = time.monotonic() - self._logged > LOG_INTERVAL_SECONDS
        if not self._console.is_terminal and (is_due or status.doing != self._activity):
            self._logged, self._activity = time.monotonic(), status.doing
            self._print_once(f"{status.doing}: {_job_progress_text(status)}")

    def _render(self) -> Table:
        lines = super()._render()
        if status := self.status:
            grid = Table.grid(padding=(0, 1))
            bar = Bar(status.total, status.done, 24)
            grid.add_row(Text(status.doing), bar, Text(_job_progress_text(status)))
            lines.add_row(grid)
        return lines


def _job_progress_text(status: JobStatus) -> str:
    unit = "rollouts of the budget" if status.phase == "optimize" else "rows"
    figures = [f"{status.done:,}/{status.total:,} {unit}"]
    if status.best_score is not None:
        figures.append(f"best {100 * status.best_score:.1f}")
    if (cost := sum_usage(status.usage.as_json().values())["cost"]) is not None:
        figures.append(f"cost {cost:.4g}")
    return " · ".join(figures)


MAX_BREAKDOWN_VALUES = 25  # values of one breakdown
FAILURE_LABELS = {
    "limit": "reached a limit",
    "no_answer": "gave no answer",
    "rejected": "refused by the model",
    "unavailable": "server unavailable",
    "bad_row": "could not be read",
    "crashed": "crashed",
}


def format_summary(summary: Summary) -> str:
    return "\n".join([_headline(summary), *(f"  {line}" for line in _detail_lines(summary))])


def _headline(summary: Summary) -> str:
    who = ", ".join(filter(None, (summary.model, summary.solver)))
    title = one_line(f"{summary.benchmark} ({who})" if who else summary.benchmark)
    repeats = max(1, len(summary.repeats))
    rows = pluralize(summary.done // repeats, "row") + (f" x {repeats}" if repeats > 1 else "")
    if summary.done < summary.rows:
        rows = f"only {summary.done:,} of {pluralize(summary.rows, 'row')}"
    if summary.error:
        return f"{title}: no answer for any of {rows}"
    if summary.metric is None:
        return f"{title}: predicted {rows}"
    if summary.score is None:
        return f"{title}: " + (f"{rows} are done" if summary.stopped else f"no score for {rows}")
    bounds = _interval_suffix(summary) if score_is_row_mean(summary) else ""
    return f"{title}: {summary.metric} {summary.score:.2f}{bounds} on {rows}"


def _interval_suffix(summary: Summary) -> str:
    return " (95%: {:.1f} to {:.1f})".format(*summary.interval) if summary.interval else ""


def _detail_lines(summary: Summary) -> Iterator[str]:
    if summary.row_mean is not None and not score_is_row_mean(summary):
        yield f"Mean over rows: {summary.row_mean:.2f}{_interval_suffix(summary)}"
    if summary.spread is not None:
        each = ", ".join(map(_format_number, summary.repeats))
        yield f"Repeats: {each} (standard deviation {summary.spread:.2f})"
    if summary.published is not None:
        yield f"Published: {summary.published:.2f} on all rows, with the paper's own prompts"
    figures = [
        f"{k} {_format_number(v)}" for k, v in summary.metrics.items() if type(v) in (int, float)
    ]
    if figures:
        yield one_line(f"Also: {', '.join(figures)}", 600)
    yield from _breakdown_lines(summary)
    yield from _count_lines(
        "Failed", {FAILURE_LABELS.get(k, k): n for k, n in summary.failures.items()}
    )
    if summary.unjudged:
        yield (
            f"Unjudged: {pluralize(summary.unjudged.rows, 'row')}, counted as wrong; scoring again "
            f"tries only those ({one_line(summary.unjudged.example, 240)})"
        )
    yield from _count_lines("Degraded", summary.degradations)
    if summary.tools:
        yield one_line("Tools: " + ", ".join(f"{k} {n:,}" for k, n in summary.tools.items()), 600)
    if (usage := total_usage(summary.usage)).calls:
        tokens = f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
        pace = f", {summary.seconds / summary.done:.1f} s a row" if summary.seconds else ""
        cost = "" if summary.cost is None else f", cost {summary.cost:.4g}"
        yield f"Usage: {pluralize(usage.calls, 'model call')}, {tokens}{pace}{cost}"
    if summary.judge:
        yield f"Judge: {summary.judge}"
    if summary.folder:
        yield f"Files: {summary.folder}"


def _breakdown_lines(summary: Summary) -> Iterator[str]:
    for column, parts in summary.breakdowns.items():
        if len(parts) < 2:
            continue
        listed = {
            one_line(value, 60): part for value, part in list(parts.items())[:MAX_BREAKDOWN_VALUES]
        }
        width = max(map(len, listed))
        yield f"By {one_line(column, 60)}:"
        for value, part in listed.items():
            yield f"  {value:{width}}  {_format_number(part.score):>6}  ({pluralize(part.rows, 'row')})"
        if len(parts) > MAX_BREAKDOWN_VALUES:
            yield f"  and {len(parts) - MAX_BREAKDOWN_VALUES:,} more"


def _count_lines(title: str, counts: Mapping[str, RowCount]) -> Iterator[str]:
    for kind, count in counts.items():
        yield f"{title}: {pluralize(count.rows, 'row')}, {kind} ({one_line(count.example, 240)})"


def _format_number(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.2f}"


MAX_LISTED_IDS = 12  # ids


def format_comparison(comparison: RunComparison) -> str:
    title = f"{one_line(comparison.benchmark)}: compared on {pluralize(comparison.rows, 'row')}"
    if comparison.left_out:
        title += f" ({comparison.left_out:,} more are not scored in every run, or changed)"
    sides = comparison.sides
    rows = [_comparison_cells(side, comparison.metric) for side in sides]
    columns = [column for column in rows[0] if any(row[column] != "-" for row in rows)]
    lines = format_table([{column: row[column] for column in columns} for row in rows]).splitlines()
    lines += [line for side in sides[1:] for line in _difference_lines(side, sides[0])]
    warning = [f"Warning: {comparison.warning}"] if comparison.warning else []
    return "\n".join([*warning, title, *(f"  {line}" for line in lines)])


def _comparison_cells(side: ComparedRun, metric: str | None) -> dict[str, str]:
    is_own = side.headline is not None and not math.isclose(side.headline, side.score, abs_tol=1e-6)
    return {
        "run": one_line(side.name, 70),
        "score": f"{side.score:.1f}",
        "95%": _format_interval(side.interval),
        f"own {metric}": f"{side.headline:.1f}" if is_own else "-",
        "tokens/row": f"{side.tokens:,.0f}",
        "s/row": f"{side.seconds:.1f}",
        "tools/row": f"{side.tool_calls:.1f}",
        "cost": "-" if side.cost is None else f"{side.cost:.4g}",
        "failed": f"{side.failed:,}" if side.failed else "-",
    }


def _difference_lines(side: ComparedRun, first: ComparedRun) -> Iterator[str]:
    change = side.difference
    assert change is not None
    if change.p >= SIGNIFICANCE_LEVEL:
        reading = "chance could explain it"
    else:
        reading = "better" if len(change.won) > len(change.lost) else "worse"
    yield (
        f"{one_line(side.name, 70)} against {one_line(first.name, 70)}: "
        f"{change.points:+.1f} points (95%: {_format_interval(change.interval, '+')}), "
        f"exact p = {change.p:.2g}: {reading}"
    )
    for title, ids in (("Won", change.won), ("Lost", change.lost)):
        more = ", …" if len(ids) > MAX_LISTED_IDS else ""
        listed = f": {one_line(', '.join(ids[:MAX_LISTED_IDS]), 400)}{more}" if ids else ""
        yield f"  {title} {pluralize(len(ids), 'row')}{listed}"


def _format_interval(interval: Interval | None, sign: str = "") -> str:
    return f"{interval[0]:{sign}.1f} to {interval[1]:{sign}.1f}" if interval else "-"
