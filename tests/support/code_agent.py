"""Builders of scripted model replies for the code strategy."""

import json

import pytest

from openvlharness.sandbox.guest.confine import confinement_problem
from tests.support.providers import text_of

needs_confinement = pytest.mark.skipif(
    bool(confinement_problem()), reason="needs the sandbox to confine"
)


def cell_reply(code, purpose="Work", reasoning="It is needed."):
    """Return a model reply that runs `code` as a cell."""
    return _reply(purpose, reasoning, f"**Code**:\n```python\n{code}\n```")


def submit_reply(value):
    """Return a model reply that submits `value` as the answer."""
    return cell_reply(f"ReturnAnswer({value!r})", "Answer")


def tool_call_reply(tool, *positional, **named):
    call = json.dumps({"tool": tool, "args": list(positional) or named})
    return _reply("Work", "It is needed.", f"**Tool Call**:\n```json\n{call}\n```")


def verdict_reply(status, explanation="", *operations):
    return json.dumps({"status": status, "explanation": explanation, "checklist_ops": operations})


def last_feedback(body):
    """What a request says after the model's last turn."""
    messages = body["messages"]
    last = max((i for i, m in enumerate(messages) if m["role"] == "assistant"), default=0)
    return text_of({"messages": messages[last + 1 :]})


def _reply(purpose, reasoning, action):
    return f"**Purpose**: {purpose}\n**Reasoning**: {reasoning}\n**Next Goal**: Go on.\n{action}"
