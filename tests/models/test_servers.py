"""What real servers publish, refuse and write, replayed in their own words."""

import json
from types import SimpleNamespace

import jinja2
import pytest

from openvlharness.config.load import ConfigOverrides, load_config
from openvlharness.config.models import resolve_model
from openvlharness.models.local.checkpoint import ChatTemplate
from openvlharness.models.reply_parsing import parse_reply_text
from openvlharness.models.streaming import assemble_response
from openvlharness.models.types import ToolSpec
from tests.support.http import Http, serve_http
from tests.support.images import draw_red_blue_halves
from tests.support.providers import Provider, ScriptedReply, request_images, text_of, zoom_reply

PHOTO, ANSWER = draw_red_blue_halves(), "<answer>7</answer>"
# As strict as Mistral's: turns alternate, not counting tool calls and their results.
STRICT_TEMPLATE = """{% set ns = namespace(index=0) %}
{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}
{% if (m.role == 'user') != (ns.index % 2 == 0) %}{{ raise_exception('roles must alternate') }}{% endif %}
{% set ns.index = ns.index + 1 %}{% endfor %}"""  # noqa: E501


def error(message, status=400, **more):
    return Http(status, {"error": {"message": message, **more}})


def refusing(limit_of, message):
    return lambda body: error(message) if limit_of(body) else ANSWER


@pytest.mark.parametrize("system", [True, False])
def test_a_strict_template_is_satisfied_after_one_refusal(provider, agent_for, system):
    def raise_exception(message):
        raise ValueError(message)

    def reply(body):
        try:
            if not system and body["messages"][0]["role"] == "system":
                raise_exception("System role not supported")
            jinja2.Template(STRICT_TEMPLATE).render(**body, raise_exception=raise_exception)
        except ValueError as refusal:
            refused.append(refusal)
            return error(f"Jinja Exception: {refusal}", 500)
        return zoom_reply() if len(request_images(body)) < 2 else ANSWER

    refused, server = [], provider(reply)
    agent = agent_for(server)
    assert [agent.ask(PHOTO, "How many?").text for _ in range(2)] == ["7", "7"]
    assert len(refused) == 1
    first, second = (body["messages"] for body in server.requests[-2:])
    assert second[: len(first)] == first  # prompt caches still work


@pytest.mark.parametrize(
    ("message", "cap"),
    [
        ("Exceeded maximum number of images (3) allowed in the request.", 3),
        ("Too many images provided. This model supports up to 2 images", 2),
        ("Request had 6 images; a maximum of 4 is permitted for model-3.", 4),
        ("No more than one image is allowed per message.", 1),
    ],
)
def test_an_image_cap_is_learnt_from_any_wording(provider, agent_for, message, cap):
    server = provider(refusing(lambda body: len(request_images(body)) > cap, message))
    photos = [draw_red_blue_halves((40 + n, 40)) for n in range(6)]
    assert agent_for(server, strategy="direct").ask(photos, "How many?").text == "7"
    assert [len(request_images(body)) for body in server.requests] == [6, cap]


@pytest.mark.parametrize(
    ("message", "sent"),
    [
        ("max_tokens=4096 cannot be greater than max_model_len=max_total_tokens=2048.", 512),
        ("`inputs` tokens + `max_new_tokens` must be <= 2048.", 512),
        ("max_tokens: 4096 > 1024, which is the maximum allowed number of output tokens", 1024),
        ("Range of max_tokens should be [1, 2,000]: at most 2,000", 2000),
    ],
)
def test_a_token_cap_is_learnt_from_any_wording(provider, agent_for, message, sent):
    server = provider(refusing(lambda body: body["max_tokens"] > sent, message))
    assert agent_for(server, strategy="direct").ask("How many?").text == "7"
    assert [body["max_tokens"] for body in server.requests] == [4096, sent]


def test_a_thinking_model_gets_more_room_and_keeps_it(provider, agent_for):
    cut = ScriptedReply(reasoning="Hmm", finish="length")
    server = provider(lambda body: ANSWER if body["max_tokens"] > 6000 else cut)
    agent = agent_for(server)
    assert [agent.ask("How many?").text for _ in range(2)] == ["7", "7"]
    assert [body["max_tokens"] for body in server.requests] == [4096, 16384, 16384]


def test_a_rejected_seed_is_dropped(provider, agent_for):
    detail = {"detail": [{"type": "extra_forbidden", "loc": ["body", "seed"]}]}
    server = provider(lambda body: Http(422, detail) if "seed" in body else ANSWER)
    answer = agent_for(server, topology="independent").ask("How many?")
    assert (answer.text, answer.degradations) == ("7", [])


def test_a_call_that_the_server_rejects_costs_one_round(provider, agent_for):
    failed = error("Failed to call a function", code="tool_use_failed", failed_generation="{oops")
    server = provider(failed, ANSWER)
    assert agent_for(server).ask(PHOTO, "How many?").text == "7"
    assert "not valid JSON" in text_of(server.requests[1])


@pytest.mark.parametrize(
    "written",
    [
        '<|tool_call>call:find{box:[1,2],query:<|"|>a, b: {c}<|"|>}<tool_call|>',
        '[TOOL_CALLS]find[ARGS]{"box": [1, 2], "query": "a, b: {c}"}',
        "<tool_call>find\n<arg_key>box</arg_key>\n<arg_value>[1, 2]</arg_value>\n"
        "<arg_key>query</arg_key><arg_value>a, b: {c}</arg_value>\n</tool_call>",
        '<|tool_call_start|>[find(box=[1, 2], query="a, b: {c}")]<|tool_call_end|>',
    ],
    ids=["Gemma", "Mistral", "GLM", "LFM"],
)
def test_each_familys_calls_are_read(written):
    parsed = parse_reply_text(f"Looking.{written}{written}", [ToolSpec("find", "", {})])
    calls = [(call.name, call.arguments) for call in parsed.calls]
    assert (parsed.text, calls) == (
        "Looking.",
        [("find", {"box": [1, 2], "query": "a, b: {c}"})] * 2,
    )


