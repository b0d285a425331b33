"""Sweeps over a grid of datasets and teams, one ordinary run for each cell, with a plot of score
against tokens.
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
from openvlharness.base.text import Json
from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.config.schema import Config
from openvlharness.config.team import resolve_team
from openvlharness.config.validation import validate_as
from openvlharness.evaluation.grading import (
    RowGrader,
    build_judge,
    build_resources,
    load_judge_config,
)
from openvlharness.evaluation.identity import (
    apply_benchmark_defaults,
    baseline_config,
    explicit_settings,
)
from openvlharness.evaluation.run_folder import safe_filename
from openvlharness.evaluation.spec import EvalSpec, load_benchmarks
from openvlharness.evaluation.store import ResultStore, total_usage
from openvlharness.evaluation.summary import Summary, score_is_row_mean
from openvlharness.runtime import Runtime

SINGLE_AGENT_TOPOLOGIES = ("direct", "none", "single")


@dataclass(frozen=True)
class SweepGrid:
    """Among the topologies, "none" is the agent with no team, and "direct" the bare model.

    With no `sizes` or `formats`, a team has those of the configuration.
    """

    topologies: Sequence[str]
    sizes: Sequence[int] = ()
    formats: Sequence[str] = ()


@dataclass(frozen=True)
class SweepCell:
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
    """Raises `ConfigError` if any cell cannot run, so that none is paid for first."""
    settings, resources = base.config.evaluation, build_resources(base.config, runtime)
    judging = load_judge_config(settings.judge_config)
    benchmarks = load_benchmarks(base.sources, settings, judging)
    judge = build_judge(judging, runtime)
    planned = {}
    for source, benchmark in zip(base.sources, benchmarks, strict=True):
        benchmark.check(resources)
        if benchmark.scorer is None:  # a user's table has one only once it has been read
            runtime.run(benchmark.rows(resources))
        RowGrader(benchmark, resources, judge)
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
    data = explicit_settings(config)
    known = benchmark.Settings.model_fields
    own = {key: value for key, value in config.evaluation.settings.items() if key in known}
    data["evaluation"] = data.get("evaluation", {}) | {"settings": own}

    def having(**team: object) -> Config:
        return validate_as(Config, data | {"team": data.get("team", {}) | team})

    for topology in dict.fromkeys(grid.topologies):
        if topology == "direct":
            yield SweepCell(benchmark.name, topology), baseline_config(having())
        elif topology in SINGLE_AGENT_TOPOLOGIES:
            alone = having(topology=topology, size=None, communication="freeform")
            yield SweepCell(benchmark.name, topology), alone
        else:
            usual = len(
                resolve_team(
                    apply_benchmark_defaults(benchmark, having(topology=topology)).team
                ).members
            )
            sizes, formats = sorted(set(grid.sizes or [usual])), dict.fromkeys(grid.formats)
            for form, size in product(formats or [config.team.communication], sizes):
                team = having(topology=topology, size=size, communication=form)
                yield SweepCell(benchmark.name, topology, size, form), team


# Okabe and Ito's, which the colour-blind can tell apart.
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
class SweepPoint:
    """`tokens`, `calls` and `seconds` are the solver's, for a row. `low` to `high` is at 95%."""

    cell: SweepCell
    metric: str | None
    score: float | None
    low: float | None
    high: float | None
    rows: int
    failed: int
    tokens: float
    calls: float
    seconds: float
    parse_rate: float | None
    folder: str

    @classmethod
    def from_summary(cls, cell: SweepCell, summary: Summary) -> Self:
        """Of a finished run. The summary's own usage has the judge's and that of outages in it."""
        assert summary.folder is not None
        with ResultStore(summary.folder) as store:
            results = [result for result, _ in store.refresh().results()]
        spent = [total_usage(result.usage) for result in results]
        rates = [result.team.get("communication_parse_rate") for result in results]
        parsed = [100 * rate for rate in rates if rate is not None]
        low, high = (
            summary.interval if summary.interval and score_is_row_mean(summary) else (None, None)
        )
        return cls(
            cell,
            summary.metric,
            summary.score,
            low,
            high,
            len(results),
            sum(result.failed for result in results),
            fmean(usage.tokens for usage in spent),
            fmean(usage.calls for usage in spent),
            fmean(result.seconds for result in results),
            fmean(parsed) if parsed and cell.communication not in ("", "freeform") else None,
            str(summary.folder),
        )

    def as_json(self) -> Json:
        fields = asdict(self)
        return {**fields.pop("cell"), **fields}


def write_plot(points: Sequence[SweepPoint], path: Path) -> None:
    """A panel for each task. A line joins the sizes of one topology and format."""
    try:
        with chdir(Path(__file__).parent):  # or it would read the current folder's matplotlibrc
            from matplotlib.figure import Figure
    except ImportError:
        raise MissingExtraError("the plot", "eval") from None
    tasks = list(dict.fromkeys(point.cell.task for point in points))
    across = 2 if len(tasks) == 4 else min(len(tasks), MAX_PANEL_COLUMNS)
    down = math.ceil(len(tasks) / across)
    figure = Figure(figsize=(max(7, 4.6 * across), 3.6 * down + 0.8), layout="constrained")
    for place, task in enumerate(tasks, 1):
        _draw_panel(
            figure.add_subplot(down, across, place), [p for p in points if p.cell.task == task]
        )
    _draw_legend(figure, [point.cell for point in points])
    figure.savefig(image := io.BytesIO(), format="png", dpi=150)
    write_atomically(path, image.getvalue())


def _draw_panel(axes: Any, points: Sequence[SweepPoint]) -> None:
    from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

    axes.set_title(points[0].cell.task, parse_math=False, loc="left", fontweight="bold")
    scored = [point for point in points if point.score is not None]
    if not scored:
        axes.text(0.5, 0.5, "not scored", ha="center", color="grey", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
        return
    lines: dict[tuple[str, str], list[SweepPoint]] = {}
    for point in scored:
        lines.setdefault((point.cell.topology, point.cell.communication), []).append(point)
    for (topology, form), line in lines.items():
        colour, marker = COLOURS[topology], MARKERS.get(form, "o")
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
