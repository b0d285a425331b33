"""Parsing numbers, amounts and dates. The expected values are model-written."""

from datetime import date, time
from decimal import Decimal

import pytest

from openvlharness.base.dates import extract_date, extract_time, infer_date_order, parse_date
from openvlharness.base.numeric_answer import extract_number
from openvlharness.base.quantities import find_quantities, parse_quantity

TOTAL = "What is the total?"


def parse_cases(table):
    """Each line is a value, or "none", and then the replies that give it, separated by " | "."""
    lines = (line.strip().split(" | ") for line in table.strip().splitlines())
    return [(reply.replace("\\n", "\n"), first) for first, *replies in lines for reply in replies]


@pytest.mark.parametrize(
    ("reply", "number"),
    parse_cases(r"""
    -72.35 | -$72.35 | $-72.35 | $ -72.35 | −72.35 | − 72.35 | –72.35 | 72.35- | 72,35- € | 72,35 €-
    -72.35 | (72.35) | ($72.35) | $(72.35) | $ (72.35) | (72,35) € | (EUR 72.35) | Total: (72.35)
    -72.35 | minus 72.35 | negative $72.35 | 72.35 CR | £72.35CR | -RM72.35 | RM -72.35 | -₹72.35
    -72.35 | -NOK 72.35 | -₿72.35 | -Rs. 72.35 | -R$ 72,35 | CHF-72.35 | -US$72.35 | -kr 72,35
    -72.35 | The total is ($72.35). | The total is 72.35-. | TOTAL (72.35) | Total: - 72.35
    -72.35 | **-$72.35** | The total is -72.35 dollars | minus seventy-two point three five
    72.35 | Total - 72.35 | The total—72.35—is due | it is (72.35) | 72.35 DR
    72.35 | +72.35 | Total:- 72.35
    72.35 | The total ($72.35) is due today. | I paid for the lunch ($72.35). | 72.35 - paid by card
    72.35 | The total on 9 June is 72.35 | On June 9, 2023 at 14:05 the total was $72.35 | ７２.３５
    72.35 | 3 items cost $72.35 | The total for 3 items is 72.35 | $72.35, including $6.10 tax
    72.35 | Subtotal 66.25\nTax 6.10\nTotal 72.35 | Not 70, but 72.35 | 72 dollars and 35 cents
    72.35 | Invoice INV-2041 comes to 72.35 | In 2019 it was 72.35 | about 72.35 | 72.35 ± 0.5
    72.35 | The total is 72.35 for 3 items. | 66.25 + 6.10 = 72.35 | The total is 72.35 on page 2
    72.35 | It adds up to 72.35 | The total is $72.35 plus tax | The 2019 total is 72.35
    72.35 | The total is $72.35 (subtotal $66.25, tax $6.10)
    72.35 | The total is $72.35 and the total tax is $6.10.
    72.35 | The answer is (72.35) | 72€35 | 72 euros 35 | 72 and 35 cents | 72.35 (paid 80.00)
    72.35 | 20% VAT is included in the 72.35
    -72.35 | -KSh 72.35 | -S/ 72.35 | 72.35 below zero | Answer: (72.35)
    -1200000 | (1.2) million | ($1.2 million) | -Rp 1.200.000 | -1.2M
    45000 | Rp 45.000
    none | -Nfk 72.35
    7654.5 | 7 654,50 € | 7'654.50 | 7’654.50 | 7.654,50 | 7,654.50 | 7654,5 | 7 654.50 | 7.6545e3
    1234567 | 12,34,567 | 1.234.567 | 1 234 567 | ₹12,34,567/- | CHF 1'234'567.–
    2400000 | $2.4 million | 2.4M | $2.4m | €2,4 Mio | 24 lakh | 2400k | 2.4 × 10^6 | 240万
    2400000 | two million four hundred thousand | 2 million 400 thousand | 2.4m USD
    3500000000 | $3.5bn | 3.5 billion | $3.5B | three and a half billion | ₹350 Cr | 350 crore
    0.75 | $.75 | 3/4 | ¾ | three quarters | 75 cents | 75p | 0,750
    1.5 | 1 1/2 | 1½ | one and a half | 1 h 30 min | 1.5 kg | 1.5%
    25 | Twenty-five. | No.25 | #25 | 25 m | 25 m² | 25°C (77°F)
    106 | One hundred and six
    24 | Two dozen
    89014103211118510720123456789012 | 89014103211118510720123456789012
    none | Fewer than 60 | more than $60 | at least 60 | 60+ | 60 or more | <60 | ≥ 60 | up to 60
    none | under $60.10 | over 60 | no more than 60 | almost 60 | not 60
    none | It isn't $60.10 | 60 at most
    none | 60 or 70 | 60-70 | $60–$70 | between 60 and 70 | 60 to 70 million | 60 - 70 | 60 70 80
    none | There is no total. | I cannot read the total, but there are 3 items. | someone | 1.2.2020
    none | The subtotal is 40. The tax is 5. | 12 March | 14:05 | A4 | 1.234 €
    none | 1,2,3 | twelve fifty
    none | a few hundred | The total is not visible on page 2. | 5'10" | - $60.10
    """),
)
def test_extracts_the_amount_from_a_reply(reply, number):
    assert extract_number(reply, TOTAL) == (None if number == "none" else Decimal(number))


