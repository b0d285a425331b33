"""The page's server, which answers only the page itself."""

from __future__ import annotations

from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from openvlharness.base.limits import MAX_VIDEO_DOWNLOAD_BYTES
from openvlharness.services.serving import Refusal, application
from openvlharness.services.ui import assets
from openvlharness.services.ui.asking import Asking
from openvlharness.services.ui.choices import Choices
from openvlharness.services.ui.exploring import Exploring
from openvlharness.services.ui.jobs import Jobs
from openvlharness.services.ui.shelf import Shelf
from openvlharness.services.ui.uploads import Uploads

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def ui_application(
    choices: Choices, work_dir: Path, upload_limit: int = MAX_VIDEO_DOWNLOAD_BYTES
) -> web.Application:
    pixels, shelf = choices.runtime.pixels, Shelf(work_dir)
    asking = Asking(choices, Uploads(pixels, upload_limit))
    app = application(max_body=upload_limit, public_paths=assets.PUBLIC_PATHS)
    app.middlewares.append(_own_page_only)
    for part in (assets, asking, Exploring(shelf, pixels), Jobs(shelf)):
        app.add_routes(part.routes())
    app.on_response_prepare.append(_add_headers)
    app.on_cleanup.append(asking.close)
    return app


@web.middleware
async def _own_page_only(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Stricter than our other servers: a page on another port of this machine is foreign too."""
    origin = request.headers.get("Origin")
    site = request.headers.get("Sec-Fetch-Site", "none")
    is_foreign = origin is not None and origin.partition("://")[2] != request.host
    if is_foreign or (site not in ("same-origin", "none") and request.path != "/"):
        raise Refusal(403, "only this server's own page may call it")
    return await handler(request)


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    for name, value in HEADERS.items():
        response.headers.setdefault(name, value)
