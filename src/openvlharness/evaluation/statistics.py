"""How sure a score or a difference is. Scores are from 0 to 1, and intervals are at 95%."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean, stdev

Z = 1.959964
SIGNIFICANT = 0.05
Interval = tuple[float, float]


def mean_interval(scores: Sequence[float]) -> Interval | None:
    """Wilson's, which holds near 0 and 1 and for few rows. It is narrower for partial scores."""
    if not (count := len(scores)):
        return None
    mean = fmean(scores)
    if count > 1 and 0 < mean < 1 and (spread := stdev(scores) ** 2 * (count - 1) / count):
        count = round(count * mean * (1 - mean) / spread)  # the 0/1 rows that would tell as much
    centre = (mean + Z**2 / (2 * count)) / (1 + Z**2 / count)
    half = Z * math.sqrt(mean * (1 - mean) / count + Z**2 / (4 * count**2)) / (1 + Z**2 / count)
    return max(0.0, centre - half), min(1.0, centre + half)


def difference_interval(differences: Sequence[float]) -> Interval | None:
    """Of the mean of paired differences: Bonett and Price's, which adds one win and one loss."""
    if not differences:
        return None
    padded = [*differences, 1.0, -1.0]
    mean = fmean(padded)
    half = Z * math.sqrt((fmean(d * d for d in padded) - mean**2) / len(padded))
    return max(-1.0, mean - half), min(1.0, mean + half)


def sign_test(won: int, lost: int) -> float:
    """The exact two-sided p. For right-or-wrong rows this is McNemar's exact test."""
    changed = won + lost
    return min(1.0, 2 * sum(math.comb(changed, k) for k in range(min(won, lost) + 1)) / 2**changed)


def in_points(interval: Interval | None) -> Interval | None:
    return interval and (100 * interval[0], 100 * interval[1])
