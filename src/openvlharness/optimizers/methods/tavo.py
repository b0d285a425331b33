"""TAVO, after TRUCE: credit assignment along each transcript, distilled into rules that the
whole team shares.
"""

from __future__ import annotations

import json
import random
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from openvlharness.base.parsing import final_object
from openvlharness.base.settings import ConfigSection, PositiveInt
from openvlharness.base.text import Json, find_json_values, json_hash, truncate_middle
from openvlharness.models.types import MessagePart
from openvlharness.optimizers import prompting
from openvlharness.optimizers.methods.method import Method, Temperature, UnitFraction
from openvlharness.optimizers.prompting import (
    fill_template,
    format_bullets,
    make_excerpt,
    parse_bullets,
    text_between,
)
from openvlharness.optimizers.records import PromptBundle, RolloutMessage, RolloutRecord, mean_score
from openvlharness.optimizers.reflection import ReflectionRequest
from openvlharness.optimizers.search import Search, SearchScope

RATING_TEMPERATURE = 0.3
MAX_REVIEW_MESSAGES = 24


@dataclass(frozen=True)
class RoleReview:
    """What reflection said of one role on one row. It is JSON of any shape."""

    role: str
    content: Json


def split_segments(
    messages: Sequence[RolloutMessage], manager: str | None
) -> list[list[RolloutMessage]]:
    """A new one starts at each turn of the manager or, where there is none, of anyone."""
    cut: list[list[RolloutMessage]] = []
    for said in messages:
        if not cut or manager in (None, said.source):
            cut.append([])
        cut[-1].append(said)
    return cut


def rate_segments(
    search: Search, records: Sequence[RolloutRecord], by_role: bool
) -> dict[str, list[Json]]:
    """By row. If `by_role`, each role in a segment is rated by itself."""
    asks, about = [], []
    for record in records:
        cut = split_segments(record.messages, search.scope.manager)
        task = prompting.task_parts(search, record.example_id, 1000, include_images=False)
        for number, segment in enumerate(cut):
            earlier = [
                make_excerpt("Earlier", prompting.format_transcript(s), 500) for s in cut[:number]
            ]
            shown = make_excerpt("The stretch to rate", prompting.format_transcript(segment), 800)
            case = [*task, *earlier, shown, prompting.outcome_excerpt(record)]
            roles = list(dict.fromkeys(said.source for said in segment))
            for rated in roles if by_role else [", ".join(roles)]:
                parts = fill_template("tavo_credit", case=case, rated=rated)
                asks.append(ReflectionRequest("credit", parts, RATING_TEMPERATURE))
                about.append((record.example_id, {"stretch": number + 1, "roles": rated}))
    ratings: dict[str, list[Json]] = {}
    for (row, place), reply in zip(about, search.reflect_all(asks), strict=True):
        if rating := final_object(reply):
            ratings.setdefault(row, []).append(rating | place)
    return ratings


def review_roles(
    search: Search,
    bundle: PromptBundle,
    records: Sequence[RolloutRecord],
    ratings: dict[str, list[Json]],
    history: Sequence[str],
    temperature: float,
) -> list[RoleReview]:
    """One for each row and each role that spoke on it. A reply with no JSON adds nothing."""
    cases = [
        (record, role) for record in records for role in bundle.roles if record.messages_from(role)
    ]
    asks = []
    for record, role in cases:
        rated = json.dumps(ratings.get(record.example_id, []), ensure_ascii=False)
        case: list[MessagePart] = [
            *prompting.task_parts(search, record.example_id, 1500),
            make_excerpt(
                "Transcript",
                prompting.format_transcript(record.messages[-MAX_REVIEW_MESSAGES:], 500),
                14000,
            ),
            *prompting.tool_call_parts(record, role),
            prompting.outcome_excerpt(record),
            *([make_excerpt("Ratings of its stretches", rated, 3000)] if ratings else []),
            make_excerpt("What has been tried", "\n".join(history), 2000),
        ]
        team = prompting.describe_team(search, role)
        parts = fill_template("tavo_review", team=team, prompt=bundle[role], case=case)
        asks.append(ReflectionRequest("review", parts, temperature))
    replies = map(final_object, search.reflect_all(asks))
    return [RoleReview(role, said) for (_, role), said in zip(cases, replies, strict=True) if said]


