"""The entry points of evaluation: `evaluate` for Python callers, and `run_eval`, which finds or
creates the run and processes its datasets.
"""

from __future__ import annotations

import asyncio
import inspect
import os
from collections.abc import Sequence
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from openvlharness.api.reasoner import Reasoner
from openvlharness.base.errors import ConfigError, OvlError, UnavailableError
from openvlharness.base.files import write_atomically
from openvlharness.base.redact import redact_settings
from openvlharness.base.text import Json, to_json
from openvlharness.benchmarks.benchmark import Benchmark, BenchmarkResources, Scorer
from openvlharness.builders.solver import build_solver
from openvlharness.config.load import ConfigSource, load_config
from openvlharness.config.schema import Config, EvaluationSection, RouterClientSection
from openvlharness.config.validation import validate_as
from openvlharness.evaluation.dataset_runner import (
    DatasetRunner,
    EvalCallbacks,
    LocalRowWorker,
    RowWorker,
    RunnerOptions,
    SpendLimit,
)
from openvlharness.evaluation.export import TableExporter
from openvlharness.evaluation.grading import build_resources
from openvlharness.evaluation.identity import explicit_settings, model_prices
from openvlharness.evaluation.judge import build_judge, load_judge_config
from openvlharness.evaluation.rescore import rescore_run
from openvlharness.evaluation.resume import (
    PreparedDataset,
    changed_downloads,
    check_resumable,
    choose_run_folder,
    follow_moved_rows,
    prepare_datasets,
    update_store,
)
from openvlharness.evaluation.row_files import RowFileRenderer
from openvlharness.evaluation.run_folder import (
    TOOL_SNAPSHOT_FILE,
    RunFolder,
    enclosing_run,
    is_run,
    lock_folder,
)
from openvlharness.evaluation.spec import EvalSpec
from openvlharness.evaluation.store import ResultStore
from openvlharness.evaluation.summary import Summary
from openvlharness.runtime import Runtime

if TYPE_CHECKING:
    from openvlharness.evaluation.cluster import DaskCluster

SNAPSHOT_TIMEOUT_SECONDS = 5.0


