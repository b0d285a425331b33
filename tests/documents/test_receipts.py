import pytest

from openvlharness.documents.extraction import WantedField, find_field
from openvlharness.documents.line_items import find_list
from openvlharness.documents.receipts import answer_from_receipt
from tests.support.receipts import RECEIPTS, printed

EXPECTED = {
    "us_diner": {
        "merchant": "Joe's Diner",
        "date": "11/23/24",
        "total": "$44.89",
        "tax": "2.89",
        "tip": "7.00",
        "address": "412 W Main St, Austin, TX 78701",
        "vat number": None,
    },
    "us_store": {"store": "BIG VALLEY FOODS", "total": "5.56", "phone": "(555) 201-3344"},
    "uk": {"total": "£4.55", "currency": "GBP", "vat number": "GB 123 4567 89", "tax": None},
    "german": {"shop": "Bäckerei Sonnenschein GmbH", "date": "05.03.2024", "total": "6,30"},
    "french": {
        "vendor": "Atelier Moreau SARL",
        "invoice date": "12 février 2024",
        "due date": "13 mars 2024",
        "invoice number": "F-2024-118",
        "total": "2 160,00 €",
        "net amount": "1 800,00 €",
    },
    "part_paid": {
        "date": "Jan 8, 2025",
        "total": "$650.00",
        "amount due": "$450.00",
        "customer": "Maple School District",
    },
    "rounded": {"merchant": "KEDAI SERI MAJU SDN BHD", "total": "24.90", "currency": None},
}
ITEM = [WantedField("name"), WantedField("qty", "integer"), WantedField("amount", "money")]


def texts(found):
    return [[cell.text for cell in row.values()] for row in found.rows]


@pytest.mark.parametrize("name", EXPECTED)
def test_the_usual_fields_of_receipts_and_invoices(name):
    document = printed(RECEIPTS[name])
    found = {field: find_field(WantedField(field), document) for field in EXPECTED[name]}
    assert {field: answer and answer.text for field, answer in found.items()} == EXPECTED[name]
    assert {answer.basis for answer in found.values() if answer} == {"quoted"}


@pytest.mark.parametrize(
    ("old", "new", "field", "doubt"),
    [
        ("TOTAL|24.90", "TOTAL|84.90", "total", "24.9"),
        ("25/12/2018 8", "25122018 8", "date", "It is read as 25122018"),
        ("25/12/2018", "25/12/2078", "date", "Its year is unlikely"),
    ],
)
def test_a_misread_value_is_in_doubt(old, new, field, doubt):
    answer = find_field(WantedField(field), printed(RECEIPTS["rounded"].replace(old, new)))
    assert answer.basis == "unchecked"
    assert doubt in answer.explanation


def test_a_description_that_asks_for_more_is_not_passed_over():
    document = printed(RECEIPTS["us_diner"])
    assert find_field(WantedField("total", "money", "Total before tax"), document).text == "35.00"
    plain = find_field(WantedField("total", "money", "The final amount, including tax"), document)
    narrow = find_field(WantedField("total", "money", "What it cost without the tip"), document)
    assert (plain.basis, narrow.basis) == ("quoted", "unchecked")


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("What is the total?", "$44.89"),
        ("How much did I pay?", "$44.89"),
        ("Which restaurant is this from?", "Joe's Diner"),
        ("When was this receipt issued?", "11/23/24"),
        ("How much tax did I pay?", "2.89"),
        ("How did I pay?", "VISA"),
        ("What is the total without the gift card?", None),
        ("Is the total over $40?", None),
    ],
)
def test_plain_questions(question, expected):
    answer = answer_from_receipt(question, printed(RECEIPTS["us_diner"]).pages)
    assert (answer and answer.text) == expected


