"""Finding tables in laid-out text, and joining those that run over pages."""

import pytest

from openvlharness.documents.table_query import answer_from_tables, continuation_pages
from openvlharness.documents.tables import find_tables, table_markdown
from tests.support.tables import layout_page, layout_regions, table_page

STATEMENT = """
    Date      Details           Paid out     Paid in
    03 Mar    Corner Bakery        14.20
    05 Mar    Transfer 7731                   250.00
    09 Mar    Transfer 8842     1,310.00
    12 Mar    Water board          41.75
"""


def grids(text, **options):
    return [
        [[cell.text for cell in row] for row in (table.header, *table.rows)]
        for table in find_tables(layout_regions(text, **options))
    ]


@pytest.mark.parametrize("slope", [0, 0.03, -0.04])
def test_empty_cells_keep_their_columns_also_in_a_skewed_scan(slope):
    assert grids(STATEMENT, slope=slope) == [
        [
            ["Date", "Details", "Paid out", "Paid in"],
            ["03 Mar", "Corner Bakery", "14.20", ""],
            ["05 Mar", "Transfer 7731", "", "250.00"],
            ["09 Mar", "Transfer 8842", "1,310.00", ""],
            ["12 Mar", "Water board", "41.75", ""],
        ]
    ]


def test_labelled_lines_just_above_a_header_are_not_part_of_the_table():
    text = """
        Invoice number: P-3
        Invoice date: May 2, 2025
        Due date: May 30, 2025
        Bill to: Marlow Dental
                  Description             Qty             Unit price               Amount
         Tables                        5           $20.00                  $100.00
         Glass                         48          $0.50                   $24.00
         Tent                          2           $150.00                 $300.00
    """
    ((header, first, *_),) = grids(text)
    assert header == ["Description", "Qty", "Unit price", "Amount"]
    assert first == ["Tables", "5", "$20.00", "$100.00"]


def test_an_empty_cell_has_the_box_of_its_row_and_column():
    (table,) = find_tables(layout_regions(STATEMENT))
    empty, beside, below = table.rows[1][2].box, table.rows[1][3].box, table.rows[2][2].box
    assert (empty[0::2], empty[1::2]) == (below[0::2], beside[1::2])


def test_wrapped_cells_and_headings_are_joined():
    text = """
        Item                    Unit     Amount
                                price    due
        Desk lamp with a        24.50     49.00
        weighted base
        Chair                  189.00    189.00
        Cable, two metres        3.00      6.00
        long
    """
    assert grids(text) == [
        [
            ["Item", "Unit price", "Amount due"],
            ["Desk lamp with a weighted base", "24.50", "49.00"],
            ["Chair", "189.00", "189.00"],
            ["Cable, two metres long", "3.00", "6.00"],
        ]
    ]


def test_a_heading_that_spans_columns_heads_each():
    text = """
                     Domestic           Export
        Region     Units   Value     Units   Value
        North         12     340         3      95
        South          7     180        11     410
        East           9     220         5     130
    """
    assert grids(text)[0][0] == [
        *("Region", "Domestic Units", "Domestic Value", "Export Units", "Export Value")
    ]


def test_amounts_that_are_right_aligned_belong_to_a_left_aligned_heading():
    text = """
        Name      Salary              Bonus
        Ana               $ 52,000           900
        Bo                $ 148,500          (40)
        Cy                $ 9,000             —
    """
    assert grids(text)[0][:3] == [
        ["Name", "Salary", "Bonus"],
        ["Ana", "$ 52,000", "900"],
        ["Bo", "$ 148,500", "(40)"],
    ]


def test_a_footnote_ends_a_table_and_the_next_is_separate():
    text = """
        Table 1: Debt
                               2021      2020
        Senior notes            800       800
        Other debt              731       857
        Current portion         799        95
        (1) Net of discounts.
        Maturities are as follows:
        Due next year                     800
        Due in two years                   91
        Due later                       1,109
    """
    first, second = find_tables(layout_regions(text))
    assert (first.title, len(first.rows), len(second.rows)) == ("Table 1: Debt", 3, 3)


