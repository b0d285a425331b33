"""The charged rollouts of a search: reserved, run at the same time, kept and committed in order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from openvlharness.base.errors import InputError, OvlError
from openvlharness.base.json_text import json_hash
from openvlharness.base.tasks import for_each
from openvlharness.benchmarks.rows import Row
from openvlharness.optimizers.bundle import Bundle
from openvlharness.optimizers.ledger import Ledger
from openvlharness.optimizers.memo import Memo
from openvlharness.optimizers.records import Record, read_record
from openvlharness.optimizers.rollouts import SEARCHING, Rollouts
from openvlharness.optimizers.status import Status

REFUSALS_TO_STOP = 3


class UnusableError(OvlError):
    """Every try at a rollout failed for a reason other than its prompts."""


class NothingAnsweredError(OvlError):
    """The solver has been given no chance at any row, so there is nothing to improve."""

    def __init__(self, example: Record) -> None:
        super().__init__(f"no row could be put to the model: {example.error}")


@dataclass
class Slot:
    """`number` is its place in the search."""

    number: int
    bundle: Bundle
    row: Row
    seed: int
    off: Sequence[str] = ()
    tries: list[Record] = field(default_factory=list)

    @property
    def key(self) -> str:
        return json_hash([self.number, self.bundle.sha256, self.off, self.row.id, self.seed])[:32]

    @property
    def is_done(self) -> bool:
        return bool(self.tries) and self.tries[-1].usable


class Attempts:
    def __init__(self, rollouts: Rollouts, ledger: Ledger, memo: Memo, status: Status) -> None:
        self._rollouts = rollouts
        self._ledger = ledger
        self._memo = memo
        self._status = status
        earlier = [record for line in memo if (record := read_record(line["record"])).usable]
        self._has_answered = any(r.was_asked for r in earlier)
        # If all were refused, the fault was the set-up's, and may have been mended since.
        self._trusts_refusals = self._has_answered
        self._paid = len(earlier) if self._has_answered else 0

    async def fill(self, slots: Sequence[Slot]) -> None:
        """The slots have been reserved. Whatever happens, they are closed."""
        failed: list[Record] = []

        def waiting() -> Iterator[Slot]:
            for slot in slots:
                if not (failed or slot.is_done):
                    yield slot

        async def run(slot: Slot) -> None:
            if not (record := await self._roll(slot)).usable:
                failed.append(record)

        try:
            for slot in slots:
                self._recall(slot)
            self._check_room(sum(not slot.is_done for slot in slots))
            await for_each(waiting(), run, self._rollouts.at_once)
        finally:
            for slot in slots:
                self._ledger.commit([record.status for record in slot.tries])
        if failed:
            raise UnusableError(f"row {failed[0].example_id}: {failed[0].error}")
        self._check_answers([slot.tries[-1] for slot in slots])

    def _recall(self, slot: Slot) -> None:
        for line in self._memo.get(slot.key):
            record = read_record(line["record"])
            is_stale = not (record.was_asked or self._trusts_refusals)
            if not (slot.is_done or is_stale):
                self._count(slot, record)

    async def _roll(self, slot: Slot) -> Record:
        def keep(record: Record) -> None:
            line = {"bundle_sha256": slot.bundle.sha256, "off": slot.off, "record": record}
            self._memo.add(slot.number, slot.key, line)
            self._paid += record.usable
            self._count(slot, record)

        return await self._rollouts.roll(
            slot.bundle, slot.row, slot.seed, SEARCHING, keep, slot.off
        )

    def _count(self, slot: Slot, record: Record) -> None:
        slot.tries.append(record)
        self._status.bill.add_record(record)
        if record.usable:
            self._status.advance()

    def _check_room(self, wanted: int) -> None:
        """The budget also holds if a new release makes the resumed search take another way."""
        if wanted and self._paid + wanted > self._ledger.maximum:
            raise InputError(
                "the resumed search asks for other rollouts than it has paid for, which would "
                "exceed the budget; resume with the release that began it, or use a new folder"
            )

    def _check_answers(self, records: Sequence[Record]) -> None:
        self._has_answered |= any(r.was_asked for r in records)
        if not self._has_answered and records and self._ledger.charged >= REFUSALS_TO_STOP:
            raise NothingAnsweredError(records[0])
