"""Preparing each dataset before any model call, and finding the run that an evaluation resumes."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from openvlharness.api.generation import TraceError, load_trace_tokenizer
from openvlharness.api.reasoner import Reasoner
from openvlharness.base.errors import ConfigError, InputError
from openvlharness.base.redact import redact_settings
from openvlharness.base.text import Json
from openvlharness.benchmarks.benchmark import Benchmark, BenchmarkResources
from openvlharness.benchmarks.custom.dataset import CustomDataset
from openvlharness.benchmarks.rows import Row
from openvlharness.bootstrap.models import model_versions
from openvlharness.config.schema import Config, RowSelection
from openvlharness.evaluation.grading import JudgeConfig, JudgeModel, RowGrader
from openvlharness.evaluation.identity import (
    ResolvedSolver,
    apply_benchmark_defaults,
    changed_models,
    dataset_identity,
    describe_differences,
    resolve_solver,
    solver_identity,
    solver_name,
)
from openvlharness.evaluation.run_folder import RunFolder, create_run_folder, find_runs, is_run
from openvlharness.evaluation.runner import EvalCallbacks
from openvlharness.evaluation.spec import DatasetSource, EvalSpec, load_benchmarks, select_rows
from openvlharness.evaluation.store import ResultStore
from openvlharness.evaluation.summary import Summary


@dataclass(frozen=True)
class PreparedDataset:
    """`about` is what a new store says of itself. There is no `grader` if nothing is scored."""

    benchmark: Benchmark
    rows: list[Row]
    solver: Reasoner
    resolved: ResolvedSolver
    grader: RowGrader | None
    about: Json

    def folder_in(self, run: RunFolder) -> Path:
        return run.dataset_folder(
            self.benchmark.name, self.solver.recipe.config.evaluation.sample_filter
        )


async def prepare_datasets(
    spec: EvalSpec,
    resources: BenchmarkResources,
    judge_config: JudgeConfig,
    judge: JudgeModel | None,
    callbacks: EvalCallbacks,
) -> list[PreparedDataset]:
    """What can be refused without a download is refused first, for all the data sets."""
    settings = spec.config.evaluation
    benchmarks = load_benchmarks(spec.sources, settings, judge_config, spec.scorer)

    def grader(benchmark: Benchmark) -> RowGrader | None:
        is_scored = spec.mode == "all" and benchmark.scorer is not None
        return RowGrader(benchmark, resources, judge) if is_scored else None

    solvers = []
    for benchmark in benchmarks:
        benchmark.check(resources)
        grader(benchmark)
        solvers.append(spec.solver_factory(apply_benchmark_defaults(benchmark, spec.config)))
    if settings.save_raw_trace:
        try:
            await asyncio.to_thread(load_trace_tokenizer)
        except TraceError as error:
            raise ConfigError(f"--save-raw-trace: {error}") from None

    parts = []
    for source, benchmark, solver in zip(spec.sources, benchmarks, solvers, strict=True):
        rows = select_rows(benchmark, await benchmark.rows(resources), settings)
        for notice in benchmark.notices:
            callbacks.on_notice(notice)
        graded_by, config, context = grader(benchmark), solver.recipe.config, solver.new_context()
        context.trajectory.follow(callbacks.on_event)
        resolved = await resolve_solver(config, solver, context)
        callbacks.on_solver_warnings(
            solver.tools_off, [*solver.warnings, *resolved.fallbacks.values()]
        )
        published = benchmark.published.get(spec.preset or "", {})
        about = {
            "benchmark": benchmark.name,
            "source": _source_reference(source, benchmark),
            "model": resolved.model,
            "solver": solver_name(config),
            "repeats": settings.repeats,
            "published": published.get("base" if config.agent.strategy == "direct" else "harness"),
            "identity": dataset_identity(benchmark, rows, config, resolved),
            "model_versions": await model_versions(config, resources.runtime),
            "evaluation": redact_settings(settings.model_dump(mode="json", by_alias=True)),
        }
        parts.append(PreparedDataset(benchmark, rows, solver, resolved, graded_by, about))
    return parts


def _source_reference(source: DatasetSource, benchmark: Benchmark) -> str | None:
    """The word that finds it again from any folder. An object has none."""
    if isinstance(source, Benchmark):
        return None
    return (
        str(benchmark.path.absolute())
        if isinstance(benchmark, CustomDataset)
        else os.fspath(source)
    )


def choose_run_folder(spec: EvalSpec, parts: Sequence[PreparedDataset], judge: JudgeConfig) -> Path:
    config = spec.config
    if folder := spec.run_dir:
        visible = [] if is_run(folder) or not folder.exists() else list(folder.glob("[!.]*"))
        # A start that was cut short leaves only the snapshot of its configuration.
        if folder.is_file() or any(not path.name.endswith(".redacted.yaml") for path in visible):
            raise InputError(f"{folder} is not a run; name a run, or a new or empty folder")
        return folder
    if spec.resume != "no":
        work_dir = Path(config.evaluation.work_dir).expanduser()
        runs = [
            run for run in find_runs(work_dir) if any(_has_dataset(run, part) for part in parts)
        ]
        if alike := [run for run in runs if not _run_mismatch(run, config, parts)]:
            return min(alike, key=lambda run: _distance(run, parts)).folder
        if spec.resume == "yes":
            names = ", ".join(part.benchmark.name for part in parts)
            nearest = min(
                runs, key=lambda run: len(_run_mismatch(run, config, parts)), default=None
            )
            why = (
                f": in {nearest.folder}, {_run_mismatch(nearest, config, parts)}" if nearest else ""
            )
            raise InputError(
                f"{work_dir} has no such run of {names} to resume{why}; "
                "leave out --resume to start one"
            )
    return create_run_folder(config, judge, parts[0].resolved.model)


def check_resumable(run: RunFolder, config: Config, parts: Sequence[PreparedDataset]) -> None:
    if difference := _run_mismatch(run, config, parts):
        raise InputError(
            f"{run.folder} is another run: {difference}; use its settings, or start a new one"
        )


def _run_mismatch(run: RunFolder, config: Config, parts: Sequence[PreparedDataset]) -> str:
    """A data set that is new to the run must at least have the run's solver."""
    for part in parts:
        if _has_dataset(run, part):
            store = ResultStore(part.folder_in(run))
            then, now = store.about["identity"], part.about["identity"]
            if _is_same_selection(store, part):
                now = now | {"rows": then["rows"]}
        else:
            then, now = run.manifest["solver"], solver_identity(config, part.resolved)
        versions = [
            ResultStore(folder).about.get("model_versions", {}) for folder in run.dataset_folders()
        ]
        changed = (changed_models(each, part.about["model_versions"]) for each in versions)
        if found := describe_differences(then, now) or next(filter(None, changed), ""):
            return found
    return ""


