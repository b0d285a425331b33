"""The web UI on a model server that streams its replies, in a real browser."""

import json
import threading

import pytest
from playwright.sync_api import expect

from tests.support.providers import ScriptedReply, text_of, zoom_reply
from tests.support.ui import ask, assert_accessible, attach

CALLS = [("Visual_Grounding_Tool", {"query": "red square"}), *zoom_reply(0, 0, 500, 1000).calls]
CALLS_AS_TEXT = "".join(
    f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    for name, arguments in CALLS
)
RECORD_ANSWERS = """() => {
    window.shown = new Set();
    const record = () => shown.add(document.querySelector(".answer")?.textContent ?? "");
    const changes = {subtree: true, childList: true, characterData: true};
    new MutationObserver(record).observe(document, changes);
}"""


@pytest.mark.parametrize(
    ("kind", "first_reply"),
    [
        ("vllm", ScriptedReply("I will look.", CALLS)),
        ("ollama", ScriptedReply("I will look.", CALLS)),
        ("vllm", ScriptedReply(f"I will look.{CALLS_AS_TEXT}")),
    ],
    ids=["vLLM", "Ollama", "vLLM with the wrong parser"],
)
def test_streamed_calls_become_steps_and_only_the_answer_is_shown_as_it_is_written(
    provider, ui, visit, kind, first_reply
):
    is_in_call, end_call, end_answer = (threading.Event() for _ in range(3))

    def hold(delta):
        if "coords" in json.dumps(delta):
            is_in_call.set()
            end_call.wait(60)
        if delta.get("content") == " left":
            end_answer.wait(60)

    last_reply = "<thinking>I saw it.</thinking><answer>Red is on the left</answer>"
    model = provider(first_reply, last_reply, kind=kind, before_delta=hold)
    page = visit(ui(model, profile={"family": "ollama"} if kind == "ollama" else None))
    page.evaluate(RECORD_ANSWERS)
    attach(page)
    ask(page, "Where is the red?")
    try:
        assert is_in_call.wait(30)
        expect(page.locator(".step .time")).to_have_text(["Running…"])  # half a call is not run
        end_call.set()
        expect(page.locator(".partial-answer")).to_have_text("Red is on the")
        expect(page.locator(".status")).to_have_text("Working")
        expect(page.locator(".step .summary").first).to_have_text("1 found")
        expect(page.locator(".viewport .box-label").first).to_have_text("1 · red square")
        assert_accessible(page)
    finally:
        end_call.set()
        end_answer.set()

    expect(page.locator(".headline")).to_have_text("Red is on the left")
    expect(page.locator(".partial-answer")).to_have_count(0)
    shown = " ".join(page.evaluate("[...shown]"))
    leaks = "_Tool", "query", "coords", "{", "<", "I will look", "I saw it"
    assert [text for text in leaks if text in shown] == []
    assert [request["stream"] for request in model.requests] == [True, True]
    (calls,) = (m["tool_calls"] for m in model.requests[1]["messages"] if m.get("tool_calls"))
    assert [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in calls] == CALLS
    assert "Cropped" in text_of(model.requests[1])


def test_half_an_answer_is_not_kept_when_it_is_stopped(provider, ui, visit, held_reply):
    def hold(delta):
        return delta.get("content") == " left" and held_reply("")(delta)

    page = visit(ui(provider("<answer>On the left</answer>", before_delta=hold)))
    ask(page, "Where?")
    expect(page.locator(".partial-answer")).to_have_text("On the")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".status")).to_have_text("Stopped")
    expect(page.locator(".answer")).not_to_contain_text("On the")
