"""A job's selection and test phases, which evaluate bundles on whole splits with paired seeds."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from openvlharness.base.concurrency import run_concurrently
from openvlharness.base.errors import OvlError
from openvlharness.base.files import Journal
from openvlharness.base.text import Json, json_hash, pluralize, to_json
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.tables import row_digest
from openvlharness.evaluation.dataset_runner import MAX_CONSECUTIVE_OUTAGES
from openvlharness.optimizers.budget import JobPhase, JobStatus, UsageTracker, merge_usage
from openvlharness.optimizers.folder import JobFolder, read_evaluation
from openvlharness.optimizers.plan import JobPlan
from openvlharness.optimizers.protocol import INFRASTRUCTURE_FALLBACK, INVALID_BUNDLE_FALLBACK
from openvlharness.optimizers.records import (
    PromptBundle,
    RolloutRecord,
    mean_score,
    read_record,
    rollout_warnings,
)
from openvlharness.optimizers.rollouts import EVALUATION_SAMPLING, NothingAnsweredError, paired_seed
from openvlharness.optimizers.sealed import (
    SealedJob,
    SealedSearch,
    SealedSelection,
    SealedTest,
    SelectionDecision,
    write_sealed,
)

PHASE_BY_SPLIT: dict[str, tuple[JobPhase, str]] = {
    "validation": ("validate", "Validating"),
    "test": ("test", "Testing"),
}


@dataclass(frozen=True)
class SplitEvaluation:
    """One bundle's rollouts on every row of a split, in row order."""

    id: str
    records: Sequence[RolloutRecord]
    usage: Json

    @property
    def unusable(self) -> list[RolloutRecord]:
        return [record for record in self.records if not record.usable]

    @property
    def scores(self) -> list[float | None]:
        return [record.score if record.usable else None for record in self.records]

    @property
    def mean(self) -> float | None:
        """The mean score, or None if any rollout is unusable."""
        return None if self.unusable else mean_score(self.records)


@dataclass(frozen=True)
class SplitEvaluator:
    """Evaluates bundles on the validation or test split, reusing stored evaluations."""

    plan: JobPlan
    job: SealedJob
    folder: JobFolder
    status: JobStatus

    def select(self, search: SealedSearch) -> SealedSelection:
        """Deploy the incumbent only if it beats the seed on the validation rows."""
        seed, incumbent = self.plan.scope.seed_bundle, search.incumbent_bundle
        reason = None
        if search.failure_kind:
            reason = INFRASTRUCTURE_FALLBACK
        elif not incumbent.can_replace(seed):
            reason = INVALID_BUNDLE_FALLBACK
        # After an outage, bypass the shared cache, so that the job stops if the outage continues.
        baseline, challenger = self._evaluate_pair(
            "validation", seed if reason else incumbent, shared=reason != INFRASTRUCTURE_FALLBACK
        )
        unusable = [*baseline.unusable, *challenger.unusable]
        if unusable and not self.plan.spec.accept_unusable:
            raise OvlError(_unscored_message(unusable, len(baseline.records)))
        before, after = baseline.mean, None if reason else challenger.mean
        reason = reason or fallback_reason(baseline.records, challenger.records)
        decision = SelectionDecision(
            cell_id=self.job.cell_id,
            seed_bundle=seed,
            incumbent_bundle=incumbent,
            deployed_bundle=seed if reason else incumbent,
            selected_candidate=reason is None,
            fallback_reason=reason,
            baseline_validation_score=before,
            incumbent_validation_score=after,
            validation_delta=None if before is None or after is None else after - before,
        )
        return SealedSelection(
            **dict(decision),
            selection_id=json_hash(decision.model_dump()),
            optimization_envelope_sha256=search.sha256,
            **_evaluation_references([baseline, challenger]),
        )

    def test(self, selection: SealedSelection) -> SealedTest:
        """Evaluate the seed and the deployed bundle on the test rows."""
        baseline, deployed = self._evaluate_pair("test", selection.deployed_bundle)
        unusable = [*baseline.unusable, *deployed.unusable]
        before, after = baseline.mean, deployed.mean
        return SealedTest(
            cell_id=self.job.cell_id,
            selection_id=selection.selection_id,
            example_ids=[record.example_id for record in baseline.records],
            baseline_scores=baseline.scores,
            baseline_status=[record.status for record in baseline.records],
            baseline_mean=before,
            deployed_scores=deployed.scores,
            deployed_status=[record.status for record in deployed.records],
            deployed_mean=after,
            delta_pp=None if before is None or after is None else 100 * (after - before),
            valid_for_aggregation=not unusable,
            error=unusable[0].error if unusable else None,
            warnings=rollout_warnings(deployed.records, f"{len(deployed.records):,} test rows"),
            **_evaluation_references([baseline, deployed]),
        )

    def _evaluate_pair(
        self, split: str, other: PromptBundle, *, shared: bool = True
    ) -> tuple[SplitEvaluation, SplitEvaluation]:
        """Evaluate the seed and another bundle on a split. An equal bundle is not run again."""
        baseline = self._evaluate(seed := self.plan.scope.seed_bundle, split, shared)
        return baseline, baseline if other == seed else self._evaluate(other, split, shared)

    def _evaluate(self, bundle: PromptBundle, split: str, shared: bool) -> SplitEvaluation:
        """Load a bundle's evaluation on a split, or run the rows that it still lacks.

        A complete evaluation is sealed in the job's folder and, if `shared`, in the cache that jobs
        share. An incomplete one stays in a journal.
        """
        rows, runner = self.plan.splits[split], self.plan.runner
        is_seed = bundle == self.plan.scope.seed_bundle
        identity = {
            "condition_id": self.job.condition_id,
            "split": split,
            "optimizer_seed": self.job.optimizer_seed,
            "bundle_sha256": bundle.sha256,
            "example_ids": [row.id for row in rows],
            "examples_sha256": json_hash([row_digest(row) for row in rows]),
        }
        if self.job.inputs_id:
            identity["inputs_id"] = self.job.inputs_id
        id = json_hash(identity)
        own, cache = self.folder.evaluation_folder, self.plan.spec.evaluation_cache
        paths = [folder / f"{id}.json" for folder in (own, cache if shared else None) if folder]
        journal, runtime = Journal(own / f"{id}.partial.jsonl"), runner.resources.runtime
        if found := next(filter(Path.exists, paths), None):
            stored = read_evaluation(found)
            records, usage = list(map(read_record, stored["records"])), stored["usage"]
        else:
            tracker = UsageTracker(self.plan.prices)
            phase, verb = PHASE_BY_SPLIT[split]
            title = f"{verb} the {'seed' if is_seed else 'candidate'}"
            self.status.begin(phase, title, len(rows), tracker)
            records = runtime.run(self._run_missing_rows(bundle, split, journal))
            usage = tracker.as_json()
        rescored = [runtime.run(runner.rescore(*pair)) for pair in zip(records, rows, strict=True)]
        evaluation = SplitEvaluation(id, rescored, usage)
        if is_seed and not any(record.reached_model for record in evaluation.records):
            journal.path.unlink(missing_ok=True)  # the setup is wrong: this is no baseline
            raise NothingAnsweredError(evaluation.records[0])
        if not evaluation.unusable:
            content = {"identity": identity, "records": evaluation.records, "usage": usage}
            for path in (path for path in paths if rescored != records or not path.exists()):
                write_sealed(path, "evaluation", content)
            journal.path.unlink(missing_ok=True)
        return evaluation

    async def _run_missing_rows(
        self, bundle: PromptBundle, split: str, journal: Journal
    ) -> list[RolloutRecord]:
        """Run the rows that have no usable rollout in the journal, until outages stop the work."""
        rows, runner = self.plan.splits[split], self.plan.runner
        records: dict[str, RolloutRecord] = {}
        outages: list[RolloutRecord] = []

        def count(record: RolloutRecord) -> None:
            records[record.example_id] = record
            self.status.count(record)

        def save(record: RolloutRecord) -> None:
            journal.append(to_json(record), durable=False)
            count(record)

        def pending() -> Iterator[Row]:
            # Rows that failed before come last, so that they do not block the others.
            for row in sorted(rows, key=lambda row: row.id in records):
                is_done = row.id in records and records[row.id].usable
                if not is_done and len(outages) < MAX_CONSECUTIVE_OUTAGES:
                    yield row

        async def run(row: Row) -> None:
            seed = paired_seed(self.job.condition_id, self.job.optimizer_seed, split, row.id)
            record = await runner.run(bundle, row, seed, EVALUATION_SAMPLING, save)
            outages[:] = [] if record.usable else [*outages, record]

        try:
            for _, line in journal.lines():
                count(read_record(line))
            await run_concurrently(pending(), run, runner.concurrency)
        finally:
            journal.close()
        cause = outages[-1].error if outages else None
        return [
            records.get(row.id) or RolloutRecord(row.id, "infrastructure_failure", 0.0, error=cause)
            for row in rows
        ]


