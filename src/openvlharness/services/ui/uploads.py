"""The files that were dropped on the page, opened and kept for the questions about them."""

from __future__ import annotations

import asyncio
import secrets
import shutil
import tempfile
import weakref
from collections.abc import AsyncIterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from openvlharness.base.errors import MediaError
from openvlharness.base.limits import MAX_IMAGES, MEGABYTE
from openvlharness.base.text import Json, counted, one_line
from openvlharness.media.image import Image
from openvlharness.media.pixels import PixelCache
from openvlharness.media.sources import open_any
from openvlharness.media.video.clip import Video
from openvlharness.services.intake import Refusal, too_large

KEPT_BYTES = 2048 * MEGABYTE


@dataclass(frozen=True)
class Upload:
    """A video is read from its file, which lasts as long as this does."""

    id: str
    name: str
    size: int
    parts: Sequence[Image | Video]

    @property
    def cover(self) -> Image:
        first = self.parts[0]
        return first.frame(0) if isinstance(first, Video) else first

    def described(self) -> Json:
        first = self.parts[0]
        if isinstance(first, Video):
            detail = f"video, {first.duration or 0:.0f} s"
        elif first.origin.page:
            detail = counted(len(self.parts), "page")
        else:
            detail = f"{first.width} × {first.height}"
        return {"id": self.id, "detail": detail}


class Uploads:
    """The oldest are forgotten first. The page still has their files, and sends them again."""

    def __init__(self, cache: PixelCache, limit: int) -> None:
        self.limit = limit
        self._cache = cache
        self._held: dict[str, Upload] = {}
        self._folder = Path(tempfile.mkdtemp(prefix="ovl-ui-"))
        self.close = weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)

    def __getitem__(self, id: str) -> Upload:
        if id not in self._held:
            raise Refusal(410, "the server no longer has that file; add it again")
        return self._held[id]

    async def add(self, name: str, chunks: AsyncIterable[bytes]) -> Upload:
        """`name` is only ever shown. The file gets one of ours."""
        name, path = one_line(name, 200) or "file", self._folder / secrets.token_hex(12)
        try:
            size = await self._write(path, chunks)
            parts = await asyncio.to_thread(self._open, path, name)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        upload = self._held[path.name] = Upload(path.name, name, size, parts)
        weakref.finalize(upload, path.unlink, missing_ok=True)
        while len(self._held) > MAX_IMAGES or sum(u.size for u in self._held.values()) > KEPT_BYTES:
            del self._held[next(iter(self._held))]
        return upload

    def _open(self, path: Path, name: str) -> Sequence[Image | Video]:
        try:
            return open_any(path, name, self._cache, None)
        except MediaError as error:
            raise MediaError(str(error).replace(str(path), name)) from None

    async def _write(self, path: Path, chunks: AsyncIterable[bytes]) -> int:
        try:
            with path.open("wb") as file:
                async for chunk in chunks:
                    if file.tell() + len(chunk) > self.limit:
                        raise too_large(self.limit)
                    file.write(chunk)
                return file.tell()
        except ConnectionError:
            raise Refusal(400, "the upload was cut off") from None
        except OSError as error:
            raise Refusal(
                507, f"cannot keep the file in {self._folder}: {error.strerror}"
            ) from None