def test_a_table_beside_a_paragraph_leaves_the_paragraph_out():
    text = """
        The county was first settled in the       Year    Population
        spring, when a family set up a farm       1870           130
        Near the river they built a mill and      1880         8,267
        John Brown came to join them with his     1890        14,096
        sons in the following winter, which       1900        13,330
        Was the coldest that anyone recalled.     1910        13,459
    """
    (grid,) = grids(text)
    assert grid[:2] == [["Year", "Population"], ["1870", "130"]]


@pytest.mark.parametrize(
    "text",
    [
        """
        The committee met in March and heard      Sales rose by a tenth in the north,
        that the plan was behind schedule, so     while the south fell back after the
        it asked for a new budget of 40,000       storm closed two of its three shops
        and a report by the end of the year.      for most of the summer season.
        """,
        """
        Name:      Ana Silva        Date:     3 March 2024
        Phone:     555 0100         Room:     12
        Email:     ana@example.org  Floor:    3
        """,
        """
        1.    Unpack the device
        2.    Charge it fully
        3.    Press the button
        """,
        """
        100      5000
         75      4000
         50      3000
         25      2000
        """,
        """
        Sandipan    Kundu,     Saurav     Kadavath,
        Johnston,   Shauna     Kravec,    Sheer,
        Tamera      Lanham,    Timothy    Lawton,
        """,
    ],
    ids=["two columns of prose", "form", "list", "chart axes", "justified names"],
)
def test_other_layouts_are_not_tables(text):
    assert grids(text) == []


def test_markdown_keeps_empty_cells_and_says_what_a_chart_is():
    (table,) = find_tables(layout_regions(STATEMENT))
    assert table_markdown(table).splitlines()[3] == "| 05 Mar | Transfer 7731 |  | 250.00 |"
    chart = table_page("|\nNorth | ~67", "bar", unit="Units", complete=False).tables[0]
    first, *_, last = table_markdown(chart).splitlines()
    assert first.startswith("Bar chart: Units (~ marks")
    assert first.endswith("some data may be missing)")
    assert last == "| North | ~67 |"


HEADER = "Item        Weight    Price\n"
FIRST = (
    HEADER + "Bolt             2     1.50\nNut              1     0.25\nWasher           1     0.10"
)
SECOND = "Hinge           40     4.00\nLatch           55     6.00\nHook            12     2.15"


@pytest.mark.parametrize("header", [HEADER, ""], ids=["repeated header", "no header"])
def test_a_table_that_continues_is_summed_over_its_pages(header):
    first, second = layout_page(FIRST, 1, top=1150), layout_page(header + SECOND, 2)
    question = "What is the sum of the prices?"
    assert (continuation_pages([first], 2), continuation_pages([second], 2)) == ([2], [1])
    assert continuation_pages([first, second], 2) == []
    assert answer_from_tables(question, [first], 2) is None
    assert answer_from_tables(question, [second], 2) is None
    assert answer_from_tables("What is the price of the nut?", [first], 2).text == "0.25"
    answer = answer_from_tables(question, [second, first], 2)
    assert (answer.text, {source.page for source in answer.sources}) == ("14.00", {1, 2})


def test_a_single_row_on_the_next_page_leaves_no_measured_total():
    pages = [layout_page(FIRST, 1, top=1150), layout_page(SECOND.splitlines()[0], 2)]
    assert answer_from_tables("What is the sum of the prices?", pages, 2) is None


def test_a_table_in_the_middle_of_a_page_is_complete():
    page = layout_page(FIRST, 2, top=600)
    assert continuation_pages([page], 3) == []
    assert answer_from_tables("What is the sum of the prices?", [page], 3).text == "1.85"
