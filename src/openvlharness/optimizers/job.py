"""Running a job's three phases: search, selection on the validation rows, and the test."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass

from openvlharness.base.errors import InputError, OvlError, UnavailableError
from openvlharness.base.files import check_writable
from openvlharness.base.redact import redact_locations
from openvlharness.base.text import Json, json_hash, one_line, pluralize
from openvlharness.config.documents import write_prompts
from openvlharness.evaluation.identity import describe_differences
from openvlharness.evaluation.run_folder import lock_folder
from openvlharness.evaluation.runner import EvalCallbacks
from openvlharness.optimizers.budget import (
    JobStatus,
    ProtocolViolationError,
    RolloutBudget,
    UsageTracker,
    merge_usage,
)
from openvlharness.optimizers.folder import JobFolder, build_job_result, write_sealed
from openvlharness.optimizers.plan import JobPlan, job_identity, job_manifest, plan_job
from openvlharness.optimizers.records import PromptBundle, RolloutRecord, mean_score
from openvlharness.optimizers.reflection import ReflectionClient, ReflectionError, ReflectionModel
from openvlharness.optimizers.report import write_job_page
from openvlharness.optimizers.rollouts import (
    NothingAnsweredError,
    ReplayCache,
    RequestSeeds,
    RolloutScheduler,
    UnusableRolloutError,
)
from openvlharness.optimizers.search import RolloutWarnings, Search, SearchLog
from openvlharness.optimizers.spec import JobSpec
from openvlharness.optimizers.validation import (
    INFRASTRUCTURE_FALLBACK,
    INVALID_BUNDLE_FALLBACK,
    SplitEvaluation,
    SplitEvaluator,
    fallback_reason,
)
from openvlharness.runtime import Runtime

INFRASTRUCTURE_INVALID = "infrastructure_invalid"
FAILURE_KINDS: dict[type[Exception], str] = {
    UnusableRolloutError: INFRASTRUCTURE_INVALID,
    ReflectionError: "reflection_failure",
    ProtocolViolationError: "contract_failure",
    Exception: "program_failure",
}


def run_search(plan: JobPlan, job: Json, folder: JobFolder, status: JobStatus) -> Json:
    """The content of `optimization.json`. Any failure but an unusable rollout is raised too."""
    scope, started = plan.scope, time.monotonic()
    ledger, bill = RolloutBudget(scope.budget), UsageTracker(plan.prices)
    seeds = RequestSeeds(scope.seed, job["cell_id"])
    status.begin("optimize", f"Searching with {plan.method.name}", scope.budget, bill)
    stop_reason, failure = None, None
    with ExitStack() as opened:

        def memo(name: str) -> ReplayCache:
            return opened.enter_context(
                closing(ReplayCache(folder.search_folder / f"{name}.jsonl"))
            )

        def counsel(adviser: ReflectionModel, name: str) -> ReflectionClient:
            return ReflectionClient(adviser, memo(name), seeds, bill, plan.runner.concurrency)

        logbook = SearchLog(folder.search_folder, scope.seed_bundle, scope.validation, status)
        opened.enter_context(closing(logbook))
        attempts = RolloutScheduler(plan.runner, ledger, memo("attempts"), status)
        reflection = counsel(plan.reflection, "reflections")
        rows = {row.id: row for name in ("train", "validation") for row in plan.splits[name]}
        task_model = counsel(plan.task_model, "probes")
        search = Search(
            scope, rows, plan.runner, ledger, seeds, attempts, reflection, task_model, logbook
        )
        try:
            stop_reason = plan.method.run(search)
        except (InputError, NothingAnsweredError, UnavailableError, OSError):
            raise  # the set-up's fault, and no outcome of the search
        except Exception as error:
            failure = error

    result = {"method": plan.method.name, "stop_reason": stop_reason, "steps": logbook.notes}
    write_sealed(folder.search_folder / "optimizer_result.json", "optimizer_result", result)
    kind = failure and next(name for of, name in FAILURE_KINDS.items() if isinstance(failure, of))
    outcome = {
        "cell_id": job["cell_id"],
        "status": "failed" if failure else "completed",
        "failure_kind": kind,
        "error": failure and one_line(redact_locations(str(failure) or repr(failure)), 600),
        "stop_reason": stop_reason,
        "budget": ledger.snapshot(),
        "usage": bill.as_json(),
        "elapsed_seconds": round(time.monotonic() - started, 3),
        "seed_bundle": scope.seed_bundle.as_json(),
        "incumbent_bundle": logbook.best.as_json(),
        "training_ids": scope.train,
        "validation_ids": scope.validation,
        "warnings": _search_warnings(logbook, reflection, ledger),
        "files": folder.search_file_hashes(),
    }
    sealed = folder.write("optimization", outcome)
    if failure and kind != INFRASTRUCTURE_INVALID:
        raise failure
    return sealed


def _search_warnings(
    logbook: SearchLog, reflection: ReflectionClient, ledger: RolloutBudget
) -> list[str]:
    warnings = [
        *logbook.warnings,
        *logbook.rollout_warnings.warnings(f"{ledger.charged:,} rollouts"),
    ]
    if reflection.empty_replies:
        lost = f"{reflection.empty_replies:,} of {reflection.calls:,}"
        warnings.append(f"Reflection gave no usable reply to {lost} requests")
    return warnings + [f"Reflection: {note}" for note in list(reflection.notes)[:3]]


def run_job(
    spec: JobSpec,
    runtime: Runtime,
    callbacks: EvalCallbacks | None = None,
    on_status: Callable[[JobStatus], object] = lambda _: None,
) -> None:
    """Start the job in `order.out`, or go on with it. It blocks. `job_view` has the outcome."""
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
        status = JobStatus(folder.status_file, on_status, usage=UsageTracker(plan.prices))
        job = _JobRunner(plan, _ensure_manifest(plan, folder), folder, status)
        try:
            job.run()
            folder.status_file.unlink(missing_ok=True)
        except BaseException as error:
            status.error = one_line(redact_locations(str(error)), 600) or "it was interrupted"
            status.publish(force=True)
            with suppress(OSError, OvlError):
                write_job_page(folder)
            raise
        write_job_page(folder)


def _ensure_manifest(plan: JobPlan, folder: JobFolder) -> Json:
    """A job keeps the ids that it began with, whatever a later release would make them."""
    wanted = job_manifest(plan)
    if (stored := folder.read("job")) is not None:
        changed = describe_differences(
            job_identity(stored), job_identity(wanted)
        ) or plan.inputs.changes(folder)
        if not changed:
            plan.inputs.record(folder)
            return stored
        if folder.has_model_output():
            raise InputError(f"{folder.file('job')} is another job ({changed}); choose a new --out")
        folder.clear()  # it never got going, as with a wrong model name, which has now been mended
    plan.inputs.record(folder, replace=True)
    return folder.write("job", wanted)


@dataclass(frozen=True)
class _JobRunner:
    plan: JobPlan
    manifest: Json
    folder: JobFolder
    status: JobStatus

    def run(self) -> None:
        phase, folder = self.plan.spec.phase, self.folder
        optimization, selection = folder.read("optimization"), folder.read("selection")
        if selection is None and not _search_is_final(optimization, phase):
            if phase == "validate":
                raise InputError(f"the search in {folder.path} has failed; resume it first")
            folder.file("optimization").unlink(missing_ok=True)
            optimization = run_search(self.plan, self.manifest, folder, self.status)
        if phase == "optimize":
            return
        assert optimization is not None
        selection = selection or self._select(optimization)
        if not folder.prompts_file.exists():
            self._write_prompts(selection)
        if phase == "validate":
            return
        if not ((test := folder.read("test")) and test["valid_for_aggregation"]):
            folder.file("result").unlink(missing_ok=True)
            test = self._test(selection)
        if not folder.file("result").exists():
            folder.write("result", build_job_result(self.manifest, optimization, selection, test))

    def _select(self, optimization: Json) -> Json:
        seed, incumbent = self.plan.scope.seed_bundle, _stored_bundle(optimization, "incumbent")
        reason = INFRASTRUCTURE_FALLBACK if optimization["failure_kind"] else None
        reason = reason or (None if incumbent.can_replace(seed) else INVALID_BUNDLE_FALLBACK)
        # After an outage the seed is really run, so that the job stops here if that goes on.
        rival, shared = seed if reason else incumbent, reason != INFRASTRUCTURE_FALLBACK
        baseline, challenger = self._evaluate_pair("validation", rival, shared=shared)
        unusable = [*baseline.unusable, *challenger.unusable]
        if unusable and not self.plan.spec.accept_unusable:
            raise OvlError(_unscored_message(unusable, len(baseline.records)))
        before = None if baseline.unusable else mean_score(baseline.records)
        after = None if reason or challenger.unusable else mean_score(challenger.records)
        reason = reason or fallback_reason(baseline.records, challenger.records)
        decision = {
            "cell_id": self.manifest["cell_id"],
            "seed_bundle": seed.as_json(),
            "incumbent_bundle": incumbent.as_json(),
            "deployed_bundle": (seed if reason else incumbent).as_json(),
            "selected_candidate": reason is None,
            "fallback_reason": reason,
            "baseline_validation_score": before,
            "incumbent_validation_score": after,
            "validation_delta": None if before is None or after is None else after - before,
            "test_exposed": False,
        }
        seal = {"optimization_envelope_sha256": optimization["sha256"]}
        decision |= {"selection_id": json_hash(decision), **seal}
        return self.folder.write(
            "selection", decision | _evaluation_references([baseline, challenger])
        )

    def _test(self, selection: Json) -> Json:
        baseline, deployed = self._evaluate_pair("test", _stored_bundle(selection, "deployed"))
        unusable, troubles = [*baseline.unusable, *deployed.unusable], RolloutWarnings()
        test: Json = {
            "cell_id": self.manifest["cell_id"],
            "selection_id": selection["selection_id"],
            "example_ids": [record.example_id for record in baseline.records],
        }
        for side, evaluation in (("baseline", baseline), ("deployed", deployed)):
            records = evaluation.records
            test[f"{side}_scores"] = [r.score if r.usable else None for r in records]
            test[f"{side}_status"] = [record.status for record in records]
            test[f"{side}_mean"] = None if evaluation.unusable else mean_score(records)
        for record in deployed.records:
            troubles.add(record)
        test |= {
            "delta_pp": None if unusable else 100 * (test["deployed_mean"] - test["baseline_mean"]),
            "valid_for_aggregation": not unusable,
            "error": unusable[0].error if unusable else None,
            "warnings": troubles.warnings(f"{len(deployed.records):,} test rows"),
        }
        return self.folder.write("test", test | _evaluation_references([baseline, deployed]))

    def _evaluate_pair(
        self, split: str, other: PromptBundle, *, shared: bool = True
    ) -> tuple[SplitEvaluation, SplitEvaluation]:
        """The seed's evaluation and the other's. If they are one bundle, one serves both sides."""
        plan, seed = self.plan, self.plan.scope.seed_bundle
        evaluator = SplitEvaluator(
            plan.runner,
            self.manifest["condition_id"],
            plan.spec.seed,
            self.folder.evaluation_folder,
            self.status,
            plan.spec.evaluation_cache if shared else None,
            self.manifest.get("inputs_id"),
        )
        baseline = evaluator.evaluate(seed, split, plan.splits[split], is_seed=True)
        if other.sha256 == seed.sha256:
            return baseline, baseline
        return baseline, evaluator.evaluate(other, split, plan.splits[split], is_seed=False)

    def _write_prompts(self, selection: Json) -> None:
        about = {key: self.manifest[key] for key in ("method", "cell", "cell_id")}
        about |= {key: selection[key] for key in ("selected_candidate", "fallback_reason")}
        write_prompts(self.folder.prompts_file, selection["deployed_bundle"]["roles"], about)


def _unscored_message(unusable: Sequence[RolloutRecord], rows: int) -> str:
    failed, cause = len({record.example_id for record in unusable}), unusable[0].error
    if failed == rows:
        return f"no rollout can be scored: {cause}"
    return (
        f"{pluralize(failed, 'validation row')} could not be scored ({cause}); run the same command "
        "again, or add --accept-unusable to keep the seed"
    )


def _search_is_final(optimization: Json | None, phase: str) -> bool:
    """A failed search is taken up again, unless the user asks to go on to validation."""
    final = (None, INFRASTRUCTURE_INVALID) if phase == "validate" else (None,)
    return optimization is not None and optimization["failure_kind"] in final


def _stored_bundle(sealed: Json, which: str) -> PromptBundle:
    return PromptBundle.from_json(sealed[f"{which}_bundle"])


def _evaluation_references(evaluations: Sequence[SplitEvaluation]) -> Json:
    distinct = {evaluation.id: evaluation for evaluation in evaluations}.values()
    return {
        "evaluation_ids": [evaluation.id for evaluation in distinct if not evaluation.unusable],
        "usage": merge_usage(evaluation.usage for evaluation in distinct),
    }
