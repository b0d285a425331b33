"""Reading Excel workbooks: anything that is skipped or changed gets a notice or an error."""

import datetime
import io
import zipfile

import openpyxl
import pytest
from openpyxl.drawing.image import Image as Pasted
from openpyxl.drawing.spreadsheet_drawing import AnchorMarker, TwoCellAnchor
from PIL import Image

from openvlharness import InputError
from openvlharness.benchmarks.benchmark import BenchmarkResources
from openvlharness.benchmarks.custom.dataset import CustomDataset

HEADER = ["question", "answer", "image"]


def png_bytes(width):
    Image.new("RGB", (width, 10), "teal").save(data := io.BytesIO(), "PNG")
    return data


def make_workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def cell_anchor(first, last, column=2):
    """An anchor as Excel writes it, from within one row to within another, counted from 1."""
    corners = (AnchorMarker(column, 9000, row - 1, 90_000) for row in (first, last))
    return TwoCellAnchor("oneCell", *corners)


@pytest.fixture
def read_dataset(tmp_path, runtime):
    """Gives each row's question, answer and images' widths, and the notices."""
    for width in (20, 30):
        (tmp_path / f"{width}.png").write_bytes(png_bytes(width).getvalue())

    async def rows_of(book, replace=(b"", b""), **options):
        book.save(saved := io.BytesIO())
        with zipfile.ZipFile(saved) as old, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as new:
            for name in old.namelist():
                new.writestr(name, old.read(name).replace(*replace))
        data, resources, seen = (
            CustomDataset(tmp_path / "b.xlsx", **options),
            BenchmarkResources(runtime),
            [],
        )
        for row in await data.rows(resources):
            question = await data.question(row, resources)
            seen.append((question.text, data.gold(row), [i.width for i in question.images]))
        return seen, " ".join(data.notices)

    return rows_of


async def test_sheets_with_the_tables_columns_are_joined_and_the_rest_named(read_dataset):
    book = make_workbook(
        About=[["question", "what is asked"], ["answer", "the right one"]],
        North=[HEADER, ["Bays?", 4, "20.png"]],
        South=[["Depot"], ["Image", "Question", "Answer", "by"], ["30.png", "Vans?", 2, "Jo"]],
        Old=[HEADER, ["Carts?", 9, "20.png"]],
        Empty=[],
    )
    book["Old"].sheet_state = "hidden"
    rows, notices = await read_dataset(book)
    assert rows == [("Bays?", "4", [20]), ("Vans?", "2", [30])]
    assert "one table: the sheets 'North', 'South'" in notices
    assert "other columns are not read: 'About'." in notices
    assert "Hidden sheets are not read: 'Old'" in notices


async def test_a_merged_cell_belongs_to_each_of_its_rows(read_dataset):
    rows = [["Dock"], ["Bays?", 4, "20.png"], ["Vans?"], ["Doors?", 1], ["Cats?", 0, "30.png", "?"]]
    book = make_workbook(A=[HEADER, *rows])
    for cells in ("A2:C2", "C3:C5", "B3:B4"):
        book["A"].merge_cells(cells)
    book["A"].row_dimensions[5].hidden = True
    rows, notices = await read_dataset(book)
    assert rows == [
        ("Bays?", "4", [20]),
        ("Vans?", "4", [20]),
        ("Doors?", "1", [20]),
        ("Cats?", "0", [30]),
    ]
    assert "across the table are not read: 1 row (row 2)" in notices
    assert "Hidden rows are read too: 1 row (row 5)" in notices
    assert "under no header are not read: 1 row (row 6)" in notices


