"""Running and grading rollouts, with deterministic request seeds, retries, budget accounting, and
the replay cache that lets a search resume.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from openvlharness.api.reasoner import Reasoner
from openvlharness.base.concurrency import run_concurrently
from openvlharness.base.errors import InputError, OvlError
from openvlharness.base.files import Journal, LineSpan, write_atomically
from openvlharness.base.redact import redact_locations, redact_paths
from openvlharness.base.text import Json, json_hash, parse_json, to_json
from openvlharness.benchmarks.benchmark import Attempt, Benchmark, BenchmarkResources
from openvlharness.benchmarks.custom.scorers import RuleScorer
from openvlharness.benchmarks.rows import Row
from openvlharness.context import SamplingOptions
from openvlharness.evaluation.grading import RowGrader
from openvlharness.evaluation.inference import infer_row
from openvlharness.evaluation.store import RowKey, UsageByModel
from openvlharness.optimizers.budget import JobStatus, RolloutBudget
from openvlharness.optimizers.records import (
    PromptBundle,
    RolloutFeedback,
    RolloutRecord,
    RolloutStatus,
    extract_messages,
    extract_tool_calls,
    read_record,
)
from openvlharness.trajectory.events import ProgressUpdated, TrajectoryEvent

SEED_MODULUS = 2**31 - 1
SEED_OFFSET = 1000  # multiplied by the optimizer's seed
MAX_ATTEMPTS = 3
MAX_INITIAL_REJECTIONS = 3
MAX_ROLLOUT_TOKENS = 32768
SEARCH_SAMPLING = SamplingOptions(
    MAX_ROLLOUT_TOKENS, temperature=0.2, top_p=0.9, enable_thinking=False
)
EVALUATION_SAMPLING = replace(SEARCH_SAMPLING, temperature=0.0)


class UnusableRolloutError(OvlError):
    """Every attempt at a rollout hit an infrastructure failure, so it has no score."""


class NothingAnsweredError(OvlError):
    """Every row so far was unreadable or rejected by the server, so prompts cannot matter."""

    def __init__(self, example: RolloutRecord) -> None:
        super().__init__(f"no row could be put to the model: {example.error}")


@dataclass
class RequestSeeds:
    """Derives a deterministic seed for each request of a search, by the published formula.

    Repeating a request gives a new seed.
    """

    seed: int
    cell_id: str
    _counts: Counter[tuple[str, str, str]] = field(default_factory=Counter)

    def next(self, phase: str, row_id: str, role: str) -> int:
        repeat, offset = self._counts[phase, row_id, role], SEED_OFFSET * self.seed
        self._counts[phase, row_id, role] += 1
        words = (self.seed, offset, self.cell_id, phase, repeat, row_id, role, 0, 0)
        digest = hashlib.sha256("|".join(map(str, words)).encode(errors="replace")).digest()
        return (int.from_bytes(digest[:8]) + offset) % SEED_MODULUS


def paired_seed(condition_id: str, seed: int, split: str, row_id: str) -> int:
    """The request seed of a validation or test row.

    Every bundle and method gets the same seed for a row, so that comparisons are paired.
    """
    identity = {
        "schema": "paired-seed/1",
        "condition": condition_id,
        "seed": seed,
        "offset": SEED_OFFSET * seed,
        "split": split,
        "example_id": row_id,
    }
    return int(json_hash(identity)[:16], 16) % SEED_MODULUS


class ReplayCache:
    """Append-only cache of a search's rollouts or model replies, in a JSON Lines file.

    Resuming replays the search against the cache, so no call is paid for twice.
    """

    def __init__(self, path: Path) -> None:
        self._journal = Journal(path)
        self._spans_by_key: dict[str, list[LineSpan]] = {}
        for span, line in self._journal.lines():
            self._spans_by_key.setdefault(line["key"], []).append(span)

    def __iter__(self) -> Iterator[Json]:
        return (line for _, line in self._journal.lines())

    def get(self, key: str) -> list[Json]:
        return [parse_json(self._journal.read(span)) for span in self._spans_by_key.get(key, ())]

    def add(self, number: int, key: str, line: Json) -> None:
        """Append a line under `key`. `number` is its position in the search, for sorting."""
        # No fsync: the line survives a killed process, and a power cut only repeats a call.
        span = self._journal.append(to_json({"number": number, "key": key, **line}), durable=False)
        self._spans_by_key.setdefault(key, []).append(span)

    def close(self) -> None:
        """Close the file and sort its lines by position, so that concurrency does not change it."""
        self._journal.close()
        spans = sorted((line["number"], span) for span, line in self._journal.lines())
        if spans:
            ordered = b"".join(self._journal.read(span) for _, span in spans)
            write_atomically(self._journal.path, ordered)


@dataclass(frozen=True, kw_only=True)
class RolloutRunner:
    """Runs the solver with a given bundle on a row, and grades the answer."""

    solver: Reasoner
    benchmark: Benchmark
    resources: BenchmarkResources
    grader: RowGrader
    concurrency: int
    overrides: SamplingOptions
    """Sampling options that override each phase's, such as the model's own token cap."""

    async def run(
        self,
        bundle: PromptBundle,
        row: Row,
        seed: int,
        sampling: SamplingOptions,
        on_attempt: Callable[[RolloutRecord], object],
        off: Collection[str] = (),
    ) -> RolloutRecord:
        """Run one rollout, retrying infrastructure failures, and return the last attempt.

        `on_attempt` receives each attempt as it ends. `off` names team members to disable.
        """
        solver = self.solver.variant(prompts=bundle.roles, off=off)
        for _ in range(MAX_ATTEMPTS):
            on_attempt(record := await self._attempt(solver, row, seed, sampling))
            if record.usable:
                break
        return record

    async def _attempt(
        self, solver: Reasoner, row: Row, seed: int, sampling: SamplingOptions
    ) -> RolloutRecord:
        context = replace(solver.new_context(), seed=seed, sampling=sampling | self.overrides)
        context.trajectory.follow(self._report)
        result = (await infer_row(solver, self.benchmark, row, self.resources, context)).result
        status: RolloutStatus = "infrastructure_failure"
        score, explanation, error, judge_usage = 0.0, "", result.error, {}
        if result.status in ("rejected", "bad_row"):  # a retry would fail the same way
            status = "semantic_failure"
        elif result.status not in ("unavailable", "crashed"):
            verdict = await self.grader.grade(row, result.attempt, result.key)
            judge_usage = verdict.usage
            if verdict.unjudged:
                error = verdict.grade.explanation
            else:
                score = float(verdict.grade.effective_score or 0)
                explanation = verdict.grade.explanation
                status = "success" if score > 0 else "semantic_failure"
        events = list(context.trajectory)
        degradations = {k: redact_locations(v) for k, v in sorted(result.degradations.items())}
        return RolloutRecord(
            row.id,
            status,
            score,
            final_output=result.artefact or result.prediction,
            messages=extract_messages(events),
            tool_events=extract_tool_calls(events),
            usage=normalize_usage(result.usage),
            judge_usage=normalize_usage(judge_usage),
            request_seed=seed,
            latency_seconds=round(result.seconds, 3),
            error=error and redact_locations(error),
            metadata=RolloutFeedback(explanation, result.gold, result.status, degradations),
        )

    async def rescore(self, record: RolloutRecord, row: Row) -> RolloutRecord:
        """Grade a stored rollout again with the current rule-based scorer.

        The rules may have changed since, and both sides of a comparison must be graded alike.
        """
        has_rules = isinstance(self.grader.scorer, RuleScorer)
        if not (has_rules and record.usable and record.reached_model):
            return record
        grade = (await self.grader.grade(row, Attempt(record.final_output), RowKey(row.id))).grade
        if (score := float(grade.effective_score or 0)) == record.score:
            return record
        status: RolloutStatus = "success" if score > 0 else "semantic_failure"
        feedback = replace(record.metadata, feedback=grade.explanation)
        return replace(record, status=status, score=score, metadata=feedback)

    def _report(self, event: TrajectoryEvent) -> None:
        if isinstance(event.body, ProgressUpdated):
            self.resources.report(event.body)


def normalize_usage(spent: UsageByModel) -> UsageByModel:
    """Make token usage reproducible: sort it, and remove timings and local paths."""
    return {
        redact_paths(model): {role: replace(roles[role], seconds=0.0) for role in sorted(roles)}
        for model, roles in sorted(spent.items())
    }


@dataclass
class RolloutSlot:
    """One rollout that has been reserved from the budget, with its attempts so far."""

    number: int
    """The rollout's position in the search."""
    bundle: PromptBundle
    row: Row
    seed: int
    off: Sequence[str]
    attempts: list[RolloutRecord] = field(default_factory=list)

    @property
    def key(self) -> str:
        return json_hash([self.number, self.bundle.sha256, self.off, self.row.id, self.seed])[:32]

    @property
    def is_done(self) -> bool:
        return bool(self.attempts) and self.attempts[-1].usable

    def log_line(self, record: RolloutRecord) -> Json:
        return {"bundle_sha256": self.bundle.sha256, "off": self.off, "record": record}


