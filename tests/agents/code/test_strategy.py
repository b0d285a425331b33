"""The loop and its feedback, with a scripted model and the real kernel."""

import pytest

from openvlharness.trajectory.events import CodeExecuted, QuestionAnswered, events_of_type
from tests.support.code_agent import act, cell, confined, last_feedback, submit
from tests.support.http import Http
from tests.support.images import BLUE, halves, near, squares
from tests.support.providers import Say, images, text_of

pytestmark = confined
PHOTO = squares(red=[(100, 100, 200, 200), (600, 100, 700, 200)])
FIND = "found = tools.SAM3.segment_image_by_text(InputImages[0], 'red square')"


def test_plans_runs_cells_and_submits_an_answer(provider, coder):
    look = cell(f"{FIND}\nprint(found.labels)\nshow(found.visualize(0), label='squares')\n7")
    server = provider("Count the masks.", look, cell("ReturnAnswer(np.int64(found.num_objects))"))
    answer = coder(server, planning=True).ask(PHOTO, "How many red squares?")
    assert (answer.status, answer.text, answer.termination_reason) == ("answered", "2", "completed")
    assert events_of_type(answer.events, QuestionAnswered)[0].termination == "completed"
    assert {role: use.calls for role, use in answer.usage.items()} == {"planner": 1, "solver": 2}
    assert not answer.degradations

    plan, first, second = server.requests
    assert (len(images(plan)), len(images(first)), len(images(second))) == (0, 1, 2)
    assert "segment_image_by_text" in text_of(plan)
    assert "Reconstruct(" not in text_of(first)  # its tools are off
    assert "InputImages[0]:" in last_feedback(first)
    assert "Count the masks." in last_feedback(first)
    order = [
        "Step 1 ran",
        "square_1']",
        "]\nVariables:\n- found",
        "249 more",
        "squares:",
        "calls: 1",
    ]
    places = [last_feedback(second).index(text) for text in order]
    assert places == sorted(places)


def test_generate_returns_the_cells_in_its_records(provider, coder, examples, tmp_path):
    halves().save(path := tmp_path / "halves.png")
    server = provider(cell("print(6 * 7)\nplt.plot([1, 2])\nplt.show()\nReturnAnswer('x')"))
    message = [{"type": "image", "value": str(path)}, {"type": "text", "value": "What?"}]
    records = coder(server).generate(message)["extra_records"]
    result = records["trajectory"]["chat_history"][-1]["tool_responses"][0]["result"]
    assert (result["printed_output"], len(result["images"])) == ("42", 1)
    assert records["termination_reason"] == "completed"


