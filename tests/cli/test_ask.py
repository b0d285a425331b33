import json
import signal
import subprocess
import sys
import threading

import pytest

from openvlharness.cli.main import run
from tests.support.evaluations import ovl_process_args
from tests.support.http import closed_port
from tests.support.images import draw_red_blue_halves, file_bytes, pdf_bytes
from tests.support.providers import ScriptedReply, request_images, zoom_reply

ANSWER = "<answer>2</answer>"
JPEG = file_bytes(draw_red_blue_halves(), "JPEG")


@pytest.fixture(autouse=True)
def _working_directory_with_photo(tmp_path, monkeypatch):
    (tmp_path / "a.jpg").write_bytes(JPEG)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def ask(capsys):
    def command(url, *arguments):
        status = run(["ask", "--model", "m", "--base-url", url, "--tools", "zoom", *arguments])
        return status, *capsys.readouterr()

    return command


def test_the_answer_is_on_stdout_and_the_steps_on_stderr(provider, ask):
    server = provider(
        ScriptedReply("[bold]Look\x1b[2J", zoom_reply().calls), "<answer>2\x1b[2J</answer>"
    )
    status, out, err = ask(server.url, "a.jpg", "How many?")
    assert (status, out) == (0, "2[2J\n")
    assert "Zoom_In_Tool([250, 250, 750, 750]) → 120×60 px" in err
    assert "[bold]Look" in err
    assert "\x1b" not in err
    assert ask(provider(ANSWER).url, "-q", "No picture?") == (0, "2\n", "")


def test_json_schema_pages_and_report_options(provider, ask, tmp_path):
    (tmp_path / "doc.pdf").write_bytes(
        pdf_bytes([draw_red_blue_halves((100 * n, 100)) for n in (1, 2, 3)])
    )
    (tmp_path / "s.json").write_text('{"type": "object", "required": ["n"]}', "utf-16")
    server = provider('<answer>{"n": 2}</answer>')
    options = "--schema", "s.json", "--pages", "2-", "--report", "out/r.html"
    assert ask(server.url, "doc.pdf", *options, "a.jpg", "How many?")[:2] == (0, '{"n":2}\n')
    assert len(request_images(server.requests[0])) == 3
    assert "How many?" in (tmp_path / "out" / "r.html").read_text()
    result = json.loads(ask(server.url, "a.jpg", "How many?", "--json", "--schema", "s.json")[1])
    assert (result["prediction"], result["extra_records"]["value"]) == ('{"n":2}', {"n": 2})


def write_sparse_file(path):
    with path.open("wb") as file:
        file.truncate(50 * 2**30)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.write_bytes(JPEG[:-300]), "cut off"),
        (lambda path: path.write_text("<html>403</html>"), "web page"),
        (lambda path: path.mkdir(), "directory"),
        (write_sparse_file, "larger than the limit"),
    ],
)
def test_a_bad_file_is_a_one_line_error_before_any_model_call(provider, ask, tmp_path, make, cause):
    make(tmp_path / "b.png")
    server = provider(ANSWER)
    status, out, err = ask(server.url, "a.jpg", "b.png", "How many?")
    assert (status, out, server.received) == (2, "", [])
    (line,) = err.splitlines()
    assert line.startswith("ovl: b.png: ")
    assert cause in line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "the question is missing"),
        (["a.jpg"], "put a question after it"),
        (["How many?", "a.jpg"], "put a question after it"),
        (["a.jpg", "How", "many", "cups?"], "in quotes"),
        (["Why?", "--modle", "m"], "did you mean '--model'"),
        (["Why?", "--max-seconds", "0"], "above 0"),
        (["Why?", "--base-url", "localhost:1"], "expected an address"),
        (["Why?", "--config", "none.yaml"], "none.yaml: no such file"),
        (["Why?", "--schema", "a.jpg"], "a.jpg"),
        (["Why?", "--report", "."], "directory"),
        (["--report", "a.jpg", "Why?"], "HTML page"),
        (["a.jpg", "Why?", "--pages", "2"], "no PDF"),
    ],
)
def test_wrong_usage_is_reported(provider, ask, tmp_path, arguments, cause):
    server = provider(ANSWER)
    status, out, err = ask(server.url, *arguments)
    assert (status, out, server.received, len(err.splitlines())) == (2, "", [], 1)
    assert cause in err
    assert (tmp_path / "a.jpg").read_bytes() == JPEG


def test_a_failure_exits_with_1_and_still_writes_the_report(ask, tmp_path):
    with closed_port() as url:
        status, out, err = ask(url, "a.jpg", "How many?", "--report", "r.html")
    assert (status, out) == (1, "")
    assert "nothing is listening" in err.splitlines()[-1]
    assert "nothing is listening" in (tmp_path / "r.html").read_text()


def test_ctrl_c_stops_the_command_and_keeps_the_report(provider, tmp_path):
    asked, released = threading.Event(), threading.Event()
    server = provider(zoom_reply(), lambda _: asked.set() or (released.wait(60) and ANSWER))
    options = "--model", "m", "--base-url", server.url, "--report", "r.html"
    command = ovl_process_args("ask", "a.jpg", "How many?", *options)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert asked.wait(60)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30)[1].endswith("ovl: stopped\n")
    released.set()
    assert process.returncode == 130
    assert "Zoom_In_Tool" in (tmp_path / "r.html").read_text()


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "openvlharness", *arguments]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}


def test_heavy_libraries_are_imported_lazily(provider):
    for arguments in (["--help"], ["ask", "--help"]):
        assert not imported_by(*arguments) & {"torch", "numpy", "aiohttp", "pydantic"}
    served = imported_by("ask", "a.jpg", "Why?", "--model", "m", "--base-url", provider(ANSWER).url)
    assert "aiohttp" in served
    assert not served & {"torch", "transformers", "onnxruntime", "cv2"}


def test_list(capsys):
    assert run(["list", "--json"]) == 0
    lists = json.loads(capsys.readouterr().out)
    assert (len(lists["models"]), len(lists["providers"])) == (33, 5)
    assert {"tool": "zoom", "function": "Zoom_In_Tool", "status": "ready"} in lists["tools"]
    statuses = {row["tool"]: row["status"] for row in lists["tools"]}
    assert statuses["text_search"] == "ready; on when named"
    assert "SERPER_API_KEY" in statuses["image_search"]
    assert run(["list", "tools"]) == 0
    assert capsys.readouterr().out.split()[:3] == ["TOOL", "FUNCTION", "STATUS"]
    assert run(["aks"]) == 2
    assert "did you mean 'ask'" in capsys.readouterr().err
