"""MAPRO (arXiv:2510.07475): choosing a team's prompts by MAP inference on a factor graph, whose
factors are a model's ratings of each role's output and of each hand-off.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, combinations, cycle, islice, pairwise, product, zip_longest
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from openvlharness.base.parsing import parse_verdict, unquoted_matches, verdict_text
from openvlharness.base.settings import ConfigSection, PositiveInt
from openvlharness.base.text import truncate_middle
from openvlharness.models.types import MessagePart
from openvlharness.optimizers import prompting
from openvlharness.optimizers.methods.method import Method
from openvlharness.optimizers.prompting import fill_template, make_excerpt, unwrap_prompt
from openvlharness.optimizers.records import PromptBundle, RolloutRecord, mean_score
from openvlharness.optimizers.reflection import ReflectionRequest
from openvlharness.optimizers.search import Search, SearchScope

WRITING_TEMPERATURE, BLAME_TEMPERATURE = 0.7, 0.2
RATING_TEMPERATURE = 0.2
MAX_BLAMED_ROWS, MAX_FAILURE_CASES = 3, 2
MUTATION_INSTRUCTIONS = (
    "Add one sentence that meets the feedback, and leave the rest as it is.",
    "Rewrite the parts that the feedback shows to be weak.",
    "Reorganise the instructions, so that what the feedback is about stands out.",
)
MIN_RATING, DEFAULT_RATING = 1e-6, 0.5
GOOD_RATING, BAD_RATING = 0.75, 0.4
MAX_STORED_DEMOS, MAX_PROMPT_DEMOS = 6, 3
# A number that stands alone, or a decimal: "3 errors" and "1. First" are not ratings.
RATING = re.compile(
    r"[\s*_`\[(]*(?P<value>-?(?>\d{1,9}(?P<decimals>[.,]\d+)?|\.\d+))"
    r"(?:(?P<percent> ?%)| ?(?:/|out of) ?(?P<scale>[1-9]\d{0,2})(?:\.0)?)?"
    r"(?:[\s*_`\]).]*$|[*_`]* [-–—(]|(?(decimals)[*_`]*[.,:;]? (?!is\b|to\b)|(?!)))"
)
PromptPools = Mapping[str, Sequence[str]]
"""The candidate prompts of each role."""


class Mapro(Method):
    """Rates prompts and their hand-offs with a judge, and infers the best combination exactly.

    The task model runs each candidate prompt on probe rows, and rates each output and hand-off.
    Max-product inference picks a bundle, which is scored on all training rows. Roles then blame
    their sources for failures, which drives the next mutations. With the published split sizes, a
    bundle costs 150 rollouts, and a round makes a few hundred uncharged calls.
    """

    name = "mapro"

    class Settings(ConfigSection):
        candidates: Annotated[PositiveInt, Field(ge=2)] = 5
        """The number of candidate prompts for each role in a round."""
        max_iters: PositiveInt = 8
        """The maximum number of rounds."""
        patience: PositiveInt = 3
        """Stop after this many consecutive rounds that score no better than the round before."""
        probe_rows: PositiveInt = 3
        """The training rows on which each candidate is run and rated."""
        probe_max_tokens: PositiveInt = 768
        """The token cap of a candidate's output on a probe row."""
        judge_max_tokens: PositiveInt = 8
        """The token cap of a rating. Raise it for a model that reasons before it answers."""
        init_max_tokens: PositiveInt | None = None
        """The token cap for writing the first candidates. Setting it turns thinking off."""
        mutate_max_tokens: PositiveInt | None = None
        """The token cap for writing a mutation. Setting it turns thinking off."""

    settings: Settings

    def unsupported_reason(self, scope: SearchScope) -> str | None:
        if scope.budget >= (rows := len(scope.train)):
            return None
        return f"scores each bundle on all {rows:,} training rows; raise --budget to {2 * rows:,}"

    def min_useful_budget(self, scope: SearchScope) -> int:
        return 2 * len(scope.train)

    def run(self, search: Search) -> str:
        rater = CandidateRater(search, self.settings)
        stop_reason = self._run_rounds(search, rater)
        if rater.unparsed > rater.requested / 2:
            search.warn(
                f"{rater.unparsed:,} of the task model's {rater.requested:,} ratings held no "
                "number; if it reasons first, raise judge_max_tokens"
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


@dataclass(frozen=True)
class LogFactor:
    """A factor of a factor graph, in log space. `table` has one axis for each variable."""

    variables: tuple[str, ...]
    table: NDArray[np.float64]

    def broadcast_to(self, variables: Sequence[str]) -> NDArray[np.float64]:
        """The table, reshaped to broadcast over `variables`, which include the factor's own."""
        own_axes = [self.variables.index(name) for name in variables if name in self.variables]
        absent = [axis for axis, name in enumerate(variables) if name not in self.variables]
        return np.expand_dims(self.table.transpose(own_axes), absent)


def map_assignment(factors: Sequence[LogFactor]) -> dict[str, int]:
    """Exact MAP inference by variable elimination: the values that maximise the factors' sum.

    On a chain or a star this is max-product message passing. On other graphs, the min-fill
    elimination order keeps the intermediate factors small. Ties go to the lowest index.
    """
    factors, choices = list(factors), list[tuple[str, LogFactor]]()
    while neighbours := _neighbours(factors):
        variable = min(reversed(neighbours), key=lambda name: _fill_in_edges(name, neighbours))
        rest = tuple(neighbours[variable])
        joint = sum(f.broadcast_to((*rest, variable)) for f in factors if variable in f.variables)
        joint = np.round(joint, 12)  # so that summation order cannot break a tie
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
    """The number of edges that eliminating a variable would add to the graph."""
    return sum(b not in neighbours[a] for a, b in combinations(neighbours[name], 2))


def initial_pools(search: Search, size: int, max_tokens: int | None) -> dict[str, list[str]]:
    """Write `size` candidate prompts for each role. The seed is first, and fills any gaps."""
    seed, requests = search.scope.seed_bundle, []
    for role, prompt in seed.roles.items():
        team = prompting.describe_team(search, role)
        parts = fill_template("mapro_variants", team=team, prompt=prompt, count=size - 1)
        requests.append(
            ReflectionRequest("variants", parts, WRITING_TEMPERATURE, max_tokens=max_tokens)
        )
    pools = {}
    for (role, prompt), reply in zip(seed.roles.items(), search.reflect_all(requests), strict=True):
        variants = re.split(r"(?:^|\n)[\s*#>\d.)-]*VARIANT ?\d*\**:\**", reply)[1:]
        pools[role] = [prompt, *filter(None, map(unwrap_prompt, variants)), *[prompt] * size][:size]
    return pools


def mutate_pools(
    search: Search, records: Sequence[RolloutRecord], size: int, max_tokens: int | None
) -> dict[str, list[str]]:
    """Write new candidate prompts for each role from the incumbent's failures and their blame.

    `records` are the incumbent's rollouts on all training rows.
    """
    best, feedback = search.best, _failure_feedback(search, records)
    blamed = collect_blame(search, records)
    wanted = list(product(best.roles, islice(cycle(MUTATION_INSTRUCTIONS), size - 1)))
    requests = []
    for role, edit in wanted:
        fields = {"team": prompting.describe_team(search, role), "prompt": best[role], "edit": edit}
        blame = make_excerpt(
            "What those who read the role's output say of it", blamed.get(role, ""), 800
        )
        parts = fill_template("mapro_mutate", feedback=feedback, blame=blame, **fields)
        requests.append(
            ReflectionRequest("mutate", parts, WRITING_TEMPERATURE, max_tokens=max_tokens)
        )
    pools = {role: [prompt] for role, prompt in best.roles.items()}
    for (role, _), reply in zip(wanted, search.reflect_all(requests), strict=True):
        pools[role].append(unwrap_prompt(reply) or best[role])
    return pools


def collect_blame(search: Search, records: Sequence[RolloutRecord]) -> dict[str, str]:
    """For each role, the criticism of its output by the roles that read it, on the worst rows."""
    parents, requests = _upstream_roles(search), []
    cases = [(record, role) for record in _failures(records)[:MAX_BLAMED_ROWS] for role in parents]
    for record, role in cases:
        outputs = {parent: prompting.role_output(record, parent) for parent in parents[role]}
        case = [
            *prompting.task_parts(search, record.example_id, 1500),
            *(make_excerpt(f"From {parent}", outputs[parent], 1500) for parent in parents[role]),
            make_excerpt("What you made of it", prompting.role_output(record, role), 1500),
            prompting.outcome_excerpt(record),
        ]
        parts = fill_template("mapro_blame", role=role, parents=", ".join(parents[role]), case=case)
        requests.append(ReflectionRequest("blame", parts, BLAME_TEMPERATURE))
    complaints: dict[str, dict[str, None]] = {}
    for (_, role), reply in zip(cases, search.reflect_all(requests), strict=True):
        for parent, sentence in read_blame(reply).items():
            if parent in parents[role] and sentence.strip(" .*").upper() != "OK":
                complaints.setdefault(parent, {})[sentence.strip()] = None
    return {role: truncate_middle(" ".join(found), 800) for role, found in complaints.items()}


def read_blame(reply: str) -> dict[str, str]:
    """Parse a reply's `BLAME role: text` lines. Quoted lines are ignored, and the last one wins."""
    pattern = r"(?-i:BLAME) +\W*([\w-]+)[^\w\n:]*:\**[ \t]*(.+)"
    return {line[1]: line[2] for line in unquoted_matches(pattern, verdict_text(reply))}


def _upstream_roles(search: Search) -> Mapping[str, Sequence[str]]:
    """The roles whose output each role reads. A manager and its workers read each other's."""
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


def parse_rating(reply: str) -> float | None:
    """Parse a judge's final rating, scaled to the range 0 to 1.

    The reply may name its scale ("7/10", "70%"). Otherwise a scale of 1, 10 or 100 is inferred.
    """
    untagged = re.sub(r"(?im)^<answer>(.*)</answer>$", r"\1", reply)
    return parse_verdict(untagged, "rating|score", _rating)


def _rating(text: str) -> float | None:
    if not (found := RATING.match(text)):
        return None
    value = float(found["value"].replace(",", "."))
    smallest_scale = next((scale for scale in (1, 10) if value <= scale), 100)
    default_scale = 100 if found["percent"] else smallest_scale
    return min(1.0, max(0.0, value / int(found["scale"] or default_scale)))


@dataclass(frozen=True)
class CandidateRatings:
    """One round's ratings of the candidate prompts, from 0 to 1."""

    outputs: Mapping[tuple[str, int], Sequence[str]]
    """The output on each probe row, by role and candidate index."""
    nodes: Mapping[str, NDArray[np.float64]]
    """For each role, the mean rating of each candidate's output."""
    edges: Mapping[tuple[str, str], NDArray[np.float64]]
    """For each (sender, receiver), the mean rating of the hand-off for each pair of candidates."""


@dataclass
class CandidateRater:
    """Rates candidate prompts with the task model, and turns the ratings into factors.

    Members that share a role are one variable, whose factors count once for each member.
    """

    search: Search
    settings: Mapro.Settings
    requested: int = 0
    unparsed: int = 0

    def __post_init__(self) -> None:
        self._demos: defaultdict[tuple[str, str], deque[str]]
        self._demos = defaultdict(lambda: deque(maxlen=MAX_STORED_DEMOS))
        layout = self.search.scope.layout
        role = {member.name: member.role for member in layout.members}
        self._members = Counter(role.values())
        self._hand_offs = Counter((role[sender], role[reader]) for sender, reader in layout.edges)

    def rate(self, pools: PromptPools, records: Sequence[RolloutRecord]) -> CandidateRatings:
        """Run each candidate on the inputs that its role had in `records`, and rate the outputs."""
        inputs = {role: [self._role_input(record, role) for record in records] for role in pools}
        candidates = [(role, k) for role, pool in pools.items() for k in range(len(pool))]
        probes = [
            ReflectionRequest(
                "probe",
                role_input,
                RATING_TEMPERATURE,
                max_tokens=self.settings.probe_max_tokens,
                system=pools[role][k],
                allow_truncated=True,
            )
            for role, k in candidates
            for role_input in inputs[role]
        ]
        replies = iter(self.search.consult_all(probes))
        outputs = {candidate: [next(replies) for _ in records] for candidate in candidates}

        def node(role: str, k: int) -> list[ReflectionRequest]:
            return [
                self._rating_request("mapro_node", role, role_input, output, duty=pools[role][0])
                for role_input, output in zip(inputs[role], outputs[role, k], strict=True)
            ]

        def edge(sender: str, k: int, reader: str, prompt: str) -> list[ReflectionRequest]:
            return [
                self._rating_request(
                    "mapro_edge", sender, role_input[:1], output, reader=reader, duty=prompt
                )
                for role_input, output in zip(inputs[sender], outputs[sender, k], strict=True)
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
        """Keep clearly good and bad outputs as few-shot examples for later ratings.

        `solved` is the fraction of training rows that the chosen bundle got right.
        """
        for role, chosen in choice.items():
            rated = ratings.nodes[role]
            if rated[chosen] >= GOOD_RATING and solved >= 0.5:
                self._demos[role, "Good"].appendleft(ratings.outputs[role, chosen][0])
            others = [k for k in range(len(rated)) if k != chosen]
            if others and rated[worst := min(others, key=lambda k: rated[k])] <= BAD_RATING:
                self._demos[role, "Bad"].appendleft(ratings.outputs[role, worst][0])

    def _role_input(self, record: RolloutRecord, role: str) -> list[MessagePart]:
        """The task and the teammates' messages that a role had before it in a rollout."""
        scope, max_chars = self.search.scope, 1500
        received = prompting.messages_received(record, role)
        if scope.layout.topology == "decentralized":
            received = list(record.messages)
        elif scope.manager:
            received, max_chars = [] if role == scope.manager else received[-2:], 700
        parts = prompting.task_parts(self.search, record.example_id, 1500)
        if received:
            transcript = prompting.format_transcript(received, max_chars)
            parts.append(make_excerpt("Messages", transcript, 6000))
        return parts

    def _rating_request(
        self, template: str, role: str, given: Sequence[MessagePart], output: str, **fields: str
    ) -> ReflectionRequest:
        kinds = [
            [make_excerpt(f"{kind} output", text, 500) for text in self._demos[role, kind]]
            for kind in ("Good", "Bad")
        ]
        demos = list(filter(None, chain.from_iterable(zip_longest(*kinds))))[:MAX_PROMPT_DEMOS]
        fields["duty"] = truncate_middle(fields["duty"], 3000)
        rated = make_excerpt("The output to rate", output, 2000)
        parts = fill_template(template, role=role, demos=demos, given=given, output=rated, **fields)
        cap = self.settings.judge_max_tokens
        return ReflectionRequest(
            "rate", parts, RATING_TEMPERATURE, max_tokens=cap, allow_truncated=True
        )

    def _mean_ratings(self, groups: Sequence[Sequence[ReflectionRequest]]) -> NDArray[np.float64]:
        replies = self.search.consult_all([request for group in groups for request in group])
        rated = [parse_rating(reply) for reply in replies]
        self.requested += len(rated)
        self.unparsed += rated.count(None)
        values = np.array([DEFAULT_RATING if value is None else value for value in rated])
        means: NDArray[np.float64] = values.reshape(len(groups), -1).mean(axis=1)
        return means.clip(MIN_RATING, 1)
