"""Planning a job before anything is spent, and the manifest (`job.json`) that identifies it."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from openvlharness.base.errors import ConfigError
from openvlharness.base.redact import redact_paths, redact_settings
from openvlharness.base.text import Json, json_hash, pluralize
from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.benchmarks.custom.dataset import CustomDataset
from openvlharness.benchmarks.custom.rows import VIDEO_COLUMNS, first_filled_column
from openvlharness.benchmarks.custom.scorers import BUILTIN_SCORERS
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.text.task import TextTask
from openvlharness.bootstrap.models import model_versions
from openvlharness.bootstrap.solver import build_solver
from openvlharness.config.load import set_dotted_keys
from openvlharness.config.schema import Config, TokenPrices
from openvlharness.config.validation import validate_as
from openvlharness.context import Context, SamplingOptions
from openvlharness.evaluation.grading import RowGrader, build_resources
from openvlharness.evaluation.identity import (
    ResolvedSolver,
    apply_benchmark_defaults,
    config_fingerprint,
    explicit_settings,
    model_prices,
    resolve_solver,
)
from openvlharness.evaluation.judge import build_judge, load_judge_config
from openvlharness.evaluation.runner import EvalCallbacks
from openvlharness.evaluation.spec import load_benchmarks, select_rows
from openvlharness.optimizers.folder import JobInputs, row_files
from openvlharness.optimizers.methods import create_method
from openvlharness.optimizers.methods.method import Method
from openvlharness.optimizers.protocol import (
    MAIN_MODEL_PATH,
    PROTOCOL_ID,
    PUBLISHED_BUDGET,
    PUBLISHED_REFLECTION_MODEL,
    PUBLISHED_SEEDS,
    PUBLISHED_TASK_MODELS,
    PUBLISHED_TEAM_SIZES,
    SINGLE_AGENT_METHODS,
    framework_settings,
)
from openvlharness.optimizers.reflection import (
    ReflectionModel,
    build_reflection_model,
    build_task_model,
)
from openvlharness.optimizers.rollouts import EVALUATION_SAMPLING, SEARCH_SAMPLING, RolloutRunner
from openvlharness.optimizers.search import SearchScope
from openvlharness.optimizers.spec import DatasetSplits, JobSpec, split_rows
from openvlharness.runtime import Runtime


@dataclass(frozen=True)
class JobPlan:
    spec: JobSpec
    method: Method
    scope: SearchScope
    splits: DatasetSplits
    runner: RolloutRunner
    resolved: ResolvedSolver
    task_model: ReflectionModel
    reflection: ReflectionModel
    prices: Mapping[str, TokenPrices]
    inputs: JobInputs


async def plan_job(spec: JobSpec, runtime: Runtime, callbacks: EvalCallbacks) -> JobPlan:
    """What can be refused without a download is refused first. No model is asked anything."""
    method, settings = create_method(spec.method, spec.method_settings), spec.config.evaluation
    judging = load_judge_config(settings.judge_config)
    [benchmark] = load_benchmarks([spec.dataset], settings, judging, None)
    resources = replace(build_resources(spec.config, runtime), report=callbacks.on_download)
    benchmark.check(resources)
    config, judge = apply_benchmark_defaults(benchmark, spec.config), build_judge(judging, runtime)
    config = _apply_framework(config, spec.framework, benchmark.name)
    config = _with_agent_settings(
        config, paired_sampling_seed=False
    )  # the protocol has seeds of its own
    solver = build_solver(config, runtime)
    if benchmark.scorer:
        RowGrader(benchmark, resources, judge)

    chosen = settings.model_copy(update={"split": "all"})
    selected = select_rows(benchmark, await benchmark.rows(resources), chosen)
    grader = RowGrader(benchmark, resources, judge)
    rows = _drop_rows_without_gold(benchmark, selected, settings.scorer, callbacks)
    splits = await asyncio.to_thread(split_rows, benchmark, rows, spec.split_seed, spec.split_sizes)
    for notice in (*benchmark.notices, *splits.notices):
        callbacks.on_notice(notice)

    context = Context()
    context.trajectory.follow(callbacks.on_event)
    task_model = await build_task_model(config, runtime, context)
    if _needs_code_strategy(config, rows) and (await task_model.model.profile(context)).writes_code:
        callbacks.on_notice("The rows have videos, so the prompts are for --strategy code")
        solver = build_solver(config := _with_agent_settings(config, strategy="code"), runtime)
    resolved = await resolve_solver(config, solver, context)
    callbacks.on_solver_warnings(solver.tools_off, resolved.fallbacks.values())
    train, validation = ([row.id for row in splits[name]] for name in ("train", "validation"))
    scope = SearchScope(await solver.layout(context), train, validation, spec.budget, spec.seed)
    if obstacle := method.unsupported_reason(scope):
        raise ConfigError(f"{method.name} {obstacle}")
    if spec.budget < (needed := method.min_useful_budget(scope)):
        small = f"{method.name} needs {needed:,} rollouts here to judge one candidate"
        callbacks.on_solver_warnings({}, [f"The budget is small: {small}"])

    reflection, prices = await build_reflection_model(config, spec.reflection, runtime, context)
    if needed and (await reflection.model.profile(context)).brief:
        tiny = f"{reflection.model.name} is too small to write prompts"
        callbacks.on_solver_warnings(
            {}, [f"{tiny}; name a more capable model with --reflection-model"]
        )
    prices |= (judge.prices if judge else {}) | model_prices(config)
    own = task_model.sampling
    overrides = SamplingOptions(own.max_tokens, enable_thinking=own.enable_thinking)
    rollouts = RolloutRunner(solver, benchmark, resources, grader, settings.num_proc, overrides)
    by_name = {redact_paths(model): price for model, price in prices.items()}
    used = (row for split in splits.rows.values() for row in split)
    files = await row_files(benchmark, used, resources)
    inputs = JobInputs(files, await model_versions(config, runtime))
    return JobPlan(
        spec, method, scope, splits, rollouts, resolved, task_model, reflection, by_name, inputs
    )


def _apply_framework(config: Config, framework: str | None, task: str) -> Config:
    if framework is None:
        return config
    settings = framework_settings(framework, config.team.topology or "single", task)
    own, data = f"services.models.{config.main_model}", explicit_settings(config)
    set_dotted_keys(
        data, {key.replace(MAIN_MODEL_PATH, own): value for key, value in settings.items()}
    )
    return validate_as(Config, data) if settings else config


def _with_agent_settings(config: Config, **settings: object) -> Config:
    return config.model_copy(update={"agent": config.agent.model_copy(update=settings)})


def _drop_rows_without_gold(
    benchmark: Benchmark, rows: Sequence[Row], scorer: str | None, watcher: EvalCallbacks
) -> Sequence[Row]:
    if not isinstance(benchmark, CustomDataset) or (scorer or "auto") not in BUILTIN_SCORERS:
        return rows
    answered = [row for row in rows if benchmark.gold(row)]
    if missing := len(rows) - len(answered):
        watcher.on_notice(f"Leaving out {pluralize(missing, 'row')} with no answer")
    return answered


def _needs_code_strategy(config: Config, rows: Sequence[Row]) -> bool:
    """A prompt belongs to one strategy, so the choice cannot be left to each question."""
    return config.agent.strategy is None and any(
        first_filled_column(row, VIDEO_COLUMNS) for row in rows
    )


# What a job that resumes must have in common with the one that began.
JOB_IDENTITY_KEYS = (
    *("method", "method_settings", "cell", "optimizer_seed", "budget", "reflection_model"),
    *("split_sizes", "runtime", "scorer"),
)


def job_manifest(plan: JobPlan) -> Json:
    order, cell, seed_bundle = plan.spec, _grid_cell(plan), plan.scope.seed_bundle
    runtime, scorer, split_hash = (
        _runtime_identity(plan),
        _scorer_identity(plan),
        plan.splits.sha256,
    )
    reflection_model = redact_paths(plan.reflection.model.name)
    protocol_hash = json_hash(
        [PROTOCOL_ID, SEARCH_SAMPLING.to_dict(), EVALUATION_SAMPLING.to_dict()]
    )
    job = [order.method, cell, reflection_model, order.seed, split_hash, order.budget]
    condition = {
        "cell": cell,
        "seed_bundle_sha256": seed_bundle.sha256,
        "decoding": EVALUATION_SAMPLING.to_dict(),
        "runtime_id": json_hash(runtime),
        "scorer_id": json_hash(scorer),
        "split_sha256": split_hash,
    }
    deviations = list(_protocol_deviations(plan, cell, reflection_model))
    return {
        "protocol_id": PROTOCOL_ID,
        "protocol_sha256": protocol_hash,
        "protocol_conformant": not deviations,
        "deviations": deviations,
        "method": order.method,
        "method_settings": plan.method.changed_settings,
        "all_method_settings": plan.method.settings.model_dump(mode="json"),
        "cell": cell,
        "cell_id": json_hash([PROTOCOL_ID, protocol_hash, *job])[:24],
        "optimizer_seed": order.seed,
        "budget": order.budget,
        "reflection_model": reflection_model,
        "seed_bundle": seed_bundle.as_json(),
        "condition": condition,
        "condition_id": json_hash(condition),
        "inputs_id": plan.inputs.id,
        "runtime": runtime,
        "scorer": scorer,
        "scorer_id": condition["scorer_id"],
        "split_sizes": plan.splits.sizes,
    }


def job_identity(job: Json) -> Json:
    """All that its two ids are made from, so that a difference can be named."""
    rows, prompts = job["condition"]["split_sha256"][:12], job["seed_bundle"]["roles"]
    return {key: job[key] for key in JOB_IDENTITY_KEYS} | {
        "the hash of the rows": rows,
        "prompts": prompts,
    }


def _grid_cell(plan: JobPlan) -> Json:
    layout, team = plan.scope.layout, plan.runner.solver.recipe.config.team
    return {
        "task": plan.runner.benchmark.name,
        "topology": layout.topology,
        "framework": plan.spec.framework or "langgraph",
        "communication": team.communication,
        "team_size": len(layout.members),
        "task_model": redact_paths(plan.resolved.model),
    }


def _runtime_identity(plan: JobPlan) -> Json:
    benchmark, configuration = (
        plan.runner.benchmark,
        config_fingerprint(plan.runner.solver.recipe.config),
    )
    configuration.get("team", {}).pop("prompts", None)  # they are the seed bundle
    runtime = {
        "configuration": configuration,
        "settings": benchmark.settings.model_dump(mode="json", exclude_defaults=True),
        "asking": benchmark.identity,
        "fallbacks": sorted(plan.resolved.fallbacks),
    }
    return dict(redact_paths(redact_settings(runtime)))


def _scorer_identity(plan: JobPlan) -> Json:
    scorer, judge = plan.runner.grader.scorer, plan.runner.grader.judge
    about = {"metric": scorer.metric, "rule": scorer.identity, "judge": judge and judge.name}
    return dict(redact_paths(about | {"name": plan.spec.config.evaluation.scorer}))


def _protocol_deviations(plan: JobPlan, cell: Json, reflection_model: str) -> Iterator[str]:
    order, is_single = plan.spec, cell["topology"] == "single"
    if order.budget != PUBLISHED_BUDGET:
        yield f"the budget is not {PUBLISHED_BUDGET}"
    if reflection_model != PUBLISHED_REFLECTION_MODEL:
        yield f"the reflection model is not {PUBLISHED_REFLECTION_MODEL}"
    if cell["task_model"] not in PUBLISHED_TASK_MODELS.values():
        yield "the task model is not one of the two published ones"
    if not isinstance(plan.runner.benchmark, TextTask):
        yield "the data set is not one of the nine published tasks"
    elif not plan.splits.fixed:
        yield "the splits are not the published ones"
    if is_single and order.method not in SINGLE_AGENT_METHODS:
        yield f"{order.method} was published for teams only"
    if not is_single and cell["team_size"] not in PUBLISHED_TEAM_SIZES:
        yield "the team size is not 2, 4, 8 or 10"
    if order.seed not in PUBLISHED_SEEDS:
        yield "the seed is not 0, 1 or 2"
    if plan.method.changed_settings:
        yield "the method's settings are changed"
    if order.config.team.prompts or plan.runner.overrides.enable_thinking:
        yield "the seed prompts or the decoding are changed"
