"""Scoring existing predictions without a solver: a stored run, or a predictions file from any
source.
"""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from openvlharness.backends.cache import CacheStore
from openvlharness.base.concurrency import run_concurrently
from openvlharness.base.errors import ConfigError, InputError
from openvlharness.base.files import read_text
from openvlharness.base.redact import REDACTED
from openvlharness.base.text import Json, did_you_mean, json_hash, to_json
from openvlharness.benchmarks import catalogue
from openvlharness.benchmarks.benchmark import (
    Attempt,
    Benchmark,
    BenchmarkResources,
    GradedRow,
    Scorer,
)
from openvlharness.benchmarks.custom.dataset import CustomDataset, custom_dataset
from openvlharness.benchmarks.replies import prediction_text
from openvlharness.benchmarks.rows import Row, format_cell, parse_literal
from openvlharness.benchmarks.tables import read_table, row_digest
from openvlharness.config.schema import EvaluationSection
from openvlharness.config.validation import validate_as
from openvlharness.evaluation.grading import (
    JudgeConfig,
    JudgeModel,
    RowGrader,
    build_judge,
    load_judge_config,
)
from openvlharness.evaluation.identity import config_fingerprint, model_prices
from openvlharness.evaluation.run_folder import RunFolder, find_runs, lock_folder
from openvlharness.evaluation.runner import DatasetRunner, EvalCallbacks
from openvlharness.evaluation.spec import (
    BASELINE_SUFFIX,
    DatasetSource,
    EvalSpec,
    load_benchmark,
    load_benchmarks,
    rows_with_ids,
)
from openvlharness.evaluation.store import ResultStore, RowKey, RowVerdict
from openvlharness.evaluation.summary import RowCount, Summary

CUSTOM_DATA_NAME = "auto"
TRUNCATION_MARKER = re.compile(
    r" \[cut: [\d,]+ characters in all;"
)  # how our own xlsx view marks one


@dataclass(frozen=True)
class ScoredFile:
    """`verdicts` are in the file's order."""

    summary: Summary
    verdicts: Sequence[RowVerdict]

    def as_json(self) -> Json:
        summary, unjudged = self.summary, self.summary.unjudged
        return {
            "benchmark": summary.benchmark,
            "metric": summary.metric,
            "score": summary.score,
            "metrics": summary.metrics | ({"unjudged": unjudged.rows} if unjudged else {}),
            "rows": [
                {"id": verdict.id, "score": None if verdict.unjudged else verdict.grade.score}
                for verdict in self.verdicts
            ],
        }


def benchmark_for_predictions(
    name: str, path: Path, scorer: str | Scorer | None = None
) -> Benchmark:
    """`name` is from the catalogue, or "auto" for the user's own data."""
    if name == CUSTOM_DATA_NAME:
        return custom_dataset(path, scorer=scorer)
    if (benchmark := catalogue.find_benchmark(name)) is None:
        if Path(name).suffix and not path.suffix:
            raise InputError(f"the benchmark comes first: ovl score {path} {name}")
        near = did_you_mean(name, [CUSTOM_DATA_NAME, *catalogue.benchmark_names()])
        raise InputError(f"there is no benchmark '{name}'; {near}")
    if scorer:
        raise ConfigError(f"--scorer is for your own data, and {name} has a scorer of its own")
    return benchmark


async def score_file(
    benchmark: Benchmark,
    path: Path,
    resources: BenchmarkResources,
    judge: JudgeModel | None = None,
    cache: CacheStore | None = None,
) -> ScoredFile:
    """A judge's verdicts are kept in `cache`, so that none is paid for twice."""
    rows = await asyncio.to_thread(_read_prediction_rows, benchmark, path)
    grader = RowGrader(benchmark, resources, judge)
    attempts = await asyncio.to_thread(_read_attempts, rows, path)
    answered = list(zip(rows, attempts, strict=True))
    if cache and grader.judge:
        verdicts = await _grade_with_cache(grader, answered, cache, benchmark.name)
    else:
        verdicts = await grader.grade_all(answered)

    summary = Summary(benchmark.name, rows=len(rows), done=len(rows))
    graded = map(GradedRow, rows, attempts, (verdict.grade for verdict in verdicts))
    summary.compute_scores(benchmark, grader.scorer, [list(graded)])
    summary.count_unjudged(verdicts)
    summary.judge = grader.judge.name if grader.judge else None
    for verdict in verdicts:
        summary.add_usage(verdict.usage, {})
    if silent := [row.id for row, attempt in answered if not (attempt.text or attempt.artefact)]:
        summary.failures["no_answer"] = RowCount(len(silent), f"row {silent[0]}")
    summary.answered = sum(bool(a.text or a.artefact or a.detections) for a in attempts)
    summary.drop_score_if_unanswered()
    if summary.error:
        return ScoredFile(summary, [RowVerdict.withdrawn(verdict.key) for verdict in verdicts])
    if summary.unjudged and summary.unjudged.rows == len(rows) and not grader.judge:
        raise InputError(
            f"{path}: no row can be scored as {benchmark.name} ({verdicts[0].grade.explanation})"
        )
    return ScoredFile(summary, verdicts)


