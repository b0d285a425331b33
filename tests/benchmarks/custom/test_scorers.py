"""Replies as models write them, read as a person would. The labels are model-written."""

import pytest

from openvlharness.benchmarks.benchmark import Attempt
from openvlharness.benchmarks.custom.scorers import create_scorer
from openvlharness.benchmarks.rows import Row

OPTIONS = {"A": "a red chair", "B": "a table", "C": "a lamp", "D": "a wooden bench"}


async def grade(answer, reply, question="What is it?", scorer="auto", tolerance=0, **cells):
    row = Row("1", {"question": question, "answer": answer, **cells})
    return await create_scorer(scorer, tolerance).grade(row, Attempt(reply), None)


@pytest.mark.parametrize(
    ("answer", "cells", "scorer"),
    [
        ("B", OPTIONS, "choice"),
        ("a lamp", OPTIONS, "choice"),
        (3, {}, "count"),
        ("three", {}, "count"),
        ("3.0", {}, "count"),
        ("$4.50", {}, "number"),
        ("12,5", {}, "number"),
        (True, {}, "yes_no"),
        ("No.", {}, "yes_no"),
        ("007", {}, "text"),
        ("12/03/2018", {}, "text"),
    ],
)
async def test_the_answer_chooses_the_scorer(answer, cells, scorer):
    assert (await grade(answer, "", **cells)).details == {"scorer": scorer}


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("Based on the shadow, the answer is (C).", "C"),
        ("D. A wooden bench", "D"),
        ("Answer: A. Wait, that is the mirror. Answer: **B**", "B"),
        ("I cannot tell.", None),
        ("A lamp stands there.", "C"),
        ("It is not A, so I choose `D`.", "D"),
        ("b", "B"),
        ("The ornament is a lamp.", "C"),
        ("A or B", None),
        ("<think>Maybe A.</think>\\boxed{C}", "C"),
    ],
)
async def test_choices(reply, letter):
    assert (await grade("A", reply, **OPTIONS)).read == letter


@pytest.mark.parametrize(
    ("reply", "count"),
    [
        ("There are three dogs and 2 cats.", "3"),
        ("In image 1, I see 2 cats and 4 dogs.", "4"),
        ("2 on the left and 3 on the right, so 5 in total.", "5"),
        ("There are no dogs.", "0"),
        ("1,200", "1200"),
        ("3 or 4", None),
        ('{"answer": 6}', "6"),
        ("I count 7. Actually, there are 8.", "8"),
    ],
)
async def test_counts(reply, count):
    assert (await grade(1, reply, "How many dogs are there?")).read == count


@pytest.mark.parametrize(
    ("question", "answer", "reply", "score"),
    [
        ("What is the total?", "9.00", "The total is RM 9.", 1),
        ("What is the total?", "1234.5", "1.234,50 €", 1),
        ("What is the total?", "9.00", "9.01", 0),
        ("How far is it?", "1.5 m", "about 150 cm", 1),
        ("How far is it?", "1.5 m", "1.5 km", 0),
        ("Is there a notice?", "yes", "Yes, there is a notice on the door.", 1),
        ("Is there a dog?", "no", "There is a cat, but no dog.", 1),
        ("Is there a dog?", "no", "I do not know.", 0),
        ("Is there a dog?", "yes", "**Yes**", 1),
        ("Which city?", "York", "It is New York.", 0),
        ("Which city?", "São Paulo", "This is sao paulo.", 1),
        ("Left or right?", "left", "It is on the right, not the left.", 0),
        ("Up or down?", "up", "The elephant is up.", 1),
        ("Up or down?", "up", "The elephant isn't up.", 0),
        ("Which colour?", "red", "red, green, blue", 0),
        ("What is the date?", "2018-03-12", "12 March 2018", 1),
        ("Which animal?", ["cat", "kitten"], "A kitten.", 1),
        ("Which animal?", "cat", "", 0),
        ("When?", "15:30", "3:30 pm", 1),
        ("When?", "3 PM", "It opens at 15:00.", 1),
        ("When?", "15:30", "3:30 am", 0),
        ("When?", "15:30", "It is not at 3:30 pm.", 0),
        ("When?", "15:30", "It isn't at 3:30 pm.", 0),
        ("When?", "15:30", "after 3:30 pm", 0),
    ],
)
async def test_numbers_yes_or_no_and_text(question, answer, reply, score):
    assert (await grade(answer, reply, question)).score == score


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (
            "Annual",
            ["Annual, I think", "No, Annual", "Annual, not Monthly", "Annual, per page 2"],
            ["Annual, No, Any injuries? Yes", "Annual, Yes"],
        ),
        (
            "red",
            ["Sure, red.", "red, mostly", "Red, like blood", "Red, dark red", "Color:\nred"],
            ["red, blue", "Red, blue.", "Red, Blue", "- red\n- blue", "blue; red"],
        ),
        ("red", ["Therefore, red.", "Overall, red.", "Red, yes."], ['["red", "blue"]']),
        ("dog", ["A dog, asleep.", "Dog, labrador", "assistant\ndog"], []),
        ("Approved", ["Approved? Yes"], ["Approved, No"]),
        ("paris", ["paris, france", "Paris, 1889", "Paris\n\nSource: page 2\nSure: High"], []),
        ("Leeds", ["Leeds, West Yorkshire, England"], ["Leeds, York, Hull"]),
        ("Tuesday", ["Tuesday, March 4, 2025"], []),
        ("Jane Smith", ["Jane Smith, chief executive"], []),
        ("cat", ["A cat, sleeping.", "A cat, a tabby.", "A cat, specifically a tabby."], []),
    ],
)
async def test_a_list_of_values_is_wrong_but_a_remark_or_an_address_is_not(answer, right, wrong):
    scores = {reply: (await grade(answer, reply)).score for reply in right + wrong}
    assert scores == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


