"""MASPO (arXiv:2605.06623): a beam search over each role's prompt, scored by pairwise comparisons
of the role's output and of its effect on the team.
"""

from __future__ import annotations

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from openvlharness.base.parsing import parse_verdict, unquoted_matches, verdict_text
from openvlharness.base.settings import ConfigSection, NonNegativeInt, PositiveInt
from openvlharness.base.text import truncate_middle
from openvlharness.optimizers import prompting
from openvlharness.optimizers.methods.method import Method, Temperature
from openvlharness.optimizers.prompting import fill_template, make_excerpt, text_between
from openvlharness.optimizers.records import RolloutRecord
from openvlharness.optimizers.reflection import ReflectionRequest
from openvlharness.optimizers.search import BundleTrial, Search, SearchScope

TIE = 0.5
MAX_COMPARED_MESSAGES = 3
RolloutPair = tuple[RolloutRecord, RolloutRecord]
"""The parent prompt's rollout of a row, and the child prompt's."""
Beam = dict[str, float]
"""Prompts with their cumulative scores, best first."""


class Maspo(Method):
    """Beam search role by role, judging each output locally, by its reader, and by the metric.

    The roles take turns. A child prompt is compared with its parent on its own output, on the next
    role's output and on the task's score, and the judge sees both orders. A role's turn costs up to
    150 rollouts, so raise the budget for more than four roles.
    """

    name = "maspo"

    class Settings(ConfigSection):
        beam_width: PositiveInt = 2
        """The number of prompts that each role's beam keeps."""
        max_depth: PositiveInt = 9
        """The total number of beam search steps for each role."""
        steps_per_turn: PositiveInt = 3
        """The steps that a role takes before it is the next role's turn."""
        batch_size: PositiveInt = 10
        """The training rows on which a child is compared with its parent."""
        hard_rows: NonNegativeInt = 5
        """The most rows of a batch that are taken from the preceding roles' hard rows."""
        buffer_size: NonNegativeInt = 3
        """The number of hard rows that a role keeps: rows where its output improved, but a later
        result got worse.
        """
        temperature: Temperature = 0.7
        """The reflection model's temperature when it writes a prompt."""

    settings: Settings

    def min_useful_budget(self, scope: SearchScope) -> int:
        return 2 * min(self.settings.batch_size, len(scope.train))

    def run(self, search: Search) -> str:
        scope, settings = search.scope, self.settings
        generator, buffers = random.Random(scope.seed), dict[str, list[str]]()
        order = sorted(scope.roles, key=lambda role: role == scope.manager)
        roles = [_RoleBeamSearch(name, search, settings, generator, buffers) for name in order]
        for depth in range(0, settings.max_depth, settings.steps_per_turn):
            for role in roles:
                role.rescore_beam()
                for _ in range(min(settings.steps_per_turn, settings.max_depth - depth)):
                    if not search.remaining:
                        return "budget"
                    role.step()
        return "maximum_search_depth" if search.remaining else "budget"


