"""CORS for the chat endpoint, so that clients which run in a browser can call it."""

from __future__ import annotations

from aiohttp import web
from aiohttp.typedefs import Handler

from openvlharness.services.access import address_of, allows_origin

PREFLIGHT_SECONDS = 600


def add_cors(app: web.Application) -> None:
    # Ahead of the access check, since a browser sends no key with a preflight.
    app.middlewares.insert(0, _answer_preflight)
    app.on_response_prepare.append(_add_headers)


def _is_from_allowed_page(request: web.Request) -> bool:
    origin = request.headers.get("Origin")
    return origin is not None and allows_origin(address_of(request), origin)


@web.middleware
async def _answer_preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
    is_preflight = (
        request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers
    )
    if not (is_preflight and _is_from_allowed_page(request)):
        return await handler(request)
    headers = {
        "Access-Control-Allow-Methods": "GET, POST",
        "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", ""),
        "Access-Control-Max-Age": str(PREFLIGHT_SECONDS),
    }
    return web.Response(status=204, headers=headers)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.add("Vary", "Origin")
    if _is_from_allowed_page(request):
        response.headers["Access-Control-Allow-Origin"] = request.headers["Origin"]
        response.headers["Access-Control-Expose-Headers"] = "Retry-After"
