"""Each role's candidate prompts: rewordings at first, and then mutations that answer the blame."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import cycle, islice

from openvlharness.base.text import clipped
from openvlharness.base.verdicts import own_matches, spoken
from openvlharness.models.messages import Part
from openvlharness.optimizers.advice import Ask
from openvlharness.optimizers.methods import evidence
from openvlharness.optimizers.records import Record
from openvlharness.optimizers.search import Search
from openvlharness.optimizers.wording import bare, excerpt, filled

WRITING, BLAMING = 0.7, 0.2  # temperatures
BLAMED_ROWS, FAILURES_SHOWN = 3, 2
EDITS = (
    "Add one sentence that meets the feedback, and leave the rest as it is.",
    "Rewrite the parts that the feedback shows to be weak.",
    "Reorganise the instructions, so that what the feedback is about stands out.",
)


def first_pools(search: Search, size: int, max_tokens: int | None) -> dict[str, list[str]]:
    seed, asks = search.scope.seed_bundle, []
    for role, prompt in seed.roles.items():
        team = evidence.team(search, role)
        parts = filled("mapro_variants", team=team, prompt=prompt, count=size - 1)
        asks.append(Ask("variants", parts, WRITING, max_tokens))
    pools = {}
    for (role, prompt), reply in zip(seed.roles.items(), search.reflect_all(asks), strict=True):
        variants = re.split(r"(?:^|\n)[\s*#>\d.)-]*VARIANT ?\d*\**:\**", reply)[1:]
        pools[role] = [prompt, *filter(None, map(bare, variants)), *[prompt] * size][:size]
    return pools


def mutated_pools(
    search: Search, records: Sequence[Record], size: int, max_tokens: int | None
) -> dict[str, list[str]]:
    """`records` are the best bundle's, on all training rows."""
    best, feedback, blamed = search.best, _feedback(search, records), blame(search, records)
    wanted = [(role, edit) for role in best.roles for edit in islice(cycle(EDITS), size - 1)]
    asks = []
    for role, edit in wanted:
        fields = {"team": evidence.team(search, role), "prompt": best[role], "edit": edit}
        said = excerpt("What those who read the role's output say of it", blamed.get(role, ""), 800)
        parts = filled("mapro_mutate", feedback=feedback, blame=said, **fields)
        asks.append(Ask("mutate", parts, WRITING, max_tokens))
    pools = {role: [prompt] for role, prompt in best.roles.items()}
    for (role, _), reply in zip(wanted, search.reflect_all(asks), strict=True):
        pools[role].append(bare(reply) or best[role])
    return pools


def blame(search: Search, records: Sequence[Record]) -> dict[str, str]:
    """By role, what its readers hold against it on the worst rows."""
    parents, asks = _parents(search), []
    cases = [(record, role) for record in _failures(records)[:BLAMED_ROWS] for role in parents]
    for record, role in cases:
        case = [
            *evidence.task(search, record.example_id, 1500),
            *(excerpt(f"From {p}", evidence.output_of(record, p), 1500) for p in parents[role]),
            excerpt("What you made of it", evidence.output_of(record, role), 1500),
            evidence.outcome(record),
        ]
        parts = filled("mapro_blame", role=role, parents=", ".join(parents[role]), case=case)
        asks.append(Ask("blame", parts, BLAMING))
    said: dict[str, dict[str, None]] = {}
    for (_, role), reply in zip(cases, search.reflect_all(asks), strict=True):
        for parent, sentence in read_blame(reply).items():
            if parent in parents[role] and sentence.strip(" .*").upper() != "OK":
                said.setdefault(parent, {})[sentence.strip()] = None
    return {role: clipped(" ".join(sentences), 800) for role, sentences in said.items()}


def read_blame(reply: str) -> dict[str, str]:
    """By role, the last BLAME line that the reply does not merely quote."""
    lines = own_matches(r"(?-i:BLAME) +\W*([\w-]+)[^\w\n:]*:\**[ \t]*(.+)", spoken(reply))
    return {line[1]: line[2] for line in lines}


def _parents(search: Search) -> Mapping[str, Sequence[str]]:
    """In a star, manager and workers read each other."""
    scope, parents = search.scope, dict[str, list[str]]()
    for sender, reader in [*scope.edges, *((b, a) for a, b in scope.edges if scope.manager)]:
        parents.setdefault(reader, []).append(sender)
    return parents


def _failures(records: Sequence[Record]) -> list[Record]:
    return sorted((record for record in records if record.score < 1), key=lambda r: r.score)


def _feedback(search: Search, records: Sequence[Record]) -> list[Part]:
    failures = _failures(records)
    cases = [
        [
            *evidence.task(search, record.example_id, 600),
            *evidence.tool_calls(record, limit=800),
            excerpt("Produced", record.final_output, 400),
            evidence.outcome(record, 600),
        ]
        for record in failures[:FAILURES_SHOWN]
    ]
    counts = f"The system passed {len(records) - len(failures)} rows and failed {len(failures)}."
    return [counts, *evidence.numbered(cases, "Failure")]
