"""The web UI's application: static assets, security headers and the same-origin check."""

from __future__ import annotations

from importlib import resources
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from openvlharness.base.errors import MAX_VIDEO_DOWNLOAD_BYTES
from openvlharness.services.access import HttpError
from openvlharness.services.chats.store import HistoryStore, NotStoredError
from openvlharness.services.serving import create_app
from openvlharness.services.ui.chat_routes import ChatRoutes
from openvlharness.services.ui.file_routes import FileRoutes
from openvlharness.services.ui.run_index import RunIndex
from openvlharness.services.ui.run_routes import JobRoutes, RunRoutes
from openvlharness.services.ui.solvers import SolverFactory
from openvlharness.services.ui.table_routes import TableRoutes
from openvlharness.trajectory import report
from openvlharness.trajectory.report import bundle_scripts, bundle_styles

SCRIPTS = (
    *("api", "components", "settings", "attachments", "composer", "home", "chat"),
    *("extract", "table", "count"),
    *("runs", "rows", "run", "compare", "router"),
)
STYLES = ("components", "chat", "runs", "table")
PUBLIC_PATHS = ("/icon.svg", "/page.js", "/page.css")
"""The assets that need no token, because `index.html` links to them without one."""
SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "media-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def create_ui_app(
    solvers: SolverFactory, work_dir: Path, upload_limit: int = MAX_VIDEO_DOWNLOAD_BYTES
) -> web.Application:
    """Create the web UI's application, which asks `solvers` and lists the runs in `work_dir`."""
    pixels, index = solvers.runtime.pixel_cache, RunIndex(work_dir)
    store = HistoryStore()
    chats, tables = (
        ChatRoutes(solvers, store, upload_limit),
        TableRoutes(solvers, store, index.root),
    )
    files = FileRoutes(solvers, store, upload_limit)
    app = create_app(max_body=upload_limit, public_paths=PUBLIC_PATHS)
    app.middlewares.extend((_same_origin_only, _missing_as_404))
    app.add_routes(asset_routes())
    for routes in (chats, files, tables, RunRoutes(index, pixels), JobRoutes(index, Path.cwd())):
        app.add_routes(routes.routes())
    app.on_response_prepare.append(_add_headers)

    async def close_store(_: web.Application) -> None:
        store.close()

    app.on_cleanup.extend((chats.close, tables.close, close_store))
    return app


def asset_routes() -> list[web.RouteDef]:
    """Routes of the page, its bundled script and style sheet, its icon and the example images."""
    page, examples = (resources.files(__package__) / name for name in ("page", "examples"))

    def concatenate(names: tuple[str, ...], suffix: str) -> str:
        return "\n".join((page / f"{name}{suffix}").read_text("utf-8") for name in names)

    shared_scripts = (*report.REPORT_SCRIPTS, "comparison", "job")
    script = bundle_scripts(shared_scripts, concatenate(SCRIPTS, ".js"))
    style = bundle_styles((*report.REPORT_STYLES, "charts")) + concatenate(STYLES, ".css")
    photos = [file for file in examples.iterdir() if file.name.endswith(".jpg")]
    return [
        _static_route("/", (page / "index.html").read_bytes(), "text/html"),
        _static_route("/icon.svg", (page / "icon.svg").read_bytes(), "image/svg+xml"),
        _static_route("/page.js", script.encode(), "text/javascript"),
        _static_route("/page.css", style.encode(), "text/css"),
        *(_static_route(f"/examples/{f.name}", f.read_bytes(), "image/jpeg") for f in photos),
    ]


def _static_route(path: str, body: bytes, content_type: str) -> web.RouteDef:
    async def handler(_: web.Request) -> web.Response:
        charset = "utf-8" if content_type.startswith("text/") else None
        return web.Response(body=body, content_type=content_type, charset=charset)

    return web.get(path, handler)


@web.middleware
async def _same_origin_only(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Middleware that rejects cross-origin requests, even from another port of this machine."""
    origin = request.headers.get("Origin")
    site = request.headers.get("Sec-Fetch-Site", "none")
    is_foreign = origin is not None and origin.partition("://")[2] != request.host
    if is_foreign or (site not in ("same-origin", "none") and request.path != "/"):
        raise HttpError(403, "only this server's own page may call it")
    return await handler(request)


@web.middleware
async def _missing_as_404(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except NotStoredError as error:
        raise HttpError(404, str(error)) from None


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    for name, value in SECURITY_HEADERS.items():
        response.headers.setdefault(name, value)
