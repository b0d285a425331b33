"""Evaluating a bundle on a whole split with paired seeds, and deciding whether it replaces the seed
prompts.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from openvlharness.base.concurrency import run_concurrently
from openvlharness.base.files import Journal
from openvlharness.base.text import Json, json_hash, to_json
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.tables import row_digest
from openvlharness.evaluation.dataset_runner import MAX_CONSECUTIVE_OUTAGES
from openvlharness.optimizers.budget import JobPhase, JobStatus, UsageTracker
from openvlharness.optimizers.folder import read_evaluation
from openvlharness.optimizers.records import PromptBundle, RolloutRecord, mean_score, read_record
from openvlharness.optimizers.rollouts import (
    EVALUATION_SAMPLING,
    NothingAnsweredError,
    RolloutRunner,
    paired_seed,
)
from openvlharness.optimizers.sealed import SealedJob, write_sealed

INFRASTRUCTURE_FALLBACK = "infrastructure_invalid_optimization"
INVALID_BUNDLE_FALLBACK = "invalid_incumbent_bundle"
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


@dataclass(frozen=True, kw_only=True)
class SplitEvaluator:
    """Evaluates bundles on the validation or test split, reusing stored evaluations."""

    runner: RolloutRunner
    job: SealedJob
    folder: Path
    """Where complete evaluations are sealed, and incomplete ones are journaled."""
    status: JobStatus
    cache: Path | None = None
    """A second folder for complete evaluations, shared with other jobs."""

    def evaluate(
        self, bundle: PromptBundle, split: str, rows: Sequence[Row], *, is_seed: bool
    ) -> SplitEvaluation:
        """Load a bundle's evaluation on a split, or run the rows that it still lacks."""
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
        paths = [folder / f"{id}.json" for folder in (self.folder, self.cache) if folder]
        journal = Journal(self.folder / f"{id}.partial.jsonl")
        runtime = self.runner.resources.runtime
        if found := next(filter(Path.exists, paths), None):
            stored = read_evaluation(found)
            records, usage = list(map(read_record, stored["records"])), stored["usage"]
        else:
            tracker = UsageTracker(self.status.usage.prices)
            phase, verb = PHASE_BY_SPLIT[split]
            title = f"{verb} the {'seed' if is_seed else 'candidate'}"
            self.status.begin(phase, title, len(rows), tracker)
            records = runtime.run(self._run_missing_rows(bundle, split, rows, journal))
            usage = tracker.as_json()
        evaluation = SplitEvaluation(id, runtime.run(self._rescore(records, rows)), usage)
        was_rescored = evaluation.records != records
        if is_seed and not any(record.reached_model for record in evaluation.records):
            journal.path.unlink(missing_ok=True)  # the setup is wrong: this is no baseline
            raise NothingAnsweredError(evaluation.records[0])
        if not evaluation.unusable:
            content = {"identity": identity, "records": evaluation.records, "usage": usage}
            for path in (path for path in paths if was_rescored or not path.exists()):
                write_sealed(path, "evaluation", content)
            journal.path.unlink(missing_ok=True)
        return evaluation

    async def _rescore(
        self, records: Sequence[RolloutRecord], rows: Sequence[Row]
    ) -> list[RolloutRecord]:
        pairs = zip(records, rows, strict=True)
        return [await self.runner.rescore(record, row) for record, row in pairs]

    async def _run_missing_rows(
        self, bundle: PromptBundle, split: str, rows: Sequence[Row], journal: Journal
    ) -> list[RolloutRecord]:
        """Run the rows that have no usable rollout in the journal, until outages stop the work."""
        records: dict[str, RolloutRecord] = {}
        outages: list[RolloutRecord] = []

        def count(record: RolloutRecord) -> None:
            records[record.example_id] = record
            self.status.usage.add_record(record)
            if record.usable:
                self.status.advance()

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
            record = await self.runner.run(
                bundle, row, seed, sampling=EVALUATION_SAMPLING, on_attempt=save
            )
            outages[:] = [] if record.usable else [*outages, record]

        try:
            for _, line in journal.lines():
                count(read_record(line))
            await run_concurrently(pending(), run, self.runner.concurrency)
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