def test_a_page_without_a_total_is_no_receipt():
    pages = printed("Maple School\nDear parents,\nThe trip is on 12 May 2025.").pages
    assert answer_from_receipt("Which shop is this from?", pages) is None


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("us_diner", [["Cheeseburger", "2", "25.00"], ["Gift card", "1", "10.00"]]),
        ("us_store", [["BANANAS", "1.24"], ["COLGATE TOTAL", "4.97"], ["COUPON", "1.00-"]]),
        ("french", [["Table en chêne", "1", "1 200,00 €"], ["Chaise", "4", "600,00 €"]]),
        ("rounded", [["PAINT BRUSH", "2", "24.92"]]),
    ],
)
def test_line_items(name, expected):
    found = find_list("items", ITEM, printed(RECEIPTS[name]))
    assert (texts(found), found.summary.basis) == (expected, "quoted")


def test_items_that_do_not_add_up_are_in_doubt():
    found = find_list("items", ITEM, printed(RECEIPTS["uk"].replace("Hovis Loaf|£1.40", "")))
    assert found.summary.explanation == "They add up to 3.15, not £4.55"
    assert {cell.basis for row in found.rows for cell in row.values()} == {"unchecked"}


@pytest.mark.parametrize("step", [1, -1], ids=["above", "below"])
def test_an_items_name_may_be_above_or_below_its_figures(step):
    items = [("Wash Powder", "2x 0000027817|15.50"), ("Dish Soap", "1x 0000031122|4.20")]
    lines = [line for item in items for line in item[::step]]
    text = "\n".join(["Corner Mart", "Tel: 555 0142", *lines, "Total|19.70"])
    found = find_list("items", ITEM, printed(text))
    assert texts(found) == [["Wash Powder", "2", "15.50"], ["Dish Soap", "1", "4.20"]]
    assert found.summary.basis == "quoted"


def test_any_table_gives_rows_across_pages_and_keeps_empty_cells():
    heading = "Date|Details|Paid out|Paid in\n"
    first = "03 Mar|Rent|900.00|\n05 Mar|Transfer||250.00\n06 Mar|Grocer|31.20|"
    second = "09 Mar|Salary||1,800.00\n11 Mar|Gym|40.00|\n12 Mar|Books|18.00|"
    columns = [WantedField("details"), WantedField("paid in", "money")]
    found = find_list("transactions", columns, printed(heading + first, heading + second))
    assert texts(found)[:4] == [
        ["Rent"],
        ["Transfer", "250.00"],
        ["Grocer"],
        ["Salary", "1,800.00"],
    ]
    assert len(found.rows) == 6


@pytest.mark.parametrize(
    "text",
    [
        "Cafe\nTea|3.00\nTotal|3.00\nCash|5.00\nChange|2.00\nShop\nPen|8.00\nTotal|8.00\nVisa|8.00",
        "Tea|3.00|Pen|8.00\nTotal|3.00|Ink|1.00\nCash|3.00|Total|9.00\nThanks|Visa|9.00",
        "Tea|3.00\nSubtotal|3.00\nTax|0.30\nTotal|3.30\nPen|8.00\nSubtotal|8.00\nTax|0.80\nTotal|8.80",
    ],
)
def test_one_total_of_two_receipts_on_a_page_is_not_the_total(text):
    found = answer_from_receipt("What is the total?", printed(text).pages)
    assert (found.basis, "several receipts" in found.explanation) == ("unchecked", True)


INVOICE = "Alder Ltd\nChairs|120.00\nSubtotal|120.00\nTax|12.00\nTotal|$132.00\n"


