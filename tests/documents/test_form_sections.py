"""A heading qualifies the labels under it, and starts a group of tick boxes."""

import pytest

from openvlharness.documents.extraction import WantedField, find_field
from openvlharness.documents.field_query import answer_from_fields
from openvlharness.documents.receipts import PrintedDocument
from tests.support.forms import DrawnForm


def drawn(*lines):
    """A form with one line a row. "|" starts the second column."""
    form = DrawnForm((800, 600))
    for row, line in enumerate(lines):
        for column, text in enumerate(line.split("|")):
            form.text(30 + 380 * column, 20 + 36 * row, text)
    return form


def ask(page, question):
    answer = answer_from_fields(question, [page])
    return answer and (answer.text, answer.basis)


@pytest.fixture(scope="module")
def enrolment():
    own = ["First name: Ines|Surname: Varga", "Phone: 555-0101"]
    other = ["Next of kin", "Name: Tibor Varga", "Phone: 555-0202", "Email: t@example.org"]
    return drawn("Course enrolment", *own, *other, "Relationship: Uncle").page()


@pytest.mark.parametrize(
    ("question", "value"),
    [
        ("What is the name?", "Ines Varga"),
        ("What is the full name?", "Ines Varga"),
        ("What is the first name?", "Ines"),
        ("What is the phone number?", "555-0101"),
        ("What is the next of kin's phone?", "555-0202"),
        ("Who is the next of kin?", "Tibor Varga"),
        ("What is the relationship?", "Uncle"),
    ],
)
def test_a_label_is_read_with_its_heading(enrolment, question, value):
    assert ask(enrolment, question) == (value, "quoted")


def test_one_persons_detail_is_not_quoted_as_anothers(enrolment):
    assert ask(enrolment, "What is the email?") == ("t@example.org", "unchecked")
    assert ask(enrolment, "What is the next of kin's surname?") != ("Varga", "quoted")
    document = PrintedDocument([enrolment])
    assert find_field(WantedField("name"), document).text == "Ines Varga"
    email = find_field(WantedField("email"), document)
    assert (email.basis, "Next of kin" in email.explanation) == ("unchecked", True)


def test_sections_may_stand_side_by_side():
    rows = ["Seller|Buyer", "Name: Ola Berg|Name: Kim Lund", "City: Bergen|City: Malmo"]
    page = drawn("Transfer of ownership", *rows).page()
    assert ask(page, "What is the buyer's city?") == ("Malmo", "quoted")
    assert ask(page, "Who is the seller?") == ("Ola Berg", "quoted")
    assert ask(page, "What is the city?")[1] == "unchecked"


def test_who_fills_in_a_section_is_not_whom_it_is_about():
    page = drawn("Job form", "To be completed by employer", "Name: Ann Lee", "City: Leeds").page()
    assert ask(page, "What is the employer's name?") != ("Ann Lee", "quoted")


def test_white_space_ends_a_section():
    form = drawn("Order slip", "Delivery", "City: Bergen")
    form.text(30, 400, "Date: 3 May 2024")
    assert ask(form.page(), "What is the delivery city?") == ("Bergen", "quoted")
    assert ask(form.page(), "What is the delivery date?") != ("3 May 2024", "quoted")


@pytest.fixture(scope="module")
def choices():
    form = DrawnForm()
    form.text(30, 20, "Room:")
    form.tick_box(160, 20, "Single", on=False)
    form.tick_box(270, 20, "Double", on=True)
    rows = {"Any pets? Yes": (False, True), "Breakfast: Yes": (True, False)}
    for row, (text, states) in enumerate(rows.items(), 1):
        form.text(30, 20 + 34 * row, text)
        form.text(235, 20 + 34 * row, "No")
        for x, on in zip((160, 270), states, strict=True):
            form.tick_box(x, 20 + 34 * row, "", on)
            form.regions.pop()
    form.tick_box(30, 122, "I accept the rules", on=True)
    return form.page()


def test_each_row_with_a_heading_is_a_group_of_its_own(choices):
    assert ask(choices, "Which room was chosen?") == ("Double", "measured")
    assert ask(choices, "Any pets?") == ("No", "quoted")
    assert ask(choices, "What is the breakfast?") == ("Yes", "quoted")


def test_the_text_shows_each_controls_state(choices):
    assert [line for line in choices.text.splitlines() if "|" not in line and line] == [
        "Room: ☐ Single ☒ Double",
        "Any pets? Yes ☐ No ☒",
        "Breakfast: Yes ☒ No ☐",
        "☒ I accept the rules",
    ]


def test_two_groups_may_share_a_row_and_printed_marks_are_kept():
    line = "Size: [x] Small [ ] Large Crust: [ ] Thin [x] Deep"
    page = drawn(line).page()
    assert ask(page, "Which size is ticked?") == ("Small", "measured")
    assert ask(page, "Which crust is ticked?") == ("Deep", "measured")
    assert page.text == line


@pytest.mark.parametrize(
    "heading", ["Section B: to be completed by your doctor", "Part II: Doctor"]
)
def test_a_numbered_heading_with_a_colon_starts_a_section(heading):
    page = drawn("Claim form", "Name: Ann Lee", heading, "Phone: 555-0303").page()
    assert ask(page, "What is the phone number?") == ("555-0303", "unchecked")
    assert ask(page, "What is the name?") == ("Ann Lee", "quoted")
