"""Pictures at the size that a search needs: the results' own, and the one that is searched for."""

from __future__ import annotations

import asyncio
import base64
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial

from PIL import Image as PIL

from openvlharness.backends.cache.results import Codec, NotCachedError, ResultCache
from openvlharness.backends.web.hits import Hit
from openvlharness.base.download import DownloadError, allowed_by_environment, download
from openvlharness.base.errors import MediaError
from openvlharness.base.limits import MEGABYTE
from openvlharness.context import Context
from openvlharness.media.decode import decode, opened
from openvlharness.media.display import upright_rgb
from openvlharness.media.encode import file_bytes
from openvlharness.media.geometry import within
from openvlharness.media.image import Image

LONGEST_SIDE = 1024
JPEG_QUALITY = 85
DOWNLOAD_BYTES = 2 * MEGABYTE
DOWNLOAD_SECONDS = 4.0
MOST_PIXELS = 40_000_000  # a small file can unpack to gigabytes, and ten are opened at once
JPEG = Codec[bytes](lambda data: base64.b64encode(data).decode(), base64.b64decode)


def small_jpeg(pixels: PIL.Image) -> bytes:
    return file_bytes(pixels, "JPEG", within(pixels.size, LONGEST_SIDE), quality=JPEG_QUALITY)


def preview(data: bytes, name: str, most_pixels: int | None = None) -> bytes:
    """A picture file as a small JPEG."""
    with opened(data, name) as file:
        file.draft(None, (LONGEST_SIDE, LONGEST_SIDE))
        if most_pixels and file.width * file.height > most_pixels:
            raise MediaError(f"{name}: too large for a preview")
        return small_jpeg(upright_rgb(file))


class Previews:
    """They are cached, so that a search which is replayed shows what it showed."""

    def __init__(self, cache: ResultCache, allowed_hosts: Collection[str] | None = None) -> None:
        self._cache = cache
        self._hosts = sorted(allowed_by_environment() if allowed_hosts is None else allowed_hosts)

    async def of(self, hit: Hit, context: Context) -> Image | None:
        """The first of the hit's pictures that loads. Many sites refuse all but the thumbnail."""
        if not hit.pictures:
            return None
        key, make = ("preview", self._hosts, hit.pictures), partial(self._download, hit.pictures)
        try:
            jpeg = await self._cache.get(key, make, context, JPEG, expires=True)
        except (MediaError, NotCachedError):
            return None
        name = hit.title or "search result"
        return await asyncio.to_thread(decode, jpeg, name, context.memory.images.cache)

    async def _download(self, urls: Sequence[str], context: Context) -> bytes:
        for url in urls:
            with suppress(DownloadError, MediaError):
                data = await download(
                    url, allowed_hosts=self._hosts, limit=DOWNLOAD_BYTES, seconds=DOWNLOAD_SECONDS
                )
                return await asyncio.to_thread(preview, data, url, MOST_PIXELS)
        raise MediaError("no picture could be loaded")
