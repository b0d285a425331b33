# ruff: noqa: E501 - servers' own messages are kept whole
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from openvlharness import Trajectory
from openvlharness.base.errors import RejectedError
from openvlharness.base.http import HttpEndpoint, HttpResponse
from openvlharness.models.server_errors import classify_error
from openvlharness.trajectory.events import NoteRecorded, events_of_type
from tests.support.http import HANG_UP, Http, closed_port
from tests.support.providers import ScriptedReply

ANSWER = "<answer>7</answer>"


def error_response(status, message="", headers=None, **fields):
    return Http(status, {"error": {"message": message, **fields}}, headers or {})


@pytest.mark.parametrize(
    "trouble",
    [
        *(error_response(status) for status in (408, 409, 429, 500, 502, 503, 504, 529)),
        error_response(400, headers={"x-should-retry": "true"}),
        error_response(429, code="slow_down", headers={"retry-after-ms": "5"}),
        error_response(200, "upstream died", code=502),
        Http(200, {"choices": [{"error": {"code": 502, "message": "died"}, "message": {}}]}),
        Http(200, b'{"choices": [{"message": {"content": "<answer>'),
        Http(200, b"<html>gateway</html>"),
        Http(200, b""),
        Http(200, {"choices": []}),
        Http(200, {"choices": [{"message": None}]}),
        Http(200, [1]),
        Http(200, b"{", {"Content-Length": 500}),
        HANG_UP,
    ],
    ids=lambda trouble: f"{trouble.status} {trouble.body}"[:50],
)
def test_transient_error_is_retried_and_recorded(provider, agent_for, trouble):
    answer = agent_for(provider(trouble, trouble, ANSWER)).ask("Why?")
    assert answer.text == "7"
    assert [note.kind for note in events_of_type(answer.events, NoteRecorded)] == ["retry", "retry"]


def test_a_failed_response_is_retried_by_its_code(provider, agent_for):
    failed = {"status": "failed", "output": [], "error": {"code": "server_error", "message": "x"}}
    bad_image = {**failed, "error": {"code": "invalid_image", "message": "unreadable"}}
    entry = {"alias": "gpt-5.5"}
    assert agent_for(provider(Http(200, failed), ANSWER), entry=entry).ask("Why?").text == "7"
    assert agent_for(provider(Http(200, bad_image)), entry=entry).ask("Why?").status == "rejected"


@pytest.mark.parametrize(
    ("trouble", "status", "cause"),
    [
        (error_response(401, "Incorrect API key"), "unavailable", "needs a key"),
        (Http(400, [{"error": {"message": "API key not valid."}}]), "unavailable", "needs a key"),
        (error_response(404, "The model `m` does not exist."), "unavailable", "no such model"),
        (error_response(400, "m is not a valid model ID"), "unavailable", "no such model"),
        (Http(404, b"<h1>Not Found</h1>"), "unavailable", "check the URL"),
        (Http(307, b"", {"Location": "/elsewhere"}), "unavailable", "check the URL"),
        (error_response(402, "Payment required"), "unavailable", "no credit"),
        (error_response(429, type="insufficient_quota"), "unavailable", "no credit"),
        (error_response(429, code="project_spend_limit_exceeded"), "unavailable", "no credit"),
        (error_response(429, type="exceeded_current_quota_error"), "unavailable", "no credit"),
        (error_response(429, headers={"Retry-After": "600"}), "unavailable", "asks to wait 600 s"),
        (error_response(503, "gone", {"x-should-retry": "false"}), "unavailable", "gone"),
        (error_response(500, "image input is not supported"), "rejected", "image input"),
        (error_response(403, "Your input was flagged by moderation"), "rejected", "refused"),
        (error_response(400, "temperature must be 1"), "rejected", "temperature must be 1"),
        (ScriptedReply("No.", finish="content_filter"), "rejected", "refused"),
    ],
)
def test_permanent_error_fails_at_once_with_its_cause(provider, agent_for, trouble, status, cause):
    server = provider(trouble)
    answer = agent_for(server).ask("Why?")
    assert (answer.status, len(server.requests)) == (status, 1)
    assert cause in answer.error


def test_nothing_listening_is_not_retried(agent_for):
    with closed_port() as url:
        answer = agent_for(SimpleNamespace(url=url)).ask("Why?")
    assert (answer.status, events_of_type(answer.events, NoteRecorded)) == ("unavailable", [])
    assert f"cannot reach {url}/v1/chat/completions: nothing is listening" in answer.error


def test_retries_run_out(provider, agent_for):
    server = provider(error_response(503, "overloaded"))
    answer = agent_for(server, entry={"retry": 2}).ask("Why?")
    assert (answer.status, len(server.requests)) == ("unavailable", 3)
    assert "after 3 attempts: HTTP 503: overloaded" in answer.error


