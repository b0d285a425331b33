"""The data that was read from a chart, and its conversion to a table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from openvlharness.documents.boxes import Y, contains, outside
from openvlharness.documents.charts.labels import find_axis_title, find_title
from openvlharness.documents.charts.picture import ChartPicture
from openvlharness.documents.charts.scales import Scale
from openvlharness.media.detections import TextRegion
from openvlharness.media.document import DocumentTable, TableCell
from openvlharness.media.geometry import Box, union


@dataclass(frozen=True)
class ChartSeries:
    """One series of a chart."""

    name: TextRegion | None
    cells: Sequence[TableCell | None]
    """Its value in each category, or None where it has none."""


@dataclass(frozen=True)
class Chart:
    """A chart's categories and series."""

    kind: Literal["bar", "line", "pie"]
    plot: Box
    categories: Sequence[TableCell]
    series: Sequence[ChartSeries]
    complete: bool
    value_axis: Scale | None = None
    direction: int = Y
    """The axis along which values are measured."""

    def to_table(self, picture: ChartPicture) -> DocumentTable:
        """Make the chart's table, with the titles that are printed around it."""
        names = [series.name.box for series in self.series if series.name]
        labels = union(cell.box for cell in self.categories)
        values = [cell.box for series in self.series for cell in series.cells if cell]
        box = union([self.plot, labels, *values])
        free = [r for r in picture.regions if not any(contains(r.box, name) for name in names)]
        unit = heading = None
        if self.value_axis:
            unit = find_axis_title(free, self.value_axis.box, self.direction, picture.em)
            box = union([box, self.value_axis.box])
        if self.kind != "pie":
            heading = find_axis_title(free, labels, 1 - self.direction, picture.em)
        free = outside(free, names)
        # Lines seldom reach the top of their plot.
        title = find_title(free, box, picture.em, reach=9 if self.kind == "line" else 5)

        header = [_text_cell(heading, labels)]
        for series in self.series:
            color = _shared_color(series.cells)
            header.append(replace(_text_cell(series.name, self.plot), color=color))
        rows = []
        for index, category in enumerate(self.categories):
            cells = [series.cells[index] for series in self.series]
            if len(self.series) == 1 and not header[1].color:
                category = replace(category, color=_shared_color(cells))
            rows.append((category, *(cell or TableCell("", category.box) for cell in cells)))
        texts = [category.text for category in self.categories]
        is_named = all(texts) and len(set(texts)) == len(texts)
        is_named &= len(self.series) in (1, len(names))
        return DocumentTable(
            tuple(header),
            tuple(rows),
            union([box, *names, *(region.box for region in (unit, heading) if region)]),
            title=title.text if title else "",
            kind=self.kind,
            unit=unit.text if unit else "",
            complete=self.complete and is_named,
        )


def _text_cell(region: TextRegion | None, default: Box) -> TableCell:
    return TableCell(region.text, region.box) if region else TableCell("", default)


def _shared_color(cells: Sequence[TableCell | None]) -> str:
    colors = {cell.color for cell in cells if cell and cell.color}
    return colors.pop() if len(colors) == 1 else ""
