"""What the routes share: reading a query, and replying with records, pictures and reports."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from openvlharness.base.text import Json
from openvlharness.media.image import Image
from openvlharness.services.intake import Refusal
from openvlharness.services.serving import json_reply
from openvlharness.trajectory.record import Trajectory
from openvlharness.trajectory.report import LONGEST_SIDE, as_webp, render

SIDES = {"small": 320, "usual": LONGEST_SIDE, "large": 4096}


def whole_number(request: web.Request, name: str, default: int = 0) -> int:
    text = request.query.get(name, "")
    if text and not (text.isascii() and text.isdigit() and len(text) < 12):
        raise Refusal(400, f"{name} must be a whole number")
    return int(text) if text else default


def off_the_loop(read: Callable[[web.Request], Json]) -> Handler:
    """A handler that replies with what `read` finds on the disk."""

    async def handler(request: web.Request) -> web.Response:
        return await asyncio.to_thread(lambda: json_reply(read(request)))

    return handler


async def picture_reply(request: web.Request, image: Image) -> web.Response:
    """An id is a hash of the content, so the browser may keep the picture."""
    side = SIDES.get(request.query.get("size", ""), LONGEST_SIDE)
    return web.Response(
        body=await asyncio.to_thread(as_webp, image, side),
        content_type="image/webp",
        headers={"Cache-Control": "private, max-age=86400"},
    )


async def report_reply(trajectory: Trajectory) -> web.Response:
    page = await asyncio.to_thread(render, trajectory)
    return download_reply(page.encode(), "report.html", "text/html")


def download_reply(body: bytes, name: str, kind: str) -> web.Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return web.Response(body=body, content_type=kind, headers=headers)
