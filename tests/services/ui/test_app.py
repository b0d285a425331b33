"""The web UI's HTTP routes and request checks, without a browser."""

import io
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote
from urllib.request import ProxyHandler, build_opener

import pytest
from PIL import Image

from openvlharness import evaluate
from openvlharness.cli import main
from openvlharness.services.ui import chat_routes
from tests.support import numbered_videos
from tests.support.evaluations import write_rows
from tests.support.images import draw_red_blue_halves, file_bytes
from tests.support.providers import request_images, text_of


def answer_events(chat):
    events = chat["sides"][0]["events"]
    return [e["body"] for e in events if e["body"]["type"] == "answered" and not e["member"]]


def unstreamed(requests):
    """Only the page asks for its replies as streams."""
    return [{k: v for k, v in body.items() if not k.startswith("stream")} for body in requests]


def upload(server, data=None, name="a.png"):
    return server.call(
        f"/api/uploads?name={quote(name)}", data or file_bytes(draw_red_blue_halves())
    )[1]["id"]


def test_cross_origin_requests_are_rejected(ui):
    server = ui()
    assert server.call("/api/runs", headers={"Origin": server.url})[0] == 200
    assert server.call("/", headers={"Sec-Fetch-Site": "cross-site"})[0] == 200  # a link to it
    for headers in (
        {"Host": f"elsewhere.example:{server.port}"},
        {"Origin": "https://elsewhere.example"},
        {"Origin": f"http://127.0.0.1:{server.port + 1}"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
    ):
        assert server.call("/api/runs", headers=headers)[0] == 403
        assert server.call("/api/questions", {"text": "Hi", "choice": {}}, headers)[0] == 403


def test_bad_uploads_and_questions_are_refused_with_the_cause(ui):
    server = ui(upload_limit=2**14)
    too_large = 413, {"detail": "the request is larger than the limit of 0.015625 MB"}
    assert server.call("/api/uploads", bytes(2**14 + 1)) == too_large
    assert server.call("/api/uploads", iter([bytes(2**14), b"!"])) == too_large  # with no length
    assert server.call("/api/uploads?name=a.png", b"")[1] == {"detail": "a.png: the file is empty"}
    for change, status, cause in (
        ({"text": " "}, 400, "text"),
        ({"choice": {"base_url": server.url}}, 400, "base_url"),
        ({"choice": {"tools": ["zom"]}}, 400, "zoom"),
        ({"uploads": ["../a.png"]}, 404, "add it again"),
        ({"choice": {"strategy": "direct"}, "compare": True}, 400, "needs tools"),
        ({"chat": "gone"}, 404, "no such chat"),
    ):
        got, reply = server.call("/api/questions", {"text": "Hi", "choice": {}} | change)
        assert (got, cause in reply["detail"]) == (status, True)


def test_no_file_outside_the_runs_is_served(provider, agent_for, ui, tmp_path):
    draw_red_blue_halves().save(tmp_path / "a.png")
    data = write_rows(tmp_path / "q.jsonl", [{"id": "a", "question": "?", "image": "a.png"}])
    folder = evaluate(data, agent_for(provider("Hi")), work_dir=tmp_path / "outputs").folder
    outside = shutil.copytree(folder, tmp_path / "outside")
    (tmp_path / "outputs" / "link").symlink_to(outside)
    (picture,) = (folder / "store" / "pictures").iterdir()
    server = ui()
    at = server.call("/api/runs")[1]["runs"][0]["at"]
    routes = ["/api/run?", "/api/row?id=a&", "/api/row/report?id=a&"]
    routes += [f"/api/row/pictures/{picture.stem}?id=a&"]

    def statuses(at):
        return [server.call(f"{route}at={quote(at)}")[0] for route in routes]

    assert statuses(at) == [200] * 4
    for elsewhere in ("../outside", str(outside), "link", f"{at}/store", "", "a\0"):
        assert statuses(elsewhere) == [404] * 4
    for path in (f"/api/row/pictures/..%2F..%2Fa?at={at}", "/examples/..%2Fapp.py"):
        assert server.call(path)[0] == 404
    picture.unlink()
    picture.symlink_to(tmp_path / "a.png")
    assert statuses(at) == [200, 200, 200, 404]
    (folder / "store" / "rows.jsonl").unlink()
    (folder / "store" / "rows.jsonl").symlink_to(outside / "store" / "rows.jsonl")
    assert statuses(at) == [404] * 4


def test_a_dead_model_server_is_named(ui):
    (answer,) = answer_events(ui().ask("Hello?"))
    assert answer["status"] == "unavailable"
    assert "127.0.0.1" in answer["error"]


def test_a_new_solver_or_a_team_gets_the_earlier_turns(provider, ui):
    model = provider("<answer>Red and blue</answer>")
    server = ui(model)
    chat = server.ask("Which colours?", uploads=[upload(server)])["chat"]
    server.ask("Which is left?", chat, model="other", strategy="direct")
    state = server.ask("And right?", chat, topology="independent", team_size=2)

    assert [answer["strategy"] for answer in answer_events(state)] == [
        "tools",
        "direct",
        "independent",
    ]
    assert [request["model"] for request in model.requests] == [
        "scripted",
        "other",
        *["scripted"] * 2,
    ]
    assert [len(request_images(request)) for request in model.requests] == [1] * 4
    for expected in ("Which colours?", "Red and blue", "Which is left?"):
        assert expected in text_of(model.requests[-1])


def test_the_exported_command_and_python_code_are_equivalent(
    provider, ui, tmp_path, monkeypatch, capsys
):
    model = provider("<answer>Yes</answer>")
    server, name, text = ui(model), "it's mine.png", '-1 or "$HOME"?\nSay \\n.'
    chat = server.ask(text, uploads=[upload(server, name=name)], tools=["zoom"], model="other")

    monkeypatch.chdir(tmp_path)
    assert main.run(shlex.split(chat["command"])[1:]) == 0
    exec(chat["python"], {})
    assert capsys.readouterr().out == "Yes\nYes\n"
    assert unstreamed(model.requests) == [model.requests[1]] * 3


def test_a_videos_frames_are_served(provider, ui, tmp_path):
    server = ui(provider("<answer>Stripes</answer>"))
    video = upload(
        server, numbered_videos.write_numbered_video(tmp_path / "c.mp4", 75).read_bytes(), "c.mp4"
    )
    assert server.call(f"/api/uploads/{video}")[0] == 200
    chat = server.ask("What is it?", uploads=[video], strategy="direct")
    frames = [e["body"] for e in chat["sides"][0]["events"] if e["body"]["type"] == "image_added"]
    assert frames[0]["origin"]["seconds"] < frames[-1]["origin"]["seconds"]
    _, picture = server.call(f"/api/chats/{chat['chat']}/pictures/{frames[-1]['image']}")
    assert Image.open(io.BytesIO(picture)).size == (160, 48)


def test_a_copied_follow_up_repeats_the_chat_with_two_files_of_one_name(
    provider, ui, tmp_path, capsys
):
    model = provider(lambda body: f"<answer>{len(request_images(body))} seen</answer>")
    server = ui(model)
    chat = server.ask("How many?", uploads=[upload(server)], tools=["zoom"])["chat"]
    other = upload(server, file_bytes(draw_red_blue_halves((60, 40))))
    state = server.ask("And now, it's two?", chat, [other], tools=["zoom"])

    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shell = subprocess.check_output(state["command"], shell=True, env=os.environ | {"PATH": path})
    exec(state["python"], {})
    assert (shell, capsys.readouterr().out) == (b"1 seen\n2 seen\n", "2 seen\n")
    assert unstreamed(model.requests) == model.requests[2:4] * 3


def test_a_chat_that_left_memory_is_read_again(provider, ui, monkeypatch):
    monkeypatch.setattr(chat_routes, "MAX_OPEN_CHATS", 1)
    server = ui(model := provider("<answer>Hi</answer>"))
    first = server.ask("Colours?", uploads=[upload(server)])["chat"]
    server.ask("Another")
    assert len(answer_events(server.ask("Again?", first))) == 2
    assert ("Colours?" in text_of(model.requests[2]), len(request_images(model.requests[2]))) == (
        True,
        1,
    )


def test_deleting_a_chat_leaves_nothing_of_it_but_a_shared_file(provider, ui):
    server = ui(provider("<answer>Hi</answer>"))
    shared, own = upload(server), upload(server, name="payslip.png")
    chat = server.ask("Secret words?", uploads=[shared, own])["chat"]
    server.ask("Other", uploads=[shared])
    assert server.call(f"/api/chats/{chat}/delete", {})[0] == 200
    folder = Path(os.environ["OVL_DATA_DIR"])
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert [path.name for path in files if path.suffix == ".png"] == ["a.png"]
    assert not any(word in path.read_bytes() for path in files for word in (b"Secret", b"payslip"))
    assert (folder / "history").stat().st_mode & 0o077 == 0
    assert server.call(f"/api/chats/{chat}")[0] == 404


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_the_command_opens_the_page_and_ends_on_ctrl_c(tmp_path, monkeypatch):
    monkeypatch.setenv("BROWSER", "echo opened %s")
    command = [sys.executable, "-m", "openvlharness", "ui", "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().removeprefix("opened ").strip()
            with build_opener(ProxyHandler({})).open(url) as page:
                assert "default-src 'none'" in page.headers["Content-Security-Policy"]
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def test_a_missing_work_folder_is_named(tmp_path, capsys):
    assert main.run(["ui", "--work-dir", str(tmp_path / "nowhere")]) == 2
    assert "nowhere: no such directory" in capsys.readouterr().err
