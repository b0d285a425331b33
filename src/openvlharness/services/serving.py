"""What all our servers share: who may call, how much they may send, starting and stopping.

app = application()
app.router.add_post("/route", handler)  # with `read_json`, `Queue.slot` and `json_reply`
return run_server(app, Address.from_args(args), "router", runtime)
"""

from __future__ import annotations

import asyncio
import errno
import logging
import os
import signal
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Container
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext

from aiohttp import web
from aiohttp.typedefs import Handler

from openvlharness.base.errors import InputError, OvlError, UnavailableError
from openvlharness.base.json_text import to_json
from openvlharness.base.limits import MEGABYTE
from openvlharness.base.text import Json, one_line
from openvlharness.config.keys import TOKEN_VARIABLE
from openvlharness.runtime import Runtime
from openvlharness.services.access import ADDRESS, Address, add_server_options, check_caller
from openvlharness.services.intake import Intake, Queue, Refusal, read_form, read_json

__all__ = [
    "Address",
    "Queue",
    "Refusal",
    "add_server_options",
    "application",
    "as_refusal",
    "constant_reply",
    "json_reply",
    "listen",
    "read_form",
    "read_json",
    "run_server",
]

MAX_BODY_BYTES = 96 * MEGABYTE
FINISHING_SECONDS = 1.0
EXITING_SECONDS = 3.0

log = logging.getLogger("openvlharness.services")


def json_reply(body: object, status: int = 200) -> web.Response:
    return web.Response(body=to_json(body), status=status, content_type="application/json")


def constant_reply(body: object) -> Handler:
    async def handle(_: web.Request) -> web.Response:
        return json_reply(body)

    return handle


def application(
    *,
    max_body: int = MAX_BODY_BYTES,
    error_body: Callable[[Refusal], Json] = lambda refusal: {"detail": str(refusal)},
    public: bool = False,
    public_paths: Container[str] = (),
    streams_bodies: bool = False,
) -> web.Application:
    """An app whose every failure is JSON, in the shape that `error_body` gives it.

    A handler may raise `Refusal`, `InputError` (400) or `UnavailableError` (502). A `public` app
    answers anyone under any host name, as any app does on its `public_paths`. One that
    `streams_bodies` holds none in memory, so their size is not limited.
    """
    intake = Intake(max_body)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if not (public or request.path in public_paths):
                check_caller(request)
            with nullcontext() if streams_bodies else intake.room_for(request):
                return await handler(request)
        except Exception as error:
            if request.writer.output_size:  # a stream has begun, and has no room for a status
                raise
            refusal = as_refusal(error)
        reply = json_reply(error_body(refusal), refusal.status)
        reply.headers.update(refusal.headers)
        return reply

    return web.Application(middlewares=[guard], client_max_size=max_body)


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, web.HTTPException):
        allowed = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else {}
        return Refusal(error.status, error.reason, allowed)
    if isinstance(error, OvlError):
        return Refusal(502 if isinstance(error, UnavailableError) else 400, str(error))
    log.error("a request failed", exc_info=error)
    return Refusal(500, f"the server failed ({type(error).__name__}); its log says more")


@asynccontextmanager
async def listen(app: web.Application, address: Address) -> AsyncIterator[str]:
    """Serves `app` on the current loop, and yields its URL. A caller who leaves is cancelled."""
    app[ADDRESS] = address
    runner = web.AppRunner(
        app, access_log=None, handler_cancellation=True, shutdown_timeout=FINISHING_SECONDS / 2
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, address.host, address.port, backlog=1024).start()
        except (OSError, UnicodeError) as error:
            raise InputError(_cannot_listen(address, error)) from None
        yield address.url(runner.addresses[0][1])
    finally:
        await runner.cleanup()


def _cannot_listen(address: Address, error: Exception) -> str:
    if getattr(error, "errno", None) == errno.EADDRINUSE:
        return f"port {address.port} is in use; stop what holds it, or choose another with --port"
    reason = one_line(getattr(error, "strerror", None) or str(error))
    return f"cannot listen on {address.url(address.port)} ({reason}); check --host and --port"


def run_server(
    app: web.Application,
    address: Address,
    name: str,
    runtime: Runtime | None = None,
    prepare: Callable[[], Awaitable[object]] | None = None,
    ready: Callable[[str], object] | None = None,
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
        if ready:
            ready(url)
        await asyncio.Future()

    with runtime or Runtime() as running:
        try:
            running.run(serve())
        except KeyboardInterrupt:
            # A thread that is running a model cannot be stopped, and the exit would wait for it.
            deadline = threading.Timer(EXITING_SECONDS, os._exit, (0,))
            deadline.daemon = True
            deadline.start()
        finally:
            running.run(stack.aclose())
    return 0
