"""Paired comparison of runs on the rows that they share, and its HTML page."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from openvlharness.base.errors import InputError, OvlError
from openvlharness.base.text import Json, json_hash, one_line, pluralize, to_json
from openvlharness.evaluation.damage import DamageError, check_dataset
from openvlharness.evaluation.input_hashes import file_digests
from openvlharness.evaluation.run_folder import RunFolder, enclosing_run, is_locked
from openvlharness.evaluation.significance import (
    Interval,
    paired_difference_interval,
    sign_test,
    to_percentage_points,
    wilson_interval,
)
from openvlharness.evaluation.store import InputFile, ResultStore, RowResult, total_usage
from openvlharness.evaluation.summary import SUMMARY_FILE, Summary
from openvlharness.trajectory.report import bundle_scripts, bundle_styles, render_standalone_page

MAX_NAMED_SETTINGS = 3
PAGE_SCRIPT = """const data = JSON.parse(document.getElementById("comparisons").textContent);
document.getElementById("report").append(...data.map((each) => renderComparison(each)));"""


@dataclass(frozen=True, kw_only=True)
class PairedDifference:
    """How one run differs from the reference run, which is the first, on their shared rows."""

    points: float
    """The mean difference in score, in percentage points."""
    interval: Interval | None
    """The 95% confidence interval of `points`."""
    p: float
    """The p-value of the exact sign test on `won` and `lost`."""
    won: list[str]
    """The ids of the rows on which this run scored higher."""
    lost: list[str]
    """The ids of the rows on which this run scored lower."""


@dataclass(frozen=True, kw_only=True)
class ComparedRun:
    """One run's figures in a comparison. Tokens, seconds and tool calls are means per row."""

    name: str
    folder: str
    model: str
    solver: str
    score: float
    """The mean score on the shared rows, from 0 to 100."""
    interval: Interval | None
    headline: float | None
    """The run's own score, on all its rows."""
    tokens: float
    seconds: float
    tool_calls: float
    cost: float | None
    """The run's total cost, on all its rows."""
    failed: int
    difference: PairedDifference | None
    """None for the reference run."""


@dataclass(frozen=True, kw_only=True)
class RunComparison:
    """The comparison of two or more runs on one dataset."""

    benchmark: str
    metric: str | None
    rows: int
    left_out: int
    """The number of rows that some run did not score, or that changed between runs."""
    sides: list[ComparedRun]
    warning: str | None = None
    """Set if a run failed on most rows, or is unfinished. It is shown before any figure."""


@dataclass(kw_only=True)
class _RowSamples:
    """One row's measurements in one run. The lists of numbers have one value per repeat."""

    scores: list[float] = field(default_factory=list)
    tokens: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    tool_calls: list[float] = field(default_factory=list)
    failure: str | None = None
    has_answer: bool = False
    files: list[InputFile] | None = None
    image_ids: list[str] = field(default_factory=list)


def compare_runs(folders: Sequence[Path]) -> list[RunComparison]:
    """Compare runs on each dataset that all of them have. The first run is the reference.

    Each folder is either a run's folder or one dataset's folder within a run.
    """
    if len(folders) < 2:
        raise InputError("name two runs or more; the first is the reference")
    runs = [_open_stores(folder) for folder in folders]
    shared = [name for name in runs[0] if all(name in run for run in runs)]
    if shared:
        return [_compare_stores([run[name] for run in runs]) for name in shared]
    if all(len(run) == 1 for run in runs):  # the data file may have been renamed
        return [_compare_stores([store for run in runs for store in run.values()])]
    contents = "; ".join(f"{f} has {', '.join(run)}" for f, run in zip(folders, runs, strict=True))
    raise InputError(f"the runs share no dataset: {contents}")


def _open_stores(folder: Path) -> dict[str, ResultStore]:
    if ResultStore.exists_in(folder):
        return {folder.resolve().name: ResultStore(folder)}
    return {item.name: ResultStore(item) for item in RunFolder(folder).dataset_folders()}


def _compare_stores(stores: Sequence[ResultStore]) -> RunComparison:
    for store in stores:
        _check_whole(store)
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
    shared_rows = [[rows[key] for key in shared] for rows in tables]
    for store, samples in zip(stores, shared_rows, strict=True):
        if not any(row.has_answer for row in samples):
            raise OvlError(
                f"{store.folder} has no answer to any row that the runs share, so there is nothing "
                f"to compare ({samples[0].failure})"
            )
    ids, names = [id for id, _ in shared], _distinct_names(summaries, stores)
    sides = [
        _compared_run(name, summary, rows, _paired_difference(ids, shared_rows[0], rows))
        for name, summary, rows in zip(names, summaries, shared_rows, strict=True)
    ]
    all_ids = {id for store in stores for id in store.ids()}
    warnings = [
        *map(_failure_warning, sides, shared_rows),
        *map(_unfinished_warning, names, summaries),
    ]
    return RunComparison(
        benchmark=summaries[0].benchmark,
        metric=summaries[0].metric,
        rows=len(shared),
        left_out=len(all_ids) - len(shared),
        sides=sides,
        warning=" ".join(filter(None, warnings)) or None,
    )


