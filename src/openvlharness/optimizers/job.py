"""A job's three phases: search, choose on the validation rows, and only then test."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from openvlharness.base.errors import InputError, OvlError
from openvlharness.base.files import check_writable
from openvlharness.base.json_text import json_hash
from openvlharness.base.redact import redact_locations
from openvlharness.base.text import Json, counted, one_line
from openvlharness.config.prompts import write_prompts
from openvlharness.evaluation.identity import differences
from openvlharness.evaluation.runs import locked
from openvlharness.evaluation.watcher import Watcher
from openvlharness.optimizers.bill import Bill, merged
from openvlharness.optimizers.bundle import Bundle
from openvlharness.optimizers.charter import charter, identity
from openvlharness.optimizers.evaluations import Evaluation, Evaluator
from openvlharness.optimizers.folder import JobFolder
from openvlharness.optimizers.logbook import Troubles
from openvlharness.optimizers.order import Order
from openvlharness.optimizers.page import write_page
from openvlharness.optimizers.plan import Plan, plan_job
from openvlharness.optimizers.records import Record, mean_score
from openvlharness.optimizers.result import result_of
from openvlharness.optimizers.searching import INFRASTRUCTURE_INVALID, run_search
from openvlharness.optimizers.selection import INFRASTRUCTURE, INVALID_BUNDLE, fallback_reason
from openvlharness.optimizers.status import Status
from openvlharness.runtime import Runtime


def run_job(
    order: Order,
    runtime: Runtime,
    watcher: Watcher | None = None,
    watch: Callable[[Status], object] = lambda _: None,
) -> None:
    """Start the job in `order.out`, or go on with it. It blocks. `job_view` has the outcome."""
    folder = JobFolder(order.out)
    check_writable(folder.file("job"))
    if order.evaluation_cache:
        check_writable(order.evaluation_cache / "evaluation.json")
    folder.check_unused()
    folder.verify()
    needed = {"validate": "optimization", "test": "selection"}.get(order.phase)
    if needed and not folder.file(needed).exists():
        raise InputError(f"{folder.file(needed)} is missing; run the phases in order, or all")
    plan = runtime.run(plan_job(order, runtime, watcher or Watcher()))
    with locked(folder.path):
        folder.make_private()
        status = Status(folder.status, watch, bill=Bill(plan.prices))
        job = _Job(plan, _chartered(plan, folder), folder, status)
        try:
            job.run()
            folder.status.unlink(missing_ok=True)
        except BaseException as error:
            status.error = one_line(redact_locations(str(error)), 600) or "it was interrupted"
            status.publish(now=True)
            with suppress(OSError, OvlError):
                write_page(folder)
            raise
        write_page(folder)


def _chartered(plan: Plan, folder: JobFolder) -> Json:
    """A job keeps the ids that it began with, whatever a later release would make them."""
    wanted = charter(plan)
    if (stored := folder.read("job")) is not None:
        changed = differences(identity(stored), identity(wanted)) or plan.inputs.changes(folder)
        if not changed:
            plan.inputs.record(folder)
            return stored
        if folder.holds_work():
            raise InputError(f"{folder.file('job')} is another job ({changed}); choose a new --out")
        folder.clear()  # it never got going, as with a wrong model name, which has now been mended
    plan.inputs.record(folder, replace=True)
    return folder.write("job", wanted)


@dataclass(frozen=True)
class _Job:
    plan: Plan
    job: Json
    folder: JobFolder
    status: Status

    def run(self) -> None:
        phase, folder = self.plan.order.phase, self.folder
        optimization, selection = folder.read("optimization"), folder.read("selection")
        if selection is None and not _is_settled(optimization, phase):
            if phase == "validate":
                raise InputError(f"the search in {folder.path} has failed; resume it first")
            folder.file("optimization").unlink(missing_ok=True)
            optimization = run_search(self.plan, self.job, folder, self.status)
        if phase == "optimize":
            return
        assert optimization is not None
        selection = selection or self._select(optimization)
        if not folder.prompts.exists():
            self._write_prompts(selection)
        if phase == "validate":
            return
        if not ((test := folder.read("test")) and test["valid_for_aggregation"]):
            folder.file("result").unlink(missing_ok=True)
            test = self._test(selection)
        if not folder.file("result").exists():
            folder.write("result", result_of(self.job, optimization, selection, test))

    def _select(self, optimization: Json) -> Json:
        seed, incumbent = self.plan.scope.seed_bundle, _bundle(optimization, "incumbent")
        reason = INFRASTRUCTURE if optimization["failure_kind"] else None
        reason = reason or (None if incumbent.can_replace(seed) else INVALID_BUNDLE)
        # After an outage the seed is really run, so that the job stops here if that goes on.
        rival, shared = seed if reason else incumbent, reason != INFRASTRUCTURE
        baseline, challenger = self._compare("validation", rival, shared=shared)
        unusable = [*baseline.unusable, *challenger.unusable]
        if unusable and not self.plan.order.accept_unusable:
            raise OvlError(_unscored(unusable, len(baseline.records)))
        before = None if baseline.unusable else mean_score(baseline.records)
        after = None if reason or challenger.unusable else mean_score(challenger.records)
        reason = reason or fallback_reason(baseline.records, challenger.records)
        decision = {
            "cell_id": self.job["cell_id"],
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
        return self.folder.write("selection", decision | _sources([baseline, challenger]))

    def _test(self, selection: Json) -> Json:
        baseline, deployed = self._compare("test", _bundle(selection, "deployed"))
        unusable, troubles = [*baseline.unusable, *deployed.unusable], Troubles()
        test: Json = {
            "cell_id": self.job["cell_id"],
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
        return self.folder.write("test", test | _sources([baseline, deployed]))

    def _compare(
        self, split: str, other: Bundle, *, shared: bool = True
    ) -> tuple[Evaluation, Evaluation]:
        """The seed's evaluation and the other's. If they are one bundle, one serves both sides."""
        plan, seed = self.plan, self.plan.scope.seed_bundle
        evaluator = Evaluator(
            plan.rollouts,
            self.job["condition_id"],
            plan.order.seed,
            self.folder.evaluations,
            self.status,
            plan.order.evaluation_cache if shared else None,
            self.job.get("inputs_id"),
        )
        baseline = evaluator.evaluate(seed, split, plan.splits[split], is_seed=True)
        if other.sha256 == seed.sha256:
            return baseline, baseline
        return baseline, evaluator.evaluate(other, split, plan.splits[split], is_seed=False)

    def _write_prompts(self, selection: Json) -> None:
        about = {key: self.job[key] for key in ("method", "cell", "cell_id")}
        about |= {key: selection[key] for key in ("selected_candidate", "fallback_reason")}
        write_prompts(self.folder.prompts, selection["deployed_bundle"]["roles"], about)


def _unscored(unusable: Sequence[Record], rows: int) -> str:
    failed, cause = len({record.example_id for record in unusable}), unusable[0].error
    if failed == rows:
        return f"no rollout can be scored: {cause}"
    return (
        f"{counted(failed, 'validation row')} could not be scored ({cause}); run the same command "
        "again, or add --accept-unusable to keep the seed"
    )


def _is_settled(optimization: Json | None, phase: str) -> bool:
    """A failed search is taken up again, unless the user asks to go on to validation."""
    final = (None, INFRASTRUCTURE_INVALID) if phase == "validate" else (None,)
    return optimization is not None and optimization["failure_kind"] in final


def _bundle(sealed: Json, which: str) -> Bundle:
    return Bundle.from_json(sealed[f"{which}_bundle"])


def _sources(evaluations: Sequence[Evaluation]) -> Json:
    distinct = {evaluation.id: evaluation for evaluation in evaluations}.values()
    return {
        "evaluation_ids": [evaluation.id for evaluation in distinct if not evaluation.unusable],
        "usage": merged(evaluation.usage for evaluation in distinct),
    }
