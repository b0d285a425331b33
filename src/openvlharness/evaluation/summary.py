"""A dataset's summary in a run: scores, breakdowns, usage and cost."""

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
from openvlharness.evaluation.significance import to_percentage_points, wilson_interval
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
from openvlharness.trajectory.sources import BASES

SUMMARY_VERSION = 1
SUMMARY_FILE = "summary.json"


@dataclass(frozen=True)
class RowCount:
    """The number of rows with some problem, and the message of the first of them."""

    rows: int
    example: str


@dataclass(frozen=True)
class BreakdownScore:
    """The score of the rows that share one value of a category column."""

    rows: int
    score: float | None


@dataclass
class Summary:
    """The results of a run on one dataset: scores, failures, usage and cost.

    `evaluate` returns it, and `summary.json` stores it. Scores are from 0 to 100, and cover the
    `done` rows.
    """

    benchmark: str
    """The name of the benchmark or the dataset."""
    model: str = ""
    """The name of the evaluated model."""
    solver: str = ""
    """The strategy, or the team's topology and size."""
    state: Literal["running", "stopped", "finished"] = "finished"
    """Whether the run is in progress, ended early, or processed every row."""
    stopped: str | None = None
    """Why the run ended early, if it did."""
    error: str | None = None
    """Why there is no score, if no row got an answer."""
    rows: int = 0
    """The number of rows to run, counting every repeat."""
    done: int = 0
    """The number of rows that have a result, counting every repeat."""
    answered: int = 0
    """The number of `done` rows that got an answer."""
    metric: str | None = None
    """The name of the metric that `score` measures."""
    score: float | None = None
    """The benchmark's headline score, averaged over repeats. None if nothing was scored."""
    row_mean: float | None = None
    """The plain mean of the rows' scores. It differs from `score` if a benchmark aggregates in its
    own way.
    """
    interval: tuple[float, float] | None = None
    """The 95% confidence interval of `row_mean`."""
    repeats: list[float | None] = field(default_factory=list)
    """The score of each repeat, if there was more than one."""
    spread: float | None = None
    """The standard deviation of `repeats`."""
    metrics: Json = field(default_factory=dict)
    """The scorer's other figures. Numbers are averaged over repeats."""
    breakdowns: dict[str, dict[str, BreakdownScore]] = field(default_factory=dict)
    """The number of `rows` and their `score`, by category column and then by value."""
    by_basis: dict[str, BreakdownScore] = field(default_factory=dict)
    """The number of answered `rows` and their mean `score`, by the answer's basis."""
    failures: dict[str, RowCount] = field(default_factory=dict)
    """The number of failed `rows` and an `example` message, by status."""
    unjudged: RowCount | None = None
    """The number of `rows` that the judge or the scorer failed on, and an `example` message. They
    count as wrong.
    """
    judge: str | None = None
    """The name of the judge model, if the scorer used one."""
    degradations: dict[str, RowCount] = field(default_factory=dict)
    """The number of `rows` with a warning and an `example` message, by kind of warning."""
    usage: UsageByModel = field(default_factory=dict)
    """All calls and tokens, by model and then by role. It includes the judge and rerun rows."""
    tools: dict[str, int] = field(default_factory=dict)
    """The number of calls of each tool."""
    seconds: float = 0.0
    """The solver's time, summed over rows."""
    cost: float | None = None
    """The cost of `usage`. None if no model has prices."""
    published: float | None = None
    """The paper's score for this benchmark, if the run used a paper preset."""
    folder: Path | None = field(default=None, repr=False)
    """The dataset's folder within the run."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Load the `summary.json` in a dataset's folder."""
        stored = read_versioned(folder / SUMMARY_FILE, SUMMARY_VERSION)
        summary = TypeAdapter(cls).validate_python(stored | {"folder": folder})
        if "answered" not in stored:  # written by version 0.1.0
            summary.answered = summary.done - sum(n.rows for n in summary.failures.values())
            if not summary.score:
                summary.drop_score_if_unanswered()
        return summary

    @classmethod
    def empty(cls, store: ResultStore) -> Self:
        """A summary with a store's names and no rows counted yet."""
        about = store.about
        return cls(
            about["benchmark"],
            about["model"],
            about["solver"],
            state="stopped",
            published=about["published"],
            folder=store.folder,
        )

    def write(self) -> None:
        """Save the summary as `summary.json` in its folder."""
        assert self.folder is not None
        write_versioned(self.folder / SUMMARY_FILE, self.as_json(), SUMMARY_VERSION)

    def as_json(self) -> Json:
        """The fields of `summary.json`, as a dictionary."""
        return {name: value for name, value in asdict(self).items() if name != "folder"}

    @property
    def tokens(self) -> int:
        """The total number of input and output tokens in `usage`."""
        return total_usage(self.usage).tokens

    def add_result(self, result: RowResult) -> None:
        """Count one finished row. Its score and its usage are added separately."""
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

    def add_usage(self, usage: UsageByModel, prices: Mapping[str, TokenPrices]) -> None:
        """Add token usage, and its cost at these prices."""
        add_usage(self.usage, usage)
        if (cost := total_cost(usage, prices)) is not None:
            self.cost = (self.cost or 0.0) + cost

    def compute_scores(
        self, benchmark: Benchmark, scorer: Scorer, repeats: Sequence[Sequence[GradedRow]]
    ) -> None:
        """Set the score, its interval, the metrics and the breakdowns from each repeat's grades."""
        repeats = [graded for graded in repeats if graded]
        totals = [scorer.summarise(graded) for graded in repeats]
        self.metric = scorer.metric
        self.metrics = _average_metrics([total.metrics for total in totals] or [{}])
        self.score = _mean_of_known(total.score for total in totals)
        if len(totals) > 1:
            self.repeats = [total.score for total in totals]
            self.spread = None if None in self.repeats else stdev(s or 0 for s in self.repeats)
        scores_by_row: dict[object, list[float]] = {}
        for graded in repeats:
            seen: Counter[str] = Counter()  # ids can come twice in a file made elsewhere
            for item in graded:
                seen[item.row.id] += 1
                if (score := item.grade.score) is not None:
                    scores_by_row.setdefault((item.row.id, seen[item.row.id]), []).append(score)
        means = [fmean(scores) for scores in scores_by_row.values()]
        self.row_mean = 100 * fmean(means) if means else None
        self.interval = to_percentage_points(wilson_interval(means))
        self.breakdowns = _score_breakdowns(benchmark, scorer, repeats)

    def score_by_basis(self, scores: Mapping[str, Sequence[float]]) -> None:
        """Set `by_basis` from the scores, from 0 to 1, of the answered rows with each basis."""
        self.by_basis = {
            basis: BreakdownScore(len(scores[basis]), 100 * fmean(scores[basis]))
            for basis in BASES
            if basis in scores
        }

    def count_unjudged(self, verdicts: Iterable[RowVerdict]) -> None:
        """Count the rows that could not be graded. If that is every row, there is no score."""
        unjudged = [verdict for verdict in verdicts if verdict.unjudged]
        example = f"row {unjudged[0].id}: {unjudged[0].grade.explanation}" if unjudged else ""
        self.unjudged = RowCount(len(unjudged), example) if unjudged else None
        if self.unjudged and self.unjudged.rows == self.done:
            self._drop_score()

    def drop_score_if_unanswered(self) -> None:
        """If no row got an answer, remove the score and set `error` to the commonest failure."""
        if self.done and not self.answered:
            commonest = max(self.failures.values(), key=lambda count: count.rows)
            self.error = f"no row got an answer ({one_line(commonest.example, 400)})"
            self._drop_score()

    def _drop_score(self) -> None:
        self.score = self.row_mean = self.interval = self.spread = None
        self.breakdowns, self.by_basis, self.metrics, self.repeats = {}, {}, {}, []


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
    """Average nested metrics over repeats. A value that is not a number is the first repeat's."""
    first = repeats[0]
    if all(each == first for each in repeats):
        return first
    if all(isinstance(each, dict) for each in repeats):
        return {key: _average_metrics([r[key] for r in repeats if key in r]) for key in first}
    return fmean(repeats) if all(type(each) in (int, float) for each in repeats) else first


def _increment(counts: dict[str, RowCount], kind: str, example: str) -> None:
    known = counts.get(kind, RowCount(0, example))
    counts[kind] = RowCount(known.rows + 1, known.example)


def _mean_of_known(scores: Iterable[float | None]) -> float | None:
    known = [score for score in scores if score is not None]
    return fmean(known) if known else None


def score_is_row_mean(summary: Summary) -> bool:
    """Whether a summary's score is the plain mean over rows, so that its interval applies."""
    return math.isclose(summary.score or 0, summary.row_mean or 0, abs_tol=1e-6)


def total_cost(by_model: UsageByModel, prices: Mapping[str, TokenPrices]) -> float | None:
    """The cost of token usage at the given prices. None if no model that was used has a price."""
    priced = by_model.keys() & prices.keys()
    costs = [_cost(usage, prices[model]) for model in priced for usage in by_model[model].values()]
    return sum(costs) if costs else None


def _cost(usage: ModelUsage, prices: TokenPrices) -> float:
    cached = prices.input if prices.cached_input is None else prices.cached_input
    uncached = usage.input_tokens - usage.cached_tokens
    input_cost = uncached * prices.input + usage.cached_tokens * cached
    return (input_cost + usage.output_tokens * prices.output) / 1e6
