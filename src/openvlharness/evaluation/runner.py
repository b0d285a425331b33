"""The loop over one dataset: run inference on pending rows, store and grade them, enforce spend
limits and report progress.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

from openvlharness.base.concurrency import run_concurrently
from openvlharness.base.files import describe_os_error
from openvlharness.base.text import pluralize, to_json
from openvlharness.benchmarks.benchmark import Benchmark, GradedRow
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.tables import row_digest
from openvlharness.config.schema import EvaluationSection, TokenPrices
from openvlharness.evaluation.export import TableExporter, incremental_journal
from openvlharness.evaluation.grading import RowGrader
from openvlharness.evaluation.identity import FallbackTracker, unchanged_files
from openvlharness.evaluation.inference import RowOutput, RowTask, RowWorker, save_row_output
from openvlharness.evaluation.row_files import add_grade_to_trajectory, summarise_raw_traces
from openvlharness.evaluation.store import ResultStore, RowKey, RowResult, RowVerdict
from openvlharness.evaluation.summary import Summary
from openvlharness.trajectory.events import ProgressUpdated, TrajectoryEvent


@dataclass
class SpendLimit:
    """A resumed run's earlier spending counts. Rows that are under way when a cap is met finish."""

    max_cost: float | None = None
    max_tokens: int | None = None
    summaries: list[Summary] = field(default_factory=list)

    @classmethod
    def from_settings(cls, settings: EvaluationSection) -> Self:
        return cls(settings.max_cost, settings.max_total_tokens)

    @property
    def stop_reason(self) -> str | None:
        if self.max_cost is not None:
            cost = sum(summary.cost or 0 for summary in self.summaries)
            if cost >= self.max_cost:
                return f"the cost, {cost:.4g}, has reached --max-cost; raise it"
        if self.max_tokens is not None:
            tokens = sum(summary.tokens for summary in self.summaries)
            if tokens >= self.max_tokens:
                return f"{tokens:,} tokens have reached --max-total-tokens; raise it"
        return None


class EvalCallbacks:
    """This one shows nothing. Any method may be called from any thread."""

    def on_notice(self, text: str) -> None:
        pass

    def on_solver_warnings(self, off: Mapping[str, str], warnings: Iterable[str]) -> None:
        """`off` has the default tools that cannot run here, each with the reason."""

    def on_event(self, event: TrajectoryEvent) -> None:
        if isinstance(event.body, ProgressUpdated):
            self.on_download(event.body)

    def on_download(self, progress: ProgressUpdated) -> None:
        pass

    def on_start(self, summary: Summary) -> None:
        pass

    def on_progress(self, summary: Summary) -> None:
        pass

    def on_end(self, summary: Summary) -> None:
        pass


MAX_CONSECUTIVE_OUTAGES = 3  # in a row. Fewer may be rows that the server chokes on.
SUMMARY_INTERVAL_SECONDS = 2.0


@dataclass(frozen=True)
class RunnerOptions:
    """`htmls` and `trajectories` are how many of the first rows get one. None is all."""

    concurrency: int = 4
    redo_failed: bool = False
    max_reports: int | None = 0
    max_trajectories: int | None = None
    incremental: bool = False