def evaluate(
    data: str | os.PathLike[str] | Benchmark,
    agent: Reasoner | None = None,
    *,
    scorer: str | Scorer | None = None,
    judge: ConfigSource = None,
    resume: bool = False,
    run_dir: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Summary:
    """Run an agent on a benchmark or on your own data, score its answers, and save the run.

    Args:
        data: A benchmark's name, the path of a table or a folder, or a `Benchmark` object.
        agent: The agent to evaluate, from `build_agent`. By default, `build_agent()`.
        scorer: For your own data, the name of a scorer or a `Scorer` object.
        judge: The judge's configuration: a file, a preset's name or a mapping. By default, the
            `judge_config` setting or else the `JUDGE_*` environment variables.
        resume: Continue a matching run in the work folder. It is an error if there is none.
        run_dir: A run to continue, or a new or empty folder to start one in.
        **settings: Keys of the configuration's `evaluation` section, such as `num_examples`.

    Returns:
        The dataset's `Summary`. If the run stopped early, its `stopped` says why. If no row got an
            answer, its `score` is None and its `error` says why.
    """
    for kind in filter(inspect.isclass, (data, scorer)):
        raise ConfigError(f"{kind.__name__} is a class; pass an instance, {kind.__name__}()")
    if not isinstance(scorer, str | Scorer | None):
        raise ConfigError(f"scorer must be a name or a Scorer, not {type(scorer).__name__}")
    with nullcontext(agent) if agent else build_solver(load_config()) as solver:
        config = solver.recipe.config
        given = {key: _to_setting_value(value) for key, value in settings.items()}
        given |= {"scorer": scorer} if isinstance(scorer, str) else {}
        configured = config.evaluation.model_dump(by_alias=True, exclude_unset=True)
        section = validate_as(EvaluationSection, configured | given)
        spec = EvalSpec(
            config=config.model_copy(update={"evaluation": section}),
            sources=[data],
            solver_factory=solver.recipe.build,
            resume="yes" if resume else "no",
            run_dir=None if run_dir is None else enclosing_run(Path(run_dir).expanduser()),
            judge=None if judge is None else load_judge_config(judge),
            scorer=scorer if isinstance(scorer, Scorer) else None,
        )
        return solver.runtime.run(run_eval(spec, solver.runtime))[0]


def _to_setting_value(value: object) -> object:
    """Convert a Python argument, such as a path or a tuple, to its form in a configuration file."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [str(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


async def run_eval(
    spec: EvalSpec,
    runtime: Runtime,
    callbacks: EvalCallbacks | None = None,
    spend_limit: SpendLimit | None = None,
) -> list[Summary]:
    """Run an evaluation, and return a summary for each dataset, up to the first that stopped.

    Await it on `runtime`'s event loop. Pass one `spend_limit` to several evaluations to share its
    caps between them.
    """
    callbacks = callbacks or EvalCallbacks()
    resources = replace(build_resources(spec.config, runtime), report=callbacks.on_download)
    if spec.mode == "eval":
        return await rescore_run(spec, resources, callbacks)
    spend_limit = spend_limit or SpendLimit.from_settings(spec.config.evaluation)
    return await EvalSession(spec, resources, callbacks, spend_limit).run()


@dataclass
class EvalSession:
    """One invocation of an evaluation: locks the run's folder and processes its datasets."""

    spec: EvalSpec
    resources: BenchmarkResources
    callbacks: EvalCallbacks
    spend_limit: SpendLimit
    cluster: DaskCluster | None = None

    def __post_init__(self) -> None:
        spec, config = self.spec, self.spec.config
        self.judge_config = spec.judge or load_judge_config(config.evaluation.judge_config)
        runtime = self.resources.runtime
        self.judge = build_judge(self.judge_config, runtime) if spec.mode == "all" else None
        self.exporter = TableExporter()
        self.options = _runner_options(spec)
        if config.evaluation.max_cost and not config.services.models[config.main_model].prices:
            raise ConfigError(
                f"--max-cost needs the model's prices; give --prices IN,OUT for a million tokens, "
                f"or set services.models.{config.main_model}.prices"
            )

    async def run(self) -> list[Summary]:
        spec, config, summaries = self.spec, self.spec.config, []
        datasets = await prepare_datasets(
            spec, self.resources, self.judge_config, self.judge, self.callbacks
        )
        async with AsyncExitStack() as stack:
            if config.evaluation.scheduler or config.evaluation.workers:
                from openvlharness.evaluation.cluster import connect_cluster

                self.cluster = await stack.enter_async_context(
                    connect_cluster(config.evaluation, datasets)
                )
                self.options = replace(self.options, concurrency=self.cluster.concurrency)
            folder = choose_run_folder(spec, datasets, self.judge_config)
            is_judged = any(dataset.grader and dataset.grader.judge for dataset in datasets)
            if self.judge and is_judged and not is_run(folder):  # a resumed run may need no call
                await self.judge.check()
            stack.enter_context(lock_folder(folder))
            if is_run(folder):
                check_resumable(run := RunFolder(folder), config, datasets)
            else:
                run = RunFolder.create(folder, config, datasets[0].resolved, spec.config_paths)
                await snapshot_tools(folder, config, self.resources.runtime)
            run.record_judge(self.judge_config)
            for dataset in datasets:  # create every store now, so a stopped run shows what is left
                if ResultStore.exists_in(path := dataset.folder_in(run)):
                    update_store(ResultStore(path), dataset)
                else:
                    ResultStore.create(path, dataset.about, [row.id for row in dataset.rows])
            for dataset in datasets:
                summaries.append(await self._run_dataset(dataset, run))
                if summaries[-1].stopped:
                    break
        return summaries

    async def _run_dataset(self, dataset: PreparedDataset, run: RunFolder) -> Summary:
        with ResultStore(dataset.folder_in(run)) as store:
            summary = Summary.empty(store)
            self.spend_limit.summaries.append(summary)
            runner = DatasetRunner(
                benchmark=dataset.benchmark,
                rows=dataset.rows,
                store=store,
                summary=summary,
                worker=await self._worker(dataset),
                grader=dataset.grader,
                options=self.options,
                prices=(self.judge.prices if self.judge else {}) | model_prices(self.spec.config),
                spend_limit=self.spend_limit,
                callbacks=self.callbacks,
                exporter=self.exporter,
                on_result=self.spec.on_result,
            )
            await asyncio.to_thread(follow_moved_rows, store, dataset.benchmark, dataset.rows)
            stale = await changed_downloads(store, dataset.benchmark, dataset.rows, self.resources)
            await asyncio.to_thread(runner.load_progress, stale)
            await runner.run()
        if fallbacks := runner.fallbacks.notes:
            run.update_manifest(fallbacks=run.manifest["fallbacks"] | fallbacks)
        return summary

    async def _worker(self, dataset: PreparedDataset) -> RowWorker:
        settings = self.spec.config.evaluation
        renderer = RowFileRenderer(
            dataset=dataset.benchmark.name,
            model=dataset.resolved.model,
            first_row_id=dataset.rows[0].id,
            images=settings.save_images,
            raw_traces=settings.save_raw_trace,
        )
        if self.cluster:
            await self.cluster.load(dataset, renderer)
            return self.cluster
        return LocalRowWorker(
            solver=dataset.solver,
            benchmark=dataset.benchmark,
            resources=self.resources,
            renderer=renderer,
            listener=self.callbacks.on_event,
        )


def _runner_options(spec: EvalSpec) -> RunnerOptions:
    settings = spec.config.evaluation
    limit = os.environ.get("FULL_TRAJECTORIES_LIMIT", "").strip()
    if limit and not limit.isdecimal():
        raise ConfigError("FULL_TRAJECTORIES_LIMIT must be a whole number")
    return RunnerOptions(
        concurrency=settings.num_proc,
        redo_failed=spec.redo_failed,
        max_reports=None if settings.save_html == "all" else settings.save_html,
        max_trajectories=int(limit) if limit else None,
        incremental=settings.incremental_json,
    )


async def snapshot_tools(folder: Path, config: Config, runtime: Runtime) -> None:
    """Record the configured services and the tool router's environment in a run's folder."""
    snapshot: Json = {"configured": explicit_settings(config).get("services", {}), "server": None}
    if client := config.services.client:
        try:
            snapshot["server"] = await _router_environment(client, runtime)
        except OvlError as error:
            snapshot["server_error"] = str(error)
    write_atomically(folder / TOOL_SNAPSHOT_FILE, to_json(redact_settings(snapshot), indent=True))


async def _router_environment(client: RouterClientSection, runtime: Runtime) -> Json:
    from openvlharness.builders.backends import router_endpoint

    url = f"{client.base_url}/env"
    endpoint = replace(
        router_endpoint(client), url=url, timeout=SNAPSHOT_TIMEOUT_SECONDS, retries=0
    )
    reply = await runtime.http.get(endpoint, {}, lambda reply: reply)
    if reply.status != 200 or (environment := reply.json_object()) is None:
        raise UnavailableError(f"{url} answered with HTTP {reply.status}")
    return environment