def _read_prediction_rows(benchmark: Benchmark, path: Path) -> Sequence[Row]:
    if isinstance(benchmark, CustomDataset):
        return benchmark.prediction_rows()
    notes: list[str] = []
    table = read_table(
        path, benchmark.lazy_columns, required_columns=("prediction",), lenient=True, notices=notes
    )
    rows = [
        benchmark.normalize_row(_add_lowercase_columns(row), position)
        for position, row in enumerate(table)
    ]
    if not rows:
        raise InputError(f"{path}: it has no rows")
    benchmark.notices = [*benchmark.notices, *notes]
    return rows


def _add_lowercase_columns(row: Row) -> Row:
    """`Answer` also serves as `answer`. Some benchmarks' own names have capitals, so both stay."""
    folded = {name.lower(): cell for name, cell in row.cells.items() if len(name) > 1}
    return replace(row, cells=folded | row.cells)


def _read_attempts(rows: Sequence[Row], path: Path) -> list[Attempt]:
    """A run leaves each row's detections in a file beside its predictions."""
    sidecars = {file.stem: file for file in path.parent.glob("tool_detections/*.json")}
    return [_read_attempt(row, path, sidecars.get(row.id)) for row in rows]


def _read_attempt(row: Row, path: Path, sidecar: Path | None) -> Attempt:
    cell, extras = row.cell("prediction"), row.cell("extra_records")
    text = cell if isinstance(cell, str) else format_cell(cell)
    if path.suffix.lower() == ".xlsx" and any(
        TRUNCATION_MARKER.search(str(c)) for c in row.cells.values()
    ):
        raise InputError(
            f"{path}: row {row.id} was too long for a spreadsheet and is cut; "
            f"score {path.with_suffix('.jsonl').name}, which is whole"
        )
    extras = parse_literal(extras) if isinstance(extras, str) else extras
    extras = extras if isinstance(extras, dict) else {}
    artefact, detections = extras.get("artefact"), extras.get("tool_detections")
    return Attempt(
        text if prediction_text(text) else "",
        artefact if isinstance(artefact, str) else None,
        detections if isinstance(detections, list) else _read_detections(sidecar),
    )


def _read_detections(file: Path | None) -> list[Any] | None:
    if file is None:
        return None
    with suppress(ValueError):
        if isinstance(calls := json.loads(read_text(file)), list):
            return calls
    raise InputError(f"{file}: this is not a JSON list of detections; mend or remove it")


async def _grade_with_cache(
    grader: RowGrader, answered: Sequence[tuple[Row, Attempt]], cache: CacheStore, benchmark: str
) -> list[RowVerdict]:
    verdicts: dict[int, RowVerdict] = {}

    async def grade(position: int) -> None:
        row, attempt = answered[position]
        key = json_hash(["verdict", benchmark, grader.fingerprint(row_digest(row), attempt)])
        stored = await asyncio.to_thread(cache.read, key)
        if stored and grader.can_reuse(old := RowVerdict.from_json(json.loads(stored))):
            verdicts[position] = replace(old, id=row.id, usage={})
            return
        verdicts[position] = verdict = await grader.grade(row, attempt, RowKey(row.id))
        if grader.can_reuse(verdict):
            with suppress(OSError):  # without a cache, scoring again only costs more
                await asyncio.to_thread(cache.write, key, to_json(verdict))

    await run_concurrently(range(len(answered)), grade, grader.concurrency)
    return [verdicts[position] for position in range(len(answered))]


INHERITED_SETTINGS = {
    "settings",
    "scorer",
    "question",
    "schema",
}  # of the run's own, unless given again


async def rescore_run(
    spec: EvalSpec, resources: BenchmarkResources, callbacks: EvalCallbacks
) -> list[Summary]:
    given = spec.config.evaluation
    sources = {load_benchmark(s, given, spec.scorer).name: s for s in spec.sources}
    run = RunFolder(spec.run_dir) if spec.run_dir else _find_latest_run(spec, list(sources))
    folders = {run.dataset_folder(name, given.sample_filter): s for name, s in sources.items()}
    for missing in (folder for folder in folders if not ResultStore.exists_in(folder)):
        raise InputError(f"{run.folder} has no answers for {missing.name}")
    judging = _resolve_judge_config(spec, run)
    judge, summaries = build_judge(judging, resources.runtime), []
    prices = (judge.prices if judge else {}) | model_prices(spec.config)
    with lock_folder(run.folder):
        for folder in folders or run.dataset_folders():
            with ResultStore(folder) as store:
                source, settings = (
                    _resolve_source(folders.get(folder), store),
                    _merge_settings(store, given),
                )
                (benchmark,) = load_benchmarks([source], settings, judging, spec.scorer)
                rows = await _stored_rows(benchmark, store, resources)
                grader, summary = RowGrader(benchmark, resources, judge), Summary.empty(store)
                run.record_judge(judging)
                runner = DatasetRunner(
                    benchmark,
                    rows,
                    store,
                    summary,
                    None,
                    grader,
                    prices=prices,
                    callbacks=callbacks,
                )
                await asyncio.to_thread(runner.load_progress)
                summaries.append(await runner.run())
    return summaries


