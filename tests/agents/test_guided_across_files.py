"""Sums and comparisons of one field over several files."""

import pytest

from openvlharness.agents.guided.across_files import AcrossFilesQuery
from tests.support.documents import write_pdf
from tests.support.providers import call_reply

pytestmark = pytest.mark.weights

TINY = {"calls_tools": False, "routing": "embeddings", "evidence_with_image": False, "brief": True}
TOTAL = "What is the total of these receipts?"


def receipt(shop, day, subtotal, tax, total=None, sign="$"):
    amounts = {"Subtotal": subtotal, "Tax": tax, "Total": total or subtotal + tax}
    lines = [f"{label} {sign}{amount:,.2f}" for label, amount in amounts.items()]
    return "\n".join([f"# {shop}", f"Date: {day}", *lines])


CAFE = receipt("Alder Cafe", "14 May 2024", 10, 0.8)
BOOKS = receipt("Birch Books", "2 June 2024", 1200, 0.5)
TOOLS = receipt("Cedar Tools", "30 April 2024", 30, 2.45)
RECEIPTS = {"cafe": [CAFE], "books": [BOOKS], "tools": [TOOLS]}


@pytest.fixture
def server(provider):
    return provider("a guess")


@pytest.fixture
def ask(server, agent_for, tmp_path):
    agent = agent_for(server, entry={"profile": TINY}, tools=["ocr"])

    def ask_folder(question, files=RECEIPTS, **options):
        for name, pages in files.items():
            write_pdf(folder / f"{name}.pdf", pages)
        return agent.ask(folder, question, **options)

    (folder := tmp_path / "files").mkdir()
    return ask_folder


MEASURED = {
    TOTAL: "$1243.75",
    "What's the sum of the totals?": "$1243.75",
    "How much did I spend in total?": "$1243.75",
    "Please add up all three receipts.": "$1243.75",
    "What is the total tax across the receipts?": "$3.75",
    "How much tax did we pay altogether?": "$3.75",
    "What is the total of these receipts before tax?": "$1240.00",
    "How much was the tax in total?": "$3.75",
    "How much was spent in total?": "$1243.75",
    "What is the average total?": "$414.58",
    "What is the lowest total?": "$10.80",
    "Which receipt has the highest total?": "books.pdf",
    "Which of these receipts has the most tax?": "tools.pdf",
    "Which receipt is the cheapest?": "cafe.pdf",
    "Which receipt is the oldest?": "tools.pdf",
    "Which receipt is the most recent?": "books.pdf",
    "What is the total of cafe.pdf and tools.pdf?": "$43.25",
    "Which has the higher total, cafe.pdf or tools.pdf?": "tools.pdf",
    "What is the difference between the totals of cafe.pdf and tools.pdf?": "$21.65",
}


@pytest.mark.parametrize(("question", "text"), MEASURED.items(), ids=[*MEASURED])
def test_code_combines_checked_values(ask, server, question, text):
    answer = ask(question)
    assert (answer.text, answer.basis, server.requests) == (text, "measured", [])


def test_a_credit_note_is_subtracted_and_needs_a_check(ask):
    credit = receipt("Credit Note", "3 June 2024", 10, 0.8)
    answer = ask(TOTAL, {"books": [BOOKS], "credit": [credit]})
    assert (answer.text, answer.basis) == ("$1189.70", "unchecked")
    assert "minus $10.80 (credit.pdf)" in answer.explanation
    assert answer.sources[0].file.endswith("credit.pdf")


def test_each_file_is_a_source_and_the_winner_comes_first(ask):
    quotes = [source.quote for source in ask("Which receipt has the lowest total?").sources]
    assert quotes == ["Total $10.80", "Total $1,200.50", "Total $32.45"]
    assert ask(TOTAL, output=float).value == 1243.75


def test_a_tie_names_every_winner(ask):
    files = RECEIPTS | {"deli": [receipt("Dune Deli", "15 May 2024", 10, 0.8)]}
    assert ask("Which receipt is the cheapest?", files).text == "cafe.pdf and deli.pdf"


def test_any_label_can_be_added_up_if_it_is_the_same_everywhere(ask):
    question = "What is the total deposit across these forms?"
    files = {"a": ["Tenant: Ana\nDeposit: $900"], "b": ["Tenant: Bo\nDeposit: $1,250"]}
    assert (ask(question, files).text, ask(question, files).basis) == ("$2150", "measured")
    for other in ("Deposit (weekly): $50", "Deposit: $50 a week", "Deposit: $1.250"):
        assert ask(question, files | {"b": [f"Tenant: Bo\n{other}"]}).basis == "unchecked"


