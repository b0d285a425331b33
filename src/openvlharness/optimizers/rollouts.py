"""One rollout: a bundle on a row, asked and graded as in any evaluation."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from openvlharness.api.reasoner import Reasoner
from openvlharness.base.redact import redact_locations, redact_paths
from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.benchmarks.own.scorers.rules import RuleScorer
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.scoring import Attempt
from openvlharness.context import Sampling
from openvlharness.evaluation.asking import ask_row
from openvlharness.evaluation.grading import Grader
from openvlharness.evaluation.results import Key, Spending
from openvlharness.optimizers.bundle import Bundle
from openvlharness.optimizers.ledger import Outcome
from openvlharness.optimizers.records import Feedback, Record, said_in, tool_events_in
from openvlharness.trajectory.events import Event, Progress

TRIES = 3
OUTPUT_TOKENS = 32768
SEARCHING = Sampling(OUTPUT_TOKENS, temperature=0.2, top_p=0.9, enable_thinking=False)
EVALUATING = replace(SEARCHING, temperature=0.0)


@dataclass(frozen=True)
class Rollouts:
    """`overrides` go over the phase's sampling: the most that the model can write, for one."""

    solver: Reasoner
    benchmark: Benchmark
    resources: Resources
    grader: Grader
    at_once: int = 4
    overrides: Sampling = field(default_factory=Sampling)

    async def roll(
        self,
        bundle: Bundle,
        row: Row,
        seed: int,
        sampling: Sampling,
        keep: Callable[[Record], object],
        off: Collection[str] = (),
    ) -> Record:
        """The last try, which is unusable if all failed. Each goes to `keep` as it ends."""
        solver = self.solver.variant(prompts=bundle.roles, off=off)
        for _ in range(TRIES):
            keep(record := await self._try(solver, row, seed, sampling))
            if record.usable:
                break
        return record

    async def _try(self, solver: Reasoner, row: Row, seed: int, sampling: Sampling) -> Record:
        context = replace(solver.new_context(), seed=seed, sampling=sampling | self.overrides)
        context.trajectory.follow(self._report)
        result = (await ask_row(solver, self.benchmark, row, self.resources, context)).result
        status: Outcome = "infrastructure_failure"
        score, explanation, error, judging = 0.0, "", result.error, {}
        if result.status in ("rejected", "bad_row"):  # trying again would change nothing
            status = "semantic_failure"
        elif result.status not in ("unavailable", "crashed"):
            verdict = await self.grader.grade(row, result.attempt, result.key)
            judging = verdict.usage
            if verdict.unjudged:
                error = verdict.grade.explanation
            else:
                score, explanation = float(verdict.grade.merit or 0), verdict.grade.explanation
                status = "success" if score > 0 else "semantic_failure"
        events = list(context.trajectory)
        degradations = {
            k: redact_locations(text) for k, text in sorted(result.degradations.items())
        }
        return Record(
            row.id,
            status,
            score,
            result.artefact or result.prediction,
            said_in(events),
            tool_events_in(events),
            timeless(result.usage),
            timeless(judging),
            seed,
            round(result.seconds, 3),
            error and redact_locations(error),
            Feedback(explanation, result.gold, result.status, degradations),
        )

    async def rescore(self, record: Record, row: Row) -> Record:
        """Apply today's rules to a stored rollout, so that both sides of a gain have the same."""
        if not (isinstance(self.grader.scorer, RuleScorer) and record.usable and record.was_asked):
            return record
        grade = (await self.grader.grade(row, Attempt(record.final_output), Key(row.id))).grade
        if (score := float(grade.merit or 0)) == record.score:
            return record
        status: Outcome = "success" if score > 0 else "semantic_failure"
        feedback = replace(record.metadata, feedback=grade.explanation)
        return replace(record, status=status, score=score, metadata=feedback)

    def _report(self, event: Event) -> None:
        if isinstance(event.body, Progress):
            self.resources.report(event.body)


def timeless(spent: Spending) -> Spending:
    """The same whenever and wherever the calls were made, and in whichever order they ended."""
    return {
        redact_paths(model): {
            role: replace(use, seconds=0.0) for role, use in sorted(roles.items())
        }
        for model, roles in sorted(spent.items())
    }
