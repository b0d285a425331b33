"""Answering questions from fields and controls, and claiming no more than the page shows."""

from dataclasses import replace

import pytest

from openvlharness.documents.field_query import (
    answer_from_fields,
    belongs_to_another_field,
    field_labels,
)
from openvlharness.documents.layout import build_page
from openvlharness.documents.snapping import best_line, snap_to_print
from tests.support.forms import DrawnForm, account_form
from tests.support.receipts import printed


@pytest.fixture(scope="module")
def web():
    return account_form().page()


@pytest.fixture(scope="module")
def fax():
    form = DrawnForm()
    lines = ["TO: K. Sparrow", "FROM: R. Richardson", "DATE: May 27, 1982", "# Pages: 3"]
    lines += ["Dept. charged: Sales", "Late fee: $25.00", "VAT: 33.40", "Smoker: No"]
    for row, line in enumerate([*lines, "Work phone: 555-0142", "Code: A1", "Code: B2"]):
        form.text(30, 20 + 40 * row, line)
    return form.page()


def ask(page, question, cosines=None, complete=True):
    similarities = dict.fromkeys(field_labels([page]), 0.1) | (cosines or {})
    answer = answer_from_fields(question, [page], similarities, complete=complete)
    return answer and (answer.text, answer.basis)


@pytest.mark.parametrize(
    ("question", "value"),
    [
        ('What is filled in for "FROM" on this form?', "R. Richardson"),
        ("What value does the form give under the heading 'Late fee'?", "$25.00"),
        ("who sent it", "R. Richardson"),
        ("Name the sender.", "R. Richardson"),
        ("Who is this addressed to?", "K. Sparrow"),
        ("When was it sent?", "May 27, 1982"),
        ("Could you tell me the date, please?", "May 27, 1982"),
        ("How many pages are there?", "3"),
        ("Which department is charged?", "Sales"),
        ("how much is the late fee", "$25.00"),
        ("work telephone number", "555-0142"),
    ],
)
def test_a_label_is_found_in_any_wording(fax, question, value):
    assert ask(fax, question) == (value, "quoted")


def test_the_source_is_the_value_with_its_label(web):
    (source,) = answer_from_fields("What's the zip code?", [web]).sources
    assert (source.file, source.quote) == ("form.png", "Postal code 9X21")
    assert source.box[:2] == (348, 160)


@pytest.mark.parametrize(
    "question",
    [
        "What is the home phone?",
        "What is the pet fee?",
        "What is the delivery date?",
        "What is the VAT number?",
        "What is the late fee without VAT?",
        "What is the late fee in 2019?",
        'What is filled in for "Fax number"?',
    ],
)
def test_a_similar_label_does_not_stand_in_for_a_missing_one(fax, question):
    assert ask(fax, question) in (None, ("", "not_found"))


@pytest.mark.parametrize(
    "question", ["What is the code?", "What is the usual late fee?", 'Why is "Late fee" waived?']
)
def test_a_repeated_label_or_an_unchecked_word_is_not_quoted(fax, question):
    assert ask(fax, question)[1] == "unchecked"


def test_an_embedding_allows_a_loose_match_but_cannot_swap_known_labels(fax, web):
    assert ask(fax, "What is the penalty?") is None
    assert ask(fax, "What is the penalty?", {"late fee": 0.5}) == ("$25.00", "unchecked")
    assert ask(web, "What is the middle name?", {"last name": 0.9}) != ("Okafor", "unchecked")
    assert ask(web, "Where was she born?", {"date of birth": 0.9}) is None


def test_an_empty_field_is_not_found_and_points_at_its_label(web):
    answer = answer_from_fields("What is the phone number?", [web])
    assert (answer.text, answer.basis, answer.sources[0].quote) == ("", "not_found", "Phone")


def test_a_missing_label_is_not_found_only_if_everything_was_read(web):
    question = "What is the fax number?"
    assert ask(web, question) == ("", "not_found")
    assert ask(web, question, complete=False) is None
    assert ask(replace(web, unreadable=((0, 0, 90, 20),)), question) != ("", "not_found")


@pytest.mark.parametrize("question", ["What is the title?", "What colour is the background?"])
def test_what_needs_no_label_is_not_called_missing(web, question):
    assert ask(web, question) is None


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Are SMS notifications enabled?", ("No", "measured")),
        ("Is the email notifications box ticked?", ("Yes", "measured")),
        ("Are SMS alerts turned off?", ("Yes", "measured")),
        ("Are SMS notifications on or off?", ("Off", "measured")),
        ("sms notifications", ("No", "measured")),
        ("plan", ("Premium", "quoted")),
        ("Which plan did they choose?", ("Premium", "measured")),
        ("Is the plan Team?", ("No", "measured")),
        ("Is the phone number filled in?", ("No", "measured")),
        ("Is there a phone field?", ("Yes", "quoted")),
        ("Which fields are empty?", ("Phone, Mobile", "unchecked")),
        ("Is Bluetooth enabled?", ("", "not_found")),
        ("Are notifications enabled?", None),
        ("Are SMS and email notifications enabled?", None),
        ("Do they share data?", None),
    ],
)
def test_questions_about_controls(web, question, expected):
    assert ask(web, question) == expected


