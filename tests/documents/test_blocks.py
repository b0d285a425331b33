import pytest

from openvlharness.documents.blocks import arrange, page_text
from openvlharness.documents.rotation import page_angle
from openvlharness.media.detections import TextRegion
from openvlharness.media.document import DocumentTable, TableCell

LEFT = [
    "The tenant shall pay the rent on",
    "the first day of every month and",
    "without any deduction by means of",
    "a standing order.",
]
RIGHT = [
    "The landlord shall keep the roof",
    "and the outer walls in good repair",
    "and shall answer any notice within",
    "seven working days.",
]


def line(x, y, text, height=20, angle=0.0):
    return TextRegion(text, (x, y, x + len(text) * height / 2, y + height), 1.0, angle=angle)


def column(x, y, texts):
    return [line(x, y + 24 * row, text) for row, text in enumerate(texts)]


def test_columns_are_read_in_turn_between_a_title_and_a_footer():
    title, footer = line(150, 0, "Terms of the lease", 40), line(340, 400, "Page 1")
    regions = [footer, *column(380, 80, RIGHT), *column(0, 80, LEFT), title]
    blocks = arrange(regions, ())
    assert [b.text for b in blocks] == [title.text, "\n".join(LEFT), "\n".join(RIGHT), "Page 1"]
    assert [block.kind for block in blocks] == ["heading", *["paragraph"] * 3]


def test_long_labels_stay_beside_their_values():
    labels = ["Name of the applicant company", "Address of the registered office"] * 2
    values = ["Northern Wind Trading Limited", "Twelve Harbour Street, Portsmouth"] * 2
    text = page_text(arrange([*column(0, 0, labels), *column(380, 0, values)], ()))
    assert text.split("\n") == [f"{a} {b}" for a, b in zip(labels, values, strict=True)]


def test_a_right_to_left_page_is_read_from_the_right():
    first, second = ["שורה ארוכה של הטור הראשון בדף"] * 3, ["שורה ארוכה של הטור האחרון בדף"] * 3
    regions = [*column(0, 0, second), *column(330, 0, first), line(0, 200, "8400")]
    text = page_text(arrange([*regions, line(500, 200, "סכום")], ()))
    assert text == "\n\n".join(["\n".join(first), "\n".join(second), "סכום 8400"])


def test_paragraphs_end_at_a_gap_a_short_line_or_a_list_item():
    items = ["1. The first item of a list is long", "2. The second item of the list too"]
    regions = [*column(0, 0, [*LEFT, *RIGHT[:3], *items]), *column(0, 260, LEFT[:2])]
    assert [len(block.lines) for block in arrange(regions, ())] == [4, 3, 1, 1, 2]


def test_a_table_keeps_its_place_and_margin_text_joins_no_row():
    header, row = (tuple(TableCell(t, (0, 0, 1, 1)) for t in r) for r in (("A", "B"), ("", "2")))
    table = DocumentTable(header, (row,), (40, 50, 300, 90))
    margin = TextRegion("Form 12-B", (0, 0, 20, 200), 1.0, angle=-90)
    text = page_text(arrange([margin, line(40, 100, "After"), line(40, 0, "Before")], [table]))
    assert text == "Before\n\n| A | B |\n| --- | --- |\n|  | 2 |\n\nAfter\nForm 12-B"


@pytest.mark.parametrize(
    ("angles", "expected"),
    [
        ([0.4, 0.9, 0.6], 0),
        ([-5, -5.2, -4.8], 355),
        ([179.5, -179.5, 180], 180),
        ([90] * 9 + [0], 90),
        ([-90, -90, 0], 0),  # a chart's upright labels
        ([-45] * 9, 0),
    ],
)
def test_a_page_is_turned_only_if_its_text_agrees(angles, expected):
    assert page_angle([line(0, 0, "A line of text", angle=a) for a in angles]) == expected
