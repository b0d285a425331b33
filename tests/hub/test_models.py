"""Downloads run in a process of their own, against a hub that the test serves on loopback."""

import contextlib
import hashlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from openvlharness.base.errors import InputError, MissingExtraError
from openvlharness.builders.spatial import RECONSTRUCTION_ENGINES
from openvlharness.context import Context
from openvlharness.hub import models as product

COMMIT = "a" * 40
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
NEEDED = {
    "config.json": b"{}",
    "chat_template.jinja": b"{{ messages }}",
    "tokenizer.json": b"[]",
    "model.safetensors.index.json": json.dumps({"weight_map": dict(enumerate(SHARDS))}).encode(),
    SHARDS[0]: b"1" * 50_000,
    SHARDS[1]: b"2" * 70_000,
}
EXTRA = ["README.md", "modeling.py", "pytorch_model.bin", "pytorch_model.bin.index.json"]
EXTRA += ["model.fp16.safetensors", "consolidated.safetensors", "onnx/model.onnx", "onnx/a.json"]
TILED_PROCESSOR = {
    "image_seq_len": 64,
    "image_processor": {"size": {"longest_edge": 512}, "max_image_size": {"longest_edge": 512}},
}

CLIENT = """
import asyncio, json, sys
from openvlharness.base.errors import UnavailableError
from openvlharness.context import Context
from openvlharness.hub.models import fetch_model

async def main(context):
    try:
        result = {{"folder": str({call})}}
    except UnavailableError as error:
        result = {{"error": str(error)}}
    print(json.dumps(result | {{"events": [vars(e.body) for e in context.trajectory]}}))
    assert not {{"torch", "transformers"}} & set(sys.modules)

{setup}
asyncio.run(main(Context()))
"""


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append((self.command, path, self.headers["User-Agent"]))
        if hub.refusal and hub.refusal[0] in path:
            _, status, code = hub.refusal
            self.reply(b"{}", status, {"X-Error-Code": code})
        elif hub.stall_in == "no listing" and "/tree/" in path:
            hub.resume.wait(60)
        elif path.endswith(f"/tree/{COMMIT}"):
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": "0"}
                for name, data in hub.files.items()
            ]
            listing = json.dumps([*tree, {"type": "directory", "path": "x", "oid": "0"}])
            self.reply(listing.encode(), stall=hub.stall_in == "half a listing")
        elif path == "/api/models/acme/tiny":  # out of date, as a mirror's may be
            self.reply(json.dumps({"id": "acme/tiny", "sha": "b" * 40}).encode())
        elif not (file := re.fullmatch(f"/acme/tiny/resolve/(?:main|{COMMIT})/(.+)", path)):
            self.reply(b"{}", 404, {"X-Error-Code": "RevisionNotFound"})
        elif (data := hub.files.get(file[1])) is None:
            self.reply(b"{}", 404, {"X-Error-Code": "EntryNotFound"})
        else:
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest()}
            self.reply(data, 200, headers, stall=file[1] == hub.stall_in)

    do_HEAD = do_GET

    def reply(self, data, status=200, headers=None, stall=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(data[: len(data) // 2])
                if stall:
                    self.server.stalled.set()
                    self.server.resume.wait(60)
                self.wfile.write(data[len(data) // 2 :])


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.home, self.requests, self.refusal, self.stall_in = home, [], None, None
        self.files = NEEDED | {name: name.encode() for name in EXTRA}
        self.stalled, self.resume = threading.Event(), threading.Event()

    def environment(self):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        local = {"HF_HOME": str(self.home), "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}"}
        return inherited | local | {"no_proxy": "127.0.0.1"}

    def run_ovl(self, *arguments):
        command = [sys.executable, "-m", "openvlharness", *arguments]
        return subprocess.run(command, env=self.environment(), capture_output=True, text=True)

    def start(self, call='await fetch_model("acme/tiny", context)', setup="", **variables):
        return subprocess.Popen(
            [sys.executable, "-c", CLIENT.format(call=call, setup=setup)],
            env=self.environment() | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    def fetch(self, *args, **options):
        return result_of(self.start(*args, **options))

    def downloads(self):
        return [Path(p).name for verb, p, _ in self.requests if verb == "GET" and "/resolve/" in p]


def result_of(process):
    output, errors = process.communicate(timeout=50)
    assert (process.returncode, errors.decode()) == (0, "")
    return json.loads(output)


def downloaded_files(result):
    return {file.name: file.read_bytes() for file in Path(result["folder"]).iterdir()}


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "home") as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.resume.set()
        server.shutdown()


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    first = hub.fetch()
    assert downloaded_files(first) == NEEDED
    size = sum(map(len, NEEDED.values()))
    last = first["events"][-1]
    assert (last["task"], last["done"], last["total"]) == ("Downloading acme/tiny", size, size)
    assert [event["finished"] for event in first["events"]].count(True) == last["finished"] == 1
    assert not any("torch/" in agent or "agent/" in agent for _, _, agent in hub.requests)

    hub.requests.clear()
    assert hub.fetch() == {"folder": first["folder"], "events": []}
    assert hub.requests == []


def test_the_weights_can_be_left_for_later(hub):
    configuration = 'await fetch_model("acme/tiny", context, weights=False)'
    first = hub.fetch(configuration)
    assert downloaded_files(first).keys() == {n for n in NEEDED if "safetensors" not in n}
    assert product.weight_bytes(Path(first["folder"])) == 120_000
    assert not list(hub.home.rglob("refs/main"))  # other programs would take it for complete
    assert hub.fetch(configuration, HF_HUB_OFFLINE="1")["folder"] == first["folder"]
    assert "unset HF_HUB_OFFLINE" in hub.fetch(HF_HUB_OFFLINE="1")["error"]
    assert downloaded_files(hub.fetch()) == NEEDED
    assert sorted(hub.downloads()) == sorted(NEEDED)


def test_only_a_question_for_the_model_downloads_its_weights(hub, examples):
    pytest.importorskip("torch")
    hub.files["config.json"] = b'{"model_type": "idefics3", "vision_config": {}}'
    hub.files["processor_config.json"] = json.dumps(TILED_PROCESSOR).encode()
    command = ["ask", "--model", "acme/tiny", "--tools", "ocr"]
    invoice = examples / "receipts" / "invoice.pdf"
    assert "1,323.00" in hub.run_ovl(*command, invoice, "What is the total?").stdout
    assert not set(SHARDS) & set(hub.downloads())
    assert "cannot be loaded" in hub.run_ovl(*command, "Why is the sky blue?").stderr
    assert set(SHARDS) <= set(hub.downloads())


def test_ovl_fetch_downloads_the_weights(hub):
    pytest.importorskip("torch")
    done = hub.run_ovl("fetch", "--model", "acme/tiny", "--tools", "zoom")
    assert (done.returncode, sorted(hub.downloads())) == (0, sorted(NEEDED)), done


def test_a_run_downloads_the_weights_before_its_first_row(hub, tmp_path):
    pytest.importorskip("torch")
    hub.refusal = (SHARDS[0], 403, "")
    (rows := tmp_path / "rows.jsonl").write_text('{"question": "Why?", "answer": "So."}\n')
    done = hub.run_ovl(
        "eval", "--data", rows, "--model", "acme/tiny", "--work-dir", tmp_path / "run"
    )
    assert (done.returncode, "cannot download acme/tiny" in done.stderr) == (1, True), done
    assert not [file for file in (tmp_path / "run").rglob("*.jsonl") if file.stat().st_size]


def test_pickled_weights_are_taken_only_where_there_are_no_others(hub):
    hub.files = {"config.json": b"{}", "pytorch_model.bin": b"weights"}
    assert downloaded_files(hub.fetch()) == hub.files


@pytest.mark.parametrize("files", [["config.json", "model.gguf"], ["model.safetensors"]])
def test_a_repository_without_weights_is_refused(hub, files):
    hub.files = dict.fromkeys(files, b"{}")
    assert "no weights in the transformers format" in hub.fetch()["error"]


@pytest.mark.parametrize("file", ["tokenizer.json", SHARDS[1]])
def test_a_killed_download_is_not_taken_for_a_complete_one(hub, file):
    hub.stall_in = file
    process = hub.start()
    assert hub.stalled.wait(50)
    process.kill()
    process.communicate()
    assert list(hub.home.rglob("*.incomplete"))
    assert "unset HF_HUB_OFFLINE" in hub.fetch(HF_HUB_OFFLINE="1")["error"]

    hub.resume.set()
    assert downloaded_files(hub.fetch()) == NEEDED
    assert sorted(hub.downloads()) == sorted([*NEEDED, file])
    assert not list(hub.home.rglob("*.incomplete"))


def test_files_damaged_later_are_downloaded_again(hub):
    folder = Path(hub.fetch()["folder"])
    (folder / SHARDS[0]).write_bytes(b"cut")
    (folder / "tokenizer.json").resolve().unlink()
    assert "error" in hub.fetch(HF_HUB_OFFLINE="1")
    assert downloaded_files(hub.fetch()) == NEEDED


def test_what_another_program_downloaded_works_offline(hub):
    folder = Path(hub.fetch()["folder"])
    (folder.parent.parent / product.RECEIPT_FILE).unlink()
    assert downloaded_files(hub.fetch(HF_HUB_OFFLINE="1")) == NEEDED
    (folder / SHARDS[1]).unlink()
    assert "error" in hub.fetch(HF_HUB_OFFLINE="1")


def test_calls_and_processes_share_one_download(hub):
    call = '(await asyncio.gather(*(fetch_model("acme/tiny", context) for _ in range(3))))[2]'
    hub.stall_in = SHARDS[1]  # enough has arrived by then for progress to be reported
    processes = [hub.start(call), hub.start(call)]
    assert hub.stalled.wait(50)
    threading.Timer(1, hub.resume.set).start()
    results = [result_of(process) for process in processes]
    assert [downloaded_files(result) for result in results] == [NEEDED, NEEDED]
    assert sorted(hub.downloads()) == sorted(NEEDED)
    assert any(0 < e["done"] < e["total"] for result in results for e in result["events"])


def test_a_cancelled_call_returns_and_lets_the_process_end(hub):
    setup = """
async def cancelled(context):
    task = asyncio.create_task(fetch_model("acme/tiny", context))
    while not len(context.trajectory):
        await asyncio.sleep(0.01)
    task.cancel()
    await asyncio.wait([task])
    return task.cancelled()
"""
    hub.stall_in = SHARDS[0]
    result = hub.fetch("await cancelled(context)", setup)
    assert result["folder"] == "True"
    assert result["events"][-1]["finished"]


@pytest.mark.parametrize(
    ("refusal", "words"),
    [
        (("/api/", 404, "RepoNotFound"), "no such model; check the name"),
        (("/api/", 401, "RepoNotFound"), "no such model; check the name"),
        (("/api/", 403, ""), "refused (HTTP 403)"),
        (("/resolve/", 404, "RepoNotFound"), "no such model; check the name"),
        (("/resolve/", 401, "RepoNotFound"), "no such model; check the name"),
        (("/resolve/", 503, ""), "HTTP 503; try again later"),
        (("/resolve/", 403, ""), "refused (HTTP 403)"),
        (("/resolve/", 401, "GatedRepo"), "it is gated; request access"),
    ],
)
def test_http_error_is_one_line_and_is_not_retried(hub, refusal, words):
    hub.refusal = refusal
    error = hub.fetch()["error"]
    assert error.startswith("cannot download acme/tiny: ")
    assert words in error
    assert "\n" not in error
    assert sum(refusal[0] in path for _, path, _ in hub.requests) == 1


def test_a_file_listing_that_keeps_failing_is_one_line_too(hub):
    hub.refusal = ("/tree/", 503, "")
    no_waiting = "import time; time.sleep = lambda seconds: None"  # the library retries this one
    error = hub.fetch(setup=no_waiting)["error"]
    assert error == "cannot download acme/tiny: the Hub answered HTTP 503; try again later"
    assert hub.downloads() == []


@pytest.mark.parametrize("sent", ["no listing", "half a listing"])
def test_a_file_listing_that_goes_silent_times_out(hub, sent):
    hub.stall_in = sent
    assert "the list of files timed out after 3 s" in hub.fetch(HF_HUB_ETAG_TIMEOUT="1")["error"]


def test_a_hub_that_is_down_or_silent_is_named_as_the_cause(hub):
    with socket.socket() as local:
        local.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{local.getsockname()[1]}"
        assert "cannot be reached" in hub.fetch(HF_ENDPOINT=endpoint)["error"]
        local.listen()
        assert "timed out" in hub.fetch(HF_ENDPOINT=endpoint, HF_HUB_ETAG_TIMEOUT="1")["error"]


def test_a_full_disk_is_found_before_any_download(hub):
    setup = "import shutil, types; shutil.disk_usage = lambda _: types.SimpleNamespace(free=9)"
    assert "there is no room in" in hub.fetch(setup=setup)["error"]
    assert hub.downloads() == []


def test_a_cache_that_cannot_be_written_is_named(hub):
    hub.home.write_text("a file")
    assert "cannot be written; set HF_HOME" in hub.fetch()["error"]


async def test_a_folder_is_used_only_when_complete(tmp_path):
    for name in ["config.json", "model.safetensors.index.json", *SHARDS]:
        with pytest.raises(InputError, match=f"lacks {name.removesuffix('.index.json')}"):
            await product.fetch_model(str(tmp_path), Context())
        (tmp_path / name).write_bytes(NEEDED[name])
    assert await product.fetch_model(str(tmp_path), Context()) == tmp_path


@pytest.mark.parametrize(
    "name",
    ["", " ", "./gone", "/gone/model", "a/b/c", "a b", "a/../b", "a--b", "a\0", "a\n", "x" * 999],
    ids=lambda name: repr(name[:12]),
)
async def test_invalid_name_is_an_input_error(name):
    with pytest.raises(InputError, match="neither a folder nor a name on the model hub"):
        await product.fetch_model(name, Context())


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(MissingExtraError, match="Detection needs the 'local' extra"):
        product.require_local_extra("Detection")


def test_a_local_folder_does_not_replace_a_default_model(tmp_path, monkeypatch):
    from openvlharness.hub.models import _local_model_folder

    package = Path(__file__).parents[2] / "src" / "openvlharness"
    sources = [*package.glob("backends/**/*.py"), package / "models" / "local" / "__init__.py"]
    default = re.compile(r'(?:^[A-Z_]+|model: str) = "([\w-]+/[\w.-]*[A-Z-][\w.-]*)"', re.MULTILINE)
    names = {name for file in sources for name in default.findall(file.read_text("utf-8"))}
    names |= {engine.model for engine in RECONSTRUCTION_ENGINES.values()}
    assert len(names) > 8
    monkeypatch.chdir(tmp_path)
    for name in names:
        (folder := tmp_path / name).mkdir(parents=True)
        for file in ("config.json", "model.safetensors"):
            (folder / file).touch()
        assert (_local_model_folder(name), _local_model_folder(f"./{name}")) == (
            None,
            folder.resolve(),
        )