def fallback_reason(
    baseline: Sequence[RolloutRecord], incumbent: Sequence[RolloutRecord]
) -> str | None:
    """Compare validation rollouts, and return the reason to keep the seed prompts.

    None means that the incumbent is strictly better, and is deployed.
    """
    if problem := _invalid_reason(baseline) or _invalid_reason(incumbent):
        return problem
    if {record.example_id for record in baseline} != {record.example_id for record in incumbent}:
        return "unpaired_validation_ids"
    gain = math.fsum([*(r.score for r in incumbent), *(-r.score for r in baseline)])
    if abs(gain) < 1e-9:  # 0.1 + 0.2 against 0.3 is a tie
        return "validation_tie"
    return None if gain > 0 else "validation_regression"


def _invalid_reason(records: Sequence[RolloutRecord]) -> str | None:
    seen: set[str] = set()
    for record in records:
        if (id := record.example_id) in seen:
            return f"duplicate_example:{id}"
        if not record.usable:
            return f"invalid_record:{id}:{record.status}"
        if not 0 <= record.score <= 1:
            return f"score_out_of_range:{id}"
        seen.add(id)
    return None if records else "empty_validation"


def _unscored_message(unusable: Sequence[RolloutRecord], rows: int) -> str:
    failed, cause = len({record.example_id for record in unusable}), unusable[0].error
    if failed == rows:
        return f"no rollout can be scored: {cause}"
    return (
        f"{pluralize(failed, 'validation row')} could not be scored ({cause}); run the same "
        "command again, or add --accept-unusable to keep the seed"
    )


def _evaluation_references(evaluations: Sequence[SplitEvaluation]) -> Json:
    """The `evaluation_ids` and `usage` fields of a phase that ran these evaluations."""
    distinct = {evaluation.id: evaluation for evaluation in evaluations}.values()
    return {
        "evaluation_ids": [evaluation.id for evaluation in distinct if not evaluation.unusable],
        "usage": merge_usage(evaluation.usage for evaluation in distinct),
    }
