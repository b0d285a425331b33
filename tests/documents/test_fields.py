"""Pairing labels with values, and reading controls, in each kind of layout."""

import pytest

from openvlharness.documents.fields import find_fields
from openvlharness.media.detections import TextRegion
from tests.support.forms import DrawnForm, account_form


def fields(form):
    return {f.label.text: f.value and f.value.text for f in form.page().fields}


def controls(form):
    return [(box.label.text, box.checked, box.group) for box in form.page().checkboxes]


def test_input_boxes_hold_their_own_value_and_a_placeholder_is_none():
    assert fields(account_form()) == {
        "Last name": "Okafor",
        "Email": "a@example.org",
        "Phone": None,
        "Postal code": "9X21",
        "Mobile": None,
        "Date of birth": "12.08.1991",
        "Plan": "Premium",
    }


def test_a_blank_is_empty_only_if_it_has_no_ink():
    form = DrawnForm()
    form.blank(30, 30, "Home phone:")
    form.blank(400, 30, "Work phone:", "555-0142")
    form.blank(30, 70, "Employer:")
    form.scribble(140, 70)
    assert fields(form) == {"Home phone": None, "Work phone": "555-0142"}


def test_a_scribble_that_ocr_read_as_strokes_is_no_value():
    form = DrawnForm()
    form.blank(30, 30, "Employer:", "^/\\/|/I /")
    assert fields(form) == {}


def test_one_line_may_hold_several_fields():
    form = DrawnForm()
    form.text(30, 30, "Area: 5 Region: 17 Start time: 10:30")
    assert fields(form) == {"Area": "5", "Region": "17", "Start time": "10:30"}


def test_a_value_continues_on_further_lines_until_the_next_label():
    form = DrawnForm()
    form.text(30, 30, "Address:")
    form.text(130, 30, "14 Harbour Road")
    form.text(130, 50, "Leeds")
    form.text(30, 70, "Date:")
    form.text(130, 70, "3 May 2024")
    assert fields(form) == {"Address": "14 Harbour Road Leeds", "Date": "3 May 2024"}


@pytest.mark.parametrize("cell_width", [None, 200])
def test_small_labels_take_the_value_below_and_not_their_neighbour(cell_width):
    form = DrawnForm()
    rows = [{"Make": "Toyota", "Trim": "Hilux"}, {"Driver": "Ann Becker", "Garage": "Central"}]
    for row, entries in enumerate(rows):
        for column, (label, value) in enumerate(entries.items()):
            form.caption(30 + 200 * column, 30 + 46 * row, label, value, cell_width)
    assert fields(form) == rows[0] | rows[1]


def test_an_empty_cell_of_a_grid_is_empty():
    form = DrawnForm()
    for column, entry in enumerate([("Insurer", ""), ("Witness", "Ann"), ("Driver", "Tomas")]):
        form.caption(30 + 200 * column, 30, *entry, cell_width=200)
    assert fields(form) == {"Insurer": None, "Witness": "Ann", "Driver": "Tomas"}


def test_a_label_under_a_line_takes_what_is_written_on_the_line():
    form = DrawnForm()
    for x, label, value in ((30, "Referring physician", "Dr. Novak"), (330, "Signed", "9 May")):
        form.text(x + 6, 30, value, size=18)
        form.draw.line((x, 53, x + 240, 53), "black")
        form.text(x, 55, label, size=11)
    assert fields(form) == {"Referring physician": "Dr. Novak", "Signed": "9 May"}


def test_aligned_rows_are_fields_however_wide_the_gap():
    form = DrawnForm()
    rows = {"Keyboard": "English", "Ringtone": "Old bell", "Firmware": "17.4.1"}
    for row, (label, value) in enumerate(rows.items()):
        form.text(30, 30 + 40 * row, label)
        form.text(600, 30 + 40 * row, value)
    assert fields(form) == rows


def test_two_headings_side_by_side_each_take_the_lines_below():
    form = DrawnForm()
    for x, lines in ((30, ("Bill to", "Fabrikam Ltd")), (330, ("Ship to", "North Depot"))):
        for row, line in enumerate(lines):
            form.text(x, 30 + 20 * row, line)
    assert fields(form) == {"Bill to": "Fabrikam Ltd", "Ship to": "North Depot"}


def test_tick_boxes_and_radio_buttons_have_states_and_groups():
    assert controls(account_form()) == [
        ("Email notifications", True, ""),
        ("SMS notifications", False, ""),
        ("Do not share my data", True, ""),
        ("Free", False, "Plan"),
        ("Team", False, "Plan"),
        ("Premium", True, "Plan"),
    ]


def test_tick_boxes_after_radio_buttons_are_not_in_their_group():
    form = DrawnForm()
    form.text(30, 30, "Delivery method")
    form.radio(30, 60, "Standard", on=False)
    form.radio(30, 90, "Express", on=True)
    form.tick_box(30, 130, "Gift wrap", on=True)
    assert fields(form) == {"Delivery method": "Express"}


def test_toggles_are_read_on_a_dark_theme():
    form = DrawnForm(paper="#1c1c1e", ink="#eee")
    form.toggle(30, 30, "Bluetooth", on=False)
    form.toggle(30, 80, "Wi-Fi", on=True)
    assert controls(form) == [("Bluetooth", False, ""), ("Wi-Fi", True, "")]


def test_typed_boxes_are_controls_but_bullets_are_not():
    form = DrawnForm()
    form.text(30, 30, "Size: [ ] Small [x] Large")
    form.text(30, 90, "- First point", read_as="● First point")
    form.text(30, 120, "- Second point", read_as="● Second point")
    assert controls(form) == [("Small", False, "Size"), ("Large", True, "Size")]


@pytest.mark.parametrize("size", [24, 32, 48])
def test_round_letters_and_brackets_in_text_are_no_controls(size):
    form = DrawnForm((1400, 500))
    lines = "REPORT TO OUR OWNERS", "Board Of Orthotists, OTR", "call verify () or f (y) to go on"
    for row, line in enumerate(lines):
        form.text(30, 30 + 3 * size * row, line, size)
    assert controls(form) == []


def test_hollow_bullets_are_no_radio_buttons():
    form = DrawnForm()
    for y, line in ((30, "Draw a chart"), (90, "Present it")):
        form.draw.ellipse((30, y + 9, 44, y + 23), outline="black")
        form.text(60, y, line, 24)
    assert controls(form) == []


def test_radio_buttons_that_were_read_as_letters_are_found():
    form = DrawnForm()
    for y, label in ((30, "Other"), (60, "None")):
        form.radio(30, y, label, on=False)
        form.regions[-1] = TextRegion(f"O{label}", (28, *form.regions[-1].box[1:]), 0.9)
    assert [checked for _, checked, _ in controls(form)] == [False, False]


@pytest.mark.parametrize("text", ["", ":", "___", "?", "Name:", "a: b: c:", "(", "[x]"])
@pytest.mark.parametrize("box", [(0, 0, 0, 0), (-20, -5, 40, 9), (790, 495, 900, 520)])
def test_odd_regions_give_no_values_from_outside_themselves(text, box):
    form = DrawnForm()
    form.regions = [TextRegion(text, box, 0.9)]
    for found in (form.page().fields, find_fields(form.regions, None)):
        assert all(field.value is None or field.value.text in text for field in found)