def update_store(store: ResultStore, part: PreparedDataset) -> None:
    """Record the rows that a continued run has now, and the models that are now known."""
    about, new = store.about, part.about
    current = {
        "source": new["source"] or about["source"],
        "identity": about["identity"] | {"rows": new["identity"]["rows"]},
        "model_versions": about.get("model_versions", {}) | new["model_versions"],
    }
    store.update(about | current, [row.id for row in part.rows])


def _is_same_selection(store: ResultStore, part: PreparedDataset) -> bool:
    """Whether the rows were chosen in the same way from the same data, which may have changed.

    Data at another path counts if it has all the run's rows, as a folder that was moved does.
    """
    then, now = store.about["evaluation"], part.about["evaluation"]
    if any(then.get(key) != now[key] for key in RowSelection.model_fields if key in then):
        return False
    is_same_place = store.about["source"] == part.about["source"]
    return is_same_place or {row.id for row in part.rows} >= set(store.ids())


def _distance(run: RunFolder, parts: Sequence[PreparedDataset]) -> tuple[bool, bool]:
    """A run of the data at this very path comes first, and then one that is unfinished."""
    held = [part for part in parts if _has_dataset(run, part)]
    moved = any(ResultStore(p.folder_in(run)).about["source"] != p.about["source"] for p in held)
    return moved, all(_is_finished(run, part) for part in parts)


def _has_dataset(run: RunFolder, part: PreparedDataset) -> bool:
    return ResultStore.exists_in(part.folder_in(run))


def _is_finished(run: RunFolder, part: PreparedDataset) -> bool:
    with suppress(InputError):
        return Summary.read(part.folder_in(run)).state == "finished"
    return False
