"""Sweeps over a grid of datasets and team settings. Each cell is an ordinary run, and the results
are plotted as score against tokens.
"""

from __future__ import annotations

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import chdir
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from openvlharness.base.errors import ConfigError, MissingExtraError
from openvlharness.base.files import write_atomically
from openvlharness.base.text import Json, pluralize
from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.config.schema import Config
from openvlharness.config.team import resolve_team
from openvlharness.config.validation import validate_as
from openvlharness.evaluation.grading import RowGrader, build_resources
from openvlharness.evaluation.identity import (
    apply_benchmark_defaults,
    baseline_config,
    explicit_settings,
)
from openvlharness.evaluation.judge import build_judge, load_judge_config
from openvlharness.evaluation.run_folder import safe_filename
from openvlharness.evaluation.spec import EvalSpec, load_benchmarks
from openvlharness.evaluation.store import ResultStore, total_usage
from openvlharness.evaluation.summary import Summary, score_is_row_mean
from openvlharness.runtime import Runtime

SINGLE_AGENT_TOPOLOGIES = ("direct", "none", "single")
# The Okabe-Ito palette, which is safe for colour-blind readers.
COLOURS = {
    "direct": "#999999",
    "none": "#56B4E9",
    "single": "#000000",
    "independent": "#0072B2",
    "sequential": "#E69F00",
    "centralized": "#009E73",
    "decentralized": "#CC79A7",
}
MARKERS = {"freeform": "o", "semi_structured": "s", "structured_soft": "D"}
MARKER_LABEL_STYLE = {
    "color": "white",
    "size": 7,
    "weight": "bold",
    "ha": "center",
    "va": "center_baseline",
}
MAX_PANEL_COLUMNS = 3


@dataclass(frozen=True)
class SweepGrid:
    """The team topologies, sizes and communication formats that a sweep combines."""

    topologies: Sequence[str]
    """These include "none", the agent without a team, and "direct", the bare model."""
    sizes: Sequence[int] = ()
    """Empty to use the configured team size."""
    formats: Sequence[str] = ()
    """Empty to use the configured communication format."""


@dataclass(frozen=True)
class SweepCell:
    """One combination of dataset and team settings in a sweep."""

    task: str
    topology: str
    size: int = 1
    communication: str = ""

    @property
    def name(self) -> str:
        team = (self.topology, str(self.size), self.communication)
        return self.topology if self.topology in SINGLE_AGENT_TOPOLOGIES else "-".join(team)


def plan_sweep(
    base: EvalSpec, grid: SweepGrid, folder: Path, runtime: Runtime
) -> dict[SweepCell, EvalSpec]:
    """Expand a sweep's grid into one evaluation per cell.

    Raises `ConfigError` if any cell cannot run, before anything is spent on the others.
    """
    settings, resources = base.config.evaluation, build_resources(base.config, runtime)
    judge_config = load_judge_config(settings.judge_config)
    benchmarks = load_benchmarks(base.sources, settings, judge_config)
    judge = build_judge(judge_config, runtime)
    planned = {}
    for source, benchmark in zip(base.sources, benchmarks, strict=True):
        benchmark.check(resources)
        if benchmark.scorer is None:  # a custom table gets its scorer when it is read
            runtime.run(benchmark.rows(resources))
        RowGrader(benchmark, resources, judge)  # raises if the benchmark cannot be scored
        for cell, config in _expand_grid(benchmark, base.config, grid):
            try:
                base.solver_factory(apply_benchmark_defaults(benchmark, config))
            except ConfigError as error:
                raise ConfigError(f"{cell.task}, {cell.name}: {error}") from None
            run_dir = folder / safe_filename(cell.task) / cell.name
            planned[cell] = replace(base, config=config, sources=[source], run_dir=run_dir)
    return planned


def _expand_grid(
    benchmark: Benchmark, config: Config, grid: SweepGrid
) -> Iterator[tuple[SweepCell, Config]]:
    """Each cell of the grid for one benchmark, with its solver's configuration."""
    data = explicit_settings(config)
    known = benchmark.Settings.model_fields
    settings = {key: value for key, value in config.evaluation.settings.items() if key in known}
    data["evaluation"] = data.get("evaluation", {}) | {"settings": settings}

    def with_team(**team: object) -> Config:
        return validate_as(Config, data | {"team": data.get("team", {}) | team})

    for topology in dict.fromkeys(grid.topologies):
        if topology == "direct":
            yield SweepCell(benchmark.name, topology), baseline_config(with_team())
        elif topology in SINGLE_AGENT_TOPOLOGIES:
            alone = with_team(topology=topology, size=None, communication="freeform")
            yield SweepCell(benchmark.name, topology), alone
        else:
            default = apply_benchmark_defaults(benchmark, with_team(topology=topology)).team
            default_size = len(resolve_team(default).members)
            sizes, formats = sorted(set(grid.sizes or [default_size])), dict.fromkeys(grid.formats)
            for communication, size in product(formats or [config.team.communication], sizes):
                team = with_team(topology=topology, size=size, communication=communication)
                yield SweepCell(benchmark.name, topology, size, communication), team


