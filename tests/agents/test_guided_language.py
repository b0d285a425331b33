"""Follow-ups, typos and other languages under the guided strategy."""

import pytest

from openvlharness.agents.guided.follow_up import resolve_follow_up
from openvlharness.agents.guided.language import correct_wording, is_english

HORSES = "How many horses are there?"


@pytest.mark.parametrize(
    ("earlier", "question", "whole"),
    [
        ([HORSES], "And people?", "How many people are there?"),
        ([HORSES, "Describe the image."], "And people?", "How many people are there?"),
        ([HORSES], "Which one is bigger?", "Which horse is bigger?"),
        ([HORSES], "How many of them are brown?", "How many horses are brown?"),
        ([HORSES], "and on the left?", "How many horses are on the left?"),
        ([HORSES], "And in this one?", HORSES),
        (["How many red cars?", "And blue ones?"], "What about buses?", "How many blue buses?"),
        (["How many people wear hats?"], "And women?", "How many women wear hats?"),
        (["Is anyone wearing a hat?"], "And a helmet?", "Is anyone wearing a helmet?"),
        (["How many men in hats?"], "Are they sitting?", "Are the men in hats sitting?"),
        (["Is there a dog?"], "What colour is it?", "What colour is the dog?"),
        (["How many cups at 9 seconds?"], "And at 0:02?", "How many cups at 0:02?"),
        (["How many cups at 9 seconds?"], "And forks?", "How many forks at 9 seconds?"),
        (["What is the title on page 3?"], "and page 4?", "What is the title on page 4?"),
        (["What is the title on page 3?"], "And the date?", "What is the date on page 3?"),
        (["How much is the deposit?"], "When is it due?", "When is the deposit due?"),
        (["What was the revenue in 2019?"], "And in 2020?", "What was the revenue in 2020?"),
        (["What is the value for Central?"], "And North?", "What is the value for North?"),
        (["What is the total?"], "And the VAT?", "What is the VAT?"),
        (["Who is the customer?"], "And the total?", "What is the total?"),
        (["What is the tax?"], "And in percent?", "What is the tax in percent?"),
        (
            ["What is the total?", "And the tax?", "What is the total?"],
            "Which is larger?",
            "Which of the files has the larger total?",
        ),
    ],
)
def test_a_follow_up_is_made_whole(earlier, question, whole):
    assert resolve_follow_up(earlier, question) == whole


@pytest.mark.parametrize(
    ("earlier", "question"),
    [
        ([], "And people?"),
        (["And in percent?"], "Which is larger?"),
        ([HORSES], "And why is that?"),
        ([HORSES], "Is it raining?"),
        ([HORSES], "Where are the men, and what are they doing?"),
        ([HORSES], "Which is bigger, the dog or the cat?"),
        (["How many TV stands are there?"], "And sofas?"),
    ],
)
def test_other_questions_are_left_alone(earlier, question):
    assert resolve_follow_up(earlier, question) == question


def test_a_pronoun_points_at_the_new_photo():
    assert resolve_follow_up([HORSES], "What are they?", has_media=True) == "What are they?"


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        ("how mnay brids r there", "how many birds are there"),
        ("is their a umbrela", "is there a umbrella"),
        ("How many cois?", "How many coins?"),
        ("What colour is the burrata?", None),
        ("What is the value of r in Peple's law?", None),
        ('Is "teh" in dgo.png?', None),
    ],
)
def test_slips_are_corrected_but_not_names_or_rare_words(typed, read):
    assert correct_wording(typed) == (read or typed)


def test_a_documents_words_are_not_taken_for_slips():
    assert correct_wording("waht is a cario?", objects=False) == "what is a cario?"
    assert correct_wording("Which dgos?", objects=False) == "Which dgos?"
    assert correct_wording("What is the headcount?", objects=False) == "What is the headcount?"
    assert correct_wording("What is the headcount?") == "how many people are there?"


@pytest.mark.parametrize(
    ("question", "english"),
    [
        ("Gibt es einen Hund im Bild?", False),
        ("Hay un perro?", False),
        ("Is er een hond?", False),
        ("图片里有几只鸟？", False),
        ("Сколько птиц?", False),
        ("What does 出口 mean?", True),
        ("Who is la Gioconda de Leonardo?", True),
        ("Ebitda margin 2019", True),
        ("peple count", True),
        ("", True),
    ],
)
def test_language_detection(question, english):
    assert is_english(question) is english