MAX_EDITS_BY_KIND = {"add": 5, "remove": 3, "restructure": 3}  # how many of each are kept
SUGGESTION_KINDS = ("result", "effectiveness", "quality", "collaboration")
MAX_SUGGESTIONS = 5
MAX_DIGEST_CHARS = 4000


def summarise_reviews(search: Search, reviews: Sequence[RoleReview], temperature: float) -> str:
    """Empty if the reviews ask for nothing."""
    sections = {
        f"To {kind}": edits for kind, edits in _merge_edits(search, reviews, temperature).items()
    }
    for kind in SUGGESTION_KINDS:
        distinct = dict.fromkeys(_collect_items(reviews, "suggestions", kind))
        sections[f"Suggestions on {kind}"] = list(distinct)[:MAX_SUGGESTIONS]
    if not any(sections.values()):
        return ""
    sections["Mean scores, from 1 to 10"] = _mean_scores(reviews)
    text = "\n\n".join(
        f"{title}:\n{format_bullets(items)}" for title, items in sections.items() if items
    )
    return truncate_middle(text, MAX_DIGEST_CHARS)


def _merge_edits(
    search: Search, reviews: Sequence[RoleReview], temperature: float
) -> dict[str, list[str]]:
    """If a merge cannot be read, the edits that were asked for more than once stand in for it."""
    pooled = {
        kind: edits
        for kind in MAX_EDITS_BY_KIND
        if (edits := _collect_items(reviews, "edits", kind))
    }
    asks = []
    for kind, edits in pooled.items():
        shown = make_excerpt("Proposals", format_bullets(edits), 12000)
        parts = fill_template("tavo_merge", kind=kind, edits=shown, count=MAX_EDITS_BY_KIND[kind])
        asks.append(ReflectionRequest("merge", parts, temperature))
    merged = {}
    for (kind, edits), reply in zip(pooled.items(), search.reflect_all(asks), strict=True):
        read = [texts for value in find_json_values(reply) if (texts := _flatten_texts(value))]
        repeated = [edit for edit, times in Counter(edits).most_common() if times > 1]
        merged[kind] = (read[-1] if read else repeated)[: MAX_EDITS_BY_KIND[kind]]
    return merged


def _collect_items(reviews: Iterable[RoleReview], group: str, kind: str) -> list[str]:
    """Models put the kinds under their group, as they are asked to, or beside it."""
    found = []
    for review in reviews:
        grouped = review.content.get(group)
        found += _flatten_texts(
            (grouped if isinstance(grouped, dict) else review.content).get(kind)
        )
    return found


def _flatten_texts(value: object) -> list[str]:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in _flatten_texts(item)]
    return [value.strip()] if isinstance(value, str) and value.strip() else []


def _mean_scores(reviews: Sequence[RoleReview]) -> list[str]:
    scores: dict[str, list[float]] = {}
    for review in reviews:
        if isinstance(score := review.content.get("score"), int | float) and 1 <= score <= 10:
            scores.setdefault(review.role, []).append(score)
    return [f"{role}: {fmean(given):.1f}" for role, given in scores.items()]


SEED_BASE = 233
MAX_RULES, MIN_VALIDATION_ROWS = 6, 3
OVERLAY = re.compile(
    r"\n\n\[team rules (\w{8})\]\n(?:(?!\[team rules ).)*\[end of rules \1\]\Z", re.S
)


def with_overlay(prompt: str, rules: Sequence[str]) -> str:
    mark = json_hash(rules)[:8]
    return f"{prompt}\n\n[team rules {mark}]\n{format_bullets(rules)}\n[end of rules {mark}]"


def without_overlay(prompt: str) -> str:
    return OVERLAY.sub("", prompt)


