"""A dataset's summary in a run: scores, breakdowns, usage and cost, with 95% confidence
intervals and the sign test.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Literal, Self

from pydantic import TypeAdapter

from openvlharness.base.text import Json, one_line
from openvlharness.benchmarks.benchmark import Benchmark, GradedRow, Scorer
from openvlharness.config.schema import TokenPrices
from openvlharness.evaluation.store import (
    ResultStore,
    RowResult,
    RowVerdict,
    UsageByModel,
    add_usage,
    read_versioned,
    total_usage,
    write_versioned,
)
from openvlharness.trajectory.events import ModelUsage

Z_95 = 1.959964
SIGNIFICANCE_LEVEL = 0.05
Interval = tuple[float, float]


def wilson_interval(scores: Sequence[float]) -> Interval | None:
    """Wilson's, which holds near 0 and 1 and for few rows. It is narrower for partial scores."""
    if not (count := len(scores)):
        return None
    mean = fmean(scores)
    if count > 1 and 0 < mean < 1 and (spread := stdev(scores) ** 2 * (count - 1) / count):
        count = round(count * mean * (1 - mean) / spread)  # the 0/1 rows that would tell as much
    centre = (mean + Z_95**2 / (2 * count)) / (1 + Z_95**2 / count)
    half = (
        Z_95
        * math.sqrt(mean * (1 - mean) / count + Z_95**2 / (4 * count**2))
        / (1 + Z_95**2 / count)
    )
    return max(0.0, centre - half), min(1.0, centre + half)


def paired_difference_interval(differences: Sequence[float]) -> Interval | None:
    """Of the mean of paired differences: Bonett and Price's, which adds one win and one loss."""
    if not differences:
        return None
    padded = [*differences, 1.0, -1.0]
    mean = fmean(padded)
    half = Z_95 * math.sqrt((fmean(d * d for d in padded) - mean**2) / len(padded))
    return max(-1.0, mean - half), min(1.0, mean + half)


def sign_test(won: int, lost: int) -> float:
    """The exact two-sided p. For right-or-wrong rows this is McNemar's exact test."""
    changed = won + lost
    return min(1.0, 2 * sum(math.comb(changed, k) for k in range(min(won, lost) + 1)) / 2**changed)


def to_percentage_points(interval: Interval | None) -> Interval | None:
    return interval and (100 * interval[0], 100 * interval[1])


SUMMARY_VERSION = 1
SUMMARY_FILE = "summary.json"


@dataclass(frozen=True)
class RowCount:
    """How many rows had something, and what the first of them said about it."""

    rows: int
    example: str


@dataclass(frozen=True)
class BreakdownScore:
    rows: int
    score: float | None


