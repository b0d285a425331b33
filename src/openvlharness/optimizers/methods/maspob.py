"""MASPOB (arXiv:2603.02630): a LinUCB bandit over combinations of prompt variants, with a graph
neural network as its reward model.
"""

from __future__ import annotations

import math
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from openvlharness.base.files import load_packaged_yaml
from openvlharness.base.settings import ConfigSection, FiniteFloat, PositiveFloat, PositiveInt
from openvlharness.optimizers import prompting
from openvlharness.optimizers.methods.method import Method, Temperature
from openvlharness.optimizers.prompting import fill_template, format_bullets, unwrap_prompt
from openvlharness.optimizers.records import PromptBundle, mean_score
from openvlharness.optimizers.reflection import ReflectionRequest
from openvlharness.optimizers.search import BundleTrial, EpochSampler, Search, SearchScope

MAX_VARIANT_ATTEMPTS = 3
OVERSAMPLING = 1.5
MIN_VARIANT_CHARS, MIN_REFERENCE_CHARS = 40, 2000
INTERFACE_TOKEN = re.compile(
    r"\{\{?\w+\}?\}"  # a placeholder
    r"|```\w+|(?<!`)`[\w.()-]+`(?!`)"  # a fence's language, or a backticked identifier
    r"|</?[A-Za-z][\w-]*>"
    r"|\b[A-Za-z][A-Za-z\d]*(?:_[A-Za-z\d]+)+\b"  # the name of a tool or a handle
)
Vectors = NDArray[np.float64]
Combination = list[int]
"""One arm of the bandit: for each role, the index of its prompt variant."""


