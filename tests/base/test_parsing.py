"""Reasoning tags, code fences and boxed answers in model replies."""

import pytest

from openvlharness.base.parsing import (
    after_reasoning,
    code_blocks,
    last_boxed,
    strip_fence,
    strip_reasoning,
)


@pytest.mark.parametrize(
    "reply",
    [
        "<think>A?</think> B",
        "<Thinking>A?</Thinking>\n<perception>a cat</perception>B",
        "opened by the template</think>B",
        "B <thinking>cut off",
    ],
)
def test_strip_reasoning(reply):
    assert strip_reasoning(reply) == "B"


def test_after_reasoning_keeps_an_opening_tag_in_code():
    assert after_reasoning("plan</think>print('<think>')") == "print('<think>')"


@pytest.mark.parametrize(
    ("text", "fences", "blocks"),
    [
        ("```Python\na\n```\n```\nb", "lenient", [("python", "a\n"), ("", "b")]),
        ("````\n```py\na\n```\n````", "lenient", [("", "```py\na\n```\n")]),
        ("```\na\n```py\n```\n```\ncut off", "strict", [("", "\na\n```py\n")]),
        ("see ```json [1]``` and ```cut off", "inline", [("json", "[1]")]),
        ("see ```json [1]```", "strict", []),
    ],
)
def test_code_blocks(text, fences, blocks):
    assert code_blocks(text, fences) == blocks


@pytest.mark.parametrize("text", ["[1]", "```json\n[1]\n```", "```json[1]```", " ```\r\n[1]"])
def test_strip_fence(text):
    assert strip_fence(text) == "[1]"


@pytest.mark.parametrize(
    ("text", "lenient", "strict"),
    [
        (r"\boxed{1}, no: \boxed {\frac{1}{2}}", r"\frac{1}{2}", r"\frac{1}{2}"),
        (r"\boxed{1}, as \boxed{ } asks", "1", None),
        (r"\boxed{1}, no: \boxed{\frac{1}{2}", "1", None),
        ("no box", None, None),
    ],
)
def test_last_boxed(text, lenient, strict):
    assert (last_boxed(text), last_boxed(text, strict=True)) == (lenient, strict)
