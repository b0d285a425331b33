"""Running an optimizer job's three phases: the search, the selection on the validation rows, and
the test.

Each phase ends by writing a sealed file, and a resumed job skips the phases that have one.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from openvlharness.base.errors import InputError, OvlError, UnavailableError
from openvlharness.base.files import check_writable, write_atomically
from openvlharness.base.redact import redact_locations
from openvlharness.base.text import one_line, to_json
from openvlharness.config.documents import write_prompts
from openvlharness.evaluation.dataset_runner import EvalCallbacks
from openvlharness.evaluation.identity import describe_differences
from openvlharness.evaluation.run_folder import lock_folder
from openvlharness.optimizers.budget import (
    JobStatus,
    ProtocolViolationError,
    RolloutBudget,
    UsageTracker,
)
from openvlharness.optimizers.folder import JobFolder
from openvlharness.optimizers.plan import JobPlan, job_identity, job_manifest, plan_job
from openvlharness.optimizers.records import rollout_warnings
from openvlharness.optimizers.reflection import ReflectionClient, ReflectionError, ReflectionModel
from openvlharness.optimizers.report import write_job_page
from openvlharness.optimizers.rollouts import (
    NothingAnsweredError,
    ReplayCache,
    RequestSeeds,
    RolloutScheduler,
    UnusableRolloutError,
)
from openvlharness.optimizers.sealed import (
    SealedJob,
    SealedResult,
    SealedSearch,
    SealedSelection,
    SealedTest,
    write_sealed,
)
from openvlharness.optimizers.search import Search, SearchLog
from openvlharness.optimizers.spec import JobSpec
from openvlharness.optimizers.validation import SplitEvaluator
from openvlharness.runtime import Runtime

INFRASTRUCTURE_INVALID = "infrastructure_invalid"
FAILURE_KINDS: dict[type[Exception], str] = {
    UnusableRolloutError: INFRASTRUCTURE_INVALID,
    ReflectionError: "reflection_failure",
    ProtocolViolationError: "contract_failure",
    Exception: "program_failure",
}


def run_job(
    spec: JobSpec,
    runtime: Runtime,
    callbacks: EvalCallbacks | None = None,
    on_status: Callable[[JobStatus], object] = lambda _: None,
) -> None:
    """Start the optimizer job in `spec.out`, or resume it. Blocking.

    The outcome is in the job's folder, where `job_report` reads it.
    """
    folder = JobFolder(spec.out)
    check_writable(folder.file("job"))
    if spec.evaluation_cache:
        check_writable(spec.evaluation_cache / "evaluation.json")
    folder.check_unused()
    folder.verify()
    needed = {"validate": "optimization", "test": "selection"}.get(spec.phase)
    if needed and not folder.file(needed).exists():
        raise InputError(f"{folder.file(needed)} is missing; run the phases in order, or all")
    plan = runtime.run(plan_job(spec, runtime, callbacks or EvalCallbacks()))
    with lock_folder(folder.path):
        folder.make_private()
        usage = UsageTracker(plan.prices)
        if spec.solver_flags is not None:
            write_atomically(folder.flags_file, to_json(spec.solver_flags))
        status = JobStatus(path=folder.status_file, on_change=on_status, usage=usage)
        plan = _with_stored_seed(plan, folder)
        job = _ensure_manifest(plan, folder)
        try:
            _run_phases(plan, job, folder, status)
            folder.status_file.unlink(missing_ok=True)
        except BaseException as error:
            status.error = one_line(redact_locations(str(error)), 600) or "it was interrupted"
            status.publish(force=True)
            with suppress(OSError, OvlError):
                write_job_page(folder)
            raise
        write_job_page(folder)


def _with_stored_seed(plan: JobPlan, folder: JobFolder) -> JobPlan:
    """Keep the default prompts that a job started from, though this release may have others."""
    stored, layout = folder.read(SealedJob), plan.scope.layout
    if not stored or plan.spec.config.team.prompts or not folder.has_model_output():
        return plan
    prompts = {
        role: stored.seed_bundle.roles.get(role, text) for role, text in layout.prompts.items()
    }
    return replace(plan, scope=replace(plan.scope, layout=replace(layout, prompts=prompts)))


def _ensure_manifest(plan: JobPlan, folder: JobFolder) -> SealedJob:
    """Write a new job's manifest, or check that the stored manifest describes the same job.

    On a mismatch, raise if the folder holds model output; otherwise clear it and start again.
    A resumed job keeps its stored ids, even if this release would compute different ones.
    """
    manifest = job_manifest(plan)
    if stored := folder.read(SealedJob):
        changed = describe_differences(job_identity(stored), job_identity(manifest))
        if not (changed := changed or plan.inputs.changes(folder)):
            plan.inputs.record(folder)
            return stored
        if folder.has_model_output():
            raise InputError(f"{folder.file('job')} is another job ({changed}); choose a new --out")
        folder.clear()  # no work is lost: the user may have just fixed a wrong model name
    plan.inputs.record(folder, replace=True)
    return folder.write(manifest)


def _run_phases(plan: JobPlan, job: SealedJob, folder: JobFolder, status: JobStatus) -> None:
    """Run those of a job's requested phases that have no sealed file yet."""
    phase = plan.spec.phase
    search, selection = folder.read(SealedSearch), folder.read(SealedSelection)
    # A failed search is resumed, but after an outage `--phase validate` goes on with the seed.
    final_kinds = (None, INFRASTRUCTURE_INVALID) if phase == "validate" else (None,)
    if selection is None and not (search and search.failure_kind in final_kinds):
        if phase == "validate":
            raise InputError(f"the search in {folder.path} has failed; resume it first")
        folder.file("optimization").unlink(missing_ok=True)
        search = run_search(plan, job, folder, status)
    if phase == "optimize":
        return
    assert search is not None
    evaluator = SplitEvaluator(plan, job, folder, status)
    selection = selection or folder.write(evaluator.select(search))
    if not folder.prompts_file.exists():
        about = job.model_dump(include={"method", "cell", "cell_id"})
        about |= selection.model_dump(include={"selected_candidate", "fallback_reason"})
        write_prompts(folder.prompts_file, selection.deployed_bundle.roles, about)
    if phase == "validate":
        return
    if not ((test := folder.read(SealedTest)) and test.valid_for_aggregation):
        folder.file("result").unlink(missing_ok=True)
        test = folder.write(evaluator.test(selection))
    if not folder.file("result").exists():
        folder.write(SealedResult.from_phases(job, search, selection, test))


