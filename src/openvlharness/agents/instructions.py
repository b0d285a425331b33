"""Assembling system prompts: an editable method, then the rules and the form of the reply."""

from __future__ import annotations

import re
from collections.abc import Container
from functools import cache
from typing import Any

from openvlharness.base.files import load_packaged_yaml


@cache
def instructions() -> Any:
    """Return the texts of `prompts/instructions.yaml`."""
    return load_packaged_yaml(__package__, "prompts/instructions.yaml")


def tool_method(tools: Container[str]) -> str:
    """Return the default text on how to work, which speaks only of the tools that are on."""
    method = instructions()["method"]
    advice = [f"- {text}" for name, text in method["by_tool"].items() if name in tools]
    return "\n\n".join(filter(None, (method["intro"], "\n".join(advice))))


def with_rules(method: str, rules: list[str], replies: list[str]) -> str:
    """Append the named rules and reply forms to a method, except any that it already has."""
    texts = instructions()
    sections = (
        " ".join(text for name in names if (text := texts[kind][name]) not in method)
        for kind, names in (("rules", rules), ("reply", replies))
    )
    return "\n\n".join(filter(None, (method, *sections)))


def partial_answer(reply: str, *, tagged: bool) -> str:
    """Return what is certain of the answer in an unfinished reply, which may not have begun."""
    visible = re.sub(r"(?s)<(think|thinking)>.*?(</\1>|\Z)", "", reply)
    if not tagged:
        return visible.strip().rstrip(".")  # a short answer loses its full stop
    answer = visible.partition("<answer>")[2].partition("</answer>")[0]
    return re.sub(r"</?[a-z]{0,6}\Z", "", answer).strip()
