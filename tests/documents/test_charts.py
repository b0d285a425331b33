import io
import sys
from types import ModuleType

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image as PIL

from openvlharness.base.errors import is_opencv_installed
from openvlharness.documents.charts import find_charts
from openvlharness.media.detections import TextRegion
from tests.support.charts import (
    KINDS,
    ChartSpec,
    count_right,
    draw_chart,
    random_spec,
    read_cells,
    render,
    true_cells,
)

REGIONS = ["North", "South", "East", "West"]
YEARS = list(range(2010, 2019))


def plain_axes(**options):
    figure = Figure(figsize=(7, 4.5), dpi=90)
    axes = figure.add_axes((0.12, 0.15, 0.72, 0.72), **options)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def read_one(picture, regions):
    (table,) = find_charts(picture, regions)
    return table


def texts(table):
    return [[cell.text for cell in row] for row in table.rows]


def misread(regions, text, instead):
    return [TextRegion(instead, r.box, r.score) if r.text == text else r for r in regions]


@pytest.mark.parametrize("seed", range(2 * len(KINDS)), ids=lambda s: f"{KINDS[s % len(KINDS)]}{s}")
def test_every_kind_is_read_in_several_styles(seed):
    spec = random_spec(seed)
    table = read_one(*draw_chart(spec))
    assert count_right(spec, table) == len(true_cells(spec)) == len(read_cells(table))
    assert table.complete
    assert table.title == spec.title


def test_printed_values_are_exact_and_point_at_their_print():
    spec = ChartSpec("bar", REGIONS, {"": [42.25, 67, 25.5, 81]}, printed=True)
    picture, regions = draw_chart(spec)
    table = read_one(picture, regions)
    assert texts(table) == [["North", "42.25"], ["South", "67"], ["East", "25.5"], ["West", "81"]]
    assert (table.kind, table.unit, table.header[1].color) == ("bar", "Orders", "blue")
    assert not any(row[1].estimated for row in table.rows)
    assert table.rows[1][1].box == pytest.approx(next(r.box for r in regions if r.text == "67"))


@pytest.mark.parametrize("kind", ["bar", "barh", "line"])
def test_an_estimate_is_marked_and_within_its_tolerance(kind):
    values = [4210, 6730, 2480, 8150]
    table = read_one(*draw_chart(ChartSpec(kind, REGIONS, {"": values})))
    for (_, cell), value in zip(table.rows, values, strict=True):
        assert cell.estimated
        assert abs(float(cell.text) - value) <= cell.tolerance < 100


def test_a_misread_value_is_repaired_or_replaced_by_the_bars_length():
    spec = ChartSpec("negative", REGIONS, {"": [42.5, 67, -25, 81]}, printed=True)
    picture, regions = draw_chart(spec)
    for text, instead in ("42.5", "425"), ("-25", "25"), ("81", "18"):
        regions = misread(regions, text, instead)
    cells = [row[1] for row in read_one(picture, regions).rows]
    assert [cell.text for cell in cells[:3]] == ["42.5", "67", "-25"]
    assert cells[3].estimated
    assert float(cells[3].text) == pytest.approx(81, abs=1)


def test_a_category_whose_label_was_not_read_leaves_the_table_incomplete():
    picture, regions = draw_chart(ChartSpec("bar", REGIONS, {"": [4, 6, 2, 8]}))
    table = read_one(picture, [region for region in regions if region.text != "East"])
    assert [row[0].text for row in table.rows] == ["North", "South", "", "West"]
    assert not table.complete


def test_a_series_that_is_only_in_the_legend_leaves_the_table_incomplete():
    figure, axes = plain_axes(ylim=(0, 14))
    axes.bar(REGIONS, [4, 6, 2, 8], label="Orders")
    axes.plot(REGIONS, [9, 10, 9, 10], color="red", label="Target")
    axes.legend(loc="upper left", ncols=2)
    table = read_one(*render(figure))
    assert [cell.text for cell in table.header[1:]] == ["Orders"]
    assert not table.complete


def test_a_bar_of_zero_keeps_its_category():
    table = read_one(*draw_chart(ChartSpec("bar", REGIONS, {"": [4, 0, 2, 8]})))
    assert texts(table)[1] == ["South", "0"]


def test_opposed_bars_without_an_axis_take_their_names_from_headings():
    figure, axes = plain_axes(xticks=[])
    for name, color, values in ("Oppose", "#006699", [-29, -60]), ("Favor", "#949d48", [62, 34]):
        bars = axes.barh(["Canada", "Spain"], values, 0.6, color=color)
        axes.bar_label(bars, [abs(v) for v in values], label_type="center", color="white")
        axes.text(values[1] / 2, 1.35, name, ha="center")
    table = read_one(*render(figure))
    assert read_cells(table) == {
        ("Canada", "Oppose"): 29,
        ("Canada", "Favor"): 62,
        ("Spain", "Oppose"): 60,
        ("Spain", "Favor"): 34,
    }