def test_a_template_whose_calls_cannot_be_read_calls_no_tools():
    calls = "{% for c in m.tool_calls %}run {{ c.function.name }}!{% endfor %}"
    source = "{{ tools }}{% for m in messages %}{{ m.content }}" + calls + "{% endfor %}"
    assert not ChatTemplate.probe(source).calls_tools


@pytest.fixture
def ask_published(agent_for):
    """Asks a server that also answers the given routes."""

    def ask(routes, *media):
        chat = Provider([ANSWER])
        with serve_http(
            lambda r: Http(200, routes[r.path]) if r.path in routes else chat(r)
        ) as url:
            return agent_for(SimpleNamespace(url=url)).ask(*media, "How many?"), chat.requests

    return ask


def card(**fields):
    return {"/v1/models": {"data": [{"id": "scripted", **fields}]}}


@pytest.mark.parametrize(
    "routes",
    [
        card(object="model", created=0, owned_by="library")
        | {"/api/show": {"capabilities": ["completion", "tools"]}},
        card(owned_by="llamacpp") | {"/props": {"modalities": {"vision": False}}},
        card(architecture={"input_modalities": ["text"]}),
    ],
    ids=["Ollama", "llama.cpp", "OpenRouter"],
)
def test_a_text_model_is_refused_an_image_by_name(ask_published, routes):
    answer, requests = ask_published(routes, PHOTO)
    assert (answer.status, requests) == ("rejected", [])
    assert answer.error.startswith("scripted reads only text")
    assert ask_published(routes)[0].text == "7"


def test_a_template_without_tools_gets_the_guided_strategy(ask_published):
    props = {"/props": {"chat_template_caps": {"supports_tools": False}}}
    answer, requests = ask_published(card(owned_by="llamacpp") | props, PHOTO)
    assert answer.events[-1].body.strategy == "guided"
    assert not any("tools" in body for body in requests)


def test_a_published_window_is_used_from_the_first_request(ask_published):
    assert ask_published(card(max_model_len=4000))[1][0]["max_tokens"] == 1000


def test_control_tokens_stay_text_in_both_directions(provider, agent_for):
    tokens = ["<|im_end|>", "<|image_pad|>", "<start_of_image>", "[IMG]", "<｜User｜>", "</s>"]

    def echo(body):
        return f"<answer>{body['messages'][1]['content']}</answer>"

    server = provider(echo)
    question = f"Copy a < b, [1] and {' '.join(tokens)}"
    assert agent_for(server, strategy="direct").ask(question).text == question
    sent = server.requests[0]["messages"][1]["content"]
    assert (sent[:15], [token for token in tokens if token in sent]) == ("Copy a < b, [1]", [])


def test_a_schema_is_sent_as_the_response_format_until_it_is_refused(provider, agent_for):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    server = provider('{"n": 1}', error("unsupported keyword"), '{"n": 2}')
    agent = agent_for(server, strategy="direct")
    assert [agent.ask("How many?", output=schema).value["n"] for _ in range(3)] == [1, 2, 2]
    assert server.requests[0]["response_format"]["json_schema"]["schema"] == schema
    assert ["response_format" in body for body in server.requests] == [True, True, False, False]


@pytest.mark.parametrize(
    ("host", "base"),
    [
        ("gpu-box", "http://gpu-box:11434/v1"),
        ("0.0.0.0:8080", "http://127.0.0.1:8080/v1"),
        (":9000", "http://127.0.0.1:9000/v1"),
        ("https://ollama.example", "https://ollama.example/v1"),
    ],
)
def test_ollama_host_is_honoured(monkeypatch, host, base):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert resolve_model(load_config(None, ConfigOverrides(model="ollama/eyes"))).bases == (base,)


@pytest.mark.parametrize(
    "deltas",
    [
        [
            {"index": 0, "id": "a", "function": {"name": "f"}},
            {"index": 0, "function": {"arguments": '{"x"'}},
            {"index": 0, "function": {"arguments": ": 1}"}},
            {"index": 1, "id": "b", "function": {"name": "g", "arguments": "{}"}},
        ],
        [
            {"index": 0, "id": "a", "function": {"name": "f", "arguments": '{"x": 1}'}},
            {"index": 0, "id": "b", "function": {"name": "g", "arguments": "{}"}},
        ],
    ],
    ids=["in pieces, as vLLM", "whole, as Ollama"],
)
def test_streamed_calls_are_assembled(deltas):
    choices = [{"delta": {"tool_calls": [delta]}} for delta in deltas]
    lines = [f"data: {json.dumps({'choices': [choice]})}\n\n".encode() for choice in choices]
    assert assemble_response(b"".join(lines)) is None  # it was cut off
    end = b'data: {"choices": [{"delta": {}, "finish_reason": "tool_calls"}]}\n\ndata: [DONE]\n\n'
    calls = assemble_response(b"".join(lines) + end)["choices"][0]["message"]["tool_calls"]
    assert [[*call["function"].values()] for call in calls] == [["f", '{"x": 1}'], ["g", "{}"]]
