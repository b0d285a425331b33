"""Charts with known values, drawn with matplotlib, and the scoring of the tables read from them."""

import io
import random
from dataclasses import dataclass

import matplotlib.style
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image as PIL

from openvlharness.media.detections import TextRegion

KINDS = "bar barh grouped grouped_h stacked stacked_h negative line lines pie donut".split()
STYLES = (
    "default ggplot seaborn-v0_8 bmh fivethirtyeight dark_background tableau-colorblind10".split()
)
CATEGORIES = (
    "North South East West Central Islands Coast".split(),
    "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split(),
    [str(year) for year in range(2011, 2023)],
    ["Customer care", "Field sales", "Legal", "Human resources", "Design", "Data science"],
)
SERIES = ("Online", "In store", "By phone")


@dataclass
class ChartSpec:
    kind: str
    categories: list
    series: dict
    """The values of each series, by name."""
    printed: bool = False
    style: str = "default"
    grid: bool = False
    markers: bool = False
    rotation: int = 0
    legend: bool = False
    """Whether a pie's slices are named in a legend."""
    dpi: int = 100
    jpeg: bool = False
    title: str = "Orders this year"


def random_spec(seed):
    rng = random.Random(seed)
    kind = KINDS[seed % len(KINDS)]
    categories = rng.choice(CATEGORIES)[: rng.randint(4, 12 if kind in ("bar", "line") else 6)]
    count = rng.randint(2, 3) if kind.startswith(("grouped", "stacked", "lines")) else 1
    size, places = rng.choice([(100, 0), (10, 1), (900, 0), (60, 1)])
    low = -0.6 if kind == "negative" else 0.15
    series = {
        name: [round(rng.uniform(low, 1) * size, places) for _ in categories]
        for name in SERIES[:count]
    }
    is_long = max(map(len, categories)) > 8
    return ChartSpec(
        kind,
        categories,
        series,
        printed=rng.random() < 0.5,
        style=rng.choice(STYLES),
        grid=rng.random() < 0.4,
        markers=rng.random() < 0.5,
        rotation=rng.choice([30, 45, 90] if is_long else [0, 0, 0, 45]),
        legend=rng.random() < 0.4,
        dpi=rng.choice([80, 100, 150]),
        jpeg=rng.random() < 0.2,
    )


def draw_chart(spec):
    """Return a chart's picture, and its text as a perfect OCR engine would find it."""
    with matplotlib.style.context(spec.style):
        figure = Figure(figsize=(8, 5), dpi=spec.dpi, layout="tight")
        axes = figure.subplots()
        axes.set_title(spec.title)
        if spec.kind in ("pie", "donut"):
            _draw_pie(axes, spec)
        else:
            _draw_series(axes, spec)
        picture, regions = render(figure)
    if spec.jpeg:
        picture.save(buffer := io.BytesIO(), "JPEG", quality=85)
        picture = PIL.open(buffer)
    return picture, regions


def render(figure):
    """Return a figure's picture and its text."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    renderer, drawn = canvas.get_renderer(), []
    draw_text = renderer.draw_text
    renderer.draw_text = lambda *args, mtext, **options: (
        drawn.append(mtext),
        draw_text(*args, mtext=mtext, **options),
    )
    figure.draw(renderer)
    picture = PIL.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    regions = []
    for text in filter(None, drawn):
        left, bottom, right, top = text.get_window_extent().padded(2).extents.tolist()
        box = left, picture.height - top, right, picture.height - bottom
        regions.append(TextRegion(text.get_text(), box, 1.0, angle=-text.get_rotation()))
    return picture, regions


def _draw_pie(axes, spec):
    (values,) = spec.series.values()
    wedges = axes.pie(
        values,
        labels=None if spec.legend else spec.categories,
        autopct="%.1f%%" if spec.printed else None,
        pctdistance=0.75,
        wedgeprops={"width": 0.5, "edgecolor": "white"} if spec.kind == "donut" else None,
    )[0]
    if spec.legend:
        axes.legend(wedges, spec.categories, loc="center left", bbox_to_anchor=(1, 0.5))


def _draw_series(axes, spec):
    is_horizontal = spec.kind.endswith("h")
    places, base = np.arange(len(spec.categories)), np.zeros(len(spec.categories))
    for index, (name, values) in enumerate(spec.series.items()):
        if spec.kind.startswith("line"):
            axes.plot(places, values, marker="o" if spec.markers else None, label=name)
            for point in zip(places, values, strict=True) if spec.printed else ():
                options = {"xytext": (0, 7), "textcoords": "offset points", "ha": "center"}
                axes.annotate(f"{point[1]:g}", point, **options)
            continue
        is_stacked = spec.kind.startswith("stacked")
        width = 0.8 if is_stacked else 0.8 / len(spec.series)
        shift = 0 if is_stacked else (index + 0.5) * width - 0.4
        draw = axes.barh if is_horizontal else axes.bar
        bars = draw(places + shift, values, width, base.copy(), label=name)
        base += np.array(values) * is_stacked
        if spec.printed:
            axes.bar_label(bars, label_type="center" if is_stacked else "edge")
    if is_horizontal:
        axes.set_yticks(places, spec.categories)
        axes.invert_yaxis()
        axes.set_xlabel("Orders")
    else:
        alignment = "right" if 0 < spec.rotation < 90 else "center"
        axes.set_xticks(places, spec.categories, rotation=spec.rotation, ha=alignment)
        axes.set_ylabel("Orders")
    axes.margins(**{"x" if is_horizontal else "y": 0.12})
    if spec.grid:
        axes.grid(True)
    if len(spec.series) > 1:
        axes.legend()


def true_cells(spec):
    """The value of each (category, series), in percent for a pie. A lone series has no name."""
    cells = {}
    for name, values in spec.series.items():
        factor = 100 / sum(values) if spec.kind in ("pie", "donut") else 1
        for category, value in zip(spec.categories, values, strict=True):
            cells[category, name if len(spec.series) > 1 else ""] = value * factor
    return cells


def read_cells(table):
    """A chart's table in the form of `true_cells`."""
    return {
        (row[0].text, heading.text if len(row) > 2 else ""): float(cell.text.strip("%$"))
        for row in table.rows
        for heading, cell in zip(table.header[1:], row[1:], strict=True)
        if cell.text
    }


def count_right(spec, table):
    """Count the cells that are under the right labels, and within 2% of the largest value."""
    truth, read = true_cells(spec), read_cells(table)
    tolerance = 0.02 * max(map(abs, truth.values()))
    return sum(abs(read[key] - truth[key]) <= tolerance for key in truth.keys() & read.keys())
