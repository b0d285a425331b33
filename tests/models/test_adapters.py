"""Whole questions against servers as strict as the providers."""

import json
from itertools import pairwise

import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import ResponseOutputItem
from pydantic import TypeAdapter

from tests.support.http import Http
from tests.support.images import BLUE, RED, draw_red_blue_halves, is_near_colour
from tests.support.openai_types import find_type_mismatch, request_type
from tests.support.providers import Provider, ScriptedReply, request_images, text_of, zoom_reply

LEFT, RIGHT = {"coords": [0, 0, 400, 1000]}, {"coords": [600, 0, 1000, 1000]}
SEVERAL_TURNS = (
    ScriptedReply(
        "Looking.", [("Zoom_In_Tool", LEFT), ("Zoom_In_Tool", RIGHT)], reasoning="Both halves."
    ),
    ScriptedReply(calls=[("Zoom_In_Tool", '{"coords": [0, 0, 5')]),
    ScriptedReply(
        '<tool_call>{"name": "Zoom_In_Tool", "arguments": {"coords": [0, 0, 9, 9]}}</tool_call>'
    ),
    zoom_reply(image_id="tool_generated_image_2"),
    "<answer>blue</answer>",
)
CHAT, RESPONSES = {}, {"alias": "gpt-5.5", "reasoning_effort": "low"}


@pytest.mark.parametrize(
    ("kind", "entry"),
    [
        ("vllm", {"alias": "qwen3-vl-8b-instruct", "top_k": 20}),
        ("openai", RESPONSES),
        ("gemini", {"profile": {"family": "gemini"}}),
        ("moonshot", {"alias": "kimi-k3"}),
        ("ollama", {"profile": {"family": "ollama"}}),
    ],
)
def test_several_tool_turns_complete(provider, agent_for, kind, entry):
    server = provider(*SEVERAL_TURNS, kind=kind)
    answer = agent_for(server, entry=entry).ask(
        draw_red_blue_halves(), "Which colour is on the right?"
    )
    assert (answer.status, answer.text, len(server.requests)) == ("answered", "blue", 5)
    assert len(request_images(server.requests[-1])) == 5


@pytest.mark.parametrize(("route", "entry"), [("completions", CHAT), ("responses", RESPONSES)])
def test_bodies_fit_the_official_types_and_only_grow(provider, agent_for, route, entry):
    script = [ScriptedReply(step.text, step.calls) for step in SEVERAL_TURNS[:-1]]
    server = provider(*script, "<answer>x</answer>")
    agent_for(server, entry=entry, tools=["zoom", "coding"]).ask(
        draw_red_blue_halves(), "Which colour?"
    )
    assert [find_type_mismatch(body, request_type(route)) for body in server.requests] == [None] * 5
    histories = [body.get("messages") or body["input"] for body in server.requests]
    assert all(later[: len(earlier)] == earlier for earlier, later in pairwise(histories))


@pytest.mark.parametrize(
    "body",
    [
        {"model": "m"},
        {"model": "m", "messages": [], "top_k": 1},
        {"model": "m", "messages": [{"role": "tool", "content": "no call id"}]},
        {"model": "m", "messages": [{"role": "user", "content": [{"type": "input_text"}]}]},
    ],
)
def test_the_type_check_can_fail(body):
    assert find_type_mismatch(body, request_type("completions"))


def test_the_scripted_replies_fit_the_official_types():
    server = Provider([])
    head = {"id": "c", "created": 1, "model": "m", "object": "chat.completion"}
    assert ChatCompletion.model_validate(head | server._completion(SEVERAL_TURNS[0], 0))
    output = server._response(SEVERAL_TURNS[0], 0)["output"]
    assert len(TypeAdapter(list[ResponseOutputItem]).validate_python(output)) == 4


def test_parallel_results_come_together_and_then_their_images(provider, agent_for):
    server = provider(SEVERAL_TURNS[0], "<answer>x</answer>")
    agent_for(server).ask(draw_red_blue_halves(), "Which colours?")
    assistant, first, second, pictures, update = server.requests[1]["messages"][-5:]
    assert [first["tool_call_id"], second["tool_call_id"]] == [
        c["id"] for c in assistant["tool_calls"]
    ]
    assert [part.get("text", "image") for part in pictures["content"]] == [
        *("tool_generated_image_1:", "image", "tool_generated_image_2:", "image")
    ]
    left, right = request_images(pictures)
    assert is_near_colour(left.getpixel((5, 5)), RED)
    assert is_near_colour(right.getpixel((5, 5)), BLUE)
    assert update["content"].startswith("Environment Update")


