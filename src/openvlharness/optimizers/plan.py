"""All that is settled about a job before anything is spent."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from openvlharness.base.errors import ConfigError
from openvlharness.base.redact import redact_paths
from openvlharness.base.text import counted
from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.benchmarks.own.columns import VIDEO_COLUMNS, filled
from openvlharness.benchmarks.own.data import OwnData
from openvlharness.benchmarks.own.scorers import NAMES
from openvlharness.benchmarks.rows import Row
from openvlharness.bootstrap.model_versions import model_versions
from openvlharness.bootstrap.solver import wire_solver
from openvlharness.config.evaluation import Prices
from openvlharness.config.judge import load_judge_config
from openvlharness.config.promptbench import MODEL, framework_settings, put
from openvlharness.config.schema import Config
from openvlharness.config.validation import validated
from openvlharness.context import Context, Sampling
from openvlharness.evaluation.grading import Grader, resources_for
from openvlharness.evaluation.judge import judge_model
from openvlharness.evaluation.selection import select
from openvlharness.evaluation.solvers import Resolved, as_given, config_for, prices_of, resolve
from openvlharness.evaluation.sources import benchmarks_of
from openvlharness.evaluation.watcher import Watcher
from openvlharness.optimizers.advice import Adviser
from openvlharness.optimizers.advisers import reflection_adviser, task_adviser
from openvlharness.optimizers.inputs import JobInputs, row_files
from openvlharness.optimizers.methods import method_named
from openvlharness.optimizers.methods.method import Method
from openvlharness.optimizers.order import Order
from openvlharness.optimizers.rollouts import Rollouts
from openvlharness.optimizers.search import Scope
from openvlharness.optimizers.splits import Splits, split_rows
from openvlharness.runtime import Runtime


@dataclass(frozen=True)
class Plan:
    order: Order
    method: Method
    scope: Scope
    splits: Splits
    rollouts: Rollouts
    resolved: Resolved
    task_model: Adviser
    reflection: Adviser
    prices: Mapping[str, Prices]
    inputs: JobInputs


async def plan_job(order: Order, runtime: Runtime, watcher: Watcher) -> Plan:
    """What can be refused without a download is refused first. No model is asked anything."""
    method, settings = method_named(order.method, order.settings), order.config.evaluation
    judging = load_judge_config(settings.judge_config)
    [benchmark] = benchmarks_of([order.dataset], settings, judging, None)
    resources = replace(resources_for(order.config, runtime), report=watcher.preparing)
    benchmark.check(resources)
    config, judge = config_for(benchmark, order.config), judge_model(judging, runtime)
    config = _as_framework(config, order.framework, benchmark.name)
    config = _with_agent(config, paired_sampling_seed=False)  # the protocol has seeds of its own
    solver = wire_solver(config, runtime)
    if benchmark.scorer:
        Grader(benchmark, resources, judge)

    chosen = settings.model_copy(update={"split": "all"})
    selected = select(benchmark, await benchmark.rows(resources), chosen)
    grader = Grader(benchmark, resources, judge)
    rows = _with_answers(benchmark, selected, settings.scorer, watcher)
    splits = await asyncio.to_thread(
        split_rows, benchmark, rows, order.split_seed, order.split_sizes
    )
    for notice in (*benchmark.notices, *splits.notices):
        watcher.notice(notice)

    context = Context()
    context.trajectory.follow(watcher.follow)
    task_model = await task_adviser(config, runtime, context)
    if _is_for_code(config, rows) and (await task_model.model.profile(context)).writes_code:
        watcher.notice("The rows have videos, so the prompts are for --strategy code")
        solver = wire_solver(config := _with_agent(config, strategy="code"), runtime)
    resolved = await resolve(config, solver, context)
    watcher.solver(solver.tools_off, resolved.fallbacks.values())
    train, validation = ([row.id for row in splits[name]] for name in ("train", "validation"))
    scope = Scope(await solver.layout(context), train, validation, order.budget, order.seed)
    if obstacle := method.obstacle(scope):
        raise ConfigError(f"{method.name} {obstacle}")
    if order.budget < (needed := method.least_useful_budget(scope)):
        small = f"{method.name} needs {needed:,} rollouts here to judge one candidate"
        watcher.solver({}, [f"The budget is small: {small}"])

    reflection, prices = await reflection_adviser(config, order.reflection, runtime, context)
    if needed and (await reflection.model.profile(context)).brief:
        tiny = f"{reflection.model.name} is too small to write prompts"
        watcher.solver({}, [f"{tiny}; name a more capable model with --reflection-model"])
    prices |= (judge.prices if judge else {}) | prices_of(config)
    own = task_model.sampling
    overrides = Sampling(own.max_tokens, enable_thinking=own.enable_thinking)
    rollouts = Rollouts(solver, benchmark, resources, grader, settings.num_proc, overrides)
    by_name = {redact_paths(model): price for model, price in prices.items()}
    used = (row for split in splits.rows.values() for row in split)
    files = await row_files(benchmark, used, resources)
    inputs = JobInputs(files, await model_versions(config, runtime))
    return Plan(
        order, method, scope, splits, rollouts, resolved, task_model, reflection, by_name, inputs
    )


def _as_framework(config: Config, framework: str | None, task: str) -> Config:
    if framework is None:
        return config
    settings = framework_settings(framework, config.team.topology or "single", task)
    own, data = f"services.models.{config.main_model}", as_given(config)
    put(data, {key.replace(MODEL, own): value for key, value in settings.items()})
    return validated(Config, data) if settings else config


def _with_agent(config: Config, **settings: object) -> Config:
    return config.model_copy(update={"agent": config.agent.model_copy(update=settings)})


def _with_answers(
    benchmark: Benchmark, rows: Sequence[Row], scorer: str | None, watcher: Watcher
) -> Sequence[Row]:
    if not isinstance(benchmark, OwnData) or (scorer or "auto") not in NAMES:
        return rows
    answered = [row for row in rows if benchmark.gold(row)]
    if missing := len(rows) - len(answered):
        watcher.notice(f"Leaving out {counted(missing, 'row')} with no answer")
    return answered


def _is_for_code(config: Config, rows: Sequence[Row]) -> bool:
    """A prompt belongs to one strategy, so the choice cannot be left to each question."""
    return config.agent.strategy is None and any(filled(row, VIDEO_COLUMNS) for row in rows)
