"""A server admits the account that started it, or the holder of its token."""

import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest

from openvlharness.backends.web.publishers import UploadFolder, upload_name
from openvlharness.models.pool import read_discovered_servers
from openvlharness.services.access import ListenAddress, peer_uid
from openvlharness.services.image_host import create_image_host_app
from openvlharness.services.model_process import model_proxy
from openvlharness.services.serving import constant_handler, create_app
from openvlharness.services.worker import WorkerBackends, create_worker_app
from tests.support.evaluations import ovl_process_args, solver_flags
from tests.support.http import closed_port
from tests.support.routers import send_request, serve_app, server_process
from tests.support.second_account import needs_root, status_for_other_account

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux names the caller")

QUESTION = {"model": "m", "messages": [{"role": "user", "content": "Hello?"}]}
FAKE_VLLM = Path(__file__).parents[1] / "support" / "fake_vllm.py"
CANNOT_IDENTIFY = "import openvlharness.services.access as p; p.peer_uid = lambda *_: None"


def bearer_header(token):
    return {"Authorization": f"Bearer {token}"}


def hello_app():
    app = create_app()
    app.router.add_get("/", constant_handler({}))
    return app


def needs_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6 on loopback")


@contextmanager
def start_ovl_process(*words, until, setup_code="pass", **options):
    """`ovl`, and what it has printed up to the line with `until`."""
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(
        ovl_process_args(*words, setup_code=setup_code), **output, **options
    ) as server:
        try:
            output = ""
            while until not in output:
                line = server.stdout.readline()
                assert line, output
                output += line
            yield output
        finally:
            server.terminate()


@pytest.mark.parametrize(
    ("bound", "called"),
    [
        ("127.0.0.1", "127.0.0.1"),
        ("::1", "::1"),
        ("127.0.0.1", "::ffff:127.0.0.1"),
        ("::ffff:127.0.0.1", "127.0.0.1"),
    ],
)
def test_a_peer_is_identified_only_while_its_socket_is_open(bound, called):
    if ":" in bound + called:
        needs_ipv6()
    family = socket.AF_INET6 if ":" in bound else socket.AF_INET
    with socket.create_server((bound, 0), family=family, dualstack_ipv6="ffff" in bound) as server:
        client = socket.create_connection((called, server.getsockname()[1]))
        accepted, peer = server.accept()
        with accepted:
            local = accepted.getsockname()
            assert peer_uid(peer, local) == os.geteuid()
            client.close()
            assert peer_uid(peer, local) is None
        assert peer_uid(peer, local) is None  # now in TIME_WAIT
        assert peer_uid(local, (peer[0], 1)) is None  # no such connection, but a listener


@needs_root
@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_another_account_needs_the_token_or_an_open_server(runtime, host):
    if ":" in host:
        needs_ipv6()
    with serve_app(runtime, hello_app(), ListenAddress(host)) as url:
        assert (send_request(url, "/").status, status_for_other_account(f"{url}/")) == (200, 401)
    with serve_app(runtime, hello_app(), ListenAddress(host, token="sesame")) as url:
        assert status_for_other_account(f"{url}/", None, bearer_header("sesame")) == 200
        assert status_for_other_account(f"{url}/?token=sesame") == 401
    with serve_app(runtime, hello_app(), ListenAddress(host, allow_anonymous=True)) as url:
        assert status_for_other_account(f"{url}/") == 200


@needs_root
def test_the_api_answers_its_owners_sdk_and_no_other_account(provider):
    model = provider("<answer>Hi</answer>")
    with server_process("serve", "api", "--port", 0, *solver_flags(model)) as server:
        route = f"{server.url}/v1/chat/completions"
        assert status_for_other_account(route, QUESTION, bearer_header("none")) == 401
        assert model.requests == []
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            assert client.chat.completions.create(**QUESTION).choices[0].message.content == "Hi"


@needs_root
def test_the_router_and_a_worker_refuse_another_account(runtime):
    with (
        server_process("serve", "router", "--tools", "zoom", "--port", 0) as router,
        serve_app(runtime, create_worker_app(WorkerBackends("empty"))) as worker,
    ):
        for url, route in [(router.url, "/tools"), (router.url, "/health"), (worker, "/health")]:
            assert (send_request(url, route).status, status_for_other_account(url + route)) == (
                200,
                401,
            )


