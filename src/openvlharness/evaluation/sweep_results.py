"""What the cells of a sweep came to, as a table and as a plot of score against tokens."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from openvlharness.base.errors import MissingExtraError
from openvlharness.base.files import write_atomically
from openvlharness.base.text import Json
from openvlharness.evaluation.results import total_usage
from openvlharness.evaluation.store import Store
from openvlharness.evaluation.summary import Summary, is_row_mean
from openvlharness.evaluation.sweep import ALONE, Cell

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
ON_A_MARKER = {
    "color": "white",
    "size": 7,
    "weight": "bold",
    "ha": "center",
    "va": "center_baseline",
}
PANELS_ACROSS = 3


@dataclass(frozen=True)
class Point:
    """`tokens`, `calls` and `seconds` are the solver's, for a row. `low` to `high` is at 95%."""

    cell: Cell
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
    def of(cls, cell: Cell, summary: Summary) -> Self:
        """Of a finished run. The summary's own usage has the judge's and that of outages in it."""
        assert summary.folder is not None
        with Store(summary.folder) as store:
            results = [result for result, _ in store.refresh().results()]
        spent = [total_usage(result.usage) for result in results]
        rates = [result.team.get("communication_parse_rate") for result in results]
        parsed = [100 * rate for rate in rates if rate is not None]
        low, high = summary.interval if summary.interval and is_row_mean(summary) else (None, None)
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


def write_plot(points: Sequence[Point], path: Path) -> None:
    """A panel for each task. A line joins the sizes of one topology and format."""
    try:
        with chdir(Path(__file__).parent):  # or it would read the current folder's matplotlibrc
            from matplotlib.figure import Figure
    except ImportError:
        raise MissingExtraError("the plot", "eval") from None
    tasks = list(dict.fromkeys(point.cell.task for point in points))
    across = 2 if len(tasks) == 4 else min(len(tasks), PANELS_ACROSS)
    down = math.ceil(len(tasks) / across)
    figure = Figure(figsize=(max(7, 4.6 * across), 3.6 * down + 0.8), layout="constrained")
    for place, task in enumerate(tasks, 1):
        _panel(figure.add_subplot(down, across, place), [p for p in points if p.cell.task == task])
    _legend(figure, [point.cell for point in points])
    figure.savefig(image := io.BytesIO(), format="png", dpi=150)
    write_atomically(path, image.getvalue())


def _panel(axes: Any, points: Sequence[Point]) -> None:
    from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

    axes.set_title(points[0].cell.task, parse_math=False, loc="left", fontweight="bold")
    scored = [point for point in points if point.score is not None]
    if not scored:
        axes.text(0.5, 0.5, "not scored", ha="center", color="grey", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
        return
    lines: dict[tuple[str, str], list[Point]] = {}
    for point in scored:
        lines.setdefault((point.cell.topology, point.cell.communication), []).append(point)
    for (topology, form), line in lines.items():
        colour, marker = COLOURS[topology], MARKERS.get(form, "o")
        axes.plot([p.tokens for p in line], [p.score for p in line], color=colour, linewidth=1)
        if topology in ALONE:  # the score that a team has to beat
            axes.axhline(line[0].score, color=colour, linewidth=0.8, linestyle=(0, (4, 4)))
        for point in line:
            place, layer = (point.tokens, point.score), 3 + scored.index(point)
            axes.plot(*place, marker, color=colour, markersize=12, mec="white", zorder=layer)
            axes.text(*place, point.cell.size, zorder=layer, **ON_A_MARKER)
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


def _legend(figure: Any, cells: Sequence[Cell]) -> None:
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
