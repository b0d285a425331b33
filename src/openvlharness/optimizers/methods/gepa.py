"""GEPA (Agrawal et al., arXiv:2507.19457): reflective prompt evolution, through an adapter that
holds the `gepa` library to a search's budget.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

from openvlharness.base.settings import ConfigSection, NonNegativeInt, PositiveInt
from openvlharness.optimizers import prompting
from openvlharness.optimizers.methods.method import Method, Temperature
from openvlharness.optimizers.prompting import fill_template, make_excerpt, proposed_prompt
from openvlharness.optimizers.records import PromptBundle, RolloutRecord
from openvlharness.optimizers.reflection import ReflectionRequest
from openvlharness.optimizers.search import Search, SearchScope

# The library weights a merge's ancestors by their scores, and raises if all are 0, so this offset
# is added to every score. It is a power of two, so that sums of 0-or-1 scores stay exact.
SCORE_OFFSET = 2.0**-20

# Roles are keyed by index. A merge draws random numbers while iterating over a set of roles, and
# the order of a set of strings differs between processes.
GepaCandidate = Mapping[int, str]
CasesByRole = Mapping[int, list[dict[str, RolloutRecord]]]
PromptProposer = Callable[[str, str, Sequence[RolloutRecord]], str]
"""Proposes a new prompt from a role, its prompt and its rollouts. "" skips the iteration."""


class GepaEngineSettings(ConfigSection):
    """The settings that all methods built on the `gepa` library share."""

    minibatch_size: PositiveInt = 3
    """The training rows that reflection reads, and on which a child must beat its parent."""
    max_merges: NonNegativeInt = 5
    """The maximum number of merges (crossovers) of two lineages. 0 turns merging off."""


class BatchRefusedError(Exception):
    """The next batch of rollouts would exceed the budget."""


class _EngineAbort(BaseException):
    """Carries an error through the `gepa` library, which would log it and keep spending."""


@dataclass
class GepaEngine:
    """Runs the `gepa` library on a `Search`, as the library's adapter, logger and callback."""

    search: Search
    settings: GepaEngineSettings
    propose: PromptProposer
    _: KW_ONLY
    whole_batches: bool = False
    """Whether to refuse a batch that exceeds the budget. Otherwise its unpaid rows score 0."""
    scores: list[float] = field(default_factory=list)
    """The mean validation score of each candidate so far."""

    def run(self, stop_reason: Callable[[], str | None]) -> str | None:
        """Evolve prompts until `stop_reason` returns a reason, and return that reason."""
        import gepa

        scope = self.search.scope
        try:
            gepa.optimize(
                dict(enumerate(scope.layout.prompts.values())),
                list(scope.train),
                list(scope.validation),
                adapter=self,
                reflection_minibatch_size=self.settings.minibatch_size,
                perfect_score=1 + SCORE_OFFSET,
                use_merge=self.settings.max_merges > 0,
                max_merge_invocations=self.settings.max_merges,
                stop_callbacks=lambda _: stop_reason() is not None,
                callbacks=[self],
                logger=self,
                track_best_outputs=False,
                seed=scope.seed,
            )
        except _EngineAbort as abort:
            raise abort.args[0] from None
        return stop_reason()

    def evaluate(
        self, batch: list[str], candidate: GepaCandidate, capture_traces: bool = False
    ) -> Any:
        import gepa

        rows = list(dict.fromkeys(batch))  # the library pads its batches with repeats
        if self.whole_batches and len(rows) > self.search.remaining:
            raise _EngineAbort(BatchRefusedError())
        by_row = {r.example_id: r for r in self.search.run(self._bundle(candidate), rows)}
        records = [by_row.get(row) for row in batch]
        scores = [SCORE_OFFSET + (record.score if record else 0) for record in records]
        return gepa.EvaluationBatch([None] * len(batch), scores, records)

    def make_reflective_dataset(
        self, candidate: GepaCandidate, evaluated: Any, roles: list[int]
    ) -> CasesByRole:
        records = {record.example_id: record for record in evaluated.trajectories if record}
        return {role: [{"record": record} for record in records.values()] for role in roles}

    def propose_new_texts(
        self, candidate: GepaCandidate, cases: CasesByRole, roles: list[int]
    ) -> GepaCandidate:
        [role] = roles
        if not self.search.remaining:
            return {}
        records = [case["record"] for case in cases[role]]
        try:
            prompt = self.propose(self.search.scope.roles[role], candidate[role], records)
        except Exception as error:
            raise _EngineAbort(error) from error
        return {role: prompt} if prompt and prompt != candidate[role].strip() else {}

    def on_valset_evaluated(self, event: Mapping[str, Any]) -> None:
        bundle = self._bundle(event["candidate"])
        score = round(event["average_score"] - SCORE_OFFSET, 12)
        if not self.scores or score > max(self.scores):
            self.search.adopt(bundle)
        self.scores.append(score)
        parents = list(event["parent_ids"])
        self.search.note("candidate", bundle=bundle.sha256, parents=parents, validation=score)

    def log(self, message: str) -> None:
        """Discard the library's log messages, which it would otherwise print to stdout."""

    def _bundle(self, candidate: GepaCandidate) -> PromptBundle:
        return PromptBundle({role: candidate[n] for n, role in enumerate(self.search.scope.roles)})


