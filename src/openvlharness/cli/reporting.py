"""Terminal output of evaluations and optimizer jobs: progress bars, summaries and comparisons."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from itertools import islice
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar as Bar
from rich.table import Table
from rich.text import Text

from openvlharness.base.errors import MEGABYTE
from openvlharness.base.text import one_line, pluralize
from openvlharness.cli.output import format_table
from openvlharness.cli.steps import format_disabled_tools
from openvlharness.evaluation.compare import ComparedRun, RunComparison
from openvlharness.evaluation.dataset_runner import EvalCallbacks
from openvlharness.evaluation.significance import SIGNIFICANCE_LEVEL, Interval
from openvlharness.evaluation.store import ResultStore, total_usage
from openvlharness.evaluation.summary import RowCount, Summary, score_is_row_mean
from openvlharness.optimizers.budget import JobStatus, sum_usage
from openvlharness.trajectory.events import NoteRecorded, ProgressUpdated, TrajectoryEvent

BAR_WIDTH = 24  # in characters, if the terminal has room
LOG_INTERVAL_SECONDS = 30  # between progress lines when stderr is not a terminal
MAX_BREAKDOWN_VALUES = 25
MAX_WRONG_ROWS = 5
MAX_LISTED_IDS = 12
FAILURE_LABELS = {
    "limit": "reached a limit",
    "no_answer": "gave no answer",
    "rejected": "refused by the model",
    "unavailable": "server unavailable",
    "bad_row": "could not be read",
    "crashed": "crashed",
}


class EvalProgressBar(EvalCallbacks):
    """Shows an evaluation's progress on stderr: a live bar on a terminal, else periodic lines.

    Each distinct notice or warning is printed once. `last_summary` is the summary of the dataset
    that started last.
    """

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
        self._next_retry, self._scored_rows = 0.0, 0

    def __enter__(self) -> Self:
        if self._console.is_terminal and not self._quiet:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def on_notice(self, text: str) -> None:
        self._print_once(f"· {text}", "dim")

    def on_solver_warnings(
        self, disabled_tools: Mapping[str, str], warnings: Iterable[str]
    ) -> None:
        if disabled_tools:
            self.on_notice(format_disabled_tools(disabled_tools))
        for warning in warnings:
            self._warn(warning)

    def on_event(self, event: TrajectoryEvent) -> None:
        super().on_event(event)
        note, is_due = event.body, time.monotonic() > self._next_retry
        # Without a notice now and then, a run that is retrying would seem to hang.
        if is_due and isinstance(note, NoteRecorded) and note.kind == "retry":
            self._next_retry = time.monotonic() + LOG_INTERVAL_SECONDS
            self.on_notice(note.text)

    def on_download(self, progress: ProgressUpdated) -> None:
        if progress.finished:
            self._tasks.pop(progress.task, None)
            return
        if progress.total and progress.unit == "bytes":
            self._print_once(f"↓ {progress.task} ({progress.total / MEGABYTE:,.0f} MB, only once)")
        share = f": {progress.done / progress.total:.0%}" if progress.total else ""
        self._tasks[progress.task] = progress.task + share

    def on_start(self, summary: Summary) -> None:
        self.last_summary, self._done_before = summary, summary.done
        self._start = self._logged = time.monotonic()
        if 0 < summary.done < summary.rows:
            self.on_notice(f"{summary.benchmark}: resuming after {summary.done:,} finished rows")

    def on_progress(self, summary: Summary) -> None:
        for count in summary.degradations.values():
            self._warn(count.example)
        if not summary.metric:  # otherwise the line waits for this row's grade
            self._log_progress(summary)

    def on_graded(self, summary: Summary, scored_rows: int) -> None:
        self._scored_rows = scored_rows
        self._log_progress(summary)

    def _log_progress(self, summary: Summary) -> None:
        if not self._console.is_terminal and time.monotonic() - self._logged > LOG_INTERVAL_SECONDS:
            self._logged = time.monotonic()
            self._print_once(f"{summary.benchmark}: {self._progress_text(summary)}")

    def _render(self) -> Table:
        grid = Table.grid(padding=(0, 1))
        if (summary := self.last_summary) and summary.state == "running":
            name = Text(one_line(f"{summary.benchmark} {summary.solver}", 40))
            fields = Text(self._progress_text(summary), no_wrap=True)
            room = self._console.width - name.cell_len - fields.cell_len - 2
            bar = Bar(summary.rows, summary.done, min(room, BAR_WIDTH))
            grid.add_row(*((name, bar, fields) if room >= BAR_WIDTH // 4 else (fields,)))
        lines = Table.grid()
        lines.add_row(grid)
        for task in list(self._tasks.values())[-2:]:
            lines.add_row(Text(one_line(task, 120), "dim"))
        return lines

    def _progress_text(self, summary: Summary) -> str:
        fields = [f"{summary.done:,}/{summary.rows:,}"]
        if summary.row_mean is not None:
            covered = f" on {self._scored_rows:,}" if self._scored_rows < summary.done else ""
            fields.append(f"score {summary.row_mean:.1f}{covered}")
        if failed := sum(count.rows for count in list(summary.failures.values())):
            fields.append(f"{failed:,} failed")
        if summary.cost is not None:
            fields.append(f"cost {summary.cost:.4g}")
        if done := summary.done - self._done_before:
            left = (time.monotonic() - self._start) / done * (summary.rows - summary.done)
            fields.append(f"{timedelta(seconds=round(left))} left")
        return " · ".join(fields)

    def _warn(self, text: str) -> None:
        self._print_once(f"! {text}", "yellow", even_if_quiet=True)

    def _print_once(self, text: str, style: str = "", *, even_if_quiet: bool = False) -> None:
        if text not in self._printed and (even_if_quiet or not self._quiet):
            self._printed.add(text)
            self._console.print(Text(one_line(text, 600), style))


class ExtractionProgressBar(EvalProgressBar):
    """Shows an extraction's progress. Of the tools that are off, only OCR concerns it."""

    def on_solver_warnings(
        self, disabled_tools: Mapping[str, str], warnings: Iterable[str]
    ) -> None:
        needed = {tool: reason for tool, reason in disabled_tools.items() if tool == "ocr"}
        super().on_solver_warnings(needed, warnings)