class Maspob(Method):
    """Writes many variants of each prompt once, and spends the budget on them as a bandit.

    A graph attention network over the variants' MiniLM embeddings, plus a LinUCB bonus, picks the
    combination to try next. It needs the `local` extra. The default budget buys 120 pulls of 5
    rows, and the network is refitted on the CPU after each.
    """

    name = "maspob"
    required_modules = {"torch": "local", "transformers": "local"}  # noqa: RUF012

    class Settings(ConfigSection):
        variants: Annotated[PositiveInt, Field(ge=2)] = 20
        """The number of variants of each role's prompt, including the seed."""
        batch_size: PositiveInt = 5
        """The training rows that one pull of the bandit runs on."""
        warm_up: PositiveInt = 5
        """The number of random pulls before the network is first fitted."""
        exploration: Annotated[FiniteFloat, Field(ge=0)] = 0.2
        """The weight of the LinUCB bonus against the predicted score."""
        information_weight: PositiveFloat = 10.0
        """The weight of each pull in LinUCB's information matrix. More makes the bonus shrink
        faster.
        """
        epochs: PositiveInt = 800
        """The maximum number of epochs in each fit of the network."""
        patience: PositiveInt = 200
        """Stop a fit after this many epochs without a lower loss."""
        temperature: Temperature = 0.5
        """The reflection model's temperature."""

    settings: Settings

    def min_useful_budget(self, scope: SearchScope) -> int:
        return 2 * self.settings.batch_size

    def run(self, search: Search) -> str:
        scope, settings = search.scope, self.settings
        generator = random.Random(seed := 42 + 1000 * scope.seed)
        pools = {
            role: write_variants(search, role, settings.variants, settings.temperature, generator)
            for role in scope.roles
        }
        search.note("variants", pools=pools)
        for role, pool in pools.items():
            if len(pool) < settings.variants:
                search.warn(f"Only {len(pool)} of {settings.variants} variants of {role} are valid")
        if all(len(pool) == 1 for pool in pools.values()):
            return "no_valid_variants"
        bandit = _PromptBandit(search, settings, pools, EpochSampler(scope.train, generator), seed)
        warm_up = min(settings.warm_up, max(1, scope.budget // settings.batch_size - 1))
        bandit.pull([[generator.randrange(len(p)) for p in pools.values()] for _ in range(warm_up)])
        current: Combination | None = None
        while True:
            leader, current = bandit.recommend(current)
            search.adopt(bandit.bundle(leader))
            if not search.remaining:
                return "rollout_budget_spent"
            bandit.pull([current])


@dataclass
class _PromptBandit:
    """The bandit's state: the combinations of prompts that were tried, and their mean scores."""

    search: Search
    settings: Maspob.Settings
    pools: dict[str, list[str]]
    rows: EpochSampler
    seed: int

    def __post_init__(self) -> None:
        self.pulled: list[Combination] = []
        self.rewards: list[float] = []
        self._vectors = [self.search.embed(pool) for pool in self.pools.values()]
        position = self.search.scope.roles.index
        self._edges = [(position(a), position(b)) for a, b in self.search.scope.edges]

    def bundle(self, combination: Combination) -> PromptBundle:
        choices = zip(self.pools.items(), combination, strict=True)
        return PromptBundle({role: pool[k] for (role, pool), k in choices})

    def pull(self, combinations: Sequence[Combination]) -> None:
        size = self.settings.batch_size
        trials = [BundleTrial(self.bundle(each), self.rows.take(size)) for each in combinations]
        for combination, records in zip(combinations, self.search.run_all(trials), strict=True):
            self.pulled.append(combination)
            self.rewards.append(mean_score(records))
            self.search.note("pull", combination=combination, reward=self.rewards[-1])

    def recommend(self, current: Combination | None) -> list[Combination]:
        """Two combinations: the tried one that is predicted best, and the one to try next."""
        history = [self.pulled, self.rewards]
        return self.search.remember(history, lambda: self._fit_and_recommend(current))

    def _fit_and_recommend(self, current: Combination | None) -> list[Combination]:
        """Refit the network, then maximise the upper confidence bound by coordinate ascent."""
        from openvlharness.optimizers.methods.maspob_surrogate import fit_surrogate

        settings, known = self.settings, self._embed(self.pulled)
        seed = self.seed + len(self.pulled)
        predict = fit_surrogate(
            known,
            self.rewards,
            self._edges,
            seed,
            epochs=settings.epochs,
            patience=settings.patience,
        )
        leader = self.pulled[int(predict(known).argmax())]
        chosen = list(current or leader)
        for position, pool in enumerate(self.pools.values()):
            options = [[*chosen[:position], k, *chosen[position + 1 :]] for k in range(len(pool))]
            embedded = self._embed(options)
            bonus = linucb_bonus(_flatten(embedded), _flatten(known), settings.information_weight)
            chosen = options[int((predict(embedded) + settings.exploration * bonus).argmax())]
        return [leader, chosen]

    def _embed(self, combinations: Sequence[Combination]) -> NDArray[np.float32]:
        by_role = zip(self._vectors, np.array(combinations).T, strict=True)
        return np.stack([vectors[chosen] for vectors, chosen in by_role], axis=1)


def _flatten(embedded: NDArray[np.float32]) -> NDArray[np.float64]:
    return embedded.reshape(len(embedded), -1).astype(np.float64)


def linucb_bonus(candidates: Vectors, pulled: Vectors, weight: float) -> Vectors:
    """LinUCB's exploration bonus √(xᵀA⁻¹x) for each candidate x, where A = I + weight · Σ ppᵀ.

    The sum is over the `pulled` vectors. It uses the Woodbury identity, because there are far fewer
    pulls than dimensions.
    """
    overlap = pulled @ candidates.T
    gram = pulled @ pulled.T + np.eye(len(pulled)) / weight
    explained = (overlap * np.linalg.solve(gram, overlap)).sum(axis=0) if len(pulled) else 0
    spread: Vectors = np.sqrt(((candidates**2).sum(axis=1) - explained).clip(min=0))
    return spread


def write_variants(
    search: Search, role: str, size: int, temperature: float, generator: random.Random
) -> list[str]:
    """A pool of up to `size` prompts: a role's seed, then valid rewrites in different styles."""
    seed, roles = search.scope.seed_bundle[role], search.scope.roles
    required = ", ".join(sorted(interface_tokens(seed, roles))) or "(none)"
    fields = {"team": prompting.describe_team(search, role), "prompt": seed, "kept": required}
    styles = _styles(generator)
    pending = [
        ReflectionRequest(
            "variant", fill_template("maspob", style=next(styles), **fields), temperature
        )
        for _ in range(math.ceil(OVERSAMPLING * (size - 1)))
    ] * MAX_VARIANT_ATTEMPTS
    pool, fulfilled = {seed.strip(): seed}, list[ReflectionRequest]()
    while pending and (missing := size - len(pool)):
        batch, pending = pending[:missing], pending[missing:]
        for request, reply in zip(batch, search.reflect_all(batch), strict=True):
            if (text := unwrap_prompt(reply)) not in pool and is_valid_variant(text, seed, roles):
                pool[text] = text
                fulfilled.append(request)
        pending = [request for request in pending if request not in fulfilled]
    return list(pool.values())


def is_valid_variant(variant: str, seed: str, roles: Sequence[str]) -> bool:
    """Whether a rewritten prompt has a sensible length and the seed's interface tokens."""
    fits = MIN_VARIANT_CHARS <= len(variant) <= 4 * max(MIN_REFERENCE_CHARS, len(seed))
    return fits and interface_tokens(variant, roles) == interface_tokens(seed, roles)


def interface_tokens(prompt: str, roles: Sequence[str]) -> set[str]:
    """The placeholders, tags, identifiers and role names in a prompt, which a rewrite must keep."""
    names = {role for role in roles if re.search(rf"\b{re.escape(role)}\b", prompt, re.IGNORECASE)}
    return set(INTERFACE_TOKEN.findall(prompt)) | (names if len(roles) > 1 else set())


def _styles(generator: random.Random) -> Iterator[str]:
    """Style instructions for rewrites: the presets, then endless random combinations."""
    axes = load_packaged_yaml(__package__, "styles.yaml")
    for hints in zip(*axes.values(), strict=True):
        yield format_bullets([f"{axis}: {hint}" for axis, hint in zip(axes, hints, strict=True)])
    while True:
        yield format_bullets([f"{axis}: {generator.choice(hints)}" for axis, hints in axes.items()])