@dataclass(frozen=True, kw_only=True)
class SweepPoint:
    """The result of one sweep cell. Tokens, calls and seconds are the solver's means per row."""

    cell: SweepCell
    metric: str | None
    score: float | None
    low: float | None
    high: float | None
    """With `low`, the 95% confidence interval of the score."""
    rows: int
    failed: int
    tokens: float
    calls: float
    seconds: float
    parse_rate: float | None
    """The percentage of team messages that followed the communication format."""
    folder: str
    error: str | None = None
    """Why there is no score, if no row got an answer."""

    @classmethod
    def from_summary(cls, cell: SweepCell, summary: Summary) -> Self:
        """Build the point of a finished run.

        Usage comes from the stored rows, because the summary's includes the judge and retried rows.
        """
        assert summary.folder is not None
        with ResultStore(summary.folder) as store:
            results = [result for result, _ in store.refresh().results()]
        usages = [total_usage(result.usage) for result in results]
        rates = [result.team.get("communication_parse_rate") for result in results]
        parsed = [100 * rate for rate in rates if rate is not None]
        has_format = cell.communication not in ("", "freeform")
        interval = summary.interval if score_is_row_mean(summary) else None
        low, high = interval or (None, None)
        return cls(
            cell=cell,
            metric=summary.metric,
            score=summary.score,
            low=low,
            high=high,
            rows=len(results),
            failed=sum(result.failed for result in results),
            tokens=fmean(usage.tokens for usage in usages),
            calls=fmean(usage.calls for usage in usages),
            seconds=fmean(result.seconds for result in results),
            parse_rate=fmean(parsed) if parsed and has_format else None,
            folder=str(summary.folder),
            error=summary.error,
        )

    def as_json(self) -> Json:
        fields = asdict(self)
        return {**fields.pop("cell"), **fields}


def write_plot(points: Sequence[SweepPoint], path: Path) -> None:
    """Plot score against tokens as a PNG file, with one panel per dataset.

    A line joins the team sizes of one topology and format.
    """
    try:
        with chdir(Path(__file__).parent):  # ignore a matplotlibrc in the current directory
            from matplotlib.figure import Figure
    except ImportError:
        raise MissingExtraError("the plot", "eval") from None
    tasks = list(dict.fromkeys(point.cell.task for point in points))
    columns = 2 if len(tasks) == 4 else min(len(tasks), MAX_PANEL_COLUMNS)
    rows = math.ceil(len(tasks) / columns)
    figure = Figure(figsize=(max(7, 4.6 * columns), 3.6 * rows + 0.8), layout="constrained")
    for place, task in enumerate(tasks, 1):
        axes = figure.add_subplot(rows, columns, place)
        _draw_panel(axes, [point for point in points if point.cell.task == task])
    _draw_legend(figure, [point.cell for point in points])
    figure.savefig(image := io.BytesIO(), format="png", dpi=150)
    write_atomically(path, image.getvalue())


def _draw_panel(axes: Any, points: Sequence[SweepPoint]) -> None:
    from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

    axes.set_title(points[0].cell.task, parse_math=False, loc="left", fontweight="bold")
    if unanswered := sum(point.error is not None for point in points):
        note = f"{pluralize(unanswered, 'cell')} with no answer"
        axes.set_title(note, loc="right", color="grey", fontsize="small")
    scored = [point for point in points if point.score is not None]
    if not scored:
        axes.text(0.5, 0.5, "not scored", ha="center", color="grey", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
        return
    lines: dict[tuple[str, str], list[SweepPoint]] = {}
    for point in scored:
        lines.setdefault((point.cell.topology, point.cell.communication), []).append(point)
    for (topology, communication), line in lines.items():
        colour, marker = COLOURS[topology], MARKERS.get(communication, "o")
        axes.plot([p.tokens for p in line], [p.score for p in line], color=colour, linewidth=1)
        if topology in SINGLE_AGENT_TOPOLOGIES:  # the score that a team has to beat
            axes.axhline(line[0].score, color=colour, linewidth=0.8, linestyle=(0, (4, 4)))
        for point in line:
            place, layer = (point.tokens, point.score), 3 + scored.index(point)
            axes.plot(*place, marker, color=colour, markersize=12, mec="white", zorder=layer)
            axes.text(*place, point.cell.size, zorder=layer, **MARKER_LABEL_STYLE)
            if point.low is not None:
                axes.vlines(point.tokens, point.low, point.high, color=colour, alpha=0.2)
    tokens = [point.tokens for point in scored]
    if 0 < 5 * min(tokens) < max(tokens):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel("tokens for a row")
    axes.set_ylabel(scored[0].metric, parse_math=False)
    axes.margins(0.08)
    axes.grid(alpha=0.2)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_legend(figure: Any, cells: Sequence[SweepCell]) -> None:
    from matplotlib.lines import Line2D

    topologies = dict.fromkeys(cell.topology for cell in cells)
    formats = dict.fromkeys(cell.communication for cell in cells if cell.communication)
    keys = [Line2D([], [], color=COLOURS[name], lw=4, label=name) for name in topologies]
    keys += [Line2D([], [], color="grey", marker=MARKERS[f], ls="", label=f) for f in formats]
    figure.legend(
        handles=keys,
        loc="outside lower center",
        ncols=min(len(keys), int(figure.get_figwidth() / 1.6)),
        frameon=False,
        title="Numbers are team sizes, and bars are 95% intervals.",
    )
