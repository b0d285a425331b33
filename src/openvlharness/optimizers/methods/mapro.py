"""MAPRO (arXiv:2510.07475): choosing a team's prompts by max-product inference over rated
outputs and hand-offs.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, combinations, cycle, islice, pairwise, product, zip_longest
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from openvlharness.base.parsing import final_statement, own_matches, spoken
from openvlharness.base.settings import ConfigSection, PositiveInt
from openvlharness.base.text import truncate_middle
from openvlharness.models.types import MessagePart
from openvlharness.optimizers import prompting
from openvlharness.optimizers.methods.method import Method
from openvlharness.optimizers.prompting import fill_template, make_excerpt, unwrap_prompt
from openvlharness.optimizers.records import PromptBundle, RolloutRecord, mean_score
from openvlharness.optimizers.reflection import ReflectionRequest
from openvlharness.optimizers.search import Search, SearchScope


@dataclass(frozen=True)
class LogFactor:
    """`table` has an axis for each of the `variables`."""

    variables: tuple[str, ...]
    table: NDArray[np.float64]

    def broadcast_to(self, variables: Sequence[str]) -> NDArray[np.float64]:
        """The table with an axis for each of these, which include its own."""
        own = [self.variables.index(name) for name in variables if name in self.variables]
        absent = [axis for axis, name in enumerate(variables) if name not in self.variables]
        return np.expand_dims(self.table.transpose(own), absent)


def map_assignment(factors: Sequence[LogFactor]) -> dict[str, int]:
    """The values that maximise the sum of the factors. A tie goes to the lowest index.

    Eliminating a variable sends its neighbours the max-product message. On a chain or a star that
    is all there is to it; on other graphs the min-fill order keeps the messages small.
    """
    factors, choices = list(factors), list[tuple[str, LogFactor]]()
    while neighbours := _neighbours(factors):
        variable = min(reversed(neighbours), key=lambda name: _fill_in_edges(name, neighbours))
        rest = tuple(neighbours[variable])
        joint = sum(f.broadcast_to((*rest, variable)) for f in factors if variable in f.variables)
        joint = np.round(joint, 12)  # so that the order of a sum cannot break a tie
        factors = [factor for factor in factors if variable not in factor.variables]
        factors.append(LogFactor(rest, np.asarray(joint.max(axis=-1))))
        choices.append((variable, LogFactor(rest, np.asarray(joint.argmax(axis=-1)))))
    assignment: dict[str, int] = {}
    for variable, choice in reversed(choices):
        assignment[variable] = int(choice.table[tuple(assignment[v] for v in choice.variables)])
    return assignment


def _neighbours(factors: Sequence[LogFactor]) -> dict[str, dict[str, None]]:
    found: dict[str, dict[str, None]] = {}
    for factor in factors:
        for name in factor.variables:
            found.setdefault(name, {}).update({v: None for v in factor.variables if v != name})
    return found


def _fill_in_edges(name: str, neighbours: Mapping[str, Mapping[str, None]]) -> int:
    """The edges that eliminating it would add."""
    return sum(b not in neighbours[a] for a, b in combinations(neighbours[name], 2))


WRITING_TEMPERATURE, BLAME_TEMPERATURE = 0.7, 0.2  # temperatures
MAX_BLAMED_ROWS, MAX_FAILURE_CASES = 3, 2
MUTATION_INSTRUCTIONS = (
    "Add one sentence that meets the feedback, and leave the rest as it is.",
    "Rewrite the parts that the feedback shows to be weak.",
    "Reorganise the instructions, so that what the feedback is about stands out.",
)


def initial_pools(search: Search, size: int, max_tokens: int | None) -> dict[str, list[str]]:
    seed, asks = search.scope.seed_bundle, []
    for role, prompt in seed.roles.items():
        team = prompting.describe_team(search, role)
        parts = fill_template("mapro_variants", team=team, prompt=prompt, count=size - 1)
        asks.append(ReflectionRequest("variants", parts, WRITING_TEMPERATURE, max_tokens))
    pools = {}
    for (role, prompt), reply in zip(seed.roles.items(), search.reflect_all(asks), strict=True):
        variants = re.split(r"(?:^|\n)[\s*#>\d.)-]*VARIANT ?\d*\**:\**", reply)[1:]
        pools[role] = [prompt, *filter(None, map(unwrap_prompt, variants)), *[prompt] * size][:size]
    return pools


def mutate_pools(
    search: Search, records: Sequence[RolloutRecord], size: int, max_tokens: int | None
) -> dict[str, list[str]]:
    """`records` are the best bundle's, on all training rows."""
    best, feedback, blamed = (
        search.best,
        _failure_feedback(search, records),
        collect_blame(search, records),
    )
    wanted = [
        (role, edit)
        for role in best.roles
        for edit in islice(cycle(MUTATION_INSTRUCTIONS), size - 1)
    ]
    asks = []
    for role, edit in wanted:
        fields = {"team": prompting.describe_team(search, role), "prompt": best[role], "edit": edit}
        said = make_excerpt(
            "What those who read the role's output say of it", blamed.get(role, ""), 800
        )
        parts = fill_template("mapro_mutate", feedback=feedback, blame=said, **fields)
        asks.append(ReflectionRequest("mutate", parts, WRITING_TEMPERATURE, max_tokens))
    pools = {role: [prompt] for role, prompt in best.roles.items()}
    for (role, _), reply in zip(wanted, search.reflect_all(asks), strict=True):
        pools[role].append(unwrap_prompt(reply) or best[role])
    return pools


