"""GEPA (Agrawal et al., arXiv:2507.19457), and the adapter that holds the `gepa` library to a
search's budget.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from openvlharness.base.settings import ConfigSection, NonNegativeInt, PositiveInt
from openvlharness.optimizers import prompting
from openvlharness.optimizers.methods.method import Method, Temperature
from openvlharness.optimizers.prompting import fill_template, make_excerpt, outermost_code_block
from openvlharness.optimizers.records import PromptBundle, RolloutRecord
from openvlharness.optimizers.reflection import ReflectionRequest
from openvlharness.optimizers.search import Search, SearchScope

# The library weights a merge's ancestors by their scores, and raises if those are all 0. Every
# score is lifted by this, a power of two, so that sums of right and wrong rows stay exact.
SCORE_OFFSET = 2.0**-20

# Roles go by number: a merge draws at random while it walks a set of them, and the order of a set
# of strings differs from process to process.
GepaCandidate = Mapping[int, str]
PromptProposer = Callable[[str, str, Sequence[RolloutRecord]], str]
"""A new prompt from the role, its prompt and its rollouts. An empty one skips the iteration."""


class GepaEngineSettings(ConfigSection):
    minibatch_size: PositiveInt = 3
    max_merges: NonNegativeInt = 5


class BatchRefusedError(Exception):
    """The next batch would cross the budget."""


class _EngineAbort(BaseException):
    """Takes an error past the library, which would log it and go on spending rollouts."""


@dataclass
class GepaEngine:
    """The library's adapter, logger and callback. `scores` are the candidates' validation means.

    A batch that crosses the budget is refused if `whole_batches`. Otherwise its last rows score 0.
    """

    search: Search
    settings: GepaEngineSettings
    propose: PromptProposer
    whole_batches: bool = False
    scores: list[float] = field(default_factory=list)

    def run(self, stop_reason: Callable[[], str | None]) -> str | None:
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
        except _EngineAbort as escape:
            raise escape.args[0] from None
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
    ) -> dict[int, list[dict[str, RolloutRecord]]]:
        records = {record.example_id: record for record in evaluated.trajectories if record}
        return {role: [{"record": record} for record in records.values()] for role in roles}

    def propose_new_texts(
        self,
        candidate: GepaCandidate,
        cases: Mapping[int, list[dict[str, RolloutRecord]]],
        roles: list[int],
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
        bundle, score = (
            self._bundle(event["candidate"]),
            round(event["average_score"] - SCORE_OFFSET, 12),
        )
        if not self.scores or score > max(self.scores):
            self.search.adopt(bundle)
        self.scores.append(score)
        parents = list(event["parent_ids"])
        self.search.note("candidate", bundle=bundle.sha256, parents=parents, validation=score)

    def log(self, message: str) -> None:
        """With no logger, the library would print to stdout."""

    def _bundle(self, candidate: GepaCandidate) -> PromptBundle:
        return PromptBundle({role: candidate[n] for n, role in enumerate(self.search.scope.roles)})


class Gepa(Method):
    """Evolves one role's prompt at a time by reflection, from a Pareto front of candidates."""

    name = "gepa"
    required_modules = {"gepa": "optimize"}  # noqa: RUF012

    class Settings(GepaEngineSettings):
        temperature: Temperature = 1.0
        plateau: PositiveInt | None = 3
        max_full_evals: PositiveInt | None = 5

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
        return outermost_code_block(
            search.reflect(ReflectionRequest("mutate", parts, self.settings.temperature))
        )