def _compared_run(
    name: str, summary: Summary, rows: Sequence[_RowSamples], difference: PairedDifference | None
) -> ComparedRun:
    scores = [fmean(row.scores) for row in rows]
    return ComparedRun(
        name=name,
        folder=str(summary.folder),
        model=summary.model,
        solver=summary.solver,
        score=100 * fmean(scores),
        interval=to_percentage_points(wilson_interval(scores)),
        headline=summary.score,
        tokens=fmean(fmean(row.tokens) for row in rows),
        seconds=fmean(fmean(row.seconds) for row in rows),
        tool_calls=fmean(fmean(row.tool_calls) for row in rows),
        cost=summary.cost,
        failed=sum(row.failure is not None for row in rows),
        difference=difference,
    )


def _check_whole(store: ResultStore) -> None:
    try:
        if not is_locked(enclosing_run(store.folder)):
            check_dataset(store.folder)
    except DamageError as error:
        raise DamageError(f"{store.folder} is damaged: {error}") from None


def _unfinished_warning(name: str, summary: Summary) -> str | None:
    if summary.state == "finished":
        return None
    return f"{one_line(name, 70)} is unfinished, so only the rows that it has done are compared."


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
    """Whether a row had the same input files in every run.

    A result from version 0.1.0 lists no files, so its image ids are compared instead.
    """
    recorded = [(file_digests(row.files), row.image_ids) for row in rows if row.files is not None]
    if len({tuple(digests) for digests, _ in recorded}) > 1:
        return False
    images = {digest for digests, ids in recorded for digest in digests if digest in ids}
    return all(images <= set(row.image_ids) for row in rows if row.files is None and row.image_ids)


def _scored_rows(store: ResultStore) -> dict[tuple[str, str], _RowSamples]:
    """The samples of each scored row, keyed by its id and its digest."""
    rows: dict[tuple[str, str], _RowSamples] = {}
    for result, verdict in store.results():
        if verdict and (score := verdict.score) is not None:
            row = rows.setdefault((result.id, result.digest), _RowSamples())
            row.scores.append(score)
            row.tokens.append(total_usage(result.usage).tokens)
            row.seconds.append(result.seconds)
            row.tool_calls.append(sum(result.tools.values()))
            row.failure = row.failure or (_failure(result) if result.failed else None)
            row.has_answer |= result.has_answer
            row.files, row.image_ids = result.files, result.pictures
    return rows


def _paired_difference(
    ids: Sequence[str], reference: Sequence[_RowSamples], rows: Sequence[_RowSamples]
) -> PairedDifference | None:
    if rows is reference:
        return None
    pairs = zip(reference, rows, strict=True)
    changes = [round(fmean(new.scores) - fmean(old.scores), 12) for old, new in pairs]
    won = [id for id, change in zip(ids, changes, strict=True) if change > 0]
    lost = [id for id, change in zip(ids, changes, strict=True) if change < 0]
    interval = to_percentage_points(paired_difference_interval(changes))
    p = sign_test(len(won), len(lost))
    return PairedDifference(points=100 * fmean(changes), interval=interval, p=p, won=won, lost=lost)


def describe_differences(identities: Sequence[Json]) -> list[str]:
    """Name each of some runs by the settings in which they differ, such as "team.size 3"."""

    def flatten(value: object, path: str) -> Iterator[tuple[str, object]]:
        if not isinstance(value, dict) or path.endswith("prompts"):
            yield path, value
        else:
            for key, child in value.items():
                yield from flatten(child, f"{path}.{key}" if path else key)

    def describe(path: str, value: object) -> str:
        if path.endswith("prompts"):
            return f"prompts {json_hash(value)[:4]}" if value else "default prompts"
        name = ".".join(path.split(".")[-2:]).removeprefix("agent.").removeprefix("main.")
        return f"default {name}" if value is None else f"{name} {one_line(str(value), 24)}"

    settings = [dict(flatten(each.get("configuration", {}), "")) for each in identities]
    paths = dict.fromkeys(path for each in settings for path in each)
    differing = [p for p in paths if any(s.get(p) != settings[0].get(p) for s in settings)]
    return [
        ", ".join(describe(p, s.get(p)) for p in differing[:MAX_NAMED_SETTINGS]) for s in settings
    ]


def _distinct_names(summaries: Sequence[Summary], stores: Sequence[ResultStore]) -> list[str]:
    """Short labels that tell runs apart: their solvers, models, settings or folder names."""
    folders = [(summary.folder or Path()).resolve().parent for summary in summaries]
    choices = (
        [summary.solver for summary in summaries],
        [summary.model for summary in summaries],
        [f"{summary.model}, {summary.solver}" for summary in summaries],
        describe_differences([store.about.get("identity", {}) for store in stores]),
        [folder.name for folder in folders],
    )
    distinct = (names for names in choices if all(names) and len(set(names)) == len(names))
    return next(distinct, [f"run {number + 1}" for number in range(len(summaries))])


def render_comparison_page(comparisons: Sequence[RunComparison]) -> str:
    """Render comparisons of runs as a self-contained HTML page."""
    title = " against ".join(side.name for side in reversed(comparisons[0].sides))
    text_lines = [item.warning for item in comparisons if item.warning] + [
        f"{comparison.benchmark}, {side.name}: {side.score:.1f}"
        for comparison in comparisons
        for side in comparison.sides
    ]
    script = bundle_scripts(("dom", "format", "comparison"), PAGE_SCRIPT)
    style = bundle_styles(("base", "charts"))
    return render_standalone_page(
        title, {"comparisons": to_json(comparisons)}, script, style, [title, *text_lines]
    )
