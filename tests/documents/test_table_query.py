"""Answering questions from printed tables and from charts' tables."""

from dataclasses import replace
from pathlib import Path

import pytest

from openvlharness.documents.table_query import answer_from_tables
from tests.support.tables import table_page


def read_cases():
    text = Path(__file__).with_name("table_questions.txt").read_text("utf-8")
    for block in text.strip().split("\n\n")[1:]:
        table, questions = block.split("\n---\n")
        heading, rows = table.split("\n", 1)
        kind, title = heading.split(": ")
        page = table_page(rows, kind, title)
        for line in questions.splitlines():
            question, expected = line.rsplit(" = ", 1)
            yield pytest.param(page, question, expected, id=question)


def outcome(question, page):
    answer = answer_from_tables(question, [page])
    if answer is None or answer.basis == "not_found":
        return answer.basis if answer else "None"
    return "?" * (answer.basis == "unchecked") + answer.text


@pytest.mark.parametrize(("page", "question", "expected"), list(read_cases()))
def test_question(page, question, expected):
    assert outcome(question, page) == expected


PRICES = "Item | Price\nBolt | $1.50\nNut | $0.25\nHook |\nLatch | $6.00"


def test_a_lookup_is_quoted_with_its_cell():
    page = table_page(PRICES)
    answer = answer_from_tables("What does a nut cost?", [page])
    assert (answer.text, answer.basis) == ("$0.25", "quoted")
    cell = page.tables[0].rows[1][1]
    assert [(source.box, source.quote) for source in answer.sources] == [(cell.box, "$0.25")]


def test_a_computation_is_measured_with_every_cell_that_it_used():
    answer = answer_from_tables("What is the total price?", [table_page(PRICES)])
    assert (answer.text, answer.basis) == ("$7.75", "measured")
    assert [source.quote for source in answer.sources] == ["$1.50", "$0.25", "$6.00"]
    assert "the sum of Bolt" in answer.explanation


def test_an_empty_cell_is_not_found_in_a_table_and_only_unread_in_a_chart():
    answer = answer_from_tables("What is the price of the hook?", [table_page(PRICES)])
    assert (answer.text, answer.basis) == ("", "not_found")
    assert answer.explanation == "The table's cell for 'Hook' under 'Price' is empty."
    assert outcome("What is the price of the hook?", table_page(PRICES, "bar")) == "None"


@pytest.mark.parametrize(
    ("cells", "total"),
    [
        (["1.234,50 €", "2.000 €", "0,50 €"], "3235.00 €"),
        (["1,200", "(200)", "—"], "1000"),
        (["1.2 million", "0.3 million", "2 million"], "3.5 million"),
        (["1.2 million", "300,000", "5"], "1500005"),
        (["$5", "€5", "$5"], "None"),
        (["12", "1Z", "14"], "None"),
        (["12", "13", "14", "Total | 93"], "None"),
    ],
    ids=[
        "decimal comma",
        "accounting",
        "one scale",
        "two scales",
        "currencies",
        "misread",
        "total",
    ],
)
def test_numbers_are_summed_as_printed_or_not_at_all(cells, total):
    rows = [cell if "|" in cell else f"Part {n} | {cell}" for n, cell in enumerate(cells)]
    page = table_page("\n".join(["Item | Amount", *rows]))
    assert outcome("What is the sum of the amounts?", page) == total


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("What is the value of North?", "about 67"),
        ("Which bar is the lowest?", "East"),
        ("Which bar is the highest?", "?North"),
        ("Is North greater than East?", "Yes"),
        ("Is North greater than South?", "?Yes"),
        ("What is North minus East?", "about 47"),
        ("What is North minus South?", "?about 0.5"),
    ],
)
def test_estimates_that_are_too_close_to_call_are_unchecked(question, expected):
    page = table_page("|\nNorth | ~67\nSouth | ~66.5\nEast | ~20", "bar")
    assert outcome(question, page) == expected
    assert answer_from_tables(question, [page]).basis != "quoted"


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("What is the sum of North and East?", "87"),
        ("What is the sum of all bars?", "?127"),
        ("Which is the highest?", "?North"),
        ("How many bars are there?", "?3"),
    ],
)
def test_an_incomplete_chart_measures_only_what_is_named(question, expected):
    page = table_page("|\nNorth | 67\nSouth | 40\nEast | 20", "bar", complete=False)
    assert outcome(question, page) == expected


@pytest.mark.parametrize(
    ("asked", "printed"),
    [("Ireland", "Iceland"), ("Nigeria", "Niger"), ("Austria", "Australia"), ("Zambia", "Gambia")],
)
def test_a_similar_name_is_another_name(asked, printed):
    page = table_page(f"Country | Score\n{printed} | 5\nPeru | 7")
    assert outcome(f"What is the score of {asked}?", page) == "None"


def test_of_several_tables_the_one_that_is_named_answers():
    first = table_page(PRICES, title="Table 1: Retail")
    second = table_page(PRICES.replace("0.25", "0.20"), title="Table 2: Wholesale")
    page = replace(first, tables=first.tables + second.tables)
    assert outcome("What is the price of the nut?", page) == "None"
    assert outcome("What is the wholesale price of the nut?", page) == "$0.20"
    assert outcome("In Table 1, what is the price of the nut?", page) == "$0.25"


