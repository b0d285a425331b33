"""The web UI's application: static assets, security headers and the same-origin check."""

from __future__ import annotations

from importlib import resources
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from openvlharness.base.errors import MAX_VIDEO_DOWNLOAD_BYTES
from openvlharness.services.access import HttpError
from openvlharness.services.serving import create_app
from openvlharness.services.ui.chat import UploadStore
from openvlharness.services.ui.chat_routes import ChatRoutes, SolverFactory
from openvlharness.services.ui.run_index import RunIndex
from openvlharness.services.ui.run_routes import JobRoutes, RunRoutes
from openvlharness.trajectory import report
from openvlharness.trajectory.report import bundle_scripts, bundle_styles

SCRIPTS = (
    *("api", "components", "settings", "composer", "chat"),
    *("runs", "rows", "run", "compare", "router"),
)
STYLES = ("components", "chat", "runs")
PUBLIC_PATHS = ("/icon.svg", "/page.js", "/page.css")
"""The package's files that `index.html` links to, which it does without the token."""


def asset_routes() -> list[web.RouteDef]:
    home = resources.files(__package__)

    def joined(names: tuple[str, ...], suffix: str) -> str:
        return "\n".join((home / "page" / f"{n}{suffix}").read_text("utf-8") for n in names)

    script = bundle_scripts((*report.REPORT_SCRIPTS, "comparison", "job"), joined(SCRIPTS, ".js"))
    style = bundle_styles((*report.REPORT_STYLES, "charts")) + joined(STYLES, ".css")
    examples = [file for file in (home / "examples").iterdir() if file.name.endswith(".jpg")]
    return [
        web.get("/", _static_handler((home / "page" / "index.html").read_bytes(), "text/html")),
        web.get(
            "/icon.svg", _static_handler((home / "page" / "icon.svg").read_bytes(), "image/svg+xml")
        ),
        web.get("/page.js", _static_handler(script.encode(), "text/javascript")),
        web.get("/page.css", _static_handler(style.encode(), "text/css")),
        *(
            web.get(f"/examples/{f.name}", _static_handler(f.read_bytes(), "image/jpeg"))
            for f in examples
        ),
    ]


def _static_handler(body: bytes, kind: str) -> Handler:
    async def handler(_: web.Request) -> web.Response:
        charset = "utf-8" if kind.startswith("text/") else None
        return web.Response(body=body, content_type=kind, charset=charset)

    return handler


SECURITY_HEADERS = {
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


def create_ui_app(
    choices: SolverFactory, work_dir: Path, upload_limit: int = MAX_VIDEO_DOWNLOAD_BYTES
) -> web.Application:
    pixels, shelf = choices.runtime.pixel_cache, RunIndex(work_dir)
    asking = ChatRoutes(choices, UploadStore(pixels, upload_limit))
    app = create_app(max_body=upload_limit, public_paths=PUBLIC_PATHS)
    app.middlewares.append(_same_origin_only)
    app.add_routes(asset_routes())
    for part in (asking, RunRoutes(shelf, pixels), JobRoutes(shelf)):
        app.add_routes(part.routes())
    app.on_response_prepare.append(_add_headers)
    app.on_cleanup.append(asking.close)
    return app


@web.middleware
async def _same_origin_only(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Stricter than our other servers: a page on another port of this machine is foreign too."""
    origin = request.headers.get("Origin")
    site = request.headers.get("Sec-Fetch-Site", "none")
    is_foreign = origin is not None and origin.partition("://")[2] != request.host
    if is_foreign or (site not in ("same-origin", "none") and request.path != "/"):
        raise HttpError(403, "only this server's own page may call it")
    return await handler(request)


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    for name, value in SECURITY_HEADERS.items():
        response.headers.setdefault(name, value)