def test_lines_are_named_by_their_end_labels_and_read_at_every_year():
    figure, axes = plain_axes(xticks=YEARS[::2], ylim=(0, 50))
    series = {
        "Chile": [5, 9, 8, 14, 22, 21, 30, 34, 41],
        "Peru": [30, 28, 33, 25, 17, 19, 12, 15, 9],
    }
    for (name, values), color in zip(series.items(), ("#b13507", "#00847e"), strict=True):
        axes.plot(YEARS, values, color=color, linewidth=1.2)
        axes.text(2018.1, values[-1], name, color=color, va="center")
    table = read_one(*render(figure))
    truth = {(str(y), name): v for name in series for y, v in zip(YEARS, series[name], strict=True)}
    assert read_cells(table) == pytest.approx(truth, abs=0.5)
    assert table.complete


def test_lines_without_an_axis_are_scaled_by_their_printed_values():
    figure, axes = plain_axes(yticks=[], xticks=YEARS[:5], ylim=(0, 100))
    values = [41, 55, 48, 70, 64]
    axes.plot(YEARS[:5], values, marker="o", markerfacecolor="white", linewidth=2.5)
    for index in 0, 1, 3, 4:
        axes.text(YEARS[index], values[index] + 4, values[index], ha="center")
    cells = [row[1] for row in read_one(*render(figure)).rows]
    assert [float(cell.text) for cell in cells] == pytest.approx(values, abs=0.6)
    assert [cell.estimated for cell in cells] == [False, False, True, False, False]


def test_a_line_with_more_points_than_labels_is_incomplete():
    figure, axes = plain_axes(xticks=YEARS)
    axes.plot(np.linspace(2010, 2018, 97), np.random.default_rng(0).normal(size=97).cumsum())
    assert not read_one(*render(figure)).complete


def test_nothing_is_estimated_from_a_logarithmic_or_a_second_axis():
    figure, axes = plain_axes(yscale="log", ylim=(1, 10_000))
    axes.bar(REGIONS, [4, 60, 200, 8000])
    axes.set_yticks([1, 10, 100, 1000, 10_000], ["1", "10", "100", "1000", "10000"])
    assert find_charts(*render(figure)) == []

    figure, axes = plain_axes()
    axes.plot(REGIONS, [4, 6, 2, 8])
    axes.twinx().plot(REGIONS, [900, 300, 700, 100], color="red")
    assert find_charts(*render(figure)) == []


def test_stacked_areas_are_not_read_as_lines():
    figure, axes = plain_axes()
    axes.stackplot(
        YEARS, [3, 4, 6, 5, 7, 8, 6, 9, 9], [5, 4, 4, 6, 3, 5, 7, 4, 6], edgecolor="black"
    )
    assert find_charts(*render(figure)) == []


def test_a_pie_of_counts_with_a_slice_pulled_out():
    figure, axes = plain_axes()
    counts = [340, 120, 95, 445]
    labels = [f"{name} {count}" for name, count in zip(REGIONS, counts, strict=True)]
    axes.pie(counts, labels=labels, explode=(0, 0.1, 0, 0))
    table = read_one(*render(figure))
    assert table.kind == "pie"
    assert sorted(texts(table)) == sorted(label.split() for label in labels)


def test_two_charts_on_a_large_page_are_read_apart_in_the_pages_pixels():
    figure = Figure(figsize=(8.5, 11), dpi=200)
    for top, title, values in (0.6, "Orders", [4, 6, 2, 8]), (0.15, "Returns", [30, 10, 40, 20]):
        axes = figure.add_axes((0.2, top, 0.6, 0.25), title=title)
        axes.bar_label(axes.bar(REGIONS, values))
        axes.margins(y=0.2)
    picture, regions = render(figure)
    first, second = find_charts(picture, regions)
    assert (first.title, second.title) == ("Orders", "Returns")
    assert [row[1].text for row in second.rows] == ["30", "10", "40", "20"]
    assert first.rows[0][0].box == pytest.approx(next(r.box for r in regions if r.text == "North"))


def test_a_shaded_table_and_a_photo_are_no_charts():
    figure, axes = plain_axes()
    axes.axis("off")
    cells = [
        [name, *(str(10 * (4 - row) + n) for n in range(3))] for row, name in enumerate(REGIONS)
    ]
    colors = [[color] * 4 for color in ("#9dc3e6", "white") * 2]
    axes.table(cells, colors, colLabels=["Region", "2021", "2022", "2023"], bbox=(0, 0, 1, 1))
    picture, regions = render(figure)
    assert find_charts(picture, regions) == []

    noise = np.random.default_rng(0).integers(0, 255, (12, 16, 3), dtype=np.uint8)
    assert find_charts(PIL.fromarray(noise).resize(picture.size), regions) == []


@pytest.mark.parametrize("mode", ["L", "P", "JPEG"])
def test_a_chart_survives_the_ways_it_is_saved(mode):
    spec = ChartSpec("bar", REGIONS, {"": [42, 67, 25, 81]})
    picture, regions = draw_chart(spec)
    if mode == "JPEG":
        picture.save(buffer := io.BytesIO(), "JPEG", quality=60)
        picture = PIL.open(buffer)
    else:
        picture = picture.convert(mode, palette=PIL.Palette.ADAPTIVE)
    assert count_right(spec, read_one(picture, regions)) == 4


def test_opencv_counts_as_installed_while_another_thread_imports_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", ModuleType("cv2"))  # as yet without a spec
    assert is_opencv_installed()
