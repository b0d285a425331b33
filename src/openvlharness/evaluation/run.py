"""Running a whole evaluation: `evaluate` for Python callers, and `run_eval`, which finds or
creates the run and processes its datasets.
"""

from __future__ import annotations

import asyncio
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
from openvlharness.bootstrap import build_agent
from openvlharness.config.load import ConfigSource
from openvlharness.config.schema import Config, EvaluationSection, RouterClientSection, TokenPrices
from openvlharness.config.validation import validate_as
from openvlharness.evaluation.export import TableExporter
from openvlharness.evaluation.grading import (
    JudgeConfig,
    JudgeModel,
    build_judge,
    build_resources,
    load_judge_config,
)
from openvlharness.evaluation.identity import explicit_settings, model_prices
from openvlharness.evaluation.inference import LocalRowWorker, RowWorker
from openvlharness.evaluation.input_urls import changed_downloads
from openvlharness.evaluation.moved_rows import follow_moved_rows
from openvlharness.evaluation.rescore import rescore_run
from openvlharness.evaluation.resume import (
    PreparedDataset,
    check_resumable,
    choose_run_folder,
    prepare_datasets,
    update_store,
)
from openvlharness.evaluation.row_files import RowFileRenderer
from openvlharness.evaluation.run_folder import RunFolder, enclosing_run, is_run, lock_folder
from openvlharness.evaluation.runner import DatasetRunner, EvalCallbacks, RunnerOptions, SpendLimit
from openvlharness.evaluation.spec import EvalSpec
from openvlharness.evaluation.store import ResultStore
from openvlharness.evaluation.summary import Summary
from openvlharness.runtime import Runtime

if TYPE_CHECKING:
    from openvlharness.evaluation.cluster import DaskCluster

TOOL_SNAPSHOT_FILE = "tool_env_snapshot.json"
SNAPSHOT_TIMEOUT_SECONDS = 5.0


async def snapshot_tools(folder: Path, config: Config, runtime: Runtime) -> None:
    snapshot: Json = {"configured": explicit_settings(config).get("services", {}), "server": None}
    if client := config.services.client:
        try:
            snapshot["server"] = await _router_environment(client, runtime)
        except OvlError as error:
            snapshot["server_error"] = str(error)
    write_atomically(folder / TOOL_SNAPSHOT_FILE, to_json(redact_settings(snapshot), indent=True))


async def _router_environment(client: RouterClientSection, runtime: Runtime) -> Json:
    from openvlharness.bootstrap.backends import router_endpoint

    url = f"{client.base_url}/env"
    endpoint = replace(
        router_endpoint(client), url=url, timeout=SNAPSHOT_TIMEOUT_SECONDS, retries=0
    )
    reply = await runtime.http.get(endpoint, {}, lambda reply: reply)
    if reply.status != 200 or (environment := reply.json_object()) is None:
        raise UnavailableError(f"{url} answered with HTTP {reply.status}")
    return environment


async def run_eval(
    spec: EvalSpec,
    runtime: Runtime,
    callbacks: EvalCallbacks | None = None,
    spend_limit: SpendLimit | None = None,
) -> list[Summary]:
    """A summary for each data set, up to the first that stopped. Run it on `runtime`'s loop.

    Give an `allowance` to share the spending caps between several evaluations.
    """
    settings, callbacks = spec.config.evaluation, callbacks or EvalCallbacks()
    resources = replace(build_resources(spec.config, runtime), report=callbacks.on_download)
    if spec.mode == "eval":
        return await rescore_run(spec, resources, callbacks)

    judging = spec.judge or load_judge_config(settings.judge_config)
    sitting = EvalSession(
        spec,
        resources,
        judging,
        build_judge(judging, runtime) if spec.mode == "all" else None,
        callbacks,
        spend_limit or SpendLimit.from_settings(settings),
        TableExporter(),
        _runner_options(spec),
    )
    sitting.check_prices()
    parts = await prepare_datasets(spec, resources, judging, sitting.judge, callbacks)
    return await sitting.run(parts)


