"""HiveMind (arXiv:2512.06432): find the team role with the lowest Shapley value, and append lessons
to its prompt.
"""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, count
from math import factorial
from statistics import fmean
from typing import Annotated

from pydantic import Field

from openvlharness.base.settings import ConfigSection, PositiveInt
from openvlharness.models.types import MessagePart
from openvlharness.optimizers import prompting
from openvlharness.optimizers.methods.method import Method, Temperature
from openvlharness.optimizers.prompting import fill_template, make_excerpt
from openvlharness.optimizers.records import RolloutRecord, mean_score
from openvlharness.optimizers.reflection import ReflectionRequest
from openvlharness.optimizers.search import BundleTrial, EpochSampler, Search, SearchScope

Coalition = frozenset[str]
LESSONS_HEADING = "Lessons from earlier runs:"
MAX_LESSONS_PER_BLOCK, MAX_CASES = 5, 6


class HiveMind(Method):
    """Disables team members to get their Shapley values, and teaches the weakest. For teams.

    Each cycle runs every coalition on a training batch, appends lessons to the weakest role's seed
    prompt, and keeps them if they win on a validation batch. With four members, a cycle costs 90
    rollouts.
    """

    name = "hivemind"

    class Settings(ConfigSection):
        train_batch: PositiveInt = 5
        """The training rows that each coalition runs on in a cycle."""
        validation_batch: PositiveInt = 5
        """The validation rows on which the new lessons are compared with the current prompts."""
        max_coalitions: Annotated[PositiveInt, Field(ge=2)] = 40
        """The most coalitions in a cycle. A larger team gets Shapley values by sampling."""
        manager_every: PositiveInt = 3
        """A centralized team's manager is never disabled, and is taught once in this many cycles.
        """
        lesson_blocks: PositiveInt = 6
        """How many of a role's latest blocks of lessons its prompt keeps."""
        max_cycles: PositiveInt | None = None
        """The maximum number of cycles. None runs until the budget is spent."""
        temperature: Temperature = 0.7
        """The reflection model's temperature."""

    settings: Settings

    def unsupported_reason(self, scope: SearchScope) -> str | None:
        if len(scope.layout.members) > 1 and scope.layout.optional:
            return None
        return "switches a team's members off, and a single agent has none; choose a --topology"

    def min_useful_budget(self, scope: SearchScope) -> int:
        return len(self._game(scope, random.Random(scope.seed)).coalitions) + 2

    def run(self, search: Search) -> str:
        scope, settings = search.scope, self.settings
        game = self._game(scope, generator := random.Random(scope.seed))
        train = EpochSampler(scope.train, generator)
        validation = EpochSampler(scope.validation, generator)
        train_size, validation_size = self._batch_sizes(scope, len(game.coalitions))
        lessons: dict[str, list[str]] = {role: [] for role in scope.roles}
        times_taught: Counter[str] = Counter()
        for cycle in count(1):
            if settings.max_cycles and cycle > settings.max_cycles:
                return "max_cycles"
            if search.remaining < len(game.coalitions) * train_size + 2 * validation_size:
                break
            shapley, records = _evaluate_coalitions(search, game, train.take(train_size))
            role = min(shapley, key=lambda role: (round(shapley[role], 9), times_taught[role]))
            role = scope.manager if scope.manager and not cycle % settings.manager_every else role
            times_taught[role] += 1
            accepted = False
            if block := self._write_lessons(search, role, shapley.get(role), records):
                blocks = [*lessons[role], block][-settings.lesson_blocks :]
                prompt = "\n".join([f"{scope.seed_bundle[role]}\n\n{LESSONS_HEADING}", *blocks])
                accepted = _adopt_if_better(search, role, prompt, validation.take(validation_size))
                if accepted:
                    lessons[role] = blocks
            search.note("cycle", shapley=shapley, target=role, accepted=accepted)
        return "budget"

    def _game(self, scope: SearchScope, generator: random.Random) -> CoalitionGame:
        players = scope.layout.optional
        return CoalitionGame.with_limit(players, self.settings.max_coalitions, generator)

    def _batch_sizes(self, scope: SearchScope, coalitions: int) -> tuple[int, int]:
        """The training and validation batch sizes, reduced until one cycle fits the budget."""
        train = min(self.settings.train_batch, len(scope.train))
        validation = min(self.settings.validation_batch, len(scope.validation))
        while coalitions * train + 2 * validation > scope.budget and max(train, validation) > 1:
            if train >= validation:
                train -= 1
            else:
                validation -= 1
        return train, validation

    def _write_lessons(
        self, search: Search, role: str, shapley: float | None, records: Sequence[RolloutRecord]
    ) -> str:
        """Ask the reflection model for a list of lessons from a role's wins and losses."""

        def cases(title: str, chosen: Sequence[RolloutRecord]) -> list[MessagePart]:
            excerpts = [
                [
                    *prompting.task_parts(search, record.example_id, 300),
                    *prompting.tool_call_parts(record, role, 600),
                    make_excerpt("The role's output", prompting.role_output(record, role), 400),
                    prompting.outcome_excerpt(record, 400),
                ]
                for record in chosen[:MAX_CASES]
            ]
            return prompting.number_cases(excerpts, title)

        parts = fill_template(
            "hivemind",
            team=prompting.describe_team(search, role),
            share="not measured, as it is always present" if shapley is None else f"{shapley:+.3f}",
            prompt=search.best[role],
            lost=cases("Lost case", [record for record in records if record.score < 0.5]),
            won=cases("Won case", [record for record in records if record.score >= 0.5]),
        )
        reply = search.reflect(ReflectionRequest("lessons", parts, self.settings.temperature))
        lessons = prompting.parse_bullets(prompting.text_between(reply, "<lessons>", "</lessons>"))
        return prompting.format_bullets(lessons[:MAX_LESSONS_PER_BLOCK])