def collect_blame(search: Search, records: Sequence[RolloutRecord]) -> dict[str, str]:
    """By role, what its readers hold against it on the worst rows."""
    parents, asks = _upstream_roles(search), []
    cases = [(record, role) for record in _failures(records)[:MAX_BLAMED_ROWS] for role in parents]
    for record, role in cases:
        case = [
            *prompting.task_parts(search, record.example_id, 1500),
            *(
                make_excerpt(f"From {p}", prompting.role_output(record, p), 1500)
                for p in parents[role]
            ),
            make_excerpt("What you made of it", prompting.role_output(record, role), 1500),
            prompting.outcome_excerpt(record),
        ]
        parts = fill_template("mapro_blame", role=role, parents=", ".join(parents[role]), case=case)
        asks.append(ReflectionRequest("blame", parts, BLAME_TEMPERATURE))
    said: dict[str, dict[str, None]] = {}
    for (_, role), reply in zip(cases, search.reflect_all(asks), strict=True):
        for parent, sentence in read_blame(reply).items():
            if parent in parents[role] and sentence.strip(" .*").upper() != "OK":
                said.setdefault(parent, {})[sentence.strip()] = None
    return {role: truncate_middle(" ".join(sentences), 800) for role, sentences in said.items()}


def read_blame(reply: str) -> dict[str, str]:
    """By role, the last BLAME line that the reply does not merely quote."""
    lines = own_matches(r"(?-i:BLAME) +\W*([\w-]+)[^\w\n:]*:\**[ \t]*(.+)", spoken(reply))
    return {line[1]: line[2] for line in lines}


def _upstream_roles(search: Search) -> Mapping[str, Sequence[str]]:
    """In a star, manager and workers read each other."""
    scope, parents = search.scope, dict[str, list[str]]()
    for sender, reader in [*scope.edges, *((b, a) for a, b in scope.edges if scope.manager)]:
        parents.setdefault(reader, []).append(sender)
    return parents


def _failures(records: Sequence[RolloutRecord]) -> list[RolloutRecord]:
    return sorted((record for record in records if record.score < 1), key=lambda r: r.score)


def _failure_feedback(search: Search, records: Sequence[RolloutRecord]) -> list[MessagePart]:
    failures = _failures(records)
    cases = [
        [
            *prompting.task_parts(search, record.example_id, 600),
            *prompting.tool_call_parts(record, limit=800),
            make_excerpt("Produced", record.final_output, 400),
            prompting.outcome_excerpt(record, 600),
        ]
        for record in failures[:MAX_FAILURE_CASES]
    ]
    counts = f"The system passed {len(records) - len(failures)} rows and failed {len(failures)}."
    return [counts, *prompting.number_cases(cases, "Failure")]


RATING_TEMPERATURE = 0.2
MIN_RATING, DEFAULT_RATING = 1e-6, 0.5
GOOD_RATING, BAD_RATING = 0.75, 0.4
MAX_STORED_DEMOS, MAX_PROMPT_DEMOS = 6, 3
# A number that stands alone, or a decimal: "3 errors" and "1. First" are no ratings.
RATING = re.compile(
    r"[\s*_`\[(]*(?P<value>-?(?>\d{1,9}(?P<decimals>[.,]\d+)?|\.\d+))"
    r"(?:(?P<percent> ?%)| ?(?:/|out of) ?(?P<scale>[1-9]\d{0,2})(?:\.0)?)?"
    r"(?:[\s*_`\]).]*$|[*_`]* [-–—(]|(?(decimals)[*_`]*[.,:;]? (?!is\b|to\b)|(?!)))"
)
PromptPools = Mapping[str, Sequence[str]]