class JobProgressBar(EvalProgressBar):
    """Shows an optimizer job's progress: the rollout budget, and then each evaluation.

    `status` is None until the job has started.
    """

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
            bar = Bar(status.total, status.done, BAR_WIDTH)
            grid.add_row(Text(status.doing), bar, Text(_job_progress_text(status)))
            lines.add_row(grid)
        return lines


def _job_progress_text(status: JobStatus) -> str:
    unit = "rollouts of the budget" if status.phase == "optimize" else "rows"
    fields = [f"{status.done:,}/{status.total:,} {unit}"]
    if status.best_score is not None:
        fields.append(f"best {100 * status.best_score:.1f}")
    if (cost := sum_usage(status.usage.as_json().values())["cost"]) is not None:
        fields.append(f"cost {cost:.4g}")
    return " · ".join(fields)


def format_summary(summary: Summary) -> str:
    """Format a dataset's summary as a headline with the score, and indented detail lines."""
    return "\n".join([_headline(summary), *(f"  {line}" for line in _detail_lines(summary))])


def wrong_row_lines(summary: Summary) -> Iterator[str]:
    """Yield a heading and a line for each of a dataset's first wrong answers, if it has any."""
    if not summary.folder or summary.row_mean in (None, 100):
        return
    results = ResultStore(summary.folder).refresh().results()
    wrong = (r for r, verdict in results if verdict and verdict.score == 0 and not r.failed)
    for number, row in enumerate(islice(wrong, MAX_WRONG_ROWS)):
        yield "" if number else f"\nThe first wrong rows of {one_line(summary.benchmark)}:\n"
        question, given, gold = (one_line(t, 70) for t in (row.question, row.prediction, row.gold))
        yield f"  {one_line(row.id, 30)}: {question} → {given or 'no answer'} (expected {gold})\n"


def _headline(summary: Summary) -> str:
    solver = ", ".join(filter(None, (summary.model, summary.solver)))
    title = one_line(f"{summary.benchmark} ({solver})" if solver else summary.benchmark)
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
    numbers = {name: v for name, v in summary.metrics.items() if type(v) in (int, float)}
    if fields := [f"{name} {_format_number(value)}" for name, value in numbers.items()]:
        yield one_line(f"Also: {', '.join(fields)}", 600)
    yield from _breakdown_lines(summary)
    failures = {FAILURE_LABELS.get(kind, kind): count for kind, count in summary.failures.items()}
    yield from _count_lines("Failed", failures)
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
        speed = f", {summary.seconds / summary.done:.1f} s a row" if summary.seconds else ""
        cost = "" if summary.cost is None else f", cost {summary.cost:.4g}"
        yield f"Usage: {pluralize(usage.calls, 'model call')}, {tokens}{speed}{cost}"
    if summary.judge:
        yield f"Judge: {summary.judge}"
    if summary.folder:
        yield f"Files: {summary.folder}"