@dataclass
class RolloutScheduler:
    """Runs a search's rollouts concurrently, replaying cached ones and charging the budget."""

    runner: RolloutRunner
    budget: RolloutBudget
    cache: ReplayCache
    status: JobStatus

    def __post_init__(self) -> None:
        earlier = [record for line in self.cache if (record := read_record(line["record"])).usable]
        self._has_answered = any(r.reached_model for r in earlier)
        # If every request was rejected, the setup was wrong and may have been fixed since.
        self._trusts_rejections = self._has_answered
        self._paid_rollouts = len(earlier) if self._has_answered else 0

    async def run_slots(self, slots: Sequence[RolloutSlot]) -> None:
        """Run reserved rollouts. Every reservation is settled, even if this raises."""
        failed: list[RolloutRecord] = []
        pending = (slot for slot in slots if not (failed or slot.is_done))  # read lazily

        async def run(slot: RolloutSlot) -> None:
            save = partial(self._save, slot)
            record = await self.runner.run(
                slot.bundle, slot.row, slot.seed, SEARCH_SAMPLING, save, slot.off
            )
            if not record.usable:
                failed.append(record)

        try:
            for slot in slots:
                self._replay(slot)
            # The budget holds across resumes, where a new release may request other rollouts.
            wanted = sum(not slot.is_done for slot in slots)
            if wanted and self._paid_rollouts + wanted > self.budget.maximum:
                raise InputError(
                    "the resumed search asks for other rollouts than it has paid for, which would "
                    "exceed the budget; resume with the release that began it, or use a new folder"
                )
            await run_concurrently(pending, run, self.runner.concurrency)
        finally:
            for slot in slots:
                self.budget.commit([record.status for record in slot.attempts])
        if failed:
            raise UnusableRolloutError(f"row {failed[0].example_id}: {failed[0].error}")
        self._has_answered |= any(slot.attempts[-1].reached_model for slot in slots)
        if not self._has_answered and slots and self.budget.charged >= MAX_INITIAL_REJECTIONS:
            raise NothingAnsweredError(slots[0].attempts[-1])

    def _save(self, slot: RolloutSlot, record: RolloutRecord) -> None:
        self.cache.add(slot.number, slot.key, slot.log_line(record))
        slot.attempts.append(record)
        self._paid_rollouts += record.usable
        self.status.count(record)

    def _replay(self, slot: RolloutSlot) -> None:
        for line in self.cache.get(slot.key):
            record = read_record(line["record"])
            is_stale = not (record.reached_model or self._trusts_rejections)
            if not (slot.is_done or is_stale):
                slot.attempts.append(record)
                self.status.count(record)
