"""The page's own files. Its script is the report's renderer, and then what is in `page/`."""

from __future__ import annotations

from importlib import resources

from aiohttp import web
from aiohttp.typedefs import Handler

from openvlharness.trajectory import report
from openvlharness.trajectory.saved import bundle, styles

SCRIPTS = (
    *("api", "components", "settings", "composer", "chat"),
    *("runs", "rows", "run", "compare", "router"),
)
STYLES = ("components", "chat", "runs")
PUBLIC_PATHS = ("/icon.svg", "/page.js", "/page.css")
"""The package's files that `index.html` links to, which it does without the token."""


def routes() -> list[web.RouteDef]:
    home = resources.files(__package__)

    def joined(names: tuple[str, ...], suffix: str) -> str:
        return "\n".join((home / "page" / f"{n}{suffix}").read_text("utf-8") for n in names)

    script = bundle((*report.SCRIPTS, "comparison", "job"), joined(SCRIPTS, ".js"))
    style = styles((*report.STYLES, "charts")) + joined(STYLES, ".css")
    examples = [file for file in (home / "examples").iterdir() if file.name.endswith(".jpg")]
    return [
        web.get("/", _fixed((home / "page" / "index.html").read_bytes(), "text/html")),
        web.get("/icon.svg", _fixed((home / "page" / "icon.svg").read_bytes(), "image/svg+xml")),
        web.get("/page.js", _fixed(script.encode(), "text/javascript")),
        web.get("/page.css", _fixed(style.encode(), "text/css")),
        *(web.get(f"/examples/{f.name}", _fixed(f.read_bytes(), "image/jpeg")) for f in examples),
    ]


def _fixed(body: bytes, kind: str) -> Handler:
    async def handler(_: web.Request) -> web.Response:
        charset = "utf-8" if kind.startswith("text/") else None
        return web.Response(body=body, content_type=kind, charset=charset)

    return handler