@dataclass(frozen=True)
class CoalitionGame:
    """A cooperative game among team members, for exact or Monte Carlo Shapley values."""

    players: Sequence[str]
    permutations: Sequence[Sequence[str]] = ()
    """Sampled orders in which the players join. If empty, every coalition is evaluated."""

    @classmethod
    def with_limit(
        cls, players: Sequence[str], max_coalitions: int, generator: random.Random
    ) -> CoalitionGame:
        """The exact game if it fits `max_coalitions`, else as many permutations as fit, or one."""
        if 2 ** len(players) <= max_coalitions:
            return cls(players)
        # All permutations share the empty and the full coalition.
        samples = max(1, (max_coalitions - 2) // (len(players) - 1))
        return cls(players, [generator.sample(players, len(players)) for _ in range(samples)])

    @property
    def coalitions(self) -> list[Coalition]:
        sizes = range(len(self.players) + 1)
        if not self.permutations:
            return [frozenset(c) for size in sizes for c in combinations(self.players, size)]
        return list(dict.fromkeys(frozenset(o[:size]) for size in sizes for o in self.permutations))

    def shapley_values(self, values: Mapping[Coalition, float]) -> dict[str, float]:
        """Each player's Shapley value. They sum to the full coalition's gain over the empty one."""
        return {player: self._shapley_value(player, values) for player in self.players}

    def _shapley_value(self, player: str, values: Mapping[Coalition, float]) -> float:
        def gain(before: Coalition) -> float:
            return values[before | {player}] - values[before]

        if self.permutations:
            ahead = (order[: order.index(player)] for order in self.permutations)
            return fmean(gain(frozenset(players)) for players in ahead)
        n = len(self.players)
        return sum(
            factorial(len(others)) * factorial(n - len(others) - 1) / factorial(n) * gain(others)
            for others in self.coalitions
            if player not in others
        )


def _evaluate_coalitions(
    search: Search, game: CoalitionGame, rows: Sequence[str]
) -> tuple[dict[str, float], list[RolloutRecord]]:
    """Run every coalition, and return each role's Shapley value and the full team's rollouts.

    The values of members that share a role are summed.
    """
    coalitions = game.coalitions
    trials = [
        BundleTrial(search.best, rows, [p for p in game.players if p not in c]) for c in coalitions
    ]
    rollouts = dict(zip(coalitions, search.run_all(trials, paired=True), strict=True))
    values = game.shapley_values({c: mean_score(records) for c, records in rollouts.items()})
    shapley: dict[str, float] = {}
    for member in search.scope.layout.members:
        if member.name in values:
            shapley[member.role] = shapley.get(member.role, 0.0) + values[member.name]
    return shapley, rollouts[frozenset(game.players)]


def _adopt_if_better(search: Search, role: str, prompt: str, rows: Sequence[str]) -> bool:
    """Adopt a role's new prompt if it strictly beats the incumbent on `rows`, with paired seeds."""
    candidate = search.best | {role: prompt}
    trials = [BundleTrial(search.best, rows), BundleTrial(candidate, rows)]
    before, after = map(mean_score, search.run_all(trials, paired=True))
    if after > before:
        search.adopt(candidate)
    return after > before
