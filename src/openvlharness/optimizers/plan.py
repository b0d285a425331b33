"""Planning an optimizer job before anything is spent, and building its manifest (`job.json`)."""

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
from openvlharness.builders.models import model_versions
from openvlharness.builders.solver import build_solver
from openvlharness.config.load import set_dotted_keys
from openvlharness.config.schema import Config, TokenPrices
from openvlharness.config.validation import validate_as
from openvlharness.context import Context, SamplingOptions
from openvlharness.evaluation.dataset_runner import EvalCallbacks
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
from openvlharness.optimizers.sealed import SealedJob
from openvlharness.optimizers.search import SearchScope
from openvlharness.optimizers.spec import DatasetSplits, JobSpec, split_rows
from openvlharness.runtime import Runtime

# The manifest's fields that must be unchanged for a job to be resumed.
JOB_IDENTITY_KEYS = (
    *("method", "method_settings", "cell", "optimizer_seed", "budget", "reflection_model"),
    *("split_sizes", "runtime", "scorer"),
)


@dataclass(frozen=True, kw_only=True)
class JobPlan:
    """Everything that an optimizer job needs in order to run, built and validated from its spec."""

    spec: JobSpec
    method: Method
    scope: SearchScope
    splits: DatasetSplits
    runner: RolloutRunner
    resolved: ResolvedSolver
    task_model: ReflectionModel
    """The solver's own model, for methods that use it to probe or rate prompts."""
    reflection: ReflectionModel
    prices: Mapping[str, TokenPrices]
    inputs: JobInputs


async def plan_job(spec: JobSpec, runtime: Runtime, callbacks: EvalCallbacks) -> JobPlan:
    """Load the data, split it, and build the solver, the method and the reflection model.

    Every check that needs no download runs first. No inference is run.
    """
    method, settings = create_method(spec.method, spec.method_settings), spec.config.evaluation
    judge_config = load_judge_config(settings.judge_config)
    [benchmark] = load_benchmarks([spec.dataset], settings, judge_config)
    resources = replace(build_resources(spec.config, runtime), report=callbacks.on_download)
    benchmark.check(resources)
    config = apply_benchmark_defaults(benchmark, spec.config)
    judge = build_judge(judge_config, runtime)
    config = _apply_framework(config, spec.framework, benchmark.name)
    # The protocol derives its own request seeds.
    config = _with_agent_settings(config, paired_sampling_seed=False)
    solver = build_solver(config, runtime)
    if benchmark.scorer:
        RowGrader(benchmark, resources, judge)  # fail before a download if a judge is missing

    all_splits = settings.model_copy(update={"split": "all"})
    selected = select_rows(benchmark, await benchmark.rows(resources), all_splits)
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
    callbacks.on_solver_warnings(solver.disabled_tools, resolved.fallbacks.values())
    train, validation = ([row.id for row in splits[name]] for name in ("train", "validation"))
    scope = SearchScope(
        layout=await solver.layout(context),
        train=train,
        validation=validation,
        budget=spec.budget,
        seed=spec.seed,
    )
    if reason := method.unsupported_reason(scope):
        raise ConfigError(f"{method.name} {reason}")
    if spec.budget < (needed := method.min_useful_budget(scope)):
        warning = f"{method.name} needs {needed:,} rollouts here to judge one candidate"
        callbacks.on_solver_warnings({}, [f"The budget is small: {warning}"])

    reflection = await build_reflection_model(config, spec.reflection, runtime, context)
    if needed and (await reflection.model.profile(context)).brief:
        too_small = f"{reflection.model.name} is too small to write prompts"
        advice = "name a more capable model with --reflection-model"
        callbacks.on_solver_warnings({}, [f"{too_small}; {advice}"])
    prices = reflection.prices | (judge.prices if judge else {}) | model_prices(config)
    sampling = task_model.sampling
    overrides = SamplingOptions(sampling.max_tokens, enable_thinking=sampling.enable_thinking)
    runner = RolloutRunner(
        solver=solver,
        benchmark=benchmark,
        resources=resources,
        grader=grader,
        concurrency=settings.num_proc,
        overrides=overrides,
    )
    used_rows = (row for split in splits.rows.values() for row in split)
    files = await row_files(benchmark, used_rows, resources)
    return JobPlan(
        spec=spec,
        method=method,
        scope=scope,
        splits=splits,
        runner=runner,
        resolved=resolved,
        task_model=task_model,
        reflection=reflection,
        prices={redact_paths(model): price for model, price in prices.items()},
        inputs=JobInputs(files, await model_versions(config, runtime)),
    )


def _apply_framework(config: Config, framework: str | None, task: str) -> Config:
    if framework is None:
        return config
    settings = framework_settings(framework, config.team.topology or "single", task)
    model_path, data = f"services.models.{config.main_model}", explicit_settings(config)
    set_dotted_keys(data, {k.replace(MAIN_MODEL_PATH, model_path): v for k, v in settings.items()})
    return validate_as(Config, data) if settings else config


