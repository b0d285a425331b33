"""`Search`, the interface that a method works through, and its log. It enforces the budget and
holds no test row.
"""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from openvlharness.agents.types import Question, SolverLayout
from openvlharness.backends.embedding import MiniLmEmbedder
from openvlharness.base.errors import InputError
from openvlharness.base.files import Journal
from openvlharness.base.text import Json, json_hash, to_json
from openvlharness.benchmarks.rows import Row
from openvlharness.context import Context
from openvlharness.optimizers.budget import JobStatus, ProtocolViolationError, RolloutBudget
from openvlharness.optimizers.folder import write_sealed
from openvlharness.optimizers.records import PromptBundle, RolloutRecord
from openvlharness.optimizers.reflection import ReflectionClient, ReflectionRequest
from openvlharness.optimizers.rollouts import (
    ReplayCache,
    RequestSeeds,
    RolloutRunner,
    RolloutScheduler,
    RolloutSlot,
)

STEPS_FILE = "steps.jsonl"


class SearchLog:
    """A step is a "batch" that was scored, or the "lead" that a bundle has from then on."""

    def __init__(
        self, folder: Path, seed: PromptBundle, validation: Collection[str], status: JobStatus
    ) -> None:
        self._folder = folder
        self._validation = set(validation)
        self._status = status
        self._records, self._steps = (
            Journal(folder / name) for name in ("records.jsonl", STEPS_FILE)
        )
        for journal in (self._records, self._steps):
            journal.path.unlink(missing_ok=True)
        self._scores: dict[str, dict[str, list[float]]] = {}
        self._spent = 0
        self._lead: Json = {}
        self.computed = ReplayCache(folder / "computed.jsonl")
        self.notes: list[Json] = []
        self.warnings: list[str] = []
        self.rollout_warnings = RolloutWarnings()
        self.adopt(seed)

    def record_trial(self, slots: Sequence[RolloutSlot], ledger: Mapping[str, int]) -> None:
        """One trial's rollouts."""
        scores: dict[str, list[float]] = {}
        for slot in (slot for slot in slots if slot.attempts):
            record = slot.attempts[-1]
            line = {"bundle_sha256": slot.bundle.sha256, "off": slot.off, "record": record}
            self._records.append(to_json(line | {"ledger": ledger}), durable=False)
            self.rollout_warnings.add(record)
            if record.usable:
                split = "validation" if record.example_id in self._validation else "train"
                scores.setdefault(split, []).append(record.score)
        for split, batch in scores.items():
            bundle, off = slots[0].bundle, slots[0].off
            self._spent += len(batch)
            known = self._scores_of(bundle)
            if not off:
                known.setdefault(split, []).extend(batch)
            self._append_step(_step_summary("batch", bundle, split, batch) | {"off": off})
        self.adopt(self.best)

    def adopt(self, bundle: PromptBundle) -> None:
        """Its score is the mean of all its rollouts: on validation rows, if it has any."""
        self.best, known = bundle, self._scores_of(bundle)
        split = "validation" if "validation" in known else "train"
        if (
            split in known
            and (lead := _step_summary("lead", bundle, split, known[split])) != self._lead
        ):
            self._lead, self._status.best_score = lead, lead["score"]
            self._append_step(lead)

    def close(self) -> None:
        for journal in (self._records, self._steps, self.computed):
            journal.close()

    def _scores_of(self, bundle: PromptBundle) -> dict[str, list[float]]:
        if bundle.sha256 not in self._scores:
            write_sealed(bundle_file(self._folder, bundle.sha256), "bundle", bundle.as_json())
        return self._scores.setdefault(bundle.sha256, {})

    def _append_step(self, step: Json) -> None:
        self._steps.append(to_json({"spent": self._spent, **step}), durable=False)
        self._status.publish()


