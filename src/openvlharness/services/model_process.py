"""Running a model server, such as vLLM, as a child process that is listed in a `serve.json`.

A server without an API key of its own is given a secret one, and clients reach it through a reverse
proxy that applies this package's access control.
"""

from __future__ import annotations

import http.client
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import aiohttp
from aiohttp import web
from yarl import URL

from openvlharness.base.errors import InputError, UnavailableError
from openvlharness.config.validation import KEY_VARIABLE, SERVER_KEY_VARIABLES
from openvlharness.models.pool import edit_discovery_file
from openvlharness.runtime import Runtime
from openvlharness.services.access import (
    LOOPBACK,
    HttpError,
    ListenAddress,
    can_identify_peers,
    is_loopback,
    new_token,
)
from openvlharness.services.serving import create_app, listen

REQUEST_HEADERS = ("Accept", "Content-Type")
RESPONSE_HEADERS = ("Content-Type", "Retry-After")
_SESSION = web.AppKey("session", aiohttp.ClientSession)
POLL_SECONDS = 0.25
PROBE_TIMEOUT_SECONDS = 5
EXIT_TIMEOUT_SECONDS = 20  # SLURM kills a job 30 s after it asks it to stop


@dataclass(frozen=True)
class _Upstream:
    """The address of the child model server, and the API key that was generated for it, if any."""

    host: str
    port: int
    key: str = field(default="", repr=False)

    def status(self, method: str, path: str, body: bytes | None = None) -> int | None:
        """The HTTP status of a request sent without a key, or None if there is no response."""
        connection = http.client.HTTPConnection(self.host, self.port, timeout=PROBE_TIMEOUT_SECONDS)
        with suppress(OSError, http.client.HTTPException), closing(connection):
            connection.request(method, path, body, {"Content-Type": "application/json"})
            return connection.getresponse().status
        return None

    def is_up(self) -> bool:
        """Whether the server answers. A 401 or 403 for the missing key counts."""
        return self.status("GET", "/v1/models") in (200, 401, 403)

    def demands_key(self) -> bool:
        return self.status("POST", "/v1/chat/completions", b'{"model": ""}') in (401, 403)


@dataclass(frozen=True)
class ModelServerProcess:
    """A model server's child process, listed in a discovery file for as long as it answers."""

    name: str
    file: Path
    host: str
    """The address that the file gives to clients, so it must be one that they can reach."""
    port: int
    open: bool = False
    """Run the command as it is, with no generated key and no proxy."""

    def run(self, command: Sequence[str]) -> int:
        """Run the server until it exits or SIGINT or SIGTERM arrives; return the exit status."""
        # List the name now: clients wait for a name that is listed with no server yet.
        with edit_discovery_file(self.file, self.name):
            pass
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            if self.open or _has_own_key(command):
                self._serve(command, _Upstream(self.host, self.port), self.port)
            else:
                self._serve_behind_proxy(command)
        return 0

    def _serve_behind_proxy(self, command: Sequence[str]) -> None:
        # A command with no {port} takes our port itself, which leaves any free one for the proxy.
        takes_our_port = not any("{port}" in word for word in command)
        address = ListenAddress(self.host, 0 if takes_our_port else self.port, self._callers_key())
        host = LOOPBACK if any("{host}" in word for word in command) else self.host
        with _bind_port(self.host, self.port):  # so that the two servers get different ports
            port = self.port if takes_our_port else free_port(host, 0)
        upstream = _Upstream(host, port, new_token())
        proxy = model_proxy(ListenAddress(host, allow_anonymous=True).url(port), upstream.key)
        stack = AsyncExitStack()
        with Runtime() as runtime:
            try:
                url = runtime.run(stack.enter_async_context(listen(proxy, address)))
                self._serve(command, upstream, int(url.rpartition(":")[2]))
            finally:
                runtime.run(stack.aclose())

    def _callers_key(self) -> str:
        """The token that callers must send to the proxy; empty if their account can be checked."""
        if is_loopback(self.host) and can_identify_peers():
            return ""
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if key.lower() in ("", "empty", "none"):  # clients treat these as no key
            key = new_token()
            print(f"Callers need a key; set {KEY_VARIABLE}={key}", file=sys.stderr, flush=True)
        return key

    def _serve(self, command: Sequence[str], upstream: _Upstream, listed_port: int) -> None:
        keys = dict.fromkeys(SERVER_KEY_VARIABLES if upstream.key else (), upstream.key)
        with _child_process(self._expand_command(command, upstream), os.environ | keys) as server:
            while server.poll() is None and not upstream.is_up():
                with suppress(subprocess.TimeoutExpired):
                    server.wait(POLL_SECONDS)
            if (status := server.poll()) is not None:
                raise UnavailableError(f"{command[0]} ended with status {status} as it started")
            if upstream.key and not upstream.demands_key():
                print(
                    f"! {command[0]} ignores {SERVER_KEY_VARIABLES[0]}, so other accounts can call "
                    f"it directly on port {upstream.port}; start it with a key of its own",
                    file=sys.stderr,
                )
            with self._registered(server.pid, listed_port):
                status = server.wait()
            if status not in (0, -signal.SIGTERM, -signal.SIGINT):
                raise UnavailableError(f"{command[0]} ended with status {status}")

    def _expand_command(self, command: Sequence[str], upstream: _Upstream) -> list[str]:
        """Fill in `{name}`, `{host}` and `{port}`. `str.format` would fail on JSON arguments."""
        values = {"{name}": self.name, "{host}": upstream.host, "{port}": str(upstream.port)}
        for placeholder, value in values.items():
            command = [word.replace(placeholder, value) for word in command]
        return list(command)

    @contextmanager
    def _registered(self, pid: int, port: int) -> Iterator[None]:
        address = f"{self.host}:{port}"
        entry = {
            "ip": self.host,
            "port": str(port),
            "pid": pid,
            "slurm_job_id": os.environ.get("SLURM_JOB_ID"),
            "create_time": datetime.now(UTC).isoformat(timespec="seconds"),
        }
        try:
            with edit_discovery_file(self.file, self.name) as entries:
                entries[address] = entry
            print(f"{self.name} at {address} is listed in {self.file}", file=sys.stderr, flush=True)
            yield
        finally:
            with edit_discovery_file(self.file, self.name) as entries:
                entries.pop(address, None)