@dataclass
class _RoleBeamSearch:
    """The beam search over one role's prompt, while the other roles keep their best prompts."""

    name: str
    search: Search
    settings: Maspo.Settings
    generator: random.Random
    hard_row_buffers: dict[str, list[str]]
    """Each role's hard rows, shared so that the roles after it train on them."""

    def __post_init__(self) -> None:
        scope = self.search.scope
        self.beam: Beam = {scope.seed_bundle[self.name]: 0.0}
        self._best = 0.0
        flow = [(worker, manager) for manager, worker in scope.edges] if scope.manager else []
        flow += scope.edges if scope.layout.topology == "sequential" else []
        self._successor = next((after for role, after in flow if role == self.name), None)
        self._predecessors = [before for before, role in flow if role == self.name]
        if scope.manager and scope.manager != self.name:
            self._predecessors.append(scope.manager)
        self._judged = self.name if self._successor else None

    def rescore_beam(self) -> None:
        """Score the beam afresh, because the other roles' prompts changed since the last turn."""
        search, current = self.search, self.search.best[self.name]
        others = [prompt for prompt in self.beam if prompt != current]
        self.beam, self._best = {current: 0.0}, 0.0
        if others and search.remaining:
            rows = self._sample_batch([])
            trials = [BundleTrial(search.best | {self.name: p}, rows) for p in (current, *others)]
            base, *other_records = search.run_all(trials, paired=True)
            for prompt, records in zip(others, other_records, strict=True):
                self.beam[prompt] = compare_with_parent(search, base, records, self._judged).score
            self._prune(self.beam)

    def step(self) -> None:
        """Expand every prompt in the beam. A child that does not win is replaced by its parent."""
        candidates: Beam = {}
        wins_of: dict[str, PairwiseWins] = {}
        for parent, cumulative in self.beam.items():
            for child, wins in self._expand(parent) or [(parent, None)]:
                gain = wins.score if wins else 0.0
                prompt, score = (child, cumulative + gain) if gain > 0 else (parent, cumulative)
                if prompt not in candidates or score > candidates[prompt]:
                    candidates[prompt] = score
                    wins_of |= {prompt: wins} if wins and gain > 0 else {}
        if (leader := self._prune(candidates)) in wins_of and (hard := wins_of[leader].hard_rows()):
            self.hard_row_buffers[self.name] = hard[: self.settings.buffer_size]
        self.search.note("step", role=self.name, beam=list(self.beam.values()))

    def _prune(self, candidates: Beam) -> str | None:
        """Cut the beam to its width. If its top prompt is a new best, adopt and return it."""
        ranked = sorted(candidates.items(), key=lambda item: -item[1])
        self.beam, (leader, score) = dict(ranked[: self.settings.beam_width]), ranked[0]
        if score <= self._best:
            return None
        self._best = score
        self.search.adopt(self.search.best | {self.name: leader})
        return leader

    def _expand(self, parent: str) -> list[tuple[str, PairwiseWins | None]]:
        """Write one child prompt from each half of a batch, and compare each with the parent.

        A child that is empty or unchanged is not run, and has None for its wins.
        """
        search = self.search
        hard = [row for role in self._predecessors for row in self.hard_row_buffers.get(role, ())]
        records = search.run(search.best | {self.name: parent}, self._sample_batch(hard))
        if not search.remaining:
            return []
        middle = (len(records) + 1) // 2
        halves = [half for half in (records[:middle], records[middle:]) if half]
        replies = search.reflect_all([self._mutation_request(parent, half) for half in halves])
        children = [text_between(reply, "<prompt>", "</prompt>") for reply in replies]
        fresh = [child for child in dict.fromkeys(children) if child not in ("", parent.strip())]
        rows = [record.example_id for record in records]
        trials = [
            BundleTrial(search.best | {self.name: child}, rows, reuse_seeds_of=records)
            for child in fresh
        ]
        wins = {
            child: compare_with_parent(search, records, rollouts, self._judged, self._successor)
            for child, rollouts in zip(fresh, search.run_all(trials), strict=True)
        }
        return [(child, wins.get(child)) for child in children]

    def _sample_batch(self, hard: Sequence[str]) -> list[str]:
        draw, size, hard = self.generator.sample, self.settings.batch_size, [*dict.fromkeys(hard)]
        rows = draw(hard, min(len(hard), self.settings.hard_rows, size))
        others = [row for row in self.search.scope.train if row not in rows]
        rows += draw(others, min(len(others), size - len(rows)))
        return draw(rows, len(rows))

    def _mutation_request(self, prompt: str, records: Sequence[RolloutRecord]) -> ReflectionRequest:
        search, role = self.search, self.name
        cases = [
            [
                *prompting.task_parts(search, record.example_id, 2000),
                make_excerpt(
                    "What it was told",
                    prompting.format_transcript(prompting.messages_received(record, role)),
                    2000,
                ),
                *prompting.tool_call_parts(record, role, 1500),
                make_excerpt("Its output", prompting.role_output(record, role), 2000),
                prompting.outcome_excerpt(record),
            ]
            for record in records
        ]
        parts = fill_template(
            "maspo_mutate",
            team=prompting.describe_team(search, role),
            prompt=prompt,
            contract=prompting.answer_instruction(search),
            cases=prompting.number_cases(cases),
        )
        return ReflectionRequest("mutate", parts, self.settings.temperature)