@dataclass
class EvalSession:
    spec: EvalSpec
    resources: BenchmarkResources
    judge_config: JudgeConfig
    judge: JudgeModel | None
    callbacks: EvalCallbacks
    spend_limit: SpendLimit
    exporter: TableExporter
    options: RunnerOptions
    cluster: DaskCluster | None = None

    @property
    def prices(self) -> dict[str, TokenPrices]:
        judged = self.judge.prices if self.judge else {}
        return {**judged, **model_prices(self.spec.config)}

    def check_prices(self) -> None:
        config = self.spec.config
        if config.evaluation.max_cost and not config.services.models[config.main_model].prices:
            raise ConfigError(
                f"--max-cost needs the model's prices; give --prices IN,OUT for a million tokens, "
                f"or set services.models.{config.main_model}.prices"
            )

    async def run(self, parts: Sequence[PreparedDataset]) -> list[Summary]:
        config, summaries = self.spec.config, []
        async with AsyncExitStack() as held:
            if config.evaluation.scheduler or config.evaluation.workers:
                from openvlharness.evaluation.cluster import connect_cluster

                self.cluster = await held.enter_async_context(
                    connect_cluster(config.evaluation, parts)
                )
                self.options = replace(self.options, concurrency=self.cluster.concurrency)
            folder = choose_run_folder(self.spec, parts, self.judge_config)
            held.enter_context(lock_folder(folder))
            if is_run(folder):
                check_resumable(run := RunFolder(folder), config, parts)
            else:
                run = RunFolder.create(
                    folder, config, parts[0].resolved, dict(self.spec.config_paths)
                )
                await snapshot_tools(folder, config, self.resources.runtime)
            run.record_judge(self.judge_config)
            for part in parts:  # all at once, so that a stopped run shows what it was to do
                if ResultStore.exists_in(part.folder_in(run)):
                    update_store(ResultStore(part.folder_in(run)), part)
                else:
                    ResultStore.create(
                        part.folder_in(run), part.about, [row.id for row in part.rows]
                    )
            for part in parts:
                summaries.append(await self._run_dataset(part, run))
                if summaries[-1].stopped:
                    break
        return summaries

    async def _run_dataset(self, part: PreparedDataset, run: RunFolder) -> Summary:
        with ResultStore(part.folder_in(run)) as store:
            summary = Summary.empty(store)
            self.spend_limit.summaries.append(summary)
            runner = DatasetRunner(
                part.benchmark,
                part.rows,
                store,
                summary,
                await self._worker(part),
                part.grader,
                self.options,
                self.prices,
                self.spend_limit,
                self.callbacks,
                self.exporter,
            )
            await asyncio.to_thread(follow_moved_rows, store, part.benchmark, part.rows)
            stale = await changed_downloads(store, part.benchmark, part.rows, self.resources)
            await asyncio.to_thread(runner.load_progress, stale)
            await runner.run()
        if met := runner.fallbacks.notes:
            run.update_manifest(fallbacks=run.manifest["fallbacks"] | met)
        return summary

    async def _worker(self, part: PreparedDataset) -> RowWorker:
        settings = self.spec.config.evaluation
        views = RowFileRenderer(
            part.benchmark.name,
            part.resolved.model,
            part.rows[0].id,
            settings.save_images,
            settings.save_raw_trace,
        )
        if self.cluster:
            return await self.cluster.worker_for(part, views)
        return LocalRowWorker(
            part.solver, part.benchmark, self.resources, views, self.callbacks.on_event
        )


def _runner_options(spec: EvalSpec) -> RunnerOptions:
    settings = spec.config.evaluation
    if not ((limit := os.environ.get("FULL_TRAJECTORIES_LIMIT", "").strip()) or "0").isdecimal():
        raise ConfigError("FULL_TRAJECTORIES_LIMIT must be a whole number")
    return RunnerOptions(
        settings.num_proc,
        spec.redo_failed,
        None if settings.save_html == "all" else settings.save_html,
        int(limit) if limit else None,
        settings.incremental_json,
    )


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
    """Run `agent`, or else the default one, on a benchmark or a file, and score its answers.

    `settings` are the keys of the configuration's `evaluation` section, such as `num_examples`.
    A run that stops early still returns its summary, whose `stopped` says why.
    """
    with nullcontext(agent) if agent else build_agent() as solver:
        config = solver.recipe.config
        given = {key: _to_setting_value(value) for key, value in settings.items()}
        given |= {"scorer": scorer} if isinstance(scorer, str) else {}
        own = config.evaluation.model_dump(by_alias=True, exclude_unset=True)
        section = validate_as(EvaluationSection, own | given)
        assignment = EvalSpec(
            config.model_copy(update={"evaluation": section}),
            [data],
            solver.recipe.build,
            resume="yes" if resume else "no",
            run_dir=None if run_dir is None else enclosing_run(Path(run_dir).expanduser()),
            judge=None if judge is None else load_judge_config(judge),
            scorer=scorer if isinstance(scorer, Scorer) else None,
        )
        return solver.runtime.run(run_eval(assignment, solver.runtime))[0]


def _to_setting_value(value: object) -> object:
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [str(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
