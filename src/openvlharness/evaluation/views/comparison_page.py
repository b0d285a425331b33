"""Comparisons as one HTML page."""

from __future__ import annotations

from collections.abc import Sequence

from openvlharness.base.json_text import to_json
from openvlharness.evaluation.comparison import Comparison
from openvlharness.trajectory.saved import bundle, saved_page, styles

START = """const data = JSON.parse(document.getElementById("comparisons").textContent);
document.getElementById("report").append(...data.map((each) => renderComparison(each)));"""


def comparison_page(comparisons: Sequence[Comparison]) -> str:
    title = " against ".join(side.name for side in reversed(comparisons[0].sides))
    plain = [each.warning for each in comparisons if each.warning] + [
        f"{comparison.benchmark}, {side.name}: {side.score:.1f}"
        for comparison in comparisons
        for side in comparison.sides
    ]
    script, style = bundle(("dom", "format", "comparison"), START), styles(("base", "charts"))
    return saved_page(title, {"comparisons": to_json(comparisons)}, script, style, [title, *plain])