def test_retries_on_timeout(provider, agent_for):
    released = threading.Event()
    server = provider(lambda _: released.wait(20) and "too late", ANSWER)
    assert agent_for(server, entry={"timeout": 1}).ask("Why?").text == "7"
    released.set()


def test_a_wrong_key_is_named_but_never_shown(provider, agent_for, monkeypatch):
    monkeypatch.setenv("MODEL_API_KEY", "sk-very-secret")
    answer = agent_for(provider(ANSWER, key="sk-other", may_refuse=True)).ask("Why?")
    assert "refused the key" in answer.error
    assert "MODEL_API_KEY" in answer.error
    assert b"very-secret" not in answer.trajectory.to_json()


@pytest.mark.parametrize(("key", "sent"), [("sk-1\n", "Bearer sk-1"), ("EMPTY", None), ("", None)])
def test_the_authorization_header(provider, agent_for, key, sent):
    server = provider(ANSWER)
    agent_for(server, entry={"key": key}).ask("Why?")
    assert server.received[0].headers.get("Authorization") == sent


def test_a_429_pauses_every_caller_of_the_endpoint(provider, agent_for):
    times, throttled, trajectory = [], threading.Event(), Trajectory()
    trajectory.follow(lambda event: isinstance(event.body, NoteRecorded) and throttled.set())

    def stamped(reply):
        return lambda _: times.append(time.monotonic()) or reply

    server = provider(stamped(error_response(429, headers={"Retry-After": "0.6"})), stamped(ANSWER))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(agent_for(server).ask, "One?", trajectory=trajectory)
        assert throttled.wait(20)
        assert agent_for(server).ask("Two?").text == first.result().text == "7"
    assert min(times[1:]) - times[0] >= 0.6


def test_retry_after_may_be_a_date():
    headers = {"retry-after": formatdate(time.time() + 60, usegmt=True)}
    assert 30 < HttpResponse(429, headers, b"").retry_after <= 60
    assert HttpResponse(429, {"retry-after": "soon"}, b"").retry_after is None


@pytest.mark.parametrize(
    ("fields", "why", "limit"),
    [
        ({"message": "This model's maximum context length is 8192 tokens. However, "}, "too_long", 8192),
        ({"message": "The decoder prompt (length 9000) is longer than the maximum model length of 4096."}, "too_long", 4096),
        ({"message": "Input length (9000) exceeds model's maximum context length (2048)."}, "too_long", 2048),
        ({"message": "You passed 9000 input tokens and requested 0 output tokens. However, the model's context length is only 1024 tokens"}, "too_long", 1024),
        ({"message": "x", "type": "exceed_context_size_error", "n_ctx": 512}, "too_long", 512),
        ({"message": "Too much input.", "code": "context_length_exceeded"}, "too_long", None),
        ({"message": "prompt is too long: 210000 tokens > 200000 maximum"}, "too_long", 200000),
        ({"message": "At most 4 image(s) may be provided in one prompt."}, "too_many_images", 4),
        ({"message": "registry.ollama.ai/library/llava does not support tools"}, "tools_refused", None),
    ],
)  # fmt: skip
def test_limits_are_parsed_from_errors(fields, why, limit):
    refusal = classify_error(
        HttpResponse(400, {}, b""), {"error": fields}, HttpEndpoint("http://model"), "KEY"
    )
    assert isinstance(refusal, RejectedError)
    assert (refusal.reason, refusal.limit) == (why, limit)


@pytest.mark.parametrize("flaw", [rb'\ud83d"', b'\xf0\x9f"', b'", "logprob": NaN'])
def test_slightly_malformed_reply_is_not_retried(provider, agent_for, flaw):
    server = provider(
        Http(200, b'{"choices": [{"message": {"content": "<answer>7</answer>%s}}]}' % flaw)
    )
    assert (agent_for(server).ask("Why?").text, len(server.requests)) == ("7", 1)


def test_no_part_of_an_echoed_key_is_shown(provider, agent_for):
    key = "sk-" + "secret" * 20
    answer = agent_for(provider(Http(200, {"you sent": key})), entry={"key": key}).ask("Why?")
    assert b"secret" not in answer.trajectory.to_json()


def test_rejected_temperature_is_dropped_with_a_warning(provider, agent_for):
    server = provider(
        lambda body: error_response(400, "invalid temperature") if "temperature" in body else ANSWER
    )
    answer = agent_for(server, entry={"temperature": 0}).ask("Why?")
    assert (answer.text, [note.kind for note in answer.degradations]) == ("7", ["option_dropped"])


@pytest.mark.parametrize("reply", [HANG_UP, Http(200, b"<html>Welcome to nginx</html>")])
def test_an_address_that_is_no_model_server_fails_quickly(provider, agent_for, reply):
    server = provider(reply)
    assert "check the address" in agent_for(server).ask("Why?").error
    assert len(server.requests) == 4
    known = provider(ANSWER, *[reply] * 6, ANSWER)
    assert [agent_for(known).ask("Why?").text for _ in range(2)] == ["7", "7"]
