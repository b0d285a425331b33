"""What a worker's callers send, checked. An image comes as bytes, never as a path or address."""

from __future__ import annotations

import asyncio
import base64
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

import orjson
from aiohttp import web

from openvlharness.base.errors import InputError
from openvlharness.base.text import nearest
from openvlharness.context import Context
from openvlharness.media.cameras import MAX_VIEWS
from openvlharness.media.decode import decode
from openvlharness.media.depth import RAMPS, Colormap
from openvlharness.media.image import Image
from openvlharness.media.pixels import PixelCache
from openvlharness.media.sources import is_data_url
from openvlharness.services.serving import read_form, read_json

MAX_TEXT_BYTES = 4096
MAX_PHRASES = 32


@dataclass(frozen=True)
class Form:
    fields: dict[str, list[bytes]]
    cache: PixelCache

    @classmethod
    async def read(cls, request: web.Request, context: Context) -> Form:
        return cls(await read_form(request), context.memory.images.cache)

    def phrase(self, name: str) -> str:
        if not (text := self._text(name)):
            raise InputError(f"{name}: say what to look for")
        return text

    def phrases(self, name: str) -> list[str]:
        """A JSON list, or text with separators."""
        listed: object = None
        with suppress(orjson.JSONDecodeError):
            listed = orjson.loads(self.phrase(name))
        items = listed if isinstance(listed, list) else re.split(r"[.,;|]", self.phrase(name))
        phrases = [item.strip() for item in items if isinstance(item, str) and item.strip()]
        if not 0 < len(phrases) <= MAX_PHRASES:
            raise InputError(f"{name}: give from 1 to {MAX_PHRASES} phrases")
        return list(dict.fromkeys(phrases))

    def share(self, name: str) -> float | None:
        if not (text := self._text(name)):
            return None
        with suppress(ValueError):
            if 0 <= (number := float(text)) <= 1:
                return number
        raise InputError(f"{name}: expected a number from 0 to 1")

    def colormap(self, name: str) -> Colormap:
        if (text := self._text(name) or "inferno") not in RAMPS:
            raise InputError(f"{name}: there is no such colour map; {nearest(text, RAMPS)}")
        return cast(Colormap, text)

    async def image(self, name: str) -> Image:
        if len(files := self.fields.get(name, [])) != 1:
            raise InputError(f"{name}: send one picture")
        return await asyncio.to_thread(decode, files[0], name, self.cache)

    def json(self, name: str) -> object:
        """None if the field is absent."""
        try:
            return orjson.loads(self.fields.get(name, [b"null"])[0])
        except orjson.JSONDecodeError:
            raise InputError(f"{name}: this is not JSON") from None

    async def views(self, name: str, least: int = 2, most: int = MAX_VIEWS) -> list[Image]:
        if not least <= len(files := self.fields.get(name, [])) <= most:
            raise InputError(f"{name}: send from {least} to {most} pictures")
        return [
            await asyncio.to_thread(decode, data, f"{name} {number}", self.cache)
            for number, data in enumerate(files, 1)
        ]

    def _text(self, name: str) -> str:
        if len(data := self.fields.get(name, [b""])[0]) > MAX_TEXT_BYTES:
            raise InputError(f"{name}: this is longer than {MAX_TEXT_BYTES:,} bytes")
        return data.decode(errors="replace").strip()


async def chat_image(request: web.Request, context: Context) -> Image:
    """The one picture of a chat completion. Its text is not read: the task is always OCR."""
    body = await read_json(request)
    if body.get("stream"):
        raise InputError("this worker does not stream")
    try:
        parts = body["messages"][-1]["content"]
        [url] = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
        if not is_data_url(url):
            raise ValueError
        data = base64.b64decode(url.partition(",")[2])
    except (LookupError, TypeError, ValueError, AttributeError):
        raise InputError("the last message needs one image_url, as a base64 data URL") from None
    return await asyncio.to_thread(decode, data, "image_url", context.memory.images.cache)