def run_search(plan: JobPlan, job: SealedJob, folder: JobFolder, status: JobStatus) -> SealedSearch:
    """Run the method's search, and seal its outcome in `optimization.json`.

    A failure is sealed too, and then raised unless its cause was an unusable rollout.
    """
    scope, started = plan.scope, time.monotonic()
    budget, usage = RolloutBudget(scope.budget), UsageTracker(plan.prices)
    seeds = RequestSeeds(scope.seed, job.cell_id)
    status.begin("optimize", f"Searching with {plan.method.name}", scope.budget, usage)
    stop_reason, failure = None, None
    with ExitStack() as stack:

        def open_cache(name: str) -> ReplayCache:
            return stack.enter_context(closing(ReplayCache(folder.search_folder / f"{name}.jsonl")))

        def open_client(model: ReflectionModel, name: str) -> ReflectionClient:
            return ReflectionClient(model, open_cache(name), seeds, usage, plan.runner.concurrency)

        log = SearchLog(folder.search_folder, scope.seed_bundle, scope.validation, status)
        stack.enter_context(closing(log))
        reflection = open_client(plan.reflection, "reflections")
        search = Search(
            scope=scope,
            rows={row.id: row for name in ("train", "validation") for row in plan.splits[name]},
            seeds=seeds,
            scheduler=RolloutScheduler(plan.runner, budget, open_cache("attempts"), status),
            reflection=reflection,
            task_model=open_client(plan.task_model, "probes"),
            log=log,
        )
        try:
            stop_reason = plan.method.run(search)
        except (InputError, NothingAnsweredError, UnavailableError, OSError):
            raise  # a problem with the setup is not an outcome of the search
        except Exception as error:
            failure = error

    result = {"method": plan.method.name, "stop_reason": stop_reason, "steps": log.notes}
    write_sealed(folder.search_folder / "optimizer_result.json", "optimizer_result", result)
    failure_kind = message = None
    if failure:
        failure_kind = next(name for cls, name in FAILURE_KINDS.items() if isinstance(failure, cls))
        message = one_line(redact_locations(str(failure) or repr(failure)), 600)
    problems = rollout_warnings(log.records, f"{budget.charged:,} rollouts")
    outcome = folder.write(
        SealedSearch(
            cell_id=job.cell_id,
            status="failed" if failure else "completed",
            failure_kind=failure_kind,
            error=message,
            stop_reason=stop_reason,
            budget=budget.snapshot(),
            usage=usage.as_json(),
            elapsed_seconds=round(time.monotonic() - started, 3),
            seed_bundle=scope.seed_bundle,
            incumbent_bundle=log.best,
            training_ids=list(scope.train),
            validation_ids=list(scope.validation),
            warnings=[*log.warnings, *problems, *reflection.warnings()],
            files=folder.search_file_hashes(),
        )
    )
    if failure and failure_kind != INFRASTRUCTURE_INVALID:
        raise failure
    return outcome
