"""The image host: a public server of the temporary images that reverse image search needs."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import AsyncIterator

from aiohttp import web

from openvlharness.backends.web.publishers import UploadFolder
from openvlharness.services.access import HttpError
from openvlharness.services.serving import constant_handler, create_app

IMAGE_HOST_PORT = 8111
CLEANUP_INTERVAL_SECONDS = 60
HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}


def create_image_host_app(folder: UploadFolder) -> web.Application:
    """Create the application that serves uploaded images until they expire.

    It is public, since a search engine cannot send a token: an image's name is its only secret.
    """
    folder.prepare()

    async def serve_image(request: web.Request) -> web.Response:
        name = request.match_info["name"]
        if (data := await asyncio.to_thread(folder.read, name)) is None:
            raise HttpError(404, "Not Found")
        kind = name.rpartition(".")[2].replace("jpg", "jpeg")
        return web.Response(body=data, content_type=f"image/{kind}", headers=HEADERS)

    async def delete_expired() -> None:
        while True:
            await asyncio.to_thread(folder.delete_expired)
            await asyncio.sleep(CLEANUP_INTERVAL_SECONDS)

    async def run_cleanup(_: web.Application) -> AsyncIterator[None]:
        task = asyncio.create_task(delete_expired())
        yield
        task.cancel()

    app = create_app(max_body=1024, public=True)
    app.router.add_get("/health", constant_handler({"status": "ok"}))
    app.router.add_get("/{name}", serve_image)
    app.cleanup_ctx.append(run_cleanup)
    return app


if __name__ == "__main__":
    import runpy

    sys.argv[1:1] = ["serve", "image-host"]
    runpy.run_module("openvlharness", run_name="__main__")
