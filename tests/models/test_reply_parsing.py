# ruff: noqa: E501 - one case to a line
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from openvlharness.models.adapters import arguments_json
from openvlharness.models.reply_parsing import make_tool_call, parse_reply_text
from openvlharness.models.types import ToolSpec

TOOLS = [ToolSpec("find", "", {})]
CALL = '{"name": "find", "arguments": {"query": "mug"}}'


@pytest.mark.parametrize(
    ("content", "text", "reasoning"),
    [
        ("Perhaps A. No, it is blue.</think>\n\nB", "B", "Perhaps A. No, it is blue."),
        ("<think>A?</think>B", "B", "A?"),
        ("<think><answer>A</answer></think><answer>B</answer>", "<answer>B</answer>", "<answer>A</answer>"),
        ("<think>cut off at A", "", "cut off at A"),
        (f"<think>I might <tool_call>{CALL}</tool_call></think>B", "B", f"I might <tool_call>{CALL}</tool_call>"),
        ("[THINK]A?[/THINK]B", "B", "A?"),
        ("◁think▷A?◁/think▷B", "B", "A?"),
        ("A?</THINK>B", "B", "A?"),
        ("plain", "plain", ""),
    ],
)  # fmt: skip
def test_reasoning_is_separated(content, text, reasoning):
    written = parse_reply_text(content, TOOLS)
    assert (written.text, written.reasoning, written.calls) == (text, reasoning, ())


@pytest.mark.parametrize(
    ("content", "count"),
    [
        (f"<tool_call>{CALL}</tool_call>", 1),
        (f"<tool_call>\n{CALL}", 1),
        (f"<tool_call>{CALL}</tool_call><tool_call>{CALL}</tool_call>", 2),
        (f"<tool_call>{CALL}\n{CALL}</tool_call>", 2),
        (f"[TOOL_CALLS][{CALL}]", 1),
        (f"<|python_tag|>{CALL}", 1),
        (f"{CALL}</tool_call>", 1),
        (f'{{"type": "function", "function": {CALL}}}', 1),
        ('<function=find>{"query": "mug"}</function>' * 2, 2),
        (
            "<|tool_calls_section_begin|><|tool_call_begin|>functions.find:0<|tool_call_argument_begin|>"
            '{"query": "mug"}<|tool_call_end|><|tool_calls_section_end|>',
            1,
        ),
        (f"```json\n{CALL}\n```", 1),
        ('{"name": "find", "parameters": {"query": "mug"}}', 1),
        (
            "<tool_call><function=find><parameter=query>\nmug\n</parameter></function></tool_call>",
            1,
        ),
    ],
)
def test_calls_in_the_text_are_extracted(content, count):
    written = parse_reply_text(content, TOOLS)
    assert [(c.name, c.arguments) for c in written.calls] == [("find", {"query": "mug"})] * count
    assert written.text == ""


@pytest.mark.parametrize("block", ['{"name": "find", "arguments": {"query": "mu', "find(mug)", ""])
def test_broken_markup_is_a_call_with_a_problem(block):
    written = parse_reply_text(f"Let me look. <tool_call>{block}</tool_call>", TOOLS)
    assert written.text == "Let me look."
    assert "not valid JSON" in written.calls[0].problem


@pytest.mark.parametrize("written", [CALL, f"```json\n{CALL}\n```", CALL[:30]])
def test_a_bare_call_after_prose(written):
    read = parse_reply_text(f"Let me look.\n{written}", TOOLS)
    assert (read.text, [call.name for call in read.calls]) == ("Let me look.", ["find"])


def test_json_that_names_no_tool_is_an_answer():
    assert parse_reply_text('{"name": "Ada"}', TOOLS).text == '{"name": "Ada"}'


@pytest.mark.parametrize("written", [{"a": 1}, '{"a": 1}', json.dumps('{"a": 1}')])
def test_arguments_as_object_text_or_text_twice(written):
    assert make_tool_call("1", "find", written).arguments == {"a": 1}


@pytest.mark.parametrize("written", ['{"query": "red mug', "[1]", "7", '{"a": NaN}', '{"a":' * 500])
def test_bad_arguments_keep_their_text(written):
    call = make_tool_call("1", "find", written)
    assert (call.arguments, call.raw, bool(call.problem)) == ({}, written, True)


PIECES = ["<tool_call>", "</tool_call>", "<think>", "</think>", CALL, "{", "}", "[", '"', "\ud800"]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=5)).map("".join))
def test_any_reply_gives_calls_that_can_be_sent_back(content):
    written = parse_reply_text(content, TOOLS)
    assert "</think>" not in written.text
    assert all(isinstance(json.loads(arguments_json(call)), dict) for call in written.calls)


def test_a_python_call_with_an_unknown_escape_is_read_without_a_warning(recwarn):
    [call] = parse_reply_text(r'<tool_call>[find(query="\d+")]</tool_call>', TOOLS).calls
    assert (call.arguments, list(recwarn)) == ({"query": r"\d+"}, [])
