"""TAVO, after TRUCE: credit along each transcript becomes rules that the whole team shares."""

from __future__ import annotations

import random
import re
from collections.abc import Mapping, Sequence
from typing import Literal

from openvlharness.base.json_text import json_hash
from openvlharness.config.section import Count, Section
from openvlharness.optimizers.advice import Ask
from openvlharness.optimizers.bundle import Bundle
from openvlharness.optimizers.methods import evidence
from openvlharness.optimizers.methods.method import Method, Share, Temperature
from openvlharness.optimizers.methods.tavo.credit import rate_segments, review_roles
from openvlharness.optimizers.methods.tavo.digest import digest
from openvlharness.optimizers.records import Record, mean_score
from openvlharness.optimizers.search import Scope, Search
from openvlharness.optimizers.wording import between, bullets, excerpt, filled, listed

SEED_BASE = 233
MOST_RULES, FEWEST_VALIDATION_ROWS = 6, 3
OVERLAY = re.compile(
    r"\n\n\[team rules (\w{8})\]\n(?:(?!\[team rules ).)*\[end of rules \1\]\Z", re.S
)


def with_overlay(prompt: str, rules: Sequence[str]) -> str:
    mark = json_hash(rules)[:8]
    return f"{prompt}\n\n[team rules {mark}]\n{listed(rules)}\n[end of rules {mark}]"


def without_overlay(prompt: str) -> str:
    return OVERLAY.sub("", prompt)


class Tavo(Method):
    """Rates each stretch of the transcripts, and distils the reviews into rules for every role."""

    name = "tavo"

    class Settings(Section):
        mode: Literal["overlay", "hybrid", "paper"] = "overlay"
        credit: bool = True
        rounds: Count = 5
        attempts: Count = 2
        patience: Count = 2
        train_rows: Count = 6
        min_gain: Share = 0.01
        temperature: Temperature = 0.5

    settings: Settings

    def least_useful_budget(self, scope: Scope) -> int:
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
                candidate = self._candidate(search, newest, search.run(newest, train), history)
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

    def _sizes(self, scope: Scope) -> tuple[int, int]:
        """The validation rows are as many as leave room for one attempt in every round."""
        train, rounds = self.settings.train_rows, self.settings.rounds
        affordable = max(FEWEST_VALIDATION_ROWS, (scope.budget - rounds * train) // (rounds + 1))
        return min(train, len(scope.train)), min(len(scope.validation), affordable)

    def _candidate(
        self, search: Search, newest: Bundle, records: Sequence[Record], history: Sequence[str]
    ) -> Bundle | None:
        settings, seed, heat = self.settings, search.scope.seed_bundle, self.settings.temperature
        ratings = (
            rate_segments(search, records, settings.mode == "paper") if settings.credit else {}
        )
        reviews = review_roles(search, newest, records, ratings, history, heat)
        if settings.mode == "paper":
            own = {role: [r for r in reviews if r.role == role] for role in seed.roles}
            digests = {role: digest(search, own[role], heat) for role in own}
            revised = self._rewritten(search, newest, digests)
            return None if revised == newest else revised
        if not (pooled := digest(search, reviews, heat)):
            return None
        parts = filled(
            "tavo_rules", team=evidence.team(search), digest=excerpt("Digest", pooled, 4100)
        )
        reply = search.reflect(Ask("rules", parts, heat))
        if not (rules := bullets(between(reply, "<rules>", "</rules>") or reply)[:MOST_RULES]):
            return None
        # A seed that an earlier job wrote gives up its overlay, so that there is only ever one.
        base = Bundle({role: without_overlay(prompt) for role, prompt in seed.roles.items()})
        if settings.mode == "hybrid":
            base = self._rewritten(search, base, dict.fromkeys(base.roles, pooled))
        return Bundle({role: with_overlay(prompt, rules) for role, prompt in base.roles.items()})

    def _rewritten(self, search: Search, bundle: Bundle, digests: Mapping[str, str]) -> Bundle:
        roles, asks = [role for role, text in digests.items() if text], []
        for role in roles:
            shown, team = excerpt("Digest", digests[role], 4100), evidence.team(search, role)
            parts = filled("tavo_rewrite", team=team, prompt=bundle[role], digest=shown)
            asks.append(Ask("rewrite", parts, self.settings.temperature))
        prompts = (between(reply, "<prompt>", "</prompt>") for reply in search.reflect_all(asks))
        return bundle | {
            role: prompt for role, prompt in zip(roles, prompts, strict=True) if prompt
        }
