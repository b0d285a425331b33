"""All that a method can do. It holds no test row, and it keeps the budget."""

from __future__ import annotations

import random
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from openvlharness.agents.question import Question
from openvlharness.agents.solver import Layout
from openvlharness.backends.embedder import MiniLm
from openvlharness.base.errors import InputError
from openvlharness.base.json_text import json_hash
from openvlharness.benchmarks.rows import Row
from openvlharness.context import Context
from openvlharness.optimizers.advice import Ask, Counsel
from openvlharness.optimizers.attempts import Attempts, Slot
from openvlharness.optimizers.bundle import Bundle
from openvlharness.optimizers.ledger import ContractError, Ledger
from openvlharness.optimizers.logbook import Logbook
from openvlharness.optimizers.records import Record
from openvlharness.optimizers.rollouts import Rollouts
from openvlharness.optimizers.seeds import LogicalSeeds

T = TypeVar("T")
EMBEDDED_TOKENS = 512


@dataclass(frozen=True)
class Scope:
    """What a method is given to work on. `train` and `validation` are the ids of rows."""

    layout: Layout
    train: Sequence[str]
    validation: Sequence[str]
    budget: int
    seed: int

    @property
    def roles(self) -> list[str]:
        return list(self.layout.prompts)

    @property
    def seed_bundle(self) -> Bundle:
        return Bundle(dict(self.layout.prompts))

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
class Trial:
    """A bundle on some rows, with the members in `off` switched off.

    Rows that are in `like` are asked with the seeds that they had there.
    """

    bundle: Bundle
    rows: Sequence[str]
    off: Sequence[str] = ()
    like: Sequence[Record] = ()


@dataclass
class Search:
    """Its calls block, and each runs its batch at the same time. A method that draws only from
    seeded generators is therefore repeatable, and resumes with no code of its own for that.
    """

    scope: Scope
    _rows: Mapping[str, Row]
    _rollouts: Rollouts
    _ledger: Ledger
    _seeds: LogicalSeeds
    _attempts: Attempts
    _reflection: Counsel
    _task_model: Counsel
    _logbook: Logbook

    @property
    def remaining(self) -> int:
        return self._ledger.remaining

    @property
    def spent(self) -> int:
        return self._ledger.charged

    @property
    def best(self) -> Bundle:
        """The incumbent: what the method last adopted."""
        return self._logbook.best

    def adopt(self, bundle: Bundle) -> None:
        self._logbook.adopt(bundle)

    def note(self, kind: str, **facts: object) -> None:
        """Record a step of the method in `optimizer_result.json`."""
        self._logbook.notes.append({"kind": kind, "spent": self.spent, **facts})

    def warn(self, text: str) -> None:
        self._logbook.warnings.append(text)

    def run(self, bundle: Bundle, rows: Sequence[str]) -> list[Record]:
        return self.run_all([Trial(bundle, rows)])[0]

    def run_all(self, trials: Sequence[Trial], *, paired: bool = False) -> list[list[Record]]:
        """Each trial's records. Rows that the budget does not cover are left out, from the end.

        If `paired`, a row has the same seed in all the trials.
        """
        for trial in trials:
            self._check(trial)
        wanted = sum(len(trial.rows) for trial in trials)
        granted = self._ledger.reserve(wanted) if wanted and self.remaining else 0
        placed = ((index, id) for index, trial in enumerate(trials) for id in trial.rows)
        slots: list[list[Slot]] = [[] for _ in trials]
        seeds: dict[str, int] = {}
        for number, (index, id) in enumerate(islice(placed, granted), self.spent):
            trial = trials[index]
            if not (paired and id in seeds):
                seeds[id] = self._seed(trial, id)
            slots[index].append(Slot(number, trial.bundle, self._rows[id], seeds[id], trial.off))
        try:
            self._wait(self._attempts.fill([slot for batch in slots for slot in batch]))
        finally:
            for batch in slots:
                self._logbook.enter(batch, self._ledger.snapshot())
        return [[slot.tries[-1] for slot in batch] for batch in slots]

    def reflect(self, ask: Ask) -> str:
        return self.reflect_all([ask])[0]

    def reflect_all(self, asks: Sequence[Ask]) -> list[str]:
        """The reflection model's replies. They are not charged, and an unusable one is empty."""
        return self._wait(self._reflection.replies(asks))

    def consult_all(self, asks: Sequence[Ask]) -> list[str]:
        """The same from the task model."""
        return self._wait(self._task_model.replies(asks))

    def question(self, row_id: str) -> Question:
        rollouts, row = self._rollouts, self._row(row_id)
        try:
            return self._wait(rollouts.benchmark.question(row, rollouts.resources))
        except InputError:  # its rollouts record why
            return Question((row.text("question"),))

    def gold(self, row_id: str) -> str:
        return self._rollouts.benchmark.gold(self._row(row_id))

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        embedder = MiniLm(self._rollouts.resources.runtime.weights)
        return self._wait(embedder.embed(texts, Context(), EMBEDDED_TOKENS))

    def remember(self, key: object, compute: Callable[[], T]) -> T:
        """JSON that is slow to compute, or that another machine might round in another way."""
        digest, memo = json_hash(key)[:32], self._logbook.computed
        if not memo.get(digest):
            memo.add(self.spent, digest, {"value": compute()})
        return cast(T, memo.get(digest)[-1]["value"])

    def _seed(self, trial: Trial, id: str) -> int:
        seed = next((each.request_seed for each in trial.like if each.example_id == id), None)
        return self._seeds.next("optimization", id, "solver") if seed is None else seed

    def _check(self, trial: Trial) -> None:
        for id in trial.rows:
            self._row(id)
        if len(set(trial.rows)) < len(trial.rows):
            raise ContractError("a batch names a row twice")
        if not trial.bundle.can_replace(self.scope.seed_bundle):
            raise ContractError("a bundle needs a prompt for each role, and for no other")

    def _row(self, id: str) -> Row:
        if id not in self._rows:
            raise ContractError(f"row '{id}' is neither a training nor a validation row")
        return self._rows[id]

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return self._rollouts.resources.runtime.run(work)


class Passes:
    """Batches from passes over the rows, each pass shuffled anew. No batch has a row twice."""

    def __init__(self, rows: Sequence[str], generator: random.Random) -> None:
        self._rows = rows
        self._generator = generator
        self._waiting: list[str] = []

    def take(self, count: int) -> list[str]:
        batch, self._waiting = self._waiting[:count], self._waiting[count:]
        if missing := min(count, len(self._rows)) - len(batch):
            fresh = self._generator.sample(self._rows, len(self._rows))
            added = [row for row in fresh if row not in batch][:missing]
            batch, self._waiting = batch + added, [row for row in fresh if row not in added]
        return batch
