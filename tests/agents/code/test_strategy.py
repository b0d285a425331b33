"""The loop and its feedback, with a scripted model and the real kernel."""

import pytest

from openvlharness.trajectory.events import CodeExecuted, QuestionAnswered, events_of_type
from tests.support.code_agent import (
    cell_reply,
    last_feedback,
    needs_confinement,
    submit_reply,
    tool_call_reply,
)
from tests.support.http import Http
from tests.support.images import BLUE, draw_red_blue_halves, draw_squares, is_near_colour
from tests.support.providers import ScriptedReply, request_images, text_of

pytestmark = needs_confinement
PHOTO = draw_squares(red=[(100, 100, 200, 200), (600, 100, 700, 200)])
FIND = "found = tools.SAM3.segment_image_by_text(InputImages[0], 'red square')"


def test_plans_runs_cells_and_submits_an_answer(provider, code_agent_for):
    look = cell_reply(f"{FIND}\nprint(found.labels)\nshow(found.visualize(0), label='squares')\n7")
    server = provider(
        "Count the masks.", look, cell_reply("ReturnAnswer(np.int64(found.num_objects))")
    )
    answer = code_agent_for(server, planning=True).ask(PHOTO, "How many red squares?")
    assert (answer.status, answer.text, answer.termination_reason) == ("answered", "2", "completed")
    assert events_of_type(answer.events, QuestionAnswered)[0].termination == "completed"
    assert {role: use.calls for role, use in answer.usage.items()} == {"planner": 1, "solver": 2}
    assert not answer.degradations

    plan, first, second = server.requests
    assert (len(request_images(plan)), len(request_images(first)), len(request_images(second))) == (
        0,
        1,
        2,
    )
    assert "segment_image_by_text" in text_of(plan)
    assert "Reconstruct(" not in text_of(first)  # its tools are off
    assert "InputImages[0]:" in last_feedback(first)
    assert "Count the masks." in last_feedback(first)
    order = [
        "Step 1 ran",
        "square_1']",
        "]\nVariables:\n- found",
        "249 more",
        "squares (frame 0):",
        "calls: 1",
    ]
    places = [last_feedback(second).index(text) for text in order]
    assert places == sorted(places)


def test_generate_returns_the_cells_in_its_records(provider, code_agent_for, examples, tmp_path):
    draw_red_blue_halves().save(path := tmp_path / "halves.png")
    server = provider(cell_reply("print(6 * 7)\nplt.plot([1, 2])\nplt.show()\nReturnAnswer('x')"))
    message = [{"type": "image", "value": str(path)}, {"type": "text", "value": "What?"}]
    records = code_agent_for(server).generate(message)["extra_records"]
    result = records["trajectory"]["chat_history"][-1]["tool_responses"][0]["result"]
    assert (result["printed_output"], len(result["images"])) == ("42", 1)
    assert records["termination_reason"] == "completed"


def test_each_role_has_its_sampling(provider, code_agent_for):
    both = "vlm.locate(InputImages, 'red?')\nvlm.ask_with_thinking(InputImages, 'why?')"
    server = provider(
        "Plan.", cell_reply(both), "500 500", "Because.", r"\boxed{x}", cell_reply("1")
    )
    server.script[4:4] = [cell_reply("1")]
    roles = {"vlm": {"top_k": 20}}
    code_agent_for(server, entry={"max_tokens": 999}, planning=True, max_steps=2, roles=roles).ask(
        PHOTO, "?"
    )
    sent = [
        (body["temperature"], body.get("chat_template_kwargs", {}).get("enable_thinking"))
        for body in server.requests
    ]
    assert sent == [(1, None), (0.6, None), (0.1, True), (0.6, None), (0.6, None), (0.6, False)]
    assert {body["max_tokens"] for body in server.requests} == {999}
    assert [body.get("top_k") for body in server.requests] == [None, None, None, 20, None, None]
    assert "How to reply" not in text_of(server.requests[3])


def test_no_role_asks_for_more_than_the_models_profile_allows(provider, code_agent_for):
    server = provider("Plan.", cell_reply("1"), cell_reply("2"), r"\boxed{x}")
    code_agent_for(server, entry={"profile": {"max_tokens": 8000}}, planning=True, max_steps=2).ask(
        "?"
    )
    assert [body["max_tokens"] for body in server.requests] == [8000] * 4