def _with_agent_settings(config: Config, **settings: object) -> Config:
    return config.model_copy(update={"agent": config.agent.model_copy(update=settings)})


def _drop_rows_without_gold(
    benchmark: Benchmark, rows: Sequence[Row], scorer: str | None, callbacks: EvalCallbacks
) -> Sequence[Row]:
    """Drop a custom dataset's rows that have no gold answer, if its scorer needs one."""
    if not isinstance(benchmark, CustomDataset) or (scorer or "auto") not in BUILTIN_SCORERS:
        return rows
    answered = [row for row in rows if benchmark.gold(row)]
    if missing := len(rows) - len(answered):
        callbacks.on_notice(f"Leaving out {pluralize(missing, 'row')} with no answer")
    return answered


def _needs_code_strategy(config: Config, rows: Sequence[Row]) -> bool:
    """Whether the rows have videos while the strategy is automatic, which would pick `code`.

    A prompt is written for one strategy, so a job cannot choose the strategy per question.
    """
    is_automatic = config.agent.strategy is None
    return is_automatic and any(first_filled_column(row, VIDEO_COLUMNS) for row in rows)


def job_manifest(plan: JobPlan) -> SealedJob:
    """Build the content of `job.json`, including the hashes that identify the job."""
    spec, cell, seed_bundle = plan.spec, _grid_cell(plan), plan.scope.seed_bundle
    runtime, scorer = _runtime_identity(plan), _scorer_identity(plan)
    split_hash = plan.splits.sha256
    reflection_model = redact_paths(plan.reflection.model.name)
    decoding = EVALUATION_SAMPLING.to_dict()
    protocol_hash = json_hash([PROTOCOL_ID, SEARCH_SAMPLING.to_dict(), decoding])
    job = [spec.method, cell, reflection_model, spec.seed, split_hash, spec.budget]
    condition = {
        "cell": cell,
        "seed_bundle_sha256": seed_bundle.sha256,
        "decoding": decoding,
        "runtime_id": json_hash(runtime),
        "scorer_id": json_hash(scorer),
        "split_sha256": split_hash,
    }
    deviations = list(_protocol_deviations(plan, cell, reflection_model))
    return SealedJob(
        protocol_id=PROTOCOL_ID,
        protocol_sha256=protocol_hash,
        protocol_conformant=not deviations,
        deviations=deviations,
        method=spec.method,
        method_settings=plan.method.changed_settings,
        all_method_settings=plan.method.settings.model_dump(mode="json"),
        cell=cell,
        cell_id=json_hash([PROTOCOL_ID, protocol_hash, *job])[:24],
        optimizer_seed=spec.seed,
        budget=spec.budget,
        reflection_model=reflection_model,
        seed_bundle=seed_bundle,
        condition=condition,
        condition_id=json_hash(condition),
        inputs_id=plan.inputs.id,
        runtime=runtime,
        scorer=scorer,
        scorer_id=json_hash(scorer),
        split_sizes=plan.splits.sizes,
    )


def job_identity(job: SealedJob) -> Json:
    """The values that a job's ids are hashed from, so that an error can name a difference."""
    return {key: getattr(job, key) for key in JOB_IDENTITY_KEYS} | {
        "the hash of the rows": job.condition["split_sha256"][:12],
        "prompts": dict(job.seed_bundle.roles),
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
    """The solver and benchmark settings that can change a rollout, without keys or paths."""
    benchmark = plan.runner.benchmark
    configuration = config_fingerprint(plan.runner.solver.recipe.config)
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
    """Each way in which a job departs from MAS-PromptBench's published protocol."""
    spec, is_single = plan.spec, cell["topology"] == "single"
    if spec.budget != PUBLISHED_BUDGET:
        yield f"the budget is not {PUBLISHED_BUDGET}"
    if reflection_model != PUBLISHED_REFLECTION_MODEL:
        yield f"the reflection model is not {PUBLISHED_REFLECTION_MODEL}"
    if cell["task_model"] not in PUBLISHED_TASK_MODELS.values():
        yield "the task model is not one of the two published ones"
    if not isinstance(plan.runner.benchmark, TextTask):
        yield "the data set is not one of the nine published tasks"
    elif not plan.splits.fixed:
        yield "the splits are not the published ones"
    if is_single and spec.method not in SINGLE_AGENT_METHODS:
        yield f"{spec.method} was published for teams only"
    if not is_single and cell["team_size"] not in PUBLISHED_TEAM_SIZES:
        yield "the team size is not 2, 4, 8 or 10"
    if spec.seed not in PUBLISHED_SEEDS:
        yield "the seed is not 0, 1 or 2"
    if plan.method.changed_settings:
        yield "the method's settings are changed"
    if spec.config.team.prompts or plan.runner.overrides.enable_thinking:
        yield "the seed prompts or the decoding are changed"