def parse_rating(reply: str) -> float | None:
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
class CandidateRatings:
    """`outputs` are by role and candidate, one for each input. An edge is by its two roles."""

    outputs: Mapping[tuple[str, int], Sequence[str]]
    nodes: Mapping[str, NDArray[np.float64]]
    edges: Mapping[tuple[str, str], NDArray[np.float64]]


@dataclass
class CandidateRater:
    """Members that share a role are one variable, whose factors count once for each of them."""

    search: Search
    probe_tokens: int
    judge_tokens: int
    requested: int = 0
    unparsed: int = 0
    _demos: defaultdict[tuple[str, str], deque[str]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=MAX_STORED_DEMOS))
    )

    def __post_init__(self) -> None:
        layout = self.search.scope.layout
        role = {member.name: member.role for member in layout.members}
        self._members = Counter(role.values())
        self._hand_offs = Counter((role[sender], role[reader]) for sender, reader in layout.edges)

    def rate(self, pools: PromptPools, records: Sequence[RolloutRecord]) -> CandidateRatings:
        inputs = {role: [self._role_input(record, role) for record in records] for role in pools}
        candidates = [(role, k) for role, pool in pools.items() for k in range(len(pool))]
        probes = [
            ReflectionRequest(
                "probe",
                given,
                RATING_TEMPERATURE,
                self.probe_tokens,
                pools[role][k],
                allow_truncated=True,
            )
            for role, k in candidates
            for given in inputs[role]
        ]
        replies = iter(self.search.consult_all(probes))
        outputs = {candidate: [next(replies) for _ in records] for candidate in candidates}

        def node(role: str, k: int) -> list[ReflectionRequest]:
            return [
                self._rating_request("mapro_node", role, given, output, duty=pools[role][0])
                for given, output in zip(inputs[role], outputs[role, k], strict=True)
            ]

        def edge(sender: str, k: int, reader: str, prompt: str) -> list[ReflectionRequest]:
            return [
                self._rating_request(
                    "mapro_edge", sender, given[:1], output, reader=reader, duty=prompt
                )
                for given, output in zip(inputs[sender], outputs[sender, k], strict=True)
            ]

        nodes = {r: self._mean_ratings([node(r, k) for k in range(len(pools[r]))]) for r in pools}
        edges = {}
        for sender, reader in self._hand_offs:
            senders = range(len(pools[sender]))
            is_tied = sender == reader  # then only the diagonal can be chosen
            pairs = enumerate(pools[reader]) if is_tied else product(senders, pools[reader])
            means = self._mean_ratings([edge(sender, k, reader, prompt) for k, prompt in pairs])
            edges[sender, reader] = means if is_tied else means.reshape(len(senders), -1)
        return CandidateRatings(outputs, nodes, edges)

    def factors(self, ratings: CandidateRatings) -> list[LogFactor]:
        return [
            *(LogFactor((r,), self._members[r] * np.log(g)) for r, g in ratings.nodes.items()),
            *(
                LogFactor(tuple(dict.fromkeys(pair)), self._hand_offs[pair] * np.log(g))
                for pair, g in ratings.edges.items()
            ),
        ]

    def update_demos(
        self, ratings: CandidateRatings, choice: Mapping[str, int], solved: float
    ) -> None:
        """Keep outputs as examples for the judge. `solved` is the chosen bundle's share of rows."""
        for role, chosen in choice.items():
            rated = ratings.nodes[role]
            if rated[chosen] >= GOOD_RATING and solved >= 0.5:
                self._demos[role, "Good"].appendleft(ratings.outputs[role, chosen][0])
            others = [k for k in range(len(rated)) if k != chosen]
            if others and rated[worst := min(others, key=lambda k: rated[k])] <= BAD_RATING:
                self._demos[role, "Bad"].appendleft(ratings.outputs[role, worst][0])

    def _role_input(self, record: RolloutRecord, role: str) -> list[MessagePart]:
        scope, heard, each = self.search.scope, prompting.messages_received(record, role), 1500
        if scope.layout.topology == "decentralized":
            heard = list(record.messages)
        elif scope.manager:
            heard, each = [] if role == scope.manager else heard[-2:], 700
        said = (
            [make_excerpt("Messages", prompting.format_transcript(heard, each), 6000)]
            if heard
            else []
        )
        return [*prompting.task_parts(self.search, record.example_id, 1500), *said]

    def _rating_request(
        self, template: str, role: str, given: Sequence[MessagePart], output: str, **fields: str
    ) -> ReflectionRequest:
        kinds = [
            [make_excerpt(f"{kind} output", text, 500) for text in self._demos[role, kind]]
            for kind in ("Good", "Bad")
        ]
        demos = list(filter(None, chain.from_iterable(zip_longest(*kinds))))[:MAX_PROMPT_DEMOS]
        fields["duty"] = truncate_middle(fields["duty"], 3000)
        shown = make_excerpt("The output to rate", output, 2000)
        parts = fill_template(template, role=role, demos=demos, given=given, output=shown, **fields)
        return ReflectionRequest(
            "rate", parts, RATING_TEMPERATURE, self.judge_tokens, allow_truncated=True
        )

    def _mean_ratings(self, groups: Sequence[Sequence[ReflectionRequest]]) -> NDArray[np.float64]:
        replies = self.search.consult_all([ask for group in groups for ask in group])
        rated = [parse_rating(reply) for reply in replies]
        self.requested, self.unparsed = (
            self.requested + len(rated),
            self.unparsed + rated.count(None),
        )
        values = np.array([DEFAULT_RATING if value is None else value for value in rated])
        means: NDArray[np.float64] = values.reshape(len(groups), -1).mean(axis=1)
        return means.clip(MIN_RATING, 1)


