"""Preparing datasets before any model call, finding the run to resume, and reconciling its stored
results with data that has changed since.
"""

from __future__ import annotations

import asyncio
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from openvlharness.api.generation import TraceError, load_trace_tokenizer
from openvlharness.api.reasoner import Reasoner
from openvlharness.base.concurrency import run_concurrently
from openvlharness.base.errors import ConfigError, InputError, UnavailableError
from openvlharness.base.redact import redact_settings
from openvlharness.base.text import Json
from openvlharness.benchmarks.benchmark import Benchmark, BenchmarkResources
from openvlharness.benchmarks.custom.dataset import CustomDataset
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.tables import row_digest
from openvlharness.builders.models import model_versions
from openvlharness.config.schema import Config, RowSelection
from openvlharness.evaluation.dataset_runner import EvalCallbacks
from openvlharness.evaluation.grading import RowGrader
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
from openvlharness.evaluation.input_hashes import media_ids
from openvlharness.evaluation.judge import JudgeConfig, JudgeModel
from openvlharness.evaluation.row_files import read_row_files, remove_row_files, write_private
from openvlharness.evaluation.run_folder import RunFolder, create_run_folder, find_runs, is_run
from openvlharness.evaluation.spec import DatasetSource, EvalSpec, load_benchmarks, select_rows
from openvlharness.evaluation.store import ResultStore, RowKey, RowResult, RowVerdict
from openvlharness.evaluation.summary import Summary

DOWNLOAD_CONCURRENCY = 4


@dataclass(frozen=True, kw_only=True)
class PreparedDataset:
    """A dataset that is loaded, validated and ready to run, with its solver and grader."""

    benchmark: Benchmark
    rows: list[Row]
    solver: Reasoner
    resolved: ResolvedSolver
    grader: RowGrader | None
    """None if the dataset is not scored."""
    about: Json
    """The metadata that a new `ResultStore` is created with."""

    def folder_in(self, run: RunFolder) -> Path:
        settings = self.solver.recipe.config.evaluation
        return run.dataset_folder(self.benchmark.name, settings.sample_filter)


async def prepare_datasets(
    spec: EvalSpec,
    resources: BenchmarkResources,
    judge_config: JudgeConfig,
    judge: JudgeModel | None,
    callbacks: EvalCallbacks,
) -> list[PreparedDataset]:
    """Load each dataset of an evaluation, select its rows, and build its solver and grader.

    Every check that needs no download runs first, on all datasets, so that errors surface early.
    """
    settings = spec.config.evaluation
    benchmarks = load_benchmarks(spec.sources, settings, judge_config, spec.scorer)

    def grader(benchmark: Benchmark) -> RowGrader | None:
        is_scored = spec.mode == "all" and benchmark.scorer is not None
        return RowGrader(benchmark, resources, judge) if is_scored else None

    solvers = []
    for benchmark in benchmarks:
        benchmark.check(resources)
        grader(benchmark)  # raises if a judge is missing
        solvers.append(spec.solver_factory(apply_benchmark_defaults(benchmark, spec.config)))
    if settings.save_raw_trace:
        try:
            await asyncio.to_thread(load_trace_tokenizer)
        except TraceError as error:
            raise ConfigError(f"--save-raw-trace: {error}") from None

    datasets = []
    for source, benchmark, solver in zip(spec.sources, benchmarks, solvers, strict=True):
        rows = select_rows(benchmark, await benchmark.rows(resources), settings)
        for notice in benchmark.notices:
            callbacks.on_notice(notice)
        row_grader, config, context = grader(benchmark), solver.recipe.config, solver.new_context()
        context.trajectory.follow(callbacks.on_event)
        resolved = await resolve_solver(config, solver, context)
        warnings = [*solver.warnings, *resolved.fallbacks.values()]
        callbacks.on_solver_warnings(solver.disabled_tools, warnings)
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
        datasets.append(
            PreparedDataset(
                benchmark=benchmark,
                rows=rows,
                solver=solver,
                resolved=resolved,
                grader=row_grader,
                about=about,
            )
        )
    return datasets