def test_a_printed_no_answers_a_yes_or_no_question(fax):
    assert ask(fax, "Is he a smoker?") == ("No", "quoted")


def test_a_button_is_located_by_its_text(web):
    text, basis = ask(web, "Where is the Save changes button? Give its pixel coordinates.")
    assert (text[:8], basis) == ("[28, 450", "measured")


@pytest.mark.parametrize(
    ("reply", "printed"),
    [("R. Richardsen", "R. Richardson"), ("The late fee is 25.00", "$25.00"), ("John Smith", None)],
)
def test_a_reply_is_snapped_to_the_print_or_refused(fax, reply, printed):
    snapped = snap_to_print(reply, "What is the late fee?", fax.regions)
    assert (snapped and snapped.text) == printed


def test_the_best_line_has_the_rare_words_of_the_question(fax):
    assert best_line("Which department pays?", fax.regions).text == "Dept. charged: Sales"
    assert best_line("Who is the pilot?", fax.regions) is None


def test_a_snapped_reply_is_refused_if_it_is_another_fields_value(fax):
    page = build_page(fax.image, fax.regions)
    value = snap_to_print("555-0142", "", page.regions)
    assert belongs_to_another_field(value, "What is the home phone?", page)
    assert not belongs_to_another_field(value, "How can I reach them?", page)


@pytest.mark.parametrize("header", ["Item|Qty|Rate|Amount\n", ""], ids=["table", "till"])
@pytest.mark.parametrize("quantity", ["40", "40 pcs"])
@pytest.mark.parametrize("question", ["How much do the posters cost?", "How much are the posters?"])
def test_a_line_items_quantity_is_not_its_cost(header, quantity, question):
    rows = f"Posters|{quantity}|2.50|100.00\nFlyers|500|0.10|50.00\nBanner|1|80.00|80.00"
    assert ask(printed(header + rows).pages[0], question, complete=False) is None


def test_the_same_noun_with_another_modifier_is_another_field(fax):
    assert ask(fax, "What is the pet fee?", {"late fee": 0.65}, complete=False) is None
    assert ask(fax, "What is the overdue fee?", {"late fee": 0.8}) == ("$25.00", "unchecked")


def invoice(*last):
    rows = ["Item|Qty|Rate|Amount", "Logo|1|$60.00|$60.00", "Flyer|2|$20.00|$40.00"]
    return printed("\n".join(["Kite Design", *rows, "Subtotal|$100.00", *last])).pages[0]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["GST (7.5%)|$7.50"], ("7.5%", "quoted")),
        (["Discount 10%|$10.00", "Sales tax @ 8%|$7.20"], ("8%", "quoted")),
        (["19% MwSt|$19.00"], ("19%", "quoted")),
        (["VAT 5%|$3.00", "VAT 20%|$8.00"], ("5%, 20%", "unchecked")),
        (["Sales tax|$8.00"], ("", "not_found")),
        (["Sales tax|$8.00", "Orders over $500 get 3% off."], None),
    ],
)
def test_a_rate_is_a_percentage_and_never_the_amount(lines, expected):
    assert ask(invoice(*lines, "Total|$108.00"), "What is the tax rate?") == expected


def test_another_taxs_rate_is_not_quoted():
    page = invoice("VAT|$20.00", "Withholding tax 5%|-$5.00", "Total|$115.00")
    assert ask(page, "What is the VAT rate?") == ("5%", "unchecked")


def test_an_amount_that_may_be_called_a_rate_is_not_missing():
    page = invoice("Shipping|$15.00", "Total|$115.00")
    assert ask(page, "What is the shipping rate?") == ("$15.00", "unchecked")


def test_a_rate_that_has_its_own_label_may_be_money():
    assert ask(invoice("Hourly rate: $45.00"), "What is the hourly rate?") == ("$45.00", "quoted")


def test_a_word_in_a_sentence_or_a_table_heading_is_not_called_missing():
    head = "Holder: A. Lind\nBranch: Oslo\nAccount no: 4411\n"
    table = "Day|Payee|Out|Balance\n1 May|Rent|500.00|700.00\n2 May|Gym|20.00|680.00\n"
    (page,) = printed(head + table + "An overdraft bears interest of 9% a year.").pages
    assert ask(page, "What is the interest rate?") is None
    assert ask(page, "What is the closing balance?") != ("", "not_found")
    assert ask(page, "What is the fax number?") == ("", "not_found")
