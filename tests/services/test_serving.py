import argparse
import asyncio
import gzip
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from aiohttp.test_utils import make_mocked_request

from openvlharness.base.errors import InputError, UnavailableError
from openvlharness.cli.main import run
from openvlharness.cli.serve import add_server_options, listen_address
from openvlharness.services import serving
from openvlharness.services.access import HttpError, ListenAddress
from openvlharness.services.serving import (
    RequestQueue,
    create_app,
    json_response,
    read_form,
    read_json,
)
from tests.support.routers import send_request, serve_app, server_process

FORM = {"Content-Type": "multipart/form-data; boundary=b"}
PART = b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n%s\r\n'


def echo_app():
    async def echo(request):
        return json_response(await read_json(request) if request.method == "POST" else {})

    async def form(request):
        return json_response([value.decode() for value in (await read_form(request))["a"]])

    async def fail(request):
        kind = {"input": InputError, "outage": UnavailableError, "bug": KeyError}
        raise kind[request.match_info["kind"]]("the cause")

    app = create_app(max_body=1000)
    for route, handler in {"/": echo, "/health": echo, "/form": form, "/{kind}": fail}.items():
        app.router.add_route("*", route, handler)
    return app


@pytest.fixture(scope="module")
def url(runtime):
    with serve_app(runtime, echo_app()) as address:
        yield address


def parse_address(*arguments):
    parser = argparse.ArgumentParser()
    add_server_options(parser, 8101)
    return listen_address(parser.parse_args(arguments))


def test_beyond_loopback_a_token_is_required_unless_turned_off_by_name(monkeypatch):
    assert parse_address() == ListenAddress("127.0.0.1", 8101)
    with pytest.raises(InputError, match=r"OVL_SERVER_TOKEN.*--no-token"):
        parse_address("--host", "0.0.0.0")
    monkeypatch.setenv("OVL_SERVER_TOKEN", "sesame-1")
    assert parse_address("--host", "0.0.0.0").token == "sesame-1"
    assert parse_address("--host", "0.0.0.0", "--no-token").token == ""
    assert "sesame" not in repr(parse_address())


