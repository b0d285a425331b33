"""`ovl chat`: from a pipe, at a terminal, and with the web UI on the same store."""

import io
import os
import select
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from openvlharness.cli.main import run
from tests.support.evaluations import solver_flags
from tests.support.images import draw_red_blue_halves
from tests.support.providers import request_images, text_of
from tests.support.ui import Ui

COMMAND = sys.executable, "-m", "openvlharness", "chat"


@pytest.fixture
def chat(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    draw_red_blue_halves().save("my photo.png")
    draw_red_blue_halves((60, 40)).save("b.png")

    def pipe(server, text, *arguments):
        monkeypatch.setattr(sys, "stdin", io.StringIO(text))
        return run(["chat", *arguments, *solver_flags(server)]), *capsys.readouterr()

    return pipe


def test_a_piped_chat_adds_files_and_is_continued_without_them(chat, provider, runtime, tmp_path):
    model = provider(lambda body: f"<answer>{len(request_images(body))} seen</answer>")
    lines = "\ufeffHow many?\r\n\r\n/add my photo.png\r\nAnd now?\r\n"
    assert chat(model, lines, "b.png")[:2] == (0, "1 seen\n2 seen\n")
    for name in ("b.png", "my photo.png"):
        Path(name).unlink()
    page = Ui(runtime, model.url, tmp_path).start()
    (listed,) = page.call("/api/chats")[1]["chats"]
    page.ask("From the page?", listed["id"])
    assert chat(model, "Still?\n", "--continue")[:2] == (0, "2 seen\n")
    assert "From the page?" in text_of(model.requests[-1])
    assert len(page.call(f"/api/chats/{listed['id']}")[1]["turns"]) == 4
    page.stop()


@pytest.mark.parametrize(
    ("text", "arguments", "words"),
    [("/add c.png\nWhy?\n", (), "c.png: no such file"), ("", ("-c",), "no chat to continue")],
)
def test_bad_input_ends_a_piped_chat_with_its_cause(chat, provider, text, arguments, words):
    status, out, err = chat(provider("Hi"), text, *arguments)
    assert (status, out, words in err) == (2, "", True)


def test_a_chat_of_version_1_opens_and_a_later_version_is_refused(chat, provider):
    stored = Path(__file__).parents[1] / "releases" / "history-1"
    folder = shutil.copytree(stored, Path(os.environ["OVL_DATA_DIR"]) / "history")
    model = provider("<answer>Blue</answer>")
    assert chat(model, "And on the right?\n", "--continue")[:2] == (0, "Blue\n")
    assert "What is on the left?" in text_of(model.requests[0])
    assert len(request_images(model.requests[0])) == 1
    (database := sqlite3.connect(folder / "history.sqlite")).execute("PRAGMA user_version=99")
    database.close()
    assert "upgrade openvlharness" in chat(model, "Why?\n")[2]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal and signals")
def test_ctrl_c_stops_only_the_question_and_a_kill_loses_nothing(chat, provider):
    reached, release = threading.Semaphore(0), threading.Event()

    def stall(body):
        reached.release()
        return release.wait(60) and "Late"

    model = provider(stall, "<answer>Quick</answer>", stall, "<answer>Back</answer>")
    keyboard, terminal = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)

    def wait_for(text):
        seen = b""
        while text not in seen:
            assert select.select([keyboard], [], [], 30)[0], seen
            seen += os.read(keyboard, 1)

    with subprocess.Popen([*COMMAND, "-q", *solver_flags(model)], **streams) as process:
        try:
            wait_for(b"> ")
            os.write(keyboard, b"First?\n")
            assert reached.acquire(timeout=30)
            process.send_signal(signal.SIGINT)
            wait_for(b"Stopped")
            wait_for(b"> ")
            os.write(keyboard, b"\x1b[A Again\n")  # the up arrow recalls the last question
            wait_for(b"Quick")
            os.write(keyboard, b"Third?\n")
            assert reached.acquire(timeout=30)
        finally:
            process.kill()
            release.set()
    assert chat(model, "Fourth?\n", "--continue")[:2] == (0, "Back\n")
    asked = text_of(model.requests[-1])
    assert (asked.count("First?"), "First? Again" in asked, "Third?" in asked) == (1, True, False)