@pytest.mark.parametrize(
    ("text", "question", "expected"),
    [
        (INVOICE, "What is the balance due?", ("$132.00", "quoted")),
        (INVOICE + "Amount paid|$132.00", "What is the balance due?", ("0.00", "unchecked")),
        (INVOICE + "Payment received|$32.00", "How much do I owe?", ("100.00", "unchecked")),
        (INVOICE + "PAID IN FULL", "How much is due?", ("$132.00", "unchecked")),
        (INVOICE + "Amount paid|$132.00", "How much did I pay?", ("$132.00", "quoted")),
        (INVOICE + "Cash|150.00\nChange|18.00", "How much did I pay?", ("$132.00", "quoted")),
        (
            INVOICE + "Tip|8.00\nAmount charged|$140.00",
            "How much did I pay?",
            ("$140.00", "quoted"),
        ),
        (INVOICE + "Tip|8.00", "How much did we spend?", ("140.00", "unchecked")),
        (
            INVOICE + "Deposit paid|$32.00\nBalance due|$100.00",
            "How much did I pay?",
            ("$32.00", "unchecked"),
        ),
        ("CREDIT NOTE\n" + INVOICE, "What is the total?", ("$132.00", "unchecked")),
        (INVOICE + "No refund without a receipt", "What is the total?", ("$132.00", "quoted")),
    ],
)
def test_what_is_due_or_was_paid_is_not_always_the_total(text, question, expected):
    found = answer_from_receipt(question, printed(text).pages)
    assert (found.text, found.basis) == expected


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        ("Sold To|From\nOak Dental|Kite LLC", ("Oak Dental", "quoted")),
        ("Bill to:|Ship to:\nOak Dental|Oak Depot", ("Oak Dental", "quoted")),
        ("Customer:|Oak Dental\nDate:|3 May 2024", ("Oak Dental", "quoted")),
        ("Bill to|Kite LLC\nOak Dental|4 Elm St", ("Kite LLC", "unchecked")),
    ],
)
def test_the_heading_of_the_next_block_is_not_the_customer(head, expected):
    document = printed(f"INVOICE\n{head}\nLogo|$90.00\nTotal|$90.00")
    answer = answer_from_receipt("Who is the customer?", document.pages)
    assert (answer.text, answer.basis) == expected


@pytest.mark.parametrize(
    ("foot", "expected"),
    [
        ("Deposit paid|$30.00\nBalance due|$60.00", ("No", "measured")),
        ("Payment received|$90.00\nBalance due|$0.00", ("Yes", "measured")),
        ("PAID", ("Yes", "measured")),
        ("Status: unpaid", ("No", "measured")),
        ("Amount due|$90.00\nPAID IN FULL", ("Yes", "unchecked")),
        ("Amount due|$90.00\nCash|$100.00\nChange|$10.00", ("Yes", "unchecked")),
        ("DATE|PAID|METHOD\n3 May|-|-", ("", "unchecked")),
        ("Amount due|$90.00\nPaid by Visa ending 4421", ("Yes", "unchecked")),
        ("Amount due|$90.00\nThis invoice was paid in full by card.", ("Yes", "unchecked")),
        ("Amount due|$90.00\nIt is ours until it has been paid in full.", ("No", "measured")),
        ("Amount due|$90.00\nDate: 8 Jan 2025|PAID", ("Yes", "unchecked")),
        ("Amount due|$90.00\nPaid 9 Jan 2025", ("Yes", "unchecked")),
        ("Amount due|$90.00\nPayment received with thanks on 9 Jan 2025", ("Yes", "unchecked")),
        ("Payment received|$30.00\nBalance due|$60.00", ("No", "measured")),
        ("Amount due|$90.00\nYour previous invoice has been paid.", ("No", "measured")),
        ("Amount due|$90.00\nDATE|PAID|METHOD", ("No", "measured")),
        ("Amount due|$90.00\nPayment received after 5 pm counts a day later.", ("No", "measured")),
        ("Amount due|$90.00\nPaid by direct deposit", ("Yes", "unchecked")),
        ("Status: PAID|Method: Direct deposit", ("Yes", "measured")),
        ("Amount due|$90.00\nFreight:|PAID", ("No", "measured")),
        ("Amount due|$90.00\nPAID|-", ("No", "measured")),
        ("Amount due|$90.00\nPayment received|None", ("No", "measured")),
        ("Deposit|PAID", ("", "unchecked")),
        ("Deposit status|PAID", ("", "unchecked")),
        ("Previous invoice|PAID", ("", "unchecked")),
        ("Office use\nPaid\nInitials", ("", "unchecked")),
        ("Paid\n$0.00", ("", "unchecked")),
        ("To be paid in full by Friday.", ("", "unchecked")),
    ],
)
def test_paid_is_decided_by_the_balance_or_a_mark(foot, expected):
    document = printed(f"Kite LLC\nLogo|$90.00\nTotal|$90.00\n{foot}")
    answer = find_field(WantedField("is paid", "bool"), document)
    assert (answer.text, answer.basis) == expected