def _source_reference(source: DatasetSource, benchmark: Benchmark) -> str | None:
    """The name or absolute path that loads a dataset again later. None for a Python object."""
    if isinstance(source, Benchmark):
        return None
    if isinstance(benchmark, CustomDataset):
        return str(benchmark.path.absolute())
    return os.fspath(source)


def choose_run_folder(
    spec: EvalSpec, datasets: Sequence[PreparedDataset], judge: JudgeConfig
) -> Path:
    """The folder to run in: `--run-dir`, else a matching run to resume, else a new folder."""
    config = spec.config
    if folder := spec.run_dir:
        visible = [] if is_run(folder) or not folder.exists() else list(folder.glob("[!.]*"))
        # A run that was killed while starting leaves only its configuration snapshot.
        if folder.is_file() or any(not path.name.endswith(".redacted.yaml") for path in visible):
            raise InputError(f"{folder} is not a run; name a run, or a new or empty folder")
        return folder
    if spec.resume != "no":
        work_dir = Path(config.evaluation.work_dir).expanduser()
        runs = [run for run in find_runs(work_dir) if any(_has_dataset(run, d) for d in datasets)]
        mismatches = {run: _run_mismatch(run, config, datasets) for run in runs}
        if matching := [run for run in runs if not mismatches[run]]:
            return min(matching, key=lambda run: _preference(run, datasets)).folder
        if spec.resume == "yes":
            names = ", ".join(dataset.benchmark.name for dataset in datasets)
            closest = min(runs, key=lambda run: len(mismatches[run]), default=None)
            reason = f": in {closest.folder}, {mismatches[closest]}" if closest else ""
            raise InputError(
                f"{work_dir} has no such run of {names} to resume{reason}; "
                "leave out --resume to start one"
            )
    return create_run_folder(config, judge, datasets[0].resolved.model)


def check_resumable(run: RunFolder, config: Config, datasets: Sequence[PreparedDataset]) -> None:
    """Raise `InputError`, naming the difference, if a run was made with other settings."""
    if difference := _run_mismatch(run, config, datasets):
        raise InputError(
            f"{run.folder} is another run: {difference}; use its settings, or start a new one"
        )


def _run_mismatch(run: RunFolder, config: Config, datasets: Sequence[PreparedDataset]) -> str:
    """Describe how a stored run differs from this evaluation. Empty if it can be resumed.

    A dataset that the run does not have yet only needs the same solver.
    """
    versions = [ResultStore(f).about.get("model_versions", {}) for f in run.dataset_folders()]
    for dataset in datasets:
        if _has_dataset(run, dataset):
            store = ResultStore(dataset.folder_in(run))
            stored, current = store.about["identity"], dataset.about["identity"]
            if _is_same_selection(store, dataset):
                current = current | {"rows": stored["rows"]}
        else:
            stored, current = run.manifest["solver"], solver_identity(config, dataset.resolved)
        changed = (changed_models(each, dataset.about["model_versions"]) for each in versions)
        if found := describe_differences(stored, current) or next(filter(None, changed), ""):
            return found
    return ""


def update_store(store: ResultStore, dataset: PreparedDataset) -> None:
    """Update a resumed store's metadata: its source, its selected rows and newly known models."""
    about, new = store.about, dataset.about
    current = {
        "source": new["source"] or about["source"],
        "identity": about["identity"] | {"rows": new["identity"]["rows"]},
        "model_versions": about.get("model_versions", {}) | new["model_versions"],
    }
    store.update(about | current, [row.id for row in dataset.rows])


def _is_same_selection(store: ResultStore, dataset: PreparedDataset) -> bool:
    """Whether a store's rows were selected by the same options from the same, maybe edited, data.

    Data at another path counts as the same if it has all the stored rows, as after a move.
    """
    stored, current = store.about["evaluation"], dataset.about["evaluation"]
    if any(stored.get(key) != current[key] for key in RowSelection.model_fields if key in stored):
        return False
    is_same_path = store.about["source"] == dataset.about["source"]
    return is_same_path or {row.id for row in dataset.rows} >= set(store.ids())