@pytest.mark.parametrize(
    ("pages", "reason"),
    [
        ([receipt("Dune Deli", "1 May 2024", 10, 1, total=17)], "in other.pdf: The subtotal"),
        ([receipt("Dune Deli", "1 May 2024", 10, 1, sign="£")], "different currencies"),
        ([receipt("Dune Deli", "1 May 2024", 10, 1, sign="")], "no currency is printed in other"),
        (["Dear Ana, thank you for your letter."], "none was found in other.pdf"),
        ([receipt("Dune Deli", "1 May 2024", n, 1) for n in (5, 7)], "on several pages"),
        ([CAFE], "the same text"),
    ],
)
def test_a_doubt_about_one_file_leaves_the_result_unchecked(ask, pages, reason):
    answer = ask(TOTAL, RECEIPTS | {"other": pages})
    assert answer.basis == "unchecked"
    assert reason in answer.explanation


def invoice(shop, *items):
    lines = [f"{name} {count} ${price:.2f} ${count * price:.2f}" for name, count, price in items]
    total = sum(count * price for _, count, price in items)
    return ["\n".join([f"# {shop}", *lines, f"Subtotal ${total:.2f}", f"Total ${total:.2f}"])]


INVOICES = {
    "desks": invoice("Alder Desks", ("Desk lamp", 2, 35), ("Desk lamp", 1, 45), ("Setup", 1, 30)),
    "glass": invoice("Birch Glass", ("Window cleaning", 2, 60), ("Setup", 3, 5)),
}


@pytest.mark.parametrize(
    "question", ["How much was setup in total?", "What did the setup cost across these invoices?"]
)
def test_a_line_item_is_added_up_over_the_files(ask, question):
    answer = ask(question, INVOICES)
    assert (answer.text, answer.basis, len(answer.sources)) == ("$45.00", "measured", 2)


@pytest.mark.parametrize(
    ("items", "text", "reason"),
    [
        ([("Router", 1, 200)], "$45.00", "none was found in other.pdf"),
        ([("Router setup", 1, 20)], "$65.00", "It is from the line Router setup"),
        ([("Setup", 1, 20), ("Setup", 1, 2)], "$67.00", "Setup ($20.00) and Setup ($2.00)"),
    ],
)
def test_a_line_item_that_is_absent_or_ambiguous_needs_a_check(ask, items, text, reason):
    answer = ask("How much was setup in total?", INVOICES | {"other": invoice("Cedar", *items)})
    assert (answer.text, answer.basis) == (text, "unchecked")
    assert reason in answer.explanation


def test_spending_on_something_may_cover_items_with_other_names(ask):
    answer = ask("How much did we spend on setup in total?", INVOICES)
    assert (answer.text, answer.basis) == ("$45.00", "unchecked")
    assert "only lines that say 'setup'" in answer.explanation


@pytest.mark.parametrize("question", ["How much were the lamps?", "What did I pay for desk lamps?"])
def test_an_item_on_several_lines_of_one_file_is_added_up(ask, server, question):
    answer = ask(question, {"desks": INVOICES["desks"]})
    assert (answer.text, answer.basis, server.requests) == ("115.00", "unchecked", [])
    assert len(answer.sources) == 2


@pytest.mark.parametrize(
    ("question", "text", "reason"),
    [
        (
            "What did the printer cost?",
            "Not found in the text",
            "Delivery, and the total is $70.00",
        ),
        ("How much was shipping?", "$30.00", "this is from Delivery"),
        ("How much were the wires?", "$40.00", "this is from Cables"),
    ],
)
def test_an_item_that_no_line_names_gets_no_other_items_price(ask, server, question, text, reason):
    answer = ask(question, {"one": invoice("Alder", ("Cables", 2, 20), ("Delivery", 1, 30))})
    assert (answer.text, answer.basis, server.requests) == (text, "unchecked", [])
    assert reason in answer.explanation


def test_one_files_items_are_not_given_as_all_that_was_bought(ask):
    assert ask("What did we buy?", {"glass": INVOICES["glass"]}).basis == "quoted"
    assert ask("What did we buy?", INVOICES).basis == "unchecked"


def test_a_cancelled_line_is_not_quoted(ask):
    till = "# Alder\nWine $8.99\nVoid wine -$8.99\nBread $1.40\nTotal $1.40"
    answer = ask("How much was the wine?", {"till": [till]})
    assert (answer.text, answer.basis, len(answer.sources)) == ("0", "unchecked", 2)


def test_files_that_were_added_one_by_one_are_compared(server, agent_for, tmp_path):
    chat = agent_for(server, entry={"profile": TINY}, tools=["ocr"]).chat()
    for name in ("books", "cafe"):
        chat.ask(write_pdf(tmp_path / f"{name}.pdf", RECEIPTS[name]), "What is the total?")
    questions = "Which is larger?", "What is the total of both receipts?"
    answers = [(answer.text, answer.basis) for answer in map(chat.ask, questions)]
    assert answers == [("books.pdf", "measured"), ("$1211.30", "measured")]


