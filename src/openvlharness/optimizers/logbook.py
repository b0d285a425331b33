"""The story of a search, in `optimization/`. A resumed search writes it again as it catches up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from statistics import fmean

from openvlharness.base.journal import Journal
from openvlharness.base.json_text import to_json
from openvlharness.base.text import Json
from openvlharness.optimizers.attempts import Slot
from openvlharness.optimizers.bundle import Bundle
from openvlharness.optimizers.folder import write_sealed
from openvlharness.optimizers.memo import Memo
from openvlharness.optimizers.records import Record
from openvlharness.optimizers.status import Status

STEPS = "steps.jsonl"


class Logbook:
    """A step is a "batch" that was scored, or the "lead" that a bundle has from then on."""

    def __init__(
        self, folder: Path, seed: Bundle, validation: Collection[str], status: Status
    ) -> None:
        self._folder = folder
        self._validation = set(validation)
        self._status = status
        self._records, self._steps = (Journal(folder / name) for name in ("records.jsonl", STEPS))
        for journal in (self._records, self._steps):
            journal.path.unlink(missing_ok=True)
        self._scores: dict[str, dict[str, list[float]]] = {}
        self._spent = 0
        self._lead: Json = {}
        self.computed = Memo(folder / "computed.jsonl")
        self.notes: list[Json] = []
        self.warnings: list[str] = []
        self.troubles = Troubles()
        self.adopt(seed)

    def enter(self, slots: Sequence[Slot], ledger: Mapping[str, int]) -> None:
        """One trial's rollouts."""
        scores: dict[str, list[float]] = {}
        for slot in (slot for slot in slots if slot.tries):
            record = slot.tries[-1]
            line = {"bundle_sha256": slot.bundle.sha256, "off": slot.off, "record": record}
            self._records.append(to_json(line | {"ledger": ledger}), durable=False)
            self.troubles.add(record)
            if record.usable:
                split = "validation" if record.example_id in self._validation else "train"
                scores.setdefault(split, []).append(record.score)
        for split, batch in scores.items():
            bundle, off = slots[0].bundle, slots[0].off
            self._spent += len(batch)
            known = self._known(bundle)
            if not off:
                known.setdefault(split, []).extend(batch)
            self._step(_summary("batch", bundle, split, batch) | {"off": off})
        self.adopt(self.best)

    def adopt(self, bundle: Bundle) -> None:
        """Its score is the mean of all its rollouts: on validation rows, if it has any."""
        self.best, known = bundle, self._known(bundle)
        split = "validation" if "validation" in known else "train"
        if split in known and (lead := _summary("lead", bundle, split, known[split])) != self._lead:
            self._lead, self._status.best = lead, lead["score"]
            self._step(lead)

    def close(self) -> None:
        for journal in (self._records, self._steps, self.computed):
            journal.close()

    def _known(self, bundle: Bundle) -> dict[str, list[float]]:
        if bundle.sha256 not in self._scores:
            write_sealed(bundle_file(self._folder, bundle.sha256), "bundle", bundle.as_json())
        return self._scores.setdefault(bundle.sha256, {})

    def _step(self, step: Json) -> None:
        self._steps.append(to_json({"spent": self._spent, **step}), durable=False)
        self._status.publish()


class Troubles:
    """Rollouts that were scored, but not on a fair try: refused, unreadable or short of a tool."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, record: Record) -> None:
        found = dict(record.metadata.degradations)
        if not record.was_asked:
            found[record.metadata.answer_status] = record.error or "it was not asked"
        self._counts.update(found.keys())
        self._examples = found | self._examples

    def warnings(self, of: str) -> list[str]:
        return [
            f"In {n:,} of {of}{', for example' * (n > 1)}: {self._examples[kind]}"
            for kind, n in self._counts.items()
        ]


def bundle_file(folder: Path, sha256: str) -> Path:
    return folder / f"bundle-{sha256}.json"


def _summary(kind: str, bundle: Bundle, split: str, scores: Sequence[float]) -> Json:
    scored = {"split": split, "rows": len(scores), "score": fmean(scores)}
    return {"kind": kind, "bundle": bundle.sha256, **scored}
