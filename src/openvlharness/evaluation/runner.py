"""One data set's way through a run: ask what is left, keep each row, grade it, and sum up."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from openvlharness.base.json_text import to_json
from openvlharness.base.tasks import for_each
from openvlharness.base.text import counted
from openvlharness.base.write_errors import describe_os_error
from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.scoring import Graded
from openvlharness.benchmarks.tables.stored import row_digest
from openvlharness.config.evaluation import Prices
from openvlharness.evaluation.allowance import Allowance
from openvlharness.evaluation.grading import Grader
from openvlharness.evaluation.identity import Fallbacks
from openvlharness.evaluation.input_files import unchanged_files
from openvlharness.evaluation.results import Key, Result, Verdict
from openvlharness.evaluation.saving import save
from openvlharness.evaluation.store import Store
from openvlharness.evaluation.summary import Summary
from openvlharness.evaluation.views.exports import Exports, incremental
from openvlharness.evaluation.views.raw_traces import summarise_raw_traces
from openvlharness.evaluation.views.row_files import add_grade
from openvlharness.evaluation.watcher import Watcher
from openvlharness.evaluation.workers import Order, Outcome, Worker

OUTAGES_TO_STOP = 3  # in a row. Fewer may be rows that the server chokes on.
SECONDS_BETWEEN_SUMMARIES = 2.0


@dataclass(frozen=True)
class Pace:
    """`htmls` and `trajectories` are how many of the first rows get one. None is all."""

    at_once: int = 4
    redo_failed: bool = False
    htmls: int | None = 0
    trajectories: int | None = None
    incremental: bool = False


@dataclass
class Runner:
    """With no `worker` it only grades, and with no `grader` it only asks."""

    benchmark: Benchmark
    rows: Sequence[Row]
    store: Store
    summary: Summary
    worker: Worker | None
    grader: Grader | None
    pace: Pace = field(default_factory=Pace)
    prices: Mapping[str, Prices] = field(default_factory=dict)
    allowance: Allowance = field(default_factory=Allowance)
    watcher: Watcher = field(default_factory=Watcher)
    exports: Exports = field(default_factory=Exports)

    def __post_init__(self) -> None:
        self.fallbacks = Fallbacks()
        self._positions = {row.id: position for position, row in enumerate(self.rows)}
        self._pending: dict[Key, None] = {}
        self._ungraded: asyncio.Queue[Key | None] = asyncio.Queue()
        self._incremental = incremental(self.store)
        self._outages = 0
        self._last_outage: str | None = None
        self._merit, self._graded, self._next_summary = 0.0, 0, 0.0

    def take_stock(self, stale: Collection[Key] = ()) -> None:
        """Count what the store has already, and list what is left. It reads the disk.

        `stale` are results that the caller knows to be out of date.
        """
        store, summary = self.store.refresh(), self.summary
        for spent in store.spendings():
            summary.spend(spent, self.prices)
        again, changed = [], 0
        nothing_answered = not any(result.has_answer for result, _ in store.results())
        for key in store.keys():  # noqa: SIM118
            if key not in store.entries:
                self._pending[key] = None
            elif key in stale or (result := self._valid_result(key)) is None:
                changed += 1
                again.append(key)
            elif self.worker and self._is_to_redo(result, nothing_answered):
                again.append(key)
            else:
                self.fallbacks.clash(result)
                self._take_in(result)
        self._pending |= dict.fromkeys(again)  # last: a row that a server chokes on blocks no other
        summary.rows = summary.done + len(self._pending)
        if changed:
            doing = "Asking again" if self.worker else "Leaving out"
            self.watcher.notice(
                f"{doing} {counted(changed, 'row')} whose question or file has changed"
            )

    async def run(self) -> Summary:
        summary = self.summary
        summary.state = "running"
        if self.grader:
            summary.metric = self.grader.scorer.metric
            summary.judge = self.grader.judge.name if self.grader.judge else None
        self.watcher.started(summary)
        try:
            self._publish()
            lanes = [
                self._ask_all,
                *[self._grade_all] * (self.grader.at_once if self.grader else 0),
            ]
            await for_each(lanes, lambda lane: lane(), len(lanes))
            await asyncio.to_thread(self._finish)
        except OSError as error:
            summary.state, summary.stopped = "stopped", describe_os_error(error)
        finally:
            if summary.state == "running":
                summary.state, summary.stopped = "stopped", "it was interrupted"
            self._incremental.close()
            with suppress(OSError):
                summary.write()
            self.watcher.ended(summary)
        return summary

    def _valid_result(self, key: Key) -> Result | None:
        """The stored result, unless the row's question or files have changed since."""
        stored = self.store.result(key)
        assert stored is not None
        result = self._updated(stored)
        if result is None and stored.status == "bad_row":  # a missing file may be back
            result = (earlier := self.store.last_readable(key)) and self._updated(earlier)
        if result and result != stored:
            self.store.restate(result)
        return result

    def _updated(self, result: Result) -> Result | None:
        """The result with its row's current right answer and labels, or None if it is stale."""
        row, benchmark = self._row(result.key), self.benchmark
        if (digest := row_digest(row)) != result.digest:
            if result.asked != row_digest(benchmark.asked(row)):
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

    def _is_to_redo(self, result: Result, nothing_answered: bool) -> bool:
        is_not_its_fault = result.status in ("unavailable", "crashed")
        # If every row failed, the set-up was at fault, and it may have been corrected since.
        is_not_its_fault |= nothing_answered and result.status in ("rejected", "bad_row")
        return is_not_its_fault or (result.failed and self.pace.redo_failed)

    def _row(self, key: Key) -> Row:
        return self.rows[self._positions[key.id]]

    async def _ask_all(self) -> None:
        if self.worker:
            await for_each(self._orders(), self._ask, self.pace.at_once)
        for _ in range(self.grader.at_once if self.grader else 0):
            self._ungraded.put_nowait(None)

    def _orders(self) -> Iterator[Order]:
        for key in list(self._pending):
            self.summary.stopped = self.summary.stopped or self.allowance.exceeded
            if self.summary.stopped:
                return
            html, full = (
                limit is None or self._positions[key.id] < limit
                for limit in (self.pace.htmls, self.pace.trajectories)
            )
            yield Order(self._row(key), key.repeat, html, full)

    async def _ask(self, order: Order) -> None:
        assert self.worker is not None
        result = await asyncio.to_thread(self._keep, await self.worker.work(order))
        if result is None:
            return
        self.summary.spend(result.usage, self.prices)
        if result.status != "unavailable":
            self._outages = 0
            del self._pending[result.key]
            self._take_in(result)
        else:
            self._outages, self._last_outage = self._outages + 1, result.error
            if self._outages >= OUTAGES_TO_STOP:
                self.summary.stopped = self.summary.stopped or result.error
        self._publish()

    def _keep(self, finish: Callable[[], Outcome]) -> Result | None:
        result = (outcome := finish()).result
        if clash := self.fallbacks.clash(result):
            self.summary.stopped = f"{clash}; restore the earlier set-up or start a new run"
            return None
        old = self.store.result(result.key)
        if old and old.attempt != result.attempt and self.store.verdict(result.key):
            self.store.add_verdict(Verdict.withdrawn(result.key))
        save(self.store, outcome)
        if self.pace.incremental and result.status != "unavailable":
            line = {"index": result.id, "prediction": result.exported}
            self._incremental.append(to_json(line), durable=False)
        return result

    def _take_in(self, result: Result) -> None:
        self.summary.count(result)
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
                    self.summary.spend(verdict.usage, self.prices)
                    add_grade(self.store.folder, key, verdict.grade)
            if verdict.grade.merit is not None:
                self._merit, self._graded = self._merit + verdict.grade.merit, self._graded + 1
                if self.summary.answered:
                    self.summary.row_mean = 100 * self._merit / self._graded
            self._publish()
            await asyncio.sleep(0)  # rules never wait, and must not hold up Ctrl-C

    def _publish(self) -> None:
        self.watcher.advanced(self.summary)
        if time.monotonic() >= self._next_summary:
            self.summary.write()
            self._next_summary = time.monotonic() + SECONDS_BETWEEN_SUMMARIES

    def _finish(self) -> None:
        summary, store = self.summary, self.store
        repeats: list[list[Graded]] = [[] for _ in range(store.about["repeats"])]
        is_scored = self.grader is not None and bool(summary.answered)
        if self.grader and is_scored:
            unjudged = []
            for result, verdict in store.results():
                if verdict and result.key not in self._pending:
                    item = Graded(self._row(result.key), result.attempt, verdict.grade)
                    repeats[result.repeat].append(item)
                    unjudged += [verdict] * verdict.unjudged
            summary.score_with(self.benchmark, self.grader.scorer, repeats)
            summary.count_unjudged(unjudged)
        if not summary.answered:
            self._withdraw_scores()
        if summary.done < summary.rows:
            summary.state, summary.stopped = "stopped", summary.stopped or self._shortfall()
            return
        for repeat, graded in enumerate(repeats):
            self.exports.predictions(store, self.rows, repeat)
            if is_scored:
                self.exports.grades(store, self.benchmark, graded, repeat)
        if is_scored:
            self.exports.scores(store, summary)
        summarise_raw_traces(store.folder)
        summary.state, summary.stopped = "finished", None

    def _withdraw_scores(self) -> None:
        """A run in which no row got an answer has measured nothing."""
        self.summary.drop_score_if_unanswered()
        self.exports.remove_scores(self.store)
        for result, verdict in self.store.results():
            if verdict and verdict.fingerprint and result.key not in self._pending:
                self.store.add_verdict(Verdict.withdrawn(result.key))

    def _shortfall(self) -> str:
        if self.worker is None:
            return "some rows have no answer to score; --resume, without --mode eval, asks them"
        return f"{self._last_outage}; --mode eval would score the rows that it failed on as wrong"
