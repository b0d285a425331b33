"""Each role's fixed pool of prompts: the seed, rewritten in many styles."""

from __future__ import annotations

import math
import random
import re
from collections.abc import Iterator, Sequence

from openvlharness.base.packaged import packaged_yaml
from openvlharness.optimizers.advice import Ask
from openvlharness.optimizers.methods import evidence
from openvlharness.optimizers.search import Search
from openvlharness.optimizers.wording import bare, filled, listed

TRIES = 3
SURPLUS = 1.5
SHORTEST, LONGEST_OF_A_SHORT_SEED = 40, 2000  # characters
INTERFACE = re.compile(
    r"\{\{?\w+\}?\}"  # a placeholder
    r"|```\w+|(?<!`)`[\w.()-]+`(?!`)"  # a fence's language, or a backticked identifier
    r"|</?[A-Za-z][\w-]*>"
    r"|\b[A-Za-z][A-Za-z\d]*(?:_[A-Za-z\d]+)+\b"  # the name of a tool or a handle
)


def write_variants(
    search: Search, role: str, size: int, temperature: float, generator: random.Random
) -> list[str]:
    """The seed comes first. The pool falls short of `size` if too few rewrites are valid."""
    seed, roles = search.scope.seed_bundle[role], search.scope.roles
    kept = ", ".join(sorted(interface(seed, roles))) or "(none)"
    fields = {"team": evidence.team(search, role), "prompt": seed, "kept": kept}
    styles = _styles(generator)
    waiting = [
        Ask("variant", filled("maspob", style=next(styles), **fields), temperature)
        for _ in range(math.ceil(SURPLUS * (size - 1)))
    ] * TRIES
    pool, served = {seed.strip(): seed}, list[Ask]()
    while waiting and (missing := size - len(pool)):
        batch, waiting = waiting[:missing], waiting[missing:]
        for ask, reply in zip(batch, search.reflect_all(batch), strict=True):
            if (text := bare(reply)) not in pool and is_valid(text, seed, roles):
                pool[text] = text
                served.append(ask)
        waiting = [ask for ask in waiting if ask not in served]
    return list(pool.values())


def is_valid(variant: str, seed: str, roles: Sequence[str]) -> bool:
    fits = SHORTEST <= len(variant) <= 4 * max(LONGEST_OF_A_SHORT_SEED, len(seed))
    return fits and interface(variant, roles) == interface(seed, roles)


def interface(prompt: str, roles: Sequence[str]) -> set[str]:
    """The words by which a prompt connects to its tools, its team and its parser."""
    names = {role for role in roles if re.search(rf"\b{re.escape(role)}\b", prompt, re.IGNORECASE)}
    return set(INTERFACE.findall(prompt)) | (names if len(roles) > 1 else set())


def _styles(generator: random.Random) -> Iterator[str]:
    """The presets, and then random ones for ever."""
    axes = packaged_yaml(__package__, "styles.yaml")
    for hints in zip(*axes.values(), strict=True):
        yield listed([f"{axis}: {hint}" for axis, hint in zip(axes, hints, strict=True)])
    while True:
        yield listed([f"{axis}: {generator.choice(hints)}" for axis, hints in axes.items()])
