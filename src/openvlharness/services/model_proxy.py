"""A reverse proxy that puts our access check in front of someone else's model server."""

from __future__ import annotations

from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web
from yarl import URL

from openvlharness.services.serving import Refusal, application

REQUEST_HEADERS = ("Accept", "Content-Type")
RESPONSE_HEADERS = ("Content-Type", "Retry-After")

_SESSION = web.AppKey("session", aiohttp.ClientSession)


def model_proxy(upstream: str, key: str) -> web.Application:
    """Streams every request to `upstream`, with `key` in place of the caller's own."""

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
        headers = {
            name: request.headers[name] for name in REQUEST_HEADERS if name in request.headers
        }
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
            raise Refusal(502, "the model's server does not answer; it may be loading") from None
        async with reply:
            kept = {name: reply.headers[name] for name in RESPONSE_HEADERS if name in reply.headers}
            response = web.StreamResponse(status=reply.status, headers=kept)
            await response.prepare(request)
            async for chunk in reply.content.iter_any():
                await response.write(chunk)
        return response

    app = application(streams_bodies=True)
    app.cleanup_ctx.append(session)
    app.router.add_route("*", "/{path:.*}", forward)
    return app
