import json
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from openvlharness.builders.models import is_ollama
from openvlharness.config.models import resolve_model
from openvlharness.config.schema import Config, ModelSection
from openvlharness.models import server_info
from tests.support.http import Http, serve_http
from tests.support.images import draw_red_blue_halves
from tests.support.providers import Provider, zoom_reply

ENTRY = {"name": "Eyes", "profile": {"family": "ollama"}}


@dataclass
class Ollama:
    """Lists a model only once it is loaded. Where Ollama drops messages, this refuses them."""

    window: object
    loaded: bool = False

    def __post_init__(self):
        self.chat = Provider(
            [zoom_reply(), zoom_reply(0, 0, 900, 900), "<answer>2</answer>"], kind="ollama"
        )

    def __call__(self, received):
        if (received.method, received.path) == ("GET", "/api/ps"):
            other = {"model": "eyes:70b", "context_length": 262144}
            ours = {"model": "eyes:latest", "context_length": self.window}
            return Http(200, {"models": [other, ours] if self.loaded else [other]})
        body = json.loads(received.body)
        if body["model"].lower() != "eyes":
            return Http(404, {"error": f"model '{body['model']}' not found"})
        self.loaded = True
        if received.path == "/api/generate":
            assert "prompt" not in body
            return Http(200, {"response": "", "done": True, "done_reason": "load"})
        self.chat.window = self.window if isinstance(self.window, int) else None
        return self.chat(received)


@pytest.fixture
def ask(agent_for):
    def question(server, config=None, entry=ENTRY):
        with serve_http(server) as url:
            agent = agent_for(SimpleNamespace(url=url), config, entry=entry)
            return agent.ask(draw_red_blue_halves((3000, 2000)), "How many colours?")

    return question


@pytest.mark.parametrize("cap", [None, 168000])
def test_requests_fit_a_small_window_and_the_fix_is_given_once(ask, cap):
    server = Ollama(4096)
    answer = ask(server, {"agent": {"max_context_length": cap}})
    assert (answer.text, len(server.chat.requests), server.chat.refusals) == ("2", 3, [])
    [note] = answer.degradations
    assert "4,096 tokens" in note.text
    assert "OLLAMA_CONTEXT_LENGTH=32768" in note.text


def test_a_large_window_is_left_alone_unless_the_user_caps_it(ask):
    assert ask(Ollama(65536)).exchange.profile.context_window == 65536
    capped = ask(Ollama(65536), {"agent": {"max_context_length": 9000}})
    assert (capped.exchange.profile.context_window, capped.degradations) == (9000, [])


@pytest.mark.parametrize("window", [None, "4096"])
def test_an_unknown_window_is_reported(ask, window):
    answer = ask(Ollama(window))
    assert answer.text == "2"
    assert "agent.max_context_length" in str(answer.events)


def test_a_model_that_is_not_pulled(ask):
    answer = ask(Ollama(4096), entry={**ENTRY, "name": "other:8b"})
    assert answer.status == "unavailable"
    assert "ollama pull other:8b" in answer.error


def test_a_restart_with_a_larger_window_is_noticed(agent_for, monkeypatch):
    monkeypatch.setattr(server_info, "WINDOW_TTL_SECONDS", -1)
    with serve_http(server := Ollama(4096)) as url:
        agent = agent_for(SimpleNamespace(url=url), entry=ENTRY)
        assert agent.ask(draw_red_blue_halves(), "How many?").degradations
        server.window, server.loaded = 32768, False
        assert not agent.ask(draw_red_blue_halves(), "How many?").degradations


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"name": "ollama/m"}, True),
        ({"name": "m", "base": "http://gpu.invalid:11434"}, True),
        ({"name": "m", "base": "http://gpu.invalid", "profile": {"family": "ollama"}}, True),
        ({"name": "m", "base": "http://gpu.invalid:11434", "profile": {"family": "qwen"}}, False),
        ({"name": "m", "base": "http://gpu.invalid:8000"}, False),
    ],
)
def test_which_entries_are_ollama(entry, expected):
    entry = ModelSection(**entry)
    assert (
        is_ollama(entry, resolve_model(Config(services={"models": {"m": entry}})).base) is expected
    )