class Mapro(Method):
    """Rates prompts and their hand-offs with a judge, and infers the best combination exactly."""

    name = "mapro"

    class Settings(ConfigSection):
        candidates: Annotated[PositiveInt, Field(ge=2)] = 5
        max_iters: PositiveInt = 8
        patience: PositiveInt = 3
        probe_rows: PositiveInt = 3
        probe_max_tokens: PositiveInt = 768
        judge_max_tokens: PositiveInt = 8
        init_max_tokens: PositiveInt | None = None
        mutate_max_tokens: PositiveInt | None = None

    settings: Settings

    def unsupported_reason(self, scope: SearchScope) -> str | None:
        if scope.budget >= (rows := len(scope.train)):
            return None
        return f"scores each bundle on all {rows:,} training rows; raise --budget to {2 * rows:,}"

    def min_useful_budget(self, scope: SearchScope) -> int:
        return 2 * len(scope.train)

    def run(self, search: Search) -> str:
        rater = CandidateRater(
            search, self.settings.probe_max_tokens, self.settings.judge_max_tokens
        )
        stop_reason = self._run_rounds(search, rater)
        if rater.unparsed > rater.requested / 2:
            search.warn(
                f"{rater.unparsed:,} of the task model's {rater.requested:,} ratings held no number; "
                "if it reasons first, raise judge_max_tokens"
            )
        return stop_reason

    def _run_rounds(self, search: Search, rater: CandidateRater) -> str:
        settings, train = self.settings, search.scope.train
        pools = initial_pools(search, settings.candidates, settings.init_max_tokens)
        best = search.run(search.best, train)
        chosen_scores = [mean_score(best)]
        for number in range(settings.max_iters):
            if search.remaining < len(train):
                return "budget"
            if number:
                pools = mutate_pools(search, best, settings.candidates, settings.mutate_max_tokens)
            ratings = rater.rate(pools, best[: settings.probe_rows])
            choice = map_assignment(rater.factors(ratings))
            chosen = PromptBundle({role: pool[choice[role]] for role, pool in pools.items()})
            records = best if chosen == search.best else search.run(chosen, train)
            if (score := mean_score(records)) > mean_score(best):
                best = records
                search.adopt(chosen)
            rater.update_demos(ratings, choice, sum(r.score >= 1 for r in records) / len(records))
            search.note("round", choice=choice, nodes=ratings.nodes, train=score)
            chosen_scores.append(score)
            if _has_stalled(chosen_scores, settings.patience):
                return "patience"
        return "max_iters"


def _has_stalled(scores: Sequence[float], patience: int) -> bool:
    changes = [after - before for before, after in pairwise(scores)]
    return len(changes) >= patience and max(changes[-patience:]) <= 0