def test_each_role_has_its_sampling(provider, coder):
    both = "vlm.locate(InputImages, 'red?')\nvlm.ask_with_thinking(InputImages, 'why?')"
    server = provider("Plan.", cell(both), "500 500", "Because.", r"\boxed{x}", cell("1"))
    server.script[4:4] = [cell("1")]
    roles = {"vlm": {"top_k": 20}}
    coder(server, entry={"max_tokens": 999}, planning=True, max_steps=2, roles=roles).ask(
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


def test_no_role_asks_for_more_than_the_models_profile_allows(provider, coder):
    server = provider("Plan.", cell("1"), cell("2"), r"\boxed{x}")
    coder(server, entry={"profile": {"max_tokens": 8000}}, planning=True, max_steps=2).ask("?")
    assert [body["max_tokens"] for body in server.requests] == [8000] * 4


@pytest.mark.parametrize("entry", [{}, {"alias": "gpt-5.5"}], ids=["chat", "responses"])
def test_thinking_is_dropped_and_a_malformed_reply_is_replaced(provider, coder, entry):
    thought = "musing</think>" + cell("x = 1")
    server = provider("Surely rhubarb.", thought, Say(reasoning=submit("ok")))
    assert coder(server, entry=entry).ask(PHOTO, "What?").text == "ok"
    history = text_of(server.requests[-1])
    assert "Step 1 ran nothing" in history
    assert "Step 2 ran in" in history
    assert "rhubarb" not in history
    assert "musing" not in history


def test_long_output_is_truncated_and_stderr_is_reported_only_on_success(provider, coder):
    warn = "import sys\nprint('careful', file=sys.stderr)\n"
    flood = cell(warn + "print('\\x1b[31mA' + 'b' * 99_992 + 'Z')")
    server = provider(flood, cell(warn + "1 / 0"), submit("x"))
    coder(server).ask(PHOTO, "?")
    first, second = map(last_feedback, server.requests[1:])
    assert f"Output:\nA{'b' * 999}\n[... the middle of 100,000 characters" in first
    assert f"]\n{'b' * 2999}Z\nWarnings:\ncareful" in first
    assert "careful" not in second


@pytest.mark.parametrize("condense", [True, False])
def test_a_failed_turn_is_condensed_and_keeps_what_came_before_the_error(provider, coder, condense):
    failing = cell("kept = 5\nshow(InputImages[0])\nkept / 0\nnever = 1", "Divide", "Rhubarb.")
    server = provider(failing, cell("ReturnAnswer(kept)"))
    assert coder(server, condense_errors=condense).ask(PHOTO, "?").text == "5"
    turn = server.requests[1]["messages"][2]["content"]
    assert ("Rhubarb" in turn, "never" in turn) == (not condense, not condense)
    assert ("Divide" in turn, "kept / 0\n# ZeroDivisionError" in turn) == (True, condense)
    assert "failed at line 3: kept / 0\nZeroDivisionError" in last_feedback(server.requests[1])
    assert len(images(server.requests[1])) == 2


def test_a_failed_cell_that_made_no_variable_shows_nothing(provider, coder):
    server = provider(cell("show(InputImages[0])\n1 / 0"), cell("def ("), submit("x"))
    coder(server).ask(PHOTO, "?")
    assert len(images(server.requests[-1])) == 1
    assert "SyntaxError" in last_feedback(server.requests[-1])


def test_warns_of_a_large_variable_and_reports_no_values(provider, coder):
    server = provider(cell("big = np.zeros(500_000)\nword = 'rhu' + 'barb'"), submit("x"))
    coder(server, max_variable_megabytes=2).ask(PHOTO, "?")
    assert "Over 2 MB: big." in last_feedback(server.requests[1])
    assert "rhubarb" not in last_feedback(server.requests[1])


def test_shown_images_are_capped_by_step_and_by_question(provider, coder):
    three = cell("show([np.full((9, 9, 3), n, np.uint8) for n in range(3)], label='grey')")
    server = provider(three, three, three, submit("x"))
    coder(server, show={"per_step": 2, "per_question": 3, "labels": False}).ask(PHOTO, "?")
    assert [len(images(body)) for body in server.requests] == [1, 3, 4, 4]
    assert "Showing 2 images. 1 more can be shown.\n1 image dropped" in last_feedback(
        server.requests[1]
    )
    assert "grey" not in last_feedback(server.requests[1])


def test_with_show_disabled_images_reach_only_the_trajectory(provider, coder):
    server = provider(cell("show(InputImages[0].crop((0, 0, 9, 9)))"), submit("x"))
    answer = coder(server, show={"enabled": False}).ask(PHOTO, "?")
    assert (len(images(server.requests[1])), len(answer.trajectory.images)) == (1, 2)


def test_images_are_downscaled_for_the_model_but_not_for_cells(provider, coder):
    server = provider(cell("show(InputImages[0])"), cell("ReturnAnswer(InputImages[0].width)"))
    assert coder(server, image_long_edge=200).ask(halves((3000, 1500)), "?").text == "3000"
    assert [picture.size for picture in images(server.requests[1])] == [(200, 100)] * 2
    assert near(images(server.requests[1])[1].getpixel((150, 50)), BLUE)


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
def test_a_runaway_cell_costs_one_step(provider, coder, code, expected, keeps):
    last = cell("ReturnAnswer(f'{InputImages[0].width} {\"early\" in globals()}')")
    server = provider(cell("early = 1"), cell(code), last)
    agent = coder(server, cell_seconds=1 if "while" in code else 60, memory_megabytes=1024)
    answer = agent.ask(PHOTO, "?")
    assert (answer.termination_reason, len(server.requests)) == ("completed", 3)
    assert answer.text.startswith("1000 " + ("" if keeps is None else str(keeps)))
    assert expected in last_feedback(server.requests[2])
    assert len(last_feedback(server.requests[2])) < 6000
    assert len(events_of_type(answer.events, CodeExecuted)[1].output) < 70_000


def test_one_outage_costs_a_step_and_a_second_ends_the_question(provider, coder):
    down = Http(503, {"error": "down"})
    agent = coder(provider(cell("x = 4"), down, cell("ReturnAnswer(x)")), entry={"retry": 0})
    answer = agent.ask(PHOTO, "?")
    assert (answer.text, [note.kind for note in answer.degradations]) == ("4", ["step_lost"])
    server = provider(cell("x = 4"), down)
    assert coder(server, entry={"retry": 0}).ask(PHOTO, "?").status == "unavailable"
    assert len(server.requests) == 3


def test_a_failed_plan_is_skipped(provider, coder):
    server = provider(Http(400, {"error": "no"}), submit("x"))
    answer = coder(server, planning=True).ask(PHOTO, "?")
    assert (answer.text, [note.kind for note in answer.degradations]) == ("x", ["no_plan"])


def test_react_makes_one_call_a_step(provider, coder):
    server = provider(
        act("SAM3.segment_image_by_text", image="InputImages[0]", prompt="red square"),
        cell("ReturnAnswer('by code')"),
        act("show", images="result_1.visualize(0)"),
        act("tools.Mask.area", "result_1.get_mask(0, 1)"),
        act("ReturnAnswer", answer="result_4"),
    )
    assert coder(server, executor="react").ask(PHOTO, "How large?").text == "10000"
    assert "**Code**" not in server.requests[0]["messages"][0]["content"]
    assert "nothing under **Tool Call**" in last_feedback(server.requests[2])
    assert len(images(server.requests[3])) == 2
    assert "Output:\n10000" in last_feedback(server.requests[4])


def test_single_pass_is_one_cell_with_no_plan_or_review(provider, coder):
    settings = {"executor": "single_pass", "planning": True, "reflection": {"enabled": True}}
    server = provider(cell(f"{FIND}\nReturnAnswer(found.num_objects)"))
    assert (coder(server, **settings).ask(PHOTO, "?").text, len(server.requests)) == ("2", 1)
    assert "You have one step" in text_of(server.requests[0])
    answer = coder(provider(cell("print(1)"), r"\boxed{1}"), **settings).ask(PHOTO, "?")
    assert (answer.text, answer.termination_reason) == ("1", "max_steps")
