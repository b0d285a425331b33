"""Runs side by side, on the rows that they share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from openvlharness.base.errors import InputError
from openvlharness.evaluation.results import total_usage
from openvlharness.evaluation.runs import Run
from openvlharness.evaluation.statistics import (
    Interval,
    difference_interval,
    in_points,
    mean_interval,
    sign_test,
)
from openvlharness.evaluation.store import Store
from openvlharness.evaluation.summary import FILE, Summary


@dataclass(frozen=True)
class Difference:
    """From the first run, in points. `p` is the exact sign test's, over `won` and `lost`."""

    points: float
    interval: Interval | None
    p: float
    won: list[str]
    lost: list[str]


@dataclass(frozen=True)
class Side:
    """`score` is the mean over the shared rows, from 0 to 100, as tokens to seconds are means.

    `headline` and `cost` are the run's own, over all its rows.
    """

    name: str
    folder: str
    model: str
    solver: str
    score: float
    interval: Interval | None
    headline: float | None
    tokens: float
    seconds: float
    tool_calls: float
    cost: float | None
    failed: int
    difference: Difference | None


@dataclass(frozen=True)
class Comparison:
    """`left_out` counts rows that not every run has scored, or that changed between runs."""

    benchmark: str
    metric: str | None
    rows: int
    left_out: int
    sides: list[Side]


@dataclass
class _Row:
    """One value for each repeat."""

    merits: list[float] = field(default_factory=list)
    tokens: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    tool_calls: list[float] = field(default_factory=list)
    failed: bool = False


Rows = dict[tuple[str, str], _Row]
"""By id and digest."""


def compare(folders: Sequence[Path]) -> list[Comparison]:
    """One for each data set that all have. A folder is a run's, or one data set's within a run."""
    if len(folders) < 2:
        raise InputError(
            "name two runs or more; the first is the one that the others are set against"
        )
    runs = [_stores(folder) for folder in folders]
    shared = [name for name in runs[0] if all(name in run for run in runs)]
    if shared:
        return [_compared([run[name] for run in runs]) for name in shared]
    if all(len(run) == 1 for run in runs):  # a file may have been renamed; its rows will tell
        return [_compared([store for run in runs for store in run.values()])]
    held = "; ".join(f"{f} has {', '.join(run)}" for f, run in zip(folders, runs, strict=True))
    raise InputError(f"the runs share no data set: {held}")


def _stores(folder: Path) -> dict[str, Store]:
    if Store.is_in(folder):
        return {folder.resolve().name: Store(folder)}
    return {each.name: Store(each) for each in Run(folder).datasets()}


def _compared(stores: Sequence[Store]) -> Comparison:
    tables = [_scored_rows(store) for store in stores]
    for store, rows in zip(stores, tables, strict=True):
        if not rows:
            advice = "if its data has answers, score it with --mode eval"
            raise InputError(f"{store.folder} has no scored rows; {advice}")
    shared = [key for key in tables[0] if all(key in rows for rows in tables)]
    if not shared:
        raise InputError(f"the runs share no rows of {stores[0].about['benchmark']}")
    summaries = [
        Summary.read(s.folder) if (s.folder / FILE).exists() else Summary.blank(s) for s in stores
    ]
    picked = [[rows[key] for key in shared] for rows in tables]
    merits = [[fmean(row.merits) for row in rows] for rows in picked]
    ids = [id for id, _ in shared]
    sides = [
        Side(
            name,
            str(summary.folder),
            summary.model,
            summary.solver,
            100 * fmean(own),
            in_points(mean_interval(own)),
            summary.score,
            _mean(row.tokens for row in rows),
            _mean(row.seconds for row in rows),
            _mean(row.tool_calls for row in rows),
            summary.cost,
            sum(row.failed for row in rows),
            None if own is merits[0] else _difference(ids, merits[0], own),
        )
        for name, summary, rows, own in zip(
            _names(summaries), summaries, picked, merits, strict=True
        )
    ]
    every = {id for store in stores for id in store.ids()}
    first = summaries[0]
    return Comparison(first.benchmark, first.metric, len(shared), len(every) - len(shared), sides)


def _scored_rows(store: Store) -> Rows:
    rows: Rows = {}
    for result, verdict in store.refresh().results():
        if verdict and not verdict.unjudged and (merit := verdict.grade.merit) is not None:
            row = rows.setdefault((result.id, result.digest), _Row())
            row.merits.append(merit)
            row.tokens.append(total_usage(result.usage).tokens)
            row.seconds.append(result.seconds)
            row.tool_calls.append(sum(result.tools.values()))
            row.failed |= result.failed
    return rows


def _difference(ids: Sequence[str], before: Sequence[float], after: Sequence[float]) -> Difference:
    changes = [round(b - a, 12) for a, b in zip(before, after, strict=True)]
    won = [id for id, change in zip(ids, changes, strict=True) if change > 0]
    lost = [id for id, change in zip(ids, changes, strict=True) if change < 0]
    interval = in_points(difference_interval(changes))
    return Difference(100 * fmean(changes), interval, sign_test(len(won), len(lost)), won, lost)


def _names(summaries: Sequence[Summary]) -> list[str]:
    """The shortest that tell the runs apart."""
    folders = [(summary.folder or Path()).resolve().parent for summary in summaries]
    choices = (
        [summary.solver for summary in summaries],
        [summary.model for summary in summaries],
        [f"{summary.model}, {summary.solver}" for summary in summaries],
        [folder.name for folder in folders],
    )
    distinct = (names for names in choices if all(names) and len(set(names)) == len(names))
    return next(distinct, [f"run {number + 1}" for number in range(len(summaries))])


def _mean(rows: Iterable[Sequence[float]]) -> float:
    return fmean(map(fmean, rows))