class Tavo(Method):
    """Rates each stretch of the transcripts, and distils the reviews into rules for every role."""

    name = "tavo"

    class Settings(ConfigSection):
        mode: Literal["overlay", "hybrid", "paper"] = "overlay"
        credit: bool = True
        rounds: PositiveInt = 5
        attempts: PositiveInt = 2
        patience: PositiveInt = 2
        train_rows: PositiveInt = 6
        min_gain: UnitFraction = 0.01
        temperature: Temperature = 0.5

    settings: Settings

    def min_useful_budget(self, scope: SearchScope) -> int:
        train, validation = self._sizes(scope)
        return train + 2 * validation

    def run(self, search: Search) -> str:
        scope, settings = search.scope, self.settings
        draw = random.Random(SEED_BASE + scope.seed).sample
        training, validating = self._sizes(scope)
        train, validation = draw(scope.train, training), draw(scope.validation, validating)
        newest, history, failed = scope.seed_bundle, list[str](), 0
        seed_score = best = mean_score(search.run(newest, validation))
        for _ in range(settings.rounds):
            failed += 1
            for attempt in range(settings.attempts):
                if search.remaining < training + validating:
                    return "budget_before_retry" if attempt else "budget_before_outer_round"
                candidate = self._propose(search, newest, search.run(newest, train), history)
                if candidate is None:
                    search.note("attempt", bundle=None)
                    continue
                newest, score = candidate, mean_score(search.run(candidate, validation))
                adopted = round(score - seed_score, 9) >= settings.min_gain and score >= best
                search.note("attempt", bundle=candidate.sha256, validation=score, adopted=adopted)
                fate = (
                    f"against the seed's {seed_score:.2f}, and was {'kept' if adopted else 'not'}"
                )
                history.append(f"Revision {len(history) + 1} scored {score:.2f} {fate}.")
                if adopted:
                    best, failed = score, 0
                    search.adopt(candidate)
                    break
            if failed >= settings.patience:
                return "native_patience"
        return "max_outer_rounds"

    def _sizes(self, scope: SearchScope) -> tuple[int, int]:
        """The validation rows are as many as leave room for one attempt in every round."""
        train, rounds = self.settings.train_rows, self.settings.rounds
        affordable = max(MIN_VALIDATION_ROWS, (scope.budget - rounds * train) // (rounds + 1))
        return min(train, len(scope.train)), min(len(scope.validation), affordable)

    def _propose(
        self,
        search: Search,
        newest: PromptBundle,
        records: Sequence[RolloutRecord],
        history: Sequence[str],
    ) -> PromptBundle | None:
        settings, seed, heat = self.settings, search.scope.seed_bundle, self.settings.temperature
        ratings = (
            rate_segments(search, records, settings.mode == "paper") if settings.credit else {}
        )
        reviews = review_roles(search, newest, records, ratings, history, heat)
        if settings.mode == "paper":
            own = {role: [r for r in reviews if r.role == role] for role in seed.roles}
            digests = {role: summarise_reviews(search, own[role], heat) for role in own}
            revised = self._rewrite(search, newest, digests)
            return None if revised == newest else revised
        if not (pooled := summarise_reviews(search, reviews, heat)):
            return None
        parts = fill_template(
            "tavo_rules",
            team=prompting.describe_team(search),
            digest=make_excerpt("Digest", pooled, 4100),
        )
        reply = search.reflect(ReflectionRequest("rules", parts, heat))
        if not (
            rules := parse_bullets(text_between(reply, "<rules>", "</rules>") or reply)[:MAX_RULES]
        ):
            return None
        # A seed that an earlier job wrote gives up its overlay, so that there is only ever one.
        base = PromptBundle({role: without_overlay(prompt) for role, prompt in seed.roles.items()})
        if settings.mode == "hybrid":
            base = self._rewrite(search, base, dict.fromkeys(base.roles, pooled))
        return PromptBundle(
            {role: with_overlay(prompt, rules) for role, prompt in base.roles.items()}
        )

    def _rewrite(
        self, search: Search, bundle: PromptBundle, digests: Mapping[str, str]
    ) -> PromptBundle:
        roles, asks = [role for role, text in digests.items() if text], []
        for role in roles:
            shown, team = (
                make_excerpt("Digest", digests[role], 4100),
                prompting.describe_team(search, role),
            )
            parts = fill_template("tavo_rewrite", team=team, prompt=bundle[role], digest=shown)
            asks.append(ReflectionRequest("rewrite", parts, self.settings.temperature))
        prompts = (
            text_between(reply, "<prompt>", "</prompt>") for reply in search.reflect_all(asks)
        )
        return bundle | {
            role: prompt for role, prompt in zip(roles, prompts, strict=True) if prompt
        }
