import threading
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from openvlharness.services import access
from tests.support.browser import chromium, watched_page
from tests.support.http import closed_port
from tests.support.ui import TOKEN, Ui

expect.set_options(timeout=30_000)


@pytest.fixture
def held_reply():
    """A scripted reply that comes only once `held.release()` is called."""
    gate, reached = threading.Event(), threading.Event()

    def reply(text):
        return lambda body: reached.set() or (gate.wait(60) and text)

    reply.release, reply.reached = gate.set, reached
    yield reply
    gate.set()


@pytest.fixture
def ui(runtime, tmp_path):
    """Starts the page's server for a scripted model, on the runs in `work_dir`."""

    def start(server=None, work_dir=tmp_path / "outputs", model="scripted", **settings):
        url = server.url if server else stack.enter_context(closed_port())
        started = Ui(runtime, url, work_dir, **settings).start(model)
        stack.callback(started.stop)
        return started

    with ExitStack() as stack:
        yield start


@pytest.fixture
def visit(ui, monkeypatch):
    """Opens the page, which is closed before its server is.

    The browser counts as another account's, so each of its requests has to carry the token.
    """
    is_owners = access._is_from_own_account
    monkeypatch.setattr(
        access,
        "_is_from_own_account",
        lambda request: "Chrome" not in request.headers["User-Agent"] and is_owners(request),
    )

    def open_page(server, address="", *, may_fail=False):
        expected = ("Failed to load resource",) if may_fail else ()
        return pages.enter_context(
            watched_page(browser, f"{server.url}/?token={TOKEN}#{address}", expected=expected)
        )

    with chromium() as browser, ExitStack() as pages:
        yield open_page
