"""Parsing the code agent's replies: sections, tool calls, checklists and boxed answers."""

import json

import pytest

from openvlharness.agents.code.parsing import (
    MalformedReplyError,
    extract_boxed_answer,
    parse_step,
    tool_call_to_code,
)
from openvlharness.agents.code.state import ReviewChecklist

OPENING = "**Purpose**: p\n**Reasoning**: r\n**Next Goal**: g\n"
CALLABLES = ["show", "ReturnAnswer", "vlm.locate", "tools.Mask.area"]


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (OPENING + "**Code**:\n```python\nx = 1\n```\nThen:\n```\ny\n```", "x = 1"),
        (OPENING + "**Code**:\n```py\nx = 1", "x = 1"),
        (OPENING + "**Code**:\n```\nx = 1```", "x = 1"),
        (OPENING + "**Code**: x = 1", "x = 1"),
        (OPENING + "**Code**: `x = 1`", "x = 1"),
        (OPENING + "**Code:**\r\n```python\r\nx = 1\r\n```", "x = 1"),
        (OPENING + "**Code**\n  ```python\n  if x:\n      y\n  ```", "if x:\n    y"),
        (OPENING + "**Code**\n```python\nprint('```')\nx\n```", "print('```')\nx"),
        (OPENING + "**Code**\n```python\nprint('**Purpose**')\n```", "print('**Purpose**')"),
        ("### **PURPOSE** p\n**reasoning:** in **Code**\n4. **next_goal** g\n**code** x", "x"),
        ("**Purpose** p **Reasoning** r **Next Goal** g **Code** x", "x"),
    ],
)
def test_extracts_the_code_of_a_reply(text, code):
    move = parse_step(text)
    assert (move.purpose, move.code) == ("p", code)


@pytest.mark.parametrize(
    ("text", "missing"),
    [
        ("", "under ..Code..$"),
        (OPENING, "under ..Code..$"),
        (OPENING + "**Code**:\n```python\n```", "under ..Code..$"),
    ],
)
def test_a_missing_or_empty_section_is_named(text, missing):
    with pytest.raises(MalformedReplyError, match=missing):
        parse_step(text)


def test_a_cell_runs_without_the_other_headings():
    assert parse_step("**Code**:\n```python\nReturnAnswer(3)\n```").code == "ReturnAnswer(3)"


def translate_tool_call(tool, args):
    return tool_call_to_code(json.dumps({"tool": tool, "args": args}), CALLABLES, "result_2")


@pytest.mark.parametrize(
    ("tool", "args", "line"),
    [
        ("show", {"images": ["InputImages[0]"], "label": "a"}, "show([InputImages[0]], label='a')"),
        ("ReturnAnswer", {"answer": "1 + 1"}, "ReturnAnswer('1 + 1')"),
        ("ReturnAnswer", ["result_1.num_objects"], "ReturnAnswer(result_1.num_objects)"),
        ("Mask.area", ["result_1.get_mask(0)"], "result_2 = tools.Mask.area(result_1.get_mask(0))"),
        ("result_1.visualize", None, "result_2 = result_1.visualize()"),
        (
            "vlm.locate",
            {"images": "InputImages_2[-3::2]", "question": "np"},
            "result_2 = vlm.locate(images=InputImages_2[-3::2], question='np')",
        ),
    ],
)
def test_a_tool_call_becomes_one_line(tool, args, line):
    assert translate_tool_call(tool, args).splitlines()[0] == line


@pytest.mark.parametrize(
    ("tool", "args", "problem"),
    [
        ("Mask.arae", [], "did you mean 'tools.Mask.area'"),
        ("np.mean", [], "no tool"),
        ("show", "InputImages", "one JSON object"),
        ("Mask.area", {"a=1, b": 2}, "not the name of a parameter"),
        ("ReturnAnswer", ["result_1.area * 2"], "more than a reference"),
        ("ReturnAnswer", ["len(InputImages)"], "more than a reference"),
        ("ReturnAnswer", ["result_1.get_mask(0).sum()"], "more than a reference"),
        ("ReturnAnswer", ["result_1.get_mask(result_1.first())"], "more than a reference"),
        ("ReturnAnswer", [float("nan")], "not a JSON number"),
    ],
)
def test_a_tool_call_cannot_compute(tool, args, problem):
    with pytest.raises(MalformedReplyError, match=problem):
        translate_tool_call(tool, args)


def test_checklist_applies_verify_flag_and_add():
    checklist = ReviewChecklist.parse('See [1]. [{"priority": "high", "description": "a"}, 3, {}]')
    additions = [{"op": "add", "description": f"n{n}", "priority": "HIGH"} for n in range(12)]
    checklist.apply([*additions, None, {"op": "verify", "item_id": "chk_099"}])
    checklist.apply([{"op": "verify", "item_id": "chk_001", "note": "seen"}])
    checklist.apply([{"op": "flag", "item_id": "chk_002"}])
    assert str(checklist).splitlines()[1:4] == [
        "- chk_001 [HIGH, VERIFIED] a (seen)",
        "- chk_002 [MEDIUM, FLAGGED] n0",
        "- chk_003 [MEDIUM, PENDING] n1",
    ]
    assert len(checklist.items) == 10


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (r"\boxed{A}, no: \boxed{\text{B}}", "B"),
        (r"\boxed{\frac{1}{2}} inside \boxed{}", r"\frac{1}{2}"),
        (r'\boxed{{"n": 1}}', '{"n": 1}'),
        ("So <answer>3</answer>", "3"),
        ("Left.", "Left."),
    ],
)
def test_extracts_a_boxed_answer(reply, answer):
    assert extract_boxed_answer(reply) == answer