def test_responses_gets_its_output_back_unchanged(provider, agent_for):
    server = provider(SEVERAL_TURNS[0], "<answer>x</answer>", kind="openai")
    answer = agent_for(server, entry=RESPONSES).ask(draw_red_blue_halves(), "Which colours?")
    first, second = server.requests
    assert (
        second["input"][len(first["input"]) :][:4]
        == server._response(SEVERAL_TURNS[0], 0)["output"]
    )
    assert (
        len(request_images([i for i in second["input"] if i.get("type") == "function_call_output"]))
        == 2
    )
    assert (first["reasoning"], first["include"]) == (
        {"effort": "low"},
        ["reasoning.encrypted_content"],
    )
    assert answer.usage["solver"].reasoning_tokens == 8


def test_reasoning_with_nothing_after_it_is_not_sent_back(provider, agent_for):
    server = provider(ScriptedReply(finish="length"), "<answer>x</answer>", kind="openai")
    assert agent_for(server, entry=RESPONSES).ask("Why?").text == "x"


def test_reasoning_without_its_encrypted_content_is_not_sent_back(provider, agent_for):
    def bare(_):
        reply = server._response(zoom_reply(), 0)
        del reply["output"][0]["encrypted_content"]
        return Http(200, reply)

    server = provider(bare, "<answer>x</answer>", kind="openai")
    assert agent_for(server, entry=RESPONSES).ask(draw_red_blue_halves(), "Why?").text == "x"


def test_commentary_is_not_the_answer(provider, agent_for):
    reply = Provider([])._response(ScriptedReply("Real."), 0)
    aside = {**reply["output"][1], "phase": "commentary"}
    aside["content"] = [{"type": "output_text", "text": "<answer>Aside.</answer>"}]
    reply["output"].insert(1, aside)
    assert agent_for(provider(Http(200, reply)), entry=RESPONSES).ask("Why?").text == "Real."


def test_chat_reasoning_goes_back_in_the_field_that_it_came_in(provider, agent_for):
    server = provider(SEVERAL_TURNS[0], "<answer>x</answer>")
    agent_for(server).ask(draw_red_blue_halves(), "Which?")
    (assistant,) = (m for m in server.requests[1]["messages"] if m["role"] == "assistant")
    assert assistant["reasoning"] == "Both halves."


def test_a_server_that_wants_max_completion_tokens_gets_it(provider, agent_for):
    server = provider("<answer>x</answer>", kind="openai", may_refuse=True)
    agent = agent_for(server, entry={"max_tokens": 77})
    assert [agent.ask("One?").text, agent.ask("Two?").text] == ["x", "x"]
    assert (len(server.refusals), server.requests[0]["max_completion_tokens"]) == (1, 77)


def test_options_go_at_the_top_level(provider, agent_for):
    options = {"temperature": 0.7, "top_k": 20, "repetition_penalty": 1.0, "max_tokens": 900}
    server = provider("<answer>x</answer>", model="Qwen/Qwen3-VL-8B-Instruct")
    agent_for(server, entry={"alias": "qwen3-vl-8b-instruct", **options}).ask("Why?")
    assert options.items() <= server.requests[0].items()


def test_arguments_as_an_object_and_repeated_ids_are_accepted(provider, agent_for):
    calls = [
        {"id": "0", "function": {"name": "Zoom_In_Tool", "arguments": a}} for a in (LEFT, RIGHT)
    ]
    odd = Http(200, {"choices": [{"message": {"tool_calls": calls}}]})
    server = provider(odd, "<answer>x</answer>")
    assert agent_for(server).ask(draw_red_blue_halves(), "Which?").text == "x"
    assert len(request_images(server.requests[1])) == 3


def test_text_that_looks_like_our_own_json_stays_text(provider, agent_for):
    question = 'What is "}],\\"x": data:image/png;base64,@ \ud800 猫?'
    server = provider("<answer>x</answer>")
    agent_for(server, strategy="direct").ask(draw_red_blue_halves(), question)
    sent = json.loads(server.received[-1].body)["messages"][-1]["content"][1]["text"]
    assert sent == question.replace("\ud800", "?")
    assert "猫" in text_of(server.requests[0])


@pytest.mark.parametrize(("alias", "sent"), [("gpt-5.4", {"effort": "medium"}), ("gpt-5.5", None)])
def test_a_model_that_would_not_reason_by_itself_is_told_to(provider, agent_for, alias, sent):
    server = provider("<answer>x</answer>", kind="openai")
    agent_for(server, entry={"alias": alias}).ask("Why?")
    assert server.requests[0].get("reasoning") == sent
