"""HiveMind (arXiv:2512.06432): find the member with the lowest Shapley value, and add lessons to
its prompt.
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
from openvlharness.optimizers.prompting import (
    fill_template,
    format_bullets,
    make_excerpt,
    parse_bullets,
    text_between,
)
from openvlharness.optimizers.records import RolloutRecord, mean_score
from openvlharness.optimizers.reflection import ReflectionRequest
from openvlharness.optimizers.search import BundleTrial, EpochSampler, Search, SearchScope

Coalition = frozenset[str]


@dataclass(frozen=True)
class CoalitionGame:
    """`orders` are the sampled orders of joining. With none, every coalition is played."""

    players: Sequence[str]
    permutations: Sequence[Sequence[str]] = ()

    @classmethod
    def with_limit(
        cls, players: Sequence[str], max_coalitions: int, generator: random.Random
    ) -> CoalitionGame:
        """One with at most `most` coalitions, or with a single order if even that has more."""
        if 2 ** len(players) <= max_coalitions:
            return cls(players)
        count = max(
            1, (max_coalitions - 2) // (len(players) - 1)
        )  # all share the empty and the full one
        return cls(players, [generator.sample(players, len(players)) for _ in range(count)])

    @property
    def coalitions(self) -> list[Coalition]:
        sizes = range(len(self.players) + 1)
        if not self.permutations:
            return [frozenset(c) for size in sizes for c in combinations(self.players, size)]
        return list(dict.fromkeys(frozenset(o[:size]) for size in sizes for o in self.permutations))

    def shapley_values(self, values: Mapping[Coalition, float]) -> dict[str, float]:
        """They add up to the full coalition's value less the empty one's."""
        return {player: self._shapley_value(player, values) for player in self.players}

    def _shapley_value(self, player: str, values: Mapping[Coalition, float]) -> float:
        def gain(before: Coalition) -> float:
            return values[before | {player}] - values[before]

        if self.permutations:
            return fmean(
                gain(frozenset(order[: order.index(player)])) for order in self.permutations
            )
        n = len(self.players)
        return sum(
            factorial(len(others)) * factorial(n - len(others) - 1) / factorial(n) * gain(others)
            for others in self.coalitions
            if player not in others
        )


LESSONS_HEADING = "Lessons from earlier runs:"
MAX_LESSONS_PER_BLOCK, MAX_CASES = 5, 6


class HiveMind(Method):
    """Switches members off to get their Shapley values, and teaches the weakest. For teams."""

    name = "hivemind"

    class Settings(ConfigSection):
        train_batch: PositiveInt = 5
        validation_batch: PositiveInt = 5
        max_coalitions: Annotated[PositiveInt, Field(ge=2)] = 40
        manager_every: PositiveInt = 3
        lesson_blocks: PositiveInt = 6
        max_cycles: PositiveInt | None = None
        temperature: Temperature = 0.7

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
        train, validation = (
            EpochSampler(scope.train, generator),
            EpochSampler(scope.validation, generator),
        )
        playing, checking = self._batch_sizes(scope, len(game.coalitions))
        lessons: dict[str, list[str]] = {role: [] for role in scope.roles}
        taught: Counter[str] = Counter()
        for cycle in count(1):
            if settings.max_cycles and cycle > settings.max_cycles:
                return "max_cycles"
            if search.remaining < len(game.coalitions) * playing + 2 * checking:
                break
            shares, records = _evaluate_coalitions(search, game, train.take(playing))
            role = min(shares, key=lambda role: (round(shares[role], 9), taught[role]))
            role = scope.manager if scope.manager and not cycle % settings.manager_every else role
            taught[role] += 1
            accepted = False
            if block := self._write_lessons(search, role, shares.get(role), records):
                blocks = [*lessons[role], block][-settings.lesson_blocks :]
                prompt = "\n".join([f"{scope.seed_bundle[role]}\n\n{LESSONS_HEADING}", *blocks])
                if accepted := _adopt_if_better(search, role, prompt, validation.take(checking)):
                    lessons[role] = blocks
            search.note("cycle", shapley=shares, target=role, accepted=accepted)
        return "budget"

    def _game(self, scope: SearchScope, generator: random.Random) -> CoalitionGame:
        return CoalitionGame.with_limit(
            scope.layout.optional, self.settings.max_coalitions, generator
        )

    def _batch_sizes(self, scope: SearchScope, coalitions: int) -> tuple[int, int]:
        """They shrink, the larger first, until one cycle fits the budget."""
        playing = min(self.settings.train_batch, len(scope.train))
        checking = min(self.settings.validation_batch, len(scope.validation))
        while coalitions * playing + 2 * checking > scope.budget and max(playing, checking) > 1:
            playing, checking = (
                (playing - 1, checking) if playing >= checking else (playing, checking - 1)
            )
        return playing, checking

    def _write_lessons(
        self, search: Search, role: str, share: float | None, records: Sequence[RolloutRecord]
    ) -> str:
        def cases(title: str, chosen: Sequence[RolloutRecord]) -> list[MessagePart]:
            shown = [
                [
                    *prompting.task_parts(search, record.example_id, 300),
                    *prompting.tool_call_parts(record, role, 600),
                    make_excerpt("The role's output", prompting.role_output(record, role), 400),
                    prompting.outcome_excerpt(record, 400),
                ]
                for record in chosen[:MAX_CASES]
            ]
            return prompting.number_cases(shown, title)

        parts = fill_template(
            "hivemind",
            team=prompting.describe_team(search, role),
            share="not measured, as it is always present" if share is None else f"{share:+.3f}",
            prompt=search.best[role],
            lost=cases("Lost case", [record for record in records if record.score < 0.5]),
            won=cases("Won case", [record for record in records if record.score >= 0.5]),
        )
        reply = search.reflect(ReflectionRequest("lessons", parts, self.settings.temperature))
        return format_bullets(
            parse_bullets(text_between(reply, "<lessons>", "</lessons>"))[:MAX_LESSONS_PER_BLOCK]
        )


def _evaluate_coalitions(
    search: Search, game: CoalitionGame, rows: Sequence[str]
) -> tuple[dict[str, float], list[RolloutRecord]]:
    """The Shapley value of each role, in which replicas add up, and the whole team's rollouts."""
    coalitions = game.coalitions
    trials = [
        BundleTrial(search.best, rows, [p for p in game.players if p not in c]) for c in coalitions
    ]
    played = dict(zip(coalitions, search.run_all(trials, paired=True), strict=True))
    values = game.shapley_values(
        {coalition: mean_score(each) for coalition, each in played.items()}
    )
    shares: dict[str, float] = {}
    for member in search.scope.layout.members:
        if member.name in values:
            shares[member.role] = shares.get(member.role, 0.0) + values[member.name]
    return shares, played[frozenset(game.players)]


def _adopt_if_better(search: Search, role: str, prompt: str, rows: Sequence[str]) -> bool:
    """Adopts the prompt if it is strictly better than the current one."""
    candidate = search.best | {role: prompt}
    trials = [BundleTrial(search.best, rows), BundleTrial(candidate, rows)]
    before, after = map(mean_score, search.run_all(trials, paired=True))
    if after > before:
        search.adopt(candidate)
    return after > before