@needs_root
def test_the_page_admits_another_account_only_with_the_printed_address(tmp_path):
    with start_ovl_process(
        "ui", "--port", 0, "--no-browser", until="listening", cwd=tmp_path
    ) as output:
        url, query = re.search(r"listening on (\S+)/(\?token=\w{32,})$", output).groups()
        for route in ("/", "/api/runs", "/api/chats"):
            statuses = [status_for_other_account(url + route + q) for q in ("", "?token=a", query)]
            assert statuses == [401, 401, 200]
        assert status_for_other_account(f"{url}/api/questions", {"text": "Hi"}) == 401
        assert send_request(url, "/api/runs?token=of-an-earlier-start").status == 200


@needs_root
def test_the_image_host_is_public_but_urls_cannot_be_derived_from_the_image(runtime, tmp_path):
    name = (folder := UploadFolder(tmp_path / "published")).write(b"picture")
    with serve_app(runtime, create_image_host_app(folder)) as url:
        names = name, upload_name(b"picture"), ""
        assert [status_for_other_account(f"{url}/{each}") for each in names] == [200, 404, 404]


@needs_root
@pytest.mark.parametrize("port", ["{port}", "fixed"])
def test_a_listed_model_answers_only_its_owner(tmp_path, port):
    options = []
    if port == "fixed":
        with socket.create_server(("127.0.0.1", 0)) as free:
            options = ["--port", port := free.getsockname()[1]]
    command = f"{sys.executable} -I {FAKE_VLLM} serve m --host {{host}} --port {port}"
    with start_ovl_process(
        "serve", "model", "m", command, *options, until="is listed", cwd=tmp_path
    ) as output:
        inner, route = output.splitlines()[0], "/v1/chat/completions"
        (listed,) = read_discovered_servers(tmp_path / "serve.json")["m"]
        listed = listed.removesuffix("/v1")
        reply = send_request(listed, route, QUESTION, bearer_header("any"))
        assert reply.json["choices"][0]["message"]["content"] == "A"
        assert send_request(listed, "/elsewhere").status == 404
        assert [status_for_other_account(u + route, QUESTION) for u in (listed, inner)] == [401] * 2
        assert "ignores" not in output


def test_warns_of_a_model_server_that_ignores_its_key(tmp_path):
    command = f"env -i {sys.executable} -I {FAKE_VLLM} serve m --port {{port}}"
    with start_ovl_process(
        "serve", "model", "m", command, until="is listed", cwd=tmp_path
    ) as output:
        assert "other accounts can call it directly" in output


def test_the_model_proxy_says_when_its_server_is_down(runtime):
    with closed_port() as upstream, serve_app(runtime, model_proxy(upstream, "key")) as url:
        assert send_request(url, "/v1/chat/completions", QUESTION).status == 502


def test_where_callers_cannot_be_identified_a_token_is_printed():
    words = "serve", "router", "--tools", "zoom", "--port", 0
    with start_ovl_process(*words, until="listening", setup_code=CANNOT_IDENTIFY) as output:
        token, url = re.search(r"OVL_SERVER_TOKEN=(\w{32,})\n.* on (\S+)", output).groups()
        assert [
            send_request(url, "/tools", None, h).status for h in ({}, bearer_header(token))
        ] == [401, 200]


@pytest.mark.parametrize("setup_code", ["pass", CANNOT_IDENTIFY], ids=["linux", "elsewhere"])
def test_the_browsers_command_line_has_no_token(tmp_path, monkeypatch, setup_code):
    monkeypatch.setenv("BROWSER", "echo opened %s")
    with start_ovl_process(
        "ui", "--port", 0, until="opened", setup_code=setup_code, cwd=tmp_path
    ) as output:
        printed, opened = re.search(r"listening on (\S+)\nopened (\S+)", output).groups()
        assert "token" not in opened
        if setup_code == CANNOT_IDENTIFY:
            redirect = Path(opened.removeprefix("file://"))
            assert (printed in redirect.read_text(), redirect.parent.stat().st_mode & 0o77) == (
                1,
                0,
            )
