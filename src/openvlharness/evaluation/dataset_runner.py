"""The loop over one dataset: run inference on pending rows, store and grade the results, enforce
spend limits and report progress.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

from openvlharness.api.reasoner import Reasoner
from openvlharness.base.concurrency import run_concurrently
from openvlharness.base.files import describe_os_error
from openvlharness.base.text import pluralize, to_json
from openvlharness.benchmarks.benchmark import Benchmark, BenchmarkResources, GradedRow
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.tables import row_digest
from openvlharness.config.schema import EvaluationSection, TokenPrices
from openvlharness.evaluation.export import TableExporter, incremental_journal
from openvlharness.evaluation.grading import RowGrader
from openvlharness.evaluation.identity import FallbackTracker
from openvlharness.evaluation.inference import infer_row
from openvlharness.evaluation.input_hashes import files_if_unchanged
from openvlharness.evaluation.row_files import (
    RowFileRenderer,
    RowOutput,
    add_grade_to_trajectory,
    save_row_output,
    summarise_raw_traces,
)
from openvlharness.evaluation.store import ResultStore, RowKey, RowResult, RowVerdict
from openvlharness.evaluation.summary import Summary
from openvlharness.trajectory.events import EventListener, ProgressUpdated, TrajectoryEvent
from openvlharness.trajectory.report import export_images

MAX_CONSECUTIVE_OUTAGES = 3  # stops the run; fewer may just be rows that break the server
SUMMARY_INTERVAL_SECONDS = 2.0
REPEAT_SEED_STEP = 1_000_003  # added to the seed for each repeat


class EvalCallbacks:
    """Hooks that report an evaluation's progress. The defaults do nothing.

    Any hook may be called from any thread.
    """

    def on_notice(self, text: str) -> None:
        """Called with an informational message for the user."""

    def on_solver_warnings(
        self, disabled_tools: Mapping[str, str], warnings: Iterable[str]
    ) -> None:
        """Called with a solver's warnings, and the reason for each disabled default tool."""

    def on_event(self, event: TrajectoryEvent) -> None:
        """Called with every trajectory event that is recorded in this process."""
        if isinstance(event.body, ProgressUpdated):
            self.on_download(event.body)

    def on_download(self, progress: ProgressUpdated) -> None:
        """Called while a dataset or a model is downloaded or loaded."""

    def on_start(self, summary: Summary) -> None:
        """Called when work on a dataset starts."""

    def on_progress(self, summary: Summary) -> None:
        """Called after each row is answered or graded."""

    def on_graded(self, summary: Summary, scored_rows: int) -> None:
        """Called after each row is graded, with the number of rows that `row_mean` covers."""

    def on_end(self, summary: Summary) -> None:
        """Called when a dataset has finished or stopped."""


@dataclass
class SpendLimit:
    """The caps on an evaluation's total cost and tokens (`--max-cost`, `--max-total-tokens`).

    A resumed run's earlier spending counts. Rows in flight when a cap is reached still finish.
    """

    max_cost: float | None = None
    max_tokens: int | None = None
    summaries: list[Summary] = field(default_factory=list)
    """The live summaries of the datasets whose spending counts."""

    @classmethod
    def from_settings(cls, settings: EvaluationSection) -> Self:
        return cls(settings.max_cost, settings.max_total_tokens)

    @property
    def stop_reason(self) -> str | None:
        """The message to stop with if a cap has been reached, or None."""
        if self.max_cost is not None:
            cost = sum(summary.cost or 0 for summary in self.summaries)
            if cost >= self.max_cost:
                return f"the cost, {cost:.4g}, has reached --max-cost; raise it"
        if self.max_tokens is not None:
            tokens = sum(summary.tokens for summary in self.summaries)
            if tokens >= self.max_tokens:
                return f"{tokens:,} tokens have reached --max-total-tokens; raise it"
        return None


@dataclass(frozen=True)
class RowTask:
    """A request to run inference on one repeat of one row."""

    row: Row
    repeat: int = 0
    html: bool = False
    """Whether to render the row's HTML report."""
    trajectory: bool = False
    """Whether to render the row's full trajectory file."""


class RowWorker(Protocol):
    """Runs inference on rows, in this process or on a cluster."""

    async def work(self, task: RowTask) -> Callable[[], RowOutput]:
        """Run inference on a row, and return a function that builds the output to save.

        The function may encode images, so call it outside the event loop.
        """
        ...