def test_a_token_guards_every_route_but_health(runtime):
    with serve_app(runtime, echo_app(), ListenAddress(token="sesame-1")) as url:
        for sent in ("", "Bearer sesame", "Basic sesame-1", "Bearer sésame"):
            assert send_request(url, "/", headers={"Authorization": sent}).status == 401
        behind_a_proxy = {"Authorization": "Bearer sesame-1", "Host": "tools.example.org"}
        assert send_request(url, "/", headers=behind_a_proxy).status == 200
        assert send_request(url, "/health").status == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1", "Origin": "http://localhost:3000"}, 200),
        ({"Host": "127.0.0.1.example.org"}, 403),
        ({"Origin": "https://example.org"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_without_a_token_web_pages_are_refused(url, headers, status):
    assert send_request(url, "/", {}, headers).status == status


@pytest.mark.parametrize(
    ("route", "body", "headers", "status"),
    [
        ("/", b"", {}, 400),
        ("/", b'{"a": ', {}, 400),
        ("/", b"[1]", {}, 400),
        ("/", b'{"a": "\xff"}', {}, 400),
        ("/", b"[" * 999, {}, 400),
        ("/", b" " * 1001, {}, 413),
        ("/", [b" " * 600] * 2, {}, 413),
        ("/", gzip.compress(b"{}", mtime=0), {"Content-Encoding": "gzip"}, 415),
        ("/form", b"{}", {}, 400),
        ("/form", b"nothing", {"Content-Type": "multipart/form-data"}, 400),
        ("/form", b"nothing", FORM, 400),
        ("/form", PART % b"cut off", FORM, 400),
        ("/form", [PART % (b"x" * 600)] * 2 + [b"--b--\r\n"], FORM, 413),
    ],
    ids=lambda value: str(value)[:20],
)
def test_malformed_and_oversized_bodies(url, route, body, headers, status):
    reply = send_request(url, route, body, headers)
    assert (reply.status, list(reply.json)) == (status, ["detail"])
    assert send_request(url, "/", {"a": 1}).json == {"a": 1}


def test_a_form_keeps_repeated_fields_in_order(url):
    assert send_request(url, "/form", PART % b"1" + PART % b"2" + b"--b--\r\n", FORM).json == [
        "1",
        "2",
    ]


def test_errors_are_json_and_a_500_leaks_no_details(url):
    replies = [send_request(url, route) for route in ("/input", "/outage", "/bug", "/no/such")]
    assert [reply.status for reply in replies] == [400, 502, 500, 404]
    assert ["the cause" in reply.json["detail"] for reply in replies] == [True, True, False, False]


def test_bodies_are_rejected_unread_when_the_buffer_is_full(runtime, monkeypatch):
    monkeypatch.setattr(serving, "MAX_BUFFERED_BYTES", 10)
    entered, leave = threading.Event(), threading.Event()

    async def hold(request):
        entered.set()
        await asyncio.to_thread(leave.wait, 30)
        return json_response({})

    app = create_app()
    app.router.add_post("/", hold)
    with serve_app(runtime, app) as url, ThreadPoolExecutor() as pool:
        first = pool.submit(send_request, url, "/", b" " * 20)
        assert entered.wait(30)
        second = send_request(url, "/", b" " * 5_000_000)
        leave.set()
        assert (second.status, second.headers["Retry-After"]) == (503, "1")
        assert first.result().status == send_request(url, "/", b"{}").status == 200


async def test_a_disconnect_frees_its_queue_slot():
    queue, leave = RequestQueue(1, max_waiting=1), asyncio.Event()

    async def call():
        async with queue.slot():
            await leave.wait()

    running, waiting = asyncio.create_task(call()), asyncio.create_task(call())
    await asyncio.sleep(0)
    with pytest.raises(HttpError, match="busy"):
        await call()
    waiting.cancel()
    await asyncio.sleep(0)
    leave.set()
    await asyncio.gather(call(), running)
    assert (queue.in_flight, queue.waiting) == (0, 0)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_server_with_a_request_in_flight(stop):
    with server_process("serve", "router", "--tools", "zoom", "--port", 0) as server:
        port = int(server.url.rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port)) as caller:
            caller.sendall(
                b"POST /execute HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n"
            )
            assert send_request(server.url, "/health").json == {"status": "ok", "tools": 1}
            server.send_signal(stop)
            assert server.wait(30) == 0
    assert server.log == [f"router listening on {server.url}\n"]


def test_a_port_in_use_gives_a_one_line_error(url):
    port = url.rpartition(":")[2]
    command = [sys.executable, "-m", "openvlharness", "serve", "router", "--tools", "zoom"]
    ended = subprocess.run([*command, "--port", port], capture_output=True, text=True, timeout=60)
    assert (ended.returncode, len(ended.stderr.splitlines())) == (2, 1)
    assert ended.stderr.startswith(f"ovl: port {port} is in use")


def test_a_misspelt_server_name_gets_a_suggestion(capsys):
    assert run(["serve", "rooter"]) == 2
    assert "did you mean 'serve router'?" in capsys.readouterr().err


def test_small_bodies_have_a_bounded_reserve_beside_a_huge_one():
    def room_for(size):
        request = make_mocked_request("POST", "/", {"Content-Length": str(size)})
        stack.enter_context(held.admit(request))

    held = serving.AdmissionControl(2 * serving.MAX_BUFFERED_BYTES)
    with ExitStack() as stack:
        room_for(serving.MAX_BUFFERED_BYTES + 1)
        with pytest.raises(HttpError, match="busy"):
            room_for(serving.MAX_BUFFERED_BYTES // 8)
        for _ in range(16):
            room_for(serving.MAX_BUFFERED_BYTES // 64)
        with pytest.raises(HttpError, match="busy"):
            room_for(1)