def _breakdown_lines(summary: Summary) -> Iterator[str]:
    """The score for each value of each breakdown column, such as `category`, and of the basis."""
    breakdowns = [each for each in summary.breakdowns.items() if len(each[1]) > 1]
    if summary.by_basis.keys() - {"unchecked"}:
        breakdowns.append(("basis", summary.by_basis))
    for column, groups in breakdowns:
        listed = {one_line(value, 60): groups[value] for value in [*groups][:MAX_BREAKDOWN_VALUES]}
        width = max(map(len, listed))
        yield f"By {one_line(column, 60)}:"
        for value, group in listed.items():
            score, rows = _format_number(group.score), pluralize(group.rows, "row")
            yield f"  {value:{width}}  {score:>6}  ({rows})"
        if len(groups) > MAX_BREAKDOWN_VALUES:
            yield f"  and {len(groups) - MAX_BREAKDOWN_VALUES:,} more"


def _count_lines(title: str, counts: Mapping[str, RowCount]) -> Iterator[str]:
    for kind, count in counts.items():
        yield f"{title}: {pluralize(count.rows, 'row')}, {kind} ({one_line(count.example, 240)})"


def _format_number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.2f}"


def format_comparison(comparison: RunComparison) -> str:
    """Format a comparison as a table of runs, and each run's difference from the first."""
    title = f"{one_line(comparison.benchmark)}: compared on {pluralize(comparison.rows, 'row')}"
    if comparison.left_out:
        title += f" ({comparison.left_out:,} more are not scored in every run, or changed)"
    runs = comparison.sides
    rows = [_comparison_cells(run, comparison.metric) for run in runs]
    columns = [column for column in rows[0] if any(row[column] != "-" for row in rows)]
    lines = format_table([{column: row[column] for column in columns} for row in rows]).splitlines()
    lines += [line for run in runs[1:] for line in _difference_lines(run, runs[0])]
    warning = [f"Warning: {comparison.warning}"] if comparison.warning else []
    return "\n".join([*warning, title, *(f"  {line}" for line in lines)])


def _comparison_cells(run: ComparedRun, metric: str | None) -> dict[str, str]:
    # The benchmark's own metric gets a column only if it differs from the mean over rows.
    differs = run.headline is not None and not math.isclose(run.headline, run.score, abs_tol=1e-6)
    return {
        "run": one_line(run.name, 70),
        "score": f"{run.score:.1f}",
        "95%": _format_interval(run.interval),
        f"own {metric}": f"{run.headline:.1f}" if differs else "-",
        "tokens/row": f"{run.tokens:,.0f}",
        "s/row": f"{run.seconds:.1f}",
        "tools/row": f"{run.tool_calls:.1f}",
        "cost": "-" if run.cost is None else f"{run.cost:.4g}",
        "failed": f"{run.failed:,}" if run.failed else "-",
    }


def _difference_lines(run: ComparedRun, first: ComparedRun) -> Iterator[str]:
    change = run.difference
    assert change is not None
    if change.p >= SIGNIFICANCE_LEVEL:
        verdict = "chance could explain it"
    else:
        verdict = "better" if len(change.won) > len(change.lost) else "worse"
    yield (
        f"{one_line(run.name, 70)} against {one_line(first.name, 70)}: "
        f"{change.points:+.1f} points (95%: {_format_interval(change.interval, '+')}), "
        f"exact p = {change.p:.2g}: {verdict}"
    )
    for title, ids in (("Won", change.won), ("Lost", change.lost)):
        more = ", …" if len(ids) > MAX_LISTED_IDS else ""
        listed = f": {one_line(', '.join(ids[:MAX_LISTED_IDS]), 400)}{more}" if ids else ""
        yield f"  {title} {pluralize(len(ids), 'row')}{listed}"


def _format_interval(interval: Interval | None, sign: str = "") -> str:
    return f"{interval[0]:{sign}.1f} to {interval[1]:{sign}.1f}" if interval else "-"