@pytest.mark.parametrize(
    ("question", "reply", "number"),
    [
        ("How many cups?", "Three cups and 2 spoons", 3),
        ("How many cups?", "There are no cups", 0),
        ("How many cups?", "None.", 0),
        ("How many cups?", "I see no cups, only 2 plates.", 0),
        ("How many cups?", "There is no way to tell.", None),
        ("How many cups?", "(12)", 12),
        ("How many cups?", "- 3 cups", 3),
        ("How many cups?", "4\n\nTwo are red, and one is chipped.", 4),
        ("How many cups?", "There are 3 cups and more plates.", 3),
        ("How many cups?", "3 cups and more.", None),
        ("How many cups?", "3 or more cups", None),
        ("How many cups?", "4 k-cups", 4),
        ("How many are there?", "There are 3 cups under the 2 shelves.", 3),
        ("How many bottles?", "There are three 2-liter bottles.", 3),
        ("How many bills?", "There are 3 100-dollar bills.", 3),
        ("How many rugs is the cat under?", "The cat is under 2 rugs.", 2),
        ("How many rugs is the cat under?", "Under 2.", None),
        ("How many came?", "In 2020 over 50 people came.", None),
        ("What was the revenue?", "Revenue went up to $35.", 35),
        ("What is the change?", "It increased by 12% over 5 years.", 12),
        ("Which year was best?", "FY2019", 2019),
        ("How many animals?", "There are 3 dogs sitting on 2 benches.", 3),
        ("How many animals?", "I see 3 dogs. Two are brown.", 3),
        ("How many fruits?", "3 apples and 2 pears", None),
        ("How many are over 18?", "Of those over 18, there are 5.", 5),
        ("How many items?", "The $45.10 covers 6.", 6),
        ("How far is it in metres?", "250 cm", 2.5),
        ("How far is it in metres?", "250 kg", None),
        ("What is the weight kg?", "500 g", 0.5),
        ("What is the revenue, in millions?", "$2.5 billion", 2500),
        ("What is the temperature in °C?", "212 degrees Fahrenheit", 100),
        ("What is the temperature?", "-4 degrees", -4),
        ("What year was it issued?", "On 12 March 2019.", 2019),
        ("What year was it issued?", "It was issued in 2019.", 2019),
        ("Which page is it on?", "It is on page 7.", 7),
        ("Which floor?", "The 3rd floor", 3),
        ("What is the weight limit?", "Up to 30 kg", 30),
        ("What is the tax?", "The total is $72.35, and the tax is $6.10.", 6.1),
        ("What is the total?", "The total tax is $6.10, and the total is $72.35.", 72.35),
    ],
)
def test_the_question_chooses_the_number_and_its_unit(question, reply, number):
    stated = extract_number(reply, question)
    assert (None if stated is None else float(stated)) == pytest.approx(number)


def test_quantity_has_span_unit_and_scale():
    text = "Loss: under -€1.5 million, or 40 km/h"
    loss, speed = find_quantities(text)
    assert (text[loss.start : loss.end], loss.value, loss.relation) == (
        "under -€1.5 million",
        -1_500_000,
        "<",
    )
    assert (loss.unit.codes, loss.exact, str(speed)) == ({"EUR"}, None, "40 km/h")
    assert parse_quantity("40 or so cats") is None


@pytest.mark.parametrize(
    ("text", "day"),
    parse_cases("""
    2021-08-27 | 27/08/2021 | 08/27/21 | 27.8.2021 | 2021/8/27 | 27-Aug-21 | 27AUG2021 | 20210827
    2021-08-27 | August 27th, 2021 | Friday, the 27th of August 2021
    2021-08-27 | 27. August 2021 | 2021年8月27日
    2021-08-27 | 27 août 2021 | 27 de agosto de 2021 | Date: 27/08/2021 14:05 | 2021-08-27T14:05:00
    2021-05-05 | 05/05/2021
    none | 31/02/24 | 03/04/2021 | 27/08/201 | August 2021 | 27 August | before 27 August 2021
    none | 27/08/2021 or 28/08/2021 | 26-27 August 2021 | 1.2.3 | 12 apples 2021
    """),
)
def test_extracts_the_date_from_a_reply(text, day):
    printed = extract_date(text)
    assert (printed and printed.resolve()) == (None if day == "none" else date.fromisoformat(day))


@pytest.mark.parametrize(
    ("hints", "day"),
    [
        (["as DD/MM/YYYY"], date(2021, 4, 3)),
        (["Due 04/30/2021", "2021-01-02"], date(2021, 3, 4)),
        (["30/04/2021", "04/30/2021"], None),
    ],
)
def test_date_order_is_inferred_only_from_hints(hints, day):
    assert parse_date("03/04/2021").resolve(infer_date_order(hints)) == day


def test_times_of_day():
    texts = ["at 2:05 pm", "12 am", "23:59:01", "25:00", "9:00 to 17:00"]
    assert list(map(extract_time, texts)) == [time(14, 5), time(0), time(23, 59, 1), None, None]
