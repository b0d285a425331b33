"""Chats that outlive their server, in a real browser."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from openvlharness.config.validation import TOKEN_VARIABLE
from openvlharness.services.chats.store import STORE_VERSION
from openvlharness.services.ui.chat_routes import MAX_OPEN_CHATS
from tests.support.browser import chromium, watched_page
from tests.support.evaluations import solver_flags
from tests.support.images import draw_squares, file_bytes
from tests.support.providers import request_images, text_of, zoom_reply
from tests.support.ui import TOKEN, ask, assert_accessible, attach


@contextmanager
def ui_process(model, folder, port=0):
    """Yield the address that a real `ovl ui` prints. The process ends by SIGKILL."""
    command = sys.executable, "-m", "openvlharness", "ui", "--no-browser", f"--port={port}"
    options = {"cwd": folder, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, *solver_flags(model)], **options) as process:
        try:
            yield next(line for line in process.stderr if "listening" in line).split()[-1]
        finally:
            process.kill()


def image_widths(locator):
    """The widths of the images as they were loaded. It fails for one that the server lacks."""
    return locator.evaluate_all(
        """images => Promise.all(images.map(image => {
            image.loading = "eager";
            return image.decode().then(() => image.naturalWidth);
        }))"""
    )


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_server_that_is_killed_in_a_question_loses_nothing(
    provider, held_reply, tmp_path, monkeypatch
):
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    script = (
        zoom_reply(0, 0, 500, 1000),
        "<answer>Red</answer>",
        zoom_reply(image_id="input_image_2"),
    )
    model = provider(*script, held_reply("<answer>Too late</answer>"), "<answer>Back</answer>")
    with ExitStack() as first_server, chromium() as browser:
        url = first_server.enter_context(ui_process(model, tmp_path))
        with watched_page(browser, url, expected=("Failed to load resource",)) as page:
            text, banner = page.get_by_role("textbox", name="Question"), page.locator("#connection")
            attach(page, name="first.png")
            ask(page, "What is on the left?")
            expect(page.locator(".headline")).to_have_text("Red")
            attach(page, file_bytes(draw_squares((90, 90), red=[(30, 30, 60, 60)])), "second.png")
            ask(page, "And in this one?")
            expect(page.locator(".turn")).to_have_count(2)  # the first has three steps too
            expect(page.locator(".attachment")).to_have_count(0)
            steps = page.locator(".turn:last-child .step .time")
            expect(steps).to_have_count(3)
            attach(page, file_bytes(draw_squares((70, 70))), "draft.png")
            expect(page.locator(".attachment")).to_contain_text("70 × 70")
            text.fill("My next")
            assert held_reply.reached.wait(30)

            first_server.close()
            expect(banner).to_contain_text("The connection is lost")
            text.press_sequentially(" question")
            expect(page.locator(".headline")).to_have_text("Red")
            assert_accessible(page)

            with ui_process(model, tmp_path, urlsplit(url).port):
                expect(banner).to_be_empty()
                for _ in ("as it reconnects", "after a reload"):
                    expect(page.locator(".status")).to_have_text(["Unchecked", "Interrupted"])
                    expect(page.locator("h1")).to_have_text(
                        ["What is on the left?", "And in this one?"]
                    )
                    expect(steps.last).to_have_text("Did not finish")
                    expect(text).to_have_value("My next question")
                    expect(page.locator(".attachment bdi")).to_have_text(["draft.png"])
                    page.reload()
                expect(steps).to_have_count(3)
                assert image_widths(page.locator(".viewport img")) == [200, 90]
                assert len(image_widths(page.locator(".step img"))) == 2  # both crops

                text.press("Enter")
                expect(page.locator(".headline")).to_have_text(["Red", "Back"])
    asked = model.requests[-1]
    assert [image.size for image in request_images(asked)] == [(200, 100), (70, 70)]
    assert ("What is on the left?" in text_of(asked), "this one" in text_of(asked)) == (True, False)


@pytest.mark.parametrize("version", range(1, STORE_VERSION + 1))
def test_a_stored_chat_of_each_version_opens_and_goes_on(provider, ui, visit, version):
    stored = Path(__file__).parents[2] / "releases" / f"history-{version}"
    shutil.copytree(stored, Path(os.environ["OVL_DATA_DIR"]) / "history")
    page = visit(ui(model := provider("<answer>Blue</answer>")))
    page.get_by_role("link", name="What is on the left?").click()

    expect(page.locator(".headline")).to_have_text("Red")
    expect(page.locator(".caption bdi")).to_have_text("halves.png")
    assert image_widths(page.locator(".viewport img")) == [200]
    assert len(image_widths(page.locator(".step img"))) == 1
    ask(page, "And on the right?")
    expect(page.locator(".headline")).to_have_text(["Red", "Blue"])
    assert "What is on the left?" in text_of(model.requests[0])
    assert len(request_images(model.requests[0])) == 1


def test_a_question_in_the_terminal_is_followed_on_the_page(provider, ui, visit, held_reply):
    model = provider(held_reply("<answer>Hello</answer>"))
    page = visit(ui(model), may_fail=True)
    command = sys.executable, "-m", "openvlharness", "chat", "-q", *solver_flags(model)
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as terminal:
        try:
            print("From the terminal?", file=terminal.stdin, flush=True)
            assert held_reply.reached.wait(120)
            page.get_by_role("link", name="Working…").click()
            expect(page.locator(".status")).to_have_text("Working")
            page.get_by_role("button", name="Stop").click()
            expect(page.locator(".composer .error-message")).to_contain_text("stop it there")
        finally:
            held_reply.release()
    expect(page.locator(".headline")).to_have_text("Hello")
    expect(page.get_by_role("button", name="Ask")).to_be_visible()
    expect(page.get_by_role("textbox", name="Question")).to_have_value("")


def test_the_oldest_of_many_chats_is_kept(provider, ui, visit):
    server = ui(provider("<answer>Hi</answer>"))
    for number in range(MAX_OPEN_CHATS + 1):
        server.ask(f"Chat {number}?")
    page = visit(server)
    page.get_by_role("button", name="Show more").click()
    expect(page.locator(".chats li")).to_have_count(MAX_OPEN_CHATS + 1)
    page.get_by_role("link", name="Chat 0?").click()
    expect(page.locator(".headline")).to_have_text("Hi")