async def test_tolerance_is_relative_to_the_gold_answer():
    scores = [(await grade("10.0 m", reply, tolerance=0.05)).score for reply in ("10.5", "10.6")]
    assert scores == [1, 0]


async def test_a_named_scorer_rejects_a_gold_answer_of_another_type():
    with pytest.raises(ValueError, match="'count' finds no count in the answer 'many'"):
        await grade("many", "3", scorer="count")


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (
            "17",
            ["17 cans", "about 17", "seventeen"],
            ["over 17", "≤17", "17 or more", "17k", "-17"],
        ),
        ("17", ["No, there are 17."], ["no more than 17", "not 17", "17 thousand", "17-20", "17+"]),
        ("4000000", ["4 million", "$4M", "4,000,000", "40 lakh"], ["4", "4 billion"]),
        ("2.5 billion", ["2,500,000,000", "2.5bn", "2500 million"], ["2.5", "2.5 million"]),
        ("£9.99", ["9.99", "GBP 9.99", "9.99 pounds", "999p"], ["$9.99", "9.99 EUR", "9.99 kg"]),
        ("$9.99", ["USD 9.99", "9.99 dollars"], ["9.99 NOK", "¥9.99", "9.99 cents", "-$9.99"]),
        ("9.99 CAD", ["C$9.99", "$9.99"], ["US$9.99", "below $9.99"]),
        (
            "100°C",
            ["212°F", "100 degrees", "100 Celsius", "373.15 K"],
            ["100°F", "100 K", "-100°C"],
        ),
        ("(310.00)", ["-310", "310.00-", "310.00 CR", "($310)", "minus 310"], ["310.00"]),
        ("310.00-", ["−310.00"], ["310", "Total - 310.00"]),
        (
            "12%",
            ["12 percent", "0.12", "12"],
            ["-12%", "over 12%", "12 kg", "12 percentage points"],
        ),
        ("60 km/h", ["60 kph", "60 kilometres per hour"], ["60 mph", "60 km"]),
        ("30 m²", ["30 square metres", "30 m2", "30 sq m"], ["30 m", "30 sq ft"]),
        ("5 lb", ["5 pounds", "80 oz"], ["5 kg", "5 oz"]),
        ("1.5 l", ["1500 ml"], ["1.5 gallons"]),
        ("2 GB", ["2000 MB", "2 gigabytes"], ["2 MB"]),
        ("1,23,456", ["123456"], ["123"]),
        (">50", ["more than 50", "over 50"], ["50", "under 50"]),
        ("17 cans", ["There are 17 cans."], ["Fewer than 17 cans", "17+ cans", "-17 cans"]),
        ("4K", ["4K", "It is 4K."], ["4"]),
        ("5A", ["It is 5A."], ["5", "5C"]),
        ("007", ["007"], ["7"]),
        ("3-1", ["3-1"], ["3"]),
        ("89014103211118510720", ["89014103211118510720"], ["89014103211118510721"]),
        ("2021-08-27", ["27 Aug 2021", "8/27/21"], ["before 27 August 2021", "27 August 1921"]),
        ("03/04/2021", ["3/4/21", "3 April 2021"], ["04/03/2021"]),
    ],
)
async def test_signs_bounds_scales_and_units_count(answer, right, wrong):
    scores = {reply: (await grade(answer, reply)).score for reply in right + wrong}
    assert scores == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


@pytest.mark.parametrize(
    ("question", "answer", "reply", "score"),
    [
        ("How many seats?", "200", "209", 1),
        ("How many seats?", "200", "211", 0),
        ("How many seats?", "200", "more than 199", 0),
        ("How many seats?", "2000", "2050", 1),
        ("How many seats were there in the year 1990?", "2000", "2050", 1),
        ("When was it built?", "1987", "1988", 0),
        ("In what year did it fall?", "476", "480", 0),
        ("What does the plaque say?", "1987", "1990", 0),
        ("What does the plaque say?", "1987", "1987", 1),
    ],
)
async def test_a_tolerance_applies_to_whole_numbers_but_not_years(question, answer, reply, score):
    for scorer in ("auto", "count", "number"):
        assert (await grade(answer, reply, question, scorer, tolerance=0.05)).score == score


@pytest.mark.parametrize(
    ("question", "answer", "reply", "score"),
    [
        ("What is the revenue in millions?", "12", "$12 million", 1),
        ("How long is it in cm?", "12", "0.12 m", 1),
        ("How long is it in cm?", "12", "12 inches", 0),
    ],
)
async def test_the_question_gives_a_bare_answer_its_unit(question, answer, reply, score):
    assert (await grade(answer, reply, question)).score == score
