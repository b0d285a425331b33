"""HTTP server infrastructure shared by all services: authentication, admission control, JSON
errors, start-up and shutdown.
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
M_ARENA_MAX = -8


def _busy_error(what: str) -> HttpError:
    return HttpError(503, f"{what} is busy; try again shortly", {"Retry-After": "1"})


def too_large_error(limit: int) -> HttpError:
    return HttpError(413, f"the request is larger than the limit of {limit / MEGABYTE:g} MB")


class RequestQueue:
    """`limit` calls run at once and `waiting` more stand in line. Any others get a 503."""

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
    """Turns requests away unread once the bodies in hand fill `HELD_BYTES`.

    Small bodies always have a quarter as much to themselves, so large ones cannot shut them out.
    """

    def __init__(self, max_body: int) -> None:
        self._max_body = max_body
        self._buffered = self._buffered_small = 0

    @contextmanager
    def admit(self, request: web.Request) -> Iterator[None]:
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
    """glibc gives each thread a heap, and each keeps the room that its last image took."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(M_ARENA_MAX, 1)


async def read_json(request: web.Request) -> Json:
    """The body, which must be one JSON object."""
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
    """A multipart body: for each field name, its values in order. Nothing is written to disk."""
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
    # aiohttp's multipart parser reports some faults by assertion.
    except (ValueError, AssertionError, HttpProcessingError, web.RequestPayloadError) as error:
        raise HttpError(400, f"the body is malformed: {one_line(str(error))}") from None


# MERGED What all our servers share: who may call, how much they may send, starting and stopping.
# MERGED
# MERGED app = application()
# MERGED app.router.add_post("/route", handler)  # with `read_json`, `Queue.slot` and `json_reply`
# MERGED return run_server(app, Address.from_args(args), "router", runtime)


MAX_BODY_BYTES = 96 * MEGABYTE
SHUTDOWN_GRACE_SECONDS = 1.0
EXIT_TIMEOUT_SECONDS = 3.0

log = logging.getLogger("openvlharness.services")


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=to_json(body), status=status, content_type="application/json")


def constant_handler(body: object) -> Handler:
    async def handle(_: web.Request) -> web.Response:
        return json_response(body)

    return handle


def create_app(
    *,
    max_body: int = MAX_BODY_BYTES,
    error_body: Callable[[HttpError], Json] = lambda refusal: {"detail": str(refusal)},
    public: bool = False,
    public_paths: Container[str] = (),
    streams_bodies: bool = False,
) -> web.Application:
    """An app whose every failure is JSON, in the shape that `error_body` gives it.

    A handler may raise `Refusal`, `InputError` (400) or `UnavailableError` (502). A `public` app
    answers anyone under any host name, as any app does on its `public_paths`. One that
    `streams_bodies` holds none in memory, so their size is not limited.
    """
    intake = AdmissionControl(max_body)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if not (public or request.path in public_paths):
                authorize(request)
            with nullcontext() if streams_bodies else intake.admit(request):
                return await handler(request)
        except Exception as error:
            if request.writer.output_size:  # a stream has begun, and has no room for a status
                raise
            refusal = to_http_error(error)
        reply = json_response(error_body(refusal), refusal.status)
        reply.headers.update(refusal.headers)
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
    """Serves `app` on the current loop, and yields its URL. A caller who leaves is cancelled."""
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
    """Serve on `runtime`'s loop until SIGINT or SIGTERM, then close it. Gives the exit status.

    `prepare` runs once the port is ours, and before the address is announced and given to `ready`.
    """
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    stack = AsyncExitStack()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` has it ignored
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
        shown = secured.with_token_in(url) if secured.for_browser else url
        print(f"{name} listening on {shown}", file=sys.stderr, flush=True)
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
