"""The coding tool, in the real sandbox."""

import pytest

from openvlharness.backends.coder import extract_script
from openvlharness.sandbox.guest.confine import confinement_problem
from openvlharness.trajectory.events import CodeExecuted, ToolReturned, events_of_type
from tests.support.images import BLUE, SquareFinder, SquareMasker, draw_squares, is_near_colour
from tests.support.providers import ScriptedReply, call_reply, request_images, text_of, zoom_reply

pytestmark = pytest.mark.skipif(bool(confinement_problem()), reason="this system cannot confine")

FIND = call_reply("Visual_Grounding_Tool", query="red square")
COMPUTE = call_reply("Python_Coding_Agent_Tool", objective="Measure it.")


def script_reply(code):
    return f"Here it is:\n```python\n{code}\n```"


@pytest.fixture
def masker():
    return SquareMasker()


@pytest.fixture
def run_agent(provider, agent_for, masker):
    def ask(*steps, coding=None, seconds=30):
        server = provider(*steps, "<answer>done</answer>")
        config = {
            "capabilities": {"tools": {"coding": coding, "grounding": {"tiling": "never"}}},
            "services": {"tools": {"python_executor_local": {"timeout_seconds": seconds}}},
        }
        backends = {"grounding": SquareFinder(), "masks": masker}
        agent = agent_for(server, config, tools=["zoom", "grounding", "coding"], backends=backends)
        answer = agent.ask(draw_squares(red=[(600, 100, 700, 150)]), "How large is it?")
        assert answer.text == "done"
        return answer, events_of_type(answer.events, CodeExecuted), server.requests

    return ask


def test_code_computes_on_stored_boxes(run_agent, masker):
    code = """
found = segment_red_square
print(found['pred_boxes'][0, 2:] - found['pred_boxes'][0, :2], found['image_id'], found['units'])
"""
    answer, (ran,), requests = run_agent(FIND, COMPUTE, script_reply(code))
    assert ran.output == "[100.  50.] input_image_1 pixels\n"
    assert (masker.calls, answer.usage["coder"].calls, answer.usage["solver"].calls) == (0, 1, 3)
    coder = requests[2]
    assert (request_images(coder), "tools" in coder, coder["temperature"]) == ([], False, 0)
    assert all(
        word in text_of(coder) for word in ("segment_red_square", "pred_masks", "Measure it.")
    )
    assert "How large" not in text_of(coder)


def test_masks_are_made_when_read_and_arrive_as_arrays(run_agent, masker):
    step = (
        COMPUTE,
        script_reply("m = segment_red_square['pred_masks']\nprint(m.shape, m.dtype, m.sum())"),
    )
    answer, ran, _ = run_agent(FIND, *step, *step)
    assert [cell.output for cell in ran] == ["(1, 500, 1000) bool 5000\n"] * 2
    assert masker.calls == 1
    assert [found.masks[0].area for found in answer.detections] == [5000]


def test_a_call_in_the_same_turn_is_waited_for(run_agent):
    both = ScriptedReply(calls=[*COMPUTE.calls, *FIND.calls])
    _, (ran,), _ = run_agent(both, script_reply("print(len(segment_red_square['pred_boxes']))"))
    assert ran.output == "1\n"


def test_code_opens_any_image_and_returns_figures(run_agent):
    code = """
from PIL import Image
print(open_image().getpixel((650, 120)), open_image('tool_generated_image_1').size)
show(Image.new('RGB', (64, 64), 'blue'))
"""
    _, (ran,), requests = run_agent(zoom_reply(), COMPUTE, script_reply(code))
    assert ran.output == "(255, 0, 0) (600, 300)\n"
    assert is_near_colour(request_images(requests[-1])[-1].getpixel((9, 9)), BLUE)
    assert "tool_generated_image_2: tool_output:Python_Coding_Agent_Tool" in text_of(requests[-1])


def test_code_cannot_have_the_host_open_a_file(run_agent, tmp_path):
    draw_squares().save(tmp_path / "private.png")
    _, (ran,), _ = run_agent(
        COMPUTE, script_reply(f"open_image('{tmp_path}/private.png')"), coding={"repair": False}
    )
    assert "Available image ids: input_image_1" in ran.error


def test_a_failed_script_keeps_its_output_and_gets_one_repair(run_agent):
    _, (first, second), requests = run_agent(
        COMPUTE, script_reply("print('half')\n1/0"), script_reply("print('whole')")
    )
    assert (first.output, second.output, second.error) == ("half\n", "whole\n", None)
    assert "line 2" in text_of(requests[2])
    assert all(word in text_of(requests[3]) for word in ("half", "ZeroDivisionError", "whole"))


def test_the_output_survives_a_repair_that_fails(run_agent):
    answer, _, requests = run_agent(COMPUTE, script_reply("print('PARTIAL', 6 * 7)\n1/0"), "")
    assert "PARTIAL 42" in text_of(requests[-1])
    assert [note.kind for note in answer.degradations] == ["repair_failed"]


def test_there_is_no_second_repair(run_agent):
    answer, ran, _ = run_agent(COMPUTE, script_reply("1/0"), script_reply("undefined"))
    assert len(ran) == 2
    assert "NameError" in events_of_type(answer.events, ToolReturned)[0].data["execution_error"]


@pytest.mark.parametrize("code", ["print(10**10**9)", "while True: pass"])
def test_code_that_never_ends_costs_one_call(run_agent, code):
    steps = COMPUTE, script_reply(code), COMPUTE, script_reply("print(6 * 7)")
    _, (_, after), requests = run_agent(*steps, coding={"repair": False}, seconds=1)
    assert "(timeout)" in text_of(requests[2])
    assert after.output == "42\n"


@pytest.mark.parametrize(
    "reply",
    [
        "x = 1",
        "```\nx = 1\n```",
        "```py\nx = 1",
        "```text\nnote\n```\n```Python\nx = 1\n```",
        "```python\nx = 1```",
    ],
)
def test_the_script_is_found_in_the_reply(reply):
    assert extract_script(reply) == "x = 1"
