"""gpqa, hotpotqa and math: reading their answers, and their tools."""

import pytest

from openvlharness.base.errors import ToolError, UnavailableError
from openvlharness.benchmarks.text.competition_math import BoxedAnswerFormat, is_equivalent
from openvlharness.benchmarks.text.gpqa import LetterFormat
from openvlharness.benchmarks.text.hotpotqa import ShortAnswerFormat, normalize_answer, token_f1
from openvlharness.benchmarks.text.tools import calculate
from tests.support.http import Http, serve_http
from tests.support.web import Wiki

ARTICLES = {
    "Mozart": "Wolfgang A. Mozart was a composer. He was born in Salzburg. He died in Vienna.",
    "Salzburg": "Salzburg is a city. " + "It is old. " * 900,
}


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("Answer: A\nOn second thought, **Answer:** (c)", "C"),
        ("Answer: B\nBut this answer depends on the sign.", "B"),
        ("The answer is B", "B"),
        ("\\boxed{\\text{D}}", "D"),
        ("I take option (C), not A.", "C"),
        ("Working.\nD. gauss", "D"),
        ("<think>Answer: A</think>No idea.", None),
        ("The answer is a photon.", None),
        ("Answer: B\nTERMINATE", "B"),
    ],
)
def test_a_letter_is_read(reply, letter):
    assert LetterFormat().read(reply) == letter


async def test_options_are_shuffled_as_published(build_question):
    published = "What is the SI unit of magnetic flux?\n\nA) weber\nB) henry\nC) tesla\nD) gauss"
    assert (await build_question("gpqa")).text == published
    assert (await build_question("gpqa", shuffle_seed=1)).text != published


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("The answer is Paris.", "Paris"),
        ("Answer: Rome\n**Answer:**\n**Paris**\nTERMINATE", "Paris"),
        ("Two hops.\n\nyes\n", "yes"),
        ("Answer: Isle of Man", "Isle of Man"),
        (" \nTERMINATE", None),
    ],
)
def test_a_short_answer_is_read(reply, answer):
    assert ShortAnswerFormat().read(reply) == answer


def test_short_answers_are_compared_officially():
    assert normalize_answer("The  U.S. Café!") == "us café"
    assert token_f1("new york city", "new york") == pytest.approx(0.8)
    assert token_f1("yes it is", "yes") == 0


async def test_hotpotqa_hides_its_paragraphs(build_question):
    assert "Salzburg" not in (await build_question("hotpotqa")).text


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        ("\\dfrac12", "\\frac{1}{2}", True),
        ("0.5", "1/2", True),
        ("x = \\sqrt3", "\\sqrt{3}", True),
        ("\\left( 30^\\circ, .25 \\right)", "(30,0.25)", True),
        ("5\\text{ cm}", "5", True),
        ("0.25", "\\frac{1}{4}", False),
        ("-1/2", "-\\frac{1}{2}", False),
        ("\\sqrt", "\\sqrt ", False),
    ],
)
def test_latex_is_compared_officially(a, b, same):
    assert is_equivalent(a, b) == is_equivalent(b, a) == same


def test_the_last_box_counts_and_must_be_closed():
    assert BoxedAnswerFormat().read("\\boxed{1} then \\boxed{\\frac{1}{2}}.") == "\\frac{1}{2}"
    assert BoxedAnswerFormat().read("\\boxed{1} then \\boxed{\\frac{1}{2}") is None


@pytest.mark.parametrize(
    ("expression", "value"),
    [("2^10 - 7 // 2", 1021), ("-sqrt(16) * cos(pi)", 4), ("math.log(math.e ** 2)", 2)],
)
def test_the_calculator_calculates(expression, value):
    assert calculate(expression) == pytest.approx(value)


@pytest.mark.parametrize(
    ("expression", "why"),
    [
        ("9 ** 9 ** 9", "too large"),
        ("pow(10, 10 ** 9)", "too large"),
        ("1e308 * 10", "too large"),
        ("1 / 0", "no value"),
        ("sqrt(-1)", "no value"),
        ("print(1)", "no function print"),
        ("(1).__class__", "not arithmetic"),
        ("'a' * 10", "not arithmetic"),
        ("2 pi", "write every"),
        ("-" * 1500 + "1", "nested too deeply|not an arithmetic"),
    ],
    ids=lambda text: text[:20],
)
def test_the_calculator_does_nothing_else(expression, why):
    with pytest.raises(ToolError, match=why):
        calculate(expression)


async def test_wikipedia_is_searched_and_read(open_workspace, runtime):
    with serve_http(Wiki(ARTICLES)) as url:
        async with open_workspace("hotpotqa", wikipedia_url=url) as (_, use):
            assert runtime.run(use("wikipedia_search", query="Mozart born")) == (
                "- Mozart: Wolfgang A. Mozart was a composer. He was born in Salzburg."
            )
            assert "No article matches" in runtime.run(use("wikipedia_search", query="Haydn"))
            assert (
                runtime.run(use("wikipedia_page", title="Salzburg")) == ARTICLES["Salzburg"][:4000]
            )


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (Http(200, {"query": {"pages": [{"title": "X", "missing": True}]}}), ToolError),
        (Http(503), UnavailableError),
    ],
)
async def test_a_missing_article_is_no_outage(open_workspace, runtime, reply, error):
    with serve_http(lambda _: reply) as url:
        async with open_workspace("hotpotqa", wikipedia_url=url) as (_, use):
            with pytest.raises(error):
                runtime.run(use("wikipedia_page", title="X"))
