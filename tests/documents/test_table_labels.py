"""A table's headings and a chart's labels are not the values of form fields."""

from dataclasses import replace

import pytest

from openvlharness.documents.field_query import answer_from_fields
from openvlharness.media.document import DocumentTable, TableCell
from tests.support.forms import DrawnForm


def drawn(text):
    form = DrawnForm()
    for r, row in enumerate(text.splitlines()):
        for c, cell in enumerate(row.split(" | ")):
            form.text(30 + 130 * c, 30 + 32 * r, cell)
    return form.page()


def quoted(question, page):
    answer = answer_from_fields(question, [page])
    return answer.text if answer and answer.basis == "quoted" else None


@pytest.mark.parametrize(
    ("text", "question"),
    [
        ("Depot | Vans 2023 | Vans 2024\nAlton | 4 | 5\nBray | 7 | 6", "How many depots?"),
        ("Depot | Vans 2023 | Vans 2024\nAlton | 4 | 5\nBray | 7 | 6", "Which depots are there?"),
        ("Depot | Vans\nAlton | 4\nBray | 7\nCobh | 3", "What is the depot?"),
        ("Depot | 2024\nAlton | 4\nBray | 7\nCobh | 3", "How many depots are there?"),
        ("Rooms: | B2", "How many rooms are there?"),
    ],
)
def test_a_heading_or_a_code_is_not_quoted(text, question):
    assert quoted(question, drawn(text)) is None


@pytest.mark.parametrize("count", ["3", "2000", "about 40", "12 adults"])
def test_a_count_is_quoted(count):
    assert quoted("How many guests are there?", drawn(f"Guests: | {count}")) == count


def test_a_charts_category_is_not_the_value_of_its_neighbour():
    page = drawn("Q1 | Q2")
    rows = tuple((TableCell(r.text, r.box), TableCell("5", (0, 0, 9, 9))) for r in page.regions)
    chart = DocumentTable((), rows, (0, 0, 400, 100), kind="bar")
    assert answer_from_fields("How many in Q1?", [page]).text == "Q2"
    assert answer_from_fields("How many in Q1?", [replace(page, tables=(chart,))]) is None