@dataclass(frozen=True, kw_only=True)
class LocalRowWorker:
    """A `RowWorker` that runs the solver in this process."""

    solver: Reasoner
    benchmark: Benchmark
    resources: BenchmarkResources
    renderer: RowFileRenderer
    listener: EventListener = lambda _: None

    async def work(self, task: RowTask) -> Callable[[], RowOutput]:
        context = self.solver.new_context()
        if context.seed is not None:
            context = replace(context, seed=context.seed + REPEAT_SEED_STEP * task.repeat)
        context.trajectory.follow(self.listener)
        row_run = await infer_row(
            self.solver, self.benchmark, task.row, self.resources, context, repeat=task.repeat
        )
        trajectory, renderer = context.trajectory, self.renderer

        def build_output() -> RowOutput:
            images = export_images(trajectory) if renderer.images != "none" else {}
            files = renderer.render_files(row_run, trajectory, html=task.html, full=task.trajectory)
            return RowOutput(row_run.result, trajectory.to_json(), images, files)

        return build_output


@dataclass(frozen=True, kw_only=True)
class RunnerOptions:
    """How a `DatasetRunner` schedules rows, and which optional files it writes."""

    concurrency: int = 4
    redo_failed: bool = False
    """Whether to rerun every row whose stored result is a failure."""
    max_reports: int | None = 0
    """How many of the first rows get an HTML report. None means all."""
    max_trajectories: int | None = None
    """How many of the first rows get a full trajectory file. None means all."""
    incremental: bool = False
    """Whether to append each prediction to a JSON Lines file as it arrives."""


