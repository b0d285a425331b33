"""Paired comparison of runs on the rows they share, and its HTML page."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from openvlharness.base.errors import InputError, OvlError
from openvlharness.base.text import one_line, pluralize, to_json
from openvlharness.evaluation.identity import digests
from openvlharness.evaluation.run_folder import RunFolder
from openvlharness.evaluation.store import InputFile, ResultStore, RowResult, total_usage
from openvlharness.evaluation.summary import (
    SUMMARY_FILE,
    Interval,
    Summary,
    paired_difference_interval,
    sign_test,
    to_percentage_points,
    wilson_interval,
)
from openvlharness.trajectory.report import bundle_scripts, bundle_styles, render_standalone_page


@dataclass(frozen=True)
class PairedDifference:
    """From the first run, in points. `p` is the exact sign test's, over `won` and `lost`."""

    points: float
    interval: Interval | None
    p: float
    won: list[str]
    lost: list[str]


@dataclass(frozen=True)
class ComparedRun:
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
    difference: PairedDifference | None


@dataclass(frozen=True)
class RunComparison:
    """`left_out` counts rows that not every run has scored, or that changed between runs.

    `warning` is set if a side failed on most rows. It is shown before any figure.
    """

    benchmark: str
    metric: str | None
    rows: int
    left_out: int
    sides: list[ComparedRun]
    warning: str | None = None


@dataclass
class _RowSamples:
    """One value for each repeat."""

    scores: list[float] = field(default_factory=list)
    tokens: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    tool_calls: list[float] = field(default_factory=list)
    failure: str | None = None
    has_answer: bool = False
    files: list[InputFile] | None = None
    pictures: list[str] = field(default_factory=list)


SamplesByRow = dict[tuple[str, str], _RowSamples]
"""By id and digest."""


def compare_runs(folders: Sequence[Path]) -> list[RunComparison]:
    """One for each data set that all have. A folder is a run's, or one data set's within a run."""
    if len(folders) < 2:
        raise InputError(
            "name two runs or more; the first is the one that the others are set against"
        )
    runs = [_open_stores(folder) for folder in folders]
    shared = [name for name in runs[0] if all(name in run for run in runs)]
    if shared:
        return [_compare_stores([run[name] for run in runs]) for name in shared]
    if all(len(run) == 1 for run in runs):  # a file may have been renamed; its rows will tell
        return [_compare_stores([store for run in runs for store in run.values()])]
    held = "; ".join(f"{f} has {', '.join(run)}" for f, run in zip(folders, runs, strict=True))
    raise InputError(f"the runs share no data set: {held}")


def _open_stores(folder: Path) -> dict[str, ResultStore]:
    if ResultStore.exists_in(folder):
        return {folder.resolve().name: ResultStore(folder)}
    return {each.name: ResultStore(each) for each in RunFolder(folder).dataset_folders()}


def _compare_stores(stores: Sequence[ResultStore]) -> RunComparison:
    for store in stores:
        _check_answered(store.refresh())
    tables = [_scored_rows(store) for store in stores]
    for store, rows in zip(stores, tables, strict=True):
        if not rows:
            advice = "if its data has answers, score it with --mode eval"
            raise InputError(f"{store.folder} has no scored rows; {advice}")
    shared = [key for key in tables[0] if all(key in rows for rows in tables)]
    shared = [key for key in shared if _have_same_files([rows[key] for rows in tables])]
    if not shared:
        raise InputError(f"the runs share no rows of {stores[0].about['benchmark']}")
    summaries = [
        Summary.read(s.folder) if (s.folder / SUMMARY_FILE).exists() else Summary.empty(s)
        for s in stores
    ]
    picked = [[rows[key] for key in shared] for rows in tables]
    for store, own_rows in zip(stores, picked, strict=True):
        if not any(row.has_answer for row in own_rows):
            raise OvlError(
                f"{store.folder} has no answer to any row that the runs share, so there is nothing "
                f"to compare ({own_rows[0].failure})"
            )
    merits = [[fmean(row.scores) for row in rows] for rows in picked]
    ids = [id for id, _ in shared]
    sides = [
        ComparedRun(
            name,
            str(summary.folder),
            summary.model,
            summary.solver,
            100 * fmean(own),
            to_percentage_points(wilson_interval(own)),
            summary.score,
            _mean_of_means(row.tokens for row in rows),
            _mean_of_means(row.seconds for row in rows),
            _mean_of_means(row.tool_calls for row in rows),
            summary.cost,
            sum(row.failure is not None for row in rows),
            None if own is merits[0] else _paired_difference(ids, merits[0], own),
        )
        for name, summary, rows, own in zip(
            _distinct_names(summaries), summaries, picked, merits, strict=True
        )
    ]
    every = {id for store in stores for id in store.ids()}
    first = summaries[0]
    warning = " ".join(filter(None, map(_failure_warning, sides, picked))) or None
    left_out = len(every) - len(shared)
    return RunComparison(first.benchmark, first.metric, len(shared), left_out, sides, warning)