@pytest.mark.parametrize("entry", [{}, {"alias": "gpt-5.5"}], ids=["chat", "responses"])
def test_thinking_is_dropped_and_a_malformed_reply_is_replaced(provider, code_agent_for, entry):
    thought = "musing</think>" + cell_reply("x = 1")
    server = provider("Surely rhubarb.", thought, ScriptedReply(reasoning=submit_reply("ok")))
    assert code_agent_for(server, entry=entry).ask(PHOTO, "What?").text == "ok"
    history = text_of(server.requests[-1])
    assert "Step 1 ran nothing" in history
    assert "Step 2 ran in" in history
    assert "rhubarb" not in history
    assert "musing" not in history


def test_long_output_is_truncated_and_stderr_is_reported_only_on_success(provider, code_agent_for):
    warn = "import sys\nprint('careful', file=sys.stderr)\n"
    flood = cell_reply(warn + "print('\\x1b[31mA' + 'b' * 99_992 + 'Z')")
    server = provider(flood, cell_reply(warn + "1 / 0"), submit_reply("x"))
    code_agent_for(server).ask(PHOTO, "?")
    first, second = map(last_feedback, server.requests[1:])
    assert f"Output:\nA{'b' * 999}\n[... the middle of 100,000 characters" in first
    assert f"]\n{'b' * 2999}Z\nWarnings:\ncareful" in first
    assert "careful" not in second


@pytest.mark.parametrize("condense", [True, False])
def test_a_failed_turn_is_condensed_and_keeps_what_came_before_the_error(
    provider, code_agent_for, condense
):
    failing = cell_reply(
        "kept = 5\nshow(InputImages[0])\nkept / 0\nnever = 1", "Divide", "Rhubarb."
    )
    server = provider(failing, cell_reply("ReturnAnswer(kept)"))
    assert code_agent_for(server, condense_errors=condense).ask(PHOTO, "?").text == "5"
    turn = server.requests[1]["messages"][2]["content"]
    assert ("Rhubarb" in turn, "never" in turn) == (not condense, not condense)
    assert ("Divide" in turn, "kept / 0\n# ZeroDivisionError" in turn) == (True, condense)
    assert "failed at line 3: kept / 0\nZeroDivisionError" in last_feedback(server.requests[1])
    assert len(request_images(server.requests[1])) == 2


def test_a_failed_cell_that_made_no_variable_shows_nothing(provider, code_agent_for):
    server = provider(
        cell_reply("show(InputImages[0])\n1 / 0"), cell_reply("def ("), submit_reply("x")
    )
    code_agent_for(server).ask(PHOTO, "?")
    assert len(request_images(server.requests[-1])) == 1
    assert "SyntaxError" in last_feedback(server.requests[-1])


def test_warns_of_a_large_variable_and_reports_no_values(provider, code_agent_for):
    server = provider(
        cell_reply("big = np.zeros(500_000)\nword = 'rhu' + 'barb'"), submit_reply("x")
    )
    code_agent_for(server, max_variable_megabytes=2).ask(PHOTO, "?")
    assert "Over 2 MB: big." in last_feedback(server.requests[1])
    assert "rhubarb" not in last_feedback(server.requests[1])


def test_shown_images_are_capped_by_step_and_by_question(provider, code_agent_for):
    three = cell_reply("show([np.full((9, 9, 3), n, np.uint8) for n in range(3)], label='grey')")
    server = provider(three, three, three, submit_reply("x"))
    code_agent_for(server, show={"per_step": 2, "per_question": 3, "labels": False}).ask(PHOTO, "?")
    assert [len(request_images(body)) for body in server.requests] == [1, 3, 4, 4]
    assert "Showing 2 images. 1 more can be shown.\n1 image dropped" in last_feedback(
        server.requests[1]
    )
    assert "grey" not in last_feedback(server.requests[1])


def test_with_show_disabled_images_reach_only_the_trajectory(provider, code_agent_for):
    server = provider(cell_reply("show(InputImages[0].crop((0, 0, 9, 9)))"), submit_reply("x"))
    answer = code_agent_for(server, show={"enabled": False}).ask(PHOTO, "?")
    assert (len(request_images(server.requests[1])), len(answer.trajectory.images)) == (1, 2)


