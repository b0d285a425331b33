"""`Search`, the interface through which an optimizer method runs rollouts and calls models, and the
log of its progress.
"""

from __future__ import annotations

import random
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
from openvlharness.optimizers.budget import JobStatus, ProtocolViolationError
from openvlharness.optimizers.records import PromptBundle, RolloutRecord
from openvlharness.optimizers.reflection import ReflectionClient, ReflectionRequest
from openvlharness.optimizers.rollouts import (
    ReplayCache,
    RequestSeeds,
    RolloutScheduler,
    RolloutSlot,
)
from openvlharness.optimizers.sealed import write_sealed

STEPS_FILE = "steps.jsonl"
MAX_EMBEDDING_TOKENS = 512
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class SearchScope:
    """The fixed facts of a search: the solver's roles, the rows, the budget and the random seed."""

    layout: SolverLayout
    """The solver's topology, members and seed prompts."""
    train: Sequence[str]
    """The ids of the training rows."""
    validation: Sequence[str]
    """The ids of the validation rows."""
    budget: int
    """The maximum number of rollouts."""
    seed: int
    """The seed for the method's random number generators."""

    @property
    def roles(self) -> list[str]:
        """The roles that have a prompt to optimize."""
        return list(self.layout.prompts)

    @property
    def seed_bundle(self) -> PromptBundle:
        """The prompts that the search starts from."""
        return PromptBundle(dict(self.layout.prompts))

    @property
    def manager(self) -> str | None:
        """The manager's role in a centralized team, otherwise None."""
        return self.layout.members[0].role if self.layout.topology == "centralized" else None

    @property
    def edges(self) -> list[tuple[str, str]]:
        """The distinct (sender, receiver) pairs of different roles that exchange messages."""
        role = {member.name: member.role for member in self.layout.members}
        pairs = ((role[sender], role[reader]) for sender, reader in self.layout.edges)
        return [pair for pair in dict.fromkeys(pairs) if pair[0] != pair[1]]


@dataclass(frozen=True)
class BundleTrial:
    """A request to run one bundle on some rows."""

    bundle: PromptBundle
    rows: Sequence[str]
    off: Sequence[str] = ()
    """The team members to disable."""
    reuse_seeds_of: Sequence[RolloutRecord] = ()
    """Earlier rollouts whose request seeds are reused for the same rows, to pair the two."""


