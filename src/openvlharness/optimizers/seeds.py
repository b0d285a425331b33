"""The seeds that requests carry. They follow from the job alone, never from timing."""

from __future__ import annotations

import hashlib
from collections import Counter
from dataclasses import dataclass, field

from openvlharness.base.json_text import json_hash

MODULUS = 2**31 - 1
OFFSET = 1000  # for each step of the optimizer's seed


@dataclass
class LogicalSeeds:
    """For a search. Asking for the same thing again gives a new seed."""

    seed: int
    cell_id: str
    _asked: Counter[tuple[str, str, str]] = field(default_factory=Counter)

    def next(self, phase: str, row_id: str, role: str) -> int:
        repeat, offset = self._asked[phase, row_id, role], OFFSET * self.seed
        self._asked[phase, row_id, role] += 1
        words = (self.seed, offset, self.cell_id, phase, repeat, row_id, role, 0, 0)
        digest = hashlib.sha256("|".join(map(str, words)).encode(errors="replace")).digest()
        return (int.from_bytes(digest[:8]) + offset) % MODULUS


def paired_seed(condition_id: str, seed: int, split: str, row_id: str) -> int:
    """For validation and test. It is the same for every bundle and method."""
    identity = {
        "schema": "paired-seed/1",
        "condition": condition_id,
        "seed": seed,
        "offset": OFFSET * seed,
        "split": split,
        "example_id": row_id,
    }
    return int(json_hash(identity)[:16], 16) % MODULUS
