"""HTTP plumbing shared by all servers: authorization, admission control, JSON errors, start-up.

A server is built and run like this:

    app = create_app()
    app.router.add_post("/route", handler)  # uses `read_json`, `RequestQueue` and `json_response`
    return run_server(app, ListenAddress(port=8101), "router", runtime)
"""

from __future__ import annotations

import asyncio
import ctypes
import errno
import logging
import os
import signal
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext

import orjson
from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from openvlharness.base.errors import MAX_IMAGES, MEGABYTE, InputError, OvlError, UnavailableError
from openvlharness.base.text import Json, one_line, parse_json, to_json
from openvlharness.config.validation import TOKEN_VARIABLE
from openvlharness.runtime import Runtime
from openvlharness.services.access import ADDRESS, HttpError, ListenAddress, authorize

MAX_BUFFERED_BYTES = 64 * MEGABYTE
READ_TIMEOUT_SECONDS = 120.0
M_ARENA_MAX = -8  # glibc's mallopt parameter
MAX_BODY_BYTES = 96 * MEGABYTE
SHUTDOWN_GRACE_SECONDS = 1.0
EXIT_TIMEOUT_SECONDS = 3.0
log = logging.getLogger("openvlharness.services")


def create_app(
    *,
    max_body: int = MAX_BODY_BYTES,
    error_body: Callable[[HttpError], Json] = lambda http_error: {"detail": str(http_error)},
    public: bool = False,
    public_paths: Container[str] = (),
    streams_bodies: bool = False,
) -> web.Application:
    """Create an aiohttp application with access control and JSON error responses.

    A handler may raise `HttpError`, `InputError` (400) or `UnavailableError` (502), and
    `error_body` gives the JSON its shape. A `public` application answers anyone under any host
    name, as any application does on its `public_paths`. With `streams_bodies`, request bodies are
    not buffered, so their size is not limited.
    """
    admission = AdmissionControl(max_body)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if not (public or request.path in public_paths):
                authorize(request)
            with nullcontext() if streams_bodies else admission.admit(request):
                return await handler(request)
        except Exception as error:
            if request.writer.output_size:  # the response has begun, so its status is already sent
                raise
            http_error = to_http_error(error)
        reply = json_response(error_body(http_error), http_error.status)
        reply.headers.update(http_error.headers)
        return reply

    return web.Application(middlewares=[guard], client_max_size=max_body)


def to_http_error(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, web.HTTPException):
        allowed = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else {}
        return HttpError(error.status, error.reason, allowed)
    if isinstance(error, OvlError):
        return HttpError(502 if isinstance(error, UnavailableError) else 400, str(error))
    log.error("a request failed", exc_info=error)
    return HttpError(500, f"the server failed ({type(error).__name__}); its log says more")


@asynccontextmanager
async def listen(app: web.Application, address: ListenAddress) -> AsyncIterator[str]:
    """Serve `app` on the current event loop, and yield its URL.

    A handler is cancelled when its client disconnects.
    """
    app[ADDRESS] = address
    runner = web.AppRunner(
        app, access_log=None, handler_cancellation=True, shutdown_timeout=SHUTDOWN_GRACE_SECONDS / 2
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, address.host, address.port, backlog=1024).start()
        except (OSError, UnicodeError) as error:
            raise InputError(_listen_error_message(address, error)) from None
        yield address.url(runner.addresses[0][1])
    finally:
        await runner.cleanup()


def _listen_error_message(address: ListenAddress, error: Exception) -> str:
    if getattr(error, "errno", None) == errno.EADDRINUSE:
        return f"port {address.port} is in use; stop what holds it, or choose another with --port"
    reason = one_line(getattr(error, "strerror", None) or str(error))
    return f"cannot listen on {address.url(address.port)} ({reason}); check --host and --port"


