"""Scoring existing predictions without a solver: a predictions file from any source (`ovl score`),
or a stored run (`ovl eval --mode eval`).
"""

from __future__ import annotations

import asyncio
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from openvlharness.backends.cache import CacheStore
from openvlharness.base.errors import ConfigError, InputError
from openvlharness.base.files import read_text
from openvlharness.base.redact import REDACTED
from openvlharness.base.text import Json, did_you_mean, json_hash
from openvlharness.benchmarks import catalogue
from openvlharness.benchmarks.benchmark import (
    Attempt,
    Benchmark,
    BenchmarkResources,
    GradedRow,
    Scorer,
)
from openvlharness.benchmarks.custom.dataset import CustomDataset
from openvlharness.benchmarks.replies import prediction_text
from openvlharness.benchmarks.rows import Row, format_cell, parse_literal
from openvlharness.benchmarks.tables import read_table
from openvlharness.config.schema import EvaluationSection
from openvlharness.config.validation import validate_as
from openvlharness.evaluation.dataset_runner import DatasetRunner, EvalCallbacks
from openvlharness.evaluation.grading import RowGrader
from openvlharness.evaluation.identity import config_fingerprint, model_prices
from openvlharness.evaluation.judge import JudgeConfig, JudgeModel, build_judge, load_judge_config
from openvlharness.evaluation.run_folder import RunFolder, find_runs, lock_folder
from openvlharness.evaluation.spec import (
    BASELINE_SUFFIX,
    EvalSpec,
    load_benchmark,
    load_benchmarks,
    rows_with_ids,
)
from openvlharness.evaluation.store import ResultStore, RowVerdict
from openvlharness.evaluation.summary import RowCount, Summary
from openvlharness.evaluation.xlsx import TRUNCATION_MARKER

CUSTOM_DATA_NAME = "auto"
# The settings that rescoring takes from the stored run, unless the user gives them again.
INHERITED_SETTINGS = {"settings", "scorer", "question", "schema", "fields"}


@dataclass(frozen=True)
class ScoredFile:
    """The summary and the per-row verdicts, in file order, of a scored predictions file."""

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
    """The benchmark to score a predictions file as: a catalogue entry, or "auto" for own data."""
    if name == CUSTOM_DATA_NAME:
        return CustomDataset(path, scorer=scorer)
    if (benchmark := catalogue.find_benchmark(name)) is None:
        if Path(name).suffix and not path.suffix:
            raise InputError(f"the benchmark comes first: ovl score {path} {name}")
        hint = did_you_mean(name, [CUSTOM_DATA_NAME, *catalogue.benchmark_names()])
        raise InputError(f"there is no benchmark '{name}'; {hint}")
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
    """Grade every row of a predictions file. A judge's verdicts are reused from `cache`."""
    rows = await asyncio.to_thread(_read_prediction_rows, benchmark, path)
    grader = RowGrader(benchmark, resources, judge)
    attempts = await asyncio.to_thread(_read_attempts, rows, path)
    answered = list(zip(rows, attempts, strict=True))
    verdicts = await grader.grade_all(answered, cache)

    summary = Summary(benchmark.name, rows=len(rows), done=len(rows))
    graded = map(GradedRow, rows, attempts, (verdict.grade for verdict in verdicts))
    summary.compute_scores(benchmark, grader.scorer, [list(graded)])
    summary.count_unjudged(verdicts)
    summary.judge = grader.judge.name if grader.judge else None
    for verdict in verdicts:
        summary.add_usage(verdict.usage, {})
    unanswered = [row.id for row, attempt in answered if not (attempt.text or attempt.artefact)]
    if unanswered:
        summary.failures["no_answer"] = RowCount(len(unanswered), f"row {unanswered[0]}")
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
    notices: list[str] = []
    table = read_table(
        path,
        benchmark.lazy_columns,
        required_columns=("prediction",),
        lenient=True,
        notices=notices,
    )
    rows = [benchmark.normalize_row(_add_lowercase_columns(row), n) for n, row in enumerate(table)]
    if not rows:
        raise InputError(f"{path}: it has no rows")
    benchmark.notices = [*benchmark.notices, *notices]
    return rows


def _add_lowercase_columns(row: Row) -> Row:
    """Add a lowercase alias for each column, so that `Answer` also serves as `answer`.

    The original names stay, because some benchmarks' columns have capitals.
    """
    folded = {name.lower(): cell for name, cell in row.cells.items() if len(name) > 1}
    return replace(row, cells=folded | row.cells)


def _read_attempts(rows: Sequence[Row], path: Path) -> list[Attempt]:
    """Read each row's prediction, with its detections from `tool_detections/` beside the file."""
    sidecars = {file.stem: file for file in path.parent.glob("tool_detections/*.json")}
    return [_read_attempt(row, path, sidecars.get(row.id)) for row in rows]


def _read_attempt(row: Row, path: Path, sidecar: Path | None) -> Attempt:
    cell, extras = row.cell("prediction"), row.cell("extra_records")
    text = cell if isinstance(cell, str) else format_cell(cell)
    is_xlsx = path.suffix.lower() == ".xlsx"
    if is_xlsx and any(TRUNCATION_MARKER.search(str(value)) for value in row.cells.values()):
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
    raise InputError(f"{file}: this is not a JSON list of detections; fix or remove it")