class Gepa(Method):
    """Evolves one role's prompt at a time by reflection, from a Pareto front of candidates.

    It takes a parent from the Pareto front over the validation rows, and rewrites one role's prompt
    from a minibatch of rollouts. A child that beats its parent on the minibatch is scored on all
    validation rows. Lineages are also merged. With the published split sizes, the seed costs 50
    rollouts and each accepted child 56.
    """

    name = "gepa"
    required_modules = {"gepa": "optimize"}  # noqa: RUF012

    class Settings(GepaEngineSettings):
        temperature: Temperature = 1.0
        """The reflection model's temperature."""
        plateau: PositiveInt | None = 3
        """Stop after this many new candidates without a gain on validation. None turns this off."""
        max_full_evals: PositiveInt | None = 5
        """Stop after this many times as many rollouts as there are training and validation rows.
        None sets no such limit.
        """

    settings: Settings

    def min_useful_budget(self, scope: SearchScope) -> int:
        return 2 * (len(scope.validation) + self.settings.minibatch_size)

    def run(self, search: Search) -> str:
        engine = GepaEngine(search, self.settings, partial(self._propose, search))
        return str(engine.run(lambda: self._stop_reason(search, engine.scores)))

    def _stop_reason(self, search: Search, scores: Sequence[float]) -> str | None:
        plateau, passes = self.settings.plateau, self.settings.max_full_evals
        if plateau and len(scores) - 1 - scores.index(max(scores)) >= plateau:
            return "full_eval_plateau"
        if not search.remaining:
            return "rollout_budget_spent"
        rows = len(search.scope.train) + len(search.scope.validation)
        return "max_full_evals" if passes and search.spent >= passes * rows else None

    def _propose(
        self, search: Search, role: str, prompt: str, records: Sequence[RolloutRecord]
    ) -> str:
        cases = [
            [
                *prompting.task_parts(search, record.example_id),
                *prompting.tool_call_parts(record, role),
                make_excerpt("What the role said", prompting.role_output(record, role), 3000),
                make_excerpt("The system's final answer", record.final_output, 2000),
                prompting.outcome_excerpt(record),
            ]
            for record in records
        ]
        team = prompting.describe_team(search, role)
        parts = fill_template("gepa", team=team, prompt=prompt, cases=prompting.number_cases(cases))
        reply = search.reflect(ReflectionRequest("mutate", parts, self.settings.temperature))
        return proposed_prompt(reply)