async def _stored_rows(
    benchmark: Benchmark, store: ResultStore, resources: BenchmarkResources
) -> list[Row]:
    if isinstance(benchmark, CustomDataset):
        rows = await benchmark.rows_to_score()
    else:
        rows = await benchmark.rows(resources)
    try:
        return rows_with_ids(benchmark, rows, store.ids())
    except InputError as error:
        raise InputError(
            f"{error}. The run has it: put it back, or leave a row out of the score by emptying "
            "its answer"
        ) from None


def _find_latest_run(assignment: EvalSpec, names: list[str]) -> RunFolder:
    """One that has all its answers comes first, and a baseline comes after what it stood beside."""
    given = assignment.config.evaluation
    work_dir = Path(given.work_dir).expanduser()
    runs = [
        run
        for run in find_runs(work_dir)
        if all(
            ResultStore.exists_in(run.dataset_folder(name, given.sample_filter)) for name in names
        )
    ]
    entry = assignment.config.services.models[assignment.config.main_model]
    if named := entry.name or entry.alias:
        wanted = json_hash(config_fingerprint(assignment.config))
        same = [run for run in runs if run.manifest["agent_config_hash"] == wanted]
        runs = same or [run for run in runs if run.manifest["model_id"] == named]
    if strategy := assignment.config.agent.strategy:
        open_to = [run for run in runs if _run_strategy(run) is None and strategy != "direct"]
        runs = [run for run in runs if _run_strategy(run) == strategy] or open_to
    if not runs:
        raise InputError(
            f"{work_dir} has no such run of {', '.join(names)}; name one with --run-dir"
        )
    if len(models := sorted({run.manifest["model_id"] for run in runs})) > 1:
        raise InputError(
            f"{work_dir} has runs of {' and '.join(models)}; choose with --model or --run-dir"
        )

    def is_whole(run: RunFolder) -> bool:
        stores = (
            ResultStore(run.dataset_folder(name, given.sample_filter)).refresh() for name in names
        )
        return all(store.entries.keys() >= set(store.keys()) for store in stores)

    runs.sort(key=lambda run: strategy != "direct" and run.folder.name.endswith(BASELINE_SUFFIX))
    return next(filter(is_whole, runs), runs[0])


def _run_strategy(run: RunFolder) -> str | None:
    """None if it was left to the model, which never takes `direct`."""
    strategy: str | None = run.manifest["solver"]["configuration"].get("agent", {}).get("strategy")
    return strategy


def _resolve_judge_config(assignment: EvalSpec, run: RunFolder) -> JudgeConfig:
    """The one that is named, or else the run's own, or else the environment's."""
    if assignment.judge or assignment.config.evaluation.judge_config:
        return assignment.judge or load_judge_config(assignment.config.evaluation.judge_config)
    saved = validate_as(JudgeConfig, run.manifest["config_snapshot_redacted"].get("judge", {}))
    present = load_judge_config()
    if saved.model_name is None:
        return present.model_copy(update=saved.benchmark_settings)
    if (saved.model_name, saved.api_base) == (present.model_name, present.api_base):
        return saved.model_copy(update={"key": present.key})
    if REDACTED in f"{saved.key} {saved.api_base}":
        raise ConfigError(
            f"the key of this run's judge, {saved.model_name}, is not stored; give --judge-config, "
            "or set JUDGE_MODEL, JUDGE_API_BASE and JUDGE_API_KEY"
        )
    return saved


def _resolve_source(named: DatasetSource | None, store: ResultStore) -> DatasetSource:
    if named:
        return named
    if (source := store.about["source"]) is None:
        raise InputError(f"{store.folder.name} was a Python object; pass it to evaluate() again")
    if Path(source).is_absolute() and not Path(source).exists():
        raise InputError(f"{source} is no longer there; say where it is now with --data")
    return str(source)


def _merge_settings(store: ResultStore, given: EvaluationSection) -> EvaluationSection:
    stored = {
        key: value for key, value in store.about["evaluation"].items() if key in INHERITED_SETTINGS
    }
    now = given.model_dump(by_alias=True, exclude_unset=True)
    both = stored["settings"] | given.settings
    return validate_as(EvaluationSection, stored | now | {"settings": both})
