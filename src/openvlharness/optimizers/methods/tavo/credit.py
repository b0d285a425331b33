"""Credit for a run: ratings of each stretch of its transcript, and then a review of each role."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass

from openvlharness.base.text import Json
from openvlharness.base.verdicts import final_object
from openvlharness.models.messages import Part
from openvlharness.optimizers.advice import Ask
from openvlharness.optimizers.bundle import Bundle
from openvlharness.optimizers.methods import evidence
from openvlharness.optimizers.records import Record, Said
from openvlharness.optimizers.search import Search
from openvlharness.optimizers.wording import excerpt, filled

RATING_TEMPERATURE = 0.3
MESSAGES_SHOWN = 24


@dataclass(frozen=True)
class Review:
    """What reflection said of one role on one row. It is JSON of any shape."""

    role: str
    said: Json


def segments(messages: Sequence[Said], manager: str | None) -> list[list[Said]]:
    """A new one starts at each turn of the manager or, where there is none, of anyone."""
    cut: list[list[Said]] = []
    for said in messages:
        if not cut or manager in (None, said.source):
            cut.append([])
        cut[-1].append(said)
    return cut


def rate_segments(
    search: Search, records: Sequence[Record], by_role: bool
) -> dict[str, list[Json]]:
    """By row. If `by_role`, each role in a segment is rated by itself."""
    asks, about = [], []
    for record in records:
        cut = segments(record.messages, search.scope.manager)
        task = evidence.task(search, record.example_id, 1000, pictures=False)
        for number, segment in enumerate(cut):
            earlier = [excerpt("Earlier", evidence.transcript(s), 500) for s in cut[:number]]
            shown = excerpt("The stretch to rate", evidence.transcript(segment), 800)
            case = [*task, *earlier, shown, evidence.outcome(record)]
            roles = list(dict.fromkeys(said.source for said in segment))
            for rated in roles if by_role else [", ".join(roles)]:
                parts = filled("tavo_credit", case=case, rated=rated)
                asks.append(Ask("credit", parts, RATING_TEMPERATURE))
                about.append((record.example_id, {"stretch": number + 1, "roles": rated}))
    ratings: dict[str, list[Json]] = {}
    for (row, place), reply in zip(about, search.reflect_all(asks), strict=True):
        if rating := final_object(reply):
            ratings.setdefault(row, []).append(rating | place)
    return ratings


def review_roles(
    search: Search,
    bundle: Bundle,
    records: Sequence[Record],
    ratings: dict[str, list[Json]],
    history: Sequence[str],
    temperature: float,
) -> list[Review]:
    """One for each row and each role that spoke on it. A reply with no JSON adds nothing."""
    cases = [(record, role) for record in records for role in bundle.roles if record.said_by(role)]
    asks = []
    for record, role in cases:
        rated = json.dumps(ratings.get(record.example_id, []), ensure_ascii=False)
        case: list[Part] = [
            *evidence.task(search, record.example_id, 1500),
            excerpt(
                "Transcript", evidence.transcript(record.messages[-MESSAGES_SHOWN:], 500), 14000
            ),
            *evidence.tool_calls(record, role),
            evidence.outcome(record),
            *([excerpt("Ratings of its stretches", rated, 3000)] if ratings else []),
            excerpt("What has been tried", "\n".join(history), 2000),
        ]
        team = evidence.team(search, role)
        parts = filled("tavo_review", team=team, prompt=bundle[role], case=case)
        asks.append(Ask("review", parts, temperature))
    replies = map(final_object, search.reflect_all(asks))
    return [Review(role, said) for (_, role), said in zip(cases, replies, strict=True) if said]
