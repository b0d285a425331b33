"""A whole evaluation: check everything, find or start the run, and go through its data sets."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from openvlharness.base.errors import ConfigError
from openvlharness.benchmarks.resources import Resources
from openvlharness.config.evaluation import Prices
from openvlharness.config.judge import JudgeConfig, load_judge_config
from openvlharness.evaluation.allowance import Allowance
from openvlharness.evaluation.assignment import Assignment
from openvlharness.evaluation.grading import resources_for
from openvlharness.evaluation.input_urls import changed_downloads
from openvlharness.evaluation.judge import JudgeModel, judge_model
from openvlharness.evaluation.moved_rows import follow_moved_rows
from openvlharness.evaluation.preparation import Prepared, prepare
from openvlharness.evaluation.rescoring import rescore
from openvlharness.evaluation.resuming import check_continues, folder_for, update_store
from openvlharness.evaluation.runner import Pace, Runner
from openvlharness.evaluation.runs import Run, is_run, locked
from openvlharness.evaluation.solvers import prices_of
from openvlharness.evaluation.store import Store
from openvlharness.evaluation.summary import Summary
from openvlharness.evaluation.views.exports import Exports
from openvlharness.evaluation.views.row_files import RowViews
from openvlharness.evaluation.views.tool_environment import snapshot_tools
from openvlharness.evaluation.watcher import Watcher
from openvlharness.evaluation.workers import LocalWorker, Worker
from openvlharness.runtime import Runtime

if TYPE_CHECKING:
    from openvlharness.evaluation.cluster import Cluster


async def conduct(
    assignment: Assignment,
    runtime: Runtime,
    watcher: Watcher | None = None,
    allowance: Allowance | None = None,
) -> list[Summary]:
    """A summary for each data set, up to the first that stopped. Run it on `runtime`'s loop.

    Give an `allowance` to share the spending caps between several evaluations.
    """
    settings, watcher = assignment.config.evaluation, watcher or Watcher()
    resources = replace(resources_for(assignment.config, runtime), report=watcher.preparing)
    if assignment.mode == "eval":
        return await rescore(assignment, resources, watcher)

    judging = assignment.judge or load_judge_config(settings.judge_config)
    sitting = _Sitting(
        assignment,
        resources,
        judging,
        judge_model(judging, runtime) if assignment.mode == "all" else None,
        watcher,
        allowance or Allowance.of(settings),
        Exports(),
        _pace(assignment),
    )
    sitting.check_prices()
    parts = await prepare(assignment, resources, judging, sitting.judge, watcher)
    return await sitting.run(parts)


@dataclass
class _Sitting:
    assignment: Assignment
    resources: Resources
    judging: JudgeConfig
    judge: JudgeModel | None
    watcher: Watcher
    allowance: Allowance
    exports: Exports
    pace: Pace
    cluster: Cluster | None = None

    @property
    def prices(self) -> dict[str, Prices]:
        judged = self.judge.prices if self.judge else {}
        return {**judged, **prices_of(self.assignment.config)}

    def check_prices(self) -> None:
        config = self.assignment.config
        if config.evaluation.max_cost and not config.services.models[config.main_model].prices:
            raise ConfigError(
                f"--max-cost needs the model's prices; give --prices IN,OUT for a million tokens, "
                f"or set services.models.{config.main_model}.prices"
            )

    async def run(self, parts: Sequence[Prepared]) -> list[Summary]:
        config, summaries = self.assignment.config, []
        async with AsyncExitStack() as held:
            if config.evaluation.scheduler or config.evaluation.workers:
                from openvlharness.evaluation.cluster import connected

                self.cluster = await held.enter_async_context(connected(config.evaluation, parts))
                self.pace = replace(self.pace, at_once=self.cluster.at_once)
            folder = folder_for(self.assignment, parts, self.judging)
            held.enter_context(locked(folder))
            if is_run(folder):
                check_continues(run := Run(folder), config, parts)
            else:
                run = Run.create(folder, config, parts[0].resolved, dict(self.assignment.paths))
                await snapshot_tools(folder, config, self.resources.runtime)
            run.judged_by(self.judging)
            for part in parts:  # all at once, so that a stopped run shows what it was to do
                if Store.is_in(part.folder_in(run)):
                    update_store(Store(part.folder_in(run)), part)
                else:
                    Store.create(part.folder_in(run), part.about, [row.id for row in part.rows])
            for part in parts:
                summaries.append(await self._run_part(part, run))
                if summaries[-1].stopped:
                    break
        return summaries

    async def _run_part(self, part: Prepared, run: Run) -> Summary:
        with Store(part.folder_in(run)) as store:
            summary = Summary.blank(store)
            self.allowance.summaries.append(summary)
            runner = Runner(
                part.benchmark,
                part.rows,
                store,
                summary,
                await self._worker(part),
                part.grader,
                self.pace,
                self.prices,
                self.allowance,
                self.watcher,
                self.exports,
            )
            await asyncio.to_thread(follow_moved_rows, store, part.benchmark, part.rows)
            stale = await changed_downloads(store, part.benchmark, part.rows, self.resources)
            await asyncio.to_thread(runner.take_stock, stale)
            await runner.run()
        if met := runner.fallbacks.notes:
            run.amend(fallbacks=run.manifest["fallbacks"] | met)
        return summary

    async def _worker(self, part: Prepared) -> Worker:
        settings = self.assignment.config.evaluation
        views = RowViews(
            part.benchmark.name,
            part.resolved.model,
            part.rows[0].id,
            settings.save_images,
            settings.save_raw_trace,
        )
        if self.cluster:
            return await self.cluster.worker_for(part, views)
        return LocalWorker(part.solver, part.benchmark, self.resources, views, self.watcher.follow)


def _pace(assignment: Assignment) -> Pace:
    settings = assignment.config.evaluation
    if not ((limit := os.environ.get("FULL_TRAJECTORIES_LIMIT", "").strip()) or "0").isdecimal():
        raise ConfigError("FULL_TRAJECTORIES_LIMIT must be a whole number")
    return Pace(
        settings.num_proc,
        assignment.redo_failed,
        None if settings.save_html == "all" else settings.save_html,
        int(limit) if limit else None,
        settings.incremental_json,
    )