def model_proxy(upstream: str, key: str) -> web.Application:
    """Create a streaming reverse proxy to `upstream` that replaces the caller's key by `key`."""

    async def session(app: web.Application) -> AsyncIterator[None]:
        # The model's server does the queueing, and the caller decides how long to wait. A pooled
        # connection may have gone stale, and a streamed body cannot be sent twice.
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
            headers={"Authorization": f"Bearer {key}"},
        ) as app[_SESSION]:
            yield

    async def forward(request: web.Request) -> web.StreamResponse:
        headers = {k: request.headers[k] for k in REQUEST_HEADERS if k in request.headers}
        # aiohttp decompresses a body, which changes its length.
        if request.content_length is not None and "Content-Encoding" not in request.headers:
            headers["Content-Length"] = str(request.content_length)
        try:
            reply = await request.app[_SESSION].request(
                request.method,
                URL(upstream + request.rel_url.raw_path_qs, encoded=True),
                headers=headers,
                data=request.content if request.body_exists else None,
                allow_redirects=False,
            )
        except aiohttp.ClientError:
            raise HttpError(502, "the model's server does not answer; it may be loading") from None
        async with reply:
            forwarded = {k: reply.headers[k] for k in RESPONSE_HEADERS if k in reply.headers}
            response = web.StreamResponse(status=reply.status, headers=forwarded)
            await response.prepare(request)
            async for chunk in reply.content.iter_any():
                await response.write(chunk)
        return response

    app = create_app(streams_bodies=True)
    app.cleanup_ctx.append(session)
    app.router.add_route("*", "/{path:.*}", forward)
    return app


def _has_own_key(command: Sequence[str]) -> bool:
    in_environment = any(os.environ.get(name) for name in SERVER_KEY_VARIABLES)
    return in_environment or any(word.startswith(("--api-key", "--api_key")) for word in command)


def free_port(host: str, port: int) -> int:
    """Check that `port` is free, or pick a free one if it is 0.

    Another server on the port would be mistaken for the child.
    """
    with _bind_port(host, port) as listener:
        return int(listener.getsockname()[1])


def _bind_port(host: str, port: int) -> socket.socket:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot listen on {host} ({reason}); check --host and --port") from None


@contextmanager
def _child_process(
    command: list[str], environment: Mapping[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    try:
        server = subprocess.Popen(command, env=environment)
    except OSError as error:
        raise InputError(f"cannot start {command[0]}: {error.strerror}") from None
    try:
        yield server
    finally:
        server.terminate()
        try:
            server.wait(EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            server.kill()