class RolloutWarnings:
    """Rollouts that were scored, but not on a fair try: refused, unreadable or short of a tool."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, record: RolloutRecord) -> None:
        found = dict(record.metadata.degradations)
        if not record.reached_model:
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


def _step_summary(kind: str, bundle: PromptBundle, split: str, scores: Sequence[float]) -> Json:
    scored = {"split": split, "rows": len(scores), "score": fmean(scores)}
    return {"kind": kind, "bundle": bundle.sha256, **scored}


T = TypeVar("T")
MAX_EMBEDDING_TOKENS = 512


@dataclass(frozen=True)
class SearchScope:
    """What a method is given to work on. `train` and `validation` are the ids of rows."""

    layout: SolverLayout
    train: Sequence[str]
    validation: Sequence[str]
    budget: int
    seed: int

    @property
    def roles(self) -> list[str]:
        return list(self.layout.prompts)

    @property
    def seed_bundle(self) -> PromptBundle:
        return PromptBundle(dict(self.layout.prompts))

    @property
    def manager(self) -> str | None:
        return self.layout.members[0].role if self.layout.topology == "centralized" else None

    @property
    def edges(self) -> list[tuple[str, str]]:
        """The hand-offs between different roles."""
        role = {member.name: member.role for member in self.layout.members}
        pairs = ((role[sender], role[reader]) for sender, reader in self.layout.edges)
        return [pair for pair in dict.fromkeys(pairs) if pair[0] != pair[1]]


@dataclass(frozen=True)
class BundleTrial:
    """A bundle on some rows, with the members in `off` switched off.

    Rows that are in `like` are asked with the seeds that they had there.
    """

    bundle: PromptBundle
    rows: Sequence[str]
    off: Sequence[str] = ()
    reuse_seeds_of: Sequence[RolloutRecord] = ()


@dataclass
class Search:
    """Its calls block, and each runs its batch at the same time. A method that draws only from
    seeded generators is therefore repeatable, and resumes with no code of its own for that.
    """

    scope: SearchScope
    _rows: Mapping[str, Row]
    _runner: RolloutRunner
    _budget: RolloutBudget
    _seeds: RequestSeeds
    _scheduler: RolloutScheduler
    _reflection: ReflectionClient
    _task_model: ReflectionClient
    _log: SearchLog

    @property
    def remaining(self) -> int:
        return self._budget.remaining

    @property
    def spent(self) -> int:
        return self._budget.charged

    @property
    def best(self) -> PromptBundle:
        """The incumbent: what the method last adopted."""
        return self._log.best

    def adopt(self, bundle: PromptBundle) -> None:
        self._log.adopt(bundle)

    def note(self, kind: str, **facts: object) -> None:
        """Record a step of the method in `optimizer_result.json`."""
        self._log.notes.append({"kind": kind, "spent": self.spent, **facts})

    def warn(self, text: str) -> None:
        self._log.warnings.append(text)

    def run(self, bundle: PromptBundle, rows: Sequence[str]) -> list[RolloutRecord]:
        return self.run_all([BundleTrial(bundle, rows)])[0]

    def run_all(
        self, trials: Sequence[BundleTrial], *, paired: bool = False
    ) -> list[list[RolloutRecord]]:
        """Each trial's records. Rows that the budget does not cover are left out, from the end.

        If `paired`, a row has the same seed in all the trials.
        """
        for trial in trials:
            self._check(trial)
        wanted = sum(len(trial.rows) for trial in trials)
        granted = self._budget.reserve(wanted) if wanted and self.remaining else 0
        placed = ((index, id) for index, trial in enumerate(trials) for id in trial.rows)
        slots: list[list[RolloutSlot]] = [[] for _ in trials]
        seeds: dict[str, int] = {}
        for number, (index, id) in enumerate(islice(placed, granted), self.spent):
            trial = trials[index]
            if not (paired and id in seeds):
                seeds[id] = self._seed(trial, id)
            slots[index].append(
                RolloutSlot(number, trial.bundle, self._rows[id], seeds[id], trial.off)
            )
        try:
            self._run_sync(self._scheduler.run_slots([slot for batch in slots for slot in batch]))
        finally:
            for batch in slots:
                self._log.record_trial(batch, self._budget.snapshot())
        return [[slot.attempts[-1] for slot in batch] for batch in slots]

    def reflect(self, ask: ReflectionRequest) -> str:
        return self.reflect_all([ask])[0]

    def reflect_all(self, asks: Sequence[ReflectionRequest]) -> list[str]:
        """The reflection model's replies. They are not charged, and an unusable one is empty."""
        return self._run_sync(self._reflection.complete_all(asks))

    def consult_all(self, asks: Sequence[ReflectionRequest]) -> list[str]:
        """The same from the task model."""
        return self._run_sync(self._task_model.complete_all(asks))

    def question(self, row_id: str) -> Question:
        rollouts, row = self._runner, self._row(row_id)
        try:
            return self._run_sync(rollouts.benchmark.question(row, rollouts.resources))
        except InputError:  # its rollouts record why
            return Question((row.text("question"),))

    def gold(self, row_id: str) -> str:
        return self._runner.benchmark.gold(self._row(row_id))

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        embedder = MiniLmEmbedder(self._runner.resources.runtime.weights)
        return self._run_sync(embedder.embed(texts, Context(), MAX_EMBEDDING_TOKENS))

    def remember(self, key: object, compute: Callable[[], T]) -> T:
        """JSON that is slow to compute, or that another machine might round in another way."""
        digest, memo = json_hash(key)[:32], self._log.computed
        if not memo.get(digest):
            memo.add(self.spent, digest, {"value": compute()})
        return cast(T, memo.get(digest)[-1]["value"])

    def _seed(self, trial: BundleTrial, id: str) -> int:
        seed = next(
            (each.request_seed for each in trial.reuse_seeds_of if each.example_id == id), None
        )
        return self._seeds.next("optimization", id, "solver") if seed is None else seed

    def _check(self, trial: BundleTrial) -> None:
        for id in trial.rows:
            self._row(id)
        if len(set(trial.rows)) < len(trial.rows):
            raise ProtocolViolationError("a batch names a row twice")
        if not trial.bundle.can_replace(self.scope.seed_bundle):
            raise ProtocolViolationError("a bundle needs a prompt for each role, and for no other")

    def _row(self, id: str) -> Row:
        if id not in self._rows:
            raise ProtocolViolationError(f"row '{id}' is neither a training nor a validation row")
        return self._rows[id]

    def _run_sync(self, work: Coroutine[Any, Any, T]) -> T:
        return self._runner.resources.runtime.run(work)


class EpochSampler:
    """Batches from passes over the rows, each pass shuffled anew. No batch has a row twice."""

    def __init__(self, rows: Sequence[str], generator: random.Random) -> None:
        self._rows = rows
        self._generator = generator
        self._remaining: list[str] = []

    def take(self, count: int) -> list[str]:
        batch, self._remaining = self._remaining[:count], self._remaining[count:]
        if missing := min(count, len(self._rows)) - len(batch):
            fresh = self._generator.sample(self._rows, len(self._rows))
            added = [row for row in fresh if row not in batch][:missing]
            batch, self._remaining = batch + added, [row for row in fresh if row not in added]
        return batch