def run_server(
    app: web.Application,
    address: ListenAddress,
    name: str,
    runtime: Runtime | None = None,
    prepare: Callable[[], Awaitable[object]] | None = None,
    on_ready: Callable[[str], object] | None = None,
) -> int:
    """Serve on `runtime`'s loop until SIGINT or SIGTERM, close it, and return the exit status.

    `prepare` runs after the port is bound, and before the URL is printed and passed to `on_ready`.
    """
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    stack = AsyncExitStack()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` starts with it ignored
    secured = address.with_token_if_needed()

    async def serve() -> None:
        url = await stack.enter_async_context(listen(app, secured))
        if prepare:
            await prepare()
        if secured.token != address.token:
            print(
                "This system cannot tell which account is calling, so callers need a token. "
                f"Give it as the API key, or set {TOKEN_VARIABLE}={secured.token}",
                file=sys.stderr,
            )
        public_url = secured.with_token_in(url) if secured.for_browser else url
        print(f"{name} listening on {public_url}", file=sys.stderr, flush=True)
        if on_ready:
            on_ready(url)
        await asyncio.Future()

    with runtime or Runtime() as running:
        try:
            running.run(serve())
        except KeyboardInterrupt:
            # A thread that is running a model cannot be stopped, and the exit would wait for it.
            deadline = threading.Timer(EXIT_TIMEOUT_SECONDS, os._exit, (0,))
            deadline.daemon = True
            deadline.start()
        finally:
            running.run(stack.aclose())
    return 0


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=to_json(body), status=status, content_type="application/json")


def constant_handler(body: object) -> Handler:
    async def handle(_: web.Request) -> web.Response:
        return json_response(body)

    return handle


def _busy_error(name: str) -> HttpError:
    return HttpError(503, f"{name} is busy; try again shortly", {"Retry-After": "1"})


def too_large_error(limit: int) -> HttpError:
    return HttpError(413, f"the request is larger than the limit of {limit / MEGABYTE:g} MB")


class RequestQueue:
    """A concurrency limit with a bounded queue: requests beyond `limit + max_waiting` get a 503."""

    def __init__(self, limit: int, max_waiting: int = 64, name: str = "the server") -> None:
        self.limit = limit
        self.in_flight = 0
        self.waiting = 0
        self._capacity = limit + max_waiting
        self._name = name
        self._semaphore = asyncio.Semaphore(limit)

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        if self.in_flight + self.waiting >= self._capacity:
            raise _busy_error(self._name)
        self.waiting += 1
        try:
            await self._semaphore.acquire()
        finally:
            self.waiting -= 1
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1
            self._semaphore.release()


class AdmissionControl:
    """Rejects requests with a 503, unread, while buffered bodies exceed `MAX_BUFFERED_BYTES`.

    Small bodies have a reserve of a quarter as much, so that large ones cannot starve them.
    """

    def __init__(self, max_body: int) -> None:
        self._max_body = max_body
        self._buffered = self._buffered_small = 0

    @contextmanager
    def admit(self, request: web.Request) -> Iterator[None]:
        """Count a request's body against the buffer limit while it is handled, or reject it."""
        if request.headers.get("Content-Encoding", "identity").lower() != "identity":
            raise HttpError(415, "send the body uncompressed")
        size = request.content_length or 0
        if size > self._max_body:
            raise too_large_error(self._max_body)
        if request.body_exists and not size:  # chunked, so this is a guess
            size = min(self._max_body, MAX_BUFFERED_BYTES // 16)
        small = size if size <= MAX_BUFFERED_BYTES // 32 else 0
        reserved = small and self._buffered_small < MAX_BUFFERED_BYTES // 4
        if size and self._buffered >= MAX_BUFFERED_BYTES and not reserved:
            raise _busy_error("the server")
        self._buffered += size
        self._buffered_small += small
        try:
            yield
        finally:
            self._buffered -= size
            self._buffered_small -= small


def limit_malloc_arenas() -> None:
    """Limit glibc to one malloc arena, or each thread's would keep its last image's memory."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(M_ARENA_MAX, 1)


async def read_json(request: web.Request) -> Json:
    """Read a request's body, which must be one JSON object, within the size and time limits."""
    body = bytearray()
    async with _body_read_guard():
        async for chunk in request.content.iter_any():
            body += chunk
            if len(body) > request.client_max_size:
                raise too_large_error(request.client_max_size)
    try:
        value = parse_json(body)
    except orjson.JSONDecodeError as error:
        raise HttpError(400, f"the body is not JSON: {one_line(str(error))}") from None
    if not isinstance(value, dict):
        raise HttpError(400, "the body must be a JSON object")
    return value


async def read_form(request: web.Request) -> dict[str, list[bytes]]:
    """Read a multipart body into memory, as each field name's values in order."""
    if request.content_type != "multipart/form-data":
        raise HttpError(400, "send the body as multipart/form-data")
    fields: dict[str, list[bytes]] = {}
    size = parts = 0
    async with _body_read_guard():
        async for part in await request.multipart():
            if not isinstance(part, BodyPartReader) or not part.name:
                raise HttpError(400, "each part of the form needs a name")
            if (parts := parts + 1) > MAX_IMAGES:
                raise HttpError(413, f"the form has more than {MAX_IMAGES:,} parts")
            chunks = []
            while not part.at_eof():
                chunks.append(await part.read_chunk(256 * 1024))
                if (size := size + len(chunks[-1])) > request.client_max_size:
                    raise too_large_error(request.client_max_size)
            fields.setdefault(part.name, []).append(b"".join(chunks))
    return fields


@asynccontextmanager
async def _body_read_guard() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(READ_TIMEOUT_SECONDS):
            yield
    except TimeoutError:
        raise HttpError(408, f"the body did not arrive within {READ_TIMEOUT_SECONDS:g} s") from None
    # aiohttp's multipart parser reports some errors by assertion.
    except (ValueError, AssertionError, HttpProcessingError, web.RequestPayloadError) as error:
        raise HttpError(400, f"the body is malformed: {one_line(str(error))}") from None