def test_images_are_downscaled_for_the_model_but_not_for_cells(provider, code_agent_for):
    server = provider(
        cell_reply("show(InputImages[0])"), cell_reply("ReturnAnswer(InputImages[0].width)")
    )
    assert (
        code_agent_for(server, image_long_edge=200)
        .ask(draw_red_blue_halves((3000, 1500)), "?")
        .text
        == "3000"
    )
    assert [picture.size for picture in request_images(server.requests[1])] == [(200, 100)] * 2
    assert is_near_colour(request_images(server.requests[1])[1].getpixel((150, 50)), BLUE)


@pytest.mark.parametrize(
    ("code", "expected", "keeps"),
    [
        ("while True: print('x' * 1_000_000)", "Step 2 failed", None),
        ("block = np.ones(2**33, np.uint8)", "emory", True),
        ("import os\nos._exit(3)", "kernel restarted", False),
        ("while True: pass", "Step 2 failed", True),
    ],
    ids=["flood", "memory", "exit", "spin"],
)
def test_a_runaway_cell_costs_one_step(provider, code_agent_for, code, expected, keeps):
    last = cell_reply("ReturnAnswer(f'{InputImages[0].width} {\"early\" in globals()}')")
    server = provider(cell_reply("early = 1"), cell_reply(code), last)
    agent = code_agent_for(server, cell_seconds=1 if "while" in code else 60, memory_megabytes=1024)
    answer = agent.ask(PHOTO, "?")
    assert (answer.termination_reason, len(server.requests)) == ("completed", 3)
    assert answer.text.startswith("1000 " + ("" if keeps is None else str(keeps)))
    assert expected in last_feedback(server.requests[2])
    assert len(last_feedback(server.requests[2])) < 6000
    assert len(events_of_type(answer.events, CodeExecuted)[1].output) < 70_000


def test_one_outage_costs_a_step_and_a_second_ends_the_question(provider, code_agent_for):
    down = Http(503, {"error": "down"})
    agent = code_agent_for(
        provider(cell_reply("x = 4"), down, cell_reply("ReturnAnswer(x)")), entry={"retry": 0}
    )
    answer = agent.ask(PHOTO, "?")
    assert (answer.text, [note.kind for note in answer.degradations]) == ("4", ["step_lost"])
    server = provider(cell_reply("x = 4"), down)
    assert code_agent_for(server, entry={"retry": 0}).ask(PHOTO, "?").status == "unavailable"
    assert len(server.requests) == 3


def test_a_failed_plan_is_skipped(provider, code_agent_for):
    server = provider(Http(400, {"error": "no"}), submit_reply("x"))
    answer = code_agent_for(server, planning=True).ask(PHOTO, "?")
    assert (answer.text, [note.kind for note in answer.degradations]) == ("x", ["no_plan"])


def test_react_makes_one_call_a_step(provider, code_agent_for):
    server = provider(
        tool_call_reply("SAM3.segment_image_by_text", image="InputImages[0]", prompt="red square"),
        cell_reply("ReturnAnswer('by code')"),
        tool_call_reply("show", images="result_1.visualize(0)"),
        tool_call_reply("tools.Mask.area", "result_1.get_mask(0, 1)"),
        tool_call_reply("ReturnAnswer", answer="result_4"),
    )
    assert code_agent_for(server, executor="react").ask(PHOTO, "How large?").text == "10000"
    assert "**Code**" not in server.requests[0]["messages"][0]["content"]
    assert "nothing under **Tool Call**" in last_feedback(server.requests[2])
    assert len(request_images(server.requests[3])) == 2
    assert "Output:\n10000" in last_feedback(server.requests[4])


def test_single_pass_is_one_cell_with_no_plan_or_review(provider, code_agent_for):
    settings = {"executor": "single_pass", "planning": True, "reflection": {"enabled": True}}
    server = provider(cell_reply(f"{FIND}\nReturnAnswer(found.num_objects)"))
    assert (code_agent_for(server, **settings).ask(PHOTO, "?").text, len(server.requests)) == (
        "2",
        1,
    )
    assert "You have one step" in text_of(server.requests[0])
    answer = code_agent_for(provider(cell_reply("print(1)"), r"\boxed{1}"), **settings).ask(
        PHOTO, "?"
    )
    assert (answer.text, answer.termination_reason) == ("1", "max_steps")
