"""What identifies a job, as `job.json` holds it, and how it departs from the published protocol."""

from __future__ import annotations

from collections.abc import Iterator

from openvlharness.base.json_text import json_hash
from openvlharness.base.redact import redact_paths, redact_settings
from openvlharness.base.text import Json
from openvlharness.benchmarks.text.task import Task
from openvlharness.config.promptbench import MODELS
from openvlharness.evaluation.solvers import essence
from openvlharness.optimizers.order import PUBLISHED_BUDGET, SEEDS
from openvlharness.optimizers.plan import Plan
from openvlharness.optimizers.rollouts import EVALUATING, SEARCHING

PROTOCOL_ID = "mas-promptbench"
REFLECTION_MODEL = "Qwen/Qwen3.5-122B-A10B-FP8"
TEAM_SIZES = (2, 4, 8, 10)

WITH_SINGLE_AGENTS = ("gepa", "mipro", "identity")
# What a job that resumes must have in common with the one that began.
IDENTITY = (
    *("method", "method_settings", "cell", "optimizer_seed", "budget", "reflection_model"),
    *("split_sizes", "runtime", "scorer"),
)


def charter(plan: Plan) -> Json:
    order, cell, seed_bundle = plan.order, _cell(plan), plan.scope.seed_bundle
    runtime, scorer, split_hash = _runtime(plan), _scorer(plan), plan.splits.sha256
    reflection_model = redact_paths(plan.reflection.model.name)
    protocol_hash = json_hash([PROTOCOL_ID, SEARCHING.given(), EVALUATING.given()])
    job = [order.method, cell, reflection_model, order.seed, split_hash, order.budget]
    condition = {
        "cell": cell,
        "seed_bundle_sha256": seed_bundle.sha256,
        "decoding": EVALUATING.given(),
        "runtime_id": json_hash(runtime),
        "scorer_id": json_hash(scorer),
        "split_sha256": split_hash,
    }
    deviations = list(_deviations(plan, cell, reflection_model))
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


def identity(job: Json) -> Json:
    """All that its two ids are made from, so that a difference can be named."""
    rows, prompts = job["condition"]["split_sha256"][:12], job["seed_bundle"]["roles"]
    return {key: job[key] for key in IDENTITY} | {"the hash of the rows": rows, "prompts": prompts}


def _cell(plan: Plan) -> Json:
    layout, team = plan.scope.layout, plan.rollouts.solver.recipe.config.team
    return {
        "task": plan.rollouts.benchmark.name,
        "topology": layout.topology,
        "framework": plan.order.framework or "langgraph",
        "communication": team.communication,
        "team_size": len(layout.members),
        "task_model": redact_paths(plan.resolved.model),
    }


def _runtime(plan: Plan) -> Json:
    benchmark, configuration = plan.rollouts.benchmark, essence(plan.rollouts.solver.recipe.config)
    configuration.get("team", {}).pop("prompts", None)  # they are the seed bundle
    runtime = {
        "configuration": configuration,
        "settings": benchmark.settings.model_dump(mode="json", exclude_defaults=True),
        "asking": benchmark.identity,
        "fallbacks": sorted(plan.resolved.fallbacks),
    }
    return dict(redact_paths(redact_settings(runtime)))


def _scorer(plan: Plan) -> Json:
    scorer, judge = plan.rollouts.grader.scorer, plan.rollouts.grader.judge
    about = {"metric": scorer.metric, "rule": scorer.identity, "judge": judge and judge.name}
    return dict(redact_paths(about | {"name": plan.order.config.evaluation.scorer}))


def _deviations(plan: Plan, cell: Json, reflection_model: str) -> Iterator[str]:
    order, is_single = plan.order, cell["topology"] == "single"
    if order.budget != PUBLISHED_BUDGET:
        yield f"the budget is not {PUBLISHED_BUDGET}"
    if reflection_model != REFLECTION_MODEL:
        yield f"the reflection model is not {REFLECTION_MODEL}"
    if cell["task_model"] not in MODELS.values():
        yield "the task model is not one of the two published ones"
    if not isinstance(plan.rollouts.benchmark, Task):
        yield "the data set is not one of the nine published tasks"
    elif not plan.splits.fixed:
        yield "the splits are not the published ones"
    if is_single and order.method not in WITH_SINGLE_AGENTS:
        yield f"{order.method} was published for teams only"
    if not is_single and cell["team_size"] not in TEAM_SIZES:
        yield "the team size is not 2, 4, 8 or 10"
    if order.seed not in SEEDS:
        yield "the seed is not 0, 1 or 2"
    if plan.method.changed_settings:
        yield "the method's settings are changed"
    if order.config.team.prompts or plan.rollouts.overrides.enable_thinking:
        yield "the seed prompts or the decoding are changed"
