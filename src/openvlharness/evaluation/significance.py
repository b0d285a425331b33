"""The 95% confidence intervals of scores and of their differences, and the sign test."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean, stdev

Z_95 = 1.959964
SIGNIFICANCE_LEVEL = 0.05
Interval = tuple[float, float]


def wilson_interval(scores: Sequence[float]) -> Interval | None:
    """The 95% Wilson score interval of the mean of scores from 0 to 1.

    It stays valid near 0 and 1 and for few rows. Partial scores have less variance than
    right-or-wrong ones, so they give a narrower interval.
    """
    if not (count := len(scores)):
        return None
    mean = fmean(scores)
    if count > 1 and 0 < mean < 1 and (spread := stdev(scores) ** 2 * (count - 1) / count):
        count = round(count * mean * (1 - mean) / spread)  # the effective sample size
    shrinkage = 1 + Z_95**2 / count
    centre = (mean + Z_95**2 / (2 * count)) / shrinkage
    half_width = Z_95 * math.sqrt(mean * (1 - mean) / count + Z_95**2 / (4 * count**2)) / shrinkage
    return max(0.0, centre - half_width), min(1.0, centre + half_width)


def paired_difference_interval(differences: Sequence[float]) -> Interval | None:
    """The 95% Bonett-Price interval of the mean of paired differences in score.

    It is a Wald interval after adding one win and one loss.
    """
    if not differences:
        return None
    padded = [*differences, 1.0, -1.0]
    mean = fmean(padded)
    half_width = Z_95 * math.sqrt((fmean(d * d for d in padded) - mean**2) / len(padded))
    return max(-1.0, mean - half_width), min(1.0, mean + half_width)


def sign_test(won: int, lost: int) -> float:
    """The exact two-sided sign test's p-value. For 0-or-1 scores it is McNemar's exact test."""
    changed = won + lost
    return min(1.0, 2 * sum(math.comb(changed, k) for k in range(min(won, lost) + 1)) / 2**changed)


def to_percentage_points(interval: Interval | None) -> Interval | None:
    return interval and (100 * interval[0], 100 * interval[1])