def _preference(run: RunFolder, datasets: Sequence[PreparedDataset]) -> tuple[bool, bool]:
    """The sort key among resumable runs: same data path first, then unfinished before finished."""
    present = [dataset for dataset in datasets if _has_dataset(run, dataset)]
    moved = any(ResultStore(p.folder_in(run)).about["source"] != p.about["source"] for p in present)
    return moved, all(_is_finished(run, dataset) for dataset in datasets)


def _has_dataset(run: RunFolder, dataset: PreparedDataset) -> bool:
    return ResultStore.exists_in(dataset.folder_in(run))


def _is_finished(run: RunFolder, dataset: PreparedDataset) -> bool:
    with suppress(InputError):
        return Summary.read(dataset.folder_in(run)).state == "finished"
    return False


async def changed_downloads(
    store: ResultStore, benchmark: Benchmark, rows: Sequence[Row], resources: BenchmarkResources
) -> set[RowKey]:
    """Find the stored results whose URLs now return different content.

    A URL that can no longer be downloaded does not count as a change.
    """
    changed: set[RowKey] = set()

    def results_of(row: Row) -> list[RowResult]:
        stored = (store.result(RowKey(row.id, repeat)) for repeat in range(store.about["repeats"]))
        return [result for result in stored if result and (result.downloads or result.pictures)]

    def rows_to_check() -> list[Row]:
        entries = store.refresh().entries
        return [row for row in rows if RowKey(row.id) in entries and benchmark.has_urls(row)]

    async def check(row: Row) -> None:
        if not (results := results_of(row)):
            return
        with suppress(InputError, UnavailableError):
            question = await benchmark.question(row, resources)
            ids = await asyncio.to_thread(media_ids, question)
            for result in results:
                # Version 0.1.0 recorded only image ids, so its rows with a video are rerun.
                if ids != (result.downloads or result.pictures):
                    changed.add(result.key)

    await run_concurrently(await asyncio.to_thread(rows_to_check), check, DOWNLOAD_CONCURRENCY)
    return changed


def follow_moved_rows(store: ResultStore, benchmark: Benchmark, rows: Sequence[Row]) -> None:
    """Move stored results, verdicts and files to their rows' new ids. Blocking.

    A table without an id column numbers its rows, so sorting it changes their ids.
    """
    # Other benchmarks may build a question from the id, and a raw trace embeds its row's id.
    if not isinstance(benchmark, CustomDataset) or store.about["evaluation"].get("save_raw_trace"):
        return
    if not store.refresh().entries:
        return
    sources = _find_moves(store, {row.id: row_digest(benchmark.input_cells(row)) for row in rows})
    moves = [(new, store.result(old), store.verdict(old)) for new, old in sources.items()]
    # One row's new id may be another's old id, so stage all files before replacing any.
    with TemporaryDirectory(prefix=".moving", dir=store.folder) as staging:
        for new, old in sources.items():
            _copy_files(store.folder, old, Path(staging), new)
        for new, result, verdict in moves:
            assert result is not None
            remove_row_files(store.folder, new)
            store.add_verdict(replace(verdict, id=new.id) if verdict else RowVerdict.withdrawn(new))
            store.rewrite_result(replace(result, id=new.id))
            _copy_files(Path(staging), new, store.folder, new)


def _copy_files(source: Path, old: RowKey, target: Path, new: RowKey) -> None:
    for name, data in read_row_files(source, old, new).items():
        write_private(target / name, data)


def _find_moves(store: ResultStore, input_digests: dict[str, str]) -> dict[RowKey, RowKey]:
    """Map the new key of each moved row to its old key, by matching the digests of their inputs.

    Rows with identical questions keep separate answers.
    """
    in_place, unused = set(), defaultdict(list)
    for key, span in store.entries.items():
        result = store.result_at(span)
        if result.asked == input_digests.get(key.id):
            in_place.add(key)
        else:
            unused[result.asked, key.repeat].append(key)
    return {
        key: candidates.pop(0)
        for key in store.keys()  # noqa: SIM118
        if key not in in_place and (candidates := unused.get((input_digests[key.id], key.repeat)))
    }