def _check_answered(store: ResultStore) -> None:
    first = next(store.results(), None)
    if first and not any(result.has_answer for result, _ in store.results()):
        raise OvlError(
            f"{store.folder}: no row got an answer, so there is nothing to compare "
            f"({_failure(first[0])})"
        )


def _failure(result: RowResult) -> str:
    return one_line(f"row {result.id}: {result.error}", 240)


def _failure_warning(side: ComparedRun, rows: Sequence[_RowSamples]) -> str | None:
    if 2 * side.failed <= len(rows):
        return None
    example = next(row.failure for row in rows if row.failure)
    return (
        f"{one_line(side.name, 70)} failed on {side.failed:,} of {pluralize(len(rows), 'row')}, so "
        f"this mostly measures those failures ({example})."
    )


def _have_same_files(rows: Sequence[_RowSamples]) -> bool:
    """Whether the runs saw the same files. Without a record of them, the pictures' ids tell."""
    recorded = [row for row in rows if row.files is not None]
    if len({tuple(digests(row.files or ())) for row in recorded}) > 1:
        return False
    shown = {d for row in recorded for d in digests(row.files or ()) if d in row.pictures}
    return all(shown <= set(row.pictures) for row in rows if row.files is None and row.pictures)


def _scored_rows(store: ResultStore) -> SamplesByRow:
    rows: SamplesByRow = {}
    for result, verdict in store.refresh().results():
        if (
            verdict
            and not verdict.unjudged
            and (merit := verdict.grade.effective_score) is not None
        ):
            row = rows.setdefault((result.id, result.digest), _RowSamples())
            row.scores.append(merit)
            row.tokens.append(total_usage(result.usage).tokens)
            row.seconds.append(result.seconds)
            row.tool_calls.append(sum(result.tools.values()))
            row.failure = row.failure or (_failure(result) if result.failed else None)
            row.has_answer |= result.has_answer
            row.files, row.pictures = result.files, result.pictures
    return rows


def _paired_difference(
    ids: Sequence[str], before: Sequence[float], after: Sequence[float]
) -> PairedDifference:
    changes = [round(b - a, 12) for a, b in zip(before, after, strict=True)]
    won = [id for id, change in zip(ids, changes, strict=True) if change > 0]
    lost = [id for id, change in zip(ids, changes, strict=True) if change < 0]
    interval = to_percentage_points(paired_difference_interval(changes))
    return PairedDifference(
        100 * fmean(changes), interval, sign_test(len(won), len(lost)), won, lost
    )


def _distinct_names(summaries: Sequence[Summary]) -> list[str]:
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


def _mean_of_means(rows: Iterable[Sequence[float]]) -> float:
    return fmean(map(fmean, rows))


PAGE_SCRIPT = """const data = JSON.parse(document.getElementById("comparisons").textContent);
document.getElementById("report").append(...data.map((each) => renderComparison(each)));"""


def render_comparison_page(comparisons: Sequence[RunComparison]) -> str:
    title = " against ".join(side.name for side in reversed(comparisons[0].sides))
    plain = [each.warning for each in comparisons if each.warning] + [
        f"{comparison.benchmark}, {side.name}: {side.score:.1f}"
        for comparison in comparisons
        for side in comparison.sides
    ]
    script, style = (
        bundle_scripts(("dom", "format", "comparison"), PAGE_SCRIPT),
        bundle_styles(("base", "charts")),
    )
    return render_standalone_page(
        title, {"comparisons": to_json(comparisons)}, script, style, [title, *plain]
    )
