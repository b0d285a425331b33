# ruff: noqa: E501 - servers' own messages are kept whole
"""Where one provider departs from the protocol, in the shapes that its users report."""

from dataclasses import replace

import pytest

from openvlharness.agents.types import ConversationTurn, Question
from openvlharness.base.http import HttpEndpoint, HttpResponse
from openvlharness.context import SamplingOptions
from openvlharness.models.server_errors import classify_error
from tests.support.http import Http
from tests.support.providers import text_of

ANSWER = "<answer>7</answer>"


def finish_response(reason, **choice):
    return Http(200, {"choices": [{"index": 0, "finish_reason": reason, **choice}]})


def error_response(status, message, **fields):
    return Http(status, {"error": {"message": message, **fields}})


def gemini_quota(window, delay):
    details = [
        {"violations": [{"quotaId": f"GenerateRequestsPer{window}PerProjectPerModel-FreeTier"}]},
        {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": delay},
    ]
    error = {"code": 429, "message": "You exceeded your current quota", "details": details}
    return Http(429, [{"error": error}])


def classify_response(reply):
    return classify_error(
        HttpResponse(reply.status, {}, b""), reply.body, HttpEndpoint("http://127.0.0.1"), "KEY"
    )


@pytest.mark.parametrize(
    ("reply", "status", "cause"),
    [
        (finish_response("content_filter: PROHIBITED_CONTENT"), "rejected", "refused"),
        (gemini_quota("Day", "31s"), "unavailable", "today's quota"),
        (gemini_quota("Minute", "300s"), "unavailable", "asks to wait 301 s"),
        (error_response(429, "Rate limit exceeded: free-models-per-day."), "unavailable", "today's quota"),
        (error_response(403, "Key limit exceeded"), "unavailable", "no credit"),
        (error_response(400, "You have reached your specified API usage limits."), "unavailable", "credit"),
        (error_response(400, "Provider returned error", metadata={"raw": "odd"}), "rejected", "error: odd"),
        (Http(500, {"error": "this model is missing data required for image input"}), "rejected", "image"),
    ],
)  # fmt: skip
def test_permanent_errors_are_not_retried(provider, agent_for, reply, status, cause):
    server = provider(reply)
    answer = agent_for(server).ask("Why?")
    assert (answer.status, len(server.requests)) == (status, 1)
    assert cause in answer.error


@pytest.mark.parametrize("reason", ["error", "abort"])
def test_an_aborted_reply_is_not_the_answer(provider, agent_for, reason):
    half = finish_response(reason, message={"role": "assistant", "content": "I count 3"})
    assert agent_for(provider(half, ANSWER)).ask("Why?").text == "7"


def test_gemini_is_told_of_a_call_that_it_withheld(provider, agent_for):
    server = provider(finish_response("function_call_filter: MALFORMED_FUNCTION_CALL"), ANSWER)
    assert agent_for(server).ask("Why?").text == "7"
    assert "not valid JSON" in text_of(server.requests[1])


def test_geminis_thinking_is_counted(provider, agent_for):
    reply = finish_response("stop", message={"content": ANSWER})
    reply.body["usage"] = {"prompt_tokens": 20, "completion_tokens": 5, "total_tokens": 425}
    (usage,) = agent_for(provider(reply)).ask("Why?").usage.values()
    assert (usage.input_tokens, usage.output_tokens, usage.reasoning_tokens) == (20, 405, 400)


def test_gemini_names_its_wait_in_the_body():
    assert classify_response(gemini_quota("Minute", "38.2s")).wait == 39


@pytest.mark.parametrize(
    ("reply", "limit"),
    [
        (error_response(400, "input length and `max_tokens` exceed context limit: 197000 + 8192 > 200000"), 200000),
        (error_response(400, "Provider returned error", metadata={"raw": "prompt is too long: 9 tokens > 8 maximum"}), 8),
        (error_response(429, "Request too large for m on tokens per min (TPM): Limit 30000, Requested 30601."), None),
    ],
)  # fmt: skip
def test_a_request_that_must_shrink(reply, limit):
    assert (classify_response(reply).reason, classify_response(reply).limit) == ("too_long", limit)


def test_claude_keeps_the_temperature_where_it_takes_one_of_two(provider, agent_for):
    both = error_response(400, "`temperature` and `top_p` cannot both be specified for this model.")
    server = provider(lambda body: both if {"temperature", "top_p"} <= body.keys() else ANSWER)
    agent = agent_for(server)
    context = replace(agent.new_context(), sampling=SamplingOptions(temperature=0.2, top_p=0.9))
    assert agent.runtime.run(agent.solve(Question(("Why?",)), context)).text == "7"
    assert server.requests[-1]["temperature"] == 0.2


def test_an_empty_turn_is_not_sent_as_one(provider, agent_for):
    agent = agent_for(provider(ANSWER))
    earlier = ConversationTurn("user", ("How?",)), ConversationTurn("assistant", ("",))
    assert agent.runtime.run(agent.solve(Question(("Why?",), earlier=earlier))).text == "7"