@pytest.mark.parametrize(("paid", "text"), [(20, "No"), (50, "Yes")])
def test_whether_an_invoice_is_paid_follows_from_its_balance(ask, paid, text):
    page = f"# Invoice\nTotal $50.00\nAmount paid ${paid}.00\nBalance due ${50 - paid}.00"
    answer = ask("Has this invoice been paid?", {"one": [page]})
    assert (answer.text, answer.basis) == (text, "measured")


def test_an_invoice_that_does_not_say_is_not_guessed_to_be_paid(ask, server):
    answer = ask("Is it paid?", {"glass": INVOICES["glass"]})
    assert (answer.text, server.requests) == ("Not found in the text", [])


def test_part_of_the_input_gives_no_measured_result(ask, tmp_path):
    files = RECEIPTS | {"cafe": [CAFE, BOOKS]}
    assert "only some of its pages" in ask(TOTAL, files, pages="1").explanation
    (tmp_path / "files" / "taxi.docx").write_text("Total $9.00")
    answer = ask(TOTAL)
    assert (answer.basis, "skipped" in answer.explanation) == ("unchecked", True)


def test_invoices_among_receipts_may_be_meant_alone(ask):
    files = RECEIPTS | {"books": [f"# Invoice\n{BOOKS}"]}
    assert ask("What is the total of the invoices?", files).basis == "unchecked"
    assert ask(TOTAL, files).basis == "measured"


def test_a_date_that_reads_two_ways_is_not_compared(ask):
    files = RECEIPTS | {"deli": [receipt("Dune Deli", "03/07/2024", 5, 1)]}
    assert ask("Which receipt is the oldest?", files).basis == "unchecked"


def test_another_sentence_may_change_the_question(ask):
    assert ask(f"Leave out the cafe. {TOTAL}").basis == "unchecked"


@pytest.mark.parametrize(
    "question",
    [
        "What is the total?",
        "What is the total of each receipt?",
        "What is the total of these four receipts?",
        "What is the total of both receipts?",
        "What is the total of the first two receipts?",
        "What is the total of the May receipts?",
        "What is the total of these receipts in euros?",
        "What is the total of these receipts without the cafe?",
        "What is the total of these receipts, plus 10%?",
        "What is the total number of receipts?",
        "What is the total cash on these receipts?",
        "How much did I spend on coffee in May?",
        "What is the sum of the prices?",
        "What is the difference between the totals?",
        "Which receipt has the second highest total?",
        "Which receipt has the most expensive item?",
        "Which is the cheapest?",
    ],
)
def test_a_question_with_anything_more_is_declined(question):
    assert AcrossFilesQuery.parse(question, 3) is None


@pytest.mark.parametrize(("given", "basis"), [("43.25", "measured"), ("42.25", "unchecked")])
def test_a_capable_models_sum_is_checked(provider, agent_for, tmp_path, given, basis):
    reads = [call_reply("OCR_Tool", image_id=f"input_image_{n}") for n in (1, 2)]
    agent = agent_for(provider(*reads, f"<answer>{given}</answer>"), tools=["ocr"])
    files = [write_pdf(tmp_path / f"{n}.pdf", [text]) for n, text in enumerate((CAFE, TOOLS))]
    assert agent.ask(files, TOTAL).basis == basis


@pytest.mark.parametrize(
    ("other", "basis"),
    [
        (receipt("Dune Deli\nErie, PA 16507", "1 May 2024", 10, 1), "measured"),
        (receipt("Dune Deli\nToronto, ON M5V 2T6", "1 May 2024", 10, 1), "unchecked"),
        (receipt("Dune Deli\nPerth WA 6000", "1 May 2024", 10, 1), "unchecked"),
        (receipt("Dune\nCanada\nBill to:\nErie, PA 16507", "1 May 2024", 10, 1), "unchecked"),
        (receipt("Dune Deli", "1 May 2024", 10, 1) + " CAD", "unchecked"),
        (receipt("Dune Deli", "1 May 2024", 10, 1, sign="AUD $"), "unchecked"),
    ],
)
def test_dollars_of_different_countries_are_not_added(ask, other, basis):
    cafe = receipt("Alder Cafe\nAustin, TX 78701", "14 May 2024", 10, 0.8)
    answer = ask(TOTAL, {"cafe": [cafe], "other": [other]})
    assert answer.basis == basis
    assert ("different currencies" in answer.explanation) == (basis == "unchecked")


def test_a_sum_keeps_the_symbol_if_only_one_file_has_its_code(ask):
    cafe, deli = (receipt(name, "1 May 2024", 10, 1) for name in ("Alder Cafe", "Dune Deli"))
    assert ask(TOTAL, {"cafe": [cafe], "deli": [f"{deli} USD"]}).text == "$22.00"
