"""The web UI's routes for uploaded files: storing them, showing them, and counting in them."""

from __future__ import annotations

import asyncio
import shlex
from dataclasses import dataclass
from functools import lru_cache

from aiohttp import web
from pydantic import BaseModel, Field

from openvlharness.base.errors import ToolError
from openvlharness.config.validation import validate_as
from openvlharness.media.geometry import Box
from openvlharness.media.image import Image
from openvlharness.media.video import Video
from openvlharness.services.access import HttpError
from openvlharness.services.chats.store import HistoryStore
from openvlharness.services.serving import json_response, read_json, too_large_error
from openvlharness.services.ui.run_routes import image_response, query_int
from openvlharness.services.ui.solvers import SolverFactory

MAX_OPEN_FILES = 16


class CountRequest(BaseModel):
    """The body of a request to count the objects that look like some examples."""

    like: list[Box] = Field(min_length=1, max_length=16)


@dataclass
class FileRoutes:
    """The web UI's HTTP routes under `/api/uploads`."""

    solvers: SolverFactory
    store: HistoryStore
    upload_limit: int

    def __post_init__(self) -> None:
        cache = self.solvers.runtime.pixel_cache
        self._open = lru_cache(MAX_OPEN_FILES)(lambda file: file.open(cache))

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/api/uploads", self._upload),
            web.get("/api/uploads/{file}", self._picture),
            web.get("/api/uploads/{file}/about", self._about),
            web.post("/api/uploads/{file}/count", self._count),
        ]

    async def _upload(self, request: web.Request) -> web.Response:
        with self.store.new_file(request.query.get("name", "")) as file:
            try:
                with file.path.open("wb") as copy:
                    async for chunk in request.content.iter_any():
                        if copy.tell() + len(chunk) > self.upload_limit:
                            raise too_large_error(self.upload_limit)
                        copy.write(chunk)
            except ConnectionError:
                raise HttpError(400, "the upload was cut off") from None
            except OSError as error:
                message = f"cannot store the file in {self.store.folder}: {error.strerror}"
                raise HttpError(507, message) from None
            cache = self.solvers.runtime.pixel_cache
            kept = await asyncio.to_thread(self.store.keep_file, file, cache)
        return json_response(kept.as_json())

    async def _picture(self, request: web.Request) -> web.Response:
        return await image_response(request, await self._image(request))

    async def _about(self, request: web.Request) -> web.Response:
        image = await self._image(request)
        size = {"width": image.width, "height": image.height}
        return json_response({"image": image.id, "name": image.name, "origin": image.origin} | size)

    async def _count(self, request: web.Request) -> web.Response:
        like = validate_as(CountRequest, await read_json(request)).like
        path, page = self.store.file(request.match_info["file"]).path, query_int(request, "page")
        agent = await asyncio.to_thread(self.solvers.get, self.solvers.initial)
        try:
            found = await agent.afind(path, like=like, page=page or None)
        except ToolError as error:
            raise HttpError(400, str(error)) from None
        examples = (f"--like={','.join(f'{side:g}' for side in box)}" for box in like)
        command = shlex.join(
            ["ovl", "find", str(path), *examples, *[f"--page={page}"] * bool(page)]
        )
        return json_response(
            {"boxes": found.boxes.tolist(), "unreliable": found.unreliable, "command": command}
        )

    async def _image(self, request: web.Request) -> Image:
        """Return the page that a request names, or a video's first frame."""
        parts = await asyncio.to_thread(self._open, self.store.file(request.match_info["file"]))
        if (page := max(1, query_int(request, "page"))) > len(parts):
            raise HttpError(404, f"the file has no page {page}")
        part: Image | Video = parts[page - 1]
        return part.frame(0) if isinstance(part, Video) else part