@dataclass(frozen=True)
class PairwiseWins:
    """A child prompt's results against its parent, by row: 1 is a win, 0.5 a tie, 0 a loss."""

    metric: dict[str, float]
    """By the task's score."""
    local: dict[str, float]
    """By a judge's comparison of the role's own output. Empty for a role that gives the answer."""
    lookahead: dict[str, float]
    """By a judge's comparison of the next role's output."""

    @property
    def score(self) -> float:
        rates = (fmean(wins.values()) if wins else None for wins in (self.local, self.lookahead))
        return joint_score(fmean(self.metric.values()), *rates) if self.metric else 0.0

    def hard_rows(self) -> list[str]:
        """The rows where the child's own output won, but the next role's output or the score lost.

        Rows that lost both come first, then those that lost only the lookahead.
        """
        lost = {
            row: (self.lookahead.get(row, TIE) < TIE, self.metric[row] < TIE)
            for row, local in self.local.items()
            if local > TIE
        }
        return sorted((row for row in lost if any(lost[row])), key=lost.__getitem__, reverse=True)


def joint_score(metric: float, local: float | None = None, lookahead: float | None = None) -> float:
    """MASPO's weighted mean of the three win rates, minus 0.5. Positive if the child is better."""
    if local is None:
        rate = metric
    elif lookahead is None:
        rate = 0.7 * local + 0.3 * metric
    else:
        rate = 0.4 * (local + lookahead) + 0.2 * metric
    return round(rate - TIE, 12)


def compare_with_parent(
    search: Search,
    parent: Sequence[RolloutRecord],
    child: Sequence[RolloutRecord],
    local: str | None = None,
    lookahead: str | None = None,
) -> PairwiseWins:
    """Compare a child prompt's rollouts with its parent's, row by row.

    `local` and `lookahead` name the roles whose outputs are judged. The budget may have cut either
    list short.
    """
    pairs = list(zip(parent, child, strict=False))
    metric = {
        old.example_id: TIE if new.score == old.score else float(new.score > old.score)
        for old, new in pairs
    }
    reached = [p for p in pairs if lookahead and all(r.messages_from(lookahead) for r in p)]
    return PairwiseWins(
        metric,
        _judge_pairs(search, pairs, local) if local else {},
        _judge_pairs(search, reached, lookahead) if lookahead else {},
    )


def _judge_pairs(search: Search, pairs: Sequence[RolloutPair], role: str) -> dict[str, float]:
    """Judge a role's output in pairs of rollouts, in both orders to cancel position bias."""
    wins, requests, rows = {old.example_id: TIE for old, _ in pairs}, [], []
    duty = truncate_middle(search.scope.seed_bundle[role], 2000)
    for pair in pairs:
        old, new = (prompting.role_output(record, role, MAX_COMPARED_MESSAGES) for record in pair)
        if old and new and old != new:
            rows.append(pair[0].example_id)
            task = prompting.task_parts(search, rows[-1], 2000)
            for a, b in ((new, old), (old, new)):
                outputs = [make_excerpt("Output A", a, 3000), make_excerpt("Output B", b, 3000)]
                parts = fill_template(
                    "maspo_judge", role=role, duty=duty, task=task, outputs=outputs
                )
                requests.append(ReflectionRequest("compare", parts, temperature=0))
    verdicts = [parse_preference(reply) for reply in search.reflect_all(requests)]
    for row, first, second in zip(rows, verdicts[::2], verdicts[1::2], strict=True):
        wins[row] = (_win(first, "A") + _win(second, "B")) / 2
    return wins


def _win(verdict: str | None, child: str) -> float:
    return TIE if verdict is None else float(verdict == child)


def parse_preference(reply: str) -> str | None:
    """Parse a pairwise judge's verdict as "A" or "B", ignoring `<answer>` tags that it quotes."""
    if tagged := unquoted_matches(r"<answer>([^<]*)(?:</answer>|\Z)", verdict_text(reply)):
        return _letter(tagged[-1][1])
    return parse_verdict(reply, "verdict|answer|winner|choice|better(?: output)?", _letter)


def _letter(text: str) -> str | None:
    found = re.fullmatch(r"\W*(?:output )?([AB])\W*", text, re.IGNORECASE)
    return found[1].upper() if found else None