async def rescore_run(
    spec: EvalSpec, resources: BenchmarkResources, callbacks: EvalCallbacks
) -> list[Summary]:
    """Grade a stored run's answers again, and return a summary for each dataset."""
    given = spec.config.evaluation
    sources = {load_benchmark(s, given, spec.scorer).name: s for s in spec.sources}
    run = RunFolder(spec.run_dir) if spec.run_dir else _choose_run_to_rescore(spec, list(sources))
    folders = {run.dataset_folder(name, given.sample_filter): s for name, s in sources.items()}
    if missing := [folder.name for folder in folders if not ResultStore.exists_in(folder)]:
        raise InputError(f"{run.folder} has no answers for {missing[0]}")
    judge_config = _resolve_judge_config(spec, run)
    judge, summaries = build_judge(judge_config, resources.runtime), []
    prices = (judge.prices if judge else {}) | model_prices(spec.config)
    with lock_folder(run.folder):
        for folder in folders or run.dataset_folders():
            with ResultStore(folder) as store:
                source = folders.get(folder) or _stored_source(store)
                settings = _merge_settings(store, given)
                (benchmark,) = load_benchmarks([source], settings, judge_config, spec.scorer)
                rows = await _stored_rows(benchmark, store, resources)
                grader, summary = RowGrader(benchmark, resources, judge), Summary.empty(store)
                run.record_judge(judge_config)
                runner = DatasetRunner(
                    benchmark=benchmark,
                    rows=rows,
                    store=store,
                    summary=summary,
                    worker=None,
                    grader=grader,
                    prices=prices,
                    callbacks=callbacks,
                )
                await asyncio.to_thread(runner.load_progress)
                summaries.append(await runner.run())
    return summaries


async def _stored_rows(
    benchmark: Benchmark, store: ResultStore, resources: BenchmarkResources
) -> list[Row]:
    """The benchmark's current rows for the ids that a stored run has."""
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


def _choose_run_to_rescore(spec: EvalSpec, names: list[str]) -> RunFolder:
    """Find the newest run of the named datasets that matches the requested model and strategy.

    Complete runs are preferred to unfinished ones, and main runs to `--baseline` runs.
    """
    settings = spec.config.evaluation
    work_dir = Path(settings.work_dir).expanduser()

    def folders(run: RunFolder) -> list[Path]:
        return [run.dataset_folder(name, settings.sample_filter) for name in names]

    def is_complete(run: RunFolder) -> bool:
        stores = (ResultStore(folder).refresh() for folder in folders(run))
        return all(store.entries.keys() >= set(store.keys()) for store in stores)

    runs = [run for run in find_runs(work_dir) if all(map(ResultStore.exists_in, folders(run)))]
    entry = spec.config.services.models[spec.config.main_model]
    if model := entry.name or entry.alias:
        config_hash = json_hash(config_fingerprint(spec.config))
        same = [run for run in runs if run.manifest["agent_config_hash"] == config_hash]
        runs = same or [run for run in runs if run.manifest["model_id"] == model]
    if strategy := spec.config.agent.strategy:
        automatic = [run for run in runs if _run_strategy(run) is None and strategy != "direct"]
        runs = [run for run in runs if _run_strategy(run) == strategy] or automatic
    if not runs:
        wanted = ", ".join(names)
        raise InputError(f"{work_dir} has no such run of {wanted}; name one with --run-dir")
    if len(models := sorted({run.manifest["model_id"] for run in runs})) > 1:
        found = " and ".join(models)
        raise InputError(f"{work_dir} has runs of {found}; choose with --model or --run-dir")
    runs.sort(key=lambda run: strategy != "direct" and run.folder.name.endswith(BASELINE_SUFFIX))
    return next(filter(is_complete, runs), runs[0])


def _run_strategy(run: RunFolder) -> str | None:
    """A run's configured strategy. None if it was chosen automatically, which is never `direct`."""
    strategy: str | None = run.manifest["solver"]["configuration"].get("agent", {}).get("strategy")
    return strategy


def _resolve_judge_config(spec: EvalSpec, run: RunFolder) -> JudgeConfig:
    """The judge for rescoring: the one given, else the stored run's, else the environment's."""
    if spec.judge or spec.config.evaluation.judge_config:
        return spec.judge or load_judge_config(spec.config.evaluation.judge_config)
    saved = validate_as(JudgeConfig, run.manifest["config_snapshot_redacted"].get("judge", {}))
    current = load_judge_config()
    if saved.model_name is None:
        return current.model_copy(update=saved.benchmark_settings)
    if (saved.model_name, saved.api_base) == (current.model_name, current.api_base):
        return saved.model_copy(update={"key": current.key})
    if REDACTED in f"{saved.key} {saved.api_base}":
        raise ConfigError(
            f"the key of this run's judge, {saved.model_name}, is not stored; give --judge-config, "
            "or set JUDGE_MODEL, JUDGE_API_BASE and JUDGE_API_KEY"
        )
    return saved


def _stored_source(store: ResultStore) -> str:
    if (source := store.about["source"]) is None:
        raise InputError(f"{store.folder.name} was a Python object; pass it to evaluate() again")
    if Path(source).is_absolute() and not Path(source).exists():
        raise InputError(f"{source} is no longer there; say where it is now with --data")
    return str(source)


def _merge_settings(store: ResultStore, given: EvaluationSection) -> EvaluationSection:
    stored = {k: v for k, v in store.about["evaluation"].items() if k in INHERITED_SETTINGS}
    explicit = given.model_dump(by_alias=True, exclude_unset=True)
    merged = stored["settings"] | given.settings
    return validate_as(EvaluationSection, stored | explicit | {"settings": merged})