@dataclass
class DatasetRunner:
    """With no `worker` it only grades, and with no `grader` it only asks."""

    benchmark: Benchmark
    rows: Sequence[Row]
    store: ResultStore
    summary: Summary
    worker: RowWorker | None
    grader: RowGrader | None
    options: RunnerOptions = field(default_factory=RunnerOptions)
    prices: Mapping[str, TokenPrices] = field(default_factory=dict)
    spend_limit: SpendLimit = field(default_factory=SpendLimit)
    callbacks: EvalCallbacks = field(default_factory=EvalCallbacks)
    exporter: TableExporter = field(default_factory=TableExporter)

    def __post_init__(self) -> None:
        self.fallbacks = FallbackTracker()
        self._positions = {row.id: position for position, row in enumerate(self.rows)}
        self._pending: dict[RowKey, None] = {}
        self._ungraded: asyncio.Queue[RowKey | None] = asyncio.Queue()
        self._incremental = incremental_journal(self.store)
        self._outages = 0
        self._last_outage: str | None = None
        self._score_sum, self._graded, self._next_summary = 0.0, 0, 0.0

    def load_progress(self, stale: Collection[RowKey] = ()) -> None:
        """Count what the store has already, and list what is left. It reads the disk.

        `stale` are results that the caller knows to be out of date.
        """
        store, summary = self.store.refresh(), self.summary
        for spent in store.all_usage():
            summary.add_usage(spent, self.prices)
        again, changed = [], 0
        nothing_answered = not any(result.has_answer for result, _ in store.results())
        for key in store.keys():  # noqa: SIM118
            if key not in store.entries:
                self._pending[key] = None
            elif key in stale or (result := self._valid_result(key)) is None:
                changed += 1
                again.append(key)
            elif self.worker and self._should_retry(result, nothing_answered):
                again.append(key)
            else:
                self.fallbacks.check_conflict(result)
                self._count_result(result)
        self._pending |= dict.fromkeys(again)  # last: a row that a server chokes on blocks no other
        summary.rows = summary.done + len(self._pending)
        if changed:
            doing = "Asking again" if self.worker else "Leaving out"
            self.callbacks.on_notice(
                f"{doing} {pluralize(changed, 'row')} whose question or file has changed"
            )

    async def run(self) -> Summary:
        summary = self.summary
        summary.state = "running"
        if self.grader:
            summary.metric = self.grader.scorer.metric
            summary.judge = self.grader.judge.name if self.grader.judge else None
        self.callbacks.on_start(summary)
        try:
            self._report_progress()
            lanes = [
                self._infer_all,
                *[self._grade_all] * (self.grader.concurrency if self.grader else 0),
            ]
            await run_concurrently(lanes, lambda lane: lane(), len(lanes))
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
        """The stored result, unless the row's question or files have changed since."""
        stored = self.store.result(key)
        assert stored is not None
        result = self._updated(stored)
        if result is None and stored.status == "bad_row":  # a missing file may be back
            result = (earlier := self.store.last_readable(key)) and self._updated(earlier)
        if result and result != stored:
            self.store.rewrite_result(result)
        return result

    def _updated(self, result: RowResult) -> RowResult | None:
        """The result with its row's current right answer and labels, or None if it is stale."""
        row, benchmark = self._row(result.key), self.benchmark
        if (digest := row_digest(row)) != result.digest:
            if result.asked != row_digest(benchmark.input_cells(row)):
                return None
            gold, labels = benchmark.gold(row), benchmark.labels(row)
            result = replace(result, digest=digest, gold=gold, labels=labels)
        if result.files == []:
            return result
        if result.files is None and result.failed and not result.pictures:  # no file was read
            return None if self.worker and result.status == "bad_row" else result
        paths = benchmark.input_files(row)
        if self.worker is None and paths and not all(map(os.path.exists, paths)):
            return result  # stored answers can be scored without their files
        files = unchanged_files(result, paths, self.store)
        return None if files is None else replace(result, files=files)

    def _should_retry(self, result: RowResult, nothing_answered: bool) -> bool:
        is_not_its_fault = result.status in ("unavailable", "crashed")
        # If every row failed, the set-up was at fault, and it may have been corrected since.
        is_not_its_fault |= nothing_answered and result.status in ("rejected", "bad_row")
        return is_not_its_fault or (result.failed and self.options.redo_failed)

    def _row(self, key: RowKey) -> Row:
        return self.rows[self._positions[key.id]]

    async def _infer_all(self) -> None:
        if self.worker:
            await run_concurrently(self._pending_tasks(), self._infer, self.options.concurrency)
        for _ in range(self.grader.concurrency if self.grader else 0):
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

    async def _infer(self, order: RowTask) -> None:
        assert self.worker is not None
        result = await asyncio.to_thread(self._save, await self.worker.work(order))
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

    def _save(self, finish: Callable[[], RowOutput]) -> RowResult | None:
        result = (outcome := finish()).result
        if clash := self.fallbacks.check_conflict(result):
            self.summary.stopped = f"{clash}; restore the earlier set-up or start a new run"
            return None
        old = self.store.result(result.key)
        if old and old.attempt != result.attempt and self.store.verdict(result.key):
            self.store.add_verdict(RowVerdict.withdrawn(result.key))
        save_row_output(self.store, outcome)
        if self.options.incremental and result.status != "unavailable":
            line = {"index": result.id, "prediction": result.exported_prediction}
            self._incremental.append(to_json(line), durable=False)
        return result

    def _count_result(self, result: RowResult) -> None:
        self.summary.add_result(result)
        if self.grader:
            self._ungraded.put_nowait(result.key)

    async def _grade_all(self) -> None:
        assert self.grader is not None
        while (key := await self._ungraded.get()) is not None:
            row, result, verdict = self._row(key), self.store.result(key), self.store.verdict(key)
            assert result is not None
            fingerprint = self.grader.fingerprint(row_digest(row), result.attempt)
            if not (
                verdict and verdict.fingerprint == fingerprint and self.grader.can_reuse(verdict)
            ):
                old = verdict
                verdict = await self.grader.grade(row, result.attempt, key, fingerprint)
                if verdict.usage or to_json(verdict) != to_json(old):
                    self.store.add_verdict(verdict)
                    self.summary.add_usage(verdict.usage, self.prices)
                    add_grade_to_trajectory(self.store.folder, key, verdict.grade)
            if verdict.grade.effective_score is not None:
                self._score_sum, self._graded = (
                    self._score_sum + verdict.grade.effective_score,
                    self._graded + 1,
                )
                if self.summary.answered:
                    self.summary.row_mean = 100 * self._score_sum / self._graded
            self._report_progress()
            await asyncio.sleep(0)  # rules never wait, and must not hold up Ctrl-C

    def _report_progress(self) -> None:
        self.callbacks.on_progress(self.summary)
        if time.monotonic() >= self._next_summary:
            self.summary.write()
            self._next_summary = time.monotonic() + SUMMARY_INTERVAL_SECONDS

    def _finish(self) -> None:
        summary, store = self.summary, self.store
        repeats: list[list[GradedRow]] = [[] for _ in range(store.about["repeats"])]
        is_scored = self.grader is not None and bool(summary.answered)
        if self.grader and is_scored:
            unjudged = []
            for result, verdict in store.results():
                if verdict and result.key not in self._pending:
                    item = GradedRow(self._row(result.key), result.attempt, verdict.grade)
                    repeats[result.repeat].append(item)
                    unjudged += [verdict] * verdict.unjudged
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
        """A run in which no row got an answer has measured nothing."""
        self.summary.drop_score_if_unanswered()
        self.exporter.remove_scores(self.store)
        for result, verdict in self.store.results():
            if verdict and verdict.fingerprint and result.key not in self._pending:
                self.store.add_verdict(RowVerdict.withdrawn(result.key))

    def _incomplete_reason(self) -> str:
        if self.worker is None:
            return "some rows have no answer to score; --resume, without --mode eval, asks them"
        return f"{self._last_outage}; --mode eval would score the rows that it failed on as wrong"
