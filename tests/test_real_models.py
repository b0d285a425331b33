"""The README's promise, with real weights and no server."""

import json
import subprocess
import sys

import pytest
from pydantic import BaseModel

from openvlharness import build_agent
from openvlharness.trajectory.events import (
    ProgressUpdated,
    ToolCalled,
    ToolReturned,
    events_of_type,
)
from tests.support import tiny_qwen
from tests.support.images import draw_red_blue_halves, draw_text

pytestmark = pytest.mark.weights

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CPU_STACK = {"capabilities": {"tools": {"grounding": {"backend": "detr"}, "ocr": {}}}}


@pytest.fixture
def agent(runtime):
    return build_agent(CPU_STACK, model=SMOLVLM, runtime=runtime)


def tools_called(answer):
    return [event.call.name for event in events_of_type(answer.events, ToolCalled)]


def test_the_readme_question_from_the_command_line(examples, tmp_path):
    (tmp_path / "cpu.json").write_text(json.dumps(CPU_STACK))
    question = [str(examples / "coffee.png"), "How many cups are there?"]
    options = ["--model", SMOLVLM, "--config", str(tmp_path / "cpu.json"), "--json"]
    command = [sys.executable, "-m", "openvlharness", "ask", *question, *options]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    result = json.loads(finished.stdout)
    (found,) = result["extra_records"]["tool_detections"]
    assert (result["prediction"], found["tool_name"]) == ("1", "Visual_Grounding_Tool")
    assert found["boxes_xyxy_pixels"] == [pytest.approx([170, 17, 412, 305], abs=25)]
    assert all(line[0] in "✓·↓" for line in finished.stderr.splitlines()), finished.stderr


def test_rendered_text_is_answered_through_ocr(agent):
    answer = agent.ask(draw_text("Order number 48213", "Thank you"), "What is the order number?")
    assert (tools_called(answer), "48213" in answer.text) == (["OCR_Tool"], True)


def test_a_typed_answer_from_a_model_that_cannot_write_json(agent, examples):
    class Table(BaseModel):
        cups: int
        has_dog: bool

    answer = agent.ask(examples / "coffee.png", "What is on the table?", output=Table)
    assert answer.value == Table(cups=1, has_dog=False)
    assert [len(found) for found in answer.detections] == [1]


def test_weights_are_loaded_once_in_a_process_and_only_when_needed(agent):
    agent.ask("What is two plus two?")
    with build_agent(CPU_STACK, model=SMOLVLM) as other:
        answer = other.ask("What is three plus three?")
    assert (answer.status, events_of_type(answer.events, ProgressUpdated)) == ("answered", [])


def test_qwen3_vl_calls_tools_natively(runtime, tmp_path, monkeypatch):
    folder = tiny_qwen.save_tiny_qwen(tmp_path / "qwen")
    zoom = '{"name": "Zoom_In_Tool", "arguments": {"coords": [0, 0, 400, 1000]}}'
    prompts = tiny_qwen.script_replies(
        monkeypatch, folder, f"<tool_call>{zoom}</tool_call>", "<answer>red</answer>"
    )
    answer = build_agent(model=str(folder), tools=["zoom"], runtime=runtime).ask(
        draw_red_blue_halves(), "Which?"
    )
    assert (answer.text, answer.degradations) == ("red", [])
    assert events_of_type(answer.events, ToolReturned)[0].error is None
    assert [prompt.count("<|vision_start|>") for prompt in prompts] == [1, 2]
    assert "torchvision" not in sys.modules
