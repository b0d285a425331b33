"""All that is settled about each data set before a model is asked anything."""

from __future__ import annotations

import asyncio
import os
from dataclasses import dataclass
from pathlib import Path

from openvlharness.api.raw_trace import TraceError, tokenizer
from openvlharness.api.reasoner import Reasoner
from openvlharness.base.errors import ConfigError
from openvlharness.base.redact import redact_settings
from openvlharness.base.text import Json
from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.benchmarks.own.data import OwnData
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row
from openvlharness.bootstrap.model_versions import model_versions
from openvlharness.config.judge import JudgeConfig
from openvlharness.evaluation.assignment import Assignment
from openvlharness.evaluation.grading import Grader
from openvlharness.evaluation.identity import identity_of
from openvlharness.evaluation.judge import JudgeModel
from openvlharness.evaluation.runs import Run
from openvlharness.evaluation.selection import select
from openvlharness.evaluation.solvers import Resolved, config_for, resolve, solver_name
from openvlharness.evaluation.sources import Source, benchmarks_of
from openvlharness.evaluation.watcher import Watcher


@dataclass(frozen=True)
class Prepared:
    """`about` is what a new store says of itself. There is no `grader` if nothing is scored."""

    benchmark: Benchmark
    rows: list[Row]
    solver: Reasoner
    resolved: Resolved
    grader: Grader | None
    about: Json

    def folder_in(self, run: Run) -> Path:
        return run.folder_of(
            self.benchmark.name, self.solver.recipe.config.evaluation.sample_filter
        )


async def prepare(
    assignment: Assignment,
    resources: Resources,
    judging: JudgeConfig,
    judge: JudgeModel | None,
    watcher: Watcher,
) -> list[Prepared]:
    """What can be refused without a download is refused first, for all the data sets."""
    settings = assignment.config.evaluation
    benchmarks = benchmarks_of(assignment.sources, settings, judging, assignment.scorer)

    def grader(benchmark: Benchmark) -> Grader | None:
        is_scored = assignment.mode == "all" and benchmark.scorer is not None
        return Grader(benchmark, resources, judge) if is_scored else None

    solvers = []
    for benchmark in benchmarks:
        benchmark.check(resources)
        grader(benchmark)
        solvers.append(assignment.wire(config_for(benchmark, assignment.config)))
    if settings.save_raw_trace:
        try:
            await asyncio.to_thread(tokenizer)
        except TraceError as error:
            raise ConfigError(f"--save-raw-trace: {error}") from None

    parts = []
    for source, benchmark, solver in zip(assignment.sources, benchmarks, solvers, strict=True):
        rows = select(benchmark, await benchmark.rows(resources), settings)
        for notice in benchmark.notices:
            watcher.notice(notice)
        graded_by, config, context = grader(benchmark), solver.recipe.config, solver.new_context()
        context.trajectory.follow(watcher.follow)
        resolved = await resolve(config, solver, context)
        watcher.solver(solver.tools_off, [*solver.warnings, *resolved.fallbacks.values()])
        published = benchmark.published.get(assignment.preset or "", {})
        about = {
            "benchmark": benchmark.name,
            "source": _stored(source, benchmark),
            "model": resolved.model,
            "solver": solver_name(config),
            "repeats": settings.repeats,
            "published": published.get("base" if config.agent.strategy == "direct" else "harness"),
            "identity": identity_of(benchmark, rows, config, resolved),
            "model_versions": await model_versions(config, resources.runtime),
            "evaluation": redact_settings(settings.model_dump(mode="json", by_alias=True)),
        }
        parts.append(Prepared(benchmark, rows, solver, resolved, graded_by, about))
    return parts


def _stored(source: Source, benchmark: Benchmark) -> str | None:
    """The word that finds it again from any folder. An object has none."""
    if isinstance(source, Benchmark):
        return None
    return str(benchmark.path.absolute()) if isinstance(benchmark, OwnData) else os.fspath(source)
