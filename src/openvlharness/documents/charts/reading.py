"""Running every kind of chart reader on a picture, and keeping the best reading of each chart."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image as PIL

from openvlharness.documents.charts.bars import find_bar_charts
from openvlharness.documents.charts.chart import Chart
from openvlharness.documents.charts.lines import find_line_charts
from openvlharness.documents.charts.picture import ChartPicture, X, Y, extent, gap, text_height
from openvlharness.documents.charts.pies import find_pie_charts
from openvlharness.media.detections import TextRegion
from openvlharness.media.document import DocumentTable, TableCell
from openvlharness.media.geometry import Box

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
    regions = [_scale_region(r, 1 / factor) for r in regions if _is_text(r, height)]
    if len(regions) < 2 or height < 4 * factor:
        return []
    array = np.asarray(pixels.convert("RGB").reduce(factor))
    picture = ChartPicture(array, regions)
    readings = sorted(find_bar_charts(picture), key=_count_values, reverse=True)
    charts: list[Chart] = []
    for chart in (*find_pie_charts(picture), *readings):
        if not any(_overlap(chart.plot, other.plot) for other in charts):
            charts.append(chart)
    charts += find_line_charts(picture, [chart.plot for chart in charts])
    tables = [_scale_table(chart.to_table(picture), factor) for chart in charts]
    return sorted(tables, key=lambda table: (table.box[1], table.box[0]))


def _is_text(region: TextRegion, usual_height: float) -> bool:
    """Whether a region is more than a marker, a leader line or a pie that OCR took for a letter."""
    text = region.text.strip()
    if len(text) < 3 and extent(region.box, Y) > 4 * usual_height:
        return False
    return len(text) > 1 or text.isdigit() or (text.isalpha() and region.score > 0.9)


def _scale_region(region: TextRegion, factor: float) -> TextRegion:
    words = tuple(_scale_region(word, factor) for word in region.words)
    return replace(region, box=_scale_box(region.box, factor), words=words)


def _count_values(chart: Chart) -> float:
    """Score a reading by its values, of which printed ones are the better evidence."""
    return sum(2 - cell.estimated for series in chart.series for cell in series.cells if cell)


def _overlap(a: Box, b: Box) -> bool:
    return gap(a, b, X) < 0 and gap(a, b, Y) < 0


def _scale_box(box: Box, factor: float) -> Box:
    return box[0] * factor, box[1] * factor, box[2] * factor, box[3] * factor


def _scale_table(table: DocumentTable, factor: float) -> DocumentTable:
    def scale(row: Sequence[TableCell]) -> tuple[TableCell, ...]:
        return tuple(replace(cell, box=_scale_box(cell.box, float(factor))) for cell in row)

    header, rows = scale(table.header), tuple(map(scale, table.rows))
    return replace(table, header=header, rows=rows, box=_scale_box(table.box, float(factor)))
