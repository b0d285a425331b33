import json
import os
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from openvlharness import build_agent
from openvlharness.trajectory.events import ToolReturned, events_of_type
from tests.support.http import Http, serve_http
from tests.support.images import draw_red_blue_halves
from tests.support.web import SERPER_KEY, Serper

TOOLS = {
    **dict.fromkeys(["serper_text_search", "searxng", "wikipedia"], "text_search"),
    **dict.fromkeys(["serper_image_search", "folder_search"], "image_search"),
    **dict.fromkeys(["serper_webpage_visit", "direct_fetch"], "web_visit"),
}


@pytest.fixture(autouse=True)
def _no_accounts_from_the_shell(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SERPER_", "IMAGE_UPLOAD_", "AWS_", "GCS_", "GOOGLE_")):
            monkeypatch.delenv(name)


@pytest.fixture
def start_server():
    """Starts a server from a function, or from a table of paths, and gives its address."""

    def start(respond):
        if isinstance(pages := respond, dict):
            return start(lambda received: pages.get(received.path, Http(404)))
        return stack.enter_context(serve_http(respond))

    with ExitStack() as stack:
        yield start


@pytest.fixture
def serper(start_server):
    """Starts a scripted Serper, whose `settings` point a backend at it."""

    def start(*script):
        server = Serper(list(script))
        server.settings = {"base_url": start_server(server), "key": SERPER_KEY}
        return server

    return start


@dataclass
class ToolRun:
    answer: object
    results: list
    main: object
    auxiliary: object

    @property
    def text(self):
        return self.results[-1].text

    @property
    def degraded(self):
        return [note.kind for note in self.answer.degradations]


@pytest.fixture
def run_tool_calls(provider, runtime):
    """Has an agent make `calls` on the given backends. With no `replies` nothing is summarised."""

    def run(*calls, replies=(), photo=None, profile=None, config=None, **backends):
        script = [json.dumps(reply) if isinstance(reply, dict) else reply for reply in replies]
        main, auxiliary = provider(*calls, "<answer>done</answer>"), provider(*script)
        quiet = {} if replies else {"summarize": False}
        models = {
            "main": {"name": "main", "base": main.url},
            "auxiliary": {"name": "small", "base": auxiliary.url, "profile": profile or {}},
        }
        tools = {
            name: settings if name == "folder_search" else {**quiet, **settings}
            for name, settings in backends.items()
        }
        chosen = {TOOLS[name]: {"backend": name} for name in backends}
        whole = {
            "agent": {"model_service": "main"},
            "capabilities": {"tools": {"zoom": {}, **chosen}},
            "services": {"models": models, "tools": tools},
            **(config or {}),
        }
        answer = build_agent(whole, runtime=runtime).ask(
            photo or draw_red_blue_halves(), "What is this?"
        )
        assert answer.text == "done"
        return ToolRun(answer, events_of_type(answer.events, ToolReturned), main, auxiliary)

    return run
