"""A bundle on all rows of a split. It is not charged, and each row has its paired seed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from openvlharness.base.journal import Journal
from openvlharness.base.json_text import json_hash, to_json
from openvlharness.base.tasks import for_each
from openvlharness.base.text import Json
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.tables.stored import row_digest
from openvlharness.evaluation.runner import OUTAGES_TO_STOP
from openvlharness.optimizers.attempts import NothingAnsweredError
from openvlharness.optimizers.bill import Bill
from openvlharness.optimizers.bundle import Bundle
from openvlharness.optimizers.folder import read_evaluation, write_sealed
from openvlharness.optimizers.records import Record, read_record
from openvlharness.optimizers.rollouts import EVALUATING, Rollouts
from openvlharness.optimizers.seeds import paired_seed
from openvlharness.optimizers.status import Phase, Status

PHASES: dict[str, tuple[Phase, str]] = {
    "validation": ("validate", "Validating"),
    "test": ("test", "Testing"),
}


@dataclass(frozen=True)
class Evaluation:
    """It has a record for every row, in order."""

    id: str
    records: Sequence[Record]
    usage: Json

    @property
    def unusable(self) -> list[Record]:
        return [record for record in self.records if not record.usable]


@dataclass(frozen=True)
class Evaluator:
    """Whole evaluations are sealed in `folder`, and shared with other jobs through `cache`.

    `inputs_id` is the job's, which those of version 0.1.0 lack.
    """

    rollouts: Rollouts
    condition_id: str
    seed: int
    folder: Path
    status: Status
    cache: Path | None = None
    inputs_id: str | None = None

    def evaluate(
        self, bundle: Bundle, split: str, rows: Sequence[Row], is_seed: bool
    ) -> Evaluation:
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
            evaluation = Evaluation(id, list(map(read_record, stored["records"])), stored["usage"])
        else:
            bill = Bill(self.status.bill.prices)
            phase, verb = PHASES[split]
            title = f"{verb} the {'seed' if is_seed else 'candidate'}"
            self.status.begin(phase, title, len(rows), bill)
            work = self._complete(bundle, split, rows, journal)
            evaluation = Evaluation(id, self.rollouts.resources.runtime.run(work), bill.as_json())
        records = self.rollouts.resources.runtime.run(self._rescored(evaluation.records, rows))
        was_rescored = records != evaluation.records
        evaluation = replace(evaluation, records=records)
        if is_seed and not any(record.was_asked for record in evaluation.records):
            journal.path.unlink(missing_ok=True)  # the set-up's fault, and no baseline to keep
            raise NothingAnsweredError(evaluation.records[0])
        if not evaluation.unusable:
            content = {"identity": identity, "records": evaluation.records}
            for path in (path for path in places if was_rescored or not path.exists()):
                write_sealed(path, "evaluation", content | {"usage": evaluation.usage})
            journal.path.unlink(missing_ok=True)
        return evaluation

    async def _rescored(self, records: Sequence[Record], rows: Sequence[Row]) -> list[Record]:
        pairs = zip(records, rows, strict=True)
        return [await self.rollouts.rescore(record, row) for record, row in pairs]

    async def _complete(
        self, bundle: Bundle, split: str, rows: Sequence[Row], journal: Journal
    ) -> list[Record]:
        records: dict[str, Record] = {}
        outages: list[Record] = []

        def count(record: Record) -> None:
            records[record.example_id] = record
            self.status.bill.add_record(record)
            if record.usable:
                self.status.advance()

        def keep(record: Record) -> None:
            journal.append(to_json(record), durable=False)
            count(record)

        def waiting() -> Iterator[Row]:
            # Rows that have failed before come last, so that they hold up no other.
            for row in sorted(rows, key=lambda row: row.id in records):
                is_done = row.id in records and records[row.id].usable
                if not is_done and len(outages) < OUTAGES_TO_STOP:
                    yield row

        async def run(row: Row) -> None:
            seed = paired_seed(self.condition_id, self.seed, split, row.id)
            record = await self.rollouts.roll(bundle, row, seed, EVALUATING, keep)
            outages[:] = [] if record.usable else [*outages, record]

        try:
            for _, line in journal.lines():
                count(read_record(line))
            await for_each(waiting(), run, self.rollouts.at_once)
        finally:
            journal.close()
        cause = outages[-1].error if outages else None
        return [
            records.get(row.id) or Record(row.id, "infrastructure_failure", 0.0, error=cause)
            for row in rows
        ]
