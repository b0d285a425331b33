"""A comparison of runs as text."""

from __future__ import annotations

import math
from collections.abc import Iterator

from openvlharness.base.text import counted, one_line
from openvlharness.cli.tables import table
from openvlharness.evaluation.comparison import Comparison, Side
from openvlharness.evaluation.statistics import SIGNIFICANT, Interval

LISTED = 12  # ids


def comparison_text(comparison: Comparison) -> str:
    title = f"{one_line(comparison.benchmark)}: compared on {counted(comparison.rows, 'row')}"
    if comparison.left_out:
        title += f" ({comparison.left_out:,} more are not scored in every run, or changed)"
    sides = comparison.sides
    rows = [_cells(side, comparison.metric) for side in sides]
    columns = [column for column in rows[0] if any(row[column] != "-" for row in rows)]
    lines = table([{column: row[column] for column in columns} for row in rows]).splitlines()
    lines += [line for side in sides[1:] for line in _verdict(side, sides[0])]
    warning = [f"Warning: {comparison.warning}"] if comparison.warning else []
    return "\n".join([*warning, title, *(f"  {line}" for line in lines)])


def _cells(side: Side, metric: str | None) -> dict[str, str]:
    is_own = side.headline is not None and not math.isclose(side.headline, side.score, abs_tol=1e-6)
    return {
        "run": one_line(side.name, 70),
        "score": f"{side.score:.1f}",
        "95%": _span(side.interval),
        f"own {metric}": f"{side.headline:.1f}" if is_own else "-",
        "tokens/row": f"{side.tokens:,.0f}",
        "s/row": f"{side.seconds:.1f}",
        "tools/row": f"{side.tool_calls:.1f}",
        "cost": "-" if side.cost is None else f"{side.cost:.4g}",
        "failed": f"{side.failed:,}" if side.failed else "-",
    }


def _verdict(side: Side, first: Side) -> Iterator[str]:
    change = side.difference
    assert change is not None
    if change.p >= SIGNIFICANT:
        reading = "chance could explain it"
    else:
        reading = "better" if len(change.won) > len(change.lost) else "worse"
    yield (
        f"{one_line(side.name, 70)} against {one_line(first.name, 70)}: "
        f"{change.points:+.1f} points (95%: {_span(change.interval, '+')}), "
        f"exact p = {change.p:.2g}: {reading}"
    )
    for title, ids in (("Won", change.won), ("Lost", change.lost)):
        more = ", …" if len(ids) > LISTED else ""
        listed = f": {one_line(', '.join(ids[:LISTED]), 400)}{more}" if ids else ""
        yield f"  {title} {counted(len(ids), 'row')}{listed}"


def _span(interval: Interval | None, sign: str = "") -> str:
    return f"{interval[0]:{sign}.1f} to {interval[1]:{sign}.1f}" if interval else "-"
