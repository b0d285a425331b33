"""Evaluating a bundle on a whole split with paired seeds, and deciding whether it replaces the
seed prompts.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from openvlharness.base.concurrency import run_concurrently
from openvlharness.base.files import Journal
from openvlharness.base.text import Json, json_hash, to_json
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.tables import row_digest
from openvlharness.evaluation.runner import MAX_CONSECUTIVE_OUTAGES
from openvlharness.optimizers.budget import JobPhase, JobStatus, UsageTracker
from openvlharness.optimizers.folder import read_evaluation, write_sealed
from openvlharness.optimizers.records import PromptBundle, RolloutRecord, read_record
from openvlharness.optimizers.rollouts import (
    EVALUATION_SAMPLING,
    NothingAnsweredError,
    RolloutRunner,
    paired_seed,
)

PHASE_BY_SPLIT: dict[str, tuple[JobPhase, str]] = {
    "validation": ("validate", "Validating"),
    "test": ("test", "Testing"),
}


@dataclass(frozen=True)
class SplitEvaluation:
    """It has a record for every row, in order."""

    id: str
    records: Sequence[RolloutRecord]
    usage: Json

    @property
    def unusable(self) -> list[RolloutRecord]:
        return [record for record in self.records if not record.usable]


@dataclass(frozen=True)
class SplitEvaluator:
    """Whole evaluations are sealed in `folder`, and shared with other jobs through `cache`.

    `inputs_id` is the job's, which those of version 0.1.0 lack.
    """

    runner: RolloutRunner
    condition_id: str
    seed: int
    folder: Path
    status: JobStatus
    cache: Path | None = None
    inputs_id: str | None = None

    def evaluate(
        self, bundle: PromptBundle, split: str, rows: Sequence[Row], is_seed: bool
    ) -> SplitEvaluation:
        identity = {
            "condition_id": self.condition_id,
            "split": split,
            "optimizer_seed": self.seed,
            "bundle_sha256": bundle.sha256,
            "example_ids": [row.id for row in rows],
            "examples_sha256": json_hash([row_digest(row) for row in rows]),
        }
        if self.inputs_id:
            identity["inputs_id"] = self.inputs_id
        id = json_hash(identity)
        places = [folder / f"{id}.json" for folder in (self.folder, self.cache) if folder]
        journal = Journal(self.folder / f"{id}.partial.jsonl")
        if found := next(filter(Path.exists, places), None):
            stored = read_evaluation(found)
            evaluation = SplitEvaluation(
                id, list(map(read_record, stored["records"])), stored["usage"]
            )
        else:
            bill = UsageTracker(self.status.usage.prices)
            phase, verb = PHASE_BY_SPLIT[split]
            title = f"{verb} the {'seed' if is_seed else 'candidate'}"
            self.status.begin(phase, title, len(rows), bill)
            work = self._run_missing_rows(bundle, split, rows, journal)
            evaluation = SplitEvaluation(
                id, self.runner.resources.runtime.run(work), bill.as_json()
            )
        records = self.runner.resources.runtime.run(self._rescored(evaluation.records, rows))
        was_rescored = records != evaluation.records
        evaluation = replace(evaluation, records=records)
        if is_seed and not any(record.reached_model for record in evaluation.records):
            journal.path.unlink(missing_ok=True)  # the set-up's fault, and no baseline to keep
            raise NothingAnsweredError(evaluation.records[0])
        if not evaluation.unusable:
            content = {"identity": identity, "records": evaluation.records}
            for path in (path for path in places if was_rescored or not path.exists()):
                write_sealed(path, "evaluation", content | {"usage": evaluation.usage})
            journal.path.unlink(missing_ok=True)
        return evaluation

    async def _rescored(
        self, records: Sequence[RolloutRecord], rows: Sequence[Row]
    ) -> list[RolloutRecord]:
        pairs = zip(records, rows, strict=True)
        return [await self.runner.rescore(record, row) for record, row in pairs]

    async def _run_missing_rows(
        self, bundle: PromptBundle, split: str, rows: Sequence[Row], journal: Journal
    ) -> list[RolloutRecord]:
        records: dict[str, RolloutRecord] = {}
        outages: list[RolloutRecord] = []

        def count(record: RolloutRecord) -> None:
            records[record.example_id] = record
            self.status.usage.add_record(record)
            if record.usable:
                self.status.advance()

        def keep(record: RolloutRecord) -> None:
            journal.append(to_json(record), durable=False)
            count(record)

        def waiting() -> Iterator[Row]:
            # Rows that have failed before come last, so that they hold up no other.
            for row in sorted(rows, key=lambda row: row.id in records):
                is_done = row.id in records and records[row.id].usable
                if not is_done and len(outages) < MAX_CONSECUTIVE_OUTAGES:
                    yield row

        async def run(row: Row) -> None:
            seed = paired_seed(self.condition_id, self.seed, split, row.id)
            record = await self.runner.run(bundle, row, seed, EVALUATION_SAMPLING, keep)
            outages[:] = [] if record.usable else [*outages, record]

        try:
            for _, line in journal.lines():
                count(read_record(line))
            await run_concurrently(waiting(), run, self.runner.concurrency)
        finally:
            journal.close()
        cause = outages[-1].error if outages else None
        return [
            records.get(row.id) or RolloutRecord(row.id, "infrastructure_failure", 0.0, error=cause)
            for row in rows
        ]


INFRASTRUCTURE_FALLBACK = "infrastructure_invalid_optimization"
INVALID_BUNDLE_FALLBACK = "invalid_incumbent_bundle"


def fallback_reason(
    baseline: Sequence[RolloutRecord], incumbent: Sequence[RolloutRecord]
) -> str | None:
    """Why the seed stays, going by the two evaluations on the validation rows. None if it goes."""
    if flaw := _invalid_reason(baseline) or _invalid_reason(incumbent):
        return flaw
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
