"""Running every kind of chart reader on a picture, and keeping the best reading of each chart."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image as PIL

from openvlharness.documents.boxes import X, Y, extent, gap
from openvlharness.documents.charts.bars import find_bar_charts
from openvlharness.documents.charts.chart import Chart
from openvlharness.documents.charts.lines import find_line_charts
from openvlharness.documents.charts.picture import ChartPicture, text_height
from openvlharness.documents.charts.pies import find_pie_charts
from openvlharness.media.detections import TextRegion
from openvlharness.media.document import Boxed, DocumentTable, map_boxes

MIN_SIDE = 1000  # a larger picture is reduced, as far as its text stays this tall:
MIN_TEXT_HEIGHT = 11
MAX_SIDE = 2400
MIN_BACKGROUND_SHARE = 0.2  # a photo has less of any one colour


def read_charts(pixels: PIL.Image, regions: Sequence[TextRegion]) -> list[DocumentTable]:
    sample = np.asarray(pixels.resize((96, 96), PIL.Resampling.NEAREST).convert("RGB"))
    levels = sample.reshape(-1, 3).astype(int) >> 3
    if np.bincount(levels @ (1024, 32, 1)).max() < MIN_BACKGROUND_SHARE * len(levels):
        return []
    side, height = max(pixels.size), float(np.median([text_height(r) for r in regions]))
    factor = max(math.ceil(side / MAX_SIDE), min(side // MIN_SIDE, int(height // MIN_TEXT_HEIGHT)))
    regions = [_scaled(r, 1 / factor) for r in regions if _is_text(r, height)]
    if len(regions) < 2 or height < 4 * factor:
        return []
    array = np.asarray(pixels.convert("RGB").reduce(factor))
    picture = ChartPicture(array, regions)
    readings = sorted(find_bar_charts(picture), key=_count_values, reverse=True)
    charts: list[Chart] = []
    for chart in (*find_pie_charts(picture), *readings):
        if not any(
            all(gap(chart.plot, other.plot, axis) < 0 for axis in (X, Y)) for other in charts
        ):
            charts.append(chart)
    charts += find_line_charts(picture, [chart.plot for chart in charts])
    tables = [_scaled(chart.to_table(picture), float(factor)) for chart in charts]
    return sorted(tables, key=lambda table: (table.box[1], table.box[0]))


def _is_text(region: TextRegion, usual_height: float) -> bool:
    """Whether a region is more than a marker, a leader line or a pie that OCR took for a letter."""
    text = region.text.strip()
    if len(text) < 3 and extent(region.box, Y) > 4 * usual_height:
        return False
    return len(text) > 1 or text.isdigit() or (text.isalpha() and region.score > 0.9)


def _count_values(chart: Chart) -> float:
    """Score a reading by its values, of which printed ones are the better evidence."""
    return sum(2 - cell.estimated for series in chart.series for cell in series.cells if cell)


def _scaled(value: Boxed, factor: float) -> Boxed:
    return map_boxes(value, lambda b: (b[0] * factor, b[1] * factor, b[2] * factor, b[3] * factor))