@dataclass
class Summary:
    """Scores are from 0 to 100, and of the `done` rows. With repeats, `score` is their mean.

    `row_mean` is the plain mean over rows, which `interval` belongs to; it differs from `score`
    where a benchmark has a rule of its own. `rows` and `done` count every repeat. `usage` and
    `cost` are all that was spent, on rows that were redone and on the judge too. `stopped` says
    why the run ended early. `answered` counts the rows that got an answer; if none did, there is no
    score, and `error` says why.
    """

    benchmark: str
    model: str = ""
    solver: str = ""
    state: Literal["running", "stopped", "finished"] = "finished"
    stopped: str | None = None
    error: str | None = None
    rows: int = 0
    done: int = 0
    answered: int = 0
    metric: str | None = None
    score: float | None = None
    row_mean: float | None = None
    interval: tuple[float, float] | None = None
    repeats: list[float | None] = field(default_factory=list)
    spread: float | None = None
    metrics: Json = field(default_factory=dict)
    breakdowns: dict[str, dict[str, BreakdownScore]] = field(default_factory=dict)
    failures: dict[str, RowCount] = field(default_factory=dict)
    unjudged: RowCount | None = None
    judge: str | None = None
    degradations: dict[str, RowCount] = field(default_factory=dict)
    usage: UsageByModel = field(default_factory=dict)
    tools: dict[str, int] = field(default_factory=dict)
    seconds: float = 0.0
    cost: float | None = None
    published: float | None = None
    folder: Path | None = field(default=None, repr=False)

    @classmethod
    def read(cls, folder: Path) -> Self:
        stored = read_versioned(folder / SUMMARY_FILE, SUMMARY_VERSION)
        summary = TypeAdapter(cls).validate_python(stored | {"folder": folder})
        if "answered" not in stored:  # written by version 0.1.0
            summary.answered = summary.done - sum(n.rows for n in summary.failures.values())
            if not summary.score:
                summary.drop_score_if_unanswered()
        return summary

    @classmethod
    def empty(cls, store: ResultStore) -> Self:
        about = store.about
        names = about["benchmark"], about["model"], about["solver"]
        return cls(*names, "stopped", published=about["published"], folder=store.folder)

    def write(self) -> None:
        assert self.folder is not None
        write_versioned(self.folder / SUMMARY_FILE, self.as_json(), SUMMARY_VERSION)

    def as_json(self) -> Json:
        return {name: value for name, value in asdict(self).items() if name != "folder"}

    @property
    def tokens(self) -> int:
        return total_usage(self.usage).tokens

    def add_result(self, result: RowResult) -> None:
        """Take in one more finished row, apart from its score and usage."""
        self.done += 1
        self.answered += result.has_answer
        self.seconds += result.seconds
        self.solver = self.solver or result.strategy
        if result.failed:
            _increment(self.failures, result.status, f"row {result.id}: {result.error}")
        for kind, text in result.degradations.items():
            _increment(self.degradations, kind, text)
        if result.tools:
            self.tools = dict(Counter(self.tools) + Counter(result.tools))

    def add_usage(self, spent: UsageByModel, prices: Mapping[str, TokenPrices]) -> None:
        add_usage(self.usage, spent)
        if (cost := total_cost(spent, prices)) is not None:
            self.cost = (self.cost or 0.0) + cost

    def compute_scores(
        self, benchmark: Benchmark, scorer: Scorer, repeats: Sequence[Sequence[GradedRow]]
    ) -> None:
        """`metrics` are means over the repeats, where they are numbers."""
        repeats = [graded for graded in repeats if graded]
        totals = [scorer.summarise(graded) for graded in repeats]
        self.metric, self.metrics = (
            scorer.metric,
            _average_metrics([t.metrics for t in totals] or [{}]),
        )
        self.score = _mean_of_known(total.score for total in totals)
        if len(totals) > 1:
            self.repeats = [total.score for total in totals]
            self.spread = None if None in self.repeats else stdev(s or 0 for s in self.repeats)
        merits: dict[object, list[float]] = {}
        for graded in repeats:
            seen: Counter[str] = Counter()  # ids can come twice in a file made elsewhere
            for item in graded:
                seen[item.row.id] += 1
                if item.grade.score is not None:
                    merits.setdefault((item.row.id, seen[item.row.id]), []).append(item.grade.score)
        means = [fmean(scores) for scores in merits.values()]
        self.row_mean = 100 * fmean(means) if means else None
        self.interval = to_percentage_points(wilson_interval(means))
        self.breakdowns = _score_breakdowns(benchmark, scorer, repeats)

    def count_unjudged(self, verdicts: Iterable[RowVerdict]) -> None:
        left = [verdict for verdict in verdicts if verdict.unjudged]
        example = f"row {left[0].id}: {left[0].grade.explanation}" if left else ""
        self.unjudged = RowCount(len(left), example) if left else None
        if self.unjudged and self.unjudged.rows == self.done:
            self._drop_score()

    def drop_score_if_unanswered(self) -> None:
        if self.done and not self.answered:
            commonest = max(self.failures.values(), key=lambda count: count.rows)
            self.error = f"no row got an answer ({one_line(commonest.example, 400)})"
            self._drop_score()

    def _drop_score(self) -> None:
        self.score = self.row_mean = self.interval = self.spread = None
        self.breakdowns, self.metrics, self.repeats = {}, {}, []


def _score_breakdowns(
    benchmark: Benchmark, scorer: Scorer, repeats: Sequence[Sequence[GradedRow]]
) -> dict[str, dict[str, BreakdownScore]]:
    groups: dict[str, dict[str, dict[int, list[GradedRow]]]] = {}
    for repeat, graded in enumerate(repeats):
        for item in graded:
            for column, value in benchmark.labels(item.row).items():
                part = groups.setdefault(column, {}).setdefault(value, {})
                part.setdefault(repeat, []).append(item)
    return {
        column: {
            value: BreakdownScore(
                max(map(len, part.values())),
                _mean_of_known(scorer.summarise(graded).score for graded in part.values()),
            )
            for value, part in sorted(parts.items())
        }
        for column, parts in groups.items()
    }


def _average_metrics(repeats: Sequence[Any]) -> Any:
    first = repeats[0]
    if all(each == first for each in repeats):
        return first
    if all(isinstance(each, dict) for each in repeats):
        return {
            key: _average_metrics([each[key] for each in repeats if key in each]) for key in first
        }
    return fmean(repeats) if all(type(each) in (int, float) for each in repeats) else first


def _increment(counts: dict[str, RowCount], kind: str, example: str) -> None:
    known = counts.get(kind, RowCount(0, example))
    counts[kind] = RowCount(known.rows + 1, known.example)


def _mean_of_known(scores: Iterable[float | None]) -> float | None:
    known = [score for score in scores if score is not None]
    return fmean(known) if known else None


def total_cost(spent: UsageByModel, prices: Mapping[str, TokenPrices]) -> float | None:
    """None if none of the models has a price."""
    priced = spent.keys() & prices.keys()
    costs = [_cost(usage, prices[model]) for model in priced for usage in spent[model].values()]
    return sum(costs) if costs else None


def _cost(usage: ModelUsage, prices: TokenPrices) -> float:
    cached = prices.input if prices.cached_input is None else prices.cached_input
    fresh = usage.input_tokens - usage.cached_tokens
    spent = (
        fresh * prices.input + usage.cached_tokens * cached + usage.output_tokens * prices.output
    )
    return spent / 1e6


def score_is_row_mean(summary: Summary) -> bool:
    """Whether the interval is that of the score."""
    return math.isclose(summary.score or 0, summary.row_mean or 0, abs_tol=1e-6)