def test_a_chart_in_a_longer_document_gives_no_unchecked_answer():
    page = table_page("|\nNorth | 67\nSouth | 40", "bar")
    assert answer_from_tables("What is the rainfall in the North?", [page], page_count=9) is None


def test_an_amount_is_no_rate():
    page = table_page("Item | Amount\nSaw | 65.00\nTax | 6.50\nTotal | 71.50")
    assert outcome("What is the tax?", page) == "6.50"
    assert outcome("What is the tax rate?", page) == "None"
    hourly = "Item | Qty | Rate | Amount\nWork | 3 | $20.00 | $60.00\nSubtotal | | | $60.00\n"
    page = table_page(f"{hourly}Sales tax | | | $6.00\nTotal | | | $66.00")
    assert outcome("What is the tax rate?", page) == "None"


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("Item | Amount\nSaw | 65.00\nTax | 10%", "10%"),
        ("Item | %\nDuty | 2\nTax | 10", "10"),
        ("Item | Rate\nDuty | 2\nTax | 10", "10"),
        ("Item | Off % | Amount\nSaw | 5 | 65.00\nTax | | 6.50", "None"),
    ],
)
def test_a_rate_is_a_percentage_or_is_called_one(rows, expected):
    assert outcome("What is the tax rate?", table_page(rows)) == expected


@pytest.mark.parametrize(
    "header",
    [
        "Item | Qty | Unit price | Amount",
        "Description | Units | Rate | Line total",
        "Item | Qty | Price | Cost",
    ],
)
@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("How much do the posters cost?", "$100.00"),
        ("How much were the flyers?", "$50.00"),
        ("How much did we pay for the posters?", "$100.00"),
        ("What is the total price of the posters?", "$100.00"),
        ("How much do the posters and flyers cost altogether?", "$150.00"),
        ("How much is one poster?", "$2.50"),
        ("How much do the posters cost each?", "$2.50"),
        ("How much did we pay per flyer?", "$0.10"),
        ("What do the posters cost per month?", "None"),
        ("What is the total cost of each item?", "None"),
        ("What is the price of the flyers?", "$0.10"),
        ("How many posters were billed?", "40"),
    ],
)
def test_a_line_items_cost_is_its_amount_or_its_unit_price(header, question, expected):
    page = table_page(f"{header}\nPosters | 40 | $2.50 | $100.00\nFlyers | 500 | $0.10 | $50.00")
    assert outcome(question, page) == expected


@pytest.mark.parametrize(
    ("header", "question"),
    [
        ("Item | Qty", "How much are the posters?"),
        ("Item | Qty | Amount", "How much does one poster cost?"),
        ("Item | Qty | Unit price", "How much did we pay for the posters?"),
    ],
)
def test_no_other_column_stands_in_for_a_cost(header, question):
    cells = " | 40 | $2.50" if header.count("|") == 2 else " | 40"
    assert outcome(question, table_page(f"{header}\nPosters{cells}\nFlyers{cells}")) == "None"


def test_the_captions_scale_is_part_of_an_amount():
    page = table_page(
        "Region | 2024\nNorth | 150\nSouth | 90", "table", "Sales in millions of dollars"
    )
    assert outcome("What were North's sales in 2024 in dollars?", page) == "150 million"
    answer = answer_from_tables("What were North's sales in 2024?", [page])
    assert (answer.text, answer.explanation.endswith("It is in millions.")) == ("150 million", True)


def test_a_scale_that_may_be_another_columns_is_only_explained():
    page = table_page(
        "Region | Sales | Shops\nNorth | 150 | 4\nSouth | 90 | 2", title="In millions"
    )
    answer = answer_from_tables("How many shops does North have?", [page])
    assert answer.text == "4"
    assert answer.explanation.endswith("Its caption gives amounts in millions.")


def test_the_last_balance_of_a_table_that_may_continue_is_not_the_closing_one():
    rows = "Date | Out | Balance\n1 May | 5.00 | 95.00\n2 May | 20.00 | 75.00"
    assert outcome("What is the closing balance?", table_page(rows)) == "75.00"
    assert outcome("What is the closing balance?", table_page(rows, complete=False)) == "None"


def test_a_year_does_not_get_the_captions_scale():
    rows = "Year | Sales\n2023 | 90\n2024 | 150"
    page = table_page(rows, "table", "Sales in millions of dollars")
    assert outcome("Which year had the highest sales in dollars?", page) == "2024"


def test_arithmetic_on_the_questions_own_numbers_is_declined():
    page = table_page("|\nNorth | 67\nSouth | 40", "bar")
    assert outcome("What is the difference between 12 and 30?", page) == "None"


def test_a_number_with_a_scale_is_compared_only_with_cells_that_surely_have_the_captions():
    rows = "Item | 2023 | 2024\nRevenue | $120 | $140\nEmployees | 450 | 480"
    page = table_page(rows, "table", "Results (in millions)")
    assert outcome("Was revenue in 2024 over 100 million?", page) == "Yes"
    assert outcome("Were employees in 2024 over 1 million?", page) == "None"