@dataclass(kw_only=True)
class DatasetRunner:
    """Runs inference and grading concurrently on one dataset, and keeps its summary up to date.

    Call `load_progress`, then `run`. Inference feeds a queue that the grading loops consume.
    """

    benchmark: Benchmark
    rows: Sequence[Row]
    store: ResultStore
    summary: Summary
    worker: RowWorker | None
    """None to only grade stored answers."""
    grader: RowGrader | None
    """None to only run inference."""
    options: RunnerOptions = field(default_factory=RunnerOptions)
    prices: Mapping[str, TokenPrices] = field(default_factory=dict)
    spend_limit: SpendLimit = field(default_factory=SpendLimit)
    callbacks: EvalCallbacks = field(default_factory=EvalCallbacks)
    exporter: TableExporter = field(default_factory=TableExporter)
    on_result: Callable[[RowResult], object] = lambda _: None

    def __post_init__(self) -> None:
        self.fallbacks = FallbackTracker()
        self._positions = {row.id: position for position, row in enumerate(self.rows)}
        self._pending: dict[RowKey, None] = {}
        self._ungraded: asyncio.Queue[RowKey | None] = asyncio.Queue()
        self._incremental = incremental_journal(self.store)
        self._graders = self.grader.concurrency if self.grader else 0
        self._outages = 0
        self._last_outage: str | None = None
        self._score_sum, self._graded, self._next_summary = 0.0, 0, 0.0

    def load_progress(self, stale: Collection[RowKey] = ()) -> None:
        """Add the valid stored results to the summary, and mark all other rows as pending.

        `stale` are results that the caller knows to be out of date. Blocking.
        """
        store, summary = self.store.refresh(), self.summary
        for usage in store.all_usage():
            summary.add_usage(usage, self.prices)
        rerun, changed = [], 0
        nothing_answered = not any(result.has_answer for result, _ in store.results())
        for key in store.keys():  # noqa: SIM118
            if key not in store.entries:
                self._pending[key] = None
            elif key in stale or (result := self._valid_result(key)) is None:
                changed += 1
                rerun.append(key)
            elif self.worker and self._should_retry(result, nothing_answered):
                rerun.append(key)
            else:
                self.fallbacks.check_conflict(result)
                self._count_result(result)
        # Reruns come last, so that a row that breaks the server blocks no other.
        self._pending |= dict.fromkeys(rerun)
        summary.rows = summary.done + len(self._pending)
        if changed:
            action = "Rerunning" if self.worker else "Leaving out"
            rows = pluralize(changed, "row")
            self.callbacks.on_notice(f"{action} {rows} whose question or file has changed")

    async def run(self) -> Summary:
        """Process the pending rows until all are done or the run stops, and write the summary."""
        summary = self.summary
        summary.state = "running"
        if self.grader:
            summary.metric = self.grader.scorer.metric
            summary.judge = self.grader.judge.name if self.grader.judge else None
        self.callbacks.on_start(summary)
        try:
            self._report_progress()
            loops = [self._infer_all] + [self._grade_all] * self._graders
            await run_concurrently(loops, lambda loop: loop(), len(loops))
            await asyncio.to_thread(self._finish)
        except OSError as error:
            summary.state, summary.stopped = "stopped", describe_os_error(error)
        finally:
            if summary.state == "running":
                summary.state, summary.stopped = "stopped", "it was interrupted"
            self._incremental.close()
            with suppress(OSError):
                summary.write()
            self.callbacks.on_end(summary)
        return summary

    def _valid_result(self, key: RowKey) -> RowResult | None:
        """A row's stored result, or None if the row's question or files have changed since."""
        stored = self.store.result_at(self.store.entries[key])
        result = self._refresh_unless_stale(stored)
        if result is None and stored.status == "bad_row":  # a missing file may be back
            earlier = self.store.last_readable(key)
            result = earlier and self._refresh_unless_stale(earlier)
        if result and result != stored:
            self.store.rewrite_result(result)
        return result

    def _refresh_unless_stale(self, result: RowResult) -> RowResult | None:
        """The result with its row's current gold answer and labels, or None if it is stale."""
        row, benchmark = self._row(result.key), self.benchmark
        if (digest := row_digest(row)) != result.digest:
            if result.asked != row_digest(benchmark.input_cells(row)):
                return None
            gold, labels = benchmark.gold(row), benchmark.labels(row)
            result = replace(result, digest=digest, gold=gold, labels=labels)
        if result.files == []:
            return result
        if result.files is None and not result.pictures:  # no file was read
            if self.worker is None:
                return result
            if result.failed:
                return None if result.status == "bad_row" else result
        paths = benchmark.input_files(row)
        if self.worker is None and paths and not all(map(os.path.exists, paths)):
            return result  # stored answers can be scored without their files
        files = files_if_unchanged(result, paths, self.store)
        return None if files is None else replace(result, files=files)

    def _should_retry(self, result: RowResult, nothing_answered: bool) -> bool:
        is_external = result.status in ("unavailable", "crashed")
        # If every row failed, the setup was probably wrong, and may have been fixed since.
        is_external |= nothing_answered and result.status in ("rejected", "bad_row")
        return is_external or (result.failed and self.options.redo_failed)

    def _row(self, key: RowKey) -> Row:
        return self.rows[self._positions[key.id]]

    async def _infer_all(self) -> None:
        if self.worker:
            await run_concurrently(self._pending_tasks(), self._infer, self.options.concurrency)
        for _ in range(self._graders):
            self._ungraded.put_nowait(None)

    def _pending_tasks(self) -> Iterator[RowTask]:
        for key in list(self._pending):
            self.summary.stopped = self.summary.stopped or self.spend_limit.stop_reason
            if self.summary.stopped:
                return
            html, full = (
                limit is None or self._positions[key.id] < limit
                for limit in (self.options.max_reports, self.options.max_trajectories)
            )
            yield RowTask(self._row(key), key.repeat, html, full)

    async def _infer(self, task: RowTask) -> None:
        assert self.worker is not None
        result = await asyncio.to_thread(self._save, await self.worker.work(task))
        if result is None:
            return
        self.summary.add_usage(result.usage, self.prices)
        if result.status != "unavailable":
            self._outages = 0
            del self._pending[result.key]
            self._count_result(result)
        else:
            self._outages, self._last_outage = self._outages + 1, result.error
            if self._outages >= MAX_CONSECUTIVE_OUTAGES:
                self.summary.stopped = self.summary.stopped or result.error
        self._report_progress()

    def _save(self, build_output: Callable[[], RowOutput]) -> RowResult | None:
        """Store a row's output. If it conflicts with an earlier fallback, stop the run instead."""
        result = (output := build_output()).result
        if conflict := self.fallbacks.check_conflict(result):
            self.summary.stopped = f"{conflict}; restore the earlier setup or start a new run"
            return None
        old = self.store.result(result.key)
        if old and old.attempt != result.attempt and self.store.verdict(result.key):
            self.store.add_verdict(RowVerdict.withdrawn(result.key))
        save_row_output(self.store, output)
        if self.options.incremental and result.status != "unavailable":
            line = {"index": result.id, "prediction": result.exported_prediction}
            self._incremental.append(to_json(line), durable=False)
        return result

    def _count_result(self, result: RowResult) -> None:
        self.summary.add_result(result)
        self.on_result(result)
        if self.grader:
            self._ungraded.put_nowait(result.key)

    async def _grade_all(self) -> None:
        """Grade rows from the queue until it yields None, reusing verdicts that still hold."""
        grader = self.grader
        assert grader is not None
        while (key := await self._ungraded.get()) is not None:
            row, result, verdict = self._row(key), self.store.result(key), self.store.verdict(key)
            assert result is not None
            fingerprint = grader.fingerprint(row_digest(row), result.attempt)
            if not (verdict and verdict.fingerprint == fingerprint and grader.can_reuse(verdict)):
                old = verdict
                verdict = await grader.grade(row, result.attempt, key, fingerprint)
                if verdict.usage or to_json(verdict) != to_json(old):
                    self.store.add_verdict(verdict)
                    self.summary.add_usage(verdict.usage, self.prices)
                    add_grade_to_trajectory(self.store.folder, key, verdict.grade)
            if verdict.grade.effective_score is not None:
                self._score_sum += verdict.grade.effective_score
                self._graded += 1
                if self.summary.answered:
                    self.summary.row_mean = 100 * self._score_sum / self._graded
            self.callbacks.on_graded(self.summary, self._graded)
            self._report_progress()
            await asyncio.sleep(0)  # rule-based scorers never yield, which would delay Ctrl-C

    def _report_progress(self) -> None:
        self.callbacks.on_progress(self.summary)
        if time.monotonic() >= self._next_summary:
            self.summary.write()
            self._next_summary = time.monotonic() + SUMMARY_INTERVAL_SECONDS

    def _finish(self) -> None:
        """Compute the final scores, and write the exported tables if every row is done."""
        summary, store = self.summary, self.store
        repeats: list[list[GradedRow]] = [[] for _ in range(store.about["repeats"])]
        is_scored = self.grader is not None and bool(summary.answered)
        if self.grader and is_scored:
            unjudged = []
            scores_by_basis: dict[str, list[float]] = {}
            for result, verdict in store.results():
                if verdict and result.key not in self._pending:
                    item = GradedRow(self._row(result.key), result.attempt, verdict.grade)
                    repeats[result.repeat].append(item)
                    if verdict.unjudged:
                        unjudged.append(verdict)
                    if not result.failed and verdict.grade.score is not None:
                        scores_by_basis.setdefault(result.basis, []).append(verdict.grade.score)
            summary.score_by_basis(scores_by_basis)
            summary.compute_scores(self.benchmark, self.grader.scorer, repeats)
            summary.count_unjudged(unjudged)
        if not summary.answered:
            self._withdraw_scores()
        if summary.done < summary.rows:
            summary.state, summary.stopped = "stopped", summary.stopped or self._incomplete_reason()
            return
        for repeat, graded in enumerate(repeats):
            self.exporter.write_predictions(store, self.rows, repeat)
            if is_scored:
                self.exporter.write_grades(store, self.benchmark, graded, repeat)
        if is_scored:
            self.exporter.write_scores(store, summary)
        summarise_raw_traces(store.folder)
        summary.state, summary.stopped = "finished", None

    def _withdraw_scores(self) -> None:
        """Remove the scores and verdicts of a run in which no row got an answer."""
        self.summary.drop_score_if_unanswered()
        self.exporter.remove_scores(self.store)
        for result, verdict in self.store.results():
            if verdict and verdict.fingerprint and result.key not in self._pending:
                self.store.add_verdict(RowVerdict.withdrawn(result.key))

    def _incomplete_reason(self) -> str:
        if self.worker is None:
            return "some rows have no answer to score; --resume, without --mode eval, asks them"
        if self.grader is None:
            return str(self._last_outage)
        return f"{self._last_outage}; --mode eval would score the rows that it failed on as wrong"
