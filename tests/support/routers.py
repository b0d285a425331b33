"""Helpers that start the product's servers, in process or as subprocesses, and call them."""

import base64
import http.client
import json
import re
import subprocess
import sys
import threading
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, replace

from openvlharness.config.load import load_config
from openvlharness.services.access import ListenAddress
from openvlharness.services.router import create_router_app
from openvlharness.services.router_tools import build_served_tools
from openvlharness.services.serving import listen
from openvlharness.trajectory.events import ToolReturned, events_of_type
from tests.support.images import file_bytes


@contextmanager
def serve_app(runtime, app, address=None):
    """Serve `app` in this process, and yield its URL."""
    stack = AsyncExitStack()
    try:
        yield runtime.run(stack.enter_async_context(listen(app, address or ListenAddress())))
    finally:
        runtime.run(stack.aclose())


def serve_router(runtime, data, backends=None, address=None):
    """Serve a tool router for the configuration `data`, as a context manager that gives its URL."""
    config = load_config(data)
    stations, _ = build_served_tools(config, runtime, backends)
    return serve_app(runtime, create_router_app(config, stations), address)


@dataclass
class HttpReply:
    status: int
    headers: object
    json: object


def send_request(url, route, body=None, headers=None):
    """A GET, or with a `body` a POST. A dictionary goes as JSON."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=120)
    try:
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", route, data, headers or {})
        reply = connection.getresponse()
        return HttpReply(reply.status, reply.headers, json.loads(reply.read()))
    finally:
        connection.close()


def execute_tool(url, tool, **args):
    """Call a tool on a router as OpenVLHarness's agent does."""
    return send_request(url, "/execute", {"tool_name": tool, "tool_call_id": "c1", "args": args})


def base64_image(picture):
    return base64.b64encode(file_bytes(picture)).decode()


def tool_results_of(answer):
    """Return an answer's tool results, with their timings zeroed."""
    return [replace(result, seconds=0) for result in events_of_type(answer.events, ToolReturned)]


@contextmanager
def server_process(*arguments, module="openvlharness", env=None):
    """Run a server as a subprocess, which gains the attributes `url` and `log`."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as server:
        server.log = []
        reader = threading.Thread(target=lambda: [server.log.append(x) for x in server.stderr])
        try:
            for line in server.stderr:
                server.log.append(line)
                if found := re.search(r"listening on (http://\S+)", line):
                    server.url = found[1]
                    break
            else:
                raise AssertionError("".join(server.log))
            reader.start()
            yield server
        finally:
            server.kill()
            if reader.ident:
                reader.join()