async def test_pasted_images_go_to_their_rows(read_dataset):
    book = make_workbook(
        A=[["Logo"], HEADER, ["A?", 1], ["B?", 2], ["C?", 3], ["D?", 4, "20.png"], ["E?", 5, "[]"]]
    )
    book["A"].merge_cells("C4:C5")
    for width, anchor in (
        (9, "A1"),
        (41, "C3"),
        (42, cell_anchor(3, 3)),
        (43, cell_anchor(4, 5)),
        (44, "C6"),
    ):
        book["A"].add_image(Pasted(png_bytes(width)), anchor)
    rows, notices = await read_dataset(book)
    assert [sorted(widths) for *_, widths in rows] == [[41, 42], [43], [43], [20], []]
    assert "above the table are not sent" in notices
    assert "not sent where the row names a file: 1 row (row 6)" in notices
    assert "No image or video is given in 1 row (row 7)" in notices


@pytest.mark.parametrize("blank", [None, " "])
async def test_a_row_without_an_image_is_rejected_if_others_have_one(read_dataset, blank):
    with pytest.raises(InputError, match=r"no image or video is given in 1 row \(row 3\)"):
        await read_dataset(make_workbook(A=[HEADER, ["A?", 1, "20.png"], ["B?", 2, blank]]))


async def test_a_time_has_seconds_only_if_its_cell_shows_them(read_dataset):
    book = make_workbook(A=[HEADER[:2], *[["When?", datetime.time(10, 30)]] * 2])
    book["A"]["B2"].number_format = "hh:mm"
    assert [answer for _, answer, _ in (await read_dataset(book))[0]] == ["10:30", "10:30:00"]


async def test_a_row_may_be_nothing_but_a_pasted_image(read_dataset):
    book = make_workbook(A=[["image"]])
    book["A"].add_image(Pasted(png_bytes(41)), "A3")
    assert (await read_dataset(book, question="What?"))[0] == [("What?", "", [41])]


@pytest.mark.parametrize(
    ("anchor", "replace", "cause"),
    [
        (cell_anchor(2, 3), (b"", b""), "image on row 2 does not lie within one cell"),
        (cell_anchor(1, 2), (b"", b""), "image on row 1 does not lie within one cell"),
        ("E3", (b"", b""), "image on row 3 does not lie within one cell"),
        ("C2", (b"</blipFill>", b'<srcRect l="500"/></blipFill>'), "cropped or turned"),
    ],
)
async def test_an_image_that_is_misplaced_or_edited_is_rejected(
    read_dataset, anchor, replace, cause
):
    book = make_workbook(A=[HEADER, ["A?", 1], ["B?", 2]])
    book["A"].add_image(Pasted(png_bytes(41)), anchor)
    with pytest.raises(InputError, match=cause):
        await read_dataset(book, replace)


@pytest.mark.parametrize(
    ("row", "replace", "cause"),
    [
        (["A?", 1, "#VALUE!"], (b't="e"', b't="e" vm="1"'), "'image' cell of row 2 holds an image"),
        (["A?", 1, '=_xlfn.DISPIMG("ID_1",1)'], (b"", b""), "holds an image"),
        (
            ["A?", "=2*3", "20.png"],
            (b"", b""),
            "'answer' cell of row 2 is a formula that was never",
        ),
        (["A?", "=2*3", "20.png"], (b"<v></v>", b"<v>0</v>"), "never calculated"),
        (["A?", "#N/A", "20.png"], (b"", b""), "shows the error #N/A"),
        (["What is the due date?", 45366, "20.png"], (b"", b""), r"lost its format \(2024-03-15\)"),
        (["A?", 1], (b"", b""), "'image' column is empty"),
    ],
)
async def test_a_cell_without_a_stored_value_is_rejected(read_dataset, row, replace, cause):
    with pytest.raises(InputError, match=cause):
        await read_dataset(make_workbook(A=[HEADER, row]), replace)


async def test_calculated_formulas_dates_and_large_counts_are_read(read_dataset):
    rows = [
        ["A?", "=2*3"],
        ["When?", datetime.date(2024, 3, 15)],
        ["What are sales to date?", 45366],
    ]
    seen, _ = await read_dataset(make_workbook(A=[HEADER[:2], *rows]), (b"<v></v>", b"<v>6</v>"))
    assert [answer for _, answer, _ in seen] == ["6", "2024-03-15", "45366"]
