"""The task model tries each candidate prompt alone, and rates the outputs and the hand-offs."""

from __future__ import annotations

import re
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, product, zip_longest

import numpy as np
from numpy.typing import NDArray

from openvlharness.base.text import clipped
from openvlharness.base.verdicts import final_statement
from openvlharness.models.messages import Part
from openvlharness.optimizers.advice import Ask
from openvlharness.optimizers.methods import evidence
from openvlharness.optimizers.methods.mapro.inference import Factor
from openvlharness.optimizers.records import Record
from openvlharness.optimizers.search import Search
from openvlharness.optimizers.wording import excerpt, filled

TEMPERATURE = 0.2
FLOOR, UNSURE = 1e-6, 0.5
GOOD, BAD = 0.75, 0.4
DEMOS_KEPT, DEMOS_SHOWN = 6, 3
# A number that stands alone, or a decimal: "3 errors" and "1. First" are no ratings.
RATING = re.compile(
    r"[\s*_`\[(]*(?P<value>-?(?>\d{1,9}(?P<decimals>[.,]\d+)?|\.\d+))"
    r"(?:(?P<percent> ?%)| ?(?:/|out of) ?(?P<scale>[1-9]\d{0,2})(?:\.0)?)?"
    r"(?:[\s*_`\]).]*$|[*_`]* [-–—(]|(?(decimals)[*_`]*[.,:;]? (?!is\b|to\b)|(?!)))"
)
Pools = Mapping[str, Sequence[str]]


def read_rating(reply: str) -> float | None:
    """The judge's own rating, from 0 to 1. It may be on a scale of 1, 10 or 100, or name one."""
    untagged = re.sub(r"(?im)^<answer>(.*)</answer>$", r"\1", reply)
    return final_statement(untagged, "rating|score", _rating)


def _rating(text: str) -> float | None:
    if not (found := RATING.match(text)):
        return None
    value = float(found["value"].replace(",", "."))
    usual = 100 if found["percent"] else 1 if value <= 1 else 10 if value <= 10 else 100
    return min(1.0, max(0.0, value / int(found["scale"] or usual)))


@dataclass(frozen=True)
class Ratings:
    """`outputs` are by role and candidate, one for each input. An edge is by its two roles."""

    outputs: Mapping[tuple[str, int], Sequence[str]]
    nodes: Mapping[str, NDArray[np.float64]]
    edges: Mapping[tuple[str, str], NDArray[np.float64]]


@dataclass
class Rater:
    """Members that share a role are one variable, whose factors count once for each of them."""

    search: Search
    probe_tokens: int
    judge_tokens: int
    asked: int = 0
    unreadable: int = 0
    _demos: defaultdict[tuple[str, str], deque[str]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=DEMOS_KEPT))
    )

    def __post_init__(self) -> None:
        layout = self.search.scope.layout
        role = {member.name: member.role for member in layout.members}
        self._members = Counter(role.values())
        self._hand_offs = Counter((role[sender], role[reader]) for sender, reader in layout.edges)

    def rate(self, pools: Pools, records: Sequence[Record]) -> Ratings:
        inputs = {role: [self._input(record, role) for record in records] for role in pools}
        candidates = [(role, k) for role, pool in pools.items() for k in range(len(pool))]
        probes = [
            Ask("probe", given, TEMPERATURE, self.probe_tokens, pools[role][k], partial=True)
            for role, k in candidates
            for given in inputs[role]
        ]
        replies = iter(self.search.consult_all(probes))
        outputs = {candidate: [next(replies) for _ in records] for candidate in candidates}

        def node(role: str, k: int) -> list[Ask]:
            return [
                self._judging("mapro_node", role, given, output, duty=pools[role][0])
                for given, output in zip(inputs[role], outputs[role, k], strict=True)
            ]

        def edge(sender: str, k: int, reader: str, prompt: str) -> list[Ask]:
            return [
                self._judging("mapro_edge", sender, given[:1], output, reader=reader, duty=prompt)
                for given, output in zip(inputs[sender], outputs[sender, k], strict=True)
            ]

        nodes = {r: self._means([node(r, k) for k in range(len(pools[r]))]) for r in pools}
        edges = {}
        for sender, reader in self._hand_offs:
            senders = range(len(pools[sender]))
            is_tied = sender == reader  # then only the diagonal can be chosen
            pairs = enumerate(pools[reader]) if is_tied else product(senders, pools[reader])
            means = self._means([edge(sender, k, reader, prompt) for k, prompt in pairs])
            edges[sender, reader] = means if is_tied else means.reshape(len(senders), -1)
        return Ratings(outputs, nodes, edges)

    def factors(self, ratings: Ratings) -> list[Factor]:
        return [
            *(Factor((r,), self._members[r] * np.log(g)) for r, g in ratings.nodes.items()),
            *(
                Factor(tuple(dict.fromkeys(pair)), self._hand_offs[pair] * np.log(g))
                for pair, g in ratings.edges.items()
            ),
        ]

    def learn(self, ratings: Ratings, choice: Mapping[str, int], solved: float) -> None:
        """Keep outputs as examples for the judge. `solved` is the chosen bundle's share of rows."""
        for role, chosen in choice.items():
            rated = ratings.nodes[role]
            if rated[chosen] >= GOOD and solved >= 0.5:
                self._demos[role, "Good"].appendleft(ratings.outputs[role, chosen][0])
            others = [k for k in range(len(rated)) if k != chosen]
            if others and rated[worst := min(others, key=lambda k: rated[k])] <= BAD:
                self._demos[role, "Bad"].appendleft(ratings.outputs[role, worst][0])

    def _input(self, record: Record, role: str) -> list[Part]:
        scope, heard, each = self.search.scope, evidence.heard_by(record, role), 1500
        if scope.layout.topology == "decentralized":
            heard = list(record.messages)
        elif scope.manager:
            heard, each = [] if role == scope.manager else heard[-2:], 700
        said = [excerpt("Messages", evidence.transcript(heard, each), 6000)] if heard else []
        return [*evidence.task(self.search, record.example_id, 1500), *said]

    def _judging(
        self, template: str, role: str, given: Sequence[Part], output: str, **fields: str
    ) -> Ask:
        kinds = [
            [excerpt(f"{kind} output", text, 500) for text in self._demos[role, kind]]
            for kind in ("Good", "Bad")
        ]
        demos = list(filter(None, chain.from_iterable(zip_longest(*kinds))))[:DEMOS_SHOWN]
        fields["duty"] = clipped(fields["duty"], 3000)
        shown = excerpt("The output to rate", output, 2000)
        parts = filled(template, role=role, demos=demos, given=given, output=shown, **fields)
        return Ask("rate", parts, TEMPERATURE, self.judge_tokens, partial=True)

    def _means(self, groups: Sequence[Sequence[Ask]]) -> NDArray[np.float64]:
        replies = self.search.consult_all([ask for group in groups for ask in group])
        rated = [read_rating(reply) for reply in replies]
        self.asked, self.unreadable = self.asked + len(rated), self.unreadable + rated.count(None)
        values = np.array([UNSURE if value is None else value for value in rated])
        means: NDArray[np.float64] = values.reshape(len(groups), -1).mean(axis=1)
        return means.clip(FLOOR, 1)
