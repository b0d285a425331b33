"""Scoring a run's stored answers. No solver is built."""

from __future__ import annotations

import asyncio
from pathlib import Path

from openvlharness.base.errors import ConfigError, InputError
from openvlharness.base.json_text import json_hash
from openvlharness.base.redact import REDACTED
from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.benchmarks.own.data import OwnData
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row
from openvlharness.config.evaluation import EvaluationSection
from openvlharness.config.judge import JudgeConfig, load_judge_config
from openvlharness.config.validation import validated
from openvlharness.evaluation.assignment import BASELINE, Assignment
from openvlharness.evaluation.grading import Grader
from openvlharness.evaluation.judge import judge_model
from openvlharness.evaluation.runner import Runner
from openvlharness.evaluation.runs import Run, find_runs, locked
from openvlharness.evaluation.selection import with_ids
from openvlharness.evaluation.solvers import essence, prices_of
from openvlharness.evaluation.sources import Source, benchmark_of, benchmarks_of
from openvlharness.evaluation.store import Store
from openvlharness.evaluation.summary import Summary
from openvlharness.evaluation.watcher import Watcher

KEPT = {"settings", "scorer", "question", "schema"}  # of the run's own, unless given again


async def rescore(assignment: Assignment, resources: Resources, watcher: Watcher) -> list[Summary]:
    given = assignment.config.evaluation
    sources = {benchmark_of(s, given, assignment.scorer).name: s for s in assignment.sources}
    run = Run(assignment.run_dir) if assignment.run_dir else _newest(assignment, list(sources))
    folders = {run.folder_of(name, given.sample_filter): s for name, s in sources.items()}
    for missing in (folder for folder in folders if not Store.is_in(folder)):
        raise InputError(f"{run.folder} has no answers for {missing.name}")
    judging = _judge(assignment, run)
    judge, summaries = judge_model(judging, resources.runtime), []
    prices = (judge.prices if judge else {}) | prices_of(assignment.config)
    with locked(run.folder):
        for folder in folders or run.datasets():
            with Store(folder) as store:
                source, settings = _source(folders.get(folder), store), _settings(store, given)
                (benchmark,) = benchmarks_of([source], settings, judging, assignment.scorer)
                rows = await _rows(benchmark, store, resources)
                grader, summary = Grader(benchmark, resources, judge), Summary.blank(store)
                run.judged_by(judging)
                runner = Runner(
                    benchmark, rows, store, summary, None, grader, prices=prices, watcher=watcher
                )
                await asyncio.to_thread(runner.take_stock)
                summaries.append(await runner.run())
    return summaries


async def _rows(benchmark: Benchmark, store: Store, resources: Resources) -> list[Row]:
    if isinstance(benchmark, OwnData):
        rows = await benchmark.rows_to_score()
    else:
        rows = await benchmark.rows(resources)
    try:
        return with_ids(benchmark, rows, store.ids())
    except InputError as error:
        raise InputError(
            f"{error}. The run has it: put it back, or leave a row out of the score by emptying "
            "its answer"
        ) from None


def _newest(assignment: Assignment, names: list[str]) -> Run:
    """One that has all its answers comes first, and a baseline comes after what it stood beside."""
    given = assignment.config.evaluation
    work_dir = Path(given.work_dir).expanduser()
    runs = [
        run
        for run in find_runs(work_dir)
        if all(Store.is_in(run.folder_of(name, given.sample_filter)) for name in names)
    ]
    entry = assignment.config.services.models[assignment.config.main_model]
    if named := entry.name or entry.alias:
        wanted = json_hash(essence(assignment.config))
        same = [run for run in runs if run.manifest["agent_config_hash"] == wanted]
        runs = same or [run for run in runs if run.manifest["model_id"] == named]
    if strategy := assignment.config.agent.strategy:
        open_to = [run for run in runs if _strategy(run) is None and strategy != "direct"]
        runs = [run for run in runs if _strategy(run) == strategy] or open_to
    if not runs:
        raise InputError(
            f"{work_dir} has no such run of {', '.join(names)}; name one with --run-dir"
        )
    if len(models := sorted({run.manifest["model_id"] for run in runs})) > 1:
        raise InputError(
            f"{work_dir} has runs of {' and '.join(models)}; choose with --model or --run-dir"
        )

    def is_whole(run: Run) -> bool:
        stores = (Store(run.folder_of(name, given.sample_filter)).refresh() for name in names)
        return all(store.entries.keys() >= set(store.keys()) for store in stores)

    runs.sort(key=lambda run: strategy != "direct" and run.folder.name.endswith(BASELINE))
    return next(filter(is_whole, runs), runs[0])


def _strategy(run: Run) -> str | None:
    """None if it was left to the model, which never takes `direct`."""
    strategy: str | None = run.manifest["solver"]["configuration"].get("agent", {}).get("strategy")
    return strategy


def _judge(assignment: Assignment, run: Run) -> JudgeConfig:
    """The one that is named, or else the run's own, or else the environment's."""
    if assignment.judge or assignment.config.evaluation.judge_config:
        return assignment.judge or load_judge_config(assignment.config.evaluation.judge_config)
    saved = validated(JudgeConfig, run.manifest["config_snapshot_redacted"].get("judge", {}))
    present = load_judge_config()
    if saved.model_name is None:
        return present.model_copy(update=saved.settings)
    if (saved.model_name, saved.api_base) == (present.model_name, present.api_base):
        return saved.model_copy(update={"key": present.key})
    if REDACTED in f"{saved.key} {saved.api_base}":
        raise ConfigError(
            f"the key of this run's judge, {saved.model_name}, is not stored; give --judge-config, "
            "or set JUDGE_MODEL, JUDGE_API_BASE and JUDGE_API_KEY"
        )
    return saved


def _source(named: Source | None, store: Store) -> Source:
    if named:
        return named
    if (source := store.about["source"]) is None:
        raise InputError(f"{store.folder.name} was a Python object; pass it to evaluate() again")
    if Path(source).is_absolute() and not Path(source).exists():
        raise InputError(f"{source} is no longer there; say where it is now with --data")
    return str(source)


def _settings(store: Store, given: EvaluationSection) -> EvaluationSection:
    stored = {key: value for key, value in store.about["evaluation"].items() if key in KEPT}
    now = given.model_dump(by_alias=True, exclude_unset=True)
    both = stored["settings"] | given.settings
    return validated(EvaluationSection, stored | now | {"settings": both})
