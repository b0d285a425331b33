"""Each limit of the code strategy forces an answer and reports its termination reason."""

import pytest

from openvlharness.context import QuestionBudget
from tests.support.code_agent import cell_reply, last_feedback, needs_confinement, submit_reply
from tests.support.http import Http
from tests.support.images import draw_squares
from tests.support.providers import request_images, text_of

pytestmark = needs_confinement
PHOTO = draw_squares((200, 100), red=[(10, 10, 50, 50)])
MEASURE = cell_reply(
    "print('width', 20 + 20)\nshow(InputImages[0].crop((0, 0, 60, 60)))", "Measure it"
)


def repeat_until_forced_answer(step, reply=r"So \boxed{40}"):
    return lambda body: reply if "Answer the question now" in text_of(body) else step


def test_the_forced_answer_has_the_evidence(provider, code_agent_for):
    server = provider(repeat_until_forced_answer(MEASURE))
    answer = code_agent_for(server, max_steps=2).ask(PHOTO, "How wide?")
    assert (answer.status, answer.text, answer.termination_reason) == (
        "answered",
        "40",
        "max_steps",
    )
    assert [note.kind for note in answer.degradations] == ["limit"]
    assert "This is your last step" in last_feedback(server.requests[1])
    assert "Step 2: Measure it\nwidth 40" in text_of(server.requests[2])
    assert [picture.size for picture in request_images(server.requests[2])][:2] == [
        (200, 100),
        (60, 60),
    ]


def test_only_malformed_replies_in_a_row_are_failures(provider, code_agent_for):
    server = provider("no", cell_reply("1 / 0"), "no", cell_reply("1 / 0"), "no", "no", "Forty.")
    answer = code_agent_for(server, max_failures=2).ask(PHOTO, "?")
    assert (answer.text, answer.termination_reason) == ("Forty.", "max_failures")


def test_tool_calls_are_counted_as_made_and_capped_within_a_cell(provider, code_agent_for):
    loop = (
        "for n in range(9):\n    tools.SAM3.is_object_exist(InputImages, 'red')\n    print('n', n)"
    )
    server = provider(
        cell_reply("# tools.SAM3.is_object_exist()\nx = 1"),
        repeat_until_forced_answer(cell_reply(loop)),
    )
    answer = code_agent_for(server, max_tool_calls=3).ask(PHOTO, "?")
    assert (answer.text, answer.termination_reason) == ("40", "max_tool_calls")
    assert "Tool calls: 0 of 3" in last_feedback(server.requests[1])
    assert "n 2\n(then it failed" in text_of(server.requests[2])


def test_the_token_cap_leaves_room_for_the_answer(provider, code_agent_for):
    server = provider(repeat_until_forced_answer(cell_reply("x = 1")))
    answer = code_agent_for(server, options={"max_total_tokens": 600}).ask(PHOTO, "?")
    assert (answer.text, answer.termination_reason) == ("40", "max_total_tokens")
    assert sum(usage.tokens for usage in answer.usage.values()) <= 600


def test_the_time_cap_stops_a_cell(provider, code_agent_for, monkeypatch):
    def spin(_):
        monkeypatch.setattr(QuestionBudget, "tool_seconds_left", 0)
        return cell_reply("while True: pass")

    monkeypatch.setattr(QuestionBudget, "tool_seconds_left", 1)
    server = provider(
        lambda body: repeat_until_forced_answer(spin)(body) if server.requests[1:] else spin(body)
    )
    answer = code_agent_for(server, options={"max_seconds": 900}).ask(PHOTO, "?")
    assert (answer.text, answer.termination_reason) == ("40", "max_seconds")


@pytest.mark.parametrize("last", ["", Http(400, {"error": "no"}), cell_reply("x = 2")])
def test_forced_answer_falls_back_to_an_option_that_the_model_named(provider, code_agent_for, last):
    server = provider(
        cell_reply("print('answer: A')", reasoning="I think the answer is (B)."), last
    )
    assert code_agent_for(server, max_steps=1).ask(PHOTO, "Where?\nA. left\nB. right").text == "B"


def test_a_letter_is_no_answer_to_a_numeric_question(provider, code_agent_for):
    server = provider(cell_reply("x = 1", reasoning="The answer is B."), "")
    answer = code_agent_for(server, max_steps=1).ask(PHOTO, "How wide?")
    assert (answer.status, answer.text, answer.termination_reason) == ("limit", "", "max_steps")


def test_history_is_truncated_to_the_context_window(provider, code_agent_for):
    grey = "show(np.full((512, 512, 3), {0}, np.uint8))\nprint('mark{0}', 'word ' * 700)"
    steps = [cell_reply(grey.format(n)) for n in range(14)]
    server = provider("Rhubarb plan.", *steps, submit_reply("x"), window=12_000, max_images=3)
    entry = {"profile": {"context_window": 12_000, "max_images": 3}, "max_tokens": 1000}
    assert code_agent_for(server, entry=entry, planning=True).ask(PHOTO, "Which shade?").text == "x"
    last = server.requests[-1]
    assert all(text in text_of(last) for text in ("Which shade?", "Rhubarb plan.", "mark13 word"))
    assert "mark1 " + "word " * 600 not in text_of(last)
    assert (request_images(last)[0].size, request_images(last)[-1].getpixel((0, 0))) == (
        (200, 100),
        (13, 13, 13),
    )


def test_a_window_too_small_for_the_prompt_still_gives_an_answer(provider, code_agent_for):
    server = provider(r"\boxed{40}", window=1200, may_refuse=True)
    answer = code_agent_for(server).ask(PHOTO, "?")
    assert (answer.text, answer.termination_reason) == ("40", "context_window")
