"""TAVO, based on TRUCE: credit assignment along each transcript, distilled into rules that the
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

from openvlharness.base.parsing import last_json_object
from openvlharness.base.settings import ConfigSection, PositiveInt
from openvlharness.base.text import Json, find_json_values, json_hash, truncate_middle
from openvlharness.models.types import MessagePart
from openvlharness.optimizers import prompting
from openvlharness.optimizers.methods.method import Method, Temperature, UnitFraction
from openvlharness.optimizers.prompting import fill_template, format_bullets, make_excerpt
from openvlharness.optimizers.records import PromptBundle, RolloutMessage, RolloutRecord, mean_score
from openvlharness.optimizers.reflection import ReflectionRequest
from openvlharness.optimizers.search import Search, SearchScope

SEED_BASE = 233
RATING_TEMPERATURE = 0.3
MAX_REVIEW_MESSAGES = 24
MAX_EDITS_BY_KIND = {"add": 5, "remove": 3, "restructure": 3}  # kept after merging
SUGGESTION_KINDS = ("result", "effectiveness", "quality", "collaboration")
MAX_SUGGESTIONS = 5
MAX_DIGEST_CHARS = 4000
MAX_RULES, MIN_VALIDATION_ROWS = 6, 3
OVERLAY = re.compile(
    r"\n\n\[team rules (\w{8})\]\n(?:(?!\[team rules ).)*\[end of rules \1\]\Z", re.S
)


class Tavo(Method):
    """Rates each segment of the transcripts, and distils the reviews into rules for every role.

    With the published split sizes, the seed costs 50 rollouts and each attempt 56.
    """

    name = "tavo"

    class Settings(ConfigSection):
        mode: Literal["overlay", "hybrid", "paper"] = "overlay"
        """"overlay" appends one set of rules to every prompt, "hybrid" also rewrites each seed
        prompt, and "paper" only rewrites.
        """
        credit: bool = True
        """Whether to rate each transcript segment before reviewing the roles."""
        rounds: PositiveInt = 5
        """The maximum number of rounds. A round ends when a candidate is adopted."""
        attempts: PositiveInt = 2
        """The maximum number of candidates in a round."""
        patience: PositiveInt = 2
        """Stop after this many consecutive rounds that adopt nothing."""
        train_rows: PositiveInt = 6
        """The training rows whose transcripts are reviewed for each candidate."""
        min_gain: UnitFraction = 0.01
        """The smallest gain over the seed's mean validation score that is adopted."""
        temperature: Temperature = 0.5
        """The reflection model's temperature when it reviews and writes."""

    settings: Settings

    def min_useful_budget(self, scope: SearchScope) -> int:
        train, validation = self._sizes(scope)
        return train + 2 * validation

    def run(self, search: Search) -> str:
        scope, settings = search.scope, self.settings
        draw = random.Random(SEED_BASE + scope.seed).sample
        train_size, validation_size = self._sizes(scope)
        train, validation = draw(scope.train, train_size), draw(scope.validation, validation_size)
        newest, history, failed = scope.seed_bundle, list[str](), 0
        seed_score = best = mean_score(search.run(newest, validation))
        for _ in range(settings.rounds):
            failed += 1
            for attempt in range(settings.attempts):
                if search.remaining < train_size + validation_size:
                    return "budget_before_retry" if attempt else "budget_before_outer_round"
                candidate = self._propose(search, newest, search.run(newest, train), history)
                if candidate is None:
                    search.note("attempt", bundle=None)
                    continue
                newest, score = candidate, mean_score(search.run(candidate, validation))
                adopted = round(score - seed_score, 9) >= settings.min_gain and score >= best
                search.note("attempt", bundle=candidate.sha256, validation=score, adopted=adopted)
                outcome = "kept" if adopted else "not"
                comparison = f"against the seed's {seed_score:.2f}, and was {outcome}"
                history.append(f"Revision {len(history) + 1} scored {score:.2f} {comparison}.")
                if adopted:
                    best, failed = score, 0
                    search.adopt(candidate)
                    break
            if failed >= settings.patience:
                return "native_patience"
        return "max_outer_rounds"

    def _sizes(self, scope: SearchScope) -> tuple[int, int]:
        """The numbers of training and validation rows, sized to afford one attempt per round."""
        train, rounds = self.settings.train_rows, self.settings.rounds
        affordable = max(MIN_VALIDATION_ROWS, (scope.budget - rounds * train) // (rounds + 1))
        return min(train, len(scope.train)), min(len(scope.validation), affordable)

    def _propose(
        self, search: Search, newest: PromptBundle, records: list[RolloutRecord], history: list[str]
    ) -> PromptBundle | None:
        """Review the newest bundle's rollouts, and return its revision. None if nothing changes."""
        settings, seed = self.settings, search.scope.seed_bundle
        temperature, is_paper = settings.temperature, settings.mode == "paper"
        ratings = rate_segments(search, records, by_role=is_paper) if settings.credit else {}
        reviews = review_roles(
            search, newest, records, ratings, history=history, temperature=temperature
        )
        if is_paper:
            digests = {
                role: summarise_reviews(search, [r for r in reviews if r.role == role], temperature)
                for role in seed.roles
            }
            revised = self._rewrite(search, newest, digests)
            return None if revised == newest else revised
        if not (pooled := summarise_reviews(search, reviews, temperature)):
            return None
        digest = make_excerpt("Digest", pooled, 4100)
        parts = fill_template("tavo_rules", team=prompting.describe_team(search), digest=digest)
        reply = search.reflect(ReflectionRequest("rules", parts, temperature))
        rules = prompting.parse_bullets(
            prompting.text_between(reply, "<rules>", "</rules>") or reply
        )[:MAX_RULES]
        if not rules:
            return None
        # Strip any overlay from an earlier job, so that a prompt never has two.
        base = PromptBundle({role: without_overlay(prompt) for role, prompt in seed.roles.items()})
        if settings.mode == "hybrid":
            base = self._rewrite(search, base, dict.fromkeys(base.roles, pooled))
        return PromptBundle({role: with_overlay(base[role], rules) for role in base.roles})

    def _rewrite(
        self, search: Search, bundle: PromptBundle, digests: Mapping[str, str]
    ) -> PromptBundle:
        roles, requests = [role for role, text in digests.items() if text], []
        for role in roles:
            excerpt = make_excerpt("Digest", digests[role], 4100)
            team = prompting.describe_team(search, role)
            parts = fill_template("tavo_rewrite", team=team, prompt=bundle[role], digest=excerpt)
            requests.append(ReflectionRequest("rewrite", parts, self.settings.temperature))
        replies = search.reflect_all(requests)
        prompts = (prompting.text_between(reply, "<prompt>", "</prompt>") for reply in replies)
        return bundle | {role: text for role, text in zip(roles, prompts, strict=True) if text}


def with_overlay(prompt: str, rules: Sequence[str]) -> str:
    """Append a block of team rules to a prompt, between markers that allow its removal."""
    tag = json_hash(rules)[:8]
    return f"{prompt}\n\n[team rules {tag}]\n{format_bullets(rules)}\n[end of rules {tag}]"


def without_overlay(prompt: str) -> str:
    """Remove the block of team rules that `with_overlay` appended to a prompt, if there is one."""
    return OVERLAY.sub("", prompt)


@dataclass(frozen=True)
class RoleReview:
    """The reflection model's review of one role on one row. `content` is unvalidated JSON."""

    role: str
    content: Json


def split_segments(
    messages: Sequence[RolloutMessage], manager: str | None
) -> list[list[RolloutMessage]]:
    """Split a transcript at each of the manager's messages, or with no manager at every one."""
    segments: list[list[RolloutMessage]] = []
    for message in messages:
        if not segments or manager in (None, message.source):
            segments.append([])
        segments[-1].append(message)
    return segments


def rate_segments(
    search: Search, records: Sequence[RolloutRecord], by_role: bool
) -> dict[str, list[Json]]:
    """Have the reflection model rate each transcript segment's contribution, by row id.

    If `by_role`, each role within a segment is rated separately.
    """
    requests, subjects = [], []
    for record in records:
        segments = split_segments(record.messages, search.scope.manager)
        task = prompting.task_parts(search, record.example_id, 1000, include_images=False)
        transcripts = [prompting.format_transcript(segment) for segment in segments]
        for number, segment in enumerate(segments):
            earlier = [make_excerpt("Earlier", text, 500) for text in transcripts[:number]]
            excerpt = make_excerpt("The stretch to rate", transcripts[number], 800)
            case = [*task, *earlier, excerpt, prompting.outcome_excerpt(record)]
            roles = list(dict.fromkeys(message.source for message in segment))
            for rated in roles if by_role else [", ".join(roles)]:
                parts = fill_template("tavo_credit", case=case, rated=rated)
                requests.append(ReflectionRequest("credit", parts, RATING_TEMPERATURE))
                subjects.append((record.example_id, {"stretch": number + 1, "roles": rated}))
    ratings: dict[str, list[Json]] = {}
    for (row, segment_info), reply in zip(subjects, search.reflect_all(requests), strict=True):
        if rating := last_json_object(reply):
            ratings.setdefault(row, []).append(rating | segment_info)
    return ratings


def review_roles(
    search: Search,
    bundle: PromptBundle,
    records: Sequence[RolloutRecord],
    ratings: dict[str, list[Json]],
    *,
    history: Sequence[str],
    temperature: float,
) -> list[RoleReview]:
    """Have the reflection model review each role's part in each rollout.

    Roles that wrote nothing, and replies without JSON, are skipped.
    """
    cases = [
        (record, role) for record in records for role in bundle.roles if record.messages_from(role)
    ]
    requests = []
    for record, role in cases:
        rated = json.dumps(ratings.get(record.example_id, []), ensure_ascii=False)
        transcript = prompting.format_transcript(record.messages[-MAX_REVIEW_MESSAGES:], 500)
        case: list[MessagePart] = [
            *prompting.task_parts(search, record.example_id, 1500),
            make_excerpt("Transcript", transcript, 14000),
            *prompting.tool_call_parts(record, role),
            prompting.outcome_excerpt(record),
            *([make_excerpt("Ratings of its stretches", rated, 3000)] if ratings else []),
            make_excerpt("What has been tried", "\n".join(history), 2000),
        ]
        team = prompting.describe_team(search, role)
        parts = fill_template("tavo_review", team=team, prompt=bundle[role], case=case)
        requests.append(ReflectionRequest("review", parts, temperature))
    replies = zip(cases, map(last_json_object, search.reflect_all(requests)), strict=True)
    return [RoleReview(role, content) for (_, role), content in replies if content]


def summarise_reviews(search: Search, reviews: Sequence[RoleReview], temperature: float) -> str:
    """Condense reviews into one digest of edits and suggestions. Empty if they propose none."""
    merged = _merge_edits(search, reviews, temperature)
    sections = {f"To {kind}": edits for kind, edits in merged.items()}
    for kind in SUGGESTION_KINDS:
        distinct = dict.fromkeys(_collect_items(reviews, "suggestions", kind))
        sections[f"Suggestions on {kind}"] = list(distinct)[:MAX_SUGGESTIONS]
    if not any(sections.values()):
        return ""
    sections["Mean scores, from 1 to 10"] = _mean_scores(reviews)
    blocks = (f"{title}:\n{format_bullets(items)}" for title, items in sections.items() if items)
    return truncate_middle("\n\n".join(blocks), MAX_DIGEST_CHARS)


def _merge_edits(
    search: Search, reviews: Sequence[RoleReview], temperature: float
) -> dict[str, list[str]]:
    """Have the reflection model merge the proposed edits of each kind.

    If its reply cannot be parsed, the edits that were proposed more than once are used.
    """
    proposed = {kind: _collect_items(reviews, "edits", kind) for kind in MAX_EDITS_BY_KIND}
    pooled = {kind: edits for kind, edits in proposed.items() if edits}
    requests = []
    for kind, edits in pooled.items():
        excerpt = make_excerpt("Proposals", format_bullets(edits), 12000)
        parts = fill_template("tavo_merge", kind=kind, edits=excerpt, count=MAX_EDITS_BY_KIND[kind])
        requests.append(ReflectionRequest("merge", parts, temperature))
    merged = {}
    for (kind, edits), reply in zip(pooled.items(), search.reflect_all(requests), strict=True):
        parsed = [texts for value in find_json_values(reply) if (texts := _flatten_texts(value))]
        repeated = [edit for edit, times in Counter(edits).most_common() if times > 1]
        merged[kind] = (parsed[-1] if parsed else repeated)[: MAX_EDITS_BY_KIND[kind]]
    return merged


def _collect_items(reviews: Iterable[RoleReview], group: str, kind: str) -> list[str]:
    """The reviews' texts of one kind, whether a model nested them under `group` or not."""
    found = []
    for review in reviews:
        grouped = review.content.get(group)
        holder = grouped if isinstance(grouped, dict) else review.content
        found += _flatten_texts(holder.get(kind))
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