class Search:
    """The interface that an optimizer method uses to run rollouts and to call models.

    It enforces the rollout budget, retries failures, and has no access to the test rows. Calls
    block, and run their batch concurrently. Results are cached, so a method that uses only seeded
    random generators is deterministic, and resumes by replay with no code of its own.

    The job creates the `Search` and passes it to `Method.run`.
    """

    scope: SearchScope
    """The solver's roles, the ids of the rows, the budget and the random seed."""

    def __init__(
        self,
        *,
        scope: SearchScope,
        rows: Mapping[str, Row],
        seeds: RequestSeeds,
        scheduler: RolloutScheduler,
        reflection: ReflectionClient,
        task_model: ReflectionClient,
        log: SearchLog,
    ) -> None:
        self.scope = scope
        self._rows = rows
        self._seeds = seeds
        self._scheduler = scheduler
        self._runner = scheduler.runner
        self._budget = scheduler.budget
        self._reflection = reflection
        self._task_model = task_model
        self._log = log

    @property
    def remaining(self) -> int:
        """The number of rollouts left in the budget."""
        return self._budget.remaining

    @property
    def spent(self) -> int:
        """The number of rollouts charged so far."""
        return self._budget.charged

    @property
    def best(self) -> PromptBundle:
        """The incumbent: the bundle last passed to `adopt`, or else the seed."""
        return self._log.best

    def adopt(self, bundle: PromptBundle) -> None:
        """Make a bundle the incumbent. The last incumbent is validated against the seed.

        Args:
            bundle: The best prompts found so far.
        """
        self._log.adopt(bundle)

    def note(self, kind: str, **facts: object) -> None:
        """Record a step of the method in `optimizer_result.json`.

        Args:
            kind: The name of the step.
            **facts: JSON values to record with it.
        """
        self._log.notes.append({"kind": kind, "spent": self.spent, **facts})

    def warn(self, text: str) -> None:
        """Add a warning to the job's report.

        Args:
            text: One sentence for the user.
        """
        self._log.warnings.append(text)

    def run(self, bundle: PromptBundle, rows: Sequence[str]) -> list[RolloutRecord]:
        """Run and grade one bundle on some rows, charging one rollout for each row.

        Args:
            bundle: A prompt for each role.
            rows: Distinct ids of training or validation rows.

        Returns:
            One record for each row, in order. Rows that the budget does not cover are dropped from
                the end.
        """
        return self.run_all([BundleTrial(bundle, rows)])[0]

    def run_all(
        self, trials: Sequence[BundleTrial], *, paired: bool = False
    ) -> list[list[RolloutRecord]]:
        """Run and grade several bundles as one concurrent batch.

        Args:
            trials: The bundles, each with its rows.
            paired: Whether a row gets the same request seed in all the trials.

        Returns:
            The records of each trial. Rows that the budget does not cover are dropped from the end.
        """
        for trial in trials:
            self._check(trial)
        wanted = sum(len(trial.rows) for trial in trials)
        granted = self._budget.reserve(wanted) if wanted and self.remaining else 0
        requested = ((index, id) for index, trial in enumerate(trials) for id in trial.rows)
        slots: list[list[RolloutSlot]] = [[] for _ in trials]
        seeds: dict[str, int] = {}
        for number, (index, id) in enumerate(islice(requested, granted), self.spent):
            trial = trials[index]
            if not (paired and id in seeds):
                seeds[id] = self._seed(trial, id)
            slot = RolloutSlot(number, trial.bundle, self._rows[id], seeds[id], trial.off)
            slots[index].append(slot)
        try:
            self._run_sync(self._scheduler.run_slots([slot for batch in slots for slot in batch]))
        finally:
            for batch in slots:
                self._log.record_trial(batch, self._budget.snapshot())
        return [[slot.attempts[-1] for slot in batch] for batch in slots]

    def reflect(self, request: ReflectionRequest) -> str:
        """Send one request to the reflection model. It is not charged to the budget.

        Args:
            request: The prompt and its sampling options.

        Returns:
            The reply without its reasoning. Empty if the reply was refused or truncated, or the
                request was too long.
        """
        return self.reflect_all([request])[0]

    def reflect_all(self, requests: Sequence[ReflectionRequest]) -> list[str]:
        """Send several requests to the reflection model concurrently, as `reflect` does for one.

        Args:
            requests: The requests, in the order in which their replies are returned.
        """
        return self._run_sync(self._reflection.complete_all(requests))

    def consult_all(self, requests: Sequence[ReflectionRequest]) -> list[str]:
        """Send requests to the task model, to probe or rate prompts. They are not charged.

        Args:
            requests: The requests, in the order in which their replies are returned.
        """
        return self._run_sync(self._task_model.complete_all(requests))

    def question(self, row_id: str) -> Question:
        """A row's question as the solver receives it, with its images.

        Args:
            row_id: The id of a training or validation row.
        """
        runner, row = self._runner, self._row(row_id)
        try:
            return self._run_sync(runner.benchmark.question(row, runner.resources))
        except InputError:  # the row's rollouts record the error
            return Question((row.text("question"),))

    def gold(self, row_id: str) -> str:
        """A row's gold answer.

        Args:
            row_id: The id of a training or validation row.
        """
        return self._runner.benchmark.gold(self._row(row_id))

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Embed texts locally with MiniLM, which needs the `local` extra.

        Args:
            texts: The texts. Each gives one row of the returned matrix.
        """
        embedder = MiniLmEmbedder(self._runner.resources.runtime.weights)
        return self._run_sync(embedder.embed(texts, Context(), MAX_EMBEDDING_TOKENS))

    def remember(self, key: object, compute: Callable[[], T]) -> T:
        """Compute a value once, and replay it when the search is resumed.

        Use it for a result that is slow to compute, or that another machine might round
        differently.

        Args:
            key: A JSON value that identifies the computation.
            compute: A function that returns a JSON value.
        """
        digest, cache = json_hash(key)[:32], self._log.computed
        if not cache.get(digest):
            cache.add(self.spent, digest, {"value": compute()})
        return cast(T, cache.get(digest)[-1]["value"])

    def _seed(self, trial: BundleTrial, id: str) -> int:
        earlier = [r.request_seed for r in trial.reuse_seeds_of if r.example_id == id]
        return earlier[0] if earlier else self._seeds.next("optimization", id, "solver")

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
    """Samples minibatches of row ids, reshuffling for each epoch. No batch has a row twice."""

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


class SearchLog:
    """Records a search's rollouts, bundles and score curve in the job's `optimization/` folder.

    Each line of `steps.jsonl` is either a scored "batch" or a new "lead": the incumbent's score
    from then on. A resumed search rewrites the log as it replays.
    """

    def __init__(
        self, folder: Path, seed: PromptBundle, validation: Collection[str], status: JobStatus
    ) -> None:
        self._folder = folder
        self._validation = set(validation)
        self._status = status
        self._journal = Journal(folder / "records.jsonl")
        self._steps = Journal(folder / STEPS_FILE)
        for journal in (self._journal, self._steps):
            journal.path.unlink(missing_ok=True)
        self._scores: dict[str, dict[str, list[float]]] = {}
        self._spent = 0
        self._lead: Json = {}
        self.computed = ReplayCache(folder / "computed.jsonl")
        self.notes: list[Json] = []
        self.warnings: list[str] = []
        self.records: list[RolloutRecord] = []
        self.adopt(seed)

    def record_trial(self, slots: Sequence[RolloutSlot], ledger: Mapping[str, int]) -> None:
        """Log the rollouts of one bundle, with `ledger`, the budget's state after them."""
        scores: dict[str, list[float]] = {}
        for slot in (slot for slot in slots if slot.attempts):
            self.records.append(record := slot.attempts[-1])
            self._journal.append(to_json(slot.log_line(record) | {"ledger": ledger}), durable=False)
            if record.usable:
                split = "validation" if record.example_id in self._validation else "train"
                scores.setdefault(split, []).append(record.score)
        for split, batch in scores.items():
            bundle, off = slots[0].bundle, slots[0].off
            self._spent += len(batch)
            scores_by_split = self._scores_of(bundle)
            if not off:
                scores_by_split.setdefault(split, []).extend(batch)
            self._append_step(_step_summary("batch", bundle, split, batch) | {"off": off})
        self.adopt(self.best)

    def adopt(self, bundle: PromptBundle) -> None:
        """Make a bundle the incumbent, and log its mean score, on validation rows if any."""
        self.best, scores_by_split = bundle, self._scores_of(bundle)
        split = "validation" if "validation" in scores_by_split else "train"
        if split not in scores_by_split:
            return
        if (lead := _step_summary("lead", bundle, split, scores_by_split[split])) != self._lead:
            self._lead, self._status.best_score = lead, lead["score"]
            self._append_step(lead)

    def close(self) -> None:
        for journal in (self._journal, self._steps, self.computed):
            journal.close()

    def _scores_of(self, bundle: PromptBundle) -> dict[str, list[float]]:
        """A bundle's scores so far, by split. A bundle is saved when it is first seen."""
        if bundle.sha256 not in self._scores:
            write_sealed(bundle_file(self._folder, bundle.sha256), "bundle", bundle.as_json())
        return self._scores.setdefault(bundle.sha256, {})

    def _append_step(self, step: Json) -> None:
        self._steps.append(to_json({"spent": self._spent, **step}), durable=False)
        self._status.publish()


def bundle_file(folder: Path, sha256: str) -> Path:
    return folder / f"bundle-{sha256}.json"


def _step_summary(kind: str, bundle: PromptBundle, split: str, scores: Sequence[float]) -> Json:
    scored = {"split": split, "rows": len(scores), "score": fmean(scores)}
    return {"kind": kind, "bundle": bundle.sha256, **scored}
